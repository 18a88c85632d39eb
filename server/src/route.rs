//! One table of routes serves both the router and the OpenAPI document, so neither can miss one.

use axum::body::Body;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::Response;
use icelock_review::Page;
use icelock_trust::{Context, Result};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::call::Call;

type Handle = Box<dyn Fn(&Call<'_>) -> Result<Response> + Send + Sync>;

pub struct Route {
    pub method: Method,
    pub path: &'static str,
    pub summary: &'static str,
    /// It is served without credentials.
    pub is_open: bool,
    /// The query of a GET, or else the JSON body.
    pub input: fn(&mut SchemaGenerator) -> Schema,
    pub output: fn(&mut SchemaGenerator) -> Value,
    pub handle: Handle,
}

/// What a handler can give, and how OpenAPI describes it.
pub trait Answer {
    fn describe(generator: &mut SchemaGenerator) -> Value;
    fn respond(self, call: &Call<'_>) -> Result<Response>;
}

/// For a route that takes nothing.
#[derive(serde::Deserialize, JsonSchema)]
pub struct Nothing {}

pub struct Json<T>(pub T);

pub struct Download {
    pub name: String,
    pub kind: &'static str,
    pub content: Vec<u8>,
}

impl Route {
    pub fn get<Q: DeserializeOwned + JsonSchema + 'static, A: Answer + 'static>(
        path: &'static str,
        summary: &'static str,
        handler: fn(&Call<'_>, Q) -> Result<A>,
    ) -> Self {
        let handle = Box::new(move |call: &Call<'_>| handler(call, call.query()?)?.respond(call));
        Self { method: Method::GET, path, summary, is_open: false, input: Q::json_schema, output: A::describe, handle }
    }

    pub fn post<B: DeserializeOwned + JsonSchema + 'static, A: Answer + 'static>(
        path: &'static str,
        summary: &'static str,
        handler: fn(&Call<'_>, B) -> Result<A>,
    ) -> Self {
        let handle = Box::new(move |call: &Call<'_>| handler(call, call.json()?)?.respond(call));
        Self { method: Method::POST, path, summary, is_open: false, input: B::json_schema, output: A::describe, handle }
    }

    /// One of the console's, which the OpenAPI document leaves out.
    pub fn page(method: Method, path: &'static str, handler: fn(&Call<'_>) -> Result<Response>) -> Self {
        Self {
            method,
            path,
            summary: "",
            is_open: false,
            input: Nothing::json_schema,
            output: Download::describe,
            handle: Box::new(handler),
        }
    }

    pub fn open(self) -> Self {
        Self { is_open: true, ..self }
    }
}

impl<T: Serialize + JsonSchema> Answer for Json<T> {
    fn describe(generator: &mut SchemaGenerator) -> Value {
        json!({ "description": "Done", "content": { "application/json": { "schema": generator.subschema_for::<T>() } } })
    }

    fn respond(self, _: &Call<'_>) -> Result<Response> {
        Ok(response(
            StatusCode::OK,
            "application/json",
            serde_json::to_vec(&self.0).or_fault("cannot encode the answer")?,
        ))
    }
}

impl<T: Serialize + JsonSchema> Answer for Page<T> {
    fn describe(generator: &mut SchemaGenerator) -> Value {
        let mut described = Json::<Vec<T>>::describe(generator);
        described["description"] =
            "The newest that match, oldest first: 100 unless `limit` says otherwise, and at most 1,000".into();
        described["headers"] = json!({ "Link": { "description": "With `rel=\"next\"`, the next older page", "schema": { "type": "string" } } });
        described
    }

    fn respond(self, call: &Call<'_>) -> Result<Response> {
        let next =
            self.older.map(|before| format!("<{}>; rel=\"next\"", call.url_with(call.uri.path(), "before", &before)));
        let response = Json(self.items).respond(call)?;
        Ok(next.into_iter().fold(response, |response, next| with_header(response, header::LINK, &next)))
    }
}

impl Answer for Download {
    fn describe(_: &mut SchemaGenerator) -> Value {
        json!({ "description": "A file", "content": { "*/*": {} } })
    }

    fn respond(self, _: &Call<'_>) -> Result<Response> {
        let disposition = format!("attachment; filename=\"{}\"", self.name);
        Ok(with_header(response(StatusCode::OK, self.kind, self.content), header::CONTENT_DISPOSITION, &disposition))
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
