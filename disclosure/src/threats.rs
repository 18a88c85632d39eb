//! The sensitive vectors that would lie in the span if all that is asked for left.
//!
//! There are far too many sensitive ones to keep, so each is weighed as it is met, and judged only if it weighs nothing.

use std::collections::HashSet;
use std::ops::{Add, Sub};

use crate::field::Number;
use crate::span::{Probe, Span};
use crate::timeline::{History, Signed, Timeline, Timelines};
use crate::{Breach, Budget, Cell, Problem, TooLarge};

pub struct Threat {
    /// None is taken away, unless it is the change from one snapshot or cell to another.
    pub groups: Vec<Signed>,
    pub breach: Breach,
}

pub struct Found {
    pub threats: Vec<Threat>,
    /// Those that the earlier releases give away already.
    pub exposed: Vec<Breach>,
}

#[derive(Clone, Copy, Default)]
struct Weight {
    /// Nothing if it is in the span of all cells.
    after: Number,
    /// Nothing if it is in the span of the earlier ones.
    before: Number,
    /// Equal only for equal vectors.
    name: Number,
    rows: i64,
}

struct Search<'a> {
    problem: &'a Problem<'a>,
    history: &'a History<'a>,
    weights: Vec<Weight>,
    /// Groups that are sensitive alone. A set with none of these is safe, and so is each part of it.
    is_doubtful: Vec<bool>,
    /// Some rows have taken the place of others.
    has_corrections: bool,
    judged: HashSet<Number>,
    found: Found,
    budget: &'a mut Budget,
}

pub fn find(
    problem: &Problem<'_>,
    history: &History<'_>,
    timelines: &Timelines<'_>,
    span: &Span,
    [after, before]: [&Probe; 2],
    budget: &mut Budget,
) -> Result<Found, TooLarge> {
    let weight = |(group, rows): (usize, &u64)| Weight {
        after: after.0[group],
        before: before.0[group],
        name: Number::random(),
        rows: rows.cast_signed(),
    };
    let has_corrections = history.has_corrections();
    let is_doubtful = |group| {
        has_corrections
            || problem.judges.iter().any(|judge| !judge.is_additive() || judge.breach([group].into_iter()).0.is_some())
    };
    let mut search = Search {
        problem,
        history,
        weights: problem.rows.iter().enumerate().map(weight).collect(),
        is_doubtful: (0..problem.rows.len() as u32).map(is_doubtful).collect(),
        has_corrections,
        judged: HashSet::from([Number::ZERO]),
        found: Found { threats: Vec::new(), exposed: Vec::new() },
        budget,
    };
    // A group that is in no cell has no value for these metrics, or lies outside all that was asked for.
    let mut groups = Vec::from_iter((0..problem.rows.len() as u32).filter(|group| !span.column(*group).is_empty()));
    let cells = search.cells(timelines)?;
    search.differences(&cells, timelines)?;
    groups.sort_unstable_by_key(|group| span.column(*group));
    for finest in groups.chunk_by(|a, b| span.column(*a) == span.column(*b)) {
        search.consider(search.weigh(finest), || finest.iter().map(|group| (*group, true)))?;
    }
    search.groupings(&mut groups, 0)?;
    Ok(search.found)
}

impl Search<'_> {
    /// Returns each cell that was ever asked for, once.
    fn cells(&mut self, timelines: &Timelines<'_>) -> Result<Vec<(Cell, Weight)>, TooLarge> {
        let Problem { told, untold, asked, .. } = self.problem;
        let mut names = HashSet::from([Number::ZERO]);
        let mut cells = Vec::new();
        {
            let weight_of = timelines.sums(|group| self.weights[group as usize]);
            let all = told.iter().map(|(_, cell)| cell).chain(untold).chain(asked);
            cells.extend(all.map(|cell| (*cell, weight_of(*cell))).filter(|(_, weight)| names.insert(weight.name)));
        }
        for (cell, weight) in &cells {
            self.consider(*weight, || timelines.groups(*cell).map(|group| (group, true)))?;
        }
        Ok(cells)
    }

    /// Two cells are compared if they overlap and differ in little, be they nested or not.
    fn differences(&mut self, cells: &[(Cell, Weight)], timelines: &Timelines<'_>) -> Result<(), TooLarge> {
        let sets = &self.problem.sets;
        let mut holding = vec![Vec::new(); self.weights.len()];
        for (set, groups) in (0_u32..).zip(sets) {
            groups.iter().for_each(|group| holding[*group as usize].push(set));
        }
        // Most cells could be worked out before, and the difference of two such is no news. So each of those is
        // compared only with the few that can be worked out now and could not before.
        let mut all_of_set = vec![Vec::new(); sets.len()];
        let mut new_of_set = vec![Vec::new(); sets.len()];
        for (place, (cell, weight)) in cells.iter().enumerate() {
            all_of_set[cell.set as usize].push(place);
            if weight.after.is_zero() && !weight.before.is_zero() {
                new_of_set[cell.set as usize].push(place);
            }
        }
        let mut compared_with = vec![usize::MAX; cells.len()];
        for (place, (cell, weight)) in cells.iter().enumerate() {
            let candidates = if weight.before.is_zero() { &new_of_set } else { &all_of_set };
            for group in self.safe_part(timelines.groups(*cell)) {
                self.budget.spend(holding[group as usize].len())?;
                for other in holding[group as usize].iter().flat_map(|set| &candidates[*set as usize]) {
                    self.budget.spend(1)?;
                    let (other_cell, other_weight) = cells[*other];
                    let difference = other_weight - *weight;
                    let is_news = difference.after.is_zero() && !difference.before.is_zero();
                    if is_news && compared_with[*other] != place && self.history.has(group, other_cell.snapshot) {
                        compared_with[*other] = place;
                        self.budget.spend(sets[cell.set as usize].len().min(sets[other_cell.set as usize].len()))?;
                        self.consider(difference, || timelines.difference(other_cell, *cell))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// The first few groups of a cell that are safe together, or else all. Another cell that lacks every one of them
    /// differs from it in more than a few units.
    fn safe_part(&self, mut groups: impl Iterator<Item = u32>) -> Vec<u32> {
        let mut part = Vec::new();
        loop {
            let length = part.len();
            part.extend(groups.by_ref().take(length.max(1)));
            let is_safe = || self.problem.judges.iter().all(|judge| judge.breach(part.iter().copied()).0.is_none());
            if part.len() == length || is_safe() {
                return part;
            }
        }
    }

    /// This cell, and those into which each choice of the dimensions from `first` on splits it.
    fn groupings(&mut self, cell: &mut [u32], first: usize) -> Result<(), TooLarge> {
        if cell.len() < 2 || !cell.iter().any(|group| self.is_doubtful[*group as usize]) {
            return Ok(());
        }
        self.over_time(cell)?;
        for (place, values) in self.problem.dimensions.iter().enumerate().skip(first) {
            self.budget.spend(cell.len())?;
            let value = |group: &u32| values[*group as usize];
            if cell.iter().any(|group| value(group) != value(&cell[0])) {
                self.budget.spend(cell.len() * 20)?;
                cell.sort_unstable_by_key(value);
                cell.chunk_by_mut(|a, b| value(a) == value(b)).try_for_each(|part| self.groupings(part, place + 1))?;
            }
        }
        Ok(())
    }

    /// The cell in each snapshot, and its change between any two.
    fn over_time(&mut self, cell: &[u32]) -> Result<(), TooLarge> {
        let timeline = Timeline::of(cell, self.history);
        let mut versions = timeline.sums(|group| self.weights[group as usize]).0;
        self.budget.spend(10 * (timeline.moves_between(0, u32::MAX).len() + cell.len() + versions.len()))?;
        versions.sort_unstable_by_key(|(snapshot, weight)| (weight.after, weight.name, *snapshot));
        versions.dedup_by_key(|(_, weight)| weight.name);
        for alike in versions.chunk_by_mut(|a, b| a.1.after == b.1.after) {
            alike.sort_unstable_by_key(|(snapshot, _)| *snapshot);
            for (place, (later, weight)) in alike.iter().enumerate() {
                self.budget.spend(place)?;
                self.consider(*weight, || timeline.groups_in(*later).map(|group| (group, true)))?;
                for (distance, (earlier, other)) in alike[..place].iter().rev().enumerate() {
                    // What is given away already is only reported, and for that the nearest changes do.
                    if weight.before != other.before || distance == 0 {
                        self.budget.spend(timeline.moves_between(*earlier, *later).len())?;
                        self.consider(*weight - *other, || timeline.difference(*later, *earlier))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// `members` gives its groups, and whether each is added or taken away.
    fn consider<I: Iterator<Item = Signed>>(
        &mut self,
        weight: Weight,
        members: impl Fn() -> I,
    ) -> Result<(), TooLarge> {
        if !weight.after.is_zero() {
            return Ok(());
        }
        let side = |wanted: bool| {
            Vec::from_iter(members().filter(|(_, is_added)| *is_added == wanted).map(|(group, _)| group))
        };
        for judge in &self.problem.judges {
            let (mut breach, mut steps) = judge.breach(members().map(|(group, _)| group));
            if breach.is_none() && self.has_corrections && weight.rows.unsigned_abs() < judge.rules.min_units {
                let (plus, minus) = (side(true), side(false));
                (breach, steps) = (judge.breach_of_change(&plus, &minus), steps + 30 * (plus.len() + minus.len()));
            }
            self.budget.spend(steps)?;
            let Some(breach) = breach else { continue };
            if !self.judged.insert(weight.name.min(-weight.name)) {
                break;
            } else if weight.before.is_zero() {
                self.found.exposed.push(breach);
                break;
            }
            let groups = Vec::from_iter(members());
            self.budget.keep(groups.len())?;
            self.found.threats.push(Threat { groups, breach });
            break;
        }
        Ok(())
    }

    fn weigh(&self, groups: &[u32]) -> Weight {
        groups.iter().fold(Weight::default(), |sum, group| sum + self.weights[*group as usize])
    }
}

impl Add for Weight {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            after: self.after + other.after,
            before: self.before + other.before,
            name: self.name + other.name,
            rows: self.rows + other.rows,
        }
    }
}

impl Sub for Weight {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            after: self.after - other.after,
            before: self.before - other.before,
            name: self.name - other.name,
            rows: self.rows - other.rows,
        }
    }
}
