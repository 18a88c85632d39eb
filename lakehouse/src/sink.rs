//! Writes a data file's bytes to disk, and hashes them on the way.

use std::io::{self, Write};
use std::path::PathBuf;

use icelock_base::Hasher;
use icelock_site::durable::SyncAhead;

/// A file that hashes what is written to it. It holds a descriptor only while writing, so that
/// partitions can outnumber descriptors.
pub struct Sink {
    pub path: PathBuf,
    /// The guard that deletes the file, if it is written here only to be uploaded.
    pub spool: Option<tempfile::TempPath>,
    pub handle: Option<fs_err::File>,
    pub hasher: Hasher,
    pub bytes: u64,
    /// Syncs in the background while the file grows, so that the final sync has less to do.
    pub sync_ahead: SyncAhead,
}

impl Sink {
    /// Returns the file, and opens it if it is closed.
    pub fn open(&mut self) -> io::Result<&mut fs_err::File> {
        let handle = match self.handle.take() {
            Some(handle) => handle,
            None => fs_err::OpenOptions::new().append(true).open(&self.path)?,
        };
        Ok(self.handle.insert(handle))
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.open()?.write_all(bytes)?;
        if self.spool.is_none()
            && let Some(file) = &self.handle
        {
            self.sync_ahead.record_write(file.file(), bytes.len())?;
        }

        self.hasher.update(bytes);
        self.bytes += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
