//! Searching the ledger's entries, through the index of their terms.

use chrono::{DateTime, Utc};
use icelock_base::{Digest, Result};
use icelock_site::TableName;

use crate::entry::{parse_entry, term};
use crate::store::{Argument, Conditions, limit_clause};
use crate::{EventKind, Recorded, RequestId, Session};

/// The number of entries at which we stop counting how common a term is.
const MAX_ENTRIES_COUNTED: i64 = 50_000;

/// Selects the entries that match every field that is set.
#[derive(Debug, Clone, Default)]
pub struct Search {
    pub request: Option<RequestId>,
    pub event: Option<EventKind>,
    /// Leaves out the entries of this event.
    pub except: Option<EventKind>,
    pub actor: Option<String>,
    pub feed: Option<String>,
    pub table: Option<String>,
    pub snapshot: Option<i64>,
    pub metric: Option<String>,
    /// The name of a saved report. Only the entries that open its runs match.
    pub report: Option<String>,
    pub since: Option<DateTime<Utc>>,
    /// The end of the period, which is itself excluded.
    pub until: Option<DateTime<Utc>>,
    /// The digest of a file of a delivery whose checks have finished.
    pub file: Option<Digest>,
    /// The digest of a link or a challenge that was used to sign in.
    pub once: Option<Digest>,
    /// A term exactly as the search index holds it.
    pub term: Option<String>,
    /// Selects only the entries before this position.
    pub before: Option<u64>,
    /// The greatest number of entries to return. The newest ones are kept.
    pub limit: Option<u64>,
}

impl Search {
    /// Returns the index terms that a matching entry must have. The request's term, if there is
    /// one, comes first.
    fn terms(&self) -> Vec<String> {
        let mut terms = Vec::new();
        terms.extend(self.request.map(|id| term("request", id)));
        terms.extend(self.term.clone());
        terms.extend(self.file.map(|file| term("file", file)));
        terms.extend(self.snapshot.map(|snapshot| term("snapshot", snapshot)));
        terms.extend(self.metric.as_ref().map(|metric| term("metric", metric)));
        terms.extend(self.report.as_ref().map(|report| term("report", report)));
        terms.extend(self.actor.as_ref().map(|actor| term("actor", actor)));
        terms.extend(self.feed.as_ref().map(|feed| term("feed", feed)));
        terms.extend(self.table.as_ref().map(|table| term("table", table)));
        terms.extend(self.event.map(|event| term("event", event)));
        terms.extend(self.once.map(|once| term("once", once)));
        terms
    }
}

impl Session<'_> {
    /// Returns the matching entries, oldest first.
    pub fn search(&mut self, search: &Search) -> Result<Vec<Recorded>> {
        let mut terms = search.terms();
        // A request has few entries, and its term is first already.
        if terms.len() > 1 && search.request.is_none() {
            self.put_rarest_first(&mut terms)?;
        }

        // The first term's index is walked from the newest entry back, and the other terms are only
        // looked up.
        let mut conditions = Conditions::new();
        let (source, position) = match terms.split_first() {
            None => ("entries e", "e.position"),
            Some((first, others)) => {
                conditions.and(
                    "t.term = $ AND e.position = t.position",
                    Argument::text(first),
                );
                for other in others {
                    let has_term = "EXISTS (SELECT 1 FROM entry_terms o WHERE o.term = $ AND \
                                    o.position = t.position)";
                    conditions.and(has_term, Argument::text(other));
                }
                ("entry_terms t CROSS JOIN entries e", "t.position")
            }
        };

        if let Some(event) = search.except {
            let lacks_term = format!(
                "NOT EXISTS (SELECT 1 FROM entry_terms x WHERE x.term = $ AND x.position = \
                 {position})"
            );
            conditions.and(&lacks_term, Argument::text(term("event", event)));
        }
        if let Some(before) = search.before {
            conditions.and(&format!("{position} < $"), Argument::number(before));
        }
        if search.since.is_some() || search.until.is_some() {
            // A clock can step back, so times only narrow the range of positions, and are still
            // compared.
            let since = search
                .since
                .map_or(i64::MIN, |since| since.timestamp_millis());
            let until = search
                .until
                .map_or(i64::MAX, |until| until.timestamp_millis());
            let (first, last) = self.positions_between(since, until)?;
            conditions.and(&format!("{position} >= $"), Argument::number(first));
            conditions.and(&format!("{position} <= $"), Argument::number(last));
            conditions.and("e.time_ms + 0 >= $", Argument::number(since));
            conditions.and("e.time_ms + 0 < $", Argument::number(until));
        }

        let sql = format!(
            "SELECT e.body FROM {source} WHERE {} ORDER BY {position} DESC {}",
            conditions.sql,
            limit_clause(search.limit)
        );
        let newest_first = self.rows::<(String,)>(&sql, conditions.arguments)?;
        newest_first
            .iter()
            .rev()
            .map(|(body,)| parse_entry(body))
            .collect()
    }

    /// Returns every entry that names a request, oldest first.
    pub fn history(&mut self, id: RequestId) -> Result<Vec<Recorded>> {
        self.search(&Search {
            request: Some(id),
            ..Search::default()
        })
    }

    /// Returns the newest entry of an event.
    pub fn last(&mut self, event: EventKind) -> Result<Option<Recorded>> {
        Ok(self
            .search(&Search {
                event: Some(event),
                limit: Some(1),
                ..Search::default()
            })?
            .pop())
    }

    /// Returns every entry of an event, oldest first. If `table` is given, only the entries about
    /// it are returned.
    pub fn all(&mut self, event: EventKind, table: Option<&TableName>) -> Result<Vec<Recorded>> {
        self.search(&Search {
            event: Some(event),
            table: table.map(TableName::to_string),
            ..Search::default()
        })
    }

    /// Does the same as [`Session::all`] for several events.
    pub fn all_of(
        &mut self,
        events: &[EventKind],
        table: Option<&TableName>,
    ) -> Result<Vec<Recorded>> {
        let mut entries = Vec::new();
        for event in events {
            entries.extend(self.all(*event, table)?);
        }
        entries.sort_by_key(|recorded| recorded.position);
        Ok(entries)
    }

    /// Returns every entry that has a term in the search index, oldest first.
    pub(crate) fn entries_with_term(&mut self, term: String) -> Result<Vec<Recorded>> {
        self.search(&Search {
            term: Some(term),
            ..Search::default()
        })
    }

    /// Moves the term that the fewest entries have to the front.
    fn put_rarest_first(&mut self, terms: &mut [String]) -> Result<()> {
        let sql = "SELECT COUNT(*) FROM (SELECT 1 FROM entry_terms WHERE term = $1 LIMIT $2) AS \
                   first_few";
        let mut fewest = i64::MAX;
        for index in 0..terms.len() {
            let arguments = vec![
                Argument::text(&terms[index]),
                Argument::number(fewest.min(MAX_ENTRIES_COUNTED)),
            ];
            if let Some((count,)) = self.rows::<(i64,)>(sql, arguments)?.pop()
                && count < fewest
            {
                fewest = count;
                terms.swap(0, index);
            }
        }
        Ok(())
    }

    /// Returns the lowest and the highest position of the entries in a period. The range is empty
    /// if there are none.
    fn positions_between(&mut self, since_ms: i64, until_ms: i64) -> Result<(i64, i64)> {
        let sql = "SELECT COALESCE(MIN(position), 0), COALESCE(MAX(position), -1) FROM entries \
                   WHERE time_ms >= $1 AND time_ms < $2";
        let arguments = vec![Argument::number(since_ms), Argument::number(until_ms)];
        Ok(self
            .rows::<(i64, i64)>(sql, arguments)?
            .pop()
            .unwrap_or_default())
    }
}
