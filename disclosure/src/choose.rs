//! Withholding cells until no sensitive vector is left in the span.

use std::collections::BTreeSet;

use crate::rows::Rows;
use crate::span::Span;
use crate::threats::{self, Threat};
use crate::timeline::{History, Timelines};
use crate::{Breach, Budget, Problem, TooLarge};

pub struct Outcome {
    /// For each cell that was asked for.
    pub verdicts: Vec<Verdict>,
    /// Sensitive vectors that the earlier releases give away already. They block nothing.
    pub exposed: Vec<Breach>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Verdict {
    /// It follows from the earlier releases, so it tells nothing more.
    Known,
    New,
    /// `with` is empty if the other cells that are asked for would do.
    Withheld {
        with: BTreeSet<usize>,
        reveals: Breach,
    },
}

pub fn choose(problem: &Problem<'_>, budget: &mut Budget) -> Result<Outcome, TooLarge> {
    let history = History::of(problem);
    let timelines = Timelines::of(&problem.sets, &history);
    let mut matrix = Rows::of(problem, &timelines, budget)?;

    let mut span = Span::of(matrix.rows.iter().map(|row| &row.entries[..]), problem.rows.len(), budget)?;
    let mut after = span.probe(budget)?;
    let before = span.probe_without(&matrix.new_ones(), budget)?;
    let mut known = matrix.new_ones();
    known.retain(|row| before.weigh(&matrix.rows[*row as usize].entries).is_zero());
    for row in &known {
        matrix.rows[*row as usize].verdict = Verdict::Known;
    }
    span.remove(&known, budget)?;

    let threats::Found { mut threats, exposed } =
        threats::find(problem, &history, &timelines, &span, [&after, &before], budget)?;
    threats.sort_by_key(|threat| threat.groups.len());
    // Where other cells can stand in for one that was withheld, its threat is still there in the next round.
    while !threats.is_empty() {
        let withheld = withhold(&threats, &span, &mut matrix, budget)?;
        span.remove(&withheld, budget)?;
        after = span.probe(budget)?;
        threats.retain(|threat| after.weigh(&threat.groups).is_zero());
    }
    // One that the rest gives away hides nothing.
    for row in &mut matrix.rows {
        if row.verdict != Verdict::Known && after.weigh(&row.entries).is_zero() {
            row.verdict = Verdict::New;
        }
    }
    Ok(Outcome { verdicts: matrix.asked.iter().map(|row| matrix.rows[*row].verdict.clone()).collect(), exposed })
}

/// For each threat, one of the cells that it is derived from: one without a stand-in, that serves many threats, and is small.
fn withhold(threats: &[Threat], span: &Span, matrix: &mut Rows, budget: &mut Budget) -> Result<Vec<u32>, TooLarge> {
    let (deriver, dependency) = (span.deriver(budget)?, span.dependency(budget)?);
    let (mut derivations, mut uses) = (Vec::new(), vec![0_u64; matrix.rows.len()]);
    for threat in threats {
        let combination = deriver.combination_for(&threat.groups, budget)?;
        let with = matrix.releases_in(&combination);
        let mut own = Vec::from_iter(combination.into_iter().map(|(row, _)| row as usize));
        own.retain(|row| matrix.rows[*row].verdict == Verdict::New);
        own.shrink_to_fit();
        budget.keep(own.len() / 10)?;
        own.iter().for_each(|row| uses[*row] += 1);
        derivations.push((own, Verdict::Withheld { with, reveals: threat.breach }));
    }
    let rows = &mut matrix.rows;
    let mut withheld = Vec::new();
    for (own, verdict) in derivations {
        if own.iter().all(|row| rows[*row].verdict == Verdict::New) {
            let cost = |row: &usize| (!dependency[*row].is_zero(), rows[*row].size / uses[*row].pow(2), *row);
            // The earlier releases alone do not give a threat away, so each has a cell to withhold.
            let row = own.into_iter().min_by_key(cost).ok_or(TooLarge)?;
            rows[row].verdict = verdict;
            withheld.push(row as u32);
        }
    }
    Ok(withheld)
}
