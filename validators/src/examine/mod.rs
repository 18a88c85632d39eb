//! Examines files that cross the gate as they are: software, models and scan rules on their way in,
//! and whatever people submit on its way out.
//!
//! This file is the parent's side. `walk.rs` is the worker's, and calls everything else here.

mod blob;
mod containers;
mod facts;
mod identify;
mod models;
mod outgoing;
mod plain;
mod search;
mod software;
pub(crate) mod walk;

use std::ops::ControlFlow;

use icelock_base::{Check, Error, Finding, Report, Result, text};
use icelock_site::FileType;
use serde::{Deserialize, Serialize};

pub(crate) use self::blob::Blob;
pub(crate) use self::facts::Place;
pub use self::facts::{
    Advisories, Brief, Component, Facts, FileFacts, Hits, Preview, PreviewTable, RuleFile,
    Vulnerability,
};
pub use self::outgoing::KnownValues;
use crate::clamav::Clamd;
use crate::protocol::{InputFile, Made, Purpose};
use crate::{Inspection, Inspector};

/// An image or a package has far more members, in more layers, than a delivery of rows. So the
/// limits `files` and `nesting` are multiplied by these for what is inside a file.
const MEMBERS_PER_FILE: u64 = 100;
const WRAPPINGS_PER_LAYER: u64 = 4;

/// What a worker is told about an examination.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Examining {
    pub brief: Brief,
    /// What earlier workers have found out.
    facts: Facts,
    max_unpacked_bytes: u64,
}

impl Examining {
    pub(crate) fn new(inspector: &Inspector<'_>, files: &[InputFile], brief: &Brief) -> Self {
        let bytes = files.iter().map(|file| file.bytes).sum();
        Self {
            brief: brief.clone(),
            facts: Facts {
                files: vec![FileFacts::default(); files.len()],
                ..Facts::default()
            },
            max_unpacked_bytes: inspector.settings.limits.max_unpacked_bytes(bytes),
        }
    }
}

impl Inspector<'_> {
    /// Scans the files and all that they hold, and checks the structure of each type that icelock
    /// knows. The inspection's `facts` have an entry for each file. Whether its type is allowed is
    /// for the caller to say.
    pub fn examine(&self, files: &[InputFile], brief: &Brief) -> Result<Inspection> {
        let examining = Examining::new(self, files, brief);
        let no_facts = examining.facts.clone();
        if let Some(exceeded) = self.members(files).exceeded_limit() {
            let failed = Inspection::failed("the size of the files", exceeded, true);
            return Ok(Inspection {
                facts: no_facts,
                ..failed
            });
        }

        // ClamAV opens archives by itself, so it is given only the outermost files.
        let clamd = self.clamd()?;
        let identity = clamd.as_ref().map(Clamd::identity).transpose()?;
        let mut clamav_findings = Vec::new();
        if let Some(clamd) = &clamd {
            for file in files.iter().filter(|file| clamd.takes_whole(file)) {
                clamav_findings.extend(clamd.scan(file)?);
            }
        }
        let mut inspection = if clamav_findings.iter().any(Finding::is_error) {
            Inspection {
                sandboxed: true,
                ..Inspection::default()
            }
        } else {
            self.run_examination(files, examining)?
        };
        if inspection.facts.files.len() != files.len() {
            inspection.facts = no_facts;
        }

        if let (Some(clamd), Some((version, _))) = (&clamd, &identity) {
            for (file, facts) in files.iter().zip(&inspection.facts.files) {
                if !clamd.takes_whole(file) && facts.kind.is_some() {
                    clamav_findings.extend(clamd.scan_large(file, facts.is_packed)?);
                }
            }
            let detail = format!("{} by {version}", text::counted(files.len(), "file"));
            inspection
                .report
                .record_check(Check::Scan, detail, clamav_findings);
        }
        Ok(Inspection {
            clamav: identity,
            ..inspection
        })
    }

    /// Runs one worker on the files, and another on the large members that each has sent, until
    /// there are none.
    fn run_examination(&self, files: &[InputFile], mut examining: Examining) -> Result<Inspection> {
        let mut members = self.members(files);
        let mut findings = Vec::new();
        loop {
            let job = self.job(
                members.items.clone(),
                Purpose::Examine(examining.clone().into()),
                findings,
            );
            let ControlFlow::Break(mut inspection) =
                self.run_round(&job, None, &mut members, &mut |_| Ok(()))?
            else {
                return Err(Error::fault("the examination ended without a verdict"));
            };
            // The parent has made the report itself if the worker died or went beyond a limit.
            if !inspection.report.checks.is_empty() {
                return Ok(inspection);
            }
            findings = std::mem::take(&mut inspection.report.findings);
            members = members.into_next_round();
            let is_in_range =
                |made: &Made| matches!(made, Made::Extracted(place) if place.file < files.len());
            if inspection.facts.files.len() != files.len()
                || !members.items.iter().all(|item| is_in_range(&item.made))
            {
                let finding = Finding::error(
                    Check::Scan,
                    "the inspector's answer makes no sense, so nothing counts as checked",
                );
                return Ok(Inspection::failed(
                    "the inspector did not finish",
                    finding,
                    inspection.sandboxed,
                ));
            }
            if members.items.is_empty()
                || findings.iter().any(|finding| finding.check == Check::Limit)
            {
                inspection.facts.settle(&examining.brief);
                inspection.report = self.report_on(&inspection.facts, findings);
                return Ok(inspection);
            }
            examining.facts = inspection.facts;
        }
    }

    fn report_on(&self, facts: &Facts, mut findings: Vec<Finding>) -> Report {
        for finding in &mut findings {
            if finding.count > 1 {
                finding.problem += &format!(
                    " (here, and in {} more)",
                    text::thousands(finding.count - 1)
                );
            }
            if finding.rule.is_none() {
                finding.file_digest = None;
            }
        }
        let mut take =
            |check| Vec::from_iter(findings.extract_if(.., |finding| finding.check == check));
        let (matches, markings, limits) =
            (take(Check::Scan), take(Check::Label), take(Check::Limit));

        let members = facts.files.iter().map(|file| file.members).sum::<u64>();
        let files = text::counted(facts.files.len() as u64 + members, "file");
        // A scan cannot count as passed while an archive may still be unopened.
        let is_complete = limits.is_empty() && !findings.iter().any(Finding::is_error);
        let mut report = Report::default();
        if let Some(rules) = self.rules.filter(|_| is_complete || !matches.is_empty()) {
            report.record_check(
                Check::Scan,
                format!("{files} against {}", text::counted(rules.count, "rule")),
                matches,
            );
        } else {
            report.findings.extend(matches);
        }
        if self.labelling.is_some() {
            report.record_check(Check::Label, "markings in the names and the text", markings);
        }
        if !limits.is_empty() {
            report.record_check(Check::Limit, "what the files unpack to", limits);
        }
        if !findings.is_empty() || !report.has_errors() {
            report.record_check(Check::Format, format!("the structure of {files}"), findings);
        }
        report
    }
}

impl Facts {
    /// Gives an archive the type of what it is an archive of, and puts the lists in order.
    fn settle(&mut self, brief: &Brief) {
        for file in &mut self.files {
            let others = [FileType::Text, FileType::Json, FileType::Csv];
            let main_types = Vec::from_iter(
                file.member_types
                    .iter()
                    .filter(|kind| !others.contains(kind)),
            );
            match (file.kind, &main_types[..]) {
                (
                    Some(FileType::Zip | FileType::Tar),
                    [only @ (FileType::Yara | FileType::Osv)],
                ) => file.kind = Some(**only),
                // PyTorch and NumPy put their pickles in a zip.
                (Some(FileType::Zip), _)
                    if main_types.contains(&&FileType::Pickle)
                        && !brief.types.contains(&FileType::Zip) =>
                {
                    file.kind = Some(FileType::Pickle);
                }
                _ => {}
            }
            if let Some(components) = &mut file.components {
                components.sort();
                components.dedup();
            }
        }
        self.rule_files
            .sort_by(|one, other| one.name.cmp(&other.name));
        self.vulnerabilities.sort();
        self.vulnerabilities
            .dedup_by(|one, other| one.is_same_as(other));
    }
}
