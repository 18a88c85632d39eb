//! Scanning large files while they are being read. A file is scanned in one piece, on one core, so the others would idle.
//!
//! The scan has a worker of its own, which parses no rows. So a file that subverts a parser has no say in its verdict.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use icelock_contracts::Contract;
use icelock_trust::{Check, Error, Finding, Result, Task};

use crate::members::Members;
use crate::protocol::{Job, Purpose};
use crate::round::Take;
use crate::{Inspection, Inspector};

/// For less, a second worker costs more than it saves.
const LEAST_BYTES: u64 = 8 << 20;

impl Job {
    pub(crate) fn is_worth_two_workers(&self) -> bool {
        let unseen: u64 = self.items.iter().filter(|item| !item.is_seen).map(|item| item.file.bytes).sum();
        self.has_rules && matches!(self.purpose, Purpose::Read { .. }) && unseen >= LEAST_BYTES
    }
}

impl Inspector<'_> {
    /// It ends as if one worker had scanned first: after a match, whatever the reader found is dropped.
    pub(crate) fn scan_beside_reading(
        &self,
        job: &Job,
        contract: Option<&Contract>,
        members: &mut Members<'_>,
        take: Take<'_>,
        task: &Task,
    ) -> Result<ControlFlow<Inspection, Vec<Finding>>> {
        let is_match = |finding: &Finding| finding.check == Check::Scan;
        let scanning = self.job(job.items.clone(), Purpose::Scan, job.warnings.clone());
        let other_warnings = job.warnings.iter().filter(|warning| !is_match(warning)).cloned().collect();
        let reading = Job { scans_files: false, ..self.job(job.items.clone(), job.purpose.clone(), other_warnings) };

        let is_in_vain = AtomicBool::new(false);
        let scan = || {
            let mut no_members = Members::new(&[], &self.settings.limits, self.scratch);
            let scanned = self
                .run_worker(&scanning, None, &mut no_members, &mut |_| Ok(()), task)
                .and_then(|ended| ended.break_value().ok_or_else(|| Error::fault("the scan ended without a verdict")));
            is_in_vain.store(!scanned.as_ref().is_ok_and(|scanned| !scanned.report.has_errors()), Ordering::Relaxed);
            scanned
        };
        let mut take_unless_in_vain = |batch| match is_in_vain.load(Ordering::Relaxed) {
            true => Err(Error::fault("the scan has ended the inspection")),
            false => take(batch),
        };
        let (read, scanned) = std::thread::scope(|scope| {
            let scanner = scope.spawn(scan);
            (self.run_worker(&reading, contract, members, &mut take_unless_in_vain, task), scanner.join())
        });

        let scanned = scanned.map_err(|_| Error::fault("the scan failed"))??;
        if scanned.report.has_errors() {
            return Ok(ControlFlow::Break(scanned));
        }
        Ok(match read? {
            ControlFlow::Continue(warnings) => {
                ControlFlow::Continue(scanned.report.findings.into_iter().filter(is_match).chain(warnings).collect())
            }
            ControlFlow::Break(mut inspection) => {
                inspection.report.add_warnings(Check::Scan, scanned.report);
                inspection.sandboxed &= scanned.sandboxed;
                ControlFlow::Break(inspection)
            }
        })
    }
}
