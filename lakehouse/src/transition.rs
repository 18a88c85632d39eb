//! Which rows came and went between two snapshots. A snapshot never changes, so that is worked out once and kept.

use std::collections::{BTreeMap, HashSet};
use std::io::Write;
use std::path::Path;

use icelock_base::{Context, Digest, Error, Result};
use icelock_site::durable;
use serde::{Deserialize, Serialize};

use crate::row_ids::RowIds;
use crate::{Stored, Table};

/// Goes into the cache's digest, so that a file of another format is taken for a damaged one, and is written anew.
const FORMAT: &[u8] = b"icelock transitions 1";

#[derive(Default, Clone, Serialize, Deserialize)]
pub(crate) struct Transition {
    pub came: Vec<Arrival>,
    pub gone: RowIds,
}

/// Rows that came in one file.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Arrival {
    pub ids: RowIds,
    file: String,
    schema: i32,
    rows: u64,
    bytes: u64,
}

impl Arrival {
    pub fn file(&self, table: &Table) -> Result<Stored> {
        Stored::to_read(table, &self.file, self.schema, self.rows, self.bytes)
    }
}

impl Table {
    /// From no rows to the first of these snapshots, and from each to the next. `None` if rows cannot be told apart.
    /// The file `cache` keeps them for the next time.
    pub(crate) fn transitions(&self, snapshots: &[i64], cache: &Path) -> Result<Option<Vec<Transition>>> {
        let mut known = read_cache(cache).unwrap_or_default();
        let mut transitions = Vec::new();
        let mut has_news = false;
        let mut from = None;
        for &to in snapshots {
            // A repair or a restore gives a snapshot other files, and then another manifest list.
            let list = |id: i64| self.snapshot(id).map(|snapshot| snapshot.manifest_list());
            let key = Digest::of_parts(&[from.map_or(Ok(""), list)?.as_bytes(), list(to)?.as_bytes()]).hex();
            let transition = match known.remove(&key) {
                Some(transition) => transition,
                None => {
                    has_news = true;
                    let Some(transition) = self.transition(from, to)? else { return Ok(None) };
                    transition
                }
            };
            transitions.push((key, transition));
            from = Some(to);
        }
        if has_news {
            // A question about a few of the snapshots must not cost the others their place.
            let others = known.iter().take(if known.len() > transitions.len() { usize::MAX } else { 0 });
            let own = transitions.iter().map(|(key, transition)| (key, transition));
            write_cache(cache, &Vec::from_iter(own.chain(others)))?;
        }
        Ok(Some(transitions.into_iter().map(|(_, transition)| transition).collect()))
    }

    fn transition(&self, from: Option<i64>, to: i64) -> Result<Option<Transition>> {
        let (mut removed, mut added) =
            (self.files_not_listed_in(from, Some(to))?, self.files_not_listed_in(Some(to), from)?);
        let uris = |files: &[Stored]| HashSet::<String>::from_iter(files.iter().map(|file| file.uri().to_owned()));
        let in_both = &uris(&removed) & &uris(&added);
        removed.retain(|file| !in_both.contains(file.uri()));
        added.retain(|file| !in_both.contains(file.uri()));
        let Some(mut ids) = self.row_ids_of_each(&[&removed[..], &added[..]].concat())? else { return Ok(None) };
        let added_ids = ids.split_off(removed.len());
        let (before, after) = (union(&ids), union(&added_ids));
        if after.len() != added.iter().map(Stored::rows).sum::<u64>() {
            return Ok(None);
        }
        let mut came = Vec::new();
        for (stored, ids) in added.iter().zip(added_ids) {
            let ids = ids.without(&before);
            if !ids.is_empty() {
                let (file, schema) = (self.file_name(stored), stored.form.schema.schema_id());
                came.push(Arrival { ids, file, schema, rows: stored.rows(), bytes: stored.file.file_size_in_bytes() });
            }
        }
        Ok(Some(Transition { came, gone: before.without(&after) }))
    }

    /// The files of a snapshot, but for those in the manifests that it shares with another.
    fn files_not_listed_in(&self, snapshot: Option<i64>, other: Option<i64>) -> Result<Vec<Stored>> {
        let shared =
            HashSet::<String>::from_iter(self.manifests(other)?.into_iter().map(|listed| listed.manifest_path));
        let mut files = Vec::new();
        for listed in self.manifests(snapshot)?.iter().filter(|listed| !shared.contains(&listed.manifest_path)) {
            files.extend(self.entries(listed)?);
        }
        Ok(files)
    }

    fn row_ids_of_each(&self, files: &[Stored]) -> Result<Option<Vec<RowIds>>> {
        let read = |some: &[Stored]| some.iter().map(|file| self.row_ids(file)).collect::<Result<Vec<_>>>();
        let share = files.len().div_ceil(*crate::CORES).max(1);
        std::thread::scope(|scope| {
            let readers = Vec::from_iter(files.chunks(share).map(|some| scope.spawn(|| read(some))));
            let mut all = Vec::new();
            for reader in readers {
                all.extend(reader.join().map_err(|_| Error::fault("cannot read a data file"))??);
            }
            Ok(all.into_iter().collect())
        })
    }
}

fn union(sets: &[RowIds]) -> RowIds {
    let mut all = RowIds::default();
    sets.iter().for_each(|ids| all.extend(ids));
    all
}

fn read_cache(path: &Path) -> Option<BTreeMap<String, Transition>> {
    let bytes = std::fs::read(path).ok()?;
    let (json, digest) = bytes.split_last_chunk()?;
    if Digest::of_parts(&[FORMAT, json]).bytes() != digest {
        return None;
    }
    Some(serde_json::from_slice::<Vec<(String, Transition)>>(json).ok()?.into_iter().collect())
}

/// It need not outlast a power cut, since its digest shows whether it is whole.
fn write_cache(path: &Path, transitions: &[(&String, &Transition)]) -> Result<()> {
    let json = serde_json::to_vec(transitions).or_fault("cannot encode a set of rows")?;
    durable::create_private_folder(durable::parent(path))?;
    let mut draft = durable::draft(durable::parent(path))?;
    draft.write_all(&json)?;
    draft.write_all(Digest::of_parts(&[FORMAT, &json]).bytes())?;
    draft.persist(path).map_err(|failed| failed.error)?;
    Ok(())
}
