//! Screens content for what its contract does not cover: scan rules, classification markings, and
//! each row's own label.

use std::collections::HashMap;
use std::io::Read;

use arrow::array::AsArray;
use icelock_base::{Check, Finding, Result};
use icelock_contracts::{Cell, ColumnType, RecentCache, each_cell};
use icelock_trust::{LONGEST_MARKING, Label, LabelScheme, Markings};

use crate::block::{Block, Reader};
use crate::builder::TypedColumn;
use crate::constraints::Part;
use crate::format::wrapping_of;
use crate::protocol::Labelling;
use crate::scan::{CellContent, Scan};
use crate::tally::Kind;
use crate::unpack::{CellUnpacker, Failure};
use crate::{InputFile, overexpanded};

/// The number of bytes that are searched at a time.
const CHUNK_BYTES: u64 = 1 << 20;
/// The number of members of archives beyond which no more are gathered before they are searched.
const MEMBERS_AT_ONCE: usize = 10_000;

/// The searches that apply to the content of one job.
pub struct Screen<'a> {
    pub scan: Option<Scan>,
    pub labels: Option<Labels<'a>>,
}

/// The delivery's label, against which markings and the labels of rows are checked.
pub struct Labels<'a> {
    scheme: &'a LabelScheme,
    delivery: Label,
    /// The column that holds each row's own label.
    column: Option<&'a str>,
}

impl<'a> Labels<'a> {
    pub fn new(labelling: &'a Labelling) -> Result<Self> {
        let delivery = labelling.scheme.parse(&labelling.label)?;
        Ok(Self {
            scheme: &labelling.scheme,
            delivery,
            column: labelling.column.as_deref(),
        })
    }

    /// Says what is checked, for the report.
    pub fn describe(&self) -> String {
        let row_labels = match self.column {
            Some(column) => format!(", and each row's {column}"),
            None => String::new(),
        };
        format!("markings in the content{row_labels}")
    }

    /// Finds the markings in a file of text, including its title rows and its header. `newline` is
    /// the byte that ends its lines.
    pub fn markings_in_file(&self, file: &InputFile, newline: u8) -> Result<Vec<Finding>> {
        let mut source = fs_err::File::open(&file.path)?;
        let mut chunk = Vec::new();
        let mut first_line = 1;
        let mut found: Vec<Finding> = Vec::new();

        loop {
            let bytes_read = source.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)?;
            let is_last = (bytes_read as u64) < CHUNK_BYTES;
            let end = if is_last {
                chunk.len()
            } else {
                last_word_break(&chunk).unwrap_or(chunk.len())
            };

            let lines_before =
                |offset: usize| memchr::memchr_iter(newline, &chunk[..offset]).count() as u64;
            for (offset, finding) in self.markings().find(&chunk[..end]) {
                let finding = file.attribute(finding);
                if found
                    .iter()
                    .all(|earlier| earlier.problem != finding.problem)
                {
                    found.push(finding.on_line(first_line + lines_before(offset)));
                }
            }
            if is_last {
                return Ok(found);
            }

            // Without a break to cut at, the chunks overlap, so that a marking across the cut is
            // still found.
            let consumed = if end == chunk.len() {
                end - LONGEST_MARKING
            } else {
                end
            };
            first_line += lines_before(consumed);
            chunk.drain(..consumed);
        }
    }

    /// Returns a finder of the markings that the delivery's label does not cover.
    pub fn markings(&self) -> Markings<'_> {
        Markings::above(self.scheme, &self.delivery)
    }

    /// Finds the markings in cells, which are searched together with a NUL between them. Each cell
    /// and each finding comes with its row.
    fn markings_in_cells(&self, cells: &[(usize, &[u8])]) -> Vec<(usize, Finding)> {
        let contents: Vec<&[u8]> = cells.iter().map(|(_, cell)| *cell).collect();
        let found = self.markings().find(&contents.join(&0));
        found
            .into_iter()
            .map(|(offset, finding)| (row_at_offset(cells, offset), finding))
            .collect()
    }

    /// Returns what is wrong with a row's own label, if anything is.
    fn row_label_problem(&self, written: &str) -> Option<String> {
        match self.scheme.parse(written) {
            Ok(label) if self.delivery.covers(&label) => None,
            Ok(label) => Some(format!(
                "this row is labelled {label}, which the delivery's label {} does not cover",
                self.delivery
            )),
            Err(_) => {
                Some("this row's label is not one of the site's levels and categories".to_owned())
            }
        }
    }
}

impl Reader<'_> {
    /// Returns whether some column's values differ from what the bytes of a text file show.
    pub fn has_encoded_cells(&self) -> bool {
        let is_encoded =
            |kind: ColumnType| kind.is_nested() || kind.is_bytes() || kind == ColumnType::Json;
        !self.partitions.is_empty()
            || self
                .contract
                .columns
                .iter()
                .any(|column| is_encoded(column.kind))
    }

    /// Searches typed cells for scan rules and markings. This finds the values that a search of the
    /// raw file cannot see, because they are compressed, escaped or encoded.
    pub fn screen_cells(&self, columns: &[TypedColumn], block: &mut Block) {
        for (typed, column) in columns.iter().zip(&self.contract.columns) {
            for part in Part::all(column, &typed.array) {
                for (row, finding) in self.search_part(&part, &mut block.decoded_bytes) {
                    let kind = if matches!(finding.check, Check::Format | Check::Limit) {
                        Kind::Unreadable(finding.check)
                    } else {
                        Kind::Matched(finding.check, finding.severity)
                    };
                    block.tally.note(kind, || {
                        finding.on_line(block.lines[row]).in_column(&column.name)
                    });
                }
            }
        }
    }

    /// Searches a column, or a field nested in one, if it holds text or bytes. Each finding comes
    /// with its row.
    fn search_part(&self, part: &Part<'_>, decoded_bytes: &mut u64) -> Vec<(usize, Finding)> {
        let kind = part.column.kind;
        let content = if kind.is_bytes() {
            CellContent::Bytes
        } else if matches!(kind, ColumnType::String | ColumnType::Json) {
            CellContent::Text
        } else {
            return Vec::new();
        };

        // Only the first place of a text is reported, so a column of codes has few texts to search.
        let texts = part.array.as_string_opt::<i32>();
        let mut first_indexes = RecentCache::new(part.array.len().min(1024));
        let mut is_repeat = |index: usize| {
            let Some(texts) = texts else { return false };
            first_indexes.get_or_compute_for_row(texts, index, || index as u32) != index as u32
        };

        let mut cells = Vec::new();
        let mut json_strings: Vec<(usize, String)> = Vec::new();
        let _ = each_cell(part.array, |index, cell| {
            let Some(row) = part.row(index) else { return };
            match cell {
                Cell::Bytes(bytes) => cells.push((row, bytes)),
                Cell::Text(text) if !is_repeat(index) => {
                    cells.push((row, text.as_bytes()));
                    if kind == ColumnType::Json && text.contains('\\') {
                        json_strings
                            .extend(strings_in(text).into_iter().map(|string| (row, string)));
                    }
                }
                Cell::Text(_) | Cell::Integer(_) | Cell::Float(_) => {}
            }
        });
        cells.dedup_by_key(|(_, cell)| *cell);
        cells.extend(
            json_strings
                .iter()
                .map(|(row, string)| (*row, string.as_bytes())),
        );

        let mut found = self.search_cells(&cells, content);
        if content == CellContent::Bytes {
            found.extend(self.search_archives(&cells, decoded_bytes));
        }
        found
    }

    /// Searches cells for scan rules and markings. Each cell and each finding comes with its row.
    fn search_cells(
        &self,
        cells: &[(usize, &[u8])],
        content: CellContent,
    ) -> Vec<(usize, Finding)> {
        let mut found = match &self.screen.scan {
            Some(scan) => scan.scan_cells(self.file, cells, content),
            None => Vec::new(),
        };

        let Some(labels) = &self.screen.labels else {
            return found;
        };
        let markings = match content {
            CellContent::Text => labels.markings_in_cells(cells),
            CellContent::Bytes => {
                // Random bytes would spell a short marking every so often.
                let texts: Vec<_> = cells
                    .iter()
                    .copied()
                    .filter(|(_, cell)| str::from_utf8(cell).is_ok())
                    .collect();
                labels.markings_in_cells(&texts)
            }
        };
        found.extend(
            markings
                .into_iter()
                .map(|(row, finding)| (row, self.file.attribute(finding))),
        );
        found
    }

    /// Searches what is packed inside cells of bytes, up to the first finding that quarantines.
    fn search_archives(
        &self,
        cells: &[(usize, &[u8])],
        decoded_bytes: &mut u64,
    ) -> Vec<(usize, Finding)> {
        let mut unpacker = CellUnpacker::new(self.limits);
        let mut found: Vec<(usize, Finding)> = Vec::new();
        let mut members: Vec<(usize, Vec<u8>)> = Vec::new();
        let mut searched_bytes = 0;

        let mut archives = cells
            .iter()
            .filter(|(_, cell)| wrapping_of(cell).is_some())
            .peekable();
        while let Some(&(row, cell)) = archives.next() {
            let refusal = match unpacker.unpack(cell) {
                Ok(())
                    if *decoded_bytes + unpacker.unpacked_bytes
                        <= self.limits.max_unpacked_bytes(self.file.bytes) =>
                {
                    None
                }
                Ok(()) => Some(overexpanded(self.limits)),
                Err(Failure::Refused(finding)) => Some(*finding),
                Err(Failure::Fault(error)) => Some(Finding::error(Check::Format, error.message)),
            };
            members.extend(unpacker.members.drain(..).map(|member| (row, member)));

            // Starting a scanner costs more than a small member does, so many are searched
            // together.
            let has_enough = unpacker.unpacked_bytes - searched_bytes > CHUNK_BYTES
                || members.len() > MEMBERS_AT_ONCE;
            if refusal.is_none() && !has_enough && archives.peek().is_some() {
                continue;
            }

            let contents: Vec<_> = members
                .iter()
                .map(|(row, member)| (*row, member.as_slice()))
                .collect();
            found.extend(self.search_cells(&contents, CellContent::Bytes));
            if let Some(refusal) = refusal {
                found.push((row, refusal.in_file(&self.file.name)));
            }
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

    /// Checks that the delivery's label covers each row's own label, if the rows have one.
    pub(crate) fn check_row_labels(&self, columns: &[TypedColumn], block: &mut Block) {
        let Some(labels) = &self.screen.labels else {
            return;
        };
        let Some(name) = labels.column else { return };
        let Some((_, typed)) = self
            .contract
            .columns
            .iter()
            .zip(columns)
            .find(|(column, _)| column.name == name)
        else {
            return;
        };
        let Some(values) = typed.array.as_string_opt::<i32>() else {
            return;
        };

        let mut problems_by_label = HashMap::new();
        for (value, line) in values.iter().zip(&block.lines) {
            let Some(written) = value else { continue };
            let problem = problems_by_label
                .entry(written)
                .or_insert_with(|| labels.row_label_problem(written));
            if let Some(problem) = problem {
                block.tally.note(Kind::RowLabel, || {
                    let refusal = self
                        .finding(Check::Label, *line, problem.as_str())
                        .in_column(name);
                    refusal.hint("leave such rows out, or send them under a label that covers them")
                });
            }
        }
    }
}

/// Returns the last place near the end of a chunk at which it can be cut. Cutting inside a word
/// could make a marking of the word, or of its rest.
fn last_word_break(chunk: &[u8]) -> Option<usize> {
    let position = chunk
        .iter()
        .rposition(|byte| b"\n\r\t\";|".contains(byte))?;
    let is_near_end = chunk.len() - position < 1 << 16;
    if is_near_end { Some(position) } else { None }
}

/// Returns the row of the cell that holds the byte at `offset`, when the cells are joined with one
/// byte between them.
fn row_at_offset(cells: &[(usize, &[u8])], offset: usize) -> usize {
    let mut end = 0;
    for (row, cell) in cells {
        end += cell.len() + 1;
        if offset < end {
            return *row;
        }
    }
    0
}

/// Returns every string in valid JSON, decoded. Parsing the JSON whole would drop the value of a
/// repeated key.
pub fn strings_in(mut json: &str) -> Vec<String> {
    let mut strings = Vec::new();
    while let Some(quote) = json.find('"') {
        let mut stream = serde_json::Deserializer::from_str(&json[quote..]).into_iter::<String>();
        let Some(Ok(string)) = stream.next() else {
            break;
        };
        strings.push(string);
        json = &json[quote + stream.byte_offset()..];
    }
    strings
}
