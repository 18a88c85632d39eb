//! The auditor's commands: `audit` with its subcommands, `trace` and `rescan`.

use std::path::{Path, PathBuf};

use clap::{Args, Subcommand, ValueEnum};
use icelock_api::NoInput;
use icelock_api::operations::audit::{self, RescanBody, VerifyBody};
use icelock_api::operations::tables::{self, TraceBody};
use icelock_audit::documents::Span;
use icelock_audit::search::{AuditQuery, entries_as_csv, entries_as_lines};
use icelock_audit::verify::Audit;
use icelock_base::{Context as _, Result, text};
use icelock_ledger::RequestId;
use icelock_site::TableName;

use super::documents::{self, ReportArgs};
use crate::context::{Context, Status};
use crate::{render, terminal};

#[derive(Subcommand)]
pub enum AuditCommand {
    /// List the ledger's entries that match all the filters that you give
    Search(SearchArgs),
    /// Check the ledger, its signatures, the tables and the vault against each other
    Verify {
        /// A checkpoint that was kept outside the site. It reveals whether entries have been
        /// removed from the ledger
        #[arg(long, value_name = "FILE")]
        checkpoint: Option<PathBuf>,
    },
    /// Print a signed statement of the ledger's size and root hash, to be kept outside the site
    Checkpoint,
    /// Write a signed folder that proves what happened to one request
    Evidence {
        /// The request's id, such as I-12 or E-3
        id: RequestId,
        /// A new or empty folder to write the evidence into
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
    },
    /// Write a signed audit report on a period, or ask for its release
    Report(ReportArgs),
    /// Write what was published and released as OpenLineage events, one per line
    Lineage {
        #[command(flatten)]
        period: PeriodArgs,
        /// The file to write the events to [default: standard output]
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
}

#[derive(Args)]
pub struct SearchArgs {
    /// Only entries about this request, such as I-12 or E-3
    #[arg(long, value_name = "ID")]
    pub request: Option<RequestId>,
    /// Only entries with this event, such as quarantined, decided, released or denied
    #[arg(long)]
    pub event: Option<String>,
    /// Only entries in which this person sent, asked or decided
    #[arg(long)]
    pub actor: Option<String>,
    /// Only entries about this feed
    #[arg(long)]
    pub feed: Option<String>,
    /// Only entries about this table, given as namespace.table
    #[arg(long)]
    pub table: Option<String>,
    /// Only entries about the snapshot with this id
    #[arg(long, allow_negative_numbers = true)]
    pub snapshot: Option<i64>,
    /// Only entries about this metric
    #[arg(long)]
    pub metric: Option<String>,
    #[command(flatten)]
    pub period: PeriodArgs,
    /// List only the newest N entries
    #[arg(long, value_name = "N")]
    pub limit: Option<u64>,
    /// Print the entries in this format instead of as a table
    #[arg(long)]
    pub format: Option<Format>,
}

#[derive(Args)]
pub struct PeriodArgs {
    /// The start of the period, such as 2026-03-01, 2026-03-01T08:00:00Z, or 7d for seven days ago
    #[arg(long, value_name = "TIME")]
    pub since: Option<String>,
    /// The end of the period. A date includes that whole day, in UTC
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
        AuditCommand::Checkpoint => print_checkpoint(context),
        AuditCommand::Evidence { id, out } => documents::write_evidence(context, id, &out),
        AuditCommand::Report(arguments) => documents::write_or_request_report(context, arguments),
        AuditCommand::Lineage { period, out } => {
            documents::write_lineage(context, Span::from(period), out.as_deref())
        }
    }
}

pub fn trace(context: &Context, table: &TableName, filters: Vec<String>) -> Result<Status> {
    let trace = context
        .backend()?
        .call(&tables::TRACE, table.clone(), TraceBody { filters })?;
    context.print(&trace, render::trace)?;
    Ok(Status::Done)
}

pub fn rescan(context: &Context, feed: Option<&str>) -> Result<Status> {
    let rescan = context.backend()?.call(
        &audit::RESCAN,
        (),
        RescanBody {
            feed: feed.map(str::to_owned),
        },
    )?;
    context.print(&rescan, render::rescan)?;

    if rescan.without_originals > 0 {
        let deliveries = text::counted(rescan.without_originals, "delivery");
        let problem =
            format!("the vault no longer has the files of {deliveries}, which were not scanned");
        terminal::warning(&problem, "", None);
    }
    if !rescan.is_whole {
        let problem = "deliveries above your clearance were not scanned";
        terminal::warning(problem, "", Some("have the administrator run this"));
    }
    Ok(Status::refused_if(!rescan.matching.is_empty()))
}

/// Logs the problems that an audit found, if any.
pub fn report_problems(audit: &Audit) {
    if audit.verified {
        return;
    }

    let headline = format!(
        "the site is not verified: {}",
        text::counted(audit.problems.len(), "problem")
    );
    let hint = "find out who changed it; `icelock table repair` asks to mend a table and its \
         originals, and a ledger needs a backup";
    terminal::error_with_details(
        &headline,
        &render::indented_list(&audit.problems),
        Some(hint),
    );
}

fn search(context: &Context, arguments: SearchArgs) -> Result<Status> {
    let SearchArgs {
        request,
        event,
        actor,
        feed,
        table,
        snapshot,
        metric,
        period,
        limit,
        format,
    } = arguments;
    let PeriodArgs { since, until } = period;
    let query = AuditQuery {
        request,
        event,
        actor,
        feed,
        table,
        snapshot,
        metric,
        since,
        until,
        limit,
        before: None,
    };
    let entries = context.backend()?.call(&audit::SEARCH, (), query)?.items;

    match format {
        Some(Format::Csv) => terminal::print(&entries_as_csv(&entries))?,
        Some(Format::Jsonl) => terminal::print(&entries_as_lines(&entries)?)?,
        None => context.print(&entries, |entries| render::entries(entries))?,
    }
    if entries.is_empty() {
        terminal::note("No entry matches.");
    }
    Ok(Status::Done)
}

fn verify(context: &Context, checkpoint_path: Option<&Path>) -> Result<Status> {
    let checkpoint = match checkpoint_path {
        Some(path) => Some(read_checkpoint(path)?),
        None => None,
    };
    let audit = context
        .backend()?
        .call(&audit::VERIFY, (), VerifyBody { checkpoint })?;

    context.print(&audit, render::audit)?;
    report_problems(&audit);
    if audit.verified && checkpoint_path.is_none() {
        terminal::note(
            "Only a checkpoint that was kept elsewhere (--checkpoint) can show that the ledger \
             was not cut back.",
        );
    }
    Ok(Status::refused_if(!audit.verified))
}

/// Reads a checkpoint's signed note. The file may hold the bare note, or the output of
/// `audit checkpoint --json`.
fn read_checkpoint(path: &Path) -> Result<String> {
    let bytes = fs_err::read(path).or_invalid("cannot read the checkpoint")?;

    if let Ok(json) = serde_json::from_slice::<serde_json::Value>(&bytes)
        && let Some(note) = json["note"].as_str()
    {
        return Ok(note.to_owned());
    }
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

fn print_checkpoint(context: &Context) -> Result<Status> {
    let checkpoint = context
        .backend()?
        .call(&audit::CHECKPOINT, (), NoInput {})?;
    context.print(&checkpoint, |checkpoint| checkpoint.note.clone())?;
    Ok(Status::Done)
}
