//! Pairs one row of main with the delivered rows that have its key, going by their hashes alone.

use icelock_base::Result;
use icelock_columns::RowHash;
use icelock_site::Mode;
use roaring::RoaringBitmap;

use super::{Comparison, MAX_SAMPLES, RowStatus};
use crate::StoredFile;
use crate::correct::upsert::Order;

/// An entry in the index of delivered rows, which is sorted by these fields in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct DeliveredRow {
    pub key: RowHash,
    pub order: Order,
    pub values: RowHash,
    /// The row's position among the rows of all the delivered files.
    pub position: usize,
}

/// What the comparison needs of a row of main.
pub(super) struct MainRow {
    pub key: RowHash,
    pub order: Order,
    /// The hash of the values in the columns that the delivery has.
    pub values: RowHash,
    /// The hash of all its values, including those that an upsert keeps.
    pub whole: RowHash,
    pub place: Place,
    /// The index of the delivery that brought it, in the comparison's `origins`.
    pub origin: u32,
    /// Whether the site from which the row came has removed it.
    pub is_gone: bool,
}

/// The index of one of main's files, and a position in it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    pub file: u32,
    pub position: u32,
}

/// What pairing has found so far about the rows of main.
#[derive(Default)]
pub(super) struct Pairing {
    /// For each file, the positions of the rows that it loses.
    pub losses: Vec<RoaringBitmap>,
    /// The rows whose values are read once all are paired.
    to_read: Vec<(Place, Purpose)>,
    removed_samples: usize,
    changed_samples: usize,
}

/// Why the values of a row of main are needed. A number is the position of the delivered row that
/// replaces it.
#[derive(Clone, Copy)]
enum Purpose {
    RemovedSample,
    ChangedSample(usize),
    KeptValues(usize),
}

/// What the delivery does to a row of main.
enum Outcome {
    /// The row stays, because the delivery has it again with the same values.
    Repeated,
    /// The row stays, because the delivery is an upsert that does not have its key.
    Untouched,
    /// The row is changed or removed.
    Overwritten,
}

impl DeliveredRow {
    pub fn to_words(&self) -> [u128; 4] {
        [
            self.key,
            self.order.cast_unsigned(),
            self.values,
            self.position as u128,
        ]
    }

    pub fn from_words([key, order, values, position]: [u128; 4]) -> Self {
        Self {
            key,
            order: order.cast_signed(),
            values,
            position: position as usize,
        }
    }
}

impl MainRow {
    pub fn to_words(&self) -> [u128; 5] {
        let quarters = [
            self.place.file,
            self.place.position,
            self.origin,
            self.is_gone.into(),
        ];
        let packed = quarters
            .into_iter()
            .fold(0, |word, quarter| word << 32 | u128::from(quarter));
        [
            self.key,
            self.order.cast_unsigned(),
            self.values,
            self.whole,
            packed,
        ]
    }

    pub fn from_words([key, order, values, whole, packed]: [u128; 5]) -> Self {
        let [file, position, origin, is_gone] =
            [96, 64, 32, 0].map(|shift| (packed >> shift) as u32);
        Self {
            key,
            order: order.cast_signed(),
            values,
            whole,
            place: Place { file, position },
            origin,
            is_gone: is_gone != 0,
        }
    }
}

impl Comparison<'_> {
    /// Records what the delivery does to a row of main. `index` is that of the row's round.
    pub(super) fn pair(&mut self, row: &MainRow, index: &[DeliveredRow]) {
        let same_key = rows_with_key(index, row.key);
        match self.outcome_for(row, same_key) {
            Outcome::Repeated => self.origins[row.origin as usize].repeats += 1,
            Outcome::Untouched => {}
            Outcome::Overwritten => {
                self.pairing.losses[row.place.file as usize].insert(row.place.position);
                self.overwritten.add(row.whole);
                self.origins[row.origin as usize].overwrites += 1;

                if !self.kept_values.columns.is_empty()
                    && let Some(DeliveredRow { position, .. }) = same_key.first()
                    && self
                        .deleted_before
                        .get(position)
                        .is_none_or(|deletion| *deletion < row.order)
                {
                    self.pairing
                        .to_read
                        .push((row.place, Purpose::KeptValues(*position)));
                }
            }
        }
    }

    /// Reads the rows of main that are samples, or whose values a delivered row keeps.
    pub(super) fn read_paired_rows(&mut self, main_files: &[StoredFile]) -> Result<()> {
        let table = self.table;
        let mut to_read = std::mem::take(&mut self.pairing.to_read);
        to_read.sort_by_key(|(place, _)| *place);

        for of_file in to_read.chunk_by(|(one, _), (other, _)| one.file == other.file) {
            let positions = of_file.iter().map(|(place, _)| place.position).collect();
            let file = main_files[of_file[0].0.file as usize]
                .clone()
                .narrowed_to(positions);
            let mut rows = of_file.chunk_by(|(one, _), (other, _)| one == other);

            table.read(&file, |batch| {
                let mut replaced = Vec::new();
                for (row, purposes) in rows.by_ref().take(batch.num_rows()).enumerate() {
                    for (_, purpose) in purposes {
                        match *purpose {
                            Purpose::RemovedSample => {
                                let sample = self.sample_row(batch, row)?;
                                self.removed_samples.push(sample);
                            }
                            Purpose::ChangedSample(delivered) => {
                                let sample = self.sample_row(batch, row)?;
                                self.changed_samples.push((delivered, sample));
                            }
                            Purpose::KeptValues(delivered) => {
                                replaced.push((row as u32, delivered))
                            }
                        }
                    }
                }
                self.kept_values.remember(batch, &replaced)
            })?;
        }
        Ok(())
    }

    fn outcome_for(&mut self, row: &MainRow, same_key: &[DeliveredRow]) -> Outcome {
        if same_key
            .last()
            .is_some_and(|latest| latest.order < row.order)
        {
            for delivered in same_key {
                self.statuses[delivered.position] = RowStatus::Superseded;
            }
            return Outcome::Untouched;
        }

        // Equal rows are paired off in order.
        let paired = same_key
            .partition_point(|delivered| self.statuses[delivered.position] == RowStatus::Unchanged);
        if let Some(delivered) = same_key.get(paired)
            && self.statuses[delivered.position] != RowStatus::Deletion
        {
            if delivered.values == row.values {
                self.statuses[delivered.position] = RowStatus::Unchanged;
                return Outcome::Repeated;
            }
            if self.statuses[delivered.position] == RowStatus::Added {
                self.statuses[delivered.position] = RowStatus::Changed;
                if self.pairing.changed_samples < MAX_SAMPLES {
                    self.pairing.changed_samples += 1;
                    self.pairing
                        .to_read
                        .push((row.place, Purpose::ChangedSample(delivered.position)));
                }
                return Outcome::Overwritten;
            }
        }

        if same_key.is_empty() && self.mode == Mode::Upsert && !row.is_gone {
            return Outcome::Untouched;
        }

        // No delivered row takes this row's place, so it is removed.
        if self.pairing.removed_samples < MAX_SAMPLES {
            self.pairing.removed_samples += 1;
            self.pairing
                .to_read
                .push((row.place, Purpose::RemovedSample));
        }
        Outcome::Overwritten
    }
}

/// Returns the entries of a sorted index that have this key.
fn rows_with_key(index: &[DeliveredRow], key: RowHash) -> &[DeliveredRow] {
    let from_key = &index[index.partition_point(|row| row.key < key)..];
    &from_key[..from_key.partition_point(|row| row.key == key)]
}
