//! Helpers that all end-to-end tests share.
//!
//! A test usually makes a [`Site`] in a temporary folder, delivers a [`Parcel`] to it, runs
//! commands with [`Site::run`], and asserts on the [`Ran`] that comes back. [`Site::serve`] starts
//! the site's HTTP server.

mod run;
mod served;
mod servers;
mod site;
mod stored;

use std::io::Write;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub use self::run::{Ran, Running, icelock};
pub use self::served::{Served, Visitor};
pub use self::site::{Parcel, Site};

/// The CSV header line that the orders contract expects.
pub const HEADER: &str = "id,region,amount,card,placed_at,note\n";

/// Returns a CSV file that satisfies the orders contract, with one row for each id. Odd ids are in
/// the north, even ids are in the south, and each amount is its id plus 0.50.
pub fn orders(ids: RangeInclusive<u32>) -> String {
    let mut csv = HEADER.to_owned();
    for id in ids {
        let region = ["south", "north"][id as usize % 2];
        csv += &format!(
            "{id},{},{id}.50,C{id},2024-0{}-15T12:00:00Z,\n",
            region,
            id % 3 + 1
        );
    }
    csv
}

/// Returns the name in the EICAR antivirus test file. It is joined from pieces so that a scanner
/// does not flag this source file.
pub fn eicar() -> String {
    ["EICAR", "STANDARD", "ANTIVIRUS", "TEST", "FILE"].join("-")
}

/// A YARA rule that keeps the scanner busy for far longer than any test waits.
pub const ENDLESS_RULE: &str = "rule endless \
     { condition: for all i in (0..filesize * 100000000000) : (uint8(i % filesize) != 255) }";

/// Lists every file under `folder`, at any depth, by its path relative to `folder`.
pub fn files_under(folder: &Path) -> Vec<String> {
    let found = walkdir::WalkDir::new(folder)
        .sort_by_file_name()
        .into_iter()
        .filter_map(Result::ok)
        .filter(|entry| !entry.file_type().is_dir());
    found
        .map(|entry| {
            entry
                .path()
                .strip_prefix(folder)
                .unwrap()
                .to_string_lossy()
                .into_owned()
        })
        .collect()
}

/// Calls `poll` until it returns a value, to wait for something that another process will do. The
/// time limit only keeps a failing test from hanging.
#[track_caller]
pub fn eventually<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = poll() {
            return found;
        }
        assert!(
            started.elapsed() < Duration::from_secs(120),
            "never happened: {what}"
        );
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until `condition` holds, within the same time limit as [`eventually`].
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    eventually(what, || if condition() { Some(()) } else { None });
}

/// Returns a folder of the public test files. If it is missing, reports that the test is skipped
/// and returns `None`.
pub fn test_data(folder: &str) -> Option<PathBuf> {
    if let Some(root) = std::env::var_os("ICELOCK_TEST_DATA") {
        let path = Path::new(&root).join(folder);
        if path.exists() {
            return Some(path);
        }
    }
    report_skipped(&format!("ICELOCK_TEST_DATA does not lead to {folder}"));
    None
}

/// Returns a command for a third-party program. If that is not installed, reports that the test is
/// skipped and returns `None`.
pub fn tool(program: &str) -> Option<Command> {
    let is_installed = Command::new(program).arg("-?").output().is_ok();
    if !is_installed {
        report_skipped(&format!("{program} is not installed"));
        return None;
    }
    Some(Command::new(program))
}

/// Reports that the current test is skipped, or fails it if `ICELOCK_TEST_STRICT` is set.
fn report_skipped(why: &str) {
    assert!(std::env::var_os("ICELOCK_TEST_STRICT").is_none(), "{why}");

    // Writing directly to standard error bypasses the test harness, which would swallow the output
    // of a passing test.
    let line = format!(
        "SKIPPED {}: {why}\n",
        std::thread::current().name().unwrap_or_default()
    );
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
