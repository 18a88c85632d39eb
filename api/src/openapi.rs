//! The OpenAPI document, which is made from the same definitions that the server routes by.

use icelock_base::Error;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Value, json};

use crate::{Method, Output, PREFIX};

const ABOUT: &str = "Ask /sign-in/challenge for a statement, sign it with `ssh-keygen -Y sign -n \
     icelock-sign-in`, and exchange the signature at /sign-in for a token. What one may not \
     see answers 404, as what does not exist does. Later versions may add fields and routes.";
const FAILURES: &str = "\
    400: wrong input. 401: not signed in. 403: refused. 404: unknown. 429: too many failed \
    sign-ins. 503: worth retrying.";

/// All that the document says about one route.
pub struct Description {
    pub method: Method,
    /// The path after [`PREFIX`].
    pub path: &'static str,
    /// Whether the route is served without credentials.
    pub is_public: bool,
    summary: &'static str,
    input: fn(&mut SchemaGenerator) -> Schema,
    output: fn(&mut SchemaGenerator) -> Value,
}

/// Builds the OpenAPI document for these routes.
pub fn document(routes: &[Description]) -> Value {
    let mut settings = SchemaSettings::draft2020_12();
    settings.definitions_path = "/components/schemas".into();
    let mut generator = settings.into_generator();

    let error = generator.subschema_for::<Error>();
    let failure =
        json!({ "type": "object", "required": ["error"], "properties": { "error": error } });

    let mut paths = json!({});
    for route in routes {
        paths[format!("{PREFIX}{}", route.path)][route.method_name()] =
            route.to_json(&mut generator);
    }

    json!({
        "openapi": "3.1.0",
        "info": { "title": "icelock", "version": env!("CARGO_PKG_VERSION"), "description": ABOUT },
        "paths": paths,
        "components": {
            "schemas": generator.take_definitions(true),
            "responses": {
                "Failure": { "description": FAILURES, "content": { "application/json": { "schema": failure } } },
            },
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
        },
    })
}

impl Description {
    /// Describes a route that needs credentials. `I` is its input, and `O` is the form of its
    /// answer.
    pub fn new<I: JsonSchema, O: Output>(
        method: Method,
        path: &'static str,
        summary: &'static str,
    ) -> Self {
        Self {
            method,
            path,
            is_public: false,
            summary,
            input: I::json_schema,
            output: O::describe,
        }
    }

    fn method_name(&self) -> &'static str {
        match self.method {
            Method::Get => "get",
            Method::Post | Method::Upload => "post",
        }
    }

    fn operation_id(&self) -> String {
        let mut words = vec![self.method_name()];
        words.extend(
            self.path
                .split(|c: char| !c.is_alphanumeric())
                .filter(|word| !word.is_empty()),
        );
        words.join("_")
    }

    fn to_json(&self, generator: &mut SchemaGenerator) -> Value {
        let input = (self.input)(generator).to_value();
        let fields = input["properties"].as_object().cloned().unwrap_or_default();

        let mut parameters = Vec::new();
        if let Some(name) = self.path.split(['{', '}']).nth(1) {
            parameters.push(json!({
                "name": name,
                "in": "path",
                "required": true,
                "schema": { "type": "string" },
            }));
        }
        if self.method == Method::Get {
            for (name, schema) in &fields {
                parameters.push(json!({ "name": name, "in": "query", "schema": schema }));
            }
        }

        let mut operation = json!({
            "operationId": self.operation_id(),
            "summary": self.summary,
            "security": if self.is_public { json!([]) } else { json!([{ "token": [] }]) },
            "parameters": parameters,
            "responses": { "200": (self.output)(generator), "default": { "$ref": "#/components/responses/Failure" } },
        });

        // The schema `true` stands for any JSON, as the arguments of an agent's tool are.
        let takes_any_json = input == true;
        if self.method == Method::Post && (takes_any_json || !fields.is_empty()) {
            operation["requestBody"] =
                json!({ "required": true, "content": { "application/json": { "schema": input } } });
        }
        if self.method == Method::Upload {
            let files = json!({ "type": "array", "items": { "contentMediaType": "application/octet-stream" } });
            let form = json!({ "type": "object", "required": ["request"], "properties": { "request": input, "file": files } });
            operation["requestBody"] = json!({ "required": true, "content": { "multipart/form-data": { "schema": form } } });
        }
        operation
    }
}
