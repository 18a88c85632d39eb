//! What the ledger says that a table holds, and the version of its metadata that agrees.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Digest, ErrorKind, FileDigest, Result, text};
use icelock_ledger::{Commit, Entry, Event, Hold, Ledger, Recorded, RequestId, Search, Session, Staging};
use icelock_site::TableName;
use icelock_store::Store;

use crate::{Lakehouse, Table, branch_of};

/// Of each table.
#[derive(Default)]
pub struct Claims {
    pub tables: BTreeMap<TableName, Claim>,
    /// Of the ledger, when this was read from it.
    pub size: u64,
}

/// Each file and snapshot is noted with what wrote it.
#[derive(Default, Clone)]
pub struct Claim {
    last: Option<(Commit, String)>,
    pub files: BTreeMap<String, (FileDigest, String)>,
    snapshots: BTreeMap<i64, (Digest, String)>,
    /// These go with their branches, which takes no commit on the ledger.
    staged: BTreeSet<i64>,
    holds: BTreeMap<String, Option<Hold>>,
    pub waiting: BTreeMap<RequestId, Staging>,
}

/// A table as the catalog has it, and as it should be.
pub struct Versions {
    /// An error if the catalog's version cannot be read.
    pub current: Result<Option<Table>>,
    /// `None` if no version is left that agrees with the ledger. It lacks any snapshot that no such version has.
    pub recorded: Option<Table>,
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
    pub fn of(session: &mut Session<'_>, table: &TableName) -> Result<Self> {
        let mut claim = Self::default();
        for recorded in session.search(&Search { table: Some(table.to_string()), ..Search::default() })? {
            claim.note(&recorded.entry);
        }
        Ok(claim)
    }

    /// Of its last commit.
    pub fn token(&self) -> Option<&str> {
        self.last.as_ref().map(|(last, _)| last.token.as_str())
    }

    /// Before that, the catalog need not have it.
    pub fn has_entered_the_catalog(&self) -> bool {
        self.last.is_some() || self.waiting.values().any(|staging| staging.branch.is_some())
    }

    pub fn knows(&self, snapshot: i64) -> bool {
        self.snapshots.contains_key(&snapshot) || self.staged.contains(&snapshot)
    }

    /// The waiting deliveries whose branches this version does not have as they were staged.
    pub fn without_their_branch(&self, table: &Table, session: &mut Session<'_>) -> Result<Vec<RequestId>> {
        let mut ids = Vec::new();
        for (id, staging) in &self.waiting {
            if !table.branch_damage(staging, session)?.is_empty() {
                ids.push(*id);
            }
        }
        Ok(ids)
    }

    /// How a version of the table differs from what the ledger says, its files and staging branches apart.
    pub fn differences(&self, table: &Table) -> Vec<String> {
        let mut problems = self.damage(table);
        let foreign = table.holds().into_keys().filter(|name| self.holds.get(name).is_none_or(Option::is_none));
        problems
            .extend(foreign.map(|name| format!("another tool made the tag {name}; `icelock table lift` removes it")));
        problems
    }

    /// Those differences that only a repair undoes.
    pub fn damage(&self, table: &Table) -> Vec<String> {
        let mut problems = self.alterations(table);
        for id in self.gone_from(table) {
            let (_, from) = &self.snapshots[&id];
            problems.push(format!("snapshot {id} (from {from}) is gone, and the ledger has not expired it"));
        }
        let holds = table.holds();
        let moved = self.holds.iter().filter(|(name, hold)| hold.is_some() && holds.get(*name) != hold.as_ref());
        problems.extend(moved.map(|(name, _)| format!("the hold {name} was changed or removed without review")));
        problems
    }

    /// The snapshots that a version lacks.
    pub fn gone_from(&self, table: &Table) -> BTreeSet<i64> {
        self.snapshots.keys().copied().filter(|id| !table.has_snapshot(*id) && !self.staged.contains(id)).collect()
    }

    pub fn holds(&self) -> BTreeMap<String, Hold> {
        self.holds.iter().filter_map(|(name, hold)| Some((name.clone(), (*hold)?))).collect()
    }

    /// Our own commits go on after another engine has changed a tag, so every version since may have that change.
    /// `None` for a version that differs in more than can be undone here, lost snapshots apart.
    fn undo_foreign_changes(&self, version: &Table) -> Option<Table> {
        if version.main() != self.last.as_ref().and_then(|(last, _)| last.main) {
            return None;
        }
        let foreign = version.history().into_iter().map(|snapshot| snapshot.id).filter(|id| !self.knows(*id));
        let undone = version.without(&foreign.collect()).and_then(|own| own.with_holds(&self.holds())).ok()?;
        (undone.is_ours() && self.alterations(&undone).is_empty()).then_some(undone)
    }

    fn alterations(&self, table: &Table) -> Vec<String> {
        let (mut problems, last) = (Vec::new(), self.last.as_ref());
        if table.main() != last.and_then(|(last, _)| last.main) {
            let recorded =
                last.and_then(|(last, from)| Some(format!("; {from} was published as snapshot {}", last.main?)));
            let main = table.main().map_or("no snapshot".to_owned(), |main| format!("snapshot {main}"));
            problems
                .push(format!("main is at {main}, and the ledger does not account for it{}", text::or_blank(recorded)));
        }
        if last.is_some_and(|(last, _)| last.shape != table.shape() || last.properties != table.properties_digest()) {
            problems.push(
                "its identity, label, columns, partitioning, properties or snapshot log were changed without review"
                    .to_owned(),
            );
        }
        problems.extend(table.history().into_iter().filter_map(|snapshot| match self.snapshots.get(&snapshot.id) {
            Some((record, _)) if *record == snapshot.record => None,
            Some((_, from)) => {
                Some(format!("what the metadata says of snapshot {} (from {from}) was altered", snapshot.id))
            }
            None => Some(format!("it has snapshot {}, and the ledger does not account for it", snapshot.id)),
        }));
        problems
    }

    pub fn note(&mut self, entry: &Entry) {
        let from = entry.request.map_or(format!("when it was {}", entry.event.kind()), String::from);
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

impl Lakehouse {
    /// The caller holds the table's lock. `copies` are of its folder, and are searched last. The recorded version has
    /// the branches of the waiting deliveries and of those that are `under_way`, and no others.
    pub fn recorded_version(
        &self,
        ledger: &Ledger,
        name: &TableName,
        claim: &Claim,
        copies: &[Store],
        under_way: &[RequestId],
    ) -> Result<Versions> {
        let current = match self.find(name) {
            Err(fault) if fault.kind == ErrorKind::Fault => return Err(fault),
            found => found,
        };
        let readable = current.as_ref().ok().and_then(Option::as_ref);
        // The best is the one that lacks the fewest snapshots, and then the fewest branches.
        let mut best: Option<(Table, usize, Vec<RequestId>)> = None;
        let mut consider = |version: Table| -> Result<bool> {
            if let Some(version) = claim.undo_foreign_changes(&version) {
                let gone = claim.gone_from(&version).len();
                let lacking = claim.without_their_branch(&version, &mut ledger.read()?)?;
                if best.as_ref().is_none_or(|(_, fewest, known)| (gone, lacking.len()) < (*fewest, known.len())) {
                    best = Some((version, gone, lacking));
                }
            }
            Ok(best.as_ref().is_some_and(|(_, gone, lacking)| *gone == 0 && lacking.is_empty()))
        };
        let is_current = readable.cloned().map(&mut consider).transpose()? == Some(true);
        if !is_current && (readable.is_some() || claim.has_entered_the_catalog()) {
            for version in self.versions(name, readable, claim.token(), copies)? {
                if consider(version)? {
                    break;
                }
            }
        }
        let Some((version, _, lacking)) = best else { return Ok(Versions { current, recorded: None }) };
        let waiting = claim.waiting.keys().filter(|id| !lacking.contains(id));
        let branches = waiting.chain(under_way).filter_map(|id| version.branch(&branch_of(*id)));
        let kept = BTreeSet::from_iter(version.history().iter().map(|snapshot| snapshot.id).chain(branches));
        Ok(Versions { current, recorded: Some(version.without(&(&version.snapshot_ids() - &kept))?) })
    }
}
