//! Scans large files while they are being read. A file is scanned in one piece, on one core, so the
//! other cores would otherwise be idle.
//!
//! The scan has a worker of its own, which parses no rows. A file that subverts a parser therefore
//! cannot influence the scan's verdict.

use std::ops::ControlFlow;
use std::sync::atomic::{AtomicBool, Ordering};

use icelock_base::{Check, Error, Finding, Result, Task};
use icelock_contracts::Contract;

use crate::members::Members;
use crate::protocol::{Job, Purpose};
use crate::supervisor::{BatchSink, RoundOutcome};
use crate::{Inspection, Inspector};

/// Below this size, a second worker costs more than it saves.
const MIN_BYTES_FOR_TWO_WORKERS: u64 = 8 << 20;

impl Job {
    pub(crate) fn is_worth_two_workers(&self) -> bool {
        let unscanned_bytes: u64 = self
            .items
            .iter()
            .filter(|item| item.needs_scan())
            .map(|item| item.file.bytes)
            .sum();
        let is_read = matches!(self.purpose, Purpose::Read { .. });
        self.has_rules && is_read && unscanned_bytes >= MIN_BYTES_FOR_TWO_WORKERS
    }
}

impl Inspector<'_> {
    /// Runs one worker that scans and one that reads, at the same time. The outcome is the same as
    /// if a single worker had scanned first: after a match, whatever the reader found is dropped.
    pub(crate) fn scan_while_reading(
        &self,
        job: &Job,
        contract: Option<&Contract>,
        members: &mut Members<'_>,
        sink: BatchSink<'_>,
        task: &Task,
    ) -> Result<RoundOutcome> {
        let scan_job = self.job(job.items.clone(), Purpose::Scan, job.warnings.clone());
        let other_warnings = job
            .warnings
            .iter()
            .filter(|warning| !is_from_scan(warning))
            .cloned()
            .collect();
        let read_job = Job {
            scans_files: false,
            ..self.job(job.items.clone(), job.purpose.clone(), other_warnings)
        };

        let has_scan_failed = AtomicBool::new(false);
        let scan = || {
            let scanned = self.run_scan_worker(&scan_job, task);
            let has_passed = scanned
                .as_ref()
                .is_ok_and(|scanned| !scanned.report.has_errors());
            has_scan_failed.store(!has_passed, Ordering::Relaxed);
            scanned
        };
        let mut sink_until_scan_fails = |batch| {
            if has_scan_failed.load(Ordering::Relaxed) {
                return Err(Error::fault("the scan has ended the inspection"));
            }
            sink(batch)
        };
        let (read, scanned) = std::thread::scope(|scope| {
            let scanner = scope.spawn(scan);
            let read = self.run_worker(
                &read_job,
                contract,
                members,
                &mut sink_until_scan_fails,
                task,
            );
            (read, scanner.join())
        });

        let scanned = scanned.map_err(|_| Error::fault("the scan failed"))??;
        if scanned.report.has_errors() {
            return Ok(ControlFlow::Break(scanned));
        }

        match read? {
            ControlFlow::Continue(read_warnings) => {
                let scan_warnings = scanned.report.findings.into_iter().filter(is_from_scan);
                Ok(ControlFlow::Continue(
                    scan_warnings.chain(read_warnings).collect(),
                ))
            }
            ControlFlow::Break(mut inspection) => {
                inspection.report.add_warnings(Check::Scan, scanned.report);
                inspection.sandboxed &= scanned.sandboxed;
                Ok(ControlFlow::Break(inspection))
            }
        }
    }

    /// Runs a worker that only scans, and so sends neither members nor rows.
    fn run_scan_worker(&self, job: &Job, task: &Task) -> Result<Inspection> {
        let mut no_members = Members::new(&[], &self.settings.limits, self.scratch);
        let outcome = self.run_worker(job, None, &mut no_members, &mut |_| Ok(()), task)?;
        outcome
            .break_value()
            .ok_or_else(|| Error::fault("the scan ended without a verdict"))
    }
}

fn is_from_scan(finding: &Finding) -> bool {
    finding.check == Check::Scan
}
