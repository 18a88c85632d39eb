//! Counts each delivery's rows in a snapshot, and makes snapshots without the rows of some
//! deliveries, or of one key.
//!
//! A row's origin is the value in its `_delivery` column.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, StringArray};
use arrow::datatypes::DataType;
use iceberg::TableUpdate;
use iceberg::spec::{MAIN_BRANCH, NestedFieldRef, PrimitiveLiteral};
use icelock_base::{Error, Result};
use icelock_contracts::DELIVERY_COLUMN;
use icelock_ledger::Approved;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use roaring::RoaringBitmap;

use crate::manifests::lists_delete_files;
use crate::snapshot::{AS_OF, effective_time_ms, move_branch};
use crate::{DataWriter, Edit, RowKey, StoredFile, Table, TableChange, Written};

/// The number of rows of each origin.
type RowsByOrigin = BTreeMap<String, u64>;

/// Counts the rows of each origin in snapshots. It reads each manifest and file once, however many
/// snapshots share it.
#[derive(Default)]
pub struct OriginCounter {
    by_manifest: HashMap<String, RowsByOrigin>,
    /// The rows that each data file stores, and those that each delete file removes.
    by_file: HashMap<String, RowsByOrigin>,
    /// If this is set, only the rows with this key are counted.
    key: Option<RowKey>,
}

/// Takes rows out of snapshots. Snapshots that shared a file also share what is left of it.
pub struct RowRemover<'a> {
    counter: OriginCounter,
    is_unwanted: &'a dyn Fn(&str) -> bool,
    folder: &'a str,
    scratch: &'a Path,
    /// What is left of each old file, by the URI of its delete file or else its own.
    remainders: HashMap<String, Remainder>,
}

/// The new files that hold the remaining rows of an old file.
#[derive(Clone)]
struct Remainder {
    written: Written,
    /// The positions of the rows that were left out, among those that were read.
    dropped: Arc<RoaringBitmap>,
}

impl OriginCounter {
    /// Returns how many rows of each origin a snapshot has.
    pub fn count_rows(&mut self, table: &Table, snapshot: Option<i64>) -> Result<RowsByOrigin> {
        if !table.manifests(snapshot)?.iter().any(lists_delete_files) {
            return self.count_stored_rows(table, snapshot);
        }

        let mut total = RowsByOrigin::new();
        for file in table.live_files(snapshot)? {
            add_counts(&mut total, &self.count_live(table, &file)?);
        }
        Ok(total)
    }

    /// Works like [`Self::count_rows`], and also counts the rows that delete files remove.
    fn count_stored_rows(&mut self, table: &Table, snapshot: Option<i64>) -> Result<RowsByOrigin> {
        let mut total = RowsByOrigin::new();
        let manifests = table.manifests(snapshot)?;
        for manifest in manifests
            .iter()
            .filter(|manifest| !lists_delete_files(manifest))
        {
            if !self.by_manifest.contains_key(&manifest.manifest_path) {
                let mut counts = RowsByOrigin::new();
                for file in table.entries(manifest)? {
                    add_counts(&mut counts, self.count_stored(table, &file)?);
                }
                self.by_manifest
                    .insert(manifest.manifest_path.clone(), counts);
            }
            add_counts(&mut total, &self.by_manifest[&manifest.manifest_path]);
        }
        Ok(total)
    }

    fn count_stored(&mut self, table: &Table, file: &StoredFile) -> Result<&RowsByOrigin> {
        if !self.by_file.contains_key(file.uri()) {
            let counts = count_origins(table, &file.whole(), self.key.as_ref())?;
            self.by_file.insert(file.uri().to_owned(), counts);
        }
        Ok(&self.by_file[file.uri()])
    }

    fn count_live(&mut self, table: &Table, file: &StoredFile) -> Result<RowsByOrigin> {
        let mut counts = self.count_stored(table, file)?.clone();
        let Some(delete_file) = file.delete_file.as_ref().filter(|_| !counts.is_empty()) else {
            return Ok(counts);
        };

        if !self.by_file.contains_key(delete_file.uri()) {
            let deleted = count_origins(table, &table.deleted_rows(file)?, self.key.as_ref())?;
            self.by_file.insert(delete_file.uri().to_owned(), deleted);
        }
        let deleted = &self.by_file[delete_file.uri()];
        counts.retain(|origin, rows| {
            *rows = rows.saturating_sub(deleted.get(origin).copied().unwrap_or(0));
            *rows > 0
        });
        Ok(counts)
    }
}

impl<'a> RowRemover<'a> {
    /// Returns a remover of the rows whose origin `is_unwanted`. It writes new files into `folder`.
    pub fn of_origins(
        is_unwanted: &'a dyn Fn(&str) -> bool,
        folder: &'a str,
        scratch: &'a Path,
    ) -> Self {
        Self {
            counter: OriginCounter::default(),
            is_unwanted,
            folder,
            scratch,
            remainders: HashMap::new(),
        }
    }

    /// Returns a remover of the rows that have a key, whatever their origin.
    pub fn of_key(key: &RowKey, folder: &'a str, scratch: &'a Path) -> Self {
        let mut remover = Self::of_origins(&|_| true, folder, scratch);
        remover.counter.key = Some(key.clone());
        remover
    }

    /// Returns the origins of the unwanted rows that a snapshot's files store. That includes the
    /// rows that delete files remove, whose bytes are still there.
    pub fn stored_origins(&mut self, table: &Table, snapshot: i64) -> Result<Vec<String>> {
        let origins = self
            .counter
            .count_stored_rows(table, Some(snapshot))?
            .into_keys();
        Ok(origins
            .filter(|origin| (self.is_unwanted)(origin))
            .collect())
    }

    /// Returns how many unwanted rows a reader of a snapshot gets.
    pub fn count_unwanted(&mut self, table: &Table, snapshot: Option<i64>) -> Result<u64> {
        let counts = self.counter.count_rows(table, snapshot)?;
        Ok(self.sum_unwanted(&counts))
    }

    /// Returns the edit that takes the unwanted rows out of a snapshot. A file with other rows too
    /// is written again.
    pub fn prepare_edit(&mut self, table: &Table, snapshot: Option<i64>) -> Result<Edit> {
        self.prepare(table, snapshot, Edit::default())
    }

    /// Returns the change that replaces each of these snapshots by one without the unwanted rows,
    /// for main and for every hold that has it. It also returns each old snapshot's id together
    /// with that of its replacement.
    pub fn replace_snapshots(
        &mut self,
        _purge: &Approved,
        table: &Table,
        snapshots: &BTreeSet<i64>,
    ) -> Result<(TableChange, Vec<[i64; 2]>)> {
        // Main goes last, because a catalog's log must end with it.
        let mut in_order: Vec<i64> = snapshots.iter().copied().collect();
        in_order.sort_by_key(|id| Some(*id) == table.main());

        let mut table = table.clone();
        let mut change = TableChange::default();
        let mut replaced = Vec::new();
        for old in in_order {
            let purge = Edit {
                is_purge: true,
                ..Edit::default()
            };
            let edit = self.prepare(&table, Some(old), purge)?;
            let (replacement, new) = table.replace_snapshot(old, self.folder, &edit)?;
            table = table.apply(replacement.updates.clone())?;
            change = change.and(replacement);
            replaced.push([old, new]);
        }

        change.files.sort_by(|a, b| a.name.cmp(&b.name));
        change.files.dedup();
        Ok((change.allow_moving_main(), replaced))
    }

    /// Fills in an empty edit. A purge also rewrites a file whose unwanted rows are all deleted.
    fn prepare(&mut self, table: &Table, snapshot: Option<i64>, mut edit: Edit) -> Result<Edit> {
        for file in table.live_files(snapshot)? {
            let live = self.counter.count_live(table, &file)?;
            let stored = self.counter.count_stored(table, &file)?.clone();
            if self.sum_unwanted(if edit.is_purge { &stored } else { &live }) == 0 {
                continue;
            }

            if self.sum_unwanted(&live) == file.rows() {
                edit.removed.push(file);
            } else {
                let remainder = self.remainder_of(table, &file, edit.is_purge)?;
                edit.replace_files(table, std::slice::from_ref(&file), remainder.written);
            }
        }
        Ok(edit)
    }

    fn sum_unwanted(&self, counts: &RowsByOrigin) -> u64 {
        let unwanted = counts
            .iter()
            .filter(|(origin, _)| (self.is_unwanted)(origin));
        unwanted.map(|(_, rows)| rows).sum()
    }

    /// Returns new files with the rows of `file` that stay. They are written only the first time.
    ///
    /// A purge meets one data file in many snapshots, with another delete file in each. With
    /// `shares_data`, those get one copy of the data, and a delete file each.
    fn remainder_of(
        &mut self,
        table: &Table,
        file: &StoredFile,
        shares_data: bool,
    ) -> Result<Remainder> {
        let (data_uri, deletes_uri) = file.version();
        let name = deletes_uri.unwrap_or(data_uri);
        if let Some(known) = self.remainders.get(name) {
            return Ok(known.clone());
        }

        let mut shared = None;
        if shares_data && deletes_uri.is_some() {
            let of_data = self.remainder_of(table, &file.whole(), false)?;
            shared = self.carry_deletes_over(table, file, of_data)?;
        }
        let remainder = match shared {
            Some(remainder) => remainder,
            None => self.copy_remaining_rows(table, file)?,
        };
        self.remainders.insert(name.to_owned(), remainder.clone());
        Ok(remainder)
    }

    fn copy_remaining_rows(&self, table: &Table, file: &StoredFile) -> Result<Remainder> {
        let mut writer = DataWriter::rewriting(table, self.folder, self.scratch)?;
        let is_unwanted = |origin: Option<&str>| origin.is_some_and(self.is_unwanted);
        let mut dropped = RoaringBitmap::new();
        let mut rows_read = 0;

        writer.copy(file, |batch| {
            let unwanted = match &self.counter.key {
                Some(key) => key.is_in(table, batch)?,
                None => origin_column(batch)?.iter().map(is_unwanted).collect(),
            };
            dropped.extend(unwanted.set_indices_u32().map(|row| rows_read + row));
            rows_read += batch.num_rows() as u32;
            Ok(!&unwanted)
        })?;
        Ok(Remainder {
            written: writer.finish_rewrite()?,
            dropped: Arc::new(dropped),
        })
    }

    /// Gives the copy of a data file new delete files, for the rows that the original's removed.
    /// Returns `None` if the copy is in several partitions, so that its rows have changed places.
    fn carry_deletes_over(
        &self,
        table: &Table,
        original: &StoredFile,
        mut copy: Remainder,
    ) -> Result<Option<Remainder>> {
        let parts = std::mem::take(&mut copy.written.files);
        if !parts.is_sorted_by(|a, b| a.file.partition() == b.file.partition()) {
            return Ok(None);
        }

        let still_stored = table.deleted_positions(original)? - &*copy.dropped;
        let moved = still_stored
            .iter()
            .map(|position| position - copy.dropped.rank(position) as u32);
        let deleted: RoaringBitmap = moved.collect();

        let mut start = 0;
        for part in parts {
            let end = start + part.stored_rows() as u32;
            let own: RoaringBitmap = deleted
                .range(start..end)
                .map(|position| position - start)
                .collect();
            start = end;

            if own.is_empty() {
                copy.written.files.push(part);
            } else {
                let (part, digest) = table.write_delete_file(&part, &own, self.folder)?;
                copy.written.files.push(part);
                copy.written.digests.push(digest);
            }
        }
        Ok(Some(copy))
    }
}

impl Table {
    /// Makes a snapshot from `old` that takes its place, for main and for every hold that has it.
    /// Returns the change, and the new snapshot's id.
    pub(crate) fn replace_snapshot(
        &self,
        old: i64,
        folder: &str,
        edit: &Edit,
    ) -> Result<(TableChange, i64)> {
        let is_main = self.main() == Some(old);
        let old_time_ms = effective_time_ms(self.snapshot(old)?);
        let properties = if is_main {
            Vec::new()
        } else {
            vec![(AS_OF, old_time_ms.to_string())]
        };
        let prepared = self.prepare(Some(old), folder, edit, &properties)?;
        let new = prepared.snapshot.snapshot_id();

        let add_snapshot = vec![TableUpdate::AddSnapshot {
            snapshot: prepared.snapshot.clone(),
        }];
        let with_new = self.apply(add_snapshot.clone())?;
        let mut change = TableChange {
            updates: add_snapshot,
            ..TableChange::from_snapshot(prepared, edit, MAIN_BRANCH)
        };

        for (name, hold) in self.holds() {
            if hold.snapshot == old {
                change = change.and(with_new.place_hold(&name, new, hold.until)?);
            }
        }
        if is_main {
            change.updates.push(move_branch(MAIN_BRANCH, new));
        }
        Ok((change, new))
    }
}

/// Returns the deliveries that have rows in a Parquet file, or `None` if the file cannot be read as
/// Parquet.
pub fn origins_in(path: &Path) -> Option<BTreeSet<String>> {
    let file = std::fs::File::open(path).ok()?;
    let builder = ParquetRecordBatchReaderBuilder::try_new(file).ok()?;
    let projection = ProjectionMask::columns(builder.parquet_schema(), [DELIVERY_COLUMN]);
    let reader = builder.with_projection(projection).build().ok()?;

    let mut origins = BTreeSet::new();
    for batch in reader {
        for column in batch.ok()?.columns() {
            let texts = arrow::compute::cast(column, &DataType::Utf8).ok()?;
            origins.extend(texts.as_string::<i32>().iter().flatten().map(str::to_owned));
        }
    }
    Some(origins)
}

/// Counts a file's rows of each origin, or those of them that have a key. Without a key, the file
/// is read only if its bounds do not show that it has a single origin.
fn count_origins(table: &Table, file: &StoredFile, key: Option<&RowKey>) -> Result<RowsByOrigin> {
    let field = table
        .metadata
        .current_schema()
        .as_struct()
        .field_by_name(DELIVERY_COLUMN);
    if key.is_none()
        && let Some(field) = field
        && let Some(origin) = single_origin(file, field.id)
    {
        return Ok(RowsByOrigin::from([(origin.to_owned(), file.rows())]));
    }

    let mut fields: Vec<NestedFieldRef> = field.into_iter().cloned().collect();
    if let Some(key) = key {
        fields.extend(key.fields(table)?);
    }
    let mut counts = RowsByOrigin::new();
    table.read_fields(file, &fields, |batch| {
        let column = origin_column(batch)?;
        let origins: Vec<&str> = match key {
            Some(key) => key
                .is_in(table, batch)?
                .set_indices()
                .map(|row| column.value(row))
                .collect(),
            None => column.iter().flatten().collect(),
        };
        for run in origins.chunk_by(|a, b| a == b) {
            *counts.entry(run[0].to_owned()).or_default() += run.len() as u64;
        }
        Ok(())
    })?;
    Ok(counts)
}

/// Returns the origin of all a file's rows, if the lower and the upper bound of that field are the
/// same.
fn single_origin(stored: &StoredFile, field_id: i32) -> Option<&str> {
    let lower = stored.file.lower_bounds().get(&field_id)?;
    let upper = stored.file.upper_bounds().get(&field_id)?;
    match lower.literal() {
        PrimitiveLiteral::String(origin) if lower == upper => Some(origin.as_str()),
        _ => None,
    }
}

fn origin_column(batch: &RecordBatch) -> Result<&StringArray> {
    let column = batch
        .column_by_name(DELIVERY_COLUMN)
        .and_then(|column| column.as_string_opt());
    column.ok_or_else(|| Error::fault(format!("the table has no column {DELIVERY_COLUMN}")))
}

fn add_counts(total: &mut RowsByOrigin, counts: &RowsByOrigin) {
    for (origin, rows) in counts {
        *total.entry(origin.clone()).or_default() += rows;
    }
}
