use chrono::{DateTime, Months, SubsecRound, TimeDelta, Utc};
use icelock_base::{Error, Result, clock, text};
use icelock_lakehouse::{Table, require_hold_name};
use icelock_ledger::{Entry, Event};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::tables::visible_table;
use crate::{Caller, Writer};

const LONGEST_DAYS: i64 = 200 * 366;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HoldBody {
    pub name: String,
    /// From today, such as `7y` or `90d`.
    #[serde(rename = "for")]
    pub length: String,
    /// Otherwise main's.
    pub snapshot: Option<i64>,
    pub reason: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct HoldView {
    pub name: String,
    pub snapshot: i64,
    /// Null for a tag that another tool made without an end.
    pub until: Option<DateTime<Utc>>,
}

/// A hold of the same name can only be made longer. Anything else would lift it without review.
pub fn hold(gate: &Writer<'_>, caller: &Caller<'_>, name: &TableName, body: &HoldBody) -> Result<HoldView> {
    visible_table(gate, caller.viewer(), name, "table hold")?;
    let until = body.until()?;

    let placed = place_hold(gate, caller, name, body, until);
    gate.logging_denial("table hold", caller.person, placed, |entry| Entry { table: Some(name.clone()), ..entry })
}

fn place_hold(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    name: &TableName,
    body: &HoldBody,
    until: DateTime<Utc>,
) -> Result<HoldView> {
    let turn =
        gate.lakehouse().begin(name, gate.ledger(), gate.monitor())?.and_then(|turn| Some((turn.table.main()?, turn)));
    let (main, mut turn) = turn.ok_or_else(|| {
        Error::refused(format!("nothing has been published to {name} yet")).hint("place the hold once it has data")
    })?;
    let earlier = turn.table.holds().remove(&body.name);
    let snapshot = body.snapshot.or(earlier.map(|hold| hold.snapshot)).unwrap_or(main);
    if turn.table.history().iter().all(|known| known.id != snapshot) {
        return Err(Error::refused(format!("main of {name} has had no snapshot {snapshot}, or it has expired"))
            .hint("`icelock table history` lists them"));
    } else if turn.table.branch(&body.name).is_some()
        && !earlier.is_some_and(|hold| hold.snapshot == snapshot && hold.until.is_some_and(|end| end < until))
    {
        return Err(Error::refused(format!("{name} has a hold {} already, which can only be made longer", body.name))
            .hint("choose another name, or ask with `icelock table lift` to have it lifted"));
    }
    let reason = Some(gate.write(|transaction| transaction.attach(None, &body.reason))?);
    let entry =
        Entry::new(Event::Held { name: body.name.clone(), reason }).by(&caller.person.name).at_snapshot(snapshot);
    turn.commit(|table| Ok(table.place_hold(&body.name, snapshot, Some(until))?.recorded_as([entry.clone()])))?;
    Ok(HoldView { name: body.name.clone(), snapshot, until: Some(until) })
}

impl HoldBody {
    fn until(&self) -> Result<DateTime<Utc>> {
        require_hold_name(&self.name)?;
        if self.reason.trim().is_empty() {
            return Err(Error::invalid("a hold needs a reason").hint("give one with --reason"));
        }
        let length = humantime::parse_duration(&self.length).ok().and_then(|length| TimeDelta::from_std(length).ok());
        let length =
            length.filter(|length| !length.is_zero() && length.num_days() <= LONGEST_DAYS).ok_or_else(|| {
                Error::invalid(format!("{:?} is not a length of time, of up to 200 years", text::clipped(&self.length)))
                    .hint("write it like 90d or 7y")
            })?;
        Ok(end_of(clock::now(), length).trunc_subsecs(3))
    }
}

/// A year is read as 365.25 days, and a hold of some years must not end before that day of the calendar.
fn end_of(start: DateTime<Utc>, length: TimeDelta) -> DateTime<Utc> {
    const HOURS_IN_A_YEAR: i64 = 8766;
    let years = u32::try_from(length.num_hours() / HOURS_IN_A_YEAR).unwrap_or(0);
    (start + length).max(start.checked_add_months(Months::new(12 * years)).unwrap_or(start))
}

impl HoldView {
    pub(crate) fn all(table: &Table) -> Vec<Self> {
        table
            .holds()
            .into_iter()
            .map(|(name, hold)| Self { name, snapshot: hold.snapshot, until: hold.until })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seven_years_reach_the_same_day_of_the_calendar() {
        let (start, length) = ("2026-12-25T20:30:00Z".parse().unwrap(), humantime::parse_duration("7y").unwrap());
        assert_eq!(end_of(start, TimeDelta::from_std(length).unwrap()).to_rfc3339(), "2033-12-25T20:30:00+00:00");
    }
}
