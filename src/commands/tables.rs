//! The `table` command with its subcommands, and the other commands that ask for a change:
//! `retract`, `purge`, `erase` and `unblock`.

use std::time::Duration;

use clap::{Args, Subcommand};
use icelock_api::NoInput;
use icelock_api::operations::{requests, tables};
use icelock_base::{Result, text};
use icelock_ledger::{Action, Maintained, RequestId};
use icelock_review::changes::ChangeBody;
use icelock_review::exports::TransferBody;
use icelock_review::holds::HoldBody;
use icelock_review::tables::{TableState, table_names};
use icelock_review::{Gate, Viewer};
use icelock_site::TableName;
use serde::Serialize;

use super::admin::warn_of_clock_jump;
use super::requests::report_outcome;
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Subcommand)]
pub enum TableCommand {
    /// List the tables that you may see or read, and their health
    List,
    /// List the snapshots of a table's main branch, with who approved each one and the holds on it
    History(TableArg),
    /// Keep a snapshot from expiring for a time, by giving it an Iceberg tag
    Hold {
        #[command(flatten)]
        of: TableArg,
        /// A name for the hold. If a hold of this name exists, it is extended
        #[arg(long)]
        name: String,
        /// How long to keep the snapshot, counted from today, such as 90d or 7y
        #[arg(long = "for", value_name = "TIME")]
        length: String,
        /// The id of the snapshot to keep [default: the main branch's current snapshot]
        #[arg(long, value_name = "ID")]
        snapshot: Option<i64>,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to end a hold early
    Lift {
        #[command(flatten)]
        of: TableArg,
        /// The hold's name
        #[arg(long)]
        name: String,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to return a table's main branch to an earlier snapshot. Deliveries published since then
    /// are retracted
    Rollback {
        #[command(flatten)]
        of: TableArg,
        /// The snapshot's id, or the name of a hold on it, as listed by `icelock table history`
        #[arg(long, value_name = "SNAPSHOT|HOLD")]
        to: String,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask again for a table to be changed to match its feed, after such a change was rejected
    Alter {
        #[command(flatten)]
        of: TableArg,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to return a table to what the ledger recorded, after another engine's commit or the loss
    /// of files
    Repair {
        #[command(flatten)]
        of: TableArg,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to close a table to readers, exports and deliveries, and to have its rows deleted after
    /// a time
    Drop {
        #[command(flatten)]
        of: TableArg,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to bring a dropped table back
    Undrop {
        #[command(flatten)]
        of: TableArg,
        #[command(flatten)]
        why: Reason,
    },
    /// Compact small files, expire old snapshots, and delete files that are no longer used
    Maintain {
        /// The table, as namespace.table [default: every table that a feed fills or has filled]
        table: Option<TableName>,
        /// Keep every snapshot that was current within this time, such as 30d [default: as set
        /// under [maintenance]]
        #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
        keep: Option<Duration>,
        /// Only say what would be done
        #[arg(long)]
        dry_run: bool,
    },
    /// Ask for the release of a table to another site: with its history the first time, and
    /// after that what has changed
    Export {
        #[command(flatten)]
        of: TableArg,
        /// The destination to release to. It must allow raw tables
        #[arg(long, value_name = "DEST")]
        to: String,
        /// What the table is for. Reviewers read this, and it is included in the release
        #[arg(long, value_name = "TEXT")]
        purpose: String,
        /// Send the table with its history even if it was sent before, for a new table there
        #[arg(long, conflicts_with = "all_rows")]
        whole: bool,
        /// Send every current row as an update, for a site that has missed a transfer
        #[arg(long)]
        all_rows: bool,
    },
}

#[derive(Args)]
pub struct TableArg {
    /// The table, as namespace.table
    pub table: TableName,
}

#[derive(Args)]
pub struct EraseArgs {
    #[command(flatten)]
    of: TableArg,
    /// Which rows to erase. The value is taken exactly as it is written. If this is repeated, a row
    /// must meet every condition
    #[arg(long = "where", value_name = "COLUMN=VALUE", required = true)]
    filters: Vec<String>,
    /// Also refuse every row with this key from now on. Only a salted hash of the key is kept
    #[arg(long)]
    block: bool,
    #[command(flatten)]
    why: Reason,
}

#[derive(Args)]
pub struct Reason {
    /// The reason for this action. It stays on the ledger, so do not quote any data in it
    #[arg(long, value_name = "TEXT")]
    pub reason: String,
}

/// What maintenance did to one table, as `--json` prints it.
#[derive(Serialize)]
struct MaintenanceView {
    table: TableName,
    dry_run: bool,
    #[serde(flatten)]
    done: Maintained,
}

impl MaintenanceView {
    fn render(&self) -> String {
        let suffix = if self.dry_run { " (dry run)" } else { "" };
        format!("{}{suffix}: {}\n", self.table, self.done)
    }
}

pub fn run(context: &Context, command: TableCommand) -> Result<Status> {
    match command {
        TableCommand::List => list(context),
        TableCommand::History(of) => show_history(context, &of.table),
        TableCommand::Hold {
            of,
            name,
            length,
            snapshot,
            why,
        } => place_hold(
            context,
            &of.table,
            HoldBody {
                name,
                length,
                snapshot,
                reason: why.reason,
            },
        ),
        TableCommand::Lift { of, name, why } => propose(
            context,
            ChangeBody {
                hold: Some(name),
                ..change_body(Action::LiftHold, of.table, why.reason)
            },
        ),
        TableCommand::Rollback { of, to, why } => propose(
            context,
            ChangeBody {
                hold: Some(to),
                ..change_body(Action::Rollback, of.table, why.reason)
            },
        ),
        TableCommand::Alter { of, why } => {
            propose(context, change_body(Action::Alter, of.table, why.reason))
        }
        TableCommand::Repair { of, why } => {
            propose(context, change_body(Action::Repair, of.table, why.reason))
        }
        TableCommand::Drop { of, why } => {
            propose(context, change_body(Action::Drop, of.table, why.reason))
        }
        TableCommand::Undrop { of, why } => {
            propose(context, change_body(Action::Undrop, of.table, why.reason))
        }
        TableCommand::Maintain {
            table,
            keep,
            dry_run,
        } => maintain(context, table, keep, dry_run),
        TableCommand::Export {
            of,
            to,
            purpose,
            whole,
            all_rows,
        } => {
            let view = context.backend()?.call(
                &tables::EXPORT,
                of.table,
                TransferBody {
                    destination: to,
                    purpose,
                    whole,
                    all_rows,
                },
            )?;
            report_outcome(context, &view)
        }
    }
}

/// Asks for deliveries to be retracted or purged.
pub fn propose_removal(
    context: &Context,
    action: Action,
    ids: &[RequestId],
    reason: String,
) -> Result<Status> {
    let delivery = ids.first().copied();
    let more_deliveries = ids.iter().skip(1).copied().collect();
    propose(
        context,
        ChangeBody {
            delivery,
            more_deliveries,
            ..ChangeBody::new(action, reason)
        },
    )
}

pub fn propose_erasure(context: &Context, arguments: EraseArgs) -> Result<Status> {
    let EraseArgs {
        of,
        filters,
        block,
        why,
    } = arguments;
    propose(
        context,
        ChangeBody {
            filters,
            block,
            ..change_body(Action::Erase, of.table, why.reason)
        },
    )
}

pub fn propose_unblocking(context: &Context, erasure: RequestId, reason: String) -> Result<Status> {
    propose(
        context,
        ChangeBody {
            erasure: Some(erasure),
            ..ChangeBody::new(Action::Unblock, reason)
        },
    )
}

/// Returns the body of a request for a change that names a table, and no delivery.
fn change_body(action: Action, table: TableName, reason: String) -> ChangeBody {
    ChangeBody {
        table: Some(table),
        ..ChangeBody::new(action, reason)
    }
}

fn propose(context: &Context, body: ChangeBody) -> Result<Status> {
    let view = context.backend()?.call(&requests::PROPOSE, (), body)?;
    report_outcome(context, &view)
}

fn list(context: &Context) -> Result<Status> {
    let tables = context.backend()?.call(&tables::LIST, (), NoInput {})?;
    context.print(&tables, |tables| render::tables(tables))?;
    if tables.is_empty() {
        terminal::note("There are no tables that you may see.");
    }

    for lost in tables
        .iter()
        .filter(|view| view.state == TableState::Missing)
    {
        let hint = format!(
            "`icelock table repair {} --key KEY --reason TEXT` asks to put it back",
            lost.table
        );
        terminal::warning(
            &format!("the table {} is missing from the catalog", lost.table),
            "",
            Some(&hint),
        );
    }
    Ok(Status::Done)
}

fn show_history(context: &Context, table: &TableName) -> Result<Status> {
    let snapshots = context
        .backend()?
        .call(&tables::HISTORY, table.clone(), NoInput {})?;
    context.print(&snapshots, |snapshots| render::snapshots(snapshots))?;
    if snapshots.is_empty() {
        terminal::note(&format!("Nothing has been published to {table} yet."));
    }
    Ok(Status::Done)
}

fn place_hold(context: &Context, table: &TableName, body: HoldBody) -> Result<Status> {
    let hold = context
        .backend()?
        .call(&tables::HOLD, table.clone(), body)?;
    context.print(&hold, |hold| {
        let until = text::or_blank(hold.until.map(text::time));
        format!(
            "The hold {} keeps snapshot {} of {table} until {until}.\n",
            hold.name, hold.snapshot
        )
    })?;
    Ok(Status::Done)
}

/// Maintains one table, or else all of icelock's. The JSON is an object for one table, and an
/// array for all of them.
fn maintain(
    context: &Context,
    table: Option<TableName>,
    keep: Option<Duration>,
    dry_run: bool,
) -> Result<Status> {
    context.stop_on_signals()?;
    let gate = context.gate()?;
    warn_of_clock_jump(&gate);

    if let Some(table) = table {
        let view = maintain_table(&gate, table, keep, dry_run)?;
        context.print(&view, MaintenanceView::render)?;
        return Ok(Status::Done);
    }

    let mut views = Vec::new();
    let mut status = Status::Done;
    for table in table_names(&gate, Viewer::Administrator) {
        match maintain_table(&gate, table.clone(), keep, dry_run) {
            Ok(view) => views.push(view),
            Err(error) => {
                status = status.max(Status::from(error.kind));
                terminal::error(&error);
            }
        }
    }

    context.print(&views, |views| {
        views.iter().map(MaintenanceView::render).collect()
    })?;
    Ok(status)
}

fn maintain_table(
    gate: &Gate,
    table: TableName,
    keep: Option<Duration>,
    dry_run: bool,
) -> Result<MaintenanceView> {
    let done = icelock_ops::maintain::maintain(gate, &table, keep, dry_run)?;
    Ok(MaintenanceView {
        table,
        dry_run,
        done,
    })
}
