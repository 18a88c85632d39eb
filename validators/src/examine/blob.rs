//! The bytes of one file, in memory or on disk, and a careful reader of binary formats.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};

use icelock_base::{Check, Finding};

use crate::protocol::InputFile;
use crate::unpack::{Failure, UnpackResult};

/// The largest file that is read into memory to be parsed.
const MAX_PARSED_BYTES: u64 = 256 << 20;

pub trait Source: BufRead + Seek {}

impl<T: BufRead + Seek> Source for T {}

/// A file's content.
#[derive(Clone, Copy)]
pub enum Blob<'a> {
    Memory(&'a [u8]),
    File(&'a InputFile),
}

/// Reads a binary format from start to end. Nothing that the file claims makes it read or allocate
/// beyond that end.
pub struct Input<'a> {
    source: Box<dyn Source + 'a>,
    /// The name of the format, for refusals.
    format: &'static str,
    pub position: u64,
    pub end: u64,
}

impl<'a> Blob<'a> {
    pub fn len(self) -> u64 {
        match self {
            Self::Memory(bytes) => bytes.len() as u64,
            Self::File(file) => file.bytes,
        }
    }

    pub fn open(self) -> io::Result<Box<dyn Source + 'a>> {
        Ok(match self {
            Self::Memory(bytes) => Box::new(Cursor::new(bytes)),
            Self::File(file) => Box::new(BufReader::with_capacity(
                1 << 16,
                fs_err::File::open(&file.path)?,
            )),
        })
    }

    /// Returns the first bytes, or all if there are no more.
    pub fn head(self, length: u64) -> io::Result<Cow<'a, [u8]>> {
        if let Self::Memory(bytes) = self {
            return Ok(Cow::Borrowed(&bytes[..self.len().min(length) as usize]));
        }
        let mut head = Vec::new();
        self.open()?.take(length).read_to_end(&mut head)?;
        Ok(Cow::Owned(head))
    }

    /// Returns the whole content, unless it is too large to be parsed.
    pub fn whole(self) -> io::Result<Option<Cow<'a, [u8]>>> {
        if self.len() > MAX_PARSED_BYTES {
            return Ok(None);
        }
        self.head(MAX_PARSED_BYTES).map(Some)
    }

    pub fn input(self, format: &'static str) -> io::Result<Input<'a>> {
        Ok(Input {
            source: self.open()?,
            format,
            position: 0,
            end: self.len(),
        })
    }
}

impl Input<'_> {
    pub fn remaining(&self) -> u64 {
        self.end - self.position
    }

    pub fn array<const N: usize>(&mut self) -> UnpackResult<[u8; N]> {
        self.advance(N as u64)?;
        let mut bytes = [0; N];
        self.source.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub fn byte(&mut self) -> UnpackResult<u8> {
        self.array().map(u8::from_le_bytes)
    }

    pub fn u32(&mut self) -> UnpackResult<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> UnpackResult<u64> {
        self.array().map(u64::from_le_bytes)
    }

    pub fn bytes(&mut self, length: u64) -> UnpackResult<Vec<u8>> {
        self.advance(length)?;
        if length > MAX_PARSED_BYTES {
            return Err(self.unsound("one of its fields has more than 256 MiB"));
        }
        let mut bytes = vec![0; length as usize];
        self.source.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub fn text(&mut self, length: u64) -> UnpackResult<String> {
        Ok(String::from_utf8_lossy(&self.bytes(length)?).into_owned())
    }

    pub fn skip(&mut self, length: u64) -> UnpackResult {
        self.advance(length)?;
        Ok(self.source.seek_relative(length.cast_signed())?)
    }

    /// Reads past the next line feed. Returns the start of the line, which is all of a short one.
    pub fn line(&mut self) -> UnpackResult<Vec<u8>> {
        let mut line = Vec::new();
        let mut length = self
            .source
            .by_ref()
            .take(1024)
            .read_until(b'\n', &mut line)?;
        if line.pop_if(|last| *last == b'\n').is_none() {
            length += self.source.skip_until(b'\n')?;
        }
        self.advance(length as u64)?;
        Ok(line)
    }

    pub fn unsound(&self, cause: impl std::fmt::Display) -> Failure {
        unsound(self.format, cause)
    }

    fn advance(&mut self, length: u64) -> UnpackResult {
        if length > self.remaining() {
            return Err(self.unsound(format_args!(
                "it is cut short: it ends at byte {}, within something that begins at byte {}",
                self.end, self.position
            )));
        }
        self.position += length;
        Ok(())
    }
}

/// Returns the refusal of a file that begins like `format`, and is not one.
pub fn unsound(format: &str, cause: impl std::fmt::Display) -> Failure {
    let finding = Finding::error(
        Check::Format,
        format!("this is not a sound {format}: {cause}"),
    );
    Failure::Refused(finding.hint("it is damaged: write it anew").into())
}
