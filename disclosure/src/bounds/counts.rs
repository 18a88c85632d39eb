//! Lists the small counts that must not be pinned.

use std::collections::HashSet;

use super::Scope;
use crate::Problem;
use crate::budget::{Budget, TooLarge};
use crate::field::FieldElement;
use crate::rules::Breach;
use crate::timeline::{History, Timelines};

/// What a count that no one asked for is charged when it is listed. Their number grows fastest, and
/// paying ahead lets a check that cannot fit its budget give up before it has solved anything.
const STEPS_PER_UNASKED_COUNT: usize = 50_000;

/// A set of groups that has too few units.
pub struct SmallCount {
    pub groups: Vec<u32>,
    pub rows: u64,
    pub asked: Asked,
}

/// When a count was last asked for.
#[derive(Clone, Copy, PartialEq)]
pub enum Asked {
    Now,
    Earlier,
    Never,
}

/// The state of one listing.
struct Listing<'a> {
    problem: &'a Problem<'a>,
    /// Only equal sets of groups have equal sums of these.
    fingerprints: &'a [FieldElement],
    seen: HashSet<FieldElement>,
    counts: Vec<SmallCount>,
    budget: &'a mut Budget,
}

/// Returns each distinct small count that has not been released: the cells that were asked for, and
/// in the whole scope those that any choice of the dimensions would give in the requested snapshot.
pub fn find(
    problem: &Problem<'_>,
    history: &History<'_>,
    timelines: &Timelines<'_>,
    scope: Scope,
    budget: &mut Budget,
) -> Result<Vec<SmallCount>, TooLarge> {
    let fingerprints = Vec::from_iter(problem.rows.iter().map(|_| FieldElement::random()));
    let fingerprint_of = timelines.sums(|group| fingerprints[group as usize]);
    let released = problem
        .released
        .iter()
        .map(|(_, cell)| fingerprint_of(*cell));
    let mut listing = Listing {
        problem,
        fingerprints: &fingerprints,
        seen: released.chain([FieldElement::ZERO]).collect(),
        counts: Vec::new(),
        budget,
    };

    let (earlier, own) = problem.withheld.split_at(problem.withheld_earlier);
    for (cells, asked) in [
        (own, Asked::Now),
        (&problem.requested, Asked::Now),
        (earlier, Asked::Earlier),
    ] {
        for cell in cells {
            listing.add(fingerprint_of(*cell), || timelines.groups(*cell), asked)?;
        }
    }

    if scope == Scope::Whole
        && let Some(cell) = problem.requested.first()
    {
        let mut groups = Vec::from_iter(0..problem.rows.len() as u32);
        groups.retain(|group| history.is_present(*group, cell.snapshot));
        let mut is_small = vec![false; problem.rows.len()];
        for &group in &groups {
            is_small[group as usize] = listing.is_small(|| std::iter::once(group))?;
        }
        listing.add_groupings(&mut groups, 0, &is_small)?;
    }
    Ok(listing.counts)
}

impl Listing<'_> {
    fn add<I: Iterator<Item = u32>>(
        &mut self,
        fingerprint: FieldElement,
        groups: impl Fn() -> I,
        asked: Asked,
    ) -> Result<(), TooLarge> {
        if self.seen.insert(fingerprint) && self.is_small(&groups)? {
            let groups = Vec::from_iter(groups());
            self.budget.spend_on_memory(groups.len())?;
            if asked == Asked::Never {
                self.budget.spend(STEPS_PER_UNASKED_COUNT)?;
            }
            let rows = groups
                .iter()
                .map(|group| self.problem.rows[*group as usize])
                .sum();
            self.counts.push(SmallCount {
                groups,
                rows,
                asked,
            });
        }
        Ok(())
    }

    fn is_small<I: Iterator<Item = u32>>(
        &mut self,
        groups: impl Fn() -> I,
    ) -> Result<bool, TooLarge> {
        for judge in &self.problem.judges {
            let (breach, steps) = judge.breach(groups());
            self.budget.spend(steps)?;
            if let Some(Breach::Few { .. }) = breach {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Adds this set, and the parts into which each choice of the dimensions from `first_dimension`
    /// on splits it.
    fn add_groupings(
        &mut self,
        groups: &mut [u32],
        first_dimension: usize,
        is_small: &[bool],
    ) -> Result<(), TooLarge> {
        let small = groups
            .iter()
            .filter(|group| is_small[**group as usize])
            .count();
        if small == 0 {
            return Ok(());
        }
        // A set that has a large group is large itself.
        if small == groups.len() {
            let fingerprint = groups
                .iter()
                .map(|group| self.fingerprints[*group as usize])
                .sum();
            self.add(fingerprint, || groups.iter().copied(), Asked::Never)?;
        }

        for (dimension, values) in self
            .problem
            .dimensions
            .iter()
            .enumerate()
            .skip(first_dimension)
        {
            self.budget.spend(groups.len() * 20)?;
            let value_of = |group: &u32| values[*group as usize];
            if groups
                .iter()
                .all(|group| value_of(group) == value_of(&groups[0]))
            {
                continue;
            }
            groups.sort_unstable_by_key(|group| (value_of(group), *group));
            for part in groups.chunk_by_mut(|a, b| value_of(a) == value_of(b)) {
                self.add_groupings(part, dimension + 1, is_small)?;
            }
        }
        Ok(())
    }
}
