//! The steps by which a worker inspects files: it scans them, unpacks them, and reads their rows.

use std::collections::HashSet;
use std::fs::File;

use icelock_base::{Check, Error, Finding, Result, text};
use icelock_contracts::Contract;
use icelock_site::{FileFormat, Source};

use crate::block::{Block, FileRead, ReadSummary, Reader};
use crate::columnar::{arrow_ipc, avro, parquet};
use crate::format::{not_allowed, sniff, unknown_binary};
use crate::names::{is_job_marker, is_litter};
use crate::protocol::{self, Item, Job, Made, Message, Purpose, Summary};
use crate::scan::Scan;
use crate::screen::{Labels, Screen};
use crate::shapes::{self, AbsentColumns};
use crate::tally::{Kind, Tally};
use crate::unpack::{Failure, Unpacker};
use crate::{Draft, InputFile, csv, job_output, json, overexpanded, partitions, xml};

pub(super) fn run_job(job: &Job, compiled_rules: &[u8], output: &mut File) -> Result<Message> {
    let scan = if job.has_rules {
        Some(Scan::load(compiled_rules, job.timeout)?)
    } else {
        None
    };
    let labels = match &job.labelling {
        Some(labelling) => Some(Labels::new(labelling)?),
        None => None,
    };
    let screen = Screen { scan, labels };
    let contract = contract_for(&job.purpose)?;

    let delivered_bytes = job
        .items
        .iter()
        .filter(|item| item.made == Made::Delivered)
        .map(|item| item.file.bytes)
        .sum();
    let worker = Worker {
        job,
        screen: &screen,
        output,
        findings: job.warnings.clone(),
        markings_by_item: Vec::new(),
        summary: Summary::default(),
        absent: AbsentColumns::default(),
        decoded_bytes: 0,
        max_decoded_bytes: job.limits.max_unpacked_bytes(delivered_bytes),
    };
    worker.inspect(&contract)
}

/// Returns the contract that the files are read against, or a blank one if no rows are to be read.
fn contract_for(purpose: &Purpose) -> Result<Contract> {
    let Purpose::Read {
        name,
        text,
        object,
        is_stored,
        has_rules,
        leniency,
    } = purpose
    else {
        return Ok(Contract::blank());
    };

    let mut contract = Contract::parse(&Source::new(name, text.as_bytes()), Some(object))?;
    if *is_stored {
        contract = contract.for_stored_rows();
    }
    if !*has_rules {
        contract.quality = Vec::new();
    }
    Ok(contract.with_leniency(leniency.clone()))
}

/// The state of one job in progress.
struct Worker<'a> {
    job: &'a Job,
    screen: &'a Screen<'a>,
    output: &'a mut File,
    /// The findings from scanning and unpacking, and the warnings on how files were read.
    findings: Vec<Finding>,
    /// The markings in the text of each item, if there are labels to check the content against.
    markings_by_item: Vec<Vec<Finding>>,
    summary: Summary,
    /// The columns that the file which is being read has lacked so far.
    absent: AbsentColumns,
    /// The number of bytes to which columnar rows, and archives in cells, have expanded so far.
    decoded_bytes: u64,
    max_decoded_bytes: u64,
}

impl Worker<'_> {
    /// Scans, unpacks and reads the files. What a rule has flagged must not be given to a parser as
    /// well, so each step runs only if all before it passed.
    fn inspect(mut self, contract: &Contract) -> Result<Message> {
        let job = self.job;
        let screen = self.screen;

        // A file is scanned in one piece, which leaves a core free to search for markings.
        self.markings_by_item = std::thread::scope(|scope| {
            let marking_search = scope.spawn(|| find_markings_in_items(job, screen));
            self.scan_files()?;
            marking_search
                .join()
                .map_err(|_| Error::fault("the search for markings failed"))?
        })?;
        if job.purpose == Purpose::Scan || self.has_errors() {
            return Ok(self.finish());
        }

        let unpacked = self.unpack_files(contract)?;
        if self.has_errors() {
            return Ok(self.finish());
        }
        if !unpacked.is_empty() {
            return Ok(Message::Unpacked {
                items: unpacked,
                warnings: self.findings,
            });
        }

        match &job.purpose {
            Purpose::Read { .. } => self.read_files(contract)?,
            Purpose::Draft => self.summary.draft = Some(Draft::infer(job, &mut self.findings)?),
            Purpose::Scan
            | Purpose::OpenBag { .. }
            | Purpose::OpenArchives
            | Purpose::Examine(_)
            | Purpose::Compile(_)
            | Purpose::ReadWrappedKeys
            | Purpose::Decrypt(_) => {}
        }
        Ok(self.finish())
    }

    /// Moves the findings into the report, and returns the message that ends the inspection.
    fn finish(mut self) -> Message {
        let (matches, others): (Vec<_>, Vec<_>) = self
            .findings
            .into_iter()
            .partition(|finding| finding.check == Check::Scan);

        // A scan cannot count as passed while an archive may still be unopened.
        let is_scan_conclusive = !matches.is_empty() || !others.iter().any(Finding::is_error);
        if is_scan_conclusive && let Some(scan) = &self.screen.scan {
            let files = text::counted(self.job.items.len(), "file");
            let rules = text::counted(scan.rule_count(), "rule");
            self.summary.report.record_check(
                Check::Scan,
                format!("{files} against {rules}"),
                matches,
            );
        } else {
            self.summary.report.findings.extend(matches);
        }
        if !others.is_empty() {
            self.summary.report.record_check(
                Check::Format,
                "how the files are packed and written",
                others,
            );
        }

        self.summary.landmarks.files = self
            .job
            .items
            .iter()
            .map(|item| item.file.name.clone())
            .collect();
        Message::Finished(self.summary.into())
    }

    fn has_errors(&self) -> bool {
        self.findings.iter().any(Finding::is_error)
    }

    fn scan_files(&mut self) -> Result<()> {
        if !self.job.scans_files {
            return Ok(());
        }
        let Some(scan) = &self.screen.scan else {
            return Ok(());
        };

        for (position, item) in self
            .job
            .unseen_items()
            .filter(|(_, item)| item.needs_scan())
        {
            self.send(&Message::Beginning {
                check: Check::Scan,
                file: position,
            })?;
            self.findings.extend(scan.scan_file(&item.file)?);
            self.send(&Message::Progress {
                bytes: item.file.bytes,
            })?;
        }
        Ok(())
    }

    /// Sends what the new files hold to the parent. Returns the positions of the files that are
    /// replaced by it.
    fn unpack_files(&mut self, contract: &Contract) -> Result<Vec<usize>> {
        let with_rows: Vec<_> = self
            .job
            .items
            .iter()
            .map(|item| &item.file)
            .filter(|file| file.holds_rows)
            .collect();
        if !matches!(self.job.purpose, Purpose::OpenBag { .. })
            && let Some(refusal) = job_output::find_refusal(&with_rows)?
        {
            self.findings.push(refusal);
            return Ok(Vec::new());
        }

        let mut unpacked = Vec::new();
        for (position, item) in self.job.unseen_items() {
            self.send(&Message::Beginning {
                check: Check::Format,
                file: position,
            })?;
            let Some(format) = format_to_unpack(&item.file, contract)? else {
                continue;
            };

            match self.unpack_file(position, format, contract) {
                Ok(true) => unpacked.push(position),
                Ok(false) => {}
                Err(Failure::Refused(finding)) => {
                    self.findings.push(finding.in_file(&item.file.name))
                }
                Err(Failure::Fault(error)) => return Err(error),
            }
        }
        Ok(unpacked)
    }

    /// Returns whether the file is replaced by what it holds.
    fn unpack_file(
        &mut self,
        position: usize,
        format: FileFormat,
        contract: &Contract,
    ) -> Result<bool, Failure> {
        let job = self.job;
        let mut unpacker = Unpacker {
            job,
            position,
            contract,
            output: self.output,
            warnings: &mut self.findings,
        };
        if matches!(job.purpose, Purpose::OpenBag { .. }) {
            unpacker.open_bag(format)?;
            return Ok(false);
        }

        // Whether text is CSV or JSON, and whether a zip is a workbook, shows only later.
        let is_format_certain = matches!(
            format,
            FileFormat::Gzip | FileFormat::Zstd | FileFormat::Tar
        );
        if is_format_certain {
            unpacker.require_allowed(format)?;
        }
        unpacker.unpack(format)
    }

    /// Reads all data files against the contract, sends their rows, and writes the report on them.
    fn read_files(&mut self, contract: &Contract) -> Result<()> {
        let job = self.job;
        self.warn_of_litter();

        let mut tally = Tally::default();
        let mut descriptions = Vec::new();
        for (position, item) in job
            .items
            .iter()
            .enumerate()
            .filter(|(_, item)| item.file.is_data())
        {
            self.send(&Message::Beginning {
                check: Check::Format,
                file: position,
            })?;

            // The limits are looked at before the result, because `accept_block` stops a reader
            // with an error.
            let read = self.read_file(position, item, contract, &mut tally);
            if self.decoded_bytes > self.max_decoded_bytes {
                tally.note(Kind::Unreadable(Check::Limit), || {
                    overexpanded(&job.limits).in_file(&item.file.name)
                });
                break;
            }
            if tally.is_over_budget() || tally.has_too_many_rejections() {
                break;
            }
            let shape = std::mem::take(&mut self.absent).shape(contract);
            match read? {
                Ok(ReadSummary { how, mut warnings }) => {
                    warnings.extend(shape.as_deref().and_then(shapes::warning));
                    self.summary.shapes.extend(shape);
                    descriptions.push(describe(item, &how));
                    self.findings.extend(
                        warnings
                            .into_iter()
                            .map(|warning| warning.in_file(&item.file.name)),
                    );
                }
                Err(refusals) => note_refusals(&item.file, refusals, &mut tally),
            }
        }

        self.findings.extend(tally.take(Check::Scan));
        let is_covered = self.check_labels(tally.take(Check::Label));
        self.summary.rows = if is_covered && !tally.is_incomplete() {
            Some(tally.kept_rows())
        } else {
            None
        };
        self.summary.rejections = tally.take_rejections();
        tally.write_report(contract, &descriptions, &mut self.summary.report);

        // Those who may see this feed may not be cleared for what was marked higher.
        if !is_covered {
            let findings = self
                .summary
                .report
                .findings
                .iter_mut()
                .chain(&mut self.summary.rejections.findings);
            for quote in findings.filter_map(|finding| finding.quote.as_mut()) {
                quote.text = "[masked]".to_owned();
            }
        }
        Ok(())
    }

    fn warn_of_litter(&mut self) {
        let is_stray = |file: &&InputFile| {
            file.holds_rows && is_litter(&file.name) && !is_job_marker(&file.name)
        };
        let litter: Vec<_> = self
            .job
            .items
            .iter()
            .map(|item| &item.file)
            .filter(is_stray)
            .collect();
        if let Some(first) = litter.first() {
            let problem = format!(
                "{} of litter, such as this one, did not count as data",
                text::counted(litter.len(), "file")
            );
            self.findings
                .push(Finding::warning(Check::Format, problem).in_file(&first.name));
        }
    }

    /// Reports the check of labels: the `findings` from cells, and the markings in the files' names
    /// and text. Returns whether the delivery's label covers it all.
    fn check_labels(&mut self, mut findings: Vec<Finding>) -> bool {
        let Some(labels) = &self.screen.labels else {
            return true;
        };
        let identity = |finding: &Finding| (finding.file.clone(), finding.problem.clone());
        let mut reported: HashSet<(Option<String>, String)> =
            findings.iter().map(identity).collect();

        let mut tally = Tally::default();
        for (item, in_text) in self.job.items.iter().zip(&mut self.markings_by_item) {
            let in_name = labels.markings().find(item.file.name.as_bytes());
            let mut markings: Vec<_> = in_name
                .into_iter()
                .map(|(_, marking)| item.file.attribute(marking))
                .collect();
            markings.append(in_text);

            for marking in markings {
                if reported.insert(identity(&marking)) {
                    tally.note(Kind::Matched(Check::Label, marking.severity), || marking);
                }
            }
        }

        findings.extend(tally.take(Check::Label));
        self.summary
            .report
            .record_check(Check::Label, labels.describe(), findings)
    }

    /// Chooses the reader for a file's format, and runs it.
    fn read_file(
        &mut self,
        position: usize,
        item: &Item,
        contract: &Contract,
        tally: &mut Tally,
    ) -> Result<FileRead> {
        let Job {
            threads,
            limits,
            formats,
            ..
        } = self.job;
        let reading = &contract.reading;

        // An export without a header is empty if its table was.
        let has_header = reading.header.unwrap_or(reading.preset.is_none());
        if item.file.bytes == 0 && !has_header {
            return Ok(Ok(ReadSummary::without_warnings("empty")));
        }

        let partitions = match partitions::parse_values(&item.file.name, contract)? {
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

        let format = match sniff(&item.file)? {
            _ if reader.is_sheet() => FileFormat::Xlsx,
            // A file without a header may begin with a value that is JSON or XML.
            Ok(FileFormat::Json | FileFormat::Xml) if reading.is_headerless_text() => {
                FileFormat::Csv
            }
            Ok(format) => format,
            Err(refusal) => return Ok(Err(vec![refusal])),
        };
        if !formats.contains(&format) {
            return Ok(Err(vec![not_allowed(format, formats)]));
        }

        let collect = |block| self.accept_block(position, block, tally);
        match format {
            FileFormat::Json => json::read(&reader, collect),
            FileFormat::Parquet => parquet::read(&reader, collect),
            FileFormat::Arrow => arrow_ipc::read(&reader, collect),
            FileFormat::Avro => avro::read(&reader, collect),
            FileFormat::Xml => xml::read(&reader, collect),
            // A sheet is CSV by now, and archives have been replaced by their members.
            FileFormat::Csv
            | FileFormat::Xlsx
            | FileFormat::Gzip
            | FileFormat::Zstd
            | FileFormat::Zip
            | FileFormat::Tar => csv::read(&reader, collect),
        }
    }

    /// Adds a block's findings to the tally, and sends its rows. Past a limit on what the whole
    /// delivery may cost, it stops the reader with an error that is not reported.
    fn accept_block(&mut self, file: usize, block: Block, tally: &mut Tally) -> Result<()> {
        self.absent.add(&block);
        tally.merge(block.tally);
        self.decoded_bytes = self.decoded_bytes.saturating_add(block.decoded_bytes);
        if self.decoded_bytes > self.max_decoded_bytes
            || tally.is_over_budget()
            || tally.has_too_many_rejections()
        {
            return Err(Error::fault("the delivery is beyond a limit"));
        }

        // Once a row is lost, the others are only checked: no table could be made from them.
        if let Some(rows) = block.encoded
            && !tally.is_incomplete()
        {
            self.summary.landmarks.extend(file, &block.lines);
            rows.send(self.output)?;
        }
        self.send(&Message::Progress {
            bytes: block.source_bytes,
        })
    }

    fn send(&mut self, message: &Message) -> Result<()> {
        Ok(protocol::write_json(self.output, message)?)
    }
}

/// Returns the format as which a file is unpacked or decoded, or `None` if icelock does not load
/// it.
fn format_to_unpack(file: &InputFile, contract: &Contract) -> Result<Option<FileFormat>> {
    let states_wide_encoding = contract
        .reading
        .encoding
        .is_some_and(|encoding| !encoding.is_ascii_compatible());
    match sniff(file)? {
        Ok(format) => Ok(Some(format)),
        // UTF-16 without its byte-order mark can look like anything binary.
        Err(refusal) if states_wide_encoding && refusal == unknown_binary().in_file(&file.name) => {
            Ok(Some(FileFormat::Csv))
        }
        Err(_) => Ok(None),
    }
}

/// Adds to the tally the reasons why a file could not be read at all.
fn note_refusals(file: &InputFile, refusals: Vec<Finding>, tally: &mut Tally) {
    for refusal in refusals {
        let kind = if refusal.check == Check::Contract {
            Kind::Columns
        } else {
            Kind::Unreadable(refusal.check)
        };
        tally.note(kind, || refusal.in_file(&file.name));
    }
}

/// Returns the markings in each of the job's items, if its rows are read and there are labels. Only
/// text is searched.
fn find_markings_in_items(job: &Job, screen: &Screen<'_>) -> Result<Vec<Vec<Finding>>> {
    let Some(labels) = &screen.labels else {
        return Ok(Vec::new());
    };
    if !matches!(job.purpose, Purpose::Read { .. }) {
        return Ok(Vec::new());
    }

    let mut markings_by_item = Vec::new();
    for item in &job.items {
        let is_text = matches!(
            sniff(&item.file)?,
            Ok(FileFormat::Csv | FileFormat::Json | FileFormat::Xml)
        );
        let markings = if matches!(item.made, Made::Sheet { .. }) {
            // The rows of a sheet end in CR alone.
            labels.markings_in_file(&item.file, b'\r')?
        } else if is_text {
            labels.markings_in_file(&item.file, b'\n')?
        } else {
            Vec::new()
        };
        markings_by_item.push(markings);
    }
    Ok(markings_by_item)
}

/// Says how a file was unwrapped and read, as in `a.csv.gz: gzip, UTF-16LE, CSV, split at ';'`.
fn describe(item: &Item, how: &str) -> String {
    let wrappings = item.layers().filter_map(|made| match made {
        Made::Unpacked(format) => Some(format.as_str()),
        Made::Decoded { encoding, .. } => Some(encoding.as_str()),
        Made::Delivered | Made::Sheet { .. } | Made::Extracted(_) => None,
    });
    format!("{}: {}", item.file.name, text::list(wrappings.chain([how])))
}
