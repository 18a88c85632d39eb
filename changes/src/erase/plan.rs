//! Working out which copies have a key, and what its erasure would do to each.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Error, Result, text};
use icelock_lakehouse::{OriginCounter, RowKey, RowRemover, Table};
use icelock_landing::{KeyBlock, KeySearch, is_blocked};
use icelock_ledger::{Action, Holder, Kind, Point, Request, RequestFilter, RequestId, State};
use icelock_site::TableName;

use crate::Changer;
use crate::origin::{Overlap, find_elsewhere, origin_matcher};
use crate::purge::copies::{backups_with, describe_other_copies};
use crate::purge::parts_in;
use crate::purge::plan::{Statement, attachments_of};
use crate::request::{NewKey, Plan, load_table_to_change, plan_for_table, warning};

/// The deliveries to a table, by whether they have a key.
#[derive(Default)]
struct Search {
    found: Vec<Request>,
    /// Those whose originals are in the vault, and could not be read in full.
    unknown: Vec<RequestId>,
}

/// Plans the erasure of the rows that meet every condition. With `blocks`, the key is also kept
/// out.
pub(crate) fn plan_erasure(
    changer: &Changer<'_>,
    name: &TableName,
    conditions: &[String],
    blocks: bool,
) -> Result<Plan> {
    let table = load_table_to_change(changer, name)?;
    let key = RowKey::parse(&table, conditions)?;
    require_not_open_already(changer, name, &key)?;

    let plan = plan_for_key(changer, &table, &key, blocks)?;
    if plan.change.deliveries.is_empty() && !blocks {
        require_none_being_checked(changer, name)?;
        let mut hint = "check the value, whose case counts; --block keeps out a key that has not \
                        come yet"
            .to_owned();
        if !plan.change.elsewhere.also_in.is_empty() {
            hint += &format!(
                ". It may be in {}, which only a purge removes",
                ids(&plan.change.elsewhere.also_in)
            );
        }
        return Err(Error::refused(format!(
            "no copy of {name} that could be searched has such a row"
        ))
        .hint(hint));
    }

    let mut block = None;
    if blocks {
        block = Some(KeyBlock::new(&mut changer.ledger.read()?, &table, &key)?);
    }
    let columns = key
        .columns(&table)?
        .into_iter()
        .map(|(name, _)| name)
        .collect();
    Ok(Plan {
        new_key: Some(NewKey {
            columns,
            key,
            block,
        }),
        ..plan
    })
}

pub(super) fn plan_for_key(
    changer: &Changer<'_>,
    table: &Table,
    key: &RowKey,
    blocks: bool,
) -> Result<Plan> {
    let name = &table.name;
    let scratch = changer.site.layout.scratch();
    let mut sieve = RowRemover::of_key(key, "", &scratch);
    let mut origins = BTreeSet::new();
    for snapshot in table.snapshot_ids() {
        origins.extend(sieve.stored_origins(table, snapshot)?);
    }
    let search = search_deliveries(changer, table, key, &origins)?;
    let parts = parts_in(name, &search.found);

    let mut statement = Statement::default();
    statement.warnings.push(warning("this cannot be undone"));
    let rows = sieve.count_unwanted(table, table.main())?;
    let columns = text::list(key.columns(table)?.into_iter().map(|(name, _)| name));
    if rows > 0 {
        statement.add(Point::breaking(format!(
            "delete the {} with this {columns} from main of {name}, and such rows from each older \
             snapshot and each hold; every other row stays",
            text::counted(rows, "row")
        )));
    } else if !origins.is_empty() {
        statement.add(Point::breaking(format!(
            "delete the rows with this {columns} that main of {name} no longer shows, from its \
             files, each older snapshot and each hold; every other row stays"
        )));
    }
    statement.change.rows = Some(rows);
    statement.change.deliveries = search.found.iter().map(|delivery| delivery.id).collect();
    statement.change.elsewhere =
        find_elsewhere(changer, &parts, table, &mut sieve, Overlap::Repeated)?;
    statement.change.elsewhere.backups = backups_with(changer, &search.found)?;
    statement.change.elsewhere.readers = changer.ledger.read()?.readers_of(&parts)?;

    describe_deliveries(&search.found, &mut statement);
    describe_other_copies(changer, &[name], &search.found, &mut statement)?;
    statement.add(Point::new(format!(
        "take the values out of each recorded query of {name} that spells out the key"
    )));
    if blocks {
        statement.add(Point::new(
            "keep a salted hash of the key, and refuse each delivered row that has it",
        ));
    } else if !is_blocked(&mut changer.ledger.read()?, table, key)? {
        statement.warn(
            "a later delivery can bring the key again".to_owned(),
            "to keep the key out, ask with --block instead",
        );
    }
    describe_what_is_left(changer, table, key, &search, &mut statement)?;
    let unchecked = deliveries_being_checked(changer, name)?;
    if !unchecked.is_empty() {
        statement.warn(
            format!(
                "the erasure will wait for the checks of {}, whose files cannot be searched before",
                ids(&unchecked)
            ),
            "`icelock list --state checking` says what holds a delivery up",
        );
    }

    let plan = plan_for_table(changer, Action::Erase, name, statement.change)?;
    Ok(Plan {
        warnings: statement.warnings,
        ..plan
    })
}

/// Returns the deliveries to a table whose checks have finished, and that were not purged.
pub(crate) fn deliveries_to(changer: &Changer<'_>, table: &TableName) -> Result<Vec<Request>> {
    let mut deliveries = checked_deliveries(changer)?;
    deliveries.retain(|delivery| delivery.has_table(table));
    Ok(deliveries)
}

/// Fails while a delivery to the table is being checked. Its files are here already, and would
/// bring the key back after the erasure.
pub(super) fn require_none_being_checked(changer: &Changer<'_>, table: &TableName) -> Result<()> {
    match deliveries_being_checked(changer, table)?.first() {
        Some(id) => Err(Error::refused(format!(
            "it waits for {id}, which is still being checked and may have the key"
        ))
        .hint(format!(
            "run `icelock ingest`; `icelock show {id}` says what holds it up"
        ))),
        None => Ok(()),
    }
}

fn deliveries_being_checked(changer: &Changer<'_>, table: &TableName) -> Result<Vec<RequestId>> {
    let checking = RequestFilter {
        kind: Some(Kind::Import),
        state: Some(State::Checking),
        ..RequestFilter::default()
    };
    let mut deliveries = changer.ledger.read()?.requests(&checking)?;
    deliveries.retain(|delivery| {
        let mut feeds = changer.site.feeds_of(table);
        delivery.has_table(table) || feeds.any(|feed| Some(&feed.name) == delivery.feed())
    });
    Ok(deliveries.iter().map(|delivery| delivery.id).collect())
}

fn checked_deliveries(changer: &Changer<'_>) -> Result<Vec<Request>> {
    let imports = RequestFilter {
        kind: Some(Kind::Import),
        ..RequestFilter::default()
    };
    let mut deliveries = changer.ledger.read()?.requests(&imports)?;
    deliveries.retain(|delivery| delivery.digest.is_some() && delivery.state != State::Purged);
    deliveries.sort_by_key(|delivery| delivery.id);
    Ok(deliveries)
}

/// Finds the deliveries that have the key. `origins` are those of the table's rows that have it.
///
/// The table does not tell of the rows that were set aside, overwritten, repeated or never
/// published, so the originals of such deliveries are read again.
fn search_deliveries(
    changer: &Changer<'_>,
    table: &Table,
    key: &RowKey,
    origins: &BTreeSet<String>,
) -> Result<Search> {
    let on_main = OriginCounter::default().count_rows(table, table.main())?;
    let mut by_manifest = BTreeMap::new();
    let mut search = Search::default();
    for delivery in deliveries_to(changer, &table.name)? {
        let part = delivery.for_table(&table.name);
        let is_its_origin = origin_matcher(changer, std::slice::from_ref(&part))?;
        let manifest = delivery.manifest().map(|manifest| manifest.digest);

        let outcome = if origins.iter().any(|origin| is_its_origin(origin)) {
            KeySearch::Found
        } else if delivery.lacks_originals || is_wholly_on_main(changer, &part, &on_main)? {
            KeySearch::Absent
        } else if let Some(&same @ (KeySearch::Found | KeySearch::Absent)) =
            by_manifest.get(&manifest)
            && delivery.state == State::Duplicate
        {
            same
        } else {
            changer.landing.search_for_key(&part, table, key)?
        };
        by_manifest.insert(manifest, outcome);
        match outcome {
            KeySearch::Found => search.found.push(delivery),
            KeySearch::Unknown => search.unknown.push(delivery.id),
            KeySearch::Absent => {}
        }
    }

    // An earlier attempt, such as one with a lost signature, has the same files.
    for id in search.unknown.clone() {
        let attempt = changer.ledger.read()?.request(id)?;
        let manifest = attempt.manifest().map(|manifest| manifest.digest);
        match by_manifest.get(&manifest) {
            Some(KeySearch::Found) => search.found.push(attempt),
            Some(KeySearch::Absent) => {}
            Some(KeySearch::Unknown) | None => continue,
        }
        search.unknown.retain(|other| *other != id);
    }
    search.found.sort_by_key(|delivery| delivery.id);
    Ok(search)
}

/// Returns whether main has every row that a delivery's files have.
fn is_wholly_on_main(
    changer: &Changer<'_>,
    part: &Request,
    on_main: &BTreeMap<String, u64>,
) -> Result<bool> {
    let dossier = changer.ledger.read()?.dossier(part)?;
    Ok(dossier.import().is_some_and(|import| {
        let rows_on_main = on_main.get(&part.id.to_string());
        import.rejections.is_none()
            && rows_on_main.is_some()
            && import.rows.as_ref() == rows_on_main
    }))
}

fn describe_deliveries(found: &[Request], statement: &mut Statement) {
    if found.is_empty() {
        return;
    }
    // These ids are not clipped, because an approval lapses only if a point has changed.
    statement.add(Point::new(format!(
        "delete what is left of the originals and the samples of {}, because a signed file cannot \
         be edited; their other rows can then not be scanned again, and a repair needs a later \
         backup, or a snapshot in which those rows are intact",
        text::list(found.iter().map(|delivery| delivery.id))
    )));
    for delivery in found {
        if matches!(delivery.state, State::Pending | State::Approved) {
            let id = delivery.id;
            statement.add(Point::breaking(format!(
                "quarantine {id}, which is waiting and has the key in its files; to keep its \
                 other rows, have it published first"
            )));
        }
    }
    statement.add(Point::new(
        "withdraw waiting exports that read the rows, and stage waiting deliveries again",
    ));
}

/// Warns of the places that may still have the key afterwards.
fn describe_what_is_left(
    changer: &Changer<'_>,
    table: &Table,
    key: &RowKey,
    search: &Search,
    statement: &mut Statement,
) -> Result<()> {
    let mut others = BTreeSet::from_iter(search.unknown.iter().copied());
    for delivery in checked_deliveries(changer)? {
        if delivery.table.is_none() && changer.landing.spells_out_key(&delivery, key)? {
            others.insert(delivery.id);
        }
    }
    let holders = changer.landing.vault_holders()?;
    for delivery in &search.found {
        let attachments = attachments_of(changer, delivery)?;
        for file in changer
            .landing
            .originals(delivery)?
            .difference(&attachments)
        {
            for holder in holders.other_holders(file, &statement.change.deliveries) {
                if let Holder::Content(id) = holder {
                    others.insert(id);
                }
            }
        }
    }
    let others = Vec::from_iter(others);
    if !others.is_empty() {
        statement.warn(
            format!(
                "the originals of {} stay, and may have the key too",
                ids(&others)
            ),
            "they could not be read as rows of this table, or have the same files; purge those \
             that have it",
        );
    }
    statement.change.elsewhere.also_in = others;

    let siblings = search.found.iter().flat_map(Request::tables);
    let mut other_tables = BTreeSet::from_iter(siblings.chain(changer.site.declared_tables.keys()));
    other_tables.remove(&table.name);
    // The request has only this table's label, so a table with a higher one is not named.
    let label = changer.site.label_of_table(&table.name);
    other_tables.retain(|other| label.covers(&changer.site.label_of_table(other)));
    for other in other_tables.clone() {
        if changer.ledger.read()?.is_deleted(other)? {
            other_tables.remove(other);
        }
    }
    if !other_tables.is_empty() {
        statement.warn(
            format!(
                "it leaves whatever {} may have of this person",
                text::clipped(&text::list(other_tables))
            ),
            "ask for an erasure from each table that a feed fills, and have other engines correct \
             theirs",
        );
    }
    Ok(())
}

fn require_not_open_already(changer: &Changer<'_>, table: &TableName, key: &RowKey) -> Result<()> {
    let mut session = changer.ledger.read()?;
    for other in session.changes(Action::Erase, Some(table))? {
        let dossier = session.dossier(&other)?;
        if other.is_open()
            && let Some(erased) = dossier.change().and_then(|change| change.key.as_ref())
            && session
                .annex_unless_erased::<RowKey>(&erased.values)?
                .as_ref()
                == Some(key)
        {
            return Err(
                Error::refused(format!("{} already asks for this", other.id))
                    .hint(format!("see `icelock show {}`", other.id)),
            );
        }
    }
    Ok(())
}

fn ids(ids: &[RequestId]) -> String {
    text::clipped(&text::list(ids))
}
