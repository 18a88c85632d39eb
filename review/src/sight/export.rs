//! The labels of what an export holds: its question, its figures, and what it leaves out.

use icelock_base::{Digest, Result};
use icelock_exporter::{Question, Sheet};
use icelock_ledger::{Dossier, ExportDossier, Session, State};
use icelock_site::Source;

use super::{Content, Contents, Labelled, Marking, Sight};

impl Contents<'_> {
    /// Without whatever in it the viewer may not see. It is empty if that is all of it, or if a purge has erased it.
    pub fn question(&self, sight: &Sight<'_>, session: &mut Session<'_>) -> Result<Question> {
        let mut question = self.whole_question(sight, session)?;
        let public = question.public_sql();
        if public != question.sql {
            question.sql = sight.reveal(self.of_source().on(question.sql)).unwrap_or(public);
        }
        question.row_filters = None;
        if !question.changes.is_empty() {
            let marking = match &question.changes_label {
                Some(label) => self.of_export().and_written(&self.site().labels, [label]),
                None => self.of_any_column(self.of_source()),
            };
            let marking = self.and_definition_today(marking).kept_from_author_of(&self.request);
            question.changes = sight.reveal(marking.on(question.changes)).unwrap_or_default();
        }
        Ok(question)
    }

    /// Only the metrics, the dimensions and the filters that its requester named.
    pub fn asked(&self, sight: &Sight<'_>, session: &mut Session<'_>) -> Result<Question> {
        let Question { metrics, dimensions, filters, .. } = self.whole_question(sight, session)?;
        Ok(Question { metrics, dimensions, filters, ..Question::default() })
    }

    /// The exact rows that leave.
    pub fn result(&self, sight: &Sight<'_>, session: &mut Session<'_>, question: &Question) -> Result<Option<Sheet>> {
        let Some(export) = self.export() else { return Ok(None) };
        let csv = sight.open::<String>(session, self.of_figures_about(question).on(export.content))?;
        Ok(csv.map(|csv| Sheet::from_csv(&csv)))
    }

    /// A document's further files, each with its name.
    pub fn more(&self, question: &Question) -> Option<Labelled<Digest>> {
        Some(self.of_figures_about(question).on(self.export()?.more?))
    }

    pub fn withheld(&self) -> Option<Labelled<Digest>> {
        let marking = self.of_source().concealed_if(self.request.state == State::Quarantined);
        Some(marking.on(self.export()?.withheld?))
    }

    /// Whether showing this export would put its figures in the hands of someone who may not see its rows.
    pub fn would_disclose(&self, sight: &Sight<'_>) -> bool {
        let is_under_review = self.request.is_open() && self.export().is_some_and(|export| export.told.is_some());
        let unconcealed = |marking: Marking| Marking { is_concealed: false, ..marking };
        is_under_review
            && sight.admits(&unconcealed(self.of_figures()))
            && !sight.admits(&unconcealed(self.of_source()))
    }

    /// The contract or the metric file, if the viewer may see all the values that it could name.
    pub fn terms(&self, sight: &Sight<'_>, terms: Vec<u8>) -> Option<Vec<u8>> {
        let marking = match self.export().and_then(|export| export.definition.as_ref()) {
            Some(definition) => {
                let label = self.gate.exporter().label_of_definition(&Source::new(&definition.name, &terms[..]));
                self.of_export().and(Some(&label))
            }
            None => self.of_any_column(self.of_request()),
        };
        sight.reveal(marking.on(terms))
    }

    /// Of what is as sensitive as the rows behind it: withheld cells, the causes of those, and row filters.
    /// Whoever asked must not learn any of that from the review.
    pub(super) fn of_source(&self) -> Marking {
        let label = self.export().and_then(|export| self.gate.exporter().source_label(&self.request, export));
        let marking = self.of_request().and(label.as_ref()).holding(Content::Values);
        marking.kept_from_author_of(&self.request).concealed_if(self.open_purge.is_some())
    }

    /// What it reads may have been raised since it was asked for.
    pub(super) fn of_export(&self) -> Marking {
        match self.export().filter(|export| export.document.is_none()) {
            Some(export) => self.of_request().and(self.gate.exporter().label_today(export).ok().as_ref()),
            None => self.of_request(),
        }
    }

    fn whole_question(&self, sight: &Sight<'_>, session: &mut Session<'_>) -> Result<Question> {
        let stored = self.export().map(|export| Question::of(session, export)).transpose()?.flatten();
        Ok(stored.and_then(|question| sight.reveal(self.of_names().on(question))).unwrap_or_default())
    }

    fn of_figures(&self) -> Marking {
        let is_computed = self.export().is_some_and(|export| export.document.is_none());
        let marking = match self.request.state {
            State::Released => self.of_export(),
            // Later exports need not be protected against one that was given up.
            _ if is_computed && self.request.was_given_up() => self.of_source(),
            // Even the number of rows would tell the requester which cells are small.
            _ => self.of_export().kept_from_author_of(&self.request),
        };
        marking
            .holding(Content::Values)
            .concealed_if(self.open_purge.is_some() || self.request.state == State::Quarantined)
    }

    /// A receipt names its feed's files.
    fn of_figures_about(&self, question: &Question) -> Marking {
        let feed = question.about.get("feed").and_then(|feed| self.site().feeds.get(feed));
        feed.into_iter().fold(self.of_figures(), |marking, feed| marking.and(Some(&feed.label)))
    }

    fn and_definition_today(&self, marking: Marking) -> Marking {
        let name = self.export().and_then(|export| export.definition.as_ref()).map(|definition| &definition.name);
        let today = self.site().metrics.iter().filter(|source| Some(&source.name) == name);
        today.fold(marking, |marking, source| marking.and(Some(&self.gate.exporter().label_of_definition(source))))
    }

    fn export(&self) -> Option<&ExportDossier> {
        self.dossier.as_ref().and_then(Dossier::export)
    }
}
