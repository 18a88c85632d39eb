//! Staging branches. A delivery's rows are staged on a branch, which is later either published to
//! main or discarded.

use iceberg::TableUpdate;
use icelock_base::{Check, Digest, Error, FileDigest, Finding, Result, Task};
use icelock_ledger::{Approved, Recorded, RequestId, Session, Staging, write_id, write_id_of_file};
use icelock_site::TableName;
use icelock_store::Store;

use crate::commit::Attempt;
use crate::manifests::{DraftFiles, parse_live_entries};
use crate::snapshot::{PreparedSnapshot, REQUEST, STAGED, is_staged};
use crate::{Checked, Edit, Lakehouse, StoredFile, Table, TableChange, Written};

impl Lakehouse {
    /// Commits checked rows to a new branch. `checked` is the table as it was when the rows were
    /// checked against it, and the branch starts from its main.
    pub fn stage(&self, base_table: &Table, request: RequestId, rows: Checked) -> Result<Staging> {
        self.require_sound_clock()?;
        let _table_lock = self.lock_if_rest(&base_table.name)?;
        self.retry_on_conflict(&base_table.name, || {
            self.try_stage(base_table, request, &rows)
        })
    }

    /// Removes what one attempt to stage a delivery left behind: first its branch and snapshots,
    /// then its files. It is safe to repeat.
    pub fn discard(&self, name: &TableName, request: RequestId, folder: &str) -> Result<()> {
        let _table_lock = self.lock(name)?;
        let location =
            self.retry_on_conflict(name, || self.try_remove_branch(name, request, folder))?;
        if let Some(files) = location {
            remove_written(&files, folder)?;
        }
        Ok(())
    }

    fn try_stage(
        &self,
        base_table: &Table,
        request: RequestId,
        rows: &Checked,
    ) -> Result<Attempt<Staging>> {
        let table = match self.find(&base_table.name)? {
            Some(current) if current.pointer != base_table.pointer => current,
            _ => base_table.clone(),
        };
        let has_lost_base = base_table
            .main()
            .is_some_and(|base| !table.has_snapshot(base));
        if table.shape() != base_table.shape() || has_lost_base {
            return Err(Error::fault(format!(
                "{} changed while {request} was being checked",
                table.name
            ))
            .hint("run the command again"));
        }

        let branch = staging_branch_name(request);
        let (prepared, staging) =
            table.prepare_branch(base_table.main(), request, &rows.written, &rows.edit, None)?;
        let mut updates = prepared.updates(&branch);

        // An earlier attempt's commit may have landed late, after its files were deleted.
        if let Some(leftover) = table.metadata.snapshot_for_ref(&branch)
            && is_staged(leftover)
        {
            updates.push(TableUpdate::RemoveSnapshots {
                snapshot_ids: vec![leftover.snapshot_id()],
            });
        }

        match self.swap(&table, table.apply(updates)?)? {
            Attempt::Done(_) => Ok(Attempt::Done(staging)),
            Attempt::Conflict => Ok(Attempt::Conflict),
        }
    }

    /// Removes a request's branch and the snapshots that were written for `folder`. Returns where
    /// the table's files are, or `None` if that is unknown because a REST catalog does not have the
    /// table.
    fn try_remove_branch(
        &self,
        name: &TableName,
        request: RequestId,
        folder: &str,
    ) -> Result<Attempt<Option<Store>>> {
        let Some(table) = self.find(name)? else {
            let location = if self.is_rest() {
                None
            } else {
                Some(self.files_of(name))
            };
            return Ok(Attempt::Done(location));
        };

        let branch = staging_branch_name(request);
        let branch_head = table.branch(&branch);
        let mut snapshot_ids = Vec::new();
        for snapshot in table.metadata.snapshots() {
            let id = snapshot.snapshot_id();
            let is_from_folder =
                is_written_for(&table.relative_name(snapshot.manifest_list()), folder);
            let is_branch_head = Some(id) == branch_head && is_staged(snapshot);
            if !is_from_folder && !is_branch_head {
                continue;
            }
            if !is_staged(snapshot) || Some(id) == table.main() {
                return Err(Error::fault(format!(
                    "the files of {request} are on main, so they are not removed"
                ))
                .hint("run `icelock audit verify`"));
            }
            snapshot_ids.push(id);
        }
        if snapshot_ids.is_empty() {
            return Ok(Attempt::Done(Some(table.files)));
        }

        let updates = vec![
            TableUpdate::RemoveSnapshotRef { ref_name: branch },
            TableUpdate::RemoveSnapshots { snapshot_ids },
        ];
        match self.swap(&table, table.apply(updates)?)? {
            Attempt::Done(committed) => Ok(Attempt::Done(Some(committed.files))),
            Attempt::Conflict => Ok(Attempt::Conflict),
        }
    }
}

impl Table {
    /// Returns the change that replays a staged edit onto the current main, and drops the branch in
    /// the same commit. Pointing main at the branch instead would lose whatever was published
    /// meanwhile.
    pub fn publish(
        &self,
        approved: &Approved,
        staging: &Staging,
        edit: &Edit,
    ) -> Result<TableChange> {
        let request = approved.request();
        let source = [
            ("source-snapshot-id", staging.snapshot.to_string()),
            ("published-wap-id", request.id.to_string()),
        ];
        let advance_main = self.advance(approved, &staging.folder, edit, &source)?;

        let drop_branch = TableUpdate::RemoveSnapshotRef {
            ref_name: staging_branch_name(request.id),
        };
        Ok(advance_main.and(TableChange::from_updates(vec![drop_branch])))
    }

    /// Returns the change that moves a delivery's branch onto the current main, and the new record
    /// of the staging.
    pub fn stage_again(
        &self,
        request: RequestId,
        previous: &Staging,
        written: &Written,
        edit: &Edit,
    ) -> Result<(TableChange, Staging)> {
        let manifest = Some(previous.manifest.clone());
        let (prepared, staging) =
            self.prepare_branch(self.main(), request, written, edit, manifest)?;

        let mut updates = prepared.updates(&staging_branch_name(request));
        updates.push(TableUpdate::RemoveSnapshots {
            snapshot_ids: vec![previous.snapshot],
        });
        Ok((TableChange::from_updates(updates), staging))
    }

    /// Checks that the table and the branch are still what the reviewers could look at, apart from
    /// reviewed changes. Returns a finding if they are not.
    pub fn check_staged_branch(
        &self,
        staging: &Staging,
        session: &mut Session<'_>,
    ) -> Result<Vec<Finding>> {
        let Some(branch) = &staging.branch else {
            return Ok(Vec::new());
        };

        if self.shape() != staging.shape {
            let last_commit = session.last_commit(&self.name)?;
            let is_reviewed_change = last_commit.is_some_and(|commit| commit.shape == self.shape());
            if !is_reviewed_change {
                let problem = format!(
                    "the columns or partitioning of {} were changed after staging",
                    self.name
                );
                return Ok(vec![tampering_finding(problem)]);
            }
        }

        let rewrites = session.entries_that_made(&self.name, staging.snapshot)?;
        if self.branch(branch) == Some(staging.snapshot)
            && self.has_staged_snapshot(staging, &rewrites)
        {
            return Ok(Vec::new());
        }
        Ok(vec![tampering_finding(format!(
            "the branch {branch} was moved or removed after staging"
        ))])
    }

    /// Hashes the staged files again, and returns a finding for each one that is missing or
    /// altered.
    pub fn check_staged_files(&self, staging: &Staging, task: &Task) -> Result<Vec<Finding>> {
        // A restore writes a branch's manifests anew. After that, only the first of the staged
        // files are still in use: the delivery's data files, and the manifest that lists them.
        let manifest_list = self
            .snapshot_info(staging.snapshot)
            .map(|snapshot| snapshot.manifest_list);
        let is_as_staged =
            staging.branch.is_none() || manifest_list.as_ref() == Some(&staging.manifest_list.name);
        let files_to_check = if is_as_staged {
            usize::MAX
        } else {
            staging.data_files.len() + 1
        };

        let mut findings = Vec::new();
        for file in staging.files().take(files_to_check) {
            if let Some(damage) = self.find_damage(file, task)? {
                findings.push(
                    tampering_finding(format!("this staged file {damage}")).in_file(&file.name),
                );
            }
        }
        Ok(findings)
    }

    /// Returns a delivery's staged data files, as listed by the very bytes of the manifest whose
    /// digest was approved.
    pub fn staged_files(&self, staging: &Staging) -> Result<Written> {
        let manifest = self.read_verified(&staging.manifest)?;

        // The table may have moved since the manifest was written.
        let mut files = Vec::new();
        for mut file in parse_live_entries(&manifest)? {
            file.added_by = None;
            let base_name = file.uri().rsplit('/').next().unwrap_or_default();
            files.push(file.with_uri(self.uri(&format!("data/{}/{base_name}", staging.folder)))?);
        }

        let rows = files.iter().map(StoredFile::rows).sum();
        Ok(Written {
            rows,
            folder: staging.folder.clone(),
            files,
            digests: staging.data_files.clone(),
        })
    }

    /// Reads one of the table's files, and fails unless its content has the expected digest.
    pub(crate) fn read_verified(&self, file: &FileDigest) -> Result<Vec<u8>> {
        let content = self.files.read(&file.name)?;
        if Digest::of(&content) != file.digest {
            return Err(Error::fault(format!(
                "{} changed while it was being read",
                file.name
            )));
        }
        Ok(content)
    }

    /// Returns whether the table has the staged snapshot, either as it was staged or as one of the
    /// ledger's entries in `rewrites` wrote it again, for example in a restore.
    fn has_staged_snapshot(&self, staging: &Staging, rewrites: &[Recorded]) -> bool {
        let Some(snapshot) = self.snapshot_info(staging.snapshot) else {
            return false;
        };
        if snapshot.manifest_list == staging.manifest_list.name {
            return true;
        }
        let commits = rewrites
            .iter()
            .filter_map(|recorded| recorded.entry.commit.as_ref());
        commits
            .flat_map(|commit| &commit.made)
            .any(|made| made.record == snapshot.record)
    }

    /// Writes the metadata files of a staged snapshot on top of `base`. `manifest` is the manifest
    /// that lists the delivery's files, if an earlier staging has written one.
    fn prepare_branch(
        &self,
        base: Option<i64>,
        request: RequestId,
        written: &Written,
        edit: &Edit,
        manifest: Option<FileDigest>,
    ) -> Result<(PreparedSnapshot, Staging)> {
        let properties = [
            (STAGED, request.to_string()),
            (REQUEST, request.to_string()),
        ];
        let prepared = self.prepare(base, &written.folder, edit, &properties)?;
        let manifest = match manifest {
            Some(manifest) => manifest,
            None => self.find_or_write_delivery_manifest(&prepared, written, edit)?,
        };

        let new_files = prepared.files.iter().chain(&edit.written);
        let other_files =
            new_files.filter(|file| **file != manifest && **file != prepared.manifest_list);
        let other_files = other_files.cloned().collect();
        let staging = Staging {
            branch: Some(staging_branch_name(request)),
            snapshot: prepared.snapshot.snapshot_id(),
            base,
            folder: written.folder.clone(),
            shape: self.shape(),
            manifest_list: prepared.manifest_list.clone(),
            manifest,
            data_files: written.digests.clone(),
            other_files,
        };
        Ok((prepared, staging))
    }

    /// Returns a manifest that lists exactly the delivery's files. It writes one unless the
    /// snapshot's own will do.
    fn find_or_write_delivery_manifest(
        &self,
        prepared: &PreparedSnapshot,
        written: &Written,
        edit: &Edit,
    ) -> Result<FileDigest> {
        let only_adds_delivery = edit.removed.is_empty()
            && edit.written.is_empty()
            && edit.added.len() == written.files.len();
        if only_adds_delivery && let [manifest, _manifest_list] = prepared.files.as_slice() {
            return Ok(manifest.clone());
        }

        let mut draft = DraftFiles::new(&written.folder);
        self.write_manifest(&mut draft, prepared.snapshot.snapshot_id(), &written.files)?;
        Ok(draft.files.remove(0))
    }
}

/// Deletes every file that one piece of work, whose data folder is `folder`, wrote into a table's
/// location.
pub fn remove_written(files: &Store, folder: &str) -> Result<()> {
    files.under("data").under(folder).clear()?;

    let metadata_files = files
        .under("metadata")
        .list()?
        .into_keys()
        .map(|name| format!("metadata/{name}"));
    files.delete(metadata_files.filter(|name| is_written_for(name, folder)))
}

/// Returns the name of a request's staging branch. It has no hyphen, so that SQL engines can name
/// it without quotes.
pub fn staging_branch_name(request: RequestId) -> String {
    format!("staging_{request}").replace('-', "_")
}

/// Returns whether a file was written by the piece of work whose data folder is `folder`.
fn is_written_for(file_name: &str, folder: &str) -> bool {
    write_id_of_file(file_name) == Some(write_id(folder))
}

fn tampering_finding(problem: String) -> Finding {
    Finding::error(Check::Checksum, problem)
        .hint("find out who can write to the warehouse, then have the delivery sent again")
}
