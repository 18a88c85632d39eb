//! The ledger's entries, and the terms under which the search index lists them.

use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use icelock_base::{FileDigest, Result, refuse_newer};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::store::from_json;
use crate::{Commit, Event, Request, RequestId, Staging, Via, write_id_of_file};

/// The highest version of the entries' format that this icelock can read.
pub(crate) const ENTRY_FORMAT: i64 = 6;

/// An entry as the ledger recorded it. Its JSON is a leaf of the Merkle tree.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Recorded {
    pub format: i64,
    /// The entry's position on the ledger, counted from 0.
    pub position: u64,
    pub time: DateTime<Utc>,
    #[serde(flatten)]
    pub entry: Entry,
}

/// An event, and the things by which it can be searched. It holds no cell values: whatever can
/// quote data is an annex, named here by its salted digest.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    pub request: Option<RequestId>,
    /// The name of the person or agent who acted. It is null if icelock or the site's administrator
    /// acted, or if the sender is unknown.
    pub actor: Option<String>,
    pub feed: Option<String>,
    pub table: Option<TableName>,
    /// The further tables that the entry is about.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_tables: Vec<TableName>,
    /// A request that fills several tables is staged and published with one entry for each. This is
    /// set in all of those but the entry for its first table.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_further_table: bool,
    pub snapshot: Option<i64>,
    pub metrics: Vec<String>,
    /// The commit, if the table changed with this event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<Box<Commit>>,
    #[serde(flatten)]
    pub event: Event,
}

impl Entry {
    pub fn new(event: Event) -> Self {
        Self {
            request: None,
            actor: None,
            feed: None,
            table: None,
            more_tables: Vec::new(),
            is_for_further_table: false,
            snapshot: None,
            metrics: Vec::new(),
            commit: None,
            event,
        }
    }

    /// Returns an entry about a request. A search for the request's feed, table or metrics finds it
    /// too.
    pub fn about(request: &Request, event: Event) -> Self {
        Self {
            request: Some(request.id),
            feed: request.feed().cloned(),
            table: request.table.clone(),
            more_tables: request
                .more_tables
                .iter()
                .map(|more| more.table.clone())
                .collect(),
            snapshot: request.snapshot,
            metrics: request.metrics().to_vec(),
            ..Self::new(event)
        }
    }

    /// Returns an entry about what a request does to one of its tables.
    pub fn about_table(request: &Request, table: &TableName, event: Event) -> Self {
        Self {
            is_for_further_table: request.table.as_ref() != Some(table),
            ..Self::about(&request.for_table(table), event)
        }
    }

    pub fn tables(&self) -> impl Iterator<Item = &TableName> {
        self.table.iter().chain(&self.more_tables)
    }

    /// Returns the lowest version of the entries' format that can hold this entry.
    pub(crate) fn format(&self) -> i64 {
        if self.is_for_further_table || !self.more_tables.is_empty() {
            return self.event.format().max(3);
        }
        self.event.format()
    }

    /// Returns an entry about a table.
    pub fn on(table: &TableName, event: Event) -> Self {
        Self {
            table: Some(table.clone()),
            ..Self::new(event)
        }
    }

    /// Returns the files in the table's location for which this entry records a digest.
    pub fn table_files(&self) -> impl Iterator<Item = &FileDigest> {
        let staged = match &self.event {
            Event::Staged { staging, .. } => Some(staging),
            _ => None,
        };
        let staged_files = staged.into_iter().flat_map(Staging::files);
        let committed_files = self.commit.iter().flat_map(|commit| &commit.files);
        staged_files.chain(committed_files)
    }

    pub fn by(mut self, actor: &str) -> Self {
        self.actor = Some(actor.to_owned());
        self
    }

    pub fn at_snapshot(mut self, snapshot: i64) -> Self {
        self.snapshot = Some(snapshot);
        self
    }

    /// Returns the terms under which the search index lists this entry.
    pub(crate) fn terms(&self) -> BTreeSet<String> {
        let mut terms = BTreeSet::from([term("event", self.event.kind())]);
        terms.extend(self.request.map(|id| term("request", id)));
        terms.extend(self.actor.as_ref().map(|actor| term("actor", actor)));
        terms.extend(self.feed.as_ref().map(|feed| term("feed", feed)));
        terms.extend(self.tables().map(|table| term("table", table)));
        terms.extend(self.snapshot.map(|snapshot| term("snapshot", snapshot)));
        terms.extend(self.metrics.iter().map(|metric| term("metric", metric)));
        terms.extend(
            self.event
                .delivered()
                .iter()
                .map(|file| term("file", file.digest)),
        );
        match &self.event {
            Event::SignedIn {
                once: Some(once), ..
            } => terms.extend([term("once", once)]),
            Event::ClientIssued { client, .. }
            | Event::ClientRenewed { client, .. }
            | Event::ClientRevoked { client } => terms.extend([term("client", client)]),
            Event::Dropped { .. } | Event::Undropped | Event::Deleted => {
                terms.extend(self.tables().map(|table| term("drop", table)))
            }
            Event::Requested {
                report: Some(run), ..
            } => terms.extend([term("report", &run.name)]),
            Event::Read(read) => {
                let snapshots = read.tables.iter().filter_map(|table| table.snapshot);
                terms.extend(snapshots.map(|snapshot| term("snapshot", snapshot)));
                if read.via == Via::Catalog {
                    terms.extend(read.client.as_ref().map(|client| term("load", client)));
                }
            }
            _ => {}
        }

        let Some(table) = &self.table else {
            return terms;
        };
        for write_id in self
            .table_files()
            .filter_map(|file| write_id_of_file(&file.name))
        {
            terms.insert(term("folder", format_args!("{table} {write_id}")));
        }

        if let Some(commit) = &self.commit {
            terms.insert(term("commit", table));
            if !commit.holds.is_empty() {
                terms.insert(term("hold", table));
            }
            for made in &commit.made {
                terms.insert(term("made", format_args!("{table} {}", made.snapshot)));
            }
        }
        terms
    }
}

/// Parses an entry's JSON. Fails if a later version of icelock wrote it in a format that this one
/// does not know.
pub(crate) fn parse_entry(body: &str) -> Result<Recorded> {
    #[derive(Deserialize)]
    struct Versioned {
        format: i64,
    }

    let Versioned { format } = from_json::<Versioned>(body)?;
    refuse_newer("a ledger entry", format, ENTRY_FORMAT)?;
    from_json(body)
}

/// Returns a term of the search index, such as `feed=flights`.
pub(crate) fn term(facet: &str, value: impl std::fmt::Display) -> String {
    // PostgreSQL cannot store a zero byte, and cannot index long text.
    const MAX_BYTES: usize = 1000;

    let term = format!("{facet}={value}").replace('\0', "\u{fffd}");
    term[..term.floor_char_boundary(MAX_BYTES)].to_owned()
}
