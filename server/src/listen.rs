//! The socket, TLS, and the life of each connection.

mod connections;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use icelock_base::{Context, Error, Result};
use icelock_review::Gate;
use icelock_site::{Site, Tls, durable};
use icelock_store::http::{cryptography, read_certificates};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use self::connections::{Activity, Connections};
use crate::dispatch::{App, router};

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8470);
/// For a handshake, for a request's headers, and between requests.
const LONGEST_SILENCE: Duration = Duration::from_secs(20);

/// It serves in the background until it is dropped.
pub struct Server {
    app: Arc<App>,
    accepting: JoinHandle<()>,
}

impl Server {
    /// `address` overrides the configuration's. If neither names one and the usual port is taken, any free one serves.
    pub fn start(gate: &Gate, address: Option<SocketAddr>, runtime: &Handle) -> Result<Self> {
        let console = &gate.site().console;
        let (address, tls) = (address.or(console.listen), console.tls.as_ref().map(acceptor).transpose()?);
        if let Some(open) =
            address.filter(|address| !address.ip().is_loopback() && tls.is_none() && !console.allow_plain_http)
        {
            return Err(Error::invalid(format!("{open} is beyond this machine, and would be served without TLS"))
                .hint("give a certificate and a key under [console.tls], or accept the risk with `allow_plain_http = true` under [console]"));
        }
        let bind = |address| runtime.block_on(TcpListener::bind(address));
        let listener = match address {
            Some(address) => bind(address),
            None => bind(DEFAULT_ADDRESS).or_else(|_| bind(SocketAddr::new(DEFAULT_ADDRESS.ip(), 0))),
        };
        let listener = listener.map_err(|cause| {
            Error::invalid(format!("cannot listen on {}: {cause}", address.unwrap_or(DEFAULT_ADDRESS)))
                .hint("choose another address with --listen")
        })?;
        let mut bound = listener.local_addr()?;
        if bound.ip().is_unspecified() {
            bound.set_ip(DEFAULT_ADDRESS.ip());
        }
        let url = console.url.clone().unwrap_or(format!("{}://{bound}", if tls.is_some() { "https" } else { "http" }));
        durable::write(&gate.site().layout.console_address(), url.as_bytes())?;
        let app = Arc::new(App::new(gate, url)?);
        Ok(Self { accepting: runtime.spawn(accept(listener, tls, router(&app))), app })
    }

    pub fn url(&self) -> &str {
        &self.app.url
    }
}

impl Drop for Server {
    /// Calls that have begun are finished. The site's databases must also be closed on this thread, outside the runtime.
    fn drop(&mut self) {
        self.accepting.abort();
        while Arc::strong_count(&self.app) > 1 {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Where the site's server last listened, or else where it will.
pub fn console_url(site: &Site) -> String {
    let usual = || {
        format!(
            "http{}://{}",
            if site.console.tls.is_some() { "s" } else { "" },
            site.console.listen.unwrap_or(DEFAULT_ADDRESS)
        )
    };
    site.console
        .url
        .clone()
        .or_else(|| fs_err::read_to_string(site.layout.console_address()).ok())
        .unwrap_or_else(usual)
}

fn acceptor(Tls { certificate, key }: &Tls) -> Result<TlsAcceptor> {
    let key =
        PrivateKeyDer::from_pem_file(key).or_invalid(format_args!("cannot read the TLS key {}", key.display()))?;
    let chain = read_certificates(certificate)?;
    let config = rustls::ServerConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key));
    Ok(Arc::new(config.or_invalid("the certificate and the key under [console.tls] cannot be used")?).into())
}

pub(crate) async fn accept(listener: TcpListener, tls: Option<TlsAcceptor>, router: Router) {
    let mut connections = Connections::default();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely, and some will be free again.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (_, tls, router) = (stream.set_nodelay(true), tls.clone(), router.clone());
        connections.make_room().await;
        let activity = Activity::waiting();
        connections.spawn(peer.ip(), activity.clone(), async move {
            match tls {
                None => converse(stream, peer, router, activity).await,
                Some(tls) => {
                    if let Ok(Ok(stream)) = tokio::time::timeout(LONGEST_SILENCE, tls.accept(stream)).await {
                        converse(stream, peer, router, activity).await;
                    }
                }
            }
        });
    }
}

async fn converse(stream: impl AsyncRead + AsyncWrite + Unpin, peer: SocketAddr, router: Router, activity: Activity) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer);
        let answering = router.call(request.map(|body| activity.watch(body)));
        let activity = activity.clone();
        async move {
            let response = answering.await;
            activity.begin_waiting();
            response
        }
    });
    let mut http = hyper::server::conn::http1::Builder::new();
    // A connection that fails is the other side's loss alone.
    let _ = http
        .timer(TokioTimer::new())
        .header_read_timeout(LONGEST_SILENCE)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
