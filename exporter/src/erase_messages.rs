//! Erasing what a reviewer wrote to a delivery's sender, which may quote the delivery's values.

use icelock_base::{Digest, Result};
use icelock_ledger::{DocumentKind, Entry, Erasure, Event, EventKind, Request, RequestId, State};

use crate::erase::released_content_files;
use crate::{Exporter, Sheet};

impl Exporter<'_> {
    /// Erases the messages of a delivery's rejections, and each receipt that carries one. A receipt
    /// that is still open is withdrawn.
    ///
    /// This can be repeated. The caller must delete the vault's files that the tombstones name.
    pub fn erase_messages_to_sender(&self, delivery: &Request, by: RequestId) -> Result<()> {
        let mut session = self.ledger.read()?;
        let mut messages = Vec::new();
        for recorded in session.history(delivery.id)? {
            if let Event::Decided(decision) = recorded.entry.event {
                messages.extend(decision.message.map(|annex| (recorded.position, annex)));
            }
        }
        let (Some((since, _)), Some(manifest)) = (messages.first(), delivery.sent_file()) else {
            return Ok(());
        };
        drop(session);

        // The messages go first, so that no new receipt can take them up.
        self.ledger.write(|transaction| {
            let mut annexes = transaction.annexes_of(delivery.id)?;
            annexes.retain(|annex| messages.iter().any(|(_, message)| message == annex));
            if annexes.is_empty() {
                return Ok(());
            }
            let erasure = Erasure {
                by: Some(by),
                annexes,
                ..Erasure::default()
            };
            transaction.append(Entry::about(delivery, Event::Erased(erasure)))
        })?;

        let mut requested = self.ledger.read()?.all(EventKind::Requested, None)?;
        requested.retain(|recorded| recorded.position > *since && recorded.entry.table.is_none());
        for id in requested
            .into_iter()
            .filter_map(|recorded| recorded.entry.request)
        {
            self.erase_receipt(id, &manifest.digest, by)?;
        }
        Ok(())
    }

    /// Erases an export if it is a receipt that lists this manifest as rejected.
    fn erase_receipt(&self, id: RequestId, manifest: &Digest, by: RequestId) -> Result<()> {
        let _request_lock = self.site.layout.lock(id.lock_name())?;
        let mut session = self.ledger.read()?;
        let request = session.request(id)?;
        let dossier = session.dossier(&request)?;
        let Some(receipt) = dossier
            .export()
            .filter(|export| export.document == Some(DocumentKind::Receipt))
        else {
            return Ok(());
        };
        let csv: Option<String> = session.annex_unless_erased(&receipt.content)?;
        drop(session);

        let wanted = [
            Some(manifest.to_string()),
            Some(State::Rejected.to_string()),
        ];
        let rows = Sheet::from_csv(&csv.unwrap_or_default()).rows;
        if !rows
            .iter()
            .any(|row| wanted.iter().all(|cell| row.contains(cell)))
        {
            return Ok(());
        }

        // A release that has its number cannot be stopped.
        if request.state == State::Approved && request.has_begun_to_leave() {
            crate::pipeline::release(self, &request)?;
        }
        let entries = self.ledger.read()?.history(id)?;
        let erasure = Erasure {
            by: Some(by),
            annexes: [receipt.content].into_iter().chain(receipt.more).collect(),
            vault: entries
                .iter()
                .flat_map(released_content_files)
                .map(|file| file.digest)
                .collect(),
            ..Erasure::default()
        };
        self.record_export_erasure(id, by, erasure, Vec::new())
    }
}
