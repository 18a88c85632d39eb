//! The catalog's token endpoint, at which an engine exchanges its client credentials for a token.

use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::Response;
use icelock_base::{Error, ErrorKind};
use icelock_review::Gate;
use serde::Deserialize;
use serde_json::json;

use super::catalog::{authorization, json_response};
use super::{basic_credentials, in_one_line, sign_in_client};
use crate::dispatch::{App, peer_address};

#[derive(Deserialize, Default)]
struct TokenRequest {
    client_id: Option<String>,
    client_secret: Option<String>,
}

/// Every kind of grant needs the client's secret, so a stolen token cannot be renewed. Iceberg's
/// Java client sends the secret once an exchange of its old token has been refused.
pub fn issue_token(app: &App, gate: &Gate, request: &Parts, body: &[u8]) -> Response {
    let form: TokenRequest = serde_urlencoded::from_bytes(body).unwrap_or_default();
    let credentials = form
        .client_id
        .zip(form.client_secret)
        .or_else(|| basic_credentials(authorization(request)?));

    let lifetime = gate.site().reading.access;
    let issued = match credentials {
        Some(credentials) => {
            sign_in_client(app, gate, peer_address(request), credentials, lifetime)
        }
        None => Err(
            Error::refused("a token is given only for a client's id and secret")
                .hint("make some with `icelock client create`"),
        ),
    };
    match issued {
        Ok(token) => json_response(
            StatusCode::OK,
            &json!({
                "access_token": token,
                "token_type": "bearer",
                "issued_token_type": "urn:ietf:params:oauth:token-type:access_token",
                "expires_in": lifetime.as_secs(),
            }),
        ),
        Err(error) => {
            let (status, code) = match error.kind {
                ErrorKind::Fault => (StatusCode::SERVICE_UNAVAILABLE, "temporarily_unavailable"),
                _ => (StatusCode::UNAUTHORIZED, "invalid_client"),
            };
            json_response(
                status,
                &json!({ "error": code, "error_description": in_one_line(&error) }),
            )
        }
    }
}
