//! Taking a purged delivery's values out of what exports and agents' queries have left in the ledger and the vault.

use icelock_base::{Digest, ErrorKind, Result};
use icelock_disclosure::{Budget, TooLarge};
use icelock_lakehouse::QueryFailure;
use icelock_ledger::{Entry, Erasure, Event, EventKind, Recorded, Request, RequestId, State};
use icelock_site::TableName;

use crate::Exporter;
use crate::protect::{Groups, ReleasedCells};

impl Exporter<'_> {
    /// For all that has read a table since a position on the ledger. The table no longer has the rows.
    /// It can be repeated. The vault's files that the tombstones name are left for the caller to delete.
    pub fn cleanse(&self, table: &TableName, since: u64, purge: RequestId) -> Result<()> {
        let mut session = self.ledger.read()?;
        let all = [
            session.all(EventKind::Requested, None)?,
            session.all(EventKind::Called, None)?,
            session.all(EventKind::Recalled, None)?,
        ]
        .concat();
        drop(session);
        for Recorded { entry, .. } in all.into_iter().filter(|recorded| recorded.position > since) {
            match (&entry.event, entry.request, &entry.table) {
                (Event::Called { told: Some(told), .. } | Event::Recalled { told, .. }, _, Some(own)) => {
                    if let Some((stale, rest)) = self.without_vanished(own, table, told)? {
                        self.ledger.write(|transaction| {
                            let replaced = vec![[stale, transaction.attach(None, &rest)?]];
                            let erasure = Erasure { by: Some(purge), replaced, ..Erasure::default() };
                            transaction.append(Entry::on(own, Event::Erased(erasure)))
                        })?;
                    }
                }
                (Event::Requested { .. }, Some(id), Some(own)) => self.cleanse_export(id, own, table, purge)?,
                _ => {}
            }
        }
        Ok(())
    }

    /// A release keeps its exact bytes unless they name something that only the purged rows had.
    fn cleanse_export(&self, id: RequestId, own: &TableName, table: &TableName, purge: RequestId) -> Result<()> {
        let ours = self.site.layout.lock(id.lock_name())?;
        let mut session = self.ledger.read()?;
        let (request, history) = (session.request(id)?, session.history(id)?);
        let dossier = session.dossier(&request)?;
        drop(session);
        let is_done = history
            .iter()
            .any(|recorded| matches!(&recorded.entry.event, Event::Erased(erasure) if erasure.by == Some(purge)));
        let Some(export) =
            dossier.export().filter(|export| !is_done && (own == table || export.joined.contains_key(table)))
        else {
            return Ok(());
        };
        if request.state == State::Approved && request.has_begun_to_leave() {
            crate::pipeline::release(self, &request)?;
            drop(ours);
            return self.cleanse_export(id, own, table, purge);
        }
        let has_left = request.state == State::Released;
        let is_remembered = has_left || self.was_disclosed(&mut self.ledger.read()?, &request, export)?;
        let vanished = export
            .told
            .filter(|_| is_remembered)
            .map(|told| self.without_vanished(own, table, &told))
            .transpose()?
            .flatten();
        let mut erasure = Erasure {
            by: Some(purge),
            annexes: export.withheld.into_iter().chain([dossier.findings]).collect(),
            ..Erasure::default()
        };
        if !has_left || vanished.is_some() || !export.table_files.is_empty() {
            let told = export.told.filter(|_| !is_remembered);
            erasure.annexes.extend([export.content, export.query].into_iter().chain(export.parquet).chain(told));
            let released = history.iter().flat_map(|recorded| {
                if let Event::Released { files } = &recorded.entry.event {
                    &files[..files.len().saturating_sub(2)]
                } else {
                    &[]
                }
            });
            erasure.vault.extend(released.chain(&export.table_files).map(|file| file.digest));
        }
        self.ledger.write(|transaction| {
            if let Some((stale, rest)) = vanished {
                erasure.replaced.push([stale, transaction.attach(Some(id), &rest)?]);
            }
            let request: Request = transaction.request(id)?;
            if request.is_open() {
                transaction.append(Entry::about(
                    &request,
                    Event::Lapsed { cause: format!("{purge} purged rows that it read") },
                ))?;
                transaction.append(Entry::about(&request, Event::Withdrawn))?;
            }
            transaction.append(Entry::about(&request, Event::Erased(erasure)))
        })
    }

    /// If some of the cells that were told have no rows any more: the annex that has them, and the memory without them.
    fn without_vanished(
        &self,
        own: &TableName,
        purged: &TableName,
        original: &Digest,
    ) -> Result<Option<(Digest, ReleasedCells)>> {
        let mut session = self.ledger.read()?;
        let Some((current, mut told)) = session.standing_for::<ReleasedCells>(original)? else { return Ok(None) };
        let replaced = session.replaced(own)?;
        drop(session);
        if own != purged && told.inquiry.lookups().iter().all(|lookup| lookup.table != *purged) {
            return Ok(None);
        }
        let (table, mut inquiry, before) = (self.table(own)?, told.inquiry.clone(), told.cells.len());
        let snapshot = replaced.get(&inquiry.snapshot).copied().unwrap_or(inquiry.snapshot);
        inquiry.snapshot = Some(snapshot).filter(|id| table.has_snapshot(*id)).or(table.main()).unwrap_or(snapshot);
        // A question that can no longer be computed cannot be shown to be clean.
        let cells = match Groups::read(self, &table, &inquiry, &[]) {
            Ok(groups) => groups
                .cells(&inquiry, &mut Budget::of(self.site.exports.max_steps))
                .unwrap_or_else(|TooLarge| Default::default()),
            Err(QueryFailure::Internal(error)) if error.kind == ErrorKind::Fault => return Err(error),
            Err(_) => Default::default(),
        };
        told.cells.retain(|(key, _)| cells.contains_key(key));
        told.forget_untold_values();
        if told.cells.is_empty() {
            // Its filters may name the very value.
            told.inquiry.conditions.clear();
        }
        Ok((told.cells.len() < before).then_some((current, told)))
    }
}
