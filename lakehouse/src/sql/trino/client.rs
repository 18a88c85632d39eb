//! Trino's protocol: post a statement, and follow its pages.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::{Field, Schema, SchemaRef};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use icelock_site::TrinoSettings;
use icelock_store::http::Outgoing;
use icelock_trust::{Error, Monitor, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Take, values};
use crate::QueryFailure;

const ATTEMPTS: u32 = 5;

/// What Trino blames on its user, though no row and no rule is the cause.
const NOT_THE_QUERYS: [&str; 10] = [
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

pub struct Client {
    pub settings: TrinoSettings,
    pub timeout: Duration,
    pub monitor: Monitor,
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
    pub fn run(&self, query: &str, take: Take<'_>) -> Result<SchemaRef, QueryFailure> {
        let mut page = self.page("POST", "/v1/statement", query)?;
        let outcome = self.follow(&mut page, take);
        if let Some(path) = page.next_uri.as_deref().filter(|_| outcome.is_err()).and_then(path_of) {
            // Otherwise it would go on computing for no one.
            let _ = self.outgoing("DELETE", path).and_then(|cancel| self.settings.endpoint.send(&cancel, &[]));
        }
        outcome
    }

    fn follow(&self, page: &mut Page, take: Take<'_>) -> Result<SchemaRef, QueryFailure> {
        let (started, task, mut schema) =
            (Instant::now(), self.monitor.task("querying", 0), SchemaRef::new(Schema::empty()));
        loop {
            if let Some(failure) = &page.error {
                return Err(failure.blame(&page.id));
            } else if let Some(columns) = &page.columns {
                let fields =
                    columns.iter().map(|column| Field::new(&column.name, values::kind_of(&column.r#type), true));
                schema = Arc::new(Schema::new(Vec::from_iter(fields)));
            }
            page.data
                .iter()
                .filter(|rows| !rows.is_empty())
                .try_for_each(|rows| take(&values::batch(&schema, rows)?))?;
            let Some(next) = &page.next_uri else { return Ok(schema) };
            task.advance(0)?;
            // Unlike our own engine's, its time says more about its queue than about the rows.
            if started.elapsed() > self.timeout {
                return Err(Error::fault(format!(
                    "Trino did not finish query {} within {} s",
                    page.id,
                    self.timeout.as_secs()
                ))
                .into());
            }
            *page = self.page(
                "GET",
                path_of(next).ok_or_else(|| Error::fault("Trino named a page that is no statement's"))?,
                "",
            )?;
        }
    }

    fn page(&self, method: &'static str, path: &str, body: &str) -> Result<Page> {
        let (endpoint, outgoing) = (&self.settings.endpoint, self.outgoing(method, path)?);
        let mut reply = endpoint.send(&outgoing, body.as_bytes())?;
        for tries in 1..ATTEMPTS {
            if matches!(reply.status, 429 | 502..=504) {
                std::thread::sleep(Duration::from_millis(50 << tries));
                reply = endpoint.send(&outgoing, body.as_bytes())?;
            }
        }
        serde_json::from_slice(&reply.body).ok().filter(|_| reply.is_success()).ok_or_else(|| {
            Error::fault(format!("Trino at {} answered {}, with no result", endpoint.url, reply.status))
                .hint("check `url`, `user` and the password under [storage.trino]")
        })
    }

    /// With no default catalog, a bare name can only be one of ours.
    fn outgoing(&self, method: &'static str, path: &str) -> Result<Outgoing> {
        let TrinoSettings { endpoint, user, password, .. } = &self.settings;
        let outgoing = Outgoing::new(method, format!("{}{path}", endpoint.url))
            .with("x-trino-user", user)
            .with("x-trino-source", "icelock")
            .with("x-trino-time-zone", "UTC")
            .with("x-trino-client-capabilities", "PARAMETRIC_DATETIME");
        let basic = password.find()?.map(|password| format!("Basic {}", BASE64.encode(format!("{user}:{password}"))));
        Ok(basic.into_iter().fold(outgoing, |outgoing, basic| outgoing.with("authorization", basic)))
    }
}

impl Failure {
    fn blame(&self, id: &str) -> QueryFailure {
        let Self { message, error_name, error_type } = self;
        let is_of_setup = NOT_THE_QUERYS.contains(&error_name.as_str()) || message.contains("napshot");
        if error_type == "USER_ERROR" && !is_of_setup {
            // The place is in our longer text.
            let cause = message
                .strip_prefix("line ")
                .and_then(|rest| rest.split_once(": "))
                .map_or(message.as_str(), |(_, cause)| cause);
            return QueryFailure::Query(cause.lines().next().unwrap_or_default().to_owned());
        }
        // The message can quote a value, and this one is logged.
        let hint = "look that query up in Trino, and check `catalog` under [storage.trino]; nothing is lost";
        Error::fault(format!("Trino could not run query {id}: {error_name}")).hint(hint).into()
    }
}

/// Pages are fetched from the configured address, whichever host Trino takes itself for.
fn path_of(uri: &str) -> Option<&str> {
    uri.find("/v1/statement/").map(|at| &uri[at..])
}
