//! Finds the least and the greatest value of a column.

use arrow::array::{Array, ArrowPrimitiveType, AsArray, StringArray};
use arrow::compute::{max, min};
use arrow::datatypes::{DataType, Date32Type, Decimal128Type, Int32Type, Int64Type};
use arrow::datatypes::{TimeUnit, TimestampMicrosecondType};
use icelock_base::Result;

use crate::{Cell, each_cell, vectorized};

/// Returns the least and the greatest value, or `None` if there is nothing to compare. A float is
/// compared only if `include_float` accepts it, and bytes are never compared.
pub fn extremes<'a>(
    array: &'a dyn Array,
    include_float: impl Fn(f64) -> bool,
) -> Result<Option<[Cell<'a>; 2]>> {
    Ok(match array.data_type() {
        DataType::Int32 => integer_extremes::<Int32Type>(array),
        DataType::Int64 => integer_extremes::<Int64Type>(array),
        DataType::Date32 => integer_extremes::<Date32Type>(array),
        DataType::Decimal128(..) => integer_extremes::<Decimal128Type>(array),
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            integer_extremes::<TimestampMicrosecondType>(array)
        }
        DataType::Utf8 => text_extremes(array.as_string()),
        _ => cell_extremes(array, include_float)?,
    })
}

/// Compares the values cell by cell, which works for any type.
fn cell_extremes<'a>(
    array: &'a dyn Array,
    include_float: impl Fn(f64) -> bool,
) -> Result<Option<[Cell<'a>; 2]>> {
    let mut ends: Option<[Cell<'a>; 2]> = None;
    each_cell(array, |_, cell| match (&mut ends, cell) {
        (_, Cell::Float(number)) if !include_float(number) => {}
        (_, Cell::Bytes(_)) => {}
        (None, _) => ends = Some([cell; 2]),
        (Some([low, _]), _) if cell < *low => *low = cell,
        (Some([_, high]), _) if cell > *high => *high = cell,
        _ => {}
    })?;
    Ok(ends)
}

fn integer_extremes<T: ArrowPrimitiveType<Native: Into<i128> + Ord>>(
    array: &dyn Array,
) -> Option<[Cell<'static>; 2]> {
    let array = array.as_primitive::<T>();
    let ends = match array.values().first() {
        Some(first) if array.null_count() == 0 => vectorized(
            #[inline(always)]
            || {
                let mut low = *first;
                let mut high = *first;
                for value in array.values().iter() {
                    low = low.min(*value);
                    high = high.max(*value);
                }
                [low, high]
            },
        ),
        _ => [min(array)?, max(array)?],
    };
    Some(ends.map(|end| Cell::Integer(end.into())))
}

/// Returns the least and the greatest text, or `None` if the array has only nulls.
///
/// Most texts differ from both of those in their first eight bytes, which compare as one number.
/// Whole texts are compared only when that does not rule a text out.
pub fn text_extremes(array: &StringArray) -> Option<[Cell<'_>; 2]> {
    let bytes = array.value_data();
    let offsets = array.value_offsets();
    let nulls = array.nulls();
    let mut rows = (0..array.len()).filter(|row| nulls.is_none_or(|nulls| nulls.is_valid(*row)));

    let mut low = TextKey::new(bytes, offsets, rows.next()?);
    let mut high = low;
    for row in rows {
        let key = TextKey::new(bytes, offsets, row);
        // Using `&` and `|` on the keys leaves only one branch for each end, and it is seldom
        // taken.
        let may_be_lower = (key.prefix < low.prefix) | key.is_tied_with(low);
        if may_be_lower && array.value(row) < array.value(low.row) {
            low = key;
        }
        let may_be_higher = (key.prefix > high.prefix) | key.is_tied_with(high);
        if may_be_higher && array.value(row) > array.value(high.row) {
            high = key;
        }
    }
    Some([
        Cell::Text(array.value(low.row)),
        Cell::Text(array.value(high.row)),
    ])
}

/// A summary of the text in one row that is quick to compare.
#[derive(Clone, Copy)]
struct TextKey {
    /// The first eight bytes as a big-endian number, padded with zeros.
    prefix: u64,
    /// The length in bytes, where 9 stands for any length above 8.
    capped_length: usize,
    row: usize,
}

impl TextKey {
    /// Summarises a row, given the data and the offsets of a string array.
    #[inline(always)]
    fn new(bytes: &[u8], offsets: &[i32], row: usize) -> Self {
        let start = offsets[row] as usize;
        let length = (offsets[row + 1] - offsets[row]) as usize;
        let first_eight: [u8; 8] = match bytes[start..].first_chunk::<8>() {
            Some(chunk) => *chunk,
            None => std::array::from_fn(|at| bytes.get(start + at).copied().unwrap_or(0)),
        };

        // The bytes after a short text belong to the next rows, so they are masked out.
        let mask = !u64::MAX.unbounded_shr(8 * length.min(8) as u32);
        Self {
            prefix: u64::from_be_bytes(first_eight) & mask,
            capped_length: length.min(9),
            row,
        }
    }

    /// Returns whether the two texts have the same prefix and yet may differ.
    #[inline(always)]
    fn is_tied_with(self, other: Self) -> bool {
        (self.prefix == other.prefix)
            & ((self.capped_length != other.capped_length) | (self.capped_length > 8))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_are_ordered_by_all_their_bytes() {
        let texts = [
            "",
            "\0",
            "a",
            "a\0",
            "abcdefg",
            "abcdefgh",
            "abcdefgh\0",
            "abcdefghi",
            "abcdefghz",
            "é",
        ]
        .map(Some);
        let all = || texts.iter().chain(&[None]).copied();
        for some in all().flat_map(|a| all().flat_map(move |b| all().map(move |c| [a, b, c]))) {
            let array = StringArray::from_iter([Some("zz")].into_iter().chain(some));
            let mut present: Vec<&str> = some.into_iter().flatten().collect();
            present.sort_unstable();
            let expected = match (present.first(), present.last()) {
                (Some(&low), Some(&high)) => Some([Cell::Text(low), Cell::Text(high)]),
                _ => None,
            };
            assert_eq!(
                extremes(&array.slice(1, 3), |_| true).unwrap(),
                expected,
                "{some:?}"
            );
        }
    }
}
