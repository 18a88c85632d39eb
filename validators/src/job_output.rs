//! Checks that the files in the output folder of a job, such as one of Spark, together hold exactly
//! its rows.

use std::collections::HashSet;
use std::io::BufReader;

use icelock_base::{Check, Finding, Result};
use serde::Deserialize;

use crate::InputFile;
use crate::names::{commit_marker, unfinished_table};

/// What Databricks writes into `_committed_NUMBER`.
#[derive(Deserialize)]
struct Commit {
    #[serde(default)]
    removed: Vec<String>,
}

/// Returns a refusal if the files are those of a table or of an unfinished write, or if one of them
/// was superseded.
pub fn find_refusal(files: &[&InputFile]) -> Result<Option<Finding>> {
    if let Some(refusal) = files.iter().find_map(|file| unfinished_table(&file.name)) {
        return Ok(Some(refusal));
    }

    let mut committed = HashSet::new();
    let mut removed = HashSet::new();
    for file in files {
        let Some(number) = commit_marker(&file.name, "_committed_") else {
            continue;
        };
        committed.insert(number);

        let content = BufReader::new(fs_err::File::open(&file.path)?);
        match serde_json::from_reader::<_, Commit>(content) {
            Ok(commit) => removed.extend(commit.removed),
            Err(_) => {
                return Ok(Some(stale_folder(
                    file,
                    "this record of a commit cannot be read",
                )));
            }
        }
    }

    for file in files {
        if let Some(number) = commit_marker(&file.name, "_started_")
            && !committed.contains(number)
        {
            return Ok(Some(stale_folder(
                file,
                "this write was started and never committed",
            )));
        }
    }

    for file in files {
        // `pack` puts the feed's name before a part's own.
        if let Some(start) = file.name.rfind("part-")
            && removed.contains(&file.name[start..])
        {
            return Ok(Some(stale_folder(
                file,
                "a later write has removed this part",
            )));
        }
    }
    Ok(None)
}

fn stale_folder(file: &InputFile, problem: &str) -> Finding {
    Finding::error(Check::Format, problem)
        .in_file(&file.name)
        .hint("have the rows written to a new folder, and that sent")
}
