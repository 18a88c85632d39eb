//! From a file's column type to the contract's, value by value. Arrow's own casts round, wrap or give nulls.

use std::ops::RangeInclusive;

use arrow::array::{Array, ArrayRef, AsArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Float64Type, Int64Type, TimeUnit, TimestampNanosecondType};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use icelock_contracts::{Cell, Column, ColumnType, Misfit, show_cell};
use icelock_trust::{Context, Result};

use crate::builder::{ColumnBuilder, Typed};

const DAY_IN_MICROS: i128 = 86_400_000_000;
/// The years 0 to 9999, as in text files. Many engines cannot read others.
const DAYS: RangeInclusive<i128> = -719_528..=2_932_896;

#[derive(Debug, Clone, Copy)]
pub enum Conversion {
    AllNull,
    /// Every value of the source type is a value of the target.
    Widen,
    FromText,
    /// Through the number's exact spelling, and so by the same rules as a CSV value.
    Renumber,
    Retime {
        nanos_in_unit: i128,
    },
}

impl Conversion {
    /// `None` if the two types mean different things. An INT96 timestamp does not say whether it has a zone.
    pub fn between(source: &DataType, is_int96: bool, target: ColumnType) -> Option<Self> {
        use ColumnType::{Boolean, Date, Decimal, Double, Float, Int, Long, String, Time, Timestamp, Timestamptz};
        let retime = |unit: &TimeUnit| Self::Retime {
            nanos_in_unit: match unit {
                TimeUnit::Second => 1_000_000_000,
                TimeUnit::Millisecond => 1_000_000,
                TimeUnit::Microsecond => 1000,
                TimeUnit::Nanosecond => 1,
            },
        };
        Some(match (source, target) {
            (DataType::Null, _) => Self::AllNull,
            (DataType::Utf8, String)
            | (DataType::Boolean, Boolean)
            | (DataType::Int32, Int | Long)
            | (DataType::Int64, Long)
            | (DataType::Float32, Float | Double)
            | (DataType::Float64, Double) => Self::Widen,
            (DataType::Utf8 | DataType::Binary, _) => Self::FromText,
            (number, Int | Long | Float | Double | Decimal { .. }) if number.is_numeric() => Self::Renumber,
            (DataType::Date32, Date) => Self::Retime { nanos_in_unit: DAY_IN_MICROS * 1000 },
            (DataType::Time32(unit) | DataType::Time64(unit), Time)
            | (DataType::Timestamp(unit, None), Timestamp | Date)
            | (DataType::Timestamp(unit, Some(_)), Timestamptz) => retime(unit),
            (DataType::Timestamp(unit, None), Timestamptz) if is_int96 => retime(unit),
            _ => return None,
        })
    }

    /// `int96_nanos` is the same column read in nanoseconds, if it is stored as INT96.
    pub fn apply(self, source: &ArrayRef, int96_nanos: Option<&ArrayRef>, column: &Column) -> Result<Typed> {
        let cast_to = |target: &DataType| cast(source, target).or_fault("cannot convert a column");
        let whole = |array| Ok(Typed { array, misfits: Vec::new() });
        let mut builder = ColumnBuilder::new(column.kind, source.len());
        match self {
            Self::AllNull => return whole(new_null_array(&column.kind.arrow(), source.len())),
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
                    let read = str::from_utf8(bytes)
                        .map_err(|_| "is not UTF-8 text".into())
                        .and_then(|text| column.read(text));
                    builder.push(read, || String::from_utf8_lossy(bytes).into_owned());
                }
            }
            Self::Renumber => renumber(source, column.kind, &mut builder)?,
            Self::Retime { nanos_in_unit } => {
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
                    let read = retime(i128::from(value) * nanos_in_unit + i128::from(was_cut), column.kind);
                    builder.push(read, || show_cell(source, row).ok().flatten().unwrap_or_else(|| value.to_string()));
                }
            }
        }
        builder.finish()
    }
}

fn fits_its_precision(array: &ArrayRef) -> bool {
    let decimals = array.as_primitive_opt::<arrow::datatypes::Decimal128Type>();
    decimals.is_some_and(|decimals| decimals.validate_decimal_precision(decimals.precision()).is_ok())
}

fn renumber(source: &ArrayRef, target: ColumnType, builder: &mut ColumnBuilder) -> Result<()> {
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
