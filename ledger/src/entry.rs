use std::collections::BTreeSet;

use chrono::{DateTime, Utc};
use icelock_base::FileDigest;
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Commit, Event, Request, RequestId, Staging, write_of};

/// The highest that this icelock reads.
pub(crate) const ENTRY_FORMAT: i64 = 2;

/// A leaf of the Merkle tree, as its JSON has it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Recorded {
    pub format: i64,
    /// From 0.
    pub position: u64,
    pub time: DateTime<Utc>,
    #[serde(flatten)]
    pub entry: Entry,
}

/// An event, and the things by which it can be searched. It holds no cell values: whatever can quote data
/// is an annex, named here by its salted digest.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Entry {
    pub request: Option<RequestId>,
    /// `None` where icelock or the site's administrator acted, or the sender is unknown.
    pub actor: Option<String>,
    pub feed: Option<String>,
    pub table: Option<TableName>,
    pub snapshot: Option<i64>,
    pub metrics: Vec<String>,
    /// Set if the table changed with this event.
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
            snapshot: None,
            metrics: Vec::new(),
            commit: None,
            event,
        }
    }

    /// An entry that the searches for a request's feed, table and metrics find.
    pub fn about(request: &Request, event: Event) -> Self {
        Self {
            request: Some(request.id),
            feed: request.feed().cloned(),
            table: request.table.clone(),
            snapshot: request.snapshot,
            metrics: request.metrics().to_vec(),
            ..Self::new(event)
        }
    }

    pub fn on(table: &TableName, event: Event) -> Self {
        Self { table: Some(table.clone()), ..Self::new(event) }
    }

    /// The files in its table's location that it gives a digest for.
    pub fn table_files(&self) -> impl Iterator<Item = &FileDigest> {
        let staging = if let Event::Staged { staging, .. } = &self.event { Some(staging) } else { None };
        staging.into_iter().flat_map(Staging::files).chain(self.commit.iter().flat_map(|commit| &commit.files))
    }

    pub fn by(mut self, actor: &str) -> Self {
        self.actor = Some(actor.to_owned());
        self
    }

    pub fn at_snapshot(mut self, snapshot: i64) -> Self {
        self.snapshot = Some(snapshot);
        self
    }

    /// What the search index holds for this entry.
    pub(crate) fn terms(&self) -> BTreeSet<String> {
        let mut terms = BTreeSet::from([term("event", self.event.kind())]);
        terms.extend(self.request.map(|id| term("request", id)));
        terms.extend(self.actor.as_ref().map(|actor| term("actor", actor)));
        terms.extend(self.feed.as_ref().map(|feed| term("feed", feed)));
        terms.extend(self.table.as_ref().map(|table| term("table", table)));
        terms.extend(self.snapshot.map(|snapshot| term("snapshot", snapshot)));
        if let Event::SignedIn { once: Some(once), .. } = &self.event {
            terms.insert(term("once", once));
        }
        terms.extend(self.event.delivered().iter().map(|file| term("file", file.digest)));
        if let Some(table) = &self.table {
            let folders = self.table_files().filter_map(|file| write_of(&file.name));
            terms.extend(folders.map(|folder| term("folder", format_args!("{table} {folder}"))));
            if let Some(commit) = &self.commit {
                terms.extend(
                    [term("commit", table)].into_iter().chain((!commit.holds.is_empty()).then(|| term("hold", table))),
                );
                terms.extend(commit.made.iter().map(|made| term("made", format_args!("{table} {}", made.snapshot))));
            }
        }
        terms.extend(self.metrics.iter().map(|metric| term("metric", metric)));
        terms
    }
}

pub(crate) fn term(facet: &str, value: impl std::fmt::Display) -> String {
    // PostgreSQL stores no zero byte, and indexes no long text.
    let term = format!("{facet}={value}").replace('\0', "\u{fffd}");
    term[..term.floor_char_boundary(1000)].to_owned()
}
