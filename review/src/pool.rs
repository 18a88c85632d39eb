//! One site for many callers at once, each under the configuration as it is at that moment.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use icelock_site::Site;
use icelock_trust::{Digest, Result};

use crate::Gate;

/// Rules and metric files can be many, so they are read again only this often. People are, for every call.
const REREAD_EVERY: Duration = Duration::from_secs(2);

pub struct Gates {
    first: Mutex<Current>,
    idle: Mutex<Vec<Gate>>,
}

struct Current {
    gate: Gate,
    read_at: Instant,
    /// A version that was found broken, so that it is not compiled again for every call.
    broken: Option<Digest>,
}

impl Gates {
    pub fn new(gate: &Gate) -> Result<Self> {
        Ok(Self {
            first: Mutex::new(Current { gate: gate.twin()?, read_at: Instant::now(), broken: None }),
            idle: Mutex::default(),
        })
    }

    pub fn with<T>(&self, work: impl FnOnce(&Gate) -> T) -> Result<T> {
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let gate = {
            let mut current = self.first.lock().unwrap_or_else(PoisonError::into_inner);
            current.refresh();
            current.gate.lend(idle().pop())?
        };
        let outcome = work(&gate);
        idle().push(gate);
        Ok(outcome)
    }
}

impl Current {
    /// A broken change leaves the last good configuration in force. The watcher reports it.
    fn refresh(&mut self) {
        if self.read_at.elapsed() < REREAD_EVERY && self.gate.site().has_same_people() && self.gate.is_current() {
            return;
        }
        let changed = Site::load(&self.gate.site().layout).ok();
        if let Some(site) = changed.filter(|site| !self.gate.is_under(site) && Some(site.digest) != self.broken) {
            let digest = site.digest;
            self.broken = self.gate.reconfigure(site).err().map(|_| digest);
        }
        self.read_at = Instant::now();
    }
}
