//! The span of some cells, as a sparse LU factorisation of the matrix with a row for each cell and a column for each group.
//!
//! It is factorised by columns, since groups far outnumber cells and only a basis of them needs any work. A cell is
//! taken out again by adding a column that only it has: that column absorbs whatever the cell would say.

use crate::field::Number;
use crate::timeline::Signed;
use crate::{Budget, TooLarge};

type Sparse = Vec<(u32, Number)>;
/// The rows that hold a group, in ascending order, and whether each adds it or takes it away.
type Column = Vec<(u32, bool)>;

pub struct Span {
    columns: Vec<Column>,
    removed: Vec<u32>,
    basis: Vec<Vector>,
    /// For each row, the vector that leads with it.
    leading: Vec<Option<u32>>,
    /// The column that is being reduced, and a bit for each row in which it may not be zero.
    work: Vec<Number>,
    touched: Vec<u64>,
    /// How many numbers the basis holds.
    size: usize,
}

/// `scale` times what is left of a column once the multiples in `made_from` of earlier vectors are taken away.
struct Vector {
    /// `None` for the column that removes a row.
    group: Option<u32>,
    /// Here it is one, and before that zero.
    row: u32,
    rest: Sparse,
    made_from: Sparse,
    scale: Number,
}

/// A random weight for each group, such that every cell of a span weighs nothing. Any other vector weighs nothing only
/// by a chance of one in 2^61.
pub struct Probe(pub Vec<Number>);

/// The factorisation turned on its side, so that a derivation touches only what it uses.
pub struct Deriver<'a> {
    span: &'a Span,
    of_group: Vec<Option<u32>>,
    used_by: Vec<Sparse>,
    in_rest: Vec<Sparse>,
}

impl Span {
    /// Small cells should come first: few columns share their rows, so little is filled in.
    pub fn of<'a>(
        cells: impl Iterator<Item = &'a [Signed]>,
        groups: usize,
        budget: &mut Budget,
    ) -> Result<Self, TooLarge> {
        let (mut columns, mut rows) = (vec![Vec::new(); groups], 0);
        for cell in cells {
            cell.iter().for_each(|(group, is_added)| columns[*group as usize].push((rows as u32, *is_added)));
            rows += 1;
        }
        let mut order = Vec::from_iter((0..groups as u32).filter(|group| !columns[*group as usize].is_empty()));
        order.sort_unstable_by_key(|group| (columns[*group as usize].len(), &columns[*group as usize]));
        order.dedup_by_key(|group| &columns[*group as usize]);
        let (work, touched) = (vec![Number::ZERO; rows], vec![0; rows.div_ceil(64)]);
        let mut span =
            Self { columns, removed: Vec::new(), basis: Vec::new(), leading: vec![None; rows], work, touched, size: 0 };
        // A column that leads with a row of its own needs no arithmetic, and stays sparse.
        for group in &order {
            if span.leading[span.columns[*group as usize][0].0 as usize].is_none() {
                span.insert(Some(*group), &span.columns[*group as usize].clone(), budget)?;
            }
        }
        span.insert_all(
            Vec::from_iter(order.into_iter().map(|group| (Some(group), span.columns[group as usize].clone()))),
            budget,
        )?;
        Ok(span)
    }

    /// Two groups have the same column if, and only if, they are in the same cells.
    pub fn column(&self, group: u32) -> &[(u32, bool)] {
        &self.columns[group as usize]
    }

    pub fn remove(&mut self, rows: &[u32], budget: &mut Budget) -> Result<(), TooLarge> {
        self.removed.extend(rows);
        self.insert_all(rows.iter().map(|row| (None, vec![(*row, true)])), budget)
    }

    /// The probe that it would have without these rows.
    pub fn probe_without(&mut self, rows: &[u32], budget: &mut Budget) -> Result<Probe, TooLarge> {
        let (vectors, removed, size) = (self.basis.len(), self.removed.len(), self.size);
        self.remove(rows, budget)?;
        let probe = self.probe(budget);
        self.basis.drain(vectors..).for_each(|vector| self.leading[vector.row as usize] = None);
        self.removed.truncate(removed);
        self.size = size;
        probe
    }

    /// Takes random weights, and corrects those of the basis until each cell weighs nothing.
    pub fn probe(&mut self, budget: &mut Budget) -> Result<Probe, TooLarge> {
        let mut weights = Vec::from_iter(self.columns.iter().map(|_| Number::random()));
        for (rows, weight) in self.columns.iter().zip(&weights) {
            budget.spend(rows.len() + 1)?;
            rows.iter().for_each(|(row, is_added)| self.work[*row as usize] += weight.signed(*is_added));
        }
        self.removed.iter().for_each(|row| self.work[*row as usize] += Number::random());
        (0..self.work.len()).for_each(|row| self.touched[row / 64] |= 1 << (row % 64));
        let (multiples, left, steps) = self.reduce();
        budget.spend(2 * steps)?;
        if !left.is_empty() {
            // A column was taken for dependent by that chance of one in 2^61. Nothing may leave on such a basis.
            return Err(TooLarge);
        }
        let mut amounts = vec![Number::ZERO; self.basis.len()];
        multiples.into_iter().for_each(|(vector, amount)| amounts[vector as usize] = amount);
        for (place, vector) in self.basis.iter().enumerate().rev() {
            let amount = amounts[place] * vector.scale;
            vector.group.into_iter().for_each(|group| weights[group as usize] -= amount);
            vector.made_from.iter().for_each(|(earlier, multiple)| amounts[*earlier as usize] -= amount * *multiple);
        }
        Ok(Probe(weights))
    }

    /// A random combination of rows that adds up to nothing. It is zero in just the rows that no others can stand in for.
    pub fn dependency(&self, budget: &mut Budget) -> Result<Vec<Number>, TooLarge> {
        budget.spend(self.size + self.leading.len())?;
        let mut amounts = vec![Number::ZERO; self.leading.len()];
        for (row, leading) in self.leading.iter().enumerate().rev() {
            let balance = |vector: u32| {
                self.basis[vector as usize].rest.iter().map(|(row, value)| amounts[*row as usize] * *value).sum()
            };
            amounts[row] = leading.map_or_else(Number::random, |vector| Number::ZERO - balance(vector));
        }
        Ok(amounts)
    }

    pub fn deriver(&self, budget: &mut Budget) -> Result<Deriver<'_>, TooLarge> {
        budget.spend(5 * self.size)?;
        let (mut used_by, mut in_rest) = (vec![Vec::new(); self.basis.len()], vec![Vec::new(); self.leading.len()]);
        let mut of_group = vec![None; self.columns.len()];
        for (vector, place) in self.basis.iter().zip(0..) {
            vector.group.into_iter().for_each(|group| of_group[group as usize] = Some(place));
            vector.made_from.iter().for_each(|(earlier, multiple)| used_by[*earlier as usize].push((place, *multiple)));
            vector.rest.iter().for_each(|(row, value)| in_rest[*row as usize].push((vector.row, *value)));
        }
        Ok(Deriver { span: self, of_group, used_by, in_rest })
    }

    /// Most columns add nothing, and a dependency among the rows shows that at little cost: it holds in them too.
    fn insert_all(
        &mut self,
        columns: impl IntoIterator<Item = (Option<u32>, Column)>,
        budget: &mut Budget,
    ) -> Result<(), TooLarge> {
        let (mut dependency, mut wasted) = (self.dependency(budget)?, 0);
        for (group, rows) in columns {
            budget.spend(rows.len())?;
            if !signed_sum(&rows, &dependency).is_zero() {
                wasted += self.insert(group, &rows, budget)?;
            }
            if wasted > self.size + self.leading.len() {
                (dependency, wasted) = (self.dependency(budget)?, 0);
            }
        }
        Ok(())
    }

    /// Returns how many steps were wasted on a column that adds nothing.
    fn insert(&mut self, group: Option<u32>, rows: &[(u32, bool)], budget: &mut Budget) -> Result<usize, TooLarge> {
        for (row, is_added) in rows {
            let row = *row as usize;
            self.work[row] = Number::ONE.signed(*is_added);
            self.touched[row / 64] |= 1 << (row % 64);
        }
        let (made_from, left, steps) = self.reduce();
        budget.spend(steps)?;
        let Some(((row, first), rest)) = left.split_first() else { return Ok(steps) };
        budget.keep(2 * (rest.len() + made_from.len()))?;
        let scale = first.inverse();
        self.size += rest.len() + made_from.len();
        self.leading[*row as usize] = Some(self.basis.len() as u32);
        let rest = rest.iter().map(|(row, value)| (*row, *value * scale)).collect();
        self.basis.push(Vector { group, row: *row, rest, made_from, scale });
        Ok(0)
    }

    /// Empties `work`. Gives the multiples of the basis that were taken away, what was left, and the steps taken.
    fn reduce(&mut self) -> (Sparse, Sparse, usize) {
        let (mut multiples, mut left, mut steps) = (Vec::new(), Vec::new(), self.touched.len());
        for word in 0..self.touched.len() {
            while self.touched[word] != 0 {
                let row = word * 64 + self.touched[word].trailing_zeros() as usize;
                self.touched[word] &= self.touched[word] - 1;
                let amount = std::mem::take(&mut self.work[row]);
                match self.leading[row].filter(|_| left.is_empty()) {
                    _ if amount.is_zero() => {}
                    None => left.push((row as u32, amount)),
                    Some(vector) => {
                        let rest = &self.basis[vector as usize].rest;
                        for (later, value) in rest {
                            self.work[*later as usize] -= amount * *value;
                            self.touched[*later as usize / 64] |= 1 << (later % 64);
                        }
                        steps += rest.len() + 1;
                        multiples.push((vector, amount));
                    }
                }
            }
        }
        (multiples, left, steps)
    }
}

impl Probe {
    pub fn weigh(&self, groups: &[Signed]) -> Number {
        signed_sum(groups, &self.0)
    }
}

impl Deriver<'_> {
    /// Multiples of rows that add up to these groups, which must lie in the span.
    pub fn combination_for(&self, groups: &[Signed], budget: &mut Budget) -> Result<Sparse, TooLarge> {
        let Span { basis, leading, .. } = self.span;
        let (mut wanted, mut amounts) = (vec![Number::ZERO; basis.len()], vec![Number::ZERO; leading.len()]);
        for (group, is_added) in groups {
            if let Some(place) = self.of_group[*group as usize] {
                wanted[place as usize] = Number::ONE.signed(*is_added);
            }
        }
        let (mut rows, mut steps) = (Vec::new(), basis.len() + leading.len());
        for (place, vector) in basis.iter().enumerate() {
            if !wanted[place].is_zero() {
                let amount = wanted[place] * vector.scale;
                self.used_by[place].iter().for_each(|(later, multiple)| wanted[*later as usize] -= amount * *multiple);
                (amounts[vector.row as usize], steps) = (amount, steps + self.used_by[place].len());
            }
        }
        for row in (0..leading.len()).rev() {
            let amount = amounts[row];
            if !amount.is_zero() {
                self.in_rest[row].iter().for_each(|(earlier, value)| amounts[*earlier as usize] -= amount * *value);
                steps += self.in_rest[row].len();
                rows.push((row as u32, amount));
            }
        }
        budget.spend(steps).map(|()| rows)
    }
}

fn signed_sum(places: &[(u32, bool)], numbers: &[Number]) -> Number {
    places.iter().map(|(place, is_added)| numbers[*place as usize].signed(*is_added)).sum()
}
