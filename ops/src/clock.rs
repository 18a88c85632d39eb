//! Keeping the site's count of time, and a person's word on the clock.

use icelock_base::{Error, Result, clock};
use icelock_ledger::{Entry, Event};
use icelock_review::Gate;
use icelock_site::{Clock, Time};

/// From now on, whatever has run out by this machine's clock expires.
pub fn confirm_clock(gate: &Gate, reason: &str) -> Result<Time> {
    if reason.trim().is_empty() {
        return Err(Error::invalid("confirming the clock needs a reason").hint("give one with --reason"));
    }
    let gate = &gate.recorder()?;
    let counted = gate.time()?.counted;
    gate.write(|transaction| {
        let reason = transaction.attach(None, &reason)?;
        transaction.append(Entry::new(Event::ClockConfirmed { counted, reason }))
    })?;
    Clock::of(&gate.site().layout).confirm(clock::now())?;
    gate.time()
}
