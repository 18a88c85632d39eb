//! Keeps small counts from being pinned by bounds.
//!
//! A count outside the span cannot be solved for, but it can still have only one possible value.
//! If two withheld cells are known to have rows and add up to 2, each is 1. So the recipient is
//! taken to know which combinations of the dimensions have rows, and a linear program finds how far
//! each small count could then lie from its true value.

mod counts;
mod near;
mod scope;
mod solve;
mod system;

use std::collections::{BTreeSet, HashMap};

use self::counts::{Asked, SmallCount};
pub use self::scope::Scope;
use self::solve::{Leeway, Wanted};
use self::system::System;
use crate::Problem;
use crate::budget::{Budget, TooLarge};
use crate::choose::CellVerdict;
use crate::matrix::Matrix;
use crate::rules::Breach;
use crate::timeline::{History, Timelines};

/// A count that keeps more possible values than this is not worth telling the reviewers about.
pub const WIDE_INTERVAL: u64 = 10;

/// One attempt may spend one of this many shares of the budget. By default that is a few seconds.
const SHARES: u64 = 40;

/// The numbers of releases that are tried in turn, if all of them are too many.
const FEWER_RELEASES: [usize; 2] = [8, 2];

/// What is done about the bounds on small counts. They exist only where the cells are counts of
/// rows, which are whole numbers and never negative.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Bounds {
    #[default]
    Unchecked,
    /// Cells are withheld that would pin a small count.
    Checked,
    /// The narrowest interval that is left is found too.
    CheckedAndMeasured,
}

/// What the check of the bounds has done and found.
#[derive(Default)]
pub struct Bounded {
    /// The rows of the matrix that it has withheld.
    pub withheld_rows: Vec<u32>,
    /// The lowest and the highest possible value of the small count that has the fewest left.
    pub narrowest: Option<[u64; 2]>,
    /// Whether the earlier releases pin a small count by themselves.
    pub was_any_pinned: bool,
    pub scope: Scope,
}

/// A check whose withholding is done.
struct Checked {
    bounded: Bounded,
    counts: Vec<SmallCount>,
    /// The parts of the system that the request touches.
    parts: Vec<System>,
    /// The counts that the earlier releases pin by themselves.
    pinned_already: BTreeSet<usize>,
}

/// Withholds requested cells until each small count can have at least two values, unless the
/// earlier releases alone leave it only one.
///
/// The programs outgrow any budget long before the exact check does. So that they never block a
/// table, a check that does not fit its share of the budget is repeated with fewer releases.
pub fn withhold(
    problem: &Problem<'_>,
    history: &History<'_>,
    timelines: &Timelines<'_>,
    matrix: &mut Matrix,
    budget: &mut Budget,
) -> Result<Bounded, TooLarge> {
    let new_rows = matrix.new_rows();
    let mut attempt = |scope: Scope, budget: &mut Budget| {
        for row in &new_rows {
            matrix.rows[*row as usize].verdict = CellVerdict::New;
        }
        check(problem, history, timelines, scope, matrix, budget)
    };

    if let Ok(checked) = budget.with_share(SHARES, |share| attempt(Scope::Whole, share)) {
        return match problem.bounds {
            Bounds::CheckedAndMeasured => measure(checked, budget),
            _ => Ok(checked.bounded),
        };
    }
    // An interval that was measured against some of the releases would look wider than it is.
    for releases in FEWER_RELEASES {
        let scope = Scope::Newest { releases };
        if let Ok(checked) = budget.with_share(SHARES, |share| attempt(scope, share)) {
            return Ok(checked.bounded);
        }
    }
    Ok(attempt(Scope::Newest { releases: 0 }, budget)?.bounded)
}

fn check(
    problem: &Problem<'_>,
    history: &History<'_>,
    timelines: &Timelines<'_>,
    scope: Scope,
    matrix: &mut Matrix,
    budget: &mut Budget,
) -> Result<Checked, TooLarge> {
    let mut checked = Checked {
        bounded: Bounded::default(),
        counts: counts::find(problem, history, timelines, scope, budget)?,
        parts: Vec::new(),
        pinned_already: BTreeSet::new(),
    };
    let (bounded, counts) = (&mut checked.bounded, &checked.counts);
    bounded.scope = scope;
    if counts.is_empty() {
        return Ok(checked);
    }

    for mut part in scope.system(problem, history, matrix, counts).split() {
        let has_new_row = part
            .equations
            .iter()
            .any(|equation| is_new(matrix, equation.row));
        let has_own_count = part
            .targets
            .iter()
            .any(|target| counts[target.id].asked == Asked::Now);
        if !has_new_row && !has_own_count {
            continue;
        }

        let pinned = pinned_targets(&part, budget)?;
        let earlier = part.narrowed(&|id| pinned.contains(&id), &|row| !is_new(matrix, row));
        let pinned_already = pinned_targets(&earlier, budget)?;
        for &id in pinned.difference(&pinned_already) {
            unpin(&mut part, id, counts[id].rows, matrix, bounded, budget)?;
        }

        bounded.was_any_pinned |= !pinned_already.is_empty();
        checked.pinned_already.extend(pinned_already);
        checked.parts.push(part);
    }
    Ok(checked)
}

/// Finds the narrowest interval that a check has left.
fn measure(checked: Checked, budget: &mut Budget) -> Result<Bounded, TooLarge> {
    let Checked {
        mut bounded,
        counts,
        parts,
        pinned_already,
    } = checked;

    let mut width = WIDE_INTERVAL;
    for mut part in parts {
        // Reviewers are told only of cells that they have seen listed as withheld.
        part.targets
            .retain(|target| counts[target.id].asked != Asked::Never);
        if let Some(target) = part
            .targets
            .iter()
            .find(|target| pinned_already.contains(&target.id))
        {
            width = 0;
            bounded.narrowest = Some([counts[target.id].rows; 2]);
        }
        if let Some((id, leeway)) = solve::search(&part, Wanted::NarrowerThan(width), budget)?.pop()
        {
            width = leeway.width();
            let Leeway { down, up } = leeway;
            bounded.narrowest = Some([counts[id].rows.saturating_sub(down), counts[id].rows + up]);
        }
    }
    Ok(bounded)
}

fn pinned_targets(system: &System, budget: &mut Budget) -> Result<BTreeSet<usize>, TooLarge> {
    let pinned = solve::search(system, Wanted::Pinned, budget)?;
    Ok(pinned.into_iter().map(|(id, _)| id).collect())
}

/// Withholds cells until one count is no longer pinned, and takes them out of `part`. The earlier
/// releases must not pin it by themselves.
///
/// The requested cells are admitted from the largest down, and the one that completes the proof is
/// withheld. So totals outlast their parts.
fn unpin(
    part: &mut System,
    id: usize,
    rows: u64,
    matrix: &mut Matrix,
    bounded: &mut Bounded,
    budget: &mut Budget,
) -> Result<(), TooLarge> {
    loop {
        let mut is_pinned = |keeps: &dyn Fn(usize) -> bool| {
            Ok(!pinned_targets(&part.narrowed(&|other| other == id, keeps), budget)?.is_empty())
        };
        if !is_pinned(&|_| true)? {
            return Ok(());
        }

        let mut new_rows = Vec::from_iter(part.equations.iter().map(|equation| equation.row));
        new_rows.retain(|row| is_new(matrix, *row));
        new_rows.sort_by_key(|row| (std::cmp::Reverse(matrix.rows[*row].table_rows), *row));
        let rank: HashMap<usize, usize> = new_rows.iter().copied().zip(0..).collect();
        let is_among_first =
            |row: usize, count: usize| rank.get(&row).is_none_or(|rank| *rank < count);

        let needed = fewest_that_pin(new_rows.len(), |count| {
            is_pinned(&|row| is_among_first(row, count))
        })?;

        // The same search over the earlier releases finds one without which the proof fails.
        let release_of = |row: usize| matrix.rows[row].release;
        let releases = part
            .equations
            .iter()
            .filter_map(|equation| release_of(equation.row))
            .max();
        let releases_needed = fewest_that_pin(releases.map_or(0, |last| last + 1), |count| {
            is_pinned(&|row| {
                is_among_first(row, needed) && release_of(row).is_none_or(|release| release < count)
            })
        })?;

        let row = new_rows[needed.checked_sub(1).ok_or(TooLarge)?];
        matrix.rows[row].verdict = CellVerdict::Withheld {
            with: BTreeSet::from_iter(releases_needed.checked_sub(1)),
            reveals: Breach::Pinned { rows },
        };
        bounded.withheld_rows.push(row as u32);
        part.equations.retain(|equation| equation.row != row);
    }
}

/// Returns the lowest count for which `pins` holds. It must hold for `all`.
fn fewest_that_pin(
    all: usize,
    mut pins: impl FnMut(usize) -> Result<bool, TooLarge>,
) -> Result<usize, TooLarge> {
    if all == 0 || pins(0)? {
        return Ok(0);
    }
    let mut too_few = 0;
    let mut enough = all;
    while too_few + 1 < enough {
        let middle = too_few.midpoint(enough);
        if pins(middle)? {
            enough = middle;
        } else {
            too_few = middle;
        }
    }
    Ok(enough)
}

fn is_new(matrix: &Matrix, row: usize) -> bool {
    matrix.rows[row].verdict == CellVerdict::New
}
