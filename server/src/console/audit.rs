//! The page on which auditors search the ledger, and download from it.

use askama::Template;
use axum::response::Response;
use icelock_api::operations::audit;
use icelock_api::{Download, Output, Tar};
use icelock_audit::SearchNames;
use icelock_audit::documents::Span;
use icelock_audit::search::{AuditEntry, AuditQuery};
use icelock_base::{Error, ErrorKind, Result, text};
use icelock_ledger::EventKind;

use super::forms::Form;
use super::frame::{Frame, render, with_status_of};
use super::words;
use crate::api::respond;
use crate::call::HttpCall;

const ENTRIES_PER_PAGE: u64 = 50;

#[derive(Template)]
#[template(path = "audit.html")]
struct AuditPage<'a> {
    frame: Frame<'a>,
    form: &'a Form,
    names: SearchNames,
    events: Vec<&'static str>,
    entries: Vec<AuditEntry>,
    /// The address of the next older page, if there is one.
    older: Option<String>,
}

/// Searches the ledger, and shows the newest entries first. The buttons for downloads send the same
/// form, so a download covers what was typed last.
pub fn search(call: &HttpCall<'_>) -> Result<Response> {
    call.gate.require_auditor(call.viewer()?, "audit search")?;
    let mut form = Form::of(call.query_pairs());
    let mut entries = Vec::new();
    let mut older = None;

    let outcome = parse_query(call).and_then(|query| {
        if let Some(kind) = call.query_field("download") {
            return download(
                call,
                &kind,
                AuditQuery {
                    before: None,
                    ..query
                },
            )
            .map(Some);
        }
        let page = call.run(
            &audit::SEARCH,
            (),
            AuditQuery {
                limit: Some(ENTRIES_PER_PAGE),
                ..query
            },
        )?;
        older = page
            .older
            .map(|before| call.url_with("/audit", "before", &before));
        entries.extend(page.items.into_iter().rev());
        Ok(None)
    });
    match outcome {
        Ok(Some(download)) => return Ok(download),
        Ok(None) => {}
        Err(error) if error.kind == ErrorKind::Invalid => form.error = Some(error),
        Err(error) => return Err(error),
    }

    let mut events = Vec::from_iter(EventKind::ALL.iter().map(|kind| kind.as_str()));
    events.sort_unstable();
    let names = SearchNames::of(call.gate, call.viewer()?);
    let page = AuditPage {
        frame: Frame::new(
            call,
            "Audit",
            entries
                .iter()
                .filter_map(|entry| entry.banner.as_ref())
                .chain(&names.labels),
        ),
        form: &form,
        names,
        events,
        entries,
        older,
    };
    Ok(with_status_of(render(&page)?, form.error.as_ref()))
}

fn parse_query(call: &HttpCall<'_>) -> Result<AuditQuery> {
    Ok(AuditQuery {
        request: parse_field(call, "request", "the id of a request, such as I-12")?,
        event: call.query_field("event"),
        actor: call.query_field("actor"),
        feed: call.query_field("feed"),
        table: call.query_field("table"),
        snapshot: parse_field(call, "snapshot", "the id of a snapshot")?,
        metric: call.query_field("metric"),
        since: call.query_field("since"),
        until: call.query_field("until"),
        before: parse_field(call, "before", "the number of an entry")?,
        limit: None,
    })
}

fn parse_field<T: std::str::FromStr>(
    call: &HttpCall<'_>,
    field: &'static str,
    expected: &str,
) -> Result<Option<T>> {
    let Some(typed) = call.query_field(field) else {
        return Ok(None);
    };
    match typed.trim().parse() {
        Ok(value) => Ok(Some(value)),
        Err(_) => Err(
            Error::invalid(format!("{:?} is not {expected}", text::clipped(&typed)))
                .in_field(field),
        ),
    }
}

fn download(call: &HttpCall<'_>, kind: &str, query: AuditQuery) -> Result<Response> {
    let span = Span {
        since: query.since.clone(),
        until: query.until.clone(),
    };
    let reply = match kind {
        "csv" => Download::encode(call.run(&audit::ENTRIES_AS_CSV, (), query)?),
        "jsonl" => Download::encode(call.run(&audit::ENTRIES_AS_LINES, (), query)?),
        "report" => Tar::encode(call.run(&audit::REPORT, (), span)?),
        "lineage" => Download::encode(call.run(&audit::OPEN_LINEAGE, (), span)?),
        _ => Err(Error::unknown("there is no such download")),
    };
    Ok(respond(call, reply?))
}
