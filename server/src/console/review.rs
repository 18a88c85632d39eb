//! The reviewers' pages.

use askama::Template;
use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::requests::{self, DecisionBody};
use icelock_api::operations::{feeds, reading};
use icelock_base::{Error, Result, Severity, text};
use icelock_exporter::Sheet;
use icelock_ledger::{Kind, RequestId, State, Verdict};
use icelock_review::reading::{QueryBody, QueryView};
use icelock_review::view::{Batch, Choice, Queue, RequestQuery, RequestView};
use icelock_trust::Role;
use serde::Deserialize;

use super::chart::{self, Chart};
use super::frame::{Frame, render};
use super::words;
use crate::call::HttpCall;
use crate::route::redirect;

const REQUESTS_PER_PAGE: u64 = 50;
const ROWS_PER_PAGE: usize = 1000;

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
    /// The address of the next older page, if there is one.
    older: Option<String>,
}

#[derive(Template)]
#[template(path = "request.html")]
struct RequestPage {
    frame: Frame,
    view: RequestView,
    charts: Vec<Chart>,
    /// The rows to show, if the request is an export whose result the viewer may see.
    result_page: Option<ResultPage>,
    query: QueryBox,
}

/// The query that a reviewer has just run on a delivery's page, if any.
#[derive(Default)]
struct QueryBox {
    sql: String,
    error: Option<Error>,
    /// The result, and as many of its rows as fit on a page.
    answer: Option<(QueryView, ResultPage)>,
}

/// One page of the rows of an export's result.
struct ResultPage {
    sheet: Sheet,
    /// The number of the page's first row, counting from 1.
    first_row: usize,
    /// The number of the next page, if there is one.
    next_page: Option<usize>,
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
    /// Each request as it now stands, or the reason why it was not decided.
    outcomes: Vec<(RequestId, Result<RequestView>)>,
}

#[derive(Deserialize)]
struct RowsQuery {
    page: Option<usize>,
}

/// Shows a reviewer what waits for them. This is the start page, so it sends anyone else to the
/// page for their role.
pub fn queue(call: &HttpCall<'_>) -> Result<Response> {
    let person = call.caller()?.person;
    if !person.is(Role::Reviewer) {
        let start_page = if person.is(Role::Auditor) {
            "/audit"
        } else if person.is(Role::Operator) {
            "/feeds"
        } else if person.is(Role::Reader) && !person.is(Role::Analyst) {
            "/tables"
        } else {
            "/requests"
        };
        return Ok(redirect(start_page));
    }

    let queue = call.run(&requests::QUEUE, (), NoInput {})?;
    let labels = queue
        .groups
        .iter()
        .flat_map(|group| &group.requests)
        .filter_map(|view| view.banner.as_ref());
    let frame = Frame::new(call, "Waiting for you", labels);
    render(&QueuePage { frame, queue })
}

/// Lists the requests that match the query, newest first.
pub fn requests(call: &HttpCall<'_>) -> Result<Response> {
    let query = RequestQuery {
        limit: Some(REQUESTS_PER_PAGE),
        ..call.parse_query()?
    };
    let page = call.run(&requests::LIST, (), query.clone())?;

    let frame = Frame::new(
        call,
        "Requests",
        page.items.iter().filter_map(|view| view.banner.as_ref()),
    );
    let older = page
        .older
        .map(|before| call.url_with("/requests", "before", &before));
    render(&RequestsPage {
        frame,
        query,
        requests: page.items.into_iter().rev().collect(),
        older,
    })
}

/// Shows one request in full.
pub fn request(call: &HttpCall<'_>) -> Result<Response> {
    request_page(call, QueryBox::default())
}

/// Runs the query from a delivery's page, and shows that page with the result or the error.
pub fn query(call: &HttpCall<'_>) -> Result<Response> {
    let sql = call.form_field("sql").replace("\r\n", "\n");
    let body = QueryBody {
        sql: sql.clone(),
        as_of: None,
        request: Some(call.parse_parameter()?),
    };
    let mut query = QueryBox {
        sql,
        ..QueryBox::default()
    };
    match call.run(&reading::SQL, (), body) {
        Ok(answer) => {
            let page = ResultPage::new(&answer.to_sheet(ROWS_PER_PAGE + 1)?, 1);
            query.answer = Some((answer, page));
        }
        Err(error) => query.error = Some(error),
    }
    request_page(call, query)
}

fn request_page(call: &HttpCall<'_>, query: QueryBox) -> Result<Response> {
    let view = call.run(&requests::SHOW, call.parse_parameter()?, NoInput {})?;
    let page_number = call.parse_query::<RowsQuery>()?.page.unwrap_or(1).max(1);

    let mut charts = Vec::new();
    let mut result_page = None;
    if let Some(export) = &view.export
        && let Some(result) = &export.result
    {
        if export.document.is_none() {
            charts = chart::result_charts(result, export.dimensions.len(), export.totals);
        }
        result_page = Some(ResultPage::new(result, page_number));
    }

    let noun = match view.kind {
        Kind::Import => "Delivery",
        Kind::Export => "Export",
        Kind::Change => "Change",
    };
    if let Some(refusal) = query.error.as_ref().filter(|_| !view.can_query) {
        return Err(refusal.clone());
    }
    let mut labels = Vec::from_iter(view.banner.clone());
    labels.extend(query.answer.iter().map(|(answer, _)| answer.banner.clone()));
    if query.error.is_some() {
        // An error can quote any value that the reviewer may see.
        labels.push(call.caller()?.person.clearance.to_string());
    }
    let frame = Frame::new(call, format!("{noun} {}", view.id), labels);
    render(&RequestPage {
        frame,
        view,
        charts,
        result_page,
        query,
    })
}

/// Takes the decision from a request's page.
pub fn decide(call: &HttpCall<'_>) -> Result<Response> {
    let id = call.parse_parameter()?;
    decide_one(call, id, &call.form_field("digest"))?;
    Ok(redirect(&format!("/requests/{id}")))
}

/// Shows several of a feed's deliveries together: those that were ticked in the queue, or else all
/// without a warning.
pub fn batch(call: &HttpCall<'_>) -> Result<Response> {
    let mut selected: Vec<RequestId> = Vec::new();
    for (name, value) in call.query_pairs() {
        if name == "id" {
            selected.push(value.parse()?);
        }
    }
    if selected.is_empty() && call.query_field("selected").is_some() {
        return Err(Error::invalid("no delivery is selected")
            .hint("tick those that you want to review together"));
    }

    let only = if selected.is_empty() {
        None
    } else {
        Some(text::list(&selected).replace(' ', ""))
    };
    let choice = Choice { only, except: None };
    let batch = call.run(&feeds::BATCH, call.parameter.to_owned(), choice.clone())?;

    let title = format!(
        "{} of {}",
        text::counted(batch.requests.len(), "delivery"),
        batch.feed
    );
    let frame = Frame::new(call, title, [&batch.banner]);
    render(&BatchPage {
        frame,
        batch,
        choice,
    })
}

/// Decides each delivery that is ticked on the batch page. Each is a decision of its own, on the
/// digest that the page listed, so one that is refused holds up no other.
pub fn decide_batch(call: &HttpCall<'_>) -> Result<Response> {
    let mut outcomes = Vec::new();
    for item in call.form_values("item") {
        let (id, digest) = item.split_once(' ').unwrap_or_default();
        let id = id.parse()?;
        outcomes.push((id, decide_one(call, id, digest)));
    }

    let decided = outcomes
        .iter()
        .filter_map(|(_, outcome)| outcome.as_ref().ok());
    let frame = Frame::new(
        call,
        "Your decisions",
        decided.filter_map(|view| view.banner.as_ref()),
    );
    render(&DecidedPage { frame, outcomes })
}

/// Decides one request, with the verdict and the reason from the posted form.
fn decide_one(call: &HttpCall<'_>, request: RequestId, digest: &str) -> Result<RequestView> {
    let verdict = call.form_field("verdict").parse()?;
    let reason = call.form_field("reason").replace("\r\n", "\n");

    let mut queries = Vec::new();
    for entry in call.form_values("query") {
        queries.push(
            entry
                .parse()
                .map_err(|_| Error::invalid("an attached query is not the number of an entry"))?,
        );
    }

    // A decision without a signature is countersigned by the site.
    let body = DecisionBody {
        verdict,
        digest: digest.parse()?,
        was_shown: true,
        reason,
        queries,
        signed: None,
    };
    call.run(&requests::DECIDE, request, body)
}

impl ResultPage {
    /// Copies one page out of a result. Pages count from 1, and a page beyond the end is empty.
    fn new(result: &Sheet, page_number: usize) -> Self {
        let start = (page_number - 1)
            .saturating_mul(ROWS_PER_PAGE)
            .min(result.rows.len());
        let rows = result.rows[start..]
            .iter()
            .take(ROWS_PER_PAGE)
            .cloned()
            .collect();
        let has_more = start + ROWS_PER_PAGE < result.rows.len();
        Self {
            sheet: Sheet {
                columns: result.columns.clone(),
                rows,
            },
            first_row: start + 1,
            next_page: if has_more {
                Some(page_number + 1)
            } else {
                None
            },
        }
    }
}
