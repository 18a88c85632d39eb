//! Tags that keep a snapshot, and letting go of the snapshots that nothing keeps.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use iceberg::TableUpdate;
use iceberg::spec::{MAIN_BRANCH, SnapshotReference, SnapshotRetention};
use icelock_base::{Error, Result};
use icelock_ledger::Hold;

use crate::{Table, TableChange};

/// Of the holds that releases place.
pub const RELEASE_PREFIX: &str = "release_";

impl Table {
    pub fn holds(&self) -> BTreeMap<String, Hold> {
        let hold = |(name, reference): (&String, &SnapshotReference)| {
            let SnapshotRetention::Tag { max_ref_age_ms } = reference.retention else { return None };
            let made = self.metadata.snapshot_by_id(reference.snapshot_id)?.timestamp_ms();
            let until = max_ref_age_ms.and_then(|age| DateTime::from_timestamp_millis(made.checked_add(age)?));
            Some((name.clone(), Hold { snapshot: reference.snapshot_id, until }))
        };
        self.refs.iter().filter_map(hold).collect()
    }

    /// Iceberg counts a tag's age from its snapshot's time, not from the day on which it was made.
    pub fn place_hold(&self, name: &str, snapshot: i64, until: Option<DateTime<Utc>>) -> Result<TableChange> {
        let made = self.snapshot(snapshot)?.timestamp_ms();
        let retention =
            SnapshotRetention::Tag { max_ref_age_ms: until.map(|until| (until.timestamp_millis() - made).max(1)) };
        let reference = SnapshotReference::new(snapshot, retention);
        Ok(TableChange::updating(vec![TableUpdate::SetSnapshotRef { ref_name: name.to_owned(), reference }]))
    }

    /// A version that has these holds and no other tag, as far as it has their snapshots.
    pub fn with_holds(&self, wanted: &BTreeMap<String, Hold>) -> Result<Self> {
        let present = self.holds();
        let foreign = Vec::from_iter(present.keys().filter(|name| !wanted.contains_key(*name)).cloned());
        let mut step = self.lift_holds(&foreign);
        for (name, hold) in wanted {
            if present.get(name) != Some(hold) && self.has_snapshot(hold.snapshot) {
                step = step.and(self.place_hold(name, hold.snapshot, hold.until)?);
            }
        }
        if step.updates.is_empty() {
            return Ok(self.clone());
        }
        Ok(Self { pointer: self.pointer.clone(), ..self.apply(step.updates)? })
    }

    pub fn lift_holds(&self, names: &[String]) -> TableChange {
        TableChange::updating(
            names.iter().map(|name| TableUpdate::RemoveSnapshotRef { ref_name: name.clone() }).collect(),
        )
    }

    /// Those at which main, a branch or a tag stands, the `ended` ones apart.
    pub fn referenced(&self, ended: &[String]) -> BTreeSet<i64> {
        let standing = self.refs.iter().filter(|(name, _)| !ended.contains(name));
        standing.map(|(_, reference)| reference.snapshot_id).chain(self.main()).collect()
    }

    /// Any branch or tag that still stands at one of them goes too.
    pub fn expire(&self, snapshots: &BTreeSet<i64>) -> TableChange {
        TableChange::updating(vec![TableUpdate::RemoveSnapshots { snapshot_ids: snapshots.iter().copied().collect() }])
    }

    /// When main left each snapshot that it has left since the last expiry, newest last.
    pub fn departures(&self) -> Vec<(i64, DateTime<Utc>)> {
        let log = self.metadata.history();
        let left = log.iter().zip(log.iter().skip(1));
        left.map(|(old, next)| {
            (old.snapshot_id, DateTime::from_timestamp_millis(next.timestamp_ms).unwrap_or_default())
        })
        .collect()
    }
}

/// For a hold that a person names.
pub fn require_hold_name(name: &str) -> Result<()> {
    let is_plain = name.len() <= 100 && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    // `--as-of` takes a hold or a snapshot's id, so no name may look like a number.
    let is_ours = name == MAIN_BRANCH || name.starts_with("staging_") || name.starts_with(RELEASE_PREFIX);
    if is_plain && !is_ours && name.starts_with(|c: char| c.is_ascii_alphanumeric()) && name.parse::<i64>().is_err() {
        return Ok(());
    }
    Err(Error::invalid(format!("{:?} cannot be the name of a hold", icelock_base::text::clipped(name))).hint(
        "use letters, digits and `_ - .`; not a bare number, `main`, or one that begins with staging_ or release_",
    ))
}
