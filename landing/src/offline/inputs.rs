//! The data files that a sender names on the command line.

use std::path::{Path, PathBuf};

use icelock_base::{Context, Error, Result, text};
use icelock_trust::ListedFile;
use icelock_validators::{InputFile, is_litter};
use walkdir::WalkDir;

/// Describes the files at `paths` for the inspector. A folder stands for all the files under it, in
/// the order of their names.
pub(super) fn input_files(paths: &[PathBuf]) -> Result<Vec<InputFile>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(input_file(path)?);
            continue;
        }

        let count_before = files.len();
        for entry in WalkDir::new(path).sort_by_file_name() {
            let entry = entry.or_invalid("cannot read a folder")?;
            if entry.file_type().is_dir() {
                continue;
            }
            if is_litter(&entry.path().to_string_lossy()) {
                tracing::warn!(
                    "{} is left out, as a leftover of a file manager or an office program",
                    text::printable(&entry.path().to_string_lossy())
                );
            } else {
                files.push(input_file(entry.path())?);
            }
        }
        if files.len() == count_before {
            return Err(
                Error::invalid(format!("{} has no files in it", path.display()))
                    .hint("name the data files"),
            );
        }
    }
    Ok(files)
}

/// Describes one file. Fails unless it is a regular file that can be opened.
fn input_file(path: &Path) -> Result<InputFile> {
    let metadata = fs_err::metadata(path).or_invalid("cannot read a data file")?;
    if !metadata.is_file() {
        return Err(
            Error::invalid(format!("{} is not a regular file", path.display()))
                .hint("name each data file itself"),
        );
    }
    fs_err::File::open(path).or_invalid("cannot read a data file")?;

    let name = path.to_string_lossy().into_owned();
    Ok(InputFile {
        path: fs_err::canonicalize(path)?,
        bytes: metadata.len(),
        holds_rows: !ListedFile::is_attachment(&name),
        name,
        ..InputFile::default()
    })
}
