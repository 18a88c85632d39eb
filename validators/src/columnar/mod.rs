//! Reads the formats whose columns already have types: Parquet, Avro and Arrow IPC. These have no
//! lines, so a finding's line is the row's number in its file, counted from 1.

pub mod arrow_ipc;
pub mod avro;
mod calendar;
mod convert;
mod framing;
pub mod parquet;
mod parquet_limits;
mod size;
mod thrift;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use icelock_base::{Check, Finding, Result, text};
use icelock_contracts::Column;

use self::calendar::Calendar;
use self::convert::Conversion;
use crate::block::{Block, Reader};
use crate::builder::TypedColumn;
use crate::columns::match_columns;

/// Says where each of the contract's columns is in a file, and how it is converted.
struct Mapping {
    /// One entry for each of the contract's columns. It is `None` if the file does not have the
    /// column.
    sources: Vec<Option<SourceColumn>>,
}

/// The column of a file that supplies one of the contract's columns.
#[derive(Clone)]
struct SourceColumn {
    /// The column's position in the file.
    in_file: usize,
    conversion: Conversion,
}

impl Mapping {
    /// Matches the file's columns to the contract's, by name and by type.
    ///
    /// `int96_columns` lists the positions of INT96 timestamps, which do not say whether they have
    /// a time zone.
    fn new(
        reader: &Reader<'_>,
        schema: &Schema,
        int96_columns: &[usize],
        calendar: Calendar,
    ) -> Result<Self, Vec<Finding>> {
        let names = Vec::from_iter(schema.fields().iter().map(|field| field.name().as_str()));
        let positions = match_columns(reader, &names)?;

        let mut sources = vec![None; reader.contract.columns.len()];
        let mut refusals = Vec::new();
        for (in_file, (field, position)) in schema.fields().iter().zip(positions).enumerate() {
            let Some(position) = position else { continue };
            let column = &reader.contract.columns[position];
            let is_int96 = int96_columns.contains(&in_file);
            match Conversion::between(field.data_type(), is_int96, calendar, column) {
                Some(conversion) => {
                    sources[position] = Some(SourceColumn {
                        in_file,
                        conversion,
                    })
                }
                None => refusals.push(type_mismatch(field.data_type(), column)),
            }
        }

        if !refusals.is_empty() {
            return Err(refusals);
        }
        Ok(Self { sources })
    }

    /// Converts a batch to the contract's types and checks it.
    ///
    /// Given the position of an INT96 column, `int96_nanos` returns the same column read in
    /// nanoseconds.
    fn read_block<'a>(
        &self,
        reader: &Reader<'_>,
        batch: &RecordBatch,
        first_line: u64,
        source_bytes: u64,
        int96_nanos: impl Fn(usize) -> Option<&'a ArrayRef>,
    ) -> Result<Block> {
        let mut columns = Vec::with_capacity(self.sources.len());
        for (source, column) in self.sources.iter().zip(&reader.contract.columns) {
            let Some(SourceColumn {
                in_file,
                conversion,
            }) = source
            else {
                columns.push(None);
                continue;
            };
            let typed = conversion.apply(batch.column(*in_file), int96_nanos(*in_file), column)?;
            columns.push(Some(typed));
        }

        let lines = (0..batch.num_rows() as u64)
            .map(|row| first_line.saturating_add(row))
            .collect();
        let decoded_bytes = self.decoded_bytes(batch, &columns);
        let mut block = Block {
            lines,
            source_bytes,
            decoded_bytes,
            ..Block::default()
        };

        let columns = reader.with_partitions(columns, &mut block)?;
        reader.screen_cells(&columns, &mut block);
        reader.check_records(&columns, &mut block)?;
        reader.check(columns, block)
    }

    /// Returns the size of the converted columns plus that of the ignored ones, which were decoded
    /// too.
    fn decoded_bytes(&self, batch: &RecordBatch, converted: &[Option<TypedColumn>]) -> u64 {
        let mut bytes = 0;
        for typed in converted.iter().flatten() {
            bytes += size::decoded_bytes(typed.array.as_ref());
        }

        let mut is_ignored = vec![true; batch.num_columns()];
        for source in self.sources.iter().flatten() {
            is_ignored[source.in_file] = false;
        }
        for (array, is_ignored) in batch.columns().iter().zip(is_ignored) {
            if is_ignored {
                bytes += size::decoded_bytes(array.as_ref());
            }
        }
        bytes
    }
}

/// Returns the finding for a column whose type in the file cannot be converted to its type in the
/// contract.
fn type_mismatch(stored: &DataType, column: &Column) -> Finding {
    let hint = if matches!(stored, DataType::Timestamp(..)) {
        "write it with a zone exactly if the contract sets `timezone: true`"
    } else if stored.is_numeric() && !column.kind.is_numeric() {
        "write the column in the contract's type; for dates that are numbers, state their `epoch`"
    } else {
        "write the column in the contract's type"
    };
    let problem = format!(
        "is {} in the file, and {} in the contract",
        text::clipped(&stored.to_string()),
        column.type_name()
    );
    Finding::error(Check::Contract, problem)
        .in_column(&column.name)
        .hint(hint)
}

/// Returns a block without rows, which holds a finding about the given line of the file.
fn refused_block(reader: &Reader<'_>, refusal: Finding, line: u64) -> Block {
    Block::refused(refusal.in_file(&reader.file.name).on_line(line))
}

fn out_of_memory() -> Finding {
    Finding::error(
        Check::Limit,
        "the file decodes to more than the inspector's memory limit",
    )
    .hint("check that the file is sound, or raise `memory` under [inspection]")
}
