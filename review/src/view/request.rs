//! Puts together the view of one request for one viewer.

use icelock_base::Result;
use icelock_ledger::{
    Entry, Event, Panel, Recorded, Request, RequestId, Session, State, Subject, Verdict, describe,
};
use icelock_site::TableName;
use icelock_trust::Role;

use super::change::change_view;
use super::delivery::{TablePart, add_delivery};
use super::export::add_export;
use super::{ApprovalsView, DecisionView, Details, RecordedQuery, RequestView, Step, conversation};
use crate::decide::is_stuck;
use crate::exports::expiry;
use crate::reading::may_query;
use crate::sight::{Contents, MASKED, Sight};
use crate::{Gate, Viewer};

/// What the ledger says that someone viewed, when they were shown all that they may see of a
/// request.
pub(crate) const THE_REQUEST: &str = "the request";

/// How much of a request a view has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Depth {
    /// The view is for a list, so it has no rows and nothing that is slow to read.
    Brief,
    Whole,
}

/// Returns all that the viewer may see of a request, after recording on the ledger that they have
/// seen it.
pub fn show_request(gate: &Gate, viewer: Viewer<'_>, id: RequestId) -> Result<RequestView> {
    let request = gate.visible_request(viewer, id, "show")?;
    record_request_viewed(gate, viewer, &request)?;

    // The request is read again, so that nothing is shown of an export that was given up before the
    // view was on record.
    let mut session = gate.ledger().read()?;
    let request = session.request(id)?;
    let mut view = build_view(gate, &mut session, viewer, &request, Depth::Whole)?;
    drop(session);

    if view.profile.is_some()
        && let Some(name) = &request.table
    {
        view.details.table_rows = rows_on_main(gate, name);
    }
    for part in view
        .details
        .tables
        .iter_mut()
        .filter(|part| part.profile.is_some())
    {
        part.table_rows = rows_on_main(gate, &part.table);
    }
    Ok(view)
}

/// A failure to read the table is ignored, because the request must stay visible meanwhile.
fn rows_on_main(gate: &Gate, name: &TableName) -> Option<u64> {
    match gate
        .lakehouse()
        .find(name)
        .ok()?
        .and_then(|table| table.main_info())
    {
        Some(main) => main.total_rows,
        None => Some(0),
    }
}

/// Returns a request as a list shows it. That does not count as viewing its data, so it is not
/// recorded.
pub fn request_summary(gate: &Gate, viewer: Viewer<'_>, id: RequestId) -> Result<RequestView> {
    let request = gate.visible_request(viewer, id, "show")?;
    build_view(
        gate,
        &mut gate.ledger().read()?,
        viewer,
        &request,
        Depth::Brief,
    )
}

/// Returns a request as a list shows it, or `None` if it does not exist. If there is no viewer, or
/// if they may not see the request, the view has only its id, its kind and its state.
pub fn summary_or_state(
    gate: &Gate,
    viewer: Option<Viewer<'_>>,
    id: RequestId,
) -> Result<Option<RequestView>> {
    let mut session = gate.ledger().read()?;
    let Some(request) = session.find(id)? else {
        return Ok(None);
    };

    let view = match viewer {
        Some(viewer) if viewer.sees_request(gate.site(), &request) => {
            build_view(gate, &mut session, viewer, &request, Depth::Brief)?
        }
        _ => RequestView {
            id,
            kind: id.kind,
            state: request.state,
            details: Details::default(),
        },
    };
    Ok(Some(view))
}

/// Builds the view of a request. If the viewer is not cleared for the request, it fails as for an
/// unknown one.
pub(super) fn build_view(
    gate: &Gate,
    session: &mut Session<'_>,
    viewer: Viewer<'_>,
    request: &Request,
    depth: Depth,
) -> Result<RequestView> {
    let contents = gate.contents(session, request)?;
    let sight = Sight::new(gate.site(), viewer);

    let basic_details = Details {
        feed: request.feed().cloned(),
        sequence: request.sequence(),
        digest: request.digest,
        table: request.table.clone(),
        destination: request.destination().cloned(),
        by: request.by.clone(),
        unsigned: request.is_unsigned(),
        date: request.date(),
        created_at: Some(request.created_at),
        updated_at: Some(request.updated_at),
        expires_at: expiry(gate, request),
        snapshot: request.snapshot,
        concealed_by: request.concealed_by(),
        ..Details::default()
    };
    let Some(mut details) = sight.reveal(contents.request_marking().attach_to(basic_details))
    else {
        return Err(request.id.unknown());
    };
    if !request.more_tables.is_empty() {
        let named = |table| TablePart::named(table, request.for_table(table).snapshot);
        details.tables = request.tables().map(named).collect();
    }
    details.manifest = request.sent_file().map(|file| contents.file(&sight, file));
    details.blocked_on = request
        .blocked_on
        .clone()
        .map(|reason| sight.reveal_text(contents.names_marking().attach_to(reason)));
    add_dossier(gate, session, &sight, &contents, depth, &mut details)?;

    let mut history = session.history(request.id)?;
    if let Viewer::Person(person) = viewer
        && may_query(gate.site(), person, request)
    {
        details.can_query = (details.branch.is_some() || !details.tables.is_empty())
            && details.file_count.is_none();
        let own = history
            .iter()
            .filter(|recorded| recorded.entry.actor.as_ref() == Some(&person.name));
        if depth == Depth::Whole {
            details.queries = recorded_queries(gate, session, &sight, &contents, own)?;
        }
    }
    details.comments = conversation::comments(session, &sight, &contents, &history, depth)?;
    if depth == Depth::Whole {
        details.offers = conversation::offers(gate, session, viewer, &contents)?;
    }
    history.retain(|recorded| recorded.entry.event.is_step());
    add_history(
        gate,
        session,
        &sight,
        &contents,
        &history,
        depth,
        &mut details,
    )?;
    add_approvals(gate, session, viewer, request, &mut details)?;
    mark_lapsed_approvals(request, &history, &mut details);
    if depth == Depth::Whole {
        details.timeline = timeline(session, &sight, &contents, history)?;
    }

    details.has_evidence = request.digest.is_some() && contents.shows_dossier(&sight);

    // The banner is read last, when it covers everything that has been revealed.
    let banner = sight.banner();
    if request.label.is_some() || !banner.is_lowest() {
        details.banner = Some(banner.to_string());
    }
    Ok(RequestView {
        id: request.id,
        kind: request.id.kind,
        state: request.state,
        details,
    })
}

/// Records that the viewer is about to see a request. For an export, the entry also says whether
/// that discloses its figures.
fn record_request_viewed(gate: &Gate, viewer: Viewer<'_>, request: &Request) -> Result<()> {
    let contents = gate.contents(&mut gate.ledger().read()?, request)?;
    let disclosed = match contents.dossier.as_ref().map(|dossier| &dossier.subject) {
        Some(Subject::Export(_)) => Some(contents.would_disclose(&Sight::new(gate.site(), viewer))),
        Some(Subject::Import(_) | Subject::Change(_)) | None => None,
    };

    let viewed = Event::Viewed {
        what: THE_REQUEST.to_owned(),
        disclosed,
    };
    gate.record_view(viewer, THE_REQUEST, |_| {
        vec![Entry::about(request, viewed.clone())]
    })
}

/// Fills in the details that come from the request's dossier, if it has one yet.
fn add_dossier(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    depth: Depth,
    details: &mut Details,
) -> Result<()> {
    let Some(dossier) = &contents.dossier else {
        return Ok(());
    };
    match &dossier.subject {
        Subject::Import(import) => {
            add_delivery(gate, session, sight, contents, import, depth, details)?
        }
        Subject::Export(export) => {
            add_export(gate, session, sight, contents, export, depth, details)?
        }
        Subject::Change(change) => {
            details.rows = change.rows;
            details.change = change_view(session, sight, contents, change)?;
            if let Some(view) = &mut details.change
                && depth == Depth::Whole
            {
                view.key = contents.erased_key(sight, session)?;
            }
        }
    }

    details.findings = contents.findings(sight, session)?;
    details.checks = contents.checks(sight);
    details.inspection.clone_from(&dossier.inspected);
    Ok(())
}

/// Fills in the details that come from the request's steps: its decisions, its released files and
/// its media.
fn add_history(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    history: &[Recorded],
    depth: Depth,
    details: &mut Details,
) -> Result<()> {
    let hides_reasons = has_yet_to_decide(sight.viewer, &contents.request, history);
    for Recorded { entry, time, .. } in history {
        match &entry.event {
            Event::Decided(decision) => {
                let annex = contents.decision_reason(sight, decision, entry.actor.as_deref());
                // A request that is open after a rejection was reopened, and its reviewers must
                // know why it was rejected.
                let reason = if hides_reasons && decision.verdict != Verdict::Reject {
                    None
                } else {
                    sight.reveal_annex(session, annex)?
                };
                let mut attached = Vec::new();
                if reason.is_some() && depth == Depth::Whole {
                    for position in &decision.queries {
                        attached.extend(session.read_at(*position)?);
                    }
                }
                let mut message = None;
                if let Some(annex) = decision.message {
                    message = sight.reveal_annex(session, contents.remark(annex))?;
                }
                details.decisions.push(DecisionView {
                    message,
                    has_lapsed: Some(decision.digest) != contents.request.digest,
                    queries: recorded_queries(gate, session, sight, contents, &attached)?,
                    by: entry.actor.clone(),
                    verdict: decision.verdict,
                    reason,
                    at: *time,
                    signed_in: decision
                        .countersigned
                        .clone()
                        .map(|countersigned| countersigned.sign_in),
                });
            }
            Event::Released { files } => details.files.clone_from(files),
            Event::Received { media, .. } => details.media.clone_from(media),
            _ => {}
        }
    }
    Ok(())
}

/// Marks the approvals that are for the request's present digest and still do not count, such as
/// those of a key that was revoked since.
fn mark_lapsed_approvals(request: &Request, history: &[Recorded], details: &mut Details) {
    let mut counting = match (&details.approvals, request.state) {
        (Some(approvals), _) => approvals.given.clone(),
        (None, State::Checking | State::Returned) => Vec::new(),
        (None, State::Approved | State::Published | State::Released | State::Retracted) => {
            Event::last_approvers(history).to_vec()
        }
        (None, _) => return,
    };
    // Someone whose first approval stopped counting may have given another, so the newest comes
    // first.
    for decision in details
        .decisions
        .iter_mut()
        .rev()
        .filter(|decision| decision.verdict == Verdict::Approve && !decision.has_lapsed)
    {
        match counting
            .iter()
            .position(|name| decision.by.as_ref() == Some(name))
        {
            Some(position) => _ = counting.remove(position),
            None => decision.has_lapsed = true,
        }
    }
}

/// Returns the queries among some entries.
fn recorded_queries<'r>(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    entries: impl IntoIterator<Item = &'r Recorded>,
) -> Result<Vec<RecordedQuery>> {
    let mut queries = Vec::new();
    for recorded in entries {
        if matches!(&recorded.entry.event, Event::Read(read) if read.file.is_none()) {
            let sql = gate.query_text(sight, session, recorded, contents.request_marking())?;
            queries.push(RecordedQuery {
                entry: recorded.position,
                sql: sql.unwrap_or_else(|| MASKED.to_owned()),
            });
        }
    }
    Ok(queries)
}

/// Returns whether the viewer might still decide the request. Such a viewer is not shown other
/// people's reasons, so that each reviewer makes up their own mind.
pub(super) fn has_yet_to_decide(
    viewer: Viewer<'_>,
    request: &Request,
    history: &[Recorded],
) -> bool {
    if !matches!(request.state, State::Pending | State::Checking) {
        return false;
    }
    let person = match viewer {
        Viewer::Person(person) => person,
        // Any of the reviewers could read a service's log.
        Viewer::Log => return true,
        Viewer::Administrator => return false,
    };

    let may_review = person.is(Role::Reviewer) || !person.lent.is_empty();
    let has_decided = history.iter().any(|Recorded { entry, .. }| {
        let is_on_present_digest =
            matches!(&entry.event, Event::Decided(decision) if Some(decision.digest) == request.digest);
        is_on_present_digest && entry.actor.as_ref() == Some(&person.name)
    });
    may_review && !has_decided
}

fn timeline(
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    contents: &Contents<'_>,
    history: Vec<Recorded>,
) -> Result<Vec<Step>> {
    // A reviewer who might still sign a waiver is shown only the reasons that they gave themselves.
    let is_reviewer = matches!(sight.viewer, Viewer::Person(person) if person.is(Role::Reviewer));
    let hides_others_reasons = is_reviewer && contents.request.state == State::Quarantined;

    let mut steps = Vec::new();
    for Recorded {
        position,
        time,
        entry,
        ..
    } in history
    {
        let is_by_viewer = sight.viewer.name() == entry.actor.as_deref();
        let reason = match &entry.event {
            Event::Waived(waiver) if is_by_viewer || !hides_others_reasons => {
                sight.reveal_annex(session, contents.remark(waiver.reason))?
            }
            Event::Returned { reason } => {
                sight.reveal_annex(session, contents.remark_on_files(*reason))?
            }
            Event::Reconsidered { reason } => {
                sight.reveal_annex(session, contents.remark(*reason))?
            }
            _ => None,
        };

        let has_names = matches!(
            entry.event,
            Event::Received { .. } | Event::Requested { .. } | Event::Lapsed { .. }
        );
        let marking = if has_names {
            contents.names_marking()
        } else {
            contents.request_marking()
        };
        let detail = sight.reveal_text(marking.attach_to(describe(&entry, None)));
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

/// Fills in the approvals of a request that can be decided. That is a pending request, or a stuck
/// one that the viewer may reject.
fn add_approvals(
    gate: &Gate,
    session: &mut Session<'_>,
    viewer: Viewer<'_>,
    request: &Request,
    details: &mut Details,
) -> Result<()> {
    if request.state == State::Pending {
        match Panel::with_approvals(gate.site(), request, session) {
            Ok(panel) => add_pending_approvals(
                &panel,
                viewer,
                request.objection_to_author(gate.site()),
                details,
            ),
            Err(undeclared) => details.blocked_on = Some(undeclared.message),
        }
        return Ok(());
    }

    if let Viewer::Person(person) = viewer
        && is_stuck(session, request)?
        && let Ok(panel) = Panel::with_approvals(gate.site(), request, session)
        && panel.require_may_decide(person, Verdict::Reject).is_ok()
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

/// Fills in a pending request's approvals, and the reason why it cannot be approved, if there is
/// one.
fn add_pending_approvals(
    panel: &Panel<'_>,
    viewer: Viewer<'_>,
    objection_to_author: Option<String>,
    details: &mut Details,
) {
    let may_give = |verdict: &Verdict| matches!(viewer, Viewer::Person(person) if panel.require_may_decide(person, *verdict).is_ok());
    let approvals = ApprovalsView {
        needed: panel.needed(),
        given: panel.approvers().to_vec(),
        can_approve: panel.can_still_approve(),
        yours: Verdict::ALL.iter().copied().filter(may_give).collect(),
        personal_signatures: panel.needs_personal_signatures(),
    };

    let possible_approvals = approvals.given.len() + approvals.can_approve.len();
    if details.concealed_by.is_some() {
        details.blocked_on = Some("a purge of its rows awaits review".to_owned());
    } else if let Some(objection) = objection_to_author {
        details.blocked_on = Some(format!("{objection}, so it cannot be approved"));
    } else if possible_approvals < approvals.needed as usize {
        details.blocked_on = Some("too few people may approve this to reach its quorum".to_owned());
    } else if panel.is_complete() && details.blocked_on.is_none() {
        details.blocked_on = Some(
            "it has all the approvals that it now needs: one of its approvers must approve again"
                .to_owned(),
        );
    }
    details.approvals = Some(approvals);
}
