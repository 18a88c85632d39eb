//! A quick proof that keys do not repeat: their hashes do not. Where two hashes are equal, a query finds out why.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use arrow::array::RecordBatch;
use icelock_base::Result;
use icelock_contracts::{Cell, Contract, Measure, each_cell};

use super::keys::declared;
use crate::hash::{hash, mix};

const BUCKETS: usize = 1 << 10;
/// Of all keys together. Beyond it they go to disk.
const HASHES_IN_MEMORY: usize = 8 << 20;

pub struct Fingerprints<'a> {
    keys: Vec<Key>,
    scratch: &'a Path,
    spill: Option<File>,
    spilled_bytes: u64,
    room: usize,
}

struct Key {
    /// In ascending order.
    columns: Vec<usize>,
    buckets: Vec<Bucket>,
}

#[derive(Default, Clone)]
struct Bucket {
    hashes: Vec<u64>,
    /// Offset and length in the spill file.
    spilled: Vec<(u64, usize)>,
}

impl<'a> Fingerprints<'a> {
    pub fn new(contract: &Contract, scratch: &'a Path) -> Self {
        let counted = contract.quality.iter().filter_map(|rule| match &rule.measure {
            Measure::Duplicates { columns } => Some(columns.clone()),
            _ => None,
        });
        let sets = declared(contract).into_iter().map(|(_, columns)| columns).chain(counted);
        // A nested value has no hash.
        Self::of(sets.filter(|set| set.iter().all(|column| !contract.columns[*column].kind.is_nested())), scratch)
    }

    fn of(sets: impl Iterator<Item = Vec<usize>>, scratch: &'a Path) -> Self {
        let mut keys = Vec::<Key>::new();
        for mut columns in sets {
            columns.sort_unstable();
            if keys.iter().all(|key| key.columns != columns) {
                keys.push(Key { columns, buckets: vec![Bucket::default(); BUCKETS] });
            }
        }
        Self { keys, scratch, spill: None, spilled_bytes: 0, room: HASHES_IN_MEMORY }
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        for Key { columns, buckets } in &mut self.keys {
            // A row with no value at all has no key.
            let mut hashes = vec![None; batch.num_rows()];
            for &column in columns.iter() {
                each_cell(batch.column(column), |row, cell| {
                    hashes[row] = Some(mix(hashes[row].unwrap_or(0) ^ column as u64).wrapping_add(hash(alike(cell))));
                })?;
            }
            hashes.into_iter().flatten().for_each(|hash| buckets[hash as usize % BUCKETS].hashes.push(hash));
        }
        self.room = self.room.saturating_sub(self.keys.len() * batch.num_rows());
        if self.room == 0 { self.spill() } else { Ok(()) }
    }

    /// The sets of columns in which no value repeats.
    pub fn distinct(self) -> Result<Vec<Vec<usize>>> {
        let mut distinct = Vec::new();
        'keys: for Key { columns, buckets } in self.keys {
            for Bucket { mut hashes, spilled } in buckets {
                for (file, (offset, length)) in self.spill.iter().cycle().zip(spilled) {
                    let mut bytes = vec![0; length];
                    file.read_exact_at(&mut bytes, offset)?;
                    hashes.extend(bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)));
                }
                hashes.sort_unstable();
                if hashes.windows(2).any(|pair| pair[0] == pair[1]) {
                    continue 'keys;
                }
            }
            distinct.push(columns);
        }
        Ok(distinct)
    }

    fn spill(&mut self) -> Result<()> {
        let file = self.spill.take().map_or_else(|| tempfile::tempfile_in(self.scratch), Ok)?;
        for bucket in self.keys.iter_mut().flat_map(|key| &mut key.buckets) {
            let words = Vec::from_iter(bucket.hashes.drain(..).map(u64::to_le_bytes));
            file.write_all_at(words.as_flattened(), self.spilled_bytes)?;
            bucket.spilled.push((self.spilled_bytes, words.as_flattened().len()));
            self.spilled_bytes += words.as_flattened().len() as u64;
        }
        (self.spill, self.room) = (Some(file), HASHES_IN_MEMORY);
        Ok(())
    }
}

/// Floats that a query might take for equal must have one hash.
fn alike(cell: Cell<'_>) -> Cell<'_> {
    match cell {
        Cell::Float(number) if number == 0.0 || number.is_nan() => Cell::Float(0.0),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array};

    use super::*;

    #[test]
    fn a_repeat_is_seen_across_a_spill_and_rows_without_a_key_are_not_one() {
        let scratch = tempfile::tempdir().unwrap();
        let mut prints = Fingerprints::of([vec![0], vec![1], vec![1, 0]].into_iter(), scratch.path());
        prints.room = 1;
        for columns in [[[Some(1), Some(2)], [Some(2), None]], [[Some(3), Some(2)], [None, Some(1)]]] {
            let columns = columns.map(|values| ("", Arc::new(Int64Array::from_iter(values)) as ArrayRef));
            prints.add(&RecordBatch::try_from_iter(columns).unwrap()).unwrap();
        }
        assert!(prints.spilled_bytes > 0);
        assert_eq!(prints.distinct().unwrap(), [vec![1], vec![0, 1]]);
    }
}
