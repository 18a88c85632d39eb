use chrono::{DateTime, NaiveDate, NaiveTime, TimeDelta, Utc};
use icelock_base::text::{
    or_blank, {self},
};
use icelock_base::{Context, Error, Result, clock};
use icelock_exporter::Sheet;
use icelock_ledger::{Recorded, RequestId, Search};
use icelock_review::agents::CallRecord;
use icelock_review::view::Page;
use icelock_review::{Gate, Viewer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::entry_labels::Entries;

/// How many entries one page may pass over that its viewer may not see.
const MOST_SKIPPED: usize = 2000;

/// Selects the entries that match every field that is set.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditQuery {
    pub request: Option<RequestId>,
    pub event: Option<String>,
    pub actor: Option<String>,
    pub feed: Option<String>,
    pub table: Option<String>,
    pub snapshot: Option<i64>,
    pub metric: Option<String>,
    /// `2026-03-01`, `2026-03-01T08:00:00Z`, or `7d` for that long ago.
    pub since: Option<String>,
    /// A date includes that whole day, in UTC.
    pub until: Option<String>,
    /// Only entries before this position.
    pub before: Option<u64>,
    /// Only so many, the newest.
    pub limit: Option<u64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    #[serde(flatten)]
    pub recorded: Recorded,
    /// The entry in a few words.
    pub detail: String,
    /// For a denial, the reason that was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub explanation: Option<String>,
    /// For an agent's call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_record: Option<CallRecord>,
    /// The highest label of what it tells.
    pub banner: Option<String>,
}

/// Without the entries of requests that are above the viewer's clearance.
pub fn search(gate: &Gate, viewer: Viewer<'_>, query: &AuditQuery) -> Result<Page<AuditEntry>> {
    let (since, until) = period(query.since.as_deref(), query.until.as_deref())?;
    let AuditQuery { request, event, actor, feed, table, snapshot, metric, before, limit, .. } = query.clone();
    let Ok(event) = event.map(|name| name.parse()).transpose() else {
        // No entry has an event of that name.
        return Ok(Page { items: Vec::new(), older: None });
    };
    let mut search = Search {
        request,
        event,
        actor,
        feed,
        table,
        snapshot,
        metric,
        since,
        until,
        before,
        limit: limit.map(|limit| limit.saturating_add(1)),
        ..Search::default()
    };
    let (mut session, mut items, mut skipped) = (gate.ledger().read()?, Vec::new(), 0);
    let mut entries = Entries::new(gate, viewer);
    let older = 'pages: loop {
        let found = session.search(&search)?;
        let is_last = search.limit.is_none_or(|limit| (found.len() as u64) < limit);
        for recorded in found.into_iter().rev() {
            if limit.is_some_and(|limit| items.len() as u64 == limit || skipped >= MOST_SKIPPED) {
                break 'pages Some(recorded.position + 1);
            }
            search.before = Some(recorded.position);
            // To be found by a metric's name would tell that name, where it is hidden.
            let is_found = |shown: &AuditEntry| query.metric.is_none() || !shown.recorded.entry.metrics.is_empty();
            let entry = entries.show(&mut session, recorded)?.filter(is_found);
            skipped += usize::from(entry.is_none());
            items.extend(entry);
        }
        if is_last {
            break None;
        }
    };
    items.reverse();
    Ok(Page { items, older: older.map(|position| position.to_string()) })
}

/// Nothing in it runs as a formula in a spreadsheet.
pub fn entries_as_csv(entries: &[AuditEntry]) -> String {
    let row = |AuditEntry { recorded: Recorded { position, time, entry, .. }, detail, .. }: &AuditEntry| {
        [
            position.to_string(),
            time.to_rfc3339(),
            entry.event.kind().to_string(),
            or_blank(entry.request),
            or_blank(entry.actor.as_ref()),
            or_blank(entry.feed.as_ref()),
            or_blank(entry.table.as_ref()),
            or_blank(entry.snapshot),
            text::list(&entry.metrics),
            detail.clone(),
        ]
    };
    Sheet::new(
        ["position", "time", "event", "request", "actor", "feed", "table", "snapshot", "metrics", "detail"],
        entries.iter().map(row),
    )
    .defused()
    .to_csv()
}

pub fn entries_as_lines(entries: &[impl Serialize]) -> Result<String> {
    entries.iter().map(|entry| Ok(serde_json::to_string(entry).or_fault("cannot encode an entry")? + "\n")).collect()
}

pub(crate) type Period = (Option<DateTime<Utc>>, Option<DateTime<Utc>>);

/// Its end is excluded.
pub(crate) fn period(since: Option<&str>, until: Option<&str>) -> Result<Period> {
    match (since.map(|text| moment(text, 0)).transpose()?, until.map(|text| moment(text, 1)).transpose()?) {
        (Some(since), Some(until)) if until < since => {
            Err(Error::invalid("the period ends before it begins").hint("swap `since` and `until`"))
        }
        period => Ok(period),
    }
}

/// A bare date means its start, plus `days`.
fn moment(text: &str, days: i64) -> Result<DateTime<Utc>> {
    let ago = || clock::now().checked_sub_signed(TimeDelta::from_std(humantime::parse_duration(text).ok()?).ok()?);
    let day =
        || text.parse::<NaiveDate>().ok()?.and_time(NaiveTime::MIN).and_utc().checked_add_signed(TimeDelta::days(days));
    let instant = text.parse().or_else(|_| format!("{text}Z").parse()).ok();
    instant.or_else(day).or_else(ago).ok_or_else(|| {
        Error::invalid(format!("{:?} is not a time", text::clipped(text)))
            .hint("write 2026-03-01, 2026-03-01T08:00:00Z, or 7d")
    })
}
