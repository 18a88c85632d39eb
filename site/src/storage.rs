//! The servers that a site uses in place of its own `state/` folder.

use std::sync::Arc;
use std::time::Duration;

use icelock_store::http::{self, Endpoint};
use icelock_store::{KeyFiles, Postgres, S3Settings, Secret, Store};
use icelock_trust::{Context, Result, word_enum};

use crate::config_reader::Reader;
use crate::settings_file::{self as file, SettingsFile, Text};

const SMALLEST_PART: u64 = 5 << 20;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Storage {
    pub database: Option<Postgres>,
    /// Like `s3://bucket/prefix`, as is the next.
    pub warehouse: Option<String>,
    pub vault: Option<String>,
    pub s3: Option<Arc<S3Settings>>,
    pub catalog: Option<RestSettings>,
    pub trino: Option<TrinoSettings>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct RestSettings {
    pub endpoint: Endpoint,
    pub warehouse: Option<String>,
    pub prefix: Option<String>,
    pub auth: CatalogAuth,
    pub access: Option<Access>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum CatalogAuth {
    /// A catalog that is open needs none.
    Token(Secret),
    OAuth {
        tokens: Endpoint,
        client_id: String,
        secret: Secret,
        scope: String,
    },
    SigV4 {
        service: String,
    },
}

word_enum! {
    /// How a catalog lets us at a table's files.
    Access { Vended = "vended-credentials", RemoteSigning = "remote-signing" }
}

#[derive(Debug, Clone, PartialEq)]
pub struct TrinoSettings {
    pub endpoint: Endpoint,
    pub catalog: String,
    pub user: String,
    pub password: Secret,
}

impl Storage {
    /// A place in S3, reached with the site's own credentials.
    pub fn bucket(&self, location: &str) -> Option<Store> {
        Store::in_bucket(location, self.s3.as_ref()?, None)
    }

    pub fn secrets(&self) -> Vec<&Secret> {
        let keys = self.s3.iter().flat_map(|s3| [&s3.keys.access_key, &s3.keys.secret_key, &s3.keys.session_token]);
        let catalog = self.catalog.iter().filter_map(|catalog| match &catalog.auth {
            CatalogAuth::Token(secret) | CatalogAuth::OAuth { secret, .. } => Some(secret),
            CatalogAuth::SigV4 { .. } => None,
        });
        let passwords = self
            .database
            .iter()
            .map(|database| &database.password)
            .chain(self.trino.iter().map(|trino| &trino.password));
        passwords.chain(keys).chain(catalog).collect()
    }
}

/// The same settings for an embedded site. `None` if they are that already.
pub fn without_storage(settings: &str) -> Result<Option<String>> {
    let mut document: toml_edit::DocumentMut =
        settings.trim_start_matches('\u{feff}').parse().or_invalid("icelock.toml")?;
    Ok(document.remove("storage").map(|_| document.to_string()))
}

impl Reader<'_> {
    pub(crate) fn storage(&self, SettingsFile { storage: written, workers, .. }: &SettingsFile) -> Result<Storage> {
        let lease = self.duration(&workers.lease, Duration::from_secs(30))?;
        if let Some(odd) = workers.lease.as_ref().filter(|_| !(1..=86_400).contains(&lease.as_secs())) {
            return self.refuse(odd, "a lease lasts between a second and a day".into(), "write it like \"30s\"");
        }
        let password = self.secret(&written.password_file, "`password_file` under [storage]", "PGPASSWORD");
        let database = written.database.as_ref().map(|url| self.at(url, Postgres::new(url.get_ref(), password, lease)));
        let s3 = written.s3.as_ref().map(|s3| self.s3(written, s3).map(Arc::new)).transpose()?;
        let place = |place: &Text| match s3.as_ref().map(|s3| Store::in_bucket(place.get_ref(), s3, None)) {
            Some(Some(store)) if !place.get_ref().contains(['#', '?']) => Ok(store.to_string()),
            None if place.get_ref().starts_with("s3") => self.refuse(
                place,
                "this needs the section [storage.s3]".into(),
                "add that, with the server's `endpoint`",
            ),
            _ => self.refuse(
                place,
                "this is not a place in S3".into(),
                "write it like \"s3://bucket/prefix\", or leave it out",
            ),
        };
        let (warehouse, vault) =
            (written.warehouse.as_ref().map(place).transpose()?, written.vault.as_ref().map(place).transpose()?);
        let is_within = |inner: &str, outer: &str| format!("{inner}/").starts_with(&format!("{outer}/"));
        if let (Some(a), Some(b), Some(at)) = (&warehouse, &vault, &written.vault)
            && (is_within(a, b) || is_within(b, a))
        {
            return self.refuse(at, "the vault and the warehouse overlap".into(), "give each a prefix of its own");
        } else if let Some(catalog) = written.catalog.as_ref().filter(|_| s3.is_none()) {
            return self.refuse(
                &catalog.uri,
                "a REST catalog needs the section [storage.s3]".into(),
                "add that, with the `endpoint` of its storage",
            );
        } else if let Some(trino) = &written.trino
            && written.catalog.is_none()
            && (database.is_none() || warehouse.is_none())
        {
            let hint = "put the catalog in PostgreSQL or a REST catalog, and the warehouse in S3";
            return self.refuse(&trino.url, "Trino cannot read tables under state/".into(), hint);
        }
        let trino = |trino: &file::Trino| {
            self.endpoint(written, &trino.url, &trino.ca, Duration::from_secs(120)).map(|endpoint| TrinoSettings {
                endpoint,
                catalog: trino.catalog.clone(),
                user: trino.user.clone().unwrap_or("icelock".to_owned()),
                password: self.secret(
                    &trino.password_file,
                    "`password_file` under [storage.trino]",
                    "ICELOCK_TRINO_PASSWORD",
                ),
            })
        };
        Ok(Storage {
            database: database.transpose()?,
            catalog: written.catalog.as_ref().map(|catalog| self.catalog(written, catalog)).transpose()?,
            trino: written.trino.as_ref().map(trino).transpose()?,
            warehouse,
            vault,
            s3,
        })
    }

    fn s3(&self, storage: &file::Storage, s3: &file::S3) -> Result<S3Settings> {
        let (part_size, encryption) =
            (self.size(&s3.part_size, 16 << 20)?, s3.encryption.as_ref().map(|kind| kind.get_ref().clone()));
        if let Some(odd) = s3.part_size.as_ref().filter(|_| !(SMALLEST_PART..=1 << 30).contains(&part_size)) {
            return self.refuse(odd, "a part has between 5 MiB and 1 GiB".into(), "write it like \"16MiB\"");
        } else if let Some(odd) =
            s3.encryption.as_ref().filter(|kind| !["AES256", "aws:kms"].contains(&kind.get_ref().as_str()))
        {
            return self.refuse(odd, "S3 knows no such encryption".into(), "write \"AES256\" or \"aws:kms\"");
        } else if let Some(key) = s3.kms_key.as_ref().filter(|_| encryption.as_deref() != Some("aws:kms")) {
            return self.refuse(key, "this key would not be used".into(), "set encryption = \"aws:kms\"");
        }
        Ok(S3Settings {
            endpoint: self.endpoint(
                storage,
                &s3.endpoint,
                &s3.ca,
                self.duration(&s3.timeout, Duration::from_secs(60))?,
            )?,
            region: s3.region.clone().unwrap_or("us-east-1".to_owned()),
            path_style: s3.path_style.unwrap_or(true),
            keys: KeyFiles {
                access_key: self.secret(
                    &s3.access_key_file,
                    "`access_key_file` under [storage.s3]",
                    "AWS_ACCESS_KEY_ID",
                ),
                secret_key: self.secret(
                    &s3.secret_key_file,
                    "`secret_key_file` under [storage.s3]",
                    "AWS_SECRET_ACCESS_KEY",
                ),
                session_token: self.secret(
                    &s3.session_token_file,
                    "`session_token_file` under [storage.s3]",
                    "AWS_SESSION_TOKEN",
                ),
            },
            kms_key: s3.kms_key.as_ref().map(|key| key.get_ref().clone()),
            encryption,
            part_size,
        })
    }

    fn catalog(&self, storage: &file::Storage, catalog: &file::Catalog) -> Result<RestSettings> {
        let timeout = self.duration(&catalog.timeout, Duration::from_secs(30))?;
        let endpoint = self.endpoint(storage, &catalog.uri, &catalog.ca, timeout)?;
        let has_oauth = catalog.client_secret_file.is_some() || catalog.token_url.is_some() || catalog.scope.is_some();
        let auth = match (&catalog.client_id, &catalog.sigv4, &catalog.token_file) {
            (Some(client_id), None, None) => CatalogAuth::OAuth {
                tokens: match &catalog.token_url {
                    Some(url) => self.endpoint(storage, url, &catalog.ca, timeout)?,
                    None => Endpoint::new(&format!("{}/v1/oauth/tokens", endpoint.url), endpoint.ca.clone(), timeout),
                },
                client_id: client_id.clone(),
                secret: self.secret(
                    &catalog.client_secret_file,
                    "`client_secret_file` under [storage.catalog]",
                    "ICELOCK_CATALOG_CLIENT_SECRET",
                ),
                scope: catalog.scope.clone().unwrap_or("catalog".to_owned()),
            },
            (None, Some(service), None) if !has_oauth => CatalogAuth::SigV4 { service: service.clone() },
            (None, None, file) if !has_oauth => {
                CatalogAuth::Token(self.secret(file, "`token_file` under [storage.catalog]", "ICELOCK_CATALOG_TOKEN"))
            }
            _ => {
                let hint = "give one of `client_id` with its settings, `token_file` and `sigv4`";
                return self.refuse(&catalog.uri, "it is not clear how to sign in to this catalog".into(), hint);
            }
        };
        Ok(RestSettings {
            warehouse: catalog.warehouse.clone(),
            prefix: catalog.prefix.clone(),
            access: catalog.access,
            endpoint,
            auth,
        })
    }

    fn endpoint(
        &self,
        storage: &file::Storage,
        url: &Text,
        ca: &Option<String>,
        timeout: Duration,
    ) -> Result<Endpoint> {
        if http::origin(url.get_ref()).is_none() || url.get_ref().contains(['?', '#']) {
            return self.refuse(
                url,
                "this is not the address of a web server".into(),
                "write it like \"https://host.example:9000\", with no password in it",
            );
        } else if !http::is_private(url.get_ref()) && !storage.allow_plain_http {
            let hint = "use https, or accept the risk with `allow_plain_http = true` under [storage]";
            return self.refuse(url, "this is beyond this machine, and would be reached without TLS".into(), hint);
        }
        Ok(Endpoint::new(url.get_ref(), ca.as_ref().map(|ca| self.layout.root().join(ca)), timeout))
    }

    fn secret(&self, file: &Option<String>, setting: &'static str, variable: &'static str) -> Secret {
        Secret { file: file.as_ref().map(|file| self.layout.root().join(file)), setting, variable }
    }
}
