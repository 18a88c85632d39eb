//! The loop in which `serve` watches the inbox.
//!
//! Each pass over the inbox runs on its own thread. Passes may overlap, so that one feed's large
//! delivery does not hold up another feed: a pass skips any feed whose deliveries another pass is
//! checking. [`Scheduler`] decides when a pass starts, and [`PassSpawner`] starts it and reports
//! its result.

use std::collections::{HashMap, HashSet};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use icelock_base::{Context as _, Digest, Error, Result};
use icelock_landing::{Origin, Pass, Stamp, Watcher};
use icelock_ledger::RequestId;
use icelock_ops::health::Meter;
use icelock_review::{Gate, Viewer};
use icelock_site::Site;

use super::intake::{Notice, PassSource, collect_notices, load_views};
use crate::context::Context;
use crate::{render, terminal};

/// The pause between two rounds of the loop. It also lets one pass deal with a burst of files.
const POLL_INTERVAL: Duration = Duration::from_millis(40);
/// A pass that has run for this long may be keeping other feeds waiting, so another pass may start
/// beside it.
const SLOW_PASS: Duration = Duration::from_millis(200);
const MAX_CONCURRENT_PASSES: usize = 4;
/// A pass that finds nothing but stray files is not repeated for this long for each of them, unless
/// something changes.
const REST_PER_STRAY_FILE: Duration = Duration::from_millis(2);
const MAX_REST: Duration = Duration::from_secs(60);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(300);

/// Makes passes over the inbox until the process is asked to stop, and then waits for those that
/// are still running.
pub fn watch_inbox(context: &Context, gate: Gate, meter: &Meter) {
    let mut spawner = PassSpawner::new(context, gate, meter);

    std::thread::scope(|scope| {
        let mut scheduler = Scheduler::new();
        let mut running: Vec<RunningPass<'_>> = Vec::new();

        while !context.monitor.is_stopping() {
            let finished: Vec<_> = running
                .extract_if(.., |pass| pass.thread.is_finished())
                .collect();
            for pass in finished {
                let started_at = pass.started_at;
                let needs_another_pass = spawner.finish_pass(pass);
                scheduler.record_finish(started_at);
                if needs_another_pass {
                    scheduler.request_pass();
                }
            }

            let site = spawner.gate.site();
            if spawner.watcher.take_event() {
                scheduler.request_pass();
            } else if scheduler.time_since_activity() >= site.inbox.scan_every {
                if spawner.may_rest() {
                    scheduler.skip_pass();
                } else {
                    scheduler.request_pass();
                }
            }

            // One feed's deliveries are checked in order, so more passes than feeds would gain
            // nothing.
            let max_passes = site.feeds.len().clamp(1, MAX_CONCURRENT_PASSES);
            if scheduler.wants_pass() && running.len() < max_passes {
                let new_pass = spawner.start_pass(scope, running.is_empty());
                scheduler.record_start(new_pass.as_ref().map(|pass| pass.started_at), max_passes);
                for pass in &mut running {
                    pass.is_alone = false;
                }
                running.extend(new_pass);
            }

            std::thread::sleep(POLL_INTERVAL);
        }

        for pass in running {
            spawner.finish_pass(pass);
        }
    });
}

/// Decides when the next pass starts.
///
/// A requested pass starts at once, unless the newest pass is still running and is not slow yet.
/// While the newest pass is slow, extra passes start without being requested, to take the feeds
/// that it has not reached.
struct Scheduler {
    /// Whether a pass has been requested since the last one started.
    is_pass_requested: bool,
    /// How many more extra passes may start. Each requested pass renews this allowance.
    extra_passes_left: usize,
    /// When the newest pass started, for as long as that pass is running.
    newest_started_at: Option<Instant>,
    /// When a pass last started or finished.
    last_activity: Instant,
}

impl Scheduler {
    /// Makes a scheduler that wants a first pass at once.
    fn new() -> Self {
        Self {
            is_pass_requested: true,
            extra_passes_left: 0,
            newest_started_at: None,
            last_activity: Instant::now(),
        }
    }

    fn request_pass(&mut self) {
        self.is_pass_requested = true;
    }

    /// Waits another `scan_every`, as if a pass had just finished.
    fn skip_pass(&mut self) {
        self.last_activity = Instant::now();
    }

    fn time_since_activity(&self) -> Duration {
        self.last_activity.elapsed()
    }

    fn wants_pass(&self) -> bool {
        let Some(newest_started_at) = self.newest_started_at else {
            return self.is_pass_requested;
        };

        let is_newest_slow = newest_started_at.elapsed() >= SLOW_PASS;
        is_newest_slow && (self.is_pass_requested || self.extra_passes_left > 0)
    }

    /// Records the start of the pass that [`Self::wants_pass`] asked for. `started_at` is `None` if
    /// it failed to start.
    fn record_start(&mut self, started_at: Option<Instant>, max_passes: usize) {
        if self.is_pass_requested {
            self.is_pass_requested = false;
            self.extra_passes_left = max_passes - 1;
        } else {
            self.extra_passes_left -= 1;
        }
        self.newest_started_at = started_at;
        self.last_activity = Instant::now();
    }

    /// Records the end of the pass that started at `started_at`.
    fn record_finish(&mut self, started_at: Instant) {
        if self.newest_started_at == Some(started_at) {
            self.newest_started_at = None;
        }
        self.last_activity = Instant::now();
    }
}

/// Starts passes and reports their results. It holds whatever must be remembered from one pass to
/// the next.
struct PassSpawner<'a> {
    context: &'a Context,
    meter: &'a Meter,
    watcher: Watcher,
    gate: Gate,
    /// The gates of finished passes. A later pass reuses one instead of connecting again.
    spare_gates: Vec<Gate>,
    /// The requests that met a fault, and how long passes skip each of them.
    backoffs: HashMap<RequestId, Backoff>,
    /// The notices of recent passes, which are not logged again while they last.
    logged_notices: HashSet<Notice>,
    /// The time until which periodic passes are left out, and what the last pass began with.
    rest: Option<(Instant, Outlook)>,
}

/// What can be told quickly about the inbox and the configuration.
#[derive(PartialEq)]
struct Outlook {
    folders: Vec<Stamp>,
    configuration: Digest,
}

/// The time for which passes skip a request after a fault.
struct Backoff {
    since: Instant,
    delay: Duration,
}

struct RunningPass<'scope> {
    /// The thread, which hands back its gate with the result.
    thread: ScopedJoinHandle<'scope, (Gate, Result<Pass>)>,
    started_at: Instant,
    outlook: Outlook,
    /// The notices about the configuration as it was when the pass started.
    configuration_notices: Vec<Notice>,
    /// The requests that the pass skips because of their backoff.
    skipped: HashSet<RequestId>,
    /// Whether no other pass has overlapped with this one so far.
    is_alone: bool,
}

impl<'a> PassSpawner<'a> {
    fn new(context: &'a Context, gate: Gate, meter: &'a Meter) -> Self {
        Self {
            context,
            meter,
            watcher: start_watcher(gate.site()),
            gate,
            spare_gates: Vec::new(),
            backoffs: HashMap::new(),
            logged_notices: HashSet::new(),
            rest: None,
        }
    }

    /// Returns whether a periodic pass would only go through the same stray files again.
    fn may_rest(&self) -> bool {
        self.rest
            .as_ref()
            .is_some_and(|(until, outlook)| Instant::now() < *until && *outlook == self.outlook())
    }

    fn outlook(&self) -> Outlook {
        Outlook {
            folders: self.watcher.folder_times(),
            configuration: self.gate.site().digest_on_disk(),
        }
    }

    /// Starts a pass under the newest configuration. If it cannot start, logs the reason and
    /// returns `None`.
    fn start_pass<'scope>(
        &mut self,
        scope: &'scope Scope<'scope, '_>,
        is_alone: bool,
    ) -> Option<RunningPass<'scope>> {
        // The digest is taken before the reload, so that the pass notices any edit that the reload
        // has missed.
        let outlook = self.outlook();
        let configuration = outlook.configuration;
        self.rest = None;
        let mut notices = self.follow_configuration();

        let gate = match self.gate.clone_for_thread(self.spare_gates.pop()) {
            Ok(gate) => gate,
            Err(error) => {
                notices.push(Notice::from(error));
                self.log_new_notices(notices, is_alone);
                return None;
            }
        };

        let skipped = self.requests_to_skip();
        let skipped_in_thread = skipped.clone();
        let thread = scope.spawn(move || {
            let origin = Origin::Watched { configuration };
            let result =
                icelock_review::intake::ingest(&gate, origin, |id| skipped_in_thread.contains(&id));
            (gate, result)
        });
        Some(RunningPass {
            thread,
            started_at: Instant::now(),
            outlook,
            configuration_notices: notices,
            skipped,
            is_alone,
        })
    }

    /// Waits for a pass, reports its result, and returns whether another pass is needed.
    ///
    /// Another pass is needed if this one met an edit of the configuration. It is also needed if
    /// this one checked deliveries while other passes ran, because they may have left deliveries to
    /// it that it never saw.
    fn finish_pass(&mut self, running: RunningPass<'_>) -> bool {
        let RunningPass {
            thread,
            outlook,
            configuration_notices: mut notices,
            skipped,
            is_alone,
            ..
        } = running;
        let result = match thread.join() {
            Ok((gate, result)) => {
                self.spare_gates.push(gate);
                result
            }
            Err(_) => Err(Error::fault("a pass over the inbox crashed")),
        };
        let pass = match result {
            Ok(pass) => pass,
            Err(error) => {
                notices.push(Notice::from(error));
                self.log_new_notices(notices, is_alone);
                return false;
            }
        };

        let saw_whole_inbox = is_alone && !pass.is_outdated;
        self.update_backoffs(&pass, &skipped, saw_whole_inbox);
        if saw_whole_inbox && self.backoffs.is_empty() && pass.found_only_strays() {
            let strays = u32::try_from(pass.unclaimed.len()).unwrap_or(u32::MAX);
            let rest = REST_PER_STRAY_FILE.saturating_mul(strays).min(MAX_REST);
            self.rest = Some((Instant::now() + rest, outlook));
        }

        match self.print_dispositions(&pass) {
            Ok(pass_notices) => notices.extend(pass_notices),
            Err(error) => notices.push(Notice::from(error)),
        }
        self.log_new_notices(notices, saw_whole_inbox);

        let checked_deliveries = !pass.checked.is_empty();
        pass.is_outdated || (checked_deliveries && !is_alone)
    }

    /// Reloads the configuration, and moves the watcher if the inbox has moved. Returns notices
    /// about whatever could not be applied.
    fn follow_configuration(&mut self) -> Vec<Notice> {
        let mut notices = Vec::new();
        if let Err(error) = self.reload_gate() {
            notices.push(Notice::from(error));
        }

        let site = self.gate.site();
        if self.watcher.inbox() != site.inbox.path {
            self.watcher = start_watcher(site);
        }
        if site.storage != *site.layout.storage() {
            notices.push(Notice::Warning(
                "[storage] or [workers] has changed, which takes effect only at the next start"
                    .to_owned(),
            ));
        }
        notices
    }

    fn reload_gate(&mut self) -> Result<()> {
        let digest_before = self.gate.site().digest;
        let unapplied_before = self.gate.unapplied();
        self.gate.reload()?;

        let site = self.gate.site();
        if site.digest != digest_before || self.gate.unapplied() != unapplied_before {
            // The edit may have removed the cause of a fault, so every request is tried again at
            // once.
            self.backoffs.clear();
            let exception = if site.limited_by.is_some() {
                ", but for what awaits review"
            } else {
                ""
            };
            terminal::note(&format!(
                "The changed configuration ({}) is now in force{exception}.",
                site.written_digest().short()
            ));
        }
        Ok(())
    }

    /// Returns the requests whose backoff has not run out.
    fn requests_to_skip(&self) -> HashSet<RequestId> {
        let unexpired = self
            .backoffs
            .iter()
            .filter(|(_, backoff)| backoff.since.elapsed() < backoff.delay);
        unexpired.map(|(id, _)| *id).collect()
    }

    /// Starts or doubles the backoff of each request that met a fault, and forgets the requests
    /// that have recovered.
    fn update_backoffs(
        &mut self,
        pass: &Pass,
        skipped: &HashSet<RequestId>,
        saw_whole_inbox: bool,
    ) {
        let faulted = pass.faulted();
        if saw_whole_inbox {
            self.backoffs
                .retain(|id, _| skipped.contains(id) || faulted.contains(id));
        }

        for id in faulted {
            let delay = match self.backoffs.get(&id) {
                Some(previous) => (previous.delay * 2).min(MAX_BACKOFF),
                None => FIRST_BACKOFF,
            };
            self.backoffs.insert(
                id,
                Backoff {
                    since: Instant::now(),
                    delay,
                },
            );
        }
    }

    /// Prints what became of each delivery that the pass checked, and returns the pass's notices.
    fn print_dispositions(&self, pass: &Pass) -> Result<Vec<Notice>> {
        for view in load_views(&self.gate, Viewer::Log, &pass.checked)? {
            // Each request takes one line, so that a program can follow the stream.
            let line = if self.context.wants_json() {
                serde_json::to_string(&view).or_fault("cannot encode a request")? + "\n"
            } else {
                render::outcome(&view)
            };
            terminal::print(&line)?;
            render::report_findings(&view);
        }
        collect_notices(&self.gate, pass, PassSource::Inbox)
    }

    /// Records a pass in the Prometheus metrics, and logs those of its notices that have not been
    /// logged yet.
    ///
    /// An earlier notice is forgotten only when a pass that saw the whole inbox does not repeat it.
    /// The silence of any other pass does not show that the condition is over.
    fn log_new_notices(&mut self, notices: Vec<Notice>, saw_whole_inbox: bool) {
        let faults = notices
            .iter()
            .filter(|notice| matches!(notice, Notice::Fault { .. }))
            .count();
        self.meter.note_pass(faults);
        if self.context.monitor.is_stopping() {
            return;
        }

        for notice in &notices {
            if !self.logged_notices.contains(notice) {
                notice.log();
            }
        }

        if saw_whole_inbox {
            self.logged_notices.clear();
        }
        self.logged_notices.extend(notices);
    }
}

/// Starts to watch the site's inbox for file events, and logs how it is watched.
fn start_watcher(site: &Site) -> Watcher {
    let watcher = Watcher::new(&site.inbox.path);

    let interval = humantime::format_duration(site.inbox.scan_every);
    let events = if watcher.is_subscribed() {
        "on file events, and"
    } else {
        "without file events,"
    };
    terminal::note(&format!(
        "Watching {} for the site {} ({events} every {interval}).",
        site.inbox.path.display(),
        site.name
    ));
    watcher
}
