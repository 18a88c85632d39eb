//! A second opinion on the time, so that nothing is deleted on the word of one reading of the clock.
//!
//! The site counts time by its machines' uptime, which no one can set. What has run out is judged by the earlier of
//! the clock and that count. The count misses whatever time passes while no machine runs, so it follows a clock that
//! stays a little apart from it, but no faster than time passes. A clock that is far from it needs a person's word.

use std::collections::BTreeMap;
use std::path::PathBuf;

use chrono::{DateTime, TimeDelta, Utc};
use icelock_trust::clock::{self, SKEW};
use icelock_trust::{Context, Error, Result, refuse_newer, text};
use serde::{Deserialize, Serialize};

use crate::{Layout, durable};

const FORMAT: i64 = 1;
/// The count never follows a clock that is further from it than this.
const LARGEST_PLAUSIBLE: TimeDelta = TimeDelta::days(7);
/// The count is stored this often. A restart loses the time since then.
const STORE_EVERY: TimeDelta = TimeDelta::minutes(10);
const MOST_BOOTS: usize = 16;
const CONFIRM: &str = "set the clock right or, if it is right, run `icelock clock --confirm --reason TEXT`";

pub struct Clock {
    path: PathBuf,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Time {
    /// What this machine's clock says.
    pub now: DateTime<Utc>,
    /// What the site's own count says.
    pub counted: DateTime<Utc>,
    /// How much of the count was taken on the clock's word since this machine started.
    #[serde(skip)]
    caught_up: TimeDelta,
}

#[derive(Serialize, Deserialize)]
struct Count {
    format: i64,
    /// By the id that the kernel gives each start of a machine, since workers share this file.
    boots: BTreeMap<String, Mark>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Mark {
    uptime_ms: i64,
    counted: DateTime<Utc>,
    /// How far the clock was ahead of the count.
    lead_ms: i64,
    caught_up_ms: i64,
}

impl Clock {
    pub fn of(layout: &Layout) -> Self {
        Self { path: layout.clock_count() }
    }

    /// Before the count has begun, it is the clock's own time.
    pub fn read(&self) -> Result<Time> {
        let now = clock::now();
        let Some(count) = self.load()? else { return Ok(Time::new(now, now)) };
        Ok(count.at(&boot_id(), uptime()?, now))
    }

    /// Keeps the count going. If it has not begun, or was lost, it begins at `last_known`.
    pub fn keep_counting(&self, last_known: impl FnOnce() -> Result<DateTime<Utc>>) -> Result<()> {
        let (boot, uptime) = (boot_id(), uptime()?);
        let count = match self.load()? {
            Some(count) => count,
            None => {
                let first = Mark { uptime_ms: 0, counted: last_known()?, lead_ms: 0, caught_up_ms: 0 };
                Count { format: FORMAT, boots: [(String::new(), first)].into() }
            }
        };
        let time = count.at(&boot, uptime, clock::now());
        let is_stored = count.boots.get(&boot).is_some_and(|mark| {
            let is_recent = uptime - TimeDelta::milliseconds(mark.uptime_ms) < STORE_EVERY;
            is_recent && mark.lead_ms.signum() == time.lead().num_milliseconds().signum()
        });
        if is_stored { Ok(()) } else { self.store(count, boot, uptime, time) }
    }

    /// Sets the count to this time.
    pub fn confirm(&self, now: DateTime<Utc>) -> Result<()> {
        let count = Count { format: FORMAT, boots: BTreeMap::new() };
        self.store(count, boot_id(), uptime()?, Time::new(now, now))
    }

    fn store(&self, mut count: Count, boot: String, uptime: TimeDelta, time: Time) -> Result<()> {
        if count.boots.len() >= MOST_BOOTS {
            let oldest = count.boots.values().map(|mark| mark.counted).min();
            count.boots.retain(|_, mark| Some(mark.counted) > oldest);
        }
        let (uptime_ms, lead_ms) = (uptime.num_milliseconds(), time.lead().num_milliseconds());
        let caught_up_ms = time.caught_up.num_milliseconds();
        count.boots.insert(boot, Mark { uptime_ms, counted: time.counted, lead_ms, caught_up_ms });
        durable::write(&self.path, &serde_json::to_vec(&count).or_fault("cannot encode the count of time")?)
    }

    /// A file that cannot be understood is as good as lost.
    fn load(&self) -> Result<Option<Count>> {
        let json = match fs_err::read(&self.path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };
        let json: serde_json::Value = serde_json::from_slice(&json).unwrap_or_default();
        refuse_newer(self.path.display(), json["format"].as_i64().unwrap_or(FORMAT), FORMAT)?;
        Ok(Count::deserialize(json).ok())
    }
}

impl Count {
    fn at(&self, boot: &str, uptime: TimeDelta, now: DateTime<Utc>) -> Time {
        let Some(mark) = self.boots.get(boot) else {
            // Nothing tells how long ago this machine's start was after the last mark.
            let latest = self.boots.values().map(|mark| mark.counted).max();
            return Time::new(now, latest.unwrap_or(now)).agreeing();
        };
        let elapsed = (uptime - TimeDelta::milliseconds(mark.uptime_ms)).max(TimeDelta::zero());
        let counted = mark.counted.checked_add_signed(elapsed).unwrap_or(now);
        let mut time = Time { now, counted, caught_up: TimeDelta::milliseconds(mark.caught_up_ms) };
        if time.lead() < TimeDelta::zero() && -time.lead() <= time.caught_up + SKEW {
            // The count had followed a clock that was ahead, and that clock has been put right.
            time.follow(time.lead());
        } else if time.lead().abs() <= LARGEST_PLAUSIBLE {
            // Only what the last reading showed too is believed.
            let before = TimeDelta::milliseconds(mark.lead_ms).clamp(-elapsed, elapsed);
            time.follow(time.lead().clamp(before.min(TimeDelta::zero()), before.max(TimeDelta::zero())));
        }
        time.agreeing()
    }
}

impl Time {
    /// The time that has come whichever of the two is right. Whatever deletes goes by this.
    pub fn certain(&self) -> DateTime<Utc> {
        self.now.min(self.counted)
    }

    /// How far the clock is ahead of the count.
    pub fn lead(&self) -> TimeDelta {
        self.now - self.counted
    }

    /// What is dated by such a clock would seem old, and be deleted too soon, once the clock is right.
    pub fn require_not_behind(&self) -> Result<()> {
        if self.now >= self.counted {
            return Ok(());
        }
        let problem = format!("this machine's clock is {} behind {}, so commits wait", self.apart(), self.count());
        Err(Error::fault(problem).hint(CONFIRM))
    }

    pub fn require_no_jump(&self) -> Result<()> {
        if self.lead() <= LARGEST_PLAUSIBLE {
            return Ok(());
        }
        let problem =
            format!("this machine's clock is {} ahead of {}, and nothing expires by it", self.apart(), self.count());
        Err(Error::fault(problem).hint(CONFIRM))
    }

    fn new(now: DateTime<Utc>, counted: DateTime<Utc>) -> Self {
        Self { now, counted, caught_up: TimeDelta::zero() }
    }

    fn follow(&mut self, step: TimeDelta) {
        self.counted += step;
        self.caught_up = (self.caught_up + step).clamp(TimeDelta::zero(), LARGEST_PLAUSIBLE);
    }

    fn agreeing(self) -> Self {
        if self.lead().abs() <= SKEW { Self { counted: self.now, ..self } } else { self }
    }

    fn apart(&self) -> String {
        let minutes = (self.lead().abs() + TimeDelta::seconds(30)).num_minutes();
        match minutes {
            ..120 => text::counted(minutes, "minute"),
            120..2880 => text::counted((minutes + 30) / 60, "hour"),
            _ => format!("{} days", text::thousands((minutes.unsigned_abs() + 720) / 1440)),
        }
    }

    fn count(&self) -> String {
        format!("the time that the site has counted ({})", text::time(self.counted))
    }
}

fn boot_id() -> String {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| "unknown".to_owned()).trim().into()
}

fn uptime() -> Result<TimeDelta> {
    let text = fs_err::read_to_string("/proc/uptime").map_err(|cause| {
        Error::invalid(format!("cannot count time: {cause}"))
            .hint("under systemd, take `ProcSubset=pid` out of the unit")
    })?;
    let seconds: f64 = text.split(' ').next().unwrap_or_default().parse().or_fault("cannot read /proc/uptime")?;
    Ok(TimeDelta::milliseconds((seconds * 1000.0) as i64))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In hours: how far the count has come, when the clock led it by `before` at the last mark and by `lead` now.
    fn counted(boot: &str, before: i64, elapsed: i64, lead: i64) -> i64 {
        let start = DateTime::UNIX_EPOCH + TimeDelta::days(20_000);
        let mark = Mark {
            uptime_ms: 0,
            counted: start,
            lead_ms: TimeDelta::hours(before).num_milliseconds(),
            caught_up_ms: 0,
        };
        let count = Count { format: FORMAT, boots: [("first".to_owned(), mark)].into() };
        let time = count.at(boot, TimeDelta::hours(elapsed), start + TimeDelta::hours(elapsed + lead));
        (time.counted - start).num_hours()
    }

    #[test]
    fn one_reading_never_moves_the_count() {
        for lead in [-8760, -3, 0, 3, 8760] {
            assert_eq!(counted("first", 0, 100, lead), 100);
        }
        assert_eq!(counted("after a restart", 0, 5, 48), 0);
    }

    #[test]
    fn what_the_count_took_from_a_fast_clock_is_given_back_at_once() {
        let counted = DateTime::UNIX_EPOCH + TimeDelta::days(20_000);
        let mark = Mark { uptime_ms: 0, counted, lead_ms: 0, caught_up_ms: TimeDelta::hours(5).num_milliseconds() };
        let count = Count { format: FORMAT, boots: [("first".to_owned(), mark)].into() };
        let set_back = |hours| count.at("first", TimeDelta::zero(), counted - TimeDelta::hours(hours));
        assert!(set_back(5).require_not_behind().is_ok());
        assert!(set_back(6).require_not_behind().is_err());
    }

    #[test]
    fn the_count_follows_a_plausible_clock_no_faster_than_time_passes() {
        assert_eq!(counted("first", 48, 10, 48), 20);
        assert_eq!(counted("first", 48, 100, 48), 148);
        assert_eq!(counted("first", -3, 100, -3), 97);
        assert_eq!(counted("first", 1, 100, 48), 101);
        assert_eq!(counted("first", -3, 100, 48), 100);
        assert_eq!(counted("first", 8760, 10_000, 8760), 10_000);
    }
}
