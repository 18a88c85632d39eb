//! The read-only Iceberg REST catalog at `/iceberg`.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, header};
use axum::response::Response;
use icelock_base::{Error, ErrorKind, text};
use icelock_review::Gate;
use icelock_review::reading::catalog::{LoadedTable, load_table};
use icelock_review::reading::{Principal, readable_tables};
use icelock_site::TableName;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::{CATALOG_PATH, FILES_PATH, authenticate, in_one_line, oauth};
use crate::dispatch::{App, BODY_TIMEOUT, MAX_BODY_BYTES};
use crate::lanes::Lane;
use crate::route::response;

const ENDPOINTS: [&str; 7] = [
    "GET /v1/{prefix}/namespaces",
    "GET /v1/{prefix}/namespaces/{namespace}",
    "HEAD /v1/{prefix}/namespaces/{namespace}",
    "GET /v1/{prefix}/namespaces/{namespace}/tables",
    "GET /v1/{prefix}/namespaces/{namespace}/tables/{table}",
    "HEAD /v1/{prefix}/namespaces/{namespace}/tables/{table}",
    "GET /v1/{prefix}/namespaces/{namespace}/tables/{table}/credentials",
];
/// Some clients would refuse a write themselves, without our explanation, if these were not listed.
const REFUSED_ENDPOINTS: [&str; 5] = [
    "POST /v1/{prefix}/namespaces",
    "DELETE /v1/{prefix}/namespaces/{namespace}",
    "POST /v1/{prefix}/namespaces/{namespace}/tables",
    "POST /v1/{prefix}/namespaces/{namespace}/tables/{table}",
    "DELETE /v1/{prefix}/namespaces/{namespace}/tables/{table}",
];
/// The protocol puts this between the levels of a namespace.
const LEVEL_SEPARATOR: char = '\u{1f}';
/// Our endpoint has no regions, but a client that is given none goes looking for one.
const REGION: &str = "us-east-1";

/// An error in the protocol's terms.
struct Failure {
    status: StatusCode,
    exception: &'static str,
    error: Error,
}

/// One request from someone who has shown who they are.
struct CatalogCall<'a> {
    app: &'a App,
    gate: &'a Gate,
    request: &'a Parts,
    principal: Principal<'a>,
}

pub async fn serve(app: &Arc<App>, request: Request) -> Response {
    let (request, body) = request.into_parts();
    // Only the token endpoint uses a body, and it refuses an empty one.
    let body = tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES)).await;
    let body = body.ok().and_then(Result::ok).unwrap_or_default();

    let answered = app.run(Lane::Engine, move |app, gate| {
        answer(app, gate, &request, &body)
    });
    match answered.await {
        Ok(Ok(response)) => response,
        Ok(Err(failure)) => failure.into_response(),
        Err(fault) => Failure::from(fault).into_response(),
    }
}

fn answer(app: &App, gate: &Gate, request: &Parts, body: &[u8]) -> Result<Response, Failure> {
    let path = request
        .uri
        .path()
        .strip_prefix(CATALOG_PATH)
        .unwrap_or_default();
    let segments = path.split('/').filter(|segment| !segment.is_empty());
    let segments =
        Vec::from_iter(segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy()));
    let segments = Vec::from_iter(segments.iter().map(AsRef::<str>::as_ref));
    if request.method == Method::POST && segments == ["v1", "oauth", "tokens"] {
        return Ok(oauth::issue_token(app, gate, request, body));
    }

    let principal =
        authenticate(app, gate, authorization(request)).map_err(|error| match error.kind {
            ErrorKind::Fault => Failure::from(error),
            _ => Failure::new(StatusCode::UNAUTHORIZED, "NotAuthorizedException", error),
        })?;
    let call = CatalogCall {
        app,
        gate,
        request,
        principal,
    };

    let no_content = || response(StatusCode::NO_CONTENT, "application/json", "");
    let value = match (&request.method, &segments[..]) {
        (&Method::GET, ["v1", "config"]) => {
            let endpoints = [&ENDPOINTS[..], &REFUSED_ENDPOINTS].concat();
            json!({ "defaults": {}, "overrides": {}, "endpoints": endpoints })
        }
        (&Method::GET, ["v1", "namespaces"]) => call.list_namespaces()?,
        (&Method::GET, ["v1", "namespaces", namespace]) => {
            call.tables_under(namespace)?;
            json!({ "namespace": levels(namespace), "properties": {} })
        }
        (&Method::HEAD, ["v1", "namespaces", namespace]) => {
            call.tables_under(namespace)?;
            return Ok(no_content());
        }
        (&Method::GET, ["v1", "namespaces", namespace, "tables"]) => call.list_tables(namespace)?,
        (&Method::GET, ["v1", "namespaces", _, "views"]) => json!({ "identifiers": [] }),
        (&Method::GET, ["v1", "namespaces", namespace, "tables", table]) => {
            call.load(namespace, table)?
        }
        (
            &Method::GET,
            [
                "v1",
                "namespaces",
                namespace,
                "tables",
                table,
                "credentials",
            ],
        ) => {
            json!({ "storage-credentials": call.load(namespace, table)?["storage-credentials"] })
        }
        (&Method::HEAD, ["v1", "namespaces", namespace, "tables", table]) => {
            let name = table_name(namespace, table)?;
            if !call.tables()?.contains(&name) {
                return Err(no_such_table(table));
            }
            return Ok(no_content());
        }
        // An engine reports how its scan went. The ledger has the load already.
        (&Method::POST, ["v1", "namespaces", _, "tables", _, "metrics"]) => return Ok(no_content()),
        (&Method::GET | &Method::HEAD, ["v1", "namespaces", _, "views", _]) => {
            let error = Error::unknown("this catalog has no views");
            return Err(Failure::new(
                StatusCode::NOT_FOUND,
                "NoSuchViewException",
                error,
            ));
        }
        (&Method::GET | &Method::HEAD, _) => {
            let error = Error::unknown("the catalog has no such route")
                .hint("give an engine this server's address with /iceberg");
            return Err(Failure::new(
                StatusCode::NOT_FOUND,
                "NotFoundException",
                error,
            ));
        }
        _ => return Err(call.refuse_write()),
    };
    Ok(json_response(StatusCode::OK, &value))
}

impl CatalogCall<'_> {
    fn tables(&self) -> Result<Vec<TableName>, Failure> {
        Ok(readable_tables(self.gate, self.principal.caller.person)?)
    }

    /// Returns the person's tables in a namespace and beneath it. A namespace without any does not
    /// exist for them.
    fn tables_under(&self, namespace: &str) -> Result<Vec<TableName>, Failure> {
        let mut tables = self.tables()?;
        tables.retain(|table| levels(table.namespace()).starts_with(&levels(namespace)));
        if tables.is_empty() {
            let error = Error::unknown(format!(
                "there is no namespace {} that you may read",
                text::clipped(namespace)
            ));
            return Err(Failure::new(
                StatusCode::NOT_FOUND,
                "NoSuchNamespaceException",
                error,
            ));
        }
        Ok(tables)
    }

    fn list_namespaces(&self) -> Result<Value, Failure> {
        let query = self.request.uri.query().unwrap_or_default();
        let pairs: Vec<(String, String)> = serde_urlencoded::from_str(query).unwrap_or_default();
        let parent = pairs
            .iter()
            .find(|(name, value)| name == "parent" && !value.is_empty());
        let (tables, depth) = match parent {
            Some((_, parent)) => (self.tables_under(parent)?, levels(parent).len() + 1),
            None => (self.tables()?, 1),
        };

        let mut children = BTreeSet::new();
        for table in &tables {
            children.extend(levels(table.namespace()).get(..depth).map(<[&str]>::to_vec));
        }
        Ok(json!({ "namespaces": children }))
    }

    fn list_tables(&self, namespace: &str) -> Result<Value, Failure> {
        let mut identifiers = Vec::new();
        for table in self.tables_under(namespace)? {
            if levels(table.namespace()) == levels(namespace) {
                identifiers.push(json!({ "namespace": levels(namespace), "name": table.name() }));
            }
        }
        Ok(json!({ "identifiers": identifiers }))
    }

    fn load(&self, namespace: &str, table: &str) -> Result<Value, Failure> {
        let name = table_name(namespace, table)?;
        let LoadedTable {
            metadata,
            metadata_location,
            location,
            access_key,
            secret_key,
            session_token,
            expires_at,
        } = load_table(self.gate, &self.principal, &name)?;

        let url = self.server_url();
        let table_path = self.request.uri.path().trim_end_matches("/credentials");
        let config = json!({
            "s3.endpoint": format!("{url}{FILES_PATH}"),
            "s3.path-style-access": "true",
            "s3.region": REGION,
            "client.region": REGION,
            "s3.access-key-id": access_key,
            "s3.secret-access-key": secret_key,
            "s3.session-token": session_token,
            "s3.session-token-expires-at-ms": expires_at.timestamp_millis().to_string(),
            "client.refresh-credentials-endpoint": format!("{url}{table_path}/credentials"),
        });
        Ok(json!({
            "metadata-location": metadata_location,
            "metadata": metadata,
            "config": config,
            "storage-credentials": [{ "prefix": location, "config": config }],
        }))
    }

    /// Returns the address at which the engine reaches this server.
    fn server_url(&self) -> String {
        let host = self
            .request
            .headers
            .get(header::HOST)
            .and_then(|host| host.to_str().ok());
        match host {
            Some(host) if self.gate.site().console.url.is_none() => {
                let scheme = if self.app.is_https() { "https" } else { "http" };
                format!("{scheme}://{host}")
            }
            _ => self.app.url.clone(),
        }
    }

    fn refuse_write(&self) -> Failure {
        let refusal = Error::refused("this catalog only reads").hint(
            "rows come in as a signed delivery, which `icelock pack` makes for the inbox, and \
             tables change through `icelock table`",
        );
        let recorded = self.gate.refuse::<()>(
            self.principal.caller.viewer(),
            "write to the catalog",
            refusal.clone(),
        );
        recorded.err().unwrap_or(refusal).into()
    }
}

/// Splits a namespace, as the protocol or a table's name writes it.
fn levels(namespace: &str) -> Vec<&str> {
    namespace.split([LEVEL_SEPARATOR, '.']).collect()
}

fn table_name(namespace: &str, table: &str) -> Result<TableName, Failure> {
    let name = format!("{}.{table}", levels(namespace).join("."));
    name.parse().map_err(|_| no_such_table(table))
}

fn no_such_table(table: &str) -> Failure {
    Error::unknown(format!(
        "there is no published table {} that you may read",
        text::clipped(table)
    ))
    .into()
}

pub(super) fn authorization(request: &Parts) -> Option<&str> {
    request.headers.get(header::AUTHORIZATION)?.to_str().ok()
}

pub(super) fn json_response(status: StatusCode, value: &Value) -> Response {
    response(status, "application/json", value.to_string())
}

impl Failure {
    fn new(status: StatusCode, exception: &'static str, error: Error) -> Self {
        Self {
            status,
            exception,
            error,
        }
    }

    fn into_response(self) -> Response {
        let error = json!({
            "message": in_one_line(&self.error),
            "type": self.exception,
            "code": self.status.as_u16(),
        });
        json_response(self.status, &json!({ "error": error }))
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error.kind {
            ErrorKind::Unknown => Self::new(StatusCode::NOT_FOUND, "NoSuchTableException", error),
            ErrorKind::Refused => Self::new(StatusCode::FORBIDDEN, "ForbiddenException", error),
            ErrorKind::Invalid => Self::new(StatusCode::BAD_REQUEST, "BadRequestException", error),
            ErrorKind::Fault => Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "ServiceUnavailableException",
                error,
            ),
        }
    }
}
