//! Cuts a file into runs of whole records, which threads can then parse by themselves.

use std::io::Read;

use icelock_contracts::vectorized;
use icelock_site::Limits;
use icelock_trust::Result;

use super::dialect::Dialect;
use super::records::{Records, closing_quote};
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
    pub is_last: bool,
}

pub struct Chunks<'a, R> {
    source: Option<R>,
    dialect: &'a Dialect,
    line: u64,
    left_over: Vec<u8>,
    limits: &'a Limits,
    chunk_bytes: usize,
}

impl<'a, R: Read> Chunks<'a, R> {
    pub fn new(source: R, dialect: &'a Dialect, line: u64, limits: &'a Limits) -> Self {
        Self { source: Some(source), limits, dialect, line, left_over: Vec::new(), chunk_bytes: CHUNK_BYTES }
    }

    /// Just past the last line end that ends a record. In standard CSV it looks only at quotes, which is far faster
    /// than parsing.
    fn last_boundary(&self, bytes: &[u8]) -> Option<usize> {
        let Some(delimiter) = self.dialect.standard_delimiter_for(bytes) else {
            return self.last_boundary_by_records(bytes);
        };
        let quick = vectorized(
            #[inline(always)]
            || self.last_boundary_by_masks(bytes, delimiter),
        );
        quick.or_else(|| self.last_boundary_by_quotes(bytes, delimiter))
    }

    /// Where the last record begins, since that may go on. What is refused anyway can be cut anywhere.
    fn last_boundary_by_records(&self, bytes: &[u8]) -> Option<usize> {
        let text = match str::from_utf8(bytes) {
            Ok(text) => text,
            Err(error) if error.error_len().is_some() => return Some(bytes.len()),
            Err(cut) => str::from_utf8(&bytes[..cut.valid_up_to()]).ok()?,
        };
        // A line end that begins with CR may go on.
        let text = text.trim_end_matches('\r');
        let has_quotes = self.dialect.quote.is_some_and(|quote| memchr::memchr(quote, bytes).is_some());
        let from = if has_quotes { 0 } else { self.last_sure_line_start(text) };
        let mut records = Records::new(&text[from..], self.dialect, 1).within(self.limits);
        let mut fields = Vec::new();
        let mut last_start = 0;
        loop {
            let start = records.position().0;
            match records.next(&mut fields) {
                Some(record) if record.is_too_wide => return Some(text.len()),
                Some(_) => last_start = start,
                None => return Some(from + last_start).filter(|boundary| *boundary > 0),
            }
        }
    }

    /// Without quotes, a line end that no escape stands before ends a record, so the search need not begin at the top.
    fn last_sure_line_start(&self, text: &str) -> usize {
        let end = self.dialect.terminator.as_deref().unwrap_or("\n");
        let escape = self.dialect.escape.map(|escape| char::from(escape.mark));
        let is_sure = |at: &usize| escape.is_none_or(|escape| !text[..*at].trim_end_matches('\r').ends_with(escape));
        text.rmatch_indices(end).map(|(at, _)| at).find(is_sure).map_or(0, |at| at + end.len())
    }

    /// `None` also if a quote stands within a field, where it opens nothing.
    #[inline(always)]
    fn last_boundary_by_masks(&self, bytes: &[u8], delimiter: u8) -> Option<usize> {
        let (whole, rest) = bytes.as_chunks::<64>();
        let last = std::array::from_fn(|at| rest.get(at).copied().unwrap_or(b'x'));
        let (mut inside, mut may_open_first, mut misplaced, mut boundary) = (0, 1, 0, 0);
        for (number, piece) in whole.iter().chain([&last]).enumerate() {
            let (quotes, newlines) = (any_of(piece, [b'"']), any_of(piece, [self.dialect.newline]));
            inside = masks::inside(quotes, inside);
            // After a closing quote, another makes the two stand for one.
            let may_open_next = quotes | newlines | any_of(piece, [delimiter]);
            misplaced |= quotes & inside & !(may_open_next << 1 | may_open_first);
            may_open_first = may_open_next >> 63;
            let ends = newlines & !inside;
            boundary = if ends == 0 { boundary } else { (number + 1) * 64 - ends.leading_zeros() as usize };
        }
        (misplaced == 0 && boundary > 0).then_some(boundary)
    }

    fn last_boundary_by_quotes(&self, bytes: &[u8], delimiter: u8) -> Option<usize> {
        let (mut outside_from, mut boundary) = (0, None);
        loop {
            let opens = |quote: &usize| match bytes[..*quote] {
                [] => true,
                [.., before, b' '] if self.dialect.is_spaced && delimiter != b' ' => before == delimiter,
                [.., last] => [delimiter, b'\n', b'\r'].contains(&last),
            };
            let opening =
                memchr::memchr_iter(b'"', &bytes[outside_from..]).map(|found| outside_from + found).find(opens);
            let outside = &bytes[outside_from..opening.unwrap_or(bytes.len())];
            boundary =
                memchr::memrchr(self.dialect.newline, outside).map(|found| outside_from + found + 1).or(boundary);
            match opening.and_then(|opening| closing_quote(bytes, opening + 1, b'"', b'"', true)) {
                Some(closing) => outside_from = closing + 1,
                None => return boundary,
            }
        }
    }
}

impl<R: Read> Iterator for Chunks<'_, R> {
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
            if bytes.len() as u64 > self.limits.record_size {
                break true;
            }
        };
        let (line, lines) = (self.line, self.dialect.count_lines(&bytes));
        self.line += lines;
        Some(Ok(Chunk { bytes, line, lines, is_overlong, is_last: self.source.is_none() }))
    }
}

#[cfg(test)]
mod tests {
    use icelock_contracts::{Preset, Reading};

    use super::*;

    fn records(text: &str, dialect: &Dialect, line: u64) -> Vec<(u64, bool, Vec<String>)> {
        let (mut records, mut fields, mut all) = (Records::new(text, dialect, line), Vec::new(), Vec::new());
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
        let (dialect, limits) = (Dialect { is_spaced: true, ..Dialect::rfc_4180(",", b'\n') }, Limits::default());
        let chunks = Chunks::new(std::io::empty(), &dialect, 1, &limits);
        let parts = ["a,", "bc\n", "\"d\ne\",", "\"\"\"f,\"\"\"\r\n", "\"\",", ",", "g", "\"", " ", "\r"];
        for _ in 0..20_000 {
            let kinds = random.usize(5..=parts.len());
            let text: String = (0..random.usize(..70)).map(|_| parts[random.usize(..kinds)]).collect();
            let bytes = &text.as_bytes()[..random.usize(..=text.len())];
            if let Some(boundary) = chunks.last_boundary_by_masks(bytes, b',') {
                assert_eq!(Some(boundary), chunks.last_boundary_by_quotes(bytes, b','), "{text:?}");
                taken += 1;
            }
        }
        assert!(taken > 5000, "{taken}");
    }

    #[test]
    fn where_a_file_is_cut_changes_no_record() {
        let mut random = fastrand::Rng::with_seed(1);
        let limits = Limits::default();
        for _ in 0..40_000 {
            let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
            let (delimiter, terminator, comment) =
                (pick(&[",", ",", ",a"]), pick(&["", "", "\n", "\r\n"]), pick(&["", "", "é"]));
            let mut reading = Reading::default();
            reading.preset =
                random.choice([None, None, Some(Preset::Mysql), Some(Preset::Spark), Some(Preset::Bcp)]).unwrap();
            reading.quote = random.choice([None, None, Some(None), Some(Some(b'"'))]).unwrap();
            reading.skip_initial_space = Some(random.bool());
            reading.line_terminator = Some(terminator.to_owned()).filter(|end| !end.is_empty());
            reading.comment_prefixes.extend(Some(comment.to_owned()).filter(|prefix| !prefix.is_empty()));
            let dialect = Dialect::stated(&reading, delimiter, b'\n');
            let text: String = (0..random.usize(..60))
                .map(|_| random.choice(['a', 'é', ' ', ',', '"', '"', '\n', '\r', '\\']).unwrap())
                .collect();
            let chunks =
                Chunks { chunk_bytes: random.usize(1..12), ..Chunks::new(text.as_bytes(), &dialect, 1, &limits) };
            let in_chunks = chunks
                .map(Result::unwrap)
                .flat_map(|chunk| records(str::from_utf8(&chunk.bytes).unwrap(), &dialect, chunk.line));
            assert_eq!(in_chunks.collect::<Vec<_>>(), records(&text, &dialect, 1), "{text:?} {dialect:?}");
        }
    }
}
