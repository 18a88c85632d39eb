//! A period's whole traffic, reconciled.

use std::collections::{BTreeMap, BTreeSet};

use chrono::{DateTime, Utc};
use icelock_base::text::{
    or_blank, {self},
};
use icelock_base::{Result, clock};
use icelock_exporter::{Document, Sheet};
use icelock_ledger::{
    DocumentKind, Entry, Event, EventKind, Kind, Policy, Recorded, Request, RequestId, Search, Session, State,
};
use icelock_review::exports::Sending;
use icelock_review::sight::{Marking, Sight};
use icelock_review::status::status;
use icelock_review::{Caller, Gate, Viewer, Writer};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Bundle, FORMAT, Summary, pretty};
use crate::papers::{send, sign_bundle};
use crate::search::period;

#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Span {
    /// `2026-03-01`, `2026-03-01T08:00:00Z`, or `7d` for that long ago.
    pub since: Option<String>,
    /// A date includes that whole day, in UTC.
    pub until: Option<String>,
}

/// One period of the ledger, as one viewer may see it.
struct Reporter<'a> {
    gate: &'a Gate,
    viewer: Viewer<'a>,
    session: Session<'a>,
    within: Search,
    labels: Vec<String>,
    hidden: BTreeSet<Option<RequestId>>,
    /// Each feed's highest sequence number in the period.
    highest: BTreeMap<String, u64>,
}

pub fn report(gate: &Gate, viewer: Viewer<'_>, span: &Span) -> Result<Bundle> {
    let Document { title, about, sheets, describes, .. } = report_document(gate, viewer, span)?;
    let mut files = BTreeMap::from_iter(
        sheets.iter().map(|(name, sheet)| (format!("{name}.csv"), sheet.clone().defused().to_csv().into_bytes())),
    );
    files.insert(
        "report.json".to_owned(),
        pretty(
            &serde_json::json!({ "format": FORMAT, "site": gate.site().name, "ledger": gate.origin(), "about": about }),
        )?,
    );
    files.insert("checkpoint.txt".to_owned(), gate.ledger().checkpoint()?.note.into_bytes());
    let facts = [("Since", "since"), ("Until", "until")].map(|(shown, key)| (shown, or_blank(about.get(key))));
    sign_bundle(
        gate,
        "report".to_owned(),
        files,
        &Summary { title: &title, banner: &describes.to_string(), facts: &facts, sheets: &sheets },
    )
}

/// Asks for the report's release.
pub fn send_report(gate: &Writer<'_>, caller: &Caller<'_>, span: &Span, sending: &Sending) -> Result<RequestId> {
    send(gate, caller, "audit report", sending, report_document(gate, caller.viewer(), span)?)
}

fn report_document(gate: &Gate, viewer: Viewer<'_>, span: &Span) -> Result<Document> {
    let (since, until) = period(span.since.as_deref(), span.until.as_deref())?;
    gate.recorder()?;
    gate.record_view(viewer, "an audit report", |event| vec![Entry::new(event)])?;
    let feeds = status(gate, viewer)?;
    let (within, labels) =
        (Search { since, until, ..Search::default() }, feeds.iter().map(|feed| feed.label.clone()).collect());
    let mut reporter = Reporter {
        gate,
        viewer,
        session: gate.ledger().read()?,
        within,
        labels,
        hidden: BTreeSet::new(),
        highest: BTreeMap::new(),
    };
    let (received, mut totals) = reporter.received()?;
    // A gap belongs to the periods in which a later number came.
    let has_passed_over = |feed: &str, gap: u64| reporter.highest.get(feed).is_some_and(|highest| gap <= *highest);
    let gaps = Vec::from_iter(feeds.iter().flat_map(|feed| {
        let known = feed.missing.iter().filter(|[first, _]| has_passed_over(&feed.feed, *first));
        known.map(|[first, last]| [feed.feed.clone(), first.to_string(), last.to_string()])
    }));
    let sheets = [
        ("received", received),
        ("releases", reporter.releases()?),
        ("exports", reporter.exports()?),
        ("changes", reporter.changes()?),
        ("gaps", Sheet::new(["feed", "first", "last"], gaps)),
        ("waivers", reporter.waivers()?),
        ("unclaimed", reporter.unclaimed()?),
        ("roles", reporter.roles()?),
    ];
    totals.extend(sheets[1..7].iter().map(|(name, sheet)| ((*name).to_owned(), sheet.rows.len())));
    totals.push(("requests left out, as above the writer's clearance".to_owned(), reporter.hidden.len()));
    let totals =
        ("totals", Sheet::new(["what", "count"], totals.into_iter().map(|(what, count)| [what, count.to_string()])));
    Ok(Document {
        kind: DocumentKind::AuditReport,
        title: "Audit report".to_owned(),
        about: [
            ("since", since.map_or("the beginning".to_owned(), text::time)),
            ("until", text::time(until.unwrap_or_else(clock::now))),
        ]
        .map(|(key, value)| (key.to_owned(), value))
        .into(),
        sheets: [totals].into_iter().chain(sheets).map(|(name, sheet)| (name.to_owned(), sheet)).collect(),
        describes: gate.site().labels.highest(&reporter.labels),
    })
}

impl Reporter<'_> {
    fn requests(&mut self, event: EventKind) -> Result<Vec<(Recorded, Request)>> {
        let mut visible = Vec::new();
        for recorded in self.session.search(&Search { event: Some(event), ..self.within.clone() })? {
            match recorded.entry.request.map(|id| self.session.request(id)).transpose()? {
                Some(request) if self.viewer.sees_request(self.gate.site(), &request) => {
                    let sight = Sight::new(self.gate.site(), self.viewer);
                    let Some(request) = sight.reveal(self.of_row(&request)?.on(request)) else {
                        self.hidden.insert(recorded.entry.request);
                        continue;
                    };
                    self.labels.push(sight.banner().to_string());
                    visible.push((recorded, request));
                }
                _ => drop(self.hidden.insert(recorded.entry.request)),
            }
        }
        Ok(visible)
    }

    /// A row names an export's metrics, and no delivery's files.
    fn of_row(&mut self, request: &Request) -> Result<Marking> {
        match request.id.kind {
            Kind::Export => Ok(self.gate.contents(&mut self.session, request)?.of_names()),
            Kind::Import | Kind::Change => Ok(Marking::of_request(self.gate.site(), request)),
        }
    }

    /// Each with the state that it has now, and how many have each.
    fn received(&mut self) -> Result<(Sheet, Vec<(String, usize)>)> {
        let (received, mut rows) = (self.requests(EventKind::Received)?, Vec::new());
        for (recorded, request) in &received {
            if let Some((feed, sequence)) = request.feed().cloned().zip(request.sequence()) {
                self.highest.entry(feed).and_modify(|highest| *highest = sequence.max(*highest)).or_insert(sequence);
            }
            let history = self.session.history(request.id)?;
            let failed = history.iter().rev().find_map(|step| {
                if let Event::Quarantined { failed, .. } = &step.entry.event { Some(text::list(failed)) } else { None }
            });
            let media = if let Event::Received { media, .. } = &recorded.entry.event { media.as_ref() } else { None };
            rows.push([
                request.id.to_string(),
                text::time(recorded.time),
                or_blank(request.feed()),
                or_blank(request.sequence()),
                or_blank(request.by.as_ref()),
                or_blank(media),
                or_blank(request.manifest().map(|manifest| manifest.digest)),
                request.state.to_string(),
                or_blank(failed.filter(|_| request.state == State::Quarantined)),
                text::list(Event::last_approvers(&history)),
                or_blank(request.snapshot),
            ]);
        }
        let by_state = State::ALL.iter().map(|state| {
            (format!("of those, now {state}"), received.iter().filter(|(_, request)| request.state == *state).count())
        });
        let totals = [("deliveries received".to_owned(), received.len())]
            .into_iter()
            .chain(by_state.filter(|(_, count)| *count > 0));
        Ok((
            Sheet::new(
                [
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
                ],
                rows,
            ),
            totals.collect(),
        ))
    }

    fn releases(&mut self) -> Result<Sheet> {
        let mut rows = Vec::new();
        for (recorded, request) in self.requests(EventKind::Released)? {
            let file = if let Event::Released { files } = &recorded.entry.event {
                files.first().map(|file| file.digest)
            } else {
                None
            };
            rows.push([
                request.id.to_string(),
                text::time(recorded.time),
                or_blank(request.destination()),
                or_blank(request.sequence()),
                or_blank(request.label.as_ref()),
                or_blank(request.by.as_ref()),
                text::list(Event::last_approvers(&self.session.history(request.id)?)),
                text::list(request.metrics()),
                or_blank(request.snapshot),
                or_blank(file),
            ]);
        }
        Ok(Sheet::new(
            [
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
            ],
            rows,
        ))
    }

    /// All that was asked for, with the state that it has now.
    fn exports(&mut self) -> Result<Sheet> {
        let row = |(Recorded { time, .. }, request): (Recorded, Request)| {
            [
                request.id.to_string(),
                text::time(time),
                or_blank(request.destination()),
                or_blank(request.by.as_ref()),
                text::list(request.metrics()),
                request.state.to_string(),
            ]
        };
        Ok(Sheet::new(
            ["id", "asked_at", "destination", "requester", "metrics", "state"],
            self.requests(EventKind::Requested)?.into_iter().map(row),
        ))
    }

    fn changes(&mut self) -> Result<Sheet> {
        let mut rows = Vec::new();
        for (recorded, request) in self.requests(EventKind::Proposed)? {
            let deliveries = self.session.dossier(&request)?.change().map(|change| text::list(&change.deliveries));
            let approvers = text::list(Event::last_approvers(&self.session.history(request.id)?));
            rows.push([
                request.id.to_string(),
                text::time(recorded.time),
                or_blank(request.action()),
                or_blank(request.table),
                or_blank(deliveries),
                or_blank(request.by.as_ref()),
                request.state.to_string(),
                approvers,
            ]);
        }
        Ok(Sheet::new(["id", "asked_at", "action", "table", "deliveries", "requester", "state", "approvers"], rows))
    }

    fn waivers(&mut self) -> Result<Sheet> {
        let row = |(Recorded { time, entry, .. }, request): (Recorded, Request)| match entry.event {
            Event::Waived(waiver) => Some([
                request.id.to_string(),
                text::time(time),
                or_blank(entry.actor),
                waiver.rule,
                waiver.file.to_string(),
            ]),
            _ => None,
        };
        Ok(Sheet::new(
            ["id", "signed_at", "by", "rule", "file"],
            self.requests(EventKind::Waived)?.into_iter().filter_map(row),
        ))
    }

    /// Without their names, which no one has signed for and which could say anything.
    fn unclaimed(&mut self) -> Result<Sheet> {
        let row = |Recorded { position, time, entry, .. }| {
            if let Event::SetAside { digest, .. } = entry.event {
                Some([position.to_string(), text::time(time), or_blank(digest)])
            } else {
                None
            }
        };
        let set_aside = self.session.search(&Search { event: Some(EventKind::SetAside), ..self.within.clone() })?;
        Ok(Sheet::new(["entry", "set_aside_at", "file"], set_aside.into_iter().filter_map(row)))
    }

    /// From when each version of the configuration was first used. No `until` means still at the period's end.
    fn roles(&mut self) -> Result<Sheet> {
        let configured = self.session.search(&Search {
            event: Some(EventKind::Configured),
            until: self.within.until,
            ..Search::default()
        })?;
        let mut spells = Vec::<(Holding, DateTime<Utc>, Option<DateTime<Utc>>)>::new();
        for Recorded { time, entry, .. } in configured {
            let Event::Configured { policy, .. } = entry.event else { continue };
            let mut held = holdings(&policy);
            for (holding, _, ended) in spells.iter_mut().filter(|(.., ended)| ended.is_none()) {
                *ended =
                    held.iter().position(|still| still == holding).map(|at| held.remove(at)).is_none().then_some(time);
            }
            spells.extend(held.into_iter().map(|holding| (holding, time, None)));
        }
        let row = |(Holding { names: [person, role, clearance], lent }, began, ended): (
            Holding,
            DateTime<Utc>,
            Option<DateTime<Utc>>,
        )| {
            let (from, until) = (
                lent.and_then(|(from, _)| from).map_or(began, |from| from.max(began)),
                ended.into_iter().chain(lent.map(|(_, until)| until)).min(),
            );
            let overlaps = until
                .is_none_or(|until| from < until && self.within.since.is_none_or(|since| since < until))
                && self.within.until.is_none_or(|end| from < end);
            overlaps.then(|| {
                [
                    person,
                    role,
                    clearance,
                    or_blank(lent.map(|_| "yes")),
                    text::time(from),
                    or_blank(until.map(text::time)),
                ]
            })
        };
        spells.sort_by(|a, b| (&a.0.names, a.1).cmp(&(&b.0.names, b.1)));
        Ok(Sheet::new(["person", "role", "clearance", "lent", "from", "until"], spells.into_iter().filter_map(row)))
    }
}

#[derive(PartialEq)]
struct Holding {
    /// The person, the role and the clearance.
    names: [String; 3],
    lent: Option<(Option<DateTime<Utc>>, DateTime<Utc>)>,
}

fn holdings(policy: &Policy) -> Vec<Holding> {
    let mut all = Vec::new();
    for (name, person) in &policy.people {
        let roles = person
            .roles
            .iter()
            .map(|role| (*role, None))
            .chain(person.lent.iter().map(|lent| (lent.role, Some((lent.from, lent.until)))));
        all.extend(
            roles.map(|(role, lent)| Holding {
                names: [name.clone(), role.to_string(), person.clearance.clone()],
                lent,
            }),
        );
    }
    all
}
