//! Finds every field of a chunk at once, 64 bytes at a time. It takes only chunks that are regular throughout, and
//! leaves any other to [`super::records`], which can say what is wrong.

use std::ops::Range;

use wide::u8x16;

use super::records::{Dialect, Field};

pub struct Grid<'a> {
    pub text: &'a str,
    pub rows: usize,
    width: usize,
    /// Where each field begins, row by row, and then where the text ends.
    starts: Vec<u32>,
    ends_in_crlf: bool,
}

/// A field's place in the text, without its quotes.
pub struct Span {
    pub range: Range<usize>,
    pub is_quoted: bool,
}

impl<'a> Grid<'a> {
    /// `None` unless each of the `lines` is a record of `width` fields, all end alike, and each quote is the first or
    /// the last byte of a quoted field.
    pub fn of(text: &'a str, dialect: Dialect, lines: usize, width: usize) -> Option<Self> {
        let (bytes, fields) = (text.as_bytes(), lines.checked_mul(width)?);
        let is_candidate = !dialect.is_spaced && dialect.newline == b'\n' && bytes.ends_with(b"\n");
        if !is_candidate || fields > bytes.len() || u32::try_from(bytes.len()).is_err() {
            return None;
        }
        let ends_in_crlf = bytes.ends_with(b"\r\n");
        let grid = Self { text, rows: lines, width, starts: starts(bytes, dialect.delimiter, fields)?, ends_in_crlf };
        let ending: &[u8] = if ends_in_crlf { b"\r\n" } else { b"\n" };
        let returns = memchr::memchr_iter(b'\r', bytes).count();
        let is_regular = returns == if ends_in_crlf { lines } else { 0 }
            && (1..=lines).all(|row| bytes[..grid.starts[row * width] as usize].ends_with(ending));
        is_regular.then_some(grid)
    }

    /// With its line end.
    pub fn length_of(&self, row: usize) -> usize {
        (self.starts[(row + 1) * self.width] - self.starts[row * self.width]) as usize
    }

    #[inline(always)]
    pub fn span(&self, row: usize, column: usize) -> Span {
        let at = row * self.width + column;
        let after = 1 + usize::from(self.ends_in_crlf && column + 1 == self.width);
        let (start, end) = (self.starts[at] as usize, self.starts[at + 1] as usize - after);
        let is_quoted = self.text.as_bytes()[start] == b'"';
        Span { range: start + usize::from(is_quoted)..end - usize::from(is_quoted), is_quoted }
    }

    pub fn field(&self, row: usize, column: usize) -> Field<'a> {
        let Span { range, is_quoted } = self.span(row, column);
        Field { text: self.text[range].into(), is_quoted }
    }
}

/// `None` if a quote is misplaced, or there are not exactly so many fields. In each mask, a bit stands for a byte.
fn starts(bytes: &[u8], delimiter: u8, fields: usize) -> Option<Vec<u32>> {
    let (whole, rest) = bytes.as_chunks::<64>();
    let last = std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0));
    let (mut starts, mut found) = (vec![0; fields + 1 + 64], 1);
    // Carried from each piece to the next.
    let (mut is_inside, mut follows_end, mut follows_closing) = (0_u64, 1, 0);
    let mut misplaced = 0;
    for (piece, after) in whole.iter().chain([&last]).zip((1_u32..).step_by(64)) {
        let quotes = mask(piece, |lanes| lanes.simd_eq(u8x16::splat(b'"')));
        let breaks = mask(piece, |lanes| lanes.simd_eq(u8x16::splat(delimiter)) | lanes.simd_eq(u8x16::splat(b'\n')));
        let inside = [1, 2, 4, 8, 16, 32].iter().fold(quotes, |odd, shift| odd ^ (odd << shift)) ^ is_inside;
        let (mut ends, opening, closing) = (breaks & !inside, quotes & inside, quotes & !inside);
        misplaced |= opening & !(ends << 1 | follows_end);
        let goes_on = (closing << 1 | follows_closing) & !ends;
        if goes_on != 0 {
            misplaced |= goes_on & !mask(piece, |lanes| lanes.simd_eq(u8x16::splat(b'\r')));
        }
        (is_inside, follows_end, follows_closing) = (0_u64.wrapping_sub(inside >> 63), ends >> 63, closing >> 63);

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
    (misplaced == 0 && is_inside == 0 && found == fields + 1).then_some(starts)
}

#[inline(always)]
fn mask(piece: &[u8; 64], test: impl Fn(u8x16) -> u8x16) -> u64 {
    let quarters = piece.as_chunks::<16>().0.iter().rev();
    quarters.fold(0, |mask, quarter| mask << 16 | u64::from(test(u8x16::from_array(*quarter)).to_bitmask()))
}

#[cfg(test)]
mod tests {
    use super::super::records::Records;
    use super::*;

    #[test]
    fn what_it_takes_it_splits_as_the_careful_reader_does() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        let dialect = Dialect { delimiter: b',', newline: b'\n', is_spaced: false };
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
            let Some(grid) = Grid::of(&text, dialect, text.matches('\n').count(), width) else { continue };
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
