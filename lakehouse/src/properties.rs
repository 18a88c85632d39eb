//! The properties that icelock keeps in a table's metadata, where other tools can read them too.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{ArrayRef, Decimal128Array, Int32Array, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use iceberg::TableUpdate;
use iceberg::arrow::type_to_arrow_type;
use iceberg::spec::{Datum, NestedField, Operation, PrimitiveLiteral};
use icelock_base::{Context, Digest, Result};
use icelock_contracts::{Column, show_cell};

use crate::{Labels, Table, TableChange};

/// The version of icelock's conventions for a table, which the property [`FORMAT`] holds.
pub(crate) const FORMAT_VERSION: i64 = 1;
pub(crate) const FORMAT: &str = "icelock.format-version";
/// The property that holds the token of the table's last recorded commit.
pub(crate) const COMMIT: &str = "icelock.commit";
/// The property that is set if a REST catalog writes the snapshot log, with times that we cannot
/// know before a commit.
pub(crate) const LOG_KEEPER: &str = "icelock.snapshot-log";
pub(crate) const LABEL: &str = "icelock.label";
pub(crate) const HIGHEST_LABEL: &str = "icelock.highest-label";
const CLASSIFICATION_PREFIX: &str = "icelock.classification.";
const CONTRACT_ID_PREFIX: &str = "icelock.field.";

pub(crate) const WATERMARK_COLUMN: &str = "icelock.watermark.column";
/// The property that holds the watermark column's lowest value, as text.
const WATERMARK_LOW: &str = "icelock.watermark.low";
/// The property that holds the watermark column's highest value, as text.
const WATERMARK_HIGH: &str = "icelock.watermark.high";
/// The property that holds both values as the integers that are stored. The next append goes on
/// from these.
const WATERMARK_STORED: &str = "icelock.watermark.stored";
pub(crate) const WATERMARK_VALUES: [&str; 3] = [WATERMARK_LOW, WATERMARK_HIGH, WATERMARK_STORED];

/// Returns the name of the property that holds a classified column's label.
pub(crate) fn classification_property(column: &str) -> String {
    format!("{CLASSIFICATION_PREFIX}{column}")
}

/// Returns the name of the property that holds the `id` which the contract gives a field. By that
/// `id`, the field is recognised after a rename.
pub(crate) fn contract_id_property(field_id: i32) -> String {
    format!("{CONTRACT_ID_PREFIX}{field_id}")
}

impl Table {
    /// Returns icelock's own properties, without those of Iceberg or of other tools.
    pub fn properties(&self) -> BTreeMap<String, String> {
        let ours = self
            .metadata
            .properties()
            .iter()
            .filter(|(name, _)| name.starts_with("icelock."));
        ours.map(|(name, value)| (name.clone(), value.clone()))
            .collect()
    }

    /// Returns a digest of icelock's own properties and of the snapshot log, by which snapshots
    /// expire. The log is left out if a REST catalog writes it.
    pub fn properties_digest(&self) -> Digest {
        let log = if self.property(LOG_KEEPER).is_some() {
            None
        } else {
            Some(self.metadata.history())
        };
        Digest::of(serde_json::json!([self.properties(), log]).to_string())
    }

    /// Returns each of the table's columns that a contract's column could be taken for. Each is
    /// given by its present name, with every name that it has had.
    pub fn columns_matching(&self, column: &Column) -> BTreeMap<String, BTreeSet<String>> {
        let names = [
            Some(&column.name),
            column.id.as_ref(),
            column.physical_name.as_ref(),
        ];
        let mut matching = BTreeMap::new();
        for field in self.metadata.current_schema().as_struct().fields() {
            let has_same_id =
                column.id.is_some() && self.contract_id(field.id) == column.id.as_deref();
            if has_same_id || names.contains(&Some(&field.name)) {
                matching.insert(field.name.clone(), self.all_names_of_field(field.id));
            }
        }
        matching
    }

    /// Returns a change that only sets these labels, or `None` if the table has them already. The
    /// columns are given by their names in the table.
    pub fn relabel(&self, labels: &Labels) -> Option<TableChange> {
        let mut updates = HashMap::from([
            (LABEL.to_owned(), labels.table.to_string()),
            (HIGHEST_LABEL.to_owned(), labels.highest().to_string()),
        ]);
        let columns = self.columns();
        for (column, label) in &labels.columns {
            if columns.contains(column) {
                updates.insert(classification_property(column), label.to_string());
            }
        }

        updates.retain(|name, label| self.property(name) != Some(label.as_str()));
        if updates.is_empty() {
            return None;
        }
        Some(TableChange::from_updates(vec![
            TableUpdate::SetProperties { updates },
        ]))
    }

    pub(crate) fn property(&self, name: &str) -> Option<&str> {
        self.metadata.properties().get(name).map(String::as_str)
    }

    /// Returns the `id` that the contract gave a field, if it gave one.
    pub(crate) fn contract_id(&self, field_id: i32) -> Option<&str> {
        self.property(&contract_id_property(field_id))
    }

    /// Returns the label of each classified column.
    pub fn classified(&self) -> BTreeMap<String, String> {
        let mut labels = BTreeMap::new();
        for (name, label) in self.metadata.properties() {
            if let Some(column) = name.strip_prefix(CLASSIFICATION_PREFIX) {
                labels.insert(column.to_owned(), label.clone());
            }
        }
        labels
    }

    /// Returns the labels of the classified columns under each name that they had earlier, and the
    /// labels of classified columns that were dropped. `known` is the same for the table `before`
    /// this commit.
    pub(crate) fn once_classified(
        &self,
        before: &Self,
        known: BTreeMap<String, String>,
    ) -> BTreeMap<String, String> {
        let fields = self.metadata.current_schema().as_struct().fields();

        // Only dropped columns keep their earlier labels.
        let mut labels = known;
        labels.extend(before.classified());
        labels.retain(|name, _| {
            fields
                .iter()
                .all(|field| !self.all_names_of_field(field.id).contains(name))
        });

        let classified = self.classified();
        for field in fields {
            let Some(label) = classified.get(&field.name) else {
                continue;
            };
            for name in self.all_names_of_field(field.id) {
                if name != field.name {
                    labels.insert(name, label.clone());
                }
            }
        }
        labels
    }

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
        for manifest in self.manifests(self.main())? {
            if is_append && manifest.added_snapshot_id != main.snapshot_id() {
                continue;
            }
            for stored in self.entries(&manifest)? {
                bounds.extend(
                    stored
                        .file
                        .lower_bounds()
                        .get(&field.id)
                        .and_then(bound_as_integer),
                );
                bounds.extend(
                    stored
                        .file
                        .upper_bounds()
                        .get(&field.id)
                        .and_then(bound_as_integer),
                );
            }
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

    /// Returns every name that a top-level field has had, including its present one.
    pub(crate) fn all_names_of_field(&self, field_id: i32) -> BTreeSet<String> {
        let versions = self
            .metadata
            .schemas_iter()
            .filter_map(|schema| schema.as_struct().field_by_id(field_id));
        versions.map(|field| field.name.clone()).collect()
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
