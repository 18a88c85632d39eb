//! Whole columns whose values all have their plainest spelling. It never refuses a value: a column with any other
//! is left to the contract's own reader.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, ArrowPrimitiveType, NullBufferBuilder, PrimitiveArray, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{Date32Type, Decimal128Type, Int32Type, Int64Type};
use icelock_contracts::{Column, ColumnType};

use super::grid::{Grid, Span};

/// So many digits always fit in 64 bits.
const MOST_DIGITS: usize = 18;

pub struct PlainColumn<'a> {
    pub grid: &'a Grid<'a>,
    pub in_file: usize,
    pub null_tokens: &'a [String],
}

impl PlainColumn<'_> {
    pub fn read(&self, column: &Column) -> Option<ArrayRef> {
        let text = self.grid.text.as_bytes();
        match column.kind {
            ColumnType::String => self.strings(),
            ColumnType::Long => self.each::<Int64Type>(column, |range| scaled(text, range, 0)),
            ColumnType::Int => self.each::<Int32Type>(column, |range| scaled(text, range, 0)?.try_into().ok()),
            ColumnType::Decimal { precision, scale } => {
                let limit = 10_u64.saturating_pow(precision.into());
                self.each::<Decimal128Type>(column, |range| {
                    scaled(text, range, scale.into()).filter(|value| value.unsigned_abs() < limit).map(i128::from)
                })
            }
            ColumnType::Date if !column.has_format() => self.each::<Date32Type>(column, |range| date(text, range)),
            _ => None,
        }
    }

    #[inline(always)]
    fn each<T: ArrowPrimitiveType>(
        &self,
        column: &Column,
        read: impl Fn(Range<usize>) -> Option<T::Native>,
    ) -> Option<ArrayRef> {
        // Other values are trimmed before they are held against the tokens, so such a token matches none.
        if self.null_tokens.iter().any(|token| token != token.trim_ascii()) {
            return None;
        }
        let (mut values, mut nulls) = (Vec::with_capacity(self.grid.rows), Nulls::new(self.grid.rows));
        for row in 0..self.grid.rows {
            let Span { range, .. } = self.grid.span(row, self.in_file);
            values.push(if self.is_null(&range) { nulls.note(row) } else { read(range)? });
        }
        Some(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls.finish()).with_data_type(column.kind.arrow())))
    }

    fn strings(&self) -> Option<ArrayRef> {
        const STRIDE: usize = 32;
        let (text, rows) = (self.grid.text.as_bytes(), self.grid.rows);
        let (mut bytes, mut ends, mut nulls) = (Vec::new(), Vec::with_capacity(rows + 1), Nulls::new(rows));
        ends.push(0);
        for row in 0..rows {
            let Span { range, is_quoted } = self.grid.span(row, self.in_file);
            let end = bytes.len() + range.len();
            match text[range.start..].first_chunk::<STRIDE>() {
                _ if !is_quoted && self.is_null(&range) => nulls.note(row),
                // A copy of a fixed length needs no call.
                Some(more) if range.len() <= STRIDE => {
                    bytes.extend_from_slice(more);
                    bytes.truncate(end);
                }
                _ => bytes.extend_from_slice(&text[range]),
            }
            ends.push(i32::try_from(bytes.len()).ok()?);
        }
        Some(Arc::new(StringArray::try_new(OffsetBuffer::new(ends.into()), bytes.into(), nulls.finish()).ok()?))
    }

    #[inline(always)]
    fn is_null(&self, range: &Range<usize>) -> bool {
        let is_token = || self.null_tokens.iter().any(|token| *token == self.grid.text[range.clone()]);
        range.is_empty() || (!self.null_tokens.is_empty() && is_token())
    }
}

/// Costs nothing for a row that has a value.
struct Nulls {
    so_far: NullBufferBuilder,
    rows: usize,
}

impl Nulls {
    fn new(rows: usize) -> Self {
        Self { so_far: NullBufferBuilder::new(rows), rows }
    }

    fn note<T: Default>(&mut self, row: usize) -> T {
        self.so_far.append_n_non_nulls(row - self.so_far.len());
        self.so_far.append_null();
        T::default()
    }

    fn finish(mut self) -> Option<arrow::buffer::NullBuffer> {
        self.so_far.append_n_non_nulls(self.rows - self.so_far.len());
        self.so_far.finish()
    }
}

/// `-12.5`, times ten to the `scale`.
#[inline(always)]
fn scaled(text: &[u8], range: Range<usize>, scale: usize) -> Option<i64> {
    let is_negative = text[range.start] == b'-';
    let start = range.start + usize::from(is_negative);
    let has_places = |places: &usize| range.end > start + places && text[range.end - places - 1] == b'.';
    let places = (1..=scale).rev().find(has_places).unwrap_or(0);
    let whole = start..range.end - places - usize::from(places > 0);
    if whole.len() + scale > MOST_DIGITS {
        return None;
    }
    let fraction = if places > 0 { digits(text, range.end - places..range.end)? } else { 0 };
    let magnitude = (digits(text, whole)? * POWERS[scale] + fraction * POWERS[scale - places]).cast_signed();
    Some(if is_negative { -magnitude } else { magnitude })
}

const POWERS: [u64; MOST_DIGITS + 1] = {
    let (mut powers, mut at) = ([1; MOST_DIGITS + 1], 1);
    while at <= MOST_DIGITS {
        powers[at] = powers[at - 1] * 10;
        at += 1;
    }
    powers
};

/// Up to eight are read as one word, with no branch on how many there are.
#[inline(always)]
fn digits(text: &[u8], range: Range<usize>) -> Option<u64> {
    const EACH_BYTE: u64 = u64::MAX / 0xff;
    let (1..=8, Some(word)) = (range.len(), text[range.start..].first_chunk()) else {
        let all = Some(&text[range]).filter(|all| !all.is_empty() && all.iter().all(u8::is_ascii_digit))?;
        return Some(all.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0')));
    };
    let ones = (u64::from_le_bytes(*word) ^ (EACH_BYTE * u64::from(b'0'))) << (64 - 8 * range.len());
    if (ones.wrapping_add(EACH_BYTE * (0x80 - 10)) | ones) & (EACH_BYTE * 0x80) != 0 {
        return None;
    }
    let twos = (ones * 10 + (ones >> 8)) & 0x00ff_00ff_00ff_00ff;
    let fours = (twos * 100 + (twos >> 16)) & 0x0000_ffff_0000_ffff;
    Some((fours.wrapping_mul(10_000) + (fours >> 32)) & 0xffff_ffff)
}

#[inline(always)]
fn date(text: &[u8], range: Range<usize>) -> Option<i32> {
    const DAYS_BEFORE_MONTH: [u32; 13] = [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365];
    const DAYS_BEFORE_1970: i32 = 719_162;
    let [y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1] = text[range] else { return None };
    let all = [y0, y1, y2, y3, m0, m1, d0, d1].map(|byte| u32::from(byte.wrapping_sub(b'0')));
    let [y0, y1, y2, y3, m0, m1, d0, d1] = Some(all).filter(|all| all.iter().all(|digit| *digit < 10))?;
    let (year, month, day) = (y0 * 1000 + y1 * 100 + y2 * 10 + y3, (m0 * 10 + m1) as usize, d0 * 10 + d1);
    let is_leap = (year % 4 == 0) & ((year % 100 != 0) | (year % 400 == 0));
    let days_of = |months: usize| Some(DAYS_BEFORE_MONTH.get(months)? + u32::from(is_leap & (months >= 2)));
    let (in_year, years) = (days_of(month.checked_sub(1)?)? + day.checked_sub(1)?, year.checked_sub(1)?);
    let days = years * 365 + years / 4 - years / 100 + years / 400 + in_year;
    (in_year < days_of(month)?).then_some(days.cast_signed() - DAYS_BEFORE_1970)
}

#[cfg(test)]
mod tests {
    use icelock_contracts::Cell;

    use super::*;

    #[test]
    fn what_it_reads_the_contract_reads_alike() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(2), [0; 2]);
        for _ in 0..200_000 {
            let is_date = random.bool();
            let mut value = match is_date {
                true => format!("{:04}-{:02}-{:02}", random.u32(..10_000), random.u32(..14), random.u32(..33)),
                false => String::from_iter((0..random.usize(1..21)).map(|_| random.digit(10))),
            };
            for _ in 0..random.usize(..3) {
                let at = random.usize(..value.len());
                value.replace_range(at..=at, [".", ".", "-", ":", "/", " ", "e", "\u{7f}"][random.usize(..8)]);
            }
            let (text, scale) = (format!("7.{value}{}", ["", ",99999999"][random.usize(..2)]), random.u8(..20));
            let (read, kind) = match is_date {
                true => (date(text.as_bytes(), 2..2 + value.len()).map(i128::from), ColumnType::Date),
                false => (
                    scaled(text.as_bytes(), 2..2 + value.len(), scale.into()).map(i128::from),
                    ColumnType::Decimal { precision: 38, scale },
                ),
            };
            if let Some(read) = read {
                assert_eq!(kind.read(&value), Ok(Cell::Whole(read)), "{value} as {kind}");
                taken[usize::from(is_date)] += 1;
            }
        }
        assert!(taken.iter().all(|taken| *taken > 10_000), "{taken:?}");
    }
}
