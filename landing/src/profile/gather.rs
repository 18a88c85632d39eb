//! Profiling rows as they pass, in bounded memory.

use std::collections::BTreeMap;

use arrow::array::{Array, AsArray, RecordBatch, UInt64Array};
use arrow::compute::take;
use icelock_base::{Context, Result, text};
use icelock_contracts::{Cell, Column, ColumnType, Contract, RecentCache, Value, each_cell, extremes, show_value};

use super::{Bound, ColumnProfile, MOST_VALUES, Profile, SAMPLE_ROWS};
use crate::hash::{hash, mix};

/// About how many rows the bins are filled from.
const BINNED_ROWS: u64 = 2048;
/// Far more than there are values, so that few share one.
const SLOTS: usize = 1024;

pub struct Profiler<'a> {
    contract: &'a Contract,
    rows: u64,
    columns: Vec<Gathered>,
    /// A row counts toward the bins if its lot, a hash of its position, is at most this. It halves as rows come.
    highest_lot: u64,
    /// By lot: a record's position, and its values.
    sample: BTreeMap<u64, (u64, Vec<Option<String>>)>,
}

#[derive(Default)]
struct Gathered {
    profile: ColumnProfile,
    extremes: [Option<(Value, Bound)>; 2],
    /// Each hash and its count, at the first free slot from where the hash points, until there are too many.
    slots: Vec<(u64, u64)>,
    /// Each value's slot and text.
    values: Vec<(usize, String)>,
    drawn: Vec<(u64, f64)>,
}

impl<'a> Profiler<'a> {
    pub fn new(contract: &'a Contract) -> Self {
        let columns = contract.columns.iter().map(|_| Gathered::default()).collect();
        Self { contract, rows: 0, columns, highest_lot: u64::MAX, sample: BTreeMap::new() }
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let first = self.rows;
        self.rows += batch.num_rows() as u64;
        self.highest_lot = u64::MAX / (self.rows / BINNED_ROWS).next_power_of_two();
        let lots = (first..self.rows).map(mix).enumerate();
        let (drawn, lots): (Vec<u64>, Vec<u64>) =
            lots.filter(|(_, lot)| *lot <= self.highest_lot).map(|(row, lot)| (row as u64, lot)).unzip();
        let columns = || self.contract.columns.iter().zip(batch.columns());
        for (row, lot) in drawn.iter().map(|row| *row as usize).zip(&lots) {
            if self.sample.len() < SAMPLE_ROWS || self.sample.last_key_value().is_some_and(|(last, _)| lot < last) {
                let values = columns().map(|(column, array)| shown(column, array, row)).collect::<Result<_>>()?;
                self.sample.insert(*lot, (first + row as u64, values));
                if self.sample.len() > SAMPLE_ROWS {
                    self.sample.pop_last();
                }
            }
        }
        let drawn = UInt64Array::from(drawn);
        for (gathered, (column, array)) in self.columns.iter_mut().zip(columns()) {
            gathered.add(column, array)?;
            gathered.drawn.retain(|(lot, _)| *lot <= self.highest_lot);
            if array.data_type().is_primitive() {
                each_cell(&take(array, &drawn, None).or_fault("cannot draw rows")?, |at, cell| {
                    gathered.drawn.extend(number(column, cell).map(|number| (lots[at], number)));
                })?;
            }
        }
        Ok(())
    }

    pub fn finish(self) -> Profile {
        let column = |(mut gathered, column): (Gathered, &Column)| {
            let profile = &mut gathered.profile;
            (profile.name, profile.kind) = (column.name.clone(), column.type_name());
            let [low, high] = gathered.extremes;
            profile.range = low.zip(high).map(|((_, low), (_, high))| [low, high]);
            let is_counted = gathered.values.len() <= MOST_VALUES && !column.kind.is_nested();
            profile.values = is_counted.then(|| {
                gathered.values.into_iter().fold(BTreeMap::new(), |mut values, (slot, text)| {
                    *values.entry(text).or_default() += gathered.slots[slot].1;
                    values
                })
            });
            let weight = (self.rows - profile.nulls) as f64 / gathered.drawn.len().max(1) as f64;
            profile.fill_bins(gathered.drawn.iter().map(|(_, number)| (*number, weight)));
            gathered.profile
        };
        let mut sample = Vec::from_iter(self.sample.into_values());
        sample.sort();
        Profile {
            rows: self.rows,
            columns: self.columns.into_iter().zip(&self.contract.columns).map(column).collect(),
            sample: sample.into_iter().map(|(_, row)| row).collect(),
        }
    }
}

impl Gathered {
    fn add(&mut self, column: &Column, array: &dyn Array) -> Result<()> {
        self.profile.nulls += array.null_count() as u64;
        let known = self.values.len();
        if known <= MOST_VALUES {
            self.count(column, array)?;
            if self.values.len() == known {
                return Ok(());
            }
        }
        let sketch = &mut self.profile.sketch;
        each_cell(
            array,
            #[inline(always)]
            |_, cell| sketch.see(hash(cell)),
        )?;
        for (side, cell) in extremes(array, f64::is_finite)?.into_iter().flatten().enumerate() {
            let is_beyond =
                |(known, _): &(Value, _)| if side == 0 { cell < known.as_cell() } else { cell > known.as_cell() };
            if self.extremes[side].as_ref().is_none_or(is_beyond) {
                let mut found = 0;
                each_cell(array, |row, other| found = if other == cell { row } else { found })?;
                let bound =
                    Bound { number: number(column, cell), text: shown(column, array, found)?.unwrap_or_default() };
                self.extremes[side] = Some((cell.to_value(), bound));
            }
        }
        Ok(())
    }

    fn count(&mut self, column: &Column, array: &dyn Array) -> Result<()> {
        // The extra slot counts whatever comes when there are too many values.
        self.slots.resize(SLOTS + 1, (0, 0));
        let (slots, room, mut fresh) = (&mut self.slots[..=SLOTS], MOST_VALUES - self.values.len(), Vec::new());
        let mut slot_of = |slots: &mut [(u64, u64)], row, hash: u64| {
            let mut slot = hash as usize % SLOTS;
            while slots[slot].0 != hash && slots[slot].1 > 0 {
                slot = (slot + 1) % SLOTS;
            }
            if slots[slot].1 == 0 {
                if fresh.len() > room {
                    return SLOTS;
                }
                fresh.push((slot, row));
                slots[slot].0 = hash;
            }
            slot
        };
        if let Some(texts) = array.as_string_opt::<i32>().filter(|_| array.null_count() == 0) {
            let mut recent = RecentCache::new(array.len().min(SLOTS));
            for row in 0..array.len() {
                let ask = || slot_of(slots, row, hash(Cell::Text(texts.value(row)))) as u32;
                let slot = recent.get_or_compute_for_row(texts, row, ask);
                slots[slot as usize].1 += 1;
            }
        } else {
            each_cell(
                array,
                #[inline(always)]
                |row, cell| {
                    let slot = slot_of(slots, row, hash(cell));
                    slots[slot].1 += 1;
                },
            )?;
        }
        for (slot, row) in fresh {
            self.values.push((slot, shown(column, array, row)?.unwrap_or_default()));
        }
        Ok(())
    }
}

fn number(column: &Column, cell: Cell<'_>) -> Option<f64> {
    match cell {
        Cell::Integer(number) if column.kind != ColumnType::Boolean => Some(number as f64),
        Cell::Float(number) => Some(number),
        _ => None,
    }
}

fn shown(column: &Column, array: &dyn Array, row: usize) -> Result<Option<String>> {
    Ok(show_value(column, array, row)?.as_deref().map(text::clipped))
}
