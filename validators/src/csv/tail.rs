//! Reads the last lines of a file, and recognises the wording of totals, counts and notes. These
//! lines are read before the rows, to see where the rows end.

use std::io::{Read, Seek, SeekFrom};

use icelock_base::Result;

use super::dialect::Dialect;
use super::records::Field;
use crate::InputFile;

/// The number of bytes that are read, which is enough for the longest trailer.
const TAIL_BYTES: u64 = 256 << 10;
const MAX_LINES: usize = 200;
/// DOS marks the end of a text with this byte, and `copy a+b` still does.
const CTRL_Z: u8 = 0x1a;

/// Words that label a total, in several languages.
pub const TOTAL_WORDS: [&str; 18] = [
    "total",
    "totals",
    "grand total",
    "subtotal",
    "sub total",
    "overall total",
    "sum",
    "summe",
    "gesamt",
    "gesamtsumme",
    "gesamtergebnis",
    "totaal",
    "totale",
    "totalt",
    "total général",
    "suma",
    "итого",
    "合計",
];
/// Words that can label a total too, but just as often name an ordinary row.
const SUMMARY_WORDS: [&str; 5] = ["all", "overall", "result", "ergebnis", "summary"];
/// Words with which a trailer record begins.
const TRAILER_WORDS: [&str; 7] = ["t", "trl", "trlr", "trailer", "eof", "footer", "count"];
/// Words for the things that a trailer counts.
const COUNTED_WORDS: [&str; 5] = ["row", "rows", "record", "records", "lines"];
/// The other words that a label such as "Total number of rows" may have.
const COUNTING_WORDS: [&str; 8] = [
    "total", "number", "no", "of", "count", "exported", "selected", "written",
];
/// Phrases with which a closing note begins.
const NOTE_BEGINNINGS: [&str; 9] = [
    "end of ",
    "generated ",
    "report generated ",
    "exported ",
    "printed ",
    "created on ",
    "source:",
    "note:",
    "notes:",
];

/// The last lines of a file.
pub struct Tail {
    /// The lines in reverse order, with the last line of the file first.
    pub lines: Vec<Line>,
    /// The offset at which the text ends.
    pub end: u64,
}

/// One line of a [`Tail`].
pub struct Line {
    /// The text of the line, without its line end.
    pub text: String,
    /// The offset of the line in the file.
    pub offset: u64,
    /// The number of line ends between the start of the line and the end of the text.
    pub lines_to_end: u64,
}

/// Wording which suggests that a last record is not a row.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Label {
    /// The record begins with words such as `TRL` or `Row count`. This counts if it also has the
    /// number of rows.
    Marker,
    /// The first text begins or ends with a word such as `Total`. This counts if the record also
    /// has a column's sum.
    Heading,
    /// The first text is exactly a word such as `Total`.
    Total,
    /// The record is a single text such as `End of report` or `(12 rows)`.
    Note,
}

impl Tail {
    /// Reads the last lines of the file, but nothing before the offset `start`.
    pub fn read(file: &InputFile, start: u64, dialect: &Dialect) -> Result<Self> {
        let tail_start = file.bytes.saturating_sub(TAIL_BYTES).max(start);
        let mut source = fs_err::File::open(&file.path)?;
        source.seek(SeekFrom::Start(tail_start))?;
        let mut bytes = Vec::new();
        source.read_to_end(&mut bytes)?;

        let mut text = &bytes[..];
        while let [before @ .., CTRL_Z] = text {
            text = before;
        }
        let end = tail_start + text.len() as u64;

        let mut lines = Vec::new();
        let mut offset = end;
        let mut lines_to_end = 0;
        for line in text
            .split_inclusive(|byte| *byte == dialect.newline)
            .rev()
            .take(MAX_LINES)
        {
            offset -= line.len() as u64;
            let may_be_partial = offset == tail_start && tail_start > start;
            if may_be_partial {
                break;
            }

            lines_to_end += u64::from(line.last() == Some(&dialect.newline));
            let line = String::from_utf8_lossy(line);
            let without_terminator = dialect
                .terminator
                .as_ref()
                .and_then(|end| line.strip_suffix(end));
            let text = without_terminator
                .unwrap_or(line.trim_end_matches(['\r', '\n']))
                .to_owned();
            lines.push(Line {
                text,
                offset,
                lines_to_end,
            });
        }
        Ok(Self { lines, end })
    }

    /// Returns the lines that are neither blank nor comments, in reverse order.
    pub fn content_lines(&self, dialect: &Dialect) -> Vec<&Line> {
        self.lines
            .iter()
            .filter(|line| !line.is_blank(dialect) && !line.is_comment(dialect))
            .collect()
    }
}

impl Line {
    /// Returns whether the line has nothing but delimiters, whitespace and empty quotes.
    pub fn is_blank(&self, dialect: &Dialect) -> bool {
        self.text
            .split(&dialect.delimiter)
            .all(|field| matches!(field.trim_ascii(), "" | "\"\""))
    }

    pub fn is_comment(&self, dialect: &Dialect) -> bool {
        dialect
            .comment_prefixes
            .iter()
            .any(|prefix| self.text.starts_with(prefix))
    }
}

impl Label {
    /// Returns the label that a record's wording suggests. `width` is the number of columns in the
    /// table.
    pub fn classify(fields: &[Field<'_>], width: usize) -> Option<Self> {
        let normalize = |field: &Field<'_>| {
            field
                .text
                .trim_matches([' ', ':', '*', '-', '='])
                .to_lowercase()
        };
        let filled = Vec::from_iter(
            fields
                .iter()
                .filter(|field| !field.is_blank())
                .map(normalize),
        );
        let first = filled.first()?.as_str();

        let mentions_rows = words(first).any(|word| COUNTED_WORDS.contains(&word));
        let has_number = words(first).any(|word| word.starts_with(|c: char| c.is_ascii_digit()));
        let is_count_label = mentions_rows
            && words(first)
                .all(|word| COUNTED_WORDS.contains(&word) || COUNTING_WORDS.contains(&word));
        let is_note = (mentions_rows && has_number)
            || first == "eof"
            || NOTE_BEGINNINGS
                .iter()
                .any(|phrase| first.starts_with(phrase));
        let is_alone =
            filled.len() == 1 && !fields[0].is_blank() && (width > 1 || first.starts_with('('));

        if is_alone && is_note {
            Some(Self::Note)
        } else if TOTAL_WORDS.contains(&first) {
            Some(Self::Total)
        } else if is_count_label || TRAILER_WORDS.contains(&first) {
            Some(Self::Marker)
        } else if TOTAL_WORDS
            .iter()
            .any(|word| begins_or_ends_with_word(first, word))
            || SUMMARY_WORDS.contains(&first)
        {
            Some(Self::Heading)
        } else {
            None
        }
    }
}

/// Splits a label into words, without their brackets and full stops. `row(s)` becomes `row`.
fn words(label: &str) -> impl Iterator<Item = &str> {
    label
        .split([' ', ':', '='])
        .map(|word| word.trim_matches(['(', ')', '.']).trim_end_matches("(s"))
        .filter(|word| !word.is_empty())
}

fn begins_or_ends_with_word(label: &str, word: &str) -> bool {
    label
        .strip_prefix(word)
        .is_some_and(|rest| rest.starts_with([' ', ':']))
        || label
            .strip_suffix(word)
            .is_some_and(|rest| rest.ends_with(' '))
}
