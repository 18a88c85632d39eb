//! When `serve` looks at the inbox, and what it says of each pass. Passes overlap, so that one feed's large delivery
//! does not hold up another's: each leaves alone a feed that another is judging.

use std::collections::{HashMap, HashSet};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use icelock_base::{Context as _, Error, Result};
use icelock_landing::{Origin, Pass, Watcher};
use icelock_ledger::RequestId;
use icelock_ops::health::Meter;
use icelock_review::{Gate, Viewer};
use icelock_site::Site;

use super::intake::{Notice, notices, views};
use crate::context::Context;
use crate::{render, terminal};

/// It also lets a burst of files be met by one pass.
const TICK: Duration = Duration::from_millis(40);
/// A pass that takes longer may be keeping other feeds waiting.
const PATIENCE: Duration = Duration::from_millis(200);
const MOST_PASSES: usize = 4;
const LONGEST_REST: Duration = Duration::from_secs(300);

struct Service<'a> {
    context: &'a Context,
    meter: &'a Meter,
    gate: Gate,
    spare: Vec<Gate>,
    /// For each request that met a fault: when, and how long it is left alone.
    resting: HashMap<RequestId, (Instant, Duration)>,
    /// What the last passes had to say. Only what is new is said.
    said: HashSet<Notice>,
}

struct Running<'scope> {
    thread: ScopedJoinHandle<'scope, (Gate, Result<Pass>)>,
    started: Instant,
    /// On the configuration, as it was at the start.
    notices: Vec<Notice>,
    left_to_rest: HashSet<RequestId>,
    is_alone: bool,
}

pub fn watch_inbox(context: &Context, gate: Gate, meter: &Meter) {
    let mut watcher = watch(gate.site());
    let mut service =
        Service { context, meter, gate, spare: Vec::new(), resting: HashMap::new(), said: HashSet::new() };
    std::thread::scope(|scope| {
        let (mut running, mut last_busy) = (Vec::<Running<'_>>::new(), Instant::now());
        let (mut is_due, mut helpers, mut latest) = (true, 0, None);
        while !context.monitor.is_stopping() {
            for done in Vec::from_iter(running.extract_if(.., |pass| pass.thread.is_finished())) {
                latest.take_if(|started| *started == done.started);
                is_due |= service.finish(done);
                last_busy = Instant::now();
            }
            is_due |= watcher.has_news() || last_busy.elapsed() >= service.gate.site().inbox.scan_every;
            let is_wanted =
                latest.map_or(is_due, |started: Instant| started.elapsed() >= PATIENCE && (is_due || helpers > 0));
            // A single feed's deliveries are judged in order anyway.
            let most = service.gate.site().feeds.len().clamp(1, MOST_PASSES);
            if is_wanted && running.len() < most {
                helpers = if std::mem::take(&mut is_due) { most - 1 } else { helpers - 1 };
                let started = service.start(scope, &mut watcher, running.is_empty());
                (latest, last_busy) = (started.as_ref().map(|pass| pass.started), Instant::now());
                running.iter_mut().for_each(|pass| pass.is_alone = false);
                running.extend(started);
            }
            std::thread::sleep(TICK);
        }
        running.into_iter().for_each(|pass| _ = service.finish(pass));
    });
}

impl Service<'_> {
    fn start<'scope>(
        &mut self,
        scope: &'scope Scope<'scope, '_>,
        watcher: &mut Watcher,
        is_alone: bool,
    ) -> Option<Running<'scope>> {
        let configuration = self.gate.site().digest_on_disk();
        let broken =
            self.reload().err().map(|error| Notice::Fault { request: None, message: error.message, hint: error.hint });
        let mut notices = Vec::from_iter(broken);
        let site = self.gate.site();
        if watcher.inbox() != site.inbox.path {
            *watcher = watch(site);
        }
        if site.storage != *site.layout.storage() {
            notices.push(Notice::Warning(
                "[storage] or [workers] has changed, which takes effect only at the next start".to_owned(),
            ));
        }
        let gate = match self.gate.lend(self.spare.pop()) {
            Ok(gate) => gate,
            Err(error) => {
                self.say(notices, Err(error), is_alone);
                return None;
            }
        };
        let is_resting = |(_, (since, rest)): &(_, &(Instant, Duration))| since.elapsed() < *rest;
        let left_to_rest = HashSet::from_iter(self.resting.iter().filter(is_resting).map(|(id, _)| *id));
        let skipped = left_to_rest.clone();
        let thread = scope.spawn(move || {
            let pass =
                icelock_review::intake::ingest(&gate, Origin::Watched { configuration }, |id| skipped.contains(&id));
            (gate, pass)
        });
        Some(Running { thread, started: Instant::now(), notices, left_to_rest, is_alone })
    }

    /// Returns whether another pass is due: this one met an edit of the configuration, or others may have left
    /// deliveries to it that it never saw.
    fn finish(&mut self, Running { thread, notices, left_to_rest, is_alone, .. }: Running<'_>) -> bool {
        let pass = thread.join().map_err(|_| Error::fault("a pass over the inbox crashed")).and_then(|(gate, pass)| {
            self.spare.push(gate);
            pass
        });
        let has_judged = pass.as_ref().is_ok_and(|pass| !pass.judged.is_empty());
        let is_outdated = pass.as_ref().is_ok_and(|pass| pass.is_outdated);
        let has_seen_all = is_alone && !is_outdated;
        let more = pass.and_then(|pass| {
            let faulted = pass.faulted();
            self.resting.retain(|id, _| !has_seen_all || left_to_rest.contains(id) || faulted.contains(id));
            for id in faulted {
                let rest =
                    self.resting.get(&id).map_or(Duration::from_secs(1), |(_, rest)| (*rest * 2).min(LONGEST_REST));
                self.resting.insert(id, (Instant::now(), rest));
            }
            self.report(&pass)
        });
        self.say(notices, more, has_seen_all);
        is_outdated || (has_judged && !is_alone)
    }

    fn report(&self, pass: &Pass) -> Result<Vec<Notice>> {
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
        notices(&self.gate, pass, false)
    }

    /// Only the silence of a pass that has seen everything shows that something is over.
    fn say(&mut self, mut notices: Vec<Notice>, more: Result<Vec<Notice>>, has_seen_all: bool) {
        notices.extend(
            more.unwrap_or_else(|error| {
                vec![Notice::Fault { request: None, message: error.message, hint: error.hint }]
            }),
        );
        self.meter.note_pass(notices.iter().filter(|notice| matches!(notice, Notice::Fault { .. })).count());
        if !self.context.monitor.is_stopping() {
            notices.iter().filter(|notice| !self.said.contains(notice)).for_each(Notice::tell);
            self.said.retain(|_| !has_seen_all);
            self.said.extend(notices);
        }
    }

    fn reload(&mut self) -> Result<()> {
        let before = (self.gate.site().digest, self.gate.unapplied());
        self.gate.reload()?;
        let site = self.gate.site();
        if (site.digest, self.gate.unapplied()) != before {
            self.resting.clear();
            let but = if site.limited_by.is_some() { ", but for what awaits review" } else { "" };
            terminal::note(&format!(
                "The changed configuration ({}) is now in force{but}.",
                site.written_digest().short()
            ));
        }
        Ok(())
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
