//! Operations on tables.

use icelock_audit::lineage::{Lineage, Trace, lineage, trace};
use icelock_base::Result;
use icelock_exporter::Filter;
use icelock_review::exports::{self, TransferBody};
use icelock_review::holds::{HoldBody, HoldView, place_hold};
use icelock_review::tables::{self, SnapshotView, TableView};
use icelock_review::view::RequestView;
use icelock_site::TableName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Endpoint, Json, Method, NoInput, Operation, Who};

pub(super) const ALL: &[&dyn Endpoint] = &[&LIST, &HISTORY, &LINEAGE, &HOLD, &EXPORT, &TRACE];

pub const LIST: Operation<(), NoInput, Json<Vec<TableView>>> = Operation {
    method: Method::Get,
    path: "/tables",
    summary: "List tables",
    command: |_| "table list",
    who: Who::Anyone,
    run: |call, (), _| tables::list_tables(call.gate, call.viewer()),
};

pub const HISTORY: Operation<TableName, NoInput, Json<Vec<SnapshotView>>> = Operation {
    method: Method::Get,
    path: "/tables/{table}/history",
    summary: "The snapshots of main",
    command: |_| "table history",
    who: Who::Anyone,
    run: |call, table, _| tables::table_history(call.gate, call.viewer(), &table),
};

pub const LINEAGE: Operation<TableName, Before, Json<Lineage>> = Operation {
    method: Method::Get,
    path: "/tables/{table}/lineage",
    summary: "From deliveries through snapshots to releases",
    command: |_| "lineage",
    who: Who::Anyone,
    run: |call, table, page| lineage(call.gate, call.viewer(), &table, page.before),
};

pub const HOLD: Operation<TableName, HoldBody, Json<HoldView>> = Operation {
    method: Method::Post,
    path: "/tables/{table}/holds",
    summary: "Place a hold, or make one longer",
    command: |_| "table hold",
    who: Who::Auditor,
    run: |call, table, body| place_hold(&call.gate.writer()?, call.caller()?, &table, &body),
};

pub const EXPORT: Operation<TableName, TransferBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/tables/{table}/export",
    summary: "Ask for the release of the table, or of what has changed in it",
    command: |_| "table export",
    who: Who::Person,
    run: |call, table, sending| {
        let id =
            exports::request_table_export(&call.gate.writer()?, call.caller()?, &table, &sending)?;
        call.request_view(id)
    },
};

pub const TRACE: Operation<TableName, TraceBody, Json<Trace>> = Operation {
    method: Method::Post,
    path: "/tables/{table}/trace",
    summary: "From rows to their deliveries",
    command: |_| "trace",
    who: Who::AuditorOrAdministrator,
    run: |call, table, body| {
        let filters = body
            .filters
            .iter()
            .map(|filter| filter.parse())
            .collect::<Result<Vec<Filter>>>()?;
        trace(call.gate, call.viewer(), &table, &filters)
    },
};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Before {
    /// A position on the ledger.
    pub before: Option<u64>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TraceBody {
    /// The conditions, each like `COLUMN=VALUE`. They are sent in the body, so that no proxy logs
    /// them.
    pub filters: Vec<String>,
}
