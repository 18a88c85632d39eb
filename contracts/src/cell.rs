use std::cmp::Ordering;

use arrow::array::{Array, ArrowPrimitiveType, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use icelock_trust::{Context, Error, Result};
use serde_json::Value as Json;

use crate::{Column, ColumnType, bytes};

/// One value of a typed column, in the form in which it is compared.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    /// An integer, a decimal without its point, a boolean, or days or microseconds since 1970.
    Whole(i128),
    Float(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
}

/// A [`Cell`] that owns its text.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Whole(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
}

impl Cell<'_> {
    pub fn to_value(self) -> Value {
        match self {
            Self::Whole(number) => Value::Whole(number),
            Self::Float(number) => Value::Float(number),
            Self::Text(text) => Value::Text(text.to_owned()),
            Self::Bytes(bytes) => Value::Bytes(bytes.to_owned()),
        }
    }
}

impl Value {
    pub fn as_cell(&self) -> Cell<'_> {
        match self {
            Self::Whole(number) => Cell::Whole(*number),
            Self::Float(number) => Cell::Float(*number),
            Self::Text(text) => Cell::Text(text),
            Self::Bytes(bytes) => Cell::Bytes(bytes),
        }
    }
}

impl PartialOrd for Cell<'_> {
    #[inline]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        match (self, other) {
            (Self::Whole(a), Self::Whole(b)) => a.partial_cmp(b),
            (Self::Float(a), Self::Float(b)) => a.partial_cmp(b),
            (Self::Text(a), Self::Text(b)) => a.partial_cmp(b),
            (Self::Bytes(a), Self::Bytes(b)) => a.partial_cmp(b),
            _ => None,
        }
    }
}

/// Visits each value that is not null, with its row. A nested value is no cell.
pub fn each_cell<'a>(array: &'a dyn Array, mut visit: impl FnMut(usize, Cell<'a>)) -> Result<()> {
    fn each<'a, T>(
        values: impl Iterator<Item = Option<T>>,
        cell: impl Fn(T) -> Cell<'a>,
        visit: &mut impl FnMut(usize, Cell<'a>),
    ) {
        for (row, value) in values.enumerate() {
            if let Some(value) = value {
                visit(row, cell(value));
            }
        }
    }
    fn wholes<'a, T: ArrowPrimitiveType<Native: Into<i128>>>(
        array: &dyn Array,
        visit: &mut impl FnMut(usize, Cell<'a>),
    ) {
        match array.as_primitive::<T>() {
            full if full.null_count() == 0 => {
                each(full.values().iter().map(Some), |value| Cell::Whole((*value).into()), visit)
            }
            some => each(some.iter(), |value| Cell::Whole(value.into()), visit),
        }
    }
    let visit = &mut visit;
    match array.data_type() {
        DataType::Boolean => each(array.as_boolean().iter(), |value| Cell::Whole(value.into()), visit),
        DataType::Int32 => wholes::<Int32Type>(array, visit),
        DataType::Int64 => wholes::<Int64Type>(array, visit),
        DataType::Decimal128(..) => wholes::<Decimal128Type>(array, visit),
        DataType::Date32 => wholes::<Date32Type>(array, visit),
        DataType::Time64(arrow::datatypes::TimeUnit::Microsecond) => wholes::<Time64MicrosecondType>(array, visit),
        DataType::Timestamp(arrow::datatypes::TimeUnit::Microsecond, _) => {
            wholes::<TimestampMicrosecondType>(array, visit)
        }
        DataType::Float32 => each(array.as_primitive::<Float32Type>().iter(), |value| Cell::Float(value.into()), visit),
        DataType::Float64 => each(array.as_primitive::<Float64Type>().iter(), Cell::Float, visit),
        DataType::Utf8 => each(array.as_string::<i32>().iter(), Cell::Text, visit),
        DataType::Binary => each(array.as_binary::<i32>().iter(), Cell::Bytes, visit),
        DataType::LargeBinary => each(array.as_binary::<i64>().iter(), Cell::Bytes, visit),
        DataType::FixedSizeBinary(_) => each(array.as_fixed_size_binary().iter(), Cell::Bytes, visit),
        nested if nested.is_nested() => {}
        other => return Err(Error::fault(format!("{other} is not the type of any contract's column"))),
    }
    Ok(())
}

/// A value as a person would write it, or `None` for a null.
pub fn show_cell(array: &dyn Array, row: usize) -> Result<Option<String>> {
    if array.data_type().is_null() || array.is_null(row) {
        return Ok(None);
    }
    if let Some(values) = array.as_binary_opt::<i32>() {
        return Ok(Some(bytes::encode(values.value(row))));
    }
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::default());
    formatter
        .and_then(|formatter| formatter.value(row).try_to_string())
        .map(Some)
        .or_fault("cannot write a value as text")
}

/// A typed value as JSON. A struct's fields that have no value are left out.
pub fn json_of(column: &Column, array: &dyn Array, row: usize) -> Result<Json> {
    if array.is_null(row) {
        return Ok(Json::Null);
    }
    let shown = |array: &dyn Array, row| show_cell(array, row).map(Option::unwrap_or_default);
    Ok(match column.kind {
        ColumnType::Struct => {
            let fields = column
                .children
                .iter()
                .zip(array.as_struct().columns())
                .filter(|(field, values)| values.is_valid(row) || field.is_kept_as_null);
            fields
                .map(|(field, values)| Ok((field.name.clone(), json_of(field, values, row)?)))
                .collect::<Result<_>>()?
        }
        ColumnType::List => {
            let items = array.as_list::<i32>().value(row);
            (0..items.len()).map(|item| json_of(&column.children[0], &items, item)).collect::<Result<_>>()?
        }
        ColumnType::Map => {
            let (entries, value) = (array.as_list::<i32>().value(row), &column.children[0].children[1]);
            let (keys, values) = (entries.as_struct().column(0), entries.as_struct().column(1));
            (0..keys.len())
                .map(|entry| Ok((shown(keys, entry)?, json_of(value, values, entry)?)))
                .collect::<Result<_>>()?
        }
        // A JSON number is held as a float, which would round this.
        ColumnType::Decimal { precision: 16.., .. } => Json::String(shown(array, row)?),
        // NaN and the infinities are no JSON numbers, and stay text.
        bare if bare.is_numeric() || matches!(bare, ColumnType::Boolean | ColumnType::Json) => {
            let text = shown(array, row)?;
            serde_json::from_str(&text).unwrap_or(Json::String(text))
        }
        _ => Json::String(shown(array, row)?),
    })
}

/// Like [`show_cell`], with a nested value as JSON.
pub fn show_value(column: &Column, array: &dyn Array, row: usize) -> Result<Option<String>> {
    match column.kind.is_nested() && array.is_valid(row) {
        true => json_of(column, array, row).map(|json| Some(json.to_string())),
        false => show_cell(array, row),
    }
}
