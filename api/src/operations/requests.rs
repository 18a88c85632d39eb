//! Operations that list, show, decide and open requests.

use icelock_audit::documents;
use icelock_base::Digest;
use icelock_ledger::{RequestId, Verdict};
use icelock_review::agents::ExportBody;
use icelock_review::changes::{self, ChangeBody};
use icelock_review::comments::{CommentBody, comment};
use icelock_review::decide::{DecisionRequest, decide};
use icelock_review::view::{self, Queue, RequestQuery, RequestView};
use icelock_review::waive::{WaiverRequest, waive};
use icelock_review::{Presigned, Signing, exports};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::output::{Paged, Tar};
use crate::{Endpoint, Json, Method, NoInput, Operation, Who};

pub(super) const ALL: &[&dyn Endpoint] = &[
    &QUEUE, &LIST, &SHOW, &SUMMARY, &DECIDE, &WAIVE, &COMMENT, &EVIDENCE, &REOPEN, &WITHDRAW,
    &PROPOSE, &EXPORT,
];

pub const QUEUE: Operation<(), NoInput, Json<Queue>> = Operation {
    method: Method::Get,
    path: "/queue",
    summary: "What waits for me",
    command: |_| "queue",
    who: Who::Anyone,
    run: |call, (), _| view::review_queue(call.gate, call.viewer()),
};

pub const LIST: Operation<(), RequestQuery, Paged<RequestView>> = Operation {
    method: Method::Get,
    path: "/requests",
    summary: "List requests",
    command: |_| "list",
    who: Who::Anyone,
    run: |call, (), mut query| {
        query.limit = call.page_size(query.limit);
        view::list_requests(call.gate, call.viewer(), &query)
    },
};

pub const SHOW: Operation<RequestId, NoInput, Json<RequestView>> = Operation {
    method: Method::Get,
    path: "/requests/{id}",
    summary: "One request, with its profile or its rows",
    command: |_| "show",
    who: Who::Anyone,
    run: |call, id, _| view::show_request(call.gate, call.viewer(), id),
};

/// Unlike [`SHOW`], this does not count as a look at the request.
pub const SUMMARY: Operation<RequestId, NoInput, Json<RequestView>> = Operation {
    method: Method::Get,
    path: "/requests/{id}/summary",
    summary: "One request, as a list has it",
    command: |_| "show",
    who: Who::Anyone,
    run: |call, id, _| view::request_summary(call.gate, call.viewer(), id),
};

pub const DECIDE: Operation<RequestId, DecisionBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/requests/{id}/decision",
    summary: "Approve or reject",
    command: |body| body.verdict.as_str(),
    who: Who::Person,
    run: |call, id, body| {
        let signing = body
            .signed
            .as_ref()
            .map_or(Signing::Site, Signing::Presigned);
        let digest = if body.was_shown {
            Some(body.digest)
        } else {
            None
        };
        let ruling = DecisionRequest {
            request: id,
            verdict: body.verdict,
            reason: &body.reason,
            digest,
            queries: &body.queries,
            message: body.message.as_deref(),
            signing,
        };
        decide(call.gate, call.caller()?, &ruling)?;
        call.request_view(id)
    },
};

pub const WAIVE: Operation<RequestId, WaiverBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/requests/{id}/waiver",
    summary: "Waive one rule's match in one file",
    command: |_| "waive",
    who: Who::Person,
    run: |call, id, body| {
        let file = body.file.to_string();
        let waiver = WaiverRequest {
            request: id,
            rule: &body.rule,
            file: Some(&file),
            reason: &body.reason,
        };
        waive(
            call.gate,
            call.caller()?,
            &waiver,
            body.signed
                .as_ref()
                .map_or(Signing::Site, Signing::Presigned),
        )?;
        call.request_view(id)
    },
};

pub const COMMENT: Operation<RequestId, CommentBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/requests/{id}/comments",
    summary: "Write to its author, or to its reviewers",
    command: |_| "comment",
    who: Who::Person,
    run: |call, id, body| {
        comment(call.gate, call.caller()?, id, &body)?;
        call.request_view(id)
    },
};

pub const EVIDENCE: Operation<RequestId, NoInput, Tar> = Operation {
    method: Method::Get,
    path: "/requests/{id}/evidence",
    summary: "Signed evidence, as a tar file",
    command: |_| "audit evidence",
    who: Who::AuditorOrAdministrator,
    run: |call, id, _| documents::evidence(call.gate, call.viewer(), id),
};

pub const REOPEN: Operation<RequestId, ReopeningBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/requests/{id}/reopening",
    summary: "Have a rejected delivery checked and reviewed again",
    command: |_| "reopen",
    who: Who::Person,
    run: |call, id, body| {
        icelock_review::intake::reopen(&call.gate.writer()?, call.caller()?, id, &body.reason)?;
        call.request_view(id)
    },
};

pub const WITHDRAW: Operation<RequestId, NoInput, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/requests/{id}/withdrawal",
    summary: "Withdraw an export or a change that I asked for",
    command: |_| "withdraw",
    who: Who::Person,
    run: |call, id, _| {
        exports::withdraw(&call.gate.writer()?, call.caller()?, id)?;
        call.request_view(id)
    },
};

pub const PROPOSE: Operation<(), ChangeBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/changes",
    summary: "Ask for a change to a table, such as a retraction, a purge or an erasure",
    command: |body| body.action.as_str(),
    who: Who::Person,
    run: |call, (), body| {
        let id = changes::propose(&call.gate.writer()?, call.caller()?, &body)?;
        call.request_view(id)
    },
};

pub const EXPORT: Operation<(), ExportBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/exports",
    summary: "Ask for the release of declared metrics",
    command: |_| "export",
    who: Who::Person,
    run: |call, (), body| {
        let id = exports::request_export(&call.gate.writer()?, call.caller()?, &body.ask()?)?;
        call.request_view(id)
    },
};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DecisionBody {
    pub verdict: Verdict,
    /// The request's digest, as it was shown.
    pub digest: Digest,
    /// Whether the reviewer was shown the digest. It is false if a program fetched the digest for a
    /// reviewer who gave none. A request that has changed since they may have seen it is then not
    /// approved.
    #[serde(default = "default_true")]
    pub was_shown: bool,
    pub reason: String,
    /// The `entry` of each of the reviewer's queries of this request that is attached.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub queries: Vec<u64>,
    /// A rejection's message for the sender of a delivery. It leaves the site in the feed's
    /// receipt.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The reviewer's signature, in the namespace `icelock-decision`. Only a browser's session may
    /// leave it out.
    pub signed: Option<Presigned>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WaiverBody {
    pub rule: String,
    pub file: Digest,
    pub reason: String,
    /// The reviewer's signature, in the namespace `icelock-waiver`. Only a browser's
    /// session may leave it out.
    pub signed: Option<Presigned>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReopeningBody {
    pub reason: String,
}

fn default_true() -> bool {
    true
}
