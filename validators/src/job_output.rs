//! Whether the files of a folder that a job wrote are, together, its rows.

use std::collections::HashSet;
use std::io::BufReader;

use icelock_trust::{Check, Finding, Result};
use serde::Deserialize;

use crate::InputFile;
use crate::names::{commit_marker, unfinished_table};

/// What Databricks writes into `_committed_NUMBER`.
#[derive(Deserialize)]
struct Commit {
    #[serde(default)]
    removed: Vec<String>,
}

pub fn refusal(files: &[&InputFile]) -> Result<Option<Finding>> {
    if let Some(refusal) = files.iter().find_map(|file| unfinished_table(&file.name)) {
        return Ok(Some(refusal));
    }
    let mut committed = HashSet::new();
    let mut removed = HashSet::new();
    for file in files {
        let Some(number) = commit_marker(&file.name, "_committed_") else { continue };
        committed.insert(number);
        match serde_json::from_reader::<_, Commit>(BufReader::new(fs_err::File::open(&file.path)?)) {
            Ok(commit) => removed.extend(commit.removed),
            Err(_) => return Ok(Some(stale(file, "this record of a commit cannot be read"))),
        }
    }
    let is_open =
        |file: &&&InputFile| commit_marker(&file.name, "_started_").is_some_and(|number| !committed.contains(number));
    if let Some(file) = files.iter().find(is_open) {
        return Ok(Some(stale(file, "this write was started and never committed")));
    }
    // `pack` puts the feed's name before a part's own.
    let is_removed =
        |file: &&&InputFile| file.name.rfind("part-").is_some_and(|own| removed.contains(&file.name[own..]));
    Ok(files.iter().find(is_removed).map(|file| stale(file, "a later write has removed this part")))
}

fn stale(file: &InputFile, problem: &str) -> Finding {
    Finding::error(Check::Format, problem)
        .in_file(&file.name)
        .hint("have the rows written to a new folder, and that sent")
}
