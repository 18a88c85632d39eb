//! Reads delimited text, fixed-width text and sheets. Anything broken or ambiguous is refused,
//! never repaired.
//!
//! A file is read in these steps:
//!
//! 1. `header` and `layout` find the dialect, the header and the column that each field belongs to.
//! 2. `trailer` looks at the last lines to find where the rows end.
//! 3. `survey` settles how numbers and dates are spelt.
//! 4. `chunks` cuts the rows into chunks, and `blocks` converts those in parallel.
//! 5. The trailer and the dialect are checked against what the blocks have shown.

mod blocks;
mod cells;
mod chunks;
mod dialect;
mod dialect_candidates;
mod dialect_evidence;
mod fast_columns;
mod grid;
mod guesses;
mod header;
mod last_line;
mod layout;
mod records;
mod row_detection;
mod sample;
mod spelling;
mod subtotals;
mod sum;
mod survey;
mod tail;
mod text_formula;
mod trailer;

use std::io::{Read as _, Seek, SeekFrom, Take};

use icelock_base::{Check, Finding, Result, text};

use self::blocks::Observations;
pub use self::cells::{push_as_stated, push_string};
use self::chunks::{Chunk, Chunks};
pub use self::fast_columns::PlainColumn;
pub use self::grid::Grid;
use self::header::Header;
use self::layout::Layout;
pub use self::sample::Sample;
pub use self::spelling::{Spelling, is_truncated_identifier, loses_digits, with_leading_minus};
use self::survey::Spellings;
use self::tail::Tail;
pub use self::text_formula::text_in_formula;
use self::trailer::Trailer;
use crate::block::{Block, FileRead, ReadSummary, Reader};
use crate::format::UTF_8_MARK;
use crate::parallel;

/// The number of bytes at the start of a file that are searched for its header.
const HEADER_SEARCH_BYTES: u64 = 4 << 20;

/// A file whose header has been found.
struct Table<'a> {
    reader: &'a Reader<'a>,
    header: Header,
    layout: Layout,
    /// The offset of the first row in the file.
    start: u64,
}

/// A table together with everything else that is needed to read its rows.
struct Body<'a> {
    table: &'a Table<'a>,
    trailer: &'a Trailer,
    spellings: &'a Spellings,
}

/// Reads a whole file, and passes its blocks of typed rows to `collect` in order.
pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let table = match Table::open(reader)? {
        Ok(table) => table,
        Err(refusals) => return Ok(Err(refusals)),
    };
    let tail = Tail::read(reader.file, table.start, &table.header.dialect)?;
    let trailer = Trailer::find(&table, &tail);
    drop(tail);

    let mut spellings = Spellings::survey(&table, table.chunks(trailer.body_end)?)?;
    if !spellings.refusals.is_empty() {
        return Ok(Err(spellings.refusals));
    }
    let mut findings = std::mem::take(&mut spellings.warnings);

    let body = Body {
        table: &table,
        trailer: &trailer,
        spellings: &spellings,
    };
    let mut observed = Observations::new(reader.contract.columns.len(), table.layout.start.line);
    let convert_chunk = |chunk: Result<Chunk>, emit: &mut dyn FnMut(_) -> bool| {
        let converted = chunk.and_then(|chunk| body.read_block(&chunk));
        _ = emit(converted);
    };
    parallel::in_order(
        reader.threads,
        table.chunks(trailer.body_end)?,
        convert_chunk,
        |converted: Result<_>| {
            let (block, observed_in_block) = converted?;
            observed.merge(observed_in_block);
            collect(block)
        },
    )?;

    findings.extend(observed.dialect_evidence.refusal(&table));
    findings.extend(trailer.check(&body, &observed));
    findings.extend(table.warnings(&observed));
    if findings.iter().any(Finding::is_error) {
        findings.retain(Finding::is_error);
        return Ok(Err(findings));
    }
    Ok(Ok(ReadSummary {
        how: table.describe(&observed),
        warnings: findings,
    }))
}

impl<'a> Table<'a> {
    fn open(reader: &'a Reader<'a>) -> Result<Result<Self, Vec<Finding>>> {
        let mut bytes = Vec::new();
        fs_err::File::open(&reader.file.path)?
            .take(HEADER_SEARCH_BYTES)
            .read_to_end(&mut bytes)?;

        let without_bom = bytes.strip_prefix(UTF_8_MARK).unwrap_or(&bytes);
        let bom_length = bytes.len() - without_bom.len();
        Ok(Self::from_first_bytes(reader, without_bom, bom_length))
    }

    /// Finds the header and the layout in `bytes`, which begin at `offset` in the file.
    fn from_first_bytes(
        reader: &'a Reader<'a>,
        bytes: &[u8],
        offset: usize,
    ) -> Result<Self, Vec<Finding>> {
        let header = Header::find(reader, bytes).map_err(|refusal| vec![*refusal])?;
        let layout = Layout::new(reader, &header, utf8_prefix(bytes))?;
        let start = (offset + layout.start.offset) as u64;
        let table = Self {
            reader,
            header,
            layout,
            start,
        };

        if let Some(title) = table
            .header
            .titles
            .iter()
            .find(|title| table.could_be_row(&title.fields))
        {
            let hint = format!(
                "if it is a row, send the file with its header first; if it is a title, state \
                 `headerRows: [{}]` in the contract's customProperties",
                table.header.line
            );
            let refusal = reader.finding(
                Check::Format,
                title.line,
                "a whole record stands above the header",
            );
            return Err(vec![refusal.hint(hint)]);
        }
        Ok(table)
    }

    /// Opens the file again, and returns the chunks from its first row up to the offset `end`.
    fn chunks(&self, end: u64) -> Result<Chunks<'_, Take<fs_err::File>>> {
        let mut file = fs_err::File::open(&self.reader.file.path)?;
        file.seek(SeekFrom::Start(self.start))?;
        let rows = file.take(end.saturating_sub(self.start));
        Ok(Chunks::new(
            rows,
            &self.header.dialect,
            self.layout.start.line,
            self.reader.limits,
        ))
    }

    /// Returns warnings about title lines and blank lines that were skipped without the contract
    /// saying so.
    fn warnings(&self, observed: &Observations) -> Vec<Finding> {
        let mut warnings = Vec::new();
        if !self.header.titles.is_empty() {
            let titles = text::counted(self.header.titles.len(), "line");
            let hint = format!(
                "state `headerRows: [{}]` in the contract's customProperties",
                self.header.line
            );
            let warning = Finding::warning(
                Check::Format,
                format!("{titles} above the header did not count as data"),
            );
            warnings.push(warning.on_line(self.header.line).hint(hint));
        }

        let contract = self.reader.contract;
        let allows_null_rows = self
            .reader
            .columns_in_file()
            .all(|(_, column)| !column.required);
        if let Some(line) = observed.first_blank_line
            && allows_null_rows
            && contract.reading.skip_blank_rows.is_none()
            && !self.reader.is_sheet()
        {
            let problem = format!(
                "{} without a value did not count as data",
                text::counted(observed.blank_rows, "line")
            );
            let hint = "state `skipBlankRows` in the contract's customProperties: false if such a \
                 line is a row of nulls";
            warnings.push(
                Finding::warning(Check::Format, problem)
                    .on_line(line)
                    .hint(hint),
            );
        }
        warnings
    }

    /// Says for the reviewer how the file was read.
    fn describe(&self, observed: &Observations) -> String {
        let dialect = &self.header.dialect;
        let spaces = if dialect.is_spaced {
            " and a space"
        } else {
            ""
        };
        let mut description = if self.reader.is_sheet() {
            "a sheet".to_owned()
        } else if dialect.fixed.is_some() {
            "text of fixed widths".to_owned()
        } else {
            format!(
                "CSV, split at '{}'{spaces}",
                dialect.delimiter.escape_debug()
            )
        };

        if let Some(preset) = self.reader.contract.reading.preset
            && !self.reader.is_sheet()
        {
            description += &format!(", as {preset} writes it");
        }
        for (count, noun) in [
            (observed.blank_rows, "blank row"),
            (observed.comments, "comment line"),
        ] {
            if count > 0 {
                description += &format!(", {} skipped", text::counted(count, noun));
            }
        }
        description
    }
}

/// Returns the longest prefix of `bytes` that is valid UTF-8.
fn utf8_prefix(bytes: &[u8]) -> &str {
    bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

fn not_utf8(reader: &Reader<'_>, line: u64) -> Finding {
    reader
        .finding(Check::Format, line, "this line is not UTF-8 text")
        .hint(crate::format::STATE_ENCODING)
}
