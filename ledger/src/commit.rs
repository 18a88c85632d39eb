//! What the ledger knows of a table: each commit that moved its main, its columns or its holds.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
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
    /// The table's property `icelock.commit` has it too, which shows whether this commit was its last.
    pub token: String,
    pub main: Option<i64>,
    /// Of its identity, label, columns and partitioning.
    pub shape: Digest,
    /// Of its properties and its snapshot log.
    pub properties: Digest,
    /// Of the ids of its snapshots that are on no staging branch. Version 0.1.0 did not record it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<Digest>,
    pub label: String,
    /// The label of each classified column.
    pub classified: BTreeMap<String, String>,
    /// The same by the names that those once had, and of those that were dropped. Old samples still have them.
    pub once_classified: BTreeMap<String, String>,
    pub made: Vec<Made>,
    pub expired: Vec<i64>,
    /// Those that it wrote.
    pub files: Vec<FileDigest>,
    /// Those that it placed, moved or, where null, lifted.
    pub holds: BTreeMap<String, Option<Hold>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Made {
    pub snapshot: i64,
    /// Of its time, summary and so on in the table's metadata.
    pub record: Digest,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Hold {
    pub snapshot: i64,
    /// Null for a tag that another tool made without an end.
    pub until: Option<DateTime<Utc>>,
}

/// What maintenance did, or would do.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Maintained {
    pub compacted_files: usize,
    pub compacted_into: usize,
    /// They were read back, and found to be the same.
    pub compacted_rows: u64,
    pub merged_manifests: usize,
    pub ended_holds: Vec<String>,
    pub expired_snapshots: usize,
    pub deleted_files: usize,
    pub deleted_bytes: u64,
    pub deleted_originals: usize,
}

impl std::fmt::Display for Maintained {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let parts = [
            (self.compacted_files, "small file", format!("compacted into {}", self.compacted_into)),
            (self.merged_manifests, "manifest", "merged".to_owned()),
            (self.ended_holds.len(), "hold", "ended".to_owned()),
            (self.expired_snapshots, "snapshot", "expired".to_owned()),
            (
                self.deleted_files,
                "unreachable file",
                format!("deleted ({})", text::counted(self.deleted_bytes, "byte")),
            ),
            (self.deleted_originals, "original", "deleted from the vault".to_owned()),
        ];
        let done = parts.iter().filter(|(count, ..)| *count > 0);
        let done = text::list(done.map(|(count, noun, what)| format!("{} {what}", text::counted(*count, noun))));
        f.write_str(if done.is_empty() { "nothing to do" } else { &done })
    }
}

/// The entries that a commit calls for. It lies beside the table and lands with the commit, so that whoever
/// comes after a crash can record them.
#[derive(Serialize, Deserialize)]
struct Note {
    format: i64,
    /// The JSON of the token of the commit before, and of the entries.
    body: String,
    seal: String,
    /// A second copy of the table's metadata, for a repair. The ledger's digests vouch for it, so the seal need not.
    #[serde(default)]
    metadata: Option<Box<RawValue>>,
}

impl Session<'_> {
    pub fn last_commit(&mut self, table: &TableName) -> Result<Option<Commit>> {
        let search = Search { term: Some(term("commit", table)), limit: Some(1), ..Search::default() };
        Ok(self.search(&search)?.pop().and_then(|recorded| recorded.entry.commit).map(|commit| *commit))
    }

    /// Of every table that has had one, whether or not a feed still fills it.
    pub fn last_commits(&mut self) -> Result<BTreeMap<TableName, Commit>> {
        let (mut all, mut after) = (BTreeMap::new(), term("commit", ""));
        let sql = "SELECT term FROM entry_terms WHERE term > $1 ORDER BY term LIMIT 1";
        while let Some((next,)) = self.rows::<(String,)>(sql, vec![Argument::text(&after)])?.pop()
            && let Some(name) = next.strip_prefix(&term("commit", ""))
        {
            let table = name.parse()?;
            all.extend(self.last_commit(&table)?.map(|commit| (table, commit)));
            after = next;
        }
        Ok(all)
    }

    /// The newest so many before a position, oldest first.
    pub fn commits(&mut self, table: &TableName, before: Option<u64>, limit: Option<u64>) -> Result<Vec<Recorded>> {
        self.search(&Search { term: Some(term("commit", table)), before, limit, ..Search::default() })
    }

    /// The entries that made a snapshot: the first, and one for each time that the table was moved elsewhere.
    pub fn making(&mut self, table: &TableName, snapshot: i64) -> Result<Vec<Recorded>> {
        self.search(&Search { term: Some(term("made", format_args!("{table} {snapshot}"))), ..Search::default() })
    }

    pub fn holds(&mut self, table: &TableName) -> Result<BTreeMap<String, Hold>> {
        let found = self.search(&Search { term: Some(term("hold", table)), ..Search::default() })?;
        let changes = found.into_iter().filter_map(|recorded| recorded.entry.commit).flat_map(|commit| commit.holds);
        Ok(BTreeMap::from_iter(changes).into_iter().filter_map(|(name, hold)| Some((name, hold?))).collect())
    }

    /// The end that each hold was given when it was placed, whichever snapshots it has moved to since.
    pub fn ends_of_holds(&mut self, table: &TableName) -> Result<BTreeMap<String, DateTime<Utc>>> {
        let mut ends = BTreeMap::new();
        for Recorded { entry, .. } in self.search(&Search { term: Some(term("hold", table)), ..Search::default() })? {
            for (name, hold) in entry.commit.into_iter().flat_map(|commit| commit.holds) {
                match hold.and_then(|hold| hold.until) {
                    Some(end) if matches!(entry.event, Event::Held { .. }) => _ = ends.insert(name, end),
                    Some(end) => _ = ends.entry(name).or_insert(end),
                    None => _ = ends.remove(&name),
                }
            }
        }
        Ok(ends)
    }

    /// For each snapshot that a purge or a repair replaced, the one that stands for it now.
    pub fn replaced(&mut self, table: &TableName) -> Result<BTreeMap<i64, i64>> {
        let mut all = BTreeMap::new();
        for recorded in self.all_of(&[EventKind::Cleansed, EventKind::Repaired], Some(table))? {
            for &[old, new] in recorded.entry.event.replaced() {
                all.values_mut().filter(|now| **now == old).for_each(|now| *now = new);
                all.insert(old, new);
            }
        }
        Ok(all)
    }

    /// Those of [`Self::replaced`] whose stand-in lacks some of their rows, each with the changes that took those.
    pub fn diminished(&mut self, table: &TableName) -> Result<BTreeMap<i64, BTreeSet<RequestId>>> {
        let mut diminished = BTreeMap::<i64, BTreeSet<RequestId>>::new();
        for Recorded { entry, .. } in
            self.all_of(&[EventKind::Cleansed, EventKind::Repaired], Some(table))?.iter().rev()
        {
            for [old, new] in entry.event.replaced() {
                let mut changes = diminished.get(new).cloned().unwrap_or_default();
                if !matches!(&entry.event, Event::Cleansed { whole, .. } if whole.contains(old)) {
                    changes.extend(entry.request);
                }
                if !changes.is_empty() {
                    diminished.insert(*old, changes);
                }
            }
        }
        Ok(diminished)
    }

    /// Those of a table's files that the ledger has a digest for.
    pub fn table_files(&mut self, table: &TableName, names: &BTreeSet<String>) -> Result<BTreeMap<String, FileDigest>> {
        let mut files = BTreeMap::new();
        for folder in BTreeSet::from_iter(names.iter().filter_map(|name| write_of(name))) {
            let search = Search { term: Some(term("folder", format_args!("{table} {folder}"))), ..Search::default() };
            for recorded in self.search(&search)? {
                let wanted = recorded.entry.table_files().filter(|file| names.contains(&file.name));
                files.extend(wanted.map(|file| (file.name.clone(), file.clone())));
            }
        }
        Ok(files)
    }

    /// `previous` is the token of the commit that this one follows.
    pub fn write_note(&self, previous: Option<&str>, entries: &[Entry], metadata: Box<RawValue>) -> Result<String> {
        let body = to_json(&(previous, entries))?;
        let format = entries.iter().map(|entry| entry.event.format()).fold(1, i64::max);
        let seal = BASE64.encode(self.secret()?.sign_raw(&sealed(&body)));
        to_json(&Note { format, seal, body, metadata: Some(metadata) })
    }

    /// The entries of a note, if this site wrote it for the commit after `previous`.
    pub fn read_note(&self, previous: Option<&str>, note: &str) -> Result<Option<Vec<Entry>>> {
        let Ok(Note { format, body, seal, .. }) = from_json(note) else { return Ok(None) };
        refuse_newer("a commit's note", format, ENTRY_FORMAT)?;
        if !BASE64.decode(seal).is_ok_and(|seal| self.ledger.key.verifies_raw(&sealed(&body), &seal)) {
            return Ok(None);
        }
        let (follows, entries): (Option<String>, _) = from_json(&body)?;
        Ok((follows.as_deref() == previous).then_some(entries))
    }
}

/// The copy of its table's metadata that a commit's note has.
pub fn metadata_in_note(note: &[u8]) -> Option<Box<RawValue>> {
    serde_json::from_slice::<Note>(note).ok()?.metadata
}

/// Each piece of work writes its data files into a folder of its own, whose name ends with a UUID.
pub fn new_folder(purpose: impl std::fmt::Display) -> String {
    format!("{purpose}-{}", Uuid::new_v4())
}

/// That UUID. It is also in the name of each metadata file that the same work writes.
pub fn write_id(folder: &str) -> &str {
    folder.get(folder.len().saturating_sub(Hyphenated::LENGTH)..).unwrap_or(folder)
}

/// The [`write_id`] of the work that wrote a file. A version of the table's metadata has none.
pub fn write_of(name: &str) -> Option<&str> {
    let id = match name.split_once('/')? {
        ("data", rest) => write_id(rest.split_once('/')?.0),
        (_, list) if list.starts_with("snap-") => write_id(list.strip_suffix(".avro")?),
        (_, other) => other.get(..Hyphenated::LENGTH)?,
    };
    Uuid::try_parse(id).is_ok().then_some(id)
}

fn sealed(body: &str) -> Vec<u8> {
    [b"icelock commit\0", body.as_bytes()].concat()
}
