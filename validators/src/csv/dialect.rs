//! The marks by which a text is split into records and fields.

use icelock_contracts::{Preset, Reading};

#[derive(Debug, Clone)]
pub struct Dialect {
    /// Never empty.
    pub delimiter: String,
    /// The byte by which lines are counted.
    pub newline: u8,
    /// What alone ends a record. Without it, any of CR, LF and CRLF does.
    pub terminator: Option<String>,
    /// A space follows each delimiter, and belongs to it.
    pub is_spaced: bool,
    pub quote: Option<u8>,
    pub doubles_quotes: bool,
    pub escape: Option<Escape>,
    /// With it, an empty field of a text column is the empty string.
    pub null_sequence: Option<String>,
    /// One NUL byte is the empty string.
    pub has_nul_for_empty: bool,
    /// Spaces after a value are never its own.
    pub has_padding: bool,
    pub comment_prefixes: Vec<String>,
    pub fixed: Option<FixedWidths>,
}

#[derive(Debug, Clone, Copy)]
pub struct Escape {
    pub mark: u8,
    pub rules: EscapeRules,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EscapeRules {
    /// Before what would split the text, and before `n`, `r` and `t`.
    Common,
    Mysql,
    Postgres,
    /// Only inside quotes, and only before a quote or itself.
    Spark,
}

#[derive(Debug, Clone)]
pub struct FixedWidths {
    /// In characters.
    pub widths: Vec<usize>,
    /// The delimiter stands between the fields, and no line is cut short, as sqlcmd writes them.
    pub is_delimited: bool,
}

impl Dialect {
    pub fn rfc_4180(delimiter: &str, newline: u8) -> Self {
        Self {
            delimiter: delimiter.to_owned(),
            newline,
            terminator: None,
            is_spaced: false,
            quote: Some(b'"'),
            doubles_quotes: true,
            escape: None,
            null_sequence: None,
            has_nul_for_empty: false,
            has_padding: false,
            comment_prefixes: Vec::new(),
            fixed: None,
        }
    }

    /// A sheet's text is our own, so of the contract's marks only those of comments apply.
    pub fn of_sheet(reading: &Reading) -> Self {
        let in_quotes = reading.comment_prefixes.iter().map(|prefix| format!("\"{}", prefix.replace('"', "\"\"")));
        Self { comment_prefixes: in_quotes.collect(), ..Self::rfc_4180(",", b'\r') }
    }

    /// The contract's settings over its preset's defaults.
    pub fn stated(reading: &Reading, delimiter: &str, newline: u8) -> Self {
        let (rules, null_sequence) = match reading.preset {
            Some(Preset::Mysql) => (EscapeRules::Mysql, Some(r"\N")),
            Some(Preset::PostgresText) => (EscapeRules::Postgres, Some(r"\N")),
            Some(Preset::Spark) => (EscapeRules::Spark, None),
            Some(Preset::Sqlcmd) => (EscapeRules::Common, Some("NULL")),
            Some(Preset::Bcp) | None => (EscapeRules::Common, None),
        };
        let is_fixed = !reading.field_widths.is_empty();
        let has_quotes = !is_fixed && matches!(reading.preset, None | Some(Preset::Spark));
        let quote = reading.quote.unwrap_or(has_quotes.then_some(b'"'));
        let escape = reading.escape.unwrap_or((rules != EscapeRules::Common).then_some(b'\\'));
        // To escape a quote with a quote is to double it, which is how Spark is told to write standard CSV.
        let escapes_by_doubling = escape.is_some() && escape == quote;
        let null_sequence = reading.null_sequence.as_deref().or(null_sequence).filter(|null| !null.is_empty());
        Self {
            delimiter: delimiter.to_owned(),
            newline: reading.line_terminator.as_ref().and_then(|end| end.bytes().last()).unwrap_or(newline),
            terminator: reading.line_terminator.clone(),
            is_spaced: reading.skip_initial_space == Some(true),
            quote,
            doubles_quotes: escapes_by_doubling || reading.double_quote.unwrap_or(rules != EscapeRules::Spark),
            escape: escape.filter(|_| !escapes_by_doubling).map(|mark| Escape { mark, rules }),
            null_sequence: null_sequence.map(str::to_owned),
            has_nul_for_empty: reading.preset == Some(Preset::Bcp),
            has_padding: reading.preset == Some(Preset::Sqlcmd),
            comment_prefixes: reading.comment_prefixes.clone(),
            fixed: is_fixed.then(|| FixedWidths { widths: reading.field_widths.clone(), is_delimited: false }),
        }
    }

    /// The delimiter, if it is one byte, and any line end and nothing else ends a record.
    pub fn simple_delimiter(&self) -> Option<u8> {
        let is_simple = self.terminator.is_none() && self.fixed.is_none() && self.comment_prefixes.is_empty();
        match self.delimiter.as_bytes() {
            [delimiter] if is_simple => Some(*delimiter),
            _ => None,
        }
    }

    /// The delimiter, if splitting these bytes as RFC 4180 does gives the same fields as this dialect.
    pub fn standard_delimiter_for(&self, bytes: &[u8]) -> Option<u8> {
        let lacks = |mark: Option<u8>| mark.is_none_or(|mark| memchr::memchr(mark, bytes).is_none());
        let has_standard_quotes = self.quote == Some(b'"') && self.doubles_quotes;
        let is_standard = (has_standard_quotes || (lacks(self.quote) && lacks(Some(b'"'))))
            && lacks(self.escape.map(|escape| escape.mark))
            && !self.has_padding
            && lacks(self.has_nul_for_empty.then_some(0));
        if is_standard { self.simple_delimiter() } else { None }
    }

    pub fn count_lines(&self, bytes: &[u8]) -> u64 {
        memchr::memchr_iter(self.newline, bytes).count() as u64
    }

    /// Whether it is split as spreadsheets save CSV, where quotes can be relied on to be quotes.
    pub fn is_comma_or_semicolon(&self) -> bool {
        self.delimiter == "," || self.delimiter == ";"
    }
}

impl Escape {
    /// What the escape before `rest` stands for, and how many bytes of `rest` that takes. `None` if it stands for
    /// nothing.
    pub fn decode(self, rest: &[u8], dialect: &Dialect) -> Option<(u8, usize)> {
        use EscapeRules::{Common, Mysql, Postgres, Spark};
        let number = |digits: &[u8], radix: u32, most: usize| {
            let values = digits.iter().take(most).map_while(|digit| char::from(*digit).to_digit(radix));
            let (value, length) = values.fold((0, 0), |(value, length), digit| (value * radix + digit, length + 1));
            // PostgreSQL keeps the lowest byte.
            (length > 0).then_some((value as u8, length))
        };
        let next = *rest.first()?;
        let byte = match (self.rules, next) {
            _ if next == self.mark || Some(next) == dialect.quote => next,
            (Spark, _) => return Some((self.mark, 0)),
            (_, b'n') => b'\n',
            (_, b'r') => b'\r',
            (_, b't') => b'\t',
            (Mysql | Postgres, b'b') => 0x08,
            (Mysql, b'0') => 0,
            (Mysql, b'Z') => 0x1a,
            (Postgres, b'f') => 0x0c,
            (Postgres, b'v') => 0x0b,
            (Postgres, b'0'..=b'7') => return number(rest, 8, 3),
            (Postgres, b'x') => return number(&rest[1..], 16, 2).map(|(byte, length)| (byte, length + 1)),
            // No writer escapes any other letter, so there the backslash was a value's own, and would be lost.
            (Common | Mysql | Postgres, b'\r' | b'\n' | b'"' | b'\'' | b' ') => next,
            _ if dialect.delimiter.as_bytes().first() == Some(&next) => next,
            _ => return None,
        };
        Some((byte, 1))
    }
}
