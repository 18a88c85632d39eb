//! Pairs the rows of main with the delivered rows, and so gives each row its status.

mod outcome;
mod pairing;
mod rounds;

use std::collections::{HashMap, HashSet};
use std::path::Path;

use arrow::array::{ArrayRef, AsArray, RecordBatch};
use iceberg::spec::Struct;
use icelock_base::{Error, Monitor, Result, text};
use icelock_columns::{RowHash, Tally, row_hashes};
use icelock_contracts::{DELIVERY_COLUMN, RECORD_COLUMN};
use icelock_site::Mode;
use roaring::RoaringBitmap;

use self::pairing::{DeliveredRow, MainRow, Pairing, Place};
use self::rounds::LaterRounds;
use super::upsert::{KeptValues, Order, orders};
use super::{Merge, SampleRow};
use crate::deletions::holds_deletions;
use crate::overlap::may_overlap;
use crate::partition::{Members, Partitioner};
use crate::types::show_stored;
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

/// The hashes of each row in a batch.
struct BatchHashes {
    keys: Vec<RowHash>,
    /// The hashes of the values that the delivery has.
    values: Vec<RowHash>,
    orders: Vec<Order>,
}

/// What becomes of the rows of main that one delivery brought.
struct Origin {
    delivery: String,
    repeats: u64,
    overwrites: u64,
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
    pairing: Pairing,
    origins: Vec<Origin>,
    /// The index of each delivery in `origins`.
    origin_indexes: HashMap<String, u32>,
    /// The rows of main that are changed or removed.
    overwritten: Tally,
    removed_samples: Vec<SampleRow>,
    /// Samples of main's changed rows, each with the position of the delivered row that replaces
    /// it.
    changed_samples: Vec<(usize, SampleRow)>,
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
            pairing: Pairing::default(),
            origins: Vec::new(),
            origin_indexes: HashMap::new(),
            overwritten: Tally::default(),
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
        scratch: &Path,
        monitor: &Monitor,
    ) -> Result<Vec<RoaringBitmap>> {
        let candidates = self.narrow_to_delivered_keys(main_files, written)?;
        self.pairing.losses = vec![RoaringBitmap::new(); main_files.len()];
        let mut later_delivered = LaterRounds::new(rounds, scratch)?;
        let mut later_of_main = LaterRounds::new(rounds, scratch)?;

        let mut index = self.hash_delivery(written, &mut later_delivered)?;
        self.sort_index(&mut index);
        for (file, number) in candidates.iter().zip(0..) {
            monitor.check_cancelled()?;
            if file.rows() > 0 && self.may_touch(file, written) {
                self.compare_file(file, number, &index, &mut later_of_main)?;
            }
        }

        for _ in 1..rounds {
            monitor.check_cancelled()?;
            index.clear();
            later_delivered.take_round(|words| index.push(DeliveredRow::from_words(words)))?;
            self.sort_index(&mut index);
            later_of_main.take_round(|words| self.pair(&MainRow::from_words(words), &index))?;
        }

        self.read_paired_rows(main_files)?;
        Ok(std::mem::take(&mut self.pairing.losses))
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

    /// Returns the delivered rows of the first round, keeps the others for `later`, and notes the
    /// partitions of all of them.
    fn hash_delivery(
        &mut self,
        written: &Written,
        later: &mut LaterRounds<4>,
    ) -> Result<Vec<DeliveredRow>> {
        let table = self.table;
        let mut index = Vec::new();
        let mut rows_read = 0;
        for file in &written.files {
            table.read(file, |batch| {
                let hashes = self.hash_rows(batch)?;
                for (row, (key, values)) in hashes.keys.into_iter().zip(hashes.values).enumerate() {
                    let delivered = DeliveredRow {
                        key,
                        order: hashes.orders[row],
                        values,
                        position: rows_read + row,
                    };
                    if !later.defer(key, delivered.to_words())? {
                        index.push(delivered);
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
        Ok(index)
    }

    fn sort_index(&mut self, index: &mut Vec<DeliveredRow>) {
        index.sort_unstable();
        if self.order_column.is_some() {
            self.drop_superseded(index);
        }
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

    /// Pairs those rows of one of main's files that belong to the first round, whose index this is, and
    /// keeps the others for `later`.
    fn compare_file(
        &mut self,
        file: &StoredFile,
        number: u32,
        index: &[DeliveredRow],
        later: &mut LaterRounds<5>,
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
            for row in self.rows_in_scope(batch)? {
                let main_row = MainRow {
                    key: hashes.keys[row],
                    order: hashes.orders[row],
                    values: hashes.values[row],
                    whole: whole_rows[row],
                    place: Place {
                        file: number,
                        position: positions[row],
                    },
                    origin: self.origin_index(origins.value(row)),
                    is_gone: gone.as_ref().is_some_and(|gone| gone[row]),
                };
                if !later.defer(main_row.key, main_row.to_words())? {
                    self.pair(&main_row, index);
                }
            }
            Ok(())
        })
    }

    fn origin_index(&mut self, delivery: &str) -> u32 {
        if let Some(index) = self.origin_indexes.get(delivery) {
            return *index;
        }

        let index = self.origins.len() as u32;
        self.origin_indexes.insert(delivery.to_owned(), index);
        self.origins.push(Origin {
            delivery: delivery.to_owned(),
            repeats: 0,
            overwrites: 0,
        });
        index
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
        let fields = self.table.metadata.current_schema().as_struct().fields();
        let mut sample = SampleRow::new();
        for position in &self.value_columns {
            let cell = show_stored(&fields[*position], batch.column(*position), row)?;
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
