//! The markings for what is in files that cross the gate as they are.

use icelock_base::{Check, Digest, Result};
use icelock_exporter::Screened;
use icelock_landing::{FileSummary, Trial};
use icelock_ledger::{Dossier, Session, State, SubmittedFile};

use super::{Content, Contents, Labelled, Marking, Sight};
use crate::view::{TrialMatch, TrialView};

/// One of a submission's files, for one viewer.
pub struct VisibleFile {
    pub file: SubmittedFile,
    pub description: Option<String>,
    /// This is `None` if the viewer may not see the file's content.
    pub screened: Option<Screened>,
}

impl Contents<'_> {
    /// Returns what a delivery's files hold. It quotes their metadata, so it is hidden if they are
    /// marked above their label.
    pub fn file_summary(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
    ) -> Result<Option<FileSummary>> {
        let Some(annex) = self
            .dossier
            .as_ref()
            .and_then(|dossier| dossier.file_set()?.summary)
        else {
            return Ok(None);
        };
        let mut marking = self.rows_marking();
        if self.has_failed(Check::Label) {
            marking = marking.join_label(None);
        }
        sight.reveal_annex(session, marking.attach_to(annex))
    }

    /// Returns the trial of a delivery's rules, for the deliveries that the viewer may see. The
    /// sender sees none of it, since a rule can ask anything about another delivery.
    pub fn trial(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
        trial: Option<&Trial>,
    ) -> Result<Option<TrialView>> {
        let Some(trial) = trial
            .filter(|_| sight.may_see(&self.restrict_as_values_from_main(self.rows_marking())))
        else {
            return Ok(None);
        };
        let mut view = TrialView::default();
        let untried = trial.untried.iter().map(|id| (id, None));
        for (id, rules) in trial
            .tried
            .iter()
            .map(|(id, rules)| (id, Some(rules)))
            .chain(untried)
        {
            let other = session.request(*id)?;
            if !sight.viewer.sees_request(self.site(), &other) {
                continue;
            }
            // A rule may have matched in any column.
            let contents = self.gate.contents(session, &other)?;
            let marking = contents.join_all_classifications(contents.rows_marking());
            match sight.reveal(marking.attach_to(rules)) {
                None => {}
                Some(None) => view.untried += 1,
                Some(Some(rules)) => {
                    view.tried += 1;
                    if !rules.is_empty() {
                        view.matching.push(TrialMatch {
                            id: *id,
                            feed: other.feed().cloned(),
                            rules: rules.clone(),
                        });
                    }
                }
            }
        }
        Ok(Some(view))
    }

    /// Returns each of a submission's files, with as much as the viewer may see of it.
    ///
    /// A file that has classified values is as sensitive as those. The requester sees their own
    /// files whatever is in them, and never which values were found, since they could otherwise ask
    /// whether any value is in a column.
    pub fn submitted_files(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
    ) -> Result<Vec<VisibleFile>> {
        let Some(submission) = self.dossier.as_ref().and_then(Dossier::submission) else {
            return Ok(Vec::new());
        };
        let all: Vec<Screened> = session
            .annex_unless_erased(&submission.screening)?
            .unwrap_or_default();
        let mut all = all.into_iter();
        let mut files = Vec::new();
        for file in &submission.files {
            let mut visible = VisibleFile {
                file: file.clone(),
                description: None,
                screened: None,
            };
            if let Some(mut screened) = all.next() {
                visible.description = sight.reveal(
                    self.files_marking()
                        .attach_to(std::mem::take(&mut screened.description)),
                );
                if sight.viewer.is_requester_of(&self.request) {
                    screened.hits.clear();
                }
                // A quarantined file may be marked above every label here, or be malware.
                let mut marking = self
                    .files_marking()
                    .concealed_if(self.request.state == State::Quarantined);
                for hits in &screened.hits {
                    let mut labels = self
                        .gate
                        .configuration
                        .feeds
                        .labels_of(&hits.table, &hits.column);
                    labels.push(hits.label.clone());
                    marking = marking
                        .join_stored_labels(&self.site().labels, labels)
                        .join_label(Some(&self.site().label_of_table(&hits.table)))
                        .containing(Content::ClassifiedValues)
                        .concealed_if(session.open_purge(&hits.table)?.is_some());
                }
                visible.screened = sight.reveal(marking.attach_to(screened));
            }
            files.push(visible);
        }
        Ok(files)
    }

    /// Marks an annex that a reviewer wrote for the requester of a submission.
    pub fn remark_on_files(&self, annex: Digest) -> Labelled<Digest> {
        self.files_marking().attach_to(annex)
    }

    fn files_marking(&self) -> Marking {
        self.request_marking()
            .containing(Content::Values)
            .concealed_if(self.open_purge.is_some())
    }
}
