//! Maintaining a table: compacting its files, and expiring its old snapshots, files and originals.
//! This changes no row, except that it deletes those of a dropped table whose time is up.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use chrono::{DateTime, TimeDelta, Utc};
use icelock_base::Result;
use icelock_lakehouse::{RELEASE_PREFIX, Table, TableTransaction, needs_repair};
use icelock_ledger::{Action, Entry, Event, Kind, Maintained, Recorded, new_folder};
use icelock_review::changes::delete_dropped_if_due;
use icelock_review::tables::visible_table;
use icelock_review::{Gate, Viewer, Writer};
use icelock_site::{Feed, TableName};

/// Maintains one table, and returns what was done. A dry run returns what would be done. With
/// `keep`, every snapshot that main left within that time stays, however many there are.
pub fn maintain(
    gate: &Gate,
    name: &TableName,
    keep: Option<Duration>,
    is_dry_run: bool,
) -> Result<Maintained> {
    visible_table(gate, Viewer::Administrator, name, "table maintain")?;

    // A dry run carries out no request, so its recovery skips them all.
    let gate = &gate.recorder()?.recover_except(|_| is_dry_run)?;
    if !is_dry_run {
        sweep_scratch(gate)?;
    }

    let deleted_table = delete_dropped_if_due(gate, name, is_dry_run)?;
    let Some(transaction) = begin_if_ours(gate, name)? else {
        return Ok(Maintained::default());
    };
    let compacted = compact(gate, transaction, is_dry_run)?;
    let (expired, table) = expire(gate, name, keep, is_dry_run)?;

    if !is_dry_run {
        table.prune_key_indexes()?;
        gate.landing().index_keys(name);
    }

    let mut held_position = last_held_position(gate, name, &table, &expired.ended_holds)?;
    // A delivery of several tables has one set of originals, which a hold on any of them keeps.
    for sibling in gate
        .site()
        .feeds_of(name)
        .flat_map(Feed::table_names)
        .filter(|other| *other != name)
    {
        if let Some(table) = gate.lakehouse().find(sibling)? {
            held_position = held_position.max(last_held_position(gate, sibling, &table, &[])?);
        }
    }
    let deleted_originals = match gate.site().maintenance.vault {
        Some(retention) => {
            gate.landing()
                .apply_retention(name, retention, held_position, is_dry_run)?
        }
        None => 0,
    };

    Ok(Maintained {
        compacted_files: compacted.compacted_files,
        compacted_into: compacted.compacted_into,
        compacted_rows: compacted.compacted_rows,
        merged_manifests: compacted.merged_manifests,
        deleted_originals,
        deleted_table,
        ..expired
    })
}

/// Removes old files from the scratch folder. While `serve` runs, only their age tells a dead
/// process's files from a living one's.
fn sweep_scratch(gate: &Gate) -> Result<()> {
    let site = gate.site();
    let minimum_age = Duration::from_hours(24).max(site.inspection.timeout.saturating_mul(10));
    site.layout.sweep(minimum_age)
}

/// Locks the table. Returns `None` if it belongs to another engine, or if it does not exist yet.
/// Fails if the catalog has lost it.
fn begin_if_ours<'a>(gate: &'a Gate, name: &TableName) -> Result<Option<TableTransaction<'a>>> {
    let lakehouse = gate.lakehouse();
    let transaction = lakehouse
        .begin(name, gate.ledger(), gate.monitor())?
        .filter(|transaction| transaction.table.is_ours());

    if transaction.is_none() && lakehouse.find(name)?.is_none() {
        lakehouse.require_as_recorded(name, gate.ledger())?;
    }
    Ok(transaction)
}

/// Rewrites the table's small files as fewer, larger ones, folds its delete files in, and merges its
/// manifests.
fn compact(
    gate: &Writer<'_>,
    mut transaction: TableTransaction<'_>,
    is_dry_run: bool,
) -> Result<Maintained> {
    transaction.require_holds_as_recorded()?;
    require_no_missing_files(&transaction.table)?;

    let plan = transaction
        .table
        .plan_compaction(gate.site().maintenance.small_file)?;
    let mut summary = Maintained {
        compacted_files: plan.files(),
        compacted_into: plan.groups,
        compacted_rows: plan.rows(),
        merged_manifests: plan.manifests,
        ..Maintained::default()
    };
    if is_dry_run || plan.is_empty() {
        return Ok(summary);
    }

    let folder = new_folder("compacted");
    let maintenance = plan.run(
        &transaction.table,
        &folder,
        &gate.site().layout.scratch(),
        gate.monitor(),
    )?;
    summary.compacted_into = maintenance.new_files();
    transaction.commit(|table| {
        Ok(table
            .maintain(&maintenance)?
            .recorded_as([Entry::new(Event::Maintained(summary.clone()))]))
    })?;
    Ok(summary)
}

/// Lifts the holds that have ended, expires the snapshots that nothing needs, and deletes the files
/// that no snapshot reads. Also returns the table as it then is.
fn expire(
    gate: &Writer<'_>,
    name: &TableName,
    keep: Option<Duration>,
    is_dry_run: bool,
) -> Result<(Maintained, Table)> {
    // An export that is being computed has pinned a snapshot that the ledger does not know of yet,
    // so wait for it.
    let _release_history_lock = gate.exporter().lock_release_history(name)?;
    let mut transaction = gate
        .lakehouse()
        .begin_existing(name, gate.ledger(), gate.monitor())?;
    transaction.require_holds_as_recorded()?;

    let now = gate.time()?.earliest();
    let ended_holds = holds_ended_by(&transaction.table, now);
    let unreferenced =
        &transaction.table.snapshot_ids() - &transaction.table.referenced_snapshots(&ended_holds);
    let expiring = &unreferenced - &snapshots_to_keep(gate, &transaction.table, keep, now)?;
    require_no_foreign_snapshots(gate, name, &transaction.table, &expiring)?;

    let mut summary = Maintained {
        expired_snapshots: expiring.len(),
        ended_holds,
        ..Maintained::default()
    };
    if !is_dry_run && summary != Maintained::default() {
        let entry = Entry::new(Event::Maintained(summary.clone()));
        transaction.commit(|table| {
            Ok(table
                .lift_holds(&summary.ended_holds)
                .and(table.expire(&expiring))
                .recorded_as([entry.clone()]))
        })?;
    }

    let listing = transaction.table.list_files()?;
    let files_to_keep = gate.landing().files_to_keep(name)?;
    let garbage = if is_dry_run {
        transaction
            .table
            .unreachable_files(listing, &files_to_keep, &expiring)?
    } else {
        transaction.find_garbage(listing, &files_to_keep)?
    };
    summary.deleted_files = garbage.len();
    summary.deleted_bytes = garbage.values().sum();
    if !is_dry_run && !garbage.is_empty() {
        delete_garbage(gate, name, &transaction, &garbage)?;
    }
    Ok((summary, transaction.table))
}

fn holds_ended_by(table: &Table, now: DateTime<Utc>) -> Vec<String> {
    let ended = table
        .holds()
        .into_iter()
        .filter(|(_, hold)| hold.until.is_some_and(|until| until <= now));
    ended.map(|(name, _)| name).collect()
}

/// Fails if another engine made any of these snapshots.
fn require_no_foreign_snapshots(
    gate: &Gate,
    name: &TableName,
    table: &Table,
    snapshots: &BTreeSet<i64>,
) -> Result<()> {
    for snapshot in snapshots.iter().filter_map(|id| table.snapshot_info(*id)) {
        if !snapshot.is_staged
            && gate
                .ledger()
                .read()?
                .entries_that_made(name, snapshot.id)?
                .is_empty()
        {
            let problem = format!(
                "another engine made snapshot {} of {name}, so nothing is deleted",
                snapshot.id
            );
            return Err(needs_repair(name, problem));
        }
    }
    Ok(())
}

/// Records the deletion of these files, deletes them, and verifies that the table lacks nothing
/// afterwards. `garbage` has the size of each file.
fn delete_garbage(
    gate: &Writer<'_>,
    name: &TableName,
    transaction: &TableTransaction<'_>,
    garbage: &BTreeMap<String, u64>,
) -> Result<()> {
    let deleted = Maintained {
        deleted_files: garbage.len(),
        deleted_bytes: garbage.values().sum(),
        ..Maintained::default()
    };
    gate.write(|ledger_transaction| {
        ledger_transaction.append(Entry::on(name, Event::Maintained(deleted)))
    })?;
    transaction.delete(garbage.keys())?;

    transaction.require_holds_as_recorded()?;
    require_no_missing_files(&transaction.table)
}

/// Fails unless main, each hold and each branch still has all its files.
fn require_no_missing_files(table: &Table) -> Result<()> {
    let needed = table.reachable_files(table.referenced_snapshots(&[]), Err)?;
    let Some(file) = table.missing_among(needed)?.pop_first() else {
        return Ok(());
    };

    let problem = format!(
        "{file} of {} is missing, and main, a hold or a branch reads it",
        table.name
    );
    Err(needs_repair(&table.name, problem))
}

/// Returns the ledger's position at which the newest held snapshot was made, if there is a hold.
/// The holds of releases do not count. Positions are compared instead of times, because a clock may
/// have been wrong.
fn last_held_position(
    gate: &Gate,
    name: &TableName,
    table: &Table,
    ended_holds: &[String],
) -> Result<Option<u64>> {
    let mut last = None;
    for (hold_name, hold) in table.holds() {
        if hold_name.starts_with(RELEASE_PREFIX) || ended_holds.contains(&hold_name) {
            continue;
        }

        let entries = gate
            .ledger()
            .read()?
            .entries_that_made(name, hold.snapshot)?;
        let position = entries.first().map_or(u64::MAX, |first| first.position);
        last = last.max(Some(position));
    }
    Ok(last)
}

/// Returns the snapshots that main left a short while ago, and those that a request or the release
/// history needs.
fn snapshots_to_keep(
    gate: &Gate,
    table: &Table,
    keep: Option<Duration>,
    now: DateTime<Utc>,
) -> Result<BTreeSet<i64>> {
    let settings = &gate.site().maintenance;
    let max_compacted = if keep.is_some() {
        usize::MAX
    } else {
        settings.max_snapshots
    };
    let commits = gate.ledger().read()?.commits(&table.name, None, None)?;
    let mut kept = recent_snapshots(
        table,
        &commits,
        keep.unwrap_or(settings.keep),
        max_compacted,
        now,
    );
    kept.extend(gate.exporter().snapshots_in_use(&table.name)?);

    let mut session = gate.ledger().read()?;
    for request in session.pending_or_approved(Kind::Change)? {
        if request.action() == Some(Action::Rollback) {
            kept.extend(
                session
                    .dossier(&request)?
                    .change()
                    .and_then(|rollback| rollback.snapshot),
            );
        }
    }
    Ok(kept)
}

/// Returns the snapshots whose rows main had within the time `keep`. A compaction repeats the rows
/// of the snapshot before it, so only the newest `max_compacted` of the snapshots that compaction
/// made are among them.
fn recent_snapshots(
    table: &Table,
    commits: &[Recorded],
    keep: Duration,
    max_compacted: usize,
    now: DateTime<Utc>,
) -> BTreeSet<i64> {
    if keep.is_zero() {
        return BTreeSet::new();
    }

    // If `keep` reaches back further than a time can, there is no cutoff.
    let cutoff = TimeDelta::from_std(keep)
        .ok()
        .and_then(|keep| now.checked_sub_signed(keep));
    let history = MainHistory::read(table, commits);
    let mut recent = table.history();
    recent.retain(|snapshot| {
        let left_at = history
            .left_at
            .get(&snapshot.id)
            .copied()
            .unwrap_or(snapshot.time);
        cutoff.is_none_or(|cutoff| left_at > cutoff)
    });
    let mut kept = BTreeSet::from_iter(recent.iter().map(|snapshot| snapshot.id));

    let is_redundant = |id: &i64| {
        let is_original_kept = history
            .compacted_from
            .get(id)
            .is_some_and(|original| kept.contains(original));
        is_original_kept && Some(*id) != table.main()
    };
    let redundant = Vec::from_iter(
        recent
            .iter()
            .rev()
            .map(|snapshot| snapshot.id)
            .filter(is_redundant),
    );
    for id in redundant.into_iter().skip(max_compacted) {
        kept.remove(&id);
    }
    kept
}

/// When main moved on from each of its snapshots, and which of them only repeat the rows of
/// another.
struct MainHistory {
    /// The last time at which main had each snapshot's rows.
    left_at: BTreeMap<i64, DateTime<Utc>>,
    /// The first snapshot with the same rows, for each snapshot that compaction made.
    compacted_from: BTreeMap<i64, i64>,
}

impl MainHistory {
    fn read(table: &Table, commits: &[Recorded]) -> Self {
        let mut left_at = BTreeMap::<i64, DateTime<Utc>>::new();
        let mut compacted_from = BTreeMap::<i64, i64>::new();

        // The table's own log is cut short by each expiry, so the ledger tells the rest.
        let mut main = None;
        for Recorded { entry, time, .. } in commits {
            let next = entry.commit.as_ref().and_then(|commit| commit.main);
            if let (Some(old), Some(new)) = (main, next)
                && old != new
            {
                left_at.insert(old, *time);
                if matches!(entry.event, Event::Maintained(_)) {
                    let original = compacted_from.get(&old).copied().unwrap_or(old);
                    compacted_from.insert(new, original);
                }
            }
            main = next;
        }
        left_at.extend(table.superseded_snapshots());

        // Main had a snapshot's rows for as long as it had any compacted copy of them.
        for (copy, original) in &compacted_from {
            if let Some(&time) = left_at.get(copy) {
                left_at
                    .entry(*original)
                    .and_modify(|known| *known = time.max(*known));
            }
        }
        Self {
            left_at,
            compacted_from,
        }
    }
}
