//! The matrix of cells. It has one row for each distinct cell, however often that cell was released
//! or is requested.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::field::FieldElement;
use crate::timeline::{SignedGroup, Timelines};
use crate::{Budget, Cell, CellVerdict, Problem, TooLarge};

/// The released and requested cells of a problem, with a row for each cell and a column for each
/// group.
pub struct Matrix {
    /// The rows, with the shortest first.
    pub rows: Vec<Row>,
    /// The index in `rows` of each requested cell.
    pub requested_rows: Vec<usize>,
}

/// One distinct cell.
pub struct Row {
    /// The cell's groups, minus those of its base.
    pub entries: Vec<SignedGroup>,
    /// The row of a released cell that is much like this one: the same set in another snapshot. A
    /// released cell is never withheld, so subtracting it leaves the span as it is, and keeps the
    /// matrix sparse.
    base: Option<usize>,
    /// The number of the table's rows that the cell has.
    pub table_rows: u64,
    /// The first release that has this cell, or `None` if the cell is only requested.
    pub release: Option<usize>,
    pub verdict: CellVerdict,
}

impl Matrix {
    pub fn new(
        problem: &Problem<'_>,
        timelines: &Timelines<'_>,
        budget: &mut Budget,
    ) -> Result<Self, TooLarge> {
        // Each group gets a random number. Their sum over a cell is a fingerprint that only equal
        // cells share.
        let group_fingerprints =
            Vec::from_iter(problem.rows.iter().map(|_| FieldElement::random()));
        let fingerprint_of = timelines.sums(|group| group_fingerprints[group as usize]);
        let table_rows_of = timelines.sums(|group| problem.rows[group as usize].cast_signed());
        let group_count_of = timelines.sums(|_| 1_i64);

        let mut rows = Vec::new();
        let mut requested_rows = Vec::new();
        let mut row_by_fingerprint = HashMap::<FieldElement, usize>::new();
        // For each set, this holds the cell that was released last, and its row.
        let mut last_released = vec![None::<(Cell, usize)>; problem.sets.len()];

        let released_cells = problem
            .released
            .iter()
            .map(|(release, cell)| (Some(*release), *cell));
        let requested_cells = problem.requested.iter().map(|cell| (None, *cell));
        for (release, cell) in released_cells.chain(requested_cells) {
            let row = *row_by_fingerprint
                .entry(fingerprint_of(cell))
                .or_insert(rows.len());

            let is_first_occurrence = row == rows.len();
            if is_first_occurrence {
                let candidate_base = last_released[cell.set as usize];
                let (entries, base) =
                    sparsest_entries(cell, candidate_base, timelines, &group_count_of);
                budget.spend_on_memory(entries.len())?;

                let table_rows = table_rows_of(cell).cast_unsigned();
                let verdict = if release.is_some() {
                    CellVerdict::Known
                } else {
                    CellVerdict::New
                };
                rows.push(Row {
                    entries,
                    base,
                    table_rows,
                    release,
                    verdict,
                });
            }

            if release.is_some() {
                last_released[cell.set as usize] = Some((cell, row));
            } else {
                requested_rows.push(row);
            }
        }
        Ok(Self::sort_shortest_first(rows, &requested_rows))
    }

    /// Sorts the rows by length, and updates every index that points at one.
    fn sort_shortest_first(rows: Vec<Row>, requested_rows: &[usize]) -> Self {
        let mut sorted = Vec::from_iter(rows.into_iter().enumerate());
        sorted.sort_by_key(|(_, row)| row.entries.len());

        let mut new_index_of = vec![0; sorted.len()];
        for (new_index, (old_index, _)) in sorted.iter().enumerate() {
            new_index_of[*old_index] = new_index;
        }

        let rows = sorted.into_iter().map(|(_, row)| Row {
            base: row.base.map(|base| new_index_of[base]),
            ..row
        });
        let requested_rows = requested_rows
            .iter()
            .map(|old_index| new_index_of[*old_index]);
        Self {
            rows: rows.collect(),
            requested_rows: requested_rows.collect(),
        }
    }

    /// Returns the rows that would reveal something new, as the verdicts now stand.
    pub fn new_rows(&self) -> Vec<u32> {
        (0..self.rows.len() as u32)
            .filter(|row| self.rows[*row as usize].verdict == CellVerdict::New)
            .collect()
    }

    /// Returns the releases whose cells a combination of rows uses.
    ///
    /// A row with a base stands for the difference of two cells. Most of those cells cancel, and
    /// are left out.
    pub fn releases_in(&self, combination: &[(u32, FieldElement)]) -> BTreeSet<usize> {
        let mut coefficient_by_cell = BTreeMap::<usize, FieldElement>::new();
        for (row, coefficient) in combination {
            *coefficient_by_cell.entry(*row as usize).or_default() += *coefficient;
            if let Some(base) = self.rows[*row as usize].base {
                *coefficient_by_cell.entry(base).or_default() -= *coefficient;
            }
        }

        let used_cells = coefficient_by_cell
            .into_iter()
            .filter(|(_, coefficient)| !coefficient.is_zero());
        used_cells
            .filter_map(|(row, _)| self.rows[row].release)
            .collect()
    }
}

/// Returns the entries and the base of a cell's row.
///
/// The entries are the cell's difference from the candidate if that is shorter, and otherwise the
/// cell's own groups.
fn sparsest_entries(
    cell: Cell,
    candidate_base: Option<(Cell, usize)>,
    timelines: &Timelines<'_>,
    group_count_of: impl Fn(Cell) -> i64,
) -> (Vec<SignedGroup>, Option<usize>) {
    if let Some((base_cell, base_row)) = candidate_base {
        let difference = Vec::from_iter(timelines.difference(cell, base_cell));
        if (difference.len() as i64) < group_count_of(cell) {
            return (difference, Some(base_row));
        }
    }

    let entries = timelines.groups(cell).map(|group| (group, true)).collect();
    (entries, None)
}
