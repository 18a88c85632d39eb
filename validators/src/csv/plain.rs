//! Whole columns whose values all have their plainest spelling. It never refuses a value: a column with any other
//! is left to the contract's own reader.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, ArrowPrimitiveType, NullBufferBuilder, PrimitiveArray, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{Date32Type, Decimal128Type, Int32Type, Int64Type};
use icelock_contracts::{Column, ColumnType, vectorized};

use super::grid::{Grid, Span};

/// So many digits always fit in 64 bits.
const MOST_DIGITS: usize = 18;
const EACH_BYTE: u64 = u64::MAX / 0xff;
const ZEROS: u64 = EACH_BYTE * b'0' as u64;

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
            ColumnType::Long => self.numbers::<Int64Type>(column, 0, Some),
            ColumnType::Int => self.numbers::<Int32Type>(column, 0, |value| value.try_into().ok()),
            ColumnType::Decimal { precision, scale } => {
                let limit = 10_u64.saturating_pow(precision.into());
                let within = move |value: i64| (value.unsigned_abs() < limit).then_some(value.into());
                self.numbers::<Decimal128Type>(column, scale.into(), within)
            }
            ColumnType::Date if !column.has_format() => self.each::<Date32Type>(
                column,
                #[inline(always)]
                |range| date(text, range),
                |range| date(text, range),
            ),
            _ => None,
        }
    }

    fn numbers<T: ArrowPrimitiveType>(
        &self,
        column: &Column,
        scale: usize,
        narrow: impl Fn(i64) -> Option<T::Native> + Copy,
    ) -> Option<ArrayRef> {
        let text = self.grid.text.as_bytes();
        let in_general = |range| narrow(scaled(text, range, scale)?);
        match scale {
            0 => self.each::<T>(
                column,
                #[inline(always)]
                move |range| narrow(short(text, range, 0)?),
                in_general,
            ),
            _ => self.each::<T>(
                column,
                #[inline(always)]
                move |range| narrow(short(text, range, scale)?),
                in_general,
            ),
        }
    }

    /// `quick` is tried first, on the field as it stands. It must take only what begins with a digit.
    fn each<T: ArrowPrimitiveType>(
        &self,
        column: &Column,
        quick: impl Fn(Range<usize>) -> Option<T::Native>,
        in_general: impl Fn(Range<usize>) -> Option<T::Native>,
    ) -> Option<ArrayRef> {
        // Other values are trimmed before they are held against the tokens, so such a token matches none.
        if self.null_tokens.iter().any(|token| token != token.trim_ascii()) {
            return None;
        }
        let may_be_quick =
            !self.null_tokens.iter().any(|token| token.starts_with(|first: char| first.is_ascii_digit()));
        let (mut values, mut nulls) = (vec![T::Native::default(); self.grid.rows], Nulls::new(self.grid.rows));
        let mut with_care = |row, field| {
            let Span { range, .. } = self.grid.unquoted(field);
            if self.is_null(&range) { Some(nulls.note(row)) } else { in_general(range) }
        };
        let with_care: &mut dyn FnMut(_, _) -> _ = &mut with_care;
        vectorized(
            #[inline(always)]
            || {
                for (row, (value, field)) in values.iter_mut().zip(self.grid.column(self.in_file)).enumerate() {
                    *value = match quick(field.clone()) {
                        Some(read) if may_be_quick => read,
                        _ => with_care(row, field)?,
                    };
                }
                Some(())
            },
        )?;
        Some(Arc::new(PrimitiveArray::<T>::new(values.into(), nulls.finish()).with_data_type(column.kind.arrow())))
    }

    fn strings(&self) -> Option<ArrayRef> {
        let lengths = self.grid.column(self.in_file).map(|field| field.len());
        let (room, longest) = lengths.fold((0, 0), |(sum, longest), length| (sum + length, length.max(longest)));
        i32::try_from(room).ok()?;
        if longest <= 16 { self.strings_by::<16>(room) } else { self.strings_by::<64>(room) }
    }

    /// A copy of a fixed length needs no call. The next value overwrites the excess.
    fn strings_by<const STRIDE: usize>(&self, room: usize) -> Option<ArrayRef> {
        let (text, rows) = (self.grid.text.as_bytes(), self.grid.rows);
        let (mut bytes, mut ends, mut nulls) = (vec![0; room + STRIDE], vec![0; rows + 1], Nulls::new(rows));
        vectorized(
            #[inline(always)]
            || {
                let (bytes, mut at) = (&mut bytes[..], 0);
                for (row, (end, field)) in ends[1..].iter_mut().zip(self.grid.column(self.in_file)).enumerate() {
                    let Span { range, is_quoted } = self.grid.unquoted(field);
                    let length = range.len();
                    if self.is_null(&range) && !is_quoted {
                        nulls.note::<()>(row);
                    } else {
                        match text[range.start..].first_chunk::<STRIDE>() {
                            Some(more) if length <= STRIDE => bytes[at..at + STRIDE].copy_from_slice(more),
                            _ => bytes[at..at + length].copy_from_slice(&text[range]),
                        }
                        at += length;
                    }
                    *end = at as i32;
                }
            },
        );
        bytes.truncate(ends[rows] as usize);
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

/// Up to eight bytes, with no sign and with all the places of the `scale` or none.
#[inline(always)]
fn short(text: &[u8], range: Range<usize>, scale: usize) -> Option<i64> {
    let (length @ 1..=8, ..=6) = (range.end - range.start, scale) else { return None };
    let ones = (u64::from_le_bytes(*text[..range.end].last_chunk()?) ^ ZEROS) & (u64::MAX << (64 - 8 * length));
    let point = 56 - 8 * scale;
    if scale > 0 && length > scale + 1 && (ones >> point) as u8 == b'.' ^ b'0' {
        let (whole, fraction) = (ones & !(u64::MAX << point), ones & (u64::MAX << point << 8));
        return of_eight(whole << 8 | fraction).map(u64::cast_signed);
    }
    Some((of_eight(ones)? * POWERS[scale]).cast_signed())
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
    let (1..=8, Some(word)) = (range.len(), text[range.start..].first_chunk()) else {
        let all = Some(&text[range]).filter(|all| !all.is_empty() && all.iter().all(u8::is_ascii_digit))?;
        return Some(all.iter().fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0')));
    };
    of_eight((u64::from_le_bytes(*word) ^ ZEROS) << (64 - 8 * range.len()))
}

/// Each byte is a digit's value, the first in the lowest.
#[inline(always)]
fn of_eight(ones: u64) -> Option<u64> {
    let twos = pairs(ones)? & 0x00ff_00ff_00ff_00ff;
    let fours = (twos * 100 + (twos >> 16)) & 0x0000_ffff_0000_ffff;
    Some((fours.wrapping_mul(10_000) + (fours >> 32)) & 0xffff_ffff)
}

/// In each byte, the number that its digit and the next one spell.
#[inline(always)]
fn pairs(ones: u64) -> Option<u64> {
    let are_digits = (ones.wrapping_add(EACH_BYTE * (0x80 - 10)) | ones) & (EACH_BYTE * 0x80) == 0;
    are_digits.then(|| ones * 10 + (ones >> 8))
}

#[inline(always)]
fn date(text: &[u8], range: Range<usize>) -> Option<i32> {
    const DASHES: u64 = 0xff00_00ff_0000_0000;
    /// For a common year and for a leap year.
    const DAYS_BEFORE_MONTH: [[i32; 13]; 2] = [
        [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365],
        [0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335, 366],
    ];
    let [ref start @ .., tens, units] = *<&[u8; 10]>::try_from(text.get(range)?).ok()?;
    let ones = u64::from_le_bytes(*start) ^ u64::from_le_bytes(*b"0000-00-");
    let [tens, units] = [tens, units].map(|digit| i32::from(digit.wrapping_sub(b'0')));
    let pairs = pairs(ones).filter(|_| ones & DASHES == 0 && units < 10)?.to_le_bytes().map(usize::from);
    let (year, month, day) = (pairs[0] * 100 + pairs[2], pairs[5].checked_sub(1)?, tens * 10 + units);
    let (next_year, this_year) = (*NEW_YEARS.get(year + 1)?, NEW_YEARS[year]);
    let months = &DAYS_BEFORE_MONTH[usize::from(next_year - this_year == 366)];
    let (next_month, in_year) = (*months.get(month + 1)?, months[month] + day);
    (year > 0 && day > 0 && in_year <= next_month).then_some(this_year + in_year - 1)
}

/// The first day of each year, counted from 1970.
static NEW_YEARS: [i32; 10_001] = {
    let (mut days, mut year) = ([-719_528; 10_001], 0);
    while year < 10_000 {
        days[year + 1] = days[year] + 365 + (year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)) as i32;
        year += 1;
    }
    days
};

#[cfg(test)]
mod tests {
    use icelock_contracts::Cell;

    use super::*;

    #[test]
    fn what_it_reads_the_contract_reads_alike() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(2), [0; 3]);
        for _ in 0..300_000 {
            let is_date = random.bool();
            let mut value = match is_date {
                true => format!("{:04}-{:02}-{:02}", random.u32(..10_000), random.u32(..14), random.u32(..33)),
                false => String::from_iter((0..random.usize(1..21)).map(|_| random.digit(10))),
            };
            for _ in 0..random.usize(..3) {
                let at = random.usize(..value.len());
                value.replace_range(at..=at, [".", ".", "-", ":", "/", " ", "e", "\u{7f}"][random.usize(..8)]);
            }
            let text = format!("777777.{value}{}", ["", ",99999999"][random.usize(..2)]);
            let (text, range, most) = (text.as_bytes(), 7..7 + value.len(), [4, 20][random.usize(..2)]);
            let scale = random.u8(..most);
            let kind = if is_date { ColumnType::Date } else { ColumnType::Decimal { precision: 38, scale } };
            let reads = match is_date {
                true => [date(text, range).map(i64::from), None, None],
                false => [None, scaled(text, range.clone(), scale.into()), short(text, range, scale.into())],
            };
            for (read, taken) in reads.into_iter().zip(&mut taken) {
                if let Some(read) = read {
                    assert_eq!(kind.read(&value), Ok(Cell::Whole(read.into())), "{value} as {kind}");
                    *taken += 1;
                }
            }
        }
        assert!(taken.iter().all(|taken| *taken > 10_000), "{taken:?}");
    }
}
