//! Removing the rows of one key from every copy of a table, and keeping the other rows.
//!
//! It goes as a [purge](crate::purge) does, and can be repeated from the top in the same way. The
//! key itself is needed until the rows are gone, so it is erased last.

mod plan;
mod unblock;

use icelock_base::{Error, Result};
use icelock_lakehouse::reading::without_values_or_names;
use icelock_lakehouse::{KeyPart, RowKey};
use icelock_landing::has_word;
use icelock_ledger::{
    Action, ChangeDossier, Entry, ErasedKey, Erasure, Event, EventKind, Request, State,
};
use icelock_site::TableName;

pub(crate) use self::plan::{deliveries_to, plan_erasure};
use self::plan::{plan_for_key, require_none_being_checked};
pub(crate) use self::unblock::{plan_unblocking, unblock};
use crate::Changer;
use crate::purge::cleanse::{Unwanted, cleanse_table};
use crate::purge::copies::{delete_from_vault, delete_other_copies};
use crate::purge::erase::{
    delete_unreferenced_files, erase_originals_of, erase_samples_of, erase_values_of_queries,
};
use crate::purge::{
    begin_or_resume, parts_in, publish_with_leftovers, read_deliveries, recorded_leftovers,
};
use crate::request::{Plan, load_table_to_change};

/// Carries out an approved erasure, or finishes one that was interrupted. The caller holds the
/// request's lock.
pub(crate) fn erase(
    changer: &Changer<'_>,
    name: &TableName,
    request: &Request,
    change: &ChangeDossier,
) -> Result<()> {
    // No delivery is received or checked until the erasure is over.
    let _intake_lock = changer.landing.lock_intake()?;
    let Some(erased_key) = &change.key else {
        return Err(Error::fault(format!("{} names no key", request.id)));
    };

    let key: Option<RowKey> = changer
        .ledger
        .read()?
        .annex_unless_erased(&erased_key.values)?;
    if let Some(key) = &key {
        let replan = || plan_again(changer, name, erased_key, key);
        let Some(approved) = begin_or_resume(changer, request, change, replan)? else {
            return Ok(());
        };
        erase_deliveries(changer, name, request, change)?;

        let deliveries = read_deliveries(changer, change)?;
        let parts = parts_in(name, &deliveries);
        if parts.iter().any(|part| part.snapshot.is_some()) {
            cleanse_table(changer, name, &parts, Unwanted::RowsWith(key), &approved)?;
        }
        delete_unreferenced_files(changer, name)?;
        delete_from_vault(changer, request.id)?;
        delete_other_copies(changer, &[name], &deliveries)?;

        erase_key_from_queries(changer, name, request, key)?;
        erase_key(changer, name, request, key)?;
    }

    changer.ledger.scrub()?;
    publish_with_leftovers(changer, request, &read_deliveries(changer, change)?)
}

/// Works out what an approved erasure would do now.
fn plan_again(
    changer: &Changer<'_>,
    name: &TableName,
    erased_key: &ErasedKey,
    key: &RowKey,
) -> Result<Plan> {
    require_none_being_checked(changer, name)?;
    let table = load_table_to_change(changer, name)?;
    let mut plan = plan_for_key(changer, &table, key, erased_key.block.is_some())?;
    plan.change.key = Some(erased_key.clone());
    Ok(plan)
}

/// Erases the originals and the samples of the deliveries that have the key, and the samples of
/// those that may have it.
fn erase_deliveries(
    changer: &Changer<'_>,
    name: &TableName,
    request: &Request,
    change: &ChangeDossier,
) -> Result<()> {
    let unsearched = recorded_leftovers(changer, request)?
        .unwrap_or_default()
        .also_in;
    let holders = changer.landing.vault_holders()?;
    for earlier in deliveries_to(changer, name)? {
        let id = earlier.id;
        let has_key = change.deliveries.contains(&id);
        if !has_key && !earlier.lacks_originals && !unsearched.contains(&id) {
            continue;
        }

        let _request_lock = changer.site.layout.lock(id.lock_name())?;
        let delivery = changer.ledger.read()?.request(id)?;
        let is_waiting = matches!(delivery.state, State::Pending | State::Approved);
        if has_key && is_waiting {
            changer
                .landing
                .quarantine_for_erasure(&delivery, request.id)?;
        }
        // The reviewers of a waiting delivery need its samples, and those show only its staged
        // rows, which were searched.
        if has_key || !is_waiting {
            erase_samples_of(changer, id, request.id)?;
        }
        if has_key {
            changer
                .exporter
                .erase_messages_to_sender(&delivery, request.id)?;
            erase_originals_of(changer, &delivery, &change.deliveries, &holders, request.id)?;
        }
    }
    Ok(())
}

/// Takes the values out of each recorded query of the table that spells out the key.
fn erase_key_from_queries(
    changer: &Changer<'_>,
    name: &TableName,
    request: &Request,
    key: &RowKey,
) -> Result<()> {
    let reads = changer.ledger.read()?.all(EventKind::Read, Some(name))?;
    erase_values_of_queries(changer, &reads, request.id, |sql| {
        let spells_out = |text: &str, part: &KeyPart| {
            let plain = text.to_lowercase().replace("''", "'");
            has_word(plain.as_bytes(), part.value.to_lowercase().as_bytes())
        };
        let has_key = key.parts.iter().all(|part| spells_out(sql, part));
        has_key.then(|| {
            without_values_or_names(sql, |name| {
                key.parts.iter().any(|part| spells_out(name, part))
            })
        })
    })
}

/// Erases the key from this request, and from any that asked for the same and was given up.
fn erase_key(
    changer: &Changer<'_>,
    name: &TableName,
    request: &Request,
    key: &RowKey,
) -> Result<()> {
    changer.ledger.write(|transaction| {
        for erasure in transaction.changes(Action::Erase, Some(name))? {
            if erasure.id != request.id && !erasure.was_given_up() {
                continue;
            }
            let dossier = transaction.dossier(&erasure)?;
            let Some(ErasedKey { values, block, .. }) =
                dossier.change().and_then(|change| change.key.as_ref())
            else {
                continue;
            };
            if transaction.annex_unless_erased::<RowKey>(values)?.as_ref() != Some(key) {
                continue;
            }

            let mut annexes = vec![*values];
            if erasure.id != request.id {
                annexes.extend(block);
            }
            let tombstone = Erasure {
                by: Some(request.id),
                annexes,
                ..Erasure::default()
            };
            transaction.append(Entry::about(&erasure, Event::Erased(tombstone)))?;
        }
        Ok(())
    })
}
