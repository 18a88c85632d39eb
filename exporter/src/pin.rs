//! Which snapshot of a table a request reads, and how old that is.

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result, clock, text};
use icelock_lakehouse::{SnapshotInfo, Table, needs_repair};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Exporter;
use crate::metrics::MetricFile;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Freshness {
    pub table: TableName,
    pub snapshot: i64,
    /// When its rows last changed.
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
        let snapshot = match as_of {
            None => self.reviewed_main(table)?,
            Some(wanted) => {
                let id = table.hold(wanted).or(wanted.parse().ok());
                Some(table.history().into_iter().find(|snapshot| Some(snapshot.id) == id).ok_or_else(|| {
                    Error::refused(format!(
                        "main of {} has no snapshot or hold {:?}",
                        table.name,
                        text::clipped(wanted)
                    ))
                    .hint("give the name of a hold, or an id from `icelock table history`")
                })?)
            }
        };
        let allowed = file.stale_after.or(self.designs.get(&table.name).and_then(|(_, frequency)| *frequency));
        let pinned = self.accounted_for(table, snapshot)?;
        let pinned = Freshness { as_of: table.rows_as_of(pinned.snapshot).unwrap_or(pinned.as_of), ..pinned };
        let is_stale =
            (clock::now() - pinned.as_of).to_std().is_ok_and(|age| allowed.is_some_and(|allowed| age > allowed));
        Ok(Freshness { is_stale, ..pinned })
    }

    /// For a request as of some time: under the hold of the same name, or else as it was then, or as it first was.
    pub(crate) fn pin_joined(&self, table: &Table, as_of: Option<(&str, DateTime<Utc>)>) -> Result<Freshness> {
        let Some((name, time)) = as_of else { return self.accounted_for(table, self.reviewed_main(table)?) };
        let (history, departures) = (table.history(), table.departures());
        let then = departures.iter().find(|(_, left)| *left > time).map(|(id, _)| *id).or(table.main());
        let find = |id: Option<i64>| history.iter().find(|snapshot| Some(snapshot.id) == id);
        let earlier = history.iter().rfind(|snapshot| snapshot.time <= time).or(history.first());
        self.accounted_for(
            table,
            find(table.hold(name)).or(find(then).filter(|then| then.time <= time)).or(earlier).cloned(),
        )
    }

    /// Another process may be between its commit and its ledger entry; the snapshot before then serves.
    fn reviewed_main(&self, table: &Table) -> Result<Option<SnapshotInfo>> {
        let last = self.ledger.read()?.last_commit(&table.name)?;
        let recorded = last.as_ref().and_then(|last| last.main);
        if recorded == table.main() || !table.is_ours() {
            return Ok(table.main_info());
        }
        // Or one has gone further since the table was read.
        let now = self.lakehouse.load(&table.name)?;
        if !table.unrecorded(self.ledger, last.as_ref().map(|last| last.token.as_str()))?.is_empty() {
            Ok(recorded.and_then(|recorded| table.snapshot_info(recorded)))
        } else if now.properties_digest() != table.properties_digest() {
            Ok(table.main_info())
        } else {
            Err(unaccounted(&table.name, table.main().unwrap_or_default()))
        }
    }

    /// A table that has ever been a feed's must have got there by review.
    fn accounted_for(&self, table: &Table, snapshot: Option<SnapshotInfo>) -> Result<Freshness> {
        let name = &table.name;
        let snapshot = snapshot.ok_or_else(|| {
            Error::refused(format!("nothing has been published to {name} yet")).hint("ask again once it has data")
        })?;
        if self.designs.contains_key(name) {
            self.lakehouse.require_accounted(name, self.ledger)?;
        }
        let mut session = self.ledger.read()?;
        if session.making(name, snapshot.id)?.is_empty()
            && (self.designs.contains_key(name) || session.last_commit(name)?.is_some())
        {
            return Err(unaccounted(name, snapshot.id));
        }
        Ok(Freshness { table: name.clone(), snapshot: snapshot.id, as_of: snapshot.time, is_stale: false })
    }
}

fn unaccounted(table: &TableName, snapshot: i64) -> Error {
    needs_repair(table, format!("main of {table} is at snapshot {snapshot}, which the ledger does not account for"))
}
