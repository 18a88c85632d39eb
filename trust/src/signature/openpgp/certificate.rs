//! An OpenPGP public key: what its primary key and each subkey may do, and until when.

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result, text};
use pgp::composed::{Deserializable, SignedPublicKey, SignedPublicSubKey};
use pgp::crypto::hash::HashAlgorithm;
use pgp::packet::{self, Packet, PacketParser, Signature, SignatureType};
use pgp::types::{KeyDetails, PublicParams, SignatureBytes, Tag, VerifyingKey};

use super::weak_hash;
use crate::PublicKey;
use crate::key::KeyId;
use crate::signature::armour::tidied;
use crate::signature::{time_of, weak_rsa};

const ARMOUR: &[u8] = b"-----BEGIN PGP ";
const HOW_TO_EXPORT: &str = "write one key with `gpg --armor --export FINGERPRINT`";

/// A primary key with its subkeys.
#[derive(Debug, Clone)]
pub struct Certificate {
    pub id: PublicKey,
    /// The primary key, and then each subkey that it has bound to itself.
    pub components: Vec<Component>,
}

/// A primary key or a subkey. A subkey ends no later than its primary key, and is revoked with it.
#[derive(Debug, Clone)]
pub struct Component {
    pub key: ComponentKey,
    pub fingerprint: String,
    pub can_sign: bool,
    pub can_encrypt: bool,
    pub expires_at: Option<DateTime<Utc>>,
    pub is_revoked: bool,
    /// The name of the algorithm that makes the key too weak to use, if one does.
    pub weakness: Option<String>,
}

#[derive(Debug, Clone)]
pub enum ComponentKey {
    Primary(packet::PublicKey),
    Subkey(packet::PublicSubkey),
}

/// Returns whether a file begins as an OpenPGP public key does, with or without armour.
pub fn looks_like_key(file: &[u8]) -> bool {
    matches!(file.first(), Some(0x98..=0x9a | 0xc6)) || memchr::memmem::find(file, ARMOUR).is_some()
}

impl Certificate {
    /// Parses a key. One that has expired or was revoked is no error, since it can still be named.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let key = parse_only_key(file)?;
        let Some(id) = KeyId::of_openpgp(key.fingerprint().as_bytes()) else {
            return Err(Error::invalid("this OpenPGP key has an obsolete version")
                .hint("have a new one made"));
        };
        let mut primary = Component::of_primary(&key)?;
        primary.is_revoked |= has_loose_revocation(file, &key);
        if let Some(weakness) = &primary.weakness {
            let problem = format!("the key uses {weakness}, which is too weak to be accepted");
            return Err(Error::invalid(problem).hint(
                "have a new key made; one that only has a self-signature in SHA-1 is mended by \
                 setting its expiry again with a current GnuPG",
            ));
        }

        let mut components = vec![primary.clone()];
        for subkey in &key.public_subkeys {
            components.extend(Component::of_subkey(subkey, &key.primary_key, &primary));
        }
        Ok(Self {
            id: PublicKey(id),
            components,
        })
    }

    /// Returns the key that a signature names as its maker.
    pub(super) fn issuer_of(&self, signature: &Signature) -> Option<&Component> {
        self.components.iter().find(|component| {
            let key = component.verifier();
            signature.issuer_fingerprint().contains(&&key.fingerprint())
                || signature.issuer_key_id().contains(&&key.legacy_key_id())
        })
    }

    /// Takes back whatever this version of the key allows and `old` did not, and describes each
    /// such thing.
    pub fn narrow_to(&mut self, old: &Self) -> Vec<String> {
        let mut widenings = Vec::new();
        for new in &mut self.components {
            let same = old
                .components
                .iter()
                .find(|old| old.fingerprint == new.fingerprint);
            let name = new.name();
            let Some(old) = same.filter(|old| old.can_sign && old.weakness.is_none()) else {
                if new.can_sign && new.weakness.is_none() {
                    widenings.push(format!("{name} may sign"));
                    new.can_sign = false;
                }
                continue;
            };
            if old.is_revoked && !new.is_revoked {
                widenings.push(format!("{name} is no longer revoked"));
                new.is_revoked = true;
            }
            if earliest(new.expires_at, old.expires_at) != new.expires_at {
                widenings.push(format!("{name} expires later"));
                new.expires_at = old.expires_at;
            }
        }
        widenings
    }
}

impl Component {
    fn of_primary(key: &SignedPublicKey) -> Result<Self> {
        let primary = &key.primary_key;
        let mut certifications = Vec::new();
        for user in &key.details.users {
            certifications.extend(user.signatures.iter().filter(|signature| {
                signature.typ() != Some(SignatureType::CertRevocation)
                    && signature
                        .verify_certification(primary, Tag::UserId, &user.id)
                        .is_ok()
            }));
        }
        // A direct signature that only names a revoker says nothing about uses or expiry.
        certifications.extend(key.details.direct_signatures.iter().filter(|signature| {
            signature.key_flags().certify() && signature.verify_key(primary).is_ok()
        }));
        let Some(binding) = newest(certifications) else {
            return Err(
                Error::invalid("this OpenPGP key has no valid self-signature").hint(HOW_TO_EXPORT),
            );
        };
        let mut revocations = key.details.revocation_signatures.iter();
        let is_revoked = revocations.any(|revocation| revocation.verify_key(primary).is_ok());
        Ok(Self::new(
            ComponentKey::Primary(primary.clone()),
            primary,
            binding,
            is_revoked,
        ))
    }

    /// Returns `None` unless the primary key has bound the subkey to itself.
    fn of_subkey(
        subkey: &SignedPublicSubKey,
        primary_key: &packet::PublicKey,
        primary: &Self,
    ) -> Option<Self> {
        let key = &subkey.key;
        let (revocations, bindings): (Vec<_>, Vec<_>) = subkey
            .signatures
            .iter()
            .filter(|signature| signature.verify_subkey_binding(primary_key, key).is_ok())
            .partition(|signature| signature.typ() == Some(SignatureType::SubkeyRevocation));
        let binding = newest(bindings)?;
        let is_revoked = primary.is_revoked || !revocations.is_empty();
        let mut component = Self::new(ComponentKey::Subkey(key.clone()), key, binding, is_revoked);
        component.expires_at = earliest(component.expires_at, primary.expires_at);

        // Without the subkey's own consent, anyone could claim its signatures for their key.
        let consent = binding.embedded_signature();
        component.can_sign &= consent
            .is_some_and(|consent| consent.verify_primary_key_binding(key, primary_key).is_ok());
        Some(component)
    }

    fn new(
        key: ComponentKey,
        details: &impl KeyDetails,
        binding: &Signature,
        is_revoked: bool,
    ) -> Self {
        let flags = binding.key_flags();
        let created = u64::from(details.created_at().as_secs());
        let lifetime = binding
            .key_expiration_time()
            .and_then(|time| time.as_secs());
        let weak_binding = weak_hash(binding).map(|name| format!("{name} in its self-signature"));
        Self {
            key,
            fingerprint: hex::encode_upper(details.fingerprint().as_bytes()),
            can_sign: flags.sign(),
            can_encrypt: flags.encrypt_comms() || flags.encrypt_storage(),
            expires_at: lifetime.map(|seconds| time_of(created + u64::from(seconds))),
            is_revoked,
            weakness: weak_algorithm(details.public_params()).or(weak_binding),
        }
    }

    pub fn name(&self) -> String {
        match self.key {
            ComponentKey::Primary(_) => format!("the OpenPGP key {}", self.fingerprint),
            ComponentKey::Subkey(_) => format!("the OpenPGP subkey {}", self.fingerprint),
        }
    }

    /// Returns the reason why the key cannot be used at the time `at`, if there is one. The reason
    /// continues a sentence that begins with the key.
    pub fn objection(&self, at: DateTime<Utc>) -> Option<String> {
        if self.is_revoked {
            return Some("was revoked".to_owned());
        }
        let end = self.expires_at.filter(|end| *end <= at)?;
        Some(format!("expired at {}", text::time(end)))
    }

    pub(super) fn objection_to_signing(&self, at: DateTime<Utc>) -> Option<String> {
        if !self.can_sign {
            return Some("is not approved for signing".to_owned());
        }
        self.objection(at)
    }

    pub(super) fn verifies(
        &self,
        algorithm: HashAlgorithm,
        hash: &[u8],
        signature: &SignatureBytes,
    ) -> bool {
        self.verifier().verify(algorithm, hash, signature).is_ok()
    }

    fn verifier(&self) -> &dyn VerifyingKey {
        match &self.key {
            ComponentKey::Primary(key) => key,
            ComponentKey::Subkey(key) => key,
        }
    }
}

/// Fails unless the file holds exactly one key. Whatever followed the first would be ignored, and
/// it may be a revocation.
fn parse_only_key(file: &[u8]) -> Result<SignedPublicKey> {
    let file = &*tidied(file);
    let several = || {
        Error::invalid("the file holds several OpenPGP keys or blocks").hint(format!(
            "give each key an entry of its own, and import a revocation into GnuPG first; \
             {HOW_TO_EXPORT}"
        ))
    };
    let unreadable = || Error::invalid("this OpenPGP key cannot be read").hint(HOW_TO_EXPORT);
    if memchr::memmem::find_iter(file, ARMOUR).count() > 1 {
        return Err(several());
    }
    let (mut keys, _) =
        SignedPublicKey::from_reader_many(file).map_err(|cause| unreadable().caused_by(cause))?;
    let key = keys.next().ok_or_else(unreadable)?;
    let key = key.map_err(|cause| unreadable().caused_by(cause))?;
    if keys.next().is_some() {
        return Err(several());
    }
    Ok(key)
}

/// Finds a revocation that was appended to a key without armour, where the key's parser drops it.
fn has_loose_revocation(file: &[u8], key: &SignedPublicKey) -> bool {
    PacketParser::new(file)
        .map_while(Result::ok)
        .any(|packet| match packet {
            Packet::Signature(signature) => {
                signature.typ() == Some(SignatureType::KeyRevocation)
                    && signature.verify_key(&key.primary_key).is_ok()
            }
            _ => false,
        })
}

fn weak_algorithm(parameters: &PublicParams) -> Option<String> {
    match parameters {
        PublicParams::RSA(rsa) => {
            // The modulus comes first in the key's encoding, after its length in bits.
            let encoded = pgp::ser::Serialize::to_bytes(rsa).unwrap_or_default();
            let bits = encoded
                .first_chunk()
                .map_or(0, |bits| u16::from_be_bytes(*bits));
            weak_rsa(bits.into())
        }
        PublicParams::DSA(_) => Some("DSA".to_owned()),
        PublicParams::Elgamal(_) => Some("Elgamal".to_owned()),
        _ => None,
    }
}

fn newest(signatures: Vec<&Signature>) -> Option<&Signature> {
    signatures
        .into_iter()
        .max_by_key(|signature| signature.created().map(|time| time.as_secs()))
}

/// Returns the earlier of two ends, where `None` is no end.
fn earliest(one: Option<DateTime<Utc>>, other: Option<DateTime<Utc>>) -> Option<DateTime<Utc>> {
    one.into_iter().chain(other).min()
}
