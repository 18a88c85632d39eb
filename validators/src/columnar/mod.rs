//! Formats whose columns already have types. A finding's line is the row's number in its file, from 1.

pub mod arrow_ipc;
pub mod avro;
mod calendar;
mod convert;
mod framing;
pub mod parquet;
mod parquet_claims;
mod size;
mod thrift;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Schema};
use icelock_trust::{Check, Finding, Result};

use self::calendar::Calendar;
use self::convert::Conversion;
use crate::block::{Block, Reader};
use crate::columns::match_columns;

/// For each of the contract's columns that a file has, its position there and how it is converted.
struct Mapping(Vec<Option<(usize, Conversion)>>);

impl Mapping {
    /// `int96` are the positions of timestamps that do not say whether they have a zone.
    fn new(reader: &Reader<'_>, schema: &Schema, int96: &[usize], calendar: Calendar) -> Result<Self, Vec<Finding>> {
        let names = Vec::from_iter(schema.fields().iter().map(|field| field.name().as_str()));
        let positions = match_columns(reader, &names)?;
        let mut sources = vec![None; reader.contract.columns.len()];
        let mut refusals = Vec::new();
        for (in_file, (field, position)) in schema.fields().iter().zip(positions).enumerate() {
            let Some(position) = position else { continue };
            let (column, stored) = (&reader.contract.columns[position], field.data_type());
            match Conversion::between(stored, int96.contains(&in_file), calendar, column) {
                Some(conversion) => sources[position] = Some((in_file, conversion)),
                None => {
                    let hint = match stored {
                        DataType::Timestamp(..) => "write it with a zone exactly if the contract sets `timezone: true`",
                        number if number.is_numeric() && !column.kind.is_numeric() => {
                            "write the column in the contract's type; for dates that are numbers, state their `epoch`"
                        }
                        _ => "write the column in the contract's type",
                    };
                    let problem = format!(
                        "is {} in the file, and {} in the contract",
                        icelock_trust::text::clipped(&stored.to_string()),
                        column.type_name()
                    );
                    refusals.push(Finding::error(Check::Contract, problem).in_column(&column.name).hint(hint));
                }
            }
        }
        if refusals.is_empty() { Ok(Self(sources)) } else { Err(refusals) }
    }

    /// `int96_nanos` gives an INT96 column once more, in nanoseconds.
    fn block<'a>(
        &self,
        reader: &Reader<'_>,
        batch: &RecordBatch,
        first_line: u64,
        source_bytes: u64,
        int96_nanos: impl Fn(usize) -> Option<&'a ArrayRef>,
    ) -> Result<Block> {
        let convert = |(source, column): (&Option<(usize, Conversion)>, _)| {
            let Some((in_file, conversion)) = source else { return Ok(None) };
            conversion.apply(batch.column(*in_file), int96_nanos(*in_file), column).map(Some)
        };
        let columns = self.0.iter().zip(&reader.contract.columns).map(convert).collect::<Result<Vec<_>>>()?;
        let lines = (0..batch.num_rows() as u64).map(|row| first_line.saturating_add(row)).collect();
        // An ignored column was decoded too.
        let mut ignored = Vec::from_iter(batch.columns().iter().map(Some));
        for (in_file, _) in self.0.iter().flatten() {
            ignored[*in_file] = None;
        }
        let decoded = columns.iter().flatten().map(|typed| &typed.array).chain(ignored.into_iter().flatten());
        let decoded_bytes = decoded.map(|array| size::decoded_bytes(array.as_ref())).sum();
        let mut block = Block { lines, source_bytes, decoded_bytes, ..Block::default() };
        let columns = reader.with_partitions(columns, &mut block)?;
        reader.screen_cells(&columns, &mut block);
        reader.check_records(&columns, &mut block)?;
        reader.check(columns, block)
    }
}

fn out_of_memory() -> Finding {
    Finding::error(Check::Limit, "the file decodes to more than the inspector's memory limit")
        .hint("check that the file is sound, or raise `memory` under [inspection]")
}
