//! Which deliveries' rows a snapshot holds, and snapshots without some of them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;

use arrow::array::{AsArray, RecordBatch, StringArray};
use arrow::datatypes::DataType;
use iceberg::TableUpdate;
use iceberg::spec::{MAIN_BRANCH, PrimitiveLiteral};
use icelock_base::{Error, Result};
use icelock_contracts::DELIVERY_COLUMN;
use icelock_ledger::Approved;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::snapshot::{AS_OF, move_branch, time_of};
use crate::{DataWriter, Edit, Stored, Table, TableChange, Written};

/// How many rows there are of each `_delivery`.
type Origins = BTreeMap<String, u64>;

/// It reads each manifest and file once, however many snapshots share it.
#[derive(Default)]
pub struct Census {
    of_manifests: HashMap<String, Origins>,
    of_files: HashMap<String, Origins>,
}

/// Takes some deliveries' rows out of snapshots. Those that shared a file share what is left of it.
pub struct Sieve<'a> {
    pub census: Census,
    is_unwanted: &'a dyn Fn(&str) -> bool,
    folder: &'a str,
    scratch: &'a Path,
    remainders: HashMap<String, Written>,
}

impl Census {
    pub fn of(&mut self, table: &Table, snapshot: Option<i64>) -> Result<Origins> {
        let mut all = Origins::new();
        for listed in table.manifests(snapshot)? {
            if !self.of_manifests.contains_key(&listed.manifest_path) {
                let mut origins = Origins::new();
                for file in table.entries(&listed)? {
                    add(&mut origins, self.of_file(table, &file)?);
                }
                self.of_manifests.insert(listed.manifest_path.clone(), origins);
            }
            add(&mut all, &self.of_manifests[&listed.manifest_path]);
        }
        Ok(all)
    }

    fn of_file(&mut self, table: &Table, stored: &Stored) -> Result<&Origins> {
        if !self.of_files.contains_key(stored.uri()) {
            let field =
                Vec::from_iter(table.metadata.current_schema().as_struct().field_by_name(DELIVERY_COLUMN).cloned());
            let [low, high] =
                [stored.file.lower_bounds(), stored.file.upper_bounds()].map(|bounds| bounds.get(&field.first()?.id));
            let mut origins = Origins::new();
            match low.filter(|_| low == high).map(|only| only.literal()) {
                Some(PrimitiveLiteral::String(only)) => drop(origins.insert(only.clone(), stored.rows())),
                _ => table.read_fields(stored, &field, |batch| {
                    for run in Vec::from_iter(origins_of(batch)?.iter().flatten()).chunk_by(|a, b| a == b) {
                        *origins.entry(run[0].to_owned()).or_default() += run.len() as u64;
                    }
                    Ok(())
                })?,
            }
            self.of_files.insert(stored.uri().to_owned(), origins);
        }
        Ok(&self.of_files[stored.uri()])
    }
}

impl<'a> Sieve<'a> {
    /// New files go into `folder`.
    pub fn new(is_unwanted: &'a dyn Fn(&str) -> bool, folder: &'a str, scratch: &'a Path) -> Self {
        Self { census: Census::default(), is_unwanted, folder, scratch, remainders: HashMap::new() }
    }

    pub fn count(&mut self, table: &Table, snapshot: Option<i64>) -> Result<u64> {
        Ok(self
            .census
            .of(table, snapshot)?
            .iter()
            .filter(|(origin, _)| (self.is_unwanted)(origin))
            .map(|(_, rows)| rows)
            .sum())
    }

    pub fn edit(&mut self, table: &Table, snapshot: Option<i64>) -> Result<Edit> {
        let mut edit = Edit::default();
        for file in table.live_files(snapshot)? {
            let origins = self.census.of_file(table, &file)?;
            match origins.keys().filter(|origin| (self.is_unwanted)(origin)).count() {
                0 => {}
                all if all == origins.len() => edit.removed.push(file),
                _ => edit.replace(table, std::slice::from_ref(&file), self.remainder(table, &file)?),
            }
        }
        Ok(edit)
    }

    /// Puts a snapshot without the rows in the place of each of these, for main and every hold that has it.
    /// Also returns each one's id, with that of the new one.
    pub fn replace(
        &mut self,
        _purge: &Approved,
        table: &Table,
        snapshots: &BTreeSet<i64>,
    ) -> Result<(TableChange, Vec<[i64; 2]>)> {
        let (mut step, mut replaced, mut table) = (TableChange::default(), Vec::new(), table.clone());
        let main = table.main();
        // Main goes last, since a catalog's log must end with it.
        for &old in
            snapshots.iter().filter(|id| main != Some(**id)).chain(snapshots.iter().find(|id| main == Some(**id)))
        {
            let edit = Edit { is_purge: true, ..self.edit(&table, Some(old))? };
            let (more, new) = table.stand_in(old, self.folder, &edit)?;
            table = table.apply(more.updates.clone())?;
            step = step.and(more);
            replaced.push([old, new]);
        }
        step.files.sort_by(|a, b| a.name.cmp(&b.name));
        step.files.dedup();
        Ok((step.moving_main(), replaced))
    }

    fn remainder(&mut self, table: &Table, file: &Stored) -> Result<Written> {
        if !self.remainders.contains_key(file.uri()) {
            let mut writer = DataWriter::rewriting(table, self.folder, self.scratch)?;
            let stays = |origin: Option<&str>| !origin.is_some_and(self.is_unwanted);
            writer.copy(file, |batch, _, _| Ok(origins_of(batch)?.iter().map(stays).collect()))?;
            self.remainders.insert(file.uri().to_owned(), writer.finish_rewrite()?);
        }
        Ok(self.remainders[file.uri()].clone())
    }
}

impl Table {
    /// Makes a snapshot from `old` that takes its place, for main and for every hold that has it. Also returns its id.
    pub(crate) fn stand_in(&self, old: i64, folder: &str, edit: &Edit) -> Result<(TableChange, i64)> {
        let is_main = self.main() == Some(old);
        let as_of = [(AS_OF, time_of(self.snapshot(old)?).to_string())];
        let prepared = self.prepare(Some(old), folder, edit, if is_main { &[] } else { &as_of })?;
        let new = prepared.snapshot.snapshot_id();
        let added = vec![TableUpdate::AddSnapshot { snapshot: prepared.snapshot.clone() }];
        let with_new = self.apply(added.clone())?;
        let mut step = TableChange { updates: added, ..TableChange::of(prepared, edit, MAIN_BRANCH) };
        for (name, hold) in self.holds().iter().filter(|(_, hold)| hold.snapshot == old) {
            step = step.and(with_new.place_hold(name, new, hold.until)?);
        }
        if is_main {
            step.updates.push(move_branch(MAIN_BRANCH, new));
        }
        Ok((step, new))
    }
}

/// The deliveries that have rows in a Parquet file. `None` if it cannot be read as one.
pub fn origins_in(path: &Path) -> Option<BTreeSet<String>> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(std::fs::File::open(path).ok()?).ok()?;
    let only = ProjectionMask::columns(reader.parquet_schema(), [DELIVERY_COLUMN]);
    let mut origins = BTreeSet::new();
    for batch in reader.with_projection(only).build().ok()? {
        for column in batch.ok()?.columns() {
            let texts = arrow::compute::cast(column, &DataType::Utf8).ok()?;
            origins.extend(texts.as_string::<i32>().iter().flatten().map(str::to_owned));
        }
    }
    Some(origins)
}

fn origins_of(batch: &RecordBatch) -> Result<&StringArray> {
    let column = batch.column_by_name(DELIVERY_COLUMN).and_then(|column| column.as_string_opt());
    column.ok_or_else(|| Error::fault(format!("the table has no column {DELIVERY_COLUMN}")))
}

fn add(sum: &mut Origins, more: &Origins) {
    more.iter().for_each(|(origin, rows)| *sum.entry(origin.clone()).or_default() += rows);
}
