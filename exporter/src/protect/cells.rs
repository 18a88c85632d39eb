//! Working out which groups make up each cell of a request.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_disclosure::{Budget, TooLarge};

use super::Groups;
use super::groups::CodedColumn;
use crate::inquiry::{CellKey, Inquiry};

/// A request's cells, each with all its groups in ascending order.
pub type Cells = HashMap<CellKey, Vec<u32>>;

/// How each request splits the groups into cells. Requests that differ only in their snapshot or
/// their metrics share a split.
pub struct Splits<'a>(BTreeMap<Shape<'a>, Split>);

/// The parts of a request that decide how it splits the groups.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Shape<'a> {
    /// The SQL of each dimension.
    dimensions: Vec<&'a String>,
    /// The SQL of each condition.
    conditions: Vec<&'a String>,
    has_totals: bool,
}

/// One way to split the groups into cells.
#[derive(Default)]
pub struct Split {
    /// A number that tells this split from the others.
    pub number: usize,
    /// For each cell, the groups that it has in any snapshot that was asked about.
    pub sets: Vec<Vec<u32>>,
    /// Each cell's index in `sets`.
    pub indexes: HashMap<CellKey, usize>,
}

impl<'a> Splits<'a> {
    pub fn new(
        groups: &Groups,
        inquiries: impl Iterator<Item = &'a Inquiry>,
        budget: &mut Budget,
    ) -> Result<Self, TooLarge> {
        let mut snapshots_by_shape = BTreeMap::<Shape<'a>, BTreeSet<usize>>::new();
        for inquiry in inquiries {
            snapshots_by_shape
                .entry(Shape::of(inquiry))
                .or_default()
                .insert(groups.presence_index(inquiry));
        }

        let mut splits = BTreeMap::new();
        for (number, (shape, snapshots)) in snapshots_by_shape.into_iter().enumerate() {
            let split = groups.split(&shape, &snapshots, budget)?;
            splits.insert(shape, Split { number, ..split });
        }
        Ok(Self(splits))
    }

    /// Returns the split of an inquiry, which must be one of those that were given to
    /// [`Splits::new`].
    pub fn of(&self, inquiry: &'a Inquiry) -> &Split {
        &self.0[&Shape::of(inquiry)]
    }
}

impl<'a> Shape<'a> {
    fn of(inquiry: &'a Inquiry) -> Self {
        Self {
            dimensions: inquiry.dimensions.iter().map(|term| &term.sql).collect(),
            conditions: inquiry
                .conditions
                .iter()
                .map(|condition| &condition.sql)
                .collect(),
            has_totals: inquiry.totals,
        }
    }
}

impl Groups {
    /// Returns the cells of an inquiry that have rows in its snapshot.
    pub fn cells(&self, inquiry: &Inquiry, budget: &mut Budget) -> Result<Cells, TooLarge> {
        let splits = Splits::new(self, std::iter::once(inquiry), budget)?;
        Ok(self.cells_in(splits.of(inquiry), inquiry))
    }

    /// Returns the cells of a split that have rows in an inquiry's snapshot, with only the groups
    /// that are in it.
    pub fn cells_in(&self, split: &Split, inquiry: &Inquiry) -> Cells {
        let snapshot = self.presence_index(inquiry);

        let mut cells = Cells::new();
        for (key, &index) in &split.indexes {
            let cell: Vec<u32> = split.sets[index]
                .iter()
                .copied()
                .filter(|&group| self.is_present(group, snapshot))
                .collect();
            if !cell.is_empty() {
                cells.insert(key.clone(), cell);
            }
        }
        cells
    }

    /// Returns the index, in each of `presences`, of the rows that an inquiry read.
    pub fn presence_index(&self, inquiry: &Inquiry) -> usize {
        match inquiry.version {
            Some(version) => self.snapshots.len() + version,
            None => self.snapshot_index(inquiry),
        }
    }

    /// Returns the index, in `snapshots`, of the rows that an inquiry read and that the table still
    /// has.
    pub(super) fn snapshot_index(&self, inquiry: &Inquiry) -> usize {
        self.snapshots
            .iter()
            .position(|snapshot| *snapshot == inquiry.snapshot)
            .unwrap_or(0)
    }

    /// Returns whether a group's rows are in the snapshot, or the version, that has this index.
    pub(super) fn is_present(&self, group: u32, snapshot: usize) -> bool {
        self.presences[self.presence[group as usize] as usize][snapshot]
    }

    /// Returns the groups of a cell that meet a condition, or all of them if there is no condition.
    pub fn narrow(&self, cell: &[u32], condition: &Option<String>) -> Vec<u32> {
        let Some(condition) = condition else {
            return cell.to_vec();
        };
        let meets = self.meets(condition);
        cell.iter().copied().filter(|group| meets(*group)).collect()
    }

    /// Splits the groups that are in any of these snapshots into the cells of a shape.
    fn split(
        &self,
        shape: &Shape<'_>,
        snapshots: &BTreeSet<usize>,
        budget: &mut Budget,
    ) -> Result<Split, TooLarge> {
        let mut selected = self.select(shape, snapshots);
        let columns: Vec<&CodedColumn> = shape
            .dimensions
            .iter()
            .map(|sql| &self.keys[*sql])
            .collect();

        // With totals, the groups are split once for each combination of dimensions that can be
        // totalled over.
        let combinations: u32 = if shape.has_totals {
            1 << columns.len()
        } else {
            1
        };
        let mut split = Split::default();
        for totalled in 0..combinations {
            budget.spend_on_memory(selected.len())?;

            let is_grouped_by =
                |dimension: usize| !shape.has_totals || (totalled >> dimension) & 1 == 0;
            let mut grouping_codes = Vec::new();
            for (dimension, column) in columns.iter().enumerate() {
                if is_grouped_by(dimension) {
                    grouping_codes.push(&column.codes);
                }
            }

            // Stable sorts bring the groups of each cell together, and leave them in ascending
            // order.
            selected.sort_unstable();
            for codes in &grouping_codes {
                selected.sort_by_key(|group| codes[*group as usize]);
            }

            let is_same_cell = |a: &u32, b: &u32| {
                grouping_codes
                    .iter()
                    .all(|codes| codes[*a as usize] == codes[*b as usize])
            };
            for set in selected.chunk_by(is_same_cell) {
                let mut values = Vec::with_capacity(columns.len());
                for (dimension, column) in columns.iter().enumerate() {
                    values.push(if is_grouped_by(dimension) {
                        column.text_of(set[0])
                    } else {
                        None
                    });
                }
                split
                    .indexes
                    .insert(CellKey { totalled, values }, split.sets.len());
                split.sets.push(set.to_vec());
            }
        }
        Ok(split)
    }

    /// Returns the groups that are in any of these snapshots, and that meet all of a shape's
    /// conditions.
    fn select(&self, shape: &Shape<'_>, snapshots: &BTreeSet<usize>) -> Vec<u32> {
        let conditions: Vec<_> = shape
            .conditions
            .iter()
            .map(|condition| self.meets(condition))
            .collect();
        let is_in_any_snapshot: Vec<bool> = self
            .presences
            .iter()
            .map(|is_in| snapshots.iter().any(|snapshot| is_in[*snapshot]))
            .collect();

        let is_selected = |group: &u32| {
            is_in_any_snapshot[self.presence[*group as usize] as usize]
                && conditions.iter().all(|meets| meets(*group))
        };
        (0..self.rows.len() as u32).filter(is_selected).collect()
    }
}
