//! Putting a request beside the memory, as one problem for each thing that is added up.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_disclosure::{Breach, Budget, Cell, Judge, Problem, TooLarge, Verdict, choose};

use super::cells::{Split, Splits};
use super::{Fate, Groups, Remembered};
use crate::inquiry::{Inquiry, Key, Measure, Total};

/// The sets of one problem. Requests that split the rows alike share theirs.
struct Sets<'a> {
    groups: &'a Groups,
    all: Vec<Vec<u32>>,
    /// Where those of a split begin, once they are narrowed to a choice of rows.
    starts: BTreeMap<(usize, &'a Option<String>), usize>,
}

impl Groups {
    /// The threshold, and for a sum or an average all the rules.
    pub fn judges(&self, inquiry: &Inquiry, measure: &Measure) -> Vec<Judge<'_>> {
        let shares = |value: &Option<String>| &self.shares[&(inquiry.unit.clone(), value.clone())];
        let of_values = measure.value.is_some().then(|| Judge { rules: inquiry.rules, shares: shares(&measure.value) });
        [Judge { rules: inquiry.rules.threshold_only(), shares: shares(&None) }].into_iter().chain(of_values).collect()
    }

    /// What was ever grouped by or filtered on. The ranges of one dimension count as one, cut at each bound.
    fn dimensions<'a>(&self, inquiries: impl Iterator<Item = &'a Inquiry>, total: &Total) -> Vec<Vec<u32>> {
        let mut sets = BTreeMap::<&String, BTreeSet<&String>>::new();
        for inquiry in inquiries {
            let among = inquiry
                .measures()
                .flat_map(|(_, measure)| &measure.reveals)
                .filter(|revealed| revealed.total == *total);
            for sql in inquiry.dimensions.iter().map(|term| &term.sql).chain(among.flat_map(|revealed| &revealed.among))
            {
                sets.entry(sql).or_default().insert(sql);
            }
            for condition in &inquiry.conditions {
                let on = condition.on.as_ref().map_or(&condition.sql, |term| &term.sql);
                sets.entry(on).or_default().insert(if condition.is_range { &condition.sql } else { on });
            }
        }
        let combined = |(name, keys): (&String, BTreeSet<&String>)| {
            let keys = if keys.contains(name) { vec![name] } else { Vec::from_iter(keys) };
            keys[1..].iter().fold(self.keys[keys[0]].codes.clone(), |codes, key| {
                let mut known = HashMap::new();
                let mut number = |pair| {
                    let next = known.len() as u32;
                    *known.entry(pair).or_insert(next)
                };
                codes.iter().zip(&self.keys[*key].codes).map(&mut number).collect()
            })
        };
        sets.into_iter().map(combined).collect()
    }
}

/// `fates` has one for each figure of each of `cells`. Returns the sensitive sets that were given away before.
pub fn withhold(
    groups: &Groups,
    inquiry: &Inquiry,
    splits: &Splits<'_>,
    cells: &[(&Key, &[u32])],
    fates: &mut [Vec<Fate>],
    memory: &[Remembered],
    budget: &mut Budget,
) -> Result<Vec<Breach>, TooLarge> {
    let mut exposed = Vec::new();
    // Sums come before counts: an average that is withheld for its sum then costs no count.
    for total in inquiry.totals() {
        let all = || memory.iter().map(|known| &known.told.inquiry).chain([inquiry]);
        let kinds = BTreeSet::from_iter(
            all()
                .flat_map(Inquiry::measures)
                .filter(|(_, measure)| measure.reveals(total))
                .map(|(_, measure)| measure.kind()),
        );
        if kinds.len() == 1 && !kinds.contains(&Some(total)) {
            // It links nothing, and its one kind is protected by itself.
            continue;
        }
        let dimensions = groups.dimensions(all(), total);
        let mut problem = Problem {
            rows: &groups.rows,
            dimensions: dimensions.iter().map(Vec::as_slice).collect(),
            presence: &groups.presence,
            presences: &groups.presences,
            ..Problem::default()
        };
        for one in all() {
            for (_, measure) in one.measures().filter(|(_, measure)| measure.reveals(total)) {
                let is_judged = |judge: &Judge<'_>| {
                    problem
                        .judges
                        .iter()
                        .any(|known| known.rules == judge.rules && std::ptr::eq(known.shares, judge.shares))
                };
                // No one dominates a number of rows.
                let judges =
                    groups.judges(one, measure).into_iter().take(if *total == Total::Counting { 1 } else { 2 });
                problem.judges.extend(Vec::from_iter(judges.filter(|judge| !is_judged(judge))));
            }
        }
        let mut sets = Sets { groups, all: Vec::new(), starts: BTreeMap::new() };
        for (release, Remembered { told, .. }) in memory.iter().enumerate() {
            for (among, figures) in vectors(&told.inquiry, total) {
                let split = splits.of(&told.inquiry);
                let cell_at = sets.cells(&told.inquiry, split, among);
                budget.keep(split.sets.len())?;
                let mut is_told = vec![false; split.sets.len()];
                for (key, leaves) in &told.cells {
                    if let Some(place) = split.places.get(key) {
                        is_told[*place] = figures.iter().any(|figure| leaves[*figure]);
                    }
                }
                for (place, is_told) in is_told.into_iter().enumerate() {
                    match is_told {
                        true => problem.told.push((release, cell_at(place))),
                        false => problem.untold.push(cell_at(place)),
                    }
                }
            }
        }
        let (vectors, mut asked) = (vectors(inquiry, total), Vec::new());
        for (among, figures) in &vectors {
            let split = splits.of(inquiry);
            let cell_at = sets.cells(inquiry, split, among);
            for (row, (key, cell)) in cells.iter().enumerate() {
                if groups.narrowed(cell, among).is_empty() {
                    continue;
                }
                let cell = cell_at(split.places[*key]);
                if figures.iter().any(|figure| matches!(fates[row][*figure], Fate::Leaves)) {
                    asked.push((row, figures));
                    problem.asked.push(cell);
                } else {
                    problem.untold.push(cell);
                }
            }
        }
        problem.sets = sets.all;
        let outcome = choose(&problem, budget)?;
        exposed.extend(outcome.exposed.into_iter().filter(|_| kinds.contains(&Some(total))));
        for ((row, figures), verdict) in asked.into_iter().zip(outcome.verdicts) {
            let Verdict::Withheld { with, reveals } = verdict else { continue };
            for figure in figures {
                if matches!(fates[row][*figure], Fate::Leaves) {
                    fates[row][*figure] = Fate::WouldReveal { with: with.clone(), breach: reveals };
                }
            }
        }
    }
    Ok(exposed)
}

impl<'a> Sets<'a> {
    /// Gives the request's cell for each place in its split.
    fn cells(&mut self, inquiry: &Inquiry, split: &Split, among: &'a Option<String>) -> impl Fn(usize) -> Cell + use<> {
        let start = *self.starts.entry((split.number, among)).or_insert_with(|| {
            let start = self.all.len();
            self.all.extend(split.sets.iter().map(|set| self.groups.narrowed(set, among)));
            start
        });
        let snapshot = self.groups.snapshot_of(inquiry) as u32;
        move |place| Cell { set: (start + place) as u32, snapshot }
    }
}

/// For each choice of rows over which it reveals a total, the figures that do.
fn vectors<'a>(inquiry: &'a Inquiry, total: &Total) -> BTreeMap<&'a Option<String>, Vec<usize>> {
    let mut vectors = BTreeMap::<_, Vec<_>>::new();
    for (figure, measure) in inquiry.measures() {
        measure
            .reveals
            .iter()
            .filter(|revealed| revealed.total == *total)
            .for_each(|revealed| vectors.entry(&revealed.among).or_default().push(figure));
    }
    vectors
}
