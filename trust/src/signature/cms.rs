//! Detached CMS signatures (RFC 5652), as `openssl cms -sign` makes them.

use chrono::{DateTime, Utc};
use cms::cert::CertificateChoices;
use cms::content_info::ContentInfo;
use cms::signed_data::{SignedAttributes, SignedData, SignerIdentifier, SignerInfo};
use der::asn1::OctetString;
use der::oid::ObjectIdentifier;
use der::oid::db::{rfc5911, rfc5912};
use der::{Any, Decode, Encode};
use x509_cert::Certificate;
use x509_cert::ext::pkix::SubjectKeyIdentifier;
use x509_cert::time::Time;

use super::content::Algorithm;
use super::x509::{self, Key};
use super::{Content, Failure, Proof, SignatureFault, time_of};
use crate::VerifyingKey;

/// The most signers, and the most certificates, of one signature that are looked at.
const MAX_ENTRIES: usize = 16;

/// Returns `None` unless the file is a detached signature, in DER, BER, PEM or bare Base64.
pub(super) fn parse(file: &[u8]) -> Option<SignedData> {
    let block = x509::blocks(file, &["CMS", "PKCS7"]).into_iter().next()?;
    let encoded = x509::decode_base64(&block).unwrap_or(block);
    let info = ContentInfo::from_ber(&encoded).ok()?;
    let signed_data = SignedData::from_ber(&info.content.to_der().ok()?).ok()?;
    let is_detached = signed_data.encap_content_info.econtent.is_none();
    if info.content_type != rfc5911::ID_SIGNED_DATA || !is_detached {
        return None;
    }
    Some(signed_data)
}

/// Returns the proof from the first signer that is good, or else the most telling fault.
pub(super) fn verify(
    content: &Content<'_>,
    signed_data: &SignedData,
    known: &[&VerifyingKey],
    at: DateTime<Utc>,
) -> Result<Proof, Failure> {
    let certificates = certificates_in(signed_data);
    let mut fault = None;
    let mut stranger = None;
    for info in signed_data.signer_infos.0.iter().take(MAX_ENTRIES) {
        let certificate = certificates
            .iter()
            .copied()
            .find(|found| is_named_by(found, info));
        stranger = certificate.map(x509::describe).or(stranger);

        for signer in known.iter().filter_map(|key| key.x509()) {
            let (key, proof) = match (signer.own_key(), certificate) {
                (Some(key), _) => (key.clone(), signer.own_proof(at)),
                (None, Some(certificate)) => {
                    let Some(proof) = signer.issued_proof(certificate, &certificates, at) else {
                        continue;
                    };
                    (Key::of(certificate)?, proof)
                }
                (None, None) => continue,
            };
            match (signed_hash(content, info, &key), proof) {
                (Ok(None), _) => {}
                (Ok(Some(hash)), Ok(proof)) => {
                    return Ok(Proof {
                        hash: Some(hash),
                        signed_at: info.signed_attrs.as_ref().and_then(signing_time),
                        ..proof
                    });
                }
                (Err(Failure::Io(error)), _) => return Err(error.into()),
                (Err(Failure::Fault(found)), _) | (Ok(Some(_)), Err(found)) => fault = Some(found),
            }
        }
    }
    let unknown = match stranger {
        Some(name) => SignatureFault::UnknownKey(format!("that of {name}")),
        None => SignatureFault::NoKnownKey,
    };
    Err(fault.unwrap_or(unknown).into())
}

/// Returns the content's hash if `key` made this signature, and `None` if another key did.
fn signed_hash(
    content: &Content<'_>,
    info: &SignerInfo,
    key: &Key,
) -> Result<Option<Vec<u8>>, Failure> {
    let signature = info.signature.as_bytes();
    let Some(attributes) = &info.signed_attrs else {
        return key.verify(content, signature);
    };
    let message = attributes.to_der().map_err(|_| SignatureFault::Malformed)?;
    if !key.has_signed(&message, signature)? {
        return Ok(None);
    }

    let algorithm = match info.digest_alg.oid {
        rfc5912::ID_SHA_256 => Algorithm::Sha256,
        rfc5912::ID_SHA_384 => Algorithm::Sha384,
        rfc5912::ID_SHA_512 => Algorithm::Sha512,
        rfc5912::ID_SHA_1 => return Err(SignatureFault::Weak("SHA-1".to_owned()).into()),
        _ => return Err(SignatureFault::Malformed.into()),
    };
    let stated = attribute(attributes, rfc5911::ID_MESSAGE_DIGEST)
        .and_then(|value| value.decode_as::<OctetString>().ok())
        .ok_or(SignatureFault::Malformed)?;
    let stated = stated.as_bytes();
    // Without `-binary`, OpenSSL signs a file as text, with CRLF at the end of each line.
    if content.hash(algorithm)? == stated || content.hash_as_text(algorithm)? == stated {
        return Ok(Some(stated.to_vec()));
    }
    Err(SignatureFault::Mismatch.into())
}

fn certificates_in(signed_data: &SignedData) -> Vec<&Certificate> {
    let choices = signed_data.certificates.iter().flat_map(|set| set.0.iter());
    let certificates = choices.filter_map(|choice| match choice {
        CertificateChoices::Certificate(certificate) => Some(certificate),
        _ => None,
    });
    certificates.take(MAX_ENTRIES).collect()
}

fn is_named_by(certificate: &Certificate, info: &SignerInfo) -> bool {
    let fields = certificate.tbs_certificate();
    match &info.sid {
        SignerIdentifier::IssuerAndSerialNumber(named) => {
            named.issuer == *fields.issuer() && named.serial_number == *fields.serial_number()
        }
        SignerIdentifier::SubjectKeyIdentifier(named) => {
            matches!(fields.get_extension::<SubjectKeyIdentifier>(), Ok(Some((_, id))) if id == *named)
        }
    }
}

fn attribute(attributes: &SignedAttributes, oid: ObjectIdentifier) -> Option<&Any> {
    attributes
        .iter()
        .find(|found| found.oid == oid)?
        .values
        .iter()
        .next()
}

fn signing_time(attributes: &SignedAttributes) -> Option<DateTime<Utc>> {
    let encoded = attribute(attributes, rfc5911::ID_SIGNING_TIME)?
        .to_der()
        .ok()?;
    Some(time_of(
        Time::from_der(&encoded).ok()?.to_unix_duration().as_secs(),
    ))
}
