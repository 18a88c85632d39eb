//! One request, put together for one viewer.

use icelock_base::Result;
use icelock_ledger::{Entry, Event, Panel, Recorded, Request, RequestId, Session, State, Subject, Verdict, describe};
use icelock_trust::Role;

use super::{ApprovalsView, DecisionView, Details, RequestView, Step};
use crate::decide::is_stuck;
use crate::exports::expiry;
use crate::sight::{Contents, Sight};
use crate::view::export::add_export;
use crate::view::profile::profile_view;
use crate::{Gate, Viewer};

/// What the ledger says that someone viewed, when they were shown all that they may see of a request.
pub const THE_REQUEST: &str = "the request";

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// For a list: nothing that takes long, and no rows.
    Brief,
    Whole,
}

pub fn show(gate: &Gate, viewer: Viewer<'_>, id: RequestId) -> Result<RequestView> {
    let request = gate.visible(viewer, id, "show")?;
    let contents = gate.contents(&mut gate.ledger().read()?, &request)?;
    let is_export = contents.dossier.as_ref().is_some_and(|dossier| dossier.export().is_some());
    let disclosed = is_export.then(|| contents.would_disclose(&Sight::new(gate.site(), viewer)));
    let viewed = Event::Viewed { what: THE_REQUEST.to_owned(), disclosed };
    gate.record_view(viewer, THE_REQUEST, |_| vec![Entry::about(&request, viewed.clone())])?;

    // It is read again, so that nothing is shown of an export that was given up before the view was on record.
    let mut session = gate.ledger().read()?;
    let request = session.request(id)?;
    let mut view = build_view(gate, &mut session, viewer, &request, Depth::Whole)?;
    drop(session);
    // A request must stay in sight while its table cannot be read.
    if let Some(name) = request.table.as_ref().filter(|_| view.profile.is_some())
        && let Ok(table) = gate.lakehouse().find(name)
    {
        let main = table.and_then(|table| table.main_info());
        view.details.table_rows = main.map_or(Some(0), |main| main.total_rows);
    }
    Ok(view)
}

/// As a list has it. That is no view of its data, and is not recorded.
pub fn summary(gate: &Gate, viewer: Viewer<'_>, id: RequestId) -> Result<RequestView> {
    let request = gate.visible(viewer, id, "show")?;
    build_view(gate, &mut gate.ledger().read()?, viewer, &request, Depth::Brief)
}

/// Where a request stands, as a list has it. To one who may not see it, only its state.
pub fn standing(gate: &Gate, viewer: Option<Viewer<'_>>, id: RequestId) -> Result<Option<RequestView>> {
    let mut session = gate.ledger().read()?;
    let Some(request) = session.find(id)? else { return Ok(None) };
    match viewer.filter(|viewer| viewer.sees_request(gate.site(), &request)) {
        Some(viewer) => build_view(gate, &mut session, viewer, &request, Depth::Brief).map(Some),
        None => Ok(Some(RequestView { id, kind: id.kind, state: request.state, details: Details::default() })),
    }
}

pub(crate) fn build_view(
    gate: &Gate,
    session: &mut Session<'_>,
    viewer: Viewer<'_>,
    request: &Request,
    depth: Depth,
) -> Result<RequestView> {
    let contents = gate.contents(session, request)?;
    let sight = Sight::new(gate.site(), viewer);
    let facts = Details {
        feed: request.feed().cloned(),
        sequence: request.sequence(),
        digest: request.digest,
        table: request.table.clone(),
        destination: request.destination().cloned(),
        by: request.by.clone(),
        created_at: Some(request.created_at),
        updated_at: Some(request.updated_at),
        expires_at: expiry(gate, request),
        snapshot: request.snapshot,
        concealed_by: request.concealed_by(),
        ..Details::default()
    };
    let mut details = sight.reveal(contents.of_request().on(facts)).ok_or_else(|| request.id.unknown())?;
    details.manifest = request.manifest().map(|manifest| contents.file(&sight, manifest));
    details.blocked_on = request.blocked_on.clone().map(|reason| sight.reveal_text(contents.of_names().on(reason)));
    add_dossier(gate, session, &sight, &contents, depth, &mut details)?;

    let mut history = session.history(request.id)?;
    history.retain(|recorded| recorded.entry.event.is_step());
    add_history(session, &sight, &contents, &history, &mut details)?;
    if depth == Depth::Whole {
        details.timeline = timeline(session, &sight, &contents, history)?;
    }
    add_panel(gate, session, viewer, request, &mut details)?;
    details.banner = (request.label.is_some() || !sight.banner().is_lowest()).then(|| sight.banner().to_string());
    Ok(RequestView { id: request.id, kind: request.id.kind, state: request.state, details })
}

fn add_dossier(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    depth: Depth,
    details: &mut Details,
) -> Result<()> {
    let (request, Some(dossier)) = (&contents.request, &contents.dossier) else { return Ok(()) };
    match &dossier.subject {
        Subject::Import(import) => {
            details.rows = import.rows;
            details.label.clone_from(&import.label);
            details.files = import.files.iter().map(|file| contents.file(sight, file)).collect();
            details.contract.clone_from(&import.contract);
            details.waivers = match request.state {
                State::Quarantined => session.waived(
                    gate.site(),
                    request,
                    &Vec::from_iter(import.files.iter().map(|file| file.digest)),
                )?,
                _ => import.waivers.clone(),
            };
            let has_branch = matches!(request.state, State::Pending | State::Approved);
            details.branch = import.staging.as_ref().filter(|_| has_branch).and_then(|staging| staging.branch.clone());
            details.effect.clone_from(&import.effect);
            details.transferred_from.clone_from(&import.transferred_from);
            if depth == Depth::Whole && import.profile.is_some() && request.concealed_by().is_none() {
                details.difference = contents.difference(sight, session)?;
                details.profile = Some(profile_view(gate, session, sight, std::slice::from_ref(contents))?);
            }
        }
        Subject::Change(change) => {
            details.rows = change.rows;
            details.change = super::change::view(session, sight, contents, change)?;
        }
        Subject::Export(export) => add_export(gate, session, sight, contents, export, depth, details)?,
    }
    details.findings = contents.findings(sight, session)?;
    details.checks = contents.checks(sight);
    details.inspection.clone_from(&dossier.inspected);
    Ok(())
}

fn add_panel(
    gate: &Gate,
    session: &mut Session<'_>,
    viewer: Viewer<'_>,
    request: &Request,
    details: &mut Details,
) -> Result<()> {
    if request.state == State::Pending {
        match Panel::convene(gate.site(), request, session) {
            Ok(panel) => add_approvals(&panel, viewer, request.objection_to_author(gate.site()), details),
            Err(undeclared) => details.blocked_on = Some(undeclared.message),
        }
    } else if let Viewer::Person(person) = viewer
        && is_stuck(session, request)?
        && let Ok(panel) = Panel::convene(gate.site(), request, session)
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
    Ok(())
}

fn add_history(
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    history: &[Recorded],
    details: &mut Details,
) -> Result<()> {
    let request = &contents.request;
    let has_decided = |name: &String| {
        history.iter().any(|Recorded { entry, .. }| {
            entry.actor.as_ref() == Some(name)
                && matches!(&entry.event, Event::Decided(decision) if Some(decision.digest) == request.digest)
        })
    };
    // Each reviewer judges for themselves. A service's log could be read by any of them.
    let is_yet_to_judge = matches!(request.state, State::Pending | State::Checking)
        && match sight.viewer {
            Viewer::Person(person) => {
                (person.is(Role::Reviewer) || !person.lent.is_empty()) && !has_decided(&person.name)
            }
            Viewer::Log => true,
            Viewer::Administrator => false,
        };
    for Recorded { entry, time, .. } in history {
        match &entry.event {
            Event::Decided(decision) => {
                let reason = contents.reason_for(sight, decision, entry.actor.as_deref());
                details.decisions.push(DecisionView {
                    by: entry.actor.clone(),
                    verdict: decision.verdict,
                    reason: if is_yet_to_judge { None } else { sight.open(session, reason)? },
                    at: *time,
                    signed_in: decision.countersigned.clone().map(|countersigned| countersigned.sign_in),
                });
            }
            Event::Released { files } => details.files.clone_from(files),
            Event::Received { media, .. } => details.media.clone_from(media),
            _ => {}
        }
    }
    Ok(())
}

fn timeline(
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    history: Vec<Recorded>,
) -> Result<Vec<Step>> {
    let is_yet_to_judge = contents.request.state == State::Quarantined
        && matches!(sight.viewer, Viewer::Person(person) if person.is(Role::Reviewer));
    let mut steps = Vec::new();
    for Recorded { position, time, entry, .. } in history {
        let reason = match &entry.event {
            Event::Waived(waiver) if !is_yet_to_judge || sight.viewer.name() == entry.actor.as_deref() => {
                sight.open(session, contents.remark(waiver.reason))?
            }
            _ => None,
        };
        let has_names = matches!(entry.event, Event::Received { .. } | Event::Requested { .. } | Event::Lapsed { .. });
        let marking = if has_names { contents.of_names() } else { contents.of_request() };
        let detail = sight.reveal_text(marking.on(describe(&entry, None)));
        steps.push(Step {
            position,
            at: time,
            event: entry.event.kind().to_string(),
            detail,
            reason,
            actor: entry.actor,
        });
    }
    Ok(steps)
}

fn add_approvals(panel: &Panel<'_>, viewer: Viewer<'_>, objection_to_author: Option<String>, details: &mut Details) {
    let may_give =
        |verdict: &Verdict| matches!(viewer, Viewer::Person(person) if panel.admit(person, *verdict).is_ok());
    let approvals = ApprovalsView {
        needed: panel.needed(),
        given: panel.approvers().to_vec(),
        can_approve: panel.can_still_approve(),
        yours: Verdict::ALL.iter().copied().filter(may_give).collect(),
        personal_signatures: panel.needs_personal_signatures(),
    };
    if details.concealed_by.is_some() {
        details.blocked_on = Some("a purge of its rows awaits review".to_owned());
    } else if let Some(objection) = objection_to_author {
        details.blocked_on = Some(format!("{objection}, so it cannot be approved"));
    } else if approvals.given.len() + approvals.can_approve.len() < approvals.needed as usize {
        details.blocked_on = Some("too few people may approve this to reach its quorum".to_owned());
    } else if panel.is_complete() && details.blocked_on.is_none() {
        details.blocked_on =
            Some("it has all the approvals that it now needs: one of its approvers must approve again".to_owned());
    }
    details.approvals = Some(approvals);
}
