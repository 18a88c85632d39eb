//! Splits text into records and fields.

use std::borrow::Cow;

use icelock_site::Limits;
use icelock_trust::{Finding, text};

/// A spreadsheet can save so many fields, however few of them have a name.
const WIDEST_SHEET: u64 = 1 << 14;

#[derive(Debug, Clone, Copy)]
pub struct Dialect {
    /// ASCII, so that it never falls inside a character.
    pub delimiter: u8,
    /// The byte by which lines are counted. Any of CR, LF and CRLF ends a record.
    pub newline: u8,
    /// A space follows each delimiter, and belongs to it.
    pub is_spaced: bool,
}

impl Dialect {
    pub fn count_lines(self, bytes: &[u8]) -> u64 {
        memchr::memchr_iter(self.newline, bytes).count() as u64
    }

    /// Whether a field begins after `before`.
    pub fn begins_field(self, before: &[u8]) -> bool {
        match before {
            [] => true,
            [.., delimiter, b' '] if self.is_spaced => *delimiter == self.delimiter,
            [.., last] => self.ends_field(*last),
        }
    }

    #[inline]
    fn ends_field(self, byte: u8) -> bool {
        byte == self.delimiter || byte == b'\n' || byte == b'\r'
    }
}

#[derive(Default)]
pub struct Field<'a> {
    pub text: Cow<'a, str>,
    pub is_quoted: bool,
}

pub struct Record {
    pub line: u64,
    pub length: usize,
    pub is_all_spaced: bool,
    /// Its last fields, and the text after it, were not read.
    pub is_too_wide: bool,
    pub fault: Option<&'static str>,
}

pub struct Records<'a> {
    text: &'a str,
    dialect: Dialect,
    offset: usize,
    line: u64,
    most_fields: usize,
    /// Some field had doubled quotes.
    pub has_unescaped: bool,
}

impl<'a> Records<'a> {
    pub fn new(text: &'a str, dialect: Dialect, line: u64) -> Self {
        Self { text, dialect, offset: 0, line, most_fields: usize::MAX, has_unescaped: false }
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
    pub fn next(&mut self, fields: &mut Vec<Field<'a>>) -> Option<Record> {
        let bytes = self.text.as_bytes();
        if self.offset >= bytes.len() {
            return None;
        }
        fields.clear();
        let (start, mut record) =
            (self.offset, Record { line: self.line, length: 0, is_all_spaced: true, is_too_wide: false, fault: None });
        loop {
            let field = if bytes.get(self.offset) == Some(&b'"') {
                Field { text: self.quoted(&mut record), is_quoted: true }
            } else {
                Field { text: self.unquoted().into(), is_quoted: false }
            };
            if fields.len() >= self.most_fields {
                record.is_too_wide = true;
                self.offset = bytes.len();
                return Some(record);
            }
            fields.push(field);
            if bytes.get(self.offset) != Some(&self.dialect.delimiter) {
                record.length = self.offset - start;
                self.end_line();
                return Some(record);
            }
            let has_space = self.dialect.is_spaced && bytes.get(self.offset + 1) == Some(&b' ');
            record.is_all_spaced &= has_space;
            self.offset += 1 + usize::from(has_space);
        }
    }

    /// A quote inside such a field is an ordinary character, as in `5" pipe`.
    #[inline]
    fn unquoted(&mut self) -> &'a str {
        let rest = &self.text[self.offset..];
        let length = rest.bytes().position(|byte| self.dialect.ends_field(byte)).unwrap_or(rest.len());
        self.offset += length;
        &rest[..length]
    }

    fn quoted(&mut self, record: &mut Record) -> Cow<'a, str> {
        let start = self.offset + 1;
        let Some(end) = closing_quote(self.text.as_bytes(), start) else {
            record.fault = Some("a quote opens in this record and is never closed");
            self.offset = self.text.len();
            return "".into();
        };
        let inside = &self.text[start..end];
        self.line += self.dialect.count_lines(inside.as_bytes());
        self.offset = end + 1;
        if !self.unquoted().is_empty() {
            record.fault = Some("a quoted value goes on after its closing quote");
        }
        let is_escaped = inside.contains('"');
        self.has_unescaped |= is_escaped;
        if is_escaped { inside.replace("\"\"", "\"").into() } else { inside.into() }
    }

    /// CR CR LF, which comes of converting a file to CRLF twice, is one line end.
    fn end_line(&mut self) {
        let end = match &self.text.as_bytes()[self.offset..] {
            [b'\r', b'\r', b'\n', ..] => &b"\r\r\n"[..],
            [b'\r', b'\n', ..] => b"\r\n",
            rest => &rest[..rest.len().min(1)],
        };
        self.line += u64::from(end.contains(&self.dialect.newline));
        self.offset += end.len();
    }
}

/// The first quote from `start` on that is not one of a doubled pair.
pub fn closing_quote(bytes: &[u8], mut start: usize) -> Option<usize> {
    loop {
        let quote = start + memchr::memchr(b'"', &bytes[start..])?;
        if bytes.get(quote + 1) != Some(&b'"') {
            return Some(quote);
        }
        start = quote + 2;
    }
}

pub fn too_wide(limits: &Limits) -> Finding {
    crate::limit("columns", format!("this record has more than {}", text::counted(limits.columns, "field")))
}

pub fn is_empty(fields: &[Field<'_>]) -> bool {
    fields.iter().all(|field| field.text.trim_ascii().is_empty())
}
