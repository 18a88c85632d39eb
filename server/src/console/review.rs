//! The reviewers' pages.

use askama::Template;
use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::feeds;
use icelock_api::operations::requests::{
    DecisionBody, {self},
};
use icelock_base::{Error, Result, Severity, text};
use icelock_exporter::Sheet;
use icelock_ledger::{Kind, RequestId, State, Verdict};
use icelock_review::view::{Batch, Choice, Queue, RequestQuery, RequestView};
use icelock_trust::Role;
use serde::Deserialize;

use super::chart::{
    Chart, {self},
};
use super::frame::{Frame, html};
use super::words;
use crate::call::Call;
use crate::route::redirect;

const REQUESTS_IN_A_PAGE: u64 = 50;
const ROWS_IN_A_PAGE: usize = 1000;

#[derive(Template)]
#[template(path = "queue.html")]
struct QueuePage {
    frame: Frame,
    queue: Queue,
}

#[derive(Template)]
#[template(path = "requests.html")]
struct RequestsPage {
    frame: Frame,
    query: RequestQuery,
    requests: Vec<RequestView>,
    older: Option<String>,
}

#[derive(Template)]
#[template(path = "request.html")]
struct RequestPage {
    frame: Frame,
    view: RequestView,
    charts: Vec<Chart>,
    /// One page of an export's rows: the number of the first, and of the next page if there is one.
    rows: Option<(Sheet, usize, Option<usize>)>,
}

#[derive(Template)]
#[template(path = "batch.html")]
struct BatchPage {
    frame: Frame,
    batch: Batch,
    choice: Choice,
}

#[derive(Template)]
#[template(path = "decided.html")]
struct DecidedPage {
    frame: Frame,
    /// Where each now stands, or why it was not decided.
    outcomes: Vec<(RequestId, Result<RequestView>)>,
}

#[derive(Deserialize)]
struct RowsQuery {
    page: Option<usize>,
}

pub fn queue(call: &Call<'_>) -> Result<Response> {
    let person = call.caller()?.person;
    if !person.is(Role::Reviewer) {
        return Ok(redirect(if person.is(Role::Auditor) {
            "/audit"
        } else if person.is(Role::Operator) {
            "/feeds"
        } else {
            "/requests"
        }));
    }
    let queue = call.run(&requests::QUEUE, (), NoInput {})?;
    let frame = Frame::new(
        call,
        "Waiting for you",
        queue.groups.iter().flat_map(|group| &group.requests).flat_map(|view| &view.banner),
    );
    html(&QueuePage { frame, queue })
}

pub fn requests(call: &Call<'_>) -> Result<Response> {
    let query = RequestQuery { limit: Some(REQUESTS_IN_A_PAGE), ..call.query()? };
    let page = call.run(&requests::LIST, (), query.clone())?;
    let frame = Frame::new(call, "Requests", page.items.iter().flat_map(|view| &view.banner));
    let older = page.older.map(|before| call.url_with("/requests", "before", &before));
    html(&RequestsPage { frame, query, requests: page.items.into_iter().rev().collect(), older })
}

pub fn request(call: &Call<'_>) -> Result<Response> {
    let (view, page) = (
        call.run(&requests::SHOW, call.parameter()?, NoInput {})?,
        call.query::<RowsQuery>()?.page.unwrap_or(1).max(1),
    );
    let result = view.export.as_ref().and_then(|export| Some((export, export.result.as_ref()?)));
    let charts = result
        .filter(|(export, _)| export.document.is_none())
        .map(|(export, sheet)| chart::of_result(sheet, export.dimensions.len(), export.totals));
    let rows = result.map(|(_, Sheet { columns, rows })| {
        let first = (page - 1).saturating_mul(ROWS_IN_A_PAGE).min(rows.len());
        let shown =
            Sheet { columns: columns.clone(), rows: rows[first..].iter().take(ROWS_IN_A_PAGE).cloned().collect() };
        (shown, first + 1, (first + ROWS_IN_A_PAGE < rows.len()).then(|| page + 1))
    });
    let title = format!(
        "{} {}",
        match view.kind {
            Kind::Import => "Delivery",
            Kind::Export => "Export",
            Kind::Change => "Change",
        },
        view.id
    );
    html(&RequestPage { frame: Frame::new(call, title, &view.banner), charts: charts.unwrap_or_default(), rows, view })
}

pub fn decide(call: &Call<'_>) -> Result<Response> {
    let id = call.parameter()?;
    decide_one(call, id, &call.field("digest"))?;
    Ok(redirect(&format!("/requests/{id}")))
}

pub fn batch(call: &Call<'_>) -> Result<Response> {
    let pairs = call.query_pairs();
    let chosen =
        pairs.iter().filter(|(name, _)| name == "id").map(|(_, id)| id.parse()).collect::<Result<Vec<RequestId>>>()?;
    if chosen.is_empty() && pairs.iter().any(|(name, _)| name == "selected") {
        return Err(Error::invalid("no delivery is selected").hint("tick those that you want to review together"));
    }
    let choice = Choice { only: (!chosen.is_empty()).then(|| text::list(&chosen).replace(' ', "")), except: None };
    let batch = call.run(&feeds::BATCH, call.parameter.to_owned(), choice.clone())?;
    let title = format!("{} of {}", text::counted(batch.requests.len(), "delivery"), batch.feed);
    html(&BatchPage { frame: Frame::new(call, title, [&batch.banner]), batch, choice })
}

/// Each is its own decision, on the digest that the page listed. One that is refused holds up no other.
pub fn decide_batch(call: &Call<'_>) -> Result<Response> {
    let mut outcomes = Vec::new();
    for (_, item) in call.form().iter().filter(|(name, _)| name == "item") {
        let (id, digest) = item.split_once(' ').unwrap_or_default();
        let id = id.parse()?;
        outcomes.push((id, decide_one(call, id, digest)));
    }
    let frame = Frame::new(
        call,
        "Your decisions",
        outcomes.iter().flat_map(|(_, outcome)| outcome).flat_map(|view| &view.banner),
    );
    html(&DecidedPage { frame, outcomes })
}

fn decide_one(call: &Call<'_>, request: RequestId, digest: &str) -> Result<RequestView> {
    let (verdict, reason) = (call.field("verdict").parse()?, call.field("reason").replace("\r\n", "\n"));
    // A decision without a signature is countersigned by the site.
    let body = DecisionBody { verdict, digest: digest.parse()?, was_shown: true, reason, signed: None };
    call.run(&requests::DECIDE, request, body)
}
