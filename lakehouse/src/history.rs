//! A table's whole history, in a form that does not depend on where the table lies. A restore and a
//! transfer use it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use iceberg::spec::Operation;
use iceberg::spec::{
    MAIN_BRANCH, ManifestFile, Snapshot, SnapshotLog, SnapshotReference, SnapshotRetention, Summary,
};
use icelock_base::{Result, clock};
use serde::{Deserialize, Serialize};

use crate::manifests::lists_delete_files;
use crate::snapshot::{AS_OF, is_staged};
use crate::stored_file::AddedBy;
use crate::summary::TOTAL_RECORDS;
use crate::{StoredFile, Table, require_hold_name};

/// A table's snapshots, manifests and references. Data files are named by their index in a list
/// that is kept apart.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct History {
    pub(crate) snapshots: Vec<HistorySnapshot>,
    pub(crate) manifests: Vec<HistoryManifest>,
    /// The times at which the snapshots became main.
    pub(crate) log: Vec<SnapshotLog>,
    pub(crate) refs: BTreeMap<String, SnapshotReference>,
}

/// One snapshot of a history.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct HistorySnapshot {
    pub(crate) id: i64,
    pub(crate) parent: Option<i64>,
    pub(crate) sequence: i64,
    pub(crate) time_ms: i64,
    pub(crate) schema: Option<i32>,
    pub(crate) summary: Summary,
    /// The index of each of its manifests in [`History::manifests`].
    pub(crate) manifests: Vec<usize>,
}

/// One manifest of a history.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct HistoryManifest {
    /// The snapshot that wrote the manifest.
    pub(crate) since: AddedBy,
    /// The index of each of its data files, with the snapshot that added that file.
    pub(crate) files: Vec<(usize, AddedBy)>,
}

/// How much of a table's history is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HistoryScope {
    Complete,
    /// What may leave the site. It has no staged snapshot and, of the tags, only the holds that
    /// people placed. It has no delete file either: a data file counts as another file with each
    /// of those.
    ForTransfer,
}

/// A history as it was read from a table, with the files that it refers to.
pub(crate) struct HistoryWithFiles {
    pub history: History,
    /// The files that the manifests list, in the order of the history's indexes.
    pub data_files: Vec<StoredFile>,
    /// The names of the manifest lists, manifests and delete files that are written anew from it.
    pub metadata_files: BTreeSet<String>,
}

/// Reads snapshots into a history. A manifest or a data file that several of them share is taken
/// only once.
struct HistoryReader<'a> {
    table: &'a Table,
    scope: HistoryScope,
    manifests: Vec<HistoryManifest>,
    /// The index of each manifest, by its URI and then those of its data files' delete files.
    manifest_indexes: HashMap<Vec<String>, usize>,
    data_files: Vec<StoredFile>,
    /// The index of each file, by the URI of its delete file or else its own.
    data_file_indexes: HashMap<String, usize>,
    metadata_files: BTreeSet<String>,
}

impl Table {
    /// Reads the table's history from its manifest lists and manifests.
    pub(crate) fn read_history(&self, scope: HistoryScope) -> Result<HistoryWithFiles> {
        let mut refs = BTreeMap::clone(&self.refs);
        let mut originals: Vec<_> = self.metadata.snapshots().collect();
        if scope == HistoryScope::ForTransfer {
            refs.retain(|name, reference| {
                name == MAIN_BRANCH || (!reference.is_branch() && require_hold_name(name).is_ok())
            });
            originals.retain(|snapshot| !is_staged(snapshot));
        }
        originals.sort_by_key(|snapshot| snapshot.sequence_number());

        let mut reader = HistoryReader::new(self, scope);
        let mut snapshots = Vec::new();
        for original in originals {
            let mut snapshot = reader.read_snapshot(original)?;
            if scope == HistoryScope::ForTransfer {
                snapshot.schema = None;
                let summary = &mut snapshot.summary.additional_properties;
                summary.retain(|name, _| name == AS_OF);
                let rows = self.describe_snapshot(original).total_rows;
                summary.extend(rows.map(|rows| (TOTAL_RECORDS.to_owned(), rows.to_string())));
            }
            snapshots.push(snapshot);
        }

        let history = History {
            snapshots,
            manifests: reader.manifests,
            log: self.metadata.history().to_vec(),
            refs,
        };
        Ok(HistoryWithFiles {
            history,
            data_files: reader.data_files,
            metadata_files: reader.metadata_files,
        })
    }

    /// Returns the names of main's manifest list, manifests and delete files.
    pub(crate) fn metadata_files_of_main(&self) -> Result<BTreeSet<String>> {
        let mut reader = HistoryReader::new(self, HistoryScope::Complete);
        if let Some(main) = self.metadata.current_snapshot() {
            reader.read_snapshot(main)?;
        }
        Ok(reader.metadata_files)
    }
}

impl<'a> HistoryReader<'a> {
    fn new(table: &'a Table, scope: HistoryScope) -> Self {
        Self {
            table,
            scope,
            manifests: Vec::new(),
            manifest_indexes: HashMap::new(),
            data_files: Vec::new(),
            data_file_indexes: HashMap::new(),
            metadata_files: BTreeSet::new(),
        }
    }

    fn read_snapshot(&mut self, snapshot: &Snapshot) -> Result<HistorySnapshot> {
        let table = self.table;
        self.metadata_files
            .insert(table.relative_name(snapshot.manifest_list()));

        let listed = table.manifests(Some(snapshot.snapshot_id()))?;
        let mut with_deletes = HashMap::new();
        if self.scope == HistoryScope::ForTransfer && listed.iter().any(lists_delete_files) {
            for file in table.live_files(Some(snapshot.snapshot_id()))? {
                if file.delete_file.is_some() {
                    with_deletes.insert(file.uri().to_owned(), file);
                }
            }
        }

        let mut manifests = Vec::new();
        for manifest in &listed {
            self.metadata_files
                .insert(table.relative_name(&manifest.manifest_path));
            if self.scope == HistoryScope::Complete || !lists_delete_files(manifest) {
                manifests.push(self.read_manifest(manifest, &with_deletes)?);
            }
        }

        let mut summary = snapshot.summary().clone();
        // Where a delete file was added, the receiver gets a new data file.
        if summary.operation == Operation::Delete && !with_deletes.is_empty() {
            summary.operation = Operation::Overwrite;
        }
        Ok(HistorySnapshot {
            id: snapshot.snapshot_id(),
            parent: snapshot.parent_snapshot_id(),
            sequence: snapshot.sequence_number(),
            time_ms: snapshot.timestamp_ms(),
            schema: snapshot.schema_id(),
            summary,
            manifests,
        })
    }

    /// Returns a manifest's index. `with_deletes` has the data files that stand in for some of its
    /// entries, by their URIs.
    fn read_manifest(
        &mut self,
        manifest: &ManifestFile,
        with_deletes: &HashMap<String, StoredFile>,
    ) -> Result<usize> {
        let mut name = vec![manifest.manifest_path.clone()];
        if with_deletes.is_empty()
            && let Some(index) = self.manifest_indexes.get(&name)
        {
            return Ok(*index);
        }

        let mut entries = self.table.entries(manifest)?;
        for entry in &mut entries {
            if let Some(file) = with_deletes.get(entry.uri()) {
                *entry = file.clone();
                name.extend(file.version().1.map(str::to_owned));
            }
        }
        if let Some(index) = self.manifest_indexes.get(&name) {
            return Ok(*index);
        }

        let written_by = (manifest.added_snapshot_id, manifest.sequence_number);
        let mut since = written_by;
        let mut files = Vec::new();
        for entry in entries {
            let newest_part = entry.delete_file.as_deref().unwrap_or(&entry);
            let added_by = newest_part.added_by.unwrap_or(written_by);
            if added_by.1 > since.1 {
                since = added_by;
            }
            if !newest_part.is_data() {
                self.metadata_files
                    .insert(self.table.file_name(newest_part));
            }

            let next_index = self.data_files.len();
            let index = *self
                .data_file_indexes
                .entry(newest_part.uri().to_owned())
                .or_insert(next_index);
            files.push((index, added_by));
            if index == next_index {
                self.data_files.push(entry);
            }
        }

        self.manifest_indexes.insert(name, self.manifests.len());
        self.manifests.push(HistoryManifest { since, files });
        Ok(self.manifests.len() - 1)
    }
}

impl History {
    /// Returns the number of snapshots.
    pub fn snapshot_count(&self) -> usize {
        self.snapshots.len()
    }

    /// Returns the indexes of the data files that main reads.
    pub fn files_of_main(&self) -> Vec<usize> {
        let main = self.main();
        let snapshots = self
            .snapshots
            .iter()
            .filter(|snapshot| Some(snapshot.id) == main);
        snapshots
            .flat_map(|snapshot| self.files_of(snapshot))
            .map(|(index, _)| index)
            .collect()
    }

    /// Checks a history that came from outside, given the number of rows in each of its data files.
    /// Returns the reason why it is not the history of a whole table, if there is one.
    pub fn find_problem(&self, file_rows: &[u64]) -> Option<String> {
        let by_id: BTreeMap<i64, &HistorySnapshot> = self
            .snapshots
            .iter()
            .map(|snapshot| (snapshot.id, snapshot))
            .collect();
        for snapshot in &self.snapshots {
            if let Some(problem) = self.find_snapshot_problem(snapshot, file_rows, &by_id) {
                return Some(format!("snapshot {} {problem}", snapshot.id));
            }
        }

        let has_repeated_id = by_id.len() < self.snapshots.len();
        if has_repeated_id || !self.has_valid_refs(&by_id) {
            return Some("its snapshots, its main and its holds do not fit together".to_owned());
        }
        if !self.has_valid_log(&by_id) {
            return Some("its snapshot log does not lead to main through its snapshots".to_owned());
        }
        if self.has_unused_file(file_rows.len()) {
            return Some("it has a file that no snapshot reads".to_owned());
        }
        None
    }

    /// Returns the id of main's snapshot.
    pub(crate) fn main(&self) -> Option<i64> {
        self.refs.get(MAIN_BRANCH).map(|main| main.snapshot_id)
    }

    /// Returns the index of each data file that a snapshot reads, with the snapshot that added that
    /// file.
    pub(crate) fn files_of(&self, snapshot: &HistorySnapshot) -> Vec<(usize, AddedBy)> {
        let manifests = snapshot
            .manifests
            .iter()
            .filter_map(|index| self.manifests.get(*index));
        manifests
            .flat_map(|manifest| &manifest.files)
            .copied()
            .collect()
    }

    fn find_snapshot_problem(
        &self,
        snapshot: &HistorySnapshot,
        file_rows: &[u64],
        by_id: &BTreeMap<i64, &HistorySnapshot>,
    ) -> Option<&'static str> {
        let files: Vec<usize> = self
            .files_of(snapshot)
            .into_iter()
            .map(|(index, _)| index)
            .collect();
        let has_all_manifests = snapshot
            .manifests
            .iter()
            .all(|index| *index < self.manifests.len());
        let has_all_files = files.iter().all(|index| *index < file_rows.len());
        if !has_all_manifests || !has_all_files {
            return Some("reads a file that did not come with it");
        }

        let total_rows: u64 = files.iter().map(|index| file_rows[*index]).sum();
        let stated_rows = snapshot.summary.additional_properties.get(TOTAL_RECORDS);
        let has_repeated_file = BTreeSet::from_iter(&files).len() < files.len();
        if stated_rows != Some(&total_rows.to_string()) || has_repeated_file {
            return Some("has another number of rows than its files");
        }

        if !is_in_the_past(snapshot.time_ms) {
            return Some("was made after the time on this machine's clock");
        }
        if !self.is_in_order(snapshot, by_id) {
            return Some("is out of order");
        }
        None
    }

    /// Returns whether a snapshot's numbers are in range, and it follows its parent and whatever
    /// added its files.
    fn is_in_order(
        &self,
        snapshot: &HistorySnapshot,
        by_id: &BTreeMap<i64, &HistorySnapshot>,
    ) -> bool {
        if !is_in_range(snapshot.id, snapshot.sequence) {
            return false;
        }
        if let Some(parent_id) = snapshot.parent {
            let is_parent_later = by_id
                .get(&parent_id)
                .is_some_and(|parent| parent.sequence >= snapshot.sequence);
            if parent_id <= 0 || is_parent_later {
                return false;
            }
        }

        let is_not_later =
            |(id, sequence): AddedBy| is_in_range(id, sequence) && sequence <= snapshot.sequence;
        let mut manifests = snapshot
            .manifests
            .iter()
            .filter_map(|index| self.manifests.get(*index));
        manifests.all(|manifest| {
            is_not_later(manifest.since)
                && manifest
                    .files
                    .iter()
                    .all(|(_, added_by)| is_not_later(*added_by))
        })
    }

    /// Returns whether there is a main, every other reference is a valid hold, and each points at a
    /// known snapshot.
    fn has_valid_refs(&self, by_id: &BTreeMap<i64, &HistorySnapshot>) -> bool {
        if self.main().is_none() {
            return false;
        }
        self.refs.iter().all(|(name, reference)| {
            let is_tag = matches!(
                reference.retention,
                SnapshotRetention::Tag {
                    max_ref_age_ms: None | Some(1..)
                }
            );
            let has_valid_name = if is_tag {
                require_hold_name(name).is_ok()
            } else {
                name == MAIN_BRANCH
            };
            has_valid_name && by_id.contains_key(&reference.snapshot_id)
        })
    }

    fn has_valid_log(&self, by_id: &BTreeMap<i64, &HistorySnapshot>) -> bool {
        let ends_at_main = self.log.last().map(|last| last.snapshot_id) == self.main();
        let is_sorted = self.log.is_sorted_by_key(|entry| entry.timestamp_ms);
        let is_valid = |entry: &SnapshotLog| {
            by_id.contains_key(&entry.snapshot_id) && is_in_the_past(entry.timestamp_ms)
        };
        ends_at_main && is_sorted && self.log.iter().all(is_valid)
    }

    /// Returns whether no snapshot reads some manifest or data file. Every index must be known to
    /// be in range.
    fn has_unused_file(&self, file_count: usize) -> bool {
        let used_manifests: BTreeSet<&usize> = self
            .snapshots
            .iter()
            .flat_map(|snapshot| &snapshot.manifests)
            .collect();
        if used_manifests.len() < self.manifests.len() {
            return true;
        }
        let entries = self.manifests.iter().flat_map(|manifest| &manifest.files);
        let used_files: BTreeSet<usize> = entries.map(|(index, _)| *index).collect();
        used_files.len() < file_count
    }
}

/// Returns whether a time lies between 1970 and now, allowing for the skew between clocks.
fn is_in_the_past(time_ms: i64) -> bool {
    (0..=(clock::now() + clock::SKEW).timestamp_millis()).contains(&time_ms)
}

fn is_in_range(snapshot_id: i64, sequence: i64) -> bool {
    snapshot_id > 0 && (0..1 << 53).contains(&sequence)
}
