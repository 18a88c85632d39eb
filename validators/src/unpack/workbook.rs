//! xlsx sheets as CSV, cell by cell, so that one far-off cell costs no memory.
//!
//! Text is quoted, and numbers, dates and booleans stand bare in their standard spelling. Rows end in CR alone,
//! so that a finding's line is the sheet's row even where cells have line breaks.

use std::io::{BufReader, Read};

use calamine::{DataRef, ExcelDateTime, Reader as _, SheetType, SheetVisible, Xlsx};
use icelock_site::FileFormat;
use icelock_trust::{Check, Finding, text};

use super::{Failure, Unpacked, Unpacker, damaged, refusal};
use crate::columns::{HEADER_SEARCH_RECORDS, column_named};
use crate::protocol::Made;

type Workbook = Xlsx<BufReader<fs_err::File>>;

impl Unpacker<'_> {
    /// Each visible sheet that has the contract's header is loaded. The others are scanned.
    pub(super) fn workbook(&mut self) -> Unpacked {
        let file = self.item().file.clone();
        let mut workbook: Workbook = Xlsx::new(BufReader::new(fs_err::File::open(&file.path)?)).map_err(damaged)?;
        let mut sheets = Vec::new();
        for sheet in workbook.sheets_metadata().to_vec().into_iter().filter(|sheet| sheet.typ == SheetType::WorkSheet) {
            if let Some(has_header) = self.has_header(&mut workbook, &sheet.name)? {
                sheets.push((sheet.visible == SheetVisible::Visible, has_header, sheet.name));
            }
        }
        // With no such sheet, the first visible one is read, so that the finding can say which columns are wrong.
        let first_visible = sheets.iter().position(|(is_visible, ..)| *is_visible);
        let fallback =
            first_visible.filter(|_| !sheets.iter().any(|(is_visible, has_header, _)| *is_visible && *has_header));
        if first_visible.is_none() && file.holds_rows {
            return Err(refusal(
                "the workbook has no visible sheet with a value in it".into(),
                "send one with a header row",
            ));
        }
        for (position, (is_visible, has_header, name)) in sheets.into_iter().enumerate() {
            let holds_rows = file.holds_rows && ((is_visible && has_header) || fallback == Some(position));
            if file.holds_rows && !holds_rows {
                self.warn(
                    format!(
                        "the sheet {:?} is hidden or lacks the contract's header, and was not loaded",
                        text::clipped(&name)
                    ),
                    "remove it",
                );
            }
            self.begin(
                format!("{}/{name}", file.name),
                holds_rows,
                Made::Sheet { counts_from_1904: workbook.has_1904_epoch() },
            )?;
            self.sheet(&mut workbook, &name, holds_rows)?;
        }
        Ok(())
    }

    pub(super) fn workbook_part(&mut self, name: &str, content: impl Read) -> Unpacked {
        let lower = name.to_lowercase();
        let active = [
            ("vbaproject", "macros"),
            ("macrosheets/", "macros"),
            ("embeddings/", "an embedded object"),
            ("activex/", "an ActiveX control"),
        ];
        if let Some((_, what)) = active.iter().find(|(mark, _)| lower.contains(mark)) {
            let finding = Finding::error(Check::Scan, format!("the workbook has {what} ({})", text::clipped(name)));
            return Err(Failure::Refused(
                finding.hint("copy the values into a new, plain workbook, or send CSV").into(),
            ));
        }
        self.send(format!("{}/{name}", self.item().file.name), false, Made::Unpacked(FileFormat::Xlsx), content)
    }

    /// `None` for a sheet with no value in it.
    fn has_header(&self, workbook: &mut Workbook, name: &str) -> Unpacked<Option<bool>> {
        let mut cells = workbook.worksheet_cells_reader(name).map_err(damaged)?;
        let (mut rows, mut row, mut known) = (0, None, 0);
        while let Some(cell) = cells.next_cell().map_err(damaged)? {
            let Ok(Some(field)) = field(cell.get_value()) else { continue };
            if row.replace(cell.get_position().0) != row {
                (rows, known) = (rows + 1, 0);
            }
            known += usize::from(column_named(&self.contract.columns, field.trim_matches('"')).is_some());
            if known * 2 > self.contract.columns.len() || rows > HEADER_SEARCH_RECORDS {
                return Ok(Some(rows <= HEADER_SEARCH_RECORDS));
            }
        }
        Ok(row.map(|_| false))
    }

    fn sheet(&mut self, workbook: &mut Workbook, name: &str, holds_rows: bool) -> Unpacked {
        let mut cells = workbook.worksheet_cells_reader(name).map_err(damaged)?;
        let (mut csv, mut last) = (String::new(), None);
        while let Some(cell) = cells.next_cell_with_formula().map_err(damaged)? {
            let (row, column) = cell.pos;
            let unusable = |problem: &str| {
                let place = format!(
                    "row {}, column {} of the sheet {:?}",
                    u64::from(row) + 1,
                    u64::from(column) + 1,
                    text::clipped(name)
                );
                refusal(
                    format!("{place} {problem}"),
                    "open the workbook, correct or recalculate that cell, and save it again",
                )
            };
            let field = match field(&cell.value) {
                Ok(Some(field)) => field,
                Ok(None) if holds_rows && cell.value == DataRef::Empty && cell.formula.is_some() => {
                    return Err(unusable("has a formula that was never calculated"));
                }
                Err(error) if holds_rows => return Err(unusable(&format!("has the error {error}"))),
                _ => continue,
            };
            // These are the largest that a workbook can have, and they bound the padding below.
            if last >= Some((row, column)) || row >= 1 << 20 || column >= 1 << 14 {
                return Err(damaged("its cells are out of order or out of range"));
            }
            let (last_row, last_column) = last.replace((row, column)).unwrap_or_default();
            csv.extend(std::iter::repeat_n('\r', (row - last_row) as usize));
            csv.extend(std::iter::repeat_n(',', (column - if row == last_row { last_column } else { 0 }) as usize));
            csv += &field;
            if csv.len() > 1 << 20 {
                self.write(std::mem::take(&mut csv).as_bytes())?;
            }
        }
        self.write(csv.as_bytes())
    }
}

fn field(value: &DataRef<'_>) -> Result<Option<String>, String> {
    let quoted = |text: &str| (!text.is_empty()).then(|| format!("\"{}\"", text.replace('"', "\"\"")));
    Ok(match value {
        DataRef::Empty => None,
        DataRef::Error(error) => return Err(error.to_string()),
        DataRef::Int(number) => Some(number.to_string()),
        DataRef::Float(number) => Some(number.to_string()),
        DataRef::Bool(flag) => Some(flag.to_string()),
        DataRef::DateTime(moment) => Some(iso(moment)),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => quoted(text),
        DataRef::SharedString(text) => quoted(text),
    })
}

/// A workbook holds times as fractions of a day, and is exact to the millisecond.
fn iso(moment: &ExcelDateTime) -> String {
    let serial = moment.as_f64();
    if !(0.0..2_958_466.0).contains(&serial) || (moment.is_duration() && serial >= 1.0) {
        // No date or time can be this, so it is written as the length of time that it is.
        let (sign, seconds) = (if serial < 0.0 { "-" } else { "" }, (serial.abs() * 86_400.0).round() as u64);
        return format!("{sign}{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
    }
    let (year, month, day, hour, minute, second, milli) = moment.to_ymd_hms_milli();
    let date = format!("{year:04}-{month:02}-{day:02}");
    let time =
        format!("{hour:02}:{minute:02}:{second:02}{}", if milli > 0 { format!(".{milli:03}") } else { String::new() });
    match (serial < 1.0, time.as_str()) {
        (true, _) => time,
        (false, "00:00:00") => date,
        (false, _) => format!("{date}T{time}"),
    }
}
