//! Cuts a file into chunks of whole records, which threads can then parse independently.

use std::io::Read;

use icelock_base::Result;
use icelock_contracts::vectorized;
use icelock_site::Limits;

use super::dialect::Dialect;
use super::records::{Records, closing_quote};
use crate::simd_masks::{self, any_of};

/// The usual size of a chunk. This much text, with the offsets of its fields, stays in a core's own
/// cache while each column is read from it.
const CHUNK_BYTES: usize = 512 << 10;

/// A run of whole records.
pub struct Chunk {
    pub bytes: Vec<u8>,
    /// The line on which the chunk begins.
    pub line: u64,
    /// The number of line ends in the chunk.
    pub lines: u64,
    /// Whether no record ended within the limit on a record's size. Nothing after such a chunk is
    /// read.
    pub is_overlong: bool,
    pub is_last: bool,
}

/// An iterator over the chunks of a file.
pub struct Chunks<'a, R> {
    /// The rest of the file, or `None` after the last chunk.
    source: Option<R>,
    dialect: &'a Dialect,
    line: u64,
    /// The bytes that were read beyond the end of the previous chunk.
    left_over: Vec<u8>,
    limits: &'a Limits,
    chunk_bytes: usize,
}

impl<'a, R: Read> Chunks<'a, R> {
    pub fn new(source: R, dialect: &'a Dialect, line: u64, limits: &'a Limits) -> Self {
        Self {
            source: Some(source),
            limits,
            dialect,
            line,
            left_over: Vec::new(),
            chunk_bytes: CHUNK_BYTES,
        }
    }

    /// Returns the offset just past the last line end that ends a record. In standard CSV it looks
    /// only at quotes, which is far faster than parsing.
    fn last_boundary(&self, bytes: &[u8]) -> Option<usize> {
        let Some(delimiter) = self.dialect.standard_delimiter_for(bytes) else {
            return self.last_boundary_by_records(bytes);
        };

        let boundary = vectorized(
            #[inline(always)]
            || self.last_boundary_by_masks(bytes, delimiter),
        );
        boundary.or_else(|| self.last_boundary_by_quotes(bytes, delimiter))
    }

    /// Parses the records, and returns where the last one begins, since it may continue beyond
    /// `bytes`. Text that will be refused anyway can be cut anywhere.
    fn last_boundary_by_records(&self, bytes: &[u8]) -> Option<usize> {
        let text = match str::from_utf8(bytes) {
            Ok(text) => text,
            Err(error) if error.error_len().is_some() => return Some(bytes.len()),
            // The bytes end in the middle of a character.
            Err(error) => str::from_utf8(&bytes[..error.valid_up_to()]).ok()?,
        };
        // A line end that begins with CR may continue in the bytes that have not been read yet.
        let text = text.trim_end_matches('\r');

        let has_quotes = self
            .dialect
            .quote
            .is_some_and(|quote| memchr::memchr(quote, bytes).is_some());
        let search_start = if has_quotes {
            0
        } else {
            self.last_unescaped_line_start(text)
        };
        let mut records =
            Records::new(&text[search_start..], self.dialect, 1).with_limits(self.limits);
        let mut fields = Vec::new();
        let mut last_record_start = 0;
        loop {
            let start = records.position().offset;
            match records.next(&mut fields) {
                Some(record) if record.is_too_wide => return Some(text.len()),
                Some(_) => last_record_start = start,
                None => break,
            }
        }

        let boundary = search_start + last_record_start;
        if boundary > 0 { Some(boundary) } else { None }
    }

    /// Returns the offset just past the last line end that is not escaped, or 0. In a text without
    /// quotes such a line end always ends a record, so the search for the last record need not
    /// begin at the top.
    fn last_unescaped_line_start(&self, text: &str) -> usize {
        let terminator = self.dialect.terminator.as_deref().unwrap_or("\n");
        let escape = self.dialect.escape.map(|escape| char::from(escape.mark));
        for (offset, _) in text.rmatch_indices(terminator) {
            let is_escaped = escape
                .is_some_and(|escape| text[..offset].trim_end_matches('\r').ends_with(escape));
            if !is_escaped {
                return offset + terminator.len();
            }
        }
        0
    }

    /// Finds the boundary with bit masks, 64 bytes at a time. Returns `None` if there is no
    /// boundary, and also if a quote stands within a field, where it does not open a quoted value.
    #[inline(always)]
    fn last_boundary_by_masks(&self, bytes: &[u8], delimiter: u8) -> Option<usize> {
        let (pieces, remainder) = bytes.as_chunks::<64>();
        let padded_remainder =
            std::array::from_fn(|index| remainder.get(index).copied().unwrap_or(b'x'));

        let mut in_quotes = 0;
        // This is 1 if a quote may open at the first byte of the next piece.
        let mut may_open_first = 1;
        let mut misplaced_quotes = 0;
        let mut boundary = 0;
        for (index, piece) in pieces.iter().chain([&padded_remainder]).enumerate() {
            let quotes = any_of(piece, [b'"']);
            let newlines = any_of(piece, [self.dialect.newline]);
            in_quotes = simd_masks::inside_quotes(quotes, in_quotes);

            // A quote may also follow a closing quote, where the two stand for one.
            let may_open_next = quotes | newlines | any_of(piece, [delimiter]);
            misplaced_quotes |= quotes & in_quotes & !(may_open_next << 1 | may_open_first);
            may_open_first = may_open_next >> 63;

            let record_ends = newlines & !in_quotes;
            if record_ends != 0 {
                boundary = (index + 1) * 64 - record_ends.leading_zeros() as usize;
            }
        }

        if misplaced_quotes == 0 && boundary > 0 {
            Some(boundary)
        } else {
            None
        }
    }

    /// Finds the boundary by skipping from one quoted value to the next.
    fn last_boundary_by_quotes(&self, bytes: &[u8], delimiter: u8) -> Option<usize> {
        let is_at_field_start = |quote: &usize| match bytes[..*quote] {
            [] => true,
            [.., before, b' '] if self.dialect.is_spaced && delimiter != b' ' => {
                before == delimiter
            }
            [.., last] => [delimiter, b'\n', b'\r'].contains(&last),
        };

        let mut unquoted_start = 0;
        let mut boundary = None;
        loop {
            let mut quotes = memchr::memchr_iter(b'"', &bytes[unquoted_start..])
                .map(|found| unquoted_start + found);
            let opening = quotes.find(is_at_field_start);
            let unquoted = &bytes[unquoted_start..opening.unwrap_or(bytes.len())];
            if let Some(newline) = memchr::memrchr(self.dialect.newline, unquoted) {
                boundary = Some(unquoted_start + newline + 1);
            }

            let Some(opening) = opening else {
                return boundary;
            };
            let Some(closing) = closing_quote(bytes, opening + 1, b'"', b'"', true) else {
                return boundary;
            };
            unquoted_start = closing + 1;
        }
    }
}

impl<R: Read> Iterator for Chunks<'_, R> {
    type Item = Result<Chunk>;

    fn next(&mut self) -> Option<Result<Chunk>> {
        let mut source = self.source.take()?;
        let mut bytes = std::mem::take(&mut self.left_over);

        let mut is_overlong = false;
        loop {
            // Doubling keeps the search for the end of a very long record linear.
            let wanted = self.chunk_bytes.max(bytes.len());
            bytes.reserve(wanted);
            match source.by_ref().take(wanted as u64).read_to_end(&mut bytes) {
                Err(error) => return Some(Err(error.into())),
                Ok(read) if read < wanted => break,
                Ok(_) => {}
            }

            if let Some(boundary) = self.last_boundary(&bytes) {
                self.left_over = bytes.split_off(boundary);
                self.source = Some(source);
                break;
            }
            if bytes.len() as u64 > self.limits.record_size {
                is_overlong = true;
                break;
            }
        }

        let line = self.line;
        let lines = self.dialect.count_lines(&bytes);
        self.line += lines;
        Some(Ok(Chunk {
            bytes,
            line,
            lines,
            is_overlong,
            is_last: self.source.is_none(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use icelock_contracts::{Preset, Reading};

    use super::*;

    /// Returns each record's line, whether it has a fault, and its values.
    fn records(text: &str, dialect: &Dialect, line: u64) -> Vec<(u64, bool, Vec<String>)> {
        let mut records = Records::new(text, dialect, line);
        let mut fields = Vec::new();
        let mut all = Vec::new();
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
        let mut random = fastrand::Rng::with_seed(1);
        let mut taken = 0;
        let dialect = Dialect {
            is_spaced: true,
            ..Dialect::rfc_4180(",", b'\n')
        };
        let limits = Limits::default();
        let chunks = Chunks::new(std::io::empty(), &dialect, 1, &limits);
        let parts = [
            "a,",
            "bc\n",
            "\"d\ne\",",
            "\"\"\"f,\"\"\"\r\n",
            "\"\",",
            ",",
            "g",
            "\"",
            " ",
            "\r",
        ];
        for _ in 0..20_000 {
            let kinds = random.usize(5..=parts.len());
            let text: String = (0..random.usize(..70))
                .map(|_| parts[random.usize(..kinds)])
                .collect();
            let bytes = &text.as_bytes()[..random.usize(..=text.len())];
            if let Some(boundary) = chunks.last_boundary_by_masks(bytes, b',') {
                assert_eq!(
                    Some(boundary),
                    chunks.last_boundary_by_quotes(bytes, b','),
                    "{text:?}"
                );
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
            let delimiter = pick(&[",", ",", ",a"]);
            let terminator = pick(&["", "", "\n", "\r\n"]);
            let comment = pick(&["", "", "é"]);

            let mut reading = Reading::default();
            reading.preset = random
                .choice([
                    None,
                    None,
                    Some(Preset::Mysql),
                    Some(Preset::Spark),
                    Some(Preset::Bcp),
                ])
                .unwrap();
            reading.quote = random
                .choice([None, None, Some(None), Some(Some(b'"'))])
                .unwrap();
            reading.skip_initial_space = Some(random.bool());
            if !terminator.is_empty() {
                reading.line_terminator = Some(terminator.to_owned());
            }
            if !comment.is_empty() {
                reading.comment_prefixes.push(comment.to_owned());
            }
            let dialect = Dialect::from_contract(&reading, delimiter, b'\n');

            let text: String = (0..random.usize(..60))
                .map(|_| {
                    random
                        .choice(['a', 'é', ' ', ',', '"', '"', '\n', '\r', '\\'])
                        .unwrap()
                })
                .collect();
            let chunks = Chunks {
                chunk_bytes: random.usize(1..12),
                ..Chunks::new(text.as_bytes(), &dialect, 1, &limits)
            };
            let in_chunks = chunks.map(Result::unwrap).flat_map(|chunk| {
                records(str::from_utf8(&chunk.bytes).unwrap(), &dialect, chunk.line)
            });
            assert_eq!(
                in_chunks.collect::<Vec<_>>(),
                records(&text, &dialect, 1),
                "{text:?} {dialect:?}"
            );
        }
    }
}
