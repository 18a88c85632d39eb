//! Who may ask for a change, and the changes that follow from an edit of the configuration.

use icelock_base::{Error, Result, clock};
pub use icelock_changes::ChangeBody;
use icelock_changes::Requester;
use icelock_ledger::{Action, Entry, Request, RequestId};
use icelock_site::{LockName, Site, TableName};
use icelock_trust::{Person, Role};

use crate::sight::{Marking, Sight};
use crate::tables::require_visible_table;
use crate::{Caller, Gate, Viewer, Writer};

/// Opens a request for a change. A refusal is recorded on the ledger.
pub fn propose(gate: &Writer<'_>, caller: &Caller<'_>, body: &ChangeBody) -> Result<RequestId> {
    if body.reason.trim().is_empty() {
        return Err(Error::invalid("a change needs a reason")
            .hint("give one with --reason")
            .in_field("reason"));
    }

    let action = body.action.as_str();
    let mut deliveries = Vec::new();
    for id in body.requests() {
        deliveries.push(gate.visible_request(caller.viewer(), id, action)?);
    }
    if let Some(table) = &body.table {
        require_visible_table(gate, caller.viewer(), table, action)?;
        require_cleared_for_key(gate, caller.viewer(), table, &body.filters)?;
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
    let id = gate.record_if_refused(action, person, opened, |entry| Entry {
        request: body.delivery,
        table: body.table.clone(),
        ..entry
    })?;
    // A purge hides its deliveries at once.
    if body.action == Action::Purge {
        crate::recovery::update_folders(gate)
            .map_err(|fault| fault.at(format_args!("{id} is open")))?;
    }
    Ok(id)
}

/// Deletes the rows of a dropped table whose time is up. Returns whether it did or, with
/// `is_dry_run`, whether it would.
pub fn delete_dropped_if_due(
    gate: &Writer<'_>,
    table: &TableName,
    is_dry_run: bool,
) -> Result<bool> {
    icelock_changes::delete_if_due(&gate.changer(), table, is_dry_run)
}

/// Refuses a condition on a column above the viewer's clearance, because the number of rows that
/// meet it reveals its values.
fn require_cleared_for_key(
    gate: &Gate,
    viewer: Viewer<'_>,
    name: &TableName,
    conditions: &[String],
) -> Result<()> {
    if conditions.is_empty() {
        return Ok(());
    }
    let site = gate.site();
    let columns = gate.lakehouse().find(name)?.map(|table| table.columns());
    for column in columns.unwrap_or_default() {
        let is_named = |condition: &String| {
            let (written, _) = condition.split_once('=').unwrap_or_default();
            written.trim().to_lowercase() == column.to_lowercase()
        };
        let labels = gate.configuration.feeds.labels_of(name, &column);
        let marking =
            Marking::of(site.label_of_table(name)).join_stored_labels(&site.labels, labels);
        if conditions.iter().any(is_named) && !Sight::new(site, viewer).may_see(&marking) {
            let refusal = Error::refused(format!(
                "{column} is classified above your clearance, so you cannot erase by it"
            ));
            return gate.refuse(
                viewer,
                "erase",
                refusal.hint("have someone ask who is cleared for it"),
            );
        }
    }
    Ok(())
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
pub(crate) fn may_propose(site: &Site, person: &Person, deliveries: &[Request]) -> bool {
    if person.is(Role::Reviewer) || person.is(Role::Auditor) {
        return true;
    }
    let signs_for = |delivery: &Request| {
        let feed = delivery.feed().and_then(|feed| site.feeds.get(feed));
        delivery.import().is_some()
            && feed.is_some_and(|feed| feed.has_signer(person, clock::now()))
    };
    !deliveries.is_empty() && deliveries.iter().all(signs_for)
}
