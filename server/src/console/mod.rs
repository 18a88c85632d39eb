//! The web console: pages rendered here, with no asset from elsewhere. Only the pages that use a
//! passkey have a script.
//!
//! Each page is a struct with a template in `templates/`. A template sees the names that its
//! struct's module imports, so some imports are used only there.

mod actions;
mod audit;
mod chart;
mod compliance;
mod export;
mod forms;
mod frame;
mod passkey;
mod review;
mod sign_in;
mod submission;
mod words;

use axum::http::{Method, StatusCode};
use axum::response::Response;
use icelock_base::Result;

use self::forms::Form;
pub use self::forms::SentForms;
pub use self::frame::error_page;
use self::frame::with_status_of;
use crate::call::HttpCall;
use crate::oidc::CALLBACK;
use crate::route::{PageHandler, Route, response};

pub fn routes() -> Vec<Route> {
    vec![
        get("/health", health).public(),
        get("/assets/style.css", style_sheet).public(),
        get("/assets/icon.svg", icon).public(),
        get("/assets/passkey.js", passkey::script).public(),
        get("/sign-in", sign_in::page).public(),
        get("/sign-in/link", sign_in::follow_link).public(),
        get("/sign-in/oidc", sign_in::begin_oidc).public(),
        get(CALLBACK, sign_in::finish_oidc).public(),
        post("/sign-out", sign_in::sign_out),
        get("/", review::queue),
        get("/requests", review::requests),
        get("/requests/{id}", review::request),
        post("/requests/{id}", actions::decide),
        get("/requests/{id}/query", review::query).querying(),
        post("/requests/{id}/query", actions::query),
        get("/requests/{id}/signing", passkey::signing),
        post("/requests/{id}/signing", passkey::begin_signing),
        post("/requests/{id}/comments", actions::comment),
        post("/requests/{id}/waiver", actions::waive),
        post("/requests/{id}/reopening", actions::reopen),
        post("/requests/{id}/retraction", actions::retract),
        post("/requests/{id}/withdrawal", actions::withdraw),
        post("/requests/{id}/votes", submission::vote),
        post("/requests/{id}/return", submission::send_back),
        post("/requests/{id}/revision", submission::revise).taking_files(),
        get("/submissions", submission::form),
        post("/submissions", submission::submit_files).taking_files(),
        get("/decisions", review::decided),
        get("/passkey", passkey::page),
        post("/passkey", passkey::create),
        get("/metrics", export::form),
        post("/metrics", export::request_export),
        post("/reports/{report}", export::run_report),
        get("/feeds", compliance::feeds),
        get("/feeds/{feed}/batch", review::batch),
        post("/feeds/{feed}/batch", actions::decide_batch),
        post("/feeds/{feed}/receipt", compliance::request_receipt),
        get("/tables", compliance::tables),
        get("/tables/{table}", compliance::lineage),
        post("/tables/{table}/holds", compliance::place_hold),
        post("/tables/{table}/lifting", compliance::lift_hold),
        get("/trace", compliance::trace),
        post("/trace", compliance::begin_trace),
        get("/audit", audit::search),
    ]
}

fn get(path: &str, handler: PageHandler) -> Route {
    // A page that shows a form's error answers with the status of that error.
    let with_status = move |call: &HttpCall<'_>| {
        let response = handler(call)?;
        Ok(with_status_of(response, Form::recall(call).error.as_ref()))
    };
    Route {
        handler: Box::new(with_status),
        ..Route::page(Method::GET, path, handler)
    }
}

fn post(path: &str, handler: PageHandler) -> Route {
    Route::page(Method::POST, path, handler)
}

fn health(_: &HttpCall<'_>) -> Result<Response> {
    Ok(response(StatusCode::OK, "text/plain", "ok\n"))
}

fn style_sheet(_: &HttpCall<'_>) -> Result<Response> {
    Ok(response(
        StatusCode::OK,
        "text/css",
        include_str!("../../assets/style.css"),
    ))
}

fn icon(_: &HttpCall<'_>) -> Result<Response> {
    Ok(response(
        StatusCode::OK,
        "image/svg+xml",
        include_str!("../../assets/icon.svg"),
    ))
}
