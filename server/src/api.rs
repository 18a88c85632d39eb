//! The routes of the JSON API: one for each operation, and the few that only a server has.

use axum::http::{Method as HttpMethod, StatusCode, header};
use axum::response::Response;
use icelock_api::openapi::{
    Description, {self},
};
use icelock_api::sign_in::{CHALLENGE_PATH, Challenge, SignInBody, TOKEN_PATH, Token, statement};
use icelock_api::{Endpoint, Input, Json, Method, NoInput, Output, PREFIX, Reply, operations};
use icelock_base::Result;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::call::Call;
use crate::route::{Route, response, with_header};
use crate::sessions::TOKEN_LIFETIME;

type Handler = Box<dyn Fn(&Call<'_>, Input<'_>) -> Result<Reply> + Send + Sync>;

struct ApiRoute {
    description: Description,
    handle: Handler,
}

pub fn routes() -> Vec<Route> {
    api_routes().into_iter().map(ApiRoute::into_route).collect()
}

/// Returns the OpenAPI document.
pub fn openapi() -> Value {
    let descriptions = Vec::from_iter(api_routes().into_iter().map(|route| route.description));
    openapi::document(&descriptions)
}

fn api_routes() -> Vec<ApiRoute> {
    let mut routes = vec![
        ApiRoute::new::<NoInput, Json<Value>>(Method::Get, "/health", "Whether the server answers", |_, _| {
            Ok(json!({ "status": "ok" }))
        })
        .open(),
        ApiRoute::new::<NoInput, Json<Challenge>>(Method::Post, CHALLENGE_PATH, "A statement to sign", issue_challenge)
            .open(),
        ApiRoute::new::<SignInBody, Json<Token>>(
            Method::Post,
            TOKEN_PATH,
            "Exchange a signed challenge for a token",
            issue_token,
        )
        .open(),
        ApiRoute::new::<NoInput, Json<Value>>(Method::Get, "/openapi.json", "This document", |_, _| Ok(openapi())),
    ];
    routes.extend(operations::all().into_iter().map(ApiRoute::of_operation));
    routes
}

fn issue_challenge(call: &Call<'_>, _: NoInput) -> Result<Challenge> {
    let site = call.gate.origin().to_owned();
    let challenge = call.app.challenges.issue()?;
    Ok(Challenge { statement: statement(&site, "challenge", &challenge), site, challenge })
}

fn issue_token(call: &Call<'_>, body: SignInBody) -> Result<Token> {
    let proof = call.app.challenges.check(call.gate.origin(), &body.challenge, &body.signature);
    let (token, person) = call.begin_session(proof)?;
    Ok(Token { token, person, expires_in: TOKEN_LIFETIME.as_secs() })
}

impl ApiRoute {
    fn of_operation(operation: &'static dyn Endpoint) -> Self {
        let handle: Handler = Box::new(|call, input| operation.serve(&call.for_operation()?, call.parameter, input));
        Self { description: operation.describe(), handle }
    }

    fn new<I: DeserializeOwned + JsonSchema + 'static, O: Output + 'static>(
        method: Method,
        path: &'static str,
        summary: &'static str,
        handler: fn(&Call<'_>, I) -> Result<O::Value>,
    ) -> Self {
        let handle: Handler = Box::new(move |call, input| O::encode(handler(call, input.parse()?)?));
        Self { description: Description::new::<I, O>(method, path, summary), handle }
    }

    /// Lets the route be called without credentials.
    fn open(mut self) -> Self {
        self.description.is_open = true;
        self
    }

    fn into_route(self) -> Route {
        let Description { method, path, is_open, .. } = self.description;
        let handle = move |call: &Call<'_>| {
            let reply = match method {
                Method::Get => (self.handle)(call, Input::Query(&call.query_text()))?,
                Method::Post => (self.handle)(call, Input::Json(call.body))?,
            };
            Ok(respond(call, reply))
        };
        let method = match method {
            Method::Get => HttpMethod::GET,
            Method::Post => HttpMethod::POST,
        };
        Route { method, path: format!("{PREFIX}{path}"), is_open, handle: Box::new(handle) }
    }
}

fn respond(call: &Call<'_>, reply: Reply) -> Response {
    let mut answer = response(StatusCode::OK, reply.content_type, reply.body);
    if let Some(name) = reply.file_name {
        answer = with_header(answer, header::CONTENT_DISPOSITION, &format!("attachment; filename=\"{name}\""));
    }
    if let Some(before) = reply.older {
        let next_page = call.url_with(call.uri.path(), "before", &before);
        answer = with_header(answer, header::LINK, &format!("<{next_page}>; rel=\"next\""));
    }
    answer
}
