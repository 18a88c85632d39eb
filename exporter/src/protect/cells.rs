//! Which groups make up each cell of a request.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_disclosure::{Budget, TooLarge};

use super::Groups;
use crate::inquiry::{Inquiry, Key};

/// A request's cells, each with all its groups in ascending order.
pub type Cells = HashMap<Key, Vec<u32>>;

/// How each request splits the groups. Those that differ only in their snapshot or their metrics share a split.
pub struct Splits<'a>(BTreeMap<Shape<'a>, Split>);

/// A request's dimensions and conditions as SQL, and whether it has totals.
type Shape<'a> = (Vec<&'a String>, Vec<&'a String>, bool);

#[derive(Default)]
pub struct Split {
    /// It tells this split from the others.
    pub number: usize,
    /// For each cell, the groups that it has in any snapshot that was asked about.
    pub sets: Vec<Vec<u32>>,
    /// Each cell's place in `sets`.
    pub places: HashMap<Key, usize>,
}

impl<'a> Splits<'a> {
    pub fn new(
        groups: &Groups,
        inquiries: impl Iterator<Item = &'a Inquiry>,
        budget: &mut Budget,
    ) -> Result<Self, TooLarge> {
        let mut snapshots = BTreeMap::<Shape<'a>, BTreeSet<usize>>::new();
        for inquiry in inquiries {
            snapshots.entry(shape(inquiry)).or_default().insert(groups.snapshot_of(inquiry));
        }
        let mut splits = BTreeMap::new();
        for (number, (shape, snapshots)) in snapshots.into_iter().enumerate() {
            let split = groups.split(&shape, &snapshots, budget)?;
            splits.insert(shape, Split { number, ..split });
        }
        Ok(Self(splits))
    }

    /// The request must be one of those that were split.
    pub fn of(&self, inquiry: &'a Inquiry) -> &Split {
        &self.0[&shape(inquiry)]
    }
}

impl Groups {
    pub fn cells(&self, inquiry: &Inquiry, budget: &mut Budget) -> Result<Cells, TooLarge> {
        Ok(self.cells_in(Splits::new(self, [inquiry].into_iter(), budget)?.of(inquiry), inquiry))
    }

    /// Those that have rows in the request's own snapshot.
    pub fn cells_in(&self, split: &Split, inquiry: &Inquiry) -> Cells {
        let snapshot = self.snapshot_of(inquiry);
        let is_read = |group: &u32| self.presences[self.presence[*group as usize] as usize][snapshot];
        let mut cells = Cells::new();
        for (key, place) in &split.places {
            let cell = Vec::from_iter(split.sets[*place].iter().copied().filter(is_read));
            if !cell.is_empty() {
                cells.insert(key.clone(), cell);
            }
        }
        cells
    }

    /// Its place in each of `presences`.
    pub fn snapshot_of(&self, inquiry: &Inquiry) -> usize {
        inquiry.version.map_or_else(|| self.stand_in_of(inquiry), |version| self.snapshots.len() + version)
    }

    /// The place in `snapshots` of the rows that it read and that are still there.
    pub(super) fn stand_in_of(&self, inquiry: &Inquiry) -> usize {
        self.snapshots.iter().position(|snapshot| *snapshot == inquiry.snapshot).unwrap_or(0)
    }

    pub fn narrowed(&self, cell: &[u32], among: &Option<String>) -> Vec<u32> {
        match among.as_ref().map(|condition| self.meets(condition)) {
            Some(meets) => cell.iter().copied().filter(|group| meets(*group)).collect(),
            None => cell.to_vec(),
        }
    }

    fn split(&self, shape: &Shape<'_>, snapshots: &BTreeSet<usize>, budget: &mut Budget) -> Result<Split, TooLarge> {
        let (dimensions, conditions, has_totals) = shape;
        let conditions = Vec::from_iter(conditions.iter().map(|condition| self.meets(condition)));
        let is_asked_about =
            Vec::from_iter(self.presences.iter().map(|is_in| snapshots.iter().any(|snapshot| is_in[*snapshot])));
        let is_read = |group: &u32| {
            is_asked_about[self.presence[*group as usize] as usize] && conditions.iter().all(|meets| meets(*group))
        };
        let mut read = Vec::from_iter((0..self.rows.len() as u32).filter(is_read));
        let keys = Vec::from_iter(dimensions.iter().map(|sql| &self.keys[*sql]));
        let mut split = Split::default();
        for totalled in 0..if *has_totals { 1 << keys.len() } else { 1 } {
            budget.spend_on_memory(read.len())?;
            let is_split = |place: usize| !has_totals || totalled >> place & 1 == 0;
            let splitting = Vec::from_iter(
                keys.iter().enumerate().filter(|(place, _)| is_split(*place)).map(|(_, key)| &key.codes),
            );
            read.sort_unstable();
            splitting.iter().for_each(|codes| read.sort_by_key(|group| codes[*group as usize]));
            for set in read.chunk_by(|a, b| splitting.iter().all(|codes| codes[*a as usize] == codes[*b as usize])) {
                let values = keys.iter().enumerate().map(|(place, key)| {
                    key.texts[key.codes[set[0] as usize] as usize].clone().filter(|_| is_split(place))
                });
                split.places.insert(Key { totalled, values: values.collect() }, split.sets.len());
                split.sets.push(set.to_vec());
            }
        }
        Ok(split)
    }
}

fn shape(inquiry: &Inquiry) -> Shape<'_> {
    let dimensions = inquiry.dimensions.iter().map(|term| &term.sql).collect();
    (dimensions, inquiry.conditions.iter().map(|condition| &condition.sql).collect(), inquiry.totals)
}
