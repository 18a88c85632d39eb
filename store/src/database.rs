//! One connection to SQLite or PostgreSQL, and all that is particular to either.

use std::fmt;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Duration;

use icelock_trust::{Context, Error, Result, refuse_newer};
use sqlx::postgres::{PgConnectOptions, PgRow, PgSslMode};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteRow, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection as _, Executor, FromRow, PgConnection, SqliteConnection};
use tokio::runtime::{Builder, Runtime};

use crate::{Secret, failpoint, http, lease};

/// Of its own, so that leases are renewed however busy the queries keep the other one.
static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).thread_name("database").enable_all().build());

const LONGEST_CONNECT: Duration = Duration::from_secs(15);
/// A network that drops packets in silence must not hold a worker for ever.
const LONGEST_STATEMENT: Duration = Duration::from_secs(900);

#[derive(Debug, Clone, PartialEq)]
pub enum Address {
    /// Without a write-ahead log, an engine with read-only access to the file can open it.
    File {
        path: PathBuf,
        has_log: bool,
    },
    Postgres(Postgres),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Postgres {
    url: String,
    pub password: Secret,
    pub lease: Duration,
}

/// Its methods block. It connects again where the server was restarted between two transactions.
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

impl Postgres {
    /// No error repeats the URL.
    pub fn new(url: &str, password: Secret, lease: Duration) -> Result<Self> {
        let example = "write it like \"postgres://icelock@db.example/icelock\"";
        let rest = ["postgres://", "postgresql://"].iter().find_map(|scheme| url.strip_prefix(scheme));
        let rest = rest.ok_or_else(|| Error::invalid("this is not the URL of a PostgreSQL database").hint(example))?;
        if rest.rsplit_once('@').is_some_and(|(user, _)| user.contains(':')) || rest.contains("password=") {
            return Err(Error::invalid("this URL has a password in it, and every version of icelock.toml is kept")
                .hint("take it out, and give it by `password_file` or PGPASSWORD"));
        }
        url.parse::<PgConnectOptions>()
            .map_err(|cause| Error::invalid(format!("this URL cannot be read: {cause}")).hint(example))?;
        Ok(Self { url: url.to_owned(), password, lease })
    }

    /// Whether the server's certificate is checked, or the connection stays on this machine.
    pub fn is_private(&self) -> bool {
        self.url.parse::<PgConnectOptions>().is_ok_and(|options| {
            let host = options.get_host();
            options.get_socket().is_some()
                || host.starts_with('/')
                || http::is_loopback(host)
                || matches!(options.get_ssl_mode(), PgSslMode::VerifyFull | PgSslMode::VerifyCa)
        })
    }

    fn options(&self) -> Result<PgConnectOptions> {
        let options = self.url.parse::<PgConnectOptions>().or_invalid(self)?.application_name("icelock");
        Ok(match std::env::var("ICELOCK_DATABASE_USER").ok().filter(|user| !user.is_empty()) {
            Some(user) => options.username(&user),
            None => self.password.find()?.iter().fold(options, |options, password| options.password(password)),
        })
    }
}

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
        self.script(if self.is_postgres() { "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY" } else { "BEGIN" })?;
        self.is_in_transaction = true;
        Ok(())
    }

    /// Waits for the other writers of `table`, so that what the transaction reads stays true until it commits.
    /// The leases that this thread holds cannot be taken over until then, and if one has been, this fails.
    pub fn begin_writing(&mut self, table: &str) -> Result<()> {
        let begin = match &self.address {
            Address::File { .. } => "BEGIN IMMEDIATE".to_owned(),
            // The time-out ends the transaction of a worker that stalls in it.
            Address::Postgres(Postgres { lease, .. }) => format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = {};
                 SELECT pg_advisory_xact_lock(hashtext('icelock {table}'), hashtext(current_schema()))",
                lease.as_millis()
            ),
        };
        let begun = self.script(&begin);
        self.is_in_transaction = true;
        begun
            .and_then(|()| if self.is_postgres() { lease::fence(self) } else { Ok(()) })
            .inspect_err(|_| self.roll_back())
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
        macro_rules! bound {
            ($text:expr) => {
                arguments.iter().fold(sqlx::query_as(sql), |query, argument| match argument {
                    Argument::Text(text) => query.bind(text.as_deref().map($text)),
                    Argument::Number(number) => query.bind(*number),
                })
            };
        }
        self.run(async |connection| match connection {
            Connection::Sqlite(sqlite) => bound!(|text| text).fetch_all(sqlite).await,
            // Its texts cannot hold a zero byte. JSON has none, so this changes only what is searched for or shown.
            Connection::Postgres(postgres) => bound!(|text| text.replace('\0', "\u{fffd}")).fetch_all(postgres).await,
        })
    }

    pub fn execute(&mut self, sql: &str, arguments: &[Argument]) -> Result<()> {
        self.rows::<()>(sql, arguments).map(drop)
    }

    pub fn script(&mut self, sql: &str) -> Result<()> {
        self.run(async |connection| match connection {
            Connection::Sqlite(sqlite) => sqlite.execute(sql).await.map(drop),
            Connection::Postgres(postgres) => postgres.execute(sql).await.map(drop),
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
                Err(cause) if self.is_postgres() && is_lost(&cause) && may_be_stale => {}
                Err(cause) if self.is_postgres() && is_lost(&cause) => return Err(self.explain(cause)),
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
            Address::Postgres(postgres) => {
                within(LONGEST_CONNECT, postgres.options()?.connect())?.map(Connection::Postgres)
            }
        };
        opened.map_err(|cause| self.explain(cause))
    }

    fn explain(&self, cause: sqlx::Error) -> Error {
        const SQL_ERROR: i32 = 1;
        const CORRUPT: i32 = 11;
        const NOT_A_DATABASE: i32 = 26;
        let code = cause.as_database_error().and_then(|error| error.code()).unwrap_or_default().into_owned();
        let told = format!(
            "{}: {}",
            self.address,
            cause.as_database_error().map_or(cause.to_string(), |error| error.message().to_owned())
        );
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
            Self::File { path, .. } => write!(f, "state/{}", path.file_name().unwrap_or_default().display()),
            Self::Postgres(postgres) => postgres.fmt(f),
        }
    }
}

impl fmt::Display for Postgres {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url.split('?').next().unwrap_or_default())
    }
}

fn within<T>(patience: Duration, work: impl Future<Output = sqlx::Result<T>>) -> Result<sqlx::Result<T>> {
    let timed =
        RUNTIME.as_ref().or_fault("cannot start")?.block_on(async { tokio::time::timeout(patience, work).await });
    Ok(timed
        .unwrap_or_else(|_| Err(std::io::Error::other(format!("no answer within {} s", patience.as_secs())).into())))
}

/// The server has ended the session, or cannot be reached.
fn is_lost(cause: &sqlx::Error) -> bool {
    match cause.as_database_error().and_then(|error| error.code()) {
        Some(code) => code.starts_with("08") || code.starts_with("57P") || code == "25P03",
        None => matches!(cause, sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::Protocol(_)),
    }
}
