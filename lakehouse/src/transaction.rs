//! The one way in which main, the columns or the holds of a table change: one process at a time, from what the
//! ledger last recorded, and with a record of its own.

use std::collections::{BTreeMap, BTreeSet};

use iceberg::TableUpdate;
use iceberg::spec::MAIN_BRANCH;
use icelock_base::{Context, Digest, Error, FileDigest, Monitor, Result, random_hex, text};
use icelock_ledger::{Approved, Commit, Entry, Event, Ledger, Made};
use icelock_site::{Lock, LockName, TableName};

use crate::commit::{Attempt, missing, needs_repair};
use crate::properties::{COMMIT, LABEL};
use crate::snapshot::{DIGEST, Prepared, REQUEST, is_staged, move_branch};
use crate::{Edit, Lakehouse, Maintenance, Table};

/// Deliveries can be staged meanwhile, since that moves nothing but their own branches.
pub struct TableTransaction<'a> {
    pub table: Table,
    /// `None` before the table's first.
    pub last: Option<Commit>,
    pub(crate) lakehouse: &'a Lakehouse,
    pub(crate) ledger: &'a Ledger,
    pub(crate) monitor: &'a Monitor,
    pub(crate) _lock: Lock,
}

/// One commit's work.
#[derive(Default)]
pub struct TableChange {
    pub(crate) updates: Vec<TableUpdate>,
    pub(crate) files: Vec<FileDigest>,
    /// Older files that went into the new ones. Each is held against its digest, or an edit made around the ledger
    /// would come out of the commit as ours.
    pub(crate) copied: BTreeSet<String>,
    /// The last one gets the commit.
    pub entries: Vec<Entry>,
    /// Snapshots that the ledger has and the table has lost for good, with the holds on them.
    pub given_up: BTreeSet<i64>,
    /// Only the functions that demand an [authority](crate::authority) set this.
    pub(crate) may_move_main: bool,
}

impl Lakehouse {
    /// Waits for the table, and records what a dead process had committed. `None` if it is not in the catalog.
    pub fn begin<'a>(
        &'a self,
        name: &TableName,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
    ) -> Result<Option<TableTransaction<'a>>> {
        self.begin_with(name, ledger, monitor, || self.find(name))
    }

    /// For a table that must be there.
    pub fn begin_existing<'a>(
        &'a self,
        name: &TableName,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
    ) -> Result<TableTransaction<'a>> {
        self.begin(name, ledger, monitor)?.ok_or_else(|| missing(name))
    }

    pub(crate) fn begin_with<'a>(
        &'a self,
        name: &TableName,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
        load: impl FnOnce() -> Result<Option<Table>>,
    ) -> Result<Option<TableTransaction<'a>>> {
        let _lock = self.lock(name)?;
        let Some(table) = load()? else { return Ok(None) };
        let last = ledger.read()?.last_commit(name)?;
        let mut turn = TableTransaction { table, last, lakehouse: self, ledger, monitor, _lock };
        let unrecorded = turn.table.unrecorded(ledger, turn.last.as_ref().map(|last| last.token.as_str()))?;
        turn.record(unrecorded)?;
        Ok(Some(turn))
    }

    /// That the catalog has the table as the ledger last recorded it. It waits for no commit that is under way.
    pub fn require_accounted(&self, name: &TableName, ledger: &Ledger) -> Result<()> {
        let token = |commit: &Option<Commit>| commit.as_ref().map(|commit| commit.token.clone());
        loop {
            let last = ledger.read()?.last_commit(name)?;
            let Some(table) = self.find(name)? else {
                return if last.is_some() { Err(missing(name)) } else { Ok(()) };
            };
            let Err(problem) = table.require_accounted(last.as_ref()) else { return Ok(()) };
            if !table.unrecorded(ledger, token(&last).as_deref())?.is_empty() {
                return Ok(());
            } else if token(&ledger.read()?.last_commit(name)?) == token(&last) {
                return Err(problem);
            }
        }
    }

    pub fn lock(&self, name: &TableName) -> Result<Lock> {
        self.layout.lock(lock_name(name))
    }

    pub(crate) fn lock_unless_held(&self, name: &TableName) -> Result<Option<Lock>> {
        (!self.layout.locks().is_held_here(&lock_name(name))).then(|| self.lock(name)).transpose()
    }
}

impl TableTransaction<'_> {
    /// `work` is run again, on the table as it then is, whenever a staging gets in between.
    pub fn commit(&mut self, mut work: impl FnMut(&Table) -> Result<TableChange>) -> Result<()> {
        let (lakehouse, name, mut is_first) = (self.lakehouse, self.table.name.clone(), true);
        lakehouse.retrying(&name, || {
            if !std::mem::take(&mut is_first) {
                self.reload()?;
            }
            self.require_accounted()?;
            lakehouse.require_sound_clock()?;
            if let Attempt::Conflict = self.mend_dates()? {
                return Ok(Attempt::Conflict);
            }
            let mut step = work(&self.table)?;
            self.require_sound(&step.copied)?;
            let after = self.table.apply(std::mem::take(&mut step.updates))?;
            // Expiring a snapshot or removing a tag needs no authority, and could otherwise take main with it.
            if after.main() != self.table.main() && !step.may_move_main {
                return Err(Error::fault(format!("a commit would move main of {name} without an approval")));
            }
            self.install(after, step)
        })
    }

    pub fn reload(&mut self) -> Result<()> {
        self.lakehouse.load(&self.table.name).map(|table| self.table = table)
    }

    pub fn require_accounted(&self) -> Result<()> {
        self.table.require_accounted(self.last.as_ref())
    }

    /// That these files are as the ledger has them.
    pub fn require_sound(&self, names: &BTreeSet<String>) -> Result<()> {
        self.table.require_sound(names, self.ledger, self.monitor)
    }

    /// Deletes files of the table, unless another worker has taken it over meanwhile.
    pub fn delete<'n>(&self, names: impl IntoIterator<Item = &'n String>) -> Result<()> {
        self.lakehouse.layout.locks().confirm().and_then(|()| self.table.files.delete(names))
    }

    /// Takes back the times that a wrong clock has put in the future, where the metadata is ours to write.
    fn mend_dates(&mut self) -> Result<Attempt<()>> {
        if !self.lakehouse.is_rest() && self.table.is_dated_in_the_future() {
            let ends = self.ledger.read()?.ends_of_holds(&self.table.name)?;
            let redated = self.table.redated(&ends)?;
            return self.install(redated, TableChange::default().recorded_as([Entry::new(Event::Redated)]));
        }
        Ok(Attempt::Done(()))
    }

    pub(crate) fn install(&mut self, after: Table, step: TableChange) -> Result<Attempt<()>> {
        self.install_over(&self.table.clone(), after, step)
    }

    /// `base` is what the catalog has. Only in a repair is that another table than the ledger knows.
    pub(crate) fn install_over(&mut self, base: &Table, after: Table, step: TableChange) -> Result<Attempt<()>> {
        let TableChange { files, mut entries, given_up, .. } = step;
        let token = random_hex::<16>()?;
        let mut properties = after.watermarks(&self.table)?;
        properties.push(TableUpdate::SetProperties { updates: [(COMMIT.to_owned(), token.clone())].into() });
        let after = after.apply(properties)?;
        if let Some(entry) = entries.last_mut() {
            (entry.table, entry.snapshot) = (Some(after.name.clone()), entry.snapshot.or(after.main()));
            let mut commit = after.commit_since(&self.table, self.last.as_ref(), token.clone(), files);
            if !given_up.is_empty() {
                let holds = self.ledger.read()?.holds(&after.name)?;
                let ended = holds.into_iter().filter(|(_, hold)| given_up.contains(&hold.snapshot));
                commit.holds.extend(ended.map(|(name, _)| (name, None)));
                commit.expired.extend(given_up);
            }
            entry.commit = Some(commit.into());
        }
        let metadata =
            serde_json::value::to_raw_value(&*after.metadata).or_fault("cannot encode a table's metadata")?;
        let previous = self.last.as_ref().map(|last| last.token.as_str());
        let note = self.ledger.read()?.write_note(previous, &entries, metadata)?;
        after.files.write(&note_name(&token), note.as_bytes())?;
        let Attempt::Done(table) = self.lakehouse.swap(base, after)? else { return Ok(Attempt::Conflict) };
        self.table = table;
        self.record(entries).map(Attempt::Done)
    }

    fn record(&mut self, entries: Vec<Entry>) -> Result<()> {
        let Some(commit) = entries.last().and_then(|entry| entry.commit.clone()) else { return Ok(()) };
        self.ledger.write(|transaction| entries.into_iter().try_for_each(|entry| transaction.append(entry)))?;
        self.last = Some(*commit);
        Ok(())
    }
}

impl Table {
    /// That these files are as the ledger has them.
    pub fn require_sound(&self, names: &BTreeSet<String>, ledger: &Ledger, monitor: &Monitor) -> Result<()> {
        let known = ledger.read()?.table_files(&self.name, names)?;
        let task = monitor.task("verifying files", known.values().map(|file| file.bytes).sum());
        for name in names {
            let damage = match known.get(name) {
                Some(file) => self.damage(file, &task)?,
                None => Some("is not on the ledger".to_owned()),
            };
            if let Some(damage) = damage {
                return Err(needs_repair(&self.name, format!("{name} of {} {damage}", self.name)));
            }
        }
        Ok(())
    }

    fn require_accounted(&self, last: Option<&Commit>) -> Result<()> {
        let name = &self.name;
        let problem = if self.main() != last.and_then(|last| last.main) {
            format!(
                "main of {name} is at snapshot {}, which the ledger does not account for",
                text::or_blank(self.main())
            )
        } else if last.is_some_and(|last| last.shape != self.shape() || last.properties != self.properties_digest()) {
            format!("the columns, partitioning, properties or snapshot log of {name} were changed without review")
        } else if last.and_then(|last| last.snapshots).is_some_and(|ids| ids != self.snapshots_digest()) {
            format!("another engine has added a snapshot to {name}, or expired one")
        } else {
            return Ok(());
        };
        Err(needs_repair(name, problem))
    }

    fn snapshots_digest(&self) -> Digest {
        let published = self.metadata.snapshots().filter(|snapshot| !is_staged(snapshot));
        Digest::of(text::list(BTreeSet::from_iter(published.map(|snapshot| snapshot.snapshot_id()))))
    }

    /// The entries of a commit that has landed after the one with this token, and that the ledger lacks so far.
    pub fn unrecorded(&self, ledger: &Ledger, recorded: Option<&str>) -> Result<Vec<Entry>> {
        let token = self.property(COMMIT).filter(|token| Some(*token) != recorded && text::is_plain_name(token));
        let Some(note) = token.map(|token| self.files.find(&note_name(token))).transpose()?.flatten() else {
            return Ok(Vec::new());
        };
        Ok(ledger.read()?.read_note(recorded, &String::from_utf8_lossy(&note))?.unwrap_or_default())
    }

    /// Makes a new snapshot of main for an approved request. `more` are further properties for its summary.
    pub fn advance(
        &self,
        approved: &Approved,
        folder: &str,
        edit: &Edit,
        more: &[(&str, String)],
    ) -> Result<TableChange> {
        let request = approved.request();
        let mut properties = vec![(REQUEST, request.id.to_string()), (DIGEST, text::or_blank(request.digest))];
        properties.extend_from_slice(more);
        let prepared = self.prepare(self.main(), folder, edit, &properties)?;
        Ok(TableChange::of(prepared, edit, MAIN_BRANCH).moving_main())
    }

    /// Makes a new snapshot of main that has the same rows in other files.
    pub fn maintain(&self, maintenance: &Maintenance) -> Result<TableChange> {
        let prepared = self.prepare(self.main(), &maintenance.folder, &maintenance.edit, &[])?;
        Ok(TableChange::of(prepared, &maintenance.edit, MAIN_BRANCH).moving_main())
    }

    /// Returns main to the snapshot that an approved rollback names.
    pub fn roll_back(&self, approved: &Approved) -> Result<TableChange> {
        let Some(snapshot) = approved.dossier().change().and_then(|change| change.snapshot) else {
            return Err(Error::fault(format!("{} names no snapshot", approved.request().id)));
        };
        Ok(TableChange::updating(vec![move_branch(MAIN_BRANCH, snapshot)]).moving_main())
    }

    fn commit_since(&self, before: &Self, last: Option<&Commit>, token: String, files: Vec<FileDigest>) -> Commit {
        let made = self
            .metadata
            .snapshots()
            .filter(|snapshot| before.metadata.snapshot_by_id(snapshot.snapshot_id()) != Some(snapshot));
        let (now, then) = (self.holds(), before.holds());
        let moved = now.keys().chain(then.keys()).filter(|name| now.get(*name) != then.get(*name));
        Commit {
            main: self.main(),
            shape: self.shape(),
            properties: self.properties_digest(),
            snapshots: Some(self.snapshots_digest()),
            label: self.property(LABEL).unwrap_or_default().to_owned(),
            classified: self.classified(),
            once_classified: self
                .once_classified(before, last.map(|last| last.once_classified.clone()).unwrap_or_default()),
            made: made
                .map(|snapshot| Made { snapshot: snapshot.snapshot_id(), record: self.info(snapshot).record })
                .collect(),
            expired: before.snapshot_ids().into_iter().filter(|id| !self.has_snapshot(*id)).collect(),
            holds: BTreeMap::from_iter(moved.map(|name| (name.clone(), now.get(name).copied()))),
            token,
            files,
        }
    }
}

impl TableChange {
    pub fn recorded_as(self, entries: impl IntoIterator<Item = Entry>) -> Self {
        Self { entries: entries.into_iter().collect(), ..self }
    }

    pub fn and(mut self, other: Self) -> Self {
        self.updates.extend(other.updates);
        self.files.extend(other.files);
        self.copied.extend(other.copied);
        self.may_move_main |= other.may_move_main;
        self
    }

    pub(crate) fn moving_main(self) -> Self {
        Self { may_move_main: true, ..self }
    }

    pub(crate) fn updating(updates: Vec<TableUpdate>) -> Self {
        Self { updates, ..Self::default() }
    }

    pub(crate) fn of(prepared: Prepared, edit: &Edit, branch: &str) -> Self {
        let updates = prepared.updates(branch);
        Self {
            updates,
            files: [prepared.files, edit.written.clone()].concat(),
            copied: prepared.copied,
            ..Self::default()
        }
    }
}

/// A table bucket takes only the kinds of file that Iceberg has, and of those only statistics may have any name.
pub(crate) fn note_name(token: &str) -> String {
    format!("metadata/icelock-commit-{token}.stats")
}

fn lock_name(table: &TableName) -> LockName {
    LockName::Table(table.namespace().to_owned(), table.name().to_owned())
}
