//! Files in the inbox that no manifest claims. They are moved aside, never deleted.

use std::io;
use std::path::{Path, PathBuf};

use icelock_base::{Digest, Error, Result, random_hex};
use icelock_ledger::{Entry, Event};
use icelock_site::durable;
use icelock_trust::{ListedFile, Sha512Reader};

use crate::Landing;
use crate::inbox::folder::{Folder, base_name};

#[derive(Debug, Clone)]
pub struct SetAside {
    pub name: String,
    /// Relative to the site.
    pub kept_at: PathBuf,
}

/// Under its digest, so that nothing different is ever overwritten, and a late manifest can still find it.
fn kept_at(digest: &Digest, name: &str) -> PathBuf {
    Path::new(&digest.hex()[..32]).join(safe_length(name))
}

impl Landing<'_> {
    /// The folder in which a file with this name and digest was set aside.
    pub(crate) fn find_set_aside(&self, file: &ListedFile) -> Result<Option<Folder>> {
        let path = self
            .vault
            .digest_of(&file.checksum)?
            .map(|digest| self.site.layout.set_aside().join(kept_at(&digest, &file.name)));
        Ok(path.filter(|path| path.is_file()).and_then(|path| Folder::list(durable::parent(&path)).ok()))
    }

    /// `None` if the file has changed or gone since the inbox was listed.
    pub(crate) fn set_aside(&self, inbox: &Folder, name: &str) -> Result<Option<SetAside>> {
        let Some(entry) = inbox.entries.get(name) else { return Ok(None) };
        let layout = &self.site.layout;
        let copy = if entry.is_regular {
            let Some((file, _)) = inbox.open(entry)?.filter(|(_, stamp)| *stamp == entry.stamp) else {
                return Ok(None);
            };
            // Copied rather than renamed: the inbox may be another file system, and a sender may still hold the file open.
            let mut draft = durable::draft(&layout.scratch())?;
            let task = self.monitor.task("setting a file aside", entry.stamp.bytes);
            let mut file = Sha512Reader::new(file, true);
            let (digest, _) = Digest::copy_and_hash(&mut file, &mut draft, &task)?;
            file.finish().map(|sha512| self.vault.record_alias(&sha512, &digest)).transpose()?;
            Some((digest, draft))
        } else {
            None
        };
        let digest = copy.as_ref().map(|(digest, _)| *digest);
        let target = layout.set_aside().join(match &digest {
            Some(digest) => kept_at(digest, name),
            None => Path::new(&random_hex::<8>()?).join(safe_length(name)),
        });
        durable::create_folder(durable::parent(&target))?;
        let kept_at = target.strip_prefix(layout.root()).unwrap_or(&target).to_owned();
        let record = || {
            let event = Event::SetAside {
                name: name.to_owned(),
                digest,
                kept_at: kept_at.to_string_lossy().into_owned(),
                label: Some(self.site.highest_feed_label().to_string()),
            };
            self.ledger.write(|transaction| transaction.append(Entry::new(event)))
        };
        match copy {
            Some((_, draft)) => {
                durable::publish(draft, &target)?;
                if inbox.open(entry)?.is_none_or(|(_, stamp)| stamp != entry.stamp) {
                    return Ok(None);
                }
                // A file that we may not remove would otherwise be logged again at every pass.
                inbox.require_removable(entry)?;
                record()?;
                inbox.remove(entry)?;
            }
            None if inbox.rename(entry, &target)? => record()?,
            None => {
                fs_err::remove_dir(durable::parent(&target))?;
                let cause = io::Error::other("a link or device cannot be moved to another file system");
                return Err(Error::from(cause)
                    .at(inbox.path(entry).display())
                    .hint("remove it from the inbox by hand"));
            }
        }
        Ok(Some(SetAside { name: name.to_owned(), kept_at }))
    }
}

/// A name can outgrow the file system's limit when its bad bytes are replaced.
fn safe_length(name: &str) -> &str {
    let name = base_name(name);
    &name[..name.floor_char_boundary(255)]
}
