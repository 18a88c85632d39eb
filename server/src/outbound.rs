//! HTTP requests of our own: to an icelock server, or to the identity provider.

use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use icelock_trust::{Context, Error, Result};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{Certificate, RootCerts, TlsConfig};

/// It follows no redirect and uses no proxy, so it reaches only the address that it is given.
/// With `ca`, only those certificates are trusted, and otherwise the system's.
pub fn agent(ca: Option<&Path>, timeout: Option<Duration>) -> Result<Agent> {
    let roots = match ca {
        Some(path) => certificates(path)?,
        None => rustls_native_certs::load_native_certs().certs,
    };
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
    Ok(config.timeout_connect(Some(Duration::from_secs(15))).timeout_global(timeout).build().into())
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
    let is_loopback = |host: &str| {
        host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
    };
    url.parse::<Uri>().is_ok_and(|uri| uri.scheme_str() == Some("https") || uri.host().is_some_and(is_loopback))
}
