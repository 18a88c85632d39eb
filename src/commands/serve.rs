//! The `serve` command, and the commands that help people to use its server: `login` and `openapi`.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use icelock_api::sign_in::MAX_LINK_LIFETIME;
use icelock_base::{Error, Result};
use icelock_ops::forward::Follower;
use icelock_ops::health::Meter;
use icelock_review::{Gate, GatePool};
use icelock_server::{MonitorServer, Server, console_url};
use serde_json::json;

use super::background;
use super::watch::watch_inbox;
use crate::context::{Context, Status};
use crate::terminal;

/// The addresses that were given on the command line. Each one overrides the site's configuration.
pub struct ListenAddresses {
    /// The address of the console and the API.
    pub console: Option<SocketAddr>,
    /// The address of the health checks and the Prometheus metrics.
    pub monitoring: Option<SocketAddr>,
}

/// Serves the console and the API, watches the inbox and runs the background tasks, until a signal
/// stops the process.
///
/// `on_ready` is called with the console's URL once the server is listening.
pub fn serve(
    context: &Context,
    gate: Gate,
    addresses: ListenAddresses,
    on_ready: impl FnOnce(&str) -> Result<()>,
) -> Result<Status> {
    context.stop_on_signals()?;
    gate.check_configuration()?;

    let server = Server::start(&gate, addresses.console, context.runtime())?;
    let meter = Arc::new(Meter::default());
    let watchdog = match addresses.monitoring.or(gate.site().monitoring.listen) {
        Some(address) => Some(MonitorServer::start(
            &gate,
            meter.clone(),
            address,
            context.runtime(),
        )?),
        None => None,
    };

    if let Some(watchdog) = &watchdog {
        terminal::note(&format!(
            "Health and metrics are at http://{}/metrics",
            watchdog.address
        ));
    }
    terminal::note(&format!(
        "The console is at {}. Sign in with `icelock login --key KEY`.",
        server.url()
    ));
    on_ready(server.url())?;

    let gates = GatePool::new(&gate)?;
    std::thread::scope(|scope| {
        scope.spawn(|| background::maintain_periodically(&gates, &context.monitor));
        scope.spawn(|| background::run_scheduled_reports(&gates, &context.monitor));
        for follower in Follower::ALL {
            scope.spawn(|| background::forward_continuously(&gates, *follower, &context.monitor));
        }
        watch_inbox(context, gate, &meter);
    });

    drop(server);
    drop(watchdog);
    terminal::note("Stopped. Unfinished work is taken up at the next start.");
    Ok(Status::Done)
}

/// Prints a link that signs the user in to the console, and that works once within `lifetime`.
pub fn login(context: &Context, lifetime: Duration) -> Result<Status> {
    if lifetime > MAX_LINK_LIFETIME {
        return Err(
            Error::invalid("a link lasts an hour at most").hint("give a shorter time with --for")
        );
    }

    let url = context
        .backend()?
        .sign_in_link(lifetime, |gate| console_url(gate.site()))?;
    context.print(
        &json!({ "url": url, "expires_in": lifetime.as_secs() }),
        |_| format!("{url}\n"),
    )?;
    terminal::note(&format!(
        "Open this within {}. It works once, for whoever has it.",
        humantime::format_duration(lifetime)
    ));
    Ok(Status::Done)
}

pub fn print_openapi() -> Result<Status> {
    terminal::print(&format!("{:#}\n", icelock_server::openapi()))?;
    Ok(Status::Done)
}
