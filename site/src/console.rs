//! The `[console]` of `icelock.toml`, which says how people reach a site over HTTP.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use icelock_base::Result;

use crate::config_reader::Reader;
use crate::settings_file::{self as file, Text};

/// The settings of the web console and the HTTP API.
#[derive(Debug, Clone, PartialEq)]
pub struct Console {
    pub listen: Option<SocketAddr>,
    /// The console's address as people's browsers know it, without a slash at the end.
    pub url: Option<String>,
    pub tls: Option<Tls>,
    pub allow_plain_http: bool,
    /// The time for which a browser stays signed in.
    pub session: Duration,
    pub oidc: Option<Oidc>,
}

/// The files with the console's certificate and private key.
#[derive(Debug, Clone, PartialEq)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

/// The settings for signing in through an OpenID Connect provider.
#[derive(Debug, Clone, PartialEq)]
pub struct Oidc {
    pub issuer: String,
    pub client_id: String,
    pub client_secret_file: Option<PathBuf>,
    /// The claim that a person's `oidc` must equal.
    pub claim: String,
    pub ca: Option<PathBuf>,
}

impl Reader<'_> {
    /// Reads an optional address to listen on.
    pub(crate) fn listen_address(&self, written: &Option<Text>) -> Result<Option<SocketAddr>> {
        let Some(written) = written else {
            return Ok(None);
        };
        match written.get_ref().parse() {
            Ok(address) => Ok(Some(address)),
            Err(_) => self.refuse(
                written,
                "this is not an address".into(),
                "write it like \"127.0.0.1:8470\"",
            ),
        }
    }

    pub(crate) fn console(&self, console: &file::Console) -> Result<Console> {
        let listen = self.listen_address(&console.listen)?;
        let url = match &console.url {
            Some(written) => Some(
                self.web_url(written, UrlPath::Forbidden)?
                    .trim_end_matches('/')
                    .to_owned(),
            ),
            None => None,
        };

        let root = self.layout.root();
        let tls = console.tls.as_ref().map(|tls| Tls {
            certificate: root.join(&tls.certificate),
            key: root.join(&tls.key),
        });
        let session = self.duration(&console.session, Duration::from_secs(8 * 3600))?;
        let oidc = match &console.oidc {
            Some(written) => Some(self.oidc(written)?),
            None => None,
        };
        Ok(Console {
            listen,
            url,
            tls,
            allow_plain_http: console.allow_plain_http,
            session,
            oidc,
        })
    }

    fn oidc(&self, oidc: &file::Oidc) -> Result<Oidc> {
        Ok(Oidc {
            issuer: self.web_url(&oidc.issuer, UrlPath::Allowed)?,
            client_id: oidc.client_id.clone(),
            client_secret_file: self.optional_path(&oidc.client_secret_file),
            claim: oidc.claim.clone().unwrap_or("sub".to_owned()),
            ca: self.optional_path(&oidc.ca),
        })
    }

    fn web_url(&self, written: &Text, path: UrlPath) -> Result<String> {
        if is_web_url(written.get_ref(), path) {
            return Ok(written.get_ref().clone());
        }
        let hint = "write it like \"https://host.example:8470\"";
        self.refuse(
            written,
            "this is not the address of a web server".into(),
            hint,
        )
    }
}

/// Says whether a URL may have a path after its host.
#[derive(Clone, Copy, PartialEq)]
enum UrlPath {
    Allowed,
    Forbidden,
}

fn is_web_url(url: &str, path: UrlPath) -> bool {
    let Some(rest) = ["https://", "http://"]
        .iter()
        .find_map(|scheme| url.strip_prefix(scheme))
    else {
        return false;
    };
    let rest = rest.trim_end_matches('/');
    if path == UrlPath::Forbidden && rest.contains('/') {
        return false;
    }
    !rest.is_empty() && rest.chars().all(|c| c.is_ascii_graphic())
}
