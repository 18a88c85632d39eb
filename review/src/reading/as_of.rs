//! Chooses the snapshot that a query reads.

use chrono::{DateTime, Days, NaiveDate, NaiveTime, TimeDelta, Utc};
use icelock_base::{Error, Result, text};
use icelock_lakehouse::Table;

use crate::Gate;

/// Returns main or, with `as_of`, the published snapshot that a hold's name, an id or a time stands
/// for.
pub(super) fn choose_snapshot(
    gate: &Gate,
    table: &Table,
    as_of: Option<&str>,
) -> Result<Option<i64>> {
    let Some(as_of) = as_of else {
        return Ok(table.main());
    };
    let name = &table.name;
    let history = table.history();

    let named = table.hold(as_of).or(as_of.parse().ok());
    let wanted = match (named, moment_after(as_of)) {
        (None, Some(time)) if table.is_ours() => gate.ledger().read()?.main_before(name, time)?,
        (None, Some(time)) => history
            .iter()
            .rfind(|info| info.time < time)
            .map(|info| info.id),
        (named, _) => named,
    };
    if history.iter().any(|info| Some(info.id) == wanted) {
        return Ok(wanted);
    }
    Err(Error::refused(format!(
        "{name} has no published snapshot as of {:?}, or it has expired",
        text::clipped(as_of)
    ))
    .hint(format!(
        "give a time like 2026-03-31 or 2026-03-31T08:00:00Z, or a hold or an id from `icelock \
             table history {name}`"
    )))
}

/// Returns the first moment after a time, or after a whole day in UTC.
fn moment_after(written: &str) -> Option<DateTime<Utc>> {
    if let Ok(date) = written.parse::<NaiveDate>() {
        return Some(
            date.checked_add_days(Days::new(1))?
                .and_time(NaiveTime::MIN)
                .and_utc(),
        );
    }
    let time: DateTime<Utc> = written.parse().ok()?;
    time.checked_add_signed(TimeDelta::milliseconds(1))
}
