//! The settings that say how a feed's files are read. They are part of the contract because the
//! sender holds that too.

mod notation;
mod trailer;

use icelock_base::{Error, Result, text, word_enum};
use icelock_site::yaml::Node;

pub(crate) use self::notation::time_format;
pub use self::notation::{Notation, TextFormulas};
pub use self::trailer::{Claim, TrailerPattern};
use crate::Column;

/// The greatest number of lines that a trailer may have.
const MAX_TRAILER_LINES: u64 = 50;

word_enum! {
    /// A tool whose defaults a contract can name as its `dialect`.
    Preset {
        Mysql = "mysql",
        PostgresText = "postgres-text",
        Bcp = "bcp",
        Sqlcmd = "sqlcmd",
        Spark = "spark",
    }
}

word_enum! {
    /// The content that the cells under a merged one are given.
    MergedCells { Repeat = "repeat", Empty = "empty" }
}

/// The reading settings that the contract states, which `docs/reference/reading.md` describes.
/// `None`, or an empty list, leaves a matter to the preset or to the file.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub encoding: Option<&'static encoding_rs::Encoding>,
    pub preset: Option<Preset>,
    pub header: Option<bool>,
    /// The numbers of the header's lines, in order.
    pub header_rows: Vec<u64>,
    pub header_join: Option<String>,
    /// The numbers of the lines to skip, in order.
    pub comment_rows: Vec<u64>,
    pub comment_prefixes: Vec<String>,
    pub delimiter: Option<String>,
    pub field_widths: Vec<usize>,
    pub line_terminator: Option<String>,
    /// The quote character. Here and in `escape`, `Some(None)` says that there is no such
    /// character.
    pub quote: Option<Option<u8>>,
    pub escape: Option<Option<u8>>,
    pub double_quote: Option<bool>,
    pub null_sequence: Option<String>,
    pub skip_initial_space: Option<bool>,
    pub skip_blank_rows: Option<bool>,
    pub trailer_rows: Option<usize>,
    pub trailer_patterns: Vec<TrailerPattern>,
    pub keeps_subtotals: bool,
    pub ignored_names: Vec<String>,
    /// The positions of the file's columns that are not loaded, counted from 0.
    pub ignored_positions: Vec<usize>,
    pub sheet_names: Vec<String>,
    pub sheet_numbers: Vec<u64>,
    pub merged_cells: Option<MergedCells>,
    pub rounds_sheet_times: bool,
    pub ignores_number_formats: bool,
    pub record_element: Option<String>,
    /// The notation of the columns that state none of their own.
    pub notation: Notation,
    /// The name and the `file:line` of each setting, for messages.
    places: Vec<(String, String)>,
}

impl Reading {
    /// The names of the settings that are about a whole file. The contract may have
    /// [`Notation::SETTINGS`] too.
    pub(crate) const SETTINGS: &[&str] = &[
        "encoding",
        "dialect",
        "header",
        "headerRows",
        "headerJoin",
        "commentRows",
        "commentChar",
        "delimiter",
        "fieldWidths",
        "lineTerminator",
        "quoteChar",
        "escapeChar",
        "doubleQuote",
        "nullSequence",
        "skipInitialSpace",
        "skipBlankRows",
        "trailerRows",
        "trailerPattern",
        "keepSubtotals",
        "ignoreColumns",
        "sheetName",
        "sheetNumber",
        "mergedCells",
        "roundSheetTimes",
        "ignoreNumberFormats",
        "recordElement",
    ];

    /// Applies one setting. `name` must be one of [`Reading::SETTINGS`] or [`Notation::SETTINGS`].
    pub(crate) fn set(&mut self, name: &str, value: &Node) -> Result<()> {
        self.places.push((name.to_owned(), value.place()));
        match name {
            "encoding" => self.encoding = Some(encoding(value)?),
            "dialect" => self.preset = Some(parse_word(value)?),
            "header" => self.header = Some(value.flag()?),
            "headerRows" => self.header_rows = line_numbers(value)?,
            "headerJoin" => self.header_join = Some(value.text()?.to_owned()),
            "commentRows" => self.comment_rows = line_numbers(value)?,
            "commentChar" => self.comment_prefixes = parse_each(value, non_empty_text)?,
            "delimiter" => self.delimiter = Some(delimiter(value)?),
            "fieldWidths" => {
                self.field_widths = parse_each(value, |width| Ok(positive_number(width)? as usize))?
            }
            "lineTerminator" => self.line_terminator = Some(line_terminator(value)?),
            "quoteChar" => self.quote = Some(optional_character(value)?),
            "escapeChar" => self.escape = Some(optional_character(value)?),
            "doubleQuote" => self.double_quote = Some(value.flag()?),
            "nullSequence" => self.null_sequence = Some(null_text(value)?),
            "skipInitialSpace" => self.skip_initial_space = Some(value.flag()?),
            "skipBlankRows" => self.skip_blank_rows = Some(value.flag()?),
            "trailerRows" => self.trailer_rows = Some(trailer_rows(value)?),
            "trailerPattern" => self.trailer_patterns = parse_each(value, TrailerPattern::parse)?,
            "ignoreColumns" => self.set_ignored_columns(value)?,
            "sheetName" => self.sheet_names = parse_each(value, non_empty_text)?,
            "sheetNumber" => self.sheet_numbers = parse_each(value, positive_number)?,
            "mergedCells" => self.merged_cells = Some(parse_word(value)?),
            "keepSubtotals" => self.keeps_subtotals = value.flag()?,
            "roundSheetTimes" => self.rounds_sheet_times = value.flag()?,
            "ignoreNumberFormats" => self.ignores_number_formats = value.flag()?,
            "recordElement" => self.record_element = Some(element_name(value)?),
            _ => self.notation.set(name, value)?,
        }
        Ok(())
    }

    /// Returns whether the settings describe text without a header. Any value may come first in
    /// such a file, so its first bytes prove nothing about its format.
    pub fn is_headerless_text(&self) -> bool {
        let is_database_dump = self.preset.is_some_and(|preset| preset != Preset::Spark);
        let has_header = self.header.unwrap_or(!is_database_dump);
        self.record_element.is_none() && !has_header
    }

    /// Refuses settings that contradict each other or the columns.
    pub(crate) fn require_consistent(&self, columns: &[Column]) -> Result<()> {
        for name in &self.ignored_names {
            if columns
                .iter()
                .any(|column| column.name.eq_ignore_ascii_case(name))
            {
                let problem =
                    format!("{name} is a column of the contract, and is also to be ignored");
                return Err(self
                    .error_at("ignoreColumns", &problem)
                    .hint("remove it from one of the two"));
            }
        }
        if self.header == Some(false) && !self.header_rows.is_empty() {
            let problem = "`header` is false, and `headerRows` names a header";
            return Err(self.error_at("headerRows", problem).hint("remove one"));
        }
        if self.delimiter.is_some() && !self.field_widths.is_empty() {
            let problem = "fields have either a `delimiter` or `fieldWidths`";
            return Err(self.error_at("fieldWidths", problem).hint("remove one"));
        }

        self.require_consistent_trailer(columns)?;
        self.require_unambiguous_delimiter()
    }

    fn require_consistent_trailer(&self, columns: &[Column]) -> Result<()> {
        let pattern_count = self.trailer_patterns.len();
        if pattern_count > 0 && self.trailer_rows.is_some_and(|rows| rows != pattern_count) {
            let problem = format!(
                "`trailerPattern` describes {}",
                text::counted(pattern_count, "line")
            );
            return Err(self
                .error_at("trailerRows", &problem)
                .hint("remove `trailerRows`, and give a pattern for each line"));
        }

        for name in self
            .trailer_patterns
            .iter()
            .flat_map(TrailerPattern::summed_columns)
        {
            if !columns
                .iter()
                .any(|column| column.name == name && column.kind.is_numeric())
            {
                let problem = format!("the contract has no column of numbers called {name}");
                let hint = text::suggest(name, columns.iter().map(|column| column.name.as_str()));
                return Err(self.error_at("trailerPattern", &problem).hint(hint));
            }
        }
        Ok(())
    }

    fn require_unambiguous_delimiter(&self) -> Result<()> {
        let delimiter = self.delimiter.as_deref().unwrap_or_default().as_bytes();
        // Fields of fixed widths are not quoted by default.
        let default_quote = if self.field_widths.is_empty() {
            Some(b'"')
        } else {
            None
        };
        let quote = self.quote.unwrap_or(default_quote);

        for (setting, character) in [("delimiter", quote), ("escapeChar", self.escape.flatten())] {
            if character.is_some_and(|character| delimiter.contains(&character)) {
                let problem = "the delimiter has the quote or the escape character in it";
                let hint = "choose another, or set `quoteChar` or `escapeChar` to none";
                return Err(self.error_at(setting, problem).hint(hint));
            }
        }
        Ok(())
    }

    /// Builds an error that points at the last place where the contract states `setting`.
    fn error_at(&self, setting: &str, problem: &str) -> Error {
        let place = self
            .places
            .iter()
            .rfind(|(name, _)| name == setting)
            .map_or("", |(_, place)| place);
        Error::invalid(problem).at(place)
    }

    /// Reads `ignoreColumns`. A bare number is a position, and a number in quotes is a name.
    fn set_ignored_columns(&mut self, value: &Node) -> Result<()> {
        self.ignored_names.clear();
        self.ignored_positions.clear();
        for item in as_list(value) {
            if !item.is_quoted() && item.whole_number().is_ok() {
                self.ignored_positions
                    .push(positive_number(item)? as usize - 1);
            } else {
                self.ignored_names.push(item.text()?.trim().to_owned());
            }
        }
        self.ignored_positions.sort_unstable();
        self.ignored_positions.dedup();
        Ok(())
    }
}

/// Returns the items of a list. A single value stands for a list of one.
fn as_list(value: &Node) -> &[Node] {
    value.list().unwrap_or(std::slice::from_ref(value))
}

fn parse_each<T>(value: &Node, read: impl Fn(&Node) -> Result<T>) -> Result<Vec<T>> {
    as_list(value).iter().map(read).collect()
}

/// Reads one of the words of an enum.
fn parse_word<T: std::str::FromStr<Err = Error>>(value: &Node) -> Result<T> {
    value
        .text()?
        .parse()
        .map_err(|unknown: Error| unknown.at(value.place()).hint("give one of those"))
}

fn non_empty_text(value: &Node) -> Result<String> {
    match value.text() {
        Ok(text) if !text.is_empty() => Ok(text.to_owned()),
        _ => Err(value
            .error("expected some text here")
            .hint("put it in quotes, as in '#'")),
    }
}

fn null_text(value: &Node) -> Result<String> {
    match value.text() {
        Ok(text) => Ok(text.to_owned()),
        Err(_) => Err(value
            .error("YAML reads this as no value")
            .hint("put it in quotes: 'NULL'")),
    }
}

fn positive_number(value: &Node) -> Result<u64> {
    match value.whole_number() {
        Ok(number) if (1..=u64::from(u32::MAX)).contains(&number) => Ok(number),
        _ => Err(value.error("expected a whole number, 1 or more, here")),
    }
}

fn line_numbers(value: &Node) -> Result<Vec<u64>> {
    let mut lines = parse_each(value, positive_number)?;
    lines.sort_unstable();
    lines.dedup();
    Ok(lines)
}

fn trailer_rows(value: &Node) -> Result<usize> {
    let rows = value.whole_number()?;
    if rows > MAX_TRAILER_LINES {
        let problem = format!("a trailer has at most {MAX_TRAILER_LINES} lines");
        return Err(value.error(problem).hint("skip others by `commentChar`"));
    }
    Ok(rows as usize)
}

fn encoding(value: &Node) -> Result<&'static encoding_rs::Encoding> {
    let label = match value.text()?.to_lowercase().replace('_', "-").as_str() {
        // These are the names that Python and iconv use.
        "mac-roman" | "macroman" => "macintosh".to_owned(),
        "latin-1" => "latin1".to_owned(),
        "utf-8-sig" => "utf-8".to_owned(),
        "cp932" => "shift_jis".to_owned(),
        _ => value.text()?.to_owned(),
    };
    encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
        value
            .error("this is not an encoding that icelock knows")
            .hint("give one such as utf-8, utf-16le, windows-1252, macintosh or shift_jis")
    })
}

/// Replaces `\t`, `\r` and `\n` by the characters that they stand for. In single quotes, YAML
/// leaves `\t` as two characters.
fn unescape_controls(written: &str) -> String {
    written
        .replace("\\t", "\t")
        .replace("\\r", "\r")
        .replace("\\n", "\n")
}

fn delimiter(value: &Node) -> Result<String> {
    let delimiter = match value.text()? {
        "tab" => "\t".to_owned(),
        written => unescape_controls(written),
    };
    if delimiter.is_empty() || delimiter.contains(['\r', '\n']) {
        return Err(value
            .error("this cannot be a delimiter")
            .hint("give its characters in quotes, or `tab`"));
    }
    Ok(delimiter)
}

fn line_terminator(value: &Node) -> Result<String> {
    let terminator = unescape_controls(value.text()?);
    if !terminator.ends_with(['\r', '\n']) {
        return Err(value
            .error("a line terminator must end in a line break")
            .hint(r#"give one such as "\n""#));
    }
    Ok(terminator)
}

/// Reads one punctuation mark, or `none`.
fn optional_character(value: &Node) -> Result<Option<u8>> {
    match value.text()?.as_bytes() {
        b"" | b"none" => Ok(None),
        [byte] if byte.is_ascii_punctuation() => Ok(Some(*byte)),
        _ => Err(value
            .error("expected one punctuation mark here, or `none`")
            .hint(r"put it in single quotes: '\'")),
    }
}

/// Reads the name of an XML element, and drops its namespace prefix.
fn element_name(value: &Node) -> Result<String> {
    let written = non_empty_text(value)?;
    if written.contains(['/', '<', '>', ' ']) {
        return Err(value
            .error("this is not the name of an element")
            .hint("give the name alone, without a path"));
    }
    Ok(written.rsplit(':').next().unwrap_or(&written).to_owned())
}
