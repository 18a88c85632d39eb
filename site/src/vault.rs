use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use icelock_trust::{Checksum, Context, Digest, Error, Result, Sha512Reader, Task, refuse_newer};
use tempfile::NamedTempFile;

use crate::{Layout, durable};

const FORMAT: i64 = 1;

/// The private store of originals: delivered files, releases, and each version of the configuration.
/// A file's name is its digest.
#[derive(Debug, Clone)]
pub struct Vault {
    root: PathBuf,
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

impl Vault {
    pub(crate) fn create(layout: &Layout) -> Result<()> {
        durable::create_private_folder(&layout.vault())?;
        let version = layout.vault().join("FORMAT");
        if version.exists() { Ok(()) } else { durable::write(&version, format!("{FORMAT}\n").as_bytes()) }
    }

    pub fn open(layout: &Layout) -> Result<Self> {
        let version = fs_err::read_to_string(layout.vault().join("FORMAT")).or_invalid("cannot open the vault")?;
        refuse_newer("the vault", version.trim().parse().or_invalid("state/vault/FORMAT")?, FORMAT)?;
        Ok(Self { root: layout.vault(), scratch: layout.scratch() })
    }

    pub fn path(&self, digest: &Digest) -> PathBuf {
        let hex = digest.hex();
        self.root.join(&hex[..2]).join(hex)
    }

    /// Hashes while copying, so that what was hashed is what is stored, whatever happens to the source.
    pub fn copy_in(&self, source: impl Read, with_sha512: bool, task: &Task) -> Result<Hashed<'_>> {
        let (mut draft, mut source) = (durable::draft(&self.scratch)?, Sha512Reader::new(source, with_sha512));
        let (digest, bytes) = Digest::copying(&mut source, &mut draft, task)?;
        Ok(Hashed { digest, bytes, sha512: source.finish(), vault: self, draft })
    }

    /// The SHA-256 of the content with this checksum, if that is known.
    pub fn digest_of(&self, checksum: &Checksum) -> Option<Digest> {
        match checksum {
            Checksum::Sha256(digest) => Some(*digest),
            other => fs_err::read_to_string(self.alias(other)).ok()?.parse().ok(),
        }
    }

    /// Notes that both are of the same content, so that a manifest in SHA-512 can find it again.
    pub fn remember(&self, sha512: &Checksum, digest: &Digest) -> Result<()> {
        durable::create_private_folder(durable::parent(&self.alias(sha512)))?;
        durable::write_through(&self.scratch, &self.alias(sha512), digest.to_string().as_bytes())
    }

    fn alias(&self, sha512: &Checksum) -> PathBuf {
        self.root.join("sha512").join(sha512.hex())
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
        durable::remove_file(&self.path(digest))
    }

    pub fn read(&self, digest: &Digest) -> Result<Vec<u8>> {
        let content = fs_err::read(self.path(digest))?;
        if Digest::of(&content) != *digest {
            return Err(Error::fault(format!("{} no longer has its digest", self.path(digest).display()))
                .hint("restore it from a backup; `icelock audit verify` lists every damaged file"));
        }
        Ok(content)
    }
}

impl Hashed<'_> {
    pub fn path(&self) -> &std::path::Path {
        self.draft.path()
    }

    pub fn keep(self) -> Result<()> {
        let path = self.vault.path(&self.digest);
        durable::create_private_folder(durable::parent(&path))?;
        fs_err::set_permissions(self.draft.path(), std::fs::Permissions::from_mode(0o400))?;
        durable::publish(self.draft, &path)?;
        self.sha512.map_or(Ok(()), |sha512| self.vault.remember(&sha512, &self.digest))
    }
}
