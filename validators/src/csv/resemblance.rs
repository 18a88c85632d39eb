//! Whether a record resembles a row, where it stands as a title, a comment, a blank or a trailer.

use icelock_contracts::ColumnType;

use super::Table;
use super::dialect::Dialect;
use super::records::{Field, is_empty, split_line};
use super::spelling::{Spelling, with_leading_minus};
use crate::sheet_cell::SheetCell;

impl Table<'_> {
    /// Whether a record that fits the header, and has nothing in it, is to be skipped.
    pub(super) fn is_blank_row(&self, fields: &[Field<'_>]) -> bool {
        let columns = &self.reader.contract.columns;
        if !self.skips_blank_rows() {
            return false;
        }
        // Whoever quotes an empty value means a row, unless no row could be without values.
        let is_deliberate = fields.iter().any(|field| field.is_quoted)
            && self.reader.contract.reading.skip_blank_rows.is_none()
            && self.reader.columns_in_file().all(|(_, column)| !column.required);
        let has_no_value = |(field, position): (&Field<'_>, usize)| {
            self.is_null(field, &columns[position])
                || (field.text.is_empty() && !field.is_quoted)
                || self.typed_cell(field) == Some(SheetCell::Covered)
        };
        !is_deliberate && self.layout.cells(fields).all(has_no_value)
    }

    /// A database writes no line that is not a row.
    pub(super) fn skips_blank_rows(&self) -> bool {
        let reading = &self.reader.contract.reading;
        self.reader.is_sheet() || reading.skip_blank_rows.unwrap_or(reading.preset.is_none())
    }

    /// Whether a record above the header is more than a title: a title is one text, or a few words and a date.
    pub(super) fn could_be_row(&self, fields: &[Field<'_>]) -> bool {
        let width = self.layout.cells(&vec![Field::default(); self.layout.slots.len()]).count();
        let filled = self.layout.cells(fields).filter(|(field, _)| !field.is_blank()).count();
        if !self.layout.fits(fields, self.reader.is_sheet()) {
            return false;
        }
        match filled {
            0 => false,
            1 if width == 1 => self.reads_as_row(fields),
            1 => self.reads_as_typed_row(fields),
            _ => filled * 2 > width || self.reads_as_row(fields),
        }
    }

    /// Whether the record has the header's shape, and each value fits its column in some spelling.
    pub(super) fn reads_as_row(&self, fields: &[Field<'_>]) -> bool {
        let fits = |(field, position)| self.fits_column(field, position);
        self.layout.fits(fields, self.reader.is_sheet()) && !is_empty(fields) && self.layout.cells(fields).all(fits)
    }

    fn fits_column(&self, field: &Field<'_>, position: usize) -> bool {
        let column = &self.reader.contract.columns[position];
        if self.is_null(field, column) {
            return !column.required;
        }
        let shown = self.typed_cell(field).map_or(&*field.text, SheetCell::shown);
        let signed = with_leading_minus(shown.trim(), true, true);
        let mut spellings = Spelling::rivals(column.kind).into_iter().flatten();
        column.kind.is_nested()
            || column.kind.is_bytes()
            || column.read(shown).or_else(|_| column.read_standard(shown)).is_ok()
            || spellings.any(|spelling| spelling.respell(&signed, column.kind).is_some())
    }

    /// Whether a comment line would be a row if it were none.
    pub(super) fn is_row_in_comment(&self, line: &str) -> bool {
        let plain = Dialect { comment_prefixes: Vec::new(), ..self.header.dialect.clone() };
        split_line(line, &plain, self.reader.limits).is_some_and(|fields| self.reads_as_typed_row(&fields))
    }

    /// Whether a record could be a row that was cut or damaged. A sentence by itself is a note.
    pub(super) fn begins_like_row(&self, fields: &[Field<'_>]) -> bool {
        let mut filled = self.layout.cells(fields).filter(|(field, _)| !field.is_blank());
        let Some((first, position)) = filled.next() else { return false };
        let is_text = self.reader.contract.columns[position].kind == ColumnType::String;
        let is_sentence = is_text && filled.next().is_none() && first.text.trim().contains(' ');
        !is_sentence && self.fits_column(first, position)
    }

    /// Any text fits a column of text, so only a value of another type shows that a record is a row.
    pub(super) fn reads_as_typed_row(&self, fields: &[Field<'_>]) -> bool {
        let is_typed = |(field, position): (&Field<'_>, usize)| {
            !field.is_blank() && self.reader.contract.columns[position].kind != ColumnType::String
        };
        self.layout.cells(fields).any(is_typed) && self.reads_as_row(fields)
    }
}
