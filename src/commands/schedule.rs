//! What `serve` does beside watching the inbox. Each has a thread, so that none holds up another.

use std::time::{Duration, Instant};

use icelock_base::Monitor;
use icelock_ledger::Maintained;
use icelock_ops::forward::Follower;
use icelock_review::tables::table_names;
use icelock_review::{Gates, Viewer};

use crate::terminal;

const TICK: Duration = Duration::from_millis(50);
const LOOK_EVERY: Duration = Duration::from_millis(500);
const REST_AFTER_A_FAULT: Duration = Duration::from_secs(3);

pub fn maintain(gates: &Gates, monitor: &Monitor) {
    let mut last = None::<Instant>;
    while !monitor.is_stopping() {
        let _ = gates.with(|gate| {
            if gate.site().maintenance.every.is_none_or(|every| last.is_some_and(|last| last.elapsed() < every)) {
                return;
            }
            super::operate::warn_of_clock(gate);
            for table in table_names(gate, Viewer::Administrator) {
                match icelock_ops::maintain::maintain(gate, table, None, false) {
                    Ok(done) if done == Maintained::default() => {}
                    Ok(done) => terminal::note(&format!("Maintained {table}: {done}.")),
                    Err(_) if monitor.is_stopping() => {}
                    Err(error) => terminal::error(&error.at(format_args!("cannot maintain {table}"))),
                }
            }
            last = Some(Instant::now());
        });
        rest(LOOK_EVERY, monitor);
    }
}

pub fn forward(gates: &Gates, follower: Follower, monitor: &Monitor) {
    let mut said = None;
    while !monitor.is_stopping() {
        let fault = gates.with(|gate| icelock_ops::forward::forward(gate, follower)).flatten().err();
        fault
            .iter()
            .filter(|fault| Some(&fault.message) != said.as_ref() && !monitor.is_stopping())
            .for_each(terminal::error);
        said = fault.map(|fault| fault.message);
        rest(if said.is_some() { REST_AFTER_A_FAULT } else { LOOK_EVERY }, monitor);
    }
}

fn rest(length: Duration, monitor: &Monitor) {
    let started = Instant::now();
    while started.elapsed() < length && !monitor.is_stopping() {
        std::thread::sleep(TICK);
    }
}
