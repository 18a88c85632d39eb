//! What reviewers sign.

use icelock_ledger::{RequestId, State, Verdict};
use icelock_review::{Choice, Plea, RequestView};
use icelock_trust::{Digest, Error, Result, text};

use super::requests::tell;
use crate::cli::{ApproveArgs, RejectArgs, WaiveArgs};
use crate::context::{Context, Status};
use crate::{render, terminal};

pub fn approve(context: &Context, arguments: &ApproveArgs) -> Result<Status> {
    let reason = arguments.reason.as_deref().unwrap_or_default();
    match arguments.id {
        Some(id) => decide(context, id, Verdict::Approve, reason, arguments.digest),
        None => approve_clean(context, arguments, reason),
    }
}

pub fn reject(context: &Context, arguments: &RejectArgs) -> Result<Status> {
    decide(context, arguments.id, Verdict::Reject, &arguments.reason, arguments.digest)
}

pub fn waive(context: &Context, arguments: &WaiveArgs) -> Result<Status> {
    let WaiveArgs { id, rule, file, reason } = arguments;
    let plea = Plea { request: *id, rule, file: file.as_deref(), reason };
    let view = context.desk()?.waive(&plea)?;
    // The match is gone only if the delivery was checked again.
    if plea.match_in(&view).is_err() {
        return tell(context, &view);
    }
    context.print(&view, render::outcome)?;
    terminal::note(&format!("Your waiver is signed. {id} is checked again once two reviewers have waived each match."));
    Ok(Status::Done)
}

fn decide(context: &Context, id: RequestId, verdict: Verdict, reason: &str, digest: Option<Digest>) -> Result<Status> {
    let desk = context.desk()?;
    match desk.decide(id, verdict, reason, digest) {
        Ok(view) => context.print(&view, render::outcome).map(|()| after_decision(&view)),
        Err(error) => {
            let standing = context.wants_json().then(|| desk.standing(id)).flatten();
            standing.map_or(Ok(()), |view| context.print(&view, |_| String::new())).and(Err(error))
        }
    }
}

/// Each is its own decision, on the digest that was listed. One that is refused holds up no other.
fn approve_clean(context: &Context, arguments: &ApproveArgs, reason: &str) -> Result<Status> {
    let desk = context.desk()?;
    let batch = desk.batch(
        arguments.feed.as_deref().unwrap_or_default(),
        &Choice { only: arguments.only.clone(), except: arguments.except.clone() },
    )?;
    if arguments.dry_run {
        return context.print(&batch, render::batch).map(|()| Status::Done);
    } else if arguments.digest.is_some_and(|seen| seen != batch.digest) {
        return Err(Error::refused(format!(
            "the clean deliveries of {} are no longer those with that digest",
            batch.feed
        ))
        .hint("look again with --dry-run"));
    }
    terminal::say(&render::batch(&batch));
    let question = format!("Approve {}?", text::counted(batch.requests.len(), "delivery"));
    if arguments.digest.is_none() && !batch.requests.is_empty() && !terminal::confirm(&question)? {
        return Err(Error::refused("nothing was approved"));
    }
    let (mut decided, mut status) = (Vec::new(), Status::Done);
    for listed in &batch.requests {
        match desk.decide(listed.id, Verdict::Approve, reason, listed.digest) {
            Ok(view) => {
                terminal::print(&if context.wants_json() { String::new() } else { render::outcome(&view) })?;
                status = status.max(after_decision(&view));
                decided.push(view);
            }
            Err(error) => {
                status = status.max(error.kind.into());
                terminal::error(&error.at(listed.id));
            }
        }
    }
    context.print(&decided, |_| String::new()).map(|()| status)
}

fn after_decision(view: &RequestView) -> Status {
    // Its approvals were complete, and then lapsed over something that the reviewers had not seen.
    let has_new_digest =
        view.state == State::Pending && view.approvals.as_ref().is_some_and(|approvals| approvals.given.is_empty());
    if has_new_digest {
        let hint = format!("look at it again with `icelock show {}`, whose timeline has the cause", view.id);
        terminal::warning("its approvals have lapsed, since it is no longer what was approved", "", Some(&hint));
    }
    if view.state == State::Quarantined || has_new_digest {
        render::report_findings(view);
    }
    Status::refused_if(view.state == State::Quarantined)
}
