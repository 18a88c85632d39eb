//! Writing the configuration for the administrator.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use icelock_base::{Result, text};
use icelock_ops::declare::Declaration;
use icelock_review::Gate;
use icelock_site::{Mode, Source, TableName};
use icelock_trust::{PublicKey, Role};
use serde_json::json;

use super::contract::draft;
use crate::context::{Context, Status};
use crate::terminal;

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

pub fn person(
    context: &Context,
    PersonCommand::Add { name, public_key, roles, clearance }: PersonCommand,
) -> Result<Status> {
    let (gate, path, key) = (context.gate()?, format!("keys/{name}.pub"), PublicKey::read(&public_key)?);
    // It may lie there already, with a comment of its own.
    let present = Source::read(gate.site().layout.root(), path.as_ref())
        .ok()
        .filter(|present| present.text().and_then(PublicKey::parse).is_ok_and(|same| same == key));
    let settings = vec![("key", json!(path)), ("roles", json!(roles)), ("clearance", json!(clearance))];
    let file = present.unwrap_or_else(|| Source::new(path, format!("{key}\n").into_bytes()));
    declare(context, gate, Declaration { section: "people", name: &name, settings, file })
}

pub fn feed(
    context: &Context,
    NewFeed { name, from, table, label, signers, approvals, mode }: NewFeed,
) -> Result<Status> {
    let (gate, path) = (context.gate()?, format!("contracts/{name}.odcs.yaml"));
    let Some(contract) = draft(context, &from, gate.site().inspection.allow_unsandboxed)? else {
        return Ok(Status::Refused);
    };
    let settings = vec![
        ("contract", json!(path)),
        ("table", json!(table)),
        ("label", json!(label)),
        ("signers", json!(signers)),
        ("approvals", json!(approvals)),
        ("mode", json!(mode)),
    ];
    declare(
        context,
        gate,
        Declaration { section: "feeds", name: &name, settings, file: Source::new(path, contract.into_bytes()) },
    )
}

fn declare(context: &Context, mut gate: Gate, declaration: Declaration<'_>) -> Result<Status> {
    let declared = icelock_ops::declare::declare(&mut gate, declaration)?;
    context
        .print(&declared, |declared| declared.permits.iter().map(|permit| text::printable(permit) + "\n").collect())?;
    terminal::note(&format!("Wrote {}.", text::list(&declared.written)));
    declared.change.iter().for_each(|id| terminal::note(&format!("None of this is in force until {id} is approved.")));
    Ok(Status::Done)
}
