//! Starting a pass over the inbox or over media, with all that must come before it.

use std::cell::Cell;

use icelock_base::Result;
use icelock_landing::{Origin, Pass};
use icelock_ledger::RequestId;

use crate::changes::follow_configuration;
use crate::status::save_last_faults;
use crate::{Gate, Writer};

/// Makes one pass. `is_deferred` names the requests that have met a fault, and are left for a later
/// pass.
pub fn ingest(
    gate: &Gate,
    origin: Origin<'_>,
    is_deferred: impl Fn(RequestId) -> bool,
) -> Result<Pass> {
    let has_skipped = Cell::new(false);
    let is_skipped = |id| {
        let skips = is_deferred(id);
        if skips {
            has_skipped.set(true);
        }
        skips
    };
    let pass = recover_and_pass(gate, origin, is_skipped);

    // The fault of a deferred request must stay on record until the request has been tried again.
    let is_faultless = pass.as_ref().is_ok_and(|pass| pass.faults.is_empty());
    if !(has_skipped.get() && is_faultless) {
        save_last_faults(gate, &pass);
    }
    pass
}

/// Has quarantined deliveries checked afresh: those in `ids`, and the backlog of `feed`. It makes a
/// pass over the inbox, where their late files may lie.
pub fn recheck(gate: &Gate, ids: &[RequestId], feed: Option<&str>) -> Result<Pass> {
    gate.configuration().rules()?;
    let recorder = gate.recorder()?;
    let landing = recorder.landing();
    let backlog = match feed {
        Some(feed) => landing.backlog(feed)?,
        None => Vec::new(),
    };

    for id in ids {
        landing.reopen(*id)?;
    }
    // A delivery that cannot be reopened must not hold up the rest of a backlog.
    let mut stuck = Vec::new();
    for id in backlog {
        if let Err(error) = landing.reopen(id) {
            stuck.push((Some(id), error));
        }
    }

    let mut pass = ingest(gate, Origin::Inbox, |_| false)?;
    pass.faults.extend(stuck);
    Ok(pass)
}

/// Runs recovery, follows the configuration, and makes the pass. The result has the faults of all
/// three.
fn recover_and_pass(
    gate: &Gate,
    origin: Origin<'_>,
    is_skipped: impl Fn(RequestId) -> bool,
) -> Result<Pass> {
    let rules = gate.configuration().rules()?;
    let Writer { recovery, .. } = gate.recorder()?.recover_except(&is_skipped)?;
    gate.require_signers()?;
    let followed = follow_configuration(gate);

    let mut pass = gate.landing().run_pass(origin, rules, is_skipped)?;
    if let Err(error) = followed {
        pass.faults.push((None, error));
    }
    pass.carried_out = recovery.carried_out;
    pass.faults.extend(
        recovery
            .faults
            .into_iter()
            .map(|(id, error)| (Some(id), error)),
    );
    Ok(pass)
}
