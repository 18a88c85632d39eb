//! File operations that survive a power cut. A file's data is synced before its name appears, and
//! the name is synced before the operation returns.
//!
//! A *draft* is a temporary file that is written in full and then given its final name by
//! [`publish`].

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use icelock_base::{Context, Error, Result};
use tempfile::NamedTempFile;

use crate::failpoint;

/// Syncs a large file in the background while it is still being written, so that its final sync has
/// little left to do.
#[derive(Default)]
pub struct SyncAhead {
    unsynced_bytes: usize,
    running_sync: Option<JoinHandle<io::Result<()>>>,
}

/// A writer that syncs its file with a [`SyncAhead`]. The caller must flush it at the end.
pub struct SyncingWriter<'a> {
    file: &'a File,
    sync_ahead: SyncAhead,
}

impl SyncAhead {
    const SYNC_EVERY_BYTES: usize = 16 << 20;

    /// Counts bytes that were written to `file`. Starts a sync once enough have built up, unless
    /// one is still running.
    pub fn record_write(&mut self, file: &File, bytes: usize) -> io::Result<()> {
        self.unsynced_bytes += bytes;
        let is_due = self.unsynced_bytes >= Self::SYNC_EVERY_BYTES;
        if is_due
            && self
                .running_sync
                .as_ref()
                .is_none_or(JoinHandle::is_finished)
        {
            self.finish()?;
            let file = file.try_clone()?;
            self.running_sync = Some(std::thread::Builder::new().spawn(move || file.sync_data())?);
            self.unsynced_bytes = 0;
        }
        Ok(())
    }

    /// Waits for the running sync and returns its error. The kernel reports a failed write only
    /// once, so no later sync would report it.
    pub fn finish(&mut self) -> io::Result<()> {
        let Some(running_sync) = self.running_sync.take() else {
            return Ok(());
        };
        match running_sync.join() {
            Ok(result) => result,
            Err(_) => Err(io::Error::other("cannot sync")),
        }
    }
}

impl<'a> SyncingWriter<'a> {
    pub fn new(file: &'a File) -> Self {
        Self {
            file,
            sync_ahead: SyncAhead::default(),
        }
    }
}

impl Write for SyncingWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.file.write(bytes)?;
        self.sync_ahead.record_write(self.file, written)?;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.sync_ahead.finish()
    }
}

/// Makes the list of names in a folder durable.
pub fn sync_folder(folder: &Path) -> Result<()> {
    with_failpoints("syncing", folder, || sync(folder))
}

/// Creates a folder and its missing parents. It is no error if the folder exists.
pub fn create_folder(folder: &Path) -> Result<()> {
    create_folder_with_mode(folder, 0o777)
}

/// Works like [`create_folder`], but gives only the owner access to the new folder. Its parents get
/// the usual mode.
pub fn create_private_folder(folder: &Path) -> Result<()> {
    create_folder_with_mode(folder, 0o700)
}

/// Creates a file in `folder` that disappears unless it is given to [`publish`].
pub fn draft(folder: &Path) -> Result<NamedTempFile> {
    // The umask decides who may read it, as for any other file.
    let permissions = std::fs::Permissions::from_mode(0o666);
    Ok(tempfile::Builder::new()
        .prefix(".icelock-")
        .suffix(".part")
        .permissions(permissions)
        .tempfile_in(folder)?)
}

/// Creates a [`draft`] for a path that only the caller may write now. The draft has a fixed name,
/// so it replaces one that a crash left behind.
pub fn exclusive_draft(path: &Path) -> Result<NamedTempFile> {
    let name = format!(
        ".icelock-{}.part",
        path.file_name().unwrap_or_default().display()
    );
    remove_file(&parent(path).join(&name))?;

    let permissions = std::fs::Permissions::from_mode(0o666);
    Ok(tempfile::Builder::new()
        .prefix(&name)
        .rand_bytes(0)
        .permissions(permissions)
        .tempfile_in(parent(path))?)
}

/// Gives a draft its name in one step, replacing any file of that name.
pub fn publish(draft: NamedTempFile, path: &Path) -> Result<()> {
    with_failpoints("writing", path, || {
        draft
            .as_file()
            .sync_all()
            .or_fault(format_args!("cannot sync {}", path.display()))?;
        draft
            .persist(path)
            .map_err(|failed| Error::from(failed.error).at(path.display()))?;
        sync(parent(path))
    })
}

/// Writes a whole file, so that no reader ever sees part of it.
pub fn write(path: &Path, content: &[u8]) -> Result<()> {
    write_through(parent(path), path, content)
}

/// Works like [`write()`], but puts the draft in the folder `drafts`, which must be on the same
/// file system.
pub fn write_through(drafts: &Path, path: &Path, content: &[u8]) -> Result<()> {
    let mut draft = draft(drafts)?;
    draft.write_all(content)?;
    publish(draft, path)
}

/// Removes a folder and everything in it. It is no error if the folder is already gone.
pub fn remove_folder(folder: &Path) -> Result<()> {
    remove_and_sync(folder, fs_err::remove_dir_all)
}

/// Removes a file. It is no error if the file is already gone.
pub fn remove_file(path: &Path) -> Result<()> {
    remove_and_sync(path, fs_err::remove_file)
}

/// Returns the size of every file under `folder`, by its relative name. Files that vanish meanwhile
/// are left out.
pub fn files_under(folder: &Path) -> Result<BTreeMap<String, u64>> {
    let mut files = BTreeMap::new();
    for entry in walkdir::WalkDir::new(folder) {
        match metadata_and_path(entry) {
            Ok((metadata, path)) => {
                if metadata.is_file() {
                    let name = path.strip_prefix(folder).unwrap_or(&path);
                    files.insert(name.to_string_lossy().into_owned(), metadata.len());
                }
            }
            Err(error) => {
                let has_vanished = error
                    .io_error()
                    .is_some_and(|cause| cause.kind() == ErrorKind::NotFound);
                if !has_vanished {
                    return Err(
                        Error::fault(format!("cannot list {}: {error}", folder.display()))
                            .caused_by(error),
                    );
                }
            }
        }
    }
    Ok(files)
}

fn metadata_and_path(
    entry: walkdir::Result<walkdir::DirEntry>,
) -> walkdir::Result<(Metadata, PathBuf)> {
    let entry = entry?;
    Ok((entry.metadata()?, entry.into_path()))
}

/// Returns the folder that contains `path`, which is `.` for a bare name.
pub fn parent(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

fn create_folder_with_mode(folder: &Path, mode: u32) -> Result<()> {
    if folder.is_dir() {
        return Ok(());
    }

    create_folder(parent(folder))?;
    with_failpoints("creating", folder, || {
        match std::fs::DirBuilder::new().mode(mode).create(folder) {
            Err(error) if !folder.is_dir() => {
                Err(Error::from(error).at(format_args!("cannot create {}", folder.display())))
            }
            // It is no error if another process has created the folder meanwhile.
            _ => sync(parent(folder)),
        }
    })
}

fn remove_and_sync<'p>(path: &'p Path, remove: fn(&'p Path) -> io::Result<()>) -> Result<()> {
    with_failpoints("removing", path, || match remove(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error.into()),
        Ok(()) => sync(parent(path)),
    })
}

/// Makes a change between two failpoints that are named after `verb` and `path`.
fn with_failpoints(verb: &str, path: &Path, change: impl FnOnce() -> Result<()>) -> Result<()> {
    failpoint::around(format_args!("{verb} {}", path.display()), change)
}

fn sync(folder: &Path) -> Result<()> {
    Ok(fs_err::File::open(folder)?.sync_all()?)
}
