//! Commits a repair, which puts back what the ledger recorded. It is the only commit that does not
//! go on from the version that the catalog has.

use std::collections::{BTreeSet, HashMap};

use iceberg::TableUpdate;
use iceberg::spec::{Snapshot, SnapshotReference};
use icelock_base::{Error, Monitor, Result};
use icelock_ledger::{Approved, Ledger, write_id_of_file};
use icelock_site::Lock;
use icelock_store::durable;
use serde_json::json;

use crate::catalog::Catalog;
use crate::commit::{Attempt, missing_table_error};
use crate::rebuild::renumber_snapshot;
use crate::snapshot::with_row_range;
use crate::{Lakehouse, Rebuilt, Table, TableTransaction};

impl Lakehouse {
    /// Begins a table transaction on a table that is damaged. `recorded` is the version of its
    /// metadata that the ledger vouches for, and `lock` is the table's lock.
    pub fn begin_repair<'a>(
        &'a self,
        recorded: Table,
        lock: Lock,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
    ) -> Result<TableTransaction<'a>> {
        let last = ledger.read()?.last_commit(&recorded.name)?;
        Ok(TableTransaction {
            table: recorded,
            last,
            lakehouse: self,
            ledger,
            monitor,
            _table_lock: lock,
        })
    }
}

impl TableTransaction<'_> {
    /// Makes a rebuilt table the catalog's version. `current` is what the catalog has now, if that
    /// can be read.
    pub fn commit_repair(
        &mut self,
        _repair: &Approved,
        current: Option<&Table>,
        rebuilt: Rebuilt,
    ) -> Result<()> {
        self.lakehouse.require_sound_clock()?;
        // An index may have been built from a file while that was damaged.
        if let Some(folder) = self.lakehouse.layout.key_indexes(&self.table.name) {
            durable::remove_folder(&folder)?;
        }
        let table = rebuilt.table;
        let name = &table.name;

        let (base, after) = match &*self.lakehouse.catalog {
            Catalog::Sql(catalog) => {
                catalog.replace_if_lost()?;
                let pointer = match current {
                    Some(current) => current.pointer.clone(),
                    None => catalog.pointer(name)?,
                };
                (
                    Table {
                        pointer,
                        ..table.clone()
                    },
                    table.with_sequence_numbers_after(current)?,
                )
            }
            Catalog::Rest(_) => {
                let Some(current) = current else {
                    return Err(missing_table_error(name));
                };
                (current.clone(), current.apply(current.updates_to(&table)?)?)
            }
        };

        match self.install_over(&base, after, rebuilt.change)? {
            Attempt::Done(()) => Ok(()),
            Attempt::Conflict => Err(Error::fault(format!(
                "{name} changed while it was being repaired"
            ))
            .hint("stop the engine that writes to it; the repair then goes on")),
        }
    }
}

impl Table {
    /// Returns the data files in the table's location that icelock did not write. `snapshots` are
    /// those that other engines made, and `is_ours` tells whether the ledger knows a file.
    pub fn foreign_files(
        &self,
        snapshots: &BTreeSet<i64>,
        is_ours: impl Fn(&str) -> bool,
    ) -> Result<BTreeSet<String>> {
        // The other engine's metadata may be lost or wrong, so a file also counts if it is not
        // named like ours.
        let reachable = self.reachable_files(snapshots.iter().copied(), |_| Ok(()))?;
        let is_foreign = |name: &String| {
            let is_data = !name.starts_with("metadata/") && !name.ends_with(".part");
            is_data
                && !is_ours(name)
                && (reachable.contains(name) || write_id_of_file(name).is_none())
        };
        Ok(self.files.list()?.into_keys().filter(is_foreign).collect())
    }

    /// Returns whether this is the same table as `other`, and not another that was created under
    /// its name.
    pub fn is_version_of(&self, other: &Self) -> bool {
        self.metadata.uuid() == other.metadata.uuid()
    }

    /// Returns this version, changed so that it gives out no sequence number that `current` has
    /// used. Readers may have seen those.
    fn with_sequence_numbers_after(&self, current: Option<&Self>) -> Result<Self> {
        let last_used = current.map_or(0, |current| current.metadata.last_sequence_number());
        let last_sequence = last_used.max(self.metadata.last_sequence_number());
        let table = self.with_metadata_fields([("last-sequence-number", json!(last_sequence))])?;
        Ok(Self {
            pointer: self.pointer.clone(),
            ..table
        })
    }

    /// Returns the updates that turn this version into `target`, because a REST catalog takes only
    /// updates.
    fn updates_to(&self, target: &Self) -> Result<Vec<TableUpdate>> {
        let mut updates = self.updates_to_settings_of(target);
        updates.extend(self.updates_to_shared_snapshots(target));
        updates.extend(self.updates_to_lost_snapshots(target)?);
        Ok(updates)
    }

    /// Returns the updates that put back the schema, the partitioning and the properties of
    /// `target`.
    fn updates_to_settings_of(&self, target: &Self) -> Vec<TableUpdate> {
        let mut updates = Vec::new();
        let schema_id = target.metadata.current_schema_id();
        if self.metadata.current_schema_id() != schema_id {
            updates.push(TableUpdate::SetCurrentSchema { schema_id });
        }
        let spec_id = target.metadata.default_partition_spec_id();
        if self.metadata.default_partition_spec_id() != spec_id {
            updates.push(TableUpdate::SetDefaultSpec { spec_id });
        }

        let wanted = target.properties();
        let removals: Vec<String> = self
            .properties()
            .into_keys()
            .filter(|name| !wanted.contains_key(name))
            .collect();
        if !removals.is_empty() {
            updates.push(TableUpdate::RemoveProperties { removals });
        }
        updates.push(TableUpdate::SetProperties {
            updates: HashMap::from_iter(wanted),
        });
        updates
    }

    /// Returns the updates that keep only the snapshots which this version shares with `target`,
    /// and only the references that `target` has to those.
    fn updates_to_shared_snapshots(&self, target: &Self) -> Vec<TableUpdate> {
        let is_shared =
            |reference: &SnapshotReference| self.shares_snapshot(target, reference.snapshot_id);

        let mut updates = Vec::new();
        for name in self.refs.keys() {
            if !target.refs.get(name).is_some_and(is_shared) {
                updates.push(TableUpdate::RemoveSnapshotRef {
                    ref_name: name.clone(),
                });
            }
        }
        for (name, reference) in target.refs.iter() {
            if is_shared(reference) {
                updates.push(set_reference(name, reference));
            }
        }

        let snapshot_ids = self
            .snapshot_ids()
            .into_iter()
            .filter(|id| !self.shares_snapshot(target, *id))
            .collect();
        updates.push(TableUpdate::RemoveSnapshots { snapshot_ids });
        updates
    }

    /// Returns the updates that add the snapshots of `target` which this version has lost, and the
    /// references to them. They come back as the newest snapshots.
    fn updates_to_lost_snapshots(&self, target: &Self) -> Result<Vec<TableUpdate>> {
        let mut lost: Vec<_> = target.metadata.snapshots().collect();
        lost.retain(|snapshot| !self.shares_snapshot(target, snapshot.snapshot_id()));
        lost.sort_by_key(|snapshot| snapshot.sequence_number());

        let first_sequence = self
            .metadata
            .last_sequence_number()
            .max(target.metadata.last_sequence_number())
            + 1;
        let next_row_id = self.next_row_id().max(target.next_row_id());
        let mut added: Vec<Snapshot> = Vec::new();
        let mut updates = Vec::new();
        for (snapshot, sequence) in lost.into_iter().zip(first_sequence..) {
            let renumbered = renumber_snapshot(snapshot, sequence, self.next_time_ms());
            // A catalog takes no snapshot whose row ids it has given out already.
            let renumbered = with_row_range(renumbered, next_row_id.map(|first| (first, 0)));
            updates.push(TableUpdate::AddSnapshot {
                snapshot: renumbered.clone(),
            });
            added.push(renumbered);
        }

        // A tag's age counts from its snapshot's time, which is new, so each hold is placed again.
        let with_added = self.with_snapshots(&added)?;
        let holds = target.holds();
        for (name, reference) in target.refs.iter() {
            if self.shares_snapshot(target, reference.snapshot_id) {
                continue;
            }
            match holds.get(name) {
                Some(hold) => updates.extend(
                    with_added
                        .place_hold(name, hold.snapshot, hold.until)?
                        .updates,
                ),
                None => updates.push(set_reference(name, reference)),
            }
        }
        Ok(updates)
    }

    /// Returns whether both versions have this snapshot, and say the same about it.
    fn shares_snapshot(&self, other: &Self, id: i64) -> bool {
        let snapshot = self.metadata.snapshot_by_id(id);
        snapshot.is_some() && snapshot == other.metadata.snapshot_by_id(id)
    }
}

fn set_reference(name: &str, reference: &SnapshotReference) -> TableUpdate {
    TableUpdate::SetSnapshotRef {
        ref_name: name.to_owned(),
        reference: reference.clone(),
    }
}
