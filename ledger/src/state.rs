//! The states of a request, and the one table that says which event may follow which state.

#[cfg(test)]
mod tests;

use icelock_base::{Error, Result, word_enum};

use crate::{
    ChangeRequest, Entry, Event, EventKind, ExportRequest, FurtherTable, ImportRequest, Kind,
    Recorded, Request, RequestBody, RequestId,
};

word_enum! {
    State {
        Checking = "checking",
        Pending = "pending",
        Quarantined = "quarantined",
        Duplicate = "duplicate",
        Approved = "approved",
        Returned = "returned",
        Rejected = "rejected",
        Withdrawn = "withdrawn",
        Expired = "expired",
        Published = "published",
        Released = "released",
        Retracted = "retracted",
        Purged = "purged",
    }
}

/// Returns the state to which an event leads, or `None` if the event is not allowed in this state.
fn next_state(kind: Kind, state: State, event: EventKind) -> Option<State> {
    let particular = match kind {
        Kind::Import => import_transition(state, event),
        Kind::Export => export_transition(state, event),
        Kind::Change => change_transition(state, event),
    };
    particular.or(review_transition(state, event))
}

/// Holds the transitions that are the same for every kind of request.
fn review_transition(state: State, event: EventKind) -> Option<State> {
    match (state, event) {
        (State::Checking, EventKind::Quarantined) => Some(State::Quarantined),
        (State::Checking, EventKind::Reopened) => Some(State::Pending),
        (State::Pending, EventKind::Decided) => Some(State::Pending),
        (State::Pending, EventKind::Approved) => Some(State::Approved),
        (State::Pending, EventKind::Rejected) => Some(State::Rejected),
        (State::Pending | State::Approved, EventKind::Lapsed) => Some(State::Checking),
        (_, EventKind::Erased) => Some(state),
        _ => None,
    }
}

fn import_transition(state: State, event: EventKind) -> Option<State> {
    match (state, event) {
        (State::Checking, EventKind::Staged) => Some(State::Pending),
        (State::Checking, EventKind::Duplicate) => Some(State::Duplicate),
        (State::Quarantined | State::Checking, EventKind::Rechecked) => Some(State::Checking),
        (State::Rejected, EventKind::Reconsidered) => Some(State::Checking),
        (State::Quarantined, EventKind::Waived) => Some(State::Quarantined),
        (State::Approved, EventKind::Published) => Some(State::Published),
        (State::Published, EventKind::Retracted) => Some(State::Retracted),
        // A delivery can be concealed and purged in any state, until it has been purged.
        (State::Purged, _) => None,
        (_, EventKind::Concealed | EventKind::Revealed) => Some(state),
        (_, EventKind::Purged) => Some(State::Purged),
        _ => None,
    }
}

fn export_transition(state: State, event: EventKind) -> Option<State> {
    match (state, event) {
        (State::Checking, EventKind::Frozen) => Some(State::Pending),
        (State::Checking | State::Pending | State::Returned, EventKind::Withdrawn) => {
            Some(State::Withdrawn)
        }
        (State::Pending | State::Returned, EventKind::Expired) => Some(State::Expired),
        (
            State::Checking | State::Pending | State::Returned | State::Quarantined,
            EventKind::Submitted,
        ) => Some(State::Checking),
        (State::Pending, EventKind::Voted) => Some(State::Pending),
        (State::Pending, EventKind::Returned) => Some(State::Returned),
        (State::Approved, EventKind::Numbered | EventKind::Held) => Some(State::Approved),
        (State::Approved, EventKind::Released) => Some(State::Released),
        _ => None,
    }
}

fn change_transition(state: State, event: EventKind) -> Option<State> {
    match (state, event) {
        (State::Checking, EventKind::Frozen) => Some(State::Pending),
        (State::Checking | State::Pending, EventKind::Withdrawn) => Some(State::Withdrawn),
        (State::Approved, EventKind::Cleansed | EventKind::Repaired | EventKind::Listed) => {
            Some(State::Approved)
        }
        (State::Approved, EventKind::Dropped | EventKind::Undropped) => Some(State::Approved),
        (State::Approved, EventKind::Published) => Some(State::Published),
        // A drop is published at once, and its rows are deleted when its time is up.
        (State::Published, EventKind::Cleansed | EventKind::Listed | EventKind::Deleted) => {
            Some(State::Published)
        }
        _ => None,
    }
}

impl Request {
    /// Returns what a request becomes through an entry. `before` is `None` for the entry that opens
    /// the request. This is the only way in which a request changes.
    pub(crate) fn after(before: Option<Self>, id: RequestId, recorded: &Recorded) -> Result<Self> {
        let Some(mut request) = before else {
            let opened = Self::opened(id, recorded);
            return opened.ok_or_else(|| {
                Error::refused(format!("{id} has an entry before the one that opens it"))
            });
        };

        let event = &recorded.entry.event;
        if request.is_partly_published() && matches!(event, Event::Lapsed { .. }) {
            return Err(Error::refused(format!(
                "{id} is on some of its tables already, so it must be finished"
            )));
        }
        // The entry for the first table has made the request pending already.
        let is_staged_further =
            recorded.entry.is_for_further_table && request.state == State::Pending;
        if is_staged_further
            && matches!(event, Event::Staged { digest, .. } if Some(*digest) == request.digest)
        {
            return Ok(request);
        }
        let Some(state) = next_state(id.kind, request.state, event.kind()) else {
            return Err(Error::refused(format!(
                "{id} is {}, so it cannot be {}",
                request.state,
                event.kind()
            )));
        };
        request.state = state;

        match (event, &mut request.body) {
            (Event::Erased(erasure), _) => {
                request.lacks_originals |= !erasure.vault.is_empty();
                // `updated_at` must go on saying when the request was published or released.
                return Ok(request);
            }
            (Event::Concealed { by } | Event::Purged { by }, RequestBody::Import(import)) => {
                import.concealed_by = Some(*by);
            }
            (Event::Revealed { .. }, RequestBody::Import(import)) => import.concealed_by = None,
            (Event::Numbered { sequence }, RequestBody::Export(export)) => {
                export.sequence = Some(*sequence)
            }
            (Event::Submitted { label, .. }, RequestBody::Export(export)) => {
                export.is_submission = true;
                request.label = Some(label.clone());
            }
            (Event::Rechecked | Event::Reconsidered { .. }, _) => request.digest = None,
            (Event::Published, _) => request.record_publication(&recorded.entry),
            _ => request.digest = event.dossier().or(request.digest),
        }

        request.updated_at = recorded.time;
        request.blocked_on = None;
        Ok(request)
    }

    /// A request that commits to several tables stays approved until each commit is recorded.
    fn record_publication(&mut self, entry: &Entry) {
        match self
            .more_tables
            .iter_mut()
            .find(|more| Some(&more.table) == entry.table.as_ref())
        {
            Some(further) => further.snapshot = entry.snapshot,
            None => self.snapshot = entry.snapshot,
        }
        let is_for_one_of_several = !self.more_tables.is_empty() && entry.more_tables.is_empty();
        let has_all =
            self.snapshot.is_some() && self.more_tables.iter().all(|more| more.snapshot.is_some());
        if is_for_one_of_several && !has_all {
            self.state = State::Approved;
        }
    }

    /// Returns the request that an entry opens, or `None` if its event does not open a request of
    /// this kind.
    fn opened(id: RequestId, recorded: &Recorded) -> Option<Self> {
        let entry = &recorded.entry;
        let new = |body, by_key, label| Self {
            id,
            state: State::Checking,
            created_at: recorded.time,
            updated_at: recorded.time,
            by: entry.actor.clone(),
            by_key,
            label,
            table: entry.table.clone(),
            more_tables: entry
                .more_tables
                .iter()
                .map(|table| FurtherTable {
                    table: table.clone(),
                    snapshot: None,
                })
                .collect(),
            digest: None,
            snapshot: None,
            lacks_originals: false,
            blocked_on: None,
            body,
        };

        match id.kind {
            Kind::Import => {
                let Event::Received {
                    manifest,
                    signature,
                    key,
                    sequence,
                    label,
                    declared,
                    date,
                    signing,
                    without_manifest,
                    ..
                } = &entry.event
                else {
                    return None;
                };
                let import = ImportRequest {
                    feed: entry.feed.clone(),
                    sequence: *sequence,
                    manifest: manifest.clone(),
                    signature: *signature,
                    declared: declared.clone(),
                    concealed_by: None,
                    date: *date,
                    signed_with: signing
                        .as_ref()
                        .and_then(|signing| signing.signed_with.clone()),
                    sent_file: without_manifest
                        .as_ref()
                        .and_then(|sent| sent.files.first().cloned()),
                    is_unsigned: without_manifest
                        .as_ref()
                        .is_some_and(|sent| sent.is_unsigned),
                };
                Some(new(RequestBody::Import(import), *key, label.clone()))
            }
            Kind::Export => {
                let Event::Requested {
                    key,
                    destination,
                    label,
                    is_raw,
                    ..
                } = &entry.event
                else {
                    return None;
                };
                let export = ExportRequest {
                    destination: destination.clone(),
                    sequence: None,
                    metrics: entry.metrics.clone(),
                    is_whole_table: *is_raw,
                    is_submission: false,
                };
                let mut request = new(RequestBody::Export(export), *key, Some(label.clone()));
                request.snapshot = entry.snapshot;
                Some(request)
            }
            Kind::Change => {
                let Event::Proposed { key, action, label } = &entry.event else {
                    return None;
                };
                let change = ChangeRequest {
                    action: *action,
                    feed: entry.feed.clone(),
                };
                Some(new(RequestBody::Change(change), *key, Some(label.clone())))
            }
        }
    }
}
