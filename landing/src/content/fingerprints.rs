//! A quick proof that keys do not repeat, by showing that their hashes do not. If two hashes are
//! equal, a query must find out whether the keys are.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use arrow::array::RecordBatch;
use icelock_base::Result;
use icelock_columns::key_hashes;
use icelock_contracts::{Contract, Measure};

use super::keys::unique_keys;

/// The number of buckets for each key. Only one bucket at a time is read back into memory and
/// sorted.
const BUCKETS: usize = 1 << 10;
/// The number of hashes, of all keys together, that are kept in memory before they are written to
/// disk.
const HASHES_IN_MEMORY: usize = 8 << 20;

/// The hash of every row under each of a contract's keys.
pub struct Fingerprints<'a> {
    keys: Vec<Key>,
    scratch: &'a Path,
    spill_file: Option<File>,
    spilled_bytes: u64,
    /// The number of hashes that can still be added before the next spill.
    room: usize,
}

struct Key {
    /// The positions of the key's columns, in ascending order.
    columns: Vec<usize>,
    buckets: Vec<Bucket>,
}

#[derive(Default, Clone)]
struct Bucket {
    hashes: Vec<u64>,
    /// The offset and length of each part of this bucket that is in the spill file.
    spilled: Vec<(u64, usize)>,
}

impl<'a> Fingerprints<'a> {
    /// Prepares to hash a contract's unique keys, and the columns in which its rules count
    /// duplicates.
    pub fn new(contract: &Contract, scratch: &'a Path) -> Self {
        let mut column_sets: Vec<Vec<usize>> = unique_keys(contract)
            .into_iter()
            .map(|(_, columns)| columns)
            .collect();
        for rule in &contract.quality {
            if let Measure::Duplicates { columns } = &rule.measure {
                column_sets.push(columns.clone());
            }
        }

        // A nested value has no hash.
        column_sets.retain(|set| {
            set.iter()
                .all(|column| !contract.columns[*column].kind.is_nested())
        });
        Self::for_columns(column_sets, scratch)
    }

    fn for_columns(column_sets: Vec<Vec<usize>>, scratch: &'a Path) -> Self {
        let mut keys = Vec::<Key>::new();
        for mut columns in column_sets {
            columns.sort_unstable();
            if keys.iter().all(|key| key.columns != columns) {
                keys.push(Key {
                    columns,
                    buckets: vec![Bucket::default(); BUCKETS],
                });
            }
        }
        Self {
            keys,
            scratch,
            spill_file: None,
            spilled_bytes: 0,
            room: HASHES_IN_MEMORY,
        }
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        for Key { columns, buckets } in &mut self.keys {
            let arrays = Vec::from_iter(columns.iter().map(|column| batch.column(*column).clone()));
            for hash in key_hashes(&arrays)?.into_iter().flatten() {
                buckets[hash as usize % BUCKETS].hashes.push(hash);
            }
        }

        self.room = self.room.saturating_sub(self.keys.len() * batch.num_rows());
        if self.room == 0 {
            self.spill()?;
        }
        Ok(())
    }

    /// Returns the sets of columns in which no value repeats.
    pub fn into_distinct_keys(self) -> Result<Vec<Vec<usize>>> {
        let mut distinct = Vec::new();
        for Key { columns, buckets } in self.keys {
            if !has_repeated_hash(buckets, self.spill_file.as_ref())? {
                distinct.push(columns);
            }
        }
        Ok(distinct)
    }

    /// Moves all the hashes that are in memory to the end of the spill file.
    fn spill(&mut self) -> Result<()> {
        let file = match self.spill_file.take() {
            Some(file) => file,
            None => tempfile::tempfile_in(self.scratch)?,
        };

        for bucket in self.keys.iter_mut().flat_map(|key| &mut key.buckets) {
            let words: Vec<[u8; 8]> = bucket.hashes.drain(..).map(u64::to_le_bytes).collect();
            let bytes = words.as_flattened();
            file.write_all_at(bytes, self.spilled_bytes)?;
            bucket.spilled.push((self.spilled_bytes, bytes.len()));
            self.spilled_bytes += bytes.len() as u64;
        }

        self.spill_file = Some(file);
        self.room = HASHES_IN_MEMORY;
        Ok(())
    }
}

fn has_repeated_hash(buckets: Vec<Bucket>, spill_file: Option<&File>) -> Result<bool> {
    for Bucket {
        mut hashes,
        spilled,
    } in buckets
    {
        if let Some(file) = spill_file {
            for (offset, length) in spilled {
                let mut bytes = vec![0_u8; length];
                file.read_exact_at(&mut bytes, offset)?;
                let (words, _) = bytes.as_chunks::<8>();
                hashes.extend(words.iter().map(|word| u64::from_le_bytes(*word)));
            }
        }

        hashes.sort_unstable();
        if hashes.windows(2).any(|pair| pair[0] == pair[1]) {
            return Ok(true);
        }
    }
    Ok(false)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{ArrayRef, Int64Array};

    use super::*;

    #[test]
    fn a_repeat_is_seen_across_a_spill_and_rows_without_a_key_are_not_one() {
        let scratch = tempfile::tempdir().unwrap();
        let mut prints =
            Fingerprints::for_columns(vec![vec![0], vec![1], vec![1, 0]], scratch.path());
        prints.room = 1;
        for columns in [
            [[Some(1), Some(2)], [Some(2), None]],
            [[Some(3), Some(2)], [None, Some(1)]],
        ] {
            let columns =
                columns.map(|values| ("", Arc::new(Int64Array::from_iter(values)) as ArrayRef));
            prints
                .add(&RecordBatch::try_from_iter(columns).unwrap())
                .unwrap();
        }
        assert!(prints.spilled_bytes > 0);
        assert_eq!(prints.into_distinct_keys().unwrap(), [vec![1], vec![0, 1]]);
    }
}
