//! Works out which rows arrived and which left between two snapshots. A snapshot never changes, so
//! the answer is worked out once and cached.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::Path;

use icelock_base::{Context, Digest, Error, Result};
use icelock_site::durable;
use serde::{Deserialize, Serialize};

use crate::manifests::lists_delete_files;
use crate::row_ids::RowIds;
use crate::stored_file::files_missing_from;
use crate::{StoredFile, Table};

/// The cache's format. It goes into the cache's digest, so that a file of another format is taken
/// for a damaged one, and is written anew.
const CACHE_FORMAT: &[u8] = b"icelock transitions 1";

/// The rows that arrived and the rows that left between two snapshots.
#[derive(Default, Clone, Serialize, Deserialize)]
pub(crate) struct Transition {
    pub came: Vec<Arrival>,
    pub gone: RowIds,
}

/// The rows that arrived in one file, with enough about that file to read it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Arrival {
    pub ids: RowIds,
    file: String,
    schema: i32,
    rows: u64,
    bytes: u64,
}

impl Arrival {
    /// Returns the file in which the rows arrived.
    pub fn file(&self, table: &Table) -> Result<StoredFile> {
        StoredFile::for_reading(table, &self.file, self.schema, self.rows, self.bytes)
    }
}

impl Table {
    /// Returns the transition from no rows to the first of these snapshots, and from each of them
    /// to the next. Returns `None` if rows cannot be told apart. The file `cache` keeps the
    /// transitions for the next time.
    pub(crate) fn transitions(
        &self,
        snapshots: &[i64],
        cache: &Path,
    ) -> Result<Option<Vec<Transition>>> {
        let mut cached = read_cache(cache).unwrap_or_default();
        let mut transitions = Vec::new();
        let mut is_cache_outdated = false;
        let mut from = None;
        for &to in snapshots {
            let key = self.transition_cache_key(from, to)?;
            let transition = match cached.remove(&key) {
                Some(transition) => transition,
                None => {
                    is_cache_outdated = true;
                    let Some(transition) = self.compute_transition(from, to)? else {
                        return Ok(None);
                    };
                    transition
                }
            };
            transitions.push((key, transition));
            from = Some(to);
        }

        if is_cache_outdated {
            let mut to_cache: Vec<(&String, &Transition)> = Vec::new();
            for (key, transition) in &transitions {
                to_cache.push((key, transition));
            }
            // The transitions that were not used are dropped, unless they are the majority. A
            // question about a few of the snapshots must not evict all the others.
            if cached.len() > transitions.len() {
                to_cache.extend(cached.iter());
            }
            write_cache(cache, &to_cache)?;
        }
        Ok(Some(
            transitions
                .into_iter()
                .map(|(_, transition)| transition)
                .collect(),
        ))
    }

    /// Returns the key under which a transition is cached. It is made from the manifest lists and
    /// not from the ids, because a repair or a restore gives a snapshot other files, and then
    /// another manifest list.
    fn transition_cache_key(&self, from: Option<i64>, to: i64) -> Result<String> {
        let from_list = match from {
            Some(from) => self.snapshot(from)?.manifest_list(),
            None => "",
        };
        let to_list = self.snapshot(to)?.manifest_list();
        Ok(Digest::of_parts(&[from_list.as_bytes(), to_list.as_bytes()]).hex())
    }

    /// Compares two snapshots by reading the files in which they differ. Returns `None` if rows
    /// cannot be told apart.
    fn compute_transition(&self, from: Option<i64>, to: i64) -> Result<Option<Transition>> {
        let old = self.files_in_unshared_manifests(from, Some(to))?;
        let new = self.files_in_unshared_manifests(Some(to), from)?;

        // A file that only moved to another manifest is neither removed nor added.
        let removed = files_missing_from(&old, &new);
        let added = files_missing_from(&new, &old);

        let changed_files = [&removed[..], &added[..]].concat();
        let Some(mut removed_ids) = self.row_ids_of_each(&changed_files)? else {
            return Ok(None);
        };
        let added_ids = removed_ids.split_off(removed.len());
        let before = union(&removed_ids);
        let after = union(&added_ids);
        let has_repeated_identity = after.len() != added.iter().map(StoredFile::rows).sum::<u64>();
        if has_repeated_identity {
            return Ok(None);
        }

        let mut came = Vec::new();
        for (stored, ids) in added.iter().zip(added_ids) {
            let ids = ids.difference(&before);
            if !ids.is_empty() {
                came.push(Arrival {
                    ids,
                    file: self.file_name(stored),
                    schema: stored.layout.schema.schema_id(),
                    rows: stored.stored_rows(),
                    bytes: stored.size_in_bytes(),
                });
            }
        }
        Ok(Some(Transition {
            came,
            gone: before.difference(&after),
        }))
    }

    /// Returns a snapshot's files, except those in the manifests that it shares with `other`. A
    /// shared manifest means the same rows only where neither has delete files.
    fn files_in_unshared_manifests(
        &self,
        snapshot: Option<i64>,
        other: Option<i64>,
    ) -> Result<Vec<StoredFile>> {
        let own = self.manifests(snapshot)?;
        let others = self.manifests(other)?;
        if own.iter().chain(&others).any(lists_delete_files) {
            return self.live_files(snapshot);
        }

        let shared: HashSet<&String> = others
            .iter()
            .map(|manifest| &manifest.manifest_path)
            .collect();
        let mut files = Vec::new();
        for manifest in own
            .iter()
            .filter(|manifest| !shared.contains(&manifest.manifest_path))
        {
            files.extend(self.entries(manifest)?);
        }
        Ok(files)
    }

    /// Reads the identities of each file's rows, on all cores. Returns `None` if any file's rows
    /// cannot be told apart.
    fn row_ids_of_each(&self, files: &[StoredFile]) -> Result<Option<Vec<RowIds>>> {
        let read = |chunk: &[StoredFile]| {
            chunk
                .iter()
                .map(|file| self.row_ids(file))
                .collect::<Result<Vec<_>>>()
        };
        let files_per_thread = files.len().div_ceil(*icelock_columns::CORES).max(1);
        std::thread::scope(|scope| {
            let readers: Vec<_> = files
                .chunks(files_per_thread)
                .map(|chunk| scope.spawn(|| read(chunk)))
                .collect();

            let mut ids_by_file: Vec<Option<RowIds>> = Vec::new();
            for reader in readers {
                let Ok(ids) = reader.join() else {
                    return Err(Error::fault("cannot read a data file"));
                };
                ids_by_file.extend(ids?);
            }
            Ok(ids_by_file.into_iter().collect())
        })
    }
}

fn union(sets: &[RowIds]) -> RowIds {
    let mut all = RowIds::default();
    for ids in sets {
        all.extend(ids);
    }
    all
}

/// Reads the cache, which is JSON followed by its digest. Returns `None` if it is missing or
/// damaged.
fn read_cache(path: &Path) -> Option<BTreeMap<String, Transition>> {
    let bytes = std::fs::read(path).ok()?;
    let (json, digest) = bytes.split_last_chunk()?;
    if Digest::of_parts(&[CACHE_FORMAT, json]).bytes() != digest {
        return None;
    }
    let transitions: Vec<(String, Transition)> = serde_json::from_slice(json).ok()?;
    Some(transitions.into_iter().collect())
}

/// Writes the cache without syncing it. It need not outlast a power cut, because its digest shows
/// whether it is whole.
fn write_cache(path: &Path, transitions: &[(&String, &Transition)]) -> Result<()> {
    let json = serde_json::to_vec(transitions).or_fault("cannot encode a set of rows")?;
    durable::create_private_folder(durable::parent(path))?;

    let mut draft = durable::draft(durable::parent(path))?;
    draft.write_all(&json)?;
    draft.write_all(Digest::of_parts(&[CACHE_FORMAT, &json]).bytes())?;
    draft.persist(path).map_err(|failed| failed.error)?;
    Ok(())
}
