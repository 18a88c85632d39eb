//! Reaching a table's files with what its catalog gives: credentials that expire, or its signature on each request.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use chrono::Utc;
use icelock_site::{Access, TableName};
use icelock_store::http::Outgoing;
use icelock_store::{Authority, Credentials, Store};
use icelock_trust::{Error, Result};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::client::{Client, Properties};

type Headers = HashMap<String, Vec<String>>;

/// The specification's `LoadTableResult`.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Loaded {
    pub metadata_location: Option<String>,
    pub metadata: Box<RawValue>,
    config: Option<Properties>,
    storage_credentials: Option<Vec<Scoped>>,
    remote_signing_config: Option<Signing>,
}

#[derive(Deserialize)]
struct Scoped {
    prefix: String,
    config: Properties,
}

#[derive(Deserialize, Default, Clone)]
#[serde(default)]
struct Signing {
    properties: Properties,
    headers: Headers,
}

struct Vended {
    client: Arc<Client>,
    table: TableName,
    location: String,
    grant: Mutex<Option<Grant>>,
}

struct Grant {
    credentials: Credentials,
    region: String,
    renew_at_ms: i64,
}

struct RemoteSigner {
    client: Arc<Client>,
    url: String,
    region: String,
    signing: Signing,
}

impl Loaded {
    pub fn fetch(client: &Client, table: &TableName) -> Result<Option<Self>> {
        let reply = client.get(client.delegating(Outgoing::new("GET", client.table_url(table)?)))?;
        // A wrong address gives 404 too, and must not look like a table that is yet to be made.
        let is_absent = reply.status == 404
            && ["NoSuchTable", "NoSuchNamespace"]
                .iter()
                .any(|kind| String::from_utf8_lossy(&reply.body).contains(kind));
        if is_absent { Ok(None) } else { client.parse(&reply, format_args!("load {table}")).map(Some) }
    }

    /// Always at the configured endpoint, whichever one the catalog names.
    pub fn files(&self, client: &Arc<Client>, table: &TableName, location: &str) -> Result<Store> {
        let authority: Option<Arc<dyn Authority>> = match client.settings.access {
            None => None,
            Some(Access::RemoteSigning) => Some(Arc::new(self.signer(client, table)?)),
            Some(Access::Vended) => {
                let grant = self.grant(client, location).into();
                Some(Arc::new(Vended {
                    client: client.clone(),
                    table: table.clone(),
                    location: location.to_owned(),
                    grant,
                }))
            }
        };
        Store::in_bucket(location, &client.s3, authority).ok_or_else(|| {
            Error::fault(format!("the catalog has {table} at {location}, which is not in S3"))
                .hint("give its warehouse an s3:// location")
        })
    }

    fn property<'a>(&'a self, client: &'a Client, name: &str) -> Option<&'a String> {
        self.config.as_ref().and_then(|config| config.get(name)).or_else(|| client.config().ok()?.property(name, None))
    }

    fn region(&self, client: &Client) -> String {
        self.property(client, "client.region")
            .or(self.property(client, "s3.region"))
            .unwrap_or(&client.s3.region)
            .clone()
    }

    fn grant(&self, client: &Client, location: &str) -> Option<Grant> {
        let fitting = self
            .storage_credentials
            .iter()
            .flatten()
            .filter(|scoped| format!("{location}/").starts_with(&scoped.prefix));
        let config =
            fitting.max_by_key(|scoped| scoped.prefix.len()).map(|scoped| &scoped.config).or(self.config.as_ref())?;
        let (now, get) = (Utc::now().timestamp_millis(), |name: &str| config.get(name).cloned());
        let ends = get("s3.session-token-expires-at-ms").and_then(|ms| ms.parse::<i64>().ok());
        Some(Grant {
            credentials: Credentials {
                access_key: get("s3.access-key-id")?,
                secret_key: get("s3.secret-access-key")?,
                session_token: get("s3.session-token"),
            },
            region: self.region(client),
            renew_at_ms: ends.map_or(i64::MAX, |ends| now + ends.saturating_sub(now) / 5 * 4),
        })
    }

    fn signer(&self, client: &Arc<Client>, table: &TableName) -> Result<RemoteSigner> {
        let named = |name: &str| self.property(client, name).or(self.property(client, &format!("s3.{name}")));
        let has_route = self.remote_signing_config.is_some()
            || client.config()?.endpoints.iter().flatten().any(|route| route.ends_with("/sign"));
        let url = match (named("signer.uri"), named("signer.endpoint")) {
            (None, None) if has_route => format!("{}/sign", client.table_url(table)?),
            (_, Some(whole)) if whole.contains("://") => whole.clone(),
            (base, path) => {
                let base = base.unwrap_or(&client.settings.endpoint.url).trim_end_matches('/');
                format!("{base}/{}", path.map_or("v1/aws/s3/sign", |path| path.trim_start_matches('/')))
            }
        };
        if !client.settings.endpoint.has(&url) {
            return Err(Error::fault(format!(
                "the catalog wants requests signed at {url}, which icelock.toml does not name"
            ))
            .hint("have it sign on its own host and port, or use access = \"vended-credentials\""));
        }
        Ok(RemoteSigner {
            client: client.clone(),
            region: self.region(client),
            signing: self.remote_signing_config.clone().unwrap_or_default(),
            url,
        })
    }
}

impl Authority for Vended {
    fn sign(&self, outgoing: &mut Outgoing, body: &[u8]) -> Result<()> {
        let mut grant = self.grant.lock().unwrap_or_else(PoisonError::into_inner);
        if grant.as_ref().is_none_or(|grant| grant.renew_at_ms <= Utc::now().timestamp_millis()) {
            *grant =
                Loaded::fetch(&self.client, &self.table)?.and_then(|loaded| loaded.grant(&self.client, &self.location));
        }
        let Grant { credentials, region, .. } = grant.as_ref().ok_or_else(|| {
            Error::fault(format!("the catalog gave no credentials for {}", self.table))
                .hint("have it vend them, or take `access` out of [storage.catalog]")
        })?;
        credentials.sign(outgoing, body, region, "s3")
    }

    fn renew(&self) -> bool {
        self.grant.lock().unwrap_or_else(PoisonError::into_inner).take().is_some()
    }
}

impl Authority for RemoteSigner {
    fn sign(&self, outgoing: &mut Outgoing, _body: &[u8]) -> Result<()> {
        #[derive(Deserialize)]
        struct Signed {
            uri: String,
            headers: Headers,
        }
        // Java's signers take no digest of a body.
        outgoing.set("x-amz-content-sha256", "UNSIGNED-PAYLOAD");
        let headers =
            Headers::from_iter(outgoing.headers.iter().map(|(name, value)| (name.clone(), vec![value.clone()])));
        let mut asked =
            json!({ "region": self.region, "uri": outgoing.url, "method": outgoing.method, "headers": headers });
        if !self.signing.properties.is_empty() {
            asked["properties"] = json!(self.signing.properties);
        }
        let asking = Outgoing::new("POST", self.url.clone());
        let asking =
            self.signing.headers.iter().fold(asking, |asking, (name, values)| asking.with(name, values.join(", ")));
        let signed: Signed = self.client.parse(&self.client.repeat(&asking, Some(&asked))?, "sign a request to S3")?;
        if icelock_store::http::origin(&signed.uri) != icelock_store::http::origin(&outgoing.url) {
            return Err(Error::fault("the catalog signed a request to another server than that of [storage.s3]")
                .hint("give both the same `endpoint`"));
        }
        outgoing.url = signed.uri;
        signed.headers.iter().for_each(|(name, values)| outgoing.set(name, values.join(",")));
        Ok(())
    }

    fn renew(&self) -> bool {
        false
    }
}
