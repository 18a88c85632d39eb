//! From `state/` to the servers that `[storage]` names. Each step can be repeated.

use std::path::Path;

use icelock_audit::verify::{Audit, verify};
use icelock_base::{Error, Monitor, Result, text};
use icelock_lakehouse::Lakehouse;
use icelock_ledger::{Entry, Event, EventKind, Ledger};
use icelock_review::{Gate, Viewer, Writer};
use icelock_site::{Layout, TableName, durable};
use serde::Serialize;
use tokio::runtime::Handle;

use super::backup::copy_new;
use crate::backup::own_tables;
use crate::restore::adopt_tables;

#[derive(Debug, Serialize)]
pub struct Moved {
    /// By their names under `state/`.
    pub parts: Vec<String>,
    pub audit: Audit,
    /// Other engines' tables. The catalog still has them where they were.
    pub not_moved: Vec<TableName>,
}

pub fn move_to_servers(folder: &Path, runtime: &Handle, monitor: &Monitor) -> Result<Moved> {
    Gate::require_restored(folder)?;
    let target = Layout::find(folder)?;
    let (alone, source, mark) =
        (target.claim_exclusive_access()?, Layout::embedded(target.root()), target.unfinished_move());
    let open = |layout: &Layout| {
        let (gate, alone) = (Gate::open_as_it_is(layout, runtime, monitor.clone())?, alone.try_clone()?);
        gate.adopt_claim(alone);
        gate.recorder()?;
        Ok::<_, Error>(gate)
    };
    if !mark.exists() {
        require_room(&target)?;
        require_settled(&open(&target.before_the_move())?.writer()?)?;
        durable::write(&mark, target.unmoved_parts().join(" ").as_bytes())?;
    }
    let (parts, left) =
        (Vec::from_iter(fs_err::read_to_string(&mark)?.split(' ').map(str::to_owned)), target.unmoved_parts());
    for (name, from, to) in
        [("vault", source.vault(), target.vault()), ("warehouse", source.warehouse(), target.warehouse())]
    {
        left.contains(&name).then(|| copy_new([&from, &to], |_| true, Err, &target.scratch(), monitor)).transpose()?;
    }
    if left.contains(&"ledger.db") {
        Lakehouse::open(&source, runtime.clone())?.copy_catalog_to(target.catalog())?;
        Ledger::open(&source)?.copy_to(target.ledger())?;
    }
    let moved = target.moved();
    durable::create_private_folder(&moved)?;
    for name in left {
        fs_err::rename(target.state().join(name), moved.join(name))?;
    }
    durable::sync_folder(&moved).and_then(|()| durable::sync_folder(&target.state()))?;

    let gate = open(&target)?;
    let not_moved = if parts.iter().any(|part| part == "warehouse") { adopt_tables(&gate, false)? } else { Vec::new() };
    gate.recorder()?.write(|transaction| {
        match transaction.last(EventKind::Moved)?.map(|recorded| recorded.entry.event) {
            Some(Event::Moved { parts: recorded }) if recorded == parts => Ok(()),
            _ => transaction.append(Entry::new(Event::Moved { parts: parts.clone() })),
        }
    })?;
    let audit = verify(&gate, Viewer::Administrator, None)?;
    durable::remove_file(&mark).map(|()| Moved { parts, audit, not_moved })
}

/// That nothing is half done, and that the audit verifies.
pub(super) fn require_settled(gate: &Writer<'_>) -> Result<()> {
    if let Some((id, fault)) = gate.recovery.faults.last() {
        return Err(fault.clone().at(format_args!("{id} must be finished first")));
    }
    // Taking a turn records what a dead process had committed.
    own_tables(gate)?
        .iter()
        .try_for_each(|name| gate.lakehouse().begin(name, gate.ledger(), gate.monitor()).map(drop))?;
    match &verify(gate, Viewer::Administrator, None)?.problems[..] {
        [] => Ok(()),
        problems => Err(Error::refused(format!(
            "the audit finds {}, so nothing was changed",
            text::counted(problems.len(), "problem")
        ))
        .hint("`icelock audit verify` lists them; before a move, run it without the new settings")),
    }
}

fn require_room(target: &Layout) -> Result<()> {
    let left = target.unmoved_parts();
    if left.is_empty() {
        return Err(Error::invalid("[storage] in icelock.toml names no server for anything that is in state/")
            .hint("set `database`, `warehouse` or `vault` there first"));
    } else if target.storage().catalog.is_some() && left != ["vault"] {
        return Err(Error::invalid("a REST catalog cannot take in a table's past")
            .hint("move to the SQL catalog in PostgreSQL instead"));
    }
    let taken = |place: &dyn std::fmt::Display| {
        Err(Error::refused(format!("{place} is in use, and nothing is overwritten")).hint("name an empty one"))
    };
    for (name, store) in [("vault", target.vault()), ("warehouse", target.warehouse())] {
        if left.contains(&name) && !store.list()?.is_empty() {
            return taken(&store);
        }
    }
    if left.contains(&"ledger.db") && Ledger::exists_in(target.ledger())? { taken(&target.ledger()) } else { Ok(()) }
}
