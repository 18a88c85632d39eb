//! Whether the site can work, and its figures in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use icelock_base::{Check, Error, Result, clock};
use icelock_ledger::{Event, EventKind, Kind, Session};
use icelock_review::status::status;
use icelock_review::tables::tables;
use icelock_review::{Gate, Viewer};

use crate::forward::{Follower, backlog};

const TABLES_EVERY: Duration = Duration::from_secs(60);
const PAGE: u64 = 5000;

/// Each metric's name after `icelock_`, and its meaning.
const METRICS: [(&str, &str); 19] = [
    ("requests", "Requests that are now in a state"),
    ("staged_deliveries_total", "Deliveries that passed every check"),
    ("staged_bytes_total", "The size of their files"),
    ("queue_age_seconds", "How long the oldest pending request has waited"),
    ("blocked_requests", "Requests that say why they cannot go on"),
    ("refusals_total", "Quarantines, once for each check that failed"),
    ("missing_sequences", "Sequence numbers of which no delivery has passed or is arriving"),
    ("feed_late", "Whether a feed is past its contract's frequency"),
    ("denials_total", "What was not allowed"),
    ("table_rows", "Rows on main"),
    ("table_bytes", "The size of main's data files"),
    ("table_files", "Main's data files"),
    ("table_small_files", "Small files that share their partition with another"),
    ("table_snapshots", "Snapshots that have not expired"),
    ("table_metadata_bytes", "The size of all that is not data"),
    ("ledger_entries", "Entries on the ledger"),
    ("forwarding_backlog", "Entries that have not been passed on"),
    ("last_pass_timestamp_seconds", "When this worker last finished looking at the inbox"),
    ("pass_faults", "How many faults that pass met"),
];

/// What one process keeps between two readings.
#[derive(Default)]
pub struct Meter {
    counted: Mutex<Counted>,
    pass: Mutex<Samples>,
}

#[derive(Default)]
struct Counted {
    /// For each event, the position from which it has not been counted.
    positions: BTreeMap<EventKind, u64>,
    totals: Samples,
    tables: Option<(Instant, Samples)>,
}

/// By metric, and by its labels as they are written.
#[derive(Default, Clone)]
struct Samples(BTreeMap<(&'static str, String), u64>);

pub fn require_ready(gate: &Gate) -> Result<()> {
    gate.require_people()?;
    gate.ledger().read()?.signed_head()?;
    gate.vault().require_readable()?;
    gate.lakehouse().ping()?;
    if gate.site().inbox.path.is_dir() { Ok(()) } else { Err(Error::fault("the inbox is not there").hint("mount it")) }
}

impl Meter {
    pub fn note_pass(&self, faults: usize) {
        let mut samples = Samples::default();
        samples.add("last_pass_timestamp_seconds", [], clock::now().timestamp().unsigned_abs());
        samples.add("pass_faults", [], faults as u64);
        *self.pass.lock().unwrap_or_else(PoisonError::into_inner) = samples;
    }

    pub fn read(&self, gate: &Gate) -> Result<String> {
        let mut counted = self.counted.lock().unwrap_or_else(PoisonError::into_inner);
        counted.catch_up(&mut gate.ledger().read()?)?;
        if counted.tables.as_ref().is_none_or(|(read_at, _)| read_at.elapsed() > TABLES_EVERY) {
            // A warehouse that is down must not hide the figures that say so.
            counted.tables = of_tables(gate).ok().map(|samples| (Instant::now(), samples));
        }
        let mut all = counted.totals.clone();
        all.0.extend(counted.tables.iter().flat_map(|(_, tables)| tables.0.clone()));
        all.0.extend(self.pass.lock().unwrap_or_else(PoisonError::into_inner).0.clone());
        of_feeds(gate, &mut all)?;
        of_requests(gate, &mut all)?;
        let mut page = String::new();
        for (name, meaning) in METRICS {
            let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
            let _ = writeln!(page, "# HELP icelock_{name} {meaning}.\n# TYPE icelock_{name} {kind}");
            all.0
                .iter()
                .filter(|((own, _), _)| *own == name)
                .for_each(|((_, labels), value)| _ = writeln!(page, "icelock_{name}{labels} {value}"));
        }
        Ok(page)
    }
}

impl Counted {
    fn catch_up(&mut self, session: &mut Session<'_>) -> Result<()> {
        for event in [EventKind::Staged, EventKind::Quarantined, EventKind::Denied] {
            let from = self.positions.entry(event).or_default();
            while let page @ [.., last] = &session.events_from(event, *from, PAGE)?[..] {
                *from = last.position + 1;
                for entry in page.iter().map(|recorded| &recorded.entry) {
                    let feed = ("feed", entry.feed.as_deref().unwrap_or_default());
                    match &entry.event {
                        // One that is staged again comes with a commit.
                        Event::Staged { files, .. } if entry.commit.is_none() => {
                            self.totals.add("staged_deliveries_total", [feed], 1);
                            self.totals.add("staged_bytes_total", [feed], files.iter().map(|file| file.bytes).sum());
                        }
                        Event::Quarantined { failed, .. } => {
                            failed.iter().for_each(|check| {
                                self.totals.add("refusals_total", [feed, ("check", check.as_str())], 1)
                            });
                        }
                        Event::Denied { action, .. } => self.totals.add("denials_total", [("action", action)], 1),
                        _ => {}
                    }
                }
            }
        }
        Ok(())
    }
}

impl Samples {
    fn add<const N: usize>(&mut self, metric: &'static str, labels: [(&str, &str); N], value: u64) {
        let escaped = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        let labels = labels.map(|(name, value)| format!("{name}=\"{}\"", escaped(value))).join(",");
        *self.0.entry((metric, if N == 0 { labels } else { format!("{{{labels}}}") })).or_default() += value;
    }
}

fn of_feeds(gate: &Gate, samples: &mut Samples) -> Result<()> {
    let feeds = status(gate, Viewer::Administrator)?;
    for status in &feeds {
        let feed = [("feed", status.feed.as_str())];
        samples.add("missing_sequences", feed, status.missing.iter().map(|[first, last]| last - first + 1).sum());
        samples.add("feed_late", feed, status.late.into());
        // A counter that first appears at 1 shows no increase.
        ["staged_deliveries_total", "staged_bytes_total"].into_iter().for_each(|counter| samples.add(counter, feed, 0));
    }
    for feed in feeds.iter().map(|status| status.feed.as_str()).chain([""]) {
        Check::ALL
            .iter()
            .for_each(|check| samples.add("refusals_total", [("feed", feed), ("check", check.as_str())], 0));
    }
    Ok(())
}

fn of_requests(gate: &Gate, samples: &mut Samples) -> Result<()> {
    let mut session = gate.ledger().read()?;
    let (counts, oldest) = (session.counts()?, BTreeMap::from_iter(session.oldest_pending()?));
    for count in &counts {
        samples.add(
            "requests",
            [("kind", &count.kind), ("channel", &count.channel), ("state", &count.state)],
            count.requests.unsigned_abs(),
        );
    }
    for state in ["checking", "approved"] {
        let blocked = counts.iter().filter(|count| count.state == state).map(|count| count.blocked.unsigned_abs());
        samples.add("blocked_requests", [("state", state)], blocked.sum());
    }
    for kind in Kind::ALL.iter().map(|kind| kind.as_str()) {
        samples.add(
            "queue_age_seconds",
            [("kind", kind)],
            oldest.get(kind).map_or(0, |since| (clock::now() - *since).num_seconds().max(0).unsigned_abs()),
        );
    }
    for follower in Follower::ALL {
        backlog(gate, &mut session, *follower)?
            .into_iter()
            .for_each(|behind| samples.add("forwarding_backlog", [("to", follower.as_str())], behind));
    }
    samples.add("ledger_entries", [], session.size()?);
    Ok(())
}

fn of_tables(gate: &Gate) -> Result<Samples> {
    let mut samples = Samples::default();
    for view in tables(gate, Viewer::Administrator)? {
        let figures = [
            ("table_rows", view.rows.unwrap_or(0)),
            ("table_bytes", view.bytes.unwrap_or(0)),
            ("table_files", view.files.unwrap_or(0)),
            ("table_small_files", view.small_files as u64),
            ("table_snapshots", view.snapshots as u64),
            ("table_metadata_bytes", view.metadata_bytes),
        ];
        figures
            .into_iter()
            .for_each(|(metric, value)| samples.add(metric, [("table", &view.table.to_string())], value));
    }
    Ok(samples)
}
