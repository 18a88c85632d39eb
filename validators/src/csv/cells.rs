//! Converts one field at a time, and appends it to its typed column.

use std::borrow::Cow;

use arrow::array::{ArrayRef, AsArray};
use icelock_base::{Check, Finding};
use icelock_contracts::{Column, ColumnType, ConversionError, Epoch, Preset};

use super::dialect_evidence::DialectEvidence;
use super::records::Field;
use super::spelling::{
    Spelling, fits_some_spelling, is_truncated_identifier, loses_digits, with_leading_minus,
};
use super::text_formula::text_in_formula;
use super::{Body, Table};
use crate::builder::{ColumnBuilder, LOST_DIGITS};
use crate::protocol::Made;
use crate::sheet_cell::{self, SheetCell};
use crate::tally::{Kind, Tally};

/// The texts that databases write for a null.
const USUAL_NULLS: [&str; 2] = [r"\N", "NULL"];

impl Table<'_> {
    /// Returns whether the field stands for a null. In a text column a quoted field is taken
    /// literally: `""` is the empty string and `"NA"` is Namibia. A sheet has no quotes with which
    /// to say that.
    #[inline]
    pub(super) fn is_null(&self, field: &Field<'_>, column: &Column) -> bool {
        let null_sequence = self.header.dialect.null_sequence.as_deref();
        let is_text = column.kind == ColumnType::String
            || (column.kind.is_bytes() && null_sequence.is_some());
        if is_text && field.is_quoted && !self.reader.is_sheet() {
            return false;
        }

        let value = if is_text {
            &field.text
        } else {
            field.text.trim_ascii()
        };
        if value.is_empty() {
            return !is_text || null_sequence.is_none();
        }
        null_sequence == Some(value) || column.is_null_token(value)
    }

    /// Returns the field as a sheet's cell, if it is one that has a type of its own and therefore
    /// no spelling.
    #[inline]
    pub(super) fn typed_cell<'f>(&self, field: &'f Field<'_>) -> Option<SheetCell<'f>> {
        let is_typed = self.reader.is_sheet() && !field.is_quoted && !field.text.is_empty();
        if is_typed {
            Some(SheetCell::parse(&field.text))
        } else {
            None
        }
    }

    /// Returns the text that a user sees in the field.
    pub(super) fn displayed_text<'f>(&self, field: &'f Field<'_>) -> &'f str {
        match self.typed_cell(field) {
            Some(cell) => cell.shown(),
            None => &field.text,
        }
    }
}

impl Body<'_> {
    /// Appends a field to the column at `position` in the contract, as a value, a null or a misfit.
    #[inline]
    pub(super) fn push_field(
        &self,
        builder: &mut ColumnBuilder<'_>,
        position: usize,
        field: &Field<'_>,
        line: u64,
        tally: &mut Tally,
        evidence: &mut DialectEvidence,
    ) {
        let table = self.table;
        let column = builder.column;
        if let Some(cell) = table.typed_cell(field) {
            return push_sheet_cell(builder, cell, table.reader.made);
        }

        let is_text = column.kind == ColumnType::String;
        if table.is_null(field, column) {
            if is_text && column.is_ambiguous_null(&field.text) {
                return builder.push(Err(doubtful_null()), || field.text.to_string());
            }
            return builder.push_null();
        }

        let is_escaped = table.reader.file.is_escaped;
        let value = if is_escaped {
            icelock_base::formula::unescape(&field.text)
        } else {
            &field.text
        };
        let value = match table.unwrap_formula(value, column) {
            Ok(unwrapped) => unwrapped,
            Err(misfit) => return builder.push(Err(misfit), || value.to_owned()),
        };
        let is_formula = matches!(value, Cow::Owned(_));
        let value = &*value;
        if is_formula && !is_text && (value.is_empty() || column.is_null_token(value)) {
            return builder.push_null();
        }

        let preset = &table.reader.contract.reading.preset;
        if column.kind.is_bytes() && !column.has_bytes_format() && *preset == Some(Preset::Mysql) {
            let problem = "may be raw bytes, as MySQL writes them: have the column exported with \
                 HEX(), and give it `format: hex`";
            return builder.push(Err(problem.into()), || value.to_owned());
        }
        if !is_text {
            return push_value(
                builder,
                value,
                self.spellings.by_column[position],
                self.spellings.point_is_proven,
            );
        }

        evidence.observe(table, position, field, line);
        let is_literal = field.is_quoted && !table.reader.is_sheet();
        if !is_literal && USUAL_NULLS.contains(&value) && !column.notation.has_own_null_tokens {
            self.warn_of_undeclared_null(column, position, value, line, tally);
        }
        if value == "\0" && !field.is_quoted && preset.is_none() {
            let problem = "is one NUL byte, as bcp writes the empty string: state `dialect: bcp`";
            return builder.push(Err(problem.into()), || value.to_owned());
        }
        push_value(builder, value, None, false);
    }

    fn warn_of_undeclared_null(
        &self,
        column: &Column,
        position: usize,
        value: &str,
        line: u64,
        tally: &mut Tally,
    ) {
        // The two texts are no secret, but which rows have them may be, so the value is quoted like
        // any other.
        let warning = Finding::warning(
            Check::Format,
            "was stored as text, though databases write a null so",
        )
        .hint(
            "state `nullTokens` in the customProperties of the contract or the column, or \
                 its `dialect`",
        );
        let file = &self.table.reader.file.name;
        tally.note(Kind::UndeclaredNull(position), || {
            warning
                .in_file(file)
                .on_line(line)
                .of_cell(&column.name, value)
        });
    }
}

/// Returns whether a text column that was read in bulk has a value that [`Body::push_field`] must
/// look at.
pub fn needs_cell_checks(array: &ArrayRef) -> bool {
    let texts = array.as_string::<i32>();
    let bytes = texts.value_data();
    if memchr::memchr2(b'\\', 0, bytes).is_some() {
        return true;
    }

    // Searching all the bytes at once is much faster than looking at each value, and nearly always
    // finds nothing.
    let contains = |needle: &str| memchr::memmem::find(bytes, needle.as_bytes()).is_some();
    let may_have_suspect = contains("NULL") || contains("E+") || contains("=\"");
    let is_suspect = |text: &str| {
        text == "NULL" || is_truncated_identifier(text) || text_in_formula(text).is_some()
    };
    may_have_suspect && texts.iter().flatten().any(is_suspect)
}

/// Appends a value from a format that is text throughout. Only the contract says how it is read:
/// nothing is inferred.
pub fn push_as_stated(builder: &mut ColumnBuilder<'_>, text: &str) {
    let column = builder.column;
    let is_text = column.kind == ColumnType::String;
    let value = if is_text { text } else { text.trim_ascii() };

    if is_text && column.is_ambiguous_null(value) {
        builder.push(Err(doubtful_null()), || text.to_owned());
    } else if column.is_null_token(value)
        || (value.is_empty() && !is_text && !column.kind.is_bytes())
    {
        builder.push_null();
    } else {
        push_value(builder, text, Spelling::stated_for(column), false);
    }
}

/// Appends a string from a format that has types. In a text column it stays as it is, and in any
/// other it is read as the contract says.
pub fn push_string(builder: &mut ColumnBuilder<'_>, text: &str) {
    let column = builder.column;
    if column.kind == ColumnType::String || column.kind.is_bytes() {
        builder.push_text(text);
    } else if column.is_null_token(text) {
        builder.push_null();
    } else {
        push_value(builder, text, Spelling::stated_for(column), false);
    }
}

/// Appends a value that is not a null, after converting it from `spelling` to the standard
/// spelling.
#[inline]
fn push_value(
    builder: &mut ColumnBuilder<'_>,
    value: &str,
    spelling: Option<Spelling>,
    point_is_proven: bool,
) {
    let column = builder.column;
    let is_text = column.kind == ColumnType::String;
    let accepts_any_text = || is_text || column.kind.is_bytes() || column.kind == ColumnType::Json;

    if is_text && !column.notation.allows_scientific && is_truncated_identifier(value) {
        builder.push(Err(LOST_DIGITS.into()), || value.to_owned());
    } else if column.kind.is_numeric() {
        match normalize_number(column, value.trim(), spelling, point_is_proven) {
            Ok(standard) => {
                let cell = column
                    .read(&standard)
                    .map_err(|misfit| add_remedy(misfit, column, value));
                builder.push(cell, || value.to_owned());
            }
            Err(misfit) => builder.push(Err(misfit), || value.to_owned()),
        }
    } else if let Some(standard) = normalize_temporal(column, value, spelling) {
        builder.push(column.read(&standard), || value.to_owned());
    } else if !accepts_any_text() && may_mean_null(value.trim()) {
        let cell = column
            .read(value)
            .map_err(|misfit| add_remedy(misfit, column, value));
        builder.push(cell, || value.to_owned());
    } else {
        builder.push_text(value);
    }
}

/// Converts a date, a time or a count since an epoch to the standard spelling. Returns `None` if
/// the value is to be read as it is: a date in the standard spelling means the same in any column.
#[inline]
fn normalize_temporal(column: &Column, value: &str, spelling: Option<Spelling>) -> Option<String> {
    if column.epoch().is_some()
        && column.notation.decimal_comma == Some(true)
        && let Some(count) = Spelling::DecimalComma.normalize(value.trim(), ColumnType::Double)
    {
        return Some(count);
    }
    spelling?.normalize(value.trim(), column.kind)
}

/// Returns the number with a decimal point and a leading sign. Text that cannot be converted is
/// returned as it is, for the strict reader to refuse.
#[inline]
pub(super) fn normalize_number<'t>(
    column: &Column,
    text: &'t str,
    spelling: Option<Spelling>,
    point_is_proven: bool,
) -> Result<Cow<'t, str>, ConversionError> {
    let notation = &column.notation;
    let mut number = with_leading_minus(text, notation.has_trailing_minus, notation.has_brackets);

    if let Some(spelling) = spelling {
        if let Some(standard) = spelling.normalize(&number, column.kind) {
            number = Cow::Owned(standard);
        } else if spelling == Spelling::DecimalComma
            && number.contains('.')
            && number.parse::<f64>().is_ok()
        {
            return Err("is not written with a decimal comma, as this column is".into());
        }
    } else {
        // In an integer column, `1.000` could be one or a thousand.
        let is_ambiguous = matches!(column.kind, ColumnType::Int | ColumnType::Long)
            && !point_is_proven
            && number.ends_with(".000")
            && Spelling::DecimalComma
                .normalize(&number, column.kind)
                .is_some();
        if is_ambiguous {
            return Err(
                "is ambiguous: state `decimalSeparator` in the contract's customProperties".into(),
            );
        }
    }

    if loses_digits(column, &number) {
        return Err(LOST_DIGITS.into());
    }
    Ok(number)
}

/// Adds to a misfit the setting under which the value would fit, if there is one.
#[inline]
fn add_remedy(misfit: ConversionError, column: &Column, value: &str) -> ConversionError {
    let value = value.trim();
    let is_negative_with = |trailing_minus, brackets| {
        let signed = with_leading_minus(value, trailing_minus, brackets);
        signed != value && fits_some_spelling(&signed, column.kind)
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
}

/// Returns whether some common program writes this text for a null.
fn may_mean_null(text: &str) -> bool {
    USUAL_NULLS.contains(&text)
        || [
            "NA",
            "N/A",
            "null",
            "None",
            "NaT",
            "0000-00-00",
            "0000-00-00 00:00:00",
        ]
        .contains(&text)
}

fn doubtful_null() -> ConversionError {
    "is ambiguous: it is a null token of the contract and an allowed value. State `nullTokens` on \
     this column, as [] if it has none"
        .into()
}

/// Appends a typed cell of a sheet, or a misfit that says why the cell cannot be loaded.
fn push_sheet_cell(builder: &mut ColumnBuilder<'_>, cell: SheetCell<'_>, made: &Made) {
    let column = builder.column;
    let shown = cell.shown();
    if !shown.is_empty() && column.is_null_token(shown) && !column.is_ambiguous_null(shown) {
        return builder.push_null();
    }

    let is_text = column.kind == ColumnType::String;
    let problem = match cell {
        SheetCell::Covered => "lies under a merged cell: state `mergedCells` as repeat or empty",
        SheetCell::Unusable(sheet_cell::UNCALCULATED) => {
            "is a formula that was never calculated: open the workbook in a spreadsheet, \
             recalculate it and save it"
        }
        SheetCell::Unusable(sheet_cell::TOO_FINE) => {
            "is a time finer than the millisecond that a sheet holds: state `roundSheetTimes: \
             true` to round it, or have it sent as text"
        }
        SheetCell::Unusable(sheet_cell::NO_DATE) => {
            "is a date before March 1900, which spreadsheets count differently: have it sent as \
             text"
        }
        SheetCell::Unusable(_) => {
            "is an error of the spreadsheet: have the cell corrected, or list it in `nullTokens`"
        }
        SheetCell::Moment(_) if is_text => {
            "is a date cell in a text column, so the spreadsheet may have changed what was typed: \
             have the column formatted as text and typed again, or give it a date type in the \
             contract"
        }
        SheetCell::Moment(moment) => {
            return builder.push(column.read_standard(moment), || moment.to_owned());
        }
        SheetCell::FormattedNumber(_) if is_text => {
            "is shown through a number format, so its text is ambiguous: have it formatted as \
             text, or state `ignoreNumberFormats: true`"
        }
        SheetCell::Total(_) => {
            "is a formula that adds up the rows above, so this is no row: state `trailerPattern` \
             or `commentRows`, or have it removed"
        }
        SheetCell::Boolean(flag) => return builder.push_text(flag),
        SheetCell::Number(number) | SheetCell::FormattedNumber(number) => {
            return push_sheet_number(builder, number, made);
        }
    };
    builder.push(Err(problem.into()), || shown.to_owned());
}

fn push_sheet_number(builder: &mut ColumnBuilder<'_>, number: &str, made: &Made) {
    let column = builder.column;
    let counts_from_1904 = *made
        == Made::Sheet {
            counts_from_1904: true,
        };
    if counts_from_1904 && column.epoch() == Some(Epoch::Excel) {
        let problem =
            "is a serial number in a workbook that counts from 1904: state `epoch: excel-1904`";
        return builder.push(Err(problem.into()), || number.to_owned());
    }

    match round_sheet_number(number, column) {
        Ok(rounded) => builder.push_text(&rounded),
        Err(misfit) => builder.push(Err(misfit), || number.to_owned()),
    }
}

/// Returns a sheet's number as its user sees it. A spreadsheet computes in floats and shows 15
/// digits, so 0.1 + 0.2 is 0.3 to its user, and a 16th digit is lost.
pub(super) fn round_sheet_number(value: &str, column: &Column) -> Result<String, ConversionError> {
    let Ok(number) = value.parse::<f64>() else {
        return Ok(value.to_owned());
    };

    if matches!(column.kind, ColumnType::Float | ColumnType::Double) {
        // Written out, a large float would seem to claim its final zeros as digits.
        Ok(if number.abs() < 1e15 {
            value.to_owned()
        } else {
            format!("{number:e}")
        })
    } else if column.epoch().is_some() {
        Ok(value.to_owned())
    } else if number.abs() >= 1e15 {
        Err("has more digits than a spreadsheet keeps: format the cell as text".into())
    } else if number.fract() == 0.0 {
        Ok(value.to_owned())
    } else {
        let rounded: f64 = format!("{number:.14e}").parse().unwrap_or(number);
        Ok(rounded.to_string())
    }
}
