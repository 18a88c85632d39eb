//! Builds the typed Arrow columns of a block, value by value, and records the values that do not
//! fit their type.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, BinaryBuilder, BooleanArray, BooleanBuilder, Decimal128Builder,
    Float32Builder, Float64Builder, Int32Builder, Int64Builder, ListArray, NullBufferBuilder,
    StringBuilder, StructArray,
};
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::error::ArrowError;
use icelock_base::{Context, Result};
use icelock_contracts::{Cell, Column, ColumnType, ConversionError, JsonText};
use serde::de::IgnoredAny;

use crate::csv::loses_digits;
use crate::json::{TOO_MANY_VALUES, has_too_many_values, push_embedded};
use crate::tally::MAX_EXAMPLES;

/// The problem of a long number that a spreadsheet has rounded. It continues a sentence that begins
/// with the value.
pub const LOST_DIGITS: &str = "\
    has lost digits to scientific notation, as a spreadsheet saves long numbers: have it exported \
    in full, or state `scientificNotation: true` if it is exact";

/// Builds one typed column of a block.
pub struct ColumnBuilder<'a> {
    pub column: &'a Column,
    values: Values,
    /// A builder for each of the column's children. Whoever pushes to them must then call
    /// [`ColumnBuilder::close_nested`].
    pub children: Vec<Self>,
    rows: usize,
    misfits: Vec<RefusedValue>,
}

/// A typed column. A value that did not fit, or has a part that did not, is stored as a null.
pub struct TypedColumn {
    pub array: ArrayRef,
    /// The values that did not fit, in row order.
    pub misfits: Vec<RefusedValue>,
}

/// A value that does not fit its column's type.
pub struct RefusedValue {
    pub row: usize,
    /// The value as it was written, and what is wrong with it. Only the first few refused values
    /// have one.
    pub example: Option<(String, ConversionError)>,
    /// The names of the fields that lead to that value, innermost first.
    pub path: Vec<String>,
}

/// The Arrow builder for a column's physical type.
enum Values {
    Boolean(BooleanBuilder),
    Bits32(Int32Builder),
    Bits64(Int64Builder),
    Decimal(Decimal128Builder),
    Float(Float32Builder),
    Double(Float64Builder),
    Text(StringBuilder),
    Bytes(BinaryBuilder),
    /// The validity of each nested value and, for a list, the offset at which each one's items end.
    Nested(NullBufferBuilder, Vec<i32>),
}

impl<'a> ColumnBuilder<'a> {
    /// Returns a builder with room for `rows` values.
    pub fn new(column: &'a Column, rows: usize) -> Self {
        let values = match column.kind {
            ColumnType::Boolean => Values::Boolean(BooleanBuilder::with_capacity(rows)),
            ColumnType::Int | ColumnType::Date => Values::Bits32(Int32Builder::with_capacity(rows)),
            ColumnType::Long
            | ColumnType::Time
            | ColumnType::Timestamp
            | ColumnType::Timestamptz
            | ColumnType::TimestampNs
            | ColumnType::TimestamptzNs => Values::Bits64(Int64Builder::with_capacity(rows)),
            ColumnType::Decimal { .. } => Values::Decimal(
                Decimal128Builder::with_capacity(rows).with_data_type(column.kind.arrow()),
            ),
            ColumnType::Float => Values::Float(Float32Builder::with_capacity(rows)),
            ColumnType::Double => Values::Double(Float64Builder::with_capacity(rows)),
            ColumnType::String | ColumnType::Uuid | ColumnType::Json => {
                Values::Text(StringBuilder::with_capacity(rows, rows * 8))
            }
            ColumnType::Fixed(_) | ColumnType::Binary => {
                Values::Bytes(BinaryBuilder::with_capacity(rows, rows * 8))
            }
            ColumnType::Struct | ColumnType::List | ColumnType::Map => {
                Values::Nested(NullBufferBuilder::new(rows), vec![0])
            }
        };
        let children = column
            .children
            .iter()
            .map(|child| Self::new(child, rows))
            .collect();
        Self {
            column,
            values,
            children,
            rows: 0,
            misfits: Vec::new(),
        }
    }

    /// Appends a value as a text file writes it: bytes in Base64, and nested values in JSON.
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
                self.push(
                    bytes.as_deref().map(Cell::Bytes).map_err(Clone::clone),
                    || text.to_owned(),
                );
            }
            // UUIDs get one spelling, so that lists of values and the keys of maps compare as the
            // table will.
            Values::Text(_) if self.column.kind == ColumnType::Uuid => self
                .push(self.column.read(&text.to_ascii_lowercase()), || {
                    text.to_owned()
                }),
            Values::Text(_)
                if self.column.json_text == JsonText::ValueOrString
                    && self.column.kind == ColumnType::Json
                    && serde_json::from_str::<IgnoredAny>(text).is_err() =>
            {
                self.push(
                    Ok(Cell::Text(&serde_json::Value::from(text).to_string())),
                    String::new,
                );
            }
            _ if loses_digits(self.column, text.trim_ascii()) => {
                self.push(Err(LOST_DIGITS.into()), || text.to_owned())
            }
            _ => self.push(self.column.read(text), || text.to_owned()),
        }
    }

    /// Appends a value like [`ColumnBuilder::push_text`], but accepts the standard spelling, as a
    /// program writes it, whatever the column's `format`.
    pub fn push_standard(&mut self, text: &str) {
        match self.column.read_standard(text) {
            Ok(cell) if self.column.has_format() => self.push(Ok(cell), String::new),
            _ => self.push_text(text),
        }
    }

    /// Appends the result of reading a value as this column's type. `written` is called only to
    /// quote a misfit.
    #[inline]
    pub fn push(
        &mut self,
        read: Result<Cell<'_>, ConversionError>,
        written: impl FnOnce() -> String,
    ) {
        // Reading has checked each range, so the narrowing casts lose nothing.
        match (&mut self.values, read) {
            (Values::Boolean(values), Ok(Cell::Integer(value))) => values.append_value(value != 0),
            (Values::Bits32(values), Ok(Cell::Integer(value))) => values.append_value(value as i32),
            (Values::Bits64(values), Ok(Cell::Integer(value))) => values.append_value(value as i64),
            (Values::Decimal(values), Ok(Cell::Integer(value))) => values.append_value(value),
            (Values::Float(values), Ok(Cell::Float(value))) => values.append_value(value as f32),
            (Values::Double(values), Ok(Cell::Float(value))) => values.append_value(value),
            (Values::Text(values), Ok(Cell::Text(value))) => values.append_value(value),
            (Values::Bytes(values), Ok(Cell::Bytes(value))) => values.append_value(value),
            (_, read) => {
                let misfit = read
                    .err()
                    .unwrap_or_else(|| format!("is not of type {}", self.column.kind).into());
                let example = if self.misfits.len() < MAX_EXAMPLES {
                    Some((written(), misfit))
                } else {
                    None
                };
                self.misfits.push(RefusedValue {
                    row: self.rows,
                    example,
                    path: Vec::new(),
                });
                self.push_null();
                return;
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
                    for child in &mut self.children {
                        child.push_null();
                    }
                }
                self.close_nested(false);
                return;
            }
        }
        self.rows += 1;
    }

    /// Ends one nested value, whose parts have been pushed to the children.
    pub fn close_nested(&mut self, is_valid: bool) {
        if let Values::Nested(validity, ends) = &mut self.values {
            validity.append(is_valid);
            ends.push(self.children.first().map_or(0, |items| items.rows as i32));
            self.rows += 1;
        }
    }

    pub fn finish(self) -> Result<TypedColumn> {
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
                let children = self
                    .children
                    .into_iter()
                    .map(Self::finish)
                    .collect::<Result<_>>()?;
                let is_struct = self.column.kind == ColumnType::Struct;
                let offsets = if is_struct {
                    None
                } else {
                    Some(OffsetBuffer::new(ends.into()))
                };
                return TypedColumn::nested(
                    self.column,
                    children,
                    offsets,
                    validity.finish(),
                    self.misfits,
                );
            }
        };

        // Dates and times were built as integers of their width; this only renames the type.
        let data = array
            .to_data()
            .into_builder()
            .data_type(self.column.kind.arrow());
        let array = if *array.data_type() == self.column.kind.arrow() {
            array
        } else {
            arrow::array::make_array(data.build().or_fault("cannot build a column")?)
        };
        Ok(TypedColumn {
            array,
            misfits: self.misfits,
        })
    }
}

impl TypedColumn {
    /// Builds a list if there are `offsets`, and otherwise a struct. A child's misfit becomes a
    /// misfit of the row that holds it.
    pub fn nested(
        column: &Column,
        children: Vec<TypedColumn>,
        offsets: Option<OffsetBuffer<i32>>,
        nulls: Option<NullBuffer>,
        mut misfits: Vec<RefusedValue>,
    ) -> Result<Self> {
        let mut arrays = Vec::new();
        for (child, typed) in column.children.iter().zip(children) {
            arrays.push(typed.array);
            for mut refused in typed.misfits {
                if let Some(offsets) = &offsets {
                    let item = refused.row;
                    refused.row = offsets.partition_point(|start| *start as usize <= item) - 1;
                }
                if column.kind == ColumnType::Struct && refused.example.is_some() {
                    refused.path.push(child.name.clone());
                }
                if nulls
                    .as_ref()
                    .is_none_or(|nulls| nulls.is_valid(refused.row))
                {
                    misfits.push(refused);
                }
            }
        }

        // Each row keeps one misfit, and one with an example is preferred.
        misfits.sort_by_key(|refused| (refused.row, refused.example.is_none()));
        misfits.dedup_by_key(|refused| refused.row);

        let array = nested_array(column, arrays, offsets, nulls, &misfits)
            .or_fault("cannot build a nested column")?;
        Ok(Self { array, misfits })
    }
}

/// Assembles a list or a struct from the arrays of its children, with a null in each row that has a
/// misfit.
fn nested_array(
    column: &Column,
    mut children: Vec<ArrayRef>,
    offsets: Option<OffsetBuffer<i32>>,
    nulls: Option<NullBuffer>,
    misfits: &[RefusedValue],
) -> Result<ArrayRef, ArrowError> {
    let array: ArrayRef = match offsets {
        Some(offsets) => {
            let item = column.children[0].field();
            Arc::new(ListArray::try_new(
                item.into(),
                offsets,
                children.remove(0),
                nulls,
            )?)
        }
        None => {
            let fields = column.children.iter().map(Column::field).collect();
            Arc::new(StructArray::try_new(fields, children, nulls)?)
        }
    };
    if misfits.is_empty() {
        return Ok(array);
    }

    let mut is_refused = vec![false; array.len()];
    for refused in misfits {
        is_refused[refused.row] = true;
    }
    arrow::compute::nullif(&array, &BooleanArray::from(is_refused))
}
