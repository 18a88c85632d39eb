//! The child process that touches delivered bytes. It holds no key, no database and no network.

mod inspection;

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use icelock_base::{Context, Result};
use icelock_contracts::{Contract, Leniency};
use icelock_site::Source;

use crate::examine::{Brief, Examining, walk};
use crate::protocol::{self, Item, Job, Made, Message, Purpose};
use crate::{InputFile, Inspector, decrypt, sandbox};

/// The program's only argument when it is to be a worker.
pub const ARGUMENT: &str = "--inspection-worker";

/// Runs this process as a worker. It must be called before the process has a second thread or has
/// opened anything, since both would escape confinement.
pub fn main() -> ExitCode {
    // A thread that panics must not leave the others waiting for it.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::abort();
    }));

    // Standard output proper is buffered by line, which is of no use for binary frames.
    let Ok(mut output) = io::stdout().as_fd().try_clone_to_owned().map(File::from) else {
        return ExitCode::FAILURE;
    };

    let last_message = run(&mut output).unwrap_or_else(|error| Message::Fault {
        message: error.message,
    });
    match protocol::write_json(&mut output, &last_message) {
        Ok(()) => ExitCode::SUCCESS,
        Err(_) => ExitCode::FAILURE,
    }
}

/// Reads the job, enters the sandbox, and does the job. Returns the last message to send.
fn run(output: &mut File) -> Result<Message> {
    let input = &mut io::stdin().lock();
    let job: Job =
        serde_json::from_slice(&protocol::read_frame(input)?.1).or_fault("cannot read the job")?;
    let (_, compiled_rules) = protocol::read_frame(input)?;

    icelock_base::child::limit_resources(job.memory)?;
    let fully = match sandbox::confine(job.readable_paths()) {
        Ok(()) => true,
        Err(_) if job.allow_unsandboxed => false,
        Err(cause) => return Ok(Message::CannotConfine { cause }),
    };
    protocol::write_json(output, &Message::Confined { fully })?;

    run_job(&job, &compiled_rules, output)
}

/// Does what a worker does with a file, but unconfined and in the caller's own process, so that a
/// fuzzer can watch it. Members and rows go to `output`.
pub fn work_unconfined(
    inspector: &Inspector<'_>,
    file: InputFile,
    contract: Option<&Source>,
    output: &mut File,
) -> Result<()> {
    let purpose = match contract {
        Some(source) => Purpose::Read {
            name: source.name.clone(),
            text: source.text()?.to_owned(),
            object: Contract::parse(source, None)?.object,
            is_stored: false,
            has_rules: true,
            leniency: Leniency::default(),
        },
        None => Purpose::Draft,
    };
    run_unconfined(inspector, file, purpose, output)
}

/// Does the same as [`work_unconfined`], for a file that is examined.
pub fn examine_unconfined(
    inspector: &Inspector<'_>,
    file: InputFile,
    brief: &Brief,
    output: &mut File,
) -> Result<()> {
    let examining = Examining::new(inspector, std::slice::from_ref(&file), brief);
    run_unconfined(inspector, file, Purpose::Examine(examining.into()), output)
}

fn run_unconfined(
    inspector: &Inspector<'_>,
    file: InputFile,
    purpose: Purpose,
    output: &mut File,
) -> Result<()> {
    let items = vec![Item {
        file,
        made: Made::Delivered,
        within: Vec::new(),
        is_seen: false,
        is_replaced: false,
    }];
    let job = Job {
        threads: 1,
        ..inspector.job(items, purpose, Vec::new())
    };

    run_job(&job, &[], output)?;
    Ok(())
}

fn run_job(job: &Job, compiled_rules: &[u8], output: &mut File) -> Result<Message> {
    match &job.purpose {
        Purpose::ReadWrappedKeys => decrypt::run_job(job, None, output),
        Purpose::Decrypt(key) => decrypt::run_job(job, Some(key), output),
        Purpose::Examine(examining) => walk::run_job(job, examining, compiled_rules, output),
        Purpose::Compile(files) => Ok(crate::rules::run_job(files)),
        _ => inspection::run_job(job, compiled_rules, output),
    }
}
