//! Following a certificate up to a CA that the site has declared.

use chrono::{DateTime, Utc};
use der::Encode;
use der::oid::db::rfc5280;
use icelock_base::text;
use x509_cert::Certificate;
use x509_cert::ext::pkix::{BasicConstraints, KeyUsage};
use x509_cert::time::Time;

use super::Key;
use crate::signature::{SignatureFault, time_of};

/// The most certificates in a chain, from the signer's to the CA's.
const MAX_LENGTH: usize = 6;

/// Returns the chain from `certificate` to one of the `authorities`, by way of the `others`, or
/// `None` if there is none. The inner error is a link that is too weak.
pub(super) fn build<'a>(
    certificate: &'a Certificate,
    others: &[&'a Certificate],
    authorities: &'a [Certificate],
) -> Option<Result<Vec<&'a Certificate>, SignatureFault>> {
    let mut chain = vec![certificate];
    while let Some(&last) = chain.last()
        && chain.len() < MAX_LENGTH
    {
        // The declared certificates come first, so that none that a sender adds can replace one.
        let candidates = authorities.iter().chain(others.iter().copied());
        match find_issuer(last, candidates.filter(|other| !chain.contains(other))) {
            Ok(Some(issuer)) => chain.push(issuer),
            Ok(None) => break,
            Err(fault) => return Some(Err(fault)),
        }
    }
    let top = chain.iter().rposition(|link| authorities.contains(link))?;
    chain.truncate(top + 1);
    Some(Ok(chain))
}

pub(super) fn has_issued(issuer: &Certificate, certificate: &Certificate) -> bool {
    matches!(
        find_issuer(certificate, std::iter::once(issuer)),
        Ok(Some(_))
    )
}

fn find_issuer<'a>(
    certificate: &Certificate,
    candidates: impl Iterator<Item = &'a Certificate>,
) -> Result<Option<&'a Certificate>, SignatureFault> {
    let fields = certificate.tbs_certificate();
    let message = fields.to_der().map_err(|_| SignatureFault::Malformed)?;
    for candidate in candidates {
        if candidate.tbs_certificate().subject() != fields.issuer() || !may_issue(candidate) {
            continue;
        }
        if Key::of(candidate)?.has_signed(&message, certificate.signature().raw_bytes())? {
            return Ok(Some(candidate));
        }
    }
    Ok(None)
}

pub(super) fn may_issue(certificate: &Certificate) -> bool {
    let fields = certificate.tbs_certificate();
    let is_ca =
        matches!(fields.get_extension::<BasicConstraints>(), Ok(Some((_, basic))) if basic.ca);
    is_ca && allows(certificate, KeyUsage::key_cert_sign)
}

/// Returns the reason why a certificate does not count at the time `at`, if there is one. `depth`
/// is its position in the chain, where 0 is the certificate that signed.
pub(super) fn objection(
    certificate: &Certificate,
    depth: usize,
    at: DateTime<Utc>,
) -> Option<String> {
    let fields = certificate.tbs_certificate();
    let start = time(fields.validity().not_before);
    let end = time(fields.validity().not_after);
    if at < start {
        return Some(format!("is not valid before {}", text::time(start)));
    }
    if at > end {
        return Some(format!("expired at {}", text::time(end)));
    }
    if depth == 0
        && !allows(certificate, |usage| {
            usage.digital_signature() || usage.non_repudiation()
        })
    {
        return Some("has a key usage that does not allow signing".to_owned());
    }
    if let Ok(Some((_, basic))) = fields.get_extension::<BasicConstraints>()
        && let Some(most_below) = basic.path_len_constraint
        && depth > usize::from(most_below) + 1
    {
        return Some("may not have so many CAs below it".to_owned());
    }

    let understood = [
        rfc5280::ID_CE_BASIC_CONSTRAINTS,
        rfc5280::ID_CE_KEY_USAGE,
        rfc5280::ID_CE_EXT_KEY_USAGE,
        rfc5280::ID_CE_SUBJECT_ALT_NAME,
        rfc5280::ID_CE_CERTIFICATE_POLICIES,
    ];
    let unenforced = fields.extensions()?.iter().find(|extension| {
        let restricts = extension.critical || extension.extn_id == rfc5280::ID_CE_NAME_CONSTRAINTS;
        restricts && !understood.contains(&extension.extn_id)
    })?;
    Some(format!(
        "has the extension {}, which icelock cannot enforce",
        unenforced.extn_id
    ))
}

/// A certificate without a key usage allows every use.
fn allows(certificate: &Certificate, is_allowed: impl Fn(&KeyUsage) -> bool) -> bool {
    match certificate.tbs_certificate().get_extension::<KeyUsage>() {
        Ok(Some((_, usage))) => is_allowed(&usage),
        Ok(None) => true,
        Err(_) => false,
    }
}

pub(super) fn time(time: Time) -> DateTime<Utc> {
    time_of(time.to_unix_duration().as_secs())
}
