//! Splits text into records and fields, one record at a time, in any dialect.

use std::borrow::Cow;

use icelock_base::{Finding, text};
use icelock_site::Limits;

use super::dialect::{Dialect, Escape, EscapeRules, FixedWidths};

/// The number of fields that a spreadsheet can save, however few of them have a name.
const MAX_SHEET_COLUMNS: u64 = 1 << 14;

/// One value of a record, without its quotes and with its escapes decoded.
#[derive(Default, Clone)]
pub struct Field<'a> {
    pub text: Cow<'a, str>,
    /// Whether the field had quotes or escapes, in which case it is not a null token.
    pub is_quoted: bool,
}

/// What is known about a record apart from its fields.
pub struct Record<'a> {
    /// The line on which the record begins.
    pub line: u64,
    /// The record as it is written in the file, without its line end.
    pub raw: &'a str,
    /// Whether the record is a comment line, which has no fields.
    pub is_comment: bool,
    /// Whether a space was skipped after each of the record's delimiters.
    pub is_all_spaced: bool,
    /// Whether the record has too many fields. Its last fields, and the text after it, were then
    /// not read.
    pub is_too_wide: bool,
    pub fault: Option<Fault>,
}

/// A way in which a record is malformed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    UnclosedQuote,
    TextAfterQuote,
    UnknownEscape,
    OverlappingDelimiters,
    WrongLength,
}

/// A place in a text.
#[derive(Clone, Copy)]
pub struct Position {
    /// The offset in bytes.
    pub offset: usize,
    pub line: u64,
}

/// A parser that reads the records of a text one by one.
pub struct Records<'a> {
    text: &'a str,
    dialect: &'a Dialect,
    /// The delimiter, if only this one byte, CR and LF can end an unquoted field. That allows a
    /// faster search.
    simple_delimiter: Option<u8>,
    offset: usize,
    line: u64,
    max_fields: usize,
    /// Whether some value has been unescaped, and so differs from the file's bytes.
    pub has_unescaped: bool,
}

impl<'a> Records<'a> {
    /// Creates a parser for `text`, whose first line has the number `line`.
    pub fn new(text: &'a str, dialect: &'a Dialect, line: u64) -> Self {
        let simple_delimiter = if dialect.escape.is_none() {
            dialect.simple_delimiter()
        } else {
            None
        };
        Self {
            text,
            dialect,
            simple_delimiter,
            offset: 0,
            line,
            max_fields: usize::MAX,
            has_unescaped: false,
        }
    }

    /// Keeps no more fields than a record may have, because an empty field takes one byte in the
    /// file and 32 in memory.
    pub fn with_limits(self, limits: &Limits) -> Self {
        Self {
            max_fields: limits.columns.max(MAX_SHEET_COLUMNS) as usize,
            ..self
        }
    }

    /// Returns the position of the next record.
    pub fn position(&self) -> Position {
        Position {
            offset: self.offset,
            line: self.line,
        }
    }

    /// Returns whether the whole text has been read.
    pub fn is_at_end(&self) -> bool {
        self.offset >= self.text.len()
    }

    /// Reads the next record, and replaces the contents of `fields` with its fields.
    pub fn next(&mut self, fields: &mut Vec<Field<'a>>) -> Option<Record<'a>> {
        let start = self.offset;
        let rest = self.text.get(start..)?;
        if rest.is_empty() {
            return None;
        }

        fields.clear();
        let is_comment = self
            .dialect
            .comment_prefixes
            .iter()
            .any(|prefix| rest.starts_with(prefix));
        let mut record = Record {
            line: self.line,
            raw: "",
            is_comment,
            is_all_spaced: true,
            is_too_wide: false,
            fault: None,
        };
        if is_comment {
            self.read_to_line_end();
        } else if let Some(fixed) = &self.dialect.fixed {
            let line = self.read_to_line_end();
            record.fault = split_fixed_widths(line, fixed, &self.dialect.delimiter, fields).err();
        } else {
            self.read_delimited(&mut record, fields);
        }
        record.raw = &self.text[start..self.offset];

        self.finish_record(start);
        Some(record)
    }

    /// Skips one line without parsing it, whatever quotes it has.
    pub fn skip_line(&mut self) {
        let start = self.offset;
        self.read_to_line_end();
        self.finish_record(start);
    }

    /// Moves past the line end, and counts the lines of the record that began at `start`.
    #[inline]
    fn finish_record(&mut self, start: usize) {
        self.offset += self.line_end_length(self.offset).unwrap_or(0);
        self.line += self
            .dialect
            .count_lines(&self.text.as_bytes()[start..self.offset]);
    }

    fn read_delimited(&mut self, record: &mut Record<'a>, fields: &mut Vec<Field<'a>>) {
        let bytes = self.text.as_bytes();
        loop {
            let field = match self.dialect.quote {
                Some(quote) if bytes.get(self.offset) == Some(&quote) => {
                    self.read_quoted(quote, record)
                }
                _ => self.read_unquoted(record),
            };
            if fields.len() >= self.max_fields {
                record.is_too_wide = true;
                self.offset = bytes.len();
                return;
            }
            fields.push(field);
            if self.offset == bytes.len() || self.line_end_length(self.offset).is_some() {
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

    /// Reads a field that does not begin with a quote. A quote inside it is an ordinary character,
    /// as in `5" pipe`.
    #[inline]
    fn read_unquoted(&mut self, record: &mut Record<'a>) -> Field<'a> {
        let padded = self.read_to_field_end();
        let raw = if self.dialect.has_padding {
            padded.trim_end_matches(' ')
        } else {
            padded
        };
        if raw == "\0" && self.dialect.has_nul_for_empty {
            return Field {
                text: "".into(),
                is_quoted: true,
            };
        }

        let is_null = || raw == r"\N" || self.dialect.null_sequence.as_deref() == Some(raw);
        if let Some(escape) = self.escape_outside_quotes()
            && raw.contains(char::from(escape.mark))
            && !is_null()
        {
            return Field {
                text: self.unescape(raw, None, record).into(),
                is_quoted: true,
            };
        }
        Field {
            text: raw.into(),
            is_quoted: false,
        }
    }

    fn read_quoted(&mut self, quote: u8, record: &mut Record<'a>) -> Field<'a> {
        let start = self.offset + 1;
        let escape = self.dialect.escape.map_or(quote, |escape| escape.mark);
        let Some(end) = closing_quote(
            self.text.as_bytes(),
            start,
            quote,
            escape,
            self.dialect.doubles_quotes,
        ) else {
            record.fault = Some(Fault::UnclosedQuote);
            self.offset = self.text.len();
            return Field {
                text: "".into(),
                is_quoted: true,
            };
        };

        let inside = &self.text[start..end];
        self.offset = end + 1;
        if !self.read_to_field_end().is_empty() {
            record.fault = Some(Fault::TextAfterQuote);
        }

        if memchr::memchr2(quote, escape, inside.as_bytes()).is_none() {
            return Field {
                text: inside.into(),
                is_quoted: true,
            };
        }
        Field {
            text: self.unescape(inside, Some(quote), record).into(),
            is_quoted: true,
        }
    }

    /// Decodes the escapes in `raw`. For a quoted field `quote` is given, and each quote that is
    /// not escaped is the first of a pair.
    fn unescape(&mut self, raw: &str, quote: Option<u8>, record: &mut Record<'a>) -> String {
        self.has_unescaped = true;

        let mut bytes = Vec::with_capacity(raw.len());
        let mut rest = raw.as_bytes();
        while let [first, after @ ..] = rest {
            let decoded = match self.dialect.escape {
                Some(escape) if *first == escape.mark => escape.decode(after, self.dialect),
                _ => Some((*first, usize::from(Some(*first) == quote))),
            };
            if decoded.is_none() && record.fault.is_none() {
                record.fault = Some(Fault::UnknownEscape);
            }
            let (byte, consumed) = decoded.unwrap_or((*first, 0));
            bytes.push(byte);
            rest = after.get(consumed..).unwrap_or_default();
        }

        let Ok(text) = String::from_utf8(bytes) else {
            record.fault = Some(Fault::UnknownEscape);
            return String::new();
        };
        text
    }

    /// Advances to the next delimiter or line end that is not escaped, and returns the text before
    /// it.
    #[inline]
    fn read_to_field_end(&mut self) -> &'a str {
        let start = self.offset;
        let bytes = self.text.as_bytes();
        if let Some(delimiter) = self.simple_delimiter {
            let length = bytes[start..]
                .iter()
                .position(|byte| [delimiter, b'\n', b'\r'].contains(byte));
            self.offset = length.map_or(bytes.len(), |length| start + length);
            return &self.text[start..self.offset];
        }

        let escape = self.escape_outside_quotes().map(|escape| escape.mark);
        let delimiter = self.dialect.delimiter.as_bytes();
        let line_end = self
            .dialect
            .terminator
            .as_ref()
            .map_or(b'\n', |end| end.as_bytes()[0]);
        let stop_bytes = [delimiter[0], line_end, b'\r', escape.unwrap_or(line_end)];
        while let Some(rest) = bytes.get(self.offset..)
            && let Some(skipped) = rest.iter().position(|byte| stop_bytes.contains(byte))
        {
            self.offset += skipped;
            let byte = bytes[self.offset];
            let is_delimiter = byte == delimiter[0] && bytes[self.offset..].starts_with(delimiter);
            if is_delimiter || self.line_end_length(self.offset).is_some() {
                return &self.text[start..self.offset];
            }
            self.offset += if Some(byte) == escape { 2 } else { 1 };
        }

        self.offset = bytes.len();
        &self.text[start..]
    }

    /// Advances to the next line end, and returns the text before it.
    fn read_to_line_end(&mut self) -> &'a str {
        let start = self.offset;
        let is_line_end = |offset: &usize| self.line_end_length(*offset).is_some();
        self.offset = (start..self.text.len())
            .find(is_line_end)
            .unwrap_or(self.text.len());
        &self.text[start..self.offset]
    }

    /// Returns the length of the line end at `offset`, if there is one. CR CR LF, which results
    /// from converting a file to CRLF twice, counts as one line end.
    #[inline]
    fn line_end_length(&self, offset: usize) -> Option<usize> {
        let rest = &self.text.as_bytes()[offset..];
        if let Some(terminator) = &self.dialect.terminator {
            let terminator = terminator.as_bytes();
            let is_line_end = rest.first() == terminator.first() && rest.starts_with(terminator);
            return if is_line_end {
                Some(terminator.len())
            } else {
                None
            };
        }

        match rest {
            [b'\r', b'\r', b'\n', ..] => Some(3),
            [b'\r', b'\n', ..] => Some(2),
            [b'\r' | b'\n', ..] => Some(1),
            _ => None,
        }
    }

    fn escape_outside_quotes(&self) -> Option<Escape> {
        self.dialect
            .escape
            .filter(|escape| escape.rules != EscapeRules::Spark)
    }

    /// Returns whether another delimiter begins inside the one at the current offset. When `a|||b`
    /// is split at `||`, the odd bar could belong to either value.
    #[inline]
    fn has_overlapping_delimiter(&self) -> bool {
        let delimiter = self.dialect.delimiter.as_bytes();
        let begins_at =
            |shift: usize| self.text.as_bytes()[self.offset + shift..].starts_with(delimiter);
        (1..delimiter.len()).any(begins_at) && !begins_at(delimiter.len())
    }
}

/// Splits a line at fixed widths. An editor may have trimmed the end of the line. That is accepted
/// only if it does not matter whether the writer padded by bytes or by characters.
fn split_fixed_widths<'a>(
    line: &'a str,
    fixed: &FixedWidths,
    delimiter: &str,
    fields: &mut Vec<Field<'a>>,
) -> Result<(), Fault> {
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
        let field_end = rest
            .char_indices()
            .nth(*width)
            .map_or(rest.len(), |(end, _)| end);
        let (field, after) = rest.split_at(field_end);
        is_short |= after.is_empty() && field.chars().count() < *width;

        // Numbers are padded on the left and texts on the right. sqlcmd keeps a text's own leading
        // spaces.
        let value = if fixed.is_delimited {
            field.trim_end_matches(' ')
        } else {
            field.trim_matches(' ')
        };
        fields.push(Field {
            text: value.into(),
            is_quoted: false,
        });
        rest = after;
    }

    let is_truncated = is_short && (fixed.is_delimited || !line.is_ascii());
    if is_truncated || !rest.trim_matches(' ').is_empty() {
        return Err(Fault::WrongLength);
    }
    Ok(())
}

/// Returns the offset of the first quote from `start` on that is neither escaped nor one of a
/// doubled pair.
pub fn closing_quote(
    bytes: &[u8],
    mut start: usize,
    quote: u8,
    escape: u8,
    doubles_quotes: bool,
) -> Option<usize> {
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
    /// Describes the fault to the sender. The caller adds the file and the line.
    pub fn finding(self) -> Finding {
        const QUOTES: &str = "if the file's quotes are ordinary characters, state `quoteChar: none` in the \
             contract's customProperties; if a backslash escapes them, `dialect: spark` or \
             `escapeChar`; or else double a value's quotes";
        let (problem, hint) = match self {
            Self::UnclosedQuote => ("a quote opens in this record and is never closed", QUOTES),
            Self::TextAfterQuote => ("a quoted value goes on after its closing quote", QUOTES),
            Self::UnknownEscape => (
                "this record has an escape that stands for no character",
                "state the `dialect` or the `escapeChar` with which the file was written, or \
                 `escapeChar: none`",
            ),
            Self::OverlappingDelimiters => (
                "a value begins or ends with part of the delimiter, so this record can be split \
                 in two ways",
                "have the value quoted, or the file written with another `delimiter`",
            ),
            Self::WrongLength => (
                "this line does not have the length of its fields",
                "check `fieldWidths`, which counts characters and not bytes; for a trailer, state \
                 `trailerPattern`",
            ),
        };
        Finding::error(icelock_base::Check::Format, problem).hint(hint)
    }
}

/// Returns the finding for a record that has too many fields.
pub fn too_wide(limits: &Limits) -> Finding {
    crate::limit(
        "columns",
        format!(
            "this record has more than {}",
            text::counted(limits.columns, "field")
        ),
    )
}

pub fn all_blank(fields: &[Field<'_>]) -> bool {
    fields.iter().all(Field::is_blank)
}

impl Field<'_> {
    /// Returns whether the field is empty or has only ASCII whitespace.
    pub fn is_blank(&self) -> bool {
        self.text.trim_ascii().is_empty()
    }
}

/// Returns the fields of one line, or `None` if the line is not a well-formed record by itself.
pub fn split_line<'a>(
    line: &'a str,
    dialect: &'a Dialect,
    limits: &Limits,
) -> Option<Vec<Field<'a>>> {
    let mut fields = Vec::new();
    let record = Records::new(line, dialect, 1)
        .with_limits(limits)
        .next(&mut fields)?;
    if record.fault.is_some() || record.is_too_wide || record.is_comment {
        return None;
    }
    Some(fields)
}
