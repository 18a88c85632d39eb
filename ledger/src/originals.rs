//! Working out which files the vault must have, and what needs each. The vault keeps one copy of a
//! file, however many requests need it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_base::{Digest, FileDigest, Result};

use crate::{Erasure, Event, EventKind, Kind, Recorded, RequestId, Session};

/// The events that [`Originals::apply`] acts on.
const RELEVANT_EVENTS: [EventKind; 10] = [
    EventKind::Configured,
    EventKind::Received,
    EventKind::Staged,
    EventKind::Submitted,
    EventKind::Quarantined,
    EventKind::Duplicate,
    EventKind::Released,
    EventKind::Erased,
    EventKind::Purged,
    EventKind::Repaired,
];

/// The files that the vault must have, according to the entries that have been applied so far.
#[derive(Default)]
pub struct Originals {
    needed: BTreeMap<Digest, Original>,
    /// The files that each holder has ever named. A delivery that is staged again names its files
    /// again, and that must not bring back any that were erased meanwhile.
    named: HashMap<Holder, BTreeSet<Digest>>,
    /// The files that a tombstone names.
    erased: BTreeSet<Digest>,
}

/// One file that the vault must have.
pub struct Original {
    pub file: FileDigest,
    /// The position of the last entry that brought the file.
    pub position: u64,
    pub holders: BTreeSet<Holder>,
}

/// Something that needs a file to stay in the vault.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Holder {
    Configuration,
    /// A manifest and its signature, which outlast a purge.
    Envelope(RequestId),
    /// The files that a request brought, or released.
    Content(RequestId),
}

impl std::fmt::Display for Holder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Configuration => f.write_str("the configuration"),
            Self::Envelope(id) | Self::Content(id) => id.fmt(f),
        }
    }
}

impl Session<'_> {
    pub fn originals(&mut self) -> Result<Originals> {
        let mut originals = Originals::default();
        for recorded in self.all_of(&RELEVANT_EVENTS, None)? {
            originals.apply(&recorded);
        }
        Ok(originals)
    }
}

impl Originals {
    /// Applies the next entry.
    pub fn apply(&mut self, recorded: &Recorded) {
        match (&recorded.entry.event, recorded.entry.request) {
            (Event::Configured { files, .. }, _) => {
                self.add(Holder::Configuration, files, recorded)
            }
            (
                Event::Received {
                    manifest,
                    signature,
                    signing,
                    ..
                },
                Some(id),
            ) => {
                let mut files = vec![manifest.clone()];
                files.extend(
                    signing
                        .as_ref()
                        .and_then(|signing| signing.key_file.clone()),
                );
                if let Some(digest) = *signature {
                    files.push(FileDigest {
                        name: format!("{}.sig", manifest.name),
                        digest,
                        bytes: 0,
                    });
                }
                self.add(Holder::Envelope(id), &files, recorded);
                self.add(
                    Holder::Content(id),
                    recorded.entry.event.delivered(),
                    recorded,
                );
            }
            (Event::Released { files }, Some(id)) => self.add(Holder::Content(id), files, recorded),
            (Event::Purged { .. }, Some(id)) => self.release_all(id),
            (Event::Repaired { lost, .. }, _) => self.needed.retain(|file, _| !lost.contains(file)),
            (Event::Erased(erasure), Some(id)) => self.apply_erasure(id, erasure),
            (other, Some(id)) if !other.delivered().is_empty() => {
                self.add(Holder::Content(id), other.delivered(), recorded);
            }
            _ => {}
        }
    }

    /// Records that a request needs a file which no entry names yet.
    pub fn reserve(&mut self, id: RequestId, file: FileDigest) {
        let original = Original {
            file: file.clone(),
            position: 0,
            holders: BTreeSet::new(),
        };
        self.needed
            .entry(file.digest)
            .or_insert(original)
            .holders
            .insert(Holder::Content(id));
    }

    /// Returns whatever needs a file, other than the content of these requests.
    pub fn other_holders(&self, file: &Digest, requests: &[RequestId]) -> Vec<Holder> {
        self.holders(file)
            .filter(|holder| !matches!(holder, Holder::Content(id) if requests.contains(id)))
            .collect()
    }

    pub fn needed(&self) -> impl Iterator<Item = &Original> {
        self.needed.values()
    }

    pub fn holders(&self, file: &Digest) -> impl Iterator<Item = Holder> {
        self.needed
            .get(file)
            .into_iter()
            .flat_map(|original| original.holders.iter().copied())
    }

    /// Returns whether a tombstone names the file, and nothing needs it.
    pub fn is_erased(&self, file: &Digest) -> bool {
        self.erased.contains(file) && !self.needed.contains_key(file)
    }

    pub fn erased(&self) -> impl Iterator<Item = &Digest> {
        self.erased.iter().filter(|file| self.is_erased(file))
    }

    fn add(&mut self, holder: Holder, files: &[FileDigest], recorded: &Recorded) {
        for file in files {
            let is_new_to_holder = self.named.entry(holder).or_default().insert(file.digest);
            if !is_new_to_holder {
                continue;
            }

            let mut holders = self
                .needed
                .remove(&file.digest)
                .map(|known| known.holders)
                .unwrap_or_default();
            holders.insert(holder);
            self.needed.insert(
                file.digest,
                Original {
                    file: file.clone(),
                    position: recorded.position,
                    holders,
                },
            );
        }
    }

    fn apply_erasure(&mut self, id: RequestId, erasure: &Erasure) {
        self.erased.extend(&erasure.vault);

        let is_purge = erasure.by.is_some();
        if is_purge {
            for file in &erasure.vault {
                self.release(file, |holder| holder == Holder::Content(id));
            }
            return;
        }

        // Once the retention of all who brought a file has ended, the first of them deletes it for
        // the others too.
        for file in &erasure.vault {
            self.release(file, |holder| matches!(holder, Holder::Content(_)));
        }
        match id.kind {
            Kind::Import => self.release_all(id),
            Kind::Export | Kind::Change => {}
        }
    }

    /// Records that a request no longer needs any of its content.
    fn release_all(&mut self, id: RequestId) {
        for file in self
            .named
            .get(&Holder::Content(id))
            .cloned()
            .unwrap_or_default()
        {
            self.release(&file, |holder| holder == Holder::Content(id));
        }
    }

    /// Removes some of a file's holders. A file that has none left is no longer needed.
    fn release(&mut self, file: &Digest, should_release: impl Fn(Holder) -> bool) {
        let Some(original) = self.needed.get_mut(file) else {
            return;
        };
        original.holders.retain(|holder| !should_release(*holder));
        if original.holders.is_empty() {
            self.needed.remove(file);
        }
    }
}
