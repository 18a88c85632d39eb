//! Settling how a file writes its numbers and dates, from the values themselves. What they leave open is refused.

use std::io::Read;

use icelock_contracts::{Column, ColumnType};
use icelock_trust::{Check, Finding, Result};

use super::Table;
use super::chunks::Chunks;
use super::records::Records;
use super::spelling::{Spelling, with_leading_minus};
use crate::sheet_cell::SheetCell;

/// A file that has only standard spellings up to here is taken to go on so, which saves a pass over it.
/// A later value in another spelling is then refused, not misread. Files with semicolons are surveyed whole, and so are
/// sheets.
const SURVEYED_BYTES: usize = 8 << 20;

/// What the values of one column say about its two rival spellings.
#[derive(Default, Clone)]
struct Evidence {
    /// For each rival: some value can be read in that way alone.
    proves: [bool; 2],
    /// The first value that the rivals read differently, and its line.
    ambiguous: Option<(String, u64)>,
    /// Some value is not in the standard spelling, and some rival can read it.
    is_unusual: bool,
    has_dotted_dates: bool,
    has_unmarked_numbers: bool,
    /// Some ambiguous number ends in a zero.
    has_kept_zeros: bool,
    /// In a sheet: the first date cell whose day could be a month, and its line.
    swappable_cell: Option<(String, u64)>,
    /// Some date is text that begins with its day or its month.
    has_local_text: bool,
}

/// How each column is to be read, and what to tell the reviewer.
#[derive(Default)]
pub struct Spellings {
    pub of_column: Vec<Option<Spelling>>,
    /// Some number shows that the point is a decimal mark, so `1.000` in an integer column is 1.
    pub point_is_proven: bool,
    pub warnings: Vec<Finding>,
    pub refusals: Vec<Finding>,
}

impl Evidence {
    /// Only a value's form counts. `1.999` in a column of cents is a value to refuse, and no sign of a decimal comma.
    fn weigh(&mut self, column: &Column, text: &str, line: u64) {
        let Some(rivals) = Spelling::rivals(column.kind) else { return };
        let signed = with_leading_minus(text, column.notation.has_trailing_minus, column.notation.has_brackets);
        let text = &*signed;
        if column.kind.is_numeric() {
            if self.is_plain_number(text) {
                return;
            }
        } else {
            let first_number = text.bytes().take_while(u8::is_ascii_digit).count();
            let mark = text.as_bytes().get(first_number).filter(|_| (1..=2).contains(&first_number));
            let goes_on_in_digits = text.as_bytes().get(first_number + 1).is_some_and(u8::is_ascii_digit);
            self.has_local_text |= matches!(mark, Some(b'/' | b'.' | b'-')) && goes_on_in_digits;
            self.has_dotted_dates |= mark == Some(&b'.') && column.kind != ColumnType::Time;
            if column.has_format() || column.read(text).is_ok() {
                return;
            }
        }
        let readings = rivals.map(|spelling| spelling.respell(text, column.kind));
        match &readings {
            [None, None] => {}
            [Some(one), Some(other)] if one != other => {
                self.ambiguous.get_or_insert_with(|| (text.to_owned(), line));
                self.has_kept_zeros |= text.ends_with('0');
            }
            [Some(_), Some(_)] => {}
            [one, _] => self.proves[usize::from(one.is_none())] = true,
        }
        let is_standard = column.kind.is_numeric() && text.parse::<f64>().is_ok();
        self.is_unusual |= !is_standard && readings.iter().any(Option::is_some);
    }

    /// Once the point is proven, another value that only it can read adds nothing.
    fn is_plain_number(&mut self, text: &str) -> bool {
        let is_whole = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        let Some((whole, places)) = text.split_once('.') else {
            self.has_unmarked_numbers |= is_whole(text);
            return is_whole(text);
        };
        let is_proof = matches!(places.len(), 1 | 2 | 4..) && places.bytes().all(|byte| byte.is_ascii_digit());
        self.proves[0] && is_proof && is_whole(whole)
    }

    fn see_date_cell(&mut self, iso: &str, line: u64) {
        if let (Some(month), Some(day)) = (iso.get(5..7), iso.get(8..10))
            && iso.as_bytes()[4] == b'-'
            && day <= "12"
            && day != month
        {
            self.swappable_cell.get_or_insert_with(|| (iso.to_owned(), line));
        }
    }

    fn has_doubts(&self) -> bool {
        self.is_unusual || self.ambiguous.is_some()
    }

    /// A writer keeps the zeros of `12.500` only if it gives each value its column's places.
    fn suggests_thousands(&self, column: &Column) -> bool {
        let has_three_places = matches!(column.kind, ColumnType::Decimal { scale: 3, .. });
        self.has_kept_zeros && (self.has_unmarked_numbers || !has_three_places)
    }

    /// A column's own values decide, and where they cannot, the file's other columns of its kind.
    fn proven(all: &[Self], columns: &[Column], position: usize) -> Option<Spelling> {
        let rivals = Spelling::rivals(columns[position].kind)?;
        let alike = || {
            all.iter()
                .zip(columns)
                .filter(|(_, column)| Spelling::rivals(column.kind) == Some(rivals))
                .map(|(evidence, _)| evidence)
        };
        let in_file = [0, 1].map(|rival| alike().any(|evidence| evidence.proves[rival]));
        match (all[position].proves, in_file) {
            ([true, false], _) | ([false, false], [true, false]) => Some(rivals[0]),
            ([false, true], _) | ([false, false], [false, true]) => Some(rivals[1]),
            _ => None,
        }
    }
}

impl Spellings {
    pub(super) fn survey(table: &Table<'_>, chunks: Chunks<'_, impl Read>) -> Result<Self> {
        let Table { reader, header, layout, .. } = table;
        let columns = &reader.contract.columns;
        let is_surveyed_whole = header.dialect.delimiter == ";" || reader.is_sheet();
        let mut evidence = vec![Evidence::default(); columns.len()];
        let mut seen = 0;
        for chunk in chunks {
            let chunk = chunk?;
            let Ok(text) = str::from_utf8(&chunk.bytes) else { break };
            let mut records = Records::new(text, &header.dialect, chunk.line).within(reader.limits);
            let mut fields = Vec::new();
            while let Some(record) = records.next(&mut fields) {
                let is_comment = reader.contract.reading.comment_rows.binary_search(&record.line).is_ok();
                if is_comment || record.fault.is_some() || !layout.fits(&fields, reader.is_sheet()) {
                    continue;
                }
                for (field, position) in layout.cells(&fields) {
                    let column = &columns[position];
                    match table.typed_cell(field) {
                        Some(SheetCell::Moment(iso)) => evidence[position].see_date_cell(iso, record.line),
                        None if !table.is_null(field, column) => {
                            if let Ok(value) = table.unwrapped(&field.text, column) {
                                evidence[position].weigh(column, value.trim(), record.line);
                            }
                        }
                        _ => {}
                    }
                }
            }
            seen += text.len();
            if seen >= SURVEYED_BYTES && !is_surveyed_whole && !evidence.iter().any(Evidence::has_doubts) {
                break;
            }
        }
        Ok(Self::settle(table, &evidence))
    }

    fn settle(table: &Table<'_>, evidence: &[Evidence]) -> Self {
        let columns = &table.reader.contract.columns;
        let proves_point = |(column, evidence): (&Column, &Evidence)| column.kind.is_numeric() && evidence.proves[0];
        let mut settled = Self { point_is_proven: columns.iter().zip(evidence).any(proves_point), ..Self::default() };
        for (position, (column, own)) in columns.iter().zip(evidence).enumerate() {
            if let Some((cell, line)) = own.swappable_cell.as_ref().filter(|_| own.has_local_text) {
                settled.refusals.push(mixed_dates(column, cell).on_line(*line));
            }
            let stated = Spelling::stated_for(column);
            if stated.is_some() || !own.has_doubts() {
                settled.of_column.push(stated);
                continue;
            }
            let spelling = inferred(table, evidence, position).unwrap_or_else(|refusal| {
                settled.refusals.push(*refusal);
                None
            });
            // Standard values that were only in doubt need no respelling.
            let spelling = spelling.filter(|spelling| own.is_unusual || *spelling != Spelling::DecimalPoint);
            if let Some(spelling) = spelling {
                let was_a_choice = own.ambiguous.is_some() || own.proves.contains(&true);
                let how =
                    if was_a_choice { spelling.describe() } else { "from a spelling other than the standard one" };
                let warning = Finding::warning(Check::Format, format!("the values were read {how}"));
                settled.warnings.push(warning.in_column(&column.name).hint(setting(column)));
            }
            settled.of_column.push(spelling);
        }
        settled
    }
}

/// `None` leaves the column to the strict reader, which reports each value that is not standard.
fn inferred(table: &Table<'_>, evidence: &[Evidence], position: usize) -> Result<Option<Spelling>, Box<Finding>> {
    let columns = &table.reader.contract.columns;
    let (column, own) = (&columns[position], &evidence[position]);
    if let Some(proven) = Evidence::proven(evidence, columns, position) {
        return Ok(Some(proven));
    }
    if own.proves == [true, true] {
        return Ok(None);
    }
    let Some((value, line)) = &own.ambiguous else { return Ok(Spelling::rivals(column.kind).map(|rivals| rivals[0])) };
    // Where the comma is the decimal mark, files are split at semicolons or tabs, and dates have dots.
    let delimiter = &table.header.dialect.delimiter;
    let has_commas = delimiter == "," && !table.reader.is_sheet();
    let is_from_database = table.reader.contract.reading.preset.is_some();
    let may_be_continental = delimiter == ";"
        || evidence.iter().any(|other| other.has_dotted_dates)
        || (!has_commas && own.suggests_thousands(column));
    let is_integer = matches!(column.kind, ColumnType::Int | ColumnType::Long);
    if column.kind.is_numeric() && !own.is_unusual && (is_from_database || !may_be_continental) {
        Ok(None)
    } else if is_integer && value.contains(',') && has_commas && !may_be_continental {
        Ok(Some(Spelling::DecimalPoint))
    } else {
        Err(ambiguity(column, value).on_line(*line).into())
    }
}

fn ambiguity(column: &Column, value: &str) -> Finding {
    let doubt = if column.kind.is_numeric() {
        "the mark is a decimal mark or separates thousands"
    } else {
        "the day or the month comes first"
    };
    let problem = format!("is ambiguous: no value in the file shows whether {doubt}");
    Finding::error(Check::Format, problem).of_cell(&column.name, value).hint(setting(column))
}

/// A spreadsheet converts the dates that it can read in its own order, and leaves the others as text.
fn mixed_dates(column: &Column, cell: &str) -> Finding {
    let problem = "is a date cell among dates that are text, so the spreadsheet may have swapped its day and its month";
    Finding::error(Check::Format, problem)
        .of_cell(&column.name, cell)
        .hint("have the column entered again, all as dates or all as text, or the original file sent in its place")
}

fn setting(column: &Column) -> &'static str {
    match column.kind.is_numeric() {
        true => "state `decimalSeparator` in the contract's customProperties",
        false => {
            "state the column's `format` under logicalTypeOptions in the contract, such as dd/MM/yyyy, or `dateFormat`"
        }
    }
}
