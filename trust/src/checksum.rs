//! Digests as senders state them, in SHA-256 or SHA-512. icelock's own records always use SHA-256.

use std::io::{self, Read};

use icelock_base::Digest;
use sha2::{Digest as _, Sha512};

/// The digest that a manifest states for a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checksum {
    Sha256(Digest),
    Sha512([u8; 64]),
}

impl Checksum {
    /// Parses a digest in hex, whose length tells the algorithm.
    ///
    /// The error describes an algorithm that is not accepted. It is `None` if the text is no digest
    /// at all.
    pub fn from_hex(text: &str) -> Result<Self, Option<String>> {
        let Ok(bytes) = hex::decode(text) else {
            return Err(None);
        };
        if let Ok(sha256) = <[u8; 32]>::try_from(bytes.as_slice()) {
            return Ok(Self::Sha256(Digest::from(sha256)));
        }
        if let Ok(sha512) = <[u8; 64]>::try_from(bytes.as_slice()) {
            return Ok(Self::Sha512(sha512));
        }

        let refused_algorithm = match bytes.len() {
            16 => Some("MD5, which can be forged".to_owned()),
            20 => Some("SHA-1, which can be forged".to_owned()),
            length @ (28 | 48) => Some(format!("SHA-{}, which icelock does not read", length * 8)),
            _ => None,
        };
        Err(refused_algorithm)
    }

    pub fn hex(&self) -> String {
        match self {
            Self::Sha256(digest) => digest.hex(),
            Self::Sha512(bytes) => hex::encode(bytes),
        }
    }

    pub fn algorithm(&self) -> &'static str {
        match self {
            Self::Sha256(_) => "SHA-256",
            Self::Sha512(_) => "SHA-512",
        }
    }

    pub fn is_sha512(&self) -> bool {
        matches!(self, Self::Sha512(_))
    }

    /// Returns whether `content` has this digest.
    pub fn matches(&self, content: &[u8]) -> bool {
        match self {
            Self::Sha256(digest) => Digest::of(content) == *digest,
            Self::Sha512(bytes) => Sha512::digest(content)[..] == bytes[..],
        }
    }
}

/// A reader that can compute the SHA-512 of what is read through it. That is optional, because it
/// takes far longer than SHA-256.
pub struct Sha512Reader<R> {
    source: R,
    hasher: Option<Sha512>,
}

impl<R: Read> Sha512Reader<R> {
    pub fn new(source: R, is_wanted: bool) -> Self {
        let hasher = if is_wanted { Some(Sha512::new()) } else { None };
        Self { source, hasher }
    }

    /// Returns the digest of all that was read, or `None` if it was not wanted.
    pub fn finish(self) -> Option<Checksum> {
        self.hasher
            .map(|hasher| Checksum::Sha512(hasher.finalize().into()))
    }
}

impl<R: Read> Read for Sha512Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.source.read(buffer)?;
        if let Some(hasher) = &mut self.hasher {
            hasher.update(&buffer[..read]);
        }
        Ok(read)
    }
}
