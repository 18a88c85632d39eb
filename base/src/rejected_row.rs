//! Rows that break a constraint, and are set aside while the rest of their delivery goes on.

use serde::{Deserialize, Serialize};

use crate::Finding;

/// The most rows of one delivery that can be set aside, since each is listed for its reviewers.
pub const MAX_REJECTED_ROWS: u64 = 100_000;

/// A row that was set aside. It holds no cell value: the row itself stays in the vault, in its
/// file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RejectedRow {
    pub file: String,
    pub line: Option<u64>,
    /// The `_record` that the row would have had, if it broke a key or a relationship. Other rows
    /// are set aside before they get a number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub record: Option<u64>,
    pub reasons: Vec<Reason>,
}

/// One constraint that a row breaks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reason {
    pub column: Option<String>,
    pub problem: String,
    /// The wording for those who may not see the column's values, if `problem` names one of its
    /// patterns or bounds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub masked_problem: Option<String>,
}

impl From<&Finding> for Reason {
    fn from(finding: &Finding) -> Self {
        Self {
            column: finding.column.clone(),
            problem: finding.problem.clone(),
            masked_problem: finding
                .quote
                .as_ref()
                .and_then(|quote| quote.masked_problem.clone()),
        }
    }
}
