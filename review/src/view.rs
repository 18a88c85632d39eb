//! Requests as one viewer may see them. These types are also the JSON that programs read.

use chrono::{DateTime, Utc};
use icelock_exporter::{Question, Sheet};
use icelock_ledger::{
    ContractRef, Dossier, Entry, Event, Inspected, Kind, Panel, Request, RequestFilter, RequestId, Session, State,
    Verdict, Waived,
};
use icelock_site::TableName;
use icelock_trust::{Check, CheckRecord, Digest, FileDigest, Finding, PersonalKey, Result, Severity};
use serde::Serialize;

use crate::{Gate, Viewer};

/// A field that does not apply, or that the viewer may not see, is null or empty.
#[derive(Debug, Clone, Serialize)]
pub struct RequestView {
    pub id: RequestId,
    pub kind: Kind,
    pub state: State,
    #[serde(flatten)]
    pub details: Details,
}

#[derive(Debug, Clone, Default, Serialize)]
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
    pub by: Option<String>,
    pub created_at: Option<DateTime<Utc>>,
    pub updated_at: Option<DateTime<Utc>>,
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
}

#[derive(Debug, Clone, Serialize)]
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

#[derive(Debug, Clone, Serialize)]
pub struct ApprovalsView {
    pub needed: u32,
    pub given: Vec<String>,
    pub can_approve: Vec<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct DecisionView {
    pub by: Option<String>,
    pub verdict: Verdict,
    pub reason: Option<String>,
    pub at: DateTime<Utc>,
}

#[derive(Debug, Clone, Serialize)]
pub struct ExportView {
    pub purpose: String,
    pub metrics: Vec<String>,
    pub dimensions: Vec<String>,
    pub filters: Vec<String>,
    pub definition: FileDigest,
    pub sql: String,
    pub result: Option<Sheet>,
}

impl FindingView {
    /// Values are masked unless `may_see` holds for each column that they come from.
    pub fn new(finding: Finding, may_see: impl Fn(&str) -> bool) -> Self {
        let message = finding.message(may_see);
        let Finding { check, severity, file, line, column, rule, file_digest, hint, count, .. } = finding;
        Self { check, severity, message, file, line, column, rule, file_digest, hint, count }
    }
}

impl std::ops::Deref for RequestView {
    type Target = Details;

    fn deref(&self) -> &Details {
        &self.details
    }
}

impl Gate {
    /// Oldest first, and without the rows of exports.
    pub fn list(
        &self,
        viewer: Viewer<'_>,
        state: Option<State>,
        kind: Option<Kind>,
        feed: Option<&str>,
    ) -> Result<Vec<RequestView>> {
        let mut session = self.ledger.read()?;
        let requests = session.requests(&RequestFilter {
            state,
            kind,
            channel: feed.map(str::to_owned),
            ..RequestFilter::default()
        })?;
        let wanted = requests
            .iter()
            .filter(|request| (feed.is_none() || request.feed.is_some()) && viewer.sees_request(self.site(), request));
        let without_rows = |mut view: RequestView| {
            view.details.export.iter_mut().for_each(|export| export.result = None);
            view
        };
        wanted.map(|request| self.view(&mut session, viewer, request).map(without_rows)).collect()
    }

    /// A request that one may not see looks like one that does not exist, and the attempt is logged.
    pub fn show(&self, viewer: Viewer<'_>, id: RequestId) -> Result<RequestView> {
        let request = self.ledger.read()?.request(id)?;
        match viewer {
            Viewer::Person(person) if !viewer.sees_request(self.site(), &request) => {
                self.logging_denial("show", person, Err(id.unknown()), |entry| {
                    Entry::about(&request, entry.event).by(&person.name)
                })
            }
            _ => self.view(&mut self.ledger.read()?, viewer, &request),
        }
    }

    /// Where a request stands after the holder of `key` tried to decide it. To one who may not see it, only its state.
    pub fn standing(&self, key: &PersonalKey, id: RequestId) -> Result<Option<RequestView>> {
        let mut session = self.ledger.read()?;
        let Some(request) = session.find(id)? else { return Ok(None) };
        match self
            .site()
            .holder_of(&key.public())
            .map(Viewer::Person)
            .filter(|viewer| viewer.sees_request(self.site(), &request))
        {
            Some(viewer) => self.view(&mut session, viewer, &request).map(Some),
            None => Ok(Some(RequestView { id, kind: id.kind, state: request.state, details: Details::default() })),
        }
    }

    fn view(&self, session: &mut Session<'_>, viewer: Viewer<'_>, request: &Request) -> Result<RequestView> {
        let mut details = Details {
            feed: request.feed.clone(),
            sequence: request.sequence,
            digest: request.digest,
            blocked_on: request.blocked_on.clone(),
            table: request.table.clone(),
            destination: request.destination.clone(),
            by: request.by.clone(),
            created_at: Some(request.created_at),
            updated_at: Some(request.updated_at),
            snapshot: request.snapshot,
            manifest: request.manifest.clone(),
            ..Details::default()
        };
        if request.digest.is_some() {
            let dossier = session.dossier(request)?;
            self.add_dossier(session, viewer, request, dossier, &mut details)?;
        }
        for recorded in session.history(request.id)? {
            match recorded.entry.event {
                Event::Decided(decision) => {
                    // An approval's reason may well speak of withheld cells. A rejection's is meant for the requester.
                    let is_hidden = viewer.is_requester_of(request) && decision.verdict == Verdict::Approve;
                    let reason = (!is_hidden).then(|| session.annex(&decision.reason)).transpose()?;
                    details.decisions.push(DecisionView {
                        by: recorded.entry.actor,
                        verdict: decision.verdict,
                        reason,
                        at: recorded.time,
                    });
                }
                Event::Released { files } => details.files = files,
                _ => {}
            }
        }
        if request.state == State::Pending {
            match Panel::convene(self.site(), request, session) {
                Ok(panel) => {
                    let approvals = ApprovalsView {
                        needed: panel.needed(),
                        given: panel.approvers().to_vec(),
                        can_approve: panel.can_still_approve(),
                    };
                    if panel.is_by_revoked_key() {
                        details.blocked_on =
                            Some("the key that signed it was revoked, so it can only be rejected".to_owned());
                    } else if approvals.given.len() + approvals.can_approve.len() < approvals.needed as usize {
                        details.blocked_on = Some("too few people may approve this to reach its quorum".to_owned());
                    } else if panel.is_complete() && details.blocked_on.is_none() {
                        details.blocked_on = Some(
                            "it has all the approvals that it now needs: one of its approvers must approve again"
                                .to_owned(),
                        );
                    }
                    details.approvals = Some(approvals);
                }
                Err(undeclared) => details.blocked_on = Some(undeclared.message),
            }
        }
        Ok(RequestView { id: request.id, kind: request.id.kind, state: request.state, details })
    }

    fn add_dossier(
        &self,
        session: &mut Session<'_>,
        viewer: Viewer<'_>,
        request: &Request,
        dossier: Dossier,
        details: &mut Details,
    ) -> Result<()> {
        let (site, is_requester) = (self.site(), viewer.is_requester_of(request));
        if let Some(import) = dossier.import() {
            (details.rows, details.label) = (import.rows, import.label.clone());
            (details.files, details.contract) = (import.files.clone(), import.contract.clone());
            details.waivers = match request.state {
                State::Quarantined => {
                    session.waived(site, request, &Vec::from_iter(import.files.iter().map(|file| file.digest)))?
                }
                _ => import.waivers.clone(),
            };
            let has_branch = matches!(request.state, State::Pending | State::Approved);
            details.branch = import.staging.as_ref().filter(|_| has_branch).map(|staging| staging.branch.clone());
        }
        if let Some(export) = dossier.export() {
            let question: Question = session.annex(&export.query)?;
            // Even the number of rows would tell the requester which cells are small.
            let may_know = !is_requester || request.state == State::Released;
            let label_today =
                self.exporter().label_today(request, export).map_or(export.label.clone(), |label| label.to_string());
            let has_result = request.state != State::Quarantined && may_know && viewer.covers(site, &label_today);
            if request.state == State::Pending {
                details.blocked_on =
                    self.exporter().still_permitted(request, export).err().map(|objection| objection.message);
            }
            let result = has_result
                .then(|| session.annex::<String>(&export.content))
                .transpose()?
                .map(|csv| Sheet::from_csv(&csv));
            (details.rows, details.label) =
                (result.as_ref().map(|sheet| sheet.rows.len() as u64), Some(export.label.clone()));
            details.export = Some(ExportView {
                purpose: question.purpose,
                metrics: question.metrics.into_iter().map(|metric| metric.name).collect(),
                dimensions: question.dimensions.into_iter().map(|dimension| dimension.name).collect(),
                filters: question.filters.iter().map(ToString::to_string).collect(),
                definition: export.definition.clone(),
                sql: question.sql,
                result,
            });
        }
        // A column is masked if it was classified when it was checked, or is today.
        let today = request.table.as_ref().and_then(|table| self.configuration.feeds.classified.get(table));
        let sees_rows = !is_requester
            && !matches!(viewer, Viewer::Log)
            && request
                .table
                .iter()
                .flat_map(|table| site.feeds_of(table))
                .all(|feed| viewer.covers(site, &feed.label.to_string()));
        let may_see = |column: &str| {
            let mut labels = dossier
                .classified
                .get(column)
                .cloned()
                .into_iter()
                .chain(today.and_then(|today| today.get(column)).map(ToString::to_string));
            sees_rows && labels.all(|label| viewer.covers(site, &label))
        };
        // To the requester, a withheld cell must look like an empty one.
        let is_shown = |check: Check| !(is_requester && check == Check::Disclosure);
        let findings: Vec<Finding> = session.annex(&dossier.findings)?;
        details.findings = findings
            .into_iter()
            .filter(|finding| is_shown(finding.check))
            .map(|finding| FindingView::new(finding, may_see))
            .collect();
        details.checks = dossier.checks.iter().filter(|record| is_shown(record.check)).cloned().collect();
        details.inspection = dossier.inspected.clone();
        Ok(())
    }
}
