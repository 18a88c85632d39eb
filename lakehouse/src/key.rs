//! The key by which an erasure finds one person's rows.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, StringArray};
use arrow::buffer::BooleanBuffer;
use arrow::compute::cast;
use arrow::datatypes::DataType;
use iceberg::arrow::type_to_arrow_type;
use iceberg::spec::{NestedFieldRef, PrimitiveType};
use icelock_base::{Context, Error, Result, text};
use icelock_contracts::{ColumnType, DELIVERY_COLUMN, RECORD_COLUMN};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Table, types};

/// A value for each of some columns. A row has the key if it has all of them.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RowKey {
    /// The parts are in the order of their field ids.
    pub parts: Vec<KeyPart>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KeyPart {
    /// The column's field id, which outlasts a change of its name.
    pub field: i32,
    /// The value, as [`key_texts`] writes it.
    pub value: String,
}

impl RowKey {
    /// Parses conditions that are each written `COLUMN=VALUE`. No error quotes a value, because a
    /// refusal is recorded.
    pub fn parse(table: &Table, conditions: &[String]) -> Result<Self> {
        let mut parts = Vec::<KeyPart>::new();
        for condition in conditions {
            let written = condition.split_once('=').filter(|(column, value)| {
                !value.is_empty() && !value.starts_with('=') && !column.ends_with(['!', '<', '>'])
            });
            let Some((column, value)) = written else {
                return Err(
                    Error::invalid("a condition is not of the form COLUMN=VALUE")
                        .hint("give one value for each column; a row must meet every condition"),
                );
            };
            let field = table.key_field(column.trim())?;
            if parts.iter().any(|part| part.field == field.id) {
                return Err(Error::invalid(format!("{} is given twice", field.name))
                    .hint("ask for one erasure for each key"));
            }
            parts.push(KeyPart {
                field: field.id,
                value: canonical_text(field, value)?,
            });
        }
        parts.sort_by_key(|part| part.field);
        Ok(Self { parts })
    }

    /// Returns the present name and the type of each part's column. Fails if one has been dropped.
    pub fn columns(&self, table: &Table) -> Result<Vec<(String, ColumnType)>> {
        let fields = self.fields(table)?;
        let described = |field: &NestedFieldRef| Ok((field.name.clone(), key_type(field)?));
        fields.iter().map(described).collect()
    }

    /// Returns for each row whether it has the key. A batch that lacks a column has no such row.
    ///
    /// An older delivery knows a column by a former name. That name may since have passed to
    /// another column, so it counts only if the batch lacks the present one.
    pub fn is_in(&self, table: &Table, batch: &RecordBatch) -> Result<BooleanBuffer> {
        let mut has_all = BooleanBuffer::new_set(batch.num_rows());
        for part in &self.parts {
            let present_name = table.column_name(part.field).map(str::to_owned);
            let mut names = present_name
                .into_iter()
                .chain(table.all_names_of_field(part.field));
            let Some(column) = names.find_map(|name| batch.column_by_name(&name)) else {
                return Ok(BooleanBuffer::new_unset(batch.num_rows()));
            };
            let has_part = key_texts(column)?
                .iter()
                .map(|text| text == Some(&part.value))
                .collect();
            has_all = &has_all & &has_part;
        }
        Ok(has_all)
    }

    pub(crate) fn fields(&self, table: &Table) -> Result<Vec<NestedFieldRef>> {
        let columns = table.metadata.current_schema().as_struct();
        let mut fields = Vec::new();
        for part in &self.parts {
            let Some(field) = columns.field_by_id(part.field) else {
                let problem = format!("{} no longer has a column of the key", table.name);
                return Err(Error::refused(problem).hint("ask again, with other columns"));
            };
            fields.push(field.clone());
        }
        Ok(fields)
    }
}

impl Table {
    /// Returns the present name of a column, if the table still has it.
    pub fn column_name(&self, field: i32) -> Option<&str> {
        let columns = self.metadata.current_schema().as_struct();
        Some(&columns.field_by_id(field)?.name)
    }

    fn key_field(&self, column: &str) -> Result<&NestedFieldRef> {
        if [DELIVERY_COLUMN, RECORD_COLUMN].contains(&column) {
            return Err(
                Error::invalid(format!("{column} is not a delivered column"))
                    .hint("name a column that identifies the person, or purge the delivery"),
            );
        }
        let fields = self.metadata.current_schema().as_struct().fields();
        let found = fields
            .iter()
            .find(|field| field.name.to_lowercase() == column.to_lowercase());
        found.ok_or_else(|| {
            let names = fields.iter().map(|field| field.name.as_str());
            Error::invalid(format!(
                "{} has no column {}",
                self.name,
                text::clipped(column)
            ))
            .hint(text::suggest(column, names))
        })
    }
}

/// Writes each value of a key's column as text, which stays the same when the column's type is
/// widened.
pub fn key_texts(column: &ArrayRef) -> Result<StringArray> {
    let texts = types::to_query_type(column, &DataType::Utf8).or_fault("cannot compare a key")?;
    Ok(texts.as_string().clone())
}

fn key_type(field: &NestedFieldRef) -> Result<ColumnType> {
    match field.field_type.as_primitive_type() {
        Some(PrimitiveType::String | PrimitiveType::Uuid) => Ok(ColumnType::String),
        Some(PrimitiveType::Int | PrimitiveType::Long) => Ok(ColumnType::Long),
        Some(PrimitiveType::Date) => Ok(ColumnType::Date),
        Some(&PrimitiveType::Decimal { precision, scale }) => Ok(ColumnType::Decimal {
            precision: precision as u8,
            scale: scale as u8,
        }),
        _ => Err(
            Error::invalid(format!("{} cannot be part of a key", field.name))
                .hint("name columns of text, whole numbers, decimals, dates or UUIDs"),
        ),
    }
}

/// Returns a typed value as [`key_texts`] would write it.
fn canonical_text(field: &NestedFieldRef, value: &str) -> Result<String> {
    let invalid = || {
        Error::invalid(format!("the value for {} is not of its type", field.name))
            .hint(format!("give a value of the type {}", field.field_type))
    };
    if field.field_type.as_primitive_type() == Some(&PrimitiveType::Uuid) {
        return Ok(Uuid::parse_str(value).map_err(|_| invalid())?.to_string());
    }

    // Arrow's cast would round, so the value is first read as strictly as a delivered one.
    key_type(field)?.read(value).map_err(|_| invalid())?;
    let kind = type_to_arrow_type(&field.field_type).or_fault(&field.name)?;
    let written: ArrayRef = Arc::new(StringArray::from(vec![value]));
    let typed = cast(&written, &kind).map_err(|_| invalid())?;
    let texts = key_texts(&typed)?;
    let canonical = texts.iter().flatten().next().ok_or_else(invalid)?;
    Ok(canonical.to_owned())
}
