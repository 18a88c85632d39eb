//! The arguments of the commands that compliance staff use.

use std::path::PathBuf;

use clap::{Args, Subcommand, ValueEnum};
use icelock_ledger::RequestId;
use icelock_review::Span;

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
pub struct ReportArgs {
    #[command(flatten)]
    pub period: PeriodArgs,
    /// A new or empty folder
    #[arg(long, value_name = "DIR", required_unless_present = "to", conflicts_with = "to")]
    pub out: Option<PathBuf>,
    /// A declared destination, to which it leaves through review
    #[arg(long, value_name = "DEST", requires = "purpose")]
    pub to: Option<String>,
    /// Reviewers read it, and it leaves with the release
    #[arg(long, value_name = "TEXT", requires = "to")]
    pub purpose: Option<String>,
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
