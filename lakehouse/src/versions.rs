//! Versions of a table's metadata other than the catalog's, and tables that are cut down from one.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use iceberg::TableUpdate;
use iceberg::spec::{MAIN_BRANCH, Snapshot};
use icelock_base::{Context, Result};
use icelock_ledger::metadata_in_note;
use icelock_site::TableName;
use icelock_store::Store;
use serde_json::{Value, json};

use crate::commit::{version_name, version_of};
use crate::table::{local_path, location_of};
use crate::transaction::note_name;
use crate::{Lakehouse, Table};

/// For each snapshot that cannot be read whole, the files that it lacks.
pub type Lacking = BTreeMap<i64, BTreeSet<String>>;

impl Lakehouse {
    /// Every version of a table's metadata that can still be read, newest first: from its own folder, and then from
    /// `copies` of that folder. `token` is of its last commit, whose note has one too. Nothing vouches for any of them.
    pub fn versions(
        &self,
        name: &TableName,
        current: Option<&Table>,
        token: Option<&str>,
        copies: &[Store],
    ) -> Result<impl Iterator<Item = Table>> {
        let own = current.filter(|_| self.is_rest()).map_or(self.files_of(name), |table| table.files.clone());
        let location = location_of(&own)?;
        let mut places = Vec::new();
        for store in [&own].into_iter().chain(copies) {
            // A copy may be on a disk that is not mounted.
            let listed = store.under("metadata").list().unwrap_or_default();
            let mut files = Vec::from_iter(listed.into_keys().filter(|file| file.ends_with(".metadata.json")));
            files.sort_by_key(|file| std::cmp::Reverse(version_of(file)));
            let files = files.into_iter().map(|file| format!("metadata/{file}")).chain(token.map(note_name));
            places.extend(files.map(|file| (store.clone(), file)));
        }
        let name = name.clone();
        Ok(places.into_iter().filter_map(move |(store, file)| {
            let mut json = store.find(&file).ok()??;
            if file.ends_with(".stats") {
                json = metadata_in_note(&json)?.get().into();
            }
            let pointer = Some(format!("{location}/{file}"));
            let table = Table::parse(&name, &json, pointer, |_| Ok(own.clone()), &self.runtime).ok()?;
            (local_path(table.location()) == local_path(&location)).then_some(table)
        }))
    }
}

impl Table {
    /// The same metadata, with its files read from a copy of its folder.
    pub fn reading_from(&self, files: Store) -> Self {
        Self { files, ..self.clone() }
    }

    /// Its branches other than main.
    pub fn branches(&self) -> BTreeMap<String, i64> {
        let branches = self.refs.iter().filter(|(name, reference)| reference.is_branch() && *name != MAIN_BRANCH);
        branches.map(|(name, reference)| (name.clone(), reference.snapshot_id)).collect()
    }

    /// Without these snapshots, and without whatever refers to them.
    pub fn without(&self, snapshots: &BTreeSet<i64>) -> Result<Self> {
        if snapshots.is_empty() {
            return Ok(self.clone());
        }
        let kept = self.metadata.snapshots().filter(|snapshot| !snapshots.contains(&snapshot.snapshot_id()));
        self.with_snapshots(kept.map(AsRef::as_ref))
    }

    /// With these snapshots in place of its own. References, and entries of the log, stay if their snapshot does.
    pub(crate) fn with_snapshots<'s>(&self, snapshots: impl IntoIterator<Item = &'s Snapshot>) -> Result<Self> {
        let snapshots = Vec::from_iter(snapshots);
        let ids = BTreeSet::from_iter(snapshots.iter().map(|snapshot| snapshot.snapshot_id()));
        let mut refs = BTreeMap::clone(&self.refs);
        refs.retain(|_, reference| ids.contains(&reference.snapshot_id));
        // A log with a gap would answer for the time in between with the wrong snapshot.
        let log = self.metadata.history().rsplit(|entry| !ids.contains(&entry.snapshot_id)).next().unwrap_or_default();
        let sequences = snapshots.iter().map(|snapshot| snapshot.sequence_number());
        let table = self.edited([
            ("last-sequence-number", json!(sequences.fold(self.metadata.last_sequence_number(), i64::max))),
            ("snapshots", snapshots.into_iter().map(snapshot_json).collect::<Result<_>>()?),
            ("current-snapshot-id", json!(self.main().filter(|main| ids.contains(main)))),
            ("snapshot-log", json!(log)),
            ("refs", json!(refs)),
        ])?;
        Ok(Self { pointer: self.pointer.clone(), ..table })
    }

    pub(crate) fn edited<const N: usize>(&self, fields: [(&str, Value); N]) -> Result<Self> {
        let mut metadata = serde_json::to_value(&*self.metadata).or_fault("cannot encode a table's metadata")?;
        fields.into_iter().for_each(|(name, value)| metadata[name] = value);
        self.version(metadata.to_string().as_bytes(), None)
    }

    /// Writes its metadata as a new file under `files`, and returns the address that this has at its own location.
    pub(crate) fn write_metadata_to(&self, files: &Store) -> Result<String> {
        let name = version_name(self.pointer.as_deref().and_then(version_of).unwrap_or(0));
        files.write(&name, &serde_json::to_vec(&*self.metadata).or_fault("cannot encode a table's metadata")?)?;
        Ok(self.uri(&name))
    }

    /// Goes through the files of these snapshots. `find` is asked once for each, before it is read, and says where a
    /// sound copy of it is, if there is one.
    pub fn walk(
        &self,
        snapshots: impl IntoIterator<Item = i64>,
        mut find: impl FnMut(&str) -> Result<Option<Store>>,
    ) -> Result<Lacking> {
        let mut found = HashMap::<String, Option<Store>>::new();
        let mut locate = |name: &str| -> Result<Option<Store>> {
            if !found.contains_key(name) {
                found.insert(name.to_owned(), find(name)?);
            }
            Ok(found[name].clone())
        };
        let mut lacking = Lacking::new();
        let mut of_manifests = HashMap::<String, BTreeSet<String>>::new();
        for id in snapshots {
            let list = self.name_of(self.snapshot(id)?.manifest_list());
            let Some(store) = locate(&list)? else {
                lacking.insert(id, [list].into());
                continue;
            };
            for listed in self.reading_from(store).manifests(Some(id))? {
                let manifest = self.name_of(&listed.manifest_path);
                if !of_manifests.contains_key(&manifest) {
                    let mut lost = BTreeSet::new();
                    if let Some(store) = locate(&manifest)? {
                        for file in self.reading_from(store).entries(&listed)? {
                            let name = self.file_name(&file);
                            if locate(&name)?.is_none() {
                                lost.insert(name);
                            }
                        }
                    } else {
                        lost.insert(manifest.clone());
                    }
                    of_manifests.insert(manifest.clone(), lost);
                }
                if !of_manifests[&manifest].is_empty() {
                    lacking.entry(id).or_default().extend(of_manifests[&manifest].iter().cloned());
                }
            }
        }
        Ok(lacking)
    }
}

/// The crate encodes a snapshot only as part of something else.
pub(crate) fn snapshot_json(snapshot: &Snapshot) -> Result<Value> {
    let update = serde_json::to_value(TableUpdate::AddSnapshot { snapshot: snapshot.clone() });
    Ok(update.or_fault("cannot encode a snapshot")?["snapshot"].take())
}
