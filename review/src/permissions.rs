//! Who may see what. Who may decide is the ledger's `Panel`.

use icelock_ledger::{Kind, Request};
use icelock_site::{Feed, Site, TableName};
use icelock_trust::{Error, Person, PersonalKey, Result, Role};

use crate::Gate;

#[derive(Clone, Copy)]
pub enum Viewer<'a> {
    /// Someone at the site's own machine, who could read its files anyway. They read everything, and never ask or decide.
    Administrator,
    /// A service's own log. It sees every request, and no cell value.
    Log,
    Person(&'a Person),
}

impl Gate {
    /// Without a key, the administrator. `action` is what the ledger says was denied, should the key be unknown.
    pub fn viewer(&self, key: Option<&PersonalKey>, action: &str) -> Result<Viewer<'_>> {
        key.map_or(Ok(Viewer::Administrator), |key| self.identify(key, action).map(Viewer::Person))
    }

    pub(crate) fn require_auditor(&self, viewer: Viewer<'_>, action: &str) -> Result<()> {
        match viewer {
            Viewer::Person(person) if !person.is(Role::Auditor) => {
                let refusal =
                    Error::refused(format!("{} does not have the role auditor", person.name)).hint("ask an auditor");
                self.logging_denial(action, person, Err(refusal), |entry| entry)
            }
            _ => Ok(()),
        }
    }
}

impl Viewer<'_> {
    pub(crate) fn sees_request(self, site: &Site, request: &Request) -> bool {
        let Self::Person(person) = self else { return true };
        let feed = request.feed.as_ref().and_then(|name| site.feeds.get(name));
        let destination = request.destination.as_ref().and_then(|name| site.destinations.get(name));
        let quorum = feed.map(|feed| &feed.quorum).or(destination.map(|destination| &destination.quorum));
        let is_cleared = request.label.as_ref().is_none_or(|label| self.covers(site, label))
            && feed.is_none_or(|feed| person.clearance.covers(&feed.label));
        // A request outlives its feed or destination, and stays in sight of the reviewers who are cleared for it.
        let reviews = quorum.map_or(request.label.is_some(), |quorum| quorum.names(&person.name));
        is_cleared
            && (person.is(Role::Auditor)
                || (person.is(Role::Reviewer) && reviews)
                || feed.is_some_and(|feed| feed.signers.contains(&person.name))
                || self.made(request))
    }

    pub(crate) fn sees_feed(self, feed: &Feed) -> bool {
        let Self::Person(person) = self else { return true };
        let reviews = person.is(Role::Reviewer) && feed.quorum.names(&person.name);
        person.clearance.covers(&feed.label)
            && (person.is(Role::Auditor) || reviews || feed.signers.contains(&person.name))
    }

    pub(crate) fn sees_table(self, site: &Site, table: &TableName) -> bool {
        !matches!(self, Self::Person(_)) || site.feeds_of(table).any(|feed| self.sees_feed(feed))
    }

    /// Whoever asked for an export must not learn its values from the review, whatever other role they have.
    pub(crate) fn is_requester_of(self, request: &Request) -> bool {
        request.id.kind == Kind::Export && self.made(request)
    }

    /// For a label that was stored as text.
    pub(crate) fn covers(self, site: &Site, label: &str) -> bool {
        match self {
            Self::Administrator => true,
            Self::Log => false,
            Self::Person(person) => site.labels.covers(&person.clearance, label),
        }
    }

    fn made(self, request: &Request) -> bool {
        matches!(self, Self::Person(person) if request.is_by(person))
    }
}
