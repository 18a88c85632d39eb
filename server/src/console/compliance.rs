//! The pages of operators and auditors.

use askama::Template;
use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::tables::TraceBody;
use icelock_api::operations::{audit, feeds, tables};
use icelock_audit::lineage::{Lineage, Trace};
use icelock_audit::search::{AuditEntry, AuditQuery};
use icelock_base::{Result, text};
use icelock_review::exports::Sending;
use icelock_review::status::FeedStatus;
use icelock_review::tables::TableView;

use super::frame::{Frame, html};
use super::words;
use crate::call::Call;
use crate::route::redirect;

const ENTRIES_IN_A_PAGE: u64 = 50;

#[derive(Template)]
#[template(path = "feeds.html")]
struct FeedsPage {
    frame: Frame,
    feeds: Vec<FeedStatus>,
    destinations: Vec<String>,
}

#[derive(Template)]
#[template(path = "tables.html")]
struct TablesPage {
    frame: Frame,
    tables: Vec<TableView>,
}

#[derive(Template)]
#[template(path = "lineage.html")]
struct LineagePage {
    frame: Frame,
    lineage: Lineage,
}

#[derive(Template)]
#[template(path = "trace.html")]
struct TracePage {
    frame: Frame,
    tables: Vec<String>,
    table: String,
    conditions: String,
    trace: Option<Trace>,
}

#[derive(Template)]
#[template(path = "audit.html")]
struct AuditPage {
    frame: Frame,
    /// Each filter's name, its value, and an example.
    filters: Vec<(&'static str, String, &'static str)>,
    entries: Vec<AuditEntry>,
    older: Option<String>,
    /// Each one's name and address.
    downloads: [(&'static str, String); 4],
}

pub fn feeds(call: &Call<'_>) -> Result<Response> {
    let (feeds, destinations) =
        (call.run(&feeds::STATUS, (), NoInput {})?, call.gate.site().destinations.keys().cloned().collect());
    html(&FeedsPage { frame: Frame::new(call, "Feeds", feeds.iter().map(|feed| &feed.banner)), feeds, destinations })
}

pub fn receipt(call: &Call<'_>) -> Result<Response> {
    let sending = Sending { destination: call.field("destination"), purpose: call.field("purpose") };
    let request = call.run(&feeds::RECEIPT, call.parameter.to_owned(), sending)?;
    Ok(redirect(&format!("/requests/{}", request.id)))
}

pub fn tables(call: &Call<'_>) -> Result<Response> {
    let tables = call.run(&tables::LIST, (), NoInput {})?;
    html(&TablesPage { frame: Frame::new(call, "Tables", tables.iter().flat_map(|table| &table.label)), tables })
}

pub fn lineage(call: &Call<'_>) -> Result<Response> {
    let lineage = call.run(&tables::LINEAGE, call.parameter()?, call.query()?)?;
    html(&LineagePage { frame: Frame::new(call, lineage.table.to_string(), [&lineage.banner]), lineage })
}

/// The conditions come by POST, so that no value stays in a browser's history.
pub fn trace(call: &Call<'_>) -> Result<Response> {
    let (viewer, table, conditions) =
        (call.viewer()?, call.field("table"), call.field("conditions").replace("\r\n", "\n"));
    call.gate.require_auditor(viewer, "trace")?;
    let asked =
        TraceBody { filters: conditions.lines().filter(|line| !line.trim().is_empty()).map(str::to_owned).collect() };
    let trace = (!table.is_empty()).then(|| call.run(&tables::TRACE, table.parse()?, asked)).transpose()?;
    let tables = call.run(&tables::LIST, (), NoInput {})?;
    let frame = Frame::new(
        call,
        "Trace a row",
        tables.iter().flat_map(|table| &table.label).chain(trace.iter().map(|trace| &trace.banner)),
    );
    html(&TracePage {
        frame,
        tables: tables.iter().map(|table| table.table.to_string()).collect(),
        table,
        conditions,
        trace,
    })
}

pub fn audit(call: &Call<'_>) -> Result<Response> {
    let (query, pairs): (AuditQuery, _) = (call.query()?, call.query_pairs());
    let page = call.run(&audit::SEARCH, (), AuditQuery { limit: Some(ENTRIES_IN_A_PAGE), ..query.clone() })?;
    let examples = [
        ("request", "I-12"),
        ("event", "decided"),
        ("actor", ""),
        ("feed", ""),
        ("table", ""),
        ("snapshot", ""),
        ("metric", ""),
        ("since", "7d"),
        ("until", "2026-03-31"),
    ];
    let value =
        |name: &str| pairs.iter().find(|(key, _)| key == name).map(|(_, value)| value.clone()).unwrap_or_default();
    let span = serde_urlencoded::to_string([("since", query.since), ("until", query.until)]).unwrap_or_default();
    html(&AuditPage {
        frame: Frame::new(call, "Audit", page.items.iter().flat_map(|entry| &entry.banner)),
        filters: examples.map(|(name, example)| (name, value(name), example)).into(),
        older: page.older.map(|before| call.url_with("/audit", "before", &before)),
        entries: page.items.into_iter().rev().collect(),
        downloads: [
            ("CSV", call.url_with("/api/v1/audit/entries.csv", "before", "")),
            ("JSON Lines", call.url_with("/api/v1/audit/entries.jsonl", "before", "")),
            ("Signed report of this period", format!("/api/v1/audit/report?{span}")),
            ("OpenLineage events", format!("/api/v1/audit/lineage.jsonl?{span}")),
        ],
    })
}
