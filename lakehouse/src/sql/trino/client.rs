//! Speaks Trino's HTTP protocol, in which a client posts a statement and then follows the pages of
//! its result.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use icelock_base::{Error, Monitor, Result};
use icelock_site::TrinoSettings;
use icelock_store::http::HttpRequest;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{OnBatch, values};
use crate::QueryFailure;

const ATTEMPTS: u32 = 5;

/// The errors that Trino blames on its user, though no row and no rule is the cause.
const ENVIRONMENT_ERRORS: [&str; 10] = [
    "CATALOG_NOT_FOUND",
    "SCHEMA_NOT_FOUND",
    "TABLE_NOT_FOUND",
    "PERMISSION_DENIED",
    "QUERY_TEXT_TOO_LARGE",
    "USER_CANCELED",
    "ABANDONED_QUERY",
    "ADMINISTRATIVELY_KILLED",
    "ADMINISTRATIVELY_PREEMPTED",
    "QUERY_REJECTED",
];

/// A connection to the site's Trino.
pub struct Client {
    pub settings: TrinoSettings,
    pub timeout: Duration,
    pub monitor: Monitor,
    /// The Arrow type for the types that [`values::arrow_type`] does not know.
    pub other_type: DataType,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Page {
    id: String,
    next_uri: Option<String>,
    columns: Option<Vec<Column>>,
    data: Option<Vec<Vec<Box<RawValue>>>>,
    error: Option<Failure>,
}

#[derive(Deserialize)]
struct Column {
    name: String,
    r#type: String,
}

#[derive(Deserialize, Default)]
#[serde(default, rename_all = "camelCase")]
struct Failure {
    message: String,
    error_name: String,
    error_type: String,
}

impl Client {
    /// Runs a query, passes each batch of its result to `on_batch`, and returns the result's
    /// columns.
    pub fn run(&self, query: &str, on_batch: OnBatch<'_>) -> Result<SchemaRef, QueryFailure> {
        let mut page = self.fetch_page("POST", "/v1/statement", query)?;
        let outcome = self.follow_pages(&mut page, on_batch);
        if outcome.is_err() {
            self.cancel(&page);
        }
        outcome
    }

    /// Tries to cancel the query of this page, which Trino would otherwise go on computing for no
    /// one.
    fn cancel(&self, page: &Page) {
        if let Some(next_uri) = &page.next_uri
            && let Some(path) = statement_path(next_uri)
            && let Ok(request) = self.build_request("DELETE", path)
        {
            let _ = self.settings.endpoint.send(&request, &[]);
        }
    }

    /// Reads a result to its end. After a failure, `page` is the last page that was fetched.
    fn follow_pages(
        &self,
        page: &mut Page,
        on_batch: OnBatch<'_>,
    ) -> Result<SchemaRef, QueryFailure> {
        let started = Instant::now();
        let task = self.monitor.task("querying", 0);
        let mut schema = SchemaRef::new(Schema::empty());
        loop {
            if let Some(failure) = &page.error {
                return Err(failure.classify(&page.id));
            }
            if let Some(columns) = &page.columns {
                let fields = columns.iter().map(|column| {
                    let kind =
                        values::arrow_type(&column.r#type).unwrap_or(self.other_type.clone());
                    Field::new(&column.name, kind, true)
                });
                schema = Arc::new(Schema::new(Vec::from_iter(fields)));
            }
            if let Some(rows) = &page.data
                && !rows.is_empty()
            {
                on_batch(&values::parse_batch(&schema, rows)?)?;
            }

            let Some(next_uri) = &page.next_uri else {
                return Ok(schema);
            };
            task.advance(0)?;
            // A timeout is never held against the query, because Trino's time says more about its
            // queue than about the rows.
            if started.elapsed() > self.timeout {
                let seconds = self.timeout.as_secs();
                return Err(Error::fault(format!(
                    "Trino did not finish query {} within {} s",
                    page.id, seconds
                ))
                .into());
            }

            let path = statement_path(next_uri)
                .ok_or_else(|| Error::fault("Trino named a page that is no statement's"))?;
            *page = self.fetch_page("GET", path, "")?;
        }
    }

    /// Sends a request, and repeats it while Trino is busy or unavailable.
    fn fetch_page(&self, method: &'static str, path: &str, body: &str) -> Result<Page> {
        let endpoint = &self.settings.endpoint;
        let request = self.build_request(method, path)?;

        let mut reply = endpoint.send(&request, body.as_bytes())?;
        for attempt in 1..ATTEMPTS {
            if !matches!(reply.status, 429 | 502..=504) {
                break;
            }
            std::thread::sleep(Duration::from_millis(50 << attempt));
            reply = endpoint.send(&request, body.as_bytes())?;
        }

        if reply.is_success()
            && let Ok(page) = serde_json::from_slice::<Page>(&reply.body)
        {
            return Ok(page);
        }
        Err(Error::fault(format!(
            "Trino at {} answered {}, with no result",
            endpoint.url, reply.status
        ))
        .hint("check `url`, `user` and the password under [storage.trino]"))
    }

    /// Builds a request. It names no default catalog, so that a bare name in a query can only be
    /// one of ours.
    fn build_request(&self, method: &'static str, path: &str) -> Result<HttpRequest> {
        let TrinoSettings {
            endpoint,
            user,
            password,
            ..
        } = &self.settings;
        let mut request = HttpRequest::new(method, format!("{}{path}", endpoint.url))
            .with_header("x-trino-user", user)
            .with_header("x-trino-source", "icelock")
            .with_header("x-trino-time-zone", "UTC")
            .with_header("x-trino-client-capabilities", "PARAMETRIC_DATETIME");

        if let Some(password) = password.find()? {
            request.set_header(
                "authorization",
                format!("Basic {}", BASE64.encode(format!("{user}:{password}"))),
            );
        }
        Ok(request)
    }
}

impl Failure {
    /// Decides whether the query or the installation is to blame. `id` is Trino's id of the query.
    fn classify(&self, id: &str) -> QueryFailure {
        let Self {
            message,
            error_name,
            error_type,
        } = self;
        // The word "snapshot" is matched without its first letter, which may be a capital.
        let is_environment_error =
            ENVIRONMENT_ERRORS.contains(&error_name.as_str()) || message.contains("napshot");
        if error_type == "USER_ERROR" && !is_environment_error {
            let first_line = without_position(message).lines().next().unwrap_or_default();
            return QueryFailure::Query(first_line.to_owned());
        }

        // Trino's message is left out, because it can quote a value and this error is logged.
        let hint = "look that query up in Trino, and check `catalog` under [storage.trino]; \
             nothing is lost";
        Error::fault(format!("Trino could not run query {id}: {error_name}"))
            .hint(hint)
            .into()
    }
}

/// Removes a leading `line 1:2: ` from a message. The position is in our longer query, and not in
/// what the user wrote.
fn without_position(message: &str) -> &str {
    if let Some(rest) = message.strip_prefix("line ")
        && let Some((_position, cause)) = rest.split_once(": ")
    {
        return cause;
    }
    message
}

/// Returns the path in a page's URI. Pages are fetched from the configured address, whichever host
/// Trino takes itself for.
fn statement_path(uri: &str) -> Option<&str> {
    uri.find("/v1/statement/").map(|start| &uri[start..])
}
