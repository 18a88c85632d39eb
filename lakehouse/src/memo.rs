//! Remembers what was computed from files that never change, for as long as a process lives.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use icelock_base::{Digest, Result};

/// Lists of items, by a digest of what each was computed from. All are forgotten when they come to
/// more than a limit.
pub(crate) struct Memo<T> {
    max_items: usize,
    known: Mutex<Known<T>>,
}

struct Known<T> {
    lists: BTreeMap<Digest, Arc<[T]>>,
    items: usize,
}

impl<T> Memo<T> {
    pub const fn new(max_items: usize) -> Self {
        let known = Known {
            lists: BTreeMap::new(),
            items: 0,
        };
        Self {
            max_items,
            known: Mutex::new(known),
        }
    }

    pub fn get_or_compute(
        &self,
        key: Digest,
        compute: impl FnOnce() -> Result<Vec<T>>,
    ) -> Result<Arc<[T]>> {
        if let Some(list) = self.lock().lists.get(&key) {
            return Ok(list.clone());
        }

        let list: Arc<[T]> = compute()?.into();
        let mut known = self.lock();
        if known.items + list.len() > self.max_items {
            known.lists.clear();
            known.items = 0;
        }
        // An empty list takes room too.
        known.items += list.len().max(1);
        known.lists.insert(key, list.clone());
        Ok(list)
    }

    fn lock(&self) -> MutexGuard<'_, Known<T>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
