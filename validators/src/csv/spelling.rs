//! Numbers and dates as people write them, respelt in the standard way. The strict reader then has the last word.

use chrono::{NaiveDate, TimeDelta};
use icelock_contracts::ColumnType;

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
    /// Days since 30 December 1899, as spreadsheets count them.
    Serial,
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

    /// `None` if `text` is not written in this way.
    pub fn respell(self, text: &str, kind: ColumnType) -> Option<String> {
        match self {
            Self::DecimalPoint => number(text, '.', ','),
            Self::DecimalComma => number(text, ',', '.'),
            Self::Serial => serial(text, kind),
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
            Self::Serial => "as spreadsheet serial numbers",
        }
    }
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

/// Only the years 1927 to 2173, so that a stray count or year is not taken for a date.
fn serial(text: &str, kind: ColumnType) -> Option<String> {
    let days: f64 = text
        .replace(',', ".")
        .parse()
        .ok()
        .filter(|days| (10_000.0..100_000.0).contains(days) && kind != ColumnType::Time)?;
    // Ten decimal places are exact to the second, and a spreadsheet seldom writes more.
    let moment = NaiveDate::from_ymd_opt(1899, 12, 30)?.and_hms_opt(0, 0, 0)?
        + TimeDelta::seconds((days * 86_400.0).round() as i64);
    let is_exact = ((days * 86_400.0).round() - days * 86_400.0).abs() < 0.05;
    is_exact.then(|| if days.fract() == 0.0 { moment.date().to_string() } else { moment.to_string() })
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
    use super::Spelling::{DayFirst, DecimalComma, DecimalPoint, MonthFirst, Serial};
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
            (Serial, timestamp, "45292.75", Some("2024-01-01 18:00:00")),
            (Serial, date, "2024", None),
        ] {
            assert_eq!(spelling.respell(text, kind).as_deref(), respelt, "{text}");
        }
    }
}
