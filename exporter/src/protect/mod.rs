//! Disclosure control: no figure leaves that is sensitive, or that would let a sensitive one be
//! worked out.
//!
//! `docs/disclosure.md` states the guarantee and the method. These are the steps, and the modules
//! that take them:
//!
//! 1. `history` loads the table's release history from the ledger.
//! 2. `groups` splits the table's rows into the finest groups that any of those releases, or this
//!    request, tells apart. It reads the rows through `source`, `reader` and `matcher`, and
//!    `purged` adds the rows that are gone.
//! 3. `cells` works out which groups make up each cell.
//! 4. `judges` and `probes` withhold each figure that is sensitive by itself.
//! 5. `cross_check` withholds each figure that would reveal a sensitive one together with other
//!    figures.
//! 6. `explain` tells the reviewers what was withheld, and why.

mod cells;
mod cross_check;
mod explain;
mod groups;
mod history;
mod judges;
mod matcher;
pub mod probes;
mod purged;
mod reader;
mod source;

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use icelock_base::{Check, Error, Report, Result};
use icelock_disclosure::{Breach, Budget, TooLarge};

pub use self::cells::Cells;
use self::cells::Splits;
use self::cross_check::CrossCheck;
use self::explain::Explainer;
pub use self::groups::Groups;
pub use self::history::{PastRelease, ReleasedCells};
use crate::inquiry::{CellKey, Inquiry};
use crate::permit::Plan;
use crate::run::Answer;
use crate::{Exporter, Sheet};

/// The text that stands for a dimension's value in a total.
pub const ALL: &str = "(all)";

/// The most cells for which the reviewers are told why a figure was withheld.
const MAX_EXPLAINED_CELLS: usize = 1000;

/// A result from which all that must be withheld is gone. Only this can be frozen.
pub struct Protected {
    sheet: Sheet,
    /// The type of each of the sheet's columns.
    column_types: Vec<DataType>,
    /// The first cells that lost a figure. Each row has a cell's dimensions, and the reason.
    withheld: Sheet,
    released_cells: ReleasedCells,
}

/// What disclosure control has decided about one figure.
#[derive(Clone)]
enum FigureOutcome {
    /// The figure may leave.
    Released,
    /// No row contributes to the figure, so there is nothing to release.
    Empty,
    /// The figure fails one of the rules for a single figure.
    Sensitive(Breach),
    /// The figure is a distinct count of this many values, which is below the threshold.
    FewValues(u64),
    /// The figure would reveal a sensitive one when combined with others.
    WouldReveal {
        /// The indexes, in the release history, of the releases that it would be combined with.
        with: BTreeSet<usize>,
        /// The rule that the revealed figure fails.
        breach: Breach,
    },
}

/// What disclosure control has decided about a whole answer.
struct Outcomes {
    /// For each row of the answer, the outcome of each figure.
    by_row: Vec<Vec<FigureOutcome>>,
    /// The breach of each sensitive figure that the earlier releases already give away.
    exposed: Vec<Breach>,
}

impl Protected {
    /// Returns the rows that may leave.
    pub fn sheet(&self) -> &Sheet {
        &self.sheet
    }

    pub fn column_types(&self) -> &[DataType] {
        &self.column_types
    }

    /// Returns the first cells that lost a figure, and why. Only reviewers see these.
    pub fn withheld(&self) -> &Sheet {
        &self.withheld
    }

    /// Returns the cells against which later exports must be protected.
    pub fn released_cells(&self) -> &ReleasedCells {
        &self.released_cells
    }

    /// Protects the answer to a plan's query, and records the check in `report`. `inquiry` is the
    /// plan's inquiry, with what the probes and the release history have shown about its measures.
    pub(crate) fn new(
        exporter: &Exporter<'_>,
        plan: &Plan<'_>,
        inquiry: &Inquiry,
        answer: Answer,
        groups: &Groups,
        history: &[PastRelease],
        report: &mut Report,
    ) -> Result<Self> {
        let mut budget = Budget::of(exporter.site.exports.max_steps);
        let outcomes = decide_outcomes(plan, inquiry, &answer, groups, history, &mut budget)?;

        let mut protected = Self::without_rows(plan, inquiry, answer.column_types);
        let mut explainer = Explainer::new(plan, history);
        for ((key, figures), row_outcomes) in answer.rows.into_iter().zip(outcomes.by_row) {
            // Every cell is explained, so that the warnings count them all.
            if let Some(reason) = explainer.explain_cell(&row_outcomes)
                && protected.withheld.rows.len() < MAX_EXPLAINED_CELLS
            {
                protected.withheld.rows.push(
                    displayed_values(&key, inquiry)
                        .chain([Some(reason)])
                        .collect(),
                );
            }
            protected.add_row(plan, key, figures, &row_outcomes);
        }

        let detail = format!(
            "{}; nothing that fails those can be worked out from all releases together",
            plan.file.disclosure.describe()
        );
        report.record_check(
            Check::Disclosure,
            detail,
            explainer.into_warnings(&outcomes.exposed),
        );
        Ok(protected)
    }

    fn without_rows(plan: &Plan<'_>, inquiry: &Inquiry, mut column_types: Vec<DataType>) -> Self {
        let dimension_count = plan.dimensions.len();
        if inquiry.totals {
            // With totals, any dimension's column can hold the text `(all)`.
            for column_type in column_types.iter_mut().take(dimension_count) {
                *column_type = DataType::Utf8;
            }
        }

        let headings = plan.headings();
        let mut withheld_headings = headings[..dimension_count].to_vec();
        withheld_headings.push("why".to_owned());

        Self {
            sheet: Sheet {
                columns: headings,
                rows: Vec::new(),
            },
            column_types,
            withheld: Sheet {
                columns: withheld_headings,
                rows: Vec::new(),
            },
            released_cells: ReleasedCells::new(inquiry.clone(), Vec::new()),
        }
    }

    /// Adds a cell with those of its figures that may leave. A cell that has none is left out.
    fn add_row(
        &mut self,
        plan: &Plan<'_>,
        key: CellKey,
        figures: Vec<Option<String>>,
        outcomes: &[FigureOutcome],
    ) {
        let is_released: Vec<bool> = outcomes.iter().map(FigureOutcome::is_released).collect();
        if !is_released.contains(&true) {
            return;
        }

        let mut row = Vec::with_capacity(key.values.len() + figures.len());
        row.extend(displayed_values(&key, &plan.inquiry));
        for ((figure, outcome), metric) in figures.into_iter().zip(outcomes).zip(&plan.metrics) {
            if !outcome.is_released() {
                row.push(None);
            } else if let Some(base) = plan.file.disclosure.round
                && metric.agg.is_count_or_sum()
            {
                row.push(figure.map(|figure| rounded(&figure, base)));
            } else {
                row.push(figure);
            }
        }

        self.sheet.rows.push(row);
        self.released_cells.cells.push((key, is_released));
    }
}

impl FigureOutcome {
    fn is_released(&self) -> bool {
        matches!(self, Self::Released)
    }
}

/// Checks each figure of an answer alone, and then together with the other figures and the release
/// history.
fn decide_outcomes(
    plan: &Plan<'_>,
    inquiry: &Inquiry,
    answer: &Answer,
    groups: &Groups,
    history: &[PastRelease],
    budget: &mut Budget,
) -> Result<Outcomes> {
    let over_budget = |TooLarge| too_large("max_steps");

    let earlier = history.iter().map(|past| &past.released.inquiry);
    let comparable = earlier.filter(|other| {
        other
            .measures()
            .any(|measure| inquiry.is_comparable_with(measure))
    });
    let splits = Splits::new(groups, comparable.chain([inquiry]), budget).map_err(over_budget)?;
    let groups_by_cell = groups.cells_in(splits.of(inquiry), inquiry);

    let mut cells: Vec<(&CellKey, &[u32])> = Vec::new();
    for (key, _) in &answer.rows {
        let cell: &[u32] = match groups_by_cell.get(key) {
            Some(cell) => cell.as_slice(),
            // The row is a total over no rows.
            None if groups_by_cell.is_empty() => &[],
            None => {
                let file = &plan.file.source.name;
                return Err(Error::invalid(format!(
                    "{file}: a dimension gives another value each time"
                ))
                .hint("use nothing random in it"));
            }
        };
        cells.push((key, cell));
    }

    let mut by_row: Vec<Vec<FigureOutcome>> = Vec::with_capacity(cells.len());
    for &(_, cell) in &cells {
        by_row.push(
            inquiry
                .figures
                .iter()
                .map(|figure| groups.check_alone(inquiry, figure, cell))
                .collect(),
        );
    }
    probes::withhold_nearly_all(plan, &answer.probe_results, &mut by_row);

    let cross_check = CrossCheck {
        groups,
        inquiry,
        history,
        splits: &splits,
        cells: &cells,
    };
    let exposed = cross_check
        .withhold(&mut by_row, budget)
        .map_err(over_budget)?;
    Ok(Outcomes { by_row, exposed })
}

/// Returns the values of a cell's dimensions as a release shows them. A total has [`ALL`], and a
/// real value that could be mistaken for that gets one more pair of brackets.
pub(crate) fn displayed_values<'a>(
    key: &'a CellKey,
    inquiry: &'a Inquiry,
) -> impl Iterator<Item = Option<String>> + 'a {
    key.values.iter().enumerate().map(|(index, value)| {
        if !inquiry.totals {
            return value.clone();
        }
        if (key.totalled >> index) & 1 == 1 {
            return Some(ALL.to_owned());
        }
        match value {
            Some(value) if value.contains(ALL) && value.trim_matches(['(', ')']) == "all" => {
                Some(format!("({value})"))
            }
            _ => value.clone(),
        }
    })
}

/// Rounds a figure to the nearest multiple of `base`, with halves going away from zero. It works on
/// the digits where it can, because a sum can have more of them than a float keeps.
fn rounded(figure: &str, base: u64) -> String {
    /// Numbers below this leave room for the arithmetic in an `i128`.
    const EXACT_LIMIT: u128 = 1 << 120;

    let (whole, fraction) = figure.split_once('.').unwrap_or((figure, ""));
    if let Ok(number) = whole.parse::<i128>()
        && number.unsigned_abs() < EXACT_LIMIT
        && fraction.bytes().all(|digit| digit.is_ascii_digit())
    {
        // Counting in halves keeps the one thing that matters about the fraction: whether it
        // reaches a half.
        let halves = number.abs() * 2 + i128::from(fraction >= "5");
        let base = i128::from(base);
        let magnitude = (halves + base) / (2 * base) * base;
        // The sign comes from the text, because the whole part of -0.5 parses as 0.
        let signed = if whole.starts_with('-') {
            -magnitude
        } else {
            magnitude
        };
        return signed.to_string();
    }

    let Ok(number) = figure.parse::<f64>() else {
        return String::new();
    };
    let base = base as f64;
    ((number / base).round() * base).to_string()
}

/// Returns the refusal of a request that exceeds a limit. `setting` names the limit.
pub(crate) fn too_large(setting: &str) -> Error {
    Error::refused(
        "this request and the table's earlier releases are too large to be checked against \
         each other",
    )
    .hint(format!(
        "ask for fewer dimensions, or for those of earlier releases; withdraw exports that are \
         not needed; or, under [exports], have `{setting}` raised or old releases listed in \
         `forget`"
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn rounding_is_exact_and_takes_halves_away_from_zero() {
        for (figure, rounded) in [
            ("12", "10"),
            ("12.49", "10"),
            ("12.50", "15"),
            ("-12.5", "-15"),
            ("-0.2", "0"),
            ("1e3", "1000"),
            ("18446744073709551613", "18446744073709551615"),
        ] {
            assert_eq!(super::rounded(figure, 5), rounded);
        }
    }
}
