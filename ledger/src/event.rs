//! Everything that can be recorded.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_base::{Check, Digest, FileDigest};
use icelock_trust::PublicKey;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Action, Decision, Elsewhere, Erasure, Maintained, Policy, Recorded, RequestId, SignIn, Staging, Waiver};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    Created {
        key: PublicKey,
    },
    /// The site signs with another key from here on.
    KeyRotated {
        previous: PublicKey,
        key: PublicKey,
        /// An annex.
        reason: Digest,
    },
    /// These parts of the site went from `state/` to the servers that `[storage]` names.
    Moved {
        parts: Vec<String>,
    },
    /// A version of the configuration came into force. The vault keeps its files.
    Configured {
        site: String,
        digest: Digest,
        files: Vec<FileDigest>,
        /// Set while those files await review: the version before, beyond which this one grants nothing.
        limited_by: Option<Digest>,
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
        /// The label of the delivery's own names, where the feed's does not cover that. It may be unreadable.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        declared: Option<String>,
        /// Set if it did not come through the inbox.
        media: Option<Media>,
    },
    /// Opens an export.
    Requested {
        key: Option<PublicKey>,
        destination: String,
        label: String,
        /// Set for a whole table.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        is_raw: bool,
    },
    /// Opens a change.
    Proposed {
        key: Option<PublicKey>,
        action: Action,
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
    /// By whoever asked for it, or by icelock once it has been overtaken.
    Withdrawn,
    /// No one decided in time.
    Expired,
    /// What was approved can no longer be carried out as it stands.
    Lapsed {
        cause: String,
    },
    /// Back before the reviewers, unchanged.
    Reopened,
    Published,
    Retracted {
        by: RequestId,
    },
    /// Its values are shown to no one while a purge awaits review.
    Concealed {
        by: RequestId,
    },
    Revealed {
        by: RequestId,
    },
    Purged {
        by: RequestId,
    },
    Erased(Erasure),
    /// A purge has taken rows out of the table's snapshots.
    Cleansed {
        /// Each snapshot that is still needed, and the one without those rows that stands for it.
        replaced: Vec<[i64; 2]>,
        /// Those of the former that had none of the rows, and only named their partitions.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        whole: Vec<i64>,
    },
    /// A repair has put the table back.
    Repaired {
        /// Each snapshot that is still needed and has lost rows for good, and the one that stands for it.
        replaced: Vec<[i64; 2]>,
        /// Other engines' data files, by their names under `state/set-aside/`.
        set_aside: Vec<FileDigest>,
        /// Files that the vault has lost for good.
        lost: Vec<Digest>,
    },
    /// A wrong clock had dated the table's snapshots in the future. They now have the time of this entry.
    Redated,
    /// The administrator has vouched for the clock.
    ClockConfirmed {
        /// The time that the site had counted until then.
        counted: DateTime<Utc>,
        /// An annex.
        reason: Digest,
    },
    /// What a retraction or a purge leaves for people to see to.
    Listed(Elsewhere),
    Held {
        name: String,
        /// An annex.
        reason: Option<Digest>,
    },
    /// A table's descriptions and properties followed the configuration, or a label was raised.
    Described,
    Maintained(Maintained),
    /// A table's metadata was written anew for its new place, after a restore or a move.
    Relocated,
    BackedUp {
        path: String,
    },
    /// The ledger goes on from a backup. Whatever the original recorded after that is forgotten.
    Restored {
        path: String,
    },
    /// Exports may go on after a restore.
    Reconciled {
        /// An annex with the administrator's reason for accepting that releases may be forgotten.
        accepted: Option<Digest>,
        /// The number of each destination's last release, of those that were found.
        sequences: BTreeMap<String, u64>,
    },
    /// A release that a restored ledger had forgotten.
    Recalled {
        name: String,
        /// An annex with its cells, for the memory.
        told: Digest,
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
        /// Of the reason: the clearance of the person for whom it was worded.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        label: Option<String>,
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
        /// For an export: whether its figures were shown to someone who may not see the rows behind them.
        /// The memory then keeps them, whatever becomes of the export.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        disclosed: Option<bool>,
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
        /// Its query was run and told no cell, which tells something too.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        was_fruitless: bool,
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
        /// The highest that any feed had, since the file may have been meant for any.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        label: Option<String>,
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

impl Event {
    /// The lowest version of the entries' format that has it, so that an older icelock refuses only what it cannot read.
    pub(crate) fn format(&self) -> i64 {
        match self {
            Self::Proposed { action: Action::Repair, .. }
            | Self::Repaired { .. }
            | Self::Redated
            | Self::Received { declared: Some(_), .. }
            | Self::Viewed { disclosed: Some(true), .. }
            | Self::ClockConfirmed { .. } => 2,
            _ => 1,
        }
    }

    /// The snapshots that lost rows with this event, each with the one that stands for it.
    pub fn replaced(&self) -> &[[i64; 2]] {
        match self {
            Self::Cleansed { replaced, .. } | Self::Repaired { replaced, .. } => replaced,
            _ => &[],
        }
    }

    /// The delivered files that a verdict names.
    pub fn delivered(&self) -> &[FileDigest] {
        match self {
            Self::Staged { files, .. } | Self::Quarantined { files, .. } | Self::Duplicate { files, .. } => files,
            _ => &[],
        }
    }

    /// The dossier that a verdict names.
    pub fn dossier(&self) -> Option<Digest> {
        match self {
            Self::Staged { digest, .. }
            | Self::Frozen { digest }
            | Self::Quarantined { digest, .. }
            | Self::Duplicate { digest, .. } => Some(*digest),
            _ => None,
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
