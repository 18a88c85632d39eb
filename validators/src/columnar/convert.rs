//! Converts a column from its type in the file to its type in the contract, value by value. Arrow's
//! own casts are used only where they lose nothing, because elsewhere they round, wrap or give
//! nulls.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, UInt64Array, new_null_array};
use arrow::compute::{cast, take};
use arrow::datatypes::{
    DataType, Decimal128Type, Fields, Float64Type, Int64Type, TimeUnit, TimestampNanosecondType,
};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use icelock_base::{Context, Result};
use icelock_contracts::NEEDS_NANOSECONDS;
use icelock_contracts::nanos_in_range;
use icelock_contracts::{Cell, Column, ColumnType, ConversionError, extremes, show_cell};

use super::calendar::{Calendar, FIRST_UNAMBIGUOUS_DAY, ambiguous_timestamp, rebased_day};
use crate::builder::{ColumnBuilder, TypedColumn};
use crate::columns::column_named;
use crate::csv::push_string;

const DAY_IN_MICROS: i128 = 86_400_000_000;
const DAY_IN_NANOS: i128 = DAY_IN_MICROS * 1000;
/// The years 0 to 9999, in days since 1970. Text files have the same range, and many engines cannot
/// read other years.
const SUPPORTED_DAYS: RangeInclusive<i128> = -719_528..=2_932_896;
const CANNOT_CONVERT: &str = "cannot convert a column";

/// How a column of a file becomes a column of the contract's type.
#[derive(Debug, Clone)]
pub enum Conversion {
    /// The source has Arrow's null type, and so no values.
    AllNull,
    /// Every value of the source type is a value of the target type.
    Widen,
    /// The source is text or bytes, which are parsed.
    FromText,
    /// A number is converted through its exact spelling, and so by the same rules as a CSV value.
    FromNumber,
    /// The source is a date, a time or a timestamp, perhaps in another unit than the table's.
    FromTime {
        nanos_in_unit: i128,
        /// Whether the writer counts early days in the Julian calendar.
        is_legacy: bool,
    },
    /// The source is a timestamp without a zone, which is read in the contract's `defaultTimezone`.
    FromLocalTime { is_legacy: bool },
    /// The source is a number that counts from the contract's `epoch`.
    FromCount,
    /// The source is the sixteen bytes of a UUID.
    ToUuid,
    /// The source is a struct. Each of the contract's fields has its position in the source and its
    /// conversion.
    Fields(Vec<(usize, Conversion)>),
    /// The source is a list or a map, whose items have this conversion.
    Items(Box<Conversion>),
}

impl Conversion {
    /// Returns the conversion from `source` to the column's type, or `None` if the two types mean
    /// different things.
    ///
    /// An INT96 timestamp does not say whether it has a zone, so it is accepted for either kind of
    /// column.
    pub fn between(
        source: &DataType,
        is_int96: bool,
        calendar: Calendar,
        column: &Column,
    ) -> Option<Self> {
        use ColumnType::{
            Boolean, Date, Decimal, Double, Float, Int, Long, String, Time, Timestamp, TimestampNs,
            Timestamptz, TimestamptzNs,
        };

        let is_legacy = if is_int96 {
            calendar.is_legacy_in_int96
        } else {
            calendar.is_legacy
        };
        let from_time = |unit: &TimeUnit| Self::FromTime {
            nanos_in_unit: nanos_in(unit),
            is_legacy,
        };

        let conversion = match (source, column.kind) {
            (DataType::Null, _) => Self::AllNull,
            (DataType::Utf8, String)
            | (DataType::Boolean, Boolean)
            | (DataType::Int32, Int | Long)
            | (DataType::Int64, Long)
            | (DataType::Float32, Float | Double)
            | (DataType::Float64, Double) => Self::Widen,
            (DataType::Binary | DataType::FixedSizeBinary(_), target) if target.is_bytes() => {
                Self::Widen
            }
            (DataType::FixedSizeBinary(16), ColumnType::Uuid) => Self::ToUuid,
            (DataType::Utf8 | DataType::Binary, _) => Self::FromText,
            (DataType::Struct(fields), ColumnType::Struct) => {
                Self::for_struct(fields, calendar, column)?
            }
            (DataType::List(item), ColumnType::List) => {
                let item_conversion =
                    Self::between(item.data_type(), false, calendar, &column.children[0])?;
                Self::Items(Box::new(item_conversion))
            }
            (DataType::Map(entry, _), ColumnType::Map) => {
                let DataType::Struct(fields) = entry.data_type() else {
                    return None;
                };
                // A map's key and value are known by their positions, whatever their names.
                let entry_conversion =
                    Self::for_fields(fields, &[0, 1], calendar, &column.children[0])?;
                Self::Items(Box::new(entry_conversion))
            }
            (number, Int | Long | Float | Double | Decimal { .. }) if number.is_numeric() => {
                Self::FromNumber
            }
            (number, Date | Timestamp | Timestamptz | TimestampNs | TimestamptzNs)
                if number.is_numeric() && column.epoch().is_some() =>
            {
                Self::FromCount
            }
            (DataType::Date32, Date) => Self::FromTime {
                nanos_in_unit: DAY_IN_NANOS,
                is_legacy,
            },
            (DataType::Time32(unit) | DataType::Time64(unit), Time)
            | (DataType::Timestamp(unit, None), Timestamp | TimestampNs | Date)
            | (DataType::Timestamp(unit, Some(_)), Timestamptz | TimestamptzNs) => from_time(unit),
            (DataType::Timestamp(unit, None), Timestamptz | TimestamptzNs) if is_int96 => {
                from_time(unit)
            }
            (DataType::Timestamp(_, None), Timestamptz | TimestamptzNs)
                if column.has_default_zone() =>
            {
                Self::FromLocalTime { is_legacy }
            }
            _ => return None,
        };
        Some(conversion)
    }

    /// Returns the conversion of a struct, which must have exactly the contract's fields, in any
    /// order.
    fn for_struct(fields: &Fields, calendar: Calendar, column: &Column) -> Option<Self> {
        if fields.len() != column.children.len() {
            return None;
        }

        let mut positions = Vec::new();
        for child in 0..column.children.len() {
            let position = fields
                .iter()
                .position(|field| column_named(&column.children, field.name()) == Some(child))?;
            positions.push(position);
        }
        Self::for_fields(fields, &positions, calendar, column)
    }

    /// Returns the conversion of a struct, given the position in `fields` of each of the column's
    /// children.
    fn for_fields(
        fields: &Fields,
        positions: &[usize],
        calendar: Calendar,
        column: &Column,
    ) -> Option<Self> {
        let mut conversions = Vec::new();
        for (&position, child) in positions.iter().zip(&column.children) {
            let field = fields.get(position)?;
            conversions.push((
                position,
                Self::between(field.data_type(), false, calendar, child)?,
            ));
        }
        Some(Self::Fields(conversions))
    }

    /// Converts a column. If it is stored as INT96, `int96_nanos` is the same column read in
    /// nanoseconds.
    pub fn apply(
        &self,
        source: &ArrayRef,
        int96_nanos: Option<&ArrayRef>,
        column: &Column,
    ) -> Result<TypedColumn> {
        match self {
            Self::AllNull => Ok(without_misfits(new_null_array(
                column.field().data_type(),
                source.len(),
            ))),
            Self::Widen => Ok(without_misfits(cast_to(source, &column.kind.arrow())?)),
            Self::FromText => convert_texts(source, column),
            Self::FromNumber => convert_numbers(source, column),
            Self::FromTime {
                nanos_in_unit,
                is_legacy,
            } => convert_times(source, int96_nanos, *nanos_in_unit, *is_legacy, column),
            Self::FromLocalTime { is_legacy } => convert_local_times(source, *is_legacy, column),
            Self::FromCount => convert_counts(source, column),
            Self::ToUuid => convert_uuids(source, column),
            Self::Fields(fields) => convert_structs(source, fields, column),
            Self::Items(item_conversion) => convert_lists(source, item_conversion, column),
        }
    }
}

fn convert_structs(
    source: &ArrayRef,
    fields: &[(usize, Conversion)],
    column: &Column,
) -> Result<TypedColumn> {
    let mut children = Vec::with_capacity(fields.len());
    for ((position, conversion), child) in fields.iter().zip(&column.children) {
        children.push(conversion.apply(source.as_struct().column(*position), None, child)?);
    }
    TypedColumn::nested(column, children, None, source.nulls().cloned(), Vec::new())
}

/// Converts a column of lists, or of maps, which are treated as lists of their entries.
fn convert_lists(
    source: &ArrayRef,
    item_conversion: &Conversion,
    column: &Column,
) -> Result<TypedColumn> {
    let lists = match source.as_map_opt() {
        Some(maps) => {
            let (entry, offsets, entries, nulls, _) = maps.clone().into_parts();
            ListArray::try_new(entry, offsets, Arc::new(entries), nulls).or_fault(CANNOT_CONVERT)?
        }
        None => source.as_list::<i32>().clone(),
    };

    // The lists are copied, because a copy has only the items of these rows, and none under a null.
    let all_rows = UInt64Array::from_iter_values(0..source.len() as u64);
    let copy = take(&lists, &all_rows, None).or_fault(CANNOT_CONVERT)?;
    let (_, offsets, items, nulls) = copy.as_list::<i32>().clone().into_parts();

    let items = item_conversion.apply(&items, None, &column.children[0])?;
    TypedColumn::nested(column, vec![items], Some(offsets), nulls, Vec::new())
}

fn convert_uuids(source: &ArrayRef, column: &Column) -> Result<TypedColumn> {
    let mut builder = ColumnBuilder::new(column, source.len());
    for value in source.as_fixed_size_binary() {
        match value.and_then(|bytes| uuid::Uuid::from_slice(bytes).ok()) {
            Some(uuid) => builder.push_text(&uuid.to_string()),
            None => builder.push_null(),
        }
    }
    builder.finish()
}

fn convert_counts(source: &ArrayRef, column: &Column) -> Result<TypedColumn> {
    let mut builder = ColumnBuilder::new(column, source.len());
    let counts = cast_to(source, &DataType::Utf8)?;
    for count in counts.as_string::<i32>() {
        match count {
            Some(count) => builder.push_text(count),
            None => builder.push_null(),
        }
    }
    builder.finish()
}

fn convert_texts(source: &ArrayRef, column: &Column) -> Result<TypedColumn> {
    let mut builder = ColumnBuilder::new(column, source.len());
    let values = cast_to(source, &DataType::Binary)?;
    for value in values.as_binary::<i32>() {
        let Some(bytes) = value else {
            builder.push_null();
            continue;
        };
        match str::from_utf8(bytes) {
            // A table's own files hold JSON as text, and must read back as they are.
            Ok(text) if column.kind == ColumnType::Json => builder.push_text(text),
            Ok(text) => push_string(&mut builder, text),
            Err(_) => builder.push(Err("is not UTF-8 text".into()), || {
                String::from_utf8_lossy(bytes).into_owned()
            }),
        }
    }
    builder.finish()
}

fn convert_numbers(source: &ArrayRef, column: &Column) -> Result<TypedColumn> {
    // A decimal's stated precision is only a claim, so its values are checked even if it has the
    // column's type.
    if *source.data_type() == column.kind.arrow() && fits_its_precision(source) {
        return Ok(without_misfits(source.clone()));
    }

    // Arrow prints only as many digits as a decimal claims to have, so each is given the largest
    // precision.
    let source = &match source.data_type() {
        DataType::Decimal128(_, scale) => with_type(source, DataType::Decimal128(38, *scale))?,
        DataType::Decimal256(_, scale) => with_type(source, DataType::Decimal256(76, *scale))?,
        _ => source.clone(),
    };
    let floats_and_limit = match exact_float_limit(source.data_type(), column.kind) {
        Some(limit) => Some((cast_to(source, &DataType::Float64)?, limit)),
        None => None,
    };
    let formatter =
        ArrayFormatter::try_new(source, &FormatOptions::default()).or_fault(CANNOT_CONVERT)?;

    let mut builder = ColumnBuilder::new(column, source.len());
    let mut written = String::new();
    for row in 0..source.len() {
        if source.is_null(row) {
            builder.push_null();
            continue;
        }
        written.clear();
        formatter
            .value(row)
            .write(&mut written)
            .or_fault(CANNOT_CONVERT)?;

        let is_inexact = match &floats_and_limit {
            Some((floats, limit)) => {
                floats.as_primitive::<Float64Type>().value(row).abs() >= *limit
            }
            None => false,
        };
        let cell = if is_inexact {
            Err("is a float too large to be exact".into())
        } else {
            column.kind.read(&written)
        };
        builder.push(cell, || written.clone());
    }
    builder.finish()
}

/// Returns the magnitude from which a float no longer holds every integer, so that its short
/// spelling is not its value. Returns `None` unless floats are converted to an exact type.
fn exact_float_limit(source: &DataType, target: ColumnType) -> Option<f64> {
    if matches!(target, ColumnType::Float | ColumnType::Double) {
        return None;
    }
    match source {
        DataType::Float32 => Some(2_f64.powi(24)),
        DataType::Float64 => Some(2_f64.powi(53)),
        _ => None,
    }
}

/// Returns whether this is a column of 128-bit decimals of which none has more digits than its type
/// allows.
fn fits_its_precision(array: &ArrayRef) -> bool {
    let Some(decimals) = array.as_primitive_opt::<Decimal128Type>() else {
        return false;
    };
    // A null's place can hold any number, which at worst sends the column the slower way.
    let limit = 10_u128.saturating_pow(decimals.precision().into());
    let values = decimals.values().iter();
    values.fold(true, |fits, value| fits & (value.unsigned_abs() < limit))
}

fn convert_local_times(source: &ArrayRef, is_legacy: bool, column: &Column) -> Result<TypedColumn> {
    let mut builder = ColumnBuilder::new(column, source.len());
    for row in 0..source.len() {
        match show_cell(source, row) {
            Ok(Some(local)) if is_legacy && local.as_str() < "1900" => {
                builder.push(Err(ambiguous_timestamp()), || local.clone());
            }
            Ok(Some(local)) => builder.push(column.read_standard(&local), || local.clone()),
            Ok(None) => builder.push_null(),
            Err(_) => builder.push(Err("lies outside the years 0 to 9999".into()), String::new),
        }
    }
    builder.finish()
}

fn convert_times(
    source: &ArrayRef,
    int96_nanos: Option<&ArrayRef>,
    nanos_in_unit: i128,
    is_legacy: bool,
    column: &Column,
) -> Result<TypedColumn> {
    if !is_legacy && int96_nanos.is_none() && can_keep_times(source, nanos_in_unit, column) {
        return Ok(without_misfits(with_type(source, column.kind.arrow())?));
    }

    let int96_nanos =
        int96_nanos.and_then(|nanos| nanos.as_primitive_opt::<TimestampNanosecondType>());
    let is_32_bits = source.data_type().primitive_width() == Some(4);
    let integers = if is_32_bits {
        cast_to(source, &DataType::Int32)?
    } else {
        source.clone()
    };
    let units = cast_to(&integers, &DataType::Int64)?;

    let mut builder = ColumnBuilder::new(column, source.len());
    for (row, value) in units.as_primitive::<Int64Type>().iter().enumerate() {
        let Some(value) = value else {
            builder.push_null();
            continue;
        };
        // An INT96 value is read in microseconds, which reach every year. Its reading in
        // nanoseconds may have wrapped around, and still gives what those have cut off.
        let cut_off = int96_nanos.map_or(0, |nanos| {
            nanos.value(row).wrapping_sub(value.wrapping_mul(1000))
        });
        let stored = i128::from(value) * nanos_in_unit + i128::from(cut_off);
        let nanos = if is_legacy {
            rebased_nanos(stored, source.data_type())
        } else {
            Ok(stored)
        };
        let cell = nanos.and_then(|nanos| time_cell(nanos, column.kind));
        builder.push(cell, || match show_cell(source, row) {
            Ok(Some(shown)) => shown,
            Ok(None) | Err(_) => value.to_string(),
        });
    }
    builder.finish()
}

/// Returns whether times can be kept as they are stored. They must be in the table's own unit, and
/// then all of them fit if the earliest and the latest do.
fn can_keep_times(times: &ArrayRef, nanos_in_unit: i128, column: &Column) -> bool {
    let nanos_in_table_unit = if column.kind == ColumnType::Date {
        DAY_IN_NANOS
    } else if column.kind.counts_nanoseconds() {
        1
    } else {
        1000
    };
    if nanos_in_unit != nanos_in_table_unit {
        return false;
    }

    let fits = |time| matches!(time, Cell::Integer(units) if time_cell(units * nanos_in_unit, column.kind).is_ok());
    match extremes(times, |_| true) {
        Ok(Some([earliest, latest])) => fits(earliest) && fits(latest),
        Ok(None) => true,
        Err(_) => false,
    }
}

/// Returns the time that a writer with the legacy calendar meant. Both times are in nanoseconds
/// since 1970.
fn rebased_nanos(nanos: i128, stored_as: &DataType) -> Result<i128, ConversionError> {
    let day = nanos.div_euclid(DAY_IN_NANOS);
    if matches!(stored_as, DataType::Date32) {
        return Ok(rebased_day(day)? * DAY_IN_NANOS);
    }
    if day < FIRST_UNAMBIGUOUS_DAY && SUPPORTED_DAYS.contains(&day) {
        return Err(ambiguous_timestamp());
    }
    Ok(nanos)
}

/// Converts nanoseconds since 1970, or since midnight, to a value of the target type. Fails if
/// anything would be lost.
fn time_cell(nanos: i128, target: ColumnType) -> Result<Cell<'static>, ConversionError> {
    if target.counts_nanoseconds() {
        return Ok(Cell::Integer(nanos_in_range(nanos)?.into()));
    }

    let micros = nanos / 1000;
    let day = micros.div_euclid(DAY_IN_MICROS);
    if !SUPPORTED_DAYS.contains(&day) {
        return Err("lies outside the years 0 to 9999".into());
    }
    if nanos % 1000 != 0 && target.is_timestamp() {
        return Err(NEEDS_NANOSECONDS.into());
    }
    if nanos % 1000 != 0 {
        return Err("is finer than a microsecond, and would be cut".into());
    }

    match target {
        ColumnType::Date if micros % DAY_IN_MICROS != 0 => {
            Err("has a time of day, and the column holds dates".into())
        }
        ColumnType::Date => Ok(Cell::Integer(day)),
        ColumnType::Time if day != 0 => Err("is not a time of day".into()),
        _ => Ok(Cell::Integer(micros)),
    }
}

fn nanos_in(unit: &TimeUnit) -> i128 {
    match unit {
        TimeUnit::Second => 1_000_000_000,
        TimeUnit::Millisecond => 1_000_000,
        TimeUnit::Microsecond => 1000,
        TimeUnit::Nanosecond => 1,
    }
}

fn without_misfits(array: ArrayRef) -> TypedColumn {
    TypedColumn {
        array,
        misfits: Vec::new(),
    }
}

fn cast_to(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef> {
    cast(array, data_type).or_fault(CANNOT_CONVERT)
}

/// Gives an array another type with the same layout, and leaves its values as they are.
fn with_type(array: &ArrayRef, data_type: DataType) -> Result<ArrayRef> {
    let data = array
        .to_data()
        .into_builder()
        .data_type(data_type)
        .build()
        .or_fault(CANNOT_CONVERT)?;
    Ok(arrow::array::make_array(data))
}
