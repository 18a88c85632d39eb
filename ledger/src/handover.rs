//! What the ledger records of how a delivery was signed, and of one that came without a manifest.

use icelock_base::FileDigest;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What is needed, beside the signature itself, to verify it again without the site.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SignatureRecord {
    /// The OpenPGP subkey, or the X.509 certificates, on which the signature rests.
    pub signed_with: Option<String>,
    /// The hash that was signed, in hex, if the signature is over a data file.
    pub hash: Option<String>,
    /// The signer's OpenPGP key or X.509 certificate, which the vault keeps.
    pub key_file: Option<FileDigest>,
    /// The subject, if the key's file is that of a CA.
    pub subject: Option<String>,
}

/// The files of a delivery that came without a signed manifest.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WithoutManifest {
    /// The files as the vault keeps them. The first is the one by which the sender knows the
    /// delivery.
    pub files: Vec<FileDigest>,
    /// The names of those that are not read for rows, such as an encrypted original.
    pub wrappers: Vec<String>,
    /// Whether the files came through a feed's `unsigned_folder`.
    pub is_unsigned: bool,
    /// The label that an unsigned checksum file states.
    pub label: Option<String>,
    /// The number of rows that an unsigned checksum file states.
    pub rows: Option<u64>,
}

impl WithoutManifest {
    /// Returns the files that are read for rows.
    pub fn data_files(&self) -> impl Iterator<Item = &FileDigest> {
        self.files
            .iter()
            .filter(|file| !self.wrappers.contains(&file.name))
    }
}
