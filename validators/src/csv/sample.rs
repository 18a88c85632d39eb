//! Reading a file for which there is no contract yet.

use std::io::{Read, Seek, SeekFrom};

use icelock_contracts::Preset;
use icelock_site::Limits;
use icelock_trust::{Check, Finding, Result};
use serde_json::json;

use super::candidates::separator_line;
use super::chunks::Chunks;
use super::dialect::Dialect;
use super::records::{Field, Records, is_empty, split_line, too_wide};
use super::tail::{Label, Line, Tail};
use super::{HEADER_SEARCH_BYTES, guesses};
use crate::sheet_cell::{COVERED, SheetCell};
use crate::{InputFile, Setting};

pub struct Sample {
    pub settings: Vec<Setting>,
    /// Empty for a column that is not loaded.
    pub names: Vec<String>,
    pub delimiter: String,
    pub(super) dialect: Dialect,
    pub(super) is_sheet: bool,
    /// Where the rows begin and end.
    pub(super) start: u64,
    pub(super) end: u64,
}

impl Sample {
    pub fn of(file: &InputFile, is_sheet: bool, limits: &Limits) -> Result<Result<Self, Finding>> {
        let mut bytes = Vec::new();
        fs_err::File::open(&file.path)?.take(HEADER_SEARCH_BYTES).read_to_end(&mut bytes)?;
        let whole = bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        let unmarked = whole.trim_start_matches('\u{feff}');
        let (separator, skipped) = separator_line(unmarked).unzip();
        let text = &unmarked[skipped.unwrap_or(0)..];
        let first_line = 1 + u64::from(skipped.is_some());

        let Some(mut sample) = guesses::best(text, separator, first_line, is_sheet, limits) else {
            let refusal = Finding::error(Check::Format, "the file has no header line");
            return Ok(Err(refusal.hint("begin it with the names of its columns")));
        };
        sample.start += (whole.len() - text.len()) as u64;
        sample.guess_trailer(&Tail::read(file, sample.start, &sample.dialect)?, limits);
        Ok(Ok(sample))
    }

    /// Gives `visit` each record's values, with the empty text for a null.
    pub fn each_record(
        &mut self,
        file: &InputFile,
        limits: &Limits,
        mut visit: impl FnMut(&[String], &[&str]),
    ) -> Result<Option<Finding>> {
        let mut source = fs_err::File::open(&file.path)?;
        source.seek(SeekFrom::Start(self.start))?;
        let mut has_index = false;
        let mut has_merged_cells = false;
        for chunk in Chunks::new(source.take(self.end.saturating_sub(self.start)), &self.dialect, 1, limits) {
            let chunk = chunk?;
            let text = String::from_utf8_lossy(&chunk.bytes);
            let mut records = Records::new(&text, &self.dialect, 1).within(limits);
            let mut fields = Vec::new();
            while let Some(record) = records.next(&mut fields) {
                if record.is_too_wide {
                    return Ok(Some(too_wide(limits)));
                }
                if !record.is_comment && (!is_empty(&fields) || fields.len() == self.names.len()) {
                    let values = Vec::from_iter(fields.iter().map(|field| self.value(field)));
                    has_index |= self.names[0].is_empty() && !values[0].trim().is_empty();
                    has_merged_cells |= self.is_sheet && fields.iter().any(|field| field.text == COVERED);
                    visit(&self.names, &values);
                }
            }
        }
        let is_ignored = self.settings.iter().any(|setting| setting.name == "ignoreColumns");
        self.settings.extend((has_index && !is_ignored).then(|| Setting::new("ignoreColumns", json!([""]))));
        self.settings.extend(has_merged_cells.then(|| Setting::new("mergedCells", "repeat")));
        Ok(None)
    }

    fn value<'f>(&self, field: &'f Field<'_>) -> &'f str {
        match &*field.text {
            text if field.is_quoted => text,
            text if self.is_sheet && !text.is_empty() => SheetCell::of(text).shown(),
            text if self.dialect.null_sequence.as_deref() == Some(text) => "",
            text => text,
        }
    }

    /// The last lines that have the wording of a total, a count or a note. One that is merely short may have been cut.
    fn guess_trailer(&mut self, tail: &Tail, limits: &Limits) {
        const MOST_LINES: usize = 5;
        let width = self.names.len();
        let is_trailer = |line: &&Line| {
            let is_sqlcmds = self.dialect.has_padding && line.text.starts_with('(');
            let Some(fields) = split_line(&line.text, &self.dialect, limits).filter(|_| !is_sqlcmds) else {
                return is_sqlcmds;
            };
            match Label::of(&fields, width) {
                Some(Label::Total | Label::Note) => true,
                Some(Label::Marker) => fields.len() < width || fields[0].text.len() > 1,
                Some(Label::Heading) | None => false,
            }
        };
        let written =
            || tail.lines.iter().filter(|line| !line.is_blank(&self.dialect) && !line.is_comment(&self.dialect));
        let lines = Vec::from_iter(written().take_while(is_trailer).take(MOST_LINES));
        // A line with a quote in it may be the end of a long value.
        let is_sure =
            lines.len() < written().count() && lines.iter().all(|line| line.text.matches('"').count() % 2 == 0);
        self.end = tail.end;
        if let Some(first) = lines.last().filter(|_| is_sure) {
            self.end = first.offset;
            // That dialect knows its own trailer.
            if !self.settings.contains(&Setting::new("dialect", Preset::Sqlcmd.as_str())) {
                self.settings.push(Setting::new("trailerRows", lines.len()));
            }
        }
    }
}
