//! The least and the greatest value of a column.

use arrow::array::{Array, ArrowPrimitiveType, AsArray, StringArray};
use arrow::compute::{max, min};
use arrow::datatypes::{DataType, Date32Type, Decimal128Type, Int32Type, Int64Type};
use icelock_trust::Result;

use crate::{Cell, each_cell, vectorized};

/// Of floats, only those that `counts` admits are compared. Bytes have none.
pub fn extremes<'a>(array: &'a dyn Array, counts: impl Fn(f64) -> bool) -> Result<Option<[Cell<'a>; 2]>> {
    Ok(match array.data_type() {
        DataType::Int32 => of_wholes::<Int32Type>(array),
        DataType::Int64 => of_wholes::<Int64Type>(array),
        DataType::Date32 => of_wholes::<Date32Type>(array),
        DataType::Decimal128(..) => of_wholes::<Decimal128Type>(array),
        DataType::Utf8 => text_extremes(array.as_string()),
        _ => {
            let mut ends: Option<[Cell<'a>; 2]> = None;
            each_cell(array, |_, cell| match (&mut ends, cell) {
                (_, Cell::Float(number)) if !counts(number) => {}
                (_, Cell::Bytes(_)) => {}
                (None, _) => ends = Some([cell; 2]),
                (Some([low, _]), _) if cell < *low => *low = cell,
                (Some([_, high]), _) if cell > *high => *high = cell,
                _ => {}
            })?;
            ends
        }
    })
}

fn of_wholes<T: ArrowPrimitiveType<Native: Into<i128> + Ord>>(array: &dyn Array) -> Option<[Cell<'static>; 2]> {
    let array = array.as_primitive::<T>();
    let ends = match array.values().first() {
        Some(first) if array.null_count() == 0 => vectorized(
            #[inline(always)]
            || {
                let (mut low, mut high) = (*first, *first);
                for value in array.values().iter() {
                    (low, high) = (low.min(*value), high.max(*value));
                }
                [low, high]
            },
        ),
        _ => [min(array)?, max(array)?],
    };
    Some(ends.map(|end| Cell::Whole(end.into())))
}

/// Most texts are told from both ends by their first eight bytes, which compare as one number.
pub fn text_extremes(array: &StringArray) -> Option<[Cell<'_>; 2]> {
    let (bytes, offsets) = (array.value_data(), array.value_offsets());
    let key = |row: usize| {
        let (start, length) = (offsets[row] as usize, (offsets[row + 1] - offsets[row]) as usize);
        let padded = || std::array::from_fn(|at| bytes.get(start + at).copied().unwrap_or(0));
        let word = u64::from_be_bytes(bytes[start..].first_chunk().copied().unwrap_or_else(padded));
        (word & !u64::MAX.unbounded_shr(8 * length.min(8) as u32), length.min(9))
    };
    let nulls = array.nulls();
    let mut rows = (0..array.len()).filter(|row| nulls.is_none_or(|nulls| nulls.is_valid(*row)));
    let [mut low, mut high] = rows.next().map(|first| [(key(first), first); 2])?;
    for row in rows {
        let own = key(row);
        // With `&` and `|`, there is only one branch, and it is seldom taken.
        let is_tied = |other: (u64, usize)| (own.0 == other.0) & ((own.1 != other.1) | (own.1 > 8));
        if (own.0 < low.0.0) | is_tied(low.0) && array.value(row) < array.value(low.1) {
            low = (own, row);
        }
        if (own.0 > high.0.0) | is_tied(high.0) && array.value(row) > array.value(high.1) {
            high = (own, row);
        }
    }
    Some([low, high].map(|(_, row)| Cell::Text(array.value(row))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_are_ordered_by_all_their_bytes() {
        let texts =
            ["", "\0", "a", "a\0", "abcdefg", "abcdefgh", "abcdefgh\0", "abcdefghi", "abcdefghz", "é"].map(Some);
        let all = || texts.iter().chain(&[None]).copied();
        for some in all().flat_map(|a| all().flat_map(move |b| all().map(move |c| [a, b, c]))) {
            let (array, present) =
                (StringArray::from_iter([Some("zz")].into_iter().chain(some)), || some.into_iter().flatten());
            let expected = present().min().zip(present().max()).map(|ends| <[_; 2]>::from(ends).map(Cell::Text));
            assert_eq!(extremes(&array.slice(1, 3), |_| true).unwrap(), expected, "{some:?}");
        }
    }
}
