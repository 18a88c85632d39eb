//! The protocols of readers' own engines: Iceberg's REST catalog with the S3 endpoint for its
//! files, and Arrow Flight SQL. Each has its own form of credentials and of errors, so these
//! requests do not pass through `dispatch.rs`.

mod catalog;
mod files;
pub mod flight;
mod oauth;

use std::net::IpAddr;
use std::sync::Arc;

use axum::Router;
use axum::extract::Request;
use axum::routing::any;
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use icelock_base::{Error, ErrorKind, Result};
use icelock_review::Gate;
use icelock_review::reading::{Principal, clients};

use crate::dispatch::{App, with_security_headers};

const CATALOG_PATH: &str = "/iceberg";
const FILES_PATH: &str = "/iceberg/s3";

pub fn router(app: &Arc<App>) -> Router {
    let app = app.clone();
    let handler = move |request: Request| async move {
        let response = if request.uri().path().starts_with(FILES_PATH) {
            files::serve(&app, request).await
        } else {
            catalog::serve(&app, request).await
        };
        with_security_headers(&app, response)
    };
    Router::new()
        .route(CATALOG_PATH, any(handler.clone()))
        .route(&format!("{CATALOG_PATH}/{{*rest}}"), any(handler))
}

/// Returns in whose name a bearer token reads. It is a client's token, or one from `icelock token`.
fn authenticate<'g>(
    app: &App,
    gate: &'g Gate,
    authorization: Option<&str>,
) -> Result<Principal<'g>> {
    gate.require_people()?;
    let token = authorization
        .and_then(|header| strip_scheme(header, "Bearer"))
        .unwrap_or_default();
    if clients::is_client_token(token) {
        return clients::recognise_token(gate, token);
    }

    match app.sessions.find(token) {
        Some(session) if !session.sign_in.is_browser() => {
            Ok(app.sessions.recognise(gate, &session)?.into())
        }
        _ => Err(Error::refused("you have sent no token, or it has expired")
            .hint("get one with `icelock token`, or use credentials from `icelock client create`")),
    }
}

/// Exchanges client credentials for a token, and records a failure unless there have been too many.
fn sign_in_client(
    app: &App,
    gate: &Gate,
    peer: IpAddr,
    (id, secret): (String, String),
    lifetime: std::time::Duration,
) -> Result<String> {
    gate.require_people()?;
    let issued = clients::issue_token(gate, &id, &secret, lifetime);
    if let Err(refusal) = &issued
        && refusal.kind != ErrorKind::Fault
        && app.throttle.count_failure(peer)
    {
        gate.deny_anonymous("sign in", refusal)?;
    }
    issued
}

/// Returns the id and the secret in a header of the scheme `Basic`.
fn basic_credentials(authorization: &str) -> Option<(String, String)> {
    // Some drivers leave out the padding.
    let decoded = BASE64
        .decode(strip_scheme(authorization, "Basic")?.trim_end_matches('='))
        .ok()?;
    let (id, secret) = str::from_utf8(&decoded).ok()?.split_once(':')?;
    Some((id.to_owned(), secret.to_owned()))
}

fn strip_scheme<'h>(authorization: &'h str, wanted: &str) -> Option<&'h str> {
    let (scheme, credentials) = authorization.split_once(' ')?;
    scheme
        .eq_ignore_ascii_case(wanted)
        .then(|| credentials.trim())
}

/// Returns an error with its remedy, for a protocol that has room for only one text.
fn in_one_line(error: &Error) -> String {
    match &error.hint {
        Some(hint) => format!("{}; {hint}", error.message),
        None => error.message.clone(),
    }
}
