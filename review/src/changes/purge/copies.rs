//! Where a delivery lies outside its table: in the vault, in backups, and in what a repair or a move has left.

use std::collections::BTreeSet;
use std::path::PathBuf;

use icelock_lakehouse::{folder_in, origins_in};
use icelock_ledger::{Event, Request, RequestId};
use icelock_site::{TableName, Vault, durable};
use icelock_store::Store;
use icelock_trust::Result;

use crate::Gate;

/// Other engines' files that a repair has set aside.
#[derive(Default)]
pub(super) struct ForeignCopies {
    /// They hold rows of the deliveries.
    pub tainted: Vec<PathBuf>,
    /// They are not Parquet, so that is not known.
    pub unreadable: usize,
}

impl Gate {
    /// Those of its tombstones' files that nothing has come to need since.
    pub(super) fn erase_from_vault(&self, purge: RequestId) -> Result<()> {
        let holders = self.landing().vault_holders()?;
        let tombstones = self.ledger.read()?.all("erased", None)?;
        let mut names = BTreeSet::new();
        for recorded in tombstones {
            if let Event::Erased(erasure) = recorded.entry.event
                && erasure.by == Some(purge)
            {
                names.extend(erasure.vault.iter().filter(|file| holders.is_erased(file)).map(Vault::name));
            }
        }
        self.site().layout.locks().confirm()?;
        self.vault.store().delete(&names)?;
        self.vault.store().erase_old_versions()?;
        Store::Folder(self.site().layout.moved().join("vault")).delete(&names)
    }

    pub(super) fn erase_other_copies(&self, table: Option<&TableName>, deliveries: &[Request]) -> Result<()> {
        for path in self.left_by_the_move(table, deliveries)? {
            if path.is_dir() { durable::remove_folder(&path)? } else { durable::remove_file(&path)? }
        }
        self.foreign_copies(table, deliveries)?.tainted.iter().try_for_each(|path| durable::remove_file(path))
    }

    /// The old ledger and the old copy of the table, if any of the deliveries came before a move.
    pub(super) fn left_by_the_move(&self, table: Option<&TableName>, deliveries: &[Request]) -> Result<Vec<PathBuf>> {
        let first = self.first_entry_of(deliveries)?;
        let moved = self.site().layout.moved();
        let warehouse = Store::Folder(moved.join("warehouse"));
        let mut paths = Vec::new();
        for recorded in self.ledger.read()?.all("moved", None)? {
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

    pub(super) fn foreign_copies(&self, table: Option<&TableName>, deliveries: &[Request]) -> Result<ForeignCopies> {
        let mut copies = ForeignCopies::default();
        let Some(table) = table else { return Ok(copies) };
        let layout = &self.site().layout;
        let is_from = self.is_from(deliveries)?;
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
    pub(super) fn backups_with(&self, deliveries: &[Request]) -> Result<Vec<String>> {
        let first = self.first_entry_of(deliveries)?;
        let mut paths = BTreeSet::new();
        for recorded in self.ledger.read()?.all("backed_up", None)? {
            if let Event::BackedUp { path } = recorded.entry.event
                && recorded.position > first
            {
                paths.insert(path);
            }
        }
        Ok(paths.into_iter().collect())
    }

    /// A position, since a clock may have been wrong.
    fn first_entry_of(&self, deliveries: &[Request]) -> Result<u64> {
        let mut first = u64::MAX;
        for delivery in deliveries {
            let history = self.ledger.read()?.history(delivery.id)?;
            first = history.first().map_or(first, |opening| opening.position.min(first));
        }
        Ok(first)
    }
}
