//! Converts a contract's types to Iceberg's, and values between the form that a table stores and
//! the one that we work with.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, BinaryArray, BooleanArray, Decimal128Array, FixedSizeBinaryArray,
    Float32Array, Float64Array, Int32Array, Int64Array, ListArray, MapArray, StringArray,
    StructArray, new_null_array,
};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, FieldRef, Fields};
use arrow::error::ArrowError;
use iceberg::spec::{
    ListType, Literal, MapType, NestedField, NestedFieldRef, PrimitiveLiteral, PrimitiveType,
    StructType, Type,
};
use icelock_base::Context;
use icelock_contracts::{Column, ColumnType, show_cell};
use uuid::Uuid;

/// Converts a contract's column to an Iceberg field, whose ids follow `last_id`. Ids need only
/// differ here, because creating a table assigns them anew.
pub fn field(column: &Column, last_id: &mut i32) -> NestedFieldRef {
    *last_id += 1;
    let id = *last_id;

    let kind = match (column.kind, &column.children[..]) {
        (ColumnType::List, [element]) => Type::List(ListType::new(field(element, last_id))),
        (ColumnType::Map, [entry]) => {
            let key = field(&entry.children[0], last_id);
            let value = field(&entry.children[1], last_id);
            Type::Map(MapType::new(key, value))
        }
        (kind, children) => match primitive(kind) {
            Some(primitive) => Type::Primitive(primitive),
            None => Type::Struct(StructType::new(
                children.iter().map(|child| field(child, last_id)).collect(),
            )),
        },
    };
    NestedField {
        doc: column.description.clone(),
        ..NestedField::new(id, &column.name, kind, column.required)
    }
    .into()
}

/// Describes a field by its name and its whole type. The iceberg crate's own text leaves out what
/// is nested.
pub fn describe_field(field: &NestedField, with_ids: bool) -> String {
    let id = if with_ids {
        format!(" #{}", field.id)
    } else {
        String::new()
    };
    let required = if field.required { ", required" } else { "" };
    format!(
        "{}{id} ({}{required})",
        field.name,
        describe_type(&field.field_type, with_ids)
    )
}

/// Describes a type, with all the fields that are nested in it.
pub fn describe_type(kind: &Type, with_ids: bool) -> String {
    let children = Vec::from_iter(
        child_fields(kind)
            .iter()
            .map(|field| describe_field(field, with_ids)),
    )
    .join(", ");
    match kind {
        Type::Struct(_) => format!("struct<{children}>"),
        nested if nested.is_nested() => format!("{nested}<{children}>"),
        flat => flat.to_string().replace(' ', ""),
    }
}

/// Returns the fields that are directly nested in a type.
pub fn child_fields(kind: &Type) -> Vec<NestedFieldRef> {
    match kind {
        Type::Struct(fields) => fields.fields().to_vec(),
        Type::List(list) => vec![list.element_field.clone()],
        Type::Map(map) => vec![map.key_field.clone(), map.value_field.clone()],
        _ => Vec::new(),
    }
}

/// Converts typed values to the form that the table stores. A struct's fields are matched by name,
/// a UUID becomes its bytes, and a list of entries becomes a map.
pub fn to_stored_type(values: &ArrayRef, target: &DataType) -> Result<ArrayRef, ArrowError> {
    match (values.data_type(), target) {
        (source, _) if source == target => Ok(values.clone()),
        (DataType::Struct(_), DataType::Struct(fields)) => {
            convert_struct(values.as_struct(), fields)
        }
        (DataType::List(_), DataType::List(element)) => {
            convert_list(values.as_list::<i32>(), element)
        }
        (DataType::List(_), DataType::Map(entry, _)) => {
            convert_list_to_map(values.as_list::<i32>(), entry)
        }
        (DataType::Utf8, DataType::FixedSizeBinary(16)) => parse_uuids(values.as_string::<i32>()),
        _ => cast_with_options(
            values,
            target,
            &CastOptions {
                safe: false,
                ..CastOptions::default()
            },
        ),
    }
}

fn convert_struct(values: &StructArray, fields: &Fields) -> Result<ArrayRef, ArrowError> {
    let mut columns = Vec::with_capacity(fields.len());
    for field in fields {
        let name = field.name();
        let column = values
            .column_by_name(name)
            .ok_or_else(|| ArrowError::SchemaError(format!("no field {name}")))?;
        columns.push(to_stored_type(column, field.data_type())?);
    }
    Ok(Arc::new(StructArray::try_new(
        fields.clone(),
        columns,
        values.nulls().cloned(),
    )?))
}

fn convert_list(values: &ListArray, element: &FieldRef) -> Result<ArrayRef, ArrowError> {
    let (_, offsets, items, nulls) = values.clone().into_parts();
    let items = to_stored_type(&items, element.data_type())?;
    Ok(Arc::new(ListArray::try_new(
        element.clone(),
        offsets,
        items,
        nulls,
    )?))
}

fn convert_list_to_map(values: &ListArray, entry: &FieldRef) -> Result<ArrayRef, ArrowError> {
    let (_, offsets, entries, nulls) = values.clone().into_parts();
    let entries = to_stored_type(&entries, entry.data_type())?;
    Ok(Arc::new(MapArray::try_new(
        entry.clone(),
        offsets,
        entries.as_struct().clone(),
        nulls,
        false,
    )?))
}

fn parse_uuids(texts: &StringArray) -> Result<ArrayRef, ArrowError> {
    let mut uuids = Vec::with_capacity(texts.len());
    for text in texts {
        let uuid = match text {
            Some(text) => Some(
                Uuid::try_parse(text).map_err(|_| ArrowError::CastError("not a UUID".into()))?,
            ),
            None => None,
        };
        uuids.push(uuid);
    }
    Ok(Arc::new(
        FixedSizeBinaryArray::try_from_sparse_iter_with_size(uuids.into_iter(), 16)?,
    ))
}

/// Returns a partition's value as an array of one row. The column may have been widened since the
/// value was written.
pub fn from_literal(value: Option<&Literal>, target: &DataType) -> Result<ArrayRef, ArrowError> {
    let Some(value) = value else {
        return Ok(new_null_array(target, 1));
    };
    let as_written: ArrayRef = match (value.as_primitive_literal(), target) {
        (Some(PrimitiveLiteral::Boolean(value)), _) => Arc::new(BooleanArray::from(vec![value])),
        (Some(PrimitiveLiteral::Int(value)), _) => Arc::new(Int32Array::from(vec![value])),
        (Some(PrimitiveLiteral::Long(value)), _) => Arc::new(Int64Array::from(vec![value])),
        (Some(PrimitiveLiteral::Float(value)), _) => Arc::new(Float32Array::from(vec![value.0])),
        (Some(PrimitiveLiteral::Double(value)), _) => Arc::new(Float64Array::from(vec![value.0])),
        (Some(PrimitiveLiteral::String(value)), _) => Arc::new(StringArray::from(vec![value])),
        (Some(PrimitiveLiteral::Binary(value)), _) => {
            Arc::new(BinaryArray::from_iter_values([value]))
        }
        (Some(PrimitiveLiteral::UInt128(uuid)), _) => {
            Arc::new(BinaryArray::from_iter_values([uuid.to_be_bytes()]))
        }
        (Some(PrimitiveLiteral::Int128(unscaled)), DataType::Decimal128(precision, scale)) => {
            Arc::new(
                Decimal128Array::from(vec![unscaled])
                    .with_precision_and_scale(*precision, *scale)?,
            )
        }
        _ => {
            return Err(ArrowError::CastError(format!(
                "a partition's value is not of the type {target}"
            )));
        }
    };
    to_stored_type(&as_written, target)
}

/// Converts stored values to the type that queries see. A UUID becomes its text.
pub fn to_query_type(values: &ArrayRef, target: &DataType) -> Result<ArrayRef, ArrowError> {
    match (values.as_fixed_size_binary_opt(), target) {
        (Some(uuids), DataType::Utf8) => {
            let text = |bytes: Option<&[u8]>| Some(Uuid::from_slice(bytes?).ok()?.to_string());
            Ok(Arc::new(uuids.iter().map(text).collect::<StringArray>()))
        }
        _ => arrow::compute::cast(values, target),
    }
}

/// Returns a stored value as a person would write it, or `None` for a null.
pub fn show_stored(
    field: &NestedField,
    values: &ArrayRef,
    row: usize,
) -> icelock_base::Result<Option<String>> {
    if field.field_type.as_primitive_type() != Some(&PrimitiveType::Uuid) {
        return show_cell(values, row);
    }
    let text = to_query_type(&values.slice(row, 1), &DataType::Utf8).or_fault(&field.name)?;
    show_cell(&text, 0)
}

/// Returns the Iceberg type for a contract's type, or `None` if that is nested.
pub fn primitive(kind: ColumnType) -> Option<PrimitiveType> {
    let primitive = match kind {
        ColumnType::Boolean => PrimitiveType::Boolean,
        ColumnType::Int => PrimitiveType::Int,
        ColumnType::Long => PrimitiveType::Long,
        ColumnType::Float => PrimitiveType::Float,
        ColumnType::Double => PrimitiveType::Double,
        ColumnType::Decimal { precision, scale } => PrimitiveType::Decimal {
            precision: precision.into(),
            scale: scale.into(),
        },
        ColumnType::Date => PrimitiveType::Date,
        ColumnType::Time => PrimitiveType::Time,
        ColumnType::Timestamp => PrimitiveType::Timestamp,
        ColumnType::Timestamptz => PrimitiveType::Timestamptz,
        ColumnType::TimestampNs => PrimitiveType::TimestampNs,
        ColumnType::TimestamptzNs => PrimitiveType::TimestamptzNs,
        ColumnType::String | ColumnType::Json => PrimitiveType::String,
        ColumnType::Uuid => PrimitiveType::Uuid,
        ColumnType::Fixed(length) => PrimitiveType::Fixed(length.into()),
        ColumnType::Binary => PrimitiveType::Binary,
        ColumnType::Struct | ColumnType::List | ColumnType::Map => return None,
    };
    Some(primitive)
}
