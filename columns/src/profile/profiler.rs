//! Profiling rows as they pass, in bounded memory.
//!
//! Each row gets a *priority*, which is a hash of its position. The rows with the lowest priorities
//! are an even draw from the whole delivery. They make up the sample, and they fill the bins.

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray, RecordBatch, UInt64Array};
use arrow::compute::take;
use icelock_base::{Context, Result, text};
use icelock_contracts::{
    Cell, Column, ColumnType, Contract, RecentCache, Value, each_cell, extremes, show_value,
};

use super::{Bound, ColumnProfile, MAX_COUNTED_VALUES, Profile, SAMPLE_ROWS, Spread};
use crate::cell_hash::{hash, mix};

/// The approximate number of rows from which the bins are filled.
const BINNED_ROWS: u64 = 8192;
/// The size of the hash table that counts a column's values. It is far more than
/// [`MAX_COUNTED_VALUES`], so that few values collide.
const SLOTS: usize = 1024;

/// Builds a delivery's [`Profile`], one batch at a time.
pub struct Profiler<'a> {
    contract: &'a Contract,
    rows: u64,
    columns: Vec<ColumnProfiler>,
    /// A row is drawn for the bins if its priority is at most this. The limit halves as the number
    /// of rows doubles.
    max_priority: u64,
    /// The sample so far, by priority. Each entry has the row's position and its values.
    sample: BTreeMap<u64, (u64, Vec<Option<String>>)>,
}

#[derive(Default)]
struct ColumnProfiler {
    profile: ColumnProfile,
    lowest: Option<(Value, Bound)>,
    highest: Option<(Value, Bound)>,
    /// A hash table with linear probing, which counts each value until there are too many.
    slots: Vec<Slot>,
    /// The slot and the text of each counted value.
    values: Vec<(usize, String)>,
    /// The priority and the number of each value that was drawn for the bins.
    drawn: Vec<(u64, f64)>,
}

/// One value's hash and count. A slot with a count of zero is free.
#[derive(Clone, Copy, Default)]
struct Slot {
    hash: u64,
    count: u64,
}

impl<'a> Profiler<'a> {
    pub fn new(contract: &'a Contract) -> Self {
        let columns = contract
            .columns
            .iter()
            .map(|_| ColumnProfiler::default())
            .collect();
        Self {
            contract,
            rows: 0,
            columns,
            max_priority: u64::MAX,
            sample: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let first_position = self.rows;
        self.rows += batch.num_rows() as u64;
        let previous_limit = self.max_priority;
        self.max_priority = u64::MAX / (self.rows / BINNED_ROWS).next_power_of_two();

        let mut drawn_rows = Vec::new();
        let mut priorities = Vec::new();
        for position in first_position..self.rows {
            let priority = mix(position);
            if priority <= self.max_priority {
                drawn_rows.push(position - first_position);
                priorities.push(priority);
            }
        }

        for (&row, &priority) in drawn_rows.iter().zip(&priorities) {
            self.offer_to_sample(batch, row as usize, first_position + row, priority)?;
        }

        let drawn_rows = UInt64Array::from(drawn_rows);
        let columns = self.contract.columns.iter().zip(batch.columns());
        for (profiler, (column, array)) in self.columns.iter_mut().zip(columns) {
            profiler.add(column, array)?;

            if self.max_priority < previous_limit {
                profiler
                    .drawn
                    .retain(|(priority, _)| *priority <= self.max_priority);
            }
            if array.data_type().is_primitive() {
                let drawn_values = take(array, &drawn_rows, None).or_fault("cannot draw rows")?;
                each_cell(&drawn_values, |index, cell| {
                    if let Some(number) = as_number(column, cell) {
                        profiler.drawn.push((priorities[index], number));
                    }
                })?;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Profile {
        let rows = self.rows;
        let profilers = self.columns.into_iter().zip(&self.contract.columns);
        let columns = profilers
            .map(|(profiler, column)| profiler.finish(column, rows))
            .collect();

        // The sample is shown in the order of the delivery.
        let mut sample: Vec<_> = self.sample.into_values().collect();
        sample.sort();
        Profile {
            rows,
            columns,
            sample: sample.into_iter().map(|(_, values)| values).collect(),
        }
    }

    /// Adds a batch's `row`, which has `position` in the delivery, to the sample if its priority is
    /// among the lowest.
    fn offer_to_sample(
        &mut self,
        batch: &RecordBatch,
        row: usize,
        position: u64,
        priority: u64,
    ) -> Result<()> {
        let is_among_lowest = self.sample.len() < SAMPLE_ROWS
            || self
                .sample
                .last_key_value()
                .is_some_and(|(last, _)| priority < *last);
        if !is_among_lowest {
            return Ok(());
        }

        let columns = self.contract.columns.iter().zip(batch.columns());
        let values = columns
            .map(|(column, array)| show_clipped(column, array, row))
            .collect::<Result<_>>()?;
        self.sample.insert(priority, (position, values));
        if self.sample.len() > SAMPLE_ROWS {
            self.sample.pop_last();
        }
        Ok(())
    }
}

impl ColumnProfiler {
    fn add(&mut self, column: &Column, array: &dyn Array) -> Result<()> {
        self.profile.nulls += array.null_count() as u64;

        // A batch that brings no new value can change neither the sketch nor the range.
        let known_values = self.values.len();
        if known_values <= MAX_COUNTED_VALUES {
            self.count_values(column, array)?;
            if self.values.len() == known_values {
                return Ok(());
            }
        }

        let sketch = &mut self.profile.sketch;
        each_cell(
            array,
            #[inline(always)]
            |_, cell| sketch.insert(hash(cell)),
        )?;

        let Some([low, high]) = extremes(array, f64::is_finite)? else {
            return Ok(());
        };
        if self
            .lowest
            .as_ref()
            .is_none_or(|(lowest, _)| low < lowest.as_cell())
        {
            self.lowest = Some((low.to_value(), bound_of(column, array, low)?));
        }
        if self
            .highest
            .as_ref()
            .is_none_or(|(highest, _)| high > highest.as_cell())
        {
            self.highest = Some((high.to_value(), bound_of(column, array, high)?));
        }
        Ok(())
    }

    /// Counts how often each value occurs. It takes in one value more than [`MAX_COUNTED_VALUES`],
    /// which shows that there are too many.
    fn count_values(&mut self, column: &Column, array: &dyn Array) -> Result<()> {
        // The extra slot at the end counts whatever comes when there are too many values.
        self.slots.resize(SLOTS + 1, Slot::default());
        let slots = &mut self.slots[..=SLOTS];
        let room = MAX_COUNTED_VALUES - self.values.len();

        // This has the slot of each value that is new in this batch, and the first row that has the
        // value.
        let mut new_values = Vec::new();
        let mut find_slot = |slots: &mut [Slot], row: usize, hash: u64| {
            let mut slot = hash as usize % SLOTS;
            while slots[slot].hash != hash && slots[slot].count > 0 {
                slot = (slot + 1) % SLOTS;
            }
            if slots[slot].count == 0 {
                if new_values.len() > room {
                    return SLOTS;
                }
                new_values.push((slot, row));
                slots[slot].hash = hash;
            }
            slot
        };

        if let Some(texts) = array.as_string_opt::<i32>()
            && array.null_count() == 0
        {
            // The cache saves hashing a text that was seen a moment ago.
            let mut recent = RecentCache::new(array.len().min(SLOTS));
            for row in 0..array.len() {
                let compute = || find_slot(slots, row, hash(Cell::Text(texts.value(row)))) as u32;
                let slot = recent.get_or_compute_for_row(texts, row, compute);
                slots[slot as usize].count += 1;
            }
        } else {
            each_cell(
                array,
                #[inline(always)]
                |row, cell| {
                    let slot = find_slot(slots, row, hash(cell));
                    slots[slot].count += 1;
                },
            )?;
        }

        for (slot, row) in new_values {
            self.values
                .push((slot, show_clipped(column, array, row)?.unwrap_or_default()));
        }
        Ok(())
    }

    /// Completes the profile of a column that has `rows` rows.
    fn finish(self, column: &Column, rows: u64) -> ColumnProfile {
        let mut profile = self.profile;
        profile.name = column.name.clone();
        profile.kind = column.type_name();

        if let (Some((_, low)), Some((_, high))) = (self.lowest, self.highest) {
            profile.range = Some([low, high]);
        }

        if self.values.len() <= MAX_COUNTED_VALUES && !column.kind.is_nested() {
            // Long values can have the same clipped text, and are then counted together.
            let mut counts: BTreeMap<String, u64> = BTreeMap::new();
            for (slot, text) in self.values {
                *counts.entry(text).or_default() += self.slots[slot].count;
            }
            profile.values = Some(counts);
        }

        // Each drawn value stands for an equal share of the column's values.
        let weight = (rows - profile.nulls) as f64 / self.drawn.len().max(1) as f64;
        profile.fill_bins(self.drawn.iter().map(|(_, number)| (*number, weight)));
        if column.kind.is_numeric() {
            profile.spread = Spread::of(self.drawn.into_iter().map(|(_, number)| number).collect());
        }
        profile
    }
}

/// Returns `extreme`, which is one of the array's cells, as an end of the column's range.
fn bound_of(column: &Column, array: &dyn Array, extreme: Cell<'_>) -> Result<Bound> {
    let mut extreme_row = 0;
    each_cell(array, |row, cell| {
        if cell == extreme {
            extreme_row = row;
        }
    })?;
    Ok(Bound {
        number: as_number(column, extreme),
        text: show_clipped(column, array, extreme_row)?.unwrap_or_default(),
    })
}

/// Returns the value of a number or a time, in the column's own unit.
fn as_number(column: &Column, cell: Cell<'_>) -> Option<f64> {
    match cell {
        Cell::Integer(number) if column.kind != ColumnType::Boolean => Some(number as f64),
        Cell::Float(number) => Some(number),
        Cell::Integer(_) | Cell::Text(_) | Cell::Bytes(_) => None,
    }
}

fn show_clipped(column: &Column, array: &dyn Array, row: usize) -> Result<Option<String>> {
    Ok(show_value(column, array, row)?
        .as_deref()
        .map(text::clipped))
}
