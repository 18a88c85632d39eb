//! The checksum files that senders who cannot sign put beside their data.
//!
//! Anyone could have written such a file, so it shows only that the data has arrived whole. MD5 and
//! SHA-1 are good enough for that.

use std::collections::HashSet;
use std::io::{self, BufReader, Read};

use icelock_base::text;

use crate::manifest::{Headers, decode, safe_relative_name, split_digest_and_name};
use crate::signature::Algorithm;

/// What a checksum file states.
pub struct ChecksumFile {
    pub headers: Headers,
    pub files: Vec<StatedChecksum>,
}

pub struct StatedChecksum {
    /// The file's path relative to the checksum file.
    pub name: String,
    hash: Vec<u8>,
    algorithm: Algorithm,
}

impl ChecksumFile {
    /// Parses what `md5sum` or `sha256sum` prints, or a bare checksum, which is that of the file
    /// `stem`.
    pub fn parse(content: &[u8], stem: &str) -> Result<Self, String> {
        let text = decode(content).ok_or("the checksum file is not UTF-8 or UTF-16 text")?;
        let mut parsed = Self {
            headers: Headers::default(),
            files: Vec::new(),
        };
        let mut names = HashSet::new();
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
            if let Some(comment) = line.strip_prefix('#') {
                parsed.headers.read_comment(comment)?;
                continue;
            }
            let (hex, name) = split_digest_and_name(line).unwrap_or((line, stem));
            let hash = hex::decode(hex).unwrap_or_default();
            let algorithm = match hash.len() {
                16 => Algorithm::Md5,
                20 => Algorithm::Sha1,
                32 => Algorithm::Sha256,
                48 => Algorithm::Sha384,
                64 => Algorithm::Sha512,
                _ => {
                    return Err(
                        "a line of the checksum file is not a checksum and a name".to_owned()
                    );
                }
            };
            let name = safe_relative_name(name)?;
            if !names.insert(name.clone()) {
                return Err(format!("{:?} is listed twice", text::clipped(&name)));
            }
            parsed.files.push(StatedChecksum {
                name,
                hash,
                algorithm,
            });
        }
        if parsed.files.is_empty() {
            return Err("the checksum file lists no file".to_owned());
        }
        Ok(parsed)
    }
}

impl StatedChecksum {
    pub fn matches(&self, content: impl Read) -> io::Result<bool> {
        Ok(self
            .algorithm
            .hash(BufReader::with_capacity(1 << 18, content))?
            == self.hash)
    }
}
