//! Operations on feeds.

use icelock_audit::documents;
use icelock_review::exports::Sending;
use icelock_review::status::{FeedStatus, feed_statuses};
use icelock_review::view::{self, Batch, Choice, RequestView};

use crate::{Endpoint, Json, Method, NoInput, Operation, Who};

pub(super) const ALL: &[&dyn Endpoint] = &[&STATUS, &BATCH, &RECEIPT];

pub const STATUS: Operation<(), NoInput, Json<Vec<FeedStatus>>> = Operation {
    method: Method::Get,
    path: "/feeds",
    summary: "Each feed's health",
    command: |_| "status",
    who: Who::Anyone,
    run: |call, (), _| feed_statuses(call.gate, call.viewer()),
};

pub const BATCH: Operation<String, Choice, Json<Batch>> = Operation {
    method: Method::Get,
    path: "/feeds/{feed}/batch",
    summary: "Its deliveries that I can approve and that have no warning",
    command: |_| "approve",
    who: Who::Person,
    run: |call, feed, choice| view::clean_batch(call.gate, call.viewer(), &feed, &choice),
};

pub const RECEIPT: Operation<String, Sending, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/feeds/{feed}/receipt",
    summary: "Ask for the release of a receipt",
    command: |_| "feed receipt",
    who: Who::Person,
    run: |call, feed, sending| {
        let id = documents::receipt(&call.gate.writer()?, call.caller()?, &feed, &sending)?;
        call.request_view(id)
    },
};
