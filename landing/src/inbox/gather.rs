//! Copying a delivery's files into the vault. Only matching checksums prove that it has fully arrived.

use std::io::Read;

use icelock_base::{Check, Digest, FileDigest, Finding, Result, Task, text};
use icelock_site::{Vault, failpoint};
use icelock_trust::{Checksum, ListedFile};

use crate::Landing;
use crate::admission::Authenticated;
use crate::inbox::arrival::{Arrival, Seen};
use crate::inbox::folder::{Entry, Folder, Stamp, base_name, beside_manifest};

pub enum Gathering {
    /// Says for what.
    Waiting(String),
    Done(Gathered),
}

/// All of a delivery that will come. The vault keeps it, whether or not it matches.
pub struct Gathered {
    /// Each with whether it holds rows.
    pub files: Vec<(FileDigest, bool)>,
    archive: Option<FileDigest>,
    pub algorithm: &'static str,
    /// These say which files are missing, do not match, or are not listed.
    pub findings: Vec<Finding>,
}

/// A file that a manifest lists, and its name within the folder.
struct Wanted<'a> {
    file: &'a ListedFile,
    name: String,
    /// Of the content with its checksum, once that is known.
    digest: Option<Digest>,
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
        let wanted = self.wanted(delivery, &arrival.manifest)?;
        // No amount of waiting makes a manifest match its own digest.
        let is_final = is_final || wanted.iter().any(|wanted| wanted.name == arrival.manifest);

        let (mut sources, mut absent) = (Vec::new(), Vec::new());
        for wanted in wanted.iter().filter(|wanted| !wanted.is_sealed(arrival)) {
            match folder.entries.get(&wanted.name).filter(|entry| entry.is_regular) {
                Some(entry) => sources.push((wanted, Origin::Arrived(entry))),
                None => match self.find_set_aside(wanted.file)?.filter(|_| arrival.media.is_none()) {
                    Some(aside) => sources.push((wanted, Origin::SetAside(aside))),
                    None => absent.push(wanted),
                },
            }
        }
        if !is_final && !absent.is_empty() {
            return Ok(Gathering::Waiting(match &arrival.media {
                Some(media) => {
                    format!("waiting for `icelock ingest {}` to be run again: it was interrupted", media.display())
                }
                None => format!("waiting for {} to arrive", some_of(&absent)),
            }));
        }
        let is_final = self.copy_sources(sources, folder, arrival, is_final)? && is_final;
        let wanted = self.wanted(delivery, &arrival.manifest)?;

        let unsealed = Vec::from_iter(wanted.iter().filter(|wanted| !wanted.is_sealed(arrival)));
        if !is_final && !unsealed.is_empty() {
            return Ok(Gathering::Waiting(format!("waiting for {} to match the manifest", some_of(&unsealed))));
        }
        let files = wanted.iter().filter_map(|wanted| Some((wanted.kept(arrival)?, wanted.file.holds_rows))).collect();
        Ok(Gathering::Done(Gathered {
            files,
            archive: arrival.kept_archive(),
            algorithm: wanted.last().map_or("SHA-256", |wanted| wanted.file.checksum.algorithm()),
            findings: unsealed.iter().map(|wanted| wanted.finding(folder, arrival)).collect(),
        }))
    }

    fn wanted<'d>(&self, delivery: &'d Authenticated<'_>, manifest: &str) -> Result<Vec<Wanted<'d>>> {
        let one = |file: &'d ListedFile| {
            Ok(Wanted {
                file,
                name: beside_manifest(manifest, &file.name),
                digest: self.vault.digest_of(&file.checksum)?,
            })
        };
        delivery.manifest().files.iter().map(one).collect()
    }

    /// Returns whether the sender left them alone meanwhile. If not, a mismatch says nothing about the delivery.
    fn copy_sources(
        &self,
        sources: Vec<(&Wanted<'_>, Origin<'_>)>,
        folder: &Folder,
        arrival: &mut Arrival,
        is_final: bool,
    ) -> Result<bool> {
        let mut were_left_alone = true;
        let bytes =
            sources.iter().map(|(_, origin)| if let Origin::Arrived(entry) = origin { entry.stamp.bytes } else { 0 });
        let task = self.monitor.task("copying to the vault", bytes.sum());
        for (wanted, origin) in sources {
            let listed = if let Origin::Arrived(entry) = origin { Some(entry.stamp) } else { None };
            let opened = match origin {
                Origin::Arrived(entry)
                    if !is_final && !is_worth_hashing(entry.stamp, arrival.seen.get(&wanted.name)) =>
                {
                    None
                }
                Origin::Arrived(entry) => folder.open(entry)?,
                Origin::SetAside(aside) => {
                    aside.entries.get(base_name(&wanted.name)).map(|entry| aside.open(entry)).transpose()?.flatten()
                }
            };
            let Some((source, stamp)) = opened else {
                were_left_alone &= listed.is_none();
                continue;
            };
            failpoint::at(format_args!("reading {}", wanted.name))?;
            let is_as_listed = || source.metadata().is_ok_and(|now| Stamp::of(&now) == listed.unwrap_or(stamp));
            let seen =
                copy(self.vault, &source, stamp, Some(wanted.file.checksum), || is_final && is_as_listed(), &task)?;
            were_left_alone &= seen.in_vault;
            arrival.seen.insert(wanted.name.clone(), seen);
        }
        Ok(were_left_alone)
    }
}

enum Origin<'a> {
    Arrived(&'a Entry),
    /// It came long before its manifest.
    SetAside(Folder),
}

impl Wanted<'_> {
    fn is_sealed(&self, arrival: &Arrival) -> bool {
        arrival.seen.get(&self.name).is_some_and(|seen| seen.in_vault && Some(seen.digest) == self.digest)
    }

    fn kept(&self, arrival: &Arrival) -> Option<FileDigest> {
        let seen = arrival.seen.get(&self.name).filter(|seen| seen.in_vault)?;
        Some(FileDigest { name: self.file.name.clone(), digest: seen.digest, bytes: seen.bytes })
    }

    fn finding(&self, folder: &Folder, arrival: &Arrival) -> Finding {
        if self.name == arrival.manifest {
            let finding = Finding::error(Check::Checksum, "the manifest lists itself").in_file(&self.file.name);
            return finding.hint("name the data files to sha256sum instead of using *, and send the delivery again");
        }
        let is_special = folder.entries.get(&self.name).is_some_and(|entry| !entry.is_regular);
        mismatch(self.file, self.kept(arrival).map(|kept| (kept.digest, kept.bytes)), is_special)
    }
}

/// After a mismatch, a file is hashed again only once it has changed and then rested.
fn is_worth_hashing(stamp: Stamp, before: Option<&Seen>) -> bool {
    before.is_none_or(|seen| seen.stamp != stamp && stamp.has_rested())
}

impl Gathered {
    pub fn files(&self) -> Vec<FileDigest> {
        self.files.iter().map(|(file, _)| file).chain(&self.archive).cloned().collect()
    }

    pub fn attachments(&self) -> Vec<String> {
        let listed = self.files.iter().filter(|(_, holds_rows)| !holds_rows).map(|(file, _)| file);
        listed.chain(&self.archive).map(|file| file.name.clone()).collect()
    }
}

/// What is wrong with a listed file, given the digest and length of what was found under its name.
pub fn mismatch(file: &ListedFile, found: Option<(Digest, u64)>, is_special: bool) -> Finding {
    let (problem, hint) = match found {
        _ if is_special => ("this is a link or a device, not a regular file".to_owned(), "send the file itself"),
        None => ("the manifest lists this file, but it is missing".to_owned(), "send the whole delivery again"),
        Some((digest, bytes)) => (
            match file.checksum {
                Checksum::Sha256(stated) => format!(
                    "this file does not match the manifest: its {} have SHA-256 {}, not {}",
                    text::counted(bytes, "byte"),
                    digest.short(),
                    stated.short()
                ),
                Checksum::Sha512(_) => format!(
                    "this file does not match the manifest: its {} have another SHA-512",
                    text::counted(bytes, "byte")
                ),
            },
            "it was changed or cut short after signing; send the whole delivery again",
        ),
    };
    Finding::error(Check::Checksum, problem).in_file(&file.name).hint(hint)
}

/// The copy is kept if it has the `stated` checksum, or is to be kept `anyway`.
pub fn copy(
    vault: &Vault,
    source: impl Read,
    stamp: Stamp,
    stated: Option<Checksum>,
    anyway: impl FnOnce() -> bool,
    task: &Task,
) -> Result<Seen> {
    let hashed = vault.copy_in(source, stated.is_some_and(|stated| stated.is_sha512()), task)?;
    let in_vault = stated == Some(hashed.sha512.unwrap_or(Checksum::Sha256(hashed.digest))) || anyway();
    let seen = Seen { stamp, digest: hashed.digest, bytes: hashed.bytes, in_vault };
    if seen.in_vault {
        hashed.keep()?;
    }
    Ok(seen)
}

fn some_of(files: &[&Wanted<'_>]) -> String {
    match files {
        [first, second, rest @ ..] if rest.len() > 1 => {
            format!("{}, {} and {} more", first.file.name, second.file.name, rest.len())
        }
        few => text::list(few.iter().map(|wanted| &wanted.file.name)),
    }
}
