//! Writing the configuration for the administrator.

use icelock_review::{Declaration, Gate};
use icelock_site::Source;
use icelock_trust::{PublicKey, Result, text};
use serde_json::json;

use super::contract::draft;
use crate::cli::{NewFeed, PersonCommand};
use crate::context::{Context, Status};
use crate::terminal;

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
    let declared = gate.declare(declaration)?;
    context
        .print(&declared, |declared| declared.permits.iter().map(|permit| text::printable(permit) + "\n").collect())?;
    terminal::note(&format!("Wrote {}.", text::list(&declared.written)));
    declared.change.iter().for_each(|id| terminal::note(&format!("None of this is in force until {id} is approved.")));
    Ok(Status::Done)
}
