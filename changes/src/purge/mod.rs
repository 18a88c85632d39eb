//! Deleting every copy of deliveries that should never have come in, from top to bottom.
//!
//! ```text
//! confirm -> erase the deliveries -> cleanse the table -> delete the files -> scrub the ledger -> finish
//! ```
//!
//! Each step can be repeated, and the change stays approved until the last step is done. A purge
//! that was interrupted is therefore finished by running it again from the top.

pub(crate) mod cleanse;
pub(crate) mod copies;
pub(crate) mod erase;
pub(crate) mod plan;
mod related;
mod submissions;

use icelock_base::Result;
use icelock_lakehouse::reading::without_values;
use icelock_lakehouse::{TableRecord, needs_repair};
use icelock_ledger::{Approved, ChangeDossier, Elsewhere, Entry, Event, Request};
use icelock_site::TableName;

use self::cleanse::{Unwanted, cleanse_table};
use self::copies::{backups_with, delete_from_vault, delete_other_copies};
use self::erase::{delete_unreferenced_files, erase_delivery, erase_values_of_queries};
pub(crate) use self::plan::plan_purge;
use crate::Changer;
use crate::request::{Plan, supersede};

/// Carries out an approved purge, or finishes one that was interrupted. The caller holds the
/// request's lock.
pub(crate) fn purge(
    changer: &Changer<'_>,
    request: &Request,
    change: &ChangeDossier,
) -> Result<()> {
    // No delivery is received or checked until the purge is over.
    let _intake_lock = changer.landing.lock_intake()?;

    // Confirm: the approvals must still be valid, and the purge must still do what its reviewers
    // saw.
    let plan_again = || {
        plan_purge(
            changer,
            &read_deliveries(changer, change)?,
            Some(request.id),
        )
    };
    let Some(approved) = begin_or_resume(changer, request, change, plan_again)? else {
        return Ok(());
    };

    // Erase: each delivery is marked as purged, and loses its annexes, its branch and its files in
    // the inbox.
    for id in &change.deliveries {
        erase_delivery(changer, *id, &change.deliveries, request.id)?;
    }

    // Cleanse: published rows leave every snapshot, and then the files that held them are deleted.
    let deliveries = read_deliveries(changer, change)?;
    for table in request.tables() {
        let parts = parts_in(table, &deliveries);
        if parts.iter().any(|part| part.snapshot.is_some()) {
            cleanse_table(changer, table, &parts, Unwanted::AllTheirRows, &approved)?;
        }
    }
    for table in request.tables() {
        delete_unreferenced_files(changer, table)?;
    }

    // Delete: the originals leave the vault, and so do the copies that a move or a repair has left
    // on this machine.
    delete_from_vault(changer, request.id)?;
    delete_other_copies(changer, &Vec::from_iter(request.tables()), &deliveries)?;

    // A query that could read the rows may spell out their values.
    for delivery in &deliveries {
        let reads = changer.ledger.read()?.reads_reaching(delivery)?;
        erase_values_of_queries(changer, &reads, request.id, |sql| Some(without_values(sql)))?;
    }

    // Scrub: the ledger's database still has the erased annexes in its free pages.
    changer.ledger.scrub()?;

    // Finish.
    publish_with_leftovers(changer, request, &deliveries)
}

/// Ends a change that has deleted rows of these deliveries. The backups and the readers are listed
/// again, since there may be more of them if the change was held up.
pub(crate) fn publish_with_leftovers(
    changer: &Changer<'_>,
    request: &Request,
    deliveries: &[Request],
) -> Result<()> {
    let mut leftovers = recorded_leftovers(changer, request)?.unwrap_or_default();
    leftovers.backups = backups_with(changer, deliveries)?;
    leftovers.readers = changer.ledger.read()?.readers_of(deliveries)?;
    record_leftovers(changer, request, leftovers)?;
    changer
        .ledger
        .write(|transaction| transaction.append(Entry::about(request, Event::Published)))
}

/// Returns the approval under which a purge or an erasure goes on, or `None` if it has gone back to
/// its reviewers because `plan_again` gives another effect. One that has begun is always finished.
pub(crate) fn begin_or_resume(
    changer: &Changer<'_>,
    request: &Request,
    change: &ChangeDossier,
    plan_again: impl FnOnce() -> Result<Plan>,
) -> Result<Option<Approved>> {
    if let Some(approved) = Approved::begun(changer.ledger, request.id)? {
        return Ok(Some(approved));
    }

    let Some(approved) = Approved::confirm(changer.site, changer.ledger, request)? else {
        return Ok(None);
    };
    for table in request.tables() {
        require_undamaged(changer, table)?;
    }
    changer.ledger.read()?.require_tables_at_rest(request)?;

    let plan = plan_again()?;
    if plan.change.points != change.points || plan.change.elsewhere.holds != change.elsewhere.holds
    {
        supersede(
            changer,
            request,
            "what this would delete has changed",
            Some(plan),
        )?;
        return Ok(None);
    }

    record_leftovers(changer, request, plan.change.elsewhere)?;
    Ok(Some(approved))
}

/// Fails unless the table is as the ledger recorded it. This is checked first, because a purge
/// cannot be rejected once it has begun, and it must not take another engine's rows with it.
pub(crate) fn require_undamaged(changer: &Changer<'_>, table: &TableName) -> Result<()> {
    // Locking the table records what a dead process had committed, which may be one of the purged
    // deliveries.
    let transaction = changer
        .lakehouse
        .begin(table, changer.ledger, changer.monitor)?;
    changer
        .lakehouse
        .require_as_recorded(table, changer.ledger)?;

    let claim = TableRecord::read(&mut changer.ledger.read()?, table)?;
    let Some(transaction) = transaction else {
        return Ok(());
    };
    match claim.damage(&transaction.table).first() {
        Some(damage) => Err(needs_repair(
            table,
            format!("{table} is not as the ledger recorded it: {damage}"),
        )),
        None => Ok(()),
    }
}

/// Returns each delivery that has this table, as if it had no other.
pub(crate) fn parts_in(table: &TableName, deliveries: &[Request]) -> Vec<Request> {
    deliveries
        .iter()
        .filter(|delivery| delivery.has_table(table))
        .map(|delivery| delivery.for_table(table))
        .collect()
}

pub(crate) fn read_deliveries(
    changer: &Changer<'_>,
    change: &ChangeDossier,
) -> Result<Vec<Request>> {
    change
        .deliveries
        .iter()
        .map(|id| changer.ledger.read()?.request(*id))
        .collect()
}

/// Returns the purge's latest list of the other places that have, or have read, the purged data.
pub(crate) fn recorded_leftovers(
    changer: &Changer<'_>,
    request: &Request,
) -> Result<Option<Elsewhere>> {
    let history = changer.ledger.read()?.history(request.id)?;
    for recorded in history.into_iter().rev() {
        if let Event::Listed(leftovers) = recorded.entry.event {
            return Ok(Some(leftovers));
        }
    }
    Ok(None)
}

/// Records that list on the ledger, unless it is the same as the latest one.
pub(crate) fn record_leftovers(
    changer: &Changer<'_>,
    request: &Request,
    leftovers: Elsewhere,
) -> Result<()> {
    if recorded_leftovers(changer, request)?.as_ref() == Some(&leftovers) {
        return Ok(());
    }
    changer
        .ledger
        .write(|transaction| transaction.append(Entry::about(request, Event::Listed(leftovers))))
}
