//! Decides who may know that a request, a feed or a table exists.
//!
//! Which of its values they are shown is decided in `sight`. Who may decide a request is decided by
//! the ledger's `Panel`.

#[cfg(test)]
mod tests;

use icelock_base::{Error, Result, clock, text};
use icelock_ledger::{Entry, Kind, Request, RequestId};
use icelock_site::{Feed, Site, TableName};
use icelock_trust::{Person, Role};

use crate::Gate;
use crate::sight::{Content, Marking, Sight};

/// Whoever is going to read a view.
#[derive(Clone, Copy)]
pub enum Viewer<'a> {
    /// Someone at the site's own machine, who could read its files anyway. They read everything,
    /// and never ask or decide.
    Administrator,
    /// A service's own log. It sees every request, and no cell value.
    Log,
    Person(&'a Person),
}

impl Gate {
    /// Returns a request that the viewer may see. A request that they may not see gives the same
    /// error as one that does not exist, and the attempt is recorded as a denial of `action`.
    pub fn visible_request(
        &self,
        viewer: Viewer<'_>,
        id: RequestId,
        action: &str,
    ) -> Result<Request> {
        let found = self.ledger.read()?.find(id)?;
        let Some(request) = found else {
            return self.refuse(viewer, action, id.unknown());
        };
        if viewer.sees_request(self.site(), &request) {
            return Ok(request);
        }

        let Viewer::Person(person) = viewer else {
            return Err(id.unknown());
        };
        self.record_if_refused(action, person, Err(id.unknown()), |entry| {
            Entry::about(&request, entry.event).by(&person.name)
        })
    }

    /// Returns whether [`Gate::visible_request`] would find a request. Nothing is recorded, so this
    /// is for deciding whether to link to it.
    pub fn may_open(&self, viewer: Viewer<'_>, id: RequestId) -> bool {
        let found = self.ledger.read().and_then(|mut session| session.find(id));
        found.is_ok_and(|found| {
            found.is_some_and(|request| viewer.sees_request(self.site(), &request))
        })
    }

    /// Returns a feed that the viewer may see. Any other name is recorded as a denial of `action`.
    pub fn visible_feed(&self, viewer: Viewer<'_>, name: &str, action: &str) -> Result<&Feed> {
        let visible_feeds = || {
            self.site()
                .feeds
                .values()
                .filter(|feed| viewer.sees_feed(feed))
        };
        if let Some(feed) = visible_feeds().find(|feed| feed.name == name) {
            return Ok(feed);
        }

        let unknown = Error::unknown(format!(
            "there is no feed {:?} that you may see",
            text::clipped(name)
        ))
        .hint(text::suggest(
            name,
            visible_feeds().map(|feed| feed.name.as_str()),
        ));
        self.refuse(viewer, action, unknown)
    }

    /// Fails, and records a denial of `action`, if the viewer is a person who is not an auditor.
    pub fn require_auditor(&self, viewer: Viewer<'_>, action: &str) -> Result<()> {
        let person = match viewer {
            Viewer::Administrator | Viewer::Log => return Ok(()),
            Viewer::Person(person) => person,
        };
        if person.is(Role::Auditor) {
            return Ok(());
        }

        let refusal = Error::refused(format!("{} does not have the role auditor", person.name))
            .hint("ask an auditor");
        self.refuse(viewer, action, refusal)
    }
}

impl<'a> Viewer<'a> {
    /// Returns the viewer's name, if the viewer is a person.
    pub fn name(self) -> Option<&'a str> {
        match self {
            Self::Person(person) => Some(&person.name),
            Self::Administrator | Self::Log => None,
        }
    }

    /// Returns whether the viewer may know that a request exists. A person needs both a part in the
    /// request and a clearance that covers it.
    pub fn sees_request(self, site: &Site, request: &Request) -> bool {
        let Self::Person(person) = self else {
            return true;
        };
        has_part_in(site, person, request)
            && Sight::new(site, self).may_see(&Marking::of_request(site, request))
    }

    /// Returns whether the viewer may know that a feed exists. A person must be cleared for it, and
    /// be an auditor, one of its reviewers or one of its signers.
    pub fn sees_feed(self, feed: &Feed) -> bool {
        let Self::Person(person) = self else {
            return true;
        };
        if !person.clearance.covers(&feed.label) {
            return false;
        }

        let reviews_it = person.is(Role::Reviewer) && feed.quorum.admits_reviewer(&person.name);
        person.is(Role::Auditor) || reviews_it || feed.has_signer(person, clock::now())
    }

    /// Returns whether the viewer may list and describe metrics. An agent may do that only through
    /// its tools.
    pub fn sees_metrics(self) -> bool {
        let Self::Person(person) = self else {
            return true;
        };
        person.is(Role::Analyst) || person.is(Role::Reviewer) || person.is(Role::Auditor)
    }

    /// Returns whether the viewer may know of a table's deliveries, files and changes. A person
    /// must see one of the feeds that fill it. If it has none, they must be an auditor or a
    /// reviewer under `[review]`, and be cleared for it.
    pub fn sees_table(self, site: &Site, table: &TableName) -> bool {
        let Self::Person(person) = self else {
            return true;
        };
        if site.feeds_of(table).next().is_some() {
            return site.feeds_of(table).any(|feed| self.sees_feed(feed));
        }
        let reviews_it =
            person.is(Role::Reviewer) && site.review.quorum.admits_reviewer(&person.name);
        let is_cleared = site
            .known_label_of(table)
            .is_some_and(|label| person.clearance.covers(&label));
        is_cleared && (reviews_it || person.is(Role::Auditor))
    }

    /// Returns whether the viewer may see values under a label that was stored as text.
    pub fn sees_values_labelled(self, site: &Site, label: &str) -> bool {
        let marking = Marking::of_stored_label(&site.labels, label).containing(Content::Values);
        Sight::new(site, self).may_see(&marking)
    }

    /// Returns whether `request` is an export that the viewer asked for. That person must not learn
    /// the export's values from the review, whatever other roles they have.
    pub fn is_requester_of(self, request: &Request) -> bool {
        match request.id.kind {
            Kind::Export => self.is_author_of(request),
            Kind::Import | Kind::Change => false,
        }
    }

    /// Returns whether the viewer is the person who sent or asked for a request.
    pub(crate) fn is_author_of(self, request: &Request) -> bool {
        matches!(self, Self::Person(person) if request.is_by(person))
    }
}

/// Returns whether a person is an auditor, a reviewer of the request, a signer of its feed, or its
/// author.
fn has_part_in(site: &Site, person: &Person, request: &Request) -> bool {
    if person.is(Role::Auditor) {
        return true;
    }

    let feed = request.feed().and_then(|name| site.feeds.get(name));
    let destination = request
        .destination()
        .and_then(|name| site.destinations.get(name));
    let is_among_its_reviewers = match (feed, destination) {
        (Some(feed), _) => feed.quorum.admits_reviewer(&person.name),
        (None, Some(destination)) => destination.quorum.admits_reviewer(&person.name),
        // A request outlives its feed or destination, and stays visible to the reviewers who are
        // cleared for it.
        (None, None) => request.label.is_some(),
    };
    if person.is(Role::Reviewer) && is_among_its_reviewers {
        return true;
    }

    if feed.is_some_and(|feed| feed.has_signer(person, clock::now())) {
        return true;
    }

    // An author sees their own request only while they still have a suitable role.
    let has_role_of_author = match request.id.kind {
        Kind::Import => person.is(Role::Operator),
        Kind::Export | Kind::Change => person.has_a_role(),
    };
    has_role_of_author && request.is_by(person)
}
