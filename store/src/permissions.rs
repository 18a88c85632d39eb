//! Folders that only their owner, and perhaps one group, may read.

use std::fs::{Metadata, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Mutex;

use icelock_base::{Context, Result};
use tempfile::NamedTempFile;

use crate::durable;

const OWNER: u32 = 0o700;
const GROUP: u32 = 0o070;
const GROUP_WRITES: u32 = 0o020;
const OTHERS: u32 = 0o007;
/// The mode bit that makes whatever is created in a folder belong to the folder's group.
const SETGID: u32 = 0o2000;

/// Closes a file, or a folder and everything in it, to every other account. If it is already open
/// only to `group`, it stays so.
pub fn close_to_others(path: &Path, group: Option<u32>) -> Result<()> {
    let metadata = fs_err::metadata(path)?;
    let allowed_bits = if group == Some(metadata.gid()) {
        GROUP
    } else {
        0
    };
    let forbidden_bits = (GROUP | OTHERS) & !allowed_bits;
    if metadata.mode() & forbidden_bits == 0 {
        return Ok(());
    }

    // The top folder is closed first, since it guards all the rest.
    set_mode(path, &metadata, metadata.mode() & OWNER)?;
    for (entry, entry_metadata) in entries_owned_by(path, metadata.uid()) {
        let result = set_mode(&entry, &entry_metadata, entry_metadata.mode() & OWNER);
        ignore_if_vanished(&entry, result)?;
    }
    Ok(())
}

/// Lets a group read a file, or a folder and everything that is or will be in it.
pub fn share_with_group(path: &Path, group: u32) -> Result<()> {
    let metadata = fs_err::metadata(path)?;
    if metadata.gid() == group && metadata.mode() & 0o7777 == shared_mode(&metadata) {
        return Ok(());
    }

    // The top folder is shared last, so that work which was interrupted is done again.
    for (entry, entry_metadata) in entries_owned_by(path, metadata.uid()) {
        let result = share_entry(&entry, &entry_metadata, group);
        ignore_if_vanished(&entry, result)?;
    }
    share_entry(path, &metadata, group)
}

fn share_entry(path: &Path, metadata: &Metadata, group: u32) -> Result<()> {
    std::os::unix::fs::chown(path, None, Some(group)).or_fault(format_args!(
        "cannot change the group of {}",
        path.display()
    ))?;
    set_mode(path, metadata, shared_mode(metadata))
}

/// Discards the error if `path` no longer exists, since another process may delete files during a
/// walk.
fn ignore_if_vanished(path: &Path, result: Result<()>) -> Result<()> {
    if result.is_err() && !path.exists() {
        return Ok(());
    }
    result
}

/// Creates a draft in `folder`, and the folder too if it is missing. Whatever the umask, both are
/// as private as the folder above them.
pub(crate) fn draft(folder: &Path) -> Result<NamedTempFile> {
    let mode = mode_of_files_in(folder)?;
    let draft = durable::draft(folder)?;
    if let Some(mode) = mode {
        draft.as_file().set_permissions(mode)?;
    }
    Ok(draft)
}

/// Creates an empty file that is to be written in place, with the same permissions as a [`draft`].
pub fn create_file(path: &Path) -> Result<()> {
    let mode = mode_of_files_in(durable::parent(path))?;
    let file = fs_err::File::create_new(path)?;
    if let Some(mode) = mode {
        file.set_permissions(mode)?;
    }
    Ok(())
}

/// Creates `folder` if it is missing, and returns the permissions for a new file in it. Returns
/// `None` for a folder that is open to everyone, where the umask decides.
fn mode_of_files_in(folder: &Path) -> Result<Option<Permissions>> {
    // The mutex keeps one thread from reading the mode of a new folder before another has set it.
    static CREATING: Mutex<()> = Mutex::new(());
    let _creating = CREATING.lock();

    let mode = create_folder(folder)?;
    if mode & OTHERS != 0 {
        return Ok(None);
    }
    Ok(Some(Permissions::from_mode(mode & 0o660)))
}

/// Creates a folder and its missing parents, each as private as the one above it. Returns the mode
/// of the folder.
fn create_folder(folder: &Path) -> Result<u32> {
    if let Ok(metadata) = std::fs::metadata(folder) {
        return Ok(metadata.mode());
    }

    let parent_mode = create_folder(durable::parent(folder))?;
    durable::create_folder(folder)?;
    let metadata = fs_err::metadata(folder)?;
    if parent_mode & OTHERS != 0 {
        return Ok(metadata.mode());
    }

    set_mode(folder, &metadata, parent_mode & (SETGID | OWNER | GROUP))?;
    Ok(parent_mode)
}

/// Returns the mode that lets the group read a file or folder. A right of the group to write is
/// kept, because an administrator may have granted it for an engine that keeps tables of its own
/// there.
fn shared_mode(metadata: &Metadata) -> u32 {
    let group_read_bits = if metadata.is_dir() {
        SETGID | 0o050
    } else {
        0o040
    };
    (metadata.mode() & (OWNER | GROUP_WRITES)) | group_read_bits
}

/// Lists everything under `top`, except for symbolic links and what another account has put there.
fn entries_owned_by(
    top: &Path,
    owner: u32,
) -> impl Iterator<Item = (std::path::PathBuf, Metadata)> {
    let entries = walkdir::WalkDir::new(top)
        .min_depth(1)
        .into_iter()
        .flatten();
    let with_metadata =
        entries.filter_map(|entry| Some((entry.path().to_owned(), entry.metadata().ok()?)));
    with_metadata.filter(move |(_, metadata)| metadata.uid() == owner && !metadata.is_symlink())
}

fn set_mode(path: &Path, metadata: &Metadata, mode: u32) -> Result<()> {
    if metadata.mode() & 0o7777 != mode {
        fs_err::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}
