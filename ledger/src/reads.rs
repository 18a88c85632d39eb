//! The record of who has read which rows, and the search for those who could have read a delivery.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use chrono::{DateTime, Utc};
use icelock_base::{Digest, FileDigest, Result, word_enum};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::entry::term;
use crate::reach::first_position;
use crate::{Event, EventKind, Recorded, Request, Search, Session};

word_enum! {
    /// The way in which rows were read.
    Via { Sql = "sql", Flight = "flight_sql", Catalog = "catalog", Fetch = "fetch" }
}

/// One query, one load of a table by an engine, or one fetch of a file.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Read {
    pub via: Via,
    /// The id of the client credentials that were used, if any.
    pub client: Option<String>,
    pub tables: Vec<TableRead>,
    /// The digest of an annex with the SQL text. A load has none.
    pub query: Option<Digest>,
    /// The highest label of the tables, and of the columns that the query named or the engine got.
    pub label: String,
    /// The file that was fetched.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<FileDigest>,
}

/// What a read reached in one table.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TableRead {
    pub table: TableName,
    /// The snapshot that was read. It is null if the table had none.
    pub snapshot: Option<i64>,
    /// For a load, the highest sequence number among the snapshots that the engine was offered. It
    /// could read every published snapshot up to that one.
    pub history_until: Option<i64>,
    /// The columns whose values were read.
    pub columns: Vec<String>,
    /// The columns that were masked, whether or not the query named them.
    pub masked: Vec<String>,
    /// Whether a row filter applied. The configuration of the time has its text.
    pub is_filtered: bool,
}

/// How often one person has read something, and when.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Reader {
    pub person: String,
    pub reads: u64,
    pub first: DateTime<Utc>,
    pub last: DateTime<Utc>,
}

impl Reader {
    /// Sums up reads by person, in the order of their names.
    pub fn of<'r>(reads: impl IntoIterator<Item = &'r Recorded>) -> Vec<Self> {
        let mut readers = BTreeMap::<&String, Self>::new();
        for Recorded { time, entry, .. } in reads {
            let Some(person) = &entry.actor else { continue };
            let reader = readers.entry(person).or_insert(Self {
                person: person.clone(),
                reads: 0,
                first: *time,
                last: *time,
            });
            reader.reads += 1;
            reader.first = reader.first.min(*time);
            reader.last = reader.last.max(*time);
        }
        readers.into_values().collect()
    }
}

impl Session<'_> {
    /// Returns the reads that could have included rows of a delivery, oldest first. A query's
    /// conditions and the reader's row filter may have left those rows out.
    pub fn reads_reaching(&mut self, delivery: &Request) -> Result<Vec<Recorded>> {
        self.reads_reaching_among(delivery, &mut BTreeMap::new())
    }

    /// `by_table` keeps each table's reads from one call to the next.
    fn reads_reaching_among(
        &mut self,
        delivery: &Request,
        by_table: &mut BTreeMap<TableName, Vec<Recorded>>,
    ) -> Result<Vec<Recorded>> {
        let history = self.history(delivery.id)?;
        let published_at = first_position(&history, &[EventKind::Published]);
        let purged_at = first_position(&history, &[EventKind::Purged]);

        // These are its reviewers' queries of its staged rows, and the fetches of its files.
        let mut reads = history;
        reads.retain(|recorded| matches!(recorded.entry.event, Event::Read(_)));

        for part in delivery.parts() {
            let (Some(table), Some(published_at)) = (&part.table, published_at) else {
                continue;
            };
            let snapshots = self.snapshots_with(&part)?;
            if !by_table.contains_key(table) {
                by_table.insert(table.clone(), self.all(EventKind::Read, Some(table))?);
            }
            for recorded in &by_table[table] {
                // A commit can be read a moment before it is on the ledger, so for a query only the
                // snapshot counts.
                let is_after_publication = recorded.position > published_at;
                if purged_at.is_none_or(|purged_at| recorded.position < purged_at)
                    && has_reached(recorded, table, &snapshots, is_after_publication)
                {
                    reads.push(recorded.clone());
                }
            }
        }
        reads.sort_by_key(|recorded| recorded.position);
        reads.dedup_by_key(|recorded| recorded.position);
        Ok(reads)
    }

    /// Returns the names of the people who could have read rows of any of these deliveries.
    pub fn readers_of(&mut self, deliveries: &[Request]) -> Result<Vec<String>> {
        let mut names = BTreeSet::new();
        let mut by_table = BTreeMap::new();
        for delivery in deliveries {
            let reads = self.reads_reaching_among(delivery, &mut by_table)?;
            names.extend(reads.into_iter().filter_map(|read| read.entry.actor));
        }
        Ok(names.into_iter().collect())
    }

    /// Returns the tables that were loaded with a client's credentials since a time, newest first.
    pub fn loads_by(&mut self, client: &str, since: DateTime<Utc>) -> Result<Vec<TableRead>> {
        let entries = self.search(&Search {
            term: Some(term("load", client)),
            since: Some(since),
            ..Search::default()
        })?;

        let mut loads = Vec::<TableRead>::new();
        for recorded in entries.into_iter().rev() {
            if let Event::Read(read) = recorded.entry.event
                && let Some(load) = read.tables.into_iter().next()
                && loads.iter().all(|newer| newer.table != load.table)
            {
                loads.push(load);
            }
        }
        Ok(loads)
    }

    /// Returns whether rows were removed from a table's snapshots at or after a position.
    pub fn is_cleansed_since(&mut self, table: &TableName, position: u64) -> Result<bool> {
        let last = self.search(&Search {
            event: Some(EventKind::Cleansed),
            table: Some(table.to_string()),
            limit: Some(1),
            ..Search::default()
        })?;
        Ok(last.iter().any(|recorded| recorded.position >= position))
    }

    /// Returns the entry at a position, if it records a read.
    pub fn read_at(&mut self, position: u64) -> Result<Option<Recorded>> {
        let search = Search {
            event: Some(EventKind::Read),
            before: Some(position.saturating_add(1).min(i64::MAX as u64)),
            limit: Some(1),
            ..Search::default()
        };
        let found = self.search(&search)?.pop();
        Ok(found.filter(|recorded| recorded.position == position))
    }
}

/// Returns whether a read of `table` was of one of these snapshots, or offered the table's history
/// when that had one.
fn has_reached(
    recorded: &Recorded,
    table: &TableName,
    snapshots: &HashSet<i64>,
    is_after_publication: bool,
) -> bool {
    let Event::Read(read) = &recorded.entry.event else {
        return false;
    };
    read.tables.iter().any(|own| {
        let has_snapshot = own.snapshot.is_some_and(|id| snapshots.contains(&id));
        let has_history = own.history_until.is_some() && is_after_publication;
        own.table == *table && (has_snapshot || has_history)
    })
}
