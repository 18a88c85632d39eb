//! One chunk of records into one block of typed rows.

use icelock_contracts::{Column, ColumnType};
use icelock_trust::{Check, Finding, Result};

use super::cells::needs_care;
use super::chunks::Chunk;
use super::doubts::Doubts;
use super::grid::Grid;
use super::layout::Slot;
use super::plain::PlainColumn;
use super::records::{Fault, Field, Record, Records, is_empty, too_wide};
use super::sum::Sum;
use super::{Body, Table, not_utf8};
use crate::block::Block;
use crate::builder::{ColumnBuilder, Typed};
use crate::format::UTF_8_MARK;
use crate::overlong_record;
use crate::tally::Kind;

/// What the blocks show of their file as a whole.
pub struct Observed {
    pub rows: u64,
    /// Some record or value could not be read, so counts and sums say nothing.
    pub is_incomplete: bool,
    /// The line after the last chunk's last line end.
    pub end_line: u64,
    pub blank_rows: u64,
    pub first_blank_line: Option<u64>,
    pub comments: u64,
    /// For each column. Only those that the trailer needs are summed.
    pub sums: Vec<Sum>,
    pub doubts: Doubts,
}

/// Typed columns in the contract's order, with `None` for those that only the file's folder gives.
type Columns = Vec<Option<Typed>>;

impl Observed {
    pub fn new(columns: usize, end_line: u64) -> Self {
        Self {
            rows: 0,
            is_incomplete: false,
            end_line,
            blank_rows: 0,
            first_blank_line: None,
            comments: 0,
            sums: vec![Sum::default(); columns],
            doubts: Doubts::new(columns),
        }
    }

    pub fn merge(&mut self, later: Self) {
        self.rows += later.rows;
        self.is_incomplete |= later.is_incomplete;
        self.end_line = later.end_line;
        self.blank_rows += later.blank_rows;
        self.first_blank_line = self.first_blank_line.or(later.first_blank_line);
        self.comments += later.comments;
        for (sum, later) in self.sums.iter_mut().zip(later.sums) {
            sum.add(later);
        }
        self.doubts.merge(later.doubts);
    }
}

impl Body<'_> {
    pub(super) fn block(&self, chunk: &Chunk) -> Result<(Block, Observed)> {
        let Table { reader, header, .. } = self.table;
        let mut observed = Observed::new(reader.contract.columns.len(), chunk.line + chunk.lines);
        let block = match str::from_utf8(&chunk.bytes) {
            _ if chunk.is_overlong => Block::refused(self.overlong(chunk.line)),
            Ok(text) => self.rows(text, chunk, &mut observed)?,
            Err(error) => {
                let line = chunk.line + header.dialect.count_lines(&chunk.bytes[..error.valid_up_to()]);
                Block::refused(not_utf8(reader, line))
            }
        };
        observed.rows = block.tally.rows;
        observed.is_incomplete = block.tally.is_incomplete();
        Ok((block, observed))
    }

    fn rows(&self, text: &str, chunk: &Chunk, observed: &mut Observed) -> Result<Block> {
        let reader = self.table.reader;
        let mut block = Block { source_bytes: text.len() as u64, ..Block::default() };
        let (columns, has_unescaped) = match self.grid(text, chunk) {
            Some(grid) => {
                block.lines.extend(chunk.line..chunk.line + chunk.lines);
                (self.by_column(&grid, &mut block, observed)?, false)
            }
            None => self.by_record(text, chunk, &mut block, observed)?,
        };
        let columns = reader.with_partitions(columns, &mut block)?;
        for &position in &self.trailer.summed {
            observed.sums[position] = Sum::of(&columns[position].array)?;
        }
        // Escapes hide text from a scan of the raw file.
        if reader.has_encoded_cells() || has_unescaped {
            reader.screen_cells(&columns, &mut block);
        }
        reader.check_records(&columns, &mut block)?;
        reader.check(columns, block)
    }

    /// `None` unless the chunk is standard CSV in which no record could be one to skip or to refuse.
    fn grid<'t>(&self, text: &'t str, chunk: &Chunk) -> Option<Grid<'t>> {
        let Table { reader, header, layout, .. } = self.table;
        let dialect = &header.dialect;
        let lines = chunk.line..=chunk.line + chunk.lines;
        let needs_records = reader.is_sheet()
            || reader.file.is_escaped
            || dialect.is_spaced
            || dialect.newline != b'\n'
            || dialect.null_sequence.is_some()
            || layout.slots.contains(&Slot::Unnamed)
            || (header.names.is_none() && memchr::memmem::find(text.as_bytes(), UTF_8_MARK).is_some())
            || reader.contract.reading.comment_rows.iter().any(|line| lines.contains(line))
            || (self.table.watches_quotes() && memchr::memchr(b'"', text.as_bytes()).is_some());
        if needs_records {
            return None;
        }
        let width = layout.slots.len();
        let grid = Grid::of(text, dialect.standard_delimiter_for(text.as_bytes())?, chunk.lines as usize, width)?;
        let last_name = header.names.as_ref().and_then(|names| names.last());
        let bytes = |row, in_file| &grid.text.as_bytes()[grid.span(row, in_file).range];
        // The last byte nearly always tells, and saves a call.
        let ends_like_header = |last: &[u8]| {
            last_name.map(String::as_bytes).is_some_and(|name| {
                name.last().is_none_or(|byte| last.last().is_some_and(|own| own.eq_ignore_ascii_case(byte)))
                    && last.get(last.len().wrapping_sub(name.len())..).is_some_and(|end| end.eq_ignore_ascii_case(name))
            })
        };
        let is_row = |row| {
            grid.length_of(row) as u64 <= reader.limits.record_size
                && !ends_like_header(bytes(row, width - 1))
                && (0..width).any(|in_file| !bytes(row, in_file).trim_ascii().is_empty())
        };
        (0..grid.rows).all(is_row).then_some(grid)
    }

    fn by_column(&self, grid: &Grid<'_>, block: &mut Block, observed: &mut Observed) -> Result<Columns> {
        let columns = &self.table.reader.contract.columns;
        let mut typed = Vec::from_iter(columns.iter().map(|_| None));
        for (in_file, slot) in self.table.layout.slots.iter().enumerate() {
            let Slot::Column(position) = *slot else { continue };
            typed[position] = self.plain_column(grid, in_file, position);
            if typed[position].is_none() {
                let mut builder = ColumnBuilder::new(&columns[position], grid.rows);
                for row in 0..grid.rows {
                    let field = grid.field(row, in_file);
                    self.push(&mut builder, position, &field, block.lines[row], &mut block.tally, &mut observed.doubts);
                }
                typed[position] = Some(builder.finish()?);
            }
        }
        Ok(typed)
    }

    fn plain_column(&self, grid: &Grid<'_>, in_file: usize, position: usize) -> Option<Typed> {
        let column: &Column = &self.table.reader.contract.columns[position];
        let null_tokens = &column.notation.null_tokens;
        if self.spellings.of_column[position].is_some()
            || null_tokens.iter().any(|token| column.is_doubtful_null(token))
        {
            return None;
        }
        let array = PlainColumn { grid, in_file, null_tokens }.read(column)?;
        if column.kind == ColumnType::String && needs_care(&array) {
            return None;
        }
        Some(Typed { array, misfits: Vec::new() })
    }

    /// Also returns whether some value had escapes.
    fn by_record(
        &self,
        text: &str,
        chunk: &Chunk,
        block: &mut Block,
        observed: &mut Observed,
    ) -> Result<(Columns, bool)> {
        let Table { reader, header, layout, .. } = self.table;
        let columns = &reader.contract.columns;
        let expected_rows = (chunk.lines as usize + 1).min(text.len() / layout.slots.len().max(1) + 1);
        let mut builders = Vec::from_iter(columns.iter().map(|column| ColumnBuilder::new(column, expected_rows)));
        let mut records = Records::new(text, &header.dialect, chunk.line).within(reader.limits);
        let mut fields = Vec::with_capacity(layout.slots.len());
        while let Some(record) = records.next(&mut fields) {
            if self.skips(&record, &fields, block, observed) {
                continue;
            }
            if let Some(refusal) = self.refusal_of(&record, &fields, chunk) {
                block
                    .tally
                    .note(Kind::Unreadable(refusal.check), || refusal.in_file(&reader.file.name).on_line(record.line));
                continue;
            }
            block.lines.push(record.line);
            fields.resize_with(layout.slots.len().max(fields.len()), Field::default);
            for (field, position) in layout.cells(&fields) {
                self.push(
                    &mut builders[position],
                    position,
                    field,
                    record.line,
                    &mut block.tally,
                    &mut observed.doubts,
                );
            }
        }
        let finish = |(position, builder): (usize, ColumnBuilder<'_>)| {
            layout.slots.contains(&Slot::Column(position)).then(|| builder.finish()).transpose()
        };
        Ok((builders.into_iter().enumerate().map(finish).collect::<Result<_>>()?, records.has_unescaped))
    }

    /// Whether the record is a comment or a blank, which are counted.
    fn skips(&self, record: &Record<'_>, fields: &[Field<'_>], block: &mut Block, observed: &mut Observed) -> bool {
        let Table { reader, layout, .. } = self.table;
        if record.is_too_wide || record.fault == Some(Fault::UnclosedQuote) {
            return false;
        }
        let is_listed = || {
            let is_one_line = reader.is_sheet() || !record.written.contains(['\r', '\n']);
            is_one_line && reader.contract.reading.comment_rows.binary_search(&record.line).is_ok()
        };
        if record.is_comment || (!reader.contract.reading.comment_rows.is_empty() && is_listed()) {
            observed.comments += 1;
            let (setting, is_row) = match record.is_comment {
                true => ("commentChar", self.table.is_row_in_comment(record.written)),
                false => ("commentRows", self.table.reads_as_typed_row(fields)),
            };
            if is_row {
                let warning =
                    Finding::warning(Check::Format, format!("this line reads as a row, and `{setting}` skips it"));
                block.tally.note(Kind::SkippedRow, || warning.in_file(&reader.file.name).on_line(record.line));
            }
            return true;
        }
        if record.fault.is_some() || !is_empty(fields) {
            return false;
        }
        if !layout.fits(fields, reader.is_sheet()) {
            return true;
        }
        if !self.table.is_blank_row(fields) {
            return false;
        }
        observed.blank_rows += 1;
        observed.first_blank_line.get_or_insert(record.line);
        true
    }

    fn refusal_of(&self, record: &Record<'_>, fields: &[Field<'_>], chunk: &Chunk) -> Option<Finding> {
        let Table { reader, header, layout, .. } = self.table;
        if record.is_too_wide {
            return Some(too_wide(reader.limits));
        }
        if record.written.len() as u64 > reader.limits.record_size {
            return Some(self.overlong(record.line));
        }
        if let Some(fault) = record.fault {
            return Some(fault.finding());
        }
        if !layout.fits(fields, reader.is_sheet()) {
            let (problem, mut hint) = layout.misfit(fields, header.names.is_some(), reader.is_sheet());
            if chunk.is_last && record.line + 3 > chunk.line + chunk.lines && fields.len() < layout.slots.len() {
                hint = "if the file was cut short, have it sent again; if this line is a trailer, describe it with \
                        `trailerPattern` or `trailerRows` in the contract's customProperties";
            }
            return Some(Finding::error(Check::Format, problem).hint(hint));
        }
        if header.names.is_none() && reader.contract.reading.preset.is_none() && record.written.starts_with('\u{feff}')
        {
            let refusal =
                Finding::error(Check::Format, "a byte-order mark shows that another file begins on this line");
            return Some(refusal.hint("send joined files one by one"));
        }
        if self.repeats_header(fields) {
            return Some(
                Finding::error(Check::Format, "this line repeats the header").hint("send joined files one by one"),
            );
        }
        self.table.swallowed_rows(record).or_else(|| self.table.cut_number(record, fields))
    }

    /// With one column, a value may well equal the column's name.
    #[inline]
    fn repeats_header(&self, fields: &[Field<'_>]) -> bool {
        let is_name =
            |(field, name): (&Field<'_>, &String)| field.text.trim_start_matches('\u{feff}').eq_ignore_ascii_case(name);
        let names = self.table.header.names.as_ref();
        fields.len() > 1 && names.is_some_and(|names| fields.iter().zip(names).rev().all(is_name))
    }

    fn overlong(&self, line: u64) -> Finding {
        let reader = self.table.reader;
        overlong_record(reader.limits.record_size).in_file(&reader.file.name).on_line(line)
    }
}
