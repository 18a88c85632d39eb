//! Sets of groups from snapshot to snapshot.
//!
//! Few groups come or go between two snapshots. Working from those moves, a question that is asked of hundreds of
//! snapshots costs little more than one that is asked once.

use std::ops::{Add, Sub};

use crate::{Cell, Problem};

/// A group, and whether it is added or taken away.
pub type Signed = (u32, bool);

/// When each group comes and goes.
pub struct History<'a> {
    presence: &'a [u32],
    presences: &'a [Vec<bool>],
    /// For each presence, the snapshots in which its rows come, go, come again, and so on.
    moves: Vec<Vec<u32>>,
}

/// One set of groups, in every snapshot.
pub struct Timeline<'a> {
    history: &'a History<'a>,
    groups: &'a [u32],
    /// Each is a snapshot and a group that comes or goes in it, in the order of the snapshots.
    moves: Vec<(u32, u32)>,
}

/// What a set adds up to, from each snapshot on in which it changes.
pub struct Sums<T>(pub Vec<(u32, T)>);

/// The timeline of each of a problem's sets.
pub struct Timelines<'a>(Vec<Timeline<'a>>);

impl<'a> History<'a> {
    pub fn of(problem: &Problem<'a>) -> Self {
        let moves_of = |is_in: &Vec<bool>| {
            let before = std::iter::once(&false).chain(is_in);
            Vec::from_iter((0..).zip(is_in.iter().zip(before)).filter(|(_, (is, was))| is != was).map(|(at, _)| at))
        };
        Self {
            presence: problem.presence,
            presences: problem.presences,
            moves: problem.presences.iter().map(moves_of).collect(),
        }
    }

    pub fn has(&self, group: u32, snapshot: u32) -> bool {
        self.presences[self.presence[group as usize] as usize][snapshot as usize]
    }

    /// Whether some rows have taken the place of others. If not, each presence lies within every longer one.
    pub fn has_corrections(&self) -> bool {
        let mut presences = Vec::from_iter(self.presences);
        presences.sort_by_cached_key(|is_in| is_in.iter().filter(|is_in| **is_in).count());
        presences.windows(2).any(|pair| pair[0].iter().zip(pair[1]).any(|(shorter, longer)| shorter > longer))
    }

    fn moves_of(&self, group: u32) -> &[u32] {
        &self.moves[self.presence[group as usize] as usize]
    }
}

impl<'a> Timeline<'a> {
    pub fn of(groups: &'a [u32], history: &'a History<'a>) -> Self {
        let mut moves = Vec::with_capacity(groups.len());
        for group in groups {
            moves.extend(history.moves_of(*group).iter().map(|snapshot| (*snapshot, *group)));
        }
        moves.sort_by_key(|(snapshot, _)| *snapshot);
        Self { history, groups, moves }
    }

    pub fn groups_in(&self, snapshot: u32) -> impl Iterator<Item = u32> {
        self.groups.iter().copied().filter(move |group| self.history.has(*group, snapshot))
    }

    /// The groups that are in just one of two snapshots, and whether that is the first.
    pub fn difference(&self, first: u32, second: u32) -> impl Iterator<Item = Signed> {
        let earlier = first.min(second);
        self.moves_between(first, second).iter().filter_map(move |(snapshot, group)| {
            let is_in_first = self.history.has(*group, first);
            let is_changed = is_in_first != self.history.has(*group, second);
            // A group can move several times between the two, and is named at the first of those moves.
            let first_move = self.history.moves_of(*group).iter().find(|moved| **moved > earlier);
            (is_changed && first_move == Some(snapshot)).then_some((*group, is_in_first))
        })
    }

    pub fn moves_between(&self, first: u32, second: u32) -> &[(u32, u32)] {
        let after = |snapshot: u32| self.moves.partition_point(|(moved, _)| *moved <= snapshot);
        &self.moves[after(first.min(second))..after(first.max(second))]
    }

    pub fn sums<T>(&self, weight: impl Fn(u32) -> T) -> Sums<T>
    where
        T: Copy + Default + Add<Output = T> + Sub<Output = T>,
    {
        let mut sums = Vec::new();
        let mut sum = T::default();
        for moves in self.moves.chunk_by(|a, b| a.0 == b.0) {
            for (snapshot, group) in moves {
                sum = if self.history.has(*group, *snapshot) { sum + weight(*group) } else { sum - weight(*group) };
            }
            sums.push((moves[0].0, sum));
        }
        Sums(sums)
    }
}

impl<T: Copy + Default> Sums<T> {
    pub fn at(&self, snapshot: u32) -> T {
        let changes = &self.0[..self.0.partition_point(|(from, _)| *from <= snapshot)];
        changes.last().map_or(T::default(), |(_, sum)| *sum)
    }
}

impl<'a> Timelines<'a> {
    pub fn of(sets: &'a [Vec<u32>], history: &'a History<'a>) -> Self {
        Self(sets.iter().map(|groups| Timeline::of(groups, history)).collect())
    }

    /// In ascending order.
    pub fn groups(&self, cell: Cell) -> impl Iterator<Item = u32> {
        self.0[cell.set as usize].groups_in(cell.snapshot)
    }

    /// The groups that are in just one of two cells, and whether that is the first.
    pub fn difference(&self, first: Cell, second: Cell) -> Box<dyn Iterator<Item = Signed> + '_> {
        if first.set == second.set {
            return Box::new(self.0[first.set as usize].difference(first.snapshot, second.snapshot));
        }
        let mut first = self.groups(first).peekable();
        let mut second = self.groups(second).peekable();
        Box::new(std::iter::from_fn(move || {
            while first.peek().is_some() && first.peek() == second.peek() {
                first.next();
                second.next();
            }
            let is_first = second.peek().is_none_or(|other| first.peek().is_some_and(|own| own < other));
            let group = if is_first { first.next() } else { second.next() };
            Some((group?, is_first))
        }))
    }

    /// Gives what any cell adds up to.
    pub fn sums<T, W: Fn(u32) -> T>(&self, weight: W) -> impl Fn(Cell) -> T + use<T, W>
    where
        T: Copy + Default + Add<Output = T> + Sub<Output = T>,
    {
        let sums = Vec::from_iter(self.0.iter().map(|timeline| timeline.sums(&weight)));
        move |cell| sums[cell.set as usize].at(cell.snapshot)
    }
}
