//! Files in a table's location that nothing reads.

use std::collections::{BTreeMap, BTreeSet};

use icelock_ledger::folder_of;
use icelock_site::durable;
use icelock_trust::Result;

use crate::Table;
use crate::commit::version_of;
use crate::properties::COMMIT;
use crate::turn::note_name;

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
        durable::files_under(&self.root).map(Listing)
    }

    /// With their sizes, once the `expiring` snapshots are gone too.
    pub fn unreachable(
        &self,
        Listing(files): Listing,
        spared: &Spared,
        expiring: &BTreeSet<i64>,
    ) -> Result<BTreeMap<String, u64>> {
        let mut used = self.reachable(self.snapshot_ids().difference(expiring).copied(), Err)?;
        let earlier =
            self.metadata.metadata_log().iter().map(|earlier| &earlier.metadata_file).filter(|_| spared.has_versions);
        used.extend(
            self.pointer.iter().chain(earlier).map(|uri| self.name_of(uri)).chain(self.property(COMMIT).map(note_name)),
        );
        let statistics = self.metadata.statistics_iter().map(|file| &file.statistics_path);
        let statistics = statistics.chain(self.metadata.partition_statistics_iter().map(|file| &file.statistics_path));
        used.extend(statistics.filter(|_| spared.has_versions).map(|uri| self.name_of(uri)));
        let version = self.pointer.as_deref().and_then(version_of);
        let is_under_way = |name: &str| match folder_of(name) {
            Some(folder) => spared.folders.contains(folder),
            None if name.ends_with(".metadata.json") => spared.has_versions && version_of(name) >= version,
            None => !spared.folders.is_empty() && name.ends_with(".part"),
        };
        let is_ours = |name: &str| name.starts_with("data/") || name.starts_with("metadata/");
        Ok(files
            .into_iter()
            .filter(|(name, _)| {
                is_ours(name) && !used.contains(name) && !spared.files.contains(name) && !is_under_way(name)
            })
            .collect())
    }

    pub fn delete<'a>(&self, names: impl IntoIterator<Item = &'a String>) -> Result<()> {
        let mut folders = BTreeSet::new();
        for name in names {
            match fs_err::remove_file(self.path(name)) {
                Err(error) if error.kind() != std::io::ErrorKind::NotFound => return Err(error.into()),
                _ => folders.insert((durable::parent(&self.path(name)).to_owned(), folder_of(name).is_some())),
            };
        }
        for (folder, is_of_one_write) in folders.iter().filter(|(folder, _)| folder.exists()) {
            if !(*is_of_one_write && std::fs::remove_dir(folder).is_ok()) {
                durable::sync_folder(folder)?;
            }
        }
        ["data", "metadata"]
            .map(|kind| self.path(kind))
            .iter()
            .filter(|folder| folder.exists())
            .try_for_each(|folder| durable::sync_folder(folder))
    }

    /// Of all that is not data.
    pub fn metadata_bytes(&self) -> Result<u64> {
        Ok(durable::files_under(&self.path("metadata"))?.values().sum())
    }
}
