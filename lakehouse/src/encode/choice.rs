//! Whether a column gets a dictionary, judged by a sample of it.

use std::collections::HashSet;

use arrow::array::ArrayRef;
use icelock_contracts::{Cell, each_cell};
use icelock_trust::Result;
use parquet::basic::{Encoding, Type as PhysicalType};

/// A sample is so many runs of neighbouring rows, spread over the row group.
const RUNS: usize = 32;
const RUN_ROWS: usize = 32;
/// A column whose values repeat so many times in a row has few of them, though a sample meets each only once.
const LONG_REPEAT: usize = 16;
/// With more distinct integers than this, a dictionary makes a column no smaller, and slower to write.
const MOST_INTEGERS: f64 = 32_768.0;

/// A dictionary costs a lookup for each value, so a column has one only where that makes it smaller.
pub fn encoding(parts: &[&ArrayRef], stored: PhysicalType) -> Result<Encoding> {
    let rows = parts.iter().map(|part| part.len()).sum();
    if rows < RUNS * RUN_ROWS {
        return Ok(Encoding::RLE_DICTIONARY);
    }
    let sample = Sample::of(parts, rows)?;
    if sample.values.len() * LONG_REPEAT <= sample.cells {
        return Ok(Encoding::RLE_DICTIONARY);
    }
    let most = match stored {
        // The compressor takes the unused bytes out of plain integers, which leaves a dictionary less to gain.
        PhysicalType::INT32 | PhysicalType::INT64 => (rows as f64 / 8.0).min(MOST_INTEGERS),
        _ => rows as f64 / 2.0,
    };
    Ok(if sample.distinct() > most { Encoding::PLAIN } else { Encoding::RLE_DICTIONARY })
}

#[derive(Default)]
struct Sample {
    /// Each value's bytes, unless the one before it was the same.
    values: Vec<Vec<u8>>,
    /// How many values were drawn, repeats included.
    cells: usize,
}

impl Sample {
    fn of(parts: &[&ArrayRef], rows: usize) -> Result<Self> {
        let (mut sample, mut first) = (Self::default(), 0);
        let mut starts = (0..RUNS).map(|run| run * rows / RUNS).peekable();
        for part in parts {
            while let Some(start) = starts.next_if(|start| *start < first + part.len()) {
                let run = part.slice(start - first, RUN_ROWS.min(first + part.len() - start));
                each_cell(&run, |_, cell| {
                    sample.values.push(match cell {
                        Cell::Whole(number) => number.to_le_bytes().to_vec(),
                        Cell::Float(number) => number.to_le_bytes().to_vec(),
                        Cell::Text(text) => text.as_bytes().iter().take(256).copied().collect(),
                        Cell::Bytes(bytes) => bytes.iter().take(256).copied().collect(),
                    })
                })?;
            }
            first += part.len();
        }
        sample.cells = sample.values.len();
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
}
