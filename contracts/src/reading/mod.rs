//! How files are read. It stands in the contract because the sender holds that too.

mod notation;
mod trailer;

use icelock_site::yaml::Node;
use icelock_trust::{Result, text, word_enum};

pub(crate) use self::notation::time_format;
pub use self::notation::{Notation, TextFormulas};
pub use self::trailer::{Claim, TrailerPattern};
use crate::Column;

/// No trailer has more lines.
const LONGEST_TRAILER: u64 = 50;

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
    /// What the cells under a merged one hold.
    MergedCells { Repeat = "repeat", Empty = "empty" }
}

/// What the contract states. `None`, or an empty list, leaves a matter to the preset or to the file.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    pub encoding: Option<&'static encoding_rs::Encoding>,
    pub preset: Option<Preset>,
    pub header: Option<bool>,
    /// Line numbers, in order.
    pub header_rows: Vec<u64>,
    pub header_join: Option<String>,
    /// Line numbers, in order.
    pub comment_rows: Vec<u64>,
    pub comment_prefixes: Vec<String>,
    pub delimiter: Option<String>,
    pub field_widths: Vec<usize>,
    pub line_terminator: Option<String>,
    /// The inner `None` says that there is no such character.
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
    /// Counted from 0.
    pub ignored_positions: Vec<usize>,
    pub sheet_names: Vec<String>,
    pub sheet_numbers: Vec<u64>,
    pub merged_cells: Option<MergedCells>,
    pub rounds_sheet_times: bool,
    pub ignores_number_formats: bool,
    pub record_element: Option<String>,
    /// For columns that state nothing else.
    pub notation: Notation,
    /// `file:line` of each setting, for messages.
    places: Vec<(String, String)>,
}

impl Reading {
    /// Those that are about a whole file. The contract may have [`Notation::SETTINGS`] too.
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

    /// `name` is one of [`Reading::SETTINGS`] or [`Notation::SETTINGS`].
    pub(crate) fn set(&mut self, name: &str, value: &Node) -> Result<()> {
        self.places.push((name.to_owned(), value.place()));
        match name {
            "encoding" => self.encoding = Some(encoding(value)?),
            "dialect" => self.preset = Some(word(value)?),
            "header" => self.header = Some(value.flag()?),
            "headerRows" => self.header_rows = line_numbers(value)?,
            "headerJoin" => self.header_join = Some(value.text()?.to_owned()),
            "commentRows" => self.comment_rows = line_numbers(value)?,
            "commentChar" => self.comment_prefixes = each(value, some_text)?,
            "delimiter" => self.delimiter = Some(delimiter(value)?),
            "fieldWidths" => self.field_widths = each(value, |width| Ok(from_one(width)? as usize))?,
            "lineTerminator" => self.line_terminator = Some(line_terminator(value)?),
            "quoteChar" => self.quote = Some(character(value)?),
            "escapeChar" => self.escape = Some(character(value)?),
            "doubleQuote" => self.double_quote = Some(value.flag()?),
            "nullSequence" => self.null_sequence = Some(null_text(value)?),
            "skipInitialSpace" => self.skip_initial_space = Some(value.flag()?),
            "skipBlankRows" => self.skip_blank_rows = Some(value.flag()?),
            "trailerRows" => self.trailer_rows = Some(trailer_rows(value)?),
            "trailerPattern" => self.trailer_patterns = each(value, TrailerPattern::parse)?,
            "ignoreColumns" => self.ignore(value)?,
            "sheetName" => self.sheet_names = each(value, some_text)?,
            "sheetNumber" => self.sheet_numbers = each(value, from_one)?,
            "mergedCells" => self.merged_cells = Some(word(value)?),
            "keepSubtotals" => self.keeps_subtotals = value.flag()?,
            "roundSheetTimes" => self.rounds_sheet_times = value.flag()?,
            "ignoreNumberFormats" => self.ignores_number_formats = value.flag()?,
            "recordElement" => self.record_element = Some(element_name(value)?),
            _ => self.notation.set(name, value)?,
        }
        Ok(())
    }

    /// Whether it describes text in which any value may come first, so that a file's first bytes prove nothing.
    pub fn is_about_text(&self) -> bool {
        let is_a_databases = self.preset.is_some_and(|preset| preset != Preset::Spark);
        self.record_element.is_none() && !self.header.unwrap_or(!is_a_databases)
    }

    /// Refuses settings that contradict each other or the columns.
    pub(crate) fn require_consistent(&self, columns: &[Column]) -> Result<()> {
        let refuse = |setting: &str, problem: String, hint: &str| {
            let place = self.places.iter().rfind(|(name, _)| name == setting).map_or("", |(_, place)| place);
            Err(icelock_trust::Error::invalid(problem).at(place).hint(hint))
        };
        let is_column = |name: &&String| columns.iter().any(|column| column.name.eq_ignore_ascii_case(name));
        if let Some(name) = self.ignored_names.iter().find(is_column) {
            let problem = format!("{name} is a column of the contract, and is also to be ignored");
            return refuse("ignoreColumns", problem, "remove it from one of the two");
        }
        if self.header == Some(false) && !self.header_rows.is_empty() {
            return refuse("headerRows", "`header` is false, and `headerRows` names a header".into(), "remove one");
        }
        if self.delimiter.is_some() && !self.field_widths.is_empty() {
            return refuse("fieldWidths", "fields have either a `delimiter` or `fieldWidths`".into(), "remove one");
        }
        let patterns = self.trailer_patterns.len();
        if patterns > 0 && self.trailer_rows.is_some_and(|rows| rows != patterns) {
            let problem = format!("`trailerPattern` describes {}", text::counted(patterns, "line"));
            return refuse("trailerRows", problem, "remove `trailerRows`, and give a pattern for each line");
        }
        let is_number = |name: &&str| columns.iter().any(|column| column.name == *name && column.kind.is_numeric());
        if let Some(name) = self.trailer_patterns.iter().flat_map(TrailerPattern::summed).find(|name| !is_number(name))
        {
            let hint = text::suggest(name, columns.iter().map(|column| column.name.as_str()));
            return refuse("trailerPattern", format!("the contract has no column of numbers called {name}"), &hint);
        }
        let delimiter = self.delimiter.as_deref().unwrap_or_default().as_bytes();
        let quote = self.quote.unwrap_or(self.field_widths.is_empty().then_some(b'"'));
        for (setting, character) in [("delimiter", quote), ("escapeChar", self.escape.flatten())] {
            if character.is_some_and(|character| delimiter.contains(&character)) {
                let problem = "the delimiter has the quote or the escape character in it".into();
                return refuse(setting, problem, "choose another, or set `quoteChar` or `escapeChar` to none");
            }
        }
        Ok(())
    }

    /// A number in quotes is a name.
    fn ignore(&mut self, value: &Node) -> Result<()> {
        self.ignored_names.clear();
        self.ignored_positions.clear();
        for item in items(value) {
            if !item.is_quoted() && item.whole_number().is_ok() {
                self.ignored_positions.push(from_one(item)? as usize - 1);
            } else {
                self.ignored_names.push(item.text()?.trim().to_owned());
            }
        }
        self.ignored_positions.sort_unstable();
        self.ignored_positions.dedup();
        Ok(())
    }
}

/// A single value stands for a list of one.
fn items(value: &Node) -> &[Node] {
    value.list().unwrap_or(std::slice::from_ref(value))
}

fn each<T>(value: &Node, read: impl Fn(&Node) -> Result<T>) -> Result<Vec<T>> {
    items(value).iter().map(read).collect()
}

fn word<T: std::str::FromStr<Err = icelock_trust::Error>>(value: &Node) -> Result<T> {
    value.text()?.parse().map_err(|unknown: icelock_trust::Error| unknown.at(value.place()).hint("give one of those"))
}

fn some_text(value: &Node) -> Result<String> {
    match value.text() {
        Ok(text) if !text.is_empty() => Ok(text.to_owned()),
        _ => Err(value.error("expected some text here").hint("put it in quotes, as in '#'")),
    }
}

fn null_text(value: &Node) -> Result<String> {
    let unquoted = |_| value.error("YAML reads this as no value").hint("put it in quotes: 'NULL'");
    Ok(value.text().map_err(unquoted)?.to_owned())
}

fn from_one(value: &Node) -> Result<u64> {
    let number = value.whole_number().ok().filter(|number| (1..=u32::MAX.into()).contains(number));
    number.ok_or_else(|| value.error("expected a whole number, 1 or more, here"))
}

fn line_numbers(value: &Node) -> Result<Vec<u64>> {
    let mut lines = each(value, from_one)?;
    lines.sort_unstable();
    lines.dedup();
    Ok(lines)
}

fn trailer_rows(value: &Node) -> Result<usize> {
    match value.whole_number()? {
        rows @ ..=LONGEST_TRAILER => Ok(rows as usize),
        _ => Err(value
            .error(format!("a trailer has at most {LONGEST_TRAILER} lines"))
            .hint("skip others by `commentChar`")),
    }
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

/// In single quotes, YAML leaves `\t` as two characters.
fn with_controls(written: &str) -> String {
    written.replace("\\t", "\t").replace("\\r", "\r").replace("\\n", "\n")
}

fn delimiter(value: &Node) -> Result<String> {
    let delimiter = match value.text()? {
        "tab" => "\t".to_owned(),
        written => with_controls(written),
    };
    if delimiter.is_empty() || delimiter.contains(['\r', '\n']) {
        return Err(value.error("this cannot be a delimiter").hint("give its characters in quotes, or `tab`"));
    }
    Ok(delimiter)
}

fn line_terminator(value: &Node) -> Result<String> {
    let terminator = with_controls(value.text()?);
    if !terminator.ends_with(['\r', '\n']) {
        return Err(value.error("a line terminator must end in a line break").hint(r#"give one such as "\n""#));
    }
    Ok(terminator)
}

fn character(value: &Node) -> Result<Option<u8>> {
    match value.text()?.as_bytes() {
        b"" | b"none" => Ok(None),
        [byte] if byte.is_ascii_punctuation() => Ok(Some(*byte)),
        _ => Err(value.error("expected one punctuation mark here, or `none`").hint(r"put it in single quotes: '\'")),
    }
}

fn element_name(value: &Node) -> Result<String> {
    let written = some_text(value)?;
    if written.contains(['/', '<', '>', ' ']) {
        return Err(value.error("this is not the name of an element").hint("give the name alone, without a path"));
    }
    Ok(written.rsplit(':').next().unwrap_or(&written).to_owned())
}
