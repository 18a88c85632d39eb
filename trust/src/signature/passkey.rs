//! Signatures that a passkey makes in a browser.
//!
//! OpenSSH has a form for these (see its `PROTOCOL.u2f`), so a passkey is declared like any other
//! security key, and `ssh-keygen -Y verify` accepts what it signs. The `ssh-key` crate reads such
//! keys, but not such signatures.

use base64::Engine;
use base64::engine::general_purpose::{STANDARD as BASE64, URL_SAFE_NO_PAD as BASE64_URL};
use icelock_base::{Context, Error, Result};
use p256::ecdsa::signature::Verifier;
use p256::pkcs8::DecodePublicKey;
use sha2::{Digest, Sha256};
use ssh_key::public::{KeyData, SkEcdsaSha2NistP256};
use ssh_key::{HashAlg, SshSig};

use super::{Namespace, Proof, SignatureFault};
use crate::{Person, PublicKey};

const ALGORITHM: &str = "webauthn-sk-ecdsa-sha2-nistp256@openssh.com";
const ARMOUR_BEGIN: &str = "-----BEGIN SSH SIGNATURE-----\n";
const ARMOUR_END: &str = "-----END SSH SIGNATURE-----\n";
const ARMOUR_WIDTH: usize = 70;
/// The magic bytes of an OpenSSH signature, and its version.
const PREAMBLE: &[u8] = b"SSHSIG\0\0\0\x01";
const HASH: HashAlg = HashAlg::Sha512;

/// The flags by which an authenticator says that its owner was present, and gave a PIN or a
/// fingerprint.
const PRESENT_AND_VERIFIED: u8 = 0b101;

/// What a browser returns from `navigator.credentials.get`.
pub struct Assertion {
    pub authenticator_data: Vec<u8>,
    pub client_data: Vec<u8>,
    /// The ECDSA signature, in DER.
    pub signature: Vec<u8>,
}

/// The parts of a passkey's signature, as OpenSSH keeps them.
pub(super) struct Signature {
    key: SkEcdsaSha2NistP256,
    namespace: String,
    ecdsa: p256::ecdsa::Signature,
    flags: u8,
    counter: u32,
    origin: String,
    client_data: Vec<u8>,
    extensions: Vec<u8>,
}

/// Returns whether a passkey made this signature.
pub fn is_signature(signature: &str) -> bool {
    Signature::from_armour(signature.as_bytes()).is_some()
}

/// Returns the line of a `.pub` file for a new passkey. `key` is what the browser gave, in DER, and
/// `host` is the console's host name.
pub fn public_key_line(key: &[u8], host: &str, owner: &str) -> Result<String> {
    let unreadable = "the browser did not make a P-256 key";
    let key = p256::ecdsa::VerifyingKey::from_public_key_der(key).or_invalid(unreadable)?;
    let key = SkEcdsaSha2NistP256::new(key.to_sec1_point(false), host);
    ssh_key::PublicKey::new(
        KeyData::SkEcdsaSha2NistP256(key),
        format!("passkey of {owner}"),
    )
    .to_openssh()
    .or_fault("cannot encode the key")
}

/// Returns the bytes that the browser must be given as the challenge, for a passkey to sign a
/// statement.
pub fn challenge(namespace: Namespace, statement: &[u8]) -> Result<Vec<u8>> {
    SshSig::signed_data(namespace.as_str(), HASH, statement).or_fault("cannot encode the statement")
}

/// Returns whether a person has a passkey for the console at this host.
pub fn is_held_by(person: &Person, host: &str) -> bool {
    passkeys_of(person, host).next().is_some()
}

impl Assertion {
    /// Returns the assertion as an OpenSSH signature. Fails unless one of the person's passkeys for
    /// `host` made it, over this statement, on a page at `origin`.
    pub fn to_signature(
        &self,
        person: &Person,
        host: &str,
        origin: &str,
        namespace: Namespace,
        statement: &str,
    ) -> Result<String> {
        for key in passkeys_of(person, host) {
            if let Some(signature) = self.signed_by(key, origin, namespace)
                && signature.verify(namespace, statement.as_bytes()).is_ok()
            {
                return signature
                    .to_armour()
                    .or_fault("cannot encode the signature");
            }
        }
        Err(Error::refused(format!(
            "that is not a signature of this statement by a passkey that is declared for {}",
            person.name
        ))
        .hint("sign again with the passkey that the administrator has declared for you"))
    }

    fn signed_by(
        &self,
        key: SkEcdsaSha2NistP256,
        origin: &str,
        namespace: Namespace,
    ) -> Option<Signature> {
        // The data begins with the hash of the host, which the key's own record supplies again.
        let (flags, rest) = self.authenticator_data.get(32..)?.split_first()?;
        let (counter, extensions) = rest.split_first_chunk()?;

        Some(Signature {
            key,
            namespace: namespace.as_str().to_owned(),
            ecdsa: p256::ecdsa::Signature::from_der(&self.signature).ok()?,
            flags: *flags,
            counter: u32::from_be_bytes(*counter),
            origin: origin.to_owned(),
            client_data: self.client_data.clone(),
            extensions: extensions.to_vec(),
        })
    }
}

impl Signature {
    /// Returns `None` for anything but a well-formed signature of a passkey.
    pub(super) fn from_armour(armour: &[u8]) -> Option<Self> {
        let lines = str::from_utf8(armour)
            .ok()?
            .strip_prefix(ARMOUR_BEGIN)?
            .strip_suffix(ARMOUR_END)?;
        let blob = BASE64.decode(lines.replace('\n', "")).ok()?;

        let outer = &mut blob.strip_prefix(PREAMBLE)?;
        let key = ssh_key::PublicKey::from_bytes(read_string(outer)?).ok()?;
        let namespace = String::from_utf8(read_string(outer)?.to_vec()).ok()?;
        let _reserved = read_string(outer)?;
        let hash = read_string(outer)?;

        let inner = &mut read_string(outer)?;
        if read_string(inner)? != ALGORITHM.as_bytes() || hash != HASH.as_str().as_bytes() {
            return None;
        }
        let numbers = &mut read_string(inner)?;
        Some(Self {
            key: key.key_data().sk_ecdsa_p256()?.clone(),
            namespace,
            ecdsa: p256::ecdsa::Signature::from_scalars(
                read_scalar(numbers)?,
                read_scalar(numbers)?,
            )
            .ok()?,
            flags: *inner.split_off_first()?,
            counter: read_number(inner)?,
            origin: String::from_utf8(read_string(inner)?.to_vec()).ok()?,
            client_data: read_string(inner)?.to_vec(),
            extensions: read_string(inner)?.to_vec(),
        })
    }

    fn to_armour(&self) -> ssh_key::Result<String> {
        let (r, s) = self.ecdsa.split_bytes();
        let inner = [
            string(ALGORITHM.as_bytes()),
            string(&[scalar(&r), scalar(&s)].concat()),
            vec![self.flags],
            self.counter.to_be_bytes().to_vec(),
            string(self.origin.as_bytes()),
            string(&self.client_data),
            string(&self.extensions),
        ];
        let key = ssh_key::PublicKey::from(KeyData::SkEcdsaSha2NistP256(self.key.clone()));
        let blob = [
            PREAMBLE.to_vec(),
            string(&key.to_bytes()?),
            string(self.namespace.as_bytes()),
            string(b""),
            string(HASH.as_str().as_bytes()),
            string(&inner.concat()),
        ];

        let mut armour = ARMOUR_BEGIN.to_owned();
        for line in BASE64.encode(blob.concat()).as_bytes().chunks(ARMOUR_WIDTH) {
            armour += &String::from_utf8_lossy(line);
            armour.push('\n');
        }
        Ok(armour + ARMOUR_END)
    }

    /// Verifies the signature against the key that it carries.
    pub(super) fn verify(
        &self,
        namespace: Namespace,
        message: &[u8],
    ) -> Result<Proof, SignatureFault> {
        // A page cannot show which bytes a passkey is asked to sign, so a passkey signs only what
        // the console has a form for.
        let is_allowed = matches!(namespace, Namespace::Decision | Namespace::Waiver);
        if !is_allowed || self.namespace != namespace.as_str() {
            return Err(SignatureFault::Namespace {
                found: icelock_base::text::clipped(&self.namespace),
                expected: namespace.as_str(),
            });
        }

        // WebAuthn fixes how the client's data begins, so that no JSON needs to be parsed.
        let challenge = BASE64_URL
            .encode(challenge(namespace, message).map_err(|_| SignatureFault::Malformed)?);
        let beginning = format!(
            r#"{{"type":"webauthn.get","challenge":"{challenge}","origin":"{}""#,
            self.origin
        );
        let is_for_message =
            self.client_data.starts_with(beginning.as_bytes()) && !self.origin.contains('"');
        if !is_for_message
            || self.flags & PRESENT_AND_VERIFIED != PRESENT_AND_VERIFIED
            || !self.is_by_its_key()
        {
            return Err(SignatureFault::Mismatch);
        }
        Ok(Proof {
            key: PublicKey::of_ssh(&KeyData::SkEcdsaSha2NistP256(self.key.clone())),
            signed_with: None,
            signed_at: None,
            hash: None,
        })
    }

    fn is_by_its_key(&self) -> bool {
        let mut signed = Sha256::digest(self.key.application()).to_vec();
        signed.push(self.flags);
        signed.extend(self.counter.to_be_bytes());
        signed.extend(&self.extensions);
        signed.extend(Sha256::digest(&self.client_data));

        let key = p256::ecdsa::VerifyingKey::from_sec1_bytes(self.key.ec_point().as_bytes());
        key.is_ok_and(|key| key.verify(&signed, &self.ecdsa).is_ok())
    }
}

/// Reads one of SSH's multiple precision integers as the 32 bytes that P-256 takes.
fn read_scalar(reader: &mut &[u8]) -> Option<[u8; 32]> {
    let signed = read_string(reader)?;
    let digits = signed.strip_prefix(&[0]).unwrap_or(signed);
    let mut bytes = [0; 32];
    bytes[32_usize.checked_sub(digits.len())?..].copy_from_slice(digits);
    Some(bytes)
}

/// Such an integer has no leading zero, except to keep its first bit from being taken for a sign.
fn scalar(bytes: &[u8]) -> Vec<u8> {
    let mut digits = Vec::from_iter(bytes.iter().copied().skip_while(|byte| *byte == 0));
    if digits.first().is_some_and(|first| *first >= 0x80) {
        digits.insert(0, 0);
    }
    string(&digits)
}

/// Returns bytes as SSH writes a string, which is after its length.
fn string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn read_string<'a>(reader: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = read_number(reader)?;
    reader.split_off(..length as usize)
}

fn read_number(reader: &mut &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(reader.split_off(..4)?.try_into().ok()?))
}

fn passkeys_of(person: &Person, host: &str) -> impl Iterator<Item = SkEcdsaSha2NistP256> {
    let keys = person.verifying_keys.iter().filter_map(|key| {
        let line = String::from_utf8_lossy(key.file());
        let key =
            ssh_key::PublicKey::from_openssh(line.trim_start_matches('\u{feff}').trim()).ok()?;
        key.key_data().sk_ecdsa_p256().cloned()
    });
    keys.filter(move |key| key.application() == host)
}
