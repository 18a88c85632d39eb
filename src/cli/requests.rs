//! The arguments of the commands that ask and decide.

use clap::{Args, Subcommand};
use icelock_exporter::Format;
use icelock_ledger::RequestId;
use icelock_trust::Digest;

use super::NewFeed;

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

#[derive(Args)]
pub struct ExportArgs {
    /// Metrics from one metric file
    #[arg(required = true, value_name = "METRIC")]
    pub metrics: Vec<String>,
    /// Dimensions to group by
    #[arg(long, value_name = "DIM,DIM", value_delimiter = ',')]
    pub by: Vec<String>,
    /// 'DIM=A,B', 'DIM!=A', 'DIM>=A' or 'DIM<=A'. Can be repeated
    #[arg(long = "where", value_name = "FILTER")]
    pub filters: Vec<String>,
    /// Also a total over each choice of the dimensions
    #[arg(long)]
    pub totals: bool,
    /// Read the table as it was under this hold, or at this snapshot
    #[arg(long, value_name = "HOLD|SNAPSHOT", allow_negative_numbers = true)]
    pub as_of: Option<String>,
    /// csv or parquet
    #[arg(long, default_value = "csv")]
    pub format: Format,
    /// A declared destination
    #[arg(long, value_name = "DEST")]
    pub to: String,
    /// What the figures are for. Reviewers read it, and it leaves with the release
    #[arg(long, value_name = "TEXT")]
    pub purpose: String,
}

#[derive(Subcommand)]
pub enum FeedCommand {
    /// Declare a feed in icelock.toml with a contract drafted from samples, and print what that permits
    Add(NewFeed),
    /// Ask for the release of a feed's states, gaps and reasons, for its sender
    Receipt {
        feed: String,
        /// A declared destination
        #[arg(long, value_name = "DEST")]
        to: String,
        /// Reviewers read it, and it leaves with the release
        #[arg(long, value_name = "TEXT", default_value = "a receipt for the sender")]
        purpose: String,
    },
}

#[derive(Subcommand)]
pub enum MetricsCommand {
    /// List the metrics within your clearance
    List,
    /// Show one's definition, label, dimensions, rules and freshness
    Show { metric: String },
}
