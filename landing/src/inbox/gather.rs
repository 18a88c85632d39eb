//! Copying a delivery's files into the vault. Only matching checksums prove that a delivery has
//! fully arrived.

use std::fs::File;
use std::io::Read;

use icelock_base::{Check, Digest, FileDigest, Finding, Result, Task, text};
use icelock_site::{Vault, failpoint};
use icelock_trust::{Checksum, ListedFile};

use super::read_once::ReadOnce;
use crate::Landing;
use crate::authentication::Authenticated;
use crate::inbox::arrival::{Arrival, SeenFile};
use crate::inbox::folder::{Entry, Folder, Stamp, base_name, beside_manifest};

/// The result of one attempt to copy a delivery's files.
pub enum Gathering {
    /// Some files may still come or change. The text says what the delivery is waiting for.
    Waiting(String),
    Done(Gathered),
}

/// All the files of a delivery that will ever come. The vault keeps them, whether or not they match
/// the manifest.
pub struct Gathered {
    /// The listed files that have come.
    pub files: Vec<GatheredFile>,
    /// The archive in which they came, if the delivery is an archived bag.
    archive: Option<FileDigest>,
    /// The name of the manifest's checksum algorithm.
    pub algorithm: &'static str,
    /// The findings on files that are missing, do not match, or are not listed.
    pub findings: Vec<Finding>,
}

/// The vault's copy of a listed file.
pub struct GatheredFile {
    pub file: FileDigest,
    /// Whether it is a data file, and not an attachment.
    pub holds_rows: bool,
}

/// A file that a manifest lists.
struct ExpectedFile<'a> {
    listed: &'a ListedFile,
    /// Its name within the folder.
    name: String,
    /// The digest of the content that has the listed checksum. For a SHA-512, the vault knows this
    /// only once it has seen that content.
    digest: Option<Digest>,
}

/// The place from which an expected file can be copied.
enum Location<'a> {
    /// The file is in the delivery's folder.
    InFolder(&'a Entry),
    /// The file came long before its manifest, and was set aside in this folder.
    SetAside(Folder),
}

impl Landing<'_> {
    /// Copies into the vault the listed files that are not there yet, and notes them in `arrival`.
    ///
    /// If `is_final` is set, nothing more will arrive, and a file that is missing or different
    /// becomes a finding. With `awaits_discs`, a missing file is waited for even so.
    pub(crate) fn gather(
        &self,
        delivery: &Authenticated<'_>,
        folder: &Folder,
        arrival: &mut Arrival,
        is_final: bool,
        awaits_discs: bool,
    ) -> Result<Gathering> {
        let expected = self.expected_files(delivery, &arrival.manifest)?;
        // No amount of waiting makes a manifest match its own digest.
        let lists_itself = expected.iter().any(|file| file.name == arrival.manifest);
        let is_final = is_final || lists_itself;

        // Copying does not begin while a file is absent and may still come.
        let mut to_copy = Vec::new();
        let mut absent = Vec::new();
        for file in &expected {
            if file.has_matching_copy(arrival) {
                continue;
            }
            match self.locate(file, folder, arrival)? {
                Some(location) => to_copy.push((file, location)),
                None => absent.push(file),
            }
        }
        if !is_final && !awaits_discs && !absent.is_empty() {
            return Ok(Gathering::Waiting(describe_absence(arrival, &absent)));
        }

        let were_stable = self.copy_files(to_copy, folder, arrival, is_final)?;
        let is_final = is_final && were_stable;

        // The digests are looked up again, because copying has told the vault the digest for each
        // SHA-512.
        let expected = self.expected_files(delivery, &arrival.manifest)?;
        let mut unmatched: Vec<_> = expected
            .iter()
            .filter(|file| !file.has_matching_copy(arrival))
            .collect();
        if awaits_discs && !unmatched.is_empty() {
            let is_damaged =
                |file: &&ExpectedFile<'_>| is_final && file.vault_copy(arrival).is_some();
            if !unmatched.iter().any(is_damaged) {
                return Ok(Gathering::Waiting(format!(
                    "waiting for its other discs, with {}",
                    name_a_few(&unmatched)
                )));
            }
            unmatched.retain(is_damaged);
        }
        if !is_final && !unmatched.is_empty() {
            return Ok(Gathering::Waiting(format!(
                "waiting for {} to match the manifest",
                name_a_few(&unmatched)
            )));
        }

        let mut files = Vec::new();
        for file in &expected {
            if let Some(copy) = file.vault_copy(arrival) {
                files.push(GatheredFile {
                    file: copy,
                    holds_rows: file.listed.holds_rows,
                });
            }
        }
        Ok(Gathering::Done(Gathered {
            files,
            archive: arrival.archive_file(),
            algorithm: expected
                .last()
                .map_or("SHA-256", |file| file.listed.checksum.algorithm()),
            findings: unmatched
                .iter()
                .map(|file| file.finding(folder, arrival))
                .collect(),
        }))
    }

    fn expected_files<'d>(
        &self,
        delivery: &'d Authenticated<'_>,
        manifest_name: &str,
    ) -> Result<Vec<ExpectedFile<'d>>> {
        let mut expected = Vec::new();
        for listed in &delivery.manifest().files {
            expected.push(ExpectedFile {
                listed,
                name: beside_manifest(manifest_name, &listed.name),
                digest: self.vault.digest_of(&listed.checksum)?,
            });
        }
        Ok(expected)
    }

    /// Looks for a file in the folder, and then among the files that were set aside.
    fn locate<'f>(
        &self,
        file: &ExpectedFile<'_>,
        folder: &'f Folder,
        arrival: &Arrival,
    ) -> Result<Option<Location<'f>>> {
        if let Some(entry) = folder.regular_file(&file.name) {
            return Ok(Some(Location::InFolder(entry)));
        }

        // Media must be complete by itself, so only a delivery in the inbox may use a file that was
        // set aside.
        match self.find_set_aside(file.listed)? {
            Some(set_aside) if arrival.media.is_none() => Ok(Some(Location::SetAside(set_aside))),
            _ => Ok(None),
        }
    }

    /// Copies files into the vault, and returns whether the sender left them alone meanwhile. If
    /// the sender did not, a mismatch says nothing about the delivery.
    fn copy_files(
        &self,
        files: Vec<(&ExpectedFile<'_>, Location<'_>)>,
        folder: &Folder,
        arrival: &mut Arrival,
        is_final: bool,
    ) -> Result<bool> {
        let bytes = files
            .iter()
            .filter_map(|(_, location)| location.listed_stamp())
            .map(|stamp| stamp.bytes)
            .sum();
        let task = self.monitor.task("copying to the vault", bytes);

        let mut were_stable = true;
        for (file, location) in files {
            let listed_stamp = location.listed_stamp();
            if let Some(stamp) = listed_stamp
                && !is_final
                && !is_worth_hashing(stamp, arrival.seen.get(&file.name))
            {
                were_stable = false;
                continue;
            }

            let Some((source, stamp)) = location.open(folder, &file.name)? else {
                // The sender has removed or replaced the file, unless it is one that was set aside.
                if listed_stamp.is_some() {
                    were_stable = false;
                }
                continue;
            };
            failpoint::at(format_args!("reading {}", file.name))?;

            // A file that does not match is kept only if it will not change, and has not changed
            // since the listing.
            let stamp_before = listed_stamp.unwrap_or(stamp);
            let keep_anyway = || {
                is_final
                    && source
                        .metadata()
                        .is_ok_and(|now| Stamp::of(&now) == stamp_before)
            };
            let seen = copy_to_vault(
                self.vault,
                ReadOnce::new(&source),
                stamp,
                Some(file.listed.checksum),
                keep_anyway,
                &task,
            )?;
            if !seen.in_vault {
                were_stable = false;
            }
            arrival.seen.insert(file.name.clone(), seen);
        }
        Ok(were_stable)
    }
}

impl Gathered {
    /// Returns the listed files, followed by the archive if there is one.
    pub fn all_files(&self) -> Vec<FileDigest> {
        let listed = self.files.iter().map(|gathered| &gathered.file);
        listed.chain(&self.archive).cloned().collect()
    }

    /// Returns the names of the files that hold no rows. The archive is one of them.
    pub fn attachments(&self) -> Vec<String> {
        let listed = self
            .files
            .iter()
            .filter(|gathered| !gathered.holds_rows)
            .map(|gathered| &gathered.file);
        listed
            .chain(&self.archive)
            .map(|file| file.name.clone())
            .collect()
    }
}

impl ExpectedFile<'_> {
    /// Returns whether the vault has a copy of this file that matches the manifest.
    fn has_matching_copy(&self, arrival: &Arrival) -> bool {
        arrival
            .seen
            .get(&self.name)
            .is_some_and(|seen| seen.in_vault && Some(seen.digest) == self.digest)
    }

    /// Returns the vault's copy of what came under this name, whether or not it matches the
    /// manifest.
    fn vault_copy(&self, arrival: &Arrival) -> Option<FileDigest> {
        let seen = arrival.seen.get(&self.name).filter(|seen| seen.in_vault)?;
        Some(FileDigest {
            name: self.listed.name.clone(),
            digest: seen.digest,
            bytes: seen.bytes,
        })
    }

    /// Says why this file has no matching copy.
    fn finding(&self, folder: &Folder, arrival: &Arrival) -> Finding {
        if self.name == arrival.manifest {
            let finding = Finding::error(Check::Checksum, "the manifest lists itself")
                .in_file(&self.listed.name);
            return finding.hint(
                "name the data files to sha256sum instead of using *, and send the delivery again",
            );
        }

        let mismatch = if folder.has_special_file(&self.name) {
            Mismatch::SpecialFile
        } else if let Some(copy) = self.vault_copy(arrival) {
            Mismatch::OtherContent {
                digest: copy.digest,
                bytes: copy.bytes,
            }
        } else {
            Mismatch::Missing
        };
        mismatch.finding(self.listed)
    }
}

impl Location<'_> {
    /// Returns the file's stamp in the listing of the folder. A file that was set aside has none.
    fn listed_stamp(&self) -> Option<Stamp> {
        match self {
            Self::InFolder(entry) => Some(entry.stamp),
            Self::SetAside(_) => None,
        }
    }

    /// Opens the file `name`. Returns `None` if it has gone.
    fn open(&self, folder: &Folder, name: &str) -> Result<Option<(File, Stamp)>> {
        match self {
            Self::InFolder(entry) => folder.open(entry),
            Self::SetAside(set_aside) => match set_aside.entries.get(base_name(name)) {
                Some(entry) => set_aside.open(entry),
                None => Ok(None),
            },
        }
    }
}

/// What was found in place of a file that a manifest lists.
pub enum Mismatch {
    Missing,
    /// A link, a device, a pipe or a socket.
    SpecialFile,
    OtherContent {
        digest: Digest,
        bytes: u64,
    },
}

impl Mismatch {
    /// Returns the finding that tells the sender what is wrong with `file`.
    pub fn finding(self, file: &ListedFile) -> Finding {
        let finding = match self {
            Self::Missing => Finding::error(
                Check::Checksum,
                "the manifest lists this file, but it is missing",
            )
            .hint("send the whole delivery again"),
            Self::SpecialFile => Finding::error(
                Check::Checksum,
                "this is a link or a device, not a regular file",
            )
            .hint("send the file itself"),
            Self::OtherContent { digest, bytes } => {
                let size = text::counted(bytes, "byte");
                let problem = match file.checksum {
                    Checksum::Sha256(stated) => format!(
                        "this file does not match the manifest: its {size} have SHA-256 {}, not {}",
                        digest.short(),
                        stated.short()
                    ),
                    Checksum::Sha512(_) => {
                        format!(
                            "this file does not match the manifest: its {size} have another SHA-512"
                        )
                    }
                };
                Finding::error(Check::Checksum, problem).hint(
                    "it was changed or cut short after signing; send the whole delivery again",
                )
            }
        };
        finding.in_file(&file.name)
    }
}

/// Copies and hashes `source`. The vault keeps the copy if it has the `stated` checksum, or else if
/// `keep_anyway`, which is called after the copying, returns true.
pub fn copy_to_vault(
    vault: &Vault,
    source: impl Read,
    stamp: Stamp,
    stated: Option<Checksum>,
    keep_anyway: impl FnOnce() -> bool,
    task: &Task,
) -> Result<SeenFile> {
    let needs_sha512 = stated.is_some_and(|stated| stated.is_sha512());
    let copy = vault.copy_in(source, needs_sha512, task)?;

    let actual = copy.sha512.unwrap_or(Checksum::Sha256(copy.digest));
    let in_vault = stated == Some(actual) || keep_anyway();
    let seen = SeenFile {
        stamp,
        digest: copy.digest,
        bytes: copy.bytes,
        in_vault,
    };
    if in_vault {
        copy.keep()?;
    }
    Ok(seen)
}

/// Returns whether to hash a file now. After a mismatch, it is hashed again only once it has
/// changed and then settled.
fn is_worth_hashing(stamp: Stamp, last_seen: Option<&SeenFile>) -> bool {
    last_seen.is_none_or(|seen| seen.stamp != stamp && stamp.has_settled())
}

/// Says what a delivery with absent files is waiting for.
fn describe_absence(arrival: &Arrival, absent: &[&ExpectedFile<'_>]) -> String {
    match &arrival.media {
        Some(media) => format!(
            "waiting for `icelock ingest {}` to be run again: it was interrupted",
            media.display()
        ),
        None => format!("waiting for {} to arrive", name_a_few(absent)),
    }
}

/// Names up to three files. Of a longer list, it names two and counts the rest.
fn name_a_few(files: &[&ExpectedFile<'_>]) -> String {
    match files {
        [first, second, rest @ ..] if rest.len() > 1 => {
            format!(
                "{}, {} and {} more",
                first.listed.name,
                second.listed.name,
                rest.len()
            )
        }
        few => text::list(few.iter().map(|file| &file.listed.name)),
    }
}
