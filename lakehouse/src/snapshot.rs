//! Making a snapshot from another, and reading main's history.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use chrono::{DateTime, Utc};
use iceberg::TableUpdate;
use iceberg::spec::{Operation, Snapshot, SnapshotReference, SnapshotRetention, Summary};
use icelock_base::{Digest, FileDigest, Result};

use crate::manifests::{Draft, MOST_ENTRIES};
use crate::{Stored, Table, Written};

pub(crate) const REQUEST: &str = "icelock.request";
pub(crate) const DIGEST: &str = "icelock.digest";
/// Iceberg's own mark of a snapshot that is only staged.
pub(crate) const STAGED: &str = "wap.id";
/// Its value where no request's id is.
pub(crate) const FOR_A_QUERY: &str = "query";
/// Of a snapshot that stands for a purged one: when that was made, in milliseconds.
pub(crate) const AS_OF: &str = "icelock.as-of";

/// Of one that changed no row: when the last that did was made.
pub(crate) const ROWS_AS_OF: &str = "icelock.rows-as-of";

/// A snapshot as people see it. Summaries are the table's own word; the ledger is the lasting record.
#[derive(Debug, Clone)]
pub struct SnapshotInfo {
    pub id: i64,
    pub parent: Option<i64>,
    pub time: DateTime<Utc>,
    pub operation: String,
    pub added_rows: Option<u64>,
    pub total_rows: Option<u64>,
    pub total_files: Option<u64>,
    pub total_bytes: Option<u64>,
    /// Relative to the table's location.
    pub manifest_list: String,
    /// Whether its summary says that icelock staged it, for a delivery or for a query in Trino.
    pub is_staged: bool,
    /// Of all that the metadata says about it.
    pub record: Digest,
}

/// How a snapshot's files differ from those of another.
#[derive(Default, Clone)]
pub struct Edit {
    pub(crate) added: Vec<Stored>,
    pub(crate) removed: Vec<Stored>,
    /// The files whose rows were copied into new ones.
    pub(crate) copied: BTreeSet<String>,
    /// The digests of those new ones.
    pub(crate) written: Vec<FileDigest>,
    /// It changes no row, and merges small manifests too.
    pub(crate) is_upkeep: bool,
    /// No value of the removed rows may stay, not even their partition's.
    pub(crate) is_purge: bool,
}

/// A snapshot whose files are written and synced, and which no metadata knows yet.
pub(crate) struct Prepared {
    pub snapshot: Snapshot,
    pub manifest_list: FileDigest,
    /// Its manifests, those of the added files first, and then its list.
    pub files: Vec<FileDigest>,
    /// Whatever of the older snapshot was copied into it.
    pub copied: BTreeSet<String>,
}

impl Edit {
    pub fn append(written: &Written) -> Self {
        Self { added: written.files.clone(), ..Self::default() }
    }

    /// It changes no row.
    pub fn upkeep() -> Self {
        Self { is_upkeep: true, ..Self::default() }
    }

    /// Puts files that were written from the rows of `from` in its place.
    pub(crate) fn replace(&mut self, table: &Table, from: &[Stored], with: Written) {
        self.copied.extend(from.iter().map(|file| table.file_name(file)));
        self.removed.extend_from_slice(from);
        self.added.extend(with.files);
        self.written.extend(with.digests);
    }

    /// The files to list as deleted. A changelog passes over upkeep, so that needs none.
    fn deletions(&self) -> Result<Vec<Stored>> {
        if self.is_upkeep {
            Ok(Vec::new())
        } else if self.is_purge {
            // The files will be gone, so a changelog fails here, where it would otherwise leave the rows downstream.
            self.removed.iter().map(Stored::without_partition).collect()
        } else {
            Ok(self.removed.clone())
        }
    }

    fn operation(&self) -> Operation {
        match (self.added.is_empty(), self.removed.is_empty()) {
            _ if self.is_upkeep => Operation::Replace,
            (_, true) => Operation::Append,
            (true, false) => Operation::Delete,
            (false, false) => Operation::Overwrite,
        }
    }
}

impl Table {
    /// The snapshots that main has been, and that have not expired, oldest first. After a rollback, the last is not main.
    pub fn history(&self) -> Vec<SnapshotInfo> {
        let parent =
            |snapshot: &&iceberg::spec::SnapshotRef| self.metadata.snapshot_by_id(snapshot.parent_snapshot_id()?);
        // The limit ends the walk in metadata whose parents were edited into a circle.
        let ancestors =
            std::iter::successors(self.metadata.current_snapshot(), parent).take(self.metadata.snapshots().len());
        let mut snapshots = match self.is_ours() {
            true => Vec::from_iter(
                self.metadata
                    .snapshots()
                    .filter(|snapshot| !is_staged(snapshot) || Some(snapshot.snapshot_id()) == self.main()),
            ),
            false => ancestors.collect(),
        };
        snapshots.reverse();
        snapshots.sort_by_key(|snapshot| (time_of(snapshot), snapshot.sequence_number()));
        snapshots.into_iter().map(|snapshot| self.info(snapshot)).collect()
    }

    /// Those on staging branches too.
    pub fn snapshot_ids(&self) -> BTreeSet<i64> {
        self.metadata.snapshots().map(|snapshot| snapshot.snapshot_id()).collect()
    }

    /// Compaction makes a new snapshot of old rows.
    pub fn rows_as_of(&self, id: i64) -> Option<DateTime<Utc>> {
        let snapshot = self.metadata.snapshot_by_id(id)?;
        DateTime::from_timestamp_millis(number(snapshot, ROWS_AS_OF).map_or(time_of(snapshot), u64::cast_signed))
    }

    pub fn main_info(&self) -> Option<SnapshotInfo> {
        self.snapshot_info(self.main()?)
    }

    pub fn snapshot_info(&self, id: i64) -> Option<SnapshotInfo> {
        self.metadata.snapshot_by_id(id).map(|snapshot| self.info(snapshot))
    }

    pub(crate) fn info(&self, snapshot: &Snapshot) -> SnapshotInfo {
        let summary = BTreeMap::from_iter(&snapshot.summary().additional_properties);
        let record = serde_json::json!([
            snapshot.snapshot_id(),
            snapshot.parent_snapshot_id(),
            snapshot.sequence_number(),
            snapshot.timestamp_ms(),
            snapshot.schema_id(),
            snapshot.summary().operation.as_str(),
            self.name_of(snapshot.manifest_list()),
            summary
        ]);
        SnapshotInfo {
            id: snapshot.snapshot_id(),
            parent: snapshot.parent_snapshot_id(),
            time: DateTime::from_timestamp_millis(time_of(snapshot)).unwrap_or_default(),
            operation: snapshot.summary().operation.as_str().to_owned(),
            added_rows: number(snapshot, "added-records"),
            total_rows: number(snapshot, "total-records"),
            total_files: number(snapshot, "total-data-files"),
            total_bytes: number(snapshot, "total-files-size"),
            manifest_list: self.name_of(snapshot.manifest_list()),
            is_staged: snapshot.summary().additional_properties.get(STAGED).is_some_and(|purpose| {
                purpose == FOR_A_QUERY || snapshot.summary().additional_properties.get(REQUEST) == Some(purpose)
            }),
            record: Digest::of(record.to_string()),
        }
    }

    /// A staged snapshot lists no file as deleted: no changelog reads it, and a purge would have to replace it.
    pub(crate) fn prepare(
        &self,
        from: Option<i64>,
        folder: &str,
        edit: &Edit,
        properties: &[(&str, String)],
    ) -> Result<Prepared> {
        // Below 2^53, so that the id survives JSON readers that hold every number in a float.
        let id = (uuid::Uuid::new_v4().as_u64_pair().1 & ((1 << 53) - 1)).max(1).cast_signed();
        self.prepare_as((id, self.metadata.next_sequence_number()), from, folder, edit, properties)
    }

    /// With a given id and sequence number.
    pub(crate) fn prepare_as(
        &self,
        (id, sequence): (i64, i64),
        from: Option<i64>,
        folder: &str,
        edit: &Edit,
        properties: &[(&str, String)],
    ) -> Result<Prepared> {
        let mut draft = Draft { folder, files: Vec::new() };
        let removed = HashSet::<&str>::from_iter(edit.removed.iter().map(Stored::uri));
        let (mut carried, mut inherited, mut copied) = (edit.added.clone(), Vec::new(), edit.copied.clone());
        copied.extend(from.map(|from| self.snapshot(from)).transpose()?.map(|from| self.name_of(from.manifest_list())));
        for listed in self.manifests(from)? {
            if !listed.has_added_files() && !listed.has_existing_files() {
                continue;
            }
            let files = if removed.is_empty() && !edit.is_upkeep { Vec::new() } else { self.entries(&listed)? };
            if (edit.is_upkeep && files.len() < MOST_ENTRIES) || files.iter().any(|file| removed.contains(file.uri())) {
                copied.insert(self.name_of(&listed.manifest_path));
                carried.extend(files.into_iter().filter(|file| !removed.contains(file.uri())));
            } else {
                inherited.push(listed);
            }
        }
        let mut manifests = self.write_manifests(&mut draft, id, &carried)?;
        if properties.iter().all(|(key, _)| *key != STAGED) {
            manifests.extend(self.write_deletions(&mut draft, id, &edit.deletions()?)?);
        }
        manifests.extend(inherited);
        let manifest_list = self.write_list(&mut draft, (id, from, sequence), manifests)?;
        let before = from.map(|from| self.snapshot(from)).transpose()?;
        let before = TOTALS.map(|what| before.and_then(|before| number(before, &format!("total-{what}"))).unwrap_or(0));
        let mut summary = summary(before, sizes(&edit.added), sizes(&edit.removed));
        summary.extend(properties.iter().map(|(key, value)| ((*key).to_owned(), value.clone())));
        let rows_as_of = from.filter(|_| edit.is_upkeep).and_then(|from| self.rows_as_of(from));
        summary.extend(rows_as_of.map(|time| (ROWS_AS_OF.to_owned(), time.timestamp_millis().to_string())));
        let snapshot = Snapshot::builder()
            .with_snapshot_id(id)
            .with_parent_snapshot_id(from)
            .with_sequence_number(sequence)
            .with_timestamp_ms(self.next_time_ms())
            .with_manifest_list(self.uri(&manifest_list.name))
            .with_summary(Summary { operation: edit.operation(), additional_properties: summary })
            .with_schema_id(self.metadata.current_schema_id())
            .build();
        Ok(Prepared { snapshot, manifest_list, files: draft.files, copied })
    }
}

impl Prepared {
    /// Adds the snapshot, and points `branch` at it.
    pub fn updates(&self, branch: &str) -> Vec<TableUpdate> {
        vec![
            TableUpdate::AddSnapshot { snapshot: self.snapshot.clone() },
            move_branch(branch, self.snapshot.snapshot_id()),
        ]
    }
}

pub(crate) fn move_branch(branch: &str, to: i64) -> TableUpdate {
    let reference = SnapshotReference::new(to, SnapshotRetention::branch(None, None, None));
    TableUpdate::SetSnapshotRef { ref_name: branch.to_owned(), reference }
}

pub(crate) fn is_staged(snapshot: &Snapshot) -> bool {
    snapshot.summary().additional_properties.contains_key(STAGED)
}

const TOTALS: [&str; 3] = ["records", "data-files", "files-size"];

/// In the order of [`TOTALS`].
pub(crate) fn sizes<'a>(files: impl IntoIterator<Item = &'a Stored>) -> [u64; 3] {
    let add = |[rows, count, bytes]: [u64; 3], file: &Stored| {
        [rows + file.rows(), count + 1, bytes + file.file.file_size_in_bytes()]
    };
    files.into_iter().fold([0; 3], add)
}

/// The crate's own collector also spells out each partition, which are cell values.
pub(crate) fn summary(before: [u64; 3], added: [u64; 3], removed: [u64; 3]) -> HashMap<String, String> {
    let none = ["delete-files", "position-deletes", "equality-deletes"].map(|what| (format!("total-{what}"), 0));
    let mut summary = Vec::from(none);
    for (at, what) in TOTALS.into_iter().enumerate() {
        summary.push((format!("total-{what}"), before[at].saturating_add(added[at]).saturating_sub(removed[at])));
        summary.push((format!("added-{what}"), added[at]));
        let verb = if what == "files-size" { "removed" } else { "deleted" };
        summary.extend((removed[1] > 0).then(|| (format!("{verb}-{what}"), removed[at])));
    }
    summary.into_iter().map(|(key, count)| (key, count.to_string())).collect()
}

pub(crate) fn time_of(snapshot: &Snapshot) -> i64 {
    number(snapshot, AS_OF).map_or(snapshot.timestamp_ms(), u64::cast_signed)
}

fn number(snapshot: &Snapshot, key: &str) -> Option<u64> {
    snapshot.summary().additional_properties.get(key)?.parse().ok()
}
