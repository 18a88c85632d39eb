//! A route, and the helpers with which its handler builds a response.

use axum::body::Body;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::Response;
use icelock_base::Result;

use crate::call::HttpCall;
use crate::lanes::Lane;

type Handler = Box<dyn Fn(&HttpCall<'_>) -> Result<Response> + Send + Sync>;

/// The handler of a route that is not part of the API.
pub type PageHandler = fn(&HttpCall<'_>) -> Result<Response>;

/// A method and a path, and the function that answers them.
pub struct Route {
    pub method: Method,
    pub path: String,
    /// Whether the route is served without credentials.
    pub is_public: bool,
    pub lane: Lane,
    /// Whether its body is a form with files in it.
    pub takes_files: bool,
    pub handler: Handler,
}

impl Route {
    /// Makes a route that is not part of the API, and so is not in the OpenAPI document.
    pub fn page(method: Method, path: &str, handler: PageHandler) -> Self {
        Self {
            method,
            path: path.to_owned(),
            is_public: false,
            lane: Lane::Gate,
            takes_files: false,
            handler: Box::new(handler),
        }
    }

    /// Has the route wait its turn among the queries.
    pub fn querying(self) -> Self {
        Self {
            lane: Lane::Query,
            ..self
        }
    }

    pub fn taking_files(self) -> Self {
        Self {
            takes_files: true,
            ..self
        }
    }

    /// Lets the route be called without credentials.
    pub fn public(self) -> Self {
        Self {
            is_public: true,
            ..self
        }
    }
}

pub fn response(status: StatusCode, content_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn redirect(to: &str) -> Response {
    with_header(
        response(StatusCode::SEE_OTHER, "text/plain", ""),
        header::LOCATION,
        to,
    )
}

/// Appends a header. A value that a header cannot hold is left out.
pub fn with_header(mut response: Response, name: header::HeaderName, value: &str) -> Response {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().append(name, value);
    }
    response
}
