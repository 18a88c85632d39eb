//! Auditing a backup where it lies. This writes nothing, and needs neither the site nor a key.

use std::path::Path;

use icelock_audit::verify::{Audit, verify_table};
use icelock_base::{ErrorKind, Monitor, Result};
use icelock_lakehouse::{Lakehouse, table_folder};
use icelock_ledger::Ledger;
use icelock_site::backup::{BackedUp, BackupFolder};
use icelock_site::{Layout, SITE_PUBLIC_KEY};
use icelock_store::{FileChecker, Store};
use icelock_trust::PublicKey;
use serde::Serialize;
use tokio::runtime::Handle;

/// The result of auditing a backup folder.
#[derive(Debug, Serialize)]
pub struct VerifiedBackup {
    pub backup: BackedUp,
    pub audit: Audit,
    /// The audit of the earlier backup that is kept, if the latest one had flaws when it was taken.
    pub last_sound_audit: Option<Audit>,
}

/// Audits the latest backup in a folder, and also the last sound one if that is kept beside it.
pub fn verify_backup(path: &Path, runtime: &Handle, monitor: &Monitor) -> Result<VerifiedBackup> {
    let folder = BackupFolder {
        path: path.to_owned(),
    };
    let backup = folder.finished_index()?;
    let mut checker = FileChecker::new(monitor);

    let mut audit = audit_backup(&folder, &backup, runtime, &mut checker)?;
    audit.problems.extend(folder.index_damage()?);
    audit.verified = audit.problems.is_empty();

    let last_sound_audit = match &backup.last_sound {
        Some(last_sound) => Some(audit_backup(&folder, last_sound, runtime, &mut checker)?),
        None => None,
    };
    Ok(VerifiedBackup {
        backup,
        audit,
        last_sound_audit,
    })
}

/// Describes each file of a backup's generation that differs from what the index says.
pub(crate) fn generation_damage(
    folder: &BackupFolder,
    backup: &BackedUp,
    checker: &mut FileChecker<'_>,
) -> Result<Vec<String>> {
    let generation = Store::Folder(folder.generation(backup));
    let task = checker.monitor.task("verifying the backup", 0);

    let mut problems = Vec::new();
    for (name, digest) in &backup.files {
        if let Some(damage) = checker.damage(&generation, name, digest, &task)? {
            problems.push(format!("{generation}/{name} {damage}"));
        }
    }
    Ok(problems)
}

/// Verifies one backup against its index, and then against its own ledger.
pub(super) fn audit_backup(
    folder: &BackupFolder,
    backup: &BackedUp,
    runtime: &Handle,
    checker: &mut FileChecker<'_>,
) -> Result<Audit> {
    let mut problems = generation_damage(folder, backup, checker)?;

    // A damaged generation can cause any error, so a fault counts as one only if the generation is
    // intact.
    let mut audit = match audit_against_ledger(folder, backup, runtime, checker) {
        Ok(audit) => audit,
        Err(fault) if fault.kind == ErrorKind::Fault && problems.is_empty() => return Err(fault),
        Err(damage) => Audit {
            problems: vec![damage.message],
            ..Audit::default()
        },
    };

    problems.append(&mut audit.problems);
    Ok(Audit {
        verified: problems.is_empty(),
        problems,
        ..audit
    })
}

fn audit_against_ledger(
    folder: &BackupFolder,
    backup: &BackedUp,
    runtime: &Handle,
    checker: &mut FileChecker<'_>,
) -> Result<Audit> {
    let layout = Layout::read_only_copy(&folder.generation(backup));
    let ledger = Ledger::open_with_key(
        &layout,
        PublicKey::read(&layout.root().join(SITE_PUBLIC_KEY))?,
    )?;
    let lakehouse = Lakehouse::open(&layout, runtime.clone())?;

    let (mut audit, claims, originals) = Audit::of_ledger(&ledger, None)?;
    for (name, claim) in &claims.tables {
        let table = lakehouse.find_backed_up(name, &table_folder(&folder.warehouse(), name));
        audit.add(name, verify_table(table, claim, &ledger, checker)?);
    }
    audit.finish_with_vault(&folder.vault(), &originals, checker)
}
