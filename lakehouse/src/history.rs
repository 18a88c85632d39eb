//! A table's whole history, apart from where it lies.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use iceberg::spec::{MAIN_BRANCH, SnapshotLog, SnapshotReference, SnapshotRetention, Summary};
use icelock_base::{Result, clock};
use serde::{Deserialize, Serialize};

use crate::snapshot::{AS_OF, is_staged};
use crate::{Stored, Table, require_hold_name};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct History {
    pub(crate) snapshots: Vec<Past>,
    pub(crate) manifests: Vec<Group>,
    /// When each became main.
    pub(crate) log: Vec<SnapshotLog>,
    pub(crate) refs: BTreeMap<String, SnapshotReference>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Past {
    pub(crate) id: i64,
    pub(crate) parent: Option<i64>,
    pub(crate) sequence: i64,
    pub(crate) time_ms: i64,
    pub(crate) schema: Option<i32>,
    pub(crate) summary: Summary,
    /// Places in `manifests`.
    pub(crate) manifests: Vec<usize>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Group {
    /// The snapshot that wrote it, and that one's sequence number.
    pub(crate) since: (i64, i64),
    /// Each a place among the files, and the same for the snapshot that added it.
    pub(crate) files: Vec<(usize, (i64, i64))>,
}

impl Table {
    /// Also gives the data files, and the names of the metadata files that it was read from.
    /// What leaves the site has no staged snapshot, and of the tags only the holds that people placed.
    pub fn outline(&self, is_to_leave: bool) -> Result<(History, Vec<Stored>, BTreeSet<String>)> {
        let mut refs = BTreeMap::clone(&self.refs);
        refs.retain(|name, reference| {
            !is_to_leave || name == MAIN_BRANCH || (!reference.is_branch() && require_hold_name(name).is_ok())
        });
        let mut history =
            History { snapshots: Vec::new(), manifests: Vec::new(), log: self.metadata.history().to_vec(), refs };
        let (mut files, mut read, mut places) = (Vec::new(), BTreeSet::new(), HashMap::<String, usize>::new());
        let mut snapshots =
            Vec::from_iter(self.metadata.snapshots().filter(|snapshot| !(is_to_leave && is_staged(snapshot))));
        snapshots.sort_by_key(|snapshot| snapshot.sequence_number());
        for snapshot in snapshots {
            read.insert(self.name_of(snapshot.manifest_list()));
            let mut manifests = Vec::new();
            for listed in self.manifests(Some(snapshot.snapshot_id()))? {
                if read.insert(self.name_of(&listed.manifest_path)) {
                    let mut group =
                        Group { since: (listed.added_snapshot_id, listed.sequence_number), files: Vec::new() };
                    for file in self.entries(&listed)? {
                        let place = *places.entry(file.uri().to_owned()).or_insert(files.len());
                        group.files.push((place, file.since.unwrap_or(group.since)));
                        files.extend((place == files.len()).then_some(file));
                    }
                    places.insert(listed.manifest_path.clone(), history.manifests.len());
                    history.manifests.push(group);
                }
                manifests.push(places[&listed.manifest_path]);
            }
            history.snapshots.push(Past {
                id: snapshot.snapshot_id(),
                parent: snapshot.parent_snapshot_id(),
                sequence: snapshot.sequence_number(),
                time_ms: snapshot.timestamp_ms(),
                schema: snapshot.schema_id().filter(|_| !is_to_leave),
                summary: snapshot.summary().clone(),
                manifests,
            });
        }
        if is_to_leave {
            history.snapshots.iter_mut().for_each(|past| {
                past.summary.additional_properties.retain(|name, _| name == "total-records" || name == AS_OF)
            });
        }
        Ok((history, files, read))
    }
}

impl History {
    pub fn snapshots(&self) -> usize {
        self.snapshots.len()
    }

    /// The places of the files that main reads.
    pub fn files_of_main(&self) -> Vec<usize> {
        let main = self.refs.get(MAIN_BRANCH).map(|main| main.snapshot_id);
        let places = self.snapshots.iter().filter(|past| Some(past.id) == main).flat_map(|past| &past.manifests);
        let groups = places.filter_map(|place| self.manifests.get(*place));
        groups.flat_map(|group| &group.files).map(|(place, _)| *place).collect()
    }

    /// For one that came from outside, with so many rows in each of its files: why it is not a whole table's.
    pub fn flaw(&self, rows: &[u64]) -> Option<String> {
        let by_id = BTreeMap::from_iter(self.snapshots.iter().map(|past| (past.id, past)));
        let is_past = |time_ms: i64| (0..=(clock::now() + clock::SKEW).timestamp_millis()).contains(&time_ms);
        let is_in_range = |(id, sequence): (i64, i64)| id > 0 && (0..1 << 53).contains(&sequence);
        let mut unused = BTreeSet::from_iter(0..rows.len());
        for past in &self.snapshots {
            let groups = past
                .manifests
                .iter()
                .map(|place| self.manifests.get(*place))
                .collect::<Option<Vec<_>>>()
                .unwrap_or_default();
            let places = Vec::from_iter(groups.iter().flat_map(|group| &group.files).map(|(place, _)| *place));
            let total = places.iter().map(|place| rows.get(*place)).sum::<Option<u64>>().map(|total| total.to_string());
            let mut origins =
                groups.iter().flat_map(|group| group.files.iter().map(|(_, since)| *since).chain([group.since]));
            let problem = if groups.len() < past.manifests.len() || total.is_none() {
                "reads a file that did not come with it"
            } else if total.as_ref() != past.summary.additional_properties.get("total-records")
                || BTreeSet::from_iter(&places).len() < places.len()
            {
                "has another number of rows than its files"
            } else if !is_past(past.time_ms) {
                "was made after the time on this machine's clock"
            } else if !is_in_range((past.id, past.sequence))
                || past.parent.is_some_and(|parent| parent <= 0)
                || past
                    .parent
                    .and_then(|parent| by_id.get(&parent))
                    .is_some_and(|parent| parent.sequence >= past.sequence)
                || origins.any(|since| !is_in_range(since) || since.1 > past.sequence)
            {
                "is out of order"
            } else {
                places.iter().for_each(|place| _ = unused.remove(place));
                continue;
            };
            return Some(format!("snapshot {} {problem}", past.id));
        }
        let is_fit = |(name, reference): (&String, &SnapshotReference)| {
            let is_tag = matches!(reference.retention, SnapshotRetention::Tag { max_ref_age_ms: None | Some(1..) });
            by_id.contains_key(&reference.snapshot_id)
                && if is_tag { require_hold_name(name).is_ok() } else { name == MAIN_BRANCH }
        };
        let used = BTreeSet::from_iter(self.snapshots.iter().flat_map(|past| &past.manifests));
        let main = self.refs.get(MAIN_BRANCH).map(|main| main.snapshot_id);
        let problem = if by_id.len() < self.snapshots.len() || main.is_none() || !self.refs.iter().all(is_fit) {
            "its snapshots, its main and its holds do not fit together"
        } else if self.log.last().map(|last| last.snapshot_id) != main
            || !self.log.is_sorted_by_key(|entry| entry.timestamp_ms)
            || !self.log.iter().all(|entry| by_id.contains_key(&entry.snapshot_id) && is_past(entry.timestamp_ms))
        {
            "its snapshot log does not lead to main through its snapshots"
        } else if !unused.is_empty() || used.len() < self.manifests.len() {
            "it has a file that no snapshot reads"
        } else {
            return None;
        };
        Some(problem.to_owned())
    }
}
