use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use icelock_site::TableName;
use icelock_trust::{Check, Digest, FileDigest, PublicKey};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Decision, Policy, Request, RequestId, SignIn, Staging, Waiver};

pub(crate) const ENTRY_FORMAT: i64 = 1;

/// A leaf of the Merkle tree, as its JSON has it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Recorded {
    pub format: i64,
    /// From 0.
    pub position: u64,
    pub time: DateTime<Utc>,
    #[serde(flatten)]
    pub entry: Entry,
}

/// An event, and the things by which it can be searched. It holds no cell values: whatever can quote data
/// is an annex, named here by its salted digest.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    pub request: Option<RequestId>,
    /// `None` where icelock or the site's administrator acted, or the sender is unknown.
    pub actor: Option<String>,
    pub feed: Option<String>,
    pub table: Option<TableName>,
    pub snapshot: Option<i64>,
    pub metrics: Vec<String>,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Created {
        key: PublicKey,
    },
    /// A version of the configuration came into force. The vault keeps its files.
    Configured {
        site: String,
        digest: Digest,
        files: Vec<FileDigest>,
        #[serde(flatten)]
        policy: Policy,
    },
    /// Opens an import. Of a manifest that was not authenticated, only the name and digest are known.
    Received {
        manifest: FileDigest,
        signature: Option<Digest>,
        key: Option<PublicKey>,
        sequence: Option<u64>,
        label: Option<String>,
        /// Set if it did not come through the inbox.
        media: Option<Media>,
    },
    /// Opens an export.
    Requested {
        key: Option<PublicKey>,
        destination: String,
        label: String,
    },
    Staged {
        digest: Digest,
        files: Vec<FileDigest>,
        staging: Staging,
    },
    Frozen {
        digest: Digest,
    },
    Quarantined {
        digest: Digest,
        failed: BTreeSet<Check>,
        files: Vec<FileDigest>,
    },
    Duplicate {
        digest: Digest,
        of: RequestId,
        files: Vec<FileDigest>,
    },
    /// A quarantined delivery is to be judged afresh.
    Rechecked,
    Decided(Decision),
    Waived(Waiver),
    /// The quorum is complete.
    Approved {
        /// The version of the configuration that set the quorum.
        configuration: Digest,
        approvers: Vec<String>,
    },
    Rejected,
    /// By whoever asked for it.
    Withdrawn,
    /// No one decided in time.
    Expired,
    /// What was approved can no longer be carried out as it stands.
    Lapsed {
        cause: String,
    },
    /// Back before the reviewers, unchanged.
    Reopened,
    Published {
        parent: Option<i64>,
        /// Of the snapshot's time, summary and so on in the table's metadata.
        record: Digest,
        /// The Iceberg manifest list and manifest that this snapshot added.
        files: Vec<FileDigest>,
    },
    /// The intent to release: from here on the release has its name.
    Numbered {
        sequence: u64,
    },
    Released {
        files: Vec<FileDigest>,
    },
    /// Something that was not allowed.
    Denied {
        action: String,
        /// Set where it is the key itself that was refused.
        key: Option<PublicKey>,
        /// An annex with the reason, which may repeat what was typed.
        reason: Digest,
    },
    SignedIn {
        #[serde(flatten)]
        sign_in: SignIn,
        /// Names the link or the challenge, which is good for one sign-in.
        once: Option<Digest>,
    },
    /// Someone was shown data, or was handed a record of it.
    Viewed {
        what: String,
    },
    /// An agent called a tool.
    Called {
        tool: String,
        /// `answered`, `refused`, `invalid` or `failed`.
        status: String,
        /// An annex with the arguments, the SQL and what policy made of them.
        call: Digest,
        /// An annex with the cells that it was told, for the memory.
        told: Option<Digest>,
        /// How many of those count against its budget.
        cells: u64,
    },
    /// Today's rules were run over what was published.
    Rescanned {
        rules_digest: Digest,
        deliveries: u64,
        matching: Vec<RequestId>,
    },
    /// A file that no manifest claimed leaves the inbox.
    SetAside {
        name: String,
        /// `None` for a link or a device, which is never opened.
        digest: Option<Digest>,
        kept_at: String,
    },
}

/// A disk or a tape, as the person who read it in described it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Media {
    pub id: Option<String>,
    pub brought_by: Option<String>,
}

impl std::fmt::Display for Media {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("media")?;
        self.id.iter().try_for_each(|id| write!(f, " {id}"))?;
        self.brought_by.iter().try_for_each(|name| write!(f, ", brought by {name}"))
    }
}

impl Entry {
    pub fn new(event: Event) -> Self {
        Self { request: None, actor: None, feed: None, table: None, snapshot: None, metrics: Vec::new(), event }
    }

    /// An entry that the searches for a request's feed, table and metrics find.
    pub fn about(request: &Request, event: Event) -> Self {
        Self {
            request: Some(request.id),
            feed: request.feed.clone(),
            table: request.table.clone(),
            snapshot: request.snapshot,
            metrics: request.metrics.clone(),
            ..Self::new(event)
        }
    }

    pub fn by(mut self, actor: &str) -> Self {
        self.actor = Some(actor.to_owned());
        self
    }

    pub fn at_snapshot(mut self, snapshot: i64) -> Self {
        self.snapshot = Some(snapshot);
        self
    }

    /// What the search index holds for this entry.
    pub(crate) fn terms(&self) -> BTreeSet<String> {
        let mut terms = BTreeSet::from([term("event", self.event.name())]);
        terms.extend(self.request.map(|id| term("request", id)));
        terms.extend(self.actor.as_ref().map(|actor| term("actor", actor)));
        terms.extend(self.feed.as_ref().map(|feed| term("feed", feed)));
        terms.extend(self.table.as_ref().map(|table| term("table", table)));
        terms.extend(self.snapshot.map(|snapshot| term("snapshot", snapshot)));
        if let Event::SignedIn { once: Some(once), .. } = &self.event {
            terms.insert(term("once", once));
        }
        if let Event::Staged { files, .. } = &self.event {
            terms.extend(files.iter().map(|file| term("file", file.digest)));
        }
        terms.extend(self.metrics.iter().map(|metric| term("metric", metric)));
        terms
    }
}

pub(crate) fn term(facet: &str, value: impl std::fmt::Display) -> String {
    format!("{facet}={value}")
}

impl Event {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Created { .. } => "created",
            Self::Configured { .. } => "configured",
            Self::Received { .. } => "received",
            Self::Requested { .. } => "requested",
            Self::Staged { .. } => "staged",
            Self::Frozen { .. } => "frozen",
            Self::Quarantined { .. } => "quarantined",
            Self::Duplicate { .. } => "duplicate",
            Self::Rechecked => "rechecked",
            Self::Decided(_) => "decided",
            Self::Waived(_) => "waived",
            Self::Approved { .. } => "approved",
            Self::Rejected => "rejected",
            Self::Withdrawn => "withdrawn",
            Self::Called { .. } => "called",
            Self::Expired => "expired",
            Self::SignedIn { .. } => "signed_in",
            Self::Viewed { .. } => "viewed",
            Self::Rescanned { .. } => "rescanned",
            Self::Lapsed { .. } => "lapsed",
            Self::Reopened => "reopened",
            Self::Published { .. } => "published",
            Self::Numbered { .. } => "numbered",
            Self::Released { .. } => "released",
            Self::Denied { .. } => "denied",
            Self::SetAside { .. } => "set_aside",
        }
    }

    /// Who made up the quorum under which a request with this history was carried out.
    pub fn last_approvers(history: &[Recorded]) -> &[String] {
        let approvers = history.iter().rev().find_map(|recorded| match &recorded.entry.event {
            Self::Approved { approvers, .. } => Some(approvers.as_slice()),
            _ => None,
        });
        approvers.unwrap_or_default()
    }

    /// A denial, a view or a call may name a request, but is no step in its life.
    pub fn is_step(&self) -> bool {
        !matches!(self, Self::Denied { .. } | Self::Viewed { .. } | Self::Called { .. })
    }
}
