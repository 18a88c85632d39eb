//! Decides which of a workbook's sheets hold the rows.

use calamine::{DataRef, Reader as _, SheetType, SheetVisible};
use icelock_base::text;
use icelock_contracts::{Contract, Epoch};

use super::Workbook;
use super::sheet::csv_field;
use crate::columns::{HEADER_SEARCH_RECORDS, column_named};
use crate::protocol::Purpose;
use crate::unpack::{Failure, UnpackResult, Unpacker, damaged, refusal};

/// No column has a name longer than this.
const MAX_NAME_BYTES: usize = 4096;

/// A worksheet that has at least one value.
pub struct Sheet {
    pub name: String,
    /// Whether the sheet is loaded. Otherwise it is only scanned.
    pub holds_rows: bool,
    /// The sheet's place among the tabs, counted from 1.
    number: u64,
    is_visible: bool,
    /// The first rows that have a value, as text and without their empty cells.
    leading_rows: Vec<Vec<String>>,
}

impl Unpacker<'_> {
    /// Returns every sheet that has a value in it, with `holds_rows` set on those that are to be
    /// loaded.
    pub(super) fn choose_sheets(
        &mut self,
        workbook: &mut Workbook<'_>,
    ) -> UnpackResult<Vec<Sheet>> {
        let mut sheets = self.sheets_with_values(workbook)?;
        if !self.item().file.holds_rows {
            return Ok(sheets);
        }

        let reading = &self.contract.reading;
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

    fn sheets_with_values(&self, workbook: &mut Workbook<'_>) -> UnpackResult<Vec<Sheet>> {
        let mut sheets = Vec::new();
        for (tab, number) in workbook.sheets_metadata().to_vec().into_iter().zip(1..) {
            if tab.typ != SheetType::WorkSheet {
                continue;
            }
            let leading_rows = self.read_leading_rows(workbook, &tab.name)?;
            if !leading_rows.is_empty() {
                let is_visible = tab.visible == SheetVisible::Visible;
                sheets.push(Sheet {
                    name: tab.name,
                    holds_rows: false,
                    number,
                    is_visible,
                    leading_rows,
                });
            }
        }
        Ok(sheets)
    }

    /// Warns if the contract's choice of sheets looks wrong. A sheet's name or number can come to
    /// mean another sheet than it did when the contract was written.
    fn warn_of_odd_choice(&mut self, sheets: &[Sheet]) {
        for sheet in sheets {
            let oddity = if sheet.holds_rows && !sheet.is_visible {
                "is hidden, and was loaded"
            } else if !sheet.holds_rows
                && sheet.is_visible
                && sheet.has_rows_under_header(self.contract)
            {
                "has rows of this table, and was not loaded"
            } else {
                continue;
            };
            self.warn(
                format!(
                    "the sheet {:?} {oddity}, as the contract states",
                    text::clipped(&sheet.name)
                ),
                "if that is wrong, reject this, and correct `sheetName` or `sheetNumber` in the \
                 contract",
            );
        }
    }

    /// Chooses the visible sheets that have the contract's header. Refuses the workbook if another
    /// sheet seems to have rows of the table, and warns of every other sheet.
    fn choose_by_header(&mut self, sheets: &mut [Sheet]) -> UnpackResult {
        for sheet in sheets.iter_mut() {
            sheet.holds_rows = sheet.is_visible && sheet.has_header(self.contract);
        }
        // If there is no such sheet, the first visible one is read, so that a finding can say which
        // columns are wrong.
        if !sheets.iter().any(|sheet| sheet.holds_rows)
            && let Some(first) = sheets.iter_mut().find(|sheet| sheet.is_visible)
        {
            first.holds_rows = true;
        }

        for sheet in sheets.iter().filter(|sheet| !sheet.holds_rows) {
            let name = text::clipped(&sheet.name);
            let hint = "state the `sheetName` to load in the contract's customProperties";
            if sheet.is_visible && sheet.may_hold_rows(self.contract) {
                let problem = format!(
                    "the sheet {name:?} looks like rows of this table, and has other columns than \
                     the contract"
                );
                return Err(refusal(
                    problem,
                    &format!("have its header corrected, or {hint}"),
                ));
            }
            if !sheet.is_visible && sheet.has_rows_under_header(self.contract) {
                let problem = format!("the sheet {name:?} has rows of this table, and is hidden");
                return Err(refusal(
                    problem,
                    &format!("have it shown or removed, or {hint}"),
                ));
            }
            let cause = if sheet.is_visible {
                "lacks the contract's header"
            } else {
                "is hidden"
            };
            self.warn(
                format!("the sheet {name:?} {cause}, and was not loaded"),
                hint,
            );
        }
        Ok(())
    }

    /// Reads as many of a sheet's rows as are needed to find its header.
    fn read_leading_rows(
        &self,
        workbook: &mut Workbook<'_>,
        name: &str,
    ) -> UnpackResult<Vec<Vec<String>>> {
        let mut cells = workbook.worksheet_cells_reader(name).map_err(damaged)?;
        let mut rows = Vec::<Vec<String>>::new();
        let mut current_row = None;
        while let Some(cell) = cells.next_cell().map_err(damaged)? {
            // Any number of cells can refer to one long text, so such a text is not copied.
            let value = match cell.get_value() {
                DataRef::SharedString(text) if text.len() > MAX_NAME_BYTES => {
                    &DataRef::SharedString(" ")
                }
                value => value,
            };
            let Some(field) = csv_field(value, None, Epoch::Excel, &self.contract.reading) else {
                continue;
            };

            let (row_number, _) = cell.get_position();
            if current_row != Some(row_number) {
                if rows.len() > HEADER_SEARCH_RECORDS {
                    break;
                }
                current_row = Some(row_number);
                rows.push(Vec::new());
            }
            if let Some(row) = rows.last_mut()
                && row.len() as u64 <= self.job.limits.columns
            {
                row.push(field.trim_matches('"').to_owned());
            }
        }
        Ok(rows)
    }
}

/// Chooses the sheets that the contract states by name or by number. Fails if one of them is
/// missing.
fn choose_stated(sheets: &mut [Sheet], contract: &Contract) -> UnpackResult {
    for name in &contract.reading.sheet_names {
        // A workbook cannot have two names that differ only by case.
        let wanted = name.trim().to_lowercase();
        let Some(sheet) = sheets
            .iter_mut()
            .find(|sheet| sheet.name.trim().to_lowercase() == wanted)
        else {
            return Err(missing_sheet(&format!("{name:?}")));
        };
        sheet.holds_rows = true;
    }

    for number in &contract.reading.sheet_numbers {
        let Some(sheet) = sheets.iter_mut().find(|sheet| sheet.number == *number) else {
            return Err(missing_sheet(&format!("number {number}")));
        };
        sheet.holds_rows = true;
    }
    Ok(())
}

fn missing_sheet(what: &str) -> Failure {
    refusal(
        format!("the workbook has no sheet {what} with a value in it"),
        "have the sheet renamed, or correct `sheetName` or `sheetNumber` in the contract",
    )
}

/// Chooses the visible sheet that has the most cells in its leading rows, and the others that have
/// the same header.
fn choose_for_draft(sheets: &mut [Sheet]) {
    // Among equals, `max_by_key` takes the last, so the order is reversed to get the first.
    let visible = sheets.iter().filter(|sheet| sheet.is_visible);
    let fullest = visible.rev().max_by_key(|sheet| sheet.leading_cells());
    let header = fullest.and_then(Sheet::likely_header).cloned();

    for sheet in sheets {
        sheet.holds_rows = sheet.is_visible && sheet.likely_header() == header.as_ref();
    }
}

impl Sheet {
    fn leading_cells(&self) -> usize {
        self.leading_rows.iter().map(Vec::len).sum()
    }

    /// Returns the first of the widest leading rows.
    fn likely_header(&self) -> Option<&Vec<String>> {
        self.leading_rows.iter().rev().max_by_key(|row| row.len())
    }

    fn has_header(&self, contract: &Contract) -> bool {
        self.leading_rows.iter().any(|row| is_header(row, contract))
    }

    fn has_rows_under_header(&self, contract: &Contract) -> bool {
        let Some((_, all_but_last)) = self.leading_rows.split_last() else {
            return false;
        };
        all_but_last.iter().any(|row| is_header(row, contract))
    }

    /// Returns whether a sheet that lacks the contract's header looks like rows of its table all
    /// the same.
    fn may_hold_rows(&self, contract: &Contract) -> bool {
        self.has_width_of_table(contract) || self.has_similar_header(contract)
    }

    /// Returns whether at least half of the leading rows are as wide as the table, which must have
    /// several columns.
    fn has_width_of_table(&self, contract: &Contract) -> bool {
        let width = contract.columns.len();
        let matching_rows = self
            .leading_rows
            .iter()
            .filter(|row| row.len() == width)
            .count();
        width > 1 && matching_rows > 0 && matching_rows * 2 >= self.leading_rows.len()
    }

    /// Returns whether the sheet has several rows, and at least half of the names in its header are
    /// the contract's or close to them. The header is the first row that is not just a title.
    fn has_similar_header(&self, contract: &Contract) -> bool {
        let min_width = contract.columns.len().min(2);
        let Some(header) = self.leading_rows.iter().find(|row| row.len() >= min_width) else {
            return false;
        };
        if self.leading_rows.len() <= 1 {
            return false;
        }

        let similar_names = header
            .iter()
            .filter(|name| resembles_column(name, contract))
            .count();
        similar_names * 2 >= header.len()
    }
}

/// Returns whether `name` is that of one of the contract's columns, or close to it.
fn resembles_column(name: &str, contract: &Contract) -> bool {
    let column_names = contract.columns.iter().map(|column| column.name.as_str());
    column_named(&contract.columns, name).is_some() || text::nearest(name, column_names).is_some()
}

/// Returns whether the row names most of the contract's columns.
fn is_header(row: &[String], contract: &Contract) -> bool {
    let known = row
        .iter()
        .filter(|name| column_named(&contract.columns, name).is_some())
        .count();
    known * 2 > contract.columns.len()
}
