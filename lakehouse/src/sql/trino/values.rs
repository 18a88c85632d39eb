//! Converts types and values between Trino's spelling and Iceberg or Arrow.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, SchemaRef, TimeUnit};
use iceberg::spec::{PrimitiveType, Type};
use icelock_base::{Context, Error, Result, text};
use icelock_contracts::UTC;
use serde_json::value::RawValue;

use crate::quoted;

/// Returns Trino's name for a type as queries see it: with every integer in 64 bits, and a UUID as
/// text.
pub fn trino_type(kind: &Type) -> String {
    match kind {
        Type::Primitive(primitive) => primitive_trino_type(primitive),
        Type::Variant(_) => "JSON".to_owned(),
        Type::List(list) => format!("ARRAY({})", trino_type(&list.element_field.field_type)),
        Type::Map(map) => {
            format!(
                "MAP({}, {})",
                trino_type(&map.key_field.field_type),
                trino_type(&map.value_field.field_type)
            )
        }
        Type::Struct(record) => {
            let fields = record
                .fields()
                .iter()
                .map(|field| format!("{} {}", quoted(&field.name), trino_type(&field.field_type)));
            format!("ROW({})", text::list(fields))
        }
    }
}

fn primitive_trino_type(primitive: &PrimitiveType) -> String {
    let name = match primitive {
        PrimitiveType::Decimal { precision, scale } => {
            return format!("DECIMAL({precision}, {scale})");
        }
        PrimitiveType::Boolean => "BOOLEAN",
        PrimitiveType::Int | PrimitiveType::Long => "BIGINT",
        PrimitiveType::Float => "REAL",
        PrimitiveType::Double => "DOUBLE",
        PrimitiveType::Date => "DATE",
        PrimitiveType::Time => "TIME(6)",
        PrimitiveType::Timestamp => "TIMESTAMP(6)",
        PrimitiveType::TimestampNs => "TIMESTAMP(9)",
        PrimitiveType::Timestamptz => "TIMESTAMP(6) WITH TIME ZONE",
        PrimitiveType::TimestamptzNs => "TIMESTAMP(9) WITH TIME ZONE",
        PrimitiveType::String | PrimitiveType::Uuid => "VARCHAR",
        PrimitiveType::Fixed(_) | PrimitiveType::Binary => "VARBINARY",
    };
    name.to_owned()
}

/// Returns the Arrow type for a type that Trino names, or `None` if no metric or rule may give it.
pub fn arrow_type(trino_type: &str) -> Option<DataType> {
    let has_zone = trino_type.ends_with("zone");
    let mut words = trino_type
        .split(['(', ',', ')', ' '])
        .filter(|word| !word.is_empty());
    let kind = match words.next().unwrap_or_default() {
        "boolean" => DataType::Boolean,
        "tinyint" | "smallint" | "integer" | "bigint" => DataType::Int64,
        "real" => DataType::Float32,
        "double" => DataType::Float64,
        "decimal" => {
            let mut next_number = || {
                words
                    .next()
                    .and_then(|number| number.parse::<u8>().ok())
                    .unwrap_or(0)
            };
            let precision = next_number();
            let scale = next_number();
            DataType::Decimal128(precision, scale.cast_signed())
        }
        "varchar" | "char" | "uuid" => DataType::Utf8,
        "date" => DataType::Date32,
        "time" if !has_zone => DataType::Time64(TimeUnit::Microsecond),
        "timestamp" => {
            let unit = if words.next() == Some("9") {
                TimeUnit::Nanosecond
            } else {
                TimeUnit::Microsecond
            };
            DataType::Timestamp(unit, has_zone.then(|| UTC.into()))
        }
        _ => return None,
    };
    Some(kind)
}

/// Converts the rows of one page of a result.
pub fn parse_batch(schema: &SchemaRef, rows: &[Vec<Box<RawValue>>]) -> Result<RecordBatch> {
    let mut columns = Vec::new();
    for (position, field) in schema.fields().iter().enumerate() {
        columns.push(parse_column(field, position, rows)?);
    }
    RecordBatch::try_new(schema.clone(), columns).or_fault("cannot read Trino's result")
}

/// Converts one column by way of each value's own text, so that no digit is lost to a JSON number.
fn parse_column(field: &Field, position: usize, rows: &[Vec<Box<RawValue>>]) -> Result<ArrayRef> {
    // The libraries' errors are dropped, because they can quote a value.
    let unreadable = || {
        Error::fault(format!(
            "Trino gave a value of {} that is no {}",
            field.name(),
            field.data_type()
        ))
    };
    let cell_text = |row: &Vec<Box<RawValue>>| match row.get(position).map(|value| value.get()) {
        None => Err(unreadable()),
        Some("null") => Ok(None),
        Some(string) if string.starts_with('"') => {
            serde_json::from_str(string).map_err(|_| unreadable())
        }
        Some(other) => Ok(Some(other.to_owned())),
    };
    let texts: ArrayRef = Arc::new(
        rows.iter()
            .map(cell_text)
            .collect::<Result<StringArray>>()?,
    );

    let fail_on_error = CastOptions {
        safe: false,
        ..CastOptions::default()
    };
    cast_with_options(&texts, field.data_type(), &fail_on_error).map_err(|_| unreadable())
}
