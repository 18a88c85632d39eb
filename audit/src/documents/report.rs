//! The audit report, which accounts for everything that came in, left or changed in a period.

use std::collections::{BTreeMap, BTreeSet};

use icelock_base::text::{self, or_blank};
use icelock_base::{Result, clock};
use icelock_exporter::{Document, Sheet};
use icelock_ledger::{
    DocumentKind, Entry, Event, EventKind, Kind, Recorded, Request, RequestId, Search, Session,
    State,
};
use icelock_review::exports::Sending;
use icelock_review::sight::{Marking, Sight};
use icelock_review::status::{FeedStatus, feed_statuses};
use icelock_review::{Caller, Gate, Viewer, Writer};
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::reads::{purged_reads_sheet, reads_sheet};
use super::roles::roles_sheet;
use super::{Bundle, FORMAT, Summary, pretty_json, request_release, sign_bundle};
use crate::period::Period;

/// A period of time, which may be open at either end.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Span {
    /// The start of the period. Write `2026-03-01`, `2026-03-01T08:00:00Z`, or `7d` for that long
    /// ago.
    pub since: Option<String>,
    /// The end of the period. A date includes that whole day, in UTC.
    pub until: Option<String>,
}

/// Writes the report on a period as a signed bundle.
pub fn report(gate: &Gate, viewer: Viewer<'_>, span: &Span) -> Result<Bundle> {
    let Document {
        title,
        about,
        sheets,
        describes,
        ..
    } = report_document(gate, viewer, span)?;

    let mut files = BTreeMap::new();
    for (name, sheet) in &sheets {
        files.insert(
            format!("{name}.csv"),
            sheet.clone().with_formulas_escaped().to_csv().into_bytes(),
        );
    }
    let index = serde_json::json!({
        "format": FORMAT,
        "site": gate.site().name,
        "ledger": gate.origin(),
        "about": about,
    });
    files.insert("report.json".to_owned(), pretty_json(&index)?);
    files.insert(
        "checkpoint.txt".to_owned(),
        gate.ledger().checkpoint()?.note.into_bytes(),
    );

    let banner = describes.to_string();
    let facts = [
        ("Since", or_blank(about.get("since"))),
        ("Until", or_blank(about.get("until"))),
    ];
    let summary = Summary {
        title: &title,
        banner: &banner,
        facts: &facts,
        sheets: &sheets,
    };
    sign_bundle(gate, "report".to_owned(), files, &summary)
}

/// Asks for the release of the report on a period.
pub fn send_report(
    gate: &Writer<'_>,
    caller: &Caller<'_>,
    span: &Span,
    sending: &Sending,
) -> Result<RequestId> {
    let document = report_document(gate, caller.viewer(), span)?;
    request_release(gate, caller, "audit report", sending, document)
}

fn report_document(gate: &Gate, viewer: Viewer<'_>, span: &Span) -> Result<Document> {
    let period = Period::parse(span.since.as_deref(), span.until.as_deref())?;
    gate.recorder()?;
    gate.record_view(viewer, "an audit report", |event| vec![Entry::new(event)])?;
    let feeds = feed_statuses(gate, viewer)?;

    let mut reporter = Reporter {
        gate,
        viewer,
        session: gate.ledger().read()?,
        period: &period,
        labels: feeds.iter().map(|feed| feed.label.clone()).collect(),
        hidden_requests: BTreeSet::new(),
    };
    let sheets = reporter.sheets(&feeds)?;

    let since = match period.since {
        Some(since) => text::time(since),
        None => "the beginning".to_owned(),
    };
    let until = text::time(period.until.unwrap_or_else(clock::now));
    Ok(Document {
        kind: DocumentKind::AuditReport,
        title: "Audit report".to_owned(),
        about: BTreeMap::from([("since".to_owned(), since), ("until".to_owned(), until)]),
        sheets,
        describes: gate.site().labels.highest(&reporter.labels),
    })
}

/// Reads one period of the ledger, as one viewer may see it.
struct Reporter<'a> {
    gate: &'a Gate,
    viewer: Viewer<'a>,
    session: Session<'a>,
    period: &'a Period,
    /// The labels of everything that the report shows so far.
    labels: Vec<String>,
    /// The requests that were left out, because the viewer may not see them.
    hidden_requests: BTreeSet<Option<RequestId>>,
}

impl Reporter<'_> {
    /// Returns the report's sheets with their names, in the order in which they appear.
    fn sheets(&mut self, feeds: &[FeedStatus]) -> Result<Vec<(String, Sheet)>> {
        let deliveries = self.visible_entries(EventKind::Received)?;
        let received = self.received_sheet(&deliveries)?;
        let counted_sheets = [
            ("releases", self.releases_sheet()?),
            ("exports", self.exports_sheet()?),
            ("changes", self.changes_sheet()?),
            ("gaps", gaps_sheet(feeds, &deliveries)),
            ("waivers", self.waivers_sheet()?),
            ("unclaimed", self.unclaimed_sheet()?),
        ];
        let roles = roles_sheet(&mut self.session, self.period)?;
        let totals = self.totals_sheet(&deliveries, &counted_sheets)?;

        let mut sheets = vec![
            ("totals".to_owned(), totals),
            ("received".to_owned(), received),
        ];
        sheets.extend(counted_sheets.map(|(name, sheet)| (name.to_owned(), sheet)));
        sheets.push(("roles".to_owned(), roles));
        sheets.push(("reads".to_owned(), self.reads_sheet()?));
        sheets.push(("purged-reads".to_owned(), self.purged_reads_sheet()?));
        Ok(sheets)
    }

    /// Counts the deliveries by state, the rows of the other sheets, and the requests that were
    /// left out.
    fn totals_sheet(
        &mut self,
        deliveries: &[(Recorded, Request)],
        counted_sheets: &[(&str, Sheet)],
    ) -> Result<Sheet> {
        let row = |what: &str, count: usize| [what.to_owned(), count.to_string()];

        let mut rows = vec![row("deliveries received", deliveries.len())];
        for state in State::ALL {
            let count = deliveries
                .iter()
                .filter(|(_, request)| request.state == *state)
                .count();
            if count > 0 {
                rows.push(row(&format!("of those, now {state}"), count));
            }
        }
        for (name, sheet) in counted_sheets {
            rows.push(row(name, sheet.rows.len()));
        }
        rows.push(row(
            "requests left out, as above the writer's clearance",
            self.hidden_requests.len(),
        ));
        let mut sums = [0; 3];
        for (_, request) in deliveries {
            for (sum, count) in sums
                .iter_mut()
                .zip(self.row_counts(request)?.unwrap_or_default())
            {
                *sum += count;
            }
        }
        let names = [
            "rows delivered in the published deliveries",
            "of those, published",
            "of those, rejected",
        ];
        rows.extend(
            names
                .into_iter()
                .zip(sums)
                .map(|(what, sum)| row(what, sum as usize)),
        );
        Ok(Sheet::new(["what", "count"], rows))
    }

    /// Returns the numbers of delivered, published and rejected rows, if the delivery is published.
    fn row_counts(&mut self, request: &Request) -> Result<Option<[u64; 3]>> {
        if request.state != State::Published {
            return Ok(None);
        }
        let dossier = self.session.dossier(request)?;
        Ok(dossier.import().and_then(|import| {
            let published = import.total_rows()?;
            Some([
                published + import.rejected_rows(),
                published,
                import.rejected_rows(),
            ])
        }))
    }

    /// Lists the deliveries that arrived in the period, each with the state that it has now.
    fn received_sheet(&mut self, deliveries: &[(Recorded, Request)]) -> Result<Sheet> {
        let mut rows = Vec::new();
        for (recorded, request) in deliveries {
            let history = self.session.history(request.id)?;
            let failed = if request.state == State::Quarantined {
                last_failed_checks(&history)
            } else {
                String::new()
            };
            let media = match &recorded.entry.event {
                Event::Received { media, .. } => media.as_ref(),
                _ => None,
            };
            let counts = self.row_counts(request)?;
            let count = |position: usize| or_blank(counts.map(|counts| counts[position]));
            rows.push([
                request.id.to_string(),
                text::time(recorded.time),
                or_blank(request.feed()),
                or_blank(request.sequence()),
                or_blank(request.author_name()),
                or_blank(media),
                or_blank(request.sent_file().map(|file| file.digest)),
                request.state.to_string(),
                failed,
                text::list(Event::last_approvers(&history)),
                text::list(request.snapshots()),
                count(0),
                count(1),
                count(2),
            ]);
        }

        let columns = [
            "id",
            "received_at",
            "feed",
            "sequence",
            "signer",
            "media",
            "manifest",
            "state",
            "failed",
            "approvers",
            "snapshot",
            "delivered_rows",
            "published_rows",
            "rejected_rows",
        ];
        Ok(Sheet::new(columns, rows))
    }

    fn releases_sheet(&mut self) -> Result<Sheet> {
        let mut rows = Vec::new();
        for (recorded, request) in self.visible_entries(EventKind::Released)? {
            let first_file = match &recorded.entry.event {
                Event::Released { files } => files.first(),
                _ => None,
            };
            rows.push([
                request.id.to_string(),
                text::time(recorded.time),
                or_blank(request.destination()),
                or_blank(request.sequence()),
                or_blank(request.label.as_ref()),
                or_blank(request.by.as_ref()),
                self.approvers(request.id)?,
                text::list(request.metrics()),
                or_blank(request.snapshot),
                or_blank(first_file.map(|file| file.digest)),
            ]);
        }

        let columns = [
            "id",
            "released_at",
            "destination",
            "sequence",
            "label",
            "requester",
            "approvers",
            "metrics",
            "snapshot",
            "file",
        ];
        Ok(Sheet::new(columns, rows))
    }

    /// Lists every export that was asked for in the period, with the state that it has now.
    fn exports_sheet(&mut self) -> Result<Sheet> {
        let mut rows = Vec::new();
        for (recorded, request) in self.visible_entries(EventKind::Requested)? {
            rows.push([
                request.id.to_string(),
                text::time(recorded.time),
                or_blank(request.destination()),
                or_blank(request.by.as_ref()),
                text::list(request.metrics()),
                request.state.to_string(),
            ]);
        }
        Ok(Sheet::new(
            [
                "id",
                "asked_at",
                "destination",
                "requester",
                "metrics",
                "state",
            ],
            rows,
        ))
    }

    fn changes_sheet(&mut self) -> Result<Sheet> {
        let mut rows = Vec::new();
        for (recorded, request) in self.visible_entries(EventKind::Proposed)? {
            let deliveries = self
                .session
                .dossier(&request)?
                .change()
                .map(|change| text::list(&change.deliveries));
            rows.push([
                request.id.to_string(),
                text::time(recorded.time),
                or_blank(request.action()),
                text::list(request.tables()),
                or_blank(deliveries),
                or_blank(request.by.as_ref()),
                request.state.to_string(),
                self.approvers(request.id)?,
            ]);
        }
        Ok(Sheet::new(
            [
                "id",
                "asked_at",
                "action",
                "table",
                "deliveries",
                "requester",
                "state",
                "approvers",
            ],
            rows,
        ))
    }

    fn reads_sheet(&mut self) -> Result<Sheet> {
        let reads = self.entries(EventKind::Read)?;
        let site = self.gate.site();
        let sight = Sight::new(site, self.viewer);
        let is_shown = |table: &TableName| {
            sight
                .reveal(Marking::of(site.label_of_table(table)).attach_to(()))
                .is_some()
        };
        let sheet = reads_sheet(&reads, is_shown);
        self.labels.push(sight.banner().to_string());
        Ok(sheet)
    }

    /// Lists who could have read each delivery that was purged in the period, whenever they did.
    fn purged_reads_sheet(&mut self) -> Result<Sheet> {
        let mut deliveries = Vec::new();
        for (_, delivery) in self.visible_entries(EventKind::Purged)? {
            deliveries.push((delivery.id, self.session.reads_reaching(&delivery)?));
        }
        Ok(purged_reads_sheet(&deliveries))
    }

    fn waivers_sheet(&mut self) -> Result<Sheet> {
        let mut rows = Vec::new();
        for (Recorded { time, entry, .. }, request) in self.visible_entries(EventKind::Waived)? {
            let Event::Waived(waiver) = entry.event else {
                continue;
            };
            rows.push([
                request.id.to_string(),
                text::time(time),
                or_blank(entry.actor),
                waiver.rule,
                waiver.file.to_string(),
            ]);
        }
        Ok(Sheet::new(["id", "signed_at", "by", "rule", "file"], rows))
    }

    /// Lists the files that were set aside. Their names are left out, because no one has signed for
    /// those, and they could say anything.
    fn unclaimed_sheet(&mut self) -> Result<Sheet> {
        let mut rows = Vec::new();
        for Recorded {
            position,
            time,
            entry,
            ..
        } in self.entries(EventKind::SetAside)?
        {
            let Event::SetAside { digest, .. } = entry.event else {
                continue;
            };
            rows.push([position.to_string(), text::time(time), or_blank(digest)]);
        }
        Ok(Sheet::new(["entry", "set_aside_at", "file"], rows))
    }

    /// Returns the period's entries of one event.
    fn entries(&mut self, event: EventKind) -> Result<Vec<Recorded>> {
        let search = Search {
            event: Some(event),
            since: self.period.since,
            until: self.period.until,
            ..Search::default()
        };
        self.session.search(&search)
    }

    /// Returns the period's entries of one event that the viewer may see, each with its request.
    /// The other entries' requests are counted as left out.
    fn visible_entries(&mut self, event: EventKind) -> Result<Vec<(Recorded, Request)>> {
        let mut visible = Vec::new();
        for recorded in self.entries(event)? {
            if let Some(id) = recorded.entry.request
                && let Some(request) = self.reveal_request(id)?
            {
                visible.push((recorded, request));
            } else {
                self.hidden_requests.insert(recorded.entry.request);
            }
        }
        Ok(visible)
    }

    /// Returns a request if the viewer may see its row, and adds the row's label to those of the
    /// report.
    fn reveal_request(&mut self, id: RequestId) -> Result<Option<Request>> {
        let site = self.gate.site();
        let request = self.session.request(id)?;
        if !self.viewer.sees_request(site, &request) {
            return Ok(None);
        }

        // A row names an export's metrics, but not a delivery's files.
        let marking = match id.kind {
            Kind::Export => self
                .gate
                .contents(&mut self.session, &request)?
                .names_marking(),
            Kind::Import | Kind::Change => Marking::of_request(site, &request),
        };
        let sight = Sight::new(site, self.viewer);
        let Some(request) = sight.reveal(marking.attach_to(request)) else {
            return Ok(None);
        };

        self.labels.push(sight.banner().to_string());
        Ok(Some(request))
    }

    fn approvers(&mut self, id: RequestId) -> Result<String> {
        let history = self.session.history(id)?;
        Ok(text::list(Event::last_approvers(&history)))
    }
}

/// Lists the gaps in the feeds' sequence numbers. A gap belongs to each period in which a later
/// number arrived.
fn gaps_sheet(feeds: &[FeedStatus], deliveries: &[(Recorded, Request)]) -> Sheet {
    let mut highest_sequences = BTreeMap::<&str, u64>::new();
    for (_, request) in deliveries {
        if let Some(feed) = request.feed()
            && let Some(sequence) = request.sequence()
        {
            let highest = highest_sequences.entry(feed.as_str()).or_insert(sequence);
            *highest = sequence.max(*highest);
        }
    }

    let mut rows = Vec::new();
    for feed in feeds {
        let Some(&highest) = highest_sequences.get(feed.feed.as_str()) else {
            continue;
        };
        for &[first, last] in &feed.missing {
            if first <= highest {
                rows.push([feed.feed.clone(), first.to_string(), last.to_string()]);
            }
        }
    }
    Sheet::new(["feed", "first", "last"], rows)
}

/// Lists the checks that a request failed when it was last quarantined.
fn last_failed_checks(history: &[Recorded]) -> String {
    for recorded in history.iter().rev() {
        if let Event::Quarantined { failed, .. } = &recorded.entry.event {
            return text::list(failed);
        }
    }
    String::new()
}
