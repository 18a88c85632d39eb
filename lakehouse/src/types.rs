//! A contract's types as Iceberg's, and values between the form that a table stores and the one that we work with.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Decimal128Array, FixedSizeBinaryArray, Float32Array,
    Float64Array, Int32Array, Int64Array, ListArray, MapArray, StringArray, StructArray, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use iceberg::spec::{
    ListType, Literal, MapType, NestedField, NestedFieldRef, PrimitiveLiteral, PrimitiveType, StructType, Type,
};
use icelock_contracts::{Column, ColumnType};
use uuid::Uuid;

/// Ids need only differ here, because creating a table assigns them anew.
pub fn field(column: &Column, last_id: &mut i32) -> NestedFieldRef {
    *last_id += 1;
    let id = *last_id;
    let mut inside = |column: &Column| field(column, last_id);
    let kind = match (column.kind, &column.children[..]) {
        (ColumnType::List, [element]) => Type::List(ListType::new(inside(element))),
        (ColumnType::Map, [entry]) => Type::Map(MapType::new(inside(&entry.children[0]), inside(&entry.children[1]))),
        (kind, fields) => primitive(kind)
            .map_or_else(|| Type::Struct(StructType::new(fields.iter().map(inside).collect())), Type::Primitive),
    };
    NestedField { doc: column.description.clone(), ..NestedField::new(id, &column.name, kind, column.required) }.into()
}

/// The crate's own spelling leaves out what is nested.
pub fn spelt(field: &NestedField, with_ids: bool) -> String {
    let id = if with_ids { format!(" #{}", field.id) } else { String::new() };
    format!(
        "{}{id} ({}{})",
        field.name,
        spelt_type(&field.field_type, with_ids),
        if field.required { ", required" } else { "" }
    )
}

pub fn spelt_type(kind: &Type, with_ids: bool) -> String {
    let inside = Vec::from_iter(inside(kind).iter().map(|field| spelt(field, with_ids))).join(", ");
    match kind {
        Type::Struct(_) => format!("struct<{inside}>"),
        nested if nested.is_nested() => format!("{nested}<{inside}>"),
        flat => flat.to_string().replace(' ', ""),
    }
}

pub fn inside(kind: &Type) -> Vec<NestedFieldRef> {
    match kind {
        Type::Struct(fields) => fields.fields().to_vec(),
        Type::List(list) => vec![list.element_field.clone()],
        Type::Map(map) => vec![map.key_field.clone(), map.value_field.clone()],
        _ => Vec::new(),
    }
}

/// Typed values as the table stores them: a struct's fields by name, a UUID as its bytes, a list of entries as a map.
pub fn stored(values: &ArrayRef, target: &DataType) -> Result<ArrayRef, ArrowError> {
    Ok(match (values.data_type(), target) {
        (same, _) if same == target => values.clone(),
        (DataType::Struct(_), DataType::Struct(fields)) => {
            let own = |name: &str| {
                values
                    .as_struct()
                    .column_by_name(name)
                    .ok_or_else(|| ArrowError::SchemaError(format!("no field {name}")))
            };
            let columns =
                fields.iter().map(|field| stored(own(field.name())?, field.data_type())).collect::<Result<_, _>>()?;
            Arc::new(StructArray::try_new(fields.clone(), columns, values.nulls().cloned())?)
        }
        (DataType::List(_), DataType::List(element) | DataType::Map(element, _)) => {
            let (_, offsets, items, nulls) = values.as_list::<i32>().clone().into_parts();
            let items = stored(&items, element.data_type())?;
            match target {
                DataType::Map(..) => {
                    Arc::new(MapArray::try_new(element.clone(), offsets, items.as_struct().clone(), nulls, false)?)
                }
                _ => Arc::new(ListArray::try_new(element.clone(), offsets, items, nulls)?),
            }
        }
        (DataType::Utf8, DataType::FixedSizeBinary(16)) => {
            let parse = |text: Option<&str>| {
                text.map(Uuid::try_parse).transpose().map_err(|_| ArrowError::CastError("not a UUID".into()))
            };
            let uuids = values.as_string::<i32>().iter().map(parse).collect::<Result<Vec<_>, _>>()?;
            Arc::new(FixedSizeBinaryArray::try_from_sparse_iter_with_size(uuids.into_iter(), 16)?)
        }
        _ => cast_with_options(values, target, &CastOptions { safe: false, ..CastOptions::default() })?,
    })
}

/// A partition's value as an array of one row. The column may have been widened since the value was written.
pub fn from_literal(value: Option<&Literal>, target: &DataType) -> Result<ArrayRef, ArrowError> {
    let Some(value) = value else { return Ok(new_null_array(target, 1)) };
    let bare: ArrayRef = match (value.as_primitive_literal(), target) {
        (Some(PrimitiveLiteral::Boolean(value)), _) => Arc::new(BooleanArray::from(vec![value])),
        (Some(PrimitiveLiteral::Int(value)), _) => Arc::new(Int32Array::from(vec![value])),
        (Some(PrimitiveLiteral::Long(value)), _) => Arc::new(Int64Array::from(vec![value])),
        (Some(PrimitiveLiteral::Float(value)), _) => Arc::new(Float32Array::from(vec![value.0])),
        (Some(PrimitiveLiteral::Double(value)), _) => Arc::new(Float64Array::from(vec![value.0])),
        (Some(PrimitiveLiteral::String(value)), _) => Arc::new(StringArray::from(vec![value])),
        (Some(PrimitiveLiteral::Binary(value)), _) => Arc::new(BinaryArray::from_iter_values([value])),
        (Some(PrimitiveLiteral::UInt128(uuid)), _) => Arc::new(BinaryArray::from_iter_values([uuid.to_be_bytes()])),
        (Some(PrimitiveLiteral::Int128(unscaled)), DataType::Decimal128(precision, scale)) => {
            Arc::new(Decimal128Array::from(vec![unscaled]).with_precision_and_scale(*precision, *scale)?)
        }
        _ => return Err(ArrowError::CastError(format!("a partition's value is not of the type {target}"))),
    };
    stored(&bare, target)
}

/// Stored values as queries see them.
pub fn queried(values: &ArrayRef, target: &DataType) -> Result<ArrayRef, ArrowError> {
    match (values.as_fixed_size_binary_opt(), target) {
        (Some(uuids), DataType::Utf8) => {
            let text = |bytes: Option<&[u8]>| Some(Uuid::from_slice(bytes?).ok()?.to_string());
            Ok(Arc::new(uuids.iter().map(text).collect::<StringArray>()))
        }
        _ => arrow::compute::cast(values, target),
    }
}

pub fn primitive(kind: ColumnType) -> Option<PrimitiveType> {
    Some(match kind {
        ColumnType::Boolean => PrimitiveType::Boolean,
        ColumnType::Int => PrimitiveType::Int,
        ColumnType::Long => PrimitiveType::Long,
        ColumnType::Float => PrimitiveType::Float,
        ColumnType::Double => PrimitiveType::Double,
        ColumnType::Decimal { precision, scale } => {
            PrimitiveType::Decimal { precision: precision.into(), scale: scale.into() }
        }
        ColumnType::Date => PrimitiveType::Date,
        ColumnType::Time => PrimitiveType::Time,
        ColumnType::Timestamp => PrimitiveType::Timestamp,
        ColumnType::Timestamptz => PrimitiveType::Timestamptz,
        ColumnType::String | ColumnType::Json => PrimitiveType::String,
        ColumnType::Uuid => PrimitiveType::Uuid,
        ColumnType::Fixed(length) => PrimitiveType::Fixed(length.into()),
        ColumnType::Binary => PrimitiveType::Binary,
        ColumnType::Struct | ColumnType::List | ColumnType::Map => return None,
    })
}
