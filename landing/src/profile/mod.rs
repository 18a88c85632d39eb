//! What a delivery's columns look like, for its reviewers. Profiles can be added up, so that many are read as one.

mod gather;
mod sketch;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::gather::Profiler;
use self::sketch::Sketch;

/// Up to so many distinct values are counted one by one.
const MOST_VALUES: usize = 40;
const BINS: usize = 16;
const SAMPLE_ROWS: usize = 10;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Profile {
    pub rows: u64,
    pub columns: Vec<ColumnProfile>,
    pub sample: Vec<Vec<Option<String>>>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ColumnProfile {
    pub name: String,
    pub kind: String,
    pub nulls: u64,
    pub range: Option<[Bound; 2]>,
    /// `None` if there are too many.
    pub values: Option<BTreeMap<String, u64>>,
    /// For numbers and times: about how many values lie in each equal part of the range.
    pub bins: Vec<u64>,
    sketch: Sketch,
}

#[derive(Debug, Clone, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Bound {
    /// For numbers and times, in the column's own unit.
    pub number: Option<f64>,
    pub text: String,
}

impl Profile {
    /// Columns are matched by name.
    pub fn sum(parts: &[Self]) -> Self {
        let mut sum = Self { rows: parts.iter().map(|part| part.rows).sum(), ..Self::default() };
        let all_columns = || parts.iter().flat_map(|part| &part.columns);
        for column in all_columns() {
            match sum.columns.iter_mut().find(|own| own.name == column.name) {
                Some(own) => own.add(column),
                None => sum.columns.push(column.clone()),
            }
        }
        // Only over the final range: binned again at each step, the values of a serial number pile up in the last bin.
        for own in sum.columns.iter_mut().filter(|_| parts.len() > 1) {
            let name = own.name.clone();
            own.fill_bins(all_columns().filter(|column| column.name == name).flat_map(ColumnProfile::weighted_bins));
        }
        let is_alike = |part: &&Self| {
            sum.columns.iter().map(|column| &column.name).eq(part.columns.iter().map(|column| &column.name))
        };
        let rows = Vec::from_iter(parts.iter().filter(is_alike).flat_map(|part| &part.sample));
        let wanted = SAMPLE_ROWS.min(rows.len());
        // Spread over the parts, and over the places within a part.
        sum.sample = (0..wanted).map(|n| rows[n * rows.len() / wanted + n % (rows.len() / wanted)].clone()).collect();
        sum
    }

    /// Whether `other` could be of the same rows, perhaps with more columns. Ranges and bins are left out, because they
    /// can depend on where batches end.
    pub(crate) fn is_matched_by(&self, other: &Self) -> bool {
        let has_match = |(place, column): (usize, &ColumnProfile)| {
            let Some(other_place) = other.columns.iter().position(|other| other.name == column.name) else {
                return false;
            };
            let own_sample = self.sample.iter().map(|row| row.get(place));
            let other_sample = other.sample.iter().map(|row| row.get(other_place));
            column.has_counts_of(&other.columns[other_place]) && own_sample.eq(other_sample)
        };
        self.rows == other.rows && self.columns.iter().enumerate().all(has_match)
    }
}

impl ColumnProfile {
    /// With its name and its type, and nothing about its values.
    pub fn blank(&self) -> Self {
        Self { name: self.name.clone(), kind: self.kind.clone(), ..Self::default() }
    }

    fn has_counts_of(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.nulls == other.nulls
            && self.values == other.values
            && self.sketch == other.sketch
    }

    /// Exact if `values` is set, and otherwise within about 7%.
    pub fn distinct(&self, rows: u64) -> u64 {
        self.values
            .as_ref()
            .map_or(self.sketch.estimate().min(rows.saturating_sub(self.nulls)), |values| values.len() as u64)
    }

    fn add(&mut self, other: &Self) {
        self.nulls += other.nulls;
        self.sketch.add(&other.sketch);
        self.range = match (self.range.take(), other.range.clone()) {
            (Some([low, high]), Some([lower, higher])) => {
                Some([if lower < low { lower } else { low }, if higher > high { higher } else { high }])
            }
            (own, theirs) => own.or(theirs),
        };
        self.values = self.values.take().zip(other.values.as_ref()).map(|(mut own, theirs)| {
            theirs.iter().for_each(|(value, count)| *own.entry(value.clone()).or_default() += count);
            own
        });
        self.values.take_if(|values| values.len() > MOST_VALUES);
    }

    fn span(&self) -> Option<(f64, f64)> {
        self.range.as_ref().and_then(|[low, high]| low.number.zip(high.number))
    }

    /// Each bin's middle, and its count.
    fn weighted_bins(&self) -> Vec<(f64, f64)> {
        let Some((low, high)) = self.span() else { return Vec::new() };
        self.bins
            .iter()
            .zip(0..)
            .map(|(count, bin)| (low + (high - low) * (f64::from(bin) + 0.5) / BINS as f64, *count as f64))
            .collect()
    }

    fn fill_bins(&mut self, weighted: impl IntoIterator<Item = (f64, f64)>) {
        let Some((low, high)) = self.span() else { return };
        let mut bins = [0.0; BINS];
        for (number, weight) in weighted {
            bins[(((number - low) / (high - low) * BINS as f64) as usize).min(BINS - 1)] += weight;
        }
        self.bins = bins.map(|count| count.round() as u64).into();
    }
}
