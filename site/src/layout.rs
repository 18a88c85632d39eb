use std::path::{Path, PathBuf};

use icelock_trust::{Context, Error, PublicKey, Result, SecretKey};

use crate::{Lock, durable};

pub const SETTINGS: &str = "icelock.toml";
pub const SITE_PUBLIC_KEY: &str = "keys/site.pub";
pub(crate) const RULES: &str = "rules";
pub(crate) const METRICS: &str = "metrics";

/// Where everything lies in a site's folder.
#[derive(Debug, Clone)]
pub struct Layout {
    root: PathBuf,
}

impl Layout {
    /// The site in `folder`.
    pub fn find(folder: &Path) -> Result<Self> {
        if !folder.join(SETTINGS).is_file() {
            let shown = std::path::absolute(folder).unwrap_or_else(|_| folder.to_owned());
            return Err(Error::invalid(format!("{} is not a site: it has no {SETTINGS}", shown.display()))
                .hint("name the site with --site or ICELOCK_SITE, or make one with `icelock init`"));
        }
        Ok(Self { root: fs_err::canonicalize(folder).or_invalid("cannot open the site")? })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn state(&self) -> PathBuf {
        self.root.join("state")
    }

    pub fn ledger(&self) -> PathBuf {
        self.state().join("ledger.db")
    }

    pub fn catalog(&self) -> PathBuf {
        self.state().join("catalog.db")
    }

    pub fn warehouse(&self) -> PathBuf {
        self.state().join("warehouse")
    }

    pub fn vault(&self) -> PathBuf {
        self.state().join("vault")
    }

    /// Files from the inbox that no manifest claimed.
    pub fn set_aside(&self) -> PathBuf {
        self.state().join("set-aside")
    }

    /// Work in progress. Nothing in it outlives the process that wrote it.
    pub fn scratch(&self) -> PathBuf {
        self.state().join("scratch")
    }

    /// Where the last `serve` could be reached.
    pub fn console_address(&self) -> PathBuf {
        self.state().join("console.url")
    }

    pub(crate) fn locks(&self) -> PathBuf {
        self.state().join("locks")
    }

    pub fn site_key_path(&self) -> PathBuf {
        self.state().join("site.key")
    }

    /// Waits until no other process holds the lock of this name.
    pub fn lock(&self, name: &str) -> Result<Lock> {
        Lock::wait(self.locks().join(name))
    }

    /// The lock of this name, unless a living process holds it.
    pub fn try_lock(&self, name: &str) -> Result<Option<Lock>> {
        Lock::attempt(self.locks().join(name))
    }

    /// Empties [`Layout::scratch`] if no other process is at work, then marks this one as at work.
    pub fn claim_scratch(&self) -> Result<fs_err::File> {
        let mark = fs_err::OpenOptions::new().create(true).append(true).open(self.locks().join("scratch"))?;
        if mark.file().try_lock().is_ok() {
            for left in fs_err::read_dir(self.scratch())? {
                let left = left?.path();
                if left.is_dir() { durable::remove_folder(&left)? } else { fs_err::remove_file(&left)? }
            }
        }
        mark.file().lock_shared()?;
        Ok(mark)
    }

    pub fn site_public_key(&self) -> Result<PublicKey> {
        self.require_initialised()?;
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

    pub(crate) fn read_site_key(&self) -> Result<SecretKey> {
        SecretKey::read(&self.site_key_path(), || {
            Err(Error::invalid("state/site.key has a passphrase, and icelock must sign with it unattended")
                .hint("remove the passphrase with `ssh-keygen -p`, and protect the file by its permissions"))
        })
    }

    fn require_initialised(&self) -> Result<()> {
        if self.site_key_path().exists() {
            return Ok(());
        }
        Err(Error::invalid(format!("the site in {} has no state/site.key", self.root.display()))
            .hint("run `icelock init` there, which creates what is missing and overwrites nothing"))
    }
}
