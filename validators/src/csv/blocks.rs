//! Converts one chunk of records into one block of typed rows.
//!
//! A chunk that is regular throughout is split into a [`Grid`] and converted a column at a time.
//! Any other chunk is read record by record, which is slower but can say what is wrong.

use icelock_base::{Check, Finding, Result};
use icelock_contracts::{Column, ColumnType};

use super::cells::needs_cell_checks;
use super::chunks::Chunk;
use super::dialect_evidence::DialectEvidence;
use super::fast_columns::PlainColumn;
use super::grid::Grid;
use super::layout::Slot;
use super::records::{Fault, Field, Record, Records, all_blank, too_wide};
use super::sum::Sum;
use super::{Body, Table, not_utf8};
use crate::block::Block;
use crate::builder::{ColumnBuilder, TypedColumn};
use crate::format::UTF_8_MARK;
use crate::overlong_record;
use crate::tally::Kind;

/// What the blocks show about their file as a whole.
pub struct Observations {
    pub rows: u64,
    /// Whether some record or value could not be read, in which case the counts and sums mean
    /// nothing.
    pub is_incomplete: bool,
    /// The number of the line after the last chunk's last line end.
    pub end_line: u64,
    pub blank_rows: u64,
    pub first_blank_line: Option<u64>,
    pub comments: u64,
    /// One sum for each column. Only the columns that the trailer needs are added up.
    pub sums: Vec<Sum>,
    pub dialect_evidence: DialectEvidence,
}

/// Typed columns in the contract's order, with `None` for those that only the file's folder gives.
type Columns = Vec<Option<TypedColumn>>;

impl Observations {
    pub fn new(columns: usize, end_line: u64) -> Self {
        Self {
            rows: 0,
            is_incomplete: false,
            end_line,
            blank_rows: 0,
            first_blank_line: None,
            comments: 0,
            sums: vec![Sum::default(); columns],
            dialect_evidence: DialectEvidence::new(columns),
        }
    }

    /// Adds the observations of the next block.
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
        self.dialect_evidence.merge(later.dialect_evidence);
    }
}

impl Body<'_> {
    /// Converts and checks one chunk.
    pub(super) fn read_block(&self, chunk: &Chunk) -> Result<(Block, Observations)> {
        let Table { reader, header, .. } = self.table;
        let mut observed =
            Observations::new(reader.contract.columns.len(), chunk.line + chunk.lines);

        let block = if chunk.is_overlong {
            Block::refused(self.overlong_finding(chunk.line))
        } else {
            match str::from_utf8(&chunk.bytes) {
                Ok(text) => self.read_rows(text, chunk, &mut observed)?,
                Err(error) => {
                    let line = chunk.line
                        + header
                            .dialect
                            .count_lines(&chunk.bytes[..error.valid_up_to()]);
                    Block::refused(not_utf8(reader, line))
                }
            }
        };

        observed.rows = block.tally.rows;
        observed.is_incomplete = block.tally.is_incomplete();
        Ok((block, observed))
    }

    fn read_rows(&self, text: &str, chunk: &Chunk, observed: &mut Observations) -> Result<Block> {
        let reader = self.table.reader;
        let mut block = Block {
            source_bytes: text.len() as u64,
            ..Block::default()
        };
        let (columns, has_unescaped) = match self.split_into_grid(text, chunk) {
            Some(grid) => {
                block.lines.extend(chunk.line..chunk.line + chunk.lines);
                (self.read_by_column(&grid, &mut block, observed)?, false)
            }
            None => self.read_by_record(text, chunk, &mut block, observed)?,
        };
        let columns = reader.with_partitions(columns, &mut block)?;

        for &position in &self.trailer.summed_columns {
            observed.sums[position] = Sum::of(&columns[position].array)?;
        }

        // Escapes hide text from a scan of the raw file.
        if reader.has_encoded_cells() || has_unescaped {
            reader.screen_cells(&columns, &mut block);
        }
        reader.check_records(&columns, &mut block)?;
        reader.check(columns, block)
    }

    /// Returns `None` unless the chunk is standard CSV in which no record might have to be skipped
    /// or refused.
    fn split_into_grid<'t>(&self, text: &'t str, chunk: &Chunk) -> Option<Grid<'t>> {
        if self.needs_record_reader(text, chunk) {
            return None;
        }

        let Table {
            reader,
            header,
            layout,
            ..
        } = self.table;
        let width = layout.slots.len();
        let delimiter = header.dialect.standard_delimiter_for(text.as_bytes())?;
        let grid = Grid::split(text, delimiter, chunk.lines as usize, width)?;

        let last_name = header.names.as_ref().and_then(|names| names.last());
        let field_bytes =
            |row, field_index| &grid.text.as_bytes()[grid.span(row, field_index).range];
        for row in 0..grid.rows {
            if grid.row_length(row) as u64 > reader.limits.record_size {
                return None;
            }
            // Such a row may be a repeated header.
            if last_name.is_some_and(|name| {
                ends_with_ignoring_case(field_bytes(row, width - 1), name.as_bytes())
            }) {
                return None;
            }
            let is_blank =
                (0..width).all(|field_index| field_bytes(row, field_index).trim_ascii().is_empty());
            if is_blank {
                return None;
            }
        }
        Some(grid)
    }

    /// Returns whether the file or the chunk has something that only the record-by-record reader
    /// handles.
    fn needs_record_reader(&self, text: &str, chunk: &Chunk) -> bool {
        let Table {
            reader,
            header,
            layout,
            ..
        } = self.table;
        let dialect = &header.dialect;
        let has_special_format = reader.is_sheet()
            || reader.file.is_escaped
            || dialect.is_spaced
            || dialect.newline != b'\n'
            || dialect.null_sequence.is_some()
            || layout.slots.contains(&Slot::Unnamed);
        if has_special_format {
            return true;
        }

        let lines = chunk.line..=chunk.line + chunk.lines;
        let may_join_files =
            header.names.is_none() && memchr::memmem::find(text.as_bytes(), UTF_8_MARK).is_some();
        let has_comment_row = reader
            .contract
            .reading
            .comment_rows
            .iter()
            .any(|line| lines.contains(line));
        if may_join_files || has_comment_row {
            return true;
        }

        self.table.quoting_is_uncertain() && memchr::memchr(b'"', text.as_bytes()).is_some()
    }

    fn read_by_column(
        &self,
        grid: &Grid<'_>,
        block: &mut Block,
        observed: &mut Observations,
    ) -> Result<Columns> {
        let columns = &self.table.reader.contract.columns;
        let mut typed = Columns::new();
        typed.resize_with(columns.len(), || None);

        for (field_index, slot) in self.table.layout.slots.iter().enumerate() {
            let Slot::Column(position) = *slot else {
                continue;
            };
            if let Some(plain) = self.read_plain_column(grid, field_index, position) {
                typed[position] = Some(plain);
                continue;
            }

            let mut builder = ColumnBuilder::new(&columns[position], grid.rows);
            let evidence = &mut observed.dialect_evidence;
            for row in 0..grid.rows {
                let field = grid.field(row, field_index);
                self.push_field(
                    &mut builder,
                    position,
                    &field,
                    block.lines[row],
                    &mut block.tally,
                    evidence,
                );
            }
            typed[position] = Some(builder.finish()?);
        }
        Ok(typed)
    }

    /// Converts a whole column at once. Returns `None` if its values must be converted one by one.
    fn read_plain_column(
        &self,
        grid: &Grid<'_>,
        field_index: usize,
        position: usize,
    ) -> Option<TypedColumn> {
        let column: &Column = &self.table.reader.contract.columns[position];
        let null_tokens = &column.notation.null_tokens;
        if self.spellings.by_column[position].is_some()
            || null_tokens
                .iter()
                .any(|token| column.is_ambiguous_null(token))
        {
            return None;
        }

        let array = PlainColumn {
            grid,
            in_file: field_index,
            null_tokens,
        }
        .read(column)?;
        if column.kind == ColumnType::String && needs_cell_checks(&array) {
            return None;
        }
        Some(TypedColumn {
            array,
            misfits: Vec::new(),
        })
    }

    /// Returns the typed columns, and whether some value had escapes.
    fn read_by_record(
        &self,
        text: &str,
        chunk: &Chunk,
        block: &mut Block,
        observed: &mut Observations,
    ) -> Result<(Columns, bool)> {
        let Table {
            reader,
            header,
            layout,
            ..
        } = self.table;
        let columns = &reader.contract.columns;
        let expected_rows =
            (chunk.lines as usize + 1).min(text.len() / layout.slots.len().max(1) + 1);
        let mut builders = Vec::from_iter(
            columns
                .iter()
                .map(|column| ColumnBuilder::new(column, expected_rows)),
        );

        let mut records =
            Records::new(text, &header.dialect, chunk.line).with_limits(reader.limits);
        let mut fields = Vec::with_capacity(layout.slots.len());
        while let Some(record) = records.next(&mut fields) {
            if self.skip_comment_or_blank(&record, &fields, block, observed) {
                continue;
            }
            if let Some(refusal) = self.check_record(&record, &fields, chunk) {
                let kind = Kind::Unreadable(refusal.check);
                block.tally.note(kind, || {
                    refusal.in_file(&reader.file.name).on_line(record.line)
                });
                continue;
            }

            block.lines.push(record.line);
            fields.resize_with(layout.slots.len().max(fields.len()), Field::default);
            let evidence = &mut observed.dialect_evidence;
            for (field, position) in layout.cells(&fields) {
                self.push_field(
                    &mut builders[position],
                    position,
                    field,
                    record.line,
                    &mut block.tally,
                    evidence,
                );
            }
        }

        let mut typed = Columns::with_capacity(builders.len());
        for (position, builder) in builders.into_iter().enumerate() {
            if layout.slots.contains(&Slot::Column(position)) {
                typed.push(Some(builder.finish()?));
            } else {
                typed.push(None);
            }
        }
        Ok((typed, records.has_unescaped))
    }

    /// Returns whether the record is skipped as a comment or a blank line. Comments and blank rows
    /// are counted.
    fn skip_comment_or_blank(
        &self,
        record: &Record<'_>,
        fields: &[Field<'_>],
        block: &mut Block,
        observed: &mut Observations,
    ) -> bool {
        let Table { reader, layout, .. } = self.table;
        if record.is_too_wide || record.fault == Some(Fault::UnclosedQuote) {
            return false;
        }

        if record.is_comment || self.is_in_comment_rows(record) {
            observed.comments += 1;
            self.warn_if_comment_is_row(record, fields, block);
            return true;
        }

        if record.fault.is_some() || !all_blank(fields) {
            return false;
        }
        // A blank line that does not have the header's shape cannot be a row of nulls, so it is not
        // counted.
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

    /// Returns whether the contract's `commentRows` lists the record. Except in a sheet, that
    /// setting does not skip a record that spans several lines.
    #[inline]
    fn is_in_comment_rows(&self, record: &Record<'_>) -> bool {
        let reader = self.table.reader;
        let comment_rows = &reader.contract.reading.comment_rows;
        if comment_rows.is_empty() {
            return false;
        }

        let is_one_line = reader.is_sheet() || !record.raw.contains(['\r', '\n']);
        is_one_line && comment_rows.binary_search(&record.line).is_ok()
    }

    fn warn_if_comment_is_row(&self, record: &Record<'_>, fields: &[Field<'_>], block: &mut Block) {
        let (setting, is_row) = if record.is_comment {
            ("commentChar", self.table.is_row_in_comment(record.raw))
        } else {
            ("commentRows", self.table.reads_as_typed_row(fields))
        };
        if is_row {
            let warning = Finding::warning(
                Check::Format,
                format!("this line reads as a row, and `{setting}` skips it"),
            );
            block.tally.note(Kind::SkippedRow, || {
                warning
                    .in_file(&self.table.reader.file.name)
                    .on_line(record.line)
            });
        }
    }

    /// Returns the reason why the record cannot be read as a row, if there is one.
    fn check_record(
        &self,
        record: &Record<'_>,
        fields: &[Field<'_>],
        chunk: &Chunk,
    ) -> Option<Finding> {
        let Table {
            reader,
            header,
            layout,
            ..
        } = self.table;
        if record.is_too_wide {
            return Some(too_wide(reader.limits));
        }
        if record.raw.len() as u64 > reader.limits.record_size {
            return Some(self.overlong_finding(record.line));
        }
        if let Some(fault) = record.fault {
            return Some(fault.finding());
        }

        if !layout.fits(fields, reader.is_sheet()) {
            let (problem, mut hint) =
                layout.describe_mismatch(fields, header.names.is_some(), reader.is_sheet());
            let is_near_end_of_file = chunk.is_last && record.line + 3 > chunk.line + chunk.lines;
            if is_near_end_of_file && fields.len() < layout.slots.len() {
                hint = "if the file was cut short, have it sent again; if this line is a \
                     trailer, describe it with `trailerPattern` or `trailerRows` in the \
                     contract's customProperties";
            }
            return Some(Finding::error(Check::Format, problem).hint(hint));
        }

        if header.names.is_none()
            && reader.contract.reading.preset.is_none()
            && record.raw.starts_with('\u{feff}')
        {
            let refusal = Finding::error(
                Check::Format,
                "a byte-order mark shows that another file begins on this line",
            );
            return Some(refusal.hint("send joined files one by one"));
        }
        if self.repeats_header(fields) {
            let refusal = Finding::error(Check::Format, "this line repeats the header");
            return Some(refusal.hint("send joined files one by one"));
        }

        self.table
            .check_swallowed_rows(record)
            .or_else(|| self.table.check_truncated_number(record, fields))
    }

    /// Returns whether the fields are the header's names. A record with one field never counts,
    /// because a value may well equal its column's name.
    #[inline]
    fn repeats_header(&self, fields: &[Field<'_>]) -> bool {
        let is_name = |(field, name): (&Field<'_>, &String)| {
            field
                .text
                .trim_start_matches('\u{feff}')
                .eq_ignore_ascii_case(name)
        };
        let names = self.table.header.names.as_ref();
        fields.len() > 1 && names.is_some_and(|names| fields.iter().zip(names).rev().all(is_name))
    }

    fn overlong_finding(&self, line: u64) -> Finding {
        let reader = self.table.reader;
        overlong_record(reader.limits.record_size)
            .in_file(&reader.file.name)
            .on_line(line)
    }
}

/// Returns whether `text` ends with `suffix`, ignoring ASCII case.
#[inline]
fn ends_with_ignoring_case(text: &[u8], suffix: &[u8]) -> bool {
    // Comparing the last byte nearly always gives the answer, and saves a call.
    if let Some(found) = text.last()
        && let Some(expected) = suffix.last()
        && !found.eq_ignore_ascii_case(expected)
    {
        return false;
    }
    let Some(start) = text.len().checked_sub(suffix.len()) else {
        return false;
    };
    text[start..].eq_ignore_ascii_case(suffix)
}
