use icelock_exporter::Ask;
use icelock_ledger::{Kind, RequestId, State, Verdict};
use icelock_review::{Plea, Ruling};
use icelock_trust::Result;

use crate::cli::{DecisionArgs, ExportArgs, WaiveArgs};
use crate::context::{Context, Status};
use crate::{render, terminal};

pub fn list(context: &Context, state: Option<State>, kind: Option<Kind>, feed: Option<&str>) -> Result<Status> {
    let gate = context.gate()?;
    let views = gate.list(gate.viewer(context.key()?.as_ref(), "list")?, state, kind, feed)?;
    context.print(&views, |views| render::requests(views))?;
    if views.is_empty() {
        terminal::note("There are no such requests.");
    }
    Ok(Status::Done)
}

pub fn show(context: &Context, id: RequestId) -> Result<Status> {
    let gate = context.gate()?;
    context.print(&gate.show(gate.viewer(context.key()?.as_ref(), "show")?, id)?, render::request)?;
    Ok(Status::Done)
}

pub fn decide(context: &Context, verdict: Verdict, arguments: &DecisionArgs) -> Result<Status> {
    let (gate, key) = (context.gate()?, context.signing_key(verdict.as_str())?);
    let decided = gate
        .decide(&key, &Ruling { request: arguments.id, verdict, reason: &arguments.reason, digest: arguments.digest });
    let view = match gate.standing(&key, arguments.id) {
        Ok(Some(view)) => view,
        other => return decided.and(other).map(|_| Status::Done),
    };
    context.print(&view, |view| if decided.is_ok() { render::outcome(view) } else { String::new() })?;
    if let Err(error) = decided {
        let is_held_up = view.state == State::Approved && view.blocked_on.as_ref() == Some(&error.message);
        return Err(if is_held_up {
            error.at(format_args!("{} is approved, but not carried out yet", view.id))
        } else {
            error
        });
    }
    // Its approvals were complete, and then lapsed over something that the reviewers had not seen.
    let has_new_digest =
        view.state == State::Pending && view.approvals.as_ref().is_some_and(|approvals| approvals.given.is_empty());
    if view.state == State::Quarantined || has_new_digest {
        render::report_findings(&view);
    }
    Ok(Status::refused_if(view.state == State::Quarantined))
}

pub fn waive(context: &Context, arguments: &WaiveArgs) -> Result<Status> {
    let (gate, key) = (context.gate()?, context.signing_key("sign a waiver")?);
    let WaiveArgs { id, rule, file, reason } = arguments;
    let pass = gate.waive(&key, &Plea { request: *id, rule, file: file.as_deref(), reason })?;
    let view = gate.show(gate.viewer(Some(&key), "show")?, *id)?;
    context.print(&view, render::outcome)?;
    let Some(pass) = pass else {
        terminal::note(&format!(
            "Your waiver is signed. {id} is checked again once two reviewers have waived each match."
        ));
        return Ok(Status::Done);
    };
    render::report_findings(&view);
    let fault = pass.faults.into_iter().find(|(request, _)| *request == Some(*id));
    fault.map_or(Ok(Status::refused_if(view.state == State::Quarantined)), |(_, error)| Err(error))
}

pub fn export(context: &Context, arguments: ExportArgs) -> Result<Status> {
    let (gate, key) = (context.gate()?, context.signing_key("ask for an export")?);
    let ExportArgs { metrics, by, filters, to, purpose } = arguments;
    let dimensions = by.iter().map(|name| name.trim().to_owned()).collect();
    let id = gate.export(&key, &Ask { metrics, dimensions, filters, destination: to, purpose })?;
    let view = gate.show(gate.viewer(Some(&key), "show")?, id)?;
    context.print(&view, render::outcome)?;
    render::report_findings(&view);
    Ok(Status::refused_if(view.state == State::Quarantined))
}
