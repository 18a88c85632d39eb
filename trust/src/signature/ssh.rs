//! OpenSSH keys, and signatures in the format of `ssh-keygen -Y sign`.

use std::path::Path;

use icelock_base::{Context, Error, Result, text};
use ssh_key::public::KeyData;
use ssh_key::{HashAlg, LineEnding, PrivateKey, SshSig};

use super::armour::tidied;
use super::content::Algorithm;
use super::{Content, Failure, Namespace, Proof, SignatureFault, weak_rsa};
use crate::PublicKey;

const BEGINNING: &[u8] = b"-----BEGIN SSH SIGNATURE";

pub(super) fn is_signature(file: &[u8]) -> bool {
    tidied(file).trim_ascii_start().starts_with(BEGINNING)
}

/// Verifies a signature against the key that it carries.
pub(super) fn verify(
    namespace: Namespace,
    content: &Content<'_>,
    signature: &[u8],
) -> Result<Proof, Failure> {
    let signature =
        SshSig::from_pem(tidied(signature).trim_ascii()).map_err(|_| SignatureFault::Malformed)?;
    if let Some(weakness) = weakness(signature.public_key()) {
        return Err(SignatureFault::Weak(weakness).into());
    }
    if signature.algorithm() == (ssh_key::Algorithm::Rsa { hash: None }) {
        return Err(SignatureFault::Weak("SHA-1".to_owned()).into());
    }
    let expected = namespace.as_str();
    if signature.namespace() != expected {
        let found = text::clipped(signature.namespace());
        return Err(SignatureFault::Namespace { found, expected }.into());
    }

    let hash = match signature.hash_alg() {
        HashAlg::Sha256 => content.hash(Algorithm::Sha256)?,
        _ => content.hash(Algorithm::Sha512)?,
    };
    ssh_key::PublicKey::from(signature.public_key().clone())
        .verify_prehash(expected, &hash, &signature)
        .map_err(|_| SignatureFault::Mismatch)?;
    Ok(Proof {
        key: PublicKey::of_ssh(signature.public_key()),
        signed_with: None,
        signed_at: None,
        hash: Some(hash),
    })
}

/// Names the key's algorithm if it is too weak.
pub(crate) fn weakness(key: &KeyData) -> Option<String> {
    match key {
        KeyData::Rsa(key) => weak_rsa(key.key_size()),
        KeyData::Dsa(_) => Some("DSA, with SHA-1".to_owned()),
        _ => None,
    }
}

/// Signs as `ssh-keygen -Y sign` does.
pub(crate) fn sign(key: &PrivateKey, namespace: Namespace, message: &[u8]) -> Result<String> {
    let signature = key
        .sign(namespace.as_str(), HashAlg::Sha512, message)
        .or_fault("cannot sign")?;
    signature
        .to_pem(LineEnding::LF)
        .or_fault("cannot encode the signature")
}

/// Signs as `ssh-keygen -Y sign` does, by wrapping the bare signature that `sign_bare` makes with
/// the private half of `key`.
pub(crate) fn sign_with(
    key: &KeyData,
    namespace: Namespace,
    message: &[u8],
    sign_bare: impl FnOnce(&[u8]) -> Result<ssh_key::Signature>,
) -> Result<String> {
    let namespace = namespace.as_str();
    let hash = HashAlg::Sha512;
    let signed_data = SshSig::signed_data(namespace, hash, message).or_fault("cannot sign")?;
    let failed = "cannot encode the signature";
    let signature =
        SshSig::new(key.clone(), namespace, hash, sign_bare(&signed_data)?).or_fault(failed)?;
    signature.to_pem(LineEnding::LF).or_fault(failed)
}

/// Reads a private key, which may still be under its passphrase.
pub(crate) fn read_private_key(path: &Path) -> Result<PrivateKey> {
    let pem = fs_err::read(path).or_invalid("cannot read the key")?;
    PrivateKey::from_openssh(pem.trim_ascii()).map_err(|cause| {
        Error::invalid(format!("{}: not an OpenSSH private key", path.display()))
            .hint(
                "give the private key that `icelock keygen` or `ssh-keygen` wrote, without .pub; \
                 `ssh-keygen -p -f KEY` converts one that is in PEM",
            )
            .caused_by(cause)
    })
}

/// Takes the passphrase off a key that was read from `path`. `passphrase` is called only if the key
/// has one.
pub(crate) fn unlock(
    key: PrivateKey,
    path: &Path,
    passphrase: impl FnOnce() -> Result<String>,
) -> Result<PrivateKey> {
    if !key.is_encrypted() {
        return Ok(key);
    }
    key.decrypt(passphrase()?).map_err(|cause| {
        Error::refused(format!("{}: wrong passphrase", path.display()))
            .hint("run the command again")
            .caused_by(cause)
    })
}
