//! Builds views of requests, each with only what one viewer may see. These types are also the JSON
//! that programs read.

mod batch;
mod change;
mod comparison;
mod conversation;
mod delivery;
mod distribution;
mod drift;
mod export;
mod file_sections;
mod files;
mod listing;
mod profile;
mod request;
mod submission;

use chrono::{DateTime, NaiveDate, Utc};
use icelock_base::{Check, CheckRecord, Digest, FileDigest, Finding, Severity, text};
use icelock_exporter::Sheet;
use icelock_ledger::{
    ContractRef, Effect, Inspected, Kind, Media, RequestId, SignIn, State, UNSIGNED, Verdict,
    Waived,
};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::batch::{Batch, Choice, clean_batch};
pub use self::change::ChangeView;
pub use self::comparison::Comparison;
pub use self::conversation::CommentView;
pub use self::delivery::{RejectedRowView, TablePart};
pub use self::export::{EarlierRelease, ExportView, NamedSheet};
pub use self::file_sections::Section;
pub use self::files::{Change, FileSetView, TrialMatch, TrialView};
pub use self::listing::{Page, Queue, RequestQuery, Waiting, list_requests, review_queue};
pub use self::profile::{Bar, ColumnView, ProfileView, Usual};
pub(crate) use self::request::THE_REQUEST;
pub use self::request::{request_summary, show_request, summary_or_state};
pub use self::submission::{FileContent, Mark, MarkedCell, SubmissionView, SubmittedFileView};

/// A request as one viewer may see it. A field that does not apply, or that the viewer may not see,
/// is null or empty.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RequestView {
    pub id: RequestId,
    pub kind: Kind,
    pub state: State,
    #[serde(flatten)]
    pub details: Details,
}

/// The parts of a request's view that depend on its kind and on the viewer.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Details {
    /// Whether the request has been checked, and the viewer is cleared for what its evidence shows.
    #[serde(skip)]
    pub has_evidence: bool,
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    /// The date that the feed's `match` took from the delivery's name.
    pub date: Option<NaiveDate>,
    /// The number of rows. For a delivery that passed its checks, it is those that were not set
    /// aside.
    pub rows: Option<u64>,
    /// The number of rows that were set aside for breaking a constraint.
    pub rejected_rows: Option<u64>,
    /// The number of rows in a delivery's files, which is `rows` plus `rejected_rows`.
    pub delivered_rows: Option<u64>,
    /// Each row that was set aside. Lists leave this out.
    pub rejected: Vec<RejectedRowView>,
    pub branch: Option<String>,
    pub digest: Option<Digest>,
    pub blocked_on: Option<String>,
    pub findings: Vec<FindingView>,
    /// The request's table, or the first of several.
    pub table: Option<TableName>,
    /// Each of the tables, if there are several. The effect, the profile and the samples are then
    /// here.
    pub tables: Vec<TablePart>,
    pub destination: Option<String>,
    /// The label that the sender declared, or the label of the export's result.
    pub label: Option<String>,
    /// The highest label of anything in this view.
    pub banner: Option<String>,
    pub by: Option<String>,
    /// Whether the delivery came through an `unsigned_folder`, so that no one is named in `by`.
    pub unsigned: bool,
    pub media: Option<Media>,
    pub created_at: Option<DateTime<Utc>>,
    pub updated_at: Option<DateTime<Utc>>,
    pub expires_at: Option<DateTime<Utc>>,
    pub snapshot: Option<i64>,
    /// The delivery's manifest, or the delivered file itself if it came without one.
    pub manifest: Option<FileDigest>,
    /// The files that were delivered or released.
    pub files: Vec<FileDigest>,
    pub contract: Option<ContractRef>,
    pub inspection: Option<Inspected>,
    pub checks: Vec<CheckRecord>,
    pub approvals: Option<ApprovalsView>,
    pub decisions: Vec<DecisionView>,
    /// The waivers that were in force when the delivery was checked. While the delivery is
    /// quarantined, this lists every waiver that someone has signed.
    pub waivers: Vec<Waived>,
    pub export: Option<ExportView>,
    pub change: Option<ChangeView>,
    /// What a correction does to main.
    pub effect: Option<Effect>,
    /// Samples of the rows that a correction changes. Lists leave this out.
    pub difference: Option<Sheet>,
    /// The site from which a table, or an update to one, was transferred.
    pub transferred_from: Option<String>,
    /// The purge that hides the request's values, or has erased them.
    pub concealed_by: Option<RequestId>,
    /// How the delivery differs from earlier deliveries, in the columns that are not classified.
    /// Only a queue has this.
    pub drift: Vec<String>,
    /// A summary of each of the delivery's columns. Lists leave this out, as they do `table_rows`
    /// and `timeline`.
    pub profile: Option<ProfileView>,
    /// The number of rows on the table's main today.
    pub table_rows: Option<u64>,
    pub timeline: Vec<Step>,
    /// Whether the viewer may query the delivery's staged rows.
    #[serde(default)]
    pub can_query: bool,
    /// The viewer's own queries of the delivery, which they can attach to a decision. Lists leave
    /// this out.
    #[serde(default)]
    pub queries: Vec<RecordedQuery>,
    /// The messages between its reviewers and its author that the viewer may read now. In a list,
    /// they have no text.
    #[serde(default)]
    pub comments: Vec<CommentView>,
    /// What the viewer may do, other than decide, query or withdraw. Lists leave this out.
    #[serde(default)]
    pub offers: Offers,
    /// The number of files that a delivery to a feed of files brings, or that a submission would
    /// release.
    #[serde(default)]
    pub file_count: Option<u64>,
    /// What those hold, and how that differs from the feed's last delivery. Lists leave this out.
    #[serde(default)]
    pub file_set: Option<FileSetView>,
    /// Whether the viewer may fetch its files. Lists leave this out.
    #[serde(default)]
    pub can_fetch: bool,
}

/// What a viewer may do about a request.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Offers {
    /// They may write to its author.
    pub ask: bool,
    /// They may write to its reviewers.
    pub answer: bool,
    pub waive: bool,
    /// Whether a waiver must be signed with the reviewer's own key.
    pub waive_personally: bool,
    pub reopen: bool,
    pub retract: bool,
    /// The retraction that has been asked for already, and is still open.
    pub retraction: Option<RequestId>,
}

/// A query of a delivery that is on the ledger.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RecordedQuery {
    /// The position of its entry.
    pub entry: u64,
    pub sql: String,
}

/// Something that a check found. Values that the viewer may not see are masked.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FindingView {
    pub check: Check,
    pub severity: Severity,
    pub message: String,
    /// The table that it is about, if the request has several.
    pub table: Option<String>,
    pub file: Option<String>,
    pub line: Option<u64>,
    pub column: Option<String>,
    /// The rule that matched, if the match can be waived. `file_digest` then identifies the
    /// delivered file.
    pub rule: Option<String>,
    pub file_digest: Option<Digest>,
    pub hint: Option<String>,
    pub count: u64,
}

/// The approvals that a request needs, and those that it has.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalsView {
    pub needed: u32,
    pub given: Vec<String>,
    pub can_approve: Vec<String>,
    /// The verdicts that the viewer may give.
    pub yours: Vec<Verdict>,
    /// Whether decisions must be signed with the reviewers' own keys, so that no one can decide in
    /// a browser.
    pub personal_signatures: bool,
}

/// One reviewer's approval or rejection.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DecisionView {
    pub by: Option<String>,
    pub verdict: Verdict,
    /// The reason for the decision. It is null if the viewer is a reviewer who has yet to decide.
    pub reason: Option<String>,
    pub at: DateTime<Utc>,
    /// Whether the decision no longer counts, because the request or the reviewer's rights have
    /// changed since.
    #[serde(default)]
    pub has_lapsed: bool,
    /// A rejection's message for the sender.
    pub message: Option<String>,
    /// How the reviewer was signed in. It is set if the site countersigned the decision.
    pub signed_in: Option<SignIn>,
    /// The queries that the reviewer attached. They are hidden whenever the reason is, and lists
    /// leave them out.
    #[serde(default)]
    pub queries: Vec<RecordedQuery>,
}

/// One entry in a request's timeline.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    pub position: u64,
    pub at: DateTime<Utc>,
    pub event: String,
    pub actor: Option<String>,
    pub detail: String,
    /// The reason that was given, if this step is a waiver or a reopening.
    pub reason: Option<String>,
}

impl FindingView {
    /// Returns a view that masks nothing. It suits someone who holds the files themselves, as a
    /// sender does.
    pub fn unmasked(finding: Finding) -> Self {
        let message = finding.message();
        let Finding {
            check,
            severity,
            table,
            file,
            line,
            column,
            rule,
            file_digest,
            hint,
            count,
            ..
        } = finding;
        Self {
            check,
            severity,
            message,
            table,
            file,
            line,
            column,
            rule,
            file_digest,
            hint,
            count,
        }
    }

    /// Returns the file and the line, such as `a.csv:12`, or else the table if there are several.
    pub fn place(&self) -> String {
        let file = self
            .file
            .as_deref()
            .or(self.table.as_deref())
            .unwrap_or_default();
        match self.line {
            Some(line) => format!("{file}:{line}"),
            None => file.to_owned(),
        }
    }
}

impl RequestView {
    /// Returns the name of the request's author, or `unsigned` for a delivery that has none.
    pub fn author(&self) -> &str {
        if self.unsigned {
            UNSIGNED
        } else {
            self.by.as_deref().unwrap_or_default()
        }
    }

    /// Returns the names of the request's tables.
    pub fn table_names(&self) -> Vec<&TableName> {
        if self.tables.is_empty() {
            return Vec::from_iter(&self.table);
        }
        self.tables.iter().map(|part| &part.table).collect()
    }

    /// Returns whether the viewer may withdraw the request.
    pub fn can_withdraw(&self) -> bool {
        self.export
            .as_ref()
            .is_some_and(|export| export.can_withdraw)
            || self
                .change
                .as_ref()
                .is_some_and(|change| change.can_withdraw)
    }

    /// Says in a few words what an export is for, and which rows it reads.
    pub fn purpose_and_filters(&self) -> String {
        let Some(export) = &self.export else {
            return String::new();
        };
        if export.filters.is_empty() {
            return text::clipped(&export.purpose);
        }
        format!(
            "{} (where {})",
            text::clipped(&export.purpose),
            text::clipped(&export.filters.join("; "))
        )
    }

    /// Returns whether the request has no findings and is not blocked.
    pub fn is_clean(&self) -> bool {
        self.findings.is_empty() && self.blocked_on.is_none()
    }
}

impl std::ops::Deref for RequestView {
    type Target = Details;

    fn deref(&self) -> &Details {
        &self.details
    }
}
