//! The commands with which reviewers sign their decisions: `approve`, `reject` and `waive`.

use clap::Args;
use icelock_api::Ruling;
use icelock_api::operations::feeds;
use icelock_base::{Digest, Error, Result, text};
use icelock_ledger::{RequestId, State, Verdict};
use icelock_review::view::{Batch, Choice, RequestView};
use icelock_review::waive::WaiverRequest;

use super::requests::report_outcome;
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Args)]
pub struct ApproveArgs {
    /// The request's id, such as I-12 or E-3
    #[arg(required_unless_present = "feed", conflicts_with_all = ["feed", "clean", "dry_run"])]
    pub id: Option<RequestId>,
    /// Approve many deliveries of this feed in one step. Needs --clean
    #[arg(long, requires = "clean")]
    pub feed: Option<String>,
    /// Choose the feed's deliveries that are waiting for you and have no warning. Their combined
    /// profile is shown first
    #[arg(long, requires = "feed")]
    pub clean: bool,
    /// With --feed, approve only these deliveries
    #[arg(long, value_name = "ID,ID", requires = "feed", conflicts_with = "id")]
    pub only: Option<String>,
    /// With --feed, leave out these deliveries
    #[arg(long, value_name = "ID,ID", requires = "feed", conflicts_with = "id")]
    pub except: Option<String>,
    /// With --feed, approve nothing: only show the deliveries, their profile and their digest
    #[arg(long, requires = "feed")]
    pub dry_run: bool,
    /// The reason for your decision. It is signed with the decision
    #[arg(long, value_name = "TEXT", required_unless_present = "dry_run")]
    pub reason: Option<String>,
    /// Approve only if the digest is still this one, as printed by `show` or --dry-run [default:
    /// the digest that you last saw]
    #[arg(long)]
    pub digest: Option<Digest>,
    /// Attach one of your queries of this delivery, by the number that `icelock sql --request` gave
    /// it. Can be repeated
    #[arg(long = "query", value_name = "ENTRY", conflicts_with = "feed")]
    pub queries: Vec<u64>,
}

#[derive(Args)]
pub struct RejectArgs {
    /// The request's id, such as I-12 or E-3
    pub id: RequestId,
    /// The reason for your decision. It is signed with the decision
    #[arg(long, value_name = "TEXT")]
    pub reason: String,
    /// A message for the sender of a delivery. It leaves the site in the feed's receipt, so quote
    /// no value
    #[arg(long, value_name = "TEXT")]
    pub message: Option<String>,
    /// Reject only if the request still has this digest, as printed by `show`
    #[arg(long)]
    pub digest: Option<Digest>,
    /// Attach one of your queries of this delivery, by the number that `icelock sql --request` gave
    /// it. Can be repeated
    #[arg(long = "query", value_name = "ENTRY")]
    pub queries: Vec<u64>,
}

#[derive(Args)]
pub struct WaiveArgs {
    /// The quarantined delivery's id, such as I-12
    pub id: RequestId,
    /// The name of the scan rule that matched, or `marking` for a classification marking
    #[arg(long)]
    pub rule: String,
    /// The delivered file's name or digest, if the rule matched in several files
    #[arg(long)]
    pub file: Option<String>,
    /// Why the match is harmless. It is signed with the waiver
    #[arg(long, value_name = "TEXT")]
    pub reason: String,
}

pub fn approve(context: &Context, arguments: &ApproveArgs) -> Result<Status> {
    let reason = arguments.reason.as_deref().unwrap_or_default();
    match arguments.id {
        Some(request) => decide(
            context,
            &Ruling {
                request,
                verdict: Verdict::Approve,
                reason,
                digest: arguments.digest,
                queries: &arguments.queries,
                message: None,
            },
        ),
        None => approve_batch(context, arguments, reason),
    }
}

pub fn reject(context: &Context, arguments: &RejectArgs) -> Result<Status> {
    let ruling = Ruling {
        request: arguments.id,
        verdict: Verdict::Reject,
        reason: &arguments.reason,
        digest: arguments.digest,
        queries: &arguments.queries,
        message: arguments.message.as_deref(),
    };
    decide(context, &ruling)
}

pub fn waive(context: &Context, arguments: &WaiveArgs) -> Result<Status> {
    let WaiveArgs {
        id,
        rule,
        file,
        reason,
    } = arguments;
    let waiver_request = WaiverRequest {
        request: *id,
        rule,
        file: file.as_deref(),
        reason,
    };
    let view = context.backend()?.waive(&waiver_request)?;

    // The match is gone only if the delivery was checked again, in which case it has a new outcome
    // to report.
    if waiver_request.match_in(&view).is_err() {
        return report_outcome(context, &view);
    }

    context.print(&view, render::outcome)?;
    terminal::note(&format!(
        "Your waiver is signed. {id} is checked again once two reviewers have waived each match."
    ));
    Ok(Status::Done)
}

fn decide(context: &Context, ruling: &Ruling<'_>) -> Result<Status> {
    let backend = context.backend()?;
    match backend.decide(ruling) {
        Ok(view) => {
            context.print(&view, render::outcome)?;
            Ok(report_problems_after_decision(&view))
        }
        Err(error) => {
            // A program that reads the JSON still learns the request's state.
            if context.wants_json()
                && let Some(view) = backend.view_after_refusal(ruling.request)
            {
                context.print_if_json(&view)?;
            }
            Err(error)
        }
    }
}

/// Approves the deliveries of a feed that have no warning.
///
/// Each delivery gets its own decision, on the digest that was listed for it. If one decision is
/// refused, the others still go ahead.
fn approve_batch(context: &Context, arguments: &ApproveArgs, reason: &str) -> Result<Status> {
    let backend = context.backend()?;
    let feed = arguments.feed.clone().unwrap_or_default();
    let choice = Choice {
        only: arguments.only.clone(),
        except: arguments.except.clone(),
    };
    let batch = backend.call(&feeds::BATCH, feed, choice)?;

    if arguments.dry_run {
        context.print(&batch, render::batch)?;
        return Ok(Status::Done);
    }
    confirm_batch(&batch, arguments.digest)?;

    let mut decided = Vec::new();
    let mut status = Status::Done;
    for listed in &batch.requests {
        let ruling = Ruling {
            request: listed.id,
            verdict: Verdict::Approve,
            reason,
            digest: listed.digest,
            queries: &[],
            message: None,
        };
        match backend.decide(&ruling) {
            Ok(view) => {
                if !context.wants_json() {
                    terminal::print(&render::outcome(&view))?;
                }
                status = status.max(report_problems_after_decision(&view));
                decided.push(view);
            }
            Err(error) => {
                status = status.max(Status::from(error.kind));
                terminal::error(&error.at(listed.id));
            }
        }
    }

    context.print_if_json(&decided)?;
    Ok(status)
}

/// Shows a batch, and fails unless the reviewer agrees to it, either by having given its digest or
/// by answering yes.
fn confirm_batch(batch: &Batch, given_digest: Option<Digest>) -> Result<()> {
    if given_digest.is_some_and(|digest| digest != batch.digest) {
        let problem = format!(
            "the clean deliveries of {} are no longer those with that digest",
            batch.feed
        );
        return Err(Error::refused(problem).hint("look again with --dry-run"));
    }

    terminal::print_to_stderr(&render::batch(batch));
    if given_digest.is_some() || batch.requests.is_empty() {
        return Ok(());
    }

    let question = format!(
        "Approve {}?",
        text::counted(batch.requests.len(), "delivery")
    );
    if !terminal::confirm(&question)? {
        return Err(Error::refused("nothing was approved"));
    }
    Ok(())
}

/// Tells the reviewer if the request was quarantined or lost its approvals, and returns the exit
/// status.
fn report_problems_after_decision(view: &RequestView) -> Status {
    // A request that is pending with no approvals just after a decision had all its approvals, and
    // lost them because something changed that the reviewers had not seen.
    let has_no_approvals = view
        .approvals
        .as_ref()
        .is_some_and(|approvals| approvals.given.is_empty());
    let approvals_lapsed = view.state == State::Pending && has_no_approvals;
    if approvals_lapsed {
        let hint = format!(
            "look at it again with `icelock show {}`, whose timeline has the cause",
            view.id
        );
        terminal::warning(
            &format!(
                "the approvals have lapsed, since {} is no longer what was approved",
                view.id
            ),
            "",
            Some(&hint),
        );
    }

    let is_quarantined = view.state == State::Quarantined;
    if is_quarantined || approvals_lapsed {
        render::report_findings(view);
    }
    Status::refused_if(is_quarantined)
}
