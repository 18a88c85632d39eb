//! Counting a query's rows into groups.

use arrow::array::{
    Array, ArrayRef, ArrowPrimitiveType, AsArray, PrimitiveArray, RecordBatch, UInt32Array,
};
use arrow::compute::take_arrays;
use arrow::compute::{max, min};
use arrow::datatypes::{Float64Type, Int64Type};
use arrow::row::{RowConverter, Rows as EncodedRows, SortField};
use foldhash::{HashMap, HashMapExt};
use icelock_base::{Context, Error, Result, text};
use icelock_contracts::{Cell, RecentCache, each_cell, show_cell};
use icelock_disclosure::MOST_DOMINANT;

use super::Groups;

/// The number of columns that each tally has in a summary. They are its unit, its number of values,
/// the sum of the values that are not negative, the sum of those that are, and the largest
/// magnitudes.
const SUMMARY_WIDTH: usize = 4 + MOST_DOMINANT;

/// This many pairs of a group and a unit take about as much memory as one group, and count as one
/// towards the limit.
const UNITS_PER_GROUP: u64 = 10;

/// The most values that are remembered while looking for twins.
const MAX_CACHE_SLOTS: usize = 1024;

/// Builds [`Groups`] from the rows of a query, one batch at a time.
pub struct Reader {
    pub groups: Groups,
    /// For each part of the table's rows, whether each snapshot has it.
    pub parts: Vec<Vec<bool>>,
    /// For a row that lies in this list of parts, the index in the groups' `presences` of each of
    /// its copies.
    presences_by_parts: HashMap<String, Vec<u32>>,
    /// The index of each pattern in the groups' `presences`.
    presence_indexes: HashMap<Vec<bool>, u32>,
    /// The groups of the rows with these encoded keys. There are several where equal rows are in
    /// different snapshots.
    groups_by_key: HashMap<Box<[u8]>, Vec<u32>>,
    /// The number that stands for each unit, by its encoded value.
    unit_numbers: HashMap<Box<[u8]>, u32>,
    /// The number of groups that may still be added.
    remaining_groups: u64,
}

impl Reader {
    pub fn new(groups: Groups, parts: Vec<Vec<bool>>, max_groups: u64) -> Self {
        Self {
            groups,
            parts,
            presences_by_parts: HashMap::new(),
            presence_indexes: HashMap::new(),
            groups_by_key: HashMap::new(),
            unit_numbers: HashMap::new(),
            remaining_groups: max_groups,
        }
    }

    /// Adds rows whose columns are the keys, the part, and then each tally's unit and value. Any
    /// further columns are ignored.
    pub fn add_rows(&mut self, columns: &[ArrayRef]) -> Result<()> {
        let (keys, tallies) = columns.split_at(self.groups.keys.len() + 1);
        let members = self.assign_groups(keys)?;
        for &(_, group) in &members {
            self.groups.rows[group as usize] += 1;
        }

        let mut added_units = 0;
        for (((unit_sql, _), shares), columns) in
            self.groups.shares.iter_mut().zip(tallies.chunks(2))
        {
            let values = as_numbers::<Float64Type>(&columns[1])?;
            let nulls = values.nulls();
            let members_with_value = members
                .iter()
                .copied()
                .filter(|(row, _)| nulls.is_none_or(|nulls| nulls.is_valid(*row)));

            if unit_sql.is_none() {
                for (row, group) in members_with_value {
                    shares.add_row(group, values.value(row));
                }
                continue;
            }

            let units = encode_rows(&columns[..1])?;
            for (row, group) in members_with_value {
                if !shares.is_full(group) {
                    let unit = unit_in_row(&columns[0], &units, row, &mut self.unit_numbers);
                    added_units += u64::from(shares.add_to_unit(group, unit, values.value(row)));
                }
            }
        }
        self.count_towards_limit(added_units / UNITS_PER_GROUP)
    }

    /// Adds rows of [`summary_query`], each of which stands for many rows of the table.
    pub fn add_summary(&mut self, batch: &RecordBatch) -> Result<()> {
        let (keys, rest) = batch.columns().split_at(self.groups.keys.len() + 1);
        let members = self.assign_groups(keys)?;
        let row_counts = as_numbers::<Int64Type>(&rest[0])?;
        for &(row, group) in &members {
            self.groups.rows[group as usize] += row_counts.value(row).unsigned_abs();
        }

        let mut added_units = 0;
        for (((unit_sql, _), shares), columns) in self
            .groups
            .shares
            .iter_mut()
            .zip(rest[1..].chunks(SUMMARY_WIDTH))
        {
            let units = encode_rows(&columns[..1])?;
            let value_counts = as_numbers::<Int64Type>(&columns[1])?;
            let positive_sums = as_numbers::<Float64Type>(&columns[2])?;
            let negative_sums = as_numbers::<Float64Type>(&columns[3])?;
            let largest = columns[4..]
                .iter()
                .map(as_numbers::<Float64Type>)
                .collect::<Result<Vec<_>>>()?;

            for (row, group) in members
                .iter()
                .copied()
                .filter(|(row, _)| value_counts.value(*row) > 0)
            {
                let positive = positive_sums.value(row);
                let negative = negative_sums.value(row);
                if unit_sql.is_none() {
                    let top: Vec<f64> = largest
                        .iter()
                        .filter(|column| column.is_valid(row))
                        .map(|column| column.value(row))
                        .collect();
                    shares.add_rows(
                        group,
                        value_counts.value(row).unsigned_abs(),
                        positive - negative,
                        &top,
                    );
                } else if !shares.is_full(group) {
                    let unit = unit_in_row(&columns[0], &units, row, &mut self.unit_numbers);
                    added_units += u64::from(shares.add_to_unit(group, unit, positive));
                    added_units += u64::from(shares.add_to_unit(group, unit, negative));
                }
            }
        }
        self.count_towards_limit(added_units / UNITS_PER_GROUP)
    }

    /// Returns a pair of a row and a group for each group that each row is in, and creates the
    /// groups that are new. The last of `keys` is the column of the rows' parts.
    fn assign_groups(&mut self, keys: &[ArrayRef]) -> Result<Vec<(usize, u32)>> {
        // Encoding and hashing keys is slow, so it is done only for the rows that are their own
        // twins. This loop lists those, and replaces each row's twin by the twin's index in that
        // list.
        let mut twins = find_twins(keys);
        let mut first_rows: Vec<u32> = Vec::new();
        for row in 0..twins.len() {
            let twin = twins[row] as usize;
            if twin == row {
                twins[row] = first_rows.len() as u32;
                first_rows.push(row as u32);
            } else {
                twins[row] = twins[twin];
            }
        }
        let first_keys = take_arrays(keys, &UInt32Array::from(first_rows), None)
            .or_fault("cannot compare the rows")?;

        // The groups of the listed row `n` are `groups[offsets[n]..offsets[n + 1]]`.
        let mut groups: Vec<u32> = Vec::new();
        let mut offsets = vec![0];
        for (row, key) in encode_rows(&first_keys)?.iter().enumerate() {
            match self.groups_by_key.get(key.data()) {
                Some(known) => groups.extend(known),
                None => {
                    let created = self.create_groups(&first_keys, row)?;
                    groups.extend(&created);
                    self.groups_by_key.insert(key.data().into(), created);
                }
            }
            offsets.push(groups.len());
        }

        let mut members = Vec::with_capacity(twins.len());
        for (row, twin) in twins.into_iter().enumerate() {
            let twin = twin as usize;
            for &group in &groups[offsets[twin]..offsets[twin + 1]] {
                members.push((row, group));
            }
        }
        Ok(members)
    }

    /// Creates an empty group for each copy of a row whose keys are new, and returns those groups.
    fn create_groups(&mut self, keys: &[ArrayRef], row: usize) -> Result<Vec<u32>> {
        let parts = show_cell(&keys[keys.len() - 1], row)?.unwrap_or_default();

        let mut created = Vec::new();
        for presence in self.presences_of_copies(parts)? {
            self.count_towards_limit(1)?;
            let groups = &mut self.groups;
            groups.presence.push(presence);
            for (coded, column) in groups.keys.values_mut().zip(keys) {
                let text = match column.as_boolean_opt() {
                    Some(flags) if flags.is_valid(row) => Some(flags.value(row).to_string()),
                    _ => show_cell(column, row)?,
                };
                coded.push(text);
            }
            created.push(groups.rows.len() as u32);
            groups.rows.push(0);
        }
        Ok(created)
    }

    /// Returns the index in the groups' `presences` of each copy of a row. `parts` lists the
    /// numbers of the parts in which the row lies, with commas between them.
    fn presences_of_copies(&mut self, parts: String) -> Result<Vec<u32>> {
        if let Some(known) = self.presences_by_parts.get(&parts) {
            return Ok(known.clone());
        }

        let mut copies_by_snapshot: Vec<u32> = vec![0; self.groups.snapshots.len()];
        for part in parts.split(',') {
            let presence = part
                .parse()
                .ok()
                .and_then(|part: usize| self.parts.get(part));
            let presence = presence.ok_or_else(|| Error::fault("a row is in no file"))?;
            for (copies, is_in) in copies_by_snapshot.iter_mut().zip(presence) {
                *copies += u32::from(*is_in);
            }
        }

        // The first copy is in each snapshot that has any, the second in each that has two or more,
        // and so on.
        let most_copies = copies_by_snapshot.iter().copied().max().unwrap_or(0);
        let mut indexes = Vec::new();
        for copy in 0..most_copies {
            let presence: Vec<bool> = copies_by_snapshot
                .iter()
                .map(|copies| *copies > copy)
                .collect();
            let presences = &mut self.groups.presences;
            let index = self
                .presence_indexes
                .entry(presence)
                .or_insert_with_key(|presence| {
                    presences.push(presence.clone());
                    presences.len() as u32 - 1
                });
            indexes.push(*index);
        }

        self.presences_by_parts.insert(parts, indexes.clone());
        Ok(indexes)
    }

    /// Counts this many more groups. Fails if that exceeds `max_groups`.
    fn count_towards_limit(&mut self, groups: u64) -> Result<()> {
        self.remaining_groups = self
            .remaining_groups
            .checked_sub(groups)
            .ok_or_else(|| super::too_large("max_groups"))?;
        Ok(())
    }
}

/// Returns a query in which Trino adds up the rows of `rows_query`, so that they need not all
/// travel here. The columns of `rows_query` are the keys, the part, and then each tally's unit and
/// value.
pub fn summary_query(rows_query: &str, groups: &Groups) -> String {
    let first_tally = groups.keys.len() + 1;
    let mut group_by: Vec<String> = (0..first_tally).map(|n| format!("c{n}")).collect();
    let keys = group_by.join(", ");

    let mut tallies = String::new();
    for number in 0..groups.shares.len() {
        let unit = format!("c{}", first_tally + 2 * number);
        let value = format!("c{}", first_tally + 2 * number + 1);
        let top = text::list(
            (1..=MOST_DOMINANT)
                .map(|rank| format!("element_at(max(abs({value}), {MOST_DOMINANT}), {rank})")),
        );
        tallies += &format!(
            ", {unit}, count({value}), sum(CASE WHEN {value} < 0 THEN 0 ELSE {value} END), \
             sum(CASE WHEN {value} < 0 THEN {value} ELSE 0 END), {top}"
        );
        group_by.push(unit);
    }
    format!(
        "SELECT {keys}, count(*){tallies} FROM ({rows_query}) GROUP BY {}",
        group_by.join(", ")
    )
}

/// Encodes each row as bytes, which are equal for equal rows.
pub fn encode_rows(columns: &[ArrayRef]) -> Result<EncodedRows> {
    let fields = columns
        .iter()
        .map(|column| SortField::new(column.data_type().clone()))
        .collect();
    let converter = RowConverter::new(fields).or_fault("cannot compare the rows")?;
    converter
        .convert_columns(columns)
        .or_fault("cannot compare the rows")
}

/// Downcasts a column to an array of numbers of one type.
pub fn as_numbers<T: ArrowPrimitiveType>(column: &ArrayRef) -> Result<&PrimitiveArray<T>> {
    column
        .as_primitive_opt()
        .ok_or_else(|| Error::fault("a metric's values are not numbers"))
}

/// Returns each row's *twin*: an earlier row that has the same keys and is its own twin, or else
/// the row itself. An equal row may be overlooked, which costs only time.
fn find_twins(keys: &[ArrayRef]) -> Vec<u32> {
    let row_count = keys[0].len();
    let cache_slots = row_count.min(MAX_CACHE_SLOTS);

    // All rows begin as twins, and each column tells more of them apart.
    let mut twins: Vec<u32> = vec![0; row_count];
    for column in keys {
        if is_constant_number(column) {
            continue;
        }
        let value_ids = identify_values(column, row_count, cache_slots);
        let mut recent = RecentCache::new(cache_slots);
        for ((twin, value_id), row) in twins.iter_mut().zip(value_ids).zip(0..) {
            let pair = (i64::from(*twin) << 32) | i64::from(value_id);
            *twin = recent.get_or_compute(pair, || row);
        }
    }
    twins
}

/// Returns whether a column has one integer throughout, as that of the rows' parts mostly has.
fn is_constant_number(column: &ArrayRef) -> bool {
    let Some(numbers) = column.as_primitive_opt::<Int64Type>() else {
        return false;
    };
    numbers.null_count() == 0 && min(numbers) == max(numbers)
}

/// Returns a number for each row of a column. Rows with the same number have the same value, though
/// rows with the same value may have different numbers. Only texts, integers and nulls are
/// recognised as equal.
fn identify_values(column: &ArrayRef, row_count: usize, cache_slots: usize) -> Vec<u32> {
    let mut ids: Vec<u32> = (0..row_count as u32).collect();

    if let Some(texts) = column.as_string_opt::<i32>() {
        let mut recent = RecentCache::new(cache_slots);
        for (row, id) in ids.iter_mut().enumerate() {
            *id = recent.get_or_compute_for_row(texts, row, || row as u32);
        }
    } else {
        let mut recent = RecentCache::new(cache_slots);
        // If the column's type cannot be read, each row simply keeps a number of its own.
        _ = each_cell(column, |row, cell| {
            if let Cell::Integer(number) = cell
                && let Ok(number) = i64::try_from(number)
            {
                ids[row] = recent.get_or_compute(number, || row as u32);
            }
        });
    }

    if let Some(nulls) = column.nulls() {
        let is_null = !nulls.inner();
        for row in is_null.set_indices() {
            ids[row] = u32::MAX;
        }
    }
    ids
}

/// Returns the number that stands for a row's unit, or `None` if the row has no unit. A new unit
/// gets the next number.
fn unit_in_row(
    column: &ArrayRef,
    encoded: &EncodedRows,
    row: usize,
    numbers: &mut HashMap<Box<[u8]>, u32>,
) -> Option<u32> {
    if !column.is_valid(row) {
        return None;
    }

    let unit = encoded.row(row);
    if let Some(&number) = numbers.get(unit.data()) {
        return Some(number);
    }
    let number = numbers.len() as u32;
    numbers.insert(unit.data().into(), number);
    Some(number)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Float64Array, Int64Array, StringArray};

    use super::*;

    #[test]
    fn a_row_and_its_twin_have_the_same_keys() {
        let cycle = |period: i64| {
            (0..5000).map(move |row| Some(row * row % period).filter(|value| *value != 1))
        };
        let texts: ArrayRef = Arc::new(StringArray::from_iter(
            cycle(7).map(|value| Some("a".repeat(value? as usize))),
        ));
        let floats = Arc::new(Float64Array::from_iter(
            cycle(5).map(|value| Some(value? as f64)),
        ));
        let numbers = |period| Arc::new(Int64Array::from_iter(cycle(period)));
        for (other, most_firsts) in [
            (numbers(3) as ArrayRef, 100),
            (numbers(2003), 5000),
            (floats, 5000),
        ] {
            let keys = [texts.clone(), other];
            let twins = find_twins(&keys);
            let encoded = encode_rows(&keys).unwrap();
            for (row, twin) in twins.iter().map(|twin| *twin as usize).enumerate() {
                assert!(
                    twin <= row
                        && twins[twin] as usize == twin
                        && encoded.row(twin) == encoded.row(row),
                    "{row}"
                );
            }
            assert!(
                twins
                    .iter()
                    .zip(0..)
                    .filter(|(twin, row)| *twin == row)
                    .count()
                    <= most_firsts
            );
        }
    }
}
