//! Finds every field of a chunk at once, 64 bytes at a time. It accepts only chunks that are
//! regular throughout, and leaves any other to [`super::records`], which can say what is wrong.

use std::ops::Range;

use icelock_contracts::vectorized;

use super::records::Field;
use crate::simd_masks::{self, any_of};

/// A text together with the offsets of its fields, in rows of equal width.
pub struct Grid<'a> {
    pub text: &'a str,
    pub rows: usize,
    width: usize,
    /// The offset at which each field begins, row by row, followed by the offset at which the text
    /// ends.
    starts: Vec<u32>,
    /// For each column, the number of bytes between its field and the next.
    gaps: Vec<usize>,
}

/// A field's place in the text, without its quotes.
pub struct Span {
    pub range: Range<usize>,
    pub is_quoted: bool,
}

impl<'a> Grid<'a> {
    /// Splits standard CSV. Returns `None` unless each of the `lines` is a record of `width`
    /// fields, all lines have the same line end, and each quote is the first or the last byte of a
    /// quoted field.
    pub fn split(text: &'a str, delimiter: u8, lines: usize, width: usize) -> Option<Self> {
        let bytes = text.as_bytes();
        let fields = lines.checked_mul(width)?;
        if !bytes.ends_with(b"\n") || fields > bytes.len() || u32::try_from(bytes.len()).is_err() {
            return None;
        }

        let starts = vectorized(
            #[inline(always)]
            || find_field_starts(bytes, delimiter, fields),
        )?;
        let ends_in_crlf = bytes.ends_with(b"\r\n");
        let gaps = (1..=width)
            .map(|column| 1 + usize::from(ends_in_crlf && column == width))
            .collect();
        let grid = Self::from_offsets(text, starts, gaps);

        let carriage_returns = memchr::memchr_iter(b'\r', bytes).count();
        let expected_carriage_returns = if ends_in_crlf { lines } else { 0 };
        if carriage_returns != expected_carriage_returns {
            return None;
        }

        let follows_line_end = |row: usize| match bytes[..grid.starts[row * width] as usize] {
            [.., before, b'\n'] => before == b'\r' || !ends_in_crlf,
            [b'\n'] => !ends_in_crlf,
            _ => false,
        };
        if (1..=lines).all(follows_line_end) {
            Some(grid)
        } else {
            None
        }
    }

    /// Builds a grid from offsets that the caller has found. `starts` has the start of each field,
    /// row by row, and then the end of the text. `gaps` has, for each column, the number of bytes
    /// between its field and the next.
    pub fn from_offsets(text: &'a str, starts: Vec<u32>, gaps: Vec<usize>) -> Self {
        Self {
            text,
            rows: (starts.len() - 1) / gaps.len(),
            width: gaps.len(),
            starts,
            gaps,
        }
    }

    /// Returns the length of a row in bytes, including its line end.
    pub fn row_length(&self, row: usize) -> usize {
        (self.starts[(row + 1) * self.width] - self.starts[row * self.width]) as usize
    }

    /// Returns the range of each of a column's fields, including its quotes.
    #[inline(always)]
    pub fn column(&self, column: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let starts = &self.starts[column..];
        let width = self.width;
        let gap = self.gaps[column];
        (0..self.rows).map(move |row| {
            let end = starts[row * width + 1] as usize - gap;
            starts[row * width] as usize..end
        })
    }

    /// Returns the place of one field, without its quotes.
    #[inline(always)]
    pub fn span(&self, row: usize, column: usize) -> Span {
        let index = row * self.width + column;
        let start = self.starts[index] as usize;
        let end = self.starts[index + 1] as usize - self.gaps[column];
        self.unquoted(start..end)
    }

    /// Removes the quotes, if there are any, from the range of a field.
    #[inline(always)]
    pub fn unquoted(&self, Range { start, end }: Range<usize>) -> Span {
        let is_quoted = self.text.as_bytes()[start] == b'"';
        Span {
            range: start + usize::from(is_quoted)..end - usize::from(is_quoted),
            is_quoted,
        }
    }

    pub fn field(&self, row: usize, column: usize) -> Field<'a> {
        let Span { range, is_quoted } = self.span(row, column);
        Field {
            text: self.text[range].into(),
            is_quoted,
        }
    }
}

/// Returns the offset at which each field begins, followed by the end of the text. Returns `None`
/// if a quote is misplaced, or if the text does not have exactly `fields` fields.
#[inline(always)]
fn find_field_starts(bytes: &[u8], delimiter: u8, fields: usize) -> Option<Vec<u32>> {
    let (pieces, remainder) = bytes.as_chunks::<64>();
    let padded_remainder = std::array::from_fn(|index| remainder.get(index).copied().unwrap_or(0));

    // The first field starts at 0. The spare entries let each piece write more offsets than it has.
    let mut starts = vec![0; fields + 1 + 64];
    let mut found = 1;
    let mut misplaced_quotes = 0;
    // These three are carried from each piece to the next.
    let mut in_quotes = 0;
    let mut follows_field_end = 1;
    let mut follows_closing = 0;

    // A field starts one byte after the end of the one before, so `base` is the piece's offset plus
    // one.
    for (piece, base) in pieces
        .iter()
        .chain([&padded_remainder])
        .zip((1_u32..).step_by(64))
    {
        let quotes = any_of(piece, [b'"']);
        let separators = any_of(piece, [delimiter, b'\n']);
        in_quotes = simd_masks::inside_quotes(quotes, in_quotes);
        let mut field_ends = separators & !in_quotes;
        let opening = quotes & in_quotes;
        let closing = quotes & !in_quotes;

        // A quote may open only at the start of a field, and close only before the end of the field
        // or a CR.
        misplaced_quotes |= opening & !(field_ends << 1 | follows_field_end);
        let text_after_closing = (closing << 1 | follows_closing) & !field_ends;
        if text_after_closing != 0 {
            misplaced_quotes |= text_after_closing & !any_of(piece, [b'\r']);
        }
        follows_field_end = field_ends >> 63;
        follows_closing = closing >> 63;

        let count = field_ends.count_ones() as usize;
        let output: &mut [u32; 64] = starts.get_mut(found..)?.first_chunk_mut()?;
        // Writing offsets in batches of 12 costs less than a branch for each. The next piece
        // overwrites the excess.
        for batch in output
            .as_chunks_mut::<12>()
            .0
            .iter_mut()
            .take(count.div_ceil(12))
        {
            for start in batch {
                *start = base.wrapping_add(field_ends.trailing_zeros());
                field_ends &= field_ends.wrapping_sub(1);
            }
        }
        for start in output.get_mut(60..count).unwrap_or_default() {
            *start = base + field_ends.trailing_zeros();
            field_ends &= field_ends - 1;
        }
        found += count;
    }

    let ends_in_quotes = in_quotes >> 63 != 0;
    if misplaced_quotes != 0 || ends_in_quotes || found != fields + 1 {
        return None;
    }
    starts.truncate(found);
    Some(starts)
}

#[cfg(test)]
mod tests {
    use super::super::dialect::Dialect;
    use super::super::records::Records;
    use super::*;

    #[test]
    fn what_it_takes_it_splits_as_the_careful_reader_does() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut taken = 0;
        let dialect = &Dialect::rfc_4180(",", b'\n');
        for _ in 0..30_000 {
            let width = random.usize(1..80);
            let ending = ["\n", "\r\n"][random.usize(..2)];
            let kinds = random.usize(1..=6);
            let mut text = String::new();
            for _ in 0..random.usize(1..4) {
                let mut field = || {
                    [
                        "",
                        "a",
                        "é12",
                        "\"\"",
                        "\"b,c\"",
                        "\"a long and, yes, quoted one\"",
                    ][random.usize(..kinds)]
                };
                text += &(Vec::from_iter((0..width).map(|_| field())).join(",") + ending);
            }
            for _ in 0..random.usize(..3) {
                let at = text.floor_char_boundary(random.usize(..text.len()));
                text.insert_str(
                    at,
                    ["\"", "\"\"", ",", "\n", "\r", "\r\n", "x"][random.usize(..7)],
                );
            }

            let Some(grid) = Grid::split(&text, b',', text.matches('\n').count(), width) else {
                continue;
            };
            taken += 1;
            let mut records = Records::new(&text, dialect, 0);
            let mut fields = Vec::new();
            for row in 0..grid.rows {
                let record = records.next(&mut fields).unwrap();
                assert_eq!(
                    (record.line, record.fault, fields.len()),
                    (row as u64, None, width),
                    "{text:?}"
                );
                for (column, field) in fields.iter().enumerate() {
                    let found = grid.field(row, column);
                    assert_eq!(
                        (&found.text, found.is_quoted),
                        (&field.text, field.is_quoted),
                        "{text:?}"
                    );
                }
            }
            assert!(
                records.next(&mut fields).is_none() && !records.has_unescaped,
                "{text:?}"
            );
        }
        assert!(taken > 10_000, "{taken}");
    }
}
