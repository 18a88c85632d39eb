//! Housekeeping that changes no row.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use icelock_base::Result;
use icelock_lakehouse::{RELEASE_PREFIX, Table, TableTransaction, needs_repair};
use icelock_ledger::{Action, Entry, Event, Hold, Kind, Maintained, Recorded, new_folder};
use icelock_review::tables::visible_table;
use icelock_review::{Gate, Viewer, Writer};
use icelock_site::TableName;

/// With `keep`, every snapshot that main left within that time stays, however many there are.
pub fn maintain(gate: &Gate, name: &TableName, keep: Option<Duration>, is_dry: bool) -> Result<Maintained> {
    visible_table(gate, Viewer::Administrator, name, "table maintain")?;
    // A dry run carries out no request.
    let gate = &gate.recorder()?.recover_except(|_| is_dry)?;
    if !is_dry {
        // While `serve` runs, age alone tells a dead process's files from a living one's.
        gate.site().layout.sweep(Duration::from_hours(24).max(gate.site().inspection.timeout.saturating_mul(10)))?;
    }
    let Some(turn) = gate.lakehouse().begin(name, gate.ledger(), gate.monitor())?.filter(|turn| turn.table.is_ours())
    else {
        if gate.lakehouse().find(name)?.is_none() {
            gate.lakehouse().require_accounted(name, gate.ledger())?;
        }
        return Ok(Maintained::default());
    };
    let compacted = compact(gate, turn, is_dry)?;
    let (expired, table) = expire(gate, name, keep, is_dry)?;
    let is_in_force =
        |(name, _): &(String, Hold)| !name.starts_with(RELEASE_PREFIX) && !expired.ended_holds.contains(name);
    // Positions on the ledger, since a clock may have been wrong.
    let mut held = None;
    for (_, hold) in table.holds().into_iter().filter(is_in_force) {
        let making = gate.ledger().read()?.making(name, hold.snapshot)?;
        held = held.max(Some(making.first().map_or(u64::MAX, |first| first.position)));
    }
    let retention =
        gate.site().maintenance.vault.map(|retention| gate.landing().apply_retention(name, retention, held, is_dry));
    let Maintained { compacted_files, compacted_into, compacted_rows, merged_manifests, .. } = compacted;
    Ok(Maintained {
        compacted_files,
        compacted_into,
        compacted_rows,
        merged_manifests,
        deleted_originals: retention.transpose()?.unwrap_or(0),
        ..expired
    })
}

fn compact(gate: &Writer<'_>, mut turn: TableTransaction<'_>, is_dry: bool) -> Result<Maintained> {
    turn.require_holds()?;
    require_whole(&turn.table)?;
    let plan = turn.table.plan_compaction(gate.site().maintenance.small_file)?;
    let mut done = Maintained {
        compacted_files: plan.files(),
        compacted_into: plan.groups,
        compacted_rows: plan.rows(),
        merged_manifests: plan.manifests,
        ..Maintained::default()
    };
    if !is_dry && !plan.is_empty() {
        let folder = new_folder("compacted");
        let maintenance = plan.run(&turn.table, &folder, &gate.site().layout.scratch(), gate.monitor())?;
        done.compacted_into = maintenance.new_files();
        turn.commit(|table| {
            Ok(table.maintain(&maintenance)?.recorded_as([Entry::new(Event::Maintained(done.clone()))]))
        })?;
    }
    Ok(done)
}

fn expire(gate: &Writer<'_>, name: &TableName, keep: Option<Duration>, is_dry: bool) -> Result<(Maintained, Table)> {
    // An export that is being computed has pinned a snapshot that the ledger does not know of yet.
    let _memory = gate.exporter().lock_release_history(name)?;
    let mut turn = gate.lakehouse().begin_existing(name, gate.ledger(), gate.monitor())?;
    turn.require_holds()?;
    let now = gate.time()?.earliest();
    let has_ended = |until: Option<_>| until.is_some_and(|until| until <= now);
    let ended_holds =
        Vec::from_iter(turn.table.holds().into_iter().filter(|(_, hold)| has_ended(hold.until)).map(|(name, _)| name));
    let expiring = &(&turn.table.snapshot_ids() - &turn.table.referenced(&ended_holds))
        - &still_wanted(gate, &turn.table, keep, now)?;
    for snapshot in expiring.iter().filter_map(|id| turn.table.snapshot_info(*id)) {
        if !snapshot.is_staged && gate.ledger().read()?.making(name, snapshot.id)?.is_empty() {
            let problem = format!("another engine made snapshot {} of {name}, so nothing is deleted", snapshot.id);
            return Err(needs_repair(name, problem));
        }
    }
    let mut done = Maintained { expired_snapshots: expiring.len(), ended_holds, ..Maintained::default() };
    if !is_dry && done != Maintained::default() {
        let entry = Entry::new(Event::Maintained(done.clone()));
        turn.commit(|table| {
            Ok(table.lift_holds(&done.ended_holds).and(table.expire(&expiring)).recorded_as([entry.clone()]))
        })?;
    }
    let (listing, spared) = (turn.table.list()?, gate.landing().spared(name)?);
    let garbage =
        if is_dry { turn.table.unreachable(listing, &spared, &expiring)? } else { turn.garbage(listing, &spared)? };
    (done.deleted_files, done.deleted_bytes) = (garbage.len(), garbage.values().sum());
    if !is_dry && !garbage.is_empty() {
        let deleted = Maintained {
            deleted_files: done.deleted_files,
            deleted_bytes: done.deleted_bytes,
            ..Maintained::default()
        };
        gate.write(|transaction| transaction.append(Entry::on(name, Event::Maintained(deleted))))?;
        turn.delete(garbage.keys())?;

        turn.require_holds()?;
        require_whole(&turn.table)?;
    }
    Ok((done, turn.table))
}

/// Those that main left a short while ago, and those that a request or the exports' memory needs.
fn still_wanted(gate: &Gate, table: &Table, keep: Option<Duration>, now: DateTime<Utc>) -> Result<BTreeSet<i64>> {
    let settings = &gate.site().maintenance;
    let most_repeats = if keep.is_some() { usize::MAX } else { settings.max_snapshots };
    let commits = gate.ledger().read()?.commits(&table.name, None, None)?;
    let mut wanted = recently_left(table, &commits, keep.unwrap_or(settings.keep), most_repeats, now);
    wanted.extend(gate.exporter().snapshots_in_use(&table.name)?);
    let mut session = gate.ledger().read()?;
    for change in session.awaiting(Kind::Change)?.iter().filter(|change| change.action() == Some(Action::Rollback)) {
        wanted.extend(session.dossier(change)?.change().and_then(|change| change.snapshot));
    }
    Ok(wanted)
}

/// That main, each hold and each branch still has all its files.
fn require_whole(table: &Table) -> Result<()> {
    match table.lacking(table.reachable(table.referenced(&[]), Err)?)?.pop_first() {
        Some(name) => Err(needs_repair(
            &table.name,
            format!("{name} of {} is missing, and main, a hold or a branch reads it", table.name),
        )),
        None => Ok(()),
    }
}

/// The snapshots whose rows main had within `keep`. A compaction repeats the rows of the snapshot before it, so of
/// those that compaction made only the newest `most_repeats` are among them.
fn recently_left(
    table: &Table,
    commits: &[Recorded],
    keep: Duration,
    most_repeats: usize,
    now: DateTime<Utc>,
) -> BTreeSet<i64> {
    if keep.is_zero() {
        return BTreeSet::new();
    }
    // The table's own log is cut short by each expiry, so the ledger tells the rest.
    let mut left = BTreeMap::new();
    let mut repeats = BTreeMap::new();
    let mut main = None;
    for Recorded { entry, time, .. } in commits {
        let next = entry.commit.as_ref().and_then(|commit| commit.main);
        if let (Some(old), Some(new)) = (main, next)
            && old != new
        {
            left.insert(old, *time);
            if matches!(entry.event, Event::Maintained(_)) {
                repeats.insert(new, repeats.get(&old).copied().unwrap_or(old));
            }
        }
        main = next;
    }
    left.extend(table.departures());
    for (repeat, first) in &repeats {
        if let Some(&time) = left.get(repeat) {
            left.entry(*first).and_modify(|known| *known = time.max(*known));
        }
    }
    let since = TimeDelta::from_std(keep).ok().and_then(|keep| now.checked_sub_signed(keep));
    let mut recent = table.history();
    recent.retain(|snapshot| Some(*left.get(&snapshot.id).unwrap_or(&snapshot.time)) > since);
    let mut wanted = BTreeSet::from_iter(recent.iter().map(|snapshot| snapshot.id));
    let is_spare = |id: &i64| Some(*id) != table.main() && repeats.get(id).is_some_and(|first| wanted.contains(first));
    let spare = Vec::from_iter(recent.iter().rev().map(|snapshot| snapshot.id).filter(is_spare));
    for id in spare.into_iter().skip(most_repeats) {
        wanted.remove(&id);
    }
    wanted
}
