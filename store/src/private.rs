//! Folders that only their owner, and perhaps one group, may read.

use std::fs::{Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Mutex;

use icelock_trust::{Context, Result};
use tempfile::NamedTempFile;

use crate::durable;

const OWNER: u32 = 0o700;
const GROUP: u32 = 0o070;
const GROUP_WRITES: u32 = 0o020;
const OTHERS: u32 = 0o007;
/// What is made in such a folder belongs to the folder's group.
const SET_GROUP: u32 = 0o2000;

/// Closes a file, or a folder and all in it, to every other account. A `group` that it is open to already keeps it.
pub fn close(path: &Path, group: Option<u32>) -> Result<()> {
    let found = fs_err::metadata(path)?;
    let allowed = if group == Some(found.gid()) { GROUP } else { 0 };
    if found.mode() & (GROUP | OTHERS) & !allowed == 0 {
        return Ok(());
    }
    // The top comes first, since it guards all the rest.
    set_mode(path, &found, found.mode() & OWNER)?;
    for (path, found) in owned_under(path, found.uid()) {
        set_mode(&path, &found, found.mode() & OWNER)
            .or_else(|fault| if path.exists() { Err(fault) } else { Ok(()) })?;
    }
    Ok(())
}

/// Lets a group read a file, or a folder and all that is or will be in it.
pub fn open_to(path: &Path, group: u32) -> Result<()> {
    let top = fs_err::metadata(path)?;
    if top.gid() == group && top.mode() & 0o7777 == shared_mode(&top) {
        return Ok(());
    }
    let share = |path: &Path, found: &Metadata| {
        std::os::unix::fs::chown(path, None, Some(group))
            .or_fault(format_args!("cannot change the group of {}", path.display()))?;
        set_mode(path, found, shared_mode(found))
    };
    // The top comes last, so that work which was interrupted is done again.
    for (path, found) in owned_under(path, top.uid()) {
        share(&path, &found).or_else(|fault| if path.exists() { Err(fault) } else { Ok(()) })?;
    }
    share(path, &top)
}

/// A draft in `folder`, which is made if need be. Whatever the umask, both are as private as the folder above them.
pub(crate) fn draft(folder: &Path) -> Result<NamedTempFile> {
    let mode = mode_of_files_in(folder)?;
    let draft = durable::draft(folder)?;
    if let Some(mode) = mode {
        draft.as_file().set_permissions(mode)?;
    }
    Ok(draft)
}

/// Like [`draft`], for an empty file that is written in its place.
pub fn create_file(path: &Path) -> Result<()> {
    let mode = mode_of_files_in(durable::parent(path))?;
    let file = fs_err::File::create_new(path)?;
    if let Some(mode) = mode {
        file.set_permissions(mode)?;
    }
    Ok(())
}

/// `None` in a folder that is open to everyone, where the umask decides.
fn mode_of_files_in(folder: &Path) -> Result<Option<Permissions>> {
    // No thread may take the mode of a new folder before another has set it.
    static CREATING: Mutex<()> = Mutex::new(());
    let _creating = CREATING.lock();
    let mode = create_folder(folder)?;
    Ok((mode & OTHERS == 0).then(|| Permissions::from_mode(mode & 0o660)))
}

/// Returns its mode.
fn create_folder(folder: &Path) -> Result<u32> {
    if let Ok(found) = std::fs::metadata(folder) {
        return Ok(found.mode());
    }
    let above = create_folder(durable::parent(folder))?;
    durable::create_folder(folder)?;
    let found = fs_err::metadata(folder)?;
    if above & OTHERS != 0 {
        return Ok(found.mode());
    }
    set_mode(folder, &found, above & (SET_GROUP | OWNER | GROUP))?;
    Ok(above)
}

/// An administrator may have let the group write too, for an engine that keeps tables of its own there.
fn shared_mode(found: &Metadata) -> u32 {
    let reading = if found.is_dir() { SET_GROUP | 0o050 } else { 0o040 };
    found.mode() & (OWNER | GROUP_WRITES) | reading
}

/// Links are left alone, and so is what another account has put there.
fn owned_under(top: &Path, owner: u32) -> impl Iterator<Item = (std::path::PathBuf, Metadata)> {
    let entries = walkdir::WalkDir::new(top).min_depth(1).into_iter().flatten();
    let described = entries.filter_map(|entry| Some((entry.path().to_owned(), entry.metadata().ok()?)));
    described.filter(move |(_, found)| found.uid() == owner && !found.is_symlink())
}

fn set_mode(path: &Path, found: &Metadata, mode: u32) -> Result<()> {
    if found.mode() & 0o7777 != mode {
        fs_err::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}
