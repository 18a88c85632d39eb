//! The one place where the time of day is read, so that tests can move it.

use chrono::{DateTime, TimeDelta, Utc};

/// Two clocks that differ by no more than this are taken to agree. Iceberg's Java library allows
/// the same skew.
pub const SKEW: TimeDelta = TimeDelta::seconds(60);

pub fn now() -> DateTime<Utc> {
    Utc::now() + offset()
}

#[cfg(not(feature = "failpoints"))]
fn offset() -> TimeDelta {
    TimeDelta::zero()
}

/// Returns the number of seconds in the file that `ICELOCK_TEST_CLOCK` names, or zero if there is
/// none. The file is read each time, so that a test can move the clock of a running server.
#[cfg(feature = "failpoints")]
fn offset() -> TimeDelta {
    if let Some(path) = std::env::var_os("ICELOCK_TEST_CLOCK")
        && let Ok(text) = std::fs::read_to_string(path)
        && let Ok(seconds) = text.trim().parse::<i32>()
    {
        return TimeDelta::seconds(i64::from(seconds));
    }
    TimeDelta::zero()
}
