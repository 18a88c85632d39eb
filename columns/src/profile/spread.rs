//! The distribution of a column's numbers, in a form that is small enough to keep for each
//! delivery.

use serde::{Deserialize, Serialize};

/// The most distinct values that are listed one by one.
const MAX_LISTED: usize = 500;

/// The number of equal shares into which any more are divided.
const QUANTILES: usize = 200;

/// The values in an even draw from a delivery's rows, in ascending order.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Spread {
    /// Each value, with the number of drawn rows that it stands for.
    points: Vec<(f64, u32)>,
    /// Whether every drawn value is listed. Otherwise the points are quantiles.
    is_complete: bool,
}

impl Spread {
    /// Returns `None` if none of the values is finite.
    pub(super) fn of(mut values: Vec<f64>) -> Option<Self> {
        values.retain(|value| value.is_finite());
        values.sort_by(f64::total_cmp);
        let mut points = Vec::from_iter(
            values
                .chunk_by(|a, b| a == b)
                .map(|run| (run[0], run.len() as u32)),
        );
        let is_complete = points.len() <= MAX_LISTED;
        if !is_complete {
            let shares = values.chunks(values.len().div_ceil(QUANTILES));
            points = shares
                .map(|share| (share[share.len() / 2], share.len() as u32))
                .collect();
        }
        if points.is_empty() {
            None
        } else {
            Some(Self {
                points,
                is_complete,
            })
        }
    }

    /// Returns the number of rows that were drawn.
    pub fn rows(&self) -> u64 {
        self.points.iter().map(|(_, rows)| u64::from(*rows)).sum()
    }

    /// Returns the Kolmogorov-Smirnov distance: the most by which the share of the rows up to some
    /// value differs between the two.
    pub fn distance(&self, other: &Self) -> f64 {
        let mut steps = Vec::new();
        for (spread, sign) in [(self, 1.0), (other, -1.0)] {
            let all_rows = spread.rows() as f64;
            steps.extend(
                spread
                    .points
                    .iter()
                    .map(|(value, rows)| (*value, sign * f64::from(*rows) / all_rows)),
            );
        }
        steps.sort_by(|a, b| a.0.total_cmp(&b.0));

        let mut difference = 0.0;
        let mut largest = 0.0_f64;
        for at_one_value in steps.chunk_by(|a, b| a.0 == b.0) {
            difference += at_one_value.iter().map(|(_, share)| share).sum::<f64>();
            largest = largest.max(f64::abs(difference));
        }
        largest
    }

    /// Returns the share of the rows whose value none of the others has, or `None` if any of them
    /// has too many values to tell.
    pub fn share_unknown_to(&self, others: &[&Self]) -> Option<f64> {
        if !self.is_complete || others.iter().any(|other| !other.is_complete) {
            return None;
        }
        let is_known = |value: f64| others.iter().any(|other| other.has(value));
        let unknown: u32 = self
            .points
            .iter()
            .filter(|(value, _)| !is_known(*value))
            .map(|(_, rows)| rows)
            .sum();
        Some(f64::from(unknown) / self.rows() as f64)
    }

    /// Returns the share of the rows whose value occurs only once. That is about the share of rows
    /// that a like delivery would bring with new values (the Good-Turing estimate).
    pub fn share_of_single_values(&self) -> f64 {
        self.points.iter().filter(|(_, rows)| *rows == 1).count() as f64 / self.rows() as f64
    }

    /// Returns whether every drawn row has the same value, as in a column for the month.
    pub fn is_constant(&self) -> bool {
        self.points.len() == 1
    }

    /// Returns whether the values go on from where those of `earlier` ended, at about the same
    /// pace, as serial numbers do.
    pub fn continues(&self, earlier: &Self) -> bool {
        let [low, high] = self.range();
        let [earlier_low, earlier_high] = earlier.range();
        let pace = (earlier_high - earlier_low).max(1.0);
        low >= earlier_high && high - earlier_high <= 10.0 * pace
    }

    fn range(&self) -> [f64; 2] {
        [self.points.first(), self.points.last()]
            .map(|point| point.map_or(0.0, |(value, _)| *value))
    }

    fn has(&self, value: f64) -> bool {
        let position = self.points.partition_point(|(own, _)| *own < value);
        self.points
            .get(position)
            .is_some_and(|(own, _)| *own == value)
    }
}
