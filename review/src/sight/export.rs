//! The markings for the parts of an export: its question, its figures, and what it withholds.
//!
//! Three markings are used here:
//!
//! - `export_marking` has the export's own label, which may be lower than that of its table.
//! - `figures_marking` is for the figures that leave. The requester sees them only once they are
//!   released.
//! - `source_rows_marking` is for whatever is as sensitive as the table's rows. The requester never
//!   sees that.

use icelock_base::{Digest, Result};
use icelock_exporter::{Question, Sheet};
use icelock_ledger::{Dossier, ExportDossier, Session, State};
use icelock_site::Source;

use super::{Content, Contents, Labelled, Marking, Sight};

impl Contents<'_> {
    /// Returns the export's question, without the parts that the viewer may not see. The question
    /// is empty if the viewer may see none of it, or if a purge has erased it.
    pub fn question(&self, sight: &Sight<'_>, session: &mut Session<'_>) -> Result<Question> {
        let mut question = self.unredacted_question(sight, session)?;

        // Row filters are as secret as the rows that they hide, and the full SQL quotes them.
        let public_sql = question.public_sql();
        if public_sql != question.sql {
            let full_sql = self.source_rows_marking().attach_to(question.sql);
            question.sql = sight.reveal(full_sql).unwrap_or(public_sql);
        }
        question.row_filters = None;

        if !question.changes.is_empty() {
            let marking = self.metric_file_changes_marking(&question);
            question.changes = sight
                .reveal(marking.attach_to(question.changes))
                .unwrap_or_default();
        }
        Ok(question)
    }

    /// Returns a question that has only the metrics, the dimensions and the filters that the
    /// requester named.
    pub fn question_as_asked(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
    ) -> Result<Question> {
        let Question {
            metrics,
            dimensions,
            filters,
            report,
            ..
        } = self.unredacted_question(sight, session)?;
        Ok(Question {
            metrics,
            dimensions,
            filters,
            report,
            ..Question::default()
        })
    }

    /// Returns the exact rows that leave, if the viewer may see them.
    pub fn result(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
        question: &Question,
    ) -> Result<Option<Sheet>> {
        let Some(export) = self.export() else {
            return Ok(None);
        };
        let annex = self.result_marking(question).attach_to(export.content);
        let csv = sight.reveal_annex::<String>(session, annex)?;
        Ok(csv.map(|csv| Sheet::from_csv(&csv)))
    }

    /// Returns the annex that holds the further files of a document or a report, each with its
    /// name.
    pub fn further_files(&self, question: &Question) -> Option<Labelled<Digest>> {
        let marking = self.result_marking(question);
        let annex = self.export()?.more?;
        Some(marking.attach_to(annex))
    }

    /// Returns the annex that lists the withheld cells. No one may see it if the export is
    /// quarantined.
    pub fn withheld_cells(&self) -> Option<Labelled<Digest>> {
        let marking = self
            .source_rows_marking()
            .concealed_if(self.request.state == State::Quarantined);
        let annex = self.export()?.withheld?;
        Some(marking.attach_to(annex))
    }

    /// Returns whether showing this export would give its figures to someone who may not see its
    /// source rows. Only an open export with cells for the release history counts, and concealment
    /// is ignored.
    pub fn would_disclose(&self, sight: &Sight<'_>) -> bool {
        let has_released_cells = self.export().is_some_and(|export| export.told.is_some());
        if !self.request.is_open() || !has_released_cells {
            return false;
        }

        let may_see_unless_concealed = |marking: Marking| {
            sight.may_see(&Marking {
                is_concealed: false,
                ..marking
            })
        };
        may_see_unless_concealed(self.figures_marking())
            && !may_see_unless_concealed(self.source_rows_marking())
    }

    /// Returns `file`, which is the request's contract or metric file, if the viewer may see all
    /// the values that it could name.
    pub fn contract_or_metric_file(&self, sight: &Sight<'_>, file: Vec<u8>) -> Option<Vec<u8>> {
        let marking = match self.export().and_then(|export| export.definition.as_ref()) {
            Some(metric_file) => {
                let label = self
                    .gate
                    .exporter()
                    .label_of_definition(&Source::new(&metric_file.name, &file[..]));
                self.export_marking().join_label(Some(&label))
            }
            // A contract can name values of any of its columns.
            None => self.join_all_classifications(self.request_marking()),
        };
        sight.reveal(marking.attach_to(file))
    }

    /// Returns the marking for the export's own label. For computed figures, it also covers the
    /// label that they would get today, because what they read may have been raised since. If that
    /// cannot be worked out, the label is unknown.
    pub(super) fn export_marking(&self) -> Marking {
        let marking = self.request_marking();
        let Some(export) = self.computed_export() else {
            return marking;
        };

        let label_today = self.gate.exporter().label_today(export).ok();
        marking.join_label(label_today.as_ref())
    }

    /// Returns the marking for whatever is as sensitive as the rows behind the figures: the
    /// withheld cells, the reasons for withholding them, and the row filters. The requester must
    /// not learn any of that from the review.
    pub(super) fn source_rows_marking(&self) -> Marking {
        // The label is unknown if there is no export's dossier, or if a label can no longer be
        // read.
        let source_label = self
            .export()
            .and_then(|export| self.gate.exporter().source_label(&self.request, export));
        self.request_marking()
            .join_label(source_label.as_ref())
            .containing(Content::Values)
            .hidden_from_author_of(&self.request)
            .concealed_if(self.open_purge.is_some())
    }

    /// Returns the marking for the figures that leave, which depends on the export's state.
    fn figures_marking(&self) -> Marking {
        let marking = if self.request.state == State::Released {
            self.export_marking()
        } else if self.computed_export().is_some() && self.request.was_given_up() {
            // Later exports need not be protected against one that was given up, so comparing its
            // figures with theirs could reveal a withheld cell.
            self.source_rows_marking()
        } else {
            // Even the number of rows would tell the requester which cells are small.
            self.export_marking().hidden_from_author_of(&self.request)
        };

        let is_concealed = self.open_purge.is_some() || self.request.state == State::Quarantined;
        marking
            .containing(Content::Values)
            .concealed_if(is_concealed)
    }

    /// Returns the marking for the files that leave. A receipt names the files of the feed that it
    /// is about, so its marking also covers that feed's label.
    fn result_marking(&self, question: &Question) -> Marking {
        let marking = self.figures_marking();
        match question
            .about
            .get("feed")
            .and_then(|name| self.site().feeds.get(name))
        {
            Some(feed) => marking.join_label(Some(&feed.label)),
            None => marking,
        }
    }

    /// Returns the marking for the lines in which the metric file differs from that of its last
    /// release. They are meant for the reviewers, so the requester never sees them.
    fn metric_file_changes_marking(&self, question: &Question) -> Marking {
        let mut marking = match &question.changes_label {
            Some(label) => self
                .export_marking()
                .join_stored_labels(&self.site().labels, [label]),
            // No label was recorded for the lines, so they may quote any column.
            None => self.join_all_classifications(self.source_rows_marking()),
        };

        // The marking must also cover the label that the metric file has today.
        if let Some(metric_file) = self.export().and_then(|export| export.definition.as_ref()) {
            for source in self
                .site()
                .metrics
                .iter()
                .filter(|source| source.name == metric_file.name)
            {
                let label_today = self.gate.exporter().label_of_definition(source);
                marking = marking.join_label(Some(&label_today));
            }
        }
        marking.hidden_from_author_of(&self.request)
    }

    /// Returns the stored question if the viewer may see the export's names, and otherwise an empty
    /// one. It still has its row filters and the changes to its metric file, which the caller must
    /// remove or reveal separately.
    fn unredacted_question(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
    ) -> Result<Question> {
        let Some(export) = self.export() else {
            return Ok(Question::default());
        };
        let Some(question) = Question::of(session, export)? else {
            return Ok(Question::default());
        };
        Ok(sight
            .reveal(self.names_marking().attach_to(question))
            .unwrap_or_default())
    }

    /// Returns the export's dossier, unless the export is a document.
    fn computed_export(&self) -> Option<&ExportDossier> {
        self.export().filter(|export| export.document.is_none())
    }

    fn export(&self) -> Option<&ExportDossier> {
        self.dossier.as_ref().and_then(Dossier::export)
    }
}
