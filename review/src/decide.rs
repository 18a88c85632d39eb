use icelock_base::{Digest, Error, ErrorKind, Result};
use icelock_exporter::Exporter;
use icelock_ledger::{
    Countersigned, Decision, Entry, Event, Panel, Recorded, Request, RequestId, Session, SignIn, State, Statement,
    Transaction, Verdict,
};
use icelock_trust::Namespace;

use crate::recovery::{carry_out, give_up};
use crate::view::THE_REQUEST;
use crate::{Caller, Gate, Signing};

/// A decision that is yet to be signed.
pub struct Ruling<'a> {
    pub request: RequestId,
    pub verdict: Verdict,
    pub reason: &'a str,
    /// The digest that the reviewer looked at. If the request has another, nothing is signed. Without one, nothing is
    /// approved that has changed since they could have seen it.
    pub digest: Option<Digest>,
    pub signing: Signing<'a>,
}

/// Signs and records a decision, and returns once what follows from it is carried out.
pub fn decide(gate: &Gate, caller: &Caller<'_>, ruling: &Ruling<'_>) -> Result<()> {
    if ruling.reason.trim().is_empty() {
        return Err(Error::invalid("a decision needs a reason").hint("give one with --reason"));
    }
    let (id, action) = (ruling.request, ruling.verdict.as_str());
    // Recovery must not carry out the very request that may be about to be rejected.
    let gate = &gate.recorder()?.recover_except(|other| other == id)?;
    let person = caller.person;
    require_visible_if_remote(gate, caller, id, action)?;
    let _ours = gate.site().layout.lock(id.lock_name())?;
    if ruling.verdict == Verdict::Reject {
        record_what_has_landed(gate, id)?;
    }
    let recorded = gate.write(|transaction| record_decision(gate, transaction, caller, ruling));
    let request = gate.ledger().read()?.find(id)?;
    let describe = |entry: Entry| match &request {
        Some(request) => Entry::about(request, entry.event).by(&person.name),
        None => entry,
    };
    let recorded = gate.logging_denial(action, person, recorded, describe);
    // Also after a refusal, since a dead process may have left this very request half done.
    let carried_out = request.as_ref().map_or(Ok(()), |_| carry_out(gate, id));
    recorded?;
    carried_out.map_err(|fault| match gate.ledger().read().and_then(|mut session| session.request(id)) {
        Ok(request) if request.state == State::Approved => {
            fault.at(format_args!("{id} is approved, but not carried out yet"))
        }
        _ => fault,
    })
}

/// On the site's own machine anyone could read all as its administrator, so there a refusal says its real cause.
pub(crate) fn require_visible_if_remote(gate: &Gate, caller: &Caller<'_>, id: RequestId, action: &str) -> Result<()> {
    match caller.sign_in {
        SignIn::Local { .. } => Ok(()),
        _ => gate.visible(caller.viewer(), id, action).map(drop),
    }
}

/// A commit can land and its process die. What is on main must not be rejected.
fn record_what_has_landed(gate: &Gate, id: RequestId) -> Result<()> {
    let request = gate.ledger().read()?.find(id)?.filter(|request| request.state == State::Approved);
    let Some(table) = request.and_then(|request| request.table) else { return Ok(()) };
    match gate.lakehouse().begin(&table, gate.ledger(), gate.monitor()) {
        Err(fault) if fault.kind == ErrorKind::Fault => Err(fault),
        // A table that cannot be read is repaired to what the ledger says, which is without this request.
        _ => Ok(()),
    }
}

fn record_decision(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    caller: &Caller<'_>,
    ruling: &Ruling<'_>,
) -> Result<()> {
    let mut request = transaction.request(ruling.request)?;
    if ruling.verdict == Verdict::Reject && is_stuck(transaction, &request)? {
        let cause = "it could not be carried out".to_owned();
        transaction.append(Entry::about(&request, Event::Lapsed { cause }))?;
        transaction.append(Entry::about(&request, Event::Reopened))?;
        request = transaction.request(request.id)?;
    }
    let (id, person) = (request.id, caller.person);
    let panel = Panel::convene(gate.site(), &request, transaction)?;
    // Repeating the command after a fault, or after the quorum was lowered, is no second approval.
    if ruling.verdict == Verdict::Approve && panel.is_complete() && panel.approvers().contains(&person.name) {
        match request.state {
            State::Approved => return Ok(()),
            State::Pending => {
                return require_current(gate, transaction, &request)
                    .and_then(|()| approve_if_complete(gate, transaction, &request));
            }
            _ => {}
        }
    }
    let (State::Pending, Some(digest)) = (request.state, request.digest) else {
        panel.admit(person, Verdict::Reject)?;
        return Err(Error::refused(format!("{id} is {}, and only a pending request can be decided", request.state))
            .hint(format!("see `icelock show {id}`")));
    };
    panel.admit(person, ruling.verdict)?;
    if let Some(seen) = ruling.digest.filter(|seen| *seen != digest) {
        return Err(Error::refused(format!("the digest of {id} is {digest}, not {seen}"))
            .hint(format!("what you looked at is not what you would sign: look again with `icelock show {id}`")));
    }
    if ruling.verdict == Verdict::Approve {
        require_current(gate, transaction, &request)?;
        if ruling.digest.is_none() && has_changed_since_seen(transaction, id, &person.name)? {
            return Err(Error::refused(format!("{id} has changed since you may have seen it")).hint(format!(
                "look again with `icelock show {id} --key KEY`, or give the digest that you saw with --digest"
            )));
        }
    }

    let countersigned = matches!(ruling.signing, Signing::Site)
        .then(|| Countersigned { person: person.name.clone(), sign_in: caller.sign_in.clone() });
    if countersigned.is_some() && panel.needs_personal_signatures() {
        return Err(Error::refused(format!("{id} must be signed with your own key"))
            .hint(format!("run `icelock {} {id} --key KEY --reason TEXT --digest {digest}`", ruling.verdict)));
    }
    let (verdict, reason) =
        (ruling.verdict, transaction.attach_salted(Some(id), ruling.signing.salt()?, &ruling.reason)?);
    let statement =
        Statement { site: gate.origin(), request: id, verdict, digest, reason, countersigned: countersigned.as_ref() };
    let (key, signature) = ruling.signing.sign(transaction, caller, Namespace::Decision, &statement.text())?;
    let decision =
        Decision { verdict, digest, reason, key, signature, countersigned, configuration: gate.site().digest };
    transaction.append(Entry::about(&request, Event::Decided(decision)).by(&person.name))?;
    if ruling.verdict == Verdict::Reject {
        give_up(gate, transaction, &request)?;
        return transaction.append(Entry::about(&request, Event::Rejected));
    }
    approve_if_complete(gate, transaction, &request)
}

/// No one approves a digest whose dossier cannot be produced, or an export that may no longer leave.
fn require_current(gate: &Gate, transaction: &mut Transaction<'_>, request: &Request) -> Result<()> {
    let dossier = transaction.dossier(request)?;
    let Some(export) = dossier.export() else { return Ok(()) };
    Exporter::require_no_purge(transaction, request.table.iter().chain(export.joined.keys()))?;
    gate.exporter().still_permitted(transaction, request, export).map(drop)
}

/// Records that the quorum is complete, if it is.
fn approve_if_complete(gate: &Gate, transaction: &mut Transaction<'_>, request: &Request) -> Result<()> {
    let panel = Panel::convene(gate.site(), request, transaction)?;
    if !panel.is_complete() {
        return Ok(());
    }
    transaction.append(Entry::about(
        request,
        Event::Approved { configuration: gate.site().digest, approvers: panel.approvers().to_vec() },
    ))
}

/// Lists and the administrator's views are not recorded, so whoever has never been shown it may know any version
/// that was before the reviewers.
fn has_changed_since_seen(session: &mut Session<'_>, id: RequestId, person: &str) -> Result<bool> {
    let mut versions_under_review = 0;
    let mut has_seen_the_latest = None;
    for Recorded { entry, .. } in session.history(id)? {
        if entry.event.dossier().is_some() {
            versions_under_review += usize::from(matches!(entry.event, Event::Staged { .. } | Event::Frozen { .. }));
            has_seen_the_latest = has_seen_the_latest.and(Some(false));
        } else if matches!(&entry.event, Event::Viewed { what, .. } if what == THE_REQUEST)
            && entry.actor.as_deref() == Some(person)
        {
            has_seen_the_latest = Some(true);
        }
    }
    Ok(!has_seen_the_latest.unwrap_or(versions_under_review <= 1))
}

/// Whether an approved request has failed to be carried out, and has changed nothing yet. It can then be rejected.
pub(crate) fn is_stuck(session: &mut Session<'_>, request: &Request) -> Result<bool> {
    if request.state != State::Approved || request.blocked_on.is_none() || request.has_begun_to_leave() {
        return Ok(false);
    }
    Ok(!session.has_begun(request)?)
}
