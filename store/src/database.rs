//! One connection to SQLite or PostgreSQL, with its transactions, its migrations and its errors.

use std::fmt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use icelock_base::{Context, Error, Result, refuse_newer};
use sqlx::postgres::PgRow;
use sqlx::{Connection as _, FromRow, PgConnection};
use tokio::runtime::{Builder, Runtime};

use crate::{Postgres, failpoint, lease, postgres, sqlite};

/// The runtime for PostgreSQL connections. It is separate from the one that runs queries on tables,
/// so that leases are renewed however busy that one is.
static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    Builder::new_multi_thread()
        .worker_threads(1)
        .thread_name("database")
        .enable_all()
        .build()
});

/// The time limit of a statement. A network that silently drops packets must not block a worker for
/// ever.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(900);

/// The location of a database.
#[derive(Debug, Clone, PartialEq)]
pub enum Address {
    /// A SQLite file. `has_log` turns on its write-ahead log. Without that log, an engine with
    /// read-only access to the file can open it.
    File {
        path: PathBuf,
        has_log: bool,
    },
    /// A SQLite copy in a single file, which nothing writes. It may be on read-only media.
    Copy(PathBuf),
    Postgres(Postgres),
}

/// A blocking connection to a database. It reconnects if the server was restarted or replaced
/// between two transactions.
pub struct Database {
    address: Address,
    connection: Connection,
    is_in_transaction: bool,
    /// The time limit of each statement on PostgreSQL.
    pub(crate) timeout: Duration,
    /// Makes the error for a database that has lost its tables or is corrupt, which no retry can
    /// fix.
    corruption_error: fn(String) -> Error,
}

enum Connection {
    Sqlite(rusqlite::Connection),
    /// The server and the session with it. The session is `None` until it is first needed, and
    /// after it was lost.
    Postgres(Postgres, Option<PgConnection>),
}

/// The value of a statement's parameter. `None` is SQL's NULL.
#[derive(Clone)]
pub enum Argument {
    Text(Option<String>),
    Number(Option<i64>),
}

/// The SQL that takes a schema from one version to the next, in each dialect.
pub struct Migration {
    pub sqlite: &'static str,
    pub postgres: &'static str,
}

/// A row that can be read from either database: a tuple of strings and 64-bit integers.
pub trait Record:
    for<'r> TryFrom<&'r rusqlite::Row<'r>, Error = rusqlite::Error>
    + for<'r> FromRow<'r, PgRow>
    + Send
    + Unpin
{
}
impl<T> Record for T where
    T: for<'r> TryFrom<&'r rusqlite::Row<'r>, Error = rusqlite::Error>
        + for<'r> FromRow<'r, PgRow>
        + Send
        + Unpin
{
}

impl Database {
    /// Opens the database. `corruption_error` makes the error for one that has lost its tables or
    /// is corrupt.
    pub fn connect(address: Address, corruption_error: fn(String) -> Error) -> Result<Self> {
        let opened = match &address {
            Address::File { path, has_log } => sqlite::open(path, *has_log),
            Address::Copy(path) => sqlite::open_immutable(path),
            Address::Postgres(server) => {
                let mut database = Self::unconnected(server, corruption_error);
                let session = database.open_session(server)?;
                database.connection = Connection::Postgres(server.clone(), Some(session));
                return Ok(database);
            }
        };

        let connection =
            opened.map_err(|cause| sqlite::to_error(cause, &address, corruption_error))?;
        Ok(Self::new(
            address,
            Connection::Sqlite(connection),
            corruption_error,
        ))
    }

    /// Returns a database that connects when it is first used.
    pub(crate) fn unconnected(server: &Postgres, corruption_error: fn(String) -> Error) -> Self {
        Self::new(
            Address::Postgres(server.clone()),
            Connection::Postgres(server.clone(), None),
            corruption_error,
        )
    }

    fn new(
        address: Address,
        connection: Connection,
        corruption_error: fn(String) -> Error,
    ) -> Self {
        Self {
            address,
            connection,
            is_in_transaction: false,
            timeout: STATEMENT_TIMEOUT,
            corruption_error,
        }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn is_postgres(&self) -> bool {
        matches!(self.address, Address::Postgres(_))
    }

    /// Begins a transaction that gives a consistent view until [`Database::roll_back`].
    pub fn begin_reading(&mut self) -> Result<()> {
        let begin = match &self.address {
            Address::File { .. } | Address::Copy(_) => "BEGIN".to_owned(),
            Address::Postgres(server) => {
                format!(
                    "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {}",
                    server.primary_check()
                )
            }
        };
        self.begin(&begin)
    }

    /// Begins a transaction that writes. It waits for the other writers of `table`, so that what
    /// the transaction reads stays true until it commits.
    ///
    /// The leases that this thread holds cannot be taken over until then. Fails if one has been
    /// taken over already.
    pub fn begin_writing(&mut self, table: &str) -> Result<()> {
        let begin = match &self.address {
            Address::File { .. } | Address::Copy(_) => "BEGIN IMMEDIATE".to_owned(),
            // The timeout ends the transaction of a worker that stalls in it.
            Address::Postgres(server) => format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; {}; SET LOCAL idle_in_transaction_session_timeout = {};
                 SELECT pg_advisory_xact_lock(hashtext('icelock {table}'), hashtext(current_schema()))",
                server.primary_check(),
                server.lease.as_millis()
            ),
        };
        self.begin(&begin)?;

        if self.is_postgres() {
            lease::fence(self).inspect_err(|_| self.roll_back())?;
        }
        Ok(())
    }

    /// Commits the transaction. After an error, it is unknown whether the commit took effect.
    pub fn commit(&mut self) -> Result<()> {
        failpoint::around(format!("committing to {}", self.address), || {
            self.execute_script("COMMIT")?;
            self.is_in_transaction = false;
            Ok(())
        })
    }

    /// Rolls the transaction back. Does nothing outside a transaction.
    pub fn roll_back(&mut self) {
        if self.is_in_transaction {
            // This fails only if the transaction has ended by itself.
            let _ = self.execute_script("ROLLBACK");
            self.is_in_transaction = false;
        }
    }

    /// Runs `work` in a transaction of [`Database::begin_writing`] and commits it, or rolls it back
    /// after an error.
    pub fn in_write_transaction<T>(
        &mut self,
        table: &str,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        self.begin_writing(table)?;
        let outcome = work(self).inspect_err(|_| self.roll_back())?;
        self.commit().inspect_err(|_| self.roll_back())?;
        Ok(outcome)
    }

    /// Runs one statement and returns its rows. Parameters are written `$1`, `$2` and so on in both
    /// dialects.
    pub fn rows<T: Record>(&mut self, sql: &str, arguments: &[Argument]) -> Result<Vec<T>> {
        let server = match &self.connection {
            Connection::Sqlite(file) => {
                return sqlite::rows(file, sql, arguments).map_err(|cause| {
                    sqlite::to_error(cause, &self.address, self.corruption_error)
                });
            }
            Connection::Postgres(server, _) => server.clone(),
        };

        if self.is_in_transaction {
            self.in_session(&server, async |session| {
                postgres::rows::<T>(session, sql, arguments).await
            })
        } else {
            self.in_session(&server, async |session| {
                server
                    .rows_in_own_transaction::<T>(session, sql, arguments)
                    .await
            })
        }
    }

    /// Runs one statement and ignores its rows.
    pub fn execute(&mut self, sql: &str, arguments: &[Argument]) -> Result<()> {
        self.rows::<()>(sql, arguments)?;
        Ok(())
    }

    /// Runs any number of statements that have no parameters.
    pub fn execute_script(&mut self, sql: &str) -> Result<()> {
        match &self.connection {
            Connection::Sqlite(file) => file
                .execute_batch(sql)
                .map_err(|cause| sqlite::to_error(cause, &self.address, self.corruption_error)),
            Connection::Postgres(server, _) => self.in_session(&server.clone(), async |session| {
                postgres::script(session, sql).await
            }),
        }
    }

    /// Returns how many of its migrations a part of the schema, such as the ledger, has had. That
    /// is 0 if the part does not exist. Fails if the part is newer than `migrations`.
    pub fn version(&mut self, part: &str, migrations: &[Migration]) -> Result<usize> {
        let version = self.stored_version(part)?;
        refuse_newer(
            format_args!("the {part} in {}", self.address),
            version,
            migrations.len() as i64,
        )?;
        Ok(version.max(0) as usize)
    }

    /// Brings a part of the schema up to date, within the caller's transaction. Returns the version
    /// that it had before.
    pub fn migrate(&mut self, part: &str, migrations: &[Migration]) -> Result<usize> {
        let old_version = self.version(part, migrations)?;

        for (migration, version) in migrations.iter().zip(1..).skip(old_version) {
            let sql = if self.is_postgres() {
                format!(
                    "{}; CREATE TABLE IF NOT EXISTS icelock_versions (part TEXT PRIMARY KEY, version BIGINT NOT NULL);
                     INSERT INTO icelock_versions VALUES ('{part}', {version}) ON CONFLICT (part) DO UPDATE SET version = {version}",
                    migration.postgres
                )
            } else {
                format!(
                    "{}; PRAGMA user_version = {version}",
                    migration.sqlite.trim_end_matches([';', '\n'])
                )
            };
            self.execute_script(&sql)?;
        }
        Ok(old_version)
    }

    fn stored_version(&mut self, part: &str) -> Result<i64> {
        let rows: Vec<(i64,)> = if self.is_postgres() {
            let versions_table = self.rows::<()>(
                "SELECT 1 WHERE to_regclass('icelock_versions') IS NOT NULL",
                &[],
            )?;
            if versions_table.is_empty() {
                return Ok(0);
            }
            self.rows(
                "SELECT version FROM icelock_versions WHERE part = $1",
                &[Argument::text(part)],
            )?
        } else {
            self.rows("PRAGMA user_version", &[])?
        };
        Ok(rows.first().map_or(0, |row| row.0))
    }

    fn begin(&mut self, sql: &str) -> Result<()> {
        let result = self.execute_script(sql);
        // A script that fails after its BEGIN leaves a transaction to roll back.
        self.is_in_transaction = true;
        result.inspect_err(|_| self.roll_back())
    }

    /// Runs `work` on the PostgreSQL session, and connects first if there is none.
    ///
    /// Outside a transaction, `work` is run again if the session turns out to be broken, so it must
    /// be safe to repeat.
    fn in_session<T>(
        &mut self,
        server: &Postgres,
        mut work: impl AsyncFnMut(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T> {
        loop {
            let (mut session, may_be_stale) = match self.take_session() {
                Some(session) => (session, !self.is_in_transaction),
                None if self.is_in_transaction => {
                    return Err(self
                        .postgres_error(std::io::Error::other("the connection was lost").into()));
                }
                None => (self.open_session(server)?, false),
            };

            match block_on_with_timeout(self.timeout, work(&mut session))? {
                // The session may have broken while it was idle, so the loop tries again with a new
                // one.
                Err(cause) if postgres::is_unusable(&cause) && may_be_stale => {}
                Err(cause) if postgres::is_unusable(&cause) => {
                    return Err(self.postgres_error(cause));
                }
                outcome => {
                    self.connection = Connection::Postgres(server.clone(), Some(session));
                    return outcome.map_err(|cause| self.postgres_error(cause));
                }
            }
        }
    }

    fn take_session(&mut self) -> Option<PgConnection> {
        match &mut self.connection {
            Connection::Sqlite(_) => None,
            Connection::Postgres(_, session) => session.take(),
        }
    }

    fn open_session(&self, server: &Postgres) -> Result<PgConnection> {
        let hosts = server.hosts()?;
        runtime()?
            .block_on(server.connect(&hosts))
            .map_err(|cause| self.postgres_error(cause))
    }

    /// Converts an error from PostgreSQL into ours, and chooses the kind and the hint by its
    /// SQLSTATE code.
    fn postgres_error(&self, cause: sqlx::Error) -> Error {
        let code = cause
            .as_database_error()
            .and_then(|error| error.code())
            .unwrap_or_default()
            .into_owned();
        let message = format!("{}: {}", self.address, postgres::message_of(&cause));
        if matches!(cause, sqlx::Error::ColumnDecode { .. }) {
            return (self.corruption_error)(message).caused_by(cause);
        }

        let error = match code.as_str() {
            // A table or a column is missing, or the data or an index is corrupt.
            "42P01" | "42703" | "XX001" | "XX002" => (self.corruption_error)(message),
            // The server refused the role or its password, or has no such database or schema.
            "28000" | "28P01" | "3D000" | "3F000" => {
                Error::invalid(message).hint("check `database` and `password_file` under [storage]")
            }
            // The server is read-only.
            "25006" => Error::fault(message).hint(
                "name the primary, or all the hosts, in `database` under [storage]; \
                     nothing is lost",
            ),
            // The role lacks a privilege.
            "42501" => Error::invalid(message).hint(
                "run `icelock init` as the database's owner, and apply \
                     deploy/postgres/grants.sql",
            ),
            _ => Error::fault(message)
                .hint("check that server with `icelock doctor`; nothing is lost"),
        };
        error.caused_by(cause)
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // The session is closed on a separate thread, because the last owner may be an asynchronous
        // task, and a task must not block on another runtime.
        if let Some(session) = self.take_session() {
            let timeout = self.timeout;
            std::thread::scope(|scope| {
                let closing = scope.spawn(|| block_on_with_timeout(timeout, session.close()));
                let _ = closing.join();
            });
        }
    }
}

impl Argument {
    pub fn text(text: impl ToString) -> Self {
        Self::Text(Some(text.to_string()))
    }

    /// Makes an integer argument. A number that does not fit becomes `i64::MAX`.
    pub fn number(number: impl TryInto<i64>) -> Self {
        Self::Number(Some(number.try_into().unwrap_or(i64::MAX)))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { path, .. } | Self::Copy(path) => {
                write!(
                    f,
                    "state/{}",
                    path.file_name().unwrap_or_default().display()
                )
            }
            Self::Postgres(postgres) => postgres.fmt(f),
        }
    }
}

/// Runs `work` to its end or until the timeout. The outer error means that the runtime could not be
/// started.
fn block_on_with_timeout<T>(
    timeout: Duration,
    work: impl Future<Output = sqlx::Result<T>>,
) -> Result<sqlx::Result<T>> {
    let timed = runtime()?.block_on(async { tokio::time::timeout(timeout, work).await });
    Ok(timed.unwrap_or_else(|_| Err(postgres::timed_out(timeout))))
}

fn runtime() -> Result<&'static Runtime> {
    RUNTIME.as_ref().or_fault("cannot start")
}
