//! Which files the vault must have, and for whom. It keeps one copy of a file, however many need it.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_base::{Digest, FileDigest, Result};

use crate::{Erasure, Event, EventKind, Recorded, RequestId, Session};

/// The events that [`Originals::note`] heeds.
const EVENTS: [EventKind; 9] = [
    EventKind::Configured,
    EventKind::Received,
    EventKind::Staged,
    EventKind::Quarantined,
    EventKind::Duplicate,
    EventKind::Released,
    EventKind::Erased,
    EventKind::Purged,
    EventKind::Repaired,
];

#[derive(Default)]
pub struct Originals {
    needed: BTreeMap<Digest, Original>,
    /// A delivery that is staged again names its files again, though they may have been erased meanwhile.
    named: HashMap<Holder, BTreeSet<Digest>>,
    erased: BTreeSet<Digest>,
}

pub struct Original {
    pub file: FileDigest,
    /// Of the last entry that brought it.
    pub position: u64,
    pub holders: BTreeSet<Holder>,
}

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
        for recorded in self.all_of(&EVENTS, None)? {
            originals.note(&recorded);
        }
        Ok(originals)
    }
}

impl Originals {
    /// Takes the next entry.
    pub fn note(&mut self, recorded: &Recorded) {
        match (&recorded.entry.event, recorded.entry.request) {
            (Event::Configured { files, .. }, _) => self.add(Holder::Configuration, files, recorded),
            (Event::Received { manifest, signature, .. }, Some(id)) => {
                let mut files = vec![manifest.clone()];
                if let Some(digest) = *signature {
                    files.push(FileDigest { name: format!("{}.sig", manifest.name), digest, bytes: 0 });
                }
                self.add(Holder::Envelope(id), &files, recorded);
            }
            (Event::Released { files }, Some(id)) => self.add(Holder::Content(id), files, recorded),
            (Event::Purged { .. }, Some(id)) => self.release_all(id),
            (Event::Repaired { lost, .. }, _) => self.needed.retain(|file, _| !lost.contains(file)),
            (Event::Erased(erasure), Some(id)) => self.erase(id, erasure),
            (other, Some(id)) if !other.delivered().is_empty() => {
                self.add(Holder::Content(id), other.delivered(), recorded);
            }
            _ => {}
        }
    }

    /// For a request that needs a file which no entry names yet.
    pub fn reserve(&mut self, id: RequestId, file: FileDigest) {
        let original = Original { file: file.clone(), position: 0, holders: BTreeSet::new() };
        self.needed.entry(file.digest).or_insert(original).holders.insert(Holder::Content(id));
    }

    /// Who needs a file besides these requests.
    pub fn other_holders(&self, file: &Digest, requests: &[RequestId]) -> Vec<Holder> {
        self.holders(file).filter(|holder| !matches!(holder, Holder::Content(id) if requests.contains(id))).collect()
    }

    pub fn needed(&self) -> impl Iterator<Item = &Original> {
        self.needed.values()
    }

    pub fn holders(&self, file: &Digest) -> impl Iterator<Item = Holder> {
        self.needed.get(file).into_iter().flat_map(|original| original.holders.iter().copied())
    }

    /// Whether a tombstone names it, and nothing needs it.
    pub fn is_erased(&self, file: &Digest) -> bool {
        self.erased.contains(file) && !self.needed.contains_key(file)
    }

    pub fn erased(&self) -> impl Iterator<Item = &Digest> {
        self.erased.iter().filter(|file| self.is_erased(file))
    }

    fn add(&mut self, holder: Holder, files: &[FileDigest], recorded: &Recorded) {
        for file in files {
            if self.named.entry(holder).or_default().insert(file.digest) {
                let mut holders = self.needed.remove(&file.digest).map(|known| known.holders).unwrap_or_default();
                holders.insert(holder);
                self.needed.insert(file.digest, Original { file: file.clone(), position: recorded.position, holders });
            }
        }
    }

    fn erase(&mut self, id: RequestId, erasure: &Erasure) {
        self.erased.extend(&erasure.vault);
        if erasure.by.is_some() {
            for file in &erasure.vault {
                self.release(file, |holder| holder == Holder::Content(id));
            }
            return;
        }
        // Once the retention of all who brought a file has ended, the first of them deletes it for the others too.
        for file in &erasure.vault {
            self.release(file, |holder| matches!(holder, Holder::Content(_)));
        }
        if id.kind == crate::Kind::Import {
            self.release_all(id);
        }
    }

    fn release_all(&mut self, id: RequestId) {
        for file in self.named.get(&Holder::Content(id)).cloned().unwrap_or_default() {
            self.release(&file, |holder| holder == Holder::Content(id));
        }
    }

    fn release(&mut self, file: &Digest, is_done: impl Fn(Holder) -> bool) {
        let Some(original) = self.needed.get_mut(file) else { return };
        original.holders.retain(|holder| !is_done(*holder));
        if original.holders.is_empty() {
            self.needed.remove(file);
        }
    }
}
