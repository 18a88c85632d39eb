//! Rebuilds snapshots that have lost files, by repeating on an intact snapshot what was done to
//! main since.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use arrow::array::RecordBatch;
use iceberg::spec::{Snapshot, Summary};
use icelock_base::{Digest, Error, FileDigest, Result};
use icelock_columns::{Tally, row_hashes};
use serde_json::{Value, json};

use crate::manifests::lists_delete_files;
use crate::properties::classification_property;
use crate::row_ids::RowIds;
use crate::snapshot::{AS_OF, SnapshotIdentity, effective_time_ms, with_row_range};
use crate::summary::Totals;
use crate::table::LayoutIds;
use crate::versions::{MissingFiles, snapshot_json};
use crate::{Edit, StoredFile, Table, TableChange, Written};

/// Rebuilds a table's damaged snapshots. It writes files into the table's location, and commits
/// nothing.
pub struct Rebuilder<'a> {
    /// The version of the table that the ledger vouches for.
    recorded: &'a Table,
    /// The same version without any snapshot.
    empty: Table,
    /// The files of each snapshot that are missing or altered in the table's location.
    absent: &'a MissingFiles,
    /// The snapshots that are intact, and those that have been rebuilt.
    snapshots: BTreeMap<i64, Snapshot>,
    /// The data folder into which new files are written.
    pub folder: &'a str,
    new_files: Vec<FileDigest>,
}

/// A table whose snapshots can all be read again.
pub struct Rebuilt {
    pub table: Table,
    /// The change that records the new files.
    pub change: TableChange,
    /// The id of each snapshot that main or a hold needs and that has lost rows for good, with that
    /// of its replacement.
    pub replaced: Vec<[i64; 2]>,
}

impl<'a> Rebuilder<'a> {
    pub fn new(recorded: &'a Table, absent: &'a MissingFiles, folder: &'a str) -> Result<Self> {
        let intact = recorded
            .metadata
            .snapshots()
            .filter(|snapshot| !absent.contains_key(&snapshot.snapshot_id()));
        let snapshots = intact
            .map(|snapshot| (snapshot.snapshot_id(), Snapshot::clone(snapshot)))
            .collect();
        let empty = recorded.with_snapshots([])?;
        Ok(Self {
            recorded,
            empty,
            absent,
            snapshots,
            folder,
            new_files: Vec::new(),
        })
    }

    /// Returns whether a snapshot is intact or has been rebuilt.
    pub fn has_snapshot(&self, snapshot: i64) -> bool {
        self.snapshots.contains_key(&snapshot)
    }

    /// Returns the table with this main, and with the columns and the partitioning that it had when
    /// its shape was `shape`. Returns `None` if it never had that shape under any of these labels.
    pub fn earlier_version(
        &self,
        main: Option<i64>,
        shape: Digest,
        labels: &BTreeSet<String>,
    ) -> Result<Option<Table>> {
        let Some(ids) = self.find_layout_ids(shape, labels) else {
            return Ok(None);
        };
        let properties = self.properties_under_schema(ids.schema);

        let mut snapshots = Vec::new();
        if let Some(snapshot) = main.and_then(|id| self.snapshots.get(&id)) {
            snapshots.push(snapshot_json(snapshot)?);
        }

        let ranges = self.snapshots.values().filter_map(Snapshot::row_range);
        let next_row_id = ranges
            .map(|(first, count)| first + count)
            .fold(self.empty.metadata.next_row_id(), u64::max);

        let table = self.empty.with_metadata_fields([
            ("snapshots", Value::Array(snapshots)),
            ("current-snapshot-id", json!(main)),
            ("current-schema-id", json!(ids.schema)),
            ("default-spec-id", json!(ids.spec)),
            ("properties", json!(properties)),
            ("next-row-id", json!(next_row_id)),
        ])?;
        Ok(Some(table))
    }

    /// Remembers the digests of files that an edit may add.
    pub fn add_files(&mut self, written: &Written) {
        self.new_files.extend(written.digests.iter().cloned());
    }

    /// Rebuilds the snapshot `id` by applying an edit to the main of `before`, which comes from
    /// [`Rebuilder::earlier_version`]. The result is not kept if it has another number of rows than
    /// the original.
    pub fn rebuild(&mut self, id: i64, before: &Table, edit: &Edit) -> Result<()> {
        let original = self.recorded.metadata.snapshot_by_id(id);
        let sequence = match original {
            Some(original) => original.sequence_number(),
            // A snapshot that has expired only leads to the next, so any number will do that is not
            // above that one's.
            None => before
                .metadata
                .current_snapshot()
                .map_or(1, |parent| parent.sequence_number()),
        };

        let identity = SnapshotIdentity {
            id,
            parent: before.main(),
            sequence,
        };
        let prepared = before.prepare_as(identity, self.folder, edit, &[])?;
        self.new_files
            .extend(prepared.files.iter().chain(&edit.written).cloned());
        let rebuilt = prepared.snapshot;
        let Some(original) = original else {
            self.snapshots.insert(id, rebuilt);
            return Ok(());
        };

        let mut summary = original.summary().additional_properties.clone();
        let rebuilt_summary = &rebuilt.summary().additional_properties;
        let rows_of = |snapshot| Totals::stated_by(snapshot).map(Totals::live_rows);
        if rows_of(original) != rows_of(&rebuilt) {
            return Ok(());
        }

        // The snapshot gets the new counts, and keeps what icelock said about the original.
        let counts = rebuilt_summary
            .iter()
            .filter(|(key, _)| !key.starts_with("icelock."));
        summary.extend(counts.map(|(key, count)| (key.clone(), count.clone())));
        let snapshot = copy_snapshot(
            original,
            sequence,
            original.timestamp_ms(),
            rebuilt.manifest_list(),
            summary,
        );
        self.snapshots
            .insert(id, with_row_range(snapshot, rebuilt.row_range()));
        Ok(())
    }

    /// Returns whether a rebuilt snapshot has every row that is left of its original, with the very
    /// same values.
    pub fn matches_surviving_rows(&self, id: i64) -> Result<bool> {
        let mut surviving_ids = RowIds::default();
        let mut surviving = Tally::default();
        for file in self.surviving_files(id)? {
            self.recorded.read(&file, |batch| {
                surviving_ids.add(batch);
                tally_rows(&mut surviving, batch, |_| true)
            })?;
        }

        let table = self.empty.with_snapshots(self.snapshots.get(&id))?;
        let mut rebuilt = Tally::default();
        for file in table.live_files(Some(id))? {
            table.read(&file, |batch| {
                let has_survived = surviving_ids.contains_each(batch);
                tally_rows(&mut rebuilt, batch, |row| has_survived[row])
            })?;
        }
        Ok(rebuilt == surviving)
    }

    /// Drops a rebuilt snapshot, which then counts as damaged again.
    pub fn forget(&mut self, snapshot: i64) {
        self.snapshots.remove(&snapshot);
    }

    /// Returns how many rows a snapshot has in the files that are `gone` for good, or `None` if the
    /// snapshot has lost metadata too.
    pub fn rows_lost(&self, id: i64, gone: &MissingFiles) -> Result<Option<u64>> {
        let has_lost_metadata = self
            .absent
            .get(&id)
            .is_some_and(|names| names.iter().any(|name| !name.starts_with("data/")));
        if has_lost_metadata {
            return Ok(None);
        }

        let mut rows = 0;
        for file in self.absent_files(id)? {
            let is_gone = |name: &String| gone.get(&id).is_some_and(|names| names.contains(name));
            if self.recorded.file_names(&file).iter().any(is_gone) {
                rows += file.rows();
            }
        }
        Ok(Some(rows))
    }

    /// Returns the repaired table, without the snapshots that could not be rebuilt. Each of those
    /// that is `needed` is replaced by what is left of it. The snapshot `left_alone` stays as it
    /// is, even if it is damaged.
    pub fn finish(mut self, needed: &BTreeSet<i64>, left_alone: Option<i64>) -> Result<Rebuilt> {
        // Snapshots that have expired were rebuilt only to reach later ones.
        self.snapshots
            .retain(|id, _| self.recorded.has_snapshot(*id));
        let mut damaged = self.recorded.snapshot_ids();
        damaged.retain(|id| !self.snapshots.contains_key(id));
        let originals = self
            .recorded
            .metadata
            .snapshots()
            .filter(|snapshot| damaged.contains(&snapshot.snapshot_id()));
        let mut table = self
            .recorded
            .with_snapshots(self.snapshots.values().chain(originals.map(AsRef::as_ref)))?;

        damaged.retain(|id| Some(*id) != left_alone);
        let mut replaced = Vec::new();
        for &old in needed.intersection(&damaged) {
            let edit = Edit {
                removed: self.absent_files(old)?,
                ..Edit::default()
            };
            let (replacement, new) = table.replace_snapshot(old, self.folder, &edit)?;
            table = table.apply(replacement.updates)?;
            self.new_files.extend(replacement.files);
            replaced.push([old, new]);
        }
        let table = table.without_snapshots(&damaged)?;

        let history = table.history();
        let readable = history
            .iter()
            .map(|snapshot| snapshot.id)
            .filter(|id| Some(*id) != left_alone);
        let reachable = table.reachable_files(readable, Err)?;
        self.new_files.retain(|file| reachable.contains(&file.name));
        Ok(Rebuilt {
            table,
            change: TableChange {
                files: self.new_files,
                ..TableChange::default()
            },
            replaced,
        })
    }

    /// Returns a snapshot's data files that are missing or altered, or whose delete files are. Its
    /// metadata must be intact.
    fn absent_files(&self, id: i64) -> Result<Vec<StoredFile>> {
        let mut files = self.recorded.live_files(Some(id))?;
        files.retain(|file| self.has_absent_part(id, file));
        Ok(files)
    }

    /// Returns a snapshot's data files that are intact, and that its intact metadata still leads
    /// to.
    fn surviving_files(&self, id: i64) -> Result<Vec<StoredFile>> {
        if self.is_absent(id, self.recorded.snapshot(id)?.manifest_list()) {
            return Ok(Vec::new());
        }

        let mut files = Vec::new();
        for manifest in self.recorded.manifests(Some(id))? {
            if !self.is_absent(id, &manifest.manifest_path) {
                files.extend(self.recorded.entries(&manifest)?);
            } else if lists_delete_files(&manifest) {
                // Nothing then shows which of the stored rows the snapshot had.
                return Ok(Vec::new());
            }
        }
        let mut files = self.recorded.attach_delete_files(files);
        files.retain(|file| file.is_data() && !self.has_absent_part(id, file));
        Ok(files)
    }

    fn has_absent_part(&self, id: i64, file: &StoredFile) -> bool {
        file.entries().any(|entry| self.is_absent(id, entry.uri()))
    }

    fn is_absent(&self, id: i64, uri: &str) -> bool {
        self.absent
            .get(&id)
            .is_some_and(|names| names.contains(&self.recorded.relative_name(uri)))
    }

    /// Returns the table's properties, with each classified column also marked under the name that
    /// it has in an earlier schema. A classified column must get no bounds, under whatever name.
    fn properties_under_schema(&self, schema_id: i32) -> HashMap<String, String> {
        let metadata = &self.empty.metadata;
        let mut properties = metadata.properties().clone();
        for (column, label) in self.empty.classified() {
            if let Some(field_id) = metadata.current_schema().field_id_by_name(&column)
                && let Some(schema) = metadata.schema_by_id(schema_id)
                && let Some(earlier_name) = schema.name_by_field_id(field_id)
            {
                properties.insert(classification_property(earlier_name), label);
            }
        }
        properties
    }

    /// Finds the schema and the partition spec that were in use when the table had this shape. The
    /// ledger has only the shape's digest, so the known ones are tried.
    fn find_layout_ids(&self, shape: Digest, labels: &BTreeSet<String>) -> Option<LayoutIds> {
        let metadata = &self.empty.metadata;
        let schema_ids: Vec<i32> = metadata
            .schemas_iter()
            .map(|schema| schema.schema_id())
            .collect();
        let spec_ids: Vec<i32> = metadata
            .partition_specs_iter()
            .map(|spec| spec.spec_id())
            .collect();
        let spec_pairs = current_and_newest_pairs(&spec_ids);

        for (schema, newest_schema) in current_and_newest_pairs(&schema_ids) {
            for &(spec, newest_spec) in &spec_pairs {
                let current = LayoutIds { schema, spec };
                let newest = LayoutIds {
                    schema: newest_schema,
                    spec: newest_spec,
                };
                if labels
                    .iter()
                    .any(|label| self.empty.shape_when(label, current, newest) == shape)
                {
                    return Some(current);
                }
            }
        }
        None
    }
}

impl Table {
    /// Returns the names that columns of an `earlier` version have in this one. Fails if one of
    /// them is gone.
    pub fn current_column_names(&self, columns: &[String], earlier: &Self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for column in columns {
            let field_id = earlier.metadata.current_schema().field_id_by_name(column);
            let Some(name) =
                field_id.and_then(|id| self.metadata.current_schema().name_by_field_id(id))
            else {
                return Err(Error::refused(format!(
                    "{} has no column {column}",
                    self.name
                )));
            };
            names.push(name.to_owned());
        }
        Ok(names)
    }
}

/// Returns the same snapshot with a later sequence number and time. Its summary keeps the time that
/// it had.
pub(crate) fn renumber_snapshot(snapshot: &Snapshot, sequence: i64, time_ms: i64) -> Snapshot {
    let mut summary = snapshot.summary().additional_properties.clone();
    summary.insert(AS_OF.to_owned(), effective_time_ms(snapshot).to_string());
    copy_snapshot(
        snapshot,
        sequence,
        time_ms,
        snapshot.manifest_list(),
        summary,
    )
}

/// Returns a snapshot that has the id, the parent, the operation and the schema of `original`.
fn copy_snapshot(
    original: &Snapshot,
    sequence: i64,
    time_ms: i64,
    manifest_list: &str,
    summary: HashMap<String, String>,
) -> Snapshot {
    Snapshot::builder()
        .with_snapshot_id(original.snapshot_id())
        .with_parent_snapshot_id(original.parent_snapshot_id())
        .with_sequence_number(sequence)
        .with_timestamp_ms(time_ms)
        .with_manifest_list(manifest_list)
        .with_summary(Summary {
            operation: original.summary().operation.clone(),
            additional_properties: summary,
        })
        .schema_id_opt(original.schema_id())
        .build()
}

/// Pairs each id that can have been in use with each id that can have been the newest at that time.
/// The pairs in which the two are closest come first.
fn current_and_newest_pairs(ids: &[i32]) -> Vec<(i32, i32)> {
    let mut pairs = Vec::new();
    for &newest in ids {
        for &current in ids {
            if current <= newest {
                pairs.push((current, newest));
            }
        }
    }
    pairs.sort_by_key(|(current, newest)| newest - current);
    pairs
}

/// Adds the rows of a batch to a tally, if `is_included` accepts their index.
fn tally_rows(
    tally: &mut Tally,
    batch: &RecordBatch,
    is_included: impl Fn(usize) -> bool,
) -> Result<()> {
    for (row, hash) in row_hashes(batch.columns())?.into_iter().enumerate() {
        if is_included(row) {
            tally.add(hash);
        }
    }
    Ok(())
}
