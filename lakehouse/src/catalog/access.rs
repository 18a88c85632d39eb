//! Gives access to the files of a table in a REST catalog. The catalog either vends credentials
//! that expire, or signs each request to S3 itself.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use chrono::Utc;
use icelock_base::{Error, Result};
use icelock_site::{Access, TableName};
use icelock_store::http::HttpRequest;
use icelock_store::{Authority, Credentials, Store};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::client::{Client, Properties};

type Headers = HashMap<String, Vec<String>>;

/// The catalog's answer when a table is loaded, as the REST specification defines it.
#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct LoadTableResult {
    pub metadata_location: Option<String>,
    pub metadata: Box<RawValue>,
    config: Option<Properties>,
    storage_credentials: Option<Vec<StorageCredential>>,
    remote_signing_config: Option<SigningConfig>,
}

/// Credentials that are valid for the locations under one prefix.
#[derive(Deserialize)]
struct StorageCredential {
    prefix: String,
    config: Properties,
}

/// The properties and headers that the catalog wants to get back with each request for a signature.
#[derive(Deserialize, Default, Clone)]
#[serde(default)]
struct SigningConfig {
    properties: Properties,
    headers: Headers,
}

/// Signs requests to S3 with credentials from the catalog, and fetches new ones before they expire.
struct VendedCredentials {
    client: Arc<Client>,
    table: TableName,
    location: String,
    grant: Mutex<Option<Grant>>,
}

/// One set of credentials that the catalog has vended.
struct Grant {
    credentials: Credentials,
    region: String,
    renew_at_ms: i64,
}

/// Has the catalog sign each request to S3.
struct RemoteSigner {
    client: Arc<Client>,
    url: String,
    region: String,
    config: SigningConfig,
}

impl LoadTableResult {
    /// Loads a table from the catalog. Returns `None` if the table does not exist.
    pub fn fetch(client: &Client, table: &TableName) -> Result<Option<Self>> {
        let request =
            client.with_access_delegation(HttpRequest::new("GET", client.table_url(table)?));
        let reply = client.get(request)?;

        // A wrong address gives 404 too, and must not look like a table that is yet to be made.
        if reply.status == 404 {
            let body = String::from_utf8_lossy(&reply.body);
            if body.contains("NoSuchTable") || body.contains("NoSuchNamespace") {
                return Ok(None);
            }
        }

        client.parse(&reply, format_args!("load {table}")).map(Some)
    }

    /// Returns the store of the table's files. It always uses the configured S3 endpoint, whichever
    /// one the catalog names.
    pub fn store(&self, client: &Arc<Client>, table: &TableName, location: &str) -> Result<Store> {
        let authority: Option<Arc<dyn Authority>> = match client.settings.access {
            None => None,
            Some(Access::RemoteSigning) => Some(Arc::new(self.signer(client, table)?)),
            Some(Access::Vended) => Some(Arc::new(VendedCredentials {
                client: client.clone(),
                table: table.clone(),
                location: location.to_owned(),
                grant: Mutex::new(self.grant(client, location)),
            })),
        };

        Store::in_bucket(location, &client.s3, authority).ok_or_else(|| {
            Error::fault(format!(
                "the catalog has {table} at {location}, which is not in S3"
            ))
            .hint("give its warehouse an s3:// location")
        })
    }

    /// Looks a property up in the table's configuration, and then in the catalog's.
    fn property<'a>(&'a self, client: &'a Client, name: &str) -> Option<&'a String> {
        if let Some(config) = &self.config
            && let Some(value) = config.get(name)
        {
            return Some(value);
        }
        client.config().ok()?.property(name, None)
    }

    fn region(&self, client: &Client) -> String {
        let client_region = self.property(client, "client.region");
        let s3_region = self.property(client, "s3.region");
        client_region
            .or(s3_region)
            .unwrap_or(&client.s3.region)
            .clone()
    }

    /// Returns the credentials for `location`: those with the longest matching prefix, or else
    /// those in the table's configuration.
    fn grant(&self, client: &Client, location: &str) -> Option<Grant> {
        let folder = format!("{location}/");
        let offered = self.storage_credentials.as_deref().unwrap_or_default();
        let best_match = offered
            .iter()
            .filter(|credential| folder.starts_with(&credential.prefix))
            .max_by_key(|credential| credential.prefix.len());
        let config = match best_match {
            Some(credential) => &credential.config,
            None => self.config.as_ref()?,
        };

        // Credentials are renewed after four fifths of their remaining life.
        let now_ms = Utc::now().timestamp_millis();
        let expires_at_ms = config
            .get("s3.session-token-expires-at-ms")
            .and_then(|ms| ms.parse::<i64>().ok());
        let renew_at_ms = match expires_at_ms {
            Some(expires_at_ms) => now_ms + expires_at_ms.saturating_sub(now_ms) / 5 * 4,
            None => i64::MAX,
        };

        let credentials = Credentials {
            access_key: config.get("s3.access-key-id")?.clone(),
            secret_key: config.get("s3.secret-access-key")?.clone(),
            session_token: config.get("s3.session-token").cloned(),
        };
        Some(Grant {
            credentials,
            region: self.region(client),
            renew_at_ms,
        })
    }

    /// Fails if the catalog's signing service is on another host or port than the catalog itself.
    fn signer(&self, client: &Arc<Client>, table: &TableName) -> Result<RemoteSigner> {
        let url = self.signer_url(client, table)?;
        if !client.settings.endpoint.has_same_origin(&url) {
            return Err(Error::fault(format!(
                "the catalog wants requests signed at {url}, which icelock.toml does not name"
            ))
            .hint(
                "have it sign on its own host and port, or use access = \"vended-credentials\"",
            ));
        }

        Ok(RemoteSigner {
            client: client.clone(),
            region: self.region(client),
            config: self.remote_signing_config.clone().unwrap_or_default(),
            url,
        })
    }

    fn signer_url(&self, client: &Client, table: &TableName) -> Result<String> {
        let has_sign_route =
            self.remote_signing_config.is_some() || client.config()?.has_sign_route();
        let property = |name: &str| {
            self.property(client, name)
                .or(self.property(client, &format!("s3.{name}")))
        };

        let url = match (property("signer.uri"), property("signer.endpoint")) {
            (None, None) if has_sign_route => format!("{}/sign", client.table_url(table)?),
            (_, Some(absolute)) if absolute.contains("://") => absolute.clone(),
            (base, path) => {
                let base = base
                    .unwrap_or(&client.settings.endpoint.url)
                    .trim_end_matches('/');
                let path = path.map_or("v1/aws/s3/sign", |path| path.trim_start_matches('/'));
                format!("{base}/{path}")
            }
        };
        Ok(url)
    }
}

impl Authority for VendedCredentials {
    fn sign(&self, outgoing: &mut HttpRequest, body: &[u8]) -> Result<()> {
        let mut grant = self.grant.lock().unwrap_or_else(PoisonError::into_inner);
        let needs_renewal = grant
            .as_ref()
            .is_none_or(|grant| grant.renew_at_ms <= Utc::now().timestamp_millis());
        if needs_renewal {
            let loaded = LoadTableResult::fetch(&self.client, &self.table)?;
            *grant = loaded.and_then(|loaded| loaded.grant(&self.client, &self.location));
        }

        let Some(Grant {
            credentials,
            region,
            ..
        }) = grant.as_ref()
        else {
            return Err(Error::fault(format!(
                "the catalog gave no credentials for {}",
                self.table
            ))
            .hint("have it vend them, or take `access` out of [storage.catalog]"));
        };
        credentials.sign(outgoing, body, region, "s3")
    }

    fn renew(&self) -> bool {
        self.grant
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
            .is_some()
    }
}

/// The catalog's answer to a request for a signature.
#[derive(Deserialize)]
struct SignResponse {
    uri: String,
    headers: Headers,
}

impl RemoteSigner {
    fn request_signature(&self, outgoing: &HttpRequest) -> Result<SignResponse> {
        let headers: Headers = outgoing
            .headers
            .iter()
            .map(|(name, value)| (name.clone(), vec![value.clone()]))
            .collect();
        let mut body = json!({
            "region": self.region,
            "uri": outgoing.url,
            "method": outgoing.method,
            "headers": headers,
        });
        if !self.config.properties.is_empty() {
            body["properties"] = json!(self.config.properties);
        }

        let mut request = HttpRequest::new("POST", self.url.clone());
        for (name, values) in &self.config.headers {
            request.set_header(name, values.join(", "));
        }

        let reply = self.client.send_with_retries(&request, Some(&body))?;
        self.client.parse(&reply, "sign a request to S3")
    }
}

impl Authority for RemoteSigner {
    fn sign(&self, outgoing: &mut HttpRequest, _body: &[u8]) -> Result<()> {
        // Java's signers take no digest of a body.
        outgoing.set_header("x-amz-content-sha256", "UNSIGNED-PAYLOAD");

        let signed = self.request_signature(outgoing)?;
        if icelock_store::http::origin(&signed.uri) != icelock_store::http::origin(&outgoing.url) {
            return Err(Error::fault(
                "the catalog signed a request to another server than that of [storage.s3]",
            )
            .hint("give both the same `endpoint`"));
        }

        outgoing.url = signed.uri;
        for (name, values) in &signed.headers {
            outgoing.set_header(name, values.join(","));
        }
        Ok(())
    }

    fn renew(&self) -> bool {
        false
    }
}
