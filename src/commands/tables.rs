//! The tables, and changes to them.

use std::time::Duration;

use clap::{Args, Subcommand};
use icelock_api::NoInput;
use icelock_api::operations::{requests, tables};
use icelock_base::{Result, text};
use icelock_ledger::{Action, Maintained, RequestId};
use icelock_review::Viewer;
use icelock_review::changes::ChangeBody;
use icelock_review::exports::Sending;
use icelock_review::holds::HoldBody;
use icelock_review::tables::table_names;
use icelock_site::TableName;
use serde::Serialize;

use super::operate::warn_of_clock;
use super::requests::tell;
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Subcommand)]
pub enum TableCommand {
    /// List the feeds' tables, and their health
    List,
    /// List the snapshots that main has been, who let each in, and the holds on it
    History(Named),
    /// Keep a snapshot for a time from today, as an Iceberg tag
    Hold {
        #[command(flatten)]
        of: Named,
        /// Giving one that exists makes it longer
        #[arg(long)]
        name: String,
        /// Such as 90d or 7y
        #[arg(long = "for", value_name = "TIME")]
        length: String,
        /// [default: main's]
        #[arg(long, value_name = "ID")]
        snapshot: Option<i64>,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to end a hold before its time
    Lift {
        #[command(flatten)]
        of: Named,
        /// The hold's
        #[arg(long)]
        name: String,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to return main to an earlier snapshot. What was published since is retracted
    Rollback {
        #[command(flatten)]
        of: Named,
        /// From `icelock table history`
        #[arg(long, value_name = "SNAPSHOT|HOLD")]
        to: String,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask again for a table to be changed to match its feed, after that was rejected
    Alter {
        #[command(flatten)]
        of: Named,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to return a table to what the ledger recorded, after another engine's commit or the loss of files
    Repair {
        #[command(flatten)]
        of: Named,
        #[command(flatten)]
        why: Reason,
    },
    /// Compact small files, expire snapshots, and delete what nothing reads
    Maintain {
        /// As namespace.table [default: each feed's]
        table: Option<TableName>,
        /// Keep each snapshot that main left within this time, such as 30d [default: as under [maintenance]]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        keep: Option<Duration>,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
    },
    /// Ask for the release of a whole table with its history, for another site
    Export {
        #[command(flatten)]
        of: Named,
        /// A destination that allows raw tables
        #[arg(long, value_name = "DEST")]
        to: String,
        /// Reviewers read it, and it leaves with the release
        #[arg(long, value_name = "TEXT")]
        purpose: String,
    },
}

#[derive(Args)]
pub struct Named {
    /// As namespace.table
    pub table: TableName,
}

#[derive(Args)]
pub struct Reason {
    /// Why. It stays on the ledger, so quote no value in it
    #[arg(long, value_name = "TEXT")]
    pub reason: String,
}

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
            tell(context, &context.backend()?.call(&tables::EXPORT, of.table, Sending { destination: to, purpose })?)
        }
    }
}

pub fn undo(context: &Context, action: Action, ids: &[RequestId], Reason { reason }: Reason) -> Result<Status> {
    let delivery = ids.first().copied();
    let more_deliveries = ids.iter().skip(1).copied().collect();
    propose(context, &ChangeBody { action, delivery, more_deliveries, table: None, hold: None, reason })
}

fn propose(context: &Context, body: &ChangeBody) -> Result<Status> {
    tell(context, &context.backend()?.call(&requests::PROPOSE, (), body.clone())?)
}

fn list(context: &Context) -> Result<Status> {
    let tables = context.backend()?.call(&tables::LIST, (), NoInput {})?;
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
    let snapshots = context.backend()?.call(&tables::HISTORY, table.clone(), NoInput {})?;
    context.print(&snapshots, |snapshots| render::snapshots(snapshots))?;
    if snapshots.is_empty() {
        terminal::note(&format!("Nothing has been published to {table} yet."));
    }
    Ok(Status::Done)
}

fn hold(context: &Context, table: &TableName, body: &HoldBody) -> Result<Status> {
    context.print(&context.backend()?.call(&tables::HOLD, table.clone(), body.clone())?, |hold| {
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
    let upkeep = |table| {
        icelock_ops::maintain::maintain(&gate, &table, keep, dry_run).map(|done| Upkeep { table, dry_run, done })
    };
    if let Some(table) = only {
        return context.print(&upkeep(table)?, line).map(|()| Status::Done);
    }
    let (mut all, mut status) = (Vec::new(), Status::Done);
    for table in table_names(&gate, Viewer::Administrator) {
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
