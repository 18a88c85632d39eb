//! Text to dates and times, exactly or not at all.

use chrono::format::{Item, Parsed, StrftimeItems};
use chrono::{Datelike, MappedLocalTime, NaiveDate, NaiveTime, TimeZone, Timelike};
use chrono_tz::Tz;
use regex::Regex;

use crate::Misfit;

const DAYS_BEFORE_1970: i32 = 719_163;
const MICROS: i64 = 1_000_000;

/// How a column's dates and times are written. The default is ISO 8601.
#[derive(Debug, Clone, Default)]
pub struct TimeText {
    pub format: Option<TimeFormat>,
    /// The zone of a time that states none. Without it, such a time is no instant.
    pub assumed_zone: Option<Tz>,
}

#[derive(Debug, Clone)]
pub struct TimeFormat {
    written: String,
    items: Vec<Item<'static>>,
    /// chrono takes one digit where the pattern demands two, and would read `130` under `HHmm` as 13:00.
    widths: Regex,
}

#[derive(Default)]
struct Parts {
    date: Option<NaiveDate>,
    time: Option<NaiveTime>,
    offset_seconds: Option<i32>,
    finer_than_nanos: bool,
}

impl TimeText {
    pub fn date(&self, text: &str) -> Result<i32, Misfit> {
        match self.parts(text) {
            Some(Parts { date: Some(date), time: None, offset_seconds: None, .. }) => Ok(days(date)),
            Some(Parts { date: Some(_), .. }) => Err("has a time of day, and the column holds dates".into()),
            _ => Err(self.unreadable("a date", "2024-03-31")),
        }
    }

    pub fn time(&self, text: &str) -> Result<i64, Misfit> {
        match self.parts(text) {
            Some(parts @ Parts { date: None, time: Some(_), offset_seconds: None, .. }) => parts.micros_of_day(),
            _ => Err(self.unreadable("a time of day", "17:05:00")),
        }
    }

    pub fn local(&self, text: &str) -> Result<i64, Misfit> {
        match self.parts(text) {
            Some(parts @ Parts { date: Some(date), offset_seconds: None, .. }) => parts.micros_on(date),
            Some(Parts { date: Some(_), .. }) => {
                Err("has a time zone, which would be lost: the contract does not set `timezone: true`".into())
            }
            _ => Err(self.unreadable("a timestamp", "2024-03-31T17:05:00")),
        }
    }

    pub fn instant(&self, text: &str) -> Result<i64, Misfit> {
        let Some(parts @ Parts { date: Some(date), .. }) = self.parts(text) else {
            return Err(self.unreadable("a timestamp", "2024-03-31T17:05:00Z"));
        };
        let local = parts.micros_on(date)?;
        match (parts.offset_seconds, self.assumed_zone) {
            (Some(offset), _) => Ok(local - i64::from(offset) * MICROS),
            (None, None) => Err("has no time zone: end it with Z or an offset such as +02:00".into()),
            (None, Some(zone)) => match zone.from_local_datetime(&date.and_time(parts.time.unwrap_or_default())) {
                MappedLocalTime::Single(instant) => Ok(instant.timestamp_micros()),
                MappedLocalTime::Ambiguous(..) => Err(format!("happened twice in {zone}: add its offset").into()),
                MappedLocalTime::None => Err(format!("never happened in {zone}: the clocks skipped it").into()),
            },
        }
    }

    fn parts(&self, text: &str) -> Option<Parts> {
        match &self.format {
            Some(format) => format.parts(text),
            None => iso_parts(text.as_bytes()),
        }
    }

    fn unreadable(&self, what: &str, example: &str) -> Misfit {
        match &self.format {
            Some(format) => format!("is not {what} in the format {}", format.written).into(),
            None => format!("is not {what} like {example}").into(),
        }
    }
}

impl Parts {
    fn micros_of_day(&self) -> Result<i64, Misfit> {
        let time = self.time.unwrap_or_default();
        match time.nanosecond() {
            1_000_000_000.. => Err("is a leap second, which a table cannot hold".into()),
            nanos if nanos % 1000 != 0 || self.finer_than_nanos => {
                Err("is finer than a microsecond, and would be cut".into())
            }
            nanos => Ok(i64::from(time.num_seconds_from_midnight()) * MICROS + i64::from(nanos / 1000)),
        }
    }

    fn micros_on(&self, date: NaiveDate) -> Result<i64, Misfit> {
        Ok(i64::from(days(date)) * 86_400 * MICROS + self.micros_of_day()?)
    }
}

fn days(date: NaiveDate) -> i32 {
    date.num_days_from_ce() - DAYS_BEFORE_1970
}

fn iso_parts(text: &[u8]) -> Option<Parts> {
    let mut parts = Parts::default();
    let rest = match text {
        [y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1, rest @ ..] => {
            let year = digits(&[*y0, *y1, *y2, *y3])?.cast_signed();
            parts.date = Some(NaiveDate::from_ymd_opt(year, digits(&[*m0, *m1])?, digits(&[*d0, *d1])?)?);
            match rest {
                [] => return Some(parts),
                [b'T' | b't' | b' ', rest @ ..] => rest,
                _ => return None,
            }
        }
        time => time,
    };
    let [h0, h1, b':', m0, m1, rest @ ..] = rest else { return None };
    let (second, nanos, rest) = match rest {
        [b':', s0, s1, b'.', rest @ ..] => {
            let (fraction, rest) = rest.split_at(rest.iter().take_while(|byte| byte.is_ascii_digit()).count());
            let (nanos, beyond) = fraction.split_at(fraction.len().min(9));
            parts.finer_than_nanos = beyond.iter().any(|digit| *digit != b'0');
            (digits(&[*s0, *s1])?, digits(nanos)? * 10_u32.pow(9 - nanos.len() as u32), rest)
        }
        [b':', s0, s1, rest @ ..] => (digits(&[*s0, *s1])?, 0, rest),
        _ => (0, 0, rest),
    };
    parts.time = Some(NaiveTime::from_hms_nano_opt(digits(&[*h0, *h1])?, digits(&[*m0, *m1])?, second, nanos)?);
    parts.offset_seconds = match rest.trim_ascii_start() {
        [] => None,
        b"Z" | b"z" | b"UTC" => Some(0),
        [sign @ (b'+' | b'-'), h0, h1, minutes @ ..] => {
            let minutes = match minutes {
                [] => 0,
                [b':', m0, m1] | [m0, m1] => digits(&[*m0, *m1]).filter(|minutes| *minutes < 60)?,
                _ => return None,
            };
            let seconds = (digits(&[*h0, *h1]).filter(|hours| *hours < 24)? * 3600 + minutes * 60).cast_signed();
            Some(if *sign == b'-' { -seconds } else { seconds })
        }
        _ => return None,
    };
    Some(parts)
}

fn digits(bytes: &[u8]) -> Option<u32> {
    let all = !bytes.is_empty() && bytes.iter().all(u8::is_ascii_digit);
    all.then(|| bytes.iter().fold(0, |sum, digit| sum * 10 + u32::from(digit - b'0')))
}

impl TimeFormat {
    /// Reads a pattern of Java's `DateTimeFormatter`, which is what ODCS prescribes. The error is the part we cannot read.
    pub fn parse(written: &str) -> Result<Self, String> {
        // A quoted Z at the end is how many people spell "in UTC".
        let pattern = written.strip_suffix("'Z'").map_or(written.to_owned(), |rest| format!("{rest}X"));
        let (mut strftime, mut widths, mut rest) = (String::new(), String::new(), pattern.as_str());
        while let Some(first) = rest.chars().next() {
            let (run, after) = match rest.strip_prefix('\'') {
                Some(quoted) => quoted.split_once('\'').ok_or("an unclosed quote")?,
                None => rest.split_at(rest.len() - rest.trim_start_matches(first).len()),
            };
            if first == '\'' || first == 'T' || !(first.is_ascii_alphabetic() || "[]".contains(first)) {
                let literal = if run.is_empty() { "'" } else { run };
                strftime += &literal.replace('%', "%%");
                widths += &regex::escape(literal);
            } else {
                let (specifier, width) = field(run).ok_or_else(|| format!("`{run}`"))?;
                strftime += specifier;
                widths += width;
            }
            rest = after;
        }
        let has = |specifiers: &[&str]| specifiers.iter().any(|specifier| strftime.contains(specifier));
        let (date, time) = ([has(&["%Y"]), has(&["%m", "%b", "%B"]), has(&["%d"])], [has(&["%H", "%I"]), has(&["%M"])]);
        if date.contains(&!date[0]) || time[0] != time[1] || has(&["%I"]) != has(&["%p"]) {
            return Err("part of a date, an hour without minutes, or `hh` without `a`".to_owned());
        }
        if widths.contains("{1,2}[0-9]") {
            return Err("a field of one or two digits that runs into the next".to_owned());
        }
        let items = StrftimeItems::new(&strftime).parse_to_owned().map_err(|cause| cause.to_string())?;
        let widths = Regex::new(&format!("^{widths}$")).map_err(|cause| cause.to_string())?;
        Ok(Self { written: written.to_owned(), items, widths })
    }

    fn parts(&self, text: &str) -> Option<Parts> {
        let mut parsed = Parsed::new();
        chrono::format::parse(&mut parsed, text, self.items.iter()).ok().filter(|()| self.widths.is_match(text))?;
        let (has_date, has_time) = (parsed.year().is_some(), parsed.minute().is_some());
        Some(Parts {
            date: if has_date { Some(parsed.to_naive_date().ok()?) } else { None },
            time: if has_time { Some(parsed.to_naive_time().ok()?) } else { None },
            offset_seconds: parsed.offset(),
            finer_than_nanos: false,
        })
    }
}

/// A run of pattern letters, as chrono's specifier and as the text that it admits.
fn field(run: &str) -> Option<(&'static str, &'static str)> {
    let digits = if run.len() == 1 { "[0-9]{1,2}" } else { "[0-9]{2}" };
    Some(match run {
        "yyyy" | "uuuu" => ("%Y", "[0-9]{4}"),
        "M" | "MM" => ("%m", digits),
        "MMM" => ("%b", "[A-Za-z]{3}"),
        "MMMM" => ("%B", "[A-Za-z]+"),
        "d" | "dd" => ("%d", digits),
        "H" | "HH" => ("%H", digits),
        "h" | "hh" => ("%I", digits),
        "a" => ("%p", "[A-Za-z]{2}"),
        "mm" => ("%M", digits),
        "ss" => ("%S", digits),
        "SSS" => ("%3f", "[0-9]{3}"),
        "SSSSSS" => ("%6f", "[0-9]{6}"),
        "SSSSSSSSS" => ("%9f", "[0-9]{9}"),
        "Z" | "ZZ" | "ZZZ" | "ZZZZZ" | "X" | "XX" | "XXX" | "x" | "xx" | "xxx" => {
            ("%#z", "(Z|[+-][0-9]{2}(:?[0-9]{2})?)")
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_takes_no_time_of_day() {
        let iso = TimeText::default();
        assert_eq!(iso.date("1969-12-31"), Ok(-1));
        for text in ["2024-03-01T00:30:00+02:00", "2023-02-29", "2024-3-1", "03/04/2024", ""] {
            assert!(iso.date(text).is_err(), "{text}");
        }
    }

    #[test]
    fn instants_need_a_zone_and_whole_microseconds() {
        let iso = TimeText::default();
        for text in ["1970-01-01T02:00:00.25+02:00", "1970-01-01 00:00:00.250000000Z", "1969-12-31T23:00:00.25-01"] {
            assert_eq!(iso.instant(text), Ok(250_000), "{text}");
        }
        for text in [
            "1970-01-01T00:00:00",
            "1970-01-01T00:00:00.0000001Z",
            "1970-01-01T00:00:00.0000000001Z",
            "2016-12-31T23:59:60Z",
        ] {
            assert!(iso.instant(text).is_err(), "{text}");
        }
        assert!(iso.local("1970-01-01T00:00:00Z").is_err());
    }

    #[test]
    fn an_assumed_zone_refuses_the_hours_that_clocks_skip_or_repeat() {
        let berlin = TimeText { format: None, assumed_zone: Some(chrono_tz::Europe::Berlin) };
        assert_eq!(berlin.instant("1970-01-01 01:00"), Ok(0));
        assert!(berlin.instant("2024-03-31 02:30").unwrap_err().contains("never happened"));
        assert!(berlin.instant("2024-10-27 02:30").unwrap_err().contains("twice"));
    }

    #[test]
    fn a_declared_format_is_followed() {
        let text = |format| TimeText { format: Some(TimeFormat::parse(format).unwrap()), assumed_zone: None };
        assert_eq!(text("dd/MM/yyyy").date("02/01/1970"), Ok(1));
        assert!(text("dd/MM/yyyy").date("02/01/70").is_err());
        assert_eq!(text("yyyy-MM-dd'T'HH:mm:ss.SSS'Z'").instant("1970-01-01T00:00:01.500Z"), Ok(1_500_000));
        assert!(text("HHmm").time("130").is_err() && text("yyyyMMdd").date("2024111").is_err());
        for unusable in ["dd/MM/yy", "yyyy-MM", "yyyy-MM-dd hh:mm", "yyyy-MM-dd HH", "Hmm"] {
            assert!(TimeFormat::parse(unusable).is_err(), "{unusable}");
        }
    }
}
