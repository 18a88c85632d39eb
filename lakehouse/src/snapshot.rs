//! Makes a new snapshot by applying an [`Edit`] to an older one, and describes the snapshots that a
//! table has.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use chrono::{DateTime, Utc};
use iceberg::TableUpdate;
use iceberg::spec::{
    ManifestFile, Operation, Snapshot, SnapshotRef, SnapshotReference, SnapshotRetention, Summary,
};
use icelock_base::{Digest, FileDigest, Result};
use serde_json::json;

use crate::manifests::{DraftFiles, MAX_MANIFEST_ENTRIES, assign_row_ids};
use crate::summary::{
    ADDED_RECORDS, TOTAL_DATA_FILES, TOTAL_FILES_SIZE, TOTAL_RECORDS, Totals, summary_counts,
    summary_number,
};
use crate::{StoredFile, Table, Written};

/// The key in a snapshot's summary for the id of the request that made it.
pub(crate) const REQUEST: &str = "icelock.request";
/// The key for that request's digest.
pub(crate) const DIGEST: &str = "icelock.digest";
/// The key with which Iceberg marks a snapshot that is only staged. Its value is usually a
/// request's id.
pub(crate) const STAGED: &str = "wap.id";
/// The value of [`STAGED`] in a snapshot that was staged for a query, and not for a request.
pub(crate) const FOR_A_QUERY: &str = "query";
/// The key that a snapshot has if it replaces another, such as a purged one. It holds the time at
/// which the other was made, in milliseconds.
pub(crate) const AS_OF: &str = "icelock.as-of";
/// The key that a snapshot has if it changed no rows. It holds the time of the last snapshot that
/// did.
pub(crate) const ROWS_AS_OF: &str = "icelock.rows-as-of";

/// With this many manifests that are not full, a published snapshot merges them. Each snapshot's
/// list names every manifest, so the lists would otherwise grow with the square of their number.
const MAX_SMALL_MANIFESTS: usize = 50;

/// A snapshot as people see it. Its counts are only what the table's metadata says; the ledger is
/// the lasting record.
#[derive(Debug, Clone)]
pub struct SnapshotInfo {
    pub id: i64,
    pub parent: Option<i64>,
    pub time: DateTime<Utc>,
    pub operation: String,
    pub added_rows: Option<u64>,
    /// In a table of ours, this leaves out the rows that delete files remove.
    pub total_rows: Option<u64>,
    pub total_files: Option<u64>,
    pub total_bytes: Option<u64>,
    /// The name of its manifest list, relative to the table's location.
    pub manifest_list: String,
    /// Whether its summary says that icelock staged it, for a delivery or for a query in Trino.
    pub is_staged: bool,
    /// The digest of all that the metadata says about it.
    pub record: Digest,
}

/// How a new snapshot's files differ from those of its parent. A data file that gets another delete
/// file is among both the removed and the added ones.
#[derive(Default, Clone)]
pub struct Edit {
    pub(crate) added: Vec<StoredFile>,
    pub(crate) removed: Vec<StoredFile>,
    /// The names of the files whose rows were copied into new files.
    pub(crate) copied: BTreeSet<String>,
    /// The digests of those new files.
    pub written: Vec<FileDigest>,
    /// Whether this is a compaction, which changes no row and also merges small manifests.
    pub(crate) is_compaction: bool,
    /// Whether this is a purge, after which no value of the removed rows may stay, not even their
    /// partition's.
    pub(crate) is_purge: bool,
}

/// A snapshot whose files are written and synced, and which no metadata knows yet.
pub(crate) struct PreparedSnapshot {
    pub snapshot: Snapshot,
    pub manifest_list: FileDigest,
    /// Its new manifests, starting with those of the added files, and then its manifest list.
    pub files: Vec<FileDigest>,
    /// The names of the parent's files from which anything was copied into it.
    pub copied: BTreeSet<String>,
}

/// The numbers that place a snapshot in its table.
#[derive(Clone, Copy)]
pub(crate) struct SnapshotIdentity {
    pub id: i64,
    pub parent: Option<i64>,
    pub sequence: i64,
}

/// The data files and delete files that a snapshot has and its parent has not, and the reverse.
struct EntryChanges {
    added: Vec<StoredFile>,
    removed: Vec<StoredFile>,
}

/// What a new snapshot lists, apart from deleted files.
struct ManifestPlan {
    /// The entries that go into new manifests.
    files_to_list: Vec<StoredFile>,
    /// The parent's manifests that are used as they are.
    inherited: Vec<ManifestFile>,
    /// The names of the parent's files from which anything is copied.
    copied: BTreeSet<String>,
}

impl Edit {
    /// Returns the edit that only adds these files.
    pub fn append(written: &Written) -> Self {
        Self {
            added: written.files.clone(),
            ..Self::default()
        }
    }

    /// Returns an edit that changes no row, and merges small manifests.
    pub fn compaction() -> Self {
        Self {
            is_compaction: true,
            ..Self::default()
        }
    }

    /// Replaces the `old` files by the `new` ones, which were written from their rows.
    pub(crate) fn replace_files(&mut self, table: &Table, old: &[StoredFile], new: Written) {
        self.copied
            .extend(old.iter().flat_map(|file| table.file_names(file)));
        self.removed.extend_from_slice(old);
        self.add_rewritten(new);
    }

    /// Adds files that were written from the rows of other files.
    pub(crate) fn add_rewritten(&mut self, new: Written) {
        self.added.extend(new.files);
        self.written.extend(new.digests);
    }

    /// Returns what the edit does to the entries of manifests.
    fn entry_changes(&self) -> EntryChanges {
        let entries_of =
            |files: &[StoredFile]| Vec::from_iter(files.iter().flat_map(StoredFile::entries));
        let uris_of = |entries: &[StoredFile]| -> HashSet<String> {
            entries.iter().map(|entry| entry.uri().to_owned()).collect()
        };

        let mut added = entries_of(&self.added);
        let mut removed = entries_of(&self.removed);
        let staying = &uris_of(&added) & &uris_of(&removed);
        added.retain(|entry| !staying.contains(entry.uri()));
        removed.retain(|entry| !staying.contains(entry.uri()));
        EntryChanges { added, removed }
    }

    /// Returns the entries to list as deleted.
    fn deletions(&self, changes: &EntryChanges) -> Result<Vec<StoredFile>> {
        if self.is_compaction {
            // A changelog skips a compaction, so that needs none.
            Ok(Vec::new())
        } else if self.is_purge {
            // The files will be gone, so a changelog fails here, where it would otherwise leave the
            // rows downstream.
            changes
                .removed
                .iter()
                .map(StoredFile::without_partition)
                .collect()
        } else {
            Ok(changes.removed.clone())
        }
    }

    fn operation(&self, changes: &EntryChanges) -> Operation {
        if self.is_compaction {
            Operation::Replace
        } else if self.removed.is_empty() {
            Operation::Append
        } else if !changes.added.iter().any(StoredFile::is_data) {
            Operation::Delete
        } else {
            Operation::Overwrite
        }
    }
}

impl Table {
    /// Returns the snapshots that have been main and have not expired, oldest first. After a
    /// rollback, the last of them is not main.
    pub fn history(&self) -> Vec<SnapshotInfo> {
        let mut snapshots = if self.is_ours() {
            self.published_snapshots()
        } else {
            self.main_and_ancestors()
        };
        snapshots.reverse();
        snapshots.sort_by_key(|snapshot| (effective_time_ms(snapshot), snapshot.sequence_number()));
        snapshots
            .into_iter()
            .map(|snapshot| self.describe_snapshot(snapshot))
            .collect()
    }

    /// Returns the ids of all snapshots, including those on staging branches.
    pub fn snapshot_ids(&self) -> BTreeSet<i64> {
        self.metadata
            .snapshots()
            .map(|snapshot| snapshot.snapshot_id())
            .collect()
    }

    /// Returns when a snapshot's rows last changed. After a compaction, that is earlier than the
    /// snapshot's own time.
    pub fn rows_as_of(&self, id: i64) -> Option<DateTime<Utc>> {
        let snapshot = self.metadata.snapshot_by_id(id)?;
        let time_ms = match summary_number(snapshot, ROWS_AS_OF) {
            Some(time_ms) => time_ms.cast_signed(),
            None => effective_time_ms(snapshot),
        };
        DateTime::from_timestamp_millis(time_ms)
    }

    pub fn main_info(&self) -> Option<SnapshotInfo> {
        self.snapshot_info(self.main()?)
    }

    pub fn snapshot_info(&self, id: i64) -> Option<SnapshotInfo> {
        self.metadata
            .snapshot_by_id(id)
            .map(|snapshot| self.describe_snapshot(snapshot))
    }

    pub(crate) fn describe_snapshot(&self, snapshot: &Snapshot) -> SnapshotInfo {
        let sorted_summary = BTreeMap::from_iter(&snapshot.summary().additional_properties);
        let manifest_list = self.relative_name(snapshot.manifest_list());
        let mut record = vec![
            json!(snapshot.snapshot_id()),
            json!(snapshot.parent_snapshot_id()),
            json!(snapshot.sequence_number()),
            json!(snapshot.timestamp_ms()),
            json!(snapshot.schema_id()),
            json!(snapshot.summary().operation.as_str()),
            json!(manifest_list),
            json!(sorted_summary),
        ];
        record.extend(snapshot.row_range().map(|range| json!(range)));
        let totals = Totals::stated_by(snapshot);
        SnapshotInfo {
            id: snapshot.snapshot_id(),
            parent: snapshot.parent_snapshot_id(),
            time: DateTime::from_timestamp_millis(effective_time_ms(snapshot)).unwrap_or_default(),
            operation: snapshot.summary().operation.as_str().to_owned(),
            added_rows: summary_number(snapshot, ADDED_RECORDS),
            total_rows: if self.is_ours() {
                totals.map(Totals::live_rows)
            } else {
                summary_number(snapshot, TOTAL_RECORDS)
            },
            total_files: summary_number(snapshot, TOTAL_DATA_FILES),
            total_bytes: summary_number(snapshot, TOTAL_FILES_SIZE),
            manifest_list,
            is_staged: is_staged_by_icelock(snapshot),
            record: Digest::of(json!(record).to_string()),
        }
    }

    /// Writes the manifests and the manifest list of a new snapshot, which is `parent` with an edit
    /// applied. `properties` go into its summary.
    pub(crate) fn prepare(
        &self,
        parent: Option<i64>,
        folder: &str,
        edit: &Edit,
        properties: &[(&str, String)],
    ) -> Result<PreparedSnapshot> {
        let identity = SnapshotIdentity {
            id: new_snapshot_id(),
            parent,
            sequence: self.metadata.next_sequence_number(),
        };
        self.prepare_as(identity, folder, edit, properties)
    }

    /// Works like [`Self::prepare`], for a snapshot whose id and sequence number are given.
    pub(crate) fn prepare_as(
        &self,
        identity: SnapshotIdentity,
        folder: &str,
        edit: &Edit,
        properties: &[(&str, String)],
    ) -> Result<PreparedSnapshot> {
        let parent = match identity.parent {
            Some(id) => Some(self.snapshot(id)?),
            None => None,
        };
        let is_only_staged = properties.iter().any(|(key, _)| *key == STAGED);
        let changes = edit.entry_changes();
        let plan = self.plan_manifests(parent, edit, &changes, is_only_staged)?;

        let mut draft = DraftFiles::new(folder);
        let mut manifests = self.write_manifests(&mut draft, identity.id, &plan.files_to_list)?;
        // A staged snapshot lists no file as deleted: no changelog reads it, and a purge would have
        // to replace it.
        if !is_only_staged {
            manifests.extend(self.write_deletions(
                &mut draft,
                identity.id,
                &edit.deletions(&changes)?,
            )?);
        }
        manifests.extend(plan.inherited);
        let first_row_id = self.next_row_id();
        let row_range = first_row_id.map(|first| (first, assign_row_ids(&mut manifests, first)));
        let manifest_list =
            self.write_manifest_list(&mut draft, identity, first_row_id, manifests)?;

        let summary = self.summarise_edit(parent, edit, &changes, properties);
        let snapshot = Snapshot::builder()
            .with_snapshot_id(identity.id)
            .with_parent_snapshot_id(identity.parent)
            .with_sequence_number(identity.sequence)
            .with_timestamp_ms(self.next_time_ms())
            .with_manifest_list(self.uri(&manifest_list.name))
            .with_summary(summary)
            .with_schema_id(self.metadata.current_schema_id())
            .build();
        Ok(PreparedSnapshot {
            snapshot: with_row_range(snapshot, row_range),
            manifest_list,
            files: draft.files,
            copied: plan.copied,
        })
    }

    /// Decides which of the parent's manifests are inherited. A manifest is written again if it
    /// lists a removed file, or if it is not full and such manifests are being merged.
    fn plan_manifests(
        &self,
        parent: Option<&SnapshotRef>,
        edit: &Edit,
        changes: &EntryChanges,
        is_only_staged: bool,
    ) -> Result<ManifestPlan> {
        let mut plan = ManifestPlan {
            files_to_list: changes.added.clone(),
            inherited: Vec::new(),
            copied: edit.copied.clone(),
        };
        let Some(parent) = parent else {
            return Ok(plan);
        };
        plan.copied
            .insert(self.relative_name(parent.manifest_list()));

        let mut manifests = self.manifests(Some(parent.snapshot_id()))?;
        manifests.retain(|manifest| manifest.has_added_files() || manifest.has_existing_files());
        let is_small = |manifest: &ManifestFile| count_live_files(manifest) < MAX_MANIFEST_ENTRIES;
        let has_too_many = manifests
            .iter()
            .filter(|manifest| is_small(manifest))
            .count()
            >= MAX_SMALL_MANIFESTS;
        let merges = edit.is_compaction || (has_too_many && !is_only_staged);

        let removed: HashSet<&str> = changes.removed.iter().map(StoredFile::uri).collect();
        for manifest in manifests {
            let is_merged = merges && is_small(&manifest);
            if removed.is_empty() && !is_merged {
                plan.inherited.push(manifest);
                continue;
            }

            let files = self.entries(&manifest)?;
            if is_merged || files.iter().any(|file| removed.contains(file.uri())) {
                plan.copied
                    .insert(self.relative_name(&manifest.manifest_path));
                plan.files_to_list.extend(
                    files
                        .into_iter()
                        .filter(|file| !removed.contains(file.uri())),
                );
            } else {
                plan.inherited.push(manifest);
            }
        }
        Ok(plan)
    }

    /// Returns the summary of the snapshot that results from applying an edit to `parent`.
    fn summarise_edit(
        &self,
        parent: Option<&SnapshotRef>,
        edit: &Edit,
        changes: &EntryChanges,
        properties: &[(&str, String)],
    ) -> Summary {
        let before = parent
            .and_then(|parent| Totals::stated_by(parent))
            .unwrap_or_default();
        let added = Totals::of(&changes.added);
        let removed = Totals::of(&changes.removed);
        let mut summary = summary_counts(before.after_change(added, removed), added, removed);

        for (key, value) in properties {
            summary.insert((*key).to_owned(), value.clone());
        }
        if edit.is_compaction
            && let Some(parent) = parent
            && let Some(time) = self.rows_as_of(parent.snapshot_id())
        {
            summary.insert(ROWS_AS_OF.to_owned(), time.timestamp_millis().to_string());
        }
        Summary {
            operation: edit.operation(changes),
            additional_properties: summary,
        }
    }

    /// Returns main, and every snapshot that is not merely staged, in no particular order.
    fn published_snapshots(&self) -> Vec<&SnapshotRef> {
        let all = self.metadata.snapshots();
        all.filter(|snapshot| !is_staged(snapshot) || Some(snapshot.snapshot_id()) == self.main())
            .collect()
    }

    /// Returns main and its ancestors, newest first.
    fn main_and_ancestors(&self) -> Vec<&SnapshotRef> {
        let mut ancestors = Vec::new();
        let mut next = self.metadata.current_snapshot();
        // The limit ends the walk in metadata whose parents were edited into a circle.
        while let Some(snapshot) = next
            && ancestors.len() < self.metadata.snapshots().len()
        {
            ancestors.push(snapshot);
            next = snapshot
                .parent_snapshot_id()
                .and_then(|parent| self.metadata.snapshot_by_id(parent));
        }
        ancestors
    }
}

impl PreparedSnapshot {
    /// Returns the updates that add the snapshot, and point `branch` at it.
    pub fn updates(&self, branch: &str) -> Vec<TableUpdate> {
        vec![
            TableUpdate::AddSnapshot {
                snapshot: self.snapshot.clone(),
            },
            move_branch(branch, self.snapshot.snapshot_id()),
        ]
    }
}

/// Returns a snapshot with the first row id that it gave out and their number, if it has them.
pub(crate) fn with_row_range(snapshot: Snapshot, range: Option<(u64, u64)>) -> Snapshot {
    let Some((first_row_id, count)) = range else {
        return snapshot;
    };
    Snapshot::builder()
        .with_snapshot_id(snapshot.snapshot_id())
        .with_parent_snapshot_id(snapshot.parent_snapshot_id())
        .with_sequence_number(snapshot.sequence_number())
        .with_timestamp_ms(snapshot.timestamp_ms())
        .with_manifest_list(snapshot.manifest_list())
        .with_summary(snapshot.summary().clone())
        .schema_id_opt(snapshot.schema_id())
        .with_row_range(first_row_id, count)
        .build()
}

/// Returns the number of files that a manifest does not list as deleted.
fn count_live_files(manifest: &ManifestFile) -> usize {
    let counts = [manifest.added_files_count, manifest.existing_files_count];
    counts.into_iter().flatten().sum::<u32>() as usize
}

/// Returns the update that points a branch at a snapshot, creating the branch if need be.
pub(crate) fn move_branch(branch: &str, snapshot: i64) -> TableUpdate {
    let reference = SnapshotReference::new(snapshot, SnapshotRetention::branch(None, None, None));
    TableUpdate::SetSnapshotRef {
        ref_name: branch.to_owned(),
        reference,
    }
}

/// Returns whether a snapshot is marked as only staged, by icelock or by another engine.
pub(crate) fn is_staged(snapshot: &Snapshot) -> bool {
    snapshot
        .summary()
        .additional_properties
        .contains_key(STAGED)
}

/// Returns the time for which a snapshot stands. If it replaces another snapshot, that is the
/// other's time.
pub(crate) fn effective_time_ms(snapshot: &Snapshot) -> i64 {
    summary_number(snapshot, AS_OF).map_or(snapshot.timestamp_ms(), u64::cast_signed)
}

fn is_staged_by_icelock(snapshot: &Snapshot) -> bool {
    let summary = &snapshot.summary().additional_properties;
    let Some(staged_for) = summary.get(STAGED) else {
        return false;
    };
    staged_for == FOR_A_QUERY || summary.get(REQUEST) == Some(staged_for)
}

/// Returns a random positive id below 2^53, so that it survives JSON readers that hold every number
/// in a float.
fn new_snapshot_id() -> i64 {
    let (_, random) = uuid::Uuid::new_v4().as_u64_pair();
    (random & ((1 << 53) - 1)).max(1).cast_signed()
}
