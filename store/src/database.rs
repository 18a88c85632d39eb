//! One connection to SQLite or PostgreSQL: its transactions, its migrations and its errors.

use std::fmt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use icelock_trust::{Context, Error, Result, refuse_newer};
use sqlx::postgres::PgRow;
use sqlx::{Connection as _, FromRow, PgConnection};
use tokio::runtime::{Builder, Runtime};

use crate::{Postgres, failpoint, lease, postgres, sqlite};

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
    connection: Connection,
    is_in_transaction: bool,
    pub(crate) patience: Duration,
    /// Makes the error for a database that has lost its tables or its form, which no retry mends.
    damaged: fn(String) -> Error,
}

enum Connection {
    Sqlite(rusqlite::Connection),
    /// None until it is first needed, and after it was lost.
    Postgres(Postgres, Option<PgConnection>),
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
pub trait Record:
    for<'r> TryFrom<&'r rusqlite::Row<'r>, Error = rusqlite::Error> + for<'r> FromRow<'r, PgRow> + Send + Unpin
{
}
impl<T> Record for T where
    T: for<'r> TryFrom<&'r rusqlite::Row<'r>, Error = rusqlite::Error> + for<'r> FromRow<'r, PgRow> + Send + Unpin
{
}

impl Database {
    pub fn connect(address: Address, damaged: fn(String) -> Error) -> Result<Self> {
        let opened = match &address {
            Address::File { path, has_log } => sqlite::open(path, *has_log),
            Address::Copy(path) => sqlite::open_unchanging(path),
            Address::Postgres(server) => {
                let mut database = Self::unconnected(server, damaged);
                database.connection = Connection::Postgres(server.clone(), Some(database.open_session(server)?));
                return Ok(database);
            }
        };
        let connection = opened.map_err(|cause| sqlite::explain(&cause, &address, damaged))?;
        Ok(Self::new(address, Connection::Sqlite(connection), damaged))
    }

    pub(crate) fn unconnected(server: &Postgres, damaged: fn(String) -> Error) -> Self {
        Self::new(Address::Postgres(server.clone()), Connection::Postgres(server.clone(), None), damaged)
    }

    fn new(address: Address, connection: Connection, damaged: fn(String) -> Error) -> Self {
        Self { address, connection, is_in_transaction: false, patience: LONGEST_STATEMENT, damaged }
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
        let server = match &self.connection {
            Connection::Sqlite(file) => {
                return sqlite::rows(file, sql, arguments)
                    .map_err(|cause| sqlite::explain(&cause, &self.address, self.damaged));
            }
            Connection::Postgres(server, _) => server.clone(),
        };
        match self.is_in_transaction {
            true => self.in_session(&server, async |session| postgres::rows::<T>(session, sql, arguments).await),
            false => self.in_session(&server, async |session| server.rows_alone::<T>(session, sql, arguments).await),
        }
    }

    pub fn execute(&mut self, sql: &str, arguments: &[Argument]) -> Result<()> {
        self.rows::<()>(sql, arguments).map(drop)
    }

    pub fn script(&mut self, sql: &str) -> Result<()> {
        match &self.connection {
            Connection::Sqlite(file) => {
                file.execute_batch(sql).map_err(|cause| sqlite::explain(&cause, &self.address, self.damaged))
            }
            Connection::Postgres(server, _) => {
                self.in_session(&server.clone(), async |session| postgres::script(session, sql).await)
            }
        }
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
    fn in_session<T>(
        &mut self,
        server: &Postgres,
        mut work: impl AsyncFnMut(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T> {
        loop {
            let (mut session, may_be_stale) = match self.take_session() {
                Some(session) => (session, !self.is_in_transaction),
                None if self.is_in_transaction => {
                    return Err(self.explain(std::io::Error::other("the connection was lost").into()));
                }
                None => (self.open_session(server)?, false),
            };
            match within(self.patience, work(&mut session))? {
                Err(cause) if postgres::is_unusable(&cause) && may_be_stale => {}
                Err(cause) if postgres::is_unusable(&cause) => return Err(self.explain(cause)),
                outcome => {
                    self.connection = Connection::Postgres(server.clone(), Some(session));
                    return outcome.map_err(|cause| self.explain(cause));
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
        runtime()?.block_on(server.connect(&hosts)).map_err(|cause| self.explain(cause))
    }

    fn explain(&self, cause: sqlx::Error) -> Error {
        let code = cause.as_database_error().and_then(|error| error.code()).unwrap_or_default().into_owned();
        let told = format!("{}: {}", self.address, postgres::message_of(&cause));
        match &*code {
            _ if matches!(cause, sqlx::Error::ColumnDecode { .. }) => (self.damaged)(told),
            "42P01" | "42703" | "XX001" | "XX002" => (self.damaged)(told),
            "28000" | "28P01" | "3D000" | "3F000" => {
                Error::invalid(told).hint("check `database` and `password_file` under [storage]")
            }
            "25006" => Error::fault(told)
                .hint("name the primary, or all the hosts, in `database` under [storage]; nothing is lost"),
            "42501" => Error::invalid(told)
                .hint("run `icelock init` as the database's owner, and apply deploy/postgres/grants.sql"),
            _ => Error::fault(told).hint("check that server with `icelock doctor`; nothing is lost"),
        }
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // On a thread of its own, because the last owner may be an asynchronous task, which must not start another.
        if let Some(session) = self.take_session() {
            let patience = self.patience;
            std::thread::scope(|scope| _ = scope.spawn(|| within(patience, session.close())).join());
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
