//! The life of a staging branch: staged, then either published to main or discarded.

use iceberg::TableUpdate;
use icelock_base::{Check, Digest, Error, FileDigest, Finding, Result, Task};
use icelock_ledger::{Approved, RequestId, Session, Staging, write_id, write_of};
use icelock_site::TableName;
use icelock_store::Store;

use crate::commit::Attempt;
use crate::manifests::{Draft, live_entries};
use crate::snapshot::{Prepared, REQUEST, STAGED, is_staged};
use crate::{Checked, Edit, Lakehouse, Stored, Table, TableChange, Written};

impl Lakehouse {
    /// Commits checked rows to a new branch. `checked` is the table as it was when they were checked against it, and
    /// the branch starts from its main.
    pub fn stage(&self, checked: &Table, request: RequestId, rows: Checked) -> Result<Staging> {
        let Checked { written, edit } = &rows;
        self.require_sound_clock()?;
        let _guard = self.guard(&checked.name)?;
        self.retrying(&checked.name, || {
            let table = self
                .find(&checked.name)?
                .filter(|now| now.pointer != checked.pointer)
                .unwrap_or_else(|| checked.clone());
            if table.shape() != checked.shape() || checked.main().is_some_and(|base| !table.has_snapshot(base)) {
                return Err(Error::fault(format!("{} changed while {request} was being checked", table.name))
                    .hint("run the command again"));
            }
            let (prepared, staging) = table.prepare_branch(checked.main(), request, written, edit, None)?;
            // An earlier attempt's commit may have landed late, when its files were gone.
            let late = table.metadata.snapshot_for_ref(&branch_of(request)).filter(|snapshot| is_staged(snapshot));
            let mut updates = prepared.updates(&branch_of(request));
            updates.extend(late.map(|late| TableUpdate::RemoveSnapshots { snapshot_ids: vec![late.snapshot_id()] }));
            Ok(match self.swap(&table, table.apply(updates)?)? {
                Attempt::Done(_) => Attempt::Done(staging),
                Attempt::Conflict => Attempt::Conflict,
            })
        })
    }

    /// Removes what one attempt to stage left: first its branch and snapshots, then its files. It can be repeated.
    pub fn discard(&self, name: &TableName, request: RequestId, folder: &str) -> Result<()> {
        let _turn = self.lock(name)?;
        let is_its = |name: &str| write_of(name) == Some(write_id(folder));
        let files = self.retrying(name, || {
            let Some(table) = self.find(name)? else {
                return Ok(Attempt::Done((!self.is_rest()).then(|| self.files_of(name))));
            };
            let is_in_folder = |list: &str| is_its(&table.name_of(list));
            let staged = table.branch(&branch_of(request));
            let ours = table.metadata.snapshots().filter(|snapshot| {
                is_in_folder(snapshot.manifest_list())
                    || (Some(snapshot.snapshot_id()) == staged && is_staged(snapshot))
            });
            let ours = Vec::from_iter(ours);
            if ours.iter().any(|snapshot| !is_staged(snapshot) || Some(snapshot.snapshot_id()) == table.main()) {
                return Err(Error::fault(format!("the files of {request} are on main, so they are not removed"))
                    .hint("run `icelock audit verify`"));
            } else if ours.is_empty() {
                return Ok(Attempt::Done(Some(table.files.clone())));
            }
            let updates = vec![
                TableUpdate::RemoveSnapshotRef { ref_name: branch_of(request) },
                TableUpdate::RemoveSnapshots {
                    snapshot_ids: ours.iter().map(|snapshot| snapshot.snapshot_id()).collect(),
                },
            ];
            Ok(match self.swap(&table, table.apply(updates)?)? {
                Attempt::Done(table) => Attempt::Done(Some(table.files)),
                Attempt::Conflict => Attempt::Conflict,
            })
        })?;
        files.map_or(Ok(()), |files| remove_written(&files, folder))
    }
}

/// Deletes all that one piece of work wrote into a table's location.
pub fn remove_written(files: &Store, folder: &str) -> Result<()> {
    files.under("data").under(folder).clear()?;
    let metadata = files.under("metadata").list()?.into_keys().map(|name| format!("metadata/{name}"));
    files.delete(metadata.filter(|name| write_of(name) == Some(write_id(folder))))
}

impl Table {
    /// Replays the edit onto today's main, and drops the branch in the same commit.
    /// Pointing main at the branch instead would drop whatever was published meanwhile.
    pub fn publish(&self, approved: &Approved, staging: &Staging, edit: &Edit) -> Result<TableChange> {
        let request = approved.request();
        let source =
            [("source-snapshot-id", staging.snapshot.to_string()), ("published-wap-id", request.id.to_string())];
        let drop_branch =
            TableChange::updating(vec![TableUpdate::RemoveSnapshotRef { ref_name: branch_of(request.id) }]);
        Ok(self.advance(approved, &staging.folder, edit, &source)?.and(drop_branch))
    }

    /// Moves a delivery's branch onto today's main.
    pub fn stage_again(
        &self,
        request: RequestId,
        before: &Staging,
        written: &Written,
        edit: &Edit,
    ) -> Result<(TableChange, Staging)> {
        let (prepared, staging) =
            self.prepare_branch(self.main(), request, written, edit, Some(before.manifest.clone()))?;
        let mut step = TableChange::updating(prepared.updates(&branch_of(request)));
        step.updates.push(TableUpdate::RemoveSnapshots { snapshot_ids: vec![before.snapshot] });
        Ok((step, staging))
    }

    /// Whether the table and the branch are still what the reviewers could look at, reviewed changes apart.
    pub fn branch_damage(&self, staging: &Staging, session: &mut Session<'_>) -> Result<Vec<Finding>> {
        let Some(branch) = &staging.branch else { return Ok(Vec::new()) };
        if self.shape() != staging.shape
            && session.last_commit(&self.name)?.is_none_or(|last| last.shape != self.shape())
        {
            return Ok(vec![altered(format!(
                "the columns or partitioning of {} were changed after staging",
                self.name
            ))]);
        }
        let relocated = session.making(&self.name, staging.snapshot)?;
        let mut records = relocated.iter().flat_map(|recorded| &recorded.entry.commit).flat_map(|commit| &commit.made);
        let snapshot = self.snapshot_info(staging.snapshot).filter(|_| self.branch(branch) == Some(staging.snapshot));
        let is_it = snapshot.is_some_and(|found| {
            found.manifest_list == staging.manifest_list.name || records.any(|made| made.record == found.record)
        });
        Ok(Vec::from_iter((!is_it).then(|| altered(format!("the branch {branch} was moved or removed after staging")))))
    }

    pub fn file_damage(&self, staging: &Staging, task: &Task) -> Result<Vec<Finding>> {
        let list = self.snapshot_info(staging.snapshot).map(|snapshot| snapshot.manifest_list);
        // A restore writes a branch's manifests anew.
        let is_as_staged = staging.branch.is_none() || list.as_ref() == Some(&staging.manifest_list.name);
        let mut findings = Vec::new();
        for file in staging.files().take(if is_as_staged { usize::MAX } else { staging.data_files.len() + 1 }) {
            findings.extend(
                self.damage(file, task)?
                    .map(|damage| altered(format!("this staged file {damage}")).in_file(&file.name)),
            );
        }
        Ok(findings)
    }

    /// From the very bytes whose digest was approved.
    pub fn staged_files(&self, staging: &Staging) -> Result<Written> {
        let here = |file: &Stored| {
            let base_name = file.uri().rsplit('/').next().unwrap_or_default();
            file.moved_to(self.uri(&format!("data/{}/{base_name}", staging.folder)))
        };
        let files =
            live_entries(&self.read_exactly(&staging.manifest)?, None)?.iter().map(here).collect::<Result<Vec<_>>>()?;
        let rows = files.iter().map(Stored::rows).sum();
        Ok(Written { rows, folder: staging.folder.clone(), files, digests: staging.data_files.clone() })
    }

    pub(crate) fn read_exactly(&self, file: &FileDigest) -> Result<Vec<u8>> {
        let content = Some(self.files.read(&file.name)?).filter(|content| Digest::of(content) == file.digest);
        content.ok_or_else(|| Error::fault(format!("{} changed while it was being read", file.name)))
    }

    fn prepare_branch(
        &self,
        base: Option<i64>,
        request: RequestId,
        written: &Written,
        edit: &Edit,
        manifest: Option<FileDigest>,
    ) -> Result<(Prepared, Staging)> {
        let properties = [(STAGED, request.to_string()), (REQUEST, request.to_string())];
        let prepared = self.prepare(base, &written.folder, edit, &properties)?;
        let snapshot = prepared.snapshot.snapshot_id();
        let lists_the_delivery =
            edit.removed.is_empty() && edit.written.is_empty() && edit.added.len() == written.files.len();
        let manifest = match (manifest, &prepared.files[..]) {
            (Some(manifest), _) => manifest,
            (None, [only, _list]) if lists_the_delivery => only.clone(),
            (None, _) => {
                let mut draft = Draft { folder: &written.folder, files: prepared.files.clone() };
                self.write_manifest(&mut draft, snapshot, &written.files)?;

                draft.files.remove(prepared.files.len())
            }
        };
        let others = prepared
            .files
            .iter()
            .chain(&edit.written)
            .filter(|file| ![&manifest, &prepared.manifest_list].contains(file));
        let staging = Staging {
            branch: Some(branch_of(request)),
            folder: written.folder.clone(),
            shape: self.shape(),
            manifest_list: prepared.manifest_list.clone(),
            data_files: written.digests.clone(),
            other_files: others.cloned().collect(),
            snapshot,
            base,
            manifest,
        };
        Ok((prepared, staging))
    }
}

/// Without a hyphen, so that SQL engines can name it unquoted.
pub fn branch_of(request: RequestId) -> String {
    format!("staging_{request}").replace('-', "_")
}

pub(crate) fn altered(problem: String) -> Finding {
    Finding::error(Check::Checksum, problem)
        .hint("find out who can write to the warehouse, then have the delivery sent again")
}
