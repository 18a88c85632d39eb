//! Writes a table's history out in another location. A restore and a transfer both go through here.

use std::collections::{BTreeSet, HashMap, HashSet};

use iceberg::spec::{ManifestFile, Operation};
use icelock_base::{Check, Context, Error, FileDigest, Finding, Monitor, Result};
use icelock_ledger::{Approved, Entry, Event, Ledger, Staging, new_folder, write_id};
use icelock_site::TableName;
use serde_json::{Value, json};

use crate::commit::Attempt;
use crate::deletes::is_delete_file;
use crate::history::HistoryWithFiles;
use crate::history::{HistoryManifest, HistoryScope, HistorySnapshot};
use crate::manifests::{DraftFiles, assign_row_ids};
use crate::properties::LOG_KEEPER;
use crate::snapshot::{AS_OF, STAGED, SnapshotIdentity};
use crate::stored_file::AddedBy;
use crate::summary::{Totals, summary_counts};
use crate::table::location_of;
use crate::versions::snapshot_json;
use crate::{
    Design, History, Lakehouse, StoredFile, Table, TableChange, TableTransaction, Written,
};

impl Lakehouse {
    /// Writes new metadata for a table whose files were copied into the warehouse, unless that has
    /// been done. Returns the table transaction, or `None` if the table is not ours.
    ///
    /// With `accepts_damage`, a snapshot whose metadata is damaged is taken over as it is, and is
    /// left for a repair.
    pub fn adopt_copied_table<'a>(
        &'a self,
        name: &TableName,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
        accepts_damage: bool,
    ) -> Result<Option<TableTransaction<'a>>> {
        let load = || Ok(self.find_copied(name)?.filter(Table::is_ours));
        let Some(mut transaction) = self.begin_with(name, ledger, monitor, load)? else {
            return Ok(None);
        };
        let location = location_of(&self.files_of(name))?;
        if transaction.table.location() == location {
            return Ok(Some(transaction));
        }

        if let Some(last) = &mut transaction.last {
            // A backup leaves out foreign snapshots that version 0.1.0 committed on top of, so the
            // set of snapshots is not compared here. The audit checks the rest.
            last.snapshots = None;
        }
        transaction.require_as_recorded()?;

        let damaged = if accepts_damage {
            transaction.unreadable_snapshots()?
        } else {
            BTreeSet::new()
        };
        transaction.move_to(&location, &damaged)?;
        Ok(Some(transaction))
    }

    /// Begins a table transaction on a table that may not be in the catalog yet.
    pub fn begin_or_draft<'a>(
        &'a self,
        name: &TableName,
        design: &Design,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
    ) -> Result<TableTransaction<'a>> {
        let transaction = self.begin_with(name, ledger, monitor, || {
            self.find_or_draft(name, design).map(Some)
        })?;
        transaction.ok_or_else(|| Error::fault(format!("cannot lay out {name}")))
    }
}

impl TableTransaction<'_> {
    /// Puts an approved transfer of a whole table into the catalog. If it cannot, it returns the
    /// findings that say why.
    pub fn publish_whole(
        &mut self,
        approved: &Approved,
        monitor: &Monitor,
    ) -> Result<Vec<Finding>> {
        let Some(staging) = approved.dossier().staging() else {
            return Err(Error::fault(format!(
                "{} has nothing staged",
                approved.request().id
            )));
        };
        let entry = Entry::about(approved.request(), Event::Published);

        let staged_bytes = staging.files().map(|file| file.bytes).sum();
        let mut findings = self.table.check_staged_files(
            staging,
            &monitor.task("verifying staged files", staged_bytes),
        )?;
        findings.extend(self.table.check_can_receive_transfer());
        if !findings.is_empty() {
            return Ok(findings);
        }

        let staged = self
            .table
            .parse_version(&self.table.read_verified(&staging.manifest)?, None)?;
        let (after, files) = if staged.location() == self.table.location() {
            (staged, Vec::new())
        } else {
            // The site has been restored to another place since the table was staged.
            let source = staged.read_history(HistoryScope::Complete)?;

            let moved =
                staged.with_metadata_fields([("location", json!(self.table.location()))])?;
            staged.write_history_at(&source, &moved)?
        };

        self.install_once(
            after,
            TableChange {
                files,
                ..TableChange::default()
            }
            .recorded_as([entry]),
        )?;
        Ok(Vec::new())
    }

    /// Commits metadata that names the table's files under a new location. The metadata of the
    /// `damaged` snapshots is neither read nor written again.
    fn move_to(&mut self, location: &str, damaged: &BTreeSet<i64>) -> Result<()> {
        let source = self
            .table
            .without_snapshots(damaged)?
            .read_history(HistoryScope::Complete)?;
        self.verify_files(&source.metadata_files)?;

        let moved = self
            .table
            .with_metadata_fields([("location", json!(location)), ("metadata-log", json!([]))])?;

        let (mut after, files) = self.table.write_history_at(&source, &moved)?;

        if !damaged.is_empty() {
            let mut snapshots = Vec::new();
            for snapshot in after.metadata.snapshots() {
                snapshots.push(snapshot_json(snapshot)?);
            }
            for id in damaged {
                let original = self.table.snapshot(*id)?;
                let mut snapshot = snapshot_json(original)?;
                snapshot["manifest-list"] = moved
                    .uri(&self.table.relative_name(original.manifest_list()))
                    .into();
                snapshots.push(snapshot);
            }
            after = after.with_metadata_fields([
                ("refs", json!(*moved.refs)),
                ("snapshot-log", json!(moved.metadata.history())),
                ("current-snapshot-id", json!(moved.main())),
                ("snapshots", Value::Array(snapshots)),
            ])?;
        }

        let change = TableChange {
            files,
            ..TableChange::default()
        };
        self.install_once(after, change.recorded_as([Entry::new(Event::Relocated)]))
    }

    /// Returns the snapshots whose manifest list, manifests or delete files are not as the ledger
    /// recorded them.
    fn unreadable_snapshots(&self) -> Result<BTreeSet<i64>> {
        let missing = self.table.walk_files(self.table.snapshot_ids(), |name| {
            let is_usable = (name.starts_with("data/") && !is_delete_file(name))
                || self
                    .verify_files(&BTreeSet::from([name.to_owned()]))
                    .is_ok();
            if is_usable {
                Ok(Some(self.table.files.clone()))
            } else {
                Ok(None)
            }
        })?;
        Ok(missing.into_keys().collect())
    }

    /// Commits and records `after`. A conflict is an error here, and is not retried.
    fn install_once(&mut self, after: Table, change: TableChange) -> Result<()> {
        match self.install(after, change)? {
            Attempt::Done(()) => Ok(()),
            Attempt::Conflict => Err(Error::fault(format!(
                "{} changed meanwhile",
                self.table.name
            ))
            .hint("run the command again")),
        }
    }
}

impl Table {
    /// Stages a transferred table, which is in no catalog until it is approved. `written` has, for
    /// each data file of the history, the files that hold its rows here. The history must have
    /// passed [`History::find_problem`] for them.
    pub fn stage_whole(
        &self,
        history: &History,
        folder: &str,
        written: Vec<Written>,
    ) -> Result<(Self, Staging)> {
        let mut files = Vec::new();
        let mut data_files = Vec::new();
        for copy in written {
            files.push(copy.files);
            data_files.extend(copy.digests);
        }

        // The sender's counts and schema ids do not apply to the files that were written here.
        let mut local_history = history.clone();
        for snapshot in &mut local_history.snapshots {
            snapshot.summary.additional_properties = recount_summary(snapshot, history, &files);
            snapshot.schema = None;
        }
        let (table, mut other_files) = self.write_history(&local_history, &files, folder)?;
        let main = table
            .main_info()
            .ok_or_else(|| Error::fault("the table has no main"))?;

        let metadata_name = format!("metadata/{}.metadata.json", write_id(folder));
        let metadata =
            serde_json::to_vec(&*table.metadata).or_fault("cannot encode a table's metadata")?;
        table.files.write(&metadata_name, &metadata)?;

        let Some(position) = other_files
            .iter()
            .position(|file| file.name == main.manifest_list)
        else {
            return Err(Error::fault("main has no manifest list"));
        };
        let manifest_list = other_files.remove(position);
        let staging = Staging {
            branch: None,
            snapshot: main.id,
            base: None,
            folder: folder.to_owned(),
            shape: table.shape(),
            manifest_list,
            manifest: FileDigest::of(metadata_name, &metadata),
            data_files,
            other_files,
        };
        Ok((table, staging))
    }

    /// Returns the finding that says why this table cannot receive a transfer, if there is a
    /// reason.
    pub fn check_can_receive_transfer(&self) -> Option<Finding> {
        if !self.is_unused() {
            let problem = format!("it is a whole table, and {} is already in use", self.name);
            let hint =
                "have it sent with `icelock table export --all-rows`, or give its feed a new table";
            return Some(Finding::error(Check::Contract, problem).hint(hint));
        }

        let is_in_rest_catalog = self.property(LOG_KEEPER).is_some() && self.pointer.is_some();
        if is_in_rest_catalog {
            let problem = "it is a whole table, and a REST catalog cannot take in a table's past";
            let hint = "have it sent with `icelock table export --all-rows`, or receive it at a site \
                 with an SQL catalog";
            return Some(Finding::error(Check::Contract, problem).hint(hint));
        }
        None
    }

    /// Writes this table's history into the location of `destination`, which has copies of the data
    /// files. A delete file names its data file by URI, so it is written anew.
    fn write_history_at(
        &self,
        source: &HistoryWithFiles,
        destination: &Self,
    ) -> Result<(Self, Vec<FileDigest>)> {
        let folder = new_folder("relocated");
        let moved_uri = |uri: &str| destination.uri(&self.relative_name(uri));
        let mut moved = Vec::new();
        let mut delete_files = Vec::new();

        for file in &source.data_files {
            let Some(data_uri) = file.file.referenced_data_file() else {
                moved.push(vec![file.with_uri(moved_uri(file.uri()))?]);
                continue;
            };
            let positions = self.read_delete_file(file)?;
            let (entry, digest) =
                destination.write_deletes_like(file, &moved_uri(&data_uri), &positions, &folder)?;
            moved.push(vec![entry]);
            delete_files.push(digest);
        }

        let (table, metadata_files) =
            destination.write_history(&source.history, &moved, &folder)?;
        Ok((table, [metadata_files, delete_files].concat()))
    }

    /// Writes a history's manifests and manifest lists into this table's location. `files` has, for
    /// each data file of the history, the files that hold its rows here.
    ///
    /// Returns a table with this one's columns and properties and with that history, and the files
    /// that were written.
    fn write_history(
        &self,
        history: &History,
        files: &[Vec<StoredFile>],
        folder: &str,
    ) -> Result<(Self, Vec<FileDigest>)> {
        let mut draft = DraftFiles::new(folder);
        let mut manifests = Vec::new();
        for manifest in &history.manifests {
            manifests.push(self.write_history_manifest(&mut draft, manifest, files)?);
        }

        let mut next_row_id = self.next_row_id();
        let mut snapshots = Vec::new();
        for snapshot in &history.snapshots {
            let removed = files_removed_by(snapshot, history, files);
            let mut listed = self.write_deletions(&mut draft, snapshot.id, &removed)?;
            let mut row_range = next_row_id.map(|first| (first, 0));
            for index in &snapshot.manifests {
                // A manifest keeps the row ids that it got in the first snapshot to list it.
                if let Some((first, count)) = &mut row_range {
                    *count += assign_row_ids(&mut manifests[*index], *first + *count);
                }
                listed.extend_from_slice(&manifests[*index]);
            }
            let identity = SnapshotIdentity {
                id: snapshot.id,
                parent: snapshot.parent,
                sequence: snapshot.sequence,
            };
            let manifest_list =
                self.write_manifest_list(&mut draft, identity, next_row_id, listed)?;
            snapshots.push(self.history_snapshot_json(snapshot, &manifest_list, row_range));
            next_row_id = row_range.map(|(first, count)| first + count);
        }

        let sequences = history.snapshots.iter().map(|snapshot| snapshot.sequence);
        let last_sequence = sequences.fold(self.metadata.last_sequence_number(), i64::max);
        let table = self.with_metadata_fields([
            ("snapshots", json!(snapshots)),
            ("refs", json!(history.refs)),
            ("snapshot-log", json!(history.log)),
            ("current-snapshot-id", json!(history.main())),
            ("last-sequence-number", json!(last_sequence)),
            ("next-row-id", json!(next_row_id)),
        ])?;
        Ok((table, draft.files))
    }

    /// Writes the manifests that stand for one manifest of a history. There may be several, or
    /// none.
    fn write_history_manifest(
        &self,
        draft: &mut DraftFiles<'_>,
        manifest: &HistoryManifest,
        files: &[Vec<StoredFile>],
    ) -> Result<Vec<ManifestFile>> {
        let (snapshot, sequence) = manifest.since;
        let mut written =
            self.write_manifests(draft, snapshot, &local_files(&manifest.files, files))?;
        for new_manifest in &mut written {
            new_manifest.sequence_number = sequence;
        }
        Ok(written)
    }

    /// Encodes a history's snapshot as it stands in a table's metadata.
    fn history_snapshot_json(
        &self,
        snapshot: &HistorySnapshot,
        manifest_list: &FileDigest,
        row_range: Option<(u64, u64)>,
    ) -> Value {
        let mut encoded = json!({
            "snapshot-id": snapshot.id,
            "sequence-number": snapshot.sequence,
            "timestamp-ms": snapshot.time_ms,
            "summary": snapshot.summary,
            "manifest-list": self.uri(&manifest_list.name),
            "schema-id": snapshot.schema.unwrap_or(self.metadata.current_schema_id()),
        });
        if let Some(parent) = snapshot.parent {
            encoded["parent-snapshot-id"] = json!(parent);
        }
        if let Some((first, count)) = row_range {
            encoded["first-row-id"] = json!(first);
            encoded["added-rows"] = json!(count);
        }
        encoded
    }
}

/// Returns the files here that stand for some entries of a history, each marked with the snapshot
/// that added it.
fn local_files(entries: &[(usize, AddedBy)], files: &[Vec<StoredFile>]) -> Vec<StoredFile> {
    let mut local = Vec::new();
    for &(index, snapshot) in entries {
        for file in &files[index] {
            local.push(StoredFile {
                added_by: Some(snapshot),
                ..file.clone()
            });
        }
    }
    local
}

/// Returns the files that a snapshot lists as deleted. A history holds only live files, so they are
/// found by comparing the snapshot with its parent.
fn files_removed_by(
    snapshot: &HistorySnapshot,
    history: &History,
    files: &[Vec<StoredFile>],
) -> Vec<StoredFile> {
    let removes_rows = matches!(
        snapshot.summary.operation,
        Operation::Delete | Operation::Overwrite
    );
    if !removes_rows || snapshot.summary.additional_properties.contains_key(STAGED) {
        return Vec::new();
    }
    let Some(parent) = history
        .snapshots
        .iter()
        .find(|other| Some(other.id) == snapshot.parent)
    else {
        return Vec::new();
    };

    let kept: HashSet<usize> = history
        .files_of(snapshot)
        .into_iter()
        .map(|(index, _)| index)
        .collect();
    let mut removed = history.files_of(parent);
    removed.retain(|(index, _)| !kept.contains(index));
    local_files(&removed, files)
}

/// Returns a transferred snapshot's summary, with the counts of the files that hold its rows here.
fn recount_summary(
    snapshot: &HistorySnapshot,
    history: &History,
    files: &[Vec<StoredFile>],
) -> HashMap<String, String> {
    let mut total = Totals::default();
    let mut added = Totals::default();
    for (index, (adding_snapshot, _)) in history.files_of(snapshot) {
        total.add_files(&files[index]);
        if adding_snapshot == snapshot.id {
            added.add_files(&files[index]);
        }
    }
    let removed = Totals::of(&files_removed_by(snapshot, history, files));

    let mut summary = summary_counts(total, added, removed);
    if let Some(time) = snapshot.summary.additional_properties.get(AS_OF) {
        summary.insert(AS_OF.to_owned(), time.clone());
    }
    summary
}
