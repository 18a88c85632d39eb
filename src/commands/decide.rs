//! What reviewers sign.

use clap::Args;
use icelock_api::operations::feeds;
use icelock_base::{Digest, Error, Result, text};
use icelock_ledger::{RequestId, State, Verdict};
use icelock_review::view::{Choice, RequestView};
use icelock_review::waive::WaiverRequest;

use super::requests::tell;
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Args)]
pub struct ApproveArgs {
    /// Such as I-12 or E-3
    #[arg(required_unless_present = "feed", conflicts_with_all = ["feed", "clean", "dry_run"])]
    pub id: Option<RequestId>,
    /// With --clean: many deliveries of this feed in one step
    #[arg(long, requires = "clean")]
    pub feed: Option<String>,
    /// Those that wait for you and have no warning, after one combined profile
    #[arg(long, requires = "feed")]
    pub clean: bool,
    /// Only these among them
    #[arg(long, value_name = "ID,ID", requires = "feed", conflicts_with = "id")]
    pub only: Option<String>,
    /// Without these
    #[arg(long, value_name = "ID,ID", requires = "feed", conflicts_with = "id")]
    pub except: Option<String>,
    /// Only show them, their profile and their digest
    #[arg(long, requires = "feed")]
    pub dry_run: bool,
    /// Why. It is signed with the decision
    #[arg(long, value_name = "TEXT", required_unless_present = "dry_run")]
    pub reason: Option<String>,
    /// Decide only on this digest, the one that `show` or --dry-run printed [default: the one that you last saw]
    #[arg(long)]
    pub digest: Option<Digest>,
}

#[derive(Args)]
pub struct RejectArgs {
    /// Such as I-12 or E-3
    pub id: RequestId,
    /// Why. It is signed with the decision
    #[arg(long, value_name = "TEXT")]
    pub reason: String,
    /// Decide only if the request has this digest, the one that `show` printed
    #[arg(long)]
    pub digest: Option<Digest>,
}

#[derive(Args)]
pub struct WaiveArgs {
    /// A quarantined delivery, such as I-12
    pub id: RequestId,
    /// The rule that matched, or `marking`
    #[arg(long)]
    pub rule: String,
    /// The delivered file's name or digest, if the rule matched in several
    #[arg(long)]
    pub file: Option<String>,
    /// Why the match is harmless. It is signed with the waiver
    #[arg(long, value_name = "TEXT")]
    pub reason: String,
}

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
    let waiver_request = WaiverRequest { request: *id, rule, file: file.as_deref(), reason };
    let view = context.backend()?.waive(&waiver_request)?;
    // The match is gone only if the delivery was checked again.
    if waiver_request.match_in(&view).is_err() {
        return tell(context, &view);
    }
    context.print(&view, render::outcome)?;
    terminal::note(&format!("Your waiver is signed. {id} is checked again once two reviewers have waived each match."));
    Ok(Status::Done)
}

fn decide(context: &Context, id: RequestId, verdict: Verdict, reason: &str, digest: Option<Digest>) -> Result<Status> {
    let backend = context.backend()?;
    match backend.decide(id, verdict, reason, digest) {
        Ok(view) => context.print(&view, render::outcome).map(|()| after_decision(&view)),
        Err(error) => {
            let standing = context.wants_json().then(|| backend.standing_after_refusal(id)).flatten();
            standing.map_or(Ok(()), |view| context.print(&view, |_| String::new())).and(Err(error))
        }
    }
}

/// Each is its own decision, on the digest that was listed. One that is refused holds up no other.
fn approve_clean(context: &Context, arguments: &ApproveArgs, reason: &str) -> Result<Status> {
    let backend = context.backend()?;
    let batch = backend.call(
        &feeds::BATCH,
        arguments.feed.clone().unwrap_or_default(),
        Choice { only: arguments.only.clone(), except: arguments.except.clone() },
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
        match backend.decide(listed.id, Verdict::Approve, reason, listed.digest) {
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
