//! Working out the labels of the ledger's entries, and of the reasons and calls that they name, so
//! that a viewer sees only what they are cleared for.

use std::collections::HashMap;

use icelock_base::Result;
use icelock_ledger::{
    Entry, Event, EventKind, Policy, Recorded, RequestId, Search, Session, describe,
};
use icelock_review::agents::CallRecord;
use icelock_review::sight::{Content, Marking, Sight};
use icelock_review::{Gate, Viewer};

use crate::search::AuditEntry;

/// Prepares entries for one viewer, and hides what they may not see. It must be given the newest
/// entry first.
pub(crate) struct EntryPresenter<'a> {
    gate: &'a Gate,
    viewer: Viewer<'a>,
    /// The marking of each request that has been looked up. It is `None` for a request that the
    /// viewer may not see.
    request_markings: HashMap<RequestId, Option<Marking>>,
    /// The policy that was looked up last, with the position of the entry that recorded it.
    cached_policy: Option<(u64, Policy)>,
}

impl<'a> EntryPresenter<'a> {
    pub fn new(gate: &'a Gate, viewer: Viewer<'a>) -> Self {
        Self {
            gate,
            viewer,
            request_markings: HashMap::new(),
            cached_policy: None,
        }
    }

    /// Returns the entry as the viewer may see it, or `None` if they may not see it at all.
    pub fn present(
        &mut self,
        session: &mut Session<'_>,
        recorded: Recorded,
    ) -> Result<Option<AuditEntry>> {
        let site = self.gate.site();
        let sight = Sight::new(site, self.viewer);
        let Some(marking) = self.entry_marking(session, &recorded.entry)? else {
            return Ok(None);
        };
        let Some(mut recorded) = sight.reveal(marking.attach_to(recorded)) else {
            return Ok(None);
        };

        let mut explanation = None;
        let mut call_record = None;
        match &recorded.entry.event {
            Event::Denied { reason, .. }
            | Event::ClockConfirmed { reason, .. }
            | Event::Reconsidered { reason }
            | Event::Held {
                reason: Some(reason),
                ..
            }
            | Event::Reconciled {
                accepted: Some(reason),
                ..
            } => {
                let marking = self.free_text_marking(session, &recorded)?;
                explanation = sight.reveal_annex(session, marking.attach_to(*reason))?;
            }
            Event::Read(_) => {
                let marking = self.free_text_marking(session, &recorded)?;
                explanation = self.gate.query_text(&sight, session, &recorded, marking)?;
            }
            Event::Called { call, .. } => {
                let mut marking = self.free_text_marking(session, &recorded)?;
                // The call's SQL shows the table's row filters, and its decisions say whether cells
                // were withheld.
                if let Some(table) = &recorded.entry.table {
                    marking = marking.join_label(Some(&site.label_of_table(table)));
                }
                call_record =
                    sight.reveal_annex::<CallRecord>(session, marking.attach_to(*call))?;
                explanation = call_record
                    .as_ref()
                    .and_then(|record| record.refusal.clone());
            }
            _ => {}
        }

        // The metrics of these entries are whatever names the person typed.
        if matches!(
            recorded.entry.event,
            Event::Denied { .. } | Event::Called { .. }
        ) {
            let marking = self.free_text_marking(session, &recorded)?;
            let metrics = std::mem::take(&mut recorded.entry.metrics);
            recorded.entry.metrics = sight.reveal(marking.attach_to(metrics)).unwrap_or_default();
        }

        let label = sight.banner();
        let needs_banner = !label.is_lowest() || recorded.entry.request.is_some();
        Ok(Some(AuditEntry {
            detail: describe(&recorded.entry, explanation.as_deref()),
            explanation,
            call_record,
            banner: if needs_banner {
                Some(label.to_string())
            } else {
                None
            },
            recorded,
        }))
    }

    /// Returns the marking of an entry itself, or `None` if it names a request that the viewer may
    /// not see.
    fn entry_marking(
        &mut self,
        session: &mut Session<'_>,
        entry: &Entry,
    ) -> Result<Option<Marking>> {
        let site = self.gate.site();
        let mut marking = Marking::of(site.labels.lowest());

        let mut named_requests = Vec::from_iter(entry.request);
        if let Event::Rescanned { matching, .. } = &entry.event {
            named_requests.extend_from_slice(matching);
        }
        for id in named_requests {
            let Some(request_marking) = self.request_marking(session, id)? else {
                return Ok(None);
            };
            marking = marking.join_label(request_marking.label());
        }

        // A trace or a rescan is about no request, but still names a table or a feed.
        if entry.request.is_none() {
            if let Some(label) = entry
                .table
                .as_ref()
                .and_then(|table| site.known_label_of(table))
            {
                marking = marking.join_label(Some(&label));
            }
            if let Some(feed) = entry.feed.as_ref().and_then(|name| site.feeds.get(name)) {
                marking = marking.join_label(Some(&feed.label));
            }
        }

        if let Event::Read(_) = &entry.event {
            for table in entry.tables() {
                marking = marking.join_label(Some(&site.label_of_table(table)));
            }
        }
        if let Event::SetAside { label, .. } = &entry.event {
            marking = marking
                .join_stored_labels(&site.labels, label)
                .join_label(Some(&site.highest_feed_label()));
        }
        Ok(Some(marking))
    }

    /// Returns the marking of the names in a request, or `None` if the viewer may not see the
    /// request.
    fn request_marking(
        &mut self,
        session: &mut Session<'_>,
        id: RequestId,
    ) -> Result<Option<Marking>> {
        if let Some(cached) = self.request_markings.get(&id) {
            return Ok(cached.clone());
        }

        let request = session.request(id)?;
        let mut marking = None;
        if self.viewer.sees_request(self.gate.site(), &request) {
            marking = Some(self.gate.contents(session, &request)?.names_marking());
        }
        self.request_markings.insert(id, marking.clone());
        Ok(marking)
    }

    /// Returns the marking of text that the entry's actor wrote or was shown. Such text may name
    /// anything that they were cleared for at the time.
    fn free_text_marking(
        &mut self,
        session: &mut Session<'_>,
        recorded: &Recorded,
    ) -> Result<Marking> {
        let site = self.gate.site();
        let marking = Marking::of(site.labels.lowest()).containing(Content::Values);
        let Some(actor) = &recorded.entry.actor else {
            return Ok(marking);
        };
        if let Event::Denied {
            label: Some(label), ..
        } = &recorded.entry.event
        {
            return Ok(marking.join_stored_labels(&site.labels, [label]));
        }

        let policy = self.policy_at(session, recorded.position)?;
        let Some(person_then) = policy.and_then(|policy| policy.people.get(actor)) else {
            return Ok(marking.join_label(None));
        };
        let clearance_today = site
            .people
            .get(actor)
            .map(|person| person.clearance.to_string());
        Ok(marking.join_stored_labels(
            &site.labels,
            clearance_today.iter().chain([&person_then.clearance]),
        ))
    }

    /// Returns the policy that was in force at a position on the ledger.
    fn policy_at(&mut self, session: &mut Session<'_>, position: u64) -> Result<Option<&Policy>> {
        // Positions only go down, so the cached policy applies until we pass the entry that
        // recorded it.
        let is_cached = self
            .cached_policy
            .as_ref()
            .is_some_and(|(recorded_at, _)| *recorded_at <= position);
        if !is_cached {
            let search = Search {
                event: Some(EventKind::Configured),
                before: Some(position),
                limit: Some(1),
                ..Search::default()
            };
            let last_configured = session.search(&search)?.pop();

            self.cached_policy = None;
            if let Some(recorded) = last_configured
                && let Event::Configured { policy, .. } = recorded.entry.event
            {
                self.cached_policy = Some((recorded.position, policy));
            }
        }
        Ok(self.cached_policy.as_ref().map(|(_, policy)| policy))
    }
}
