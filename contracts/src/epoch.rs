//! Reads dates and times that are written as a count since some day.

use chrono::{Datelike, NaiveDate, NaiveDateTime, TimeDelta};
use icelock_base::{Result, word_enum};
use icelock_site::yaml::Node;

use crate::number::{Scaled, scaled};
use crate::time::NANOS_PER_SECOND;
use crate::{ColumnType, ConversionError};

const MILLIS_PER_DAY: f64 = 86_400_000.0;
const OUT_OF_RANGE: &str = "lies outside the years 0 to 9999: check its `epoch` and `epochUnit`";

/// The day from which a number in a column of dates or timestamps counts.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Epoch {
    Excel,
    Excel1904,
    Sas,
    /// The only epoch whose timestamps are in UTC.
    Unix,
    Since(NaiveDate),
}

word_enum! {
    /// The unit of a count since an epoch.
    EpochUnit {
        Days = "days",
        Seconds = "seconds",
        Milliseconds = "milliseconds",
        Microseconds = "microseconds",
        Nanoseconds = "nanoseconds",
    }
}

impl Epoch {
    pub(crate) fn parse(node: &Node) -> Result<Self> {
        Ok(match node.text()? {
            "excel" => Self::Excel,
            "excel-1904" => Self::Excel1904,
            "sas" => Self::Sas,
            "unix" => Self::Unix,
            other => Self::Since(other.parse::<NaiveDate>().map_err(|cause| {
                node.error("this is not an epoch")
                    .hint("give excel, excel-1904, sas, unix, or a date like 1960-01-01")
                    .caused_by(cause)
            })?),
        })
    }

    /// Returns the unit for a column of this type if the contract states none.
    pub(crate) fn default_unit(self, kind: ColumnType) -> EpochUnit {
        match self {
            Self::Sas | Self::Unix if kind != ColumnType::Date => EpochUnit::Seconds,
            Self::Sas | Self::Unix | Self::Excel | Self::Excel1904 | Self::Since(_) => {
                EpochUnit::Days
            }
        }
    }

    /// Returns the moment that lies `count` units after the epoch. The caller has checked that
    /// `count` is a number.
    pub(crate) fn moment(
        self,
        count: &str,
        unit: EpochUnit,
    ) -> Result<NaiveDateTime, ConversionError> {
        let scale_to_nanos = match unit {
            EpochUnit::Days => {
                return self.after_days(count.parse().map_err(|_| OUT_OF_RANGE)?, false);
            }
            EpochUnit::Seconds => 9,
            EpochUnit::Milliseconds => 6,
            EpochUnit::Microseconds => 3,
            EpochUnit::Nanoseconds => 0,
        };

        match scaled(count, scale_to_nanos) {
            Ok(Scaled { exact: false, .. }) => {
                Err("is finer than a nanosecond, and would be cut".into())
            }
            Ok(Scaled { floor, .. }) => {
                let seconds = i64::try_from(floor.div_euclid(NANOS_PER_SECOND));
                let nanos = floor.rem_euclid(NANOS_PER_SECOND) as u32;
                let elapsed = seconds
                    .ok()
                    .and_then(|seconds| TimeDelta::new(seconds, nanos));
                require_four_digit_year(
                    self.start()
                        .checked_add_signed(elapsed.ok_or(OUT_OF_RANGE)?),
                )
            }
            Err(_) => Err(OUT_OF_RANGE.into()),
        }
    }

    /// Returns the moment that lies so many days after the epoch. A time of day is a fraction of a
    /// day, which is exact to the millisecond at best.
    pub fn after_days(self, days: f64, may_round: bool) -> Result<NaiveDateTime, ConversionError> {
        // Excel takes 1900 for a leap year, and other spreadsheets do not, so they differ before
        // March 1900.
        if self == Self::Excel && days < 61.0 {
            return Err("lies before March 1900, where spreadsheets count differently".into());
        }
        let millis = millis_of_day(days, may_round)?;
        let whole_days = TimeDelta::try_days(days.floor() as i64).ok_or(OUT_OF_RANGE)?;
        let elapsed = whole_days
            .checked_add(&TimeDelta::milliseconds(millis))
            .ok_or(OUT_OF_RANGE)?;
        require_four_digit_year(self.start().checked_add_signed(elapsed))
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

/// Returns the time of day, in milliseconds, that the fraction of `days` stands for. Unless
/// `may_round` is set, this fails if the fraction is further from a whole millisecond than the
/// precision of its digits explains.
pub fn millis_of_day(days: f64, may_round: bool) -> Result<i64, ConversionError> {
    let millis = (days - days.floor()) * MILLIS_PER_DAY;
    let nearest = millis.round();
    let is_exact =
        (millis - nearest).abs() <= tolerance_in_millis(days) && nearest < MILLIS_PER_DAY;
    if is_exact || may_round {
        Ok(nearest as i64)
    } else {
        Err(TOO_FINE.into())
    }
}

/// Returns the largest error that printing a count of days and reading it back can have caused.
fn tolerance_in_millis(days: f64) -> f64 {
    // Writers give 15 digits or more and drop final zeros. Some give only eight places, which is
    // still within a millisecond.
    let written_places = days
        .to_string()
        .split_once('.')
        .map_or(0, |(_, fraction)| fraction.len()) as i32;
    let places_of_15_digits = 14 - days.abs().max(1.0).log10() as i32;
    let places = if written_places >= 8 {
        written_places
    } else {
        places_of_15_digits
    };

    let printing_error = 10_f64.powi(-places) / 2.0;
    let float_error = days.next_up() - days;
    ((printing_error + float_error) * MILLIS_PER_DAY).max(0.001)
}

/// The message for a count of days that is not a whole number of milliseconds.
pub const TOO_FINE: &str = "is finer than the millisecond to which a count of days is exact";

/// Fails unless the moment lies in the years 0 to 9999. `None` stands for a sum that overflowed.
fn require_four_digit_year(
    moment: Option<NaiveDateTime>,
) -> Result<NaiveDateTime, ConversionError> {
    match moment {
        Some(moment) if (0..=9999).contains(&moment.year()) => Ok(moment),
        _ => Err(OUT_OF_RANGE.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_epoch_counts_from_its_own_day() {
        for (epoch, count, unit, moment) in [
            (Epoch::Sas, "23406", EpochUnit::Days, "2024-01-31 00:00:00"),
            (Epoch::Sas, "-1", EpochUnit::Seconds, "1959-12-31 23:59:59"),
            (
                Epoch::Excel,
                "45322.4166666667",
                EpochUnit::Days,
                "2024-01-31 10:00:00",
            ),
            (
                Epoch::Excel1904,
                "43860.75",
                EpochUnit::Days,
                "2024-01-31 18:00:00",
            ),
            (
                Epoch::Unix,
                "1500.5",
                EpochUnit::Milliseconds,
                "1970-01-01 00:00:01.500500",
            ),
        ] {
            assert_eq!(epoch.moment(count, unit).unwrap().to_string(), moment);
        }
    }

    #[test]
    fn no_count_is_rounded_or_wrapped() {
        for count in [
            "45322.99999999999",
            "45322.41666809556",
            "45322.4167001",
            "60",
            "1e300",
            "3000000",
        ] {
            assert!(
                Epoch::Excel.moment(count, EpochUnit::Days).is_err(),
                "{count}"
            );
        }
        assert!(
            Epoch::Unix
                .moment("1706695200000", EpochUnit::Seconds)
                .is_err()
        );
    }

    #[test]
    fn every_millisecond_survives_as_writers_print_it() {
        for step in 0..20_000_i64 {
            let millis = step * 4319 + step % 7;
            for day in [61.0, 45_322.0, 2_958_465.0] {
                let days: f64 = day + millis as f64 / MILLIS_PER_DAY;
                for digits in [14, 15, 16] {
                    let printed: f64 = format!("{days:.digits$e}").parse().unwrap();
                    assert_eq!(millis_of_day(printed, false), Ok(millis), "{printed}");
                }
            }
        }
    }
}
