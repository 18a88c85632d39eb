use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use icelock_landing::{Origin, Watcher};
use icelock_ledger::RequestId;
use icelock_review::{Follower, Gate, Gates, Meter, Viewer};
use icelock_server::{LONGEST_LINK, Server, Watchdog};
use icelock_site::Site;
use icelock_trust::{Context as _, Digest, Error, ErrorKind, Result};

use serde_json::json;

use super::intake::{Notice, notices, views};
use super::schedule;
use crate::context::{Context, Status};
use crate::{render, terminal};

const LONGEST_REST: Duration = Duration::from_secs(300);

struct Service<'a> {
    context: &'a Context,
    gate: Gate,
    /// A version of the configuration that was found broken, so that it is not compiled again at every pass.
    broken: Option<(Digest, Error)>,
    /// For each request that met a fault: when, and how long it is left alone.
    resting: HashMap<RequestId, (Instant, Duration)>,
    /// What the last pass had to say. Only what is new is said.
    said: HashSet<Notice>,
}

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

fn watch_inbox(context: &Context, gate: Gate, meter: &Meter) {
    let mut watcher = watch(gate.site());
    let mut service = Service { context, gate, broken: None, resting: HashMap::new(), said: HashSet::new() };
    while !context.monitor.is_stopping() {
        let mut notices = Vec::from_iter(service.reload().err().map(|error| Notice::Fault {
            message: format!("the changed configuration is broken, so the last good one stays in force: {error}"),
            hint: error.hint,
        }));
        if watcher.inbox() != service.gate.site().inbox.path {
            watcher = watch(service.gate.site());
        }
        notices.extend(
            service.pass().unwrap_or_else(|error| vec![Notice::Fault { message: error.message, hint: error.hint }]),
        );
        meter.note_pass(notices.iter().filter(|notice| matches!(notice, Notice::Fault { .. })).count());
        if service.gate.site().storage != *service.gate.site().layout.storage() {
            notices.push(Notice::Warning(
                "[storage] or [workers] has changed, which takes effect only at the next start".to_owned(),
            ));
        }
        if !context.monitor.is_stopping() {
            notices.iter().filter(|notice| !service.said.contains(notice)).for_each(Notice::tell);
            service.said = notices.into_iter().collect();
        }
        watcher.wait(service.gate.site().inbox.scan_every, &context.monitor);
    }
}

pub fn login(context: &Context, lifetime: Duration) -> Result<Status> {
    if lifetime > LONGEST_LINK {
        return Err(Error::invalid("a link lasts an hour at most").hint("give a shorter time with --for"));
    }
    let url = context.desk()?.sign_in_link(lifetime)?;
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

impl Service<'_> {
    fn reload(&mut self) -> Result<()> {
        let site = Site::load(&self.gate.site().layout)?;
        let (digest, before) = (site.digest, self.gate.site().digest);
        match self.broken.take() {
            _ if self.gate.is_under(&site) => return Ok(()),
            Some((broken, error)) if broken == digest => return Err(self.broken.insert((broken, error)).1.clone()),
            _ => {}
        }
        if let Err(error) = self.gate.reconfigure(site) {
            self.broken = (error.kind == ErrorKind::Invalid).then(|| (digest, error.clone()));
            return Err(error);
        }
        self.resting.clear();
        let but = if self.gate.site().limited_by.is_some() { ", but for what awaits review" } else { "" };
        if self.gate.site().digest != before {
            terminal::note(&format!("The changed configuration ({}) is now in force{but}.", digest.short()));
        }
        Ok(())
    }

    fn pass(&mut self) -> Result<Vec<Notice>> {
        let resting: HashSet<RequestId> =
            self.resting.iter().filter(|(_, (since, rest))| since.elapsed() < *rest).map(|(id, _)| *id).collect();
        let pass = self.gate.ingest(Origin::Watched, |id| resting.contains(&id))?;
        let faulted = pass.faulted();
        self.resting.retain(|id, _| resting.contains(id) || faulted.contains(id));
        for id in faulted {
            let rest = self.resting.get(&id).map_or(Duration::from_secs(1), |(_, rest)| (*rest * 2).min(LONGEST_REST));
            self.resting.insert(id, (Instant::now(), rest));
        }
        for view in views(&self.gate, Viewer::Log, &pass.judged)? {
            // One request to a line, so that a reader can follow the stream.
            let line = if self.context.wants_json() {
                serde_json::to_string(&view).or_fault("cannot encode a request")? + "\n"
            } else {
                render::outcome(&view)
            };
            terminal::print(&line)?;
            render::report_findings(&view);
        }
        notices(&self.gate, &pass, false)
    }
}

fn watch(site: &Site) -> Watcher {
    let (watcher, every) = (Watcher::new(&site.inbox.path), humantime::format_duration(site.inbox.scan_every));
    let how = if watcher.has_events() { "on file events, and" } else { "without file events," };
    terminal::note(&format!(
        "Watching {} for the site {} ({how} every {every}).",
        site.inbox.path.display(),
        site.name
    ));
    watcher
}
