//! The public key of a key pair that cosign signs with.

use der::DecodePem;
use icelock_base::{Digest, Error, Result};
use x509_cert::SubjectPublicKeyInfo;

use super::key::Key;
use crate::signature::armour;
use crate::signature::content::Algorithm;

/// An ECDSA, RSA or Ed25519 public key.
pub struct CosignKey(Key);

impl CosignKey {
    /// Parses a file such as the `cosign.pub` that `cosign generate-key-pair` writes.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let info = SubjectPublicKeyInfo::from_pem(armour::tidied(file).trim_ascii());
        match info.ok().and_then(|info| Key::new(&info).ok()) {
            Some(key) => Ok(Self(key)),
            None => Err(Error::invalid("this is not a sound public key in PEM")
                .hint("give the maker's cosign.pub, which begins with -----BEGIN PUBLIC KEY-----")),
        }
    }

    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        self.0.has_signed(message, signature).unwrap_or(false)
    }

    /// Returns whether this key signed the file that has this SHA-256.
    pub fn has_signed_file(&self, digest: &Digest, signature: &[u8]) -> bool {
        self.0
            .verifies_hash(Algorithm::Sha256, digest.bytes(), signature)
    }
}
