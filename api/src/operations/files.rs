//! Operations on files that cross the gate as they are.

use icelock_ledger::{RequestId, TypedFile};
use icelock_review::reading::{fetch, list_files};
use icelock_review::submissions::{self, SubmissionBody, VoteBody};
use icelock_review::view::RequestView;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::operation::{Endpoint, Method, NoInput, Operation, Who};
use crate::output::{Json, Stream};

pub(super) const ALL: &[&dyn Endpoint] = &[&LIST, &FETCH, &SUBMIT, &VOTE, &RETURN];

pub const LIST: Operation<RequestId, NoInput, Json<Vec<TypedFile>>> = Operation {
    method: Method::Get,
    path: "/requests/{id}/files",
    summary: "The files of a request that I may fetch",
    command: |_| "fetch",
    who: Who::Person,
    run: |call, id, _| list_files(call.gate, call.caller()?, id),
};

pub const FETCH: Operation<RequestId, FileName, Stream> = Operation {
    method: Method::Get,
    path: "/requests/{id}/file",
    summary: "One of those files, which is recorded as a read",
    command: |_| "fetch",
    who: Who::Person,
    run: |call, id, query| fetch(call.gate, call.caller()?, id, &query.name),
};

pub const SUBMIT: Operation<(), SubmissionBody, Json<RequestView>> = Operation {
    method: Method::Upload,
    path: "/submissions",
    summary: "Ask for the release of files, or give such a request a new version",
    command: |_| "submit",
    who: Who::Person,
    run: |call, (), body| {
        let id = submissions::submit(&call.gate.writer()?, call.caller()?, body, &call.uploads)?;
        call.request_view(id)
    },
};

pub const VOTE: Operation<RequestId, VoteBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/requests/{id}/votes",
    summary: "Accept submitted files, or ask for a change to them",
    command: |_| "vote",
    who: Who::Person,
    run: |call, id, body| {
        submissions::vote(call.gate, call.caller()?, id, &body)?;
        call.request_view(id)
    },
};

pub const RETURN: Operation<RequestId, ReturnBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/requests/{id}/return",
    summary: "Send submitted files back for changes",
    command: |_| "return",
    who: Who::Person,
    run: |call, id, body| {
        submissions::send_back(call.gate, call.caller()?, id, &body.reason)?;
        call.request_view(id)
    },
};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReturnBody {
    /// The requester reads this.
    pub reason: String,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FileName {
    pub name: String,
}
