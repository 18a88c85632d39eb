//! Taking a published delivery's rows off main.

use std::collections::BTreeMap;

use icelock_base::{Error, Finding, Result, text};
use icelock_lakehouse::{RowRemover, TableTransaction};
use icelock_ledger::{
    Action, ChangeDossier, Elsewhere, Entry, Event, Point, Request, State, new_folder,
};

use crate::Changer;
use crate::origin::{Overlap, find_elsewhere, merge_elsewhere, origin_matcher};
use crate::request::{Plan, confirm_under_lock, plan_for_deliveries, supersede, warning};

/// Works out which rows a retraction would remove. Fails unless the delivery is published.
pub(crate) fn plan_retraction(changer: &Changer<'_>, delivery: &Request) -> Result<Plan> {
    let id = delivery.id;
    if delivery.state != State::Published {
        return Err(Error::refused(format!(
            "{id} is {}, and only a published delivery can be retracted",
            delivery.state
        ))
        .hint("a pending one can be rejected, and any can be purged"));
    };

    let deliveries = std::slice::from_ref(delivery);
    let matches_origin = origin_matcher(changer, deliveries)?;
    let scratch = changer.site.layout.scratch();
    let mut change = ChangeDossier {
        deliveries: vec![id],
        snapshot: delivery.snapshot,
        ..ChangeDossier::default()
    };
    let mut warnings = Vec::new();
    for (name, part) in delivery.tables().zip(delivery.parts()) {
        let table = changer.lakehouse.load(name)?;
        let mut sieve = RowRemover::of_origins(&matches_origin, "", &scratch);
        let rows = sieve.count_unwanted(&table, table.main())?;
        let elsewhere = find_elsewhere(
            changer,
            std::slice::from_ref(&part),
            &table,
            &mut sieve,
            Overlap::Repeated,
        )?;
        for mut warning in warnings_on_others(changer, &part, &elsewhere)? {
            if !delivery.more_tables.is_empty() {
                warning.table = Some(name.to_string());
            }
            warnings.push(warning);
        }
        change.points.push(Point::new(format!(
            "remove the {} of {id} from main of {name}",
            text::counted(rows, "row")
        )));
        *change.rows.get_or_insert(0) += rows;
        merge_elsewhere(&mut change.elsewhere, elsewhere);
    }
    Ok(Plan {
        warnings,
        ..plan_for_deliveries(changer, Action::Retract, deliveries, change)
    })
}

/// Carries out an approved retraction. If it would now remove other rows, it goes back to its
/// reviewers.
pub(crate) fn retract(
    changer: &Changer<'_>,
    request: &Request,
    change: &ChangeDossier,
) -> Result<()> {
    let mut transactions =
        changer
            .lakehouse
            .begin_all(request.tables(), changer.ledger, changer.monitor)?;
    let Some(approved) = confirm_under_lock(changer, request.id)? else {
        return Ok(());
    };
    let request = approved.request();
    let mut session = changer.ledger.read()?;
    session.require_tables_at_rest(request)?;
    let id = change
        .deliveries
        .first()
        .ok_or_else(|| Error::fault(format!("{} names no delivery", request.id)))?;
    let delivery = session.request(*id)?;
    drop(session);

    // A retraction that has left some of its tables is finished, whatever has changed.
    let mut elsewhere = change.elsewhere.clone();
    if !request.is_partly_published() {
        if delivery.state != State::Published {
            return supersede(
                changer,
                request,
                "its delivery is no longer published",
                None,
            );
        }
        let plan = plan_retraction(changer, &delivery)?;
        if plan.change.points != change.points
            || plan.change.elsewhere.also_in != change.elsewhere.also_in
        {
            return supersede(
                changer,
                request,
                "main has changed, and with it what this would remove",
                Some(plan),
            );
        }
        elsewhere = plan.change.elsewhere;
    }
    transactions.retain(|transaction| {
        request
            .for_table(&transaction.table.name)
            .snapshot
            .is_none()
    });

    // The rows are looked for now, because compaction may have moved them since the retraction was
    // asked for.
    let matches_origin = origin_matcher(changer, std::slice::from_ref(&delivery))?;
    let folder = new_folder(request.id);
    let scratch = changer.site.layout.scratch();
    let mut edits = BTreeMap::new();
    for TableTransaction { table, .. } in &transactions {
        let edit = RowRemover::of_origins(&matches_origin, &folder, &scratch)
            .prepare_edit(table, table.main())?;
        edits.insert(table.name.clone(), edit);
    }

    changer
        .lakehouse
        .commit_together(&mut transactions, |table| {
            let mut entries = Vec::new();
            if request.table.as_ref() == Some(&table.name) {
                entries.push(Entry::about(&delivery, Event::Retracted { by: request.id }));
                entries.push(Entry::about(request, Event::Listed(elsewhere.clone())));
            }
            entries.push(Entry::about_table(request, &table.name, Event::Published));
            Ok(table
                .advance(&approved, &folder, &edits[&table.name], &[])?
                .recorded_as(entries))
        })
}

/// Returns the warnings about the rows of other deliveries that stay lost, or that go too.
fn warnings_on_others(
    changer: &Changer<'_>,
    delivery: &Request,
    elsewhere: &Elsewhere,
) -> Result<Vec<Finding>> {
    let id = delivery.id;
    let mut warnings = Vec::new();

    let dossier = changer.ledger.read()?.dossier(delivery)?;
    if let Some(effect) = dossier.import().and_then(|import| import.effect.as_ref())
        && effect.changed + effect.removed > 0
    {
        let rows = text::counted(effect.changed + effect.removed, "row");
        let origins = text::clipped(&text::list(effect.overwrites.keys()));
        let problem = format!(
            "{rows} of {origins} will not come back: {id} changed {} of them, and removed {}",
            effect.changed, effect.removed
        );
        let hint = "have them sent again, or use `icelock table rollback` to return to the \
             snapshot before it";
        warnings.push(warning(problem).hint(hint));
    }

    if !elsewhere.also_in.is_empty() {
        let others = text::clipped(&text::list(&elsewhere.also_in));
        let problem = format!(
            "rows that {others} sent again unchanged go too, since they are still those of {id}"
        );
        warnings.push(warning(problem));
    }
    Ok(warnings)
}
