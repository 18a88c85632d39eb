//! Deleting every copy of a delivery that should never have come in. Each step can be repeated, and the change stays
//! approved until the last is done.

use std::collections::BTreeSet;

use icelock_lakehouse::{Sieve, Spared};
use icelock_ledger::{
    Action, Approved, ChangeDossier, Dossier, Elsewhere, Entry, Erasure, Event, Kind, Point, Request, RequestFilter,
    RequestId, Search, State, new_folder,
};
use icelock_site::TableName;
use icelock_trust::{Error, Finding, Result, text};

use super::{Plan, warning};
use crate::Gate;

impl Gate {
    pub(super) fn plan_purge(&self, delivery: &Request) -> Result<Plan> {
        if let Some(purge) = delivery.concealed_by {
            return Err(Error::refused(format!("{purge} has already asked to purge {}", delivery.id))
                .hint(format!("see `icelock show {purge}`")));
        }
        // A resend that did not get as far as a branch is nothing but another copy.
        let same = RequestFilter {
            manifest: delivery.manifest.as_ref().map(|manifest| manifest.digest),
            kind: Some(Kind::Import),
            ..RequestFilter::default()
        };
        let mut resends = self.ledger.read()?.requests(&same)?;
        resends.retain(|other| {
            other.id != delivery.id
                && other.concealed_by.is_none()
                && other.feed == delivery.feed
                && matches!(other.state, State::Quarantined | State::Duplicate)
        });
        let deliveries = Vec::from_iter([delivery].into_iter().chain(&resends).map(|request| request.id));
        let (elsewhere, rows) = self.left_by(delivery, &deliveries)?;
        let mut points =
            vec![Point::new(format!("delete the files, samples, findings and reasons of {}", text::list(&deliveries)))];
        if let Some(table) = delivery.table.as_ref().filter(|_| delivery.snapshot.is_some()) {
            points.push(Point::breaking(match rows {
                0 => format!("delete each older snapshot of {table} that has any of its rows"),
                _ => format!(
                    "delete its {} from main of {table}, and each older snapshot that has any",
                    text::counted(rows, "row")
                ),
            }));
            points.push(Point::new("withdraw waiting exports that read them, and stage waiting deliveries again"));
        }
        let mut warnings = vec![warning("this cannot be undone")];
        let [holds, others] =
            [text::list(&elsewhere.holds), text::list(&elsewhere.also_in)].map(|names| text::clipped(&names));
        warnings.extend((!holds.is_empty()).then(|| {
            warning(format!("it overrides the holds {holds}: each moves to a copy of its snapshot without these rows"))
        }));
        warnings.extend((!others.is_empty()).then(|| {
            warning(format!("{others} brought the same files or rows, or changed those rows"))
                .hint("purge each of them that has the spill too")
        }));
        let change = ChangeDossier {
            points,
            deliveries,
            rows: Some(rows),
            snapshot: delivery.snapshot,
            elsewhere,
            ..ChangeDossier::default()
        };
        Ok(Plan { warnings, ..self.plan_about(Action::Purge, delivery, change) })
    }

    pub(super) fn purge(&self, request: &Request, change: &ChangeDossier) -> Result<()> {
        let _intake = self.landing().lock_intake()?;
        let first =
            *change.deliveries.first().ok_or_else(|| Error::fault(format!("{} names no delivery", request.id)))?;
        let delivery = self.ledger.read()?.request(first)?;
        // Once it has begun, it is finished whatever has become of its approvers.
        if delivery.state != State::Purged {
            if Approved::confirm(self.site(), &self.ledger, request)?.is_none() {
                return Ok(());
            }
            let (elsewhere, _) = self.left_by(&delivery, &change.deliveries)?;
            let last = self.ledger.read()?.history(request.id)?.pop().map(|last| last.entry.event);
            if !matches!(last, Some(Event::Listed(listed)) if listed == elsewhere) {
                self.ledger.write(|transaction| transaction.append(Entry::about(request, Event::Listed(elsewhere))))?;
            }
        }
        change.deliveries.iter().try_for_each(|id| self.bury(*id, request.id))?;
        let delivery = self.ledger.read()?.request(first)?;
        if let Some(table) = &delivery.table
            && self.lakehouse.find(table)?.is_some()
        {
            if delivery.snapshot.is_some() {
                self.cleanse(table, &delivery, request)?;
            }
            let mut turn = self.lakehouse.turn_for(table, &self.ledger, &self.monitor)?;
            let (listing, spared) =
                (turn.table.list()?, Spared { has_versions: false, ..self.landing().spared(table)? });
            let garbage = self.garbage(&mut turn, listing, &spared)?;
            turn.delete(garbage.keys())?;
        }
        let tombstones = self.ledger.read()?.all("erased", None)?;
        for recorded in tombstones {
            if let Event::Erased(Erasure { by, vault, .. }) = recorded.entry.event
                && by == Some(request.id)
            {
                vault.iter().try_for_each(|file| self.vault.erase(file))?;
            }
        }
        self.ledger.scrub()?;
        self.ledger.write(|transaction| transaction.append(Entry::about(request, Event::Published)))
    }

    /// Also how many of its rows main has.
    fn left_by(&self, delivery: &Request, purged: &[RequestId]) -> Result<(Elsewhere, u64)> {
        let (is_from, scratch) = (self.is_from(delivery)?, self.site().layout.scratch());
        let mut sieve = Sieve::new(&is_from, "", &scratch);
        let (mut elsewhere, rows) = match delivery
            .table
            .as_ref()
            .filter(|_| delivery.snapshot.is_some())
            .map(|name| self.lakehouse.load(name))
            .transpose()?
        {
            Some(table) => (self.elsewhere(delivery, &table, &mut sieve, true)?, sieve.count(&table, table.main())?),
            None => Default::default(),
        };
        let (originals, mut session) = (self.landing().originals(delivery)?, self.ledger.read()?);
        let dossier = delivery.digest.map(|_| session.dossier(delivery)).transpose()?;
        let is_attachment = |digest| {
            dossier.iter().flat_map(Dossier::import).any(|import| {
                import.files.iter().any(|file| file.digest == digest && import.attachments.contains(&file.name))
            })
        };
        let mut others = BTreeSet::from_iter(elsewhere.also_in);
        for file in originals.into_iter().filter(|file| !is_attachment(*file)) {
            for id in session
                .search(&Search { file: Some(file), ..Search::default() })?
                .iter()
                .filter_map(|recorded| recorded.entry.request)
            {
                others.extend((!purged.contains(&id) && session.request(id)?.state != State::Purged).then_some(id));
            }
        }
        elsewhere.also_in = others.into_iter().collect();
        let since =
            Search { event: Some("backed_up".to_owned()), since: Some(delivery.created_at), ..Search::default() };
        let paths = session
            .search(&since)?
            .into_iter()
            .filter_map(|recorded| if let Event::BackedUp { path } = recorded.entry.event { Some(path) } else { None });
        elsewhere.backups = BTreeSet::from_iter(paths).into_iter().collect();
        Ok((elsewhere, rows))
    }

    /// Its dossiers stay. They hold no value, and are what its reviewers signed.
    fn bury(&self, id: RequestId, by: RequestId) -> Result<()> {
        let _ours = self.site().layout.lock(&id.to_string())?;
        let table = self.ledger.read()?.request(id)?.table;
        // A dead process may have published it.
        table.map(|table| self.lakehouse.turn(&table, &self.ledger, &self.monitor)).transpose()?;
        let delivery = self.ledger.read()?.request(id)?;
        if delivery.state != State::Purged {
            let vault = self.landing().originals(&delivery)?.into_iter().collect();
            self.ledger.write(|transaction| {
                if matches!(delivery.state, State::Pending | State::Approved) {
                    self.landing().give_up_staged(transaction, &delivery)?;
                }
                let dossiers = Vec::from_iter(
                    transaction.history(id)?.iter().filter_map(|recorded| recorded.entry.event.dossier()),
                );
                let annexes =
                    transaction.annexes_of(id)?.into_iter().filter(|annex| !dossiers.contains(annex)).collect();
                transaction.append(Entry::about(&delivery, Event::Purged { by }))?;
                transaction.append(Entry::about(
                    &delivery,
                    Event::Erased(Erasure { by: Some(by), annexes, vault, replaced: Vec::new() }),
                ))
            })?;
        }
        self.landing().erase_strays(&delivery)?;
        self.landing().discard_staged(id)
    }

    /// Of a delivery that was published: from every snapshot, and from what was made of them.
    fn cleanse(&self, name: &TableName, delivery: &Request, request: &Request) -> Result<()> {
        let _memory = self.exporter().lock_memory(name)?;
        let (is_from, folder, scratch) =
            (self.is_from(delivery)?, new_folder(request.id), self.site().layout.scratch());
        let mut sieve = Sieve::new(&is_from, &folder, &scratch);
        let mut turn = self.lakehouse.turn_for(name, &self.ledger, &self.monitor)?;
        let mut tainted = BTreeSet::new();
        for snapshot in turn.table.snapshot_ids() {
            tainted.extend((sieve.count(&turn.table, Some(snapshot))? > 0).then_some(snapshot));
        }
        let mut to_stage_again = self.erase_samples(name, &is_from, request.id)?;
        let waiting = self.ledger.read()?.awaiting(Kind::Import)?;
        for other in waiting.iter().filter(|other| other.table.as_ref() == Some(name)) {
            let staged = self.ledger.read()?.dossier(other)?.staging().map(|staging| staging.snapshot);
            to_stage_again.extend(staged.filter(|snapshot| tainted.remove(snapshot)).map(|_| other.id));
        }
        let mut needed = self.exporter().snapshots_in_use(name)?;
        needed.extend(turn.table.holds().values().map(|hold| hold.snapshot).chain(turn.table.main()));
        // A snapshot that removed the rows may still name their partitions, so it gives way to a copy that does not.
        let mut naming = turn.table.listing_partitions_of(&tainted)?;
        let commits = self.ledger.read()?.commits(name, None, None)?;
        let earlier = commits.iter().take_while(|recorded| recorded.entry.request != Some(delivery.id));
        for made in earlier.flat_map(|recorded| &recorded.entry.commit).flat_map(|commit| &commit.made) {
            naming.remove(&made.snapshot);
        }
        needed.extend(&naming);
        tainted.extend(naming);
        if !tainted.is_empty() {
            turn.commit(|table| {
                let (step, replaced) = sieve.replace(table, &(&needed & &tainted))?;
                let still_there = &tainted & &table.snapshot_ids();
                Ok(step
                    .and(table.expire(&still_there))
                    .recorded_as([Entry::about(request, Event::Cleansed { replaced })]))
            })?;
        }
        drop(turn);
        for id in to_stage_again {
            let _ours = self.site().layout.lock(&id.to_string())?;
            let other = self.ledger.read()?.request(id)?;
            match other.state {
                State::Pending | State::Approved => {
                    self.landing().stage_again(&other, "rows that its branch had were purged")?
                }
                _ => self.landing().discard_staged(id)?,
            }
        }
        let history = self.ledger.read()?.history(delivery.id)?;
        let published = history.iter().find(|recorded| matches!(recorded.entry.event, Event::Published));
        let since = published.map_or(0, |recorded| recorded.position);
        self.erase_quotes(name, since, request.id)?;
        self.exporter().cleanse(name, since, request.id)
    }

    /// A rule on the whole table may have given one of the purged values as its result, for any delivery since.
    fn erase_quotes(&self, table: &TableName, since: u64, by: RequestId) -> Result<()> {
        const ERASED: &str = "[erased]";
        self.ledger.write(|transaction| {
            let verdicts =
                [transaction.all("staged", Some(table))?, transaction.all("quarantined", Some(table))?].concat();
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
                    .for_each(|finding| finding.requote(ERASED));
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
        &self,
        table: &TableName,
        is_from: &dyn Fn(&str) -> bool,
        by: RequestId,
    ) -> Result<BTreeSet<RequestId>> {
        self.ledger.write(|transaction| {
            let mut having = BTreeSet::new();
            for recorded in transaction.all("staged", Some(table))? {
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
}
