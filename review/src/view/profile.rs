//! Deliveries' columns beside the feed's earlier ones.

use std::collections::BTreeMap;

use icelock_base::{Result, text};
use icelock_exporter::Sheet;
use icelock_landing::{ColumnProfile, Profile};
use icelock_ledger::{RequestId, Session};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::drift::{Baseline, median, percent};
use crate::Gate;
use crate::sight::{Contents, Sight};
use crate::view::drift::read_baseline;

const MOST_BARS: usize = 8;
const MOST_DRIFTS: usize = 30;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ProfileView {
    pub rows: u64,
    /// How many of the feed's published deliveries it is compared with.
    pub earlier: usize,
    /// Their median.
    pub usual_rows: Option<u64>,
    /// How it differs from them, in words.
    pub drift: Vec<String>,
    pub columns: Vec<ColumnView>,
    pub sample: Sheet,
}

/// Of a masked column, only the name and the type are told.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ColumnView {
    pub name: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub masked: bool,
    pub null_percent: Option<f64>,
    pub distinct: Option<u64>,
    /// Otherwise `distinct` is an estimate.
    pub is_exact: bool,
    pub range: Option<[String; 2]>,
    /// The commonest values, or else equal parts of the range, which have no label.
    pub bars: Vec<Bar>,
    pub usual: Option<Usual>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Bar {
    pub label: Option<String>,
    pub rows: u64,
}

/// Over the earlier deliveries together.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Usual {
    pub null_percent: f64,
    /// The median.
    pub distinct: u64,
    pub is_exact: bool,
    pub range: Option<[String; 2]>,
}

/// Of one feed's `requests` together, oldest first.
pub(crate) fn profile_view(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    requests: &[Contents<'_>],
) -> Result<ProfileView> {
    let Some(first) = requests.first() else { return Ok(ProfileView::default()) };
    let baseline = read_baseline(gate, session, sight, &first.request)?;
    let own = requests.iter().map(|contents| contents.profile(sight, session)).collect::<Result<Vec<_>>>()?;
    let now = Profile::sum(&Vec::from_iter(own.iter().map(|seen| seen.profile.clone())));
    // A sum of profiles is wrong wherever one of them is blank.
    let is_whole =
        |name: &String| !baseline.masked.contains(name) && own.iter().all(|seen| !seen.masked.contains(name));
    let columns = Vec::from_iter(
        now.columns.iter().map(|column| ColumnView::new(column, now.rows, &baseline, is_whole(&column.name))),
    );
    Ok(ProfileView {
        rows: now.rows,
        earlier: baseline.each.len(),
        usual_rows: baseline.usual_rows,
        drift: match &own[..] {
            [only] => baseline.drift(only),
            _ => by_delivery(requests.iter().zip(&own).map(|(one, seen)| (one.request.id, baseline.drift(seen)))),
        },
        sample: Sheet { columns: columns.iter().map(|column| column.name.clone()).collect(), rows: now.sample },
        columns,
    })
}

impl ColumnView {
    fn new(column: &ColumnProfile, rows: u64, baseline: &Baseline, may_see: bool) -> Self {
        let named = Self { name: column.name.clone(), kind: column.kind.clone(), masked: !may_see, ..Self::default() };
        if !may_see {
            return named;
        }
        let is_it = |other: &&ColumnProfile| other.name == column.name;
        let each =
            baseline.each.iter().filter_map(|profile| Some(profile.columns.iter().find(is_it)?.distinct(profile.rows)));
        Self {
            null_percent: Some(percent(column.nulls, rows)),
            distinct: Some(column.distinct(rows)).filter(|distinct| *distinct > 0 || column.nulls == rows),
            is_exact: column.values.is_some(),
            range: range(column),
            bars: bars(column),
            usual: baseline.together.columns.iter().find(is_it).map(|usual| Usual {
                null_percent: percent(usual.nulls, baseline.together.rows),
                distinct: median(each).unwrap_or(0),
                is_exact: usual.values.is_some(),
                range: range(usual),
            }),
            ..named
        }
    }
}

/// Each is judged alone, since the sum of many would hide it. What only a few have comes first.
fn by_delivery(drifts: impl Iterator<Item = (RequestId, Vec<String>)>) -> Vec<String> {
    let mut having = BTreeMap::<String, Vec<RequestId>>::new();
    drifts.for_each(|(id, drifts)| drifts.into_iter().for_each(|drift| having.entry(drift).or_default().push(id)));
    let mut having = Vec::from_iter(having);
    having.sort_by_key(|(_, ids)| (ids.len(), ids.first().copied()));
    let rest = having.split_off(having.len().min(MOST_DRIFTS)).len();
    let lines = having.into_iter().map(|(drift, ids)| format!("{}: {drift}", text::clipped(&text::list(ids))));
    lines.chain((rest > 0).then(|| format!("and {rest} more like these"))).collect()
}

fn bars(column: &ColumnProfile) -> Vec<Bar> {
    match column.values.as_ref().filter(|values| column.bins.is_empty() || values.len() <= 3) {
        Some(values) => {
            let mut bars =
                Vec::from_iter(values.iter().map(|(value, rows)| Bar { label: Some(value.clone()), rows: *rows }));
            bars.sort_by_key(|bar| std::cmp::Reverse(bar.rows));
            bars.into_iter().take(MOST_BARS).collect()
        }
        None => column.bins.iter().map(|rows| Bar { label: None, rows: *rows }).collect(),
    }
}

fn range(column: &ColumnProfile) -> Option<[String; 2]> {
    column.range.clone().map(|range| range.map(|bound| bound.text))
}
