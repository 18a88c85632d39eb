//! Every command, and the function that runs it. A command's arguments and its output are in the module of its subject.

mod agents;
mod audit;
mod backup;
mod contract;
mod decide;
mod declare;
mod intake;
mod operate;
mod papers;
mod requests;
mod schedule;
mod sender;
pub mod serve;
mod setup;
mod tables;
mod verify;
mod watching;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;
use icelock_base::Result;
use icelock_ledger::{Action, Kind, Media, RequestId, State};
use icelock_review::exports::Sending;
use icelock_review::view::RequestQuery;
use icelock_site::TableName;

use self::audit::AuditCommand;
use self::contract::ContractCommand;
use self::decide::{ApproveArgs, RejectArgs, WaiveArgs};
use self::declare::{FeedCommand, PersonCommand};
use self::requests::{ExportArgs, MetricsCommand};
use self::sender::{CheckArgs, PackArgs};
use self::tables::{Reason, TableCommand};
use self::verify::VerifyArgs;
use crate::context::{Context, Status};
use crate::demo;

#[derive(Subcommand)]
pub enum Command {
    /// Tell the whole story on generated data, and leave a site to try things on
    Demo {
        /// A new or empty folder [default: icelock-demo]
        dir: Option<PathBuf>,
        /// Then serve the console, and print a sign-in link for each person
        #[arg(long)]
        serve: bool,
        /// Where to serve it [default: 127.0.0.1:8470, or any free port]
        #[arg(long, value_name = "ADDR", requires = "serve")]
        listen: Option<SocketAddr>,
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
    /// Verify a delivery, a release, evidence or a report. Needs no site
    Verify(VerifyArgs),
    /// Watch the inbox, and serve the console and the API, until stopped
    Serve {
        /// Such as 0.0.0.0:8470 [default: `listen` under [console], or 127.0.0.1:8470]
        #[arg(long, value_name = "ADDR")]
        listen: Option<SocketAddr>,
        /// Where to serve health and metrics [default: `listen` under [monitoring], or nowhere]
        #[arg(long, value_name = "ADDR")]
        monitor: Option<SocketAddr>,
    },
    /// Check the site, this machine and the servers, and print every path and endpoint in use
    Doctor,
    /// Print a link that signs you in to the console, once
    Login {
        /// How long it can be used, up to 1h
        #[arg(long = "for", value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
        lifetime: Duration,
    },
    /// Print the OpenAPI document of the HTTP API. Needs no site
    Openapi,
    /// Make one pass over the inbox, or read complete media
    Ingest {
        /// Media, or a bag: judged at once, and left untouched
        dir: Option<PathBuf>,
        /// What is written on the media. It goes on the ledger
        #[arg(long, value_name = "ID", requires = "dir")]
        media_id: Option<String>,
        /// Who brought it. It goes on the ledger
        #[arg(long, value_name = "NAME", requires = "dir")]
        brought_by: Option<String>,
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
    /// Show each feed's last delivery, missing numbers, arrivals, refusals and lateness
    Status,
    /// Add a feed, or tell its sender what became of their deliveries
    #[command(subcommand)]
    Feed(FeedCommand),
    /// Add a person
    #[command(subcommand)]
    Person(PersonCommand),
    /// List what waits for your decision
    Queue,
    /// List requests
    List {
        /// checking, pending, quarantined, duplicate, approved, rejected, withdrawn, expired, published, released, retracted or purged
        #[arg(long)]
        state: Option<State>,
        /// import, export or change
        #[arg(long)]
        kind: Option<Kind>,
        /// Only this feed's deliveries
        #[arg(long)]
        feed: Option<String>,
        /// Only so many, the newest
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
    },
    /// Show what was checked, with what result, what is in it, and who can still approve
    Show {
        /// Such as I-12 or E-3
        id: RequestId,
    },
    /// Sign an approval. The last one that is needed publishes or releases
    Approve(ApproveArgs),
    /// Sign a rejection. One ends the request
    Reject(RejectArgs),
    /// Sign that one rule's match in one file is harmless. It takes two reviewers
    Waive(WaiveArgs),
    /// See what may be asked for
    #[command(subcommand)]
    Metrics(MetricsCommand),
    /// Ask for the release of declared metrics
    Export(ExportArgs),
    /// Ask to take a published delivery's rows off main
    Retract {
        /// Such as I-12
        id: RequestId,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to delete every copy of deliveries that should never have come in. Their values are hidden at once
    Purge {
        /// Such as I-12. Several must be of one table
        #[arg(value_name = "ID", required = true)]
        ids: Vec<RequestId>,
        #[command(flatten)]
        why: Reason,
    },
    /// Take back a pending export or change that you asked for
    Withdraw {
        /// Such as E-3
        id: RequestId,
    },
    /// Serve an agent's tools by MCP, on standard input and output
    Mcp,
    /// Print a token for the API and for /mcp, good for 15 minutes. It needs --server
    Token,
    /// Follow rows back to the files that they came in, and on to releases
    Trace {
        /// As namespace.table
        table: TableName,
        /// 'COLUMN=A,B', 'COLUMN!=A', 'COLUMN>=A' or 'COLUMN<=A'. Can be repeated
        #[arg(long = "where", value_name = "FILTER", required = true)]
        filters: Vec<String>,
    },
    /// Run today's scan rules over what was published
    Rescan {
        /// Only this feed's deliveries
        #[arg(long)]
        feed: Option<String>,
    },
    /// Search and verify the ledger, and write evidence and reports
    #[command(subcommand)]
    Audit(AuditCommand),
    /// Look at the tables, hold, roll back, repair, maintain or transfer them
    #[command(subcommand)]
    Table(TableCommand),
    /// Copy the site, while it runs, and verify the copy. A second backup to the same place copies only what is new
    Backup {
        dir: PathBuf,
        /// Leave out the site's private key. A restore then needs your own copy of it
        #[arg(long)]
        without_site_key: bool,
        /// Copy nothing: check the backup that is there. Needs no site
        #[arg(long, conflicts_with = "without_site_key")]
        verify: bool,
    },
    /// Make a site from a backup, and verify it. It needs an auditor's --key, and no site
    Restore {
        /// The backup
        dir: PathBuf,
        /// A new or empty folder
        #[arg(value_name = "SITE")]
        into: PathBuf,
        /// The site's private key, for a backup without it
        #[arg(long, value_name = "FILE")]
        site_key: Option<PathBuf>,
        /// Take the latest backup even if it is not sound, instead of the last one that is
        #[arg(long)]
        latest: bool,
    },
    /// After a restore, tell the site what has left since its backup, so that exports can go on
    Reconcile {
        /// Folders with copies of each destination's releases, up to its last
        #[arg(value_name = "DIR", required_unless_present = "accept")]
        releases: Vec<PathBuf>,
        /// Go on though some may be forgotten. That goes on the ledger
        #[arg(long, requires = "reason")]
        accept: bool,
        /// Why that is acceptable
        #[arg(long, value_name = "TEXT", requires = "accept")]
        reason: Option<String>,
    },
    /// Compare this machine's clock with the time that the site has counted
    Clock {
        /// Vouch for the clock after a jump, so that what has run out by it expires. That goes on the ledger
        #[arg(long, requires = "reason")]
        confirm: bool,
        /// How you know that it is right
        #[arg(long, value_name = "TEXT", requires = "confirm")]
        reason: Option<String>,
    },
    /// Move what is in state/ to the servers that [storage] names, and verify it
    Move,
    /// Give the site a new key. Stop `serve` first
    RotateKey(Reason),
    /// Write the man pages into a folder. Needs no site
    Man { dir: PathBuf },
    /// Print completions for a shell. Needs no site
    Completions { shell: clap_complete::Shell },
}

pub fn run(command: Command, context: &Context) -> Result<Status> {
    match command {
        Command::Demo { dir, serve, listen } => demo::run(context, dir, serve, listen),
        Command::Init { dir } => setup::init(context, dir.as_deref().unwrap_or(context.site())),
        Command::Keygen { path, passphrase } => setup::keygen(context, &path, passphrase),
        Command::Contract(ContractCommand::Lint { file, object }) => contract::lint(context, &file, object.as_deref()),
        Command::Contract(ContractCommand::Infer { files, allow_unsandboxed }) => {
            contract::infer(context, &files, allow_unsandboxed)
        }
        Command::Check(arguments) => sender::check(context, &arguments),
        Command::Pack(arguments) => sender::pack(context, &arguments),
        Command::Verify(arguments) => verify::verify(context, &arguments),
        Command::Serve { listen, monitor } => serve::serve(context, context.gate()?, [listen, monitor], |_| Ok(())),
        Command::Doctor => operate::doctor(context),
        Command::Clock { reason, .. } => operate::clock(context, reason.as_deref()),
        Command::Move => operate::move_site(context),
        Command::RotateKey(why) => operate::rotate_key(context, &why.reason),
        Command::Man { dir } => setup::man(&dir),
        Command::Completions { shell } => setup::completions(shell),
        Command::Login { lifetime } => serve::login(context, lifetime),
        Command::Openapi => serve::openapi(),
        Command::Ingest { dir, media_id, brought_by } => {
            intake::ingest(context, dir.as_deref(), &Media { id: media_id, brought_by })
        }
        Command::Recheck { id, feed } => intake::recheck(context, id, feed.as_deref()),
        Command::Status => intake::status(context),
        Command::Feed(FeedCommand::Receipt { feed, to, purpose }) => {
            papers::receipt(context, &feed, &Sending { destination: to, purpose })
        }
        Command::Queue => requests::queue(context),
        Command::List { state, kind, feed, limit } => {
            requests::list(context, &RequestQuery { state, kind, feed, limit, before: None })
        }
        Command::Show { id } => requests::show(context, id),
        Command::Approve(arguments) => decide::approve(context, &arguments),
        Command::Reject(arguments) => decide::reject(context, &arguments),
        Command::Waive(arguments) => decide::waive(context, &arguments),
        Command::Export(arguments) => requests::export(context, arguments),
        Command::Metrics(MetricsCommand::List) => requests::metrics(context),
        Command::Metrics(MetricsCommand::Show { metric }) => requests::metric(context, &metric),
        Command::Withdraw { id } => requests::withdraw(context, id),
        Command::Mcp => agents::mcp(context),
        Command::Token => agents::token(context),
        Command::Trace { table, filters } => audit::trace(context, &table, filters),
        Command::Rescan { feed } => audit::rescan(context, feed.as_deref()),
        Command::Audit(command) => audit::run(context, command),
        Command::Table(command) => tables::run(context, command),
        Command::Retract { id, why } => tables::undo(context, Action::Retract, &[id], why),
        Command::Purge { ids, why } => tables::undo(context, Action::Purge, &ids, why),
        Command::Feed(FeedCommand::Add(feed)) => declare::feed(context, feed),
        Command::Person(command) => declare::person(context, command),
        Command::Backup { dir, verify: true, .. } => backup::verify(context, &dir),
        Command::Backup { dir, without_site_key, .. } => backup::backup(context, &dir, !without_site_key),
        Command::Restore { dir, into, site_key, latest } => {
            backup::restore(context, &dir, &into, site_key.as_deref(), latest)
        }
        Command::Reconcile { releases, reason, .. } => backup::reconcile(context, &releases, reason.as_deref()),
    }
}
