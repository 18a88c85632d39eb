//! The stretch of the calendar that one run of a saved report covers.

use std::fmt;

use chrono::{Datelike, Days, Months, NaiveDate};
use icelock_base::{Error, Result, text, word_enum};

word_enum! {
    /// The length of a report's periods.
    PeriodLength { Day = "day", Week = "week", Month = "month", Quarter = "quarter", Year = "year" }
}

/// One day, ISO week, month, quarter or year.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Period {
    length: PeriodLength,
    first_day: NaiveDate,
}

impl Period {
    pub fn containing(length: PeriodLength, day: NaiveDate) -> Self {
        let first_of_month = day - Days::new(day.day0().into());
        let first_day = match length {
            PeriodLength::Day => day,
            PeriodLength::Week => day - Days::new(day.weekday().num_days_from_monday().into()),
            PeriodLength::Month => first_of_month,
            PeriodLength::Quarter => first_of_month - Months::new(day.month0() % 3),
            PeriodLength::Year => first_of_month - Months::new(day.month0()),
        };
        Self { length, first_day }
    }

    /// Reads a period that is written exactly as `Display` writes it.
    pub fn parse(length: PeriodLength, written: &str) -> Result<Self> {
        let written = written.trim();
        let first_day = match length {
            PeriodLength::Day => written.parse().ok(),
            PeriodLength::Week => {
                NaiveDate::parse_from_str(&format!("{written}-1"), "%G-W%V-%u").ok()
            }
            PeriodLength::Month => format!("{written}-01").parse().ok(),
            PeriodLength::Quarter => first_day_of_quarter(written),
            PeriodLength::Year => format!("{written}-01-01").parse().ok(),
        };
        let period = first_day
            .filter(|day| (1000..=9998).contains(&day.year()))
            .map(|day| Self::containing(length, day));
        period
            .filter(|period| period.to_string() == written)
            .ok_or_else(|| {
                let example =
                    Self::containing(length, icelock_base::clock::now().date_naive()).previous();
                Error::invalid(format!("{:?} is not a {length}", text::clipped(written)))
                    .hint(format!("write it like {example}"))
                    .in_field("period")
            })
    }

    pub fn first_day(self) -> NaiveDate {
        self.first_day
    }

    pub fn last_day(self) -> NaiveDate {
        let next_first_day = match self.length {
            PeriodLength::Day => self.first_day + Days::new(1),
            PeriodLength::Week => self.first_day + Days::new(7),
            PeriodLength::Month => self.first_day + Months::new(1),
            PeriodLength::Quarter => self.first_day + Months::new(3),
            PeriodLength::Year => self.first_day + Months::new(12),
        };
        next_first_day - Days::new(1)
    }

    pub fn previous(self) -> Self {
        Self::containing(self.length, self.first_day - Days::new(1))
    }

    /// Replaces each placeholder in a filter, such as `{year}`, by its value for this period.
    pub(crate) fn fill(self, template: &str) -> Result<String> {
        let week = self.first_day.iso_week();
        let year = if self.length == PeriodLength::Week {
            week.year()
        } else {
            self.first_day.year()
        };
        let values = [
            ("{period}", self.to_string()),
            ("{year}", year.to_string()),
            ("{quarter}", self.first_day.quarter().to_string()),
            ("{month}", self.first_day.month().to_string()),
            ("{week}", week.week().to_string()),
            ("{first_day}", self.first_day.to_string()),
            ("{last_day}", self.last_day().to_string()),
        ];
        let mut filled = template.to_owned();
        for (placeholder, value) in &values {
            filled = filled.replace(placeholder, value);
        }
        if filled.contains(['{', '}']) {
            let known = text::list(values.iter().map(|(placeholder, _)| placeholder));
            return Err(
                Error::invalid(format!("{template:?} has an unknown placeholder"))
                    .hint(format!("choose from: {known}")),
            );
        }
        Ok(filled)
    }
}

fn first_day_of_quarter(written: &str) -> Option<NaiveDate> {
    let (year, quarter) = written.split_once("-Q")?;
    let quarter = u32::from(quarter.parse::<u8>().ok()?);
    NaiveDate::from_ymd_opt(year.parse().ok()?, (quarter * 3).checked_sub(2)?, 1)
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pattern = match self.length {
            PeriodLength::Day => "%Y-%m-%d",
            PeriodLength::Week => "%G-W%V",
            PeriodLength::Month => "%Y-%m",
            PeriodLength::Quarter => "%Y-Q%q",
            PeriodLength::Year => "%Y",
        };
        self.first_day.format(pattern).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_has_its_days_and_its_predecessor() {
        for (length, written, days, previous) in [
            (
                PeriodLength::Day,
                "2024-03-01",
                "2024-03-01 2024-03-01",
                "2024-02-29",
            ),
            (
                PeriodLength::Week,
                "2026-W01",
                "2025-12-29 2026-01-04",
                "2025-W52",
            ),
            (
                PeriodLength::Month,
                "2024-02",
                "2024-02-01 2024-02-29",
                "2024-01",
            ),
            (
                PeriodLength::Quarter,
                "2026-Q1",
                "2026-01-01 2026-03-31",
                "2025-Q4",
            ),
            (PeriodLength::Year, "2026", "2026-01-01 2026-12-31", "2025"),
        ] {
            let period = Period::parse(length, written).unwrap();
            assert_eq!(period.fill("{first_day} {last_day}").unwrap(), days);
            assert_eq!(period.previous().to_string(), previous);
        }
    }

    #[test]
    fn any_other_spelling_is_refused() {
        for written in [
            "2026-3",
            "2026-13",
            "26-03",
            "2026-03-01",
            "2026-Q0",
            "2026-Q5",
            "+262142-12",
            "",
        ] {
            assert!(
                Period::parse(PeriodLength::Month, written).is_err(),
                "{written}"
            );
            assert!(
                Period::parse(PeriodLength::Quarter, written).is_err(),
                "{written}"
            );
        }
    }
}
