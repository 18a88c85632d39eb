//! The rules that make one set of groups sensitive: it must have enough units, and no few of them
//! may dominate it.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The largest `n` that a dominance rule may have, and so the number of largest contributions that
/// are kept.
pub const MOST_DOMINANT: usize = 5;

/// The rules that a figure must pass to be released.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Rules {
    pub min_units: u64,
    pub dominance: Option<Dominance>,
    /// A sum fails if, without its two largest units, less is left than this percentage of the
    /// largest.
    pub p_percent: Option<u64>,
}

/// A sum fails if its `n` largest units make up `k` percent or more.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Dominance {
    pub n: usize,
    pub k: u64,
}

/// The rule that a sensitive figure breaks.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Breach {
    /// Only this many units contribute, which is fewer than `min_units`.
    Few { units: u64 },
    /// The figure fails the dominance rule.
    Dominated,
    /// The figure fails the p% rule, so its second largest unit could estimate the largest.
    Estimable,
    /// A count takes in its whole group, or all but this many units.
    NearlyAll { others: u64 },
    /// The bounds on a count of too few units leave it only this value.
    Pinned { rows: u64 },
    /// The figure was withheld under a rule that no judge knows.
    Guarded,
}

/// Whether a group's rows are counted by a count with a filter, or by a sum of zeros and ones.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Counted {
    Yes,
    No,
    /// The rows have other values than zero and one, so a sum that includes them is not a count.
    Neither,
}

/// The sum of each unit's values. Rows with no unit are kept together under `None`, which does not
/// count as a unit.
type SumsByUnit = HashMap<Option<u32>, f64>;

/// A record of which units contribute how much to each group.
#[derive(Debug, Default)]
pub struct Contributions {
    /// The tally of each group. It is used where each row is a unit.
    row_tallies: Vec<Tally>,
    /// The units of each group. It is used where a column names the unit.
    unit_sums: Vec<SumsByUnit>,
    has_negatives: bool,
    /// An upper bound on any unit's contribution to any set.
    largest_contribution: f64,
    /// The sum of the magnitudes of each unit's values, over all groups.
    unit_magnitudes: SumsByUnit,
    /// The groups that may have any number of units, and so are taken to add none.
    unknown_groups: HashSet<u32>,
    /// The number of units beyond which a group is full. A threshold that is no higher gives the
    /// same verdicts.
    unit_cap: Option<usize>,
}

/// All that the rules need to know about a set.
#[derive(Debug, Clone, Copy, Default)]
struct Tally {
    units: u64,
    /// The sum of the magnitudes of the units' contributions.
    total: f64,
    /// The largest of those magnitudes, in descending order.
    top: [f64; MOST_DOMINANT],
}

/// Applies the rules of one metric file to one of its metrics, to say whether a set of groups is
/// sensitive.
#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub rules: Rules,
    pub shares: &'a Contributions,
    /// Whether each group is counted. If this is set, the threshold applies both to the units that
    /// are counted and to those that are not.
    pub counted: Option<&'a [Counted]>,
}

impl Rules {
    /// Returns the rules without those on the size of contributions, which do not apply to counts.
    pub fn threshold_only(self) -> Self {
        Self {
            dominance: None,
            p_percent: None,
            ..self
        }
    }

    /// Returns whether any rule looks at the size of contributions, and not only at their number.
    fn depends_on_values(&self) -> bool {
        self.dominance.is_some() || self.p_percent.is_some()
    }

    /// Returns the first rule that a tally breaks.
    fn breach(&self, tally: &Tally) -> Option<Breach> {
        if tally.units < self.min_units {
            return Some(Breach::Few { units: tally.units });
        }

        // These ask whether the tally passes, and not whether it fails, so that a total of NaN is
        // never safe.
        if let Some(dominance) = self.dominance
            && !tally.passes_dominance(dominance)
        {
            return Some(Breach::Dominated);
        }
        if let Some(percent) = self.p_percent
            && !tally.passes_p_percent(percent)
        {
            return Some(Breach::Estimable);
        }
        None
    }
}

impl Contributions {
    /// Makes a record in which a group is full once it has more than this many units.
    pub fn capped(units: usize) -> Self {
        Self {
            unit_cap: Some(units),
            ..Self::default()
        }
    }

    /// Returns whether a group has more units than the cap, so that the caller need add no more to
    /// it.
    #[inline]
    pub fn is_full(&self, group: u32) -> bool {
        let Some(cap) = self.unit_cap else {
            return false;
        };
        self.unit_sums
            .get(group as usize)
            .is_some_and(|units| units.len() > cap)
    }

    /// Adds a row that is a unit by itself.
    #[inline]
    pub fn add_row(&mut self, group: u32, value: f64) {
        let magnitude = value.abs();
        match self.row_tallies.get_mut(group as usize) {
            // Most rows are not among the largest.
            Some(tally) if magnitude <= tally.top[MOST_DOMINANT - 1] => {
                tally.units += 1;
                tally.total += magnitude;
            }
            _ => self.add_rows(group, 1, magnitude, &[magnitude]),
        }
    }

    /// Adds rows that are each a unit. They are given by their number, the sum of their magnitudes,
    /// and the [`MOST_DOMINANT`] largest of those magnitudes.
    pub fn add_rows(&mut self, group: u32, rows: u64, total: f64, top: &[f64]) {
        self.largest_contribution = top
            .iter()
            .copied()
            .fold(self.largest_contribution, f64::max);

        let tally = get_or_grow(&mut self.row_tallies, group);
        tally.units += rows;
        tally.total += total;
        for magnitude in top {
            tally.insert_into_top(*magnitude);
        }
    }

    /// Adds a value to a unit's contribution to a group. Returns whether the unit is new to the
    /// group.
    pub fn add_to_unit(&mut self, group: u32, unit: Option<u32>, value: f64) -> bool {
        let magnitude = self.unit_magnitudes.entry(unit).or_default();
        *magnitude += value.abs();
        self.largest_contribution = self.largest_contribution.max(*magnitude);
        self.has_negatives |= value < 0.0;

        let units = get_or_grow(&mut self.unit_sums, group);
        let units_before = units.len();
        *units.entry(unit).or_default() += value;
        units.len() > units_before
    }

    /// Notes that a group contributes, but that its units are not known.
    pub fn add_unknown(&mut self, group: u32) {
        self.unknown_groups.insert(group);
    }

    /// Returns the units that contribute to a group. There are none where each row is a unit.
    pub fn units_of(&self, group: u32) -> impl Iterator<Item = u32> {
        let sums = self.unit_sums.get(group as usize);
        sums.map(HashMap::keys)
            .unwrap_or_default()
            .filter_map(|unit| *unit)
    }

    /// Returns whether the metric takes in a group's rows.
    fn includes(&self, group: u32) -> bool {
        self.has_known_contributions(group) || self.unknown_groups.contains(&group)
    }

    fn has_known_contributions(&self, group: u32) -> bool {
        let group = group as usize;
        self.row_tallies
            .get(group)
            .is_some_and(|tally| tally.units > 0)
            || self
                .unit_sums
                .get(group)
                .is_some_and(|units| !units.is_empty())
    }

    /// Returns the number of rows in these groups, where each row is a unit.
    fn count_rows(&self, groups: &[u32]) -> u64 {
        groups
            .iter()
            .filter_map(|group| self.row_tallies.get(*group as usize))
            .map(|tally| tally.units)
            .sum()
    }

    /// Adds each unit's contribution to these groups, times `sign`, to `sums`.
    fn accumulate_units(&self, groups: &[u32], sign: f64, sums: &mut SumsByUnit) {
        for group in groups {
            let Some(units) = self.unit_sums.get(*group as usize) else {
                continue;
            };
            for (unit, value) in units {
                *sums.entry(*unit).or_default() += sign * value;
            }
        }
    }
}

impl Tally {
    fn from_units(sums: &SumsByUnit) -> Self {
        // The magnitudes are added in a fixed order, so that a sum on the very limit is judged
        // alike each time.
        let mut magnitudes = Vec::from_iter(sums.values().map(|value| value.abs()));
        magnitudes.sort_unstable_by(f64::total_cmp);

        let units = sums.keys().filter(|unit| unit.is_some()).count() as u64;
        let mut tally = Self {
            units,
            total: magnitudes.iter().sum(),
            ..Self::default()
        };
        for magnitude in magnitudes.iter().rev().take(MOST_DOMINANT) {
            tally.insert_into_top(*magnitude);
        }
        tally
    }

    /// Adds the tally of other units.
    fn merge(&mut self, other: &Self) {
        self.units += other.units;
        self.total += other.total;
        for magnitude in other.top.iter().take_while(|magnitude| **magnitude > 0.0) {
            self.insert_into_top(*magnitude);
        }
    }

    /// Keeps a magnitude if it is among the largest.
    fn insert_into_top(&mut self, magnitude: f64) {
        if let Some(position) = self.top.iter().position(|kept| *kept < magnitude) {
            self.top[position..].rotate_right(1);
            self.top[position] = magnitude;
        }
    }

    fn passes_dominance(&self, dominance: Dominance) -> bool {
        let sum_of_largest: f64 = self.top.iter().take(dominance.n).sum();
        sum_of_largest * 100.0 < dominance.k as f64 * self.total
    }

    fn passes_p_percent(&self, percent: u64) -> bool {
        let largest = self.top[0];
        let remainder = self.total - largest - self.top[1];
        largest > 0.0 && remainder * 100.0 >= percent as f64 * largest
    }
}

impl Judge<'_> {
    /// Returns the rule that a set of groups breaks, if any, and the number of steps that it took
    /// to find out.
    ///
    /// A judge finds no breach in a set that has rows which its metric leaves out.
    pub fn breach(&self, groups: impl Iterator<Item = u32>) -> (Option<Breach>, usize) {
        match self.counted {
            Some(counted) => self.breach_of_count(groups, counted),
            None => self.breach_of_rules(groups),
        }
    }

    pub(crate) fn is_sensitive(&self, groups: impl Iterator<Item = u32>) -> bool {
        let (breach, _steps) = self.breach(groups);
        breach.is_some()
    }

    /// Applies the rules first to the groups that a count takes in, and then to those that it
    /// leaves out.
    fn breach_of_count(
        &self,
        groups: impl Iterator<Item = u32>,
        counted: &[Counted],
    ) -> (Option<Breach>, usize) {
        let mut included = Vec::new();
        let mut excluded = Vec::new();
        for group in groups {
            match counted[group as usize] {
                Counted::Yes => included.push(group),
                Counted::No => excluded.push(group),
                Counted::Neither => return (None, included.len() + excluded.len()),
            }
        }

        let steps = 10 * (included.len() + excluded.len());
        if included.is_empty() {
            return (None, steps);
        }

        let (breach_of_included, _) = self.breach_of_rules(included.into_iter());
        if breach_of_included.is_some() {
            return (breach_of_included, steps);
        }

        if excluded.is_empty() {
            return (Some(Breach::NearlyAll { others: 0 }), steps);
        }
        let (breach_of_excluded, _) = self.breach_of_rules(excluded.into_iter());
        if let Some(Breach::Few { units }) = breach_of_excluded {
            return (Some(Breach::NearlyAll { others: units }), steps);
        }
        (None, steps)
    }

    /// Tallies the groups and applies the rules. It stops as soon as the set is certain to be safe.
    fn breach_of_rules(&self, groups: impl Iterator<Item = u32>) -> (Option<Breach>, usize) {
        let mut tally = Tally::default();
        let mut sums = SumsByUnit::new();
        let mut steps = 0;

        for group in groups {
            if !self.shares.includes(group) {
                return (None, steps);
            }

            if let Some(group_tally) = self.shares.row_tallies.get(group as usize) {
                tally.merge(group_tally);
            }
            if let Some(units) = self.shares.unit_sums.get(group as usize) {
                steps += self.tally_units_until_safe(units, &mut tally, &mut sums);
            }
            steps += 10;

            if self.is_certainly_safe(&tally) {
                return (None, steps);
            }
        }

        // Every group costs some steps, so none were taken only for the empty set, which breaks no
        // rule.
        if steps == 0 {
            return (None, steps);
        }
        if !sums.is_empty() {
            tally = Tally::from_units(&sums);
        }
        (self.rules.breach(&tally), steps)
    }

    /// Adds one group's units to a set's running `tally` and `sums`, until the set is certain to be
    /// safe. Returns the number of steps that it took.
    fn tally_units_until_safe(
        &self,
        units: &SumsByUnit,
        tally: &mut Tally,
        sums: &mut SumsByUnit,
    ) -> usize {
        let mut steps = 0;
        for (unit, value) in units {
            let sum = match sums.entry(*unit) {
                Entry::Occupied(entry) => entry.into_mut(),
                Entry::Vacant(entry) => {
                    tally.units += u64::from(unit.is_some());
                    entry.insert(0.0)
                }
            };
            *sum += *value;
            tally.total += *value;
            steps += 20;

            if self.is_certainly_safe(tally) {
                break;
            }
        }
        steps
    }

    /// Judges a vector that passes as a whole, and that is the change from one set to another of
    /// much the same size.
    ///
    /// A corrected row is on both sides. It must count only once, and by its difference.
    pub(crate) fn breach_of_change(&self, added: &[u32], subtracted: &[u32]) -> Option<Breach> {
        let applies = self.counted.is_none()
            && self.shares.unit_cap.is_none()
            && added
                .iter()
                .chain(subtracted)
                .all(|group| self.shares.includes(*group));
        if added.is_empty() || subtracted.is_empty() || !applies {
            return None;
        }

        // Where each row is a unit, old and new rows cannot be matched. At least as many changed as
        // the larger side has.
        if self.shares.unit_sums.is_empty() {
            let units = self
                .shares
                .count_rows(added)
                .max(self.shares.count_rows(subtracted));
            if units < self.rules.min_units {
                return Some(Breach::Few { units });
            }
            return None;
        }

        let mut differences = SumsByUnit::new();
        self.shares.accumulate_units(added, 1.0, &mut differences);
        self.shares
            .accumulate_units(subtracted, -1.0, &mut differences);

        let tally = Tally::from_units(&differences);
        if tally.total == 0.0 {
            // No unit's contribution has changed.
            return None;
        }
        self.rules.breach(&tally)
    }

    /// Returns whether a union of safe sets is always safe. It is not where one unit's values can
    /// cancel each other.
    pub(crate) fn is_additive(&self) -> bool {
        !(self.rules.depends_on_values() && self.shares.has_negatives)
    }

    /// Returns whether a set is safe whatever its remaining groups hold, given the tally of its
    /// groups so far.
    fn is_certainly_safe(&self, tally: &Tally) -> bool {
        if !self.is_additive() {
            return false;
        }
        let worst_case = Tally {
            top: [self.shares.largest_contribution; MOST_DOMINANT],
            ..*tally
        };
        self.rules.breach(&worst_case).is_none()
    }
}

/// Returns a group's entry, after growing the vector with defaults if it is too short.
fn get_or_grow<T: Default>(entries: &mut Vec<T>, group: u32) -> &mut T {
    if entries.len() <= group as usize {
        entries.resize_with(group as usize + 1, T::default);
    }
    &mut entries[group as usize]
}
