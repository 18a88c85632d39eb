//! Following rows without an identity from file to file, by their values. They come sorted, so only one is kept at a time.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch, UInt32Array};
use arrow::compute::take_arrays;
use arrow::datatypes::Int64Type;
use icelock_base::{Context, Result};

use super::reader::{Reader, encode, numbers};

const BATCH_ROWS: usize = 8192;

pub struct Matcher<'a> {
    reader: &'a mut Reader,
    /// The parts that were made here, by the snapshots that have them.
    parts: HashMap<Vec<bool>, i64>,
    /// The row that is being counted, encoded.
    open: Option<Box<[u8]>>,
    /// How many copies of it each snapshot has.
    copies: Vec<u64>,
    /// The columns of the batch that has it, and its place there.
    values: (Vec<ArrayRef>, u32),
    /// Rows of that batch that are ready for the reader, each with its part.
    ready: Vec<(u32, i64)>,
}

impl<'a> Matcher<'a> {
    pub fn new(reader: &'a mut Reader) -> Self {
        let copies = vec![0; reader.groups.snapshots.len()];
        Self { reader, parts: HashMap::new(), open: None, copies, values: (Vec::new(), 0), ready: Vec::new() }
    }

    /// Each row has values, then a part, and then how many rows of that part have those values.
    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        let (values, counted) = batch.columns().split_at(batch.num_columns() - 2);
        let (parts, counts) = (numbers::<Int64Type>(&counted[0])?, numbers::<Int64Type>(&counted[1])?);
        let mut is_new_batch = true;
        for (row, key) in encode(values)?.iter().enumerate() {
            if self.open.as_deref() != Some(key.data()) {
                self.close()?;
                if std::mem::take(&mut is_new_batch) {
                    self.flush()?;
                    self.values.0 = values.to_vec();
                }
                self.open = Some(key.data().into());
                self.values.1 = row as u32;
            }
            let presence = &self.reader.parts[parts.value(row) as usize];
            for (copies, _) in self.copies.iter_mut().zip(presence).filter(|(_, is_in)| **is_in) {
                *copies += counts.value(row).unsigned_abs();
            }
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.close()?;
        self.flush()
    }

    /// The first copy is in each snapshot that has any, the second in each that has two, and so on.
    fn close(&mut self) -> Result<()> {
        let mut below = 0;
        for level in BTreeSet::from_iter(self.copies.iter().copied().filter(|copies| *copies > 0)) {
            let presence = Vec::from_iter(self.copies.iter().map(|copies| *copies >= level));
            let part = *self.parts.entry(presence).or_insert_with_key(|presence| {
                self.reader.parts.push(presence.clone());
                self.reader.parts.len() as i64 - 1
            });
            for _ in below..level {
                self.ready.push((self.values.1, part));
                if self.ready.len() == BATCH_ROWS {
                    self.flush()?;
                }
            }
            below = level;
        }
        self.copies.fill(0);
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if self.ready.is_empty() {
            return Ok(());
        }
        let (rows, parts): (Vec<u32>, Vec<i64>) = self.ready.drain(..).unzip();
        let mut columns =
            take_arrays(&self.values.0, &UInt32Array::from(rows), None).or_fault("cannot compare the rows")?;
        columns.insert(self.reader.groups.keys.len(), Arc::new(Int64Array::from(parts)));
        self.reader.add_columns(&columns)
    }
}
