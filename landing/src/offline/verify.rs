use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use icelock_base::{Check, Context, Digest, Error, Finding, Monitor, Result};
use icelock_site::{Inspection, durable};
use icelock_trust::{Checksum, Headers, ListedFile, Manifest, PublicKey, Sha512Reader, Signed, normalised_name};
use icelock_validators::Inspector;

use super::check::private_folder;
use crate::inbox::archived::{Unpacked, may_be_bag, unlisted_in_bag};
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::{Folder, beside_manifest};
use crate::inbox::gather::mismatch;

/// What one manifest, and the files that it lists, turned out to be.
pub struct Verification {
    pub manifest: String,
    pub headers: Headers,
    pub files: Vec<String>,
    pub findings: Vec<Finding>,
    /// Where each listed file is, unless it lies in an archive.
    located: HashMap<String, (PathBuf, Checksum)>,
}

impl Verification {
    /// The signed bytes of a listed file, whatever has become of it since it was verified.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let (path, checksum) = self.located.get(name).ok_or_else(|| Error::refused(format!("{name} is missing")))?;
        Some(fs_err::read(path)?)
            .filter(|content| checksum.matches(content))
            .ok_or_else(|| Error::refused(format!("{name} has changed")))
    }
}

/// Verifies one manifest, or every manifest in a folder. For a folder, also returns the files that none lists.
pub fn verify(path: &Path, signer: &PublicKey, monitor: &Monitor) -> Result<(Vec<Verification>, Vec<String>)> {
    let is_folder = fs_err::metadata(path).or_invalid("cannot read what is to be verified")?.is_dir();
    let folder = Folder::list(if is_folder { path } else { durable::parent(path) })?;
    let asked = normalised_name(&path.file_name().unwrap_or_default().to_string_lossy());
    let (mut verifications, mut claimed) = (Vec::new(), HashSet::new());
    for name in folder
        .manifests()
        .into_iter()
        .filter(|name| is_folder || *name == asked || folder.companions(name).contains(&asked))
    {
        let Some(envelope) = Envelope::read(&folder, name)? else { continue };
        let verification = verify_one(&folder, &envelope, signer, monitor)?;
        claimed.extend(verification.files.iter().map(|file| beside_manifest(name, file)).chain(envelope.names()));
        claimed.extend(folder.companions(name));
        verifications.push(verification);
    }
    for (name, entry) in folder
        .entries
        .iter()
        .filter(|(name, entry)| entry.is_regular && may_be_bag(name) && (is_folder || **name == asked))
    {
        if !claimed.contains(name)
            && let Some(verification) = verify_archive(name, &folder.path(entry), signer, monitor)?
        {
            claimed.insert(name.clone());
            verifications.push(verification);
        }
    }
    if let Some(unreadable) = folder.unreadable.first().filter(|_| is_folder) {
        return Err(unreadable.clone());
    }
    if verifications.is_empty() {
        return Err(Error::refused(format!("there is no manifest at {}", path.display()))
            .hint("give a NAME.sha256 file, the folder that holds one, or a bag"));
    }
    Ok((verifications, folder.entries.into_keys().filter(|name| is_folder && !claimed.contains(name)).collect()))
}

fn verify_archive(name: &str, path: &Path, signer: &PublicKey, monitor: &Monitor) -> Result<Option<Verification>> {
    let (settings, scratch, path) = (Inspection::default(), private_folder()?, fs_err::canonicalize(path)?);
    let inspector = Inspector::plain(&settings, scratch.path(), monitor);
    let mut unpacked = Unpacked::of(&inspector, name, &path, false)?;
    let Some(mut envelope) = unpacked.envelope.take() else { return Ok(None) };
    if authenticate(&envelope, signer).is_ok() {
        unpacked = Unpacked::of(&inspector, name, &path, true)?;
        envelope = unpacked.envelope.take().unwrap_or(envelope);
    }
    let mut verification = verify_one(&unpacked.folder, &envelope, signer, monitor)?;
    verification.findings.splice(0..0, unpacked.damage.take());
    verification.located.clear();
    Ok(Some(verification))
}

fn verify_one(folder: &Folder, envelope: &Envelope, signer: &PublicKey, monitor: &Monitor) -> Result<Verification> {
    let open = |signed| {
        envelope.open(&signed, &mut |tag| envelope.tag_in(folder, tag)).map_err(|unread| Box::new(unread.finding))
    };
    let (manifest, mut findings) = match authenticate(envelope, signer).and_then(open) {
        Ok(manifest) if envelope.is_bag() => (manifest.clone(), unlisted_in_bag(folder, envelope, &manifest)),
        Ok(manifest) => (manifest, Vec::new()),
        Err(finding) => (Manifest::default(), vec![finding.in_file(&envelope.name)]),
    };
    findings.extend(mismatches(folder, envelope, &manifest, monitor)?);
    let locate = |file: &ListedFile| {
        Some((
            file.name.clone(),
            (folder.path(folder.entries.get(&beside_manifest(&envelope.name, &file.name))?), file.checksum),
        ))
    };
    let located = manifest.files.iter().filter_map(locate).collect();
    let files = manifest.files.into_iter().map(|file| file.name).collect();
    Ok(Verification { manifest: envelope.name.clone(), headers: manifest.headers, files, findings, located })
}

/// The listed files that are missing or different.
pub(crate) fn mismatches(
    folder: &Folder,
    envelope: &Envelope,
    manifest: &Manifest,
    monitor: &Monitor,
) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for file in &manifest.files {
        let entry = folder.entries.get(&beside_manifest(&envelope.name, &file.name));
        let Some((source, stamp)) =
            entry.filter(|entry| entry.is_regular).map(|entry| folder.open(entry)).transpose()?.flatten()
        else {
            findings.push(mismatch(file, None, entry.is_some_and(|entry| !entry.is_regular)));
            continue;
        };
        let mut source = Sha512Reader::new(source, file.checksum.is_sha512());
        let (digest, bytes) =
            Digest::copy_and_hash(&mut source, &mut io::sink(), &monitor.task("verifying", stamp.bytes))?;
        if source.finish().unwrap_or(Checksum::Sha256(digest)) != file.checksum {
            findings.push(mismatch(file, Some((digest, bytes)), false));
        }
    }
    Ok(findings)
}

fn authenticate(envelope: &Envelope, signer: &PublicKey) -> Result<Signed, Box<Finding>> {
    let refuse = |problem: String| {
        Box::new(
            Finding::error(Check::Signature, problem)
                .hint("do not rely on these files; ask for them again, and check that you hold the right public key"),
        )
    };
    let signature = envelope
        .signature
        .as_ref()
        .ok_or_else(|| refuse("the manifest has no signature: its .sig file is missing".into()))?;
    let signed = Signed::verify_manifest(envelope.manifest.clone(), signature, [*signer])
        .map_err(|fault| refuse(format!("the manifest's signature {fault}")))?;
    if signed.key() != signer {
        return Err(refuse(format!(
            "the manifest is signed by {}, not by the given key {}",
            signed.key().fingerprint(),
            signer.fingerprint()
        )));
    }
    Ok(signed)
}
