//! Taking published rows out of every snapshot, and out of what was made of them.

use std::collections::BTreeSet;

use icelock_base::{Finding, Result};
use icelock_lakehouse::Sieve;
use icelock_ledger::{
    Approved, Dossier, Entry, Erasure, Event, EventKind, Kind, Request, RequestId, State, new_folder,
};
use icelock_site::TableName;

use crate::Changer;
use crate::retract::{origin_test, origin_test_in_sql};

pub(crate) fn cleanse(
    changer: &Changer<'_>,
    name: &TableName,
    deliveries: &[Request],
    approved: &Approved,
) -> Result<()> {
    let request = approved.request();
    let _memory = changer.exporter.lock_release_history(name)?;
    let is_from = origin_test(changer, deliveries)?;
    let folder = new_folder(request.id);
    let scratch = changer.site.layout.scratch();
    let mut sieve = Sieve::new(&is_from, &folder, &scratch);
    let mut turn = changer.lakehouse.begin_existing(name, changer.ledger, changer.monitor)?;
    let mut tainted = BTreeSet::new();
    for snapshot in turn.table.snapshot_ids() {
        if sieve.count(&turn.table, Some(snapshot))? > 0 {
            tainted.insert(snapshot);
        }
    }
    changer.exporter.note_purge(&turn.table, &origin_test_in_sql(changer, deliveries)?, &tainted, request.id)?;
    let mut to_stage_again = erase_samples(changer, name, &is_from, request.id)?;
    let waiting = changer.ledger.read()?.awaiting(Kind::Import)?;
    for other in waiting.iter().filter(|other| other.table.as_ref() == Some(name)) {
        let staged = changer.ledger.read()?.dossier(other)?.staging().map(|staging| staging.snapshot);
        if staged.is_some_and(|snapshot| tainted.remove(&snapshot)) {
            to_stage_again.insert(other.id);
        }
    }
    let mut needed = changer.exporter.snapshots_in_use(name)?;
    needed.extend(turn.table.holds().values().map(|hold| hold.snapshot).chain(turn.table.main()));

    let commits = changer.ledger.read()?.commits(name, None, None)?;
    let is_purged = |id| deliveries.iter().any(|delivery| Some(delivery.id) == id);
    let first = commits
        .iter()
        .position(|recorded| matches!(recorded.entry.event, Event::Published) && is_purged(recorded.entry.request));
    let (earlier, later) = commits.split_at(first.unwrap_or(0));
    // A snapshot that removed the rows may still name their partitions, so it gives way to a copy that does not.
    let mut naming = turn.table.listing_partitions_of(&tainted)?;
    for made in earlier.iter().flat_map(|recorded| &recorded.entry.commit).flat_map(|commit| &commit.made) {
        naming.remove(&made.snapshot);
    }
    let whole = Vec::from_iter(&naming - &tainted);
    needed.extend(&naming);
    tainted.extend(naming);
    if !tainted.is_empty() {
        turn.commit(|table| {
            let (step, replaced) = sieve.replace(approved, table, &(&needed & &tainted))?;
            let still_there = &tainted & &table.snapshot_ids();
            let cleansed = Entry::about(request, Event::Cleansed { replaced, whole: whole.clone() });
            Ok(step.and(table.expire(&still_there)).recorded_as([cleansed]))
        })?;
    }
    drop(turn);
    for id in to_stage_again {
        let _ours = changer.site.layout.lock(id.lock_name())?;
        let other = changer.ledger.read()?.request(id)?;
        match other.state {
            State::Pending | State::Approved => {
                changer.landing.stage_again(&other, "rows that its branch had were purged")?
            }
            _ => changer.landing.discard_staged(id)?,
        }
    }
    let since = later.first().map_or(0, |published| published.position);
    erase_quotes(changer, name, since, request.id)?;
    changer.exporter.cleanse(name, since, request.id)
}

/// A rule on the whole table may have given one of the purged values as its result, for any delivery since.
fn erase_quotes(changer: &Changer<'_>, table: &TableName, since: u64, by: RequestId) -> Result<()> {
    const ERASED: &str = "[erased]";
    changer.ledger.write(|transaction| {
        let verdicts =
            [transaction.all(EventKind::Staged, Some(table))?, transaction.all(EventKind::Quarantined, Some(table))?]
                .concat();
        for digest in verdicts
            .iter()
            .filter(|recorded| recorded.position > since)
            .filter_map(|recorded| recorded.entry.event.dossier())
        {
            let dossier: Dossier = transaction.annex(&digest)?;
            let Some((stale, before)) = transaction.standing_for::<Vec<Finding>>(&dossier.findings)? else {
                continue;
            };
            let mut findings = before.clone();
            findings
                .iter_mut()
                .filter(|finding| finding.may_quote_the_table())
                .for_each(|finding| finding.replace_quote(ERASED));
            if findings != before {
                let (other, replaced) = (
                    transaction.request(dossier.request)?,
                    vec![[stale, transaction.attach(Some(dossier.request), &findings)?]],
                );
                transaction.append(Entry::about(
                    &other,
                    Event::Erased(Erasure { by: Some(by), replaced, ..Erasure::default() }),
                ))?;
            }
        }
        Ok(())
    })
}

/// A correction's samples show the rows that it overwrote. Returns the deliveries that had such samples.
fn erase_samples(
    changer: &Changer<'_>,
    table: &TableName,
    is_from: &dyn Fn(&str) -> bool,
    by: RequestId,
) -> Result<BTreeSet<RequestId>> {
    changer.ledger.write(|transaction| {
        let mut having = BTreeSet::new();
        for recorded in transaction.all(EventKind::Staged, Some(table))? {
            let Some(dossier) =
                recorded.entry.event.dossier().map(|digest| transaction.annex::<Dossier>(&digest)).transpose()?
            else {
                continue;
            };
            let import = dossier.import().filter(|import| {
                import.effect.iter().flat_map(|effect| effect.overwrites.keys()).any(|origin| is_from(origin))
            });
            if let Some(samples) = import.and_then(|import| import.difference)
                && transaction.annexes_of(dossier.request)?.contains(&samples)
            {
                let (other, erasure) = (
                    transaction.request(dossier.request)?,
                    Erasure { by: Some(by), annexes: vec![samples], ..Erasure::default() },
                );
                transaction.append(Entry::about(&other, Event::Erased(erasure)))?;
                having.insert(other.id);
            }
        }
        Ok(having)
    })
}
