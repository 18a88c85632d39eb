//! Remembering the files that could not be taken yet, so that no large file is copied at every
//! pass.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::inbox::folder::{Folder, Stamp};

/// The last attempt at each delivery that failed, by the delivery's name.
#[derive(Default)]
pub struct AttemptCache(Mutex<HashMap<String, Attempt>>);

struct Attempt {
    /// The stamps that its files had.
    stamps: Vec<Stamp>,
    obstacle: String,
}

impl AttemptCache {
    /// Returns what stood in the way of a delivery, unless it is worth another attempt because its
    /// files have changed and then settled.
    pub(super) fn obstacle(&self, inbox: &Folder, name: &str, stamps: &[Stamp]) -> Option<String> {
        let mut attempts = self.lock();
        attempts.retain(|name, _| inbox.entries.contains_key(name));
        let last = attempts.get(name)?;
        if last.stamps != stamps && stamps.iter().all(Stamp::has_settled) {
            return None;
        }
        Some(last.obstacle.clone())
    }

    pub(super) fn remember(&self, name: &str, stamps: &[Stamp], obstacle: &str) {
        self.lock().insert(
            name.to_owned(),
            Attempt {
                stamps: stamps.to_vec(),
                obstacle: obstacle.to_owned(),
            },
        );
    }

    pub(super) fn forget(&self, name: &str) {
        self.lock().remove(name);
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Attempt>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
