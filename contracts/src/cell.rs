//! Single values of typed columns: how they are compared, visited in an Arrow array, and written as
//! text or JSON.

use std::cmp::Ordering;

use arrow::array::{Array, ArrowPrimitiveType, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type,
    Time64MicrosecondType, TimeUnit, TimestampMicrosecondType, TimestampNanosecondType,
};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use icelock_base::{Context, Error, Result};
use serde_json::Value as Json;

use crate::{Column, ColumnType, bytes};

/// One value of a typed column, in the form in which it is compared.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    /// An integer, a decimal without its point, a boolean, or a count of time since 1970.
    Integer(i128),
    Float(f64),
    Text(&'a str),
    Bytes(&'a [u8]),
}

/// A [`Cell`] that owns its text or bytes.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Integer(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
}

impl Cell<'_> {
    pub fn to_value(self) -> Value {
        match self {
            Self::Integer(number) => Value::Integer(number),
            Self::Float(number) => Value::Float(number),
            Self::Text(text) => Value::Text(text.to_owned()),
            Self::Bytes(bytes) => Value::Bytes(bytes.to_owned()),
        }
    }
}

impl Value {
    pub fn as_cell(&self) -> Cell<'_> {
        match self {
            Self::Integer(number) => Cell::Integer(*number),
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
            (Self::Integer(a), Self::Integer(b)) => a.partial_cmp(b),
            (Self::Float(a), Self::Float(b)) => a.partial_cmp(b),
            (Self::Text(a), Self::Text(b)) => a.partial_cmp(b),
            (Self::Bytes(a), Self::Bytes(b)) => a.partial_cmp(b),
            _ => None,
        }
    }
}

/// Visits each value that is not null, with its row. Nested values are not cells, so none of them
/// is visited.
pub fn each_cell<'a>(array: &'a dyn Array, mut visit: impl FnMut(usize, Cell<'a>)) -> Result<()> {
    let visit = &mut visit;
    match array.data_type() {
        DataType::Boolean => visit_values(
            array.as_boolean().iter(),
            |value| Cell::Integer(value.into()),
            visit,
        ),
        DataType::Int32 => visit_integers::<Int32Type>(array, visit),
        DataType::Int64 => visit_integers::<Int64Type>(array, visit),
        DataType::Decimal128(..) => visit_integers::<Decimal128Type>(array, visit),
        DataType::Date32 => visit_integers::<Date32Type>(array, visit),
        DataType::Time64(TimeUnit::Microsecond) => {
            visit_integers::<Time64MicrosecondType>(array, visit)
        }
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            visit_integers::<TimestampMicrosecondType>(array, visit)
        }
        DataType::Timestamp(TimeUnit::Nanosecond, _) => {
            visit_integers::<TimestampNanosecondType>(array, visit)
        }
        DataType::Float32 => visit_values(
            array.as_primitive::<Float32Type>().iter(),
            |value| Cell::Float(value.into()),
            visit,
        ),
        DataType::Float64 => visit_values(
            array.as_primitive::<Float64Type>().iter(),
            Cell::Float,
            visit,
        ),
        DataType::Utf8 => visit_values(array.as_string::<i32>().iter(), Cell::Text, visit),
        DataType::Binary => visit_values(array.as_binary::<i32>().iter(), Cell::Bytes, visit),
        DataType::LargeBinary => visit_values(array.as_binary::<i64>().iter(), Cell::Bytes, visit),
        DataType::FixedSizeBinary(_) => {
            visit_values(array.as_fixed_size_binary().iter(), Cell::Bytes, visit)
        }
        nested if nested.is_nested() => {}
        other => {
            return Err(Error::fault(format!(
                "{other} is not the type of any contract's column"
            )));
        }
    }
    Ok(())
}

fn visit_values<'a, T>(
    values: impl Iterator<Item = Option<T>>,
    to_cell: impl Fn(T) -> Cell<'a>,
    visit: &mut impl FnMut(usize, Cell<'a>),
) {
    for (row, value) in values.enumerate() {
        if let Some(value) = value {
            visit(row, to_cell(value));
        }
    }
}

fn visit_integers<'a, T: ArrowPrimitiveType<Native: Into<i128>>>(
    array: &dyn Array,
    visit: &mut impl FnMut(usize, Cell<'a>),
) {
    let array = array.as_primitive::<T>();
    if array.null_count() == 0 {
        // Reading the values directly saves a test for null in each row.
        visit_values(
            array.values().iter().map(Some),
            |value| Cell::Integer((*value).into()),
            visit,
        );
    } else {
        visit_values(array.iter(), |value| Cell::Integer(value.into()), visit);
    }
}

/// Returns a value as a person would write it, or `None` for a null.
pub fn show_cell(array: &dyn Array, row: usize) -> Result<Option<String>> {
    if array.data_type().is_null() || array.is_null(row) {
        return Ok(None);
    }
    if let Some(values) = array.as_binary_opt::<i32>() {
        return Ok(Some(bytes::encode(values.value(row))));
    }

    let formatter = ArrayFormatter::try_new(array, &FormatOptions::default())
        .or_fault("cannot write a value as text")?;
    let text = formatter
        .value(row)
        .try_to_string()
        .or_fault("cannot write a value as text")?;
    Ok(Some(text))
}

/// Returns a typed value as JSON. The fields of a struct that have no value are left out.
pub fn json_of(column: &Column, array: &dyn Array, row: usize) -> Result<Json> {
    if array.is_null(row) {
        return Ok(Json::Null);
    }
    match column.kind {
        ColumnType::Struct => struct_to_json(column, array, row),
        ColumnType::List => {
            let items = array.as_list::<i32>().value(row);
            (0..items.len())
                .map(|item| json_of(&column.children[0], &items, item))
                .collect()
        }
        ColumnType::Map => map_to_json(column, array, row),
        // A JSON number is held as a float, which would round a decimal of so many digits.
        ColumnType::Decimal {
            precision: 16.., ..
        } => Ok(Json::String(cell_text(array, row)?)),
        // NaN and the infinities are not JSON numbers, so they stay text.
        unquoted
            if unquoted.is_numeric()
                || matches!(unquoted, ColumnType::Boolean | ColumnType::Json) =>
        {
            let text = cell_text(array, row)?;
            Ok(serde_json::from_str(&text).unwrap_or(Json::String(text)))
        }
        _ => Ok(Json::String(cell_text(array, row)?)),
    }
}

fn struct_to_json(column: &Column, array: &dyn Array, row: usize) -> Result<Json> {
    let mut members = serde_json::Map::new();
    for (field, values) in column.children.iter().zip(array.as_struct().columns()) {
        if values.is_valid(row) || field.is_kept_as_null {
            members.insert(field.name.clone(), json_of(field, values, row)?);
        }
    }
    Ok(Json::Object(members))
}

fn map_to_json(column: &Column, array: &dyn Array, row: usize) -> Result<Json> {
    let entries = array.as_list::<i32>().value(row);
    let value_column = &column.children[0].children[1];
    let keys = entries.as_struct().column(0);
    let values = entries.as_struct().column(1);

    let mut members = serde_json::Map::new();
    for entry in 0..keys.len() {
        members.insert(
            cell_text(keys, entry)?,
            json_of(value_column, values, entry)?,
        );
    }
    Ok(Json::Object(members))
}

/// Returns a value as [`show_cell`] does, with the empty string for a null.
fn cell_text(array: &dyn Array, row: usize) -> Result<String> {
    Ok(show_cell(array, row)?.unwrap_or_default())
}

/// Returns a value as [`show_cell`] does, but writes a nested value as JSON.
pub fn show_value(column: &Column, array: &dyn Array, row: usize) -> Result<Option<String>> {
    if column.kind.is_nested() && array.is_valid(row) {
        return Ok(Some(json_of(column, array, row)?.to_string()));
    }
    show_cell(array, row)
}
