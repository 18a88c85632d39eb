//! Hidden partitioning. The iceberg crate's time transforms round toward zero, which puts a fraction of a second
//! before 1970 in the wrong day, so all but the bucket hash are computed here.

use std::collections::HashMap;

use arrow::array::{ArrayRef, RecordBatch};

use arrow::datatypes::DataType;
use chrono::{Datelike, NaiveDate};
use iceberg::spec::{Literal, PrimitiveLiteral, PrimitiveType, Struct, Transform};
use iceberg::transform::create_transform_function;
use icelock_contracts::{Cell, each_cell};
use icelock_trust::{Context, Error, Result};

use crate::Table;

const HOUR_IN_MICROS: i128 = 3_600_000_000;

pub struct Partitioner {
    fields: Vec<Field>,
}

/// A partition's rows in one batch.
pub enum Members {
    All,
    Some(Vec<usize>),
}

struct Field {
    /// The source's position among the table's columns.
    column: usize,
    transform: Transform,
    result: PrimitiveType,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key<'a> {
    Null,
    Whole(i128),
    Text(&'a str),
}

impl Partitioner {
    pub fn of(table: &Table) -> Result<Self> {
        let columns = table.metadata.current_schema().as_struct().fields();
        let spec = table.metadata.default_partition_spec().fields();
        let fields = spec.iter().zip(table.metadata.default_partition_type().fields()).map(|(field, result)| {
            let column = columns.iter().position(|column| column.id == field.source_id)?;
            Some(Field { column, transform: field.transform, result: result.field_type.as_primitive_type()?.clone() })
        });
        let fields = fields
            .collect::<Option<_>>()
            .ok_or_else(|| Error::invalid(format!("{} is partitioned by a nested field", table.name)))?;
        Ok(Self { fields })
    }

    /// Which rows, of a batch with the table's schema, belong to which partition.
    pub fn group(&self, batch: &RecordBatch) -> Result<Vec<(Struct, Members)>> {
        let width = self.fields.len();
        if width == 0 {
            return Ok(vec![(Struct::empty(), Members::All)]);
        }
        let sources: Vec<ArrayRef> = self.fields.iter().map(|field| field.source(batch)).collect::<Result<_>>()?;
        let mut keys = vec![Key::Null; batch.num_rows() * width];
        for (position, (field, source)) in self.fields.iter().zip(&sources).enumerate() {
            let is_date = *source.data_type() == DataType::Date32;
            each_cell(source, |row, cell| keys[row * width + position] = field.key(cell, is_date))?;
        }
        let (mut groups, mut numbers, mut current) = (Vec::<(&[Key<'_>], Vec<usize>)>::new(), HashMap::new(), 0);
        for (key, row) in keys.chunks(width).zip(0..) {
            // Neighbouring rows usually share their partition, which saves the hashing.
            if groups.get(current).is_none_or(|group| group.0 != key) {
                current = *numbers.entry(key).or_insert(groups.len());
                groups.extend((current == groups.len()).then(|| (key, Vec::new())));
            }
            groups[current].1.push(row);
        }
        let partition =
            |key: &[Key<'_>]| key.iter().zip(&self.fields).map(|(key, field)| field.literal(*key)).collect();
        let members =
            |rows: Vec<usize>| if rows.len() == batch.num_rows() { Members::All } else { Members::Some(rows) };
        Ok(groups.into_iter().map(|(key, rows)| (partition(key), members(rows))).collect())
    }
}

impl Field {
    fn source(&self, batch: &RecordBatch) -> Result<ArrayRef> {
        let column = batch.column(self.column).clone();
        match self.transform {
            Transform::Bucket(_) => create_transform_function(&self.transform)
                .and_then(|bucket| bucket.transform(column))
                .or_fault("cannot compute buckets"),
            _ => Ok(column),
        }
    }

    fn key<'a>(&self, cell: Cell<'a>, is_date: bool) -> Key<'a> {
        let day = |value: i128| if is_date { value } else { value.div_euclid(24 * HOUR_IN_MICROS) };
        let date = |value| NaiveDate::from_epoch_days(day(value) as i32).unwrap_or_default();
        match (self.transform, cell) {
            (Transform::Year, Cell::Whole(value)) => Key::Whole((date(value).year() - 1970).into()),
            (Transform::Month, Cell::Whole(value)) => {
                let date = date(value);
                Key::Whole(i128::from(date.year() - 1970) * 12 + i128::from(date.month0()))
            }
            (Transform::Day, Cell::Whole(value)) => Key::Whole(day(value)),
            (Transform::Hour, Cell::Whole(value)) => Key::Whole(value.div_euclid(HOUR_IN_MICROS)),
            (Transform::Truncate(width), Cell::Whole(value)) => Key::Whole(value - value.rem_euclid(width.into())),
            (Transform::Truncate(width), Cell::Text(text)) => {
                Key::Text(text.char_indices().nth(width as usize).map_or(text, |(end, _)| &text[..end]))
            }
            (Transform::Void, _) | (_, Cell::Float(_) | Cell::Bytes(_)) => Key::Null,
            (_, Cell::Whole(value)) => Key::Whole(value),
            (_, Cell::Text(text)) => Key::Text(text),
        }
    }

    /// Truncating the very lowest integers wraps around, here as in Iceberg's Java library.
    fn literal(&self, key: Key<'_>) -> Option<Literal> {
        Some(Literal::Primitive(match (key, &self.result) {
            (Key::Null, _) => return None,
            (Key::Text(text), _) => PrimitiveLiteral::String(text.to_owned()),
            (Key::Whole(value), PrimitiveType::Boolean) => PrimitiveLiteral::Boolean(value != 0),
            (Key::Whole(value), PrimitiveType::Int | PrimitiveType::Date) => PrimitiveLiteral::Int(value as i32),
            (Key::Whole(value), PrimitiveType::Decimal { .. }) => PrimitiveLiteral::Int128(value),
            (Key::Whole(value), _) => PrimitiveLiteral::Long(value as i64),
        }))
    }
}
