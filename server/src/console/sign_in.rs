//! The pages by which a browser signs in and out.

use askama::Template;
use axum::http::header::SET_COOKIE;
use axum::response::Response;
use icelock_base::Result;

use super::frame::{Frame, render};
use super::words;
use crate::call::HttpCall;
use crate::oidc;
use crate::proof::{Proof, verify_link};
use crate::route::{redirect, with_header};
use crate::sessions::SESSION_COOKIE;

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignInPage<'a> {
    frame: Frame<'a>,
    has_provider: bool,
}

/// Shows the ways to sign in.
pub fn page(call: &HttpCall<'_>) -> Result<Response> {
    let has_provider = call.gate.site().console.oidc.is_some();
    render(&SignInPage {
        frame: Frame::unlabelled(call, "Sign in"),
        has_provider,
    })
}

/// Signs in a browser that has opened a link from `icelock login`.
pub fn follow_link(call: &HttpCall<'_>) -> Result<Response> {
    let token = call.query_field("token").unwrap_or_default();
    begin_browser_session(call, verify_link(call.gate.origin(), token.trim()))
}

/// Sends the browser to the identity provider.
pub fn begin_oidc(call: &HttpCall<'_>) -> Result<Response> {
    let (url, secret) = oidc::begin(call)?;
    Ok(with_header(
        redirect(&url),
        SET_COOKIE,
        &call.cookie_header(oidc::COOKIE, &secret),
    ))
}

/// Signs in a browser that has come back from the identity provider.
pub fn finish_oidc(call: &HttpCall<'_>) -> Result<Response> {
    let proof = oidc::finish(call).map(|sign_in| Proof {
        sign_in,
        single_use_digest: None,
    });
    let response = begin_browser_session(call, proof)?;
    Ok(with_header(
        response,
        SET_COOKIE,
        &call.cookie_header(oidc::COOKIE, ""),
    ))
}

pub fn sign_out(call: &HttpCall<'_>) -> Result<Response> {
    call.end_session();
    Ok(with_header(
        redirect("/sign-in"),
        SET_COOKIE,
        &call.cookie_header(SESSION_COOKIE, ""),
    ))
}

/// Begins a session, which replaces any that the browser had, and sends the browser to the start
/// page.
fn begin_browser_session(call: &HttpCall<'_>, proof: Result<Proof>) -> Result<Response> {
    let new_session = call.begin_session(proof)?;
    call.end_session();
    Ok(with_header(
        redirect("/"),
        SET_COOKIE,
        &call.cookie_header(SESSION_COOKIE, &new_session.token),
    ))
}
