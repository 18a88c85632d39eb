//! What content is searched for besides its contract: scan rules, markings, and each row's own label.

use std::collections::HashMap;
use std::io::Read;

use arrow::array::AsArray;
use icelock_contracts::{Cell, ColumnType, Recent, each_cell};
use icelock_trust::{Check, Finding, LONGEST_MARKING, Label, LabelScheme, Markings, Result};

use crate::block::{Block, Reader};
use crate::builder::Typed;
use crate::format::wrapping_of;
use crate::protocol::Labelling;
use crate::scan::Scan;
use crate::tally::Kind;
use crate::unpack::{CellUnpacker, Failure};
use crate::values::Part;
use crate::{InputFile, overexpanded};

const PIECE_BYTES: u64 = 1 << 20;
const MEMBERS_AT_ONCE: usize = 10_000;

pub struct Screen<'a> {
    pub scan: Option<Scan>,
    pub labels: Option<Labels<'a>>,
}

pub struct Labels<'a> {
    scheme: &'a LabelScheme,
    delivery: Label,
    column: Option<&'a str>,
}

impl<'a> Labels<'a> {
    pub fn new(Labelling { scheme, label, column }: &'a Labelling) -> Result<Self> {
        Ok(Self { scheme, delivery: scheme.parse(label)?, column: column.as_deref() })
    }

    pub fn describe(&self) -> String {
        format!(
            "markings in the content{}",
            self.column.map(|column| format!(", and each row's {column}")).unwrap_or_default()
        )
    }

    /// The markings in a file of text, with its title rows and its header. `newline` is what ends its lines.
    pub fn glance(&self, file: &InputFile, newline: u8) -> Result<Vec<Finding>> {
        let (mut source, mut piece, mut line, mut found) =
            (fs_err::File::open(&file.path)?, Vec::new(), 1, Vec::<Finding>::new());
        loop {
            let is_last = (source.by_ref().take(PIECE_BYTES).read_to_end(&mut piece)? as u64) < PIECE_BYTES;
            // Cutting inside a word could make a marking of it, or of its rest.
            let breaks = |end: usize| {
                piece[..end].iter().rposition(|byte| b"\n\r\t\";|".contains(byte)).filter(|at| end - at < 1 << 16)
            };
            let end = if is_last { piece.len() } else { breaks(piece.len()).unwrap_or(piece.len()) };
            let lines_before = |at: usize| memchr::memchr_iter(newline, &piece[..at]).count() as u64;
            for (at, finding) in self.markings().find(&piece[..end]) {
                let finding = file.attribute(finding);
                if found.iter().all(|earlier| earlier.problem != finding.problem) {
                    found.push(finding.on_line(line + lines_before(at)));
                }
            }
            if is_last {
                return Ok(found);
            }
            let done = if end == piece.len() { end - LONGEST_MARKING } else { end };
            line += lines_before(done);
            piece.drain(..done);
        }
    }

    pub fn markings(&self) -> Markings<'_> {
        Markings::above(self.scheme, &self.delivery)
    }

    /// Each with its cell's number.
    fn markings_among(&self, cells: &[(usize, &[u8])]) -> Vec<(usize, Finding)> {
        let cell_at = |at: usize| {
            let mut ends = cells.iter().scan(0, |end, (number, cell)| {
                *end += cell.len() + 1;
                Some((*end, *number))
            });
            ends.find(|(end, _)| at < *end).map_or(0, |(_, number)| number)
        };
        let found = self.markings().find(&Vec::from_iter(cells.iter().map(|(_, cell)| *cell)).join(&0));
        found.into_iter().map(|(at, finding)| (cell_at(at), finding)).collect()
    }
}

impl Reader<'_> {
    /// Whether some column's values are not what a text file's bytes show.
    pub fn has_encoded_cells(&self) -> bool {
        let is_encoded = |kind: ColumnType| kind.is_nested() || kind.is_bytes() || kind == ColumnType::Json;
        !self.partitions.is_empty() || self.contract.columns.iter().any(|column| is_encoded(column.kind))
    }

    /// For values that were kept from a search of the raw file, by being compressed, escaped or encoded.
    pub fn screen_cells(&self, columns: &[Typed], block: &mut Block) {
        let parts = columns
            .iter()
            .zip(&self.contract.columns)
            .flat_map(|(typed, column)| Part::all(column, &typed.array).into_iter().map(move |part| (column, part)));
        for (column, part) in parts.filter(|(_, part)| {
            matches!(part.column.kind, ColumnType::String | ColumnType::Json) || part.column.kind.is_bytes()
        }) {
            let (mut cells, mut decoded) = (Vec::new(), Vec::new());
            // Only a text's first place is told, so a column of codes has few to search.
            let (texts, mut seen) = (part.array.as_string_opt::<i32>(), Recent::new(part.array.len().min(1024)));
            let mut is_repeat = |at| texts.is_some_and(|texts| seen.or_ask_about(texts, at, || at as u32) != at as u32);
            let _ = each_cell(part.array, |value, cell| match (part.row(value), cell) {
                (Some(row), Cell::Bytes(bytes)) => cells.push((row, bytes)),
                (Some(row), Cell::Text(text)) if !is_repeat(value) => {
                    cells.push((row, text.as_bytes()));
                    if part.column.kind == ColumnType::Json && text.contains('\\') {
                        decoded.extend(strings_in(text).into_iter().map(|string| (row, string)));
                    }
                }
                _ => {}
            });
            cells.dedup_by_key(|(_, cell)| *cell);
            cells.extend(decoded.iter().map(|(row, string)| (*row, string.as_bytes())));
            let are_files = part.column.kind.is_bytes();
            let mut found = self.search(&cells, are_files);
            if are_files {
                found.extend(self.search_archives(&cells, &mut block.decoded_bytes));
            }
            for (row, finding) in found {
                let kind = match finding.check {
                    Check::Format | Check::Limit => Kind::Unreadable(finding.check),
                    check => Kind::Matched(check, finding.severity),
                };
                block.tally.note(kind, || finding.on_line(block.lines[row]).in_column(&column.name));
            }
        }
    }

    /// For scan rules and markings. Each finding comes with its cell's row.
    fn search(&self, cells: &[(usize, &[u8])], are_files: bool) -> Vec<(usize, Finding)> {
        let mut found =
            self.screen.scan.as_ref().map(|scan| scan.cells(self.file, cells, are_files)).unwrap_or_default();
        let Some(labels) = &self.screen.labels else { return found };
        let markings = if are_files {
            // Random bytes would spell a short marking every so often.
            labels
                .markings_among(&Vec::from_iter(cells.iter().copied().filter(|(_, cell)| str::from_utf8(cell).is_ok())))
        } else {
            labels.markings_among(cells)
        };
        found.extend(markings.into_iter().map(|(row, finding)| (row, self.file.attribute(finding))));
        found
    }

    /// Searches what is packed inside cells of bytes, up to the first finding that quarantines.
    fn search_archives(&self, cells: &[(usize, &[u8])], decoded_bytes: &mut u64) -> Vec<(usize, Finding)> {
        let mut unpacker = CellUnpacker::new(self.limits);
        let mut found: Vec<(usize, Finding)> = Vec::new();
        let mut members: Vec<(usize, Vec<u8>)> = Vec::new();
        let mut searched_bytes = 0;
        let mut archives = cells.iter().filter(|(_, cell)| wrapping_of(cell).is_some()).peekable();
        while let Some(&(row, cell)) = archives.next() {
            let refusal = match unpacker.unpack(cell) {
                Ok(()) if *decoded_bytes + unpacker.unpacked_bytes <= self.limits.most_unpacked(self.file.bytes) => {
                    None
                }
                Ok(()) => Some(overexpanded(self.limits)),
                Err(Failure::Refused(finding)) => Some(*finding),
                Err(Failure::Ours(error)) => Some(Finding::error(Check::Format, error.message)),
            };
            members.extend(unpacker.members.drain(..).map(|member| (row, member)));
            // Starting a scanner costs more than a small member does, so many are searched together.
            let is_enough = unpacker.unpacked_bytes - searched_bytes > PIECE_BYTES || members.len() > MEMBERS_AT_ONCE;
            if refusal.is_none() && !is_enough && archives.peek().is_some() {
                continue;
            }
            found.extend(
                self.search(&Vec::from_iter(members.iter().map(|(row, member)| (*row, member.as_slice()))), true),
            );
            found.extend(refusal.map(|refusal| (row, refusal.in_file(&self.file.name))));
            if found.iter().any(|(_, finding)| finding.is_error()) {
                break;
            }
            members.clear();
            searched_bytes = unpacker.unpacked_bytes;
        }
        *decoded_bytes += unpacker.unpacked_bytes;
        for (_, finding) in &mut found {
            finding.problem += " (in the archive that this value holds)";
        }
        found
    }

    pub(crate) fn check_row_labels(&self, columns: &[Typed], block: &mut Block) {
        let Some((labels, name)) = self.screen.labels.as_ref().and_then(|labels| Some((labels, labels.column?))) else {
            return;
        };
        let values = self.contract.columns.iter().zip(columns).find(|(column, _)| column.name == name);
        let mut problems = HashMap::new();
        for (value, line) in
            values.and_then(|(_, typed)| typed.array.as_string_opt::<i32>()).into_iter().flatten().zip(&block.lines)
        {
            let Some(written) = value else { continue };
            let problem = problems.entry(written).or_insert_with(|| match labels.scheme.parse(written) {
                Ok(label) if labels.delivery.covers(&label) => None,
                Ok(label) => Some(format!(
                    "this row is labelled {label}, which the delivery's label {} does not cover",
                    labels.delivery
                )),
                Err(_) => Some("this row's label is not one of the site's levels and categories".to_owned()),
            });
            if let Some(problem) = problem {
                let refusal = || self.finding(Check::Label, *line, &*problem).in_column(name);
                block.tally.note(Kind::RowLabel, || {
                    refusal().hint("leave such rows out, or send them under a label that covers them")
                });
            }
        }
    }
}

/// Every string of valid JSON, decoded. Parsing it whole would drop the value of a repeated key.
fn strings_in(mut json: &str) -> Vec<String> {
    let mut strings = Vec::new();
    while let Some(quote) = json.find('"') {
        let mut stream = serde_json::Deserializer::from_str(&json[quote..]).into_iter::<String>();
        let Some(Ok(string)) = stream.next() else { break };
        strings.push(string);
        json = &json[quote + stream.byte_offset()..];
    }
    strings
}
