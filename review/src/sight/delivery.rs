//! The labels of what a delivery holds: its files' names, its profile, and the rows that it would change.

use std::collections::BTreeSet;

use icelock_base::{Check, FileDigest, Result};
use icelock_exporter::Sheet;
use icelock_lakehouse::Difference;
use icelock_landing::Profile;
use icelock_ledger::{Dossier, ImportDossier, Session};

use super::{Content, Contents, MASKED, Marking, Sight};

/// A profile with nothing about the values of the columns that its viewer may not see.
#[derive(Default)]
pub struct SeenProfile {
    pub profile: Profile,
    pub masked: BTreeSet<String>,
}

impl Contents<'_> {
    pub fn file(&self, sight: &Sight<'_>, file: &FileDigest) -> FileDigest {
        FileDigest { name: sight.reveal_text(self.of_names().on(file.name.clone())), ..file.clone() }
    }

    pub fn profile(&self, sight: &Sight<'_>, session: &mut Session<'_>) -> Result<SeenProfile> {
        let stored = self.import().and_then(|import| import.profile).map(|annex| session.kept::<Profile>(&annex));
        let mut seen =
            SeenProfile { profile: stored.transpose()?.flatten().unwrap_or_default(), masked: BTreeSet::new() };
        let Profile { columns, sample, .. } = &mut seen.profile;
        for (place, column) in columns.iter_mut().enumerate() {
            let blank = column.blank();
            let revealed = sight.reveal(self.of_column(&blank.name).on(std::mem::take(column)));
            if revealed.is_none() {
                seen.masked.insert(blank.name.clone());
                sample.iter_mut().for_each(|row| row[place] = Some(MASKED.to_owned()));
            }
            *column = revealed.unwrap_or(blank);
        }
        Ok(seen)
    }

    /// Samples of what a correction does. Even which of its rows differ tells what main has, so its sender gets none.
    pub fn difference(&self, sight: &Sight<'_>, session: &mut Session<'_>) -> Result<Option<Sheet>> {
        let Some(annex) = self.import().and_then(|import| import.difference) else { return Ok(None) };
        let marking = self.of_main(self.of_request().holding(Content::Values));
        let Some(Difference { columns, samples, .. }) = sight.open(session, marking.on(annex))? else {
            return Ok(None);
        };
        let row = |(what, cells): (String, Vec<Option<String>>)| {
            let cells = cells.into_iter().zip(&columns).map(|(cell, column)| {
                sight.reveal(self.of_column(column).on(cell)).unwrap_or_else(|| Some(MASKED.to_owned()))
            });
            [Some(what)].into_iter().chain(cells).collect()
        };
        let rows = Vec::from_iter(samples.into_iter().map(row));
        Ok((!rows.is_empty()).then(|| Sheet { rows, columns: [String::new()].into_iter().chain(columns).collect() }))
    }

    /// For values that other deliveries brought. A sender could otherwise read any row, by sending its key.
    pub(super) fn of_main(&self, base: Marking) -> Marking {
        base.for_judges().kept_from_author_of(&self.request).concealed_if(self.open_purge.is_some())
    }

    /// A delivery may say that it is above its feed, or belong to none.
    pub(super) fn of_delivered_names(&self) -> Marking {
        let site = self.site();
        let declared = self.request.declared().or(self.import().and_then(|import| import.label.as_ref()));
        let marking = self.of_request().and_written(&site.labels, declared);
        if self.request.feed().is_none() {
            marking.and(Some(&site.highest_feed_label()))
        } else if declared.is_none() && self.has_failed(Check::Label) {
            marking.and(None)
        } else {
            marking
        }
    }

    pub(super) fn import(&self) -> Option<&ImportDossier> {
        self.dossier.as_ref().and_then(Dossier::import)
    }
}
