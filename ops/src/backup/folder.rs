//! Making sure that a folder may take this site's backup.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use icelock_base::{Error, Result, clock};
use icelock_review::Gate;
use icelock_site::backup::{BackedUp, BackupFolder, FORMAT};
use icelock_site::{Site, durable};

/// Creates the folder if need be, and returns it with its present index. Fails unless the folder is
/// empty, or has an earlier backup of this very site.
pub(super) fn claim_folder(gate: &Gate, path: &Path) -> Result<(BackupFolder, BackedUp)> {
    let is_new = !path.exists();
    durable::create_private_folder(path)?;
    let path = fs_err::canonicalize(path)?;

    if overlaps_site(gate.site(), &path) {
        if is_new {
            fs_err::remove_dir(&path)?;
        }
        return Err(Error::invalid(format!(
            "{} overlaps the site's state, its inbox or a destination",
            path.display()
        ))
        .hint("give the backup a folder of its own"));
    }

    let folder = BackupFolder { path };
    if is_empty(&folder.path)? {
        // A backup has every row, whatever its label, so only this account may read it.
        let index = empty_index(gate);
        fs_err::set_permissions(&folder.path, Permissions::from_mode(0o700))?;
        folder.write_index(&index)?;
        return Ok((folder, index));
    }

    let earlier = folder.index().map_err(|error| {
        error.hint("name a new or empty folder, or one with this site's last backup")
    })?;
    let is_same_site =
        earlier.ledger == gate.origin() && earlier.root.as_path() == gate.site().layout.root();
    if !is_same_site || earlier.entries > gate.ledger().read()?.size()? {
        let problem = format!(
            "{} has a backup of another site, or of another copy of this one",
            folder.path.display()
        );
        return Err(Error::invalid(problem).hint("name a new folder"));
    }
    Ok((folder, earlier))
}

/// Returns an index that names this site, and no generation yet.
pub(super) fn empty_index(gate: &Gate) -> BackedUp {
    BackedUp {
        format: FORMAT,
        site: gate.site().name.clone(),
        ledger: gate.origin().to_owned(),
        taken_at: clock::now(),
        root: gate.site().layout.root().to_owned(),
        ..BackedUp::default()
    }
}

/// Returns whether `path` lies inside the site's state, its inbox or a destination, or contains one
/// of them.
fn overlaps_site(site: &Site, path: &Path) -> bool {
    let state = site.layout.state();
    site.transfer_folders()
        .chain([&state])
        .any(|folder| path.starts_with(folder) || folder.starts_with(path))
}

/// Returns whether a folder has nothing but a file system's `lost+found` and drafts that a crash
/// has left.
fn is_empty(path: &Path) -> Result<bool> {
    let mut names = fs_err::read_dir(path)?
        .flatten()
        .map(|entry| entry.file_name());
    Ok(names.all(|name| name == "lost+found" || name.to_string_lossy().ends_with(".part")))
}
