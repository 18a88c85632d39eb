//! Ed25519 keys and signatures as minisign, signify and OpenSSL write them. None of these signatures carries its key,
//! so each is tried against the keys that are known.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use blake2::{Blake2b512, Digest as _};

use crate::PublicKey;

const UNTRUSTED: &str = "untrusted comment:";
const TRUSTED: &str = "trusted comment: ";
/// The DER that precedes an Ed25519 key in a SubjectPublicKeyInfo (RFC 8410).
const ED25519_KEY_INFO: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

pub struct Detached {
    signature: Vec<u8>,
    /// minisign's default is to sign the message's BLAKE2b-512.
    is_prehashed: bool,
    /// minisign's trusted comment, and the signature over the first signature and that comment.
    comment: Option<(String, Vec<u8>)>,
}

pub fn public_key(text: &str) -> Option<[u8; 32]> {
    let encoded: String =
        text.lines().map(str::trim).filter(|line| !line.starts_with(UNTRUSTED) && !line.starts_with("-----")).collect();
    let bytes = BASE64.decode(encoded).ok()?;
    // minisign and signify put an algorithm and a key id of eight bytes first.
    bytes.strip_prefix(ED25519_KEY_INFO).or_else(|| bytes.strip_prefix(b"Ed")?.get(8..))?.try_into().ok()
}

impl Detached {
    pub fn parse(file: &[u8]) -> Option<Self> {
        let bare = |signature: Vec<u8>| {
            (signature.len() == 64).then_some(Self { signature, is_prehashed: false, comment: None })
        };
        let Some(text) = str::from_utf8(file).ok().filter(|text| text.starts_with(UNTRUSTED)) else {
            let unwrapped = Vec::from_iter(file.iter().copied().filter(|byte| !byte.is_ascii_whitespace()));
            return bare(file.to_vec())
                .filter(|_| !file.starts_with(b"-----"))
                .or_else(|| bare(BASE64.decode(unwrapped).ok()?));
        };
        let lines = Vec::from_iter(text.lines().skip(1).filter(|line| !line.is_empty()));
        let (first, comment) = match lines[..] {
            [first] => (first, None),
            [first, comment, second] => {
                (first, Some((comment.strip_prefix(TRUSTED)?.to_owned(), BASE64.decode(second.trim()).ok()?)))
            }
            _ => return None,
        };
        let first = BASE64.decode(first.trim()).ok()?;
        // signify never prehashes, so such a signature without its comment is only half of minisign's file.
        let is_prehashed = match first.get(..2)? {
            b"Ed" => false,
            b"ED" if comment.is_some() => true,
            _ => return None,
        };
        Some(Self { is_prehashed, comment, ..bare(first.get(10..)?.to_vec())? })
    }

    pub fn signer(&self, message: &[u8], keys: impl IntoIterator<Item = PublicKey>) -> Option<PublicKey> {
        let hash = self.is_prehashed.then(|| Blake2b512::digest(message));
        let signed = hash.as_ref().map_or(message, |hash| hash.as_slice());
        let covers_comment = |key: &PublicKey| {
            self.comment.as_ref().is_none_or(|(comment, signature)| {
                key.verifies_raw(&[&self.signature, comment.as_bytes()].concat(), signature)
            })
        };
        keys.into_iter().find(|key| key.verifies_raw(signed, &self.signature) && covers_comment(key))
    }
}
