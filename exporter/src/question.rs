//! What an export asked for, as its dossier keeps it.

use std::collections::BTreeMap;

use icelock_base::Result;
use icelock_ledger::{ExportDossier, ReportRun, Session};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::metrics::{PERIOD_COLUMN, ReportTable};
use crate::protect::{Protected, ReleasedCells};
use crate::{Dimension, Disclosure, Filter, Freshness, Metric};

const ROW_FILTER_PLACEHOLDER: &str = "TRUE /* a row filter, which is not disclosed */";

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
    /// The dimensions that the query filters on without grouping by them.
    pub filtered: Vec<Dimension>,
    pub totals: bool,
    pub disclosure: Option<Disclosure>,
    /// The snapshots that were read: that of the metric file's table, and then that of each joined
    /// table.
    pub sources: Vec<Freshness>,
    /// The lines of the metric file that differ from its last release's. They are for the
    /// reviewers, and do not leave.
    pub changes: Vec<String>,
    /// The label of those lines.
    #[serde(default)]
    pub changes_label: Option<String>,
    /// The query, including its row filters. Those are as secret as the rows that they hide, so
    /// [`Question::public_sql`] leaves instead.
    pub sql: String,
    /// The row filters, exactly as they appear in `sql`, or `None` if they are not known.
    #[serde(default)]
    pub row_filters: Option<Vec<String>>,
    /// What a document covers: its feed, or its period.
    pub about: BTreeMap<String, String>,
    /// The report, if the export is a run of one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub report: Option<ReportQuestion>,
}

impl Question {
    /// Returns the filters that hold for every table. Those of a report's tables can differ.
    pub fn shared_filters(&self) -> Vec<Filter> {
        let tables = self.report.iter().flat_map(|report| &report.tables);
        let is_shared = |filter: &&Filter| {
            tables
                .clone()
                .all(|table| table.filters.contains(&filter.to_string()))
        };
        self.filters.iter().filter(is_shared).cloned().collect()
    }
}

/// One run of a saved report, with what each of its tables asks for.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ReportQuestion {
    #[serde(flatten)]
    pub run: ReportRun,
    pub tables: Vec<ReportTable>,
}

impl ReportQuestion {
    /// Returns the CSV file of each table, with the table's name.
    pub(crate) fn files(&self, tables: &[Protected]) -> Vec<(String, String)> {
        let mut files = Vec::new();
        for (table, protected) in self.tables.iter().zip(tables) {
            let mut sheet = protected.sheet().clone();
            sheet.columns.insert(0, PERIOD_COLUMN.to_owned());
            for row in &mut sheet.rows {
                row.insert(0, Some(self.run.period.clone()));
            }
            files.push((table.name.clone(), sheet.with_formulas_escaped().to_csv()));
        }
        files
    }
}

impl Question {
    /// Reads an export's question from the ledger. Returns `None` if a purge has erased it.
    pub fn of(session: &mut Session<'_>, export: &ExportDossier) -> Result<Option<Self>> {
        let Some(mut question) = session.annex_unless_erased::<Self>(&export.query)? else {
            return Ok(None);
        };

        // Version 0.1.0 recorded which conditions are row filters only in the release history.
        if question.row_filters.is_none()
            && let Some(annex) = &export.told
        {
            let released = session.annex_unless_erased::<ReleasedCells>(annex)?;
            question.row_filters = released.map(|released| released.inquiry.row_filters());
        }
        Ok(Some(question))
    }

    /// Returns the SQL with a placeholder for each row filter, or an empty string if the row
    /// filters are not known.
    pub fn public_sql(&self) -> String {
        let Some(filters) = &self.row_filters else {
            return String::new();
        };
        let mut sql = self.sql.clone();
        for filter in filters {
            for keyword in ["\nWHERE", "\n  AND"] {
                sql = sql.replace(
                    &format!("{keyword} {filter}"),
                    &format!("{keyword} {ROW_FILTER_PLACEHOLDER}"),
                );
            }
        }
        sql
    }
}
