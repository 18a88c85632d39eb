//! Whose business a request, a feed or a table is. What they are shown of it is for `sight` to say, and who may
//! decide for the ledger's `Panel`.

#[cfg(test)]
mod tests;

use icelock_base::{Error, Result, clock, text};
use icelock_ledger::{Entry, Kind, Request, RequestId};
use icelock_site::{Feed, Site, TableName};
use icelock_trust::{Person, Role};

use crate::Gate;
use crate::sight::{Content, Marking, Sight};

#[derive(Clone, Copy)]
pub enum Viewer<'a> {
    /// Someone at the site's own machine, who could read its files anyway. They read everything, and never ask or decide.
    Administrator,
    /// A service's own log. It sees every request, and no cell value.
    Log,
    Person(&'a Person),
}

impl Gate {
    /// A request that one may not see looks like one that does not exist, and the attempt is logged.
    pub fn visible(&self, viewer: Viewer<'_>, id: RequestId, action: &str) -> Result<Request> {
        let found = self.ledger.read()?.find(id)?;
        match (found, viewer) {
            (Some(request), _) if viewer.sees_request(self.site(), &request) => Ok(request),
            (Some(request), Viewer::Person(person)) => {
                self.logging_denial(action, person, Err(id.unknown()), |entry| {
                    Entry::about(&request, entry.event).by(&person.name)
                })
            }
            _ => self.refuse(viewer, action, id.unknown()),
        }
    }

    pub fn visible_feed(&self, viewer: Viewer<'_>, name: &str, action: &str) -> Result<&Feed> {
        let visible = || self.site().feeds.values().filter(|feed| viewer.sees_feed(feed));
        visible().find(|feed| feed.name == name).map(Ok).unwrap_or_else(|| {
            let unknown = Error::unknown(format!("there is no feed {:?} that you may see", text::clipped(name)));
            self.refuse(viewer, action, unknown.hint(text::suggest(name, visible().map(|feed| feed.name.as_str()))))
        })
    }

    pub fn require_auditor(&self, viewer: Viewer<'_>, action: &str) -> Result<()> {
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

impl<'a> Viewer<'a> {
    pub fn name(self) -> Option<&'a str> {
        if let Self::Person(person) = self { Some(&person.name) } else { None }
    }

    pub fn sees_request(self, site: &Site, request: &Request) -> bool {
        let Self::Person(person) = self else { return true };
        let feed = request.feed().and_then(|name| site.feeds.get(name));
        let destination = request.destination().and_then(|name| site.destinations.get(name));
        let quorum = feed.map(|feed| &feed.quorum).or(destination.map(|destination| &destination.quorum));
        // A request outlives its feed or destination, and stays in sight of the reviewers who are cleared for it.
        let reviews = quorum.map_or(request.label.is_some(), |quorum| quorum.admits_reviewer(&person.name));
        let is_theirs = match request.id.kind {
            Kind::Import => person.is(Role::Operator),
            Kind::Export | Kind::Change => person.has_a_role(),
        };
        let is_their_business = person.is(Role::Auditor)
            || (person.is(Role::Reviewer) && reviews)
            || feed.is_some_and(|feed| feed.has_signer(person, clock::now()))
            || (is_theirs && self.made(request));
        is_their_business && Sight::new(site, self).admits(&Marking::of_request(site, request))
    }

    pub fn sees_feed(self, feed: &Feed) -> bool {
        let Self::Person(person) = self else { return true };
        let reviews = person.is(Role::Reviewer) && feed.quorum.admits_reviewer(&person.name);
        person.clearance.covers(&feed.label)
            && (person.is(Role::Auditor) || reviews || feed.has_signer(person, clock::now()))
    }

    /// An agent sees them through its tools alone.
    pub fn sees_metrics(self) -> bool {
        let Self::Person(person) = self else { return true };
        [Role::Analyst, Role::Reviewer, Role::Auditor].into_iter().any(|role| person.is(role))
    }

    pub fn sees_table(self, site: &Site, table: &TableName) -> bool {
        !matches!(self, Self::Person(_)) || site.feeds_of(table).any(|feed| self.sees_feed(feed))
    }

    /// Whoever asked for an export must not learn its values from the review, whatever other role they have.
    pub fn is_requester_of(self, request: &Request) -> bool {
        request.id.kind == Kind::Export && self.made(request)
    }

    /// For a label that was stored as text.
    pub fn covers(self, site: &Site, label: &str) -> bool {
        Sight::new(site, self).admits(&Marking::written(&site.labels, label).holding(Content::Values))
    }

    fn made(self, request: &Request) -> bool {
        matches!(self, Self::Person(person) if request.is_by(person))
    }
}
