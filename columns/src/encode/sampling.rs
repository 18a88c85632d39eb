//! Decides from a sample of a column whether it gets a dictionary.

use std::collections::HashSet;

use arrow::array::ArrayRef;
use icelock_base::Result;
use icelock_contracts::{Cell, each_cell};
use parquet::basic::{Encoding, Type as PhysicalType};

/// A sample is this many runs of neighbouring rows, spread over the row group.
const RUNS: usize = 32;
const RUN_ROWS: usize = 32;
/// A column whose values repeat this many times in a row has few of them, though a sample meets
/// each only once.
const LONG_REPEAT: usize = 16;
/// With more distinct integers than this, a dictionary makes a column no smaller, and slower to
/// write.
const MAX_DISTINCT_INTEGERS: f64 = 32_768.0;
/// Only this many bytes of a text or a binary value are compared.
const MAX_SAMPLED_BYTES: usize = 256;

/// Chooses between a dictionary and plain values. A dictionary costs a lookup for each value, so a
/// column has one only where that makes it smaller.
pub fn choose_encoding(parts: &[&ArrayRef], physical_type: PhysicalType) -> Result<Encoding> {
    let rows: usize = parts.iter().map(|part| part.len()).sum();
    if rows < RUNS * RUN_ROWS {
        return Ok(Encoding::RLE_DICTIONARY);
    }

    let sample = Sample::draw(parts, rows)?;
    let has_long_repeats = sample.values.len() * LONG_REPEAT <= sample.cells;
    if has_long_repeats {
        return Ok(Encoding::RLE_DICTIONARY);
    }

    let max_distinct = match physical_type {
        // The compressor takes the unused bytes out of plain integers, which leaves a dictionary
        // less to gain.
        PhysicalType::INT32 | PhysicalType::INT64 => (rows as f64 / 8.0).min(MAX_DISTINCT_INTEGERS),
        _ => rows as f64 / 2.0,
    };
    if sample.estimate_distinct() > max_distinct {
        Ok(Encoding::PLAIN)
    } else {
        Ok(Encoding::RLE_DICTIONARY)
    }
}

struct Sample {
    /// The bytes of each value that differs from the one before it.
    values: Vec<Vec<u8>>,
    /// The number of values that were drawn, repeats included.
    cells: usize,
}

impl Sample {
    fn draw(parts: &[&ArrayRef], rows: usize) -> Result<Self> {
        let mut values = Vec::new();
        let mut run_starts = (0..RUNS).map(|run| run * rows / RUNS).peekable();
        let mut part_start = 0;
        for part in parts {
            let part_end = part_start + part.len();
            while let Some(start) = run_starts.next_if(|start| *start < part_end) {
                let run = part.slice(start - part_start, RUN_ROWS.min(part_end - start));
                each_cell(&run, |_, cell| values.push(sampled_bytes(cell)))?;
            }
            part_start = part_end;
        }

        let cells = values.len();
        values.dedup();
        Ok(Self { values, cells })
    }

    /// Estimates the number of distinct values in the whole column, from how often two values of
    /// the sample are equal.
    fn estimate_distinct(&self) -> f64 {
        let drawn = self.values.len() as f64;
        let distinct = HashSet::<&Vec<u8>>::from_iter(&self.values).len() as f64;
        if distinct * 2.0 <= drawn || distinct <= 1.0 {
            return distinct.max(1.0);
        }

        // Among n values drawn from d distinct ones, about n * n / 2d repeat an earlier one.
        let repeats = drawn - distinct;
        (drawn * drawn / (2.0 * repeats)).max(distinct)
    }
}

fn sampled_bytes(cell: Cell<'_>) -> Vec<u8> {
    match cell {
        Cell::Integer(number) => number.to_le_bytes().to_vec(),
        Cell::Float(number) => number.to_le_bytes().to_vec(),
        Cell::Text(text) => text
            .as_bytes()
            .iter()
            .take(MAX_SAMPLED_BYTES)
            .copied()
            .collect(),
        Cell::Bytes(bytes) => bytes.iter().take(MAX_SAMPLED_BYTES).copied().collect(),
    }
}
