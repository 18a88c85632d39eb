//! The labels of what the checks have found.

use icelock_base::{Check, CheckRecord, Finding, Outcome, Result, Severity};
use icelock_ledger::{Kind, Session};

use super::{Content, Contents, MASKED, Marking, Sight};
use crate::view::FindingView;

impl Contents<'_> {
    pub fn findings(&self, sight: &Sight<'_>, session: &mut Session<'_>) -> Result<Vec<FindingView>> {
        let stored = self.dossier.as_ref().map(|dossier| session.kept::<Vec<Finding>>(&dossier.findings));
        let findings = stored.transpose()?.flatten().unwrap_or_default();
        Ok(findings.into_iter().filter_map(|finding| self.finding(sight, finding)).collect())
    }

    /// `None` for one that its viewer must not know of. To them, a withheld cell must look like an empty one.
    pub fn finding(&self, sight: &Sight<'_>, finding: Finding) -> Option<FindingView> {
        let finding = match finding.check {
            Check::Disclosure if finding.is_about_method => {
                sight.reveal(self.of_request().kept_from_author_of(&self.request).on(finding))?
            }
            Check::Disclosure => sight.reveal(self.of_source().on(finding))?,
            _ => finding,
        };
        let mut view = FindingView::unmasked(finding.clone());
        view.message = self.message(sight, &finding);
        view.file = view.file.map(|file| sight.reveal_text(self.of_file(&finding).on(file)));
        if finding.is_undeclared {
            // The sender's own text, which may be a value of any column that has landed in the header.
            let marking = self.of_any_column(self.of_names()).holding(Content::Values);
            let marking = marking.concealed_if(self.request.concealed_by().is_some());
            view.column = view.column.map(|name| sight.reveal_text(marking.on(name)));
        }
        Some(view)
    }

    /// Whether any cell was withheld shows in the outcome of that check.
    pub fn checks(&self, sight: &Sight<'_>) -> Vec<CheckRecord> {
        let record = |record: &CheckRecord| match record.check {
            Check::Disclosure if sight.viewer.is_requester_of(&self.request) => None,
            Check::Disclosure if record.outcome == Outcome::Warned => {
                let outcome = sight.reveal(self.of_source().on(record.outcome)).unwrap_or(Outcome::Passed);
                Some(CheckRecord { outcome, ..record.clone() })
            }
            _ => Some(record.clone()),
        };
        self.dossier.iter().flat_map(|dossier| &dossier.checks).filter_map(record).collect()
    }

    fn message(&self, sight: &Sight<'_>, finding: &Finding) -> String {
        let Some(quote) = &finding.quote else {
            let may_name_a_file = ![Check::Signature, Check::Sequence, Check::Label].contains(&finding.check);
            let marking = if may_name_a_file { self.of_names() } else { self.of_request() };
            return sight.reveal_text(marking.on(finding.message()));
        };
        let mut marking = self.of_rows();
        for label in quote.columns.iter().flat_map(|column| self.classifications_of(column)) {
            marking = marking.and_written(&self.site().labels, [label]).holding(Content::ClassifiedValues);
        }
        let is_classified = marking.content == Content::ClassifiedValues;
        if self.request.id.kind == Kind::Export {
            marking = self.of_any_column(marking);
        } else if finding.may_quote_the_table() {
            marking = self.of_main(marking);
        } else if finding.check != Check::Label && self.has_failed(Check::Label) {
            // Some of its rows are above its label, and this may be one of them.
            marking = marking.and(None);
        }
        sight.reveal(marking.on(finding.message())).unwrap_or_else(|| {
            let problem = quote.masked_problem.as_ref().filter(|_| is_classified).unwrap_or(&finding.problem);
            format!("{MASKED} {problem}")
        })
    }

    /// Media may have other files beside a delivery's own, and no one has vouched for those.
    fn of_file(&self, finding: &Finding) -> Marking {
        if finding.check == Check::Checksum && finding.severity == Severity::Warning {
            return self.of_request().and(Some(&self.site().highest_feed_label()));
        }
        self.of_names()
    }
}
