//! Erasing submitted files that may hold the values of purged rows.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::Result;
use icelock_ledger::{Dossier, Erasure, Event, EventKind, RequestId, Search, State, Submission};
use icelock_site::TableName;

use super::Screened;
use crate::Exporter;
use crate::erase::released_content_files;

impl Exporter<'_> {
    /// Erases the submissions since the ledger position `since` whose requester had read `table`
    /// since then,
    /// or that have its classified values. Nothing can show that those are free of the purged rows.
    /// Files that have left are kept as evidence, unless they have such values.
    pub(crate) fn erase_from_submissions(
        &self,
        table: &TableName,
        since: u64,
        purge: RequestId,
    ) -> Result<()> {
        for (id, was_read) in self.submissions_since(table, since)? {
            let _request_lock = self.site.layout.lock(id.lock_name())?;
            // A release that has its number cannot be stopped, so it is finished first.
            let request = self.ledger.read()?.request(id)?;
            if request.state == State::Approved && request.has_begun_to_leave() {
                crate::pipeline::release(self, &request)?;
            }
            if let Some(erasure) = self.plan_erasure(id, table, was_read, purge)? {
                self.record_export_erasure(id, purge, erasure, Vec::new())?;
            }
        }
        Ok(())
    }

    /// Returns the requests that were given a version after the ledger position `since`, each with
    /// whether its requester had read `table` in between.
    pub fn submissions_since(
        &self,
        table: &TableName,
        since: u64,
    ) -> Result<BTreeMap<RequestId, bool>> {
        let mut session = self.ledger.read()?;
        let mut submissions = BTreeMap::new();
        for version in session.all(EventKind::Submitted, None)? {
            let Some(id) = version.entry.request.filter(|_| version.position > since) else {
                continue;
            };
            let last_read = Search {
                event: Some(EventKind::Read),
                actor: version.entry.actor,
                table: Some(table.to_string()),
                before: Some(version.position),
                limit: Some(1),
                ..Search::default()
            };
            submissions.insert(
                id,
                session
                    .search(&last_read)?
                    .iter()
                    .any(|read| read.position > since),
            );
        }
        Ok(submissions)
    }

    fn plan_erasure(
        &self,
        id: RequestId,
        table: &TableName,
        was_read: bool,
        purge: RequestId,
    ) -> Result<Option<Erasure>> {
        let mut session = self.ledger.read()?;
        let history = session.history(id)?;
        let mut annexes = session.annexes_of(id)?;
        let (mut is_affected, mut has_left_with_values) = (was_read, false);
        let mut files = BTreeSet::new();
        for digest in history
            .iter()
            .filter_map(|recorded| recorded.entry.event.dossier())
        {
            // The dossiers hold no values, and the purpose has left with any release.
            let dossier: Dossier = session.annex(&digest)?;
            annexes.retain(|annex| {
                *annex != digest && dossier.export().is_none_or(|export| export.query != *annex)
            });
            let Some(submission) = dossier.submission() else {
                continue;
            };
            let screened: Vec<Screened> = session
                .annex_unless_erased(&submission.screening)?
                .unwrap_or_default();
            let has_values =
                |screened: &Screened| screened.hits.iter().any(|hits| hits.table == *table);
            is_affected |= screened.iter().any(has_values);
            has_left_with_values = submission
                .files
                .iter()
                .zip(&screened)
                .any(|(file, screened)| !file.is_supporting && has_values(screened));
            files.extend(submission.files.iter().map(|file| file.typed.file.digest));
        }
        if !is_affected {
            return Ok(None);
        }

        let request = session.request(id)?;
        if request.state == State::Released && has_left_with_values {
            files.extend(
                history
                    .iter()
                    .flat_map(released_content_files)
                    .map(|file| file.digest),
            );
        } else if request.state == State::Released {
            for file in session
                .dossier(&request)?
                .submission()
                .into_iter()
                .flat_map(Submission::leaving)
            {
                files.remove(&file.digest);
            }
        }
        // This can be repeated, and a purge of several tables comes here once for each.
        for recorded in &history {
            if let Event::Erased(earlier) = &recorded.entry.event {
                files.retain(|file| !earlier.vault.contains(file));
            }
        }
        if annexes.is_empty() && files.is_empty() {
            return Ok(None);
        }
        Ok(Some(Erasure {
            by: Some(purge),
            annexes,
            vault: files.into_iter().collect(),
            replaced: Vec::new(),
        }))
    }
}
