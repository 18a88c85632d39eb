//! What happens to typed rows between the inspector and the data files: they are numbered, those
//! that are set aside are left out, and those that only remove their key are told from the others.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use arrow::array::{Array, BooleanArray, Int64Array, RecordBatch};
use arrow::buffer::BooleanBuffer;
use arrow::compute::filter_record_batch;
use icelock_base::{Context, Error, MAX_REJECTED_ROWS, Result};
use icelock_contracts::Contract;
use icelock_lakehouse::{Condition, DataWriter, Table, Written};
use icelock_ledger::RequestId;

use crate::blocked::Blocklist;

/// Numbers the rows of one table's files, and leaves out those that cannot be written.
pub struct RowFilter<'a> {
    contract: &'a Contract,
    delete_when: Option<Condition>,
    order_column: Option<usize>,
    /// The records that an earlier reading has set aside.
    set_aside: &'a BTreeSet<u64>,
    records: u64,
    /// The records that lack a required value, each with the positions of those columns. The
    /// inspector cannot find them where a row may be a deletion.
    pub incomplete: BTreeMap<u64, Vec<usize>>,
    /// Whether `delete_when` could not be computed for some row.
    pub has_failed: bool,
    pub blocklist: Option<&'a Blocklist>,
    /// The records that have a blocked key, each with the erasure that blocked it.
    pub blocked: BTreeMap<u64, RequestId>,
}

/// The rows of a batch that go on.
pub struct KeptRows {
    pub batch: RecordBatch,
    records: Int64Array,
    /// For each row, whether it only removes its key.
    deletions: Option<BooleanBuffer>,
}

/// Writes kept rows as data files.
pub struct RowWriter<'a> {
    rows: DataWriter<'a>,
    deletions: DataWriter<'a>,
    delivery: &'a str,
}

/// Parses a feed's `delete_when`.
pub fn parse_delete_when(written: &str, contract: &Contract) -> Result<Condition> {
    Condition::parse(written, &contract.arrow_schema()).map_err(|cause| {
        Error::invalid(format!("`delete_when` cannot be used: {cause}"))
            .hint("write a SQL condition on the contract's columns, such as \"op = 'D'\"")
    })
}

impl<'a> RowFilter<'a> {
    pub fn new(
        contract: &'a Contract,
        delete_when: Option<&str>,
        order_by: Option<&str>,
        set_aside: &'a BTreeSet<u64>,
    ) -> Result<Self> {
        let delete_when = match delete_when {
            Some(written) => Some(parse_delete_when(written, contract)?),
            None => None,
        };
        let order_column = order_by.and_then(|name| contract.position_of(name));
        Ok(Self {
            contract,
            delete_when,
            order_column,
            set_aside,
            records: 0,
            incomplete: BTreeMap::new(),
            has_failed: false,
            blocklist: None,
            blocked: BTreeMap::new(),
        })
    }

    pub fn apply(&mut self, batch: RecordBatch) -> Result<KeptRows> {
        let records = self.records + 1..self.records + 1 + batch.num_rows() as u64;
        self.records += batch.num_rows() as u64;
        let mut dropped = Vec::from_iter(self.set_aside.range(records.clone()).copied());

        let mut deletions = None;
        if let Some(condition) = &self.delete_when {
            let holds = condition.holds(&batch)?;
            self.has_failed |= holds.is_none();
            let holds = holds.unwrap_or_else(|| BooleanBuffer::new_set(batch.num_rows()));
            dropped.extend(self.find_incomplete(&batch, &holds, records.start));
            deletions = Some(holds);
        }

        if let Some(blocklist) = self.blocklist {
            for (row, erasure) in blocklist.find_in(&batch)? {
                // A row that only removes its key brings nothing in.
                if deletions
                    .as_ref()
                    .is_some_and(|deletions| deletions.value(row))
                {
                    continue;
                }
                let record = records.start + row as u64;
                dropped.push(record);
                if !self.set_aside.contains(&record)
                    && self.blocked.len() as u64 <= MAX_REJECTED_ROWS
                {
                    self.blocked.insert(record, erasure);
                }
            }
        }

        let numbers = Int64Array::from_iter_values(records.clone().map(u64::cast_signed));
        let all = KeptRows {
            batch,
            records: numbers,
            deletions,
        };
        if dropped.is_empty() {
            return Ok(all);
        }
        let mut is_kept = vec![true; all.batch.num_rows()];
        for record in dropped {
            is_kept[(record - records.start) as usize] = false;
        }
        all.select(&is_kept.into())
    }

    /// Returns the records that lack a required value. A deletion needs only its key and its order.
    fn find_incomplete(
        &mut self,
        batch: &RecordBatch,
        deletions: &BooleanBuffer,
        first_record: u64,
    ) -> Vec<u64> {
        let mut records = Vec::new();
        for (position, column) in self.contract.columns.iter().enumerate() {
            let values = batch.column(position);
            if !column.required || values.null_count() == 0 {
                continue;
            }
            let is_needed =
                |row: usize| !deletions.value(row) || self.order_column == Some(position);
            for row in (0..values.len()).filter(|row| values.is_null(*row) && is_needed(*row)) {
                let record = first_record + row as u64;
                records.push(record);
                // One more than can be set aside is enough to refuse the delivery.
                if !self.set_aside.contains(&record)
                    && self.incomplete.len() as u64 <= MAX_REJECTED_ROWS
                {
                    self.incomplete.entry(record).or_default().push(position);
                }
            }
        }
        records
    }
}

impl KeptRows {
    fn select(&self, wanted: &BooleanBuffer) -> Result<Self> {
        let mask = BooleanArray::from(wanted.clone());
        let deletions = self
            .deletions
            .as_ref()
            .map(|all| wanted.set_indices().map(|row| all.value(row)).collect());
        Ok(Self {
            batch: filter_record_batch(&self.batch, &mask).or_fault("cannot choose rows")?,
            records: wanted
                .set_indices()
                .map(|row| self.records.value(row))
                .collect(),
            deletions,
        })
    }
}

impl<'a> RowWriter<'a> {
    /// `rows` writes into `folder`, and gets the rows that are not deletions.
    pub fn new(
        rows: DataWriter<'a>,
        table: &'a Table,
        folder: &str,
        scratch: &Path,
        delivery: &'a str,
    ) -> Result<Self> {
        Ok(Self {
            rows,
            deletions: DataWriter::for_deletions(table, folder, scratch)?,
            delivery,
        })
    }

    pub fn write(&mut self, kept: KeptRows) -> Result<()> {
        let write = |writer: &mut DataWriter<'_>, kept: KeptRows| {
            if kept.batch.num_rows() == 0 {
                return Ok(());
            }
            writer.write_numbered(&kept.batch, self.delivery, kept.records)
        };
        let Some(deletions) = &kept.deletions else {
            return write(&mut self.rows, kept);
        };
        write(&mut self.deletions, kept.select(deletions)?)?;
        write(&mut self.rows, kept.select(&!deletions)?)
    }

    /// Returns `None` if the rows touch too many partitions.
    pub fn finish(self) -> Result<Option<Written>> {
        let deletions = self.deletions.finish_rewrite()?;
        Ok(self
            .rows
            .finish()?
            .map(|rows| rows.with_deletions(deletions)))
    }
}
