//! Percentiles and standard deviations, and the rules that keep a single record from showing in
//! them.
//!
//! Those rules need each cell's values, unit by unit. So the engine only counts the rows that have
//! each value, and the figures are worked out here, alike on every engine.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use arrow::array::Array;
use arrow::datatypes::{Float64Type, Int64Type};
use icelock_base::Result;
use icelock_contracts::show_cell;
use icelock_disclosure::{Contributions, Judge, Rules};
use icelock_lakehouse::{QueryFailure, Sql};

use super::reader::as_numbers;
use super::{FigureOutcome, too_large};
use crate::inquiry::{CellKey, Figure, Inquiry, Term};
use crate::permit::Plan;
use crate::run::Answer;

/// A percentile is released only as a value that this many units share, unless `min_units` is
/// lower.
const SHARING_UNITS: u64 = 3;

/// This many values take about as much memory as one group, and count as one towards the limit.
const VALUES_PER_GROUP: u64 = 10;

/// A metric that is a percentile or a standard deviation.
pub struct Statistic {
    pub metric: String,
    /// This is `None` for a standard deviation.
    pub percent: Option<u64>,
    /// The SQL of a row's value, which is null if the row does not contribute.
    pub value: String,
}

/// The rows of one cell that have one value and one unit.
#[derive(Clone, Copy)]
struct Observation {
    value: f64,
    unit: Option<u32>,
    rows: u64,
}

/// The values of one cell, in ascending order.
struct Distribution {
    observations: Vec<Observation>,
    each_row_is_a_unit: bool,
    rules: Rules,
}

/// The values of a cell's dimensions.
type Key = Vec<Option<String>>;

/// Fills in an answer's percentiles and standard deviations, or the reasons for withholding them.
pub(crate) fn compute(
    sql: &Sql,
    plan: &Plan<'_>,
    max_groups: u64,
    answer: &mut Answer,
) -> Result<(), QueryFailure> {
    for value in BTreeSet::from_iter(plan.statistics.iter().map(|statistic| &statistic.value)) {
        let finest = read_observations(sql, plan, value, max_groups)?;

        // A total has the values of all the cells that agree with it in its other dimensions.
        let mut parts = HashMap::<CellKey, Vec<&[Observation]>>::new();
        for totalled in BTreeSet::from_iter(answer.rows.iter().map(|(key, _)| key.totalled)) {
            for (key, observations) in &finest {
                let is_totalled =
                    |dimension: usize| totalled.unbounded_shr(dimension as u32) & 1 == 1;
                let values = key
                    .iter()
                    .enumerate()
                    .map(|(dimension, value)| value.clone().filter(|_| !is_totalled(dimension)));
                parts
                    .entry(CellKey {
                        totalled,
                        values: values.collect(),
                    })
                    .or_default()
                    .push(observations);
            }
        }

        for (row, (key, figures)) in answer.rows.iter_mut().enumerate() {
            let Some(parts) = parts.get(key) else {
                continue;
            };
            let distribution = Distribution::new(parts.concat(), &plan.inquiry);
            for (index, metric) in plan.metrics.iter().enumerate() {
                let statistic = plan
                    .statistics
                    .iter()
                    .find(|statistic| statistic.metric == metric.name && statistic.value == *value);
                let figure = match statistic.map(|statistic| statistic.percent) {
                    Some(Some(percent)) => distribution.percentile(percent),
                    Some(None) => distribution.standard_deviation(),
                    None => continue,
                };
                match figure {
                    Ok(figure) => figures[index] = Some(format!("{figure:?}")),
                    Err(outcome) => answer.refusals.push((row, index, outcome)),
                }
            }
        }
    }
    Ok(())
}

fn read_observations(
    sql: &Sql,
    plan: &Plan<'_>,
    value: &str,
    max_groups: u64,
) -> Result<BTreeMap<Key, Vec<Observation>>, QueryFailure> {
    let width = plan.inquiry.dimensions.len();
    let mut inquiry = Inquiry {
        figures: vec![Figure {
            sql: "count(*)".to_owned(),
            measures: Vec::new(),
        }],
        totals: false,
        ..plan.inquiry.clone()
    };
    for sql in std::iter::once(value).chain(plan.inquiry.unit.as_deref()) {
        inquiry.dimensions.push(Term {
            sql: sql.to_owned(),
            lookup: None,
        });
    }
    let names =
        Vec::from_iter((0..=inquiry.dimensions.len()).map(|column| format!("_column {column}")));

    let mut cells = BTreeMap::<Key, Vec<Observation>>::new();
    let mut unit_numbers = HashMap::new();
    let mut room = max_groups.saturating_mul(VALUES_PER_GROUP);
    sql.run(&inquiry.sql(&names, &plan.table.name), |batch| {
        room = room
            .checked_sub(batch.num_rows() as u64)
            .ok_or_else(|| too_large("max_groups"))?;
        let values = as_numbers::<Float64Type>(batch.column(width))?;
        let counts = as_numbers::<Int64Type>(batch.column(batch.num_columns() - 1))?;
        for row in (0..batch.num_rows()).filter(|row| values.is_valid(*row)) {
            let key = batch.columns()[..width]
                .iter()
                .map(|column| show_cell(column, row))
                .collect::<Result<Key>>()?;
            let mut unit = None;
            if plan.inquiry.unit.is_some()
                && let Some(name) = show_cell(batch.column(width + 1), row)?
            {
                let next = unit_numbers.len() as u32;
                unit = Some(*unit_numbers.entry(name).or_insert(next));
            }
            cells.entry(key).or_default().push(Observation {
                value: values.value(row),
                unit,
                rows: counts.value(row).unsigned_abs(),
            });
        }
        Ok(())
    })?;
    Ok(cells)
}

impl Distribution {
    fn new(mut observations: Vec<Observation>, inquiry: &Inquiry) -> Self {
        observations.sort_by(|a, b| a.value.total_cmp(&b.value));
        Self {
            observations,
            each_row_is_a_unit: inquiry.unit.is_none(),
            rules: inquiry.rules,
        }
    }

    /// Returns a percentile, rounded no more than is needed for a few units to share it.
    fn percentile(&self, percent: u64) -> Result<f64, FigureOutcome> {
        let [below, above, exact] = self.interpolate(percent);
        if !exact.is_finite() {
            return Err(FigureOutcome::Unfit("a value is not a finite number"));
        }
        let min_units = self.rules.min_units;
        if min_units == 1 {
            return Ok(exact);
        }

        let has_full_tails = self.units(|_| true) * percent.min(100 - percent) >= min_units * 100
            && self.units(|value| value <= exact) >= min_units
            && self.units(|value| value >= exact) >= min_units;
        if !has_full_tails {
            return Err(FigureOutcome::Unfit(
                "too few units lie on one side of the percentile",
            ));
        }

        let sharing = SHARING_UNITS.min(min_units);
        if [below, above]
            .iter()
            .all(|own| self.units(|value| value == *own) >= sharing)
        {
            return Ok(exact);
        }
        // Rounding by more than the middle half of the values spans would make the figure useless.
        let [.., lower_quartile] = self.interpolate(25);
        let [.., upper_quartile] = self.interpolate(75);
        for (step, decimals) in steps_up_to(upper_quartile - lower_quartile) {
            let multiple = (exact / step).round();
            if self.units(|value| (value / step).round() == multiple) >= sharing {
                // Adding zero turns a negative zero into a plain one.
                return Ok(format!("{:.decimals$}", multiple * step)
                    .parse()
                    .unwrap_or(f64::NAN)
                    + 0.0);
            }
        }
        Err(FigureOutcome::Unfit(
            "too few units have a value near the percentile",
        ))
    }

    /// Returns the sample's standard deviation, unless a few units make up most of the variance.
    /// Their values would then follow from it and the average.
    fn standard_deviation(&self) -> Result<f64, FigureOutcome> {
        let rows = self.rows() as f64;
        let mean = self
            .observations
            .iter()
            .map(|own| own.value * own.rows as f64)
            .sum::<f64>()
            / rows;
        let mut squares = 0.0;
        let mut shares = Contributions::default();
        for Observation { value, unit, rows } in self.observations.iter().copied() {
            let square = (value - mean).powi(2);
            squares += square * rows as f64;
            if self.each_row_is_a_unit {
                let largest = vec![square; icelock_disclosure::MOST_DOMINANT.min(rows as usize)];
                shares.add_rows(0, rows, square * rows as f64, &largest);
            } else {
                shares.add_to_unit(0, unit, square * rows as f64);
            }
        }

        let deviation = (squares / (rows - 1.0)).sqrt();
        if !deviation.is_finite() {
            return Err(FigureOutcome::Unfit(
                "there is only one value, or one is not a finite number",
            ));
        }
        let is_constant = self
            .observations
            .windows(2)
            .all(|pair| pair[0].value == pair[1].value);
        if is_constant && self.rules.min_units > 1 {
            return Err(FigureOutcome::Unfit(
                "all the values are equal, so each would show",
            ));
        }
        let judge = Judge {
            rules: self.rules,
            shares: &shares,
            counted: None,
        };
        match judge.breach(std::iter::once(0)) {
            (Some(breach), _) => Err(FigureOutcome::Sensitive(breach)),
            (None, _) => Ok(deviation),
        }
    }

    /// Returns the two values between which a percentile lies, and the percentile as SQL's
    /// `percentile_cont` defines it.
    fn interpolate(&self, percent: u64) -> [f64; 3] {
        let position = (self.rows() - 1) * percent;
        let below = self.value_at(position / 100);
        let above = self.value_at(position.div_ceil(100));
        [
            below,
            above,
            below + (above - below) * (position % 100) as f64 / 100.0,
        ]
    }

    /// Returns the value of the row that has this many rows before it.
    fn value_at(&self, rank: u64) -> f64 {
        let mut rows = 0;
        let reaches_rank = |own: &&Observation| {
            rows += own.rows;
            rows > rank
        };
        self.observations
            .iter()
            .find(reaches_rank)
            .map_or(f64::NAN, |own| own.value)
    }

    fn rows(&self) -> u64 {
        self.observations.iter().map(|own| own.rows).sum()
    }

    /// Returns the number of units that have a value which meets a condition.
    fn units(&self, meets: impl Fn(f64) -> bool) -> u64 {
        let meeting = self.observations.iter().filter(|own| meets(own.value));
        if self.each_row_is_a_unit {
            return meeting.map(|own| own.rows).sum();
        }
        HashSet::<u32>::from_iter(meeting.filter_map(|own| own.unit)).len() as u64
    }
}

/// Returns the steps 1, 2 and 5 times a power of ten, from about a millionth of `limit` up to it.
/// Each comes with its number of decimal places.
fn steps_up_to(limit: f64) -> Vec<(f64, usize)> {
    if !limit.is_normal() {
        return Vec::new();
    }
    let highest = limit.log10().floor() as i32;
    let mut steps = Vec::new();
    for exponent in highest - 6..=highest {
        let decimals = exponent.min(0).unsigned_abs() as usize;
        steps.extend([1.0, 2.0, 5.0].map(|digit| (digit * 10_f64.powi(exponent), decimals)));
    }
    steps.retain(|(step, _)| *step <= limit);
    steps
}
