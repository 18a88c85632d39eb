//! The content that a signature covers, and its hashes.

use std::cell::RefCell;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use blake2::Blake2b512;
use md5::Md5;
use sha1::Sha1;
use sha2::{Digest, Sha256, Sha384, Sha512};

/// The content that a signature covers. It is read as a stream, once for each kind of hash.
pub struct Content<'a> {
    source: Source<'a>,
    hashes: RefCell<Vec<(Algorithm, Vec<u8>)>>,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Bytes(&'a [u8]),
    File(&'a Path),
    SignedHash(&'a [u8]),
}

/// A hash algorithm. MD5 and SHA-1 are here only so that a signature that uses one can be refused
/// by name.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Algorithm {
    Sha256,
    Sha384,
    Sha512,
    Blake2b,
    Sha1,
    Md5,
}

impl<'a> Content<'a> {
    pub fn of_bytes(bytes: &'a [u8]) -> Self {
        Self::new(Source::Bytes(bytes))
    }

    pub fn of_file(path: &'a Path) -> Self {
        Self::new(Source::File(path))
    }

    /// Stands for content that is not at hand, by the [hash](super::Proof::hash) that was signed.
    pub fn of_signed_hash(hash: &'a [u8]) -> Self {
        Self::new(Source::SignedHash(hash))
    }

    fn new(source: Source<'a>) -> Self {
        Self {
            source,
            hashes: RefCell::default(),
        }
    }

    /// Returns the signed hash, if that is all that is known of the content.
    pub(super) fn signed_hash(&self) -> Option<&[u8]> {
        match self.source {
            Source::SignedHash(hash) => Some(hash),
            Source::Bytes(_) | Source::File(_) => None,
        }
    }

    pub(super) fn open(&self) -> io::Result<Box<dyn BufRead + 'a>> {
        match self.source {
            Source::Bytes(bytes) => Ok(Box::new(bytes)),
            Source::File(path) => {
                let file = fs_err::File::open(path)?;
                Ok(Box::new(BufReader::with_capacity(1 << 18, file)))
            }
            Source::SignedHash(_) => Err(io::Error::other("the signed file is not at hand")),
        }
    }

    pub(super) fn hash(&self, algorithm: Algorithm) -> io::Result<Vec<u8>> {
        if let Some(hash) = self.signed_hash() {
            return Ok(hash.to_vec());
        }
        let mut hashes = self.hashes.borrow_mut();
        if let Some((_, hash)) = hashes.iter().find(|(known, _)| *known == algorithm) {
            return Ok(hash.clone());
        }
        let hash = algorithm.hash(self.open()?)?;
        hashes.push((algorithm, hash.clone()));
        Ok(hash)
    }

    /// Returns the hash of the content with CRLF at the end of each line, as S/MIME signs text.
    pub(super) fn hash_as_text(&self, algorithm: Algorithm) -> io::Result<Vec<u8>> {
        if let Some(hash) = self.signed_hash() {
            return Ok(hash.to_vec());
        }
        algorithm.hash(BufReader::new(with_crlf(self.open()?)))
    }
}

impl Algorithm {
    pub fn hash(self, source: impl BufRead) -> io::Result<Vec<u8>> {
        match self {
            Self::Sha256 => hash_with::<Sha256>(source),
            Self::Sha384 => hash_with::<Sha384>(source),
            Self::Sha512 => hash_with::<Sha512>(source),
            Self::Blake2b => hash_with::<Blake2b512>(source),
            Self::Sha1 => hash_with::<Sha1>(source),
            Self::Md5 => hash_with::<Md5>(source),
        }
    }

    /// Returns the algorithm's name if it can be forged.
    pub fn weakness(self) -> Option<&'static str> {
        match self {
            Self::Sha1 => Some("SHA-1"),
            Self::Md5 => Some("MD5"),
            Self::Sha256 | Self::Sha384 | Self::Sha512 | Self::Blake2b => None,
        }
    }
}

pub(super) fn with_crlf(source: impl Read) -> impl Read {
    pgp::normalize_lines::NormalizedReader::new(source, pgp::line_writer::LineBreak::Crlf)
}

/// Gives `consume` all that is in `source`, a piece at a time.
pub(super) fn each_piece(
    mut source: impl BufRead,
    mut consume: impl FnMut(&[u8]),
) -> io::Result<()> {
    loop {
        let piece = source.fill_buf()?;
        let length = piece.len();
        if length == 0 {
            return Ok(());
        }
        consume(piece);
        source.consume(length);
    }
}

fn hash_with<D: Digest>(source: impl BufRead) -> io::Result<Vec<u8>> {
    let mut hasher = D::new();
    each_piece(source, |piece| hasher.update(piece))?;
    Ok(hasher.finalize().to_vec())
}
