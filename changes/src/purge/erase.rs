//! Erasing a purged delivery from the ledger's annexes and from the inbox, and its files from its
//! table's folder.

use icelock_base::Result;
use icelock_lakehouse::FilesInUse;
use icelock_ledger::{Entry, Erasure, Event, Request, RequestId, State};
use icelock_site::TableName;

use crate::Changer;

/// Marks one delivery as purged, and removes its branch and whatever is left of it in the inbox.
/// `all_purged` lists every delivery of the same purge.
pub(super) fn erase_delivery(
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
    if delivery.state != State::Purged {
        record_erasure(changer, &delivery, all_purged, purge_id)?;
    }

    changer.landing.erase_inbox_copies(&delivery)?;
    changer.landing.discard_staged(id)
}

/// Deletes every file of the table that no snapshot reads, all earlier versions of its metadata,
/// and whatever a bucket keeps of deleted files.
pub(super) fn delete_unreferenced_files(changer: &Changer<'_>, table: &TableName) -> Result<()> {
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
