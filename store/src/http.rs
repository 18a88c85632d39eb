//! The blocking HTTP client with which icelock reaches other servers, and its TLS settings.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use icelock_base::{Context, Error, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::Agent;
use ureq::http::{HeaderMap, Request, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

/// A server that the configuration names.
#[derive(Debug, Clone)]
pub struct Endpoint {
    /// The server's base URL, without a slash at the end.
    pub url: String,
    /// A PEM file with the certificates to trust instead of the system's.
    pub ca: Option<PathBuf>,
    timeout: Duration,
    agent: Arc<OnceLock<Agent>>,
}

/// An HTTP request without its body.
#[derive(Clone)]
pub struct HttpRequest {
    pub method: &'static str,
    pub url: String,
    pub headers: Vec<(String, String)>,
}

/// An HTTP response that has been read in full.
pub struct HttpResponse {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Endpoint {
    pub fn new(url: &str, ca: Option<PathBuf>, timeout: Duration) -> Self {
        Self {
            url: url.trim_end_matches('/').to_owned(),
            ca,
            timeout,
            agent: Arc::default(),
        }
    }

    /// Sends a request and returns the response, whatever its status. An error means that no
    /// complete response came. The server may have acted all the same.
    pub fn send(&self, request: &HttpRequest, body: &[u8]) -> Result<HttpResponse> {
        let agent = self.shared_agent()?;
        exchange(agent, request, body).map_err(|cause| {
            Error::fault(format!(
                "no answer from {}: {cause}",
                origin(&request.url).unwrap_or_default()
            ))
            .hint("check that server and its certificate with `icelock doctor`; nothing is lost")
            .caused_by(cause)
        })
    }

    /// Returns whether `url` has this endpoint's scheme, host and port. It is for checking an
    /// address that a server has named.
    pub fn has_same_origin(&self, url: &str) -> bool {
        let Some(other_origin) = origin(url) else {
            return false;
        };
        origin(&self.url) == Some(other_origin)
    }

    /// Returns the agent that all clones of this endpoint share, and builds it on first use.
    fn shared_agent(&self) -> Result<&Agent> {
        if let Some(agent) = self.agent.get() {
            return Ok(agent);
        }

        // Reading the system's certificates takes longer than most requests, so plain HTTP does
        // without them.
        let is_plain_http = self.url.starts_with("http:") && self.ca.is_none();
        let roots = if is_plain_http {
            Vec::new()
        } else {
            root_certificates(self.ca.as_deref())?
        };
        Ok(self
            .agent
            .get_or_init(|| build_agent(&roots, Some(self.timeout))))
    }
}

/// Sends a request and reads the whole response. Only PUT and POST send the body.
fn exchange(
    agent: &Agent,
    request: &HttpRequest,
    body: &[u8],
) -> Result<HttpResponse, ureq::Error> {
    let mut builder = Request::builder().method(request.method).uri(&request.url);
    for (name, value) in &request.headers {
        builder = builder.header(name, value);
    }

    let response = match request.method {
        "PUT" | "POST" => agent.run(builder.body(body)?)?,
        _ => agent.run(builder.body(())?)?,
    };

    let (head, mut response_body) = response.into_parts();
    let content = response_body.with_config().read_to_vec()?;
    Ok(HttpResponse {
        status: head.status.as_u16(),
        headers: head.headers,
        body: content,
    })
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        self.url == other.url && self.ca == other.ca && self.timeout == other.timeout
    }
}

impl HttpRequest {
    pub fn new(method: &'static str, url: String) -> Self {
        Self {
            method,
            url,
            headers: Vec::new(),
        }
    }

    /// Returns the request with this header set.
    pub fn with_header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.set_header(name, value);
        self
    }

    /// Sets a header, replacing any of the same name.
    pub fn set_header(&mut self, name: &str, value: impl Into<String>) {
        self.headers
            .retain(|(other, _)| !other.eq_ignore_ascii_case(name));
        self.headers.push((name.to_owned(), value.into()));
    }
}

impl HttpResponse {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }
}

/// Percent-encodes one segment of a path, or one value of a query.
pub fn url_encode(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// Returns the scheme, host and port of a URL, like `https://host:443`. Returns `None` if the URL
/// is not a web address, or has a user or a password in it.
pub fn origin(url: &str) -> Option<String> {
    let uri = url.parse::<Uri>().ok()?;
    if uri.authority()?.as_str().contains('@') {
        return None;
    }

    let scheme = uri.scheme_str()?;
    let default_port = match scheme {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    let host = uri.host()?.to_lowercase();
    let port = uri.port_u16().unwrap_or(default_port);
    Some(format!("{scheme}://{host}:{port}"))
}

/// Builds an HTTP client that follows no redirect and uses no proxy, so it reaches only the address
/// that it is given. It trusts only the certificates in `ca`, or the system's if there is no `ca`.
pub fn agent(ca: Option<&Path>, timeout: Option<Duration>) -> Result<Agent> {
    let roots = root_certificates(ca)?;
    Ok(build_agent(&roots, timeout))
}

fn root_certificates(ca: Option<&Path>) -> Result<Vec<CertificateDer<'static>>> {
    match ca {
        Some(path) => read_certificates(path),
        None => Ok(rustls_native_certs::load_native_certs().certs),
    }
}

fn build_agent(roots: &[CertificateDer<'static>], timeout: Option<Duration>) -> Agent {
    let roots = Vec::from_iter(
        roots
            .iter()
            .map(|root| Certificate::from_der(root).to_owned()),
    );
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(cryptography());

    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .user_agent("icelock");
    config
        .timeout_connect(Some(Duration::from_secs(15)))
        .timeout_global(timeout)
        .build()
        .into()
}

/// Returns the cryptography that all our HTTP clients and servers use for TLS.
#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but ID tokens need it too, and its rival takes \
         minutes to build"
)]
pub fn cryptography() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Reads the certificates in a PEM file, and fails if it has none.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let pem = fs_err::read(path).or_invalid("cannot read the certificates")?;
    match CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>() {
        Ok(parsed) if !parsed.is_empty() => Ok(parsed),
        _ => Err(
            Error::invalid(format!("{} holds no certificate", path.display()))
                .hint("give a file in PEM"),
        ),
    }
}

/// Returns whether what is sent to `url` is encrypted, or stays on this machine.
pub fn is_private(url: &str) -> bool {
    let Ok(uri) = url.parse::<Uri>() else {
        return false;
    };
    uri.scheme_str() == Some("https") || uri.host().is_some_and(is_loopback)
}

pub fn is_loopback(host: &str) -> bool {
    host == "localhost"
        || host
            .trim_matches(['[', ']'])
            .parse()
            .is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Returns whether a request failed because the server's certificate was not accepted.
pub fn is_untrusted(error: &ureq::Error) -> bool {
    let tls_error = match error {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    matches!(tls_error, Some(rustls::Error::InvalidCertificate(_)))
}
