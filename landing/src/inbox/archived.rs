//! A bag that comes as one zip or tar file, with its signature inside.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use icelock_base::{Check, Finding, Result, clock, text};
use icelock_trust::bag::{INFO, PAYLOAD_FOLDER};
use icelock_trust::{Manifest, safe_relative_name};
use icelock_validators::{InputFile, Inspector, OpenedArchive, is_litter};
use tempfile::TempDir;

use crate::Landing;
use crate::admission::{Authenticated, Unauthenticated};
use crate::inbox::arrival::Seen;
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::{Folder, Stamp, beside_manifest};
use crate::inbox::receive::Delivery;
use crate::offline::mismatches;

pub struct Archive {
    pub name: String,
    pub seen: Seen,
    /// Holds what came out of it.
    _unpacked: Option<TempDir>,
}

/// The archives that were looked into and are no whole bag, so that they are left alone until they change.
#[derive(Default)]
pub struct ArchiveCache(Mutex<HashMap<String, Stamp>>);

pub enum Bag<'a> {
    Authenticated(Box<Delivery<'a>>),
    Refused(Box<(Envelope, Unauthenticated<'a>, Archive)>),
}

/// The members of an archive, under its name.
pub struct Unpacked {
    pub folder: Folder,
    pub envelope: Option<Envelope>,
    pub damage: Option<Finding>,
    kept_in: Option<TempDir>,
}

/// By its name, so that no parser is shown any other file that nothing vouches for.
pub fn may_be_bag(name: &str) -> bool {
    [".zip", ".tar", ".tgz", ".tar.gz", ".tar.zst"].iter().any(|ending| name.to_lowercase().ends_with(ending))
}

impl Unpacked {
    /// Without `is_whole`, only its tag manifests and their signatures.
    pub fn of(inspector: &Inspector<'_>, name: &str, path: &Path, is_whole: bool) -> Result<Self> {
        let archive = InputFile {
            name: name.to_owned(),
            path: path.to_owned(),
            bytes: fs_err::metadata(path)?.len(),
            ..InputFile::default()
        };
        let OpenedArchive { members, mut damage, folder: kept_in } = inspector.open_bag(archive, is_whole)?;
        let mut files = HashMap::new();
        for member in members {
            let own = member.name.strip_prefix(&format!("{name}/")).unwrap_or_default();
            // Some Windows programs write their own separator into a zip file.
            let own = if name.to_lowercase().ends_with(".zip") { own.replace('\\', "/") } else { own.to_owned() };
            let problem = match safe_relative_name(&own) {
                Ok(own) => files
                    .insert(format!("{name}/{own}"), member.path)
                    .map(|_| format!("{:?} stands twice", text::clipped(&own))),
                Err(problem) => Some(problem),
            };
            damage = damage
                .or(problem.map(|problem| Finding::error(Check::Format, problem).hint("pack the bag's folder anew")));
        }
        let root = kept_in.as_ref().map_or(Path::new(""), TempDir::path);
        let folder = Folder::of_files(
            root,
            files.into_iter().map(|(name, path)| (name, path.file_name().unwrap_or_default().into())),
        )?;
        let envelopes = folder.manifests().into_iter().map(|manifest| Envelope::read(&folder, manifest));
        let mut bags =
            Vec::from_iter(envelopes.collect::<Result<Vec<_>>>()?.into_iter().flatten().filter(Envelope::is_bag));
        let payloads = Vec::from_iter(bags.iter().map(|bag| beside_manifest(&bag.name, PAYLOAD_FOLDER)));
        bags.retain(|bag| !payloads.iter().any(|payload| bag.name.starts_with(payload)));
        if bags.len() > 1 {
            damage = Some(
                Finding::error(Check::Format, "the archive holds several bags")
                    .hint("give each bag an archive of its own"),
            );
        }
        Ok(Self { envelope: bags.pop(), folder, damage, kept_in })
    }
}

impl<'a> Landing<'a> {
    /// `None` if it is no bag, or, unless `is_final`, may still be arriving.
    pub(crate) fn open_archive(&self, folder: &Folder, name: &str, is_final: bool) -> Result<Option<Bag<'a>>> {
        let Some(entry) = folder.entries.get(name).filter(|entry| entry.is_regular) else { return Ok(None) };
        if !is_final && !self.archive_cache.is_due(folder, name, entry.stamp) {
            return Ok(None);
        }
        let Some((source, stamp)) = folder.open(entry)? else { return Ok(None) };
        let copy = self.vault.copy_in(source, false, &self.monitor.task("looking for a bag", stamp.bytes))?;
        let (scratch, now) = (self.site.layout.scratch(), clock::now());
        let inspector = Inspector::plain(&self.site.inspection, &scratch, self.monitor);
        let mut unpacked = Unpacked::of(&inspector, name, copy.path(), false)?;
        let Some(mut envelope) = unpacked.envelope.take() else { return Ok(None) };
        let mut verdict = Authenticated::signer_of(self.site, &envelope, now);
        if verdict.is_ok() {
            unpacked = Unpacked::of(&inspector, name, copy.path(), true)?;
            envelope = unpacked.envelope.take().unwrap_or(envelope);
            verdict = Authenticated::signer_of(self.site, &envelope, now);
        }
        let Unpacked { folder, damage, kept_in, .. } = unpacked;
        let verdict = verdict.and_then(|(signed, signer)| match damage {
            Some(finding) => {
                Err(Unauthenticated { finding, key: Some(*signed.key()), signer: Some(signer), is_final: false }.into())
            }
            None => Authenticated::new(self.site, &envelope, now, &mut |tag| envelope.tag_in(&folder, tag)),
        });
        // A file can have its full size and a sound directory before it has all its bytes.
        let is_settled = is_final
            || match &verdict {
                Ok(delivery) => mismatches(&folder, &envelope, delivery.manifest(), self.monitor)?.is_empty(),
                Err(refusal) => refusal.is_final,
            };
        if !is_settled {
            return Ok(None);
        }
        let seen = Seen { stamp, digest: copy.digest, bytes: copy.bytes, in_vault: true };
        copy.keep()?;
        self.archive_cache.0.lock().unwrap_or_else(PoisonError::into_inner).remove(name);
        let archive = Archive { name: name.to_owned(), seen, _unpacked: kept_in };
        Ok(Some(match verdict {
            Ok(authenticated) => Bag::Authenticated(
                Delivery { envelope, authenticated, other_folder: Some(folder), archive: Some(archive) }.into(),
            ),
            Err(refusal) => Bag::Refused((envelope, *refusal, archive).into()),
        }))
    }
}

impl ArchiveCache {
    fn is_due(&self, inbox: &Folder, name: &str, stamp: Stamp) -> bool {
        let mut known = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        known.retain(|name, _| inbox.entries.contains_key(name));
        let is_due = known.get(name).is_none_or(|before| *before != stamp && stamp.has_rested());
        known.extend(is_due.then(|| (name.to_owned(), stamp)));
        is_due
    }
}

/// What lies in a bag and is not signed for. In its payload, that makes the bag invalid: rows would be missing.
pub fn unlisted_in_bag(folder: &Folder, envelope: &Envelope, manifest: &Manifest) -> Vec<Finding> {
    let listed = HashSet::<_>::from_iter(manifest.files.iter().map(|file| beside_manifest(&envelope.name, &file.name)));
    let payload = beside_manifest(&envelope.name, PAYLOAD_FOLDER);
    let info = beside_manifest(&envelope.name, INFO);
    let extra = folder.under(&payload).filter(|name| !listed.contains(*name) && !is_litter(name));
    // Its label would be passed over for the feed's default.
    let unsigned_info = Some(&*info).filter(|info| folder.entries.contains_key(*info) && !listed.contains(*info));
    let refuse = |name: &str| {
        Finding::error(Check::Checksum, "this file is in the bag, and its manifest does not list it")
            .in_file(name)
            .hint("make the bag anew, sign it, and send it again")
    };
    Finding::first_few(extra.chain(unsigned_info).map(refuse).collect())
}
