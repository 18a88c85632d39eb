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

const TOTAL_WORDS: [&str; 18] = [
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
const TRAILER_WORDS: [&str; 8] = ["t", "tr", "trl", "trlr", "trailer", "eof", "end", "footer"];
const NOTE_WORDS: [&str; 12] = [
    "rows",
    "row(s)",
    "records",
    "record count",
    "row count",
    "end of report",
    "end of file",
    "generated ",
    "exported ",
    "printed ",
    "source:",
    "note:",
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
    /// A word such as `TRL` stands first. It counts if the record has the number of rows.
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
        let is_alone = filled.len() == 1 && width > 1 && !fields[0].is_blank();
        let is_wordy = first.contains(' ') && NOTE_WORDS.iter().any(|word| first.contains(word));
        if is_alone && (is_wordy || first == "eof") {
            Some(Self::Note)
        } else if TOTAL_WORDS.contains(&first.as_str()) {
            Some(Self::Total)
        } else if TOTAL_WORDS.iter().any(is_heading) {
            Some(Self::Heading)
        } else if TRAILER_WORDS.contains(&first.as_str()) || NOTE_WORDS.iter().any(|word| first.contains(word)) {
            Some(Self::Marker)
        } else {
            None
        }
    }
}
