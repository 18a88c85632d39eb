//! The life of a staging branch: staged, then either published to main or discarded.

use iceberg::TableUpdate;
use iceberg::spec::{DataFile, MAIN_BRANCH};
use icelock_ledger::{Approved, RequestId, Staging};
use icelock_site::{TableName, durable};
use icelock_trust::{Check, Digest, Error, FileDigest, Finding, Monitor, Result, Task};

use crate::commit::Attempt;
use crate::snapshot::{DIGEST_PROPERTY, REQUEST_PROPERTY};
use crate::table::live_entries;
use crate::{Lakehouse, Table, Written};

pub enum Publication {
    Published(OnMain),
    /// Main was left alone.
    Refused(Vec<Finding>),
}

/// A delivery's snapshot on main.
pub struct OnMain {
    pub snapshot: i64,
    pub parent: Option<i64>,
    pub record: Digest,
    /// Its manifest list, then the manifests that it added.
    pub files: Vec<FileDigest>,
}

impl Lakehouse {
    /// Commits the files to a new branch, on top of main. `checked` is the table that they were written for.
    pub fn stage(&self, checked: &Table, request: RequestId, written: &Written) -> Result<Staging> {
        let branch = branch_of(request);
        let properties = [("wap.id", request.to_string()), (REQUEST_PROPERTY, request.to_string())];
        self.retrying(&checked.name, || {
            let table = self
                .find(&checked.name)?
                .filter(|now| now.pointer != checked.pointer)
                .unwrap_or_else(|| checked.clone());
            if table.shape() != checked.shape() {
                return Err(Error::fault(format!(
                    "{} changed its columns while {request} was being checked",
                    table.name
                )));
            }
            let prepared = table.prepare_append(&written.folder, &written.files, &properties)?;
            let Attempt::Done(()) = self.commit(&table, &table.unchanged(&branch), prepared.updates(&branch))? else {
                return table.abandon(&prepared).map(|()| Attempt::Conflict);
            };
            Ok(Attempt::Done(Staging {
                branch: branch.clone(),
                snapshot: prepared.snapshot.snapshot_id(),
                base: checked.main(),
                folder: written.folder.clone(),
                shape: table.shape(),
                manifest_list: prepared.manifest_list,
                manifest: prepared.manifest,
                data_files: written.digests.clone(),
            }))
        })
    }

    /// Replays exactly the staged files onto today's main, and drops the branch in the same commit.
    /// Pointing main at the branch instead would drop whatever was published meanwhile.
    ///
    /// `recheck` repeats the checks that depend on main. It runs for each main that the delivery has not seen.
    pub fn publish(
        &self,
        approved: &Approved,
        monitor: &Monitor,
        mut recheck: impl FnMut(&Table, &Written) -> Result<Vec<Finding>>,
    ) -> Result<Publication> {
        let request = approved.request();
        let (Some(name), Some(digest), Some(staging)) = (&request.table, request.digest, approved.dossier().staging())
        else {
            return Err(Error::fault(format!("{} has nothing staged", request.id)));
        };
        let (mut checked_main, mut verified) = (staging.base, None);
        self.retrying(name, || {
            let table = self.load(name)?;
            if let Some(on_main) = table.published(request.id, &digest)? {
                return Ok(Attempt::Done(Publication::Published(on_main)));
            }
            let mut findings = table.branch_damage(staging);
            if verified.is_none() && findings.is_empty() {
                let task =
                    monitor.task("verifying staged files", staging.data_files.iter().map(|file| file.bytes).sum());
                findings = table.file_damage(staging, &task)?;
                verified = findings.is_empty().then(|| table.staged_files(staging)).transpose()?;
            }
            if let Some(written) = verified.as_ref().filter(|_| findings.is_empty() && table.main() != checked_main) {
                findings = recheck(&table, written)?;
                checked_main = table.main();
            }
            let Some(written) = verified.as_ref().filter(|_| findings.is_empty()) else {
                return Ok(Attempt::Done(Publication::Refused(findings)));
            };
            let properties = [
                ("source-snapshot-id", staging.snapshot.to_string()),
                ("published-wap-id", request.id.to_string()),
                (REQUEST_PROPERTY, request.id.to_string()),
                (DIGEST_PROPERTY, digest.to_string()),
            ];
            let prepared = table.prepare_append(&staging.folder, &written.files, &properties)?;
            let mut updates = prepared.updates(MAIN_BRANCH);
            updates.push(TableUpdate::RemoveSnapshotRef { ref_name: staging.branch.clone() });
            let Attempt::Done(()) = self.commit(&table, &table.unchanged(&staging.branch), updates)? else {
                return table.abandon(&prepared).map(|()| Attempt::Conflict);
            };
            let (info, files) = (table.info(&prepared.snapshot), vec![prepared.manifest_list, prepared.manifest]);
            Ok(Attempt::Done(Publication::Published(OnMain {
                snapshot: info.id,
                parent: info.parent,
                record: info.record,
                files,
            })))
        })
    }

    /// Removes what one attempt to stage left: first its branch and snapshot, then its files. It can be repeated.
    pub fn discard(&self, name: &TableName, request: RequestId, folder: &str) -> Result<()> {
        self.retrying(name, || {
            let Some(table) = self.find(name)? else { return Ok(Attempt::Done(())) };
            let is_in_folder = |list: &str| list.starts_with(&format!("metadata/{folder}/"));
            if table.history().iter().any(|snapshot| is_in_folder(&snapshot.manifest_list)) {
                return Err(Error::fault(format!("the files of {request} are on main, so they are not removed"))
                    .hint("run `icelock audit verify`"));
            }
            let ours =
                table.metadata.snapshots().filter(|snapshot| is_in_folder(&table.name_of(snapshot.manifest_list())));
            let (snapshot_ids, branch) =
                (Vec::from_iter(ours.map(|snapshot| snapshot.snapshot_id())), branch_of(request));
            if snapshot_ids.is_empty() {
                return Ok(Attempt::Done(()));
            }
            let updates = vec![
                TableUpdate::RemoveSnapshotRef { ref_name: branch.clone() },
                TableUpdate::RemoveSnapshots { snapshot_ids },
            ];
            self.commit(&table, &table.unchanged(&branch), updates)
        })?;
        ["data", "metadata"]
            .into_iter()
            .try_for_each(|kind| durable::remove_folder(&self.folder_of(name).join(kind).join(folder)))
    }
}

impl Table {
    /// A commit can land though its answer was lost, so this is asked before each attempt.
    pub fn published(&self, request: RequestId, digest: &Digest) -> Result<Option<OnMain>> {
        let (request, digest) = (Some(request.to_string()), Some(digest.to_string()));
        let Some(found) =
            self.history().into_iter().find(|snapshot| snapshot.request == request && snapshot.digest == digest)
        else {
            return Ok(None);
        };
        let added =
            self.manifests(Some(found.id))?.into_iter().filter(|manifest| manifest.added_snapshot_id == found.id);
        let names =
            std::iter::once(found.manifest_list).chain(added.map(|manifest| self.name_of(&manifest.manifest_path)));
        let files = names.map(|name| self.digest_of(&name)).collect::<Result<_>>()?;
        Ok(Some(OnMain { snapshot: found.id, parent: found.parent, record: found.record, files }))
    }

    /// Whether the table and the branch are still what the reviewers could look at.
    pub fn branch_damage(&self, staging: &Staging) -> Vec<Finding> {
        let list = self.snapshot(staging.snapshot).ok().map(|snapshot| self.name_of(snapshot.manifest_list()));
        if self.shape() != staging.shape {
            vec![altered(format!("the columns or partitioning of {} were changed after staging", self.name))]
        } else if self.branch(&staging.branch) != Some(staging.snapshot)
            || list.as_ref() != Some(&staging.manifest_list.name)
        {
            vec![altered(format!("the branch {} was moved or removed after staging", staging.branch))]
        } else {
            Vec::new()
        }
    }

    pub fn file_damage(&self, staging: &Staging, task: &Task) -> Result<Vec<Finding>> {
        let mut findings = Vec::new();
        for file in staging.data_files.iter().chain([&staging.manifest, &staging.manifest_list]) {
            findings.extend(
                self.damage(file, task)?
                    .map(|damage| altered(format!("this staged file {damage}")).in_file(&file.name)),
            );
        }
        Ok(findings)
    }

    /// From the very bytes whose digest was approved.
    fn staged_files(&self, staging: &Staging) -> Result<Written> {
        let manifest = fs_err::read(self.path(&staging.manifest.name))?;
        if Digest::of(&manifest) != staging.manifest.digest {
            return Err(Error::fault(format!("{} changed while it was being read", staging.manifest.name)));
        }
        let files = live_entries(&manifest)?;
        let rows = files.iter().map(DataFile::record_count).sum();
        Ok(Written { rows, folder: staging.folder.clone(), files, digests: staging.data_files.clone() })
    }
}

/// Without a hyphen, so that SQL engines can name it unquoted.
fn branch_of(request: RequestId) -> String {
    format!("staging_{request}").replace('-', "_")
}

fn altered(problem: String) -> Finding {
    Finding::error(Check::Checksum, problem)
        .hint("find out who can write to the warehouse, then have the delivery sent again")
}
