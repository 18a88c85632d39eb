//! Numbers and dates as people write them, respelt in the standard way. The strict reader then has the last word.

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
    /// `1,234.5`
    DecimalPoint,
    /// `1.234,5`
    DecimalComma,
    DayFirst,
    MonthFirst,
}

impl Spelling {
    /// The two ways in which a column of this type can be ambiguous.
    pub fn rivals(kind: ColumnType) -> Option<[Self; 2]> {
        match kind {
            ColumnType::Date | ColumnType::Time | ColumnType::Timestamp | ColumnType::Timestamptz => {
                Some([Self::DayFirst, Self::MonthFirst])
            }
            number => number.is_numeric().then_some([Self::DecimalPoint, Self::DecimalComma]),
        }
    }

    /// What the contract says about a column of numbers.
    pub fn stated_for(column: &Column) -> Option<Self> {
        match column.notation.decimal_comma {
            _ if !column.kind.is_numeric() => None,
            Some(true) => Some(Self::DecimalComma),
            Some(false) => Some(Self::DecimalPoint),
            None => None,
        }
    }

    /// `None` if `text` is not written in this way.
    pub fn respell(self, text: &str, kind: ColumnType) -> Option<String> {
        match self {
            Self::DecimalPoint => number(text, '.', ','),
            Self::DecimalComma => number(text, ',', '.'),
            _ if kind == ColumnType::Time => time(text),
            Self::DayFirst | Self::MonthFirst => moment(text, self == Self::DayFirst, kind),
        }
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::DecimalPoint => "with a decimal point and thousands separators",
            Self::DecimalComma => "with a decimal comma",
            Self::DayFirst => "with the day before the month",
            Self::MonthFirst => "with the month before the day",
        }
    }
}

/// `12.50-` and `(12.50)` as `-12.50`, where that form is allowed. Any other text stays as it is.
#[inline]
pub fn with_leading_minus(text: &str, has_trailing_minus: bool, has_brackets: bool) -> Cow<'_, str> {
    let (sign, magnitude) = match text.as_bytes() {
        [.., b'-'] if has_trailing_minus => ("-", &text[..text.len() - 1]),
        [.., b'+'] if has_trailing_minus => ("+", &text[..text.len() - 1]),
        [b'(', .., b')'] if has_brackets => ("-", &text[1..text.len() - 1]),
        _ => return text.into(),
    };
    let magnitude = magnitude.trim();
    let is_unsigned = magnitude.starts_with(|first: char| first.is_ascii_digit() || first == '.' || first == ',');
    if is_unsigned { format!("{sign}{magnitude}").into() } else { text.into() }
}

/// A float claims no more digits than it is written with, and an exact type would claim the zeros too.
#[inline]
pub fn loses_digits(column: &Column, number: &str) -> bool {
    let is_exact = matches!(column.kind, ColumnType::Int | ColumnType::Long | ColumnType::Decimal { .. });
    is_exact && !column.notation.allows_scientific && has_lost_digits(number)
}

/// Whether a number's exponent stands for zeros that may have been other digits, as in `1.23457E+11`.
///
/// Spreadsheets write `E+`, and C's `%g` writes `e+` after up to six digits. R writes `1e+05` and Java `1.5E7` only
/// for what is exactly that, as far as a float can tell.
#[inline]
fn has_lost_digits(number: &str) -> bool {
    let Some(at) = number.bytes().position(|byte| byte | 0x20 == b'e') else { return false };
    let (mantissa, exponent) = number.split_at(at);
    let Ok(power) = exponent[1..].parse::<i64>() else { return false };
    let (whole, fraction) = mantissa.trim_start_matches(['-', '+']).split_once('.').unwrap_or((mantissa, ""));
    let digits = whole.trim_start_matches(['-', '+']).len() + fraction.len();
    let is_padded = power > fraction.len() as i64 && mantissa.contains(|digit| ('1'..='9').contains(&digit));
    is_padded && (power >= 15 || exponent.starts_with("E+") || (exponent.starts_with("e+") && digits >= 3))
}

/// In a column of text, only the very form in which a spreadsheet saves a number of twelve digits or more.
#[inline]
pub fn is_cut_identifier(text: &str) -> bool {
    let [b'1'..=b'9', places @ .., b'E', b'+', tens, units] = text.as_bytes() else { return false };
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

fn number(text: &str, point: char, other_mark: char) -> Option<String> {
    let (sign, unsigned) =
        text.strip_prefix(['-', '\u{2212}']).map_or(("", text.strip_prefix('+').unwrap_or(text)), |rest| ("-", rest));
    let (mantissa, exponent) = unsigned.split_at(unsigned.find(['e', 'E']).unwrap_or(unsigned.len()));
    let (whole, fraction) =
        mantissa.split_once(point).map_or((mantissa, None), |(whole, fraction)| (whole, Some(fraction)));
    let separator = whole.chars().find(|c| *c == other_mark || " '\u{a0}\u{202f}\u{2009}\u{2019}".contains(*c));
    let groups = separator.map_or(vec![whole], |separator| whole.split(separator).collect());
    let is_grouped = match &groups[..] {
        [only] => is_digits(only) || (only.is_empty() && fraction.is_some_and(is_digits)),
        // In India, the groups before the last have two digits.
        [first, middle @ .., last] => {
            let is_even = [2, 3].iter().any(|size| middle.iter().all(|group| group.len() == *size));
            exponent.is_empty()
                && first.len() <= 3
                && !first.starts_with('0')
                && last.len() == 3
                && is_even
                && groups.iter().all(|group| is_digits(group))
        }
        [] => false,
    };
    (is_grouped && fraction.is_none_or(|fraction| fraction.is_empty() || is_digits(fraction))).then(|| {
        format!(
            "{sign}{}{}{exponent}",
            groups.concat(),
            fraction.map(|fraction| format!(".{fraction}")).unwrap_or_default()
        )
    })
}

fn moment(text: &str, is_day_first: bool, kind: ColumnType) -> Option<String> {
    let clock_start = text.find(':').map(|colon| text[..colon].trim_end_matches(|c: char| c.is_ascii_digit()).len());
    let (calendar, clock) = text.split_at(clock_start.unwrap_or(text.len()));
    let date = date(calendar.trim_end_matches(['T', ' ', ',']), is_day_first)?;
    match if clock.is_empty() { None } else { Some(time(clock)?) } {
        // Databases and spreadsheets print a date with midnight after it.
        Some(time) if kind == ColumnType::Date && time.bytes().all(|byte| b"0:.".contains(&byte)) => {
            Some(date.to_string())
        }
        Some(time) => Some(format!("{date}T{time}")),
        None => Some(date.to_string()),
    }
}

/// A year must have four digits, since no rule says which century `24` is in.
fn date(text: &str, is_day_first: bool) -> Option<NaiveDate> {
    let month_named = |word: &str| {
        let word = word.to_lowercase();
        MONTHS.iter().position(|month| word.len() >= 3 && month.starts_with(&word)).map(|month| month as u32 + 1)
    };
    let small = |part: &str| part.parse::<u32>().ok().filter(|_| part.len() <= 2 && is_digits(part));
    let parts = Vec::from_iter(text.split(['/', '.', '-', ' ', ',']).filter(|part| !part.is_empty()));
    let (year, month, day) = match parts[..] {
        [packed] if packed.len() == 8 && is_digits(packed) => {
            (&packed[..4], small(&packed[4..6])?, small(&packed[6..])?)
        }
        [year, month, day] if year.len() == 4 && is_digits(year) => {
            (year, small(month).or(month_named(month))?, small(day)?)
        }
        [first, second, year] => match (month_named(first), month_named(second)) {
            (Some(month), _) => (year, month, small(second)?),
            (_, Some(month)) => (year, month, small(first)?),
            // No country writes the month first with dots.
            _ if is_day_first || text.contains('.') => (year, small(second)?, small(first)?),
            _ => (year, small(first)?, small(second)?),
        },
        _ => return None,
    };
    NaiveDate::from_ymd_opt(year.parse().ok().filter(|_| year.len() == 4 && is_digits(year))?, month, day)
}

fn time(text: &str) -> Option<String> {
    let (hour, rest) = text.split_once(':')?;
    let mut hour: u32 = hour.parse().ok().filter(|_| hour.len() <= 2 && is_digits(hour))?;
    let (minutes, suffix) =
        rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && !":.,".contains(c)).unwrap_or(rest.len()));
    let mut zone = suffix.trim_start();
    if let Some(half) = zone.get(..2).map(str::to_ascii_lowercase).filter(|half| half == "am" || half == "pm") {
        hour = Some(hour).filter(|hour| (1..=12).contains(hour))? % 12 + if half == "pm" { 12 } else { 0 };
        zone = zone[2..].trim_start();
    }
    Some(format!("{hour:02}:{}{zone}", minutes.replace(',', ".")))
}

#[cfg(test)]
mod tests {
    use super::Spelling::{DayFirst, DecimalComma, DecimalPoint, MonthFirst};
    use super::*;

    #[test]
    fn each_spelling_reads_only_what_is_written_in_it() {
        let (number, date, timestamp) = (ColumnType::Double, ColumnType::Date, ColumnType::Timestamp);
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
            (MonthFirst, timestamp, "1/2/2024 1:05 pm", Some("2024-01-02T13:05")),
        ] {
            assert_eq!(spelling.respell(text, kind).as_deref(), respelt, "{text}");
        }
    }

    #[test]
    fn an_exponent_may_not_stand_for_digits_that_were_cut() {
        for cut in ["1.23457E+11", "1E+11", "-1.23457e+06", "1e+16", "4.68769E17"] {
            assert!(has_lost_digits(cut), "{cut}");
        }
        for exact in ["1e+05", "1.5e+07", "1.2345678E7", "1.0E10", "1.23456789012E+11", "1.5E-03", "0E+00", "east"] {
            assert!(!has_lost_digits(exact), "{exact}");
        }
    }
}
