//! Columns whose value stands in the name of a file's folder.

use arrow::array::{Array, ArrayRef, UInt32Array, new_null_array};
use icelock_contracts::{Column, Contract};
use icelock_trust::{Check, Context, Finding, Result};

use crate::block::{Block, Reader};
use crate::builder::{ColumnBuilder, Typed};
use crate::columns::{column_named, is_ignored, undeclared};
use crate::names::{Partition, partitions};
use crate::tally::Kind;

pub struct PartitionValue {
    /// Of its column in the contract.
    pub position: usize,
    /// One typed value.
    pub value: ArrayRef,
}

/// The inner error is a refusal of the file.
pub fn values_of(name: &str, contract: &Contract) -> Result<Result<Vec<PartitionValue>, Finding>> {
    let mut values = Vec::<PartitionValue>::new();
    for Partition { key, value } in partitions(name) {
        let Some(position) = column_named(&contract.columns, &key) else {
            if is_ignored(contract, &key) {
                continue;
            }
            let problem = "the file's folder gives a value to this column, which is not in the contract".to_owned();
            return Ok(Err(Finding { problem, ..undeclared(&key, []) }));
        };
        let column = &contract.columns[position];
        let mut builder = ColumnBuilder::new(column, 1);
        match &value {
            Some(text) => builder.push_standard(text),
            None => builder.push_null(),
        }
        let typed = builder.finish()?;
        if let Some((written, misfit)) = typed.misfits.into_iter().find_map(|refused| refused.example) {
            let refusal = Finding::error(Check::Contract, format!("{misfit} (in the name of the file's folder)"));
            return Ok(Err(refusal.of_cell(&column.name, &written)));
        }
        if values.iter().any(|earlier| earlier.position == position && *earlier.value != *typed.array) {
            let refusal =
                Finding::error(Check::Contract, "two of the file's folders give this column different values");
            return Ok(Err(refusal.in_column(&column.name).hint("move the file into one of them")));
        }
        values.push(PartitionValue { position, value: typed.array });
    }
    Ok(Ok(values))
}

impl Reader<'_> {
    /// Those that no folder gives, each with its position in the contract.
    pub fn columns_in_file(&self) -> impl Iterator<Item = (usize, &Column)> {
        self.contract.columns.iter().enumerate().filter(|(position, _)| self.partition(*position).is_none())
    }

    pub fn partition(&self, position: usize) -> Option<&ArrayRef> {
        self.partitions.iter().find(|partition| partition.position == position).map(|partition| &partition.value)
    }

    /// Completes the columns that a file has, in the contract's order, with those of its folder. A file that has
    /// such a column too must agree with its folder.
    pub fn with_partitions(&self, columns: Vec<Option<Typed>>, block: &mut Block) -> Result<Vec<Typed>> {
        let rows = block.lines.len();
        let mut complete = |(position, own): (usize, Option<Typed>)| {
            let column = &self.contract.columns[position];
            let Some(value) = self.partition(position) else {
                let nulls = || Typed { array: new_null_array(column.field().data_type(), rows), misfits: Vec::new() };
                return Ok(own.unwrap_or_else(nulls));
            };
            let misfits = match own {
                Some(own) if !own.misfits.is_empty() => return Ok(own),
                Some(own) => {
                    let differs = |row: &usize| own.array.is_valid(*row) && *own.array.slice(*row, 1) != **value;
                    for row in (0..rows).filter(differs) {
                        let conflict =
                            self.finding(Check::Contract, block.lines[row], "is not what the file's folder says");
                        let conflict = || crate::values::quote(conflict, column, column, &own.array, row);
                        block.tally.note(Kind::Misfit(position), conflict);
                    }
                    own.misfits
                }
                None => Vec::new(),
            };
            let repeated = arrow::compute::take(value, &UInt32Array::from(vec![0; rows]), None);
            Ok(Typed { array: repeated.or_fault("cannot repeat a partition's value")?, misfits })
        };
        columns.into_iter().enumerate().map(&mut complete).collect()
    }
}
