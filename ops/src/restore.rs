//! Making a site from a backup, in any folder.

use std::io::Write;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use fs_err::os::unix::fs::OpenOptionsExt;
use icelock_audit::verify::{Audit, verify};
use icelock_base::{Context, Error, ErrorKind, Monitor, Result, text};
use icelock_lakehouse::FilesInUse;
use icelock_ledger::{Entry, Event};
use icelock_review::{Gate, UNFINISHED_RESTORE, Viewer};
use icelock_site::backup::{BackedUp, BackupFolder, ENCRYPTED_KEY};
use icelock_site::{Layout, SETTINGS, TableName, Vault, durable, without_storage};
use icelock_store::{FileChecker, Store};
use icelock_trust::SecretKey;
use serde::Serialize;
use tokio::runtime::Handle;

use crate::backup::{copy_new_files, generation_damage};

/// The choices that a person makes for a restore.
pub struct RestoreOptions<'a> {
    /// The path of the site's own private key.
    pub site_key: Option<&'a Path>,
    /// Returns the key of a person who can decrypt the backup's copy of the site's key, if one was
    /// named.
    pub holders_key: &'a dyn Fn() -> Result<Option<SecretKey>>,
    /// Whether to restore the latest backup whatever is wrong with it, instead of the last sound
    /// one.
    pub is_latest: bool,
}

/// The result of a restore.
#[derive(Debug, Serialize)]
pub struct Restored {
    pub backup: BackedUp,
    pub audit: Audit,
    /// The time of a later backup that was passed over because it has flaws.
    pub passed_over: Option<DateTime<Utc>>,
    /// Other engines' tables, which the catalog still has where they were.
    pub not_moved: Vec<TableName>,
    /// The inbox, the destinations and the ledger's file, where they lie outside the site's folder.
    /// The original site uses the same paths.
    pub shared_doors: Vec<PathBuf>,
}

/// What a restore does about damage in the files that it was given.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum OnDamage {
    Fail,
    KeepWhatIsLeft,
}

/// The backup that is being restored.
struct ChosenBackup {
    folder: BackupFolder,
    backup: BackedUp,
    passed_over: Option<DateTime<Utc>>,
    on_damage: OnDamage,
}

/// Restores the backup at `path` into the folder `target`. If the site cannot be completed, nothing
/// is left of it. If it is complete and the audit finds a problem, it stays.
pub fn restore(
    path: &Path,
    target: &Path,
    options: &RestoreOptions<'_>,
    runtime: &Handle,
    monitor: &Monitor,
) -> Result<Restored> {
    let chosen = choose_backup(path, options)?;
    prepare_target(target)?;
    if !options.is_latest {
        require_intact(&chosen, monitor)?;
    }
    let site_key = read_site_key(&chosen, options)?;

    let target_existed = target.exists();
    let restored = build_site(chosen, target, &site_key, runtime, monitor);
    if restored.is_err() {
        if target_existed {
            clear_folder(target)?;
        } else {
            durable::remove_folder(target)?;
        }
    }
    restored
}

/// Writes new metadata for the tables whose files were copied into the warehouse. Returns the
/// tables that belong to other engines, which are left as they are.
pub(crate) fn adopt_tables(gate: &Gate, on_damage: OnDamage) -> Result<Vec<TableName>> {
    let accepts_damage = on_damage == OnDamage::KeepWhatIsLeft;

    let mut not_moved = Vec::new();
    for name in gate.lakehouse().names()? {
        let Some(transaction) = gate.lakehouse().adopt_copied_table(
            &name,
            gate.ledger(),
            gate.monitor(),
            accepts_damage,
        )?
        else {
            not_moved.push(name);
            continue;
        };
        let table = &transaction.table;

        // The metadata that the table came with is deleted, because it would lead a reader to the
        // old location.
        let files_to_keep = FilesInUse {
            keeps_versions: false,
            ..gate.landing().files_to_keep(&name)?
        };

        // A file that only damaged metadata names is deleted too. It stays in the backup, where a
        // repair looks for it.
        let on_unreadable = |damage| if accepts_damage { Ok(()) } else { Err(damage) };
        let reachable = table.reachable_files(table.snapshot_ids(), on_unreadable)?;
        let garbage = table.unused_files(reachable, table.list_files()?, &files_to_keep);
        transaction.delete(garbage.keys())?;
    }
    Ok(not_moved)
}

/// Chooses the last sound backup in the folder, unless the options ask for the latest.
fn choose_backup(path: &Path, options: &RestoreOptions<'_>) -> Result<ChosenBackup> {
    let folder = BackupFolder {
        path: path.to_owned(),
    };
    let latest = folder.finished_index()?;
    let (backup, passed_over) = match &latest.last_sound {
        Some(last_sound) if !options.is_latest => {
            (BackedUp::clone(last_sound), Some(latest.taken_at))
        }
        Some(_) | None => (latest, None),
    };

    let accepts_damage = options.is_latest || !backup.flaws.is_empty();
    let on_damage = if accepts_damage {
        OnDamage::KeepWhatIsLeft
    } else {
        OnDamage::Fail
    };
    Ok(ChosenBackup {
        folder,
        backup,
        passed_over,
        on_damage,
    })
}

/// Removes what an interrupted restore has left in `target`, and then fails unless it is empty or
/// does not exist.
fn prepare_target(target: &Path) -> Result<()> {
    if target.join(UNFINISHED_RESTORE).exists() {
        clear_folder(target)?;
    }

    let is_occupied = match target.read_dir() {
        Ok(mut entries) => entries.next().is_some(),
        Err(_) => target.exists(),
    };
    if is_occupied {
        return Err(
            Error::invalid(format!("{} is not an empty folder", target.display()))
                .hint("name a new one; nothing is overwritten"),
        );
    }
    Ok(())
}

/// Fails if a file of the backup's generation has changed since it was written.
fn require_intact(chosen: &ChosenBackup, monitor: &Monitor) -> Result<()> {
    let problems = generation_damage(
        &chosen.folder,
        &chosen.backup,
        &mut FileChecker::new(monitor),
    )?;
    match problems.first() {
        Some(problem) => Err(
            Error::refused(format!("this backup has decayed: {problem}"))
                .hint("restore another, or add --latest to take what is left of this one"),
        ),
        None => Ok(()),
    }
}

/// Returns the content of the site's private key file, from the options or from the backup.
fn read_site_key(chosen: &ChosenBackup, options: &RestoreOptions<'_>) -> Result<Vec<u8>> {
    if let Some(path) = options.site_key {
        return fs_err::read(path).or_invalid("cannot read the site's key");
    }

    let backup = &chosen.backup;
    if !backup.has_site_key {
        return Err(
            Error::invalid("this backup was made without the site's key")
                .hint("give the key with --site-key"),
        );
    }

    // In format 1 the key is not encrypted.
    let generation = chosen.folder.generation(backup);
    if backup.format == 1 {
        return Ok(fs_err::read(
            Layout::read_only_copy(&generation).site_key_path(),
        )?);
    }

    let holders = text::list(&backup.key_holders);
    let hint =
        format!("give the private key of {holders} with --key, or the site's own with --site-key");
    let Some(holders_key) = (options.holders_key)()? else {
        return Err(Error::invalid("the site's key is encrypted in this backup").hint(hint));
    };
    let decrypted = holders_key.decrypt(&fs_err::read(generation.join(ENCRYPTED_KEY))?)?;
    decrypted.ok_or_else(|| {
        Error::refused("the site's key in this backup was not encrypted to your key").hint(hint)
    })
}

/// Makes the site in `target` and audits it. The caller removes what is left if this fails.
fn build_site(
    chosen: ChosenBackup,
    target: &Path,
    site_key: &[u8],
    runtime: &Handle,
    monitor: &Monitor,
) -> Result<Restored> {
    mark_as_unfinished(target)?;
    copy_files(&chosen, target, monitor)?;
    write_site_key(&Layout::embedded(target), site_key)?;
    detach_settings(target, &chosen.backup.root)?;
    create_missing_files(target)?;

    let gate = Gate::open_unchecked(&Layout::find(target)?, runtime, monitor.clone())?;
    let not_moved = adopt_restored_state(&gate, &chosen)?;
    durable::remove_file(&target.join(UNFINISHED_RESTORE))?;

    let site = gate.site();
    let external_paths = site.transfer_folders().chain(&site.monitoring.ledger_file);
    let shared_paths = external_paths
        .filter(|path| !path.starts_with(site.layout.root()))
        .cloned()
        .collect();
    let audit = verify(&gate, Viewer::Administrator, None)?;
    Ok(Restored {
        backup: chosen.backup,
        audit,
        passed_over: chosen.passed_over,
        not_moved,
        shared_doors: shared_paths,
    })
}

/// Creates `target`, with the marker file that keeps every other command from using it.
fn mark_as_unfinished(target: &Path) -> Result<()> {
    durable::create_folder(target)?;

    // The marker is written without a draft, which a crash would leave in a folder that has no
    // marker yet.
    fs_err::File::create(target.join(UNFINISHED_RESTORE))?;
    durable::sync_folder(target)
}

/// Copies all of the backup's files but the site's key.
fn copy_files(chosen: &ChosenBackup, target: &Path, monitor: &Monitor) -> Result<()> {
    let ChosenBackup { folder, backup, .. } = chosen;
    let layout = Layout::embedded(target);
    durable::create_private_folder(&layout.state().join("vault"))?;
    durable::create_private_folder(&layout.state().join("warehouse"))?;
    durable::create_private_folder(&layout.set_aside())?;

    let is_not_site_key = |name: &str| name != ENCRYPTED_KEY && name != "state/site.key";
    for (from, to) in [
        (folder.warehouse(), layout.warehouse()),
        (folder.vault(), layout.vault()),
        (
            Store::Folder(folder.generation(backup)),
            Store::Folder(target.to_owned()),
        ),
    ] {
        copy_new_files(&from, &to, is_not_site_key, Err, target, monitor)?;
    }

    // For the sake of an earlier backup, the folder may still have files that a purge has deleted
    // from the site.
    let was_set_aside = |name: &str| {
        backup
            .set_aside
            .as_ref()
            .is_none_or(|names| names.contains(name))
    };
    copy_new_files(
        &folder.set_aside(),
        &Store::Folder(layout.set_aside()),
        was_set_aside,
        Err,
        target,
        monitor,
    )?;
    Ok(())
}

fn write_site_key(layout: &Layout, site_key: &[u8]) -> Result<()> {
    let mut file = fs_err::OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(layout.site_key_path())?;
    file.write_all(site_key)?;
    file.sync_all()?;
    durable::sync_folder(&layout.state())
}

/// Edits the restored `icelock.toml`, so that it names neither the original site's folder nor its
/// servers.
fn detach_settings(target: &Path, original_root: &Path) -> Result<()> {
    let path = target.join(SETTINGS);
    let original = fs_err::read_to_string(&path)?;
    let mut settings = original.clone();

    // A path into the original's folder would make this site take the original's deliveries, so it
    // is made relative.
    for quote in ['"', '\''] {
        settings = settings.replace(
            &format!("{quote}{}/", original_root.display()),
            &quote.to_string(),
        );
    }

    // The original's servers would make this site the original itself.
    if let Some(embedded) = without_storage(&settings)? {
        settings = embedded;
    }

    if settings != original {
        durable::write(&path, settings.as_bytes())?;
    }
    Ok(())
}

/// Creates whatever else a site needs, except for the starter scan rules. A site that had no rules
/// gets none.
fn create_missing_files(target: &Path) -> Result<()> {
    let (_, created) = icelock_site::init(target)?;
    for path in created.iter().filter(|path| path.ends_with("starter.yar")) {
        durable::remove_file(&target.join(path))?;
    }
    Ok(())
}

/// Records the restore on the ledger, and brings the vault and the tables in line with that ledger.
/// Returns the tables that belong to other engines.
fn adopt_restored_state(gate: &Gate, chosen: &ChosenBackup) -> Result<Vec<TableName>> {
    let path = fs_err::canonicalize(&chosen.folder.path)?
        .to_string_lossy()
        .into_owned();
    #[expect(
        clippy::disallowed_methods,
        reason = "the restore must be the first entry after those of the backup"
    )]
    gate.ledger()
        .write(|transaction| transaction.append(Entry::new(Event::Restored { path })))?;
    gate.recorder()?;

    // The backup folder keeps erased files for as long as an earlier backup there needs them.
    let holders = gate.landing().vault_holders()?;
    gate.vault()
        .store()
        .delete(holders.erased().map(Vault::name))?;

    match adopt_tables(gate, chosen.on_damage) {
        Err(refusal) if refusal.kind == ErrorKind::Refused => Err(refusal.hint(
            "`icelock backup --verify` lists this backup's damage; add --latest to \
                 restore what is left of it",
        )),
        outcome => outcome,
    }
}

/// Removes everything in a folder, and the marker last. The folder itself stays, since it may be a
/// mount point.
fn clear_folder(folder: &Path) -> Result<()> {
    for entry in fs_err::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            durable::remove_folder(&path)?;
        } else if !path.ends_with(UNFINISHED_RESTORE) {
            durable::remove_file(&path)?;
        }
    }
    durable::remove_file(&folder.join(UNFINISHED_RESTORE))
}
