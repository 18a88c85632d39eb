//! Copying a delivery's files into the vault. Only matching checksums prove that it has fully arrived.

use std::io::Read;
use std::time::Duration;

use icelock_site::{Vault, durable};
use icelock_trust::{Check, Digest, FileDigest, Finding, Listed, Report, Result, Task, text};
use icelock_validators::InputFile;

use crate::Landing;
use crate::admission::Authenticated;
use crate::arrival::{Arrival, Seen};
use crate::folder::{Folder, Stamp, base_name, beside_manifest};
use crate::strays::kept_at;

pub enum Gathering {
    /// Says for what.
    Waiting(String),
    Done(Gathered),
}

/// All of a delivery that will come. The vault keeps it, whether or not it matches.
pub struct Gathered {
    files: Vec<FileDigest>,
    findings: Vec<Finding>,
}

/// Files in the vault that have the digests that were signed.
pub struct Sealed {
    files: Vec<InputFile>,
}

impl Landing<'_> {
    /// With `is_final`, nothing more will arrive, and what is missing or different becomes a finding.
    pub(crate) fn gather(
        &self,
        delivery: &Authenticated<'_>,
        folder: &Folder,
        arrival: &mut Arrival,
        is_final: bool,
    ) -> Result<Gathering> {
        let listed: Vec<(&Listed, String)> = delivery
            .manifest()
            .files
            .iter()
            .map(|file| (file, beside_manifest(&arrival.manifest, &file.name)))
            .collect();
        let is_sealed = |arrival: &Arrival, file: &Listed, name: &str| {
            arrival.seen.get(name).is_some_and(|seen| seen.digest == file.digest)
        };
        let regular = |name: &str| folder.entries.get(name).filter(|entry| entry.is_regular);
        // A file that came long before its manifest has been set aside by now.
        let set_aside = |file: &Listed| {
            Some(self.site.layout.set_aside().join(kept_at(&file.digest, &file.name)))
                .filter(|path| arrival.media.is_none() && path.is_file())
        };
        let open: Vec<_> = listed
            .iter()
            .filter(|(file, name)| !is_sealed(arrival, file, name))
            .map(|(file, name)| (*file, name, regular(name), set_aside(file)))
            .collect();

        let absent = Vec::from_iter(
            open.iter().filter(|(_, _, entry, early)| entry.is_none() && early.is_none()).map(|(file, ..)| &file.name),
        );
        if !is_final && !absent.is_empty() {
            return Ok(Gathering::Waiting(format!("waiting for {} to arrive", some_of(&absent))));
        }
        let task = self.monitor.task(
            "copying to the vault",
            open.iter().filter_map(|(_, _, entry, _)| Some(entry.as_ref()?.stamp.bytes)).sum(),
        );
        for (file, name, entry, early) in open {
            if let Some(entry) = entry {
                // A large file that is still growing would otherwise be copied again at every pass.
                let is_restless = entry.stamp.age() < Duration::from_millis((entry.stamp.bytes / 100_000).min(5000));
                if !is_final && arrival.seen.get(name).is_some_and(|seen| seen.stamp == entry.stamp || is_restless) {
                    continue;
                }
            }
            let aside =
                early.filter(|_| entry.is_none()).map(|path| Folder::list(durable::parent(&path))).transpose()?;
            let source = match &aside {
                Some(aside) => aside.entries.get(base_name(name)).map(|entry| aside.open(entry)),
                None => entry.map(|entry| folder.open(entry)),
            };
            if let Some((mut source, stamp)) = source.transpose()?.flatten() {
                arrival.seen.insert(
                    name.clone(),
                    copy(self.vault, &mut source, stamp, |digest| is_final || digest == file.digest, &task)?,
                );
            }
        }

        let unsealed = Vec::from_iter(listed.iter().filter(|(file, name)| !is_sealed(arrival, file, name)));
        if !is_final && !unsealed.is_empty() {
            let names = Vec::from_iter(unsealed.iter().map(|(file, _)| &file.name));
            return Ok(Gathering::Waiting(format!("waiting for {} to match the manifest", some_of(&names))));
        }
        let kept = |name: &str| arrival.seen.get(name).filter(|seen| seen.in_vault);
        let files = listed.iter().filter_map(|(file, name)| {
            kept(name).map(|seen| FileDigest { name: file.name.clone(), digest: seen.digest, bytes: seen.bytes })
        });
        let findings = unsealed.iter().map(|(file, name)| {
            mismatch(
                file,
                kept(name).map(|seen| (seen.digest, seen.bytes)),
                folder.entries.get(name).is_some_and(|entry| !entry.is_regular),
            )
        });
        Ok(Gathering::Done(Gathered { files: files.collect(), findings: findings.collect() }))
    }
}

impl Gathered {
    pub fn files(&self) -> &[FileDigest] {
        &self.files
    }

    pub fn seal(self, vault: &Vault, unlisted: Vec<Finding>, report: &mut Report) -> Option<Sealed> {
        let bytes: u64 = self.files.iter().map(|file| file.bytes).sum();
        let detail =
            format!("SHA-256 of {}, {}", text::counted(self.files.len(), "file"), text::counted(bytes, "byte"));
        let input = |file: FileDigest| InputFile {
            path: vault.path(&file.digest),
            holds_rows: !Listed::is_attachment(&file.name),
            bytes: file.bytes,
            name: file.name,
        };
        report
            .ran(Check::Checksum, detail, self.findings.into_iter().chain(unlisted))
            .then(|| Sealed { files: self.files.into_iter().map(input).collect() })
    }
}

impl Sealed {
    pub fn files(&self) -> &[InputFile] {
        &self.files
    }
}

/// What is wrong with a listed file, given the digest and length of what was found under its name.
pub fn mismatch(file: &Listed, found: Option<(Digest, u64)>, is_special: bool) -> Finding {
    let (problem, hint) = match found {
        _ if is_special => ("this is a link or a device, not a regular file".to_owned(), "send the file itself"),
        None => ("the manifest lists this file, but it is missing".to_owned(), "send the whole delivery again"),
        Some((digest, bytes)) => (
            format!(
                "this file does not match the manifest: its {} have SHA-256 {}, not {}",
                text::counted(bytes, "byte"),
                digest.short(),
                file.digest.short()
            ),
            "it was changed or cut short after signing; send the whole delivery again",
        ),
    };
    Finding::error(Check::Checksum, problem).in_file(&file.name).hint(hint)
}

pub fn copy(
    vault: &Vault,
    source: &mut impl Read,
    stamp: Stamp,
    keep: impl FnOnce(Digest) -> bool,
    task: &Task,
) -> Result<Seen> {
    let hashed = vault.copy_in(source, task)?;
    let seen = Seen { stamp, digest: hashed.digest, bytes: hashed.bytes, in_vault: keep(hashed.digest) };
    if seen.in_vault {
        hashed.keep()?;
    }
    Ok(seen)
}

fn some_of(names: &[&String]) -> String {
    match names {
        [first, second, rest @ ..] if rest.len() > 1 => format!("{first}, {second} and {} more", rest.len()),
        few => text::list(few),
    }
}
