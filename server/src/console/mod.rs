//! The web console: pages rendered here, with no script and no asset from elsewhere.

mod chart;
mod compliance;
mod export;
mod frame;
mod review;
mod sign_in;
mod words;

use axum::http::{Method, StatusCode};

pub use self::frame::error_page;
use crate::oidc::CALLBACK;
use crate::route::{Route, response};

pub fn routes() -> Vec<Route> {
    let (get, post) = (
        |path, handler| Route::page(Method::GET, path, handler),
        |path, handler| Route::page(Method::POST, path, handler),
    );
    vec![
        get("/health", |_| Ok(response(StatusCode::OK, "text/plain", "ok\n"))).open(),
        get("/assets/style.css", |_| Ok(response(StatusCode::OK, "text/css", include_str!("../../assets/style.css"))))
            .open(),
        get("/assets/icon.svg", |_| {
            Ok(response(StatusCode::OK, "image/svg+xml", include_str!("../../assets/icon.svg")))
        })
        .open(),
        get("/sign-in", sign_in::page).open(),
        get("/sign-in/link", sign_in::by_link).open(),
        get("/sign-in/oidc", sign_in::to_provider).open(),
        get(CALLBACK, sign_in::from_provider).open(),
        post("/sign-out", sign_in::sign_out),
        get("/", review::queue),
        get("/requests", review::requests),
        get("/requests/{id}", review::request),
        post("/requests/{id}", review::decide),
        post("/requests/{id}/withdrawal", export::withdraw),
        get("/metrics", export::form),
        post("/metrics", export::ask),
        get("/feeds", compliance::feeds),
        get("/feeds/{feed}/batch", review::batch),
        post("/feeds/{feed}/batch", review::decide_batch),
        post("/feeds/{feed}/receipt", compliance::receipt),
        get("/tables", compliance::tables),
        get("/tables/{table}", compliance::lineage),
        get("/trace", compliance::trace),
        post("/trace", compliance::trace),
        get("/audit", compliance::audit),
    ]
}
