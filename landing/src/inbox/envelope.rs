use icelock_base::{Digest, FileDigest, Result};
use icelock_ledger::{Entry, Event, Media};
use icelock_site::Feed;
use icelock_trust::bag::{
    UnreadableManifest, {self},
};
use icelock_trust::{ListedFile, Manifest, ManifestName, PublicKey, SIGNATURE_SUFFIX, SIGNATURE_SUFFIXES, Signed};

use crate::inbox::folder::{Folder, Stamp, base_name, beside_manifest};

/// Gives the bytes of one of a bag's tag files.
pub type FetchTag<'a> = &'a mut dyn FnMut(&ListedFile) -> Option<Vec<u8>>;

/// A manifest and its signature, as bytes.
pub struct Envelope {
    /// The manifest's name within its folder.
    pub name: String,
    pub manifest: Vec<u8>,
    pub signature: Option<Vec<u8>>,
    signature_suffix: &'static str,
    /// Of the two files. None where they come from the vault.
    pub stamps: Vec<Stamp>,
}

impl Envelope {
    pub fn read(folder: &Folder, name: &str) -> Result<Option<Self>> {
        let Some((manifest, stamp)) = folder.read_small(name)? else { return Ok(None) };
        let is_there = |suffix: &&str| folder.entries.contains_key(&format!("{name}{suffix}"));
        let signature_suffix = SIGNATURE_SUFFIXES.into_iter().find(is_there).unwrap_or(SIGNATURE_SUFFIX);
        let (signature, signature_stamp) = folder.read_small(&format!("{name}{signature_suffix}"))?.unzip();
        Ok(Some(Self {
            name: name.to_owned(),
            manifest,
            signature,
            signature_suffix,
            stamps: [stamp].into_iter().chain(signature_stamp).collect(),
        }))
    }

    pub fn from_vault(name: &str, manifest: Vec<u8>, signature: Option<Vec<u8>>) -> Self {
        Self { name: name.to_owned(), manifest, signature, signature_suffix: SIGNATURE_SUFFIX, stamps: Vec::new() }
    }

    pub fn is_bag(&self) -> bool {
        ManifestName::of(base_name(&self.name)).is_some_and(|name| name.is_bag)
    }

    /// What its verified bytes list.
    pub fn open(&self, signed: &Signed, fetch: FetchTag<'_>) -> Result<Manifest, Box<UnreadableManifest>> {
        match self.is_bag() {
            true => bag::read(signed, fetch),
            false => Manifest::parse(signed)
                .map_err(|finding| UnreadableManifest { finding: *finding, is_final: true }.into()),
        }
    }

    pub fn tag_in(&self, folder: &Folder, tag: &ListedFile) -> Option<Vec<u8>> {
        Some(folder.read_small(&beside_manifest(&self.name, &tag.name)).ok()??.0)
    }

    pub fn names(&self) -> [String; 2] {
        [self.name.clone(), format!("{}{}", self.name, self.signature_suffix)]
    }

    pub fn received(
        &self,
        key: Option<PublicKey>,
        sequence: Option<u64>,
        feed: Option<&Feed>,
        declared: Option<String>,
        media: Option<&Media>,
    ) -> Entry {
        let (manifest, signature) =
            (FileDigest::of(&self.name, &self.manifest), self.signature.as_ref().map(Digest::of));
        let label = feed.map(|feed| feed.label.to_string());
        let event = Event::Received { manifest, signature, key, sequence, label, declared, media: media.cloned() };
        Entry {
            feed: feed.map(|feed| feed.name.clone()),
            table: feed.map(|feed| feed.table.clone()),
            ..Entry::new(event)
        }
    }
}
