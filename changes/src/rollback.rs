//! Returning main to an earlier snapshot.
//!
//! The deliveries that were published after that snapshot count as retracted, so their sequence
//! numbers are free again.

use std::collections::BTreeSet;

use icelock_base::{Error, ErrorKind, Result, text};
use icelock_lakehouse::{OriginCounter, SnapshotInfo, Table, TableTransaction};
use icelock_ledger::{
    Action, Approved, ChangeDossier, Entry, Event, ImportDossier, Point, Recorded, Request,
    RequestId, Session, State,
};
use icelock_site::TableName;

use crate::Changer;
use crate::request::{Plan, load_table_to_change, plan_for_table, supersede, warning};

/// An id that no snapshot has.
const NO_SNAPSHOT: i64 = -1;

/// Plans a rollback to `target`, which is the name of a hold or the id of a snapshot.
pub(crate) fn plan_rollback(changer: &Changer<'_>, name: &TableName, target: &str) -> Result<Plan> {
    let table = load_table_to_change(changer, name)?;
    let snapshot = table
        .hold(target)
        .or(target.parse().ok())
        .unwrap_or(NO_SNAPSHOT);

    plan_rollback_to_snapshot(changer, &table, snapshot).map_err(|error| {
        error.at(format_args!(
            "cannot return {name} to {}",
            text::clipped(target)
        ))
    })
}

/// Carries out an approved rollback. If it would now undo other deliveries, it goes back to its
/// reviewers. If it is no longer possible, it is withdrawn.
pub(crate) fn roll_back(
    changer: &Changer<'_>,
    mut transaction: TableTransaction<'_>,
    approved: &Approved,
    change: &ChangeDossier,
) -> Result<()> {
    let request = approved.request();
    changer.ledger.read()?.require_tables_at_rest(request)?;

    let snapshot = change.snapshot.unwrap_or(NO_SNAPSHOT);
    let plan = match plan_rollback_to_snapshot(changer, &transaction.table, snapshot) {
        Ok(plan) => plan,
        Err(refusal) if refusal.kind == ErrorKind::Refused => {
            return supersede(changer, request, &refusal.message, None);
        }
        Err(fault) => return Err(fault),
    };
    if plan.change.deliveries != change.deliveries {
        return supersede(
            changer,
            request,
            "main has changed, and with it what this would undo",
            Some(plan),
        );
    }

    let mut entries = Vec::new();
    for id in &change.deliveries {
        let delivery = changer.ledger.read()?.request(*id)?;
        entries.push(Entry::about(&delivery, Event::Retracted { by: request.id }));
    }
    entries.push(Entry::about(request, Event::Listed(plan.change.elsewhere)));
    entries.push(Entry::about(request, Event::Published));

    transaction.commit(|table| Ok(table.roll_back(approved)?.recorded_as(entries.clone())))
}

fn plan_rollback_to_snapshot(changer: &Changer<'_>, table: &Table, snapshot: i64) -> Result<Plan> {
    let name = &table.name;
    let mut session = changer.ledger.read()?;

    // A snapshot that a purge wrote takes the place in history of the one that it replaced.
    let mut equivalents = vec![snapshot];
    for (old, new) in session.snapshot_replacements(name)? {
        if new == snapshot {
            equivalents.push(old);
        }
    }

    let commits = session.commits(name, None, None)?;
    let position = commits
        .iter()
        .position(|recorded| has_made_any(recorded, &equivalents));
    let target = table.history().into_iter().find(|info| info.id == snapshot);
    let (Some(position), Some(target)) = (position, target) else {
        return Err(
            Error::refused("main has had no such snapshot or hold, or it has expired")
                .hint("`icelock table history` lists them"),
        );
    };
    if table.main() == Some(snapshot) {
        return Err(Error::refused("main is there already")
            .hint("choose an earlier snapshot from `icelock table history`"));
    }

    let (kept_commits, later_commits) = commits.split_at(position + 1);
    let undone = deliveries_to_undo(&mut session, name, kept_commits, later_commits)?;
    require_only_published_rows(&mut session, table, snapshot, &commits)?;

    let mut releases = BTreeSet::new();
    for delivery in &undone {
        releases.extend(session.releases_with(delivery)?);
    }
    let mut change = ChangeDossier {
        points: vec![describe_rollback(table, &target)],
        snapshot: Some(snapshot),
        deliveries: undone.iter().map(|request| request.id).collect(),
        ..ChangeDossier::default()
    };
    change.elsewhere.releases.extend(releases);
    change.elsewhere.pending_exports = session.pending_exports_of(&undone)?;

    let mut plan = plan_for_table(changer, Action::Rollback, name, change)?;
    if !undone.is_empty() {
        let deliveries = text::clipped(&text::list(&plan.change.deliveries));
        plan.warnings
            .push(warning(format!("it retracts {deliveries}")));
    }
    Ok(plan)
}

/// Returns whether an entry's commit made any of these snapshots.
fn has_made_any(recorded: &Recorded, snapshots: &[i64]) -> bool {
    let Some(commit) = &recorded.entry.commit else {
        return false;
    };
    commit
        .made
        .iter()
        .any(|made| snapshots.contains(&made.snapshot))
}

/// Returns the deliveries that `later_commits` published, and that are still published. Fails if
/// one of those commits rolled back a delivery of `kept_commits`, because this rollback would bring
/// its effect back.
fn deliveries_to_undo(
    session: &mut Session<'_>,
    table: &TableName,
    kept_commits: &[Recorded],
    later_commits: &[Recorded],
) -> Result<Vec<Request>> {
    let kept = BTreeSet::from_iter(kept_commits.iter().filter_map(published_request));

    let mut undone = Vec::new();
    for id in later_commits.iter().filter_map(published_request) {
        let request = session.request(id)?;
        if request.action() == Some(Action::Rollback) {
            let dossier = session.dossier(&request)?;
            if let Some(rollback) = dossier.change()
                && let Some(delivery) = rollback
                    .deliveries
                    .iter()
                    .find(|delivery| kept.contains(delivery))
            {
                return Err(Error::refused(format!(
                    "it has the effect of {delivery}, which {id} rolled back"
                ))
                .hint("have that delivery sent again"));
            }
        } else if request.action().is_none() && request.state == State::Published {
            if !request.more_tables.is_empty() {
                if !session
                    .dossier(&request.for_table(table))?
                    .import()
                    .is_some_and(ImportDossier::has_files)
                {
                    continue;
                }
                return Err(Error::refused(format!(
                    "it would undo {id} in only one of its tables"
                ))
                .hint(format!(
                    "have {id} retracted from all of them first, with `icelock retract {id}`"
                )));
            }
            undone.push(request);
        }
    }
    Ok(undone)
}

/// Returns the request that an entry publishes. A delivery that was staged again has a commit for
/// that too, but its effect begins only where it is published.
fn published_request(recorded: &Recorded) -> Option<RequestId> {
    if matches!(recorded.entry.event, Event::Published) {
        recorded.entry.request
    } else {
        None
    }
}

/// Fails if the snapshot holds rows of a delivery that has been retracted or purged.
fn require_only_published_rows(
    session: &mut Session<'_>,
    table: &Table,
    snapshot: i64,
    commits: &[Recorded],
) -> Result<()> {
    // Rows whose origin is not one of our ids came from another site in a whole table, which is the
    // first delivery.
    let first_delivery = commits.first().and_then(|recorded| recorded.entry.request);

    for origin in OriginCounter::default()
        .count_rows(table, Some(snapshot))?
        .into_keys()
    {
        let Some(id) = origin.parse::<RequestId>().ok().or(first_delivery) else {
            continue;
        };
        let delivery = session.request(id)?;
        if delivery.state != State::Published {
            return Err(Error::refused(format!(
                "it holds rows of {}, which is {}",
                delivery.id, delivery.state
            ))
            .hint("choose a snapshot without them, or have them sent again"));
        }
    }
    Ok(())
}

fn describe_rollback(table: &Table, target: &SnapshotInfo) -> Point {
    let rows_then = target.total_rows.unwrap_or(0);
    let rows_now = table
        .main_info()
        .and_then(|main| main.total_rows)
        .unwrap_or(0);
    Point::new(format!(
        "return main of {} to snapshot {} of {}: {}, not {}",
        table.name,
        target.id,
        text::time(target.time),
        text::counted(rows_then, "row"),
        text::thousands(rows_now)
    ))
}
