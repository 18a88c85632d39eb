//! Keeps small counts from being pinned by bounds.
//!
//! A count outside the span cannot be solved for, but it can still have only one possible value.
//! If two withheld cells are known to have rows and add up to 2, each is 1. So the recipient is
//! taken to know which combinations of the dimensions have rows, and a linear program finds how far
//! each small count could then lie from its true value.

mod counts;
mod near;
mod solve;
mod system;

use std::collections::{BTreeSet, HashMap};

use self::counts::{Asked, SmallCount};
use self::solve::{Leeway, Wanted};
use self::system::{Equation, System, Target};
use crate::Problem;
use crate::budget::{Budget, TooLarge};
use crate::choose::CellVerdict;
use crate::matrix::Matrix;
use crate::rules::Breach;
use crate::timeline::{History, Timelines};

/// A count that keeps more possible values than this is not worth telling the reviewers about.
pub const WIDE_INTERVAL: u64 = 10;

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
}

/// Withholds requested cells until each small count can have at least two values, unless the
/// earlier releases alone leave it only one.
pub fn withhold(
    problem: &Problem<'_>,
    history: &History<'_>,
    timelines: &Timelines<'_>,
    matrix: &mut Matrix,
    budget: &mut Budget,
) -> Result<Bounded, TooLarge> {
    let mut bounded = Bounded::default();
    let counts = counts::find(problem, history, timelines, budget)?;
    if counts.is_empty() {
        return Ok(bounded);
    }

    let mut width = WIDE_INTERVAL;
    for mut part in whole_system(problem, history, matrix, &counts).split() {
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
            unpin(&mut part, id, counts[id].rows, matrix, &mut bounded, budget)?;
        }

        bounded.was_any_pinned |= !pinned_already.is_empty();
        if problem.bounds != Bounds::CheckedAndMeasured {
            continue;
        }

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

/// States all that a recipient would know, with a variable for each group.
fn whole_system(
    problem: &Problem<'_>,
    history: &History<'_>,
    matrix: &Matrix,
    counts: &[SmallCount],
) -> System {
    let mut equations = Vec::new();
    for (row, cell) in matrix.rows.iter().enumerate() {
        if cell.release.is_some() || cell.verdict == CellVerdict::New {
            equations.push(Equation {
                row,
                terms: cell.entries.clone(),
            });
        }
    }
    let targets = counts.iter().enumerate().map(|(id, count)| Target {
        id,
        variables: count.groups.clone(),
    });
    System {
        slack: slack_of_groups(problem, history),
        equations,
        targets: targets.collect(),
    }
}

/// Returns, for each group, how many of its rows a recipient cannot be sure of.
///
/// They are sure of one row for each combination of the dimensions, in each snapshot that has any.
/// Tying that row to one particular group credits them with a little more than they know.
fn slack_of_groups(problem: &Problem<'_>, history: &History<'_>) -> Vec<u64> {
    let values_of = |group: u32| {
        problem
            .dimensions
            .iter()
            .map(move |values| values[group as usize])
    };
    let mut groups = Vec::from_iter(0..problem.rows.len() as u32);
    groups.sort_by(|a, b| {
        let larger_first = problem.rows[*b as usize].cmp(&problem.rows[*a as usize]);
        values_of(*a).cmp(values_of(*b)).then(larger_first)
    });

    let snapshots = problem.presences.first().map_or(0, Vec::len) as u32;
    let mut slack = problem.rows.to_vec();
    let mut uncovered = Vec::new();
    for combination in groups.chunk_by(|a, b| values_of(*a).eq(values_of(*b))) {
        uncovered.clear();
        uncovered.extend(0..snapshots);
        for &group in combination {
            let before = uncovered.len();
            uncovered.retain(|snapshot| !history.is_present(group, *snapshot));
            if uncovered.len() < before {
                slack[group as usize] = slack[group as usize].saturating_sub(1);
            }
        }
    }
    slack
}
