//! Reading the log as it grows, for the code that forwards its entries or monitors the site.

use chrono::{DateTime, Utc};
use icelock_base::Result;

use crate::entry::{parse_entry, term};
use crate::store::Argument;
use crate::{Checkpoint, EventKind, Recorded, Session, Transaction};

/// The number of requests that share a kind, a channel and a state.
pub struct Count {
    pub kind: String,
    /// The feed or the destination. It is empty if there is none.
    pub channel: String,
    pub state: String,
    pub requests: i64,
    /// The number of those requests that are blocked.
    pub blocked: i64,
}

impl Session<'_> {
    pub fn signed_head(&mut self) -> Result<Checkpoint> {
        let (_, head) = self.head()?;
        Ok(head)
    }

    /// Returns the exact JSON of up to `limit` entries, from the position `from` on.
    pub fn leaves(&mut self, from: u64, limit: u64) -> Result<Vec<String>> {
        let sql = "SELECT body FROM entries WHERE position >= $1 ORDER BY position LIMIT $2";
        let rows =
            self.rows::<(String,)>(sql, vec![Argument::number(from), Argument::number(limit)])?;
        Ok(rows.into_iter().map(|(body,)| body).collect())
    }

    /// Returns the first `limit` entries of one event, from the position `from` on.
    pub fn events_from(
        &mut self,
        event: EventKind,
        from: u64,
        limit: u64,
    ) -> Result<Vec<Recorded>> {
        let sql = "SELECT e.body FROM entry_terms t JOIN entries e ON e.position = t.position
                   WHERE t.term = $1 AND t.position >= $2 ORDER BY t.position LIMIT $3";
        let arguments = vec![
            Argument::text(term("event", event)),
            Argument::number(from),
            Argument::number(limit),
        ];
        self.rows::<(String,)>(sql, arguments)?
            .iter()
            .map(|(body,)| parse_entry(body))
            .collect()
    }

    /// Returns how many entries the named follower of the log has been given.
    pub fn cursor(&mut self, name: &str) -> Result<Option<u64>> {
        let found = self.rows::<(i64,)>(
            "SELECT position FROM cursors WHERE name = $1",
            vec![Argument::text(name)],
        )?;
        Ok(found.first().map(|(position,)| position.unsigned_abs()))
    }

    pub fn counts(&mut self) -> Result<Vec<Count>> {
        let sql = "SELECT kind, COALESCE(channel, ''), state, COUNT(*), COUNT(blocked_on) FROM \
             requests GROUP BY 1, 2, 3 ORDER BY 1, 2, 3";
        let mut counts = Vec::new();
        for (kind, channel, state, requests, blocked) in self.rows(sql, Vec::new())? {
            counts.push(Count {
                kind,
                channel,
                state,
                requests,
                blocked,
            });
        }
        Ok(counts)
    }

    /// Returns the time at which the oldest pending request of each kind was opened.
    pub fn oldest_pending(&mut self) -> Result<Vec<(String, DateTime<Utc>)>> {
        let sql = "SELECT r.kind, MIN(e.time_ms) FROM requests r JOIN entries e ON e.position = \
             r.opened WHERE r.state = 'pending' GROUP BY 1";
        let mut oldest = Vec::new();
        for (kind, time_ms) in self.rows::<(String, i64)>(sql, Vec::new())? {
            oldest.push((
                kind,
                DateTime::from_timestamp_millis(time_ms).unwrap_or_default(),
            ));
        }
        Ok(oldest)
    }
}

impl Transaction<'_> {
    /// Records how many entries the named follower of the log has been given.
    pub fn set_cursor(&mut self, name: &str, position: u64) -> Result<()> {
        let sql = "INSERT INTO cursors (name, position) VALUES ($1, $2) ON CONFLICT (name) DO \
             UPDATE SET position = excluded.position";
        self.execute(sql, vec![Argument::text(name), Argument::number(position)])
    }
}
