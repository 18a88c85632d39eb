//! Compares how a column's values are distributed with how they were in earlier deliveries.
//!
//! Feeds vary by season and by weekday. So a delivery is compared with the earlier one that it is
//! most like, and is reported only if it is much further from that than the earlier ones are from
//! each other.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::text;
use icelock_landing::{ColumnProfile, Spread};

/// The fewest values whose distribution says anything.
const ENOUGH_VALUES: u64 = 50;

/// The least distance that is reported, if earlier deliveries show how much the feed varies.
const LEAST_DISTANCE: f64 = 0.04;

/// The least distance that is reported if there is only one earlier delivery.
const LEAST_DISTANCE_FROM_ONE: f64 = 0.2;

/// The least share of rows with unheard-of values that is reported.
const LEAST_UNKNOWN_SHARE: f64 = 0.05;

/// Two samples of one distribution exceed this many standard units about once in 10,000 times.
const CHANCE: f64 = 2.2;

/// One column of the earlier deliveries, and how much it has varied among them.
pub(super) struct UsualDistribution {
    kind: String,
    earlier: Vec<Distribution>,
    /// The furthest that one of them is from the nearest other, if there are several.
    distance: Option<f64>,
    /// The largest share of rows that one of them has with values that no other has.
    unknown_share: f64,
}

enum Distribution {
    Numbers(Spread),
    /// The number of rows that have each code.
    Codes(BTreeMap<String, u64>),
}

impl UsualDistribution {
    /// Returns `None` if the earlier deliveries say nothing about the next. That is so for a column
    /// which has one value in each, such as the month, or which counts on from one to the next.
    pub(super) fn of(columns: &[&ColumnProfile]) -> Option<Self> {
        let kind = columns.last()?.kind.clone();
        let same_kind = columns.iter().filter(|column| column.kind == kind);
        let earlier = Vec::from_iter(same_kind.filter_map(|column| Distribution::of(column)));
        if earlier.iter().all(Distribution::is_constant) {
            return None;
        }

        let mut usual = Self {
            kind,
            earlier: Vec::new(),
            distance: None,
            unknown_share: 0.0,
        };
        for (position, own) in earlier.iter().enumerate().filter(|_| earlier.len() > 1) {
            let others = || earlier[..position].iter().chain(&earlier[position + 1..]);
            usual.distance = Some(
                own.distance_to_nearest(others())
                    .max(usual.distance.unwrap_or(0.0)),
            );
            usual.unknown_share = usual
                .unknown_share
                .max(own.share_unknown_to(others()).unwrap_or(0.0));
        }
        Some(Self { earlier, ..usual })
    }

    /// Says how a delivery's column differs, if it does by more than is usual.
    pub(super) fn drift(&self, column: &ColumnProfile) -> Option<String> {
        let own = Distribution::of(column).filter(|_| column.kind == self.kind)?;
        let name = &column.name;
        if let (Distribution::Numbers(own), Some(Distribution::Numbers(last))) =
            (&own, self.earlier.last())
            && own.continues(last)
        {
            return None;
        }

        // A change of unit in some of the rows hardly moves a wide distribution, but it brings
        // values that the feed has never had.
        let by_chance = self
            .earlier
            .iter()
            .map(Distribution::share_of_single_values)
            .fold(1.0, f64::min);
        let usual_share = self.unknown_share.max(by_chance);
        let noise = CHANCE / (own.rows() as f64).sqrt();
        if let Some(share) = own.share_unknown_to(self.earlier.iter())
            && share > LEAST_UNKNOWN_SHARE.max(noise) + 2.0 * usual_share
        {
            return Some(format!(
                "{name} has values in {:.0}% of rows that the earlier deliveries lack, and \
                 usually in {:.0}%",
                share * 100.0,
                usual_share * 100.0
            ));
        }

        let distance = own.distance_to_nearest(self.earlier.iter());
        let fewest_rows = self.earlier.iter().map(Distribution::rows).min()?;
        let noise = CHANCE * (1.0 / own.rows() as f64 + 1.0 / fewest_rows as f64).sqrt();
        let limit = self.distance.map_or(LEAST_DISTANCE_FROM_ONE, |usual| {
            LEAST_DISTANCE.max(2.5 * usual)
        });
        if distance <= limit.max(noise) {
            return None;
        }
        let usually = text::or_blank(
            self.distance
                .map(|usual| format!(", and usually up to {:.0}% have", usual * 100.0)),
        );
        Some(format!(
            "{name} is distributed differently: at least {:.0}% of rows have shifted{usually}",
            distance * 100.0
        ))
    }
}

impl Distribution {
    fn of(column: &ColumnProfile) -> Option<Self> {
        let distribution = match (&column.spread, &column.values) {
            (Some(spread), _) => Self::Numbers(spread.clone()),
            (None, Some(counts)) if column.bins.is_empty() => Self::Codes(counts.clone()),
            (None, _) => return None,
        };
        Some(distribution).filter(|distribution| distribution.rows() >= ENOUGH_VALUES)
    }

    fn rows(&self) -> u64 {
        match self {
            Self::Numbers(spread) => spread.rows(),
            Self::Codes(counts) => counts.values().sum(),
        }
    }

    fn is_constant(&self) -> bool {
        match self {
            Self::Numbers(spread) => spread.is_constant(),
            Self::Codes(counts) => counts.len() == 1,
        }
    }

    fn share_of_single_values(&self) -> f64 {
        match self {
            Self::Numbers(spread) => spread.share_of_single_values(),
            Self::Codes(_) => 0.0,
        }
    }

    /// New codes are reported by name, so this is only for numbers.
    fn share_unknown_to<'a>(&self, others: impl Iterator<Item = &'a Self>) -> Option<f64> {
        let others: Option<Vec<&Spread>> = others.map(Self::numbers).collect();
        self.numbers()?.share_unknown_to(&others?)
    }

    fn numbers(&self) -> Option<&Spread> {
        match self {
            Self::Numbers(spread) => Some(spread),
            Self::Codes(_) => None,
        }
    }

    fn distance_to_nearest<'a>(&self, others: impl Iterator<Item = &'a Self>) -> f64 {
        others.map(|other| self.distance(other)).fold(1.0, f64::min)
    }

    /// Returns the least share of rows that would have to change to make the two alike. For
    /// numbers, that is the Kolmogorov-Smirnov distance, and for codes the total variation.
    fn distance(&self, other: &Self) -> f64 {
        match (self, other) {
            (Self::Numbers(own), Self::Numbers(theirs)) => own.distance(theirs),
            (Self::Codes(own), Self::Codes(theirs)) => {
                let share = |counts: &BTreeMap<String, u64>, rows: u64, code| {
                    counts
                        .get(code)
                        .map_or(0.0, |count| *count as f64 / rows as f64)
                };
                let codes = BTreeSet::from_iter(own.keys().chain(theirs.keys()));
                codes
                    .into_iter()
                    .map(|code| {
                        (share(own, self.rows(), code) - share(theirs, other.rows(), code)).abs()
                    })
                    .sum::<f64>()
                    / 2.0
            }
            _ => 1.0,
        }
    }
}
