use std::time::Duration;

use icelock_exporter::MetricView;
use icelock_ledger::{Checkpoint, RequestId, SignIn, Verdict};
use icelock_review::{
    Audit, AuditEntry, AuditQuery, Batch, Bundle, Caller, ChangeBody, Choice, ExportBody, FeedStatus, Gate, HoldBody,
    HoldView, Plea, Queue, RequestQuery, RequestView, Rescan, Ruling, Sending, Signing, SnapshotView, Span, TableView,
    Trace, Viewer, entries_as_lines,
};
use icelock_server::{TraceBody, console_url, sign_in_link};
use icelock_site::TableName;
use icelock_trust::{Digest, PersonalKey, Result};

use super::Desk;
use crate::context::key_is_needed;

/// Without a key, the site's administrator.
pub struct Local {
    pub gate: Gate,
    pub key: Option<PersonalKey>,
}

impl Local {
    fn viewer(&self, action: &str) -> Result<Viewer<'_>> {
        self.gate.viewer(self.key.as_ref(), action)
    }

    fn caller(&self, action: &str) -> Result<(Caller<'_>, &PersonalKey)> {
        let key = self.key.as_ref().ok_or_else(|| key_is_needed(&format!("run `{action}`")))?;
        Ok((self.gate.identify(key, action)?, key))
    }

    fn act(
        &self,
        action: &str,
        act: impl FnOnce(&Caller<'_>, Signing<'_>) -> Result<RequestId>,
    ) -> Result<RequestView> {
        let (caller, key) = self.caller(action)?;
        let id = act(&caller, Signing::Key(key))?;
        self.gate.standing(Some(caller.viewer()), id)?.ok_or_else(|| id.unknown())
    }
}

impl Desk for Local {
    fn sign_in_link(&self, lifetime: Duration) -> Result<String> {
        sign_in_link(&console_url(self.gate.site()), self.gate.origin(), self.caller("login")?.1, lifetime)
    }

    fn queue(&self) -> Result<Queue> {
        self.gate.queue(self.viewer("queue")?)
    }

    fn list(&self, query: &RequestQuery) -> Result<Vec<RequestView>> {
        Ok(self.gate.list(self.viewer("list")?, query)?.items)
    }

    fn show(&self, id: RequestId) -> Result<RequestView> {
        self.gate.show(self.viewer("show")?, id)
    }

    fn standing(&self, id: RequestId) -> Option<RequestView> {
        let caller = self.gate.recognise(&SignIn::Local { key: self.key.as_ref()?.public() }).ok();
        self.gate.standing(caller.as_ref().map(Caller::viewer), id).ok().flatten()
    }

    fn batch(&self, feed: &str, choice: &Choice) -> Result<Batch> {
        self.gate.batch(self.caller("approve")?.0.viewer(), feed, choice)
    }

    fn decide(
        &self,
        request: RequestId,
        verdict: Verdict,
        reason: &str,
        digest: Option<Digest>,
    ) -> Result<RequestView> {
        self.act(verdict.as_str(), |caller, signing| {
            self.gate.decide(caller, &Ruling { request, verdict, reason, digest, signing }).map(|()| request)
        })
    }

    fn waive(&self, plea: &Plea<'_>) -> Result<RequestView> {
        self.act("waive", |caller, signing| self.gate.waive(caller, plea, signing).map(|()| plea.request))
    }

    fn export(&self, ask: &ExportBody) -> Result<RequestView> {
        self.act("export", |caller, _| self.gate.export(caller, &ask.ask()?))
    }

    fn withdraw(&self, id: RequestId) -> Result<RequestView> {
        self.act("withdraw", |caller, _| self.gate.withdraw(caller, id).map(|()| id))
    }

    fn metrics(&self) -> Result<Vec<MetricView>> {
        self.gate.metrics(self.viewer("metrics list")?)
    }

    fn metric(&self, name: &str) -> Result<MetricView> {
        self.gate.metric(self.viewer("metrics show")?, name)
    }

    fn status(&self) -> Result<Vec<FeedStatus>> {
        self.gate.status(self.viewer("status")?)
    }

    fn receipt(&self, feed: &str, sending: &Sending) -> Result<RequestView> {
        self.act("feed receipt", |caller, _| self.gate.receipt(caller, feed, sending))
    }

    fn tables(&self) -> Result<Vec<TableView>> {
        self.gate.tables(self.viewer("table list")?)
    }

    fn table_history(&self, table: &TableName) -> Result<Vec<SnapshotView>> {
        self.gate.table_history(self.viewer("table history")?, table)
    }

    fn propose(&self, body: &ChangeBody) -> Result<RequestView> {
        self.act(body.action.as_str(), |caller, _| self.gate.propose(caller, body))
    }

    fn hold(&self, table: &TableName, body: &HoldBody) -> Result<HoldView> {
        self.gate.hold(&self.caller("table hold")?.0, table, body)
    }

    fn export_table(&self, table: &TableName, sending: &Sending) -> Result<RequestView> {
        self.act("table export", |caller, _| self.gate.export_table(caller, table, sending))
    }

    fn trace(&self, table: &TableName, conditions: &TraceBody) -> Result<Trace> {
        self.gate.trace(self.viewer("trace")?, table, &conditions.parsed()?)
    }

    fn search(&self, query: &AuditQuery) -> Result<Vec<AuditEntry>> {
        Ok(self.gate.search(self.viewer("audit search")?, query)?.items)
    }

    fn verify(&self, checkpoint: Option<&str>) -> Result<Audit> {
        self.gate.verify(self.viewer("audit verify")?, checkpoint)
    }

    fn checkpoint(&self) -> Result<Checkpoint> {
        self.gate.checkpoint(self.viewer("audit checkpoint")?)
    }

    fn evidence(&self, id: RequestId) -> Result<Bundle> {
        self.gate.evidence(self.viewer("audit evidence")?, id)
    }

    fn report(&self, span: &Span) -> Result<Bundle> {
        self.gate.report(self.viewer("audit report")?, span)
    }

    fn send_report(&self, span: Span, sending: Sending) -> Result<RequestView> {
        self.act("audit report --to", |caller, _| self.gate.send_report(caller, &span, &sending))
    }

    fn open_lineage(&self, span: &Span) -> Result<String> {
        entries_as_lines(&self.gate.open_lineage(self.viewer("audit lineage")?, span)?)
    }

    fn rescan(&self, feed: Option<&str>) -> Result<Rescan> {
        self.gate.rescan(self.viewer("rescan")?, feed)
    }
}
