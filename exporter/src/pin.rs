//! Choosing the snapshot of each table that a request reads, and finding out how old its rows are.

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result, clock, text};
use icelock_lakehouse::{SnapshotInfo, Table, needs_repair};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Exporter;
use crate::metrics::MetricFile;

/// The snapshot of a table that a query reads, and how recent it is.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Freshness {
    pub table: TableName,
    pub snapshot: i64,
    /// The time at which its rows last changed.
    pub as_of: DateTime<Utc>,
    /// Whether the rows are older than the metric file's `stale_after` or, if that is not set, than
    /// the feed's `frequency`.
    pub is_stale: bool,
}

impl Exporter<'_> {
    /// Loads a table that a feed fills, or one that another engine keeps in the same catalog. A
    /// feed's table that does not exist yet is returned as it will be.
    pub(crate) fn load_table(&self, name: &TableName) -> Result<Table> {
        let Some((design, _)) = self.designs.get(name) else {
            return self.lakehouse.find_anywhere(name)?.ok_or_else(|| {
                Error::invalid(format!(
                    "no feed fills the table {name}, and the catalog does not have it"
                ))
                .hint("name a feed's table, or have the other engine create it first")
            });
        };
        match self.lakehouse.find(name)? {
            Some(table) => Ok(table),
            None => self.lakehouse.find_or_draft(name, design),
        }
    }

    /// Chooses the snapshot of a metric file's table. That is main, unless `as_of` names a hold or
    /// a former snapshot of main.
    pub(crate) fn pin(
        &self,
        file: &MetricFile,
        table: &Table,
        as_of: Option<&str>,
    ) -> Result<Freshness> {
        let snapshot = match as_of {
            None => self.reviewed_main(table)?,
            Some(wanted) => Some(find_hold_or_snapshot(table, wanted)?),
        };

        let mut pinned = self.require_accounted_for(table, snapshot)?;
        if let Some(last_change) = table.rows_as_of(pinned.snapshot) {
            pinned.as_of = last_change;
        }

        let frequency = self
            .designs
            .get(&table.name)
            .and_then(|(_, frequency)| *frequency);
        if let Ok(age) = (clock::now() - pinned.as_of).to_std()
            && let Some(allowed_age) = file.stale_after.or(frequency)
        {
            pinned.is_stale = age > allowed_age;
        }
        Ok(pinned)
    }

    /// Chooses the snapshot of a joined table. That is main, unless the request is as of an earlier
    /// time. `as_of` then has the name that the request gave, and the time of the snapshot that it
    /// found.
    ///
    /// In that case the choice is the hold of the same name, or else the table as it was at that
    /// time, or else the table as it first was.
    pub(crate) fn pin_joined(
        &self,
        table: &Table,
        as_of: Option<(&str, DateTime<Utc>)>,
    ) -> Result<Freshness> {
        let Some((name, time)) = as_of else {
            return self.require_accounted_for(table, self.reviewed_main(table)?);
        };

        let history = table.history();
        let find = |id: Option<i64>| history.iter().find(|snapshot| Some(snapshot.id) == id);
        let held = find(table.hold(name));

        // At that time, main was at the first snapshot that it left afterwards, or else where it
        // still is.
        let departures = table.superseded_snapshots();
        let left_afterwards = departures
            .iter()
            .find(|(_, left_at)| *left_at > time)
            .map(|(id, _)| *id);
        let main_then =
            find(left_afterwards.or(table.main())).filter(|snapshot| snapshot.time <= time);

        let last_before = history.iter().rfind(|snapshot| snapshot.time <= time);
        let chosen = held.or(main_then).or(last_before).or(history.first());
        self.require_accounted_for(table, chosen.cloned())
    }

    /// Returns the snapshot of main that the ledger knows about.
    fn reviewed_main(&self, table: &Table) -> Result<Option<SnapshotInfo>> {
        let last_commit = self.ledger.read()?.last_commit(&table.name)?;
        let recorded_main = last_commit.as_ref().and_then(|commit| commit.main);
        if recorded_main == table.main() || !table.is_ours() {
            return Ok(table.main_info());
        }

        let reloaded = self.lakehouse.load(&table.name)?;
        let last_token = last_commit.as_ref().map(|commit| commit.token.as_str());
        if !table
            .unrecorded_entries(self.ledger, last_token)?
            .is_empty()
        {
            // Another process is between its commit and its ledger entry, so the snapshot before
            // that commit is used.
            Ok(recorded_main.and_then(|id| table.snapshot_info(id)))
        } else if reloaded.properties_digest() != table.properties_digest() {
            // Another process has moved the table and the ledger on since `table` was loaded.
            Ok(table.main_info())
        } else {
            Err(unaccounted_snapshot(
                &table.name,
                table.main().unwrap_or_default(),
            ))
        }
    }

    /// Fails unless there is a snapshot that may be read. If a feed has ever filled the table, the
    /// ledger must show that the snapshot came about through review.
    fn require_accounted_for(
        &self,
        table: &Table,
        snapshot: Option<SnapshotInfo>,
    ) -> Result<Freshness> {
        let name = &table.name;
        let Some(snapshot) = snapshot else {
            return Err(
                Error::refused(format!("nothing has been published to {name} yet"))
                    .hint("ask again once it has data"),
            );
        };

        let has_feed = self.designs.contains_key(name);
        if has_feed {
            self.lakehouse.require_as_recorded(name, self.ledger)?;
        }

        let mut session = self.ledger.read()?;
        let is_recorded = !session.entries_that_made(name, snapshot.id)?.is_empty();
        if !is_recorded && (has_feed || session.last_commit(name)?.is_some()) {
            return Err(unaccounted_snapshot(name, snapshot.id));
        }
        Ok(Freshness {
            table: name.clone(),
            snapshot: snapshot.id,
            as_of: snapshot.time,
            is_stale: false,
        })
    }
}

/// Finds the snapshot of main that a hold's name or a snapshot's id refers to.
fn find_hold_or_snapshot(table: &Table, wanted: &str) -> Result<SnapshotInfo> {
    let id = table.hold(wanted).or(wanted.parse().ok());
    table
        .history()
        .into_iter()
        .find(|snapshot| Some(snapshot.id) == id)
        .ok_or_else(|| {
            Error::refused(format!(
                "main of {} has no snapshot or hold {:?}",
                table.name,
                text::clipped(wanted)
            ))
            .hint("give the name of a hold, or the id of one of its snapshots")
            .in_field("as_of")
        })
}

fn unaccounted_snapshot(table: &TableName, snapshot: i64) -> Error {
    needs_repair(
        table,
        format!("main of {table} is at snapshot {snapshot}, which the ledger does not account for"),
    )
}
