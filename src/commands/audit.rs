//! What compliance staff read: the ledger, and where rows came from.

use std::path::Path;

use icelock_review::{Audit, AuditQuery, Span, entries_as_csv, entries_as_lines};
use icelock_server::TraceBody;
use icelock_site::TableName;
use icelock_trust::{Context as _, Result, text};

use crate::cli::{Format, SearchArgs};
use crate::context::{Context, Status};
use crate::{render, terminal};

pub fn search(context: &Context, arguments: SearchArgs) -> Result<Status> {
    let SearchArgs { request, event, actor, feed, table, snapshot, metric, period, limit, format } = arguments;
    let Span { since, until } = period.into();
    let query = AuditQuery { request, event, actor, feed, table, snapshot, metric, since, until, limit, before: None };
    let entries = context.desk()?.search(&query)?;
    match format {
        Some(Format::Csv) => terminal::print(&entries_as_csv(&entries)),
        Some(Format::Jsonl) => terminal::print(&entries_as_lines(&entries)?),
        None => context.print(&entries, |entries| render::entries(entries)),
    }?;
    if entries.is_empty() {
        terminal::note("No entry matches.");
    }
    Ok(Status::Done)
}

pub fn trace(context: &Context, table: &TableName, filters: Vec<String>) -> Result<Status> {
    context.print(&context.desk()?.trace(table, &TraceBody { filters })?, render::trace)?;
    Ok(Status::Done)
}

pub fn rescan(context: &Context, feed: Option<&str>) -> Result<Status> {
    let rescan = context.desk()?.rescan(feed)?;
    context.print(&rescan, render::rescan)?;
    if rescan.without_originals > 0 {
        let problem = format!(
            "the vault no longer has the files of {}, which were not scanned",
            text::counted(rescan.without_originals, "delivery")
        );
        terminal::warning(&problem, "", None);
    }
    if !rescan.is_whole {
        terminal::warning(
            "deliveries above your clearance were not scanned",
            "",
            Some("have the administrator run this"),
        );
    }
    Ok(Status::refused_if(!rescan.matching.is_empty()))
}

pub fn verify(context: &Context, checkpoint: Option<&Path>) -> Result<Status> {
    let note = checkpoint.map(fs_err::read).transpose().or_invalid("cannot read the checkpoint")?;
    // `audit checkpoint --json` wraps the note, and someone will have kept that.
    let note = note.map(|bytes| {
        let wrapped = serde_json::from_slice::<serde_json::Value>(&bytes)
            .ok()
            .and_then(|json| Some(json["note"].as_str()?.to_owned()));
        wrapped.unwrap_or_else(|| String::from_utf8_lossy(&bytes).into_owned())
    });
    let audit = context.desk()?.verify(note.as_deref())?;
    context.print(&audit, |audit| if audit.verified { render::audit(audit) } else { String::new() })?;
    report_problems(&audit);
    if audit.verified && checkpoint.is_none() {
        terminal::note(
            "Only a checkpoint that was kept elsewhere (--checkpoint) can show that the ledger was not cut back.",
        );
    }
    Ok(Status::refused_if(!audit.verified))
}

pub fn checkpoint(context: &Context) -> Result<Status> {
    let checkpoint = context.desk()?.checkpoint()?;
    context.print(&checkpoint, |checkpoint| checkpoint.note.clone())?;
    Ok(Status::Done)
}

pub fn report_problems(audit: &Audit) {
    if !audit.verified {
        let details: String =
            audit.problems.iter().map(|problem| format!("  {}\n", text::printable(problem))).collect();
        let headline = format!("the site is not verified: {}", text::counted(audit.problems.len(), "problem"));
        let hint = "find out who changed it; `icelock table repair` asks to mend a table and its originals, and a ledger needs a backup";
        terminal::error_with_details(&headline, &details, Some(hint));
    }
}
