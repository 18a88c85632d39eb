//! What compliance staff read: the ledger and the tables' histories.

use std::path::Path;

use icelock_ledger::Search;
use icelock_site::TableName;
use icelock_trust::{Context as _, Result, text};

use crate::cli::SearchArgs;
use crate::context::{Context, Status};
use crate::{render, terminal};

pub fn search(context: &Context, arguments: SearchArgs) -> Result<Status> {
    let SearchArgs { request, event, actor, feed, table, snapshot, metric, since, until } = arguments;
    let gate = context.gate()?;
    let viewer = gate.viewer(context.key()?.as_ref(), "audit search")?;
    let entries =
        gate.search(viewer, &Search { request, event, actor, feed, table, snapshot, metric, since, until })?;
    context.print(&entries, |entries| render::entries(entries))?;
    if entries.is_empty() {
        terminal::note("No entry matches.");
    }
    Ok(Status::Done)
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
    let gate = context.gate()?;
    let audit = gate.verify(gate.viewer(context.key()?.as_ref(), "audit verify")?, note.as_deref())?;
    context.print(&audit, |audit| if audit.verified { render::audit(audit) } else { String::new() })?;
    if !audit.verified {
        let details: String =
            audit.problems.iter().map(|problem| format!("  {}\n", text::printable(problem))).collect();
        let headline = format!("the site is not verified: {}", text::counted(audit.problems.len(), "problem"));
        terminal::error_with_details(
            &headline,
            &details,
            Some(
                "keep a copy of the site as it is now, find out who changed it, and restore what was changed from a backup",
            ),
        );
    } else if checkpoint.is_none() {
        terminal::note(
            "Only a checkpoint that was kept elsewhere (--checkpoint) can show that the ledger was not cut back.",
        );
    }
    Ok(Status::refused_if(!audit.verified))
}

pub fn checkpoint(context: &Context) -> Result<Status> {
    let gate = context.gate()?;
    let checkpoint = gate.checkpoint(gate.viewer(context.key()?.as_ref(), "audit checkpoint")?)?;
    context.print(&checkpoint, |checkpoint| checkpoint.note.clone())?;
    Ok(Status::Done)
}

pub fn tables(context: &Context) -> Result<Status> {
    let gate = context.gate()?;
    let tables = gate.tables(gate.viewer(context.key()?.as_ref(), "table list")?)?;
    context.print(&tables, |tables| render::tables(tables))?;
    if tables.is_empty() {
        terminal::note("There are no tables that you may see.");
    }
    Ok(Status::Done)
}

pub fn table_history(context: &Context, table: &TableName) -> Result<Status> {
    let gate = context.gate()?;
    let snapshots = gate.table_history(gate.viewer(context.key()?.as_ref(), "table history")?, table)?;
    context.print(&snapshots, |snapshots| render::snapshots(snapshots))?;
    if snapshots.is_empty() {
        terminal::note(&format!("Nothing has been published to {table} yet."));
    }
    Ok(Status::Done)
}
