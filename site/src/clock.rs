//! The site's own count of time, so that nothing is deleted because of one wrong reading of the
//! clock.
//!
//! The site counts time by its machines' uptime, which no one can set. Whether something has
//! expired is judged by the earlier of the clock and that count. The count misses whatever time
//! passes while no machine runs, so it follows a clock that stays a little apart from it, but no
//! faster than time passes. If the clock is far from the count, a person must confirm it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use chrono::{DateTime, TimeDelta, Utc};
use icelock_base::clock::{self, SKEW};
use icelock_base::{Context, Error, Result, refuse_newer, text};
use serde::{Deserialize, Serialize};

use crate::{Layout, durable};

const FORMAT: i64 = 1;
/// The count never follows a clock that is further from it than this.
const MAX_PLAUSIBLE_LEAD: TimeDelta = TimeDelta::days(7);
/// The interval at which the count is stored. A restart loses the time since it was last stored.
const STORE_EVERY: TimeDelta = TimeDelta::minutes(10);
/// The number of boots whose baselines are kept.
const MAX_BOOTS: usize = 16;
const CONFIRM_HINT: &str =
    "set the clock right or, if it is right, run `icelock clock --confirm --reason TEXT`";

/// The site's count of time, which is stored in a file under `state/`.
pub struct Clock {
    path: PathBuf,
}

/// One reading of both the machine's clock and the site's count.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Time {
    /// The time by this machine's clock.
    pub now: DateTime<Utc>,
    /// The time by the site's own count.
    pub counted: DateTime<Utc>,
    /// The time that the count has gained by following the clock since this machine started.
    #[serde(skip)]
    caught_up: TimeDelta,
}

/// The content of the stored file.
#[derive(Serialize, Deserialize)]
struct Count {
    format: i64,
    /// The last baseline of each boot, by the id that the kernel gives it. There are several
    /// because workers share this file.
    boots: BTreeMap<String, Baseline>,
}

/// The state of the count at one moment of one boot, from which the count goes on by uptime.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Baseline {
    uptime_ms: i64,
    counted: DateTime<Utc>,
    /// The time by which the clock was ahead of the count.
    lead_ms: i64,
    caught_up_ms: i64,
}

impl Clock {
    pub fn of(layout: &Layout) -> Self {
        Self {
            path: layout.clock_count(),
        }
    }

    /// Reads the clock and the count. Before the count has begun, it is the same as the clock.
    pub fn read(&self) -> Result<Time> {
        let now = clock::now();
        let Some(count) = self.load()? else {
            return Ok(Time::new(now, now));
        };
        Ok(count.at(&boot_id(), uptime()?, now))
    }

    /// Stores the count if that is due. If the count has not begun, or was lost, it begins at
    /// `last_known`.
    pub fn keep_counting(&self, last_known: impl FnOnce() -> Result<DateTime<Utc>>) -> Result<()> {
        let boot = boot_id();
        let uptime = uptime()?;
        let count = match self.load()? {
            Some(count) => count,
            None => Count::starting_at(last_known()?),
        };
        let time = count.at(&boot, uptime, clock::now());

        if let Some(baseline) = count.boots.get(&boot) {
            let is_recent = uptime - TimeDelta::milliseconds(baseline.uptime_ms) < STORE_EVERY;
            let leads_the_same_way =
                baseline.lead_ms.signum() == time.lead().num_milliseconds().signum();
            if is_recent && leads_the_same_way {
                return Ok(());
            }
        }
        self.store(count, boot, uptime, time)
    }

    /// Sets the count to a time that a person has confirmed.
    pub fn confirm(&self, now: DateTime<Utc>) -> Result<()> {
        let count = Count {
            format: FORMAT,
            boots: BTreeMap::new(),
        };
        self.store(count, boot_id(), uptime()?, Time::new(now, now))
    }

    fn store(&self, mut count: Count, boot: String, uptime: TimeDelta, time: Time) -> Result<()> {
        if count.boots.len() >= MAX_BOOTS {
            let oldest = count.boots.values().map(|baseline| baseline.counted).min();
            count
                .boots
                .retain(|_, baseline| Some(baseline.counted) > oldest);
        }

        let baseline = Baseline {
            uptime_ms: uptime.num_milliseconds(),
            counted: time.counted,
            lead_ms: time.lead().num_milliseconds(),
            caught_up_ms: time.caught_up.num_milliseconds(),
        };
        count.boots.insert(boot, baseline);

        let json = serde_json::to_vec(&count).or_fault("cannot encode the count of time")?;
        durable::write(&self.path, &json)
    }

    /// Reads the stored count. Returns `None` if the file is missing or cannot be understood.
    fn load(&self) -> Result<Option<Count>> {
        let bytes = match fs_err::read(&self.path) {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            other => other?,
        };

        let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        refuse_newer(
            self.path.display(),
            json["format"].as_i64().unwrap_or(FORMAT),
            FORMAT,
        )?;
        Ok(Count::deserialize(json).ok())
    }
}

impl Count {
    /// Begins a count with a baseline that belongs to no boot.
    fn starting_at(counted: DateTime<Utc>) -> Self {
        let first = Baseline {
            uptime_ms: 0,
            counted,
            lead_ms: 0,
            caught_up_ms: 0,
        };
        Self {
            format: FORMAT,
            boots: [(String::new(), first)].into(),
        }
    }

    /// Works out the count at the moment when `boot` has run for `uptime` and the clock says `now`.
    fn at(&self, boot: &str, uptime: TimeDelta, now: DateTime<Utc>) -> Time {
        let Some(baseline) = self.boots.get(boot) else {
            // It is unknown how much time passed between the last baseline and this boot, so none
            // is counted.
            let latest = self.boots.values().map(|baseline| baseline.counted).max();
            return Time::new(now, latest.unwrap_or(now)).ignore_small_skew();
        };

        let elapsed = (uptime - TimeDelta::milliseconds(baseline.uptime_ms)).max(TimeDelta::zero());
        let counted = baseline.counted.checked_add_signed(elapsed).unwrap_or(now);
        let mut time = Time {
            now,
            counted,
            caught_up: TimeDelta::milliseconds(baseline.caught_up_ms),
        };

        let is_clock_behind = time.lead() < TimeDelta::zero();
        if is_clock_behind && -time.lead() <= time.caught_up + SKEW {
            // The count had followed a clock that was ahead, and that clock has been put right.
            time.move_count(time.lead());
        } else if time.lead().abs() <= MAX_PLAUSIBLE_LEAD {
            // The count follows only the lead that the last reading showed too, and by no more than
            // the elapsed time.
            let earlier_lead = TimeDelta::milliseconds(baseline.lead_ms).clamp(-elapsed, elapsed);
            let min_step = earlier_lead.min(TimeDelta::zero());
            let max_step = earlier_lead.max(TimeDelta::zero());
            time.move_count(time.lead().clamp(min_step, max_step));
        }
        time.ignore_small_skew()
    }
}

impl Time {
    /// Returns the earlier of the clock and the count, which has passed whichever of them is right.
    /// Everything that deletes goes by this time.
    pub fn earliest(&self) -> DateTime<Utc> {
        self.now.min(self.counted)
    }

    /// Returns how far the clock is ahead of the count. The result is negative if the clock is
    /// behind.
    pub fn lead(&self) -> TimeDelta {
        self.now - self.counted
    }

    /// Fails if the clock is behind the count. Whatever such a clock dates would seem old, and be
    /// deleted too soon, once the clock is right.
    pub fn require_not_behind(&self) -> Result<()> {
        if self.now >= self.counted {
            return Ok(());
        }
        let problem = format!(
            "this machine's clock is {} behind {}, so commits wait",
            self.describe_gap(),
            self.describe_count()
        );
        Err(Error::fault(problem).hint(CONFIRM_HINT))
    }

    /// Fails if the clock is so far ahead that the count will not follow it.
    pub fn require_no_jump(&self) -> Result<()> {
        if self.lead() <= MAX_PLAUSIBLE_LEAD {
            return Ok(());
        }
        let problem = format!(
            "this machine's clock is {} ahead of {}, and nothing expires by it",
            self.describe_gap(),
            self.describe_count()
        );
        Err(Error::fault(problem).hint(CONFIRM_HINT))
    }

    fn new(now: DateTime<Utc>, counted: DateTime<Utc>) -> Self {
        Self {
            now,
            counted,
            caught_up: TimeDelta::zero(),
        }
    }

    fn move_count(&mut self, step: TimeDelta) {
        self.counted += step;
        self.caught_up = (self.caught_up + step).clamp(TimeDelta::zero(), MAX_PLAUSIBLE_LEAD);
    }

    /// Sets the count to the clock if they differ by no more than the allowed skew.
    fn ignore_small_skew(self) -> Self {
        if self.lead().abs() <= SKEW {
            Self {
                counted: self.now,
                ..self
            }
        } else {
            self
        }
    }

    /// Words the distance between the clock and the count, rounded to minutes, hours or days.
    fn describe_gap(&self) -> String {
        let minutes = (self.lead().abs() + TimeDelta::seconds(30)).num_minutes();
        match minutes {
            ..120 => text::counted(minutes, "minute"),
            120..2880 => text::counted((minutes + 30) / 60, "hour"),
            _ => format!(
                "{} days",
                text::thousands((minutes.unsigned_abs() + 720) / 1440)
            ),
        }
    }

    fn describe_count(&self) -> String {
        format!(
            "the time that the site has counted ({})",
            text::time(self.counted)
        )
    }
}

fn boot_id() -> String {
    match std::fs::read_to_string("/proc/sys/kernel/random/boot_id") {
        Ok(id) => id.trim().to_owned(),
        Err(_) => "unknown".to_owned(),
    }
}

fn uptime() -> Result<TimeDelta> {
    let text = fs_err::read_to_string("/proc/uptime").map_err(|cause| {
        Error::invalid(format!("cannot count time: {cause}"))
            .hint("under systemd, take `ProcSubset=pid` out of the unit")
            .caused_by(cause)
    })?;

    let first_field = text.split(' ').next().unwrap_or_default();
    let seconds: f64 = first_field.parse().or_fault("cannot read /proc/uptime")?;
    Ok(TimeDelta::milliseconds((seconds * 1000.0) as i64))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how far the count has advanced, if the clock led it by `before` at the last baseline
    /// and leads it by `lead` now. All values are in hours.
    fn counted(boot: &str, before: i64, elapsed: i64, lead: i64) -> i64 {
        let start = DateTime::UNIX_EPOCH + TimeDelta::days(20_000);
        let baseline = Baseline {
            uptime_ms: 0,
            counted: start,
            lead_ms: TimeDelta::hours(before).num_milliseconds(),
            caught_up_ms: 0,
        };
        let count = Count {
            format: FORMAT,
            boots: [("first".to_owned(), baseline)].into(),
        };
        let time = count.at(
            boot,
            TimeDelta::hours(elapsed),
            start + TimeDelta::hours(elapsed + lead),
        );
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
        let baseline = Baseline {
            uptime_ms: 0,
            counted,
            lead_ms: 0,
            caught_up_ms: TimeDelta::hours(5).num_milliseconds(),
        };
        let count = Count {
            format: FORMAT,
            boots: [("first".to_owned(), baseline)].into(),
        };
        let set_back = |hours| {
            count.at(
                "first",
                TimeDelta::zero(),
                counted - TimeDelta::hours(hours),
            )
        };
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
