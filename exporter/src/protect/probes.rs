//! Counts that are taken beside a request's figures, to find out what sort of figures those are. None of them leaves.

use icelock_disclosure::Breach;

use super::Fate;
use crate::inquiry::{Figure, Inquiry, Revealed, Total};
use crate::permit::Plan;
use crate::run::Answer;

pub struct Probe {
    figure: usize,
    purpose: Purpose,
    sql: String,
}

enum Purpose {
    /// For this measure of the figure. It gives the number of values if all are zeros and ones, and otherwise -1.
    FindFlag(usize),
    /// It gives the number of distinct values that a filter leaves out.
    CountLeftOut,
}

/// There are none where a single unit may be shown anyway.
pub fn of(plan: &Plan<'_>) -> Vec<Probe> {
    let mut probes = Vec::new();
    if plan.inquiry.rules.min_units < 2 {
        return probes;
    }
    for (figure, (metric, Figure { measures, .. })) in plan.metrics.iter().zip(&plan.inquiry.figures).enumerate() {
        for (place, measure) in measures.iter().enumerate() {
            let Some(value) = &measure.value else { continue };
            let others = format!("count(CASE WHEN ({value}) <> 0 AND ({value}) <> 1 THEN 1 END)");
            let sql = format!("CASE WHEN {others} = 0 THEN count({value}) ELSE -1 END");
            probes.push(Probe { figure, purpose: Purpose::FindFlag(place), sql });
        }
        for (_, sql) in plan.left_out.iter().filter(|(name, _)| *name == metric.name) {
            probes.push(Probe { figure, purpose: Purpose::CountLeftOut, sql: sql.clone() });
        }
    }
    probes
}

/// The plan's own query, with a further figure for each probe.
pub fn query(plan: &Plan<'_>, probes: &[Probe]) -> String {
    let mut inquiry = plan.inquiry.clone();
    let mut names = plan.headings();
    for (number, probe) in probes.iter().enumerate() {
        inquiry.figures.push(Figure { sql: probe.sql.clone(), measures: Vec::new() });
        names.push(format!("_probe {number}"));
    }
    inquiry.sql(&names, &plan.table.name)
}

/// A sum or an average is a flag if any cell that is large enough to leave has only zeros and ones.
pub(crate) fn mark_flags(plan: &Plan<'_>, answer: &Answer, inquiry: &mut Inquiry) {
    let min_units = inquiry.rules.min_units.cast_signed();
    for (number, probe) in of(plan).into_iter().enumerate() {
        let Purpose::FindFlag(place) = probe.purpose else { continue };
        let measure = &mut inquiry.figures[probe.figure].measures[place];
        measure.is_flag = answer.probed.iter().any(|row| row[number] >= min_units);
        if let Some([ones, _]) = measure.ones_and_zeros()
            && answer.probed.iter().all(|row| row[number] >= 0)
        {
            measure.reveals.push(Revealed { total: Total::Counting, among: Some(ones) });
        }
    }
}

/// Withholds each distinct count that takes in all the values of its cell, or all but a few.
pub(super) fn withhold_nearly_all(plan: &Plan<'_>, probed: &[Vec<i64>], fates: &mut [Vec<Fate>]) {
    for (number, probe) in of(plan).into_iter().enumerate() {
        for (row, fates) in probed.iter().zip(&mut *fates) {
            let others = row[number].unsigned_abs();
            if matches!((&probe.purpose, &fates[probe.figure]), (Purpose::CountLeftOut, Fate::Leaves))
                && others < plan.inquiry.rules.min_units
            {
                fates[probe.figure] = Fate::Fails(Breach::NearlyAll { others });
            }
        }
    }
}
