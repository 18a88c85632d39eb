//! Decides whether a title, a comment, a blank line or a trailer resembles a row, so that no row is
//! skipped unnoticed.

use icelock_contracts::ColumnType;

use super::Table;
use super::dialect::Dialect;
use super::layout::Slot;
use super::records::{Field, all_blank, split_line};
use super::spelling::{fits_some_spelling, with_leading_minus};
use crate::sheet_cell::SheetCell;

impl Table<'_> {
    /// Returns whether a record that fits the header, and has only blank fields, is to be skipped.
    pub(super) fn is_blank_row(&self, fields: &[Field<'_>]) -> bool {
        if !self.skips_blank_rows() {
            return false;
        }

        // A writer that quotes an empty value means a row, unless the contract allows no row
        // without values.
        let is_deliberate = fields.iter().any(|field| field.is_quoted)
            && self.reader.contract.reading.skip_blank_rows.is_none()
            && self
                .reader
                .columns_in_file()
                .all(|(_, column)| !column.required);
        if is_deliberate {
            return false;
        }

        let columns = &self.reader.contract.columns;
        let has_no_value = |(field, position): (&Field<'_>, usize)| {
            self.is_null(field, &columns[position])
                || (field.text.is_empty() && !field.is_quoted)
                || self.typed_cell(field) == Some(SheetCell::Covered)
        };
        self.layout.cells(fields).all(has_no_value)
    }

    /// Returns whether blank rows are skipped. By default they are not in a database's export,
    /// because a database writes no line that is not a row.
    pub(super) fn skips_blank_rows(&self) -> bool {
        let reading = &self.reader.contract.reading;
        self.reader.is_sheet() || reading.skip_blank_rows.unwrap_or(reading.preset.is_none())
    }

    /// Returns whether a record above the header is more than a title. A title is one text, or a
    /// few words and a date.
    pub(super) fn could_be_row(&self, fields: &[Field<'_>]) -> bool {
        if !self.layout.fits(fields, self.reader.is_sheet()) {
            return false;
        }

        let width = self
            .layout
            .slots
            .iter()
            .filter(|slot| matches!(slot, Slot::Column(_)))
            .count();
        let filled = self.layout.filled_cells(fields).count();
        match filled {
            0 => false,
            1 if width == 1 => self.reads_as_row(fields),
            1 => self.reads_as_typed_row(fields),
            _ => filled * 2 > width || self.reads_as_row(fields),
        }
    }

    /// Returns whether the record has the header's shape, and each value fits its column in some
    /// spelling.
    pub(super) fn reads_as_row(&self, fields: &[Field<'_>]) -> bool {
        if !self.layout.fits(fields, self.reader.is_sheet()) || all_blank(fields) {
            return false;
        }
        self.layout
            .cells(fields)
            .all(|(field, position)| self.fits_column(field, position))
    }

    fn fits_column(&self, field: &Field<'_>, position: usize) -> bool {
        let column = &self.reader.contract.columns[position];
        if self.is_null(field, column) {
            return !column.required;
        }
        if column.kind.is_nested() || column.kind.is_bytes() {
            return true;
        }

        let text = self.displayed_text(field);
        if column.read(text).is_ok() || column.read_standard(text).is_ok() {
            return true;
        }
        let signed = with_leading_minus(text.trim(), true, true);
        fits_some_spelling(&signed, column.kind)
    }

    /// Returns whether a comment line would be a row if it were not taken as a comment.
    pub(super) fn is_row_in_comment(&self, line: &str) -> bool {
        let without_comments = Dialect {
            comment_prefixes: Vec::new(),
            ..self.header.dialect.clone()
        };
        split_line(line, &without_comments, self.reader.limits)
            .is_some_and(|fields| self.reads_as_typed_row(&fields))
    }

    /// Returns whether a record could be a row that was cut or damaged. A sentence by itself is a
    /// note.
    pub(super) fn begins_like_row(&self, fields: &[Field<'_>]) -> bool {
        let mut filled = self.layout.filled_cells(fields);
        let Some((first, position)) = filled.next() else {
            return false;
        };

        let is_text = self.reader.contract.columns[position].kind == ColumnType::String;
        let is_sentence = is_text && filled.next().is_none() && first.text.trim().contains(' ');
        !is_sentence && self.fits_column(first, position)
    }

    /// Returns whether the record reads as a row and has a value in a column that is not text.
    /// Anything fits a text column, so only such a value shows that a record is a row.
    pub(super) fn reads_as_typed_row(&self, fields: &[Field<'_>]) -> bool {
        let columns = &self.reader.contract.columns;
        let has_typed_value = self
            .layout
            .filled_cells(fields)
            .any(|(_, position)| columns[position].kind != ColumnType::String);
        has_typed_value && self.reads_as_row(fields)
    }
}
