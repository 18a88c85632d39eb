use icelock_ledger::{Entry, Event, Kind, Panel, RequestId, State, Statement, Transaction, Verdict};
use icelock_trust::{Digest, Error, Person, Result, SecretKey};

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
    pub fn decide(&self, key: &SecretKey, ruling: &Ruling<'_>) -> Result<()> {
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
        key: &SecretKey,
        person: &Person,
        ruling: &Ruling<'_>,
    ) -> Result<()> {
        let request = transaction.request(ruling.request)?;
        let id = request.id;
        let panel = Panel::convene(self.site(), &request, transaction)?;
        // Repeating the command after a fault is a retry, not a second approval.
        if request.state == State::Approved
            && ruling.verdict == Verdict::Approve
            && panel.approvers().contains(&person.name)
        {
            return Ok(());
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
        // No one signs a digest whose dossier cannot be produced.
        transaction.dossier(&request)?;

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
        let panel = Panel::convene(self.site(), &request, transaction)?;
        if panel.is_complete() {
            transaction.append(Entry::about(
                &request,
                Event::Approved { needed: panel.needed(), approvers: panel.approvers().to_vec() },
            ))?;
        }
        Ok(())
    }
}
