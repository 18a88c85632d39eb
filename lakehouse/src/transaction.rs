//! Table transactions, which are the only way in which a table's main, columns or holds change.
//!
//! One process at a time changes a table. It starts from what the ledger last recorded, and records
//! its own commit there. Before each commit it writes a signed note of the commit's ledger entries
//! into the table's location. If the process dies after the commit, the next table transaction
//! finds the note and records those entries.

use std::collections::{BTreeMap, BTreeSet};

use iceberg::TableUpdate;
use icelock_base::{Digest, Error, FileDigest, Monitor, Result, random_hex, text};
use icelock_ledger::{Commit, Entry, Event, Hold, Ledger, Made};
use icelock_site::{Lock, LockName, TableName};

use crate::commit::{Attempt, EncodedTable, missing_table_error, needs_repair};
use crate::properties::{COMMIT, LABEL};
use crate::snapshot::is_staged;
use crate::{Lakehouse, Table, TableChange};

/// The sole right to change a table, which lasts until this is dropped. Deliveries can still be
/// staged meanwhile, because that moves nothing but their own branches.
pub struct TableTransaction<'a> {
    pub table: Table,
    /// The table's last commit on the ledger, or `None` before its first.
    pub last: Option<Commit>,
    pub(crate) lakehouse: &'a Lakehouse,
    pub(crate) ledger: &'a Ledger,
    pub(crate) monitor: &'a Monitor,
    pub(crate) _table_lock: Lock,
}

/// A table's next version, whose note is written, and the entries that record it.
pub(crate) struct PreparedCommit {
    pub after: EncodedTable,
    pub entries: Vec<Entry>,
}

impl Lakehouse {
    /// Waits for the table's lock, and records any commit that a dead process left unrecorded.
    /// Returns `None` if the table is not in the catalog.
    pub fn begin<'a>(
        &'a self,
        name: &TableName,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
    ) -> Result<Option<TableTransaction<'a>>> {
        self.begin_with(name, ledger, monitor, || self.find(name))
    }

    /// Works like [`Self::begin`], but fails if the table is not in the catalog.
    pub fn begin_existing<'a>(
        &'a self,
        name: &TableName,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
    ) -> Result<TableTransaction<'a>> {
        self.begin(name, ledger, monitor)?
            .ok_or_else(|| missing_table_error(name))
    }

    /// Works like [`Self::begin`], with the table that `load` returns once the lock is held.
    pub(crate) fn begin_with<'a>(
        &'a self,
        name: &TableName,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
        load: impl FnOnce() -> Result<Option<Table>>,
    ) -> Result<Option<TableTransaction<'a>>> {
        let table_lock = self.lock(name)?;
        let Some(table) = load()? else {
            return Ok(None);
        };
        let last = ledger.read()?.last_commit(name)?;
        let mut transaction = TableTransaction {
            table,
            last,
            lakehouse: self,
            ledger,
            monitor,
            _table_lock: table_lock,
        };

        let unrecorded = transaction
            .table
            .unrecorded_entries(ledger, token_of(transaction.last.as_ref()))?;
        transaction.record(unrecorded)?;
        Ok(Some(transaction))
    }

    /// Fails unless the catalog has the table as the ledger last recorded it. It takes no lock, so
    /// it does not wait for a commit that is in progress.
    pub fn require_as_recorded(&self, name: &TableName, ledger: &Ledger) -> Result<()> {
        self.find_as_recorded(name, ledger)?;
        Ok(())
    }

    /// Works like [`Self::require_as_recorded`], and returns the very version that it checked.
    pub fn find_as_recorded(&self, name: &TableName, ledger: &Ledger) -> Result<Option<Table>> {
        loop {
            let last = ledger.read()?.last_commit(name)?;
            let Some(table) = self.find(name)? else {
                return if last.is_some() {
                    Err(missing_table_error(name))
                } else {
                    Ok(None)
                };
            };
            let Err(problem) = table.require_as_committed(last.as_ref()) else {
                return Ok(Some(table));
            };

            // A commit of ours may have landed without being recorded yet.
            let token = token_of(last.as_ref());
            if !table.unrecorded_entries(ledger, token)?.is_empty() {
                return Ok(Some(table));
            }

            // If the ledger has moved on meanwhile, the table was compared with an outdated commit.
            let latest = ledger.read()?.last_commit(name)?;
            if token_of(latest.as_ref()) == token {
                return Err(problem);
            }
        }
    }

    /// Waits for a table's lock.
    pub fn lock(&self, name: &TableName) -> Result<Lock> {
        self.layout.lock(lock_name(name))
    }

    /// Waits for a table's lock, or returns `None` if the caller holds it already.
    pub(crate) fn lock_unless_held(&self, name: &TableName) -> Result<Option<Lock>> {
        if self.layout.locks().is_held_here(&lock_name(name)) {
            return Ok(None);
        }
        Ok(Some(self.lock(name)?))
    }
}

impl TableTransaction<'_> {
    /// Commits the change that `build_change` returns, and records it on the ledger. Whenever a
    /// staging gets in between, `build_change` is called again with the table as it then is.
    pub fn commit(
        &mut self,
        mut build_change: impl FnMut(&Table) -> Result<TableChange>,
    ) -> Result<()> {
        let lakehouse = self.lakehouse;
        let name = self.table.name.clone();
        let mut is_retry = false;
        lakehouse.retry_on_conflict(&name, || {
            if is_retry {
                self.reload()?;
            }
            is_retry = true;
            self.try_commit(&mut build_change)
        })
    }

    /// Loads the table from the catalog again.
    pub fn reload(&mut self) -> Result<()> {
        self.table = self.lakehouse.load(&self.table.name)?;
        Ok(())
    }

    /// Fails unless the table is as the ledger last recorded it.
    pub fn require_as_recorded(&self) -> Result<()> {
        self.table.require_as_committed(self.last.as_ref())
    }

    /// Fails unless each of these files has the digest that the ledger recorded.
    pub fn verify_files(&self, names: &BTreeSet<String>) -> Result<()> {
        self.table.verify_files(names, self.ledger, self.monitor)
    }

    /// Deletes files of the table. Fails if another worker has taken the table over meanwhile.
    pub fn delete<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> Result<()> {
        self.lakehouse.layout.locks().confirm()?;
        self.table.files.delete(names)
    }

    /// Makes `after` the table's current version, and records that on the ledger. The updates of
    /// `change` are not applied here: `after` must have them already.
    pub(crate) fn install(&mut self, after: Table, change: TableChange) -> Result<Attempt<()>> {
        let base = self.table.clone();
        self.install_over(&base, after, change)
    }

    /// Works like [`Self::install`], where `base` is the version that the catalog has. Only in a
    /// repair does that differ from the version that the ledger knows.
    pub(crate) fn install_over(
        &mut self,
        base: &Table,
        after: Table,
        change: TableChange,
    ) -> Result<Attempt<()>> {
        let prepared = self.prepare_commit(after, change)?;
        self.swap_and_record(base, prepared)
    }

    fn swap_and_record(&mut self, base: &Table, prepared: PreparedCommit) -> Result<Attempt<()>> {
        let Attempt::Done(table) = self.lakehouse.swap_encoded(base, &prepared.after)? else {
            return Ok(Attempt::Conflict);
        };
        self.table = table;
        self.record(prepared.entries)?;
        Ok(Attempt::Done(()))
    }

    /// Gives a version its token, and writes the note from which its commit can be recorded.
    fn prepare_commit(&self, after: Table, change: TableChange) -> Result<PreparedCommit> {
        let token = random_hex::<16>()?;
        let mut property_updates = after.watermark_updates(&self.table)?;
        property_updates.extend(after.format_update());
        property_updates.push(TableUpdate::SetProperties {
            updates: [(COMMIT.to_owned(), token.clone())].into(),
        });
        let after = after.apply(property_updates)?;

        let mut entries = change.entries;
        if let Some(entry) = entries.last_mut() {
            entry.table = Some(after.name.clone());
            entry.snapshot = entry.snapshot.or(after.main());
            let mut commit =
                after.describe_commit(&self.table, self.last.as_ref(), token.clone(), change.files);
            self.add_lost_snapshots(&mut commit, &after.name, &change.lost_snapshots)?;
            entry.commit = Some(commit.into());
        }
        let after = after.encode()?;
        self.write_commit_note(&after, &token, &entries)?;
        Ok(PreparedCommit { after, entries })
    }

    fn try_commit(
        &mut self,
        build_change: impl FnOnce(&Table) -> Result<TableChange>,
    ) -> Result<Attempt<()>> {
        let Attempt::Done(prepared) = self.prepare_change(build_change)? else {
            return Ok(Attempt::Conflict);
        };
        let base = self.table.clone();
        self.swap_and_record(&base, prepared)
    }

    /// Does all that must come before the catalog is asked to commit a change.
    pub(crate) fn prepare_change(
        &mut self,
        build_change: impl FnOnce(&Table) -> Result<TableChange>,
    ) -> Result<Attempt<PreparedCommit>> {
        self.require_as_recorded()?;
        self.lakehouse.require_sound_clock()?;
        if let Attempt::Conflict = self.correct_future_times()? {
            return Ok(Attempt::Conflict);
        }

        let mut change = build_change(&self.table)?;
        self.verify_files(&change.copied)?;
        let after = self.table.apply(std::mem::take(&mut change.updates))?;

        // Expiring a snapshot or removing a tag needs no authority, and could otherwise take main
        // with it.
        if after.main() != self.table.main() && !change.may_move_main {
            return Err(Error::fault(format!(
                "a commit would move main of {} without an approval",
                self.table.name
            )));
        }
        Ok(Attempt::Done(self.prepare_commit(after, change)?))
    }

    /// Takes back any times that a wrong clock has put in the future, in a commit of its own. That
    /// is possible only with an SQL catalog, where we write the metadata ourselves.
    fn correct_future_times(&mut self) -> Result<Attempt<()>> {
        if self.lakehouse.is_rest() || !self.table.is_dated_in_the_future() {
            return Ok(Attempt::Done(()));
        }
        let hold_ends = self.ledger.read()?.ends_of_holds(&self.table.name)?;
        let redated = self.table.redated(&hold_ends)?;
        self.install(
            redated,
            TableChange::default().recorded_as([Entry::new(Event::Redated)]),
        )
    }

    /// Adds to the record of a commit that these snapshots have expired, and that the holds on them
    /// are lifted.
    fn add_lost_snapshots(
        &self,
        commit: &mut Commit,
        table: &TableName,
        lost: &BTreeSet<i64>,
    ) -> Result<()> {
        if lost.is_empty() {
            return Ok(());
        }
        let holds = self.ledger.read()?.holds(table)?;
        for (name, hold) in holds {
            if lost.contains(&hold.snapshot) {
                commit.holds.insert(name, None);
            }
        }
        commit.expired.extend(lost.iter().copied());
        Ok(())
    }

    /// Writes the signed note that has a commit's ledger entries, and a copy of its metadata.
    fn write_commit_note(
        &self,
        after: &EncodedTable,
        token: &str,
        entries: &[Entry],
    ) -> Result<()> {
        let metadata = after.json.clone();
        let note =
            self.ledger
                .read()?
                .write_note(token_of(self.last.as_ref()), entries, metadata)?;
        after
            .table
            .files
            .write(&commit_note_name(token), note.as_bytes())
    }

    /// Appends the entries of a commit to the ledger, all at once. Does nothing unless the last of
    /// them has a commit.
    pub(crate) fn record(&mut self, entries: Vec<Entry>) -> Result<()> {
        let Some(commit) = entries.last().and_then(|entry| entry.commit.clone()) else {
            return Ok(());
        };
        self.ledger.write(|ledger_transaction| {
            for entry in entries {
                ledger_transaction.append(entry)?;
            }
            Ok(())
        })?;
        let previous = self.last.replace(*commit);
        if let Some(previous) = previous {
            self.table.delete_superseded_note(&previous.token);
        }
        Ok(())
    }
}

impl Table {
    /// Fails unless each of these files has the digest that the ledger recorded.
    pub fn verify_files(
        &self,
        names: &BTreeSet<String>,
        ledger: &Ledger,
        monitor: &Monitor,
    ) -> Result<()> {
        let recorded = ledger.read()?.table_files(&self.name, names)?;
        let task = monitor.task(
            "verifying files",
            recorded.values().map(|file| file.bytes).sum(),
        );
        for name in names {
            let damage = match recorded.get(name) {
                Some(file) => self.find_damage(file, &task)?,
                None => Some("is not on the ledger".to_owned()),
            };
            if let Some(damage) = damage {
                return Err(needs_repair(
                    &self.name,
                    format!("{name} of {} {damage}", self.name),
                ));
            }
        }
        Ok(())
    }

    /// Returns the entries of a commit that landed after the one whose token is `recorded_token`,
    /// and that the ledger does not have yet.
    pub fn unrecorded_entries(
        &self,
        ledger: &Ledger,
        recorded_token: Option<&str>,
    ) -> Result<Vec<Entry>> {
        let Some(token) = self.property(COMMIT) else {
            return Ok(Vec::new());
        };
        if Some(token) == recorded_token || !text::is_plain_name(token) {
            return Ok(Vec::new());
        }
        let Some(note) = self.files.find(&commit_note_name(token))? else {
            return Ok(Vec::new());
        };

        let entries = ledger
            .read()?
            .read_note(recorded_token, &String::from_utf8_lossy(&note))?;
        Ok(entries.unwrap_or_default())
    }

    /// Fails unless the table is as its `last` commit left it. Without a commit, it must have no
    /// main.
    fn require_as_committed(&self, last: Option<&Commit>) -> Result<()> {
        let name = &self.name;
        if self.main() != last.and_then(|last| last.main) {
            let main = text::or_blank(self.main());
            let problem = format!(
                "main of {name} is at snapshot {main}, which the ledger does not account for"
            );
            return Err(needs_repair(name, problem));
        }

        let Some(last) = last else { return Ok(()) };
        if last.shape != self.shape() || last.properties != self.properties_digest() {
            let problem = format!(
                "the columns, partitioning, properties or snapshot log of {name} were changed \
                 without review"
            );
            return Err(needs_repair(name, problem));
        }
        if last
            .snapshots
            .is_some_and(|digest| digest != self.snapshots_digest())
        {
            return Err(needs_repair(
                name,
                format!("another engine has added a snapshot to {name}, or expired one"),
            ));
        }
        Ok(())
    }

    /// Returns a digest of the ids of the snapshots that are not merely staged.
    fn snapshots_digest(&self) -> Digest {
        let published = self
            .metadata
            .snapshots()
            .filter(|snapshot| !is_staged(snapshot));
        let ids: BTreeSet<i64> = published.map(|snapshot| snapshot.snapshot_id()).collect();
        Digest::of(text::list(ids))
    }

    /// Returns the ledger's record of the commit that turns `before` into this version. `last` is
    /// the previous commit.
    fn describe_commit(
        &self,
        before: &Self,
        last: Option<&Commit>,
        token: String,
        files: Vec<FileDigest>,
    ) -> Commit {
        let mut made = Vec::new();
        for snapshot in self.metadata.snapshots() {
            let id = snapshot.snapshot_id();
            if before.metadata.snapshot_by_id(id) != Some(snapshot) {
                made.push(Made {
                    snapshot: id,
                    record: self.describe_snapshot(snapshot).record,
                });
            }
        }
        let expired = before
            .snapshot_ids()
            .into_iter()
            .filter(|id| !self.has_snapshot(*id))
            .collect();
        let classified_earlier = last
            .map(|last| last.once_classified.clone())
            .unwrap_or_default();

        Commit {
            token,
            main: self.main(),
            shape: self.shape(),
            properties: self.properties_digest(),
            snapshots: Some(self.snapshots_digest()),
            label: self.property(LABEL).unwrap_or_default().to_owned(),
            classified: self.classified(),
            once_classified: self.once_classified(before, classified_earlier),
            made,
            expired,
            files,
            holds: self.holds_changed_since(before),
        }
    }

    /// Returns each hold that was placed or moved since `before`, and `None` for each one that was
    /// lifted.
    fn holds_changed_since(&self, before: &Self) -> BTreeMap<String, Option<Hold>> {
        let new_holds = self.holds();
        let old_holds = before.holds();
        let mut changed = BTreeMap::new();
        for name in new_holds.keys().chain(old_holds.keys()) {
            if new_holds.get(name) != old_holds.get(name) {
                changed.insert(name.clone(), new_holds.get(name).copied());
            }
        }
        changed
    }
}

/// Returns the name of a commit's note. It ends in `.stats` because a table bucket takes only the
/// kinds of file that Iceberg has, and of those only statistics may have any name.
pub(crate) fn commit_note_name(token: &str) -> String {
    format!("metadata/icelock-commit-{token}.stats")
}

fn token_of(commit: Option<&Commit>) -> Option<&str> {
    commit.map(|commit| commit.token.as_str())
}

fn lock_name(table: &TableName) -> LockName {
    LockName::Table(table.namespace().to_owned(), table.name().to_owned())
}
