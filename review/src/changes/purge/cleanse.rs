//! Taking published rows out of every snapshot, and out of what was made of them.
#![expect(clippy::disallowed_methods, reason = "annexes are read here to be erased, and are shown to no one")]

use std::collections::BTreeSet;

use icelock_lakehouse::Sieve;
use icelock_ledger::{Dossier, Entry, Erasure, Event, Kind, Request, RequestId, State, new_folder};
use icelock_site::TableName;
use icelock_trust::{Finding, Result};

use crate::Gate;

impl Gate {
    pub(super) fn cleanse(&self, name: &TableName, deliveries: &[Request], request: &Request) -> Result<()> {
        let _memory = self.exporter().lock_memory(name)?;
        let is_from = self.is_from(deliveries)?;
        let folder = new_folder(request.id);
        let scratch = self.site().layout.scratch();
        let mut sieve = Sieve::new(&is_from, &folder, &scratch);
        let mut turn = self.lakehouse.turn_for(name, &self.ledger, &self.monitor)?;
        let mut tainted = BTreeSet::new();
        for snapshot in turn.table.snapshot_ids() {
            if sieve.count(&turn.table, Some(snapshot))? > 0 {
                tainted.insert(snapshot);
            }
        }
        self.exporter().note_purge(&turn.table, &self.is_from_in_sql(deliveries)?, &tainted, request.id)?;
        let mut to_stage_again = self.erase_samples(name, &is_from, request.id)?;
        let waiting = self.ledger.read()?.awaiting(Kind::Import)?;
        for other in waiting.iter().filter(|other| other.table.as_ref() == Some(name)) {
            let staged = self.ledger.read()?.dossier(other)?.staging().map(|staging| staging.snapshot);
            if staged.is_some_and(|snapshot| tainted.remove(&snapshot)) {
                to_stage_again.insert(other.id);
            }
        }
        let mut needed = self.exporter().snapshots_in_use(name)?;
        needed.extend(turn.table.holds().values().map(|hold| hold.snapshot).chain(turn.table.main()));

        let commits = self.ledger.read()?.commits(name, None, None)?;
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
                let (step, replaced) = sieve.replace(table, &(&needed & &tainted))?;
                let still_there = &tainted & &table.snapshot_ids();
                let cleansed = Entry::about(request, Event::Cleansed { replaced, whole: whole.clone() });
                Ok(step.and(table.expire(&still_there)).recorded_as([cleansed]))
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
        let since = later.first().map_or(0, |published| published.position);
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
