//! Holding a delivery of files against what its feed allows. For such a feed, this is the check
//! `contract`.

use std::collections::BTreeSet;

use bytesize::ByteSize;
use icelock_base::{Check, Finding, Report, text};
use icelock_ledger::{FileSet, TypedFile};
use icelock_site::{Companion, FileFeed, FileType};
use icelock_trust::safe_relative_name;
use icelock_validators::{Facts, InputFile};

use super::FileSummary;

/// The longest name of a file or a folder that most file systems allow, in bytes.
const LONGEST_NAME: usize = 255;

/// Returns the errors that need no look inside the files.
pub(super) fn check_sizes_and_names(settings: &FileFeed, files: &[InputFile]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let too_large = |what: &str, bytes: u64, most: u64, setting: &str| {
        let problem = format!(
            "{what} has {}, and the feed allows {}",
            text::counted(bytes, "byte"),
            ByteSize(most)
        );
        error(problem).hint(format!(
            "have `{setting}` raised, and run `icelock recheck`"
        ))
    };
    let total = files.iter().map(|file| file.bytes).sum();
    if let Some(most) = settings.max_size.filter(|most| total > *most) {
        findings.push(too_large("the delivery", total, most, "max_size"));
    }

    let folders = BTreeSet::from_iter(files.iter().flat_map(|file| {
        file.name
            .match_indices('/')
            .map(|(end, _)| &file.name[..end])
    }));
    let mut names = BTreeSet::new();
    for InputFile { name, bytes, .. } in files {
        if let Some(most) = settings.max_file_size.filter(|most| bytes > most) {
            findings.push(too_large("this file", *bytes, most, "max_file_size").in_file(name));
        }
        let is_storable = safe_relative_name(name).is_ok_and(|safe| safe == *name)
            && text::printable(name) == *name
            && name.split('/').all(|part| part.len() <= LONGEST_NAME);
        if !is_storable {
            findings.push(
                error("a file cannot be given out under this name")
                    .in_file(name)
                    .hint("rename it"),
            );
        } else if !names.insert(name) || folders.contains(name.as_str()) {
            findings.push(
                error("another file, or a folder, has this name too")
                    .in_file(name)
                    .hint("rename one of them"),
            );
        }
    }
    Finding::first_few(findings)
}

/// Returns the names of the files in which the delivery's models have their weights, and reports
/// those that did not come.
pub(super) fn weight_files(
    files: &[InputFile],
    facts: &Facts,
    report: &mut Report,
) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let mut findings = Vec::new();
    for (model, found) in files.iter().zip(&facts.files) {
        let folder = &model.name[..model.name.rfind('/').map_or(0, |slash| slash + 1)];
        for location in &found.weight_files {
            let name = format!(
                "{folder}{}",
                location.replace('\\', "/").trim_start_matches("./")
            );
            if !files.iter().any(|file| file.name == name) {
                let problem = format!(
                    "its weights are in {:?}, which did not come",
                    text::clipped(location)
                );
                findings.push(
                    Finding::error(Check::Format, problem)
                        .in_file(&model.name)
                        .hint("send that file with it"),
                );
            }
            names.insert(name);
        }
    }
    if !findings.is_empty() {
        report.record_check(
            Check::Format,
            "the models' weights",
            Finding::first_few(findings),
        );
    }
    names
}

/// Checks the files' types, their companions and their makers' signatures.
pub(super) fn check(
    settings: &FileFeed,
    set: &FileSet,
    summary: &FileSummary,
    weights: &BTreeSet<String>,
    report: &mut Report,
) {
    // A pickle has a finding of its own, which can be waived.
    let is_refused = |kind: &FileType| !kind.is_among(&set.types) && *kind != FileType::Pickle;
    let mut findings = Vec::new();
    for TypedFile { file, kind } in &set.files {
        if *kind == Some(FileType::Binary) && weights.contains(&file.name) {
            continue;
        }
        if let Some(kind) = kind.filter(is_refused) {
            let problem = format!(
                "by its content this file has the type {kind}, and the feed allows {}",
                text::list(&set.types)
            );
            let hint = "leave it out, or have its type added to `types` and run `icelock recheck`";
            findings.push(error(problem).in_file(&file.name).hint(hint));
        }
    }
    findings = Finding::first_few(findings);

    // Of a file that was not opened, nothing more is known.
    if report.has_errors() {
        if !findings.is_empty() {
            report.record_check(Check::Contract, "the files' types", findings);
        }
        return;
    }
    if set.files.is_empty() {
        findings.push(error("the delivery has no file to publish").hint("send the files with it"));
    }
    let replaces = [FileType::Yara, FileType::Osv]
        .into_iter()
        .filter(|kind| settings.types.contains(kind));
    let mut required = settings.requires.clone();
    required.extend(
        replaces
            .map(Companion::OfType)
            .filter(|companion| !settings.requires.contains(companion)),
    );
    for companion in required
        .iter()
        .filter(|companion| !has_companion(companion, set, summary))
    {
        let hint = match companion {
            Companion::OfType(FileType::Sbom) => {
                "send one with it, in CycloneDX (JSON or XML) or SPDX 2 (JSON or tags)"
            }
            _ => "send one with it",
        };
        findings.push(
            error(format!(
                "the feed requires {companion}, and the delivery has none"
            ))
            .hint(hint),
        );
    }
    let kinds = BTreeSet::from_iter(set.files.iter().filter_map(|typed| typed.kind));
    let detail = format!(
        "{}: {}",
        text::counted(set.files.len(), "file"),
        text::list(kinds)
    );
    report.record_check(Check::Contract, detail, findings);

    if !settings.cosign_keys.is_empty() {
        check_signatures(settings, set, summary, report);
    }
}

fn has_companion(companion: &Companion, set: &FileSet, summary: &FileSummary) -> bool {
    match companion {
        // These may also come inside an archive.
        Companion::OfType(FileType::Sbom) => summary.components.is_some(),
        Companion::OfType(FileType::Yara) => !summary.rules.is_empty(),
        Companion::OfType(FileType::Osv) => summary.advisories.is_some(),
        _ => set.files.iter().any(|typed| {
            companion.is_met_by(&typed.file.name, typed.kind.unwrap_or(FileType::Binary))
        }),
    }
}

fn check_signatures(
    settings: &FileFeed,
    set: &FileSet,
    summary: &FileSummary,
    report: &mut Report,
) {
    let keys = text::list(settings.cosign_keys.iter().map(|key| &key.name));
    let mut findings = Vec::new();
    for (TypedFile { file, kind }, described) in set.files.iter().zip(&summary.files) {
        if described.is_signed || kind.is_some_and(FileType::is_companion) {
            continue;
        }
        let hint = match kind {
            Some(FileType::Oci) => {
                "send the image with its signature, as `cosign save` or `oras cp -r` writes them"
            }
            _ => "send the bundle or the signature that `cosign sign-blob` made of this very file",
        };
        let problem = format!("it has no valid signature by the cosign key in {keys}");
        findings.push(error(problem).in_file(&file.name).hint(hint));
    }
    report.record_check(
        Check::Contract,
        format!("its maker's signatures, by {keys}"),
        Finding::first_few(findings),
    );
}

fn error(problem: impl Into<String>) -> Finding {
    Finding::error(Check::Contract, problem)
}
