//! A site from a backup, in any place.

use std::io::Write;
use std::path::{Path, PathBuf};

use chrono::{DateTime, Utc};
use fs_err::os::unix::fs::OpenOptionsExt;
use icelock_audit::verify::{Audit, verify};
use icelock_base::{Context, Error, ErrorKind, Monitor, Result, text};
use icelock_lakehouse::Spared;
use icelock_ledger::{Entry, Event};
use icelock_review::{Gate, UNFINISHED_RESTORE, Viewer};
use icelock_site::backup::{BackedUp, BackupFolder, ENCRYPTED_KEY};
use icelock_site::{Layout, SETTINGS, TableName, Vault, durable, without_storage};
use icelock_store::{FileChecker, Store};
use icelock_trust::SecretKey;
use serde::Serialize;
use tokio::runtime::Handle;

use crate::backup::{copy_new, decay};

pub struct RestoreOptions<'a> {
    /// The site's own private key.
    pub site_key: Option<&'a Path>,
    /// Gives the key of someone who may open the backup's copy of that, if one was named.
    pub holders_key: &'a dyn Fn() -> Result<Option<SecretKey>>,
    /// The latest backup is restored whatever is wrong with it, instead of the last sound one.
    pub is_latest: bool,
}

#[derive(Debug, Serialize)]
pub struct Restored {
    pub backup: BackedUp,
    pub audit: Audit,
    /// When a later backup was taken that has flaws, and was passed over.
    pub passed_over: Option<DateTime<Utc>>,
    /// Other engines' tables. The catalog still has them where they were.
    pub not_moved: Vec<TableName>,
    /// The inbox, the destinations and the ledger's file that lie outside the site, and so are the original's too.
    pub shared_doors: Vec<PathBuf>,
}

/// If it cannot be made whole, nothing is left of it. If it is whole and the audit finds a problem, it stays.
pub fn restore(
    path: &Path,
    folder: &Path,
    options: &RestoreOptions<'_>,
    runtime: &Handle,
    monitor: &Monitor,
) -> Result<Restored> {
    let place = BackupFolder(path.to_owned());
    let latest = place.finished_index()?;
    let (backup, passed_over) = match &latest.last_sound {
        Some(sound) if !options.is_latest => (BackedUp::clone(sound), Some(latest.taken_at)),
        _ => (latest, None),
    };
    if folder.join(UNFINISHED_RESTORE).exists() {
        empty(folder)?;
    }
    if folder.read_dir().map_or(folder.exists(), |mut entries| entries.next().is_some()) {
        return Err(Error::invalid(format!("{} is not an empty folder", folder.display()))
            .hint("name a new one; nothing is overwritten"));
    }
    if !options.is_latest
        && let Some(problem) = decay(&place, &backup, &mut FileChecker::new(monitor))?.first()
    {
        return Err(Error::refused(format!("this backup has decayed: {problem}"))
            .hint("restore another, or add --latest to take what is left of this one"));
    }
    let key = site_key(&place, &backup, options)?;
    let accepts_damage = options.is_latest || !backup.flaws.is_empty();
    let was_there = folder.exists();
    let restored = lay_out(&place, &backup, folder, &key, monitor).and_then(|()| {
        let gate = Gate::open_as_it_is(&Layout::find(folder)?, runtime, monitor.clone())?;
        let not_moved = move_in(&gate, path, accepts_damage)?;
        durable::remove_file(&folder.join(UNFINISHED_RESTORE))?;
        let site = gate.site();
        let doors = site.transfer_folders().chain(&site.monitoring.ledger_file);
        let shared_doors = doors.filter(|door| !door.starts_with(site.layout.root())).cloned().collect();
        Ok(Restored {
            audit: verify(&gate, Viewer::Administrator, None)?,
            backup,
            passed_over,
            not_moved,
            shared_doors,
        })
    });
    if restored.is_err() {
        if was_there { empty(folder) } else { durable::remove_folder(folder) }?;
    }
    restored
}

fn move_in(gate: &Gate, place: &Path, accepts_damage: bool) -> Result<Vec<TableName>> {
    let path = fs_err::canonicalize(place)?.to_string_lossy().into_owned();
    #[expect(clippy::disallowed_methods, reason = "the restore must be the first entry after those of the backup")]
    gate.ledger().write(|transaction| transaction.append(Entry::new(Event::Restored { path })))?;
    gate.recorder()?;
    // The place keeps what was erased for as long as an earlier backup there needs it.
    let holders = gate.landing().vault_holders()?;
    gate.vault().store().delete(holders.erased().map(Vault::name))?;
    adopt_tables(gate, accepts_damage).map_err(|error| match error.kind {
        ErrorKind::Refused => error
            .hint("`icelock backup --verify` lists this backup's damage; add --latest to restore what is left of it"),
        _ => error,
    })
}

/// For tables whose files were copied into the warehouse. Returns those that are not ours.
pub(crate) fn adopt_tables(gate: &Gate, accepts_damage: bool) -> Result<Vec<TableName>> {
    let mut not_moved = Vec::new();
    for name in gate.lakehouse().names()? {
        let Some(turn) = gate.lakehouse().adopt(&name, gate.ledger(), gate.monitor(), accepts_damage)? else {
            not_moved.push(name);
            continue;
        };
        // The metadata that it came with would lead a reader to the old place.
        let spared = Spared { has_versions: false, ..gate.landing().spared(&name)? };
        // What only damaged metadata names stays in the backup, where a repair looks for it.
        let on_damage = |damage| if accepts_damage { Ok(()) } else { Err(damage) };
        let read = turn.table.reachable(turn.table.snapshot_ids(), on_damage)?;
        turn.delete(turn.table.all_but(read, turn.table.list()?, &spared).keys())?;
    }
    Ok(not_moved)
}

/// The folder itself stays, since it may be a mount point. The mark goes last.
fn empty(folder: &Path) -> Result<()> {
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

/// The private key, as its file holds it.
fn site_key(place: &BackupFolder, backup: &BackedUp, options: &RestoreOptions<'_>) -> Result<Vec<u8>> {
    let generation = place.generation(backup);
    if let Some(path) = options.site_key {
        return fs_err::read(path).or_invalid("cannot read the site's key");
    } else if !backup.has_site_key {
        return Err(Error::invalid("this backup was made without the site's key").hint("give the key with --site-key"));
    } else if backup.format == 1 {
        return Ok(fs_err::read(Layout::read_only_copy(&generation).site_key_path())?);
    }
    let holders = text::list(&backup.key_holders);
    let hint = format!("give the private key of {holders} with --key, or the site's own with --site-key");
    let Some(key) = (options.holders_key)()? else {
        return Err(Error::invalid("the site's key is encrypted in this backup").hint(hint));
    };
    let opened = key.decrypt(&fs_err::read(generation.join(ENCRYPTED_KEY))?)?;
    opened.ok_or_else(|| Error::refused("the site's key in this backup was not encrypted to your key").hint(hint))
}

fn lay_out(place: &BackupFolder, backup: &BackedUp, folder: &Path, site_key: &[u8], monitor: &Monitor) -> Result<()> {
    let layout = Layout::embedded(folder);
    durable::create_folder(folder)?;
    // Without a draft, which a crash would leave in a folder that has no mark yet.
    fs_err::File::create(folder.join(UNFINISHED_RESTORE))?;
    durable::sync_folder(folder)?;
    durable::create_private_folder(&layout.state().join("vault"))?;
    durable::create_private_folder(&layout.state().join("warehouse"))?;
    durable::create_private_folder(&layout.set_aside())?;
    for (from, to) in [
        (place.warehouse(), layout.warehouse()),
        (place.vault(), layout.vault()),
        (Store::Folder(place.generation(backup)), Store::Folder(folder.to_owned())),
    ] {
        copy_new([&from, &to], |name| ![ENCRYPTED_KEY, "state/site.key"].contains(&name), Err, folder, monitor)?;
    }
    // The place may still have what a purge has deleted, for an earlier backup.
    let was_set_aside = |name: &str| backup.set_aside.as_ref().is_none_or(|names| names.contains(name));
    copy_new([&place.set_aside(), &Store::Folder(layout.set_aside())], was_set_aside, Err, folder, monitor)?;
    let mut key = fs_err::OpenOptions::new().write(true).create_new(true).mode(0o600).open(layout.site_key_path())?;
    key.write_all(site_key)?;
    key.sync_all()?;
    durable::sync_folder(&layout.state())?;
    // A path into the old place would have this site take the original's deliveries.
    let (settings, old) = (fs_err::read_to_string(folder.join(SETTINGS))?, backup.root.display());
    let moved = ['"', '\'']
        .iter()
        .fold(settings.clone(), |text, quote| text.replace(&format!("{quote}{old}/"), &quote.to_string()));
    // The original's servers would make this the original.
    let moved = without_storage(&moved)?.unwrap_or(moved);
    (moved != settings).then(|| durable::write(&folder.join(SETTINGS), moved.as_bytes())).transpose()?;
    // A site that had no rules gets none.
    let (_, created) = icelock_site::init(folder)?;
    created
        .iter()
        .filter(|path| path.ends_with("starter.yar"))
        .try_for_each(|path| durable::remove_file(&folder.join(path)))
}
