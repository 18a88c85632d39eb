//! Files in a table's location that nothing reads.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::Result;
use icelock_ledger::{write_id, write_of};

use crate::commit::version_of;
use crate::properties::COMMIT;
use crate::transaction::note_name;
use crate::{Table, TableTransaction, needs_repair};

/// Each file with its size. Make it before learning what is being written and before loading the table that it is held
/// against: a file that was written before then belongs to work that one of those two knows.
pub struct Listing(BTreeMap<String, u64>);

/// What is in use, though no snapshot reads it.
#[derive(Default)]
pub struct Spared {
    /// Of deliveries that are being staged.
    pub folders: BTreeSet<String>,
    pub files: BTreeSet<String>,
    /// The table's last few versions, and any that a staging is just writing.
    pub has_versions: bool,
}

impl Table {
    pub fn list(&self) -> Result<Listing> {
        self.files.list().map(Listing)
    }

    /// With their sizes, once the `expiring` snapshots are gone too.
    pub fn unreachable(
        &self,
        listing: Listing,
        spared: &Spared,
        expiring: &BTreeSet<i64>,
    ) -> Result<BTreeMap<String, u64>> {
        let used = self.reachable(self.snapshot_ids().difference(expiring).copied(), Err)?;
        Ok(self.all_but(used, listing, spared))
    }

    /// The same, where the caller has worked out which files the snapshots read.
    pub fn all_but(
        &self,
        mut used: BTreeSet<String>,
        Listing(files): Listing,
        spared: &Spared,
    ) -> BTreeMap<String, u64> {
        let earlier =
            self.metadata.metadata_log().iter().map(|earlier| &earlier.metadata_file).filter(|_| spared.has_versions);
        used.extend(
            self.pointer.iter().chain(earlier).map(|uri| self.name_of(uri)).chain(self.property(COMMIT).map(note_name)),
        );
        let statistics = self.metadata.statistics_iter().map(|file| &file.statistics_path);
        let statistics = statistics.chain(self.metadata.partition_statistics_iter().map(|file| &file.statistics_path));
        used.extend(statistics.filter(|_| spared.has_versions).map(|uri| self.name_of(uri)));
        let version = self.pointer.as_deref().and_then(version_of);
        let is_under_way = |name: &str| match write_of(name) {
            Some(id) => spared.folders.iter().any(|folder| write_id(folder) == id),
            None if name.ends_with(".metadata.json") => spared.has_versions && version_of(name) >= version,
            None => !spared.folders.is_empty() && name.ends_with(".part"),
        };
        let is_ours = |name: &str| name.starts_with("data/") || name.starts_with("metadata/");
        files
            .into_iter()
            .filter(|(name, _)| {
                is_ours(name) && !used.contains(name) && !spared.files.contains(name) && !is_under_way(name)
            })
            .collect()
    }

    /// Those of these files that are not there.
    pub fn lacking(&self, mut names: BTreeSet<String>) -> Result<BTreeSet<String>> {
        let present = self.files.list()?;
        names.retain(|name| !present.contains_key(name));
        Ok(names)
    }

    /// Of all that is not data.
    pub fn metadata_bytes(&self) -> Result<u64> {
        Ok(self.files.under("metadata").list()?.values().sum())
    }
}

impl TableTransaction<'_> {
    /// What may be deleted. It is worked out only from metadata that is as the ledger has it.
    pub fn garbage(&mut self, listing: Listing, spared: &Spared) -> Result<BTreeMap<String, u64>> {
        self.reload()?;
        self.require_holds()?;
        let garbage = self.table.unreachable(listing, spared, &BTreeSet::new())?;
        if garbage.keys().any(|name| !name.ends_with(".json")) {
            let read = self.table.reachable(self.table.history().iter().map(|snapshot| snapshot.id), Err)?;
            self.require_sound(&read.into_iter().filter(|name| name.starts_with("metadata/")).collect())?;
        }
        Ok(garbage)
    }

    /// Fails unless the table and each of its holds are as the ledger recorded them.
    pub fn require_holds(&self) -> Result<()> {
        self.require_accounted()?;
        let (name, present) = (&self.table.name, self.table.holds());
        match self.ledger.read()?.holds(name)?.into_iter().find(|(hold, placed)| present.get(hold) != Some(placed)) {
            Some((hold, _)) => Err(needs_repair(
                name,
                format!("the hold {hold} of {name} was changed or removed without review, so nothing is deleted"),
            )),
            None => Ok(()),
        }
    }
}
