//! Writing a table's history out in another place. A restore and a transfer both go through here.

use std::collections::{BTreeSet, HashSet};

use iceberg::spec::{MAIN_BRANCH, Operation};
use icelock_base::{Check, Context, Error, FileDigest, Finding, Monitor, Result};
use icelock_ledger::{Approved, Entry, Event, Ledger, Staging, new_folder, write_id};
use icelock_site::TableName;
use serde_json::json;

use crate::commit::Attempt;
use crate::history::{Group, Past};
use crate::manifests::Draft;
use crate::snapshot::{AS_OF, STAGED, sizes, summary};
use crate::table::location_of;
use crate::versions::snapshot_json;
use crate::{Design, History, Lakehouse, Stored, Table, TableChange, TableTransaction, Written};

impl Table {
    /// This table's columns and properties, with that history. `files` has, for each file of the history, those
    /// that hold its rows here.
    fn relocate(&self, history: &History, files: &[Vec<Stored>], folder: &str) -> Result<(Self, Vec<FileDigest>)> {
        let (mut draft, mut manifests, mut snapshots) = (Draft { folder, files: Vec::new() }, Vec::new(), Vec::new());
        for Group { since: (snapshot, sequence), files: members } in &history.manifests {
            let members = members.iter().flat_map(|(place, since)| {
                files[*place].iter().map(|file| Stored { since: Some(*since), ..file.clone() })
            });
            let mut written = self.write_manifests(&mut draft, *snapshot, &Vec::from_iter(members))?;
            written.iter_mut().for_each(|listed| listed.sequence_number = *sequence);
            manifests.push(written);
        }
        for past in &history.snapshots {
            let mut listed = self.write_deletions(&mut draft, past.id, &removed_by(past, history, files))?;
            listed.extend(past.manifests.iter().flat_map(|place| manifests[*place].clone()));
            let list = self.write_list(&mut draft, (past.id, past.parent, past.sequence), listed)?;
            let mut snapshot = json!({
                "snapshot-id": past.id, "sequence-number": past.sequence, "timestamp-ms": past.time_ms, "summary": past.summary,
                "manifest-list": self.uri(&list.name), "schema-id": past.schema.unwrap_or(self.metadata.current_schema_id()),
            });
            past.parent.into_iter().for_each(|parent| snapshot["parent-snapshot-id"] = json!(parent));
            snapshots.push(snapshot);
        }
        let last_sequence =
            history.snapshots.iter().map(|past| past.sequence).fold(self.metadata.last_sequence_number(), i64::max);
        let table = self.edited([
            ("snapshots", json!(snapshots)),
            ("refs", json!(history.refs)),
            ("snapshot-log", json!(history.log)),
            ("current-snapshot-id", json!(history.refs.get(MAIN_BRANCH).map(|main| main.snapshot_id))),
            ("last-sequence-number", json!(last_sequence)),
        ])?;
        Ok((table, draft.files))
    }

    /// For a table that is in no catalog. `history` must have passed [`History::flaw`] for these files.
    pub fn stage_whole(&self, history: &History, folder: &str, written: Vec<Written>) -> Result<(Self, Staging)> {
        let (files, digests): (Vec<_>, Vec<_>) =
            written.into_iter().map(|written| (written.files, written.digests)).unzip();
        let removals = Vec::from_iter(history.snapshots.iter().map(|past| sizes(&removed_by(past, history, &files))));
        let mut history = history.clone();
        for (past, removed) in history.snapshots.iter_mut().zip(removals) {
            let members = || past.manifests.iter().flat_map(|place| &history.manifests[*place].files);
            let [added, all] = [true, false].map(|only_new| {
                sizes(
                    members().filter(|(_, (by, _))| !only_new || *by == past.id).flat_map(|(place, _)| &files[*place]),
                )
            });
            let mut counts = summary(std::array::from_fn(|at| all[at] - added[at] + removed[at]), added, removed);
            counts.extend(past.summary.additional_properties.remove_entry(AS_OF));
            (past.summary.additional_properties, past.schema) = (counts, None);
        }
        let (table, mut other_files) = self.relocate(&history, &files, folder)?;
        let main = table.main_info().ok_or_else(|| Error::fault("the table has no main"))?;
        let manifest_list =
            other_files.iter().position(|file| file.name == main.manifest_list).map(|at| other_files.remove(at));
        let (name, metadata) = (
            format!("metadata/{}.metadata.json", write_id(folder)),
            serde_json::to_vec(&*table.metadata).or_fault("cannot encode a table's metadata")?,
        );
        table.files.write(&name, &metadata)?;
        let staging = Staging {
            branch: None,
            snapshot: main.id,
            base: None,
            folder: folder.to_owned(),
            shape: table.shape(),
            manifest_list: manifest_list.ok_or_else(|| Error::fault("main has no manifest list"))?,
            manifest: FileDigest::of(name, &metadata),
            data_files: digests.concat(),
            other_files,
        };
        Ok((table, staging))
    }
}

/// The files that a snapshot lists as deleted. A history holds only live files, so they are found from its parent's.
fn removed_by(past: &Past, history: &History, files: &[Vec<Stored>]) -> Vec<Stored> {
    let removes_rows = matches!(past.summary.operation, Operation::Delete | Operation::Overwrite);
    if !removes_rows || past.summary.additional_properties.contains_key(STAGED) {
        return Vec::new();
    }
    let Some(parent) = history.snapshots.iter().find(|other| Some(other.id) == past.parent) else { return Vec::new() };
    let own = past.manifests.iter().flat_map(|place| &history.manifests[*place].files);
    let kept = HashSet::<usize>::from_iter(own.map(|(place, _)| *place));
    let mut removed = Vec::new();
    for (place, since) in parent.manifests.iter().flat_map(|place| &history.manifests[*place].files) {
        if !kept.contains(place) {
            removed.extend(files[*place].iter().map(|file| Stored { since: Some(*since), ..file.clone() }));
        }
    }
    removed
}

impl Lakehouse {
    /// Writes the metadata of a table whose files were copied into the warehouse, unless that is done.
    /// `None` for one that is not ours. With `accepts_damage`, a snapshot whose metadata is damaged is taken as it is,
    /// for a repair to see to.
    pub fn adopt<'a>(
        &'a self,
        name: &TableName,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
        accepts_damage: bool,
    ) -> Result<Option<TableTransaction<'a>>> {
        let load = || Ok(self.find_copied(name)?.filter(Table::is_ours));
        let Some(mut turn) = self.begin_with(name, ledger, monitor, load)? else { return Ok(None) };
        let location = location_of(&self.files_of(name))?;
        if turn.table.location() == location {
            return Ok(Some(turn));
        }
        if let Some(last) = &mut turn.last {
            // A backup leaves out foreign snapshots that version 0.1.0 committed on top of. The audit checks the rest.
            last.snapshots = None;
        }
        turn.require_accounted()?;
        let damaged = if accepts_damage { turn.unreadable_snapshots()? } else { BTreeSet::new() };
        let (history, files, read) = turn.table.without(&damaged)?.outline(false)?;
        turn.require_sound(&read)?;
        let here = turn.table.edited([("location", json!(location)), ("metadata-log", json!([]))])?;
        let files = files
            .iter()
            .map(|file| Ok(vec![file.moved_to(here.uri(&turn.table.file_name(file)))?]))
            .collect::<Result<Vec<_>>>()?;
        let (mut after, files) = here.relocate(&history, &files, &new_folder("relocated"))?;
        if !damaged.is_empty() {
            let mut snapshots =
                after.metadata.snapshots().map(|made| snapshot_json(made)).collect::<Result<Vec<_>>>()?;
            for id in damaged {
                let old = turn.table.snapshot(id)?;
                let list = here.uri(&turn.table.name_of(old.manifest_list()));
                snapshots.push_mut(snapshot_json(old)?)["manifest-list"] = list.into();
            }
            after = here.edited([("snapshots", snapshots.into())])?;
        }
        let step = TableChange { files, ..TableChange::default().recorded_as([Entry::new(Event::Relocated)]) };
        turn.put(after, step).map(|()| Some(turn))
    }

    /// The turn on a table that may not be in the catalog yet.
    pub fn begin_or_draft<'a>(
        &'a self,
        name: &TableName,
        design: &Design,
        ledger: &'a Ledger,
        monitor: &'a Monitor,
    ) -> Result<TableTransaction<'a>> {
        let turn = self.begin_with(name, ledger, monitor, || self.find_or_draft(name, design).map(Some))?;
        turn.ok_or_else(|| Error::fault(format!("cannot lay out {name}")))
    }
}

impl TableTransaction<'_> {
    /// Puts an approved transfer of a whole table into the catalog. If it cannot, it returns the findings that say why.
    pub fn publish_whole(&mut self, approved: &Approved, monitor: &Monitor) -> Result<Vec<Finding>> {
        let Some(staging) = approved.dossier().staging() else {
            return Err(Error::fault(format!("{} has nothing staged", approved.request().id)));
        };
        let entry = Entry::about(approved.request(), Event::Published);

        let mut findings = self.table.file_damage(
            staging,
            &monitor.task("verifying staged files", staging.files().map(|file| file.bytes).sum()),
        )?;
        findings.extend(self.table.objection_to_transfer());
        if !findings.is_empty() {
            return Ok(findings);
        }
        let mut after = self.table.version(&self.table.read_exactly(&staging.manifest)?, None)?;
        let mut files = Vec::new();
        // The site was restored to another place since.
        if after.location() != self.table.location() {
            let staged = after;
            let (history, stored, _) = staged.outline(false)?;
            let stored = stored
                .iter()
                .map(|file| Ok(vec![file.moved_to(self.table.uri(&staged.file_name(file)))?]))
                .collect::<Result<Vec<_>>>()?;
            (after, files) = staged.edited([("location", json!(self.table.location()))])?.relocate(
                &history,
                &stored,
                &new_folder("relocated"),
            )?;
        }
        self.put(after, TableChange { files, ..TableChange::default().recorded_as([entry]) }).map(|()| findings)
    }

    /// Those whose manifest list or manifests are not as the ledger has them.
    fn unreadable_snapshots(&self) -> Result<BTreeSet<i64>> {
        let lacking = self.table.walk(self.table.snapshot_ids(), |name| {
            let is_sound = name.starts_with("data/") || self.require_sound(&[name.to_owned()].into()).is_ok();
            Ok(is_sound.then(|| self.table.files.clone()))
        })?;
        Ok(lacking.into_keys().collect())
    }

    fn put(&mut self, after: Table, step: TableChange) -> Result<()> {
        match self.install(after, step)? {
            Attempt::Done(()) => Ok(()),
            Attempt::Conflict => {
                Err(Error::fault(format!("{} changed meanwhile", self.table.name)).hint("run the command again"))
            }
        }
    }
}

impl Table {
    pub fn objection_to_transfer(&self) -> Option<Finding> {
        if self.property(crate::properties::LOG_KEEPER).is_some() && self.is_unused() && self.pointer.is_some() {
            let finding = Finding::error(
                Check::Contract,
                "it is a whole table, and a REST catalog cannot take in a table's past",
            );
            return Some(
                finding.hint("have its rows sent as an ordinary delivery, or receive it at a site with an SQL catalog"),
            );
        }
        (!self.is_unused()).then(|| {
            Finding::error(Check::Contract, format!("it is a whole table, and {} is already in use", self.name))
                .hint("give its feed a new table, and have it sent again")
        })
    }
}
