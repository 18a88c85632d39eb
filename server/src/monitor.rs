//! Health, readiness and Prometheus metrics, on a port of their own that needs no credentials.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::get;
use icelock_base::{Error, Result};
use icelock_ops::health::Meter;
use icelock_review::{Gate, GatePool};
use tokio::net::TcpListener;
use tokio::runtime::Handle;
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use crate::listen::{Services, accept_connections};
use crate::route::response;

/// The content type of Prometheus's text format, which serves for the other pages too.
const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
const MAX_CONCURRENT_CALLS: usize = 2;

/// The server on the monitoring port. It serves in the background until it is dropped.
pub struct MonitorServer {
    pub address: SocketAddr,
    state: Arc<SharedState>,
    accept_task: JoinHandle<()>,
}

struct SharedState {
    gates: GatePool,
    meter: Arc<Meter>,
    /// A request holds one of these permits while it is being answered.
    call_permits: Semaphore,
}

/// A function that produces the text of a page from the site.
type RenderPage = fn(&SharedState, &Gate) -> Result<String>;

impl MonitorServer {
    pub fn start(
        gate: &Gate,
        meter: Arc<Meter>,
        address: SocketAddr,
        runtime: &Handle,
    ) -> Result<Self> {
        let listener = runtime
            .block_on(TcpListener::bind(address))
            .map_err(|cause| {
                Error::invalid(format!("cannot listen on {address}: {cause}"))
                    .hint("choose another address with --monitor")
                    .caused_by(cause)
            })?;

        let gates = GatePool::new(gate)?;
        let state = Arc::new(SharedState {
            gates,
            meter,
            call_permits: Semaphore::new(MAX_CONCURRENT_CALLS),
        });

        let address = listener.local_addr()?;
        let accept_task = runtime.spawn(accept_connections(
            listener,
            None,
            Services {
                router: router(&state),
                flight: None,
            },
        ));
        Ok(Self {
            address,
            state,
            accept_task,
        })
    }
}

impl Drop for MonitorServer {
    /// Waits for the calls that have begun, so that the site's databases are closed on this thread,
    /// outside the runtime.
    fn drop(&mut self) {
        self.accept_task.abort();
        while Arc::strong_count(&self.state) > 1 {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

fn router(state: &Arc<SharedState>) -> Router {
    let handler_for = |render: RenderPage| {
        let state = state.clone();
        move || serve(state, render)
    };
    Router::new()
        .route(
            "/healthz",
            get(async || response(StatusCode::OK, CONTENT_TYPE, "ok\n")),
        )
        .route("/readyz", get(handler_for(readiness)))
        .route("/metrics", get(handler_for(metrics)))
}

async fn serve(state: Arc<SharedState>, render: RenderPage) -> Response {
    let _permit = state.call_permits.acquire().await;

    let state = state.clone();
    let task =
        tokio::task::spawn_blocking(move || state.gates.with(|gate| render(&state, gate))?);
    match task.await {
        Ok(Ok(page)) => response(StatusCode::OK, CONTENT_TYPE, page),
        // The error is left out, because it can name the site's servers and the caller is
        // anonymous.
        _ => response(
            StatusCode::SERVICE_UNAVAILABLE,
            CONTENT_TYPE,
            "not ready: run `icelock doctor`\n",
        ),
    }
}

fn readiness(_: &SharedState, gate: &Gate) -> Result<String> {
    icelock_ops::health::require_ready(gate)?;
    Ok("ready\n".to_owned())
}

fn metrics(state: &SharedState, gate: &Gate) -> Result<String> {
    state.meter.read(gate)
}
