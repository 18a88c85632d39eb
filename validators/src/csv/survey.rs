//! Infers from a file's values how it writes its numbers and dates. A column that remains ambiguous
//! is refused.

use std::io::Read;

use icelock_base::{Check, Finding, Result};
use icelock_contracts::{Column, ColumnType, iso_kind};

use super::Table;
use super::chunks::Chunks;
use super::records::{Field, Records};
use super::spelling::{Spelling, with_leading_minus};
use crate::sheet_cell::SheetCell;

/// A file that has only standard spellings in this many bytes is assumed to continue so, which
/// saves a pass over it. A later value in another spelling is then refused, not misread. Sheets and
/// files with semicolons are surveyed whole.
const SURVEYED_BYTES: usize = 8 << 20;

/// What the values of one column show about the two spellings that its type can have.
#[derive(Default, Clone)]
struct Evidence {
    /// For each of [`Spelling::alternatives`], whether some value can be read only in that
    /// spelling.
    proves: [bool; 2],
    /// The first value that the two spellings read differently, and its line.
    ambiguous: Option<(String, u64)>,
    /// Whether some value is not in the standard spelling, but can be read in one of the two.
    is_unusual: bool,
    has_dotted_dates: bool,
    /// Whether some number has only digits and a sign.
    has_plain_integers: bool,
    /// Whether some ambiguous number ends in a zero.
    has_trailing_zeros: bool,
    /// For a sheet, the first date cell whose day could be a month, and its line.
    swappable_cell: Option<(String, u64)>,
    /// Whether some date is text that begins with its day or its month.
    has_local_date_text: bool,
}

/// How each column is to be read, and what to tell the reviewer.
#[derive(Default)]
pub struct Spellings {
    /// The spelling of each of the contract's columns, or `None` where values are read as they are.
    pub by_column: Vec<Option<Spelling>>,
    /// Whether some number shows that the point is a decimal mark, so that `1.000` in an integer
    /// column is 1.
    pub point_is_proven: bool,
    pub warnings: Vec<Finding>,
    pub refusals: Vec<Finding>,
}

impl Evidence {
    /// Records what one field shows.
    #[inline]
    fn observe_field(&mut self, table: &Table<'_>, column: &Column, field: &Field<'_>, line: u64) {
        if let Some(cell) = table.typed_cell(field) {
            if let SheetCell::Moment(iso) = cell {
                self.observe_date_cell(iso, line);
            }
            return;
        }

        if !table.is_null(field, column)
            && let Ok(value) = table.unwrap_formula(&field.text, column)
        {
            self.observe_text(column, value.trim(), line);
        }
    }

    /// Records what one value shows. Only its form counts: `1.999` in a column of cents is a value
    /// to refuse, and not a sign of a decimal comma.
    fn observe_text(&mut self, column: &Column, text: &str, line: u64) {
        let Some(alternatives) = Spelling::alternatives(column.kind) else {
            return;
        };
        let signed = with_leading_minus(
            text,
            column.notation.has_trailing_minus,
            column.notation.has_brackets,
        );
        let text = &*signed;

        if column.kind.is_numeric() {
            if self.observe_plain_number(text) {
                return;
            }
        } else {
            self.observe_date_separator(column, text);
            if column.has_format() || column.read(text).is_ok() {
                return;
            }
        }

        let readings = alternatives.map(|spelling| spelling.normalize(text, column.kind));
        match &readings {
            [Some(first), Some(second)] if first != second => {
                self.ambiguous
                    .get_or_insert_with(|| (text.to_owned(), line));
                self.has_trailing_zeros |= text.ends_with('0');
            }
            [Some(_), None] => self.proves[0] = true,
            [None, Some(_)] => self.proves[1] = true,
            [Some(_), Some(_)] | [None, None] => {}
        }

        let is_standard = if column.kind.is_numeric() {
            text.parse::<f64>().is_ok()
        } else {
            // A time in ISO 8601 that is too fine, or lacks its zone, is wrong in every spelling.
            let mut respelt = readings.iter().flatten();
            iso_kind(text).is_some() && respelt.all(|text| column.read(text).is_err())
        };
        self.is_unusual |= !is_standard && readings.iter().any(Option::is_some);
    }

    /// Notes a plain integer, and returns whether the number needs no closer look. Once the decimal
    /// point is proven, another value that can be read only with it adds nothing.
    fn observe_plain_number(&mut self, text: &str) -> bool {
        let is_integer = |text: &str| {
            text.bytes()
                .all(|byte| byte.is_ascii_digit() || byte == b'-')
        };
        let Some((integer_part, places)) = text.split_once('.') else {
            let is_plain_integer = is_integer(text);
            self.has_plain_integers |= is_plain_integer;
            return is_plain_integer;
        };

        let proves_point =
            matches!(places.len(), 1 | 2 | 4..) && places.bytes().all(|byte| byte.is_ascii_digit());
        self.proves[0] && proves_point && is_integer(integer_part)
    }

    /// Notes the separator of a date that begins with one or two digits, and so with its day or its
    /// month.
    fn observe_date_separator(&mut self, column: &Column, text: &str) {
        let leading_digits = text.bytes().take_while(u8::is_ascii_digit).count();
        if !(1..=2).contains(&leading_digits) {
            return;
        }

        let separator = text.as_bytes().get(leading_digits);
        let continues_with_digit = text
            .as_bytes()
            .get(leading_digits + 1)
            .is_some_and(u8::is_ascii_digit);
        self.has_local_date_text |=
            matches!(separator, Some(b'/' | b'.' | b'-')) && continues_with_digit;
        self.has_dotted_dates |= separator == Some(&b'.') && column.kind != ColumnType::Time;
    }

    /// Notes a sheet's date cell if swapping its day and its month would give another valid date.
    fn observe_date_cell(&mut self, iso: &str, line: u64) {
        if let Some(month) = iso.get(5..7)
            && let Some(day) = iso.get(8..10)
            && iso.as_bytes()[4] == b'-'
            && day <= "12"
            && day != month
        {
            self.swappable_cell
                .get_or_insert_with(|| (iso.to_owned(), line));
        }
    }

    /// Returns whether the column cannot simply be read in the standard spelling.
    fn needs_inference(&self) -> bool {
        self.is_unusual || self.ambiguous.is_some()
    }

    /// Returns whether the point in a value such as `12.500` is likely to separate thousands. A
    /// writer keeps such trailing zeros only if it gives every value all of its column's decimal
    /// places.
    fn suggests_thousands(&self, column: &Column) -> bool {
        let has_three_places = matches!(column.kind, ColumnType::Decimal { scale: 3, .. });
        self.has_trailing_zeros && (self.has_plain_integers || !has_three_places)
    }
}

impl Spellings {
    /// Reads as many of the chunks as it takes to settle the spelling of each column.
    pub(super) fn survey(table: &Table<'_>, chunks: Chunks<'_, impl Read>) -> Result<Self> {
        let Table {
            reader,
            header,
            layout,
            ..
        } = table;
        let columns = &reader.contract.columns;
        let is_surveyed_whole = header.dialect.delimiter == ";" || reader.is_sheet();
        let mut evidence = vec![Evidence::default(); columns.len()];
        let mut surveyed_bytes = 0;

        for chunk in chunks {
            let chunk = chunk?;
            let Ok(text) = str::from_utf8(&chunk.bytes) else {
                break;
            };
            let mut records =
                Records::new(text, &header.dialect, chunk.line).with_limits(reader.limits);
            let mut fields = Vec::new();
            while let Some(record) = records.next(&mut fields) {
                let is_comment = reader
                    .contract
                    .reading
                    .comment_rows
                    .binary_search(&record.line)
                    .is_ok();
                if is_comment || record.fault.is_some() || !layout.fits(&fields, reader.is_sheet())
                {
                    continue;
                }
                for (field, position) in layout.cells(&fields) {
                    evidence[position].observe_field(table, &columns[position], field, record.line);
                }
            }

            surveyed_bytes += text.len();
            let may_stop = surveyed_bytes >= SURVEYED_BYTES && !is_surveyed_whole;
            if may_stop && !evidence.iter().any(Evidence::needs_inference) {
                break;
            }
        }
        Ok(Self::from_evidence(table, &evidence))
    }

    fn from_evidence(table: &Table<'_>, all_evidence: &[Evidence]) -> Self {
        let columns = &table.reader.contract.columns;
        let proves_point = |(column, evidence): (&Column, &Evidence)| {
            column.kind.is_numeric() && evidence.proves[0]
        };
        let point_is_proven = columns.iter().zip(all_evidence).any(proves_point);
        let mut spellings = Self {
            point_is_proven,
            ..Self::default()
        };

        for (position, (column, evidence)) in columns.iter().zip(all_evidence).enumerate() {
            if let Some((cell, line)) = &evidence.swappable_cell
                && evidence.has_local_date_text
            {
                spellings
                    .refusals
                    .push(mixed_dates_refusal(column, cell).on_line(*line));
            }

            let stated = Spelling::stated_for(column);
            if stated.is_some() || !evidence.needs_inference() {
                spellings.by_column.push(stated);
                continue;
            }

            let spelling = match infer_spelling(table, all_evidence, position) {
                // Values that were ambiguous, but turn out to be standard, need no conversion.
                Ok(Some(Spelling::DecimalPoint)) if !evidence.is_unusual => None,
                Ok(spelling) => spelling,
                Err(refusal) => {
                    spellings.refusals.push(*refusal);
                    None
                }
            };
            if let Some(spelling) = spelling {
                spellings
                    .warnings
                    .push(inference_warning(column, evidence, spelling));
            }
            spellings.by_column.push(spelling);
        }
        spellings
    }
}

/// Infers the spelling of the column at `position`, and fails if it is ambiguous. `None` leaves the
/// column to the strict reader, which reports each value that is not standard.
fn infer_spelling(
    table: &Table<'_>,
    all_evidence: &[Evidence],
    position: usize,
) -> Result<Option<Spelling>, Box<Finding>> {
    let columns = &table.reader.contract.columns;
    let column = &columns[position];
    let evidence = &all_evidence[position];
    if let Some(proven) = proven_spelling(all_evidence, columns, position) {
        return Ok(Some(proven));
    }
    if evidence.proves == [true, true] {
        return Ok(None);
    }
    let Some((value, line)) = &evidence.ambiguous else {
        // Both spellings read every value alike, so either will do.
        return Ok(Spelling::alternatives(column.kind).map(|alternatives| alternatives[0]));
    };

    // Where the comma is the decimal mark, files are split at semicolons or tabs, and dates have
    // dots.
    let delimiter = &table.header.dialect.delimiter;
    let has_commas = delimiter == "," && !table.reader.is_sheet();
    let is_from_database = table.reader.contract.reading.preset.is_some();
    let may_use_decimal_comma = delimiter == ";"
        || all_evidence.iter().any(|other| other.has_dotted_dates)
        || (!has_commas && evidence.suggests_thousands(column));
    let is_integer = matches!(column.kind, ColumnType::Int | ColumnType::Long);

    if column.kind.is_numeric()
        && !evidence.is_unusual
        && (is_from_database || !may_use_decimal_comma)
    {
        Ok(None)
    } else if is_integer && value.contains(',') && has_commas && !may_use_decimal_comma {
        Ok(Some(Spelling::DecimalPoint))
    } else {
        Err(ambiguity_refusal(column, value).on_line(*line).into())
    }
}

/// Returns the one spelling that the values prove for the column at `position`. The column's own
/// values decide. If they prove nothing, the file's other columns of numbers, or of dates, decide.
fn proven_spelling(
    all_evidence: &[Evidence],
    columns: &[Column],
    position: usize,
) -> Option<Spelling> {
    let alternatives = Spelling::alternatives(columns[position].kind)?;

    let mut proves = all_evidence[position].proves;
    if proves == [false, false] {
        for (evidence, column) in all_evidence.iter().zip(columns) {
            if Spelling::alternatives(column.kind) == Some(alternatives) {
                proves[0] |= evidence.proves[0];
                proves[1] |= evidence.proves[1];
            }
        }
    }

    match proves {
        [true, false] => Some(alternatives[0]),
        [false, true] => Some(alternatives[1]),
        [true, true] | [false, false] => None,
    }
}

/// Tells the reviewer that a column was read in a spelling that the contract does not state.
fn inference_warning(column: &Column, evidence: &Evidence, spelling: Spelling) -> Finding {
    let was_a_choice = evidence.ambiguous.is_some() || evidence.proves.contains(&true);
    let how = if was_a_choice {
        spelling.describe()
    } else {
        "from a spelling other than the standard one"
    };
    let warning = Finding::warning(Check::Format, format!("the values were read {how}"));
    warning.in_column(&column.name).hint(setting_hint(column))
}

fn ambiguity_refusal(column: &Column, value: &str) -> Finding {
    let doubt = if column.kind.is_numeric() {
        "the mark is a decimal mark or separates thousands"
    } else {
        "the day or the month comes first"
    };
    let problem = format!("is ambiguous: no value in the file shows whether {doubt}");
    Finding::error(Check::Format, problem)
        .of_cell(&column.name, value)
        .hint(setting_hint(column))
}

/// Refuses a column of a sheet that has dates both as cells and as text. A spreadsheet converts the
/// dates that it can read in its own order, and leaves the others as text.
fn mixed_dates_refusal(column: &Column, cell: &str) -> Finding {
    let problem = "is a date cell among dates that are text, so the spreadsheet may have swapped \
         its day and its month";
    Finding::error(Check::Format, problem)
        .of_cell(&column.name, cell)
        .hint(
            "have the column entered again, all as dates or all as text, or the original file \
             sent in its place",
        )
}

/// Names the setting with which the contract can state the column's spelling.
fn setting_hint(column: &Column) -> &'static str {
    if column.kind.is_numeric() {
        "state `decimalSeparator` in the contract's customProperties"
    } else {
        "state the column's `format` under logicalTypeOptions in the contract, such as \
         dd/MM/yyyy, or `dateFormat`"
    }
}
