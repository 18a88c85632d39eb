//! How people reach a site over HTTP.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use icelock_trust::Result;

use crate::config_reader::Reader;
use crate::settings_file::{self as file, Text};

#[derive(Debug, Clone, PartialEq)]
pub struct Console {
    pub listen: Option<SocketAddr>,
    /// As people's browsers name it, without a slash at the end.
    pub url: Option<String>,
    pub tls: Option<Tls>,
    pub allow_plain_http: bool,
    /// How long a browser stays signed in.
    pub session: Duration,
    pub oidc: Option<Oidc>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Tls {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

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
    pub(crate) fn address(&self, written: &Text) -> Result<SocketAddr> {
        let refuse = |_| self.refuse(written, "this is not an address".into(), "write it like \"127.0.0.1:8470\"");
        written.get_ref().parse().or_else(refuse)
    }

    pub(crate) fn console(&self, console: &file::Console) -> Result<Console> {
        let path = |name: &String| self.layout.root().join(name);
        let url = |written: &Text, may_have_path: bool| {
            let rest = ["https://", "http://"].iter().find_map(|scheme| written.get_ref().strip_prefix(scheme));
            match rest.map(|rest| rest.trim_end_matches('/')) {
                Some(rest)
                    if !rest.is_empty()
                        && rest.chars().all(|c| c.is_ascii_graphic())
                        && (may_have_path || !rest.contains('/')) =>
                {
                    Ok(written.get_ref().clone())
                }
                _ => self.refuse(
                    written,
                    "this is not the address of a web server".into(),
                    "write it like \"https://host.example:8470\"",
                ),
            }
        };
        let oidc = |oidc: &file::Oidc| {
            url(&oidc.issuer, true).map(|issuer| Oidc {
                issuer,
                client_id: oidc.client_id.clone(),
                client_secret_file: oidc.client_secret_file.as_ref().map(path),
                claim: oidc.claim.clone().unwrap_or("sub".to_owned()),
                ca: oidc.ca.as_ref().map(path),
            })
        };
        Ok(Console {
            listen: console.listen.as_ref().map(|written| self.address(written)).transpose()?,
            url: console
                .url
                .as_ref()
                .map(|written| url(written, false))
                .transpose()?
                .map(|url| url.trim_end_matches('/').to_owned()),
            tls: console.tls.as_ref().map(|tls| Tls { certificate: path(&tls.certificate), key: path(&tls.key) }),
            allow_plain_http: console.allow_plain_http,
            session: self.duration(&console.session, Duration::from_secs(8 * 3600))?,
            oidc: console.oidc.as_ref().map(oidc).transpose()?,
        })
    }
}
