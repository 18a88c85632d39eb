//! Taking a published delivery's rows off main.

use icelock_base::{Error, Finding, Result, text};
use icelock_lakehouse::{DeliveryRemover, TableTransaction};
use icelock_ledger::{
    Action, Approved, ChangeDossier, Elsewhere, Entry, Event, Point, Request, State, new_folder,
};

use crate::Changer;
use crate::origin::{Overlap, find_elsewhere, origin_matcher};
use crate::request::{Plan, plan_for_deliveries, supersede, warning};

/// Works out which rows a retraction would remove. Fails unless the delivery is published.
pub(crate) fn plan_retraction(changer: &Changer<'_>, delivery: &Request) -> Result<Plan> {
    let id = delivery.id;
    let (State::Published, Some(name)) = (delivery.state, &delivery.table) else {
        return Err(Error::refused(format!(
            "{id} is {}, and only a published delivery can be retracted",
            delivery.state
        ))
        .hint("a pending one can be rejected, and any can be purged"));
    };

    let deliveries = std::slice::from_ref(delivery);
    let table = changer.lakehouse.load(name)?;
    let matches_origin = origin_matcher(changer, deliveries)?;
    let scratch = changer.site.layout.scratch();
    let mut sieve = DeliveryRemover::new(&matches_origin, "", &scratch);
    let rows = sieve.count_unwanted(&table, table.main())?;
    let elsewhere = find_elsewhere(changer, deliveries, &table, &mut sieve, Overlap::Repeated)?;
    let warnings = warnings(changer, delivery, &elsewhere)?;

    let point = format!(
        "remove the {} of {id} from main of {name}",
        text::counted(rows, "row")
    );
    let change = ChangeDossier {
        points: vec![Point::new(point)],
        deliveries: vec![id],
        rows: Some(rows),
        snapshot: delivery.snapshot,
        elsewhere,
        ..ChangeDossier::default()
    };
    Ok(Plan {
        warnings,
        ..plan_for_deliveries(changer, Action::Retract, deliveries, change)
    })
}

/// Carries out an approved retraction. If it would now remove other rows, it goes back to its
/// reviewers.
pub(crate) fn retract(
    changer: &Changer<'_>,
    mut transaction: TableTransaction<'_>,
    approved: &Approved,
    change: &ChangeDossier,
) -> Result<()> {
    let request = approved.request();
    changer
        .ledger
        .read()?
        .require_no_purge_or_repair(&transaction.table.name)?;

    let Some(delivery) = delivery_if_published(changer, change)? else {
        return supersede(
            changer,
            request,
            "its delivery is no longer published",
            None,
        );
    };
    let plan = plan_retraction(changer, &delivery)?;
    if plan.change.rows != change.rows || plan.change.elsewhere.also_in != change.elsewhere.also_in
    {
        return supersede(
            changer,
            request,
            "main has changed, and with it what this would remove",
            Some(plan),
        );
    }

    // The rows are looked for now, because compaction may have moved them since the retraction was
    // asked for.
    let matches_origin = origin_matcher(changer, std::slice::from_ref(&delivery))?;
    let folder = new_folder(request.id);
    let scratch = changer.site.layout.scratch();
    let edit = DeliveryRemover::new(&matches_origin, &folder, &scratch)
        .prepare_edit(&transaction.table, transaction.table.main())?;

    let entries = [
        Entry::about(&delivery, Event::Retracted { by: request.id }),
        Entry::about(request, Event::Listed(plan.change.elsewhere)),
        Entry::about(request, Event::Published),
    ];
    transaction.commit(|table| {
        Ok(table
            .advance(approved, &folder, &edit, &[])?
            .recorded_as(entries.clone()))
    })
}

/// Returns the delivery that a retraction names, unless it is no longer published.
fn delivery_if_published(changer: &Changer<'_>, change: &ChangeDossier) -> Result<Option<Request>> {
    let Some(id) = change.deliveries.first() else {
        return Ok(None);
    };
    let delivery = changer.ledger.read()?.request(*id)?;
    if delivery.state != State::Published {
        return Ok(None);
    }
    Ok(Some(delivery))
}

/// Returns the warnings about the rows of other deliveries that stay lost, or that go too.
fn warnings(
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
