//! The HTTP client for a REST catalog. It fetches the catalog's configuration, builds its URLs,
//! signs in and retries.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use icelock_base::{Context, Error, Result, text};
use icelock_site::{CatalogAuth, RestSettings, TableName};
use icelock_store::http::{Endpoint, HttpRequest, HttpResponse, url_encode};
use icelock_store::{S3Settings, Secret};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Transactions;

const READ_ATTEMPTS: u32 = 3;

pub type Properties = HashMap<String, String>;

/// A connection to one REST catalog.
pub struct Client {
    pub settings: RestSettings,
    pub s3: Arc<S3Settings>,
    config: OnceLock<Config>,
    token: Mutex<Option<OAuthToken>>,
}

/// The catalog's answer to `/v1/config`.
#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Config {
    defaults: Option<Properties>,
    overrides: Option<Properties>,
    endpoints: Option<Vec<String>>,
}

struct OAuthToken {
    value: String,
    renew_at: Instant,
}

impl Client {
    pub fn new(settings: RestSettings, s3: Arc<S3Settings>) -> Self {
        Self {
            settings,
            s3,
            config: OnceLock::new(),
            token: Mutex::default(),
        }
    }

    /// Returns the catalog's configuration, which is fetched on first use.
    pub fn config(&self) -> Result<&Config> {
        if let Some(config) = self.config.get() {
            return Ok(config);
        }

        let query = self
            .settings
            .warehouse
            .as_ref()
            .map(|warehouse| format!("?warehouse={}", url_encode(warehouse)));
        let url = format!(
            "{}/v1/config{}",
            self.settings.endpoint.url,
            text::or_blank(query)
        );
        let reply = self.get(HttpRequest::new("GET", url))?;
        let config = self.parse(&reply, "give its configuration")?;
        Ok(self.config.get_or_init(|| config))
    }

    pub fn namespaces_url(&self) -> Result<String> {
        self.route_url("namespaces")
    }

    /// Returns the URL of a route, under the catalog's prefix.
    pub fn route_url(&self, route: &str) -> Result<String> {
        let prefix = match self
            .config()?
            .property("prefix", self.settings.prefix.as_ref())
        {
            // The prefix is part of a path as it stands, and may have several segments.
            Some(prefix) if !prefix.is_empty() => {
                format!("{}/", prefix.trim_matches('/').replace('|', "%7C"))
            }
            _ => String::new(),
        };
        Ok(format!("{}/v1/{prefix}{route}", self.settings.endpoint.url))
    }

    /// Joins the parts of a namespace into one segment of a URL, with the catalog's separator.
    pub fn encode_namespace<P: AsRef<str>>(
        &self,
        namespace: impl IntoIterator<Item = P>,
    ) -> Result<String> {
        let separator = self
            .config()?
            .property("namespace-separator", None)
            .map_or("%1F", String::as_str);
        let parts: Vec<String> = namespace
            .into_iter()
            .map(|part| url_encode(part.as_ref()))
            .collect();
        Ok(parts.join(separator))
    }

    /// Returns the URL of all tables in the namespace of `table`.
    pub fn tables_url(&self, table: &TableName) -> Result<String> {
        Ok(format!(
            "{}/{}/tables",
            self.namespaces_url()?,
            self.encode_namespace(table.namespace().split('.'))?
        ))
    }

    pub fn table_url(&self, table: &TableName) -> Result<String> {
        Ok(format!(
            "{}/{}",
            self.tables_url(table)?,
            url_encode(table.name())
        ))
    }

    /// Asks the catalog to give access to a table's files in its answer, if the site is configured
    /// for that.
    pub fn with_access_delegation(&self, outgoing: HttpRequest) -> HttpRequest {
        match &self.settings.access {
            Some(access) => outgoing.with_header("x-iceberg-access-delegation", access.as_str()),
            None => outgoing,
        }
    }

    /// Sends a request that has no body and changes nothing.
    pub fn get(&self, outgoing: HttpRequest) -> Result<HttpResponse> {
        self.send_with_retries(&outgoing, None)
    }

    /// Sends a request, and repeats it if the server is busy, failing or silent. The request must
    /// change nothing.
    pub fn send_with_retries(
        &self,
        outgoing: &HttpRequest,
        body: Option<&Value>,
    ) -> Result<HttpResponse> {
        for attempt in 1..READ_ATTEMPTS {
            match self.send(outgoing, body)? {
                Ok(reply) if reply.status < 500 && reply.status != 429 => return Ok(reply),
                _ => std::thread::sleep(Duration::from_millis(100 << attempt)),
            }
        }
        self.send(outgoing, body)?
    }

    /// Sends a request, and repeats it only if the server rejects our OAuth token.
    ///
    /// After the outer error the server has not acted. After the inner one, it may have.
    pub fn send(
        &self,
        outgoing: &HttpRequest,
        body: Option<&Value>,
    ) -> Result<Result<HttpResponse>> {
        let body = body.map(Value::to_string).unwrap_or_default().into_bytes();
        let outcome = self.send_once(outgoing, &body)?;

        if matches!(
            outcome,
            Ok(HttpResponse {
                status: 401 | 419,
                ..
            })
        ) {
            let had_token = self
                .token
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .take()
                .is_some();
            if had_token {
                return self.send_once(outgoing, &body);
            }
        }
        Ok(outcome)
    }

    fn send_once(&self, outgoing: &HttpRequest, body: &[u8]) -> Result<Result<HttpResponse>> {
        let mut outgoing = outgoing
            .clone()
            .with_header("content-type", "application/json");
        self.authorise(&mut outgoing, body)?;
        Ok(self.settings.endpoint.send(&outgoing, body))
    }

    /// Parses the body of a successful reply. In a message, `action` completes the phrase "asked
    /// to".
    pub fn parse<T: DeserializeOwned>(
        &self,
        reply: &HttpResponse,
        action: impl std::fmt::Display,
    ) -> Result<T> {
        if !reply.is_success() {
            return Err(self.error_from_reply(reply, action));
        }

        // The parser's error could quote credentials, so only its column is kept.
        serde_json::from_slice(&reply.body).map_err(|cause| {
            Error::fault(format!(
                "asked to {action}, {} gave an answer that is not an Iceberg catalog's (at column \
                 {})",
                self.settings.endpoint.url,
                cause.column()
            ))
            .hint("check `uri` under [storage.catalog]")
        })
    }

    /// Describes an unsuccessful reply. In the message, `action` completes the phrase "asked to".
    pub fn error_from_reply(&self, reply: &HttpResponse, action: impl std::fmt::Display) -> Error {
        let body = serde_json::from_slice::<Value>(&reply.body).unwrap_or_default();
        let error = &body["error"];
        let (detail, hint) = match reply.status {
            401 | 403 | 419 => (
                &error["type"],
                "check the credentials under [storage.catalog], and their rights",
            ),
            404 => (
                &error["message"],
                "check `uri`, `warehouse` and `prefix` under [storage.catalog]",
            ),
            _ => (
                &error["message"],
                "check that server with `icelock doctor`; nothing is lost",
            ),
        };

        let detail: String = detail
            .as_str()
            .unwrap_or_default()
            .chars()
            .take(300)
            .collect();
        let problem = format!(
            "asked to {action}, the catalog at {} answered {} {detail}",
            self.settings.endpoint.url, reply.status
        );
        Error::fault(problem.trim_end()).hint(hint)
    }

    fn authorise(&self, outgoing: &mut HttpRequest, body: &[u8]) -> Result<()> {
        let token = match &self.settings.auth {
            CatalogAuth::SigV4 { service } => {
                return self
                    .s3
                    .keys
                    .read()?
                    .sign(outgoing, body, &self.s3.region, service);
            }
            CatalogAuth::Token(secret) => secret.find()?,
            CatalogAuth::OAuth {
                tokens,
                client_id,
                secret,
                scope,
            } => {
                let mut cached = self.token.lock().unwrap_or_else(PoisonError::into_inner);
                if cached
                    .as_ref()
                    .is_none_or(|token| token.renew_at <= Instant::now())
                {
                    *cached = Some(fetch_token(tokens, client_id, secret, scope)?);
                }
                cached.as_ref().map(|token| token.value.clone())
            }
        };

        if let Some(token) = token {
            outgoing.set_header("authorization", format!("Bearer {token}"));
        }
        Ok(())
    }
}

impl Config {
    /// Returns the catalog's override of a property, or else the site's `configured` value, or else
    /// the catalog's default.
    pub fn property<'a>(
        &'a self,
        name: &str,
        configured: Option<&'a String>,
    ) -> Option<&'a String> {
        let overridden = self
            .overrides
            .as_ref()
            .and_then(|overrides| overrides.get(name));
        let default = self
            .defaults
            .as_ref()
            .and_then(|defaults| defaults.get(name));
        overridden.or(configured).or(default)
    }

    /// Returns whether the catalog lists the route that commits to several tables. The
    /// specification counts it among the routes of a catalog that lists none, but SeaweedFS lists
    /// none and lacks it.
    pub fn transactions(&self) -> Transactions {
        let is_transaction = |route: &String| route.ends_with("/transactions/commit");
        match &self.endpoints {
            Some(routes) if routes.iter().any(is_transaction) => Transactions::Offered,
            Some(_) => Transactions::Missing,
            None => Transactions::Unknown,
        }
    }

    /// Returns whether the catalog lists a route for signing requests to S3.
    pub fn has_sign_route(&self) -> bool {
        let routes = self.endpoints.as_deref().unwrap_or_default();
        routes.iter().any(|route| route.ends_with("/sign"))
    }
}

/// Asks for an OAuth token. A client that has its own secret also renews a token this way, by
/// asking for another.
fn fetch_token(
    endpoint: &Endpoint,
    client_id: &str,
    secret: &Secret,
    scope: &str,
) -> Result<OAuthToken> {
    let form = [
        ("grant_type", "client_credentials"),
        ("client_id", client_id),
        ("client_secret", &secret.require()?),
        ("scope", scope),
    ];
    let request = HttpRequest::new("POST", endpoint.url.clone())
        .with_header("content-type", "application/x-www-form-urlencoded");
    let requested_at = Instant::now();
    let body = serde_urlencoded::to_string(form).or_fault("cannot ask for a token")?;
    let reply = endpoint.send(&request, body.as_bytes())?;

    let answer: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    if reply.is_success()
        && let Some(token) = answer["access_token"].as_str()
    {
        let lifetime =
            Duration::from_secs(answer["expires_in"].as_u64().unwrap_or(3600).min(86_400));
        return Ok(OAuthToken {
            value: token.to_owned(),
            renew_at: requested_at + lifetime.mul_f32(0.8),
        });
    }

    let cause = text::clipped(answer["error"].as_str().unwrap_or_default());
    Err(Error::fault(format!(
        "{} gave {client_id} no token: {} {cause}",
        endpoint.url, reply.status
    ))
    .hint("check `client_id`, its secret, `scope` and `token_url` under [storage.catalog]"))
}
