//! Holding files against their digests.

use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use icelock_base::{Digest, Error, Monitor, Result, Task};

use crate::Store;

/// It reads no sound file twice.
pub struct FileChecker<'a> {
    pub monitor: &'a Monitor,
    sound: HashSet<(String, Digest)>,
}

pub enum Damage {
    Missing,
    Altered { found: Digest, recorded: Digest },
    Unreadable(Error),
}

impl<'a> FileChecker<'a> {
    pub fn new(monitor: &'a Monitor) -> Self {
        Self {
            monitor,
            sound: HashSet::new(),
        }
    }

    pub fn damage(
        &mut self,
        store: &Store,
        name: &str,
        digest: &Digest,
        task: &Task,
    ) -> Result<Option<Damage>> {
        let key = key(store, name, digest);
        if self.sound.contains(&key) {
            return Ok(None);
        }
        let found = store.digest(name, task);
        self.monitor.check_cancelled()?;
        Ok(Some(match found {
            Ok(Some(found)) if found == *digest => {
                self.sound.insert(key);
                return Ok(None);
            }
            Ok(Some(found)) => Damage::Altered {
                found,
                recorded: *digest,
            },
            Ok(None) => Damage::Missing,
            Err(cause) => Damage::Unreadable(cause),
        }))
    }

    /// Copies a file if it is sound, and returns whether it was.
    pub fn copy(
        &mut self,
        [from, to]: [&Store; 2],
        name: &str,
        digest: &Digest,
        scratch: &Path,
        task: &Task,
    ) -> Result<bool> {
        let is_sound = match from.copy_if_digest_matches(to, name, digest, scratch, task) {
            Ok(is_sound) => is_sound,
            // The fault may lie with either side, and only one of the source is damage.
            Err(fault) => self
                .damage(from, name, digest, task)?
                .map_or(Err(fault), |_| Ok(false))?,
        };
        if is_sound {
            self.sound
                .extend([from, to].map(|store| key(store, name, digest)));
        }
        Ok(is_sound)
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Missing => f.write_str("is missing"),
            Self::Altered { found, recorded } => {
                write!(
                    f,
                    "was altered: its digest is {}, not {}",
                    found.short(),
                    recorded.short()
                )
            }
            Self::Unreadable(cause) => write!(f, "cannot be read: {cause}"),
        }
    }
}

fn key(store: &Store, name: &str, digest: &Digest) -> (String, Digest) {
    (format!("{store}/{name}"), *digest)
}
