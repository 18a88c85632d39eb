use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use icelock_store::{Address, Locks, Store};
use icelock_trust::{Context, Error, PublicKey, Result, SecretKey};

use crate::{Lock, Storage, TableName, durable};

pub const SETTINGS: &str = "icelock.toml";
pub const SITE_PUBLIC_KEY: &str = "keys/site.pub";
const SCRATCH_MARK: &str = "scratch";
pub(crate) const RULES: &str = "rules";
pub(crate) const METRICS: &str = "metrics";

/// Where everything of a site lies: in its folder, or on the servers that it names.
#[derive(Debug, Clone)]
pub struct Layout {
    root: PathBuf,
    storage: Arc<Storage>,
    locks: Locks,
    /// Its databases are only read.
    is_copy: bool,
}

impl Layout {
    /// The site in `folder`.
    pub fn find(folder: &Path) -> Result<Self> {
        if !folder.join(SETTINGS).is_file() {
            let shown = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
            return Err(Error::invalid(format!("{} is not a site: it has no {SETTINGS}", shown.display()))
                .hint("name the site with --site or ICELOCK_SITE, or make one with `icelock init`"));
        }
        let embedded = Self::embedded(&fs_err::canonicalize(folder).or_invalid("cannot open the site")?);
        let storage = Storage::read(&embedded)?;
        Ok(Self {
            locks: Locks::new(embedded.lock_folder(), storage.database.as_ref()),
            storage: storage.into(),
            ..embedded
        })
    }

    /// With everything under `state/`, whatever the settings in `root` say.
    pub fn embedded(root: &Path) -> Self {
        let locks = Locks::new(root.join("state/locks"), None);
        Self { root: root.to_owned(), storage: Arc::default(), locks, is_copy: false }
    }

    /// A backup's copy of a site, to be read and left as it is.
    pub fn copy(root: &Path) -> Self {
        Self { is_copy: true, ..Self::embedded(root) }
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

    /// Unless there is a REST catalog.
    pub fn catalog(&self) -> Address {
        self.database("catalog.db", false)
    }

    /// Unless a REST catalog places the tables.
    pub fn warehouse(&self) -> Store {
        self.store(&self.storage.warehouse, "warehouse")
    }

    pub fn vault(&self) -> Store {
        self.store(&self.storage.vault, "vault")
    }

    /// What `[storage]` puts on a server, and `state/` still has.
    pub fn left_behind(&self) -> Vec<&'static str> {
        let Storage { database, warehouse, vault, catalog, .. } = &*self.storage;
        let has_tables =
            || fs_err::read_dir(self.state().join("warehouse")).is_ok_and(|mut tables| tables.next().is_some());
        let parts = [
            ("ledger.db", database.is_some()),
            ("catalog.db", database.is_some() || catalog.is_some()),
            ("warehouse", warehouse.is_some() && has_tables()),
            ("vault", vault.is_some()),
        ];
        parts
            .into_iter()
            .filter(|(name, has_gone)| *has_gone && self.state().join(name).exists())
            .map(|(name, _)| name)
            .collect()
    }

    /// A site that began afresh on its servers would have forgotten all that it had recorded.
    pub fn require_moved(&self) -> Result<()> {
        match self.left_behind().first() {
            _ if self.unfinished_move().exists() => {
                Err(Error::invalid("this site is being moved, or its move was interrupted")
                    .hint("run `icelock move` again, which finishes it"))
            }
            Some(name) => Err(Error::invalid(format!(
                "[storage] in icelock.toml names a server for what is still in state/{name}"
            ))
            .hint("run `icelock move`, or take that setting out again")),
            None => Ok(()),
        }
    }

    /// With whatever is left behind still under `state/`.
    pub fn before_the_move(&self) -> Self {
        let (left, mut storage) = (self.left_behind(), Storage { trino: None, ..self.storage().clone() });
        storage.database.take_if(|_| left.contains(&"ledger.db"));
        storage.warehouse.take_if(|_| left.contains(&"warehouse"));
        storage.vault.take_if(|_| left.contains(&"vault"));
        Self {
            locks: Locks::new(self.lock_folder(), storage.database.as_ref()),
            storage: storage.into(),
            ..self.clone()
        }
    }

    pub fn unfinished_move(&self) -> PathBuf {
        self.state().join("unfinished-move")
    }

    /// Files from the inbox that no manifest claimed.
    pub fn set_aside(&self) -> PathBuf {
        self.state().join("set-aside")
    }

    /// Data files that other engines wrote into a table, and that a repair took out of it.
    pub fn foreign_files(&self, table: &TableName) -> PathBuf {
        self.all_foreign_files().join(table.to_string())
    }

    pub fn all_foreign_files(&self) -> PathBuf {
        self.set_aside().join("foreign")
    }

    /// Work in progress. Nothing in it outlives the process that wrote it.
    pub fn scratch(&self) -> PathBuf {
        self.state().join("scratch")
    }

    /// What is worked out from a table's files, and can be worked out again. It holds no cell value.
    pub fn cache(&self, table: &TableName) -> PathBuf {
        self.state().join("cache").join(format!("{table}.rows"))
    }

    /// What `icelock move` has left of the embedded site.
    pub fn moved(&self) -> PathBuf {
        self.state().join("moved")
    }

    /// The site's own [count of time](crate::Clock).
    pub fn clock_count(&self) -> PathBuf {
        self.state().join("clock.json")
    }

    /// Where the last `serve` could be reached.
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
    pub fn lock(&self, name: &str) -> Result<Lock> {
        self.locks.wait(name)
    }

    /// The lock of this name, unless a living process holds it.
    pub fn try_lock(&self, name: &str) -> Result<Option<Lock>> {
        self.locks.attempt(name)
    }

    /// Empties [`Layout::scratch`] if no other process is at work, then marks this one as at work.
    pub fn claim_scratch(&self) -> Result<fs_err::File> {
        let mark = self.scratch_mark()?;
        if mark.file().try_lock().is_ok() {
            self.sweep(Duration::ZERO)?;
        }
        mark.file().lock_shared()?;
        Ok(mark)
    }

    /// Removes the locks of dead processes, and whatever in [`Layout::scratch`] has not changed for so long.
    pub fn sweep(&self, age: Duration) -> Result<()> {
        for left in fs_err::read_dir(self.scratch())?.flatten() {
            let changed = left.metadata().and_then(|found| found.modified());
            if age.is_zero() || changed.is_ok_and(|changed| changed.elapsed().is_ok_and(|since| since >= age)) {
                let left = left.path();
                if left.is_dir() { durable::remove_folder(&left)? } else { durable::remove_file(&left)? }
            }
        }
        let files = Locks::new(self.lock_folder(), None);
        for left in fs_err::read_dir(self.lock_folder())?.flatten().map(|left| left.file_name()) {
            left.to_str().filter(|name| *name != SCRATCH_MARK).map(|name| files.attempt(name)).transpose()?;
        }
        Ok(())
    }

    /// What kept the last pass from finishing its work. It is not in the ledger, which may be what failed.
    pub fn last_faults(&self) -> PathBuf {
        self.state().join("last-faults")
    }

    /// Keeps every other process of this machine from writing, or fails if one is at work.
    pub fn claim_alone(&self) -> Result<fs_err::File> {
        let mark = self.scratch_mark()?;
        mark.file().try_lock().map_err(|_| {
            Error::refused("another icelock is at work on this site").hint("stop `serve`, and let other commands end")
        })?;
        Ok(mark)
    }

    /// The key that a rotation is putting in place.
    pub fn next_key_path(&self) -> PathBuf {
        self.state().join("site.key.next")
    }

    pub fn site_public_key(&self) -> Result<PublicKey> {
        self.require_initialised()?;
        if self.next_key_path().exists() {
            return Err(Error::invalid("the site's key is being rotated, or its rotation was interrupted")
                .hint("run `icelock rotate-key` again, which finishes it"));
        }
        PublicKey::read(&self.root.join(SITE_PUBLIC_KEY))
    }

    pub fn site_key(&self) -> Result<SecretKey> {
        let public = self.site_public_key()?;
        let key = self.read_site_key()?;
        if key.public() != public {
            return Err(Error::invalid(format!("{SITE_PUBLIC_KEY} is not the public half of state/site.key"))
                .hint("put back the pair with which this site's ledger was signed"));
        }
        Ok(key)
    }

    pub fn read_site_key(&self) -> Result<SecretKey> {
        SecretKey::read(&self.site_key_path(), || {
            Err(Error::invalid("state/site.key has a passphrase, and icelock must sign with it unattended")
                .hint("remove the passphrase with `ssh-keygen -p`, and protect the file by its permissions"))
        })
    }

    fn scratch_mark(&self) -> Result<fs_err::File> {
        // A worker may have folders of its own for these, which are empty at its start.
        [self.scratch(), self.lock_folder()].iter().try_for_each(|folder| durable::create_private_folder(folder))?;
        Ok(fs_err::OpenOptions::new().create(true).append(true).open(self.lock_folder().join(SCRATCH_MARK))?)
    }

    fn database(&self, name: &str, has_log: bool) -> Address {
        match &self.storage.database {
            Some(server) => Address::Postgres(server.clone()),
            None if self.is_copy => Address::Copy(self.state().join(name)),
            None => Address::File { path: self.state().join(name), has_log },
        }
    }

    fn store(&self, place: &Option<String>, name: &str) -> Store {
        place.as_ref().and_then(|place| self.storage.bucket(place)).unwrap_or(Store::Folder(self.state().join(name)))
    }

    fn require_initialised(&self) -> Result<()> {
        if self.site_key_path().exists() {
            return Ok(());
        }
        let remedy = if self.root.join(SITE_PUBLIC_KEY).exists() {
            "put back your copy of it, or have `icelock restore` open the one in a backup and copy that here"
        } else {
            "run `icelock init` there, which creates what is missing and overwrites nothing"
        };
        Err(Error::invalid(format!("the site in {} has no state/site.key", self.root.display())).hint(remedy))
    }
}
