//! A request: one thing that crosses the gate, or changes what is behind it, once reviewers agree.

mod stored;

use chrono::{DateTime, Utc};
use icelock_base::{Digest, FileDigest};
use icelock_site::{Quorum, Site, TableName};
use icelock_trust::{Label, Person, PublicKey};
use serde::{Deserialize, Serialize};

use self::stored::StoredRequest;
use crate::{Action, RequestId, State};

/// A request, as its entries on the ledger add up. It holds no cell values.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(into = "StoredRequest", try_from = "StoredRequest")]
pub struct Request {
    pub id: RequestId,
    pub state: State,
    pub created_at: DateTime<Utc>,
    pub updated_at: DateTime<Utc>,
    /// The name of the person who signed the delivery, or who asked for the export or the change.
    pub by: Option<String>,
    pub by_key: Option<PublicKey>,
    /// The label that a person's clearance must cover for them to see the request.
    pub label: Option<String>,
    pub table: Option<TableName>,
    /// The digest of the request's dossier, which is what reviewers sign. It is `None` until the
    /// checks have finished.
    pub digest: Option<Digest>,
    /// The snapshot of main that a delivery or a change became, or that an export read.
    pub snapshot: Option<i64>,
    /// The vault no longer has the request's files.
    pub lacks_originals: bool,
    /// The reason why the request cannot go on yet. It describes the present, so it is not part of
    /// the log.
    pub blocked_on: Option<String>,
    pub body: RequestBody,
}

/// What is particular to each kind of request.
#[derive(Debug, Clone, PartialEq)]
pub enum RequestBody {
    Import(ImportRequest),
    Export(ExportRequest),
    Change(ChangeRequest),
}

/// A delivery on its way in.
#[derive(Debug, Clone, PartialEq)]
pub struct ImportRequest {
    /// This is `None` if the manifest was not authenticated, or belongs to no declared feed.
    pub feed: Option<String>,
    /// The number that the sender gave the delivery in its feed.
    pub sequence: Option<u64>,
    pub manifest: FileDigest,
    pub signature: Option<Digest>,
    /// A further label that a clearance must cover to see the names of the files. The sender wrote
    /// it, so it may not be a valid label.
    pub declared: Option<String>,
    /// The purge that hides the delivery's values while it awaits review, or that has erased them.
    pub concealed_by: Option<RequestId>,
}

/// A release on its way out.
#[derive(Debug, Clone, PartialEq)]
pub struct ExportRequest {
    pub destination: String,
    /// The release's number at its destination. It is given when the release begins to leave.
    pub sequence: Option<u64>,
    /// This is empty for a document or a whole table.
    pub metrics: Vec<String>,
    pub is_whole_table: bool,
}

/// A change to a table or to the policy.
#[derive(Debug, Clone, PartialEq)]
pub struct ChangeRequest {
    pub action: Action,
    /// The feed whose reviewers decide. If there is none, the reviewers under `[review]` do.
    pub feed: Option<String>,
}

impl Request {
    pub fn feed(&self) -> Option<&String> {
        match &self.body {
            RequestBody::Import(import) => import.feed.as_ref(),
            RequestBody::Change(change) => change.feed.as_ref(),
            RequestBody::Export(_) => None,
        }
    }

    pub fn destination(&self) -> Option<&String> {
        match &self.body {
            RequestBody::Export(export) => Some(&export.destination),
            RequestBody::Import(_) | RequestBody::Change(_) => None,
        }
    }

    /// Returns the name of the feed or of the destination.
    pub fn channel(&self) -> Option<&String> {
        self.feed().or(self.destination())
    }

    /// Returns the number of the delivery in its feed, or of the release at its destination.
    pub fn sequence(&self) -> Option<u64> {
        match &self.body {
            RequestBody::Import(import) => import.sequence,
            RequestBody::Export(export) => export.sequence,
            RequestBody::Change(_) => None,
        }
    }

    pub fn metrics(&self) -> &[String] {
        match &self.body {
            RequestBody::Export(export) => &export.metrics,
            RequestBody::Import(_) | RequestBody::Change(_) => &[],
        }
    }

    pub fn action(&self) -> Option<Action> {
        match &self.body {
            RequestBody::Change(change) => Some(change.action),
            RequestBody::Import(_) | RequestBody::Export(_) => None,
        }
    }

    pub fn import(&self) -> Option<&ImportRequest> {
        match &self.body {
            RequestBody::Import(import) => Some(import),
            RequestBody::Export(_) | RequestBody::Change(_) => None,
        }
    }

    pub fn manifest(&self) -> Option<&FileDigest> {
        Some(&self.import()?.manifest)
    }

    pub fn signature(&self) -> Option<Digest> {
        self.import()?.signature
    }

    /// Returns [`ImportRequest::declared`].
    pub fn declared(&self) -> Option<&String> {
        self.import()?.declared.as_ref()
    }

    /// Returns [`ImportRequest::concealed_by`].
    pub fn concealed_by(&self) -> Option<RequestId> {
        self.import()?.concealed_by
    }

    /// Returns whether the request needs two approvals, whatever its feed or destination says.
    pub fn is_exceptional(&self) -> bool {
        match &self.body {
            RequestBody::Import(_) => false,
            RequestBody::Export(export) => export.is_whole_table,
            RequestBody::Change(change) => change.action == Action::Purge,
        }
    }

    /// Returns how many approvals the request needs under this quorum.
    pub fn approvals_under(&self, quorum: &Quorum) -> u32 {
        let fewest = if self.is_exceptional() { 2 } else { 1 };
        quorum.approvals.max(fewest)
    }

    /// Returns whether this person is the request's author. Both the name and the key count, so
    /// that changing one of them does not let someone approve their own request.
    pub fn is_by(&self, person: &Person) -> bool {
        let has_their_name = self.by.as_ref() == Some(&person.name);
        let has_their_key = self
            .by_key
            .is_some_and(|key| person.find_key(&key).is_some());
        has_their_name || has_their_key
    }

    /// Returns the table whose label also applies to the request.
    pub fn labelling_table(&self) -> Option<&TableName> {
        match &self.body {
            RequestBody::Import(_) | RequestBody::Change(_) => self.table.as_ref(),
            // An export has a label of its own, which may be lower than that of its table.
            RequestBody::Export(_) => None,
        }
    }

    /// Returns today's label of [`Request::labelling_table`].
    pub fn table_label<'a>(&self, site: &'a Site) -> Option<&'a Label> {
        site.table_labels.get(self.labelling_table()?)
    }

    pub fn is_open(&self) -> bool {
        matches!(
            self.state,
            State::Checking | State::Pending | State::Approved
        )
    }

    /// Returns whether the request ended without being carried out.
    pub fn was_given_up(&self) -> bool {
        matches!(
            self.state,
            State::Quarantined | State::Rejected | State::Withdrawn | State::Expired
        )
    }

    /// Returns whether some of the request's files may have left the site. It must then be
    /// finished.
    pub fn has_begun_to_leave(&self) -> bool {
        match &self.body {
            RequestBody::Export(export) => export.sequence.is_some(),
            RequestBody::Import(_) | RequestBody::Change(_) => false,
        }
    }
}
