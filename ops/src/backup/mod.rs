//! Taking a consistent copy of a site that is in use, from top to bottom.
//!
//! ```text
//! claim the folder -> copy ahead -> lock -> copy the rest -> unlock -> audit -> write the index -> clean up
//! ```
//!
//! Whatever is copied is verified against the ledger, and the last sound backup stays until there
//! is a newer one. [`icelock_site::backup`] describes the layout of a backup folder.

mod copier;
mod folder;
mod generation;
mod verify;

use std::collections::BTreeSet;
use std::path::Path;

use icelock_audit::verify::{Audit, audit_site};
use icelock_base::{Error, Result, clock, random_hex};
use icelock_ledger::{Action, Entry, Event, Kind, State};
use icelock_review::{Gate, Writer};
use icelock_site::backup::{BackedUp, BackupFolder, GENERATION_PREFIX};
use icelock_site::{Feed, LockName, TableName, durable};
use icelock_store::Store;

pub(crate) use self::copier::copy_new_files;
use self::copier::{Copier, StaleFiles};
use self::folder::{claim_folder, empty_index};
use self::generation::{begin_generation, finish_generation};
use self::verify::audit_backup;
pub(crate) use self::verify::generation_damage;
pub use self::verify::{VerifiedBackup, verify_backup};

/// Backs the site up into the folder at `path`, and returns the new index of that folder.
pub fn back_up(gate: &Writer<'_>, path: &Path, with_site_key: bool) -> Result<BackedUp> {
    let _backup_lock = gate.site().layout.lock(LockName::Backup)?;

    // Claim: the folder is recorded first, so that a purge lists even a backup that was never
    // finished.
    let (folder, earlier) = claim_folder(gate, path)?;
    record_backup(gate, &folder)?;
    let entries_before = gate.ledger().read()?.size()?;
    let table_names = managed_tables(gate)?;
    let generation = format!("{GENERATION_PREFIX}{}", random_hex::<8>()?);
    let mut backup = BackedUp {
        generation: Some(generation),
        ..empty_index(gate)
    };

    // Copy ahead: the bulk is copied while the site goes on, so that it stands still only for what
    // came meanwhile.
    let mut copier = Copier::new(gate, &folder);
    copier.tables_being_purged = UnfinishedPurges::read(gate)?.tables;
    copier.copy_tables_ahead(&table_names)?;
    copier.copy_other_files(&table_names)?;

    // Lock: the site stands still. If deliveries came meanwhile, the backup is recorded again,
    // since it has them too.
    let intake_lock = gate.landing().lock_intake()?;
    let table_locks = table_names
        .iter()
        .map(|name| gate.lakehouse().lock(name))
        .collect::<Result<Vec<_>>>()?;
    if gate.ledger().read()?.size()? > entries_before {
        record_backup(gate, &folder)?;
    }
    let purges = UnfinishedPurges::read(gate)?;
    backup.damage.extend(purges.problems);
    copier.tables_being_purged = purges.tables;

    // Copy the ledger: that copy decides what else the backup must have.
    let ledger = begin_generation(gate, &folder, with_site_key, &mut backup)?;
    let (ledger_audit, claims, originals) = Audit::of_ledger(&ledger, None)?;
    drop(ledger);
    abandon_if_ledger_is_damaged(&folder, &backup, &earlier, &ledger_audit)?;
    backup.entries = ledger_audit.entries;

    // Copy the rest: the tables as that ledger has them, the files that came meanwhile, and the
    // catalog.
    let tables = copier.copy_tables(&table_names, &claims)?;
    copier.copy_other_files(&table_names)?;
    finish_generation(gate, &folder, &tables, &mut backup)?;
    backup.set_aside = Some(
        Store::Folder(gate.site().layout.set_aside())
            .list()?
            .into_keys()
            .collect(),
    );
    let stale_files = copier.stale_files(&table_names, &originals)?;

    // Unlock: the site goes on.
    drop(table_locks);
    drop(intake_lock);

    // Audit: if the new backup has flaws, the last sound one is kept beside it.
    audit_site_and_backup(gate, &folder, copier, &mut backup)?;
    keep_last_sound_if_flawed(&mut backup, &earlier, with_site_key);

    // Write the index: the new backup counts from here on.
    backup.taken_at = clock::now();
    folder.write_index(&backup)?;

    // Clean up: this comes last, because the backup before needed these files.
    delete_unneeded(&folder, &backup, &stale_files)?;
    Ok(backup)
}

/// Returns the tables that a feed fills, or once filled. Any other table in the catalog belongs to
/// another engine.
pub(crate) fn managed_tables(gate: &Gate) -> Result<Vec<TableName>> {
    let mut tables = BTreeSet::from_iter(gate.ledger().read()?.last_commits()?.into_keys());
    tables.extend(
        gate.site()
            .feeds
            .values()
            .flat_map(Feed::table_names)
            .cloned(),
    );
    Ok(tables.into_iter().collect())
}

/// The purges and erasures that are approved, and have not been carried out to their end.
#[derive(Default)]
struct UnfinishedPurges {
    /// One message for each purge, for the backup's list of damage.
    problems: Vec<String>,
    /// The tables whose purge has begun. No more copies of their files may be made.
    tables: BTreeSet<TableName>,
}

impl UnfinishedPurges {
    fn read(gate: &Gate) -> Result<Self> {
        let mut session = gate.ledger().read()?;
        let mut purges = Self::default();
        for change in session.pending_or_approved(Kind::Change)? {
            let noun = match change.action() {
                Some(Action::Purge) => "purge",
                Some(Action::Erase) => "erasure",
                _ => continue,
            };
            if change.state != State::Approved {
                continue;
            }

            let id = change.id;
            let problem = format!(
                "the {noun} {id} is not finished, so this place may still have what it is to delete"
            );
            purges.problems.push(problem);
            if session.has_begun(&change)? {
                purges.tables.extend(change.tables().cloned());
            }
        }
        Ok(purges)
    }
}

fn record_backup(gate: &Writer<'_>, folder: &BackupFolder) -> Result<()> {
    let path = folder.path.to_string_lossy().into_owned();
    gate.write(|transaction| transaction.append(Entry::new(Event::BackedUp { path })))
}

/// Removes the new generation and fails, if its ledger is damaged and the folder has an earlier
/// backup.
fn abandon_if_ledger_is_damaged(
    folder: &BackupFolder,
    backup: &BackedUp,
    earlier: &BackedUp,
    ledger_audit: &Audit,
) -> Result<()> {
    if earlier.generation.is_some()
        && let Some(problem) = ledger_audit.problems.first()
    {
        durable::remove_folder(&folder.generation(backup))?;
        return Err(Error::refused(format!(
            "the ledger is damaged, so the last backup stays as it is: {problem}"
        ))
        .hint("`icelock audit verify` lists the damage; restore the site from that backup"));
    }
    Ok(())
}

/// Notes in `backup` what was copied, what is wrong with the site, and what is wrong with the
/// backup itself.
fn audit_site_and_backup(
    gate: &Gate,
    folder: &BackupFolder,
    copier: Copier<'_>,
    backup: &mut BackedUp,
) -> Result<()> {
    let Copier {
        mut checker,
        copied,
        unreadable,
        ..
    } = copier;
    backup.copied_files = copied.files;
    backup.copied_bytes = copied.bytes;
    backup.damage.extend(unreadable);

    let site_audit = audit_site(gate, None, &mut checker)?;
    backup.damage.extend(site_audit.problems);
    backup.missing = site_audit.missing;

    backup.flaws = audit_backup(folder, backup, gate.lakehouse().runtime(), &mut checker)?.problems;
    Ok(())
}

/// Makes the index name the last sound backup, if the new one has flaws. Losing the site's key
/// counts as a flaw.
fn keep_last_sound_if_flawed(backup: &mut BackedUp, earlier: &BackedUp, with_site_key: bool) {
    let last_sound = earlier.latest_sound();
    if with_site_key && !backup.has_site_key && last_sound.is_some_and(|sound| sound.has_site_key) {
        let flaw = "it lacks the site's key, which the last one has, since no auditor or reviewer \
             has a valid key now";
        backup.flaws.push(flaw.to_owned());
    }

    if !backup.flaws.is_empty() {
        backup.last_sound = last_sound.cloned().map(Box::new);
    }
}

/// Deletes the shared files and the generations that the index no longer needs. This is also how a
/// purge reaches a backup. While the backup has flaws, the shared files stay for the last sound
/// one.
fn delete_unneeded(
    folder: &BackupFolder,
    backup: &BackedUp,
    stale_files: &[StaleFiles],
) -> Result<()> {
    if backup.flaws.is_empty() {
        for stale in stale_files {
            stale.store.delete(&stale.names)?;
        }
    }

    for name in folder.generations()? {
        let is_kept = backup.generations().any(|kept| *kept == name);
        if !is_kept {
            durable::remove_folder(&folder.path.join(name))?;
        }
    }
    Ok(())
}
