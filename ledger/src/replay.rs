//! What entries add up to, and whether each step was allowed. It needs nothing but the entries and the site's public key.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use icelock_base::{Digest, Error, Result, text};
use icelock_trust::PublicKey;

use crate::{Decision, Event, Policy, Recorded, Request, RequestId, SignIn, Verdict};

pub struct Replay {
    /// As of the last entry.
    site_key: PublicKey,
    origin: String,
    pub requests: BTreeMap<RequestId, Request>,
    /// And waivers.
    pub decisions: usize,
    /// By the digest of the configuration.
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

    /// Takes the next entry. Returns the request as this step leaves it, if it is a step.
    pub fn step(&mut self, recorded: &Recorded) -> Result<Option<Request>> {
        let (entry, actor) = (&recorded.entry, recorded.entry.actor.as_deref().unwrap_or_default());
        if let Event::Configured { digest, policy, .. } = &entry.event {
            self.policies.insert(*digest, policy.clone());
        } else if let Event::Created { key } | Event::KeyRotated { key, .. } = entry.event {
            self.site_key = key;
        }
        let Some(id) = entry.request.filter(|_| entry.event.is_step()) else { return Ok(None) };
        let request = Request::after(self.requests.get(&id).cloned(), id, recorded)?;
        self.requests.insert(id, request.clone());
        match &entry.event {
            // Approvals were for the digest before this one.
            Event::Staged { .. } | Event::Frozen { .. } | Event::Published | Event::Released { .. } => {
                drop(self.approvers.remove(&id))
            }
            Event::Decided(decision) => self
                .decision(&request, recorded, decision)
                .map_err(|problem| Error::refused(format!("the decision of {actor} on {id} {problem}")))?,
            Event::Waived(_) => self.waiver(recorded, &request)?,
            Event::Approved { configuration, .. } => {
                let valid = self.approvers.get(&id).map_or(0, BTreeSet::len);
                if self
                    .policies
                    .get(configuration)
                    .and_then(|policy| policy.quorum(&request))
                    .is_none_or(|quorum| valid < request.approvals_under(quorum) as usize)
                {
                    return Err(Error::refused(format!(
                        "{id} was approved with only {}",
                        text::counted(valid, "valid approval")
                    )));
                }
            }
            _ => {}
        }
        Ok(Some(request))
    }

    /// It may have been signed on an earlier delivery to the same feed.
    pub fn waiver(&mut self, recorded: &Recorded, request: &Request) -> Result<()> {
        self.decisions += 1;
        match &recorded.entry.event {
            Event::Waived(waiver)
                if waiver.is_signed(&self.origin, request.feed().map(String::as_str).unwrap_or_default())
                    && self.admitted(&waiver.configuration, &SignIn::Local { key: waiver.key }, recorded, request) =>
            {
                Ok(())
            }
            _ => Err(Error::refused(format!(
                "entry {} is not a waiver by one of the reviewers of {}",
                recorded.position, request.id
            ))),
        }
    }

    fn decision(&mut self, request: &Request, recorded: &Recorded, decision: &Decision) -> Result<(), &'static str> {
        let actor = recorded.entry.actor.as_deref().unwrap_or_default();
        self.decisions += 1;
        let is_theirs = decision.countersigned.as_ref().is_none_or(|countersigned| countersigned.person == actor);
        let credential =
            decision.credential(&self.site_key).filter(|_| is_theirs && decision.is_signed(&self.origin, request.id));
        let credential = credential.ok_or("does not match its signature")?;
        if !self.admitted(&decision.configuration, &credential, recorded, request) {
            return Err("was not signed by a reviewer who was named and cleared for it");
        } else if Some(decision.digest) != request.digest {
            return Err("is for other content");
        } else if decision.verdict == Verdict::Approve {
            if request.by.as_deref() == Some(actor) || (request.by_key.is_some() && request.by_key == credential.key())
            {
                return Err("approves their own request");
            }
            self.approvers.entry(request.id).or_default().insert(actor.to_owned());
        }
        Ok(())
    }

    fn admitted(&self, configuration: &Digest, credential: &SignIn, recorded: &Recorded, request: &Request) -> bool {
        let actor = recorded.entry.actor.as_deref().unwrap_or_default();
        self.policies
            .get(configuration)
            .is_some_and(|policy| policy.admitted(actor, credential, recorded.time, request))
    }
}
