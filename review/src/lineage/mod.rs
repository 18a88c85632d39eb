//! How rows got into a table, and which releases then read them.

mod open_lineage;
mod trace;

use chrono::{DateTime, Utc};
use icelock_ledger::{Recorded, Request, RequestId, Search, Session};
use icelock_site::TableName;
use icelock_trust::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::trace::{Trace, TracedDelivery, TracedRow};
use crate::{Gate, Viewer};

const SNAPSHOTS_IN_A_PAGE: u64 = 12;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Lineage {
    pub table: TableName,
    pub banner: String,
    /// Oldest first. Each holds the rows of all before it.
    pub snapshots: Vec<Stage>,
    /// The `before` of the next older page.
    pub older: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Stage {
    pub snapshot: Option<i64>,
    pub time: DateTime<Utc>,
    pub delivery: RequestId,
    pub feed: Option<String>,
    pub sequence: Option<u64>,
    pub rows: Option<u64>,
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
        let mut published =
            session.search(&Search { before, limit: Some(SNAPSHOTS_IN_A_PAGE + 1), ..events(table, "published") })?;
        let older = (published.len() as u64 > SNAPSHOTS_IN_A_PAGE).then(|| published.remove(0).position + 1);
        let mut snapshots = Vec::new();
        for Recorded { time, entry, .. } in published {
            let request = entry.request.map(|id| session.request(id)).transpose()?;
            let Some(request) = request.filter(|request| viewer.sees_request(self.site(), request)) else { continue };
            let released = session.search(&Search { snapshot: entry.snapshot, ..events(table, "released") })?;
            snapshots.push(Stage {
                rows: session.dossier(&request)?.import().and_then(|import| import.rows),
                releases: self.releases(&mut session, viewer, released)?,
                snapshot: entry.snapshot,
                time,
                delivery: request.id,
                feed: request.feed,
                sequence: request.sequence,
            });
        }
        let of_releases =
            snapshots.iter().flat_map(|stage| &stage.releases).filter_map(|release| release.label.clone());
        let banner = self
            .site()
            .labels
            .highest(of_releases.chain(self.site().feeds_of(table).map(|feed| feed.label.to_string())));
        Ok(Lineage { table: table.clone(), banner: banner.to_string(), snapshots, older })
    }

    /// The releases that read a snapshot which holds this delivery. Their filters may have left its rows out.
    pub(crate) fn releases_after(
        &self,
        session: &mut Session<'_>,
        viewer: Viewer<'_>,
        delivery: &Request,
    ) -> Result<Vec<Release>> {
        let Some(name) = &delivery.table else { return Ok(Vec::new()) };
        let history = self.lakehouse.load(name)?.history();
        let holding = std::collections::HashSet::<i64>::from_iter(
            history.iter().map(|snapshot| snapshot.id).skip_while(|id| Some(*id) != delivery.snapshot),
        );
        let mut released = Vec::new();
        for recorded in session.search(&Search { event: Some("released".to_owned()), ..Search::default() })? {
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
        self.releases(session, viewer, released)
    }

    fn releases(&self, session: &mut Session<'_>, viewer: Viewer<'_>, released: Vec<Recorded>) -> Result<Vec<Release>> {
        let mut requests = released
            .iter()
            .filter_map(|recorded| recorded.entry.request)
            .map(|id| session.request(id))
            .collect::<Result<Vec<_>>>()?;
        requests.retain(|request| viewer.sees_request(self.site(), request));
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
