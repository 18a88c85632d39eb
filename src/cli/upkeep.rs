//! The arguments of the commands that change and keep tables, and that edit the configuration.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use icelock_site::{Mode, TableName};
use icelock_trust::Role;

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

#[derive(Subcommand)]
pub enum PersonCommand {
    /// Declare a person in icelock.toml, and print what that permits
    Add {
        name: String,
        /// Their .pub file. It is copied to keys/
        public_key: PathBuf,
        /// operator, reviewer, analyst, auditor or agent
        #[arg(long = "role", value_name = "ROLE,ROLE", value_delimiter = ',', required = true)]
        roles: Vec<Role>,
        /// The highest label that they may see
        #[arg(long, value_name = "LABEL")]
        clearance: String,
    },
}

#[derive(Args)]
pub struct NewFeed {
    pub name: String,
    /// Sample files, from which its contract is drafted
    #[arg(long, value_name = "SAMPLE", required = true, num_args = 1..)]
    pub from: Vec<PathBuf>,
    /// As namespace.table
    #[arg(long)]
    pub table: TableName,
    /// The table's
    #[arg(long)]
    pub label: String,
    /// The operators who may sign its deliveries
    #[arg(long = "signer", value_name = "NAME,NAME", value_delimiter = ',', required = true)]
    pub signers: Vec<String>,
    /// How many reviewers must approve each
    #[arg(long, value_name = "N", default_value = "1")]
    pub approvals: u32,
    /// append or replace. The other modes need a key or partitions first
    #[arg(long, default_value = "append")]
    pub mode: Mode,
}
