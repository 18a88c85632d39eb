//! The rows of the matrix: one for each cell, however often it was told or is asked for.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::field::Number;
use crate::timeline::{Signed, Timelines};
use crate::{Budget, Cell, Problem, TooLarge, Verdict};

pub struct Rows {
    /// The shortest come first.
    pub rows: Vec<Row>,
    /// The row of each cell that is asked for.
    pub asked: Vec<usize>,
}

pub struct Row {
    /// The cell's groups, less those of its base.
    pub entries: Vec<Signed>,
    /// The row of a cell that was told, and is much like this one: the same set in another snapshot. A told cell is
    /// never withheld, so taking it away leaves the span as it is, and keeps the matrix sparse.
    base: Option<usize>,
    /// How many of the table's rows the cell has.
    pub size: u64,
    release: Option<usize>,
    pub verdict: Verdict,
}

impl Rows {
    pub fn of(problem: &Problem<'_>, timelines: &Timelines<'_>, budget: &mut Budget) -> Result<Self, TooLarge> {
        let names = Vec::from_iter(problem.rows.iter().map(|_| Number::random()));
        let name_of = timelines.sums(|group| names[group as usize]);
        let size_of = timelines.sums(|group| problem.rows[group as usize].cast_signed());
        let length_of = timelines.sums(|_| 1_i64);

        let mut rows = Vec::new();
        let mut asked = Vec::new();
        let mut by_name = HashMap::<Number, usize>::new();
        let mut last_told = vec![None::<(Cell, usize)>; problem.sets.len()];
        let told = problem.told.iter().map(|(release, cell)| (Some(*release), *cell));
        for (release, cell) in told.chain(problem.asked.iter().map(|cell| (None, *cell))) {
            let row = *by_name.entry(name_of(cell)).or_insert(rows.len());
            if row == rows.len() {
                let difference = last_told[cell.set as usize]
                    .map(|(told, base)| (Vec::from_iter(timelines.difference(cell, told)), Some(base)))
                    .filter(|(entries, _)| (entries.len() as i64) < length_of(cell));
                let (entries, base) =
                    difference.unwrap_or_else(|| (timelines.groups(cell).map(|group| (group, true)).collect(), None));
                budget.keep(entries.len())?;
                let verdict = if release.is_some() { Verdict::Known } else { Verdict::New };
                rows.push(Row { entries, base, size: size_of(cell).cast_unsigned(), release, verdict });
            }
            match release {
                Some(_) => last_told[cell.set as usize] = Some((cell, row)),
                None => asked.push(row),
            }
        }
        Ok(Self::shortest_first(rows, &asked))
    }

    fn shortest_first(rows: Vec<Row>, asked: &[usize]) -> Self {
        let mut numbered = Vec::from_iter(rows.into_iter().enumerate());
        numbered.sort_by_key(|(_, row)| row.entries.len());
        let mut places = vec![0; numbered.len()];
        for (place, (number, _)) in numbered.iter().enumerate() {
            places[*number] = place;
        }
        let rows = numbered.into_iter().map(|(_, row)| Row { base: row.base.map(|base| places[base]), ..row });
        Self { rows: rows.collect(), asked: asked.iter().map(|number| places[*number]).collect() }
    }

    /// Those that would tell something new, as things stand.
    pub fn new_ones(&self) -> Vec<u32> {
        (0..self.rows.len() as u32).filter(|row| self.rows[*row as usize].verdict == Verdict::New).collect()
    }

    /// The releases whose cells a combination of rows takes. Where rows are differences, most of those cells cancel.
    pub fn releases_in(&self, combination: &[(u32, Number)]) -> BTreeSet<usize> {
        let mut of_cells = BTreeMap::<usize, Number>::new();
        for (row, amount) in combination {
            *of_cells.entry(*row as usize).or_default() += *amount;
            if let Some(base) = self.rows[*row as usize].base {
                *of_cells.entry(base).or_default() -= *amount;
            }
        }
        let taken = of_cells.into_iter().filter(|(_, amount)| !amount.is_zero());
        taken.filter_map(|(row, _)| self.rows[row].release).collect()
    }
}
