//! What a delivery that replaces rows does to main. A row that comes again unchanged stays as it is, origin and all.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use arrow::array::{ArrayRef, AsArray, BooleanBufferBuilder, RecordBatch};
use iceberg::spec::Struct;
use icelock_base::{Error, Monitor, Result, text};
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN, show_cell};
use icelock_ledger::Effect;
use icelock_site::Mode;
use serde::{Deserialize, Serialize};

use crate::bounds::may_overlap;
use crate::hash::{RowHash, Tally, row_hashes};
use crate::partition::{Members, Partitioner};
use crate::{DataWriter, Edit, Rows, Stored, Table, Written};

/// So many delivered rows are held against main at a time, at 48 bytes each.
const ROWS_IN_A_ROUND: u64 = 4 << 20;
const SAMPLES: usize = 5;

pub struct Correction {
    pub edit: Edit,
    pub effect: Effect,
    pub difference: Difference,
    /// What stays of main.
    pub kept: Rows,
    /// The delivered rows that are new, or changed.
    pub fresh: Rows,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Difference {
    /// Of the values of all the rows that go and that come.
    pub fingerprint: String,
    pub columns: Vec<String>,
    /// Each is `added`, `removed`, or `was` and then `now`.
    pub samples: Vec<(String, Row)>,
}

type Row = Vec<Option<String>>;

#[derive(Clone, Copy, PartialEq)]
enum Fate {
    Added,
    Changed,
    Unchanged,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Delivered {
    key: RowHash,
    row: RowHash,
    /// Its place among all the delivered files' rows.
    place: usize,
}

struct Comparison<'a> {
    table: &'a Table,
    mode: Mode,
    /// Places among the table's columns.
    own: Vec<usize>,
    key: Vec<usize>,
    /// For `replace_partitions`, those in which the delivery has rows.
    partitions: Option<(Partitioner, HashSet<Struct>)>,
    fates: Vec<Fate>,
    gone: Tally,
    effect: Effect,
    removed: Vec<Row>,
    /// Each with the place of the row that replaces it.
    changed: Vec<(usize, Row)>,
}

impl Table {
    /// `key` is the primary key. Without one, a row is known by all its values.
    pub fn correct(
        &self,
        written: &Written,
        mode: Mode,
        key: &[String],
        scratch: &Path,
        monitor: &Monitor,
    ) -> Result<Correction> {
        self.correct_in_rounds(written, (mode, key), written.rows.div_ceil(ROWS_IN_A_ROUND).max(1), scratch, monitor)
    }

    fn correct_in_rounds(
        &self,
        written: &Written,
        (mode, key): (Mode, &[String]),
        rounds: u64,
        scratch: &Path,
        monitor: &Monitor,
    ) -> Result<Correction> {
        let (mut comparison, main) = (Comparison::new(self, mode, key, written.rows)?, self.live_files(self.main())?);
        let mut stays = Vec::from_iter(main.iter().map(|_| None::<BooleanBufferBuilder>));
        for round in 0..rounds {
            let is_due = |key: RowHash| key % RowHash::from(rounds) == round.into();
            let delivered = comparison.index(written, is_due)?;
            for (file, stays) in main.iter().zip(&mut stays) {
                monitor.check_cancelled()?;
                if comparison.may_touch(file, written) {
                    comparison.compare(file, &delivered, is_due, stays.get_or_insert_with(|| all_set(file.rows())))?;
                }
            }
        }
        let mut edit = Edit::default();
        let marked = main.iter().zip(&stays).filter_map(|(file, stays)| Some((file, stays.as_ref()?.finish_cloned())));
        let mut remainder = DataWriter::rewriting(self, &written.folder, scratch)?;
        for (file, stays) in marked.filter(|(_, stays)| stays.count_set_bits() < stays.len()) {
            edit.removed.push(file.clone());
            if stays.count_set_bits() > 0 {
                edit.copied.insert(self.file_name(file));
                remainder.copy(file, |_, first, count| Ok(stays.slice(first, count)))?;
            }
        }
        edit.replace(self, &[], remainder.finish_rewrite()?);
        let removed = HashSet::<&str>::from_iter(edit.removed.iter().map(Stored::uri));
        let kept = self
            .rows_of(main.iter().filter(|file| !removed.contains(file.uri())).chain(&edit.added).cloned().collect())?;
        let (fresh, difference) = comparison.keep_fresh(written, scratch)?;
        let fresh_rows = self.rows_of(fresh.files.clone())?;
        edit.replace(self, &[], fresh);
        Ok(Correction { edit, effect: comparison.effect, difference, kept, fresh: fresh_rows })
    }
}

impl<'a> Comparison<'a> {
    fn new(table: &'a Table, mode: Mode, key: &[String], rows: u64) -> Result<Self> {
        let columns = table.columns();
        let place = |name: &String| {
            columns
                .iter()
                .position(|column| column == name)
                .ok_or_else(|| Error::fault(format!("{} has no column {name}", table.name)))
        };
        Ok(Self {
            own: (0..columns.len()).filter(|at| ![DELIVERY_COLUMN, RECORD_COLUMN].contains(&&*columns[*at])).collect(),
            key: key.iter().map(place).collect::<Result<_>>()?,
            partitions: (mode == Mode::ReplacePartitions)
                .then(|| Partitioner::of(table).map(|by| (by, HashSet::new())))
                .transpose()?,
            fates: vec![Fate::Added; rows as usize],
            gone: Tally::default(),
            effect: Effect {
                mode,
                added: 0,
                changed: 0,
                removed: 0,
                unchanged: 0,
                overwrites: BTreeMap::new(),
                repeats: BTreeMap::new(),
            },
            removed: Vec::new(),
            changed: Vec::new(),
            table,
            mode,
        })
    }

    /// Of each row's key, and of its values.
    fn hashes(&self, batch: &RecordBatch) -> Result<(Vec<RowHash>, Vec<RowHash>)> {
        let of = |places: &[usize]| {
            row_hashes(&Vec::<ArrayRef>::from_iter(places.iter().map(|at| batch.column(*at).clone())))
        };
        let rows = of(&self.own)?;
        Ok((if self.key.is_empty() { rows.clone() } else { of(&self.key)? }, rows))
    }

    fn index(&mut self, written: &Written, is_due: impl Fn(RowHash) -> bool) -> Result<Vec<Delivered>> {
        let (mut index, mut first) = (Vec::new(), 0);
        for file in &written.files {
            self.table.read(file, |batch| {
                let (keys, rows) = self.hashes(batch)?;
                let all =
                    keys.into_iter().zip(rows).zip(first..).map(|((key, row), place)| Delivered { key, row, place });
                index.extend(all.filter(|delivered| is_due(delivered.key)));
                first += batch.num_rows();
                if let Some((by, partitions)) = &mut self.partitions {
                    partitions.extend(by.group(batch)?.into_iter().map(|(partition, _)| partition));
                }
                Ok(())
            })?;
        }
        if first != self.fates.len() {
            return Err(Error::fault(format!(
                "the staged files hold {}, not {}",
                text::counted(first, "row"),
                self.fates.len()
            )));
        }
        index.sort_unstable();
        Ok(index)
    }

    fn may_touch(&self, old: &Stored, written: &Written) -> bool {
        let (metadata, form) = (&self.table.metadata, &old.form);
        match &self.partitions {
            // A file from before the partitioning was changed, or its column widened, is judged row by row.
            Some((_, partitions)) => {
                let is_alike = form.spec.spec_id() == metadata.default_partition_spec_id()
                    && form
                        .spec
                        .partition_type(&form.schema)
                        .is_ok_and(|kind| kind == *metadata.default_partition_type());
                !is_alike || partitions.contains(old.file.partition())
            }
            None if self.mode == Mode::Upsert => {
                let key =
                    Vec::from_iter(self.key.iter().map(|at| metadata.current_schema().as_struct().fields()[*at].id));
                written.files.iter().any(|new| may_overlap(old, new, &key))
            }
            None => true,
        }
    }

    fn compare(
        &mut self,
        file: &Stored,
        delivered: &[Delivered],
        is_due: impl Fn(RowHash) -> bool,
        stays: &mut BooleanBufferBuilder,
    ) -> Result<()> {
        let mut first = 0;
        self.table.read(file, |batch| {
            let origins = batch.column_by_name(DELIVERY_COLUMN).and_then(|column| column.as_string_opt::<i32>());
            let origins = origins
                .filter(|_| first + batch.num_rows() <= stays.len())
                .ok_or_else(|| Error::fault(format!("{} is not as its manifest says", file.uri())))?;
            let (keys, rows) = self.hashes(batch)?;
            for at in self.in_scope(batch)?.into_iter().filter(|at| is_due(keys[*at])) {
                let start = delivered.partition_point(|new| new.key < keys[at]);
                let same_key = &delivered[start..start + delivered[start..].partition_point(|new| new.key == keys[at])];
                // Equal rows are paired off in order.
                let unpaired = same_key.get(same_key.partition_point(|new| self.fates[new.place] == Fate::Unchanged));
                match unpaired {
                    Some(new) if new.row == rows[at] => {
                        self.fates[new.place] = Fate::Unchanged;
                        count(&mut self.effect.repeats, origins.value(at));
                        continue;
                    }
                    Some(new) if self.fates[new.place] == Fate::Added => {
                        self.fates[new.place] = Fate::Changed;
                        if self.changed.len() < SAMPLES {
                            self.changed.push((new.place, self.shown(batch, at)?));
                        }
                    }
                    _ if same_key.is_empty() && self.mode == Mode::Upsert => continue,
                    _ if self.removed.len() < SAMPLES => self.removed.push(self.shown(batch, at)?),
                    _ => {}
                }
                stays.set_bit(first + at, false);
                self.gone.add(rows[at]);
                count(&mut self.effect.overwrites, origins.value(at));
            }
            first += batch.num_rows();
            Ok(())
        })
    }

    fn in_scope(&self, batch: &RecordBatch) -> Result<Vec<usize>> {
        let Some((by, partitions)) = &self.partitions else { return Ok((0..batch.num_rows()).collect()) };
        Ok(by
            .group(batch)?
            .into_iter()
            .filter(|(partition, _)| partitions.contains(partition))
            .flat_map(|(_, members)| match members {
                Members::All => Vec::from_iter(0..batch.num_rows()),
                Members::Some(rows) => rows,
            })
            .collect())
    }

    /// The delivered files without the rows that main has already. One that has none of those serves as it is.
    fn keep_fresh(&mut self, written: &Written, scratch: &Path) -> Result<(Written, Difference)> {
        let mut writer = DataWriter::rewriting(self.table, &written.folder, scratch)?;
        let (mut whole, mut start, mut come, mut samples, mut changes) =
            (Vec::new(), 0, Tally::default(), Vec::new(), Vec::new());
        for file in &written.files {
            let fates = &self.fates[start..start + file.rows() as usize];
            let (is_whole, mut first) = (!fates.contains(&Fate::Unchanged), start);
            whole.extend(is_whole.then(|| file.clone()));
            start += fates.len();
            if fates.iter().all(|fate| *fate == Fate::Unchanged) {
                continue;
            }
            self.table.read(file, |batch| {
                let (fates, (_, rows)) = (&self.fates[first..first + batch.num_rows()], self.hashes(batch)?);
                for (at, fate) in fates.iter().enumerate().filter(|(_, fate)| **fate != Fate::Unchanged) {
                    come.add(rows[at]);
                    if *fate == Fate::Added && samples.len() < SAMPLES {
                        samples.push(("added".to_owned(), self.shown(batch, at)?));
                    } else if let Some((_, was)) = self.changed.iter().find(|(place, _)| *place == first + at) {
                        changes.extend([("was".to_owned(), was.clone()), ("now".to_owned(), self.shown(batch, at)?)]);
                    }
                }
                first += batch.num_rows();
                if is_whole {
                    Ok(())
                } else {
                    writer.write_selected(batch, fates.iter().map(|fate| *fate != Fate::Unchanged).collect())
                }
            })?;
        }
        let having = |wanted| self.fates.iter().filter(|fate| **fate == wanted).count() as u64;
        (self.effect.added, self.effect.changed, self.effect.unchanged) =
            (having(Fate::Added), having(Fate::Changed), having(Fate::Unchanged));
        self.effect.removed = self.gone.rows - self.effect.changed;
        samples.extend(changes.into_iter().chain(self.removed.drain(..).map(|row| ("removed".to_owned(), row))));
        let (mut fresh, names) = (writer.finish_rewrite()?, self.table.columns());
        fresh.files.extend(whole);
        let columns = self.own.iter().map(|at| names[*at].clone()).collect();
        Ok((fresh, Difference { fingerprint: format!("-{} +{come}", self.gone), columns, samples }))
    }

    fn shown(&self, batch: &RecordBatch, row: usize) -> Result<Row> {
        let cell = |at: &usize| Ok(show_cell(batch.column(*at), row)?.as_deref().map(text::clipped));
        self.own.iter().map(cell).collect()
    }
}

fn count(counts: &mut BTreeMap<String, u64>, origin: &str) {
    match counts.get_mut(origin) {
        Some(count) => *count += 1,
        None => drop(counts.insert(origin.to_owned(), 1)),
    }
}

fn all_set(rows: u64) -> BooleanBufferBuilder {
    let mut bits = BooleanBufferBuilder::new(rows as usize);
    bits.append_n(rows as usize, true);
    bits
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::Int64Array;
    use icelock_contracts::Contract;
    use icelock_site::Source;

    use super::*;
    use crate::Design;

    #[test]
    fn a_delivery_too_large_for_one_round_has_the_same_effect_in_several() {
        let contract = "{apiVersion: v3.1.0, schema: [{name: t, properties: [{name: id, logicalType: integer}, {name: n, logicalType: integer}]}]}";
        let design =
            Design::unpartitioned(&Contract::parse(&Source::new("c", contract.as_bytes()), None).unwrap()).unwrap();
        let (runtime, folder) = (tokio::runtime::Runtime::new().unwrap(), tempfile::tempdir().unwrap());
        let empty = design.scratch_table(folder.path(), runtime.handle()).unwrap();
        let write = |delivery: &str, ids: std::ops::Range<i64>, step: i64| {
            let columns: [(_, ArrayRef); 2] = [
                ("id", Arc::new(Int64Array::from_iter_values(ids.clone()))),
                ("n", Arc::new(Int64Array::from_iter_values(ids.map(|id| id % step)))),
            ];
            let mut writer = DataWriter::new(&empty, delivery, folder.path(), 1).unwrap();
            writer.write(&RecordBatch::try_from_iter(columns).unwrap(), delivery).unwrap();
            writer.finish_rewrite().unwrap()
        };
        let table = empty
            .apply(empty.prepare(None, "old", &Edit::append(&write("old", 0..20_000, 2)), &[]).unwrap().updates("main"))
            .unwrap();
        let delivered = write("new", 8000..21_000, 4);
        let [one, several] = [1, 5].map(|rounds| {
            table
                .correct_in_rounds(
                    &delivered,
                    (Mode::Replace, &["id".to_owned()]),
                    rounds,
                    folder.path(),
                    &Monitor::default(),
                )
                .unwrap()
        });
        assert_eq!(one.effect.to_string(), "1,000 rows added, 6,000 changed, 8,000 removed, 6,000 unchanged");
        assert_eq!((&one.effect, &one.difference.fingerprint), (&several.effect, &several.difference.fingerprint));
        assert_eq!(several.edit.added.iter().map(Stored::rows).sum::<u64>(), 13_000);
    }
}
