//! Every path and endpoint that a site uses.

use std::fmt::Display;
use std::path::Path;

use icelock_site::{CatalogAuth, Site};
use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Opening {
    pub place: String,
    /// `reads`, `writes`, `listens`, `connects` or `runs`.
    pub access: &'static str,
    pub purpose: String,
}

#[derive(Default)]
struct Boundary(Vec<Opening>);

pub fn of(site: &Site) -> Vec<Opening> {
    let mut boundary = Boundary::default();
    boundary.files(site);
    boundary.storage(site);
    boundary.network(site);
    boundary.0
}

impl Boundary {
    fn add(&mut self, access: &'static str, place: impl Display, purpose: impl Display) {
        self.0.push(Opening { place: place.to_string(), access, purpose: purpose.to_string() });
    }

    fn reads<P: AsRef<Path>>(&mut self, paths: impl IntoIterator<Item = P>, purpose: &str) {
        paths.into_iter().for_each(|path| self.add("reads", path.as_ref().display(), purpose));
    }

    fn files(&mut self, site: &Site) {
        let root = site.layout.root();
        self.add("writes", site.inbox.path.display(), "THE WAY IN: deliveries are read from here, and removed");
        for to in site.destinations.values() {
            self.add(
                "writes",
                to.path.display(),
                format_args!("A WAY OUT: reviewed releases to {}, up to {}", to.name, to.label),
            );
        }
        self.reads([root], "the configuration");
        let sources = site.sources.keys().filter_map(|name| root.join(name).canonicalize().ok());
        self.reads(sources.filter(|path| !path.starts_with(root)), "part of the configuration");
        self.add(
            "writes",
            site.layout.state().display(),
            "the site key, work in progress, and whatever is not on a server",
        );
        self.reads(&site.inspection.clamav, "clamd's configuration, which names the local socket that is used");
        site.monitoring.ledger_file.iter().for_each(|path| self.add("writes", path.display(), "a copy of the ledger"));
        site.monitoring
            .notify
            .iter()
            .for_each(|(program, _)| self.add("runs", program.display(), "notices of what needs a person"));
    }

    fn storage(&mut self, site: &Site) {
        let storage = site.layout.storage();
        storage
            .database
            .iter()
            .for_each(|database| self.add("connects", database, "the ledger, the leases, and any SQL catalog"));
        storage.s3.iter().for_each(|s3| {
            self.add(
                "connects",
                &s3.endpoint.url,
                if s3.path_style { "S3" } else { "S3, with each bucket's name before the host's" },
            )
        });
        storage.warehouse.iter().for_each(|place| self.add("writes", place, "the warehouse"));
        storage.vault.iter().for_each(|place| self.add("writes", place, "the vault"));
        if let Some(catalog) = &storage.catalog {
            self.add("connects", &catalog.endpoint.url, "the REST catalog, which may place tables anywhere in that S3");
            if let CatalogAuth::OAuth { tokens, .. } = &catalog.auth {
                self.add("connects", &tokens.url, "tokens for the catalog");
            }
        }
        storage
            .trino
            .iter()
            .for_each(|trino| self.add("connects", &trino.endpoint.url, "Trino, for metrics and rules"));
        for secret in storage.secrets() {
            match &secret.file {
                Some(file) => self.reads([file], "a secret"),
                None if std::env::var_os(secret.variable).is_some() => {
                    self.add("reads", format_args!("${}", secret.variable), "a secret")
                }
                None => {}
            }
        }
        let endpoints =
            storage.s3.iter().map(|s3| &s3.endpoint).chain(storage.catalog.iter().map(|catalog| &catalog.endpoint));
        let endpoints = endpoints.chain(storage.trino.iter().map(|trino| &trino.endpoint));
        self.reads(
            std::collections::BTreeSet::from_iter(endpoints.filter_map(|endpoint| endpoint.ca.as_ref())),
            "trusted certificates",
        );
    }

    fn network(&mut self, site: &Site) {
        let console = &site.console;
        let listen = console.listen.map_or("127.0.0.1:8470".to_owned(), |address| address.to_string());
        self.add(
            "listens",
            listen,
            if console.tls.is_some() { "the console and the API, with TLS" } else { "the console and the API" },
        );
        self.reads(console.tls.iter().flat_map(|tls| [&tls.certificate, &tls.key]), "the console's TLS");
        if let Some(oidc) = &console.oidc {
            self.add("connects", &oidc.issuer, "the identity provider, and the endpoints that it names");
            self.reads(oidc.client_secret_file.iter().chain(&oidc.ca), "for the identity provider");
        }
        site.monitoring
            .listen
            .iter()
            .for_each(|address| self.add("listens", address, "health and metrics, without credentials"));
        site.monitoring.syslog.iter().for_each(|syslog| self.add("connects", syslog, "a copy of the ledger"));
    }
}
