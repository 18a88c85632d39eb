//! Listing every path and endpoint that a site uses.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::Path;

use icelock_site::{CatalogAuth, Site, Storage};
use serde::Serialize;

/// One path or endpoint that a site uses.
#[derive(Debug, Serialize)]
pub struct BoundaryEntry {
    pub place: String,
    /// What the site does there: `reads`, `writes`, `listens`, `connects` or `runs`.
    pub access: &'static str,
    pub purpose: String,
}

#[derive(Default)]
struct Boundary {
    entries: Vec<BoundaryEntry>,
}

pub(super) fn list_boundary(site: &Site) -> Vec<BoundaryEntry> {
    let storage = site.layout.storage();
    let mut boundary = Boundary::default();
    boundary.add_files(site);
    boundary.add_servers(storage);
    boundary.add_secrets(storage);
    boundary.add_trusted_certificates(storage);
    boundary.add_network(site);
    boundary.entries
}

impl Boundary {
    fn add(&mut self, access: &'static str, place: impl Display, purpose: impl Display) {
        self.entries.push(BoundaryEntry {
            place: place.to_string(),
            access,
            purpose: purpose.to_string(),
        });
    }

    fn add_read(&mut self, path: &Path, purpose: &str) {
        self.add("reads", path.display(), purpose);
    }

    fn add_files(&mut self, site: &Site) {
        self.add(
            "writes",
            site.inbox.path.display(),
            "THE WAY IN: deliveries are read from here, and removed",
        );
        for feed in site.feeds.values() {
            if let Some(folder) = &feed.unsigned_folder {
                let purpose = format!("A WAY IN WITHOUT SIGNATURES: deliveries of {}", feed.name);
                self.add("writes", site.inbox.path.join(folder).display(), purpose);
            }
        }
        for path in site
            .decryption
            .keys
            .iter()
            .chain(&site.decryption.passphrase_file)
        {
            self.add_read(path, "a secret, for decrypting deliveries");
        }
        for destination in site.destinations.values() {
            let purpose = format!(
                "A WAY OUT: reviewed releases to {}, up to {}",
                destination.name, destination.label
            );
            self.add("writes", destination.path.display(), purpose);
        }

        for feed in site.feeds.values() {
            if let Some(folder) = feed.files.as_ref().and_then(|files| files.folder.as_ref()) {
                let purpose = format!(
                    "the published files of {}, {}, for whoever can read the folder",
                    feed.name, feed.label
                );
                self.add("writes", folder.display(), purpose);
            }
        }

        let root = site.layout.root();
        self.add_read(root, "the configuration");
        for name in site.sources.keys() {
            if let Ok(path) = root.join(name).canonicalize()
                && !path.starts_with(root)
            {
                self.add_read(&path, "part of the configuration");
            }
        }

        let state = site.layout.state();
        self.add(
            "writes",
            state.display(),
            "the site key, work in progress, and whatever is not on a server",
        );
        if let Some(path) = &site.inspection.clamav {
            self.add_read(
                path,
                "clamd's configuration, which names the local socket that is used",
            );
        }
        if let Some(path) = &site.monitoring.ledger_file {
            self.add("writes", path.display(), "a copy of the ledger");
        }
        if let Some((program, _)) = &site.monitoring.notify {
            self.add("runs", program.display(), "notices of what needs a person");
        }
    }

    fn add_servers(&mut self, storage: &Storage) {
        if let Some(database) = &storage.database {
            self.add(
                "connects",
                database,
                "the ledger, the leases, and any SQL catalog",
            );
        }

        if let Some(s3) = &storage.s3 {
            let purpose = if s3.path_style {
                "S3"
            } else {
                "S3, with each bucket's name before the host's"
            };
            self.add("connects", &s3.endpoint.url, purpose);
        }
        if let Some(warehouse) = &storage.warehouse {
            self.add("writes", warehouse, "the warehouse");
        }
        if let Some(vault) = &storage.vault {
            self.add("writes", vault, "the vault");
        }

        if let Some(catalog) = &storage.catalog {
            self.add(
                "connects",
                &catalog.endpoint.url,
                "the REST catalog, which may place tables anywhere in that S3",
            );
            if let CatalogAuth::OAuth { tokens, .. } = &catalog.auth {
                self.add("connects", &tokens.url, "tokens for the catalog");
            }
        }
        if let Some(trino) = &storage.trino {
            self.add(
                "connects",
                &trino.endpoint.url,
                "Trino, for metrics and rules",
            );
        }
    }

    fn add_secrets(&mut self, storage: &Storage) {
        for secret in storage.secrets() {
            if let Some(file) = &secret.file {
                self.add_read(file, "a secret");
            } else if std::env::var_os(secret.variable).is_some() {
                self.add("reads", format_args!("${}", secret.variable), "a secret");
            }
        }
    }

    fn add_trusted_certificates(&mut self, storage: &Storage) {
        let mut paths = BTreeSet::<&Path>::new();
        if let Some(s3) = &storage.s3 {
            paths.extend(s3.endpoint.ca.as_deref());
        }
        if let Some(catalog) = &storage.catalog {
            paths.extend(catalog.endpoint.ca.as_deref());
        }
        if let Some(trino) = &storage.trino {
            paths.extend(trino.endpoint.ca.as_deref());
        }

        for path in paths {
            self.add_read(path, "trusted certificates");
        }
    }

    fn add_network(&mut self, site: &Site) {
        let console = &site.console;
        let address = console
            .listen
            .map_or("127.0.0.1:8470".to_owned(), |address| address.to_string());
        let purpose = if console.tls.is_some() {
            "the console and the API, with TLS"
        } else {
            "the console and the API"
        };
        self.add("listens", address, purpose);

        if let Some(tls) = &console.tls {
            self.add_read(&tls.certificate, "the console's TLS");
            self.add_read(&tls.key, "the console's TLS");
        }
        if let Some(oidc) = &console.oidc {
            self.add(
                "connects",
                &oidc.issuer,
                "the identity provider, and the endpoints that it names",
            );
            for path in oidc.client_secret_file.iter().chain(&oidc.ca) {
                self.add_read(path, "for the identity provider");
            }
        }

        if let Some(address) = &site.monitoring.listen {
            self.add(
                "listens",
                address,
                "health and metrics, without credentials",
            );
        }
        if let Some(syslog) = &site.monitoring.syslog {
            self.add("connects", syslog, "a copy of the ledger");
        }
    }
}
