//! What a purge would delete, what it would leave, and what would be lost with it.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Check, Digest, Error, Finding, Outcome, Result, text};
use icelock_lakehouse::{Census, Sieve, Table};
use icelock_ledger::{Action, ChangeDossier, Effect, Holder, Kind, Point, Request, RequestFilter, RequestId, State};
use icelock_site::{Mode, TableName};

use crate::Changer;
use crate::purge::copies::{backups_with, foreign_copies, left_by_the_move};
use crate::request::{Plan, warning};
use crate::retract::{find_elsewhere, origin_test, plan_about};

/// So many files that stay in the vault are named.
const MOST_NAMED: usize = 20;

/// What is said to the reviewers.
#[derive(Default)]
struct Statement {
    change: ChangeDossier,
    warnings: Vec<Finding>,
    /// Other deliveries that may have the spill too.
    related: BTreeSet<RequestId>,
}

/// `own` is the purge's id, once it has one.
pub(crate) fn plan_purge(changer: &Changer<'_>, named: &[Request], own: Option<RequestId>) -> Result<Plan> {
    let table = sole_table(named)?;
    require_one_quorum(changer, named)?;
    let deliveries = with_resends(changer, named, own)?;
    let ids = Vec::from_iter(deliveries.iter().map(|delivery| delivery.id));
    let mut statement = Statement { warnings: vec![warning("this cannot be undone")], ..Statement::default() };
    statement.say(Point::new(format!("delete the files, samples, findings and reasons of {}", text::list(&ids))));
    statement.change.deliveries = ids;
    statement.change.rows = Some(0);
    statement.change.snapshot = deliveries.iter().find_map(|delivery| delivery.snapshot);
    if let Some(name) = table {
        if statement.change.snapshot.is_some() {
            state_rows(changer, &changer.lakehouse.load(name)?, &deliveries, &mut statement)?;
        }
        state_earlier_deliveries(changer, name, &deliveries, &mut statement)?;
    }
    state_kept_files(changer, &deliveries, &mut statement)?;
    state_other_copies(changer, table, &deliveries, &mut statement)?;

    let Statement { mut change, mut warnings, mut related } = statement;
    related.retain(|id| !change.deliveries.contains(id));
    if !related.is_empty() {
        let others = text::clipped(&text::list(&related));
        let named = Vec::from_iter(change.deliveries.iter().map(RequestId::to_string)).join(" ");
        let hint = format!(
            "purge only those of them that have the spill too; one request can name several: `icelock purge {named} ID...`"
        );
        warnings.push(warning(format!("{others} brought the same files or rows, or changed those rows")).hint(hint));
    }
    change.elsewhere.also_in = related.into_iter().collect();
    change.elsewhere.backups = backups_with(changer, &deliveries)?;
    Ok(Plan { warnings, ..plan_about(changer, Action::Purge, &deliveries, change) })
}

/// A delivery without a declared feed is decided under `[review]`, which may name other people than a feed does.
fn require_one_quorum(changer: &Changer<'_>, named: &[Request]) -> Result<()> {
    let has_feed = |delivery: &&Request| delivery.feed().is_some_and(|feed| changer.site.feeds.contains_key(feed));
    let (with_feed, without): (Vec<_>, Vec<_>) = named.iter().partition(has_feed);
    if with_feed.is_empty() || without.is_empty() {
        return Ok(());
    }
    let ids = text::list(without.iter().map(|delivery| delivery.id));
    Err(Error::refused(format!("no declared feed has {ids}, so other reviewers decide on that than on the rest"))
        .hint(format!("ask for one purge of {ids}, and one of the rest")))
}

/// A resend that did not get as far as a branch is nothing but another copy.
fn with_resends(changer: &Changer<'_>, named: &[Request], own: Option<RequestId>) -> Result<Vec<Request>> {
    let mut deliveries = Vec::new();
    let mut seen = BTreeSet::new();
    for delivery in named {
        if let Some(purge) = delivery.concealed_by().filter(|purge| Some(*purge) != own) {
            return Err(Error::refused(format!("{purge} has already asked to purge {}", delivery.id))
                .hint(format!("see `icelock show {purge}`")));
        } else if seen.insert(delivery.id) {
            deliveries.push(delivery.clone());
        }
    }
    for delivery in named {
        let Some(manifest) = delivery.manifest() else { continue };
        let same = RequestFilter { manifest: Some(manifest.digest), ..RequestFilter::default() };
        for other in changer.ledger.read()?.requests(&same)? {
            let is_copy =
                other.feed() == delivery.feed() && matches!(other.state, State::Quarantined | State::Duplicate);
            if is_copy && other.concealed_by().is_none() && seen.insert(other.id) {
                deliveries.push(other);
            }
        }
    }
    Ok(deliveries)
}

fn state_rows(changer: &Changer<'_>, table: &Table, deliveries: &[Request], statement: &mut Statement) -> Result<()> {
    let name = &table.name;
    let is_from = origin_test(changer, deliveries)?;
    let scratch = changer.site.layout.scratch();
    let mut sieve = Sieve::new(&is_from, "", &scratch);
    let rows = sieve.count(table, table.main())?;
    let whose = if deliveries.len() == 1 { "its" } else { "their" };
    statement.change.rows = Some(rows);
    statement.change.elsewhere = find_elsewhere(changer, deliveries, table, &mut sieve, true)?;
    statement.related.extend(&statement.change.elsewhere.also_in);
    statement.say(Point::breaking(match rows {
        0 => format!("delete each older snapshot of {name} that has any of {whose} rows"),
        _ => format!(
            "delete {whose} {} from main of {name}, and each older snapshot that has any",
            text::counted(rows, "row")
        ),
    }));
    if rows > 0 && table.main_info().and_then(|main| main.total_rows) == Some(rows) {
        statement.say(Point::breaking(format!("leave {name} empty")));
    }
    for delivery in deliveries.iter().filter(|delivery| delivery.state == State::Published) {
        let Some(Effect { mut overwrites, .. }) = effect_of(changer, delivery)? else { continue };
        overwrites.retain(|origin, _| !is_from(origin));
        if !overwrites.is_empty() {
            let lost = text::counted(overwrites.values().sum::<u64>(), "row");
            let origins = text::clipped(&text::list(overwrites.keys()));
            let id = delivery.id;
            statement.say(Point::breaking(format!(
                "lose the {lost} of {origins} that {id} overwrote or removed: they do not come back to main"
            )));
            let problem = format!("main does not return to what it was before {id}");
            let hint = "for that, use `icelock table rollback` first; or have those rows sent again";
            statement.warnings.push(warning(problem).hint(hint));
        }
    }
    statement.say(Point::new("withdraw waiting exports that read them, and stage waiting deliveries again"));
    if !statement.change.elsewhere.holds.is_empty() {
        let holds = text::clipped(&text::list(&statement.change.elsewhere.holds));
        let problem =
            format!("it overrides the holds {holds}: each moves to a copy of its snapshot without these rows");
        statement.warnings.push(warning(problem));
    }
    Ok(())
}

/// A row that comes again unchanged stays that of the delivery that first brought it, so this purge leaves it.
fn state_earlier_deliveries(
    changer: &Changer<'_>,
    name: &TableName,
    deliveries: &[Request],
    statement: &mut Statement,
) -> Result<()> {
    let imports = RequestFilter { kind: Some(Kind::Import), ..RequestFilter::default() };
    let mut imports = changer.ledger.read()?.requests(&imports)?;
    imports.retain(|import| import.table.as_ref() == Some(name) && import.state != State::Purged);
    let mut effects = BTreeMap::new();
    for import in &imports {
        effects.extend(effect_of(changer, import)?.map(|effect| (import.id, effect)));
    }
    // All the rows of a whole table, which is its table's first delivery, bear the name of another site.
    let first = imports.iter().find(|import| import.snapshot.is_some()).map(|import| import.id);
    let delivery_of = |origin: &String| origin.parse().ok().or(first);

    let manifest_of = |delivery: &Request| delivery.manifest().map(|manifest| manifest.digest);
    let was_compared = |resend: &Request| {
        imports.iter().any(|import| effects.contains_key(&import.id) && manifest_of(import) == manifest_of(resend))
    };
    let mut uncompared = Vec::new();
    let mut repeated = BTreeSet::new();
    for delivery in deliveries {
        let feed = delivery.feed().and_then(|feed| changer.site.feeds.get(feed));
        if let Some(effect) = effects.get(&delivery.id) {
            repeated.extend(effect.repeats.keys().filter_map(delivery_of));
        } else if feed.is_some_and(|feed| feed.mode != Mode::Append) && !was_compared(delivery) {
            uncompared.push(delivery.id);
        }
    }
    if !uncompared.is_empty()
        && let Some(table) = changer.lakehouse.find(name)?
    {
        let census = Census::default().of(&table, table.main())?;
        let mut on_main = BTreeSet::from_iter(census.keys().filter_map(delivery_of));
        on_main.retain(|id| !statement.change.deliveries.contains(id));
        if !on_main.is_empty() {
            let problem = format!(
                "{} never got as far as a comparison with main, so the same rows may have come before with {}",
                text::list(uncompared),
                text::clipped(&text::list(on_main))
            );
            let hint = "look for the spill with `icelock trace`, and name each delivery that has it too";
            statement.warnings.push(warning(problem).hint(hint));
        }
    }
    repeated.retain(|id| !statement.change.deliveries.contains(id) && imports.iter().any(|import| import.id == *id));
    if !repeated.is_empty() {
        let earlier = text::clipped(&text::list(&repeated));
        statement.say(Point::new(format!("leave the rows that came with {earlier} first, and came again unchanged")));
        let problem = format!("if the spill is in a row that {earlier} brought first, it stays in {name}");
        statement.warnings.push(warning(problem).hint("`icelock trace` shows which delivery a row came with"));
    }

    let mut sources = BTreeSet::from_iter(statement.change.deliveries.iter().chain(&statement.related).copied());
    for (id, effect) in effects.iter().rev() {
        if sources.contains(id) {
            sources.extend(effect.repeats.keys().filter_map(delivery_of));
            if effect.changed > 0 {
                sources.extend(effect.overwrites.keys().filter_map(delivery_of));
            }
        }
    }
    let repeats_them = |effect: &Effect| effect.repeats.keys().filter_map(delivery_of).any(|id| sources.contains(&id));
    for import in &imports {
        if sources.contains(&import.id) || effects.get(&import.id).is_some_and(repeats_them) {
            statement.related.insert(import.id);
        }
    }
    Ok(())
}

/// The vault has one copy of a file, however many need it.
fn state_kept_files(changer: &Changer<'_>, deliveries: &[Request], statement: &mut Statement) -> Result<()> {
    let holders = changer.landing.vault_holders()?;
    let mut kept = BTreeMap::<Digest, (String, Vec<Holder>)>::new();
    for delivery in deliveries {
        let originals = changer.landing.originals(delivery)?;
        let attachments = attachments_of(changer, delivery)?;
        let mut is_all_kept = !originals.is_empty();
        for digest in originals {
            let others = holders.other_holders(&digest, &statement.change.deliveries);
            if others.is_empty() {
                is_all_kept = false;
                continue;
            }
            if !attachments.contains(&digest) {
                statement.related.extend(others.iter().filter_map(|holder| match holder {
                    Holder::Content(id) if id.kind == Kind::Import => Some(*id),
                    _ => None,
                }));
            }
            kept.insert(digest, (name_in(changer, delivery, &digest)?.unwrap_or(digest.short()), others));
        }
        if is_all_kept {
            let problem = format!("every file of {} stays in the vault, and so does the spill", delivery.id);
            statement.warnings.push(warning(problem).hint("purge the deliveries that need them too"));
        }
    }
    let mut lines = Vec::from_iter(kept.values().map(|(name, others)| {
        let others = BTreeSet::from_iter(others.iter().map(Holder::to_string));
        format!("keep {} in the vault, for {}", text::clipped(name), text::clipped(&text::list(others)))
    }));
    lines.sort();
    if lines.len() > MOST_NAMED {
        let more = text::counted(lines.split_off(MOST_NAMED).len(), "more file");
        lines.push(format!("keep {more} in the vault, for other requests"));
    }
    if !lines.is_empty() {
        let problem = format!("it leaves {} that others need", text::counted(kept.len(), "file"));
        statement.warnings.push(warning(problem).hint("if the spill is in one, this purge does not remove it"));
    }
    statement.change.points.extend(lines.into_iter().map(Point::new));
    Ok(())
}

fn state_other_copies(
    changer: &Changer<'_>,
    table: Option<&TableName>,
    deliveries: &[Request],
    statement: &mut Statement,
) -> Result<()> {
    let layout = &changer.site.layout;
    let inside = |path: &std::path::Path| path.strip_prefix(layout.root()).unwrap_or(path).display().to_string();
    for path in left_by_the_move(changer, table, deliveries)? {
        statement.say(Point::new(format!("delete {}, which `icelock move` left", inside(&path))));
    }
    let foreign = foreign_copies(changer, table, deliveries)?;
    for path in &foreign.tainted {
        statement.say(Point::new(format!("delete {}, into which another engine copied its rows", inside(path))));
    }
    if foreign.unreadable > 0 {
        let files = text::counted(foreign.unreadable, "file");
        let problem = format!("it cannot look into {files} in {}", inside(&layout.all_foreign_files()));
        statement.warnings.push(warning(problem).hint("look for the spill there yourself"));
    }
    Ok(())
}

fn effect_of(changer: &Changer<'_>, delivery: &Request) -> Result<Option<Effect>> {
    if delivery.digest.is_none() {
        return Ok(None);
    }
    Ok(changer.ledger.read()?.dossier(delivery)?.import().and_then(|import| import.effect.clone()))
}

/// Many deliveries bring the same licence or notes, which says nothing about their rows.
fn attachments_of(changer: &Changer<'_>, delivery: &Request) -> Result<BTreeSet<Digest>> {
    if delivery.digest.is_none() {
        return Ok(BTreeSet::new());
    }
    let dossier = changer.ledger.read()?.dossier(delivery)?;
    let Some(import) = dossier.import() else { return Ok(BTreeSet::new()) };
    Ok(import.files.iter().filter(|file| import.attachments.contains(&file.name)).map(|file| file.digest).collect())
}

/// Another request's name for the same file may be above these reviewers' clearance.
fn name_in(changer: &Changer<'_>, delivery: &Request, digest: &Digest) -> Result<Option<String>> {
    // So may its own, if it is labelled above its feed or belongs to none. The purge has only the feed's label.
    let mut session = changer.ledger.read()?;
    let dossier = delivery.digest.map(|_| session.dossier(delivery)).transpose()?;
    let mut checks = dossier.iter().flat_map(|dossier| &dossier.checks);
    if !checks.any(|record| record.check == Check::Label && record.outcome == Outcome::Passed) {
        return Ok(None);
    }
    let history = session.history(delivery.id)?;
    let mut files = history.iter().flat_map(|recorded| recorded.entry.event.delivered());
    Ok(files.find(|file| file.digest == *digest).map(|file| file.name.clone()))
}

impl Statement {
    fn say(&mut self, point: Point) {
        self.change.points.push(point);
    }
}

fn sole_table(deliveries: &[Request]) -> Result<Option<&TableName>> {
    let mut tables = BTreeSet::from_iter(deliveries.iter().filter_map(|delivery| delivery.table.as_ref()));
    if tables.len() > 1 {
        return Err(Error::refused(format!("these deliveries went to several tables: {}", text::list(tables)))
            .hint("ask for one purge for each table"));
    }
    Ok(tables.pop_first())
}
