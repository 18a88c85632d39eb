//! Changes that follow from an edit of the configuration: to a table's columns, partitioning or labels, and to policy.

use std::collections::BTreeMap;

use icelock_base::{Error, Result, text};
use icelock_lakehouse::{Design, Labels, Table, TableChange, TableTransaction};
use icelock_ledger::{Action, Approved, ChangeDossier, Entry, Event, Point, State};
use icelock_site::{Site, TableName};

use crate::policy::diff_versions;
use crate::request::{Plan, open_change, plan_for, supersede, warning};
use crate::{Changer, policy};

const EDITED_AGAIN: &str = "the configuration was edited again";

/// Opens the changes that the configuration calls for, and ends those that it no longer does.
/// One table's fault does not hold up the others. The caller holds [`LockName::Proposals`](icelock_site::LockName).
pub fn follow_configuration(changer: &Changer<'_>) -> Result<()> {
    let tables = Vec::from_iter(changer.configuration.feeds.designs.keys().map(|name| follow_feed(changer, name)));
    keep_proposed(changer, Action::Policy, None, plan_policy(changer))?;
    tables.into_iter().collect()
}

fn follow_feed(changer: &Changer<'_>, name: &TableName) -> Result<()> {
    let design = changer.configuration.feeds.design(name)?;
    let Some(mut table) = changer.lakehouse.find(name)?.filter(|table| !table.is_unused()) else {
        return keep_proposed(changer, Action::Alter, Some(name), None);
    };

    if description_step(changer, design, &table).is_some() {
        let mut turn = changer.lakehouse.begin_existing(name, changer.ledger, changer.monitor)?;
        // A label that another process has just lowered must not be put back by this one.
        if !changer.configuration.is_overtaken(changer.ledger)?
            && description_step(changer, design, &turn.table).is_some()
        {
            turn.commit(|table| {
                Ok(description_step(changer, design, table)
                    .unwrap_or_default()
                    .recorded_as([Entry::new(Event::Described)]))
            })?;
        }
        table = turn.table;
    }
    let plan = plan_alteration(changer, &table);
    keep_proposed(changer, Action::Alter, Some(name), plan.as_ref().ok().and_then(Clone::clone)).and(plan.map(drop))
}

/// What needs no review: descriptions and properties or, while the columns differ, at least the labels that are raised.
fn description_step(changer: &Changer<'_>, design: &Design, table: &Table) -> Option<TableChange> {
    let kept = match design.evolution(table) {
        Ok(evolution) if evolution.points.is_empty() => return (!evolution.is_empty()).then(|| evolution.step()),
        other => other.map(|evolution| evolution.kept).unwrap_or_default(),
    };
    let mut labels =
        Labels { table: changer.site.feeds_of(&table.name).next()?.label.clone(), columns: BTreeMap::new() };
    for (column, label) in changer.configuration.feeds.classified.get(&table.name)? {
        for name in kept.get(column).into_iter().chain([column]) {
            labels
                .columns
                .entry(name.clone())
                .and_modify(|highest| *highest = highest.join(label))
                .or_insert(label.clone());
        }
    }
    table.labelled(&labels)
}

/// What was rejected is not asked for again by itself.
fn keep_proposed(changer: &Changer<'_>, action: Action, table: Option<&TableName>, plan: Option<Plan>) -> Result<()> {
    let last = changer.ledger.read()?.changes(action, table)?.pop();
    let asked = last.as_ref().map(|last| changer.ledger.read()?.dossier(last)).transpose()?;
    let asks = |change: &ChangeDossier| {
        (Vec::from_iter(change.points.iter().map(|point| point.text.clone())), change.configuration_wanted)
    };
    let is_same =
        asked.as_ref().and_then(|dossier| dossier.change()).map(asks) == plan.as_ref().map(|plan| asks(&plan.change));
    match last {
        Some(last)
            if last.state == State::Approved || (is_same && matches!(last.state, State::Pending | State::Rejected)) =>
        {
            return Ok(());
        }
        Some(last) if last.state == State::Pending => {
            let Some(_ours) = changer.site.layout.try_lock(last.id.lock_name())? else { return Ok(()) };
            supersede(changer, &last, EDITED_AGAIN, None)?;
        }
        _ => {}
    }
    let is_overtaken = changer.configuration.is_overtaken(changer.ledger)?;
    plan.filter(|_| !is_overtaken).map_or(Ok(()), |plan| open_change(changer, plan, None).map(drop))
}

/// `None` if there is nothing for a reviewer to decide.
pub(crate) fn plan_alteration(changer: &Changer<'_>, table: &Table) -> Result<Option<Plan>> {
    let (name, feeds, scheme) = (&table.name, &changer.configuration.feeds, &changer.site.labels);
    feeds.design(name)?;
    let ((design, wanted), last) = (&feeds.wanted[name], changer.ledger.read()?.last_commit(name)?);
    let (evolution, mut plan) =
        (design.evolution(table)?, plan_for(changer, Action::Alter, name, ChangeDossier::default())?);
    let points = &mut plan.change.points;
    points.extend(evolution.points.iter().cloned());
    if let Some(last) = last {
        points.extend(
            (!scheme.covers(&wanted.table, &last.label))
                .then(|| Point::new(format!("lower the table's label from {} to {}", last.label, wanted.table))),
        );
        for (column, was) in &last.classified {
            let Some((column, _)) = evolution.kept.iter().find(|(_, stored)| *stored == column) else {
                plan.label = plan.label.join(&scheme.highest([was]));
                continue;
            };
            let now = wanted.columns.get(column).cloned().unwrap_or_else(|| scheme.lowest());
            if !scheme.covers(&now, was) {
                points.push(Point::new(format!("lower the classification of {column} from {was} to {now}")));
                plan.label = plan.label.join(&scheme.highest([was]));
            }
        }
    }
    let breaking = text::list(plan.change.points.iter().filter(|point| point.breaks).map(|point| &point.text));
    plan.warnings
        .extend((!breaking.is_empty()).then(|| warning(format!("queries that read {name} may break: {breaking}"))));
    if !evolution.dropped.is_empty() {
        let dropped = warning(format!(
            "the values of {} are lost to main, and releases that read them can no longer protect later ones",
            text::list(&evolution.dropped)
        ));
        plan.warnings
            .push(dropped.hint("to rename a column instead, give the new name `id: OLD_NAME` in the contract"));
    }
    if !evolution.points.is_empty() {
        let wanted = changer.configuration.wanted.as_ref();
        let is_mended = wanted.is_some_and(|wanted| changer.under(wanted).exporter.broken_by_change(name).is_empty());
        let hint =
            if is_mended { "approve its edit too, which waits as a change of policy" } else { "have it edited first" };
        for cause in changer.exporter.broken_by_change(name) {
            plan.warnings.push(warning(format!("a metric file would break: {cause}")).hint(hint));
        }
    }
    Ok(Some(plan).filter(|plan| !plan.change.points.is_empty()))
}

pub(crate) fn alter(
    changer: &Changer<'_>,
    mut turn: TableTransaction<'_>,
    approved: &Approved,
    change: &ChangeDossier,
) -> Result<()> {
    if !plan_alteration(changer, &turn.table)
        .is_ok_and(|plan| plan.is_some_and(|plan| plan.change.points == change.points))
    {
        return supersede(changer, approved.request(), EDITED_AGAIN, None);
    }
    let (design, _) = &changer.configuration.feeds.wanted[&turn.table.name];
    turn.commit(|table| {
        Ok(design.evolution(table)?.step().recorded_as([Entry::about(approved.request(), Event::Published)]))
    })
}

fn plan_policy(changer: &Changer<'_>) -> Option<Plan> {
    let awaiting = changer.configuration.awaiting.as_ref()?;
    let (diff, file_labels) = diff_versions(changer, &awaiting.approved, &changer.configuration.wanted.as_ref()?.site);
    let change = ChangeDossier {
        points: awaiting.widenings.clone(),
        diff,
        file_labels,
        configuration_wanted: Some(changer.site.written_digest()),
        ..ChangeDossier::default()
    };
    Some(Plan {
        action: Action::Policy,
        table: None,
        feed: None,
        label: changer.site.labels.lowest(),
        change,
        warnings: Vec::new(),
    })
}

pub(crate) fn put_in_force(changer: &Changer<'_>, approved: &Approved, change: &ChangeDossier) -> Result<()> {
    let written = Site::load(&changer.site.layout)?;
    if Some(written.digest) != change.configuration_wanted {
        return supersede(changer, approved.request(), EDITED_AGAIN, None);
    }
    let written = policy::approved(written, &mut changer.ledger.read()?)?;
    let configured = Entry::configured(&written, changer.vault)?;
    changer.ledger.write(|transaction| {
        if transaction.configuration_in_force()? != Some(changer.site.digest) {
            return Err(
                Error::fault("the configuration changed while this was under way").hint("run the command again")
            );
        }
        transaction.append(Entry::about(approved.request(), Event::Published))?;
        transaction.append(configured)
    })
}
