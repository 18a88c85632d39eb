//! Opening the ledger's database, and its transactions.

use std::cell::OnceCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use fs_err::os::unix::fs::OpenOptionsExt;
use icelock_base::Digest;
use icelock_base::{Context, Error, Result};
use icelock_site::{Layout, Vault, durable};
pub(crate) use icelock_store::Argument;
use icelock_store::{Address, Database, Migration, Record};
use icelock_trust::{PublicKey, SecretKey};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Checkpoint, Entry, Event, Transaction};

/// The name under which the database keeps the version of the ledger's tables, and their write
/// lock.
pub(crate) const SCHEMA_NAME: &str = "ledger";
pub(crate) const MIGRATIONS: &[Migration] = &[Migration {
    sqlite: include_str!("../migrations/1-tables.sql"),
    postgres: concat!(
        include_str!("../migrations/1-tables.sql"),
        include_str!("../migrations/1-postgres.sql")
    ),
}];

/// A site's ledger. Its methods block, so a server calls them from a blocking thread.
pub struct Ledger {
    database: Mutex<Database>,
    layout: Layout,
    /// The site's public key.
    pub(crate) key: PublicKey,
    origin: String,
}

/// A consistent view of the ledger.
pub struct Session<'a> {
    pub(crate) database: MutexGuard<'a, Database>,
    pub(crate) ledger: &'a Ledger,
    /// The site's private key, once [`Session::secret_key`] has loaded it.
    pub(crate) secret: OnceCell<SecretKey>,
}

impl Ledger {
    /// Creates the ledger if the site has none, or brings its tables up to date. Returns whether it
    /// is new.
    pub fn create(layout: &Layout) -> Result<bool> {
        let key = layout.site_public_key()?;
        let database = Mutex::new(create_database(layout.ledger())?);
        let ledger = Self {
            database,
            layout: layout.clone(),
            key,
            origin: Checkpoint::origin_of(&key),
        };

        let mut session = ledger.begin_writing()?;
        let previous_version = session.database.migrate(SCHEMA_NAME, MIGRATIONS)?;
        if previous_version > 0 {
            session.commit()?;
            return Ok(false);
        }

        if Vault::is_used(layout)? {
            let problem = format!(
                "the ledger in {} is empty, and the vault has been in use",
                layout.ledger()
            );
            return Err(Error::invalid(problem)
                .hint("restore the site from a backup, or give a new site a vault of its own"));
        }

        let mut transaction = Transaction::on_empty_ledger(session);
        transaction.append(Entry::new(Event::Created { key }))?;
        transaction.commit()?;
        Ok(true)
    }

    pub fn open(layout: &Layout) -> Result<Self> {
        Self::open_with_key(layout, layout.site_public_key()?)
    }

    /// Opens the ledger with `key` as the site's public key, whatever `keys/site.pub` says.
    pub fn open_with_key(layout: &Layout, key: PublicKey) -> Result<Self> {
        if matches!(layout.ledger(), Address::File { path, .. } if !path.exists()) {
            return Err(no_ledger_error(layout));
        }

        let mut database = Database::connect(layout.ledger(), damaged)?;
        match database.version(SCHEMA_NAME, MIGRATIONS)? {
            0 => return Err(no_ledger_error(layout)),
            version if version < MIGRATIONS.len() => {
                return Err(
                    Error::invalid("this site's ledger is of an earlier version")
                        .hint("run `icelock init`, as the database's owner"),
                );
            }
            _ => {}
        }

        // The ledger is named after its first key, which may have been replaced, so the name is
        // taken from the head. A head that is not validly signed is left for the audit to report.
        let head_row = database
            .rows::<(String,)>("SELECT note FROM head", &[])?
            .pop();
        let origin = match head_row.and_then(|(note,)| Checkpoint::verify(&note, &key).ok()) {
            Some(head) => head.origin,
            None => Checkpoint::origin_of(&key),
        };
        Ok(Self {
            database: database.into(),
            layout: layout.clone(),
            key,
            origin,
        })
    }

    /// Returns the ledger's unique name, which appears in checkpoints and in what people sign.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    /// Begins a read transaction, which lasts until the session is dropped.
    pub fn read(&self) -> Result<Session<'_>> {
        let mut session = self.session_without_transaction();
        session.database.begin_reading()?;
        Ok(session)
    }

    /// Runs `change` in one transaction, and signs the tree that results.
    pub fn write<T>(&self, change: impl FnOnce(&mut Transaction<'_>) -> Result<T>) -> Result<T> {
        let mut transaction = Transaction::resume(self.begin_writing()?)?;
        let outcome = change(&mut transaction)?;
        transaction.commit()?;
        Ok(outcome)
    }

    pub(crate) fn session_without_transaction(&self) -> Session<'_> {
        Session {
            database: self.database.lock().unwrap_or_else(PoisonError::into_inner),
            ledger: self,
            secret: OnceCell::new(),
        }
    }

    fn begin_writing(&self) -> Result<Session<'_>> {
        let mut session = self.session_without_transaction();
        session.database.begin_writing(SCHEMA_NAME)?;
        Ok(session)
    }
}

impl Session<'_> {
    /// Returns [`Ledger::origin`].
    pub fn origin(&self) -> &str {
        &self.ledger.origin
    }

    /// Returns the site's private key. It is loaded on first use, so that reading the ledger needs
    /// no access to it.
    pub(crate) fn secret_key(&self) -> Result<&SecretKey> {
        if let Some(secret) = self.secret.get() {
            return Ok(secret);
        }
        let secret = self.ledger.layout.site_key()?;
        Ok(self.secret.get_or_init(|| secret))
    }

    /// Signs the digest of a cached file, so that no one else can put another in its place.
    pub fn seal_cache(&self, digest: Digest) -> Result<String> {
        self.seal(&cache_seal_message(digest))
    }

    pub fn is_valid_cache_seal(&self, digest: Digest, seal: &str) -> bool {
        self.is_valid_seal(&cache_seal_message(digest), seal)
    }

    /// Signs a message with the site's key, and returns the signature in Base64. Such a signature
    /// is called a seal.
    pub(crate) fn seal(&self, message: &[u8]) -> Result<String> {
        let signature = self.secret_key()?.sign_raw(message);
        Ok(BASE64.encode(signature))
    }

    /// Returns whether `seal` is the site's signature of `message`.
    pub(crate) fn is_valid_seal(&self, message: &[u8], seal: &str) -> bool {
        BASE64
            .decode(seal)
            .is_ok_and(|signature| self.ledger.key.verifies_raw(message, &signature))
    }

    pub(crate) fn rows<T: Record>(
        &mut self,
        sql: &str,
        arguments: Vec<Argument>,
    ) -> Result<Vec<T>> {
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

/// The `WHERE` clause of a query, together with the values of its parameters.
pub(crate) struct Conditions {
    pub sql: String,
    pub arguments: Vec<Argument>,
}

impl Conditions {
    /// Returns a clause that every row meets.
    pub(crate) fn new() -> Self {
        Self {
            sql: "TRUE".to_owned(),
            arguments: Vec::new(),
        }
    }

    /// Adds a condition, in which one `$` stands for `argument`.
    pub(crate) fn and(&mut self, condition: &str, argument: Argument) {
        self.arguments.push(argument);
        let parameter = format!("${}", self.arguments.len());
        self.sql += &format!(" AND {}", condition.replace('$', &parameter));
    }
}

/// Returns a query's `LIMIT` clause, which is empty if there is no limit.
pub(crate) fn limit_clause(limit: Option<u64>) -> String {
    match limit {
        Some(limit) => format!("LIMIT {}", limit.min(i64::MAX as u64)),
        None => String::new(),
    }
}

/// Connects to a database. If it is a SQLite file that does not exist, the file is created first.
pub(crate) fn create_database(address: Address) -> Result<Database> {
    if let Address::File { path, .. } = &address {
        // Annexes hold cell values, so the file is private. SQLite gives its journal the same
        // permissions.
        fs_err::OpenOptions::new()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(path)?;
        durable::sync_folder(durable::parent(path))?;
    }
    Database::connect(address, damaged)
}

pub(crate) fn to_json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).or_fault("cannot encode a record")
}

pub(crate) fn from_json<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json)
        .map_err(|cause| damaged(format!("a record cannot be read: {cause}")).caused_by(cause))
}

/// Returns the error for a ledger whose contents cannot be trusted.
pub(crate) fn damaged(problem: impl std::fmt::Display) -> Error {
    Error::refused(format!("the ledger was altered or is damaged: {problem}")).hint(
        "keep a copy of its database, then restore it from a backup; `icelock audit \
             verify` lists what it can",
    )
}

fn no_ledger_error(layout: &Layout) -> Error {
    Error::invalid(format!("this site has no ledger in {}", layout.ledger()))
        .hint("run `icelock init` for a new site, or restore it")
}

fn cache_seal_message(digest: Digest) -> Vec<u8> {
    [&b"icelock cache\0"[..], digest.bytes()].concat()
}
