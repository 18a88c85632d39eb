//! A feed's `max_rejected_rows`.

use std::fmt;

use icelock_base::{Error, MAX_REJECTED_ROWS, Result, text};

/// How many of a delivery's rows may be set aside for breaking a constraint.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RejectionLimit {
    /// This many rows, in all the delivery's tables together.
    Rows(u64),
    /// This share of the rows of each table.
    Percent(f64),
}

impl RejectionLimit {
    pub const NONE: Self = Self::Rows(0);

    pub(super) fn parse(written: &toml::Value) -> Result<Self> {
        let limit = match written {
            toml::Value::Integer(rows) => u64::try_from(*rows).ok().map(Self::Rows),
            toml::Value::String(text) => match text.trim().strip_suffix('%') {
                Some(number) => number.trim().parse().ok().map(Self::Percent),
                None => text.trim().parse().ok().map(Self::Rows),
            },
            _ => None,
        };
        match limit {
            Some(Self::Percent(0.0)) => Ok(Self::NONE),
            Some(Self::Percent(share)) if share > 0.0 && share < 100.0 => Ok(Self::Percent(share)),
            Some(Self::Rows(rows)) if rows <= MAX_REJECTED_ROWS => Ok(Self::Rows(rows)),
            _ => Err(
                Error::invalid(format!("{written} cannot be `max_rejected_rows`")).hint(format!(
                    "write a number of rows up to {MAX_REJECTED_ROWS}, or a share under 100% like \
                 \"0.1%\""
                )),
            ),
        }
    }

    /// Returns whether the limit allows these rejections. Each pair has a table's rejected rows and
    /// its delivered rows.
    pub fn allows(self, tables: &[(u64, u64)]) -> bool {
        let total: u64 = tables.iter().map(|(rejected, _)| rejected).sum();
        match self {
            Self::Rows(most) => total <= most,
            Self::Percent(share) => {
                // The margin keeps 3 of 1,000 within 0.3%, which has no exact binary form.
                let is_within = |(rejected, delivered): &(u64, u64)| {
                    *rejected as f64 * 100.0 <= share * *delivered as f64 + 1e-6
                };
                total <= MAX_REJECTED_ROWS && tables.iter().all(is_within)
            }
        }
    }

    /// Returns whether this limit allows more than `other` for a delivery of some size.
    pub fn exceeds(self, other: Self) -> bool {
        match (self, other) {
            (Self::Rows(rows), Self::Rows(others)) => rows > others,
            (Self::Percent(share), Self::Percent(others)) => share > others,
            (Self::Rows(_), Self::Percent(_)) | (Self::Percent(_), Self::Rows(_)) => {
                self != Self::NONE
            }
        }
    }
}

impl fmt::Display for RejectionLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rows(rows) => f.write_str(&text::counted(*rows, "row")),
            Self::Percent(share) => write!(f, "{share}% of a table's rows"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::RejectionLimit::{Percent, Rows};

    #[test]
    fn a_count_is_for_the_delivery_and_a_share_is_for_each_table() {
        assert!(Rows(3).allows(&[(2, 10), (1, 10)]));
        assert!(!Rows(3).allows(&[(2, 10), (2, 10)]));
        assert!(Percent(0.3).allows(&[(3, 1000)]));
        assert!(!Percent(0.3).allows(&[(4, 1000)]));
        assert!(!Percent(1.0).allows(&[(0, 300_000), (1, 16)]));
    }
}
