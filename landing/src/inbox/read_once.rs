//! Reads a delivered file, and takes it out of the page cache on the way.
//!
//! Only the vault's copy is read again. Without this, a large delivery would be cached twice, and
//! the copy would need memory that a virtual machine must first get from its host. That took four
//! times as long as the copying itself.

use std::io::{self, Read};
use std::num::NonZeroU64;
use std::os::fd::AsFd;

use rustix::fs::{Advice, fadvise};

/// A multiple of any size in which the kernel caches a file, so that no piece lies across two steps.
const STEP_BYTES: u64 = 8 << 20;

/// A file that is read from its start.
pub struct ReadOnce<F> {
    file: F,
    read_bytes: u64,
    released_bytes: u64,
}

impl<F> ReadOnce<F> {
    pub fn new(file: F) -> Self {
        Self {
            file,
            read_bytes: 0,
            released_bytes: 0,
        }
    }
}

impl<F: Read + AsFd> Read for ReadOnce<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.read_bytes += length as u64;

        while self.read_bytes - self.released_bytes >= STEP_BYTES {
            // This is only advice, which some file systems do not take.
            let _ = fadvise(
                &self.file,
                self.released_bytes,
                NonZeroU64::new(STEP_BYTES),
                Advice::DontNeed,
            );
            self.released_bytes += STEP_BYTES;
        }
        Ok(length)
    }
}
