//! States what a recipient is taken to know, as a system of equations.

use std::collections::{BTreeSet, HashSet};

use super::counts::SmallCount;
use super::system::{Equation, System, Target};
use crate::Problem;
use crate::choose::CellVerdict;
use crate::matrix::Matrix;
use crate::timeline::History;

/// How much the check of the bounds has taken into account.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Scope {
    /// Every release and every small count.
    #[default]
    Whole,
    /// The request, this many of the newest releases, and the small counts that were asked for.
    Newest { releases: usize },
}

impl Scope {
    /// Returns the scope that takes less into account.
    #[must_use]
    pub fn narrower(self, other: Self) -> Self {
        match (self, other) {
            (Self::Whole, scope) | (scope, Self::Whole) => scope,
            (Self::Newest { releases }, Self::Newest { releases: others }) => Self::Newest {
                releases: releases.min(others),
            },
        }
    }

    /// Returns the system of this scope, with a variable for each group.
    pub(super) fn system(
        self,
        problem: &Problem<'_>,
        history: &History<'_>,
        matrix: &Matrix,
        counts: &[SmallCount],
    ) -> System {
        let oldest = self.oldest_release(matrix);
        let mut equations = Vec::new();
        for (row, cell) in matrix.rows.iter().enumerate() {
            let is_held = match cell.release {
                Some(release) => release >= oldest,
                None => cell.verdict == CellVerdict::New,
            };
            if is_held {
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
        let mut system = System {
            slack: problem.rows.to_vec(),
            equations,
            targets: targets.collect(),
        };
        match self {
            Self::Whole => system.slack = slack_of_groups(problem, history),
            Self::Newest { .. } => keep_one_row_of_each_class(&mut system),
        }
        system
    }

    fn oldest_release(self, matrix: &Matrix) -> usize {
        let Self::Newest { releases } = self else {
            return 0;
        };
        let all = BTreeSet::from_iter(matrix.rows.iter().filter_map(|row| row.release));
        let newest = all.into_iter().rev().take(releases);
        newest.min().unwrap_or(usize::MAX)
    }
}

/// Makes the recipient sure of one row in each set of groups that the system does not tell apart.
/// They hold only these cells, so they know nothing of the dimensions that split such a set further.
fn keep_one_row_of_each_class(system: &mut System) {
    let mut seen = HashSet::new();
    let classes = system.classes();
    for (slack, class) in system.slack.iter_mut().zip(classes) {
        if *slack > 0 && seen.insert(class) {
            *slack -= 1;
        }
    }
    system.merge_equal_variables();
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
