//! Where a data file's bytes go.

use std::io::{self, Write};
use std::path::PathBuf;

use icelock_site::durable::SyncAhead;
use icelock_trust::Hasher;

/// Hashes what it writes, and holds a descriptor only while writing, so that partitions can outnumber descriptors.
pub struct Sink {
    pub path: PathBuf,
    /// Set if it is written here only to be uploaded.
    pub spool: Option<tempfile::TempPath>,
    pub handle: Option<fs_err::File>,
    pub hasher: Hasher,
    pub bytes: u64,
    pub ahead: SyncAhead,
}

impl Sink {
    pub fn open(&mut self) -> io::Result<&mut fs_err::File> {
        let handle = self.handle.take().map_or_else(|| fs_err::OpenOptions::new().append(true).open(&self.path), Ok)?;
        Ok(self.handle.insert(handle))
    }
}

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.open()?.write_all(bytes)?;
        if let (Some(file), None) = (&self.handle, &self.spool) {
            self.ahead.wrote(file.file(), bytes.len())?;
        }
        self.hasher.update(bytes);
        self.bytes += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
