//! OpenPGP signatures (RFC 9580), as GnuPG makes them.

mod certificate;

use std::io::{self, BufReader};

use chrono::{DateTime, Utc};
use icelock_base::text;
use pgp::composed::{Deserializable, DetachedSignature};
use pgp::crypto::hash::HashAlgorithm;
use pgp::packet::{Signature, SignatureConfig, SignatureType, SignatureVersionSpecific};

pub(crate) use self::certificate::{Certificate, Component, ComponentKey, looks_like_key};
use super::armour::tidied;
use super::content::{each_piece, with_crlf};
use super::{Content, Failure, Proof, SignatureFault, time_of};
use crate::VerifyingKey;

/// The most signatures of one file that are tried, since each costs a reading of the content.
const MAX_SIGNATURES: usize = 8;

/// Returns `None` unless the file holds only OpenPGP signatures, with or without armour.
pub(super) fn parse_signatures(file: &[u8]) -> Option<Vec<Signature>> {
    let file = &*tidied(file);
    let (parsed, _) = DetachedSignature::from_reader_many(file).ok()?;
    let mut signatures = Vec::new();
    for detached in parsed.take(MAX_SIGNATURES) {
        signatures.push(detached.ok()?.signature);
    }
    // The parser passes over what it does not know, so any bytes may give an empty list.
    signatures.retain(|signature| signature.config().is_some());
    if signatures.is_empty() {
        return None;
    }
    Some(signatures)
}

/// Returns the proof from the first signature that is good, or else the fault of the first that a
/// known key made.
pub(super) fn verify(
    content: &Content<'_>,
    signatures: &[Signature],
    known: &[&VerifyingKey],
    at: DateTime<Utc>,
) -> Result<Proof, Failure> {
    let mut first_fault = None;
    for signature in signatures {
        for certificate in known.iter().filter_map(|key| key.openpgp()) {
            let Some(component) = certificate.issuer_of(signature) else {
                continue;
            };
            match verify_one(content, signature, certificate, component, at) {
                Err(Failure::Fault(fault)) => first_fault.get_or_insert(fault),
                outcome => return outcome,
            };
        }
    }
    let unknown = || {
        let issuers = text::list(signatures.iter().map(describe_issuer));
        SignatureFault::UnknownKey(format!("the OpenPGP key or subkey {issuers}"))
    };
    Err(first_fault.unwrap_or_else(unknown).into())
}

fn verify_one(
    content: &Content<'_>,
    signature: &Signature,
    certificate: &Certificate,
    component: &Component,
    at: DateTime<Utc>,
) -> Result<Proof, Failure> {
    let config = signature.config().ok_or(SignatureFault::Malformed)?;
    let bytes = signature.signature().ok_or(SignatureFault::Malformed)?;
    if ![SignatureType::Binary, SignatureType::Text].contains(&config.typ) {
        return Err(SignatureFault::Malformed.into());
    }
    let hash = signed_hash(content, config)?;
    if !component.verifies(config.hash_alg, &hash, bytes) {
        // The library does not verify every weak combination, so that is named first.
        let fault = weakness(signature, component).map(SignatureFault::Weak);
        return Err(fault.unwrap_or(SignatureFault::Mismatch).into());
    }
    if let Some(weakness) = weakness(signature, component) {
        return Err(SignatureFault::Weak(weakness).into());
    }

    let invalid = |reason| SignatureFault::Invalid {
        key: certificate.id,
        reason,
    };
    if let Some(objection) = component.objection_to_signing(at) {
        let name = component.name();
        return Err(invalid(format!("was made with {name}, which {objection}")).into());
    }
    let created = signature.created().map(|time| u64::from(time.as_secs()));
    let lifetime = signature
        .signature_expiration_time()
        .and_then(|time| time.as_secs());
    if let Some(created) = created
        && let Some(lifetime) = lifetime
        && time_of(created + u64::from(lifetime)) <= at
    {
        let end = text::time(time_of(created + u64::from(lifetime)));
        return Err(invalid(format!("expired at {end}")).into());
    }
    Ok(Proof {
        key: certificate.id,
        signed_with: Some(component.fingerprint.clone()),
        signed_at: created.map(time_of),
        hash: Some(hash),
    })
}

fn weakness(signature: &Signature, component: &Component) -> Option<String> {
    match weak_hash(signature) {
        Some(name) => Some(name.to_owned()),
        None => component.weakness.clone(),
    }
}

/// Names a signature's hash algorithm if it can be forged.
fn weak_hash(signature: &Signature) -> Option<&'static str> {
    match signature.hash_alg()? {
        HashAlgorithm::Sha1 => Some("SHA-1"),
        HashAlgorithm::Md5 => Some("MD5"),
        HashAlgorithm::Ripemd160 => Some("RIPEMD-160"),
        _ => None,
    }
}

/// Returns the hash that an OpenPGP signature signs, which covers the content and then the
/// signature's own fields.
fn signed_hash(content: &Content<'_>, config: &SignatureConfig) -> Result<Vec<u8>, Failure> {
    if let Some(hash) = content.signed_hash() {
        return Ok(hash.to_vec());
    }
    let malformed = |_| SignatureFault::Malformed;
    let mut hasher = config
        .hash_alg
        .new_hasher()
        .map_err(|_| SignatureFault::Malformed)?;
    if let SignatureVersionSpecific::V6 { salt } = &config.version_specific {
        hasher.update(salt);
    }
    let mut source = content.open()?;
    if config.typ == SignatureType::Text {
        source = Box::new(BufReader::new(with_crlf(source))) as Box<dyn io::BufRead>;
    }
    each_piece(source, |piece| hasher.update(piece))?;
    let length = config.hash_signature_data(&mut hasher).map_err(malformed)?;
    hasher.update(&config.trailer(length).map_err(malformed)?);
    Ok(hasher.finalize().into_vec())
}

fn describe_issuer(signature: &Signature) -> String {
    if let Some(fingerprint) = signature.issuer_fingerprint().first() {
        return hex::encode_upper(fingerprint.as_bytes());
    }
    text::or_blank(signature.issuer_key_id().first().map(hex::encode_upper))
}
