//! The worker's side of an examination. It scans each file, identifies it, and goes on into
//! whatever it holds.
//!
//! A package or an image can hold a hundred thousand small files, so those are examined in memory.
//! A large member goes to the parent, which stores it for the next worker.

use std::fs::File;
use std::io::Read;

use icelock_base::{Check, Finding, Result, Severity, text};
use icelock_site::FileType;
use icelock_trust::Markings;

use super::blob::Blob;
use super::containers::{self, OnMember};
use super::facts::{Brief, Facts, FileFacts, Place};
use super::identify::{Kind, identify};
use super::outgoing::{self, KnownValues};
use super::search::TextSearch;
use super::software::{cosign, image, osv};
use super::{Examining, MEMBERS_PER_FILE, WRAPPINGS_PER_LAYER};
use crate::protocol::{self, InputFile, Job, Made, Message, Summary};
use crate::scan::{FileScanner, Scan};
use crate::screen::Labels;
use crate::unpack::{Failure, UnpackResult, unreadable};
use crate::{limit, overexpanded};

/// The largest member that is examined in memory.
const MAX_BYTES_IN_MEMORY: u64 = 16 << 20;

const MAX_FINDINGS: usize = 2000;

/// The state of one worker's part of an examination.
pub(super) struct Walk<'a> {
    job: &'a Job,
    output: &'a mut File,
    /// The position of the job's item that is being examined.
    item: usize,
    max_unpacked_bytes: u64,
    markings: Option<&'a Markings<'a>>,
    known: Option<&'a KnownValues>,
    pub scanner: Option<FileScanner<'a>>,
    pub brief: &'a Brief,
    pub keys: cosign::Keys,
    pub lookup: osv::Lookup<'a>,
    /// The detached signatures among the delivered files.
    pub signatures: Vec<Vec<u8>>,
    pub facts: Facts,
    findings: Vec<Finding>,
}

/// A file that is being examined.
#[derive(Clone, Copy)]
pub(super) struct Visit<'a> {
    pub blob: Blob<'a>,
    pub name: &'a str,
    pub place: Place,
}

pub fn run_job(
    job: &Job,
    examining: &Examining,
    compiled_rules: &[u8],
    output: &mut File,
) -> Result<Message> {
    let brief = &examining.brief;
    let scan = job
        .has_rules
        .then(|| Scan::load(compiled_rules, job.timeout))
        .transpose()?;
    let labels = job.labelling.as_ref().map(Labels::new).transpose()?;
    let markings = labels.as_ref().map(Labels::markings);
    let known = brief
        .outgoing
        .as_deref()
        .map(KnownValues::read)
        .transpose()?;
    let mut walk = Walk {
        job,
        output,
        item: 0,
        max_unpacked_bytes: examining.max_unpacked_bytes,
        markings: markings.as_ref(),
        known: known.as_ref(),
        scanner: scan
            .as_ref()
            .map(|scan| scan.file_scanner(brief.executables)),
        brief,
        keys: cosign::Keys::parse(&brief.cosign_keys)?,
        lookup: osv::Lookup::new(&brief.look_up),
        signatures: Vec::new(),
        facts: examining.facts.clone(),
        findings: job.warnings.clone(),
    };
    walk.examine_items()?;

    let mut summary = Summary {
        facts: walk.facts,
        ..Summary::default()
    };
    summary.report.findings = walk.findings;
    Ok(Message::Finished(summary.into()))
}

impl<'a> Walk<'a> {
    fn examine_items(&mut self) -> Result<()> {
        for (position, item) in self.job.items.iter().enumerate() {
            self.item = position;
            self.send(&Message::Beginning {
                check: Check::Format,
                file: position,
            })?;
            let place = match item.made {
                Made::Extracted(place) => place,
                _ => Place {
                    file: position,
                    ..Place::default()
                },
            };
            let visit = Visit {
                blob: Blob::File(&item.file),
                name: &item.file.name,
                place,
            };
            match self.examine(visit) {
                Ok(()) => self.send(&Message::Progress {
                    bytes: item.file.bytes,
                })?,
                Err(Failure::Fault(error)) => return Err(error),
                Err(Failure::Refused(over_limit)) => {
                    self.findings.push(*over_limit);
                    return Ok(());
                }
            }
        }
        self.verify_detached_signatures();
        Ok(())
    }

    /// Examines a file, and records its findings. Only going beyond a limit is returned as a
    /// refusal, since that ends the whole examination.
    fn examine(&mut self, visit: Visit<'_>) -> UnpackResult {
        let mut search = self.text_search();
        search.add(visit.name);
        self.record_search(visit, search);

        let matches = match &mut self.scanner {
            Some(scanner) => scanner.scan(visit.blob)?,
            None => Vec::new(),
        };
        // Rules and advisories quote what scanners look for, so in their feeds a match is judged
        // once it is known what the file is. Otherwise no parser is given a file that matched.
        let may_quote = self
            .brief
            .types
            .iter()
            .any(|kind| [FileType::Yara, FileType::Osv].contains(kind));
        if !may_quote && self.record_all(visit, matches.clone()) {
            return Ok(());
        }

        let kind = identify(visit.blob)?;
        let is_quoting = match self.look_inside(visit, kind) {
            Ok(found) => {
                !matches!(kind, Kind::Plain(_))
                    || matches!(found, Some(FileType::Yara | FileType::Osv))
            }
            Err(Failure::Refused(finding)) if finding.check != Check::Limit => {
                self.record_damage(visit, *finding);
                false
            }
            Err(failure) => return Err(failure),
        };
        if may_quote {
            let judge = |finding: Finding| match finding.rule {
                Some(_) if is_quoting => quotation_warning(),
                _ => finding,
            };
            self.record_all(visit, matches.into_iter().map(judge).collect());
        }
        Ok(())
    }

    /// Opens a container or checks any other file. Returns its type, unless that is the type of
    /// what it holds.
    fn look_inside(&mut self, visit: Visit<'_>, kind: Kind) -> UnpackResult<Option<FileType>> {
        let blob = visit.blob;
        let found = match kind {
            Kind::Plain(kind) => {
                let kind = self.check_plain_file(visit, kind)?;
                if visit.place.archives > 0 {
                    self.file(visit).member_types.insert(kind);
                }
                kind
            }
            Kind::Closed(what) => {
                let finding = Finding::error(
                    Check::Scan,
                    format!("the file is {what}, which icelock cannot look into"),
                );
                self.record(
                    visit,
                    waivable(finding, "unopened", "send it as zip or tar"),
                );
                FileType::Binary
            }
            Kind::Compressed(compression) => {
                self.file(visit).is_packed = true;
                let place = Place {
                    wrappings: visit.place.wrappings + 1,
                    ..visit.place
                };
                containers::decompress(blob, compression, |content| {
                    self.extract(visit.name, place, content)
                })?;
                return Ok(None);
            }
            Kind::Zip => {
                self.open(visit, containers::open_zip)?;
                if outgoing::is_workbook(blob)? {
                    FileType::Xlsx
                } else {
                    FileType::Zip
                }
            }
            Kind::Tar => self.open_tar(visit)?,
            Kind::Ar => {
                self.open(visit, containers::open_ar)?;
                let is_package = blob.head(21)?.ends_with(b"debian-binary");
                if is_package {
                    FileType::Deb
                } else {
                    FileType::Binary
                }
            }
            Kind::Rpm => {
                self.open(visit, containers::open_rpm)?;
                FileType::Rpm
            }
            Kind::Cpio => {
                self.open(visit, containers::open_cpio)?;
                FileType::Binary
            }
        };
        if visit.place.archives == 0 {
            self.file(visit).kind = Some(found);
            if self.known.is_some() {
                self.show(visit, found)?;
            }
        }
        Ok(Some(found))
    }

    fn open_tar(&mut self, mut visit: Visit<'_>) -> UnpackResult<FileType> {
        let images = if visit.place.is_in_image {
            None
        } else {
            image::read(visit.blob, &self.keys)?
        };
        visit.place.is_in_image |= images.is_some();
        self.open(visit, containers::open_tar)?;
        let Some(images) = images else {
            return Ok(FileType::Tar);
        };
        if visit.place.archives == 0 {
            self.file(visit).is_signed |= images.are_signed;
        }
        self.describe(visit, images.details);
        Ok(FileType::Oci)
    }

    /// Examines each member of an archive.
    fn open(
        &mut self,
        archive: Visit<'_>,
        each_member: fn(Blob<'_>, OnMember<'_>) -> UnpackResult,
    ) -> UnpackResult {
        self.file(archive).is_packed = true;
        let place = Place {
            archives: archive.place.archives + 1,
            wrappings: archive.place.wrappings + 1,
            ..archive.place
        };
        each_member(archive.blob, &mut |member, content| {
            let name = &format!("{}/{}", archive.name, member.trim_start_matches("./"));
            if let Some(finding) = containers::escaping_path(member) {
                self.record(Visit { name, ..archive }, waivable(finding, "path", ""));
            }
            self.file(archive).members += 1;
            self.extract(name, place, content)
        })
    }

    /// Examines a small member now, and sends a large one to the parent.
    fn extract(&mut self, name: &str, place: Place, content: &mut dyn Read) -> UnpackResult {
        self.require_within_limits(name, place)?;
        let mut bytes = self.read_chunk(name, content, MAX_BYTES_IN_MEMORY)?;
        if (bytes.len() as u64) < MAX_BYTES_IN_MEMORY {
            return self.examine(Visit {
                blob: Blob::Memory(&bytes),
                name,
                place,
            });
        }
        self.send(&Message::Member {
            of: self.item,
            name: name.to_owned(),
            holds_rows: false,
            made: Made::Extracted(place),
        })?;
        while !bytes.is_empty() {
            protocol::write_frame(self.output, protocol::BYTES, &bytes)?;
            bytes = self.read_chunk(name, content, 1 << 20)?;
        }
        Ok(())
    }

    fn read_chunk(
        &mut self,
        name: &str,
        content: &mut dyn Read,
        length: u64,
    ) -> UnpackResult<Vec<u8>> {
        let mut bytes = Vec::new();
        content
            .take(length)
            .read_to_end(&mut bytes)
            .map_err(unreadable)?;
        self.facts.unpacked_bytes += bytes.len() as u64;
        if self.facts.unpacked_bytes > self.max_unpacked_bytes {
            return Err(Failure::Refused(
                overexpanded(&self.job.limits).in_file(name).into(),
            ));
        }
        Ok(bytes)
    }

    fn require_within_limits(&self, name: &str, place: Place) -> UnpackResult {
        let limits = &self.job.limits;
        let max_members = limits.files * MEMBERS_PER_FILE;
        let max_wrappings = limits.nesting * WRAPPINGS_PER_LAYER;
        let finding = if self.facts.files[place.file].members > max_members {
            limit(
                "files",
                format!(
                    "its archive has more than {}",
                    text::counted(max_members, "member")
                ),
            )
        } else if self.findings.len() > MAX_FINDINGS {
            let problem = format!(
                "the examination stops here, after {}",
                text::counted(MAX_FINDINGS, "finding")
            );
            Finding::error(Check::Limit, problem).hint("send less at a time")
        } else if place.wrappings > max_wrappings {
            let layers = text::counted(max_wrappings, "layer");
            limit(
                "nesting",
                format!("this file is inside more than {layers} of archive or compression"),
            )
        } else {
            return Ok(());
        };
        Err(Failure::Refused(finding.in_file(name).into()))
    }

    /// Only the first worker has the delivered files, and so their signatures.
    fn verify_detached_signatures(&mut self) {
        for (item, facts) in self.job.items.iter().zip(&mut self.facts.files) {
            if let (Made::Delivered, Some(digest)) = (&item.made, item.file.delivered) {
                let mut signatures = self.signatures.iter();
                facts.is_signed |=
                    signatures.any(|signature| self.keys.have_signed_file(&digest, signature));
            }
        }
    }

    /// Returns the facts about the outermost file around this one.
    pub fn file(&mut self, visit: Visit<'_>) -> &mut FileFacts {
        &mut self.facts.files[visit.place.file]
    }

    /// Adds to the summary of the outermost file. What is about a member is put under its name.
    pub fn describe(&mut self, visit: Visit<'_>, details: Vec<(String, String)>) {
        let member = visit.name.rsplit('/').next().unwrap_or_default();
        let all = &mut self.file(visit).details;
        for (name, value) in details
            .into_iter()
            .take(200_usize.saturating_sub(all.len()))
        {
            match visit.place.archives {
                0 => all.push((name, value)),
                _ => all.push((format!("{member}: {name}"), value)),
            }
        }
    }

    pub fn text_search(&self) -> TextSearch<'a> {
        TextSearch::new(self.markings, self.known)
    }

    pub fn record_search(&mut self, visit: Visit<'_>, search: TextSearch<'_>) {
        let (markings, hits) = search.finish();
        self.record_all(visit, markings);
        for (column, found) in hits {
            let all = self.file(visit).hits.entry(column).or_default();
            found.0.iter().for_each(|value| all.add(value));
        }
    }

    /// Real packages hold broken files, such as their own tests' data, so reviewers may waive
    /// damage within an archive. A rule file is no such data.
    fn record_damage(&mut self, visit: Visit<'_>, finding: Finding) {
        if visit.place.archives == 0 || finding.line.is_some() {
            self.record(visit, finding);
        } else {
            self.record(visit, waivable(finding, "unopened", ""));
        }
    }

    /// Records findings, and returns whether one of them is an error that is not waived.
    pub fn record_all(&mut self, visit: Visit<'_>, findings: Vec<Finding>) -> bool {
        let mut has_error = false;
        for finding in findings {
            has_error |= self.record(visit, finding);
        }
        has_error
    }

    /// Records a finding, or counts it with the same one in an earlier member of the same file.
    /// Returns whether it is an error that is not waived.
    pub fn record(&mut self, visit: Visit<'_>, finding: Finding) -> bool {
        let file = InputFile {
            name: visit.name.to_owned(),
            ..self.job.items[self.item].file.clone()
        };
        let mut finding = file.attribute(finding);
        // The digest tells apart the delivered files, even where nothing can be waived.
        finding.file_digest = file.delivered;
        let is_error = finding.severity == Severity::Error;
        let is_same = |earlier: &&mut Finding| {
            earlier.file_digest == finding.file_digest && earlier.problem == finding.problem
        };
        match self.findings.iter_mut().find(is_same) {
            Some(earlier) if earlier.file != finding.file => earlier.count += 1,
            Some(_) => {}
            None => self.findings.push(finding),
        }
        is_error
    }

    fn send(&mut self, message: &Message) -> Result<()> {
        Ok(protocol::write_json(self.output, message)?)
    }
}

/// Lets two reviewers waive a finding under the name `rule`. `remedy` is for one that has no hint.
pub(super) fn waivable(finding: Finding, rule: &str, remedy: &str) -> Finding {
    let remedy = finding.hint.as_deref().unwrap_or(remedy);
    let hint =
        format!("{remedy}; or two reviewers can let it pass with `icelock waive --rule {rule}`");
    Finding {
        rule: Some(rule.to_owned()),
        hint: Some(hint),
        ..finding
    }
}

fn quotation_warning() -> Finding {
    Finding::warning(
        Check::Scan,
        "scan rules match in it, as they do in rules and advisories that quote what is looked for",
    )
}
