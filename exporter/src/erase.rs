//! Erasing a purged delivery's values from what exports and agents' queries have left in the ledger
//! and the vault.

use icelock_base::{Digest, ErrorKind, FileDigest, Result};
use icelock_disclosure::{Budget, TooLarge};
use icelock_lakehouse::{QueryFailure, Table};
use icelock_ledger::{Entry, Erasure, Event, EventKind, Recorded, RequestId, State};
use icelock_site::TableName;

use crate::Exporter;
use crate::inquiry::Inquiry;
use crate::protect::{Cells, Groups, ReleasedCells};

/// An annex of the release history that names cells which have no rows any more, and what is to
/// take its place.
pub(crate) struct Replacement {
    stale_annex: Digest,
    remaining: ReleasedCells,
}

impl Exporter<'_> {
    /// Erases purged values from everything that has read `table` after the ledger position
    /// `since`. The rows must be gone from the table already.
    ///
    /// This can be repeated. The caller must delete the vault's files that the tombstones name.
    pub fn erase_purged_values(
        &self,
        table: &TableName,
        since: u64,
        purge: RequestId,
    ) -> Result<()> {
        self.erase_from_submissions(table, since, purge)?;

        let mut session = self.ledger.read()?;
        let mut readings = session.all(EventKind::Requested, None)?;
        readings.extend(session.all(EventKind::Called, None)?);
        readings.extend(session.all(EventKind::Recalled, None)?);
        drop(session);

        for Recorded { entry, .. } in readings
            .into_iter()
            .filter(|recorded| recorded.position > since)
        {
            // This is the table of the query's metric file. The purged table may be one that the
            // query only joined.
            let Some(queried_table) = &entry.table else {
                continue;
            };
            match (&entry.event, entry.request) {
                (
                    Event::Called {
                        told: Some(annex), ..
                    }
                    | Event::Recalled { told: annex, .. },
                    _,
                ) => {
                    self.erase_from_annex(annex, queried_table, table, purge)?;
                }
                (Event::Requested { .. }, Some(id)) => {
                    self.erase_from_export(id, queried_table, table, purge)?
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Erases purged values from the cells of an agent's query, or of a recalled release.
    fn erase_from_annex(
        &self,
        annex: &Digest,
        queried_table: &TableName,
        purged_table: &TableName,
        purge: RequestId,
    ) -> Result<()> {
        let Some(replacement) = self.without_vanished_cells(queried_table, purged_table, annex)?
        else {
            return Ok(());
        };
        self.ledger.write(|transaction| {
            let replaced = vec![[
                replacement.stale_annex,
                transaction.attach(None, &replacement.remaining)?,
            ]];
            let erasure = Erasure {
                by: Some(purge),
                replaced,
                ..Erasure::default()
            };
            transaction.append(Entry::on(queried_table, Event::Erased(erasure)))
        })
    }

    /// Erases purged values from an export. A release keeps its exact bytes, unless they name
    /// something that only the purged rows had.
    fn erase_from_export(
        &self,
        id: RequestId,
        queried_table: &TableName,
        purged_table: &TableName,
        purge: RequestId,
    ) -> Result<()> {
        let request_lock = self.site.layout.lock(id.lock_name())?;
        let mut session = self.ledger.read()?;
        let request = session.request(id)?;
        let entries = session.history(id)?;
        let dossier = session.dossier(&request)?;
        drop(session);

        let Some(export) = dossier.export() else {
            return Ok(());
        };
        let read_purged_table =
            queried_table == purged_table || export.joined.contains_key(purged_table);
        if !read_purged_table {
            return Ok(());
        }
        let erased = erasures_by(&entries, purge);

        // A release that has its number cannot be stopped, so it is finished first and then treated
        // like any other.
        if request.state == State::Approved && request.has_begun_to_leave() {
            crate::pipeline::release(self, &request)?;
            drop(request_lock);
            return self.erase_from_export(id, queried_table, purged_table, purge);
        }

        let has_left = request.state == State::Released;
        let stays_in_history =
            has_left || self.was_disclosed(&mut self.ledger.read()?, &request, export)?;
        let mut replacements = Vec::new();
        for annex in export.released_cells().filter(|_| stays_in_history) {
            replacements.extend(self.without_vanished_cells(
                queried_table,
                purged_table,
                &annex,
            )?);
        }

        // A purge of several tables comes here once for each, and a later one can take further
        // cells.
        if !erased.is_empty() && replacements.is_empty() {
            return Ok(());
        }

        let mut erasure = Erasure {
            by: Some(purge),
            ..Erasure::default()
        };
        erasure.annexes.extend(export.withheld);
        erasure.annexes.push(dossier.findings);
        erasure
            .annexes
            .extend(entries.iter().filter_map(comment_text));

        let is_whole_table = !export.table_files.is_empty();
        if !has_left || !replacements.is_empty() || is_whole_table {
            erasure.annexes.extend([export.content, export.query]);
            erasure.annexes.extend(export.parquet);
            erasure.annexes.extend(export.more);
            if !stays_in_history {
                erasure.annexes.extend(export.released_cells());
            }
            let files = entries
                .iter()
                .flat_map(released_content_files)
                .chain(&export.table_files);
            erasure.vault.extend(files.map(|file| file.digest));
        }
        erasure
            .annexes
            .retain(|annex| !erased.iter().any(|earlier| earlier.annexes.contains(annex)));
        erasure
            .vault
            .retain(|file| !erased.iter().any(|earlier| earlier.vault.contains(file)));
        self.record_export_erasure(id, purge, erasure, replacements)
    }

    /// Puts an export's erasure on the ledger, and withdraws the export if it is still open.
    pub(crate) fn record_export_erasure(
        &self,
        id: RequestId,
        purge: RequestId,
        mut erasure: Erasure,
        replacements: Vec<Replacement>,
    ) -> Result<()> {
        self.ledger.write(|transaction| {
            for Replacement {
                stale_annex,
                remaining,
            } in replacements
            {
                erasure
                    .replaced
                    .push([stale_annex, transaction.attach(Some(id), &remaining)?]);
            }

            let request = transaction.request(id)?;
            if request.state == State::Returned {
                transaction.append(Entry::about(&request, Event::Withdrawn))?;
            } else if request.is_open() {
                let cause = format!("{purge} removed data that it had read");
                transaction.append(Entry::about(&request, Event::Lapsed { cause }))?;
                transaction.append(Entry::about(&request, Event::Withdrawn))?;
            }
            transaction.append(Entry::about(&request, Event::Erased(erasure)))
        })
    }

    /// Returns a replacement for an annex of released cells, if some of those cells have no rows
    /// any more.
    fn without_vanished_cells(
        &self,
        queried_table: &TableName,
        purged_table: &TableName,
        original_annex: &Digest,
    ) -> Result<Option<Replacement>> {
        let mut session = self.ledger.read()?;
        let Some((current_annex, mut released)) =
            session.annex_or_replacement::<ReleasedCells>(original_annex)?
        else {
            return Ok(None);
        };
        let replaced_snapshots = session.snapshot_replacements(queried_table)?;
        drop(session);

        let joins_purged_table = released
            .inquiry
            .lookups()
            .iter()
            .any(|lookup| lookup.table == *purged_table);
        if queried_table != purged_table && !joins_purged_table {
            return Ok(None);
        }

        let table = self.load_table(queried_table)?;
        let mut inquiry = released.inquiry.clone();
        let snapshot = replaced_snapshots
            .get(&inquiry.snapshot)
            .copied()
            .unwrap_or(inquiry.snapshot);
        inquiry.snapshot = if table.has_snapshot(snapshot) {
            snapshot
        } else {
            table.main().unwrap_or(snapshot)
        };
        let cells_with_rows = self.cells_with_rows(&table, &inquiry)?;

        let count_before = released.cells.len();
        released
            .cells
            .retain(|(key, _)| cells_with_rows.contains_key(key));
        if released.cells.len() == count_before {
            return Ok(None);
        }

        released.drop_unreleased_values();
        if released.cells.is_empty() {
            // The query's filters may name the very value that was purged.
            released.inquiry.conditions.clear();
        }
        Ok(Some(Replacement {
            stale_annex: current_annex,
            remaining: released,
        }))
    }

    /// Returns the cells of an inquiry that still have rows. An inquiry that can no longer be
    /// computed cannot be shown to be free of purged values, so it has no such cells.
    fn cells_with_rows(&self, table: &Table, inquiry: &Inquiry) -> Result<Cells> {
        let groups = match Groups::read(self, table, inquiry, &[]) {
            Ok(groups) => groups,
            Err(QueryFailure::Internal(error)) if error.kind == ErrorKind::Fault => {
                return Err(error);
            }
            Err(_) => return Ok(Cells::new()),
        };
        let mut budget = Budget::of(self.site.exports.max_steps);
        Ok(groups
            .cells(inquiry, &mut budget)
            .unwrap_or_else(|TooLarge| Cells::new()))
    }
}

/// Returns what this purge has erased from a request so far.
fn erasures_by(entries: &[Recorded], purge: RequestId) -> Vec<&Erasure> {
    let mut erasures = Vec::new();
    for recorded in entries {
        if let Event::Erased(erasure) = &recorded.entry.event
            && erasure.by == Some(purge)
        {
            erasures.push(erasure);
        }
    }
    erasures
}

fn comment_text(recorded: &Recorded) -> Option<Digest> {
    match recorded.entry.event {
        Event::Commented { text, .. } => Some(text),
        _ => None,
    }
}

/// Returns the files that an entry released, if any, without the last two: the manifest and its
/// signature.
pub(crate) fn released_content_files(recorded: &Recorded) -> &[FileDigest] {
    let Event::Released { files } = &recorded.entry.event else {
        return &[];
    };
    &files[..files.len().saturating_sub(2)]
}
