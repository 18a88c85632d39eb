//! Deliveries to a feed of files. They take the same steps as rows do. Their files stay in the
//! vault as they came, and the rows that are staged are a list of them.

mod advisories;
mod allowed;
mod folder;
mod listing;
mod rules;

use std::collections::BTreeMap;

use icelock_base::{Check, Digest, FileDigest, Finding, Result};
use icelock_lakehouse::Table;
use icelock_ledger::{FileSet, ImportDossier, Inspected, Request, TypedFile};
use icelock_site::{Feed, FileFeed, FileType};
use icelock_validators::{
    Advisories, Brief, Component, Facts, InputFile, Inspection, Inspector, Labelling, RuleSet,
    Vulnerability, unflattened_name,
};
use serde::{Deserialize, Serialize};

pub use self::rules::{Trial, rule_sources};
use crate::Landing;
use crate::case::Case;
use crate::content::Passed;
use crate::seal::Sealed;

/// What a delivery's files hold. It is stored as an annex, and compared with that of the feed's
/// last published delivery.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct FileSummary {
    /// One for each of the files in the dossier, in their order.
    pub files: Vec<Described>,
    /// What its bills of materials list, if it has any.
    pub components: Option<Vec<Component>>,
    pub vulnerabilities: Vec<Vulnerability>,
    /// The OSV records in which the components were looked up.
    pub looked_up_in: Option<Advisories>,
    /// The OSV records that the delivery itself brings.
    pub advisories: Option<Advisories>,
    /// A digest of each scan rule that it brings, by the rule's name.
    pub rules: BTreeMap<String, Digest>,
    pub trial: Option<Trial>,
}

/// What is known about one file.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Described {
    pub members: u64,
    pub executables: u64,
    pub is_signed: bool,
    pub details: Vec<(String, String)>,
}

/// Everything that is needed to check one delivery of files.
pub(crate) struct FileChecker<'a> {
    pub landing: &'a Landing<'a>,
    pub request: &'a Request,
    pub feed: &'a Feed,
    pub settings: &'a FileFeed,
    pub table: &'a Table,
    /// The folder under the table's `data/` in which the list is written.
    pub folder: &'a str,
    pub rules: &'a RuleSet,
}

impl FileChecker<'_> {
    /// Examines the files, and writes the list of them. Returns `None` if a check failed.
    pub fn check(&self, sealed: &Sealed<'_>, case: &mut Case) -> Result<Option<Passed>> {
        let Self {
            landing,
            request,
            settings,
            ..
        } = *self;
        let files =
            with_published_names(request, sealed.for_inspection(&case.import), &case.import);
        let mut set = FileSet {
            types: settings.allowed_types(),
            executables: settings.executables,
            ..FileSet::default()
        };
        case.import.file_set = Some(set.clone());

        // What is too large is refused before any time is spent on it.
        let oversized = allowed::check_sizes_and_names(settings, &files);
        if !oversized.is_empty() {
            case.report
                .record_check(Check::Contract, "the files' sizes and names", oversized);
            return Ok(None);
        }
        let inspection = self.examine(&files, &set, case)?;
        case.inspected = Some(Inspected::new(
            RuleSet::scanner(),
            self.rules.count,
            self.rules.digest,
            inspection.sandboxed,
            inspection.clamav,
        ));
        case.report.extend(inspection.report);

        let mut facts = inspection.facts;
        let mut summary = FileSummary::of(&facts);
        let weights = allowed::weight_files(&files, &facts, &mut case.report);
        for (file, found) in files.iter().zip(&mut facts.files) {
            if is_published(file, found.kind, &set)
                && let Some(digest) = file.delivered
            {
                let file = FileDigest {
                    name: file.name.clone(),
                    digest,
                    bytes: file.bytes,
                };
                set.files.push(TypedFile {
                    file,
                    kind: found.kind,
                });
                summary.files.push(Described {
                    members: found.members,
                    executables: found.executables,
                    is_signed: found.is_signed,
                    details: std::mem::take(&mut found.details),
                });
            }
        }
        allowed::check(settings, &set, &summary, &weights, &mut case.report);
        if !case.report.has_errors() {
            if let Some(warning) = self.out_of_order_warning()? {
                case.report
                    .record_check(Check::Sequence, "its place in the feed", [warning]);
            }
            landing.look_up_components(self.feed, &mut set, &mut summary, &mut case.report)?;
        }
        if !case.report.has_errors() && settings.brings(FileType::Yara) {
            summary.trial =
                landing.try_rules(self.feed, settings, &facts.rule_files, &mut case.report)?;
        }

        let annexes = case.annexes.entry(0).or_default();
        annexes.file_summary = Some(summary);
        let mut passed = None;
        if !case.report.has_errors() {
            let written = landing.write_listing(request.id, &set, self.table, self.folder)?;
            annexes.rule_files = facts.rule_files;
            annexes.landmarks = Some(listing::landmarks(&set));
            case.import.rows = Some(written.rows);
            passed = Some(Passed::Rows(written, None));
        }
        case.import.file_set = Some(set);
        Ok(passed)
    }

    fn examine(&self, files: &[InputFile], set: &FileSet, case: &Case) -> Result<Inspection> {
        let site = self.landing.site;
        let labelling = Labelling {
            scheme: site.labels.clone(),
            label: case.import.label.clone().unwrap_or_default(),
            column: None,
        };
        let scratch = site.layout.scratch();
        let inspector = Inspector {
            rules: Some(self.rules),
            labelling: Some(&labelling),
            ..Inspector::plain(&site.inspection, &scratch, self.landing.monitor)
        };
        let cosign_keys = self
            .settings
            .cosign_keys
            .iter()
            .map(|key| key.content.to_vec())
            .collect();
        inspector.examine(
            files,
            &Brief {
                cosign_keys,
                ..brief_for(set)
            },
        )
    }

    /// The delivery with the highest number is the one in force, whenever it was approved.
    fn out_of_order_warning(&self) -> Result<Option<Finding>> {
        let newest = self
            .landing
            .ledger
            .read()?
            .published_deliveries(&self.feed.name)?
            .pop();
        let Some(newest) = newest.filter(|newest| newest.sequence() > self.request.sequence())
        else {
            return Ok(None);
        };
        let problem = format!(
            "{} has a higher sequence number, so that stays the feed's latest delivery",
            newest.id
        );
        Ok(Some(Finding::warning(Check::Sequence, problem)))
    }
}

impl FileSummary {
    /// Sums up what is about the delivery as a whole. An SBOM that was sent as a file of its own
    /// takes the place of any in an archive.
    fn of(facts: &Facts) -> Self {
        let has_own_sbom = facts
            .files
            .iter()
            .any(|file| file.kind == Some(FileType::Sbom));
        let mut components = None::<Vec<Component>>;
        for file in &facts.files {
            if let Some(listed) = &file.components
                && (file.kind == Some(FileType::Sbom) || !has_own_sbom)
            {
                components
                    .get_or_insert_default()
                    .extend(listed.iter().cloned());
            }
        }
        if let Some(components) = &mut components {
            components.sort();
            components.dedup();
        }
        let mut rules = BTreeMap::<String, Digest>::new();
        for (name, digest) in facts.rule_files.iter().flat_map(|file| &file.rules) {
            // Each file has a namespace of its own, so two can have a rule of one name.
            rules
                .entry(name.clone())
                .and_modify(|other| *other = Digest::of_parts(&[other.bytes(), digest.bytes()]))
                .or_insert(*digest);
        }
        Self {
            components,
            advisories: Some(facts.advisories.clone()).filter(|advisories| advisories.records > 0),
            rules,
            ..Self::default()
        }
    }
}

impl Landing<'_> {
    /// Returns what today's scanners find in a published delivery's files.
    pub(crate) fn examine_again(
        &self,
        files: &[InputFile],
        set: &FileSet,
        inspector: &Inspector<'_>,
    ) -> Result<Vec<Finding>> {
        let mut findings = inspector.examine(files, &brief_for(set))?.report.findings;
        // A match in rules or advisories is a warning without a rule, which reviewers have seen.
        findings.retain(|finding| finding.is_error() || finding.rule.is_some());
        Ok(findings)
    }

    /// Checks again, just before a delivery of files is published, that the vault has them
    /// unaltered, and looks its components up in any newer OSV records. Returns what was found.
    pub(crate) fn recheck_files(&self, request: &Request, case: &mut Case) -> Result<Vec<Finding>> {
        let Some(set) = &mut case.import.file_set else {
            return Ok(Vec::new());
        };
        let task = self.monitor.task(
            "verifying the vault",
            set.files.iter().map(|typed| typed.file.bytes).sum(),
        );
        for TypedFile { file, .. } in &set.files {
            if self.vault.find_damage(&file.digest, &task)?.is_some() {
                let finding = Finding::error(
                    Check::Checksum,
                    "the vault's copy was altered or lost after it was checked",
                );
                return Ok(vec![
                    finding
                        .in_file(&file.name)
                        .hint("have the delivery sent again"),
                ]);
            }
        }
        let Some((summary, findings)) = self.look_up_again(request, set)? else {
            return Ok(Vec::new());
        };
        case.annexes.entry(0).or_default().file_summary = Some(summary);
        Ok(findings)
    }

    /// Returns the summary of a delivery's files, unless a purge has erased it.
    fn file_summary(&self, set: &FileSet) -> Result<Option<FileSummary>> {
        match &set.summary {
            Some(annex) => self.ledger.read()?.annex_unless_erased(annex),
            None => Ok(None),
        }
    }
}

fn brief_for(set: &FileSet) -> Brief {
    Brief {
        types: set.types.clone(),
        executables: set.executables,
        ..Brief::default()
    }
}

/// Gives the files the names that they had before `icelock pack` or a bag changed them. An
/// attachment keeps its name.
fn with_published_names(
    request: &Request,
    mut files: Vec<InputFile>,
    import: &ImportDossier,
) -> Vec<InputFile> {
    let is_bag = import
        .attachments
        .iter()
        .any(|name| name == icelock_trust::bag::DECLARATION);
    let manifest = request
        .manifest()
        .map_or("", |manifest| manifest.name.as_str());
    let manifest = manifest.rsplit('/').next().unwrap_or(manifest);
    for file in &mut files {
        file.name = match file.name.strip_prefix("data/") {
            Some(in_payload) if is_bag => in_payload.to_owned(),
            _ => unflattened_name(manifest, &file.name),
        };
    }
    files
}

/// The files that only describe the delivery, such as a bag's tags, are scanned and not published.
/// A maker's provenance is published if the feed allows its type.
fn is_published(file: &InputFile, kind: Option<FileType>, set: &FileSet) -> bool {
    let is_allowed = kind.is_some_and(|kind| kind.is_among(&set.types));
    file.holds_rows || (file.name.ends_with("provenance.json") && is_allowed)
}
