//! The pipeline's step that ties a delivery's files to its signed manifest.

use icelock_base::{Check, Finding, Result, text};
use icelock_ledger::{ImportDossier, Request};
use icelock_site::LocalCopy;
use icelock_validators::InputFile;

use crate::Landing;
use crate::admission::Admitted;
use crate::case::Case;
use crate::inbox::gather::{Gathered, GatheredFile};

/// An admitted delivery whose files in the vault have the checksums that were signed.
pub struct Sealed<'a> {
    admitted: Admitted<'a>,
    files: Vec<InputFile>,
    /// If the vault is in S3, these keep the downloaded files on this machine.
    copies: Vec<LocalCopy>,
}

/// Returns `None` if a file is missing or does not match the manifest.
pub fn seal<'a>(
    landing: &Landing<'_>,
    request: &Request,
    admitted: Admitted<'a>,
    mut gathered: Gathered,
    case: &mut Case,
) -> Result<Option<Sealed<'a>>> {
    let bytes: u64 = gathered
        .files
        .iter()
        .map(|gathered| gathered.file.bytes)
        .sum();
    let mut detail = format!(
        "{} of {}, {}",
        gathered.algorithm,
        text::counted(gathered.files.len(), "file"),
        text::counted(bytes, "byte")
    );
    if request.is_unsigned() && case.import.wrappers.is_empty() {
        detail = "no checksum file".to_owned();
        let warning = Finding::warning(
            Check::Checksum,
            "no checksum file came with it, so it may have been cut short",
        );
        gathered
            .findings
            .push(warning.hint("compare its number of rows with what the sender says"));
    } else if request.is_unsigned() {
        detail = "as its unsigned checksum file states".to_owned();
    } else if !request.has_manifest() {
        detail = "the signature is over the file itself".to_owned();
    }
    if !case
        .report
        .record_check(Check::Checksum, detail, gathered.findings)
    {
        return Ok(None);
    }

    let task = landing.monitor.task("fetching from the vault", bytes);
    let mut files = Vec::new();
    let mut copies = Vec::new();
    for GatheredFile { file, holds_rows } in gathered.files {
        if case.import.wrappers.contains(&file.name) {
            continue;
        }
        let copy = landing.vault.fetch(&file.digest, &task)?;
        files.push(InputFile {
            path: copy.path.clone(),
            holds_rows,
            bytes: file.bytes,
            name: file.name,
            delivered: Some(file.digest),
            waived: Vec::new(),
            is_escaped: false,
            is_scanned: false,
        });
        copies.push(copy);
    }
    Ok(Some(Sealed {
        admitted,
        files,
        copies,
    }))
}

impl<'a> Sealed<'a> {
    pub fn admitted(&self) -> &Admitted<'a> {
        &self.admitted
    }

    pub fn files(&self) -> &[InputFile] {
        &self.files
    }

    /// Takes out the files that are to be replaced by one.
    pub fn take_files(&mut self, is_taken: impl Fn(&InputFile) -> bool) -> Vec<InputFile> {
        self.files.extract_if(.., |file| is_taken(file)).collect()
    }

    pub fn add(&mut self, file: InputFile, copy: LocalCopy) {
        self.files.push(file);
        self.copies.push(copy);
    }

    /// Puts the content of the encrypted file at this position in that file's place.
    pub fn replace(&mut self, position: usize, content: InputFile, copy: LocalCopy) {
        self.files[position] = content;
        self.copies.push(copy);
    }

    /// Returns the files together with what the dossier says about how to read them.
    pub fn for_inspection(&self, import: &ImportDossier) -> Vec<InputFile> {
        let mut files = self.files.clone();
        for file in &mut files {
            let waivers = import
                .waivers
                .iter()
                .filter(|waived| Some(waived.file) == file.delivered);
            file.waived = waivers.map(|waived| waived.rule.clone()).collect();
            file.is_escaped = import.is_escaped;
        }
        files
    }
}
