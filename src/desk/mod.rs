//! Where people's commands are carried out: on the site's own files, or through its server.

mod local;
mod remote;

use std::time::Duration;

use icelock_exporter::MetricView;
use icelock_ledger::{Checkpoint, RequestId, Verdict};
use icelock_review::{
    Audit, AuditEntry, AuditQuery, Batch, Bundle, ChangeBody, Choice, ExportBody, FeedStatus, HoldBody, HoldView, Plea,
    Queue, RequestQuery, RequestView, Rescan, Sending, SnapshotView, Span, TableView, Trace,
};
use icelock_server::TraceBody;
use icelock_site::TableName;
use icelock_trust::{Digest, Result};

pub use self::local::Local;

/// Whatever changes a request returns where that request then stands.
pub trait Desk {
    fn sign_in_link(&self, lifetime: Duration) -> Result<String>;

    fn queue(&self) -> Result<Queue>;
    fn list(&self, query: &RequestQuery) -> Result<Vec<RequestView>>;
    fn show(&self, id: RequestId) -> Result<RequestView>;
    /// After a refusal, as much as may be told.
    fn standing(&self, id: RequestId) -> Option<RequestView>;
    fn batch(&self, feed: &str, choice: &Choice) -> Result<Batch>;
    fn decide(&self, id: RequestId, verdict: Verdict, reason: &str, digest: Option<Digest>) -> Result<RequestView>;
    fn waive(&self, plea: &Plea<'_>) -> Result<RequestView>;
    fn export(&self, ask: &ExportBody) -> Result<RequestView>;
    fn withdraw(&self, id: RequestId) -> Result<RequestView>;
    fn metrics(&self) -> Result<Vec<MetricView>>;
    fn metric(&self, name: &str) -> Result<MetricView>;

    fn status(&self) -> Result<Vec<FeedStatus>>;
    fn receipt(&self, feed: &str, sending: &Sending) -> Result<RequestView>;
    fn tables(&self) -> Result<Vec<TableView>>;
    fn table_history(&self, table: &TableName) -> Result<Vec<SnapshotView>>;
    fn propose(&self, body: &ChangeBody) -> Result<RequestView>;
    fn hold(&self, table: &TableName, body: &HoldBody) -> Result<HoldView>;
    fn export_table(&self, table: &TableName, sending: &Sending) -> Result<RequestView>;
    fn trace(&self, table: &TableName, conditions: &TraceBody) -> Result<Trace>;

    fn search(&self, query: &AuditQuery) -> Result<Vec<AuditEntry>>;
    fn verify(&self, checkpoint: Option<&str>) -> Result<Audit>;
    fn checkpoint(&self) -> Result<Checkpoint>;
    fn evidence(&self, id: RequestId) -> Result<Bundle>;
    fn report(&self, span: &Span) -> Result<Bundle>;
    fn send_report(&self, span: Span, sending: Sending) -> Result<RequestView>;
    /// One event to a line.
    fn open_lineage(&self, span: &Span) -> Result<String>;
    fn rescan(&self, feed: Option<&str>) -> Result<Rescan>;
}
