//! Files in the inbox that no manifest claims. They are set aside, never deleted.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use icelock_base::{Digest, Error, Result, random_hex};
use icelock_ledger::{Entry, Event, EventKind, Search};
use icelock_site::durable;
use icelock_trust::{ListedFile, Sha512Reader};
use tempfile::NamedTempFile;

use crate::Landing;
use crate::inbox::folder::{Entry as FolderEntry, Folder, base_name};

/// A file that was moved out of the inbox.
#[derive(Debug, Clone)]
pub struct SetAside {
    /// Its name in the inbox.
    pub name: String,
    /// Its new path, relative to the site's folder.
    pub kept_at: PathBuf,
}

impl Landing<'_> {
    /// Returns the folder in which a file with this name and checksum was set aside, if there is
    /// one.
    pub(crate) fn find_set_aside(&self, file: &ListedFile) -> Result<Option<Folder>> {
        let Some(digest) = self.vault.digest_of(&file.checksum)? else {
            return Ok(None);
        };
        let path = self.set_aside_path(&digest, &file.name);
        if !path.is_file() {
            return Ok(None);
        }
        Ok(Folder::list(durable::parent(&path)).ok())
    }

    /// Returns the paths of the files that were set aside last, by the names that they had.
    pub(crate) fn recently_set_aside(&self) -> Result<HashMap<String, PathBuf>> {
        let search = Search {
            event: Some(EventKind::SetAside),
            limit: Some(1000),
            ..Search::default()
        };
        let mut paths = HashMap::new();
        for recorded in self.ledger.read()?.search(&search)? {
            if let Event::SetAside {
                name,
                digest: Some(digest),
                ..
            } = recorded.entry.event
            {
                let path = self.set_aside_path(&digest, &name);
                paths.insert(name, path);
            }
        }
        Ok(paths)
    }

    /// Moves a file out of the inbox, and records that on the ledger. Returns `None` if the file
    /// has changed or gone since the inbox was listed.
    pub(crate) fn set_aside(&self, inbox: &Folder, name: &str) -> Result<Option<SetAside>> {
        let Some(entry) = inbox.entries.get(name) else {
            return Ok(None);
        };
        if entry.is_regular {
            self.set_regular_file_aside(inbox, name, entry)
        } else {
            self.set_special_file_aside(inbox, name, entry).map(Some)
        }
    }

    /// Copies the file and then removes it. Renaming would not do, because the inbox may be on
    /// another file system, and a sender may still hold the file open.
    fn set_regular_file_aside(
        &self,
        inbox: &Folder,
        name: &str,
        entry: &FolderEntry,
    ) -> Result<Option<SetAside>> {
        let Some((digest, draft)) = self.copy_to_scratch(inbox, entry)? else {
            return Ok(None);
        };
        let target = self.set_aside_path(&digest, name);
        durable::create_folder(durable::parent(&target))?;
        durable::publish(draft, &target)?;

        let is_unchanged = inbox
            .open(entry)?
            .is_some_and(|(_, stamp)| stamp == entry.stamp);
        if !is_unchanged {
            return Ok(None);
        }

        // A file that we may not remove would otherwise be logged again at every pass.
        inbox.require_removable(entry)?;
        let set_aside = self.record_set_aside(name, Some(digest), &target)?;
        inbox.remove(entry)?;
        Ok(Some(set_aside))
    }

    /// Renames a link or a device, which must not be read. It has no digest, so its new folder gets
    /// a random name.
    fn set_special_file_aside(
        &self,
        inbox: &Folder,
        name: &str,
        entry: &FolderEntry,
    ) -> Result<SetAside> {
        let target = self
            .site
            .layout
            .set_aside()
            .join(random_hex::<8>()?)
            .join(short_file_name(name));
        durable::create_folder(durable::parent(&target))?;

        if !inbox.rename(entry, &target)? {
            fs_err::remove_dir(durable::parent(&target))?;
            let cause = io::Error::other("a link or device cannot be moved to another file system");
            return Err(Error::from(cause)
                .at(inbox.path(entry).display())
                .hint("remove it from the inbox by hand"));
        }
        self.record_set_aside(name, None, &target)
    }

    /// Returns the digest and a temporary copy of a file, or `None` if it has changed or gone since
    /// the listing.
    fn copy_to_scratch(
        &self,
        inbox: &Folder,
        entry: &FolderEntry,
    ) -> Result<Option<(Digest, NamedTempFile)>> {
        let Some((file, stamp)) = inbox.open(entry)? else {
            return Ok(None);
        };
        if stamp != entry.stamp {
            return Ok(None);
        }

        let mut draft = durable::draft(&self.site.layout.scratch())?;
        let task = self.monitor.task("setting a file aside", entry.stamp.bytes);
        let mut reader = Sha512Reader::new(file, true);
        let (digest, _) = Digest::copy_and_hash(&mut reader, &mut draft, &task)?;

        // A late manifest may list the file by its SHA-512.
        if let Some(sha512) = reader.finish() {
            self.vault.record_alias(&sha512, &digest)?;
        }
        Ok(Some((digest, draft)))
    }

    fn record_set_aside(
        &self,
        name: &str,
        digest: Option<Digest>,
        target: &Path,
    ) -> Result<SetAside> {
        let kept_at = target
            .strip_prefix(self.site.layout.root())
            .unwrap_or(target)
            .to_owned();
        let event = Event::SetAside {
            name: name.to_owned(),
            digest,
            kept_at: kept_at.to_string_lossy().into_owned(),
            label: Some(self.site.highest_feed_label().to_string()),
        };
        self.ledger
            .write(|transaction| transaction.append(Entry::new(event)))?;
        Ok(SetAside {
            name: name.to_owned(),
            kept_at,
        })
    }

    /// Returns the path at which a regular file is set aside. Its folder is named after its digest,
    /// so that nothing different is ever overwritten, and a late manifest can still find the file.
    fn set_aside_path(&self, digest: &Digest, name: &str) -> PathBuf {
        self.site
            .layout
            .set_aside()
            .join(&digest.hex()[..32])
            .join(short_file_name(name))
    }
}

/// Returns the last part of `name`, cut to the file system's limit. A name can outgrow that limit
/// when its invalid bytes are replaced.
fn short_file_name(name: &str) -> &str {
    let name = base_name(name);
    &name[..name.floor_char_boundary(255)]
}
