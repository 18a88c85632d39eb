//! Certificate revocation lists. They are files of the configuration, and are never fetched.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use der::asn1::BitString;
use der::{Decode, Encode, Sequence};
use icelock_base::{Digest, Error, Result, text};
use x509_cert::crl::RevokedCert;
use x509_cert::ext::Extensions;
use x509_cert::name::Name;
use x509_cert::serial_number::SerialNumber;
use x509_cert::time::Time;
use x509_cert::{AlgorithmIdentifier, Certificate, Version};

use super::chain::time;
use super::{Key, blocks};

/// What a signer's revocation lists say together.
#[derive(Debug, Clone, Default)]
pub struct Revocations {
    /// The [names](name_of) of the revoked certificates.
    revoked: BTreeSet<String>,
    /// For each issuer that has a list, the time by which it promised the next one.
    next_updates: BTreeMap<String, DateTime<Utc>>,
}

#[derive(Sequence)]
struct SignedList {
    list: List,
    algorithm: AlgorithmIdentifier,
    signature: BitString,
}

/// The type in x509-cert needs a version, which `openssl ca -gencrl` leaves out by default.
#[derive(Sequence)]
struct List {
    version: Option<Version>,
    algorithm: AlgorithmIdentifier,
    issuer: Name,
    this_update: Time,
    next_update: Option<Time>,
    revoked: Option<Vec<RevokedCert>>,
    #[asn1(context_specific = "0", tag_mode = "EXPLICIT", optional = "true")]
    extensions: Option<Extensions>,
}

impl Revocations {
    /// Adds the lists in a file. Each must be from one of the `certificates`.
    pub(super) fn add(&mut self, file: &[u8], certificates: &[Certificate]) -> Result<()> {
        for block in blocks(file, &["X509 CRL"]) {
            let signed = SignedList::from_der(&block).map_err(|cause| {
                Error::invalid("this is not a certificate revocation list")
                    .hint("give the CA's CRL, in PEM or DER")
                    .caused_by(cause)
            })?;
            require_from_issuer(&signed, certificates)?;
            let list = signed.list;
            for entry in list.revoked.iter().flatten() {
                self.revoked
                    .insert(name(&list.issuer, &entry.serial_number));
            }
            let next_update = list.next_update.map_or(DateTime::<Utc>::MAX_UTC, time);
            let latest = self
                .next_updates
                .entry(issuer_id(&list.issuer))
                .or_insert(next_update);
            *latest = next_update.max(*latest);
        }
        Ok(())
    }

    /// Returns the reason why a certificate at this depth of a chain does not count at the time
    /// `at`, if there is one.
    pub(super) fn objection(
        &self,
        certificate: &Certificate,
        depth: usize,
        at: DateTime<Utc>,
    ) -> Option<String> {
        if self.revoked.contains(&name_of(certificate)) {
            return Some("was revoked".to_owned());
        }
        match self
            .next_updates
            .get(&issuer_id(certificate.tbs_certificate().issuer()))
        {
            Some(next_update) if *next_update < at => Some(format!(
                "may have been revoked: its issuer's CRL has been out of date since {}",
                text::time(*next_update)
            )),
            None if depth == 0 && !self.next_updates.is_empty() => {
                Some("may have been revoked: no declared CRL is from its issuer".to_owned())
            }
            Some(_) | None => None,
        }
    }

    pub fn next_update(&self) -> Option<DateTime<Utc>> {
        self.next_updates.values().min().copied()
    }

    /// Returns whether any certificate in a [`signed_with`](crate::Proof::signed_with) is revoked.
    pub fn revokes_any(&self, signed_with: &str) -> bool {
        signed_with
            .split(' ')
            .any(|name| self.revoked.contains(name))
    }

    /// Takes back whatever these lists allow and `old` did not, and describes each such thing. A
    /// newer list that revokes no less allows nothing new.
    pub fn narrow_to(&mut self, old: &Self) -> Vec<String> {
        let mut widenings = Vec::new();
        let restored = old.revoked.difference(&self.revoked).count();
        if restored > 0 {
            let certificates = text::counted(restored, "certificate");
            widenings.push(format!("its CRL no longer lists {certificates}"));
            self.revoked.extend(old.revoked.iter().cloned());
        }
        for (issuer, next_update) in &old.next_updates {
            if !self.next_updates.contains_key(issuer) {
                widenings.push("a CRL is no longer checked".to_owned());
                self.next_updates.insert(issuer.clone(), *next_update);
            }
        }
        widenings
    }
}

/// Verifies that one of the certificates has signed a list.
fn require_from_issuer(signed: &SignedList, certificates: &[Certificate]) -> Result<()> {
    let issuer = &signed.list.issuer;
    let message = signed.list.to_der().unwrap_or_default();
    let has_signed = |certificate: &Certificate| {
        let key = Key::of(certificate);
        key.and_then(|key| key.has_signed(&message, signed.signature.raw_bytes())) == Ok(true)
    };
    let mut of_issuer = certificates
        .iter()
        .filter(|certificate| certificate.tbs_certificate().subject() == issuer);
    if of_issuer.any(has_signed) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "this CRL of {:?} is not signed by a CA in the key's file, or is signed with SHA-1",
        issuer.to_string()
    ))
    .hint("give the issuing CA's own CRL, and put that CA's certificate into the key's file"))
}

/// Names a certificate by its issuer and its serial number, as a revocation list does.
pub(super) fn name_of(certificate: &Certificate) -> String {
    let fields = certificate.tbs_certificate();
    name(fields.issuer(), fields.serial_number())
}

fn name(issuer: &Name, serial: &SerialNumber) -> String {
    format!(
        "{}/{}",
        issuer_id(issuer),
        hex::encode_upper(serial.as_bytes())
    )
}

fn issuer_id(issuer: &Name) -> String {
    Digest::of(issuer.to_string()).hex()[..16].to_owned()
}
