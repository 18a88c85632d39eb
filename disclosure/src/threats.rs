//! The sensitive vectors that would lie in the span if all that is asked for left.
//!
//! There are far too many sensitive ones to keep, so each is weighed as it is met, and judged only if it weighs nothing.

use std::collections::{HashMap, HashSet};
use std::ops::{Add, Sub};

use crate::field::Number;
use crate::span::{Probe, Span};
use crate::{Breach, Budget, Cell, Problem, TooLarge};

/// `plus` less `minus`. The latter is empty unless it is the change from one snapshot or cell to another.
pub struct Threat {
    pub plus: Cell,
    pub minus: Cell,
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
    let is_within = |a: &[bool], b: &[bool]| a.iter().zip(b).all(|(a, b)| a <= b);
    let has_corrections =
        problem.presences.iter().any(|a| problem.presences.iter().any(|b| !is_within(a, b) && !is_within(b, a)));
    let is_doubtful = |group| {
        has_corrections
            || problem.judges.iter().any(|judge| !judge.is_additive() || judge.breach([group].into_iter()).0.is_some())
    };
    let mut search = Search {
        problem,
        weights: problem.rows.iter().enumerate().map(weight).collect(),
        is_doubtful: (0..problem.rows.len() as u32).map(is_doubtful).collect(),
        has_corrections,
        judged: HashSet::from([Number::ZERO]),
        found: Found { threats: Vec::new(), exposed: Vec::new() },
        budget,
    };
    let cells = Vec::from_iter(problem.told.iter().map(|(_, cell)| cell).chain(&problem.untold).chain(&problem.asked));
    // A group that is in no cell has no value for these metrics, or lies outside all that was asked for.
    let mut groups = Vec::from_iter((0..problem.rows.len() as u32).filter(|group| !span.rows_of(*group).is_empty()));
    search.cells_and_differences(&cells)?;
    groups.sort_unstable_by_key(|group| span.rows_of(*group));
    for finest in groups.chunk_by(|a, b| span.rows_of(*a) == span.rows_of(*b)) {
        search.consider(search.weigh(finest), || finest.iter().map(|group| (*group, true)))?;
    }
    search.groupings(&mut groups, 0)?;
    Ok(search.found)
}

impl Search<'_> {
    /// Two cells are compared if they overlap and differ in little, be they nested or not.
    fn cells_and_differences(&mut self, cells: &[&Cell]) -> Result<(), TooLarge> {
        let (mut weighed, mut names) = (Vec::new(), HashSet::new());
        weighed
            .extend(cells.iter().map(|cell| (*cell, self.weigh(cell))).filter(|(_, weight)| names.insert(weight.name)));
        let mut holding = vec![Vec::new(); self.weights.len()];
        for (place, (cell, weight)) in weighed.iter().enumerate() {
            self.consider(*weight, || cell.iter().map(|group| (*group, true)))?;
            cell.iter().for_each(|group| holding[*group as usize].push(place as u32));
        }
        let mut compared_with = vec![usize::MAX; weighed.len()];
        for (place, (cell, weight)) in weighed.iter().enumerate() {
            // A cell that lacks the whole of a safe part of this one differs from it in more than a few units.
            let is_safe = |length: &usize| {
                self.problem.judges.iter().all(|judge| judge.breach(cell[..*length].iter().copied()).0.is_none())
            };
            let part = std::iter::successors(Some(1), |length| Some(length * 2))
                .take_while(|length| *length < cell.len())
                .find(is_safe);
            for group in &cell[..part.unwrap_or(cell.len())] {
                self.budget.spend(holding[*group as usize].len())?;
                for other in holding[*group as usize].iter().map(|other| *other as usize) {
                    let (other_cell, difference) = (weighed[other].0, weighed[other].1 - *weight);
                    if difference.after.is_zero()
                        && !difference.before.is_zero()
                        && std::mem::replace(&mut compared_with[other], place) != place
                    {
                        self.budget.spend(cell.len().min(other_cell.len()))?;
                        self.consider(difference, || apart(other_cell, cell))?;
                    }
                }
            }
        }
        Ok(())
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
        let Problem { presence, presences, .. } = *self.problem;
        let snapshots = presences.first().map_or(0, Vec::len);
        let mut by_presence = HashMap::<u32, Weight>::new();
        for run in cell.chunk_by(|a, b| presence[*a as usize] == presence[*b as usize]) {
            let weight = by_presence.entry(presence[run[0] as usize]).or_default();
            *weight = *weight + self.weigh(run);
        }
        // The last stands for no snapshot, so that a cell itself is one more change.
        let mut versions = Vec::from_iter((0..=snapshots).map(|snapshot| (snapshot, Weight::default())));
        for (presence, weight) in &by_presence {
            let present = versions.iter_mut().zip(&presences[*presence as usize]).filter(|(_, is_in)| **is_in);
            present.for_each(|((_, sum), _)| *sum = *sum + *weight);
        }
        self.budget.spend(10 * cell.len() + snapshots * (by_presence.len() + 10))?;
        versions.sort_unstable_by_key(|(_, weight)| (weight.after, weight.name));
        versions.dedup_by_key(|(_, weight)| weight.name);
        let is_in =
            |group: u32, snapshot: usize| presences[presence[group as usize] as usize].get(snapshot) == Some(&true);
        for alike in versions.chunk_by_mut(|a, b| a.1.after == b.1.after) {
            alike.sort_unstable_by_key(|(snapshot, _)| *snapshot);
            for (place, (later, weight)) in alike.iter().enumerate() {
                for (distance, (earlier, other)) in alike[..place].iter().rev().enumerate() {
                    // What is given away already is only reported, and for that the nearest changes do.
                    if weight.before != other.before || distance == 0 || *later == snapshots {
                        self.budget.spend(cell.len())?;
                        let changed = || cell.iter().filter(|group| is_in(**group, *later) != is_in(**group, *earlier));
                        self.consider(*weight - *other, || changed().map(|group| (*group, is_in(*group, *later))))?;
                    }
                }
            }
        }
        Ok(())
    }

    /// `members` gives its groups, and whether each is added or taken away.
    fn consider<I: Iterator<Item = (u32, bool)>>(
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
            let (plus, minus) = (side(true), side(false));
            self.budget.keep(plus.len() + minus.len())?;
            self.found.threats.push(Threat { plus, minus, breach });
            break;
        }
        Ok(())
    }

    fn weigh(&self, groups: &[u32]) -> Weight {
        groups.iter().fold(Weight::default(), |sum, group| sum + self.weights[*group as usize])
    }
}

/// The groups that are in just one of two cells, and whether that is the first.
fn apart<'a>(mut first: &'a [u32], mut second: &'a [u32]) -> impl Iterator<Item = (u32, bool)> + 'a {
    std::iter::from_fn(move || {
        while !first.is_empty() && first.first() == second.first() {
            (first, second) = (&first[1..], &second[1..]);
        }
        let is_first = second.first().is_none_or(|other| first.first().is_some_and(|own| own < other));
        if is_first { &mut first } else { &mut second }.split_off_first().map(|group| (*group, is_first))
    })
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
