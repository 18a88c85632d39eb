//! The child process that touches delivered bytes. It holds no key, no database and no network.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use icelock_contracts::Contract;
use icelock_site::{FileFormat, Source};
use icelock_trust::{Check, Context, Error, Finding, Result, text};

use crate::block::{Block, FileRead, Read, Reader};
use crate::columnar::{arrow_ipc, avro, parquet};
use crate::format::{not_allowed, sniff, unknown_binary};
use crate::names::{is_job_marker, is_litter};
use crate::protocol::{self, Item, Job, Made, Message, Purpose, Summary};
use crate::scan::Scan;
use crate::screen::{Labels, Screen};
use crate::tally::{Kind, Tally};
use crate::unpack::{Failure, Unpacker};
use crate::{Draft, InputFile, Inspector, csv, job_output, json, overexpanded, partitions, sandbox, xml};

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
    match sandbox::confine(job.items.iter().map(|item| item.file.path.as_path())) {
        Err(cause) if !job.allow_unsandboxed => return Ok(Message::CannotConfine { cause }),
        confined => protocol::write_json(output, &Message::Confined { fully: confined.is_ok() })?,
    }
    work(&job, &compiled_rules, output)
}

/// What a worker does with a job, here in the caller's own process and unconfined, so that a fuzzer can watch it.
/// Members and rows go to `output`.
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
        },
        None => Purpose::Draft,
    };
    let items = vec![Item { file, made: Made::Delivered, within: Vec::new(), is_seen: false }];
    work(&Job { threads: 1, ..inspector.job(items, purpose, Vec::new()) }, &[], output).map(drop)
}

fn work(job: &Job, compiled_rules: &[u8], output: &mut File) -> Result<Message> {
    let screen = Screen {
        scan: job.has_rules.then(|| Scan::load(compiled_rules, job.timeout)).transpose()?,
        labels: job.labelling.as_ref().map(Labels::new).transpose()?,
    };
    let contract = match &job.purpose {
        Purpose::Read { name, text, object, is_stored, has_rules } => {
            let contract = Contract::parse(&Source::new(name, text.as_bytes()), Some(object))?;
            let contract = if *is_stored { contract.for_stored_rows() } else { contract };
            if *has_rules { contract } else { Contract { quality: Vec::new(), ..contract } }
        }
        _ => Contract::blank(),
    };
    let delivered_bytes =
        job.items.iter().filter(|item| item.made == Made::Delivered).map(|item| item.file.bytes).sum();
    Worker {
        job,
        screen: &screen,
        output,
        findings: job.warnings.clone(),
        glances: Vec::new(),
        summary: Summary::default(),
        decoded_bytes: 0,
        most_decoded: job.limits.most_unpacked(delivered_bytes),
    }
    .inspect(&contract)
}

struct Worker<'a> {
    job: &'a Job,
    screen: &'a Screen<'a>,
    output: &'a mut File,
    /// From scanning and unpacking, and warnings on how files were read.
    findings: Vec<Finding>,
    /// The markings in each item, if there are labels to hold the content against.
    glances: Vec<Vec<Finding>>,
    summary: Summary,
    decoded_bytes: u64,
    most_decoded: u64,
}

impl Worker<'_> {
    /// What a rule has flagged is not given to a parser as well, so each step runs only if all before it passed.
    fn inspect(mut self, contract: &Contract) -> Result<Message> {
        let (job, screen) = (self.job, self.screen);
        // A file is scanned in one piece, which leaves a core free.
        self.glances = std::thread::scope(|scope| {
            let glancing = scope.spawn(|| glance_at_all(job, screen));
            self.scan_files()?;
            glancing.join().map_err(|_| Error::fault("the search for markings failed"))?
        })?;
        if self.job.purpose != Purpose::Scan && self.may_go_on() {
            let unpacked = self.unpack_files(contract)?;
            match &self.job.purpose {
                _ if !self.may_go_on() => {}
                _ if !unpacked.is_empty() => return Ok(Message::Unpacked { items: unpacked, warnings: self.findings }),
                Purpose::Read { .. } => self.read_files(contract)?,
                Purpose::Draft => self.summary.draft = Some(Draft::of(self.job, &mut self.findings)?),
                Purpose::Scan | Purpose::OpenBag { .. } => {}
            }
        }
        let (matches, others): (Vec<_>, Vec<_>) =
            self.findings.into_iter().partition(|finding| finding.check == Check::Scan);
        // A scan is no pass while an archive is still unopened.
        if let Some(scan) =
            self.screen.scan.as_ref().filter(|_| !matches.is_empty() || !others.iter().any(Finding::is_error))
        {
            let (files, rules) = (text::counted(self.job.items.len(), "file"), text::counted(scan.count(), "rule"));
            self.summary.report.ran(Check::Scan, format!("{files} against {rules}"), matches);
        } else {
            self.summary.report.findings.extend(matches);
        }
        if !others.is_empty() {
            self.summary.report.ran(Check::Format, "how the files are packed and written", others);
        }
        self.summary.landmarks.files = self.job.items.iter().map(|item| item.file.name.clone()).collect();
        Ok(Message::Finished(self.summary))
    }

    fn may_go_on(&self) -> bool {
        !self.findings.iter().any(Finding::is_error)
    }

    fn scan_files(&mut self) -> Result<()> {
        let Some(scan) = self.screen.scan.as_ref().filter(|_| self.job.scans_files) else { return Ok(()) };
        for (position, item) in self.job.items.iter().enumerate().filter(|(_, item)| !item.is_seen) {
            self.say(&Message::Beginning { check: Check::Scan, file: position })?;
            self.findings.extend(scan.file(&item.file)?);
            self.say(&Message::Progress { bytes: item.file.bytes })?;
        }
        Ok(())
    }

    /// Returns the positions of the files that were replaced by what they hold.
    fn unpack_files(&mut self, contract: &Contract) -> Result<Vec<usize>> {
        let mut unpacked = Vec::new();
        let with_rows = Vec::from_iter(self.job.items.iter().map(|item| &item.file).filter(|file| file.holds_rows));
        if !matches!(self.job.purpose, Purpose::OpenBag { .. })
            && let Some(refusal) = job_output::refusal(&with_rows)?
        {
            self.findings.push(refusal);
            return Ok(unpacked);
        }
        for (position, item) in self.job.items.iter().enumerate().filter(|(_, item)| !item.is_seen) {
            self.say(&Message::Beginning { check: Check::Format, file: position })?;
            let is_stated_text = contract.reading.encoding.is_some_and(|encoding| !encoding.is_ascii_compatible());
            let format = match sniff(&item.file)? {
                Ok(format) => format,
                // UTF-16 without its mark can look like anything binary.
                Err(refusal) if is_stated_text && refusal == unknown_binary().in_file(&item.file.name) => {
                    FileFormat::Csv
                }
                Err(_) => continue,
            };
            let mut unpacker =
                Unpacker { job: self.job, position, contract, output: self.output, warnings: &mut self.findings };
            // Whether text is CSV or JSON, and whether a zip is a workbook, shows only later.
            let is_settled = matches!(format, FileFormat::Gzip | FileFormat::Zstd | FileFormat::Tar);
            let outcome = match self.job.purpose {
                Purpose::OpenBag { .. } => unpacker.open_bag(format).map(|()| false),
                _ if is_settled => unpacker.require_allowed(format).and_then(|()| unpacker.unpack(format)),
                _ => unpacker.unpack(format),
            };
            match outcome {
                Ok(is_replaced) => unpacked.extend(is_replaced.then_some(position)),
                Err(Failure::Refused(finding)) => self.findings.push(finding.in_file(&item.file.name)),
                Err(Failure::Ours(error)) => return Err(error),
            }
        }
        Ok(unpacked)
    }

    fn read_files(&mut self, contract: &Contract) -> Result<()> {
        let (job, mut tally, mut descriptions) = (self.job, Tally::default(), Vec::new());
        let is_stray = |file: &&InputFile| file.holds_rows && is_litter(&file.name) && !is_job_marker(&file.name);
        let litter = Vec::from_iter(job.items.iter().map(|item| &item.file).filter(is_stray));
        if let Some(first) = litter.first() {
            let problem =
                format!("{} of litter, such as this one, did not count as data", text::counted(litter.len(), "file"));
            self.findings.push(Finding::warning(Check::Format, problem).in_file(&first.name));
        }
        for (position, item) in job.items.iter().enumerate().filter(|(_, item)| item.file.is_data()) {
            self.say(&Message::Beginning { check: Check::Format, file: position })?;
            let read = self.read_file(position, item, contract, &mut tally);
            if self.decoded_bytes > self.most_decoded {
                tally.note(Kind::Unreadable(Check::Limit), || overexpanded(&job.limits).in_file(&item.file.name));
                break;
            }
            if tally.is_over_budget() {
                break;
            }
            match read? {
                Ok(Read { how, warnings }) => {
                    descriptions.push(describe(item, &how));
                    self.findings.extend(warnings.into_iter().map(|warning| warning.in_file(&item.file.name)));
                }
                Err(refusals) => {
                    for refusal in refusals {
                        let kind = if refusal.check == Check::Contract {
                            Kind::Columns
                        } else {
                            Kind::Unreadable(refusal.check)
                        };
                        tally.note(kind, || refusal.in_file(&item.file.name));
                    }
                }
            }
        }
        self.findings.extend(tally.take(Check::Scan));
        let is_covered = self.check_labels(tally.take(Check::Label))?;
        self.summary.rows = (is_covered && !tally.is_incomplete()).then_some(tally.rows);
        tally.report(contract, &descriptions, &mut self.summary.report);
        // Those who may see this feed may not be cleared for what was marked higher.
        for quote in
            self.summary.report.findings.iter_mut().filter_map(|finding| finding.quote.as_mut()).filter(|_| !is_covered)
        {
            quote.text = "[masked]".to_owned();
        }
        Ok(())
    }

    /// Adds the markings in text files to what was found in cells. Returns whether the delivery's label covers it all.
    fn check_labels(&mut self, mut findings: Vec<Finding>) -> Result<bool> {
        let Some(labels) = &self.screen.labels else { return Ok(true) };
        let mut in_text = Tally::default();
        let mut known = HashSet::<(Option<String>, String)>::from_iter(
            findings.iter().map(|finding| (finding.file.clone(), finding.problem.clone())),
        );
        for (item, glance) in self.job.items.iter().zip(&mut self.glances) {
            let mut markings = Vec::from_iter(
                labels
                    .markings()
                    .find(item.file.name.as_bytes())
                    .into_iter()
                    .map(|(_, marking)| item.file.attribute(marking)),
            );
            markings.append(glance);
            for marking in
                markings.into_iter().filter(|marking| known.insert((marking.file.clone(), marking.problem.clone())))
            {
                in_text.note(Kind::Matched(Check::Label, marking.severity), || marking);
            }
        }
        findings.extend(in_text.take(Check::Label));
        Ok(self.summary.report.ran(Check::Label, labels.describe(), findings))
    }

    fn read_file(&mut self, position: usize, item: &Item, contract: &Contract, tally: &mut Tally) -> Result<FileRead> {
        let Job { threads, limits, formats, .. } = self.job;
        let reading = &contract.reading;
        // An export without a header is empty if its table was.
        if item.file.bytes == 0 && !reading.header.unwrap_or(reading.preset.is_none()) {
            return Ok(Ok(Read::plainly("empty")));
        }
        let partitions = match partitions::values_of(&item.file.name, contract)? {
            Ok(partitions) => partitions,
            Err(refusal) => return Ok(Err(vec![refusal])),
        };
        let reader = Reader {
            partitions: &partitions,
            file: &item.file,
            made: &item.made,
            contract,
            schema: contract.arrow_schema(),
            screen: self.screen,
            limits,
            threads: *threads,
        };
        let collect = |block| self.collect(position, block, tally);
        let format = match sniff(&item.file)? {
            _ if reader.is_sheet() => Ok(FileFormat::Xlsx),
            // A file without a header may begin with a value that is JSON or XML.
            Ok(FileFormat::Json | FileFormat::Xml) if reading.is_about_text() => Ok(FileFormat::Csv),
            sniffed => sniffed,
        };
        match format {
            Err(refusal) => Ok(Err(vec![refusal])),
            Ok(format) if !formats.contains(&format) => Ok(Err(vec![not_allowed(format, formats)])),
            Ok(FileFormat::Json) => json::read(&reader, collect),
            Ok(FileFormat::Parquet) => parquet::read(&reader, collect),
            Ok(FileFormat::Arrow) => arrow_ipc::read(&reader, collect),
            Ok(FileFormat::Avro) => avro::read(&reader, collect),
            Ok(FileFormat::Xml) => xml::read(&reader, collect),
            Ok(_) => csv::read(&reader, collect),
        }
    }

    /// Past a limit on what the whole delivery may cost, it stops the reader with an error that is not reported.
    fn collect(&mut self, file: usize, block: Block, tally: &mut Tally) -> Result<()> {
        tally.merge(block.tally);
        self.decoded_bytes = self.decoded_bytes.saturating_add(block.decoded_bytes);
        if self.decoded_bytes > self.most_decoded || tally.is_over_budget() {
            return Err(Error::fault("the delivery is beyond a limit"));
        }
        // Once a row is lost, the others are only checked: no table could be made from them.
        if let Some(rows) = block.encoded.filter(|_| !tally.is_incomplete()) {
            self.summary.landmarks.extend(file, &block.lines);
            rows.send(self.output)?;
        }
        self.say(&Message::Progress { bytes: block.source_bytes })
    }

    fn say(&mut self, message: &Message) -> Result<()> {
        Ok(protocol::write_json(self.output, message)?)
    }
}

fn glance_at_all(job: &Job, screen: &Screen<'_>) -> Result<Vec<Vec<Finding>>> {
    let (Some(labels), Purpose::Read { .. }) = (&screen.labels, &job.purpose) else { return Ok(Vec::new()) };
    let glance = |item: &Item| match (&item.made, sniff(&item.file)?) {
        (Made::Sheet { .. }, _) => labels.glance(&item.file, b'\r'),
        (_, Ok(FileFormat::Csv | FileFormat::Json | FileFormat::Xml)) => labels.glance(&item.file, b'\n'),
        _ => Ok(Vec::new()),
    };
    job.items.iter().map(glance).collect()
}

/// `a.csv.gz: gzip, UTF-16LE, CSV, split at ';'`.
fn describe(item: &Item, how: &str) -> String {
    let wrappings = item.within.iter().chain([&item.made]).filter_map(|made| match made {
        Made::Unpacked(format) => Some(format.as_str()),
        Made::Decoded { encoding, .. } => Some(encoding.as_str()),
        Made::Delivered | Made::Sheet { .. } => None,
    });
    format!("{}: {}", item.file.name, text::list(wrappings.chain([how])))
}
