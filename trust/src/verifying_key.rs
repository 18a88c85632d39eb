//! A declared key, with all that is needed to verify its signatures.

use std::path::Path;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use icelock_base::{Context, Error, Result};

use crate::PublicKey;
use crate::key::KeyId;
use crate::signature::{ed25519, openpgp, ssh, x509};

const KINDS: &str = "give an OpenSSH .pub file, an OpenPGP public key, an X.509 certificate, or the public \
     key of minisign, signify or OpenSSL, and not as UTF-16; `ssh-keygen -i` and `openssl \
     pkcs7 -print_certs` convert other forms";

/// A public key of any kind, as its file has it.
#[derive(Debug, Clone)]
pub struct VerifyingKey {
    kind: Kind,
    file: Arc<[u8]>,
    subject: Option<String>,
}

#[derive(Debug, Clone)]
enum Kind {
    /// An Ed25519 key, or an OpenSSH key, whose signatures carry it.
    Plain(PublicKey),
    OpenPgp(openpgp::Certificate),
    X509(Box<x509::Signer>),
}

impl VerifyingKey {
    /// Parses a key's file. With a `subject`, the file has the certificates of a CA, and the key is
    /// that of any certificate which the CA has issued to that subject.
    pub fn parse(file: &[u8], subject: Option<&str>) -> Result<Self> {
        let key = Self {
            kind: Kind::parse(file, subject)?,
            file: file.into(),
            subject: subject.map(str::to_owned),
        };
        if subject.is_some() && !key.x509().is_some_and(x509::Signer::is_authority) {
            return Err(
                Error::invalid("`subject` is only for the certificate of a CA").hint("remove it"),
            );
        }
        Ok(key)
    }

    pub fn read(path: &Path, subject: Option<&str>) -> Result<Self> {
        let file = fs_err::read(path).or_invalid("cannot read the public key")?;
        Self::parse(&file, subject).map_err(|error| error.at(path.display()))
    }

    /// Adds a file of certificate revocation lists.
    pub fn add_crl(&mut self, file: &[u8]) -> Result<()> {
        match &mut self.kind {
            Kind::X509(signer) => signer.add_crl(file, &self.file),
            Kind::Plain(_) | Kind::OpenPgp(_) => {
                Err(Error::invalid("`crl` is only for an X.509 certificate").hint("remove it"))
            }
        }
    }

    pub fn public(&self) -> PublicKey {
        match &self.kind {
            Kind::Plain(key) => *key,
            Kind::OpenPgp(certificate) => certificate.id,
            Kind::X509(signer) => signer.id,
        }
    }

    pub fn file(&self) -> &[u8] {
        &self.file
    }

    pub fn subject(&self) -> Option<&str> {
        self.subject.as_deref()
    }

    /// Returns whether the subkey or the certificate that made a signature no longer counts. A
    /// subkey that has left the key's file counts as revoked.
    pub fn has_revoked(&self, signed_with: &str) -> bool {
        match &self.kind {
            Kind::Plain(_) => false,
            Kind::OpenPgp(certificate) => !certificate
                .components
                .iter()
                .any(|component| component.fingerprint == signed_with && !component.is_revoked),
            Kind::X509(signer) => signer.revocations.revokes_any(signed_with),
        }
    }

    /// Returns the time at which the first of the key's CRLs is out of date.
    pub fn crl_due_at(&self) -> Option<DateTime<Utc>> {
        self.x509()?.revocations.next_update()
    }

    /// Takes back whatever this version of a key's files allows and `old` did not, and describes
    /// each such thing.
    pub fn narrow_to(&mut self, old: &Self) -> Vec<String> {
        match (&mut self.kind, &old.kind) {
            (Kind::OpenPgp(new), Kind::OpenPgp(old)) => new.narrow_to(old),
            (Kind::X509(new), Kind::X509(old)) => new.revocations.narrow_to(&old.revocations),
            _ => Vec::new(),
        }
    }

    pub(crate) fn openpgp(&self) -> Option<&openpgp::Certificate> {
        match &self.kind {
            Kind::OpenPgp(certificate) => Some(certificate),
            Kind::Plain(_) | Kind::X509(_) => None,
        }
    }

    pub(crate) fn x509(&self) -> Option<&x509::Signer> {
        match &self.kind {
            Kind::X509(signer) => Some(signer),
            Kind::Plain(_) | Kind::OpenPgp(_) => None,
        }
    }
}

/// An Ed25519 or OpenSSH key needs no file. Any other key verifies nothing without its own.
impl From<PublicKey> for VerifyingKey {
    fn from(key: PublicKey) -> Self {
        Self {
            kind: Kind::Plain(key),
            file: Arc::default(),
            subject: None,
        }
    }
}

impl Kind {
    fn parse(file: &[u8], subject: Option<&str>) -> Result<Self> {
        let text = String::from_utf8_lossy(file);
        let text = text.trim_start_matches('\u{feff}');
        if looks_like_private_key(file, text) {
            return Err(
                Error::invalid("this is a private key, where the public one belongs").hint(KINDS),
            );
        }
        if let Some(bytes) = ed25519::parse_public_key(text) {
            return Ok(Self::Plain(PublicKey(KeyId::Ed25519(bytes))));
        }
        if openpgp::looks_like_key(file) {
            return Ok(Self::OpenPgp(openpgp::Certificate::parse(file)?));
        }
        if let Some(signer) = x509::Signer::parse(file, subject)? {
            return Ok(Self::X509(signer.into()));
        }
        let key = ssh_key::PublicKey::from_openssh(text.trim()).map_err(|cause| {
            Error::invalid("not a public key")
                .hint(KINDS)
                .caused_by(cause)
        })?;
        if let Some(weakness) = ssh::weakness(key.key_data()) {
            let problem = format!("the key is {weakness}, which is too weak to be accepted");
            return Err(Error::invalid(problem).hint("make another with `ssh-keygen -t ed25519`"));
        }
        Ok(Self::Plain(PublicKey::of_ssh(key.key_data())))
    }
}

/// Recognises the header of PEM and of OpenPGP's armour, OpenPGP's packet of a secret key, and the
/// comment line of minisign and signify.
fn looks_like_private_key(file: &[u8], text: &str) -> bool {
    text.contains("PRIVATE KEY")
        || matches!(file.first(), Some(0x94..=0x96 | 0xc5))
        || text
            .lines()
            .next()
            .is_some_and(|first| first.ends_with("secret key"))
}
