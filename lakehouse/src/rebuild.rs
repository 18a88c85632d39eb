//! Making snapshots again that have lost files, by repeating on an intact one what was done to main since.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use arrow::array::RecordBatch;
use iceberg::spec::{Snapshot, Summary};
use icelock_base::{Digest, Error, FileDigest, Result};
use serde_json::json;

use crate::hash::{Tally, row_hashes};
use crate::properties::CLASSIFICATION;
use crate::row_ids::RowIds;
use crate::snapshot::{AS_OF, time_of};
use crate::versions::{Lacking, snapshot_json};
use crate::{Edit, Stored, Table, TableChange, Written};

/// It writes files into the table's location, and commits nothing.
pub struct Rebuilder<'a> {
    recorded: &'a Table,
    /// The same without any snapshot.
    bare: Table,
    /// The files that are not sound where they belong.
    absent: &'a Lacking,
    /// Those that are intact, and those that were made again.
    snapshots: BTreeMap<i64, Snapshot>,
    pub folder: &'a str,
    files: Vec<FileDigest>,
}

/// A table whose snapshots can all be read again.
pub struct Rebuilt {
    pub table: Table,
    pub step: TableChange,
    /// Each snapshot that main or a hold needs and that has lost rows for good, and the one that stands for it.
    pub replaced: Vec<[i64; 2]>,
}

impl<'a> Rebuilder<'a> {
    pub fn new(recorded: &'a Table, absent: &'a Lacking, folder: &'a str) -> Result<Self> {
        let intact = recorded.metadata.snapshots().filter(|snapshot| !absent.contains_key(&snapshot.snapshot_id()));
        let snapshots = intact.map(|snapshot| (snapshot.snapshot_id(), Snapshot::clone(snapshot))).collect();
        Ok(Self { bare: recorded.with_snapshots([])?, recorded, absent, snapshots, folder, files: Vec::new() })
    }

    pub fn has(&self, snapshot: i64) -> bool {
        self.snapshots.contains_key(&snapshot)
    }

    /// The table with this main, under the columns and the partitioning that it had when its shape was `shape`.
    /// `None` if it never was, under any of these labels.
    pub fn as_it_was(&self, main: Option<i64>, shape: Digest, labels: &BTreeSet<String>) -> Result<Option<Table>> {
        let Some([schema, spec]) = self.ids_of(shape, labels) else { return Ok(None) };
        // A classified column gets no bounds, under whatever name it had.
        let mut properties = self.bare.metadata.properties().clone();
        for (column, label) in self.bare.classified() {
            let id = self.bare.metadata.current_schema().field_id_by_name(&column);
            let then = self.bare.metadata.schema_by_id(schema).zip(id).and_then(|(then, id)| then.name_by_field_id(id));
            properties.extend(then.map(|name| (format!("{CLASSIFICATION}{name}"), label)));
        }
        let snapshots = main.iter().filter_map(|main| self.snapshots.get(main)).map(snapshot_json);
        let table = self.bare.edited([
            ("snapshots", snapshots.collect::<Result<_>>()?),
            ("current-snapshot-id", json!(main)),
            ("current-schema-id", json!(schema)),
            ("default-spec-id", json!(spec)),
            ("properties", json!(properties)),
        ])?;
        Ok(Some(table))
    }

    /// Notes the digests of files that an edit may add.
    pub fn note(&mut self, written: &Written) {
        self.files.extend(written.digests.iter().cloned());
    }

    /// Makes the snapshot `id` from the main of a table that [`Rebuilder::as_it_was`] gave. It is not kept if it has
    /// another number of rows than it had.
    pub fn make(&mut self, id: i64, before: &Table, edit: &Edit) -> Result<()> {
        let original = self.recorded.metadata.snapshot_by_id(id);
        // One that has expired only leads to the next, so any sequence number will do that is not above that one's.
        let parent = before.metadata.current_snapshot().map_or(1, |parent| parent.sequence_number());
        let sequence = original.map_or(parent, |original| original.sequence_number());
        let prepared = before.prepare_as((id, sequence), before.main(), self.folder, edit, &[])?;
        self.files.extend(prepared.files.iter().chain(&edit.written).cloned());
        let made = prepared.snapshot;
        let Some(original) = original else {
            self.snapshots.insert(id, made);
            return Ok(());
        };
        let mut summary = original.summary().additional_properties.clone();
        let rows = made.summary().additional_properties.get("total-records");
        if summary.get("total-records") == rows {
            let counts = made.summary().additional_properties.iter().filter(|(key, _)| !key.starts_with("icelock."));
            summary.extend(counts.map(|(key, count)| (key.clone(), count.clone())));
            self.snapshots.insert(id, altered(original, (sequence, original.timestamp_ms()), &made, summary));
        }
        Ok(())
    }

    /// Whether a snapshot that was made again has the very rows that are left of its original.
    pub fn agrees_with_what_is_left(&self, id: i64) -> Result<bool> {
        let mut ids = RowIds::default();
        let mut left = Tally::default();
        for file in self.files_left(id)? {
            self.recorded.read(&file, |batch| {
                ids.add(batch);
                tally(&mut left, batch, |_| true)
            })?;
        }
        let table = self.bare.with_snapshots(self.snapshots.get(&id))?;
        let mut made = Tally::default();
        for file in table.live_files(Some(id))? {
            table.read(&file, |batch| {
                let is_left = ids.contains_each(batch);
                tally(&mut made, batch, |row| is_left[row])
            })?;
        }
        Ok(made == left)
    }

    pub fn forget(&mut self, snapshot: i64) {
        self.snapshots.remove(&snapshot);
    }

    /// How many rows a snapshot has in the files that are `gone` for good. `None` if it has lost metadata too.
    pub fn rows_lost(&self, id: i64, gone: &Lacking) -> Result<Option<u64>> {
        if self.absent.get(&id).into_iter().flatten().any(|name| !name.starts_with("data/")) {
            return Ok(None);
        }
        let is_gone =
            |file: &&Stored| gone.get(&id).is_some_and(|names| names.contains(&self.recorded.file_name(file)));
        Ok(Some(self.files_lost(id)?.iter().filter(is_gone).map(Stored::rows).sum()))
    }

    /// Snapshots that could not be made again are dropped. For those among them that are `needed`, what is left of
    /// them takes their place. The one that is `left` stays as it is.
    pub fn finish(mut self, needed: &BTreeSet<i64>, left: Option<i64>) -> Result<Rebuilt> {
        self.snapshots.retain(|id, _| self.recorded.has_snapshot(*id));
        let mut damaged = &self.recorded.snapshot_ids() - &BTreeSet::from_iter(self.snapshots.keys().copied());
        let originals = self.recorded.metadata.snapshots().filter(|snapshot| damaged.contains(&snapshot.snapshot_id()));
        let mut table = self.recorded.with_snapshots(self.snapshots.values().chain(originals.map(AsRef::as_ref)))?;
        damaged.retain(|id| Some(*id) != left);
        let mut replaced = Vec::new();
        for &old in needed.intersection(&damaged) {
            let edit = Edit { removed: self.files_lost(old)?, ..Edit::default() };
            let (step, new) = table.stand_in(old, self.folder, &edit)?;
            table = table.apply(step.updates)?;
            self.files.extend(step.files);
            replaced.push([old, new]);
        }
        let table = table.without(&damaged)?;
        let read =
            table.reachable(table.history().iter().map(|snapshot| snapshot.id).filter(|id| Some(*id) != left), Err)?;
        self.files.retain(|file| read.contains(&file.name));
        Ok(Rebuilt { table, step: TableChange { files: self.files, ..TableChange::default() }, replaced })
    }

    fn files_lost(&self, id: i64) -> Result<Vec<Stored>> {
        let mut files = self.recorded.live_files(Some(id))?;
        files.retain(|file| self.is_absent(id, file.uri()));
        Ok(files)
    }

    fn files_left(&self, id: i64) -> Result<Vec<Stored>> {
        let mut files = Vec::new();
        if !self.is_absent(id, self.recorded.snapshot(id)?.manifest_list()) {
            for listed in self.recorded.manifests(Some(id))? {
                if !self.is_absent(id, &listed.manifest_path) {
                    files.extend(self.recorded.entries(&listed)?);
                }
            }
        }
        files.retain(|file| !self.is_absent(id, file.uri()));
        Ok(files)
    }

    fn is_absent(&self, id: i64, uri: &str) -> bool {
        self.absent.get(&id).is_some_and(|names| names.contains(&self.recorded.name_of(uri)))
    }

    /// The ledger has only a digest of the schema and the partition spec of each time, so the known ones are tried.
    fn ids_of(&self, shape: Digest, labels: &BTreeSet<String>) -> Option<[i32; 2]> {
        // Each id that can have been in use, with each that can have been the newest then.
        let pairs = |ids: Vec<i32>| {
            let all = ids.iter().flat_map(|newest| ids.iter().map(move |id| (*id, *newest)));
            let mut pairs = Vec::from_iter(all.filter(|(id, newest)| id <= newest));
            pairs.sort_by_key(|(id, newest)| newest - id);
            pairs
        };
        let metadata = &self.bare.metadata;
        let specs = pairs(metadata.partition_specs_iter().map(|spec| spec.spec_id()).collect());
        for (schema, newest_schema) in pairs(metadata.schemas_iter().map(|schema| schema.schema_id()).collect()) {
            for &(spec, newest_spec) in &specs {
                let fits = |label| self.bare.shape_when(label, [schema, spec], [newest_schema, newest_spec]) == shape;
                if labels.iter().map(String::as_str).any(fits) {
                    return Some([schema, spec]);
                }
            }
        }
        None
    }
}

impl Table {
    /// What columns of an `earlier` version are called in this one.
    pub fn names_of(&self, columns: &[String], earlier: &Self) -> Result<Vec<String>> {
        let name_of = |column: &String| {
            let id = earlier.metadata.current_schema().field_id_by_name(column);
            let name = id.and_then(|id| self.metadata.current_schema().name_by_field_id(id));
            name.map(str::to_owned).ok_or_else(|| Error::refused(format!("{} has no column {column}", self.name)))
        };
        columns.iter().map(name_of).collect()
    }
}

/// The same snapshot with a later sequence number and time. Its summary keeps the time that it had.
pub(crate) fn added_again(snapshot: &Snapshot, sequence: i64, time_ms: i64) -> Snapshot {
    let mut summary = snapshot.summary().additional_properties.clone();
    summary.insert(AS_OF.to_owned(), time_of(snapshot).to_string());
    altered(snapshot, (sequence, time_ms), snapshot, summary)
}

fn altered(
    original: &Snapshot,
    (sequence, time_ms): (i64, i64),
    files: &Snapshot,
    additional_properties: HashMap<String, String>,
) -> Snapshot {
    Snapshot::builder()
        .with_snapshot_id(original.snapshot_id())
        .with_parent_snapshot_id(original.parent_snapshot_id())
        .with_sequence_number(sequence)
        .with_timestamp_ms(time_ms)
        .with_manifest_list(files.manifest_list())
        .with_summary(Summary { operation: original.summary().operation.clone(), additional_properties })
        .schema_id_opt(original.schema_id())
        .build()
}

fn tally(tally: &mut Tally, batch: &RecordBatch, counts: impl Fn(usize) -> bool) -> Result<()> {
    for (row, hash) in row_hashes(batch.columns())?.into_iter().enumerate() {
        if counts(row) {
            tally.add(hash);
        }
    }
    Ok(())
}
