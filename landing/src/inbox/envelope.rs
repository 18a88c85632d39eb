//! A manifest and its signature as they arrived, before either is trusted.

use icelock_base::Result;
use icelock_trust::bag::{self, UnreadableManifest};
use icelock_trust::{
    ListedFile, Manifest, ManifestName, SIGNATURE_SUFFIX, SIGNATURE_SUFFIXES, Signed,
};

use crate::inbox::folder::{Folder, Stamp, base_name, beside_manifest};
use crate::inbox::handover::Handover;

/// A function that returns the bytes of one of a bag's tag files, or `None` if the file is missing.
pub type FetchTag<'a> = &'a mut dyn FnMut(&ListedFile) -> Option<Vec<u8>>;

/// A manifest and its signature, as bytes. For a delivery that has no signed manifest, `manifest`
/// is the site's own statement, and `name` is that of the file by which the sender knows the
/// delivery.
pub struct Envelope {
    /// The manifest's name within its folder.
    pub name: String,
    pub manifest: Vec<u8>,
    pub signature: Option<Vec<u8>>,
    signature_suffix: &'static str,
    /// The stamp of the manifest, and then that of the signature. This is empty if they were read
    /// from the vault.
    pub stamps: Vec<Stamp>,
    /// The files, if the delivery has no signed manifest.
    pub handover: Option<Handover>,
}

impl Envelope {
    /// Reads the manifest `name`, and its signature if it has one. Returns `None` if the manifest
    /// has gone.
    pub fn read(folder: &Folder, name: &str) -> Result<Option<Self>> {
        let Some((manifest, manifest_stamp)) = folder.read_small(name)? else {
            return Ok(None);
        };
        let mut stamps = vec![manifest_stamp];

        let is_present = |suffix: &&str| folder.entries.contains_key(&format!("{name}{suffix}"));
        let signature_suffix = SIGNATURE_SUFFIXES
            .into_iter()
            .find(is_present)
            .unwrap_or(SIGNATURE_SUFFIX);
        let mut signature = None;
        if let Some((content, stamp)) = folder.read_small(&format!("{name}{signature_suffix}"))? {
            signature = Some(content);
            stamps.push(stamp);
        }

        Ok(Some(Self {
            name: name.to_owned(),
            manifest,
            signature,
            signature_suffix,
            stamps,
            handover: None,
        }))
    }

    pub fn from_vault(name: &str, manifest: Vec<u8>, signature: Option<Vec<u8>>) -> Self {
        Self {
            name: name.to_owned(),
            manifest,
            signature,
            signature_suffix: SIGNATURE_SUFFIX,
            stamps: Vec::new(),
            handover: None,
        }
    }

    pub fn without_manifest(
        name: &str,
        statement: Vec<u8>,
        signature: Option<Vec<u8>>,
        handover: Handover,
    ) -> Self {
        let stamps = Vec::from_iter(handover.seen.get(name).map(|seen| seen.stamp));
        Self {
            stamps,
            handover: Some(handover),
            ..Self::from_vault(name, statement, signature)
        }
    }

    pub fn is_bag(&self) -> bool {
        self.handover.is_none() && is_bag_manifest(&self.name)
    }

    /// Parses the manifest from its verified bytes.
    pub fn parse(
        &self,
        signed: &Signed,
        fetch: FetchTag<'_>,
    ) -> Result<Manifest, Box<UnreadableManifest>> {
        if self.is_bag() {
            return bag::read(signed, fetch);
        }
        Manifest::parse(signed).map_err(|finding| {
            Box::new(UnreadableManifest {
                finding: *finding,
                is_final: true,
            })
        })
    }

    /// Reads one of a bag's tag files from `folder`. Returns `None` if the file is missing or
    /// cannot be read.
    pub fn read_tag(&self, folder: &Folder, tag: &ListedFile) -> Option<Vec<u8>> {
        match folder.read_small(&beside_manifest(&self.name, &tag.name)) {
            Ok(Some((content, _))) => Some(content),
            Ok(None) | Err(_) => None,
        }
    }

    /// Returns the names of the manifest and of its signature, whether or not the signature exists.
    pub fn file_names(&self) -> [String; 2] {
        [
            self.name.clone(),
            format!("{}{}", self.name, self.signature_suffix),
        ]
    }
}

/// Returns whether `name` is that of a bag's tag manifest.
pub fn is_bag_manifest(name: &str) -> bool {
    ManifestName::of(base_name(name)).is_some_and(|parsed| parsed.is_bag)
}
