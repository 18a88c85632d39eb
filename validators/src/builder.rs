use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BinaryBuilder, BooleanArray, BooleanBuilder, Decimal128Builder, Float32Builder, Float64Builder,
    Int32Builder, Int64Builder, ListArray, NullBufferBuilder, StringBuilder, StructArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use icelock_contracts::{Cell, Column, ColumnType, JsonText, Misfit};
use icelock_trust::{Context, Result};
use serde::de::IgnoredAny;

use crate::csv::loses_digits;
use crate::json::{TOO_MANY_VALUES, has_too_many_values, push_embedded};

pub const LOST_DIGITS: &str = "has lost digits to scientific notation, as a spreadsheet saves long numbers: have it \
                               exported in full, or state `scientificNotation: true` if it is exact";

/// Builds one typed column of a block.
pub struct ColumnBuilder<'a> {
    pub column: &'a Column,
    values: Values,
    /// One for each of the column's children. Whoever pushes to them then calls [`ColumnBuilder::close_nested`].
    pub children: Vec<Self>,
    rows: usize,
    misfits: Vec<Refused>,
}

/// A typed column. A value that did not fit, or has a part that did not, stands in it as a null.
pub struct Typed {
    pub array: ArrayRef,
    /// In row order.
    pub misfits: Vec<Refused>,
}

pub struct Refused {
    pub row: usize,
    /// The value and what is wrong with it, kept for the first few only.
    pub example: Option<(String, Misfit)>,
    /// The fields down to that value, innermost first.
    pub path: Vec<String>,
}

enum Values {
    Boolean(BooleanBuilder),
    Bits32(Int32Builder),
    Bits64(Int64Builder),
    Decimal(Decimal128Builder),
    Float(Float32Builder),
    Double(Float64Builder),
    Text(StringBuilder),
    Bytes(BinaryBuilder),
    /// For a list, also where each one's items end.
    Nested(NullBufferBuilder, Vec<i32>),
}

impl<'a> ColumnBuilder<'a> {
    pub fn new(column: &'a Column, rows: usize) -> Self {
        let values = match column.kind {
            ColumnType::Boolean => Values::Boolean(BooleanBuilder::with_capacity(rows)),
            ColumnType::Int | ColumnType::Date => Values::Bits32(Int32Builder::with_capacity(rows)),
            ColumnType::Long | ColumnType::Time | ColumnType::Timestamp | ColumnType::Timestamptz => {
                Values::Bits64(Int64Builder::with_capacity(rows))
            }
            ColumnType::Decimal { .. } => {
                Values::Decimal(Decimal128Builder::with_capacity(rows).with_data_type(column.kind.arrow()))
            }
            ColumnType::Float => Values::Float(Float32Builder::with_capacity(rows)),
            ColumnType::Double => Values::Double(Float64Builder::with_capacity(rows)),
            ColumnType::String | ColumnType::Uuid | ColumnType::Json => {
                Values::Text(StringBuilder::with_capacity(rows, rows * 8))
            }
            ColumnType::Fixed(_) | ColumnType::Binary => Values::Bytes(BinaryBuilder::with_capacity(rows, rows * 8)),
            ColumnType::Struct | ColumnType::List | ColumnType::Map => {
                Values::Nested(NullBufferBuilder::new(rows), vec![0])
            }
        };
        let children = column.children.iter().map(|child| Self::new(child, rows)).collect();
        Self { column, values, children, rows: 0, misfits: Vec::new() }
    }

    /// A value as a text file has it: bytes in Base64, and what is nested in JSON.
    #[inline]
    pub fn push_text(&mut self, text: &str) {
        match self.values {
            Values::Nested(..) | Values::Text(_)
                if (self.column.kind.is_nested() || self.column.kind == ColumnType::Json)
                    && has_too_many_values(text.as_bytes()) =>
            {
                self.push(Err(TOO_MANY_VALUES.into()), String::new);
            }
            Values::Nested(..) => push_embedded(self, text),
            Values::Bytes(_) => {
                let bytes = self.column.read_bytes(text);
                self.push(bytes.as_deref().map(Cell::Bytes).map_err(Clone::clone), || text.to_owned());
            }
            // One spelling, so that lists of values and the keys of maps compare as the table will.
            Values::Text(_) if self.column.kind == ColumnType::Uuid => {
                self.push(self.column.read(&text.to_ascii_lowercase()), || text.to_owned())
            }
            Values::Text(_)
                if self.column.json_text == JsonText::ValueOrString
                    && self.column.kind == ColumnType::Json
                    && serde_json::from_str::<IgnoredAny>(text).is_err() =>
            {
                self.push(Ok(Cell::Text(&serde_json::Value::from(text).to_string())), String::new);
            }
            _ if loses_digits(self.column, text.trim_ascii()) => self.push(Err(LOST_DIGITS.into()), || text.to_owned()),
            _ => self.push(self.column.read(text), || text.to_owned()),
        }
    }

    /// Like [`ColumnBuilder::push_text`], for a value that a program wrote in the standard spelling, whatever the
    /// column's `format`.
    pub fn push_standard(&mut self, text: &str) {
        match self.column.read_standard(text) {
            Ok(cell) if self.column.has_format() => self.push(Ok(cell), String::new),
            _ => self.push_text(text),
        }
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
            (Values::Bytes(values), Ok(Cell::Bytes(value))) => values.append_value(value),
            (_, read) => {
                let misfit = read.err().unwrap_or_else(|| format!("is not of type {}", self.column.kind).into());
                let example = (self.misfits.len() < crate::tally::EXAMPLES).then(|| (written(), misfit));
                self.misfits.push(Refused { row: self.rows, example, path: Vec::new() });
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
            Values::Bytes(values) => values.append_null(),
            Values::Nested(..) => {
                if self.column.kind == ColumnType::Struct {
                    self.children.iter_mut().for_each(Self::push_null);
                }
                return self.close_nested(false);
            }
        }
        self.rows += 1;
    }

    pub fn close_nested(&mut self, is_valid: bool) {
        if let Values::Nested(validity, ends) = &mut self.values {
            validity.append(is_valid);
            ends.push(self.children.first().map_or(0, |items| items.rows as i32));
            self.rows += 1;
        }
    }

    pub fn finish(self) -> Result<Typed> {
        let array: ArrayRef = match self.values {
            Values::Boolean(mut values) => Arc::new(values.finish()),
            Values::Bits32(mut values) => Arc::new(values.finish()),
            Values::Bits64(mut values) => Arc::new(values.finish()),
            Values::Decimal(mut values) => Arc::new(values.finish()),
            Values::Float(mut values) => Arc::new(values.finish()),
            Values::Double(mut values) => Arc::new(values.finish()),
            Values::Text(mut values) => Arc::new(values.finish()),
            Values::Bytes(mut values) => Arc::new(values.finish()),
            Values::Nested(mut validity, ends) => {
                let children = self.children.into_iter().map(Self::finish).collect::<Result<_>>()?;
                let offsets = (self.column.kind != ColumnType::Struct).then(|| OffsetBuffer::new(ends.into()));
                return Typed::nested(self.column, children, offsets, validity.finish(), self.misfits);
            }
        };
        // Dates and times were built as integers of their width; this only renames the type.
        let data = array.to_data().into_builder().data_type(self.column.kind.arrow());
        let array = if *array.data_type() == self.column.kind.arrow() {
            array
        } else {
            arrow::array::make_array(data.build().or_fault("cannot build a column")?)
        };
        Ok(Typed { array, misfits: self.misfits })
    }
}

impl Typed {
    /// A list if there are `offsets`, and otherwise a struct. A child's misfit becomes that of the row that holds it.
    pub fn nested(
        column: &Column,
        children: Vec<Typed>,
        offsets: Option<OffsetBuffer<i32>>,
        nulls: Option<NullBuffer>,
        mut misfits: Vec<Refused>,
    ) -> Result<Self> {
        let mut arrays = Vec::new();
        for (child, typed) in column.children.iter().zip(children) {
            arrays.push(typed.array);
            for Refused { row, example, mut path } in typed.misfits {
                let row =
                    offsets.as_ref().map_or(row, |offsets| offsets.partition_point(|start| *start as usize <= row) - 1);
                path.extend((column.kind == ColumnType::Struct && example.is_some()).then(|| child.name.clone()));
                misfits.extend(nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)).then_some(Refused {
                    row,
                    example,
                    path,
                }));
            }
        }
        misfits.sort_by_key(|refused| (refused.row, refused.example.is_none()));
        misfits.dedup_by_key(|refused| refused.row);
        let build = || {
            let array: ArrayRef = match offsets {
                Some(offsets) => {
                    Arc::new(ListArray::try_new(column.children[0].field().into(), offsets, arrays.remove(0), nulls)?)
                }
                None => {
                    Arc::new(StructArray::try_new(column.children.iter().map(Column::field).collect(), arrays, nulls)?)
                }
            };
            let mut is_refused = vec![false; array.len()];
            misfits.iter().for_each(|refused| is_refused[refused.row] = true);
            if misfits.is_empty() { Ok(array) } else { arrow::compute::nullif(&array, &BooleanArray::from(is_refused)) }
        };
        Ok(Self { array: build().or_fault("cannot build a nested column")?, misfits })
    }
}
