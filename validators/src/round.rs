//! One worker's life: starting it, listening to it, and ending it.

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use icelock_contracts::Contract;
use icelock_trust::{Check, Context, Error, Finding, Result, Task};

use crate::members::Members;
use crate::protocol::{self, Item, Job, Message, Summary};
use crate::{Inspection, Inspector, rows, worker};

/// What the worker has said so far.
#[derive(Default)]
struct Heard {
    sandboxed: Option<bool>,
    doing: Option<(Check, usize)>,
    rows: u64,
    last_word: Option<LastWord>,
}

enum LastWord {
    Unpacked {
        items: Vec<usize>,
        warnings: Vec<Finding>,
    },
    Finished(Summary),
    /// We broke off, because what it was unpacking went beyond a limit.
    Excess(Finding),
}

pub type Take<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;

impl Inspector<'_> {
    /// It continues, with the warnings so far, if the worker unpacked something.
    pub(crate) fn round(
        &self,
        job: &Job,
        contract: Option<&Contract>,
        members: &mut Members<'_>,
        take: Take<'_>,
    ) -> Result<ControlFlow<Inspection, Vec<Finding>>> {
        let passes = |item: &Item| {
            u64::from(job.has_rules && !item.is_seen) + u64::from(item.file.holds_rows && contract.is_some())
        };
        let task = self.monitor.task("inspecting", job.items.iter().map(|item| item.file.bytes * passes(item)).sum());
        match job.is_worth_two_workers() {
            true => self.scan_beside_reading(job, contract, members, take, &task),
            false => self.run_worker(job, contract, members, take, &task),
        }
    }

    pub(crate) fn run_worker(
        &self,
        job: &Job,
        contract: Option<&Contract>,
        members: &mut Members<'_>,
        take: Take<'_>,
        task: &Task,
    ) -> Result<ControlFlow<Inspection, Vec<Finding>>> {
        let mut child = spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((mut input, output), errors) = pipes.ok_or_else(|| Error::fault("the inspector has no pipes"))?;
        let mut heard = Heard::default();
        let (listened, (status, timed_out), last_words) = std::thread::scope(|scope| {
            let (finished, watch) = mpsc::channel::<bool>();
            let watchdog = scope.spawn(move || self.watch(child, &watch));
            let last_words = scope.spawn(move || {
                let mut said = Vec::new();
                let _ = errors.take(4096).read_to_end(&mut said);
                String::from_utf8_lossy(&said).into_owned()
            });
            // A failure here means that the worker has died, which the listener sees too.
            let rules = self.rules.map_or(&[][..], |rules| &rules.compiled);
            let _ = protocol::write_json(&mut input, job)
                .and_then(|()| protocol::write_frame(&mut input, protocol::RULES, rules));
            let listened = listen(output, contract, task, &mut heard, members, take);
            let _ = finished.send(listened.is_ok() && heard.last_word.is_none());
            let ended = watchdog.join().unwrap_or_else(|_| (Err(io::Error::other("the watchdog failed")), false));
            (listened, ended, last_words.join().unwrap_or_default())
        });
        self.monitor.go_on()?;
        listened?;

        let status = status.or_fault("cannot wait for the inspector")?;
        Ok(ControlFlow::Break(match (heard.last_word, heard.sandboxed) {
            (Some(LastWord::Unpacked { items, warnings }), Some(_))
                if heard.rows == 0 && job.items.iter().any(|item| !item.is_seen) =>
            {
                members.take_in(&items);
                return Ok(ControlFlow::Continue(warnings));
            }
            (Some(LastWord::Excess(excess)), Some(sandboxed)) => {
                Inspection::failed("what the delivery unpacks to", excess, sandboxed)
            }
            (Some(LastWord::Finished(Summary { report, rows, landmarks, draft })), Some(sandboxed))
                if rows.is_none_or(|rows| rows == heard.rows) =>
            {
                Inspection { report, rows, landmarks, sandboxed, draft, clamav: None }
            }
            // Being told to stop, as at a shutdown, says nothing about the delivery.
            (_, Some(sandboxed)) if !matches!(status.signal(), Some(libc::SIGTERM | libc::SIGINT | libc::SIGHUP)) => {
                let (check, file) = heard.doing.unwrap_or((Check::Scan, 0));
                let file = job.items.get(file).map(|item| item.file.name.clone());
                Inspection::failed(
                    "the inspector did not finish",
                    Finding { file, ..explain_death(job, check, status, timed_out, &last_words) },
                    sandboxed,
                )
            }
            _ => return Err(Error::fault(format!("the inspector was stopped before it could judge ({status})"))),
        }))
    }

    /// Ends the worker when the listener is done, time is up, or we are told to stop. Also returns whether time was up.
    fn watch(&self, mut child: Child, listener: &mpsc::Receiver<bool>) -> (io::Result<ExitStatus>, bool) {
        let started = Instant::now();
        let timed_out = loop {
            match listener.recv_timeout(Duration::from_millis(20)) {
                Err(RecvTimeoutError::Timeout) if started.elapsed() > self.settings.timeout => break true,
                Err(RecvTimeoutError::Timeout) if !self.monitor.is_stopping() => {}
                Ok(true) => {
                    // It fell silent, so it is dying. Killing it now would hide the cause.
                    let grace = Instant::now();
                    while matches!(child.try_wait(), Ok(None)) && grace.elapsed() < Duration::from_secs(1) {
                        std::thread::sleep(Duration::from_millis(2));
                    }
                    break false;
                }
                _ => break false,
            }
        };
        let _ = child.kill();
        (child.wait(), timed_out)
    }
}

/// The worker's last words may quote data, so they are only searched, never repeated.
fn explain_death(job: &Job, check: Check, status: ExitStatus, timed_out: bool, last_words: &str) -> Finding {
    if timed_out {
        let limit = humantime::format_duration(job.timeout);
        Finding::error(check, format!("the inspector did not finish within {limit}, so nothing counts as checked"))
            .hint("send smaller deliveries, or raise `timeout` under [inspection]")
    } else if last_words.contains("memory") {
        let limit = bytesize::ByteSize(job.memory);
        Finding::error(Check::Limit, format!("the inspector stopped at its memory limit of {limit} for these files"))
            .hint("check that the file is sound, or raise `memory` under [inspection]")
    } else if last_words.contains("overflowed its stack") {
        Finding::error(Check::Limit, "the file is nested too deeply to be read").hint("write it with less nesting")
    } else {
        Finding::error(check, format!("the inspector crashed ({status}), so nothing counts as checked"))
            .hint("write the file anew and send it again; `icelock check` shows whether it can be read")
    }
}

fn spawn() -> Result<Child> {
    // This name still leads to the running program after an upgrade has replaced its file.
    Command::new("/proc/self/exe")
        .arg0("icelock")
        .arg(worker::ARGUMENT)
        .env_clear()
        .current_dir("/")
        // Ctrl-C in a terminal is for us to act on, not for the worker to die of.
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .or_fault("cannot start the inspector")
}

/// Returns when the worker has finished, fallen silent, or said something that makes no sense.
fn listen(
    mut output: ChildStdout,
    contract: Option<&Contract>,
    task: &Task,
    heard: &mut Heard,
    members: &mut Members<'_>,
    take: Take<'_>,
) -> Result<()> {
    // A larger pipe means fewer switches between the two processes. The default works too.
    let _ = rustix::pipe::fcntl_setpipe_size(&output, 1 << 20);
    let schema = contract.map(Contract::arrow_schema);
    while heard.last_word.is_none()
        && let Ok((tag, payload)) = protocol::read_frame(&mut output)
    {
        if tag == protocol::BYTES {
            heard.last_word = members.write(&payload)?.map(LastWord::Excess);
            continue;
        }
        if tag == protocol::ROWS {
            let unpack = || rows::unpack(payload, schema.as_ref()?);
            let Some(batch) = std::panic::catch_unwind(unpack).ok().flatten() else { break };
            heard.rows += batch.num_rows() as u64;
            take(batch)?;
            continue;
        }
        match serde_json::from_slice(&payload) {
            Ok(Message::Confined { fully }) if heard.sandboxed.is_none() => heard.sandboxed = Some(fully),
            Ok(Message::CannotConfine { cause }) if heard.sandboxed.is_none() => {
                return Err(Error::invalid(format!("files cannot be inspected in a sandbox here: {cause}")).hint(
                    "enable it, or accept the risk with `allow_unsandboxed = true` under [inspection] in icelock.toml \
                     (for `check` and `pack`: --allow-unsandboxed)",
                ));
            }
            Ok(Message::Beginning { check, file }) => heard.doing = Some((check, file)),
            Ok(Message::Progress { bytes }) => task.advance(bytes)?,
            Ok(Message::Fault { message }) => return Err(Error::fault(message).at("the inspector")),
            Ok(Message::Member { of, name, holds_rows, made }) => {
                heard.last_word = members.begin(of, name, holds_rows, made)?.map(LastWord::Excess)
            }
            Ok(Message::Unpacked { items, warnings }) => heard.last_word = Some(LastWord::Unpacked { items, warnings }),
            Ok(Message::Finished(summary)) => heard.last_word = Some(LastWord::Finished(summary)),
            _ => break,
        }
    }
    Ok(())
}
