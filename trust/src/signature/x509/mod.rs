//! X.509 signers (RFC 5280): one certificate, or any certificate that a CA has issued to a subject.

mod chain;
pub(crate) mod cosign;
mod crl;
mod key;
mod subject;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use chrono::{DateTime, Utc};
use der::{Decode, Encode};
use icelock_base::{Digest, Error, Result};
use x509_cert::Certificate;

use self::crl::Revocations;
pub(super) use self::key::Key;
use self::subject::Subject;
use super::{Content, Failure, Proof, SignatureFault};
use crate::key::KeyId;
use crate::{PublicKey, VerifyingKey};

/// The sizes that a signature from `openssl dgst -sign` can have, from P-256 to RSA of 8,192 bits.
const BARE_SIGNATURE_BYTES: std::ops::RangeInclusive<usize> = 65..=1024;

/// What a site accepts as one signer's X.509 key.
#[derive(Debug, Clone)]
pub struct Signer {
    pub id: PublicKey,
    accepts: Accepts,
    pub revocations: Revocations,
}

#[derive(Debug, Clone)]
enum Accepts {
    /// A public key without a certificate.
    Key(Key),
    Certificate(Box<Certificate>, Key),
    Issued {
        authorities: Vec<Certificate>,
        subject: Subject,
    },
}

impl Signer {
    /// Parses a file of certificates, or a public key. With a `subject`, the certificates are those
    /// of a CA. Returns `None` if the file is neither.
    pub fn parse(file: &[u8], subject: Option<&str>) -> Result<Option<Self>> {
        let certificates = certificates_in(file);
        let Some(first) = certificates.first() else {
            let encoded = blocks(file, &["PUBLIC KEY"])
                .into_iter()
                .next()
                .unwrap_or_default();
            let Ok(info) = Decode::from_der(&encoded) else {
                return Ok(None);
            };
            let key = Key::new(&info).map_err(unusable_key)?;
            return Ok(Some(Self::new(Digest::of(&encoded), Accepts::Key(key))));
        };
        let key = Key::of(first).map_err(unusable_key)?;
        let Some(subject) = subject else {
            let accepts = Accepts::Certificate(Box::new(first.clone()), key);
            return Ok(Some(Self::new(Digest::of(encoding_of(first)), accepts)));
        };

        if !certificates.iter().all(chain::may_issue) {
            return Err(
                Error::invalid("`subject` is for a CA, and this certificate is no CA's").hint(
                    "remove `subject`, or give the certificate of the CA that issued this one",
                ),
            );
        }
        let subject = Subject::parse(subject)?;
        let mut identity: Vec<u8> = certificates.iter().flat_map(encoding_of).collect();
        identity.extend(subject.to_string().bytes());
        let accepts = Accepts::Issued {
            authorities: certificates,
            subject,
        };
        Ok(Some(Self::new(Digest::of(identity), accepts)))
    }

    fn new(digest: Digest, accepts: Accepts) -> Self {
        Self {
            id: PublicKey(KeyId::X509(digest)),
            accepts,
            revocations: Revocations::default(),
        }
    }

    pub fn is_authority(&self) -> bool {
        matches!(self.accepts, Accepts::Issued { .. })
    }

    /// Adds the revocation lists in `file`. `key_file` is the file that this signer was parsed
    /// from.
    pub fn add_crl(&mut self, file: &[u8], key_file: &[u8]) -> Result<()> {
        let mut certificates = certificates_in(key_file);
        // Whatever follows a single certificate is no part of the key's id, and so is not reviewed.
        if let Accepts::Certificate(own, _) = &self.accepts {
            certificates.retain(|issuer| chain::has_issued(issuer, own));
        }
        self.revocations.add(file, &certificates)
    }

    /// Returns the key that is this signer's, if there is exactly one.
    pub(super) fn own_key(&self) -> Option<&Key> {
        match &self.accepts {
            Accepts::Key(key) | Accepts::Certificate(_, key) => Some(key),
            Accepts::Issued { .. } => None,
        }
    }

    /// Returns the proof for a signature that [`Signer::own_key`] has verified, unless its
    /// certificate does not count at the time `at`.
    pub(super) fn own_proof(&self, at: DateTime<Utc>) -> Result<Proof, SignatureFault> {
        match &self.accepts {
            Accepts::Certificate(certificate, _) => self.proof(&[certificate], at),
            Accepts::Key(_) | Accepts::Issued { .. } => self.proof(&[], at),
        }
    }

    /// Returns the proof for a signature by `certificate`, or `None` if this signer's CA has not
    /// issued that to this signer's subject. `others` are the certificates that came with it.
    pub(super) fn issued_proof(
        &self,
        certificate: &Certificate,
        others: &[&Certificate],
        at: DateTime<Utc>,
    ) -> Option<Result<Proof, SignatureFault>> {
        let Accepts::Issued {
            authorities,
            subject,
        } = &self.accepts
        else {
            return None;
        };
        if Subject::of(certificate.tbs_certificate().subject()) != *subject {
            return None;
        }
        match chain::build(certificate, others, authorities)? {
            Ok(chain) => Some(self.proof(&chain, at)),
            Err(fault) => Some(Err(fault)),
        }
    }

    /// `chain` begins with the certificate that signed, and each is followed by its issuer.
    fn proof(&self, chain: &[&Certificate], at: DateTime<Utc>) -> Result<Proof, SignatureFault> {
        for (depth, certificate) in chain.iter().enumerate() {
            let objection = chain::objection(certificate, depth, at)
                .or_else(|| self.revocations.objection(certificate, depth, at));
            if let Some(objection) = objection {
                let name = describe(certificate);
                return Err(SignatureFault::Invalid {
                    key: self.id,
                    reason: format!("rests on {name}, which {objection}"),
                });
            }
        }
        let names = Vec::from_iter(chain.iter().map(|certificate| crl::name_of(certificate)));
        Ok(Proof {
            key: self.id,
            signed_with: if names.is_empty() {
                None
            } else {
                Some(names.join(" "))
            },
            signed_at: None,
            hash: None,
        })
    }
}

/// Verifies what `openssl dgst -sign` writes, in binary or in Base64. Such a signature names
/// neither its key nor its hash, so each is tried.
pub(super) fn verify_bare(
    content: &Content<'_>,
    file: &[u8],
    known: &[&VerifyingKey],
    at: DateTime<Utc>,
) -> Result<Proof, Failure> {
    let signature = decode_base64(file).unwrap_or_else(|| file.to_vec());
    if !BARE_SIGNATURE_BYTES.contains(&signature.len()) || signature.is_ascii() {
        return Err(SignatureFault::Malformed.into());
    }
    let signers = Vec::from_iter(known.iter().filter_map(|key| key.x509()));
    let keys = signers
        .iter()
        .filter_map(|signer| Some((signer.own_key()?, signer)));
    let mut fault = None;
    for (key, signer) in keys {
        let Some(hash) = key.verify(content, &signature)? else {
            continue;
        };
        // A renewed certificate may have the same key as an expired one.
        match signer.own_proof(at) {
            Ok(proof) => {
                return Ok(Proof {
                    hash: Some(hash),
                    ..proof
                });
            }
            Err(objection) => fault = Some(objection),
        }
    }
    if signers.is_empty() {
        return Err(SignatureFault::Malformed.into());
    }
    Err(fault.unwrap_or(SignatureFault::NoKnownKey).into())
}

pub(super) fn describe(certificate: &Certificate) -> String {
    let subject = Subject::of(certificate.tbs_certificate().subject()).to_string();
    format!(
        "the certificate of {:?}",
        icelock_base::text::clipped(&subject)
    )
}

/// Returns the content of each PEM block that has one of these labels, or the file itself if it has
/// no such block. Text around the blocks is ignored, since OpenSSL writes some.
pub(super) fn blocks(file: &[u8], labels: &[&str]) -> Vec<Vec<u8>> {
    let text = String::from_utf8_lossy(file);
    let mut blocks = Vec::new();
    for block in text.split("-----BEGIN ").skip(1) {
        if let Some((label, rest)) = block.split_once("-----")
            && labels.contains(&label)
            && let Some((body, _)) = rest.split_once("-----END ")
        {
            blocks.push(decode_base64(body.as_bytes()).unwrap_or_default());
        }
    }
    if blocks.is_empty() {
        blocks.push(file.to_vec());
    }
    blocks
}

pub(super) fn decode_base64(text: &[u8]) -> Option<Vec<u8>> {
    let mut encoded = text.to_vec();
    encoded.retain(|byte| !byte.is_ascii_whitespace());
    BASE64.decode(encoded).ok()
}

/// Returns all the certificates in a file, or none if any of them cannot be read.
fn certificates_in(file: &[u8]) -> Vec<Certificate> {
    let blocks = blocks(file, &["CERTIFICATE"]);
    let parsed: der::Result<_> = blocks
        .iter()
        .map(|block| Certificate::from_der(block))
        .collect();
    parsed.unwrap_or_default()
}

fn encoding_of(certificate: &Certificate) -> Vec<u8> {
    certificate.to_der().unwrap_or_default()
}

fn unusable_key(fault: SignatureFault) -> Error {
    let problem = match fault {
        SignatureFault::Weak(name) => {
            format!("the key is {name}, which is too weak to be accepted")
        }
        _ => "the key has an algorithm that icelock cannot verify".to_owned(),
    };
    Error::invalid(problem)
        .hint("use RSA of at least 2048 bits, ECDSA on P-256, P-384 or P-521, or Ed25519")
}
