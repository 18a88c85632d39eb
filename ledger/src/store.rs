//! Opening the ledger's database, and its transactions.

use std::cell::OnceCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use fs_err::os::unix::fs::OpenOptionsExt;
use icelock_base::{Context, Error, Result};
use icelock_site::{Layout, Vault, durable};
pub(crate) use icelock_store::Argument;
use icelock_store::{Address, Database, Migration, Record};
use icelock_trust::{PublicKey, SecretKey};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Checkpoint, Entry, Event, Transaction};

pub(crate) const PART: &str = "ledger";
pub(crate) const MIGRATIONS: &[Migration] = &[Migration {
    sqlite: include_str!("../migrations/1-tables.sql"),
    postgres: concat!(include_str!("../migrations/1-tables.sql"), include_str!("../migrations/1-postgres.sql")),
}];

/// A site's ledger. Its methods block, so a server calls them from a blocking thread.
pub struct Ledger {
    database: Mutex<Database>,
    layout: Layout,
    pub(crate) key: PublicKey,
    origin: String,
}

/// A consistent view of the ledger.
pub struct Session<'a> {
    pub(crate) database: MutexGuard<'a, Database>,
    pub(crate) ledger: &'a Ledger,
    pub(crate) secret: OnceCell<SecretKey>,
}

impl Ledger {
    /// Creates the ledger if the site has none, or brings its tables up to date. Returns whether it is new.
    pub fn create(layout: &Layout) -> Result<bool> {
        let key = layout.site_public_key()?;
        let database = Mutex::new(create_database(layout.ledger())?);
        let ledger = Self { database, layout: layout.clone(), key, origin: Checkpoint::origin_of(&key) };
        let mut session = ledger.begin_writing()?;
        if session.database.migrate(PART, MIGRATIONS)? > 0 {
            return session.commit().map(|()| false);
        }
        if Vault::is_used(layout)? {
            let problem = format!("the ledger in {} is empty, and the vault has been in use", layout.ledger());
            return Err(
                Error::invalid(problem).hint("restore the site from a backup, or give a new site a vault of its own")
            );
        }
        let mut transaction = Transaction::first(session);
        transaction.append(Entry::new(Event::Created { key }))?;
        transaction.commit().map(|()| true)
    }

    pub fn open(layout: &Layout) -> Result<Self> {
        Self::open_under(layout, layout.site_public_key()?)
    }

    /// Whatever `keys/site.pub` says.
    pub fn open_under(layout: &Layout, key: PublicKey) -> Result<Self> {
        if matches!(layout.ledger(), Address::File { path, .. } if !path.exists()) {
            return Err(missing(layout));
        }
        let mut database = Database::connect(layout.ledger(), damaged)?;
        match database.version(PART, MIGRATIONS)? {
            0 => return Err(missing(layout)),
            version if version < MIGRATIONS.len() => {
                return Err(Error::invalid("this site's ledger is of an earlier version")
                    .hint("run `icelock init`, as the database's owner"));
            }
            _ => {}
        }
        // It is named after its first key. A head that is not signed is for the audit to report.
        let head = database.rows::<(String,)>("SELECT note FROM head", &[])?.pop();
        let origin = head
            .and_then(|(note,)| Checkpoint::verify(&note, &key).ok())
            .map_or(Checkpoint::origin_of(&key), |head| head.origin);
        Ok(Self { database: database.into(), layout: layout.clone(), key, origin })
    }

    /// The log's name, in checkpoints and in what people sign.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    pub fn read(&self) -> Result<Session<'_>> {
        let mut session = self.outside_transactions();
        session.database.begin_reading().map(|()| session)
    }

    /// Runs `change` in one transaction, and signs the tree that results.
    pub fn write<T>(&self, change: impl FnOnce(&mut Transaction<'_>) -> Result<T>) -> Result<T> {
        let mut transaction = Transaction::resume(self.begin_writing()?)?;
        let outcome = change(&mut transaction)?;
        transaction.commit()?;
        Ok(outcome)
    }

    pub(crate) fn outside_transactions(&self) -> Session<'_> {
        Session {
            database: self.database.lock().unwrap_or_else(PoisonError::into_inner),
            ledger: self,
            secret: OnceCell::new(),
        }
    }

    fn begin_writing(&self) -> Result<Session<'_>> {
        let mut session = self.outside_transactions();
        session.database.begin_writing(PART).map(|()| session)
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

    pub(crate) fn rows<T: Record>(&mut self, sql: &str, arguments: Vec<Argument>) -> Result<Vec<T>> {
        self.database.rows(sql, &arguments)
    }

    pub(crate) fn execute(&mut self, sql: &str, arguments: Vec<Argument>) -> Result<()> {
        self.database.execute(sql, &arguments)
    }

    pub(crate) fn commit(mut self) -> Result<()> {
        self.database.commit()
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.database.roll_back();
    }
}

pub(crate) fn create_database(address: Address) -> Result<Database> {
    if let Address::File { path, .. } = &address {
        // SQLite gives its journal the permissions of this file. Annexes hold cell values.
        fs_err::OpenOptions::new().create(true).append(true).mode(0o600).open(path)?;
        durable::sync_folder(durable::parent(path))?;
    }
    Database::connect(address, damaged)
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).or_fault("cannot encode a record")
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(|cause| damaged(format!("a record cannot be read: {cause}")))
}

pub(crate) fn damaged(problem: impl std::fmt::Display) -> Error {
    Error::refused(format!("the ledger was altered or is damaged: {problem}"))
        .hint("keep a copy of its database, then restore it from a backup; `icelock audit verify` lists what it can")
}

fn missing(layout: &Layout) -> Error {
    Error::invalid(format!("this site has no ledger in {}", layout.ledger()))
        .hint("run `icelock init` for a new site, or restore it")
}
