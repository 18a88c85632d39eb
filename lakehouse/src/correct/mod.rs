//! Works out what a correction, which is a delivery that replaces rows, does to main. A row that is
//! delivered again unchanged stays as it is, and keeps its origin.

mod upsert;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use arrow::array::{ArrayRef, AsArray, BooleanBufferBuilder, RecordBatch};
use iceberg::spec::Struct;
use icelock_base::{Error, Monitor, Result, text};
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN, show_cell};
use icelock_ledger::{Effect, Upsert};
use icelock_site::Mode;
use serde::{Deserialize, Serialize};

use self::upsert::{KeptValues, Order, orders};
use crate::bounds::may_overlap;
use crate::deletions::holds_deletions;
use crate::hash::{RowHash, Tally, row_hashes};
use crate::partition::{Members, Partitioner};
use crate::{DataWriter, Edit, Rows, StoredFile, Table, Written};

/// The number of delivered rows that are compared with main at a time. Each takes 64 bytes of
/// memory.
const ROWS_PER_ROUND: u64 = 4 << 20;
/// The most added, changed and removed rows that are kept as samples, of each kind.
const MAX_SAMPLES: usize = 5;

/// How a correction's rows take the place of those of main.
#[derive(Clone, Copy)]
pub struct Merge<'a> {
    pub mode: Mode,
    /// The primary key. Without one, a row is identified by all its values.
    pub key: &'a [String],
    pub upsert: Option<&'a Upsert>,
}

/// The result of comparing a correction with main.
pub struct Correction {
    pub edit: Edit,
    pub effect: Effect,
    pub difference: Difference,
    /// The rows of main that stay.
    pub kept: Rows,
    /// The delivered rows that are new or changed.
    pub fresh: Rows,
}

/// What a correction changes, for its reviewers.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Difference {
    /// A fingerprint of the values of all the rows that leave main, and of all that enter it.
    pub fingerprint: String,
    pub columns: Vec<String>,
    /// Sample rows. Each is marked `added` or `removed`, or is one of a pair that is marked `was`
    /// and `now`.
    pub samples: Vec<(String, SampleRow)>,
}

/// A row's values as text, with `None` for a null.
type SampleRow = Vec<Option<String>>;

/// How a delivered row compares with main.
#[derive(Clone, Copy, PartialEq)]
enum RowStatus {
    Added,
    Changed,
    Unchanged,
    /// The row only removes its key.
    Deletion,
    /// The delivery or main has a later change to the same key.
    Superseded,
}

impl RowStatus {
    /// Returns whether the row goes onto main.
    fn is_fresh(self) -> bool {
        matches!(self, Self::Added | Self::Changed)
    }
}

/// What the delivery does to a row of main.
enum MainRowOutcome {
    /// The row stays, because the delivery has it again with the same values.
    Repeated,
    /// The row stays, because the delivery is an upsert that does not have its key.
    Untouched,
    /// The row is changed or removed.
    Overwritten,
}

/// An entry in the index of delivered rows, which is sorted by these fields in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct DeliveredRow {
    key: RowHash,
    order: Order,
    values: RowHash,
    /// The row's position among the rows of all the delivered files.
    position: usize,
}

/// The hashes of each row in a batch.
struct BatchHashes {
    keys: Vec<RowHash>,
    /// The hashes of the values that the delivery has.
    values: Vec<RowHash>,
    orders: Vec<Order>,
}

/// One of the passes into which a comparison is split to limit its memory. Each key belongs to
/// exactly one round.
#[derive(Clone, Copy)]
struct Round {
    number: u64,
    count: u64,
}

/// The partitions in which a delivery has rows.
struct ReplacedPartitions {
    partitioner: Partitioner,
    values: HashSet<Struct>,
}

/// What is collected from the delivered rows that are new or changed.
#[derive(Default)]
struct IncomingRows {
    tally: Tally,
    added_samples: Vec<(String, SampleRow)>,
    changed_samples: Vec<(String, SampleRow)>,
}

/// The state of a comparison between a delivery and main.
struct Comparison<'a> {
    table: &'a Table,
    mode: Mode,
    /// The positions of the table's columns, apart from those that record a row's origin.
    value_columns: Vec<usize>,
    /// The positions of the primary key's columns.
    key_columns: Vec<usize>,
    /// The position of the column that orders the changes to one key.
    order_column: Option<usize>,
    kept_values: KeptValues,
    /// For each delivered row that follows a deletion of its key, by its position, the order of
    /// that deletion. Such a row is a new one, and keeps no values of an older row.
    deleted_before: HashMap<usize, Order>,
    /// The partitions that the delivery replaces, if its mode is `replace_partitions`.
    partitions: Option<ReplacedPartitions>,
    /// The status of each delivered row, by its position.
    statuses: Vec<RowStatus>,
    /// The rows of main that are changed or removed.
    overwritten: Tally,
    effect: Effect,
    removed_samples: Vec<SampleRow>,
    /// Samples of main's changed rows, each with the position of the delivered row that replaces
    /// it.
    changed_samples: Vec<(usize, SampleRow)>,
}

impl Table {
    /// Compares a delivery's rows with main, and writes the files that main needs in order to take
    /// them in.
    pub fn correct(
        &self,
        written: &Written,
        merge: Merge<'_>,
        scratch: &Path,
        monitor: &Monitor,
    ) -> Result<Correction> {
        let rounds = written.rows.div_ceil(ROWS_PER_ROUND).max(1);
        self.correct_in_rounds(written, merge, rounds, scratch, monitor)
    }

    fn correct_in_rounds(
        &self,
        written: &Written,
        merge: Merge<'_>,
        rounds: u64,
        scratch: &Path,
        monitor: &Monitor,
    ) -> Result<Correction> {
        let mut comparison = Comparison::new(self, merge, written)?;
        let main_files = self.live_files(self.main())?;
        let keep_masks = comparison.compare_with_main(&main_files, written, rounds, monitor)?;

        let mut edit =
            self.remove_masked_rows(&main_files, &keep_masks, &written.folder, scratch)?;
        let removed: HashSet<&str> = edit.removed.iter().map(StoredFile::uri).collect();
        let untouched = main_files
            .iter()
            .filter(|file| !removed.contains(file.uri()));
        let kept = self.rows_of(untouched.chain(&edit.added).cloned().collect())?;

        let (fresh_files, incoming) = comparison.write_fresh_rows(written, scratch)?;
        let fresh = self.rows_of(fresh_files.files.clone())?;
        edit.add_rewritten(fresh_files);

        let (effect, difference) = comparison.finish(incoming);
        Ok(Correction {
            edit,
            effect,
            difference,
            kept,
            fresh,
        })
    }

    /// Returns the edit that removes each file that loses rows. The rows of such a file that stay
    /// are copied into new files in `folder`.
    fn remove_masked_rows(
        &self,
        files: &[StoredFile],
        keep_masks: &[Option<BooleanBufferBuilder>],
        folder: &str,
        scratch: &Path,
    ) -> Result<Edit> {
        let mut edit = Edit::default();
        let mut writer = DataWriter::rewriting(self, folder, scratch)?;
        for (file, keep_mask) in files.iter().zip(keep_masks) {
            let Some(keep_mask) = keep_mask else { continue };
            let keep_mask = keep_mask.finish_cloned();
            let kept_rows = keep_mask.count_set_bits();
            if kept_rows == keep_mask.len() {
                continue;
            }

            edit.removed.push(file.clone());
            if kept_rows > 0 {
                edit.copied.insert(self.file_name(file));
                writer.copy(file, |_, first_row, count| {
                    Ok(keep_mask.slice(first_row, count))
                })?;
            }
        }
        edit.add_rewritten(writer.finish_rewrite()?);
        Ok(edit)
    }
}

impl Round {
    fn includes(self, key: RowHash) -> bool {
        key % RowHash::from(self.count) == RowHash::from(self.number)
    }
}

impl<'a> Comparison<'a> {
    fn new(table: &'a Table, merge: Merge<'_>, written: &Written) -> Result<Self> {
        let Merge { mode, key, upsert } = merge;
        let columns = table.columns();
        let is_origin = |position: usize| {
            [DELIVERY_COLUMN, RECORD_COLUMN].contains(&columns[position].as_str())
        };
        let value_columns = (0..columns.len())
            .filter(|position| !is_origin(*position))
            .collect();

        let mut key_columns = Vec::new();
        for name in key {
            let Some(position) = columns.iter().position(|column| column == name) else {
                return Err(Error::fault(format!("{} has no column {name}", table.name)));
            };
            key_columns.push(position);
        }

        let partitions = if mode == Mode::ReplacePartitions {
            Some(ReplacedPartitions {
                partitioner: Partitioner::of(table)?,
                values: HashSet::new(),
            })
        } else {
            None
        };

        let upsert = upsert.cloned().unwrap_or_default();
        let kept_values = if mode == Mode::Upsert {
            KeptValues::new(table, written, &upsert)
        } else {
            KeptValues::default()
        };
        let order_column = match upsert.order_by {
            Some(id) => Some(table.position_of_field(id).ok_or_else(|| {
                Error::refused(format!(
                    "{} has lost the column that orders its changes",
                    table.name
                ))
                .hint("reject the delivery, and reopen it to have it checked again")
            })?),
            None => None,
        };
        let mut statuses = Vec::with_capacity(written.rows as usize);
        for file in &written.files {
            let status = if holds_deletions(file) {
                RowStatus::Deletion
            } else {
                RowStatus::Added
            };
            statuses.resize(statuses.len() + file.rows() as usize, status);
        }

        Ok(Self {
            table,
            mode,
            value_columns,
            key_columns,
            order_column,
            kept_values,
            deleted_before: HashMap::new(),
            partitions,
            statuses,
            overwritten: Tally::default(),
            effect: Effect {
                mode,
                added: 0,
                changed: 0,
                removed: 0,
                unchanged: 0,
                overwrites: BTreeMap::new(),
                repeats: BTreeMap::new(),
                deletions: 0,
                superseded: 0,
            },
            removed_samples: Vec::new(),
            changed_samples: Vec::new(),
        })
    }

    /// Compares the delivery with main's files. Returns for each file a mask of the rows that stay,
    /// or `None` if the delivery cannot touch that file.
    fn compare_with_main(
        &mut self,
        main_files: &[StoredFile],
        written: &Written,
        rounds: u64,
        monitor: &Monitor,
    ) -> Result<Vec<Option<BooleanBufferBuilder>>> {
        let mut keep_masks: Vec<Option<BooleanBufferBuilder>> = Vec::new();
        keep_masks.resize_with(main_files.len(), || None);

        for number in 0..rounds {
            let round = Round {
                number,
                count: rounds,
            };
            let index = self.index_delivery(written, round)?;
            for (file, keep_mask) in main_files.iter().zip(&mut keep_masks) {
                monitor.check_cancelled()?;
                if self.may_touch(file, written) {
                    let keep_mask = keep_mask.get_or_insert_with(|| mask_of_all_rows(file.rows()));
                    self.compare_file(file, &index, round, keep_mask)?;
                }
            }
        }
        Ok(keep_masks)
    }

    /// Returns the sorted index of the delivered rows that belong to a round, and notes the
    /// partitions of all of them.
    fn index_delivery(&mut self, written: &Written, round: Round) -> Result<Vec<DeliveredRow>> {
        let table = self.table;
        let mut index = Vec::new();
        let mut rows_read = 0;
        for file in &written.files {
            table.read(file, |batch| {
                let hashes = self.hash_rows(batch)?;
                for (row, (key, values)) in hashes.keys.into_iter().zip(hashes.values).enumerate() {
                    if round.includes(key) {
                        index.push(DeliveredRow {
                            key,
                            order: hashes.orders[row],
                            values,
                            position: rows_read + row,
                        });
                    }
                }
                rows_read += batch.num_rows();

                if let Some(partitions) = &mut self.partitions {
                    let groups = partitions.partitioner.group(batch)?;
                    partitions
                        .values
                        .extend(groups.into_iter().map(|(partition, _)| partition));
                }
                Ok(())
            })?;
        }

        if rows_read != self.statuses.len() {
            return Err(Error::fault(format!(
                "the staged files hold {}, not {}",
                text::counted(rows_read, "row"),
                self.statuses.len()
            )));
        }
        index.sort_unstable();
        if self.order_column.is_some() {
            self.drop_superseded(&mut index);
        }
        Ok(index)
    }

    /// Leaves only the latest changes to each key in a sorted index. Two that tie both stay, for
    /// the check of keys to refuse.
    fn drop_superseded(&mut self, index: &mut Vec<DeliveredRow>) {
        for changes in index.chunk_by(|one, other| one.key == other.key) {
            let latest = &changes[changes.len() - 1];
            for change in changes.iter().filter(|change| change.order < latest.order) {
                if self.statuses[change.position] == RowStatus::Deletion
                    && !self.kept_values.columns.is_empty()
                {
                    self.deleted_before.insert(latest.position, change.order);
                }
                self.statuses[change.position] = RowStatus::Superseded;
            }
        }
        index.retain(|change| self.statuses[change.position] != RowStatus::Superseded);
    }

    /// Returns whether the delivery could change or remove a row of one of main's files, going by
    /// metadata alone.
    fn may_touch(&self, main_file: &StoredFile, written: &Written) -> bool {
        let metadata = &self.table.metadata;

        if let Some(partitions) = &self.partitions {
            // A file from before the partitioning was changed, or its column widened, is compared
            // row by row.
            let layout = &main_file.layout;
            let is_partitioned_alike = layout.spec.spec_id()
                == metadata.default_partition_spec_id()
                && layout
                    .spec
                    .partition_type(&layout.schema)
                    .is_ok_and(|partition_type| {
                        partition_type == *metadata.default_partition_type()
                    });
            return !is_partitioned_alike || partitions.values.contains(main_file.file.partition());
        }

        if self.mode == Mode::Upsert {
            let fields = metadata.current_schema().as_struct().fields();
            let key_field_ids: Vec<i32> = self
                .key_columns
                .iter()
                .map(|position| fields[*position].id)
                .collect();
            return written
                .files
                .iter()
                .any(|delivered| may_overlap(main_file, delivered, &key_field_ids));
        }
        true
    }

    /// Compares one of main's files with a round's index, and clears the bit in `keep_mask` of each
    /// row that goes.
    fn compare_file(
        &mut self,
        file: &StoredFile,
        index: &[DeliveredRow],
        round: Round,
        keep_mask: &mut BooleanBufferBuilder,
    ) -> Result<()> {
        let table = self.table;
        let mut rows_read = 0;
        table.read(file, |batch| {
            let origins = batch
                .column_by_name(DELIVERY_COLUMN)
                .and_then(|column| column.as_string_opt::<i32>());
            let origins = match origins {
                Some(origins) if rows_read + batch.num_rows() <= keep_mask.len() => origins,
                _ => {
                    return Err(Error::fault(format!(
                        "{} is not as its manifest says",
                        file.uri()
                    )));
                }
            };

            let hashes = self.hash_rows(batch)?;
            let whole_rows = self.hash_whole_rows(batch, &hashes)?;
            let mut replaced = Vec::new();
            for row in self.rows_in_scope(batch)? {
                let key = hashes.keys[row];
                if !round.includes(key) {
                    continue;
                }
                let same_key = rows_with_key(index, key);
                match self.pair_row(batch, row, &hashes, same_key)? {
                    MainRowOutcome::Repeated => {
                        count_row(&mut self.effect.repeats, origins.value(row))
                    }
                    MainRowOutcome::Untouched => {}
                    MainRowOutcome::Overwritten => {
                        keep_mask.set_bit(rows_read + row, false);
                        self.overwritten.add(whole_rows[row]);
                        count_row(&mut self.effect.overwrites, origins.value(row));
                        if let Some(DeliveredRow { position, .. }) = same_key.first()
                            && self
                                .deleted_before
                                .get(position)
                                .is_none_or(|deletion| *deletion < hashes.orders[row])
                        {
                            replaced.push((row as u32, *position));
                        }
                    }
                }
            }
            self.kept_values.remember(batch, &replaced)?;
            rows_read += batch.num_rows();
            Ok(())
        })
    }

    /// Pairs a row of main with one of the delivered rows that have the same key.
    fn pair_row(
        &mut self,
        batch: &RecordBatch,
        row: usize,
        hashes: &BatchHashes,
        same_key: &[DeliveredRow],
    ) -> Result<MainRowOutcome> {
        if same_key
            .last()
            .is_some_and(|latest| latest.order < hashes.orders[row])
        {
            for delivered in same_key {
                self.statuses[delivered.position] = RowStatus::Superseded;
            }
            return Ok(MainRowOutcome::Untouched);
        }

        // Equal rows are paired off in order.
        let paired = same_key
            .partition_point(|delivered| self.statuses[delivered.position] == RowStatus::Unchanged);
        if let Some(delivered) = same_key.get(paired)
            && self.statuses[delivered.position] != RowStatus::Deletion
        {
            if delivered.values == hashes.values[row] {
                self.statuses[delivered.position] = RowStatus::Unchanged;
                return Ok(MainRowOutcome::Repeated);
            }
            if self.statuses[delivered.position] == RowStatus::Added {
                self.statuses[delivered.position] = RowStatus::Changed;
                if self.changed_samples.len() < MAX_SAMPLES {
                    let sample = self.sample_row(batch, row)?;
                    self.changed_samples.push((delivered.position, sample));
                }
                return Ok(MainRowOutcome::Overwritten);
            }
        }

        if same_key.is_empty() && self.mode == Mode::Upsert {
            return Ok(MainRowOutcome::Untouched);
        }

        // No delivered row takes this row's place, so it is removed.
        if self.removed_samples.len() < MAX_SAMPLES {
            let sample = self.sample_row(batch, row)?;
            self.removed_samples.push(sample);
        }
        Ok(MainRowOutcome::Overwritten)
    }

    /// Returns the rows of a batch of main that the delivery may replace.
    fn rows_in_scope(&self, batch: &RecordBatch) -> Result<Vec<usize>> {
        let Some(partitions) = &self.partitions else {
            return Ok((0..batch.num_rows()).collect());
        };

        let mut in_scope = Vec::new();
        for (partition, members) in partitions.partitioner.group(batch)? {
            if !partitions.values.contains(&partition) {
                continue;
            }
            match members {
                Members::All => in_scope.extend(0..batch.num_rows()),
                Members::Some(rows) => in_scope.extend(rows),
            }
        }
        Ok(in_scope)
    }

    /// Returns files with the delivered rows that main does not have already. A delivered file that
    /// has only such rows is used as it is, and the others are written again.
    fn write_fresh_rows(
        &self,
        written: &Written,
        scratch: &Path,
    ) -> Result<(Written, IncomingRows)> {
        let mut writer = DataWriter::rewriting(self.table, &written.folder, scratch)?;
        let mut reused_files = Vec::new();
        let mut incoming = IncomingRows::default();
        let mut file_start = 0;
        for file in &written.files {
            let file_statuses = &self.statuses[file_start..file_start + file.rows() as usize];
            let mut batch_start = file_start;
            file_start += file_statuses.len();

            let is_reused =
                self.kept_values.is_empty() && file_statuses.iter().all(|status| status.is_fresh());
            if is_reused {
                reused_files.push(file.clone());
            }
            if !file_statuses.iter().any(|status| status.is_fresh()) {
                continue;
            }

            self.table.read(file, |batch| {
                let batch = &self.kept_values.fill(batch, batch_start)?;
                let statuses = &self.statuses[batch_start..batch_start + batch.num_rows()];
                self.collect_incoming(batch, batch_start, statuses, &mut incoming)?;
                batch_start += batch.num_rows();
                if is_reused {
                    return Ok(());
                }
                writer.write_selected(
                    batch,
                    statuses.iter().map(|status| status.is_fresh()).collect(),
                )
            })?;
        }

        let mut fresh = writer.finish_rewrite()?;
        fresh.files.extend(reused_files);
        Ok((fresh, incoming))
    }

    /// Adds the new and changed rows of a delivered batch to `incoming`. `batch_start` is the
    /// position of its first row in the delivery, and `statuses` are those of its rows.
    fn collect_incoming(
        &self,
        batch: &RecordBatch,
        batch_start: usize,
        statuses: &[RowStatus],
        incoming: &mut IncomingRows,
    ) -> Result<()> {
        let hashes = hash_columns(batch, &self.value_columns)?;
        for (row, status) in statuses.iter().enumerate() {
            if !status.is_fresh() {
                continue;
            }
            incoming.tally.add(hashes[row]);

            if *status == RowStatus::Added && incoming.added_samples.len() < MAX_SAMPLES {
                incoming
                    .added_samples
                    .push(("added".to_owned(), self.sample_row(batch, row)?));
            } else if let Some(replaced) = self.sample_replaced_by(batch_start + row) {
                incoming
                    .changed_samples
                    .push(("was".to_owned(), replaced.clone()));
                incoming
                    .changed_samples
                    .push(("now".to_owned(), self.sample_row(batch, row)?));
            }
        }
        Ok(())
    }

    /// Returns the row of main that the delivered row at this position replaces, if it was kept as
    /// a sample.
    fn sample_replaced_by(&self, position: usize) -> Option<&SampleRow> {
        let (_, sample) = self
            .changed_samples
            .iter()
            .find(|(replaced_by, _)| *replaced_by == position)?;
        Some(sample)
    }

    /// Sums up the comparison.
    fn finish(self, incoming: IncomingRows) -> (Effect, Difference) {
        let count = |wanted: RowStatus| {
            self.statuses
                .iter()
                .filter(|status| **status == wanted)
                .count() as u64
        };
        let added = count(RowStatus::Added);
        let changed = count(RowStatus::Changed);
        let unchanged = count(RowStatus::Unchanged);
        let removed = self.overwritten.rows - changed;
        let effect = Effect {
            added,
            changed,
            removed,
            unchanged,
            deletions: count(RowStatus::Deletion),
            superseded: count(RowStatus::Superseded),
            ..self.effect
        };

        let mut samples = incoming.added_samples;
        samples.extend(incoming.changed_samples);
        samples.extend(
            self.removed_samples
                .into_iter()
                .map(|row| ("removed".to_owned(), row)),
        );

        let names = self.table.columns();
        let columns = self
            .value_columns
            .iter()
            .map(|position| names[*position].clone())
            .collect();
        let fingerprint = format!("-{} +{}", self.overwritten, incoming.tally);
        (
            effect,
            Difference {
                fingerprint,
                columns,
                samples,
            },
        )
    }

    fn hash_rows(&self, batch: &RecordBatch) -> Result<BatchHashes> {
        let mut delivered_columns = self.value_columns.clone();
        delivered_columns.retain(|position| !self.kept_values.columns.contains(position));
        let values = hash_columns(batch, &delivered_columns)?;
        let keys = if self.key_columns.is_empty() {
            values.clone()
        } else {
            hash_columns(batch, &self.key_columns)?
        };
        Ok(BatchHashes {
            keys,
            values,
            orders: orders(batch, self.order_column)?,
        })
    }

    /// Returns a hash of all of each row's values, including those that an upsert keeps.
    fn hash_whole_rows(&self, batch: &RecordBatch, hashes: &BatchHashes) -> Result<Vec<RowHash>> {
        if self.kept_values.columns.is_empty() {
            return Ok(hashes.values.clone());
        }
        hash_columns(batch, &self.value_columns)
    }

    fn sample_row(&self, batch: &RecordBatch, row: usize) -> Result<SampleRow> {
        let mut sample = SampleRow::new();
        for position in &self.value_columns {
            let cell = show_cell(batch.column(*position), row)?;
            sample.push(cell.as_deref().map(text::clipped));
        }
        Ok(sample)
    }
}

/// Returns a hash of each row's values in the columns at these positions.
fn hash_columns(batch: &RecordBatch, positions: &[usize]) -> Result<Vec<RowHash>> {
    let columns: Vec<ArrayRef> = positions
        .iter()
        .map(|position| batch.column(*position).clone())
        .collect();
    row_hashes(&columns)
}

/// Returns the entries of a sorted index that have this key.
fn rows_with_key(index: &[DeliveredRow], key: RowHash) -> &[DeliveredRow] {
    let from_key = &index[index.partition_point(|row| row.key < key)..];
    &from_key[..from_key.partition_point(|row| row.key == key)]
}

/// Counts one more row of a delivery. It allocates only for the delivery's first row.
fn count_row(counts: &mut BTreeMap<String, u64>, delivery: &str) {
    match counts.get_mut(delivery) {
        Some(count) => *count += 1,
        None => {
            counts.insert(delivery.to_owned(), 1);
        }
    }
}

fn mask_of_all_rows(rows: u64) -> BooleanBufferBuilder {
    let mut mask = BooleanBufferBuilder::new(rows as usize);
    mask.append_n(rows as usize, true);
    mask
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
        let design = Design::unpartitioned(
            &Contract::parse(&Source::new("c", contract.as_bytes()), None).unwrap(),
        )
        .unwrap();
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let empty = design
            .scratch_table(folder.path(), runtime.handle())
            .unwrap();
        let write = |delivery: &str, ids: std::ops::Range<i64>, modulus: i64| {
            let columns: [(_, ArrayRef); 2] = [
                ("id", Arc::new(Int64Array::from_iter_values(ids.clone()))),
                (
                    "n",
                    Arc::new(Int64Array::from_iter_values(ids.map(|id| id % modulus))),
                ),
            ];
            let mut writer = DataWriter::new(&empty, delivery, folder.path(), 1).unwrap();
            writer
                .write(&RecordBatch::try_from_iter(columns).unwrap(), delivery)
                .unwrap();
            writer.finish_rewrite().unwrap()
        };

        let first_edit = Edit::append(&write("old", 0..20_000, 2));
        let first_snapshot = empty.prepare(None, "old", &first_edit, &[]).unwrap();
        let table = empty.apply(first_snapshot.updates("main")).unwrap();

        let delivered = write("new", 8000..21_000, 4);
        let key = ["id".to_owned()];
        let correct = |rounds: u64| {
            table
                .correct_in_rounds(
                    &delivered,
                    Merge {
                        mode: Mode::Replace,
                        key: &key,
                        upsert: None,
                    },
                    rounds,
                    folder.path(),
                    &Monitor::default(),
                )
                .unwrap()
        };
        let one = correct(1);
        let several = correct(5);

        assert_eq!(
            one.effect.to_string(),
            "1,000 rows added, 6,000 changed, 8,000 removed, 6,000 unchanged"
        );
        assert_eq!(
            (&one.effect, &one.difference.fingerprint),
            (&several.effect, &several.difference.fingerprint)
        );
        assert_eq!(
            several.edit.added.iter().map(StoredFile::rows).sum::<u64>(),
            13_000
        );
    }
}
