//! Operations for readers: queries, and the credentials of their engines.

use icelock_ledger::Via;
use icelock_review::reading::clients::{self, ClientView, NewClient, Renewal};
use icelock_review::reading::{self, Principal, QueryBody, QueryView};

use crate::{Endpoint, Json, Method, NoInput, Operation, Who};

pub(super) const ALL: &[&dyn Endpoint] = &[
    &SQL,
    &LIST_CLIENTS,
    &CREATE_CLIENT,
    &RENEW_CLIENT,
    &REVOKE_CLIENT,
];

pub const SQL: Operation<(), QueryBody, Json<QueryView>> = Operation {
    method: Method::Post,
    path: "/sql",
    summary: "Query published rows, or a delivery that I review",
    command: |_| "sql",
    who: Who::Person,
    run: |call, (), body| {
        let principal = Principal::from(call.caller()?.clone());
        reading::query(call.gate, &principal, &body, Via::Sql)?.into_view()
    },
};

pub const LIST_CLIENTS: Operation<(), NoInput, Json<Vec<ClientView>>> = Operation {
    method: Method::Get,
    path: "/clients",
    summary: "List client credentials",
    command: |_| "client list",
    who: Who::Anyone,
    run: |call, (), _| clients::list(call.gate, call.viewer()),
};

pub const CREATE_CLIENT: Operation<(), NewClient, Json<ClientView>> = Operation {
    method: Method::Post,
    path: "/clients",
    summary: "Make credentials with which an engine reads in my name",
    command: |_| "client create",
    who: Who::Person,
    run: |call, (), body| clients::create(call.gate, call.caller()?, &body),
};

pub const RENEW_CLIENT: Operation<String, Renewal, Json<ClientView>> = Operation {
    method: Method::Post,
    path: "/clients/{client}/renewal",
    summary: "Give my client credentials a new end",
    command: |_| "client renew",
    who: Who::Person,
    run: |call, id, body| clients::renew(call.gate, call.caller()?, &id, &body),
};

pub const REVOKE_CLIENT: Operation<String, NoInput, Json<ClientView>> = Operation {
    method: Method::Post,
    path: "/clients/{client}/revocation",
    summary: "End client credentials for good",
    command: |_| "client revoke",
    who: Who::Anyone,
    run: |call, id, _| clients::revoke(call.gate, call.viewer(), &id),
};
