//! Writes one sheet as CSV. It works row by row, so that one far-off cell costs no memory.
//!
//! Text is quoted, and every other cell stands bare, as [`crate::sheet_cell`] describes. Rows end
//! in CR alone, so that a finding's line is the sheet's row even where cells have line breaks.

use std::collections::BTreeMap;

use calamine::{DataRef, ExcelDateTime, Style};
use chrono::{NaiveTime, TimeDelta};
use icelock_base::{Check, Finding, text};
use icelock_contracts::{Epoch, MergedCells, Reading, millis_of_day};

use super::Workbook;
use super::package::{Area, Features, Place};
use crate::sheet_cell::{COVERED, FORMATTED, NO_DATE, TOO_FINE, TOTAL, UNCALCULATED};
use crate::unpack::{Failure, UnpackResult, Unpacker, damaged};

// These are the most rows and columns that a sheet can have, and they bound the padding between
// cells.
const MAX_ROWS: u32 = 1 << 20;
const MAX_COLUMNS: u32 = 1 << 14;
/// 1 January 10000, in a workbook's days.
const END_OF_DATES: f64 = 2_958_466.0;
/// The CSV text is sent on whenever it has grown beyond this size.
const FLUSH_BYTES: usize = 1 << 20;

/// Collects the cells of a sheet, in order, and turns each finished row into CSV. Rows and columns
/// count from 0.
struct CsvWriter<'a> {
    reading: &'a Reading,
    features: Features,
    /// The text that has not been sent yet.
    csv: String,
    /// The row in which `csv` ends.
    written_row: u32,
    /// The current row.
    row: u32,
    row_bytes: u64,
    /// The current row's fields, by column.
    fields: BTreeMap<u32, String>,
    /// The merged areas that reach the current row, each with the value of its first cell.
    open_merged: Vec<(Area, Option<String>)>,
    /// The position in `features.merged` of the first area that has not begun yet.
    next_merged: usize,
    /// The hidden rows that have a value.
    hidden_rows: Vec<u32>,
    /// The first column of the first hidden range in which a value was found.
    first_hidden_column: Option<u32>,
}

impl Unpacker<'_> {
    /// Sends one sheet as CSV. `features` is empty for a sheet that is only scanned.
    pub(super) fn send_sheet(
        &mut self,
        workbook: &mut Workbook<'_>,
        name: &str,
        features: Features,
    ) -> UnpackResult {
        let epoch = if workbook.has_1904_epoch() {
            Epoch::Excel1904
        } else {
            Epoch::Excel
        };
        let mut cells = workbook.worksheet_cells_reader(name).map_err(damaged)?;
        let mut writer = CsvWriter::new(&self.contract.reading, features);

        let mut previous_place: Option<Place> = None;
        while let Some((cell, style_id)) = cells.next_cell_with_style_id().map_err(damaged)? {
            let place = cell.get_position();
            let style = cells.styles().get(style_id);
            let Some(field) = writer.field_at(place, cell.get_value(), style, epoch) else {
                continue;
            };

            let (row, column) = place;
            let is_out_of_order = previous_place.is_some_and(|previous| previous >= place);
            if is_out_of_order || row >= MAX_ROWS || column >= MAX_COLUMNS {
                return Err(damaged("its cells are out of order or out of range"));
            }
            previous_place = Some(place);

            if row != writer.row {
                writer.end_row()?;
                writer.row = row;
            }
            writer.add_field(column, field);
            if writer.row_bytes > self.job.limits.record_size {
                let overlong = crate::limit(
                    "record_size",
                    format!("row {} of a sheet is too long", row + 1),
                );
                return Err(Failure::Refused(overlong.into()));
            }
            if writer.csv.len() > FLUSH_BYTES {
                self.send_bytes(std::mem::take(&mut writer.csv).as_bytes())?;
            }
        }
        writer.end_row()?;

        let file = format!("{}/{name}", self.item().file.name);
        self.warnings.extend(
            writer
                .warnings()
                .into_iter()
                .map(|warning| warning.in_file(&file)),
        );
        self.send_bytes(writer.csv.as_bytes())
    }
}

impl<'a> CsvWriter<'a> {
    fn new(reading: &'a Reading, features: Features) -> Self {
        Self {
            reading,
            features,
            csv: String::new(),
            written_row: 0,
            row: 0,
            row_bytes: 0,
            fields: BTreeMap::new(),
            open_merged: Vec::new(),
            next_merged: 0,
            hidden_rows: Vec::new(),
            first_hidden_column: None,
        }
    }

    /// Returns a cell's field, which is marked if the cell is a formula without a result or a sum
    /// of cells above it. Returns `None` for a cell with nothing in it.
    fn field_at(
        &self,
        place: Place,
        value: &DataRef<'_>,
        style: Option<&Style>,
        epoch: Epoch,
    ) -> Option<String> {
        if self.features.uncalculated.binary_search(&place).is_ok() {
            return Some(UNCALCULATED.to_owned());
        }
        if let DataRef::Float(total) = value
            && self.features.sums.binary_search(&place).is_ok()
        {
            return Some(format!("{total}{TOTAL}"));
        }
        csv_field(value, style, epoch, self.reading)
    }

    /// Adds a field to the current row, unless it lies in a table's Total Row. A contract that
    /// describes a trailer means the Total Row by it, so there the field is kept.
    fn add_field(&mut self, column: u32, field: String) {
        let has_trailer = !self.reading.trailer_patterns.is_empty()
            || self.reading.trailer_rows.is_some_and(|rows| rows > 0);
        let holds_field =
            |area: &Area| area.rows.contains(&self.row) && area.columns.contains(&column);
        if !has_trailer && self.features.total_rows.iter().any(holds_field) {
            return;
        }

        self.row_bytes += field.len() as u64;
        self.fields.insert(column, field);
    }

    /// Appends the current row to the CSV text, after as many empty rows as the sheet has before
    /// it.
    fn end_row(&mut self) -> UnpackResult {
        if self.fields.is_empty() {
            return Ok(());
        }
        self.note_hidden_cells();
        self.update_open_merged()?;
        self.cover_merged_cells();

        self.csv.extend(std::iter::repeat_n(
            '\r',
            (self.row - self.written_row) as usize,
        ));
        let mut last_column = 0;
        for (column, field) in std::mem::take(&mut self.fields) {
            self.csv
                .extend(std::iter::repeat_n(',', (column - last_column) as usize));
            self.csv += &field;
            last_column = column;
        }

        self.written_row = self.row;
        self.row_bytes = 0;
        Ok(())
    }

    /// Notes whether the current row is hidden, or has a value in a hidden column.
    fn note_hidden_cells(&mut self) {
        if self.features.hidden_rows.binary_search(&self.row).is_ok() {
            self.hidden_rows.push(self.row);
        }

        if self.first_hidden_column.is_some() {
            return;
        }
        for hidden in &self.features.hidden_columns {
            if self.fields.keys().any(|column| hidden.contains(column)) {
                self.first_hidden_column = Some(*hidden.start());
                return;
            }
        }
    }

    /// Makes `open_merged` list the merged areas that reach the current row.
    fn update_open_merged(&mut self) -> UnpackResult {
        while let Some(area) = self.features.merged.get(self.next_merged)
            && *area.rows.start() <= self.row
        {
            let begins_here = *area.rows.start() == self.row;
            let value = if begins_here {
                self.fields.get(area.columns.start()).cloned()
            } else {
                None
            };
            self.open_merged.push((area.clone(), value));
            self.next_merged += 1;
        }
        self.open_merged
            .retain(|(area, _)| area.rows.contains(&self.row));

        // An area whose columns are reversed counts as one column wide, so that the number of areas
        // is bounded too.
        let width = |area: &Area| area.columns.clone().size_hint().0.max(1) as u64;
        let covered_columns: u64 = self.open_merged.iter().map(|(area, _)| width(area)).sum();
        let is_out_of_range = self
            .open_merged
            .iter()
            .any(|(area, _)| *area.columns.end() >= MAX_COLUMNS);
        if covered_columns > u64::from(MAX_COLUMNS) || is_out_of_range {
            return Err(damaged("its merged cells overlap, or are out of range"));
        }
        Ok(())
    }

    /// Overwrites the current row's cells that lie under a merged area. Only an area's first cell
    /// is shown, so no one has seen whatever the others hold.
    fn cover_merged_cells(&mut self) {
        for (area, value) in &self.open_merged {
            let first_row = *area.rows.start();
            let first_column = *area.columns.start();
            for column in area.columns.clone() {
                if self.row == first_row && column == first_column {
                    continue;
                }
                let field = match (value, self.reading.merged_cells) {
                    (Some(value), Some(MergedCells::Repeat)) if column == first_column => value,
                    (Some(_), None) => COVERED,
                    _ => "",
                };
                self.fields.insert(column, field.to_owned());
            }
        }
    }

    /// Returns the warnings about hidden rows and columns that had values.
    fn warnings(&self) -> Vec<Finding> {
        let warning = |problem: String| {
            Finding::warning(Check::Format, problem)
                .hint("if it was not meant to be sent, reject the delivery")
        };

        let mut warnings = Vec::new();
        if let Some(&first_row) = self.hidden_rows.first() {
            let count = text::counted(self.hidden_rows.len(), "hidden row");
            let problem = format!("{count}, from this one on, counted like any other");
            warnings.push(warning(problem).on_line(u64::from(first_row) + 1));
        }
        if let Some(column) = self.first_hidden_column {
            warnings.push(warning(format!(
                "column {} is hidden, and counted like any other",
                column + 1
            )));
        }
        warnings
    }
}

/// Returns a cell's value as it stands in the CSV text, or `None` for a cell with nothing in it.
pub fn csv_field(
    value: &DataRef<'_>,
    style: Option<&Style>,
    epoch: Epoch,
    reading: &Reading,
) -> Option<String> {
    let format = match style.and_then(|style| style.number_format.as_ref()) {
        Some(format) if !reading.ignores_number_formats => format.format_code.as_str(),
        _ => "General",
    };
    match value {
        DataRef::Empty => None,
        DataRef::Error(error) => {
            let name = error.to_string().replace(
                |c: char| !c.is_ascii_alphanumeric() && !"/?!_".contains(c),
                "",
            );
            Some(format!("#{name}"))
        }
        DataRef::Int(integer) => Some(number_field(*integer as f64, format)),
        DataRef::Float(float) => Some(number_field(*float, format)),
        DataRef::Bool(flag) => Some(flag.to_string()),
        DataRef::DateTime(time) => Some(time_field(time, epoch, reading.rounds_sheet_times)),
        DataRef::DateTimeIso(iso) if is_plain_iso(iso) => Some(
            iso.trim_end_matches('Z')
                .trim_end_matches("T00:00:00")
                .to_owned(),
        ),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            text_field(text)
        }
        DataRef::SharedString(text) => text_field(text),
    }
}

/// Returns the text in quotes, or `None` if it is empty.
fn text_field(text: &str) -> Option<String> {
    if text.is_empty() {
        return None;
    }
    Some(format!("\"{}\"", text.replace('"', "\"\"")))
}

/// Returns whether the text looks like a date or a time in ISO 8601, and so can stand without
/// quotes.
fn is_plain_iso(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_digit())
        && text.contains(['-', ':'])
        && text
            .chars()
            .all(|c| c.is_ascii_digit() || "-:.TZ".contains(c))
}

/// Writes a number with the leading zeros that its format gives it, or marks it if its format may
/// show it otherwise.
fn number_field(value: f64, format: &str) -> String {
    let is_integer = value.fract() == 0.0;
    let is_general = format.eq_ignore_ascii_case("general") || format == "@" || format.is_empty();
    if is_general || (is_integer && matches!(format, "0" | "#")) {
        return value.to_string();
    }

    let is_padding = format.bytes().all(|byte| byte == b'0') && format.len() <= 64;
    if is_padding && is_integer && value >= 0.0 {
        return format!("{value:0width$}", width = format.len());
    }
    format!("{value}{FORMATTED}")
}

/// Writes a date, a time of day or a timestamp in ISO 8601.
fn time_field(time: &ExcelDateTime, epoch: Epoch, may_round: bool) -> String {
    let days = time.as_f64();
    if !(0.0..END_OF_DATES).contains(&days) || (time.is_duration() && days >= 1.0) {
        // The value cannot be a date or a time of day, so it is written as a length of time.
        let sign = if days < 0.0 { "-" } else { "" };
        let seconds = (days.abs() * 86_400.0).round() as u64;
        return format!(
            "{sign}{}:{:02}:{:02}",
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60
        );
    }

    let Ok(millis) = millis_of_day(days, may_round) else {
        return TOO_FINE.to_owned();
    };
    if days < 1.0 {
        return (NaiveTime::MIN + TimeDelta::milliseconds(millis)).to_string();
    }
    match epoch.after_days(days, may_round) {
        Ok(timestamp) if timestamp.time() == NaiveTime::MIN => timestamp.date().to_string(),
        Ok(timestamp) => format!("{}T{}", timestamp.date(), timestamp.time()),
        Err(_) => NO_DATE.to_owned(),
    }
}
