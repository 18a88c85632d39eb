//! Which cells can leave without letting anyone solve for a sensitive one. It is arithmetic only, and reads no table.
//!
//! A table's rows are split into *groups* that no request has ever told apart. A *cell* is a set of groups, and so a
//! vector of zeros and ones. What a recipient can work out exactly is the span of the cells that they hold.

mod budget;
mod choose;
mod field;
mod rows;
mod rules;
mod span;
#[cfg(test)]
mod tests;
mod threats;
mod timeline;

pub use budget::{Budget, TooLarge};
pub use choose::{Outcome, Verdict, choose};
pub use rules::{Breach, Counted, Dominance, Judge, MOST_DOMINANT, Rules, Shares};

/// The groups of one of a problem's `sets` that one snapshot has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cell {
    pub set: u32,
    pub snapshot: u32,
}

/// All the cells that add up one thing: rows, or one column's values.
#[derive(Default)]
pub struct Problem<'a> {
    /// How many rows each group has.
    pub rows: &'a [u64],
    /// For each dimension that was ever asked for, a number for its value in each group.
    pub dimensions: Vec<&'a [u32]>,
    /// For each group, its place in `presences`.
    pub presence: &'a [u32],
    /// Each says, for each snapshot that was ever exported, whether the rows are in it.
    pub presences: &'a [Vec<bool>],
    /// A set is sensitive if any of these objects to it.
    pub judges: Vec<Judge<'a>>,
    /// The groups that a cell has in any snapshot, in ascending order.
    pub sets: Vec<Vec<u32>>,
    /// Cells that have left or are pending, each with the number of its release.
    pub told: Vec<(usize, Cell)>,
    /// Cells that were withheld, earlier or by the rules for one table.
    pub untold: Vec<Cell>,
    pub asked: Vec<Cell>,
}
