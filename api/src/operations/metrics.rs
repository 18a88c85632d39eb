//! Operations on declared metrics, for people and for agents.

use icelock_exporter::MetricView;
use icelock_review::agents::{self, Offer};
use icelock_review::exports;
use icelock_review::reports::{self, ReportView, RunBody};
use icelock_review::view::RequestView;
use serde_json::Value;

use crate::{Endpoint, Json, Method, NoInput, Operation, Who};

pub(super) const ALL: &[&dyn Endpoint] = &[&LIST, &SHOW, &REPORTS, &RUN_REPORT, &TOOLS, &CALL_TOOL];

pub const LIST: Operation<(), NoInput, Json<Vec<MetricView>>> = Operation {
    method: Method::Get,
    path: "/metrics",
    summary: "What may be asked for",
    command: |_| "metrics list",
    who: Who::Anyone,
    run: |call, (), _| exports::list_metrics(call.gate, call.viewer()),
};

pub const SHOW: Operation<String, NoInput, Json<MetricView>> = Operation {
    method: Method::Get,
    path: "/metrics/{name}",
    summary: "One metric",
    command: |_| "metrics show",
    who: Who::Anyone,
    run: |call, name, _| exports::describe_metric(call.gate, call.viewer(), &name),
};

pub const REPORTS: Operation<(), NoInput, Json<Vec<ReportView>>> = Operation {
    method: Method::Get,
    path: "/reports",
    summary: "The saved reports",
    command: |_| "report list",
    who: Who::Anyone,
    run: |call, (), _| reports::list_reports(call.gate, call.viewer()),
};

pub const RUN_REPORT: Operation<String, RunBody, Json<RequestView>> = Operation {
    method: Method::Post,
    path: "/reports/{report}/runs",
    summary: "Ask for the release of a saved report, for one period",
    command: |_| "report run",
    who: Who::Person,
    run: |call, name, body| {
        let id = reports::run_report(&call.gate.writer()?, call.caller()?, &name, &body)?;
        call.request_view(id)
    },
};

pub const TOOLS: Operation<(), NoInput, Json<Vec<Offer>>> = Operation {
    method: Method::Get,
    path: "/tools",
    summary: "An agent's tools, which /mcp serves too",
    command: |_| "mcp",
    who: Who::Person,
    run: |call, (), _| agents::list_tools(call.gate, call.caller()?),
};

pub const CALL_TOOL: Operation<String, Value, Json<Value>> = Operation {
    method: Method::Post,
    path: "/tools/{name}",
    summary: "Call one, with its arguments as the body",
    command: |_| "mcp",
    who: Who::Person,
    run: |call, name, arguments| agents::call_tool(call.gate, call.caller()?, &name, arguments),
};
