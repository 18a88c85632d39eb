//! A request: one thing that crosses the gate, or changes what is behind it, once reviewers agree.

mod stored;

use chrono::{DateTime, NaiveDate, Utc};
use icelock_base::{Digest, FileDigest};
use icelock_site::{Quorum, Site, TableName};
use icelock_trust::{Label, Person, PublicKey};
use serde::{Deserialize, Serialize};

use self::stored::StoredRequest;
use crate::{Action, RequestId, State};

/// The word that stands wherever the signer of an unsigned delivery would.
pub const UNSIGNED: &str = "unsigned";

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
    /// The further tables of a delivery that fills several, or of a change that removes one.
    pub more_tables: Vec<FurtherTable>,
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

/// One of a request's tables, after its first.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct FurtherTable {
    pub table: TableName,
    /// The snapshot of its main that the request became.
    pub snapshot: Option<i64>,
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
    /// The date in the delivery's name.
    pub date: Option<NaiveDate>,
    /// See [`SignatureRecord::signed_with`](crate::SignatureRecord::signed_with).
    pub signed_with: Option<String>,
    /// The file by which the sender knows the delivery, if it came without a manifest.
    pub sent_file: Option<FileDigest>,
    /// Whether the delivery came through its feed's `unsigned_folder`.
    pub is_unsigned: bool,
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
    /// Whether it is of files that the requester has submitted.
    pub is_submission: bool,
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

    /// Returns all the tables that the request is about, in the order in which they are locked.
    pub fn tables(&self) -> impl Iterator<Item = &TableName> {
        self.table
            .iter()
            .chain(self.more_tables.iter().map(|more| &more.table))
    }

    /// Returns the snapshots that the request read or became, in the order of its tables.
    pub fn snapshots(&self) -> impl Iterator<Item = i64> {
        self.snapshot
            .into_iter()
            .chain(self.more_tables.iter().filter_map(|more| more.snapshot))
    }

    pub fn has_table(&self, table: &TableName) -> bool {
        self.tables().any(|own| own == table)
    }

    /// Returns the request as if it had only this one of its tables. The ledger then gives
    /// [the matching dossier](crate::Dossier::for_table) for it.
    pub fn for_table(&self, table: &TableName) -> Self {
        let mut part = Self {
            more_tables: Vec::new(),
            ..self.clone()
        };
        if let Some(further) = self.more_tables.iter().find(|more| more.table == *table) {
            part.table = Some(further.table.clone());
            part.snapshot = further.snapshot;
        }
        part
    }

    /// Returns [`Request::for_table`] for each of the request's tables.
    pub fn parts(&self) -> Vec<Self> {
        self.tables().map(|table| self.for_table(table)).collect()
    }

    /// Returns whether the request is on the main of some of its tables, and not of all. That
    /// happens only for a moment, or after a crash. It must then be finished.
    pub fn is_partly_published(&self) -> bool {
        let has_any =
            self.snapshot.is_some() || self.more_tables.iter().any(|more| more.snapshot.is_some());
        self.state == State::Approved && !self.more_tables.is_empty() && has_any
    }

    /// Returns whether this is a delivery whose sender wrote a manifest.
    pub fn has_manifest(&self) -> bool {
        self.import()
            .is_some_and(|import| import.sent_file.is_none())
    }

    pub fn is_unsigned(&self) -> bool {
        self.import().is_some_and(|import| import.is_unsigned)
    }

    /// Returns the name of the request's author, or `unsigned` for a delivery that has none.
    pub fn author_name(&self) -> Option<&str> {
        if self.is_unsigned() {
            return Some(UNSIGNED);
        }
        self.by.as_deref()
    }

    pub fn date(&self) -> Option<NaiveDate> {
        self.import()?.date
    }

    /// Returns the file by which the sender knows a delivery: its manifest, or else the file
    /// itself.
    pub fn sent_file(&self) -> Option<&FileDigest> {
        let import = self.import()?;
        Some(import.sent_file.as_ref().unwrap_or(&import.manifest))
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

    pub fn is_submission(&self) -> bool {
        matches!(&self.body, RequestBody::Export(export) if export.is_submission)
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
            RequestBody::Import(import) => import.is_unsigned,
            RequestBody::Export(export) => export.is_whole_table,
            RequestBody::Change(change) => {
                matches!(change.action, Action::Purge | Action::Erase | Action::Drop)
            }
        }
    }

    /// Returns how many approvals the request needs under this quorum.
    pub fn approvals_under(&self, quorum: &Quorum) -> u32 {
        let fewest = if self.is_exceptional() || self.is_submission() {
            2
        } else {
            1
        };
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

    /// Returns the tables whose labels also apply to the request.
    pub fn labelling_tables(&self) -> impl Iterator<Item = &TableName> {
        let is_labelled_by_tables = match &self.body {
            RequestBody::Import(_) | RequestBody::Change(_) => true,
            // An export has a label of its own, which may be lower than that of its table.
            RequestBody::Export(_) => false,
        };
        self.tables().filter(move |_| is_labelled_by_tables)
    }

    /// Returns a label that covers today's labels of [`Request::labelling_tables`].
    pub fn table_label(&self, site: &Site) -> Option<Label> {
        let labels = self
            .labelling_tables()
            .filter_map(|table| site.table_labels.get(table));
        labels
            .cloned()
            .reduce(|highest, label| highest.join(&label))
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
