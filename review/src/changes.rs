//! Who may ask for a change, and the changes that follow from an edit of the configuration.

use icelock_base::{Error, Result, clock};
pub use icelock_changes::ChangeBody;
use icelock_changes::Requester;
use icelock_ledger::{Entry, Request, RequestId};
use icelock_site::{LockName, Site};
use icelock_trust::{Person, Role};

use crate::tables::require_visible_table;
use crate::{Caller, Gate, Writer};

/// Opens a request for a change. A refusal is recorded on the ledger.
pub fn propose(gate: &Writer<'_>, caller: &Caller<'_>, body: &ChangeBody) -> Result<RequestId> {
    if body.reason.trim().is_empty() {
        return Err(Error::invalid("a change needs a reason").hint("give one with --reason"));
    }

    let action = body.action.as_str();
    let mut deliveries = Vec::new();
    for id in body.delivery.iter().chain(&body.more_deliveries) {
        deliveries.push(gate.visible_request(caller.viewer(), *id, action)?);
    }
    if let Some(table) = &body.table {
        require_visible_table(gate, caller.viewer(), table, action)?;
    }

    let person = caller.person;
    let opened = if may_propose(gate.site(), person, &deliveries) {
        let requester = Requester {
            name: &person.name,
            key: caller.sign_in.key(),
            reason: &body.reason,
        };
        icelock_changes::propose(&gate.changer(), body, &deliveries, &requester)
    } else {
        Err(
            Error::refused(format!("{} may not ask for this change", person.name))
                .hint("have a reviewer or an auditor ask for it"),
        )
    };
    gate.record_if_refused(action, person, opened, |entry| Entry {
        request: body.delivery,
        table: body.table.clone(),
        ..entry
    })
}

/// Opens the changes that the configuration calls for, and withdraws those that it no longer calls
/// for.
pub fn follow_configuration(gate: &Gate) -> Result<()> {
    let gate = gate.recorder()?;
    let _proposals_lock = gate.site().layout.lock(LockName::Proposals)?;

    // A service that has kept its last good configuration must not undo what another process did
    // under a newer one.
    if gate.broken_edit.is_some() || !gate.site().has_same_access() || !gate.is_current() {
        return Ok(());
    }
    icelock_changes::follow_configuration(&gate.changer())
}

/// Reviewers and auditors may ask for any change. A signer may ask to take back deliveries of their
/// own feeds.
fn may_propose(site: &Site, person: &Person, deliveries: &[Request]) -> bool {
    if person.is(Role::Reviewer) || person.is(Role::Auditor) {
        return true;
    }
    let signs_for = |delivery: &Request| {
        let feed = delivery.feed().and_then(|feed| site.feeds.get(feed));
        feed.is_some_and(|feed| feed.has_signer(person, clock::now()))
    };
    !deliveries.is_empty() && deliveries.iter().all(signs_for)
}
