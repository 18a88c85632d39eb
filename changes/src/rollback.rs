//! Returning main to an earlier snapshot, and lifting a hold before its time.

use std::collections::BTreeSet;

use icelock_base::{Error, ErrorKind, Result, text};
use icelock_lakehouse::{Census, Table, TableTransaction};
use icelock_ledger::{Action, Approved, ChangeDossier, Entry, Event, Point, Recorded, RequestId, State};
use icelock_site::TableName;

use crate::Changer;
use crate::request::{Plan, plan_for, supersede, table_to_change, warning};

pub(crate) fn plan_rollback(changer: &Changer<'_>, name: &TableName, to: &str) -> Result<Plan> {
    let table = table_to_change(changer, name)?;
    let id = table.hold(to).or(to.parse().ok());
    plan_return(changer, &table, id.unwrap_or(-1))
        .map_err(|error| error.at(format_args!("cannot return {name} to {}", text::clipped(to))))
}

pub(crate) fn roll_back(
    changer: &Changer<'_>,
    mut turn: TableTransaction<'_>,
    approved: &Approved,
    change: &ChangeDossier,
) -> Result<()> {
    changer.ledger.read()?.require_no_purge_or_repair(&turn.table.name)?;
    let (request, to) = (approved.request(), change.snapshot.unwrap_or(-1));
    let plan = match plan_return(changer, &turn.table, to) {
        Ok(plan) if plan.change.deliveries == change.deliveries => plan,
        Ok(plan) => {
            return supersede(changer, request, "main has changed, and with it what this would undo", Some(plan));
        }
        Err(refusal) if refusal.kind == ErrorKind::Refused => {
            return supersede(changer, request, &refusal.message, None);
        }
        Err(fault) => return Err(fault),
    };
    let undone = change
        .deliveries
        .iter()
        .map(|id| Ok(Entry::about(&changer.ledger.read()?.request(*id)?, Event::Retracted { by: request.id })));
    let own = [Event::Listed(plan.change.elsewhere), Event::Published].map(|event| Ok(Entry::about(request, event)));
    let entries = undone.chain(own).collect::<Result<Vec<_>>>()?;
    turn.commit(|table| Ok(table.roll_back(approved)?.recorded_as(entries.clone())))
}

/// What was published since counts as retracted, so its sequence numbers are free again.
fn plan_return(changer: &Changer<'_>, table: &Table, to: i64) -> Result<Plan> {
    let (name, mut session) = (&table.name, changer.ledger.read()?);
    // One that a purge wrote stands where the one that it replaced stood.
    let originals = Vec::from_iter(
        session.replaced(name)?.into_iter().filter(|(_, now)| *now == to).map(|(old, _)| old).chain([to]),
    );
    let commits = session.commits(name, None, None)?;
    let mut later = commits.iter().skip_while(|recorded| {
        recorded.entry.commit.iter().flat_map(|commit| &commit.made).all(|made| !originals.contains(&made.snapshot))
    });
    let target = table.history().into_iter().find(|snapshot| snapshot.id == to).filter(|_| later.next().is_some());
    let target = target.ok_or_else(|| {
        Error::refused("main has had no such snapshot or hold, or it has expired")
            .hint("`icelock table history` lists them")
    })?;
    if table.main() == Some(to) {
        return Err(
            Error::refused("main is there already").hint("choose an earlier snapshot from `icelock table history`")
        );
    }
    let later = Vec::from_iter(later);
    // A delivery that was staged again has a commit too, but its effect begins where it is published.
    let published =
        |recorded: &Recorded| recorded.entry.request.filter(|_| matches!(recorded.entry.event, Event::Published));
    let earlier = BTreeSet::from_iter(commits[..commits.len() - later.len()].iter().filter_map(published));
    let mut undone = Vec::new();
    for id in later.into_iter().filter_map(published) {
        let request = session.request(id)?;
        if request.action() == Some(Action::Rollback) {
            let dossier = session.dossier(&request)?;
            let mut rolled_back = dossier.change().into_iter().flat_map(|change| &change.deliveries);
            if let Some(gone) = rolled_back.find(|id| earlier.contains(id)) {
                return Err(Error::refused(format!("it has the effect of {gone}, which {id} rolled back"))
                    .hint("have that delivery sent again"));
            }
        } else if request.action().is_none() && request.state == State::Published {
            undone.push(request);
        }
    }
    let first = commits.first().and_then(|recorded| recorded.entry.request);
    for origin in Census::default().of(table, Some(to))?.into_keys() {
        let id = origin.parse::<RequestId>().ok().or(first);
        if let Some(gone) =
            id.map(|id| session.request(id)).transpose()?.filter(|request| request.state != State::Published)
        {
            return Err(Error::refused(format!("it holds rows of {}, which is {}", gone.id, gone.state))
                .hint("choose a snapshot without them, or have them sent again"));
        }
    }
    let mut releases = BTreeSet::new();
    for delivery in &undone {
        releases.extend(session.releases_with(delivery)?);
    }
    let [then, now] = [Some(&target), table.main_info().as_ref()]
        .map(|snapshot| snapshot.and_then(|snapshot| snapshot.total_rows).unwrap_or(0));
    let point = format!(
        "return main of {name} to snapshot {to} of {}: {}, not {}",
        text::time(target.time),
        text::counted(then, "row"),
        text::thousands(now)
    );
    let mut change = ChangeDossier {
        points: vec![Point::new(point)],
        snapshot: Some(to),
        deliveries: undone.iter().map(|request| request.id).collect(),
        ..ChangeDossier::default()
    };
    change.elsewhere.releases.extend(releases);
    change.elsewhere.pending_exports = session.pending_exports_of(&undone)?;
    let warnings = Vec::from_iter(
        (!undone.is_empty())
            .then(|| warning(format!("it retracts {}", text::clipped(&text::list(&change.deliveries))))),
    );
    Ok(Plan { warnings, ..plan_for(changer, Action::Rollback, name, change)? })
}

pub(crate) fn plan_lifting(changer: &Changer<'_>, name: &TableName, hold: &str) -> Result<Plan> {
    let holds = table_to_change(changer, name)?.holds();
    let found = holds.get(hold).ok_or_else(|| {
        Error::refused(format!("{name} has no hold {:?}", text::clipped(hold)))
            .hint(text::suggest(hold, holds.keys().map(String::as_str)))
    })?;
    let until = found.until.map_or("for good".to_owned(), |until| format!("until {}", text::time(until)));
    let point =
        Point::breaking(format!("lift the hold {hold}, which keeps snapshot {} of {name} {until}", found.snapshot));
    let change = ChangeDossier {
        points: vec![point],
        snapshot: Some(found.snapshot),
        hold: Some(hold.to_owned()),
        ..ChangeDossier::default()
    };
    let warnings = vec![warning("maintenance may then delete that snapshot, and the rows that only it has")];
    Ok(Plan { warnings, ..plan_for(changer, Action::LiftHold, name, change)? })
}

pub(crate) fn lift_hold(
    changer: &Changer<'_>,
    mut turn: TableTransaction<'_>,
    approved: &Approved,
    change: &ChangeDossier,
) -> Result<()> {
    let (request, hold) = (approved.request(), change.hold.clone().unwrap_or_default());
    match plan_lifting(changer, &turn.table.name, &hold) {
        Ok(plan) if plan.change.points == change.points => turn.commit(|table| {
            Ok(table.lift_holds(std::slice::from_ref(&hold)).recorded_as([Entry::about(request, Event::Published)]))
        }),
        Err(fault) if fault.kind != ErrorKind::Refused => Err(fault),
        other => supersede(changer, request, "the hold has changed, or has ended", other.ok()),
    }
}
