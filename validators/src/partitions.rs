//! Fills the columns whose value is given by the name of a file's folder.

use arrow::array::{Array, ArrayRef, UInt32Array, new_null_array};
use icelock_base::{Check, Context, Finding, Result};
use icelock_contracts::{Column, Contract};

use crate::block::{Block, Reader};
use crate::builder::{ColumnBuilder, TypedColumn};
use crate::columns::{column_named, is_ignored, undeclared_column};
use crate::constraints::quote_cell;
use crate::names::{Partition, partitions};
use crate::tally::Kind;

/// The value that a folder gives to one column in all rows of a file.
pub struct PartitionValue {
    /// The column's position in the contract.
    pub position: usize,
    /// An array of one typed value.
    pub value: ArrayRef,
}

/// Reads the partitions in a file's name as values of the contract's columns. The inner error is a
/// refusal of the file.
pub fn parse_values(
    name: &str,
    contract: &Contract,
) -> Result<Result<Vec<PartitionValue>, Finding>> {
    let mut values = Vec::<PartitionValue>::new();
    for Partition { key, value } in partitions(name) {
        let Some(position) = column_named(&contract.columns, &key) else {
            if is_ignored(contract, &key) {
                continue;
            }
            let problem =
                "the file's folder gives a value to this column, which is not in the contract"
                    .to_owned();
            return Ok(Err(Finding {
                problem,
                ..undeclared_column(&key, [])
            }));
        };

        let column = &contract.columns[position];
        let mut builder = ColumnBuilder::new(column, 1);
        match &value {
            Some(text) => builder.push_standard(text),
            None => builder.push_null(),
        }
        let typed = builder.finish()?;
        if let Some((written, misfit)) = typed
            .misfits
            .into_iter()
            .find_map(|refused| refused.example)
        {
            let refusal = Finding::error(
                Check::Contract,
                format!("{misfit} (in the name of the file's folder)"),
            );
            return Ok(Err(refusal.of_cell(&column.name, &written)));
        }

        let has_conflict = values
            .iter()
            .any(|earlier| earlier.position == position && *earlier.value != *typed.array);
        if has_conflict {
            let refusal = Finding::error(
                Check::Contract,
                "two of the file's folders give this column different values",
            );
            return Ok(Err(refusal
                .in_column(&column.name)
                .hint("move the file into one of them")));
        }
        values.push(PartitionValue {
            position,
            value: typed.array,
        });
    }
    Ok(Ok(values))
}

impl Reader<'_> {
    /// Returns the columns that no folder gives, each with its position in the contract.
    pub fn columns_in_file(&self) -> impl Iterator<Item = (usize, &Column)> {
        self.contract
            .columns
            .iter()
            .enumerate()
            .filter(|(position, _)| self.partition(*position).is_none())
    }

    /// Returns the value that a folder gives to the column at this position in the contract.
    pub fn partition(&self, position: usize) -> Option<&ArrayRef> {
        self.partitions
            .iter()
            .find(|partition| partition.position == position)
            .map(|partition| &partition.value)
    }

    /// Completes the columns that a file has, in the contract's order, with those of its folder. A
    /// file that has such a column too must agree with its folder.
    pub fn with_partitions(
        &self,
        columns: Vec<Option<TypedColumn>>,
        block: &mut Block,
    ) -> Result<Vec<TypedColumn>> {
        let mut completed = Vec::with_capacity(columns.len());
        for (position, in_file) in columns.into_iter().enumerate() {
            completed.push(self.complete_column(position, in_file, block)?);
        }
        Ok(completed)
    }

    /// Returns a column as the folder gives it, or else as the file has it, or else filled with
    /// nulls.
    fn complete_column(
        &self,
        position: usize,
        in_file: Option<TypedColumn>,
        block: &mut Block,
    ) -> Result<TypedColumn> {
        let rows = block.lines.len();
        let column = &self.contract.columns[position];
        let Some(value) = self.partition(position) else {
            if in_file.is_none() {
                block.absent.push(position);
            }
            let nulls = || TypedColumn {
                array: new_null_array(column.field().data_type(), rows),
                misfits: Vec::new(),
            };
            return Ok(in_file.unwrap_or_else(nulls));
        };

        if let Some(in_file) = in_file {
            if !in_file.misfits.is_empty() {
                return Ok(in_file);
            }
            let array = &in_file.array;
            for row in 0..rows {
                if array.is_valid(row) && *array.slice(row, 1) != **value {
                    let conflict = self.finding(
                        Check::Contract,
                        block.lines[row],
                        "is not what the file's folder says",
                    );
                    self.note_breach(&mut block.tally, Kind::Misfit(position), row, || {
                        quote_cell(conflict, column, column, array, row)
                    });
                }
            }
        }

        let repeated = arrow::compute::take(value, &UInt32Array::from(vec![0; rows]), None);
        Ok(TypedColumn {
            array: repeated.or_fault("cannot repeat a partition's value")?,
            misfits: Vec::new(),
        })
    }
}
