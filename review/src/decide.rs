//! Records a reviewer's approval or rejection, and carries out whatever follows from it.

use icelock_base::{Digest, Error, ErrorKind, Result, Salt};
use icelock_exporter::Exporter;
use icelock_ledger::{
    Countersigned, Decision, Entry, Event, Kind, Panel, Recorded, Request, RequestId, Session,
    SignIn, State, Statement, Subject, Transaction, Verdict, message_salt, reason_digest,
};
use icelock_trust::Namespace;

use crate::comments::require_message;
use crate::recovery::{carry_out, give_up, update_folders};
use crate::view::THE_REQUEST;
use crate::{Caller, Gate, Signing, intake, submissions};

/// A decision that is yet to be signed.
pub struct DecisionRequest<'a> {
    pub request: RequestId,
    pub verdict: Verdict,
    pub reason: &'a str,
    /// The digest that the reviewer looked at. If the request has another digest, nothing is
    /// signed. If no digest is given, a request cannot be approved if it has changed since the
    /// reviewer could have seen it.
    pub digest: Option<Digest>,
    /// The ledger positions of the reviewer's queries of this request that are attached.
    pub queries: &'a [u64],
    /// A rejection's message for the sender of a delivery. It leaves the site in the feed's
    /// receipt.
    pub message: Option<&'a str>,
    pub signing: Signing<'a>,
}

impl DecisionRequest<'_> {
    /// Returns the text that must be signed for this decision on `digest`, at the site `origin`.
    pub fn statement(
        &self,
        origin: &str,
        digest: Digest,
        salt: &Salt,
        countersigned: Option<&Countersigned>,
    ) -> Result<String> {
        let message = self
            .message
            .map(|message| reason_digest(&message_salt(salt), message));
        let statement = Statement {
            site: origin,
            request: self.request,
            verdict: self.verdict,
            digest,
            reason: reason_digest(salt, self.reason)?,
            queries: self.queries,
            message: message.transpose()?,
            countersigned,
        };
        Ok(statement.text())
    }

    /// Fails unless there is a reason, and any message has a sender to go to.
    pub fn validate(&self) -> Result<()> {
        if self.reason.trim().is_empty() {
            return Err(Error::invalid("a decision needs a reason")
                .hint("give one with --reason")
                .in_field("reason"));
        }
        let Some(message) = self.message else {
            return Ok(());
        };
        if self.verdict != Verdict::Reject || self.request.kind != Kind::Import {
            return Err(Error::invalid(
                "only the rejection of a delivery can have a message for the sender",
            )
            .hint("leave the message out")
            .in_field("message"));
        }
        require_message(message, "message")
    }
}

/// Signs and records a decision. It returns once whatever follows from the decision has been
/// carried out.
pub fn decide(
    gate: &Gate,
    caller: &Caller<'_>,
    decision_request: &DecisionRequest<'_>,
) -> Result<()> {
    decision_request.validate()?;
    let id = decision_request.request;
    let action = decision_request.verdict.as_str();
    let person = caller.person;

    // Recovery must not carry out the very request that may be about to be rejected.
    let gate = &gate.recorder()?.recover_except(|other| other == id)?;
    require_visible_if_remote(gate, caller, id, action)?;
    let request_lock = gate.site().layout.lock(id.lock_name())?;
    if decision_request.verdict == Verdict::Reject {
        record_landed_commit(gate, id)?;
    }

    let recorded =
        gate.write(|transaction| record_decision(gate, transaction, caller, decision_request));
    let request = gate.ledger().read()?.find(id)?;
    let recorded = gate.record_if_refused(action, person, recorded, |entry| match &request {
        Some(request) => Entry::about(request, entry.event).by(&person.name),
        None => entry,
    });

    // This runs even after a refusal, because a process that died may have left this very request
    // half done.
    let carried_out = if request.is_some() {
        carry_out(gate, id)
    } else {
        Ok(())
    };
    recorded?;
    carried_out.map_err(|fault| mention_approval(gate, id, fault))?;

    // A delivery of several tables whose approvals have lapsed goes through its checks again.
    drop(request_lock);
    let request = gate.ledger().read()?.request(id)?;
    if request.state == State::Checking {
        intake::check_one(gate, id)?;
    }
    if request
        .tables()
        .any(|table| gate.site().file_feed_of(table).is_some())
    {
        update_folders(gate)?;
    }
    Ok(())
}

/// Fails if a caller on another machine may not see the request.
///
/// Anyone on the site's own machine could read everything as its administrator. Nothing needs
/// hiding there, so a refusal can give its real cause.
pub(crate) fn require_visible_if_remote(
    gate: &Gate,
    caller: &Caller<'_>,
    id: RequestId,
    action: &str,
) -> Result<()> {
    match caller.sign_in {
        SignIn::Local { .. } => Ok(()),
        SignIn::Challenge { .. } | SignIn::Link { .. } | SignIn::Oidc { .. } => {
            gate.visible_request(caller.viewer(), id, action)?;
            Ok(())
        }
    }
}

/// Returns whether an approved request has failed to be carried out, and has changed nothing yet.
/// Such a request can still be rejected.
pub(crate) fn is_stuck(session: &mut Session<'_>, request: &Request) -> Result<bool> {
    if request.state != State::Approved
        || request.blocked_on.is_none()
        || request.has_begun_to_leave()
    {
        return Ok(false);
    }
    Ok(!session.has_begun(request)?)
}

/// Adds to a fault that the request is approved all the same, if it is.
fn mention_approval(gate: &Gate, id: RequestId, fault: Error) -> Error {
    let request = gate
        .ledger()
        .read()
        .and_then(|mut session| session.request(id));
    if request.is_ok_and(|request| request.state == State::Approved) {
        fault.at(format_args!("{id} is approved, but not carried out yet"))
    } else {
        fault
    }
}

/// Records an approved request's commit, if it landed and its process then died. What is on main
/// must not be rejected.
fn record_landed_commit(gate: &Gate, id: RequestId) -> Result<()> {
    let request = gate.ledger().read()?.find(id)?;
    let Some(request) = request.filter(|request| request.state == State::Approved) else {
        return Ok(());
    };

    // Beginning a table transaction records any such commit.
    for table in request.tables() {
        match gate.lakehouse().begin(table, gate.ledger(), gate.monitor()) {
            Err(fault) if fault.kind == ErrorKind::Fault => return Err(fault),
            // A table that cannot be read is repaired to what the ledger says, which does not
            // include this request.
            Ok(_) | Err(_) => {}
        }
    }
    Ok(())
}

/// Checks that the caller may make the decision, and appends it to the ledger with the change of
/// state that it causes.
fn record_decision(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    caller: &Caller<'_>,
    decision_request: &DecisionRequest<'_>,
) -> Result<()> {
    let verdict = decision_request.verdict;
    let person = caller.person;

    let mut request = transaction.request(decision_request.request)?;
    if verdict == Verdict::Reject && is_stuck(transaction, &request)? {
        request = reopen_stuck(transaction, &request)?;
    }
    let id = request.id;
    let panel = Panel::with_approvals(gate.site(), &request, transaction)?;

    // Repeating the command after a fault, or after the quorum was lowered, does not count as a
    // second approval.
    let is_repeat = verdict == Verdict::Approve
        && panel.is_complete()
        && panel.approvers().contains(&person.name);
    if is_repeat && request.state == State::Approved {
        return Ok(());
    }
    if is_repeat && request.state == State::Pending {
        require_still_approvable(gate, transaction, &request)?;
        return approve_if_complete(gate, transaction, &request);
    }

    let (State::Pending, Some(digest)) = (request.state, request.digest) else {
        // Someone who could not even reject the request is told that, rather than its state.
        panel.require_may_decide(person, Verdict::Reject)?;
        return Err(Error::refused(format!(
            "{id} is {}, and only a pending request can be decided",
            request.state
        ))
        .hint(format!("see `icelock show {id}`")));
    };
    panel.require_may_decide(person, verdict)?;

    if let Some(seen) = decision_request.digest
        && seen != digest
    {
        return Err(
            Error::refused(format!("the digest of {id} is {digest}, not {seen}")).hint(format!(
                "what you looked at is not what you would sign: look again with `icelock show {id}`"
            )),
        );
    }
    if verdict == Verdict::Approve {
        require_still_approvable(gate, transaction, &request)?;
        if decision_request.digest.is_none() {
            require_unchanged_since_seen(transaction, id, &person.name)?;
        }
        if request.is_submission() {
            submissions::accept_remaining_files(gate, transaction, &request, person)?;
        }
    }

    let decision = sign_decision(gate, transaction, caller, decision_request, &panel, digest)?;
    transaction.append(Entry::about(&request, Event::Decided(decision)).by(&person.name))?;
    match verdict {
        Verdict::Approve => approve_if_complete(gate, transaction, &request),
        Verdict::Reject => {
            give_up(gate, transaction, &request)?;
            transaction.append(Entry::about(&request, Event::Rejected))
        }
    }
}

/// Lets the approvals of a stuck request lapse, so that it can be rejected. Returns the request as
/// it then is.
fn reopen_stuck(transaction: &mut Transaction<'_>, request: &Request) -> Result<Request> {
    let cause = "it could not be carried out".to_owned();
    transaction.append(Entry::about(request, Event::Lapsed { cause }))?;
    transaction.append(Entry::about(request, Event::Reopened))?;
    transaction.request(request.id)
}

/// Stores the reason as an annex, and returns the signed decision on `digest`.
fn sign_decision(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    caller: &Caller<'_>,
    decision_request: &DecisionRequest<'_>,
    panel: &Panel<'_>,
    digest: Digest,
) -> Result<Decision> {
    let id = decision_request.request;
    let verdict = decision_request.verdict;
    let signing = decision_request.signing;

    let countersigned = signing.countersigned(caller);
    if countersigned.is_some() && panel.needs_personal_signatures() {
        return Err(
            Error::refused(format!("{id} must be signed with your own key")).hint(format!(
                "run `icelock {verdict} {id} --key KEY --reason TEXT --digest {digest}`"
            )),
        );
    }

    for position in decision_request.queries {
        let is_own = transaction.read_at(*position)?.is_some_and(|read| {
            read.entry.request == Some(id) && read.entry.actor.as_ref() == Some(&caller.person.name)
        });
        if !is_own {
            return Err(Error::invalid(format!(
                "entry {position} is not one of your queries of {id}"
            ))
            .hint(format!("`icelock show {id}` lists them")));
        }
    }

    let salt = signing.salt()?;
    let statement =
        decision_request.statement(gate.origin(), digest, &salt, countersigned.as_ref())?;
    let (key, signature) = signing.sign(transaction, caller, Namespace::Decision, &statement)?;
    let mut message = None;
    if let Some(text) = decision_request.message {
        message = Some(transaction.attach_salted(Some(id), message_salt(&salt), &text)?);
    }
    let reason = transaction.attach_salted(Some(id), salt, &decision_request.reason)?;
    Ok(Decision {
        verdict,
        digest,
        reason,
        key,
        signature,
        countersigned,
        configuration: gate.site().digest,
        queries: decision_request.queries.to_vec(),
        message,
    })
}

/// Fails if the request's dossier cannot be produced, or if the request is an export that may no
/// longer leave.
fn require_still_approvable(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    request: &Request,
) -> Result<()> {
    let dossier = transaction.dossier(request)?;
    match &dossier.subject {
        Subject::Import(_) | Subject::Change(_) => Ok(()),
        Subject::Export(export) => {
            Exporter::require_open_tables(
                transaction,
                request.table.iter().chain(export.other_tables()),
            )?;
            gate.exporter()
                .still_permitted(transaction, request, export)?;
            submissions::require_no_changes_wanted(gate, transaction, request)
        }
    }
}

/// Records that the request is approved, if its quorum is complete.
fn approve_if_complete(
    gate: &Gate,
    transaction: &mut Transaction<'_>,
    request: &Request,
) -> Result<()> {
    let panel = Panel::with_approvals(gate.site(), request, transaction)?;
    if !panel.is_complete() {
        return Ok(());
    }

    let approved = Event::Approved {
        configuration: gate.site().digest,
        approvers: panel.approvers().to_vec(),
    };
    transaction.append(Entry::about(request, approved))
}

/// Fails if the request has a newer dossier than the one that `reviewer` may have seen.
pub(crate) fn require_unchanged_since_seen(
    session: &mut Session<'_>,
    id: RequestId,
    reviewer: &str,
) -> Result<()> {
    let mut versions_under_review = 0;
    let mut has_viewed = false;
    let mut has_viewed_latest = false;
    for Recorded { entry, .. } in session.history(id)? {
        let is_view = matches!(&entry.event, Event::Viewed { what, .. } if what == THE_REQUEST);
        if entry.event.dossier().is_some() && !entry.is_for_further_table {
            has_viewed_latest = false;
            if matches!(entry.event, Event::Staged { .. } | Event::Frozen { .. }) {
                versions_under_review += 1;
            }
        } else if is_view && entry.actor.as_deref() == Some(reviewer) {
            has_viewed = true;
            has_viewed_latest = true;
        }
    }

    // Lists and the administrator's views are not recorded. So a reviewer with no recorded view may
    // know any version that has been under review.
    let has_changed = if has_viewed {
        !has_viewed_latest
    } else {
        versions_under_review > 1
    };
    if has_changed {
        return Err(Error::refused(format!("{id} has changed since you may have seen it")).hint(format!(
            "look again with `icelock show {id} --key KEY`, or give the digest that you saw with \
             --digest"
        )));
    }
    Ok(())
}
