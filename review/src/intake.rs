//! Starting a pass over the inbox or over media, with all that must come before it.

use std::cell::Cell;

use icelock_base::{Error, Result};
use icelock_landing::{Origin, Pass};
use icelock_ledger::{Entry, Kind, Panel, RequestId, State, Verdict};
use icelock_site::LockName;
use icelock_trust::Person;

use crate::changes::follow_configuration;
use crate::status::save_last_faults;
use crate::{Caller, Gate, Writer};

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
    // A pass that an approved change has overtaken is made again under the new configuration.
    let is_overtaken = pass.is_err()
        && matches!(origin, Origin::Watched { .. })
        && gate
            .configuration()
            .predates_a_change(gate.ledger())
            .unwrap_or(false);
    if is_overtaken {
        return Ok(Pass {
            is_outdated: true,
            ..Pass::default()
        });
    }
    if !(has_skipped.get() && is_faultless) {
        save_last_faults(gate, &pass);
    }
    pass
}

/// Has quarantined deliveries checked afresh: those in `ids`, and the backlog of `feed`. It makes a
/// pass over the inbox, where their late files may lie.
pub fn recheck(gate: &Gate, ids: &[RequestId], feed: Option<&str>) -> Result<Pass> {
    gate.rules()?;
    let recorder = gate.recorder()?;
    let landing = recorder.landing();
    let backlog = match feed {
        Some(feed) => landing.backlog(feed)?,
        None => Vec::new(),
    };

    for id in ids {
        landing.recheck(*id)?;
    }
    // A delivery that cannot be reopened must not hold up the rest of a backlog.
    let mut stuck = Vec::new();
    for id in backlog {
        if let Err(error) = landing.recheck(id) {
            stuck.push((Some(id), error));
        }
    }

    let mut pass = ingest(gate, Origin::Inbox, |_| false)?;
    pass.faults.extend(stuck);
    Ok(pass)
}

/// Has a rejected delivery checked afresh, so that it goes to its reviewers again. The caller must
/// be one of those.
pub fn reopen(gate: &Writer<'_>, caller: &Caller<'_>, id: RequestId, reason: &str) -> Result<()> {
    if reason.trim().is_empty() {
        return Err(Error::invalid("reopening needs a reason")
            .hint("give one with --reason")
            .in_field("reason"));
    }
    gate.rules()?;
    let request = gate.visible_request(caller.viewer(), id, "reopen")?;
    let person = caller.person;
    gate.record_if_refused(
        "reopen",
        person,
        record_reopening(gate, person, id, reason),
        |entry| Entry::about(&request, entry.event).by(&person.name),
    )?;
    check_one(gate, id)
}

/// Makes a pass that checks only this delivery.
pub(crate) fn check_one(gate: &Gate, id: RequestId) -> Result<()> {
    let pass = ingest(gate, Origin::Inbox, |other| other != id)?;
    match pass
        .faults
        .into_iter()
        .find(|(faulted, _)| *faulted == Some(id))
    {
        Some((_, fault)) => {
            Err(fault.at(format_args!("{id} is to be checked again, and is not yet")))
        }
        None => Ok(()),
    }
}

fn record_reopening(gate: &Writer<'_>, person: &Person, id: RequestId, reason: &str) -> Result<()> {
    let _intake_lock = gate.site().layout.lock(LockName::Intake)?;
    let request = gate.ledger().read()?.request(id)?;
    if id.kind != Kind::Import || request.state != State::Rejected {
        let hint = match (id.kind, request.state) {
            (Kind::Import, State::Quarantined) => {
                format!("the administrator can run `icelock recheck {id}`")
            }
            (Kind::Import, _) => format!("see `icelock show {id}`"),
            (Kind::Export | Kind::Change, _) => "ask for it again".to_owned(),
        };
        return Err(Error::refused(format!(
            "{id} is {}, and only a rejected delivery can be reopened",
            request.state
        ))
        .hint(hint));
    }
    if request.is_by(person) {
        return Err(Error::refused(format!(
            "{} signed {id}, and no one reopens their own delivery",
            person.name
        ))
        .hint("ask another reviewer"));
    }
    Panel::empty(gate.site(), &request)?.require_may_decide(person, Verdict::Reject)?;
    gate.landing().reopen(&request, &person.name, reason)
}

/// Runs recovery, follows the configuration, and makes the pass. The result has the faults of all
/// three.
fn recover_and_pass(
    gate: &Gate,
    origin: Origin<'_>,
    is_skipped: impl Fn(RequestId) -> bool,
) -> Result<Pass> {
    let rules = gate.rules()?;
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
