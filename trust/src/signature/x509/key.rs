//! The public key in a certificate, and the arithmetic of its signatures.

use der::Encode;
use p256::ecdsa::signature::hazmat::PrehashVerifier;
use rsa::pkcs8::DecodePublicKey;
use rsa::traits::PublicKeyParts;
use rsa::{Pkcs1v15Sign, Pss};
use sha2::digest::const_oid::AssociatedOid;
use sha2::digest::{Digest, FixedOutputReset};
use x509_cert::{Certificate, SubjectPublicKeyInfo};

use crate::PublicKey;
use crate::key::KeyId;
use crate::signature::content::Algorithm;
use crate::signature::{Content, Failure, SignatureFault, ed25519, weak_rsa};

/// The hashes that a signature may have used, with the likeliest first.
const ALGORITHMS: [Algorithm; 5] = [
    Algorithm::Sha256,
    Algorithm::Sha384,
    Algorithm::Sha512,
    Algorithm::Sha1,
    Algorithm::Md5,
];

#[derive(Debug, Clone)]
pub enum Key {
    Rsa(rsa::PublicKey),
    P256(p256::ecdsa::VerifyingKey),
    P384(p384::ecdsa::VerifyingKey),
    P521(p521::ecdsa::VerifyingKey),
    Ed25519(PublicKey),
}

impl Key {
    pub fn of(certificate: &Certificate) -> Result<Self, SignatureFault> {
        Self::new(certificate.tbs_certificate().subject_public_key_info())
    }

    pub(super) fn new(info: &SubjectPublicKeyInfo) -> Result<Self, SignatureFault> {
        let encoded = info.to_der().map_err(|_| SignatureFault::Malformed)?;
        if let Ok(key) = rsa::PublicKey::from_public_key_der(&encoded) {
            return match weak_rsa(key.n().bit_width()) {
                Some(weakness) => Err(SignatureFault::Weak(weakness)),
                None => Ok(Self::Rsa(key)),
            };
        }
        if let Ok(key) = DecodePublicKey::from_public_key_der(&encoded) {
            return Ok(Self::P256(key));
        }
        if let Ok(key) = DecodePublicKey::from_public_key_der(&encoded) {
            return Ok(Self::P384(key));
        }
        if let Ok(key) = DecodePublicKey::from_public_key_der(&encoded) {
            return Ok(Self::P521(key));
        }
        let bytes = ed25519::key_in_info(&encoded).ok_or(SignatureFault::Malformed)?;
        Ok(Self::Ed25519(PublicKey(KeyId::Ed25519(bytes))))
    }

    /// Returns the hash of `content` that this key signed, or `None` if it made no such signature.
    /// Fails if it did, with a weak hash.
    pub(in crate::signature) fn verify(
        &self,
        content: &Content<'_>,
        signature: &[u8],
    ) -> Result<Option<Vec<u8>>, Failure> {
        if !self.could_have_made(signature) {
            return Ok(None);
        }
        for algorithm in ALGORITHMS {
            let hash = content.hash(algorithm)?;
            if !self.verifies_hash(algorithm, &hash, signature) {
                continue;
            }
            return match algorithm.weakness() {
                Some(name) => Err(SignatureFault::Weak(name.to_owned()).into()),
                None => Ok(Some(hash)),
            };
        }
        Ok(None)
    }

    /// Returns whether this key signed a message. Fails if it did, with a weak hash.
    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> Result<bool, SignatureFault> {
        if let Self::Ed25519(key) = self {
            return Ok(key.verifies_raw(message, signature));
        }
        match self.verify(&Content::of_bytes(message), signature) {
            Ok(hash) => Ok(hash.is_some()),
            Err(Failure::Fault(fault)) => Err(fault),
            Err(Failure::Io(_)) => Ok(false),
        }
    }

    /// Goes by the signature's form alone, which saves hashing a large file for nothing.
    fn could_have_made(&self, signature: &[u8]) -> bool {
        match self {
            Self::Rsa(key) => key.size() == signature.len(),
            Self::P256(_) | Self::P384(_) | Self::P521(_) => {
                p521::ecdsa::Signature::from_der(signature).is_ok()
            }
            Self::Ed25519(_) => false,
        }
    }

    pub(super) fn verifies_hash(
        &self,
        algorithm: Algorithm,
        hash: &[u8],
        signature: &[u8],
    ) -> bool {
        match self {
            Self::Rsa(key) => match algorithm {
                Algorithm::Sha256 => verifies_rsa::<sha2::Sha256>(key, hash, signature),
                Algorithm::Sha384 => verifies_rsa::<sha2::Sha384>(key, hash, signature),
                Algorithm::Sha512 => verifies_rsa::<sha2::Sha512>(key, hash, signature),
                Algorithm::Sha1 => verifies_rsa::<sha1::Sha1>(key, hash, signature),
                Algorithm::Md5 => verifies_rsa::<md5::Md5>(key, hash, signature),
                Algorithm::Blake2b => false,
            },
            Self::P256(key) => p256::ecdsa::Signature::from_der(signature)
                .is_ok_and(|signature| key.verify_prehash(&padded(hash, 32), &signature).is_ok()),
            Self::P384(key) => p384::ecdsa::Signature::from_der(signature)
                .is_ok_and(|signature| key.verify_prehash(&padded(hash, 48), &signature).is_ok()),
            Self::P521(key) => p521::ecdsa::Signature::from_der(signature)
                .is_ok_and(|signature| key.verify_prehash(&padded(hash, 64), &signature).is_ok()),
            Self::Ed25519(_) => false,
        }
    }
}

/// Accepts the padding of PKCS #1 v1.5, and PSS with a salt of any length.
fn verifies_rsa<D>(key: &rsa::PublicKey, hash: &[u8], signature: &[u8]) -> bool
where
    D: Digest + FixedOutputReset + AssociatedOid,
{
    let pss = Pss::<D> {
        salt_len: None,
        ..Pss::new()
    };
    key.verify(Pkcs1v15Sign::new::<D>(), hash, signature)
        .is_ok()
        || key.verify(pss, hash, signature).is_ok()
}

/// Puts zeros before a short hash, which leaves it the same number. The ecdsa crate refuses a hash
/// that is much shorter than the curve, and OpenSSL signs with SHA-256 on every curve.
fn padded(hash: &[u8], length: usize) -> Vec<u8> {
    let mut padded = vec![0; length.saturating_sub(hash.len())];
    padded.extend_from_slice(hash);
    padded
}
