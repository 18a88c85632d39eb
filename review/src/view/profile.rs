//! The view of a delivery's profile, which shows each column beside the same column in the feed's
//! earlier deliveries.

use std::collections::BTreeMap;

use icelock_base::{Result, text};
use icelock_exporter::Sheet;
use icelock_landing::{ColumnProfile, Profile};
use icelock_ledger::{RequestId, Session};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::drift::{Baseline, find_column, median, percent};
use crate::Gate;
use crate::sight::{Contents, Sight, VisibleProfile};

const MOST_BARS: usize = 8;
const MOST_DRIFTS: usize = 30;

/// A summary of each column of one or more deliveries, beside the feed's earlier deliveries.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ProfileView {
    pub rows: u64,
    /// The number of the feed's published deliveries with which the profile is compared.
    pub earlier: usize,
    /// The median number of rows in those deliveries.
    pub usual_rows: Option<u64>,
    /// How the profile differs from those deliveries, in words.
    pub drift: Vec<String>,
    pub columns: Vec<ColumnView>,
    pub sample: Sheet,
}

/// A summary of one column. A masked column has only its name and its type.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ColumnView {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub masked: bool,
    pub null_percent: Option<f64>,
    pub distinct: Option<u64>,
    /// Whether `distinct` is an exact count, and not an estimate.
    pub is_exact: bool,
    pub range: Option<[String; 2]>,
    /// One bar for each of the commonest values, or else for each equal part of the range. The
    /// parts have no label.
    pub bars: Vec<Bar>,
    pub usual: Option<Usual>,
}

/// One bar in the chart of a column's values.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Bar {
    pub label: Option<String>,
    pub rows: u64,
}

/// A summary of one column over all the earlier deliveries together.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Usual {
    pub null_percent: f64,
    /// The median number of distinct values in a delivery.
    pub distinct: u64,
    pub is_exact: bool,
    pub range: Option<[String; 2]>,
}

/// Returns the combined profile of `deliveries`, which must be of one feed and sorted oldest first.
pub(super) fn profile_view(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    deliveries: &[Contents<'_>],
) -> Result<ProfileView> {
    let Some(oldest) = deliveries.first() else {
        return Ok(ProfileView::default());
    };
    let baseline = Baseline::read(gate, session, sight, &oldest.request)?;

    let mut profiles = Vec::new();
    for delivery in deliveries {
        profiles.push(delivery.profile(sight, session)?);
    }
    let combined = Profile::sum(&Vec::from_iter(
        profiles.iter().map(|visible| visible.profile.clone()),
    ));

    let mut columns = Vec::new();
    for column in &combined.columns {
        // A sum of profiles is wrong wherever one of them is blank, so a column that is masked once
        // is masked for all.
        let is_masked = baseline.masked.contains(&column.name)
            || profiles
                .iter()
                .any(|visible| visible.masked.contains(&column.name));
        if is_masked {
            columns.push(ColumnView::masked(column));
        } else {
            columns.push(ColumnView::new(column, combined.rows, &baseline));
        }
    }

    let drift = match &profiles[..] {
        [only] => baseline.drift(only),
        _ => drift_by_delivery(&baseline, deliveries, &profiles),
    };
    Ok(ProfileView {
        rows: combined.rows,
        earlier: baseline.profiles.len(),
        usual_rows: baseline.usual_rows,
        drift,
        sample: Sheet {
            columns: columns.iter().map(|column| column.name.clone()).collect(),
            rows: combined.sample,
        },
        columns,
    })
}

impl ColumnView {
    fn new(column: &ColumnProfile, rows: u64, baseline: &Baseline) -> Self {
        // A count of zero in a column that has values means that the values were not counted.
        let distinct = column.distinct(rows);
        let is_counted = distinct > 0 || column.nulls == rows;
        Self {
            name: column.name.clone(),
            kind: column.kind.clone(),
            masked: false,
            null_percent: Some(percent(column.nulls, rows)),
            distinct: if is_counted { Some(distinct) } else { None },
            is_exact: column.values.is_some(),
            range: range(column),
            bars: bars(column),
            usual: Usual::in_baseline(baseline, &column.name),
        }
    }

    fn masked(column: &ColumnProfile) -> Self {
        Self {
            name: column.name.clone(),
            kind: column.kind.clone(),
            masked: true,
            ..Self::default()
        }
    }
}

impl Usual {
    /// Summarises the column of this name in the earlier deliveries. Returns `None` if they do not
    /// have it.
    fn in_baseline(baseline: &Baseline, name: &str) -> Option<Self> {
        let combined = find_column(&baseline.combined, name)?;

        let mut distinct_counts = Vec::new();
        for profile in &baseline.profiles {
            if let Some(column) = find_column(profile, name) {
                distinct_counts.push(column.distinct(profile.rows));
            }
        }

        Some(Self {
            null_percent: percent(combined.nulls, baseline.combined.rows),
            distinct: median(distinct_counts).unwrap_or(0),
            is_exact: combined.values.is_some(),
            range: range(combined),
        })
    }
}

/// Returns a line for each drift, with the deliveries that have it. The drift that the fewest have
/// comes first.
///
/// Each delivery is compared with the baseline on its own, because the sum of many would hide its
/// drift.
fn drift_by_delivery(
    baseline: &Baseline,
    deliveries: &[Contents<'_>],
    profiles: &[VisibleProfile],
) -> Vec<String> {
    let mut deliveries_by_drift = BTreeMap::<String, Vec<RequestId>>::new();
    for (delivery, profile) in deliveries.iter().zip(profiles) {
        for drift in baseline.drift(profile) {
            deliveries_by_drift
                .entry(drift)
                .or_default()
                .push(delivery.request.id);
        }
    }

    let mut drifts = Vec::from_iter(deliveries_by_drift);
    drifts.sort_by_key(|(_, ids)| (ids.len(), ids.first().copied()));
    let left_out = drifts.len().saturating_sub(MOST_DRIFTS);
    drifts.truncate(MOST_DRIFTS);

    let mut lines = Vec::new();
    for (drift, ids) in drifts {
        lines.push(format!("{}: {drift}", text::clipped(&text::list(ids))));
    }
    if left_out > 0 {
        lines.push(format!("and {left_out} more like these"));
    }
    lines
}

/// Returns bars for the commonest values of a column that is text or has very few values, and
/// otherwise a histogram.
fn bars(column: &ColumnProfile) -> Vec<Bar> {
    if let Some(values) = &column.values
        && (column.bins.is_empty() || values.len() <= 3)
    {
        let mut bars = Vec::from_iter(values.iter().map(|(value, rows)| Bar {
            label: Some(value.clone()),
            rows: *rows,
        }));
        bars.sort_by_key(|bar| std::cmp::Reverse(bar.rows));
        bars.truncate(MOST_BARS);
        return bars;
    }
    column
        .bins
        .iter()
        .map(|rows| Bar {
            label: None,
            rows: *rows,
        })
        .collect()
}

/// Returns a column's lowest and highest values as text.
fn range(column: &ColumnProfile) -> Option<[String; 2]> {
    let [low, high] = column.range.as_ref()?;
    Some([low.text.clone(), high.text.clone()])
}
