//! The last lines of a file, which are read before its rows to see where those end.

use std::io::{Read, Seek, SeekFrom};

use icelock_trust::Result;

use super::dialect::Dialect;
use super::records::Field;
use crate::InputFile;

/// Enough for the longest trailer.
const TAIL_BYTES: u64 = 256 << 10;
const MOST_LINES: usize = 200;
/// DOS marks the end of a text with it, and `copy a+b` still does.
const CTRL_Z: u8 = 0x1a;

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
/// These name a total too, and as often a row.
const SUMMARY_WORDS: [&str; 5] = ["all", "overall", "result", "ergebnis", "summary"];
const TRAILER_WORDS: [&str; 7] = ["t", "trl", "trlr", "trailer", "eof", "footer", "count"];
const COUNTED_WORDS: [&str; 5] = ["row", "rows", "record", "records", "lines"];
const COUNTING_WORDS: [&str; 8] = ["total", "number", "no", "of", "count", "exported", "selected", "written"];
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

pub struct Tail {
    /// The last comes first.
    pub lines: Vec<Line>,
    /// Where the text ends.
    pub end: u64,
}

pub struct Line {
    /// Without its line end.
    pub text: String,
    pub offset: u64,
    /// How many line ends lie between its start and the end of the text.
    pub lines_to_end: u64,
}

/// Why a last record may be no row.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Label {
    /// Words such as `TRL` or `Row count` stand first. It counts if the record has the number of rows.
    Marker,
    /// A text begins or ends with a word such as `Total`. It counts if the record has a column's sum.
    Heading,
    Total,
    Note,
}

impl Tail {
    /// Nothing before `start` is read.
    pub fn read(file: &InputFile, start: u64, dialect: &Dialect) -> Result<Self> {
        let from = file.bytes.saturating_sub(TAIL_BYTES).max(start);
        let mut source = fs_err::File::open(&file.path)?;
        source.seek(SeekFrom::Start(from))?;
        let mut bytes = Vec::new();
        source.read_to_end(&mut bytes)?;
        let mut text = &bytes[..];
        while let [before @ .., CTRL_Z] = text {
            text = before;
        }
        let end = from + text.len() as u64;

        let mut lines = Vec::new();
        let mut offset = end;
        let mut lines_to_end = 0;
        for line in text.split_inclusive(|byte| *byte == dialect.newline).rev().take(MOST_LINES) {
            offset -= line.len() as u64;
            if offset == from && from > start {
                break;
            }
            lines_to_end += u64::from(line.last() == Some(&dialect.newline));
            let line = String::from_utf8_lossy(line);
            let unended = dialect.terminator.as_ref().and_then(|end| line.strip_suffix(end));
            let text = unended.unwrap_or(line.trim_end_matches(['\r', '\n'])).to_owned();
            lines.push(Line { text, offset, lines_to_end });
        }
        Ok(Self { lines, end })
    }
}

impl Line {
    pub fn is_blank(&self, dialect: &Dialect) -> bool {
        self.text.split(&dialect.delimiter).all(|field| matches!(field.trim_ascii(), "" | "\"\""))
    }

    pub fn is_comment(&self, dialect: &Dialect) -> bool {
        dialect.comment_prefixes.iter().any(|prefix| self.text.starts_with(prefix))
    }
}

impl Label {
    /// `width` is how many columns the table has.
    pub fn of(fields: &[Field<'_>], width: usize) -> Option<Self> {
        let folded = |field: &Field<'_>| field.text.trim_matches([' ', ':', '*', '-', '=']).to_lowercase();
        let filled = Vec::from_iter(fields.iter().filter(|field| !field.is_blank()).map(folded));
        let first = filled.first()?;
        let is_heading = |word: &&str| {
            first.strip_prefix(word).is_some_and(|rest| rest.starts_with([' ', ':']))
                || first.strip_suffix(word).is_some_and(|rest| rest.ends_with(' '))
        };
        let is_alone = filled.len() == 1 && !fields[0].is_blank() && (width > 1 || first.starts_with('('));
        let words = || {
            first
                .split([' ', ':', '='])
                .map(|word| word.trim_matches(['(', ')', '.']).trim_end_matches("(s"))
                .filter(|word| !word.is_empty())
        };
        let speaks_of_rows = words().any(|word| COUNTED_WORDS.contains(&word));
        let is_count = speaks_of_rows && words().any(|word| word.starts_with(|digit: char| digit.is_ascii_digit()));
        let names_count =
            speaks_of_rows && words().all(|word| COUNTED_WORDS.contains(&word) || COUNTING_WORDS.contains(&word));
        let is_note = is_count || first == "eof" || NOTE_BEGINNINGS.iter().any(|words| first.starts_with(words));
        if is_alone && is_note {
            Some(Self::Note)
        } else if TOTAL_WORDS.contains(&first.as_str()) {
            Some(Self::Total)
        } else if names_count || TRAILER_WORDS.contains(&first.as_str()) {
            Some(Self::Marker)
        } else if TOTAL_WORDS.iter().any(is_heading) || SUMMARY_WORDS.contains(&first.as_str()) {
            Some(Self::Heading)
        } else {
            None
        }
    }
}
