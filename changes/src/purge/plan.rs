//! Working out what a purge would delete, what it would leave, and what would be lost with it.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Check, Digest, Error, Finding, Outcome, Result, text};
use icelock_lakehouse::{OriginCounter, RowRemover, Table};
use icelock_ledger::{
    Action, ChangeDossier, Effect, Holder, Kind, Point, Request, RequestFilter, RequestId, State,
};
use icelock_site::{Mode, TableName};

use super::copies::{backups_with, describe_other_copies};
use super::related::TableDeliveries;
use crate::Changer;
use crate::origin::{Overlap, find_elsewhere, merge_elsewhere, origin_matcher};
use crate::request::{Plan, plan_for_deliveries, warning};

/// The greatest number of files that are listed by name as staying in the vault.
const MAX_NAMED_FILES: usize = 20;

/// What the reviewers are told, while it is being put together.
#[derive(Default)]
pub(crate) struct Statement {
    pub change: ChangeDossier,
    pub warnings: Vec<Finding>,
    /// Other deliveries that may have the spill too.
    related: BTreeSet<RequestId>,
}

/// A file of a purged delivery that stays in the vault, because others need it.
struct KeptFile {
    name: String,
    holders: Vec<Holder>,
}

/// Plans the purge of the `named` deliveries and of their resends. `purge_id` is the purge's own
/// id, once it has one.
pub(crate) fn plan_purge(
    changer: &Changer<'_>,
    named: &[Request],
    purge_id: Option<RequestId>,
) -> Result<Plan> {
    require_same_tables(named)?;
    require_one_quorum(changer, named)?;
    let deliveries = with_resends(changer, named, purge_id)?;
    let ids = Vec::from_iter(deliveries.iter().map(|delivery| delivery.id));

    let mut statement = Statement::default();
    statement.warnings.push(warning("this cannot be undone"));
    statement.add(Point::new(format!(
        "delete the files, samples, findings and reasons of {}",
        text::list(&ids)
    )));
    statement.change.deliveries = ids;
    statement.change.rows = Some(0);
    statement.change.snapshot = deliveries.iter().find_map(|delivery| delivery.snapshot);

    let tables = Vec::from_iter(BTreeSet::from_iter(
        deliveries.iter().flat_map(Request::tables),
    ));
    for name in &tables {
        let parts = super::parts_in(name, &deliveries);
        if parts.iter().any(|part| part.snapshot.is_some()) {
            describe_rows(
                changer,
                &changer.lakehouse.load(name)?,
                &parts,
                &mut statement,
            )?;
        }
        describe_earlier_deliveries(changer, name, &parts, &mut statement)?;
    }
    describe_kept_files(changer, &deliveries, &mut statement)?;
    describe_other_copies(changer, &tables, &deliveries, &mut statement)?;
    describe_related_deliveries(&mut statement);
    describe_other_attempts(changer, &deliveries, &mut statement)?;
    statement.change.elsewhere.backups = backups_with(changer, &deliveries)?;
    statement.change.elsewhere.readers = changer.ledger.read()?.readers_of(&deliveries)?;

    let plan = plan_for_deliveries(changer, Action::Purge, &deliveries, statement.change);
    Ok(Plan {
        warnings: statement.warnings,
        ..plan
    })
}

/// Returns the effect that a correction has on main. A delivery that was never compared with main
/// has none.
pub(super) fn effect_of(changer: &Changer<'_>, delivery: &Request) -> Result<Option<Effect>> {
    if delivery.digest.is_none() {
        return Ok(None);
    }
    let dossier = changer.ledger.read()?.dossier(delivery)?;
    Ok(dossier.import().and_then(|import| import.effect.clone()))
}

impl Statement {
    pub fn add(&mut self, point: Point) {
        self.change.points.push(point);
    }

    pub fn warn(&mut self, problem: String, hint: &str) {
        self.warnings.push(warning(problem).hint(hint));
    }
}

/// Fails unless the deliveries went to the same tables, as far as they went to any.
fn require_same_tables(deliveries: &[Request]) -> Result<()> {
    let with_tables = deliveries
        .iter()
        .filter(|delivery| delivery.table.is_some());
    let distinct = BTreeSet::from_iter(with_tables.map(|delivery| text::list(delivery.tables())));
    if distinct.len() > 1 {
        return Err(Error::refused(format!(
            "these deliveries went to several tables: {}",
            text::list(distinct)
        ))
        .hint("ask for one purge for each table, or for each feed that fills several"));
    }
    Ok(())
}

/// Fails if only some of the deliveries have a declared feed. A delivery without one is decided
/// under `[review]`, which may name other people than a feed does.
fn require_one_quorum(changer: &Changer<'_>, named: &[Request]) -> Result<()> {
    let has_feed = |delivery: &&Request| {
        delivery
            .feed()
            .is_some_and(|feed| changer.site.feeds.contains_key(feed))
    };
    let (with_feed, without_feed): (Vec<_>, Vec<_>) = named.iter().partition(has_feed);
    if with_feed.is_empty() || without_feed.is_empty() {
        return Ok(());
    }

    let ids = text::list(without_feed.iter().map(|delivery| delivery.id));
    Err(Error::refused(format!(
        "no declared feed has {ids}, so other reviewers decide on that than on the rest"
    ))
    .hint(format!("ask for one purge of {ids}, and one of the rest")))
}

/// Returns the named deliveries, and then their resends that never got as far as a branch, which
/// are merely further copies. Fails if another purge already names one of the deliveries.
fn with_resends(
    changer: &Changer<'_>,
    named: &[Request],
    purge_id: Option<RequestId>,
) -> Result<Vec<Request>> {
    let mut deliveries = Vec::new();
    let mut seen = BTreeSet::new();
    for delivery in named {
        if let Some(other_purge) = delivery.concealed_by()
            && Some(other_purge) != purge_id
        {
            return Err(Error::refused(format!(
                "{other_purge} has already asked to purge {}",
                delivery.id
            ))
            .hint(format!("see `icelock show {other_purge}`")));
        }
        if seen.insert(delivery.id) {
            deliveries.push(delivery.clone());
        }
    }

    for delivery in named {
        let Some(manifest) = delivery.manifest() else {
            continue;
        };
        let same_manifest = RequestFilter {
            manifest: Some(manifest.digest),
            ..RequestFilter::default()
        };
        for other in changer.ledger.read()?.requests(&same_manifest)? {
            let is_copy = other.feed() == delivery.feed()
                && matches!(other.state, State::Quarantined | State::Duplicate);
            if is_copy && other.concealed_by().is_none() && seen.insert(other.id) {
                deliveries.push(other);
            }
        }
    }
    Ok(deliveries)
}

/// Describes what the purge does to the table's rows, snapshots and holds.
fn describe_rows(
    changer: &Changer<'_>,
    table: &Table,
    deliveries: &[Request],
    statement: &mut Statement,
) -> Result<()> {
    let name = &table.name;
    let matches_origin = origin_matcher(changer, deliveries)?;
    let scratch = changer.site.layout.scratch();
    let mut sieve = RowRemover::of_origins(&matches_origin, "", &scratch);
    let rows = sieve.count_unwanted(table, table.main())?;

    *statement.change.rows.get_or_insert(0) += rows;
    let elsewhere = find_elsewhere(
        changer,
        deliveries,
        table,
        &mut sieve,
        Overlap::RepeatedOrChanged,
    )?;
    statement.related.extend(&elsewhere.also_in);
    let holds = elsewhere.holds.clone();
    merge_elsewhere(&mut statement.change.elsewhere, elsewhere);

    let whose = if deliveries.len() == 1 {
        "its"
    } else {
        "their"
    };
    let deletion = if rows == 0 {
        format!("delete each older snapshot of {name} that has any of {whose} rows")
    } else {
        let rows = text::counted(rows, "row");
        format!("delete {whose} {rows} from main of {name}, and each older snapshot that has any")
    };
    statement.add(Point::breaking(deletion));
    if rows > 0 && table.main_info().and_then(|main| main.total_rows) == Some(rows) {
        statement.add(Point::breaking(format!("leave {name} empty")));
    }

    for delivery in deliveries
        .iter()
        .filter(|delivery| delivery.state == State::Published)
    {
        let Some(Effect { mut overwrites, .. }) = effect_of(changer, delivery)? else {
            continue;
        };
        overwrites.retain(|origin, _| !matches_origin(origin));
        if !overwrites.is_empty() {
            describe_overwritten_rows(delivery.id, &overwrites, statement);
        }
    }

    let waiting =
        Point::new("withdraw waiting exports that read them, and stage waiting deliveries again");
    statement.change.points.retain(|point| *point != waiting);
    statement.add(waiting);
    if !holds.is_empty() {
        let holds = text::clipped(&text::list(holds));
        let problem = format!(
            "it overrides the holds {holds}: each moves to a copy of its snapshot without these \
             rows"
        );
        statement.warnings.push(warning(problem));
    }
    Ok(())
}

/// Says that the rows which the correction `id` overwrote do not come back. `overwrites` counts
/// them by origin.
fn describe_overwritten_rows(
    id: RequestId,
    overwrites: &BTreeMap<String, u64>,
    statement: &mut Statement,
) {
    let rows = text::counted(overwrites.values().sum::<u64>(), "row");
    let origins = text::clipped(&text::list(overwrites.keys()));
    statement.add(Point::breaking(format!(
        "lose the {rows} of {origins} that {id} overwrote or removed: they do not come back to main"
    )));
    statement.warn(
        format!("main does not return to what it was before {id}"),
        "for that, use `icelock table rollback` first; or have those rows sent again",
    );
}

/// Describes the rows that an earlier delivery may have brought first. A row that comes again
/// unchanged keeps the origin of the delivery that first brought it, so this purge leaves it.
fn describe_earlier_deliveries(
    changer: &Changer<'_>,
    name: &TableName,
    deliveries: &[Request],
    statement: &mut Statement,
) -> Result<()> {
    let all = TableDeliveries::read(changer, name)?;

    let mut uncompared = Vec::new();
    let mut repeated = BTreeSet::new();
    for delivery in deliveries {
        let feed = delivery
            .feed()
            .and_then(|feed| changer.site.feeds.get(feed));
        let is_correction = feed
            .and_then(|feed| feed.table(name))
            .is_some_and(|table| table.mode != Mode::Append);
        if let Some(effect) = all.effect(delivery.id) {
            repeated.extend(all.deliveries_in(&effect.repeats));
        } else if is_correction && !all.was_manifest_compared(delivery) {
            uncompared.push(delivery.id);
        }
    }

    if !uncompared.is_empty()
        && let Some(table) = changer.lakehouse.find(name)?
    {
        let rows_by_origin = OriginCounter::default().count_rows(&table, table.main())?;
        let mut on_main = all.deliveries_in(&rows_by_origin);
        on_main.retain(|id| !statement.change.deliveries.contains(id));
        if !on_main.is_empty() {
            let problem = format!(
                "{} never got as far as a comparison with main, so the same rows may have come \
                 before with {}",
                text::list(uncompared),
                text::clipped(&text::list(on_main))
            );
            statement.warn(
                problem,
                "look for the spill with `icelock trace`, and name each delivery that has it too",
            );
        }
    }

    repeated.retain(|id| !statement.change.deliveries.contains(id) && all.contains(*id));
    if !repeated.is_empty() {
        let earlier = text::clipped(&text::list(&repeated));
        statement.add(Point::new(format!(
            "leave the rows that came with {earlier} first, and came again unchanged"
        )));
        statement.warn(
            format!("if the spill is in a row that {earlier} brought first, it stays in {name}"),
            "`icelock trace` shows which delivery a row came with",
        );
    }

    let keeping = all.keeping_values_of(changer, &statement.change.deliveries)?;
    statement.related.extend(&keeping);
    if !keeping.is_empty() {
        statement.warn(
            format!(
                "{} changed some of these rows in an earlier shape, so their values in the \
                 newer columns stay in {name}",
                text::clipped(&text::list(keeping))
            ),
            "if the spill is in such a column, name those deliveries too",
        );
    }

    let suspects = BTreeSet::from_iter(
        statement
            .change
            .deliveries
            .iter()
            .chain(&statement.related)
            .copied(),
    );
    statement.related.extend(all.sharing_rows_with(suspects));
    Ok(())
}

/// Describes the files that stay in the vault. The vault has one copy of a file, however many
/// requests need it.
fn describe_kept_files(
    changer: &Changer<'_>,
    deliveries: &[Request],
    statement: &mut Statement,
) -> Result<()> {
    let vault_holders = changer.landing.vault_holders()?;

    let mut kept = BTreeMap::<Digest, KeptFile>::new();
    for delivery in deliveries {
        let originals = changer.landing.originals(delivery)?;
        let attachments = attachments_of(changer, delivery)?;
        let mut is_every_file_kept = !originals.is_empty();

        for digest in originals {
            let holders = vault_holders.other_holders(&digest, &statement.change.deliveries);
            if holders.is_empty() {
                is_every_file_kept = false;
                continue;
            }

            // Many deliveries bring the same licence or notes, which says nothing about their rows.
            if !attachments.contains(&digest) {
                statement
                    .related
                    .extend(holders.iter().filter_map(delivery_with_content));
            }
            let name = visible_file_name(changer, delivery, &digest)?.unwrap_or(digest.short());
            kept.insert(digest, KeptFile { name, holders });
        }

        if is_every_file_kept {
            let problem = format!(
                "every file of {} stays in the vault, and so does the spill",
                delivery.id
            );
            statement.warn(problem, "purge the deliveries that need them too");
        }
    }

    if !kept.is_empty() {
        let problem = format!(
            "it leaves {} that others need",
            text::counted(kept.len(), "file")
        );
        statement.warn(
            problem,
            "if the spill is in one, this purge does not remove it",
        );
    }
    statement
        .change
        .points
        .extend(list_kept_files(&kept).into_iter().map(Point::new));
    Ok(())
}

/// Returns the delivery that a holder stands for, if it has the file as content and not as a
/// manifest or signature.
fn delivery_with_content(holder: &Holder) -> Option<RequestId> {
    match holder {
        Holder::Content(id) if id.kind == Kind::Import => Some(*id),
        Holder::Content(_) | Holder::Envelope(_) | Holder::Configuration => None,
    }
}

/// Returns one line for each of the first few files, and one line that counts the rest.
fn list_kept_files(kept: &BTreeMap<Digest, KeptFile>) -> Vec<String> {
    let mut lines = Vec::new();
    for file in kept.values() {
        let holders = BTreeSet::from_iter(file.holders.iter().map(Holder::to_string));
        let holders = text::clipped(&text::list(holders));
        lines.push(format!(
            "keep {} in the vault, for {holders}",
            text::clipped(&file.name)
        ));
    }
    lines.sort();

    if lines.len() > MAX_NAMED_FILES {
        let more = text::counted(lines.len() - MAX_NAMED_FILES, "more file");
        lines.truncate(MAX_NAMED_FILES);
        lines.push(format!("keep {more} in the vault, for other requests"));
    }
    lines
}

/// Returns the digests of a delivery's files that hold no rows.
pub(crate) fn attachments_of(
    changer: &Changer<'_>,
    delivery: &Request,
) -> Result<BTreeSet<Digest>> {
    if delivery.digest.is_none() {
        return Ok(BTreeSet::new());
    }

    let dossier = changer.ledger.read()?.dossier(delivery)?;
    let Some(import) = dossier.import() else {
        return Ok(BTreeSet::new());
    };
    Ok(import
        .files
        .iter()
        .filter(|file| {
            import.attachments.contains(&file.name) && !import.wrappers.contains(&file.name)
        })
        .map(|file| file.digest)
        .collect())
}

/// Returns the name that this delivery gave to a file, if the purge's reviewers may see it.
///
/// The purge has only the feed's label, so another request's name for the same file may be above
/// their clearance. So may this delivery's name, if the delivery is labelled above its feed or
/// belongs to none.
fn visible_file_name(
    changer: &Changer<'_>,
    delivery: &Request,
    digest: &Digest,
) -> Result<Option<String>> {
    let mut session = changer.ledger.read()?;
    if delivery.digest.is_none() {
        return Ok(None);
    }

    let dossier = session.dossier(delivery)?;
    let has_passed_label_check = dossier
        .checks
        .iter()
        .any(|record| record.check == Check::Label && record.outcome == Outcome::Passed);
    if !has_passed_label_check {
        return Ok(None);
    }

    let history = session.history(delivery.id)?;
    let mut files = history
        .iter()
        .flat_map(|recorded| recorded.entry.event.delivered());
    Ok(files
        .find(|file| file.digest == *digest)
        .map(|file| file.name.clone()))
}

/// Lists the related deliveries that the purge does not name, and warns of them.
fn describe_related_deliveries(statement: &mut Statement) {
    let purged = &statement.change.deliveries;
    let related = Vec::from_iter(
        statement
            .related
            .iter()
            .copied()
            .filter(|id| !purged.contains(id)),
    );

    if !related.is_empty() {
        let others = text::clipped(&text::list(&related));
        let named = Vec::from_iter(purged.iter().map(RequestId::to_string)).join(" ");
        let hint = format!(
            "purge only those of them that have the spill too; one request can name several: \
             `icelock purge {named} ID...`"
        );
        statement.warn(
            format!("{others} brought the same files or rows, or changed those rows"),
            &hint,
        );
    }
    statement.change.elsewhere.also_in = related;
}

/// A sender who corrects a refused delivery sends it again under the same number, mostly with the
/// same rows. The refused attempt was never compared with main, so only its number gives it away.
fn describe_other_attempts(
    changer: &Changer<'_>,
    deliveries: &[Request],
    statement: &mut Statement,
) -> Result<()> {
    let mut attempts = BTreeSet::new();
    for delivery in deliveries {
        let (Some(feed), Some(sequence)) = (delivery.feed(), delivery.sequence()) else {
            continue;
        };
        let same_number = RequestFilter::with_sequence(feed, sequence);
        for other in changer.ledger.read()?.requests(&same_number)? {
            if other.state != State::Purged && !statement.change.deliveries.contains(&other.id) {
                attempts.insert(other.id);
            }
        }
    }

    if !attempts.is_empty() {
        let others = text::clipped(&text::list(&attempts));
        statement.warn(
            format!("{others} came under the same sequence number, and may have the same rows"),
            "name them in the purge too if they have the spill",
        );

        let also_in = &mut statement.change.elsewhere.also_in;
        attempts.extend(also_in.iter());
        *also_in = Vec::from_iter(attempts);
    }
    Ok(())
}
