use std::ops::ControlFlow;
use std::path::Path;

use arrow::array::RecordBatch;
use icelock_contracts::{Contract, DELIVERY_COLUMN};
use icelock_site::FileFormat;
use icelock_trust::{Check, Digest, Finding, Monitor, Report, Result, text};
use tempfile::TempDir;

use crate::clamav::Clamd;
use crate::members::Members;
use crate::protocol::{Item, Job, Purpose};
use crate::round::Take;
use crate::{Draft, InputFile, Labelling, Landmarks, RuleSet};

const LEAST_MEMORY: u64 = 768 << 20;
const MEMORY_FOR_EACH_BYTE: u64 = 32;

/// Has files scanned and read by a worker process. A worker that crashes or runs away is a finding, not an error.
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

#[derive(Default)]
pub struct Inspection {
    pub report: Report,
    /// Set if every row was typed and handed over.
    pub rows: Option<u64>,
    pub landmarks: Landmarks,
    pub sandboxed: bool,
    /// Its version, and the digest of its signatures.
    pub clamav: Option<(String, Digest)>,
    pub draft: Option<Draft>,
}

/// What came out of an archive. The files go when this does.
pub struct Opened {
    pub members: Vec<InputFile>,
    /// Why it could not be read to its end.
    pub damage: Option<Finding>,
    pub folder: Option<TempDir>,
}

impl<'a> Inspector<'a> {
    /// One that has no rules and knows no labels.
    pub fn plain(settings: &'a icelock_site::Inspection, scratch: &'a Path, monitor: &'a Monitor) -> Self {
        Self { rules: None, labelling: None, settings, formats: FileFormat::ALL, scratch, monitor }
    }

    /// Scans the files. With a contract it also unpacks and reads them, and gives `take` their rows in order.
    pub fn inspect(
        &self,
        files: &[InputFile],
        contract: Option<&Contract>,
        mut take: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<Inspection> {
        let purpose = match contract {
            Some(contract @ Contract { source, object, .. }) => Purpose::Read {
                name: source.name.clone(),
                text: source.text()?.to_owned(),
                object: object.clone(),
                is_stored: contract.column(DELIVERY_COLUMN).is_some(),
                has_rules: !contract.quality.is_empty(),
            },
            None => Purpose::Scan,
        };
        self.rounds(files, &purpose, contract, &mut take)
    }

    /// Finds out what contract the files would fit.
    pub fn draft(&self, files: &[InputFile]) -> Result<Inspection> {
        self.rounds(files, &Purpose::Draft, None, &mut |_| Ok(()))
    }

    /// Without `is_whole`, nothing is unpacked but a bag's tag manifests and their signatures.
    pub fn open_bag(&self, archive: InputFile, is_whole: bool) -> Result<Opened> {
        let mut members = Members::new(&[archive], &self.settings.limits, self.scratch);
        let job = self.job(members.items.clone(), Purpose::OpenBag { is_whole }, Vec::new());
        let inspection = self.round(&job, None, &mut members, &mut |_| Ok(()))?.break_value().unwrap_or_default();
        let (members, folder) = members.into_fresh();
        Ok(Opened { members, damage: inspection.report.findings.into_iter().find(Finding::is_error), folder })
    }

    fn rounds(
        &self,
        files: &[InputFile],
        purpose: &Purpose,
        contract: Option<&Contract>,
        take: Take<'_>,
    ) -> Result<Inspection> {
        let (mut members, mut warnings) = (Members::new(files, &self.settings.limits, self.scratch), Vec::new());
        if let Some(excess) = members.excess() {
            return Ok(Inspection::failed("the size of the delivery", excess, true));
        }
        let config = self.settings.clamav.as_ref().filter(|_| self.rules.is_some());
        let clamd = config.map(|config| Clamd::configured(config, self.settings.timeout, self.monitor)).transpose()?;
        let (identity, mut matches) = (clamd.as_ref().map(Clamd::identity).transpose()?, Vec::new());
        // Each round goes one wrapping deeper, so the limits on nesting and on files end this.
        let mut inspection = loop {
            for item in members.items.iter().filter(|item| !item.is_seen) {
                matches.extend(clamd.as_ref().map(|clamd| clamd.scan(&item.file)).transpose()?.unwrap_or_default());
            }
            if matches.iter().any(Finding::is_error) {
                break Inspection { sandboxed: true, ..Inspection::default() };
            }
            let job = self.job(members.items.clone(), purpose.clone(), warnings);
            match self.round(&job, contract, &mut members, take)? {
                ControlFlow::Break(inspection) => break inspection,
                ControlFlow::Continue(so_far) => warnings = so_far,
            }
        };
        if let Some((version, _)) = &identity {
            inspection.report.ran(
                Check::Scan,
                format!("{} by {version}", text::counted(members.items.len(), "file")),
                matches,
            );
        }
        Ok(Inspection { clamav: identity, ..inspection })
    }

    pub(crate) fn job(&self, items: Vec<Item>, purpose: Purpose, warnings: Vec<Finding>) -> Job {
        let memory = self.memory_for(&items);
        Job {
            items,
            warnings,
            purpose,
            labelling: self.labelling.cloned(),
            formats: self.formats.to_vec(),
            limits: self.settings.limits.clone(),
            has_rules: self.rules.is_some(),
            scans_files: true,
            // Each thread holds a few blocks, so the memory limit also limits the threads.
            threads: std::thread::available_parallelism().map_or(1, usize::from).min((memory >> 27).max(1) as usize),
            memory,
            timeout: self.settings.timeout,
            allow_unsandboxed: self.settings.allow_unsandboxed,
        }
    }

    /// Decoders set aside what a file claims, in more ways than can be checked beforehand. So only large files get
    /// all of the memory, and no small one can take gigabytes.
    fn memory_for(&self, items: &[Item]) -> u64 {
        let files: u64 = items.iter().map(|item| item.file.bytes).sum();
        let rules = self.rules.map_or(0, |rules| rules.compiled.len() as u64);
        let earned = (files + rules).saturating_mul(MEMORY_FOR_EACH_BYTE);
        let free = (self.settings.memory / 6).max(LEAST_MEMORY);
        free.saturating_add(earned).min(self.settings.memory)
    }
}

impl Inspection {
    pub(crate) fn failed(detail: &str, finding: Finding, sandboxed: bool) -> Self {
        let mut report = Report::default();
        report.fail(detail, finding);
        Self { report, sandboxed, ..Self::default() }
    }
}
