//! Whether the site is ready to work, and its metrics in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use icelock_base::{Check, Error, Result, clock};
use icelock_ledger::{Entry, Event, EventKind, Kind, Session};
use icelock_review::status::feed_statuses;
use icelock_review::tables::list_tables;
use icelock_review::{Gate, Viewer};

use crate::forward::{Follower, backlog};

/// The time for which the tables' metrics are reused before they are read again.
const TABLE_CACHE_TIME: Duration = Duration::from_secs(60);
/// The number of entries that are read from the ledger at a time.
const PAGE_SIZE: u64 = 5000;

/// The name of each metric, without the prefix `icelock_`, and its meaning.
const METRICS: [(&str, &str); 19] = [
    ("requests", "Requests that are now in a state"),
    (
        "staged_deliveries_total",
        "Deliveries that passed every check",
    ),
    ("staged_bytes_total", "The size of their files"),
    (
        "queue_age_seconds",
        "How long the oldest pending request has waited",
    ),
    (
        "blocked_requests",
        "Requests that say why they cannot go on",
    ),
    (
        "refusals_total",
        "Quarantines, once for each check that failed",
    ),
    (
        "missing_sequences",
        "Sequence numbers of which no delivery has passed or is arriving",
    ),
    (
        "feed_late",
        "Whether a feed is past its contract's frequency",
    ),
    ("denials_total", "What was not allowed"),
    ("table_rows", "Rows on main"),
    ("table_bytes", "The size of main's data files"),
    ("table_files", "Main's data files"),
    (
        "table_small_files",
        "Small files that share their partition with another",
    ),
    ("table_snapshots", "Snapshots that have not expired"),
    ("table_metadata_bytes", "The size of all that is not data"),
    ("ledger_entries", "Entries on the ledger"),
    ("forwarding_backlog", "Entries that have not been passed on"),
    (
        "last_pass_timestamp_seconds",
        "When this worker last finished looking at the inbox",
    ),
    ("pass_faults", "How many faults that pass met"),
];

/// Reads a site's metrics, and holds what one process keeps between two readings.
#[derive(Default)]
pub struct Meter {
    cache: Mutex<Cache>,
    /// The metrics of this worker's last pass over the inbox.
    last_pass: Mutex<Samples>,
}

/// The metrics that would be too slow to work out from the start for each reading.
#[derive(Default)]
struct Cache {
    /// The position from which each kind of event has not been counted yet.
    positions: BTreeMap<EventKind, u64>,
    counters: Samples,
    /// The tables' metrics, and the time at which they were read.
    tables: Option<(Instant, Samples)>,
}

/// Values by the name of their metric, and by their labels as those are written.
#[derive(Default, Clone)]
struct Samples(BTreeMap<(&'static str, String), u64>);

/// Fails unless the configuration, the ledger, the vault, the catalog and the inbox can all be
/// used.
pub fn require_ready(gate: &Gate) -> Result<()> {
    gate.require_people()?;
    gate.ledger().read()?.signed_head()?;
    gate.vault().require_readable()?;
    gate.lakehouse().ping()?;

    if !gate.site().inbox.path.is_dir() {
        return Err(Error::fault("the inbox is not there").hint("mount it"));
    }
    Ok(())
}

impl Meter {
    /// Notes that a pass over the inbox has just ended, and how many faults it met.
    pub fn note_pass(&self, faults: usize) {
        let mut samples = Samples::default();
        samples.add(
            "last_pass_timestamp_seconds",
            [],
            clock::now().timestamp().unsigned_abs(),
        );
        samples.add("pass_faults", [], faults as u64);
        *self
            .last_pass
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = samples;
    }

    /// Returns all metrics, as the page that Prometheus reads.
    pub fn read(&self, gate: &Gate) -> Result<String> {
        let mut cache = self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        cache.count_new_entries(&mut gate.ledger().read()?)?;
        cache.refresh_tables(gate);

        let mut samples = cache.counters.clone();
        if let Some((_, table_samples)) = &cache.tables {
            samples.include(table_samples);
        }
        samples.include(
            &self
                .last_pass
                .lock()
                .unwrap_or_else(PoisonError::into_inner),
        );
        add_feed_metrics(gate, &mut samples)?;
        add_ledger_metrics(gate, &mut samples)?;
        Ok(samples.to_page())
    }
}

impl Cache {
    /// Adds the entries that were recorded since the last reading to the counters.
    fn count_new_entries(&mut self, session: &mut Session<'_>) -> Result<()> {
        for event in [EventKind::Staged, EventKind::Quarantined, EventKind::Denied] {
            let position = self.positions.entry(event).or_default();
            loop {
                let page = session.events_from(event, *position, PAGE_SIZE)?;
                let Some(last) = page.last() else { break };
                *position = last.position + 1;

                for recorded in &page {
                    count_entry(&recorded.entry, &mut self.counters);
                }
            }
        }
        Ok(())
    }

    /// Reads the tables' metrics again, unless they are recent.
    fn refresh_tables(&mut self, gate: &Gate) {
        let is_stale = self
            .tables
            .as_ref()
            .is_none_or(|(read_at, _)| read_at.elapsed() > TABLE_CACHE_TIME);
        if is_stale {
            // An error is ignored, because a warehouse that is down must not hide the metrics that
            // say so.
            self.tables = read_table_metrics(gate)
                .ok()
                .map(|samples| (Instant::now(), samples));
        }
    }
}

impl Samples {
    /// Adds `value` to the sample with these labels, which begins at 0.
    fn add<const N: usize>(&mut self, metric: &'static str, labels: [(&str, &str); N], value: u64) {
        *self.0.entry((metric, format_labels(&labels))).or_default() += value;
    }

    fn include(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    fn to_page(&self) -> String {
        let mut page = String::new();
        for (name, meaning) in METRICS {
            let kind = if name.ends_with("_total") {
                "counter"
            } else {
                "gauge"
            };
            let _ = writeln!(
                page,
                "# HELP icelock_{name} {meaning}.\n# TYPE icelock_{name} {kind}"
            );

            for ((metric, labels), value) in &self.0 {
                if *metric == name {
                    let _ = writeln!(page, "icelock_{name}{labels} {value}");
                }
            }
        }
        page
    }
}

/// Writes labels as they follow a metric's name, like `{feed="flights"}`.
fn format_labels(labels: &[(&str, &str)]) -> String {
    if labels.is_empty() {
        return String::new();
    }

    let mut pairs = Vec::new();
    for (name, value) in labels {
        let escaped = value
            .replace('\\', "\\\\")
            .replace('"', "\\\"")
            .replace('\n', "\\n");
        pairs.push(format!("{name}=\"{escaped}\""));
    }
    format!("{{{}}}", pairs.join(","))
}

fn count_entry(entry: &Entry, counters: &mut Samples) {
    let feed = ("feed", entry.feed.as_deref().unwrap_or_default());
    match &entry.event {
        // The entry of a delivery that is staged again comes with a commit, and is not counted a
        // second time.
        Event::Staged { files, .. } if entry.commit.is_none() => {
            counters.add("staged_deliveries_total", [feed], 1);
            counters.add(
                "staged_bytes_total",
                [feed],
                files.iter().map(|file| file.bytes).sum(),
            );
        }
        Event::Quarantined { failed, .. } => {
            for check in failed {
                counters.add("refusals_total", [feed, ("check", check.as_str())], 1);
            }
        }
        Event::Denied { action, .. } => counters.add("denials_total", [("action", action)], 1),
        _ => {}
    }
}

fn add_feed_metrics(gate: &Gate, samples: &mut Samples) -> Result<()> {
    let feeds = feed_statuses(gate, Viewer::Administrator)?;
    for feed in &feeds {
        let labels = [("feed", feed.feed.as_str())];
        samples.add(
            "missing_sequences",
            labels,
            feed.missing
                .iter()
                .map(|[first, last]| last - first + 1)
                .sum(),
        );
        samples.add("feed_late", labels, feed.late.into());

        // Each counter is shown from 0, because one that first appears at 1 shows no increase.
        samples.add("staged_deliveries_total", labels, 0);
        samples.add("staged_bytes_total", labels, 0);
    }

    // The empty name stands for the deliveries that belong to no feed.
    for name in feeds.iter().map(|feed| feed.feed.as_str()).chain([""]) {
        for check in Check::ALL {
            samples.add(
                "refusals_total",
                [("feed", name), ("check", check.as_str())],
                0,
            );
        }
    }
    Ok(())
}

/// Adds the metrics of the requests, of forwarding, and of the ledger's size.
fn add_ledger_metrics(gate: &Gate, samples: &mut Samples) -> Result<()> {
    let mut session = gate.ledger().read()?;
    let counts = session.counts()?;
    let oldest_pending = BTreeMap::from_iter(session.oldest_pending()?);

    for count in &counts {
        samples.add(
            "requests",
            [
                ("kind", &count.kind),
                ("channel", &count.channel),
                ("state", &count.state),
            ],
            count.requests.unsigned_abs(),
        );
    }
    for state in ["checking", "approved"] {
        let blocked = counts
            .iter()
            .filter(|count| count.state == state)
            .map(|count| count.blocked.unsigned_abs());
        samples.add("blocked_requests", [("state", state)], blocked.sum());
    }

    for kind in Kind::ALL.iter().map(|kind| kind.as_str()) {
        let age = match oldest_pending.get(kind) {
            Some(since) => (clock::now() - *since).num_seconds().max(0).unsigned_abs(),
            None => 0,
        };
        samples.add("queue_age_seconds", [("kind", kind)], age);
    }

    for follower in Follower::ALL {
        if let Some(entries) = backlog(gate, &mut session, *follower)? {
            samples.add("forwarding_backlog", [("to", follower.as_str())], entries);
        }
    }
    samples.add("ledger_entries", [], session.size()?);
    Ok(())
}

fn read_table_metrics(gate: &Gate) -> Result<Samples> {
    let mut samples = Samples::default();
    for view in list_tables(gate, Viewer::Administrator)? {
        let name = view.table.to_string();
        let labels = [("table", name.as_str())];
        samples.add("table_rows", labels, view.rows.unwrap_or(0));
        samples.add("table_bytes", labels, view.bytes.unwrap_or(0));
        samples.add("table_files", labels, view.files.unwrap_or(0));
        samples.add("table_small_files", labels, view.small_files as u64);
        samples.add("table_snapshots", labels, view.snapshots as u64);
        samples.add("table_metadata_bytes", labels, view.metadata_bytes);
    }
    Ok(samples)
}
