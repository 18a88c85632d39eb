//! The record of which of a delivery's files have arrived, which lasts from one pass to the next.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use icelock_base::{Digest, FileDigest, Result, Task};
use icelock_ledger::{Intent, Request};
use icelock_site::HashedCopy;
use serde::{Deserialize, Serialize};

use crate::Landing;
use crate::inbox::archived_bags::Archive;
use crate::inbox::folder::{Folder, Stamp, beside_manifest};

/// What we have seen of a delivery's files.
///
/// The record lasts from the manifest's arrival until the files have left the inbox. It ensures
/// that nothing is hashed twice, and that a crash after the checks does not turn the same files
/// into a second delivery.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    /// The path of the media on which the delivery came, or `None` if it came through the inbox.
    pub media: Option<PathBuf>,
    /// The manifest's name within the folder.
    pub manifest: String,
    /// The name of the archive that held the whole delivery, if it is an archived bag.
    pub archive: Option<String>,
    /// Each file that has been hashed, by its name within the folder.
    pub seen: BTreeMap<String, SeenFile>,
}

/// One file as it was when we last hashed it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SeenFile {
    pub stamp: Stamp,
    pub digest: Digest,
    pub bytes: u64,
    /// Whether the vault kept the copy. A file that does not match its manifest is not kept while
    /// it may still change.
    pub in_vault: bool,
}

impl SeenFile {
    /// Describes a file that the vault has. One that is not in the inbox has the default stamp.
    pub fn kept(file: &FileDigest, stamp: Stamp) -> Self {
        Self {
            stamp,
            digest: file.digest,
            bytes: file.bytes,
            in_vault: true,
        }
    }
}

impl Intent for Arrival {
    const KIND: &'static str = "arrival";
}

impl Arrival {
    /// Begins the record of a delivery of which no file has been seen yet.
    pub fn new(manifest_name: &str, media: Option<&Path>) -> Self {
        Self {
            media: media.map(Path::to_owned),
            manifest: manifest_name.to_owned(),
            ..Self::default()
        }
    }

    /// Goes on with the record where another of the delivery's discs has come. The files that the
    /// vault has from earlier discs count as lying beside this copy of the manifest too.
    pub fn on_next_disc(mut self, manifest_name: &str, media: Option<&Path>) -> Self {
        let earlier_folder = beside_manifest(&self.manifest, "");
        for (name, seen) in self.seen.clone() {
            if let Some(listed) = name.strip_prefix(&earlier_folder)
                && seen.in_vault
                && !name.starts_with(&self.manifest)
            {
                let elsewhere = SeenFile {
                    stamp: Stamp::default(),
                    ..seen
                };
                self.seen
                    .entry(beside_manifest(manifest_name, listed))
                    .or_insert(elsewhere);
            }
        }
        Self {
            seen: self.seen,
            ..Self::new(manifest_name, media)
        }
    }

    /// Notes that the delivery came in this archive.
    pub fn record_archive(&mut self, archive: &Archive) {
        self.archive = Some(archive.name.clone());
        self.seen.insert(archive.name.clone(), archive.seen.clone());
    }

    /// Returns the vault's copy of the archive in which the delivery came, if it came in one.
    pub fn archive_file(&self) -> Option<FileDigest> {
        let name = self.archive.as_ref()?;
        let seen = self.seen.get(name)?;
        Some(FileDigest {
            name: name.clone(),
            digest: seen.digest,
            bytes: seen.bytes,
        })
    }

    /// Returns whether the vault has a copy of the file with this name and this stamp's inode.
    pub fn has_copied(&self, name: &str, stamp: Stamp) -> bool {
        self.seen
            .get(name)
            .is_some_and(|seen| seen.in_vault && seen.stamp.inode == stamp.inode)
    }

    /// Removes from the inbox the files that the vault now has, except those for which `must_stay`
    /// returns true. A file that has changed since it was copied stays too.
    pub fn remove_from_inbox(
        &self,
        inbox: &Folder,
        must_stay: impl Fn(&str) -> bool,
    ) -> Result<()> {
        for (name, seen) in &self.seen {
            if !seen.in_vault || must_stay(name) {
                continue;
            }
            let Some(entry) = inbox.entries.get(name) else {
                continue;
            };
            let Some((mut file, stamp)) = inbox.open(entry)? else {
                continue;
            };

            // A copying tool may set times and permissions after the last byte, which changes only
            // the stamp.
            let mut is_unchanged = stamp == seen.stamp;
            if !is_unchanged && stamp.inode == seen.stamp.inode {
                let (digest, _) =
                    Digest::copy_and_hash(&mut file, &mut io::sink(), &Task::unwatched())?;
                is_unchanged = digest == seen.digest;
            }

            if is_unchanged {
                inbox.remove(entry)?;
            }
        }
        Ok(())
    }
}

impl Landing<'_> {
    /// Keeps a file that was made from those of a delivery. The request's arrival names it first,
    /// so that a purge finds it even if this process dies.
    pub(crate) fn keep_for(
        &self,
        request: &Request,
        file: &FileDigest,
        copy: HashedCopy<'_>,
    ) -> Result<()> {
        self.ledger.write(|transaction| {
            let mut arrival = transaction
                .intent::<Arrival>(request.id)?
                .unwrap_or_default();
            let name = beside_manifest(&arrival.manifest, &file.name);
            arrival
                .seen
                .insert(name, SeenFile::kept(file, Stamp::default()));
            transaction.record_intent(request.id, &arrival)
        })?;
        copy.keep()
    }
}
