//! Withholding cells until no sensitive vector is left in the span.

use std::collections::{BTreeSet, HashMap, HashSet};

use crate::span::Span;
use crate::threats::{self, Threat};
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

/// One row of the matrix: a cell, however often it was told or is asked for.
struct Row<'a> {
    cell: &'a [u32],
    size: u64,
    release: Option<usize>,
    verdict: Verdict,
}

pub fn choose(problem: &Problem<'_>, budget: &mut Budget) -> Result<Outcome, TooLarge> {
    let all = problem
        .told
        .iter()
        .map(|(release, cell)| (Some(*release), cell))
        .chain(problem.asked.iter().map(|cell| (None, cell)));
    let (mut rows, mut seen) = (Vec::new(), HashSet::new());
    for (release, cell) in all.filter(|(_, cell)| seen.insert(*cell)) {
        let size = cell.iter().map(|group| problem.rows[*group as usize]).sum();
        rows.push(Row { cell, size, release, verdict: if release.is_some() { Verdict::Known } else { Verdict::New } });
    }
    rows.sort_by_key(|row| row.cell.len());
    let new = |rows: &[Row<'_>]| {
        Vec::from_iter((0..rows.len() as u32).filter(|row| rows[*row as usize].verdict == Verdict::New))
    };

    let mut span = Span::of(rows.iter().map(|row| row.cell), problem.rows.len(), budget)?;
    let (mut after, before) = (span.probe(budget)?, span.probe_without(&new(&rows), budget)?);
    let known = Vec::from_iter(new(&rows).into_iter().filter(|row| before.weigh(rows[*row as usize].cell).is_zero()));
    known.iter().for_each(|row| rows[*row as usize].verdict = Verdict::Known);
    span.remove(&known, budget)?;

    let threats::Found { mut threats, exposed } = threats::find(problem, &span, [&after, &before], budget)?;
    threats.sort_by_key(|threat| threat.plus.len() + threat.minus.len());
    // Where other cells can stand in for one that was withheld, its threat is still there in the next round.
    while !threats.is_empty() {
        let withheld = withhold(&threats, &span, &mut rows, budget)?;
        span.remove(&withheld, budget)?;
        after = span.probe(budget)?;
        threats.retain(|threat| after.weigh(&threat.plus) == after.weigh(&threat.minus));
    }
    // One that the rest gives away hides nothing.
    let useless = rows.iter_mut().filter(|row| row.verdict != Verdict::Known && after.weigh(row.cell).is_zero());
    useless.for_each(|row| row.verdict = Verdict::New);

    let verdicts = HashMap::<_, _>::from_iter(rows.into_iter().map(|row| (row.cell, row.verdict)));
    Ok(Outcome { verdicts: problem.asked.iter().map(|cell| verdicts[&cell[..]].clone()).collect(), exposed })
}

/// For each threat, one of the cells that it is derived from: one without a stand-in, that serves many threats, and is small.
fn withhold(threats: &[Threat], span: &Span, rows: &mut [Row<'_>], budget: &mut Budget) -> Result<Vec<u32>, TooLarge> {
    let (deriver, dependency) = (span.deriver(budget)?, span.dependency(budget)?);
    let (mut derivations, mut uses) = (Vec::new(), vec![0_u64; rows.len()]);
    for threat in threats {
        let used = deriver.rows_for(&threat.plus, &threat.minus, budget)?;
        let with = BTreeSet::from_iter(used.iter().filter_map(|row| rows[*row as usize].release));
        let own =
            Vec::from_iter(used.into_iter().map(|row| row as usize).filter(|row| rows[*row].verdict == Verdict::New));
        budget.keep(own.len() / 10)?;
        own.iter().for_each(|row| uses[*row] += 1);
        derivations.push((own, Verdict::Withheld { with, reveals: threat.breach }));
    }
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
