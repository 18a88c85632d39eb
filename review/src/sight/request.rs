//! The labels of what any request holds: itself, its names, its columns' values, and the reasons given for it.

use icelock_base::{Check, Digest, Outcome, Result};
use icelock_ledger::{Decision, Dossier, Kind, Request, RequestId, Session, Verdict};
use icelock_site::Site;

use super::{Content, Labelled, Marking, Sight};
use crate::Gate;

/// One request with its dossier, from which each part comes with its label.
pub struct Contents<'a> {
    pub(super) gate: &'a Gate,
    pub request: Request,
    /// `None` while it is being checked.
    pub dossier: Option<Dossier>,
    /// A purge that awaits review, of rows in a table that it reads or fills.
    pub open_purge: Option<RequestId>,
}

impl Marking {
    /// Of the fact that it exists, and of its steps. Its feed and its table may have been raised since it was made.
    /// An export has a label of its own, which may be lower than its table's.
    pub fn of_request(site: &Site, request: &Request) -> Self {
        let feed = request.feed().and_then(|feed| site.feeds.get(feed)).map(|feed| feed.label.clone());
        let table = request.labelling_table();
        let today = feed.into_iter().chain(table.and_then(|table| site.known_label_of(table)));
        let then = Self::of(site.labels.lowest()).and_written(&site.labels, &request.label);
        today.fold(then, |marking, label| marking.and(Some(&label)))
    }
}

impl Gate {
    pub fn contents(&self, session: &mut Session<'_>, request: &Request) -> Result<Contents<'_>> {
        let dossier = request.digest.map(|_| session.dossier(request)).transpose()?;
        let joined = dossier.iter().filter_map(Dossier::export).flat_map(|export| export.joined.keys());
        let mut open_purge = None;
        for table in request.table.iter().chain(joined) {
            open_purge = session.open_purge(table)?.or(open_purge);
        }
        Ok(Contents { gate: self, request: request.clone(), dossier, open_purge })
    }
}

impl Contents<'_> {
    pub fn of_request(&self) -> Marking {
        Marking::of_request(self.site(), &self.request)
    }

    /// Of the names of its files, its metrics and its dimensions, and of whatever else its author typed.
    pub fn of_names(&self) -> Marking {
        let marking = match self.request.id.kind {
            Kind::Import => self.of_delivered_names(),
            Kind::Export => self.of_export(),
            Kind::Change => self.of_request(),
        };
        marking.known_to_author_of(&self.request)
    }

    /// Of a column's values in the request's table: the labels that it had then, and has today.
    pub fn of_column(&self, column: &str) -> Marking {
        let labels = self.classifications_of(column);
        let content = if labels.is_empty() { Content::Values } else { Content::ClassifiedValues };
        self.of_rows().and_written(&self.site().labels, labels).holding(content)
    }

    /// Of the values in the request's table that are not classified.
    pub(super) fn of_rows(&self) -> Marking {
        let marking = match self.request.id.kind {
            Kind::Export => self.of_source(),
            Kind::Import | Kind::Change => self.of_request().concealed_if(self.request.concealed_by().is_some()),
        };
        marking.holding(Content::Values)
    }

    /// Of a value that could be from any of the table's columns.
    pub fn of_any_column(&self, base: Marking) -> Marking {
        let then = self.dossier.iter().flat_map(|dossier| dossier.classified.values().cloned());
        let joined = self.dossier.iter().filter_map(Dossier::export).flat_map(|export| export.joined.keys());
        let tables = self.request.table.iter().chain(joined);
        let today = tables.filter_map(|table| self.gate.configuration.feeds.classified.get(table)).flatten();
        base.and_written(&self.site().labels, then.chain(today.map(|(_, label)| label.to_string())))
    }

    /// An export's may well speak of withheld cells. That of a rejection is meant for the requester, though.
    pub fn reason_for(&self, sight: &Sight<'_>, decision: &Decision, by: Option<&str>) -> Labelled<Digest> {
        let is_own = by.is_some() && sight.viewer.name() == by;
        let is_meant_for_them = decision.verdict == Verdict::Reject && sight.viewer.is_requester_of(&self.request);
        if self.request.id.kind == Kind::Export && !is_own && !is_meant_for_them {
            return self.of_source().on(decision.reason);
        }
        self.remark(decision.reason)
    }

    /// What someone wrote about it, for all who see it.
    pub fn remark(&self, annex: Digest) -> Labelled<Digest> {
        self.of_request().concealed_if(self.request.concealed_by().is_some()).on(annex)
    }

    /// Its salt and its exact text, if the viewer may see every name and every line in it.
    pub fn dossier_text(&self, sight: &Sight<'_>, session: &mut Session<'_>) -> Result<Option<(String, String)>> {
        let marking = match self.request.id.kind {
            Kind::Change => self.of_whole_change(),
            Kind::Import | Kind::Export => self.of_names(),
        };
        let Some(digest) = self.request.digest else { return Ok(None) };
        Ok(sight.reveal(marking.on(session.annex_text(&digest)?)))
    }

    pub(super) fn site(&self) -> &Site {
        self.gate.site()
    }

    pub(super) fn classifications_of(&self, column: &str) -> Vec<String> {
        let then = self.dossier.iter().filter_map(|dossier| dossier.classified.get(column)).cloned();
        let today = self.request.table.iter().flat_map(|table| self.gate.configuration.feeds.labels_of(table, column));
        then.chain(today).collect()
    }

    pub(super) fn has_failed(&self, check: Check) -> bool {
        let mut checks = self.dossier.iter().flat_map(|dossier| &dossier.checks);
        checks.any(|record| record.check == check && record.outcome == Outcome::Failed)
    }
}
