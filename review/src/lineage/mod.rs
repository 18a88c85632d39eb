//! How rows got into a table, and which releases then read them.

mod open_lineage;
mod trace;

use chrono::{DateTime, Utc};
use icelock_ledger::{Action, Entry, Event, Recorded, Request, RequestId, Search, Session};
use icelock_site::TableName;
use icelock_trust::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::trace::{Trace, TracedDelivery, TracedRow};
use crate::sight::Sight;
use crate::{Gate, Viewer};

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

impl Gate {
    /// The newest snapshots before a position on the ledger.
    pub fn lineage(&self, viewer: Viewer<'_>, table: &TableName, before: Option<u64>) -> Result<Lineage> {
        self.visible_table(viewer, table, "lineage")?;
        let mut session = self.ledger.read()?;
        let mut published = session.commits(table, before, Some(SNAPSHOTS_IN_A_PAGE + 1))?;
        let older = (published.len() as u64 > SNAPSHOTS_IN_A_PAGE).then(|| published.remove(0).position + 1);
        let sight = Sight::new(self.site(), viewer);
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
                !viewer.sees_request(self.site(), request)
                    || matches!(request.action, Some(Action::Alter | Action::LiftHold))
            }) {
                continue;
            }
            let released = session.search(&Search { snapshot: entry.snapshot, ..events(table, "released") })?;
            let dossier = request.as_ref().map(|request| session.dossier(request)).transpose()?;
            snapshots.push(Stage {
                rows: dossier.and_then(|dossier| dossier.import()?.rows),
                action: request.as_ref().and_then(|request| request.action),
                releases: self.releases(&mut session, &sight, released)?,
                snapshot: entry.snapshot,
                time,
                delivery: entry.request,
                feed: entry.feed,
                sequence: request.and_then(|request| request.sequence),
            });
        }
        let banner = sight.banner().join(&self.site().label_of_table(table));
        Ok(Lineage { table: table.clone(), banner: banner.to_string(), snapshots, older })
    }

    /// The releases that read a snapshot which holds this delivery. Their filters may have left its rows out.
    pub(crate) fn releases_after(
        &self,
        session: &mut Session<'_>,
        sight: &Sight<'_>,
        delivery: &Request,
    ) -> Result<Vec<Release>> {
        let Some(name) = &delivery.table else { return Ok(Vec::new()) };
        // From the ledger, since the snapshots themselves may have expired.
        let history = session.history(delivery.id)?;
        let position = |is_it: fn(&Event) -> bool| {
            history.iter().find(|recorded| is_it(&recorded.entry.event)).map(|recorded| recorded.position)
        };
        let Some(since) = position(|event| matches!(event, Event::Published)) else { return Ok(Vec::new()) };
        let purged = position(|event| matches!(event, Event::Purged { .. }));
        let holding = session.snapshots_with(delivery)?;
        let mut released = Vec::new();
        for recorded in
            session.search(&Search { event: Some("released".to_owned()), before: purged, ..Search::default() })?
        {
            // A whole table takes its older snapshots along.
            if recorded.position > since
                && recorded.entry.table.as_ref() == Some(name)
                && recorded.entry.metrics.is_empty()
            {
                released.push(recorded);
                continue;
            }
            let snapshot = match recorded.entry.request {
                _ if recorded.entry.table.as_ref() == Some(name) => recorded.entry.snapshot,
                Some(id) => session
                    .request(id)
                    .and_then(|request| session.dossier(&request))?
                    .export()
                    .and_then(|export| export.joined.get(name).copied()),
                None => None,
            };
            released.extend(snapshot.filter(|snapshot| holding.contains(snapshot)).map(|_| recorded));
        }
        self.releases(session, sight, released)
    }

    fn releases(&self, session: &mut Session<'_>, sight: &Sight<'_>, released: Vec<Recorded>) -> Result<Vec<Release>> {
        let mut requests = Vec::new();
        for id in released.iter().filter_map(|recorded| recorded.entry.request) {
            let request = session.request(id)?;
            if sight.viewer.sees_request(self.site(), &request) {
                requests.extend(sight.reveal(self.contents(session, &request)?.of_names().on(request)));
            }
        }
        let release = |Request { id, destination, sequence, updated_at, metrics, snapshot, label, .. }| Release {
            id,
            destination,
            sequence,
            released_at: updated_at,
            metrics,
            snapshot,
            label,
        };
        Ok(requests.into_iter().map(release).collect())
    }
}

fn events(table: &TableName, event: &str) -> Search {
    Search { table: Some(table.to_string()), event: Some(event.to_owned()), ..Search::default() }
}
