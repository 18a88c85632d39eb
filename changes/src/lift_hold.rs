//! Lifting a hold before its time is up.

use icelock_base::{Error, ErrorKind, Result, text};
use icelock_lakehouse::TableTransaction;
use icelock_ledger::{Action, Approved, ChangeDossier, Entry, Event, Point};
use icelock_site::TableName;

use crate::Changer;
use crate::request::{Plan, load_table_to_change, plan_for_table, supersede, warning};

/// Plans the lifting of a hold. Fails if the table has no hold of that name.
pub(crate) fn plan_lift_hold(
    changer: &Changer<'_>,
    name: &TableName,
    hold_name: &str,
) -> Result<Plan> {
    let holds = load_table_to_change(changer, name)?.holds();
    let Some(hold) = holds.get(hold_name) else {
        return Err(
            Error::refused(format!("{name} has no hold {:?}", text::clipped(hold_name)))
                .hint(text::suggest(hold_name, holds.keys().map(String::as_str))),
        );
    };

    let until = match hold.until {
        Some(until) => format!("until {}", text::time(until)),
        None => "for good".to_owned(),
    };
    let point = format!(
        "lift the hold {hold_name}, which keeps snapshot {} of {name} {until}",
        hold.snapshot
    );
    let change = ChangeDossier {
        points: vec![Point::breaking(point)],
        snapshot: Some(hold.snapshot),
        hold: Some(hold_name.to_owned()),
        ..ChangeDossier::default()
    };

    let mut plan = plan_for_table(changer, Action::LiftHold, name, change)?;
    plan.warnings.push(warning(
        "maintenance may then delete that snapshot, and the rows that only it has",
    ));
    Ok(plan)
}

/// Lifts a hold as approved. If the hold has changed since, the request goes back to its reviewers.
/// If the hold has ended, the request is withdrawn.
pub(crate) fn lift_hold(
    changer: &Changer<'_>,
    mut transaction: TableTransaction<'_>,
    approved: &Approved,
    change: &ChangeDossier,
) -> Result<()> {
    const HOLD_CHANGED: &str = "the hold has changed, or has ended";

    let request = approved.request();
    let hold_name = change.hold.clone().unwrap_or_default();
    let plan = match plan_lift_hold(changer, &transaction.table.name, &hold_name) {
        Ok(plan) => plan,
        Err(refusal) if refusal.kind == ErrorKind::Refused => {
            return supersede(changer, request, HOLD_CHANGED, None);
        }
        Err(fault) => return Err(fault),
    };
    if plan.change.points != change.points {
        return supersede(changer, request, HOLD_CHANGED, Some(plan));
    }

    transaction.commit(|table| {
        let table_change = table.lift_holds(std::slice::from_ref(&hold_name));
        Ok(table_change.recorded_as([Entry::about(request, Event::Published)]))
    })
}
