//! The one quorum rule, for every kind of request.

#[cfg(test)]
mod tests;

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result, clock, text};
use icelock_site::{Quorum, Site};
use icelock_trust::{Label, Person, Role};

use crate::{
    Action, Dossier, Entry, Event, EventKind, Ledger, Request, RequestBody, RequestId, Search, Session, SignIn, State,
    Verdict,
};

/// Who may decide one request under today's configuration, and who has approved it.
pub struct Panel<'a> {
    site: &'a Site,
    request: &'a Request,
    quorum: &'a Quorum,
    /// The feed's label may have been raised since the request was made.
    label_today: Option<&'a Label>,
    approvers: Vec<String>,
}

/// Proof that a quorum of valid signatures covers exactly this dossier. Publishing and releasing demand it.
pub struct Approved {
    request: Request,
    dossier: Dossier,
}

impl<'a> Panel<'a> {
    /// Counts an approval only if its signature verifies, it is for the request's present digest,
    /// its key was valid then and has not been revoked, and its signer may still approve.
    pub fn convene(site: &'a Site, request: &'a Request, session: &mut Session<'_>) -> Result<Self> {
        let mut panel = Self::empty(site, request)?;
        let (origin, site_key) = (session.origin().to_owned(), session.ledger.key);
        for recorded in session.search(&Search {
            request: Some(request.id),
            event: Some(EventKind::Decided),
            ..Search::default()
        })? {
            let Event::Decided(decision) = &recorded.entry.event else { continue };
            let is_current = decision.verdict == Verdict::Approve && Some(decision.digest) == request.digest;
            let signer = decision.credential(&site_key).and_then(|credential| panel.signer(&credential, recorded.time));
            if let Some(person) = signer.filter(|_| is_current && decision.is_signed(&origin, request.id)) {
                panel.approvers.push(person.name.clone());
            }
        }
        Ok(panel)
    }

    /// As if no one had approved.
    pub fn empty(site: &'a Site, request: &'a Request) -> Result<Self> {
        let undeclared = |what: &str, name: &str| {
            Error::refused(format!("{} cannot be decided: the {what} {name} is not declared", request.id))
                .hint(format!("declare it again under [{what}s] in icelock.toml"))
        };
        let (quorum, label_today) = match &request.body {
            RequestBody::Import(import) => {
                let Some(name) = &import.feed else {
                    return Err(Error::refused(format!("{} belongs to no feed, so no one can decide it", request.id)));
                };
                let feed = site.feeds.get(name).ok_or_else(|| undeclared("feed", name))?;
                (&feed.quorum, Some(&feed.label))
            }
            RequestBody::Export(export) => {
                let name = &export.destination;
                let destination = site.destinations.get(name).ok_or_else(|| undeclared("destination", name))?;
                (&destination.quorum, None)
            }
            RequestBody::Change(change) => match change.feed.as_ref().and_then(|name| site.feeds.get(name)) {
                Some(feed) => (&feed.quorum, Some(&feed.label)),
                None => (&site.review.quorum, request.table_label(site)),
            },
        };
        Ok(Self { site, request, quorum, label_today, approvers: Vec::new() })
    }

    /// Whose signature this is, if one that they made at that time counts toward approval today.
    pub(crate) fn signer(&self, credential: &SignIn, at: DateTime<Utc>) -> Option<&'a Person> {
        let person =
            credential.person(self.site).filter(|_| !(self.quorum.personal_signatures && credential.is_browser()))?;
        let is_valid = credential.key().and_then(|key| person.find_key(&key)?.objection(at)).is_none();
        (is_valid && self.admit_at(person, Verdict::Approve, at).is_ok()).then_some(person)
    }

    pub fn needs_personal_signatures(&self) -> bool {
        self.quorum.personal_signatures
    }

    /// Whether `person` may give this verdict, and if not, why.
    pub fn admit(&self, person: &Person, verdict: Verdict) -> Result<()> {
        self.admit_at(person, verdict, clock::now())
    }

    /// What was approved under a lent role still counts after that has ended.
    fn admit_at(&self, person: &Person, verdict: Verdict, at: DateTime<Utc>) -> Result<()> {
        let (name, id) = (&person.name, self.request.id);
        let refuse = |problem: String| {
            Err(Error::refused(problem).hint(format!("`icelock show {id}` lists who can approve it")))
        };
        if verdict == Verdict::Approve && self.request.is_by(person) {
            let did = id.kind.authors_verb();
            return refuse(format!("{name} {did} {id}, and no one approves their own request"));
        }
        if !person.was(Role::Reviewer, at) {
            return refuse(format!("{name} does not have the role reviewer"));
        }
        if !self.quorum.admits_reviewer(name) {
            return refuse(format!("{name} is not among the reviewers that are named for {id}"));
        }
        let covers_then =
            self.request.label.as_ref().is_some_and(|label| self.site.labels.covers(&person.clearance, label));
        if !covers_then || self.label_today.is_some_and(|label| !person.clearance.covers(label)) {
            return refuse(format!("the clearance of {name} ({}) does not cover the label of {id}", person.clearance));
        }
        if let Some(purge) = self.request.concealed_by().filter(|_| verdict == Verdict::Approve) {
            return Err(Error::refused(format!("{purge} asks to purge {id}, so it cannot be approved"))
                .hint(format!("decide {purge} first")));
        }
        if verdict == Verdict::Approve
            && let Some(objection) = self.request.objection_to_author(self.site)
        {
            return Err(Error::refused(format!("{objection}, so it cannot be approved"))
                .hint("reject it, and have it signed anew by someone who may"));
        }
        if verdict == Verdict::Approve && self.approvers.contains(name) {
            return refuse(format!("{name} has already approved {id}, and one person counts once"));
        }
        Ok(())
    }

    pub fn needed(&self) -> u32 {
        self.request.approvals_under(self.quorum)
    }

    pub fn approvers(&self) -> &[String] {
        &self.approvers
    }

    pub fn is_complete(&self) -> bool {
        self.approvers.len() >= self.needed() as usize
    }

    pub fn can_still_approve(&self) -> Vec<String> {
        let can_sign = |person: &&Person| {
            person.keys.iter().any(|held| held.objection(clock::now()).is_none())
                || (person.oidc.is_some() && !self.quorum.personal_signatures)
        };
        let admitted =
            self.site.people.values().filter(can_sign).filter(|person| self.admit(person, Verdict::Approve).is_ok());
        admitted.map(|person| person.name.clone()).collect()
    }
}

impl Approved {
    /// Checks the quorum of an approved request again, just before it is acted on.
    /// If an approver has lost their standing meanwhile, the request goes back to the reviewers, and this is `None`.
    pub fn confirm(site: &Site, ledger: &Ledger, request: &Request) -> Result<Option<Self>> {
        let mut session = ledger.read()?;
        // Anyone can build a `Request`, so the proof rests on the one that the ledger has sealed.
        let sealed = session.request(request.id)?;
        if sealed.state != State::Approved {
            return Err(Error::refused(format!("{} is {}, not approved", sealed.id, sealed.state)));
        }
        let request = &sealed;
        let panel = Panel::convene(site, request, &mut session)?;
        // Once a release has its number, part of it may have left, so it is finished whatever has changed.
        if panel.is_complete() || request.has_begun_to_leave() {
            return Ok(Some(Self { request: request.clone(), dossier: session.dossier(request)? }));
        }
        drop(session);
        let cause = request.objection_to_author(site).unwrap_or_else(|| {
            let valid = text::counted(panel.approvers.len(), "valid approval");
            format!("today's configuration leaves {valid} of the {} needed", panel.needed())
        });
        ledger.reopen(request, cause).map(|()| None)
    }

    /// Returns the approval of a purge or a repair that has done part of its work. Such a change must be finished,
    /// whatever has become of its approvers since. Returns `None` if it has not begun.
    pub fn begun(ledger: &Ledger, id: RequestId) -> Result<Option<Self>> {
        let mut session = ledger.read()?;
        let request = &session.request(id)?;
        if request.state != State::Approved || !session.has_begun(request)? {
            return Ok(None);
        }
        Ok(Some(Self { request: request.clone(), dossier: session.dossier(request)? }))
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    pub fn dossier(&self) -> &Dossier {
        &self.dossier
    }
}

impl Session<'_> {
    /// Returns whether an approved change has done part of its work. Only a purge and a repair take several steps.
    pub fn has_begun(&mut self, request: &Request) -> Result<bool> {
        match request.action() {
            Some(Action::Purge) => {
                let dossier = self.dossier(request)?;
                let Some(first) = dossier.change().and_then(|change| change.deliveries.first()) else {
                    return Ok(false);
                };
                Ok(self.request(*first)?.state == State::Purged)
            }
            Some(Action::Repair) => {
                let history = self.history(request.id)?;
                Ok(history.iter().any(|recorded| matches!(recorded.entry.event, Event::Repaired { .. })))
            }
            Some(Action::Alter | Action::Retract | Action::Rollback | Action::LiftHold | Action::Policy) | None => {
                Ok(false)
            }
        }
    }
}

impl Ledger {
    /// Puts an approved request back before its reviewers.
    pub fn reopen(&self, request: &Request, cause: String) -> Result<()> {
        self.write(|transaction| {
            transaction.append(Entry::about(request, Event::Lapsed { cause }))?;
            transaction.append(Entry::about(request, Event::Reopened))
        })
    }
}
