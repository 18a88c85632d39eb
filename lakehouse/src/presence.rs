//! Which of several snapshots have each row, by its identity. Compaction changes nothing here, and an old file is
//! read only for rows that are gone.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use icelock_base::Result;
use roaring::RoaringBitmap;

use crate::row_ids::RowIds;
use crate::transition::Transition;
use crate::{Stored, Table};

/// Every row of the snapshots, once. Rows that are in the same snapshots make one part.
pub(crate) struct Presence {
    /// For each part, whether each of the snapshots has it.
    pub parts: Vec<Vec<bool>>,
    /// The newest of the snapshots, and the parts of its rows.
    pub newest: (i64, Parts),
    /// The parts of all other rows.
    pub gone: Parts,
    /// The file with which each of those first came.
    pub homes: Vec<(Stored, RowIds)>,
}

/// By delivery.
pub(crate) type Parts = HashMap<String, PartIndex>;

/// Finds the part of a delivery's record.
#[derive(Debug, Default)]
pub(crate) struct PartIndex {
    parts: Vec<u32>,
    /// A record's place in `parts`, one bit from each. With a single part there are none, and nothing is looked up.
    bits: Vec<RoaringBitmap>,
}

/// Records of one delivery that have come and gone together.
struct Cohort {
    records: RoaringBitmap,
    /// The transitions in which they came, went, came again, and so on.
    moves: Vec<usize>,
}

#[derive(Default)]
struct Cohorts(BTreeMap<String, Vec<Cohort>>);

impl Table {
    /// `None` unless each row has an identity of its own. `cache` is a file.
    pub(crate) fn presence(&self, snapshots: &[i64], cache: &Path) -> Result<Option<Presence>> {
        if self.identity_fields().is_none() {
            return Ok(None);
        }
        let mut order = Vec::new();
        for (place, id) in snapshots.iter().enumerate() {
            order.push((self.snapshot(*id)?.sequence_number(), *id, place));
        }
        order.sort_unstable();
        let ids = Vec::from_iter(order.iter().map(|(_, id, _)| *id));
        let (Some(transitions), Some(newest)) = (self.transitions(&ids, cache)?, ids.last()) else { return Ok(None) };
        let mut cohorts = Cohorts::default();
        let mut first_arrivals = Vec::new();
        for (number, transition) in transitions.iter().enumerate() {
            let Some(new) = cohorts.follow(number, transition) else { return Ok(None) };
            first_arrivals.extend(transition.came.iter().map(|arrival| (arrival, arrival.ids.shared_with(&new))));
        }

        let mut presence =
            Presence { parts: Vec::new(), newest: (*newest, Parts::new()), gone: Parts::new(), homes: Vec::new() };
        let mut numbers = HashMap::<Vec<usize>, u32>::new();
        let mut gone = RowIds::default();
        for (delivery, cohorts) in cohorts.0 {
            for cohort in cohorts {
                let part = *numbers.entry(cohort.moves.clone()).or_insert(presence.parts.len() as u32);
                if part as usize == presence.parts.len() {
                    let mut is_in = vec![false; snapshots.len()];
                    for stay in cohort.moves.chunks(2) {
                        let during = &order[stay[0]..stay.get(1).copied().unwrap_or(order.len())];
                        during.iter().for_each(|(.., place)| is_in[*place] = true);
                    }
                    presence.parts.push(is_in);
                }
                let parts = if cohort.is_present() { &mut presence.newest.1 } else { &mut presence.gone };
                parts.entry(delivery.clone()).or_default().add(part, &cohort.records);
                if !cohort.is_present() {
                    *gone.0.entry(delivery.clone()).or_default() |= cohort.records;
                }
            }
        }
        for (arrival, ids) in first_arrivals {
            let ids = ids.shared_with(&gone);
            if !ids.is_empty() {
                presence.homes.push((arrival.file(self)?, ids));
            }
        }
        Ok(Some(presence))
    }
}

impl PartIndex {
    pub fn part_of(&self, record: u32) -> u32 {
        let place = self.bits.iter().enumerate().map(|(bit, records)| usize::from(records.contains(record)) << bit);
        self.parts[place.sum::<usize>()]
    }

    fn add(&mut self, part: u32, records: &RoaringBitmap) {
        let place = self.parts.len();
        self.parts.push(part);
        self.bits.resize_with((usize::BITS - place.leading_zeros()) as usize, RoaringBitmap::new);
        for (bit, plane) in self.bits.iter_mut().enumerate() {
            if place >> bit & 1 == 1 {
                *plane |= records;
            }
        }
    }
}

impl Cohort {
    fn is_present(&self) -> bool {
        self.moves.len() % 2 == 1
    }
}

impl Cohorts {
    /// Returns the rows that have come for the first time, or `None` if one identity stands for two rows.
    fn follow(&mut self, number: usize, transition: &Transition) -> Option<RowIds> {
        for (delivery, gone) in &transition.gone.0 {
            if !split(self.0.get_mut(delivery)?, gone.clone(), true, number).is_empty() {
                return None;
            }
        }
        let mut came = RowIds::default();
        transition.came.iter().for_each(|arrival| came.extend(&arrival.ids));
        let mut new = RowIds::default();
        for (delivery, records) in came.0 {
            let cohorts = self.0.entry(delivery.clone()).or_default();
            if cohorts.iter().any(|cohort| cohort.is_present() && !cohort.records.is_disjoint(&records)) {
                return None;
            }
            let records = split(cohorts, records, false, number);
            if !records.is_empty() {
                // Single records are taken out of a plain bitmap much faster than out of ranges.
                let mut plain = records.clone();
                plain.remove_run_compression();
                cohorts.push(Cohort { records: plain, moves: vec![number] });
                new.0.insert(delivery, records);
            }
        }
        Some(new)
    }
}

/// Gives the moving records of the cohorts that are present, or of those that are not, cohorts of their own.
/// Returns those that were in none.
fn split(cohorts: &mut Vec<Cohort>, mut moving: RoaringBitmap, are_present: bool, number: usize) -> RoaringBitmap {
    let mut moved = Vec::new();
    for cohort in cohorts.iter_mut().filter(|cohort| cohort.is_present() == are_present) {
        let records = &cohort.records & &moving;
        if !records.is_empty() {
            cohort.records -= &records;
            moving -= &records;
            moved.push(Cohort { records, moves: [&cohort.moves[..], &[number]].concat() });
        }
    }
    cohorts.retain(|cohort| !cohort.records.is_empty());
    cohorts.extend(moved);
    moving
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_finds_the_part_of_each_record() {
        let mut index = PartIndex::default();
        for part in 0..11 {
            index.add(100 + part, &(0..500).filter(|record| record % 11 == part).collect());
            assert!(
                (0..500).filter(|record| record % 11 <= part).all(|record| index.part_of(record) == 100 + record % 11)
            );
        }
    }
}
