//! A folder that someone else writes to. Nothing in it is trusted to be what its name says, or to stay as it is.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{
    ErrorKind, Read, {self},
};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use icelock_base::{Error, Result};
use icelock_site::failpoint;
use icelock_trust::{ManifestName, SIGNATURE_SUFFIXES, bag, normalised_name};
use rustix::fs::{Access, AtFlags, Mode, OFlags};
use serde::{Deserialize, Serialize};

const LARGEST_MANIFEST: u64 = 16 << 20;

/// What was in a folder at one moment, by relative name in Unicode normal form.
#[derive(Default)]
pub struct Folder {
    pub root: PathBuf,
    pub entries: BTreeMap<String, Entry>,
    /// Subfolders that could not be listed.
    pub unreadable: Vec<Error>,
}

pub struct Entry {
    relative: PathBuf,
    /// Not a link, a device, a pipe or a socket.
    pub is_regular: bool,
    pub stamp: Stamp,
}

/// Changes whenever a file does.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub inode: u64,
    pub bytes: u64,
    /// The inode's change time. Copying tools carry the modification time over from the sender, but cannot set this.
    changed: (i64, i64),
}

impl Folder {
    /// A file is listed as a folder that holds nothing else.
    pub fn list(root: &Path) -> Result<Self> {
        if let (true, Some(parent), Some(name)) = (root.is_file(), root.parent(), root.file_name()) {
            return Self::of_files(parent, [(normalised_name(&name.to_string_lossy()), name.into())]);
        }
        fs_err::read_dir(root)?;
        let mut folder = Self { root: root.to_owned(), ..Self::default() };
        let is_ours_to_read = |found: &walkdir::DirEntry| found.depth() != 1 || found.file_name() != "lost+found";
        for found in
            walkdir::WalkDir::new(root).min_depth(1).sort_by_file_name().into_iter().filter_entry(is_ours_to_read)
        {
            match found.and_then(|found| Ok((found.metadata()?, found))) {
                Ok((metadata, _)) if metadata.is_dir() => {}
                Ok((metadata, found)) => {
                    let relative = found.path().strip_prefix(root).unwrap_or(found.path()).to_owned();
                    let mut name = normalised_name(&relative.to_string_lossy());
                    while folder.entries.contains_key(&name) {
                        name += " (twin)";
                    }
                    folder
                        .entries
                        .insert(name, Entry { relative, is_regular: metadata.is_file(), stamp: Stamp::of(&metadata) });
                }
                // Senders rename their temporary files while we look.
                Err(error) if error.io_error().is_some_and(|error| error.kind() == ErrorKind::NotFound) => {}
                Err(error) => folder.unreadable.push(io::Error::from(error).into()),
            }
        }
        Ok(folder)
    }

    /// Files under other names than their own.
    pub fn of_files(root: &Path, files: impl IntoIterator<Item = (String, PathBuf)>) -> Result<Self> {
        let entry = |(name, relative): (String, PathBuf)| {
            Ok((name, Entry { stamp: Stamp::of(&fs_err::metadata(root.join(&relative))?), relative, is_regular: true }))
        };
        Ok(Self {
            root: root.to_owned(),
            entries: files.into_iter().map(entry).collect::<Result<_>>()?,
            unreadable: Vec::new(),
        })
    }

    /// One for each delivery. A sender may write the same list in several algorithms, and it must load only once.
    pub fn manifests(&self) -> Vec<&str> {
        let mut best = BTreeMap::new();
        for (name, _) in self.entries.iter().filter(|(_, entry)| entry.is_small_file()) {
            // macOS leaves a `._` companion beside each file that it copies to other media.
            let Some(kind) = ManifestName::of(base_name(name)).filter(|_| !base_name(name).starts_with("._")) else {
                continue;
            };
            let is_signed =
                SIGNATURE_SUFFIXES.iter().any(|suffix| self.entries.contains_key(&format!("{name}{suffix}")));
            // An unsigned tag manifest without its bag is a latecomer, of which the signed twin was judged.
            let counts_unsigned = if kind.is_bag {
                self.entries.contains_key(&beside_manifest(name, bag::DECLARATION))
            } else {
                kind.is_accepted_algorithm()
            };
            if is_signed || counts_unsigned {
                let order = (!kind.is_accepted_algorithm(), !is_signed, kind.rank, name.as_str());
                best.entry(beside_manifest(name, kind.stem))
                    .and_modify(|known| *known = order.min(*known))
                    .or_insert(order);
            }
        }
        best.into_values().map(|(.., name)| name).collect()
    }

    /// The same list as `manifest` in other algorithms, and their signatures.
    pub fn companions(&self, manifest: &str) -> Vec<String> {
        let (Some(own), folder) = (ManifestName::of(base_name(manifest)), beside_manifest(manifest, "")) else {
            return Vec::new();
        };
        let start = format!(
            "{folder}{}",
            if own.is_bag {
                "tagmanifest-"
            } else if own.stem.starts_with('/') {
                ""
            } else {
                own.stem
            }
        );
        let is_companion = |name: &&str| {
            let unsigned = SIGNATURE_SUFFIXES.iter().find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
            let inside = unsigned.strip_prefix(&folder).filter(|inside| !inside.contains('/'));
            unsigned != manifest && inside.and_then(ManifestName::of).is_some_and(|other| other.stem == own.stem)
        };
        self.under(&start).filter(is_companion).map(str::to_owned).collect()
    }

    /// The names that begin so.
    pub fn under<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a str> {
        self.entries
            .range(start.to_owned()..)
            .map(|(name, _)| name.as_str())
            .take_while(move |name| name.starts_with(start))
    }

    /// Removes what is left of a bag's own folders, if they are empty now.
    pub fn remove_empty_folders(&self, start: &str) {
        let folders = self.under(start).flat_map(|name| self.entries[name].relative.ancestors().skip(1));
        let depth = start.matches('/').count().max(1);
        for folder in BTreeSet::from_iter(folders.filter(|folder| folder.iter().count() >= depth)).into_iter().rev() {
            let entry = Entry { relative: folder.to_owned(), is_regular: false, stamp: Stamp::default() };
            let _ = self.beside(&entry, |parent, name| rustix::fs::unlinkat(parent, name, AtFlags::REMOVEDIR));
        }
    }

    pub fn path(&self, entry: &Entry) -> PathBuf {
        self.root.join(&entry.relative)
    }

    /// `None` if it has gone, or has been swapped for something that is not a regular file.
    pub fn open(&self, entry: &Entry) -> Result<Option<(File, Stamp)>> {
        // Without NONBLOCK, opening a pipe would wait for ever.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let opened = self.beside(entry, |parent, name| rustix::fs::openat(parent, name, flags, Mode::empty()))?;
        let Some(file) = opened.map(File::from) else { return Ok(None) };
        let metadata = file.metadata()?;
        Ok(metadata.is_file().then(|| (file, Stamp::of(&metadata))))
    }

    /// A manifest or a signature, whole.
    pub fn read_small(&self, name: &str) -> Result<Option<(Vec<u8>, Stamp)>> {
        let Some(entry) = self.entries.get(name).filter(|entry| entry.is_small_file()) else { return Ok(None) };
        let Some((file, stamp)) = self.open(entry)? else { return Ok(None) };
        let mut content = Vec::new();
        file.take(LARGEST_MANIFEST).read_to_end(&mut content)?;
        Ok(Some((content, stamp)))
    }

    pub fn require_removable(&self, entry: &Entry) -> Result<()> {
        self.beside(entry, |parent, _| rustix::fs::accessat(parent, ".", Access::WRITE_OK, AtFlags::EACCESS)).map(drop)
    }

    pub fn remove(&self, entry: &Entry) -> Result<()> {
        let remove = |parent: &OwnedFd, name: &OsStr| {
            rustix::fs::unlinkat(parent, name, AtFlags::empty()).and_then(|()| rustix::fs::fsync(parent))
        };
        failpoint::around(format_args!("removing {}", self.path(entry).display()), || {
            self.beside(entry, remove).map(drop)
        })
    }

    /// Returns `false` if `target` is on another file system.
    pub fn rename(&self, entry: &Entry, target: &Path) -> Result<bool> {
        let rename = |parent: &OwnedFd, name: &OsStr| match rustix::fs::renameat(parent, name, rustix::fs::CWD, target)
        {
            Err(rustix::io::Errno::XDEV) => Ok(false),
            renamed => renamed.and_then(|()| rustix::fs::fsync(parent)).map(|()| true),
        };
        failpoint::around(format_args!("moving {}", self.path(entry).display()), || {
            Ok(self.beside(entry, rename)?.unwrap_or(true))
        })
    }

    /// Acts in an entry's own folder, reached one name at a time, so that no link can lead outside. `None` if it is gone.
    fn beside<T>(
        &self,
        entry: &Entry,
        act: impl FnOnce(&OwnedFd, &OsStr) -> rustix::io::Result<T>,
    ) -> Result<Option<T>> {
        use rustix::io::Errno;
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let mut folders = entry.relative.iter();
        let name = folders.next_back().unwrap_or_default();
        let root = rustix::fs::open(&self.root, flags, Mode::empty());
        let parent = root.and_then(|root| {
            folders.try_fold(root, |parent, name| {
                rustix::fs::openat(parent, name, flags | OFlags::NOFOLLOW, Mode::empty())
            })
        });
        match parent.and_then(|parent| act(&parent, name)) {
            Ok(outcome) => Ok(Some(outcome)),
            Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR | Errno::NXIO) => Ok(None),
            Err(errno) => Err(Error::from(io::Error::from(errno)).at(self.path(entry).display())),
        }
    }
}

impl Entry {
    fn is_small_file(&self) -> bool {
        self.is_regular && self.stamp.bytes <= LARGEST_MANIFEST
    }
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        Self { inode: metadata.ino(), bytes: metadata.len(), changed: (metadata.ctime(), metadata.ctime_nsec()) }
    }

    /// Whether it has been as it is for about as long as copying it takes. A large file that is still growing
    /// would otherwise be copied at every pass.
    pub fn has_rested(&self) -> bool {
        const BYTES_IN_A_MILLISECOND: u64 = 100_000;
        self.age() >= Duration::from_millis(self.bytes / BYTES_IN_A_MILLISECOND).min(Duration::from_secs(5))
    }

    /// How long the file has been as it is.
    pub fn age(&self) -> Duration {
        let since_epoch = Duration::new(self.changed.0.max(0).unsigned_abs(), self.changed.1 as u32);
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(since_epoch)
    }
}

pub fn base_name(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or(name)
}

/// The name, within the folder, of a file that the manifest `manifest` lists.
pub fn beside_manifest(manifest: &str, listed: &str) -> String {
    format!("{}{listed}", &manifest[..manifest.len() - base_name(manifest).len()])
}
