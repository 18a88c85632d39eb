//! Reading the log as it grows, for whatever passes it on or counts it.

use chrono::{DateTime, Utc};
use icelock_base::Result;

use crate::read::parse_entry;
use crate::store::Argument;
use crate::{Checkpoint, EventKind, Recorded, Session, Transaction};

/// How many requests there are of one sort.
pub struct Count {
    pub kind: String,
    pub channel: String,
    pub state: String,
    pub requests: i64,
    pub blocked: i64,
}

impl Session<'_> {
    pub fn signed_head(&mut self) -> Result<Checkpoint> {
        self.head().map(|(_, head)| head)
    }

    /// The exact bytes of so many entries.
    pub fn leaves(&mut self, from: u64, limit: u64) -> Result<Vec<String>> {
        let sql = "SELECT body FROM entries WHERE position >= $1 ORDER BY position LIMIT $2";
        Ok(self
            .rows::<(String,)>(sql, vec![Argument::number(from), Argument::number(limit)])?
            .into_iter()
            .map(|(body,)| body)
            .collect())
    }

    /// The first so many of one event, from a position on.
    pub fn events_from(&mut self, event: EventKind, from: u64, limit: u64) -> Result<Vec<Recorded>> {
        let sql = "SELECT e.body FROM entry_terms t JOIN entries e ON e.position = t.position
                   WHERE t.term = $1 AND t.position >= $2 ORDER BY t.position LIMIT $3";
        let arguments =
            vec![Argument::text(crate::entry::term("event", event)), Argument::number(from), Argument::number(limit)];
        self.rows::<(String,)>(sql, arguments)?.iter().map(|(body,)| parse_entry(body)).collect()
    }

    pub fn cursor(&mut self, name: &str) -> Result<Option<u64>> {
        let found = self.rows::<(i64,)>("SELECT position FROM cursors WHERE name = $1", vec![Argument::text(name)])?;
        Ok(found.first().map(|row| row.0.unsigned_abs()))
    }

    pub fn counts(&mut self) -> Result<Vec<Count>> {
        let sql = "SELECT kind, COALESCE(channel, ''), state, COUNT(*), COUNT(blocked_on) FROM requests GROUP BY 1, 2, 3 ORDER BY 1, 2, 3";
        let count = |(kind, channel, state, requests, blocked)| Count { kind, channel, state, requests, blocked };
        Ok(self.rows(sql, Vec::new())?.into_iter().map(count).collect())
    }

    /// When the oldest pending request of each kind was opened.
    pub fn oldest_pending(&mut self) -> Result<Vec<(String, DateTime<Utc>)>> {
        let sql = "SELECT r.kind, MIN(e.time_ms) FROM requests r JOIN entries e ON e.position = r.opened WHERE r.state = 'pending' GROUP BY 1";
        let found = self.rows::<(String, i64)>(sql, Vec::new())?;
        Ok(found
            .into_iter()
            .map(|(kind, time)| (kind, DateTime::from_timestamp_millis(time).unwrap_or_default()))
            .collect())
    }
}

impl Transaction<'_> {
    pub fn set_cursor(&mut self, name: &str, position: u64) -> Result<()> {
        let sql = "INSERT INTO cursors (name, position) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET position = excluded.position";
        self.execute(sql, vec![Argument::text(name), Argument::number(position)])
    }
}
