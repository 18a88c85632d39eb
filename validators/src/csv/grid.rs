//! Finds every field of a chunk at once, 64 bytes at a time. It takes only chunks that are regular throughout, and
//! leaves any other to [`super::records`], which can say what is wrong.

use std::ops::Range;

use icelock_contracts::vectorized;

use super::records::Field;
use crate::masks::{self, any_of};

pub struct Grid<'a> {
    pub text: &'a str,
    pub rows: usize,
    width: usize,
    /// Where each field begins, row by row, and then where the text ends.
    starts: Vec<u32>,
    /// For each column, how much stands between its field and the next.
    gaps: Vec<usize>,
}

/// A field's place in the text, without its quotes.
pub struct Span {
    pub range: Range<usize>,
    pub is_quoted: bool,
}

impl<'a> Grid<'a> {
    /// `None` unless each of the `lines` is a record of `width` fields, all end alike, and each quote is the first or
    /// the last byte of a quoted field.
    pub fn of(text: &'a str, delimiter: u8, lines: usize, width: usize) -> Option<Self> {
        let (bytes, fields) = (text.as_bytes(), lines.checked_mul(width)?);
        if !bytes.ends_with(b"\n") || fields > bytes.len() || u32::try_from(bytes.len()).is_err() {
            return None;
        }
        let ends_in_crlf = bytes.ends_with(b"\r\n");
        let starts = vectorized(
            #[inline(always)]
            || starts(bytes, delimiter, fields),
        );
        let gaps = (1..=width).map(|column| 1 + usize::from(ends_in_crlf && column == width)).collect();
        let grid = Self::from_places(text, starts?, gaps);
        let ends_well = |row: usize| match bytes[..grid.starts[row * width] as usize] {
            [.., before, b'\n'] => before == b'\r' || !ends_in_crlf,
            [b'\n'] => !ends_in_crlf,
            _ => false,
        };
        let returns = memchr::memchr_iter(b'\r', bytes).count();
        let is_regular = returns == if ends_in_crlf { lines } else { 0 } && (1..=lines).all(ends_well);
        is_regular.then_some(grid)
    }

    pub fn from_places(text: &'a str, starts: Vec<u32>, gaps: Vec<usize>) -> Self {
        Self { text, rows: (starts.len() - 1) / gaps.len(), width: gaps.len(), starts, gaps }
    }

    /// With its line end.
    pub fn length_of(&self, row: usize) -> usize {
        (self.starts[(row + 1) * self.width] - self.starts[row * self.width]) as usize
    }

    /// Where each of a column's fields is, with its quotes.
    #[inline(always)]
    pub fn column(&self, column: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
        let (starts, width, after) = (&self.starts[column..], self.width, self.gaps[column]);
        (0..self.rows).map(move |row| {
            let end = starts[row * width + 1] as usize - after;
            starts[row * width] as usize..end
        })
    }

    #[inline(always)]
    pub fn span(&self, row: usize, column: usize) -> Span {
        let at = row * self.width + column;
        self.unquoted(self.starts[at] as usize..self.starts[at + 1] as usize - self.gaps[column])
    }

    #[inline(always)]
    pub fn unquoted(&self, Range { start, end }: Range<usize>) -> Span {
        let is_quoted = self.text.as_bytes()[start] == b'"';
        Span { range: start + usize::from(is_quoted)..end - usize::from(is_quoted), is_quoted }
    }

    pub fn field(&self, row: usize, column: usize) -> Field<'a> {
        let Span { range, is_quoted } = self.span(row, column);
        Field { text: self.text[range].into(), is_quoted }
    }
}

/// `None` if a quote is misplaced, or there are not exactly so many fields.
#[inline(always)]
fn starts(bytes: &[u8], delimiter: u8, fields: usize) -> Option<Vec<u32>> {
    let (whole, rest) = bytes.as_chunks::<64>();
    let last = std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0));
    let (mut starts, mut found) = (vec![0; fields + 1 + 64], 1);
    // Carried from each piece to the next.
    let (mut inside, mut follows_end, mut follows_closing) = (0, 1, 0);
    let mut misplaced = 0;
    for (piece, after) in whole.iter().chain([&last]).zip((1_u32..).step_by(64)) {
        let (quotes, breaks) = (any_of(piece, [b'"']), any_of(piece, [delimiter, b'\n']));
        inside = masks::inside(quotes, inside);
        let (mut ends, opening, closing) = (breaks & !inside, quotes & inside, quotes & !inside);
        misplaced |= opening & !(ends << 1 | follows_end);
        let goes_on = (closing << 1 | follows_closing) & !ends;
        if goes_on != 0 {
            misplaced |= goes_on & !any_of(piece, [b'\r']);
        }
        (follows_end, follows_closing) = (ends >> 63, closing >> 63);

        let count = ends.count_ones() as usize;
        let room: &mut [u32; 64] = starts.get_mut(found..)?.first_chunk_mut()?;
        // Writing more than there are costs less than a branch for each. The next piece overwrites the excess.
        for some in room.as_chunks_mut::<12>().0.iter_mut().take(count.div_ceil(12)) {
            for start in some {
                *start = after.wrapping_add(ends.trailing_zeros());
                ends &= ends.wrapping_sub(1);
            }
        }
        for start in room.get_mut(60..count).unwrap_or_default() {
            *start = after + ends.trailing_zeros();
            ends &= ends - 1;
        }
        found += count;
    }
    starts.truncate(found);
    (misplaced == 0 && inside >> 63 == 0 && found == fields + 1).then_some(starts)
}

#[cfg(test)]
mod tests {
    use super::super::dialect::Dialect;
    use super::super::records::Records;
    use super::*;

    #[test]
    fn what_it_takes_it_splits_as_the_careful_reader_does() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        let dialect = &Dialect::rfc_4180(",", b'\n');
        for _ in 0..30_000 {
            let (width, ending) = (random.usize(1..80), ["\n", "\r\n"][random.usize(..2)]);
            let kinds = random.usize(1..=6);
            let mut text = String::new();
            for _ in 0..random.usize(1..4) {
                let mut field =
                    || ["", "a", "é12", "\"\"", "\"b,c\"", "\"a long and, yes, quoted one\""][random.usize(..kinds)];
                text += &(Vec::from_iter((0..width).map(|_| field())).join(",") + ending);
            }
            for _ in 0..random.usize(..3) {
                let at = text.floor_char_boundary(random.usize(..text.len()));
                text.insert_str(at, ["\"", "\"\"", ",", "\n", "\r", "\r\n", "x"][random.usize(..7)]);
            }
            let Some(grid) = Grid::of(&text, b',', text.matches('\n').count(), width) else { continue };
            taken += 1;
            let (mut records, mut fields) = (Records::new(&text, dialect, 0), Vec::new());
            for row in 0..grid.rows {
                let record = records.next(&mut fields).unwrap();
                assert_eq!((record.line, record.fault, fields.len()), (row as u64, None, width), "{text:?}");
                for (column, field) in fields.iter().enumerate() {
                    let found = grid.field(row, column);
                    assert_eq!((&found.text, found.is_quoted), (&field.text, field.is_quoted), "{text:?}");
                }
            }
            assert!(records.next(&mut fields).is_none() && !records.has_unescaped, "{text:?}");
        }
        assert!(taken > 10_000, "{taken}");
    }
}
