use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use icelock_base::{Digest, FileDigest, Result, Task};
use icelock_ledger::Intent;
use serde::{Deserialize, Serialize};

use crate::inbox::archived::Archive;
use crate::inbox::folder::{Folder, Stamp};

/// What we have seen of a delivery's files. It lasts from the manifest's arrival until they have left the inbox,
/// so that nothing is hashed twice, and a crash after the verdict does not make the same files a second delivery.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Arrival {
    /// `None` for the inbox.
    pub media: Option<PathBuf>,
    /// The manifest's name within the folder.
    pub manifest: String,
    /// The archive that held it all, if it is a bag that came so.
    pub archive: Option<String>,
    pub seen: BTreeMap<String, Seen>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Seen {
    pub stamp: Stamp,
    pub digest: Digest,
    pub bytes: u64,
    pub in_vault: bool,
}

impl Intent for Arrival {
    const KIND: &'static str = "arrival";
}

impl Arrival {
    pub fn came_in(&mut self, archive: Option<&Archive>) {
        if let Some(Archive { name, seen, .. }) = archive {
            self.seen.insert(self.archive.insert(name.clone()).clone(), seen.clone());
        }
    }

    pub fn kept_archive(&self) -> Option<FileDigest> {
        let (name, seen) = self.seen.get_key_value(self.archive.as_ref()?)?;
        Some(FileDigest { name: name.clone(), digest: seen.digest, bytes: seen.bytes })
    }

    pub fn has_kept(&self, name: &str, stamp: Stamp) -> bool {
        self.seen.get(name).is_some_and(|seen| seen.in_vault && seen.stamp.inode == stamp.inode)
    }

    /// Removes from the inbox the files that the vault now has. A file that has since become something else stays.
    pub fn clear(&self, inbox: &Folder, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        for (name, seen) in self.seen.iter().filter(|(name, seen)| seen.in_vault && !is_wanted(name)) {
            let Some(entry) = inbox.entries.get(name) else { continue };
            let Some((mut file, stamp)) = inbox.open(entry)? else { continue };
            // A copying tool may set times and permissions after the last byte, which changes the stamp alone.
            let is_same = stamp == seen.stamp
                || (stamp.inode == seen.stamp.inode
                    && Digest::copy_and_hash(&mut file, &mut io::sink(), &Task::unwatched())?.0 == seen.digest);
            if is_same {
                inbox.remove(entry)?;
            }
        }
        Ok(())
    }
}
