//! The child process that touches delivered bytes. It holds no key, no database and no network.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use icelock_contracts::Contract;
use icelock_site::Source;
use icelock_trust::{Check, Context, Finding, Result, text};

use crate::block::{Block, Reader};
use crate::format::Format;
use crate::protocol::{self, Job, Message, Summary};
use crate::scan::Scan;
use crate::tally::{Kind, Tally};
use crate::{InputFile, csv, parquet, sandbox};

/// The program's only argument when it is to be a worker.
pub const ARGUMENT: &str = "--inspection-worker";

/// Must be called before the process has a second thread or has opened anything, since both would escape confinement.
pub fn main() -> ExitCode {
    // A thread that panics must not leave the others waiting for it.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::abort();
    }));
    // Standard output proper is buffered by line, which is of no use for binary frames.
    let Ok(mut output) = io::stdout().as_fd().try_clone_to_owned().map(File::from) else { return ExitCode::FAILURE };
    let last = run(&mut output).unwrap_or_else(|error| Message::Fault { message: error.message });
    protocol::write_json(&mut output, &last).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn run(output: &mut File) -> Result<Message> {
    let input = &mut io::stdin().lock();
    let job: Job = serde_json::from_slice(&protocol::read_frame(input)?.1).or_fault("cannot read the job")?;
    let compiled_rules = protocol::read_frame(input)?.1;
    sandbox::limit(job.memory)?;
    match sandbox::confine(job.files.iter().map(|file| file.path.as_path())) {
        Err(cause) if !job.allow_unsandboxed => return Ok(Message::CannotConfine { cause }),
        confined => protocol::write_json(output, &Message::Confined { fully: confined.is_ok() })?,
    }
    let scan = job.has_rules.then(|| Scan::load(&compiled_rules, job.timeout)).transpose()?;
    let contract = job.contract.as_ref().map(|(name, text)| Contract::parse(&Source::new(name, text.as_bytes())));
    let mut worker = Worker { job: &job, output, summary: Summary::default() };
    worker.inspect(scan.as_ref(), contract.transpose()?.as_ref())?;
    Ok(Message::Finished(worker.summary))
}

struct Worker<'a> {
    job: &'a Job,
    output: &'a mut File,
    summary: Summary,
}

impl Worker<'_> {
    fn inspect(&mut self, scan: Option<&Scan>, contract: Option<&Contract>) -> Result<()> {
        let mut matches = scan.map(|scan| self.scan_files(scan)).transpose()?.unwrap_or_default();
        // What a rule has flagged is not given to a parser as well.
        if let Some(contract) = contract.filter(|_| matches.is_empty()) {
            let (mut tally, formats) = self.read_files(contract, scan)?;
            matches = tally.take(Check::Scan);
            self.summary.rows = (!tally.is_incomplete()).then_some(tally.rows);
            tally.report(contract, &formats, &mut self.summary.report);
        }
        if let Some(scan) = scan {
            let (files, rules) = (text::counted(self.job.files.len(), "file"), text::counted(scan.count(), "rule"));
            self.summary.report.ran(Check::Scan, format!("{files} against {rules}"), matches);
        }
        Ok(())
    }

    fn scan_files(&mut self, scan: &Scan) -> Result<Vec<Finding>> {
        let mut matches = Vec::new();
        for (position, file) in self.job.files.iter().enumerate() {
            self.say(&Message::Beginning { check: Check::Scan, file: position })?;
            matches.extend(scan.file(file)?);
            self.say(&Message::Progress { bytes: file.bytes })?;
        }
        Ok(matches)
    }

    /// Also returns, for each file, how it was read.
    fn read_files(&mut self, contract: &Contract, scan: Option<&Scan>) -> Result<(Tally, Vec<String>)> {
        let (mut tally, mut formats) = (Tally::default(), Vec::new());
        let job = self.job;
        for (position, file) in job.files.iter().enumerate().filter(|(_, file)| file.holds_rows) {
            self.say(&Message::Beginning { check: Check::Format, file: position })?;
            let reader = Reader { file, contract, schema: contract.arrow_schema(), scan, threads: job.threads };
            let collect = |block| self.collect(position, block, &mut tally);
            let read = match Format::of(file)? {
                Ok(Format::Csv) => csv::read(&reader, collect)?,
                Ok(Format::Parquet) => parquet::read(&reader, collect)?,
                Err(refusal) => Err(vec![refusal]),
            };
            match read {
                Ok(format) => formats.push(format!("{}: {format}", file.name)),
                Err(refusals) => refuse_file(file, refusals, &mut tally),
            }
        }
        Ok((tally, formats))
    }

    fn collect(&mut self, file: usize, block: Block, tally: &mut Tally) -> Result<()> {
        tally.merge(block.tally);
        // Once a row is lost, the others are only checked: no table could be made from them.
        if let Some(rows) = block.encoded.filter(|_| !tally.is_incomplete()) {
            block.lines.iter().for_each(|&line| self.summary.landmarks.push(file, line));
            protocol::write_frame(self.output, protocol::ROWS, &rows)?;
        }
        self.say(&Message::Progress { bytes: block.source_bytes })
    }

    fn say(&mut self, message: &Message) -> Result<()> {
        Ok(protocol::write_json(self.output, message)?)
    }
}

fn refuse_file(file: &InputFile, refusals: Vec<Finding>, tally: &mut Tally) {
    for refusal in refusals {
        let kind = if refusal.check == Check::Contract { Kind::Columns } else { Kind::Unreadable(refusal.check) };
        tally.note(kind, || refusal.in_file(&file.name));
    }
}
