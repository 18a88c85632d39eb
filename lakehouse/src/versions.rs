//! Versions of a table's metadata other than the catalog's: earlier ones that are still stored, and
//! ones that are derived in memory. A repair, a backup and a restore work with these.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use iceberg::TableUpdate;
use iceberg::spec::{MAIN_BRANCH, ManifestFile, Snapshot};
use icelock_base::{Context, Result};
use icelock_ledger::metadata_in_note;
use icelock_site::TableName;
use icelock_store::Store;
use serde_json::{Value, json};

use crate::commit::{new_metadata_file_name, parse_version_number};
use crate::table::{local_path, location_of};
use crate::transaction::commit_note_name;
use crate::{Lakehouse, Table};

/// The names of the files that each snapshot lacks. A snapshot that can be read whole has no entry.
pub type MissingFiles = BTreeMap<i64, BTreeSet<String>>;

impl Lakehouse {
    /// Returns every version of a table's metadata that can still be read. Nothing vouches for any
    /// of them.
    ///
    /// Those in the table's own folder come first, and then those in each of the `copies` of that
    /// folder, newest first in each. `token` is that of the table's last commit, whose note holds a
    /// version too.
    pub fn stored_versions(
        &self,
        name: &TableName,
        current: Option<&Table>,
        token: Option<&str>,
        copies: &[Store],
    ) -> Result<impl Iterator<Item = Table>> {
        let table_folder = match current {
            Some(table) if self.is_rest() => table.files.clone(),
            _ => self.files_of(name),
        };
        let location = location_of(&table_folder)?;

        let mut candidates = Vec::new();
        for store in std::iter::once(&table_folder).chain(copies) {
            for file in list_metadata_files(store, token) {
                candidates.push((store.clone(), file));
            }
        }

        let name = name.clone();
        Ok(candidates.into_iter().filter_map(move |(store, file)| {
            let json = read_metadata_file(&store, &file)?;
            let pointer = Some(format!("{location}/{file}"));
            let table = Table::parse(
                &name,
                &json,
                pointer,
                |_| Ok(table_folder.clone()),
                &self.runtime,
            )
            .ok()?;
            if local_path(table.location()) != local_path(&location) {
                return None;
            }
            Some(table)
        }))
    }
}

impl Table {
    /// Returns the same version, reading its files from a copy of the table's folder.
    pub fn reading_from(&self, files: Store) -> Self {
        Self {
            files,
            ..self.clone()
        }
    }

    /// Returns the snapshot of each branch other than main, by the branch's name.
    pub fn branches(&self) -> BTreeMap<String, i64> {
        let branches = self
            .refs
            .iter()
            .filter(|(name, reference)| reference.is_branch() && *name != MAIN_BRANCH);
        branches
            .map(|(name, reference)| (name.clone(), reference.snapshot_id))
            .collect()
    }

    /// Returns a version without these snapshots, and without whatever refers to them.
    pub fn without_snapshots(&self, snapshots: &BTreeSet<i64>) -> Result<Self> {
        if snapshots.is_empty() {
            return Ok(self.clone());
        }
        let kept = self
            .metadata
            .snapshots()
            .filter(|snapshot| !snapshots.contains(&snapshot.snapshot_id()));
        self.with_snapshots(kept.map(AsRef::as_ref))
    }

    /// Goes through the files of these snapshots, and returns those of which there is no intact
    /// copy. `find` is called once for each file, before that is read, and returns where an intact
    /// copy of it is, if there is one.
    pub fn walk_files(
        &self,
        snapshots: impl IntoIterator<Item = i64>,
        mut find: impl FnMut(&str) -> Result<Option<Store>>,
    ) -> Result<MissingFiles> {
        let mut found = HashMap::<String, Option<Store>>::new();
        let mut find_once = |name: &str| -> Result<Option<Store>> {
            if !found.contains_key(name) {
                found.insert(name.to_owned(), find(name)?);
            }
            Ok(found[name].clone())
        };

        let mut missing_by_snapshot = MissingFiles::new();
        let mut missing_by_manifest = HashMap::<String, BTreeSet<String>>::new();
        for id in snapshots {
            let manifest_list = self.relative_name(self.snapshot(id)?.manifest_list());
            let Some(store) = find_once(&manifest_list)? else {
                missing_by_snapshot.insert(id, BTreeSet::from([manifest_list]));
                continue;
            };

            for manifest in self.reading_from(store).manifests(Some(id))? {
                let name = self.relative_name(&manifest.manifest_path);
                if !missing_by_manifest.contains_key(&name) {
                    let missing = self.walk_manifest(&manifest, &mut find_once)?;
                    missing_by_manifest.insert(name.clone(), missing);
                }
                let missing = &missing_by_manifest[&name];
                if !missing.is_empty() {
                    missing_by_snapshot
                        .entry(id)
                        .or_default()
                        .extend(missing.iter().cloned());
                }
            }
        }
        Ok(missing_by_snapshot)
    }

    /// Returns a version that has these snapshots in place of its own. A reference, or an entry of
    /// the snapshot log, stays only if its snapshot does.
    pub(crate) fn with_snapshots<'s>(
        &self,
        snapshots: impl IntoIterator<Item = &'s Snapshot>,
    ) -> Result<Self> {
        let mut ids = BTreeSet::new();
        let mut last_sequence = self.metadata.last_sequence_number();
        let mut next_row_id = self.metadata.next_row_id();
        let mut encoded = Vec::new();
        for snapshot in snapshots {
            if let Some((first, count)) = snapshot.row_range() {
                next_row_id = next_row_id.max(first + count);
            }
            ids.insert(snapshot.snapshot_id());
            last_sequence = last_sequence.max(snapshot.sequence_number());
            encoded.push(snapshot_json(snapshot)?);
        }

        let main = self.main().filter(|main| ids.contains(main));
        let mut refs = BTreeMap::clone(&self.refs);
        refs.retain(|_, reference| ids.contains(&reference.snapshot_id));

        // A log with a gap would name the wrong snapshot for the time in between, so only its
        // unbroken end is kept.
        let full_log = self.metadata.history();
        let log = match full_log
            .iter()
            .rposition(|entry| !ids.contains(&entry.snapshot_id))
        {
            Some(last_gap) => &full_log[last_gap + 1..],
            None => full_log,
        };

        let table = self.with_metadata_fields([
            ("last-sequence-number", json!(last_sequence)),
            ("next-row-id", json!(next_row_id)),
            ("snapshots", Value::Array(encoded)),
            ("current-snapshot-id", json!(main)),
            ("snapshot-log", json!(log)),
            ("refs", json!(refs)),
        ])?;
        Ok(Self {
            pointer: self.pointer.clone(),
            ..table
        })
    }

    /// Returns a version in which these top-level fields of the metadata's JSON are replaced. It
    /// has no pointer.
    pub(crate) fn with_metadata_fields<const N: usize>(
        &self,
        fields: [(&str, Value); N],
    ) -> Result<Self> {
        let mut metadata =
            serde_json::to_value(&*self.metadata).or_fault("cannot encode a table's metadata")?;
        for (name, value) in fields {
            metadata[name] = value;
        }
        self.parse_version(metadata.to_string().as_bytes(), None)
    }

    /// Writes the metadata as a new file under `files`. Returns the URI that this file has at the
    /// table's own location.
    pub(crate) fn write_metadata_to(&self, files: &Store) -> Result<String> {
        let name = new_metadata_file_name(self.version_number().unwrap_or(0));
        let json =
            serde_json::to_vec(&*self.metadata).or_fault("cannot encode a table's metadata")?;
        files.write(&name, &json)?;
        Ok(self.uri(&name))
    }

    /// Returns the manifest's own name if `find` has no copy of it, and otherwise its data files
    /// that have no copy.
    fn walk_manifest(
        &self,
        manifest: &ManifestFile,
        mut find: impl FnMut(&str) -> Result<Option<Store>>,
    ) -> Result<BTreeSet<String>> {
        let manifest_name = self.relative_name(&manifest.manifest_path);
        let Some(store) = find(&manifest_name)? else {
            return Ok(BTreeSet::from([manifest_name]));
        };

        let mut missing = BTreeSet::new();
        for file in self.reading_from(store).entries(manifest)? {
            let name = self.file_name(&file);
            if find(&name)?.is_none() {
                missing.insert(name);
            }
        }
        Ok(missing)
    }
}

/// Encodes a snapshot as it stands in a table's metadata. The iceberg crate encodes one only as
/// part of something else.
pub(crate) fn snapshot_json(snapshot: &Snapshot) -> Result<Value> {
    let update = TableUpdate::AddSnapshot {
        snapshot: snapshot.clone(),
    };
    let mut encoded = serde_json::to_value(update).or_fault("cannot encode a snapshot")?;
    Ok(encoded["snapshot"].take())
}

/// Returns the names of the metadata files in a table's folder, newest first, and then that of the
/// note for `token`.
fn list_metadata_files(store: &Store, token: Option<&str>) -> Vec<String> {
    // A copy may be on a disk that is not mounted.
    let listed = store.under("metadata").list().unwrap_or_default();
    let versions = listed
        .into_keys()
        .filter(|file| file.ends_with(".metadata.json"));
    let mut files: Vec<String> = versions.map(|file| format!("metadata/{file}")).collect();
    files.sort_by_key(|file| Reverse(parse_version_number(file)));

    if let Some(token) = token {
        files.push(commit_note_name(token));
    }
    files
}

/// Returns the metadata in a metadata file or in a commit's note, or `None` if the file cannot be
/// read.
fn read_metadata_file(store: &Store, file: &str) -> Option<Vec<u8>> {
    let Ok(Some(content)) = store.find(file) else {
        return None;
    };
    if file.ends_with(".stats") {
        return Some(metadata_in_note(&content)?.get().into());
    }
    Some(content)
}
