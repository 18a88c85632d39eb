//! The socket, TLS, and the life of each connection.

mod connections;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::service::{Service as _, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use icelock_base::{Context, Error, Result};
use icelock_review::Gate;
use icelock_site::{Site, Tls, durable};
use icelock_store::http::{cryptography, read_certificates};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use self::connections::{Activity, Connections};
use crate::dispatch::{App, router};
use crate::engines::flight;

const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8470);
/// The longest wait for a TLS handshake, for a request's headers, and between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

/// An HTTP/2 connection without TLS begins with these bytes, and no HTTP/1 request does.
const HTTP2_START: &[u8] = b"PRI";
const HTTP2_PROTOCOL: &[u8] = b"h2";
/// The most calls that one Flight SQL connection may have open.
const MAX_STREAMS: u32 = 32;

/// What one port serves. HTTP/2 is spoken only for Flight SQL.
#[derive(Clone)]
pub(crate) struct Services {
    pub router: Router,
    pub flight: Option<flight::Service>,
}

/// The server of the API, the console, MCP and the readers' protocols.
/// It serves in the background until it is dropped.
pub struct Server {
    app: Arc<App>,
    accept_task: JoinHandle<()>,
}

impl Server {
    /// Starts to serve. `address` overrides the configuration's. If neither names an address and
    /// the default port is taken, any free port is used.
    pub fn start(gate: &Gate, address: Option<SocketAddr>, runtime: &Handle) -> Result<Self> {
        let console = &gate.site().console;
        let address = address.or(console.listen);
        let tls = match &console.tls {
            Some(settings) => Some(tls_acceptor(settings)?),
            None => None,
        };

        let needs_loopback = tls.is_none() && !console.allow_plain_http;
        if let Some(address) = address
            && needs_loopback
            && !address.ip().is_loopback()
        {
            return Err(Error::invalid(format!(
                "{address} is beyond this machine, and would be served without TLS"
            ))
            .hint(
                "give a certificate and a key under [console.tls], or accept the risk \
                     with `allow_plain_http = true` under [console]",
            ));
        }

        let listener = bind(address, runtime)?;
        let mut local_address = listener.local_addr()?;
        if local_address.ip().is_unspecified() {
            local_address.set_ip(DEFAULT_ADDRESS.ip());
        }

        let url = console
            .url
            .clone()
            .unwrap_or_else(|| url_at(gate.site(), local_address));
        durable::write(&gate.site().layout.console_address(), url.as_bytes())?;

        let app = Arc::new(App::new(gate, url)?);
        let accept_task = runtime.spawn(accept_connections(
            listener,
            tls,
            Services {
                router: router(&app),
                flight: Some(flight::service(&app)),
            },
        ));
        Ok(Self { app, accept_task })
    }

    pub fn url(&self) -> &str {
        &self.app.url
    }
}

impl Drop for Server {
    /// Waits until the calls that have begun are finished. This also ensures that the site's
    /// databases are closed on this thread, outside the runtime, as they must be.
    fn drop(&mut self) {
        self.accept_task.abort();
        while Arc::strong_count(&self.app) > 1 {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Returns the console's URL: the configured one, or else where the server last listened, or else
/// where it will.
pub fn console_url(site: &Site) -> String {
    if let Some(url) = &site.console.url {
        return url.clone();
    }
    if let Ok(last_url) = fs_err::read_to_string(site.layout.console_address()) {
        return last_url;
    }
    url_at(site, site.console.listen.unwrap_or(DEFAULT_ADDRESS))
}

/// Returns the URL that the site's server has when it listens on `address`.
fn url_at(site: &Site, address: SocketAddr) -> String {
    let scheme = if site.console.tls.is_some() {
        "https"
    } else {
        "http"
    };
    format!("{scheme}://{address}")
}

fn bind(address: Option<SocketAddr>, runtime: &Handle) -> Result<TcpListener> {
    let first_choice = address.unwrap_or(DEFAULT_ADDRESS);
    let mut listener = runtime.block_on(TcpListener::bind(first_choice));
    if listener.is_err() && address.is_none() {
        let any_free_port = SocketAddr::new(DEFAULT_ADDRESS.ip(), 0);
        listener = runtime.block_on(TcpListener::bind(any_free_port));
    }

    listener.map_err(|cause| {
        Error::invalid(format!("cannot listen on {first_choice}: {cause}"))
            .hint("choose another address with --listen")
            .caused_by(cause)
    })
}

fn tls_acceptor(Tls { certificate, key }: &Tls) -> Result<TlsAcceptor> {
    let key = PrivateKeyDer::from_pem_file(key)
        .or_invalid(format_args!("cannot read the TLS key {}", key.display()))?;
    let chain = read_certificates(certificate)?;

    let unusable = "the certificate and the key under [console.tls] cannot be used";
    let builder = rustls::ServerConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()
        .or_invalid(unusable)?;
    let mut config = builder
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .or_invalid(unusable)?;
    // The server chooses, so a browser that offers both gets HTTP/1.1.
    config.alpn_protocols = vec![
        b"http/1.1".to_vec(),
        b"http/1.0".to_vec(),
        HTTP2_PROTOCOL.to_vec(),
    ];
    Ok(Arc::new(config).into())
}

/// Accepts connections and serves each in a task of its own. Aborting this task closes them all.
pub(crate) async fn accept_connections(
    listener: TcpListener,
    tls: Option<TlsAcceptor>,
    services: Services,
) {
    let mut connections = Connections::default();
    loop {
        let Ok((stream, peer)) = listener.accept().await else {
            // The process has most likely run out of file descriptors, and some will soon be free
            // again.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);

        connections.make_room().await;
        let activity = Activity::waiting();
        let serving = serve_connection(
            stream,
            peer,
            tls.clone(),
            services.clone(),
            activity.clone(),
        );
        connections.spawn(peer.ip(), activity, serving);
    }
}

/// Completes the TLS handshake, if there is one, and then serves the connection's requests.
async fn serve_connection(
    stream: TcpStream,
    peer: SocketAddr,
    tls: Option<TlsAcceptor>,
    services: Services,
    activity: Activity,
) {
    let Some(tls) = tls else {
        let mut start = [0; HTTP2_START.len()];
        if let Ok(Ok(_)) = tokio::time::timeout(IDLE_TIMEOUT, stream.peek(&mut start)).await {
            serve_stream(stream, start == HTTP2_START, peer, services, activity).await;
        }
        return;
    };
    if let Ok(Ok(stream)) = tokio::time::timeout(IDLE_TIMEOUT, tls.accept(stream)).await {
        let is_http2 = stream.get_ref().1.alpn_protocol() == Some(HTTP2_PROTOCOL);
        serve_stream(stream, is_http2, peer, services, activity).await;
    }
}

async fn serve_stream(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    is_http2: bool,
    peer: SocketAddr,
    services: Services,
    activity: Activity,
) {
    match services.flight {
        Some(flight) if is_http2 => serve_flight(stream, peer, flight, activity).await,
        _ => serve_http(stream, peer, services.router, activity).await,
    }
}

/// Serves Flight SQL until the connection ends. A driver keeps its connection between queries, so
/// an idle one is closed only when there is no room for a new one.
async fn serve_flight(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: SocketAddr,
    flight: flight::Service,
    activity: Activity,
) {
    let flight = TowerToHyperService::new(flight);
    let service = service_fn(move |mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer);
        let content_type = request.headers().get(hyper::header::CONTENT_TYPE);
        let is_grpc =
            content_type.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        let pending_response = flight.call(request.map(|body| activity.watch(body)));
        let activity = activity.clone();
        async move {
            let mut response = pending_response.await;
            // gRPC answers even an unknown path with 200, which a health check would take for
            // success.
            if !is_grpc && let Ok(response) = &mut response {
                *response.status_mut() = hyper::StatusCode::HTTP_VERSION_NOT_SUPPORTED;
            }
            activity.begin_waiting();
            response
        }
    });

    let _ = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .max_concurrent_streams(MAX_STREAMS)
        .keep_alive_interval(IDLE_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

/// Serves requests until the connection ends, and keeps `activity` up to date on whether we are
/// waiting for the client.
async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: SocketAddr,
    router: Router,
    activity: Activity,
) {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: hyper::Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(peer);
        let pending_response = router.call(request.map(|body| activity.watch(body)));
        let activity = activity.clone();
        async move {
            let response = pending_response.await;
            activity.begin_waiting();
            response
        }
    });

    let mut http = hyper::server::conn::http1::Builder::new();
    // The error is ignored, because a connection that fails affects only its own client.
    let _ = http
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}
