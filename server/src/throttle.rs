//! Failed sign-ins cost their sender nothing, so only a few of them may reach the ledger.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_secs(3600);
const FROM_ONE_ADDRESS: u32 = 10;
const FROM_ALL: u32 = 30;
const MOST_ADDRESSES: usize = 10_000;

/// A sound sign-in is never held up, so no one can lock others out.
#[derive(Default)]
pub struct Throttle(Mutex<Window>);

#[derive(Default)]
struct Window {
    began: Option<Instant>,
    recorded: u32,
    failures: HashMap<IpAddr, u32>,
}

impl Throttle {
    /// Counts a failure, and says whether it goes on the ledger.
    pub fn may_record(&self, peer: IpAddr) -> bool {
        let mut window = self.window();
        if window.failures.len() >= MOST_ADDRESSES {
            return false;
        }
        let failures = window.failures.entry(peer).or_default();
        *failures = failures.saturating_add(1);
        let may_record = *failures <= FROM_ONE_ADDRESS && window.recorded < FROM_ALL;
        window.recorded += u32::from(may_record);
        may_record
    }

    pub fn is_over(&self, peer: IpAddr) -> bool {
        self.window().failures.get(&peer).is_some_and(|failures| *failures > FROM_ONE_ADDRESS)
    }

    fn window(&self) -> MutexGuard<'_, Window> {
        let mut window = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if window.began.is_none_or(|began| began.elapsed() > WINDOW) {
            *window = Window { began: Some(Instant::now()), ..Window::default() };
        }
        window
    }
}
