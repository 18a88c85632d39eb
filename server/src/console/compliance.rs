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

use super::frame::{Frame, render};
use super::{non_blank_lines, words};
use crate::call::HttpCall;
use crate::route::redirect;

const ENTRIES_PER_PAGE: u64 = 50;

/// The name of each field of the audit page's search form, and an example of its value.
const SEARCH_FIELDS: [(&str, &str); 9] = [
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
    search_fields: Vec<SearchField>,
    entries: Vec<AuditEntry>,
    /// The address of the next older page, if there is one.
    older: Option<String>,
    downloads: [DownloadLink; 4],
}

struct SearchField {
    name: &'static str,
    value: String,
    example: &'static str,
}

struct DownloadLink {
    name: &'static str,
    url: String,
}

/// Shows the health of each feed.
pub fn feeds(call: &HttpCall<'_>) -> Result<Response> {
    let feeds = call.run(&feeds::STATUS, (), NoInput {})?;
    let destinations = call.gate.site().destinations.keys().cloned().collect();

    let frame = Frame::new(call, "Feeds", feeds.iter().map(|feed| &feed.banner));
    render(&FeedsPage {
        frame,
        feeds,
        destinations,
    })
}

/// Asks for the release of a feed's receipt, and shows the new request.
pub fn request_receipt(call: &HttpCall<'_>) -> Result<Response> {
    let sending = Sending {
        destination: call.form_field("destination"),
        purpose: call.form_field("purpose"),
    };
    let request = call.run(&feeds::RECEIPT, call.parameter.to_owned(), sending)?;
    Ok(redirect(&format!("/requests/{}", request.id)))
}

/// Lists the tables.
pub fn tables(call: &HttpCall<'_>) -> Result<Response> {
    let tables = call.run(&tables::LIST, (), NoInput {})?;
    let frame = Frame::new(
        call,
        "Tables",
        tables.iter().filter_map(|table| table.label.as_ref()),
    );
    render(&TablesPage { frame, tables })
}

/// Shows the lineage of one table.
pub fn lineage(call: &HttpCall<'_>) -> Result<Response> {
    let lineage = call.run(
        &tables::LINEAGE,
        call.parse_parameter()?,
        call.parse_query()?,
    )?;
    let frame = Frame::new(call, lineage.table.to_string(), [&lineage.banner]);
    render(&LineagePage { frame, lineage })
}

/// Shows the form for tracing rows, and the trace once the form has been posted. The conditions
/// come by POST, so that no value stays in a browser's history.
pub fn trace(call: &HttpCall<'_>) -> Result<Response> {
    call.gate.require_auditor(call.viewer()?, "trace")?;

    let table = call.form_field("table");
    let conditions = call.form_field("conditions").replace("\r\n", "\n");
    let trace = if table.is_empty() {
        None
    } else {
        let body = TraceBody {
            filters: non_blank_lines(&conditions),
        };
        Some(call.run(&tables::TRACE, table.parse()?, body)?)
    };

    let views = call.run(&tables::LIST, (), NoInput {})?;
    let mut labels = Vec::from_iter(views.iter().filter_map(|view| view.label.as_ref()));
    if let Some(trace) = &trace {
        labels.push(&trace.banner);
    }

    let frame = Frame::new(call, "Trace a row", labels);
    let tables = views
        .iter()
        .filter(|view| view.has_lineage)
        .map(|view| view.table.to_string())
        .collect();
    render(&TracePage {
        frame,
        tables,
        table,
        conditions,
        trace,
    })
}

/// Searches the ledger, and shows the newest entries first.
pub fn audit(call: &HttpCall<'_>) -> Result<Response> {
    let query: AuditQuery = call.parse_query()?;
    let page = call.run(
        &audit::SEARCH,
        (),
        AuditQuery {
            limit: Some(ENTRIES_PER_PAGE),
            ..query.clone()
        },
    )?;

    let mut search_fields = Vec::new();
    for (name, example) in SEARCH_FIELDS {
        search_fields.push(SearchField {
            name,
            value: call.query_field(name).unwrap_or_default(),
            example,
        });
    }

    render(&AuditPage {
        frame: Frame::new(
            call,
            "Audit",
            page.items.iter().filter_map(|entry| entry.banner.as_ref()),
        ),
        search_fields,
        older: page
            .older
            .map(|before| call.url_with("/audit", "before", &before)),
        entries: page.items.into_iter().rev().collect(),
        downloads: download_links(call, query),
    })
}

/// Returns the audit page's downloads. They cover the whole search or its period, and not only the
/// page that is shown.
fn download_links(call: &HttpCall<'_>, query: AuditQuery) -> [DownloadLink; 4] {
    let period = serde_urlencoded::to_string([("since", query.since), ("until", query.until)])
        .unwrap_or_default();
    [
        DownloadLink {
            name: "CSV",
            url: call.url_with("/api/v1/audit/entries.csv", "before", ""),
        },
        DownloadLink {
            name: "JSON Lines",
            url: call.url_with("/api/v1/audit/entries.jsonl", "before", ""),
        },
        DownloadLink {
            name: "Signed report of this period",
            url: format!("/api/v1/audit/report?{period}"),
        },
        DownloadLink {
            name: "OpenLineage events",
            url: format!("/api/v1/audit/lineage.jsonl?{period}"),
        },
    ]
}
