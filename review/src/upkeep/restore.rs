//! A site from a backup, in any place.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use icelock_lakehouse::Spared;
use icelock_ledger::{Entry, Event};
use icelock_site::{Layout, SETTINGS, TableName, durable, without_storage};
use icelock_store::Store;
use icelock_trust::{Context, Error, Monitor, Result};
use serde::Serialize;
use tokio::runtime::Handle;

use super::backup::{SHARED, copy_new};
use crate::{Audit, BackedUp, Gate, Viewer};

/// A file in the site's folder, until it is whole.
const UNFINISHED_RESTORE: &str = "unfinished-restore";

#[derive(Debug, Serialize)]
pub struct Restored {
    pub backup: BackedUp,
    pub audit: Audit,
    /// Other engines' tables. The catalog still has them where they were.
    pub not_moved: Vec<TableName>,
    /// The inbox, the destinations and the ledger's file that lie outside the site, and so are the original's too.
    pub shared_doors: Vec<PathBuf>,
}

impl Gate {
    /// If it cannot be made whole, nothing is left of it. If it is whole and the audit finds a problem, it stays.
    pub fn restore(
        place: &Path,
        folder: &Path,
        site_key: Option<&Path>,
        runtime: &Handle,
        monitor: &Monitor,
    ) -> Result<Restored> {
        let backup = BackedUp::read(place).map_err(|error| Error {
            hint: error.hint.or(Some("name the folder that `icelock backup` wrote".to_owned())),
            ..error
        })?;
        let Some(generation) = backup.generation.as_ref().map(|generation| place.join(generation)) else {
            return Err(
                Error::refused(format!("the backup in {} was never finished", place.display())).hint("restore another")
            );
        };
        if folder.join(UNFINISHED_RESTORE).exists() {
            empty(folder)?;
        }
        if folder.read_dir().map_or(folder.exists(), |mut entries| entries.next().is_some()) {
            return Err(Error::invalid(format!("{} is not an empty folder", folder.display()))
                .hint("name a new one; nothing is overwritten"));
        } else if !backup.has_site_key && site_key.is_none() {
            return Err(
                Error::invalid("this backup was made without the site's key").hint("give the key with --site-key")
            );
        }
        let was_there = folder.exists();
        let restored = lay_out(&generation, place, folder, site_key, monitor).and_then(|()| {
            let gate = Self::open_as_it_is(&Layout::find(folder)?, runtime, monitor.clone())?;
            let (not_moved, site) = (gate.move_in(place)?, gate.site());
            durable::remove_file(&folder.join(UNFINISHED_RESTORE))?;
            let doors = site.doors().chain(&site.monitoring.ledger_file);
            let shared_doors = doors.filter(|door| !door.starts_with(site.layout.root())).cloned().collect();
            Ok(Restored { audit: gate.verify(Viewer::Administrator, None)?, backup, not_moved, shared_doors })
        });
        if restored.is_err() {
            if was_there { empty(folder) } else { durable::remove_folder(folder) }?;
        }
        restored
    }

    pub(crate) fn require_restored(folder: &Path) -> Result<()> {
        match folder.join(UNFINISHED_RESTORE).exists() {
            true => Err(Error::invalid(format!("the restore into {} was not finished", folder.display()))
                .hint("run `icelock restore` again, with the same folders")),
            false => Ok(()),
        }
    }

    fn move_in(&self, place: &Path) -> Result<Vec<TableName>> {
        let path = fs_err::canonicalize(place)?.to_string_lossy().into_owned();
        self.ledger.write(|transaction| transaction.append(Entry::new(Event::Restored { path })))?;
        self.begin_writing()?;
        self.adopt_tables()
    }

    /// For tables whose files were copied into the warehouse. Returns those that are not ours.
    pub(super) fn adopt_tables(&self) -> Result<Vec<TableName>> {
        let mut not_moved = Vec::new();
        for name in self.lakehouse.names()? {
            let Some(turn) = self.lakehouse.adopt(&name, &self.ledger, &self.monitor, Entry::new(Event::Relocated))?
            else {
                not_moved.push(name);
                continue;
            };
            // The metadata that it came with would lead a reader to the old place.
            let spared = Spared { has_versions: false, ..self.landing().spared(&name)? };
            turn.delete(turn.table.unreachable(turn.table.list()?, &spared, &Default::default())?.keys())?;
        }
        Ok(not_moved)
    }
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

fn lay_out(generation: &Path, place: &Path, folder: &Path, site_key: Option<&Path>, monitor: &Monitor) -> Result<()> {
    let (state, counts) = (folder.join("state"), BackedUp::read(place)?);
    let copy = |from: &Path, to: &Path| {
        copy_new(&Store::Folder(from.to_owned()), &Store::Folder(to.to_owned()), folder, monitor).map(drop)
    };
    durable::create_folder(folder)?;
    durable::write(&folder.join(UNFINISHED_RESTORE), b"")?;
    SHARED
        .iter()
        .filter(|name| **name != "warehouse")
        .try_for_each(|name| durable::create_private_folder(&state.join(name)))?;
    SHARED.iter().try_for_each(|name| copy(&place.join(name), &state.join(name)))?;
    copy(generation, folder)?;
    // A path into the old place would have this site take the original's deliveries.
    let (settings, old) = (fs_err::read_to_string(folder.join(SETTINGS))?, counts.root.display());
    let moved = ['"', '\'']
        .iter()
        .fold(settings.clone(), |text, quote| text.replace(&format!("{quote}{old}/"), &quote.to_string()));
    // The original's servers would make this the original.
    let moved = without_storage(&moved)?.unwrap_or(moved);
    (moved != settings).then(|| durable::write(&folder.join(SETTINGS), moved.as_bytes())).transpose()?;
    if let Some(key) = site_key {
        fs_err::copy(key, state.join("site.key")).or_invalid("cannot read the site's key")?;
        fs_err::set_permissions(state.join("site.key"), Permissions::from_mode(0o600))?;
    }
    // A site that had no rules gets none.
    let (_, created) = icelock_site::init(folder)?;
    created
        .iter()
        .filter(|path| path.ends_with("starter.yar"))
        .try_for_each(|path| durable::remove_file(&folder.join(path)))
}
