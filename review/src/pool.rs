//! Lets many callers use one site at once, each under the configuration as it is at that moment.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use icelock_base::{Monitor, Result};

use crate::Gate;

/// How often the whole configuration is read again. Reading many scan rules and looking for new
/// files is too slow to do for every call. The rest of the configuration is checked for every call.
const RELOAD_INTERVAL: Duration = Duration::from_secs(2);

/// A pool of gates to one site.
pub struct GatePool {
    primary: Mutex<Primary>,
    /// The gates that no caller is using. They are kept for their connections.
    idle: Mutex<Vec<Gate>>,
}

/// The gate that follows the configuration's files. Every other gate takes its configuration from
/// this one.
struct Primary {
    gate: Gate,
    reloaded_at: Instant,
}

impl GatePool {
    pub fn new(gate: &Gate) -> Result<Self> {
        let primary = Primary {
            gate: gate.clone_with_new_connections()?,
            reloaded_at: Instant::now(),
        };
        Ok(Self {
            primary: Mutex::new(primary),
            idle: Mutex::default(),
        })
    }

    /// Runs `work` on a gate that no other caller is using, under the present configuration.
    pub fn with<T>(&self, work: impl FnOnce(&Gate) -> T) -> Result<T> {
        let gate = self.take()?;
        let outcome = work(&gate);
        self.lock_idle().push(gate);
        Ok(outcome)
    }

    /// Works like [`Self::with`], for work that `monitor` can stop.
    pub fn with_monitor<T>(&self, monitor: Monitor, work: impl FnOnce(&Gate) -> T) -> Result<T> {
        let mut gate = self.take()?;
        let shared = std::mem::replace(&mut gate.monitor, monitor);
        let outcome = work(&gate);
        gate.monitor = shared;
        self.lock_idle().push(gate);
        Ok(outcome)
    }

    fn take(&self) -> Result<Gate> {
        let mut primary = self.primary.lock().unwrap_or_else(PoisonError::into_inner);
        primary.reload_if_needed();
        primary.gate.clone_for_thread(self.lock_idle().pop())
    }

    fn lock_idle(&self) -> MutexGuard<'_, Vec<Gate>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Primary {
    fn reload_if_needed(&mut self) {
        let is_up_to_date = self.reloaded_at.elapsed() < RELOAD_INTERVAL
            && self.gate.broken_edit.is_none()
            && self.gate.site().has_same_access()
            && self.gate.is_current();
        if is_up_to_date {
            return;
        }

        // The error is ignored here, because the watcher reports a broken edit.
        let _ = self.gate.reload();
        self.reloaded_at = Instant::now();
    }
}
