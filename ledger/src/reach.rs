//! Working out which snapshots and exports a delivery's rows have reached. Only the ledger is
//! consulted, because a table's snapshots expire.

use std::collections::HashSet;

use icelock_base::Result;
use icelock_site::TableName;

use crate::{Event, EventKind, ExportDossier, Kind, Recorded, Request, RequestId, Search, Session};

impl Session<'_> {
    /// Returns the releases that read a snapshot with this delivery's rows in it, oldest first.
    /// Their filters may have left those rows out.
    pub fn releases_with(&mut self, delivery: &Request) -> Result<Vec<RequestId>> {
        let mut releases = Vec::new();
        for part in delivery.parts() {
            for id in self.releases_with_part(&part)? {
                if !releases.contains(&id) {
                    releases.push(id);
                }
            }
        }
        Ok(releases)
    }

    /// Does the same as [`Session::releases_with`] for a delivery to one table.
    fn releases_with_part(&mut self, delivery: &Request) -> Result<Vec<RequestId>> {
        let Some(table) = &delivery.table else {
            return Ok(Vec::new());
        };
        let history = self.history(delivery.id)?;
        let Some(published_at) = first_position(&history, &[EventKind::Published]) else {
            return Ok(Vec::new());
        };
        let snapshots = self.snapshots_with(delivery)?;

        let purged_at = first_position(&history, &[EventKind::Purged]);
        let until_purged = Search {
            event: Some(EventKind::Released),
            before: purged_at,
            ..Search::default()
        };
        let mut releases = Vec::new();
        for Recorded {
            position, entry, ..
        } in self.search(&until_purged)?
        {
            let Some(id) = entry.request else { continue };
            let is_from_this_table = entry.table.as_ref() == Some(table);

            // A whole table takes its older snapshots along.
            if is_from_this_table && entry.metrics.is_empty() && position > published_at {
                releases.push(id);
                continue;
            }

            let snapshot = if is_from_this_table {
                entry.snapshot
            } else {
                let request = self.request(id)?;
                self.dossier(&request)?
                    .export()
                    .and_then(|export| export.joined.get(table).copied())
            };
            if snapshot.is_some_and(|snapshot| snapshots.contains(&snapshot)) {
                releases.push(id);
            }
        }
        Ok(releases)
    }

    /// Returns the exports that read any of these deliveries, and have not left yet.
    pub fn pending_exports_of(&mut self, deliveries: &[Request]) -> Result<Vec<RequestId>> {
        let mut exports = Vec::new();
        for request in self.pending_or_approved(Kind::Export)? {
            let dossier = self.dossier(&request)?;
            let Some(export) = dossier.export() else {
                continue;
            };
            for delivery in deliveries {
                if self.has_read(&request, export, delivery)? {
                    exports.push(request.id);
                    break;
                }
            }
        }
        exports.sort_unstable();
        Ok(exports)
    }

    /// Looks for a delivery that an export read, and that was retracted afterwards. Returns the
    /// delivery and the change that retracted it.
    pub fn retracted_from(
        &mut self,
        request: &Request,
        export: &ExportDossier,
    ) -> Result<Option<[RequestId; 2]>> {
        let since = match export.ledger_size {
            Some(size) => size,
            None => self
                .history(request.id)?
                .first()
                .map_or(0, |opening| opening.position),
        };

        for recorded in self.events_from(EventKind::Retracted, since, u64::MAX)? {
            let Some(id) = recorded.entry.request else {
                continue;
            };
            let Event::Retracted { by } = recorded.entry.event else {
                continue;
            };
            let delivery = self.request(id)?;
            if self.has_read(request, export, &delivery)? {
                return Ok(Some([id, by]));
            }
        }
        Ok(None)
    }

    /// Returns the deliveries that have been retracted, and whose rows a snapshot still has.
    pub fn retracted_in(&mut self, table: &TableName, snapshot: i64) -> Result<Vec<RequestId>> {
        let mut retracted = Vec::new();
        for recorded in self.all(EventKind::Retracted, Some(table))? {
            let Some(id) = recorded.entry.request else {
                continue;
            };
            let delivery = self.request(id)?.for_table(table);
            if self.snapshots_with(&delivery)?.contains(&snapshot) {
                retracted.push(id);
            }
        }
        Ok(retracted)
    }

    /// Returns the snapshots that were made while this delivery was published. A later correction
    /// may have taken its rows out of some of them.
    pub(crate) fn snapshots_with(&mut self, delivery: &Request) -> Result<HashSet<i64>> {
        let history = self.history(delivery.id)?;
        let Some(table) = &delivery.table else {
            return Ok(HashSet::new());
        };
        let Some(published_at) = first_position(&history, &[EventKind::Published]) else {
            return Ok(HashSet::new());
        };
        let removed_at = first_position(&history, &[EventKind::Retracted, EventKind::Purged]);

        let mut seen = HashSet::new();
        let mut snapshots = HashSet::<i64>::new();
        for Recorded {
            position, entry, ..
        } in self.commits(table, removed_at, None)?
        {
            let Some(commit) = &entry.commit else {
                continue;
            };
            for made in &commit.made {
                // A restore or a repair makes old snapshots again.
                let is_new = seen.insert(made.snapshot);
                // A purge makes copies of old snapshots. A copy has the rows only if its original
                // had them.
                let replaced = entry
                    .event
                    .replaced()
                    .iter()
                    .find(|[_, copy]| *copy == made.snapshot);
                let can_have_rows =
                    replaced.is_none_or(|[original, _]| snapshots.contains(original));

                if is_new && position >= published_at && can_have_rows {
                    snapshots.insert(made.snapshot);
                }
            }
        }
        Ok(snapshots)
    }

    /// Returns whether an export read a snapshot with the delivery's rows in it.
    fn has_read(
        &mut self,
        request: &Request,
        export: &ExportDossier,
        delivery: &Request,
    ) -> Result<bool> {
        for part in delivery.parts() {
            if self.has_read_part(request, export, &part)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn has_read_part(
        &mut self,
        request: &Request,
        export: &ExportDossier,
        delivery: &Request,
    ) -> Result<bool> {
        let Some(table) = &delivery.table else {
            return Ok(false);
        };
        let snapshot = if request.table.as_ref() == Some(table) {
            export.snapshot
        } else {
            export.joined.get(table).copied()
        };
        let Some(snapshot) = snapshot else {
            return Ok(false);
        };

        // A purge or a repair may have put another snapshot in the place of the one that had the
        // rows.
        let replacements = self.snapshot_replacements(table)?;
        let was_read = |with_rows: &i64| {
            *with_rows == snapshot || replacements.get(with_rows) == Some(&snapshot)
        };
        Ok(self.snapshots_with(delivery)?.iter().any(was_read))
    }
}

/// Returns the position of the first entry in `history` that has one of these events.
pub(crate) fn first_position(history: &[Recorded], events: &[EventKind]) -> Option<u64> {
    let first = history
        .iter()
        .find(|recorded| events.contains(&recorded.entry.event.kind()))?;
    Some(first.position)
}
