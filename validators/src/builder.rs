use std::sync::Arc;

use arrow::array::{
    ArrayRef, BooleanBuilder, Decimal128Builder, Float32Builder, Float64Builder, Int32Builder, Int64Builder,
    StringBuilder,
};
use icelock_contracts::{Cell, ColumnType, Misfit};
use icelock_trust::{Context, Result};

/// Builds one typed column of a block.
pub struct ColumnBuilder {
    kind: ColumnType,
    values: Values,
    rows: usize,
    misfits: Vec<Refused>,
}

/// A typed column. A value that did not fit stands in it as a null.
pub struct Typed {
    pub array: ArrayRef,
    /// In row order.
    pub misfits: Vec<Refused>,
}

pub struct Refused {
    pub row: usize,
    /// The value and what is wrong with it, kept for the first few only.
    pub example: Option<(String, Misfit)>,
}

enum Values {
    Boolean(BooleanBuilder),
    Bits32(Int32Builder),
    Bits64(Int64Builder),
    Decimal(Decimal128Builder),
    Float(Float32Builder),
    Double(Float64Builder),
    Text(StringBuilder),
}

impl ColumnBuilder {
    pub fn new(kind: ColumnType, rows: usize) -> Self {
        let values = match kind {
            ColumnType::Boolean => Values::Boolean(BooleanBuilder::with_capacity(rows)),
            ColumnType::Int | ColumnType::Date => Values::Bits32(Int32Builder::with_capacity(rows)),
            ColumnType::Long | ColumnType::Time | ColumnType::Timestamp | ColumnType::Timestamptz => {
                Values::Bits64(Int64Builder::with_capacity(rows))
            }
            ColumnType::Decimal { .. } => {
                Values::Decimal(Decimal128Builder::with_capacity(rows).with_data_type(kind.arrow()))
            }
            ColumnType::Float => Values::Float(Float32Builder::with_capacity(rows)),
            ColumnType::Double => Values::Double(Float64Builder::with_capacity(rows)),
            ColumnType::String => Values::Text(StringBuilder::with_capacity(rows, rows * 8)),
        };
        Self { kind, values, rows: 0, misfits: Vec::new() }
    }

    /// Takes what reading a value as this column's type gave. `written` is asked for only to quote a misfit.
    #[inline]
    pub fn push(&mut self, read: Result<Cell<'_>, Misfit>, written: impl FnOnce() -> String) {
        // Reading has checked each range, so the narrowing casts lose nothing.
        match (&mut self.values, read) {
            (Values::Boolean(values), Ok(Cell::Whole(value))) => values.append_value(value != 0),
            (Values::Bits32(values), Ok(Cell::Whole(value))) => values.append_value(value as i32),
            (Values::Bits64(values), Ok(Cell::Whole(value))) => values.append_value(value as i64),
            (Values::Decimal(values), Ok(Cell::Whole(value))) => values.append_value(value),
            (Values::Float(values), Ok(Cell::Float(value))) => values.append_value(value as f32),
            (Values::Double(values), Ok(Cell::Float(value))) => values.append_value(value),
            (Values::Text(values), Ok(Cell::Text(value))) => values.append_value(value),
            (_, read) => {
                let misfit = read.err().unwrap_or_else(|| format!("is not of type {}", self.kind).into());
                let example = (self.misfits.len() < crate::tally::EXAMPLES).then(|| (written(), misfit));
                self.misfits.push(Refused { row: self.rows, example });
                return self.push_null();
            }
        }
        self.rows += 1;
    }

    #[inline]
    pub fn push_null(&mut self) {
        match &mut self.values {
            Values::Boolean(values) => values.append_null(),
            Values::Bits32(values) => values.append_null(),
            Values::Bits64(values) => values.append_null(),
            Values::Decimal(values) => values.append_null(),
            Values::Float(values) => values.append_null(),
            Values::Double(values) => values.append_null(),
            Values::Text(values) => values.append_null(),
        }
        self.rows += 1;
    }

    pub fn finish(mut self) -> Result<Typed> {
        let array: ArrayRef = match &mut self.values {
            Values::Boolean(values) => Arc::new(values.finish()),
            Values::Bits32(values) => Arc::new(values.finish()),
            Values::Bits64(values) => Arc::new(values.finish()),
            Values::Decimal(values) => Arc::new(values.finish()),
            Values::Float(values) => Arc::new(values.finish()),
            Values::Double(values) => Arc::new(values.finish()),
            Values::Text(values) => Arc::new(values.finish()),
        };
        // Dates and times were built as integers of their width; this only renames the type.
        let data = array.to_data().into_builder().data_type(self.kind.arrow());
        let array = if *array.data_type() == self.kind.arrow() {
            array
        } else {
            arrow::array::make_array(data.build().or_fault("cannot build a column")?)
        };
        Ok(Typed { array, misfits: self.misfits })
    }
}
