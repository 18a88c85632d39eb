//! Files that are encrypted with OpenPGP or age.
//!
//! Opening one takes three steps, so that the process that parses the file never has a long-term
//! key:
//!
//! 1. The sandbox reads the file's [`WrappedKeys`].
//! 2. The site's [`DecryptionKeys`] unwrap the [`SessionKey`], which opens only that file.
//! 3. The sandbox [`decrypt`]s the file with it.

mod keys;
mod message;
mod recipients;
mod site_key;

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

pub use self::keys::DecryptionKeys;
pub use self::message::{DecryptionFailure, decrypt, read_wrapped_keys};
pub use self::recipients::Recipients;

/// The endings of the names of OpenPGP messages and age files.
const SUFFIXES: [&str; 4] = [".gpg", ".pgp", ".asc", ".age"];

/// A file's session key, as it is encrypted for each recipient.
#[derive(Serialize, Deserialize)]
pub enum WrappedKeys {
    /// The file is an OpenPGP message that is not encrypted.
    None,
    /// The packets that hold the key.
    OpenPgp(Vec<Vec<u8>>),
    Age(Vec<AgeStanza>),
}

/// The type, the arguments and the body of one stanza in an age file's header.
type AgeStanza = (String, Vec<String>, Vec<u8>);

/// The key of one file.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum SessionKey {
    None,
    OpenPgp {
        /// The cipher's number. A message of version 6 states it elsewhere.
        cipher: Option<u8>,
        key: Vec<u8>,
    },
    Age([u8; 16]),
}

/// Returns a file's name without the ending that marks it as an OpenPGP message or an age file, or
/// `None` if it has no such ending.
pub fn inner_name(name: &str) -> Option<&str> {
    let (inner, suffix) = name.split_at_checked(name.len().checked_sub(4)?)?;
    let is_wrapped = SUFFIXES
        .iter()
        .any(|known| known.eq_ignore_ascii_case(suffix));
    if !is_wrapped || inner.is_empty() || inner.ends_with('/') {
        return None;
    }
    Some(inner)
}

/// Returns whether a file begins as an OpenPGP message or an age file does.
/// It tells those from a signature or a key, which can have the same names.
pub fn is_message(file: impl Read) -> io::Result<bool> {
    let mut start = Vec::new();
    file.take(64).read_to_end(&mut start)?;

    // The packets are a session key, a signature's header, compressed data, or bare data.
    let has_packet = matches!(
        start.first(),
        Some(
            0x84..=0x87
            | 0x8c..=0x93
            | 0xa0..=0xa3
            | 0xa8
            | 0xac..=0xaf
            | 0xc1
            | 0xc3
            | 0xc4
            | 0xc8
            | 0xca
            | 0xcb,
        )
    );
    Ok(has_packet
        || message::is_age(&start)
        || message::begins_with(&start, "-----BEGIN PGP MESSAGE"))
}
