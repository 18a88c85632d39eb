use std::fmt;
use std::str::FromStr;

use chrono::{DateTime, Utc};
use icelock_site::{Quorum, Site, TableName};
use icelock_trust::{Digest, Error, FileDigest, Label, Person, PublicKey, Result, word_enum};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Action, Event, Recorded};

word_enum! {
    Kind { Import = "import", Export = "export", Change = "change" }
}

word_enum! {
    State {
        Checking = "checking",
        Pending = "pending",
        Quarantined = "quarantined",
        Duplicate = "duplicate",
        Approved = "approved",
        Rejected = "rejected",
        Withdrawn = "withdrawn",
        Expired = "expired",
        Published = "published",
        Released = "released",
        Retracted = "retracted",
        Purged = "purged",
    }
}

/// `I-12`, `E-3` or `C-4`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(into = "String", try_from = "String")]
pub struct RequestId {
    pub kind: Kind,
    pub number: u32,
}

/// A delivery on its way in, a release on its way out, or a change to what is there. It holds no cell values.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Request {
    pub id: RequestId,
    pub state: State,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
    /// Who signed the delivery, or asked.
    pub by: Option<String>,
    pub by_key: Option<PublicKey>,
    /// What a clearance must cover to see the request.
    pub label: Option<String>,
    /// What it must also cover to see the names of a delivery's files. It may be unreadable.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declared: Option<String>,
    pub feed: Option<String>,
    pub destination: Option<String>,
    pub table: Option<TableName>,
    pub metrics: Vec<String>,
    /// Of the delivery in its feed, or of the release at its destination.
    pub sequence: Option<u64>,
    pub manifest: Option<FileDigest>,
    pub signature: Option<Digest>,
    /// Names the dossier. This is what reviewers sign.
    pub digest: Option<Digest>,
    /// The snapshot of main that an import became, or that an export read.
    pub snapshot: Option<i64>,
    pub action: Option<Action>,
    /// It needs two approvals, whatever its feed or destination says.
    pub is_exceptional: bool,
    /// The purge that awaits review, or that was carried out.
    pub concealed_by: Option<RequestId>,
    /// The vault no longer has its files.
    pub lacks_originals: bool,
    /// Why it cannot go on yet. This is news, not history, so it is no part of the log.
    #[serde(skip)]
    pub blocked_on: Option<String>,
}

impl Request {
    /// By name or by key, so that neither a new key nor a new name makes someone a stranger to their own request.
    pub fn is_by(&self, person: &Person) -> bool {
        self.by.as_ref() == Some(&person.name) || self.by_key.is_some_and(|key| person.held(&key).is_some())
    }

    pub fn approvals_under(&self, quorum: &Quorum) -> u32 {
        quorum.approvals.max(if self.is_exceptional { 2 } else { 1 })
    }

    /// An export has a label of its own, which may be lower.
    pub fn table_label<'a>(&self, site: &'a Site) -> Option<&'a Label> {
        site.table_labels.get(self.table.as_ref().filter(|_| self.id.kind != Kind::Export)?)
    }

    pub fn is_open(&self) -> bool {
        matches!(self.state, State::Checking | State::Pending | State::Approved)
    }

    /// An export that is over, and has not left.
    pub fn was_given_up(&self) -> bool {
        matches!(self.state, State::Quarantined | State::Rejected | State::Withdrawn | State::Expired)
    }

    pub fn has_begun_to_leave(&self) -> bool {
        self.id.kind == Kind::Export && self.sequence.is_some()
    }

    /// The one transition table: what a request becomes through an entry.
    pub(crate) fn after(before: Option<Request>, id: RequestId, recorded: &Recorded) -> Result<Request> {
        let entry = &recorded.entry;
        let mut request = match (before, &entry.event) {
            (None, Event::Received { .. } | Event::Requested { .. } | Event::Proposed { .. }) => {
                Request::opened(id, recorded)
            }
            (None, _) => return Err(Error::refused(format!("{id} has an entry before the one that opens it"))),
            (Some(mut request), event) => {
                request.state = next_state(id.kind, request.state, event).ok_or_else(|| {
                    Error::refused(format!("{id} is {}, so it cannot be {}", request.state, event.name()))
                })?;
                request
            }
        };
        match &entry.event {
            Event::Received { manifest, signature, key, sequence, label, declared, .. } => {
                request.declared.clone_from(declared);
                request.manifest = Some(manifest.clone());
                (request.signature, request.by_key) = (*signature, *key);
                (request.sequence, request.label) = (*sequence, label.clone());
            }
            Event::Proposed { key, action, label } => {
                (request.by_key, request.action, request.label) = (*key, Some(*action), Some(label.clone()));
                request.is_exceptional = *action == Action::Purge;
            }
            Event::Concealed { by } | Event::Purged { by } => request.concealed_by = Some(*by),
            Event::Revealed { .. } => request.concealed_by = None,
            Event::Erased(erasure) => {
                // When it was released or published must stay what it was.
                return Ok(Request {
                    lacks_originals: request.lacks_originals || !erasure.vault.is_empty(),
                    ..request
                });
            }
            Event::Requested { key, destination, label, is_raw } => {
                (request.by_key, request.is_exceptional) = (*key, *is_raw);
                (request.destination, request.label) = (Some(destination.clone()), Some(label.clone()));
                request.snapshot = entry.snapshot;
            }
            Event::Rechecked => request.digest = None,
            Event::Numbered { sequence } => request.sequence = Some(*sequence),
            Event::Published => request.snapshot = entry.snapshot,
            other => request.digest = other.dossier().or(request.digest),
        }
        (request.updated_at, request.blocked_on) = (recorded.time, None);
        Ok(request)
    }

    fn opened(id: RequestId, recorded: &Recorded) -> Self {
        let entry = &recorded.entry;
        Self {
            id,
            state: State::Checking,
            created_at: recorded.time,
            updated_at: recorded.time,
            by: entry.actor.clone(),
            by_key: None,
            label: None,
            declared: None,
            feed: entry.feed.clone(),
            destination: None,
            table: entry.table.clone(),
            metrics: entry.metrics.clone(),
            sequence: None,
            manifest: None,
            signature: None,
            digest: None,
            snapshot: None,
            action: None,
            is_exceptional: false,
            concealed_by: None,
            lacks_originals: false,
            blocked_on: None,
        }
    }
}

fn next_state(kind: Kind, state: State, event: &Event) -> Option<State> {
    use State::{Approved, Checking, Duplicate, Pending, Published, Quarantined, Rejected, Released};
    Some(match (kind, state, event) {
        (Kind::Import, Checking, Event::Staged { .. })
        | (Kind::Export | Kind::Change, Checking, Event::Frozen { .. }) => Pending,
        (_, Checking, Event::Reopened) => Pending,
        (_, Checking, Event::Quarantined { .. }) => Quarantined,
        (Kind::Import, Checking, Event::Duplicate { .. }) => Duplicate,
        (Kind::Import, Quarantined, Event::Rechecked) => Checking,
        (Kind::Import, Quarantined, Event::Waived(_)) => Quarantined,
        (_, Pending, Event::Decided(_)) => Pending,
        (_, Pending, Event::Approved { .. }) => Approved,
        (_, Pending, Event::Rejected) => Rejected,
        (Kind::Export | Kind::Change, Checking | Pending, Event::Withdrawn) => State::Withdrawn,
        (Kind::Export, Pending, Event::Expired) => State::Expired,
        (_, Pending | Approved, Event::Lapsed { .. }) => Checking,
        (Kind::Import | Kind::Change, Approved, Event::Published) => Published,
        (Kind::Import, Published, Event::Retracted { .. }) => State::Retracted,
        (Kind::Import, _, Event::Purged { .. }) if state != State::Purged => State::Purged,
        (Kind::Import, _, Event::Concealed { .. } | Event::Revealed { .. }) if state != State::Purged => state,
        (_, _, Event::Erased(_)) => state,
        (Kind::Change, Approved, Event::Cleansed { .. } | Event::Repaired { .. } | Event::Listed(_)) => Approved,
        (Kind::Export, Approved, Event::Numbered { .. } | Event::Held { .. }) => Approved,
        (Kind::Export, Approved, Event::Released { .. }) => Released,
        _ => return None,
    })
}

impl fmt::Display for RequestId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let letter = match self.kind {
            Kind::Import => 'I',
            Kind::Export => 'E',
            Kind::Change => 'C',
        };
        write!(f, "{letter}-{}", self.number)
    }
}

impl FromStr for RequestId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.split_once('-').map(|(letter, number)| (letter, number.parse())) {
            Some(("I" | "i", Ok(number))) => Ok(Self { kind: Kind::Import, number }),
            Some(("E" | "e", Ok(number))) => Ok(Self { kind: Kind::Export, number }),
            Some(("C" | "c", Ok(number))) => Ok(Self { kind: Kind::Change, number }),
            _ => Err(Error::invalid(format!("{text:?} is not a request's id, such as I-12, E-3 or C-4"))),
        }
    }
}

impl TryFrom<String> for RequestId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<RequestId> for String {
    fn from(id: RequestId) -> Self {
        id.to_string()
    }
}
