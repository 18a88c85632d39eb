//! Probes: counts that are taken beside a request's figures, to find out what sort of figures those
//! are. No probe's result leaves the site.

use icelock_disclosure::Breach;

use super::FigureOutcome;
use crate::inquiry::{Figure, Inquiry, Revealed, Total};
use crate::permit::Plan;
use crate::run::Answer;

/// A further aggregate that is computed for each cell.
pub struct Probe {
    /// The index of the figure that the probe is about.
    figure: usize,
    purpose: Purpose,
    sql: String,
}

enum Purpose {
    /// The probe finds out whether the figure's measure with this index is a flag. It gives the
    /// number of values if all are zeros and ones, and otherwise -1.
    FindFlag(usize),
    /// The probe gives the number of distinct values that a filter leaves out.
    CountLeftOut,
}

/// Returns the probes that a plan needs, always in the same order. It needs none if a single unit
/// may be shown anyway.
pub fn for_plan(plan: &Plan<'_>) -> Vec<Probe> {
    let mut probes = Vec::new();
    if plan.inquiry.rules.min_units < 2 {
        return probes;
    }

    for (figure, (metric, Figure { measures, .. })) in
        plan.metrics.iter().zip(&plan.inquiry.figures).enumerate()
    {
        for (index, measure) in measures.iter().enumerate() {
            let Some(value) = &measure.value else {
                continue;
            };
            let other_values =
                format!("count(CASE WHEN ({value}) <> 0 AND ({value}) <> 1 THEN 1 END)");
            let sql = format!("CASE WHEN {other_values} = 0 THEN count({value}) ELSE -1 END");
            probes.push(Probe {
                figure,
                purpose: Purpose::FindFlag(index),
                sql,
            });
        }
        for (_, sql) in plan
            .left_out
            .iter()
            .filter(|(name, _)| *name == metric.name)
        {
            probes.push(Probe {
                figure,
                purpose: Purpose::CountLeftOut,
                sql: sql.clone(),
            });
        }
    }
    probes
}

/// Returns the plan's own query, with a further figure for each probe.
pub fn query_with_probes(plan: &Plan<'_>, probes: &[Probe]) -> String {
    let mut inquiry = plan.inquiry.clone();
    let mut names = plan.headings();
    for (figure, metric) in inquiry.figures.iter_mut().zip(&plan.metrics) {
        if metric.agg.is_statistic() {
            // This only keeps the place of a figure that is worked out afterwards.
            figure.sql = "max(CAST(NULL AS DOUBLE))".to_owned();
        }
    }
    for (number, probe) in probes.iter().enumerate() {
        inquiry.figures.push(Figure {
            sql: probe.sql.clone(),
            measures: Vec::new(),
        });
        names.push(format!("_probe {number}"));
    }
    inquiry.sql(&names, &plan.table.name)
}

/// Marks a sum or an average as a flag if any cell that is large enough to leave has only zeros and
/// ones.
pub(crate) fn mark_flags(plan: &Plan<'_>, answer: &Answer, inquiry: &mut Inquiry) {
    let min_units = inquiry.rules.min_units.cast_signed();
    for (number, probe) in for_plan(plan).into_iter().enumerate() {
        let Purpose::FindFlag(index) = probe.purpose else {
            continue;
        };
        let measure = &mut inquiry.figures[probe.figure].measures[index];
        measure.is_flag = answer
            .probe_results
            .iter()
            .any(|row| row[number] >= min_units);

        // If no cell has any other value, the sum is exactly a count of the rows that have a one.
        if let Some([ones, _]) = measure.flag_conditions()
            && answer.probe_results.iter().all(|row| row[number] >= 0)
        {
            measure.reveals.push(Revealed {
                total: Total::Counting,
                among: Some(ones),
            });
        }
    }
}

/// Withholds each distinct count that takes in all the values of its cell, or all but a few.
pub(super) fn withhold_nearly_all(
    plan: &Plan<'_>,
    probe_results: &[Vec<i64>],
    outcomes: &mut [Vec<FigureOutcome>],
) {
    for (number, probe) in for_plan(plan).into_iter().enumerate() {
        let Purpose::CountLeftOut = probe.purpose else {
            continue;
        };
        for (results, row_outcomes) in probe_results.iter().zip(outcomes.iter_mut()) {
            let others = results[number].unsigned_abs();
            let outcome = &mut row_outcomes[probe.figure];
            if outcome.is_released() && others < plan.inquiry.rules.min_units {
                *outcome = FigureOutcome::Sensitive(Breach::NearlyAll { others });
            }
        }
    }
}
