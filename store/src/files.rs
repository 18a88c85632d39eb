//! Files that are written once and whole, in a folder or under a prefix of S3.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::io::{self, Cursor, ErrorKind, Read};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fs_err::os::unix::fs::FileExt;
use icelock_base::{Digest, Error, Result, Task};
use tempfile::NamedTempFile;

use crate::{Authority, S3, S3Settings, durable, failpoint, permissions};

/// A place for files. Its methods take names that are relative to it, and what they write is
/// durable when they return.
#[derive(Clone)]
pub enum Store {
    Folder(PathBuf),
    /// A bucket and a prefix in it. The prefix is empty, or ends with a slash.
    Bucket(S3, String),
}

impl Store {
    /// Returns the store at `location`, or `None` unless that has the form `s3://bucket/prefix`.
    /// Without an `authority`, the site's own keys sign the requests.
    pub fn in_bucket(
        location: &str,
        settings: &Arc<S3Settings>,
        authority: Option<Arc<dyn Authority>>,
    ) -> Option<Self> {
        let (bucket, prefix) = bucket_and_key(location)?;
        let whole_bucket = Self::Bucket(S3::new(settings, bucket, authority), String::new());
        Some(whole_bucket.under(prefix.trim_matches('/')))
    }

    /// Returns the bucket of any object on the same server, with the same credentials, and the
    /// object's name in it. Returns `None` if this store is a folder or `uri` is not in S3.
    pub fn locate(&self, uri: &str) -> Option<(Self, String)> {
        let Self::Bucket(s3, _) = self else {
            return None;
        };
        let (bucket, key) = bucket_and_key(uri)?;

        let mut s3 = s3.clone();
        s3.bucket = bucket.to_owned();
        Some((Self::Bucket(s3, String::new()), key.to_owned()))
    }

    /// Returns the store for the subfolder or longer prefix `name`.
    pub fn under(&self, name: &str) -> Self {
        if name.is_empty() {
            return self.clone();
        }
        match self {
            Self::Folder(folder) => Self::Folder(folder.join(name)),
            Self::Bucket(s3, prefix) => Self::Bucket(s3.clone(), format!("{prefix}{name}/")),
        }
    }

    /// Returns the folder, or `None` for a bucket.
    pub fn folder(&self) -> Option<&Path> {
        match self {
            Self::Folder(folder) => Some(folder),
            Self::Bucket(..) => None,
        }
    }

    /// Reads a whole file, and fails if it is missing.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        self.find(name)?.ok_or_else(|| self.missing_error(name))
    }

    /// Reads a whole file, or returns `None` if it is missing.
    pub fn find(&self, name: &str) -> Result<Option<Vec<u8>>> {
        match self {
            Self::Folder(folder) => none_if_missing(fs_err::read(folder.join(name))),
            Self::Bucket(s3, prefix) => s3.get(&format!("{prefix}{name}"), None),
        }
    }

    /// Reads exactly the bytes in `range`, and fails if the file is missing or too short.
    pub fn read_range(&self, name: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let length = range.end.saturating_sub(range.start) as usize;
        if length == 0 {
            return Ok(Vec::new());
        }

        match self {
            Self::Folder(_) => {
                let mut bytes = vec![0; length];
                self.read_into(name, range.start, &mut bytes)?;
                Ok(bytes)
            }
            Self::Bucket(s3, prefix) => match s3.get(&format!("{prefix}{name}"), Some(range))? {
                Some(bytes) if bytes.len() == length => Ok(bytes),
                Some(_) => Err(Error::fault(format!("{self}/{name} is cut short"))
                    .hint("run `icelock audit verify`")),
                None => Err(self.missing_error(name)),
            },
        }
    }

    /// Fills a buffer with the bytes of a file from `start` on.
    pub fn read_into(&self, name: &str, start: u64, buffer: &mut [u8]) -> Result<()> {
        match self {
            Self::Folder(folder) => {
                fs_err::File::open(folder.join(name))?.read_exact_at(buffer, start)?
            }
            Self::Bucket(..) => {
                buffer.copy_from_slice(&self.read_range(name, start..start + buffer.len() as u64)?)
            }
        }
        Ok(())
    }

    /// Opens a file of any size as a stream, or returns `None` if it is missing.
    pub fn open(&self, name: &str) -> Result<Option<Box<dyn Read>>> {
        match self {
            Self::Folder(folder) => {
                let Some(file) = none_if_missing(fs_err::File::open(folder.join(name)))? else {
                    return Ok(None);
                };
                Ok(Some(Box::new(file)))
            }
            Self::Bucket(s3, prefix) => {
                let key = format!("{prefix}{name}");
                let Some(first_part) = s3.get(&key, Some(0..s3.part_size()))? else {
                    return Ok(None);
                };
                Ok(Some(Box::new(Download {
                    s3: s3.clone(),
                    key,
                    start: 0,
                    part: Cursor::new(first_part),
                })))
            }
        }
    }

    /// Hashes a file, or returns `None` if it is missing.
    pub fn digest(&self, name: &str, task: &Task) -> Result<Option<Digest>> {
        let Some(mut file) = self.open(name)? else {
            return Ok(None);
        };
        let (digest, _) = Digest::copy_and_hash(&mut file, &mut io::sink(), task)?;
        Ok(Some(digest))
    }

    /// Returns a file's size in bytes, or `None` if it is missing.
    pub fn size(&self, name: &str) -> Result<Option<u64>> {
        match self {
            Self::Folder(folder) => {
                let metadata = none_if_missing(fs_err::metadata(folder.join(name)))?;
                Ok(metadata.map(|metadata| metadata.len()))
            }
            Self::Bucket(s3, prefix) => s3.size(&format!("{prefix}{name}")),
        }
    }

    /// Returns the name and size of every file in the store.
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
                let mut draft = permissions::draft(durable::parent(&path))?;
                io::Write::write_all(&mut draft, content)?;
                durable::publish(draft, &path)
            }
            Self::Bucket(s3, prefix) => s3.put(&format!("{prefix}{name}"), content),
        }
    }

    /// Creates a temporary file that [`Store::publish`] can give this name. A draft for a bucket is
    /// made in `scratch`.
    pub fn draft(&self, name: &str, scratch: &Path) -> Result<NamedTempFile> {
        let Self::Folder(folder) = self else {
            return durable::draft(scratch);
        };
        permissions::draft(durable::parent(&folder.join(name)))
    }

    /// Stores a finished draft under `name`.
    pub fn publish(&self, draft: NamedTempFile, name: &str) -> Result<()> {
        match self {
            Self::Folder(folder) => durable::publish(draft, &folder.join(name)),
            Self::Bucket(..) => self.upload(draft.path(), name),
        }
    }

    /// Copies a local file into the store.
    pub fn upload(&self, path: &Path, name: &str) -> Result<()> {
        let mut source = fs_err::File::open(path)?;
        match self {
            Self::Folder(folder) => {
                let mut draft = self.draft(name, folder)?;
                inherit_permissions(&draft, &source.metadata()?)?;
                io::copy(source.file_mut(), draft.as_file_mut())?;
                self.publish(draft, name)
            }
            Self::Bucket(s3, prefix) => s3.upload(&format!("{prefix}{name}"), source.file()),
        }
    }

    /// Copies a file to the same name in `other`. Returns `false` if there is no such file.
    pub fn copy_to(&self, other: &Self, name: &str, scratch: &Path) -> Result<bool> {
        if let Self::Folder(folder) = self {
            if let Err(error) = other.upload(&folder.join(name), name) {
                let source_exists = self.size(name)?.is_some();
                return if source_exists { Err(error) } else { Ok(false) };
            }
            return Ok(true);
        }

        let Some(mut source) = self.open(name)? else {
            return Ok(false);
        };
        let mut draft = other.draft(name, scratch)?;
        io::copy(&mut source, &mut draft)?;
        other.publish(draft, name)?;
        Ok(true)
    }

    /// Works like [`Store::copy_to`], but writes nothing and returns `false` unless the file has
    /// this digest.
    pub fn copy_if_digest_matches(
        &self,
        other: &Self,
        name: &str,
        digest: &Digest,
        scratch: &Path,
        task: &Task,
    ) -> Result<bool> {
        let Some(mut source) = self.open(name)? else {
            return Ok(false);
        };
        let mut draft = other.draft(name, scratch)?;
        let (copied_digest, _) = Digest::copy_and_hash(&mut source, &mut draft, task)?;
        if copied_digest != *digest {
            return Ok(false);
        }

        if let Self::Folder(folder) = self {
            inherit_permissions(&draft, &fs_err::metadata(folder.join(name))?)?;
        }
        other.publish(draft, name)?;
        Ok(true)
    }

    /// Deletes files. It is no error if one is already gone. A folder that is two or more levels
    /// down is removed with its last file.
    pub fn delete<N: AsRef<str>>(&self, names: impl IntoIterator<Item = N>) -> Result<()> {
        match self {
            Self::Folder(root) => delete_from_folder(root, names),
            Self::Bucket(s3, prefix) => {
                for name in names {
                    s3.delete(&format!("{prefix}{}", name.as_ref()))?;
                }
                Ok(())
            }
        }
    }

    /// Deletes everything in the store.
    pub fn clear(&self) -> Result<()> {
        match self {
            Self::Folder(folder) => durable::remove_folder(folder),
            Self::Bucket(..) => self.delete(self.list()?.keys()),
        }
    }

    /// Returns whether the bucket has versioning, or once had it, so that a deleted file can remain
    /// as an old version.
    pub fn keeps_versions(&self) -> Result<bool> {
        match self {
            Self::Folder(_) => Ok(false),
            Self::Bucket(s3, prefix) => s3.keeps_versions(prefix),
        }
    }

    /// Counts the old versions and delete markers in the store.
    pub fn count_old_versions(&self) -> Result<usize> {
        match self {
            Self::Bucket(s3, prefix) if s3.keeps_versions(prefix)? => {
                Ok(s3.old_versions(prefix)?.len())
            }
            Self::Bucket(..) | Self::Folder(_) => Ok(0),
        }
    }

    /// Deletes every old version and delete marker in the store, and fails unless they are gone.
    /// Current files stay. This is safe to repeat, and does nothing in a folder.
    pub fn erase_old_versions(&self) -> Result<()> {
        match self {
            Self::Bucket(s3, prefix) if s3.keeps_versions(prefix)? => s3.erase_old_versions(prefix),
            Self::Bucket(..) | Self::Folder(_) => Ok(()),
        }
    }

    /// Returns the error that says that the file `name` is missing.
    pub fn missing_error(&self, name: &str) -> Error {
        Error::fault(format!("{self}/{name} is missing")).hint(
            "`icelock audit verify` lists what is lost, and `icelock table repair` asks \
                 to restore it",
        )
    }
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Bucket(s3, prefix) => format!("s3://{}/{prefix}", s3.bucket)
                .trim_end_matches('/')
                .fmt(f),
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A reader that fetches an object one part at a time, so that a broken connection costs only that
/// part.
struct Download {
    s3: S3,
    key: String,
    /// The offset of `part` in the object.
    start: u64,
    part: Cursor<Vec<u8>>,
}

impl Read for Download {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let part_size = self.s3.part_size();
        // A part that is shorter than this is the last one.
        if self.part.position() == part_size {
            self.start += part_size;
            let range = self.start..self.start + part_size;
            let Some(next_part) = self
                .s3
                .get(&self.key, Some(range))
                .map_err(io::Error::other)?
            else {
                return Err(io::Error::other(format!(
                    "{} was deleted while it was being read",
                    self.key
                )));
            };
            self.part = Cursor::new(next_part);
        }
        self.part.read(into)
    }
}

/// Removes the files first, and then syncs each folder that has changed, once.
fn delete_from_folder<N: AsRef<str>>(
    root: &Path,
    names: impl IntoIterator<Item = N>,
) -> Result<()> {
    let mut folders = BTreeSet::new();
    for name in names {
        let path = root.join(name.as_ref());
        failpoint::around(format_args!("removing {}", path.display()), || {
            none_if_missing(fs_err::remove_file(&path))
        })?;
        if let Some(folder) = Path::new(name.as_ref()).parent() {
            folders.insert(folder.to_owned());
        }
    }

    for folder in folders {
        let path = root.join(&folder);
        let depth = folder.iter().count();
        // `remove_dir` fails unless the folder is empty.
        let is_removed = depth > 1 && std::fs::remove_dir(&path).is_ok();
        let changed_folder = if is_removed {
            durable::parent(&path)
        } else {
            path.as_path()
        };
        if changed_folder.exists() {
            durable::sync_folder(changed_folder)?;
        }
    }
    Ok(())
}

/// Gives a copy the permissions of its source, unless the copy is in a private folder. There it
/// stays as private as the folder's other files.
fn inherit_permissions(copy: &NamedTempFile, source: &std::fs::Metadata) -> Result<()> {
    let folder = fs_err::metadata(durable::parent(copy.path()))?;
    let is_open_to_others = folder.mode() & 0o007 != 0;
    if is_open_to_others {
        copy.as_file().set_permissions(source.permissions())?;
    }
    Ok(())
}

fn none_if_missing<T>(result: io::Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => Ok(Some(other?)),
    }
}

/// Splits `s3://bucket/key`. The key may be empty.
fn bucket_and_key(uri: &str) -> Option<(&str, &str)> {
    let rest = ["s3://", "s3a://", "s3n://"]
        .iter()
        .find_map(|scheme| uri.strip_prefix(scheme))?;
    let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));

    // The bucket can become part of a host name, so it may have only plain characters.
    let is_plain = !bucket.is_empty()
        && bucket
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    if !is_plain {
        return None;
    }
    Some((bucket, key))
}
