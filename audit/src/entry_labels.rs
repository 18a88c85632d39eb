//! The labels of the ledger's entries, and of the reasons and the calls that they name.

use std::collections::HashMap;

use icelock_base::Result;
use icelock_ledger::{Entry, Event, EventKind, Policy, Recorded, RequestId, Search, Session, describe};
use icelock_review::agents::CallRecord;
use icelock_review::sight::{Content, Marking, Sight};
use icelock_review::{Gate, Viewer};

use crate::search::AuditEntry;

/// Shows entries to one viewer, newest first.
pub(crate) struct Entries<'a> {
    gate: &'a Gate,
    viewer: Viewer<'a>,
    /// `None` for a request that is none of the viewer's business.
    requests: HashMap<RequestId, Option<Marking>>,
    /// The last that was looked up, with its position.
    policy: Option<(u64, Policy)>,
}

impl<'a> Entries<'a> {
    pub fn new(gate: &'a Gate, viewer: Viewer<'a>) -> Self {
        Self { gate, viewer, requests: HashMap::new(), policy: None }
    }

    pub fn show(&mut self, session: &mut Session<'_>, recorded: Recorded) -> Result<Option<AuditEntry>> {
        let site = self.gate.site();
        let sight = Sight::new(site, self.viewer);
        let marking = self.of_entry(session, &recorded.entry)?;
        let Some(mut recorded) = marking.and_then(|marking| sight.reveal(marking.on(recorded))) else {
            return Ok(None);
        };

        let (mut explanation, mut call_record) = (None, None);
        match &recorded.entry.event {
            Event::Denied { reason, .. }
            | Event::ClockConfirmed { reason, .. }
            | Event::Held { reason: Some(reason), .. }
            | Event::Reconciled { accepted: Some(reason), .. } => {
                let marking = self.of_words(session, &recorded)?;
                explanation = sight.open(session, marking.on(*reason))?;
            }
            Event::Called { call, .. } => {
                // Its SQL has the row filters, and its decisions say whether cells were withheld.
                let tables = recorded.entry.table.iter().map(|table| site.label_of_table(table));
                let marking =
                    tables.fold(self.of_words(session, &recorded)?, |marking, label| marking.and(Some(&label)));
                call_record = sight.open::<CallRecord>(session, marking.on(*call))?;
                explanation = call_record.as_ref().and_then(|record| record.refusal.clone());
            }
            _ => {}
        }
        if matches!(recorded.entry.event, Event::Denied { .. } | Event::Called { .. }) {
            let typed = self.of_words(session, &recorded)?.on(std::mem::take(&mut recorded.entry.metrics));
            recorded.entry.metrics = sight.reveal(typed).unwrap_or_default();
        }
        let banner = Some(sight.banner()).filter(|banner| !banner.is_lowest() || recorded.entry.request.is_some());
        Ok(Some(AuditEntry {
            detail: describe(&recorded.entry, explanation.as_deref()),
            explanation,
            call_record,
            banner: banner.map(|banner| banner.to_string()),
            recorded,
        }))
    }

    fn of_entry(&mut self, session: &mut Session<'_>, entry: &Entry) -> Result<Option<Marking>> {
        let site = self.gate.site();
        let mut marking = Marking::of(site.labels.lowest());
        let matching = if let Event::Rescanned { matching, .. } = &entry.event { &matching[..] } else { &[] };
        for id in entry.request.iter().chain(matching) {
            let Some(of_request) = self.of_request(session, *id)? else { return Ok(None) };
            marking = marking.and(of_request.label());
        }
        if entry.request.is_none() {
            // A trace or a rescan is about no request, and still names a table or a feed.
            let table = entry.table.as_ref().and_then(|table| site.known_label_of(table));
            let feed = entry.feed.as_ref().and_then(|feed| site.feeds.get(feed)).map(|feed| feed.label.clone());
            marking = table.into_iter().chain(feed).fold(marking, |marking, label| marking.and(Some(&label)));
        }
        if let Event::SetAside { label, .. } = &entry.event {
            marking = marking.and_written(&site.labels, label).and(Some(&site.highest_feed_label()));
        }
        Ok(Some(marking))
    }

    fn of_request(&mut self, session: &mut Session<'_>, id: RequestId) -> Result<Option<Marking>> {
        if let Some(known) = self.requests.get(&id) {
            return Ok(known.clone());
        }
        let request = session.request(id)?;
        let mut marking = None;
        if self.viewer.sees_request(self.gate.site(), &request) {
            marking = Some(self.gate.contents(session, &request)?.of_names());
        }
        self.requests.insert(id, marking.clone());
        Ok(marking)
    }

    /// What was said to a person, or by them, may name whatever they were cleared to know of at the time.
    fn of_words(&mut self, session: &mut Session<'_>, recorded: &Recorded) -> Result<Marking> {
        let site = self.gate.site();
        let marking = Marking::of(site.labels.lowest()).holding(Content::Values);
        let Some(actor) = &recorded.entry.actor else { return Ok(marking) };
        if let Event::Denied { label: Some(label), .. } = &recorded.entry.event {
            return Ok(marking.and_written(&site.labels, [label]));
        }
        if self.policy.as_ref().is_none_or(|(position, _)| *position > recorded.position) {
            let before = Search {
                event: Some(EventKind::Configured),
                before: Some(recorded.position),
                limit: Some(1),
                ..Search::default()
            };
            self.policy = session.search(&before)?.pop().and_then(|found| match found.entry.event {
                Event::Configured { policy, .. } => Some((found.position, policy)),
                _ => None,
            });
        }
        let Some(then) = self.policy.as_ref().and_then(|(_, policy)| policy.people.get(actor)) else {
            return Ok(marking.and(None));
        };
        let today = site.people.get(actor).map(|person| person.clearance.to_string());
        Ok(marking.and_written(&site.labels, today.iter().chain([&then.clearance])))
    }
}
