//! The web console: pages rendered here, with no script and no asset from elsewhere.
//!
//! Each page is a struct with a template in `templates/`. A template sees the names that its
//! struct's module imports, so some imports are used only there.

mod chart;
mod compliance;
mod export;
mod frame;
mod review;
mod sign_in;
mod words;

use axum::http::{Method, StatusCode};
use axum::response::Response;
use icelock_base::Result;

pub use self::frame::error_page;
use crate::call::HttpCall;
use crate::oidc::CALLBACK;
use crate::route::{PageHandler, Route, response};

pub fn routes() -> Vec<Route> {
    vec![
        get("/health", health).public(),
        get("/assets/style.css", style_sheet).public(),
        get("/assets/icon.svg", icon).public(),
        get("/sign-in", sign_in::page).public(),
        get("/sign-in/link", sign_in::follow_link).public(),
        get("/sign-in/oidc", sign_in::begin_oidc).public(),
        get(CALLBACK, sign_in::finish_oidc).public(),
        post("/sign-out", sign_in::sign_out),
        get("/", review::queue),
        get("/requests", review::requests),
        get("/requests/{id}", review::request),
        post("/requests/{id}", review::decide),
        post("/requests/{id}/query", review::query).querying(),
        post("/requests/{id}/withdrawal", export::withdraw),
        get("/metrics", export::form),
        post("/metrics", export::request_export),
        get("/feeds", compliance::feeds),
        get("/feeds/{feed}/batch", review::batch),
        post("/feeds/{feed}/batch", review::decide_batch),
        post("/feeds/{feed}/receipt", compliance::request_receipt),
        get("/tables", compliance::tables),
        get("/tables/{table}", compliance::lineage),
        get("/trace", compliance::trace),
        post("/trace", compliance::trace),
        get("/audit", compliance::audit),
    ]
}

fn get(path: &str, handler: PageHandler) -> Route {
    Route::page(Method::GET, path, handler)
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

/// Splits the content of a text area that takes one item on each line.
fn non_blank_lines(text: &str) -> Vec<String> {
    text.lines()
        .filter(|line| !line.trim().is_empty())
        .map(str::to_owned)
        .collect()
}
