//! Following rows that have no identity from file to file, by their values.
//!
//! The rows arrive sorted, so the copies of one row are next to each other, and only one row is
//! kept at a time.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::take_arrays;
use arrow::datatypes::Int64Type;
use icelock_base::{Context, Result};

use super::reader::{Reader, as_numbers, encode_rows};

/// The most rows that are passed to the reader at once.
const BATCH_ROWS: usize = 8192;

/// Works out which snapshots have each copy of a row, and passes each copy to a [`Reader`] once.
pub struct Matcher<'a> {
    reader: &'a mut Reader,
    /// The number of each part that the matcher has added to the reader's, by the snapshots that
    /// have it.
    added_parts: HashMap<Vec<bool>, i64>,
    /// The encoded values of the current row, whose copies are being counted.
    current_key: Option<Box<[u8]>>,
    /// The number of copies of the current row in each snapshot.
    copies: Vec<u64>,
    /// The columns of the batch in which the current row first appeared.
    current_batch: Vec<ArrayRef>,
    /// The index of the current row in `current_batch`.
    current_row: u32,
    /// The rows of `current_batch` that are ready for the reader, each with its part.
    ready: Vec<(u32, i64)>,
}

impl<'a> Matcher<'a> {
    pub fn new(reader: &'a mut Reader) -> Self {
        let copies = vec![0; reader.groups.snapshots.len()];
        Self {
            reader,
            added_parts: HashMap::new(),
            current_key: None,
            copies,
            current_batch: Vec::new(),
            current_row: 0,
            ready: Vec::new(),
        }
    }

    /// Takes the next rows. Each has its values, then a part, and then how many rows of that part
    /// have those values.
    pub fn add_batch(&mut self, batch: &RecordBatch) -> Result<()> {
        let (values, last_two) = batch.columns().split_at(batch.num_columns() - 2);
        let parts = as_numbers::<Int64Type>(&last_two[0])?;
        let counts = as_numbers::<Int64Type>(&last_two[1])?;

        let mut is_new_batch = true;
        for (row, key) in encode_rows(values)?.iter().enumerate() {
            if self.current_key.as_deref() != Some(key.data()) {
                self.finish_row()?;
                // The earlier batch is needed until its last row is finished, since that row may
                // continue in this one.
                if is_new_batch {
                    self.flush()?;
                    self.current_batch = values.to_vec();
                    is_new_batch = false;
                }
                self.current_key = Some(key.data().into());
                self.current_row = row as u32;
            }

            let presence = &self.reader.parts[parts.value(row) as usize];
            for (copies, is_in) in self.copies.iter_mut().zip(presence) {
                if *is_in {
                    *copies += counts.value(row).unsigned_abs();
                }
            }
        }
        Ok(())
    }

    /// Passes on the rows that are still held back. Call this after the last batch.
    pub fn finish(mut self) -> Result<()> {
        self.finish_row()?;
        self.flush()
    }

    /// Makes each copy of the current row ready for the reader. The first copy is in each snapshot
    /// that has any, the second in each snapshot that has two or more, and so on.
    fn finish_row(&mut self) -> Result<()> {
        let distinct_counts: BTreeSet<u64> = self
            .copies
            .iter()
            .copied()
            .filter(|copies| *copies > 0)
            .collect();

        let mut copies_done = 0;
        for count in distinct_counts {
            let presence: Vec<bool> = self.copies.iter().map(|copies| *copies >= count).collect();
            let part = *self
                .added_parts
                .entry(presence)
                .or_insert_with_key(|presence| {
                    self.reader.parts.push(presence.clone());
                    self.reader.parts.len() as i64 - 1
                });

            for _ in copies_done..count {
                self.ready.push((self.current_row, part));
                if self.ready.len() == BATCH_ROWS {
                    self.flush()?;
                }
            }
            copies_done = count;
        }

        self.copies.fill(0);
        Ok(())
    }

    /// Passes the rows that are ready to the reader, with their parts in the column after the keys.
    fn flush(&mut self) -> Result<()> {
        if self.ready.is_empty() {
            return Ok(());
        }
        let (rows, parts): (Vec<u32>, Vec<i64>) = self.ready.drain(..).unzip();
        let mut columns = take_arrays(&self.current_batch, &UInt32Array::from(rows), None)
            .or_fault("cannot compare the rows")?;
        columns.insert(
            self.reader.groups.keys.len(),
            Arc::new(Int64Array::from(parts)),
        );
        self.reader.add_rows(&columns)
    }
}
