//! Defines a dialect: the delimiter, quotes, escapes and line ends by which a text is split into
//! records and fields.

use icelock_contracts::{Preset, Reading};

/// The rules for splitting one file into records and fields.
#[derive(Debug, Clone)]
pub struct Dialect {
    /// The text between two fields. It is never empty.
    pub delimiter: String,
    /// The byte by which lines are counted.
    pub newline: u8,
    /// The only text that ends a record. Without it, any of CR, LF and CRLF does.
    pub terminator: Option<String>,
    /// Whether a space follows each delimiter, and belongs to it.
    pub is_spaced: bool,
    pub quote: Option<u8>,
    /// Whether two quotes inside a quoted field stand for one.
    pub doubles_quotes: bool,
    pub escape: Option<Escape>,
    /// The text that stands for a null. If there is one, an empty field of a text column is the
    /// empty string.
    pub null_sequence: Option<String>,
    /// Whether a single NUL byte stands for the empty string.
    pub has_nul_for_empty: bool,
    /// Whether spaces after a value are padding, and never part of it.
    pub has_padding: bool,
    pub comment_prefixes: Vec<String>,
    pub fixed: Option<FixedWidths>,
}

/// An escape character, and the rules for what may follow it.
#[derive(Debug, Clone, Copy)]
pub struct Escape {
    pub mark: u8,
    pub rules: EscapeRules,
}

/// The set of escape sequences that a writer uses.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EscapeRules {
    /// An escape stands before whatever would split the text, and before `n`, `r` and `t`.
    Common,
    Mysql,
    Postgres,
    /// An escape stands only inside quotes, and only before a quote or another escape.
    Spark,
}

/// The layout of a file whose fields have fixed widths.
#[derive(Debug, Clone)]
pub struct FixedWidths {
    /// The width of each field, in characters.
    pub widths: Vec<usize>,
    /// Whether the delimiter stands between the fields and no line is cut short, as sqlcmd writes
    /// them.
    pub is_delimited: bool,
}

impl Dialect {
    /// Returns standard CSV with the given delimiter.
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

    /// Returns the dialect of a sheet. icelock writes a sheet's text itself, so the contract's
    /// comment prefixes are the only settings that apply.
    pub fn for_sheet(reading: &Reading) -> Self {
        let in_quotes = reading
            .comment_prefixes
            .iter()
            .map(|prefix| format!("\"{}", prefix.replace('"', "\"\"")));
        Self {
            comment_prefixes: in_quotes.collect(),
            ..Self::rfc_4180(",", b'\r')
        }
    }

    /// Builds a dialect from the contract's settings, with its preset's defaults for whatever it
    /// does not state.
    pub fn from_contract(reading: &Reading, delimiter: &str, newline: u8) -> Self {
        let (rules, default_null) = match reading.preset {
            Some(Preset::Mysql) => (EscapeRules::Mysql, Some(r"\N")),
            Some(Preset::PostgresText) => (EscapeRules::Postgres, Some(r"\N")),
            Some(Preset::Spark) => (EscapeRules::Spark, None),
            Some(Preset::Sqlcmd) => (EscapeRules::Common, Some("NULL")),
            Some(Preset::Bcp) | None => (EscapeRules::Common, None),
        };
        let null_sequence = reading
            .null_sequence
            .as_deref()
            .or(default_null)
            .filter(|null| !null.is_empty());

        let fixed = if reading.field_widths.is_empty() {
            None
        } else {
            Some(FixedWidths {
                widths: reading.field_widths.clone(),
                is_delimited: false,
            })
        };

        let has_quotes = fixed.is_none() && matches!(reading.preset, None | Some(Preset::Spark));
        let default_quote = if has_quotes { Some(b'"') } else { None };
        let quote = reading.quote.unwrap_or(default_quote);

        let default_escape = if rules == EscapeRules::Common {
            None
        } else {
            Some(b'\\')
        };
        let escape_mark = reading.escape.unwrap_or(default_escape);
        // To escape a quote with a quote is to double it, which is how Spark is told to write
        // standard CSV.
        let escapes_by_doubling = escape_mark.is_some() && escape_mark == quote;
        let escape = if escapes_by_doubling {
            None
        } else {
            escape_mark.map(|mark| Escape { mark, rules })
        };

        Self {
            delimiter: delimiter.to_owned(),
            newline: reading
                .line_terminator
                .as_ref()
                .and_then(|end| end.bytes().last())
                .unwrap_or(newline),
            terminator: reading.line_terminator.clone(),
            is_spaced: reading.skip_initial_space == Some(true),
            quote,
            doubles_quotes: escapes_by_doubling
                || reading.double_quote.unwrap_or(rules != EscapeRules::Spark),
            escape,
            null_sequence: null_sequence.map(str::to_owned),
            has_nul_for_empty: reading.preset == Some(Preset::Bcp),
            has_padding: reading.preset == Some(Preset::Sqlcmd),
            comment_prefixes: reading.comment_prefixes.clone(),
            fixed,
        }
    }

    /// Returns the delimiter if it is one byte, any line end ends a record, and there are neither
    /// fixed widths nor comments.
    pub fn simple_delimiter(&self) -> Option<u8> {
        let is_simple =
            self.terminator.is_none() && self.fixed.is_none() && self.comment_prefixes.is_empty();
        match self.delimiter.as_bytes() {
            [delimiter] if is_simple => Some(*delimiter),
            _ => None,
        }
    }

    /// Returns the delimiter if splitting these bytes as RFC 4180 does gives the same fields as
    /// this dialect.
    pub fn standard_delimiter_for(&self, bytes: &[u8]) -> Option<u8> {
        let contains = |byte: u8| memchr::memchr(byte, bytes).is_some();

        let has_standard_quotes = self.quote == Some(b'"') && self.doubles_quotes;
        if !has_standard_quotes && (self.quote.is_some_and(contains) || contains(b'"')) {
            return None;
        }
        if self.escape.is_some_and(|escape| contains(escape.mark)) {
            return None;
        }
        if self.has_padding || (self.has_nul_for_empty && contains(0)) {
            return None;
        }
        self.simple_delimiter()
    }

    pub fn count_lines(&self, bytes: &[u8]) -> u64 {
        memchr::memchr_iter(self.newline, bytes).count() as u64
    }

    /// Returns whether the text is split as spreadsheets save CSV, where quotes can be relied on to
    /// be quotes.
    pub fn is_comma_or_semicolon(&self) -> bool {
        self.delimiter == "," || self.delimiter == ";"
    }
}

impl Escape {
    /// Decodes the escape that stands before `rest`. Returns the byte that it stands for and the
    /// number of bytes of `rest` that it consumes, or `None` if it stands for nothing.
    pub fn decode(self, rest: &[u8], dialect: &Dialect) -> Option<(u8, usize)> {
        use EscapeRules::{Common, Mysql, Postgres, Spark};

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
            (Postgres, b'0'..=b'7') => return decode_numeric_escape(rest, 8, 3),
            (Postgres, b'x') => {
                let (byte, digit_count) = decode_numeric_escape(&rest[1..], 16, 2)?;
                return Some((byte, digit_count + 1));
            }
            (Common | Mysql | Postgres, b'\r' | b'\n' | b'"' | b'\'' | b' ') => next,
            _ if dialect.delimiter.as_bytes().first() == Some(&next) => next,
            // No writer escapes any other character, so this backslash was part of the value, and
            // would be lost.
            _ => return None,
        };
        Some((byte, 1))
    }
}

/// Reads up to `max_digits` digits at the start of `text`. Returns the byte that they spell and how
/// many there were.
fn decode_numeric_escape(text: &[u8], radix: u32, max_digits: usize) -> Option<(u8, usize)> {
    let mut value = 0;
    let mut digit_count = 0;
    for byte in text.iter().take(max_digits) {
        let Some(digit) = char::from(*byte).to_digit(radix) else {
            break;
        };
        value = value * radix + digit;
        digit_count += 1;
    }
    if digit_count == 0 {
        return None;
    }

    // PostgreSQL keeps the lowest byte.
    Some((value as u8, digit_count))
}
