use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use icelock_api::sign_in::LONGEST_LINK;
use icelock_base::{Error, Result};
use icelock_ops::forward::Follower;
use icelock_ops::health::Meter;
use icelock_review::{Gate, Gates};
use icelock_server::{Server, Watchdog, console_url};
use serde_json::json;

use super::schedule;
use super::watching::watch_inbox;
use crate::context::{Context, Status};
use crate::terminal;

/// `on_ready` is given the console's address.
pub fn serve(
    context: &Context,
    gate: Gate,
    [address, monitoring]: [Option<SocketAddr>; 2],
    on_ready: impl FnOnce(&str) -> Result<()>,
) -> Result<Status> {
    context.stop_on_signals()?;
    gate.check_configuration()?;
    let server = Server::start(&gate, address, context.runtime())?;
    let meter = Arc::new(Meter::default());
    let watchdog = monitoring
        .or(gate.site().monitoring.listen)
        .map(|address| Watchdog::start(&gate, meter.clone(), address, context.runtime()))
        .transpose()?;
    watchdog
        .iter()
        .for_each(|watchdog| terminal::note(&format!("Health and metrics are at http://{}/metrics", watchdog.address)));
    terminal::note(&format!("The console is at {}. Sign in with `icelock login --key KEY`.", server.url()));
    on_ready(server.url())?;
    let gates = Gates::new(&gate)?;
    std::thread::scope(|scope| {
        scope.spawn(|| schedule::maintain(&gates, &context.monitor));
        for follower in Follower::ALL {
            scope.spawn(|| schedule::forward(&gates, *follower, &context.monitor));
        }
        watch_inbox(context, gate, &meter);
    });
    drop((server, watchdog));
    terminal::note("Stopped. Unfinished work is taken up at the next start.");
    Ok(Status::Done)
}

pub fn login(context: &Context, lifetime: Duration) -> Result<Status> {
    if lifetime > LONGEST_LINK {
        return Err(Error::invalid("a link lasts an hour at most").hint("give a shorter time with --for"));
    }
    let url = context.backend()?.sign_in_link(lifetime, |gate| console_url(gate.site()))?;
    context.print(&json!({ "url": url, "expires_in": lifetime.as_secs() }), |_| format!("{url}\n"))?;
    terminal::note(&format!(
        "Open this within {}. It works once, for whoever has it.",
        humantime::format_duration(lifetime)
    ));
    Ok(Status::Done)
}

pub fn openapi() -> Result<Status> {
    terminal::print(&format!("{:#}\n", icelock_server::openapi())).map(|()| Status::Done)
}
