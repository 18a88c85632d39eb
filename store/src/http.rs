//! HTTP requests of our own.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use icelock_trust::{Context, Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::Agent;
use ureq::http::{HeaderMap, Request, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A server that the configuration names.
#[derive(Debug, Clone)]
pub struct Endpoint {
    /// Without a slash at the end.
    pub url: String,
    pub ca: Option<PathBuf>,
    timeout: Duration,
    agent: Arc<OnceLock<Agent>>,
}

#[derive(Clone)]
pub struct Outgoing {
    pub method: &'static str,
    pub url: String,
    pub headers: Vec<(String, String)>,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Endpoint {
    pub fn new(url: &str, ca: Option<PathBuf>, timeout: Duration) -> Self {
        Self { url: url.trim_end_matches('/').to_owned(), ca, timeout, agent: Arc::default() }
    }

    /// An error means that no whole answer came. The server may have acted all the same.
    pub fn send(&self, outgoing: &Outgoing, body: &[u8]) -> Result<Reply> {
        let agent = match self.agent.get() {
            Some(agent) => agent,
            None => {
                // Reading the system's certificates takes longer than most requests.
                let is_plain = self.url.starts_with("http:") && self.ca.is_none();
                let roots = if is_plain { Vec::new() } else { roots(self.ca.as_deref())? };
                self.agent.get_or_init(|| trusting(&roots, Some(self.timeout)))
            }
        };
        let exchange = || -> Result<Reply, ureq::Error> {
            let request = Request::builder().method(outgoing.method).uri(&outgoing.url);
            let request = outgoing.headers.iter().fold(request, |request, (name, value)| request.header(name, value));
            let (head, mut body) = match outgoing.method {
                "PUT" | "POST" => agent.run(request.body(body)?),
                _ => agent.run(request.body(())?),
            }?
            .into_parts();
            Ok(Reply { status: head.status.as_u16(), headers: head.headers, body: body.with_config().read_to_vec()? })
        };
        exchange().map_err(|cause| {
            Error::fault(format!("no answer from {}: {cause}", origin(&outgoing.url).unwrap_or_default()))
                .hint("check that server and its certificate with `icelock doctor`; nothing is lost")
        })
    }

    /// For an address that a server has named.
    pub fn has(&self, url: &str) -> bool {
        origin(url).is_some_and(|other| Some(other) == origin(&self.url))
    }
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        (&self.url, &self.ca, self.timeout) == (&other.url, &other.ca, other.timeout)
    }
}

impl Outgoing {
    pub fn new(method: &'static str, url: String) -> Self {
        Self { method, url, headers: Vec::new() }
    }

    pub fn with(mut self, name: &str, value: impl Into<String>) -> Self {
        self.set(name, value);
        self
    }

    pub fn set(&mut self, name: &str, value: impl Into<String>) {
        self.headers.retain(|(other, _)| !other.eq_ignore_ascii_case(name));
        self.headers.push((name.to_owned(), value.into()));
    }
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }
}

/// For one part of a path, or of a query.
pub fn encoded(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// `https://host:443`. `None` for what is no web address, or has a user or a password in it.
pub fn origin(url: &str) -> Option<String> {
    let uri = url.parse::<Uri>().ok().filter(|uri| uri.authority().is_some_and(|all| !all.as_str().contains('@')))?;
    let (scheme, usual) =
        [("http", 80), ("https", 443)].into_iter().find(|(scheme, _)| uri.scheme_str() == Some(scheme))?;
    Some(format!("{scheme}://{}:{}", uri.host()?.to_lowercase(), uri.port_u16().unwrap_or(usual)))
}

/// It follows no redirect and uses no proxy, so it reaches only the address that it is given.
/// With `ca`, only those certificates are trusted, and otherwise the system's.
pub fn agent(ca: Option<&Path>, timeout: Option<Duration>) -> Result<Agent> {
    Ok(trusting(&roots(ca)?, timeout))
}

fn roots(ca: Option<&Path>) -> Result<Vec<CertificateDer<'static>>> {
    ca.map_or_else(|| Ok(rustls_native_certs::load_native_certs().certs), certificates)
}

fn trusting(roots: &[CertificateDer<'static>], timeout: Option<Duration>) -> Agent {
    let roots = Vec::from_iter(roots.iter().map(|root| Certificate::from_der(root).to_owned()));
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(cryptography());
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent("icelock");
    config.timeout_connect(Some(Duration::from_secs(15))).timeout_global(timeout).build().into()
}

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but ID tokens need it too, and its rival takes minutes to build"
)]
pub fn cryptography() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = fs_err::read(path).or_invalid("cannot read the certificates")?;
    let found =
        CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>().ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| Error::invalid(format!("{} holds no certificate", path.display())).hint("give a file in PEM"))
}

/// Whether what is sent there is encrypted, or stays on this machine.
pub fn is_private(url: &str) -> bool {
    url.parse::<Uri>().is_ok_and(|uri| uri.scheme_str() == Some("https") || uri.host().is_some_and(is_loopback))
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
