//! Splits text into records and fields.

use std::borrow::Cow;

use icelock_site::Limits;
use icelock_trust::{Finding, text};

use super::dialect::{Dialect, Escape, EscapeRules, FixedWidths};

/// A spreadsheet can save so many fields, however few of them have a name.
const WIDEST_SHEET: u64 = 1 << 14;

#[derive(Default, Clone)]
pub struct Field<'a> {
    pub text: Cow<'a, str>,
    /// It had quotes or escapes, so it is no null token.
    pub is_quoted: bool,
}

pub struct Record<'a> {
    pub line: u64,
    /// As it is written, without its line end.
    pub written: &'a str,
    /// It has no fields.
    pub is_comment: bool,
    pub is_all_spaced: bool,
    /// Its last fields, and the text after it, were not read.
    pub is_too_wide: bool,
    pub fault: Option<Fault>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    UnclosedQuote,
    TextAfterQuote,
    UnknownEscape,
    OverlappingDelimiters,
    WrongLength,
}

pub struct Records<'a> {
    text: &'a str,
    dialect: &'a Dialect,
    /// Set where three bytes are all that can end an unquoted field.
    lone_delimiter: Option<u8>,
    offset: usize,
    line: u64,
    most_fields: usize,
    /// Some value is not as the file's bytes show it.
    pub has_unescaped: bool,
}

impl<'a> Records<'a> {
    pub fn new(text: &'a str, dialect: &'a Dialect, line: u64) -> Self {
        let lone_delimiter = if dialect.escape.is_none() { dialect.simple_delimiter() } else { None };
        Self { text, dialect, lone_delimiter, offset: 0, line, most_fields: usize::MAX, has_unescaped: false }
    }

    /// An empty field is one byte in the file and 32 in memory, so no more are kept than a record may have.
    pub fn within(self, limits: &Limits) -> Self {
        Self { most_fields: limits.columns.max(WIDEST_SHEET) as usize, ..self }
    }

    /// The offset and line of the next record.
    pub fn position(&self) -> (usize, u64) {
        (self.offset, self.line)
    }

    /// Reads the next record into `fields`.
    pub fn next(&mut self, fields: &mut Vec<Field<'a>>) -> Option<Record<'a>> {
        let start = self.offset;
        let rest = self.text.get(start..).filter(|rest| !rest.is_empty())?;
        fields.clear();
        let is_comment = self.dialect.comment_prefixes.iter().any(|prefix| rest.starts_with(prefix));
        let mut record =
            Record { line: self.line, written: "", is_comment, is_all_spaced: true, is_too_wide: false, fault: None };
        if is_comment {
            self.rest_of_line();
        } else if let Some(fixed) = &self.dialect.fixed {
            let line = self.rest_of_line();
            record.fault = slice(line, fixed, &self.dialect.delimiter, fields).err();
        } else {
            self.delimited(&mut record, fields);
        }
        record.written = &self.text[start..self.offset];
        let end = self.line_end_at(self.offset).unwrap_or(0);
        self.offset += end;
        self.line += self.dialect.count_lines(&self.text.as_bytes()[start..self.offset]);
        Some(record)
    }

    /// Passes over one line unread, whatever quotes it has.
    pub fn skip_line(&mut self) {
        let start = self.offset;
        self.rest_of_line();
        self.offset += self.line_end_at(self.offset).unwrap_or(0);
        self.line += self.dialect.count_lines(&self.text.as_bytes()[start..self.offset]);
    }

    fn delimited(&mut self, record: &mut Record<'a>, fields: &mut Vec<Field<'a>>) {
        let bytes = self.text.as_bytes();
        loop {
            let field = match self.dialect.quote {
                Some(quote) if bytes.get(self.offset) == Some(&quote) => self.quoted(quote, record),
                _ => self.unquoted(record),
            };
            if fields.len() >= self.most_fields {
                record.is_too_wide = true;
                self.offset = bytes.len();
                return;
            }
            fields.push(field);
            if self.offset == bytes.len() || self.line_end_at(self.offset).is_some() {
                return;
            }
            if self.has_overlapping_delimiter() {
                record.fault = Some(Fault::OverlappingDelimiters);
            }
            self.offset += self.dialect.delimiter.len();
            let has_space = self.dialect.is_spaced && bytes.get(self.offset) == Some(&b' ');
            record.is_all_spaced &= has_space;
            self.offset += usize::from(has_space);
        }
    }

    /// A quote inside such a field is an ordinary character, as in `5" pipe`.
    #[inline]
    fn unquoted(&mut self, record: &mut Record<'a>) -> Field<'a> {
        let padded = self.up_to_field_end();
        let written = if self.dialect.has_padding { padded.trim_end_matches(' ') } else { padded };
        if written == "\0" && self.dialect.has_nul_for_empty {
            return Field { text: "".into(), is_quoted: true };
        }
        let is_null = || written == r"\N" || self.dialect.null_sequence.as_deref() == Some(written);
        match self.unquoted_escape() {
            Some(escape) if written.contains(char::from(escape.mark)) && !is_null() => {
                Field { text: self.unescaped(written, None, record).into(), is_quoted: true }
            }
            _ => Field { text: written.into(), is_quoted: false },
        }
    }

    fn quoted(&mut self, quote: u8, record: &mut Record<'a>) -> Field<'a> {
        let start = self.offset + 1;
        let escape = self.dialect.escape.map_or(quote, |escape| escape.mark);
        let Some(end) = closing_quote(self.text.as_bytes(), start, quote, escape, self.dialect.doubles_quotes) else {
            record.fault = Some(Fault::UnclosedQuote);
            self.offset = self.text.len();
            return Field { text: "".into(), is_quoted: true };
        };
        let inside = &self.text[start..end];
        self.offset = end + 1;
        if !self.up_to_field_end().is_empty() {
            record.fault = Some(Fault::TextAfterQuote);
        }
        let is_plain = memchr::memchr2(quote, escape, inside.as_bytes()).is_none();
        Field {
            text: if is_plain { inside.into() } else { self.unescaped(inside, Some(quote), record).into() },
            is_quoted: true,
        }
    }

    /// Inside quotes, each `quote` that is not escaped is the first of a pair.
    fn unescaped(&mut self, written: &str, quote: Option<u8>, record: &mut Record<'a>) -> String {
        self.has_unescaped = true;
        let mut bytes = Vec::with_capacity(written.len());
        let mut rest = written.as_bytes();
        while let [first, after @ ..] = rest {
            let decoded = match self.dialect.escape {
                Some(escape) if *first == escape.mark => escape.decode(after, self.dialect),
                _ => Some((*first, usize::from(Some(*first) == quote))),
            };
            let (byte, length) = decoded.unwrap_or_else(|| {
                record.fault = record.fault.or(Some(Fault::UnknownEscape));
                (*first, 0)
            });
            bytes.push(byte);
            rest = after.get(length..).unwrap_or_default();
        }
        String::from_utf8(bytes).unwrap_or_else(|_| {
            record.fault = Some(Fault::UnknownEscape);
            String::new()
        })
    }

    #[inline]
    fn up_to_field_end(&mut self) -> &'a str {
        let (start, bytes) = (self.offset, self.text.as_bytes());
        if let Some(delimiter) = self.lone_delimiter {
            let length = bytes[start..].iter().position(|byte| [delimiter, b'\n', b'\r'].contains(byte));
            self.offset = length.map_or(bytes.len(), |length| start + length);
            return &self.text[start..self.offset];
        }
        let escape = self.unquoted_escape().map(|escape| escape.mark);
        let delimiter = self.dialect.delimiter.as_bytes();
        let line_end = self.dialect.terminator.as_ref().map_or(b'\n', |end| end.as_bytes()[0]);
        let marks = [delimiter[0], line_end, b'\r', escape.unwrap_or(line_end)];
        while let Some(skipped) =
            bytes.get(self.offset..).and_then(|rest| rest.iter().position(|byte| marks.contains(byte)))
        {
            self.offset += skipped;
            let byte = bytes[self.offset];
            let is_delimiter = byte == delimiter[0] && bytes[self.offset..].starts_with(delimiter);
            if is_delimiter || self.line_end_at(self.offset).is_some() {
                return &self.text[start..self.offset];
            }
            self.offset += if Some(byte) == escape { 2 } else { 1 };
        }
        self.offset = bytes.len();
        &self.text[start..]
    }

    fn rest_of_line(&mut self) -> &'a str {
        let start = self.offset;
        let is_end = |at: &usize| self.line_end_at(*at).is_some();
        self.offset = (start..self.text.len()).find(is_end).unwrap_or(self.text.len());
        &self.text[start..self.offset]
    }

    /// Its length. CR CR LF, which comes of converting a file to CRLF twice, is one line end.
    #[inline]
    fn line_end_at(&self, offset: usize) -> Option<usize> {
        let rest = &self.text.as_bytes()[offset..];
        match (&self.dialect.terminator, rest) {
            (Some(end), _) => {
                (rest.first() == end.as_bytes().first() && rest.starts_with(end.as_bytes())).then_some(end.len())
            }
            (None, [b'\r', b'\r', b'\n', ..]) => Some(3),
            (None, [b'\r', b'\n', ..]) => Some(2),
            (None, [b'\r' | b'\n', ..]) => Some(1),
            (None, _) => None,
        }
    }

    fn unquoted_escape(&self) -> Option<Escape> {
        self.dialect.escape.filter(|escape| escape.rules != EscapeRules::Spark)
    }

    /// In `a|||b`, split at `||`, the odd bar could belong to either value.
    #[inline]
    fn has_overlapping_delimiter(&self) -> bool {
        let delimiter = self.dialect.delimiter.as_bytes();
        let begins_at = |shift: usize| self.text.as_bytes()[self.offset + shift..].starts_with(delimiter);
        (1..delimiter.len()).any(begins_at) && !begins_at(delimiter.len())
    }
}

/// Cuts a line at fixed widths. An editor may have trimmed its end, but then nothing must depend on where a
/// writer that pads by bytes would have cut it.
fn slice<'a>(line: &'a str, fixed: &FixedWidths, delimiter: &str, fields: &mut Vec<Field<'a>>) -> Result<(), Fault> {
    if line.is_empty() {
        fields.push(Field::default());
        return Ok(());
    }
    let mut rest = line;
    let mut is_short = false;
    for (position, width) in fixed.widths.iter().enumerate() {
        if fixed.is_delimited && position > 0 {
            rest = rest.strip_prefix(delimiter).ok_or(Fault::WrongLength)?;
        }
        let (field, after) = rest.split_at(rest.char_indices().nth(*width).map_or(rest.len(), |(end, _)| end));
        is_short |= after.is_empty() && field.chars().count() < *width;
        // Numbers are padded on the left and texts on the right. sqlcmd keeps a text's own leading spaces.
        let value = if fixed.is_delimited { field.trim_end_matches(' ') } else { field.trim_matches(' ') };
        fields.push(Field { text: value.into(), is_quoted: false });
        rest = after;
    }
    let is_cut = is_short && (fixed.is_delimited || !line.is_ascii());
    if is_cut || !rest.trim_matches(' ').is_empty() { Err(Fault::WrongLength) } else { Ok(()) }
}

/// The first quote from `start` on that is neither escaped nor one of a doubled pair.
pub fn closing_quote(bytes: &[u8], mut start: usize, quote: u8, escape: u8, doubles_quotes: bool) -> Option<usize> {
    loop {
        let found = start + memchr::memchr2(quote, escape, bytes.get(start..)?)?;
        let is_pair = doubles_quotes && bytes.get(found + 1) == Some(&quote);
        if bytes[found] == quote && !is_pair {
            return Some(found);
        }
        start = found + 2;
    }
}

impl Fault {
    pub fn finding(self) -> Finding {
        const QUOTES: &str = "if the file's quotes are ordinary characters, state `quoteChar: none` in the contract's \
            customProperties; if a backslash escapes them, `dialect: spark` or `escapeChar`; or else double a \
            value's quotes";
        let (problem, hint) = match self {
            Self::UnclosedQuote => ("a quote opens in this record and is never closed", QUOTES),
            Self::TextAfterQuote => ("a quoted value goes on after its closing quote", QUOTES),
            Self::UnknownEscape => (
                "this record has an escape that stands for no character",
                "state the `dialect` or the `escapeChar` with which the file was written, or `escapeChar: none`",
            ),
            Self::OverlappingDelimiters => (
                "a value begins or ends with part of the delimiter, so this record can be split in two ways",
                "have the value quoted, or the file written with another `delimiter`",
            ),
            Self::WrongLength => (
                "this line does not have the length of its fields",
                "check `fieldWidths`, which counts characters and not bytes; for a trailer, state `trailerPattern`",
            ),
        };
        Finding::error(icelock_trust::Check::Format, problem).hint(hint)
    }
}

pub fn too_wide(limits: &Limits) -> Finding {
    crate::limit("columns", format!("this record has more than {}", text::counted(limits.columns, "field")))
}

pub fn is_empty(fields: &[Field<'_>]) -> bool {
    fields.iter().all(Field::is_blank)
}

impl Field<'_> {
    pub fn is_blank(&self) -> bool {
        self.text.trim_ascii().is_empty()
    }
}

/// The fields of one line, or `None` if it is no sound record by itself.
pub fn split_line<'a>(line: &'a str, dialect: &'a Dialect, limits: &Limits) -> Option<Vec<Field<'a>>> {
    let mut fields = Vec::new();
    let record = Records::new(line, dialect, 1).within(limits).next(&mut fields)?;
    (record.fault.is_none() && !record.is_too_wide && !record.is_comment).then_some(fields)
}
