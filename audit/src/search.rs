//! Searching the ledger on behalf of a viewer, and writing the results as CSV or JSON lines.

use std::collections::HashSet;

use icelock_base::text::{self, or_blank};
use icelock_base::{Context, Error, Result};
use icelock_exporter::Sheet;
use icelock_ledger::{EventKind, Recorded, RequestId, Search};
use icelock_review::agents::CallRecord;
use icelock_review::view::Page;
use icelock_review::{Gate, Viewer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::entry_labels::EntryPresenter;
use crate::period::Period;
use crate::search_names::require_known_names;

/// The number of hidden entries after which a page ends, even if it is not full.
const MAX_SKIPPED_PER_PAGE: usize = 2000;

/// Selects the entries that match every field that is set.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditQuery {
    /// With the event `read`, a delivery selects every read that could have included its rows.
    pub request: Option<RequestId>,
    pub event: Option<String>,
    pub actor: Option<String>,
    pub feed: Option<String>,
    pub table: Option<String>,
    pub snapshot: Option<i64>,
    pub metric: Option<String>,
    /// The start of the period. Write `2026-03-01`, `2026-03-01T08:00:00Z`, or `7d` for that long
    /// ago.
    pub since: Option<String>,
    /// The end of the period. A date includes that whole day, in UTC.
    pub until: Option<String>,
    /// Selects only the entries before this position.
    pub before: Option<u64>,
    /// The greatest number of entries to return. The newest ones are kept.
    pub limit: Option<u64>,
}

/// An entry of the ledger, as one viewer may see it.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    #[serde(flatten)]
    pub recorded: Recorded,
    /// A description of the entry in a few words.
    pub detail: String,
    /// The reason that was given, such as that for a denial.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub explanation: Option<String>,
    /// The record of the call, if the entry is an agent's call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call_record: Option<CallRecord>,
    /// The highest label of anything that the entry shows.
    pub banner: Option<String>,
}

/// Returns one page of the matching entries, oldest first. It leaves out the entries of requests
/// that are above the viewer's clearance.
///
/// A name that the site does not know is refused, because an empty answer would pass for proof that
/// nothing happened.
pub fn search(gate: &Gate, viewer: Viewer<'_>, query: &AuditQuery) -> Result<Page<AuditEntry>> {
    let query = &query.trimmed();
    let page = matching_entries(gate, viewer, query)?;
    if page.items.is_empty() {
        require_known_names(gate, viewer, query)?;
    }
    Ok(page)
}

impl AuditQuery {
    fn trimmed(&self) -> Self {
        let trim = |name: &Option<String>| name.as_ref().map(|name| name.trim().to_owned());
        Self {
            event: trim(&self.event),
            actor: trim(&self.actor),
            feed: trim(&self.feed),
            table: trim(&self.table),
            metric: trim(&self.metric),
            since: trim(&self.since),
            until: trim(&self.until),
            ..*self
        }
    }
}

pub(crate) fn matching_entries(
    gate: &Gate,
    viewer: Viewer<'_>,
    query: &AuditQuery,
) -> Result<Page<AuditEntry>> {
    let mut search = ledger_search(query)?;

    let mut session = gate.ledger().read()?;
    let mut presenter = EntryPresenter::new(gate, viewer);
    // The reads of a delivery are all that could have included its rows, and few of them name it.
    let mut reaching = None;
    if search.event == Some(EventKind::Read)
        && let Some(id) = search.request.take()
    {
        let delivery = session.find(id)?.filter(|request| {
            viewer.sees_request(gate.site(), request) && request.import().is_some()
        });
        let reads = match delivery {
            Some(delivery) => session.reads_reaching(&delivery)?,
            None => Vec::new(),
        };
        reaching = Some(HashSet::<u64>::from_iter(
            reads.iter().map(|read| read.position),
        ));
    }
    let mut items = Vec::new();
    let mut skipped = 0;

    // Some entries are hidden from the viewer, so it can take several batches to fill one page.
    let next_page_before = 'batches: loop {
        let batch = session.search(&search)?;
        let is_last_batch = search
            .limit
            .is_none_or(|limit| (batch.len() as u64) < limit);

        for recorded in batch.into_iter().rev() {
            if let Some(limit) = query.limit
                && (items.len() as u64 == limit || skipped >= MAX_SKIPPED_PER_PAGE)
            {
                break 'batches Some(recorded.position + 1);
            }
            search.before = Some(recorded.position);

            if reaching
                .as_ref()
                .is_some_and(|reads| !reads.contains(&recorded.position))
            {
                continue;
            }
            match presenter.present(&mut session, recorded)? {
                None => skipped += 1,
                // If an entry's metrics are hidden, finding it by a metric's name would reveal that
                // name.
                Some(shown)
                    if query.metric.is_some() && shown.recorded.entry.metrics.is_empty() =>
                {
                    skipped += 1
                }
                Some(shown) => items.push(shown),
            }
        }

        if is_last_batch {
            break None;
        }
    };

    items.reverse();
    Ok(Page {
        items,
        older: next_page_before.map(|position| position.to_string()),
    })
}

/// Writes entries as CSV, in which no cell runs as a formula in a spreadsheet.
pub fn entries_as_csv(entries: &[AuditEntry]) -> String {
    let columns = [
        "position", "time", "event", "request", "actor", "feed", "table", "snapshot", "metrics",
        "detail",
    ];
    Sheet::new(columns, entries.iter().map(csv_row))
        .with_formulas_escaped()
        .to_csv()
}

/// Writes each entry as one line of JSON.
pub fn entries_as_lines(entries: &[impl Serialize]) -> Result<String> {
    let mut lines = String::new();
    for entry in entries {
        lines += &serde_json::to_string(entry).or_fault("cannot encode an entry")?;
        lines.push('\n');
    }
    Ok(lines)
}

/// Translates a query into a search of the ledger.
fn ledger_search(query: &AuditQuery) -> Result<Search> {
    let Period { since, until } = Period::parse(query.since.as_deref(), query.until.as_deref())?;

    let mut event = None;
    if let Some(name) = &query.event {
        let kinds = EventKind::ALL.iter().map(|kind| kind.as_str());
        let unknown = |_| {
            Error::invalid(format!("there is no event {:?}", text::clipped(name)))
                .hint(text::suggest(name, kinds))
                .in_field("event")
        };
        event = Some(name.parse::<EventKind>().map_err(unknown)?);
    }

    Ok(Search {
        request: query.request,
        event,
        actor: query.actor.clone(),
        feed: query.feed.clone(),
        table: query.table.clone(),
        snapshot: query.snapshot,
        metric: query.metric.clone(),
        since,
        until,
        before: query.before,
        // One more entry than the page holds shows whether there is an older page.
        limit: query.limit.map(|limit| limit.saturating_add(1)),
        ..Search::default()
    })
}

fn csv_row(audit_entry: &AuditEntry) -> [String; 10] {
    let Recorded {
        position,
        time,
        entry,
        ..
    } = &audit_entry.recorded;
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
        audit_entry.detail.clone(),
    ]
}
