//! Ed25519 keys, and signatures in the format of `ssh-keygen -Y sign`.

use std::fmt;
use std::io::Write;
use std::path::Path;

use ed25519_dalek::{Signer as _, SigningKey, VerifyingKey};
use fs_err::os::unix::fs::OpenOptionsExt;
use icelock_base::{Context, Error, Result, random_bytes, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use ssh_key::private::Ed25519Keypair;
use ssh_key::public::{Ed25519PublicKey, KeyData};
use ssh_key::{HashAlg, LineEnding, SshSig};

use crate::detached_signature::{self, DetachedSignature};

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

/// An Ed25519 public key, written as OpenSSH does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(into = "String", try_from = "String")]
pub struct PublicKey([u8; 32]);

impl PublicKey {
    /// Parses a public key as OpenSSH, minisign, signify or OpenSSL writes it.
    pub fn parse(line: &str) -> Result<Self> {
        let hint = "give the .pub file that `icelock keygen` or `ssh-keygen -t ed25519` wrote";
        if looks_like_private_key(line) {
            return Err(
                Error::invalid("this is a private key, where the public one belongs").hint(hint),
            );
        }

        let line = line.trim_start_matches('\u{feff}');
        if let Some(bytes) = detached_signature::parse_public_key(line) {
            return Ok(Self(bytes));
        }

        let key = ssh_key::PublicKey::from_openssh(line.trim())
            .or_invalid("not an Ed25519 public key of OpenSSH, minisign, signify or OpenSSL")
            .map_err(|error| error.hint(hint))?;
        Self::from_key_data(key.key_data()).ok_or_else(|| {
            Error::invalid(format!("the key is {}, not Ed25519", key.algorithm())).hint(hint)
        })
    }

    pub fn read(path: &Path) -> Result<Self> {
        let line = fs_err::read_to_string(path).or_invalid("cannot read the public key")?;
        Self::parse(&line).map_err(|error| error.at(path.display()))
    }

    /// Returns the fingerprint as `ssh-keygen -l` prints it.
    pub fn fingerprint(&self) -> String {
        self.to_ssh().fingerprint(HashAlg::Sha256).to_string()
    }

    pub fn bytes(&self) -> &[u8; 32] {
        &self.0
    }

    /// Verifies a bare RFC 8032 signature.
    pub fn verifies_raw(&self, message: &[u8], signature: &[u8]) -> bool {
        let Ok(signature) = ed25519_dalek::Signature::from_slice(signature) else {
            return false;
        };
        let Ok(key) = VerifyingKey::from_bytes(&self.0) else {
            return false;
        };
        key.verify_strict(message, &signature).is_ok()
    }

    /// Makes an OpenSSH signature, by wrapping the bare signature that `sign_raw` makes with the
    /// private half of this key.
    pub(crate) fn sign_with(
        self,
        namespace: Namespace,
        message: &[u8],
        sign_raw: impl FnOnce(&[u8]) -> Result<[u8; 64]>,
    ) -> Result<String> {
        let namespace = namespace.as_str();
        let hash = HashAlg::Sha512;
        let signed_data = SshSig::signed_data(namespace, hash, message).or_fault("cannot sign")?;
        let raw_signature = sign_raw(&signed_data)?;

        let failed = "cannot encode the signature";
        let signature =
            ssh_key::Signature::new(ssh_key::Algorithm::Ed25519, raw_signature).or_fault(failed)?;
        let envelope = SshSig::new(self.to_ssh().key_data().clone(), namespace, hash, signature)
            .or_fault(failed)?;
        envelope.to_pem(LineEnding::LF).or_fault(failed)
    }

    /// Returns `None` if the key is not an Ed25519 key.
    fn from_key_data(data: &KeyData) -> Option<Self> {
        data.ed25519().map(|key| Self(key.0))
    }

    fn to_ssh(self) -> ssh_key::PublicKey {
        Ed25519PublicKey(self.0).into()
    }
}

/// Recognises the PEM header of OpenSSH and OpenSSL, and the comment line of minisign and signify.
fn looks_like_private_key(text: &str) -> bool {
    text.contains("PRIVATE KEY")
        || text
            .lines()
            .next()
            .is_some_and(|first| first.ends_with("secret key"))
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.to_ssh().to_openssh().map_err(|_| fmt::Error)?;
        f.write_str(&line)
    }
}

impl TryFrom<String> for PublicKey {
    type Error = Error;

    fn try_from(line: String) -> Result<Self> {
        Self::parse(&line)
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
        let unusable = |problem: String| {
            Error::invalid(format!("{}: {problem}", path.display())).hint(
                "give the private key that `icelock keygen` or `ssh-keygen -t ed25519` \
                     wrote, without .pub",
            )
        };

        let pem = fs_err::read(path).or_invalid("cannot read the key")?;
        let mut ssh = ssh_key::PrivateKey::from_openssh(pem.trim_ascii())
            .map_err(|cause| unusable("not an OpenSSH private key".to_owned()).caused_by(cause))?;
        if ssh.is_encrypted() {
            ssh = ssh.decrypt(passphrase()?).map_err(|cause| {
                Error::refused(format!("{}: wrong passphrase", path.display()))
                    .hint("run the command again")
                    .caused_by(cause)
            })?;
        }

        let Some(pair) = ssh.key_data().ed25519() else {
            return Err(unusable(format!(
                "the key is {}, not Ed25519",
                ssh.algorithm()
            )));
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
        PublicKey(self.raw.verifying_key().to_bytes())
    }

    /// Signs as `ssh-keygen -Y sign` does. The same message always gives the same signature.
    pub fn sign(&self, namespace: Namespace, message: &[u8]) -> Result<String> {
        self.public()
            .sign_with(namespace, message, |data| Ok(self.sign_raw(data)))
    }

    /// Returns the public half of a private key that has a passphrase, which its file holds in the
    /// clear. Returns `None` for any other file.
    pub(crate) fn read_public_if_encrypted(path: &Path) -> Option<PublicKey> {
        let pem = fs_err::read(path).ok()?;
        let ssh = ssh_key::PrivateKey::from_openssh(pem.trim_ascii()).ok()?;
        if !ssh.is_encrypted() {
            return None;
        }
        PublicKey::from_key_data(ssh.public_key().key_data())
    }

    /// Makes a bare RFC 8032 signature.
    pub fn sign_raw(&self, message: &[u8]) -> [u8; 64] {
        self.raw.sign(message).to_bytes()
    }
}

/// Proof that the holder of [`Signed::key`] signed these bytes. Whether that key is trusted is the
/// caller's question.
#[derive(Debug)]
pub struct Signed {
    key: PublicKey,
    message: Vec<u8>,
}

/// The reason why a signature does not verify. Each message continues a sentence that begins with
/// the signature.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum SignatureFault {
    #[error("is cut short, or is not from ssh-keygen, minisign, signify or OpenSSL")]
    Malformed,
    #[error(
        "matches no known key: the key is not declared, or the signed file was changed after \
         signing"
    )]
    NoKnownKey,
    #[error("was made with a key of type {0}, not Ed25519")]
    Algorithm(String),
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
}

impl Signed {
    /// Verifies a manifest's signature. Besides an OpenSSH signature, it accepts one that was made
    /// with minisign, signify or OpenSSL by one of the `known` keys.
    pub fn verify_manifest(
        manifest: Vec<u8>,
        signature: &[u8],
        known: impl IntoIterator<Item = PublicKey>,
    ) -> Result<Self, SignatureFault> {
        let Some(detached) = DetachedSignature::parse(signature) else {
            return Self::verify(Namespace::Manifest, manifest, signature);
        };
        let key = detached
            .find_signer(&manifest, known)
            .ok_or(SignatureFault::NoKnownKey)?;
        Ok(Self {
            key,
            message: manifest,
        })
    }

    /// Verifies an OpenSSH signature against the key that it carries.
    pub fn verify(
        namespace: Namespace,
        message: Vec<u8>,
        signature: &[u8],
    ) -> Result<Self, SignatureFault> {
        let signature =
            SshSig::from_pem(signature.trim_ascii()).map_err(|_| SignatureFault::Malformed)?;
        let Some(key) = PublicKey::from_key_data(signature.public_key()) else {
            let algorithm = signature.public_key().algorithm();
            return Err(SignatureFault::Algorithm(text::clipped(algorithm.as_str())));
        };

        let expected = namespace.as_str();
        if signature.namespace() != expected {
            return Err(SignatureFault::Namespace {
                found: text::clipped(signature.namespace()),
                expected,
            });
        }

        key.to_ssh()
            .verify(expected, &message, &signature)
            .map_err(|_| SignatureFault::Mismatch)?;
        Ok(Self { key, message })
    }

    pub fn key(&self) -> &PublicKey {
        &self.key
    }

    pub fn message(&self) -> &[u8] {
        &self.message
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
