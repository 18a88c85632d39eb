//! Converts a table's columns to the Parquet types that Iceberg's specification gives them.

use std::sync::Arc;

use iceberg::arrow::schema_to_arrow_schema;
use iceberg::spec::{PrimitiveType, Schema};
use icelock_base::{Context, Result};
use parquet::arrow::ArrowSchemaConverter;
use parquet::basic::{LogicalType, Type as PhysicalType};
use parquet::errors::Result as ParquetResult;
use parquet::schema::types::{SchemaDescriptor, Type, TypePtr};

/// Returns the Parquet schema of a table's data files.
pub fn parquet_schema(schema: &Schema) -> Result<SchemaDescriptor> {
    let failed = "cannot convert the table's schema";
    let arrow_schema = schema_to_arrow_schema(schema).or_fault(failed)?;
    let converted = ArrowSchemaConverter::new()
        .convert(&arrow_schema)
        .or_fault(failed)?;
    let root = correct_types(&converted.root_schema_ptr(), schema).or_fault(failed)?;
    Ok(SchemaDescriptor::new(root))
}

/// Returns whether the parquet crate stores this type otherwise than Iceberg specifies. It leaves a
/// UUID without its annotation, and stores a decimal of one digit in 64 bits.
pub fn is_misstated_by_crate(kind: &PrimitiveType) -> bool {
    matches!(
        kind,
        PrimitiveType::Uuid | PrimitiveType::Decimal { precision: 1, .. }
    )
}

/// Returns `node` with Iceberg's Parquet type for each UUID and each short decimal in it.
fn correct_types(node: &TypePtr, schema: &Schema) -> ParquetResult<TypePtr> {
    let info = node.get_basic_info();
    if node.is_group() {
        let fields = node
            .get_fields()
            .iter()
            .map(|field| correct_types(field, schema));
        let fields = fields.collect::<ParquetResult<Vec<_>>>()?;
        return Ok(Arc::new(Type::GroupType {
            basic_info: info.clone(),
            fields,
        }));
    }

    let field = if info.has_id() {
        schema.field_by_id(info.id())
    } else {
        None
    };
    let leaf = match field.and_then(|field| field.field_type.as_primitive_type()) {
        Some(PrimitiveType::Uuid) => {
            Type::primitive_type_builder(info.name(), PhysicalType::FIXED_LEN_BYTE_ARRAY)
                .with_length(16)
                .with_logical_type(Some(LogicalType::Uuid))
        }
        Some(PrimitiveType::Decimal {
            precision: ..=9, ..
        }) => Type::primitive_type_builder(info.name(), PhysicalType::INT32)
            .with_precision(node.get_precision())
            .with_scale(node.get_scale())
            .with_logical_type(info.logical_type_ref().cloned()),
        _ => return Ok(node.clone()),
    };
    leaf.with_repetition(info.repetition())
        .with_id(Some(info.id()))
        .build()
        .map(Arc::new)
}
