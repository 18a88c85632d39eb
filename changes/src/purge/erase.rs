//! Erasing a delivery's values from the ledger's annexes and from the inbox, and its files from its
//! table's folder.

use icelock_base::Result;
use icelock_lakehouse::FilesInUse;
use icelock_ledger::{
    Dossier, Entry, Erasure, Event, Holder, Originals, Recorded, Request, RequestId, State,
};
use icelock_site::TableName;

use super::cleanse::erase_quotes_of;
use crate::Changer;

/// Marks one delivery as purged, and removes its branch and whatever is left of it in the inbox.
/// `all_purged` lists every delivery of the same purge.
pub(crate) fn erase_delivery(
    changer: &Changer<'_>,
    id: RequestId,
    all_purged: &[RequestId],
    purge_id: RequestId,
) -> Result<()> {
    let _request_lock = changer.site.layout.lock(id.lock_name())?;

    // A dead process may have published the delivery. Locking its tables for a moment records that.
    let unrecorded = changer.ledger.read()?.request(id)?;
    for table in unrecorded.tables() {
        changer
            .lakehouse
            .begin(table, changer.ledger, changer.monitor)?;
    }

    let delivery = changer.ledger.read()?.request(id)?;
    changer
        .exporter
        .erase_messages_to_sender(&delivery, purge_id)?;
    if delivery.state != State::Purged {
        record_erasure(changer, &delivery, all_purged, purge_id)?;
    }

    changer.landing.erase_inbox_copies(&delivery)?;
    changer.landing.erase_folder_copies(id)?;
    changer.landing.discard_staged(id)
}

/// Deletes every file of the table that no snapshot reads, all earlier versions of its metadata,
/// and whatever a bucket keeps of deleted files.
pub(crate) fn delete_unreferenced_files(changer: &Changer<'_>, table: &TableName) -> Result<()> {
    if let Some(mut transaction) =
        changer
            .lakehouse
            .begin(table, changer.ledger, changer.monitor)?
    {
        let listing = transaction.table.list_files()?;
        let files_to_keep = FilesInUse {
            keeps_versions: false,
            ..changer.landing.files_to_keep(table)?
        };
        let garbage = transaction.find_garbage(listing, &files_to_keep)?;
        transaction.delete(garbage.keys())?;
        transaction.table.prune_key_indexes()?;
    }

    changer.site.layout.locks().confirm()?;
    changer.lakehouse.erase_old_versions(table)
}

/// Records the delivery as purged, with a tombstone that names its annexes and the vault's files
/// that no other request needs.
fn record_erasure(
    changer: &Changer<'_>,
    delivery: &Request,
    all_purged: &[RequestId],
    purge_id: RequestId,
) -> Result<()> {
    let holders = changer.landing.vault_holders()?;
    let mut vault_files = Vec::from_iter(changer.landing.originals(delivery)?);
    vault_files.retain(|file| holders.other_holders(file, all_purged).is_empty());

    changer.ledger.write(|transaction| {
        if matches!(delivery.state, State::Pending | State::Approved) {
            changer.landing.give_up_staged(transaction, delivery)?;
        }

        // The dossiers stay, because they hold no values and are what the reviewers signed.
        let history = transaction.history(delivery.id)?;
        let dossiers = Vec::from_iter(
            history
                .iter()
                .filter_map(|recorded| recorded.entry.event.dossier()),
        );
        let mut annexes = transaction.annexes_of(delivery.id)?;
        annexes.retain(|annex| !dossiers.contains(annex));

        transaction.append(Entry::about(delivery, Event::Purged { by: purge_id }))?;
        let erasure = Erasure {
            by: Some(purge_id),
            annexes,
            vault: vault_files,
            replaced: Vec::new(),
        };
        transaction.append(Entry::about(delivery, Event::Erased(erasure)))
    })
}

/// Replaces the text of each of these queries for which `redact` returns another.
pub(crate) fn erase_values_of_queries(
    changer: &Changer<'_>,
    reads: &[Recorded],
    by: RequestId,
    redact: impl Fn(&str) -> Option<String>,
) -> Result<()> {
    changer.ledger.write(|transaction| {
        let mut replaced = Vec::new();
        for recorded in reads {
            if let Event::Read(read) = &recorded.entry.event
                && let Some(query) = &read.query
                && let Some((annex, sql)) = transaction.annex_or_replacement::<String>(query)?
                && let Some(redacted) = redact(&sql).filter(|redacted| *redacted != sql)
            {
                replaced.push([annex, transaction.attach(None, &redacted)?]);
            }
        }
        if replaced.is_empty() {
            return Ok(());
        }
        let erasure = Erasure {
            by: Some(by),
            replaced,
            ..Erasure::default()
        };
        transaction.append(Entry::new(Event::Erased(erasure)))
    })
}

/// Erases a delivery's profiles and samples, and what its findings quote. The places of its rows
/// stay, so that the rows which remain can still be traced. The caller holds the request's lock.
pub(crate) fn erase_samples_of(changer: &Changer<'_>, id: RequestId, by: RequestId) -> Result<()> {
    changer.ledger.write(|transaction| {
        let intact = transaction.annexes_of(id)?;
        let mut annexes = Vec::new();
        for recorded in transaction.history(id)? {
            // People name the rows that they ask each other about.
            if let Event::Commented { text, .. } = recorded.entry.event {
                annexes.push(text);
            }
            let Some(digest) = recorded.entry.event.dossier() else {
                continue;
            };
            let dossier: Dossier = transaction.annex(&digest)?;
            erase_quotes_of(transaction, &dossier, by, |_| true)?;
            for part in dossier.import_parts() {
                annexes.extend(part.profile.iter().chain(&part.difference));
            }
        }
        annexes.sort_unstable();
        annexes.dedup();
        annexes.retain(|annex| intact.contains(annex));
        if annexes.is_empty() {
            return Ok(());
        }

        let delivery = transaction.request(id)?;
        let erasure = Erasure {
            by: Some(by),
            annexes,
            ..Erasure::default()
        };
        transaction.append(Entry::about(&delivery, Event::Erased(erasure)))
    })
}

/// Writes a tombstone for those of a delivery's originals that only the deliveries in `all` need,
/// and removes what is left of it in the inbox. The caller holds the request's lock.
pub(crate) fn erase_originals_of(
    changer: &Changer<'_>,
    delivery: &Request,
    all: &[RequestId],
    holders: &Originals,
    by: RequestId,
) -> Result<()> {
    let mut vault = Vec::from_iter(changer.landing.originals(delivery)?);
    vault.retain(|file| {
        let is_held = holders
            .holders(file)
            .any(|holder| holder == Holder::Content(delivery.id));
        is_held && holders.other_holders(file, all).is_empty()
    });
    if !vault.is_empty() {
        let erasure = Erasure {
            by: Some(by),
            vault,
            ..Erasure::default()
        };
        changer.ledger.write(|transaction| {
            transaction.append(Entry::about(delivery, Event::Erased(erasure)))
        })?;
    }
    changer.landing.erase_inbox_copies(delivery)?;
    changer.landing.discard_staged(delivery.id)
}
