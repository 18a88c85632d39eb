//! Working out what entries add up to, and whether each step was allowed. This needs nothing but
//! the entries and the site's public key.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_base::{Digest, Error, Result, text};
use icelock_trust::PublicKey;

use crate::{Decision, Event, Policy, Recorded, Request, RequestId, SignIn, Verdict};

/// The state that results from the entries that have been applied so far.
pub struct Replay {
    /// The site's key as of the last entry.
    site_key: PublicKey,
    origin: String,
    pub requests: BTreeMap<RequestId, Request>,
    /// The number of decisions and waivers so far.
    pub decisions: usize,
    /// The policy of each version of the configuration, by that version's digest.
    policies: HashMap<Digest, Policy>,
    /// The people who validly approved each request that is still open.
    approvers: HashMap<RequestId, BTreeSet<String>>,
}

impl Replay {
    pub fn new(site_key: PublicKey, origin: &str) -> Self {
        Self {
            origin: origin.to_owned(),
            site_key,
            requests: BTreeMap::new(),
            decisions: 0,
            policies: HashMap::new(),
            approvers: HashMap::new(),
        }
    }

    /// Applies the next entry, and fails if it was not allowed. If the entry is a step in the life
    /// of a request, returns the request as that step leaves it.
    pub fn apply(&mut self, recorded: &Recorded) -> Result<Option<Request>> {
        let entry = &recorded.entry;
        match &entry.event {
            Event::Configured { digest, policy, .. } => {
                self.policies.insert(*digest, policy.clone());
            }
            Event::Created { key } | Event::KeyRotated { key, .. } => self.site_key = *key,
            _ => {}
        }

        let Some(id) = entry.request else {
            return Ok(None);
        };
        if !entry.event.is_step() {
            return Ok(None);
        }
        let request = Request::after(self.requests.get(&id).cloned(), id, recorded)?;
        self.requests.insert(id, request.clone());

        match &entry.event {
            // The approvals so far were for an earlier digest, or have served their purpose.
            Event::Staged { .. }
            | Event::Frozen { .. }
            | Event::Published
            | Event::Released { .. } => {
                self.approvers.remove(&id);
            }
            Event::Decided(decision) => self.apply_decision(recorded, decision, &request)?,
            Event::Waived(_) => self.verify_waiver(recorded, &request)?,
            Event::Approved { configuration, .. } => {
                self.require_quorum(configuration, &request)?
            }
            _ => {}
        }
        Ok(Some(request))
    }

    /// Fails unless the entry is a waiver that one of the request's reviewers signed. They may have
    /// signed it on an earlier delivery to the same feed.
    pub fn verify_waiver(&mut self, recorded: &Recorded, request: &Request) -> Result<()> {
        self.decisions += 1;

        let feed = request.feed().map(String::as_str).unwrap_or_default();
        if let Event::Waived(waiver) = &recorded.entry.event
            && waiver.is_signed(&self.origin, feed)
            && let Some(credential) = waiver.credential(&self.site_key)
            && self.could_decide(&waiver.configuration, &credential, recorded, request)
        {
            return Ok(());
        }
        let problem = format!(
            "entry {} is not a waiver by one of the reviewers of {}",
            recorded.position, request.id
        );
        Err(Error::refused(problem))
    }

    /// Verifies a decision, and counts it toward the quorum if it is an approval.
    fn apply_decision(
        &mut self,
        recorded: &Recorded,
        decision: &Decision,
        request: &Request,
    ) -> Result<()> {
        self.decisions += 1;

        let id = request.id;
        let actor = actor_of(recorded);
        let refusal =
            |problem: &str| Error::refused(format!("the decision of {actor} on {id} {problem}"));

        let names_actor = decision
            .countersigned
            .as_ref()
            .is_none_or(|countersigned| countersigned.person == actor);
        let credential = match decision.credential(&self.site_key) {
            Some(credential) if names_actor && decision.is_signed(&self.origin, id) => credential,
            _ => return Err(refusal("does not match its signature")),
        };
        if !self.could_decide(&decision.configuration, &credential, recorded, request) {
            return Err(refusal(
                "was not signed by a reviewer who was named and cleared for it",
            ));
        }
        if Some(decision.digest) != request.digest {
            return Err(refusal("is for other content"));
        }

        if decision.verdict == Verdict::Approve {
            let has_authors_name = request.by.as_deref() == Some(actor);
            let has_authors_key = request.by_key.is_some() && request.by_key == credential.key();
            if has_authors_name || has_authors_key {
                return Err(refusal("approves their own request"));
            }
            self.approvers
                .entry(id)
                .or_default()
                .insert(actor.to_owned());
        }
        Ok(())
    }

    /// Fails unless the request has as many valid approvals as this version of the configuration
    /// asks for.
    fn require_quorum(&self, configuration: &Digest, request: &Request) -> Result<()> {
        let approvals = self.approvers.get(&request.id).map_or(0, BTreeSet::len);
        if let Some(policy) = self.policies.get(configuration)
            && let Some(quorum) = policy.quorum(request)
            && approvals >= request.approvals_under(quorum) as usize
        {
            return Ok(());
        }
        let problem = format!(
            "{} was approved with only {}",
            request.id,
            text::counted(approvals, "valid approval")
        );
        Err(Error::refused(problem))
    }

    /// Returns whether this version of the configuration let the entry's actor decide the request.
    fn could_decide(
        &self,
        configuration: &Digest,
        credential: &SignIn,
        recorded: &Recorded,
        request: &Request,
    ) -> bool {
        let Some(policy) = self.policies.get(configuration) else {
            return false;
        };
        policy.could_decide(actor_of(recorded), credential, recorded.time, request)
    }
}

fn actor_of(recorded: &Recorded) -> &str {
    recorded.entry.actor.as_deref().unwrap_or_default()
}
