//! The reviewers' pages.

use askama::Template;
use axum::response::Response;
use icelock_api::NoInput;
use icelock_api::operations::requests::{self};
use icelock_api::operations::{feeds, reading};
use icelock_base::{Error, ErrorKind, Result, Severity, text};
use icelock_exporter::Sheet;
use icelock_ledger::{Kind, RequestId, State, Verdict};
use icelock_review::reading::{QueryBody, QueryView};
use icelock_review::view::{Batch, Change, Choice, Mark, Page, Queue, RequestQuery, RequestView};
use icelock_trust::Role;
use serde::Deserialize;

use super::chart::{self, Chart};
use super::forms::Form;
use super::frame::{Frame, render, with_status_of};
use super::{passkey, words};
use crate::call::HttpCall;
use crate::route::redirect;

const REQUESTS_PER_PAGE: u64 = 50;
const ROWS_PER_PAGE: usize = 1000;

#[derive(Template)]
#[template(path = "queue.html")]
struct QueuePage<'a> {
    frame: Frame<'a>,
    queue: Queue,
}

#[derive(Template)]
#[template(path = "requests.html")]
struct RequestsPage<'a> {
    frame: Frame<'a>,
    form: &'a Form,
    feeds: Vec<&'a String>,
    requests: Vec<RequestView>,
    /// The address of the next older page, if there is one.
    older: Option<String>,
}

#[derive(Template)]
#[template(path = "request.html")]
struct RequestPage<'a> {
    frame: Frame<'a>,
    view: RequestView,
    charts: Vec<Chart>,
    /// The rows to show, if the request is an export whose result the viewer may see.
    result_page: Option<ResultPage>,
    query: QueryBox,
    /// Whether the viewer can sign with a passkey.
    has_passkey: bool,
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
struct BatchPage<'a> {
    frame: Frame<'a>,
    batch: Batch,
    choice: Choice,
}

#[derive(Template)]
#[template(path = "decided.html")]
struct DecidedPage<'a> {
    frame: Frame<'a>,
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

    queue_page(call, None)
}

fn queue_page(call: &HttpCall<'_>, error: Option<Error>) -> Result<Response> {
    let queue = call.run(&requests::QUEUE, (), NoInput {})?;
    let labels = queue
        .groups
        .iter()
        .flat_map(|group| &group.requests)
        .filter_map(|view| view.banner.as_ref());
    let mut frame = Frame::new(call, "Waiting for you", labels);
    frame.sent.error.clone_from(&error);
    Ok(with_status_of(
        render(&QueuePage { frame, queue })?,
        error.as_ref(),
    ))
}

/// Lists the requests that match the query, newest first.
pub fn requests(call: &HttpCall<'_>) -> Result<Response> {
    let mut form = Form::of(call.query_pairs());
    let listed = call.parse_query().and_then(|query| {
        call.run(
            &requests::LIST,
            (),
            RequestQuery {
                limit: Some(REQUESTS_PER_PAGE),
                ..query
            },
        )
    });
    let page = match listed {
        Err(error) if error.kind == ErrorKind::Invalid => {
            form.error = Some(error);
            Page {
                items: Vec::new(),
                older: None,
            }
        }
        listed => listed?,
    };

    let viewer = call.viewer()?;
    let page = RequestsPage {
        frame: Frame::new(
            call,
            "Requests",
            page.items.iter().filter_map(|view| view.banner.as_ref()),
        ),
        form: &form,
        feeds: call
            .gate
            .site()
            .feeds
            .values()
            .filter(|feed| viewer.sees_feed(feed))
            .map(|feed| &feed.name)
            .collect(),
        older: page
            .older
            .map(|before| call.url_with("/requests", "before", &before)),
        requests: page.items.into_iter().rev().collect(),
    };
    Ok(with_status_of(render(&page)?, form.error.as_ref()))
}

/// Shows one request in full.
pub fn request(call: &HttpCall<'_>) -> Result<Response> {
    request_page(call, QueryBox::default())
}

/// Runs the query that was sent from a delivery's page, and shows that page with the result or the
/// error.
pub fn query(call: &HttpCall<'_>) -> Result<Response> {
    let id: RequestId = call.parse_parameter()?;
    let form = Form::recall(call);
    if form.is_empty() {
        return Ok(redirect(&format!("/requests/{id}")));
    }
    let mut query = QueryBox {
        sql: form.value("sql").to_owned(),
        ..QueryBox::default()
    };
    let body = QueryBody {
        sql: query.sql.clone(),
        as_of: None,
        request: Some(id),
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
        if export.document.is_none() && export.report.is_none() {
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
        has_passkey: passkey::is_usable(call),
    })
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
        return queue_page(
            call,
            Some(
                Error::invalid("no delivery is selected")
                    .hint("tick those that you want to review together"),
            ),
        );
    }
    // A form that comes back with an error is about the deliveries that it listed.
    for listed in Form::recall(call).values("listed") {
        selected.push(listed.parse()?);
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

/// Shows what became of the decisions on a batch, and how each request stands now.
pub fn decided(call: &HttpCall<'_>) -> Result<Response> {
    let form = Form::recall(call);
    if form.outcomes.is_empty() {
        return Ok(redirect("/"));
    }
    let mut outcomes = Vec::new();
    for (id, error) in form.outcomes {
        outcomes.push(match error {
            Some(error) => (id, Err(error)),
            None => (id, call.run(&requests::SUMMARY, id, NoInput {})),
        });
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
