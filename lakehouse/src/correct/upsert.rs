//! What an upsert needs beyond matching keys: ordering several changes to one key, and keeping the
//! values of columns that the delivery does not have.

use std::collections::{BTreeSet, HashMap};

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{interleave, take};
use icelock_base::{Context, Result};
use icelock_contracts::{Cell, each_cell};
use icelock_ledger::Upsert;

use crate::{Table, Written};

/// A row's place in the order of changes. A null comes before every value.
pub(super) type Order = i128;

/// The values that changed rows take over from the rows of main that they replace.
#[derive(Default)]
pub(super) struct KeptValues {
    /// The positions of the columns in the table.
    pub columns: Vec<usize>,
    /// The values from each batch of main, with one array for each column.
    chunks: Vec<Vec<ArrayRef>>,
    /// The chunk and the row in it, by the position of the delivered row.
    sources: HashMap<usize, (usize, usize)>,
}

/// Returns the value of each row in the column at `position`. Without such a column, all rows have
/// the same.
pub(super) fn orders(batch: &RecordBatch, position: Option<usize>) -> Result<Vec<Order>> {
    let mut orders = vec![Order::MIN; batch.num_rows()];
    if let Some(position) = position {
        each_cell(batch.column(position), |row, cell| {
            if let Cell::Integer(number) = cell {
                orders[row] = number;
            }
        })?;
    }
    Ok(orders)
}

impl KeptValues {
    /// Keeps the columns that the delivered files lacked, and those that the table has gained since
    /// the rows were staged.
    pub fn new(table: &Table, written: &Written, upsert: &Upsert) -> Self {
        let fields = table.metadata.current_schema().as_struct().fields();
        let mut columns = BTreeSet::new();
        for (position, field) in fields.iter().enumerate() {
            let mut schemas = written.files.iter().map(|file| &file.layout.schema);
            let is_newer = schemas.any(|schema| schema.field_by_id(field.id).is_none());
            if is_newer || upsert.kept_columns.contains(&field.id) {
                columns.insert(position);
            }
        }
        Self {
            columns: Vec::from_iter(columns),
            ..Self::default()
        }
    }

    /// Remembers values from a batch of main. Each pair has a row of it, and the position of the
    /// delivered row that replaces that row.
    pub fn remember(&mut self, batch: &RecordBatch, pairs: &[(u32, usize)]) -> Result<()> {
        if self.columns.is_empty() || pairs.is_empty() {
            return Ok(());
        }
        let rows = UInt32Array::from_iter_values(pairs.iter().map(|(row, _)| *row));
        let mut chunk = Vec::new();
        for position in &self.columns {
            chunk.push(take(batch.column(*position), &rows, None).or_fault("cannot keep values")?);
        }
        for (index, (_, delivered)) in pairs.iter().enumerate() {
            self.sources.insert(*delivered, (self.chunks.len(), index));
        }
        self.chunks.push(chunk);
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.sources.is_empty()
    }

    /// Returns a delivered batch with the kept values filled in. `start` is the position of its
    /// first row in the delivery.
    pub fn fill(&self, batch: &RecordBatch, start: usize) -> Result<RecordBatch> {
        if self.is_empty() {
            return Ok(batch.clone());
        }
        // The batch's own values come after those of the chunks.
        let own = self.chunks.len();
        let source_of = |row| {
            self.sources
                .get(&(start + row))
                .copied()
                .unwrap_or((own, row))
        };
        let sources = Vec::from_iter((0..batch.num_rows()).map(source_of));

        let failed = "cannot keep values";
        let mut columns = batch.columns().to_vec();
        for (index, position) in self.columns.iter().enumerate() {
            let mut arrays: Vec<&dyn Array> = self
                .chunks
                .iter()
                .map(|chunk| chunk[index].as_ref())
                .collect();
            arrays.push(batch.column(*position));
            columns[*position] = interleave(&arrays, &sources).or_fault(failed)?;
        }
        RecordBatch::try_new(batch.schema(), columns).or_fault(failed)
    }
}
