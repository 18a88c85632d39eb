//! Looks for signs that a file which parses was meant to be read in another dialect. A setting in
//! the contract settles each such ambiguity.

use icelock_base::{Check, Finding};

use super::Table;
use super::dialect::Dialect;
use super::layout::Slot;
use super::records::{Fault, Field, Record, split_line};

const STATE_QUOTES: &str = "\
    state `quoteChar` in the contract's customProperties: none if quotes are ordinary characters, \
    as with `dialect` bcp, mysql or postgres-text, and '\"' if they enclose values";

/// What the values of a file's text columns show about its quotes and escapes.
#[derive(Clone, Default)]
pub struct DialectEvidence {
    backslashes: Backslashes,
    /// The first line that has a quoted value.
    first_quoted_line: Option<u64>,
    /// The first line that has a quote inside an unquoted value. A writer that uses quotes would
    /// have quoted that value.
    first_bare_quote_line: Option<u64>,
    /// For each column, how its plain words are quoted.
    words: Vec<WordQuoting>,
}

/// How one column writes plain words, which never need quotes.
#[derive(Clone, Default)]
struct WordQuoting {
    first_quoted_line: Option<u64>,
    has_unquoted: bool,
}

/// What the backslashes in a file's values show.
#[derive(Clone, Default)]
pub struct Backslashes {
    /// The first line that has a backslash which could be an escape.
    pub first_escape_line: Option<u64>,
    /// Whether some backslash cannot be an escape, which shows that none is.
    pub has_stray: bool,
    /// Whether some value is `\N`.
    pub has_null: bool,
}

impl Backslashes {
    /// Records what the backslashes in one value show.
    pub fn observe(&mut self, text: &str, line: u64) {
        if text == r"\N" {
            self.has_null = true;
            return;
        }

        let mut rest = text.as_bytes();
        let mut has_backslash = false;
        while let Some(offset) = memchr::memchr(b'\\', rest) {
            has_backslash = true;
            self.has_stray |= rest
                .get(offset + 1)
                .is_some_and(|next| !b"\\nrtbfv0Z\"'|,\n".contains(next));
            rest = rest.get(offset + 2..).unwrap_or_default();
        }

        // A value such as C:\temp\new is far more likely to be a path than to hold a tab and a line
        // break.
        let is_path = matches!(text.as_bytes(), [drive, b':', b'\\', next, ..] if drive.is_ascii_alphabetic() && *next != b'\\');
        if has_backslash && !is_path {
            self.first_escape_line.get_or_insert(line);
        }
    }

    fn merge(&mut self, later: Self) {
        self.first_escape_line = self.first_escape_line.or(later.first_escape_line);
        self.has_stray |= later.has_stray;
        self.has_null |= later.has_null;
    }
}

impl DialectEvidence {
    pub fn new(columns: usize) -> Self {
        Self {
            words: vec![WordQuoting::default(); columns],
            ..Self::default()
        }
    }

    /// Records what one field shows. It belongs to the text column at `position` in the contract.
    #[inline]
    pub(super) fn observe(
        &mut self,
        table: &Table<'_>,
        position: usize,
        field: &Field<'_>,
        line: u64,
    ) {
        if field.text.contains('\\') {
            self.backslashes.observe(&field.text, line);
        }
        if !table.quoting_is_uncertain() {
            return;
        }

        // Writers also quote what would otherwise be a number or a null, so such a value is not a
        // plain word.
        let is_word = field.text.starts_with(char::is_alphabetic)
            && field.text.ends_with(char::is_alphanumeric)
            && field.text.chars().all(|c| c.is_alphanumeric() || c == ' ')
            && !["NA", "NULL", "null", "None", "NaN", "nan"].contains(&&*field.text)
            && !table.reader.contract.columns[position].is_null_token(&field.text);
        let words = &mut self.words[position];
        if field.is_quoted {
            self.first_quoted_line.get_or_insert(line);
            if is_word {
                words.first_quoted_line.get_or_insert(line);
            }
        } else {
            words.has_unquoted |= is_word;
            if field.text.contains('"') {
                self.first_bare_quote_line.get_or_insert(line);
            }
        }
    }

    /// Adds the evidence of the next block.
    pub fn merge(&mut self, later: Self) {
        self.backslashes.merge(later.backslashes);
        self.first_quoted_line = self.first_quoted_line.or(later.first_quoted_line);
        self.first_bare_quote_line = self.first_bare_quote_line.or(later.first_bare_quote_line);
        for (words, later_words) in self.words.iter_mut().zip(later.words) {
            words.first_quoted_line = words.first_quoted_line.or(later_words.first_quoted_line);
            words.has_unquoted |= later_words.has_unquoted;
        }
    }

    /// Returns a refusal if the file's quotes or its backslashes are ambiguous.
    pub(super) fn refusal(&self, table: &Table<'_>) -> Option<Finding> {
        if let Some(line) = self.line_with_ambiguous_quotes() {
            let problem = "it is ambiguous whether the quotes on this line belong to a value: \
                 other values have none, or a bare one";
            return Some(
                table
                    .reader
                    .finding(Check::Format, line, problem)
                    .hint(STATE_QUOTES),
            );
        }

        let line = self.line_with_ambiguous_backslashes(table)?;
        let problem = "it is ambiguous whether the backslashes on this line are escapes, as MySQL \
             and PostgreSQL write them";
        let hint = "state `dialect: mysql` or `dialect: postgres-text` in the contract's \
             customProperties, or `escapeChar: none` if they are ordinary characters";
        Some(
            table
                .reader
                .finding(Check::Format, line, problem)
                .hint(hint),
        )
    }

    /// Returns the line of a value whose quotes no CSV writer would have set, given the file's
    /// other values.
    fn line_with_ambiguous_quotes(&self) -> Option<u64> {
        if self.first_bare_quote_line.is_some() && self.first_quoted_line.is_some() {
            return self.first_quoted_line;
        }
        self.words
            .iter()
            .filter(|words| words.has_unquoted)
            .find_map(|words| words.first_quoted_line)
    }

    /// Returns the line of a backslash that may be an escape, if the file could be a database's
    /// export.
    fn line_with_ambiguous_backslashes(&self, table: &Table<'_>) -> Option<u64> {
        let Table { reader, header, .. } = table;
        let reading = &reader.contract.reading;
        let line = self.backslashes.first_escape_line?;
        let is_settled = reading.escape.is_some()
            || reading.preset.is_some()
            || reader.is_sheet()
            || header.dialect.fixed.is_some();
        if is_settled || self.backslashes.has_stray {
            return None;
        }

        let has_null = self.backslashes.has_null
            || reader
                .contract
                .columns
                .iter()
                .any(|column| column.is_null_token(r"\N"));
        let is_unquoted = !header.dialect.is_comma_or_semicolon()
            && !header.is_quoted
            && self.first_quoted_line.is_none()
            && reading.quote.is_none_or(|quote| quote.is_none());
        if has_null || is_unquoted {
            Some(line)
        } else {
            None
        }
    }
}

impl Table<'_> {
    /// Returns whether quotes might be ordinary characters in this file. Many tools that split at
    /// tabs or bars know no quotes, so it takes the contract or a quoted header to say that this
    /// one does.
    #[inline]
    pub(super) fn quoting_is_uncertain(&self) -> bool {
        !self.header.is_quoted
            && !self.header.dialect.is_comma_or_semicolon()
            && self.quoting_is_assumed()
    }

    /// Returns whether the file is read with quotes only because that is the default.
    fn quoting_is_assumed(&self) -> bool {
        let reading = &self.reader.contract.reading;
        let is_stated =
            reading.quote.is_some() || reading.preset.is_some() || reading.double_quote.is_some();
        !is_stated && !self.reader.is_sheet() && self.header.dialect.quote.is_some()
    }

    /// Returns a refusal for a record that spans several lines, each of which would be a row if
    /// quotes were ordinary characters.
    pub(super) fn check_swallowed_rows(&self, record: &Record<'_>) -> Option<Finding> {
        if !self.quoting_is_assumed() || self.header.is_quoted || self.layout.slots.len() == 1 {
            return None;
        }
        let is_multiline = memchr::memchr2(b'\r', b'\n', record.raw.as_bytes()).is_some();
        if !is_multiline {
            return None;
        }

        let without_quotes = Dialect {
            quote: None,
            ..self.header.dialect.clone()
        };
        for line in record
            .raw
            .split(['\r', '\n'])
            .filter(|line| !line.is_empty())
        {
            let fields = split_line(line, &without_quotes, self.reader.limits)?;
            let is_row = if self.quoting_is_uncertain() {
                fields.len() == self.layout.slots.len()
            } else {
                self.reads_as_typed_row(&fields)
            };
            if !is_row {
                return None;
            }
        }

        let problem = "a quote opens in this record and closes on a later line, and each of those \
             lines could be a row";
        Some(Finding::error(Check::Format, problem).hint(STATE_QUOTES))
    }

    /// Returns a refusal for a line of fixed widths that ends inside a number, and so may have lost
    /// the rest of it.
    pub(super) fn check_truncated_number(
        &self,
        record: &Record<'_>,
        fields: &[Field<'_>],
    ) -> Option<Finding> {
        let fixed = self.header.dialect.fixed.as_ref()?;
        if fixed.is_delimited {
            return None;
        }

        let line_length = record.raw.chars().count();
        let mut field_end = 0;
        for (field_index, width) in fixed.widths.iter().enumerate() {
            field_end += width;
            if field_end < line_length {
                continue;
            }

            // The line ends in this field.
            let Slot::Column(position) = *self.layout.slots.get(field_index)? else {
                return None;
            };
            let is_truncated = field_end > line_length
                && self.reader.contract.columns[position].kind.is_numeric()
                && !fields[field_index].is_blank();
            return if is_truncated {
                Some(Fault::WrongLength.finding())
            } else {
                None
            };
        }
        None
    }
}
