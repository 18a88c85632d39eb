//! xlsx sheets as CSV, cell by cell, so that one far-off cell costs no memory.
//!
//! Text is quoted, and numbers, dates and booleans stand bare in their standard spelling. Rows end in CR alone,
//! so that a finding's line is the sheet's row even where cells have line breaks.

use std::io::{BufRead, BufReader, Read, Seek};

use calamine::{DataRef, ExcelDateTime, Reader as _, SheetType, SheetVisible, Xlsx};
use icelock_site::FileFormat;
use icelock_trust::{Check, Finding, text};
use zip::ZipArchive;

use super::{Failure, Unpacked, Unpacker, damaged, refusal, unreadable};
use crate::columns::{HEADER_SEARCH_RECORDS, column_named};
use crate::protocol::Made;
use crate::{limit, overexpanded};

type Workbook = Xlsx<BufReader<fs_err::File>>;

/// The library keeps these parts in memory whole.
const HELD_PARTS: [&str; 4] = ["sharedstrings.xml", "styles.xml", "workbook.xml", ".rels"];
/// About what it sets aside for a tag in one of them, beyond the text.
const BYTES_FOR_A_TAG: u64 = 8;
/// No column has a longer name.
const LONGEST_NAME: usize = 4096;

impl Unpacker<'_> {
    /// The library unpacks parts by itself and without a limit, so they are measured first.
    pub(super) fn require_modest_parts(&self, archive: &mut ZipArchive<impl Read + Seek>) -> Unpacked {
        let limits = &self.job.limits;
        let most_unpacked = limits.most_unpacked(self.item().file.bytes);
        let mut unpacked = 0;
        let mut held = 0;
        for index in 0..archive.len() {
            // What is wrong with a part that cannot be opened is told when the parts are sent.
            let Ok(part) = archive.by_index(index) else { continue };
            let name = String::from_utf8_lossy(part.name_raw()).to_lowercase();
            let is_held = HELD_PARTS.iter().any(|ending| name.ends_with(ending));
            let mut part = BufReader::with_capacity(1 << 16, part);
            let mut since_tag = 0;
            loop {
                let piece = part.fill_buf().map_err(unreadable)?;
                let length = piece.len();
                if length == 0 {
                    break;
                }
                let tags = memchr::memchr_iter(b'<', piece).count() as u64;
                part.consume(length);
                unpacked += length as u64;
                since_tag = if tags == 0 { since_tag + length as u64 } else { 0 };
                if is_held {
                    held += length as u64 + tags * BYTES_FOR_A_TAG;
                }
                let excess = if unpacked > most_unpacked {
                    overexpanded(limits)
                } else if since_tag > limits.cell_size {
                    limit("cell_size", format!("a value is longer than {}", bytesize::ByteSize(limits.cell_size)))
                } else if held > self.job.memory / 3 {
                    Finding::error(Check::Limit, "the workbook's texts and styles would take too much memory")
                        .hint("send the rows as CSV, or raise `memory` under [inspection]")
                } else {
                    continue;
                };
                return Err(Failure::Refused(excess.into()));
            }
        }
        Ok(())
    }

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
        require_inactive(name)?;
        self.send(format!("{}/{name}", self.item().file.name), false, Made::Unpacked(FileFormat::Xlsx), content)
    }

    /// `None` for a sheet with no value in it.
    fn has_header(&self, workbook: &mut Workbook, name: &str) -> Unpacked<Option<bool>> {
        let mut cells = workbook.worksheet_cells_reader(name).map_err(damaged)?;
        let (mut rows, mut row, mut known) = (0, None, 0);
        while let Some(cell) = cells.next_cell().map_err(damaged)? {
            // Any number of cells can refer to one long text.
            let value = match cell.get_value() {
                DataRef::SharedString(text) if text.len() > LONGEST_NAME => &DataRef::SharedString(" "),
                value => value,
            };
            let Ok(Some(field)) = field(value) else { continue };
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

pub(super) fn require_inactive(name: &str) -> Unpacked {
    let lower = name.to_lowercase();
    let active = [
        ("vbaproject", "macros"),
        ("macrosheets/", "macros"),
        ("embeddings/", "an embedded object"),
        ("activex/", "an ActiveX control"),
    ];
    if let Some((_, what)) = active.iter().find(|(mark, _)| lower.contains(mark)) {
        let finding = Finding::error(Check::Scan, format!("the workbook has {what} ({})", text::clipped(name)));
        return Err(Failure::Refused(finding.hint("copy the values into a new, plain workbook, or send CSV").into()));
    }
    Ok(())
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
