//! The markings for the parts of a change.
//!
//! Every reviewer may see that a change of policy is waiting, although it can quote any part of the
//! configuration. So each of its points, and each file in its diff, has a label of its own.

use icelock_base::Result;
use icelock_lakehouse::RowKey;
use icelock_ledger::{Action, ChangeDossier, Dossier, Point, Session};

use super::{Content, Contents, MASKED, Marking, Sight};

/// One file's part of a change's diff.
struct EditedFile<'a> {
    name: &'a str,
    /// The lines of the diff, including the two header lines.
    lines: &'a [String],
}

impl Contents<'_> {
    /// Returns the points that say what the change does. The text of a point that the viewer may
    /// not see is masked.
    pub fn points(&self, sight: &Sight<'_>) -> Vec<Point> {
        let Some(change) = self.change() else {
            return Vec::new();
        };

        let mut points = Vec::new();
        for point in &change.points {
            match sight.reveal(self.point_marking(point).attach_to(point.clone())) {
                Some(revealed) => points.push(revealed),
                None => points.push(Point {
                    text: format!("{MASKED} something above your clearance is widened"),
                    ..point.clone()
                }),
            }
        }
        points
    }

    /// Returns the diff of the configuration. A file that the viewer may not see is reduced to its
    /// name.
    pub fn diff(&self, sight: &Sight<'_>) -> Vec<String> {
        let mut diff = Vec::new();
        for EditedFile { name, lines } in self.edited_files() {
            let marking = self.edited_file_marking(name).containing(Content::Values);
            match sight.reveal(marking.attach_to(lines)) {
                Some(revealed) => diff.extend_from_slice(revealed),
                None => diff.extend([
                    format!("--- {name}"),
                    format!("+++ {name}"),
                    format!("{MASKED} this file is above your clearance"),
                ]),
            }
        }
        diff
    }

    /// Returns an erasure's conditions, each as `COLUMN=VALUE`. A value is masked unless the viewer
    /// may see its column, and is gone once the erasure has been carried out.
    pub fn erased_key(&self, sight: &Sight<'_>, session: &mut Session<'_>) -> Result<Vec<String>> {
        let Some(erased) = self.change().and_then(|change| change.key.as_ref()) else {
            return Ok(Vec::new());
        };
        let Some(key) = session.annex_unless_erased::<RowKey>(&erased.values)? else {
            return Ok(erased
                .columns
                .iter()
                .map(|column| format!("{column}=[erased]"))
                .collect());
        };

        let mut conditions = Vec::new();
        for (column, part) in erased.columns.iter().zip(key.parts) {
            let marking = self.restrict_as_key(self.column_marking(column));
            conditions.push(format!(
                "{column}={}",
                sight.reveal_text(marking.attach_to(part.value))
            ));
        }
        Ok(conditions)
    }

    /// A sender sees their feed's changes, but has no business with whose rows are erased.
    fn restrict_as_key(&self, marking: Marking) -> Marking {
        marking
            .only_for_reviewers_and_auditors()
            .concealed_if(self.open_purge.is_some())
    }

    /// Returns a marking whose label covers every edited file and every point.
    pub(super) fn whole_change_marking(&self) -> Marking {
        let marking = self.all_edited_files_marking();
        let Some(change) = self.change() else {
            return marking;
        };

        let point_labels = change
            .points
            .iter()
            .filter_map(|point| point.label.as_ref());
        marking.join_stored_labels(&self.site().labels, point_labels)
    }

    fn point_marking(&self, point: &Point) -> Marking {
        match &point.label {
            Some(label) => self
                .request_marking()
                .join_stored_labels(&self.site().labels, [label]),
            // Version 0.1.0 did not label the points of a change of policy, so this one may quote
            // any edited file.
            None if self.request.action() == Some(Action::Policy) => {
                self.all_edited_files_marking()
            }
            None => self.request_marking(),
        }
    }

    fn all_edited_files_marking(&self) -> Marking {
        let mut marking = self.request_marking();
        for file in self.edited_files() {
            marking = marking.join_label(self.edited_file_marking(file.name).label());
        }
        marking
    }

    /// Returns the marking for one file's lines. It covers the file's label when the change was
    /// opened, and today.
    fn edited_file_marking(&self, name: &str) -> Marking {
        let recorded_label = self
            .change()
            .and_then(|change| change.file_labels.get(name));
        let marking = self
            .request_marking()
            .join_stored_labels(&self.site().labels, recorded_label);

        match icelock_changes::policy::label_of_file(&self.gate.changer(), name) {
            Some(label_today) => marking.join_label(Some(&label_today)),
            // The configuration does not have the file today, so the recorded label is the only
            // one.
            None if recorded_label.is_some() => marking,
            // The file has no label from either time, so its label is unknown.
            None => marking.join_label(None),
        }
    }

    /// Splits the diff into files. Each file begins with the two lines `--- NAME` and `+++ NAME`.
    fn edited_files(&self) -> Vec<EditedFile<'_>> {
        let Some(change) = self.change() else {
            return Vec::new();
        };
        let lines = &change.diff;

        let mut headers = Vec::new();
        for (start, pair) in lines.windows(2).enumerate() {
            if let Some(name) = pair[0].strip_prefix("--- ")
                && pair[1].strip_prefix("+++ ") == Some(name)
            {
                headers.push((start, name));
            }
        }

        let mut files = Vec::new();
        for (index, &(start, name)) in headers.iter().enumerate() {
            let end = match headers.get(index + 1) {
                Some(&(next_start, _)) => next_start,
                None => lines.len(),
            };
            files.push(EditedFile {
                name,
                lines: &lines[start..end],
            });
        }
        files
    }

    fn change(&self) -> Option<&ChangeDossier> {
        self.dossier.as_ref().and_then(Dossier::change)
    }
}
