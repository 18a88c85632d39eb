//! Altering a table's columns, partitioning or labels, so that it matches its feed again.

use icelock_base::{Finding, Result, text};
use icelock_lakehouse::{Evolution, Labels, Table, TableTransaction};
use icelock_ledger::{Action, Approved, ChangeDossier, Commit, Entry, Event, Point};
use icelock_site::TableName;
use icelock_trust::LabelScheme;

use crate::Changer;
use crate::request::{EDITED_AGAIN, Plan, plan_for_table, supersede, warning};

/// Works out how a table differs from its feed. Returns `None` if there is nothing for a reviewer
/// to decide.
pub(crate) fn plan_alteration(changer: &Changer<'_>, table: &Table) -> Result<Option<Plan>> {
    let name = &table.name;
    let feeds = &changer.configuration.feeds;

    // This fails unless the table's feeds agree on one design.
    feeds.design(name)?;
    let (design, wanted_labels) = &feeds.as_configured[name];
    let last_commit = changer.ledger.read()?.last_commit(name)?;
    let evolution = design.evolution(table)?;

    let mut plan = plan_for_table(changer, Action::Alter, name, ChangeDossier::default())?;
    plan.change.points.extend(evolution.points.iter().cloned());
    if let Some(last_commit) = &last_commit {
        add_lowered_labels(
            &mut plan,
            &changer.site.labels,
            last_commit,
            wanted_labels,
            &evolution,
        );
    }
    plan.warnings = warnings(changer, name, &plan.change.points, &evolution);

    if plan.change.points.is_empty() {
        return Ok(None);
    }
    Ok(Some(plan))
}

/// Carries out an approved alteration, or withdraws it if the configuration now calls for something
/// else.
pub(crate) fn alter(
    changer: &Changer<'_>,
    mut transaction: TableTransaction<'_>,
    approved: &Approved,
    change: &ChangeDossier,
) -> Result<()> {
    let request = approved.request();
    let is_as_reviewed = match plan_alteration(changer, &transaction.table) {
        Ok(Some(plan)) => plan.change.points == change.points,
        Ok(None) | Err(_) => false,
    };
    if !is_as_reviewed {
        return supersede(changer, request, EDITED_AGAIN, None);
    }

    let (design, _) = &changer.configuration.feeds.as_configured[&transaction.table.name];
    transaction.commit(|table| {
        let table_change = design.evolution(table)?.into_change();
        Ok(table_change.recorded_as([Entry::about(request, Event::Published)]))
    })
}

/// Adds a point for each label that is lower than in the table's last commit. The plan's own label
/// is raised to cover each classified column that is lowered or dropped, so that only those who are
/// cleared for the column can decide.
fn add_lowered_labels(
    plan: &mut Plan,
    scheme: &LabelScheme,
    last_commit: &Commit,
    wanted: &Labels,
    evolution: &Evolution,
) {
    if !scheme.covers(&wanted.table, &last_commit.label) {
        let point = format!(
            "lower the table's label from {} to {}",
            last_commit.label, wanted.table
        );
        plan.change.points.push(Point::new(point));
    }

    for (stored_name, old_label) in &last_commit.classified {
        let Some((column, _)) = evolution
            .kept
            .iter()
            .find(|(_, stored)| *stored == stored_name)
        else {
            // The column is dropped.
            plan.label = plan.label.join(&scheme.highest([old_label]));
            continue;
        };

        let new_label = wanted
            .columns
            .get(column)
            .cloned()
            .unwrap_or_else(|| scheme.lowest());
        if !scheme.covers(&new_label, old_label) {
            let point =
                format!("lower the classification of {column} from {old_label} to {new_label}");
            plan.change.points.push(Point::new(point));
            plan.label = plan.label.join(&scheme.highest([old_label]));
        }
    }
}

/// Returns the warnings about the queries, values and metric files that the alteration may break or
/// lose.
fn warnings(
    changer: &Changer<'_>,
    name: &TableName,
    points: &[Point],
    evolution: &Evolution,
) -> Vec<Finding> {
    let mut warnings = Vec::new();

    let breaking = text::list(
        points
            .iter()
            .filter(|point| point.breaks)
            .map(|point| &point.text),
    );
    if !breaking.is_empty() {
        warnings.push(warning(format!(
            "queries that read {name} may break: {breaking}"
        )));
    }

    if !evolution.dropped.is_empty() {
        let problem = format!(
            "the values of {} are lost to main, and releases that read them can no longer protect \
             later ones",
            text::list(&evolution.dropped)
        );
        let hint = "to rename a column instead, give the new name `id: OLD_NAME` in the contract";
        warnings.push(warning(problem).hint(hint));
    }

    if !evolution.points.is_empty() {
        let is_fixed_by_pending_edit = match &changer.configuration.wanted {
            Some(wanted) => changer
                .under(wanted)
                .exporter
                .broken_by_change(name)
                .is_empty(),
            None => false,
        };
        let hint = if is_fixed_by_pending_edit {
            "approve its edit too, which waits as a change of policy"
        } else {
            "have it edited first"
        };
        for cause in changer.exporter.broken_by_change(name) {
            warnings.push(warning(format!("a metric file would break: {cause}")).hint(hint));
        }
    }
    warnings
}
