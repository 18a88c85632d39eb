//! Whether each table is what the ledger says: nothing on main without review, nothing reviewed missing or altered.

use std::collections::{BTreeMap, BTreeSet};

use icelock_lakehouse::{SnapshotInfo, Table};
use icelock_ledger::{Event, Kind, Recorded, RequestId, Staging};
use icelock_site::TableName;
use icelock_trust::{Digest, Error, FileDigest, Result, Task, text};

use super::Audit;
use crate::Gate;

/// What the ledger says that each table holds.
#[derive(Default)]
pub struct Claims {
    tables: BTreeMap<TableName, BTreeMap<RequestId, Claim>>,
    /// Of the ledger, when this was read from it.
    size: u64,
}

struct Claim {
    digest: Digest,
    staging: Staging,
    stage: Stage,
}

enum Stage {
    Pending,
    /// A commit precedes its ledger entry, so this may be on its branch or already on main.
    Approved,
    Published {
        snapshot: Option<i64>,
        record: Digest,
        files: Vec<FileDigest>,
    },
}

impl Claims {
    pub fn note(&mut self, recorded: &Recorded) {
        self.size = recorded.position + 1;
        let entry = &recorded.entry;
        let (Some(id), Some(table)) = (entry.request.filter(|id| id.kind == Kind::Import), &entry.table) else {
            return;
        };
        let claims = self.tables.entry(table.clone()).or_default();
        let stage = match &entry.event {
            Event::Staged { digest, staging, .. } => {
                return drop(
                    claims.insert(id, Claim { digest: *digest, staging: staging.clone(), stage: Stage::Pending }),
                );
            }
            Event::Rejected | Event::Quarantined { .. } => return drop(claims.remove(&id)),
            Event::Reopened => Stage::Pending,
            Event::Approved { .. } => Stage::Approved,
            Event::Published { files, record, .. } => {
                Stage::Published { snapshot: entry.snapshot, record: *record, files: files.clone() }
            }
            _ => return,
        };
        claims.entry(id).and_modify(|claim| claim.stage = stage);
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

    fn verify_table(&self, name: &TableName, claims: &BTreeMap<RequestId, Claim>) -> Result<Audit> {
        let mut found = Audit::default();
        let bytes = claims.values().flat_map(|claim| &claim.staging.data_files).map(|file| file.bytes).sum();
        let task = self.monitor.task("verifying data files", bytes);
        let checked = self.lakehouse.find(name).and_then(|table| match table {
            Some(table) => compare(&table, claims, &task, &mut found),
            None if claims.is_empty() => Ok(()),
            None => Err(Error::refused("it is missing from the catalog")),
        });
        self.monitor.go_on()?;
        // A table that cannot be read is not verified.
        found.problems.extend(checked.err().map(|cause| format!("the table cannot be read: {cause}")));
        Ok(found)
    }
}

fn compare(table: &Table, claims: &BTreeMap<RequestId, Claim>, task: &Task, found: &mut Audit) -> Result<()> {
    let history = table.history();
    let (mut unaccounted, mut approved_files) =
        (BTreeSet::from_iter(history.iter().map(|snapshot| snapshot.id)), Vec::new());
    found.snapshots = history.len();
    if claims.values().any(|claim| claim.staging.shape != table.shape()) {
        found.problems.push("its identity, label, columns or partitioning were changed without review".to_owned());
    }
    for (id, claim) in claims {
        let staging = &claim.staging;
        let is_its_snapshot = |snapshot: &&SnapshotInfo| match &claim.stage {
            Stage::Pending => false,
            Stage::Approved => snapshot.digest == Some(claim.digest.to_string()),
            Stage::Published { snapshot: recorded, .. } => *recorded == Some(snapshot.id),
        };
        let on_main = history.iter().find(is_its_snapshot);
        if let Some(snapshot) = on_main {
            unaccounted.remove(&snapshot.id);
            approved_files.extend(staging.data_files.iter().map(|file| file.name.clone()));
        }
        let metadata = match (&claim.stage, on_main) {
            (Stage::Published { snapshot, record, files }, _) => {
                let gone = format!(
                    "{id} was published as snapshot {}, which main no longer has",
                    snapshot.unwrap_or_default()
                );
                found.problems.extend(on_main.is_none().then_some(gone));
                let edited = on_main.filter(|snapshot| snapshot.record != *record);
                found.problems.extend(edited.map(|snapshot| {
                    format!("what the metadata says of snapshot {} (from {id}) was altered", snapshot.id)
                }));
                files.iter().collect()
            }
            (_, Some(_)) => Vec::new(),
            (_, None) => {
                found.problems.extend(
                    table.branch_damage(staging).into_iter().map(|finding| format!("{id}: {}", finding.problem)),
                );
                vec![&staging.manifest_list, &staging.manifest]
            }
        };
        found.data_files += staging.data_files.len();
        for file in staging.data_files.iter().chain(metadata) {
            found
                .problems
                .extend(table.damage(file, task)?.map(|damage| format!("{} (from {id}) {damage}", file.name)));
        }
    }
    found.problems.extend(
        unaccounted
            .iter()
            .map(|snapshot| format!("snapshot {snapshot} is on main, and the ledger does not account for it")),
    );

    let mut live_files = table.main().map(|main| table.file_names(main)).transpose()?.unwrap_or_default();
    live_files.sort();
    approved_files.sort();
    if live_files != approved_files {
        let (live, approved) = (text::counted(live_files.len(), "file"), approved_files.len());
        found.problems.push(format!("main reads {live}, which are not the {approved} that were approved"));
    }
    Ok(())
}
