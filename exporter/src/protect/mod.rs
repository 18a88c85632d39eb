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
//! 4. `judges`, `probes` and `statistics` withhold each figure that is sensitive by itself.
//! 5. `cross_check` withholds each figure that would reveal a sensitive one together with other
//!    figures.
//! 6. `explain` and `withheld` tell the reviewers what was withheld, and why.
//!
//! `together` takes each table of a report through steps 3 to 6.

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
pub mod statistics;
pub mod together;
mod unmatched;
mod withheld;

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::DataType;
use icelock_base::{Check, Error, ErrorKind, Finding, Report, Result, text};
use icelock_disclosure::{Bounds, Breach, Budget, TooLarge};

pub use self::cells::Cells;
use self::cells::Splits;
use self::cross_check::{CrossCheck, Residue};
use self::explain::Explainer;
pub use self::groups::Groups;
use self::history::Standing;
pub use self::history::{PastRelease, ReleasedCells};
use self::together::Answered;
pub use self::withheld::{Cost, Withheld};
use crate::Sheet;
use crate::inquiry::{CellKey, Inquiry};
use crate::permit::Plan;

/// The text that stands for a dimension's value in a total.
pub const ALL: &str = "(all)";

/// A result from which all that must be withheld is gone. Only this can be frozen.
pub struct Protected {
    sheet: Sheet,
    /// The type of each of the sheet's columns.
    column_types: Vec<DataType>,
    withheld: Withheld,
    released_cells: ReleasedCells,
}

/// What disclosure control has decided about one figure.
#[derive(Clone)]
pub(crate) enum FigureOutcome {
    /// The figure may leave.
    Released,
    /// No row contributes to the figure, so there is nothing to release.
    Empty,
    /// The figure fails one of the rules for a single figure.
    Sensitive(Breach),
    /// The figure is a distinct count of this many values, which is below the threshold.
    FewValues(u64),
    /// The figure is a percentile or a standard deviation that fails this rule of its own.
    Unfit(&'static str),
    /// The figure would reveal a sensitive one when combined with others.
    WouldReveal {
        /// The indexes, in the release history, of the releases that it would be combined with.
        with: BTreeSet<usize>,
        /// The rule that the revealed figure fails.
        breach: Breach,
    },
}

/// What one table's figures are checked against.
struct Protection<'a> {
    groups: &'a Groups,
    history: &'a [PastRelease],
    budget: Budget,
}

impl Protected {
    /// Returns the rows that may leave.
    pub fn sheet(&self) -> &Sheet {
        &self.sheet
    }

    pub fn column_types(&self) -> &[DataType] {
        &self.column_types
    }

    /// Returns the cells that lost a figure, and why. Only reviewers see these.
    pub fn withheld(&self) -> &Withheld {
        &self.withheld
    }

    /// Returns the cells against which later exports must be protected.
    pub fn released_cells(&self) -> &ReleasedCells {
        &self.released_cells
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
        let withheld = Withheld::new(&headings[..dimension_count]);

        Self {
            sheet: Sheet {
                columns: headings,
                rows: Vec::new(),
            },
            column_types,
            withheld,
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

impl<'a> Protection<'a> {
    fn new(groups: &'a Groups, history: &'a [PastRelease], max_steps: u64) -> Self {
        Self {
            groups,
            history,
            budget: Budget::of(max_steps),
        }
    }

    /// Protects one table, and records the check in `report`, with these further warnings.
    fn protect(
        mut self,
        table: Answered<'_>,
        further_warnings: Vec<Finding>,
        report: &mut Report,
    ) -> Result<Protected> {
        let Answered {
            name,
            plan,
            inquiry,
            answer,
        } = table;
        let keys = Vec::from_iter(answer.rows.iter().map(|(key, _)| key));
        let (outcomes, residue) = self
            .decide(&inquiry, &keys, Bounds::CheckedAndMeasured, |outcomes| {
                probes::withhold_nearly_all(plan, &answer.probe_results, outcomes);
                for (row, figure, refusal) in &answer.refusals {
                    if outcomes[*row][*figure].is_released() {
                        outcomes[*row][*figure] = refusal.clone();
                    }
                }
            })
            .map_err(|error| {
                if error.kind == ErrorKind::Invalid {
                    error.at(&plan.file.source.name)
                } else {
                    error
                }
            })?;

        let mut protected = Protected::without_rows(plan, &inquiry, answer.column_types);
        protected.withheld.narrowest = residue.narrowest;
        let mut explainer = Explainer::new(plan, self.history);
        for ((key, figures), row_outcomes) in answer.rows.into_iter().zip(outcomes) {
            if let Some(reason) = explainer.explain_cell(&row_outcomes) {
                protected.withheld.list_cell(
                    displayed_values(&key, &inquiry)
                        .chain([Some(reason)])
                        .collect(),
                );
                protected.withheld.count_cells(1);
                self.note_costs(&row_outcomes, &mut protected.withheld);
            }
            protected.add_row(plan, key, figures, &row_outcomes);
        }

        let detail = format!(
            "{}{}; nothing that fails those can be worked out from all releases together",
            text::or_blank(name.map(|name| format!("{name}: "))),
            plan.file.disclosure.describe()
        );
        let mut warnings = explainer.into_warnings(&residue);
        for warning in &mut warnings {
            warning.table = name.map(str::to_owned);
        }
        report.record_check(
            Check::Disclosure,
            detail,
            further_warnings.into_iter().chain(warnings),
        );
        Ok(protected)
    }

    /// Returns the cells of an inquiry that could leave.
    fn reserve(mut self, inquiry: Inquiry) -> Result<ReleasedCells> {
        let keys = self.cell_keys(&inquiry)?;
        let (outcomes, _) =
            self.decide(&inquiry, &Vec::from_iter(&keys), Bounds::Checked, |_| {})?;
        let released = outcomes
            .iter()
            .map(|row| row.iter().map(FigureOutcome::is_released).collect());
        Ok(ReleasedCells::new(
            inquiry,
            keys.into_iter().zip(released).collect(),
        ))
    }

    fn cell_keys(&mut self, inquiry: &Inquiry) -> Result<Vec<CellKey>> {
        let cells = self
            .groups
            .cells(inquiry, &mut self.budget)
            .map_err(over_budget)?;
        let mut keys = Vec::from_iter(cells.into_keys());
        keys.sort();
        Ok(keys)
    }

    /// Checks each figure of some cells alone, and then together with the other figures and the
    /// release history. `check_further` applies the rules for a single figure that need its query.
    fn decide(
        &mut self,
        inquiry: &Inquiry,
        keys: &[&CellKey],
        bounds: Bounds,
        check_further: impl FnOnce(&mut [Vec<FigureOutcome>]),
    ) -> Result<(Vec<Vec<FigureOutcome>>, Residue)> {
        let Self {
            groups, history, ..
        } = *self;
        let earlier = history.iter().map(|past| &past.released.inquiry);
        let comparable = earlier.filter(|other| {
            other
                .measures()
                .any(|measure| inquiry.is_comparable_with(measure))
        });
        let splits = Splits::new(groups, comparable.chain([inquiry]), &mut self.budget)
            .map_err(over_budget)?;
        let groups_by_cell = groups.cells_in(splits.of(inquiry), inquiry);

        let mut cells: Vec<(&CellKey, &[u32])> = Vec::new();
        for &key in keys {
            let cell: &[u32] = match groups_by_cell.get(key) {
                Some(cell) => cell.as_slice(),
                // The row is a total over no rows.
                None if groups_by_cell.is_empty() => &[],
                None => {
                    return Err(Error::invalid("a dimension gives another value each time")
                        .hint("use nothing random in it"));
                }
            };
            cells.push((key, cell));
        }

        let mut outcomes: Vec<Vec<FigureOutcome>> = Vec::with_capacity(cells.len());
        for &(_, cell) in &cells {
            outcomes.push(
                inquiry
                    .figures
                    .iter()
                    .map(|figure| groups.check_alone(inquiry, figure, cell))
                    .collect(),
            );
        }
        check_further(&mut outcomes);

        let cross_check = CrossCheck {
            groups,
            inquiry,
            history,
            splits: &splits,
            bounds,
            cells: &cells,
        };
        let residue = cross_check
            .withhold(&mut outcomes, &mut self.budget)
            .map_err(over_budget)?;
        Ok((outcomes, residue))
    }

    /// Counts one cell against each earlier request because of which it lost a figure.
    fn note_costs(&self, outcomes: &[FigureOutcome], withheld: &mut Withheld) {
        let mut causes = BTreeMap::new();
        for outcome in outcomes {
            if let FigureOutcome::WouldReveal { with, .. } = outcome {
                causes.extend(
                    with.iter()
                        .map(|release| &self.history[*release])
                        .map(|past| (&past.id, past.standing)),
                );
            }
        }
        for (id, standing) in causes
            .into_iter()
            .filter(|(_, standing)| *standing != Standing::OfThisRequest)
        {
            withheld.add_cost(Cost {
                request: id.clone(),
                was_pending: standing == Standing::Pending,
                cells: 1,
            });
        }
    }
}

fn over_budget(_: TooLarge) -> Error {
    too_large("max_steps")
}

impl FigureOutcome {
    fn is_released(&self) -> bool {
        matches!(self, Self::Released)
    }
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
