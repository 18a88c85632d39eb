//! The rules for one cell: enough units, and none that dominates.

use std::collections::{HashMap, HashSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const MOST_DOMINANT: usize = 5;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rules {
    pub min_units: u64,
    pub dominance: Option<Dominance>,
    /// A sum fails if, without its two largest units, less is left than this percentage of the largest.
    pub p_percent: Option<u64>,
}

/// A sum fails if its `n` largest units make up `k` percent or more.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Dominance {
    pub n: usize,
    pub k: u64,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Breach {
    Few {
        units: u64,
    },
    Dominated,
    Estimable,
    /// A count takes in its whole group, or all but so many units.
    NearlyAll {
        others: u64,
    },
}

/// What a group's rows are to a count with a filter, or to a sum of zeros and ones.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Counted {
    Yes,
    No,
    /// They have other values, so a sum that takes them in is no count.
    Neither,
}

/// Who contributes how much to each group.
#[derive(Debug, Default)]
pub struct Shares {
    /// If each row is a unit.
    of_rows: Vec<Tally>,
    /// Otherwise. Rows with no unit stand together under `None`, which is not counted.
    of_units: Vec<HashMap<Option<u32>, f64>>,
    has_negatives: bool,
    /// No unit's contribution to any set is larger.
    largest: f64,
    magnitudes: HashMap<Option<u32>, f64>,
    /// Groups that may have any number of units, and so are taken to add none.
    unknown: HashSet<u32>,
    /// No group keeps more units than this. A threshold that is no higher gives the same verdicts.
    cap: Option<usize>,
}

#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    units: u64,
    total: f64,
    /// Largest first.
    top: [f64; MOST_DOMINANT],
}

/// The rules of one metric file, for one of its metrics.
#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub rules: Rules,
    pub shares: &'a Shares,
    /// For each group. With it, the threshold applies to those who are counted and to those who are not.
    pub counted: Option<&'a [Counted]>,
}

impl Rules {
    /// For counts.
    pub fn threshold_only(self) -> Self {
        Self { dominance: None, p_percent: None, ..self }
    }

    fn weigh_values(&self) -> bool {
        self.dominance.is_some() || self.p_percent.is_some()
    }

    fn breach(&self, Tally { units, total, top }: &Tally) -> Option<Breach> {
        // Asked this way round, a total that is not a number is never safe.
        let is_spread = |Dominance { n, k }| top.iter().take(n).sum::<f64>() * 100.0 < k as f64 * total;
        let is_vague = |p| top[0] > 0.0 && (total - top[0] - top[1]) * 100.0 >= p as f64 * top[0];
        if *units < self.min_units {
            Some(Breach::Few { units: *units })
        } else if !self.dominance.is_none_or(is_spread) {
            Some(Breach::Dominated)
        } else {
            (!self.p_percent.is_none_or(is_vague)).then_some(Breach::Estimable)
        }
    }
}

impl Shares {
    pub fn capped(units: usize) -> Self {
        Self { cap: Some(units), ..Self::default() }
    }

    #[inline]
    pub fn is_full(&self, group: u32) -> bool {
        self.cap.is_some_and(|cap| self.of_units.get(group as usize).is_some_and(|units| units.len() > cap))
    }

    #[inline]
    pub fn add_row(&mut self, group: u32, value: f64) {
        match self.of_rows.get_mut(group as usize) {
            // Most rows are not among the largest.
            Some(tally) if value.abs() <= tally.top[MOST_DOMINANT - 1] => {
                (tally.units, tally.total) = (tally.units + 1, tally.total + value.abs());
            }
            _ => self.add_rows(group, 1, value.abs(), &[value.abs()]),
        }
    }

    /// By their number, the sum of their magnitudes, and the [`MOST_DOMINANT`] largest of those.
    pub fn add_rows(&mut self, group: u32, rows: u64, total: f64, top: &[f64]) {
        self.largest = top.iter().copied().fold(self.largest, f64::max);
        let tally = grown(&mut self.of_rows, group);
        (tally.units, tally.total) = (tally.units + rows, tally.total + total);
        top.iter().for_each(|magnitude| tally.rank(*magnitude));
    }

    /// Returns whether the unit is new to the group.
    pub fn add_to_unit(&mut self, group: u32, unit: Option<u32>, value: f64) -> bool {
        let magnitude = self.magnitudes.entry(unit).or_default();
        *magnitude += value.abs();
        (self.largest, self.has_negatives) = (self.largest.max(*magnitude), self.has_negatives || value < 0.0);
        let units = grown(&mut self.of_units, group);
        let known = units.len();
        *units.entry(unit).or_default() += value;
        units.len() > known
    }

    pub fn add_unknown(&mut self, group: u32) {
        self.unknown.insert(group);
    }

    /// The units that contribute to a group. There are none where each row is one.
    pub fn units_of(&self, group: u32) -> impl Iterator<Item = u32> {
        self.of_units.get(group as usize).into_iter().flat_map(|units| units.keys().flatten().copied())
    }

    fn has(&self, group: u32) -> bool {
        self.is_known(group) || self.unknown.contains(&group)
    }

    fn is_known(&self, group: u32) -> bool {
        let group = group as usize;
        self.of_rows.get(group).is_some_and(|tally| tally.units > 0)
            || self.of_units.get(group).is_some_and(|units| !units.is_empty())
    }
}

impl Tally {
    fn of_units(by_unit: &HashMap<Option<u32>, f64>) -> Self {
        // In a fixed order, so that a sum on the very limit is judged alike each time.
        let mut magnitudes = Vec::from_iter(by_unit.values().map(|value| value.abs()));
        magnitudes.sort_unstable_by(f64::total_cmp);
        let mut tally =
            Self { units: by_unit.keys().flatten().count() as u64, total: magnitudes.iter().sum(), ..Self::default() };
        magnitudes.iter().rev().take(MOST_DOMINANT).for_each(|magnitude| tally.rank(*magnitude));
        tally
    }

    fn rank(&mut self, magnitude: f64) {
        if let Some(place) = self.top.iter().position(|ranked| *ranked < magnitude) {
            self.top[place..].rotate_right(1);
            self.top[place] = magnitude;
        }
    }
}

impl Judge<'_> {
    /// It has no say on a set with rows that its metric leaves out. Also returns how many steps it took.
    pub fn breach(&self, groups: impl Iterator<Item = u32>) -> (Option<Breach>, usize) {
        match self.counted {
            Some(counted) => self.breach_of_count(groups, counted),
            None => self.breach_of_rules(groups),
        }
    }

    fn breach_of_count(&self, groups: impl Iterator<Item = u32>, counted: &[Counted]) -> (Option<Breach>, usize) {
        let (mut taken, mut others) = (Vec::new(), Vec::new());
        for group in groups {
            match counted[group as usize] {
                Counted::Yes => taken.push(group),
                Counted::No => others.push(group),
                Counted::Neither => return (None, taken.len() + others.len()),
            }
        }
        let steps = 10 * (taken.len() + others.len());
        if taken.is_empty() {
            return (None, steps);
        }
        let of_others = match self.breach_of_rules(others.iter().copied()).0 {
            Some(Breach::Few { units }) => Some(Breach::NearlyAll { others: units }),
            _ if others.is_empty() => Some(Breach::NearlyAll { others: 0 }),
            _ => None,
        };
        (self.breach_of_rules(taken.into_iter()).0.or(of_others), steps)
    }

    fn breach_of_rules(&self, groups: impl Iterator<Item = u32>) -> (Option<Breach>, usize) {
        let Self { rules, shares, .. } = self;
        let (mut tally, mut by_unit, mut steps) = (Tally::default(), HashMap::<_, f64>::new(), 0);
        for group in groups {
            if !shares.has(group) {
                return (None, steps);
            }
            if let Some(more) = shares.of_rows.get(group as usize) {
                (tally.units, tally.total) = (tally.units + more.units, tally.total + more.total);
                more.top.iter().take_while(|magnitude| **magnitude > 0.0).for_each(|magnitude| tally.rank(*magnitude));
            }
            for (unit, value) in shares.of_units.get(group as usize).into_iter().flatten() {
                *by_unit.entry(*unit).or_insert_with(|| {
                    tally.units += u64::from(unit.is_some());
                    0.0
                }) += value;
                (tally.total, steps) = (tally.total + value, steps + 20);
                if self.is_past_doubt(&tally) {
                    break;
                }
            }
            steps += 10;
            if self.is_past_doubt(&tally) {
                return (None, steps);
            }
        }
        if !by_unit.is_empty() {
            tally = Tally::of_units(&by_unit);
        }
        (rules.breach(&tally).filter(|_| steps > 0), steps)
    }

    /// For a set that passes as a whole, and is the change from one set to another of much the same size. A corrected
    /// row stands on both sides, and must count once, and by its difference.
    pub(crate) fn breach_of_change(&self, plus: &[u32], minus: &[u32]) -> Option<Breach> {
        let is_judged = self.counted.is_none()
            && self.shares.cap.is_none()
            && plus.iter().chain(minus).all(|group| self.shares.has(*group));
        if plus.is_empty() || minus.is_empty() || !is_judged {
            return None;
        } else if self.shares.of_units.is_empty() {
            let rows = |side: &[u32]| {
                side.iter()
                    .filter_map(|group| self.shares.of_rows.get(*group as usize))
                    .map(|tally| tally.units)
                    .sum::<u64>()
            };
            return Some(rows(plus).max(rows(minus)))
                .filter(|units| *units < self.rules.min_units)
                .map(|units| Breach::Few { units });
        }
        let mut by_unit = HashMap::<_, f64>::new();
        for (group, sign) in plus.iter().map(|group| (group, 1.0)).chain(minus.iter().map(|group| (group, -1.0))) {
            for (unit, value) in self.shares.of_units.get(*group as usize).into_iter().flatten() {
                *by_unit.entry(*unit).or_default() += sign * value;
            }
        }
        let tally = Tally::of_units(&by_unit);
        self.rules.breach(&tally).filter(|_| tally.total != 0.0)
    }

    /// Whether a union of safe sets is safe. It is not where one unit's values can cancel each other.
    pub(crate) fn is_additive(&self) -> bool {
        !(self.rules.weigh_values() && self.shares.has_negatives)
    }

    /// Whatever the rest of the set holds.
    fn is_past_doubt(&self, tally: &Tally) -> bool {
        self.is_additive()
            && self.rules.breach(&Tally { top: [self.shares.largest; MOST_DOMINANT], ..*tally }).is_none()
    }
}

fn grown<T: Default>(all: &mut Vec<T>, group: u32) -> &mut T {
    if all.len() <= group as usize {
        all.resize_with(group as usize + 1, T::default);
    }
    &mut all[group as usize]
}
