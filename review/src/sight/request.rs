//! The markings for the parts that any request has: the request itself, its names, the values in
//! its table, and the reasons that people have given.

use icelock_base::{Check, Digest, Outcome, Result};
use icelock_ledger::{Decision, Dossier, Kind, Request, RequestId, Session, Subject, Verdict};
use icelock_site::{Site, TableName};

use super::{Content, Labelled, Marking, Sight};
use crate::Gate;

/// One request and its dossier. The `*_marking` methods say who may see each part, and the methods
/// that take a [`Sight`] return a part with whatever the viewer may not see masked or left out.
pub struct Contents<'a> {
    pub(super) gate: &'a Gate,
    pub request: Request,
    /// The dossier, or `None` while the request is being checked.
    pub dossier: Option<Dossier>,
    /// A purge that awaits review, and that covers rows in a table which the request reads or
    /// fills.
    pub open_purge: Option<RequestId>,
}

impl Marking {
    /// Returns the marking for the fact that a request exists, and for its steps.
    ///
    /// The label that was recorded is joined with today's labels of the request's feed and table,
    /// which may have been raised since. An export is not joined with its table, because its own
    /// label may be lower than the table's.
    pub fn of_request(site: &Site, request: &Request) -> Self {
        let mut marking =
            Self::of(site.labels.lowest()).join_stored_labels(&site.labels, &request.label);

        if let Some(name) = request.feed()
            && let Some(feed) = site.feeds.get(name)
        {
            marking = marking.join_label(Some(&feed.label));
        }
        for table_label in request
            .labelling_tables()
            .filter_map(|table| site.known_label_of(table))
        {
            marking = marking.join_label(Some(&table_label));
        }
        marking
    }
}

impl Gate {
    /// Reads what is needed to work out who may see each part of a request.
    pub fn contents(&self, session: &mut Session<'_>, request: &Request) -> Result<Contents<'_>> {
        let dossier = if request.digest.is_some() {
            Some(session.dossier(request)?)
        } else {
            None
        };

        let mut open_purge = None;
        for table in tables_of(request, dossier.as_ref()) {
            if let Some(purge) = session.open_purge(table)? {
                open_purge = Some(purge);
            }
        }
        Ok(Contents {
            gate: self,
            request: request.clone(),
            dossier,
            open_purge,
        })
    }
}

impl Contents<'_> {
    /// Returns the marking for the fact that the request exists, and for its steps. The other
    /// markings build on it.
    pub fn request_marking(&self) -> Marking {
        Marking::of_request(self.site(), &self.request)
    }

    /// Returns the marking for the names of the request's files, metrics and dimensions, and for
    /// anything else that its author typed. The author needs no clearance for these.
    pub fn names_marking(&self) -> Marking {
        let marking = match self.request.id.kind {
            Kind::Import => self.delivered_names_marking(),
            Kind::Export => self.export_marking(),
            Kind::Change => self.request_marking(),
        };
        marking.known_to_author_of(&self.request)
    }

    /// Returns the annex that holds a decision's reason, with its marking. `decided_by` is the
    /// reviewer's name.
    pub fn decision_reason(
        &self,
        sight: &Sight<'_>,
        decision: &Decision,
        decided_by: Option<&str>,
    ) -> Labelled<Digest> {
        match self.request.id.kind {
            Kind::Import | Kind::Change => self.remark(decision.reason),
            // A reason for deciding an export may well mention withheld cells, so it is as
            // sensitive as the source rows. The exceptions are the reviewer who wrote it, and the
            // requester, for whom a rejection is meant.
            Kind::Export => {
                let viewer_wrote_it = decided_by.is_some() && sight.viewer.name() == decided_by;
                let is_meant_for_viewer = decision.verdict == Verdict::Reject
                    && sight.viewer.is_requester_of(&self.request);
                if viewer_wrote_it || is_meant_for_viewer {
                    self.remark(decision.reason)
                } else {
                    self.source_rows_marking().attach_to(decision.reason)
                }
            }
        }
    }

    /// Returns the annex that holds a message, with its marking. What was written about an export
    /// may mention withheld cells, so only the two who wrote to each other see it without being
    /// cleared for the source rows.
    pub fn comment(
        &self,
        sight: &Sight<'_>,
        text: Digest,
        reviewer: Option<&str>,
    ) -> Labelled<Digest> {
        let is_party = reviewer.is_none_or(|reviewer| sight.viewer.name() == Some(reviewer))
            || sight.viewer.is_requester_of(&self.request);
        let marking = match self.request.id.kind {
            Kind::Export if is_party => self
                .export_marking()
                .concealed_if(self.open_purge.is_some()),
            Kind::Export => self.source_rows_marking(),
            Kind::Import | Kind::Change => self
                .request_marking()
                .concealed_if(self.is_concealed_by_purge()),
        };
        marking.containing(Content::Values).attach_to(text)
    }

    /// Marks an annex that someone wrote about the request. Everyone who sees the request may read
    /// it, unless a purge conceals the request.
    pub fn remark(&self, annex: Digest) -> Labelled<Digest> {
        self.request_marking()
            .concealed_if(self.is_concealed_by_purge())
            .attach_to(annex)
    }

    /// Returns the dossier's salt and its exact text, if the viewer may see every name and every
    /// line in it.
    pub fn dossier_text(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
    ) -> Result<Option<(String, String)>> {
        let Some(digest) = self.request.digest else {
            return Ok(None);
        };
        let salt_and_text = session.annex_text(&digest)?;
        Ok(sight.reveal(self.dossier_marking().attach_to(salt_and_text)))
    }

    /// Returns whether the viewer may see the dossier, without which there is no evidence.
    pub fn shows_dossier(&self, sight: &Sight<'_>) -> bool {
        sight.may_see(&self.dossier_marking())
    }

    fn dossier_marking(&self) -> Marking {
        match self.request.id.kind {
            Kind::Change => self.whole_change_marking(),
            Kind::Import | Kind::Export => self.names_marking(),
        }
    }

    /// Returns the marking for values from the columns of the request's table that are not
    /// classified.
    pub(super) fn rows_marking(&self) -> Marking {
        let marking = match self.request.id.kind {
            Kind::Export => self.source_rows_marking(),
            Kind::Import | Kind::Change => self
                .request_marking()
                .concealed_if(self.is_concealed_by_purge()),
        };
        marking.containing(Content::Values)
    }

    /// Returns the marking for one column's values. It covers the column's classification then and
    /// today.
    pub(super) fn column_marking(&self, column: &str) -> Marking {
        let labels = self.classifications_of(column);
        let content = if labels.is_empty() {
            Content::Values
        } else {
            Content::ClassifiedValues
        };
        self.rows_marking()
            .join_stored_labels(&self.site().labels, labels)
            .containing(content)
    }

    /// Raises `marking` for a value that could come from any column of the request's tables. The
    /// label then covers every classification that the dossier recorded, and every one that applies
    /// today.
    pub(super) fn join_all_classifications(&self, mut marking: Marking) -> Marking {
        let scheme = &self.site().labels;
        if let Some(dossier) = &self.dossier {
            marking = marking.join_stored_labels(
                scheme,
                recorded_classifications(dossier).map(|(_, label)| label),
            );
        }

        let classified_today = &self.gate.configuration.feeds.classified;
        for table in tables_of(&self.request, self.dossier.as_ref()) {
            if let Some(columns) = classified_today.get(table) {
                marking =
                    marking.join_stored_labels(scheme, columns.values().map(ToString::to_string));
            }
        }
        marking
    }

    /// Returns the labels with which a column was classified when the request was checked, and is
    /// classified today. In a request on several tables, that is a column of this name in any of
    /// them.
    pub(super) fn classifications_of(&self, column: &str) -> Vec<String> {
        let mut labels = Vec::new();
        let recorded = self.dossier.iter().flat_map(recorded_classifications);
        labels.extend(
            recorded
                .filter(|(name, _)| *name == column)
                .map(|(_, label)| label.clone()),
        );
        for table in self.request.tables() {
            labels.extend(self.gate.configuration.feeds.labels_of(table, column));
        }
        labels
    }

    /// Returns whether a purge names this very request. Compare `open_purge`, which may name any
    /// rows of its tables.
    pub(super) fn is_concealed_by_purge(&self) -> bool {
        self.request.concealed_by().is_some()
    }

    pub(super) fn has_failed(&self, check: Check) -> bool {
        let Some(dossier) = &self.dossier else {
            return false;
        };
        dossier
            .checks
            .iter()
            .any(|record| record.check == check && record.outcome == Outcome::Failed)
    }

    pub(super) fn site(&self) -> &Site {
        self.gate.site()
    }
}

/// Returns each column that was classified when the request was checked, with its label.
fn recorded_classifications(dossier: &Dossier) -> impl Iterator<Item = (&String, &String)> {
    let further = dossier
        .import()
        .into_iter()
        .flat_map(|import| &import.more_tables);
    dossier
        .classified
        .iter()
        .chain(further.flat_map(|more| &more.classified))
}

/// Returns the tables that a request reads or fills: its own, and then any that it joins or
/// queries.
fn tables_of<'r>(request: &'r Request, dossier: Option<&'r Dossier>) -> Vec<&'r TableName> {
    let mut tables = Vec::from_iter(request.tables());
    if let Some(dossier) = dossier {
        match &dossier.subject {
            Subject::Export(export) => tables.extend(export.other_tables()),
            Subject::Import(import) => {
                tables.extend(import.parts().flat_map(|part| &part.tables_read))
            }
            Subject::Change(_) => {}
        }
    }
    tables
}
