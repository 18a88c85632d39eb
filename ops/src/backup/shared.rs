//! The files that all backups in one place share. One is copied only if it has the digest that the ledger recorded,
//! so damage never replaces a sound copy.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path};

use icelock_base::{Digest, Error, Monitor, Result, Task};
use icelock_lakehouse::{Claim, Table, folder_in};
use icelock_ledger::Originals;
use icelock_review::Gate;
use icelock_site::{TableName, Vault};
use icelock_store::{FileChecker, Store};

use super::BackupFolder;

pub(super) struct Copier<'a> {
    gate: &'a Gate,
    place: &'a BackupFolder,
    pub files: FileChecker<'a>,
    /// Tables of which no new file is copied.
    pub closed: BTreeSet<TableName>,
    /// The files of each table that this backup needs.
    needed: BTreeMap<TableName, BTreeSet<String>>,
    pub copied_files: u64,
    pub copied_bytes: u64,
    /// Why files that the ledger does not know could not be read.
    pub unreadable: BTreeSet<String>,
}

impl<'a> Copier<'a> {
    pub fn new(gate: &'a Gate, place: &'a BackupFolder) -> Self {
        let files = FileChecker::new(gate.monitor());
        Self {
            gate,
            place,
            files,
            closed: BTreeSet::new(),
            needed: BTreeMap::new(),
            copied_files: 0,
            copied_bytes: 0,
            unreadable: BTreeSet::new(),
        }
    }

    /// For a table that may change meanwhile.
    pub fn copy_ahead(&mut self, table: &Table) -> Result<()> {
        let claim = Claim::of(&mut self.gate.ledger().read()?, &table.name)?;
        let known = table.snapshot_ids().into_iter().filter(|id| claim.knows(*id));
        table.walk(known, |file| self.copy_of(&table.name, &table.files, file, &claim)).map(drop)
    }

    /// Returns the table as the ledger has it, unless no such version is left. The caller holds its lock.
    pub fn copy_table(&mut self, name: &TableName, claim: &Claim) -> Result<Option<Table>> {
        // One that cannot be read is left out, which the audits of the site and of the backup both say.
        let copies = Vec::from_iter(self.place.warehouses().iter().map(|warehouse| folder_in(warehouse, name)));
        let versions = self.gate.lakehouse().recorded_version(self.gate.ledger(), name, claim, &copies, &[]);
        self.gate.monitor().check_cancelled()?;
        let table = versions.ok().and_then(|versions| versions.recorded);
        let source = table.as_ref().map_or_else(|| self.gate.lakehouse().files_of(name), |table| table.files.clone());
        let mut needed = BTreeSet::new();
        let mut find = |file: &str| {
            needed.insert(file.to_owned());
            self.copy_of(name, &source, file, claim)
        };
        if let Some(table) = &table {
            table.walk(table.snapshot_ids(), &mut find)?;
        }
        for file in claim.waiting.values().flat_map(|staging| staging.files()) {
            find(&file.name)?;
        }
        self.needed.insert(name.clone(), needed);
        Ok(table)
    }

    /// The vault, what was set aside, and other engines' tables in the warehouse.
    pub fn copy_the_rest(&mut self, ours: &[TableName]) -> Result<()> {
        let gate = self.gate;
        let originals = gate.landing().vault_holders()?;
        let (vault, copy) = (gate.vault().store(), self.place.vault());
        for (name, bytes) in vault.list()? {
            if let Some(digest) = digest_in(&name).filter(|digest| !originals.is_erased(digest)) {
                self.copy_exactly([vault, &copy], &name, &digest, bytes)?;
            }
        }
        self.copy_unrecorded([vault, &copy], |name| digest_in(name).is_none())?;
        let layout = &gate.site().layout;
        let is_open = {
            let closed = Vec::from_iter(self.closed.iter().map(|table| layout.foreign_files(table)));
            move |name: &str| closed.iter().all(|folder| !layout.set_aside().join(name).starts_with(folder))
        };
        self.copy_unrecorded([&Store::Folder(layout.set_aside()), &self.place.set_aside()], is_open)?;
        if !gate.lakehouse().is_rest() {
            self.copy_unrecorded([&layout.warehouse(), &self.place.warehouse()], |name| {
                owner_of(name, ours).is_none()
            })?;
        }
        Ok(())
    }

    /// What the place has and this backup does not need, by folder.
    pub fn stale(&self, ours: &[TableName], originals: &Originals) -> Result<Vec<(Store, Vec<String>)>> {
        let gate = self.gate;
        let layout = &gate.site().layout;
        let others = if gate.lakehouse().is_rest() { BTreeMap::new() } else { layout.warehouse().list()? };
        let is_in_warehouse = |name: &str| match owner_of(name, ours) {
            Some((table, file)) => self.needed.get(table).is_some_and(|needed| needed.contains(file)),
            None => others.contains_key(name),
        };
        let in_vault = gate.vault().store().list()?;
        let is_in_vault = |name: &str| match digest_in(name) {
            Some(digest) if originals.holders(&digest).next().is_some() => true,
            _ => in_vault.contains_key(name),
        };
        let set_aside = Store::Folder(layout.set_aside()).list()?;

        Ok(vec![
            unneeded(self.place.warehouse(), is_in_warehouse)?,
            unneeded(self.place.vault(), is_in_vault)?,
            unneeded(self.place.set_aside(), |name| set_aside.contains_key(name))?,
        ])
    }

    /// The place's folder of the table, if that has a sound copy of the file now.
    fn copy_of(&mut self, table: &TableName, source: &Store, name: &str, claim: &Claim) -> Result<Option<Store>> {
        let Some((file, _)) = claim.files.get(name) else { return Ok(None) };
        let copy = folder_in(&self.place.warehouse(), table);
        let source = if self.closed.contains(table) { &copy } else { source };
        let is_there = self.copy_exactly([source, &copy], name, &file.digest, file.bytes)?;
        Ok(is_there.then_some(copy))
    }

    /// A copy that has decayed is made again. Returns whether there is a sound one.
    fn copy_exactly(&mut self, [from, to]: [&Store; 2], name: &str, digest: &Digest, bytes: u64) -> Result<bool> {
        let task = self.gate.monitor().task("backing up", bytes);
        if self.files.damage(to, name, digest, &task)?.is_none() {
            return Ok(true);
        }
        let is_copied = self.files.copy([from, to], name, digest, &self.gate.site().layout.scratch(), &task)?;
        if is_copied {
            self.copied_files += 1;
            self.copied_bytes += bytes;
        }
        Ok(is_copied)
    }

    fn copy_unrecorded(&mut self, stores: [&Store; 2], is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        let note = |cause: Error| {
            self.unreadable.insert(format!("a file was left out: {cause}"));
            Ok(())
        };
        let (files, bytes) =
            copy_new(stores, is_wanted, note, &self.gate.site().layout.scratch(), self.gate.monitor())?;
        self.copied_files += files;
        self.copied_bytes += bytes;
        Ok(())
    }
}

/// Copies the files that `to` lacks, by name and size, and returns how many files and bytes. One that vanishes
/// meanwhile was not needed.
pub fn copy_new(
    [from, to]: [&Store; 2],
    is_wanted: impl Fn(&str) -> bool,
    mut on_unreadable: impl FnMut(Error) -> Result<()>,
    scratch: &Path,
    monitor: &Monitor,
) -> Result<(u64, u64)> {
    let (mut wanted, present) = (from.list()?, to.list()?);
    wanted.retain(|name, bytes| is_wanted(name) && present.get(name) != Some(bytes) && !name.ends_with(".part"));
    // Whoever can write to a bucket chooses its keys.
    wanted.retain(|name, _| Path::new(name).components().all(|part| matches!(part, Component::Normal(_))));
    let task = monitor.task("copying", wanted.values().sum());
    let mut copied = (0, 0);
    for (name, bytes) in wanted {
        match from.copy_to(to, &name, scratch) {
            Ok(true) => copied = (copied.0 + 1, copied.1 + bytes),
            Ok(false) => {}
            // The fault may lie with either side.
            Err(fault) => match from.digest(&name, &Task::unwatched()) {
                Ok(_) => return Err(fault),
                Err(cause) => on_unreadable(cause)?,
            },
        }
        task.advance(bytes)?;
    }
    Ok(copied)
}

fn unneeded(folder: Store, is_needed: impl Fn(&str) -> bool) -> Result<(Store, Vec<String>)> {
    let names = folder.list()?.into_keys().filter(|name| !is_needed(name) || name.ends_with(".part")).collect();
    Ok((folder, names))
}

/// Of a file in the vault. Its version, and its notes of other checksums, have none.
fn digest_in(name: &str) -> Option<Digest> {
    Digest::from_hex(name.split_once('/')?.1).filter(|digest| Vault::name(digest) == name)
}

/// Of a file in the warehouse: its table, and its name there.
fn owner_of<'t, 'n>(name: &'n str, tables: &'t [TableName]) -> Option<(&'t TableName, &'n str)> {
    let (namespace, rest) = name.split_once('/')?;
    let (table, file) = rest.split_once('/')?;
    Some((tables.iter().find(|ours| ours.namespace() == namespace && ours.name() == table)?, file))
}
