//! Which snapshots and exports a delivery's rows have reached. It is all from the ledger, since snapshots expire.

use std::collections::HashSet;

use icelock_base::Result;
use icelock_site::TableName;

use crate::{Event, EventKind, ExportDossier, Kind, Recorded, Request, RequestId, Search, Session};

impl Session<'_> {
    /// Those that were made while it was published. A later correction may have taken its rows out of some.
    pub fn snapshots_with(&mut self, delivery: &Request) -> Result<HashSet<i64>> {
        let history = self.history(delivery.id)?;
        let position = |is_it: fn(&Event) -> bool| {
            history.iter().find(|recorded| is_it(&recorded.entry.event)).map(|recorded| recorded.position)
        };
        let (Some(table), Some(since)) = (&delivery.table, position(|event| matches!(event, Event::Published))) else {
            return Ok(HashSet::new());
        };
        let until = position(|event| matches!(event, Event::Retracted { .. } | Event::Purged { .. }));
        let mut known = HashSet::new();
        let mut holding = HashSet::new();
        for Recorded { position, entry, .. } in self.commits(table, until, None)? {
            for made in entry.commit.iter().flat_map(|commit| &commit.made) {
                // A restore or a repair makes old snapshots again, and a purge makes copies of them.
                let is_new = known.insert(made.snapshot);
                let original = entry.event.replaced().iter().find(|[_, copy]| *copy == made.snapshot);
                if is_new && position >= since && original.is_none_or(|[old, _]| holding.contains(old)) {
                    holding.insert(made.snapshot);
                }
            }
        }
        Ok(holding)
    }

    /// Returns the releases that read a snapshot with this delivery's rows in it, oldest first. Their filters may have
    /// left those rows out.
    pub fn releases_with(&mut self, delivery: &Request) -> Result<Vec<RequestId>> {
        let Some(table) = &delivery.table else { return Ok(Vec::new()) };
        let history = self.history(delivery.id)?;
        let position_of = |event| {
            let found = history.iter().find(|recorded| recorded.entry.event.kind() == event);
            found.map(|recorded| recorded.position)
        };
        let Some(published_at) = position_of(EventKind::Published) else { return Ok(Vec::new()) };
        let snapshots = self.snapshots_with(delivery)?;

        let until_purged =
            Search { event: Some(EventKind::Released), before: position_of(EventKind::Purged), ..Search::default() };
        let mut releases = Vec::new();
        for Recorded { position, entry, .. } in self.search(&until_purged)? {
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
                self.dossier(&request)?.export().and_then(|export| export.joined.get(table).copied())
            };
            if snapshot.is_some_and(|snapshot| snapshots.contains(&snapshot)) {
                releases.push(id);
            }
        }
        Ok(releases)
    }

    /// The exports that read any of these deliveries, and have not left.
    pub fn pending_exports_of(&mut self, deliveries: &[Request]) -> Result<Vec<RequestId>> {
        let mut reading = Vec::new();
        for request in self.awaiting(Kind::Export)? {
            let dossier = self.dossier(&request)?;
            let Some(export) = dossier.export() else { continue };
            for delivery in deliveries {
                if self.has_read(&request, export, delivery)? {
                    reading.push(request.id);
                    break;
                }
            }
        }
        reading.sort_unstable();
        Ok(reading)
    }

    /// A delivery that an export read, and that was retracted afterwards, with the change that did it.
    pub fn retracted_from(&mut self, request: &Request, export: &ExportDossier) -> Result<Option<[RequestId; 2]>> {
        let since = match export.ledger_size {
            Some(size) => size,
            None => self.history(request.id)?.first().map_or(0, |opening| opening.position),
        };
        for recorded in self.events_from(EventKind::Retracted, since, u64::MAX)? {
            let (Some(id), Event::Retracted { by }) = (recorded.entry.request, recorded.entry.event) else { continue };
            let delivery = self.request(id)?;
            if self.has_read(request, export, &delivery)? {
                return Ok(Some([id, by]));
            }
        }
        Ok(None)
    }

    /// The deliveries that have been retracted, and that a snapshot still has.
    pub fn retracted_in(&mut self, table: &TableName, snapshot: i64) -> Result<Vec<RequestId>> {
        let mut retracted = Vec::new();
        for id in self.all(EventKind::Retracted, Some(table))?.into_iter().filter_map(|recorded| recorded.entry.request)
        {
            let delivery = self.request(id)?;
            if self.snapshots_with(&delivery)?.contains(&snapshot) {
                retracted.push(id);
            }
        }
        Ok(retracted)
    }

    fn has_read(&mut self, request: &Request, export: &ExportDossier, delivery: &Request) -> Result<bool> {
        let Some(table) = &delivery.table else { return Ok(false) };
        let snapshot =
            if request.table.as_ref() == Some(table) { export.snapshot } else { export.joined.get(table).copied() };
        let Some(snapshot) = snapshot else { return Ok(false) };
        // A purge or a repair may have put another snapshot in the place of the one that had the rows.
        let replaced = self.replaced(table)?;
        let stands_for_it = |own: &i64| *own == snapshot || replaced.get(own) == Some(&snapshot);
        Ok(self.snapshots_with(delivery)?.iter().any(stands_for_it))
    }
}
