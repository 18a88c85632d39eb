//! A small site in a temporary folder, and ways to act on it and to look at it.

mod run;
mod served;
mod servers;
mod site;
mod stored;

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

pub use self::run::{Ran, Running, icelock};
pub use self::served::{Served, Visitor};
pub use self::site::{Parcel, Site};

pub const HEADER: &str = "id,region,amount,card,placed_at,note\n";

/// Sound rows for the orders contract. Odd ids are in the north, and each amount is its id and a half.
pub fn orders(ids: RangeInclusive<u32>) -> String {
    let row = |id: u32| {
        format!("{id},{},{id}.50,C{id},2024-0{}-15T12:00:00Z,\n", ["south", "north"][id as usize % 2], id % 3 + 1)
    };
    HEADER.to_owned() + &ids.map(row).collect::<String>()
}

/// In pieces, so that a scanner does not flag this file.
pub fn eicar() -> String {
    ["EICAR", "STANDARD", "ANTIVIRUS", "TEST", "FILE"].join("-")
}

/// A rule that keeps the scanner busy for far longer than any test waits.
pub const ENDLESS_RULE: &str =
    "rule endless { condition: for all i in (0..filesize * 100000000000) : (uint8(i % filesize) != 255) }";

/// Every file under `folder`, by its relative name.
pub fn files_under(folder: &Path) -> Vec<String> {
    let found = walkdir::WalkDir::new(folder)
        .sort_by_file_name()
        .into_iter()
        .filter_map(Result::ok)
        .filter(|entry| !entry.file_type().is_dir());
    found.map(|entry| entry.path().strip_prefix(folder).unwrap().to_string_lossy().into_owned()).collect()
}

/// Waits for something that another process will bring about. The limit only keeps a failure from hanging.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < Duration::from_secs(120), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A folder of the public test files, or `None` after saying that the test is skipped.
pub fn test_data(folder: &str) -> Option<PathBuf> {
    let found =
        std::env::var_os("ICELOCK_TEST_DATA").map(|root| Path::new(&root).join(folder)).filter(|path| path.exists());
    found.or_else(|| skip(&format!("ICELOCK_TEST_DATA does not lead to {folder}")))
}

/// A program that we did not write, or `None` after saying that the test is skipped.
pub fn tool(program: &str) -> Option<Command> {
    let is_installed = Command::new(program).arg("-?").output().is_ok();
    is_installed.then(|| Command::new(program)).or_else(|| skip(&format!("{program} is not installed")))
}

fn skip<T>(why: &str) -> Option<T> {
    use std::io::Write;
    assert!(std::env::var_os("ICELOCK_TEST_STRICT").is_none(), "{why}");
    // Past the test harness, which would swallow the output of a passing test.
    let line = format!("SKIPPED {}: {why}\n", std::thread::current().name().unwrap_or_default());
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    None
}
