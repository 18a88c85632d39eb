use std::fs::TryLockError;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use fs_err::File;
use icelock_trust::Result;

/// An exclusive lock among the processes of one site. The kernel frees it when its holder dies,
/// so whoever obtains it knows that unfinished work under it has no living owner.
#[derive(Debug)]
pub struct FileLock {
    file: File,
}

impl FileLock {
    pub fn wait(path: PathBuf) -> Result<Self> {
        loop {
            let file = open(&path)?;
            file.file().lock()?;
            if is_still_named(&file)? {
                return Ok(Self { file });
            }
        }
    }

    pub fn attempt(path: PathBuf) -> Result<Option<Self>> {
        loop {
            let file = open(&path)?;
            match file.file().try_lock() {
                Ok(()) if is_still_named(&file)? => return Ok(Some(Self { file })),
                Ok(()) => {}
                Err(TryLockError::WouldBlock) => return Ok(None),
                Err(TryLockError::Error(error)) => return Err(error.into()),
            }
        }
    }
}

impl Drop for FileLock {
    fn drop(&mut self) {
        // Removed while still held, or there would be one file for every request ever made.
        let _ = std::fs::remove_file(self.file.path());
    }
}

fn open(path: &PathBuf) -> Result<File> {
    Ok(fs_err::OpenOptions::new().create(true).append(true).open(path)?)
}

/// The previous holder may have removed the file while we waited on it.
fn is_still_named(file: &File) -> Result<bool> {
    let held = file.metadata()?.ino();
    Ok(std::fs::metadata(file.path()).is_ok_and(|named| named.ino() == held))
}
