//! The keys to which a destination's releases are encrypted.

#![expect(
    deprecated,
    reason = "recipients have the keys that they have, and the crate would have post-quantum ones"
)]

use std::io::{self, Read, Write};

use chrono::{DateTime, Utc};
use icelock_base::{Context, Error, Result};
use pgp::composed::MessageBuilder;
use pgp::crypto::sym::SymmetricKeyAlgorithm;

use crate::signature::openpgp::{self, Certificate, Component, ComponentKey};

/// Keys of one kind, any of which opens what is encrypted to them.
#[derive(Debug, Clone, Default)]
pub struct Recipients {
    openpgp: Vec<Certificate>,
    /// Each recipient as age writes it, or as an OpenSSH public key.
    age: Vec<String>,
}

impl Recipients {
    /// Adds an OpenPGP public key, or the age recipients and OpenSSH keys on a file's lines.
    pub fn add(&mut self, file: &[u8]) -> Result<()> {
        let text = String::from_utf8_lossy(file);
        if text.contains("PRIVATE KEY") || text.contains("AGE-SECRET-KEY-") {
            return Err(
                Error::invalid("this is a private key, where the public one belongs")
                    .hint("ask the recipient for their public key"),
            );
        }
        if openpgp::looks_like_key(file) {
            self.openpgp.push(Certificate::parse(file)?);
        } else {
            self.add_age(text.trim_start_matches('\u{feff}'))?;
        }
        if !self.openpgp.is_empty() && !self.age.is_empty() {
            return Err(
                Error::invalid("one file cannot be encrypted with both OpenPGP and age")
                    .hint("give keys of one kind, or declare a second destination"),
            );
        }
        Ok(())
    }

    /// Returns the ending of an encrypted file's name.
    pub fn suffix(&self) -> &'static str {
        if self.openpgp.is_empty() {
            ".age"
        } else {
            ".gpg"
        }
    }

    /// Returns a name for each key that may be encrypted to. OpenPGP subkeys are named too, since
    /// each can be in other hands.
    pub fn names(&self) -> Vec<String> {
        let components = self
            .openpgp
            .iter()
            .flat_map(|certificate| &certificate.components);
        let usable = components.filter(|component| component.can_encrypt && !component.is_revoked);
        usable
            .map(Component::name)
            .chain(self.age.iter().cloned())
            .collect()
    }

    /// Keeps only the keys that have one of these [names](Self::names).
    pub fn retain(&mut self, names: &[String]) {
        self.age.retain(|recipient| names.contains(recipient));
        for component in self
            .openpgp
            .iter_mut()
            .flat_map(|certificate| &mut certificate.components)
        {
            component.can_encrypt &= names.contains(&component.name());
        }
        self.openpgp.retain(|certificate| {
            certificate
                .components
                .iter()
                .any(|component| component.can_encrypt && !component.is_revoked)
        });
    }

    /// Fails unless there is a recipient, and each has a key that is valid at the time `at`.
    pub fn require_valid(&self, at: DateTime<Utc>) -> Result<()> {
        if self.openpgp.is_empty() && self.age.is_empty() {
            return Err(
                Error::refused("the recipient's new key is not in force yet")
                    .hint("have its change of policy approved"),
            );
        }
        for certificate in &self.openpgp {
            encryption_key(certificate, at)?;
        }
        Ok(())
    }

    pub fn encrypt(
        &self,
        mut source: impl Read,
        output: impl Write,
        at: DateTime<Utc>,
    ) -> Result<()> {
        let failed = "cannot encrypt the release";
        if self.openpgp.is_empty() {
            let recipients = Vec::from_iter(self.age.iter().filter_map(|line| parse_age(line)));
            let encryptor = age::Encryptor::with_recipients(recipients.iter().map(AsRef::as_ref))
                .or_fault(failed)?;
            let mut writer = encryptor.wrap_output(output)?;
            io::copy(&mut source, &mut writer)?;
            writer.finish()?;
            return Ok(());
        }

        // Version 1 of the encrypted packet is the one that every GnuPG reads.
        let mut random = rand::rngs::OsRng;
        let mut builder = MessageBuilder::from_reader("", source)
            .seipd_v1(&mut random, SymmetricKeyAlgorithm::AES256);
        for certificate in &self.openpgp {
            match &encryption_key(certificate, at)?.key {
                ComponentKey::Primary(key) => builder.encrypt_to_key(&mut random, key),
                ComponentKey::Subkey(key) => builder.encrypt_to_key(&mut random, key),
            }
            .or_fault(failed)?;
        }
        builder.to_writer(random, output).or_fault(failed)
    }

    fn add_age(&mut self, text: &str) -> Result<()> {
        let lines = text.lines().map(str::trim);
        let lines = Vec::from_iter(lines.filter(|line| !line.is_empty() && !line.starts_with('#')));
        if lines.is_empty() || lines.iter().any(|line| parse_age(line).is_none()) {
            return Err(Error::invalid("not a key that can be encrypted to").hint(
                "give an OpenPGP public key, an age recipient, or an OpenSSH key of Ed25519 or of \
                 RSA with at least 2048 bits",
            ));
        }
        self.age.extend(lines.into_iter().map(str::to_owned));
        Ok(())
    }
}

/// Returns the last of a certificate's keys that may encrypt, which is its newest.
fn encryption_key(certificate: &Certificate, at: DateTime<Utc>) -> Result<&Component> {
    let mut objection = "has no key for encryption that is strong enough".to_owned();
    for component in certificate.components.iter().rev() {
        if !component.can_encrypt || component.weakness.is_some() {
            continue;
        }
        match component.objection(at) {
            Some(reason) => objection = reason,
            None => return Ok(component),
        }
    }
    Err(Error::refused(format!(
        "the recipient's OpenPGP key {} {objection}",
        certificate.id.fingerprint()
    ))
    .hint("have `encrypt_to` name a current key"))
}

fn parse_age(line: &str) -> Option<Box<dyn age::Recipient>> {
    if let Ok(recipient) = line.parse::<age::x25519::Recipient>() {
        return Some(Box::new(recipient));
    }
    Some(Box::new(line.parse::<age::ssh::Recipient>().ok()?))
}
