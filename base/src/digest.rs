//! SHA-256 digests of bytes and files, salts, and random numbers from the system.

use std::fmt;
use std::io::{self, Read, Write};
use std::path::Path;
use std::str::FromStr;
use std::sync::mpsc::{Receiver, Sender, SyncSender, channel, sync_channel};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{Context, Error, Result, Task};

/// A copy is read, hashed and written in chunks of this size.
const CHUNK_BYTES: u64 = 256 << 10;
/// The number of chunks that may wait between two threads of a copy.
const QUEUED_CHUNKS: usize = 8;

/// A SHA-256 digest, written `sha256:` and 64 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(into = "String", try_from = "String")]
pub struct Digest([u8; 32]);

/// A file's name, digest and size, as the ledger records them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FileDigest {
    pub name: String,
    pub digest: Digest,
    pub bytes: u64,
}

impl FileDigest {
    pub fn of(name: impl Into<String>, content: &[u8]) -> Self {
        Self {
            name: name.into(),
            digest: Digest::of(content),
            bytes: content.len() as u64,
        }
    }
}

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self::of_parts(&[bytes.as_ref()])
    }

    /// Hashes the concatenation of the parts.
    pub fn of_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = Hasher::default();
        for part in parts {
            hasher.update(part);
        }
        hasher.finish()
    }

    pub fn of_file(path: &Path, task: &Task) -> Result<Self> {
        let mut file = fs_err::File::open(path)?;
        let (digest, _length) = Self::copy_and_hash(&mut file, &mut io::sink(), task)?;
        Ok(digest)
    }

    /// Copies and hashes in one pass, so that the digest is that of the copy. Returns the digest
    /// and the length.
    pub fn copy_and_hash(
        from: &mut impl Read,
        to: &mut (impl Write + Send),
        task: &Task,
    ) -> Result<(Self, u64)> {
        let mut reader = ChunkReader {
            source: from,
            task,
            bytes_read: 0,
        };
        let mut first_chunk = Vec::new();
        let is_last = reader.read_chunk(&mut first_chunk)?;

        // A single chunk is not worth starting threads for.
        if is_last {
            to.write_all(&first_chunk)?;
            return Ok((Self::of(first_chunk), reader.bytes_read));
        }

        let digest = copy_in_pipeline(first_chunk, &mut reader, to)?;
        Ok((digest, reader.bytes_read))
    }

    /// Parses 64 hex digits, without the `sha256:` prefix.
    pub fn from_hex(text: &str) -> Option<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).ok()?;
        Some(Self(bytes))
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    /// Returns enough of the digest for a person to tell two apart.
    pub fn short(&self) -> String {
        hex::encode(&self.0[..6])
    }

    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl From<[u8; 32]> for Digest {
    fn from(bytes: [u8; 32]) -> Self {
        Self(bytes)
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = text.strip_prefix("sha256:").unwrap_or(text);
        Self::from_hex(digits).ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is not a digest: expected `sha256:` and 64 hex digits"
            ))
        })
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

/// Reads the source of a copy in chunks, and reports the progress.
struct ChunkReader<'a, R> {
    source: &'a mut R,
    task: &'a Task,
    bytes_read: u64,
}

impl<R: Read> ChunkReader<'_, R> {
    /// Replaces the content of `chunk` with the next chunk. Returns whether that is the last one.
    fn read_chunk(&mut self, chunk: &mut Vec<u8>) -> Result<bool> {
        chunk.clear();
        let length = self.source.by_ref().take(CHUNK_BYTES).read_to_end(chunk)? as u64;
        self.bytes_read += length;
        self.task.advance(length)?;
        Ok(length < CHUNK_BYTES)
    }
}

/// Copies `first_chunk` and the rest of `reader`, and returns their digest.
///
/// Each chunk goes round three threads: this one reads it, a second hashes it, and a third writes
/// it and hands its buffer back to be used again.
fn copy_in_pipeline(
    first_chunk: Vec<u8>,
    reader: &mut ChunkReader<'_, impl Read>,
    destination: &mut (impl Write + Send),
) -> Result<Digest> {
    std::thread::scope(|scope| {
        let (to_hasher, from_reader) = sync_channel::<Vec<u8>>(QUEUED_CHUNKS);
        let (to_writer, from_hasher) = sync_channel::<Vec<u8>>(QUEUED_CHUNKS);
        let (to_reader, spare_buffers) = channel::<Vec<u8>>();
        let hasher = scope.spawn(move || hash_chunks(first_chunk, from_reader, to_writer));
        let writer = scope.spawn(move || write_chunks(destination, from_hasher, to_reader));

        loop {
            let mut chunk = spare_buffers.try_recv().unwrap_or_default();
            let is_last = reader.read_chunk(&mut chunk)?;
            let hasher_has_stopped = to_hasher.send(chunk).is_err();
            if hasher_has_stopped || is_last {
                break;
            }
        }
        // Closing the channel lets the hasher finish, and the writer after it.
        drop(to_hasher);

        // A failed write cuts the other threads short, so it is reported first.
        let written = writer
            .join()
            .map_err(|_| Error::fault("cannot copy a file"))?;
        written?;
        hasher
            .join()
            .map_err(|_| Error::fault("cannot compute a digest"))
    })
}

/// Hashes each chunk and passes it on. It stops early if the writer has failed, and the digest is
/// then not used.
fn hash_chunks(
    first_chunk: Vec<u8>,
    later_chunks: Receiver<Vec<u8>>,
    to_writer: SyncSender<Vec<u8>>,
) -> Digest {
    let mut hasher = Hasher::default();
    for chunk in std::iter::once(first_chunk).chain(later_chunks) {
        hasher.update(&chunk);
        if to_writer.send(chunk).is_err() {
            break;
        }
    }
    hasher.finish()
}

/// Writes each chunk, and hands its buffer back to the reader.
fn write_chunks(
    destination: &mut impl Write,
    chunks: Receiver<Vec<u8>>,
    to_reader: Sender<Vec<u8>>,
) -> io::Result<()> {
    for chunk in chunks {
        destination.write_all(&chunk)?;
        // Sending fails only if the reader has stopped, and then it needs no more buffers.
        let _ = to_reader.send(chunk);
    }
    Ok(())
}

/// Computes a [`Digest`] of bytes that arrive in pieces.
#[derive(Default, Clone)]
pub struct Hasher(Sha256);

impl Hasher {
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    pub fn finish(self) -> Digest {
        Digest(self.0.finalize().into())
    }
}

/// A random value that is hashed in front of a guessable text, so that the digest cannot be tested
/// against guesses.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Salt(pub String);

impl Salt {
    /// Draws a new random salt.
    pub fn fresh() -> Result<Self> {
        random_hex::<32>().map(Self)
    }

    /// Returns the salted digest of a text.
    pub fn digest(&self, text: &str) -> Digest {
        Digest::of_parts(&[self.0.as_bytes(), b"\n", text.as_bytes()])
    }
}

/// Returns `BYTES` random bytes from the system, in hex.
pub fn random_hex<const BYTES: usize>() -> Result<String> {
    random_bytes::<BYTES>().map(hex::encode)
}

pub fn random_bytes<const BYTES: usize>() -> Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).or_fault("the system gave no random numbers")?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_copy_is_whole_or_fails() {
        let content = Vec::from_iter((0..9_000_001_u32).map(|at| (at % 251) as u8));
        let mut copy = vec![0; content.len()];
        let mut copy_into = |room: usize| {
            Digest::copy_and_hash(
                &mut &content[..],
                &mut &mut copy[..room],
                &Task::unwatched(),
            )
        };
        assert!(
            [0, 300_000, 9_000_000]
                .into_iter()
                .all(|room| copy_into(room).is_err())
        );
        assert_eq!(
            copy_into(content.len()).unwrap(),
            (Digest::of(&content), 9_000_001)
        );
        assert!(copy == content);
    }
}
