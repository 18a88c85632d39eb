//! Keeping the tables and the open changes in step with the configuration's files.
//!
//! What needs no review is applied here. For the rest, this opens a change that [alters a
//! table](crate::alter) or [puts a policy in force](crate::policy).

use std::collections::{BTreeMap, HashMap};

use icelock_base::{Digest, Result};
use icelock_lakehouse::{Design, Labels, Table, TableChange};
use icelock_ledger::{Action, ChangeDossier, Entry, Event, State};
use icelock_site::TableName;

use crate::Changer;
use crate::alter::plan_alteration;
use crate::policy::plan_policy;
use crate::request::{EDITED_AGAIN, Plan, open_change, supersede};

/// Opens the changes that the configuration calls for, and withdraws those that it no longer calls
/// for. The caller holds [`LockName::Proposals`](icelock_site::LockName).
pub fn follow_configuration(changer: &Changer<'_>) -> Result<()> {
    // A fault in one table must not hold up the others, so the first one is returned only at the
    // end.
    let mut outcomes = Vec::new();
    for (name, _) in changer.configuration.feeds.designs.iter() {
        outcomes.push(follow_table(changer, name));
    }

    update_proposal(changer, Action::Policy, None, plan_policy(changer))?;
    outcomes.into_iter().collect()
}

/// Applies to a table what needs no review, and proposes an alteration for the rest.
fn follow_table(changer: &Changer<'_>, name: &TableName) -> Result<()> {
    let design = changer.configuration.feeds.design(name)?;
    let Some(mut table) = changer
        .lakehouse
        .find(name)?
        .filter(|table| !table.is_unused())
    else {
        return update_proposal(changer, Action::Alter, Some(name), None);
    };

    if unreviewed_change(changer, design, &table).is_some() {
        table = commit_unreviewed_change(changer, design, name)?;
    }

    match plan_alteration(changer, &table) {
        Ok(plan) => update_proposal(changer, Action::Alter, Some(name), plan),
        Err(error) => {
            update_proposal(changer, Action::Alter, Some(name), None)?;
            Err(error)
        }
    }
}

/// Locks the table and commits its [`unreviewed_change`], if it still has one. Returns the table as
/// it then is.
fn commit_unreviewed_change(
    changer: &Changer<'_>,
    design: &Design,
    name: &TableName,
) -> Result<Table> {
    let mut transaction =
        changer
            .lakehouse
            .begin_existing(name, changer.ledger, changer.monitor)?;

    // This process must not put back a label that another process has just lowered.
    let is_outdated = changer.configuration.predates_a_change(changer.ledger)?;
    if !is_outdated && unreviewed_change(changer, design, &transaction.table).is_some() {
        transaction.commit(|table| {
            let table_change = unreviewed_change(changer, design, table).unwrap_or_default();
            Ok(table_change.recorded_as([Entry::new(Event::Described)]))
        })?;
    }
    Ok(transaction.table)
}

/// Returns the update of a table that needs no review, if there is one. It sets the descriptions
/// and the properties. While the table's columns differ from the contract's, it sets only the
/// labels that were raised.
fn unreviewed_change(changer: &Changer<'_>, design: &Design, table: &Table) -> Option<TableChange> {
    let stored_names = match design.evolution(table) {
        Ok(evolution) if evolution.points.is_empty() => {
            return if evolution.is_empty() {
                None
            } else {
                Some(evolution.into_change())
            };
        }
        Ok(evolution) => evolution.kept,
        Err(_) => HashMap::new(),
    };

    let feed = changer.site.feeds_of(&table.name).next()?;
    let classified = changer.configuration.feeds.classified.get(&table.name)?;
    let mut labels = Labels {
        table: feed.label.clone(),
        columns: BTreeMap::new(),
    };
    for (column, label) in classified {
        let mut raise = |name: &String| {
            labels
                .columns
                .entry(name.clone())
                .and_modify(|highest| *highest = highest.join(label))
                .or_insert(label.clone());
        };

        // The table may still have the column under the name that it had before a rename.
        if let Some(stored_name) = stored_names.get(column) {
            raise(stored_name);
        }
        raise(column);
    }
    table.relabel(&labels)
}

/// Makes `plan` the open change for this action and table, and withdraws a pending change that asks
/// for anything else. A plan that the reviewers have rejected is not proposed again automatically.
fn update_proposal(
    changer: &Changer<'_>,
    action: Action,
    table: Option<&TableName>,
    plan: Option<Plan>,
) -> Result<()> {
    let last = changer.ledger.read()?.changes(action, table)?.pop();
    if let Some(last) = last {
        let dossier = changer.ledger.read()?.dossier(&last)?;
        let is_same =
            dossier.change().map(summarise) == plan.as_ref().map(|plan| summarise(&plan.change));
        let is_proposed_already = is_same && matches!(last.state, State::Pending | State::Rejected);
        if last.state == State::Approved || is_proposed_already {
            return Ok(());
        }

        if last.state == State::Pending {
            let Some(_request_lock) = changer.site.layout.try_lock(last.id.lock_name())? else {
                return Ok(());
            };
            supersede(changer, &last, EDITED_AGAIN, None)?;
        }
    }

    let is_outdated = changer.configuration.predates_a_change(changer.ledger)?;
    if !is_outdated && let Some(plan) = plan {
        open_change(changer, plan, None)?;
    }
    Ok(())
}

/// Returns what tells one proposal from another: the text of its points, and the configuration that
/// it asks for.
fn summarise(change: &ChangeDossier) -> (Vec<String>, Option<Digest>) {
    let points = change
        .points
        .iter()
        .map(|point| point.text.clone())
        .collect();
    (points, change.configuration_wanted)
}
