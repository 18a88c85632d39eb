//! Requests as one viewer may see them. These types are also the JSON that programs read.

mod change;
mod drift;
mod export;
mod listing;
mod profile;
mod request;

use chrono::{DateTime, Utc};
use icelock_base::{Check, CheckRecord, Digest, FileDigest, Finding, Severity};
use icelock_exporter::Sheet;
use icelock_ledger::{ContractRef, Effect, Inspected, Kind, Media, RequestId, SignIn, State, Verdict, Waived};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::change::ChangeView;
pub use self::export::{EarlierRelease, ExportView, NamedSheet};
pub use self::listing::{Batch, Choice, Page, Queue, RequestQuery, Waiting, batch, list, queue};
pub use self::profile::{Bar, ColumnView, ProfileView, Usual};
pub(crate) use self::request::THE_REQUEST;
pub use self::request::{show, standing, summary};

/// A field that does not apply, or that the viewer may not see, is null or empty.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RequestView {
    pub id: RequestId,
    pub kind: Kind,
    pub state: State,
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Details {
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    pub rows: Option<u64>,
    pub branch: Option<String>,
    pub digest: Option<Digest>,
    pub blocked_on: Option<String>,
    pub findings: Vec<FindingView>,
    pub table: Option<TableName>,
    pub destination: Option<String>,
    /// As the sender declared it, or of the export's result.
    pub label: Option<String>,
    /// The highest label of anything in this view.
    pub banner: Option<String>,
    pub by: Option<String>,
    pub media: Option<Media>,
    pub created_at: Option<DateTime<Utc>>,
    pub updated_at: Option<DateTime<Utc>>,
    pub expires_at: Option<DateTime<Utc>>,
    pub snapshot: Option<i64>,
    pub manifest: Option<FileDigest>,
    /// What was delivered, or released.
    pub files: Vec<FileDigest>,
    pub contract: Option<ContractRef>,
    pub inspection: Option<Inspected>,
    pub checks: Vec<CheckRecord>,
    pub approvals: Option<ApprovalsView>,
    pub decisions: Vec<DecisionView>,
    /// Those that were in force when it was checked. While it is quarantined, all that someone has signed.
    pub waivers: Vec<Waived>,
    pub export: Option<ExportView>,
    pub change: Option<ChangeView>,
    /// What a correction does to main.
    pub effect: Option<Effect>,
    /// Samples of that. Not in lists.
    pub difference: Option<Sheet>,
    /// For a whole table, the site that it comes from.
    pub transferred_from: Option<String>,
    /// The purge that hides its values, or has erased them.
    pub concealed_by: Option<RequestId>,
    /// In a queue: how it differs from earlier deliveries, in the columns that are not classified.
    pub drift: Vec<String>,
    /// Not in lists, and nor are the two below.
    pub profile: Option<ProfileView>,
    /// The rows on the table's main today.
    pub table_rows: Option<u64>,
    pub timeline: Vec<Step>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FindingView {
    pub check: Check,
    pub severity: Severity,
    pub message: String,
    pub file: Option<String>,
    pub line: Option<u64>,
    pub column: Option<String>,
    /// For a match that can be waived: the rule, and the delivered file.
    pub rule: Option<String>,
    pub file_digest: Option<Digest>,
    pub hint: Option<String>,
    pub count: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalsView {
    pub needed: u32,
    pub given: Vec<String>,
    pub can_approve: Vec<String>,
    /// The verdicts that the viewer may give.
    pub yours: Vec<Verdict>,
    /// No one can decide it in a browser.
    pub personal_signatures: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct DecisionView {
    pub by: Option<String>,
    pub verdict: Verdict,
    /// Null for a reviewer who has yet to decide.
    pub reason: Option<String>,
    pub at: DateTime<Utc>,
    /// Set if the site countersigned it.
    pub signed_in: Option<SignIn>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    pub position: u64,
    pub at: DateTime<Utc>,
    pub event: String,
    pub actor: Option<String>,
    pub detail: String,
    /// Of a waiver.
    pub reason: Option<String>,
}

impl FindingView {
    /// For someone who holds the files themselves, as a sender does.
    pub fn unmasked(finding: Finding) -> Self {
        let message = finding.message();
        let Finding { check, severity, file, line, column, rule, file_digest, hint, count, .. } = finding;
        Self { check, severity, message, file, line, column, rule, file_digest, hint, count }
    }

    /// `a.csv:12`.
    pub fn place(&self) -> String {
        format!(
            "{}{}",
            self.file.as_deref().unwrap_or_default(),
            self.line.map(|line| format!(":{line}")).unwrap_or_default()
        )
    }
}

impl RequestView {
    pub fn can_withdraw(&self) -> bool {
        self.export.as_ref().is_some_and(|export| export.can_withdraw)
            || self.change.as_ref().is_some_and(|change| change.can_withdraw)
    }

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
