//! A folder that someone else writes to. Nothing in it is trusted to be what its name says, or to
//! stay as it is.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use icelock_base::{Error, Result};
use icelock_site::failpoint;
use icelock_trust::{
    ManifestName, SIGNATURE_SUFFIXES, bag, normalised_name, without_signature_suffix,
};
use rustix::fs::{Access, AtFlags, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

/// The size of the largest manifest, signature or tag file that is read.
const MAX_MANIFEST_BYTES: u64 = 16 << 20;

/// A listing of the files that were in a folder and its subfolders at one moment.
#[derive(Default)]
pub struct Folder {
    pub root: PathBuf,
    /// The files, by their relative names in Unicode normal form.
    pub entries: BTreeMap<String, Entry>,
    /// An error for each subfolder that could not be listed.
    pub unreadable: Vec<Error>,
}

/// One file in a listing.
pub struct Entry {
    /// The file's real path, relative to the folder's root.
    relative: PathBuf,
    /// Whether it is a regular file, and not a link, a device, a pipe or a socket.
    pub is_regular: bool,
    pub stamp: Stamp,
}

/// The part of a file's metadata that changes whenever the file does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub bytes: u64,
    /// The inode's change time, in seconds and nanoseconds. Copying tools carry the modification
    /// time over from the sender, but they cannot set this one.
    changed: (i64, i64),
}

/// One of the manifests that list the same delivery. Candidates compare field by field, and the
/// least is preferred.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate<'a> {
    has_unaccepted_algorithm: bool,
    is_unsigned: bool,
    algorithm_rank: usize,
    name: &'a str,
}

impl Folder {
    /// Lists the folder `root`. If `root` is a file, the result is a listing of its folder with
    /// only that file in it.
    pub fn list(root: &Path) -> Result<Self> {
        if root.is_file()
            && let Some(parent) = root.parent()
            && let Some(name) = root.file_name()
        {
            return Self::from_files(
                parent,
                [(
                    normalised_name(&name.to_string_lossy()),
                    PathBuf::from(name),
                )],
            );
        }

        // A root that cannot be read is an error. A subfolder that cannot be read is only noted.
        fs_err::read_dir(root)?;

        let mut folder = Self {
            root: root.to_owned(),
            ..Self::default()
        };
        let is_included =
            |found: &DirEntry| found.depth() != 1 || found.file_name() != "lost+found";
        for found in WalkDir::new(root)
            .min_depth(1)
            .sort_by_file_name()
            .into_iter()
            .filter_entry(is_included)
        {
            match found.and_then(|found| folder.add(&found)) {
                Ok(()) => {}
                // Senders rename their temporary files while we look.
                Err(error)
                    if error
                        .io_error()
                        .is_some_and(|error| error.kind() == ErrorKind::NotFound) => {}
                Err(error) => folder.unreadable.push(io::Error::from(error).into()),
            }
        }
        Ok(folder)
    }

    /// Makes a listing from pairs of a name and a path relative to `root`. The names need not be
    /// the files' real ones.
    pub fn from_files(
        root: &Path,
        files: impl IntoIterator<Item = (String, PathBuf)>,
    ) -> Result<Self> {
        let mut folder = Self {
            root: root.to_owned(),
            ..Self::default()
        };
        for (name, relative) in files {
            let stamp = Stamp::of(&fs_err::metadata(root.join(&relative))?);
            folder.entries.insert(
                name,
                Entry {
                    relative,
                    is_regular: true,
                    stamp,
                },
            );
        }
        Ok(folder)
    }

    /// Returns the name of one manifest for each delivery. A sender may write the same list in
    /// several algorithms, and the delivery must be loaded only once.
    pub fn manifests(&self) -> Vec<&str> {
        let mut best_by_stem = BTreeMap::new();
        for (name, entry) in &self.entries {
            // macOS leaves a `._` file beside each file that it copies to other media.
            let file_name = base_name(name);
            if !entry.is_small_file() || file_name.starts_with("._") {
                continue;
            }
            let Some(parsed) = ManifestName::of(file_name) else {
                continue;
            };

            let is_signed = self.has_signature_of(name);
            // An unsigned tag manifest without its bag has come late, after the signed one was
            // checked and cleared.
            let counts_without_signature = if parsed.is_bag {
                self.entries
                    .contains_key(&beside_manifest(name, bag::DECLARATION))
            } else {
                parsed.is_accepted_algorithm()
            };
            if !is_signed && !counts_without_signature {
                continue;
            }

            let candidate = Candidate {
                has_unaccepted_algorithm: !parsed.is_accepted_algorithm(),
                is_unsigned: !is_signed,
                algorithm_rank: parsed.rank,
                name: name.as_str(),
            };
            let best = best_by_stem
                .entry(beside_manifest(name, parsed.stem))
                .or_insert(candidate);
            *best = candidate.min(*best);
        }
        best_by_stem
            .into_values()
            .map(|candidate| candidate.name)
            .collect()
    }

    /// Returns whether anything here has the name of a manifest's signature.
    pub fn has_signature_of(&self, manifest: &str) -> bool {
        SIGNATURE_SUFFIXES
            .iter()
            .any(|suffix| self.entries.contains_key(&format!("{manifest}{suffix}")))
    }

    /// Returns the names of a manifest's companions: the same list in other algorithms, and their
    /// signatures.
    pub fn companions(&self, manifest: &str) -> Vec<String> {
        let Some(parsed) = ManifestName::of(base_name(manifest)) else {
            return Vec::new();
        };
        let subfolder = beside_manifest(manifest, "");

        // The prefix only narrows the search. Names such as `SHA256SUMS` share no prefix, and their
        // stem begins with `/`.
        let shared_prefix = if parsed.is_bag {
            "tagmanifest-"
        } else if parsed.stem.starts_with('/') {
            ""
        } else {
            parsed.stem
        };
        let prefix = format!("{subfolder}{shared_prefix}");

        let mut companions = Vec::new();
        for name in self.names_starting_with(&prefix) {
            let signed_name = without_signature_suffix(name);
            let Some(file_name) = signed_name.strip_prefix(&subfolder) else {
                continue;
            };
            if signed_name == manifest || file_name.contains('/') {
                continue;
            }
            if ManifestName::of(file_name).is_some_and(|other| other.stem == parsed.stem) {
                companions.push(name.to_owned());
            }
        }
        companions
    }

    pub fn names_starting_with<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        self.entries
            .range(prefix.to_owned()..)
            .map(|(name, _)| name.as_str())
            .take_while(move |name| name.starts_with(prefix))
    }

    /// Returns the entry `name` if it is a regular file.
    pub fn regular_file(&self, name: &str) -> Option<&Entry> {
        self.entries.get(name).filter(|entry| entry.is_regular)
    }

    /// Returns whether `name` is a link, a device, a pipe or a socket.
    pub fn has_special_file(&self, name: &str) -> bool {
        self.entries
            .get(name)
            .is_some_and(|entry| !entry.is_regular)
    }

    /// Returns the stamp that the file `name` had when it was listed.
    pub fn stamp_of(&self, name: &str) -> Option<Stamp> {
        self.entries.get(name).map(|entry| entry.stamp)
    }

    pub fn path(&self, entry: &Entry) -> PathBuf {
        self.root.join(&entry.relative)
    }

    /// Opens a file, and returns it with its current stamp. Returns `None` if it has gone, or has
    /// been swapped for something that is not a regular file.
    pub fn open(&self, entry: &Entry) -> Result<Option<(File, Stamp)>> {
        // Without NONBLOCK, opening a pipe would wait for ever.
        let flags =
            OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let opened = self.in_parent(&entry.relative, |parent, name| {
            rustix::fs::openat(parent, name, flags, Mode::empty())
        })?;
        let Some(file) = opened.map(File::from) else {
            return Ok(None);
        };

        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Ok(None);
        }
        Ok(Some((file, Stamp::of(&metadata))))
    }

    /// Reads the whole of a manifest, a signature or a tag file. Returns `None` if it is missing or
    /// too large.
    pub fn read_small(&self, name: &str) -> Result<Option<(Vec<u8>, Stamp)>> {
        let Some(entry) = self.entries.get(name).filter(|entry| entry.is_small_file()) else {
            return Ok(None);
        };
        let Some((file, stamp)) = self.open(entry)? else {
            return Ok(None);
        };

        let mut content = Vec::new();
        file.take(MAX_MANIFEST_BYTES).read_to_end(&mut content)?;
        Ok(Some((content, stamp)))
    }

    /// Fails if this process may not write to the folder that holds the file.
    pub fn require_removable(&self, entry: &Entry) -> Result<()> {
        self.in_parent(&entry.relative, |parent, _| {
            rustix::fs::accessat(parent, ".", Access::WRITE_OK, AtFlags::EACCESS)
        })?;
        Ok(())
    }

    /// Removes a file durably. It is no error if the file has gone already.
    pub fn remove(&self, entry: &Entry) -> Result<()> {
        failpoint::around(
            format_args!("removing {}", self.path(entry).display()),
            || {
                self.in_parent(&entry.relative, |parent, name| {
                    rustix::fs::unlinkat(parent, name, AtFlags::empty())?;
                    rustix::fs::fsync(parent)
                })?;
                Ok(())
            },
        )
    }

    /// Moves a file to `target`, unless it has gone already. Returns `false` if `target` is on
    /// another file system.
    pub fn rename(&self, entry: &Entry, target: &Path) -> Result<bool> {
        failpoint::around(
            format_args!("moving {}", self.path(entry).display()),
            || {
                let is_moved = self.in_parent(&entry.relative, |parent, name| {
                    match rustix::fs::renameat(parent, name, rustix::fs::CWD, target) {
                        Ok(()) => {
                            rustix::fs::fsync(parent)?;
                            Ok(true)
                        }
                        Err(Errno::XDEV) => Ok(false),
                        Err(errno) => Err(errno),
                    }
                })?;
                Ok(is_moved.unwrap_or(true))
            },
        )
    }

    /// Removes the bag's folder `prefix` and its subfolders, as far as they are empty now.
    pub fn remove_empty_folders(&self, prefix: &str) {
        let min_depth = prefix.matches('/').count().max(1);
        let mut subfolders = BTreeSet::new();
        for name in self.names_starting_with(prefix) {
            let ancestors = self.entries[name].relative.ancestors().skip(1);
            subfolders.extend(ancestors.filter(|ancestor| ancestor.iter().count() >= min_depth));
        }

        // In reverse order, each folder comes before its parent. Removal fails for a folder that is
        // not empty.
        for subfolder in subfolders.into_iter().rev() {
            let _ = self.in_parent(subfolder, |parent, name| {
                rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR)
            });
        }
    }

    /// Adds what the walk has found to the listing, unless it is a folder.
    fn add(&mut self, found: &DirEntry) -> walkdir::Result<()> {
        let metadata = found.metadata()?;
        if metadata.is_dir() {
            return Ok(());
        }

        // Different paths can have the same normal form, and each needs an entry of its own.
        let relative = found
            .path()
            .strip_prefix(&self.root)
            .unwrap_or(found.path())
            .to_owned();
        let mut name = normalised_name(&relative.to_string_lossy());
        while self.entries.contains_key(&name) {
            name += " (twin)";
        }

        self.entries.insert(
            name,
            Entry {
                relative,
                is_regular: metadata.is_file(),
                stamp: Stamp::of(&metadata),
            },
        );
        Ok(())
    }

    /// Calls `action` with the open parent folder of `relative`, and the last part of that path.
    /// Returns `None` if the file or one of its folders has gone, or has been replaced by something
    /// else.
    fn in_parent<T>(
        &self,
        relative: &Path,
        action: impl FnOnce(&OwnedFd, &OsStr) -> rustix::io::Result<T>,
    ) -> Result<Option<T>> {
        let mut parts = relative.iter();
        let name = parts.next_back().unwrap_or_default();

        match self
            .open_subfolder(parts)
            .and_then(|parent| action(&parent, name))
        {
            Ok(outcome) => Ok(Some(outcome)),
            Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR | Errno::NXIO) => Ok(None),
            Err(errno) => {
                Err(Error::from(io::Error::from(errno)).at(self.root.join(relative).display()))
            }
        }
    }

    /// Opens a subfolder one part of its path at a time, so that no link can lead outside the root.
    fn open_subfolder(&self, parts: std::path::Iter<'_>) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut folder = rustix::fs::open(&self.root, flags, Mode::empty())?;
        for part in parts {
            folder = rustix::fs::openat(&folder, part, flags | OFlags::NOFOLLOW, Mode::empty())?;
        }
        Ok(folder)
    }
}

impl Entry {
    fn is_small_file(&self) -> bool {
        self.is_regular && self.stamp.bytes <= MAX_MANIFEST_BYTES
    }
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self {
            inode: metadata.ino(),
            bytes: metadata.len(),
            changed: (metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    /// Returns whether the file has been unchanged for about as long as it takes to copy it. A
    /// large file that is still growing would otherwise be copied at every pass.
    pub fn has_settled(&self) -> bool {
        const BYTES_PER_MILLISECOND: u64 = 100_000;
        const LONGEST_WAIT: Duration = Duration::from_secs(5);

        let copying_time = Duration::from_millis(self.bytes / BYTES_PER_MILLISECOND);
        self.age() >= copying_time.min(LONGEST_WAIT)
    }

    /// Returns how long the file has been unchanged.
    pub fn age(&self) -> Duration {
        let (seconds, nanoseconds) = self.changed;
        let changed_at = Duration::new(seconds.max(0).unsigned_abs(), nanoseconds as u32);
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        now.saturating_sub(changed_at)
    }
}

/// Returns the part of a name after its last `/`.
pub fn base_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// Returns the name, within the folder, of a file that `manifest` lists as `listed`. For example,
/// `a/x.sha256` and `b.csv` give `a/b.csv`.
pub fn beside_manifest(manifest: &str, listed: &str) -> String {
    let subfolder = &manifest[..manifest.len() - base_name(manifest).len()];
    format!("{subfolder}{listed}")
}
