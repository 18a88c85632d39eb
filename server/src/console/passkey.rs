//! Making a passkey, and signing a decision or a waiver with one.
//!
//! A passkey counts only once the administrator has declared it, like any other key. So a stolen
//! session cannot add one.

use std::net::IpAddr;

use askama::Template;
use axum::http::{StatusCode, Uri, header};
use axum::response::Response;
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use icelock_api::NoInput;
use icelock_api::operations::requests;
use icelock_base::{Context, Error, Result, Salt};
use icelock_ledger::{RequestId, Waiver, reason_digest};
use icelock_review::decide::DecisionRequest;
use icelock_review::{Presigned, Signing};
use icelock_trust::Namespace;
use icelock_trust::passkey::{self, Assertion};

use super::actions::decision_body;
use super::forms::{Form, Next, submit};
use super::frame::{Frame, render};
use super::words;
use crate::call::HttpCall;
use crate::dispatch::CONTENT_POLICY;
use crate::route::{redirect, response, with_header};

#[derive(Template)]
#[template(path = "passkey.html")]
struct PasskeyPage<'a> {
    frame: Frame<'a>,
    /// The console's host name, or `None` if it is reached by an IP address.
    host: Option<String>,
    is_declared: bool,
    /// The line of the `.pub` file, once a passkey has been made.
    line: Option<String>,
}

#[derive(Template)]
#[template(path = "signing.html")]
struct SigningPage<'a> {
    frame: Frame<'a>,
    id: RequestId,
    host: String,
    /// Where the form goes once it is signed.
    action: String,
    salt: String,
    statement: String,
    challenge: String,
}

pub fn script(_: &HttpCall<'_>) -> Result<Response> {
    Ok(response(
        StatusCode::OK,
        "text/javascript",
        include_str!("../../assets/passkey.js"),
    ))
}

/// Returns whether the caller has a passkey that works on this console.
pub fn is_usable(call: &HttpCall<'_>) -> bool {
    host(call).is_some_and(|host| {
        call.caller()
            .is_ok_and(|caller| passkey::is_held_by(caller.person, &host))
    })
}

/// Offers to make a passkey, and shows its public key afterwards.
pub fn page(call: &HttpCall<'_>) -> Result<Response> {
    let frame = Frame::unlabelled(call, "Passkey");
    let line = key_line(call, &frame.sent).ok();
    render_with_script(&PasskeyPage {
        frame,
        host: host(call),
        is_declared: is_usable(call),
        line,
    })
}

pub fn create(call: &HttpCall<'_>) -> Result<Response> {
    submit(call, "/passkey", |form| {
        key_line(call, form)?;
        Ok(Next::PageWithForm("/passkey".to_owned()))
    })
}

/// Takes a decision or a waiver that is yet to be signed, and leads to the page that signs it.
pub fn begin_signing(call: &HttpCall<'_>) -> Result<Response> {
    let id: RequestId = call.parse_parameter()?;
    submit(call, &format!("/requests/{id}"), |form| {
        statement(call, id, form, &Salt::fresh()?)?;
        Ok(Next::PageWithForm(format!("/requests/{id}/signing")))
    })
}

/// Shows the exact statement, and has the browser sign it.
pub fn signing(call: &HttpCall<'_>) -> Result<Response> {
    let id: RequestId = call.parse_parameter()?;
    let view = call.run(&requests::SUMMARY, id, NoInput {})?;
    let frame = Frame::new(call, format!("Sign for {id}"), &view.banner);
    let Some(host) = host(call).filter(|_| !frame.sent.is_empty()) else {
        return Ok(redirect(&format!("/requests/{id}")));
    };

    let salt = Salt::fresh()?;
    let (namespace, statement) = statement(call, id, &frame.sent, &salt)?;
    let action = match namespace {
        Namespace::Waiver => format!("/requests/{id}/waiver"),
        _ => format!("/requests/{id}"),
    };
    let challenge = BASE64.encode(passkey::challenge(namespace, statement.as_bytes())?);
    render_with_script(&SigningPage {
        frame,
        id,
        host,
        action,
        salt: salt.0,
        statement,
        challenge,
    })
}

/// Returns the passkey's signature that a form carries, if it comes from the signing page.
pub fn signature_in(call: &HttpCall<'_>, id: RequestId, form: &Form) -> Result<Option<Presigned>> {
    if form.value("salt").is_empty() {
        return Ok(None);
    }
    let salt = Salt(form.value("salt").to_owned());
    let (namespace, statement) = statement(call, id, form, &salt)?;
    let assertion = Assertion {
        authenticator_data: decode(form, "authenticator_data")?,
        client_data: decode(form, "client_data")?,
        signature: decode(form, "signature")?,
    };
    let host = host(call).unwrap_or_default();
    let signature = assertion.to_signature(
        call.caller()?.person,
        &host,
        &origin(call),
        namespace,
        &statement,
    )?;
    Ok(Some(Presigned {
        salt: salt.0,
        signature,
    }))
}

/// Returns the text that is signed for the decision or the waiver in a form.
fn statement(
    call: &HttpCall<'_>,
    id: RequestId,
    form: &Form,
    salt: &Salt,
) -> Result<(Namespace, String)> {
    let site = call.gate.origin();
    let reason = form.value("reason");
    if !form.value("rule").is_empty() {
        let feed = call
            .run(&requests::SUMMARY, id, NoInput {})?
            .details
            .feed
            .unwrap_or_default();
        let file = form.value("file").parse()?;
        let text = Waiver::text(
            site,
            &feed,
            form.value("rule"),
            file,
            reason_digest(salt, reason)?,
            None,
        );
        return Ok((Namespace::Waiver, text));
    }

    let body = decision_body(form, form.value("digest"))?;
    let decision = DecisionRequest {
        request: id,
        verdict: body.verdict,
        reason,
        digest: Some(body.digest),
        queries: &body.queries,
        message: body.message.as_deref(),
        signing: Signing::Site,
    };
    decision.validate()?;
    Ok((
        Namespace::Decision,
        decision.statement(site, body.digest, salt, None)?,
    ))
}

fn key_line(call: &HttpCall<'_>, form: &Form) -> Result<String> {
    let host = host(call).ok_or_else(|| {
        Error::invalid("a passkey needs a console that is reached by a host name")
    })?;
    passkey::public_key_line(
        &decode(form, "public_key")?,
        &host,
        &call.caller()?.person.name,
    )
}

/// Browsers tie a passkey to a host name, and refuse an IP address.
fn host(call: &HttpCall<'_>) -> Option<String> {
    let host = call.app.url.parse::<Uri>().ok()?.host()?.to_lowercase();
    Some(host).filter(|host| host.trim_matches(['[', ']']).parse::<IpAddr>().is_err())
}

/// Returns the console's address as a browser spells it, without the scheme's usual port.
fn origin(call: &HttpCall<'_>) -> String {
    let url = call.app.url.to_lowercase();
    let usual_port = if call.app.is_https() { ":443" } else { ":80" };
    url.strip_suffix(usual_port).unwrap_or(&url).to_owned()
}

fn decode(form: &Form, field: &str) -> Result<Vec<u8>> {
    BASE64
        .decode(form.value(field))
        .or_invalid("the browser's answer cannot be read")
}

fn render_with_script(page: &impl Template) -> Result<Response> {
    let policy = format!("{CONTENT_POLICY}; script-src 'self'");
    Ok(with_header(
        render(page)?,
        header::CONTENT_SECURITY_POLICY,
        &policy,
    ))
}
