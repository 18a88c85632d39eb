//! Handles files whose writers count days in the Julian calendar before October 1582, as Java's old
//! date classes do. Spark calls this the legacy calendar.

use chrono::{Datelike, NaiveDate};
use icelock_contracts::ConversionError;

/// 15 October 1582, in days since 1970.
const FIRST_GREGORIAN_DAY: i128 = -141_427;
/// 1 January 1900, in days since 1970. Before it, such writers also use offsets that depend on
/// their version of Java and on their time zone.
pub const FIRST_UNAMBIGUOUS_DAY: i128 = -25_567;
const DAYS_BEFORE_1970: i32 = 719_163;
const JULIAN_DAY_OF_1970: i128 = 2_440_588;
const REWRITE: &str = "have it written with Spark's rebase modes set to CORRECTED";

/// Says whether a file's writer uses the legacy calendar, which can differ between the ways of
/// storing a time.
#[derive(Debug, Clone, Copy, Default)]
pub struct Calendar {
    /// Whether dates, and timestamps other than INT96, are in the legacy calendar.
    pub is_legacy: bool,
    pub is_legacy_in_int96: bool,
}

impl Calendar {
    /// Works out the calendar from the file's metadata, in which `lookup` finds the value of a key.
    pub fn of_writer<'a>(lookup: impl Fn(&str) -> Option<&'a str>) -> Self {
        let has_key = |key: &str| lookup(key).is_some();

        // Spark has named its version since 2.4. It changed its calendar in 3.0, but for INT96 only
        // in 3.1.
        let spark_version = match lookup("org.apache.spark.version") {
            Some(version) => Some(major_and_minor(version)),
            None if has_key("org.apache.spark.sql.parquet.row.metadata") => Some((2, 0)),
            None => None,
        };
        let is_old_hive = lookup("writer.date.proleptic") == Some("false")
            || lookup("writer.proleptic") == Some("false");

        Self {
            is_legacy: is_old_hive
                || has_key("org.apache.spark.legacyDateTime")
                || spark_version.is_some_and(|version| version < (3, 0)),
            is_legacy_in_int96: is_old_hive
                || has_key("org.apache.spark.legacyINT96")
                || spark_version.is_some_and(|version| version < (3, 1)),
        }
    }
}

/// Parses the first two numbers of a version. A number that is missing or malformed counts as 0.
fn major_and_minor(version: &str) -> (u32, u32) {
    let mut numbers = version
        .split('.')
        .map(|number| number.parse::<u32>().unwrap_or(0));
    let major = numbers.next().unwrap_or(0);
    let minor = numbers.next().unwrap_or(0);
    (major, minor)
}

/// Returns the day that has, in the Gregorian calendar, the date that the writer meant. Both days
/// count from 1970.
pub fn rebased_day(day: i128) -> Result<i128, ConversionError> {
    if day >= FIRST_GREGORIAN_DAY {
        return Ok(day);
    }

    // Julian years come in fours of 1,461 days. These are counted from 1 March, 4801 BC, so a leap
    // day comes last.
    let days = day + JULIAN_DAY_OF_1970 + 32_082;
    let years = (4 * days + 3).div_euclid(1461);
    let days_since_march = days - (1461 * years).div_euclid(4);
    let months_since_march = (5 * days_since_march + 2) / 153;

    let year = years - 4800 + months_since_march / 10;
    let month = months_since_march + 3 - 12 * (months_since_march / 10);
    let day_of_month = days_since_march - (153 * months_since_march + 2) / 5 + 1;

    let Ok(year @ 0..) = i32::try_from(year) else {
        return Err("lies outside the years 0 to 9999".into());
    };
    let Some(date) = NaiveDate::from_ymd_opt(year, month as u32, day_of_month as u32) else {
        return Err(format!(
            "stands for a 29 February that only the Julian calendar has: {REWRITE}"
        )
        .into());
    };
    Ok((date.num_days_from_ce() - DAYS_BEFORE_1970).into())
}

/// Returns the misfit for a legacy timestamp before [`FIRST_UNAMBIGUOUS_DAY`].
pub fn ambiguous_timestamp() -> ConversionError {
    format!(
        "lies before 1900 in Spark's legacy calendar, where its meaning depends on the \
         writer: {REWRITE}"
    )
    .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_julian_date_keeps_its_name() {
        // The first of each pair is what Java's GregorianCalendar counts for 0001-01-01, 1500-01-01
        // and 1582-10-04.
        for (stored, meant) in [
            (-719_164, -719_162),
            (-171_655, -171_664),
            (-141_428, -141_438),
            (-141_427, -141_427),
        ] {
            assert_eq!(rebased_day(stored), Ok(meant));
        }
        assert!(
            rebased_day(-171_655 + 59)
                .unwrap_err()
                .contains("29 February")
        );
    }
}
