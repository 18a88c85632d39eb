//! The one place where the time of day is read, so that tests can move it.

use chrono::{DateTime, TimeDelta, Utc};

/// Clocks that differ by no more than this agree. Iceberg's Java library allows as much.
pub const SKEW: TimeDelta = TimeDelta::seconds(60);

pub fn now() -> DateTime<Utc> {
    Utc::now() + offset()
}

#[cfg(not(feature = "failpoints"))]
fn offset() -> TimeDelta {
    TimeDelta::zero()
}

/// `ICELOCK_TEST_CLOCK` names a file with a number of seconds. It is read each time, so that a test can move the clock
/// of a running server.
#[cfg(feature = "failpoints")]
fn offset() -> TimeDelta {
    let text = std::env::var_os("ICELOCK_TEST_CLOCK").and_then(|path| std::fs::read_to_string(path).ok());
    TimeDelta::seconds(text.and_then(|text| text.trim().parse::<i32>().ok()).unwrap_or(0).into())
}
