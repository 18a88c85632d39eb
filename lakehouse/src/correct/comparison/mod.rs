//! Pairs the rows of main with the delivered rows, and so gives each row its status.

mod outcome;

use std::collections::{BTreeMap, HashMap, HashSet};

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use iceberg::spec::Struct;
use icelock_base::{Error, Monitor, Result, text};
use icelock_columns::{RowHash, Tally, row_hashes};
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN, show_cell};
use icelock_ledger::Effect;
use icelock_site::Mode;
use roaring::RoaringBitmap;

use super::upsert::{KeptValues, Order, orders};
use super::{Merge, SampleRow};
use crate::deletions::holds_deletions;
use crate::overlap::may_overlap;
use crate::partition::{Members, Partitioner};
use crate::{SenderRows, StoredFile, Table, Written};

/// The most added, changed and removed rows that are kept as samples, of each kind.
const MAX_SAMPLES: usize = 5;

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

/// The state of a comparison between a delivery and main.
pub struct Comparison<'a> {
    table: &'a Table,
    mode: Mode,
    sender_rows: Option<&'a SenderRows>,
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

impl Round {
    fn includes(self, key: RowHash) -> bool {
        key % RowHash::from(self.count) == RowHash::from(self.number)
    }
}

impl<'a> Comparison<'a> {
    pub fn new(table: &'a Table, merge: Merge<'a>, written: &Written) -> Result<Self> {
        let Merge {
            mode,
            key,
            upsert,
            sender_rows,
            ..
        } = merge;
        let identity = [DELIVERY_COLUMN, RECORD_COLUMN].map(str::to_owned);
        let key = if sender_rows.is_some() {
            &identity[..]
        } else {
            key
        };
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
            sender_rows,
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

    /// Compares the delivery with main's files. Returns for each file the positions of the rows that
    /// it loses.
    pub fn compare_with_main(
        &mut self,
        main_files: &[StoredFile],
        written: &Written,
        rounds: u64,
        monitor: &Monitor,
    ) -> Result<Vec<RoaringBitmap>> {
        let candidates = self.narrow_to_delivered_keys(main_files, written)?;
        let mut losses = vec![RoaringBitmap::new(); main_files.len()];

        for number in 0..rounds {
            let round = Round {
                number,
                count: rounds,
            };
            let index = self.index_delivery(written, round)?;
            for (file, lost) in candidates.iter().zip(&mut losses) {
                monitor.check_cancelled()?;
                if file.rows() > 0 && self.may_touch(file, written) {
                    self.compare_file(file, &index, round, lost)?;
                }
            }
        }
        Ok(losses)
    }

    /// Returns whether any delivered row takes over values from a row of main.
    pub fn keeps_values(&self) -> bool {
        !self.kept_values.is_empty()
    }

    /// Returns main's files with only the rows that the delivery could change, as far as an index
    /// tells. Only an upsert leaves the rows of other keys alone.
    fn narrow_to_delivered_keys(
        &self,
        main_files: &[StoredFile],
        written: &Written,
    ) -> Result<Vec<StoredFile>> {
        let mut files = main_files.to_vec();
        let is_plain_upsert = self.mode == Mode::Upsert && self.sender_rows.is_none();
        if !is_plain_upsert || !files.iter().any(|file| self.may_touch(file, written)) {
            return Ok(files);
        }

        let fields = self.table.metadata.current_schema().as_struct().fields();
        let key = Vec::from_iter(
            self.key_columns
                .iter()
                .map(|position| fields[*position].clone()),
        );
        if let Some(keys) = self.table.keys_in(&written.files, &key)? {
            for file in &mut files {
                if self.may_touch(file, written) {
                    *file = self.table.narrow_to_keys(file, &key, &keys)?;
                }
            }
        }
        Ok(files)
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

        if self.mode == Mode::Upsert && self.sender_rows.is_none() {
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

    /// Compares one of main's files with a round's index, and adds the position of each row that
    /// goes to `lost`.
    fn compare_file(
        &mut self,
        file: &StoredFile,
        index: &[DeliveredRow],
        round: Round,
        lost: &mut RoaringBitmap,
    ) -> Result<()> {
        let table = self.table;
        let to_read = table.positions_to_read(file)?;
        let mut positions: Box<dyn Iterator<Item = u32>> = match &to_read {
            Some(positions) => Box::new(positions.iter()),
            None => Box::new(0..file.stored_rows() as u32),
        };

        table.read(file, |batch| {
            let positions = Vec::from_iter(positions.by_ref().take(batch.num_rows()));
            let origins = batch
                .column_by_name(DELIVERY_COLUMN)
                .and_then(|column| column.as_string_opt::<i32>());
            let origins = match origins {
                Some(origins) if positions.len() == batch.num_rows() => origins,
                _ => {
                    return Err(Error::fault(format!(
                        "{} is not as its manifest says",
                        file.uri()
                    )));
                }
            };

            let hashes = self.hash_rows(batch)?;
            let whole_rows = self.hash_whole_rows(batch, &hashes)?;
            let gone = self.sender_rows.map(|sender| sender.find_gone(batch));
            let mut replaced = Vec::new();
            for row in self.rows_in_scope(batch)? {
                let key = hashes.keys[row];
                if !round.includes(key) {
                    continue;
                }
                let same_key = rows_with_key(index, key);
                let is_gone = gone.as_ref().is_some_and(|gone| gone[row]);
                match self.pair_row(batch, row, &hashes, same_key, is_gone)? {
                    MainRowOutcome::Repeated => {
                        count_row(&mut self.effect.repeats, origins.value(row))
                    }
                    MainRowOutcome::Untouched => {}
                    MainRowOutcome::Overwritten => {
                        lost.insert(positions[row]);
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
            self.kept_values.remember(batch, &replaced)
        })
    }

    /// Pairs a row of main with one of the delivered rows that have the same key. `is_gone` says
    /// that the site from which the row came has removed it.
    fn pair_row(
        &mut self,
        batch: &RecordBatch,
        row: usize,
        hashes: &BatchHashes,
        same_key: &[DeliveredRow],
        is_gone: bool,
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

        if same_key.is_empty() && self.mode == Mode::Upsert && !is_gone {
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
