//! One site for many callers at once, each under the configuration as it is at that moment.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use icelock_base::Result;

use crate::Gate;

/// Scan rules can be many, and new files are not looked for, so those are read only this often. The rest is, for every
/// call.
const REREAD_EVERY: Duration = Duration::from_secs(2);

pub struct Gates {
    first: Mutex<Current>,
    idle: Mutex<Vec<Gate>>,
}

struct Current {
    gate: Gate,
    read_at: Instant,
}

impl Gates {
    pub fn new(gate: &Gate) -> Result<Self> {
        Ok(Self { first: Mutex::new(Current { gate: gate.twin()?, read_at: Instant::now() }), idle: Mutex::default() })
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
    /// The watcher reports an edit that is broken.
    fn refresh(&mut self) {
        let gate = &mut self.gate;
        if self.read_at.elapsed() < REREAD_EVERY
            && gate.broken.is_none()
            && gate.site().has_same_access()
            && gate.is_current()
        {
            return;
        }
        let _ = gate.reload();
        self.read_at = Instant::now();
    }
}
