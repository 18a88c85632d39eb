//! Ed25519 keys and signatures as minisign, signify and OpenSSL write them. None of these
//! signatures carries its key, so each is tried against the keys that are known.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::content::{Algorithm, each_piece};
use super::{Content, Failure, Proof, SignatureFault};
use crate::{PublicKey, VerifyingKey};

const UNTRUSTED_COMMENT: &str = "untrusted comment:";
const TRUSTED_COMMENT: &str = "trusted comment: ";
/// The DER that precedes an Ed25519 key in a SubjectPublicKeyInfo (RFC 8410).
const ED25519_KEY_INFO: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";
/// What the first and last lines of a PEM file begin with.
const PEM_BOUNDARY: &str = "-----";
/// minisign and signify put an algorithm of two bytes, and then a key id, before each key and
/// signature.
const ALGORITHM_BYTES: usize = 2;
const KEY_ID_BYTES: usize = 8;
const SIGNATURE_BYTES: usize = 64;

/// A signature that does not carry its key.
pub struct DetachedSignature {
    signature: Vec<u8>,
    /// Whether the BLAKE2b-512 of the message was signed instead of the message, which is
    /// minisign's default.
    is_prehashed: bool,
    trusted_comment: Option<TrustedComment>,
}

/// The comment that minisign signs along with a message.
struct TrustedComment {
    text: String,
    /// The signature over the message's signature followed by `text`.
    signature: Vec<u8>,
}

/// Returns the bytes of a public key of minisign, signify or OpenSSL, or `None` if the text is no
/// such key.
pub fn parse_public_key(text: &str) -> Option<[u8; 32]> {
    let lines = text.lines().map(str::trim);
    let encoded: String = lines
        .filter(|line| !line.starts_with(UNTRUSTED_COMMENT) && !line.starts_with(PEM_BOUNDARY))
        .collect();
    let bytes = BASE64.decode(encoded).ok()?;

    if let Some(key) = key_in_info(&bytes) {
        return Some(key);
    }
    bytes
        .strip_prefix(b"Ed")?
        .get(KEY_ID_BYTES..)?
        .try_into()
        .ok()
}

/// Returns the key in a SubjectPublicKeyInfo, if it is an Ed25519 key.
pub fn key_in_info(info: &[u8]) -> Option<[u8; 32]> {
    info.strip_prefix(ED25519_KEY_INFO)?.try_into().ok()
}

impl DetachedSignature {
    /// Parses a signature file. Returns `None` if it is not from minisign, signify or OpenSSL.
    pub fn parse(file: &[u8]) -> Option<Self> {
        match str::from_utf8(file) {
            Ok(text) if text.starts_with(UNTRUSTED_COMMENT) => {
                Self::parse_minisign_or_signify(text)
            }
            _ => Self::parse_openssl(file),
        }
    }

    /// Parses a bare signature, either in binary or in Base64.
    fn parse_openssl(file: &[u8]) -> Option<Self> {
        let is_binary = file.len() == SIGNATURE_BYTES && !file.starts_with(PEM_BOUNDARY.as_bytes());
        let signature = if is_binary {
            file.to_vec()
        } else {
            let encoded = Vec::from_iter(
                file.iter()
                    .copied()
                    .filter(|byte| !byte.is_ascii_whitespace()),
            );
            BASE64.decode(encoded).ok()?
        };

        if signature.len() != SIGNATURE_BYTES {
            return None;
        }
        Some(Self {
            signature,
            is_prehashed: false,
            trusted_comment: None,
        })
    }

    /// Parses the lines after the untrusted comment: a signature and, from minisign, a trusted
    /// comment with its own.
    fn parse_minisign_or_signify(text: &str) -> Option<Self> {
        let lines = Vec::from_iter(text.lines().skip(1).filter(|line| !line.is_empty()));
        let (signature_line, trusted_comment) = match lines[..] {
            [signature_line] => (signature_line, None),
            [signature_line, comment_line, comment_signature_line] => {
                let comment = TrustedComment {
                    text: comment_line.strip_prefix(TRUSTED_COMMENT)?.to_owned(),
                    signature: BASE64.decode(comment_signature_line.trim()).ok()?,
                };
                (signature_line, Some(comment))
            }
            _ => return None,
        };
        let bytes = BASE64.decode(signature_line.trim()).ok()?;

        // signify never prehashes, so a prehashed signature without its comment is only half of
        // minisign's file.
        let is_prehashed = match bytes.get(..ALGORITHM_BYTES)? {
            b"Ed" => false,
            b"ED" if trusted_comment.is_some() => true,
            _ => return None,
        };

        let signature = bytes.get(ALGORITHM_BYTES + KEY_ID_BYTES..)?.to_vec();
        if signature.len() != SIGNATURE_BYTES {
            return None;
        }
        Some(Self {
            signature,
            is_prehashed,
            trusted_comment,
        })
    }

    /// Finds the one of the `known` keys that signed both the content and the trusted comment.
    pub(super) fn verify(
        &self,
        content: &Content<'_>,
        known: &[&VerifyingKey],
    ) -> Result<Proof, Failure> {
        let keys = known.iter().map(|key| key.public());
        let mut keys = keys.filter(|key| key.is_ed25519() && self.is_comment_signed_by(key));
        let mut hash = None;
        let signer = if self.is_prehashed {
            let hash = hash.insert(content.hash(Algorithm::Blake2b)?);
            keys.find(|key| key.verifies_raw(hash, &self.signature))
        } else {
            self.find_signer_of_whole(content, keys)?
        };
        Ok(Proof {
            key: signer.ok_or(SignatureFault::NoKnownKey)?,
            signed_with: None,
            signed_at: None,
            hash,
        })
    }

    /// Tries all the keys in one reading of the content.
    fn find_signer_of_whole(
        &self,
        content: &Content<'_>,
        keys: impl Iterator<Item = PublicKey>,
    ) -> Result<Option<PublicKey>, Failure> {
        let signature = ed25519_dalek::Signature::from_slice(&self.signature)
            .map_err(|_| SignatureFault::Malformed)?;
        let mut verifiers = Vec::new();
        for key in keys {
            // A weak key accepts signatures that anyone can make.
            if let Some(point) = key.to_ed25519()
                && !point.is_weak()
                && let Ok(verifier) = point.verify_stream(&signature)
            {
                verifiers.push((key, verifier));
            }
        }
        each_piece(content.open()?, |piece| {
            for (_, verifier) in &mut verifiers {
                verifier.update(piece);
            }
        })?;
        for (key, verifier) in verifiers {
            if verifier.finalize_and_verify().is_ok() {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// Returns whether `key` signed the trusted comment. A signature that has no such comment
    /// passes.
    fn is_comment_signed_by(&self, key: &PublicKey) -> bool {
        let Some(comment) = &self.trusted_comment else {
            return true;
        };
        let signed_bytes = [self.signature.as_slice(), comment.text.as_bytes()].concat();
        key.verifies_raw(&signed_bytes, &comment.signature)
    }
}
