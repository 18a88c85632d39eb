//! Finds the threats: the sensitive vectors that would lie in the span if every requested cell were
//! released.
//!
//! There are far too many sensitive vectors to keep. So each candidate is tested against the span
//! as it is met, which is cheap, and the rules are applied to it only if it lies in the span.

use std::collections::HashSet;
use std::ops::{Add, Sub};

use crate::field::FieldElement;
use crate::span::{Probe, Span};
use crate::timeline::{History, SignedGroup, Timeline, Timelines};
use crate::{Breach, Budget, Cell, Problem, TooLarge};

/// A sensitive vector that the request would give away.
pub struct Threat {
    /// The vector. All its groups are added, unless it is the change from one snapshot or cell to
    /// another.
    pub groups: Vec<SignedGroup>,
    pub breach: Breach,
}

/// The result of the search.
pub struct ThreatReport {
    pub threats: Vec<Threat>,
    /// The breach of each sensitive vector that the earlier releases already give away.
    pub exposed: Vec<Breach>,
}

/// A linear summary of a vector: the sketch of a sum or a difference is the sum or the difference
/// of the sketches.
#[derive(Clone, Copy, Default)]
struct Sketch {
    /// This is zero if the vector lies in the span of the released and the requested cells
    /// together.
    probe_after: FieldElement,
    /// This is zero if the vector lies in the span of the released cells alone.
    probe_before: FieldElement,
    /// Only equal vectors have equal fingerprints.
    fingerprint: FieldElement,
    /// The number of table rows that the vector adds, minus the number that it subtracts.
    table_rows: i64,
}

/// The state of one search for threats.
struct Search<'a> {
    problem: &'a Problem<'a>,
    history: &'a History<'a>,
    /// The sketch of each group.
    sketches: Vec<Sketch>,
    /// Whether each group may make a set sensitive. A set with no such group is safe, and so is
    /// each part of it.
    may_be_sensitive: Vec<bool>,
    /// Whether some rows have taken the place of others.
    has_corrections: bool,
    /// The fingerprints of the sensitive vectors that are in the report. A vector and its negative
    /// count as one.
    reported: HashSet<FieldElement>,
    report: ThreatReport,
    budget: &'a mut Budget,
}

/// The lookups that lead from a group to the cells that may have it. A cell is given by its index
/// in a list of cells.
struct CellIndex {
    /// The sets that have each group.
    sets_of_group: Vec<Vec<u32>>,
    /// The cells of each set.
    cells_of_set: Vec<Vec<usize>>,
    /// The cells of each set that a recipient could work out only after this request.
    newly_derivable_cells_of_set: Vec<Vec<usize>>,
}

/// Searches every kind of vector that the guarantee covers: cells, differences of cells, finest
/// groups and groupings.
///
/// `probe_after` belongs to the span of all cells, and `probe_before` to the span of the released
/// ones.
pub fn find(
    problem: &Problem<'_>,
    history: &History<'_>,
    timelines: &Timelines<'_>,
    span: &Span,
    probe_after: &Probe,
    probe_before: &Probe,
    budget: &mut Budget,
) -> Result<ThreatReport, TooLarge> {
    let group_count = problem.rows.len() as u32;
    let has_corrections = history.has_corrections();
    let sketch_of = |(group, table_rows): (usize, &u64)| Sketch {
        probe_after: probe_after.weights[group],
        probe_before: probe_before.weights[group],
        fingerprint: FieldElement::random(),
        table_rows: table_rows.cast_signed(),
    };
    let mut search = Search {
        problem,
        history,
        sketches: problem.rows.iter().enumerate().map(sketch_of).collect(),
        may_be_sensitive: (0..group_count)
            .map(|group| has_corrections || needs_checking(problem, group))
            .collect(),
        has_corrections,
        reported: HashSet::from([FieldElement::ZERO]),
        report: ThreatReport {
            threats: Vec::new(),
            exposed: Vec::new(),
        },
        budget,
    };

    search.check_guarded(timelines)?;
    let cells = search.distinct_cells(timelines);
    search.check_cells(&cells, timelines)?;
    search.check_differences(&cells, timelines)?;

    // A group that is in no cell has no value for these metrics, or lies outside all that was
    // requested.
    let mut groups =
        Vec::from_iter((0..group_count).filter(|group| !span.column(*group).is_empty()));
    search.check_finest_groups(&mut groups, span)?;
    search.check_groupings(&mut groups, 0)?;

    Ok(search.report)
}

/// Returns whether a group is sensitive by itself, or the rules are such that a union of safe
/// groups can be sensitive.
fn needs_checking(problem: &Problem<'_>, group: u32) -> bool {
    problem
        .judges
        .iter()
        .any(|judge| !judge.is_additive() || judge.is_sensitive(std::iter::once(group)))
}

impl Search<'_> {
    /// Returns each cell that was ever requested, once, with its sketch. Empty cells are left out.
    fn distinct_cells(&self, timelines: &Timelines<'_>) -> Vec<(Cell, Sketch)> {
        let problem = self.problem;
        let sketch_of = timelines.sums(|group| self.sketches[group as usize]);
        let released_cells = problem.released.iter().map(|(_, cell)| cell);

        let mut fingerprints = HashSet::from([FieldElement::ZERO]);
        let mut cells = Vec::new();
        for cell in released_cells
            .chain(&problem.withheld)
            .chain(&problem.requested)
        {
            let sketch = sketch_of(*cell);
            if fingerprints.insert(sketch.fingerprint) {
                cells.push((*cell, sketch));
            }
        }
        cells
    }

    /// Adds to the report each guarded cell that this request would give away.
    fn check_guarded(&mut self, timelines: &Timelines<'_>) -> Result<(), TooLarge> {
        for cell in &self.problem.guarded {
            let groups = Vec::from_iter(timelines.groups(*cell));
            self.budget.spend(groups.len())?;
            let sketch = self.sketch_of(&groups);
            if sketch.is_newly_derivable()
                && self
                    .reported
                    .insert(sketch.fingerprint.min(-sketch.fingerprint))
            {
                let groups = groups.into_iter().map(|group| (group, true)).collect();
                self.report.threats.push(Threat {
                    groups,
                    breach: Breach::Guarded,
                });
            }
        }
        Ok(())
    }

    /// Checks each cell by itself.
    fn check_cells(
        &mut self,
        cells: &[(Cell, Sketch)],
        timelines: &Timelines<'_>,
    ) -> Result<(), TooLarge> {
        for (cell, sketch) in cells {
            self.check_vector(*sketch, || {
                timelines.groups(*cell).map(|group| (group, true))
            })?;
        }
        Ok(())
    }

    /// Checks the difference of each two cells that overlap and differ in little, whether or not
    /// one contains the other.
    fn check_differences(
        &mut self,
        cells: &[(Cell, Sketch)],
        timelines: &Timelines<'_>,
    ) -> Result<(), TooLarge> {
        let sets = &self.problem.sets;
        let index = CellIndex::new(sets, self.sketches.len(), cells);

        // Two cells can share many groups. This keeps them from being compared once for each.
        let mut last_compared_with = vec![usize::MAX; cells.len()];

        for (position, (cell, sketch)) in cells.iter().enumerate() {
            // Most cells could be worked out before, and the difference of two such cells is
            // nothing new. So each of those is compared only with the few that can be worked out
            // now and could not be before.
            let candidates_of_set = if sketch.is_derivable_before() {
                &index.newly_derivable_cells_of_set
            } else {
                &index.cells_of_set
            };

            for group in self.safe_prefix(timelines.groups(*cell)) {
                let sets_with_group = &index.sets_of_group[group as usize];
                self.budget.spend(sets_with_group.len())?;

                for &other in sets_with_group
                    .iter()
                    .flat_map(|set| &candidates_of_set[*set as usize])
                {
                    self.budget.spend(1)?;
                    let (other_cell, other_sketch) = cells[other];
                    let difference = other_sketch - *sketch;
                    if !difference.is_newly_derivable()
                        || last_compared_with[other] == position
                        || !self.history.is_present(group, other_cell.snapshot)
                    {
                        continue;
                    }

                    last_compared_with[other] = position;
                    let smaller_set_size = sets[cell.set as usize]
                        .len()
                        .min(sets[other_cell.set as usize].len());
                    self.budget.spend(smaller_set_size)?;
                    self.check_vector(difference, || timelines.difference(other_cell, *cell))?;
                }
            }
        }
        Ok(())
    }

    /// Returns the first few groups of a cell that are safe together, or else all its groups.
    ///
    /// Another cell that lacks every one of them differs from this cell in more than a few units.
    fn safe_prefix(&self, mut groups: impl Iterator<Item = u32>) -> Vec<u32> {
        let mut prefix = Vec::new();
        loop {
            // The prefix doubles in each round.
            let previous_length = prefix.len();
            prefix.extend(groups.by_ref().take(previous_length.max(1)));

            let is_exhausted = prefix.len() == previous_length;
            if is_exhausted
                || !self
                    .problem
                    .judges
                    .iter()
                    .any(|judge| judge.is_sensitive(prefix.iter().copied()))
            {
                return prefix;
            }
        }
    }

    /// Checks each set of groups that are in exactly the same cells. This reorders `groups`.
    fn check_finest_groups(&mut self, groups: &mut [u32], span: &Span) -> Result<(), TooLarge> {
        groups.sort_unstable_by_key(|group| span.column(*group));
        for finest in groups.chunk_by(|a, b| span.column(*a) == span.column(*b)) {
            let sketch = self.sketch_of(finest);
            self.check_vector(sketch, || finest.iter().map(|group| (*group, true)))?;
        }
        Ok(())
    }

    /// Checks this set, and the parts into which each choice of the dimensions from
    /// `first_dimension` on splits it.
    fn check_groupings(
        &mut self,
        groups: &mut [u32],
        first_dimension: usize,
    ) -> Result<(), TooLarge> {
        if groups.len() < 2
            || !groups
                .iter()
                .any(|group| self.may_be_sensitive[*group as usize])
        {
            return Ok(());
        }
        self.check_over_time(groups)?;

        for (dimension, values) in self
            .problem
            .dimensions
            .iter()
            .enumerate()
            .skip(first_dimension)
        {
            self.budget.spend(groups.len())?;
            let value_of = |group: &u32| values[*group as usize];
            let splits_the_set = groups
                .iter()
                .any(|group| value_of(group) != value_of(&groups[0]));
            if !splits_the_set {
                continue;
            }

            self.budget.spend(groups.len() * 20)?;
            groups.sort_unstable_by_key(value_of);
            for part in groups.chunk_by_mut(|a, b| value_of(a) == value_of(b)) {
                self.check_groupings(part, dimension + 1)?;
            }
        }
        Ok(())
    }

    /// Checks a set in each snapshot, and its change between any two snapshots.
    fn check_over_time(&mut self, groups: &[u32]) -> Result<(), TooLarge> {
        let timeline = Timeline::new(groups, self.history);
        let mut versions = timeline.sums(|group| self.sketches[group as usize]).0;
        self.budget.spend(
            10 * (timeline.count_changes_between(0, u32::MAX) + groups.len() + versions.len()),
        )?;

        // The difference of two versions lies in the span only if the probe gives both the same
        // value. So the versions are sorted by that value, and compared only within a run of equal
        // ones.
        versions.sort_unstable_by_key(|(snapshot, sketch)| {
            (sketch.probe_after, sketch.fingerprint, *snapshot)
        });
        versions.dedup_by_key(|(_, sketch)| sketch.fingerprint);

        for run in versions.chunk_by_mut(|(_, a), (_, b)| a.probe_after == b.probe_after) {
            run.sort_unstable_by_key(|(snapshot, _)| *snapshot);

            for (position, (later, later_sketch)) in run.iter().enumerate() {
                self.budget.spend(position)?;
                self.check_vector(*later_sketch, || {
                    timeline.groups_in(*later).map(|group| (group, true))
                })?;

                for (distance, (earlier, earlier_sketch)) in
                    run[..position].iter().rev().enumerate()
                {
                    // A change that is already given away is only reported, and the nearest changes
                    // are enough for that.
                    let is_already_exposed =
                        later_sketch.probe_before == earlier_sketch.probe_before;
                    if is_already_exposed && distance > 0 {
                        continue;
                    }
                    self.budget
                        .spend(timeline.count_changes_between(*earlier, *later))?;
                    self.check_vector(*later_sketch - *earlier_sketch, || {
                        timeline.difference(*later, *earlier)
                    })?;
                }
            }
        }
        Ok(())
    }

    /// Adds a vector to the report if it lies in the span and is sensitive.
    ///
    /// `members` lists the vector's groups. It is a function because most vectors are dismissed by
    /// their sketch alone.
    fn check_vector<I: Iterator<Item = SignedGroup>>(
        &mut self,
        sketch: Sketch,
        members: impl Fn() -> I,
    ) -> Result<(), TooLarge> {
        if !sketch.is_derivable_after() {
            return Ok(());
        }
        let Some(breach) = self.first_breach(sketch, &members)? else {
            return Ok(());
        };

        let unsigned_fingerprint = sketch.fingerprint.min(-sketch.fingerprint);
        if !self.reported.insert(unsigned_fingerprint) {
            return Ok(());
        }

        if sketch.is_derivable_before() {
            self.report.exposed.push(breach);
        } else {
            let groups = Vec::from_iter(members());
            self.budget.spend_on_memory(groups.len())?;
            self.report.threats.push(Threat { groups, breach });
        }
        Ok(())
    }

    /// Asks each judge in turn about a vector, and returns the first breach that one finds.
    fn first_breach<I: Iterator<Item = SignedGroup>>(
        &mut self,
        sketch: Sketch,
        members: &impl Fn() -> I,
    ) -> Result<Option<Breach>, TooLarge> {
        for judge in &self.problem.judges {
            let (mut breach, mut steps) = judge.breach(members().map(|(group, _)| group));

            // A vector that adds about as many rows as it subtracts may be a correction, which has
            // a rule of its own.
            let may_be_correction =
                self.has_corrections && sketch.table_rows.unsigned_abs() < judge.rules.min_units;
            if breach.is_none() && may_be_correction {
                let added = Vec::from_iter(
                    members()
                        .filter(|(_, is_added)| *is_added)
                        .map(|(group, _)| group),
                );
                let subtracted = Vec::from_iter(
                    members()
                        .filter(|(_, is_added)| !*is_added)
                        .map(|(group, _)| group),
                );
                breach = judge.breach_of_change(&added, &subtracted);
                steps += 30 * (added.len() + subtracted.len());
            }

            self.budget.spend(steps)?;
            if breach.is_some() {
                return Ok(breach);
            }
        }
        Ok(None)
    }

    fn sketch_of(&self, groups: &[u32]) -> Sketch {
        groups.iter().fold(Sketch::default(), |sum, group| {
            sum + self.sketches[*group as usize]
        })
    }
}

impl CellIndex {
    fn new(sets: &[Vec<u32>], group_count: usize, cells: &[(Cell, Sketch)]) -> Self {
        let mut sets_of_group = vec![Vec::new(); group_count];
        for (set, groups) in sets.iter().enumerate() {
            for group in groups {
                sets_of_group[*group as usize].push(set as u32);
            }
        }

        let mut cells_of_set = vec![Vec::new(); sets.len()];
        let mut newly_derivable_cells_of_set = vec![Vec::new(); sets.len()];
        for (position, (cell, sketch)) in cells.iter().enumerate() {
            cells_of_set[cell.set as usize].push(position);
            if sketch.is_newly_derivable() {
                newly_derivable_cells_of_set[cell.set as usize].push(position);
            }
        }

        Self {
            sets_of_group,
            cells_of_set,
            newly_derivable_cells_of_set,
        }
    }
}

impl Sketch {
    /// Returns whether a recipient could work out the vector if every requested cell were released.
    fn is_derivable_after(&self) -> bool {
        self.probe_after.is_zero()
    }

    /// Returns whether a recipient can work out the vector from the earlier releases.
    fn is_derivable_before(&self) -> bool {
        self.probe_before.is_zero()
    }

    /// Returns whether it is this request that would give the vector away.
    fn is_newly_derivable(&self) -> bool {
        self.is_derivable_after() && !self.is_derivable_before()
    }
}

impl Add for Sketch {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            probe_after: self.probe_after + other.probe_after,
            probe_before: self.probe_before + other.probe_before,
            fingerprint: self.fingerprint + other.fingerprint,
            table_rows: self.table_rows + other.table_rows,
        }
    }
}

impl Sub for Sketch {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            probe_after: self.probe_after - other.probe_after,
            probe_before: self.probe_before - other.probe_before,
            fingerprint: self.fingerprint - other.fingerprint,
            table_rows: self.table_rows - other.table_rows,
        }
    }
}
