//! Files that are written once and whole, in a folder or under a prefix of S3.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{self, Cursor, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err::os::unix::fs::FileExt;
use icelock_trust::{Digest, Error, Result, Task};
use tempfile::NamedTempFile;

use crate::{Authority, S3, S3Settings, durable, failpoint, private};

/// Its methods take names that are relative to it. What they write is durable when they return.
#[derive(Clone)]
pub enum Store {
    Folder(PathBuf),
    /// The prefix is empty, or ends with a slash.
    Bucket(S3, String),
}

impl Store {
    /// `None` unless `location` is like `s3://bucket/prefix`.
    pub fn in_bucket(
        location: &str,
        settings: &Arc<S3Settings>,
        authority: Option<Arc<dyn Authority>>,
    ) -> Option<Self> {
        let (bucket, prefix) = bucket_and_key(location)?;
        Some(Self::Bucket(S3::new(settings, bucket, authority), String::new()).under(prefix.trim_matches('/')))
    }

    /// Any object on the same server, with the same credentials: its bucket, and its name there.
    pub fn locate(&self, uri: &str) -> Option<(Self, String)> {
        let (Self::Bucket(s3, _), (bucket, key)) = (self, bucket_and_key(uri)?) else { return None };
        let mut s3 = s3.clone();
        s3.bucket = bucket.to_owned();
        Some((Self::Bucket(s3, String::new()), key.to_owned()))
    }

    pub fn under(&self, name: &str) -> Self {
        match self {
            _ if name.is_empty() => self.clone(),
            Self::Folder(folder) => Self::Folder(folder.join(name)),
            Self::Bucket(s3, prefix) => Self::Bucket(s3.clone(), format!("{prefix}{name}/")),
        }
    }

    pub fn folder(&self) -> Option<&Path> {
        if let Self::Folder(folder) = self { Some(folder) } else { None }
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.find(name)?.ok_or_else(|| self.missing(name))
    }

    pub fn find(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Folder(folder) => present(fs_err::read(folder.join(name))),
            Self::Bucket(s3, prefix) => s3.get(&format!("{prefix}{name}"), None),
        }
    }

    pub fn read_range(&self, name: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let length = range.end.saturating_sub(range.start) as usize;
        match self {
            _ if length == 0 => Ok(Vec::new()),
            Self::Folder(folder) => {
                let mut bytes = vec![0; length];
                Ok(fs_err::File::open(folder.join(name))?.read_exact_at(&mut bytes, range.start).map(|()| bytes)?)
            }
            Self::Bucket(s3, prefix) => match s3.get(&format!("{prefix}{name}"), Some(range))? {
                Some(bytes) if bytes.len() == length => Ok(bytes),
                Some(_) => Err(Error::fault(format!("{self}/{name} is cut short")).hint("run `icelock audit verify`")),
                None => Err(self.missing(name)),
            },
        }
    }

    /// For a file of any size.
    pub fn open(&self, name: &str) -> Result<Option<Box<dyn Read>>> {
        Ok(match self {
            Self::Folder(folder) => present(fs_err::File::open(folder.join(name)))?.map(|file| Box::new(file) as _),
            Self::Bucket(s3, prefix) => {
                let key = format!("{prefix}{name}");
                let first = s3.get(&key, Some(0..s3.part_size()))?;
                first.map(|first| Box::new(Download { s3: s3.clone(), key, start: 0, part: Cursor::new(first) }) as _)
            }
        })
    }

    pub fn digest(&self, name: &str, task: &Task) -> Result<Option<Digest>> {
        self.open(name)?.map(|mut file| Ok(Digest::copying(&mut file, &mut io::sink(), task)?.0)).transpose()
    }

    pub fn size(&self, name: &str) -> Result<Option<u64>> {
        match self {
            Self::Folder(folder) => Ok(present(fs_err::metadata(folder.join(name)))?.map(|found| found.len())),
            Self::Bucket(s3, prefix) => s3.size(&format!("{prefix}{name}")),
        }
    }

    /// Every file under it, with its size.
    pub fn list(&self) -> Result<BTreeMap<String, u64>> {
        match self {
            Self::Folder(folder) => durable::files_under(folder),
            Self::Bucket(s3, prefix) => s3.list(prefix),
        }
    }

    pub fn write(&self, name: &str, content: &[u8]) -> Result<()> {
        match self {
            Self::Folder(folder) => {
                let path = folder.join(name);
                let mut draft = private::draft(durable::parent(&path))?;
                io::Write::write_all(&mut draft, content)?;
                durable::publish(draft, &path)
            }
            Self::Bucket(s3, prefix) => s3.put(&format!("{prefix}{name}"), content),
        }
    }

    /// A file that [`Store::keep`] can give this name.
    pub fn draft(&self, name: &str, scratch: &Path) -> Result<NamedTempFile> {
        let Self::Folder(folder) = self else { return durable::draft(scratch) };
        private::draft(durable::parent(&folder.join(name)))
    }

    pub fn keep(&self, draft: NamedTempFile, name: &str) -> Result<()> {
        match self {
            Self::Folder(folder) => durable::publish(draft, &folder.join(name)),
            Self::Bucket(..) => self.upload(draft.path(), name),
        }
    }

    /// Copies a file of this machine in.
    pub fn upload(&self, path: &Path, name: &str) -> Result<()> {
        let mut source = fs_err::File::open(path)?;
        match self {
            Self::Folder(folder) => {
                let mut draft = self.draft(name, folder)?;
                keep_private(&draft, &source.metadata()?)?;
                io::copy(source.file_mut(), draft.as_file_mut())?;
                self.keep(draft, name)
            }
            Self::Bucket(s3, prefix) => s3.upload(&format!("{prefix}{name}"), source.file()),
        }
    }

    /// Returns `false` if there is no such file.
    pub fn copy_to(&self, other: &Self, name: &str, scratch: &Path) -> Result<bool> {
        if let Self::Folder(folder) = self {
            return other
                .upload(&folder.join(name), name)
                .map(|()| true)
                .or_else(|fault| self.size(name)?.map_or(Ok(false), |_| Err(fault)));
        }
        let Some(mut source) = self.open(name)? else { return Ok(false) };
        let mut draft = other.draft(name, scratch)?;
        io::copy(&mut source, &mut draft)?;
        other.keep(draft, name).map(|()| true)
    }

    /// Like [`Store::copy_to`], but only if the file has this digest. Nothing is written otherwise.
    pub fn copy_exactly(&self, other: &Self, name: &str, digest: &Digest, scratch: &Path, task: &Task) -> Result<bool> {
        let Some(mut source) = self.open(name)? else { return Ok(false) };
        let mut draft = other.draft(name, scratch)?;
        if Digest::copying(&mut source, &mut draft, task)?.0 != *digest {
            return Ok(false);
        }
        if let Self::Folder(folder) = self {
            keep_private(&draft, &fs_err::metadata(folder.join(name))?)?;
        }
        other.keep(draft, name).map(|()| true)
    }

    /// One that is already gone is fine. A folder two levels down goes with its last file.
    pub fn delete<N: AsRef<str>>(&self, names: impl IntoIterator<Item = N>) -> Result<()> {
        let root = match self {
            Self::Folder(root) => root,
            Self::Bucket(s3, prefix) => {
                return names.into_iter().try_for_each(|name| s3.delete(&format!("{prefix}{}", name.as_ref())));
            }
        };
        let mut folders = BTreeSet::new();
        for name in names {
            let path = root.join(name.as_ref());
            failpoint::around(format_args!("removing {}", path.display()), || present(fs_err::remove_file(&path)))?;
            folders.extend(Path::new(name.as_ref()).parent().map(Path::to_owned));
        }
        for folder in folders {
            let path = root.join(&folder);
            let is_gone = folder.iter().count() > 1 && std::fs::remove_dir(&path).is_ok();
            Some(if is_gone { durable::parent(&path) } else { &path })
                .filter(|path| path.exists())
                .map(durable::sync_folder)
                .transpose()?;
        }
        Ok(())
    }

    /// Deletes everything under it.
    pub fn clear(&self) -> Result<()> {
        match self {
            Self::Folder(folder) => durable::remove_folder(folder),
            Self::Bucket(..) => self.delete(self.list()?.keys()),
        }
    }

    /// Whether its bucket has versioning, or once had, so that what was deleted can still be there as an old version.
    pub fn keeps_versions(&self) -> Result<bool> {
        match self {
            Self::Folder(_) => Ok(false),
            Self::Bucket(s3, prefix) => s3.keeps_versions(prefix),
        }
    }

    /// How many old versions and delete markers lie under it.
    pub fn count_old_versions(&self) -> Result<usize> {
        match self {
            Self::Bucket(s3, prefix) if s3.keeps_versions(prefix)? => Ok(s3.old_versions(prefix)?.len()),
            _ => Ok(0),
        }
    }

    /// Deletes every old version and delete marker under it, and fails unless they are gone. Current files stay.
    /// It can be repeated, and does nothing in a folder.
    pub fn erase_old_versions(&self) -> Result<()> {
        match self {
            Self::Bucket(s3, prefix) if s3.keeps_versions(prefix)? => s3.erase_old_versions(prefix),
            _ => Ok(()),
        }
    }

    pub fn missing(&self, name: &str) -> Error {
        Error::fault(format!("{self}/{name} is missing"))
            .hint("`icelock audit verify` lists what is lost, and `icelock table repair` asks to restore it")
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Bucket(s3, prefix) => format!("s3://{}/{prefix}", s3.bucket).trim_end_matches('/').fmt(f),
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// One part at a time, so that a broken connection costs only that part.
struct Download {
    s3: S3,
    key: String,
    start: u64,
    part: Cursor<Vec<u8>>,
}

impl Read for Download {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let size = self.s3.part_size();
        if self.part.position() == size {
            self.start += size;
            let next = self.s3.get(&self.key, Some(self.start..self.start + size)).map_err(io::Error::other)?;
            self.part = Cursor::new(
                next.ok_or_else(|| io::Error::other(format!("{} was deleted while it was being read", self.key)))?,
            );
        }
        self.part.read(into)
    }
}

/// In a private folder, a copy is as private as its neighbours. Elsewhere it is as private as its source.
fn keep_private(copy: &NamedTempFile, source: &std::fs::Metadata) -> Result<()> {
    let folder = fs_err::metadata(durable::parent(copy.path()))?;
    if folder.mode() & 0o007 != 0 {
        copy.as_file().set_permissions(source.permissions())?;
    }
    Ok(())
}

fn present<T>(result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => Ok(Some(other?)),
    }
}

fn bucket_and_key(uri: &str) -> Option<(&str, &str)> {
    let rest = ["s3://", "s3a://", "s3n://"].iter().find_map(|scheme| uri.strip_prefix(scheme))?;
    // The bucket can become part of a host's name.
    let is_plain =
        |bucket: &str| !bucket.is_empty() && bucket.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    Some(rest.split_once('/').unwrap_or((rest, ""))).filter(|(bucket, _)| is_plain(bucket))
}
