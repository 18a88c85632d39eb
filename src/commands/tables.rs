//! The tables, and changes to them.

use std::time::Duration;

use icelock_ledger::{Action, Maintained, RequestId};
use icelock_review::{ChangeBody, HoldBody, Sending, Viewer};
use icelock_site::TableName;
use icelock_trust::{Result, text};
use serde::Serialize;

use super::operate::warn_of_clock;
use super::requests::tell;
use crate::cli::{Reason, TableCommand};
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Serialize)]
struct Upkeep {
    table: TableName,
    dry_run: bool,
    #[serde(flatten)]
    done: Maintained,
}

pub fn run(context: &Context, command: TableCommand) -> Result<Status> {
    let of_table = |action, table, hold, Reason { reason }| {
        propose(
            context,
            &ChangeBody { action, delivery: None, more_deliveries: Vec::new(), table: Some(table), hold, reason },
        )
    };
    match command {
        TableCommand::List => list(context),
        TableCommand::History(of) => history(context, &of.table),
        TableCommand::Hold { of, name, length, snapshot, why } => {
            hold(context, &of.table, &HoldBody { name, length, snapshot, reason: why.reason })
        }
        TableCommand::Lift { of, name, why } => of_table(Action::LiftHold, of.table, Some(name), why),
        TableCommand::Rollback { of, to, why } => of_table(Action::Rollback, of.table, Some(to), why),
        TableCommand::Alter { of, why } => of_table(Action::Alter, of.table, None, why),
        TableCommand::Repair { of, why } => of_table(Action::Repair, of.table, None, why),
        TableCommand::Maintain { table, keep, dry_run } => maintain(context, table, keep, dry_run),
        TableCommand::Export { of, to, purpose } => {
            tell(context, &context.desk()?.export_table(&of.table, &Sending { destination: to, purpose })?)
        }
    }
}

pub fn undo(context: &Context, action: Action, ids: &[RequestId], Reason { reason }: Reason) -> Result<Status> {
    let delivery = ids.first().copied();
    let more_deliveries = ids.iter().skip(1).copied().collect();
    propose(context, &ChangeBody { action, delivery, more_deliveries, table: None, hold: None, reason })
}

fn propose(context: &Context, body: &ChangeBody) -> Result<Status> {
    tell(context, &context.desk()?.propose(body)?)
}

fn list(context: &Context) -> Result<Status> {
    let tables = context.desk()?.tables()?;
    context.print(&tables, |tables| render::tables(tables))?;
    if tables.is_empty() {
        terminal::note("There are no tables that you may see.");
    }
    for lost in tables.iter().filter(|view| view.location.is_none() && view.rows.is_none()) {
        let hint = format!("`icelock table repair {} --key KEY --reason TEXT` asks to put it back", lost.table);
        terminal::warning(&format!("the table {} is missing from the catalog", lost.table), "", Some(&hint));
    }
    Ok(Status::Done)
}

fn history(context: &Context, table: &TableName) -> Result<Status> {
    let snapshots = context.desk()?.table_history(table)?;
    context.print(&snapshots, |snapshots| render::snapshots(snapshots))?;
    if snapshots.is_empty() {
        terminal::note(&format!("Nothing has been published to {table} yet."));
    }
    Ok(Status::Done)
}

fn hold(context: &Context, table: &TableName, body: &HoldBody) -> Result<Status> {
    context.print(&context.desk()?.hold(table, body)?, |hold| {
        format!(
            "The hold {} keeps snapshot {} of {table} until {}.\n",
            hold.name,
            hold.snapshot,
            text::or_blank(hold.until.map(text::time))
        )
    })?;
    Ok(Status::Done)
}

/// For one table the JSON is an object, and for all of them an array.
fn maintain(context: &Context, only: Option<TableName>, keep: Option<Duration>, dry_run: bool) -> Result<Status> {
    context.stop_on_signals()?;
    let gate = context.gate()?;
    warn_of_clock(&gate);
    let line =
        |Upkeep { table, done, .. }: &Upkeep| format!("{table}{}: {done}\n", if dry_run { " (dry run)" } else { "" });
    let upkeep = |table| gate.maintain(&table, keep, dry_run).map(|done| Upkeep { table, dry_run, done });
    if let Some(table) = only {
        return context.print(&upkeep(table)?, line).map(|()| Status::Done);
    }
    let (mut all, mut status) = (Vec::new(), Status::Done);
    for table in gate.table_names(Viewer::Administrator) {
        match upkeep(table.clone()) {
            Ok(done) => all.push(done),
            Err(error) => {
                status = status.max(error.kind.into());
                terminal::error(&error);
            }
        }
    }
    context.print(&all, |all| all.iter().map(line).collect()).map(|()| status)
}
