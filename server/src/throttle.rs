//! Limits on recording failed sign-ins. They cost their sender nothing, so only a few of them may
//! reach the ledger.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// The period to which the limits below apply.
const WINDOW: Duration = Duration::from_secs(3600);
const MAX_RECORDED_PER_ADDRESS: u32 = 10;
const MAX_RECORDED_IN_TOTAL: u32 = 30;
const MAX_TRACKED_ADDRESSES: usize = 10_000;

/// The counts of recent failed sign-ins. A valid sign-in is never held up, so no one can lock
/// others out.
#[derive(Default)]
pub struct Throttle(Mutex<Window>);

#[derive(Default)]
struct Window {
    started_at: Option<Instant>,
    /// The number of failures that were allowed onto the ledger.
    recorded: u32,
    /// The number of failures from each address, whether or not they were recorded.
    failures: HashMap<IpAddr, u32>,
}

impl Throttle {
    /// Counts a failure, and returns whether it may be recorded on the ledger.
    pub fn count_failure(&self, peer: IpAddr) -> bool {
        let mut window = self.current_window();
        if window.failures.len() >= MAX_TRACKED_ADDRESSES && !window.failures.contains_key(&peer) {
            return false;
        }

        let failures = window.failures.entry(peer).or_default();
        *failures = failures.saturating_add(1);
        if *failures > MAX_RECORDED_PER_ADDRESS || window.recorded >= MAX_RECORDED_IN_TOTAL {
            return false;
        }

        window.recorded += 1;
        true
    }

    /// Returns whether an address has failed more often than the ledger records.
    pub fn is_over_limit(&self, peer: IpAddr) -> bool {
        self.current_window()
            .failures
            .get(&peer)
            .is_some_and(|failures| *failures > MAX_RECORDED_PER_ADDRESS)
    }

    /// Locks the counts, and starts them again if their window has passed.
    fn current_window(&self) -> MutexGuard<'_, Window> {
        let mut window = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if window
            .started_at
            .is_none_or(|started_at| started_at.elapsed() > WINDOW)
        {
            *window = Window {
                started_at: Some(Instant::now()),
                ..Window::default()
            };
        }
        window
    }
}
