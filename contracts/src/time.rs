//! Converts text to dates and times, exactly or not at all.

use chrono::{Datelike, MappedLocalTime, NaiveDate, NaiveTime, Offset, TimeZone, Timelike};
use chrono_tz::Tz;

use crate::epoch::{Epoch, EpochUnit};
use crate::number::{NotScaled, scaled, split_digits};
use crate::{ConversionError, TimeFormat};

const DAYS_BEFORE_1970: i32 = 719_163;
const MICROS_PER_SECOND: i64 = 1_000_000;
pub(crate) const NANOS_PER_SECOND: i128 = 1_000_000_000;
/// Why a timestamp is refused that only a column of nanoseconds could hold.
pub const NEEDS_NANOSECONDS: &str = "is finer than a microsecond, and would be cut: the types `timestamp_ns` and \
     `timestamptz_ns` keep nanoseconds";
const LEAP_SECOND: &str = "is a leap second, which a table cannot hold";
/// The last year for which chrono-tz lists the changes of the clocks.
const LAST_LISTED_YEAR: i32 = 2099;

/// The way in which a column's dates and times are written. The default is ISO 8601.
#[derive(Debug, Clone, Default)]
pub struct TimeText {
    pub format: Option<TimeFormat>,
    /// The zone of a time that states none. Without it, such a time cannot be read as an instant.
    pub assumed_zone: Option<Tz>,
    /// The first of the hundred years that two digits can mean.
    pub first_year: Option<i32>,
    /// The epoch from which a plain number counts, and the unit in which it does.
    pub epoch: Option<(Epoch, EpochUnit)>,
}

/// The parts of a date or a time that a text states.
#[derive(Default)]
pub(crate) struct Parts {
    pub date: Option<NaiveDate>,
    pub time: Option<NaiveTime>,
    pub offset_seconds: Option<i32>,
    /// Whether the fraction of a second has a digit other than zero beyond the ninth.
    pub finer_than_nanos: bool,
    /// Whether the text is a count from the Unix epoch, which is in UTC although it states no
    /// offset.
    pub counts_in_utc: bool,
}

impl TimeText {
    /// Reads a date, as days since 1970.
    pub fn date(&self, text: &str) -> Result<i32, ConversionError> {
        match self.parts(text)? {
            Some(Parts {
                date: Some(date),
                time: None,
                offset_seconds: None,
                ..
            }) => Ok(days_since_1970(date)),
            Some(Parts { date: Some(_), .. }) => {
                Err("has a time of day, and the column holds dates".into())
            }
            _ => Err(self.format_error(text, "a date", "2024-03-31")),
        }
    }

    /// Reads a time of day, as microseconds since midnight.
    pub fn time(&self, text: &str) -> Result<i64, ConversionError> {
        match self.parts(text)? {
            Some(
                parts @ Parts {
                    date: None,
                    time: Some(_),
                    offset_seconds: None,
                    ..
                },
            ) => parts.micros_of_day(),
            _ => Err(self.format_error("", "a time of day", "17:05:00")),
        }
    }

    /// Reads a timestamp that has no zone, as microseconds since 1970.
    pub fn local(&self, text: &str) -> Result<i64, ConversionError> {
        self.read_local(text, Parts::micros_after)
    }

    pub fn local_nanos(&self, text: &str) -> Result<i64, ConversionError> {
        self.read_local(text, Parts::nanos_after)
    }

    /// Reads a timestamp that has a stated or an assumed zone, as microseconds since 1970 in UTC.
    pub fn instant(&self, text: &str) -> Result<i64, ConversionError> {
        self.read_instant(text, Parts::micros_after)
    }

    pub fn instant_nanos(&self, text: &str) -> Result<i64, ConversionError> {
        self.read_instant(text, Parts::nanos_after)
    }

    /// `count` is given the parts, and the second since 1970 at which their day begins.
    fn read_local(
        &self,
        text: &str,
        count: impl Fn(&Parts, i64) -> Result<i64, ConversionError>,
    ) -> Result<i64, ConversionError> {
        match self.parts(text)? {
            Some(
                parts @ Parts {
                    date: Some(date),
                    offset_seconds: None,
                    ..
                },
            ) => count(&parts, seconds_since_1970(date)),
            Some(Parts { date: Some(_), .. }) => Err(
                "has a time zone, which would be lost: the contract does not set `timezone: true`"
                    .into(),
            ),
            _ => Err(self.format_error(text, "a timestamp", "2024-03-31T17:05:00")),
        }
    }

    fn read_instant(
        &self,
        text: &str,
        count: impl Fn(&Parts, i64) -> Result<i64, ConversionError>,
    ) -> Result<i64, ConversionError> {
        let Some(
            parts @ Parts {
                date: Some(date), ..
            },
        ) = self.parts(text)?
        else {
            return Err(self.format_error(text, "a timestamp", "2024-03-31T17:05:00Z"));
        };

        let offset = match (parts.offset_seconds, self.assumed_zone) {
            (Some(offset), _) => offset,
            _ if parts.counts_in_utc => 0,
            (None, Some(zone)) => offset_in_zone(zone, date, parts.time.unwrap_or_default())?,
            (None, None) => {
                return Err("has no time zone: end it with Z or an offset such as +02:00".into());
            }
        };
        count(&parts, seconds_since_1970(date) - i64::from(offset))
    }

    /// Splits a text into its parts. Returns `None` for a text that is not written in this notation
    /// at all.
    #[inline]
    fn parts(&self, text: &str) -> Result<Option<Parts>, ConversionError> {
        let written = match &self.format {
            Some(format) => format.parts(text, self.first_year)?,
            None => iso_parts(text.as_bytes()),
        };
        if written.is_some() {
            return Ok(written);
        }

        // The text may still be a count since the column's epoch.
        let Some((epoch, unit)) = self.epoch else {
            return Ok(None);
        };
        if !is_number(text) {
            return Ok(None);
        }
        let moment = epoch.moment(text, unit)?;
        let is_midnight = moment.time() == NaiveTime::MIN;
        Ok(Some(Parts {
            date: Some(moment.date()),
            time: if is_midnight {
                None
            } else {
                Some(moment.time())
            },
            counts_in_utc: epoch == Epoch::Unix,
            ..Parts::default()
        }))
    }

    /// Builds the message that a text is not `what`, such as "a date". It names a setting where one
    /// could help.
    fn format_error(&self, text: &str, what: &str, example: &str) -> ConversionError {
        let expected = match &self.format {
            Some(format) => format!("in the format {}", format.written),
            None => format!("like {example}"),
        };
        let remedy = if is_number(text) {
            ". As a serial number it is ambiguous: state the `epoch` that it counts from, such as \
             excel, sas or unix"
        } else if self.format.is_none() && has_two_digit_year(text) {
            ". For a year of two digits, state the column's `format`, such as dd/MM/yy, and \
             `twoDigitYearStart`"
        } else {
            ""
        };
        format!("is not {what} {expected}{remedy}").into()
    }
}

fn is_number(text: &str) -> bool {
    scaled(text, 0) != Err(NotScaled::NotANumber)
}

/// Returns whether the text begins with something like `31/03/24`.
fn has_two_digit_year(text: &str) -> bool {
    let date = text.split(' ').next().unwrap_or(text);
    let pieces = Vec::from_iter(date.split(['/', '.', '-']));
    matches!(pieces[..], [first, _, last] if first.len() <= 2 && last.len() == 2)
}

/// Returns the zone's offset from UTC, in seconds, at a local date and time.
fn offset_in_zone(zone: Tz, date: NaiveDate, time: NaiveTime) -> Result<i32, ConversionError> {
    match zone.offset_from_local_datetime(&equivalent_listed_date(date).and_time(time)) {
        MappedLocalTime::Single(offset) => Ok(offset.fix().local_minus_utc()),
        MappedLocalTime::Ambiguous(..) => {
            Err(format!("happened twice in {zone}: add its offset").into())
        }
        MappedLocalTime::None => {
            Err(format!("never happened in {zone}: the clocks skipped it").into())
        }
    }
}

/// Returns a date that chrono-tz covers, on which the clocks behave as they do on `date`. After the
/// library's last year, a zone thus keeps that year's rules.
fn equivalent_listed_date(date: NaiveDate) -> NaiveDate {
    if date.year() <= LAST_LISTED_YEAR {
        return date;
    }

    // No clocks change on 29 February, so the day before, which every year has, can stand for it.
    let is_leap_day = date.month() == 2 && date.day() == 29;
    let day = if is_leap_day {
        date.pred_opt().unwrap_or(date)
    } else {
        date
    };

    // The rules name days of the week, and in twelve years a date falls on each of them.
    let last_years = (LAST_LISTED_YEAR - 11..=LAST_LISTED_YEAR).rev();
    let mut candidates = last_years.filter_map(|year| day.with_year(year));
    candidates
        .find(|earlier| earlier.weekday() == day.weekday())
        .unwrap_or(date)
}

impl Parts {
    fn micros_of_day(&self) -> Result<i64, ConversionError> {
        let time = self.time.unwrap_or_default();
        match time.nanosecond() {
            1_000_000_000.. => Err(LEAP_SECOND.into()),
            nanos if nanos % 1000 != 0 || self.finer_than_nanos => {
                Err("is finer than a microsecond, and would be cut".into())
            }
            nanos => Ok(
                i64::from(time.num_seconds_from_midnight()) * MICROS_PER_SECOND
                    + i64::from(nanos / 1000),
            ),
        }
    }

    /// Returns the microseconds since 1970 of this time of day, on the day that begins at the second
    /// `day_start`.
    fn micros_after(&self, day_start: i64) -> Result<i64, ConversionError> {
        let nanos = self.time.unwrap_or_default().nanosecond();
        if !nanos.is_multiple_of(1000) {
            return Err(NEEDS_NANOSECONDS.into());
        }
        Ok(day_start * MICROS_PER_SECOND + self.micros_of_day()?)
    }

    /// Does the same in nanoseconds.
    fn nanos_after(&self, day_start: i64) -> Result<i64, ConversionError> {
        let time = self.time.unwrap_or_default();
        if i128::from(time.nanosecond()) >= NANOS_PER_SECOND {
            return Err(LEAP_SECOND.into());
        }
        if self.finer_than_nanos {
            return Err("is finer than a nanosecond, and would be cut".into());
        }

        let seconds = day_start + i64::from(time.num_seconds_from_midnight());
        nanos_in_range(i128::from(seconds) * NANOS_PER_SECOND + i128::from(time.nanosecond()))
    }
}

/// Fails unless a column of nanoseconds since 1970 can hold this many. Engines take the two ends of
/// 64 bits for infinity, or for no time at all.
pub fn nanos_in_range(nanos: i128) -> Result<i64, ConversionError> {
    match i64::try_from(nanos) {
        Ok(nanos) if nanos.unsigned_abs() < i64::MAX.unsigned_abs() => Ok(nanos),
        _ => Err(
            "lies outside what nanoseconds can reach, from 1677-09-21 00:12:43.145224194 to \
             2262-04-11 23:47:16.854775806"
                .into(),
        ),
    }
}

fn seconds_since_1970(date: NaiveDate) -> i64 {
    i64::from(days_since_1970(date)) * 86_400
}

fn days_since_1970(date: NaiveDate) -> i32 {
    date.num_days_from_ce() - DAYS_BEFORE_1970
}

/// The parts that a text in ISO 8601 has.
#[derive(PartialEq)]
pub enum IsoKind {
    Date,
    Time,
    DateTime,
}

/// Returns which parts the text has, or `None` if it is not in ISO 8601.
pub fn iso_kind(text: &str) -> Option<IsoKind> {
    let parts = iso_parts(text.as_bytes())?;
    match (parts.date, parts.time) {
        (Some(_), Some(_)) => Some(IsoKind::DateTime),
        (Some(_), None) => Some(IsoKind::Date),
        (None, Some(_)) => Some(IsoKind::Time),
        (None, None) => None,
    }
}

/// Reads a date, a time or both in ISO 8601. A time may be followed by an offset.
fn iso_parts(text: &[u8]) -> Option<Parts> {
    let mut parts = Parts::default();
    let time_of_day = match text {
        [y0, y1, y2, y3, b'-', m0, m1, b'-', d0, d1, rest @ ..] => {
            let year = parse_digits(&[*y0, *y1, *y2, *y3])?.cast_signed();
            let month = parse_digits(&[*m0, *m1])?;
            let day = parse_digits(&[*d0, *d1])?;
            parts.date = Some(NaiveDate::from_ymd_opt(year, month, day)?);
            match rest {
                [] => return Some(parts),
                [b'T' | b't' | b' ', rest @ ..] => rest,
                _ => return None,
            }
        }
        _ => text,
    };

    let [h0, h1, b':', m0, m1, rest @ ..] = time_of_day else {
        return None;
    };
    let hour = parse_digits(&[*h0, *h1])?;
    let minute = parse_digits(&[*m0, *m1])?;
    let mut second = 0;
    let mut nanos = 0;
    let zone = match rest {
        [b':', s0, s1, b'.', rest @ ..] => {
            let (fraction, rest) = split_digits(rest);
            let (nano_digits, finer_digits) = fraction.split_at(fraction.len().min(9));
            parts.finer_than_nanos = finer_digits.iter().any(|digit| *digit != b'0');
            second = parse_digits(&[*s0, *s1])?;
            nanos = parse_digits(nano_digits)? * 10_u32.pow(9 - nano_digits.len() as u32);
            rest
        }
        [b':', s0, s1, rest @ ..] => {
            second = parse_digits(&[*s0, *s1])?;
            rest
        }
        _ => rest,
    };
    parts.time = Some(NaiveTime::from_hms_nano_opt(hour, minute, second, nanos)?);

    let zone = zone.trim_ascii_start();
    if !zone.is_empty() {
        parts.offset_seconds = Some(iso_offset(zone)?);
    }
    Some(parts)
}

/// Reads an offset from UTC, such as `Z` or `+02:00`, in seconds.
#[inline]
fn iso_offset(text: &[u8]) -> Option<i32> {
    if matches!(text, b"Z" | b"z" | b"UTC") {
        return Some(0);
    }
    let [sign @ (b'+' | b'-'), h0, h1, minutes @ ..] = text else {
        return None;
    };

    let below_60 =
        |tens: &u8, units: &u8| parse_digits(&[*tens, *units]).filter(|number| *number < 60);
    let within_hour = match minutes {
        [] => 0,
        [b':', m0, m1] | [m0, m1] => below_60(m0, m1)? * 60,
        // PostgreSQL writes local mean time with seconds, for the years before a zone was agreed.
        [b':', m0, m1, b':', s0, s1] => below_60(m0, m1)? * 60 + below_60(s0, s1)?,
        _ => return None,
    };
    let hours = parse_digits(&[*h0, *h1]).filter(|hours| *hours < 24)?;
    let seconds = (hours * 3600 + within_hour).cast_signed();
    Some(if *sign == b'-' { -seconds } else { seconds })
}

/// Reads a number that consists of one to nine ASCII digits and nothing else.
fn parse_digits(bytes: &[u8]) -> Option<u32> {
    if bytes.is_empty() || !bytes.iter().all(u8::is_ascii_digit) {
        return None;
    }
    Some(
        bytes
            .iter()
            .fold(0, |sum, digit| sum * 10 + u32::from(digit - b'0')),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_takes_no_time_of_day() {
        let iso = TimeText::default();
        assert_eq!(iso.date("1969-12-31"), Ok(-1));
        for text in [
            "2024-03-01T00:30:00+02:00",
            "2023-02-29",
            "2024-3-1",
            "03/04/2024",
            "",
        ] {
            assert!(iso.date(text).is_err(), "{text}");
        }
    }

    #[test]
    fn instants_need_a_zone_and_whole_microseconds() {
        let iso = TimeText::default();
        for text in [
            "1970-01-01T02:00:00.25+02:00",
            "1970-01-01 00:00:00.250000000Z",
            "1969-12-31T23:00:00.25-01",
        ] {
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
        let berlin = TimeText {
            assumed_zone: Some(chrono_tz::Europe::Berlin),
            ..TimeText::default()
        };
        assert_eq!(berlin.instant("1970-01-01 01:00"), Ok(0));
        assert!(
            berlin
                .instant("2024-03-31 02:30")
                .unwrap_err()
                .contains("never happened")
        );
        assert!(
            berlin
                .instant("2024-10-27 02:30")
                .unwrap_err()
                .contains("twice")
        );
    }

    #[test]
    fn summer_time_goes_on_after_2099() {
        let london = TimeText {
            assumed_zone: Some(chrono_tz::Europe::London),
            ..TimeText::default()
        };
        for year in (2095..2500).chain([9999]) {
            let mut march = (25..=31).filter_map(|day| NaiveDate::from_ymd_opt(year, 3, day));
            let sunday = march
                .find(|day| day.weekday() == chrono::Weekday::Sun)
                .unwrap();
            assert_eq!(
                london.instant(&format!("{sunday} 00:59")),
                london.instant(&format!("{sunday} 00:59Z"))
            );
            assert!(
                london.instant(&format!("{sunday} 01:30")).is_err(),
                "{sunday}"
            );
            assert_eq!(
                london.instant(&format!("{sunday} 02:00")),
                london.instant(&format!("{sunday} 01:00Z"))
            );
        }
    }

    #[test]
    fn two_digits_need_their_century() {
        let open = TimeText {
            format: Some(TimeFormat::parse("dd-MMM-yy").unwrap()),
            ..TimeText::default()
        };
        assert!(
            open.date("01-JAN-70")
                .unwrap_err()
                .contains("twoDigitYearStart")
        );
        let stated = TimeText {
            first_year: Some(1950),
            ..open
        };
        for (written, meant) in [
            ("01-JAN-50", "1950-01-01"),
            ("31-dec-49", "2049-12-31"),
            ("29-Feb-00", "2000-02-29"),
        ] {
            assert_eq!(stated.date(written), TimeText::default().date(meant));
        }
    }

    #[test]
    fn a_declared_format_is_followed() {
        let text = |format| TimeText {
            format: Some(TimeFormat::parse(format).unwrap()),
            ..TimeText::default()
        };
        assert_eq!(text("dd/MM/yyyy").date("02/01/1970"), Ok(1));
        assert!(text("dd/MM/yyyy").date("02/01/70").is_err());
        assert_eq!(
            text("yyyy-MM-dd'T'HH:mm:ss.SSS'Z'").instant("1970-01-01T00:00:01.500Z"),
            Ok(1_500_000)
        );
        assert!(text("HHmm").time("130").is_err() && text("yyyyMMdd").date("2024111").is_err());
        for unusable in [
            "dd/MM/y",
            "yyyy-MM",
            "yyyy-MM-dd hh:mm",
            "yyyy-MM-dd HH",
            "Hmm",
        ] {
            assert!(TimeFormat::parse(unusable).is_err(), "{unusable}");
        }
    }
}
