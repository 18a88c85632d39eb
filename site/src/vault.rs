//! The vault, which keeps the original bytes of everything that a site has received, released or
//! been configured with.

use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use icelock_base::{Context, Digest, Error, Result, Task, refuse_newer};
use icelock_store::Store;
use icelock_trust::{Checksum, Sha512Reader};
use tempfile::{NamedTempFile, TempPath};

use crate::{Layout, durable};

const FORMAT: i64 = 1;
const FORMAT_FILE: &str = "FORMAT";

/// The private store of originals: delivered files, releases, and each version of the
/// configuration. A file's name is its digest.
#[derive(Debug, Clone)]
pub struct Vault {
    store: Store,
    scratch: PathBuf,
}

/// A temporary copy that has been hashed. It is deleted unless [`HashedCopy::keep`] is called.
pub struct HashedCopy<'a> {
    pub digest: Digest,
    pub bytes: u64,
    pub sha512: Option<Checksum>,
    vault: &'a Vault,
    draft: NamedTempFile,
}

/// One of the vault's files on this machine. The path is valid for as long as this value lives.
pub struct LocalCopy {
    pub path: PathBuf,
    _fetched: Option<TempPath>,
}

impl Vault {
    pub(crate) fn create(layout: &Layout) -> Result<()> {
        let store = layout.vault();
        if let Some(folder) = store.folder() {
            durable::create_private_folder(folder)?;
        }
        if store.size(FORMAT_FILE)?.is_none() {
            store.write(FORMAT_FILE, format!("{FORMAT}\n").as_bytes())?;
        }
        Ok(())
    }

    pub fn open(layout: &Layout) -> Result<Self> {
        let vault = Self {
            store: layout.vault(),
            scratch: layout.scratch(),
        };
        vault.require_readable()?;
        Ok(vault)
    }

    /// Fails unless the vault exists and has a format that this version can read.
    pub fn require_readable(&self) -> Result<()> {
        let Some(content) = self.store.find(FORMAT_FILE)? else {
            return Err(
                Error::invalid(format!("there is no vault at {}", self.store))
                    .hint("run `icelock init` for a new site, or restore it"),
            );
        };

        let text = String::from_utf8_lossy(&content);
        let version = text
            .trim()
            .parse::<i64>()
            .or_invalid(format_args!("{}/{FORMAT_FILE}", self.store))?;
        refuse_newer("the vault", version, FORMAT)
    }

    /// Returns whether a site has ever put anything in the vault.
    pub fn is_used(layout: &Layout) -> Result<bool> {
        Ok(layout.vault().list()?.keys().any(|name| name.contains('/')))
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Returns the name, within the vault's store, of the file with this digest.
    pub fn name(digest: &Digest) -> String {
        let hex = digest.hex();
        format!("{}/{hex}", &hex[..2])
    }

    /// Copies `source` to a temporary file and hashes it meanwhile, so that what was hashed is what
    /// is stored, whatever happens to the source.
    pub fn copy_in(
        &self,
        source: impl Read,
        with_sha512: bool,
        task: &Task,
    ) -> Result<HashedCopy<'_>> {
        let draft = durable::draft(&self.scratch)?;
        let mut source = Sha512Reader::new(source, with_sha512);

        let (digest, bytes) =
            copy_and_hash(&mut source, draft.as_file(), task).map_err(|error| {
                error.at(format_args!(
                    "cannot copy a file to {}",
                    self.scratch.display()
                ))
            })?;
        Ok(HashedCopy {
            digest,
            bytes,
            sha512: source.finish(),
            vault: self,
            draft,
        })
    }

    /// Works like [`Vault::copy_in`] for a finished file in the scratch folder, which is moved
    /// instead. `meanwhile` can read the file while it is hashed and synced, at the path it is given.
    pub fn move_in<T>(
        &self,
        path: &Path,
        task: &Task,
        meanwhile: impl FnOnce(&Path) -> T,
    ) -> Result<(HashedCopy<'_>, T)> {
        let place = durable::draft(&self.scratch)?.into_temp_path();
        fs_err::rename(path, &place)?;
        let (file, _) = fs_err::File::open(&place)?.into_parts();
        let draft = NamedTempFile::from_parts(file, place);

        let (hashed, synced, outcome) = std::thread::scope(|scope| {
            let hashing = scope.spawn(|| Digest::of_file(draft.path(), task));
            let syncing = scope.spawn(|| draft.as_file().sync_data());
            let outcome = meanwhile(draft.path());
            (hashing.join(), syncing.join(), outcome)
        });
        let (Ok(digest), Ok(synced)) = (hashed, synced) else {
            return Err(Error::fault("a file could not be moved to the vault"));
        };
        synced.or_fault(format_args!("cannot sync {}", draft.path().display()))?;
        let copy = HashedCopy {
            digest: digest?,
            bytes: draft.as_file().metadata()?.len(),
            sha512: None,
            vault: self,
            draft,
        };
        Ok((copy, outcome))
    }

    /// Copies a file out of the vault. Fails unless the bytes that were written have that digest.
    pub fn copy_out(
        &self,
        digest: &Digest,
        to: &mut (impl Write + Send),
        task: &Task,
    ) -> Result<()> {
        let name = Self::name(digest);
        let mut source = self
            .store
            .open(&name)?
            .ok_or_else(|| self.store.missing_error(&name))?;
        let (copied_digest, _) = Digest::copy_and_hash(&mut source, to, task)?;
        self.require_digest(digest, copied_digest)
    }

    /// Makes a file available on this machine, for the inspector, which reads only local files.
    pub fn fetch(&self, digest: &Digest, task: &Task) -> Result<LocalCopy> {
        if let Some(folder) = self.store.folder() {
            return Ok(LocalCopy {
                path: folder.join(Self::name(digest)),
                _fetched: None,
            });
        }

        let mut draft = durable::draft(&self.scratch)?;
        self.copy_out(digest, &mut draft, task)?;
        Ok(LocalCopy {
            path: draft.path().to_owned(),
            _fetched: Some(draft.into_temp_path()),
        })
    }

    pub fn size(&self, digest: &Digest) -> Result<Option<u64>> {
        self.store.size(&Self::name(digest))
    }

    /// Hashes the vault's copy again, and returns what is wrong with it, if anything.
    pub fn find_damage(&self, digest: &Digest, task: &Task) -> Result<Option<String>> {
        let name = Self::name(digest);
        Ok(match self.store.digest(&name, task)? {
            Some(found) if found == *digest => None,
            Some(_) => Some(format!("was altered: {}/{name}", self.store)),
            None => Some(format!(
                "cannot be read: {}",
                self.store.missing_error(&name)
            )),
        })
    }

    /// Returns the SHA-256 of the content with this checksum, if that is known.
    pub fn digest_of(&self, checksum: &Checksum) -> Result<Option<Digest>> {
        if let Checksum::Sha256(digest) = checksum {
            return Ok(Some(*digest));
        }

        let Some(content) = self.store.find(&alias_name(checksum))? else {
            return Ok(None);
        };
        let Ok(text) = String::from_utf8(content) else {
            return Ok(None);
        };
        Ok(text.parse().ok())
    }

    /// Records that both hashes are of the same content, so that a manifest in SHA-512 can find it
    /// again.
    pub fn record_alias(&self, sha512: &Checksum, digest: &Digest) -> Result<()> {
        let mut draft = durable::draft(&self.scratch)?;
        draft.write_all(digest.to_string().as_bytes())?;
        self.store_draft(draft, &alias_name(sha512))
    }

    /// Stores `content`, unless the vault has an intact copy already, and returns its digest.
    pub fn put(&self, content: &[u8]) -> Result<Digest> {
        let digest = Digest::of(content);
        if self.read(&digest).is_err() {
            self.copy_in(content, false, &Task::unwatched())?.keep()?;
        }
        Ok(digest)
    }

    /// Deletes a file. It is no error if the file is already gone.
    pub fn erase(&self, digest: &Digest) -> Result<()> {
        self.store.delete([Self::name(digest)])
    }

    /// Reads a whole file. Fails if it is missing or was altered.
    pub fn read(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.find(digest)?
            .ok_or_else(|| self.store.missing_error(&Self::name(digest)))
    }

    /// Reads a whole file, or returns `None` if it is missing. Fails if it was altered.
    pub fn find(&self, digest: &Digest) -> Result<Option<Vec<u8>>> {
        let Some(content) = self.store.find(&Self::name(digest))? else {
            return Ok(None);
        };
        self.require_digest(digest, Digest::of(&content))?;
        Ok(Some(content))
    }

    /// Stores a draft under `name`, as a file that only its owner can read and no one can write.
    fn store_draft(&self, draft: NamedTempFile, name: &str) -> Result<()> {
        if let Some(folder) = self.store.folder() {
            durable::create_private_folder(durable::parent(&folder.join(name)))?;
        }
        fs_err::set_permissions(draft.path(), std::fs::Permissions::from_mode(0o400))?;
        self.store.publish(draft, name)
    }

    fn require_digest(&self, digest: &Digest, found: Digest) -> Result<()> {
        if found == *digest {
            return Ok(());
        }
        Err(Error::fault(format!(
            "{}/{} no longer has its digest",
            self.store,
            Self::name(digest)
        ))
        .hint(
            "`icelock audit verify` lists every damaged file, and `icelock table repair` \
                 asks to restore it",
        ))
    }
}

impl HashedCopy<'_> {
    pub fn path(&self) -> &Path {
        self.draft.path()
    }

    /// Moves the copy into the vault.
    pub fn keep(self) -> Result<()> {
        self.vault
            .store_draft(self.draft, &Vault::name(&self.digest))?;
        if let Some(sha512) = self.sha512 {
            self.vault.record_alias(&sha512, &self.digest)?;
        }
        Ok(())
    }
}

/// Copies `source` to `file`, and returns the digest and the length of what was copied.
fn copy_and_hash(
    source: &mut impl Read,
    file: &std::fs::File,
    task: &Task,
) -> Result<(Digest, u64)> {
    let mut writer = durable::SyncingWriter::new(file);
    let digest_and_length = Digest::copy_and_hash(source, &mut writer, task)?;
    writer.flush()?;
    Ok(digest_and_length)
}

/// Returns the name of the file that holds the SHA-256 of the content with this SHA-512.
fn alias_name(sha512: &Checksum) -> String {
    format!("sha512/{}", sha512.hex())
}
