//! What the ledger records of each table, and the search for a version of the table's metadata that
//! agrees with it.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::{Digest, ErrorKind, FileDigest, Result};
use icelock_ledger::{
    Commit, Entry, Event, EventKind, Hold, Ledger, Recorded, RequestId, Search, Session, Staging,
};
use icelock_site::TableName;
use icelock_store::Store;

use crate::{Lakehouse, Table, staging_branch_name};

/// What the ledger records of every table.
#[derive(Default)]
pub struct TableRecords {
    pub tables: BTreeMap<TableName, TableRecord>,
    /// The size that the ledger had when these records were read from it.
    pub size: u64,
}

/// What the ledger records of one table.
///
/// Each file and snapshot is kept with its source, which names what wrote it in words for a
/// message, such as `I-12`.
#[derive(Default, Clone)]
pub struct TableRecord {
    last: Option<LastCommit>,
    /// The digest and the source of each file, by the file's name.
    pub files: BTreeMap<String, (FileDigest, String)>,
    snapshots: BTreeMap<i64, SnapshotRecord>,
    /// The snapshots that were staged. They disappear with their branches, which takes no commit on
    /// the ledger.
    staged: BTreeSet<i64>,
    /// Each hold by its name, or `None` for one that was lifted.
    holds: BTreeMap<String, Option<Hold>>,
    /// The deliveries that are staged, and are waiting to be published.
    pub waiting: BTreeMap<RequestId, Staging>,
}

#[derive(Clone)]
struct LastCommit {
    commit: Commit,
    /// The source of the commit that moved main to where it is, which may be an earlier commit.
    main_source: String,
}

#[derive(Clone)]
struct SnapshotRecord {
    /// The digest of all that the metadata says about the snapshot.
    digest: Digest,
    source: String,
}

/// A table as the catalog has it, and as the ledger says that it should be.
pub struct Versions {
    /// The catalog's version, or the error if that cannot be read.
    pub current: Result<Option<Table>>,
    /// The version that agrees best with the ledger, or `None` if no version that agrees is left.
    /// It lacks any snapshot that no such version has.
    pub recorded: Option<Table>,
}

impl TableRecords {
    /// Updates the records with the ledger's next entry.
    pub fn add_entry(&mut self, recorded: &Recorded) {
        self.size = recorded.position + 1;

        let entry = &recorded.entry;
        let writes_to_table = entry.table_files().next().is_some() || entry.commit.is_some();
        for table in entry.tables() {
            if writes_to_table || self.tables.contains_key(table) {
                self.tables
                    .entry(table.clone())
                    .or_default()
                    .add_entry(entry);
            }
        }
    }
}

impl TableRecord {
    /// Reads a table's record from the ledger.
    pub fn read(session: &mut Session<'_>, table: &TableName) -> Result<Self> {
        let mut record = Self::default();
        for recorded in session.search(&Search {
            table: Some(table.to_string()),
            except: Some(EventKind::Read),
            ..Search::default()
        })? {
            record.add_entry(&recorded.entry);
        }
        Ok(record)
    }

    /// Updates the record with the table's next entry on the ledger.
    pub fn add_entry(&mut self, entry: &Entry) {
        let source = match entry.request {
            Some(id) => String::from(id),
            None => format!("when it was {}", entry.event.kind()),
        };
        for file in entry.table_files() {
            self.files
                .insert(file.name.clone(), (file.clone(), source.clone()));
        }
        if let Some(id) = entry.request {
            self.update_waiting(id, &entry.event);
        }
        if let Some(commit) = &entry.commit {
            self.add_commit(commit, source);
        }
    }

    /// Returns the token of the table's last commit.
    pub fn token(&self) -> Option<&str> {
        self.last.as_ref().map(|last| last.commit.token.as_str())
    }

    /// Returns whether anything was committed to the table. Until then, the catalog need not have
    /// it.
    pub fn has_entered_the_catalog(&self) -> bool {
        self.last.is_some()
            || self
                .waiting
                .values()
                .any(|staging| staging.branch.is_some())
    }

    /// Returns whether the ledger accounts for a snapshot, as either published or staged.
    pub fn has_snapshot(&self, snapshot: i64) -> bool {
        self.snapshots.contains_key(&snapshot) || self.staged.contains(&snapshot)
    }

    /// Returns the holds that have not been lifted, by name.
    pub fn holds(&self) -> BTreeMap<String, Hold> {
        self.holds
            .iter()
            .filter_map(|(name, hold)| Some((name.clone(), (*hold)?)))
            .collect()
    }

    /// Returns the waiting deliveries whose branches this version of the table does not have as
    /// they were staged.
    pub fn deliveries_with_broken_branch(
        &self,
        table: &Table,
        session: &mut Session<'_>,
    ) -> Result<Vec<RequestId>> {
        let mut ids = Vec::new();
        for (id, staging) in &self.waiting {
            if !table.check_staged_branch(staging, session)?.is_empty() {
                ids.push(*id);
            }
        }
        Ok(ids)
    }

    /// Describes how a version of the table differs from this record, apart from its files and
    /// staging branches.
    pub fn differences(&self, table: &Table) -> Vec<String> {
        let mut problems = self.damage(table);
        for name in table.holds().into_keys() {
            let is_recorded = matches!(self.holds.get(&name), Some(Some(_)));
            if !is_recorded {
                problems.push(format!(
                    "another tool made the tag {name}; `icelock table lift` removes it"
                ));
            }
        }
        problems
    }

    /// Describes those of the differences that only a repair can undo.
    pub fn damage(&self, table: &Table) -> Vec<String> {
        let mut problems = self.alterations(table);

        for id in self.snapshots_missing_from(table) {
            let source = &self.snapshots[&id].source;
            problems.push(format!(
                "snapshot {id} (from {source}) is gone, and the ledger has not expired it"
            ));
        }

        let actual_holds = table.holds();
        for (name, hold) in &self.holds {
            if hold.is_some() && actual_holds.get(name) != hold.as_ref() {
                problems.push(format!(
                    "the hold {name} was changed or removed without review"
                ));
            }
        }
        problems
    }

    /// Returns the recorded snapshots that a version of the table lacks, apart from staged ones.
    pub fn snapshots_missing_from(&self, table: &Table) -> BTreeSet<i64> {
        self.snapshots
            .keys()
            .copied()
            .filter(|id| !table.has_snapshot(*id) && !self.staged.contains(id))
            .collect()
    }

    fn update_waiting(&mut self, id: RequestId, event: &Event) {
        match event {
            Event::Staged { staging, .. } => {
                if staging.branch.is_some() {
                    self.staged.insert(staging.snapshot);
                }
                self.waiting.insert(id, staging.clone());
            }
            Event::Rejected
            | Event::Rechecked
            | Event::Quarantined { .. }
            | Event::Published
            | Event::Purged { .. } => {
                self.waiting.remove(&id);
            }
            _ => {}
        }
    }

    fn add_commit(&mut self, commit: &Commit, source: String) {
        for made in &commit.made {
            self.snapshots.insert(
                made.snapshot,
                SnapshotRecord {
                    digest: made.record,
                    source: source.clone(),
                },
            );
        }
        for id in &commit.expired {
            self.snapshots.remove(id);
        }
        self.holds.extend(commit.holds.clone());

        let main_source = match self.last.take() {
            Some(previous) if previous.commit.main == commit.main => previous.main_source,
            _ => source,
        };
        self.last = Some(LastCommit {
            commit: commit.clone(),
            main_source,
        });
    }

    fn main(&self) -> Option<i64> {
        self.last.as_ref()?.commit.main
    }

    /// Returns a version without the snapshots and the changes of tags that other engines made. Our
    /// own commits go on after another engine has changed a tag, so every later version may have
    /// that change.
    ///
    /// Returns `None` for a version that differs in more than can be undone here, apart from lost
    /// snapshots.
    fn undo_foreign_changes(&self, version: &Table) -> Option<Table> {
        if version.main() != self.main() {
            return None;
        }

        let ids = version.history().into_iter().map(|snapshot| snapshot.id);
        let foreign: BTreeSet<i64> = ids.filter(|id| !self.has_snapshot(*id)).collect();
        let without_foreign = version.without_snapshots(&foreign).ok()?;
        let undone = without_foreign.with_holds(&self.holds()).ok()?;

        if !undone.is_ours() || !self.alterations(&undone).is_empty() {
            return None;
        }
        Some(undone)
    }

    /// Describes what a version of the table has that is not as recorded. What it lacks is left
    /// out.
    fn alterations(&self, table: &Table) -> Vec<String> {
        let mut problems = Vec::new();
        if table.main() != self.main() {
            problems.push(self.describe_moved_main(table));
        }

        if let Some(LastCommit { commit, .. }) = &self.last
            && (commit.shape != table.shape() || commit.properties != table.properties_digest())
        {
            problems.push(
                "its identity, label, columns, partitioning, properties or snapshot log were \
                 changed without review"
                    .to_owned(),
            );
        }

        for snapshot in table.history() {
            let id = snapshot.id;
            match self.snapshots.get(&id) {
                Some(recorded) if recorded.digest == snapshot.record => {}
                Some(SnapshotRecord { source, .. }) => {
                    problems.push(format!(
                        "what the metadata says of snapshot {id} (from {source}) was altered"
                    ));
                }
                None => problems.push(format!(
                    "it has snapshot {id}, and the ledger does not account for it"
                )),
            }
        }
        problems
    }

    fn describe_moved_main(&self, table: &Table) -> String {
        let actual = match table.main() {
            Some(main) => format!("snapshot {main}"),
            None => "no snapshot".to_owned(),
        };
        let mut problem = format!("main is at {actual}, and the ledger does not account for it");
        if let Some(last) = &self.last
            && let Some(main) = last.commit.main
        {
            problem.push_str(&format!(
                "; {} was published as snapshot {main}",
                last.main_source
            ));
        }
        problem
    }
}

impl Lakehouse {
    /// Finds the version of a table's metadata that agrees best with the ledger. The caller holds
    /// the table's lock.
    ///
    /// `copies` are copies of the table's folder, and are searched last. The recorded version has
    /// the branches of the waiting deliveries and of those that are `in_progress`, and no others.
    pub fn recorded_version(
        &self,
        ledger: &Ledger,
        name: &TableName,
        record: &TableRecord,
        copies: &[Store],
        in_progress: &[RequestId],
    ) -> Result<Versions> {
        let current = match self.find(name) {
            Err(fault) if fault.kind == ErrorKind::Fault => return Err(fault),
            found => found,
        };
        let readable = match &current {
            Ok(table) => table.as_ref(),
            Err(_) => None,
        };

        let mut search = VersionSearch {
            record,
            ledger,
            best: None,
        };
        if let Some(table) = readable {
            search.consider(table)?;
        }
        let should_exist = readable.is_some() || record.has_entered_the_catalog();
        if should_exist && !search.is_finished() {
            for version in self.stored_versions(name, readable, record.token(), copies)? {
                search.consider(&version)?;
                if search.is_finished() {
                    break;
                }
            }
        }

        let Some(best) = search.best else {
            return Ok(Versions {
                current,
                recorded: None,
            });
        };
        let recorded = best.without_stale_branches(record, in_progress)?;
        Ok(Versions {
            current,
            recorded: Some(recorded),
        })
    }
}

/// A search for the version that lacks the fewest snapshots and, among those, the fewest branches.
struct VersionSearch<'a> {
    record: &'a TableRecord,
    ledger: &'a Ledger,
    best: Option<Candidate>,
}

/// A version of a table that agrees with the ledger, apart from what it lacks.
struct Candidate {
    table: Table,
    missing_snapshots: usize,
    /// The waiting deliveries whose branches it does not have as they were staged.
    broken_branches: Vec<RequestId>,
}

impl VersionSearch<'_> {
    fn consider(&mut self, version: &Table) -> Result<()> {
        let Some(table) = self.record.undo_foreign_changes(version) else {
            return Ok(());
        };
        let missing_snapshots = self.record.snapshots_missing_from(&table).len();
        let broken_branches = self
            .record
            .deliveries_with_broken_branch(&table, &mut self.ledger.read()?)?;

        let candidate = Candidate {
            table,
            missing_snapshots,
            broken_branches,
        };
        if self
            .best
            .as_ref()
            .is_none_or(|best| candidate.losses() < best.losses())
        {
            self.best = Some(candidate);
        }
        Ok(())
    }

    /// Returns whether a version has been found that lacks nothing.
    fn is_finished(&self) -> bool {
        self.best
            .as_ref()
            .is_some_and(|best| best.losses() == (0, 0))
    }
}

impl Candidate {
    /// Returns how many snapshots and how many branches the version lacks, in the order in which
    /// they matter.
    fn losses(&self) -> (usize, usize) {
        (self.missing_snapshots, self.broken_branches.len())
    }

    /// Returns the version with no staged snapshots but those of intact waiting deliveries and of
    /// `in_progress`.
    fn without_stale_branches(
        &self,
        record: &TableRecord,
        in_progress: &[RequestId],
    ) -> Result<Table> {
        let mut kept: BTreeSet<i64> = self
            .table
            .history()
            .iter()
            .map(|snapshot| snapshot.id)
            .collect();
        let intact = record
            .waiting
            .keys()
            .filter(|id| !self.broken_branches.contains(id));
        kept.extend(
            intact
                .chain(in_progress)
                .filter_map(|id| self.table.branch(&staging_branch_name(*id))),
        );

        let stale = &self.table.snapshot_ids() - &kept;
        self.table.without_snapshots(&stale)
    }
}
