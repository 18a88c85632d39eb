//! Calls to a REST catalog: its configuration, its routes, and signing in.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use icelock_site::{CatalogAuth, RestSettings, TableName};
use icelock_store::http::{Endpoint, Outgoing, Reply, encoded};
use icelock_store::{S3Settings, Secret};
use icelock_trust::{Context, Error, Result, text};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

const READ_ATTEMPTS: u32 = 3;

pub type Properties = HashMap<String, String>;

pub struct Client {
    pub settings: RestSettings,
    pub s3: Arc<S3Settings>,
    config: OnceLock<Config>,
    /// With the time from which it is renewed.
    token: Mutex<Option<(String, Instant)>>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
pub struct Config {
    defaults: Option<Properties>,
    overrides: Option<Properties>,
    pub endpoints: Option<Vec<String>>,
}

impl Client {
    pub fn new(settings: RestSettings, s3: Arc<S3Settings>) -> Self {
        Self { settings, s3, config: OnceLock::new(), token: Mutex::default() }
    }

    pub fn config(&self) -> Result<&Config> {
        if let Some(config) = self.config.get() {
            return Ok(config);
        }
        let warehouse = self.settings.warehouse.as_ref().map(|warehouse| format!("?warehouse={}", encoded(warehouse)));
        let url = format!("{}/v1/config{}", self.settings.endpoint.url, text::or_blank(warehouse));
        let config = self.parse(&self.get(Outgoing::new("GET", url))?, "give its configuration")?;
        Ok(self.config.get_or_init(|| config))
    }

    pub fn namespaces_url(&self) -> Result<String> {
        let prefix = self.config()?.property("prefix", self.settings.prefix.as_ref());
        // It is part of a path as it stands, and may have several segments.
        let prefix = prefix
            .filter(|prefix| !prefix.is_empty())
            .map(|prefix| format!("{}/", prefix.trim_matches('/').replace('|', "%7C")));
        Ok(format!("{}/v1/{}namespaces", self.settings.endpoint.url, text::or_blank(prefix)))
    }

    pub fn joined<P: AsRef<str>>(&self, namespace: impl IntoIterator<Item = P>) -> Result<String> {
        let separator = self.config()?.property("namespace-separator", None).map_or("%1F", String::as_str);
        Ok(Vec::from_iter(namespace.into_iter().map(|part| encoded(part.as_ref()))).join(separator))
    }

    pub fn tables_url(&self, table: &TableName) -> Result<String> {
        Ok(format!("{}/{}/tables", self.namespaces_url()?, self.joined(table.namespace().split('.'))?))
    }

    pub fn table_url(&self, table: &TableName) -> Result<String> {
        Ok(format!("{}/{}", self.tables_url(table)?, encoded(table.name())))
    }

    /// For a call whose answer can give access to a table's files.
    pub fn delegating(&self, outgoing: Outgoing) -> Outgoing {
        self.settings
            .access
            .iter()
            .fold(outgoing, |outgoing, access| outgoing.with("x-iceberg-access-delegation", access.as_str()))
    }

    pub fn get(&self, outgoing: Outgoing) -> Result<Reply> {
        self.repeat(&outgoing, None)
    }

    /// For a call that changes nothing.
    pub fn repeat(&self, outgoing: &Outgoing, body: Option<&Value>) -> Result<Reply> {
        for tries in 1..READ_ATTEMPTS {
            match self.send(outgoing, body)? {
                Ok(reply) if reply.status < 500 && reply.status != 429 => return Ok(reply),
                _ => std::thread::sleep(Duration::from_millis(100 << tries)),
            }
        }
        self.send(outgoing, body)?
    }

    /// After the outer error the server has not acted. After the inner one, it may have.
    pub fn send(&self, outgoing: &Outgoing, body: Option<&Value>) -> Result<Result<Reply>> {
        let body = body.map(Value::to_string).unwrap_or_default().into_bytes();
        let once = || {
            let mut outgoing = outgoing.clone().with("content-type", "application/json");
            self.authorise(&mut outgoing, &body).map(|()| self.settings.endpoint.send(&outgoing, &body))
        };
        match once()? {
            Ok(Reply { status: 401 | 419, .. })
                if self.token.lock().unwrap_or_else(PoisonError::into_inner).take().is_some() =>
            {
                once()
            }
            other => Ok(other),
        }
    }

    pub fn parse<T: DeserializeOwned>(&self, reply: &Reply, wanted: impl std::fmt::Display) -> Result<T> {
        if !reply.is_success() {
            return Err(self.refusal(reply, wanted));
        }
        // The cause could quote credentials.
        serde_json::from_slice(&reply.body).map_err(|cause| {
            Error::fault(format!(
                "asked to {wanted}, {} gave an answer that is not an Iceberg catalog's (at column {})",
                self.settings.endpoint.url,
                cause.column()
            ))
            .hint("check `uri` under [storage.catalog]")
        })
    }

    pub fn refusal(&self, reply: &Reply, wanted: impl std::fmt::Display) -> Error {
        let error = &serde_json::from_slice::<Value>(&reply.body).unwrap_or_default()["error"];
        let (told, hint) = match reply.status {
            401 | 403 | 419 => (&error["type"], "check the credentials under [storage.catalog], and their rights"),
            404 => (&error["message"], "check `uri`, `warehouse` and `prefix` under [storage.catalog]"),
            _ => (&error["message"], "check that server with `icelock doctor`; nothing is lost"),
        };
        let told = String::from_iter(told.as_str().unwrap_or_default().chars().take(300));
        let problem = format!(
            "asked to {wanted}, the catalog at {} answered {} {told}",
            self.settings.endpoint.url, reply.status
        );
        Error::fault(problem.trim_end()).hint(hint)
    }

    fn authorise(&self, outgoing: &mut Outgoing, body: &[u8]) -> Result<()> {
        let token = match &self.settings.auth {
            CatalogAuth::SigV4 { service } => {
                return self.s3.keys.read()?.sign(outgoing, body, &self.s3.region, service);
            }
            CatalogAuth::Token(secret) => secret.find()?,
            CatalogAuth::OAuth { tokens, client_id, secret, scope } => {
                let mut known = self.token.lock().unwrap_or_else(PoisonError::into_inner);
                if known.as_ref().is_none_or(|(_, renew_at)| *renew_at <= Instant::now()) {
                    *known = Some(fetch_token(tokens, client_id, secret, scope)?);
                }
                known.as_ref().map(|(token, _)| token.clone())
            }
        };
        token.iter().for_each(|token| outgoing.set("authorization", format!("Bearer {token}")));
        Ok(())
    }
}

impl Config {
    pub fn property<'a>(&'a self, name: &str, own: Option<&'a String>) -> Option<&'a String> {
        let [default, imposed] = [&self.defaults, &self.overrides].map(|properties| properties.as_ref()?.get(name));
        imposed.or(own).or(default)
    }
}

/// A client that has its own secret renews a token by asking for another.
fn fetch_token(tokens: &Endpoint, client_id: &str, secret: &Secret, scope: &str) -> Result<(String, Instant)> {
    let form = [
        ("grant_type", "client_credentials"),
        ("client_id", client_id),
        ("client_secret", &secret.require()?),
        ("scope", scope),
    ];
    let outgoing = Outgoing::new("POST", tokens.url.clone()).with("content-type", "application/x-www-form-urlencoded");
    let (asked_at, reply) = (
        Instant::now(),
        tokens.send(&outgoing, serde_urlencoded::to_string(form).or_fault("cannot ask for a token")?.as_bytes())?,
    );
    let answer: Value = serde_json::from_slice(&reply.body).unwrap_or_default();
    let Some(token) = answer["access_token"].as_str().filter(|_| reply.is_success()) else {
        let cause = text::clipped(answer["error"].as_str().unwrap_or_default());
        return Err(Error::fault(format!("{} gave {client_id} no token: {} {cause}", tokens.url, reply.status))
            .hint("check `client_id`, its secret, `scope` and `token_url` under [storage.catalog]"));
    };
    let lifetime = Duration::from_secs(answer["expires_in"].as_u64().unwrap_or(3600).min(86_400));
    Ok((token.to_owned(), asked_at + lifetime.mul_f32(0.8)))
}
