//! Types and values, between Trino's spelling and Arrow.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, SchemaRef, TimeUnit};
use iceberg::spec::{PrimitiveType, Type};
use icelock_contracts::UTC;
use icelock_trust::{Context, Error, Result, text};
use serde_json::value::RawValue;

use crate::quoted;

/// As queries see it: with every integer in 64 bits, and a UUID as text.
pub fn spelt(kind: &Type) -> String {
    let primitive = match kind {
        Type::Primitive(primitive) => primitive,
        Type::Variant(_) => return "JSON".to_owned(),
        Type::List(list) => return format!("ARRAY({})", spelt(&list.element_field.field_type)),
        Type::Map(map) => {
            return format!("MAP({}, {})", spelt(&map.key_field.field_type), spelt(&map.value_field.field_type));
        }
        Type::Struct(fields) => {
            return format!(
                "ROW({})",
                text::list(fields.fields().iter().map(|field| format!(
                    "{} {}",
                    quoted(&field.name),
                    spelt(&field.field_type)
                )))
            );
        }
    };
    match primitive {
        PrimitiveType::Decimal { precision, scale } => return format!("DECIMAL({precision}, {scale})"),
        PrimitiveType::Boolean => "BOOLEAN",
        PrimitiveType::Int | PrimitiveType::Long => "BIGINT",
        PrimitiveType::Float => "REAL",
        PrimitiveType::Double => "DOUBLE",
        PrimitiveType::Date => "DATE",
        PrimitiveType::Time => "TIME(6)",
        PrimitiveType::Timestamp | PrimitiveType::TimestampNs => "TIMESTAMP(6)",
        PrimitiveType::Timestamptz | PrimitiveType::TimestamptzNs => "TIMESTAMP(6) WITH TIME ZONE",
        PrimitiveType::String | PrimitiveType::Uuid => "VARCHAR",
        PrimitiveType::Fixed(_) | PrimitiveType::Binary => "VARBINARY",
    }
    .to_owned()
}

/// What no metric or rule can give is `Null`, which each of them refuses.
pub fn kind_of(spelt: &str) -> DataType {
    let mut words = spelt.split(['(', ',', ')', ' ']).filter(|word| !word.is_empty());
    match words.next().unwrap_or_default() {
        "boolean" => DataType::Boolean,
        "tinyint" | "smallint" | "integer" | "bigint" => DataType::Int64,
        "real" => DataType::Float32,
        "double" => DataType::Float64,
        "decimal" => {
            let [precision, scale] =
                [(); 2].map(|()| words.next().and_then(|number| number.parse::<u8>().ok()).unwrap_or(0));
            DataType::Decimal128(precision, scale.cast_signed())
        }
        "varchar" | "char" | "uuid" => DataType::Utf8,
        "date" => DataType::Date32,
        "time" if !spelt.ends_with("zone") => DataType::Time64(TimeUnit::Microsecond),
        "timestamp" => DataType::Timestamp(TimeUnit::Microsecond, spelt.ends_with("zone").then(|| UTC.into())),
        _ => DataType::Null,
    }
}

/// Through each value's own text, so that no digit is lost to a JSON number.
pub fn batch(schema: &SchemaRef, rows: &[Vec<Box<RawValue>>]) -> Result<RecordBatch> {
    let column = |(at, field): (usize, &arrow::datatypes::FieldRef)| -> Result<ArrayRef> {
        let unreadable =
            || Error::fault(format!("Trino gave a value of {} that is no {}", field.name(), field.data_type()));
        let text = |row: &Vec<Box<RawValue>>| match row.get(at).map(|value| value.get()) {
            None => Err(unreadable()),
            Some("null") => Ok(None),
            Some(string) if string.starts_with('"') => serde_json::from_str(string).map_err(|_| unreadable()),
            Some(other) => Ok(Some(other.to_owned())),
        };
        let texts: ArrayRef = Arc::new(rows.iter().map(text).collect::<Result<StringArray>>()?);
        cast_with_options(&texts, field.data_type(), &CastOptions { safe: false, ..CastOptions::default() })
            .map_err(|_| unreadable())
    };
    RecordBatch::try_new(schema.clone(), schema.fields().iter().enumerate().map(column).collect::<Result<_>>()?)
        .or_fault("cannot read Trino's result")
}
