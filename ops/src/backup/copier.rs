//! Copying the files that all backups in one folder share.
//!
//! A file that the ledger knows is copied only if it has the digest that the ledger recorded, so
//! damage never replaces a sound copy.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use icelock_base::{Digest, Error, Monitor, Result, Task};
use icelock_lakehouse::{Table, TableRecord, TableRecords, table_folder};
use icelock_ledger::Originals;
use icelock_review::Gate;
use icelock_site::backup::BackupFolder;
use icelock_site::{TableName, Vault};
use icelock_store::{FileChecker, Store};

/// Copies the warehouse, the vault and the files that were set aside into a backup folder.
pub(super) struct Copier<'a> {
    gate: &'a Gate,
    folder: &'a BackupFolder,
    pub checker: FileChecker<'a>,
    /// The tables of which no new file may be copied.
    pub tables_being_purged: BTreeSet<TableName>,
    /// The files of each table that this backup needs.
    needed: BTreeMap<TableName, BTreeSet<String>>,
    pub copied: Copied,
    /// One message for each file that the ledger does not know, and that could not be read.
    pub unreadable: BTreeSet<String>,
}

/// The amount that has been copied.
#[derive(Default)]
pub(crate) struct Copied {
    pub files: u64,
    pub bytes: u64,
}

/// The files in one part of a backup folder that the new backup does not need.
pub(super) struct StaleFiles {
    pub store: Store,
    pub names: Vec<String>,
}

impl<'a> Copier<'a> {
    pub fn new(gate: &'a Gate, folder: &'a BackupFolder) -> Self {
        Self {
            gate,
            folder,
            checker: FileChecker::new(gate.monitor()),
            tables_being_purged: BTreeSet::new(),
            needed: BTreeMap::new(),
            copied: Copied::default(),
            unreadable: BTreeSet::new(),
        }
    }

    /// Copies the files that the tables have now. The tables are not kept locked, so they may
    /// change meanwhile.
    pub fn copy_tables_ahead(&mut self, names: &[TableName]) -> Result<()> {
        for name in names {
            // A table that cannot be read is reported later, by the audit of the site.
            let Some(table) = current_table(self.gate, name) else {
                continue;
            };

            let claim = TableRecord::read(&mut self.gate.ledger().read()?, &table.name)?;
            let known_snapshots = table
                .snapshot_ids()
                .into_iter()
                .filter(|id| claim.has_snapshot(*id));
            table.walk_files(known_snapshots, |file| {
                self.copy_table_file(&table.name, &table.files, file, &claim)
            })?;
        }
        Ok(())
    }

    /// Copies the tables as the ledger has them, and returns that version of each, unless no such
    /// version is left. The caller holds their locks.
    pub fn copy_tables(
        &mut self,
        names: &[TableName],
        claims: &TableRecords,
    ) -> Result<BTreeMap<TableName, Option<Table>>> {
        let mut tables = BTreeMap::new();
        for name in names {
            let claim = claims.tables.get(name).cloned().unwrap_or_default();
            tables.insert(name.clone(), self.copy_table(name, &claim)?);
        }
        Ok(tables)
    }

    /// Copies the vault, the files that were set aside, and other engines' tables in the warehouse.
    pub fn copy_other_files(&mut self, managed_tables: &[TableName]) -> Result<()> {
        let gate = self.gate;
        let layout = &gate.site().layout;
        self.copy_vault()?;

        let set_aside = layout.set_aside();
        let excluded = Vec::from_iter(
            self.tables_being_purged
                .iter()
                .map(|table| layout.foreign_files(table)),
        );
        let may_be_copied = |name: &str| {
            !excluded
                .iter()
                .any(|folder| set_aside.join(name).starts_with(folder))
        };
        self.copy_unrecorded(
            &Store::Folder(layout.set_aside()),
            &self.folder.set_aside(),
            may_be_copied,
        )?;

        if !gate.lakehouse().is_rest() {
            let is_foreign = |name: &str| split_table_path(name, managed_tables).is_none();
            self.copy_unrecorded(&layout.warehouse(), &self.folder.warehouse(), is_foreign)?;
        }
        Ok(())
    }

    /// Lists the files that the backup folder has, and that this backup does not need.
    pub fn stale_files(
        &self,
        managed_tables: &[TableName],
        originals: &Originals,
    ) -> Result<Vec<StaleFiles>> {
        let gate = self.gate;
        let layout = &gate.site().layout;

        let in_warehouse = if gate.lakehouse().is_rest() {
            BTreeMap::new()
        } else {
            layout.warehouse().list()?
        };
        let is_needed_in_warehouse = |name: &str| match split_table_path(name, managed_tables) {
            Some((table, file)) => self
                .needed
                .get(table)
                .is_some_and(|needed| needed.contains(file)),
            None => in_warehouse.contains_key(name),
        };

        let in_vault = gate.vault().store().list()?;
        let is_needed_in_vault = |name: &str| {
            let has_holder = digest_of_vault_file(name)
                .is_some_and(|digest| originals.holders(&digest).next().is_some());
            has_holder || in_vault.contains_key(name)
        };

        let set_aside = Store::Folder(layout.set_aside()).list()?;
        Ok(vec![
            find_stale(self.folder.warehouse(), is_needed_in_warehouse)?,
            find_stale(self.folder.vault(), is_needed_in_vault)?,
            find_stale(self.folder.set_aside(), |name| set_aside.contains_key(name))?,
        ])
    }

    fn copy_table(&mut self, name: &TableName, claim: &TableRecord) -> Result<Option<Table>> {
        let gate = self.gate;
        let copies = Vec::from_iter(
            self.folder
                .warehouses()
                .iter()
                .map(|warehouse| table_folder(warehouse, name)),
        );
        let versions = gate
            .lakehouse()
            .recorded_version(gate.ledger(), name, claim, &copies, &[]);
        gate.monitor().check_cancelled()?;

        // A table that cannot be read is left out, which the audits of the site and of the backup
        // both report.
        let table = versions.ok().and_then(|versions| versions.recorded);
        let source = match &table {
            Some(table) => table.files.clone(),
            None => gate.lakehouse().files_of(name),
        };

        let mut needed = BTreeSet::new();
        let mut copy_file = |file: &str| {
            needed.insert(file.to_owned());
            self.copy_table_file(name, &source, file, claim)
        };
        if let Some(table) = &table {
            table.walk_files(table.snapshot_ids(), &mut copy_file)?;
        }
        for file in claim.waiting.values().flat_map(|staging| staging.files()) {
            copy_file(&file.name)?;
        }

        self.needed.insert(name.clone(), needed);
        Ok(table)
    }

    /// Copies one file of a table. Returns the backup's folder for that table, if it now has a
    /// sound copy of the file.
    fn copy_table_file(
        &mut self,
        table: &TableName,
        source: &Store,
        name: &str,
        claim: &TableRecord,
    ) -> Result<Option<Store>> {
        let Some((file, _)) = claim.files.get(name) else {
            return Ok(None);
        };
        let target = table_folder(&self.folder.warehouse(), table);

        // A table that is being purged is not read, so only a copy that the backup has already can
        // count.
        let source = if self.tables_being_purged.contains(table) {
            &target
        } else {
            source
        };
        let has_sound_copy = self.copy_recorded(source, &target, name, &file.digest, file.bytes)?;
        if has_sound_copy {
            Ok(Some(target))
        } else {
            Ok(None)
        }
    }

    fn copy_vault(&mut self) -> Result<()> {
        let gate = self.gate;
        let originals = gate.landing().vault_holders()?;
        let source = gate.vault().store();
        let target = self.folder.vault();

        for (name, bytes) in source.list()? {
            if let Some(digest) = digest_of_vault_file(&name)
                && !originals.is_erased(&digest)
            {
                self.copy_recorded(source, &target, &name, &digest, bytes)?;
            }
        }
        self.copy_unrecorded(source, &target, |name| digest_of_vault_file(name).is_none())
    }

    /// Copies a file whose digest is known, unless `to` has a sound copy already. A copy that has
    /// decayed is made again. Returns whether `to` now has a sound copy.
    fn copy_recorded(
        &mut self,
        from: &Store,
        to: &Store,
        name: &str,
        digest: &Digest,
        bytes: u64,
    ) -> Result<bool> {
        let task = self.gate.monitor().task("backing up", bytes);
        if self.checker.damage(to, name, digest, &task)?.is_none() {
            return Ok(true);
        }

        let is_copied = self.checker.copy(
            [from, to],
            name,
            digest,
            &self.gate.site().layout.scratch(),
            &task,
        )?;
        if is_copied {
            self.copied.files += 1;
            self.copied.bytes += bytes;
        }
        Ok(is_copied)
    }

    /// Copies files whose digests the ledger does not know. One that cannot be read is noted, and
    /// left out.
    fn copy_unrecorded(
        &mut self,
        from: &Store,
        to: &Store,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let gate = self.gate;
        let note_unreadable = |cause: Error| {
            self.unreadable
                .insert(format!("a file was left out: {cause}"));
            Ok(())
        };

        let copied = copy_new_files(
            from,
            to,
            is_wanted,
            note_unreadable,
            &gate.site().layout.scratch(),
            gate.monitor(),
        )?;
        self.copied.files += copied.files;
        self.copied.bytes += copied.bytes;
        Ok(())
    }
}

/// Copies the wanted files that `to` lacks, going by their names and sizes. A file that vanishes
/// meanwhile was not needed. `on_unreadable` decides whether to go on after a file that cannot be
/// read.
pub(crate) fn copy_new_files(
    from: &Store,
    to: &Store,
    is_wanted: impl Fn(&str) -> bool,
    mut on_unreadable: impl FnMut(Error) -> Result<()>,
    scratch: &Path,
    monitor: &Monitor,
) -> Result<Copied> {
    let mut wanted = from.list()?;
    let present = to.list()?;
    wanted.retain(|name, bytes| {
        is_wanted(name) && present.get(name) != Some(bytes) && !name.ends_with(".part")
    });

    // Whoever can write to a bucket chooses its keys, so a name must not be able to lead out of the
    // target.
    wanted.retain(|name, _| {
        Path::new(name)
            .components()
            .all(|part| matches!(part, Component::Normal(_)))
    });

    let task = monitor.task("copying", wanted.values().sum());
    let mut copied = Copied::default();
    for (name, bytes) in wanted {
        match from.copy_to(to, &name, scratch) {
            Ok(true) => {
                copied.files += 1;
                copied.bytes += bytes;
            }
            Ok(false) => {}
            // The fault may lie with either side. If the source can be read, it lies with the
            // target.
            Err(fault) => match from.digest(&name, &Task::unwatched()) {
                Ok(_) => return Err(fault),
                Err(cause) => on_unreadable(cause)?,
            },
        }
        task.advance(bytes)?;
    }
    Ok(copied)
}

/// Returns a table as it is now, or `None` if it is missing or cannot be read. The table is locked
/// for a moment, which records what a dead process had committed.
fn current_table(gate: &Gate, name: &TableName) -> Option<Table> {
    match gate.lakehouse().begin(name, gate.ledger(), gate.monitor()) {
        Ok(Some(transaction)) => Some(transaction.table),
        Ok(None) | Err(_) => None,
    }
}

/// Lists the files of `store` that are not needed, and the drafts that a crash has left there.
fn find_stale(store: Store, is_needed: impl Fn(&str) -> bool) -> Result<StaleFiles> {
    let names = store
        .list()?
        .into_keys()
        .filter(|name| !is_needed(name) || name.ends_with(".part"))
        .collect();
    Ok(StaleFiles { store, names })
}

/// Returns the digest by which a file of the vault is named. The file with the vault's version, and
/// the notes of other checksums, have none.
fn digest_of_vault_file(name: &str) -> Option<Digest> {
    let (_, hex) = name.split_once('/')?;
    Digest::from_hex(hex).filter(|digest| Vault::name(digest) == name)
}

/// Splits the name of a file in the warehouse into its table, and its name within that table's
/// folder. Returns `None` if it belongs to none of `tables`.
fn split_table_path<'t, 'n>(
    name: &'n str,
    tables: &'t [TableName],
) -> Option<(&'t TableName, &'n str)> {
    let (namespace, rest) = name.split_once('/')?;
    let (table_name, file) = rest.split_once('/')?;
    let table = tables
        .iter()
        .find(|table| table.namespace() == namespace && table.name() == table_name)?;
    Some((table, file))
}
