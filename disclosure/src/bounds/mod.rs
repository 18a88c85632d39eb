//! Keeps small counts from being pinned by bounds.
//!
//! A count outside the span cannot be solved for, but it can still have only one possible value.
//! If two withheld cells are known to have rows and add up to 2, each is 1. So the recipient is
//! taken to know which combinations of the dimensions have rows, and a linear program finds how far
//! each small count could then lie from its true value.

mod solve;
mod system;

use std::collections::{BTreeSet, HashMap, HashSet};

use self::solve::{Leeway, Wanted};
use self::system::{Equation, System, Target};
use crate::budget::{Budget, TooLarge};
use crate::choose::CellVerdict;
use crate::field::FieldElement;
use crate::matrix::Matrix;
use crate::rules::Breach;
use crate::timeline::{History, Timelines};
use crate::{Cell, Problem};

/// A count that keeps more possible values than this is not worth telling the reviewers about.
pub const WIDE_INTERVAL: u64 = 10;

/// What the check of the bounds has done and found.
#[derive(Default)]
pub struct Bounded {
    /// The rows of the matrix that it has withheld.
    pub withheld_rows: Vec<u32>,
    /// The lowest and the highest possible value of the small count that has the fewest left.
    pub narrowest: Option<[u64; 2]>,
}

/// A cell that was asked for, now or earlier, and that has too few units.
struct SmallCount {
    groups: Vec<u32>,
    rows: u64,
    is_of_this_request: bool,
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
    let counts = small_counts(problem, timelines, budget)?;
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
            .any(|target| counts[target.id].is_of_this_request);
        if !has_new_row && !has_own_count {
            continue;
        }

        for (id, _) in solve::search(&part, Wanted::Pinned, budget)? {
            if !unpin(&mut part, id, counts[id].rows, matrix, &mut bounded, budget)? {
                part.targets.retain(|target| target.id != id);
                width = 0;
                bounded.narrowest = Some([counts[id].rows; 2]);
            }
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

/// Withholds cells until one count is no longer pinned, and takes them out of `part`. Returns false
/// if the earlier releases pin the count by themselves.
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
) -> Result<bool, TooLarge> {
    loop {
        let mut is_pinned = |keeps: &dyn Fn(usize) -> bool| {
            Ok(!solve::search(&part.narrowed(id, keeps), Wanted::Pinned, budget)?.is_empty())
        };
        if !is_pinned(&|_| true)? {
            return Ok(true);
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
        if needed == 0 {
            return Ok(false);
        }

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

        let row = new_rows[needed - 1];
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

/// Returns each distinct cell that has too few units and has not been released.
fn small_counts(
    problem: &Problem<'_>,
    timelines: &Timelines<'_>,
    budget: &mut Budget,
) -> Result<Vec<SmallCount>, TooLarge> {
    let fingerprints = Vec::from_iter(problem.rows.iter().map(|_| FieldElement::random()));
    let fingerprint_of = timelines.sums(|group| fingerprints[group as usize]);
    let mut seen = HashSet::from([FieldElement::ZERO]);
    seen.extend(
        problem
            .released
            .iter()
            .map(|(_, cell)| fingerprint_of(*cell)),
    );

    let (earlier, own) = problem.withheld.split_at(problem.withheld_earlier);
    let own = own
        .iter()
        .chain(&problem.requested)
        .map(|cell| (*cell, true));
    let cells: Vec<(Cell, bool)> = own
        .chain(earlier.iter().map(|cell| (*cell, false)))
        .collect();

    let mut counts = Vec::new();
    for (cell, is_of_this_request) in cells {
        if !seen.insert(fingerprint_of(cell)) {
            continue;
        }
        for judge in &problem.judges {
            let (breach, steps) = judge.breach(timelines.groups(cell));
            budget.spend(steps)?;
            if let Some(Breach::Few { .. }) = breach {
                let groups = Vec::from_iter(timelines.groups(cell));
                let rows = groups
                    .iter()
                    .map(|group| problem.rows[*group as usize])
                    .sum();
                counts.push(SmallCount {
                    groups,
                    rows,
                    is_of_this_request,
                });
                break;
            }
        }
    }
    Ok(counts)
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
