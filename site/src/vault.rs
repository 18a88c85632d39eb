use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use icelock_store::Store;
use icelock_trust::{Checksum, Context, Digest, Error, Result, Sha512Reader, Task, refuse_newer};
use tempfile::{NamedTempFile, TempPath};

use crate::{Layout, durable};

const FORMAT: i64 = 1;
const FORMAT_FILE: &str = "FORMAT";

/// The private store of originals: delivered files, releases, and each version of the configuration.
/// A file's name is its digest.
#[derive(Debug, Clone)]
pub struct Vault {
    store: Store,
    scratch: PathBuf,
}

/// A copy that has been hashed. It is thrown away unless it is kept.
pub struct Hashed<'a> {
    pub digest: Digest,
    pub bytes: u64,
    pub sha512: Option<Checksum>,
    vault: &'a Vault,
    draft: NamedTempFile,
}

/// One of the vault's files on this machine, for as long as this lives.
pub struct LocalCopy {
    pub path: PathBuf,
    _fetched: Option<TempPath>,
}

impl Vault {
    pub(crate) fn create(layout: &Layout) -> Result<()> {
        let store = layout.vault();
        store.folder().map(durable::create_private_folder).transpose()?;
        store.size(FORMAT_FILE)?.map_or_else(|| store.write(FORMAT_FILE, format!("{FORMAT}\n").as_bytes()), |_| Ok(()))
    }

    pub fn open(layout: &Layout) -> Result<Self> {
        let vault = Self { store: layout.vault(), scratch: layout.scratch() };
        vault.require_readable().map(|()| vault)
    }

    pub fn require_readable(&self) -> Result<()> {
        let version = self.store.find(FORMAT_FILE)?.ok_or_else(|| {
            Error::invalid(format!("there is no vault at {}", self.store))
                .hint("run `icelock init` for a new site, or restore it")
        })?;
        let version = String::from_utf8_lossy(&version)
            .trim()
            .parse()
            .or_invalid(format_args!("{}/{FORMAT_FILE}", self.store))?;
        refuse_newer("the vault", version, FORMAT)
    }

    /// Whether a site has ever put anything in it.
    pub fn is_used(layout: &Layout) -> Result<bool> {
        Ok(layout.vault().list()?.keys().any(|name| name.contains('/')))
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Within its store.
    pub fn name(digest: &Digest) -> String {
        let hex = digest.hex();
        format!("{}/{hex}", &hex[..2])
    }

    /// Hashes while copying, so that what was hashed is what is stored, whatever happens to the source.
    pub fn copy_in(&self, source: impl Read, with_sha512: bool, task: &Task) -> Result<Hashed<'_>> {
        let (draft, mut source) = (durable::draft(&self.scratch)?, Sha512Reader::new(source, with_sha512));
        let mut copy = durable::Syncing(draft.as_file(), durable::SyncAhead::default());
        let copied =
            Digest::copying(&mut source, &mut copy, task).and_then(|copied| Ok(copy.flush().map(|()| copied)?));
        let (digest, bytes) =
            copied.map_err(|fault| fault.at(format_args!("cannot copy a file to {}", self.scratch.display())))?;
        Ok(Hashed { digest, bytes, sha512: source.finish(), vault: self, draft })
    }

    /// Fails unless what it wrote has that digest.
    pub fn copy_out(&self, digest: &Digest, to: &mut (impl Write + Send), task: &Task) -> Result<()> {
        let name = Self::name(digest);
        let mut source = self.store.open(&name)?.ok_or_else(|| self.store.missing(&name))?;
        self.require_same(digest, Digest::copying(&mut source, to, task)?.0)
    }

    /// For the inspector, which reads only files.
    pub fn fetch(&self, digest: &Digest, task: &Task) -> Result<LocalCopy> {
        if let Some(folder) = self.store.folder() {
            return Ok(LocalCopy { path: folder.join(Self::name(digest)), _fetched: None });
        }
        let mut draft = durable::draft(&self.scratch)?;
        self.copy_out(digest, &mut draft, task)?;
        Ok(LocalCopy { path: draft.path().to_owned(), _fetched: Some(draft.into_temp_path()) })
    }

    pub fn size(&self, digest: &Digest) -> Result<Option<u64>> {
        self.store.size(&Self::name(digest))
    }

    /// What is wrong with its copy, if anything.
    pub fn damage(&self, digest: &Digest, task: &Task) -> Result<Option<String>> {
        let name = Self::name(digest);
        Ok(match self.store.digest(&name, task)? {
            Some(found) if found == *digest => None,
            Some(_) => Some(format!("was altered: {}/{name}", self.store)),
            None => Some(format!("cannot be read: {}", self.store.missing(&name))),
        })
    }

    /// The SHA-256 of the content with this checksum, if that is known.
    pub fn digest_of(&self, checksum: &Checksum) -> Result<Option<Digest>> {
        Ok(match checksum {
            Checksum::Sha256(digest) => Some(*digest),
            other => self.store.find(&alias(other))?.and_then(|digest| String::from_utf8(digest).ok()?.parse().ok()),
        })
    }

    /// Notes that both are of the same content, so that a manifest in SHA-512 can find it again.
    pub fn remember(&self, sha512: &Checksum, digest: &Digest) -> Result<()> {
        let mut draft = durable::draft(&self.scratch)?;
        draft.write_all(digest.to_string().as_bytes())?;
        self.keep(draft, &alias(sha512))
    }

    pub fn put(&self, content: &[u8]) -> Result<Digest> {
        let digest = Digest::of(content);
        if self.read(&digest).is_err() {
            self.copy_in(content, false, &Task::unwatched())?.keep()?;
        }
        Ok(digest)
    }

    /// One that is already gone is fine.
    pub fn erase(&self, digest: &Digest) -> Result<()> {
        self.store.delete([Self::name(digest)])
    }

    pub fn read(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.find(digest)?.ok_or_else(|| self.store.missing(&Self::name(digest)))
    }

    pub fn find(&self, digest: &Digest) -> Result<Option<Vec<u8>>> {
        let content = self.store.find(&Self::name(digest))?;
        content.map(|content| self.require_same(digest, Digest::of(&content)).map(|()| content)).transpose()
    }

    fn keep(&self, draft: NamedTempFile, name: &str) -> Result<()> {
        self.store
            .folder()
            .map(|folder| durable::create_private_folder(durable::parent(&folder.join(name))))
            .transpose()?;
        fs_err::set_permissions(draft.path(), std::fs::Permissions::from_mode(0o400))?;
        self.store.keep(draft, name)
    }

    fn require_same(&self, digest: &Digest, found: Digest) -> Result<()> {
        if found == *digest {
            return Ok(());
        }
        Err(Error::fault(format!("{}/{} no longer has its digest", self.store, Self::name(digest)))
            .hint("`icelock audit verify` lists every damaged file, and `icelock table repair` asks to restore it"))
    }
}

impl Hashed<'_> {
    pub fn path(&self) -> &std::path::Path {
        self.draft.path()
    }

    pub fn keep(self) -> Result<()> {
        self.vault.keep(self.draft, &Vault::name(&self.digest))?;
        self.sha512.map_or(Ok(()), |sha512| self.vault.remember(&sha512, &self.digest))
    }
}

fn alias(sha512: &Checksum) -> String {
    format!("sha512/{}", sha512.hex())
}
