//! Keeps the times in a table's metadata in order. Iceberg refuses metadata whose times run
//! backwards, so they never do.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use iceberg::TableUpdate;
use iceberg::spec::{Operation, Snapshot, Summary};
use icelock_base::clock::{self, SKEW};
use icelock_base::{Context, Result};
use icelock_site::Clock;
use serde_json::Value;

use crate::snapshot::{AS_OF, ROWS_AS_OF, with_row_range};
use crate::{Lakehouse, Table};

impl Lakehouse {
    /// Fails if a commit that is dated by this machine's clock would do lasting harm.
    pub(crate) fn require_sound_clock(&self) -> Result<()> {
        let time = Clock::of(&self.layout).read()?;
        if self.is_rest() {
            // Such a catalog keeps the times itself, so one in the future could not be taken back.
            time.require_no_jump()
                .map_err(|jump| jump.at("commits to a REST catalog wait"))?;
        }
        time.require_not_behind()
    }
}

impl Table {
    /// Returns the time for the table's next change. It is never before the last change, which a
    /// machine whose clock is ahead of ours may have made.
    pub(crate) fn next_time_ms(&self) -> i64 {
        let logged = self
            .metadata
            .history()
            .last()
            .map_or(0, |last| last.timestamp_ms);
        clock::now()
            .timestamp_millis()
            .max(self.metadata.last_updated_ms())
            .max(logged)
    }

    /// Returns updates that change nothing but the table's time, by adding a snapshot and removing
    /// it again.
    pub(crate) fn timestamp_updates(&self) -> Vec<TableUpdate> {
        const UNUSED_ID: i64 = i64::MAX;
        let snapshot = Snapshot::builder()
            .with_snapshot_id(UNUSED_ID)
            .with_sequence_number(self.metadata.last_sequence_number())
            .with_timestamp_ms(self.next_time_ms())
            .with_manifest_list("")
            .with_summary(Summary {
                operation: Operation::Append,
                additional_properties: Default::default(),
            })
            .build();
        let snapshot = with_row_range(snapshot, self.next_row_id().map(|first| (first, 0)));
        vec![
            TableUpdate::AddSnapshot { snapshot },
            TableUpdate::RemoveSnapshots {
                snapshot_ids: vec![UNUSED_ID],
            },
        ]
    }

    pub(crate) fn is_dated_in_the_future(&self) -> bool {
        self.metadata.last_updated_ms() > (clock::now() + SKEW).timestamp_millis()
    }

    /// Returns this table with each time in the future brought back to now. `hold_ends` has the end
    /// that each of its holds was given, by name.
    pub(crate) fn redated(&self, hold_ends: &BTreeMap<String, DateTime<Utc>>) -> Result<Self> {
        let now_ms = clock::now().timestamp_millis();
        let mut metadata =
            serde_json::to_value(&*self.metadata).or_fault("cannot encode a table's metadata")?;
        clamp_times(&mut metadata, now_ms);
        let table = self.parse_version(metadata.to_string().as_bytes(), self.pointer.clone())?;

        // A tag's age counts from its snapshot's time, so the holds are placed again. A hold that a
        // purge or a repair moved to a snapshot dated after the hold's end could not keep that end
        // until now.
        let mut updates = Vec::new();
        for (name, hold) in self.holds() {
            let until = match (hold.until, hold_ends.get(&name)) {
                (Some(until), Some(given_end)) => Some(until.min(*given_end)),
                (until, _) => until,
            };
            updates.extend(table.place_hold(&name, hold.snapshot, until)?.updates);
        }
        table.apply(updates)
    }
}

/// Brings each time in a table's metadata that is after `now_ms`, or unreadable, back to `now_ms`.
fn clamp_times(metadata: &mut Value, now_ms: i64) {
    clamp_time(&mut metadata["last-updated-ms"], now_ms);

    for list in ["snapshots", "snapshot-log", "metadata-log"] {
        let Some(items) = metadata.get_mut(list).and_then(Value::as_array_mut) else {
            continue;
        };
        for item in items {
            clamp_time(&mut item["timestamp-ms"], now_ms);
            if let Some(summary) = item.get_mut("summary") {
                clamp_summary_times(summary, now_ms);
            }
        }
    }
}

fn clamp_time(time: &mut Value, now_ms: i64) {
    let stated_ms = time.as_i64().unwrap_or(now_ms);
    *time = stated_ms.min(now_ms).into();
}

/// Clamps the times in a snapshot's summary, which holds its numbers as strings.
fn clamp_summary_times(summary: &mut Value, now_ms: i64) {
    for key in [AS_OF, ROWS_AS_OF] {
        let Some(time) = summary.get_mut(key) else {
            continue;
        };
        let stated_ms = time
            .as_str()
            .and_then(|text| text.parse::<i64>().ok())
            .unwrap_or(now_ms);
        *time = stated_ms.min(now_ms).to_string().into();
    }
}
