//! Protecting rows that have been purged.
//!
//! Purged rows are still in the figures that left before the purge, so a later figure could be
//! subtracted from those. Before the rows go, the release history therefore notes how many of their
//! units lay in which of its cells. It keeps none of their values, except those that have left as
//! the name of a cell. From then on they are groups like any other, which only the earlier requests
//! have.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use icelock_base::{ErrorKind, Report, Result};
use icelock_disclosure::{Breach, Contributions, MOST_DOMINANT};
use icelock_lakehouse::{QueryFailure, Table};
use icelock_ledger::{Entry, Erasure, Event, RequestId};
use serde::{Deserialize, Serialize};

use super::groups::TallyKey;
use super::judges::find_breach;
use super::{Groups, PastRelease, ReleasedCells};
use crate::Exporter;
use crate::inquiry::{CellKey, Condition, Inquiry, Measure};

/// A request that lost rows in more groups than this keeps one group for each of its cells instead.
const MAX_GROUPS: usize = 2000;
/// The most units that are kept for one group. More would change no outcome.
const MAX_UNITS: usize = 200;
/// The amount that a purged unit is taken to add to a sum. It is nothing beside a real value, so it
/// never helps to hide one.
const NEGLIGIBLE: f64 = 1e-30;
/// The amount that a purged unit is taken to add if it dominated the purged rows of a cell.
const DOMINANT: f64 = NEGLIGIBLE * 1e12;
/// The text that stands for a value that was not kept.
const UNKNOWN_VALUE: &str = "\0purged";

/// The values of some of a request's dimensions, by the index of each dimension.
type DimensionValues = BTreeMap<usize, Option<String>>;

/// Purged rows that one request did not tell apart.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PurgedGroup {
    /// The purge that took the rows. This is `None` if nothing is known of them, not even whether
    /// there were any.
    purge: Option<RequestId>,
    /// A number that, together with the purge, names the same rows in each request that had them.
    number: Option<u32>,
    values: DimensionValues,
    /// Those conditions of the request's measures that the rows met.
    meets: BTreeSet<String>,
    rows: u64,
    /// The rows' units, as numbers that mean something only within one purge.
    units: BTreeSet<u32>,
    /// Whether one of the units is taken to dominate a sum over the purged rows of its cell.
    is_dominant: bool,
}

/// One purged group, with all that the requests which had it know about it.
#[derive(Default)]
struct MergedGroup<'a> {
    /// The version of each request that had the group.
    versions: Vec<usize>,
    /// The known values of dimensions and conditions, by their SQL.
    keys: HashMap<&'a String, Option<String>>,
    /// The tallies to which the group contributes, each with the record that describes its units.
    tallies: BTreeMap<TallyKey, &'a PurgedGroup>,
    rows: u64,
}

impl Exporter<'_> {
    /// Notes in the release history which cells are about to lose rows to a purge. `is_purged` is a
    /// SQL condition on one row, and `tainted` has the snapshots with such rows.
    ///
    /// Call this before the purge changes the table, while holding the lock of the release history.
    /// It can be repeated.
    pub fn note_purge(
        &self,
        table: &Table,
        is_purged: &str,
        tainted: &BTreeSet<i64>,
        purge: RequestId,
    ) -> Result<()> {
        let mut affected = self.load_release_history(table, &mut Report::default())?;
        affected.retain(|past| {
            !past.lasting_annexes.is_empty() && tainted.contains(&past.released.inquiry.snapshot)
        });
        // Only the rows that the table still has are of interest here, and not those of earlier
        // purges.
        for past in &mut affected {
            past.released.purged.clear();
            past.released.inquiry.version = None;
        }
        let Some(first) = affected.first() else {
            return Ok(());
        };

        // This inquiry tells the purged rows from the rest. It has every figure, so that every
        // measure is tallied.
        let inquiry = Inquiry {
            conditions: vec![Condition {
                sql: is_purged.to_owned(),
                on: None,
                is_range: false,
            }],
            dimensions: Vec::new(),
            figures: affected
                .iter()
                .flat_map(|past| past.released.inquiry.figures.clone())
                .collect(),
            ..first.released.inquiry.clone()
        };
        let groups = match Groups::read(self, table, &inquiry, &affected) {
            Ok(groups) => groups,
            Err(QueryFailure::Internal(fault)) if fault.kind == ErrorKind::Fault => {
                return Err(fault);
            }
            // Nothing may hold up a purge. Without a note, every cell is taken to have lost rows.
            Err(_) => return Ok(()),
        };
        let purged: Vec<u32> = (0..groups.rows.len() as u32)
            .filter(|group| groups.meets(is_purged)(*group))
            .collect();

        self.ledger.write(|transaction| {
            let mut replaced = Vec::new();
            for past in &affected {
                let lost = groups.describe_purged(&past.released.inquiry, &purged, purge);
                for annex in &past.lasting_annexes {
                    let Some((stale_annex, mut released)) =
                        transaction.annex_or_replacement::<ReleasedCells>(annex)?
                    else {
                        continue;
                    };
                    released.record_purge(purge, &lost);
                    replaced.push([stale_annex, transaction.attach(None, &released)?]);
                }
            }
            let erasure = Erasure {
                by: Some(purge),
                replaced,
                ..Erasure::default()
            };
            transaction.append(Entry::on(&table.name, Event::Erased(erasure)))
        })
    }
}

impl ReleasedCells {
    /// Removes from the purged groups each value that no released cell has.
    pub fn drop_unreleased_values(&mut self) {
        let mut released_values = HashSet::new();
        for (key, _) in &self.cells {
            released_values.extend(dimension_values(key));
        }
        for group in &mut self.purged {
            group
                .values
                .retain(|dimension, value| released_values.contains(&(*dimension, value.clone())));
        }
    }

    /// Adds a purged group of unknown size to every cell. This accounts for rows that went without
    /// a note, such as those that a repair gives up.
    pub(super) fn assume_that_every_cell_lost_rows(&mut self) {
        if self.inquiry.rules.min_units < 2 {
            return;
        }
        let meets = measure_conditions(&self.inquiry);
        for (key, _) in &self.cells {
            self.purged.push(PurgedGroup {
                values: dimension_values(key).collect(),
                meets: meets.clone(),
                ..PurgedGroup::default()
            });
        }
    }

    /// Records the groups that a purge takes, in place of any that an earlier attempt at the same
    /// purge recorded.
    fn record_purge(&mut self, purge: RequestId, lost: &[PurgedGroup]) {
        self.purged.retain(|group| group.purge != Some(purge));
        self.purged.extend_from_slice(lost);
        self.purges.insert(purge);
        self.drop_unreleased_values();
    }
}

impl Groups {
    /// Adds a version of the table for each earlier request that has lost rows, and groups for
    /// those rows.
    pub(super) fn add_purged(&mut self, history: &[PastRelease]) {
        let diminished: Vec<&ReleasedCells> = history
            .iter()
            .map(|past| &past.released)
            .filter(|released| released.inquiry.version.is_some())
            .collect();

        // Each version has the rows that remain in its request's snapshot.
        for released in &diminished {
            let snapshot = self.snapshot_index(&released.inquiry);
            for is_in in &mut self.presences {
                is_in.push(is_in[snapshot]);
            }
        }

        let mut presence_by_versions = HashMap::new();
        let mut unit_numbers = HashMap::new();
        for merged in merge_purged_groups(&diminished) {
            let group = self.rows.len() as u32;
            self.rows.push(merged.rows);

            // Purged rows are in no snapshot, but only in the versions of the requests that had
            // them.
            let presence = presence_by_versions
                .entry(merged.versions)
                .or_insert_with_key(|versions: &Vec<usize>| {
                    let mut is_in = vec![false; self.snapshots.len()];
                    is_in.extend((0..diminished.len()).map(|version| versions.contains(&version)));
                    self.presences.push(is_in);
                    self.presences.len() as u32 - 1
                });
            self.presence.push(*presence);

            for (sql, column) in &mut self.keys {
                column.push(
                    merged
                        .keys
                        .get(sql)
                        .cloned()
                        .unwrap_or(Some(UNKNOWN_VALUE.to_owned())),
                );
            }
            for (tally, purged) in merged.tallies {
                if let Some(shares) = self.shares.get_mut(&tally) {
                    purged.add_to_tally(shares, &tally, group, &mut unit_numbers);
                }
            }
        }
    }

    /// Describes those of the groups in `purged` that an earlier inquiry read.
    fn describe_purged(
        &self,
        inquiry: &Inquiry,
        purged: &[u32],
        purge: RequestId,
    ) -> Vec<PurgedGroup> {
        let read = self.groups_read_by(inquiry, purged);
        let keeps_each_group = read.len() <= MAX_GROUPS;
        let conditions = measure_conditions(inquiry);
        let unit_tally = self.judge_of_units(inquiry).shares;

        let mut lost = Vec::<PurgedGroup>::new();
        for (values, groups) in self.sort_into_cells(inquiry, &read) {
            let cell_start = lost.len();
            for &group in &groups {
                let meets: BTreeSet<String> = conditions
                    .iter()
                    .filter(|condition| self.meets(condition)(group))
                    .cloned()
                    .collect();
                let number = if keeps_each_group { Some(group) } else { None };

                // Groups that have no number are merged with those of their cell that meet the same
                // conditions.
                let same = lost[cell_start..]
                    .iter()
                    .position(|other| other.number == number && other.meets == meets);
                let index = match same {
                    Some(offset) => cell_start + offset,
                    None => {
                        let values = values.clone();
                        lost.push(PurgedGroup {
                            purge: Some(purge),
                            number,
                            values,
                            meets,
                            ..PurgedGroup::default()
                        });
                        lost.len() - 1
                    }
                };

                let record = &mut lost[index];
                record.rows += self.rows[group as usize];
                let spare_units = MAX_UNITS.saturating_sub(record.units.len());
                record
                    .units
                    .extend(unit_tally.units_of(group).take(spare_units));
            }
            self.mark_dominant(inquiry, &groups, &mut lost[cell_start..]);
        }
        lost
    }

    /// Returns those of the groups that are in an inquiry's snapshot and meet its conditions.
    fn groups_read_by(&self, inquiry: &Inquiry, groups: &[u32]) -> Vec<u32> {
        let snapshot = self.snapshot_index(inquiry);
        let mut read = groups.to_vec();
        read.retain(|group| self.is_present(*group, snapshot));
        for condition in &inquiry.conditions {
            read.retain(|group| self.meets(&condition.sql)(*group));
        }
        read
    }

    /// Sorts groups by the values that an inquiry's dimensions have in them.
    fn sort_into_cells(
        &self,
        inquiry: &Inquiry,
        groups: &[u32],
    ) -> BTreeMap<DimensionValues, Vec<u32>> {
        let mut cells = BTreeMap::<DimensionValues, Vec<u32>>::new();
        for &group in groups {
            let values = inquiry
                .dimensions
                .iter()
                .map(|term| self.keys[&term.sql].text_of(group));
            cells
                .entry(values.enumerate().collect())
                .or_default()
                .push(group);
        }
        cells
    }

    /// Notes each sum over a cell's purged groups that its largest contributors dominate. `records`
    /// describes those groups, and the first record that contributes to the sum gets the mark.
    fn mark_dominant(&self, inquiry: &Inquiry, groups: &[u32], records: &mut [PurgedGroup]) {
        for measure in inquiry.measures() {
            let Some(judge) = self.judge_of_values(inquiry, measure) else {
                continue;
            };
            let breach = find_breach(judge, &self.narrow(groups, &measure.contributes));
            if matches!(breach, Some(Breach::Dominated | Breach::Estimable))
                && let Some(first) = records
                    .iter_mut()
                    .find(|record| record.contributes_to(measure))
            {
                first.is_dominant = true;
            }
        }
    }
}

impl PurgedGroup {
    fn contributes_to(&self, measure: &Measure) -> bool {
        measure
            .contributes
            .as_ref()
            .is_none_or(|condition| self.meets.contains(condition))
    }

    /// Adds these rows to a tally, as the group with the index `group`. `unit_numbers` gives each
    /// purged unit a number that no real unit has.
    fn add_to_tally(
        &self,
        shares: &mut Contributions,
        (unit_sql, value_sql): &TallyKey,
        group: u32,
        unit_numbers: &mut HashMap<(RequestId, u32), u32>,
    ) {
        let Some(purge) = self.purge else {
            shares.add_unknown(group);
            return;
        };

        let is_sum = value_sql.is_some();
        let usual = if is_sum { NEGLIGIBLE } else { 1.0 };
        let largest = if is_sum && self.is_dominant {
            DOMINANT
        } else {
            usual
        };

        if unit_sql.is_none() {
            let contributions = std::iter::once(largest).chain(std::iter::repeat(usual));
            let top: Vec<f64> = contributions
                .take(MOST_DOMINANT.min(self.rows as usize))
                .collect();
            let total = largest + usual * self.rows.saturating_sub(1) as f64;
            shares.add_rows(group, self.rows, total, &top);
        } else if self.units.is_empty() {
            shares.add_unknown(group);
        } else {
            for (index, &unit) in self.units.iter().enumerate() {
                // Real units are numbered from zero upwards, so these are numbered from the top
                // downwards.
                let next_number = u32::MAX - unit_numbers.len() as u32;
                let number = *unit_numbers.entry((purge, unit)).or_insert(next_number);
                shares.add_to_unit(
                    group,
                    Some(number),
                    if index == 0 { largest } else { usual },
                );
            }
        }
    }
}

impl<'a> MergedGroup<'a> {
    /// Adds what one request knows about the group.
    fn add(&mut self, version: usize, inquiry: &'a Inquiry, group: &'a PurgedGroup) {
        self.versions.push(version);

        let met_conditions = inquiry
            .conditions
            .iter()
            .map(|condition| &condition.sql)
            .chain(&group.meets);
        for sql in met_conditions {
            self.keys.insert(sql, Some(true.to_string()));
        }
        for (&dimension, value) in &group.values {
            if let Some(term) = inquiry.dimensions.get(dimension) {
                self.keys.insert(&term.sql, value.clone());
            }
        }

        self.tallies.insert((inquiry.unit.clone(), None), group);
        for measure in inquiry
            .measures()
            .filter(|measure| group.contributes_to(measure))
        {
            self.tallies
                .insert((inquiry.unit.clone(), measure.value.clone()), group);
        }
    }
}

/// Merges the purged groups that stand for the same rows in different requests. Each request's
/// index in `diminished` is its version.
fn merge_purged_groups<'a>(diminished: &[&'a ReleasedCells]) -> Vec<MergedGroup<'a>> {
    let mut merged = Vec::<MergedGroup<'a>>::new();
    let mut index_by_number = HashMap::new();

    for (version, &released) in diminished.iter().enumerate() {
        for group in &released.purged {
            // A group without a number cannot be recognised in another request.
            let index = match (group.purge, group.number) {
                (Some(purge), Some(number)) => *index_by_number
                    .entry((purge, number))
                    .or_insert(merged.len()),
                _ => merged.len(),
            };
            if index == merged.len() {
                merged.push(MergedGroup {
                    rows: group.rows,
                    ..MergedGroup::default()
                });
            }
            merged[index].add(version, &released.inquiry, group);
        }
    }
    merged
}

/// Returns every condition by which an inquiry's measures tell rows apart.
fn measure_conditions(inquiry: &Inquiry) -> BTreeSet<String> {
    inquiry.measures().flat_map(Measure::conditions).collect()
}

/// Returns each value that a cell has, with the index of its dimension. A dimension that is
/// totalled over has none.
fn dimension_values(key: &CellKey) -> impl Iterator<Item = (usize, Option<String>)> {
    let is_totalled = |dimension: usize| {
        key.totalled
            .checked_shr(dimension as u32)
            .is_some_and(|bits| bits & 1 == 1)
    };
    key.values
        .iter()
        .cloned()
        .enumerate()
        .filter(move |(dimension, _)| !is_totalled(*dimension))
}
