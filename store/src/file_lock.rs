//! Locks among the processes of one machine, made of `flock` on a file.

use std::fs::TryLockError;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use fs_err::File;
use icelock_base::Result;

/// An exclusive lock among the processes of one site. The kernel frees it when its holder dies,
/// so whoever obtains it knows that unfinished work under it has no living owner.
#[derive(Debug)]
pub struct FileLock {
    file: File,
}

impl FileLock {
    /// Takes the lock, and waits while someone else holds it.
    pub fn wait(path: PathBuf) -> Result<Self> {
        loop {
            let file = open(&path)?;
            file.file().lock()?;
            if is_still_at_path(&file)? {
                return Ok(Self { file });
            }
        }
    }

    /// Takes the lock, or returns `None` if someone else holds it.
    pub fn attempt(path: PathBuf) -> Result<Option<Self>> {
        loop {
            let file = open(&path)?;
            match file.file().try_lock() {
                Ok(()) if is_still_at_path(&file)? => return Ok(Some(Self { file })),
                // The file was removed meanwhile, so the loop locks a new one.
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // The file is removed while the lock is still held. Otherwise one would remain for every
        // request ever made.
        let _ = std::fs::remove_file(self.file.path());
    }
}

fn open(path: &PathBuf) -> Result<File> {
    Ok(fs_err::OpenOptions::new()
        .create(true)
        .append(true)
        .open(path)?)
}

/// Returns whether the path still leads to this open file. The previous holder may have removed the
/// file while we waited for it.
fn is_still_at_path(file: &File) -> Result<bool> {
    let held_inode = file.metadata()?.ino();
    Ok(std::fs::metadata(file.path()).is_ok_and(|at_path| at_path.ino() == held_inode))
}
