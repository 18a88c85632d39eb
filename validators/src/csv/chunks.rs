//! Cuts a file into runs of whole records, which threads can then parse by themselves.

use std::io::Read;

use icelock_contracts::vectorized;
use icelock_trust::Result;

use super::records::{Dialect, closing_quote};
use crate::masks::{self, any_of};

/// With the places of its fields, so much stays in a core's own cache while each column is read from it.
const CHUNK_BYTES: usize = 512 << 10;

pub struct Chunk {
    pub bytes: Vec<u8>,
    /// The line on which it begins.
    pub line: u64,
    pub lines: u64,
    /// No record ended within the limit. Nothing after it is read.
    pub is_overlong: bool,
}

pub struct Chunks<R> {
    source: Option<R>,
    dialect: Dialect,
    line: u64,
    left_over: Vec<u8>,
    longest_record: u64,
    chunk_bytes: usize,
}

impl<R: Read> Chunks<R> {
    pub fn new(source: R, dialect: Dialect, line: u64, longest_record: u64) -> Self {
        Self { source: Some(source), longest_record, dialect, line, left_over: Vec::new(), chunk_bytes: CHUNK_BYTES }
    }

    /// Just past the last line end that is outside quotes. It looks only at quotes, so it is far faster than parsing.
    fn last_boundary(&self, bytes: &[u8]) -> Option<usize> {
        let quick = vectorized(
            #[inline(always)]
            || self.last_boundary_by_masks(bytes),
        );
        quick.or_else(|| self.last_boundary_by_quotes(bytes))
    }

    /// `None` also if a quote stands within a field, where it opens nothing.
    #[inline(always)]
    fn last_boundary_by_masks(&self, bytes: &[u8]) -> Option<usize> {
        let (whole, rest) = bytes.as_chunks::<64>();
        let last = std::array::from_fn(|at| rest.get(at).copied().unwrap_or(b'x'));
        let (mut inside, mut may_open_first, mut misplaced, mut boundary) = (0, 1, 0, 0);
        for (number, piece) in whole.iter().chain([&last]).enumerate() {
            let (quotes, newlines) = (any_of(piece, [b'"']), any_of(piece, [self.dialect.newline]));
            inside = masks::inside(quotes, inside);
            // After a closing quote, another makes the two stand for one.
            let may_open_next = quotes | newlines | any_of(piece, [self.dialect.delimiter]);
            misplaced |= quotes & inside & !(may_open_next << 1 | may_open_first);
            may_open_first = may_open_next >> 63;
            let ends = newlines & !inside;
            boundary = if ends == 0 { boundary } else { (number + 1) * 64 - ends.leading_zeros() as usize };
        }
        (misplaced == 0 && boundary > 0).then_some(boundary)
    }

    fn last_boundary_by_quotes(&self, bytes: &[u8]) -> Option<usize> {
        let (mut outside_from, mut boundary) = (0, None);
        loop {
            let opens = |quote: &usize| self.dialect.begins_field(&bytes[..*quote]);
            let opening =
                memchr::memchr_iter(b'"', &bytes[outside_from..]).map(|found| outside_from + found).find(opens);
            let outside = &bytes[outside_from..opening.unwrap_or(bytes.len())];
            boundary =
                memchr::memrchr(self.dialect.newline, outside).map(|found| outside_from + found + 1).or(boundary);
            match opening.and_then(|opening| closing_quote(bytes, opening + 1)) {
                Some(closing) => outside_from = closing + 1,
                None => return boundary,
            }
        }
    }
}

impl<R: Read> Iterator for Chunks<R> {
    type Item = Result<Chunk>;

    fn next(&mut self) -> Option<Result<Chunk>> {
        let mut source = self.source.take()?;
        let mut bytes = std::mem::take(&mut self.left_over);
        let is_overlong = loop {
            // Doubling keeps the search for the end of a very long record linear.
            let wanted = self.chunk_bytes.max(bytes.len());
            bytes.reserve(wanted);
            match source.by_ref().take(wanted as u64).read_to_end(&mut bytes) {
                Err(error) => return Some(Err(error.into())),
                Ok(read) if read < wanted => break false,
                Ok(_) => {}
            }
            if let Some(boundary) = self.last_boundary(&bytes) {
                self.left_over = bytes.split_off(boundary);
                self.source = Some(source);
                break false;
            }
            if bytes.len() as u64 > self.longest_record {
                break true;
            }
        };
        let (line, lines) = (self.line, self.dialect.count_lines(&bytes));
        self.line += lines;
        Some(Ok(Chunk { bytes, line, lines, is_overlong }))
    }
}

#[cfg(test)]
mod tests {
    use super::super::records::Records;
    use super::*;

    const DIALECT: Dialect = Dialect { delimiter: b',', newline: b'\n', is_spaced: true };

    fn records(text: &str, line: u64) -> Vec<(u64, bool, Vec<String>)> {
        let (mut records, mut fields, mut all) = (Records::new(text, DIALECT, line), Vec::new(), Vec::new());
        while let Some(record) = records.next(&mut fields) {
            all.push((
                record.line,
                record.fault.is_some(),
                fields.iter().map(|field| field.text.to_string()).collect(),
            ));
        }
        all
    }

    #[test]
    fn masks_find_the_boundary_that_quotes_do() {
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        let chunks = Chunks::new(std::io::empty(), DIALECT, 1, 1000);
        let parts = ["a,", "bc\n", "\"d\ne\",", "\"\"\"f,\"\"\"\r\n", "\"\",", ",", "g", "\"", " ", "\r"];
        for _ in 0..20_000 {
            let kinds = random.usize(5..=parts.len());
            let text: String = (0..random.usize(..70)).map(|_| parts[random.usize(..kinds)]).collect();
            let bytes = &text.as_bytes()[..random.usize(..=text.len())];
            if let Some(boundary) = chunks.last_boundary_by_masks(bytes) {
                assert_eq!(Some(boundary), chunks.last_boundary_by_quotes(bytes), "{text:?}");
                taken += 1;
            }
        }
        assert!(taken > 5000, "{taken}");
    }

    #[test]
    fn where_a_file_is_cut_changes_no_record() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let text: String = (0..random.usize(..60))
                .map(|_| random.choice(['a', 'é', ' ', ',', '"', '"', '\n', '\r']).unwrap())
                .collect();
            let chunks = Chunks { chunk_bytes: random.usize(1..12), ..Chunks::new(text.as_bytes(), DIALECT, 1, 1000) };
            let in_chunks =
                chunks.map(Result::unwrap).flat_map(|chunk| records(str::from_utf8(&chunk.bytes).unwrap(), chunk.line));
            assert_eq!(in_chunks.collect::<Vec<_>>(), records(&text, 1), "{text:?}");
        }
    }
}
