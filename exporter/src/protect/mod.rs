//! Disclosure control: no figure leaves that is sensitive, or that would let a sensitive one be worked out.

mod across;
mod cells;
mod explain;
mod groups;
mod judges;
mod matcher;
mod memory;
pub mod probes;
mod purged;
mod reader;
mod source;

use std::collections::BTreeSet;

use arrow::datatypes::DataType;
use icelock_base::{Check, Error, Report, Result};
use icelock_disclosure::{Breach, Budget, TooLarge};

use self::cells::Splits;
use self::explain::Explainer;
pub use self::groups::Groups;
pub use self::memory::{ReleasedCells, Remembered};
use crate::inquiry::{Inquiry, Key};
use crate::metrics::Aggregate;
use crate::permit::Plan;
use crate::run::Answer;
use crate::{Exporter, Sheet};

const MOST_EXPLAINED: usize = 1000;
/// Stands for a dimension's value in a total.
pub const ALL: &str = "(all)";

/// A result from which all that must be withheld is gone. Only this can be frozen.
pub struct Protected {
    sheet: Sheet,
    /// Of the sheet's columns.
    kinds: Vec<DataType>,
    /// The first cells that lost a figure, by their dimensions, and why.
    withheld: Sheet,
    told: ReleasedCells,
}

/// Of one figure.
#[derive(Clone)]
enum Fate {
    Leaves,
    /// No row contributes.
    Empty,
    Fails(Breach),
    /// A distinct count is itself below the threshold.
    FewValues(u64),
    WouldReveal {
        with: BTreeSet<usize>,
        breach: Breach,
    },
}

impl Protected {
    /// Returns the rows that may leave.
    pub fn sheet(&self) -> &Sheet {
        &self.sheet
    }

    pub fn column_types(&self) -> &[DataType] {
        &self.kinds
    }

    /// Returns the first cells that lost a figure, and why. Only reviewers see these.
    pub fn withheld(&self) -> &Sheet {
        &self.withheld
    }

    /// Returns the cells against which later exports must be protected.
    pub fn released_cells(&self) -> &ReleasedCells {
        &self.told
    }

    pub(crate) fn of(
        exporter: &Exporter<'_>,
        (plan, inquiry): (&Plan<'_>, &Inquiry),
        answer: Answer,
        groups: &Groups,
        memory: &[Remembered],
        report: &mut Report,
    ) -> Result<Self> {
        let Answer { mut kinds, rows, probed } = answer;
        let (mut budget, refuse) = (Budget::of(exporter.site.exports.max_steps), |TooLarge| too_large("max_steps"));
        let earlier = memory.iter().map(|known| &known.told.inquiry);
        let related = earlier.filter(|one| one.measures().any(|(_, measure)| inquiry.bears_on(measure)));
        let splits = Splits::new(groups, related.chain([inquiry]), &mut budget).map_err(refuse)?;
        let cells = groups.cells_in(splits.of(inquiry), inquiry);
        let cell_of = |key: &Key| match cells.get(key) {
            Some(cell) => Ok(&cell[..]),
            // A total over no rows.
            None if cells.is_empty() => Ok(&[][..]),
            None => {
                Err(Error::invalid(format!("{}: a dimension gives another value each time", plan.file.source.name))
                    .hint("use nothing random in it"))
            }
        };
        let cells = rows.iter().map(|(key, _)| Ok((key, cell_of(key)?))).collect::<Result<Vec<_>>>()?;
        let mut fates = Vec::from_iter(cells.iter().map(|(_, cell)| {
            Vec::from_iter(inquiry.figures.iter().map(|figure| groups.fate_alone(inquiry, figure, cell)))
        }));
        probes::withhold_nearly_all(plan, &probed, &mut fates);
        let exposed =
            across::withhold(groups, inquiry, &splits, &cells, &mut fates, memory, &mut budget).map_err(refuse)?;

        let (headings, dimensions) = (plan.headings(), plan.dimensions.len());
        kinds.iter_mut().take(if inquiry.totals { dimensions } else { 0 }).for_each(|kind| *kind = DataType::Utf8);
        let mut protected = Self {
            withheld: Sheet {
                columns: headings[..dimensions].iter().cloned().chain(["why".to_owned()]).collect(),
                rows: Vec::new(),
            },
            sheet: Sheet { columns: headings, rows: Vec::new() },
            told: ReleasedCells::new(inquiry.clone(), Vec::new()),
            kinds,
        };
        let mut explainer = Explainer::new(plan, memory);
        for ((key, figures), fates) in rows.into_iter().zip(fates) {
            if let Some(why) = explainer.explain(&fates).filter(|_| protected.withheld.rows.len() < MOST_EXPLAINED) {
                protected.withheld.rows.push(shown(&key, inquiry).chain([Some(why)]).collect());
            }
            protected.keep(plan, key, figures, &fates);
        }
        let detail = format!(
            "{}; nothing that fails those can be worked out from all releases together",
            plan.file.disclosure.describe()
        );
        report.record_check(Check::Disclosure, detail, explainer.warnings(&exposed));
        Ok(protected)
    }

    fn keep(&mut self, plan: &Plan<'_>, key: Key, figures: Vec<Option<String>>, fates: &[Fate]) {
        let leaves = Vec::from_iter(fates.iter().map(|fate| matches!(fate, Fate::Leaves)));
        if !leaves.contains(&true) {
            return;
        }
        let figures = figures.into_iter().zip(&leaves).zip(&plan.metrics).map(|((figure, leaves), metric)| {
            let base =
                plan.file.disclosure.round.filter(|_| ![Aggregate::Average, Aggregate::Ratio].contains(&metric.agg));
            figure.filter(|_| *leaves).map(|figure| base.map_or(figure.clone(), |base| rounded(&figure, base)))
        });
        self.sheet.rows.push(shown(&key, &plan.inquiry).chain(figures).collect());
        self.told.cells.push((key, leaves));
    }
}

/// A value that could be taken for a total's gets one more pair of brackets.
pub(crate) fn shown<'a>(key: &'a Key, inquiry: &'a Inquiry) -> impl Iterator<Item = Option<String>> + 'a {
    key.values.iter().enumerate().map(|(place, value)| match value {
        _ if !inquiry.totals => value.clone(),
        _ if key.totalled >> place & 1 == 1 => Some(ALL.to_owned()),
        Some(value) if value.contains(ALL) && value.trim_matches(['(', ')']) == "all" => Some(format!("({value})")),
        _ => value.clone(),
    })
}

/// To the nearest multiple, and a half away from zero. It works on the digits, since a sum can have more than a float keeps.
fn rounded(figure: &str, base: u64) -> String {
    let (whole, fraction) = figure.split_once('.').unwrap_or((figure, ""));
    match whole
        .parse::<i128>()
        .ok()
        .filter(|whole| whole.unsigned_abs() < 1 << 120 && fraction.bytes().all(|digit| digit.is_ascii_digit()))
    {
        Some(number) => {
            let (halves, base) = (number.abs() * 2 + i128::from(fraction >= "5"), i128::from(base));
            ((halves + base) / (2 * base) * base * if whole.starts_with('-') { -1 } else { 1 }).to_string()
        }
        None => figure
            .parse()
            .map_or(String::new(), |number: f64| ((number / base as f64).round() * base as f64).to_string()),
    }
}

pub(crate) fn too_large(setting: &str) -> Error {
    Error::refused("this request and the table's earlier releases are too large to be checked against each other").hint(format!(
        "ask for fewer dimensions, or for those of earlier releases; withdraw exports that are not needed; or, under [exports], have `{setting}` raised or old releases listed in `forget`"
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
