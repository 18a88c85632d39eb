//! Finds the files in a table's location that nothing reads.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::Result;
use icelock_base::text;
use icelock_ledger::{write_id, write_id_of_file};

use crate::commit::parse_version_number;
use crate::properties::COMMIT;
use crate::transaction::commit_note_name;
use crate::{Table, TableTransaction, needs_repair};

/// Superseded metadata that is smaller than this is left to maintenance.
const LARGE_METADATA_BYTES: usize = 64 << 10;

/// The name and the size of each file in a table's location.
///
/// Make the listing first, then find out what is being written, and then load the table to compare
/// it with. In that order, each listed file belongs to work that either the [`FilesInUse`] or the
/// table knows of.
pub struct Listing(BTreeMap<String, u64>);

/// The files that must be kept although no snapshot reads them.
#[derive(Default)]
pub struct FilesInUse {
    /// The data folders of the deliveries that are being staged.
    pub folders: BTreeSet<String>,
    pub files: BTreeSet<String>,
    /// Whether to keep the last few versions of the table's metadata, and any version that a
    /// staging is just writing.
    pub keeps_versions: bool,
}

impl FilesInUse {
    /// Returns whether a file may belong to a write that has not been committed yet.
    fn may_be_in_progress(&self, name: &str, current_version: Option<u64>) -> bool {
        if let Some(id) = write_id_of_file(name) {
            return self.folders.iter().any(|folder| write_id(folder) == id);
        }
        if name.ends_with(".metadata.json") {
            return self.keeps_versions && parse_version_number(name) >= current_version;
        }
        !self.folders.is_empty() && name.ends_with(".part")
    }
}

impl Table {
    /// Lists the files in the table's location.
    pub fn list_files(&self) -> Result<Listing> {
        self.files.list().map(Listing)
    }

    /// Returns the listed files that nothing reads once the `expiring` snapshots are gone, with
    /// their sizes.
    pub fn unreachable_files(
        &self,
        listing: Listing,
        in_use: &FilesInUse,
        expiring: &BTreeSet<i64>,
    ) -> Result<BTreeMap<String, u64>> {
        let remaining = &self.snapshot_ids() - expiring;
        let reachable = self.reachable_files(remaining, Err)?;
        Ok(self.unused_files(reachable, listing, in_use))
    }

    /// Returns the listed files that nothing reads, with their sizes, given the files that the
    /// snapshots read.
    pub fn unused_files(
        &self,
        reachable: BTreeSet<String>,
        listing: Listing,
        in_use: &FilesInUse,
    ) -> BTreeMap<String, u64> {
        let mut needed = reachable;
        needed.extend(self.needed_metadata_files(in_use));
        let current_version = self.version_number();

        let Listing(mut files) = listing;
        files.retain(|name, _| {
            let is_ours = name.starts_with("data/") || name.starts_with("metadata/");
            let is_needed = needed.contains(name) || in_use.files.contains(name);
            is_ours && !is_needed && !in_use.may_be_in_progress(name, current_version)
        });
        files
    }

    /// Returns those of these files that are not in the table's location.
    pub fn missing_among(&self, mut names: BTreeSet<String>) -> Result<BTreeSet<String>> {
        let present = self.files.list()?;
        names.retain(|name| !present.contains_key(name));
        Ok(names)
    }

    /// Returns the total size of the table's metadata files.
    pub fn metadata_bytes(&self) -> Result<u64> {
        Ok(self.files.under("metadata").list()?.values().sum())
    }

    /// Deletes what a commit has made needless, if this version has more than a few `bytes`: the
    /// versions that have dropped out of the metadata's log since `before`. Each holds every
    /// snapshot, so they would otherwise grow with the square of a backlog.
    pub(crate) fn delete_superseded_metadata(&self, before: &Self, bytes: usize) {
        if bytes < LARGE_METADATA_BYTES {
            return;
        }

        let log = self.metadata.metadata_log();
        let dropped = before.metadata.metadata_log().iter().filter(|entry| {
            !log.iter()
                .any(|kept| kept.metadata_file == entry.metadata_file)
        });
        let mut names =
            Vec::from_iter(dropped.map(|entry| self.relative_name(&entry.metadata_file)));
        // Another engine may have written the log, so it is not trusted to name only old versions.
        names.retain(|name| {
            let file = name.strip_prefix("metadata/").unwrap_or_default();
            text::is_plain_name(file.strip_suffix(".metadata.json").unwrap_or_default())
                && parse_version_number(name) < before.version_number()
        });
        // Maintenance deletes whatever is left.
        let _ = self.files.delete(names);
    }

    /// Does the same for the note of a commit that another has followed on the ledger.
    pub(crate) fn delete_superseded_note(&self, token: &str) {
        let name = commit_note_name(token);
        if let Ok(Some(bytes)) = self.files.size(&name)
            && bytes >= LARGE_METADATA_BYTES as u64
        {
            let _ = self.files.delete([name]);
        }
    }

    /// Returns the names of the metadata files that the table needs, other than those that its
    /// snapshots read.
    fn needed_metadata_files(&self, in_use: &FilesInUse) -> Vec<String> {
        let mut uris: Vec<&String> = self.pointer.iter().collect();
        if in_use.keeps_versions {
            uris.extend(
                self.metadata
                    .metadata_log()
                    .iter()
                    .map(|entry| &entry.metadata_file),
            );
            uris.extend(
                self.metadata
                    .statistics_iter()
                    .map(|file| &file.statistics_path),
            );
            uris.extend(
                self.metadata
                    .partition_statistics_iter()
                    .map(|file| &file.statistics_path),
            );
        }

        let mut names: Vec<String> = uris
            .into_iter()
            .map(|uri| self.relative_name(uri))
            .collect();
        if let Some(token) = self.property(COMMIT) {
            names.push(commit_note_name(token));
        }
        names
    }
}

impl TableTransaction<'_> {
    /// Returns the listed files that may be deleted, with their sizes. They are worked out only
    /// from metadata that is as the ledger recorded it.
    pub fn find_garbage(
        &mut self,
        listing: Listing,
        in_use: &FilesInUse,
    ) -> Result<BTreeMap<String, u64>> {
        self.reload()?;
        self.require_holds_as_recorded()?;
        let garbage = self
            .table
            .unreachable_files(listing, in_use, &BTreeSet::new())?;

        // An altered manifest could make a file that is needed look unused. No manifest lists a
        // JSON file.
        if garbage.keys().any(|name| !name.ends_with(".json")) {
            let history = self.table.history();
            let mut manifests = self
                .table
                .reachable_files(history.iter().map(|snapshot| snapshot.id), Err)?;
            manifests.retain(|name| name.starts_with("metadata/"));
            self.verify_files(&manifests)?;
        }
        Ok(garbage)
    }

    /// Fails unless the table and each of its holds are as the ledger recorded them.
    pub fn require_holds_as_recorded(&self) -> Result<()> {
        self.require_as_recorded()?;

        let name = &self.table.name;
        let actual_holds = self.table.holds();
        let recorded_holds = self.ledger.read()?.holds(name)?;
        for (hold, recorded) in &recorded_holds {
            if actual_holds.get(hold) != Some(recorded) {
                return Err(needs_repair(
                    name,
                    format!(
                        "the hold {hold} of {name} was changed or removed without review, so \
                         nothing is deleted"
                    ),
                ));
            }
        }
        Ok(())
    }
}
