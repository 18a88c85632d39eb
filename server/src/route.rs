//! A route, and the helpers with which its handler builds a response.

use axum::body::Body;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::Response;
use icelock_base::Result;

use crate::call::Call;

type Handler = Box<dyn Fn(&Call<'_>) -> Result<Response> + Send + Sync>;

pub struct Route {
    pub method: Method,
    pub path: String,
    /// The route is served without credentials.
    pub is_open: bool,
    pub handle: Handler,
}

impl Route {
    /// Makes a route that is not part of the API, and so is not in the OpenAPI document.
    pub fn page(method: Method, path: &str, handler: fn(&Call<'_>) -> Result<Response>) -> Self {
        Self { method, path: path.to_owned(), is_open: false, handle: Box::new(handler) }
    }

    pub fn open(self) -> Self {
        Self { is_open: true, ..self }
    }
}

pub fn response(status: StatusCode, kind: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

pub fn redirect(to: &str) -> Response {
    with_header(response(StatusCode::SEE_OTHER, "text/plain", ""), header::LOCATION, to)
}

pub fn with_header(mut response: Response, name: header::HeaderName, value: &str) -> Response {
    if let Ok(value) = HeaderValue::from_str(value) {
        response.headers_mut().append(name, value);
    }
    response
}
