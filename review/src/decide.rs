use icelock_ledger::{Entry, Event, Kind, Panel, Request, RequestId, State, Statement, Transaction, Verdict};
use icelock_trust::{Digest, Error, Person, PersonalKey, Result};

use crate::Gate;

/// A decision that is yet to be signed.
pub struct Ruling<'a> {
    pub request: RequestId,
    pub verdict: Verdict,
    pub reason: &'a str,
    /// The digest that the reviewer looked at. If the request has another, nothing is signed.
    pub digest: Option<Digest>,
}

impl Gate {
    /// Signs and records a decision, and returns once what follows from it is carried out.
    pub fn decide(&self, key: &PersonalKey, ruling: &Ruling<'_>) -> Result<()> {
        if ruling.reason.trim().is_empty() {
            return Err(Error::invalid("a decision needs a reason").hint("give one with --reason"));
        }
        let (id, action) = (ruling.request, ruling.verdict.as_str());
        self.begin_writing()?;
        self.finish_unfinished(|other| other == id)?;
        let person = self.identify(key, action)?;
        let _ours = self.site().layout.lock(&id.to_string())?;
        let recorded = self.ledger.write(|transaction| self.record_decision(transaction, key, person, ruling));
        let request = self.ledger.read()?.find(id)?;
        let describe = |entry: Entry| match &request {
            Some(request) => Entry::about(request, entry.event).by(&person.name),
            None => entry,
        };
        let recorded = self.logging_denial(action, person, recorded, describe);
        // Also after a refusal, since a dead process may have left this very request half done.
        let carried_out = request.as_ref().map_or(Ok(()), |_| self.carry_out(id));
        recorded.and(carried_out)
    }

    fn record_decision(
        &self,
        transaction: &mut Transaction<'_>,
        key: &PersonalKey,
        person: &Person,
        ruling: &Ruling<'_>,
    ) -> Result<()> {
        let request = transaction.request(ruling.request)?;
        let id = request.id;
        let panel = Panel::convene(self.site(), &request, transaction)?;
        // Repeating the command after a fault, or after the quorum was lowered, is no second approval.
        if ruling.verdict == Verdict::Approve && panel.is_complete() && panel.approvers().contains(&person.name) {
            match request.state {
                State::Approved => return Ok(()),
                State::Pending => {
                    return self
                        .require_current(transaction, &request)
                        .and_then(|()| self.complete(transaction, &request));
                }
                _ => {}
            }
        }
        let (State::Pending, Some(digest)) = (request.state, request.digest) else {
            panel.admit(person, Verdict::Reject)?;
            return Err(Error::refused(format!(
                "{id} is {}, and only a pending request can be decided",
                request.state
            ))
            .hint(format!("see `icelock show {id}`")));
        };
        panel.admit(person, ruling.verdict)?;
        if let Some(seen) = ruling.digest.filter(|seen| *seen != digest) {
            return Err(Error::refused(format!("the digest of {id} is {digest}, not {seen}"))
                .hint(format!("what you looked at is not what you would sign: look again with `icelock show {id}`")));
        }
        if ruling.verdict == Verdict::Approve {
            self.require_current(transaction, &request)?;
        }

        let reason = transaction.attach(Some(id), &ruling.reason)?;
        let statement = Statement { site: transaction.origin(), request: id, verdict: ruling.verdict, digest, reason };
        let decision = statement.sign(key, self.site().digest)?;
        transaction.append(Entry::about(&request, Event::Decided(decision)).by(&person.name))?;
        if ruling.verdict == Verdict::Reject {
            if id.kind == Kind::Import {
                self.landing().give_up_staged(transaction, &request)?;
            }
            return transaction.append(Entry::about(&request, Event::Rejected));
        }
        self.complete(transaction, &request)
    }

    /// No one approves a digest whose dossier cannot be produced, or an export that may no longer leave.
    fn require_current(&self, transaction: &mut Transaction<'_>, request: &Request) -> Result<()> {
        let dossier = transaction.dossier(request)?;
        dossier.export().map_or(Ok(()), |export| self.exporter().still_permitted(request, export).map(drop))
    }

    /// Records that the quorum is complete, if it is.
    fn complete(&self, transaction: &mut Transaction<'_>, request: &Request) -> Result<()> {
        let panel = Panel::convene(self.site(), request, transaction)?;
        if !panel.is_complete() {
            return Ok(());
        }
        transaction.append(Entry::about(
            request,
            Event::Approved { configuration: self.site().digest, approvers: panel.approvers().to_vec() },
        ))
    }
}
