//! Verifies detached signatures, from whichever tool the signer uses.
//!
//! [`Proof::verify`] tells the kinds apart, and each kind has a file here. All of them ask
//! [`Content`] for a hash, so the content may be of any size.

mod armour;
mod cms;
mod content;
pub(crate) mod ed25519;
pub(crate) mod openpgp;
pub mod passkey;
pub(crate) mod ssh;
pub(crate) mod x509;

use std::io;

use chrono::{DateTime, Utc};
use icelock_base::Result;

pub(crate) use self::content::Algorithm;
pub use self::content::Content;
use crate::{PublicKey, VerifyingKey};

/// The size of the smallest RSA key that is accepted.
const MIN_RSA_BITS: u32 = 2048;

/// The purpose of a signature. A signature that was made for one purpose never verifies for
/// another.
#[derive(Debug, Clone, Copy)]
pub enum Namespace {
    Manifest,
    Decision,
    Waiver,
    SignIn,
    /// The signature shows only that someone holds a key.
    Possession,
}

impl Namespace {
    fn as_str(self) -> &'static str {
        match self {
            Self::Manifest => "file",
            Self::Decision => "icelock-decision",
            Self::Waiver => "icelock-waiver",
            Self::SignIn => "icelock-sign-in",
            Self::Possession => "icelock-possession",
        }
    }
}

/// Proof that the holder of a key signed some content. Whether that key is trusted is the caller's
/// question.
#[derive(Debug, Clone)]
pub struct Proof {
    pub key: PublicKey,
    /// The OpenPGP key or subkey, or the X.509 certificate, that made the signature. It can be
    /// revoked by itself.
    pub signed_with: Option<String>,
    /// The time that the signature itself states.
    pub signed_at: Option<DateTime<Utc>>,
    /// The hash that was signed, with which the signature can be verified again without the
    /// content. A bare Ed25519 signature has none.
    pub hash: Option<Vec<u8>>,
}

/// Bytes whose signature has been verified.
#[derive(Debug)]
pub struct Signed {
    proof: Proof,
    message: Vec<u8>,
}

/// The reason why a signature does not verify. Each message continues a sentence that begins with
/// the signature.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum SignatureFault {
    #[error(
        "is cut short, or is no detached signature from GnuPG, OpenSSL, ssh-keygen, minisign or \
         signify"
    )]
    Malformed,
    #[error(
        "matches no known key: the key is not declared, or the signed file was changed after \
         signing"
    )]
    NoKnownKey,
    #[error("was made with an unknown key, {0}")]
    UnknownKey(String),
    #[error("was made with {0}, which is too weak to be accepted")]
    Weak(String),
    #[error("was made in the namespace {found:?}, not {expected:?}")]
    Namespace {
        found: String,
        expected: &'static str,
    },
    #[error(
        "does not match: the signed file was changed after signing, or this signature belongs to \
         another"
    )]
    Mismatch,
    /// The signature is correct, but the key's own file says that it does not count.
    #[error("{reason}")]
    Invalid { key: PublicKey, reason: String },
}

/// The reason why one kind of signature gave no proof.
enum Failure {
    Fault(SignatureFault),
    /// The content could not be read, which says nothing about the signature.
    Io(io::Error),
}

impl Proof {
    /// Verifies the signature of a delivered file. An OpenSSH signature carries its key, and any
    /// other must be by one of the `known` keys, which must have been valid at the time `at`.
    pub fn verify(
        content: &Content<'_>,
        signature: &[u8],
        known: &[&VerifyingKey],
        at: DateTime<Utc>,
    ) -> Result<Result<Self, SignatureFault>> {
        let outcome = if ssh::is_signature(signature) {
            ssh::verify(Namespace::Manifest, content, signature)
        } else if let Some(detached) = ed25519::DetachedSignature::parse(signature) {
            detached.verify(content, known)
        } else if let Some(packets) = openpgp::parse_signatures(signature) {
            openpgp::verify(content, &packets, known, at)
        } else if let Some(signed_data) = cms::parse(signature) {
            cms::verify(content, &signed_data, known, at)
        } else {
            x509::verify_bare(content, signature, known, at)
        };
        match outcome {
            Ok(proof) => Ok(Ok(proof)),
            Err(Failure::Fault(fault)) => Ok(Err(fault)),
            Err(Failure::Io(error)) => Err(error.into()),
        }
    }
}

impl Signed {
    /// Verifies a manifest's signature, as [`Proof::verify`] does.
    pub fn verify_manifest(
        manifest: Vec<u8>,
        signature: &[u8],
        known: &[&VerifyingKey],
        at: DateTime<Utc>,
    ) -> Result<Self, SignatureFault> {
        // Reading from memory cannot fail.
        let outcome = Proof::verify(&Content::of_bytes(&manifest), signature, known, at);
        let proof = outcome.unwrap_or(Err(SignatureFault::Mismatch))?;
        Ok(Self {
            proof,
            message: manifest,
        })
    }

    /// Verifies an OpenSSH signature against the key that it carries.
    pub fn verify(
        namespace: Namespace,
        message: Vec<u8>,
        signature: &[u8],
    ) -> Result<Self, SignatureFault> {
        if let Some(signature) = passkey::Signature::from_armour(signature) {
            let proof = signature.verify(namespace, &message)?;
            return Ok(Self { proof, message });
        }
        match ssh::verify(namespace, &Content::of_bytes(&message), signature) {
            Ok(proof) => Ok(Self { proof, message }),
            Err(Failure::Fault(fault)) => Err(fault),
            Err(Failure::Io(_)) => Err(SignatureFault::Mismatch),
        }
    }

    pub fn key(&self) -> &PublicKey {
        &self.proof.key
    }

    pub fn proof(&self) -> &Proof {
        &self.proof
    }

    pub fn message(&self) -> &[u8] {
        &self.message
    }
}

impl SignatureFault {
    /// Returns whether the signature itself is unacceptable. Any other fault may only mean that the
    /// signature or the signed file has not fully arrived.
    pub fn is_final(&self) -> bool {
        matches!(
            self,
            Self::Weak(_) | Self::Namespace { .. } | Self::Invalid { .. }
        )
    }

    /// Returns the declared key that made the signature, if that is known.
    pub fn key(&self) -> Option<PublicKey> {
        match self {
            Self::Invalid { key, .. } => Some(*key),
            _ => None,
        }
    }
}

impl From<SignatureFault> for Failure {
    fn from(fault: SignatureFault) -> Self {
        Self::Fault(fault)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Names an RSA key of this size if it is too small.
fn weak_rsa(bits: u32) -> Option<String> {
    if bits >= MIN_RSA_BITS {
        return None;
    }
    Some(format!("RSA of {bits} bits (under {MIN_RSA_BITS})"))
}

/// Returns the time that is this many seconds after the start of 1970.
fn time_of(seconds: u64) -> DateTime<Utc> {
    let seconds = i64::try_from(seconds).unwrap_or(i64::MAX);
    DateTime::from_timestamp(seconds, 0).unwrap_or(DateTime::<Utc>::MAX_UTC)
}
