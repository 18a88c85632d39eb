//! The background tasks of `serve`. Each task has its own thread, so that none holds up another or
//! the inbox.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use icelock_base::{Digest, Monitor};
use icelock_exporter::SavedReport;
use icelock_ledger::Maintained;
use icelock_ops::forward::Follower;
use icelock_review::reports::{run_if_due, scheduled_reports};
use icelock_review::tables::table_names;
use icelock_review::{Gate, GatePool, Viewer};

use super::admin::warn_of_clock_jump;
use crate::terminal;

/// How often a sleeping task checks whether the process is stopping.
const STOP_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// How often a task checks whether it has work.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_secs(3);

/// How long a report's schedule rests after a look, and after a failure. A failed run may have been
/// costly, and seldom mends by itself.
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
const REPORT_RETRY_DELAY: Duration = Duration::from_secs(3600);

/// Asks for each scheduled report when it is due, until the process stops. An edit of the
/// configuration has every schedule looked at again.
pub fn run_scheduled_reports(gates: &GatePool, monitor: &Monitor) {
    let mut next_look = HashMap::<(Digest, String), Instant>::new();
    while !monitor.is_stopping() {
        // If no gate can be opened, the next round tries again.
        let _ = gates.with(|gate| {
            next_look.retain(|_, time| *time > Instant::now());
            for report in scheduled_reports(gate) {
                next_look
                    .entry((gate.site().digest, report.name.clone()))
                    .or_insert_with(|| Instant::now() + run_schedule(gate, report, monitor));
            }
        });
        sleep_unless_stopping(RETRY_DELAY, monitor);
    }
}

/// Runs what is due of one report, and returns the time until the next look.
fn run_schedule(gate: &Gate, report: &SavedReport, monitor: &Monitor) -> Duration {
    let mut rest = REPORT_INTERVAL;
    for outcome in run_if_due(gate, report).unwrap_or_else(|error| vec![Err(error)]) {
        match outcome {
            Ok(id) => terminal::note(&format!(
                "The schedule of the report {} has asked for {id}.",
                report.name
            )),
            Err(_) if monitor.is_stopping() => {}
            Err(error) => {
                terminal::error(&error.at(format_args!("cannot run the report {}", report.name)));
                rest = REPORT_RETRY_DELAY;
            }
        }
    }
    rest
}

/// Maintains every table as often as the configuration says, until the process stops.
pub fn maintain_periodically(gates: &GatePool, monitor: &Monitor) {
    let mut last_run: Option<Instant> = None;
    while !monitor.is_stopping() {
        // If no gate can be opened, the next round tries again.
        let _ = gates.with(|gate| {
            if is_maintenance_due(gate, last_run) {
                maintain_all_tables(gate, monitor);
                last_run = Some(Instant::now());
            }
        });
        sleep_unless_stopping(POLL_INTERVAL, monitor);
    }
}

/// Forwards new ledger entries to `follower` until the process stops. A fault that repeats is
/// logged only once.
pub fn forward_continuously(gates: &GatePool, follower: Follower, monitor: &Monitor) {
    let mut last_fault: Option<String> = None;
    while !monitor.is_stopping() {
        match gates
            .with(|gate| icelock_ops::forward::forward(gate, follower))
            .flatten()
        {
            Ok(()) => {
                last_fault = None;
                sleep_unless_stopping(POLL_INTERVAL, monitor);
            }
            Err(fault) => {
                let is_new = last_fault.as_ref() != Some(&fault.message);
                if is_new && !monitor.is_stopping() {
                    terminal::error(&fault);
                }
                last_fault = Some(fault.message);
                sleep_unless_stopping(RETRY_DELAY, monitor);
            }
        }
    }
}

fn is_maintenance_due(gate: &Gate, last_run: Option<Instant>) -> bool {
    let Some(interval) = gate.site().maintenance.every else {
        return false;
    };
    last_run.is_none_or(|last_run| last_run.elapsed() >= interval)
}

fn maintain_all_tables(gate: &Gate, monitor: &Monitor) {
    warn_of_clock_jump(gate);
    for table in table_names(gate, Viewer::Administrator) {
        match icelock_ops::maintain::maintain(gate, table, None, false) {
            // There was nothing to do.
            Ok(done) if done == Maintained::default() => {}
            Ok(done) => terminal::note(&format!("Maintained {table}: {done}.")),
            // Stopping the process interrupts maintenance, which is not a failure.
            Err(_) if monitor.is_stopping() => {}
            Err(error) => terminal::error(&error.at(format_args!("cannot maintain {table}"))),
        }
    }
}

fn sleep_unless_stopping(duration: Duration, monitor: &Monitor) {
    let started = Instant::now();
    while started.elapsed() < duration && !monitor.is_stopping() {
        std::thread::sleep(STOP_CHECK_INTERVAL);
    }
}
