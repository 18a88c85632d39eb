//! Putting a request beside the memory, as one problem for each thing that is added up.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_disclosure::{
    Breach, Budget, Cell, CellVerdict, Counted, Judge, Problem, TooLarge, choose_cells_to_withhold,
};

use super::cells::{Split, Splits};
use super::judges::group_of;
use super::{Fate, Groups, Remembered};
use crate::inquiry::{Inquiry, Key, Measure, Total};

/// The sets of one problem. Requests that split the rows alike share theirs.
struct Sets<'a> {
    groups: &'a Groups,
    all: Vec<Vec<u32>>,
    /// Where those of a split begin, once they are narrowed to a choice of rows.
    starts: BTreeMap<(usize, &'a Option<String>), usize>,
}

/// What the cells of one problem have in common.
#[derive(Clone, Copy)]
enum Topic<'a> {
    Total(&'a Total),
    /// They count the same rows. Here each stands for its whole group, which no one knows to be all counted.
    Share(&'a [Counted]),
}

impl<'a> Topic<'a> {
    /// Sums come before counts: an average that is withheld for its sum then costs no count.
    fn all(groups: &'a Groups, inquiry: &'a Inquiry) -> Vec<Self> {
        let mut topics = Vec::from_iter(inquiry.totals().into_iter().map(Self::Total));
        for counted in inquiry.measures().filter_map(|(_, measure)| groups.counted_by(measure)) {
            if !topics.iter().any(|topic| matches!(topic, Self::Share(known) if *known == counted)) {
                topics.push(Self::Share(counted));
            }
        }
        topics
    }

    /// Each choice of a cell's rows over which a measure tells of this.
    fn told_by<'m>(self, groups: &Groups, measure: &'m Measure) -> Vec<&'m Option<String>> {
        match self {
            Self::Total(total) => measure
                .reveals
                .iter()
                .filter(|revealed| revealed.total == *total)
                .map(|revealed| &revealed.among)
                .collect(),
            Self::Share(counted) => match groups.counted_by(measure) {
                Some(own) if std::ptr::eq(own, counted) || own == counted => vec![group_of(measure)],
                _ => Vec::new(),
            },
        }
    }

    fn judges<'g>(self, groups: &'g Groups, inquiry: &Inquiry, measure: &Measure) -> Vec<Judge<'g>> {
        let mut judges = vec![groups.judge_of_units(inquiry)];
        match self {
            // No one dominates a number of rows.
            Self::Total(Total::Counting) => {}
            Self::Total(_) => {
                judges.extend(groups.judge_of_values(inquiry, measure));
                judges.extend(groups.judge_of_distinct(inquiry, measure));
            }
            Self::Share(_) => judges.extend(groups.judge_of_count(inquiry, measure)),
        }
        judges
    }

    /// Whether a breach of it is worth a warning, as opposed to one that is only guarded against as a precaution.
    fn is_exact(self, kinds: &BTreeSet<Option<&Total>>) -> bool {
        matches!(self, Self::Total(total) if kinds.contains(&Some(total)))
    }
}

impl Groups {
    /// What was ever grouped by or filtered on. The ranges of one dimension count as one, cut at each bound.
    fn dimensions<'a>(&self, inquiries: impl Iterator<Item = &'a Inquiry>, topic: Topic<'_>) -> Vec<Vec<u32>> {
        let mut sets = BTreeMap::<&String, BTreeSet<&String>>::new();
        for inquiry in inquiries {
            let among = inquiry.measures().flat_map(|(_, measure)| topic.told_by(self, measure));
            for sql in inquiry.dimensions.iter().map(|term| &term.sql).chain(among.flatten()) {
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
    for topic in Topic::all(groups, inquiry) {
        let all = || memory.iter().map(|known| &known.told.inquiry).chain([inquiry]);
        let bears_on_it = |(_, measure): &(usize, &Measure)| !topic.told_by(groups, measure).is_empty();
        let kinds = BTreeSet::from_iter(
            all().flat_map(Inquiry::measures).filter(bears_on_it).map(|(_, measure)| measure.kind()),
        );
        if matches!(topic, Topic::Total(_)) && kinds.len() == 1 && !topic.is_exact(&kinds) {
            // It links nothing, and its one kind is protected by itself.
            continue;
        }
        let dimensions = groups.dimensions(all(), topic);
        let mut problem = Problem {
            rows: &groups.rows,
            dimensions: dimensions.iter().map(Vec::as_slice).collect(),
            presence: &groups.presence,
            presences: &groups.presences,
            ..Problem::default()
        };
        for one in all() {
            for judge in one.measures().filter(bears_on_it).flat_map(|(_, measure)| topic.judges(groups, one, measure))
            {
                let is_the_same = |known: &Judge<'_>| {
                    known.rules == judge.rules
                        && std::ptr::eq(known.shares, judge.shares)
                        && known.counted.is_some() == judge.counted.is_some()
                };
                if !problem.judges.iter().any(is_the_same) {
                    problem.judges.push(judge);
                }
            }
        }
        let mut sets = Sets { groups, all: Vec::new(), starts: BTreeMap::new() };
        for (release, Remembered { told, .. }) in memory.iter().enumerate() {
            for (among, figures) in vectors(groups, &told.inquiry, topic) {
                let split = splits.of(&told.inquiry);
                let cell_at = sets.cells(&told.inquiry, split, among);
                budget.spend_on_memory(split.sets.len())?;
                let mut is_told = vec![false; split.sets.len()];
                for (key, leaves) in &told.cells {
                    if let Some(place) = split.places.get(key) {
                        is_told[*place] = figures.iter().any(|figure| leaves[*figure]);
                    }
                }
                for (place, is_told) in is_told.into_iter().enumerate() {
                    match is_told {
                        true => problem.released.push((release, cell_at(place))),
                        false => problem.withheld.push(cell_at(place)),
                    }
                }
            }
        }
        let (vectors, mut asked) = (vectors(groups, inquiry, topic), Vec::new());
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
                    problem.requested.push(cell);
                } else {
                    problem.withheld.push(cell);
                }
            }
        }
        problem.sets = sets.all;
        let outcome = choose_cells_to_withhold(&problem, budget)?;
        exposed.extend(outcome.exposed.into_iter().filter(|_| topic.is_exact(&kinds)));
        for ((row, figures), verdict) in asked.into_iter().zip(outcome.verdicts) {
            let CellVerdict::Withheld { with, reveals } = verdict else { continue };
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

/// For each choice of rows over which it tells of a topic, the figures that do.
fn vectors<'a>(groups: &Groups, inquiry: &'a Inquiry, topic: Topic<'_>) -> BTreeMap<&'a Option<String>, Vec<usize>> {
    let mut vectors = BTreeMap::<_, Vec<_>>::new();
    for (figure, measure) in inquiry.measures() {
        for among in topic.told_by(groups, measure) {
            vectors.entry(among).or_default().push(figure);
        }
    }
    vectors
}
