//! One request, put together for one viewer.

use icelock_ledger::{
    Dossier, Entry, Event, Kind, Panel, Recorded, Request, RequestId, Search, Session, State, Verdict,
};
use icelock_trust::{Check, Finding, Result, Role};

use super::{ApprovalsView, DecisionView, Details, FindingView, RequestView, Step};
use crate::decide::is_stuck;
use crate::{Gate, Viewer, describe};

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// For a list: nothing that takes long, and no rows.
    Brief,
    Whole,
}

impl Gate {
    pub fn show(&self, viewer: Viewer<'_>, id: RequestId) -> Result<RequestView> {
        let request = self.visible(viewer, id, "show")?;
        self.record_view(viewer, "the request", |event| vec![Entry::about(&request, event)])?;
        let mut view = self.view(&mut self.ledger.read()?, viewer, &request, Depth::Whole)?;
        // A request must stay in sight while its table cannot be read.
        if let Some(name) = request.table.as_ref().filter(|_| view.profile.is_some())
            && let Ok(table) = self.lakehouse.find(name)
        {
            let main = table.and_then(|table| table.main_info());
            view.details.table_rows = main.map_or(Some(0), |main| main.total_rows);
        }
        Ok(view)
    }

    /// Where a request stands, as a list has it. To one who may not see it, only its state.
    pub fn standing(&self, viewer: Option<Viewer<'_>>, id: RequestId) -> Result<Option<RequestView>> {
        let mut session = self.ledger.read()?;
        let Some(request) = session.find(id)? else { return Ok(None) };
        match viewer.filter(|viewer| viewer.sees_request(self.site(), &request)) {
            Some(viewer) => self.view(&mut session, viewer, &request, Depth::Brief).map(Some),
            None => Ok(Some(RequestView { id, kind: id.kind, state: request.state, details: Details::default() })),
        }
    }

    pub(crate) fn view(
        &self,
        session: &mut Session<'_>,
        viewer: Viewer<'_>,
        request: &Request,
        depth: Depth,
    ) -> Result<RequestView> {
        let mut details = Details {
            feed: request.feed.clone(),
            sequence: request.sequence,
            digest: request.digest,
            blocked_on: request.blocked_on.clone(),
            table: request.table.clone(),
            destination: request.destination.clone(),
            banner: request.label.clone(),
            by: request.by.clone(),
            created_at: Some(request.created_at),
            updated_at: Some(request.updated_at),
            expires_at: self.expiry(request),
            snapshot: request.snapshot,
            manifest: request.manifest.clone(),
            concealed_by: request.concealed_by,
            ..Details::default()
        };
        if request.digest.is_some() {
            let dossier = session.dossier(request)?;
            self.add_dossier(session, viewer, request, &dossier, depth, &mut details)?;
        }
        let mut history = session.search(&Search { request: Some(request.id), ..Search::default() })?;
        history.retain(|recorded| recorded.entry.event.is_step());
        self.add_history(session, viewer, request, &history, &mut details)?;
        if depth == Depth::Whole {
            let is_blind = request.state == State::Quarantined
                && matches!(viewer, Viewer::Person(person) if person.is(Role::Reviewer));
            for Recorded { position, time, entry, .. } in history {
                let reason = match &entry.event {
                    Event::Waived(waiver)
                        if request.concealed_by.is_none() && (!is_blind || viewer.name() == entry.actor.as_deref()) =>
                    {
                        session.kept(&waiver.reason)?
                    }
                    _ => None,
                };
                let (event, detail) = (entry.event.name().to_owned(), describe(&entry, None));
                details.timeline.push(Step { position, at: time, event, detail, reason, actor: entry.actor });
            }
        }
        if request.state == State::Pending {
            match Panel::convene(self.site(), request, session) {
                Ok(panel) => add_approvals(&panel, viewer, &mut details),
                Err(undeclared) => details.blocked_on = Some(undeclared.message),
            }
        } else if let Viewer::Person(person) = viewer
            && is_stuck(session, request)?
            && let Ok(panel) = Panel::convene(self.site(), request, session)
            && panel.admit(person, Verdict::Reject).is_ok()
        {
            details.approvals = Some(ApprovalsView {
                needed: panel.needed(),
                given: panel.approvers().to_vec(),
                can_approve: Vec::new(),
                yours: vec![Verdict::Reject],
                personal_signatures: panel.needs_personal_signatures(),
            });
        }
        Ok(RequestView { id: request.id, kind: request.id.kind, state: request.state, details })
    }

    fn add_history(
        &self,
        session: &mut Session<'_>,
        viewer: Viewer<'_>,
        request: &Request,
        history: &[Recorded],
        details: &mut Details,
    ) -> Result<()> {
        let has_decided = |name: &String| {
            history.iter().any(|recorded| recorded.entry.actor.as_ref() == Some(name) && matches!(&recorded.entry.event, Event::Decided(decision) if Some(decision.digest) == request.digest))
        };
        // Each reviewer judges for themselves. A service's log could be read by any of them.
        let is_yet_to_judge = matches!(request.state, State::Pending | State::Checking)
            && match viewer {
                Viewer::Person(person) => {
                    (person.is(Role::Reviewer) || !person.lent.is_empty()) && !has_decided(&person.name)
                }
                Viewer::Log => true,
                Viewer::Administrator => false,
            };
        for Recorded { entry, time, .. } in history {
            match &entry.event {
                Event::Decided(decision) => {
                    // A reason may well speak of withheld cells. A rejection's is meant for the requester, though.
                    let is_hidden = is_yet_to_judge
                        || request.concealed_by.is_some()
                        || match viewer.is_requester_of(request) {
                            true => decision.verdict == Verdict::Approve,
                            false => {
                                request.id.kind == Kind::Export
                                    && !self.sees_withheld(viewer, request)
                                    && viewer.name() != entry.actor.as_deref()
                            }
                        };
                    details.decisions.push(DecisionView {
                        by: entry.actor.clone(),
                        verdict: decision.verdict,
                        reason: (!is_hidden).then(|| session.annex(&decision.reason)).transpose()?,
                        at: *time,
                        signed_in: decision.countersigned.clone().map(|countersigned| countersigned.sign_in),
                    });
                }
                Event::Released { files } => details.files = files.clone(),
                Event::Received { media, .. } => details.media = media.clone(),
                _ => {}
            }
        }
        Ok(())
    }

    fn add_dossier(
        &self,
        session: &mut Session<'_>,
        viewer: Viewer<'_>,
        request: &Request,
        dossier: &Dossier,
        depth: Depth,
        details: &mut Details,
    ) -> Result<()> {
        let may_see = |column: &str| self.sees_values(viewer, request, dossier, column);
        if let Some(import) = dossier.import() {
            (details.rows, details.label) = (import.rows, import.label.clone());
            (details.files, details.contract) = (import.files.clone(), import.contract.clone());
            details.waivers = match request.state {
                State::Quarantined => session.waived(
                    self.site(),
                    request,
                    &Vec::from_iter(import.files.iter().map(|file| file.digest)),
                )?,
                _ => import.waivers.clone(),
            };
            let has_branch = matches!(request.state, State::Pending | State::Approved);
            details.branch = import.staging.as_ref().filter(|_| has_branch).and_then(|staging| staging.branch.clone());
            (details.effect, details.transferred_from) = (import.effect.clone(), import.transferred_from.clone());
            if depth == Depth::Whole && import.profile.is_some() && request.concealed_by.is_none() {
                details.difference = self.difference(session, viewer, request, dossier)?;
                details.profile = Some(self.profile(session, viewer, &[(request.clone(), dossier.clone())])?);
            }
        }
        if let Some(change) = dossier.change() {
            (details.rows, details.change) = (change.rows, self.change_view(session, viewer, request, change)?);
        }
        if let Some(export) = dossier.export() {
            self.add_export(session, viewer, request, export, depth, details)?;
        }

        // To the requester, a withheld cell must look like an empty one.
        let is_shown = |check: Check| !(viewer.is_requester_of(request) && check == Check::Disclosure);
        let mut findings: Vec<Finding> = session.kept(&dossier.findings)?.unwrap_or_default();
        findings.retain(|finding| is_shown(finding.check));
        if let Some(table) = request.table.as_ref().filter(|_| findings.iter().any(Finding::may_quote_the_table))
            && session.open_purge(table)?.is_some()
        {
            findings
                .iter_mut()
                .filter(|finding| finding.may_quote_the_table())
                .for_each(|finding| finding.requote("[masked]"));
        }
        let quoted = findings.iter().flat_map(|finding| &finding.quote).flat_map(|quote| &quote.columns);
        let shown = quoted
            .chain(details.profile.iter().flat_map(|profile| &profile.columns).map(|column| &column.name))
            .filter(|column| may_see(column));
        let has_withheld = details.export.as_ref().is_some_and(|export| export.withheld.is_some());
        let of_table = self.table_labels(request).into_iter().filter(|_| has_withheld);
        let labels = shown
            .flat_map(|column| self.column_labels(request, dossier, column))
            .chain(request.label.clone())
            .chain(of_table);
        details.banner = Some(self.site().labels.highest(labels).to_string());
        details.findings = findings.into_iter().map(|finding| FindingView::new(finding, may_see)).collect();
        details.checks = dossier.checks.iter().filter(|record| is_shown(record.check)).cloned().collect();
        details.inspection = dossier.inspected.clone();
        Ok(())
    }
}

fn add_approvals(panel: &Panel<'_>, viewer: Viewer<'_>, details: &mut Details) {
    let may_give =
        |verdict: &Verdict| matches!(viewer, Viewer::Person(person) if panel.admit(person, *verdict).is_ok());
    let approvals = ApprovalsView {
        needed: panel.needed(),
        given: panel.approvers().to_vec(),
        can_approve: panel.can_still_approve(),
        yours: Verdict::ALL.iter().copied().filter(may_give).collect(),
        personal_signatures: panel.needs_personal_signatures(),
    };
    let blocked_on = if details.concealed_by.is_some() {
        Some("a purge of its rows awaits review")
    } else if panel.is_by_revoked_key() {
        Some("the key that signed it was revoked, so it can only be rejected")
    } else if approvals.given.len() + approvals.can_approve.len() < approvals.needed as usize {
        Some("too few people may approve this to reach its quorum")
    } else {
        (panel.is_complete() && details.blocked_on.is_none())
            .then_some("it has all the approvals that it now needs: one of its approvers must approve again")
    };
    details.blocked_on = blocked_on.map(str::to_owned).or(details.blocked_on.take());
    details.approvals = Some(approvals);
}
