//! The names by which a site knows keys, and the Ed25519 private keys that icelock makes itself.

use std::fmt;
use std::io::Write;
use std::path::Path;

use ed25519_dalek::{Signer as _, SigningKey};
use fs_err::os::unix::fs::OpenOptionsExt;
use icelock_base::{Context, Digest, Error, Result, random_bytes};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use ssh_key::private::Ed25519Keypair;
use ssh_key::public::{Ed25519PublicKey, KeyData};
use ssh_key::{Fingerprint, HashAlg, LineEnding};

use crate::signature::ssh;
use crate::{Namespace, VerifyingKey};

/// A public key. An Ed25519 key is written as OpenSSH writes it. Any other key is written as `ssh`,
/// `openpgp` or `x509`, followed by its fingerprint.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(into = "String", try_from = "String")]
pub struct PublicKey(pub(crate) KeyId);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyId {
    /// The key itself.
    Ed25519([u8; 32]),
    /// The SHA-256 fingerprint of any other OpenSSH key, whose signatures carry the key itself.
    Ssh([u8; 32]),
    /// The fingerprint of an OpenPGP primary key of version 4.
    OpenPgp4([u8; 20]),
    /// The fingerprint of an OpenPGP primary key of version 6.
    OpenPgp6([u8; 32]),
    /// The digest of an X.509 certificate, or of a CA's certificates together with a subject.
    X509(Digest),
}

impl PublicKey {
    /// Reads a file that holds a public key of any kind.
    pub fn read(path: &Path) -> Result<Self> {
        Ok(VerifyingKey::read(path, None)?.public())
    }

    /// Returns the fingerprint as `ssh-keygen -l` or `gpg --fingerprint` prints it.
    pub fn fingerprint(&self) -> String {
        match self.0 {
            KeyId::Ed25519(bytes) => ed25519_data(bytes).fingerprint(HashAlg::Sha256).to_string(),
            KeyId::Ssh(hash) => Fingerprint::Sha256(hash).to_string(),
            KeyId::OpenPgp4(_) | KeyId::OpenPgp6(_) => hex::encode_upper(self.bytes()),
            KeyId::X509(digest) => format!("X509:{}", digest.hex()),
        }
    }

    /// Returns the bytes of an Ed25519 key, or the fingerprint of any other.
    pub fn bytes(&self) -> &[u8] {
        match &self.0 {
            KeyId::Ed25519(bytes) | KeyId::Ssh(bytes) | KeyId::OpenPgp6(bytes) => bytes,
            KeyId::OpenPgp4(bytes) => bytes,
            KeyId::X509(digest) => digest.bytes(),
        }
    }

    pub fn is_ed25519(&self) -> bool {
        matches!(self.0, KeyId::Ed25519(_))
    }

    /// Returns whether this is an OpenSSH key. Only such a key can sign in and sign decisions; the
    /// others sign only deliveries.
    pub fn is_ssh(&self) -> bool {
        matches!(self.0, KeyId::Ed25519(_) | KeyId::Ssh(_))
    }

    /// Returns whether this is an OpenPGP or X.509 key, which verifies nothing without its file.
    pub fn needs_its_file(&self) -> bool {
        !self.is_ssh()
    }

    /// Verifies a bare RFC 8032 signature.
    pub fn verifies_raw(&self, message: &[u8], signature: &[u8]) -> bool {
        let Ok(signature) = ed25519_dalek::Signature::from_slice(signature) else {
            return false;
        };
        self.to_ed25519()
            .is_some_and(|key| key.verify_strict(message, &signature).is_ok())
    }

    pub(crate) fn to_ed25519(self) -> Option<ed25519_dalek::VerifyingKey> {
        let KeyId::Ed25519(bytes) = self.0 else {
            return None;
        };
        ed25519_dalek::VerifyingKey::from_bytes(&bytes).ok()
    }

    pub(crate) fn of_ssh(data: &KeyData) -> Self {
        if let Some(key) = data.ed25519() {
            return Self(KeyId::Ed25519(key.0));
        }
        let fingerprint = data.fingerprint(HashAlg::Sha256);
        Self(KeyId::Ssh(fingerprint.sha256().unwrap_or_default()))
    }

    /// Parses the form that `Display` writes.
    fn from_stored(text: &str) -> Option<Self> {
        let id = match text.split_once(' ')? {
            ("ssh", fingerprint) => KeyId::Ssh(fingerprint.parse::<Fingerprint>().ok()?.sha256()?),
            ("openpgp", fingerprint) => KeyId::of_openpgp(&hex::decode(fingerprint).ok()?)?,
            ("x509", digest) => KeyId::X509(Digest::from_hex(digest)?),
            _ => Self::of_ssh(ssh_key::PublicKey::from_openssh(text).ok()?.key_data()).0,
        };
        Some(Self(id))
    }
}

impl KeyId {
    pub(crate) fn of_openpgp(fingerprint: &[u8]) -> Option<Self> {
        if let Ok(short) = fingerprint.try_into() {
            return Some(Self::OpenPgp4(short));
        }
        Some(Self::OpenPgp6(fingerprint.try_into().ok()?))
    }
}

fn ed25519_data(bytes: [u8; 32]) -> KeyData {
    KeyData::Ed25519(Ed25519PublicKey(bytes))
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            KeyId::Ed25519(bytes) => {
                let key = ssh_key::PublicKey::from(ed25519_data(bytes));
                f.write_str(&key.to_openssh().map_err(|_| fmt::Error)?)
            }
            KeyId::Ssh(_) => write!(f, "ssh {}", self.fingerprint()),
            KeyId::OpenPgp4(_) | KeyId::OpenPgp6(_) => write!(f, "openpgp {}", self.fingerprint()),
            KeyId::X509(digest) => write!(f, "x509 {}", digest.hex()),
        }
    }
}

impl TryFrom<String> for PublicKey {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        Self::from_stored(&text).ok_or_else(|| Error::invalid("not a public key"))
    }
}

impl From<PublicKey> for String {
    fn from(key: PublicKey) -> Self {
        key.to_string()
    }
}

/// An Ed25519 private key.
pub struct SecretKey {
    /// The key in the form in which it is stored.
    ssh: ssh_key::PrivateKey,
    /// The same key in the form that signs.
    raw: SigningKey,
}

impl SecretKey {
    pub fn generate() -> Result<Self> {
        let seed = random_bytes()?;
        Ok(Self {
            ssh: Ed25519Keypair::from_seed(&seed).into(),
            raw: SigningKey::from_bytes(&seed),
        })
    }

    /// Reads an OpenSSH private key. `passphrase` is called only if the key has one.
    pub fn read(path: &Path, passphrase: impl FnOnce() -> Result<String>) -> Result<Self> {
        let ssh = ssh::unlock(ssh::read_private_key(path)?, path, passphrase)?;
        let Some(pair) = ssh.key_data().ed25519() else {
            let problem = format!("the key is {}, and this needs Ed25519", ssh.algorithm());
            return Err(Error::invalid(problem)
                .at(path.display())
                .hint("give a key that `icelock keygen` or `ssh-keygen -t ed25519` wrote"));
        };
        let raw = SigningKey::from_bytes(&pair.private.to_bytes());
        Ok(Self { ssh, raw })
    }

    /// Writes the key to a new file that only its owner can read. Fails if the file exists.
    pub fn write(&self, path: &Path, passphrase: Option<&str>) -> Result<()> {
        let key = match passphrase {
            Some(passphrase) => self
                .ssh
                .encrypt(&mut getrandom::SysRng, passphrase)
                .or_fault("cannot encrypt the key")?,
            None => self.ssh.clone(),
        };
        let pem = key
            .to_openssh(LineEnding::LF)
            .or_fault("cannot encode the key")?;

        let mut file = fs_err::OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)?;
        file.write_all(pem.as_bytes())?;
        file.sync_all()?;
        Ok(())
    }

    /// Encodes the key in OpenSSH's format, without a passphrase.
    pub(crate) fn to_openssh(&self) -> Result<impl std::ops::Deref<Target = String>> {
        self.ssh
            .to_openssh(LineEnding::LF)
            .or_fault("cannot encode the key")
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(KeyId::Ed25519(self.raw.verifying_key().to_bytes()))
    }

    /// Signs as `ssh-keygen -Y sign` does. The same message always gives the same signature.
    pub fn sign(&self, namespace: Namespace, message: &[u8]) -> Result<String> {
        ssh::sign(&self.ssh, namespace, message)
    }

    /// Makes a bare RFC 8032 signature.
    pub fn sign_raw(&self, message: &[u8]) -> [u8; 64] {
        self.raw.sign(message).to_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{SignatureFault, Signed};

    #[test]
    fn a_signature_holds_for_one_message_and_one_purpose() {
        let key = SecretKey::generate().unwrap();
        let signature = key.sign(Namespace::Manifest, b"text").unwrap();
        let verify = |namespace, message: &[u8]| {
            Signed::verify(namespace, message.to_vec(), signature.as_bytes())
        };
        assert_eq!(
            verify(Namespace::Manifest, b"text").unwrap().key(),
            &key.public()
        );
        assert_eq!(
            verify(Namespace::Manifest, b"texT").unwrap_err(),
            SignatureFault::Mismatch
        );
        assert!(matches!(
            verify(Namespace::Decision, b"text"),
            Err(SignatureFault::Namespace { .. })
        ));
        let through_windows = signature.replace('\n', "\r\n");
        assert!(
            Signed::verify(
                Namespace::Manifest,
                b"text".to_vec(),
                through_windows.as_bytes()
            )
            .is_ok()
        );
    }

    #[test]
    fn a_key_with_a_passphrase_opens_only_with_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let key = SecretKey::generate().unwrap();
        key.write(&path, Some("open")).unwrap();
        assert_eq!(
            SecretKey::read(&path, || Ok("open".into()))
                .unwrap()
                .public(),
            key.public()
        );
        assert!(SecretKey::read(&path, || Ok("shut".into())).is_err());
    }
}
