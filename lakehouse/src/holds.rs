//! Holds, which are tags that keep a snapshot from expiring, and the expiry of snapshots that
//! nothing keeps.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use iceberg::TableUpdate;
use iceberg::spec::{MAIN_BRANCH, SnapshotReference, SnapshotRetention};
use icelock_base::{Error, Result, text};
use icelock_ledger::Hold;

use crate::{Table, TableChange};

/// The start of the name of each hold that a release places.
pub const RELEASE_PREFIX: &str = "release_";

const MAX_HOLD_NAME_LENGTH: usize = 100;

impl Table {
    /// Returns each of the table's tags as a hold, by name.
    pub fn holds(&self) -> BTreeMap<String, Hold> {
        let mut holds = BTreeMap::new();
        for (name, reference) in self.refs.iter() {
            let SnapshotRetention::Tag { max_ref_age_ms } = reference.retention else {
                continue;
            };
            let Some(snapshot) = self.metadata.snapshot_by_id(reference.snapshot_id) else {
                continue;
            };
            let until_ms =
                max_ref_age_ms.and_then(|age_ms| snapshot.timestamp_ms().checked_add(age_ms));
            let until = until_ms.and_then(DateTime::from_timestamp_millis);
            holds.insert(
                name.clone(),
                Hold {
                    snapshot: reference.snapshot_id,
                    until,
                },
            );
        }
        holds
    }

    /// Returns the change that places a hold on a snapshot. Without `until`, the hold has no end.
    pub fn place_hold(
        &self,
        name: &str,
        snapshot: i64,
        until: Option<DateTime<Utc>>,
    ) -> Result<TableChange> {
        // Iceberg counts a tag's age from its snapshot's time, and not from the time at which the
        // tag was made.
        let snapshot_time_ms = self.snapshot(snapshot)?.timestamp_ms();
        let max_ref_age_ms =
            until.map(|until| (until.timestamp_millis() - snapshot_time_ms).max(1));

        let reference = SnapshotReference::new(snapshot, SnapshotRetention::Tag { max_ref_age_ms });
        Ok(TableChange::from_updates(vec![
            TableUpdate::SetSnapshotRef {
                ref_name: name.to_owned(),
                reference,
            },
        ]))
    }

    /// Returns a version of the table that has these holds, as far as it has their snapshots, and
    /// no other tag.
    pub fn with_holds(&self, wanted: &BTreeMap<String, Hold>) -> Result<Self> {
        let present = self.holds();
        let unwanted: Vec<String> = present
            .keys()
            .filter(|name| !wanted.contains_key(*name))
            .cloned()
            .collect();

        let mut change = self.lift_holds(&unwanted);
        for (name, hold) in wanted {
            if present.get(name) != Some(hold) && self.has_snapshot(hold.snapshot) {
                change = change.and(self.place_hold(name, hold.snapshot, hold.until)?);
            }
        }

        if change.updates.is_empty() {
            return Ok(self.clone());
        }
        Ok(Self {
            pointer: self.pointer.clone(),
            ..self.apply(change.updates)?
        })
    }

    /// Returns the change that removes these holds.
    pub fn lift_holds(&self, names: &[String]) -> TableChange {
        let removals = names.iter().map(|name| TableUpdate::RemoveSnapshotRef {
            ref_name: name.clone(),
        });
        TableChange::from_updates(removals.collect())
    }

    /// Returns the snapshots that main, a branch or a tag points at. The references that are
    /// `ended` do not count.
    pub fn referenced_snapshots(&self, ended: &[String]) -> BTreeSet<i64> {
        let remaining = self.refs.iter().filter(|(name, _)| !ended.contains(name));
        remaining
            .map(|(_, reference)| reference.snapshot_id)
            .chain(self.main())
            .collect()
    }

    /// Returns the change that removes these snapshots, with any branch or tag that still points at
    /// one of them.
    pub fn expire(&self, snapshots: &BTreeSet<i64>) -> TableChange {
        let snapshot_ids = snapshots.iter().copied().collect();
        TableChange::from_updates(vec![TableUpdate::RemoveSnapshots { snapshot_ids }])
    }

    /// Returns each snapshot that main has moved away from since the last expiry, with the time at
    /// which it did. The newest comes last.
    pub fn superseded_snapshots(&self) -> Vec<(i64, DateTime<Utc>)> {
        let log = self.metadata.history();
        let mut superseded = Vec::new();
        for (entry, next) in log.iter().zip(log.iter().skip(1)) {
            let time = DateTime::from_timestamp_millis(next.timestamp_ms).unwrap_or_default();
            superseded.push((entry.snapshot_id, time));
        }
        superseded
    }
}

/// Fails unless a person may give a hold this name.
pub fn require_hold_name(name: &str) -> Result<()> {
    let is_plain = name.len() <= MAX_HOLD_NAME_LENGTH
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    let is_reserved =
        name == MAIN_BRANCH || name.starts_with("staging_") || name.starts_with(RELEASE_PREFIX);
    // `--as-of` takes a hold or a snapshot's id, so no name may look like a number.
    let is_number = name.parse::<i64>().is_ok();
    if is_plain && !is_reserved && !is_number {
        return Ok(());
    }

    Err(Error::invalid(format!(
        "{:?} cannot be the name of a hold",
        text::clipped(name)
    ))
    .hint(
        "use letters, digits and `_ - .`; not a bare number, `main`, or one that begins with \
         staging_ or release_",
    ))
}
