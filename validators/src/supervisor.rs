//! Runs one round of an inspection, in the parent: starts a worker, listens to it, and ends it.

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use icelock_base::{Check, Context, Error, Finding, Result, Task};
use icelock_contracts::Contract;

use crate::members::Members;
use crate::protocol::{self, Item, Job, Message, Summary};
use crate::{Inspection, Inspector, batch_codec, worker};

/// The callback that receives the rows, in order.
pub type BatchSink<'a> = &'a mut dyn FnMut(RecordBatch) -> Result<()>;

/// A round breaks with the result of the inspection. If its worker unpacked something, it continues
/// instead, with the warnings so far.
pub type RoundOutcome = ControlFlow<Inspection, Vec<Finding>>;

/// What the worker has reported so far.
#[derive(Default)]
struct WorkerState {
    /// Whether the worker is fully confined, once it has said so.
    sandboxed: Option<bool>,
    /// The check that the worker last began, and the position of the file.
    current_step: Option<(Check, usize)>,
    rows_received: u64,
    ending: Option<Ending>,
}

/// The reason why the worker has no more to send.
enum Ending {
    /// It replaced these items by their members.
    Unpacked {
        items: Vec<usize>,
        warnings: Vec<Finding>,
    },
    Finished(Box<Summary>),
    /// The parent broke off, because what the worker was unpacking exceeded a limit.
    LimitExceeded(Box<Finding>),
}

/// How the worker's process ended.
struct WorkerExit {
    status: ExitStatus,
    timed_out: bool,
    /// The beginning of what it wrote to standard error.
    stderr: String,
}

/// What the listener tells the watchdog when it stops listening.
enum Shutdown {
    Kill,
    /// The worker fell silent, so it is dying. Killing it at once would hide the cause.
    AwaitExit,
}

impl Inspector<'_> {
    /// Runs a job on one worker, or on two if its files are large.
    pub(crate) fn run_round(
        &self,
        job: &Job,
        contract: Option<&Contract>,
        members: &mut Members<'_>,
        sink: BatchSink<'_>,
    ) -> Result<RoundOutcome> {
        let bytes_to_process = |item: &Item| {
            let is_scanned = job.has_rules && item.needs_scan();
            let is_read = item.file.holds_rows && contract.is_some();
            item.file.bytes * (u64::from(is_scanned) + u64::from(is_read))
        };
        let task = self
            .monitor
            .task("inspecting", job.items.iter().map(bytes_to_process).sum());

        if job.is_worth_two_workers() {
            self.scan_while_reading(job, contract, members, sink, &task)
        } else {
            self.run_worker(job, contract, members, sink, &task)
        }
    }

    /// Runs one worker to its end, while one thread enforces the timeout and another reads its
    /// standard error.
    pub(crate) fn run_worker(
        &self,
        job: &Job,
        contract: Option<&Contract>,
        members: &mut Members<'_>,
        sink: BatchSink<'_>,
        task: &Task,
    ) -> Result<RoundOutcome> {
        let mut child = spawn_worker()?;
        let no_pipes = || Error::fault("the inspector has no pipes");
        let mut stdin = child.stdin.take().ok_or_else(no_pipes)?;
        let stdout = child.stdout.take().ok_or_else(no_pipes)?;
        let stderr = child.stderr.take().ok_or_else(no_pipes)?;

        let mut state = WorkerState::default();
        let (listened, exit) = std::thread::scope(|scope| {
            let (shutdown_sender, shutdown_receiver) = mpsc::channel::<Shutdown>();
            let watchdog = scope.spawn(move || self.supervise(child, &shutdown_receiver));
            let stderr_reader = scope.spawn(move || read_stderr(stderr));

            // A failure here means that the worker has died, which the listener sees too.
            let _ = self.send_job(&mut stdin, job);
            let listened = listen(stdout, contract, task, &mut state, members, sink);

            let fell_silent = listened.is_ok() && state.ending.is_none();
            let _ = shutdown_sender.send(if fell_silent {
                Shutdown::AwaitExit
            } else {
                Shutdown::Kill
            });

            let (status, timed_out) = watchdog
                .join()
                .unwrap_or_else(|_| (Err(io::Error::other("the watchdog failed")), false));
            let stderr = stderr_reader.join().unwrap_or_default();
            (
                listened,
                status.map(|status| WorkerExit {
                    status,
                    timed_out,
                    stderr,
                }),
            )
        });
        self.monitor.check_cancelled()?;
        listened?;

        let exit = exit.or_fault("cannot wait for the inspector")?;
        outcome_of(job, state, &exit, members)
    }

    fn send_job(&self, stdin: &mut ChildStdin, job: &Job) -> io::Result<()> {
        let rules: &[u8] = match self.rules {
            Some(rules) => &rules.compiled,
            None => &[],
        };
        protocol::write_json(stdin, job)?;
        protocol::write_frame(stdin, protocol::RULES, rules)
    }

    /// Ends the worker when the listener is done, the time is up, or icelock is told to stop.
    /// Returns the worker's exit status, and whether the time was up.
    fn supervise(
        &self,
        mut child: Child,
        shutdown: &mpsc::Receiver<Shutdown>,
    ) -> (io::Result<ExitStatus>, bool) {
        let started = Instant::now();
        let timed_out = loop {
            match shutdown.recv_timeout(Duration::from_millis(20)) {
                Err(RecvTimeoutError::Timeout) => {
                    if started.elapsed() > self.settings.timeout {
                        break true;
                    }
                    if self.monitor.is_stopping() {
                        break false;
                    }
                }
                Ok(Shutdown::AwaitExit) => {
                    wait_briefly_for_exit(&mut child);
                    break false;
                }
                Ok(Shutdown::Kill) | Err(RecvTimeoutError::Disconnected) => break false,
            }
        };

        let _ = child.kill();
        (child.wait(), timed_out)
    }
}

fn wait_briefly_for_exit(child: &mut Child) {
    let started = Instant::now();
    while matches!(child.try_wait(), Ok(None)) && started.elapsed() < Duration::from_secs(1) {
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn read_stderr(stderr: ChildStderr) -> String {
    let mut bytes = Vec::new();
    let _ = stderr.take(4096).read_to_end(&mut bytes);
    String::from_utf8_lossy(&bytes).into_owned()
}

/// Decides how a round ended. A worker whose last message contradicts what it has sent counts as
/// crashed.
fn outcome_of(
    job: &Job,
    state: WorkerState,
    exit: &WorkerExit,
    members: &mut Members<'_>,
) -> Result<RoundOutcome> {
    let status = exit.status;
    let stopped = || {
        Error::fault(format!(
            "the inspector was stopped before it could judge ({status})"
        ))
    };
    let sandboxed = state.sandboxed.ok_or_else(stopped)?;

    let may_have_unpacked = state.rows_received == 0 && job.items.iter().any(|item| !item.is_seen);
    let inspection = match state.ending {
        Some(Ending::Unpacked { items, warnings }) if may_have_unpacked => {
            members.merge_received(&items);
            return Ok(ControlFlow::Continue(warnings));
        }
        Some(Ending::LimitExceeded(finding)) => {
            Inspection::failed("what the delivery unpacks to", *finding, sandboxed)
        }
        Some(Ending::Finished(summary))
            if summary.rows.is_none_or(|rows| rows == state.rows_received) =>
        {
            let Summary {
                report,
                rows,
                landmarks,
                draft,
                rejections,
                shapes,
                wrapped_keys,
                signatures,
                facts,
                compiled_rules,
            } = *summary;
            Inspection {
                report,
                rows,
                landmarks,
                sandboxed,
                draft,
                clamav: None,
                rejections,
                shapes,
                wrapped_keys,
                signatures,
                facts,
                compiled_rules,
            }
        }
        Some(Ending::Unpacked { .. } | Ending::Finished(_)) | None => {
            // Being told to stop, as at a shutdown, says nothing about the delivery.
            if matches!(
                status.signal(),
                Some(libc::SIGTERM | libc::SIGINT | libc::SIGHUP)
            ) {
                return Err(stopped());
            }
            let (check, position) = state.current_step.unwrap_or((Check::Scan, 0));
            let file = job.items.get(position).map(|item| item.file.name.clone());
            let finding = Finding {
                file,
                ..explain_crash(job, check, exit)
            };
            Inspection::failed("the inspector did not finish", finding, sandboxed)
        }
    };
    Ok(ControlFlow::Break(inspection))
}

/// Returns the finding for a worker that died during `check`. Its standard error may quote data, so
/// that is only searched, and never repeated.
fn explain_crash(job: &Job, check: Check, exit: &WorkerExit) -> Finding {
    let WorkerExit {
        status,
        timed_out,
        stderr,
    } = exit;
    if *timed_out {
        let limit = humantime::format_duration(job.timeout);
        Finding::error(
            check,
            format!("the inspector did not finish within {limit}, so nothing counts as checked"),
        )
        .hint("send smaller deliveries, or raise `timeout` under [inspection]")
    } else if stderr.contains("memory") {
        let limit = bytesize::ByteSize(job.memory);
        Finding::error(
            Check::Limit,
            format!("the inspector stopped at its memory limit of {limit} for these files"),
        )
        .hint("check that the file is sound, or raise `memory` under [inspection]")
    } else if stderr.contains("overflowed its stack") {
        Finding::error(Check::Limit, "the file is nested too deeply to be read")
            .hint("write it with less nesting")
    } else {
        Finding::error(
            check,
            format!("the inspector crashed ({status}), so nothing counts as checked"),
        )
        .hint("write the file anew and send it again; `icelock check` shows whether it can be read")
    }
}

fn spawn_worker() -> Result<Child> {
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

/// Handles the worker's frames until it has finished, fallen silent, or sent something that makes
/// no sense.
fn listen(
    mut stdout: ChildStdout,
    contract: Option<&Contract>,
    task: &Task,
    state: &mut WorkerState,
    members: &mut Members<'_>,
    sink: BatchSink<'_>,
) -> Result<()> {
    // A larger pipe means fewer switches between the two processes. The default works too.
    let _ = rustix::pipe::fcntl_setpipe_size(&stdout, 1 << 20);
    let schema = contract.map(Contract::arrow_schema);

    while state.ending.is_none()
        && let Ok((tag, payload)) = protocol::read_frame(&mut stdout)
    {
        if tag == protocol::BYTES {
            state.ending = members
                .write(&payload)?
                .map(|finding| Ending::LimitExceeded(finding.into()));
            continue;
        }

        if tag == protocol::ROWS {
            let Some(batch) = decode_batch(payload, schema.as_ref()) else {
                break;
            };
            state.rows_received += batch.num_rows() as u64;
            sink(batch)?;
            continue;
        }

        let Ok(message) = serde_json::from_slice::<Message>(&payload) else {
            break;
        };
        match message {
            // Only the first report on the sandbox counts, because the worker has read no delivered
            // byte by then.
            Message::Confined { .. } | Message::CannotConfine { .. }
                if state.sandboxed.is_some() =>
            {
                break;
            }
            Message::Confined { fully } => state.sandboxed = Some(fully),
            Message::CannotConfine { cause } => {
                return Err(Error::invalid(format!(
                    "files cannot be inspected in a sandbox here: {cause}"
                ))
                .hint(
                    "enable it, or accept the risk with `allow_unsandboxed = true` under \
                     [inspection] in icelock.toml (for `check` and `pack`: --allow-unsandboxed)",
                ));
            }
            Message::Beginning { check, file } => state.current_step = Some((check, file)),
            Message::Progress { bytes } => task.advance(bytes)?,
            Message::Fault { message } => return Err(Error::fault(message).at("the inspector")),
            Message::Member {
                of,
                name,
                holds_rows,
                made,
            } => {
                state.ending = members
                    .begin(of, name, holds_rows, made)?
                    .map(|finding| Ending::LimitExceeded(finding.into()));
            }
            Message::Unpacked { items, warnings } => {
                state.ending = Some(Ending::Unpacked { items, warnings })
            }
            Message::Finished(summary) => state.ending = Some(Ending::Finished(summary)),
        }
    }
    Ok(())
}

/// Returns `None` if no rows are expected or the frame is damaged, even if the damage makes Arrow
/// panic.
fn decode_batch(payload: Vec<u8>, schema: Option<&SchemaRef>) -> Option<RecordBatch> {
    let schema = schema?;
    std::panic::catch_unwind(|| batch_codec::unpack(payload, schema))
        .ok()
        .flatten()
}
