//! The site's keys for encrypted deliveries.

use std::path::PathBuf;

use icelock_base::{Context, Result};
use icelock_trust::encryption::DecryptionKeys;

/// The settings under `[decryption]`. The keys are secrets, so they are no part of the recorded
/// configuration, and are read only when they are needed.
#[derive(Debug, Clone, Default)]
pub struct Decryption {
    pub keys: Vec<PathBuf>,
    /// A file with the passphrase of the OpenPGP keys.
    pub passphrase_file: Option<PathBuf>,
}

impl Decryption {
    pub fn read_keys(&self) -> Result<DecryptionKeys> {
        let Some(path) = &self.passphrase_file else {
            return DecryptionKeys::read(&self.keys, None);
        };
        let text = fs_err::read_to_string(path).or_invalid("cannot read `passphrase_file`")?;
        let passphrase = text.trim_start_matches('\u{feff}').lines().next();
        DecryptionKeys::read(&self.keys, passphrase)
    }
}
