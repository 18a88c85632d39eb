//! The commands that edit the configuration on the administrator's behalf: `feed add` and
//! `person add`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use icelock_base::{Result, text};
use icelock_contracts::Contract;
use icelock_landing::offline::Grouping;
use icelock_ops::declare::{Declaration, Section};
use icelock_review::Gate;
use icelock_site::{Mode, Source, TableName};
use icelock_trust::{PublicKey, Role, VerifyingKey};
use serde_json::{Value, json};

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
        /// Their public key: an OpenSSH .pub file, an OpenPGP key or an X.509 certificate. It is
        /// copied to keys/
        public_key: PathBuf,
        /// The subject of their certificate, if the key is the certificate of their CA
        #[arg(long, value_name = "NAME")]
        subject: Option<String>,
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
    /// The table that the feed's rows go into, as namespace.table. For samples of several tables,
    /// give only the namespace, which is otherwise the feed's name
    #[arg(long)]
    pub table: Option<String>,
    /// A pattern such as 'orders_*' for the names of its files, if a signer has several feeds
    #[arg(long = "match", value_name = "PATTERN")]
    pub name_pattern: Option<String>,
    /// The label of a delivery that states none, as a signed file without a manifest does. If a
    /// signer has an OpenPGP or X.509 key, it is the feed's label unless you give another
    #[arg(long, value_name = "LABEL")]
    pub default_label: Option<String>,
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
        subject,
        roles,
        clearance,
    } = command;
    let gate = context.gate()?;
    let given = VerifyingKey::read(&public_key, subject.as_deref())?;
    let key = given.public();
    let extension = public_key
        .extension()
        .filter(|_| key.needs_its_file())
        .unwrap_or("pub".as_ref());
    let path = format!("keys/{name}.{}", extension.display());
    let mut settings = vec![
        ("key", json!(path)),
        ("roles", json!(roles)),
        ("clearance", json!(clearance)),
    ];

    settings.extend(subject.map(|subject| ("subject", json!(subject))));

    // If the site already has this key in that file, the file is kept as it is, because it may have
    // its own comment.
    let file = match Source::read(gate.site().layout.root(), path.as_ref()) {
        Ok(existing) if !key.needs_its_file() && holds_key(&existing, &key) => existing,
        _ if key.is_ed25519() => Source::new(path, format!("{key}\n").into_bytes()),
        _ => Source::new(path, given.file()),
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
        name_pattern,
        mut default_label,
        label,
        signers,
        approvals,
        mode,
    } = feed;
    let gate = context.gate()?;
    let names_one_table = table.as_ref().is_some_and(|table| table.contains('.'));
    let preference = if names_one_table {
        Grouping::OneTable
    } else {
        Grouping::ByName
    };
    let Some(contract) = draft_contract(
        context,
        &samples,
        preference,
        gate.site().inspection.allow_unsandboxed,
    )?
    else {
        return Ok(Status::Refused);
    };

    let path = format!("contracts/{name}.odcs.yaml");
    let file = Source::new(&path, contract.into_bytes());
    let mut settings = vec![
        ("contract", json!(path)),
        tables_setting(&name, table.as_deref(), &Contract::objects(&file)?)?,
        ("label", json!(label)),
        ("signers", json!(signers)),
        ("approvals", json!(approvals)),
        ("mode", json!(mode)),
    ];
    let mut keys = signers
        .iter()
        .filter_map(|name| gate.site().people.get(name))
        .flat_map(|person| &person.keys);
    if keys.any(|held| held.key.needs_its_file()) {
        default_label.get_or_insert(label);
    }
    settings.extend(default_label.map(|label| ("default_label", json!(label))));
    settings.extend(name_pattern.map(|pattern| ("match", json!(pattern))));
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

/// Returns `table` or `tables` for a contract with these objects. `table` is what the user gave.
fn tables_setting(
    feed: &str,
    table: Option<&str>,
    objects: &[String],
) -> Result<(&'static str, Value)> {
    let identifier = |name: &str| {
        name.to_lowercase()
            .replace(|c: char| !c.is_ascii_alphanumeric(), "_")
    };
    let namespace = match table {
        Some(table) if table.contains('.') && objects.len() == 1 => {
            return Ok(("table", json!(table.parse::<TableName>()?)));
        }
        Some(table) => table.split('.').next().unwrap_or_default().to_owned(),
        None => identifier(feed),
    };
    let mut tables = serde_json::Map::new();
    for object in objects {
        let name: TableName = format!("{namespace}.{}", identifier(object)).parse()?;
        if objects.len() == 1 {
            return Ok(("table", json!(name)));
        }
        tables.insert(object.clone(), json!(name));
    }
    Ok(("tables", tables.into()))
}

fn holds_key(file: &Source, key: &PublicKey) -> bool {
    VerifyingKey::parse(&file.content, None).is_ok_and(|found| found.public() == *key)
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
