//! What a table says of itself, for other tools to read.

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

pub(crate) const FORMAT_VERSION: i64 = 1;
pub(crate) const FORMAT: &str = "icelock.format-version";
pub(crate) const COMMIT: &str = "icelock.commit";
/// Set where a REST catalog writes the snapshot log, with times that we cannot know before a commit.
pub(crate) const LOG_KEEPER: &str = "icelock.snapshot-log";
pub(crate) const LABEL: &str = "icelock.label";
pub(crate) const HIGHEST_LABEL: &str = "icelock.highest-label";
/// Followed by a column's name.
pub(crate) const CLASSIFICATION: &str = "icelock.classification.";
/// Followed by a field's id: the `id` that the contract gives it, by which it is known again after a rename.
pub(crate) const CONTRACT_ID: &str = "icelock.field.";
pub(crate) const WATERMARK: &str = "icelock.watermark.column";
/// The low one and the high one as text, and then both as stored, from which the next append goes on.
pub(crate) const MARKS: [&str; 3] = ["icelock.watermark.low", "icelock.watermark.high", "icelock.watermark.stored"];

impl Table {
    pub(crate) fn property(&self, name: &str) -> Option<&str> {
        self.metadata.properties().get(name).map(String::as_str)
    }

    pub fn properties(&self) -> BTreeMap<String, String> {
        let ours = self.metadata.properties().iter().filter(|(name, _)| name.starts_with("icelock."));
        ours.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// Of those that are ours, and of the log by which snapshots expire.
    pub fn properties_digest(&self) -> Digest {
        let log = Some(self.metadata.history()).filter(|_| self.property(LOG_KEEPER).is_none());
        Digest::of(serde_json::json!([self.properties(), log]).to_string())
    }

    /// The label of each classified column.
    pub(crate) fn classified(&self) -> BTreeMap<String, String> {
        self.properties()
            .into_iter()
            .filter_map(|(name, label)| Some((name.strip_prefix(CLASSIFICATION)?.to_owned(), label)))
            .collect()
    }

    /// The labels of its classified columns under each name that those have had, and of those that are gone.
    /// `known` is the same for the table `before` this commit.
    pub(crate) fn once_classified(&self, before: &Self, known: BTreeMap<String, String>) -> BTreeMap<String, String> {
        let names_of = |id: i32| {
            self.metadata
                .schemas_iter()
                .filter_map(move |schema| Some(schema.as_struct().field_by_id(id)?.name.clone()))
        };
        let fields = self.metadata.current_schema().as_struct().fields();
        let mut labels = known.into_iter().chain(before.classified()).collect::<BTreeMap<_, _>>();
        labels.retain(|name, _| fields.iter().all(|field| names_of(field.id).all(|own| own != *name)));
        let classified = self.classified();
        for (field, label) in fields.iter().filter_map(|field| Some((field, classified.get(&field.name)?))) {
            labels.extend(names_of(field.id).filter(|name| *name != field.name).map(|name| (name, label.clone())));
        }
        labels
    }

    /// Each column that a contract's could be taken for, by its name here, with every name that it has had.
    pub fn columns_meant_by(&self, column: &Column) -> BTreeMap<String, BTreeSet<String>> {
        let is_it = |field: &NestedField| {
            let id = self.property(&format!("{CONTRACT_ID}{}", field.id));
            (id.is_some() && id == column.id.as_deref())
                || [Some(&column.name), column.id.as_ref(), column.physical_name.as_ref()].contains(&Some(&field.name))
        };
        let names = |id: i32| {
            let versions = self.metadata.schemas_iter().filter_map(|schema| schema.as_struct().field_by_id(id));
            versions.map(|field| field.name.clone()).collect()
        };
        let fields = self.metadata.current_schema().as_struct().fields().iter().filter(|field| is_it(field));
        fields.map(|field| (field.name.clone(), names(field.id))).collect()
    }

    /// Only the labels, by the columns' names in the table. `None` if it has them already.
    pub fn labelled(&self, labels: &Labels) -> Option<TableChange> {
        let columns = labels.columns.iter().filter(|(name, _)| self.columns().contains(name));
        let mut updates = HashMap::from([
            (LABEL.to_owned(), labels.table.to_string()),
            (HIGHEST_LABEL.to_owned(), labels.highest().to_string()),
        ]);
        updates.extend(columns.map(|(name, label)| (format!("{CLASSIFICATION}{name}"), label.to_string())));
        updates.retain(|name, label| self.property(name) != Some(label));
        (!updates.is_empty()).then(|| TableChange::updating(vec![TableUpdate::SetProperties { updates }]))
    }

    /// Brings them up to date, from the bounds of main's files. `before` is the table before this commit.
    pub(crate) fn watermarks(&self, before: &Self) -> Result<Vec<TableUpdate>> {
        let is_same_column = self.property(WATERMARK) == before.property(WATERMARK);
        if is_same_column && self.main() == before.main() {
            return Ok(Vec::new());
        }
        // A catalog may refuse to remove what is not there.
        let remove = self
            .property(MARKS[0])
            .map(|_| TableUpdate::RemoveProperties { removals: MARKS.map(str::to_owned).into() });
        let field =
            self.property(WATERMARK).and_then(|name| self.metadata.current_schema().as_struct().field_by_name(name));
        let (Some(field), Some(main)) = (field, self.metadata.current_snapshot()) else {
            return Ok(Vec::from_iter(remove));
        };
        let is_append = is_same_column
            && main.summary().operation == Operation::Append
            && main.parent_snapshot_id().is_some_and(|parent| Some(parent) == before.main());
        let mut bounds = Vec::<i128>::from_iter(
            before
                .property(MARKS[2])
                .filter(|_| is_append)
                .into_iter()
                .flat_map(str::split_whitespace)
                .flat_map(str::parse),
        );
        for listed in self
            .manifests(self.main())?
            .iter()
            .filter(|listed| !is_append || Some(listed.added_snapshot_id) == self.main())
        {
            for stored in self.entries(listed)? {
                bounds.extend(
                    [stored.file.lower_bounds(), stored.file.upper_bounds()]
                        .into_iter()
                        .filter_map(|all| whole(all.get(&field.id)?)),
                );
            }
        }
        let Some((&low, &high)) = bounds.iter().min().zip(bounds.iter().max()) else {
            return Ok(Vec::from_iter(remove));
        };
        let marks = [shown(field, low)?, shown(field, high)?, format!("{low} {high}")];
        Ok(vec![TableUpdate::SetProperties { updates: MARKS.map(str::to_owned).into_iter().zip(marks).collect() }])
    }
}

fn whole(bound: &Datum) -> Option<i128> {
    match *bound.literal() {
        PrimitiveLiteral::Int(value) => Some(value.into()),
        PrimitiveLiteral::Long(value) => Some(value.into()),
        PrimitiveLiteral::Int128(value) => Some(value),
        _ => None,
    }
}

fn shown(field: &NestedField, value: i128) -> Result<String> {
    let failed = "cannot write a watermark";
    let kind = type_to_arrow_type(&field.field_type).or_fault(failed)?;
    let bare: ArrayRef = match kind {
        DataType::Decimal128(..) => Arc::new(Decimal128Array::from(vec![value]).with_data_type(kind.clone())),
        DataType::Int32 | DataType::Date32 => Arc::new(Int32Array::from(vec![value as i32])),
        _ => Arc::new(Int64Array::from(vec![value as i64])),
    };
    Ok(show_cell(&cast(&bare, &kind).or_fault(failed)?, 0)?.unwrap_or_default())
}
