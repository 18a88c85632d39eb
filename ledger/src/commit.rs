//! What the ledger knows of a table: each commit that moved its main, its columns or its holds.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_base::{Digest, FileDigest, Result, refuse_newer, text};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::entry::{ENTRY_FORMAT, term};
use crate::store::{Argument, from_json, to_json};
use crate::{Entry, Event, EventKind, Recorded, RequestId, Search, Session};

/// A table as one commit left it. File names are relative to the table's location.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Commit {
    /// The commit's identifier. It is also stored in the table's property `icelock.commit`, which
    /// shows whether this commit was the table's last.
    pub token: String,
    pub main: Option<i64>,
    /// The digest of the table's identity, label, columns and partitioning.
    pub shape: Digest,
    /// The digest of the table's properties and its snapshot log.
    pub properties: Digest,
    /// The digest of the ids of the table's snapshots that are on no staging branch. Version 0.1.0
    /// did not record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<Digest>,
    pub label: String,
    /// The label of each classified column.
    pub classified: BTreeMap<String, String>,
    /// The labels of classified columns under their former names, and of classified columns that
    /// were dropped. Old samples still have those columns.
    pub once_classified: BTreeMap<String, String>,
    /// The snapshots that the commit made.
    pub made: Vec<Made>,
    /// The snapshots that the commit expired.
    pub expired: Vec<i64>,
    /// The files that the commit wrote.
    pub files: Vec<FileDigest>,
    /// The holds that the commit placed, moved or lifted. A lifted hold is null.
    pub holds: BTreeMap<String, Option<Hold>>,
}

/// A snapshot that a commit made.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Made {
    pub snapshot: i64,
    /// The digest of the snapshot's record in the table's metadata, with its time, summary and so
    /// on.
    pub record: Digest,
}

/// A tag that stops a snapshot from expiring.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Hold {
    pub snapshot: i64,
    /// The time at which the hold ends. It is null for a tag that another tool made without an end.
    pub until: Option<DateTime<Utc>>,
}

/// What maintenance did, or would do.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Maintained {
    pub compacted_files: usize,
    pub compacted_into: usize,
    /// The number of compacted rows, which were read back and found to be unchanged.
    pub compacted_rows: u64,
    pub merged_manifests: usize,
    pub ended_holds: Vec<String>,
    pub expired_snapshots: usize,
    pub deleted_files: usize,
    pub deleted_bytes: u64,
    pub deleted_originals: usize,
    /// Whether the table was dropped, and its rows were deleted because its time was up.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deleted_table: bool,
}

impl std::fmt::Display for Maintained {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut parts = Vec::new();
        let mut add = |count: usize, noun: &str, action: &str| {
            if count > 0 {
                parts.push(format!("{} {action}", text::counted(count, noun)));
            }
        };

        let deleted_bytes = text::counted(self.deleted_bytes, "byte");
        add(
            self.compacted_files,
            "small file",
            &format!("compacted into {}", self.compacted_into),
        );
        add(self.merged_manifests, "manifest", "merged");
        add(self.ended_holds.len(), "hold", "ended");
        add(self.expired_snapshots, "snapshot", "expired");
        add(
            self.deleted_files,
            "unreachable file",
            &format!("deleted ({deleted_bytes})"),
        );
        add(self.deleted_originals, "original", "deleted from the vault");

        if self.deleted_table {
            parts.push("the rows of the dropped table deleted".to_owned());
        }

        if parts.is_empty() {
            return f.write_str("nothing to do");
        }
        f.write_str(&text::list(parts))
    }
}

/// The entries that must be recorded for a commit. The note is stored beside the table and lands
/// with the commit, so that the next process can record them after a crash.
#[derive(Serialize, Deserialize)]
struct Note {
    format: i64,
    /// The previous commit's token and the entries, as JSON.
    body: String,
    seal: String,
    /// A second copy of the table's metadata, for a repair. The ledger's digests vouch for it, so
    /// the seal need not.
    #[serde(default)]
    metadata: Option<Box<RawValue>>,
}

impl Session<'_> {
    pub fn last_commit(&mut self, table: &TableName) -> Result<Option<Commit>> {
        let Some(recorded) = self.commits(table, None, Some(1))?.pop() else {
            return Ok(None);
        };
        Ok(recorded.entry.commit.map(|commit| *commit))
    }

    /// Returns the last commit of every table that has had one, whether or not a feed still fills
    /// the table.
    pub fn last_commits(&mut self) -> Result<BTreeMap<TableName, Commit>> {
        // Each such table has a term `commit=TABLE`. This steps through the index from one of those
        // terms to the next.
        let prefix = term("commit", "");
        let sql = "SELECT term FROM entry_terms WHERE term > $1 ORDER BY term LIMIT 1";

        let mut commits = BTreeMap::new();
        let mut previous_term = prefix.clone();
        while let Some((next_term,)) = self
            .rows::<(String,)>(sql, vec![Argument::text(&previous_term)])?
            .pop()
            && let Some(name) = next_term.strip_prefix(&prefix)
        {
            let table: TableName = name.parse()?;
            if let Some(commit) = self.last_commit(&table)? {
                commits.insert(table, commit);
            }
            previous_term = next_term;
        }
        Ok(commits)
    }

    /// Returns the newest `limit` entries before a position that record a commit to a table, oldest
    /// first.
    pub fn commits(
        &mut self,
        table: &TableName,
        before: Option<u64>,
        limit: Option<u64>,
    ) -> Result<Vec<Recorded>> {
        self.search(&Search {
            term: Some(term("commit", table)),
            before,
            limit,
            ..Search::default()
        })
    }

    /// Returns the snapshot that main had just before a time, or the one that has since replaced
    /// it.
    pub fn main_before(&mut self, table: &TableName, time: DateTime<Utc>) -> Result<Option<i64>> {
        let search = Search {
            term: Some(term("commit", table)),
            until: Some(time),
            limit: Some(1),
            ..Search::default()
        };
        let last = self.search(&search)?.pop();
        let Some(main) = last.and_then(|recorded| recorded.entry.commit?.main) else {
            return Ok(None);
        };
        Ok(Some(
            *self
                .snapshot_replacements(table)?
                .get(&main)
                .unwrap_or(&main),
        ))
    }

    /// Returns each snapshot that main has had, or the one that has since replaced it, with the
    /// time from which it did.
    pub fn log_of_main(&mut self, table: &TableName) -> Result<Vec<(DateTime<Utc>, i64)>> {
        let replacements = self.snapshot_replacements(table)?;
        let mut log = Vec::new();
        for Recorded { time, entry, .. } in self.commits(table, None, None)? {
            if let Some(main) = entry.commit.and_then(|commit| commit.main) {
                log.push((time, *replacements.get(&main).unwrap_or(&main)));
            }
        }
        log.dedup_by_key(|(_, snapshot)| *snapshot);
        Ok(log)
    }

    /// Returns the entries that made a snapshot: the first, and one for each time that the table
    /// was relocated.
    pub fn entries_that_made(&mut self, table: &TableName, snapshot: i64) -> Result<Vec<Recorded>> {
        self.entries_with_term(term("made", format_args!("{table} {snapshot}")))
    }

    /// Returns the holds that a table has according to the ledger, by name.
    pub fn holds(&mut self, table: &TableName) -> Result<BTreeMap<String, Hold>> {
        let mut holds = BTreeMap::new();
        for recorded in self.entries_with_term(term("hold", table))? {
            let Some(commit) = recorded.entry.commit else {
                continue;
            };
            for (name, hold) in commit.holds {
                if let Some(hold) = hold {
                    holds.insert(name, hold);
                } else {
                    holds.remove(&name);
                }
            }
        }
        Ok(holds)
    }

    /// Returns the end that each hold was given when it was placed, whichever snapshots it has
    /// moved to since.
    pub fn ends_of_holds(&mut self, table: &TableName) -> Result<BTreeMap<String, DateTime<Utc>>> {
        let mut ends = BTreeMap::new();
        for Recorded { entry, .. } in self.entries_with_term(term("hold", table))? {
            let places_holds = matches!(entry.event, Event::Held { .. });
            let Some(commit) = entry.commit else { continue };

            for (name, hold) in commit.holds {
                let Some(end) = hold.and_then(|hold| hold.until) else {
                    ends.remove(&name);
                    continue;
                };
                if places_holds {
                    ends.insert(name, end);
                } else {
                    ends.entry(name).or_insert(end);
                }
            }
        }
        Ok(ends)
    }

    /// Maps each snapshot that a purge or a repair replaced to its current replacement.
    pub fn snapshot_replacements(&mut self, table: &TableName) -> Result<BTreeMap<i64, i64>> {
        let mut replacements = BTreeMap::<i64, i64>::new();
        for recorded in self.all_of(&[EventKind::Cleansed, EventKind::Repaired], Some(table))? {
            for &[old, new] in recorded.entry.event.replaced() {
                // The old snapshot may itself be the replacement of earlier ones.
                for replacement in replacements.values_mut() {
                    if *replacement == old {
                        *replacement = new;
                    }
                }
                replacements.insert(old, new);
            }
        }
        Ok(replacements)
    }

    /// Returns the replaced snapshots whose replacement lacks some of their rows, each with the
    /// changes that removed those rows.
    pub fn snapshots_that_lost_rows(
        &mut self,
        table: &TableName,
    ) -> Result<BTreeMap<i64, BTreeSet<RequestId>>> {
        let entries = self.all_of(&[EventKind::Cleansed, EventKind::Repaired], Some(table))?;

        // The newest entry comes first, so that a snapshot inherits whatever its replacement lost
        // later.
        let mut changes_by_snapshot = BTreeMap::<i64, BTreeSet<RequestId>>::new();
        for Recorded { entry, .. } in entries.iter().rev() {
            for [old, new] in entry.event.replaced() {
                let mut changes = changes_by_snapshot.get(new).cloned().unwrap_or_default();
                let kept_all_rows =
                    matches!(&entry.event, Event::Cleansed { whole, .. } if whole.contains(old));
                if !kept_all_rows {
                    changes.extend(entry.request);
                }
                if !changes.is_empty() {
                    changes_by_snapshot.insert(*old, changes);
                }
            }
        }
        Ok(changes_by_snapshot)
    }

    /// Returns the recorded digests of these files of a table. A file that the ledger does not know
    /// is left out.
    pub fn table_files(
        &mut self,
        table: &TableName,
        names: &BTreeSet<String>,
    ) -> Result<BTreeMap<String, FileDigest>> {
        let write_ids = BTreeSet::from_iter(names.iter().filter_map(|name| write_id_of_file(name)));

        let mut files = BTreeMap::new();
        for id in write_ids {
            let folder_term = term("folder", format_args!("{table} {id}"));
            for recorded in self.entries_with_term(folder_term)? {
                let wanted = recorded
                    .entry
                    .table_files()
                    .filter(|file| names.contains(&file.name));
                files.extend(wanted.map(|file| (file.name.clone(), file.clone())));
            }
        }
        Ok(files)
    }

    /// Returns the text of a sealed note with a commit's entries. `previous` is the token of the
    /// commit before it.
    pub fn write_note(
        &self,
        previous: Option<&str>,
        entries: &[Entry],
        metadata: Box<RawValue>,
    ) -> Result<String> {
        let body = to_json(&(previous, entries))?;
        let format = entries.iter().map(|entry| entry.format()).fold(1, i64::max);
        let seal = self.seal(&note_seal_message(&body))?;
        to_json(&Note {
            format,
            seal,
            body,
            metadata: Some(metadata),
        })
    }

    /// Returns the entries in a note, if this site wrote it for the commit after `previous`.
    pub fn read_note(&self, previous: Option<&str>, note: &str) -> Result<Option<Vec<Entry>>> {
        let Ok(Note {
            format, body, seal, ..
        }) = from_json(note)
        else {
            return Ok(None);
        };
        refuse_newer("a commit's note", format, ENTRY_FORMAT)?;
        if !self.is_valid_seal(&note_seal_message(&body), &seal) {
            return Ok(None);
        }

        let (follows, entries): (Option<String>, Vec<Entry>) = from_json(&body)?;
        if follows.as_deref() != previous {
            return Ok(None);
        }
        Ok(Some(entries))
    }
}

/// Returns the copy of the table's metadata that a commit's note holds.
pub fn metadata_in_note(note: &[u8]) -> Option<Box<RawValue>> {
    serde_json::from_slice::<Note>(note).ok()?.metadata
}

/// Returns a fresh folder name that ends with a UUID. Each write to a table puts its data files in
/// a folder of its own.
pub fn new_folder(purpose: impl std::fmt::Display) -> String {
    format!("{purpose}-{}", Uuid::new_v4())
}

/// Returns the UUID at the end of a name from [`new_folder`]. It is also in the name of each
/// metadata file of the same write.
pub fn write_id(folder: &str) -> &str {
    let start = folder.len().saturating_sub(Hyphenated::LENGTH);
    folder.get(start..).unwrap_or(folder)
}

/// Returns the [`write_id`] of the write that made a file. A version of the table's metadata has
/// none.
pub fn write_id_of_file(name: &str) -> Option<&str> {
    let (top_folder, rest) = name.split_once('/')?;
    let id = if top_folder == "data" {
        let (folder, _) = rest.split_once('/')?;
        write_id(folder)
    } else if rest.starts_with("snap-") {
        // A manifest list has the id at the end of its name, and the other metadata files have it
        // at the start.
        write_id(rest.strip_suffix(".avro")?)
    } else {
        rest.get(..Hyphenated::LENGTH)?
    };

    if Uuid::try_parse(id).is_ok() {
        Some(id)
    } else {
        None
    }
}

/// Returns the bytes that a note's seal signs.
fn note_seal_message(body: &str) -> Vec<u8> {
    [b"icelock commit\0", body.as_bytes()].concat()
}
