//! A consistent copy of a site that is in use.
//!
//! The warehouse's and the vault's files never change, so all backups in one place share them. What does change goes
//! into a new folder each time, and the index names that folder only once it is whole.

use std::collections::{BTreeSet, HashSet};
use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use chrono::{DateTime, Utc};
use icelock_ledger::{Action, Entry, Event, Kind, State};
use icelock_site::{Layout, SITE_PUBLIC_KEY, TableName, Vault, durable, failpoint};
use icelock_store::Store;
use icelock_trust::{Context, Error, Monitor, Result, random_hex, refuse_newer, text};
use serde::{Deserialize, Serialize};

use super::rotate::former_key_name;
use crate::Gate;

const FORMAT: i64 = 1;
const INDEX: &str = "backup.json";
const GENERATION: &str = "site-";
/// Under `state/` in the site.
pub(super) const SHARED: [&str; 3] = ["warehouse", "vault", "set-aside"];

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BackedUp {
    pub format: i64,
    pub site: String,
    pub ledger: String,
    pub entries: u64,
    pub taken_at: DateTime<Utc>,
    /// Where the site was.
    pub root: PathBuf,
    /// The folder with the configuration and the databases. Null until the first backup is whole.
    pub generation: Option<String>,
    pub has_site_key: bool,
    pub copied_files: u64,
    pub copied_bytes: u64,
    /// Configuration files that lie outside the site's folder.
    pub left_out: Vec<String>,
    /// What the site's tables read, and the site has lost.
    pub missing: Vec<String>,
}

impl Gate {
    pub fn back_up(&self, place: &Path, with_site_key: bool) -> Result<BackedUp> {
        self.begin_writing()?;
        self.finish_unfinished(|_| false)?;
        let _backing_up = self.site().layout.lock("backup")?;
        let (layout, (place, mut index)) = (&self.site().layout, self.claim(place)?);
        let path = place.to_string_lossy().into_owned();
        // First, so that a purge lists even a backup that never got finished.
        self.ledger.write(|transaction| transaction.append(Entry::new(Event::BackedUp { path: path.clone() })))?;
        let ours = self.own_tables()?;
        let copy_new = |index: &mut BackedUp| {
            for (name, store) in self.stores(&ours)? {
                let (files, bytes) =
                    copy_new(&store, &Store::Folder(place.join(name)), &layout.scratch(), &self.monitor)?;
                (index.copied_files, index.copied_bytes) = (index.copied_files + files, index.copied_bytes + bytes);
            }
            Ok::<_, Error>(())
        };
        // The bulk is copied while the site goes on, so that it stands still only for what came meanwhile.
        copy_new(&mut index)?;
        let intake = self.landing().lock_intake()?;
        if let Some(purge) = self
            .ledger
            .read()?
            .awaiting(Kind::Change)?
            .iter()
            .find(|change| change.action == Some(Action::Purge) && change.state == State::Approved)
        {
            return Err(Error::refused(format!(
                "the purge {} is not finished, and a backup would copy what it is to delete",
                purge.id
            ))
            .hint(format!("see `icelock show {}`", purge.id)));
        }
        let tables = ours.iter().map(|name| self.lakehouse.lock(name)).collect::<Result<Vec<_>>>()?;
        let generation = format!("{GENERATION}{}", random_hex::<8>()?);
        index.entries = self.ledger.read()?.size()?;
        self.copy_generation(&place.join(&generation), with_site_key, &mut index)?;
        copy_new(&mut index)?;
        let stale = self.stale_in(&place, &mut index)?;
        drop((tables, intake));
        let index =
            BackedUp { generation: Some(generation), has_site_key: with_site_key, taken_at: Utc::now(), ..index };
        index.write(&place)?;
        // Only now, since the backup before needed them. This is also how a purge reaches a backup.
        stale.iter().try_for_each(|file| durable::remove_file(file))?;
        for old in fs_err::read_dir(&place)? {
            let name = old?.file_name().to_string_lossy().into_owned();
            if name.starts_with(GENERATION) && Some(&name) != index.generation.as_ref() {
                durable::remove_folder(&place.join(name))?;
            }
        }
        Ok(index)
    }

    /// Those that a feed fills, or once did.
    pub(super) fn own_tables(&self) -> Result<Vec<TableName>> {
        let (recorded, declared) =
            (self.ledger.read()?.last_commits()?, self.site().feeds.values().map(|feed| feed.table.clone()));
        Ok(BTreeSet::from_iter(recorded.into_keys().chain(declared)).into_iter().collect())
    }

    /// Each with its folder in a backup.
    fn stores(&self, ours: &[TableName]) -> Result<Vec<(PathBuf, Store)>> {
        let tables = self
            .lakehouse
            .places(ours)?
            .into_iter()
            .map(|(folder, store)| (Path::new("warehouse").join(folder), store));
        let others = [
            ("vault".into(), self.vault.store().clone()),
            ("set-aside".into(), Store::Folder(self.site().layout.set_aside())),
        ];
        Ok(tables.chain(others).collect())
    }

    /// The files of a backup that the site has deleted. One that it has merely lost may have no other copy, so that stays.
    fn stale_in(&self, place: &Path, index: &mut BackedUp) -> Result<Vec<PathBuf>> {
        let tables = self.ledger.read()?.last_commits()?;
        for name in tables.keys() {
            let (table, mut unreadable) = (self.lakehouse.load(name)?, Vec::new());
            let read = table.reachable(table.snapshot_ids(), |error| {
                unreadable.push(error.message);
                Ok(())
            })?;
            index
                .missing
                .extend(table.lacking(read)?.into_iter().map(|file| format!("{name}: {file}")).chain(unreadable));
        }
        let tombstones = self.ledger.read()?.all("erased", None)?.into_iter();
        let erased = tombstones.flat_map(|recorded| {
            if let Event::Erased(erasure) = recorded.entry.event { erasure.vault } else { Vec::new() }
        });
        let (erased, mut stale) = (HashSet::<String>::from_iter(erased.map(|file| Vault::name(&file))), Vec::new());
        for (name, store) in self
            .stores(&self.own_tables()?)?
            .iter()
            .filter(|(name, _)| !name.starts_with("warehouse") || index.missing.is_empty())
        {
            let own = store.list()?;
            let is_deleted =
                |file: &String| !own.contains_key(file) && (name != Path::new("vault") || erased.contains(file));
            let files = durable::files_under(&place.join(name))?
                .into_keys()
                .filter(|file| is_deleted(file) || file.ends_with(".part"));
            stale.extend(files.map(|file| place.join(name).join(file)));
        }
        Ok(stale)
    }

    /// A place that is empty, or has an earlier backup of this very site.
    fn claim(&self, place: &Path) -> Result<(PathBuf, BackedUp)> {
        let (site, is_new) = (self.site(), !place.exists());
        durable::create_private_folder(place)?;
        let place = fs_err::canonicalize(place)?;
        if site.doors().chain([&site.layout.state()]).any(|door| place.starts_with(door) || door.starts_with(&place)) {
            is_new.then(|| fs_err::remove_dir(&place)).transpose()?;
            return Err(Error::invalid(format!(
                "{} overlaps the site's state, its inbox or a destination",
                place.display()
            ))
            .hint("give the backup a folder of its own"));
        }
        let index = BackedUp {
            format: FORMAT,
            site: site.name.clone(),
            ledger: self.origin().to_owned(),
            entries: 0,
            taken_at: Utc::now(),
            root: site.layout.root().to_owned(),
            missing: Vec::new(),
            generation: None,
            has_site_key: false,
            copied_files: 0,
            copied_bytes: 0,
            left_out: Vec::new(),
        };
        let is_empty = fs_err::read_dir(&place)?
            .flatten()
            .all(|entry| entry.file_name() == "lost+found" || entry.file_name().to_string_lossy().ends_with(".part"));
        if is_empty {
            // It has every row, whatever its label.
            fs_err::set_permissions(&place, Permissions::from_mode(0o700))?;
            return index.write(&place).map(|()| (place, index));
        }
        let earlier = BackedUp::read(&place)
            .map_err(|error| error.hint("name a new or empty folder, or one with this site's last backup"))?;
        if earlier.ledger != index.ledger
            || earlier.root != index.root
            || earlier.entries > self.ledger.read()?.size()?
        {
            return Err(Error::invalid(format!(
                "{} has a backup of another site, or of another copy of this one",
                place.display()
            ))
            .hint("name a new folder"));
        }
        Ok((place, index))
    }

    /// It is laid out as a site is.
    fn copy_generation(&self, folder: &Path, with_site_key: bool, index: &mut BackedUp) -> Result<()> {
        let (layout, state) = (&self.site().layout, folder.join("state"));
        durable::create_folder(&state)?;
        let put = |name: &Path, content: &[u8]| {
            durable::create_folder(durable::parent(&folder.join(name)))
                .and_then(|()| durable::write(&folder.join(name), content))
        };
        for source in self.site().sources.values() {
            match Path::new(&source.name).strip_prefix(layout.root()).unwrap_or(Path::new(&source.name)) {
                inside if inside.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) => {
                    put(inside, &source.content)?
                }
                _ => index.left_out.push(source.name.clone()),
            }
        }
        let former = (1..=self.ledger.read()?.former_keys()?.len()).map(former_key_name);
        for name in former
            .chain([format!("{SITE_PUBLIC_KEY}.sig")])
            .filter(|name| layout.root().join(name).exists())
            .chain([SITE_PUBLIC_KEY.to_owned()])
        {
            put(Path::new(&name), &fs_err::read(layout.root().join(&name))?)?;
        }
        let [ledger, catalog, key] = ["ledger.db", "catalog.db", "site.key"].map(|name| state.join(name));
        let embedded = Layout::embedded(folder);
        failpoint::around("copying the ledger", || self.ledger.copy_to(embedded.ledger()))?;
        self.lakehouse.copy_catalog_to(embedded.catalog(), &self.own_tables()?, &embedded.warehouse())?;
        with_site_key.then(|| fs_err::copy(layout.site_key_path(), &key)).transpose()?;
        [ledger, catalog, key]
            .iter()
            .filter(|file| file.exists())
            .try_for_each(|file| fs_err::File::open(file)?.sync_all())?;
        durable::sync_folder(&state)
    }
}

impl BackedUp {
    pub(super) fn read(place: &Path) -> Result<Self> {
        let failed = format!("{} is not a backup", place.display());
        let index: serde_json::Value =
            serde_json::from_slice(&fs_err::read(place.join(INDEX)).or_invalid(&failed)?).or_invalid(&failed)?;
        refuse_newer("the backup", index["format"].as_i64().unwrap_or(FORMAT), FORMAT)?;
        let index = Self::deserialize(index).or_invalid(&failed)?;
        Some(index)
            .filter(|index| index.generation.as_deref().is_none_or(text::is_plain_name))
            .ok_or_else(|| Error::invalid(failed))
    }

    fn write(&self, place: &Path) -> Result<()> {
        let mut draft = durable::sole_draft(&place.join(INDEX))?;
        draft.write_all(&serde_json::to_vec_pretty(self).or_fault("cannot describe the backup")?)?;
        durable::publish(draft, &place.join(INDEX))
    }
}

/// Copies the files that `to` lacks, and returns how many files and bytes. One that vanishes meanwhile was not needed.
pub(super) fn copy_new(from: &Store, to: &Store, scratch: &Path, monitor: &Monitor) -> Result<(u64, u64)> {
    let (mut wanted, present) = (from.list()?, to.list()?);
    wanted.retain(|name, bytes| present.get(name) != Some(bytes) && !name.ends_with(".part"));
    // Whoever can write to a bucket chooses its keys.
    wanted.retain(|name, _| Path::new(name).components().all(|part| matches!(part, Component::Normal(_))));
    let (task, mut copied) = (monitor.task("copying", wanted.values().sum()), (0, 0));
    for (name, bytes) in wanted {
        if from.copy_to(to, &name, scratch)? {
            copied = (copied.0 + 1, copied.1 + bytes);
        }
        task.advance(bytes)?;
    }
    Ok(copied)
}
