//! Finds the partition of each row, for Iceberg's hidden partitioning. The iceberg crate's time
//! transforms round toward zero, which puts a fraction of a second before 1970 in the wrong day, so
//! all but the bucket hash are computed here.

use std::collections::HashMap;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, TimeUnit};
use chrono::{Datelike, NaiveDate};
use iceberg::spec::{Literal, PrimitiveLiteral, PrimitiveType, Struct, Transform};
use iceberg::transform::create_transform_function;
use icelock_base::{Context, Error, Result};
use icelock_contracts::{Cell, each_cell};

use crate::Table;

const DAY_IN_MICROS: i128 = 86_400_000_000;

/// Divides batches of rows among a table's partitions.
pub struct Partitioner {
    fields: Vec<PartitionField>,
}

/// A partition's rows in one batch.
pub enum Members {
    All,
    Some(Vec<usize>),
}

struct PartitionField {
    /// The source column's position among the table's columns.
    column: usize,
    transform: Transform,
    /// The type of the transform's result.
    result: PrimitiveType,
}

/// A row's value in one partition field, in a form that needs no allocation.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key<'a> {
    Null,
    Integer(i128),
    Text(&'a str),
}

/// The rows of a batch that have the same value in each partition field.
struct Group<'a> {
    keys: &'a [Key<'a>],
    rows: Vec<usize>,
}

impl Partitioner {
    /// Returns the partitioner for the table's current partitioning.
    pub fn of(table: &Table) -> Result<Self> {
        let columns = table.metadata.current_schema().as_struct().fields();
        let spec_fields = table.metadata.default_partition_spec().fields();
        let result_fields = table.metadata.default_partition_type().fields();
        let nested = || Error::invalid(format!("{} is partitioned by a nested field", table.name));

        let mut fields = Vec::new();
        for (field, result) in spec_fields.iter().zip(result_fields) {
            let column = columns
                .iter()
                .position(|column| column.id == field.source_id)
                .ok_or_else(nested)?;
            let result = result
                .field_type
                .as_primitive_type()
                .ok_or_else(nested)?
                .clone();
            fields.push(PartitionField {
                column,
                transform: field.transform,
                result,
            });
        }
        Ok(Self { fields })
    }

    /// Returns which rows belong to which partition. The batch must have the table's schema.
    pub fn group(&self, batch: &RecordBatch) -> Result<Vec<(Struct, Members)>> {
        let width = self.fields.len();
        if width == 0 {
            return Ok(vec![(Struct::empty(), Members::All)]);
        }

        // The keys lie row by row, `width` of them for each.
        let sources: Vec<ArrayRef> = self
            .fields
            .iter()
            .map(|field| field.source(batch))
            .collect::<Result<_>>()?;
        let mut keys = vec![Key::Null; batch.num_rows() * width];
        for (position, (field, source)) in self.fields.iter().zip(&sources).enumerate() {
            let units_per_day = match source.data_type() {
                DataType::Date32 => 1,
                DataType::Timestamp(TimeUnit::Nanosecond, _) => DAY_IN_MICROS * 1000,
                _ => DAY_IN_MICROS,
            };
            each_cell(source, |row, cell| {
                keys[row * width + position] = field.key(cell, units_per_day)
            })?;
        }

        let mut partitions = Vec::new();
        for group in group_rows(&keys, width) {
            let partition: Struct = group
                .keys
                .iter()
                .zip(&self.fields)
                .map(|(key, field)| field.literal(*key))
                .collect();
            let members = if group.rows.len() == batch.num_rows() {
                Members::All
            } else {
                Members::Some(group.rows)
            };
            partitions.push((partition, members));
        }
        Ok(partitions)
    }
}

/// Groups rows that have equal keys, in the order in which they first occur. Each row has `width`
/// keys.
fn group_rows<'a>(keys: &'a [Key<'a>], width: usize) -> Vec<Group<'a>> {
    let mut groups = Vec::<Group<'a>>::new();
    let mut group_numbers = HashMap::<&[Key<'a>], usize>::new();
    let mut current = 0_usize;
    for (row, row_keys) in keys.chunks(width).enumerate() {
        // Neighbouring rows usually share their partition, which saves the hashing.
        if groups
            .get(current)
            .is_none_or(|group| group.keys != row_keys)
        {
            current = *group_numbers.entry(row_keys).or_insert(groups.len());
            if current == groups.len() {
                groups.push(Group {
                    keys: row_keys,
                    rows: Vec::new(),
                });
            }
        }
        groups[current].rows.push(row);
    }
    groups
}

impl PartitionField {
    /// Returns the values from which keys are made: the source column, or its bucket numbers.
    fn source(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        let column = batch.column(self.column).clone();
        match self.transform {
            Transform::Bucket(_) => create_transform_function(&self.transform)
                .and_then(|bucket| bucket.transform(column))
                .or_fault("cannot compute buckets"),
            _ => Ok(column),
        }
    }

    /// Applies the transform to one value. A date or a timestamp counts some unit since 1970.
    fn key<'a>(&self, cell: Cell<'a>, units_per_day: i128) -> Key<'a> {
        let day = |value: i128| value.div_euclid(units_per_day);
        let date = |value| NaiveDate::from_epoch_days(day(value) as i32).unwrap_or_default();

        match (self.transform, cell) {
            (Transform::Year, Cell::Integer(value)) => {
                Key::Integer((date(value).year() - 1970).into())
            }
            (Transform::Month, Cell::Integer(value)) => {
                let date = date(value);
                Key::Integer(i128::from(date.year() - 1970) * 12 + i128::from(date.month0()))
            }
            (Transform::Day, Cell::Integer(value)) => Key::Integer(day(value)),
            (Transform::Hour, Cell::Integer(value)) => {
                Key::Integer(value.div_euclid(units_per_day / 24))
            }
            (Transform::Truncate(width), Cell::Integer(value)) => {
                Key::Integer(value - value.rem_euclid(width.into()))
            }
            (Transform::Truncate(width), Cell::Text(text)) => {
                match text.char_indices().nth(width as usize) {
                    Some((end, _)) => Key::Text(&text[..end]),
                    None => Key::Text(text),
                }
            }
            (Transform::Void, _) | (_, Cell::Float(_) | Cell::Bytes(_)) => Key::Null,
            (_, Cell::Integer(value)) => Key::Integer(value),
            (_, Cell::Text(text)) => Key::Text(text),
        }
    }

    /// Converts a key to Iceberg's form. Truncating the very lowest integers wraps around, here as
    /// in Iceberg's Java library.
    fn literal(&self, key: Key<'_>) -> Option<Literal> {
        let primitive = match (key, &self.result) {
            (Key::Null, _) => return None,
            (Key::Text(text), _) => PrimitiveLiteral::String(text.to_owned()),
            (Key::Integer(value), PrimitiveType::Boolean) => PrimitiveLiteral::Boolean(value != 0),
            (Key::Integer(value), PrimitiveType::Int | PrimitiveType::Date) => {
                PrimitiveLiteral::Int(value as i32)
            }
            (Key::Integer(value), PrimitiveType::Decimal { .. }) => PrimitiveLiteral::Int128(value),
            (Key::Integer(value), _) => PrimitiveLiteral::Long(value as i64),
        };
        Some(Literal::Primitive(primitive))
    }
}
