//! Moving a site from `state/` to the servers that `[storage]` names.
//!
//! Each step can be repeated, so a move that was interrupted is finished by running it again.

use std::fmt::Display;
use std::path::Path;

use icelock_audit::verify::{Audit, verify};
use icelock_base::{Error, Monitor, Result, text};
use icelock_lakehouse::Lakehouse;
use icelock_ledger::{Entry, Event, EventKind, Ledger};
use icelock_review::{Gate, Viewer, Writer};
use icelock_site::{Layout, TableName, durable};
use serde::Serialize;
use tokio::runtime::Handle;

use crate::backup::{copy_new_files, managed_tables};
use crate::restore::{OnDamage, adopt_tables};

/// The result of a move.
#[derive(Debug, Serialize)]
pub struct Moved {
    /// The parts that were moved, by their names under `state/`.
    pub parts: Vec<String>,
    pub audit: Audit,
    /// Other engines' tables, which the catalog still has where they were.
    pub not_moved: Vec<TableName>,
}

/// Moves each part of the site in `folder` for which `[storage]` names a server. No other process
/// may be at work on it.
pub fn move_to_servers(folder: &Path, runtime: &Handle, monitor: &Monitor) -> Result<Moved> {
    Gate::require_restored(folder)?;
    let target = Layout::find(folder)?;
    let exclusive_claim = target.claim_exclusive_access()?;

    // The marker lists the parts that are to move, and keeps other commands out until the move is
    // finished.
    let marker = target.unfinished_move();
    if !marker.exists() {
        require_empty_servers(&target)?;
        let gate = open_gate(
            &target.before_the_move(),
            &exclusive_claim,
            runtime,
            monitor,
        )?;
        require_settled(&gate.writer()?)?;
        drop(gate);
        durable::write(&marker, target.unmoved_parts().join(" ").as_bytes())?;
    }
    let parts = Vec::from_iter(
        fs_err::read_to_string(&marker)?
            .split(' ')
            .map(str::to_owned),
    );

    let unmoved = target.unmoved_parts();
    copy_to_servers(&target, &unmoved, runtime, monitor)?;
    retire_local_copies(&target, &unmoved)?;

    let gate = open_gate(&target, &exclusive_claim, runtime, monitor)?;
    let has_moved_warehouse = parts.iter().any(|part| part == "warehouse");
    let not_moved = if has_moved_warehouse {
        adopt_tables(&gate, OnDamage::Fail)?
    } else {
        Vec::new()
    };
    record_move(&gate, &parts)?;

    let audit = verify(&gate, Viewer::Administrator, None)?;
    durable::remove_file(&marker)?;
    Ok(Moved {
        parts,
        audit,
        not_moved,
    })
}

/// Fails if any request is half done, or if the audit finds a problem.
pub(crate) fn require_settled(gate: &Writer<'_>) -> Result<()> {
    if let Some((id, fault)) = gate.recovery.faults.last() {
        return Err(fault
            .clone()
            .at(format_args!("{id} must be finished first")));
    }

    // Locking a table for a moment records what a dead process had committed.
    for name in managed_tables(gate)? {
        gate.lakehouse()
            .begin(&name, gate.ledger(), gate.monitor())?;
    }

    let audit = verify(gate, Viewer::Administrator, None)?;
    if audit.problems.is_empty() {
        return Ok(());
    }
    let problems = text::counted(audit.problems.len(), "problem");
    Err(Error::refused(format!(
        "the audit finds {problems}, so nothing was changed"
    ))
    .hint("`icelock audit verify` lists them; before a move, run it without the new settings"))
}

/// Opens the site under `layout` for writing, with the claim that this process already has.
fn open_gate(
    layout: &Layout,
    exclusive_claim: &fs_err::File,
    runtime: &Handle,
    monitor: &Monitor,
) -> Result<Gate> {
    let gate = Gate::open_unchecked(layout, runtime, monitor.clone())?;
    gate.adopt_claim(exclusive_claim.try_clone()?);
    gate.recorder()?;
    Ok(gate)
}

/// Fails unless there is something to move, and each server that is to take a part can do so and is
/// empty.
fn require_empty_servers(target: &Layout) -> Result<()> {
    let unmoved = target.unmoved_parts();
    if unmoved.is_empty() {
        return Err(Error::invalid(
            "[storage] in icelock.toml names no server for anything that is in state/",
        )
        .hint("set `database`, `warehouse` or `vault` there first"));
    }
    if target.storage().catalog.is_some() && unmoved != ["vault"] {
        return Err(
            Error::invalid("a REST catalog cannot take in a table's past")
                .hint("move to the SQL catalog in PostgreSQL instead"),
        );
    }

    for (name, store) in [("vault", target.vault()), ("warehouse", target.warehouse())] {
        if unmoved.contains(&name) && !store.list()?.is_empty() {
            return Err(in_use_error(store));
        }
    }
    if unmoved.contains(&"ledger.db") && Ledger::exists_in(target.ledger())? {
        return Err(in_use_error(target.ledger()));
    }
    Ok(())
}

fn in_use_error(place: impl Display) -> Error {
    Error::refused(format!("{place} is in use, and nothing is overwritten"))
        .hint("name an empty one")
}

/// Copies the `unmoved` parts from `state/` to their servers. The catalog goes with the ledger.
fn copy_to_servers(
    target: &Layout,
    unmoved: &[&str],
    runtime: &Handle,
    monitor: &Monitor,
) -> Result<()> {
    let source = Layout::embedded(target.root());
    if unmoved.contains(&"vault") {
        copy_new_files(
            &source.vault(),
            &target.vault(),
            |_| true,
            Err,
            &target.scratch(),
            monitor,
        )?;
    }
    if unmoved.contains(&"warehouse") {
        copy_new_files(
            &source.warehouse(),
            &target.warehouse(),
            |_| true,
            Err,
            &target.scratch(),
            monitor,
        )?;
    }
    if unmoved.contains(&"ledger.db") {
        Lakehouse::open(&source, runtime.clone())?.copy_catalog_to(target.catalog())?;
        Ledger::open(&source)?.copy_to(target.ledger())?;
    }
    Ok(())
}

/// Renames the local copies of these parts into `state/moved/`, after which the parts count as
/// moved.
fn retire_local_copies(target: &Layout, parts: &[&str]) -> Result<()> {
    let moved = target.moved();
    durable::create_private_folder(&moved)?;
    for name in parts {
        fs_err::rename(target.state().join(name), moved.join(name))?;
    }

    durable::sync_folder(&moved)?;
    durable::sync_folder(&target.state())
}

/// Records the move on the ledger, unless an interrupted run has done so already.
fn record_move(gate: &Gate, parts: &[String]) -> Result<()> {
    gate.recorder()?.write(|transaction| {
        let last = transaction
            .last(EventKind::Moved)?
            .map(|recorded| recorded.entry.event);
        if let Some(Event::Moved {
            parts: recorded_parts,
        }) = last
            && recorded_parts == parts
        {
            return Ok(());
        }
        transaction.append(Entry::new(Event::Moved {
            parts: parts.to_vec(),
        }))
    })
}
