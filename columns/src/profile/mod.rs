//! What a delivery's columns look like, for its reviewers. Profiles can be added up, so that many
//! deliveries can be read as one.

mod profiler;
mod sketch;
mod spread;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::profiler::Profiler;
use self::sketch::Sketch;
pub use self::spread::Spread;

/// The largest number of distinct values that are counted one by one.
const MAX_COUNTED_VALUES: usize = 40;
const BINS: usize = 16;
const SAMPLE_ROWS: usize = 10;

/// A summary of a delivery's rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Profile {
    pub rows: u64,
    pub columns: Vec<ColumnProfile>,
    /// A few rows from across the delivery, with a value or a null for each column.
    pub sample: Vec<Vec<Option<String>>>,
}

/// A summary of one column's values.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct ColumnProfile {
    pub name: String,
    /// The name of the column's type.
    pub kind: String,
    pub nulls: u64,
    /// The lowest and the highest value.
    pub range: Option<[Bound; 2]>,
    /// How often each value occurs, or `None` if there are too many distinct values.
    pub values: Option<BTreeMap<String, u64>>,
    /// The approximate number of values in each equal part of the range. Only numbers and times
    /// have bins.
    pub bins: Vec<u64>,
    /// How the values of one delivery are distributed. Only numbers have this, and a sum of
    /// profiles does not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spread: Option<Spread>,
    sketch: Sketch,
}

/// One end of a column's range.
#[derive(Debug, Clone, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Bound {
    /// The value in the column's own unit, if it is a number or a time.
    pub number: Option<f64>,
    pub text: String,
}

impl Profile {
    /// Adds up several profiles. Their columns are matched by name.
    pub fn sum(parts: &[Self]) -> Self {
        let mut sum = Self {
            rows: parts.iter().map(|part| part.rows).sum(),
            ..Self::default()
        };
        let all_columns = || parts.iter().flat_map(|part| &part.columns);
        for column in all_columns() {
            match sum
                .columns
                .iter_mut()
                .find(|total| total.name == column.name)
            {
                Some(total) => total.merge(column),
                None => sum.columns.push(column.clone()),
            }
        }

        // The bins are filled only once, over the final range. If they were filled again at each
        // step, the values of a serial number would pile up in the last bin.
        if parts.len() > 1 {
            for total in &mut sum.columns {
                let name = total.name.clone();
                let same_columns = all_columns().filter(|column| column.name == name);
                total.fill_bins(same_columns.flat_map(ColumnProfile::weighted_bins));
            }
        }

        // The sample is spread over the parts, and over the places within a part.
        let rows: Vec<_> = parts
            .iter()
            .filter(|part| part.has_columns_of(&sum))
            .flat_map(|part| &part.sample)
            .collect();
        let sample_size = SAMPLE_ROWS.min(rows.len());
        for index in 0..sample_size {
            let start = index * rows.len() / sample_size;
            let offset = index % (rows.len() / sample_size);
            sum.sample.push(rows[start + offset].clone());
        }
        sum
    }

    /// Returns whether `other` could describe the same rows, perhaps with more columns. Ranges and
    /// bins are not compared, because they can depend on where batches end.
    pub fn is_matched_by(&self, other: &Self) -> bool {
        if self.rows != other.rows {
            return false;
        }

        for (position, column) in self.columns.iter().enumerate() {
            let Some(other_position) = other
                .columns
                .iter()
                .position(|other| other.name == column.name)
            else {
                return false;
            };
            let sample = self.sample.iter().map(|row| row.get(position));
            let other_sample = other.sample.iter().map(|row| row.get(other_position));
            if !column.has_counts_of(&other.columns[other_position]) || !sample.eq(other_sample) {
                return false;
            }
        }
        true
    }

    /// Returns whether both profiles have the same columns in the same order.
    fn has_columns_of(&self, other: &Self) -> bool {
        let names = self.columns.iter().map(|column| &column.name);
        let other_names = other.columns.iter().map(|column| &column.name);
        names.eq(other_names)
    }
}

impl ColumnProfile {
    /// Returns a profile that has this column's name and type, and says nothing about its values.
    pub fn blank(&self) -> Self {
        Self {
            name: self.name.clone(),
            kind: self.kind.clone(),
            ..Self::default()
        }
    }

    /// Returns the number of distinct values among `rows` rows. It is exact if `values` is set, and
    /// otherwise within about 7%.
    pub fn distinct(&self, rows: u64) -> u64 {
        match &self.values {
            Some(values) => values.len() as u64,
            None => self.sketch.estimate().min(rows.saturating_sub(self.nulls)),
        }
    }

    fn has_counts_of(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.nulls == other.nulls
            && self.values == other.values
            && self.sketch == other.sketch
    }

    /// Adds everything from `other` except its bins.
    fn merge(&mut self, other: &Self) {
        self.nulls += other.nulls;
        self.spread = None;
        self.sketch.merge(&other.sketch);

        if let Some([other_low, other_high]) = &other.range {
            let [low, high] = self
                .range
                .get_or_insert_with(|| [other_low.clone(), other_high.clone()]);
            if *other_low < *low {
                *low = other_low.clone();
            }
            if *other_high > *high {
                *high = other_high.clone();
            }
        }

        // The counts are kept only if both sides have them, and there are still few enough values.
        if let Some(mut counts) = self.values.take()
            && let Some(other_counts) = &other.values
        {
            for (value, count) in other_counts {
                *counts.entry(value.clone()).or_default() += count;
            }
            if counts.len() <= MAX_COUNTED_VALUES {
                self.values = Some(counts);
            }
        }
    }

    /// Returns the lowest and the highest value, if the column holds numbers or times.
    fn numeric_range(&self) -> Option<(f64, f64)> {
        let [low, high] = self.range.as_ref()?;
        Some((low.number?, high.number?))
    }

    /// Returns the middle and the count of each bin.
    fn weighted_bins(&self) -> Vec<(f64, f64)> {
        let Some((low, high)) = self.numeric_range() else {
            return Vec::new();
        };
        let middle = |bin: usize| low + (high - low) * (bin as f64 + 0.5) / BINS as f64;
        self.bins
            .iter()
            .enumerate()
            .map(|(bin, count)| (middle(bin), *count as f64))
            .collect()
    }

    /// Sets the bins from pairs of a number and its weight.
    fn fill_bins(&mut self, weighted: impl IntoIterator<Item = (f64, f64)>) {
        let Some((low, high)) = self.numeric_range() else {
            return;
        };

        let mut bins = [0.0_f64; BINS];
        for (number, weight) in weighted {
            let bin = ((number - low) / (high - low) * BINS as f64) as usize;
            bins[bin.min(BINS - 1)] += weight;
        }
        self.bins = bins.map(|count| count.round() as u64).into();
    }
}
