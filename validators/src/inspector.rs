//! The parent's side of an inspection: runs ClamAV and one worker after another, until nothing is
//! left to unpack.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::path::Path;

use arrow::array::RecordBatch;
use icelock_base::{Check, Digest, Finding, Monitor, Report, Result, text};
use icelock_contracts::{Contract, DELIVERY_COLUMN};
use icelock_site::FileFormat;
use icelock_trust::encryption::WrappedKeys;
use tempfile::TempDir;

use crate::clamav::Clamd;
use crate::examine::Facts;
use crate::members::Members;
use crate::protocol::{Item, Job, Purpose, Rejections};
use crate::supervisor::BatchSink;
use crate::{Draft, InputFile, Labelling, Landmarks, RuleSet};

/// The memory that a worker gets for even the smallest files, unless the configured limit is lower.
const MIN_MEMORY: u64 = 768 << 20;
/// The further memory that a worker gets for each byte of its files and its rules.
const MEMORY_PER_INPUT_BYTE: u64 = 32;

/// Has files scanned and read by a worker process. A worker that crashes or runs away is a finding,
/// not an error.
#[derive(Clone, Copy)]
pub struct Inspector<'a> {
    pub rules: Option<&'a RuleSet>,
    pub labelling: Option<&'a Labelling>,
    pub settings: &'a icelock_site::Inspection,
    pub formats: &'a [FileFormat],
    /// Where unpacked files are kept while they are inspected.
    pub scratch: &'a Path,
    pub monitor: &'a Monitor,
}

/// The result of inspecting some files.
#[derive(Default)]
pub struct Inspection {
    pub report: Report,
    /// The number of rows, if every row was typed and handed over.
    pub rows: Option<u64>,
    pub landmarks: Landmarks,
    /// Whether the worker was fully confined.
    pub sandboxed: bool,
    /// ClamAV's version and the digest of its signatures, if it was used.
    pub clamav: Option<(String, Digest)>,
    pub draft: Option<Draft>,
    pub rejections: Rejections,
    /// For each shape in which files with rows came, the added columns that they lack. Today's
    /// shape lacks none.
    pub shapes: BTreeSet<Vec<String>>,
    /// What an examination has found out.
    pub facts: Facts,
    pub(crate) compiled_rules: String,
    pub(crate) wrapped_keys: Option<WrappedKeys>,
    pub(crate) signatures: Vec<u8>,
}

/// A delivery's files, with each archive replaced by what it holds. Those are deleted when this is
/// dropped.
pub struct Unpacked {
    /// The result of scanning and unpacking.
    pub inspection: Inspection,
    pub files: Vec<InputFile>,
    _folder: Option<TempDir>,
}

/// The files that came out of an archive. They are deleted when `folder` is dropped.
pub struct OpenedArchive {
    pub members: Vec<InputFile>,
    /// The reason why the archive could not be read to its end.
    pub damage: Option<Finding>,
    pub folder: Option<TempDir>,
}

impl<'a> Inspector<'a> {
    /// Returns an inspector that has no rules and knows no labels.
    pub fn plain(
        settings: &'a icelock_site::Inspection,
        scratch: &'a Path,
        monitor: &'a Monitor,
    ) -> Self {
        Self {
            rules: None,
            labelling: None,
            settings,
            formats: FileFormat::ALL,
            scratch,
            monitor,
        }
    }

    /// Scans the files. With a contract it also unpacks and reads them, and gives `sink` their rows
    /// in order.
    pub fn inspect(
        &self,
        files: &[InputFile],
        contract: Option<&Contract>,
        mut sink: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<Inspection> {
        let purpose = match contract {
            Some(contract) => Purpose::Read {
                name: contract.source.name.clone(),
                text: contract.source.text()?.to_owned(),
                object: contract.object.clone(),
                is_stored: contract.column(DELIVERY_COLUMN).is_some(),
                has_rules: !contract.quality.is_empty(),
                leniency: contract.leniency.clone(),
            },
            None => Purpose::Scan,
        };
        self.run_rounds(&mut self.members(files), &purpose, contract, &mut sink)
    }

    /// Scans the files and unpacks their archives, so that the members can be read under different
    /// contracts.
    pub fn open_archives(&self, files: &[InputFile]) -> Result<Unpacked> {
        let mut members = self.members(files);
        let inspection =
            self.run_rounds(&mut members, &Purpose::OpenArchives, None, &mut |_| Ok(()))?;
        let (mut files, folder) = members.into_leaves();
        for file in &mut files {
            file.is_scanned = self.rules.is_some();
        }
        Ok(Unpacked {
            inspection,
            files,
            _folder: folder,
        })
    }

    pub(crate) fn members(&self, files: &[InputFile]) -> Members<'a> {
        Members::new(files, &self.settings.limits, self.scratch)
    }

    /// Finds out what contract the files would fit.
    pub fn draft(&self, files: &[InputFile]) -> Result<Inspection> {
        self.run_rounds(&mut self.members(files), &Purpose::Draft, None, &mut |_| {
            Ok(())
        })
    }

    /// Unpacks an archive that holds a bag. Unless `is_whole` is set, it unpacks only the bag's tag
    /// manifests and their signatures.
    pub fn open_bag(&self, archive: InputFile, is_whole: bool) -> Result<OpenedArchive> {
        let mut members = self.members(&[archive]);
        let job = self.job(
            members.items.clone(),
            Purpose::OpenBag { is_whole },
            Vec::new(),
        );
        let outcome = self.run_round(&job, None, &mut members, &mut |_| Ok(()))?;

        let inspection = outcome.break_value().unwrap_or_default();
        let damage = inspection
            .report
            .findings
            .into_iter()
            .find(Finding::is_error);
        let (members, folder) = members.into_received();
        Ok(OpenedArchive {
            members,
            damage,
            folder,
        })
    }

    /// Runs one round for each layer of wrapping, until a round ends with a verdict.
    fn run_rounds(
        &self,
        members: &mut Members<'_>,
        purpose: &Purpose,
        contract: Option<&Contract>,
        sink: BatchSink<'_>,
    ) -> Result<Inspection> {
        if let Some(exceeded) = members.exceeded_limit() {
            return Ok(Inspection::failed(
                "the size of the delivery",
                exceeded,
                true,
            ));
        }

        let clamd = self.clamd()?;
        let clamav_identity = match &clamd {
            Some(clamd) => Some(clamd.identity()?),
            None => None,
        };

        let mut clamav_findings = Vec::new();
        let mut warnings = Vec::new();
        // Each round goes one wrapping deeper, so the limits on nesting and on files end this loop.
        let mut inspection = loop {
            if let Some(clamd) = &clamd {
                for item in members.items.iter().filter(|item| item.needs_scan()) {
                    clamav_findings.extend(clamd.scan(&item.file)?);
                }
            }
            if clamav_findings.iter().any(Finding::is_error) {
                break Inspection {
                    sandboxed: true,
                    ..Inspection::default()
                };
            }

            let job = self.job(members.items.clone(), purpose.clone(), warnings);
            match self.run_round(&job, contract, members, sink)? {
                ControlFlow::Break(inspection) => break inspection,
                ControlFlow::Continue(warnings_so_far) => warnings = warnings_so_far,
            }
        };

        if let Some((version, _)) = &clamav_identity {
            let detail = format!(
                "{} by {version}",
                text::counted(members.items.len(), "file")
            );
            inspection
                .report
                .record_check(Check::Scan, detail, clamav_findings);
        }
        Ok(Inspection {
            clamav: clamav_identity,
            ..inspection
        })
    }

    /// Returns the ClamAV client, if one is configured. An inspector without rules does not use
    /// ClamAV either.
    pub(crate) fn clamd(&self) -> Result<Option<Clamd<'a>>> {
        if self.rules.is_none() {
            return Ok(None);
        }
        let Some(config) = &self.settings.clamav else {
            return Ok(None);
        };
        Ok(Some(Clamd::from_config(
            config,
            self.settings.timeout,
            self.monitor,
        )?))
    }

    /// Builds the job for one worker. `warnings` are those that earlier workers found.
    pub(crate) fn job(&self, items: Vec<Item>, purpose: Purpose, warnings: Vec<Finding>) -> Job {
        let known_values = purpose.known_values().and_then(|path| path.metadata().ok());
        let memory = self.memory_for(&items) + known_values.map_or(0, |file| 2 * file.len());
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        // Each thread holds a few blocks, so the memory limit also limits the threads, to one for
        // each 128 MiB.
        let max_threads = (memory >> 27).max(1) as usize;

        Job {
            items,
            warnings,
            purpose,
            labelling: self.labelling.cloned(),
            formats: self.formats.to_vec(),
            limits: self.settings.limits.clone(),
            has_rules: self.rules.is_some(),
            scans_files: true,
            threads: cores.min(max_threads),
            memory,
            timeout: self.settings.timeout,
            allow_unsandboxed: self.settings.allow_unsandboxed,
        }
    }

    /// Returns a worker's memory limit. Decoders allocate what a file claims to need, in more ways
    /// than can be checked beforehand. So only large files get all of the memory, and no small one
    /// can take gigabytes.
    fn memory_for(&self, items: &[Item]) -> u64 {
        let file_bytes: u64 = items.iter().map(|item| item.file.bytes).sum();
        let rule_bytes = self.rules.map_or(0, |rules| rules.compiled.len() as u64);

        let base = (self.settings.memory / 6).max(MIN_MEMORY);
        let for_input = (file_bytes + rule_bytes).saturating_mul(MEMORY_PER_INPUT_BYTE);
        base.saturating_add(for_input).min(self.settings.memory)
    }
}

impl Inspection {
    /// Returns an inspection whose report holds one failed check.
    pub(crate) fn failed(detail: &str, finding: Finding, sandboxed: bool) -> Self {
        let mut report = Report::default();
        report.fail(detail, finding);
        Self {
            report,
            sandboxed,
            ..Self::default()
        }
    }
}
