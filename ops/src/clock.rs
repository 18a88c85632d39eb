//! Confirming that this machine's clock is right, where it disagrees with the site's own count of
//! time.

use icelock_base::{Error, Result, clock};
use icelock_ledger::{Entry, Event};
use icelock_review::Gate;
use icelock_site::{Clock, Time};

/// Records that a person vouches for this machine's clock, and sets the site's count to it. From
/// then on, whatever has run out by that clock expires.
pub fn confirm_clock(gate: &Gate, reason: &str) -> Result<Time> {
    if reason.trim().is_empty() {
        return Err(
            Error::invalid("confirming the clock needs a reason").hint("give one with --reason")
        );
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
