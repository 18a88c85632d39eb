//! Putting a request beside the memory, as one problem for each thing that is added up.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_disclosure::{Breach, Budget, Cell, Judge, Problem, TooLarge, Verdict, choose};

use super::{Fate, Groups, Remembered};
use crate::inquiry::{Inquiry, Key, Measure, Total};

/// A request's cells, each with all its rows.
pub type Cells = HashMap<Key, Cell>;

impl Groups {
    pub fn cells(&self, inquiry: &Inquiry, budget: &mut Budget) -> Result<Cells, TooLarge> {
        let snapshot = self.snapshots.iter().position(|snapshot| *snapshot == inquiry.snapshot).unwrap_or(0);
        let conditions = Vec::from_iter(inquiry.conditions.iter().map(|condition| self.meets(&condition.sql)));
        let is_read = |group: &u32| {
            self.presences[self.presence[*group as usize] as usize][snapshot]
                && conditions.iter().all(|meets| meets(*group))
        };
        let mut read = Vec::from_iter((0..self.rows.len() as u32).filter(is_read));
        let (keys, mut cells) =
            (Vec::from_iter(inquiry.dimensions.iter().map(|term| &self.keys[&term.sql])), Cells::new());
        for totalled in 0..if inquiry.totals { 1 << keys.len() } else { 1 } {
            budget.keep(read.len())?;
            let is_split = |place: usize| !inquiry.totals || totalled >> place & 1 == 0;
            let splitting = Vec::from_iter(
                keys.iter().enumerate().filter(|(place, _)| is_split(*place)).map(|(_, key)| &key.codes),
            );
            read.sort_unstable();
            splitting.iter().for_each(|codes| read.sort_by_key(|group| codes[*group as usize]));
            for cell in read.chunk_by(|a, b| splitting.iter().all(|codes| codes[*a as usize] == codes[*b as usize])) {
                let values = keys.iter().enumerate().map(|(place, key)| {
                    key.texts[key.codes[cell[0] as usize] as usize].clone().filter(|_| is_split(place))
                });
                cells.insert(Key { totalled, values: values.collect() }, cell.to_vec());
            }
        }
        Ok(cells)
    }

    pub fn narrowed(&self, cell: &[u32], among: &Option<String>) -> Cell {
        match among.as_ref().map(|condition| self.meets(condition)) {
            Some(meets) => cell.iter().copied().filter(|group| meets(*group)).collect(),
            None => cell.to_vec(),
        }
    }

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
    cells: &[&[u32]],
    fates: &mut [Vec<Fate>],
    memory: &[Remembered],
    budget: &mut Budget,
) -> Result<Vec<Breach>, TooLarge> {
    let (mut earlier, mut exposed) = (Vec::new(), Vec::new());
    for (release, Remembered { told, .. }) in memory.iter().enumerate() {
        if told.inquiry.measures().any(|(_, measure)| inquiry.bears_on(measure)) {
            earlier.push((
                release,
                &told.inquiry,
                groups.cells(&told.inquiry, budget)?,
                HashMap::<_, _>::from_iter(told.cells.iter().map(|(key, told)| (key, told))),
            ));
        }
    }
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
        for (release, one, cells, told) in &earlier {
            for (among, figures) in vectors(one, total) {
                for (key, cell) in cells
                    .iter()
                    .map(|(key, cell)| (key, groups.narrowed(cell, among)))
                    .filter(|(_, cell)| !cell.is_empty())
                {
                    match told.get(key).is_some_and(|told| figures.iter().any(|figure| told[*figure])) {
                        true => problem.told.push((*release, cell)),
                        false => problem.untold.push(cell),
                    }
                }
            }
        }
        problem.told.sort_unstable();
        let (vectors, mut asked) = (vectors(inquiry, total), Vec::new());
        for (among, figures) in &vectors {
            for (row, cell) in
                cells.iter().map(|cell| groups.narrowed(cell, among)).enumerate().filter(|(_, cell)| !cell.is_empty())
            {
                let is_asked = figures.iter().any(|figure| matches!(fates[row][*figure], Fate::Leaves));
                asked.extend(is_asked.then_some((row, figures)));
                if is_asked { &mut problem.asked } else { &mut problem.untold }.push(cell);
            }
        }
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
