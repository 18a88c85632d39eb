//! Lines into a file that only grows.

use std::io::Write;
use std::path::Path;

use fs_err::os::unix::fs::{FileExt, OpenOptionsExt};
use icelock_base::Result;
use icelock_site::durable;

pub fn append(path: &Path, lines: &[String]) -> Result<()> {
    durable::create_folder(durable::parent(path))?;
    let (mut file, mut last) =
        (fs_err::OpenOptions::new().create(true).append(true).read(true).mode(0o640).open(path)?, [b'\n']);
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, end)?;
    }
    // A crash may have left half a line.
    file.write_all(format!("{}{}\n", if last == [b'\n'] { "" } else { "\n" }, lines.join("\n")).as_bytes())?;
    file.sync_all()?;
    durable::sync_folder(durable::parent(path))
}
