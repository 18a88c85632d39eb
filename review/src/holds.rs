//! Places holds, which stop a table's snapshot from expiring for a stated time.

use chrono::{DateTime, Months, SubsecRound, TimeDelta, Utc};
use icelock_base::{Error, Result, clock, text};
use icelock_lakehouse::{Table, require_hold_name};
use icelock_ledger::{Entry, Event};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::tables::visible_table;
use crate::{Caller, Writer};

const LONGEST_HOLD_IN_DAYS: i64 = 200 * 366;

/// A hold that is to be placed on a snapshot.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HoldBody {
    pub name: String,
    /// How long the hold lasts from today, such as `7y` or `90d`.
    #[serde(rename = "for")]
    pub length: String,
    /// The snapshot to hold. By default, a new hold is placed on main's snapshot.
    pub snapshot: Option<i64>,
    pub reason: String,
}

/// A hold, which stops a snapshot from expiring.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct HoldView {
    pub name: String,
    pub snapshot: i64,
    /// When the hold ends. It is null for a tag that another tool made without an end.
    pub until: Option<DateTime<Utc>>,
}

/// Places a hold. An existing hold of the same name can only be made longer, because anything else
/// would lift it without review.
pub fn place_hold(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    name: &TableName,
    body: &HoldBody,
) -> Result<HoldView> {
    visible_table(gate, caller.viewer(), name, "table hold")?;
    body.validate()?;
    let until = end_of(clock::now(), body.parse_length()?).trunc_subsecs(3);

    let placed = commit_hold(gate, caller, name, body, until);
    gate.record_if_refused("table hold", caller.person, placed, |entry| Entry {
        table: Some(name.clone()),
        ..entry
    })
}

impl HoldView {
    /// Returns every hold on a table.
    pub(crate) fn all(table: &Table) -> Vec<Self> {
        table
            .holds()
            .into_iter()
            .map(|(name, hold)| Self {
                name,
                snapshot: hold.snapshot,
                until: hold.until,
            })
            .collect()
    }
}

impl HoldBody {
    fn validate(&self) -> Result<()> {
        require_hold_name(&self.name).map_err(|error| error.in_field("name"))?;
        if self.reason.trim().is_empty() {
            return Err(Error::invalid("a hold needs a reason")
                .hint("give one with --reason")
                .in_field("reason"));
        }
        Ok(())
    }

    fn parse_length(&self) -> Result<TimeDelta> {
        if let Ok(duration) = humantime::parse_duration(&self.length)
            && let Ok(length) = TimeDelta::from_std(duration)
            && !length.is_zero()
            && length.num_days() <= LONGEST_HOLD_IN_DAYS
        {
            return Ok(length);
        }
        Err(Error::invalid(format!(
            "{:?} is not a length of time, of up to 200 years",
            text::clipped(&self.length)
        ))
        .hint("write it like 90d or 7y")
        .in_field("for"))
    }
}

fn commit_hold(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    name: &TableName,
    body: &HoldBody,
    until: DateTime<Utc>,
) -> Result<HoldView> {
    let nothing_published = || {
        Error::refused(format!("nothing has been published to {name} yet"))
            .hint("place the hold once it has data")
    };
    let mut table_transaction = gate
        .lakehouse()
        .begin(name, gate.ledger(), gate.monitor())?
        .ok_or_else(nothing_published)?;
    let main = table_transaction
        .table
        .main()
        .ok_or_else(nothing_published)?;

    let existing = table_transaction.table.holds().remove(&body.name);
    let snapshot = body
        .snapshot
        .or(existing.map(|hold| hold.snapshot))
        .unwrap_or(main);
    let is_on_main = table_transaction
        .table
        .history()
        .iter()
        .any(|known| known.id == snapshot);
    if !is_on_main {
        return Err(Error::refused(format!(
            "main of {name} has had no snapshot {snapshot}, or it has expired"
        ))
        .hint("`icelock table history` lists them")
        .in_field("snapshot"));
    }

    let is_name_taken = table_transaction.table.branch(&body.name).is_some();
    let extends_existing = existing
        .is_some_and(|hold| hold.snapshot == snapshot && hold.until.is_some_and(|end| end < until));
    if is_name_taken && !extends_existing {
        return Err(Error::refused(format!(
            "{name} has a hold {} already, which can only be made longer",
            body.name
        ))
        .hint("choose another name, or ask with `icelock table lift` to have it lifted")
        .in_field("name"));
    }

    let reason = gate.write(|transaction| transaction.attach(None, &body.reason))?;
    let event = Event::Held {
        name: body.name.clone(),
        reason: Some(reason),
    };
    let entry = Entry::new(event)
        .by(&caller.person.name)
        .at_snapshot(snapshot);
    table_transaction.commit(|table| {
        let change = table.place_hold(&body.name, snapshot, Some(until))?;
        Ok(change.recorded_as([entry.clone()]))
    })?;
    Ok(HoldView {
        name: body.name.clone(),
        snapshot,
        until: Some(until),
    })
}

/// Returns the end of a hold. A year is parsed as 365.25 days, but a hold of some years must not
/// end before the same day of the calendar.
fn end_of(start: DateTime<Utc>, length: TimeDelta) -> DateTime<Utc> {
    const HOURS_IN_A_YEAR: i64 = 8766;
    let years = u32::try_from(length.num_hours() / HOURS_IN_A_YEAR).unwrap_or(0);
    let anniversary = start
        .checked_add_months(Months::new(12 * years))
        .unwrap_or(start);
    (start + length).max(anniversary)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seven_years_reach_the_same_day_of_the_calendar() {
        let start = "2026-12-25T20:30:00Z".parse().unwrap();
        let length = humantime::parse_duration("7y").unwrap();
        assert_eq!(
            end_of(start, TimeDelta::from_std(length).unwrap()).to_rfc3339(),
            "2033-12-25T20:30:00+00:00"
        );
    }
}
