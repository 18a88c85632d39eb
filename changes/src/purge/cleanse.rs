//! Taking published rows out of every snapshot, and out of whatever was derived from them.
//!
//! A snapshot is *tainted* if its files store any of the purged rows, even behind a delete file.

use std::collections::BTreeSet;

use icelock_base::{Digest, Finding, Result};
use icelock_exporter::{Comparison, Filter};
use icelock_lakehouse::{RowKey, RowRemover, Table, quoted};
use icelock_ledger::{
    Approved, Dossier, Entry, Erasure, Event, EventKind, Kind, Recorded, Request, RequestId, State,
    Transaction, new_folder,
};
use icelock_site::TableName;

use crate::Changer;
use crate::origin::{origin_condition_in_sql, origin_matcher};

/// The events that end a delivery's checks with a dossier that may show rows of main. A delivery
/// that is quarantined at its approval has been compared with main, like one that is staged.
const CHECKED: [EventKind; 2] = [EventKind::Staged, EventKind::Quarantined];

/// The text that takes the place of a quoted value in a finding.
const ERASED: &str = "[erased]";

/// Which of some deliveries' rows are removed.
#[derive(Clone, Copy)]
pub(crate) enum Unwanted<'a> {
    AllTheirRows,
    RowsWith(&'a RowKey),
}

/// Removes rows of these deliveries from the table's snapshots, from other deliveries' samples
/// and findings, and from the exports that read them.
pub(crate) fn cleanse_table(
    changer: &Changer<'_>,
    name: &TableName,
    deliveries: &[Request],
    unwanted: Unwanted<'_>,
    approved: &Approved,
) -> Result<()> {
    let request = approved.request();
    let _release_history_lock = changer.exporter.lock_release_history(name)?;
    let matches_origin = origin_matcher(changer, deliveries)?;
    let folder = new_folder(request.id);
    let scratch = changer.site.layout.scratch();

    let mut transaction =
        changer
            .lakehouse
            .begin_existing(name, changer.ledger, changer.monitor)?;

    let (mut sieve, condition) = match unwanted {
        Unwanted::AllTheirRows => (
            RowRemover::of_origins(&matches_origin, &folder, &scratch),
            origin_condition_in_sql(changer, deliveries)?,
        ),
        Unwanted::RowsWith(key) => (
            RowRemover::of_key(key, &folder, &scratch),
            key_condition_in_sql(&transaction.table, key)?,
        ),
    };

    // The release history learns of the purge while the table still has the rows.
    let mut tainted = tainted_snapshots(&transaction.table, &mut sieve)?;
    let mut showing_rows = BTreeSet::new();
    for snapshot in &tainted {
        if sieve.count_unwanted(&transaction.table, Some(*snapshot))? > 0 {
            showing_rows.insert(*snapshot);
        }
    }

    changer
        .exporter
        .note_purge(&transaction.table, &condition, &showing_rows, request.id)?;

    // A waiting delivery whose samples or branch have the rows is staged again afterwards.
    let mut to_stage_again = erase_samples(changer, name, &matches_origin, request.id)?;
    to_stage_again.extend(take_tainted_branches(changer, name, &mut tainted)?);

    // A tainted snapshot that is still needed is replaced by a copy without the rows. The others
    // just expire.
    let mut needed = changer.exporter.snapshots_in_use(name)?;
    needed.extend(transaction.table.holds().values().map(|hold| hold.snapshot));
    needed.extend(transaction.table.main());
    if matches!(unwanted, Unwanted::RowsWith(_)) {
        // The other rows keep their history.
        needed.extend(
            transaction
                .table
                .history()
                .iter()
                .map(|snapshot| snapshot.id),
        );
    }

    // A snapshot that removed the rows may still name their partitions, so it is replaced by a copy
    // that does not.
    let commits = changer.ledger.read()?.commits(name, None, None)?;
    let (earlier_commits, later_commits) = split_at_first_publication(&commits, deliveries);
    let naming_partitions =
        snapshots_naming_partitions(&transaction.table, &tainted, earlier_commits)?;
    needed.extend(&naming_partitions);
    tainted.extend(naming_partitions);

    // A snapshot that only stores the rows loses none of its own, so it keeps its place in history.
    let history = transaction.table.history();
    let mut losing_no_rows = Vec::from_iter(&tainted - &showing_rows);
    losing_no_rows
        .retain(|id| needed.contains(id) || history.iter().any(|snapshot| snapshot.id == *id));
    needed.extend(&losing_no_rows);

    if !tainted.is_empty() {
        transaction.commit(|table| {
            let (table_change, replaced) =
                sieve.replace_snapshots(approved, table, &(&needed & &tainted))?;
            let to_expire = &tainted & &table.snapshot_ids();
            let cleansed = Entry::about_table(
                request,
                name,
                Event::Cleansed {
                    replaced,
                    whole: losing_no_rows.clone(),
                },
            );
            Ok(table_change
                .and(table.expire(&to_expire))
                .recorded_as([cleansed]))
        })?;
    }
    drop(transaction);

    for id in to_stage_again {
        stage_again_or_discard(changer, id)?;
    }

    // Whatever has read the table since the rows were published may quote them.
    let since = later_commits
        .first()
        .map_or(0, |published| published.position);
    erase_quotes(changer, name, since, request.id)?;
    changer
        .exporter
        .erase_purged_values(name, since, request.id)
}

fn key_condition_in_sql(table: &Table, key: &RowKey) -> Result<String> {
    let mut conditions = Vec::new();
    for ((column, kind), part) in key.columns(table)?.into_iter().zip(&key.parts) {
        let expression = quoted(&column);
        let filter = Filter {
            dimension: column,
            comparison: Comparison::OneOf,
            values: vec![part.value.clone()],
        };
        conditions.push(filter.to_sql(&expression, kind)?);
    }
    // A row without a value is not the person's.
    Ok(format!("COALESCE({}, false)", conditions.join(" AND ")))
}

fn tainted_snapshots(table: &Table, sieve: &mut RowRemover<'_>) -> Result<BTreeSet<i64>> {
    let mut tainted = BTreeSet::new();
    for snapshot in table.snapshot_ids() {
        if !sieve.stored_origins(table, snapshot)?.is_empty() {
            tainted.insert(snapshot);
        }
    }
    Ok(tainted)
}

/// Erases the samples of each correction that overwrote purged rows, because they show those rows.
/// Returns the deliveries that had such samples.
fn erase_samples(
    changer: &Changer<'_>,
    table: &TableName,
    matches_origin: &dyn Fn(&str) -> bool,
    purge_id: RequestId,
) -> Result<BTreeSet<RequestId>> {
    changer.ledger.write(|transaction| {
        let mut corrections = BTreeSet::new();
        for recorded in transaction.all_of(&CHECKED, Some(table))? {
            let Some(digest) = recorded.entry.event.dossier() else {
                continue;
            };
            let dossier = transaction.annex::<Dossier>(&digest)?.for_table(table);
            let Some(samples) = tainted_samples(&dossier, matches_origin) else {
                continue;
            };
            let is_erased_already = !transaction.annexes_of(dossier.request)?.contains(&samples);
            if is_erased_already {
                continue;
            }

            let correction = transaction.request(dossier.request)?;
            let erasure = Erasure {
                by: Some(purge_id),
                annexes: vec![samples],
                ..Erasure::default()
            };
            transaction.append(Entry::about(&correction, Event::Erased(erasure)))?;
            corrections.insert(correction.id);
        }
        Ok(corrections)
    })
}

/// Returns the annex with a delivery's samples, if the delivery overwrote any of the purged rows.
fn tainted_samples(dossier: &Dossier, matches_origin: &dyn Fn(&str) -> bool) -> Option<Digest> {
    let import = dossier.import()?;
    let effect = import.effect.as_ref()?;
    let overwrote_purged_rows = effect
        .overwrites
        .keys()
        .any(|origin| matches_origin(origin));
    if overwrote_purged_rows {
        import.difference
    } else {
        None
    }
}

/// Takes the staged snapshots of waiting deliveries out of `tainted`, and returns the deliveries
/// whose snapshot was in it.
fn take_tainted_branches(
    changer: &Changer<'_>,
    table: &TableName,
    tainted: &mut BTreeSet<i64>,
) -> Result<Vec<RequestId>> {
    let waiting = changer.ledger.read()?.pending_or_approved(Kind::Import)?;

    let mut deliveries = Vec::new();
    for delivery in waiting.iter().filter(|delivery| delivery.has_table(table)) {
        let dossier = changer.ledger.read()?.dossier(&delivery.for_table(table))?;
        let Some(staging) = dossier.staging() else {
            continue;
        };
        let was_tainted = tainted.remove(&staging.snapshot);
        if was_tainted {
            deliveries.push(delivery.id);
        }
    }
    Ok(deliveries)
}

/// Splits a table's commits just before the first one that published any of these deliveries. If
/// none did, every commit is in the second part.
fn split_at_first_publication<'a>(
    commits: &'a [Recorded],
    deliveries: &[Request],
) -> (&'a [Recorded], &'a [Recorded]) {
    let first = commits.iter().position(|recorded| {
        let entry = &recorded.entry;
        matches!(entry.event, Event::Published)
            && deliveries
                .iter()
                .any(|delivery| Some(delivery.id) == entry.request)
    });
    commits.split_at(first.unwrap_or(0))
}

/// Returns the snapshots whose metadata may name the partitions of the purged rows. Those that
/// `earlier_commits` made are older than the rows, so they are left out.
fn snapshots_naming_partitions(
    table: &Table,
    tainted: &BTreeSet<i64>,
    earlier_commits: &[Recorded],
) -> Result<BTreeSet<i64>> {
    let mut snapshots = table.snapshots_naming_partitions_of(tainted)?;
    for commit in earlier_commits
        .iter()
        .filter_map(|recorded| recorded.entry.commit.as_ref())
    {
        for made in &commit.made {
            snapshots.remove(&made.snapshot);
        }
    }
    Ok(snapshots)
}

/// Moves a waiting delivery onto the cleansed main. If the delivery is no longer waiting, removes
/// its branch instead.
fn stage_again_or_discard(changer: &Changer<'_>, id: RequestId) -> Result<()> {
    let _request_lock = changer.site.layout.lock(id.lock_name())?;
    let delivery = changer.ledger.read()?.request(id)?;

    if matches!(delivery.state, State::Pending | State::Approved) {
        changer
            .landing
            .stage_again(&delivery, "rows that its branch had were purged")
    } else {
        changer.landing.discard_staged(id)
    }
}

/// Erases quoted values from the findings of every delivery that was checked after the ledger's
/// position `since`. A rule that reads the table may have given one of the purged values as its
/// result.
fn erase_quotes(
    changer: &Changer<'_>,
    table: &TableName,
    since: u64,
    purge_id: RequestId,
) -> Result<()> {
    changer.ledger.write(|transaction| {
        for recorded in transaction.all_of(&CHECKED, None)? {
            if recorded.position > since
                && let Some(digest) = recorded.entry.event.dossier()
            {
                let dossier: Dossier = transaction.annex(&digest)?;
                let mut parts = dossier.import_parts();
                if recorded.entry.tables().any(|own| own == table)
                    || parts.any(|part| part.tables_read.contains(table))
                {
                    erase_quotes_of(
                        transaction,
                        &dossier,
                        purge_id,
                        Finding::may_quote_the_table,
                    )?;
                }
            }
        }
        Ok(())
    })
}

/// Replaces a dossier's findings with a copy in which those that `is_affected` quote nothing.
pub(crate) fn erase_quotes_of(
    transaction: &mut Transaction<'_>,
    dossier: &Dossier,
    purge_id: RequestId,
    is_affected: fn(&Finding) -> bool,
) -> Result<()> {
    let Some((old_annex, old_findings)) =
        transaction.annex_or_replacement::<Vec<Finding>>(&dossier.findings)?
    else {
        return Ok(());
    };

    let mut findings = old_findings.clone();
    for finding in &mut findings {
        if is_affected(finding) {
            finding.replace_quote(ERASED);
        }
    }
    if findings == old_findings {
        return Ok(());
    }

    let delivery = transaction.request(dossier.request)?;
    let new_annex = transaction.attach(Some(dossier.request), &findings)?;
    let erasure = Erasure {
        by: Some(purge_id),
        replaced: vec![[old_annex, new_annex]],
        ..Erasure::default()
    };
    transaction.append(Entry::about(&delivery, Event::Erased(erasure)))
}
