//! Bags that come as one zip or tar file, with their signature inside.
//!
//! An archive is unpacked twice. At first only its tag manifests and their signatures are taken
//! out. The rest follows only if one of the site's signers has signed the bag.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use icelock_base::{Check, Finding, Result, clock, text};
use icelock_trust::bag::{INFO, PAYLOAD_FOLDER};
use icelock_trust::{Manifest, safe_relative_name};
use icelock_validators::{InputFile, Inspector, OpenedArchive, is_litter};
use tempfile::TempDir;

use crate::Landing;
use crate::authentication::{Authenticated, Authentication, Unauthenticated};
use crate::inbox::arrival::SeenFile;
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::{Folder, beside_manifest};
use crate::inbox::receive::Delivery;
use crate::offline::find_mismatches;

/// The bag that an archive turned out to hold.
pub enum Bag<'a> {
    Authenticated(Box<Delivery<'a>>),
    Refused(Box<RefusedBag<'a>>),
}

/// An archived bag that is damaged or could not be authenticated.
pub struct RefusedBag<'a> {
    pub envelope: Envelope,
    pub refusal: Unauthenticated<'a>,
    pub archive: Archive,
}

/// An archive that holds a bag, and that has been copied into the vault.
pub struct Archive {
    pub name: String,
    pub seen: SeenFile,
    /// The unpacked files, which are deleted when this is dropped.
    _temp_dir: Option<TempDir>,
}

/// Which members to take out of an archive.
#[derive(Clone, Copy, PartialEq)]
pub enum Members {
    /// Only the tag manifests and their signatures.
    TagManifests,
    All,
}

/// The members that were taken out of an archive.
pub struct Unpacked {
    /// The members, each named `ARCHIVE/MEMBER`.
    pub folder: Folder,
    /// The bag's tag manifest and signature, or `None` if the archive holds no bag.
    pub envelope: Option<Envelope>,
    /// What is wrong with the archive, if anything is.
    pub damage: Option<Finding>,
    temp_dir: Option<TempDir>,
}

/// A bag that was unpacked as far as its signature allows.
struct OpenedBag<'a> {
    envelope: Envelope,
    authentication: Authentication<'a>,
    folder: Folder,
    temp_dir: Option<TempDir>,
}

/// Returns whether a file's name is that of an archive. Only the name is used, so that no parser is
/// shown any other file that nothing vouches for.
pub fn may_be_bag(name: &str) -> bool {
    [".zip", ".tar", ".tgz", ".tar.gz", ".tar.zst"]
        .iter()
        .any(|ending| name.to_lowercase().ends_with(ending))
}

impl<'a> Landing<'a> {
    /// Opens the archive `name`, and keeps it in the vault if it holds a bag.
    ///
    /// Returns `None` if it holds no bag, or if it may still be arriving. `is_final` says that it
    /// will not change again.
    pub(crate) fn open_archive(
        &self,
        folder: &Folder,
        name: &str,
        is_final: bool,
    ) -> Result<Option<Bag<'a>>> {
        let Some(entry) = folder.regular_file(name) else {
            return Ok(None);
        };
        if !is_final
            && self
                .attempts
                .obstacle(folder, name, &[entry.stamp])
                .is_some()
        {
            return Ok(None);
        }
        self.attempts
            .remember(name, &[entry.stamp], "it holds no complete bag");

        let Some((source, stamp)) = folder.open(entry)? else {
            return Ok(None);
        };
        let copy = self.vault.copy_in(
            source,
            false,
            &self.monitor.task("looking for a bag", stamp.bytes),
        )?;
        let Some(bag) = self.unpack_and_authenticate(name, copy.path())? else {
            return Ok(None);
        };
        if !is_final && self.may_still_be_arriving(&bag)? {
            return Ok(None);
        }

        let seen = SeenFile {
            stamp,
            digest: copy.digest,
            bytes: copy.bytes,
            in_vault: true,
        };
        copy.keep()?;
        self.attempts.forget(name);

        let OpenedBag {
            envelope,
            authentication,
            folder: members,
            temp_dir,
        } = bag;
        let archive = Archive {
            name: name.to_owned(),
            seen,
            _temp_dir: temp_dir,
        };
        match authentication {
            Ok(authenticated) => {
                let delivery = Delivery {
                    envelope,
                    authenticated,
                    other_folder: Some(members),
                    archive: Some(archive),
                };
                Ok(Some(Bag::Authenticated(Box::new(delivery))))
            }
            Err(refusal) => {
                let refused = RefusedBag {
                    envelope,
                    refusal: *refusal,
                    archive,
                };
                Ok(Some(Bag::Refused(Box::new(refused))))
            }
        }
    }

    /// Returns `None` if the archive at `path` holds no bag.
    fn unpack_and_authenticate(&self, name: &str, path: &Path) -> Result<Option<OpenedBag<'a>>> {
        let scratch = self.site.layout.scratch();
        let now = clock::now();
        let inspector = Inspector::plain(&self.site.inspection, &scratch, self.monitor);

        let mut unpacked = Unpacked::extract(&inspector, name, path, Members::TagManifests)?;
        let Some(mut envelope) = unpacked.envelope.take() else {
            return Ok(None);
        };
        let mut verified = Authenticated::verify_signature(self.site, &envelope, now);
        if verified.is_ok() {
            unpacked = Unpacked::extract(&inspector, name, path, Members::All)?;
            envelope = unpacked.envelope.take().unwrap_or(envelope);
            verified = Authenticated::verify_signature(self.site, &envelope, now);
        }

        let Unpacked {
            folder,
            damage,
            temp_dir,
            ..
        } = unpacked;
        let authentication = match (verified, damage) {
            (Err(refusal), _) => Err(refusal),
            (Ok((signed, _)), Some(finding)) => Err(Unauthenticated::by(
                self.site,
                finding,
                Some(*signed.key()),
                false,
            )),
            (Ok(_), None) => Authenticated::new(self.site, &envelope, now, &mut |tag| {
                envelope.read_tag(&folder, tag)
            }),
        };
        Ok(Some(OpenedBag {
            envelope,
            authentication,
            folder,
            temp_dir,
        }))
    }

    /// Returns whether the bag has a problem that more bytes could cure. An archive can have its
    /// full size and a sound directory before it has all its bytes.
    fn may_still_be_arriving(&self, bag: &OpenedBag<'_>) -> Result<bool> {
        match &bag.authentication {
            Ok(authenticated) => {
                let mismatches = find_mismatches(
                    &bag.folder,
                    &bag.envelope,
                    authenticated.manifest(),
                    self.monitor,
                )?;
                Ok(!mismatches.is_empty())
            }
            Err(refusal) => Ok(!refusal.is_final),
        }
    }
}

impl Unpacked {
    /// Has the inspector take `members` out of the archive at `path`, which was delivered as
    /// `name`.
    pub fn extract(
        inspector: &Inspector<'_>,
        name: &str,
        path: &Path,
        members: Members,
    ) -> Result<Self> {
        let archive = InputFile {
            name: name.to_owned(),
            path: path.to_owned(),
            bytes: fs_err::metadata(path)?.len(),
            ..InputFile::default()
        };
        let OpenedArchive {
            members: extracted,
            mut damage,
            folder: temp_dir,
        } = inspector.open_bag(archive, members == Members::All)?;

        let mut files = HashMap::new();
        for member in extracted {
            if let Err(problem) = add_member(&mut files, name, &member)
                && damage.is_none()
            {
                damage =
                    Some(Finding::error(Check::Format, problem).hint("pack the bag's folder anew"));
            }
        }
        let root = temp_dir.as_ref().map_or(Path::new(""), TempDir::path);
        let folder = Folder::from_files(root, files)?;

        let mut bags = find_bags(&folder)?;
        if bags.len() > 1 {
            let finding = Finding::error(Check::Format, "the archive holds several bags");
            damage = Some(finding.hint("give each bag an archive of its own"));
        }
        Ok(Self {
            envelope: bags.pop(),
            folder,
            damage,
            temp_dir,
        })
    }
}

/// Adds a member to `files`, which maps each member's name to the name of its temporary file.
/// Returns the problem if the member's name is unsafe or already taken.
fn add_member(
    files: &mut HashMap<String, PathBuf>,
    archive_name: &str,
    member: &InputFile,
) -> Result<(), String> {
    let mut inner_name = member
        .name
        .strip_prefix(&format!("{archive_name}/"))
        .unwrap_or_default()
        .to_owned();
    // Some Windows programs write their own separator into a zip file.
    if archive_name.to_lowercase().ends_with(".zip") {
        inner_name = inner_name.replace('\\', "/");
    }
    let inner_name = safe_relative_name(&inner_name)?;

    let temp_name = PathBuf::from(member.path.file_name().unwrap_or_default());
    let replaced = files.insert(format!("{archive_name}/{inner_name}"), temp_name);
    if replaced.is_some() {
        return Err(format!("{:?} stands twice", text::clipped(&inner_name)));
    }
    Ok(())
}

/// Returns the envelope of each bag in `folder`. A bag inside another bag's payload is only data,
/// and is left out.
fn find_bags(folder: &Folder) -> Result<Vec<Envelope>> {
    let mut bags = Vec::new();
    for name in folder.manifests() {
        if let Some(envelope) = Envelope::read(folder, name)?
            && envelope.is_bag()
        {
            bags.push(envelope);
        }
    }

    let payloads: Vec<String> = bags
        .iter()
        .map(|bag| beside_manifest(&bag.name, PAYLOAD_FOLDER))
        .collect();
    bags.retain(|bag| !payloads.iter().any(|payload| bag.name.starts_with(payload)));
    Ok(bags)
}

/// Returns an error for each file that makes a bag invalid because the bag's manifest does not list
/// it.
pub fn unlisted_in_bag(folder: &Folder, envelope: &Envelope, manifest: &Manifest) -> Vec<Finding> {
    let listed: HashSet<String> = manifest
        .files
        .iter()
        .map(|file| beside_manifest(&envelope.name, &file.name))
        .collect();
    let mut findings = Vec::new();

    // The rows of an unlisted file in the payload would be missing from the table.
    let payload = beside_manifest(&envelope.name, PAYLOAD_FOLDER);
    for name in folder.names_starting_with(&payload) {
        if !listed.contains(name) && !is_litter(name) {
            findings.push(unlisted_error(name));
        }
    }

    // The label in an unlisted `bag-info.txt` would be ignored in favour of the feed's default.
    let info = beside_manifest(&envelope.name, INFO);
    if folder.entries.contains_key(&info) && !listed.contains(&info) {
        findings.push(unlisted_error(&info));
    }
    Finding::first_few(findings)
}

fn unlisted_error(name: &str) -> Finding {
    let mut finding = Finding::error(
        Check::Checksum,
        "this file is in the bag, and its manifest does not list it",
    )
    .in_file(name)
    .hint("make the bag anew, sign it, and send it again");
    finding.needs_resend = true;
    finding
}
