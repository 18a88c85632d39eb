//! How rows got into a table, and which releases then read them.

mod open_lineage;
mod trace;

use chrono::{DateTime, Utc};
use icelock_base::Result;
use icelock_ledger::{Action, Entry, Event, EventKind, Recorded, Request, RequestId, Search, Session};
use icelock_review::sight::Sight;
use icelock_review::tables::visible_table;
use icelock_review::{Gate, Viewer};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::open_lineage::open_lineage;
pub use self::trace::{Trace, TracedDelivery, TracedRow, trace};

const SNAPSHOTS_IN_A_PAGE: u64 = 12;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Lineage {
    pub table: TableName,
    pub banner: String,
    /// Oldest first.
    pub snapshots: Vec<Stage>,
    /// The `before` of the next older page.
    pub older: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Stage {
    pub snapshot: Option<i64>,
    pub time: DateTime<Utc>,
    /// The delivery or the change. Null for compaction.
    pub delivery: Option<RequestId>,
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    pub rows: Option<u64>,
    pub action: Option<Action>,
    /// Those that read this very snapshot.
    pub releases: Vec<Release>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Release {
    pub id: RequestId,
    pub destination: Option<String>,
    pub sequence: Option<u64>,
    pub released_at: DateTime<Utc>,
    pub metrics: Vec<String>,
    pub snapshot: Option<i64>,
    pub label: Option<String>,
}

/// The newest snapshots before a position on the ledger.
pub fn lineage(gate: &Gate, viewer: Viewer<'_>, table: &TableName, before: Option<u64>) -> Result<Lineage> {
    visible_table(gate, viewer, table, "lineage")?;
    let mut session = gate.ledger().read()?;
    let mut published = session.commits(table, before, Some(SNAPSHOTS_IN_A_PAGE + 1))?;
    let older = (published.len() as u64 > SNAPSHOTS_IN_A_PAGE).then(|| published.remove(0).position + 1);
    let sight = Sight::new(gate.site(), viewer);
    let mut snapshots = Vec::new();
    let moves_main = |entry: &Entry| match entry.event {
        Event::Published => true,
        Event::Repaired { ref replaced, .. } => replaced.iter().any(|[_, new]| Some(*new) == entry.snapshot),
        Event::Maintained(_) | Event::Cleansed { .. } => {
            entry.commit.iter().flat_map(|commit| &commit.made).any(|made| Some(made.snapshot) == entry.snapshot)
        }
        _ => false,
    };
    for Recorded { time, entry, .. } in published.into_iter().filter(|recorded| moves_main(&recorded.entry)) {
        let request = entry.request.map(|id| session.request(id)).transpose()?;
        if request.as_ref().is_some_and(|request| {
            !viewer.sees_request(gate.site(), request)
                || matches!(request.action(), Some(Action::Alter | Action::LiftHold))
        }) {
            continue;
        }
        let released = session.search(&Search { snapshot: entry.snapshot, ..events(table, EventKind::Released) })?;
        let dossier = request.as_ref().map(|request| session.dossier(request)).transpose()?;
        snapshots.push(Stage {
            rows: dossier.and_then(|dossier| dossier.import()?.rows),
            action: request.as_ref().and_then(|request| request.action()),
            releases: visible_releases(
                gate,
                &mut session,
                &sight,
                released.iter().filter_map(|recorded| recorded.entry.request).collect(),
            )?,
            snapshot: entry.snapshot,
            time,
            delivery: entry.request,
            feed: entry.feed,
            sequence: request.and_then(|request| request.sequence()),
        });
    }
    let banner = sight.banner().join(&gate.site().label_of_table(table));
    Ok(Lineage { table: table.clone(), banner: banner.to_string(), snapshots, older })
}

/// The releases that read a snapshot which holds this delivery. Their filters may have left its rows out.
pub(crate) fn releases_after(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    delivery: &Request,
) -> Result<Vec<Release>> {
    let ids = session.releases_with(delivery)?;
    visible_releases(gate, session, sight, ids)
}

fn visible_releases(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    ids: Vec<RequestId>,
) -> Result<Vec<Release>> {
    let mut requests = Vec::new();
    for id in ids {
        let request = session.request(id)?;
        if sight.viewer.sees_request(gate.site(), &request) {
            requests.extend(sight.reveal(gate.contents(session, &request)?.of_names().on(request)));
        }
    }
    let release = |request: Request| Release {
        id: request.id,
        destination: request.destination().cloned(),
        sequence: request.sequence(),
        released_at: request.updated_at,
        metrics: request.metrics().to_vec(),
        snapshot: request.snapshot,
        label: request.label,
    };
    Ok(requests.into_iter().map(release).collect())
}

fn events(table: &TableName, event: EventKind) -> Search {
    Search { table: Some(table.to_string()), event: Some(event), ..Search::default() }
}
