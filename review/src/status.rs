//! Each feed's health, for the operators who cannot see past the diode.

use std::collections::BTreeSet;

use chrono::{DateTime, TimeDelta, Utc};
use icelock_ledger::{Kind, Request, RequestFilter, RequestId, State};
use icelock_site::Feed;
use icelock_trust::Result;
use serde::Serialize;

use crate::{Gate, Viewer};

#[derive(Debug, Clone, Serialize)]
pub struct FeedStatus {
    pub feed: String,
    pub last: Option<DeliveryBrief>,
    /// Runs of numbers, first and last, of which no delivery has passed the checks or is arriving.
    pub missing: Vec<[u64; 2]>,
    pub arriving: Vec<DeliveryBrief>,
    pub pending: usize,
    /// The last delivery that passed the checks, plus the contract's `frequency`.
    pub due_at: Option<DateTime<Utc>>,
    pub late: bool,
}

#[derive(Debug, Clone, Serialize)]
pub struct DeliveryBrief {
    pub id: RequestId,
    pub sequence: Option<u64>,
    pub state: State,
    pub received_at: DateTime<Utc>,
    pub blocked_on: Option<String>,
}

impl Gate {
    pub fn status(&self, viewer: Viewer<'_>) -> Result<Vec<FeedStatus>> {
        self.site().feeds.values().filter(|feed| viewer.sees_feed(feed)).map(|feed| self.feed_status(feed)).collect()
    }

    fn feed_status(&self, feed: &Feed) -> Result<FeedStatus> {
        let filter =
            RequestFilter { kind: Some(Kind::Import), channel: Some(feed.name.clone()), ..RequestFilter::default() };
        let mut requests = self.ledger.read()?.requests(&filter)?;
        // What someone else signed says nothing about which numbers this feed's senders have used.
        requests.retain(|request| {
            request.state != State::Duplicate
                && (request.state != State::Quarantined
                    || request.by.as_ref().is_some_and(|by| feed.signers.contains(by)))
        });
        let in_state = |state| requests.iter().filter(move |request| request.state == state);
        let accounted = requests.iter().filter(|request| request.state != State::Quarantined);
        let passed = accounted.clone().filter(|request| request.state != State::Checking);
        let frequency =
            self.configuration.feeds.frequency(&feed.name).and_then(|frequency| TimeDelta::from_std(frequency).ok());
        let due_at = passed
            .map(|request| request.created_at)
            .max()
            .zip(frequency)
            .and_then(|(last, frequency)| last.checked_add_signed(frequency));
        let highest = requests.iter().filter_map(|request| request.sequence).max().unwrap_or(0);
        Ok(FeedStatus {
            feed: feed.name.clone(),
            last: requests.last().map(DeliveryBrief::of),
            missing: gaps(&accounted.filter_map(|request| request.sequence).collect(), highest),
            arriving: in_state(State::Checking).map(DeliveryBrief::of).collect(),
            pending: in_state(State::Pending).count(),
            late: due_at.is_some_and(|due_at| due_at < Utc::now()),
            due_at,
        })
    }
}

impl DeliveryBrief {
    fn of(request: &Request) -> Self {
        let Request { id, sequence, state, created_at, .. } = *request;
        Self { id, sequence, state, received_at: created_at, blocked_on: request.blocked_on.clone() }
    }
}

/// The runs of numbers from 1 to `highest` that are not `present`.
fn gaps(present: &BTreeSet<u64>, highest: u64) -> Vec<[u64; 2]> {
    let ends = present.iter().copied().chain([highest + 1]);
    let starts = [0].into_iter().chain(present.iter().copied());
    starts
        .zip(ends)
        .filter(|(before, after)| before + 1 < *after)
        .map(|(before, after)| [before + 1, after - 1])
        .collect()
}
