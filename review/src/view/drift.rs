//! How a delivery differs from the feed's earlier ones.

use std::collections::BTreeSet;

use icelock_base::{Result, text};
use icelock_landing::{ColumnProfile, Profile};
use icelock_ledger::{Kind, Request, RequestFilter, Session, State};

use crate::Gate;
use crate::sight::{SeenProfile, Sight};

const EARLIER_DELIVERIES: u64 = 10;
/// Among fewer rows, a share says little.
const ENOUGH_ROWS: u64 = 20;

/// A feed's last published deliveries.
pub struct Baseline {
    pub each: Vec<Profile>,
    pub together: Profile,
    pub usual_rows: Option<u64>,
    /// The columns that its viewer may not see in one of them or more.
    pub masked: BTreeSet<String>,
}

/// What is published is held against what came before it, and what waits against what is there now.
pub(crate) fn read_baseline(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    of: &Request,
) -> Result<Baseline> {
    let filter = RequestFilter {
        state: Some(State::Published),
        kind: Some(Kind::Import),
        channel: of.feed().cloned(),
        before: (of.state == State::Published).then_some(of.id),
        limit: Some(EARLIER_DELIVERIES),
        ..RequestFilter::default()
    };
    let mut masked = BTreeSet::new();
    let mut each = Vec::new();
    for request in session
        .requests(&filter)?
        .into_iter()
        .filter(|request| request.concealed_by().is_none() && sight.viewer.sees_request(gate.site(), request))
    {
        let seen = gate.contents(session, &request)?.profile(sight, session)?;
        each.push(seen.profile);
        masked.extend(seen.masked);
    }
    Ok(Baseline {
        together: Profile::sum(&each),
        usual_rows: median(each.iter().map(|profile| profile.rows)),
        each,
        masked,
    })
}

impl Baseline {
    pub fn drift(&self, SeenProfile { profile: one, masked }: &SeenProfile) -> Vec<String> {
        let is_seen = |name: &String| !masked.contains(name) && !self.masked.contains(name);
        let of_column = |column: &ColumnProfile| {
            let usual = self.together.columns.iter().find(|usual| usual.name == column.name)?;
            Some(column_drift((column, one.rows), (usual, self.together.rows), self.each.len()))
        };
        let of_columns = one.columns.iter().filter(|column| is_seen(&column.name)).filter_map(of_column).flatten();
        self.usual_rows.and_then(|usual| volume_drift(one.rows, usual)).into_iter().chain(of_columns).collect()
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

pub fn percent(part: u64, whole: u64) -> f64 {
    part as f64 * 100.0 / whole.max(1) as f64
}

pub fn median(numbers: impl IntoIterator<Item = u64>) -> Option<u64> {
    let mut numbers = Vec::from_iter(numbers);
    numbers.sort_unstable();
    Some(numbers.get(numbers.len() / 2)?.midpoint(*numbers.get(numbers.len().saturating_sub(1) / 2)?))
}
