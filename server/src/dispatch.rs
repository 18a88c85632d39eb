//! What every request passes through: limits, credentials, the check against forged forms, and the headers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Bytes;
use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, header};
use axum::response::Response;
use axum::routing::{MethodFilter, on};
use icelock_base::{Digest, Error, ErrorKind, Result};
use icelock_review::{Gate, Gates};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::call::Call;
use crate::oidc::Discovery;
use crate::proof::Challenges;
use crate::route::{Route, redirect, response, with_header};
use crate::sessions::Sessions;
use crate::throttle::Throttle;
use crate::{api, console, mcp};

const LARGEST_BODY: usize = 256 << 10;
const LONGEST_WAIT_FOR_A_BODY: Duration = Duration::from_secs(30);
/// Each holds connections to the site's databases.
const MOST_CALLS_AT_ONCE: usize = 16;
const HEADERS: [(HeaderName, &str); 5] = [
    (
        header::CONTENT_SECURITY_POLICY,
        "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::X_FRAME_OPTIONS, "DENY"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

pub struct App {
    /// As people's browsers name it.
    pub url: String,
    pub sessions: Sessions,
    pub challenges: Challenges,
    pub throttle: Throttle,
    pub discovery: Discovery,
    gates: Gates,
    turns: Semaphore,
}

impl App {
    pub fn new(gate: &Gate, url: String) -> Result<Self> {
        Ok(Self {
            url,
            sessions: Sessions::default(),
            challenges: Challenges::new()?,
            throttle: Throttle::default(),
            discovery: Discovery::default(),
            gates: Gates::new(gate)?,
            turns: Semaphore::new(MOST_CALLS_AT_ONCE),
        })
    }
}

/// The method and the path of all that is served.
pub fn served() -> Vec<String> {
    routes().map(|route| format!("{} {}", route.method, route.path)).collect()
}

fn routes() -> impl Iterator<Item = Route> {
    api::routes().into_iter().chain(mcp::routes()).chain(console::routes())
}

pub fn router(app: &Arc<App>) -> Router {
    let serving = |route: Route| {
        let (app, route) = (app.clone(), Arc::new(route));
        move |request: Request| serve(app, route, request)
    };
    let mut router = Router::new();
    for route in routes() {
        let method = if route.method == Method::GET { MethodFilter::GET } else { MethodFilter::POST };
        router = router.route(&route.path.clone(), on(method, serving(route)));
    }
    // Behind the same credentials, so that no one can learn without them which routes there are.
    let unknown =
        || {
            serving(Route::page(Method::GET, "", |_| {
                Err(Error::unknown("there is no such page").hint("check the address"))
            }))
        };
    router.method_not_allowed_fallback(unknown()).fallback(unknown())
}

async fn serve(app: Arc<App>, route: Arc<Route>, request: Request) -> Response {
    let (mut parts, body) = request.into_parts();
    let parameter = RawPathParams::from_request_parts(&mut parts, &())
        .await
        .ok()
        .and_then(|all| Some(all.iter().next()?.1.to_owned()));
    let mut response =
        match tokio::time::timeout(LONGEST_WAIT_FOR_A_BODY, axum::body::to_bytes(body, LARGEST_BODY)).await {
            Ok(Ok(body)) => {
                let (_turn, app) = (app.turns.acquire().await, app.clone());
                let answer = move || {
                    app.gates.with(|gate| answer(&app, gate, &route, &parts, &body, &parameter.unwrap_or_default()))
                };
                let answered = tokio::task::spawn_blocking(answer)
                    .await
                    .unwrap_or_else(|_| Err(Error::fault("the request could not be finished")));
                answered.unwrap_or_else(|fault| as_json(StatusCode::SERVICE_UNAVAILABLE, &fault))
            }
            Ok(Err(_)) => as_json(
                StatusCode::PAYLOAD_TOO_LARGE,
                &Error::invalid("the body is larger than 256 KiB, or was cut off").hint("send less"),
            ),
            Err(_) => as_json(StatusCode::REQUEST_TIMEOUT, &Error::fault("the body took too long")),
        };
    response.headers_mut().extend(HEADERS.map(|(name, value)| (name, HeaderValue::from_static(value))));
    if app.url.starts_with("https:") {
        with_header(response, header::STRICT_TRANSPORT_SECURITY, "max-age=31536000")
    } else {
        response
    }
}

fn answer(app: &App, gate: &Gate, route: &Route, parts: &Parts, body: &Bytes, parameter: &str) -> Response {
    let peer = parts.extensions.get::<SocketAddr>().map_or([0; 4].into(), SocketAddr::ip);
    let mut call = Call { app, gate, peer, uri: &parts.uri, headers: &parts.headers, body, parameter, signed_in: None };
    let is_for_a_browser = !parts.uri.path().starts_with("/api/") && parts.uri.path() != "/mcp";
    let fail = |call: &Call<'_>, status, error: &Error| {
        if is_for_a_browser { console::error_page(call, status, error) } else { as_json(status, error) }
    };

    // Sessions are kept, since their people are most likely still there once the files are mended.
    if let Err(error) = gate.require_people()
        && !route.path.starts_with("/assets/")
        && !route.path.ends_with("/health")
    {
        return fail(&call, StatusCode::SERVICE_UNAVAILABLE, &error);
    }
    let bearer = call.header(header::AUTHORIZATION).and_then(|value| value.strip_prefix("Bearer "));
    let session = bearer
        .or(call.cookie("session"))
        .and_then(|token| app.sessions.find(token))
        .filter(|session| session.sign_in.is_browser() == bearer.is_none());
    match session.map(|session| (gate.recognise(&session.sign_in), session)) {
        Some((Ok(caller), session)) if caller.person.name == session.person => call.signed_in = Some((caller, session)),
        Some((recognised, session)) => {
            app.sessions.end(&session);
            let refusal =
                recognised.err().unwrap_or_else(|| Error::refused("the key or the account has passed to someone else"));
            let _ = gate.deny_sign_in("continue a session", &session.sign_in, &refusal);
        }
        None => {}
    }
    match &call.signed_in {
        None if route.is_open => {}
        None if is_for_a_browser
            && parts.method == Method::GET
            && call.header(header::ACCEPT).is_some_and(|accept| accept.contains("text/html")) =>
        {
            return redirect("/sign-in");
        }
        None => {
            let error = Error::refused("you are not signed in, or no longer")
                .hint("sign in with `icelock login`, or use a command with --server and --key");
            return with_header(fail(&call, StatusCode::UNAUTHORIZED, &error), header::WWW_AUTHENTICATE, "Bearer");
        }
        // A browser adds its cookie to any site's request, but only our own pages know this token.
        Some((_, session)) if bearer.is_none() && !parts.method.is_safe() && !route.is_open => {
            let sent = call.header("x-csrf-token").map_or_else(|| call.field("csrf"), str::to_owned);
            if Digest::of(sent) != Digest::of(&session.csrf) {
                return fail(
                    &call,
                    StatusCode::FORBIDDEN,
                    &Error::refused("this form did not come from a page of your present session")
                        .hint("open the page again"),
                );
            }
        }
        Some(_) => {}
    }
    (route.handle)(&call).unwrap_or_else(|error| {
        let status = match error.kind {
            ErrorKind::Refused if route.is_open && app.throttle.is_over(peer) => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Refused if route.is_open => StatusCode::UNAUTHORIZED,
            ErrorKind::Refused => StatusCode::FORBIDDEN,
            ErrorKind::Unknown => StatusCode::NOT_FOUND,
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Fault => StatusCode::SERVICE_UNAVAILABLE,
        };
        fail(&call, status, &error)
    })
}

fn as_json(status: StatusCode, error: &Error) -> Response {
    response(status, "application/json", json!({ "error": error }).to_string())
}
