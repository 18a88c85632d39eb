//! A table as readers' engines get it: its published snapshots, their files, and nothing else.
//!
//! Engines fetch every file from `serve`, by the S3 protocol. A table in S3 keeps its URIs. A table
//! in a folder is given a location in the bucket `icelock`, so each file that names other files is
//! rewritten on its way out.

mod avro;
mod relocate;

use std::collections::{BTreeSet, HashMap};
use std::sync::{Mutex, PoisonError};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use iceberg::spec::{DataContentType, DataFileFormat, MAIN_BRANCH};
use icelock_base::{Context, Digest, Error, Result};
use icelock_store::Store;
use serde_json::{Value, json};

use crate::deletes::rename_data_files;
use crate::properties::COMMIT;
use crate::table::local_path;
use crate::{OffLimits, RELEASE_PREFIX, Table};

const BUCKET: &str = "icelock";
/// The start of the name under which the metadata is offered. No stored file has such a name.
const METADATA_PREFIX: &str = "metadata/published-";

/// The published snapshots of one version of a table.
pub struct PublishedTable {
    pub table: Table,
    /// The ids of the snapshots, with main first and then the newest.
    snapshots: Vec<i64>,
    /// The location that engines are given.
    location: String,
    /// This is set for another engine's table.
    off_limits: Option<OffLimits>,
    /// If this is set, it takes the place of the metadata's own snapshot log.
    log: Option<Vec<(DateTime<Utc>, i64)>>,
    files: Mutex<Files>,
}

/// A file that an engine may fetch.
#[derive(Clone)]
pub enum PublishedFile {
    Stored {
        store: Store,
        name: String,
        size: u64,
    },
    Generated(Bytes),
}

/// What is known so far about the snapshots' files, by their names within the table's location. An
/// engine mostly wants main, so older snapshots are read only when a file is not found.
#[derive(Default)]
struct Files {
    snapshots_read: usize,
    kinds: HashMap<String, FileKind>,
    generated: HashMap<String, Bytes>,
}

#[derive(Clone, Copy)]
enum FileKind {
    ManifestList,
    Manifest,
    /// A Parquet file of position deletes, which names data files.
    PositionDeletes {
        size: u64,
    },
    /// A Puffin file of deletion vectors, whose footer names data files.
    DeletionVectors {
        size: u64,
    },
    /// A file that names no other.
    Plain {
        size: u64,
    },
}

impl PublishedTable {
    /// With `until`, snapshots with a higher sequence number are left out.
    pub fn new(table: Table, until: Option<i64>, off_limits: Option<OffLimits>) -> Self {
        let mut snapshots = Vec::from_iter(table.history().iter().rev().map(|info| info.id));
        snapshots.retain(|id| until.is_none_or(|until| table.sequence_of(*id) <= until));
        snapshots.sort_by_key(|id| Some(*id) != table.main());

        let location = match table.files {
            Store::Folder(_) => {
                format!(
                    "s3://{BUCKET}/{}/{}",
                    table.name.namespace(),
                    table.name.name()
                )
            }
            Store::Bucket(..) => table.location().trim_end_matches('/').to_owned(),
        };
        Self {
            table,
            snapshots,
            location,
            off_limits,
            log: None,
            files: Mutex::default(),
        }
    }

    /// Gives the times from which main had each snapshot. The copies that an erasure makes bear the
    /// erasure's time, so without this an engine would travel to the wrong snapshot.
    pub fn set_log(&mut self, mut log: Vec<(DateTime<Utc>, i64)>) {
        // The log must have no gap, or the time of an expired snapshot would lead to an older one.
        let last_missing = log
            .iter()
            .rposition(|(_, id)| !self.table.has_snapshot(*id));
        log.drain(..last_missing.map_or(0, |position| position + 1));
        self.log = Some(log);
    }

    pub fn location(&self) -> &str {
        &self.location
    }

    /// Returns the highest sequence number among the snapshots.
    pub fn history_until(&self) -> i64 {
        let sequences = self.snapshots.iter().map(|id| self.table.sequence_of(*id));
        sequences.max().unwrap_or(0)
    }

    /// Fails if main has a file that no engine would be given.
    pub fn require_reachable(&self) -> Result<()> {
        let Some(off_limits) = &self.off_limits else {
            return Ok(());
        };
        off_limits.require_none_in(&self.table, self.table.main())?;
        let files = self.table.live_files(self.table.main())?;
        if files.iter().all(|file| self.name_of(file.uri()).is_some()) {
            return Ok(());
        }
        Err(Error::refused(format!(
            "{} has files outside its own location, which the catalog does not hand out",
            self.table.name
        ))
        .hint("query it with `icelock sql` or by Flight SQL, or have its files rewritten"))
    }

    /// Returns the table's metadata, and the URI at which an engine can fetch the same.
    pub fn metadata(&self) -> Result<(Value, String)> {
        let mut metadata = serde_json::to_value(&*self.table.metadata)
            .or_fault("cannot encode a table's metadata")?;
        let published = BTreeSet::from_iter(&self.snapshots);
        let is_published = |item: &Value| {
            item["snapshot-id"]
                .as_i64()
                .is_some_and(|id| published.contains(&id))
        };

        if let Some(log) = &self.log {
            replace_log(&mut metadata, log);
        }
        for list in ["snapshots", "snapshot-log"] {
            if let Some(Value::Array(items)) = metadata.get_mut(list) {
                items.retain(is_published);
            }
        }
        if let Some(Value::Array(snapshots)) = metadata.get_mut("snapshots") {
            snapshots.sort_by_key(|snapshot| snapshot["sequence-number"].as_i64());
            for snapshot in snapshots {
                if let Some(Value::String(uri)) = snapshot.get_mut("manifest-list") {
                    *uri = self.offered_uri(uri);
                }
            }
        }
        if let Some(Value::Object(refs)) = metadata.get_mut("refs") {
            refs.retain(|name, reference| {
                // A release's hold would tell a reader of the release.
                let is_hold = reference["type"] == "tag" && !name.starts_with(RELEASE_PREFIX);
                is_published(reference) && (name == MAIN_BRANCH || is_hold)
            });
        }
        if let Some(Value::Object(properties)) = metadata.get_mut("properties") {
            properties.retain(|name, _| name != COMMIT && !name.ends_with(".path"));
        }
        for list in ["metadata-log", "statistics", "partition-statistics"] {
            metadata[list] = json!([]);
        }
        metadata["location"] = self.location.as_str().into();

        let version = Digest::of(self.table.pointer.as_deref().unwrap_or_default()).hex();
        let uri = format!(
            "{}/{METADATA_PREFIX}{}.metadata.json",
            self.location,
            &version[..16]
        );
        Ok((metadata, uri))
    }

    /// Returns the file with this key in this bucket, if one of the snapshots has it.
    pub fn file(&self, bucket_and_key: &str) -> Result<Option<PublishedFile>> {
        let (_, prefix) = self.location.split_once("://").unwrap_or_default();
        let name = bucket_and_key.strip_prefix(prefix);
        let Some(name) = name.and_then(|rest| rest.strip_prefix('/')) else {
            return Ok(None);
        };
        if name.starts_with(METADATA_PREFIX) && self.snapshots.first().copied() == self.table.main()
        {
            let (metadata, _) = self.metadata()?;
            return Ok(Some(PublishedFile::Generated(metadata.to_string().into())));
        }

        let mut files = self.files.lock().unwrap_or_else(PoisonError::into_inner);
        while !files.kinds.contains_key(name)
            && let Some(snapshot) = self.snapshots.get(files.snapshots_read)
        {
            self.list_files(*snapshot, &mut files.kinds)?;
            files.snapshots_read += 1;
        }
        self.open(name, &mut files)
    }

    /// Opens a file that has been listed.
    fn open(&self, name: &str, files: &mut Files) -> Result<Option<PublishedFile>> {
        let Some(&kind) = files.kinds.get(name) else {
            return Ok(None);
        };
        if let Some(off_limits) = &self.off_limits
            && off_limits.covers(&self.table.uri(name))
        {
            return Ok(None);
        }
        if let Some(content) = files.generated.get(name) {
            return Ok(Some(PublishedFile::Generated(content.clone())));
        }

        let store = &self.table.files;
        let stored = |size| PublishedFile::Stored {
            store: store.clone(),
            name: name.to_owned(),
            size,
        };
        let is_relocated = store.folder().is_some();
        let content = match kind {
            FileKind::Plain { size } => return Ok(Some(stored(size))),
            FileKind::PositionDeletes { size } | FileKind::DeletionVectors { size }
                if !is_relocated =>
            {
                return Ok(Some(stored(size)));
            }
            _ if !is_relocated => return Ok(store.size(name)?.map(stored)),
            FileKind::ManifestList => self.relocate_manifest_list(&store.read(name)?, files),
            FileKind::Manifest => self.relocate_manifest(&store.read(name)?, files),
            FileKind::PositionDeletes { .. } => self.relocate_position_deletes(store.read(name)?),
            FileKind::DeletionVectors { .. } => {
                rename_data_files(&store.read(name)?, |uri| self.offered_uri(uri))
            }
        };
        let content = Bytes::from(content.map_err(|error| error.at(name))?);
        files.generated.insert(name.to_owned(), content.clone());
        Ok(Some(PublishedFile::Generated(content)))
    }

    /// Adds the files of a snapshot to `kinds`.
    fn list_files(&self, snapshot: i64, kinds: &mut HashMap<String, FileKind>) -> Result<()> {
        for manifest in self.table.manifests(Some(snapshot))? {
            let Some(name) = self.name_of(&manifest.manifest_path) else {
                continue;
            };
            if kinds.contains_key(&name) {
                continue;
            }
            for stored in self.table.entries(&manifest)? {
                let size = stored.size_in_bytes();
                let kind = match (stored.file.content_type(), stored.file.file_format()) {
                    (DataContentType::PositionDeletes, DataFileFormat::Puffin) => {
                        FileKind::DeletionVectors { size }
                    }
                    (DataContentType::PositionDeletes, _) => FileKind::PositionDeletes { size },
                    _ => FileKind::Plain { size },
                };
                kinds.extend(self.name_of(stored.uri()).map(|name| (name, kind)));
            }
            kinds.insert(name, FileKind::Manifest);
        }

        let list = self.name_of(self.table.snapshot(snapshot)?.manifest_list());
        kinds.extend(list.map(|name| (name, FileKind::ManifestList)));
        Ok(())
    }

    /// Returns the name of a file within the table's location, or `None` if it lies elsewhere.
    fn name_of(&self, uri: &str) -> Option<String> {
        let location = local_path(self.table.location().trim_end_matches('/')).to_str()?;
        let name = local_path(uri)
            .to_str()?
            .strip_prefix(location)?
            .strip_prefix('/')?;
        let is_direct = name.split('/').all(|part| !matches!(part, "" | "." | ".."));
        is_direct.then(|| name.to_owned())
    }

    /// Returns the URI under which engines know a file.
    fn offered_uri(&self, uri: &str) -> String {
        match self.name_of(uri) {
            Some(name) => format!("{}/{name}", self.location),
            None => uri.to_owned(),
        }
    }
}

/// Puts a snapshot log into metadata, and dates each of its snapshots by its first entry.
fn replace_log(metadata: &mut Value, log: &[(DateTime<Utc>, i64)]) {
    let entries = log
        .iter()
        .map(|(time, id)| json!({ "timestamp-ms": time.timestamp_millis(), "snapshot-id": id }));
    metadata["snapshot-log"] = entries.collect();

    let first_times: HashMap<_, _> = log
        .iter()
        .rev()
        .map(|(time, id)| (*id, time.timestamp_millis()))
        .collect();
    if let Some(Value::Array(snapshots)) = metadata.get_mut("snapshots") {
        for snapshot in snapshots {
            if let Some(time) = snapshot["snapshot-id"]
                .as_i64()
                .and_then(|id| first_times.get(&id))
            {
                snapshot["timestamp-ms"] = json!(time);
            }
        }
    }
}

impl PublishedFile {
    pub fn size(&self) -> u64 {
        match self {
            Self::Stored { size, .. } => *size,
            Self::Generated(content) => content.len() as u64,
        }
    }

    /// Returns whether the file is in S3.
    pub fn is_remote(&self) -> bool {
        matches!(
            self,
            Self::Stored {
                store: Store::Bucket(..),
                ..
            }
        )
    }

    /// Fills a buffer from `start` on. That range must lie within [`Self::size`].
    pub fn read_into(&self, start: u64, buffer: &mut [u8]) -> Result<()> {
        match self {
            Self::Stored { store, name, .. } => store.read_into(name, start, buffer)?,
            Self::Generated(content) => {
                buffer.copy_from_slice(&content[start as usize..][..buffer.len()])
            }
        }
        Ok(())
    }
}

impl Table {
    fn sequence_of(&self, snapshot: i64) -> i64 {
        self.snapshot(snapshot)
            .map_or(i64::MAX, |snapshot| snapshot.sequence_number())
    }
}
