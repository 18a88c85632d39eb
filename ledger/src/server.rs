//! What a PostgreSQL server says of itself, and of our role.

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result};

use crate::Session;

pub struct ServerFacts {
    pub version: String,
    pub role: String,
    pub now: DateTime<Utc>,
    /// By its privileges, or by owning the table or its schema.
    pub can_change_entries: bool,
    pub can_scrub: bool,
    /// It reports a commit only once that is on disk.
    pub is_durable: bool,
}

impl Session<'_> {
    /// `None` for SQLite.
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
        let found = self.rows::<(String, String, i64, i64, i64, i64)>(sql, Vec::new())?.pop();
        let (version, role, now, changes, scrubs, syncs) =
            found.ok_or_else(|| Error::fault("the database does not describe itself"))?;
        let now = DateTime::from_timestamp_millis(now).unwrap_or_default();
        Ok(Some(ServerFacts {
            version,
            role,
            now,
            can_change_entries: changes == 1,
            can_scrub: scrubs == 1,
            is_durable: syncs == 1,
        }))
    }
}
