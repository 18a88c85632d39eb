//! Who may see what. Who may decide is the ledger's `Panel`.

use icelock_ledger::{Dossier, Entry, Kind, Request, RequestId};
use icelock_site::{Feed, Site, TableName};
use icelock_trust::{Error, Person, Result, Role, text};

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
    /// A request that one may not see looks like one that does not exist, and the attempt is logged.
    pub(crate) fn visible(&self, viewer: Viewer<'_>, id: RequestId, action: &str) -> Result<Request> {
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

    pub(crate) fn visible_feed(&self, viewer: Viewer<'_>, name: &str, action: &str) -> Result<&Feed> {
        let visible = || self.site().feeds.values().filter(|feed| viewer.sees_feed(feed));
        visible().find(|feed| feed.name == name).map(Ok).unwrap_or_else(|| {
            let unknown = Error::unknown(format!("there is no feed {:?} that you may see", text::clipped(name)));
            self.refuse(viewer, action, unknown.hint(text::suggest(name, visible().map(|feed| feed.name.as_str()))))
        })
    }

    /// What an export leaves out is as sensitive as its table's own rows.
    pub(crate) fn sees_withheld(&self, viewer: Viewer<'_>, request: &Request) -> bool {
        !viewer.is_requester_of(request)
            && self.table_labels(request).iter().all(|label| viewer.covers(self.site(), label))
    }

    /// No one has told us what is in another engine's table, so it counts as the highest level.
    pub(crate) fn table_labels(&self, request: &Request) -> Vec<String> {
        let feeds = request.table.iter().flat_map(|table| self.site().feeds_of(table));
        let stored = request.table.iter().filter_map(|table| self.site().table_labels.get(table));
        let labels = Vec::from_iter(feeds.map(|feed| &feed.label).chain(stored).map(ToString::to_string));
        let is_foreign = labels.is_empty() && request.table.is_some() && request.id.kind == Kind::Export;
        if is_foreign { vec![self.site().labels.top_level().to_owned()] } else { labels }
    }

    /// The labels that a column had when a request was checked, and has today. A viewer must cover them all.
    pub(crate) fn column_labels(&self, request: &Request, dossier: &Dossier, column: &str) -> Vec<String> {
        let today =
            request.table.as_ref().and_then(|table| self.configuration.feeds.classified.get(table)?.get(column));
        let once =
            request.table.as_ref().and_then(|table| self.configuration.feeds.once_classified.get(table)?.get(column));
        dossier.classified.get(column).into_iter().chain(once).cloned().chain(today.map(ToString::to_string)).collect()
    }

    /// Whether the viewer may see the values of a column of the request's table.
    pub(crate) fn sees_values(&self, viewer: Viewer<'_>, request: &Request, dossier: &Dossier, column: &str) -> bool {
        let site = self.site();
        let of_table = self.table_labels(request).into_iter();
        !viewer.is_requester_of(request)
            && request.concealed_by.is_none()
            && !matches!(viewer, Viewer::Log)
            && of_table.chain(self.column_labels(request, dossier, column)).all(|label| viewer.covers(site, &label))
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
    pub(crate) fn name(self) -> Option<&'a str> {
        if let Self::Person(person) = self { Some(&person.name) } else { None }
    }

    pub(crate) fn sees_request(self, site: &Site, request: &Request) -> bool {
        let Self::Person(person) = self else { return true };
        let feed = request.feed.as_ref().and_then(|name| site.feeds.get(name));
        let destination = request.destination.as_ref().and_then(|name| site.destinations.get(name));
        let quorum = feed.map(|feed| &feed.quorum).or(destination.map(|destination| &destination.quorum));
        let is_cleared = request.label.as_ref().is_none_or(|label| self.covers(site, label))
            && feed.is_none_or(|feed| person.clearance.covers(&feed.label))
            && request.table_label(site).is_none_or(|label| person.clearance.covers(label));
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

    /// An agent sees them through its tools alone.
    pub(crate) fn sees_metrics(self) -> bool {
        let Self::Person(person) = self else { return true };
        [Role::Analyst, Role::Reviewer, Role::Auditor].into_iter().any(|role| person.is(role))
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
