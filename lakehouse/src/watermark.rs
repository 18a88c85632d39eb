//! A table's watermark: the lowest and the highest value of one column on main, in its properties.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Int32Array, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use iceberg::TableUpdate;
use iceberg::arrow::type_to_arrow_type;
use iceberg::spec::{Datum, NestedField, NestedFieldRef, Operation, PrimitiveLiteral};
use icelock_base::{Context, Result};
use icelock_contracts::{Cell, extremes, show_cell};

use crate::properties::WATERMARK_COLUMN;
use crate::{StoredFile, Table};

/// The property that holds the watermark column's lowest value, as text.
const WATERMARK_LOW: &str = "icelock.watermark.low";
/// The property that holds the watermark column's highest value, as text.
const WATERMARK_HIGH: &str = "icelock.watermark.high";
/// The property that holds both values as the integers that are stored. The next append goes on
/// from these.
const WATERMARK_STORED: &str = "icelock.watermark.stored";
pub(crate) const WATERMARK_VALUES: [&str; 3] = [WATERMARK_LOW, WATERMARK_HIGH, WATERMARK_STORED];

impl Table {
    /// Returns the updates that bring the watermark's values up to date, from the bounds of main's
    /// files. `before` is the table before this commit.
    pub(crate) fn watermark_updates(&self, before: &Self) -> Result<Vec<TableUpdate>> {
        let is_same_column = self.property(WATERMARK_COLUMN) == before.property(WATERMARK_COLUMN);
        if is_same_column && self.main() == before.main() {
            return Ok(Vec::new());
        }

        let columns = self.metadata.current_schema().as_struct();
        let Some(field) = self
            .property(WATERMARK_COLUMN)
            .and_then(|name| columns.field_by_name(name))
        else {
            return Ok(self.watermark_removal());
        };
        let Some(main) = self.metadata.current_snapshot() else {
            return Ok(self.watermark_removal());
        };

        // After an append, only the new manifests have to be read.
        let is_append = is_same_column
            && main.summary().operation == Operation::Append
            && main
                .parent_snapshot_id()
                .is_some_and(|parent| Some(parent) == before.main());
        let mut bounds: Vec<i128> = if is_append {
            before.stored_watermark()
        } else {
            Vec::new()
        };
        let mut entries = Vec::new();
        for manifest in self.manifests(self.main())? {
            if !is_append || manifest.added_snapshot_id == main.snapshot_id() {
                entries.extend(self.entries(&manifest)?);
            }
        }
        // An append may have merged manifests, whose files it did not add.
        let is_new = |file: &StoredFile| {
            file.added_by
                .is_some_and(|(id, _)| id == main.snapshot_id())
        };
        entries.retain(|file| !is_append || is_new(file));
        for file in self.attach_delete_files(entries) {
            bounds.extend(self.live_bounds(&file, field)?);
        }

        let Some(&low) = bounds.iter().min() else {
            return Ok(self.watermark_removal());
        };
        let high = bounds.iter().copied().fold(low, i128::max);
        let updates = HashMap::from([
            (WATERMARK_LOW.to_owned(), show_watermark(field, low)?),
            (WATERMARK_HIGH.to_owned(), show_watermark(field, high)?),
            (WATERMARK_STORED.to_owned(), format!("{low} {high}")),
        ]);
        Ok(vec![TableUpdate::SetProperties { updates }])
    }

    /// Returns the lowest and the highest value of a field in a file. The file's own bounds give
    /// them, unless a deleted row has one of those.
    fn live_bounds(&self, file: &StoredFile, field: &NestedFieldRef) -> Result<Vec<i128>> {
        let stated = [file.file.lower_bounds(), file.file.upper_bounds()];
        let stated = stated
            .iter()
            .filter_map(|bounds| bound_as_integer(bounds.get(&field.id)?));
        let stated = Vec::from_iter(stated);
        if file.delete_file.is_none() || stated.is_empty() {
            return Ok(stated);
        }

        let deleted = self.read_extremes(&self.deleted_rows(file)?, field)?;
        if deleted.iter().any(|value| stated.contains(value)) {
            return self.read_extremes(file, field);
        }
        Ok(stated)
    }

    /// Returns the lowest and the highest value of a field in each batch of a file.
    fn read_extremes(&self, file: &StoredFile, field: &NestedFieldRef) -> Result<Vec<i128>> {
        let mut values = Vec::new();
        self.read_fields(file, std::slice::from_ref(field), |batch| {
            for cell in extremes(batch.column(0), |_| true)?.into_iter().flatten() {
                if let Cell::Integer(value) = cell {
                    values.push(value);
                }
            }
            Ok(())
        })?;
        Ok(values)
    }

    /// Returns the watermark's lowest and highest value as integers, or nothing if the table has no
    /// such values.
    fn stored_watermark(&self) -> Vec<i128> {
        let stored = self.property(WATERMARK_STORED).unwrap_or_default();
        stored
            .split_whitespace()
            .filter_map(|value| value.parse().ok())
            .collect()
    }

    /// Returns the updates that remove the watermark's values.
    fn watermark_removal(&self) -> Vec<TableUpdate> {
        // A catalog may refuse to remove what is not there.
        if self.property(WATERMARK_LOW).is_none() {
            return Vec::new();
        }
        vec![TableUpdate::RemoveProperties {
            removals: WATERMARK_VALUES.map(str::to_owned).into(),
        }]
    }
}

fn bound_as_integer(bound: &Datum) -> Option<i128> {
    match *bound.literal() {
        PrimitiveLiteral::Int(value) => Some(value.into()),
        PrimitiveLiteral::Long(value) => Some(value.into()),
        PrimitiveLiteral::Int128(value) => Some(value),
        _ => None,
    }
}

/// Shows a stored integer as the date, timestamp or number that it means in this field.
fn show_watermark(field: &NestedField, value: i128) -> Result<String> {
    let failed = "cannot write a watermark";
    let data_type = type_to_arrow_type(&field.field_type).or_fault(failed)?;
    let integer: ArrayRef = match data_type {
        DataType::Decimal128(..) => {
            Arc::new(Decimal128Array::from(vec![value]).with_data_type(data_type.clone()))
        }
        DataType::Int32 | DataType::Date32 => Arc::new(Int32Array::from(vec![value as i32])),
        _ => Arc::new(Int64Array::from(vec![value as i64])),
    };
    let typed = cast(&integer, &data_type).or_fault(failed)?;
    Ok(show_cell(&typed, 0)?.unwrap_or_default())
}
