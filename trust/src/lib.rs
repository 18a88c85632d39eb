//! Keys, signatures, encryption, manifests, classification labels and people.
//!
//! This crate may read and write key files, and talk to ssh-agent. It knows nothing of a site, and
//! stores nothing else. Start with [`Signed`] for signatures, [`Manifest`] for deliveries and
//! [`LabelScheme`] for labels.

mod agent;
pub mod bag;
mod checksum;
mod checksum_file;
pub mod encryption;
mod key;
mod label;
mod manifest;
mod marking;
mod person;
mod signature;
mod verifying_key;

pub use agent::PersonalKey;
pub use checksum::{Checksum, Sha512Reader};
pub use checksum_file::{ChecksumFile, StatedChecksum};
pub use key::{PublicKey, SecretKey};
pub use label::{Label, LabelScheme, Preset};
pub use manifest::{
    Headers, JoinedFile, ListedFile, MANIFEST_SUFFIX, Manifest, ManifestName, SIGNATURE_SUFFIX,
    SIGNATURE_SUFFIXES, TABLE_SUFFIX, normalised_name, safe_relative_name,
    without_signature_suffix,
};
pub use marking::{LONGEST_MARKING, Markings};
pub use person::{HeldKey, Lent, Person, Role};
pub use signature::x509::cosign::CosignKey;
pub use signature::{Content, Namespace, Proof, SignatureFault, Signed, passkey};
pub use verifying_key::VerifyingKey;
