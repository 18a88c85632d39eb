//! Text to dates and times, exactly or not at all.

use chrono::{Datelike, MappedLocalTime, NaiveDate, NaiveTime, Offset, TimeZone, Timelike};
use chrono_tz::Tz;

use crate::epoch::{Epoch, EpochUnit};
use crate::number::{NotScaled, scaled};
use crate::{Misfit, TimeFormat};

const DAYS_BEFORE_1970: i32 = 719_163;
const MICROS: i64 = 1_000_000;
/// The last year whose changes of the clocks the library lists.
const LAST_LISTED_YEAR: i32 = 2099;

/// How a column's dates and times are written. The default is ISO 8601.
#[derive(Debug, Clone, Default)]
pub struct TimeText {
    pub format: Option<TimeFormat>,
    /// The zone of a time that states none. Without it, such a time is no instant.
    pub assumed_zone: Option<Tz>,
    /// The first of the hundred years that two digits can mean.
    pub first_year: Option<i32>,
    /// What a number counts.
    pub counting: Option<(Epoch, EpochUnit)>,
}

#[derive(Default)]
pub(crate) struct Parts {
    pub date: Option<NaiveDate>,
    pub time: Option<NaiveTime>,
    pub offset_seconds: Option<i32>,
    pub finer_than_nanos: bool,
    pub counts_in_utc: bool,
}

impl TimeText {
    pub fn date(&self, text: &str) -> Result<i32, Misfit> {
        match self.parts(text)? {
            Some(Parts { date: Some(date), time: None, offset_seconds: None, .. }) => Ok(days(date)),
            Some(Parts { date: Some(_), .. }) => Err("has a time of day, and the column holds dates".into()),
            _ => Err(self.unreadable(text, "a date", "2024-03-31")),
        }
    }

    pub fn time(&self, text: &str) -> Result<i64, Misfit> {
        match self.parts(text)? {
            Some(parts @ Parts { date: None, time: Some(_), offset_seconds: None, .. }) => parts.micros_of_day(),
            _ => Err(self.unreadable("", "a time of day", "17:05:00")),
        }
    }

    pub fn local(&self, text: &str) -> Result<i64, Misfit> {
        match self.parts(text)? {
            Some(parts @ Parts { date: Some(date), offset_seconds: None, .. }) => parts.micros_on(date),
            Some(Parts { date: Some(_), .. }) => {
                Err("has a time zone, which would be lost: the contract does not set `timezone: true`".into())
            }
            _ => Err(self.unreadable(text, "a timestamp", "2024-03-31T17:05:00")),
        }
    }

    pub fn instant(&self, text: &str) -> Result<i64, Misfit> {
        let Some(parts @ Parts { date: Some(date), .. }) = self.parts(text)? else {
            return Err(self.unreadable(text, "a timestamp", "2024-03-31T17:05:00Z"));
        };
        let local = parts.micros_on(date)?;
        let offset = match (parts.offset_seconds, self.assumed_zone) {
            (Some(offset), _) => offset,
            _ if parts.counts_in_utc => 0,
            (None, Some(zone)) => offset_in(zone, date, parts.time.unwrap_or_default())?,
            (None, None) => return Err("has no time zone: end it with Z or an offset such as +02:00".into()),
        };
        Ok(local - i64::from(offset) * MICROS)
    }

    /// `None` for a text that is not written in this way at all.
    #[inline]
    fn parts(&self, text: &str) -> Result<Option<Parts>, Misfit> {
        let written = match &self.format {
            Some(format) => format.parts(text, self.first_year)?,
            None => iso_parts(text.as_bytes()),
        };
        let (None, Some((epoch, unit))) = (&written, self.counting) else { return Ok(written) };
        if !is_number(text) {
            return Ok(None);
        }
        let moment = epoch.moment(text, unit)?;
        Ok(Some(Parts {
            date: Some(moment.date()),
            time: Some(moment.time()).filter(|time| *time != NaiveTime::MIN),
            counts_in_utc: epoch == Epoch::Unix,
            ..Parts::default()
        }))
    }

    fn unreadable(&self, text: &str, what: &str, example: &str) -> Misfit {
        let expected = match &self.format {
            Some(format) => format!("in the format {}", format.written),
            None => format!("like {example}"),
        };
        let calendar = text.split(' ').next().unwrap_or(text);
        let pieces = Vec::from_iter(calendar.split(['/', '.', '-']));
        let remedy = match pieces[..] {
            _ if is_number(text) => {
                ". As a serial number it is ambiguous: state the `epoch` that it counts from, such as excel, \
                 sas or unix"
            }
            [first, _, last] if first.len() <= 2 && last.len() == 2 && self.format.is_none() => {
                ". For a year of two digits, state the column's `format`, such as dd/MM/yy, and `twoDigitYearStart`"
            }
            _ => "",
        };
        format!("is not {what} {expected}{remedy}").into()
    }
}

fn is_number(text: &str) -> bool {
    scaled(text, 0) != Err(NotScaled::NotANumber)
}

/// In seconds. After the library's last year, a zone keeps that year's rules.
fn offset_in(zone: Tz, date: NaiveDate, time: NaiveTime) -> Result<i32, Misfit> {
    let mut listed = date;
    if date.year() > LAST_LISTED_YEAR {
        // Rules name days of the week, and twelve years have a date on each of them. No clocks change on 29 February.
        let day = if (date.month(), date.day()) == (2, 29) { date.pred_opt().unwrap_or(date) } else { date };
        let same_days = (LAST_LISTED_YEAR - 11..=LAST_LISTED_YEAR).rev().filter_map(|year| day.with_year(year));
        listed = same_days.into_iter().find(|earlier| earlier.weekday() == day.weekday()).unwrap_or(date);
    }
    match zone.offset_from_local_datetime(&listed.and_time(time)) {
        MappedLocalTime::Single(offset) => Ok(offset.fix().local_minus_utc()),
        MappedLocalTime::Ambiguous(..) => Err(format!("happened twice in {zone}: add its offset").into()),
        MappedLocalTime::None => Err(format!("never happened in {zone}: the clocks skipped it").into()),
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

/// Whether the text is in ISO 8601, with exactly these parts.
pub fn is_iso(text: &str, has_date: bool, has_time: bool) -> bool {
    iso_parts(text.as_bytes()).is_some_and(|parts| parts.date.is_some() == has_date && parts.time.is_some() == has_time)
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
            let below_60 = |tens: &u8, units: &u8| digits(&[*tens, *units]).filter(|number| *number < 60);
            let within_hour = match minutes {
                [] => 0,
                [b':', m0, m1] | [m0, m1] => below_60(m0, m1)? * 60,
                // PostgreSQL writes local mean time so, for the years before a zone was agreed.
                [b':', m0, m1, b':', s0, s1] => below_60(m0, m1)? * 60 + below_60(s0, s1)?,
                _ => return None,
            };
            let seconds = (digits(&[*h0, *h1]).filter(|hours| *hours < 24)? * 3600 + within_hour).cast_signed();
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
        let berlin = TimeText { assumed_zone: Some(chrono_tz::Europe::Berlin), ..TimeText::default() };
        assert_eq!(berlin.instant("1970-01-01 01:00"), Ok(0));
        assert!(berlin.instant("2024-03-31 02:30").unwrap_err().contains("never happened"));
        assert!(berlin.instant("2024-10-27 02:30").unwrap_err().contains("twice"));
    }

    #[test]
    fn summer_time_goes_on_after_2099() {
        let london = TimeText { assumed_zone: Some(chrono_tz::Europe::London), ..TimeText::default() };
        for year in (2095..2500).chain([9999]) {
            let mut march = (25..=31).filter_map(|day| NaiveDate::from_ymd_opt(year, 3, day));
            let sunday = march.find(|day| day.weekday() == chrono::Weekday::Sun).unwrap();
            assert_eq!(london.instant(&format!("{sunday} 00:59")), london.instant(&format!("{sunday} 00:59Z")));
            assert!(london.instant(&format!("{sunday} 01:30")).is_err(), "{sunday}");
            assert_eq!(london.instant(&format!("{sunday} 02:00")), london.instant(&format!("{sunday} 01:00Z")));
        }
    }

    #[test]
    fn two_digits_need_their_century() {
        let open = TimeText { format: Some(TimeFormat::parse("dd-MMM-yy").unwrap()), ..TimeText::default() };
        assert!(open.date("01-JAN-70").unwrap_err().contains("twoDigitYearStart"));
        let stated = TimeText { first_year: Some(1950), ..open };
        for (written, meant) in [("01-JAN-50", "1950-01-01"), ("31-dec-49", "2049-12-31"), ("29-Feb-00", "2000-02-29")]
        {
            assert_eq!(stated.date(written), TimeText::default().date(meant));
        }
    }

    #[test]
    fn a_declared_format_is_followed() {
        let text = |format| TimeText { format: Some(TimeFormat::parse(format).unwrap()), ..TimeText::default() };
        assert_eq!(text("dd/MM/yyyy").date("02/01/1970"), Ok(1));
        assert!(text("dd/MM/yyyy").date("02/01/70").is_err());
        assert_eq!(text("yyyy-MM-dd'T'HH:mm:ss.SSS'Z'").instant("1970-01-01T00:00:01.500Z"), Ok(1_500_000));
        assert!(text("HHmm").time("130").is_err() && text("yyyyMMdd").date("2024111").is_err());
        for unusable in ["dd/MM/y", "yyyy-MM", "yyyy-MM-dd hh:mm", "yyyy-MM-dd HH", "Hmm"] {
            assert!(TimeFormat::parse(unusable).is_err(), "{unusable}");
        }
    }
}
