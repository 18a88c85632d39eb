//! Counting a query's rows into groups.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::compute::take_arrays;
use arrow::datatypes::{Float64Type, Int64Type};
use arrow::row::{RowConverter, Rows as Encoded, SortField};
use foldhash::{HashMap, HashMapExt};
use icelock_base::{Context, Error, Result, text};
use icelock_contracts::{Cell, RecentCache, each_cell, show_cell};
use icelock_disclosure::MOST_DOMINANT;

use super::Groups;

/// For each tally of a summary: its unit, its number of values, the sums of those that are not negative and that are, and
/// the largest magnitudes.
const SUMMARY_WIDTH: usize = 4 + MOST_DOMINANT;

pub struct Reader {
    pub groups: Groups,
    /// For each part of the table's rows, the snapshots that have it.
    pub parts: Vec<Vec<bool>>,
    /// For a row that lies in these parts, the place of each of its copies in the groups' `presences`.
    copies: HashMap<String, Vec<u32>>,
    presences: HashMap<Vec<bool>, u32>,
    /// Several where equal rows are in different snapshots.
    known: HashMap<Box<[u8]>, Vec<u32>>,
    units: HashMap<Box<[u8]>, u32>,
    room: u64,
}

impl Reader {
    pub fn new(groups: Groups, parts: Vec<Vec<bool>>, room: u64) -> Self {
        Self {
            groups,
            parts,
            copies: HashMap::new(),
            presences: HashMap::new(),
            known: HashMap::new(),
            units: HashMap::new(),
            room,
        }
    }

    /// For each row, the groups that it is in.
    fn place(&mut self, keys: &[ArrayRef]) -> Result<Vec<(usize, u32)>> {
        let (mut twins, mut firsts) = (twins(keys), Vec::new());
        for row in 0..twins.len() {
            let is_first = twins[row] as usize == row;
            twins[row] = if is_first { firsts.len() as u32 } else { twins[twins[row] as usize] };
            firsts.extend(is_first.then_some(row as u32));
        }
        let keys = take_arrays(keys, &UInt32Array::from(firsts), None).or_fault("cannot compare the rows")?;
        let (mut groups, mut ends) = (Vec::new(), vec![0]);
        for (row, key) in encode(&keys)?.iter().enumerate() {
            match self.known.get(key.data()) {
                Some(known) => groups.extend(known),
                None => {
                    let opened = self.open(&keys, row)?;
                    groups.extend(&opened);
                    self.known.insert(key.data().into(), opened);
                }
            }
            ends.push(groups.len());
        }
        let mut members = Vec::with_capacity(twins.len());
        for (row, first) in twins.into_iter().map(|first| first as usize).enumerate() {
            groups[ends[first]..ends[first + 1]].iter().for_each(|group| members.push((row, *group)));
        }
        Ok(members)
    }

    /// For the rows of [`summary`].
    pub fn add_summary(&mut self, batch: &RecordBatch) -> Result<()> {
        let (keys, rest) = batch.columns().split_at(self.groups.keys.len() + 1);
        let (members, sizes, mut added) = (self.place(keys)?, numbers::<Int64Type>(&rest[0])?, 0);
        members.iter().for_each(|(row, group)| self.groups.rows[*group as usize] += sizes.value(*row).unsigned_abs());
        for (((unit, _), shares), columns) in self.groups.shares.iter_mut().zip(rest[1..].chunks(SUMMARY_WIDTH)) {
            let (units, counts) = (encode(&columns[..1])?, numbers::<Int64Type>(&columns[1])?);
            let figures = columns[2..].iter().map(numbers::<Float64Type>).collect::<Result<Vec<_>>>()?;
            for (row, group) in members.iter().copied().filter(|(row, _)| counts.value(*row) > 0) {
                let (above, below) = (figures[0].value(row), figures[1].value(row));
                if unit.is_none() {
                    let top =
                        Vec::from_iter(figures[2..].iter().filter(|top| top.is_valid(row)).map(|top| top.value(row)));
                    shares.add_rows(group, counts.value(row).unsigned_abs(), above - below, &top);
                } else if !shares.is_full(group) {
                    let unit = columns[0].is_valid(row).then(|| number_of(units.row(row), &mut self.units));
                    added +=
                        [above, below].map(|sum| u64::from(shares.add_to_unit(group, unit, sum))).iter().sum::<u64>();
                }
            }
        }
        self.take_room(added / 10)
    }

    pub fn add(&mut self, batch: &RecordBatch) -> Result<()> {
        self.add_columns(batch.columns())
    }

    /// Any after the tallies are ignored.
    pub fn add_columns(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let (keys, tallied) = columns.split_at(self.groups.keys.len() + 1);
        let members = self.place(keys)?;
        members.iter().for_each(|(_, group)| self.groups.rows[*group as usize] += 1);
        let mut added = 0;
        for (((unit, _), shares), columns) in self.groups.shares.iter_mut().zip(tallied.chunks(2)) {
            let values = numbers::<Float64Type>(&columns[1])?;
            let units = unit.as_ref().map(|_| encode(&columns[..1])).transpose()?;
            for (row, group) in members.iter().copied().filter(|(row, _)| values.is_valid(*row)) {
                let Some(units) = &units else {
                    shares.add_row(group, values.value(row));
                    continue;
                };
                if shares.is_full(group) {
                    continue;
                }
                let unit = columns[0].is_valid(row).then(|| number_of(units.row(row), &mut self.units));
                added += u64::from(shares.add_to_unit(group, unit, values.value(row)));
            }
        }
        // A unit's share takes about a tenth of a group's room.
        self.take_room(added / 10)
    }

    fn open(&mut self, keys: &[ArrayRef], row: usize) -> Result<Vec<u32>> {
        let mut opened = Vec::new();
        for place in self.copies_in(show_cell(&keys[keys.len() - 1], row)?.unwrap_or_default())? {
            self.take_room(1)?;
            let groups = &mut self.groups;
            groups.presence.push(place);
            for (coded, column) in groups.keys.values_mut().zip(keys) {
                let text = match column.as_boolean_opt().filter(|flags| flags.is_valid(row)) {
                    Some(flags) => Some(flags.value(row).to_string()),
                    None => show_cell(column, row)?,
                };
                coded.push(text);
            }
            opened.push(groups.rows.len() as u32);
            groups.rows.push(0);
        }
        Ok(opened)
    }

    /// `parts` are numbers, with commas between them.
    fn copies_in(&mut self, parts: String) -> Result<Vec<u32>> {
        if let Some(known) = self.copies.get(&parts) {
            return Ok(known.clone());
        }
        let mut copies = vec![0; self.groups.snapshots.len()];
        for part in parts.split(',') {
            let presence = part.parse().ok().and_then(|part: usize| self.parts.get(part));
            let presence = presence.ok_or_else(|| Error::fault("a row is in no file"))?;
            copies.iter_mut().zip(presence).for_each(|(copies, is_in)| *copies += u32::from(*is_in));
        }
        let mut places = Vec::new();
        for copy in 0..copies.iter().copied().max().unwrap_or(0) {
            let presence = Vec::from_iter(copies.iter().map(|copies| *copies > copy));
            let all = &mut self.groups.presences;
            places.push(*self.presences.entry(presence).or_insert_with_key(|presence| {
                all.push(presence.clone());
                all.len() as u32 - 1
            }));
        }
        self.copies.insert(parts, places.clone());
        Ok(places)
    }

    fn take_room(&mut self, groups: u64) -> Result<()> {
        self.room = self.room.checked_sub(groups).ok_or_else(|| super::too_large("max_groups"))?;
        Ok(())
    }
}

/// For each row, an earlier one with the same keys that is its own twin, or else itself. It may overlook an equal row,
/// which costs only time.
fn twins(keys: &[ArrayRef]) -> Vec<u32> {
    let rows = keys[0].len();
    let (mut twins, slots) = (vec![0; rows], rows.min(1024));
    for column in keys {
        let mut same = Vec::from_iter(0..rows as u32);
        if let Some(texts) = column.as_string_opt::<i32>() {
            let mut recent = RecentCache::new(slots);
            (0..rows).for_each(|row| same[row] = recent.get_or_compute_for_row(texts, row, || row as u32));
        } else {
            let mut recent = RecentCache::new(slots);
            _ = each_cell(column, |row, cell| {
                if let Cell::Integer(number) = cell
                    && let Ok(number) = i64::try_from(number)
                {
                    same[row] = recent.get_or_compute(number, || row as u32);
                }
            });
        }
        if let Some(nulls) = column.nulls() {
            (!nulls.inner()).set_indices().for_each(|row| same[row] = u32::MAX);
        }
        let mut recent = RecentCache::new(slots);
        for ((twin, same), row) in twins.iter_mut().zip(same).zip(0..) {
            *twin = recent.get_or_compute(i64::from(*twin) << 32 | i64::from(same), || row);
        }
    }
    twins
}

pub fn encode(columns: &[ArrayRef]) -> Result<Encoded> {
    let converter =
        RowConverter::new(columns.iter().map(|column| SortField::new(column.data_type().clone())).collect());
    converter.and_then(|converter| converter.convert_columns(columns)).or_fault("cannot compare the rows")
}

/// The same rows, added up by Trino so that they need not all travel here. `rows` has the keys, and then each tally's unit and value.
pub fn summary(rows: &str, groups: &Groups) -> String {
    let first = groups.keys.len() + 1;
    let (mut by, mut tallies) = (Vec::from_iter((0..first).map(|n| format!("c{n}"))), String::new());
    let keys = by.join(", ");
    for number in 0..groups.shares.len() {
        let (unit, value) = (format!("c{}", first + 2 * number), format!("c{}", first + 2 * number + 1));
        let top = text::list(
            (1..=MOST_DOMINANT).map(|rank| format!("element_at(max(abs({value}), {MOST_DOMINANT}), {rank})")),
        );
        tallies += &format!(
            ", {unit}, count({value}), sum(CASE WHEN {value} < 0 THEN 0 ELSE {value} END), sum(CASE WHEN {value} < 0 THEN {value} ELSE 0 END), {top}"
        );
        by.push(unit);
    }
    format!("SELECT {keys}, count(*){tallies} FROM ({rows}) GROUP BY {}", by.join(", "))
}

pub fn numbers<T: arrow::array::ArrowPrimitiveType>(column: &ArrayRef) -> Result<&arrow::array::PrimitiveArray<T>> {
    column.as_primitive_opt().ok_or_else(|| Error::fault("a metric's values are not numbers"))
}

fn number_of(unit: arrow::row::Row<'_>, known: &mut HashMap<Box<[u8]>, u32>) -> u32 {
    let next = known.len() as u32;
    known.get(unit.data()).copied().unwrap_or_else(|| *known.entry(unit.data().into()).or_insert(next))
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Float64Array, Int64Array, StringArray};

    use super::*;

    #[test]
    fn a_row_and_its_twin_have_the_same_keys() {
        let cycle = |period: i64| (0..5000).map(move |row| Some(row * row % period).filter(|value| *value != 1));
        let texts: ArrayRef = Arc::new(StringArray::from_iter(cycle(7).map(|value| Some("a".repeat(value? as usize)))));
        let floats = Arc::new(Float64Array::from_iter(cycle(5).map(|value| Some(value? as f64))));
        let numbers = |period| Arc::new(Int64Array::from_iter(cycle(period)));
        for (other, most_firsts) in [(numbers(3) as ArrayRef, 100), (numbers(2003), 5000), (floats, 5000)] {
            let keys = [texts.clone(), other];
            let (twins, encoded) = (twins(&keys), encode(&keys).unwrap());
            for (row, twin) in twins.iter().map(|twin| *twin as usize).enumerate() {
                assert!(twin <= row && twins[twin] as usize == twin && encoded.row(twin) == encoded.row(row), "{row}");
            }
            assert!(twins.iter().zip(0..).filter(|(twin, row)| *twin == row).count() <= most_firsts);
        }
    }
}
