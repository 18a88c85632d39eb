//! Splits a comparison into rounds, so that its memory is bounded and each row is read only once.
//!
//! Each key belongs to one round. The hashes of the first round are used as they are computed, and
//! those of the others wait in scratch files.

use std::fs::File;
use std::io::{BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use icelock_base::Result;
use icelock_columns::RowHash;

const BUFFER_BYTES: usize = 64 << 10;

/// The records of all rounds but the first. Each has this many words.
pub(super) struct LaterRounds<const WORDS: usize> {
    /// A file without a name for each round, and the number of records in it.
    files: Vec<(BufWriter<File>, u64)>,
}

impl<const WORDS: usize> LaterRounds<WORDS> {
    pub fn new(rounds: u64, scratch: &Path) -> Result<Self> {
        let mut files = Vec::new();
        for _ in 1..rounds {
            let file = tempfile::tempfile_in(scratch)?;
            files.push((BufWriter::with_capacity(BUFFER_BYTES, file), 0));
        }
        Ok(Self { files })
    }

    /// Keeps a record for its key's round. Returns `false`, and keeps nothing, if that is the first.
    pub fn defer(&mut self, key: RowHash, record: [u128; WORDS]) -> Result<bool> {
        let round = key as usize % (self.files.len() + 1);
        let Some(later) = round.checked_sub(1) else {
            return Ok(false);
        };

        let (file, count) = &mut self.files[later];
        file.write_all(record.map(u128::to_ne_bytes).as_flattened())?;
        *count += 1;
        Ok(true)
    }

    /// Passes the records of the next round to `visit`, in the order in which they came. Two values
    /// that were made with the same number of rounds go through them in the same order.
    pub fn take_round(&mut self, mut visit: impl FnMut([u128; WORDS])) -> Result<()> {
        let Some((writer, count)) = self.files.pop() else {
            return Ok(());
        };
        let mut file = writer.into_inner().map_err(|failed| failed.into_error())?;
        file.rewind()?;

        let mut reader = BufReader::with_capacity(BUFFER_BYTES, file);
        let mut words = [[0; 16]; WORDS];
        for _ in 0..count {
            reader.read_exact(words.as_flattened_mut())?;
            visit(words.map(u128::from_ne_bytes));
        }
        Ok(())
    }
}
