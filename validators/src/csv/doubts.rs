//! Signs that a file which parses was meant to be read in another way. Each is settled by a setting.

use icelock_trust::{Check, Finding};

use super::Table;
use super::dialect::Dialect;
use super::layout::Slot;
use super::records::{Fault, Field, Record, split_line};

const STATE_QUOTES: &str = "state `quoteChar` in the contract's customProperties: none if quotes are ordinary \
                            characters, as with `dialect` bcp, mysql or postgres-text, and '\"' if they enclose values";

/// What the values of a file's text columns show. Each `Option` is the first line with that sign.
#[derive(Clone, Default)]
pub struct Doubts {
    pub escapes: Backslashes,
    quoted: Option<u64>,
    /// A writer that quotes would have quoted this value.
    bare_quote: Option<u64>,
    /// For each column: a plain word in quotes, and one without.
    words: Vec<(Option<u64>, bool)>,
}

#[derive(Clone, Default)]
pub struct Backslashes {
    pub escape: Option<u64>,
    /// Some backslash is no escape, so none is.
    pub has_stray: bool,
    pub has_null: bool,
}

impl Backslashes {
    pub fn see(&mut self, text: &str, line: u64) {
        if text == r"\N" {
            self.has_null = true;
            return;
        }
        let mut rest = text.as_bytes();
        let mut has_escape = false;
        while let Some(at) = memchr::memchr(b'\\', rest) {
            has_escape = true;
            self.has_stray |= rest.get(at + 1).is_some_and(|next| !b"\\nrtbfv0Z\"'|,\n".contains(next));
            rest = rest.get(at + 2..).unwrap_or_default();
        }
        // A path such as C:\temp\new is far more likely to be one than to hold a tab and a line break.
        let is_path =
            matches!(text.as_bytes(), [drive, b':', b'\\', next, ..] if drive.is_ascii_alphabetic() && *next != b'\\');
        if has_escape && !is_path {
            self.escape.get_or_insert(line);
        }
    }
}

impl Doubts {
    pub fn new(columns: usize) -> Self {
        Self { words: vec![(None, false); columns], ..Self::default() }
    }

    #[inline]
    pub(super) fn see(&mut self, table: &Table<'_>, position: usize, field: &Field<'_>, line: u64) {
        if field.text.contains('\\') {
            self.escapes.see(&field.text, line);
        }
        if !table.watches_quotes() {
            return;
        }
        // Writers also quote what would otherwise be a number or a null.
        let is_word = field.text.starts_with(char::is_alphabetic)
            && field.text.ends_with(char::is_alphanumeric)
            && field.text.chars().all(|c| c.is_alphanumeric() || c == ' ')
            && !["NA", "NULL", "null", "None", "NaN", "nan"].contains(&&*field.text)
            && !table.reader.contract.columns[position].is_null_token(&field.text);
        let (quoted_word, has_bare_word) = &mut self.words[position];
        if field.is_quoted {
            self.quoted.get_or_insert(line);
            *quoted_word = quoted_word.or(is_word.then_some(line));
        } else {
            *has_bare_word |= is_word;
            self.bare_quote = self.bare_quote.or(field.text.contains('"').then_some(line));
        }
    }

    pub fn merge(&mut self, later: Self) {
        self.escapes.escape = self.escapes.escape.or(later.escapes.escape);
        self.escapes.has_stray |= later.escapes.has_stray;
        self.escapes.has_null |= later.escapes.has_null;
        self.quoted = self.quoted.or(later.quoted);
        self.bare_quote = self.bare_quote.or(later.bare_quote);
        for (own, later) in self.words.iter_mut().zip(later.words) {
            *own = (own.0.or(later.0), own.1 || later.1);
        }
    }

    /// The line of a value whose quotes no CSV writer would have set, given the file's other values.
    pub fn needless_quotes(&self) -> Option<u64> {
        let mixed_column = self.words.iter().find_map(|(quoted, has_bare)| quoted.filter(|_| *has_bare));
        self.bare_quote.and(self.quoted).or(mixed_column)
    }

    pub(super) fn refusal(&self, table: &Table<'_>) -> Option<Finding> {
        let Table { reader, header, .. } = table;
        if let Some(line) = self.needless_quotes() {
            let problem = "it is ambiguous whether the quotes on this line belong to a value: other values have \
                           none, or a bare one";
            return Some(reader.finding(Check::Format, line, problem).hint(STATE_QUOTES));
        }
        let reading = &reader.contract.reading;
        let line = self.escapes.escape?;
        let is_settled =
            reading.escape.is_some() || reading.preset.is_some() || reader.is_sheet() || header.dialect.fixed.is_some();
        let has_null =
            self.escapes.has_null || reader.contract.columns.iter().any(|column| column.is_null_token(r"\N"));
        let is_unquoted = !header.dialect.is_comma_or_semicolon()
            && !header.is_quoted
            && self.quoted.is_none()
            && reading.quote.is_none_or(|quote| quote.is_none());
        if is_settled || self.escapes.has_stray || !(has_null || is_unquoted) {
            return None;
        }
        let problem =
            "it is ambiguous whether the backslashes on this line are escapes, as MySQL and PostgreSQL write them";
        let hint = "state `dialect: mysql` or `dialect: postgres-text` in the contract's customProperties, or \
                    `escapeChar: none` if they are ordinary characters";
        Some(reader.finding(Check::Format, line, problem).hint(hint))
    }
}

impl Table<'_> {
    /// Many tools that split at tabs or bars know no quotes, and neither the contract nor the header says that this one
    /// does.
    #[inline]
    pub(super) fn watches_quotes(&self) -> bool {
        !self.header.is_quoted && !self.header.dialect.is_comma_or_semicolon() && self.leaves_quotes_open()
    }

    fn leaves_quotes_open(&self) -> bool {
        let reading = &self.reader.contract.reading;
        let is_stated = reading.quote.is_some() || reading.preset.is_some() || reading.double_quote.is_some();
        !is_stated && !self.reader.is_sheet() && self.header.dialect.quote.is_some()
    }

    /// A record over several lines, each of which would be a row if quotes were ordinary characters.
    pub(super) fn swallowed_rows(&self, record: &Record<'_>) -> Option<Finding> {
        let is_multiline = || memchr::memchr2(b'\r', b'\n', record.written.as_bytes()).is_some();
        if !self.leaves_quotes_open() || self.header.is_quoted || self.layout.slots.len() == 1 || !is_multiline() {
            return None;
        }
        let unquoted = Dialect { quote: None, ..self.header.dialect.clone() };
        let is_row = |line: &str| {
            split_line(line, &unquoted, self.reader.limits).is_some_and(|fields| match self.watches_quotes() {
                true => fields.len() == self.layout.slots.len(),
                false => self.reads_as_typed_row(&fields),
            })
        };
        let are_rows = record.written.split(['\r', '\n']).filter(|line| !line.is_empty()).all(is_row);
        let problem = "a quote opens in this record and closes on a later line, and each of those lines could be a row";
        are_rows.then(|| Finding::error(Check::Format, problem).hint(STATE_QUOTES))
    }

    /// A line of fixed widths that ends inside a number or a date may have lost the rest of it.
    pub(super) fn cut_number(&self, record: &Record<'_>, fields: &[Field<'_>]) -> Option<Finding> {
        let fixed = self.header.dialect.fixed.as_ref().filter(|fixed| !fixed.is_delimited)?;
        let length = record.written.chars().count();
        let mut end = 0;
        let last = fixed.widths.iter().position(|width| {
            end += width;
            end >= length
        })?;
        let Slot::Column(position) = *self.layout.slots.get(last)? else { return None };
        let is_cut =
            end > length && self.reader.contract.columns[position].kind.is_numeric() && !fields[last].is_blank();
        is_cut.then(|| Fault::WrongLength.finding())
    }
}
