//! One sheet as CSV, row by row, so that one far-off cell costs no memory.
//!
//! Text is quoted, and every other cell stands bare, as [`crate::sheet_cell`] describes. Rows end in CR alone, so that
//! a finding's line is the sheet's row even where cells have line breaks.

use std::collections::BTreeMap;

use calamine::{DataRef, ExcelDateTime, Style};
use chrono::{NaiveTime, TimeDelta};
use icelock_contracts::{Epoch, MergedCells, Reading, millis_of_day};
use icelock_trust::{Check, Finding, text};

use super::Workbook;
use super::package::{Area, Features};
use crate::sheet_cell::{COVERED, FORMATTED, NO_DATE, TOO_FINE, TOTAL, UNCALCULATED};
use crate::unpack::{Unpacked, Unpacker, damaged};

/// These are the largest that a workbook can have, and they bound the padding between cells.
const MOST_ROWS: u32 = 1 << 20;
const MOST_COLUMNS: u32 = 1 << 14;
/// 1 January 10000, in a workbook's days.
const END_OF_DATES: f64 = 2_958_466.0;

struct Writer<'a> {
    reading: &'a Reading,
    features: Features,
    csv: String,
    /// The row in which `csv` ends.
    written_row: u32,
    row: u32,
    row_bytes: u64,
    /// The present row's fields, by column.
    fields: BTreeMap<u32, String>,
    /// Those that reach the present row, each with its value.
    merged: Vec<(Area, Option<String>)>,
    next_merged: usize,
    hidden_rows: Vec<u32>,
    first_hidden_column: Option<u32>,
}

impl Unpacker<'_> {
    /// `features` are empty for a sheet that is only scanned.
    pub(super) fn sheet(&mut self, workbook: &mut Workbook<'_>, name: &str, features: Features) -> Unpacked {
        let epoch = if workbook.has_1904_epoch() { Epoch::Excel1904 } else { Epoch::Excel };
        let mut cells = workbook.worksheet_cells_reader(name).map_err(damaged)?;
        let mut writer = Writer::new(&self.contract.reading, features);
        let mut last = None;
        while let Some((cell, style)) = cells.next_cell_with_style_id().map_err(damaged)? {
            let place @ (row, column) = cell.get_position();
            let field = match writer.features.uncalculated.binary_search(&place) {
                Ok(_) => Some(UNCALCULATED.to_owned()),
                Err(_) => field(cell.get_value(), cells.styles().get(style), epoch, writer.reading),
            };
            let Some(mut field) = field else { continue };
            if let DataRef::Float(total) = cell.get_value()
                && field != UNCALCULATED
                && writer.features.sums.binary_search(&place).is_ok()
            {
                field = format!("{total}{TOTAL}");
            }
            if last.replace(place) >= Some(place) || row >= MOST_ROWS || column >= MOST_COLUMNS {
                return Err(damaged("its cells are out of order or out of range"));
            }
            if row != writer.row {
                writer.end_row()?;
                writer.row = row;
            }
            writer.add(column, field);
            if writer.row_bytes > self.job.limits.record_size {
                let overlong = crate::limit("record_size", format!("row {} of a sheet is too long", row + 1));
                return Err(crate::unpack::Failure::Refused(overlong.into()));
            }
            if writer.csv.len() > 1 << 20 {
                self.write(std::mem::take(&mut writer.csv).as_bytes())?;
            }
        }
        writer.end_row()?;
        let file = format!("{}/{name}", self.item().file.name);
        self.warnings.extend(writer.warnings().into_iter().map(|warning| warning.in_file(&file)));
        self.write(writer.csv.as_bytes())
    }
}

impl<'a> Writer<'a> {
    fn new(reading: &'a Reading, features: Features) -> Self {
        Self {
            reading,
            features,
            csv: String::new(),
            written_row: 0,
            row: 0,
            row_bytes: 0,
            fields: BTreeMap::new(),
            merged: Vec::new(),
            next_merged: 0,
            hidden_rows: Vec::new(),
            first_hidden_column: None,
        }
    }

    /// A contract that describes a trailer means a table's Total Row by it.
    fn add(&mut self, column: u32, field: String) {
        let has_trailer =
            !self.reading.trailer_patterns.is_empty() || self.reading.trailer_rows.is_some_and(|rows| rows > 0);
        let is_total = |area: &Area| area.rows.contains(&self.row) && area.columns.contains(&column);
        if has_trailer || !self.features.totals.iter().any(is_total) {
            self.row_bytes += field.len() as u64;
            self.fields.insert(column, field);
        }
    }

    fn end_row(&mut self) -> Unpacked {
        if self.fields.is_empty() {
            return Ok(());
        }
        if self.features.hidden_rows.binary_search(&self.row).is_ok() {
            self.hidden_rows.push(self.row);
        }
        if self.first_hidden_column.is_none() {
            let has_value =
                |hidden: &&std::ops::RangeInclusive<u32>| self.fields.keys().any(|column| hidden.contains(column));
            self.first_hidden_column =
                self.features.hidden_columns.iter().find(has_value).map(|hidden| *hidden.start());
        }
        self.cover_merged_cells()?;
        self.csv.extend(std::iter::repeat_n('\r', (self.row - self.written_row) as usize));
        let mut last_column = 0;
        for (column, field) in std::mem::take(&mut self.fields) {
            self.csv.extend(std::iter::repeat_n(',', (column - last_column) as usize));
            self.csv += &field;
            last_column = column;
        }
        self.written_row = self.row;
        self.row_bytes = 0;
        Ok(())
    }

    /// Only a merged area's first cell is shown. Whatever the others hold, no one has seen it.
    fn cover_merged_cells(&mut self) -> Unpacked {
        while let Some(area) = self.features.merged.get(self.next_merged).filter(|area| *area.rows.start() <= self.row)
        {
            let value = self.fields.get(area.columns.start()).filter(|_| *area.rows.start() == self.row);
            self.merged.push((area.clone(), value.cloned()));
            self.next_merged += 1;
        }
        self.merged.retain(|(area, _)| area.rows.contains(&self.row));
        let covered: u64 = self.merged.iter().map(|(area, _)| area.columns.clone().size_hint().0.max(1) as u64).sum();
        if covered > MOST_COLUMNS.into() || self.merged.iter().any(|(area, _)| *area.columns.end() >= MOST_COLUMNS) {
            return Err(damaged("its merged cells overlap, or are out of range"));
        }
        for (area, value) in &self.merged {
            let first = (*area.rows.start(), *area.columns.start());
            for column in area.columns.clone().filter(|column| (self.row, *column) != first) {
                let field = match (value, self.reading.merged_cells) {
                    (Some(value), Some(MergedCells::Repeat)) if column == first.1 => value,
                    (Some(_), None) => COVERED,
                    _ => "",
                };
                self.fields.insert(column, field.to_owned());
            }
        }
        Ok(())
    }

    fn warnings(&self) -> Vec<Finding> {
        let warn = |problem| {
            Finding::warning(Check::Format, problem).hint("if it was not meant to be sent, reject the delivery")
        };
        let rows = self.hidden_rows.first().map(|first| {
            let count = text::counted(self.hidden_rows.len(), "hidden row");
            warn(format!("{count}, from this one on, counted like any other")).on_line(u64::from(*first) + 1)
        });
        let columns = self
            .first_hidden_column
            .map(|column| warn(format!("column {} is hidden, and counted like any other", column + 1)));
        rows.into_iter().chain(columns).collect()
    }
}

/// `None` for a cell with nothing in it.
pub fn field(value: &DataRef<'_>, style: Option<&Style>, epoch: Epoch, reading: &Reading) -> Option<String> {
    let quoted = |text: &str| (!text.is_empty()).then(|| format!("\"{}\"", text.replace('"', "\"\"")));
    let format = style.and_then(|style| style.number_format.as_ref()).map(|format| format.format_code.as_str());
    let format = format.filter(|_| !reading.ignores_number_formats).unwrap_or("General");
    match value {
        DataRef::Empty => None,
        DataRef::Error(error) => {
            let name = error.to_string().replace(|c: char| !c.is_ascii_alphanumeric() && !"/?!_".contains(c), "");
            Some(format!("#{name}"))
        }
        DataRef::Int(whole) => Some(number(*whole as f64, format)),
        DataRef::Float(float) => Some(number(*float, format)),
        DataRef::Bool(flag) => Some(flag.to_string()),
        DataRef::DateTime(moment) => Some(iso(moment, epoch, reading.rounds_sheet_times)),
        DataRef::DateTimeIso(iso) if is_plain_iso(iso) => {
            Some(iso.trim_end_matches('Z').trim_end_matches("T00:00:00").to_owned())
        }
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => quoted(text),
        DataRef::SharedString(text) => quoted(text),
    }
}

fn is_plain_iso(text: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_digit())
        && text.contains(['-', ':'])
        && text.chars().all(|c| c.is_ascii_digit() || "-:.TZ".contains(c))
}

fn number(value: f64, format: &str) -> String {
    let is_padding = format.bytes().all(|byte| byte == b'0') && format.len() <= 64;
    match format {
        _ if format.eq_ignore_ascii_case("general") || format == "@" || format.is_empty() => value.to_string(),
        "0" | "#" if value.fract() == 0.0 => value.to_string(),
        _ if is_padding && value.fract() == 0.0 && value >= 0.0 => format!("{value:0width$}", width = format.len()),
        _ => format!("{value}{FORMATTED}"),
    }
}

fn iso(moment: &ExcelDateTime, epoch: Epoch, may_round: bool) -> String {
    let days = moment.as_f64();
    if !(0.0..END_OF_DATES).contains(&days) || (moment.is_duration() && days >= 1.0) {
        // No date or time can be this, so it is written as the length of time that it is.
        let (sign, seconds) = (if days < 0.0 { "-" } else { "" }, (days.abs() * 86_400.0).round() as u64);
        return format!("{sign}{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    }
    let Ok(millis) = millis_of_day(days, may_round) else { return TOO_FINE.to_owned() };
    if days < 1.0 {
        return (NaiveTime::MIN + TimeDelta::milliseconds(millis)).to_string();
    }
    match epoch.after_days(days, may_round) {
        Ok(moment) if moment.time() == NaiveTime::MIN => moment.date().to_string(),
        Ok(moment) => format!("{}T{}", moment.date(), moment.time()),
        Err(_) => NO_DATE.to_owned(),
    }
}
