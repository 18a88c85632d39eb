use axum::http::Method;
use icelock_trust::Error;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use crate::api;

const ABOUT: &str = "Ask /sign-in/challenge for a statement, sign it with `ssh-keygen -Y sign -n icelock-sign-in`, and \
    exchange the signature at /sign-in for a token. What one may not see answers 404, as what does not exist does. \
    Later versions may add fields and routes.";

/// The API's description, from the same table that routes it.
pub fn openapi() -> Value {
    let settings =
        || SchemaSettings::draft2020_12().with(|settings| settings.definitions_path = "/components/schemas".into());
    let mut generator = settings().into_generator();
    let failure = json!({ "type": "object", "required": ["error"], "properties": { "error": generator.subschema_for::<Error>() } });
    let failure = json!({ "description": "400: wrong input. 401: not signed in. 403: refused. 404: unknown. 429: too many failed sign-ins. 503: worth retrying.", "content": { "application/json": { "schema": failure } } });
    let mut paths = json!({});
    for route in api::routes() {
        let input = (route.input)(&mut generator).to_value();
        let fields = input["properties"].as_object().cloned().unwrap_or_default();
        let in_path = route
            .path
            .split(['{', '}'])
            .nth(1)
            .map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }));
        let in_query = fields
            .iter()
            .filter(|_| route.method == Method::GET)
            .map(|(name, schema)| json!({ "name": name, "in": "query", "schema": schema }));
        let (method, words) = (
            route.method.as_str().to_lowercase(),
            route.path.trim_start_matches("/api/v1").split(|c: char| !c.is_alphanumeric()),
        );
        let mut operation = json!({
            "operationId": Vec::from_iter([&*method].into_iter().chain(words).filter(|word| !word.is_empty())).join("_"),
            "summary": route.summary,
            "security": if route.is_open { json!([]) } else { json!([{ "token": [] }]) },
            "parameters": Vec::from_iter(in_path.into_iter().chain(in_query)),
            "responses": { "200": (route.output)(&mut generator), "default": { "$ref": "#/components/responses/Failure" } },
        });
        if route.method != Method::GET && (!fields.is_empty() || input == true) {
            operation["requestBody"] =
                json!({ "required": true, "content": { "application/json": { "schema": input } } });
        }
        paths[route.path][method] = operation;
    }
    json!({
        "openapi": "3.1.0",
        "info": { "title": "icelock", "version": env!("CARGO_PKG_VERSION"), "description": ABOUT },
        "paths": paths,
        "components": {
            "schemas": generator.take_definitions(true),
            "responses": { "Failure": failure },
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
        },
    })
}
