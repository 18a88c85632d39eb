//! How sets of groups change from snapshot to snapshot.
//!
//! Few groups enter or leave the table between two snapshots. By working from those changes, a
//! question about hundreds of snapshots costs little more than a question about one.

use std::ops::{Add, Sub};

use crate::{Cell, Problem};

/// A group, and whether it is added (`true`) or subtracted (`false`).
pub type SignedGroup = (u32, bool);

/// The snapshots in which each group enters and leaves the table.
pub struct History<'a> {
    /// Each group's index into `patterns`.
    pattern_of_group: &'a [u32],
    /// Each pattern says, for each snapshot, whether a group is present.
    patterns: &'a [Vec<bool>],
    /// For each pattern, the snapshots in which its groups enter, leave, enter again, and so on.
    changes_of_pattern: Vec<Vec<u32>>,
}

/// One set of groups, in every snapshot.
pub struct Timeline<'a> {
    history: &'a History<'a>,
    groups: &'a [u32],
    /// The changes to the set, in the order of the snapshots.
    changes: Vec<Change>,
}

/// A group that enters or leaves the table in a snapshot.
#[derive(Clone, Copy)]
struct Change {
    snapshot: u32,
    group: u32,
}

/// What a set adds up to over time. Each entry is a snapshot in which the set changes, and the sum
/// from then on.
pub struct Sums<T>(pub Vec<(u32, T)>);

/// The timeline of each of a problem's sets.
pub struct Timelines<'a>(Vec<Timeline<'a>>);

impl<'a> History<'a> {
    pub fn new(problem: &Problem<'a>) -> Self {
        Self {
            pattern_of_group: problem.presence,
            patterns: problem.presences,
            changes_of_pattern: problem
                .presences
                .iter()
                .map(|pattern| snapshots_of_change(pattern))
                .collect(),
        }
    }

    pub fn is_present(&self, group: u32, snapshot: u32) -> bool {
        let pattern = self.pattern_of_group[group as usize];
        self.patterns[pattern as usize][snapshot as usize]
    }

    /// Returns whether some rows have taken the place of others. If none has, each pattern lies
    /// within every longer one.
    pub fn has_corrections(&self) -> bool {
        let mut patterns = Vec::from_iter(self.patterns);
        patterns
            .sort_by_cached_key(|pattern| pattern.iter().filter(|is_present| **is_present).count());
        patterns
            .windows(2)
            .any(|pair| !lies_within(pair[0], pair[1]))
    }

    /// Returns the snapshots in which a group enters or leaves, in ascending order.
    fn changes_of(&self, group: u32) -> &[u32] {
        let pattern = self.pattern_of_group[group as usize];
        &self.changes_of_pattern[pattern as usize]
    }
}

/// Returns the snapshots in which a pattern differs from the snapshot before. Nothing is present
/// before the first.
fn snapshots_of_change(pattern: &[bool]) -> Vec<u32> {
    let mut snapshots = Vec::new();
    let mut was_present = false;
    for (snapshot, &is_present) in pattern.iter().enumerate() {
        if is_present != was_present {
            snapshots.push(snapshot as u32);
        }
        was_present = is_present;
    }
    snapshots
}

/// Returns whether the `longer` pattern is present in every snapshot in which the `shorter` one is.
fn lies_within(shorter: &[bool], longer: &[bool]) -> bool {
    shorter
        .iter()
        .zip(longer)
        .all(|(&is_in_shorter, &is_in_longer)| !is_in_shorter || is_in_longer)
}

impl<'a> Timeline<'a> {
    pub fn new(groups: &'a [u32], history: &'a History<'a>) -> Self {
        let mut changes = Vec::<Change>::with_capacity(groups.len());
        for &group in groups {
            changes.extend(
                history
                    .changes_of(group)
                    .iter()
                    .map(|&snapshot| Change { snapshot, group }),
            );
        }
        changes.sort_by_key(|change| change.snapshot);
        Self {
            history,
            groups,
            changes,
        }
    }

    /// Returns the groups of the set that are present in a snapshot.
    pub fn groups_in(&self, snapshot: u32) -> impl Iterator<Item = u32> {
        self.groups
            .iter()
            .copied()
            .filter(move |group| self.history.is_present(*group, snapshot))
    }

    /// Returns the set in the `first` snapshot minus the set in the `second`. Groups that are in
    /// both are left out.
    pub fn difference(&self, first: u32, second: u32) -> impl Iterator<Item = SignedGroup> {
        let earlier = first.min(second);
        self.changes_between(first, second)
            .iter()
            .filter_map(move |change| {
                let is_in_first = self.history.is_present(change.group, first);
                let is_in_second = self.history.is_present(change.group, second);

                // A group can change several times between the two snapshots, and is listed at the
                // first of those changes.
                let first_change = self
                    .history
                    .changes_of(change.group)
                    .iter()
                    .find(|snapshot| **snapshot > earlier);
                if is_in_first != is_in_second && first_change == Some(&change.snapshot) {
                    Some((change.group, is_in_first))
                } else {
                    None
                }
            })
    }

    /// Returns how often a group enters or leaves between two snapshots.
    pub fn count_changes_between(&self, first: u32, second: u32) -> usize {
        self.changes_between(first, second).len()
    }

    /// Returns the changes after the earlier of two snapshots, up to and including the later.
    fn changes_between(&self, first: u32, second: u32) -> &[Change] {
        let start = self
            .changes
            .partition_point(|change| change.snapshot <= first.min(second));
        let end = self
            .changes
            .partition_point(|change| change.snapshot <= first.max(second));
        &self.changes[start..end]
    }

    /// Adds up `value_of` over the groups that are present, for each snapshot in which the set
    /// changes.
    pub fn sums<T>(&self, value_of: impl Fn(u32) -> T) -> Sums<T>
    where
        T: Copy + Default + Add<Output = T> + Sub<Output = T>,
    {
        let mut sums = Vec::new();
        let mut sum = T::default();
        for changes in self.changes.chunk_by(|a, b| a.snapshot == b.snapshot) {
            for change in changes {
                if self.history.is_present(change.group, change.snapshot) {
                    sum = sum + value_of(change.group);
                } else {
                    sum = sum - value_of(change.group);
                }
            }
            sums.push((changes[0].snapshot, sum));
        }
        Sums(sums)
    }
}

impl<T: Copy + Default> Sums<T> {
    /// Returns the sum in a snapshot.
    pub fn at(&self, snapshot: u32) -> T {
        let end = self.0.partition_point(|(since, _)| *since <= snapshot);
        match self.0[..end].last() {
            Some((_, sum)) => *sum,
            None => T::default(),
        }
    }
}

impl<'a> Timelines<'a> {
    pub fn new(sets: &'a [Vec<u32>], history: &'a History<'a>) -> Self {
        Self(
            sets.iter()
                .map(|groups| Timeline::new(groups, history))
                .collect(),
        )
    }

    /// Returns the groups of a cell, in ascending order.
    pub fn groups(&self, cell: Cell) -> impl Iterator<Item = u32> {
        self.0[cell.set as usize].groups_in(cell.snapshot)
    }

    /// Returns the `first` cell minus the `second`. Groups that are in both are left out.
    pub fn difference(
        &self,
        first: Cell,
        second: Cell,
    ) -> Box<dyn Iterator<Item = SignedGroup> + '_> {
        if first.set == second.set {
            return Box::new(
                self.0[first.set as usize].difference(first.snapshot, second.snapshot),
            );
        }

        // Both cells list their groups in ascending order, so one merge finds the difference.
        let mut added = self.groups(first).peekable();
        let mut subtracted = self.groups(second).peekable();
        Box::new(std::iter::from_fn(move || {
            while added.peek().is_some() && added.peek() == subtracted.peek() {
                added.next();
                subtracted.next();
            }

            let is_added = match (added.peek(), subtracted.peek()) {
                (Some(next_added), Some(next_subtracted)) => next_added < next_subtracted,
                (None, Some(_)) => false,
                (_, None) => true,
            };
            let group = if is_added {
                added.next()?
            } else {
                subtracted.next()?
            };
            Some((group, is_added))
        }))
    }

    /// Returns a function that gives the sum of `value_of` over the groups of any cell.
    pub fn sums<T, F: Fn(u32) -> T>(&self, value_of: F) -> impl Fn(Cell) -> T + use<T, F>
    where
        T: Copy + Default + Add<Output = T> + Sub<Output = T>,
    {
        let sums_of_set = Vec::from_iter(self.0.iter().map(|timeline| timeline.sums(&value_of)));
        move |cell| sums_of_set[cell.set as usize].at(cell.snapshot)
    }
}
