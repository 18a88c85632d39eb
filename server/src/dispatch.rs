//! The steps that every HTTP request passes through: limits, credentials, the check against forged
//! forms (CSRF), and the security headers. [`answer`] lists the checks in order.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{FromRequestParts, RawPathParams, Request};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, header};
use axum::response::Response;
use axum::routing::{MethodFilter, on};
use icelock_base::{Digest, Error, ErrorKind, Result};
use icelock_review::reading::catalog::TableCache;
use icelock_review::{Gate, submissions};
use serde_json::json;

use crate::call::{HttpCall, SignedIn};
use crate::lanes::{Lane, Lanes};
use crate::oidc::Discovery;
use crate::proof::Challenges;
use crate::route::{Route, redirect, response, with_header};
use crate::sessions::{SESSION_COOKIE, Session, Sessions};
use crate::throttle::Throttle;
use crate::upload::{self, Allowance, Uploads};
use crate::{api, console, engines, mcp};

pub const MAX_BODY_BYTES: usize = 256 << 10;
pub const BODY_TIMEOUT: Duration = Duration::from_secs(30);

pub const CONTENT_POLICY: &str = "default-src 'none'; style-src 'self'; img-src 'self'; \
                                  form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

const SECURITY_HEADERS: [(HeaderName, &str); 5] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::X_FRAME_OPTIONS, "DENY"),
    (header::REFERRER_POLICY, "no-referrer"),
    (header::CACHE_CONTROL, "no-store"),
];

/// The state that all of a server's requests share.
pub struct App {
    /// The server's address, as people's browsers name it.
    pub url: String,
    pub sessions: Sessions,
    pub challenges: Challenges,
    pub throttle: Throttle,
    pub discovery: Discovery,
    /// Engines ask for files that they cannot have far more often than people fail to sign in, so
    /// they must not use up the same allowance.
    pub file_throttle: Throttle,
    pub tables: TableCache,
    pub lanes: Lanes,
}

impl App {
    pub fn new(gate: &Gate, url: String) -> Result<Self> {
        Ok(Self {
            url,
            sessions: Sessions::default(),
            challenges: Challenges::new()?,
            throttle: Throttle::default(),
            discovery: Discovery::default(),
            file_throttle: Throttle::default(),
            tables: TableCache::default(),
            lanes: Lanes::new(gate)?,
        })
    }

    /// Returns whether browsers reach the server over HTTPS.
    pub fn is_https(&self) -> bool {
        self.url.starts_with("https:")
    }
}

/// Returns the method and the path of every route.
pub fn served_routes() -> Vec<String> {
    routes()
        .map(|route| format!("{} {}", route.method, route.path))
        .collect()
}

/// Builds a router that sends every request through [`serve`].
pub fn router(app: &Arc<App>) -> Router {
    let handler_for = |route: Route| {
        let app = app.clone();
        let route = Arc::new(route);
        move |request: Request| serve(app, route, request)
    };

    let mut router = engines::router(app);
    for route in routes() {
        let path = route.path.clone();
        let method = if route.method == Method::GET {
            MethodFilter::GET
        } else {
            MethodFilter::POST
        };
        router = router.route(&path, on(method, handler_for(route)));
    }

    // An unknown path needs credentials too, so that no one can learn without them which routes
    // there are.
    let fallback = || handler_for(Route::page(Method::GET, "", no_such_page));
    router
        .method_not_allowed_fallback(fallback())
        .fallback(fallback())
}

fn routes() -> impl Iterator<Item = Route> {
    api::routes()
        .into_iter()
        .chain(mcp::routes())
        .chain(console::routes())
}

fn no_such_page(_: &HttpCall<'_>) -> Result<Response> {
    Err(Error::unknown("there is no such page").hint("check the address"))
}

/// Reads a request within the limits on its size and its time, has it answered, and adds the
/// security headers.
async fn serve(app: Arc<App>, route: Arc<Route>, request: Request) -> Response {
    let (mut parts, body) = request.into_parts();
    let parameter = path_parameter(&mut parts).await;
    let mut request = BufferedRequest {
        parts,
        body: Bytes::new(),
        uploads: Uploads::default(),
        parameter,
    };
    let read = if route.takes_files {
        read_upload(&app, request, body).await
    } else {
        read_body(body).await.map(|body| {
            request.body = body;
            request
        })
    };
    let response = match read {
        Ok(request) => {
            let answered = app.run(route.lane, move |app, gate| {
                answer(app, gate, &route, &request)
            });
            answered
                .await
                .unwrap_or_else(|fault| json_error(StatusCode::SERVICE_UNAVAILABLE, &fault))
        }
        Err(refusal) => *refusal,
    };
    with_security_headers(&app, response)
}

async fn read_body(body: Body) -> Result<Bytes, Box<Response>> {
    match tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES)).await {
        Ok(Ok(body)) => Ok(body),
        Ok(Err(_)) => {
            let error =
                Error::invalid("the body is larger than 256 KiB, or was cut off").hint("send less");
            Err(json_error(StatusCode::PAYLOAD_TOO_LARGE, &error).into())
        }
        Err(_) => Err(json_error(
            StatusCode::REQUEST_TIMEOUT,
            &Error::fault("the body took too long"),
        )
        .into()),
    }
}

/// Reads a form with files. No byte of it is taken from anyone who may not submit files.
async fn read_upload(
    app: &Arc<App>,
    request: BufferedRequest,
    body: Body,
) -> Result<BufferedRequest, Box<Response>> {
    let admitted = app.run(Lane::Gate, move |app, gate| {
        Ok((admit_upload(app, gate, &request)?, request))
    });
    let admitted: Result<_, Box<Response>> = admitted
        .await
        .map_err(|fault| json_error(StatusCode::SERVICE_UNAVAILABLE, &fault))?;
    let (allowance, mut request) = admitted?;

    let content_type = request
        .parts
        .headers
        .get(header::CONTENT_TYPE)
        .and_then(|value| value.to_str().ok());
    let received = upload::receive(content_type.unwrap_or_default(), body, &allowance).await;
    (request.body, request.uploads) =
        received.map_err(|error| json_error(status_of(error.kind), &error))?;
    Ok(request)
}

fn admit_upload(
    app: &App,
    gate: &Gate,
    request: &BufferedRequest,
) -> Result<Allowance, Box<Response>> {
    let mut call = request.call(app, gate);
    gate.require_people()
        .map_err(|error| error_response(&call, StatusCode::SERVICE_UNAVAILABLE, &error))?;
    call.signed_in = authenticate(&call);
    let Ok(caller) = call.caller() else {
        return Err(ask_to_sign_in(&call, &request.parts.method).into());
    };
    let max_bytes = submissions::upload_limit(gate, caller)
        .map_err(|error| error_response(&call, status_of(error.kind), &error))?;
    let allowance = Allowance {
        scratch: gate.site().layout.scratch(),
        max_bytes,
    };
    let length = call
        .header(header::CONTENT_LENGTH)
        .and_then(|length| length.parse().ok());
    allowance
        .require_room_for(length.unwrap_or(0))
        .map_err(|error| error_response(&call, StatusCode::PAYLOAD_TOO_LARGE, &error))?;
    Ok(allowance)
}

/// An HTTP request whose body has been read in full.
struct BufferedRequest {
    parts: Parts,
    body: Bytes,
    uploads: Uploads,
    parameter: String,
}

impl BufferedRequest {
    /// Returns the request as a handler sees it, with no one signed in yet.
    fn call<'a>(&'a self, app: &'a App, gate: &'a Gate) -> HttpCall<'a> {
        HttpCall {
            app,
            gate,
            peer: peer_address(&self.parts),
            uri: &self.parts.uri,
            headers: &self.parts.headers,
            body: &self.body,
            uploads: &self.uploads.files,
            parameter: &self.parameter,
            signed_in: None,
        }
    }
}

/// Returns the part of the path that varies, or an empty string if the route has none.
async fn path_parameter(parts: &mut Parts) -> String {
    let Ok(parameters) = RawPathParams::from_request_parts(parts, &()).await else {
        return String::new();
    };
    let Some((_, value)) = parameters.iter().next() else {
        return String::new();
    };
    value.to_owned()
}

/// Takes a request through each check in turn, and then to its route's handler.
fn answer(app: &App, gate: &Gate, route: &Route, request: &BufferedRequest) -> Response {
    let parts = &request.parts;
    let mut call = request.call(app, gate);

    if let Err(error) = require_usable_configuration(gate, route) {
        return error_response(&call, StatusCode::SERVICE_UNAVAILABLE, &error);
    }

    call.signed_in = authenticate(&call);
    if call.signed_in.is_none() && !route.is_public {
        return ask_to_sign_in(&call, &parts.method);
    }

    if let Err(error) = require_csrf_token(&call, route, &parts.method) {
        return error_response(&call, StatusCode::FORBIDDEN, &error);
    }

    match (route.handler)(&call) {
        Ok(response) => response,
        Err(error) => error_response(&call, error_status(&call, route, &error), &error),
    }
}

pub fn peer_address(parts: &Parts) -> IpAddr {
    match parts.extensions.get::<SocketAddr>() {
        Some(address) => address.ip(),
        None => IpAddr::V4(Ipv4Addr::UNSPECIFIED),
    }
}

/// Fails while a broken configuration does not say who may do what. Assets and health checks are
/// still served.
///
/// This check comes before [`authenticate`], which would end the session. Sessions are kept,
/// because their people will most likely still be declared once the files are corrected.
fn require_usable_configuration(gate: &Gate, route: &Route) -> Result<()> {
    if route.path.starts_with("/assets/") || route.path.ends_with("/health") {
        return Ok(());
    }
    gate.require_people()
}

/// Returns who is signed in, going by the request's bearer token, or else by its session cookie.
fn authenticate<'a>(call: &HttpCall<'a>) -> Option<SignedIn<'a>> {
    let session = find_session(call)?;
    let caller = call.app.sessions.recognise(call.gate, &session).ok()?;
    Some(SignedIn { caller, session })
}

/// Returns the session whose token the request carries. A browser's token counts only in a cookie,
/// and a program's only as a bearer token.
fn find_session(call: &HttpCall<'_>) -> Option<Session> {
    let sessions = &call.app.sessions;
    match bearer_token(call) {
        Some(token) => sessions
            .find(token)
            .filter(|session| !session.sign_in.is_browser()),
        None => sessions
            .find(call.cookie(SESSION_COOKIE)?)
            .filter(|session| session.sign_in.is_browser()),
    }
}

fn bearer_token<'a>(call: &HttpCall<'a>) -> Option<&'a str> {
    call.header(header::AUTHORIZATION)?.strip_prefix("Bearer ")
}

/// Sends a browser that asked for a page to the sign-in page, and answers anything else with 401.
fn ask_to_sign_in(call: &HttpCall<'_>, method: &Method) -> Response {
    let accepts_html = call
        .header(header::ACCEPT)
        .is_some_and(|accept| accept.contains("text/html"));
    if is_for_console(call) && *method == Method::GET && accepts_html {
        return redirect("/sign-in");
    }

    let error = Error::refused("you are not signed in, or no longer")
        .hint("sign in with `icelock login`, or use a command with --server and --key");
    with_header(
        error_response(call, StatusCode::UNAUTHORIZED, &error),
        header::WWW_AUTHENTICATE,
        "Bearer",
    )
}

/// Fails if a browser asks to change something without its session's CSRF token. A browser adds its
/// cookie to a request that any site makes it send, but only our own pages know this token.
fn require_csrf_token(call: &HttpCall<'_>, route: &Route, method: &Method) -> Result<()> {
    let Some(signed_in) = &call.signed_in else {
        return Ok(());
    };
    if bearer_token(call).is_some() || method.is_safe() || route.is_public {
        return Ok(());
    }

    let sent_token = match call.header("x-csrf-token") {
        Some(token) => token.to_owned(),
        None => call.form_field("csrf"),
    };
    if Digest::of(sent_token) != Digest::of(&signed_in.session.csrf) {
        return Err(
            Error::refused("this form did not come from a page of your present session")
                .hint("open the page again"),
        );
    }
    Ok(())
}

/// Returns the status for an error from a route's handler. On a public route, a refusal is a failed
/// sign-in.
fn error_status(call: &HttpCall<'_>, route: &Route, error: &Error) -> StatusCode {
    if error.kind != ErrorKind::Refused || !route.is_public {
        status_of(error.kind)
    } else if call.app.throttle.is_over_limit(call.peer) {
        StatusCode::TOO_MANY_REQUESTS
    } else {
        StatusCode::UNAUTHORIZED
    }
}

pub fn status_of(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::Refused => StatusCode::FORBIDDEN,
        ErrorKind::Unknown => StatusCode::NOT_FOUND,
        ErrorKind::Invalid => StatusCode::BAD_REQUEST,
        ErrorKind::Fault => StatusCode::SERVICE_UNAVAILABLE,
    }
}

/// Renders an error as a page for the console, and as JSON for the API and for MCP.
fn error_response(call: &HttpCall<'_>, status: StatusCode, error: &Error) -> Response {
    if is_for_console(call) {
        console::error_page(call, status, error)
    } else {
        json_error(status, error)
    }
}

fn is_for_console(call: &HttpCall<'_>) -> bool {
    let path = call.uri.path();
    !path.starts_with("/api/") && path != "/mcp"
}

fn json_error(status: StatusCode, error: &Error) -> Response {
    response(
        status,
        "application/json",
        json!({ "error": error }).to_string(),
    )
}

pub fn with_security_headers(app: &App, mut response: Response) -> Response {
    // The pages that use a passkey have a policy of their own, which lets their one script run. So
    // has a file from the vault.
    for (name, value) in SECURITY_HEADERS {
        if name != header::CONTENT_SECURITY_POLICY || !response.headers().contains_key(&name) {
            response
                .headers_mut()
                .insert(name, HeaderValue::from_static(value));
        }
    }
    if app.is_https() {
        response = with_header(
            response,
            header::STRICT_TRANSPORT_SECURITY,
            "max-age=31536000",
        );
    }
    response
}
