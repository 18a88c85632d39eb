//! Reads a file for which there is no contract yet, so that one can be drafted.

use std::io::{Read, Seek, SeekFrom};

use icelock_base::{Check, Finding, Result};
use icelock_contracts::Preset;
use icelock_site::Limits;
use serde_json::json;

use super::chunks::Chunks;
use super::dialect::Dialect;
use super::dialect_candidates::separator_line;
use super::records::{Field, Records, all_blank, split_line, too_wide};
use super::tail::{Label, Line, Tail};
use super::{HEADER_SEARCH_BYTES, guesses, utf8_prefix};
use crate::sheet_cell::{COVERED, SheetCell};
use crate::{InputFile, Setting};

/// The greatest number of lines that are guessed to be a trailer.
const MAX_TRAILER_LINES: usize = 5;

/// A file whose dialect, header and trailer have been guessed.
pub struct Sample {
    /// The settings with which a contract reads the file in the same way.
    pub settings: Vec<Setting>,
    /// The name of each column. It is empty for a column that is not loaded.
    pub names: Vec<String>,
    pub delimiter: String,
    pub(super) dialect: Dialect,
    pub(super) is_sheet: bool,
    /// The offset at which the rows begin.
    pub(super) start: u64,
    /// The offset at which the rows end.
    pub(super) end: u64,
}

impl Sample {
    /// Guesses how the file is laid out. Returns a finding if it has no record.
    pub fn of(file: &InputFile, is_sheet: bool, limits: &Limits) -> Result<Result<Self, Finding>> {
        let mut bytes = Vec::new();
        fs_err::File::open(&file.path)?
            .take(HEADER_SEARCH_BYTES)
            .read_to_end(&mut bytes)?;

        let valid = utf8_prefix(&bytes);
        let without_bom = valid.trim_start_matches('\u{feff}');
        let (separator, text) = match separator_line(without_bom) {
            Some((separator, length)) => (Some(separator), &without_bom[length..]),
            None => (None, without_bom),
        };
        let first_line = if separator.is_some() { 2 } else { 1 };

        let Some(mut sample) = guesses::best(text, separator, first_line, is_sheet, limits) else {
            let refusal = Finding::error(Check::Format, "the file has no header line");
            return Ok(Err(refusal.hint("begin it with the names of its columns")));
        };
        sample.start += (valid.len() - text.len()) as u64;

        let tail = Tail::read(file, sample.start, &sample.dialect)?;
        sample.guess_trailer(&tail, limits);
        Ok(Ok(sample))
    }

    /// Calls `visit` with the names and each record's values, in which a null is the empty text.
    /// Adds the settings that the records call for. Returns a finding if a record has too many
    /// fields.
    pub fn for_each_record(
        &mut self,
        file: &InputFile,
        limits: &Limits,
        mut visit: impl FnMut(&[String], &[&str]),
    ) -> Result<Option<Finding>> {
        let mut source = fs_err::File::open(&file.path)?;
        source.seek(SeekFrom::Start(self.start))?;
        let rows = source.take(self.end.saturating_sub(self.start));

        let mut has_index = false;
        let mut has_merged_cells = false;
        for chunk in Chunks::new(rows, &self.dialect, 1, limits) {
            let chunk = chunk?;
            let text = String::from_utf8_lossy(&chunk.bytes);
            let mut records = Records::new(&text, &self.dialect, 1).with_limits(limits);
            let mut fields = Vec::new();
            while let Some(record) = records.next(&mut fields) {
                if record.is_too_wide {
                    return Ok(Some(too_wide(limits)));
                }
                if record.is_comment || (all_blank(&fields) && fields.len() != self.names.len()) {
                    continue;
                }

                let values = Vec::from_iter(fields.iter().map(|field| self.value(field)));
                has_index |= self.names[0].is_empty() && !values[0].trim().is_empty();
                has_merged_cells |=
                    self.is_sheet && fields.iter().any(|field| field.text == COVERED);
                visit(&self.names, &values);
            }
        }

        let ignores_columns = self
            .settings
            .iter()
            .any(|setting| setting.name == "ignoreColumns");
        if has_index && !ignores_columns {
            self.settings
                .push(Setting::new("ignoreColumns", json!([""])));
        }
        if has_merged_cells {
            self.settings.push(Setting::new("mergedCells", "repeat"));
        }
        Ok(None)
    }

    /// Returns the text of a field, or the empty text for a null.
    fn value<'f>(&self, field: &'f Field<'_>) -> &'f str {
        match &*field.text {
            text if field.is_quoted => text,
            text if self.is_sheet && !text.is_empty() => SheetCell::parse(text).shown(),
            text if self.dialect.null_sequence.as_deref() == Some(text) => "",
            text => text,
        }
    }

    /// Sets where the rows end. The last lines are a trailer if they have the wording of a total, a
    /// count or a note.
    fn guess_trailer(&mut self, tail: &Tail, limits: &Limits) {
        self.end = tail.end;

        let content_lines = tail.content_lines(&self.dialect);
        let trailer_lines = content_lines
            .iter()
            .take_while(|line| self.is_trailer_line(line, limits));
        let trailer = Vec::from_iter(trailer_lines.take(MAX_TRAILER_LINES));
        let Some(first) = trailer.last() else { return };

        // A line with an unpaired quote may be the end of a long value.
        let has_paired_quotes = trailer
            .iter()
            .all(|line| line.text.matches('"').count() % 2 == 0);
        if trailer.len() == content_lines.len() || !has_paired_quotes {
            return;
        }

        self.end = first.offset;
        let trailer_rows = trailer.len();
        // The sqlcmd dialect knows its own trailer.
        if !self
            .settings
            .contains(&Setting::new("dialect", Preset::Sqlcmd.as_str()))
        {
            self.settings
                .push(Setting::new("trailerRows", trailer_rows));
        }
    }

    /// Returns whether a line has the wording of a trailer. A line that is merely short may be a
    /// row that was cut.
    fn is_trailer_line(&self, line: &Line, limits: &Limits) -> bool {
        let is_sqlcmd_row_count = self.dialect.has_padding && line.text.starts_with('(');
        if is_sqlcmd_row_count {
            return true;
        }

        let Some(fields) = split_line(&line.text, &self.dialect, limits) else {
            return false;
        };
        let width = self.names.len();
        match Label::classify(&fields, width) {
            Some(Label::Total | Label::Note) => true,
            Some(Label::Marker) => fields.len() < width || fields[0].text.len() > 1,
            Some(Label::Heading) | None => false,
        }
    }
}
