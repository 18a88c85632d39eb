//! The routes of the JSON API: one for each operation, and the few that only a server has.

use axum::http::{Method as HttpMethod, StatusCode, header};
use axum::response::Response;
use icelock_api::openapi::{self, Description};
use icelock_api::sign_in::{CHALLENGE_PATH, Challenge, SignInBody, TOKEN_PATH, Token, statement};
use icelock_api::{Endpoint, Input, Json, Method, NoInput, Output, PREFIX, Reply, operations};
use icelock_base::Result;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::call::HttpCall;
use crate::lanes::Lane;
use crate::route::{Route, response, with_header};
use crate::sessions::{NewSession, TOKEN_LIFETIME};

type Handler = Box<dyn Fn(&HttpCall<'_>, Input<'_>) -> Result<Reply> + Send + Sync>;

/// A route of the API, with what the OpenAPI document says about it.
struct ApiRoute {
    description: Description,
    handler: Handler,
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
        ApiRoute::new::<NoInput, Json<Value>>(
            Method::Get,
            "/health",
            "Whether the server answers",
            health,
        )
        .public(),
        ApiRoute::new::<NoInput, Json<Challenge>>(
            Method::Post,
            CHALLENGE_PATH,
            "A statement to sign",
            issue_challenge,
        )
        .public(),
        ApiRoute::new::<SignInBody, Json<Token>>(
            Method::Post,
            TOKEN_PATH,
            "Exchange a signed challenge for a token",
            issue_token,
        )
        .public(),
        ApiRoute::new::<NoInput, Json<Value>>(
            Method::Get,
            "/openapi.json",
            "This document",
            |_, _| Ok(openapi()),
        ),
    ];
    routes.extend(operations::all().into_iter().map(ApiRoute::from_operation));
    routes
}

fn health(_: &HttpCall<'_>, _: NoInput) -> Result<Value> {
    Ok(json!({ "status": "ok" }))
}

fn issue_challenge(call: &HttpCall<'_>, _: NoInput) -> Result<Challenge> {
    let site = call.gate.origin().to_owned();
    let challenge = call.app.challenges.issue()?;
    Ok(Challenge {
        statement: statement(&site, "challenge", &challenge),
        site,
        challenge,
    })
}

fn issue_token(call: &HttpCall<'_>, body: SignInBody) -> Result<Token> {
    let proof = call
        .app
        .challenges
        .verify(call.gate.origin(), &body.challenge, &body.signature);
    let NewSession { token, person } = call.begin_session(proof)?;
    Ok(Token {
        token,
        person,
        expires_in: TOKEN_LIFETIME.as_secs(),
    })
}

impl ApiRoute {
    fn from_operation(operation: &'static dyn Endpoint) -> Self {
        let handler: Handler =
            Box::new(|call, input| operation.serve(&call.api_call()?, call.parameter, input));
        Self {
            description: operation.describe(),
            handler,
        }
    }

    /// Makes a route that is not an operation. `I` is its input, and `O` is the form of its answer.
    fn new<I: DeserializeOwned + JsonSchema + 'static, O: Output + 'static>(
        method: Method,
        path: &'static str,
        summary: &'static str,
        run: fn(&HttpCall<'_>, I) -> Result<O::Value>,
    ) -> Self {
        let handler: Handler = Box::new(move |call, input| O::encode(run(call, input.parse()?)?));
        Self {
            description: Description::new::<I, O>(method, path, summary),
            handler,
        }
    }

    /// Lets the route be called without credentials.
    fn public(mut self) -> Self {
        self.description.is_public = true;
        self
    }

    fn into_route(self) -> Route {
        let Description {
            method,
            path,
            is_public,
            ..
        } = self.description;
        let handler = move |call: &HttpCall<'_>| {
            let reply = match method {
                Method::Get => (self.handler)(call, Input::Query(&call.query_text()))?,
                Method::Post => (self.handler)(call, Input::Json(call.body))?,
                Method::Upload => {
                    (self.handler)(call, Input::Json(call.form_field("request").as_bytes()))?
                }
            };
            Ok(respond(call, reply))
        };

        let takes_files = method == Method::Upload;
        let method = match method {
            Method::Get => HttpMethod::GET,
            Method::Post | Method::Upload => HttpMethod::POST,
        };
        Route {
            method,
            path: format!("{PREFIX}{path}"),
            is_public,
            takes_files,
            lane: if path == operations::reading::SQL.path {
                Lane::Query
            } else {
                Lane::Gate
            },
            handler: Box::new(handler),
        }
    }
}

/// Turns a reply into a response, with the headers for a download or for the next page.
pub fn respond(call: &HttpCall<'_>, reply: Reply) -> Response {
    if let Some(file) = reply.stream {
        return crate::download::respond(file);
    }
    let mut answer = response(StatusCode::OK, reply.content_type, reply.body);
    if let Some(name) = reply.file_name {
        answer = with_header(
            answer,
            header::CONTENT_DISPOSITION,
            &format!("attachment; filename=\"{name}\""),
        );
    }
    if let Some(before) = reply.older {
        let next_page = call.url_with(call.uri.path(), "before", &before);
        answer = with_header(
            answer,
            header::LINK,
            &format!("<{next_page}>; rel=\"next\""),
        );
    }
    answer
}
