use std::path::PathBuf;

use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta, Utc};
use clap::{Args, Parser, Subcommand};
use icelock_exporter::Filter;
use icelock_ledger::{Kind, RequestId, State};
use icelock_site::TableName;
use icelock_trust::Digest;

const EXIT_STATUS: &str = "Exit status: 0 done; 1 refused; 2 wrong usage or configuration; 3 a fault worth retrying.
New here? Run `icelock demo`.";

/// The gate of an air-gapped Apache Iceberg lakehouse.
///
/// Signed deliveries come in through checks and review. Reviewed aggregates go out. Every step is on a ledger.
#[derive(Parser)]
#[command(name = "icelock", version, after_help = EXIT_STATUS)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// The site's folder [default: the current one]
    #[arg(long, global = true, env = "ICELOCK_SITE", value_name = "DIR")]
    pub site: Option<PathBuf>,
    /// Your private key, or its .pub file to sign through ssh-agent. Without it, you read as the site's administrator
    #[arg(long, global = true, env = "ICELOCK_KEY", value_name = "FILE")]
    pub key: Option<PathBuf>,
    /// Print JSON on standard output
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Tell the whole story on generated data, and leave a site to try things on
    Demo {
        /// A new or empty folder [default: icelock-demo]
        dir: Option<PathBuf>,
    },
    /// Create what a site is missing. Overwrites nothing
    Init {
        /// The site's folder [default: --site]
        dir: Option<PathBuf>,
    },
    /// Make an OpenSSH Ed25519 key pair: PATH and PATH.pub
    Keygen {
        path: PathBuf,
        /// Ask for a passphrase that protects the private key
        #[arg(long)]
        passphrase: bool,
    },
    /// Work with contracts. Needs no site
    #[command(subcommand)]
    Contract(ContractCommand),
    /// Check data files before sending them. Needs no site
    Check(CheckArgs),
    /// Write data files as a signed delivery. Needs no site
    Pack(PackArgs),
    /// Verify the signature and checksums of a delivery or a release. Needs no site
    Verify {
        /// A manifest, a folder with manifests, or a bag
        path: PathBuf,
        /// The public key that must have signed
        #[arg(long, value_name = "KEY.pub")]
        signer: PathBuf,
    },
    /// Watch the inbox until stopped
    Serve,
    /// Make one pass over the inbox, or read complete media
    Ingest {
        /// Media, or a bag: judged at once, and left untouched
        dir: Option<PathBuf>,
    },
    /// Check quarantined deliveries again, after a contract or rule was corrected or a file came late
    Recheck {
        /// Such as I-12
        #[arg(required_unless_present = "feed", conflicts_with = "feed")]
        id: Option<RequestId>,
        /// Every quarantined delivery of this feed whose number is still free
        #[arg(long)]
        feed: Option<String>,
    },
    /// Show each feed's last delivery, missing numbers, arrivals and lateness
    Status,
    /// List requests
    List {
        /// checking, pending, quarantined, duplicate, approved, rejected, published or released
        #[arg(long)]
        state: Option<State>,
        /// import or export
        #[arg(long)]
        kind: Option<Kind>,
        /// Only this feed's deliveries
        #[arg(long)]
        feed: Option<String>,
    },
    /// Show what was checked, with what result, and who can still approve
    Show {
        /// Such as I-12 or E-3
        id: RequestId,
    },
    /// Sign an approval. The last one that is needed publishes or releases
    Approve(DecisionArgs),
    /// Sign a rejection. One ends the request
    Reject(DecisionArgs),
    /// Sign that one rule's match in one file is harmless. It takes two reviewers
    Waive(WaiveArgs),
    /// Ask for the release of declared metrics
    Export(ExportArgs),
    /// Search and verify the ledger
    #[command(subcommand)]
    Audit(AuditCommand),
    /// Look at the tables
    #[command(subcommand)]
    Table(TableCommand),
}

#[derive(Args)]
pub struct CheckArgs {
    /// The feed's contract
    #[arg(long, value_name = "FILE")]
    pub contract: PathBuf,
    #[command(flatten)]
    pub inspection: InspectionArgs,
    /// Print the typed rows, one JSON object to a line, in place of the checks
    #[arg(long)]
    pub rows: bool,
    /// Data files, taken together as one delivery
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
}

#[derive(Args)]
pub struct InspectionArgs {
    /// Which object, if the contract has several
    #[arg(long, value_name = "NAME", requires = "contract")]
    pub object: Option<String>,
    /// Also scan with the YARA rules in this folder
    #[arg(long, value_name = "DIR", requires = "contract")]
    pub rules: Option<PathBuf>,
    /// Go on where the kernel has no Landlock or seccomp
    #[arg(long)]
    pub allow_unsandboxed: bool,
}

#[derive(Args)]
pub struct PackArgs {
    /// The feed's name at the site
    #[arg(long)]
    pub feed: String,
    /// This delivery's number in the feed, from 1, or `next` for the one after the highest in the log
    #[arg(long, value_name = "N", value_parser = sequence)]
    pub sequence: Sequence,
    /// The log of what was packed [default: the key's path, with .sent.jsonl added]
    #[arg(long, value_name = "FILE")]
    pub log: Option<PathBuf>,
    /// The data's classification, such as INTERNAL
    #[arg(long)]
    pub label: String,
    /// Where to write the delivery
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Check the files first, and state their number of rows in the manifest
    #[arg(long, value_name = "FILE")]
    pub contract: Option<PathBuf>,
    #[command(flatten)]
    pub inspection: InspectionArgs,
    /// The files to send
    #[arg(required = true)]
    pub data: Vec<PathBuf>,
}

#[derive(Args)]
pub struct DecisionArgs {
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
    pub filters: Vec<Filter>,
    /// A declared destination
    #[arg(long, value_name = "DEST")]
    pub to: String,
    /// What the figures are for. Reviewers read it, and it leaves with the release
    #[arg(long, value_name = "TEXT")]
    pub purpose: String,
}

#[derive(Subcommand)]
pub enum ContractCommand {
    /// Show the table that a contract makes, or its first mistake
    Lint {
        file: PathBuf,
        /// Only this object of the contract
        #[arg(long, value_name = "NAME")]
        object: Option<String>,
    },
    /// Print a draft of a contract that sample files fit
    Infer {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// Go on where the kernel has no Landlock or seccomp
        #[arg(long)]
        allow_unsandboxed: bool,
    },
}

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
    /// From this time on: 2026-03-01, 2026-03-01T08:00:00Z, or 7d for that long ago
    #[arg(long, value_name = "TIME", value_parser = |text: &str| moment(text, TimeDelta::zero()))]
    pub since: Option<DateTime<Utc>>,
    /// Up to this time. A date includes that whole day, in UTC
    #[arg(long, value_name = "TIME", value_parser = |text: &str| moment(text, TimeDelta::days(1)))]
    pub until: Option<DateTime<Utc>>,
}

#[derive(Subcommand)]
pub enum TableCommand {
    /// List the feeds' tables
    List,
    /// List the snapshots of a table's main branch, and who let each in
    History {
        /// As namespace.table
        table: TableName,
    },
}

#[derive(Clone, Copy)]
pub enum Sequence {
    Next,
    Number(u64),
}

fn sequence(text: &str) -> Result<Sequence, &'static str> {
    match text.parse() {
        Ok(number @ ..0x20_0000_0000_0000) => Ok(Sequence::Number(number)),
        _ if text == "next" => Ok(Sequence::Next),
        _ => Err("give a whole number, or `next`"),
    }
}

/// A bare date means its start, plus `into_day`.
fn moment(text: &str, into_day: TimeDelta) -> Result<DateTime<Utc>, String> {
    let ago = || Utc::now().checked_sub_signed(TimeDelta::from_std(humantime::parse_duration(text).ok()?).ok()?);
    let day = || text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN).and_utc().checked_add_signed(into_day);
    let instant = text.parse().or_else(|_| format!("{text}Z").parse()).ok();
    instant.or_else(day).or_else(ago).ok_or_else(|| "write 2026-03-01, 2026-03-01T08:00:00Z, or 7d".to_owned())
}
