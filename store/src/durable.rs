//! File operations that survive a power cut: data is synced before its name appears, and the name before we go on.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;
use std::thread::JoinHandle;

use icelock_trust::{Context, Error, Result};
use tempfile::NamedTempFile;

use crate::failpoint;

/// Has the disk write a large file while the file is still being made, so that its last sync has little left to do.
#[derive(Default)]
pub struct SyncAhead {
    unsynced: usize,
    running: Option<JoinHandle<io::Result<()>>>,
}

/// A file that is written with a [`SyncAhead`]. Flush it at the end.
pub struct Syncing<'a>(pub &'a File, pub SyncAhead);

impl SyncAhead {
    const EVERY_BYTES: usize = 16 << 20;

    pub fn wrote(&mut self, file: &File, bytes: usize) -> io::Result<()> {
        self.unsynced += bytes;
        if self.unsynced >= Self::EVERY_BYTES && self.running.as_ref().is_none_or(JoinHandle::is_finished) {
            self.finish()?;
            let file = file.try_clone()?;
            (self.unsynced, self.running) = (0, Some(std::thread::Builder::new().spawn(move || file.sync_data())?));
        }
        Ok(())
    }

    /// The kernel reports a failed write only once, so no later sync would.
    pub fn finish(&mut self) -> io::Result<()> {
        self.running.take().map_or(Ok(()), |running| running.join().map_err(|_| io::Error::other("cannot sync"))?)
    }
}

impl Write for Syncing<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.0.write(bytes)?;
        self.1.wrote(self.0, written).map(|()| written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.1.finish()
    }
}

pub fn sync_folder(folder: &Path) -> Result<()> {
    changing("syncing", folder, || sync(folder))
}

pub fn create_folder(folder: &Path) -> Result<()> {
    create_folder_with_mode(folder, 0o777)
}

pub fn create_private_folder(folder: &Path) -> Result<()> {
    create_folder_with_mode(folder, 0o700)
}

/// A file in `folder` that disappears unless it is given to [`publish`].
pub fn draft(folder: &Path) -> Result<NamedTempFile> {
    // The umask decides who may read it, as for any other file.
    let permissions = std::fs::Permissions::from_mode(0o666);
    Ok(tempfile::Builder::new().prefix(".icelock-").suffix(".part").permissions(permissions).tempfile_in(folder)?)
}

/// Like [`draft`], for a path that only the caller may write now. It takes the place of one that a crash left.
pub fn sole_draft(path: &Path) -> Result<NamedTempFile> {
    let name = format!(".icelock-{}.part", path.file_name().unwrap_or_default().display());
    remove_file(&parent(path).join(&name))?;
    let permissions = std::fs::Permissions::from_mode(0o666);
    Ok(tempfile::Builder::new().prefix(&name).rand_bytes(0).permissions(permissions).tempfile_in(parent(path))?)
}

/// Gives a draft its name in one step, replacing any file of that name.
pub fn publish(draft: NamedTempFile, path: &Path) -> Result<()> {
    changing("writing", path, || {
        draft.as_file().sync_all().or_fault(format_args!("cannot sync {}", path.display()))?;
        draft.persist(path).map_err(|failed| Error::from(failed.error).at(path.display()))?;
        sync(parent(path))
    })
}

/// Writes a whole file, so that no reader ever sees part of it.
pub fn write(path: &Path, content: &[u8]) -> Result<()> {
    write_through(parent(path), path, content)
}

/// Like [`write`], with the draft in `drafts`, which must be on the same file system.
pub fn write_through(drafts: &Path, path: &Path, content: &[u8]) -> Result<()> {
    let mut draft = draft(drafts)?;
    draft.write_all(content)?;
    publish(draft, path)
}

/// Removes a folder and all in it. One that is already gone is fine.
pub fn remove_folder(folder: &Path) -> Result<()> {
    removing(folder, fs_err::remove_dir_all)
}

/// One that is already gone is fine.
pub fn remove_file(path: &Path) -> Result<()> {
    removing(path, fs_err::remove_file)
}

/// Every file under `folder`, by its name from there, with its size. What vanishes meanwhile is left out.
pub fn files_under(folder: &Path) -> Result<BTreeMap<String, u64>> {
    let mut files = BTreeMap::new();
    for entry in walkdir::WalkDir::new(folder) {
        match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
            Ok((found, path)) if found.is_file() => {
                files.insert(path.strip_prefix(folder).unwrap_or(&path).to_string_lossy().into_owned(), found.len());
            }
            Err(error) if error.io_error().is_none_or(|cause| cause.kind() != ErrorKind::NotFound) => {
                return Err(Error::fault(format!("cannot list {}: {error}", folder.display())));
            }
            _ => {}
        }
    }
    Ok(files)
}

pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn create_folder_with_mode(folder: &Path, mode: u32) -> Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    create_folder(parent(folder))?;
    changing("creating", folder, || match std::fs::DirBuilder::new().mode(mode).create(folder) {
        Err(error) if !folder.is_dir() => {
            Err(Error::from(error).at(format_args!("cannot create {}", folder.display())))
        }
        _ => sync(parent(folder)),
    })
}

fn removing<'p>(path: &'p Path, remove: fn(&'p Path) -> io::Result<()>) -> Result<()> {
    changing("removing", path, || match remove(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error.into()),
        Ok(()) => sync(parent(path)),
    })
}

fn changing(verb: &str, path: &Path, change: impl FnOnce() -> Result<()>) -> Result<()> {
    failpoint::around(format_args!("{verb} {}", path.display()), change)
}

fn sync(folder: &Path) -> Result<()> {
    Ok(fs_err::File::open(folder)?.sync_all()?)
}
