//! The pages about feeds and tables, and the one that traces rows.

use askama::Template;
use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::tables::{Before, TraceBody};
use icelock_api::operations::{feeds, requests, tables};
use icelock_audit::lineage::{Lineage, Trace};
use icelock_base::{Context, Error, Result, text};
use icelock_ledger::Action;
use icelock_review::changes::ChangeBody;
use icelock_review::exports::Sending;
use icelock_review::holds::{HoldBody, HoldView};
use icelock_review::status::FeedStatus;
use icelock_review::tables::TableView;
use icelock_site::TableName;
use icelock_trust::Role;

use super::forms::{Form, Next, submit};
use super::frame::{Frame, render, with_status_of};
use super::words;
use crate::call::HttpCall;

#[derive(Template)]
#[template(path = "feeds.html")]
struct FeedsPage<'a> {
    frame: Frame<'a>,
    feeds: Vec<FeedStatus>,
    destinations: Vec<String>,
}

#[derive(Template)]
#[template(path = "tables.html")]
struct TablesPage<'a> {
    frame: Frame<'a>,
    tables: Vec<TableView>,
}

#[derive(Template)]
#[template(path = "lineage.html")]
struct LineagePage<'a> {
    frame: Frame<'a>,
    lineage: Lineage,
    is_first_page: bool,
    holds: Vec<HoldView>,
    /// Whether the viewer may ask for a hold to be lifted.
    can_lift: bool,
}

#[derive(Template)]
#[template(path = "trace.html")]
struct TracePage<'a> {
    frame: Frame<'a>,
    tables: Vec<String>,

    trace: Option<Trace>,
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

/// Asks for the release of a feed's receipt, and shows the new request.
pub fn request_receipt(call: &HttpCall<'_>) -> Result<Response> {
    submit(call, "/feeds", |form| {
        let sending = Sending {
            destination: form.value("destination").to_owned(),
            purpose: form.value("purpose").to_owned(),
        };
        Ok(Next::request(
            call.run(&feeds::RECEIPT, call.parameter.to_owned(), sending)?
                .id,
        ))
    })
}

/// Shows the lineage of one table, and its holds.
pub fn lineage(call: &HttpCall<'_>) -> Result<Response> {
    let before = call
        .query_field("before")
        .map(|before| before.parse().or_invalid("`before` is not a number"))
        .transpose()?;
    let lineage = call.run(&tables::LINEAGE, call.parse_parameter()?, Before { before })?;
    let view = call
        .run(&tables::LIST, (), NoInput {})?
        .into_iter()
        .find(|view| view.table == lineage.table);
    let person = call.caller()?.person;
    render(&LineagePage {
        frame: Frame::new(call, lineage.table.to_string(), [&lineage.banner]),
        lineage,
        is_first_page: before.is_none(),
        holds: view.map(|view| view.holds).unwrap_or_default(),
        can_lift: person.is(Role::Auditor) || person.is(Role::Reviewer),
    })
}

pub fn place_hold(call: &HttpCall<'_>) -> Result<Response> {
    let table: TableName = call.parse_parameter()?;
    let page = format!("/tables/{table}");
    submit(call, &page, |form| {
        let snapshot = call
            .optional_form_field("snapshot")
            .map(|snapshot| snapshot.parse().or_invalid("that is not a snapshot"));
        let body = HoldBody {
            name: form.value("name").trim().to_owned(),
            length: form.value("for").trim().to_owned(),
            snapshot: snapshot.transpose()?,
            reason: form.value("reason").to_owned(),
        };
        call.run(&tables::HOLD, table, body)?;
        Ok(Next::Page(page.clone()))
    })
}

/// Asks for a hold to be lifted, and shows the new request.
pub fn lift_hold(call: &HttpCall<'_>) -> Result<Response> {
    let table: TableName = call.parse_parameter()?;
    submit(call, &format!("/tables/{table}"), |form| {
        let body = ChangeBody {
            table: Some(table),
            hold: Some(form.value("hold").to_owned()),
            ..ChangeBody::new(Action::LiftHold, form.value("reason").to_owned())
        };
        Ok(Next::request(call.run(&requests::PROPOSE, (), body)?.id))
    })
}

/// Takes the conditions of a trace. They stay in the session, so that no value gets into a
/// browser's history.
pub fn begin_trace(call: &HttpCall<'_>) -> Result<Response> {
    call.gate.require_auditor(call.viewer()?, "trace")?;
    submit(call, "/trace", |_| {
        Ok(Next::PageWithForm("/trace".to_owned()))
    })
}

/// Shows the form for tracing rows, and the trace once the form has been sent.
pub fn trace(call: &HttpCall<'_>) -> Result<Response> {
    call.gate.require_auditor(call.viewer()?, "trace")?;
    let mut form = Form::recall(call);
    let mut trace = None;
    if !form.is_empty() {
        match run_trace(call, &form) {
            Ok(found) => trace = Some(found),
            Err(error) => form.error = Some(error),
        }
    }

    let views = call.run(&tables::LIST, (), NoInput {})?;
    let mut labels = Vec::from_iter(views.iter().filter_map(|view| view.label.as_ref()));
    labels.extend(trace.as_ref().map(|trace| &trace.banner));
    let mut frame = Frame::new(call, "Trace a row", labels);
    let error = form.error.clone();
    frame.sent = form;
    let tables = views
        .iter()
        .filter(|view| view.has_lineage)
        .map(|view| view.table.to_string())
        .collect();
    Ok(with_status_of(
        render(&TracePage {
            frame,
            tables,
            trace,
        })?,
        error.as_ref(),
    ))
}

fn run_trace(call: &HttpCall<'_>, form: &Form) -> Result<Trace> {
    let filters = form.filters()?;
    if filters.is_empty() {
        return Err(Error::invalid("a trace needs a condition")
            .hint("name a column and a value")
            .in_field("filters"));
    }
    call.run(
        &tables::TRACE,
        form.value("table").parse()?,
        TraceBody { filters },
    )
}
