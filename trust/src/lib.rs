//! The vocabulary of trust that every other crate shares: digests, keys, manifests, labels, people and findings.

mod agent;
pub mod bag;
mod checksum;
pub mod clock;
mod digest;
mod encryption;
mod error;
mod finding;
pub mod formula;
mod key;
mod label;
mod manifest;
mod marking;
mod monitor;
mod other_tools;
mod person;
pub mod text;

pub use agent::PersonalKey;
pub use checksum::{Checksum, Sha512Reader};
pub use digest::{Digest, FileDigest, Hasher, Salt, random_hex};
pub use error::{Context, Error, ErrorKind, Result, refuse_newer};
pub use finding::{Check, CheckRecord, Finding, Outcome, Quote, Report, Severity};
pub use key::{Namespace, PublicKey, SecretKey, SignatureFault, Signed};
pub use label::{Label, LabelScheme, Preset};
pub use manifest::{
    Headers, Listed, MANIFEST_SUFFIX, Manifest, ManifestName, SIGNATURE_SUFFIX, SIGNATURE_SUFFIXES, TABLE_SUFFIX,
    name_inside, normal_name,
};
pub use marking::{LONGEST_MARKING, Markings};
pub use monitor::{Monitor, Progress, Task};
pub use person::{HeldKey, Lent, Person, Role};
#[doc(hidden)]
pub use schemars;
