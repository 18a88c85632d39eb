//! A consistent copy of a site that is in use. What is copied is held against the ledger, and the last sound backup
//! stays until there is a newer one.

mod generation;

mod shared;
mod verify;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use icelock_audit::verify::{Audit, audit_site};
use icelock_base::{Error, Result, clock, random_hex};
use icelock_ledger::{Action, Entry, Event, Kind, State};
use icelock_review::{Gate, Writer};
use icelock_site::backup::{BackedUp, BackupFolder, ENCRYPTED_KEY, FORMAT, GENERATION};
use icelock_site::{LockName, TableName, durable};
use icelock_store::Store;

use self::shared::Copier;
pub(crate) use self::shared::copy_new;
pub(crate) use self::verify::decay;
pub use self::verify::{VerifiedBackup, verify_backup};
use crate::backup::generation::{begin_generation, finish_generation};

pub fn back_up(gate: &Writer<'_>, path: &Path, with_site_key: bool) -> Result<BackedUp> {
    let _backing_up = gate.site().layout.lock(LockName::Backup)?;
    let (place, earlier) = claim_folder(gate, path)?;
    let path = place.0.to_string_lossy().into_owned();
    // First, so that a purge lists even a backup that never got finished.
    let record = || gate.write(|transaction| transaction.append(Entry::new(Event::BackedUp { path: path.clone() })));
    record()?;
    let entries_before = gate.ledger().read()?.size()?;
    let ours = own_tables(gate)?;
    let mut backup = BackedUp { generation: Some(format!("{GENERATION}{}", random_hex::<8>()?)), ..empty_index(gate) };
    let mut copier = Copier::new(gate, &place);

    // The bulk is copied while the site goes on, so that it stands still only for what came meanwhile.
    copier.closed = unfinished_purges(gate, &mut Vec::new())?;
    for name in &ours {
        // Taking a turn records what a dead process had committed.
        // One that cannot be read is named by the audit below.
        let turn = gate.lakehouse().begin(name, gate.ledger(), gate.monitor());
        if let Some(table) = turn.ok().flatten().map(|turn| turn.table) {
            copier.copy_ahead(&table)?;
        }
    }
    copier.copy_the_rest(&ours)?;

    let intake = gate.landing().lock_intake()?;
    let locks = ours.iter().map(|name| gate.lakehouse().lock(name)).collect::<Result<Vec<_>>>()?;
    if gate.ledger().read()?.size()? > entries_before {
        // It will also have the deliveries that came meanwhile.
        record()?;
    }
    copier.closed = unfinished_purges(gate, &mut backup.damage)?;
    let ledger = begin_generation(gate, &place, with_site_key, &mut backup)?;
    let (of_ledger, claims, originals) = Audit::of_ledger(&ledger, None)?;
    drop(ledger);
    if let Some(problem) = of_ledger.problems.first().filter(|_| earlier.generation.is_some()) {
        durable::remove_folder(&place.generation(&backup))?;
        return Err(Error::refused(format!("the ledger is damaged, so the last backup stays as it is: {problem}"))
            .hint("`icelock audit verify` lists the damage; restore the site from that backup"));
    }
    backup.entries = of_ledger.entries;
    let mut tables = BTreeMap::new();
    for name in &ours {
        tables.insert(name.clone(), copier.copy_table(name, &claims.tables.get(name).cloned().unwrap_or_default())?);
    }
    copier.copy_the_rest(&ours)?;
    finish_generation(gate, &place, &tables, &mut backup)?;
    backup.set_aside = Some(Store::Folder(gate.site().layout.set_aside()).list()?.into_keys().collect());
    let stale = copier.stale(&ours, &originals)?;
    drop((locks, intake));

    let Copier { mut files, copied_files, copied_bytes, unreadable, .. } = copier;
    backup.damage.extend(unreadable);
    let of_site = audit_site(gate, None, &mut files)?;
    backup.damage.extend(of_site.problems);
    backup.flaws = verify::audit(&place, &backup, gate.lakehouse().runtime(), &mut files)?.problems;
    if with_site_key && !backup.has_site_key && earlier.or_last_sound().is_some_and(|sound| sound.has_site_key) {
        let flaw = "it lacks the site's key, which the last one has, since no auditor or reviewer has a valid key now";
        backup.flaws.push(flaw.to_owned());
    }
    if !backup.flaws.is_empty() {
        backup.last_sound = earlier.or_last_sound().cloned().map(Box::new);
    }
    let backup = BackedUp { copied_files, copied_bytes, missing: of_site.missing, taken_at: clock::now(), ..backup };
    place.write_index(&backup)?;
    // Only now, since the backup before needed them. This is also how a purge reaches a backup.
    if backup.flaws.is_empty() {
        stale.iter().try_for_each(|(store, names)| store.delete(names))?;
    }
    for name in place.generations()?.iter().filter(|name| backup.generations().all(|kept| kept != *name)) {
        durable::remove_folder(&place.0.join(name))?;
    }
    Ok(backup)
}

/// Those that a feed fills, or once did.
pub(crate) fn own_tables(gate: &Gate) -> Result<Vec<TableName>> {
    let recorded = gate.ledger().read()?.last_commits()?;
    let declared = gate.site().feeds.values().map(|feed| feed.table.clone());
    Ok(BTreeSet::from_iter(recorded.into_keys().chain(declared)).into_iter().collect())
}

/// Notes each, and returns the tables of those that have begun. No more copies of those may be made.
fn unfinished_purges(gate: &Gate, damage: &mut Vec<String>) -> Result<BTreeSet<TableName>> {
    let mut session = gate.ledger().read()?;
    let mut tables = BTreeSet::new();
    for change in session.awaiting(Kind::Change)? {
        if change.action() == Some(Action::Purge) && change.state == State::Approved {
            let id = change.id;
            damage.push(format!("the purge {id} is not finished, so this place may still have what it is to delete"));
            if session.has_begun(&change)? {
                tables.extend(change.table);
            }
        }
    }
    Ok(tables)
}

fn empty_index(gate: &Gate) -> BackedUp {
    BackedUp {
        format: FORMAT,
        site: gate.site().name.clone(),
        ledger: gate.origin().to_owned(),
        taken_at: clock::now(),
        root: gate.site().layout.root().to_owned(),
        ..BackedUp::default()
    }
}

/// A place that is empty, or has an earlier backup of this very site. Also returns what it has.
fn claim_folder(gate: &Gate, path: &Path) -> Result<(BackupFolder, BackedUp)> {
    let site = gate.site();
    let is_new = !path.exists();
    durable::create_private_folder(path)?;
    let path = fs_err::canonicalize(path)?;
    if site
        .transfer_folders()
        .chain([&site.layout.state()])
        .any(|door| path.starts_with(door) || door.starts_with(&path))
    {
        if is_new {
            fs_err::remove_dir(&path)?;
        }
        return Err(Error::invalid(format!(
            "{} overlaps the site's state, its inbox or a destination",
            path.display()
        ))
        .hint("give the backup a folder of its own"));
    }
    let is_empty = fs_err::read_dir(&path)?
        .flatten()
        .all(|entry| entry.file_name() == "lost+found" || entry.file_name().to_string_lossy().ends_with(".part"));
    let place = BackupFolder(path);
    let index = empty_index(gate);
    if is_empty {
        // It has every row, whatever its label.
        fs_err::set_permissions(&place.0, Permissions::from_mode(0o700))?;
        place.write_index(&index)?;
        return Ok((place, index));
    }
    let earlier =
        place.index().map_err(|error| error.hint("name a new or empty folder, or one with this site's last backup"))?;
    if earlier.ledger != index.ledger || earlier.root != index.root || earlier.entries > gate.ledger().read()?.size()? {
        let problem = format!("{} has a backup of another site, or of another copy of this one", place.0.display());
        return Err(Error::invalid(problem).hint("name a new folder"));
    }
    Ok((place, earlier))
}
