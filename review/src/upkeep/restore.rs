//! A site from a backup, in any place.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use icelock_lakehouse::Spared;
use icelock_ledger::{Entry, Event};
use icelock_site::{TableName, durable};
use icelock_trust::{Context, Error, Monitor, Result, random_hex};
use serde::Serialize;
use tokio::runtime::Handle;

use super::backup::{SHARED, copy_new};
use crate::{Audit, BackedUp, Gate, Viewer};

#[derive(Debug, Serialize)]
pub struct Restored {
    pub backup: BackedUp,
    pub audit: Audit,
    /// Other engines' tables. The catalog still has them where they were.
    pub not_moved: Vec<TableName>,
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
            let gate = Self::open(folder, runtime, monitor.clone())?;
            let not_moved = gate.move_in(place, &backup)?;
            Ok(Restored { audit: gate.verify(Viewer::Administrator, None)?, backup, not_moved })
        });
        if restored.is_err() {
            durable::remove_folder(folder)?;
            was_there.then(|| durable::create_folder(folder)).transpose()?;
        }
        restored
    }

    fn move_in(&self, place: &Path, backup: &BackedUp) -> Result<Vec<TableName>> {
        let path = fs_err::canonicalize(place)?.to_string_lossy().into_owned();
        self.ledger.write(|transaction| transaction.append(Entry::new(Event::Restored { path })))?;
        self.begin_writing()?;
        let mut not_moved = Vec::new();
        for name in self.lakehouse.names()? {
            let (folder, entry) = (format!("restored-{}", random_hex::<8>()?), Entry::new(Event::Relocated));
            let Some(turn) =
                self.lakehouse.adopt(&name, &backup.warehouse, &folder, (&self.ledger, &self.monitor), entry)?
            else {
                not_moved.push(name);
                continue;
            };
            // The metadata that it came with would lead a reader to the old place.
            let spared = Spared { has_versions: false, ..self.landing().spared(&name)? };
            turn.table.delete(turn.table.unreachable(turn.table.list()?, &spared, &Default::default())?.keys())?;
        }
        Ok(not_moved)
    }
}

fn lay_out(generation: &Path, place: &Path, folder: &Path, site_key: Option<&Path>, monitor: &Monitor) -> Result<()> {
    let (state, mut counts) = (folder.join("state"), BackedUp::read(place)?);
    SHARED
        .iter()
        .filter(|name| **name != "warehouse")
        .try_for_each(|name| durable::create_private_folder(&state.join(name)))?;
    SHARED.iter().try_for_each(|name| copy_new(&place.join(name), &state.join(name), &mut counts, monitor))?;
    copy_new(generation, folder, &mut counts, monitor)?;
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
