//! Health, readiness and metrics, on a port of their own that needs no credentials.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use icelock_base::{Error, Result};
use icelock_ops::health::Meter;
use icelock_review::{Gate, Gates};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use crate::listen::accept;
use crate::route::response;

const PLAIN: &str = "text/plain; version=0.0.4; charset=utf-8";
const MOST_CALLS_AT_ONCE: usize = 2;

/// It serves in the background until it is dropped.
pub struct Watchdog {
    pub address: SocketAddr,
    watched: Arc<Watched>,
    accepting: JoinHandle<()>,
}

struct Watched {
    gates: Gates,
    meter: Arc<Meter>,
    turns: Semaphore,
}

impl Watchdog {
    pub fn start(gate: &Gate, meter: Arc<Meter>, address: SocketAddr, runtime: &Handle) -> Result<Self> {
        let listener = runtime.block_on(TcpListener::bind(address)).map_err(|cause| {
            Error::invalid(format!("cannot listen on {address}: {cause}")).hint("choose another address with --monitor")
        })?;
        let watched = Arc::new(Watched { gates: Gates::new(gate)?, meter, turns: Semaphore::new(MOST_CALLS_AT_ONCE) });
        let route = |answer: fn(&Watched, &Gate) -> Result<String>| {
            let watched = watched.clone();
            get(async move || {
                let (_turn, watched) = (watched.turns.acquire().await, watched.clone());
                match tokio::task::spawn_blocking(move || watched.gates.with(|gate| answer(&watched, gate))?).await {
                    Ok(Ok(page)) => response(StatusCode::OK, PLAIN, page),
                    // Whoever asks here is not known, and an error can name the site's servers.
                    _ => response(StatusCode::SERVICE_UNAVAILABLE, PLAIN, "not ready: run `icelock doctor`\n"),
                }
            })
        };
        let router = Router::new()
            .route("/healthz", get(async || response(StatusCode::OK, PLAIN, "ok\n")))
            .route("/readyz", route(|_, gate| icelock_ops::health::require_ready(gate).map(|()| "ready\n".to_owned())))
            .route("/metrics", route(|watched, gate| watched.meter.read(gate)));
        Ok(Self { address: listener.local_addr()?, accepting: runtime.spawn(accept(listener, None, router)), watched })
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.accepting.abort();
        while Arc::strong_count(&self.watched) > 1 {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}
