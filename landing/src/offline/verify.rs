//! Verifying a delivery or a release against one public key, without a site.

use std::collections::{HashMap, HashSet};
use std::io;
use std::path::{Path, PathBuf};

use icelock_base::{Check, Context, Digest, Error, Finding, Monitor, Result, clock};
use icelock_site::{Inspection, durable};
use icelock_trust::{
    Checksum, Content, Headers, ListedFile, Manifest, Proof, Sha512Reader, Signed, VerifyingKey,
    normalised_name,
};
use icelock_validators::Inspector;

use super::check::private_temp_dir;
use crate::inbox::archived_bags::{Members, Unpacked, may_be_bag, unlisted_in_bag};
use crate::inbox::envelope::Envelope;
use crate::inbox::folder::{Folder, base_name, beside_manifest};
use crate::inbox::gather::Mismatch;
use crate::inbox::signed_files::SignedFile;

/// The result of verifying one manifest and the files that it lists.
pub struct Verification {
    /// The manifest's name within its folder.
    pub manifest: String,
    pub headers: Headers,
    /// The names of the listed files.
    pub files: Vec<String>,
    pub findings: Vec<Finding>,
    /// The path and the signed checksum of each listed file that is present. This is empty for a
    /// bag in an archive.
    locations: HashMap<String, (PathBuf, Checksum)>,
}

impl Verification {
    /// Returns the signed bytes of a listed file. Fails if the file has changed since it was
    /// verified.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        let Some((path, checksum)) = self.locations.get(name) else {
            return Err(Error::refused(format!("{name} is missing")));
        };

        let content = fs_err::read(path)?;
        if !checksum.matches(&content) {
            return Err(Error::refused(format!("{name} has changed")));
        }
        Ok(content)
    }
}

/// Verifies one manifest or archived bag, or all of those in a folder. For a folder, it also
/// returns the names of the files that no manifest lists.
pub fn verify(
    path: &Path,
    signer: &VerifyingKey,
    monitor: &Monitor,
) -> Result<(Vec<Verification>, Vec<String>)> {
    let is_folder = fs_err::metadata(path)
        .or_invalid("cannot read what is to be verified")?
        .is_dir();
    let folder = Folder::list(if is_folder {
        path
    } else {
        durable::parent(path)
    })?;
    let requested_name = normalised_name(&path.file_name().unwrap_or_default().to_string_lossy());

    let mut verifications = Vec::new();
    let mut claimed = HashSet::new();
    for name in folder.manifests() {
        let is_requested = is_folder
            || name == requested_name
            || folder.companions(name).contains(&requested_name);
        if !is_requested {
            continue;
        }
        let Some(envelope) = Envelope::read(&folder, name)? else {
            continue;
        };

        let verification = verify_envelope(&folder, &envelope, signer, monitor)?;
        claimed.extend(
            verification
                .files
                .iter()
                .map(|file| beside_manifest(name, file)),
        );
        claimed.extend(envelope.file_names());
        claimed.extend(folder.companions(name));
        verifications.push(verification);
    }

    for name in folder.entries.keys() {
        if (is_folder || *name == requested_name)
            && !claimed.contains(name)
            && let Some(SignedFile {
                signature: Some(signature),
                is_signed_inside: false,
                ..
            }) = SignedFile::find(&folder, name)?
        {
            verifications.push(verify_signed_file(&folder, name, &signature, signer)?);
            claimed.extend([name.clone(), signature]);
        }
    }

    // An archive that a manifest lists is a data file, and not a bag.
    for (name, entry) in &folder.entries {
        let is_requested = is_folder || *name == requested_name;
        if !is_requested || !entry.is_regular || !may_be_bag(name) || claimed.contains(name) {
            continue;
        }
        if let Some(verification) = verify_archive(name, &folder.path(entry), signer, monitor)? {
            claimed.insert(name.clone());
            verifications.push(verification);
        }
    }

    if is_folder && let Some(unreadable) = folder.unreadable.first() {
        return Err(unreadable.clone());
    }
    if verifications.is_empty() {
        return Err(
            Error::refused(format!("there is no manifest at {}", path.display())).hint(
                "give a NAME.sha256 file, a file with its signature beside it, the folder \
                     that holds those, or a bag",
            ),
        );
    }

    let mut unlisted = Vec::new();
    if is_folder {
        unlisted.extend(
            folder
                .entries
                .into_keys()
                .filter(|name| !claimed.contains(name)),
        );
    }
    Ok((verifications, unlisted))
}

/// Hashes the files that a manifest lists, and returns a finding for each one that is missing or
/// different.
pub(crate) fn find_mismatches(
    folder: &Folder,
    envelope: &Envelope,
    manifest: &Manifest,
    monitor: &Monitor,
) -> Result<Vec<Finding>> {
    let mut findings = Vec::new();
    for file in &manifest.files {
        let name = beside_manifest(&envelope.name, &file.name);
        if let Some(mismatch) = compare_file(folder, &name, file, monitor)? {
            findings.push(mismatch.finding(file));
        }
    }
    Ok(findings)
}

/// Returns `None` if the folder's file `name` has the checksum that is listed for it.
fn compare_file(
    folder: &Folder,
    name: &str,
    listed: &ListedFile,
    monitor: &Monitor,
) -> Result<Option<Mismatch>> {
    let Some(entry) = folder.entries.get(name) else {
        return Ok(Some(Mismatch::Missing));
    };
    if !entry.is_regular {
        return Ok(Some(Mismatch::SpecialFile));
    }
    let Some((file, stamp)) = folder.open(entry)? else {
        return Ok(Some(Mismatch::Missing));
    };

    let mut reader = Sha512Reader::new(file, listed.checksum.is_sha512());
    let (digest, bytes) = Digest::copy_and_hash(
        &mut reader,
        &mut io::sink(),
        &monitor.task("verifying", stamp.bytes),
    )?;
    let actual = reader.finish().unwrap_or(Checksum::Sha256(digest));
    if actual == listed.checksum {
        return Ok(None);
    }
    Ok(Some(Mismatch::OtherContent { digest, bytes }))
}

/// Verifies a file that has a signature of its own.
fn verify_signed_file(
    folder: &Folder,
    name: &str,
    signature: &str,
    signer: &VerifyingKey,
) -> Result<Verification> {
    let path = folder.path(&folder.entries[name]);
    let signature = folder
        .read_small(signature)?
        .map(|(content, _)| content)
        .unwrap_or_default();
    let problem = match Proof::verify(
        &Content::of_file(&path),
        &signature,
        &[signer],
        clock::now(),
    )? {
        Ok(proof) if proof.key == signer.public() => None,
        Ok(proof) => Some(format!(
            "the file is signed by {}, not by the given key {}",
            proof.key.fingerprint(),
            signer.public().fingerprint()
        )),
        Err(fault) => Some(format!("the file's signature {fault}")),
    };
    Ok(Verification {
        manifest: name.to_owned(),
        headers: Headers::default(),
        files: vec![base_name(name).to_owned()],
        findings: Vec::from_iter(problem.map(|problem| refusal(problem).in_file(name))),
        locations: HashMap::new(),
    })
}

fn refusal(problem: String) -> Finding {
    let hint = "do not rely on these files; ask for them again, and check that you hold the right \
         public key";
    Finding::error(Check::Signature, problem).hint(hint)
}

/// Verifies the bag in an archive. Returns `None` if the archive holds no bag.
fn verify_archive(
    name: &str,
    path: &Path,
    signer: &VerifyingKey,
    monitor: &Monitor,
) -> Result<Option<Verification>> {
    let settings = Inspection::default();
    let scratch = private_temp_dir()?;
    let path = fs_err::canonicalize(path)?;
    let inspector = Inspector::plain(&settings, scratch.path(), monitor);

    // The payload is unpacked only if the signature is good.
    let mut unpacked = Unpacked::extract(&inspector, name, &path, Members::TagManifests)?;
    let Some(mut envelope) = unpacked.envelope.take() else {
        return Ok(None);
    };
    if verify_signature(&envelope, signer).is_ok() {
        unpacked = Unpacked::extract(&inspector, name, &path, Members::All)?;
        envelope = unpacked.envelope.take().unwrap_or(envelope);
    }

    let mut verification = verify_envelope(&unpacked.folder, &envelope, signer, monitor)?;
    if let Some(damage) = unpacked.damage.take() {
        verification.findings.insert(0, damage);
    }
    // The unpacked files are deleted when this function returns.
    verification.locations.clear();
    Ok(Some(verification))
}

/// Verifies one manifest's signature and its files.
fn verify_envelope(
    folder: &Folder,
    envelope: &Envelope,
    signer: &VerifyingKey,
    monitor: &Monitor,
) -> Result<Verification> {
    let mut findings = Vec::new();
    let manifest = match read_manifest(folder, envelope, signer) {
        Ok(manifest) => {
            if envelope.is_bag() {
                findings.extend(unlisted_in_bag(folder, envelope, &manifest));
            }
            manifest
        }
        Err(finding) => {
            findings.push(finding.in_file(&envelope.name));
            Manifest::default()
        }
    };
    findings.extend(find_mismatches(folder, envelope, &manifest, monitor)?);

    let mut locations = HashMap::new();
    for file in &manifest.files {
        if let Some(entry) = folder
            .entries
            .get(&beside_manifest(&envelope.name, &file.name))
        {
            locations.insert(file.name.clone(), (folder.path(entry), file.checksum));
        }
    }

    let files = manifest.files.into_iter().map(|file| file.name).collect();
    Ok(Verification {
        manifest: envelope.name.clone(),
        headers: manifest.headers,
        files,
        findings,
        locations,
    })
}

/// Verifies a manifest's signature, and then parses the manifest.
fn read_manifest(
    folder: &Folder,
    envelope: &Envelope,
    signer: &VerifyingKey,
) -> Result<Manifest, Box<Finding>> {
    let signed = verify_signature(envelope, signer)?;
    envelope
        .parse(&signed, &mut |tag| envelope.read_tag(folder, tag))
        .map_err(|unreadable| Box::new(unreadable.finding))
}

fn verify_signature(envelope: &Envelope, signer: &VerifyingKey) -> Result<Signed, Box<Finding>> {
    let refuse = |problem: String| Box::new(refusal(problem));

    let Some(signature) = &envelope.signature else {
        return Err(refuse(
            "the manifest has no signature: its .sig file is missing".into(),
        ));
    };
    let signed = Signed::verify_manifest(
        envelope.manifest.clone(),
        signature,
        &[signer],
        clock::now(),
    )
    .map_err(|fault| refuse(format!("the manifest's signature {fault}")))?;

    if *signed.key() != signer.public() {
        return Err(refuse(format!(
            "the manifest is signed by {}, not by the given key {}",
            signed.key().fingerprint(),
            signer.public().fingerprint()
        )));
    }
    Ok(signed)
}
