//! Which encoding suits a column, judged by a sample of it.

use std::collections::HashSet;

use arrow::array::ArrayRef;
use icelock_contracts::{Cell, each_cell};
use icelock_trust::Result;
use parquet::basic::{Encoding, Type as PhysicalType};

/// A sample is so many runs of neighbouring rows, spread over the row group.
const RUNS: usize = 32;
const RUN_ROWS: usize = 32;

/// A dictionary costs a lookup for each value, so a column has one only where that makes it smaller.
pub fn encoding(parts: &[&ArrayRef], stored: PhysicalType) -> Result<Encoding> {
    let rows = parts.iter().map(|part| part.len()).sum();
    if rows < RUNS * RUN_ROWS {
        return Ok(Encoding::RLE_DICTIONARY);
    }
    let sample = Sample::of(parts, rows)?;
    let (distinct, rows) = (sample.distinct(), rows as f64);
    let with_dictionary = distinct.log2() + 32.0 * distinct / rows;
    Ok(match stored {
        PhysicalType::INT32 | PhysicalType::INT64 if sample.bits_of_a_step() < with_dictionary + 2.0 => {
            Encoding::DELTA_BINARY_PACKED
        }
        _ if distinct > rows / 2.0 => Encoding::PLAIN,
        _ => Encoding::RLE_DICTIONARY,
    })
}

#[derive(Default)]
struct Sample {
    /// Each value's bytes, unless the one before it was the same.
    values: Vec<Vec<u8>>,
    /// For each run of whole numbers, how many bits the steps within it need.
    widths: Vec<u32>,
}

impl Sample {
    fn of(parts: &[&ArrayRef], rows: usize) -> Result<Self> {
        let (mut sample, mut first) = (Self::default(), 0);
        let mut starts = (0..RUNS).map(|run| run * rows / RUNS).peekable();
        for part in parts {
            while let Some(start) = starts.next_if(|start| *start < first + part.len()) {
                let run = part.slice(start - first, RUN_ROWS.min(first + part.len() - start));
                let mut wholes = Vec::new();
                each_cell(&run, |_, cell| {
                    sample.values.push(match cell {
                        Cell::Whole(number) => wholes.push_mut(number).to_le_bytes().to_vec(),
                        Cell::Float(number) => number.to_le_bytes().to_vec(),
                        Cell::Text(text) => text.as_bytes().iter().take(256).copied().collect(),
                        Cell::Bytes(bytes) => bytes.iter().take(256).copied().collect(),
                    })
                })?;
                let steps = || wholes.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]));
                sample.widths.extend(
                    steps().max().zip(steps().min()).map(|(most, least)| 128 - most.abs_diff(least).leading_zeros()),
                );
            }
            first += part.len();
        }
        sample.values.dedup();
        Ok(sample)
    }

    /// In the whole column, judged by how often two values of the sample are equal.
    fn distinct(&self) -> f64 {
        let (drawn, seen) = (self.values.len() as f64, HashSet::<&Vec<u8>>::from_iter(&self.values).len() as f64);
        if seen * 2.0 <= drawn || seen <= 1.0 {
            seen.max(1.0)
        } else {
            (drawn * drawn / (2.0 * (drawn - seen))).max(seen)
        }
    }

    fn bits_of_a_step(&self) -> f64 {
        f64::from(self.widths.iter().sum::<u32>()) / self.widths.len().max(1) as f64
    }
}
