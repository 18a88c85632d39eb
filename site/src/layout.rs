//! The paths and addresses of everything that a site keeps, and access to its locks, its scratch
//! folder and its key.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use icelock_base::{Context, Error, Result};
use icelock_store::{Address, LockName, Locks, Store};
use icelock_trust::{PublicKey, SecretKey};

use crate::{Lock, Source, Storage, TableName, durable};

pub const SETTINGS: &str = "icelock.toml";
pub const SITE_PUBLIC_KEY: &str = "keys/site.pub";
const SCRATCH_MARK: &str = "scratch";
pub(crate) const RULES: &str = "rules";
pub(crate) const METRICS: &str = "metrics";

/// The location of each part of a site: either in the site's folder, or on the servers that its
/// settings name.
#[derive(Debug, Clone)]
pub struct Layout {
    root: PathBuf,
    storage: Arc<Storage>,
    locks: Locks,
    /// This is set for a backup's copy of a site, whose databases are only read.
    is_copy: bool,
    settings: Option<Source>,
}

impl Layout {
    /// Returns the layout of the site in `folder`, according to its `[storage]` settings.
    pub fn find(folder: &Path) -> Result<Self> {
        if !folder.join(SETTINGS).is_file() {
            let shown = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
            return Err(Error::invalid(format!(
                "{} is not a site: it has no {SETTINGS}",
                shown.display()
            ))
            .hint("name the site with --site or ICELOCK_SITE, or make one with `icelock init`"));
        }

        let root = fs_err::canonicalize(folder).or_invalid("cannot open the site")?;
        Self::under(&root, Source::read(&root, Path::new(SETTINGS))?)
    }

    /// Returns the layout that a version of `icelock.toml` gives the site in `root`.
    pub fn under(root: &Path, settings: Source) -> Result<Self> {
        let embedded = Self::embedded(root);
        let storage = Storage::read(&embedded, &settings)?;
        Ok(Self {
            locks: Locks::new(embedded.lock_folder(), storage.database.as_ref()),
            storage: storage.into(),
            settings: Some(settings),
            ..embedded
        })
    }

    /// Returns a layout with everything under `state/`, whatever the settings in `root` say.
    pub fn embedded(root: &Path) -> Self {
        let locks = Locks::new(root.join("state/locks"), None);
        Self {
            root: root.to_owned(),
            storage: Arc::default(),
            locks,
            is_copy: false,
            settings: None,
        }
    }

    /// Returns the layout of a backup's copy of a site, which is to be read and left unchanged.
    pub fn read_only_copy(root: &Path) -> Self {
        Self {
            is_copy: true,
            ..Self::embedded(root)
        }
    }

    /// Returns the text of `icelock.toml` from which the storage was read, which may have been
    /// edited since. With it, a child process finds the same storage.
    pub fn settings_text(&self) -> Result<&str> {
        let settings = self
            .settings
            .as_ref()
            .ok_or_else(|| Error::fault("this copy of a site has no settings"));
        settings?.text()
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn state(&self) -> PathBuf {
        self.root.join("state")
    }

    pub fn ledger(&self) -> Address {
        self.database("ledger.db", true)
    }

    /// Returns the address of the SQL catalog. It is not used if the site has a REST catalog.
    pub fn catalog(&self) -> Address {
        self.database("catalog.db", false)
    }

    /// Returns the store of the tables' files. It is not used if a REST catalog decides where the
    /// tables go.
    pub fn warehouse(&self) -> Store {
        self.store(&self.storage.warehouse, "warehouse")
    }

    pub fn vault(&self) -> Store {
        self.store(&self.storage.vault, "vault")
    }

    /// Returns the names of the parts that `[storage]` puts on a server, but that are still under
    /// `state/`.
    pub fn unmoved_parts(&self) -> Vec<&'static str> {
        let Storage {
            database,
            warehouse,
            vault,
            catalog,
            ..
        } = &*self.storage;
        let state = self.state();
        let parts = [
            ("ledger.db", database.is_some()),
            ("catalog.db", database.is_some() || catalog.is_some()),
            (
                "warehouse",
                warehouse.is_some() && has_entries(&state.join("warehouse")),
            ),
            ("vault", vault.is_some()),
        ];

        let mut names = Vec::new();
        for (name, belongs_on_server) in parts {
            if belongs_on_server && state.join(name).exists() {
                names.push(name);
            }
        }
        names
    }

    /// Fails if a move to the servers under `[storage]` is unfinished or has not begun. A site that
    /// began afresh on those servers would forget all that it had recorded.
    pub fn require_moved(&self) -> Result<()> {
        let unmoved = self.unmoved_parts();
        if self.unfinished_move().exists() {
            return Err(
                Error::invalid("this site is being moved, or its move was interrupted")
                    .hint("run `icelock move` again, which finishes it"),
            );
        }
        if let Some(name) = unmoved.first() {
            let problem = format!(
                "[storage] in icelock.toml names a server for what is still in state/{name}"
            );
            return Err(
                Error::invalid(problem).hint("run `icelock move`, or take that setting out again")
            );
        }
        Ok(())
    }

    /// Returns the layout from which a move reads. The parts that have not been moved yet are under
    /// `state/` in it.
    pub fn before_the_move(&self) -> Self {
        let unmoved = self.unmoved_parts();
        let mut storage = Storage {
            trino: None,
            ..self.storage().clone()
        };
        if unmoved.contains(&"ledger.db") {
            storage.database = None;
        }
        if unmoved.contains(&"warehouse") {
            storage.warehouse = None;
        }
        if unmoved.contains(&"vault") {
            storage.vault = None;
        }

        Self {
            locks: Locks::new(self.lock_folder(), storage.database.as_ref()),
            storage: storage.into(),
            ..self.clone()
        }
    }

    /// Returns the file that exists while `icelock move` has not finished.
    pub fn unfinished_move(&self) -> PathBuf {
        self.state().join("unfinished-move")
    }

    /// Returns the folder for files from the inbox that no manifest claimed.
    pub fn set_aside(&self) -> PathBuf {
        self.state().join("set-aside")
    }

    /// Returns the folder for data files that other engines wrote into a table, and that a repair
    /// took out of it.
    pub fn foreign_files(&self, table: &TableName) -> PathBuf {
        self.all_foreign_files().join(table.to_string())
    }

    pub fn all_foreign_files(&self) -> PathBuf {
        self.set_aside().join("foreign")
    }

    /// Returns the folder for work in progress. Nothing in it outlives the process that wrote it.
    pub fn scratch(&self) -> PathBuf {
        self.state().join("scratch")
    }

    /// Returns the path of the cache of what is computed from a table's files, and can be computed
    /// again. The cache holds no cell value.
    pub fn cache(&self, table: &TableName) -> PathBuf {
        self.state().join("cache").join(format!("{table}.rows"))
    }

    /// Returns the folder for the indexes of a table's keys, which can be built again. A backup's
    /// copy has none.
    pub fn key_indexes(&self, table: &TableName) -> Option<PathBuf> {
        if self.is_copy {
            return None;
        }
        Some(self.state().join("cache").join(format!("{table}.keys")))
    }

    /// Returns the folder for compiled scan rules.
    pub fn compiled_rules(&self) -> PathBuf {
        self.state().join("cache").join("rules")
    }

    /// Returns the folder for what `icelock move` has left of the embedded site.
    pub fn moved(&self) -> PathBuf {
        self.state().join("moved")
    }

    /// Returns the file with the site's own [count of time](crate::Clock).
    pub fn clock_count(&self) -> PathBuf {
        self.state().join("clock.json")
    }

    /// Returns the file with the URL at which the last `serve` could be reached.
    pub fn console_address(&self) -> PathBuf {
        self.state().join("console.url")
    }

    pub fn locks(&self) -> &Locks {
        &self.locks
    }

    pub(crate) fn lock_folder(&self) -> PathBuf {
        self.state().join("locks")
    }

    pub fn site_key_path(&self) -> PathBuf {
        self.state().join("site.key")
    }

    /// Waits until no other process holds the lock of this name.
    pub fn lock(&self, name: LockName) -> Result<Lock> {
        self.locks.wait(name)
    }

    /// Takes the lock of this name, or returns `None` if a living process holds it.
    pub fn try_lock(&self, name: LockName) -> Result<Option<Lock>> {
        self.locks.attempt(name)
    }

    /// Empties [`Layout::scratch`] if no other process is at work. Then marks this process as at
    /// work, for as long as the returned file is open.
    pub fn claim_scratch(&self) -> Result<fs_err::File> {
        let activity_file = self.open_activity_file()?;
        if activity_file.file().try_lock().is_ok() {
            self.sweep(Duration::ZERO)?;
        }
        activity_file.file().lock_shared()?;
        Ok(activity_file)
    }

    /// Removes the locks of dead processes, and whatever in [`Layout::scratch`] has not changed for
    /// `age`.
    pub fn sweep(&self, age: Duration) -> Result<()> {
        self.remove_old_scratch(age)?;

        for entry in fs_err::read_dir(self.lock_folder())?.flatten() {
            if entry.file_name() != SCRATCH_MARK {
                Locks::remove_if_abandoned(entry.path())?;
            }
        }
        Ok(())
    }

    /// Returns the file that says what kept the last pass from finishing its work. That is not on
    /// the ledger, because the ledger may be what failed.
    pub fn last_faults(&self) -> PathBuf {
        self.state().join("last-faults")
    }

    /// Keeps every other process of this machine from writing for as long as the returned file is
    /// open. Fails if another process is at work.
    pub fn claim_exclusive_access(&self) -> Result<fs_err::File> {
        let activity_file = self.open_activity_file()?;
        activity_file.file().try_lock().map_err(|cause| {
            Error::refused("another icelock is at work on this site")
                .hint("stop `serve`, and let other commands end")
                .caused_by(cause)
        })?;
        Ok(activity_file)
    }

    /// Returns the path of the key that a rotation is putting in place.
    pub fn next_key_path(&self) -> PathBuf {
        self.state().join("site.key.next")
    }

    /// Reads the site's public key. Fails if the site has no private key, or if a rotation is
    /// unfinished.
    pub fn site_public_key(&self) -> Result<PublicKey> {
        self.require_initialised()?;
        if self.next_key_path().exists() {
            return Err(Error::invalid(
                "the site's key is being rotated, or its rotation was interrupted",
            )
            .hint("run `icelock rotate-key` again, which finishes it"));
        }
        PublicKey::read(&self.root.join(SITE_PUBLIC_KEY))
    }

    /// Reads the site's private key, and checks that it belongs to the public one.
    pub fn site_key(&self) -> Result<SecretKey> {
        let public = self.site_public_key()?;
        let key = self.read_site_key()?;
        if key.public() != public {
            return Err(Error::invalid(format!(
                "{SITE_PUBLIC_KEY} is not the public half of state/site.key"
            ))
            .hint("put back the pair with which this site's ledger was signed"));
        }
        Ok(key)
    }

    /// Reads the site's private key without comparing it with the public one.
    pub fn read_site_key(&self) -> Result<SecretKey> {
        SecretKey::read(&self.site_key_path(), || {
            Err(Error::invalid(
                "state/site.key has a passphrase, and icelock must sign with it unattended",
            )
            .hint(
                "remove the passphrase with `ssh-keygen -p`, and protect the file by its \
                     permissions",
            ))
        })
    }

    fn remove_old_scratch(&self, min_age: Duration) -> Result<()> {
        for entry in fs_err::read_dir(self.scratch())?.flatten() {
            if !min_age.is_zero() && !is_unchanged_for(&entry, min_age) {
                continue;
            }
            let path = entry.path();
            if path.is_dir() {
                durable::remove_folder(&path)?;
            } else {
                durable::remove_file(&path)?;
            }
        }
        Ok(())
    }

    /// Opens the file on which each process that is at work holds a shared lock.
    fn open_activity_file(&self) -> Result<fs_err::File> {
        // A worker may have folders of its own for these, which are empty at its start.
        durable::create_private_folder(&self.scratch())?;
        durable::create_private_folder(&self.lock_folder())?;

        Ok(fs_err::OpenOptions::new()
            .create(true)
            .append(true)
            .open(self.lock_folder().join(SCRATCH_MARK))?)
    }

    fn database(&self, name: &str, has_log: bool) -> Address {
        match &self.storage.database {
            Some(server) => Address::Postgres(server.clone()),
            None if self.is_copy => Address::Copy(self.state().join(name)),
            None => Address::File {
                path: self.state().join(name),
                has_log,
            },
        }
    }

    fn store(&self, location: &Option<String>, name: &str) -> Store {
        let bucket = location
            .as_ref()
            .and_then(|location| self.storage.bucket(location));
        bucket.unwrap_or_else(|| Store::Folder(self.state().join(name)))
    }

    fn require_initialised(&self) -> Result<()> {
        if self.site_key_path().exists() {
            return Ok(());
        }

        let hint = if self.root.join(SITE_PUBLIC_KEY).exists() {
            "put back your copy of it, or have `icelock restore` open the one in a backup and \
             copy that here"
        } else {
            "run `icelock init` there, which creates what is missing and overwrites nothing"
        };
        Err(Error::invalid(format!(
            "the site in {} has no state/site.key",
            self.root.display()
        ))
        .hint(hint))
    }
}

/// Returns whether `folder` can be read and is not empty.
pub(crate) fn has_entries(folder: &Path) -> bool {
    folder
        .read_dir()
        .is_ok_and(|mut entries| entries.next().is_some())
}

/// Returns whether the entry was last modified at least `age` ago. Returns `false` if that cannot
/// be told.
fn is_unchanged_for(entry: &fs_err::DirEntry, age: Duration) -> bool {
    let Ok(modified) = entry.metadata().and_then(|metadata| metadata.modified()) else {
        return false;
    };
    modified.elapsed().is_ok_and(|elapsed| elapsed >= age)
}
