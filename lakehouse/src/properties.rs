//! The properties that icelock keeps in a table's metadata, where other tools can read them too.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use iceberg::TableUpdate;
use iceberg::spec::FormatVersion;
use icelock_base::Digest;
use icelock_contracts::Column;

use crate::summary::Totals;
use crate::{Labels, Table, TableChange};

/// The newest version of icelock's conventions for a table, which the property [`FORMAT`] holds.
/// A table has it once it has had a delete file, or is in Iceberg's format version 3.
pub(crate) const FORMAT_VERSION: i64 = 2;
pub(crate) const FIRST_FORMAT_VERSION: i64 = 1;
/// Iceberg's own property for the most rows in a Parquet page, and its default.
pub(crate) const PAGE_ROWS: &str = "write.parquet.page-row-limit";
const DEFAULT_PAGE_ROWS: usize = 20_000;
/// An upsert reads each row that it replaces, and with it a page of every column.
pub(crate) const PAGE_ROWS_FOR_UPSERTS: usize = 2048;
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

    /// Returns the update that raises the table's [`FORMAT`], if the table has come to need that.
    pub(crate) fn format_update(&self) -> Option<TableUpdate> {
        let totals = self
            .metadata
            .current_snapshot()
            .and_then(|main| Totals::stated_by(main));
        let needs_newest = self.metadata.format_version() >= FormatVersion::V3
            || totals.is_some_and(|totals| totals.delete_files > 0);
        let newest = FORMAT_VERSION.to_string();
        if !needs_newest || self.property(FORMAT) == Some(&newest) {
            return None;
        }
        Some(TableUpdate::SetProperties {
            updates: [(FORMAT.to_owned(), newest)].into(),
        })
    }

    /// Returns the most rows that a page of a new data file gets.
    pub(crate) fn page_rows(&self) -> usize {
        let stated = self.property(PAGE_ROWS).and_then(|rows| rows.parse().ok());
        stated
            .unwrap_or(DEFAULT_PAGE_ROWS)
            .clamp(256, DEFAULT_PAGE_ROWS)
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

    /// Returns every name that a top-level field has had, including its present one.
    pub(crate) fn all_names_of_field(&self, field_id: i32) -> BTreeSet<String> {
        let versions = self
            .metadata
            .schemas_iter()
            .filter_map(|schema| schema.as_struct().field_by_id(field_id));
        versions.map(|field| field.name.clone()).collect()
    }
}
