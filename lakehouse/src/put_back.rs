//! The one commit that does not go on from what the catalog has: a repair puts back what the ledger recorded.

use std::collections::{BTreeSet, HashMap};

use iceberg::TableUpdate;
use icelock_base::{Error, Monitor, Result};
use icelock_ledger::{Approved, Ledger, write_of};
use icelock_site::Lock;
use serde_json::json;

use crate::catalog::Catalog;
use crate::commit::Attempt;
use crate::rebuild::added_again;
use crate::{Lakehouse, Rebuilt, Table, TableTransaction};

impl Lakehouse {
    /// The turn on a table that is damaged. `recorded` is the version of its metadata that the ledger vouches for,
    /// and `lock` the table's.
    pub fn begin_repair<'a>(
        &'a self,

        recorded: Table,
        lock: Lock,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
    ) -> Result<TableTransaction<'a>> {
        let last = ledger.read()?.last_commit(&recorded.name)?;
        Ok(TableTransaction { table: recorded, last, lakehouse: self, ledger, monitor, _lock: lock })
    }
}

impl TableTransaction<'_> {
    /// `current` is what the catalog has, if that can be read.
    pub fn put_back(
        &mut self,
        _repair: &Approved,
        current: Option<&Table>,
        Rebuilt { table, step, .. }: Rebuilt,
    ) -> Result<()> {
        self.lakehouse.require_sound_clock()?;
        let name = table.name.clone();
        let (base, after) = match (&*self.lakehouse.catalog, current) {
            (Catalog::Sql(catalog), _) => {
                catalog.replace_if_lost()?;
                let pointer = match current {
                    Some(current) => current.pointer.clone(),
                    None => catalog.pointer(&name)?,
                };
                (Table { pointer, ..table.clone() }, table.following(current)?)
            }
            (Catalog::Rest(_), Some(current)) => (current.clone(), current.apply(current.updates_to(&table)?)?),
            (Catalog::Rest(_), None) => return Err(crate::commit::missing(&name)),
        };
        match self.install_over(&base, after, step)? {
            Attempt::Done(()) => Ok(()),
            Attempt::Conflict => Err(Error::fault(format!("{name} changed while it was being repaired"))
                .hint("stop the engine that writes to it; the repair then goes on")),
        }
    }
}

impl Table {
    /// The data files in its location that icelock did not write.
    pub fn foreign_files(&self, snapshots: &BTreeSet<i64>, is_ours: impl Fn(&str) -> bool) -> Result<BTreeSet<String>> {
        // The other engine's metadata may be lost or wrong, so the folder is searched too.
        let read = self.reachable(snapshots.iter().copied(), |_| Ok(()))?;
        let is_foreign = |name: &String| {
            let is_data = !name.starts_with("metadata/") && !name.ends_with(".part");
            is_data && !is_ours(name) && (read.contains(name) || write_of(name).is_none())
        };
        Ok(self.files.list()?.into_keys().filter(is_foreign).collect())
    }

    /// Whether it is the same table, and not another that was made under its name.
    pub fn is_version_of(&self, other: &Self) -> bool {
        self.metadata.uuid() == other.metadata.uuid()
    }

    /// With no sequence number given out twice, since readers may have seen those of `current`.
    fn following(&self, current: Option<&Self>) -> Result<Self> {
        let last = current.map_or(0, |current| current.metadata.last_sequence_number());
        let last = last.max(self.metadata.last_sequence_number());
        Ok(Self { pointer: self.pointer.clone(), ..self.edited([("last-sequence-number", json!(last))])? })
    }

    /// A REST catalog takes only updates. A snapshot that it has lost comes back as the newest.
    fn updates_to(&self, target: &Self) -> Result<Vec<TableUpdate>> {
        let (now, wanted) = (&self.metadata, &target.metadata);
        let mut updates = Vec::new();
        if now.current_schema_id() != wanted.current_schema_id() {
            updates.push(TableUpdate::SetCurrentSchema { schema_id: wanted.current_schema_id() });
        }
        if now.default_partition_spec_id() != wanted.default_partition_spec_id() {
            updates.push(TableUpdate::SetDefaultSpec { spec_id: wanted.default_partition_spec_id() });
        }
        let (properties, wanted_properties) = (self.properties(), target.properties());
        let removals = Vec::from_iter(properties.into_keys().filter(|name| !wanted_properties.contains_key(name)));
        if !removals.is_empty() {
            updates.push(TableUpdate::RemoveProperties { removals });
        }
        updates.push(TableUpdate::SetProperties { updates: HashMap::from_iter(wanted_properties) });

        let is_in_both = |id: i64| now.snapshot_by_id(id).is_some_and(|own| wanted.snapshot_by_id(id) == Some(own));
        let (early, late): (Vec<_>, Vec<_>) =
            target.refs.iter().partition(|(_, reference)| is_in_both(reference.snapshot_id));
        let set = |(name, reference): (&String, &iceberg::spec::SnapshotReference)| TableUpdate::SetSnapshotRef {
            ref_name: name.clone(),
            reference: reference.clone(),
        };
        let gone = self.refs.keys().filter(|name| early.iter().all(|(kept, _)| kept != name));
        updates.extend(gone.map(|name| TableUpdate::RemoveSnapshotRef { ref_name: name.clone() }));
        updates.extend(early.into_iter().map(set));
        let snapshot_ids = self.snapshot_ids().into_iter().filter(|id| !is_in_both(*id)).collect();
        updates.push(TableUpdate::RemoveSnapshots { snapshot_ids });

        let mut lost = Vec::from_iter(wanted.snapshots().filter(|snapshot| !is_in_both(snapshot.snapshot_id())));
        lost.sort_by_key(|snapshot| snapshot.sequence_number());
        let first = now.last_sequence_number().max(wanted.last_sequence_number()) + 1;
        let lost = lost.into_iter().zip(first..);
        let added = Vec::from_iter(lost.map(|(snapshot, next)| added_again(snapshot, next, self.next_time_ms())));
        updates.extend(added.iter().map(|snapshot| TableUpdate::AddSnapshot { snapshot: snapshot.clone() }));
        // A tag's age counts from its snapshot's time, which is new.
        let (with_added, holds) = (self.with_snapshots(&added)?, target.holds());
        for (name, reference) in late {
            match holds.get(name) {
                Some(hold) => updates.extend(with_added.place_hold(name, hold.snapshot, hold.until)?.updates),
                None => updates.push(set((name, reference))),
            }
        }
        Ok(updates)
    }
}
