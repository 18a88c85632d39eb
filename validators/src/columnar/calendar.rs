//! Writers that count days in the Julian calendar before October 1582, as Java's old date classes do.

use chrono::{Datelike, NaiveDate};
use icelock_contracts::Misfit;

/// 15 October 1582, in days since 1970.
const FIRST_GREGORIAN_DAY: i128 = -141_427;
/// Before 1900, such writers also use offsets that depend on their Java and their time zone.
pub const FIRST_SURE_DAY: i128 = -25_567;
const DAYS_BEFORE_1970: i32 = 719_163;
const JULIAN_DAY_OF_1970: i128 = 2_440_588;
const REWRITE: &str = "have it written with Spark's rebase modes set to CORRECTED";

/// For each way of storing a time: the file's writer uses the old calendar for it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Calendar {
    pub is_legacy: bool,
    pub is_legacy_in_int96: bool,
}

impl Calendar {
    /// `stated` looks a key up in the file's metadata.
    pub fn of_writer<'a>(stated: impl Fn(&str) -> Option<&'a str>) -> Self {
        let has = |key: &str| stated(key).is_some();
        let version = stated("org.apache.spark.version").map(|version| {
            let mut numbers = version.split('.').map(|number| number.parse::<u32>().unwrap_or(0));
            (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
        });
        // Spark has named its version since 2.4, and changed its calendar in 3.0, but for INT96 in 3.1.
        let version = version.or(has("org.apache.spark.sql.parquet.row.metadata").then_some((2, 0)));
        let is_old_hive = [stated("writer.date.proleptic"), stated("writer.proleptic")].contains(&Some("false"));
        Self {
            is_legacy: is_old_hive
                || has("org.apache.spark.legacyDateTime")
                || version.is_some_and(|version| version < (3, 0)),
            is_legacy_in_int96: is_old_hive
                || has("org.apache.spark.legacyINT96")
                || version.is_some_and(|version| version < (3, 1)),
        }
    }
}

/// The day that has, in the Gregorian calendar, the date that the writer meant.
pub fn rebased_day(day: i128) -> Result<i128, Misfit> {
    if day >= FIRST_GREGORIAN_DAY {
        return Ok(day);
    }
    // Julian years come in fours of 1,461 days. These are counted from 1 March, 4801 BC, so a leap day comes last.
    let days = day + JULIAN_DAY_OF_1970 + 32_082;
    let years = (4 * days + 3).div_euclid(1461);
    let in_year = days - (1461 * years).div_euclid(4);
    let months = (5 * in_year + 2) / 153;
    let (year, month) = (years - 4800 + months / 10, months + 3 - 12 * (months / 10));
    let year = i32::try_from(year).ok().filter(|year| *year >= 0).ok_or("lies outside the years 0 to 9999")?;
    let date = NaiveDate::from_ymd_opt(year, month as u32, (in_year - (153 * months + 2) / 5 + 1) as u32);
    let date = date.ok_or_else(|| format!("stands for a 29 February that only the Julian calendar has: {REWRITE}"))?;
    Ok((date.num_days_from_ce() - DAYS_BEFORE_1970).into())
}

pub fn unsure_timestamp() -> Misfit {
    format!("lies before 1900 in Spark's legacy calendar, where its meaning depends on the writer: {REWRITE}").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_julian_date_keeps_its_name() {
        // The first of each pair is what Java's GregorianCalendar counts for 0001-01-01, 1500-01-01 and 1582-10-04.
        for (stored, meant) in [(-719_164, -719_162), (-171_655, -171_664), (-141_428, -141_438), (-141_427, -141_427)]
        {
            assert_eq!(rebased_day(stored), Ok(meant));
        }
        assert!(rebased_day(-171_655 + 59).unwrap_err().contains("29 February"));
    }
}
