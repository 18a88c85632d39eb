//! The arithmetic of disclosure control. This crate has one job: to decide which cells of a request
//! can be released without letting a recipient solve for a sensitive figure, given all the cells
//! that were released before.
//!
//! # What it may touch
//!
//! It is pure arithmetic. It works on the numbers that its caller hands it, and draws random
//! numbers for its tests of linear dependence. It may not read a table, a file, the ledger, the
//! configuration or the clock, use the network, or depend on another icelock crate. The exporter
//! does all the reading, states a [`Problem`], and acts on the answer.
//!
//! # The model
//!
//! A table's rows are split into *groups* that no request has ever told apart. A *cell* is a set of
//! groups, and so a vector of zeros and ones. What a recipient can work out exactly is the *span*
//! of the cells that they hold: all that they can make by adding and subtracting multiples of them.
//! A *unit* is the person or firm that a row is about.
//!
//! # Where to start
//!
//! Read [`Problem`] below, which is the input, and then `choose.rs`, which has the whole algorithm
//! in outline. From there, `rules.rs` says what makes one set of groups sensitive, `threats.rs`
//! finds the sensitive sets that a request would give away, and `span.rs` does the linear algebra.
//! `bounds/` then keeps small counts from being pinned by inequalities. `docs/disclosure.md` states
//! the guarantee.

mod bounds;
mod budget;
mod choose;
mod field;
mod matrix;
mod rules;
mod span;
#[cfg(test)]
mod tests;
mod threats;
mod timeline;

pub use bounds::{Bounds, Scope, WIDE_INTERVAL};
pub use budget::{Budget, TooLarge};
pub use choose::{CellVerdict, Outcome, choose_cells_to_withhold};
pub use rules::{Breach, Contributions, Counted, Dominance, Judge, MOST_DOMINANT, Rules};

/// Those groups of one set that are present in one snapshot.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Cell {
    /// An index into [`Problem::sets`].
    pub set: u32,
    /// An index into each of [`Problem::presences`].
    pub snapshot: u32,
}

/// All the cells, past and requested, that add up one thing: the number of rows, or the values of
/// one column.
#[derive(Default)]
pub struct Problem<'a> {
    /// The number of table rows in each group.
    pub rows: &'a [u64],
    /// One slice for each dimension that was ever requested. It holds a code for that dimension's
    /// value in each group.
    pub dimensions: Vec<&'a [u32]>,
    /// Each group's index into `presences`.
    pub presence: &'a [u32],
    /// The patterns of presence. A pattern says, for each snapshot that was ever exported, whether
    /// a group is in it.
    pub presences: &'a [Vec<bool>],
    /// A set of groups is sensitive if any of these finds a breach in it.
    pub judges: Vec<Judge<'a>>,
    /// The sets that cells refer to. Each lists, in ascending order, the groups that a cell has in
    /// any snapshot.
    pub sets: Vec<Vec<u32>>,
    /// The cells that were released or are pending, each with the number of its release.
    pub released: Vec<(usize, Cell)>,
    /// The cells that were withheld, either from an earlier release or by the rules for a single
    /// table.
    pub withheld: Vec<Cell>,
    /// Those of `withheld` that must stay out of the span, whatever the judges say of them.
    pub guarded: Vec<Cell>,
    /// How many of `withheld`, from the first on, belong to earlier releases.
    pub withheld_earlier: usize,
    pub bounds: Bounds,
    /// The cells that this request asks for.
    pub requested: Vec<Cell>,
}
