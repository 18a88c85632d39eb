//! Where a delivery lies outside its table: in the vault, in backups, and in what a repair or a move has left.

use std::collections::BTreeSet;
use std::path::PathBuf;

use icelock_base::Result;
use icelock_lakehouse::{folder_in, origins_in};
use icelock_ledger::{Event, EventKind, Request, RequestId};
use icelock_site::{TableName, Vault, durable};
use icelock_store::Store;

use crate::Changer;
use crate::retract::origin_test;

/// Other engines' files that a repair has set aside.
#[derive(Default)]
pub(super) struct ForeignCopies {
    /// They hold rows of the deliveries.
    pub tainted: Vec<PathBuf>,
    /// They are not Parquet, so that is not known.
    pub unreadable: usize,
}

/// Those of its tombstones' files that nothing has come to need since.
pub(crate) fn erase_from_vault(changer: &Changer<'_>, purge: RequestId) -> Result<()> {
    let holders = changer.landing.vault_holders()?;
    let tombstones = changer.ledger.read()?.all(EventKind::Erased, None)?;
    let mut names = BTreeSet::new();
    for recorded in tombstones {
        if let Event::Erased(erasure) = recorded.entry.event
            && erasure.by == Some(purge)
        {
            names.extend(erasure.vault.iter().filter(|file| holders.is_erased(file)).map(Vault::name));
        }
    }
    changer.site.layout.locks().confirm()?;
    changer.vault.store().delete(&names)?;
    changer.vault.store().erase_old_versions()?;
    Store::Folder(changer.site.layout.moved().join("vault")).delete(&names)
}

pub(crate) fn erase_other_copies(
    changer: &Changer<'_>,
    table: Option<&TableName>,
    deliveries: &[Request],
) -> Result<()> {
    for path in left_by_the_move(changer, table, deliveries)? {
        if path.is_dir() { durable::remove_folder(&path)? } else { durable::remove_file(&path)? }
    }
    foreign_copies(changer, table, deliveries)?.tainted.iter().try_for_each(|path| durable::remove_file(path))
}

/// The old ledger and the old copy of the table, if any of the deliveries came before a move.
pub(crate) fn left_by_the_move(
    changer: &Changer<'_>,
    table: Option<&TableName>,
    deliveries: &[Request],
) -> Result<Vec<PathBuf>> {
    let first = first_entry_of(changer, deliveries)?;
    let moved = changer.site.layout.moved();
    let warehouse = Store::Folder(moved.join("warehouse"));
    let mut paths = Vec::new();
    for recorded in changer.ledger.read()?.all(EventKind::Moved, None)? {
        let Event::Moved { parts } = recorded.entry.event else { continue };
        let has_moved = |name: &str| recorded.position > first && parts.iter().any(|part| part == name);
        if has_moved("ledger.db") {
            paths.push(moved.join("ledger.db"));
        }
        if let Some(table) = table.filter(|_| has_moved("warehouse")) {
            paths.extend(folder_in(&warehouse, table).folder().map(PathBuf::from));
        }
    }
    paths.retain(|path| path.exists());
    Ok(paths)
}

pub(crate) fn foreign_copies(
    changer: &Changer<'_>,
    table: Option<&TableName>,
    deliveries: &[Request],
) -> Result<ForeignCopies> {
    let mut copies = ForeignCopies::default();
    let Some(table) = table else { return Ok(copies) };
    let layout = &changer.site.layout;
    let is_from = origin_test(changer, deliveries)?;
    // Another engine can copy rows into any table. Only in their own does another site's name stand for a delivery.
    for name in durable::files_under(&layout.all_foreign_files())?.into_keys() {
        let path = layout.all_foreign_files().join(name);
        let is_own = path.starts_with(layout.foreign_files(table));
        let is_spill = |origin: &String| is_from(origin) && (is_own || !origin.contains(':'));
        match origins_in(&path) {
            Some(origins) if origins.iter().any(is_spill) => copies.tainted.push(path),
            Some(_) => {}
            None => copies.unreadable += 1,
        }
    }
    Ok(copies)
}

/// The places that were backed up to since the first of them came.
pub(crate) fn backups_with(changer: &Changer<'_>, deliveries: &[Request]) -> Result<Vec<String>> {
    let first = first_entry_of(changer, deliveries)?;
    let mut paths = BTreeSet::new();
    for recorded in changer.ledger.read()?.all(EventKind::BackedUp, None)? {
        if let Event::BackedUp { path } = recorded.entry.event
            && recorded.position > first
        {
            paths.insert(path);
        }
    }
    Ok(paths.into_iter().collect())
}

/// A position, since a clock may have been wrong.
fn first_entry_of(changer: &Changer<'_>, deliveries: &[Request]) -> Result<u64> {
    let mut first = u64::MAX;
    for delivery in deliveries {
        let history = changer.ledger.read()?.history(delivery.id)?;
        first = history.first().map_or(first, |opening| opening.position.min(first));
    }
    Ok(first)
}
