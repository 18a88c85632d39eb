//! The algorithm in outline: it withholds requested cells until no sensitive vector is left in the
//! span.

use std::collections::BTreeSet;

use crate::matrix::Matrix;
use crate::span::{Probe, Span};
use crate::threats::{self, Threat, ThreatReport};
use crate::timeline::{History, Timelines};
use crate::{Bounds, Breach, Budget, Problem, Scope, TooLarge, bounds};

/// The answer to a [`Problem`].
pub struct Outcome {
    /// One verdict for each requested cell, in the order of the request.
    pub verdicts: Vec<CellVerdict>,
    /// The breach of each sensitive vector that the earlier releases already give away. These block
    /// nothing.
    pub exposed: Vec<Breach>,
    /// The lowest and the highest possible value of the small count that has the fewest left. It is
    /// `None` if each keeps more than [`WIDE_INTERVAL`](crate::WIDE_INTERVAL), or if the scope of
    /// the check was not whole.
    pub narrowest: Option<[u64; 2]>,
    /// Whether the earlier releases pin a small count by themselves.
    pub was_any_pinned: bool,
    /// How much the check of the bounds has taken into account.
    pub bounds_scope: Scope,
}

/// Whether one requested cell may be released.
#[derive(Debug, Clone, PartialEq)]
pub enum CellVerdict {
    /// The cell follows from the earlier releases, so releasing it reveals nothing more.
    Known,
    /// The cell reveals something new, and is safe to release.
    New,
    /// The cell would let a recipient work out a sensitive figure.
    Withheld {
        /// The earlier releases that the recipient would need. It is empty if the other requested
        /// cells are enough.
        with: BTreeSet<usize>,
        /// The rule that the sensitive figure breaks.
        reveals: Breach,
    },
}

/// How a recipient would work out one threat.
struct Derivation {
    /// The rows that the derivation uses and that can still be withheld.
    new_rows: Vec<usize>,
    /// The verdict for the row that is withheld because of this threat.
    verdict: CellVerdict,
}

/// Decides which of the requested cells must be withheld. Fails if the budget runs out first.
pub fn choose_cells_to_withhold(
    problem: &Problem<'_>,
    budget: &mut Budget,
) -> Result<Outcome, TooLarge> {
    let history = History::new(problem);
    let timelines = Timelines::new(&problem.sets, &history);
    let mut matrix = Matrix::new(problem, &timelines, budget)?;

    // One probe tests what a recipient could work out after this request, and the other what they
    // could before it.
    let mut span = Span::new(
        matrix.rows.iter().map(|row| &row.entries[..]),
        problem.rows.len(),
        budget,
    )?;
    let mut probe_after = span.probe(budget)?;
    let probe_before = span.probe_without(&matrix.new_rows(), budget)?;

    let known_rows = mark_known_rows(&mut matrix, &probe_before);
    span.remove(&known_rows, budget)?;

    let ThreatReport {
        mut threats,
        exposed,
    } = threats::find(
        problem,
        &history,
        &timelines,
        &span,
        &probe_after,
        &probe_before,
        budget,
    )?;
    threats.sort_by_key(|threat| threat.groups.len());

    // Where other cells can stand in for one that was withheld, its threat is still there in the
    // next round.
    while !threats.is_empty() {
        let withheld_rows = withhold(&threats, &span, &mut matrix, budget)?;
        span.remove(&withheld_rows, budget)?;
        probe_after = span.probe(budget)?;
        threats.retain(|threat| probe_after.is_in_span(&threat.groups));
    }

    let mut bounded = bounds::Bounded::default();
    if problem.bounds != Bounds::Unchecked {
        bounded = bounds::withhold(problem, &history, &timelines, &mut matrix, budget)?;
        if !bounded.withheld_rows.is_empty() {
            span.remove(&bounded.withheld_rows, budget)?;
            probe_after = span.probe(budget)?;
        }
    }

    // Withholding a cell hides nothing if the remaining cells give it away, so such a cell is
    // released after all.
    for row in &mut matrix.rows {
        if row.verdict != CellVerdict::Known && probe_after.is_in_span(&row.entries) {
            row.verdict = CellVerdict::New;
        }
    }

    let verdicts = matrix
        .requested_rows
        .iter()
        .map(|row| matrix.rows[*row].verdict.clone())
        .collect();
    Ok(Outcome {
        verdicts,
        exposed,
        narrowest: bounded.narrowest,
        was_any_pinned: bounded.was_any_pinned,
        bounds_scope: bounded.scope,
    })
}

/// Marks as known the requested rows that follow from the earlier releases, and returns them.
fn mark_known_rows(matrix: &mut Matrix, probe_before: &Probe) -> Vec<u32> {
    let mut known_rows = matrix.new_rows();
    known_rows.retain(|row| probe_before.is_in_span(&matrix.rows[*row as usize].entries));

    for row in &known_rows {
        matrix.rows[*row as usize].verdict = CellVerdict::Known;
    }
    known_rows
}

/// Withholds, for each threat, one of the cells that it is derived from, and returns their rows.
///
/// It prefers a cell that no others can stand in for, then one that is small and is used by many
/// threats.
fn withhold(
    threats: &[Threat],
    span: &Span,
    matrix: &mut Matrix,
    budget: &mut Budget,
) -> Result<Vec<u32>, TooLarge> {
    let deriver = span.deriver(budget)?;
    let dependency = span.dependency(budget)?;

    let mut derivations = Vec::new();
    let mut use_counts = vec![0_u64; matrix.rows.len()];
    for threat in threats {
        let combination = deriver.combination_for(&threat.groups, budget)?;
        let releases = matrix.releases_in(&combination);

        let mut new_rows = Vec::from_iter(combination.into_iter().map(|(row, _)| row as usize));
        new_rows.retain(|row| matrix.rows[*row].verdict == CellVerdict::New);
        new_rows.shrink_to_fit();
        budget.spend_on_memory(new_rows.len() / 10)?;

        for row in &new_rows {
            use_counts[*row] += 1;
        }
        let verdict = CellVerdict::Withheld {
            with: releases,
            reveals: threat.breach,
        };
        derivations.push(Derivation { new_rows, verdict });
    }

    let rows = &mut matrix.rows;
    let mut withheld_rows = Vec::new();
    for Derivation { new_rows, verdict } in derivations {
        let is_already_broken = new_rows
            .iter()
            .any(|row| rows[*row].verdict != CellVerdict::New);
        if is_already_broken {
            continue;
        }

        let cost = |row: &usize| {
            let has_stand_in = !dependency[*row].is_zero();
            let size_for_its_uses = rows[*row].table_rows / use_counts[*row].pow(2);
            (has_stand_in, size_for_its_uses, *row)
        };
        // The earlier releases alone do not give a threat away, so each threat has a cell to
        // withhold.
        let cheapest = new_rows.into_iter().min_by_key(cost).ok_or(TooLarge)?;
        rows[cheapest].verdict = verdict;
        withheld_rows.push(cheapest as u32);
    }
    Ok(withheld_rows)
}
