//! The span of some cells, held as a sparse LU factorisation of the matrix that has a row for each
//! cell and a column for each group.
//!
//! The matrix is factorised by columns, because groups far outnumber cells and only a basis of them
//! needs any work. A cell is taken out again by adding a column that only its row has: that column
//! absorbs whatever the cell would say.

use crate::field::FieldElement;
use crate::timeline::SignedGroup;
use crate::{Budget, TooLarge};

/// The entries of a vector that are not zero, each as an index and a value.
type SparseVector = Vec<(u32, FieldElement)>;

/// The rows that have a group, in ascending order, and whether each adds it (`true`) or subtracts
/// it (`false`).
type Column = Vec<(u32, bool)>;

/// Everything that can be worked out from a list of cells by adding and subtracting multiples of
/// them.
pub struct Span {
    /// The column of each group.
    columns: Vec<Column>,
    removed_rows: Vec<u32>,
    basis: Vec<BasisVector>,
    /// For each row, the index of the basis vector that has its pivot there.
    vector_of_pivot: Vec<Option<u32>>,
    /// The column that is being reduced, with one entry for each row. It is all zeros between two
    /// reductions.
    scratch: Vec<FieldElement>,
    /// A bitmap of the rows in which `scratch` may not be zero.
    touched_rows: Vec<u64>,
    /// The number of entries that the basis holds.
    basis_entries: usize,
}

/// A reduced column: `scale` times what is left of the column once the multiples in `subtracted`
/// are taken away.
struct BasisVector {
    /// The group whose column this was, or `None` for a column that removes a row.
    group: Option<u32>,
    /// The vector is one in this row, and zero in all rows before it.
    pivot_row: u32,
    /// The entries in the rows after the pivot.
    tail: SparseVector,
    /// The multiples of earlier basis vectors that were subtracted from the column.
    subtracted: SparseVector,
    scale: FieldElement,
}

/// The result of reducing a column by the basis.
struct Reduction {
    /// The multiples of basis vectors that were subtracted.
    subtracted: SparseVector,
    /// What is left of the column. It is empty if the column depends on the basis.
    remainder: SparseVector,
    steps: usize,
}

/// A test for membership of a span: a random vector that is orthogonal to every cell in it.
///
/// Its product with a vector of the span is zero. Its product with any other vector is zero only by
/// a chance of one in 2^61.
pub struct Probe {
    /// The weight of each group.
    pub weights: Vec<FieldElement>,
}

/// Finds how a vector of the span is made from the cells. It holds the factorisation transposed, so
/// that a derivation touches only the entries that it uses.
pub struct Deriver<'a> {
    span: &'a Span,
    /// For each group, the index of the basis vector that was made from its column.
    vector_of_group: Vec<Option<u32>>,
    /// For each basis vector, the later vectors from which it was subtracted, with the multiple.
    subtracted_from: Vec<SparseVector>,
    /// For each row, the pivot rows of the vectors whose tails have an entry in it, with that
    /// entry.
    tails_in_row: Vec<SparseVector>,
}

impl Span {
    /// Factorises the cells. Small cells should come first: few columns share their rows, so there
    /// is little fill-in.
    pub fn new<'a>(
        cells: impl Iterator<Item = &'a [SignedGroup]>,
        group_count: usize,
        budget: &mut Budget,
    ) -> Result<Self, TooLarge> {
        let mut columns: Vec<Column> = vec![Vec::new(); group_count];
        let mut row_count: usize = 0;
        for cell in cells {
            for (group, is_added) in cell {
                columns[*group as usize].push((row_count as u32, *is_added));
            }
            row_count += 1;
        }

        let groups = groups_with_distinct_columns(&columns);
        let mut span = Self {
            columns,
            removed_rows: Vec::new(),
            basis: Vec::new(),
            vector_of_pivot: vec![None; row_count],
            scratch: vec![FieldElement::ZERO; row_count],
            touched_rows: vec![0; row_count.div_ceil(64)],
            basis_entries: 0,
        };

        // A column whose first row is no pivot yet needs no arithmetic and stays sparse, so such
        // columns go in first.
        for &group in &groups {
            let (first_row, _) = span.columns[group as usize][0];
            if span.vector_of_pivot[first_row as usize].is_none() {
                let column = span.columns[group as usize].clone();
                span.insert(Some(group), &column, budget)?;
            }
        }

        let all_columns = Vec::from_iter(
            groups
                .into_iter()
                .map(|group| (Some(group), span.columns[group as usize].clone())),
        );
        span.insert_all(all_columns, budget)?;
        Ok(span)
    }

    /// Returns a group's column. Two groups have the same column if, and only if, they are in the
    /// same cells.
    pub fn column(&self, group: u32) -> &[(u32, bool)] {
        &self.columns[group as usize]
    }

    /// Takes the cells in these rows out of the span.
    pub fn remove(&mut self, rows: &[u32], budget: &mut Budget) -> Result<(), TooLarge> {
        self.removed_rows.extend(rows);
        let absorbing_columns = rows.iter().map(|row| (None, vec![(*row, true)]));
        self.insert_all(absorbing_columns, budget)
    }

    /// Returns the probe that the span would have without these rows. The rows are put back
    /// afterwards.
    pub fn probe_without(&mut self, rows: &[u32], budget: &mut Budget) -> Result<Probe, TooLarge> {
        let vector_count = self.basis.len();
        let removed_count = self.removed_rows.len();
        let basis_entries = self.basis_entries;

        self.remove(rows, budget)?;
        let probe = self.probe(budget);

        for vector in self.basis.drain(vector_count..) {
            self.vector_of_pivot[vector.pivot_row as usize] = None;
        }
        self.removed_rows.truncate(removed_count);
        self.basis_entries = basis_entries;
        probe
    }

    /// Makes a probe. It draws a random weight for each group, and then corrects the weights of the
    /// groups in the basis until the product with each cell is zero.
    pub fn probe(&mut self, budget: &mut Budget) -> Result<Probe, TooLarge> {
        let mut weights = Vec::from_iter(self.columns.iter().map(|_| FieldElement::random()));

        // Multiply the matrix by the weights. The columns that remove rows have random weights too.
        for (column, weight) in self.columns.iter().zip(&weights) {
            budget.spend(column.len() + 1)?;
            for (row, is_added) in column {
                self.scratch[*row as usize] += weight.signed(*is_added);
            }
        }
        for row in &self.removed_rows {
            self.scratch[*row as usize] += FieldElement::random();
        }
        for row in 0..self.scratch.len() {
            set_bit(&mut self.touched_rows, row);
        }

        // Express that product in the basis.
        let reduction = self.reduce_scratch();
        budget.spend(2 * reduction.steps)?;
        if !reduction.remainder.is_empty() {
            // A column was mistaken for a dependent one, by that chance of one in 2^61. Nothing may
            // be released on the strength of such a basis.
            return Err(TooLarge);
        }
        let mut coefficients = vec![FieldElement::ZERO; self.basis.len()];
        for (vector, multiple) in reduction.subtracted {
            coefficients[vector as usize] = multiple;
        }

        // Substitute back from the basis to the columns that it was made from, and take their share
        // off the weights.
        for (index, vector) in self.basis.iter().enumerate().rev() {
            let coefficient = coefficients[index] * vector.scale;
            if let Some(group) = vector.group {
                weights[group as usize] -= coefficient;
            }
            for (earlier, multiple) in &vector.subtracted {
                coefficients[*earlier as usize] -= coefficient * *multiple;
            }
        }
        Ok(Probe { weights })
    }

    /// Returns the coefficients of a random combination of rows that adds up to zero.
    ///
    /// A row's coefficient is zero exactly if no other rows can stand in for it.
    pub fn dependency(&self, budget: &mut Budget) -> Result<Vec<FieldElement>, TooLarge> {
        budget.spend(self.dependency_cost())?;

        // A row that is no pivot may have any coefficient. A pivot row must balance the tail of its
        // vector.
        let mut coefficients = vec![FieldElement::ZERO; self.row_count()];
        for (row, pivot_vector) in self.vector_of_pivot.iter().enumerate().rev() {
            coefficients[row] = match pivot_vector {
                None => FieldElement::random(),
                Some(vector) => {
                    let tail = &self.basis[*vector as usize].tail;
                    let tail_sum: FieldElement = tail
                        .iter()
                        .map(|(later_row, value)| coefficients[*later_row as usize] * *value)
                        .sum();
                    -tail_sum
                }
            };
        }
        Ok(coefficients)
    }

    /// Transposes the factorisation, for any number of derivations.
    pub fn deriver(&self, budget: &mut Budget) -> Result<Deriver<'_>, TooLarge> {
        budget.spend(5 * self.basis_entries)?;

        let mut subtracted_from = vec![Vec::new(); self.basis.len()];
        let mut tails_in_row = vec![Vec::new(); self.row_count()];
        let mut vector_of_group = vec![None; self.columns.len()];
        for (index, vector) in self.basis.iter().enumerate() {
            if let Some(group) = vector.group {
                vector_of_group[group as usize] = Some(index as u32);
            }
            for (earlier, multiple) in &vector.subtracted {
                subtracted_from[*earlier as usize].push((index as u32, *multiple));
            }
            for (row, value) in &vector.tail {
                tails_in_row[*row as usize].push((vector.pivot_row, *value));
            }
        }
        Ok(Deriver {
            span: self,
            vector_of_group,
            subtracted_from,
            tails_in_row,
        })
    }

    fn row_count(&self) -> usize {
        self.vector_of_pivot.len()
    }

    /// Returns the number of steps that it takes to draw a dependency.
    fn dependency_cost(&self) -> usize {
        self.basis_entries + self.row_count()
    }

    /// Adds to the basis those of the columns that are independent of it.
    ///
    /// Most columns add nothing. A dependency among the rows shows that at little cost, because it
    /// holds in such a column too. It grows stale as the basis grows, and is drawn again once that
    /// would have been the cheaper way.
    fn insert_all(
        &mut self,
        columns: impl IntoIterator<Item = (Option<u32>, Column)>,
        budget: &mut Budget,
    ) -> Result<(), TooLarge> {
        let mut dependency = self.dependency(budget)?;
        let mut wasted_steps = 0;

        for (group, column) in columns {
            budget.spend(column.len())?;
            let may_be_independent = !signed_sum(&column, &dependency).is_zero();
            if may_be_independent {
                wasted_steps += self.insert(group, &column, budget)?;
            }

            if wasted_steps > self.dependency_cost() {
                dependency = self.dependency(budget)?;
                wasted_steps = 0;
            }
        }
        Ok(())
    }

    /// Adds a column to the basis if it is independent of it. If it is not, returns the steps that
    /// were wasted on it.
    fn insert(
        &mut self,
        group: Option<u32>,
        column: &[(u32, bool)],
        budget: &mut Budget,
    ) -> Result<usize, TooLarge> {
        for (row, is_added) in column {
            self.scratch[*row as usize] = FieldElement::ONE.signed(*is_added);
            set_bit(&mut self.touched_rows, *row as usize);
        }
        let Reduction {
            subtracted,
            remainder,
            steps,
        } = self.reduce_scratch();
        budget.spend(steps)?;

        let Some((&(pivot_row, pivot), tail)) = remainder.split_first() else {
            return Ok(steps);
        };
        let entries = tail.len() + subtracted.len();
        budget.spend_on_memory(2 * entries)?;

        let scale = pivot.inverse();
        let tail = tail
            .iter()
            .map(|(row, value)| (*row, *value * scale))
            .collect();
        self.basis_entries += entries;
        self.vector_of_pivot[pivot_row as usize] = Some(self.basis.len() as u32);
        self.basis.push(BasisVector {
            group,
            pivot_row,
            tail,
            subtracted,
            scale,
        });
        Ok(0)
    }

    /// Reduces the column in `scratch` by the basis, row by row, and leaves `scratch` all zeros.
    ///
    /// Elimination stops at the first entry whose row is no pivot. That entry and all after it are
    /// the remainder.
    fn reduce_scratch(&mut self) -> Reduction {
        let mut subtracted = SparseVector::new();
        let mut remainder = SparseVector::new();
        let mut steps = self.touched_rows.len();

        for word in 0..self.touched_rows.len() {
            while self.touched_rows[word] != 0 {
                // Take the lowest row out of the bitmap.
                let row = word * 64 + self.touched_rows[word].trailing_zeros() as usize;
                self.touched_rows[word] &= self.touched_rows[word] - 1;

                let entry = std::mem::take(&mut self.scratch[row]);
                if entry.is_zero() {
                    continue;
                }

                match self.vector_of_pivot[row] {
                    Some(vector) if remainder.is_empty() => {
                        let tail = &self.basis[vector as usize].tail;
                        for (later_row, value) in tail {
                            self.scratch[*later_row as usize] -= entry * *value;
                            set_bit(&mut self.touched_rows, *later_row as usize);
                        }
                        steps += tail.len() + 1;
                        subtracted.push((vector, entry));
                    }
                    _ => remainder.push((row as u32, entry)),
                }
            }
        }
        Reduction {
            subtracted,
            remainder,
            steps,
        }
    }
}

impl Probe {
    /// Returns whether a vector lies in the span that this probe was made for.
    pub fn is_in_span(&self, groups: &[SignedGroup]) -> bool {
        signed_sum(groups, &self.weights).is_zero()
    }
}

impl Deriver<'_> {
    /// Returns the multiples of rows that add up to these groups, which must lie in the span.
    pub fn combination_for(
        &self,
        groups: &[SignedGroup],
        budget: &mut Budget,
    ) -> Result<SparseVector, TooLarge> {
        let basis = &self.span.basis;
        let row_count = self.span.row_count();
        let mut steps = basis.len() + row_count;

        // The vector lies in the span, so its entries in the groups of the basis determine it.
        let mut target = vec![FieldElement::ZERO; basis.len()];
        for (group, is_added) in groups {
            if let Some(index) = self.vector_of_group[*group as usize] {
                target[index as usize] = FieldElement::ONE.signed(*is_added);
            }
        }

        // Substitute forward through the basis.
        let mut coefficients = vec![FieldElement::ZERO; row_count];
        for (index, vector) in basis.iter().enumerate() {
            if target[index].is_zero() {
                continue;
            }
            let coefficient = target[index] * vector.scale;
            for (later, multiple) in &self.subtracted_from[index] {
                target[*later as usize] -= coefficient * *multiple;
            }
            coefficients[vector.pivot_row as usize] = coefficient;
            steps += self.subtracted_from[index].len();
        }

        // Substitute back through the rows.
        let mut combination = Vec::new();
        for row in (0..row_count).rev() {
            let coefficient = coefficients[row];
            if coefficient.is_zero() {
                continue;
            }
            for (earlier_row, value) in &self.tails_in_row[row] {
                coefficients[*earlier_row as usize] -= coefficient * *value;
            }
            steps += self.tails_in_row[row].len();
            combination.push((row as u32, coefficient));
        }

        budget.spend(steps)?;
        Ok(combination)
    }
}

/// Returns one group for each distinct column that is not empty, with the shortest columns first.
fn groups_with_distinct_columns(columns: &[Column]) -> Vec<u32> {
    let mut groups = Vec::from_iter(
        (0..columns.len() as u32).filter(|group| !columns[*group as usize].is_empty()),
    );
    groups
        .sort_unstable_by_key(|group| (columns[*group as usize].len(), &columns[*group as usize]));
    groups.dedup_by_key(|group| &columns[*group as usize]);
    groups
}

#[inline]
fn set_bit(bitmap: &mut [u64], index: usize) {
    bitmap[index / 64] |= 1 << (index % 64);
}

/// Adds or subtracts the value at each of the given indices.
fn signed_sum(indices: &[(u32, bool)], values: &[FieldElement]) -> FieldElement {
    indices
        .iter()
        .map(|(index, is_added)| values[*index as usize].signed(*is_added))
        .sum()
}
