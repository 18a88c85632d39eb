//! Operations on declared metrics, for people and for agents.

use icelock_exporter::MetricView;
use icelock_review::agents::{self, Offer};
use icelock_review::exports;
use serde_json::Value;

use crate::{Endpoint, Json, Method, NoInput, Operation, Who};

pub(super) const ALL: &[&dyn Endpoint] = &[&LIST, &SHOW, &TOOLS, &CALL_TOOL];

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
