use std::cmp::Ordering;

use arrow::array::{Array, ArrowPrimitiveType, AsArray};
use arrow::datatypes::{
    DataType, Date32Type, Decimal128Type, Float32Type, Float64Type, Int32Type, Int64Type, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use icelock_trust::{Context, Error, Result};

/// One value of a typed column, in the form in which it is compared.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Cell<'a> {
    /// An integer, a decimal without its point, a boolean, or days or microseconds since 1970.
    Whole(i128),
    Float(f64),
    Text(&'a str),
}

/// A [`Cell`] that owns its text.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Whole(i128),
    Float(f64),
    Text(String),
}

impl Cell<'_> {
    pub fn to_value(self) -> Value {
        match self {
            Self::Whole(number) => Value::Whole(number),
            Self::Float(number) => Value::Float(number),
            Self::Text(text) => Value::Text(text.to_owned()),
        }
    }
}

impl Value {
    pub fn as_cell(&self) -> Cell<'_> {
        match self {
            Self::Whole(number) => Cell::Whole(*number),
            Self::Float(number) => Cell::Float(*number),
            Self::Text(text) => Cell::Text(text),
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
            _ => None,
        }
    }
}

/// Visits each value that is not null, with its row.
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
        each(array.as_primitive::<T>().iter(), |value| Cell::Whole(value.into()), visit);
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
        other => return Err(Error::fault(format!("{other} is not the type of any contract's column"))),
    }
    Ok(())
}

/// A value as a person would write it, or `None` for a null.
pub fn show_cell(array: &dyn Array, row: usize) -> Result<Option<String>> {
    if array.data_type().is_null() || array.is_null(row) {
        return Ok(None);
    }
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::default());
    formatter
        .and_then(|formatter| formatter.value(row).try_to_string())
        .map(Some)
        .or_fault("cannot write a value as text")
}
