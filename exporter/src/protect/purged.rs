//! Purged rows are still in the figures that left before the purge, so a later figure could be subtracted from those.
//!
//! Before the rows go, the memory notes how many units of them lay in which of its cells. It keeps no value of theirs
//! that has not left as the name of a cell. From then on they are groups like any other, which only the earlier
//! requests have.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use icelock_base::{ErrorKind, Report, Result};
use icelock_disclosure::{Breach, Contributions, MOST_DOMINANT};
use icelock_lakehouse::{QueryFailure, Table};
use icelock_ledger::{Entry, Erasure, Event, RequestId};
use serde::{Deserialize, Serialize};

use super::groups::Tallied;
use super::{Groups, ReleasedCells, Remembered};
use crate::Exporter;
use crate::inquiry::{Condition, Inquiry, Key};

/// A request that lost rows in more groups than this keeps one for each of its cells instead.
const MOST_GROUPS: usize = 2000;
/// More units than this would change no verdict.
const MOST_UNITS: usize = 200;
/// What a purged unit is taken to add to a sum. Beside any real value it is nothing, so it never helps one to hide.
const NEGLIGIBLE: f64 = 1e-30;
/// What it is taken to add if it dominated the purged rows of a cell.
const DOMINANT: f64 = NEGLIGIBLE * 1e12;
/// In the place of a value that is not kept.
const UNKNOWN_VALUE: &str = "\0purged";

/// Purged rows that one request did not tell apart.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PurgedGroup {
    /// `None` if nothing is known of them, not even whether there were any.
    purge: Option<RequestId>,
    /// With the purge, it names the same rows in each request that had them.
    number: Option<u32>,
    /// By the place of each dimension.
    values: BTreeMap<usize, Option<String>>,
    /// Those of the measures' conditions that they met.
    meets: BTreeSet<String>,
    rows: u64,
    /// Numbers that mean something only within one purge.
    units: BTreeSet<u32>,
    is_dominant: bool,
}

/// One purged group, as all the requests that had it know it.
#[derive(Default)]
struct Merged<'a> {
    versions: Vec<usize>,
    keys: HashMap<&'a String, Option<String>>,
    tallies: BTreeMap<Tallied, &'a PurgedGroup>,
    rows: u64,
}

impl Exporter<'_> {
    /// For a purge that has not changed the table yet. `is_purged` is SQL over one row, and `tainted` has the snapshots
    /// with such rows. The caller holds the memory's lock. It can be repeated.
    pub fn note_purge(&self, table: &Table, is_purged: &str, tainted: &BTreeSet<i64>, purge: RequestId) -> Result<()> {
        let mut memory = self.recall(table, &mut Report::default())?;
        memory.retain(|known| !known.lasting_annexes.is_empty() && tainted.contains(&known.told.inquiry.snapshot));
        for known in &mut memory {
            known.told.purged.clear();
            known.told.inquiry.version = None;
        }
        let Some(first) = memory.first() else { return Ok(()) };
        let everything = Inquiry {
            conditions: vec![Condition { sql: is_purged.to_owned(), on: None, is_range: false }],
            dimensions: Vec::new(),
            figures: memory.iter().flat_map(|known| known.told.inquiry.figures.clone()).collect(),
            ..first.told.inquiry.clone()
        };
        let groups = match Groups::read(self, table, &everything, &memory) {
            Ok(groups) => groups,
            Err(QueryFailure::Internal(fault)) if fault.kind == ErrorKind::Fault => return Err(fault),
            // Nothing may hold up a purge. Without a note, every cell is taken to have lost rows.
            Err(_) => return Ok(()),
        };
        let purged = Vec::from_iter((0..groups.rows.len() as u32).filter(|group| groups.meets(is_purged)(*group)));
        self.ledger.write(|transaction| {
            let mut replaced = Vec::new();
            for known in &memory {
                let lost = groups.purged_from(&known.told, &purged, purge);
                for annex in &known.lasting_annexes {
                    let Some((stale, mut told)) = transaction.standing_for::<ReleasedCells>(annex)? else { continue };
                    told.purged.retain(|group| group.purge != Some(purge));
                    told.purged.extend(lost.iter().cloned());
                    told.purges.insert(purge);
                    told.forget_untold_values();
                    replaced.push([stale, transaction.attach(None, &told)?]);
                }
            }
            let erasure = Erasure { by: Some(purge), replaced, ..Erasure::default() };
            transaction.append(Entry::on(&table.name, Event::Erased(erasure)))
        })
    }
}

impl ReleasedCells {
    /// A purged group keeps a value only for as long as a cell that was told has it.
    pub fn forget_untold_values(&mut self) {
        let mut told = HashSet::new();
        for (key, _) in &self.cells {
            told.extend(named_by(key));
        }
        for group in &mut self.purged {
            group.values.retain(|place, value| told.contains(&(*place, value.clone())));
        }
    }

    /// For rows that went without a note, as those do that a repair gives up.
    pub(super) fn assume_that_every_cell_lost_rows(&mut self) {
        if self.inquiry.rules.min_units < 2 {
            return;
        }
        let meets = BTreeSet::from_iter(self.inquiry.measures().flat_map(|(_, measure)| measure.conditions()));
        for (key, _) in &self.cells {
            self.purged.push(PurgedGroup {
                values: named_by(key).collect(),
                meets: meets.clone(),
                ..PurgedGroup::default()
            });
        }
    }
}

impl Groups {
    /// Adds a version for each request that has lost rows, and a group for those rows.
    pub(super) fn add_purged(&mut self, memory: &[Remembered]) {
        let diminished =
            Vec::from_iter(memory.iter().map(|known| &known.told).filter(|told| told.inquiry.version.is_some()));
        for told in &diminished {
            let stand_in = self.stand_in_of(&told.inquiry);
            self.presences.iter_mut().for_each(|is_in| is_in.push(is_in[stand_in]));
        }
        let mut presences = HashMap::new();
        let mut units = HashMap::new();
        for merged in merge(&diminished) {
            let group = self.rows.len() as u32;
            self.rows.push(merged.rows);
            let presence = presences.entry(merged.versions).or_insert_with_key(|versions| {
                let in_versions = (0..diminished.len()).map(|version| versions.contains(&version));
                self.presences.push(self.snapshots.iter().map(|_| false).chain(in_versions).collect());
                self.presences.len() as u32 - 1
            });
            self.presence.push(*presence);
            for (sql, coded) in &mut self.keys {
                coded.push(merged.keys.get(sql).cloned().unwrap_or(Some(UNKNOWN_VALUE.to_owned())));
            }
            for (tallied, purged) in merged.tallies {
                if let Some(shares) = self.shares.get_mut(&tallied) {
                    purged.add_to(shares, &tallied, group, &mut units);
                }
            }
        }
    }

    /// Of the groups that are being purged, those that a request read.
    fn purged_from(&self, told: &ReleasedCells, purged: &[u32], purge: RequestId) -> Vec<PurgedGroup> {
        let inquiry = &told.inquiry;
        let snapshot = self.stand_in_of(inquiry);
        let mut read = purged.to_vec();
        read.retain(|group| self.presences[self.presence[*group as usize] as usize][snapshot]);
        for condition in &inquiry.conditions {
            read.retain(|group| self.meets(&condition.sql)(*group));
        }
        let conditions = BTreeSet::from_iter(inquiry.measures().flat_map(|(_, measure)| measure.conditions()));
        let mut cells = BTreeMap::<BTreeMap<usize, Option<String>>, Vec<u32>>::new();
        for group in &read {
            let keys = inquiry.dimensions.iter().map(|term| &self.keys[&term.sql]);
            let values = keys.map(|key| key.texts[key.codes[*group as usize] as usize].clone());
            cells.entry(values.enumerate().collect()).or_default().push(*group);
        }

        let counts = self.judge_of_units(inquiry).shares;
        let mut lost = Vec::<PurgedGroup>::new();
        for (values, groups) in cells {
            let start = lost.len();
            for &group in &groups {
                let meets = conditions.iter().filter(|condition| self.meets(condition)(group)).cloned().collect();
                let number = (read.len() <= MOST_GROUPS).then_some(group);
                let is_alike = |other: &PurgedGroup| other.number == number && other.meets == meets;
                let place = lost[start..].iter().position(is_alike).map_or(lost.len(), |place| start + place);
                if place == lost.len() {
                    lost.push(PurgedGroup {
                        purge: Some(purge),
                        number,
                        values: values.clone(),
                        meets,
                        ..PurgedGroup::default()
                    });
                }
                let own = &mut lost[place];
                own.rows += self.rows[group as usize];
                own.units.extend(counts.units_of(group).take(MOST_UNITS.saturating_sub(own.units.len())));
            }
            for (_, measure) in inquiry.measures() {
                let contributing = self.narrowed(&groups, &measure.contributes).into_iter();
                let breach = self.judge_of_values(inquiry, measure).and_then(|judge| judge.breach(contributing).0);
                if matches!(breach, Some(Breach::Dominated | Breach::Estimable))
                    && let Some(first) = lost[start..].iter_mut().find(|own| own.meets_condition(&measure.contributes))
                {
                    first.is_dominant = true;
                }
            }
        }
        lost
    }
}

impl PurgedGroup {
    fn meets_condition(&self, condition: &Option<String>) -> bool {
        condition.as_ref().is_none_or(|condition| self.meets.contains(condition))
    }

    /// `numbers` gives each purged unit a number that no real one has.
    fn add_to(
        &self,
        shares: &mut Contributions,
        (unit, value): &Tallied,
        group: u32,
        numbers: &mut HashMap<(RequestId, u32), u32>,
    ) {
        let Some(purge) = self.purge else { return shares.add_unknown(group) };
        let usual = if value.is_some() { NEGLIGIBLE } else { 1.0 };
        let largest = if value.is_some() && self.is_dominant { DOMINANT } else { usual };
        if unit.is_none() {
            let top = [largest].into_iter().chain(std::iter::repeat(usual)).take(MOST_DOMINANT.min(self.rows as usize));
            let total = largest + usual * self.rows.saturating_sub(1) as f64;
            return shares.add_rows(group, self.rows, total, &Vec::from_iter(top));
        }
        if self.units.is_empty() {
            return shares.add_unknown(group);
        }
        for (place, own) in self.units.iter().enumerate() {
            let next = u32::MAX - numbers.len() as u32;
            let number = *numbers.entry((purge, *own)).or_insert(next);
            shares.add_to_unit(group, Some(number), if place == 0 { largest } else { usual });
        }
    }
}

/// Each request's place in `diminished` is its version.
fn merge<'a>(diminished: &[&'a ReleasedCells]) -> Vec<Merged<'a>> {
    let mut all = Vec::<Merged<'a>>::new();
    let mut places = HashMap::new();
    for (version, told) in diminished.iter().enumerate() {
        let inquiry = &told.inquiry;
        for group in &told.purged {
            let place = match group.purge.zip(group.number) {
                Some(name) => *places.entry(name).or_insert(all.len()),
                None => all.len(),
            };
            if place == all.len() {
                all.push(Merged { rows: group.rows, ..Merged::default() });
            }
            let merged = &mut all[place];
            merged.versions.push(version);
            let met = inquiry.conditions.iter().map(|condition| &condition.sql).chain(&group.meets);
            merged.keys.extend(met.map(|sql| (sql, Some(true.to_string()))));
            let values = group
                .values
                .iter()
                .filter_map(|(place, value)| Some((&inquiry.dimensions.get(*place)?.sql, value.clone())));
            merged.keys.extend(values);
            merged.tallies.insert((inquiry.unit.clone(), None), group);
            for (_, measure) in inquiry.measures().filter(|(_, measure)| group.meets_condition(&measure.contributes)) {
                merged.tallies.insert((inquiry.unit.clone(), measure.value.clone()), group);
            }
        }
    }
    all
}

/// Each value that a cell has, with the place of its dimension.
fn named_by(key: &Key) -> impl Iterator<Item = (usize, Option<String>)> {
    let is_totalled = |place: usize| key.totalled.checked_shr(place as u32).is_some_and(|bits| bits & 1 == 1);
    key.values.iter().cloned().enumerate().filter(move |(place, _)| !is_totalled(*place))
}
