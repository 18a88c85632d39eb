//! The servers that a site uses in place of its own `state/` folder.

use std::sync::Arc;
use std::time::Duration;

use icelock_base::{Context, Result, word_enum};
use icelock_store::http::{self, Endpoint};
use icelock_store::{KeyFiles, Postgres, S3Settings, Secret, Store};

use crate::config_reader::Reader;
use crate::settings_file::{self as file, SettingsFile, Text};

const MIN_PART_SIZE: u64 = 5 << 20;
const MAX_PART_SIZE: u64 = 1 << 30;

/// The settings under `[storage]`. Without them, everything is kept under `state/`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Storage {
    pub database: Option<Postgres>,
    /// The location of the warehouse, like `s3://bucket/prefix`.
    pub warehouse: Option<String>,
    /// The location of the vault, like `s3://bucket/prefix`.
    pub vault: Option<String>,
    pub s3: Option<Arc<S3Settings>>,
    pub catalog: Option<RestSettings>,
    pub trino: Option<TrinoSettings>,
}

/// The settings of an Iceberg REST catalog.
#[derive(Debug, Clone, PartialEq)]
pub struct RestSettings {
    pub endpoint: Endpoint,
    pub warehouse: Option<String>,
    pub prefix: Option<String>,
    pub auth: CatalogAuth,
    pub access: Option<Access>,
}

/// The way in which icelock signs in to a REST catalog.
#[derive(Debug, Clone, PartialEq)]
pub enum CatalogAuth {
    /// A fixed bearer token. The secret may be unset, because an open catalog needs none.
    Token(Secret),
    OAuth {
        /// The endpoint that issues tokens.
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
    /// The way in which a REST catalog gives us access to a table's files.
    Access { Vended = "vended-credentials", RemoteSigning = "remote-signing" }
}

/// The settings under `[storage.trino]`.
#[derive(Debug, Clone, PartialEq)]
pub struct TrinoSettings {
    pub endpoint: Endpoint,
    pub catalog: String,
    pub user: String,
    pub password: Secret,
}

impl Storage {
    /// Returns the store at a location in S3, reached with the site's own credentials. Returns
    /// `None` if the site has no S3 settings, or the location is not in S3.
    pub fn bucket(&self, location: &str) -> Option<Store> {
        Store::in_bucket(location, self.s3.as_ref()?, None)
    }

    /// Returns every secret that these settings may use.
    pub fn secrets(&self) -> Vec<&Secret> {
        let mut secrets = Vec::new();
        if let Some(database) = &self.database {
            secrets.push(&database.password);
        }
        if let Some(trino) = &self.trino {
            secrets.push(&trino.password);
        }
        if let Some(s3) = &self.s3 {
            secrets.extend([
                &s3.keys.access_key,
                &s3.keys.secret_key,
                &s3.keys.session_token,
            ]);
        }
        if let Some(catalog) = &self.catalog {
            match &catalog.auth {
                CatalogAuth::Token(secret) | CatalogAuth::OAuth { secret, .. } => {
                    secrets.push(secret)
                }
                CatalogAuth::SigV4 { .. } => {}
            }
        }
        secrets
    }
}

/// Returns the text of `icelock.toml` without `[storage]`, which gives the same settings for an
/// embedded site. Returns `None` if it has no such section.
pub fn without_storage(settings: &str) -> Result<Option<String>> {
    let mut document: toml_edit::DocumentMut = settings
        .trim_start_matches('\u{feff}')
        .parse()
        .or_invalid("icelock.toml")?;
    if document.remove("storage").is_none() {
        return Ok(None);
    }
    Ok(Some(document.to_string()))
}

impl Reader<'_> {
    pub(crate) fn storage(&self, settings: &SettingsFile) -> Result<Storage> {
        let written = &settings.storage;
        let lease = self.lease(&settings.workers)?;
        let s3 = match &written.s3 {
            Some(s3) => Some(Arc::new(self.s3(written, s3)?)),
            None => None,
        };

        let warehouse = self.s3_location(&written.warehouse, s3.as_ref())?;
        let vault = self.s3_location(&written.vault, s3.as_ref())?;
        if let Some(warehouse) = &warehouse
            && let Some(vault) = &vault
            && let Some(written_vault) = &written.vault
            && (is_within(warehouse, vault) || is_within(vault, warehouse))
        {
            let hint = "give each a prefix of its own";
            return self.refuse(
                written_vault,
                "the vault and the warehouse overlap".into(),
                hint,
            );
        }
        self.check_required_servers(written)?;

        let database = self.database(written, lease)?;
        let catalog = match &written.catalog {
            Some(catalog) => Some(self.catalog(written, catalog)?),
            None => None,
        };
        let trino = match &written.trino {
            Some(trino) => Some(self.trino(written, trino)?),
            None => None,
        };
        Ok(Storage {
            database,
            warehouse,
            vault,
            s3,
            catalog,
            trino,
        })
    }

    fn lease(&self, workers: &file::Workers) -> Result<Duration> {
        let lease = self.duration(&workers.lease, Duration::from_secs(30))?;
        if let Some(written) = &workers.lease
            && !(1..=86_400).contains(&lease.as_secs())
        {
            return self.refuse(
                written,
                "a lease lasts between a second and a day".into(),
                "write it like \"30s\"",
            );
        }
        Ok(lease)
    }

    /// Reads an optional location in S3, and returns it in the form `s3://bucket/prefix`.
    fn s3_location(
        &self,
        written: &Option<Text>,
        s3: Option<&Arc<S3Settings>>,
    ) -> Result<Option<String>> {
        let Some(written) = written else {
            return Ok(None);
        };
        let location = written.get_ref();
        if s3.is_none() && location.starts_with("s3") {
            let hint = "add that, with the server's `endpoint`";
            return self.refuse(written, "this needs the section [storage.s3]".into(), hint);
        }

        if let Some(s3) = s3
            && let Some(store) = Store::in_bucket(location, s3, None)
            && !location.contains(['#', '?'])
        {
            return Ok(Some(store.to_string()));
        }
        let hint = "write it like \"s3://bucket/prefix\", or leave it out";
        self.refuse(written, "this is not a place in S3".into(), hint)
    }

    /// Fails if a REST catalog or Trino is configured without the servers that it depends on.
    fn check_required_servers(&self, storage: &file::Storage) -> Result<()> {
        if let Some(catalog) = &storage.catalog
            && storage.s3.is_none()
        {
            let hint = "add that, with the `endpoint` of its storage";
            return self.refuse(
                &catalog.uri,
                "a REST catalog needs the section [storage.s3]".into(),
                hint,
            );
        }

        let has_tables_on_servers = storage.catalog.is_some()
            || (storage.database.is_some() && storage.warehouse.is_some());
        if let Some(trino) = &storage.trino
            && !has_tables_on_servers
        {
            let hint = "put the catalog in PostgreSQL or a REST catalog, and the warehouse in S3";
            return self.refuse(
                &trino.url,
                "Trino cannot read tables under state/".into(),
                hint,
            );
        }
        Ok(())
    }

    fn database(&self, storage: &file::Storage, lease: Duration) -> Result<Option<Postgres>> {
        let Some(url) = &storage.database else {
            return Ok(None);
        };
        let password = self.secret(
            &storage.password_file,
            "`password_file` under [storage]",
            "PGPASSWORD",
        );
        let postgres = self.at(url, Postgres::new(url.get_ref(), password, lease))?;
        Ok(Some(postgres))
    }

    fn trino(&self, storage: &file::Storage, trino: &file::Trino) -> Result<TrinoSettings> {
        let endpoint = self.endpoint(storage, &trino.url, &trino.ca, Duration::from_secs(120))?;
        let password = self.secret(
            &trino.password_file,
            "`password_file` under [storage.trino]",
            "ICELOCK_TRINO_PASSWORD",
        );
        let user = trino.user.clone().unwrap_or("icelock".to_owned());
        Ok(TrinoSettings {
            endpoint,
            catalog: trino.catalog.clone(),
            user,
            password,
        })
    }

    fn s3(&self, storage: &file::Storage, s3: &file::S3) -> Result<S3Settings> {
        let part_size = self.size(&s3.part_size, 16 << 20)?;
        if let Some(written) = &s3.part_size
            && !(MIN_PART_SIZE..=MAX_PART_SIZE).contains(&part_size)
        {
            return self.refuse(
                written,
                "a part has between 5 MiB and 1 GiB".into(),
                "write it like \"16MiB\"",
            );
        }

        let encryption = s3.encryption.as_ref().map(|kind| kind.get_ref().clone());
        if let Some(kind) = &s3.encryption
            && !["AES256", "aws:kms"].contains(&kind.get_ref().as_str())
        {
            return self.refuse(
                kind,
                "S3 knows no such encryption".into(),
                "write \"AES256\" or \"aws:kms\"",
            );
        }
        if let Some(key) = &s3.kms_key
            && encryption.as_deref() != Some("aws:kms")
        {
            return self.refuse(
                key,
                "this key would not be used".into(),
                "set encryption = \"aws:kms\"",
            );
        }

        let timeout = self.duration(&s3.timeout, Duration::from_secs(60))?;
        Ok(S3Settings {
            endpoint: self.endpoint(storage, &s3.endpoint, &s3.ca, timeout)?,
            region: s3.region.clone().unwrap_or("us-east-1".to_owned()),
            path_style: s3.path_style.unwrap_or(true),
            keys: self.s3_keys(s3),
            kms_key: s3.kms_key.as_ref().map(|key| key.get_ref().clone()),
            encryption,
            part_size,
        })
    }

    fn s3_keys(&self, s3: &file::S3) -> KeyFiles {
        let access_key = self.secret(
            &s3.access_key_file,
            "`access_key_file` under [storage.s3]",
            "AWS_ACCESS_KEY_ID",
        );
        let secret_key = self.secret(
            &s3.secret_key_file,
            "`secret_key_file` under [storage.s3]",
            "AWS_SECRET_ACCESS_KEY",
        );
        let session_token = self.secret(
            &s3.session_token_file,
            "`session_token_file` under [storage.s3]",
            "AWS_SESSION_TOKEN",
        );
        KeyFiles {
            access_key,
            secret_key,
            session_token,
        }
    }

    fn catalog(&self, storage: &file::Storage, catalog: &file::Catalog) -> Result<RestSettings> {
        let timeout = self.duration(&catalog.timeout, Duration::from_secs(30))?;
        let endpoint = self.endpoint(storage, &catalog.uri, &catalog.ca, timeout)?;

        let has_oauth = catalog.client_secret_file.is_some()
            || catalog.token_url.is_some()
            || catalog.scope.is_some();
        let auth = match (&catalog.client_id, &catalog.sigv4, &catalog.token_file) {
            (Some(client_id), None, None) => CatalogAuth::OAuth {
                tokens: match &catalog.token_url {
                    Some(url) => self.endpoint(storage, url, &catalog.ca, timeout)?,
                    None => Endpoint::new(
                        &format!("{}/v1/oauth/tokens", endpoint.url),
                        endpoint.ca.clone(),
                        timeout,
                    ),
                },
                client_id: client_id.clone(),
                secret: self.secret(
                    &catalog.client_secret_file,
                    "`client_secret_file` under [storage.catalog]",
                    "ICELOCK_CATALOG_CLIENT_SECRET",
                ),
                scope: catalog.scope.clone().unwrap_or("catalog".to_owned()),
            },
            (None, Some(service), None) if !has_oauth => CatalogAuth::SigV4 {
                service: service.clone(),
            },
            (None, None, file) if !has_oauth => CatalogAuth::Token(self.secret(
                file,
                "`token_file` under [storage.catalog]",
                "ICELOCK_CATALOG_TOKEN",
            )),
            _ => {
                let hint = "give one of `client_id` with its settings, `token_file` and `sigv4`";
                return self.refuse(
                    &catalog.uri,
                    "it is not clear how to sign in to this catalog".into(),
                    hint,
                );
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

    /// Reads the URL of a server. Plain HTTP to another machine is refused unless
    /// `allow_plain_http` is set.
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
        }
        if !http::is_private(url.get_ref()) && !storage.allow_plain_http {
            let hint =
                "use https, or accept the risk with `allow_plain_http = true` under [storage]";
            return self.refuse(
                url,
                "this is beyond this machine, and would be reached without TLS".into(),
                hint,
            );
        }
        Ok(Endpoint::new(
            url.get_ref(),
            self.optional_path(ca),
            timeout,
        ))
    }

    fn secret(
        &self,
        file: &Option<String>,
        setting: &'static str,
        variable: &'static str,
    ) -> Secret {
        Secret {
            file: self.optional_path(file),
            setting,
            variable,
        }
    }
}

/// Returns whether the location `inner` is `outer` or lies under it.
fn is_within(inner: &str, outer: &str) -> bool {
    format!("{inner}/").starts_with(&format!("{outer}/"))
}
