//! Delimited and fixed-width text, and sheets. What is broken or ambiguous is refused, never repaired.

mod blocks;
mod candidates;
mod cells;
mod chunks;
mod dialect;
mod doubts;
mod grid;
mod guesses;
mod header;
mod last_line;
mod layout;
mod plain;
mod records;
mod resemblance;
mod sample;
mod spelling;
mod subtotals;
mod sum;
mod survey;
mod tail;
mod text_formula;
mod trailer;

use std::io::{Read as _, Seek, SeekFrom, Take};

use icelock_trust::{Check, Finding, Result, text};

use self::blocks::Observed;
pub use self::cells::{push_as_stated, push_string};
use self::chunks::{Chunk, Chunks};
pub use self::grid::Grid;
use self::header::Header;
use self::layout::Layout;
pub use self::plain::PlainColumn;
pub use self::sample::Sample;
pub use self::spelling::{Spelling, is_cut_identifier, loses_digits, with_leading_minus};
use self::survey::Spellings;
use self::tail::Tail;
pub use self::text_formula::text_in_formula;
use self::trailer::Trailer;
use crate::block::{Block, FileRead, Read, Reader};
use crate::format::UTF_8_MARK;
use crate::parallel;

const HEADER_SEARCH_BYTES: u64 = 4 << 20;

/// A file whose header has been found.
struct Table<'a> {
    reader: &'a Reader<'a>,
    header: Header,
    layout: Layout,
    /// The offset of the rows in the file.
    start: u64,
}

/// A table of which all is known that its rows are read by.
struct Body<'a> {
    table: &'a Table<'a>,
    trailer: &'a Trailer,
    spellings: &'a Spellings,
}

pub fn read(reader: &Reader<'_>, mut collect: impl FnMut(Block) -> Result<()>) -> Result<FileRead> {
    let table = match Table::open(reader)? {
        Ok(table) => table,
        Err(refusals) => return Ok(Err(refusals)),
    };
    let trailer = Trailer::find(&table, &Tail::read(reader.file, table.start, &table.header.dialect)?);
    let mut spellings = Spellings::survey(&table, table.chunks(trailer.body_end)?)?;
    if !spellings.refusals.is_empty() {
        return Ok(Err(spellings.refusals));
    }
    let mut findings = std::mem::take(&mut spellings.warnings);

    let body = Body { table: &table, trailer: &trailer, spellings: &spellings };
    let mut observed = Observed::new(reader.contract.columns.len(), table.layout.start.1);
    let work = |chunk: Result<Chunk>, emit: &mut dyn FnMut(_) -> bool| {
        _ = emit(chunk.and_then(|chunk| body.block(&chunk)));
    };
    parallel::in_order(reader.threads, table.chunks(trailer.body_end)?, work, |read: Result<_>| {
        let (block, in_block) = read?;
        observed.merge(in_block);
        collect(block)
    })?;

    findings.extend(observed.doubts.refusal(&table));
    findings.extend(trailer.judge(&body, &observed));
    findings.extend(table.warnings(&observed));
    if findings.iter().any(Finding::is_error) {
        findings.retain(Finding::is_error);
        return Ok(Err(findings));
    }
    Ok(Ok(Read { how: table.describe(&observed), warnings: findings }))
}

impl<'a> Table<'a> {
    fn open(reader: &'a Reader<'a>) -> Result<Result<Self, Vec<Finding>>> {
        let mut bytes = Vec::new();
        fs_err::File::open(&reader.file.path)?.take(HEADER_SEARCH_BYTES).read_to_end(&mut bytes)?;
        let unmarked = bytes.strip_prefix(UTF_8_MARK).unwrap_or(&bytes);
        Ok(Self::beginning_with(reader, unmarked, bytes.len() - unmarked.len()))
    }

    fn beginning_with(reader: &'a Reader<'a>, bytes: &[u8], offset: usize) -> Result<Self, Vec<Finding>> {
        let header = Header::find(reader, bytes).map_err(|refusal| vec![*refusal])?;
        let text = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let layout = Layout::of(reader, &header, text)?;
        let table = Self { reader, start: (offset + layout.start.0) as u64, header, layout };
        match table.header.titles.iter().find(|title| table.could_be_row(&title.fields)) {
            None => Ok(table),
            Some(title) => {
                let hint = format!(
                    "if it is a row, send the file with its header first; if it is a title, state `headerRows: [{}]` \
                     in the contract's customProperties",
                    table.header.line
                );
                Err(vec![
                    reader.finding(Check::Format, title.line, "a whole record stands above the header").hint(hint),
                ])
            }
        }
    }

    fn chunks(&self, end: u64) -> Result<Chunks<'_, Take<fs_err::File>>> {
        let mut file = fs_err::File::open(&self.reader.file.path)?;
        file.seek(SeekFrom::Start(self.start))?;
        let rows = file.take(end.saturating_sub(self.start));
        Ok(Chunks::new(rows, &self.header.dialect, self.layout.start.1, self.reader.limits))
    }

    fn warnings(&self, observed: &Observed) -> Vec<Finding> {
        let mut warnings = Vec::new();
        if !self.header.titles.is_empty() {
            let titles = text::counted(self.header.titles.len(), "line");
            let hint = format!("state `headerRows: [{}]` in the contract's customProperties", self.header.line);
            let warning = Finding::warning(Check::Format, format!("{titles} above the header did not count as data"));
            warnings.push(warning.on_line(self.header.line).hint(hint));
        }
        let contract = self.reader.contract;
        let allows_null_rows = self.reader.columns_in_file().all(|(_, column)| !column.required);
        if let Some(line) = observed.first_blank_line
            && allows_null_rows
            && contract.reading.skip_blank_rows.is_none()
            && !self.reader.is_sheet()
        {
            let problem =
                format!("{} without a value did not count as data", text::counted(observed.blank_rows, "line"));
            let hint =
                "state `skipBlankRows` in the contract's customProperties: false if such a line is a row of nulls";
            warnings.push(Finding::warning(Check::Format, problem).on_line(line).hint(hint));
        }
        warnings
    }

    fn describe(&self, observed: &Observed) -> String {
        let dialect = &self.header.dialect;
        let spaces = if dialect.is_spaced { " and a space" } else { "" };
        let mut how = if self.reader.is_sheet() {
            "a sheet".to_owned()
        } else if dialect.fixed.is_some() {
            "text of fixed widths".to_owned()
        } else {
            format!("CSV, split at '{}'{spaces}", dialect.delimiter.escape_debug())
        };
        if let Some(preset) = self.reader.contract.reading.preset.filter(|_| !self.reader.is_sheet()) {
            how += &format!(", as {preset} writes it");
        }
        for (count, noun) in [(observed.blank_rows, "blank row"), (observed.comments, "comment line")] {
            if count > 0 {
                how += &format!(", {} skipped", text::counted(count, noun));
            }
        }
        how
    }
}

fn not_utf8(reader: &Reader<'_>, line: u64) -> Finding {
    reader.finding(Check::Format, line, "this line is not UTF-8 text").hint(crate::format::STATE_ENCODING)
}
