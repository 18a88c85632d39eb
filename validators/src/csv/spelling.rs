//! Converts numbers and dates from the ways in which people write them to the standard spelling.
//! The contract's strict reader then decides whether the result is valid.

use std::borrow::Cow;

use chrono::NaiveDate;
use icelock_contracts::{Column, ColumnType};

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];

/// How one column's values are written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    /// Numbers are written like `1,234.5`.
    DecimalPoint,
    /// Numbers are written like `1.234,5`.
    DecimalComma,
    /// Dates are written like `31/12/2024`.
    DayFirst,
    /// Dates are written like `12/31/2024`.
    MonthFirst,
}

impl Spelling {
    /// Returns the two spellings between which a column of this type can be ambiguous.
    pub fn alternatives(kind: ColumnType) -> Option<[Self; 2]> {
        match kind {
            ColumnType::Date
            | ColumnType::Time
            | ColumnType::Timestamp
            | ColumnType::Timestamptz
            | ColumnType::TimestampNs
            | ColumnType::TimestamptzNs => Some([Self::DayFirst, Self::MonthFirst]),
            _ if kind.is_numeric() => Some([Self::DecimalPoint, Self::DecimalComma]),
            _ => None,
        }
    }

    /// Returns the spelling that the contract states for a column of numbers.
    pub fn stated_for(column: &Column) -> Option<Self> {
        if !column.kind.is_numeric() {
            return None;
        }
        let has_decimal_comma = column.notation.decimal_comma?;
        Some(if has_decimal_comma {
            Self::DecimalComma
        } else {
            Self::DecimalPoint
        })
    }

    /// Converts `text` to the standard spelling. Returns `None` if it is not written in this
    /// spelling.
    pub fn normalize(self, text: &str, kind: ColumnType) -> Option<String> {
        match self {
            Self::DecimalPoint => convert_number(text, '.', ','),
            Self::DecimalComma => convert_number(text, ',', '.'),
            Self::DayFirst | Self::MonthFirst if kind == ColumnType::Time => convert_time(text),
            Self::DayFirst | Self::MonthFirst => convert_date_time(text, self, kind),
        }
    }

    /// Returns the words that complete "the values were read".
    pub fn describe(self) -> &'static str {
        match self {
            Self::DecimalPoint => "with a decimal point and thousands separators",
            Self::DecimalComma => "with a decimal comma",
            Self::DayFirst => "with the day before the month",
            Self::MonthFirst => "with the month before the day",
        }
    }
}

/// Returns whether `text` is written in one of the spellings that a column of this type can have.
pub fn fits_some_spelling(text: &str, kind: ColumnType) -> bool {
    let Some(alternatives) = Spelling::alternatives(kind) else {
        return false;
    };
    alternatives
        .iter()
        .any(|spelling| spelling.normalize(text, kind).is_some())
}

/// Rewrites `12.50-` and `(12.50)` as `-12.50`, where that form is allowed. Any other text stays as
/// it is.
#[inline]
pub fn with_leading_minus(
    text: &str,
    has_trailing_minus: bool,
    has_brackets: bool,
) -> Cow<'_, str> {
    let (sign, magnitude) = match text.as_bytes() {
        [.., b'-'] if has_trailing_minus => ("-", &text[..text.len() - 1]),
        [.., b'+'] if has_trailing_minus => ("+", &text[..text.len() - 1]),
        [b'(', .., b')'] if has_brackets => ("-", &text[1..text.len() - 1]),
        _ => return text.into(),
    };

    let magnitude = magnitude.trim();
    let is_unsigned =
        magnitude.starts_with(|first: char| first.is_ascii_digit() || first == '.' || first == ',');
    if is_unsigned {
        format!("{sign}{magnitude}").into()
    } else {
        text.into()
    }
}

/// Returns whether the column would store zeros in place of digits that the number's exponent
/// hides. A float claims no more digits than it is written with, but an exact type would claim the
/// zeros too.
#[inline]
pub fn loses_digits(column: &Column, number: &str) -> bool {
    let is_exact = matches!(
        column.kind,
        ColumnType::Int | ColumnType::Long | ColumnType::Decimal { .. }
    );
    is_exact && !column.notation.allows_scientific && has_lost_digits(number)
}

/// Returns whether a number's exponent stands for zeros that may have been other digits, as in
/// `1.23457E+11`.
///
/// Spreadsheets write `E+`, and C's `%g` writes `e+` after up to six digits. R writes `1e+05` and
/// Java `1.5E7` only for a number that is exactly that, as far as a float can tell.
#[inline]
fn has_lost_digits(number: &str) -> bool {
    // Setting the bit 0x20 turns `E` into `e`.
    let Some(exponent_start) = number.bytes().position(|byte| byte | 0x20 == b'e') else {
        return false;
    };
    let (mantissa, exponent) = number.split_at(exponent_start);
    let Ok(power) = exponent[1..].parse::<i64>() else {
        return false;
    };

    let (integer_part, fraction) = mantissa
        .trim_start_matches(['-', '+'])
        .split_once('.')
        .unwrap_or((mantissa, ""));
    let digits = integer_part.trim_start_matches(['-', '+']).len() + fraction.len();
    let adds_zeros =
        power > fraction.len() as i64 && mantissa.contains(|digit| ('1'..='9').contains(&digit));
    let may_be_rounded =
        power >= 15 || exponent.starts_with("E+") || (exponent.starts_with("e+") && digits >= 3);
    adds_zeros && may_be_rounded
}

/// Returns whether a value in a text column is an identifier that a spreadsheet has turned into a
/// rounded number. Only the exact form in which a spreadsheet saves a number of twelve digits or
/// more counts, such as `1.23457E+11`.
#[inline]
pub fn is_truncated_identifier(text: &str) -> bool {
    let [b'1'..=b'9', places @ .., b'E', b'+', tens, units] = text.as_bytes() else {
        return false;
    };
    let has_places = match places {
        [] => true,
        [b'.' | b',', digits @ ..] => digits.len() <= 5 && digits.iter().all(u8::is_ascii_digit),
        _ => false,
    };
    has_places && tens.is_ascii_digit() && units.is_ascii_digit() && [*tens, *units] >= *b"11"
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Rewrites a number with a decimal point and without thousands separators. Spaces and apostrophes
/// can separate thousands as well as `thousands_mark`.
fn convert_number(text: &str, decimal_mark: char, thousands_mark: char) -> Option<String> {
    let (sign, unsigned) = match text.strip_prefix(['-', '\u{2212}']) {
        Some(rest) => ("-", rest),
        None => ("", text.strip_prefix('+').unwrap_or(text)),
    };
    let (mantissa, exponent) =
        unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (integer_part, fraction) = match mantissa.split_once(decimal_mark) {
        Some((integer_part, fraction)) => (integer_part, Some(fraction)),
        None => (mantissa, None),
    };

    let is_separator =
        |c: &char| *c == thousands_mark || " '\u{a0}\u{202f}\u{2009}\u{2019}".contains(*c);
    let groups: Vec<&str> = match integer_part.chars().find(is_separator) {
        Some(separator) => integer_part.split(separator).collect(),
        None => vec![integer_part],
    };
    let has_valid_integer_part = match &groups[..] {
        [only] => is_digits(only) || (only.is_empty() && fraction.is_some_and(is_digits)),
        _ => exponent.is_empty() && are_thousands_groups(&groups),
    };
    if !has_valid_integer_part {
        return None;
    }

    match fraction {
        None => Some(format!("{sign}{}{exponent}", groups.concat())),
        Some(fraction) if fraction.is_empty() || is_digits(fraction) => {
            Some(format!("{sign}{}.{fraction}{exponent}", groups.concat()))
        }
        Some(_) => None,
    }
}

/// Returns whether these are the groups of digits that thousands separators leave.
fn are_thousands_groups(groups: &[&str]) -> bool {
    let [first, middle @ .., last] = groups else {
        return false;
    };
    // In India, the groups before the last have two digits.
    let has_regular_middle = [2, 3]
        .iter()
        .any(|size| middle.iter().all(|group| group.len() == *size));
    let has_valid_first = first.len() <= 3 && !first.starts_with('0');
    has_valid_first
        && has_regular_middle
        && last.len() == 3
        && groups.iter().all(|group| is_digits(group))
}

/// Rewrites a date, and the time after it if there is one, in the form of ISO 8601.
fn convert_date_time(text: &str, spelling: Spelling, kind: ColumnType) -> Option<String> {
    // The time begins with the digits before the first colon.
    let time_start = match text.find(':') {
        Some(colon) => text[..colon]
            .trim_end_matches(|c: char| c.is_ascii_digit())
            .len(),
        None => text.len(),
    };
    let (date_text, time_text) = text.split_at(time_start);
    let date = parse_date(date_text.trim_end_matches(['T', ' ', ',']), spelling)?;
    if time_text.is_empty() {
        return Some(date.to_string());
    }

    let time = convert_time(time_text)?;
    // Databases and spreadsheets print a date with midnight after it.
    if kind == ColumnType::Date && time.bytes().all(|byte| b"0:.".contains(&byte)) {
        return Some(date.to_string());
    }
    Some(format!("{date}T{time}"))
}

/// Parses a date. Its year must have four digits, since no rule says which century `24` is in.
fn parse_date(text: &str, spelling: Spelling) -> Option<NaiveDate> {
    let is_year = |part: &str| part.len() == 4 && is_digits(part);
    let parts = Vec::from_iter(
        text.split(['/', '.', '-', ' ', ','])
            .filter(|part| !part.is_empty()),
    );
    let (year, month, day) = match parts[..] {
        [packed] if packed.len() == 8 && is_digits(packed) => (
            &packed[..4],
            parse_short_number(&packed[4..6])?,
            parse_short_number(&packed[6..])?,
        ),
        [year, month, day] if is_year(year) => {
            let month = parse_short_number(month).or_else(|| parse_month_name(month))?;
            (year, month, parse_short_number(day)?)
        }
        [first, second, year] => {
            // No country writes the month first with dots.
            let is_day_first = spelling == Spelling::DayFirst || text.contains('.');
            if let Some(month) = parse_month_name(first) {
                (year, month, parse_short_number(second)?)
            } else if let Some(month) = parse_month_name(second) {
                (year, month, parse_short_number(first)?)
            } else if is_day_first {
                (
                    year,
                    parse_short_number(second)?,
                    parse_short_number(first)?,
                )
            } else {
                (
                    year,
                    parse_short_number(first)?,
                    parse_short_number(second)?,
                )
            }
        }
        _ => return None,
    };

    if !is_year(year) {
        return None;
    }
    NaiveDate::from_ymd_opt(year.parse().ok()?, month, day)
}

/// Returns the number of the month whose English name begins with `word`, which must have at least
/// three letters.
fn parse_month_name(word: &str) -> Option<u32> {
    let word = word.to_lowercase();
    if word.len() < 3 {
        return None;
    }
    let index = MONTHS.iter().position(|month| month.starts_with(&word))?;
    Some(index as u32 + 1)
}

/// Parses a number of one or two digits.
fn parse_short_number(text: &str) -> Option<u32> {
    if text.len() > 2 || !is_digits(text) {
        return None;
    }
    text.parse().ok()
}

/// Rewrites a time for the 24-hour clock, with two digits for the hour and with a decimal point.
fn convert_time(text: &str) -> Option<String> {
    let (hour, rest) = text.split_once(':')?;
    let mut hour = parse_short_number(hour)?;
    let suffix_start = rest
        .find(|c: char| !c.is_ascii_digit() && !":.,".contains(c))
        .unwrap_or(rest.len());
    let (minutes_and_seconds, suffix) = rest.split_at(suffix_start);

    let mut zone = suffix.trim_start();
    if let Some(meridiem) = zone.get(..2).map(str::to_ascii_lowercase)
        && (meridiem == "am" || meridiem == "pm")
    {
        if !(1..=12).contains(&hour) {
            return None;
        }
        hour %= 12;
        if meridiem == "pm" {
            hour += 12;
        }
        zone = zone[2..].trim_start();
    }
    Some(format!(
        "{hour:02}:{}{zone}",
        minutes_and_seconds.replace(',', ".")
    ))
}

#[cfg(test)]
mod tests {
    use super::Spelling::{DayFirst, DecimalComma, DecimalPoint, MonthFirst};
    use super::*;

    #[test]
    fn each_spelling_reads_only_what_is_written_in_it() {
        let number = ColumnType::Double;
        let date = ColumnType::Date;
        let timestamp = ColumnType::Timestamp;
        for (spelling, kind, text, respelt) in [
            (DecimalComma, number, "-1.234.567,89", Some("-1234567.89")),
            (DecimalComma, number, "1\u{a0}234,5", Some("1234.5")),
            (DecimalComma, number, "1.5", None),
            (DecimalComma, number, "0.123", None),
            (DecimalComma, number, "1.234E+05", None),
            (DecimalPoint, number, "12,34,567.5", Some("1234567.5")),
            (DecimalPoint, number, "1,23", None),
            (DecimalPoint, number, "1 2", None),
            (DayFirst, date, "3/4/2024", Some("2024-04-03")),
            (MonthFirst, date, "3/4/2024 12:00:00 AM", Some("2024-03-04")),
            (MonthFirst, date, "03.04.2024", Some("2024-04-03")),
            (DayFirst, date, "Sept 5, 2024", Some("2024-09-05")),
            (DayFirst, date, "20240131", Some("2024-01-31")),
            (DayFirst, date, "03/04/24", None),
            (MonthFirst, date, "13/04/2024", None),
            (
                MonthFirst,
                timestamp,
                "1/2/2024 1:05 pm",
                Some("2024-01-02T13:05"),
            ),
        ] {
            assert_eq!(spelling.normalize(text, kind).as_deref(), respelt, "{text}");
        }
    }

    #[test]
    fn an_exponent_may_not_stand_for_digits_that_were_cut() {
        for cut in [
            "1.23457E+11",
            "1E+11",
            "-1.23457e+06",
            "1e+16",
            "4.68769E17",
        ] {
            assert!(has_lost_digits(cut), "{cut}");
        }
        for exact in [
            "1e+05",
            "1.5e+07",
            "1.2345678E7",
            "1.0E10",
            "1.23456789012E+11",
            "1.5E-03",
            "0E+00",
            "east",
        ] {
            assert!(!has_lost_digits(exact), "{exact}");
        }
    }
}
