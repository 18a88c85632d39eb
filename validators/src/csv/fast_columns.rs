//! Converts whole columns whose values all have their plainest spelling. This fast path never
//! refuses a value: a column with any other spelling is left to the contract's own reader.
//!
//! Digits are converted eight at a time, as the bytes of one little-endian `u64`.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, ArrowPrimitiveType, NullBufferBuilder, PrimitiveArray, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{Date32Type, Decimal128Type, Int32Type, Int64Type};
use icelock_contracts::{Column, ColumnType, vectorized};

use super::grid::{Grid, Span};

/// The number of digits that always fit in 64 bits.
const MAX_DIGITS: usize = 18;
/// A word with 1 in each of its bytes.
const EACH_BYTE: u64 = u64::MAX / 0xff;
/// A word of eight `0` characters. XOR with it turns each ASCII digit into its value.
const ASCII_ZEROS: u64 = EACH_BYTE * b'0' as u64;

/// One column of a [`Grid`], to be converted in bulk.
pub struct PlainColumn<'a> {
    pub grid: &'a Grid<'a>,
    /// The index of the column among the fields of a record.
    pub in_file: usize,
    pub null_tokens: &'a [String],
}

impl PlainColumn<'_> {
    /// Converts the column to the type of `column`. Returns `None` if some value, or the type,
    /// needs the full reader.
    pub fn read(&self, column: &Column) -> Option<ArrayRef> {
        let text = self.grid.text.as_bytes();
        match column.kind {
            ColumnType::String => self.read_strings(),
            ColumnType::Long => self.read_numbers::<Int64Type>(column, 0, Some),
            ColumnType::Int => {
                self.read_numbers::<Int32Type>(column, 0, |value| value.try_into().ok())
            }
            ColumnType::Decimal { precision, scale } => {
                let limit = 10_u64.saturating_pow(precision.into());
                let within_precision = move |value: i64| {
                    if value.unsigned_abs() < limit {
                        Some(i128::from(value))
                    } else {
                        None
                    }
                };
                self.read_numbers::<Decimal128Type>(column, scale.into(), within_precision)
            }
            ColumnType::Date if !column.has_format() => self.read_primitives::<Date32Type>(
                column,
                #[inline(always)]
                |field| parse_date(text, self.grid.unquoted(field).range),
                |range| parse_date(text, range),
            ),
            _ => None,
        }
    }

    /// Reads each value times ten to the `scale`. `narrow` converts that to the column's type, if
    /// it is in range.
    fn read_numbers<T: ArrowPrimitiveType>(
        &self,
        column: &Column,
        scale: usize,
        narrow: impl Fn(i64) -> Option<T::Native> + Copy,
    ) -> Option<ArrayRef> {
        let text = self.grid.text.as_bytes();
        let parse_general = |range| narrow(parse_number(text, range, scale)?);

        // Integers get a loop of their own, in which the scale is a constant.
        match scale {
            0 => self.read_primitives::<T>(
                column,
                #[inline(always)]
                move |range| narrow(parse_short_number(text, range, 0)?),
                parse_general,
            ),
            _ => self.read_primitives::<T>(
                column,
                #[inline(always)]
                move |range| narrow(parse_short_number(text, range, scale)?),
                parse_general,
            ),
        }
    }

    /// Converts each field. `parse_fast` is tried first, on the field as it stands, and must accept
    /// only text that begins with a digit, after any quote. `parse_general` gets the other fields that are not null,
    /// without their quotes.
    fn read_primitives<T: ArrowPrimitiveType>(
        &self,
        column: &Column,
        parse_fast: impl Fn(Range<usize>) -> Option<T::Native>,
        parse_general: impl Fn(Range<usize>) -> Option<T::Native>,
    ) -> Option<ArrayRef> {
        // The full reader trims values before it compares them with the tokens, so a padded token
        // matches nothing.
        if self
            .null_tokens
            .iter()
            .any(|token| token != token.trim_ascii())
        {
            return None;
        }
        // The fast parser would take a null token such as `999` for a value.
        let can_use_fast = !self
            .null_tokens
            .iter()
            .any(|token| token.starts_with(|first: char| first.is_ascii_digit()));

        let mut values = vec![T::Native::default(); self.grid.rows];
        let mut nulls = Nulls::new(self.grid.rows);
        let mut slow_path = |row: usize, field: Range<usize>| {
            let Span { range, .. } = self.grid.unquoted(field);
            if self.is_null(&range) {
                nulls.mark_null(row);
                return Some(T::Native::default());
            }
            parse_general(range)
        };
        // The call through `dyn` keeps the slow path out of the hot loop.
        let slow_path: &mut dyn FnMut(_, _) -> _ = &mut slow_path;

        vectorized(
            #[inline(always)]
            || {
                for (row, (value, field)) in values
                    .iter_mut()
                    .zip(self.grid.column(self.in_file))
                    .enumerate()
                {
                    *value = match parse_fast(field.clone()) {
                        Some(parsed) if can_use_fast => parsed,
                        _ => slow_path(row, field)?,
                    };
                }
                Some(())
            },
        )?;

        let array = PrimitiveArray::<T>::new(values.into(), nulls.finish())
            .with_data_type(column.kind.arrow());
        Some(Arc::new(array))
    }

    fn read_strings(&self) -> Option<ArrayRef> {
        let mut total_length = 0;
        let mut longest = 0;
        for field in self.grid.column(self.in_file) {
            total_length += field.len();
            longest = field.len().max(longest);
        }
        // The offsets of a string array have 32 bits.
        i32::try_from(total_length).ok()?;

        if longest <= 16 {
            self.copy_strings::<16>(total_length)
        } else {
            self.copy_strings::<64>(total_length)
        }
    }

    /// Copies `STRIDE` bytes for each value that is no longer than that, because a copy of a fixed
    /// length needs no call. The next value overwrites the excess.
    fn copy_strings<const STRIDE: usize>(&self, total_length: usize) -> Option<ArrayRef> {
        let text = self.grid.text.as_bytes();
        let rows = self.grid.rows;
        let mut bytes = vec![0; total_length + STRIDE];
        let mut ends = vec![0; rows + 1];
        let mut nulls = Nulls::new(rows);

        vectorized(
            #[inline(always)]
            || {
                let bytes = &mut bytes[..];
                let mut offset = 0;
                for (row, (end, field)) in ends[1..]
                    .iter_mut()
                    .zip(self.grid.column(self.in_file))
                    .enumerate()
                {
                    let Span { range, is_quoted } = self.grid.unquoted(field);
                    let length = range.len();
                    if self.is_null(&range) && !is_quoted {
                        nulls.mark_null(row);
                    } else {
                        match text[range.start..].first_chunk::<STRIDE>() {
                            Some(window) if length <= STRIDE => {
                                bytes[offset..offset + STRIDE].copy_from_slice(window)
                            }
                            _ => bytes[offset..offset + length].copy_from_slice(&text[range]),
                        }
                        offset += length;
                    }
                    *end = offset as i32;
                }
            },
        );

        bytes.truncate(ends[rows] as usize);
        let array =
            StringArray::try_new(OffsetBuffer::new(ends.into()), bytes.into(), nulls.finish())
                .ok()?;
        Some(Arc::new(array))
    }

    #[inline(always)]
    fn is_null(&self, range: &Range<usize>) -> bool {
        let is_token = || {
            self.null_tokens
                .iter()
                .any(|token| *token == self.grid.text[range.clone()])
        };
        range.is_empty() || (!self.null_tokens.is_empty() && is_token())
    }
}

/// A builder of a null buffer that costs nothing for a row that has a value.
struct Nulls {
    builder: NullBufferBuilder,
    rows: usize,
}

impl Nulls {
    fn new(rows: usize) -> Self {
        Self {
            builder: NullBufferBuilder::new(rows),
            rows,
        }
    }

    /// Marks a row as null. Rows must be marked in ascending order.
    #[inline]
    fn mark_null(&mut self, row: usize) {
        self.builder.append_n_non_nulls(row - self.builder.len());
        self.builder.append_null();
    }

    fn finish(mut self) -> Option<arrow::buffer::NullBuffer> {
        self.builder
            .append_n_non_nulls(self.rows - self.builder.len());
        self.builder.finish()
    }
}

/// Parses a number of up to eight bytes that has no sign, and either all `scale` decimal places or
/// none. Returns it times ten to the `scale`.
#[inline(always)]
fn parse_short_number(text: &[u8], range: Range<usize>, scale: usize) -> Option<i64> {
    let length = range.end - range.start;
    if !(1..=8).contains(&length) || scale > 6 {
        return None;
    }

    // The word ends where the field ends. The bytes before the field are cleared, and so act as
    // leading zeros.
    let word = u64::from_le_bytes(*text[..range.end].last_chunk()?);
    let digits = (word ^ ASCII_ZEROS) & (u64::MAX << (64 - 8 * length));

    let point_shift = 56 - 8 * scale;
    let has_point = scale > 0 && length > scale + 1 && (digits >> point_shift) as u8 == b'.' ^ b'0';
    if has_point {
        // Moving the integer part up by one byte removes the point.
        let integer_part = digits & !(u64::MAX << point_shift);
        let fraction = digits & (u64::MAX << point_shift << 8);
        return combine_eight_digits(integer_part << 8 | fraction).map(u64::cast_signed);
    }
    Some((combine_eight_digits(digits)? * POWERS_OF_TEN[scale]).cast_signed())
}

/// Parses a number such as `-12.5`, and returns it times ten to the `scale`.
#[inline(always)]
fn parse_number(text: &[u8], range: Range<usize>, scale: usize) -> Option<i64> {
    let is_negative = text[range.start] == b'-';
    let start = range.start + usize::from(is_negative);
    let has_places =
        |places: &usize| range.end > start + places && text[range.end - places - 1] == b'.';
    let places = (1..=scale).rev().find(has_places).unwrap_or(0);
    let integer_part = start..range.end - places - usize::from(places > 0);
    if integer_part.len() + scale > MAX_DIGITS {
        return None;
    }

    let fraction = if places > 0 {
        parse_digits(text, range.end - places..range.end)?
    } else {
        0
    };
    let integer = parse_digits(text, integer_part)?;
    let magnitude =
        (integer * POWERS_OF_TEN[scale] + fraction * POWERS_OF_TEN[scale - places]).cast_signed();
    Some(if is_negative { -magnitude } else { magnitude })
}

const POWERS_OF_TEN: [u64; MAX_DIGITS + 1] = {
    let mut powers = [1; MAX_DIGITS + 1];
    let mut exponent = 1;
    while exponent <= MAX_DIGITS {
        powers[exponent] = powers[exponent - 1] * 10;
        exponent += 1;
    }
    powers
};

/// Parses a run of digits. Up to eight are read as one word, with no branch on how many there are.
#[inline(always)]
fn parse_digits(text: &[u8], range: Range<usize>) -> Option<u64> {
    let length = range.len();
    if let Some(word) = text[range.start..].first_chunk::<8>()
        && (1..=8).contains(&length)
    {
        return combine_eight_digits(
            (u64::from_le_bytes(*word) ^ ASCII_ZEROS) << (64 - 8 * length),
        );
    }

    let digits = &text[range];
    if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    Some(
        digits
            .iter()
            .fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0')),
    )
}

/// Returns the number that eight digits spell. Each byte of `digits` is a digit's value, with the
/// first digit in the lowest byte.
#[inline(always)]
fn combine_eight_digits(digits: u64) -> Option<u64> {
    let twos = combine_digit_pairs(digits)? & 0x00ff_00ff_00ff_00ff;
    let fours = (twos * 100 + (twos >> 16)) & 0x0000_ffff_0000_ffff;
    Some((fours.wrapping_mul(10_000) + (fours >> 32)) & 0xffff_ffff)
}

/// Returns, in each byte, the number that its digit and the next one spell. Returns `None` if some
/// byte is above 9.
#[inline(always)]
fn combine_digit_pairs(digits: u64) -> Option<u64> {
    let above_nine = (digits.wrapping_add(EACH_BYTE * (0x80 - 10)) | digits) & (EACH_BYTE * 0x80);
    if above_nine != 0 {
        return None;
    }
    Some(digits * 10 + (digits >> 8))
}

/// Parses a date such as `2024-01-31`, and returns the number of days since 1970.
#[inline(always)]
fn parse_date(text: &[u8], range: Range<usize>) -> Option<i32> {
    /// The bytes of `YYYY-MM-` that hold the dashes.
    const DASHES: u64 = 0xff00_00ff_0000_0000;
    /// The number of days before each month, in a common year and in a leap year.
    const DAYS_BEFORE_MONTH: [[i32; 13]; 2] = [
        [0, 31, 59, 90, 120, 151, 181, 212, 243, 273, 304, 334, 365],
        [0, 31, 60, 91, 121, 152, 182, 213, 244, 274, 305, 335, 366],
    ];

    let [ref year_and_month @ .., day_tens, day_units] =
        *<&[u8; 10]>::try_from(text.get(range)?).ok()?;
    let digits = u64::from_le_bytes(*year_and_month) ^ u64::from_le_bytes(*b"0000-00-");
    let day_tens = i32::from(day_tens.wrapping_sub(b'0'));
    let day_units = i32::from(day_units.wrapping_sub(b'0'));
    let pairs = combine_digit_pairs(digits)?.to_le_bytes().map(usize::from);
    if digits & DASHES != 0 || day_units >= 10 {
        return None;
    }

    let year = pairs[0] * 100 + pairs[2];
    let month_index = pairs[5].checked_sub(1)?;
    let day = day_tens * 10 + day_units;

    let next_year_start = *YEAR_STARTS.get(year + 1)?;
    let year_start = YEAR_STARTS[year];
    let is_leap_year = next_year_start - year_start == 366;
    let days_before_month = &DAYS_BEFORE_MONTH[usize::from(is_leap_year)];
    let last_day_of_month = *days_before_month.get(month_index + 1)?;
    let day_of_year = days_before_month[month_index] + day;

    let is_valid = year > 0 && day > 0 && day_of_year <= last_day_of_month;
    if is_valid {
        Some(year_start + day_of_year - 1)
    } else {
        None
    }
}

/// The first day of each year from 0 to 10,000, in days since 1970.
static YEAR_STARTS: [i32; 10_001] = {
    let mut days = [-719_528; 10_001];
    let mut year = 0;
    while year < 10_000 {
        let is_leap_year = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
        days[year + 1] = days[year] + 365 + is_leap_year as i32;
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
        let mut random = fastrand::Rng::with_seed(2);
        let mut taken = [0; 3];
        for _ in 0..300_000 {
            let is_date = random.bool();
            let mut value = match is_date {
                true => format!(
                    "{:04}-{:02}-{:02}",
                    random.u32(..10_000),
                    random.u32(..14),
                    random.u32(..33)
                ),
                false => String::from_iter((0..random.usize(1..21)).map(|_| random.digit(10))),
            };
            for _ in 0..random.usize(..3) {
                let at = random.usize(..value.len());
                value.replace_range(
                    at..=at,
                    [".", ".", "-", ":", "/", " ", "e", "\u{7f}"][random.usize(..8)],
                );
            }

            let text = format!("777777.{value}{}", ["", ",99999999"][random.usize(..2)]);
            let text = text.as_bytes();
            let range = 7..7 + value.len();
            let scale_limit = [4, 20][random.usize(..2)];
            let scale = random.u8(..scale_limit);
            let kind = if is_date {
                ColumnType::Date
            } else {
                ColumnType::Decimal {
                    precision: 38,
                    scale,
                }
            };
            let reads = if is_date {
                [parse_date(text, range).map(i64::from), None, None]
            } else {
                [
                    None,
                    parse_number(text, range.clone(), scale.into()),
                    parse_short_number(text, range, scale.into()),
                ]
            };

            for (read, taken) in reads.into_iter().zip(&mut taken) {
                if let Some(read) = read {
                    assert_eq!(
                        kind.read(&value),
                        Ok(Cell::Integer(read.into())),
                        "{value} as {kind}"
                    );
                    *taken += 1;
                }
            }
        }
        assert!(taken.iter().all(|taken| *taken > 10_000), "{taken:?}");
    }
}
