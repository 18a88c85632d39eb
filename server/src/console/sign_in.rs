use askama::Template;
use axum::http::header::SET_COOKIE;
use axum::response::Response;
use icelock_base::{Digest, Result};
use icelock_ledger::SignIn;

use super::frame::{Frame, html};
use crate::call::Call;
use crate::route::{redirect, with_header};
use crate::{oidc, proof};

#[derive(Template)]
#[template(path = "sign_in.html")]
struct SignInPage {
    frame: Frame,
    has_provider: bool,
}

pub fn page(call: &Call<'_>) -> Result<Response> {
    html(&SignInPage {
        frame: Frame::unlabelled(call, "Sign in"),
        has_provider: call.gate.site().console.oidc.is_some(),
    })
}

pub fn by_link(call: &Call<'_>) -> Result<Response> {
    let token = call.query_pairs().into_iter().find(|(name, _)| name == "token").unwrap_or_default().1;
    enter(call, proof::check_link(call.gate.origin(), token.trim()))
}

pub fn to_provider(call: &Call<'_>) -> Result<Response> {
    let (url, secret) = oidc::begin(call)?;
    Ok(with_header(redirect(&url), SET_COOKIE, &call.set_cookie("oidc", &secret)))
}

pub fn from_provider(call: &Call<'_>) -> Result<Response> {
    let entered = enter(call, oidc::finish(call).map(|sign_in| (sign_in, None)))?;
    Ok(with_header(entered, SET_COOKIE, &call.set_cookie("oidc", "")))
}

pub fn sign_out(call: &Call<'_>) -> Result<Response> {
    call.signed_in.iter().for_each(|(_, session)| call.app.sessions.end(session));
    Ok(with_header(redirect("/sign-in"), SET_COOKIE, &call.set_cookie("session", "")))
}

fn enter(call: &Call<'_>, proved: Result<(SignIn, Option<Digest>)>) -> Result<Response> {
    let (token, _) = call.begin_session(proved)?;
    call.signed_in.iter().for_each(|(_, earlier)| call.app.sessions.end(earlier));
    Ok(with_header(redirect("/"), SET_COOKIE, &call.set_cookie("session", &token)))
}
