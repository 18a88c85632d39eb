//! The list of commands, and the dispatch to the function that runs each one.
//!
//! Each submodule holds the commands on one subject. The doc comments on clap's types are the help
//! text, from which the manual's command reference is generated.

mod admin;
mod agents;
mod audit;
mod background;
mod backup;
mod contract;
mod decide;
mod declare;
mod documents;
mod files;
mod intake;
mod reading;
mod reports;
mod requests;
mod sender;
pub mod serve;
mod setup;
mod tables;
mod verify;
mod watch;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Subcommand;
use icelock_base::Result;
use icelock_ledger::{Action, Kind, Media, RequestId, State};
use icelock_review::comments::CommentBody;
use icelock_review::exports::Sending;
use icelock_review::view::RequestQuery;
use icelock_site::TableName;

use self::audit::AuditCommand;
use self::contract::ContractCommand;
use self::decide::{ApproveArgs, RejectArgs, WaiveArgs};
use self::declare::{FeedCommand, PersonCommand};
use self::reading::{ClientCommand, SqlArgs};
use self::requests::{ExportArgs, MetricsCommand};
use self::sender::{CheckArgs, PackArgs};
use self::serve::ListenAddresses;
use self::tables::{EraseArgs, Reason, TableCommand};
use self::verify::VerifyArgs;
use crate::context::{Context, Status};
use crate::demo;

#[derive(Subcommand)]
pub enum Command {
    /// Demonstrate deliveries, reviews and exports on generated data, and leave a site to explore
    Demo {
        /// A new or empty folder for the demo's site [default: icelock-demo]
        dir: Option<PathBuf>,
        /// Afterwards, serve the console and print a sign-in link for each person
        #[arg(long)]
        serve: bool,
        /// The address on which to serve the console [default: 127.0.0.1:8470, or any free port]
        #[arg(long, value_name = "ADDR", requires = "serve")]
        listen: Option<SocketAddr>,
    },
    /// Create a site, or add whatever an existing site lacks. Overwrites nothing
    Init {
        /// The site's folder [default: --site]
        dir: Option<PathBuf>,
    },
    /// Make an OpenSSH Ed25519 key pair: PATH and PATH.pub
    Keygen {
        /// Where to write the private key. The public key goes to PATH.pub
        path: PathBuf,
        /// Ask for a passphrase that protects the private key
        #[arg(long)]
        passphrase: bool,
    },
    /// Check a contract, or draft one from sample files. Needs no site
    #[command(subcommand)]
    Contract(ContractCommand),
    /// Check data files against a contract before sending them. Needs no site
    Check(CheckArgs),
    /// Package data files as a signed delivery. Needs no site
    Pack(PackArgs),
    /// Verify a delivery, a release, evidence or a report. Needs no site
    Verify(VerifyArgs),
    /// Watch the inbox, and serve the console and the API, until stopped
    Serve {
        /// The address of the console and the API, such as 0.0.0.0:8470 [default: `listen` under
        /// [console], or 127.0.0.1:8470]
        #[arg(long, value_name = "ADDR")]
        listen: Option<SocketAddr>,
        /// The address of the health checks and Prometheus metrics [default: `listen` under
        /// [monitoring], or nowhere]
        #[arg(long, value_name = "ADDR")]
        monitor: Option<SocketAddr>,
    },
    /// Check the site, this machine and the servers, and print every path and endpoint in use
    Doctor,
    /// Print a single-use link that signs you in to the console
    Login {
        /// How long the link stays valid, up to 1h
        #[arg(long = "for", value_name = "TIME", default_value = "10m", value_parser = humantime::parse_duration)]
        lifetime: Duration,
    },
    /// Print the OpenAPI document of the HTTP API. Needs no site
    Openapi,
    /// Take in and check the deliveries that are now in the inbox, or on a disk
    Ingest {
        /// Read this disk, folder or BagIt bag instead of the inbox. Its deliveries must be
        /// complete, and it is left untouched
        dir: Option<PathBuf>,
        /// The identifier that is written on the disk. It is recorded on the ledger
        #[arg(long, value_name = "ID", requires = "dir")]
        media_id: Option<String>,
        /// Who brought the disk. The name is recorded on the ledger
        #[arg(long, value_name = "NAME", requires = "dir")]
        brought_by: Option<String>,
    },
    /// Check quarantined deliveries again, after a contract or rule was corrected or a file came
    /// late
    Recheck {
        /// The quarantined delivery's id, such as I-12
        #[arg(required_unless_present = "feed", conflicts_with = "feed")]
        id: Option<RequestId>,
        /// Check every quarantined delivery of this feed whose sequence number no other delivery
        /// has taken
        #[arg(long)]
        feed: Option<String>,
    },
    /// Show each feed's last delivery, and which deliveries are missing, arriving, quarantined or
    /// late
    Status,
    /// Add a feed, or tell its sender what became of their deliveries
    #[command(subcommand)]
    Feed(FeedCommand),
    /// Add a person to the site
    #[command(subcommand)]
    Person(PersonCommand),
    /// List the requests that are waiting for your decision
    Queue,
    /// List requests: deliveries, exports and changes
    List {
        /// checking, pending, quarantined, duplicate, approved, returned, rejected, withdrawn,
        /// expired, published, released, retracted or purged
        #[arg(long)]
        state: Option<State>,
        /// List only requests of this kind: delivery (or import), export or change
        #[arg(long, value_parser = requests::parse_kind)]
        kind: Option<Kind>,
        /// List only this feed's deliveries
        #[arg(long)]
        feed: Option<String>,
        /// List only the newest N requests
        #[arg(long, value_name = "N")]
        limit: Option<u64>,
    },
    /// Show a request: its contents, the results of its checks, and who can still approve it
    Show {
        /// The request's id, such as I-12 or E-3
        id: RequestId,
    },
    /// Approve a request. It is carried out once it has all the approvals that it needs
    Approve(ApproveArgs),
    /// Reject a request. A single rejection ends it
    Reject(RejectArgs),
    /// Declare that one scan rule's match in one file is harmless. Two reviewers must do so
    Waive(WaiveArgs),
    /// Write to a request's author as its reviewer, or to its reviewers as its author
    Comment {
        /// The request's id, such as I-12 or E-3
        id: RequestId,
        /// The message. The author reads it, so quote no figure and no classified value
        text: String,
        /// As the author, the reviewer to answer, or `all` [default: the reviewer who wrote last]
        #[arg(long, value_name = "NAME")]
        to: Option<String>,
    },
    /// Get the files of a published delivery to a feed of files. Each is recorded as a read
    Fetch(files::FetchArgs),
    /// Query the published tables that you may read, or a delivery that you review
    Sql(SqlArgs),
    /// Make, list, renew or revoke the credentials with which your engines read
    #[command(subcommand)]
    Client(ClientCommand),
    /// List or describe the metrics that can be exported
    #[command(subcommand)]
    Metrics(MetricsCommand),
    /// Ask for metrics to be released to a destination
    Export(ExportArgs),
    /// Ask for files that you have made to be released, such as tables, charts and models
    Submit(files::SubmitArgs),
    /// Accept some of a submission's files, or ask for a change to them
    Vote(files::VoteArgs),
    /// Send a submission back to its requester for changes
    Return {
        /// The request's id, such as E-3
        id: RequestId,
        /// What the requester should do. They read this
        #[arg(long, value_name = "TEXT")]
        reason: String,
    },
    /// List the saved reports, or run one
    #[command(subcommand)]
    Report(reports::ReportCommand),
    /// Ask to remove a published delivery's rows from its table's main branch
    Retract {
        /// The delivery's id, such as I-12
        id: RequestId,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to delete every copy of deliveries that should never have come in. Their values are
    /// hidden at once
    Purge {
        /// The deliveries' ids, such as I-12. They must all belong to one table
        #[arg(value_name = "ID", required = true)]
        ids: Vec<RequestId>,
        #[command(flatten)]
        why: Reason,
    },
    /// Ask to remove one person's rows from every copy of a table, and to keep the other rows
    Erase(EraseArgs),
    /// Ask to let a key that an erasure has blocked come in again
    Unblock {
        /// The erasure's id, such as C-7
        id: RequestId,
        #[command(flatten)]
        why: Reason,
    },
    /// Have a rejected delivery checked again from the vault, and put before its reviewers again
    Reopen {
        /// The delivery's id, such as I-12
        id: RequestId,
        /// Why it should be reviewed again. Its reviewers read this
        #[arg(long, value_name = "TEXT")]
        reason: String,
    },
    /// Take back a pending export or change that you asked for
    Withdraw {
        /// The request's id, such as E-3
        id: RequestId,
    },
    /// Serve tools to an AI agent by the Model Context Protocol (MCP), on standard input and output
    Mcp,
    /// Print a token for the API, the catalog, Flight SQL and /mcp, which is valid for 15 minutes.
    /// Needs --server
    Token,
    /// Find the files that rows came from, and the releases that read them
    Trace {
        /// The table, as namespace.table
        table: TableName,
        /// Which rows to trace: 'COLUMN=A,B', 'COLUMN!=A', 'COLUMN>=A' or 'COLUMN<=A'. Can be
        /// repeated
        #[arg(long = "where", value_name = "FILTER", required = true)]
        filters: Vec<String>,
    },
    /// Scan published deliveries again, with the current scan rules
    Rescan {
        /// Scan only this feed's deliveries
        #[arg(long)]
        feed: Option<String>,
    },
    /// Search and verify the ledger, and write evidence and reports
    #[command(subcommand)]
    Audit(AuditCommand),
    /// List, roll back, repair, maintain, drop or transfer tables, and hold their snapshots
    #[command(subcommand)]
    Table(TableCommand),
    /// Back up the site, even while it runs, and verify the copy. A later backup to the same folder
    /// copies only what is new
    Backup {
        /// The folder that holds the backup
        dir: PathBuf,
        /// Leave out the site's private key. A restore then needs your own copy of it
        #[arg(long)]
        without_site_key: bool,
        /// Only verify the backup that is already in the folder. Needs no site
        #[arg(long, conflicts_with = "without_site_key")]
        verify: bool,
    },
    /// Create a site from a backup, and verify it. Needs an auditor's --key, and no site
    Restore {
        /// The folder that holds the backup
        dir: PathBuf,
        /// A new or empty folder for the restored site
        #[arg(value_name = "SITE")]
        into: PathBuf,
        /// The site's private key, if the backup does not include it
        #[arg(long, value_name = "FILE")]
        site_key: Option<PathBuf>,
        /// Restore the latest backup even if it has problems, instead of the last sound one
        #[arg(long)]
        latest: bool,
    },
    /// Tell a restored site about the releases that left after its backup, so that exports can
    /// resume
    Reconcile {
        /// Folders with copies of each destination's releases, up to and including its latest
        #[arg(value_name = "DIR", required_unless_present = "accept")]
        releases: Vec<PathBuf>,
        /// Resume exports even though some releases may be missing. This is recorded on the ledger
        #[arg(long, requires = "reason")]
        accept: bool,
        /// Why it is acceptable to resume without the missing releases
        #[arg(long, value_name = "TEXT", requires = "accept")]
        reason: Option<String>,
    },
    /// Compare this machine's clock with the site's own count of the time
    Clock {
        /// Confirm that the clock is right after a jump, so that things expire by the new time.
        /// This is recorded on the ledger
        #[arg(long, requires = "reason")]
        confirm: bool,
        /// How you know that the clock is right
        #[arg(long, value_name = "TEXT", requires = "confirm")]
        reason: Option<String>,
    },
    /// Move the site's data from state/ to the servers that are named under [storage], and verify
    /// it
    Move,
    /// Replace the site's signing key. Stop `serve` first
    RotateKey(Reason),
    /// Write the man pages into a folder. Needs no site
    Man {
        /// The folder to write them into
        dir: PathBuf,
    },
    /// Print a tab-completion script for a shell. Needs no site
    Completions {
        /// The shell that you use
        shell: clap_complete::Shell,
    },
}

/// Runs a command, and returns its exit status.
pub fn run(command: Command, context: &Context) -> Result<Status> {
    match command {
        Command::Demo { dir, serve, listen } => {
            let ending = if serve {
                demo::Ending::Serve { address: listen }
            } else {
                demo::Ending::SuggestCommands
            };
            demo::run(context, dir, ending)
        }
        Command::Init { dir } => {
            setup::init(context, dir.as_deref().unwrap_or(context.site_folder()))
        }
        Command::Keygen { path, passphrase } => setup::keygen(context, &path, passphrase),
        Command::Contract(ContractCommand::Lint { file, object }) => {
            contract::lint(context, &file, object.as_deref())
        }
        Command::Contract(ContractCommand::Infer {
            files,
            allow_unsandboxed,
        }) => contract::infer(context, &files, allow_unsandboxed),
        Command::Check(arguments) => sender::check(context, &arguments),
        Command::Pack(arguments) => sender::pack(context, &arguments),
        Command::Verify(arguments) => verify::verify(context, &arguments),
        Command::Serve { listen, monitor } => {
            let addresses = ListenAddresses {
                console: listen,
                monitoring: monitor,
            };
            serve::serve(context, context.gate()?, addresses, |_| Ok(()))
        }
        Command::Doctor => admin::doctor(context),
        Command::Login { lifetime } => serve::login(context, lifetime),
        Command::Openapi => serve::print_openapi(),
        Command::Ingest {
            dir,
            media_id,
            brought_by,
        } => intake::ingest(
            context,
            dir.as_deref(),
            &Media {
                id: media_id,
                brought_by,
            },
        ),
        Command::Recheck { id, feed } => intake::recheck(context, id, feed.as_deref()),
        Command::Status => intake::status(context),
        Command::Feed(FeedCommand::Add(feed)) => declare::add_feed(context, feed),
        Command::Feed(FeedCommand::Receipt { feed, to, purpose }) => documents::request_receipt(
            context,
            &feed,
            Sending {
                destination: to,
                purpose,
            },
        ),
        Command::Person(command) => declare::add_person(context, command),
        Command::Queue => requests::queue(context),
        Command::List {
            state,
            kind,
            feed,
            limit,
        } => requests::list(
            context,
            RequestQuery {
                state,
                kind,
                feed,
                limit,
                before: None,
            },
        ),
        Command::Show { id } => requests::show(context, id),
        Command::Approve(arguments) => decide::approve(context, &arguments),
        Command::Reject(arguments) => decide::reject(context, &arguments),
        Command::Waive(arguments) => decide::waive(context, &arguments),
        Command::Metrics(MetricsCommand::List) => requests::list_metrics(context),
        Command::Metrics(MetricsCommand::Show { metric }) => {
            requests::show_metric(context, &metric)
        }
        Command::Comment { id, text, to } => {
            requests::comment(context, id, CommentBody { text, to })
        }
        Command::Report(command) => reports::run(context, command),
        Command::Export(arguments) => requests::export(context, arguments),
        Command::Retract { id, why } => {
            tables::propose_removal(context, Action::Retract, &[id], why.reason)
        }
        Command::Purge { ids, why } => {
            tables::propose_removal(context, Action::Purge, &ids, why.reason)
        }
        Command::Erase(arguments) => tables::propose_erasure(context, arguments),
        Command::Unblock { id, why } => tables::propose_unblocking(context, id, why.reason),
        Command::Fetch(arguments) => files::fetch(context, &arguments),
        Command::Submit(arguments) => files::submit(context, arguments),
        Command::Vote(arguments) => files::vote(context, arguments),
        Command::Return { id, reason } => files::send_back(context, id, reason),
        Command::Sql(arguments) => reading::sql(context, arguments),
        Command::Client(command) => reading::client(context, command),
        Command::Reopen { id, reason } => requests::reopen(context, id, reason),
        Command::Withdraw { id } => requests::withdraw(context, id),
        Command::Mcp => agents::serve_mcp(context),
        Command::Token => agents::print_token(context),
        Command::Trace { table, filters } => audit::trace(context, &table, filters),
        Command::Rescan { feed } => audit::rescan(context, feed.as_deref()),
        Command::Audit(command) => audit::run(context, command),
        Command::Table(command) => tables::run(context, command),
        Command::Backup {
            dir, verify: true, ..
        } => backup::verify(context, &dir),
        Command::Backup {
            dir,
            without_site_key,
            verify: false,
        } => backup::back_up(context, &dir, !without_site_key),
        Command::Restore {
            dir,
            into,
            site_key,
            latest,
        } => backup::restore(context, &dir, &into, site_key.as_deref(), latest),
        // clap accepts `--reason` only together with `--accept` or `--confirm`, so the reason
        // stands for the flag too.
        Command::Reconcile {
            releases, reason, ..
        } => backup::reconcile(context, &releases, reason.as_deref()),
        Command::Clock { reason, .. } => admin::clock(context, reason.as_deref()),
        Command::Move => admin::move_site(context),
        Command::RotateKey(why) => admin::rotate_key(context, &why.reason),
        Command::Man { dir } => setup::write_man_pages(&dir),
        Command::Completions { shell } => setup::print_completions(shell),
    }
}
