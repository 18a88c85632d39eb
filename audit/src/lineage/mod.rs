//! Showing how rows got into a table, and which releases then read them.

mod open_lineage;
mod trace;

use chrono::{DateTime, Utc};
use icelock_base::Result;
use icelock_ledger::{
    Action, Entry, Event, EventKind, Recorded, Request, RequestId, Search, Session,
};
use icelock_review::sight::Sight;
use icelock_review::tables::visible_table;
use icelock_review::{Gate, Viewer};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::open_lineage::open_lineage;
pub use self::trace::{Trace, TracedDelivery, TracedRow, trace};

const SNAPSHOTS_PER_PAGE: usize = 12;
const COMMITS_PER_READ: u64 = 50;

/// One page of the history of a table's main branch.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Lineage {
    pub table: TableName,
    pub banner: String,
    /// The snapshots on this page, oldest first.
    pub snapshots: Vec<Stage>,
    /// The value of `before` that gives the next older page.
    pub older: Option<u64>,
}

/// One snapshot of main, with the request that made it and the releases that read it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Stage {
    pub snapshot: Option<i64>,
    pub time: DateTime<Utc>,
    /// The delivery or the change that made the snapshot. It is null for compaction.
    pub delivery: Option<RequestId>,
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    pub rows: Option<u64>,
    /// Whether the delivery came through an `unsigned_folder`.
    pub unsigned: bool,
    pub action: Option<Action>,
    /// The releases that read exactly this snapshot.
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

/// Returns one page of a table's lineage, with the newest snapshots before a position on the
/// ledger.
pub fn lineage(
    gate: &Gate,
    viewer: Viewer<'_>,
    table: &TableName,
    before: Option<u64>,
) -> Result<Lineage> {
    visible_table(gate, viewer, table, "lineage")?;
    let mut session = gate.ledger().read()?;

    let sight = Sight::new(gate.site(), viewer);

    // Most commits leave main as it is, such as the hold of each release. So commits are read until
    // there is one snapshot more than the page holds, which shows that there is an older page.
    let mut snapshots = Vec::new();
    let mut older = None;
    let mut cursor = before;
    'reading: loop {
        let commits = session.commits(table, cursor, Some(COMMITS_PER_READ))?;
        let Some(oldest) = commits.first() else { break };
        cursor = Some(oldest.position);
        for recorded in commits
            .into_iter()
            .rev()
            .filter(|recorded| moves_main(&recorded.entry))
        {
            let position = recorded.position;
            if snapshots.len() == SNAPSHOTS_PER_PAGE {
                if visible_stage(
                    gate,
                    &mut session,
                    &Sight::new(gate.site(), viewer),
                    table,
                    recorded,
                )?
                .is_some()
                {
                    older = Some(position + 1);
                    break 'reading;
                }
                continue;
            }
            snapshots.extend(visible_stage(gate, &mut session, &sight, table, recorded)?);
        }
    }
    snapshots.reverse();

    let banner = sight.banner().join(&gate.site().label_of_table(table));
    Ok(Lineage {
        table: table.clone(),
        banner: banner.to_string(),
        snapshots,
        older,
    })
}

/// Returns the releases that read a snapshot which holds this delivery, as far as the viewer may
/// see them. Their filters may have left its rows out.
pub(crate) fn releases_with_delivery(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    delivery: &Request,
) -> Result<Vec<Release>> {
    let ids = session.releases_with(delivery)?;
    visible_releases(gate, session, sight, ids)
}

fn moves_main(entry: &Entry) -> bool {
    match &entry.event {
        Event::Published => true,
        Event::Repaired { replaced, .. } => {
            replaced.iter().any(|[_, new]| Some(*new) == entry.snapshot)
        }
        Event::Maintained(_) | Event::Cleansed { .. } => {
            let Some(commit) = &entry.commit else {
                return false;
            };
            commit
                .made
                .iter()
                .any(|made| Some(made.snapshot) == entry.snapshot)
        }
        _ => false,
    }
}

/// Describes the snapshot that an entry put on main. Returns `None` if the viewer may not see the
/// entry's request, or if that request changed no rows.
fn visible_stage(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    table: &TableName,
    recorded: Recorded,
) -> Result<Option<Stage>> {
    let Recorded { time, entry, .. } = recorded;

    let mut request = None;
    if let Some(id) = entry.request {
        let found = session.request(id)?;
        let leaves_rows_alone = matches!(found.action(), Some(Action::Alter | Action::LiftHold));
        if !sight.viewer.sees_request(gate.site(), &found) || leaves_rows_alone {
            return Ok(None);
        }
        request = Some(found.for_table(table));
    }

    let released = session.search(&Search {
        event: Some(EventKind::Released),
        table: Some(table.to_string()),
        snapshot: entry.snapshot,
        ..Search::default()
    })?;
    let release_ids = released
        .iter()
        .filter_map(|recorded| recorded.entry.request)
        .collect();

    let mut rows = None;
    if let Some(request) = &request {
        rows = session
            .dossier(request)?
            .import()
            .and_then(|import| import.rows);
    }

    Ok(Some(Stage {
        snapshot: entry.snapshot,
        time,
        delivery: entry.request,
        feed: entry.feed,
        sequence: request.as_ref().and_then(Request::sequence),
        rows,
        unsigned: request.as_ref().is_some_and(Request::is_unsigned),
        action: request.as_ref().and_then(Request::action),
        releases: visible_releases(gate, session, sight, release_ids)?,
    }))
}

fn visible_releases(
    gate: &Gate,
    session: &mut Session<'_>,
    sight: &Sight<'_>,
    ids: Vec<RequestId>,
) -> Result<Vec<Release>> {
    let mut releases = Vec::new();
    for id in ids {
        let request = session.request(id)?;
        if !sight.viewer.sees_request(gate.site(), &request) {
            continue;
        }
        let marking = gate.contents(session, &request)?.names_marking();
        let Some(request) = sight.reveal(marking.attach_to(request)) else {
            continue;
        };

        releases.push(Release {
            id: request.id,
            destination: request.destination().cloned(),
            sequence: request.sequence(),
            released_at: request.updated_at,
            metrics: request.metrics().to_vec(),
            snapshot: request.snapshot,
            label: request.label,
        });
    }
    Ok(releases)
}
