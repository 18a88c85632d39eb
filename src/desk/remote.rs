//! Statements are put together and signed here, so the key stays on this machine and signs nothing of a server's choosing.

use std::time::Duration;

use icelock_exporter::MetricView;
use icelock_ledger::{Checkpoint, RequestId, Statement, Verdict, Waiver};
use icelock_review::{
    Audit, AuditEntry, AuditQuery, Batch, Bundle, ChangeBody, Choice, ExportBody, FeedStatus, HoldBody, HoldView, Plea,
    Presigned, Queue, RequestQuery, RequestView, Rescan, Sending, SnapshotView, Span, TableView, Trace,
};
use icelock_server::{
    Client, DecisionBody, Me, ReportBody, RescanBody, TraceBody, VerifyBody, WaiverBody, path_part, sign_in_link,
};
use icelock_site::TableName;
use icelock_trust::{Digest, Error, Namespace, Result};

use super::Desk;

const NOTHING: &[(); 0] = &[];

impl Desk for Client {
    fn sign_in_link(&self, lifetime: Duration) -> Result<String> {
        // A key that the site does not know is refused here, where its owner can be told why.
        self.get::<Me>("/me", NOTHING)?;
        sign_in_link(&self.url, &self.site, &self.key, lifetime)
    }

    fn queue(&self) -> Result<Queue> {
        self.get("/queue", NOTHING)
    }

    fn list(&self, query: &RequestQuery) -> Result<Vec<RequestView>> {
        self.pages("/requests", query, query.limit)
    }

    fn show(&self, id: RequestId) -> Result<RequestView> {
        self.get(&format!("/requests/{id}"), NOTHING)
    }

    fn standing(&self, id: RequestId) -> Option<RequestView> {
        summary(self, id).ok()
    }

    fn batch(&self, feed: &str, choice: &Choice) -> Result<Batch> {
        self.get(&format!("/feeds/{}/batch", path_part(feed)), choice)
    }

    fn decide(
        &self,
        request: RequestId,
        verdict: Verdict,
        reason: &str,
        digest: Option<Digest>,
    ) -> Result<RequestView> {
        let was_shown = digest.is_some();
        let digest = match digest {
            Some(digest) => digest,
            None => summary(self, request)?.digest.ok_or_else(|| {
                Error::refused(format!("{request} is still being checked, and only a pending request can be decided"))
                    .hint(format!("see `icelock show {request}`"))
            })?,
        };
        let statement =
            |reason| Statement { site: &self.site, request, verdict, digest, reason, countersigned: None }.text();
        let signed = Some(Presigned::new(&self.key, Namespace::Decision, reason, statement)?);
        self.post(
            &format!("/requests/{request}/decision"),
            &DecisionBody { verdict, digest, was_shown, reason: reason.to_owned(), signed },
        )
    }

    fn waive(&self, plea: &Plea<'_>) -> Result<RequestView> {
        let view = summary(self, plea.request)?;
        let ((rule, file), feed) = (plea.match_in(&view)?, view.feed.as_deref().unwrap_or_default());
        let signed = Presigned::new(&self.key, Namespace::Waiver, plea.reason, |reason| {
            Waiver::text(&self.site, feed, rule, file, reason)
        })?;
        self.post(
            &format!("/requests/{}/waiver", view.id),
            &WaiverBody { rule: rule.to_owned(), file, reason: plea.reason.to_owned(), signed },
        )
    }

    fn export(&self, ask: &ExportBody) -> Result<RequestView> {
        self.post("/exports", ask)
    }

    fn withdraw(&self, id: RequestId) -> Result<RequestView> {
        self.post(&format!("/requests/{id}/withdrawal"), &serde_json::Map::new())
    }

    fn metrics(&self) -> Result<Vec<MetricView>> {
        self.get("/metrics", NOTHING)
    }

    fn metric(&self, name: &str) -> Result<MetricView> {
        self.get(&format!("/metrics/{}", path_part(name)), NOTHING)
    }

    fn status(&self) -> Result<Vec<FeedStatus>> {
        self.get("/feeds", NOTHING)
    }

    fn receipt(&self, feed: &str, sending: &Sending) -> Result<RequestView> {
        self.post(&format!("/feeds/{}/receipt", path_part(feed)), sending)
    }

    fn tables(&self) -> Result<Vec<TableView>> {
        self.get("/tables", NOTHING)
    }

    fn table_history(&self, table: &TableName) -> Result<Vec<SnapshotView>> {
        self.get(&format!("/tables/{}/history", path_part(table)), NOTHING)
    }

    fn propose(&self, body: &ChangeBody) -> Result<RequestView> {
        self.post("/changes", body)
    }

    fn hold(&self, table: &TableName, body: &HoldBody) -> Result<HoldView> {
        self.post(&format!("/tables/{}/holds", path_part(table)), body)
    }

    fn export_table(&self, table: &TableName, sending: &Sending) -> Result<RequestView> {
        self.post(&format!("/tables/{}/export", path_part(table)), sending)
    }

    fn trace(&self, table: &TableName, conditions: &TraceBody) -> Result<Trace> {
        self.post(&format!("/tables/{}/trace", path_part(table)), conditions)
    }

    fn search(&self, query: &AuditQuery) -> Result<Vec<AuditEntry>> {
        self.pages("/audit/entries", query, query.limit)
    }

    fn verify(&self, checkpoint: Option<&str>) -> Result<Audit> {
        self.post("/audit/verify", &VerifyBody { checkpoint: checkpoint.map(str::to_owned) })
    }

    fn checkpoint(&self) -> Result<Checkpoint> {
        self.post("/audit/checkpoint", &serde_json::Map::new())
    }

    fn evidence(&self, id: RequestId) -> Result<Bundle> {
        Bundle::from_tar(&self.download(&format!("/requests/{id}/evidence"), NOTHING)?)
    }

    fn report(&self, span: &Span) -> Result<Bundle> {
        Bundle::from_tar(&self.download("/audit/report", span)?)
    }

    fn send_report(
        &self,
        Span { since, until }: Span,
        Sending { destination, purpose }: Sending,
    ) -> Result<RequestView> {
        self.post("/audit/report", &ReportBody { since, until, destination, purpose })
    }

    fn open_lineage(&self, span: &Span) -> Result<String> {
        Ok(String::from_utf8_lossy(&self.download("/audit/lineage.jsonl", span)?).into_owned())
    }

    fn rescan(&self, feed: Option<&str>) -> Result<Rescan> {
        self.post("/audit/rescan", &RescanBody { feed: feed.map(str::to_owned) })
    }
}

/// Unlike `show`, it does not count as a look at the request.
fn summary(client: &Client, id: RequestId) -> Result<RequestView> {
    client.get(&format!("/requests/{id}/summary"), NOTHING)
}
