//! One field into its typed column.

use std::borrow::Cow;

use arrow::array::{ArrayRef, AsArray};
use icelock_contracts::{Column, ColumnType, Epoch, Misfit, Preset};
use icelock_trust::{Check, Finding};

use super::doubts::Doubts;
use super::records::Field;
use super::spelling::{Spelling, is_cut_identifier, loses_digits, with_leading_minus};
use super::text_formula::text_in_formula;
use super::{Body, Table};
use crate::builder::{ColumnBuilder, LOST_DIGITS};
use crate::protocol::Made;
use crate::sheet_cell::{self, SheetCell};
use crate::tally::{Kind, Tally};

/// What databases write for a null.
const USUAL_NULLS: [&str; 2] = [r"\N", "NULL"];

impl Table<'_> {
    /// Quotes make a text what it says: `""` is the empty string and `"NA"` is Namibia. A sheet has no quotes to say
    /// so.
    #[inline]
    pub(super) fn is_null(&self, field: &Field<'_>, column: &Column) -> bool {
        let null_sequence = self.header.dialect.null_sequence.as_deref();
        let is_text = column.kind == ColumnType::String || (column.kind.is_bytes() && null_sequence.is_some());
        if is_text && field.is_quoted && !self.reader.is_sheet() {
            return false;
        }
        let bare = if is_text { &field.text } else { field.text.trim_ascii() };
        if bare.is_empty() {
            return !is_text || null_sequence.is_none();
        }
        null_sequence == Some(bare) || column.is_null_token(bare)
    }

    /// `None` unless the field is a sheet's cell that has a type of its own, and so no spelling.
    #[inline]
    pub(super) fn typed_cell<'f>(&self, field: &'f Field<'_>) -> Option<SheetCell<'f>> {
        let is_typed = self.reader.is_sheet() && !field.is_quoted && !field.text.is_empty();
        is_typed.then(|| SheetCell::of(&field.text))
    }
}

impl Body<'_> {
    #[inline]
    pub(super) fn push(
        &self,
        builder: &mut ColumnBuilder<'_>,
        position: usize,
        field: &Field<'_>,
        line: u64,
        tally: &mut Tally,
        doubts: &mut Doubts,
    ) {
        let (table, column) = (self.table, builder.column);
        if let Some(cell) = table.typed_cell(field) {
            return push_sheet_cell(builder, cell, table.reader.made);
        }
        let is_text = column.kind == ColumnType::String;
        if table.is_null(field, column) {
            if is_text && column.is_doubtful_null(&field.text) {
                return builder.push(Err(doubtful_null()), || field.text.to_string());
            }
            return builder.push_null();
        }
        let is_escaped = table.reader.file.is_escaped;
        let value = if is_escaped { icelock_trust::formula::unescape(&field.text) } else { &field.text };
        let value = match table.unwrapped(value, column) {
            Ok(unwrapped) => unwrapped,
            Err(misfit) => return builder.push(Err(misfit), || value.to_owned()),
        };
        let is_formula = matches!(value, Cow::Owned(_));
        let value = &*value;
        if is_formula && !is_text && (value.is_empty() || column.is_null_token(value)) {
            return builder.push_null();
        }
        if column.kind.is_bytes()
            && !column.has_bytes_format()
            && table.reader.contract.reading.preset == Some(Preset::Mysql)
        {
            let raw = "may be raw bytes, as MySQL writes them: have the column exported with HEX(), and give it \
                       `format: hex`";
            return builder.push(Err(raw.into()), || value.to_owned());
        }
        if !is_text {
            return push_spelt(builder, value, self.spellings.of_column[position], self.spellings.point_is_proven);
        }
        doubts.see(table, position, field, line);
        let is_literal = field.is_quoted && !table.reader.is_sheet();
        if !is_literal && USUAL_NULLS.contains(&value) && !column.notation.has_own_null_tokens {
            // The two texts are no secret, but which rows have them may be, so the value is quoted as any other.
            let warning = Finding::warning(Check::Format, "was stored as text, though databases write a null so")
                .hint("state `nullTokens` in the customProperties of the contract or the column, or its `dialect`");
            let file = &table.reader.file.name;
            tally.note(Kind::UndeclaredNull(position), || {
                warning.in_file(file).on_line(line).of_cell(&column.name, value)
            });
        }
        if value == "\0" && !field.is_quoted && table.reader.contract.reading.preset.is_none() {
            let nul = "is one NUL byte, as bcp writes the empty string: state `dialect: bcp`";
            return builder.push(Err(nul.into()), || value.to_owned());
        }
        push_spelt(builder, value, None, false);
    }
}

/// Whether [`Body::push`] has anything to say about some value of a column of text that was read in bulk.
pub fn needs_care(array: &ArrayRef) -> bool {
    let texts = array.as_string::<i32>();
    let bytes = texts.value_data();
    if memchr::memchr2(b'\\', 0, bytes).is_some() {
        return true;
    }
    let has = |mark: &str| memchr::memmem::find(bytes, mark.as_bytes()).is_some();
    let is_odd = |text: &str| text == "NULL" || is_cut_identifier(text) || text_in_formula(text).is_some();
    (has("NULL") || has("E+") || has("=\"")) && texts.iter().flatten().any(is_odd)
}

/// For a format that is text throughout and from which nothing is inferred.
pub fn push_as_stated(builder: &mut ColumnBuilder<'_>, text: &str) {
    let column = builder.column;
    let is_text = column.kind == ColumnType::String;
    let bare = if is_text { text } else { text.trim_ascii() };
    if is_text && column.is_doubtful_null(bare) {
        builder.push(Err(doubtful_null()), || text.to_owned());
    } else if column.is_null_token(bare) || (bare.is_empty() && !is_text && !column.kind.is_bytes()) {
        builder.push_null();
    } else {
        push_spelt(builder, text, Spelling::stated_for(column), false);
    }
}

/// For a string in a format that has types. It stays as it is in a column of text, and is otherwise read as the
/// contract says.
pub fn push_string(builder: &mut ColumnBuilder<'_>, text: &str) {
    let column = builder.column;
    if column.kind == ColumnType::String || column.kind.is_bytes() {
        builder.push_text(text);
    } else if column.is_null_token(text) {
        builder.push_null();
    } else {
        push_spelt(builder, text, Spelling::stated_for(column), false);
    }
}

#[inline]
fn push_spelt(builder: &mut ColumnBuilder<'_>, value: &str, spelling: Option<Spelling>, point_is_proven: bool) {
    let column = builder.column;
    let standard = match (column.kind, spelling) {
        (ColumnType::String, _) if !column.notation.allows_scientific && is_cut_identifier(value) => {
            Err(LOST_DIGITS.into())
        }
        (number, _) if number.is_numeric() => match standard_number(column, value.trim(), spelling, point_is_proven) {
            Ok(standard) => return builder.push(explained(column, value, column.read(&standard)), || value.to_owned()),
            Err(misfit) => Err(misfit),
        },
        _ if column.epoch().is_some()
            && column.notation.decimal_comma == Some(true)
            && let Some(count) = Spelling::DecimalComma.respell(value.trim(), ColumnType::Double) =>
        {
            Ok(count)
        }
        // A date in the standard spelling means the same in any column.
        (_, Some(spelling)) if let Some(standard) = spelling.respell(value.trim(), column.kind) => Ok(standard),
        (ColumnType::String, _) => return builder.push_text(value),
        _ if may_mean_null(value.trim()) && !column.kind.is_bytes() && column.kind != ColumnType::Json => {
            return builder.push(explained(column, value, column.read(value)), || value.to_owned());
        }
        _ => return builder.push_text(value),
    };
    let read = standard.as_ref().map_err(Clone::clone).and_then(|standard| column.read(standard));
    builder.push(read, || value.to_owned());
}

/// The number with a decimal point and a leading sign, or else as it is, for the strict reader to refuse.
#[inline]
pub(super) fn standard_number<'t>(
    column: &Column,
    written: &'t str,
    spelling: Option<Spelling>,
    point_is_proven: bool,
) -> Result<Cow<'t, str>, Misfit> {
    let notation = &column.notation;
    let signed = with_leading_minus(written, notation.has_trailing_minus, notation.has_brackets);
    let is_integer = matches!(column.kind, ColumnType::Int | ColumnType::Long);
    let standard = match spelling.map(|spelling| spelling.respell(&signed, column.kind)) {
        Some(Some(standard)) => standard.into(),
        Some(None)
            if spelling == Some(Spelling::DecimalComma) && signed.contains('.') && signed.parse::<f64>().is_ok() =>
        {
            return Err("is not written with a decimal comma, as this column is".into());
        }
        None if is_integer
            && !point_is_proven
            && signed.ends_with(".000")
            && Spelling::DecimalComma.respell(&signed, column.kind).is_some() =>
        {
            return Err("is ambiguous: state `decimalSeparator` in the contract's customProperties".into());
        }
        _ => signed,
    };
    if loses_digits(column, &standard) {
        return Err(LOST_DIGITS.into());
    }
    Ok(standard)
}

/// Adds to a misfit the setting under which the value would fit.
#[inline]
fn explained<T>(column: &Column, value: &str, read: Result<T, Misfit>) -> Result<T, Misfit> {
    read.map_err(|misfit| {
        let value = value.trim();
        let is_negative_with = |trailing_minus, brackets| {
            let signed = with_leading_minus(value, trailing_minus, brackets);
            let mut spellings = Spelling::rivals(column.kind).into_iter().flatten();
            signed != value && spellings.any(|spelling| spelling.respell(&signed, column.kind).is_some())
        };
        let remedy = if may_mean_null(value) {
            "If it means null, state it in `nullTokens`"
        } else if !column.notation.has_trailing_minus && is_negative_with(true, false) {
            "If it is negative, state `negativeNumbers: trailing-minus`"
        } else if !column.notation.has_brackets && is_negative_with(false, true) {
            "If it is negative, state `negativeNumbers: brackets`"
        } else {
            return misfit;
        };
        format!("{misfit}. {remedy}").into()
    })
}

fn may_mean_null(text: &str) -> bool {
    USUAL_NULLS.contains(&text)
        || ["NA", "N/A", "null", "None", "NaT", "0000-00-00", "0000-00-00 00:00:00"].contains(&text)
}

fn doubtful_null() -> Misfit {
    "is ambiguous: it is a null token of the contract and an allowed value. State `nullTokens` on this column, \
     as [] if it has none"
        .into()
}

fn push_sheet_cell(builder: &mut ColumnBuilder<'_>, cell: SheetCell<'_>, made: &Made) {
    let (column, shown) = (builder.column, cell.shown());
    let is_text = column.kind == ColumnType::String;
    let misfit = match cell {
        _ if !shown.is_empty() && column.is_null_token(shown) && !column.is_doubtful_null(shown) => {
            return builder.push_null();
        }
        SheetCell::Covered => "lies under a merged cell: state `mergedCells` as repeat or empty",
        SheetCell::Unusable(sheet_cell::UNCALCULATED) => {
            "is a formula that was never calculated: open the workbook in a spreadsheet, recalculate it and save it"
        }
        SheetCell::Unusable(sheet_cell::TOO_FINE) => {
            "is a time finer than the millisecond that a sheet holds: state `roundSheetTimes: true` to round \
             it, or have it sent as text"
        }
        SheetCell::Unusable(sheet_cell::NO_DATE) => {
            "is a date before March 1900, which spreadsheets count differently: have it sent as text"
        }
        SheetCell::Unusable(_) => "is an error of the spreadsheet: have the cell corrected, or list it in `nullTokens`",
        SheetCell::Moment(_) if is_text => {
            "is a date cell in a text column, so the spreadsheet may have changed what was typed: have the column \
             formatted as text and typed again, or give it a date type in the contract"
        }
        SheetCell::Moment(moment) => return builder.push(column.read_standard(moment), || moment.to_owned()),
        SheetCell::FormattedNumber(_) if is_text => {
            "is shown through a number format, so its text is ambiguous: have it formatted as text, or state \
             `ignoreNumberFormats: true`"
        }
        SheetCell::Total(_) => {
            "is a formula that adds up the rows above, so this is no row: state `trailerPattern` or \
             `commentRows`, or have it removed"
        }
        SheetCell::Boolean(flag) => return builder.push_text(flag),
        SheetCell::Number(number) | SheetCell::FormattedNumber(number) => {
            let counts_from_1904 = *made == Made::Sheet { counts_from_1904: true };
            if counts_from_1904 && column.epoch() == Some(Epoch::Excel) {
                "is a serial number in a workbook that counts from 1904: state `epoch: excel-1904`"
            } else {
                return match sheet_number(number, column) {
                    Ok(exact) => builder.push_text(&exact),
                    Err(misfit) => builder.push(Err(misfit), || number.to_owned()),
                };
            }
        }
    };
    builder.push(Err(misfit.into()), || shown.to_owned());
}

/// A spreadsheet computes in floats and shows 15 digits, so 0.1 + 0.2 is 0.3 to its user, and a 16th digit is lost.
pub(super) fn sheet_number(value: &str, column: &Column) -> Result<String, Misfit> {
    let Ok(number) = value.parse::<f64>() else { return Ok(value.to_owned()) };
    if matches!(column.kind, ColumnType::Float | ColumnType::Double) {
        // Written out, a large float would seem to claim its final zeros as digits.
        Ok(if number.abs() < 1e15 { value.to_owned() } else { format!("{number:e}") })
    } else if column.epoch().is_some() {
        Ok(value.to_owned())
    } else if number.abs() >= 1e15 {
        Err("has more digits than a spreadsheet keeps: format the cell as text".into())
    } else if number.fract() == 0.0 {
        Ok(value.to_owned())
    } else {
        Ok(format!("{number:.14e}").parse().unwrap_or(number).to_string())
    }
}
