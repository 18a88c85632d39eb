//! Taking a published delivery's rows off main.

use std::collections::BTreeSet;

use icelock_base::{Error, Result, text};
use icelock_contracts::DELIVERY_COLUMN;
use icelock_lakehouse::{Sieve, Table, TableTransaction};
use icelock_ledger::{
    Action, Approved, ChangeDossier, Elsewhere, Entry, Event, Kind, Point, Request, RequestFilter, State, new_folder,
};

use crate::Changer;
use crate::request::{Plan, supersede, warning};

pub(crate) fn plan_retraction(changer: &Changer<'_>, delivery: &Request) -> Result<Plan> {
    let (id, State::Published, Some(name)) = (delivery.id, delivery.state, &delivery.table) else {
        return Err(Error::refused(format!(
            "{} is {}, and only a published delivery can be retracted",
            delivery.id, delivery.state
        ))
        .hint("a pending one can be rejected, and any can be purged"));
    };
    let deliveries = std::slice::from_ref(delivery);
    let (table, is_from, scratch) =
        (changer.lakehouse.load(name)?, origin_test(changer, deliveries)?, changer.site.layout.scratch());
    let mut sieve = Sieve::new(&is_from, "", &scratch);
    let (rows, elsewhere) =
        (sieve.count(&table, table.main())?, find_elsewhere(changer, deliveries, &table, &mut sieve, false)?);
    let mut warnings = Vec::new();
    let effect = changer.ledger.read()?.dossier(delivery)?.import().and_then(|import| import.effect.clone());
    if let Some(effect) = effect.filter(|effect| effect.changed + effect.removed > 0) {
        let (gone, of) = (
            text::counted(effect.changed + effect.removed, "row"),
            text::clipped(&text::list(effect.overwrites.keys())),
        );
        let lost = warning(format!(
            "{gone} of {of} will not come back: {id} changed {} of them, and removed {}",
            effect.changed, effect.removed
        ));
        warnings.push(
            lost.hint("have them sent again, or use `icelock table rollback` to return to the snapshot before it"),
        );
    }
    let repeaters = text::clipped(&text::list(&elsewhere.also_in));
    warnings.extend((!repeaters.is_empty()).then(|| {
        warning(format!("rows that {repeaters} sent again unchanged go too, since they are still those of {id}"))
    }));
    let points = vec![Point::new(format!("remove the {} of {id} from main of {name}", text::counted(rows, "row")))];
    let change = ChangeDossier {
        points,
        deliveries: vec![id],
        rows: Some(rows),
        snapshot: delivery.snapshot,
        elsewhere,
        ..ChangeDossier::default()
    };
    Ok(Plan { warnings, ..plan_about(changer, Action::Retract, deliveries, change) })
}

/// Its rows are looked for now, wherever compaction has put them since it was asked for.
pub(crate) fn retract(
    changer: &Changer<'_>,
    mut turn: TableTransaction<'_>,
    approved: &Approved,
    change: &ChangeDossier,
) -> Result<()> {
    let request = approved.request();
    changer.ledger.read()?.require_no_purge_or_repair(&turn.table.name)?;
    let delivery = change.deliveries.first().map(|id| changer.ledger.read()?.request(*id)).transpose()?;
    let Some(delivery) = delivery.filter(|delivery| delivery.state == State::Published) else {
        return supersede(changer, request, "its delivery is no longer published", None);
    };
    let plan = plan_retraction(changer, &delivery)?;
    if (plan.change.rows, &plan.change.elsewhere.also_in) != (change.rows, &change.elsewhere.also_in) {
        return supersede(changer, request, "main has changed, and with it what this would remove", Some(plan));
    }
    let (is_from, folder, scratch) =
        (origin_test(changer, std::slice::from_ref(&delivery))?, new_folder(request.id), changer.site.layout.scratch());
    let edit = Sieve::new(&is_from, &folder, &scratch).edit(&turn.table, turn.table.main())?;
    let entries = [
        Entry::about(&delivery, Event::Retracted { by: request.id }),
        Entry::about(request, Event::Listed(plan.change.elsewhere)),
        Entry::about(request, Event::Published),
    ];
    turn.commit(|table| Ok(table.advance(approved, &folder, &edit, &[])?.recorded_as(entries.clone())))
}

/// Of their own feeds that are still declared, the one that is hardest to get past decides.
pub(crate) fn plan_about(changer: &Changer<'_>, action: Action, deliveries: &[Request], change: ChangeDossier) -> Plan {
    let feeds = deliveries.iter().filter_map(|delivery| changer.site.feeds.get(delivery.feed()?));
    let tables = deliveries.iter().filter_map(|delivery| changer.site.known_label_of(delivery.table.as_ref()?));
    let labels =
        tables.map(|label| label.to_string()).chain(deliveries.iter().filter_map(|delivery| delivery.label.clone()));
    Plan {
        action,
        table: deliveries.iter().find_map(|delivery| delivery.table.clone()),
        feed: feeds.max_by_key(|feed| feed.quorum.strictness()).map(|feed| feed.name.clone()),
        label: changer.site.labels.highest(labels),
        change,
        warnings: Vec::new(),
    }
}

/// Whether a `_delivery` is one of these. All the rows of a whole table bear the name of another site.
pub(crate) fn origin_test(changer: &Changer<'_>, deliveries: &[Request]) -> Result<impl Fn(&str) -> bool + use<>> {
    let ids = BTreeSet::from_iter(deliveries.iter().map(|delivery| delivery.id.to_string()));
    let mut has_whole = false;
    for delivery in deliveries.iter().filter(|delivery| delivery.snapshot.is_some()) {
        let dossier = changer.ledger.read()?.dossier(delivery)?;
        has_whole |= dossier.import().is_some_and(|import| import.transferred_from.is_some());
    }
    Ok(move |origin: &str| ids.contains(origin) || (has_whole && origin.contains(':')))
}

/// The same, as a condition in SQL.
pub(crate) fn origin_test_in_sql(changer: &Changer<'_>, deliveries: &[Request]) -> Result<String> {
    let ids = text::list(deliveries.iter().map(|delivery| format!("'{}'", delivery.id)));
    let whole = if origin_test(changer, deliveries)?(":") {
        format!(" OR {DELIVERY_COLUMN} LIKE '%:%'")
    } else {
        String::new()
    };
    Ok(format!("({DELIVERY_COLUMN} IN ({ids}){whole})"))
}

/// A correction that changed one of their rows may have brought the other values of that row again.
pub(crate) fn find_elsewhere(
    changer: &Changer<'_>,
    deliveries: &[Request],
    table: &Table,
    sieve: &mut Sieve<'_>,
    with_changed: bool,
) -> Result<Elsewhere> {
    let mut elsewhere = Elsewhere::default();
    for (name, hold) in table.holds() {
        elsewhere.holds.extend((sieve.count(table, Some(hold.snapshot))? > 0).then_some(name));
    }
    let is_from = origin_test(changer, deliveries)?;
    let mut session = changer.ledger.read()?;
    let mut releases = BTreeSet::new();
    for delivery in deliveries.iter().filter(|delivery| delivery.snapshot.is_some()) {
        releases.extend(session.releases_with(delivery)?);
    }
    elsewhere.releases.extend(releases);
    elsewhere.pending_exports = session.pending_exports_of(deliveries)?;
    let imports = session.requests(&RequestFilter { kind: Some(Kind::Import), ..RequestFilter::default() })?;
    let may_repeat = |other: &&Request| {
        other.table.as_ref() == Some(&table.name) && other.digest.is_some() && other.state != State::Purged
    };
    for other in imports.iter().filter(may_repeat) {
        let effect = session.dossier(other)?.import().and_then(|import| import.effect.clone());
        let origins = effect.iter().flat_map(|effect| {
            effect.repeats.keys().chain(effect.overwrites.keys().filter(|_| with_changed && effect.changed > 0))
        });
        elsewhere.also_in.extend(origins.filter(|origin| is_from(origin)).take(1).map(|_| other.id));
    }
    Ok(elsewhere)
}
