//! The commands that edit the configuration on the administrator's behalf: `feed add` and
//! `person add`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use icelock_base::{Result, text};
use icelock_ops::declare::{Declaration, Section};
use icelock_review::Gate;
use icelock_site::{Mode, Source, TableName};
use icelock_trust::{PublicKey, Role};
use serde_json::json;

use super::contract::draft_contract;
use crate::context::{Context, Status};
use crate::terminal;

#[derive(Subcommand)]
pub enum FeedCommand {
    /// Add a feed to icelock.toml, with a contract drafted from sample files, and print what the
    /// edit permits
    Add(NewFeed),
    /// Ask to release a receipt that tells a feed's sender which deliveries were accepted, which
    /// are missing, and why any were refused
    Receipt {
        /// The feed's name
        feed: String,
        /// The destination to release to, as named in icelock.toml
        #[arg(long, value_name = "DEST")]
        to: String,
        /// What the receipt is for. Reviewers read this, and it is included in the release
        #[arg(long, value_name = "TEXT", default_value = "a receipt for the sender")]
        purpose: String,
    },
}

#[derive(Subcommand)]
pub enum PersonCommand {
    /// Add a person to icelock.toml, and print what the edit permits
    Add {
        /// The name by which the site will know them
        name: String,
        /// Their public key (.pub) file. It is copied to keys/
        public_key: PathBuf,
        /// Their roles: operator, reviewer, analyst, auditor or agent
        #[arg(
            long = "role",
            value_name = "ROLE,ROLE",
            value_delimiter = ',',
            required = true
        )]
        roles: Vec<Role>,
        /// The highest label that they may see
        #[arg(long, value_name = "LABEL")]
        clearance: String,
    },
}

#[derive(Args)]
pub struct NewFeed {
    /// A name for the feed
    pub name: String,
    /// Sample files, from which the feed's contract is drafted
    #[arg(long, value_name = "SAMPLE", required = true, num_args = 1..)]
    pub from: Vec<PathBuf>,
    /// The table that the feed's rows go into, as namespace.table
    #[arg(long)]
    pub table: TableName,
    /// The label that says how sensitive the table's data is, such as INTERNAL
    #[arg(long)]
    pub label: String,
    /// The operators who may sign the feed's deliveries
    #[arg(
        long = "signer",
        value_name = "NAME,NAME",
        value_delimiter = ',',
        required = true
    )]
    pub signers: Vec<String>,
    /// How many reviewers must approve each delivery
    #[arg(long, value_name = "N", default_value = "1")]
    pub approvals: u32,
    /// Whether a delivery adds to the table's rows or replaces them: append or replace. The other
    /// modes need a primary key or partitions first
    #[arg(long, default_value = "append")]
    pub mode: Mode,
}

pub fn add_person(context: &Context, command: PersonCommand) -> Result<Status> {
    let PersonCommand::Add {
        name,
        public_key,
        roles,
        clearance,
    } = command;
    let gate = context.gate()?;
    let key = PublicKey::read(&public_key)?;

    let path = format!("keys/{name}.pub");
    let settings = vec![
        ("key", json!(path)),
        ("roles", json!(roles)),
        ("clearance", json!(clearance)),
    ];

    // If the site already has this key in that file, the file is kept as it is, because it may have
    // its own comment.
    let file = match Source::read(gate.site().layout.root(), path.as_ref()) {
        Ok(existing) if holds_key(&existing, &key) => existing,
        _ => Source::new(path, format!("{key}\n").into_bytes()),
    };
    apply_declaration(
        context,
        gate,
        Declaration {
            section: Section::People,
            name: &name,
            settings,
            file,
        },
    )
}

pub fn add_feed(context: &Context, feed: NewFeed) -> Result<Status> {
    let NewFeed {
        name,
        from: samples,
        table,
        label,
        signers,
        approvals,
        mode,
    } = feed;
    let gate = context.gate()?;
    let Some(contract) =
        draft_contract(context, &samples, gate.site().inspection.allow_unsandboxed)?
    else {
        return Ok(Status::Refused);
    };

    let path = format!("contracts/{name}.odcs.yaml");
    let settings = vec![
        ("contract", json!(path)),
        ("table", json!(table)),
        ("label", json!(label)),
        ("signers", json!(signers)),
        ("approvals", json!(approvals)),
        ("mode", json!(mode)),
    ];
    let file = Source::new(path, contract.into_bytes());
    apply_declaration(
        context,
        gate,
        Declaration {
            section: Section::Feeds,
            name: &name,
            settings,
            file,
        },
    )
}

fn holds_key(file: &Source, key: &PublicKey) -> bool {
    file.text()
        .and_then(PublicKey::parse)
        .is_ok_and(|found| found == *key)
}

/// Writes a declaration into the site's configuration, and prints what it permits.
fn apply_declaration(
    context: &Context,
    mut gate: Gate,
    declaration: Declaration<'_>,
) -> Result<Status> {
    let declared = icelock_ops::declare::declare(&mut gate, declaration)?;

    context.print(&declared, |declared| {
        declared
            .permits
            .iter()
            .map(|permit| text::printable(permit) + "\n")
            .collect()
    })?;
    terminal::note(&format!("Wrote {}.", text::list(&declared.written)));
    if let Some(id) = declared.change {
        terminal::note(&format!("None of this is in force until {id} is approved."));
    }
    Ok(Status::Done)
}
