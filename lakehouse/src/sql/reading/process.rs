//! Starts the child that runs a query, and ends it if its time is up or its caller has gone.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use icelock_base::{Context, Error, Monitor, Result};
use icelock_ledger::new_folder;

use super::worker::{ARGUMENT, Order, Report};
use super::{Answer, Job, Outcome};
use crate::{Lakehouse, remove_written};

/// The child first gets the chance to stop by itself, since only it can cancel a query in Trino.
const GRACE_PERIOD: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

impl Lakehouse {
    /// Runs a job to its end. The caller must have claimed the scratch folder.
    pub fn run_query(&self, job: Job, monitor: &Monitor) -> Result<Outcome> {
        let spill_folder = tempfile::tempdir_in(self.layout.scratch())?;
        let mut output = tempfile::tempfile_in(self.layout.scratch())?;

        let order = Order {
            job,
            site_folder: self.layout.root().to_owned(),
            settings: self.layout.settings_text()?.to_owned(),
            spill_folder: spill_folder.path().to_owned(),
            data_folder: new_folder("query"),
        };

        let mut child = spawn(&output)?;
        let ended = supervise(&mut child, &order, monitor);
        child.wait()?;
        self.remove_merged_files(&order)?;
        let (messages, interruption) = ended?;

        let mut fields_read = vec![BTreeSet::new(); order.job.sources.len()];
        let mut ending = None;
        for line in messages.lines() {
            match serde_json::from_str(line) {
                Ok(Report::Reads { source, fields }) => {
                    if let Some(read) = fields_read.get_mut(source) {
                        read.extend(fields);
                    }
                }
                Ok(Report::Ended(result)) => ending = Some(result),
                // The runtime itself has written this, before it gave up.
                Err(_) => {}
            }
        }

        output.rewind()?;
        let answer = match (ending, interruption) {
            (Some(Ok(())), _) => Ok(Answer(output)),
            (Some(Err(error)), _) | (None, Some(error)) => Err(error),
            (None, None) if messages.contains("memory") => Err(out_of_memory(&order.job)),
            (None, None) => Err(Error::fault("the query's process ended without an answer")
                .hint("write the query in another way; if this recurs, it may need more memory")),
        };
        Ok(Outcome {
            fields_read,
            answer,
        })
    }

    /// Removes the files in which the child has worked out the result of a correction.
    fn remove_merged_files(&self, order: &Order) -> Result<()> {
        for source in &order.job.sources {
            if source
                .staged
                .as_ref()
                .is_some_and(|staged| staged.merging.is_some())
            {
                remove_written(&self.load(&source.table)?.files, &order.data_folder)?;
            }
        }
        Ok(())
    }
}

fn spawn(output: &File) -> Result<Child> {
    // This name still leads to the running program after an upgrade has replaced its file.
    Command::new("/proc/self/exe")
        .arg0("icelock")
        .arg(ARGUMENT)
        .stdin(Stdio::piped())
        .stdout(output.try_clone()?)
        .stderr(Stdio::piped())
        .spawn()
        .or_fault("cannot start a query's process")
}

/// Gives the child its order, and waits until it has ended or been killed. Returns what it
/// reported, and the reason if it was killed.
fn supervise(
    child: &mut Child,
    order: &Order,
    monitor: &Monitor,
) -> Result<(String, Option<Error>)> {
    let order_json = serde_json::to_vec(order).or_fault("cannot encode a query");
    if let Some(mut input) = child.stdin.take() {
        // A child that has died already is found out below.
        let _ = std::io::Write::write_all(&mut input, &order_json?);
    }

    let reports = child.stderr.take();
    let (sender, receiver) = channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        if let Some(mut reports) = reports {
            let _ = reports.read_to_end(&mut bytes);
        }
        let _ = sender.send(String::from_utf8_lossy(&bytes).into_owned());
    });

    let deadline = Instant::now() + order.job.timeout + GRACE_PERIOD;
    let task = monitor.task("querying", 0);
    let mut interruption = None;
    loop {
        match receiver.recv_timeout(POLL_INTERVAL) {
            Ok(messages) => return Ok((messages, interruption)),
            Err(RecvTimeoutError::Disconnected) => return Ok((String::new(), interruption)),
            Err(RecvTimeoutError::Timeout) if interruption.is_some() => {}
            Err(RecvTimeoutError::Timeout) => {
                interruption = task.advance(0).err();
                if Instant::now() > deadline {
                    interruption = Some(out_of_time(&order.job));
                }
                if interruption.is_some() {
                    child.kill()?;
                }
            }
        }
    }
}

pub(super) fn out_of_time(job: &Job) -> Error {
    Error::refused(format!(
        "the query did not finish within {} s",
        job.timeout.as_secs_f64()
    ))
    .hint("make it simpler, or have `timeout` raised under [reading]")
}

pub(super) fn out_of_memory(job: &Job) -> Error {
    Error::refused(format!(
        "the query needs more than {} MiB of memory",
        job.memory >> 20
    ))
    .hint("make it simpler, or have `memory` raised under [reading]")
}
