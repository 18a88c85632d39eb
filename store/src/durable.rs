//! File operations that survive a power cut: data is synced before its name appears, and the name before we go on.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::Path;

use icelock_trust::{Context, Error, Result};
use tempfile::NamedTempFile;

pub fn sync_folder(folder: &Path) -> Result<()> {
    Ok(fs_err::File::open(folder)?.sync_all()?)
}

pub fn create_folder(folder: &Path) -> Result<()> {
    create_folder_with_mode(folder, 0o777)
}

pub fn create_private_folder(folder: &Path) -> Result<()> {
    create_folder_with_mode(folder, 0o700)
}

/// A file in `folder` that disappears unless it is given to [`publish`].
pub fn draft(folder: &Path) -> Result<NamedTempFile> {
    // The umask decides who may read it, as for any other file.
    let permissions = std::fs::Permissions::from_mode(0o666);
    Ok(tempfile::Builder::new().prefix(".icelock-").suffix(".part").permissions(permissions).tempfile_in(folder)?)
}

/// Gives a draft its name in one step, replacing any file of that name.
pub fn publish(draft: NamedTempFile, path: &Path) -> Result<()> {
    draft.as_file().sync_all().or_fault(format_args!("cannot sync {}", path.display()))?;
    draft.persist(path).map_err(|failed| Error::from(failed.error).at(path.display()))?;
    sync_folder(parent(path))
}

/// Writes a whole file, so that no reader ever sees part of it.
pub fn write(path: &Path, content: &[u8]) -> Result<()> {
    write_through(parent(path), path, content)
}

/// Like [`write`], with the draft in `drafts`, which must be on the same file system.
pub fn write_through(drafts: &Path, path: &Path, content: &[u8]) -> Result<()> {
    let mut draft = draft(drafts)?;
    draft.write_all(content)?;
    publish(draft, path)
}

/// Removes a folder and all in it. One that is already gone is fine.
pub fn remove_folder(folder: &Path) -> Result<()> {
    match fs_err::remove_dir_all(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error.into()),
        Ok(()) => sync_folder(parent(folder)),
    }
}

/// One that is already gone is fine.
pub fn remove_file(path: &Path) -> Result<()> {
    match fs_err::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        Err(error) => Err(error.into()),
        Ok(()) => sync_folder(parent(path)),
    }
}

/// Every file under `folder`, by its name from there, with its size. What vanishes meanwhile is left out.
pub fn files_under(folder: &Path) -> Result<BTreeMap<String, u64>> {
    let mut files = BTreeMap::new();
    for entry in walkdir::WalkDir::new(folder) {
        match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
            Ok((found, path)) if found.is_file() => {
                files.insert(path.strip_prefix(folder).unwrap_or(&path).to_string_lossy().into_owned(), found.len());
            }
            Err(error) if error.io_error().is_none_or(|cause| cause.kind() != ErrorKind::NotFound) => {
                return Err(Error::fault(format!("cannot list {}: {error}", folder.display())));
            }
            _ => {}
        }
    }
    Ok(files)
}

pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn create_folder_with_mode(folder: &Path, mode: u32) -> Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    create_folder(parent(folder))?;
    match std::fs::DirBuilder::new().mode(mode).create(folder) {
        Err(error) if !folder.is_dir() => {
            Err(Error::from(error).at(format_args!("cannot create {}", folder.display())))
        }
        _ => sync_folder(parent(folder)),
    }
}
