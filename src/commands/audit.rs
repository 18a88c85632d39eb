//! What compliance staff read: the ledger, and where rows came from.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueEnum};
use icelock_api::NoInput;
use icelock_api::operations::audit::{
    RescanBody, VerifyBody, {self},
};
use icelock_api::operations::tables::{
    TraceBody, {self},
};
use icelock_audit::papers::Span;
use icelock_audit::search::{AuditQuery, entries_as_csv, entries_as_lines};
use icelock_audit::verify::Audit;
use icelock_base::{Context as _, Result, text};
use icelock_ledger::RequestId;
use icelock_site::TableName;

use super::papers::{
    ReportArgs, {self},
};
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Subcommand)]
pub enum AuditCommand {
    /// List the entries that match every filter
    Search(SearchArgs),
    /// Check the ledger, its signatures, the tables and the vault against each other
    Verify {
        /// A checkpoint that was kept elsewhere. It shows whether the ledger was cut back
        #[arg(long, value_name = "FILE")]
        checkpoint: Option<PathBuf>,
    },
    /// Print the ledger's signed size and root, to be kept outside the site
    Checkpoint,
    /// Write a signed folder that shows how one request crossed the gate
    Evidence {
        /// Such as I-12 or E-3
        id: RequestId,
        /// A new or empty folder
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Write a signed report of a period, or ask for its release
    Report(ReportArgs),
    /// Write what was published and released as OpenLineage events, one to a line
    Lineage {
        #[command(flatten)]
        period: PeriodArgs,
        /// [default: standard output]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct SearchArgs {
    /// Such as I-12 or E-3
    #[arg(long, value_name = "ID")]
    pub request: Option<RequestId>,
    /// Such as quarantined, decided, released or denied
    #[arg(long)]
    pub event: Option<String>,
    /// Who sent, asked or decided
    #[arg(long)]
    pub actor: Option<String>,
    /// A feed's name
    #[arg(long)]
    pub feed: Option<String>,
    /// As namespace.table
    #[arg(long)]
    pub table: Option<String>,
    /// A snapshot's id
    #[arg(long, allow_negative_numbers = true)]
    pub snapshot: Option<i64>,
    /// A metric's name
    #[arg(long)]
    pub metric: Option<String>,
    #[command(flatten)]
    pub period: PeriodArgs,
    /// Only so many, the newest
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,
    /// In place of a table
    #[arg(long)]
    pub format: Option<Format>,
}

#[derive(Args)]
pub struct PeriodArgs {
    /// From this time on: 2026-03-01, 2026-03-01T08:00:00Z, or 7d for that long ago
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// Up to this time. A date includes that whole day, in UTC
    #[arg(long, value_name = "TIME")]
    pub until: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Csv,
    Jsonl,
}

impl From<PeriodArgs> for Span {
    fn from(PeriodArgs { since, until }: PeriodArgs) -> Self {
        Self { since, until }
    }
}

pub fn run(context: &Context, command: AuditCommand) -> Result<Status> {
    match command {
        AuditCommand::Search(arguments) => search(context, arguments),
        AuditCommand::Verify { checkpoint } => verify(context, checkpoint.as_deref()),
        AuditCommand::Checkpoint => checkpoint(context),
        AuditCommand::Evidence { id, out } => papers::evidence(context, id, &out),
        AuditCommand::Report(arguments) => papers::report(context, arguments),
        AuditCommand::Lineage { period, out } => papers::lineage(context, &period.into(), out.as_deref()),
    }
}

fn search(context: &Context, arguments: SearchArgs) -> Result<Status> {
    let SearchArgs { request, event, actor, feed, table, snapshot, metric, period, limit, format } = arguments;
    let Span { since, until } = period.into();
    let query = AuditQuery { request, event, actor, feed, table, snapshot, metric, since, until, limit, before: None };
    let entries = context.backend()?.call(&audit::SEARCH, (), query)?.items;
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
    context.print(&context.backend()?.call(&tables::TRACE, table.clone(), TraceBody { filters })?, render::trace)?;
    Ok(Status::Done)
}

pub fn rescan(context: &Context, feed: Option<&str>) -> Result<Status> {
    let rescan = context.backend()?.call(&audit::RESCAN, (), RescanBody { feed: feed.map(str::to_owned) })?;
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
    let audit = context.backend()?.call(&audit::VERIFY, (), VerifyBody { checkpoint: note })?;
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
    let checkpoint = context.backend()?.call(&audit::CHECKPOINT, (), NoInput {})?;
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
