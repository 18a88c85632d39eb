//! Works out which of several snapshots have each row. Rows are told apart by their identity, so
//! compaction changes nothing here, and an old file has to be read only for rows that the newest
//! snapshot no longer has.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use icelock_base::Result;
use roaring::RoaringBitmap;

use crate::row_ids::RowIds;
use crate::transition::Transition;
use crate::{StoredFile, Table};

/// Every row of some snapshots, counted once. The rows that are in exactly the same snapshots make
/// up one part.
pub(crate) struct Presence {
    /// For each part, whether each of the snapshots has it.
    pub parts: Vec<Vec<bool>>,
    /// The id of the newest of the snapshots, and the parts of its rows.
    pub newest: (i64, Parts),
    /// The parts of the rows that the newest snapshot does not have.
    pub gone: Parts,
    /// The files in which those rows first arrived, each with the rows to read from it.
    pub homes: Vec<(StoredFile, RowIds)>,
}

/// The index of the parts of each delivery's records, by delivery.
pub(crate) type Parts = HashMap<String, PartIndex>;

/// Finds the part to which a record of one delivery belongs.
#[derive(Debug, Default)]
pub(crate) struct PartIndex {
    parts: Vec<u32>,
    /// A record's position in `parts`, as a binary number: `bit_planes[n]` has the records whose
    /// position has bit `n` set. With a single part there are no planes, and nothing is looked up.
    bit_planes: Vec<RoaringBitmap>,
}

/// One of the snapshots that were asked about. These sort from the oldest to the newest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct TimelineEntry {
    sequence: i64,
    id: i64,
    /// The snapshot's position in the caller's list.
    position: usize,
}

/// Records of one delivery that have always arrived and left together.
struct Cohort {
    records: RoaringBitmap,
    /// The numbers of the transitions in which they arrived, left, arrived again, and so on.
    moves: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Arriving,
    Leaving,
}

/// The cohorts of each delivery.
#[derive(Default)]
struct Cohorts(BTreeMap<String, Vec<Cohort>>);

impl Table {
    /// Works out which of these snapshots have each row. Returns `None` unless each row has an
    /// identity of its own. `cache` is the file in which the transitions between snapshots are
    /// kept.
    pub(crate) fn presence(&self, snapshots: &[i64], cache: &Path) -> Result<Option<Presence>> {
        if self.identity_fields().is_none() {
            return Ok(None);
        }

        let mut timeline = Vec::new();
        for (position, &id) in snapshots.iter().enumerate() {
            timeline.push(TimelineEntry {
                sequence: self.snapshot(id)?.sequence_number(),
                id,
                position,
            });
        }
        timeline.sort_unstable();
        let ids: Vec<i64> = timeline.iter().map(|entry| entry.id).collect();
        let Some(transitions) = self.transitions(&ids, cache)? else {
            return Ok(None);
        };
        let Some(&newest) = ids.last() else {
            return Ok(None);
        };

        let mut cohorts = Cohorts::default();
        let mut first_arrivals = Vec::new();
        for (number, transition) in transitions.iter().enumerate() {
            let Some(new_rows) = cohorts.apply(number, transition) else {
                return Ok(None);
            };
            for arrival in &transition.came {
                first_arrivals.push((arrival, arrival.ids.intersection(&new_rows)));
            }
        }

        let mut presence = Presence {
            parts: Vec::new(),
            newest: (newest, Parts::new()),
            gone: Parts::new(),
            homes: Vec::new(),
        };
        let gone_rows = presence.assign_parts(cohorts, &timeline);
        for (arrival, rows) in first_arrivals {
            let rows = rows.intersection(&gone_rows);
            if !rows.is_empty() {
                presence.homes.push((arrival.file(self)?, rows));
            }
        }
        Ok(Some(presence))
    }
}

impl Presence {
    /// Puts the cohorts that have the same moves into one part. Returns the rows that the newest
    /// snapshot lacks.
    fn assign_parts(&mut self, cohorts: Cohorts, timeline: &[TimelineEntry]) -> RowIds {
        let (_, newest_parts) = &mut self.newest;
        let mut part_by_moves = HashMap::<Vec<usize>, u32>::new();
        let mut gone_rows = RowIds::default();
        for (delivery, cohorts) in cohorts.0 {
            for cohort in cohorts {
                let next_part = self.parts.len() as u32;
                let part = *part_by_moves
                    .entry(cohort.moves.clone())
                    .or_insert(next_part);
                if part == next_part {
                    self.parts.push(cohort.presence_in(timeline));
                }

                if cohort.is_present() {
                    newest_parts
                        .entry(delivery.clone())
                        .or_default()
                        .add(part, &cohort.records);
                } else {
                    self.gone
                        .entry(delivery.clone())
                        .or_default()
                        .add(part, &cohort.records);
                    *gone_rows.0.entry(delivery.clone()).or_default() |= cohort.records;
                }
            }
        }
        gone_rows
    }
}

impl PartIndex {
    pub fn part_of(&self, record: u32) -> u32 {
        let mut position: usize = 0;
        for (bit, plane) in self.bit_planes.iter().enumerate() {
            position |= usize::from(plane.contains(record)) << bit;
        }
        self.parts[position]
    }

    fn add(&mut self, part: u32, records: &RoaringBitmap) {
        let position = self.parts.len();
        self.parts.push(part);

        let bits_needed = (usize::BITS - position.leading_zeros()) as usize;
        self.bit_planes.resize_with(bits_needed, RoaringBitmap::new);
        for (bit, plane) in self.bit_planes.iter_mut().enumerate() {
            if (position >> bit) & 1 == 1 {
                *plane |= records;
            }
        }
    }
}

impl Cohort {
    /// Returns whether the cohort's last move was an arrival.
    fn is_present(&self) -> bool {
        self.moves.len() % 2 == 1
    }

    /// Returns whether each snapshot has this cohort, in the order of the caller's list.
    fn presence_in(&self, timeline: &[TimelineEntry]) -> Vec<bool> {
        let mut is_present = vec![false; timeline.len()];
        for stay in self.moves.chunks(2) {
            let arrived = stay[0];
            let left = stay.get(1).copied().unwrap_or(timeline.len());
            for snapshot in &timeline[arrived..left] {
                is_present[snapshot.position] = true;
            }
        }
        is_present
    }
}

impl Cohorts {
    /// Applies the transition with this number. Returns the rows that arrived for the first time,
    /// or `None` if one identity stands for two rows.
    fn apply(&mut self, number: usize, transition: &Transition) -> Option<RowIds> {
        for (delivery, leaving) in &transition.gone.0 {
            let cohorts = self.0.get_mut(delivery)?;
            let not_present = split_cohorts(cohorts, leaving.clone(), Direction::Leaving, number);
            if !not_present.is_empty() {
                return None;
            }
        }

        let mut arriving = RowIds::default();
        for arrival in &transition.came {
            arriving.extend(&arrival.ids);
        }

        let mut new_rows = RowIds::default();
        for (delivery, records) in arriving.0 {
            let cohorts = self.0.entry(delivery.clone()).or_default();
            let is_duplicate = cohorts
                .iter()
                .any(|cohort| cohort.is_present() && !cohort.records.is_disjoint(&records));
            if is_duplicate {
                return None;
            }

            let new_records = split_cohorts(cohorts, records, Direction::Arriving, number);
            if !new_records.is_empty() {
                // Single records are taken out of a plain bitmap much faster than out of ranges.
                let mut plain = new_records.clone();
                plain.remove_run_compression();
                cohorts.push(Cohort {
                    records: plain,
                    moves: vec![number],
                });
                new_rows.0.insert(delivery, new_records);
            }
        }
        Some(new_rows)
    }
}

/// Splits the records that move in transition `number` off into cohorts of their own. Records can
/// leave only cohorts that are present, and arrive only from those that are not. Returns the
/// records that were in no such cohort.
fn split_cohorts(
    cohorts: &mut Vec<Cohort>,
    mut moving: RoaringBitmap,
    direction: Direction,
    number: usize,
) -> RoaringBitmap {
    let must_be_present = direction == Direction::Leaving;
    let mut split_off = Vec::new();
    for cohort in cohorts
        .iter_mut()
        .filter(|cohort| cohort.is_present() == must_be_present)
    {
        let records = &cohort.records & &moving;
        if !records.is_empty() {
            cohort.records -= &records;
            moving -= &records;
            split_off.push(Cohort {
                records,
                moves: [&cohort.moves[..], &[number]].concat(),
            });
        }
    }

    cohorts.retain(|cohort| !cohort.records.is_empty());
    cohorts.extend(split_off);
    moving
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_index_finds_the_part_of_each_record() {
        let mut index = PartIndex::default();
        for part in 0..11 {
            index.add(
                100 + part,
                &(0..500).filter(|record| record % 11 == part).collect(),
            );
            assert!(
                (0..500)
                    .filter(|record| record % 11 <= part)
                    .all(|record| index.part_of(record) == 100 + record % 11)
            );
        }
    }
}
