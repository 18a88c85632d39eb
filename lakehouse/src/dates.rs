//! The times in a table's metadata. Iceberg refuses metadata whose times run backwards, so they never do.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use iceberg::TableUpdate;
use iceberg::spec::{Operation, Snapshot, Summary};
use icelock_site::Clock;
use icelock_trust::clock::{self, SKEW};
use icelock_trust::{Context, Result};
use serde_json::Value;

use crate::snapshot::{AS_OF, ROWS_AS_OF};
use crate::{Lakehouse, Table};

impl Lakehouse {
    /// Refuses a commit by a clock that would do lasting harm.
    pub(crate) fn require_sound_clock(&self) -> Result<()> {
        let time = Clock::of(&self.layout).read()?;
        if self.is_rest() {
            // Such a catalog keeps the times itself, so one in the future could not be taken back.
            time.require_no_jump().map_err(|jump| jump.at("commits to a REST catalog wait"))?;
        }
        time.require_not_behind()
    }
}

impl Table {
    /// For its next change. Another machine's clock may be ahead of ours.
    pub(crate) fn next_time_ms(&self) -> i64 {
        let logged = self.metadata.history().last().map_or(0, |last| last.timestamp_ms);
        clock::now().timestamp_millis().max(self.metadata.last_updated_ms()).max(logged)
    }

    /// Updates that change nothing but its time.
    pub(crate) fn time_stamp(&self) -> Vec<TableUpdate> {
        const UNUSED_ID: i64 = i64::MAX;
        let snapshot = Snapshot::builder()
            .with_snapshot_id(UNUSED_ID)
            .with_sequence_number(self.metadata.last_sequence_number())
            .with_timestamp_ms(self.next_time_ms())
            .with_manifest_list("")
            .with_summary(Summary { operation: Operation::Append, additional_properties: Default::default() })
            .build();
        vec![TableUpdate::AddSnapshot { snapshot }, TableUpdate::RemoveSnapshots { snapshot_ids: vec![UNUSED_ID] }]
    }

    pub(crate) fn is_dated_in_the_future(&self) -> bool {
        self.metadata.last_updated_ms() > (clock::now() + SKEW).timestamp_millis()
    }

    /// The same with each time in the future brought back to now. `ends` are those that its holds were given.
    pub(crate) fn redated(&self, ends: &BTreeMap<String, DateTime<Utc>>) -> Result<Self> {
        let now = clock::now().timestamp_millis();
        let mut metadata = serde_json::to_value(&*self.metadata).or_fault("cannot encode a table's metadata")?;
        let bring_back = |time: &mut Value| *time = time.as_i64().unwrap_or(now).min(now).into();
        bring_back(&mut metadata["last-updated-ms"]);
        for list in ["snapshots", "snapshot-log", "metadata-log"] {
            for item in metadata.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
                bring_back(&mut item["timestamp-ms"]);
                for key in [AS_OF, ROWS_AS_OF] {
                    let Some(time) = item.get_mut("summary").and_then(|summary| summary.get_mut(key)) else { continue };
                    let stated = time.as_str().and_then(|time| time.parse().ok());
                    *time = stated.unwrap_or(now).min(now).to_string().into();
                }
            }
        }
        let table = self.version(metadata.to_string().as_bytes(), self.pointer.clone())?;
        // A tag's age counts from its snapshot's time, so the holds are placed again. One that a purge or a repair moved
        // to a snapshot dated after its end could not keep that end until now.
        let mut holds = Vec::new();
        for (name, hold) in self.holds() {
            let until = hold.until.map(|until| ends.get(&name).map_or(until, |end| until.min(*end)));
            holds.extend(table.place_hold(&name, hold.snapshot, until)?.updates);
        }
        table.apply(holds)
    }
}
