//! The audit of a backup, where it lies. It writes nothing, and needs neither the site nor a key.

use std::path::Path;

use icelock_audit::verify::{Audit, verify_table};
use icelock_base::{ErrorKind, Monitor, Result};
use icelock_lakehouse::{Lakehouse, folder_in};
use icelock_ledger::Ledger;
use icelock_site::{Layout, SITE_PUBLIC_KEY};
use icelock_store::{FileChecker, Store};
use icelock_trust::PublicKey;
use serde::Serialize;
use tokio::runtime::Handle;

use super::{BackedUp, BackupFolder};

#[derive(Debug, Serialize)]
pub struct VerifiedBackup {
    pub backup: BackedUp,
    pub audit: Audit,
    /// Of the earlier one that is kept, where the latest had flaws when it was taken.
    pub last_sound_audit: Option<Audit>,
}

pub fn verify_backup(path: &Path, runtime: &Handle, monitor: &Monitor) -> Result<VerifiedBackup> {
    let place = BackupFolder(path.to_owned());
    let backup = place.finished_index()?;
    let mut files = FileChecker::new(monitor);
    let mut latest = audit(&place, &backup, runtime, &mut files)?;
    latest.problems.extend(place.index_damage()?);
    latest.verified = latest.problems.is_empty();
    Ok(VerifiedBackup {
        audit: latest,
        last_sound_audit: backup
            .last_sound
            .as_ref()
            .map(|sound| audit(&place, sound, runtime, &mut files))
            .transpose()?,
        backup,
    })
}

/// How the files of a generation differ from what the index says.
pub fn decay(place: &BackupFolder, backup: &BackedUp, files: &mut FileChecker<'_>) -> Result<Vec<String>> {
    let folder = Store::Folder(place.generation(backup));
    let task = files.monitor.task("verifying the backup", 0);
    let mut problems = Vec::new();
    for (name, digest) in &backup.files {
        problems.extend(files.damage(&folder, name, digest, &task)?.map(|damage| format!("{folder}/{name} {damage}")));
    }
    Ok(problems)
}

pub(super) fn audit(
    place: &BackupFolder,
    backup: &BackedUp,
    runtime: &Handle,
    files: &mut FileChecker<'_>,
) -> Result<Audit> {
    let mut problems = decay(place, backup, files)?;
    let mut audit = match audit_content(place, backup, runtime, files) {
        Ok(audit) => audit,
        Err(fault) if fault.kind == ErrorKind::Fault && problems.is_empty() => return Err(fault),
        Err(damage) => Audit { problems: vec![damage.message], ..Audit::default() },
    };
    problems.append(&mut audit.problems);
    Ok(Audit { verified: problems.is_empty(), problems, ..audit })
}

fn audit_content(
    place: &BackupFolder,
    backup: &BackedUp,
    runtime: &Handle,
    files: &mut FileChecker<'_>,
) -> Result<Audit> {
    let layout = Layout::read_only_copy(&place.generation(backup));
    let ledger = Ledger::open_under(&layout, PublicKey::read(&layout.root().join(SITE_PUBLIC_KEY))?)?;
    let lakehouse = Lakehouse::open(&layout, runtime.clone())?;
    let (mut audit, claims, originals) = Audit::of_ledger(&ledger, None)?;
    for (name, claim) in &claims.tables {
        let table = lakehouse.find_backed_up(name, &folder_in(&place.warehouse(), name));
        audit.add(name, verify_table(table, claim, &ledger, files)?);
    }
    audit.finish_with_vault(&place.vault(), &originals, files)
}
