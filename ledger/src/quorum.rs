//! The one quorum rule, for every kind of request.

#[cfg(test)]
mod tests;

use chrono::{DateTime, Utc};
use icelock_base::{Error, Result, clock, text};
use icelock_site::{Quorum, Site, TableName};
use icelock_trust::{Label, Person, Role};

use crate::{
    Action, Dossier, Entry, Event, EventKind, Ledger, Request, RequestBody, RequestId, Search,
    Session, SignIn, State, Verdict,
};

/// Who may decide one request under today's configuration, and who has approved it.
pub struct Panel<'a> {
    site: &'a Site,
    request: &'a Request,
    quorum: &'a Quorum,
    /// Today's label of the feed or table, which may have been raised since the request was made.
    label_today: Option<Label>,
    approvers: Vec<String>,
}

/// Proof that a quorum of valid signatures covers exactly this dossier. Publishing and releasing
/// demand it.
pub struct Approved {
    request: Request,
    dossier: Dossier,
}

impl<'a> Panel<'a> {
    /// Returns the panel with the approvals that count today.
    ///
    /// An approval counts only if its signature verifies, it is for the request's present digest,
    /// its key was valid then and has not been revoked, and its signer may still approve.
    pub fn with_approvals(
        site: &'a Site,
        request: &'a Request,
        session: &mut Session<'_>,
    ) -> Result<Self> {
        let mut panel = Self::empty(site, request)?;
        let search = Search {
            request: Some(request.id),
            event: Some(EventKind::Decided),
            ..Search::default()
        };
        for recorded in session.search(&search)? {
            let Event::Decided(decision) = &recorded.entry.event else {
                continue;
            };
            if decision.verdict != Verdict::Approve || Some(decision.digest) != request.digest {
                continue;
            }

            if let Some(credential) = decision.credential(&session.ledger.key)
                && let Some(person) = panel.valid_approver(&credential, recorded.time)
                && decision.is_signed(session.origin(), request.id)
            {
                panel.approvers.push(person.name.clone());
            }
        }
        Ok(panel)
    }

    /// Returns the panel as if no one had approved.
    pub fn empty(site: &'a Site, request: &'a Request) -> Result<Self> {
        let undeclared = |what: &str, name: &str| {
            Error::refused(format!(
                "{} cannot be decided: the {what} {name} is not declared",
                request.id
            ))
            .hint(format!("declare it again under [{what}s] in icelock.toml"))
        };

        let (quorum, label_today) = match &request.body {
            RequestBody::Import(import) => {
                let Some(name) = &import.feed else {
                    return Err(Error::refused(format!(
                        "{} belongs to no feed, so no one can decide it",
                        request.id
                    )));
                };
                let feed = site
                    .feeds
                    .get(name)
                    .ok_or_else(|| undeclared("feed", name))?;
                (&feed.quorum, Some(feed.label.clone()))
            }
            RequestBody::Export(export) => {
                let name = &export.destination;
                let destination = site
                    .destinations
                    .get(name)
                    .ok_or_else(|| undeclared("destination", name))?;
                (&destination.quorum, None)
            }
            RequestBody::Change(change) => {
                match change.feed.as_ref().and_then(|name| site.feeds.get(name)) {
                    Some(feed) => (&feed.quorum, Some(feed.label.clone())),
                    None => (&site.review.quorum, request.table_label(site)),
                }
            }
        };
        Ok(Self {
            site,
            request,
            quorum,
            label_today,
            approvers: Vec::new(),
        })
    }

    /// Returns the person behind a credential, if a signature that they made with it at the time
    /// `at` counts toward approval today.
    pub(crate) fn valid_approver(
        &self,
        credential: &SignIn,
        at: DateTime<Utc>,
    ) -> Option<&'a Person> {
        let person = credential.person(self.site)?;
        if self.quorum.personal_signatures && credential.is_browser() {
            return None;
        }
        if let Some(key) = credential.key()
            && let Some(held_key) = person.find_key(&key)
            && held_key.objection(at).is_some()
        {
            return None;
        }
        if self
            .require_may_decide_at(person, Verdict::Approve, at)
            .is_err()
        {
            return None;
        }
        Some(person)
    }

    pub fn needs_personal_signatures(&self) -> bool {
        self.quorum.personal_signatures
    }

    /// Fails, with the reason, unless `person` may give this verdict now.
    pub fn require_may_decide(&self, person: &Person, verdict: Verdict) -> Result<()> {
        self.require_may_decide_at(person, verdict, clock::now())
    }

    /// Checks the person's role as of the time `at`, so that an approval under a temporary role
    /// still counts after that role has ended.
    fn require_may_decide_at(
        &self,
        person: &Person,
        verdict: Verdict,
        at: DateTime<Utc>,
    ) -> Result<()> {
        let name = &person.name;
        let id = self.request.id;
        let refuse = |problem: String| {
            Err(Error::refused(problem)
                .hint(format!("`icelock show {id}` lists who can approve it")))
        };

        if verdict == Verdict::Approve && self.request.is_by(person) {
            let did = id.kind.authors_verb();
            return refuse(format!(
                "{name} {did} {id}, and no one approves their own request"
            ));
        }
        if !person.was(Role::Reviewer, at) {
            return refuse(format!("{name} does not have the role reviewer"));
        }
        if !self.quorum.admits_reviewer(name) {
            return refuse(format!(
                "{name} is not among the reviewers that are named for {id}"
            ));
        }
        if !self.is_cleared(person) {
            return refuse(format!(
                "the clearance of {name} ({}) does not cover the label of {id}",
                person.clearance
            ));
        }
        if verdict == Verdict::Reject {
            return Ok(());
        }

        if let Some(purge) = self.request.concealed_by() {
            return Err(Error::refused(format!(
                "{purge} asks to purge {id}, so it cannot be approved"
            ))
            .hint(format!("decide {purge} first")));
        }
        if let Some(objection) = self.request.objection_to_author(self.site) {
            return Err(
                Error::refused(format!("{objection}, so it cannot be approved"))
                    .hint("reject it, and have it signed anew by someone who may"),
            );
        }
        if self.approvers.contains(name) {
            return refuse(format!(
                "{name} has already approved {id}, and one person counts once"
            ));
        }
        Ok(())
    }

    /// Returns whether the person's clearance covers both the request's recorded label and today's
    /// label.
    fn is_cleared(&self, person: &Person) -> bool {
        let Some(recorded_label) = &self.request.label else {
            return false;
        };
        self.site.labels.covers(&person.clearance, recorded_label)
            && self
                .label_today
                .as_ref()
                .is_none_or(|label| person.clearance.covers(label))
    }

    /// Returns the number of approvals that the request needs in all.
    pub fn needed(&self) -> u32 {
        self.request.approvals_under(self.quorum)
    }

    pub fn approvers(&self) -> &[String] {
        &self.approvers
    }

    pub fn is_complete(&self) -> bool {
        self.approvers.len() >= self.needed() as usize
    }

    /// Returns the names of the people who could add an approval now.
    pub fn can_still_approve(&self) -> Vec<String> {
        let mut names = Vec::new();
        for person in self.site.people.values() {
            if self.can_sign(person) && self.require_may_decide(person, Verdict::Approve).is_ok() {
                names.push(person.name.clone());
            }
        }
        names
    }

    /// Returns whether the person has a way of signing that the quorum accepts.
    fn can_sign(&self, person: &Person) -> bool {
        let has_valid_key = person.has_personal_key(clock::now());
        let can_decide_in_browser = person.oidc.is_some() && !self.quorum.personal_signatures;
        has_valid_key || can_decide_in_browser
    }
}

impl Approved {
    /// Checks the quorum of an approved request again, just before it is acted on. If an approval
    /// has stopped counting meanwhile, the request goes back to the reviewers, and this returns
    /// `None`.
    pub fn confirm(site: &Site, ledger: &Ledger, request: &Request) -> Result<Option<Self>> {
        let mut session = ledger.read()?;
        // Anyone can build a `Request`, so the proof rests on the one that the ledger has sealed.
        let sealed = session.request(request.id)?;
        if sealed.state != State::Approved {
            return Err(Error::refused(format!(
                "{} is {}, not approved",
                sealed.id, sealed.state
            )));
        }

        let request = &sealed;
        let panel = Panel::with_approvals(site, request, &mut session)?;
        // A release that has its number may have left in part, and a table that has been published
        // may have been read. Either is finished whatever has changed.
        if panel.is_complete() || request.has_begun_to_leave() || request.is_partly_published() {
            return Ok(Some(Self {
                request: request.clone(),
                dossier: session.dossier(request)?,
            }));
        }
        drop(session);

        let cause = request.objection_to_author(site).unwrap_or_else(|| {
            let valid = text::counted(panel.approvers.len(), "valid approval");
            format!(
                "today's configuration leaves {valid} of the {} needed",
                panel.needed()
            )
        });
        ledger.reopen(request, cause)?;
        Ok(None)
    }

    /// Returns the approval of a purge or a repair that has done part of its work. Such a change
    /// must be finished, whatever has become of its approvers since. Returns `None` if it has not
    /// begun.
    pub fn begun(ledger: &Ledger, id: RequestId) -> Result<Option<Self>> {
        let mut session = ledger.read()?;
        let request = &session.request(id)?;
        if request.state != State::Approved || !session.has_begun(request)? {
            return Ok(None);
        }
        Ok(Some(Self {
            request: request.clone(),
            dossier: session.dossier(request)?,
        }))
    }

    /// Returns the authority to delete the rows of a table, if it is dropped. The caller checks
    /// that the drop's time is up.
    pub fn of_drop(ledger: &Ledger, table: &TableName) -> Result<Option<Self>> {
        let mut session = ledger.read()?;
        let Some(dropped) = session.dropped(table)? else {
            return Ok(None);
        };
        let request = session.request(dropped.by)?;
        Ok(Some(Self {
            dossier: session.dossier(&request)?,
            request,
        }))
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    pub fn dossier(&self) -> &Dossier {
        &self.dossier
    }
}

impl Session<'_> {
    /// Returns whether an approved request has done part of its work. Only a purge, an erasure, a
    /// repair and a request on several tables take several steps.
    pub fn has_begun(&mut self, request: &Request) -> Result<bool> {
        if request.is_partly_published() {
            return Ok(true);
        }
        match request.action() {
            Some(Action::Purge) => {
                let dossier = self.dossier(request)?;
                let Some(first) = dossier
                    .change()
                    .and_then(|change| change.deliveries.first())
                else {
                    return Ok(false);
                };
                Ok(self.request(*first)?.state == State::Purged)
            }
            Some(Action::Erase) => self.has_listed(request.id),
            Some(Action::Repair) => {
                let history = self.history(request.id)?;
                Ok(history
                    .iter()
                    .any(|recorded| matches!(recorded.entry.event, Event::Repaired { .. })))
            }
            Some(
                Action::Alter
                | Action::Retract
                | Action::Rollback
                | Action::LiftHold
                | Action::Policy
                | Action::Unblock
                | Action::Drop
                | Action::Undrop,
            )
            | None => Ok(false),
        }
    }
}

impl Ledger {
    /// Sends an approved request back to its reviewers.
    pub fn reopen(&self, request: &Request, cause: String) -> Result<()> {
        self.write(|transaction| {
            transaction.append(Entry::about(request, Event::Lapsed { cause }))?;
            transaction.append(Entry::about(request, Event::Reopened))
        })
    }
}
