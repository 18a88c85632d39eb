//! Describes drift, which is how a delivery differs from the feed's earlier deliveries.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Result, text};
use icelock_landing::{ColumnProfile, Profile};
use icelock_ledger::{Dossier, ImportDossier, Kind, Request, RequestFilter, Session, State};

use super::distribution::UsualDistribution;
use crate::Gate;
use crate::sight::{Sight, VisibleProfile};

/// The number of published deliveries with which a delivery is compared.
const EARLIER_DELIVERIES: u64 = 10;
/// The fewest rows of which a percentage is meaningful.
const ENOUGH_ROWS: u64 = 20;

/// The profiles of a feed's last published deliveries.
pub(super) struct Baseline {
    pub profiles: Vec<Profile>,
    /// The sum of `profiles`.
    pub combined: Profile,
    /// The median number of rows in a delivery.
    pub usual_rows: Option<u64>,
    /// The columns that the viewer may not see in at least one of the deliveries.
    pub masked: BTreeSet<String>,
    distributions: BTreeMap<String, UsualDistribution>,
}

impl Baseline {
    /// Reads the baseline for `delivery`. A published delivery is compared with those that came
    /// before it, and any other delivery with the newest that are published.
    pub(super) fn read(
        gate: &Gate,
        session: &mut Session<'_>,
        sight: &Sight<'_>,
        delivery: &Request,
    ) -> Result<Self> {
        let filter = RequestFilter {
            state: Some(State::Published),
            kind: Some(Kind::Import),
            channel: delivery.feed().cloned(),
            before: if delivery.state == State::Published {
                Some(delivery.id)
            } else {
                None
            },
            limit: Some(EARLIER_DELIVERIES),
            ..RequestFilter::default()
        };

        let mut profiles = Vec::new();
        let mut masked = BTreeSet::new();
        for earlier in session.requests(&filter)? {
            if earlier.concealed_by().is_some() || !sight.viewer.sees_request(gate.site(), &earlier)
            {
                continue;
            }
            let part = match &delivery.table {
                Some(table) if earlier.has_table(table) => earlier.for_table(table),

                _ => continue,
            };
            let contents = gate.contents(session, &part)?;
            if !contents
                .dossier
                .as_ref()
                .and_then(Dossier::import)
                .is_some_and(ImportDossier::has_files)
            {
                continue;
            }
            let visible = contents.profile(sight, session)?;
            // An erasure leaves a published delivery without its profile.
            if visible.profile.columns.is_empty() {
                continue;
            }
            profiles.push(visible.profile);
            masked.extend(visible.masked);
        }

        let combined = Profile::sum(&profiles);
        let usual_rows = median(profiles.iter().map(|profile| profile.rows));
        let mut distributions = BTreeMap::new();
        for ColumnProfile { name, .. } in &combined.columns {
            let columns = Vec::from_iter(
                profiles
                    .iter()
                    .filter_map(|profile| find_column(profile, name)),
            );
            distributions
                .extend(UsualDistribution::of(&columns).map(|usual| (name.clone(), usual)));
        }
        Ok(Self {
            profiles,
            combined,
            usual_rows,
            masked,
            distributions,
        })
    }

    /// Returns a phrase for each way in which a delivery differs from the baseline. It skips any
    /// column that is masked in either.
    pub(super) fn drift(&self, delivery: &VisibleProfile) -> Vec<String> {
        let rows = delivery.profile.rows;
        let mut drift = Vec::new();
        if let Some(usual_rows) = self.usual_rows {
            drift.extend(volume_drift(rows, usual_rows));
        }
        if self.combined.rows < ENOUGH_ROWS {
            return drift;
        }

        for column in &delivery.profile.columns {
            if delivery.masked.contains(&column.name) || self.masked.contains(&column.name) {
                continue;
            }
            let Some(usual) = find_column(&self.combined, &column.name) else {
                continue;
            };
            drift.extend(null_drift(
                column,
                rows,
                percent(usual.nulls, self.combined.rows),
            ));
            // New codes and a wider range also change the distribution, and say more.
            let distribution_drift = || self.distributions.get(&column.name)?.drift(column);
            drift.extend(
                self.code_drift(column, rows, usual)
                    .or_else(|| range_drift(column, usual))
                    .or_else(distribution_drift),
            );
        }
        drift
    }

    /// Reports new values, or many more values than usual, in a column of codes. A code is text
    /// whose values repeat.
    fn code_drift(
        &self,
        column: &ColumnProfile,
        rows: u64,
        usual: &ColumnProfile,
    ) -> Option<String> {
        let name = &column.name;
        let known = usual.values.as_ref()?;

        let is_text = column.bins.is_empty();
        let values_repeat = !known.is_empty() && known.len() as u64 * 5 <= self.combined.rows;
        // A single value in a single delivery may be peculiar to that delivery.
        let has_enough_evidence = known.len() > 1 || self.profiles.len() > 1;
        let is_code = is_text && values_repeat && has_enough_evidence;
        if !is_code {
            return None;
        }

        // A profile does not list a column's values if there are too many.
        let Some(values) = &column.values else {
            let distinct = column.distinct(rows);
            if distinct <= 2 * known.len() as u64 {
                return None;
            }
            return Some(format!(
                "{name} has about {distinct} distinct values, and usually {}",
                known.len()
            ));
        };

        let new_values = values.keys().filter(|value| !known.contains_key(*value));
        let quoted = Vec::from_iter(new_values.map(|value| format!("{value:?}")));
        if quoted.is_empty() {
            return None;
        }
        Some(format!("new {name}: {}", text::clipped(&quoted.join(", "))))
    }
}

pub(super) fn find_column<'p>(profile: &'p Profile, name: &str) -> Option<&'p ColumnProfile> {
    profile.columns.iter().find(|column| column.name == name)
}

pub(super) fn percent(part: u64, whole: u64) -> f64 {
    part as f64 * 100.0 / whole.max(1) as f64
}

/// Returns the median, rounded down, or `None` if there are no numbers.
pub(super) fn median(numbers: impl IntoIterator<Item = u64>) -> Option<u64> {
    let mut numbers = Vec::from_iter(numbers);
    if numbers.is_empty() {
        return None;
    }
    numbers.sort_unstable();

    let lower_middle = numbers[(numbers.len() - 1) / 2];
    let upper_middle = numbers[numbers.len() / 2];
    Some(upper_middle.midpoint(lower_middle))
}

/// Reports a number of rows that is far from the usual one.
fn volume_drift(rows: u64, usual_rows: u64) -> Option<String> {
    let difference = rows.abs_diff(usual_rows);
    let share = percent(difference, usual_rows);
    if share < 25.0 || difference < ENOUGH_ROWS / 2 {
        return None;
    }

    let direction = if rows < usual_rows { "fewer" } else { "more" };
    Some(format!(
        "{share:.0}% {direction} rows than usual ({} against {})",
        text::thousands(rows),
        text::thousands(usual_rows)
    ))
}

/// Reports a percentage of nulls that is far from the usual one.
fn null_drift(column: &ColumnProfile, rows: u64, usual_percent: f64) -> Option<String> {
    let null_percent = percent(column.nulls, rows);
    if rows < ENOUGH_ROWS || (null_percent - usual_percent).abs() < 15.0 {
        return None;
    }
    Some(format!(
        "{} is null in {null_percent:.0}% of rows, and usually in {usual_percent:.0}%",
        column.name
    ))
}

/// Reports a range of values that is many times as wide as the usual one. A range that has merely
/// moved does not count, because times and serial numbers carry on from where they were.
fn range_drift(column: &ColumnProfile, usual: &ColumnProfile) -> Option<String> {
    let [low, high] = column.range.as_ref()?;
    let [usual_low, usual_high] = usual.range.as_ref()?;
    let width = high.number? - low.number?;
    let usual_width = usual_high.number? - usual_low.number?;

    let is_much_wider = usual_width > 0.0 && width > 10.0 * usual_width;
    if !is_much_wider {
        return None;
    }
    Some(format!(
        "{} runs from {} to {}, and usually from {} to {}",
        column.name, low.text, high.text, usual_low.text, usual_high.text
    ))
}
