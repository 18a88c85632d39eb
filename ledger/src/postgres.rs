//! What a PostgreSQL server says of itself, and of our role.

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result};

use crate::Session;

/// The facts about a PostgreSQL server, and about our role on it, that affect how safe the ledger
/// is.
pub struct ServerFacts {
    pub version: String,
    pub role: String,
    pub now: DateTime<Utc>,
    /// Whether the role can alter or delete entries, through its privileges or by owning the table
    /// or its schema.
    pub can_change_entries: bool,
    /// Whether the role may rewrite the table `annexes`, which a purge needs.
    pub can_scrub: bool,
    /// Whether the server reports a commit only once it is on disk.
    pub is_durable: bool,
}

impl Session<'_> {
    /// Asks the PostgreSQL server about itself. Returns `None` if the ledger is in SQLite.
    pub fn server(&mut self) -> Result<Option<ServerFacts>> {
        if !self.database.is_postgres() {
            return Ok(None);
        }

        let sql = "SELECT current_setting('server_version'), current_user::text, (extract(epoch FROM clock_timestamp()) * 1000)::bigint,
                (has_table_privilege(e.oid, 'UPDATE, DELETE, TRUNCATE') OR has_any_column_privilege(e.oid, 'UPDATE')
                    OR pg_has_role(e.relowner, 'MEMBER') OR pg_has_role(n.nspowner, 'MEMBER'))::int::bigint,
                (CASE WHEN pg_has_role(a.relowner, 'USAGE') THEN true
                      WHEN current_setting('server_version_num')::int >= 170000 THEN has_table_privilege(a.oid, 'MAINTAIN')
                      ELSE false END)::int::bigint,
                (current_setting('fsync') = 'on' AND current_setting('synchronous_commit') <> 'off')::int::bigint
            FROM pg_class e, pg_class a, pg_namespace n
            WHERE e.oid = 'entries'::regclass AND a.oid = 'annexes'::regclass AND n.oid = e.relnamespace";
        let row = self
            .rows::<(String, String, i64, i64, i64, i64)>(sql, Vec::new())?
            .pop();
        let Some((version, role, now_ms, can_change_entries, can_scrub, is_durable)) = row else {
            return Err(Error::fault("the database does not describe itself"));
        };

        Ok(Some(ServerFacts {
            version,
            role,
            now: DateTime::from_timestamp_millis(now_ms).unwrap_or_default(),
            can_change_entries: can_change_entries == 1,
            can_scrub: can_scrub == 1,
            is_durable: is_durable == 1,
        }))
    }
}
