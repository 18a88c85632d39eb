//! Which snapshot of a table a request reads, and how old that is.

use chrono::{DateTime, Utc};
use icelock_lakehouse::{SnapshotInfo, Table};
use icelock_ledger::{Search, State};
use icelock_site::TableName;
use icelock_trust::{Error, Result, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Exporter;
use crate::metrics::MetricFile;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Freshness {
    pub table: TableName,
    pub snapshot: i64,
    /// When that snapshot was made.
    pub as_of: DateTime<Utc>,
    /// It is older than the metric file's `stale_after`, or else than its feed's `frequency`.
    pub is_stale: bool,
}

impl Exporter<'_> {
    /// A feed's, as it is or will be, or one that another engine keeps in the same catalog.
    pub(crate) fn table(&self, name: &TableName) -> Result<Table> {
        match self.designs.get(name) {
            Some((design, _)) => {
                self.lakehouse.find(name)?.map_or_else(|| self.lakehouse.find_or_draft(name, design), Ok)
            }
            None => self.lakehouse.find_anywhere(name)?.ok_or_else(|| {
                Error::invalid(format!("no feed fills the table {name}, and the catalog does not have it"))
                    .hint("name a feed's table, or have the other engine create it first")
            }),
        }
    }

    /// Main, or what `as_of` names: a hold, or a snapshot that main once was.
    pub(crate) fn pin(&self, file: &MetricFile, table: &Table, as_of: Option<&str>) -> Result<Freshness> {
        let mut history = self.reviewed_history(table)?;
        if let Some(wanted) = as_of {
            let id = table.hold(wanted).or(wanted.parse().ok());
            history.truncate(
                history.iter().position(|snapshot| Some(snapshot.id) == id).map(|place| place + 1).ok_or_else(
                    || {
                        Error::refused(format!(
                            "main of {} has no snapshot or hold {:?}",
                            table.name,
                            text::clipped(wanted)
                        ))
                        .hint("give the name of a hold, or an id from `icelock table history`")
                    },
                )?,
            );
        }
        let allowed = file.stale_after.or(self.designs.get(&table.name).and_then(|(_, frequency)| *frequency));
        let pinned = self.accounted_for(table, history.pop())?;
        let is_stale =
            (Utc::now() - pinned.as_of).to_std().is_ok_and(|age| allowed.is_some_and(|allowed| age > allowed));
        Ok(Freshness { is_stale, ..pinned })
    }

    /// For a request as of some time: under the hold of the same name, or else as it was then, or as it first was.
    pub(crate) fn pin_joined(&self, table: &Table, as_of: Option<(&str, DateTime<Utc>)>) -> Result<Freshness> {
        let mut history = self.reviewed_history(table)?;
        if let Some((name, time)) = as_of {
            let held = history.iter().position(|snapshot| Some(snapshot.id) == table.hold(name));
            history.truncate(held.or(history.iter().rposition(|snapshot| snapshot.time <= time)).unwrap_or(0) + 1);
        }
        self.accounted_for(table, history.pop())
    }

    /// Another process may be between its commit and its ledger entry; the snapshot before then serves.
    fn reviewed_history(&self, table: &Table) -> Result<Vec<SnapshotInfo>> {
        let (mut history, mut session) = (table.history(), self.ledger.read()?);
        while let Some(id) = history.last().and_then(|snapshot| snapshot.request.as_ref()?.parse().ok())
            && session.find(id)?.is_some_and(|request| request.state == State::Approved)
        {
            history.pop();
        }
        Ok(history)
    }

    /// A table that has ever been a feed's must have got there by review.
    fn accounted_for(&self, table: &Table, snapshot: Option<SnapshotInfo>) -> Result<Freshness> {
        let name = &table.name;
        let snapshot = snapshot.ok_or_else(|| {
            Error::refused(format!("nothing has been published to {name} yet")).hint("ask again once it has data")
        })?;
        let published = |snapshot| {
            let search = Search {
                snapshot,
                table: Some(name.to_string()),
                event: Some("published".to_owned()),
                limit: Some(1),
                ..Search::default()
            };
            self.ledger.read()?.search(&search).map(|found| !found.is_empty())
        };
        if !published(Some(snapshot.id))? && (self.designs.contains_key(name) || published(None)?) {
            return Err(Error::refused(format!(
                "main of {name} is at snapshot {}, which the ledger does not account for",
                snapshot.id
            ))
            .hint("run `icelock audit verify`"));
        }
        Ok(Freshness { table: name.clone(), snapshot: snapshot.id, as_of: snapshot.time, is_stale: false })
    }
}
