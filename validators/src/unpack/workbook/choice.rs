//! Which of a workbook's sheets hold the rows.

use calamine::{DataRef, Reader as _, SheetType, SheetVisible};
use icelock_contracts::{Contract, Epoch};
use icelock_trust::text;

use super::Workbook;
use super::sheet::field;
use crate::columns::{HEADER_SEARCH_RECORDS, column_named};
use crate::protocol::Purpose;
use crate::unpack::{Unpacked, Unpacker, damaged, refusal};

/// No column has a longer name.
const LONGEST_NAME: usize = 4096;

pub struct Sheet {
    pub name: String,
    pub holds_rows: bool,
    /// Its place among the tabs, from 1.
    number: u64,
    is_visible: bool,
    /// Its first rows that have a value, as text.
    leading: Vec<Vec<String>>,
}

impl Unpacker<'_> {
    /// Every sheet that has a value in it.
    pub(super) fn choose_sheets(&mut self, workbook: &mut Workbook<'_>) -> Unpacked<Vec<Sheet>> {
        let mut sheets = Vec::new();
        for (tab, number) in workbook.sheets_metadata().to_vec().into_iter().zip(1..) {
            let leading =
                if tab.typ == SheetType::WorkSheet { self.leading_rows(workbook, &tab.name)? } else { Vec::new() };
            if !leading.is_empty() {
                let is_visible = tab.visible == SheetVisible::Visible;
                sheets.push(Sheet { name: tab.name, holds_rows: false, number, is_visible, leading });
            }
        }
        let reading = &self.contract.reading;
        if !self.item().file.holds_rows {
            return Ok(sheets);
        }
        if !reading.sheet_names.is_empty() || !reading.sheet_numbers.is_empty() {
            choose_stated(&mut sheets, self.contract)?;
            self.warn_of_odd_choice(&sheets);
        } else if !sheets.iter().any(|sheet| sheet.is_visible) {
            return Err(refusal(
                "the workbook has no visible sheet with a value in it".into(),
                "send one with a header row",
            ));
        } else if self.job.purpose == Purpose::Draft {
            choose_for_draft(&mut sheets);
        } else {
            self.choose_by_header(&mut sheets)?;
        }
        Ok(sheets)
    }

    /// A sheet's name or place can come to mean another sheet than it did when the contract was written.
    fn warn_of_odd_choice(&mut self, sheets: &[Sheet]) {
        for sheet in sheets {
            let oddity = if sheet.holds_rows && !sheet.is_visible {
                "is hidden, and was loaded"
            } else if !sheet.holds_rows && sheet.is_visible && sheet.has_rows_under_header(self.contract) {
                "has rows of this table, and was not loaded"
            } else {
                continue;
            };
            self.warn(
                format!("the sheet {:?} {oddity}, as the contract states", text::clipped(&sheet.name)),
                "if that is wrong, reject this, and correct `sheetName` or `sheetNumber` in the contract",
            );
        }
    }

    fn choose_by_header(&mut self, sheets: &mut [Sheet]) -> Unpacked {
        for sheet in sheets.iter_mut() {
            sheet.holds_rows = sheet.is_visible && sheet.has_header(self.contract);
        }
        // With no such sheet, the first visible one is read, so that a finding can say which columns are wrong.
        if !sheets.iter().any(|sheet| sheet.holds_rows)
            && let Some(first) = sheets.iter_mut().find(|sheet| sheet.is_visible)
        {
            first.holds_rows = true;
        }
        for sheet in sheets.iter().filter(|sheet| !sheet.holds_rows) {
            let name = text::clipped(&sheet.name);
            let state = "state the `sheetName` to load in the contract's customProperties";
            if sheet.is_visible && sheet.may_hold_rows(self.contract) {
                let problem = format!(
                    "the sheet {name:?} looks like rows of this table, and has other columns than the contract"
                );
                return Err(refusal(problem, &format!("have its header corrected, or {state}")));
            }
            if !sheet.is_visible && sheet.has_rows_under_header(self.contract) {
                let problem = format!("the sheet {name:?} has rows of this table, and is hidden");
                return Err(refusal(problem, &format!("have it shown or removed, or {state}")));
            }
            let cause = if sheet.is_visible { "lacks the contract's header" } else { "is hidden" };
            self.warn(format!("the sheet {name:?} {cause}, and was not loaded"), state);
        }
        Ok(())
    }

    fn leading_rows(&self, workbook: &mut Workbook<'_>, name: &str) -> Unpacked<Vec<Vec<String>>> {
        let mut cells = workbook.worksheet_cells_reader(name).map_err(damaged)?;
        let mut rows = Vec::<Vec<String>>::new();
        let mut last_row = None;
        while let Some(cell) = cells.next_cell().map_err(damaged)? {
            // Any number of cells can refer to one long text.
            let value = match cell.get_value() {
                DataRef::SharedString(text) if text.len() > LONGEST_NAME => &DataRef::SharedString(" "),
                value => value,
            };
            let Some(field) = field(value, None, Epoch::Excel, &self.contract.reading) else { continue };
            if last_row.replace(cell.get_position().0) != Some(cell.get_position().0) {
                if rows.len() > HEADER_SEARCH_RECORDS {
                    break;
                }
                rows.push(Vec::new());
            }
            if let Some(row) = rows.last_mut().filter(|row| row.len() as u64 <= self.job.limits.columns) {
                row.push(field.trim_matches('"').to_owned());
            }
        }
        Ok(rows)
    }
}

fn choose_stated(sheets: &mut [Sheet], contract: &Contract) -> Unpacked {
    let reading = &contract.reading;
    let mut choose =
        |what: String, is_meant: &dyn Fn(&Sheet) -> bool| match sheets.iter_mut().find(|sheet| is_meant(sheet)) {
            Some(sheet) => {
                sheet.holds_rows = true;
                Ok(())
            }
            None => Err(refusal(
                format!("the workbook has no sheet {what} with a value in it"),
                "have the sheet renamed, or correct `sheetName` or `sheetNumber` in the contract",
            )),
        };
    for name in &reading.sheet_names {
        // A workbook cannot have two names that differ only by case.
        choose(format!("{name:?}"), &|sheet| sheet.name.trim().to_lowercase() == name.trim().to_lowercase())?;
    }
    for number in &reading.sheet_numbers {
        choose(format!("number {number}"), &|sheet| sheet.number == *number)?;
    }
    Ok(())
}

/// The visible sheet that is fullest at its top, and those with the same header.
fn choose_for_draft(sheets: &mut [Sheet]) {
    let header = |sheet: &Sheet| sheet.leading.iter().rev().max_by_key(|row| row.len()).cloned();
    let cells = |sheet: &&Sheet| sheet.leading.iter().map(Vec::len).sum::<usize>();
    let fullest = sheets.iter().filter(|sheet| sheet.is_visible).rev().max_by_key(cells).and_then(header);
    for sheet in sheets {
        sheet.holds_rows = sheet.is_visible && header(sheet) == fullest;
    }
}

impl Sheet {
    fn has_header(&self, contract: &Contract) -> bool {
        self.leading.iter().any(|row| is_header(row, contract))
    }

    fn has_rows_under_header(&self, contract: &Contract) -> bool {
        self.leading.iter().rev().skip(1).any(|row| is_header(row, contract))
    }

    /// Its rows have the table's width, or some row names one of its columns among other names.
    fn may_hold_rows(&self, contract: &Contract) -> bool {
        let width = contract.columns.len();
        let names = || contract.columns.iter().map(|column| column.name.as_str());
        let is_near =
            |name: &String| column_named(&contract.columns, name).is_some() || text::nearest(name, names()).is_some();
        let wide_rows = self.leading.iter().filter(|row| row.len() == width).count();
        let header = self.leading.iter().find(|row| row.len() >= width.min(2));
        (width > 1 && wide_rows > 0 && wide_rows * 2 >= self.leading.len())
            || header.is_some_and(|header| {
                self.leading.len() > 1 && header.iter().filter(|name| is_near(name)).count() * 2 >= header.len()
            })
    }
}

/// Whether the row names most of the contract's columns.
fn is_header(row: &[String], contract: &Contract) -> bool {
    let known = row.iter().filter(|name| column_named(&contract.columns, name).is_some()).count();
    known * 2 > contract.columns.len()
}
