//! One connection to SQLite or PostgreSQL: its transactions, its migrations and its errors.

use std::fmt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use icelock_trust::{Context, Error, Result, refuse_newer};
use sqlx::postgres::PgRow;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteRow, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection as _, Executor, FromRow, PgConnection, SqliteConnection};
use tokio::runtime::{Builder, Runtime};

use crate::{Postgres, failpoint, lease, postgres};

/// Of its own, so that leases are renewed however busy the queries keep the other one.
static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).thread_name("database").enable_all().build());

/// A network that drops packets in silence must not hold a worker for ever.
const LONGEST_STATEMENT: Duration = Duration::from_secs(900);

#[derive(Debug, Clone, PartialEq)]
pub enum Address {
    /// Without a write-ahead log, an engine with read-only access to the file can open it.
    File {
        path: PathBuf,
        has_log: bool,
    },
    /// A copy in one file, which nothing writes. It may lie on read-only media.
    Copy(PathBuf),
    Postgres(Postgres),
}

/// Its methods block. It connects again where the server was restarted or replaced between two transactions.
pub struct Database {
    address: Address,
    connection: Option<Connection>,
    is_in_transaction: bool,
    pub(crate) patience: Duration,
    /// Makes the error for a database that has lost its tables or its form, which no retry mends.
    damaged: fn(String) -> Error,
}

enum Connection {
    Sqlite(SqliteConnection),
    Postgres(PgConnection),
}

#[derive(Clone)]
pub enum Argument {
    Text(Option<String>),
    Number(Option<i64>),
}

/// From one version to the next.
pub struct Migration {
    pub sqlite: &'static str,
    pub postgres: &'static str,
}

/// A tuple of texts and 64-bit numbers.
pub trait Record: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin {}
impl<T: for<'r> FromRow<'r, SqliteRow> + for<'r> FromRow<'r, PgRow> + Send + Unpin> Record for T {}

impl Database {
    pub fn connect(address: Address, damaged: fn(String) -> Error) -> Result<Self> {
        let mut database = Self::unconnected(address, damaged);
        database.connection = Some(database.open()?);
        Ok(database)
    }

    pub(crate) fn unconnected(address: Address, damaged: fn(String) -> Error) -> Self {
        Self { address, connection: None, is_in_transaction: false, patience: LONGEST_STATEMENT, damaged }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn is_postgres(&self) -> bool {
        matches!(self.address, Address::Postgres(_))
    }

    /// A consistent view, until [`Database::roll_back`].
    pub fn begin_reading(&mut self) -> Result<()> {
        let begin = match &self.address {
            Address::File { .. } | Address::Copy(_) => "BEGIN".to_owned(),
            Address::Postgres(server) => {
                format!("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; {}", server.primary_check())
            }
        };
        self.begin(&begin)
    }

    /// Waits for the other writers of `table`, so that what the transaction reads stays true until it commits.
    /// The leases that this thread holds cannot be taken over until then, and if one has been, this fails.
    pub fn begin_writing(&mut self, table: &str) -> Result<()> {
        let begin = match &self.address {
            Address::File { .. } | Address::Copy(_) => "BEGIN IMMEDIATE".to_owned(),
            // The time-out ends the transaction of a worker that stalls in it.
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

    /// After an error it is unknown whether it did.
    pub fn commit(&mut self) -> Result<()> {
        failpoint::around(format!("committing to {}", self.address), || {
            self.script("COMMIT").map(|()| self.is_in_transaction = false)
        })
    }

    /// Outside a transaction it does nothing.
    pub fn roll_back(&mut self) {
        if self.is_in_transaction {
            // This fails only where the transaction has ended by itself.
            let _ = self.script("ROLLBACK");
            self.is_in_transaction = false;
        }
    }

    /// Runs `work` in a transaction of [`Database::begin_writing`].
    pub fn writing<T>(&mut self, table: &str, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.begin_writing(table)?;
        work(self).and_then(|outcome| self.commit().map(|()| outcome)).inspect_err(|_| self.roll_back())
    }

    pub fn rows<T: Record>(&mut self, sql: &str, arguments: &[Argument]) -> Result<Vec<T>> {
        let outside_transaction = match &self.address {
            Address::Postgres(server) if !self.is_in_transaction => Some(server.clone()),
            _ => None,
        };
        self.run(async |connection| match connection {
            Connection::Sqlite(sqlite) => {
                let mut query = sqlx::query_as::<sqlx::Sqlite, T>(sql);
                for argument in arguments {
                    query = match argument {
                        Argument::Text(text) => query.bind(text.as_deref()),
                        Argument::Number(number) => query.bind(*number),
                    };
                }
                query.fetch_all(sqlite).await
            }
            Connection::Postgres(session) => match &outside_transaction {
                Some(server) => server.rows_alone::<T>(session, sql, arguments).await,
                None => postgres::rows::<T>(session, sql, arguments).await,
            },
        })
    }

    pub fn execute(&mut self, sql: &str, arguments: &[Argument]) -> Result<()> {
        self.rows::<()>(sql, arguments).map(drop)
    }

    pub fn script(&mut self, sql: &str) -> Result<()> {
        self.run(async |connection| match connection {
            Connection::Sqlite(sqlite) => sqlite.execute(sql).await.map(drop),
            Connection::Postgres(session) => postgres::script(session, sql).await,
        })
    }

    /// How many of its migrations a part has had, which is 0 if it is not there. A newer one is refused.
    pub fn version(&mut self, part: &str, migrations: &[Migration]) -> Result<usize> {
        let found = match self.is_postgres() {
            false => self.rows::<(i64,)>("PRAGMA user_version", &[])?,
            true if self.rows::<()>("SELECT 1 WHERE to_regclass('icelock_versions') IS NOT NULL", &[])?.is_empty() => {
                Vec::new()
            }
            true => self.rows("SELECT version FROM icelock_versions WHERE part = $1", &[Argument::text(part)])?,
        };
        let version = found.first().map_or(0, |row| row.0);
        refuse_newer(format_args!("the {part} in {}", self.address), version, migrations.len() as i64)?;
        Ok(version.max(0) as usize)
    }

    /// Brings a part up to date, within the caller's transaction. Returns the version that it had.
    pub fn migrate(&mut self, part: &str, migrations: &[Migration]) -> Result<usize> {
        let (had, is_postgres) = (self.version(part, migrations)?, self.is_postgres());
        for (migration, version) in migrations.iter().zip(1..).skip(had) {
            self.script(&match is_postgres {
                false => format!("{}; PRAGMA user_version = {version}", migration.sqlite.trim_end_matches([';', '\n'])),
                true => format!(
                    "{}; CREATE TABLE IF NOT EXISTS icelock_versions (part TEXT PRIMARY KEY, version BIGINT NOT NULL);
                     INSERT INTO icelock_versions VALUES ('{part}', {version}) ON CONFLICT (part) DO UPDATE SET version = {version}",
                    migration.postgres
                ),
            })?;
        }
        Ok(had)
    }

    fn begin(&mut self, sql: &str) -> Result<()> {
        let begun = self.script(sql);
        // A script that fails after its BEGIN leaves a transaction to roll back.
        self.is_in_transaction = true;
        begun.inspect_err(|_| self.roll_back())
    }

    /// A statement outside a transaction must be one that can be repeated.
    fn run<T>(&mut self, mut work: impl AsyncFnMut(&mut Connection) -> sqlx::Result<T>) -> Result<T> {
        loop {
            let may_be_stale = self.connection.is_some() && !self.is_in_transaction;
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None if self.is_in_transaction => {
                    return Err(self.explain(std::io::Error::other("the connection was lost").into()));
                }
                None => self.open()?,
            };
            match within(self.patience, work(&mut connection))? {
                Err(cause) if self.is_postgres() && postgres::is_unusable(&cause) && may_be_stale => {}
                Err(cause) if self.is_postgres() && postgres::is_unusable(&cause) => return Err(self.explain(cause)),
                outcome => {
                    self.connection = Some(connection);
                    return outcome.map_err(|cause| self.explain(cause));
                }
            }
        }
    }

    fn open(&self) -> Result<Connection> {
        let opened = match &self.address {
            Address::File { path, has_log } => {
                let options = SqliteConnectOptions::new().filename(path).busy_timeout(Duration::from_secs(30));
                // Without the log, a commit depends on the journal's removal, which only `Extra` syncs.
                let options = match has_log {
                    true => options.journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Full),
                    false => options.synchronous(SqliteSynchronous::Extra),
                };
                within(self.patience, options.connect())?.map(Connection::Sqlite)
            }
            Address::Copy(path) => {
                let options = SqliteConnectOptions::new().filename(path).read_only(true).immutable(true);
                within(self.patience, options.connect())?.map(Connection::Sqlite)
            }
            Address::Postgres(server) => {
                let hosts = server.hosts()?;
                runtime()?.block_on(server.connect(&hosts)).map(Connection::Postgres)
            }
        };
        opened.map_err(|cause| self.explain(cause))
    }

    fn explain(&self, cause: sqlx::Error) -> Error {
        const SQL_ERROR: i32 = 1;
        const CORRUPT: i32 = 11;
        const NOT_A_DATABASE: i32 = 26;
        let code = cause.as_database_error().and_then(|error| error.code()).unwrap_or_default().into_owned();
        let told = format!("{}: {}", self.address, postgres::message_of(&cause));
        let is_damage = match self.is_postgres() {
            true => ["42P01", "42703", "XX001", "XX002"].contains(&&*code),
            false => {
                code.parse::<i32>().is_ok_and(|code| [SQL_ERROR, CORRUPT, NOT_A_DATABASE].contains(&(code & 0xff)))
            }
        };
        match &*code {
            _ if is_damage || matches!(cause, sqlx::Error::ColumnDecode { .. }) => (self.damaged)(told),
            "28000" | "28P01" | "3D000" | "3F000" => {
                Error::invalid(told).hint("check `database` and `password_file` under [storage]")
            }
            "25006" => Error::fault(told)
                .hint("name the primary, or all the hosts, in `database` under [storage]; nothing is lost"),
            "42501" => Error::invalid(told)
                .hint("run `icelock init` as the database's owner, and apply deploy/postgres/grants.sql"),
            _ if self.is_postgres() => {
                Error::fault(told).hint("check that server with `icelock doctor`; nothing is lost")
            }
            _ => Error::fault(told).hint("run the command again; nothing is lost"),
        }
    }
}

impl Drop for Database {
    /// Closing folds SQLite's write-ahead log back, so that a site at rest has each database in one file.
    fn drop(&mut self) {
        let close = |connection| async {
            match connection {
                Connection::Sqlite(sqlite) => sqlite.close().await,
                Connection::Postgres(postgres) => postgres.close().await,
            }
        };
        // On a thread of its own, because the last owner may be an asynchronous task, which must not start another.
        if let Some(connection) = self.connection.take() {
            std::thread::scope(|scope| _ = scope.spawn(|| within(self.patience, close(connection))).join());
        }
    }
}

impl Argument {
    pub fn text(text: impl ToString) -> Self {
        Self::Text(Some(text.to_string()))
    }

    pub fn number(number: impl TryInto<i64>) -> Self {
        Self::Number(Some(number.try_into().unwrap_or(i64::MAX)))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File { path, .. } | Self::Copy(path) => {
                write!(f, "state/{}", path.file_name().unwrap_or_default().display())
            }
            Self::Postgres(postgres) => postgres.fmt(f),
        }
    }
}

fn within<T>(patience: Duration, work: impl Future<Output = sqlx::Result<T>>) -> Result<sqlx::Result<T>> {
    let timed = runtime()?.block_on(async { tokio::time::timeout(patience, work).await });
    Ok(timed.unwrap_or_else(|_| Err(postgres::timed_out(patience))))
}

fn runtime() -> Result<&'static Runtime> {
    RUNTIME.as_ref().or_fault("cannot start")
}
