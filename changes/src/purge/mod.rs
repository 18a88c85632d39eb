//! Deleting every copy of deliveries that should never have come in. Each step can be repeated, and the change stays
//! approved until the last is done.

mod cleanse;
mod copies;
mod plan;

use icelock_base::Result;
use icelock_lakehouse::{Claim, Spared, needs_repair};
use icelock_ledger::{Approved, ChangeDossier, Elsewhere, Entry, Erasure, Event, Request, RequestId, State};
use icelock_site::TableName;

pub(crate) use self::plan::plan_purge;
use crate::Changer;
use crate::purge::cleanse::cleanse;
use crate::purge::copies::{backups_with, erase_from_vault, erase_other_copies};
use crate::request::supersede;

pub(crate) fn purge(changer: &Changer<'_>, request: &Request, change: &ChangeDossier) -> Result<()> {
    let _intake = changer.landing.lock_intake()?;
    let approved = match Approved::begun(changer.ledger, request.id)? {
        Some(approved) => approved,
        None => match begin_purge(changer, request, change)? {
            Some(approved) => approved,
            None => return Ok(()),
        },
    };

    for id in &change.deliveries {
        erase_delivery(changer, *id, change, request.id)?;
    }
    let deliveries = deliveries_of(changer, change)?;
    if let Some(table) = &request.table {
        if deliveries.iter().any(|delivery| delivery.snapshot.is_some()) {
            cleanse(changer, table, &deliveries, &approved)?;
        }
        delete_unread(changer, table)?;
    }
    erase_from_vault(changer, request.id)?;
    erase_other_copies(changer, request.table.as_ref(), &deliveries)?;
    changer.ledger.scrub()?;
    // A backup may have been taken while this was held up.
    let elsewhere = listed_for(changer, request)?.unwrap_or_default();
    record_leftovers(changer, request, Elsewhere { backups: backups_with(changer, &deliveries)?, ..elsewhere })?;
    changer.ledger.write(|transaction| transaction.append(Entry::about(request, Event::Published)))
}

/// If what it would do has changed, it goes back to its reviewers.
fn begin_purge(changer: &Changer<'_>, request: &Request, change: &ChangeDossier) -> Result<Option<Approved>> {
    let Some(approved) = Approved::confirm(changer.site, changer.ledger, request)? else { return Ok(None) };
    if let Some(table) = &request.table {
        // Taking the turn records what a dead process had committed, which may be one of these deliveries.
        let turn = changer.lakehouse.begin(table, changer.ledger, changer.monitor)?;
        changer.lakehouse.require_accounted(table, changer.ledger)?;
        // It could not be rejected once it had begun, and it must not take another engine's rows with it.
        let claim = Claim::of(&mut changer.ledger.read()?, table)?;
        if let Some(damage) = turn.and_then(|turn| claim.damage(&turn.table).into_iter().next()) {
            return Err(needs_repair(table, format!("{table} is not as the ledger recorded it: {damage}")));
        }
    }
    let plan = plan_purge(changer, &deliveries_of(changer, change)?, Some(request.id))?;
    if plan.change.points != change.points || plan.change.elsewhere.holds != change.elsewhere.holds {
        supersede(changer, request, "what this would delete has changed", Some(plan))?;
        return Ok(None);
    }
    record_leftovers(changer, request, plan.change.elsewhere)?;
    Ok(Some(approved))
}

fn deliveries_of(changer: &Changer<'_>, change: &ChangeDossier) -> Result<Vec<Request>> {
    change.deliveries.iter().map(|id| changer.ledger.read()?.request(*id)).collect()
}

fn listed_for(changer: &Changer<'_>, request: &Request) -> Result<Option<Elsewhere>> {
    let history = changer.ledger.read()?.history(request.id)?;
    Ok(history.into_iter().rev().find_map(|recorded| match recorded.entry.event {
        Event::Listed(elsewhere) => Some(elsewhere),
        _ => None,
    }))
}

fn record_leftovers(changer: &Changer<'_>, request: &Request, elsewhere: Elsewhere) -> Result<()> {
    if listed_for(changer, request)?.as_ref() == Some(&elsewhere) {
        return Ok(());
    }
    changer.ledger.write(|transaction| transaction.append(Entry::about(request, Event::Listed(elsewhere))))
}

/// Its dossiers stay. They hold no value, and are what its reviewers signed.
fn erase_delivery(changer: &Changer<'_>, id: RequestId, change: &ChangeDossier, by: RequestId) -> Result<()> {
    let _ours = changer.site.layout.lock(id.lock_name())?;
    let table = changer.ledger.read()?.request(id)?.table;
    // A dead process may have published it.
    table.map(|table| changer.lakehouse.begin(&table, changer.ledger, changer.monitor)).transpose()?;
    let delivery = changer.ledger.read()?.request(id)?;
    if delivery.state != State::Purged {
        let holders = changer.landing.vault_holders()?;
        let mut vault = Vec::from_iter(changer.landing.originals(&delivery)?);
        vault.retain(|file| holders.other_holders(file, &change.deliveries).is_empty());
        changer.ledger.write(|transaction| {
            if matches!(delivery.state, State::Pending | State::Approved) {
                changer.landing.give_up_staged(transaction, &delivery)?;
            }
            let history = transaction.history(id)?;
            let dossiers = Vec::from_iter(history.iter().filter_map(|recorded| recorded.entry.event.dossier()));
            let mut annexes = transaction.annexes_of(id)?;
            annexes.retain(|annex| !dossiers.contains(annex));
            transaction.append(Entry::about(&delivery, Event::Purged { by }))?;
            let erasure = Erasure { by: Some(by), annexes, vault, replaced: Vec::new() };
            transaction.append(Entry::about(&delivery, Event::Erased(erasure)))
        })?;
    }
    changer.landing.erase_strays(&delivery)?;
    changer.landing.discard_staged(id)
}

/// Every file of the table that no snapshot reads, with all earlier metadata and whatever a bucket keeps of them.
fn delete_unread(changer: &Changer<'_>, table: &TableName) -> Result<()> {
    if let Some(mut turn) = changer.lakehouse.begin(table, changer.ledger, changer.monitor)? {
        let listing = turn.table.list()?;
        let spared = Spared { has_versions: false, ..changer.landing.spared(table)? };
        let garbage = turn.garbage(listing, &spared)?;
        turn.delete(garbage.keys())?;
    }
    changer.site.layout.locks().confirm()?;
    changer.lakehouse.erase_old_versions(table)
}
