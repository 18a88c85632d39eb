//! Reading the period that a search or a report covers.

use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta, Utc};
use icelock_base::{Error, Result, clock, text};

/// A period of time, which may be open at either end.
pub(crate) struct Period {
    pub since: Option<DateTime<Utc>>,
    /// The end of the period, which is itself excluded.
    pub until: Option<DateTime<Utc>>,
}

impl Period {
    /// Reads the two ends as a user wrote them. A date without a time includes that whole day.
    pub(crate) fn parse(since: Option<&str>, until: Option<&str>) -> Result<Self> {
        let mut period = Self {
            since: None,
            until: None,
        };
        if let Some(written) = since {
            period.since = Some(
                parse_time(written, TimeDelta::zero()).map_err(|error| error.in_field("since"))?,
            );
        }
        if let Some(written) = until {
            period.until = Some(
                parse_time(written, TimeDelta::days(1)).map_err(|error| error.in_field("until"))?,
            );
        }

        if let Some(since) = period.since
            && let Some(until) = period.until
            && until <= since
        {
            return Err(Error::invalid("the period ends before it begins")
                .hint("swap `since` and `until`")
                .in_field("until"));
        }
        Ok(period)
    }
}

/// Reads a timestamp, a date, or a duration before now. A date means the start of that day plus
/// `date_offset`.
fn parse_time(written: &str, date_offset: TimeDelta) -> Result<DateTime<Utc>> {
    let written = written.trim();
    let time = parse_timestamp(written)
        .or_else(|| parse_date(written, date_offset))
        .or_else(|| parse_ago(written));
    time.ok_or_else(|| {
        Error::invalid(format!("{:?} is not a time", text::clipped(written)))
            .hint("write 2026-03-01, 2026-03-01T08:00:00Z, or 7d")
    })
}

/// Reads a timestamp, which is taken to be in UTC if it names no zone.
fn parse_timestamp(written: &str) -> Option<DateTime<Utc>> {
    if let Ok(time) = written.parse() {
        return Some(time);
    }
    format!("{written}Z").parse().ok()
}

fn parse_date(written: &str, offset: TimeDelta) -> Option<DateTime<Utc>> {
    let date: NaiveDate = written.parse().ok()?;
    date.and_time(NaiveTime::MIN)
        .and_utc()
        .checked_add_signed(offset)
}

fn parse_ago(written: &str) -> Option<DateTime<Utc>> {
    let duration = humantime::parse_duration(written).ok()?;
    clock::now().checked_sub_signed(TimeDelta::from_std(duration).ok()?)
}
