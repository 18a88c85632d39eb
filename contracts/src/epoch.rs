//! Dates and times that are written as a count since some day.

use chrono::{NaiveDate, NaiveDateTime, TimeDelta};
use icelock_site::yaml::Node;
use icelock_trust::{Result, word_enum};

use crate::number::{Scaled, scaled};
use crate::{ColumnType, Misfit};

const DAY_IN_MILLIS: f64 = 86_400_000.0;
const OUT_OF_RANGE: &str = "lies outside the years 0 to 9999: check its `epoch` and `epochUnit`";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Epoch {
    Excel,
    Excel1904,
    Sas,
    /// The only one whose timestamps are in UTC.
    Unix,
    Since(NaiveDate),
}

word_enum! {
    EpochUnit { Days = "days", Seconds = "seconds", Milliseconds = "milliseconds", Microseconds = "microseconds" }
}

impl Epoch {
    pub(crate) fn parse(node: &Node) -> Result<Self> {
        Ok(match node.text()? {
            "excel" => Self::Excel,
            "excel-1904" => Self::Excel1904,
            "sas" => Self::Sas,
            "unix" => Self::Unix,
            other => Self::Since(other.parse().map_err(|_| {
                node.error("this is not an epoch").hint("give excel, excel-1904, sas, unix, or a date like 1960-01-01")
            })?),
        })
    }

    pub(crate) fn usual_unit(self, kind: ColumnType) -> EpochUnit {
        match self {
            Self::Sas | Self::Unix if kind != ColumnType::Date => EpochUnit::Seconds,
            _ => EpochUnit::Days,
        }
    }

    /// `count` is a number.
    pub(crate) fn moment(self, count: &str, unit: EpochUnit) -> Result<NaiveDateTime, Misfit> {
        let places_of_micros = match unit {
            EpochUnit::Days => return self.after_days(count.parse().map_err(|_| OUT_OF_RANGE)?, false),
            EpochUnit::Seconds => 6,
            EpochUnit::Milliseconds => 3,
            EpochUnit::Microseconds => 0,
        };
        match scaled(count, places_of_micros) {
            Ok(Scaled { exact: false, .. }) => Err("is finer than a microsecond, and would be cut".into()),
            Ok(Scaled { floor, .. }) => {
                let micros = i64::try_from(floor).map_err(|_| OUT_OF_RANGE)?;
                within_years(self.start().checked_add_signed(TimeDelta::microseconds(micros)))
            }
            Err(_) => Err(OUT_OF_RANGE.into()),
        }
    }

    /// A time of day is a fraction of a day, which is exact to the millisecond at best.
    pub fn after_days(self, days: f64, may_round: bool) -> Result<NaiveDateTime, Misfit> {
        // Excel takes 1900 for a leap year, and other spreadsheets do not, so they differ before its March.
        if self == Self::Excel && days < 61.0 {
            return Err("lies before March 1900, where spreadsheets count differently".into());
        }
        let millis = millis_of_day(days, may_round)?;
        let since = TimeDelta::try_days(days.floor() as i64)
            .and_then(|whole_days| whole_days.checked_add(&TimeDelta::milliseconds(millis)));
        within_years(since.and_then(|since| self.start().checked_add_signed(since)))
    }

    fn start(self) -> NaiveDateTime {
        let day = match self {
            Self::Excel => NaiveDate::from_ymd_opt(1899, 12, 30),
            Self::Excel1904 => NaiveDate::from_ymd_opt(1904, 1, 1),
            Self::Sas => NaiveDate::from_ymd_opt(1960, 1, 1),
            Self::Unix => NaiveDate::from_ymd_opt(1970, 1, 1),
            Self::Since(day) => Some(day),
        };
        day.unwrap_or_default().into()
    }
}

/// The time of day that the fraction of `days` stands for, if rounding it hides no more than its digits could hold.
pub fn millis_of_day(days: f64, may_round: bool) -> Result<i64, Misfit> {
    let millis = (days - days.floor()) * DAY_IN_MILLIS;
    let nearest = millis.round();
    // Writers give 15 digits or more and drop final zeros. Some give only eight places, which is still within a
    // millisecond.
    let places = days.to_string().split_once('.').map_or(0, |(_, fraction)| fraction.len()) as i32;
    let places_of_15_digits = 14 - days.abs().max(1.0).log10() as i32;
    let last_digit = 10_f64.powi(-if places >= 8 { places } else { places_of_15_digits });
    let tolerance = ((last_digit / 2.0 + (days.next_up() - days)) * DAY_IN_MILLIS).max(0.001);
    let is_exact = (millis - nearest).abs() <= tolerance && nearest < DAY_IN_MILLIS;
    if is_exact || may_round { Ok(nearest as i64) } else { Err(TOO_FINE.into()) }
}

pub const TOO_FINE: &str = "is finer than the millisecond to which a count of days is exact";

fn within_years(moment: Option<NaiveDateTime>) -> Result<NaiveDateTime, Misfit> {
    moment.filter(|moment| (0..=9999).contains(&chrono::Datelike::year(moment))).ok_or(OUT_OF_RANGE.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_epoch_counts_from_its_own_day() {
        for (epoch, count, unit, moment) in [
            (Epoch::Sas, "23406", EpochUnit::Days, "2024-01-31 00:00:00"),
            (Epoch::Sas, "-1", EpochUnit::Seconds, "1959-12-31 23:59:59"),
            (Epoch::Excel, "45322.4166666667", EpochUnit::Days, "2024-01-31 10:00:00"),
            (Epoch::Excel1904, "43860.75", EpochUnit::Days, "2024-01-31 18:00:00"),
            (Epoch::Unix, "1500.5", EpochUnit::Milliseconds, "1970-01-01 00:00:01.500500"),
        ] {
            assert_eq!(epoch.moment(count, unit).unwrap().to_string(), moment);
        }
    }

    #[test]
    fn no_count_is_rounded_or_wrapped() {
        for count in ["45322.99999999999", "45322.41666809556", "45322.4167001", "60", "1e300", "3000000"] {
            assert!(Epoch::Excel.moment(count, EpochUnit::Days).is_err(), "{count}");
        }
        assert!(Epoch::Unix.moment("1706695200000", EpochUnit::Seconds).is_err());
    }

    #[test]
    fn every_millisecond_survives_as_writers_print_it() {
        for step in 0..20_000_i64 {
            let millis = step * 4319 + step % 7;
            for day in [61.0, 45_322.0, 2_958_465.0] {
                let days: f64 = day + millis as f64 / DAY_IN_MILLIS;
                for digits in [14, 15, 16] {
                    let printed: f64 = format!("{days:.digits$e}").parse().unwrap();
                    assert_eq!(millis_of_day(printed, false), Ok(millis), "{printed}");
                }
            }
        }
    }
}
