//! The markings for a request's findings, and for the outcomes of its checks.

use icelock_base::{Check, CheckRecord, Finding, Outcome, Result, Severity};
use icelock_ledger::{Kind, Session};

use super::{Content, Contents, MASKED, Marking, Sight};
use crate::view::FindingView;

impl Contents<'_> {
    /// Returns the findings that the viewer may know of. There are none if a purge has erased them.
    pub fn findings(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
    ) -> Result<Vec<FindingView>> {
        let Some(dossier) = &self.dossier else {
            return Ok(Vec::new());
        };
        let findings = session
            .annex_unless_erased::<Vec<Finding>>(&dossier.findings)?
            .unwrap_or_default();
        Ok(findings
            .into_iter()
            .filter_map(|finding| self.finding(sight, finding))
            .collect())
    }

    /// Returns a finding with whatever the viewer may not see masked, or `None` if they must not
    /// even know of it.
    pub fn finding(&self, sight: &Sight<'_>, mut finding: Finding) -> Option<FindingView> {
        // A finding of disclosure control is left out rather than masked, because to someone who
        // may not see it, a withheld cell must look like an empty one.
        if finding.check == Check::Disclosure {
            let marking = if finding.is_about_method {
                self.request_marking().hidden_from_author_of(&self.request)
            } else {
                self.source_rows_marking()
            };
            finding = sight.reveal(marking.attach_to(finding))?;
        }

        // The message, the file's name and an undeclared column's name can quote data, so each is
        // replaced below.
        let mut view = FindingView::unmasked(finding.clone());
        view.message = self.finding_message(sight, &finding);
        view.file = view
            .file
            .map(|file| sight.reveal_text(self.finding_file_marking(&finding).attach_to(file)));
        if finding.is_undeclared {
            let marking = self.undeclared_column_marking();
            view.column = view
                .column
                .map(|name| sight.reveal_text(marking.attach_to(name)));
        }
        Some(view)
    }

    /// Returns the outcome of each check.
    ///
    /// The outcome of the disclosure check shows whether any cell was withheld. So the requester is
    /// not shown that check at all, and anyone else who may not see the source rows is shown a
    /// warning as a pass.
    pub fn checks(&self, sight: &Sight<'_>) -> Vec<CheckRecord> {
        let Some(dossier) = &self.dossier else {
            return Vec::new();
        };

        let mut checks = Vec::new();
        for record in &dossier.checks {
            let is_disclosure = record.check == Check::Disclosure;
            if is_disclosure && sight.viewer.is_requester_of(&self.request) {
                continue;
            }

            let mut shown = record.clone();
            if is_disclosure && record.outcome == Outcome::Warned {
                let outcome = self.source_rows_marking().attach_to(record.outcome);
                shown.outcome = sight.reveal(outcome).unwrap_or(Outcome::Passed);
            }
            checks.push(shown);
        }
        checks
    }

    /// Returns a finding's message. If the viewer may not see the value that it quotes, only the
    /// problem is given.
    fn finding_message(&self, sight: &Sight<'_>, finding: &Finding) -> String {
        let Some(quote) = &finding.quote else {
            let may_name_a_file =
                ![Check::Signature, Check::Sequence, Check::Label].contains(&finding.check);
            let marking = if may_name_a_file {
                self.names_marking()
            } else {
                self.request_marking()
            };
            return sight.reveal_text(marking.attach_to(finding.message()));
        };

        // The quoted value is at least as sensitive as the columns that it comes from.
        let mut marking = self.rows_marking();
        for label in quote
            .columns
            .iter()
            .flat_map(|column| self.classifications_of(column))
        {
            marking = marking
                .join_stored_labels(&self.site().labels, [label])
                .containing(Content::ClassifiedValues);
        }
        let is_classified = marking.content == Content::ClassifiedValues;

        let marking = self.restrict_by_origin_of_quote(marking, finding);
        if let Some(message) = sight.reveal(marking.attach_to(finding.message())) {
            return message;
        }

        // The problem itself may name a pattern or a bound of a classified column. It then has a
        // second wording.
        let problem = match &quote.masked_problem {
            Some(masked_problem) if is_classified => masked_problem,
            _ => &finding.problem,
        };
        format!("{MASKED} {problem}")
    }

    /// Restricts the marking of a quoted value that may be more sensitive than its columns suggest.
    fn restrict_by_origin_of_quote(&self, marking: Marking, finding: &Finding) -> Marking {
        match self.request.id.kind {
            // An export's finding may quote any column of the tables that it reads.
            Kind::Export => self.join_all_classifications(marking),
            Kind::Import | Kind::Change => {
                if finding.may_quote_the_table() {
                    self.restrict_as_values_from_main(self.join_tables_read(marking))
                } else if finding.check != Check::Label && self.has_failed(Check::Label) {
                    // Some of the delivery's rows are above its label, and the value may come from
                    // one of them. Its label is therefore unknown.
                    marking.join_label(None)
                } else {
                    marking
                }
            }
        }
    }

    /// Returns the marking for the name of the file that a finding is about.
    fn finding_file_marking(&self, finding: &Finding) -> Marking {
        // Media may hold other files beside a delivery's own. No one has vouched for those, so they
        // may belong to any feed.
        let is_unlisted_file =
            finding.check == Check::Checksum && finding.severity == Severity::Warning;
        if is_unlisted_file {
            return self
                .request_marking()
                .join_label(Some(&self.site().highest_feed_label()));
        }
        self.names_marking()
    }

    /// Returns the marking for the name of a column that the contract does not declare. The name is
    /// the sender's own text, and it may be a value of any column that has ended up in the header.
    fn undeclared_column_marking(&self) -> Marking {
        self.join_all_classifications(self.names_marking())
            .containing(Content::Values)
            .concealed_if(self.is_concealed_by_purge())
    }
}
