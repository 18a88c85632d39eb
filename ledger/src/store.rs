//! The database connection, and all that is particular to its driver.

use std::cell::OnceCell;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fs_err::os::unix::fs::OpenOptionsExt;
use icelock_site::{Layout, durable};
use icelock_trust::{Context, Error, PublicKey, Result, SecretKey, refuse_newer};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqliteRow, SqliteSynchronous};
use sqlx::{ConnectOptions, Connection, Executor, FromRow, Sqlite, SqliteConnection};
use tokio::runtime::Handle;

use crate::{Checkpoint, Entry, Event, Transaction};

const FORMAT: i64 = 1;
/// Takes the write lock at once, so that what a transaction has read stays true until it commits.
const BEGIN_WRITING: &str = "BEGIN IMMEDIATE";

/// A site's ledger. Its methods block, so a server calls them from a blocking thread.
pub struct Ledger {
    /// `None` only while it is being closed.
    connection: Mutex<Option<SqliteConnection>>,
    runtime: Handle,
    layout: Layout,
    pub(crate) key: PublicKey,
    origin: String,
}

/// A consistent view of the ledger.
pub struct Session<'a> {
    connection: MutexGuard<'a, Option<SqliteConnection>>,
    pub(crate) ledger: &'a Ledger,
    secret: OnceCell<SecretKey>,
    is_open: bool,
}

pub(crate) enum Argument {
    Text(Option<String>),
    Number(Option<i64>),
}

impl Ledger {
    /// Opens the ledger, creating it if the site has none.
    pub fn create(layout: &Layout, runtime: Handle) -> Result<Self> {
        // SQLite gives its journal the permissions of this file. Annexes hold cell values.
        fs_err::OpenOptions::new().create(true).append(true).mode(0o600).open(layout.ledger())?;
        durable::sync_folder(&layout.state())?;
        let ledger = Self::connect(layout, runtime)?;
        let mut session = ledger.begin(BEGIN_WRITING)?;
        if session.format()? == 0 {
            session.script(include_str!("schema.sql"))?;
            session.script(&format!("PRAGMA user_version = {FORMAT}"))?;
            let mut transaction = Transaction::first(session);
            transaction.append(Entry::new(Event::Created { key: ledger.key }))?;
            transaction.commit()?;
        } else {
            drop(session);
        }
        Ok(ledger)
    }

    pub fn open(layout: &Layout, runtime: Handle) -> Result<Self> {
        let ledger = Self::connect(layout, runtime)?;
        if ledger.read()?.format()? == 0 {
            return Err(missing());
        }
        Ok(ledger)
    }

    /// The log's name, in checkpoints and in what people sign.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    pub fn read(&self) -> Result<Session<'_>> {
        self.begin("BEGIN")
    }

    /// Writes the ledger as it is at one moment to a file that is empty or does not exist.
    pub fn copy_to(&self, path: &Path) -> Result<()> {
        self.outside_transactions().execute("VACUUM INTO $1", vec![Argument::text(path.display())])
    }

    /// Runs `change` in one transaction, and signs the tree that results.
    pub fn write<T>(&self, change: impl FnOnce(&mut Transaction<'_>) -> Result<T>) -> Result<T> {
        let mut transaction = Transaction::resume(self.begin(BEGIN_WRITING)?)?;
        let outcome = change(&mut transaction)?;
        transaction.commit()?;
        Ok(outcome)
    }

    fn connect(layout: &Layout, runtime: Handle) -> Result<Self> {
        let key = layout.site_public_key()?;
        if !layout.ledger().exists() {
            return Err(missing());
        }
        let options = SqliteConnectOptions::new()
            .filename(layout.ledger())
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .busy_timeout(Duration::from_secs(30));
        let connection = runtime.block_on(options.connect()).map_err(unavailable)?;
        let origin = Checkpoint::origin_of(&key);
        Ok(Self { connection: Mutex::new(Some(connection)), runtime, layout: layout.clone(), key, origin })
    }

    pub(crate) fn outside_transactions(&self) -> Session<'_> {
        let connection = self.connection.lock().unwrap_or_else(PoisonError::into_inner);
        Session { connection, ledger: self, secret: OnceCell::new(), is_open: false }
    }

    fn begin(&self, statement: &str) -> Result<Session<'_>> {
        let mut session = self.outside_transactions();
        session.is_open = true;
        session.script(statement)?;
        Ok(session)
    }
}

impl Session<'_> {
    /// The log's name, in checkpoints and in signed decisions.
    pub fn origin(&self) -> &str {
        &self.ledger.origin
    }

    /// Read only by what writes, so that reading the ledger needs no access to the key.
    pub(crate) fn secret(&self) -> Result<&SecretKey> {
        if let Some(secret) = self.secret.get() {
            return Ok(secret);
        }
        let secret = self.ledger.layout.site_key()?;
        Ok(self.secret.get_or_init(|| secret))
    }

    pub(crate) fn rows<T>(&mut self, sql: &str, arguments: Vec<Argument>) -> Result<Vec<T>>
    where
        T: for<'r> FromRow<'r, SqliteRow> + Send + Unpin,
    {
        let query = arguments.into_iter().fold(sqlx::query_as::<Sqlite, T>(sql), |query, argument| match argument {
            Argument::Text(text) => query.bind(text),
            Argument::Number(number) => query.bind(number),
        });
        self.ledger.runtime.block_on(query.fetch_all(self.connection()?)).map_err(unavailable)
    }

    pub(crate) fn execute(&mut self, sql: &str, arguments: Vec<Argument>) -> Result<()> {
        self.rows::<()>(sql, arguments).map(drop)
    }

    pub(crate) fn commit(mut self) -> Result<()> {
        self.script("COMMIT")?;
        self.is_open = false;
        Ok(())
    }

    fn connection(&mut self) -> Result<&mut SqliteConnection> {
        self.connection.as_mut().ok_or_else(|| Error::fault("the ledger is closed"))
    }

    fn script(&mut self, sql: &str) -> Result<()> {
        self.ledger.runtime.block_on(self.connection()?.execute(sql)).map(drop).map_err(unavailable)
    }

    fn format(&mut self) -> Result<i64> {
        let format = self.rows::<(i64,)>("PRAGMA user_version", Vec::new())?.first().map_or(0, |row| row.0);
        refuse_newer("state/ledger.db", format, FORMAT)?;
        Ok(format)
    }
}

impl Drop for Ledger {
    /// Closing folds the write-ahead log back, so that a site at rest has its whole ledger in one file.
    fn drop(&mut self) {
        if let Some(connection) = self.connection.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            let _ = self.runtime.block_on(connection.close());
        }
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        if self.is_open {
            // This fails only where SQLite has already rolled back by itself.
            let _ = self.script("ROLLBACK");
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

pub(crate) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).or_fault("cannot encode a record")
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|cause| damaged(format!("a record cannot be read: {cause}")))
}

pub(crate) fn damaged(problem: impl std::fmt::Display) -> Error {
    Error::refused(format!("the ledger was altered or is damaged: {problem}"))
        .hint("keep a copy of state/ledger.db, then restore it from a backup; `icelock audit verify` lists what it can")
}

fn missing() -> Error {
    Error::invalid("this site has no ledger").hint("run `icelock init` for a new site, or restore state/ledger.db")
}

/// A database that is busy or on a full disk will recover. One that has lost its tables or its form will not.
fn unavailable(cause: sqlx::Error) -> Error {
    const SQL_ERROR: i32 = 1;
    const CORRUPT: i32 = 11;
    const NOT_A_DATABASE: i32 = 26;
    let code = cause.as_database_error().and_then(|error| error.code()?.parse::<i32>().ok()).map(|code| code & 0xff);
    if matches!(code, Some(SQL_ERROR | CORRUPT | NOT_A_DATABASE)) || matches!(cause, sqlx::Error::ColumnDecode { .. }) {
        return damaged(cause);
    }
    Error::fault(format!("state/ledger.db: {cause}")).hint("run the command again; nothing is lost")
}
