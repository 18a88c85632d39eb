//! Protection across releases: checking a request together with the release history.
//!
//! Only figures that add up the same thing can be subtracted from each other. Each such thing is a
//! topic, and each topic becomes one [`Problem`] for the `disclosure` crate.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_disclosure::{
    Bounds, Breach, Budget, Cell, CellVerdict, Counted, Judge, Outcome, Problem, Scope, TooLarge,
    choose_cells_to_withhold,
};

use super::cells::{Split, Splits};
use super::history::{Standing, all_inquiries};
use super::judges::population_of;
use super::{FigureOutcome, Groups, PastRelease};
use crate::inquiry::{CellKey, Inquiry, Measure, Total};

/// A request, with all that is needed to check it against the release history.
pub(super) struct CrossCheck<'a> {
    pub groups: &'a Groups,
    pub inquiry: &'a Inquiry,
    pub history: &'a [PastRelease],
    pub splits: &'a Splits<'a>,
    /// What is done about the bounds on small counts.
    pub bounds: Bounds,
    /// Each row of the answer: its cell, and the groups in that cell.
    pub cells: &'a [(&'a CellKey, &'a [u32])],
}

/// What a recipient can still learn about sensitive figures, once the withholding is done.
#[derive(Default)]
pub(super) struct Residue {
    /// The breach of each sensitive set that the earlier releases already give away.
    pub exposed: Vec<Breach>,
    /// The bounds on the small count that has the fewest possible values left.
    pub narrowest: Option<[u64; 2]>,
    /// How much the check of the bounds has taken into account.
    pub bounds_scope: Scope,
}

/// What the cells of one problem add up.
#[derive(Clone, Copy)]
enum Topic<'a> {
    /// One kind of total.
    Total(&'a Total),
    /// The share of a population that is counted, by measures that all count the same rows. Here
    /// each cell stands for its whole population, and no one may learn that all or nearly all of a
    /// population is counted.
    Share(&'a [Counted]),
}

/// The indexes of an inquiry's figures that reveal a topic, by the condition on the rows over which
/// they reveal it. The condition `None` stands for all the rows of a cell.
type FiguresByCondition<'a> = BTreeMap<&'a Option<String>, Vec<usize>>;

/// The sets of groups in one problem. Requests that split the rows alike share their sets.
struct Sets<'a> {
    groups: &'a Groups,
    all: Vec<Vec<u32>>,
    /// For a split's number and a condition, the index in `all` at which that split's sets begin,
    /// narrowed to the rows that meet the condition.
    starts: BTreeMap<(usize, &'a Option<String>), usize>,
}

impl<'a> CrossCheck<'a> {
    /// Withholds each figure that would let a sensitive one be worked out. `outcomes` has one item
    /// for each figure of each of the cells.
    pub fn withhold(
        &self,
        outcomes: &mut [Vec<FigureOutcome>],
        budget: &mut Budget,
    ) -> Result<Residue, TooLarge> {
        let mut topics = Topic::all(self.groups, self.inquiry);
        topics.retain(|topic| !self.is_redundant(*topic));
        let has_topic = |total: Total| {
            topics
                .iter()
                .any(|topic| matches!(topic, Topic::Total(own) if **own == total))
        };
        // Bounds cost much, and those on all that can count rows cover those on the plain counts.
        let bounded_total = if has_topic(Total::Counting) {
            Total::Counting
        } else {
            Total::Rows
        };

        let mut residue = Residue::default();
        for &topic in &topics {
            let is_bounded = matches!(topic, Topic::Total(total) if *total == bounded_total);
            let bounds = if is_bounded {
                self.bounds
            } else {
                Bounds::Unchecked
            };
            let outcome = self.withhold_for_topic(topic, bounds, outcomes, budget)?;
            // A breach of an exact topic is worth a warning. The other topics are guarded only as a
            // precaution.
            if matches!(topic, Topic::Total(total) if self.kinds(topic).contains(&Some(total))) {
                residue.exposed.extend(outcome.exposed);
            }
            residue.narrowest = residue.narrowest.or(outcome.narrowest);
            residue.bounds_scope = residue.bounds_scope.narrower(outcome.bounds_scope);

            // What the precaution takes for lost may still be safe from the plain counts.
            if outcome.was_any_pinned && bounded_total != Total::Rows && has_topic(Total::Rows) {
                let plain = self.withhold_for_topic(
                    Topic::Total(&Total::Rows),
                    Bounds::Checked,
                    outcomes,
                    budget,
                )?;
                residue.bounds_scope = residue.bounds_scope.narrower(plain.bounds_scope);
            }
        }
        Ok(residue)
    }

    /// Returns the kinds of the measures, past or requested, that reveal a topic.
    fn kinds(&self, topic: Topic<'_>) -> BTreeSet<Option<&'a Total>> {
        all_inquiries(self.history, self.inquiry)
            .flat_map(Inquiry::measures)
            .filter(|measure| topic.is_revealed_by(self.groups, measure))
            .map(Measure::kind)
            .collect()
    }

    /// Returns whether a topic is a precaution that links no two kinds. Its one kind is protected
    /// as a topic of its own.
    fn is_redundant(&self, topic: Topic<'_>) -> bool {
        let kinds = self.kinds(topic);
        matches!(topic, Topic::Total(total) if kinds.len() == 1 && !kinds.contains(&Some(total)))
    }

    /// States and solves the problem of one topic.
    fn withhold_for_topic(
        &self,
        topic: Topic<'_>,
        bounds: Bounds,
        outcomes: &mut [Vec<FigureOutcome>],
        budget: &mut Budget,
    ) -> Result<Outcome, TooLarge> {
        let groups = self.groups;
        let dimensions = self.dimension_codes(topic);
        let mut problem = Problem {
            rows: &groups.rows,
            dimensions: dimensions.iter().map(Vec::as_slice).collect(),
            presence: &groups.presence,
            presences: &groups.presences,
            judges: self.distinct_judges(topic),
            bounds,
            ..Problem::default()
        };

        let mut sets = Sets {
            groups,
            all: Vec::new(),
            starts: BTreeMap::new(),
        };
        self.add_past_cells(topic, &mut sets, &mut problem, budget)?;
        problem.withheld_earlier = problem.withheld.len();
        let figures_by_condition = topic.figures_by_condition(groups, self.inquiry);
        let requested =
            self.add_requested_cells(&figures_by_condition, outcomes, &mut sets, &mut problem);
        if topic.guards_withheld_cells() {
            problem
                .guarded
                .extend(&problem.withheld[problem.withheld_earlier..]);
        }
        problem.sets = sets.all;

        let mut solution = choose_cells_to_withhold(&problem, budget)?;
        for ((row, figures), verdict) in requested
            .into_iter()
            .zip(std::mem::take(&mut solution.verdicts))
        {
            let CellVerdict::Withheld { with, reveals } = verdict else {
                continue;
            };
            for &figure in figures {
                let outcome = &mut outcomes[row][figure];
                if outcome.is_released() {
                    *outcome = FigureOutcome::WouldReveal {
                        with: with.clone(),
                        breach: reveals,
                    };
                }
            }
        }
        Ok(solution)
    }

    /// Returns the judges of every measure, past or requested, that reveals a topic. Each judge is
    /// listed once.
    fn distinct_judges(&self, topic: Topic<'_>) -> Vec<Judge<'a>> {
        let mut judges: Vec<Judge<'a>> = Vec::new();
        for inquiry in all_inquiries(self.history, self.inquiry) {
            for measure in inquiry
                .measures()
                .filter(|measure| topic.is_revealed_by(self.groups, measure))
            {
                for judge in topic.judges(self.groups, inquiry, measure) {
                    if !judges.iter().any(|known| is_same_judge(known, &judge)) {
                        judges.push(judge);
                    }
                }
            }
        }
        judges
    }

    /// Adds each cell of the release history to the problem, as either released or withheld.
    fn add_past_cells(
        &self,
        topic: Topic<'_>,
        sets: &mut Sets<'a>,
        problem: &mut Problem<'_>,
        budget: &mut Budget,
    ) -> Result<(), TooLarge> {
        for (
            release,
            PastRelease {
                released, standing, ..
            },
        ) in self.history.iter().enumerate()
        {
            for (condition, figures) in topic.figures_by_condition(self.groups, &released.inquiry) {
                let split = self.splits.of(&released.inquiry);
                let cell_at = sets.add_split(&released.inquiry, split, condition);
                budget.spend_on_memory(split.sets.len())?;

                let mut was_released = vec![false; split.sets.len()];
                for (key, figure_was_released) in &released.cells {
                    if let Some(&index) = split.indexes.get(key) {
                        was_released[index] =
                            figures.iter().any(|&figure| figure_was_released[figure]);
                    }
                }

                for (index, was_released) in was_released.into_iter().enumerate() {
                    if was_released {
                        problem.released.push((release, cell_at(index)));
                    } else {
                        problem.withheld.push(cell_at(index));
                        if topic.guards_withheld_cells() && *standing != Standing::Announced {
                            problem.guarded.push(cell_at(index));
                        }
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds each cell of the request to the problem, as either requested or withheld already.
    /// Returns, for each requested cell in order, its row in the answer and the figures that depend
    /// on it.
    fn add_requested_cells<'f>(
        &self,
        figures_by_condition: &'f FiguresByCondition<'a>,
        outcomes: &[Vec<FigureOutcome>],
        sets: &mut Sets<'a>,
        problem: &mut Problem<'_>,
    ) -> Vec<(usize, &'f [usize])> {
        let mut requested = Vec::new();
        for (&condition, figures) in figures_by_condition {
            let split = self.splits.of(self.inquiry);
            let cell_at = sets.add_split(self.inquiry, split, condition);

            for (row, &(key, cell_groups)) in self.cells.iter().enumerate() {
                if self.groups.narrow(cell_groups, condition).is_empty() {
                    continue;
                }
                let cell = cell_at(split.indexes[key]);
                if figures
                    .iter()
                    .any(|&figure| outcomes[row][figure].is_released())
                {
                    requested.push((row, figures.as_slice()));
                    problem.requested.push(cell);
                } else {
                    problem.withheld.push(cell);
                }
            }
        }
        requested
    }

    /// Returns, for everything that was ever grouped by or filtered on, the code of its value in
    /// each group. The ranges of one dimension count as one dimension, which is cut at each bound.
    fn dimension_codes(&self, topic: Topic<'_>) -> Vec<Vec<u32>> {
        // This maps each dimension's SQL to those of the groups' keys by which requests have cut
        // it.
        let mut keys_by_dimension = BTreeMap::<&String, BTreeSet<&String>>::new();
        for inquiry in all_inquiries(self.history, self.inquiry) {
            let conditions = inquiry
                .measures()
                .flat_map(|measure| topic.conditions_in(self.groups, measure));
            for sql in inquiry
                .dimensions
                .iter()
                .map(|term| &term.sql)
                .chain(conditions.flatten())
            {
                keys_by_dimension.entry(sql).or_default().insert(sql);
            }
            for condition in &inquiry.conditions {
                let dimension = condition
                    .on
                    .as_ref()
                    .map_or(&condition.sql, |term| &term.sql);
                let key = if condition.is_range {
                    &condition.sql
                } else {
                    dimension
                };
                keys_by_dimension.entry(dimension).or_default().insert(key);
            }
        }

        let mut all_codes = Vec::new();
        for (dimension, keys) in keys_by_dimension {
            // A dimension's own values are at least as fine as any ranges of them.
            let keys: Vec<&String> = if keys.contains(dimension) {
                vec![dimension]
            } else {
                keys.into_iter().collect()
            };
            let mut codes = self.groups.keys[keys[0]].codes.clone();
            for &key in &keys[1..] {
                codes = combine_codes(&codes, &self.groups.keys[key].codes);
            }
            all_codes.push(codes);
        }
        all_codes
    }
}

impl<'a> Topic<'a> {
    /// Returns the topics of a request. Sums come before counts, so that an average which is
    /// withheld for its sum does not also cost a count.
    fn all(groups: &'a Groups, inquiry: &'a Inquiry) -> Vec<Self> {
        let mut topics: Vec<Self> = inquiry
            .revealed_totals()
            .into_iter()
            .map(Self::Total)
            .collect();
        for counted in inquiry
            .measures()
            .filter_map(|measure| groups.counted_by(measure))
        {
            if !topics
                .iter()
                .any(|topic| matches!(topic, Self::Share(known) if *known == counted))
            {
                topics.push(Self::Share(counted));
            }
        }
        topics
    }

    /// Returns each condition on a cell's rows over which a measure reveals this topic. `None`
    /// stands for all the rows.
    fn conditions_in<'m>(self, groups: &Groups, measure: &'m Measure) -> Vec<&'m Option<String>> {
        match self {
            Self::Total(total) => measure
                .reveals
                .iter()
                .filter(|revealed| revealed.total == *total)
                .map(|revealed| &revealed.among)
                .collect(),
            Self::Share(counted) => match groups.counted_by(measure) {
                // Comparing the addresses first saves comparing a slice with itself.
                Some(other) if std::ptr::eq(other, counted) || other == counted => {
                    vec![population_of(measure)]
                }
                _ => Vec::new(),
            },
        }
    }

    /// The rules for a standard deviation need a cell's single values, which no judge has. So once
    /// one is withheld, for whatever reason, no others may leave from which it follows.
    fn guards_withheld_cells(self) -> bool {
        matches!(self, Self::Total(Total::Squares(_)))
    }

    fn is_revealed_by(self, groups: &Groups, measure: &Measure) -> bool {
        !self.conditions_in(groups, measure).is_empty()
    }

    fn figures_by_condition<'i>(
        self,
        groups: &Groups,
        inquiry: &'i Inquiry,
    ) -> FiguresByCondition<'i> {
        let mut figures: FiguresByCondition<'i> = BTreeMap::new();
        for (index, figure) in inquiry.figures.iter().enumerate() {
            for measure in &figure.measures {
                for condition in self.conditions_in(groups, measure) {
                    figures.entry(condition).or_default().push(index);
                }
            }
        }
        figures
    }

    /// Returns the judges that say whether a set of groups is sensitive in this topic, under one
    /// measure's rules.
    fn judges<'g>(
        self,
        groups: &'g Groups,
        inquiry: &Inquiry,
        measure: &Measure,
    ) -> Vec<Judge<'g>> {
        let mut judges = vec![groups.judge_of_units(inquiry)];
        match self {
            // No one dominates a number of rows or a percentile.
            Self::Total(Total::Counting | Total::Percentiles(_)) => {}
            Self::Total(
                Total::Sum(_)
                | Total::Squares(_)
                | Total::Distinct(_)
                | Total::Rows
                | Total::Reading(_),
            ) => {
                judges.extend(groups.judge_of_values(inquiry, measure));
                judges.extend(groups.judge_of_distinct(inquiry, measure));
            }
            Self::Share(_) => judges.extend(groups.judge_of_count(inquiry, measure)),
        }
        judges
    }
}

impl<'a> Sets<'a> {
    /// Adds a split's sets, narrowed to the rows that meet a condition, unless they are there
    /// already. Returns a function that gives the inquiry's cell for each index into the split.
    fn add_split(
        &mut self,
        inquiry: &Inquiry,
        split: &Split,
        condition: &'a Option<String>,
    ) -> impl Fn(usize) -> Cell + use<> {
        let start = *self
            .starts
            .entry((split.number, condition))
            .or_insert_with(|| {
                let start = self.all.len();
                self.all.extend(
                    split
                        .sets
                        .iter()
                        .map(|set| self.groups.narrow(set, condition)),
                );
                start
            });
        let snapshot = self.groups.presence_index(inquiry) as u32;
        move |index| Cell {
            set: (start + index) as u32,
            snapshot,
        }
    }
}

fn is_same_judge(first: &Judge<'_>, second: &Judge<'_>) -> bool {
    first.rules == second.rules
        && std::ptr::eq(first.shares, second.shares)
        && first.counted.is_some() == second.counted.is_some()
}

/// Gives each group one code for its pair of codes. Two groups get the same code if they agree in
/// both.
fn combine_codes(first: &[u32], second: &[u32]) -> Vec<u32> {
    let mut code_of_pair = HashMap::new();
    let mut codes = Vec::with_capacity(first.len());
    for pair in first.iter().zip(second) {
        let next_code = code_of_pair.len() as u32;
        codes.push(*code_of_pair.entry(pair).or_insert(next_code));
    }
    codes
}
