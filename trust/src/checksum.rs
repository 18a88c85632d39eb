//! A digest as a sender states it. icelock's own records always use SHA-256.

use std::io::{self, Read};

use sha2::{Digest as _, Sha512};

use crate::Digest;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Checksum {
    Sha256(Digest),
    Sha512([u8; 64]),
}

impl Checksum {
    /// The length tells the algorithm. The error names one that is not accepted, and is `None` for what is no digest.
    pub fn from_hex(text: &str) -> Result<Self, Option<String>> {
        let bytes = hex::decode(text).map_err(|_| None)?;
        match (bytes[..].try_into(), bytes[..].try_into()) {
            (Ok(short), _) => Ok(Self::Sha256(<[u8; 32]>::into(short))),
            (_, Ok(long)) => Ok(Self::Sha512(long)),
            _ => Err(match bytes.len() {
                16 => Some("MD5, which can be forged".to_owned()),
                20 => Some("SHA-1, which can be forged".to_owned()),
                length @ (28 | 48) => Some(format!("SHA-{}, which icelock does not read", length * 8)),
                _ => None,
            }),
        }
    }

    pub fn hex(&self) -> String {
        match self {
            Self::Sha256(digest) => digest.hex(),
            Self::Sha512(bytes) => hex::encode(bytes),
        }
    }

    pub fn algorithm(&self) -> &'static str {
        if self.is_sha512() { "SHA-512" } else { "SHA-256" }
    }

    pub fn is_sha512(&self) -> bool {
        matches!(self, Self::Sha512(_))
    }

    pub fn matches(&self, content: &[u8]) -> bool {
        match self {
            Self::Sha256(digest) => Digest::of(content) == *digest,
            Self::Sha512(bytes) => Sha512::digest(content)[..] == bytes[..],
        }
    }
}

/// Computes the SHA-512 of what is read through it, if that is wanted. It takes far longer than SHA-256.
pub struct Sha512Reader<R> {
    source: R,
    hasher: Option<Sha512>,
}

impl<R: Read> Sha512Reader<R> {
    pub fn new(source: R, is_wanted: bool) -> Self {
        Self { source, hasher: is_wanted.then(Sha512::new) }
    }

    pub fn finish(self) -> Option<Checksum> {
        self.hasher.map(|hasher| Checksum::Sha512(hasher.finalize().into()))
    }
}

impl<R: Read> Read for Sha512Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.source.read(buffer)?;
        self.hasher.iter_mut().for_each(|hasher| hasher.update(&buffer[..read]));
        Ok(read)
    }
}
