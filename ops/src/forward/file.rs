//! Appending the ledger's lines to a file that only grows.

use std::io::Write;
use std::path::Path;

use fs_err::os::unix::fs::{FileExt, OpenOptionsExt};
use icelock_base::Result;
use icelock_site::durable;

/// Appends lines durably, and creates the file if need be.
pub(super) fn append(path: &Path, lines: &[String]) -> Result<()> {
    durable::create_folder(durable::parent(path))?;
    let mut file = fs_err::OpenOptions::new()
        .create(true)
        .append(true)
        .read(true)
        .mode(0o640)
        .open(path)?;

    // A crash may have left half a line, which must not run into the first new one.
    let separator = if ends_inside_a_line(&file)? { "\n" } else { "" };
    file.write_all(format!("{separator}{}\n", lines.join("\n")).as_bytes())?;

    file.sync_all()?;
    durable::sync_folder(durable::parent(path))
}

fn ends_inside_a_line(file: &fs_err::File) -> Result<bool> {
    let length = file.metadata()?.len();
    if length == 0 {
        return Ok(false);
    }

    let mut last_byte = [0_u8];
    file.read_exact_at(&mut last_byte, length - 1)?;
    Ok(last_byte[0] != b'\n')
}
