//! The labels of what a change of policy shows. Every reviewer sees that it waits, and each line has a label of its
//! own.

use icelock_ledger::{Action, ChangeDossier, Dossier, Point};

use super::{Contents, MASKED, Marking, Sight};

impl Contents<'_> {
    pub fn points(&self, sight: &Sight<'_>) -> Vec<Point> {
        let point = |point: &Point| {
            sight.reveal(self.of_point(point).on(point.clone())).unwrap_or_else(|| Point {
                text: format!("{MASKED} something above your clearance is widened"),
                ..point.clone()
            })
        };
        self.change().into_iter().flat_map(|change| &change.points).map(point).collect()
    }

    pub fn diff(&self, sight: &Sight<'_>) -> Vec<String> {
        let of_file = |(name, lines): (&str, &[String])| {
            let marking = self.of_edited_file(name).holding(super::Content::Values);
            sight.reveal(marking.on(lines.to_vec())).unwrap_or_else(|| {
                vec![
                    format!("--- {name}"),
                    format!("+++ {name}"),
                    format!("{MASKED} this file is above your clearance"),
                ]
            })
        };
        self.edited_files().into_iter().flat_map(of_file).collect()
    }

    pub(super) fn of_whole_change(&self) -> Marking {
        let labels =
            self.change().into_iter().flat_map(|change| &change.points).filter_map(|point| point.label.as_ref());
        self.of_all_edited_files().and_written(&self.site().labels, labels)
    }

    fn of_point(&self, point: &Point) -> Marking {
        match &point.label {
            Some(label) => self.of_request().and_written(&self.site().labels, [label]),
            // Version 0.1.0 did not label them.
            None if self.request.action() == Some(Action::Policy) => self.of_all_edited_files(),
            None => self.of_request(),
        }
    }

    fn of_all_edited_files(&self) -> Marking {
        let each = self.edited_files().into_iter().map(|(name, _)| self.of_edited_file(name));
        each.fold(self.of_request(), |all, one| all.and(one.label.as_ref()))
    }

    fn of_edited_file(&self, name: &str) -> Marking {
        let then = self.change().and_then(|change| change.file_labels.get(name));
        let marking = self.of_request().and_written(&self.site().labels, then);
        match icelock_changes::policy::label_of_file(&self.gate.changer(), name) {
            None if then.is_some() => marking,
            today => marking.and(today.as_ref()),
        }
    }

    /// Each with its lines of the diff, which begin with its name twice.
    fn edited_files(&self) -> Vec<(&str, &[String])> {
        let lines = self.change().map_or(&[][..], |change| &change.diff);
        let name_at = |place: usize| {
            let name = lines[place].strip_prefix("--- ")?;
            (lines.get(place + 1)?.strip_prefix("+++ ") == Some(name)).then_some((place, name))
        };
        let starts = Vec::from_iter((0..lines.len()).filter_map(name_at));
        let ends = starts.iter().skip(1).map(|(start, _)| *start).chain([lines.len()]);
        starts.iter().zip(ends).map(|((start, name), end)| (*name, &lines[*start..end])).collect()
    }

    fn change(&self) -> Option<&ChangeDossier> {
        self.dossier.as_ref().and_then(Dossier::change)
    }
}
