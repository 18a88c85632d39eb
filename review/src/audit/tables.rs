//! Whether each table is what the ledger says: nothing in it without review, nothing reviewed missing or altered.

use std::collections::{BTreeMap, BTreeSet};

use icelock_lakehouse::Table;
use icelock_ledger::{Commit, Entry, Event, Hold, Recorded, RequestId, Staging};
use icelock_site::TableName;
use icelock_trust::{Digest, Error, FileDigest, Result, text};

use super::Audit;
use crate::Gate;

/// What the ledger says that each table holds.
#[derive(Default)]
pub struct Claims {
    tables: BTreeMap<TableName, Claim>,
    /// Of the ledger, when this was read from it.
    size: u64,
}

/// Each file and snapshot is noted with what wrote it.
#[derive(Default, Clone)]
struct Claim {
    last: Option<(Commit, String)>,
    files: BTreeMap<String, (FileDigest, String)>,
    snapshots: BTreeMap<i64, (Digest, String)>,
    /// These go with their branches, which takes no commit on the ledger.
    staged: BTreeSet<i64>,
    holds: BTreeMap<String, Option<Hold>>,
    waiting: BTreeMap<RequestId, Staging>,
}

impl Claims {
    pub fn note(&mut self, recorded: &Recorded) {
        self.size = recorded.position + 1;
        let entry = &recorded.entry;
        if let Some(table) = entry.table.as_ref().filter(|table| {
            entry.table_files().next().is_some() || entry.commit.is_some() || self.tables.contains_key(table)
        }) {
            self.tables.entry(table.clone()).or_default().note(entry);
        }
    }
}

impl Claim {
    fn note(&mut self, entry: &Entry) {
        let from = entry.request.map_or(format!("when it was {}", entry.event.name()), String::from);
        self.files.extend(entry.table_files().map(|file| (file.name.clone(), (file.clone(), from.clone()))));
        match (&entry.event, entry.request) {
            (Event::Staged { staging, .. }, Some(id)) => {
                self.staged.extend(staging.branch.as_ref().map(|_| staging.snapshot));
                self.waiting.insert(id, staging.clone());
            }
            (Event::Rejected | Event::Quarantined { .. } | Event::Published | Event::Purged { .. }, Some(id)) => {
                drop(self.waiting.remove(&id))
            }
            _ => {}
        }
        let Some(commit) = &entry.commit else { return };
        self.snapshots.extend(commit.made.iter().map(|made| (made.snapshot, (made.record, from.clone()))));
        commit.expired.iter().for_each(|id| _ = self.snapshots.remove(id));
        self.holds.extend(commit.holds.clone());
        let mover = self.last.take().filter(|(last, _)| last.main == commit.main).map_or(from, |(_, earlier)| earlier);
        self.last = Some((Commit::clone(commit), mover));
    }
}

impl Gate {
    pub(super) fn verify_tables(&self, mut claims: Claims, audit: &mut Audit) -> Result<()> {
        self.site().feeds.values().for_each(|feed| _ = claims.tables.entry(feed.table.clone()).or_default());
        for name in Vec::from_iter(claims.tables.keys().cloned()) {
            let mut found = self.verify_table(&name, &claims.tables[&name])?;
            // A site in use moves on while it is audited, which can look like a problem. One that is real stays.
            for _ in 0..3 {
                if found.problems.is_empty() || self.ledger.read()?.size()? == claims.size {
                    break;
                }
                // With main standing still, a long audit of a busy table can catch up.
                let _turn = self.lakehouse.lock(&name)?;
                let mut newer = Claims::default();
                self.ledger.verify(None, |recorded| newer.note(recorded))?;
                claims.size = newer.size;
                claims.tables.extend(newer.tables);
                found = self.verify_table(&name, &claims.tables[&name])?;
            }
            audit.snapshots += found.snapshots;
            audit.data_files += found.data_files;
            audit.problems.extend(found.problems.into_iter().map(|problem| format!("{name}: {problem}")));
        }
        Ok(())
    }

    fn verify_table(&self, name: &TableName, claim: &Claim) -> Result<Audit> {
        let mut found = Audit::default();
        let checked = self.lakehouse.find(name).and_then(|table| match table {
            Some(table) => {
                let mut claim = claim.clone();
                // A commit precedes its entries.
                table
                    .unrecorded(&self.ledger, claim.last.as_ref().map(|(last, _)| last.token.as_str()))?
                    .iter()
                    .for_each(|entry| claim.note(entry));
                found.problems = differences(&table, &claim);
                self.verify_files(&table, &claim, &mut found)
            }
            None if claim.last.is_none() && claim.waiting.values().all(|staging| staging.branch.is_none()) => Ok(()),
            None => Err(Error::refused("it is missing from the catalog")),
        });
        self.monitor.go_on()?;
        // A table that cannot be read is not verified.
        found.problems.extend(checked.err().map(|cause| format!("the table cannot be read: {cause}")));
        Ok(found)
    }

    /// A manifest's digest fixes the files that it lists, so each snapshot reads exactly what was recorded for it.
    fn verify_files(&self, table: &Table, claim: &Claim, found: &mut Audit) -> Result<()> {
        let (mut snapshots, mut names) =
            (Vec::from_iter(table.history().iter().map(|snapshot| snapshot.id)), BTreeSet::new());
        found.snapshots = snapshots.len();
        for (id, staging) in &claim.waiting {
            let damage = table.branch_damage(staging, &mut self.ledger.read()?)?;
            snapshots.extend((damage.is_empty() && staging.branch.is_some()).then_some(staging.snapshot));
            found.problems.extend(damage.into_iter().map(|finding| format!("{id}: {}", finding.problem)));
            names.extend(staging.data_files.iter().chain([&staging.manifest]).map(|file| file.name.clone()));
        }
        names.extend(table.reachable(snapshots, |cause| {
            found.problems.push(cause.message);
            Ok(())
        })?);
        let task = self.monitor.task(
            "verifying data files",
            names.iter().filter_map(|name| claim.files.get(name)).map(|(file, _)| file.bytes).sum(),
        );
        for name in &names {
            found.data_files += usize::from(name.starts_with("data/"));
            found.problems.extend(match claim.files.get(name) {
                Some((file, from)) => table.damage(file, &task)?.map(|damage| format!("{name} (from {from}) {damage}")),
                None => Some(format!("a snapshot reads {name}, and the ledger does not account for it")),
            });
        }
        Ok(())
    }
}

fn differences(table: &Table, claim: &Claim) -> Vec<String> {
    let (mut problems, last) = (Vec::new(), claim.last.as_ref());
    if table.main() != last.and_then(|(last, _)| last.main) {
        let recorded = last.and_then(|(last, from)| Some(format!("; {from} was published as snapshot {}", last.main?)));
        let main = table.main().map_or("no snapshot".to_owned(), |main| format!("snapshot {main}"));
        problems.push(format!("main is at {main}, and the ledger does not account for it{}", text::or_blank(recorded)));
    }
    if last.is_some_and(|(last, _)| last.shape != table.shape() || last.properties != table.properties_digest()) {
        problems.push(
            "its identity, label, columns, partitioning, properties or snapshot log were changed without review"
                .to_owned(),
        );
    }
    problems.extend(table.history().into_iter().filter_map(|snapshot| match claim.snapshots.get(&snapshot.id) {
        Some((record, _)) if *record == snapshot.record => None,
        Some((_, from)) => {
            Some(format!("what the metadata says of snapshot {} (from {from}) was altered", snapshot.id))
        }
        None => Some(format!("it has snapshot {}, and the ledger does not account for it", snapshot.id)),
    }));
    let gone = claim.snapshots.iter().filter(|(id, _)| !table.has_snapshot(**id) && !claim.staged.contains(id));
    problems.extend(
        gone.map(|(id, (_, from))| format!("snapshot {id} (from {from}) is gone, and the ledger has not expired it")),
    );
    let holds = table.holds();
    let moved = claim.holds.iter().filter(|(name, hold)| hold.is_some() && holds.get(*name) != hold.as_ref());
    problems.extend(moved.map(|(name, _)| format!("the hold {name} was changed or removed without review")));
    let foreign = holds.keys().filter(|name| claim.holds.get(*name).is_none_or(Option::is_none));
    problems.extend(foreign.map(|name| format!("another tool made the tag {name}; `icelock table lift` removes it")));
    problems
}
