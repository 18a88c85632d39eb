//! Profiling rows as they pass, in bounded memory.

use std::collections::BTreeMap;

use arrow::array::{Array, RecordBatch};
use icelock_contracts::{Cell, Column, ColumnType, Contract, Value, each_cell, show_value};
use icelock_trust::{Result, text};

use super::sketch::{hash, mix};
use super::{Bound, ColumnProfile, MOST_VALUES, Profile, SAMPLE_ROWS};

/// About how many rows the bins are filled from.
const BINNED_ROWS: u64 = 2048;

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
    /// Each hash, its text and its count, until there are too many.
    values: Vec<(u64, String, u64)>,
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
        let lots = Vec::from_iter((first..self.rows).map(mix));
        let columns = || self.contract.columns.iter().zip(batch.columns());
        for (row, lot) in lots.iter().enumerate() {
            if self.sample.len() < SAMPLE_ROWS || self.sample.last_key_value().is_some_and(|(last, _)| lot < last) {
                let values = columns().map(|(column, array)| shown(column, array, row)).collect::<Result<_>>()?;
                self.sample.insert(*lot, (first + row as u64, values));
                if self.sample.len() > SAMPLE_ROWS {
                    self.sample.pop_last();
                }
            }
        }
        self.columns
            .iter_mut()
            .zip(columns())
            .try_for_each(|(gathered, (column, array))| gathered.add(column, array, &lots, self.highest_lot))
    }

    pub fn finish(self) -> Profile {
        let column = |(mut gathered, column): (Gathered, &Column)| {
            let profile = &mut gathered.profile;
            (profile.name, profile.kind) = (column.name.clone(), column.type_name());
            let [low, high] = gathered.extremes;
            profile.range = low.zip(high).map(|((_, low), (_, high))| [low, high]);
            let is_counted = gathered.values.len() <= MOST_VALUES && !column.kind.is_nested();
            profile.values = is_counted.then(|| {
                gathered.values.into_iter().fold(BTreeMap::new(), |mut values, (_, text, count)| {
                    *values.entry(text).or_default() += count;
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
    fn add(&mut self, column: &Column, array: &dyn Array, lots: &[u64], highest_lot: u64) -> Result<()> {
        self.profile.nulls += array.null_count() as u64;
        self.drawn.retain(|(lot, _)| *lot <= highest_lot);
        let (mut ends, mut fresh) = (None::<[(usize, Cell<'_>); 2]>, Vec::new());
        each_cell(array, |row, cell| {
            let hash = hash(cell);
            self.profile.sketch.see(hash);
            if self.values.len() <= MOST_VALUES {
                match self.values.iter_mut().find(|(known, ..)| *known == hash) {
                    Some((.., count)) => *count += 1,
                    None => {
                        fresh.push((self.values.len(), row));
                        self.values.push((hash, String::new(), 1));
                    }
                }
            }
            match (&mut ends, cell) {
                (_, Cell::Float(number)) if !number.is_finite() => return,
                (_, Cell::Bytes(_)) => return,
                (None, _) => ends = Some([(row, cell); 2]),
                (Some([low, _]), _) if cell < low.1 => *low = (row, cell),
                (Some([_, high]), _) if cell > high.1 => *high = (row, cell),
                _ => {}
            }
            if lots[row] <= highest_lot {
                self.drawn.extend(number(column, cell).map(|number| (lots[row], number)));
            }
        })?;
        for (position, row) in fresh {
            self.values[position].1 = shown(column, array, row)?.unwrap_or_default();
        }
        for (side, (row, cell)) in ends.into_iter().flatten().enumerate() {
            if self.extremes[side]
                .as_ref()
                .is_none_or(|(known, _)| if side == 0 { cell < known.as_cell() } else { cell > known.as_cell() })
            {
                let bound =
                    Bound { number: number(column, cell), text: shown(column, array, row)?.unwrap_or_default() };
                self.extremes[side] = Some((cell.to_value(), bound));
            }
        }
        Ok(())
    }
}

fn number(column: &Column, cell: Cell<'_>) -> Option<f64> {
    match cell {
        Cell::Whole(number) if column.kind != ColumnType::Boolean => Some(number as f64),
        Cell::Float(number) => Some(number),
        _ => None,
    }
}

fn shown(column: &Column, array: &dyn Array, row: usize) -> Result<Option<String>> {
    Ok(show_value(column, array, row)?.as_deref().map(text::clipped))
}
