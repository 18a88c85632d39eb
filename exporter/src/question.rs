//! What an export asked for, as its dossier keeps it.

use std::collections::BTreeMap;

use icelock_base::Result;
use icelock_ledger::{ExportDossier, Session};
use serde::{Deserialize, Serialize};

use crate::protect::ReleasedCells;
use crate::{Dimension, Disclosure, Filter, Freshness, Metric};

const IN_PLACE_OF_A_ROW_FILTER: &str = "TRUE /* a row filter, which is not disclosed */";

/// What was asked, and how it was answered. It leaves with the release, in the provenance file.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Question {
    pub site: String,
    pub purpose: String,
    /// The metric file's name, or a document's title.
    pub definition: String,
    pub dimensions: Vec<Dimension>,
    pub metrics: Vec<Metric>,
    pub filters: Vec<Filter>,
    /// The dimensions that it only filters on.
    pub filtered: Vec<Dimension>,
    pub totals: bool,
    pub disclosure: Option<Disclosure>,
    /// Of its table, and then of each joined one.
    pub sources: Vec<Freshness>,
    /// The lines of the metric file that differ from its last release's. They are for the reviewers, and do not leave.
    pub changes: Vec<String>,
    /// The label of those lines.
    #[serde(default)]
    pub changes_label: Option<String>,
    /// With its row filters. Those are as secret as the rows that they hide, so [`Question::public_sql`] leaves
    /// instead.
    pub sql: String,
    /// Each as it stands in `sql`. `None` if they are not known.
    #[serde(default)]
    pub row_filters: Option<Vec<String>>,
    /// What a document covers: its feed, or its period.
    pub about: BTreeMap<String, String>,
}

impl Question {
    /// `None` if a purge has erased it.
    pub fn of(session: &mut Session<'_>, export: &ExportDossier) -> Result<Option<Self>> {
        let Some(mut question) = session.kept::<Self>(&export.query)? else { return Ok(None) };
        // Version 0.1.0 told row filters from the rest only in the memory.
        if question.row_filters.is_none()
            && let Some(told) = &export.told
        {
            question.row_filters = session.kept::<ReleasedCells>(told)?.map(|told| told.inquiry.row_filters());
        }
        Ok(Some(question))
    }

    /// Without its row filters. It is empty if those are not known.
    pub fn public_sql(&self) -> String {
        let Some(filters) = &self.row_filters else { return String::new() };
        let mut sql = self.sql.clone();
        for filter in filters {
            for keyword in ["\nWHERE", "\n  AND"] {
                sql = sql.replace(&format!("{keyword} {filter}"), &format!("{keyword} {IN_PLACE_OF_A_ROW_FILTER}"));
            }
        }
        sql
    }
}
