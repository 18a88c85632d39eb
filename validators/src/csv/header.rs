//! Finding the header. The contract's column names settle the dialect, so no delimiter is taken that they do not bear out.

use icelock_trust::{Check, Finding};

use super::not_utf8;
use super::records::{Dialect, Records, is_empty, too_wide};
use crate::block::Reader;
use crate::columns::{HEADER_SEARCH_RECORDS, column_named};

pub const DELIMITERS: [u8; 4] = *b",;\t|";

pub struct Header {
    pub dialect: Dialect,
    pub names: Vec<String>,
    pub line: u64,
    /// Records above it that have something in them.
    pub titles: usize,
    /// Where the rows begin: the offset and its line.
    pub end: (usize, u64),
    fault: Option<&'static str>,
    is_too_wide: bool,
    known: usize,
}

impl Header {
    /// `start` is the beginning of the file, after any byte-order mark.
    pub fn find(reader: &Reader<'_>, start: &[u8]) -> Result<Self, Box<Finding>> {
        let text = start.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let newline = newline_of(start, reader.is_sheet());
        let (stated, skipped) = separator_line(text).unzip();
        let delimiters = match stated.or(reader.contract.reading.delimiter) {
            _ if reader.is_sheet() => vec![b','],
            Some(delimiter) => vec![delimiter],
            None => DELIMITERS.to_vec(),
        };
        let skipped = skipped.unwrap_or(0);
        let candidates = delimiters
            .into_iter()
            .flat_map(|delimiter| [false, true].map(|is_spaced| Dialect { delimiter, newline, is_spaced }));
        let headers =
            candidates.filter_map(|dialect| Self::under(reader, &text[skipped..], dialect, 1 + u64::from(skipped > 0)));
        // Of equals, the first delimiter wins, and with it the spaced reading if the header bears that out.
        let best = headers.reduce(|best, next| {
            let is_its_spaced_twin = next.dialect.is_spaced && next.dialect.delimiter == best.dialect.delimiter;
            if next.known > best.known || (next.known == best.known && is_its_spaced_twin) { next } else { best }
        });
        let is_cut = text.len() < start.len() && !text.ends_with(['\r', '\n']);
        match best.map(|header| Header { end: (header.end.0 + skipped, header.end.1), ..header }) {
            Some(Header { is_too_wide: true, line, .. }) => Err(too_wide(reader.limits).on_line(line).into()),
            Some(header) if is_cut && header.end.0 == text.len() => Err(not_utf8(reader, header.line).into()),
            Some(Header { fault: Some(fault), line, .. }) => Err(reader.finding(Check::Format, line, fault).into()),
            Some(header) => Ok(header),
            None if text.len() < start.len() => Err(not_utf8(reader, 1).into()),
            None => Err(reader
                .finding(Check::Format, 1, "the file has no header line")
                .hint("begin it with the names of its columns")
                .into()),
        }
    }

    /// The first of the leading records that names most of the contract's columns.
    fn under(reader: &Reader<'_>, text: &str, dialect: Dialect, first_line: u64) -> Option<Self> {
        let mut records = Records::new(text, dialect, first_line).within(reader.limits);
        let mut fields = Vec::new();
        let mut best = None::<Self>;
        let mut titles = 0;
        while titles <= HEADER_SEARCH_RECORDS
            && best.as_ref().is_none_or(|best| best.known < reader.contract.columns.len())
            && let Some(record) = records.next(&mut fields)
        {
            if is_empty(&fields) && !record.is_too_wide {
                continue;
            }
            let considered = fields.iter().take(reader.limits.columns as usize + 1);
            let known =
                considered.filter(|field| column_named(&reader.contract.columns, &field.text).is_some()).count();
            let bears_dialect_out = !dialect.is_spaced || (fields.len() > 1 && record.is_all_spaced);
            if bears_dialect_out && best.as_ref().is_none_or(|best| known > best.known) {
                let names = fields.iter().map(|field| field.text.to_string()).collect();
                best = Some(Self {
                    dialect,
                    names,
                    line: record.line,
                    titles,
                    end: records.position(),
                    fault: record.fault,
                    is_too_wide: record.is_too_wide,
                    known,
                });
            }
            // This is a header, if perhaps a faulty one. Looking further could take the rows under it for titles.
            if known * 2 >= reader.contract.columns.len()
                && fields.iter().filter(|field| !field.text.is_empty()).count() >= reader.contract.columns.len()
                && known > 0
            {
                break;
            }
            titles += 1;
        }
        best
    }
}

pub fn newline_of(start: &[u8], is_sheet: bool) -> u8 {
    let after_returns = start.iter().skip_while(|byte| !matches!(byte, b'\r' | b'\n')).find(|byte| **byte != b'\r');
    if is_sheet || (start.contains(&b'\r') && after_returns != Some(&b'\n')) { b'\r' } else { b'\n' }
}

/// Excel's `sep=;` on the first line: the delimiter, and the line's length.
pub fn separator_line(text: &str) -> Option<(u8, usize)> {
    let end = text.find(['\r', '\n'])?;
    let length = end + if text[end..].starts_with("\r\n") { 2 } else { 1 };
    match text[..end].trim_matches('"').to_ascii_lowercase().as_bytes() {
        [b's', b'e', b'p', b'=', delimiter] => Some((*delimiter, length)),
        _ => None,
    }
}
