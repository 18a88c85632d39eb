//! The counts in a snapshot's summary.

use std::collections::HashMap;

use iceberg::spec::Snapshot;

use crate::StoredFile;

pub(crate) const TOTAL_RECORDS: &str = "total-records";
pub(crate) const TOTAL_DATA_FILES: &str = "total-data-files";
pub(crate) const TOTAL_FILES_SIZE: &str = "total-files-size";
pub(crate) const ADDED_RECORDS: &str = "added-records";
const TOTAL_DELETE_FILES: &str = "total-delete-files";
const TOTAL_POSITION_DELETES: &str = "total-position-deletes";

/// The size of a set of data files and delete files, as a snapshot's summary counts it.
#[derive(Default, Clone, Copy)]
pub(crate) struct Totals {
    /// The rows that the data files store, including the deleted ones.
    rows: u64,
    data_files: u64,
    deleted_rows: u64,
    pub delete_files: u64,
    bytes: u64,
}

impl Totals {
    pub fn of(entries: &[StoredFile]) -> Self {
        let mut totals = Self::default();
        totals.add_files(entries);
        totals
    }

    pub fn add_files(&mut self, entries: &[StoredFile]) {
        for entry in entries {
            if entry.is_data() {
                self.rows += entry.stored_rows();
                self.data_files += 1;
            } else {
                self.deleted_rows += entry.stored_rows();
                self.delete_files += 1;
            }
            self.bytes += entry.size_in_bytes();
        }
    }

    /// Returns the totals in a snapshot's summary, unless that does not even state its rows. Any
    /// other that it does not state counts as 0.
    pub fn stated_by(snapshot: &Snapshot) -> Option<Self> {
        let count = |key| summary_number(snapshot, key).unwrap_or(0);
        Some(Self {
            rows: summary_number(snapshot, TOTAL_RECORDS)?,
            data_files: count(TOTAL_DATA_FILES),
            deleted_rows: count(TOTAL_POSITION_DELETES),
            delete_files: count(TOTAL_DELETE_FILES),
            bytes: count(TOTAL_FILES_SIZE),
        })
    }

    /// Returns the number of rows that a reader gets. It is exact only if no row is deleted twice,
    /// as in our tables.
    pub fn live_rows(self) -> u64 {
        self.rows.saturating_sub(self.deleted_rows)
    }

    pub fn after_change(self, added: Self, removed: Self) -> Self {
        let after = |count: fn(Self) -> u64| {
            count(self)
                .saturating_add(count(added))
                .saturating_sub(count(removed))
        };
        Self {
            rows: after(|totals| totals.rows),
            data_files: after(|totals| totals.data_files),
            deleted_rows: after(|totals| totals.deleted_rows),
            delete_files: after(|totals| totals.delete_files),
            bytes: after(|totals| totals.bytes),
        }
    }
}

/// Returns the counts for the summary of a snapshot that has `total` after its change. The iceberg
/// crate's own collector is not used, because it also spells out each partition's values, which are
/// cell values.
pub(crate) fn summary_counts(
    total: Totals,
    added: Totals,
    removed: Totals,
) -> HashMap<String, String> {
    let mut counts = vec![
        (TOTAL_DELETE_FILES, total.delete_files),
        (TOTAL_POSITION_DELETES, total.deleted_rows),
        ("total-equality-deletes", 0),
        (TOTAL_RECORDS, total.rows),
        (TOTAL_DATA_FILES, total.data_files),
        (TOTAL_FILES_SIZE, total.bytes),
        (ADDED_RECORDS, added.rows),
        ("added-data-files", added.data_files),
        ("added-files-size", added.bytes),
    ];
    let unless_zero = [
        ("added-delete-files", added.delete_files),
        ("added-position-deletes", added.deleted_rows),
        ("deleted-records", removed.rows),
        ("deleted-data-files", removed.data_files),
        ("removed-delete-files", removed.delete_files),
        ("removed-position-deletes", removed.deleted_rows),
        ("removed-files-size", removed.bytes),
    ];
    counts.extend(unless_zero.into_iter().filter(|(_, count)| *count > 0));

    counts
        .into_iter()
        .map(|(key, count)| (key.to_owned(), count.to_string()))
        .collect()
}

pub(crate) fn summary_number(snapshot: &Snapshot, key: &str) -> Option<u64> {
    let summary = &snapshot.summary().additional_properties;
    summary.get(key)?.parse().ok()
}
