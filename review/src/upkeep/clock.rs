//! Keeping the site's count of time, and a person's word on the clock.

use icelock_ledger::{Entry, Event, Search};
use icelock_site::{Clock, Time};
use icelock_trust::{Error, Result, clock};

use crate::Gate;

impl Gate {
    pub fn time(&self) -> Result<Time> {
        self.keep_counting()?;
        Clock::of(&self.site().layout).read()
    }

    /// From now on, whatever has run out by this machine's clock expires.
    pub fn confirm_clock(&self, reason: &str) -> Result<Time> {
        if reason.trim().is_empty() {
            return Err(Error::invalid("confirming the clock needs a reason").hint("give one with --reason"));
        }
        self.begin_writing()?;
        let counted = self.time()?.counted;
        self.ledger.write(|transaction| {
            let reason = transaction.attach(None, &reason)?;
            transaction.append(Entry::new(Event::ClockConfirmed { counted, reason }))
        })?;
        Clock::of(&self.site().layout).confirm(clock::now())?;
        self.time()
    }

    pub(crate) fn keep_counting(&self) -> Result<()> {
        Clock::of(&self.site().layout).keep_counting(|| {
            let last = self.ledger.read()?.search(&Search { limit: Some(1), ..Search::default() })?.pop();
            Ok(last.map_or_else(clock::now, |last| last.time))
        })
    }
}
