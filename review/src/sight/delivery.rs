//! The markings for the parts of a delivery: the names of its files, its profile, and the rows that
//! it would change.

use std::collections::BTreeSet;

use icelock_base::{Check, FileDigest, Reason, RejectedRow, Result};
use icelock_exporter::Sheet;
use icelock_lakehouse::Difference;
use icelock_landing::Profile;
use icelock_ledger::{Dossier, ImportDossier, Session};

use super::{Content, Contents, MASKED, Marking, Sight};
use crate::view::RejectedRowView;

/// A profile that says nothing about the values of the columns which the viewer may not see.
#[derive(Default)]
pub struct VisibleProfile {
    pub profile: Profile,
    /// The names of the columns that the viewer may not see.
    pub masked: BTreeSet<String>,
}

impl Contents<'_> {
    /// Returns one of the delivery's files, with its name masked if the viewer may not see it.
    pub fn file(&self, sight: &Sight<'_>, file: &FileDigest) -> FileDigest {
        let name = sight.reveal_text(self.names_marking().attach_to(file.name.clone()));
        FileDigest {
            name,
            ..file.clone()
        }
    }

    /// Returns the delivery's profile, which is empty if there is none or if a purge has erased it.
    /// A column that the viewer may not see keeps only its name and its type, and is masked in the
    /// sample rows.
    pub fn profile(&self, sight: &Sight<'_>, session: &mut Session<'_>) -> Result<VisibleProfile> {
        let Some(annex) = self.import().and_then(|import| import.profile) else {
            return Ok(VisibleProfile::default());
        };
        let mut profile = session
            .annex_unless_erased::<Profile>(&annex)?
            .unwrap_or_default();

        let mut masked = BTreeSet::new();
        for (index, column) in profile.columns.iter_mut().enumerate() {
            let blank = column.blank();
            let labelled = self
                .column_marking(&blank.name)
                .attach_to(std::mem::take(column));
            match sight.reveal(labelled) {
                Some(revealed) => *column = revealed,
                None => {
                    masked.insert(blank.name.clone());
                    *column = blank;
                    for row in &mut profile.sample {
                        row[index] = Some(MASKED.to_owned());
                    }
                }
            }
        }
        Ok(VisibleProfile { profile, masked })
    }

    /// Returns samples of the rows that a correction adds, removes or changes. The sender gets
    /// none, because even knowing which of their rows differ would tell them what is on main.
    pub fn difference(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
    ) -> Result<Option<Sheet>> {
        let Some(annex) = self.import().and_then(|import| import.difference) else {
            return Ok(None);
        };

        // The viewer must first be allowed to see the samples at all.
        let marking =
            self.restrict_as_values_from_main(self.request_marking().containing(Content::Values));
        let Some(Difference {
            columns, samples, ..
        }) = sight.reveal_annex(session, marking.attach_to(annex))?
        else {
            return Ok(None);
        };
        if samples.is_empty() {
            return Ok(None);
        }

        // Each cell is then shown or masked according to its column.
        let mut rows = Vec::new();
        for (effect, cells) in samples {
            let mut row = vec![Some(effect)];
            for (cell, column) in cells.into_iter().zip(&columns) {
                let revealed = sight.reveal(self.column_marking(column).attach_to(cell));
                row.push(revealed.unwrap_or_else(|| Some(MASKED.to_owned())));
            }
            rows.push(row);
        }

        // The first column says what happens to the row, and has no heading.
        let mut headings = vec![String::new()];
        headings.extend(columns);
        Ok(Some(Sheet {
            rows,
            columns: headings,
        }))
    }

    /// Returns the rows that were set aside from the delivery's one table. There are none once a
    /// purge has erased them.
    pub fn rejected_rows(
        &self,
        sight: &Sight<'_>,
        session: &mut Session<'_>,
    ) -> Result<Vec<RejectedRowView>> {
        let Some(rejections) = self.import().and_then(|import| import.rejections.as_ref()) else {
            return Ok(Vec::new());
        };
        let marking = self
            .names_marking()
            .concealed_if(self.is_concealed_by_purge());
        let rows: Vec<RejectedRow> = sight
            .reveal_annex(session, marking.attach_to(rejections.list))?
            .unwrap_or_default();
        let view = |row: RejectedRow| RejectedRowView {
            table: self.request.table.clone(),
            file: row.file,
            line: row.line,
            reasons: row
                .reasons
                .into_iter()
                .map(|reason| self.reason_text(sight, reason))
                .collect(),
        };
        Ok(rows.into_iter().map(view).collect())
    }

    /// Returns a reason in words. A pattern or a bound of a classified column is named only to
    /// those who may see that column.
    fn reason_text(&self, sight: &Sight<'_>, reason: Reason) -> String {
        let Some(path) = reason.column else {
            return reason.problem;
        };
        let Some(masked_problem) = reason.masked_problem else {
            return format!("{path}: {}", reason.problem);
        };

        // The path of a nested value begins with the name of its column.
        let ends = path
            .match_indices(['.', '['])
            .map(|(end, _)| end)
            .chain([path.len()]);
        let labels = Vec::from_iter(ends.flat_map(|end| self.classifications_of(&path[..end])));
        let mut marking = self.names_marking();
        if !labels.is_empty() {
            marking = self
                .rows_marking()
                .join_stored_labels(&self.site().labels, labels)
                .containing(Content::ClassifiedValues);
        }
        format!(
            "{path}: {}",
            sight
                .reveal(marking.attach_to(reason.problem))
                .unwrap_or(masked_problem)
        )
    }

    /// Raises the marking of a rule's result, so that it covers the other tables that the
    /// delivery's rules read, as those are labelled today.
    pub(super) fn join_tables_read(&self, mut marking: Marking) -> Marking {
        let site = self.site();
        for table in self
            .dossier
            .iter()
            .flat_map(Dossier::import_parts)
            .flat_map(|part| &part.tables_read)
        {
            marking = self
                .join_all_classifications(marking.join_label(Some(&site.label_of_table(table))));
        }
        marking
    }

    /// Restricts `marking` for values that other deliveries brought to main. Without this, a sender
    /// could read any row of the table by sending its key.
    pub(super) fn restrict_as_values_from_main(&self, marking: Marking) -> Marking {
        marking
            .only_for_reviewers_and_auditors()
            .hidden_from_author_of(&self.request)
            .concealed_if(self.open_purge.is_some())
    }

    /// Returns the marking for the names in a delivery. It covers the label that the sender
    /// declared, which may be above the feed's.
    pub(super) fn delivered_names_marking(&self) -> Marking {
        let site = self.site();
        let label_in_dossier = self.import().and_then(|import| import.label.as_ref());
        let declared_label = self.request.declared().or(label_in_dossier);
        let marking = self
            .request_marking()
            .join_stored_labels(&site.labels, declared_label);

        if self.request.feed().is_none() {
            // A delivery that belongs to no feed may have been meant for any of them.
            marking.join_label(Some(&site.highest_feed_label()))
        } else if declared_label.is_none() && self.has_failed(Check::Label) {
            // The delivery failed the label check, and no declared label is on record, so its label
            // is unknown.
            marking.join_label(None)
        } else {
            marking
        }
    }

    fn import(&self) -> Option<&ImportDossier> {
        self.dossier.as_ref().and_then(Dossier::import)
    }
}
