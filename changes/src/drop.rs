//! Dropping a table, bringing it back, and deleting its rows once it can no longer be brought back.
//!
//! A drop changes nothing in the table. It is an entry on the ledger, which every way of reading
//! and of delivering looks for. So reversing it loses nothing, and a purge or a backup treats a
//! dropped table like any other.

use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use icelock_base::{Error, ErrorKind, Result, text};
use icelock_lakehouse::reading::without_values;
use icelock_ledger::{
    Action, Approved, ChangeDossier, Dropped, Elsewhere, Entry, Event, EventKind, Point, Request,
    RequestId, State,
};
use icelock_site::{Clock, TableName};

use crate::Changer;
use crate::erase::deliveries_to;
use crate::purge::cleanse::{Unwanted, cleanse_table};
use crate::purge::copies::{backups_with, delete_from_vault, delete_other_copies};
use crate::purge::erase::{
    delete_unreferenced_files, erase_originals_of, erase_samples_of, erase_values_of_queries,
};
use crate::purge::{parts_in, record_leftovers, require_undamaged};
use crate::request::{Plan, load_table_to_change, plan_for_table, supersede, warning};

pub(crate) fn plan_drop(changer: &Changer<'_>, name: &TableName) -> Result<Plan> {
    let table = load_table_to_change(changer, name)?;
    let mut session = changer.ledger.read()?;
    session.require_not_dropped(name)?;
    if session.is_deleted(name)? || table.main().is_none() {
        return Err(
            Error::refused(format!("{name} has no published rows to drop"))
                .hint("to stop its deliveries, remove its feed from icelock.toml"),
        );
    }
    drop(session);

    let kept_for = changer.site.maintenance.dropped;
    let rows = table.main_info().and_then(|main| main.total_rows);
    let holds = Vec::from_iter(table.holds().into_keys());
    let change = ChangeDossier {
        points: vec![
            Point::breaking(format!(
                "close {name}, with its {}, to readers, exports and deliveries",
                text::counted(rows.unwrap_or(0), "row")
            )),
            Point::new(format!(
                "after {}, let maintenance delete its rows, their history and their originals; \
                 until then `icelock table undrop` asks to bring it back",
                in_words(kept_for)
            )),
        ],
        rows,
        kept_for: Some(kept_for.as_secs()),
        ..ChangeDossier::default()
    };

    let mut plan = plan_for_table(changer, Action::Drop, name, change)?;
    if !holds.is_empty() {
        let problem = format!(
            "nothing is deleted while the holds {} last",
            text::clipped(&text::list(&holds))
        );
        plan.warnings
            .push(warning(problem).hint("`icelock table lift` asks to end one early"));
    }
    let mut shared = deliveries_to(changer, name)?;
    shared.retain(|delivery| delivery.tables().count() > 1 && !delivery.lacks_originals);
    if !shared.is_empty() {
        let ids = text::clipped(&text::list(shared.iter().map(|delivery| delivery.id)));
        let problem = format!(
            "the originals of {ids} have its rows, and stay for as long as one of their other \
             tables does"
        );
        plan.warnings
            .push(warning(problem).hint("drop those tables too, or purge the deliveries"));
    }
    if let Some(feed) = changer.site.feeds_of(name).next() {
        let problem = format!(
            "the deliveries of {} will wait, and fill the table anew once it is deleted",
            feed.name
        );
        plan.warnings.push(
            warning(problem).hint("remove that feed from icelock.toml if no more should come"),
        );
    }
    Ok(plan)
}

/// Carries out an approved drop. If the table has other rows by now, it goes back to its reviewers.
pub(crate) fn drop_table(
    changer: &Changer<'_>,
    name: &TableName,
    request: &Request,
    change: &ChangeDossier,
) -> Result<()> {
    // The lock keeps a delivery from being published between the count and the drop.
    let _transaction = changer
        .lakehouse
        .begin_existing(name, changer.ledger, changer.monitor)?;
    if Approved::confirm(changer.site, changer.ledger, request)?.is_none() {
        return Ok(());
    }
    changer.ledger.read()?.require_tables_at_rest(request)?;
    match plan_drop(changer, name) {
        Ok(plan) if plan.change.points == change.points => {}
        Ok(plan) => {
            return supersede(
                changer,
                request,
                "what this would drop has changed",
                Some(plan),
            );
        }
        Err(refusal) if refusal.kind == ErrorKind::Refused => {
            return supersede(changer, request, &refusal.message, None);
        }
        Err(fault) => return Err(fault),
    }

    // A clock that is behind would leave less time than the reviewers were told.
    let time = Clock::of(&changer.site.layout).read()?;
    time.require_not_behind()?;
    let until = time.now + TimeDelta::seconds(change.kept_for.unwrap_or(0).cast_signed());
    changer.ledger.write(|transaction| {
        transaction.append(Entry::about(request, Event::Dropped { until }))?;
        transaction.append(Entry::about(request, Event::Published))
    })
}

pub(crate) fn plan_undrop(changer: &Changer<'_>, name: &TableName) -> Result<Plan> {
    let now = Clock::of(&changer.site.layout).read()?.earliest();
    let dropped = reversible_drop(changer, name)?;
    if dropped.until <= now {
        return Err(too_late(name, dropped.until));
    }

    let change = ChangeDossier {
        points: vec![Point::new(format!(
            "open {name}, which {} dropped, to readers, exports and deliveries again",
            dropped.by
        ))],
        undoes: Some(dropped.by),
        ..ChangeDossier::default()
    };
    plan_for_table(changer, Action::Undrop, name, change)
}

/// Brings a table back. It is enough that this was asked for in time.
pub(crate) fn undrop_table(
    changer: &Changer<'_>,
    name: &TableName,
    request: &Request,
) -> Result<()> {
    if Approved::confirm(changer.site, changer.ledger, request)?.is_none() {
        return Ok(());
    }
    match reversible_drop(changer, name) {
        Ok(_) => {}
        Err(refusal) if refusal.kind == ErrorKind::Refused => {
            return supersede(changer, request, &refusal.message, None);
        }
        Err(fault) => return Err(fault),
    }
    changer.ledger.write(|transaction| {
        transaction.append(Entry::about(request, Event::Undropped))?;
        transaction.append(Entry::about(request, Event::Published))
    })
}

/// Deletes the rows of a dropped table, if its time is up and nothing holds it. Returns whether it
/// did or, with `is_dry_run`, whether it would. It can be repeated after an interruption.
pub fn delete_if_due(changer: &Changer<'_>, name: &TableName, is_dry_run: bool) -> Result<bool> {
    if changer.ledger.read()?.dropped(name)?.is_none() {
        return Ok(false);
    }
    // No one can ask to bring the table back between the decision and its record.
    let proposals_lock = changer
        .site
        .layout
        .lock(icelock_site::LockName::Proposals)?;
    let Some(approved) = Approved::of_drop(changer.ledger, name)? else {
        return Ok(false);
    };
    let request = approved.request();
    let _request_lock = changer.site.layout.lock(request.id.lock_name())?;
    let has_begun = changer.ledger.read()?.has_listed(request.id)?;
    let is_due = has_begun || is_due(changer, name)?;
    if !is_due || is_dry_run {
        return Ok(is_due);
    }

    let _intake_lock = changer.landing.lock_intake()?;
    require_undamaged(changer, name)?;
    let mut deliveries = deliveries_to(changer, name)?;
    deliveries.retain(|delivery| !delivery.is_open());
    let parts = parts_in(name, &deliveries);
    let leftovers = Elsewhere {
        backups: backups_with(changer, &deliveries)?,
        ..Elsewhere::default()
    };
    record_leftovers(changer, request, leftovers)?;
    drop(proposals_lock);

    erase_deliveries(changer, name, &deliveries, request.id)?;
    if !parts.is_empty() {
        cleanse_table(changer, name, &parts, Unwanted::AllTheirRows, &approved)?;
    }
    delete_unreferenced_files(changer, name)?;
    delete_from_vault(changer, request.id)?;
    delete_other_copies(changer, &[name], &deliveries)?;
    let reads = changer.ledger.read()?.all(EventKind::Read, Some(name))?;
    erase_values_of_queries(changer, &reads, request.id, |sql| Some(without_values(sql)))?;
    changer.ledger.scrub()?;

    changer
        .ledger
        .write(|transaction| transaction.append(Entry::about(request, Event::Deleted)))?;
    Ok(true)
}

fn is_due(changer: &Changer<'_>, name: &TableName) -> Result<bool> {
    let now = Clock::of(&changer.site.layout).read()?.earliest();
    let holds = changer.lakehouse.load(name)?.holds();
    let is_held = holds
        .values()
        .any(|hold| hold.until.is_none_or(|until| until > now));

    let mut session = changer.ledger.read()?;
    let has_ended = session
        .dropped(name)?
        .is_some_and(|dropped| dropped.until <= now);
    let is_wanted_back = session
        .changes(Action::Undrop, Some(name))?
        .iter()
        .any(Request::is_open);
    Ok(has_ended && !is_held && !is_wanted_back)
}

/// Erases the deliveries' samples. Those that have no other table left are also retracted, and lose
/// their originals.
fn erase_deliveries(
    changer: &Changer<'_>,
    name: &TableName,
    deliveries: &[Request],
    by: RequestId,
) -> Result<()> {
    let mut ended = Vec::new();
    for delivery in deliveries {
        let mut has_another_table = false;
        for other in delivery.tables().filter(|other| *other != name) {
            has_another_table |= !changer
                .ledger
                .read()?
                .is_deleted_since(other, delivery.id)?;
        }
        if !has_another_table {
            ended.push(delivery.id);
        }
    }

    let holders = changer.landing.vault_holders()?;
    for id in deliveries.iter().map(|delivery| delivery.id) {
        let _request_lock = changer.site.layout.lock(id.lock_name())?;
        erase_samples_of(changer, id, by)?;
        if !ended.contains(&id) {
            continue;
        }
        let delivery = changer.ledger.read()?.request(id)?;
        erase_originals_of(changer, &delivery, &ended, &holders, by)?;
        if delivery.state == State::Published {
            changer.ledger.write(|transaction| {
                transaction.append(Entry::about(&delivery, Event::Retracted { by }))
            })?;
        }
    }
    Ok(())
}

/// Returns a table's drop. Fails unless it is dropped, and still has all its rows.
fn reversible_drop(changer: &Changer<'_>, name: &TableName) -> Result<Dropped> {
    let mut session = changer.ledger.read()?;
    match session.dropped(name)? {
        Some(dropped) if session.has_listed(dropped.by)? => Err(too_late(name, dropped.until)),
        Some(dropped) => Ok(dropped),
        None if session.is_deleted(name)? => Err(Error::refused(format!(
            "the rows of {name} have been deleted"
        ))
        .hint("only a backup from before that still has them")),
        None => Err(Error::refused(format!("{name} is not dropped"))
            .hint("`icelock table list` shows which tables are")),
    }
}

fn too_late(name: &TableName, until: DateTime<Utc>) -> Error {
    Error::refused(format!(
        "{name} could be brought back only until {}",
        text::time(until)
    ))
    .hint("have its rows sent in new deliveries once maintenance has deleted it")
}

fn in_words(time: Duration) -> String {
    const DAY_SECONDS: u64 = 24 * 3600;
    match time.as_secs() {
        seconds if seconds % DAY_SECONDS == 0 => text::counted(seconds / DAY_SECONDS, "day"),
        seconds => text::counted(seconds, "second"),
    }
}
