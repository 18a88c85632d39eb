//! Deliveries' columns beside the feed's earlier ones, and what has drifted.

use icelock_exporter::Sheet;
use icelock_landing::{ColumnProfile, Profile};
use icelock_ledger::{Dossier, Kind, Request, RequestFilter, Session, State};
use icelock_trust::{Result, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Gate, Viewer};

const EARLIER_DELIVERIES: u64 = 10;
/// Among fewer rows, a share says little.
const ENOUGH_ROWS: u64 = 20;
const MOST_BARS: usize = 8;
const MOST_OUTLIERS: usize = 20;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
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

impl Gate {
    /// Of one feed's `requests` together, oldest first.
    pub(crate) fn profile(
        &self,
        session: &mut Session<'_>,
        viewer: Viewer<'_>,
        requests: &[(Request, Dossier)],
    ) -> Result<ProfileView> {
        let filter = requests.first().map(|(first, _)| RequestFilter {
            state: Some(State::Published),
            kind: Some(Kind::Import),
            channel: first.feed.clone(),
            // What is published is held against what came before it, and what waits against what is there now.
            before: (first.state == State::Published).then_some(first.id),
            limit: Some(EARLIER_DELIVERIES),
            ..RequestFilter::default()
        });
        let mut earlier = filter.map_or(Ok(Vec::new()), |filter| session.requests(&filter))?;
        earlier.retain(|request| viewer.sees_request(self.site(), request));
        let earlier =
            earlier.into_iter().map(|request| Ok((session.dossier(&request)?, request))).collect::<Result<Vec<_>>>()?;
        let mut read = |dossier: &Dossier| {
            dossier.import().and_then(|import| import.profile).map(|digest| session.annex::<Profile>(&digest))
        };
        let own = requests.iter().filter_map(|(_, dossier)| read(dossier)).collect::<Result<Vec<_>>>()?;
        let before = earlier.iter().filter_map(|(dossier, _)| read(dossier)).collect::<Result<Vec<_>>>()?;
        let all = || {
            requests
                .iter()
                .map(|(request, dossier)| (request, dossier))
                .chain(earlier.iter().map(|(dossier, request)| (request, dossier)))
        };
        let mut view = ProfileView::new(&own, &before, |column| {
            all().all(|(request, dossier)| self.sees_values(viewer, request, dossier, column))
        });
        if own.len() > 1 {
            let outliers = requests.iter().zip(&own).flat_map(|((request, _), profile)| {
                view.outlying(profile).into_iter().map(|drift| format!("{}: {drift}", request.id))
            });
            let mut outliers = Vec::from_iter(outliers);
            let rest = outliers.split_off(outliers.len().min(MOST_OUTLIERS)).len();
            view.drift.extend(outliers.into_iter().chain((rest > 0).then(|| format!("and {rest} more like these"))));
        }
        Ok(view)
    }
}

impl ProfileView {
    /// What the sum of many deliveries would hide about one of them. New values and ranges show in the sum.
    fn outlying(&self, one: &Profile) -> Vec<String> {
        let nulls = one.columns.iter().filter_map(|column| {
            let usual = self.columns.iter().find(|view| view.name == column.name)?.usual.as_ref()?;
            null_drift(column, one.rows, usual.null_percent)
        });
        self.usual_rows.and_then(|usual| volume_drift(one.rows, usual)).into_iter().chain(nulls).collect()
    }

    fn new(own: &[Profile], earlier: &[Profile], may_see: impl Fn(&str) -> bool) -> Self {
        let (now, before) = (sum(own), sum(earlier));
        let usual_rows = median(earlier.iter().map(|profile| profile.rows));
        let (mut drift, mut columns) = (
            Vec::from_iter(usual_rows.and_then(|usual| volume_drift(now.rows / own.len().max(1) as u64, usual))),
            Vec::new(),
        );
        for column in &now.columns {
            let named = ColumnView {
                name: column.name.clone(),
                kind: column.kind.clone(),
                masked: true,
                ..ColumnView::default()
            };
            if !may_see(&column.name) {
                columns.push(named);
                continue;
            }
            let is_it = |other: &&ColumnProfile| other.name == column.name;
            let (usual, each) = (
                before.columns.iter().find(is_it),
                Vec::from_iter(
                    earlier
                        .iter()
                        .filter_map(|profile| Some(profile.columns.iter().find(is_it)?.distinct(profile.rows))),
                ),
            );
            drift.extend(
                usual
                    .into_iter()
                    .flat_map(|usual| column_drift((column, now.rows), (usual, before.rows), earlier.len())),
            );
            columns.push(ColumnView {
                masked: false,
                null_percent: Some(percent(column.nulls, now.rows)),
                distinct: Some(column.distinct(now.rows)).filter(|distinct| *distinct > 0 || column.nulls == now.rows),
                is_exact: column.values.is_some(),
                range: range(column),
                bars: bars(column),
                usual: usual.map(|usual| Usual {
                    null_percent: percent(usual.nulls, before.rows),
                    distinct: median(each).unwrap_or(0),
                    is_exact: usual.values.is_some(),
                    range: range(usual),
                }),
                ..named
            });
        }
        let mask = |row: Vec<Option<String>>| {
            row.into_iter()
                .zip(&columns)
                .map(|(cell, column)| if column.masked { Some("[masked]".to_owned()) } else { cell })
                .collect()
        };
        let sample = Sheet {
            columns: columns.iter().map(|column| column.name.clone()).collect(),
            rows: now.sample.into_iter().map(mask).collect(),
        };
        Self { rows: now.rows, earlier: earlier.len(), usual_rows, drift, columns, sample }
    }
}

fn volume_drift(rows: u64, usual: u64) -> Option<String> {
    let (difference, direction) = (rows.abs_diff(usual), if rows < usual { "fewer" } else { "more" });
    let share = percent(difference, usual);
    (share >= 25.0 && difference >= ENOUGH_ROWS / 2).then(|| {
        format!(
            "{share:.0}% {direction} rows than usual ({} against {})",
            text::thousands(rows),
            text::thousands(usual)
        )
    })
}

fn null_drift(column: &ColumnProfile, rows: u64, usual: f64) -> Option<String> {
    let nulls = percent(column.nulls, rows);
    (rows >= ENOUGH_ROWS && (nulls - usual).abs() >= 15.0)
        .then(|| format!("{} is null in {nulls:.0}% of rows, and usually in {usual:.0}%", column.name))
}

fn column_drift(
    (now, rows): (&ColumnProfile, u64),
    (usual, usual_rows): (&ColumnProfile, u64),
    deliveries: usize,
) -> Vec<String> {
    let (name, mut drift) = (&now.name, Vec::new());
    if usual_rows < ENOUGH_ROWS {
        return drift;
    }
    drift.extend(null_drift(now, rows, percent(usual.nulls, usual_rows)));
    // A code is text whose values repeat. One value in one delivery may be just that delivery's own.
    let is_code = |known: usize| {
        now.bins.is_empty() && known > 0 && known as u64 * 5 <= usual_rows && (known > 1 || deliveries > 1)
    };
    match (&now.values, usual.values.as_ref().filter(|known| is_code(known.len()))) {
        (Some(values), Some(known)) => {
            let new = Vec::from_iter(
                values.keys().filter(|value| !known.contains_key(*value)).map(|value| format!("{value:?}")),
            );
            drift.extend((!new.is_empty()).then(|| format!("new {name}: {}", text::clipped(&new.join(", ")))));
        }
        (None, Some(known)) if now.distinct(rows) > 2 * known.len() as u64 => {
            drift.push(format!("{name} has about {} distinct values, and usually {}", now.distinct(rows), known.len()));
        }
        _ => {}
    }
    // Times and serial numbers go on from where they were, so only a leap of many spans counts.
    if let (Some([low, high]), Some([usual_low, usual_high])) = (&now.range, &usual.range)
        && let [Some(from), Some(to), Some(usual_from), Some(usual_to)] =
            [low, high, usual_low, usual_high].map(|bound| bound.number)
        && usual_to > usual_from
        && to - from > 10.0 * (usual_to - usual_from)
    {
        drift.push(format!(
            "{name} runs from {} to {}, and usually from {} to {}",
            low.text, high.text, usual_low.text, usual_high.text
        ));
    }
    drift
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

fn sum(profiles: &[Profile]) -> Profile {
    let mut sum = Profile::default();
    profiles.iter().for_each(|profile| sum.add(profile));
    sum
}

fn percent(part: u64, whole: u64) -> f64 {
    part as f64 * 100.0 / whole.max(1) as f64
}

fn median(numbers: impl IntoIterator<Item = u64>) -> Option<u64> {
    let mut numbers = Vec::from_iter(numbers);
    numbers.sort_unstable();
    Some(numbers.get(numbers.len() / 2)?.midpoint(*numbers.get(numbers.len().saturating_sub(1) / 2)?))
}
