use std::fmt;
use std::io::{self, Read, Write};
use std::path::Path;
use std::str::FromStr;
use std::sync::mpsc::{channel, sync_channel};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{Context, Error, Result, Task};

/// A SHA-256 digest, written `sha256:` and 64 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(into = "String", try_from = "String")]
pub struct Digest([u8; 32]);

/// A file as the ledger remembers it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct FileDigest {
    pub name: String,
    pub digest: Digest,
    pub bytes: u64,
}

impl FileDigest {
    pub fn of(name: impl Into<String>, content: &[u8]) -> Self {
        Self { name: name.into(), digest: Digest::of(content), bytes: content.len() as u64 }
    }
}

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self::of_parts(&[bytes.as_ref()])
    }

    pub fn of_parts(parts: &[&[u8]]) -> Self {
        let mut hasher = Hasher::default();
        parts.iter().for_each(|part| hasher.update(part));
        hasher.finish()
    }

    pub fn of_file(path: &Path, task: &Task) -> Result<Self> {
        Ok(Self::copying(&mut fs_err::File::open(path)?, &mut io::sink(), task)?.0)
    }

    /// Copies and hashes in one pass, so that the digest is that of the copy. Also returns the length.
    pub fn copying(from: &mut impl Read, to: &mut (impl Write + Send), task: &Task) -> Result<(Self, u64)> {
        const PIECE_BYTES: u64 = 256 << 10;
        const PIECES_AHEAD: usize = 8;
        let mut length = 0;
        let mut read_a_piece = |mut piece: Vec<u8>| {
            piece.clear();
            let read = from.by_ref().take(PIECE_BYTES).read_to_end(&mut piece)? as u64;
            length += read;
            task.advance(read).map(|()| (piece, read < PIECE_BYTES))
        };
        let (first, is_last) = read_a_piece(Vec::new())?;
        if is_last {
            to.write_all(&first)?;
            return Ok((Self::of(first), length));
        }
        // Each piece goes round three threads: it is read, hashed, written, and used again.
        let digest = std::thread::scope(|scope| {
            let (to_hash, unhashed) = sync_channel::<Vec<u8>>(PIECES_AHEAD);
            let ((to_write, unwritten), (give_back, spare)) = (sync_channel::<Vec<u8>>(PIECES_AHEAD), channel());
            let hashing = scope.spawn(move || {
                let mut hasher = Hasher::default();
                let mut hashed = [first].into_iter().chain(unhashed).inspect(|piece| hasher.update(piece));
                let _ = hashed.try_for_each(|piece| to_write.send(piece));
                hasher.finish()
            });
            let writing = scope.spawn(move || {
                unwritten.into_iter().try_for_each(|piece| to.write_all(&piece).map(|()| _ = give_back.send(piece)))
            });
            loop {
                let (piece, is_last) = read_a_piece(spare.try_recv().unwrap_or_default())?;
                if to_hash.send(piece).is_err() || is_last {
                    drop(to_hash);
                    // A failed write has cut the others short, so it is reported first.
                    writing.join().map_err(|_| Error::fault("cannot copy a file"))??;
                    return hashing.join().map_err(|_| Error::fault("cannot compute a digest"));
                }
            }
        })?;
        Ok((digest, length))
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        let mut bytes = [0; 32];
        hex::decode_to_slice(text, &mut bytes).ok().map(|()| Self(bytes))
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    /// Enough of the digest for a person to tell two apart.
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
        Self::from_hex(text.strip_prefix("sha256:").unwrap_or(text))
            .ok_or_else(|| Error::invalid(format!("{text:?} is not a digest: expected `sha256:` and 64 hex digits")))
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

/// Hashed in front of a guessable text, so that the digest cannot be tested against guesses.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Salt(pub String);

impl Salt {
    pub fn fresh() -> Result<Self> {
        random_hex::<32>().map(Self)
    }

    pub fn digest(&self, text: &str) -> Digest {
        Digest::of_parts(&[self.0.as_bytes(), b"\n", text.as_bytes()])
    }
}

pub fn random_hex<const BYTES: usize>() -> Result<String> {
    random_bytes::<BYTES>().map(hex::encode)
}

pub(crate) fn random_bytes<const BYTES: usize>() -> Result<[u8; BYTES]> {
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
        let mut copy_into =
            |room: usize| Digest::copying(&mut &content[..], &mut &mut copy[..room], &Task::unwatched());
        assert!([0, 300_000, 9_000_000].into_iter().all(|room| copy_into(room).is_err()));
        assert_eq!(copy_into(content.len()).unwrap(), (Digest::of(&content), 9_000_001));
        assert!(copy == content);
    }
}
