//! From a file's column type to the contract's, value by value. Arrow's own casts round, wrap or give nulls.

use std::ops::RangeInclusive;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, ListArray, MapArray, UInt64Array, new_null_array};
use arrow::compute::{cast, take};
use arrow::datatypes::{DataType, Fields, Float64Type, Int64Type, TimeUnit, TimestampNanosecondType};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use icelock_contracts::{Cell, Column, ColumnType, Misfit, extremes, show_cell};
use icelock_trust::{Context, Result};

use super::calendar::{Calendar, FIRST_SURE_DAY, rebased_day, unsure_timestamp};
use crate::builder::{ColumnBuilder, Typed};
use crate::columns::column_named;
use crate::csv::push_string;

const DAY_IN_MICROS: i128 = 86_400_000_000;
/// The years 0 to 9999, as in text files. Many engines cannot read others.
const DAYS: RangeInclusive<i128> = -719_528..=2_932_896;

#[derive(Debug, Clone)]
pub enum Conversion {
    AllNull,
    /// Every value of the source type is a value of the target.
    Widen,
    FromText,
    /// Through the number's exact spelling, and so by the same rules as a CSV value.
    Renumber,
    Retime {
        nanos_in_unit: i128,
        /// The writer counts early days in the Julian calendar.
        is_legacy: bool,
    },
    /// A time without a zone, in the contract's `defaultTimezone`.
    Localise {
        is_legacy: bool,
    },
    /// A number that counts from the contract's `epoch`.
    FromCount,
    /// Sixteen bytes.
    ToUuid,
    /// For each of the contract's fields, its position in the source.
    Fields(Vec<(usize, Conversion)>),
    Items(Box<Conversion>),
}

impl Conversion {
    /// `None` if the two types mean different things. An INT96 timestamp does not say whether it has a zone.
    pub fn between(source: &DataType, is_int96: bool, calendar: Calendar, column: &Column) -> Option<Self> {
        use ColumnType::{Boolean, Date, Decimal, Double, Float, Int, Long, String, Time, Timestamp, Timestamptz};
        let is_legacy = if is_int96 { calendar.is_legacy_in_int96 } else { calendar.is_legacy };
        let retime = |unit: &TimeUnit| Self::Retime {
            is_legacy,
            nanos_in_unit: match unit {
                TimeUnit::Second => 1_000_000_000,
                TimeUnit::Millisecond => 1_000_000,
                TimeUnit::Microsecond => 1000,
                TimeUnit::Nanosecond => 1,
            },
        };
        Some(match (source, column.kind) {
            (DataType::Null, _) => Self::AllNull,
            (DataType::Utf8, String)
            | (DataType::Boolean, Boolean)
            | (DataType::Int32, Int | Long)
            | (DataType::Int64, Long)
            | (DataType::Float32, Float | Double)
            | (DataType::Float64, Double) => Self::Widen,
            (DataType::Binary | DataType::FixedSizeBinary(_), target) if target.is_bytes() => Self::Widen,
            (DataType::FixedSizeBinary(16), ColumnType::Uuid) => Self::ToUuid,
            (DataType::Utf8 | DataType::Binary, _) => Self::FromText,
            (DataType::Struct(fields), ColumnType::Struct) if fields.len() == column.children.len() => {
                let position =
                    |child| fields.iter().position(|field| column_named(&column.children, field.name()) == Some(child));
                Self::fields(fields, (0..fields.len()).map(position), calendar, column)?
            }
            (DataType::List(item), ColumnType::List) => {
                Self::Items(Self::between(item.data_type(), false, calendar, &column.children[0])?.into())
            }
            // A map's key and value are known by their positions.
            (DataType::Map(entry, _), ColumnType::Map) => match entry.data_type() {
                DataType::Struct(fields) => {
                    Self::Items(Self::fields(fields, [Some(0), Some(1)], calendar, &column.children[0])?.into())
                }
                _ => return None,
            },
            (number, Int | Long | Float | Double | Decimal { .. }) if number.is_numeric() => Self::Renumber,
            (number, Date | Timestamp | Timestamptz) if number.is_numeric() && column.epoch().is_some() => {
                Self::FromCount
            }
            (DataType::Date32, Date) => Self::Retime { nanos_in_unit: DAY_IN_MICROS * 1000, is_legacy },
            (DataType::Time32(unit) | DataType::Time64(unit), Time)
            | (DataType::Timestamp(unit, None), Timestamp | Date)
            | (DataType::Timestamp(unit, Some(_)), Timestamptz) => retime(unit),
            (DataType::Timestamp(unit, None), Timestamptz) if is_int96 => retime(unit),
            (DataType::Timestamp(_, None), Timestamptz) if column.has_default_zone() => Self::Localise { is_legacy },
            _ => return None,
        })
    }

    fn fields(
        fields: &Fields,
        positions: impl IntoIterator<Item = Option<usize>>,
        calendar: Calendar,
        column: &Column,
    ) -> Option<Self> {
        let field = |(position, child): (Option<usize>, _)| {
            Some((position?, Self::between(fields.get(position?)?.data_type(), false, calendar, child)?))
        };
        positions.into_iter().zip(&column.children).map(field).collect::<Option<_>>().map(Self::Fields)
    }

    /// `int96_nanos` is the same column read in nanoseconds, if it is stored as INT96.
    pub fn apply(&self, source: &ArrayRef, int96_nanos: Option<&ArrayRef>, column: &Column) -> Result<Typed> {
        let cast_to = |target: &DataType| cast(source, target).or_fault("cannot convert a column");
        let whole = |array| Ok(Typed { array, misfits: Vec::new() });
        let mut builder = ColumnBuilder::new(column, source.len());
        match *self {
            Self::AllNull => return whole(new_null_array(column.field().data_type(), source.len())),
            Self::Fields(ref fields) => {
                let convert = |((position, conversion), child): (&(usize, Self), _)| {
                    conversion.apply(source.as_struct().column(*position), None, child)
                };
                let children = fields.iter().zip(&column.children).map(convert).collect::<Result<_>>()?;
                return Typed::nested(column, children, None, source.nulls().cloned(), Vec::new());
            }
            Self::Items(ref conversion) => {
                // A copy has only these rows' items, and none under a null.
                let rows = UInt64Array::from_iter_values(0..source.len() as u64);
                let lists = match source.as_map_opt().cloned().map(MapArray::into_parts) {
                    Some((entry, offsets, entries, nulls, _)) => {
                        ListArray::try_new(entry, offsets, Arc::new(entries), nulls)
                    }
                    None => Ok(source.as_list::<i32>().clone()),
                };
                let lists = lists.and_then(|lists| take(&lists, &rows, None)).or_fault("cannot convert a column")?;
                let (_, offsets, items, nulls) = lists.as_list::<i32>().clone().into_parts();
                let items = conversion.apply(&items, None, &column.children[0])?;
                return Typed::nested(column, vec![items], Some(offsets), nulls, Vec::new());
            }
            Self::Localise { is_legacy } => {
                for row in 0..source.len() {
                    match show_cell(source, row) {
                        Ok(Some(local)) if is_legacy && local.as_str() < "1900" => {
                            builder.push(Err(unsure_timestamp()), || local.clone());
                        }
                        Ok(Some(local)) => builder.push(column.read_standard(&local), || local.clone()),
                        Ok(None) => builder.push_null(),
                        Err(_) => builder.push(Err("lies outside the years 0 to 9999".into()), Default::default),
                    }
                }
            }
            Self::ToUuid => {
                for value in source.as_fixed_size_binary() {
                    match value.and_then(|bytes| uuid::Uuid::from_slice(bytes).ok()) {
                        Some(uuid) => builder.push_text(&uuid.to_string()),
                        None => builder.push_null(),
                    }
                }
            }
            Self::FromCount => {
                for count in cast_to(&DataType::Utf8)?.as_string::<i32>() {
                    match count {
                        Some(count) => builder.push_text(count),
                        None => builder.push_null(),
                    }
                }
            }
            Self::Widen => return whole(cast_to(&column.kind.arrow())?),
            // A decimal's stated precision is a claim, so even the same type has its values checked.
            Self::Renumber if *source.data_type() == column.kind.arrow() && fits_its_precision(source) => {
                return whole(source.clone());
            }
            Self::FromText => {
                for value in cast_to(&DataType::Binary)?.as_binary::<i32>() {
                    let Some(bytes) = value else {
                        builder.push_null();
                        continue;
                    };
                    match str::from_utf8(bytes) {
                        // A table's own files hold JSON as text, and must read back as they are.
                        Ok(text) if column.kind == ColumnType::Json => builder.push_text(text),
                        Ok(text) => push_string(&mut builder, text),
                        Err(_) => builder
                            .push(Err("is not UTF-8 text".into()), || String::from_utf8_lossy(bytes).into_owned()),
                    }
                }
            }
            Self::Renumber => renumber(source, column.kind, &mut builder)?,
            Self::Retime { nanos_in_unit, is_legacy: false }
                if int96_nanos.is_none() && is_as_stored(source, nanos_in_unit, column) =>
            {
                return whole(with_type(source, column.kind.arrow())?);
            }
            Self::Retime { nanos_in_unit, is_legacy } => {
                let nanos = int96_nanos.and_then(|nanos| nanos.as_primitive_opt::<TimestampNanosecondType>());
                let plain = if source.data_type().primitive_width() == Some(4) {
                    cast_to(&DataType::Int32)?
                } else {
                    source.clone()
                };
                let units = cast(&plain, &DataType::Int64).or_fault("cannot convert a column")?;
                for (row, value) in units.as_primitive::<Int64Type>().iter().enumerate() {
                    let Some(value) = value else {
                        builder.push_null();
                        continue;
                    };
                    let was_cut = nanos.is_some_and(|nanos| nanos.value(row) != value.wrapping_mul(1000));
                    let stored = i128::from(value) * nanos_in_unit + i128::from(was_cut);
                    let meant = if is_legacy { rebased(stored, source.data_type()) } else { Ok(stored) };
                    let read = meant.and_then(|nanos| retime(nanos, column.kind));
                    builder.push(read, || show_cell(source, row).ok().flatten().unwrap_or_else(|| value.to_string()));
                }
            }
        }
        builder.finish()
    }
}

/// In the table's own unit, so that all values fit if the earliest and the latest do.
fn is_as_stored(times: &ArrayRef, nanos_in_unit: i128, column: &Column) -> bool {
    let fits = |end| matches!(end, Cell::Whole(units) if retime(units * nanos_in_unit, column.kind).is_ok());
    nanos_in_unit == if column.kind == ColumnType::Date { DAY_IN_MICROS * 1000 } else { 1000 }
        && extremes(times, |_| true).is_ok_and(|ends| ends.into_iter().flatten().all(fits))
}

fn fits_its_precision(array: &ArrayRef) -> bool {
    let decimals = array.as_primitive_opt::<arrow::datatypes::Decimal128Type>();
    decimals.is_some_and(|decimals| decimals.validate_decimal_precision(decimals.precision()).is_ok())
}

fn renumber(source: &ArrayRef, target: ColumnType, builder: &mut ColumnBuilder<'_>) -> Result<()> {
    let failed = "cannot convert a column";
    // Arrow prints only as many digits as a decimal claims to have, so each is given the most.
    let source = &match source.data_type() {
        DataType::Decimal128(_, scale) => with_type(source, DataType::Decimal128(38, *scale))?,
        DataType::Decimal256(_, scale) => with_type(source, DataType::Decimal256(76, *scale))?,
        _ => source.clone(),
    };
    // From here on a float no longer holds every integer, so its short spelling is not its value.
    let inexact_from = match source.data_type() {
        _ if matches!(target, ColumnType::Float | ColumnType::Double) => None,
        DataType::Float32 => Some(2_f64.powi(24)),
        DataType::Float64 => Some(2_f64.powi(53)),
        _ => None,
    };
    let floats = inexact_from.map(|_| cast(source, &DataType::Float64)).transpose().or_fault(failed)?;
    let formatter = ArrayFormatter::try_new(source, &FormatOptions::default()).or_fault(failed)?;
    let mut written = String::new();
    for row in 0..source.len() {
        if source.is_null(row) {
            builder.push_null();
            continue;
        }
        written.clear();
        formatter.value(row).write(&mut written).or_fault(failed)?;
        let is_inexact = floats
            .as_ref()
            .zip(inexact_from)
            .is_some_and(|(floats, from)| floats.as_primitive::<Float64Type>().value(row).abs() >= from);
        let read = if is_inexact { Err("is a float too large to be exact".into()) } else { target.read(&written) };
        builder.push(read, || written.clone());
    }
    Ok(())
}

fn with_type(array: &ArrayRef, data_type: DataType) -> Result<ArrayRef> {
    array
        .to_data()
        .into_builder()
        .data_type(data_type)
        .build()
        .map(arrow::array::make_array)
        .or_fault("cannot convert a column")
}

/// What a writer with the legacy calendar meant by so many nanoseconds since 1970.
fn rebased(nanos: i128, stored_as: &DataType) -> Result<i128, Misfit> {
    let day = nanos.div_euclid(DAY_IN_MICROS * 1000);
    match stored_as {
        DataType::Date32 => Ok(rebased_day(day)? * DAY_IN_MICROS * 1000),
        _ if day < FIRST_SURE_DAY && DAYS.contains(&day) => Err(unsure_timestamp()),
        _ => Ok(nanos),
    }
}

fn retime(nanos: i128, target: ColumnType) -> Result<Cell<'static>, Misfit> {
    let micros = nanos / 1000;
    let day = micros.div_euclid(DAY_IN_MICROS);
    match target {
        _ if !DAYS.contains(&day) => Err("lies outside the years 0 to 9999".into()),
        _ if nanos % 1000 != 0 => Err("is finer than a microsecond, and would be cut".into()),
        ColumnType::Date if micros % DAY_IN_MICROS != 0 => Err("has a time of day, and the column holds dates".into()),
        ColumnType::Date => Ok(Cell::Whole(day)),
        ColumnType::Time if day != 0 => Err("is not a time of day".into()),
        _ => Ok(Cell::Whole(micros)),
    }
}
