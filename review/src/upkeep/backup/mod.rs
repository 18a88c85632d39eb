//! A consistent copy of a site that is in use. What is copied is held against the ledger, and the last sound backup
//! stays until there is a newer one.

mod generation;
mod index;
mod shared;
mod verify;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use icelock_ledger::{Action, Entry, Event, Kind, State};
use icelock_site::{TableName, durable};
use icelock_store::Store;
use icelock_trust::{Error, Result, clock, random_hex};

pub use self::index::BackedUp;
pub(super) use self::index::{ENCRYPTED_KEY, Place};
use self::index::{FORMAT, GENERATION};
use self::shared::Copier;
pub(super) use self::shared::copy_new;
pub use self::verify::VerifiedBackup;
use crate::changes::has_begun;
use crate::{Audit, Gate};

impl Gate {
    pub fn back_up(&self, path: &Path, with_site_key: bool) -> Result<BackedUp> {
        self.begin_writing()?;
        self.finish_unfinished(|_| false)?;
        let _backing_up = self.site().layout.lock("backup")?;
        let (place, earlier) = self.claim(path)?;
        let path = place.0.to_string_lossy().into_owned();
        // First, so that a purge lists even a backup that never got finished.
        let record =
            || self.ledger.write(|transaction| transaction.append(Entry::new(Event::BackedUp { path: path.clone() })));
        record()?;
        let entries_before = self.ledger.read()?.size()?;
        let ours = self.own_tables()?;
        let mut backup =
            BackedUp { generation: Some(format!("{GENERATION}{}", random_hex::<8>()?)), ..self.empty_index() };
        let mut copier = Copier::new(self, &place);

        // The bulk is copied while the site goes on, so that it stands still only for what came meanwhile.
        copier.closed = self.unfinished_purges(&mut Vec::new())?;
        for name in &ours {
            // Taking a turn records what a dead process had committed.
            // One that cannot be read is named by the audit below.
            let turn = self.lakehouse.turn(name, &self.ledger, &self.monitor);
            if let Some(table) = turn.ok().flatten().map(|turn| turn.table) {
                copier.copy_ahead(&table)?;
            }
        }
        copier.copy_the_rest(&ours)?;

        let intake = self.landing().lock_intake()?;
        let locks = ours.iter().map(|name| self.lakehouse.lock(name)).collect::<Result<Vec<_>>>()?;
        if self.ledger.read()?.size()? > entries_before {
            // It will also have the deliveries that came meanwhile.
            record()?;
        }
        copier.closed = self.unfinished_purges(&mut backup.damage)?;
        let ledger = self.begin_generation(&place, with_site_key, &mut backup)?;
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
            tables
                .insert(name.clone(), copier.copy_table(name, &claims.tables.get(name).cloned().unwrap_or_default())?);
        }
        copier.copy_the_rest(&ours)?;
        self.finish_generation(&place, &tables, &mut backup)?;
        backup.set_aside = Some(Store::Folder(self.site().layout.set_aside()).list()?.into_keys().collect());
        let stale = copier.stale(&ours, &originals)?;
        drop((locks, intake));

        let Copier { mut files, copied_files, copied_bytes, unreadable, .. } = copier;
        backup.damage.extend(unreadable);
        let of_site = self.audit(None, &mut files)?;
        backup.damage.extend(of_site.problems);
        backup.flaws = verify::audit(&place, &backup, self.lakehouse.runtime(), &mut files)?.problems;
        if with_site_key && !backup.has_site_key && earlier.or_last_sound().is_some_and(|sound| sound.has_site_key) {
            let flaw =
                "it lacks the site's key, which the last one has, since no auditor or reviewer has a valid key now";
            backup.flaws.push(flaw.to_owned());
        }
        if !backup.flaws.is_empty() {
            backup.last_sound = earlier.or_last_sound().cloned().map(Box::new);
        }
        let backup =
            BackedUp { copied_files, copied_bytes, missing: of_site.missing, taken_at: clock::now(), ..backup };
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
    pub(super) fn own_tables(&self) -> Result<Vec<TableName>> {
        let recorded = self.ledger.read()?.last_commits()?;
        let declared = self.site().feeds.values().map(|feed| feed.table.clone());
        Ok(BTreeSet::from_iter(recorded.into_keys().chain(declared)).into_iter().collect())
    }

    /// Notes each, and returns the tables of those that have begun. No more copies of those may be made.
    fn unfinished_purges(&self, damage: &mut Vec<String>) -> Result<BTreeSet<TableName>> {
        let mut session = self.ledger.read()?;
        let mut tables = BTreeSet::new();
        for change in session.awaiting(Kind::Change)? {
            if change.action == Some(Action::Purge) && change.state == State::Approved {
                let id = change.id;
                damage
                    .push(format!("the purge {id} is not finished, so this place may still have what it is to delete"));
                if has_begun(&mut session, &change)? {
                    tables.extend(change.table);
                }
            }
        }
        Ok(tables)
    }

    fn empty_index(&self) -> BackedUp {
        BackedUp {
            format: FORMAT,
            site: self.site().name.clone(),
            ledger: self.origin().to_owned(),
            taken_at: clock::now(),
            root: self.site().layout.root().to_owned(),
            ..BackedUp::default()
        }
    }

    /// A place that is empty, or has an earlier backup of this very site. Also returns what it has.
    fn claim(&self, path: &Path) -> Result<(Place, BackedUp)> {
        let site = self.site();
        let is_new = !path.exists();
        durable::create_private_folder(path)?;
        let path = fs_err::canonicalize(path)?;
        if site.doors().chain([&site.layout.state()]).any(|door| path.starts_with(door) || door.starts_with(&path)) {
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
        let place = Place(path);
        let index = self.empty_index();
        if is_empty {
            // It has every row, whatever its label.
            fs_err::set_permissions(&place.0, Permissions::from_mode(0o700))?;
            place.write_index(&index)?;
            return Ok((place, index));
        }
        let earlier = place
            .index()
            .map_err(|error| error.hint("name a new or empty folder, or one with this site's last backup"))?;
        if earlier.ledger != index.ledger
            || earlier.root != index.root
            || earlier.entries > self.ledger.read()?.size()?
        {
            let problem = format!("{} has a backup of another site, or of another copy of this one", place.0.display());
            return Err(Error::invalid(problem).hint("name a new folder"));
        }
        Ok((place, earlier))
    }
}
