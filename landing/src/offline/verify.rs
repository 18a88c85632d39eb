use std::collections::HashSet;
use std::io;
use std::path::Path;

use icelock_site::durable;
use icelock_trust::{
    Check, Context, Digest, Error, Finding, Headers, Manifest, Monitor, PublicKey, Result, Signed, normal_name,
};

use crate::folder::{Folder, beside_manifest};
use crate::import::Envelope;
use crate::seal::mismatch;

/// What one manifest, and the files that it lists, turned out to be.
pub struct Verification {
    pub manifest: String,
    pub headers: Headers,
    pub files: Vec<String>,
    pub findings: Vec<Finding>,
}

/// Verifies one manifest, or every manifest in a folder. For a folder, also returns the files that none lists.
pub fn verify(path: &Path, signer: &PublicKey, monitor: &Monitor) -> Result<(Vec<Verification>, Vec<String>)> {
    let is_folder = fs_err::metadata(path).or_invalid("cannot read what is to be verified")?.is_dir();
    let folder = Folder::list(if is_folder { path } else { durable::parent(path) })?;
    let asked = normal_name(&path.file_name().unwrap_or_default().to_string_lossy());
    let (mut verifications, mut claimed) = (Vec::new(), HashSet::new());
    for name in folder.manifests().filter(|name| is_folder || *name == asked) {
        let Some(envelope) = Envelope::read(&folder, name)? else { continue };
        let verification = verify_one(&folder, &envelope, signer, monitor)?;
        claimed.extend(verification.files.iter().map(|file| beside_manifest(name, file)).chain(envelope.names()));
        verifications.push(verification);
    }
    if let Some(unreadable) = folder.unreadable.first().filter(|_| is_folder) {
        return Err(unreadable.clone());
    }
    if verifications.is_empty() {
        return Err(Error::refused(format!("there is no manifest at {}", path.display()))
            .hint("give a NAME.sha256 file, or the folder that holds one"));
    }
    Ok((verifications, folder.entries.into_keys().filter(|name| is_folder && !claimed.contains(name)).collect()))
}

fn verify_one(folder: &Folder, envelope: &Envelope, signer: &PublicKey, monitor: &Monitor) -> Result<Verification> {
    let mut verification = Verification {
        manifest: envelope.name.clone(),
        headers: Headers::default(),
        files: Vec::new(),
        findings: Vec::new(),
    };
    let manifest = match authenticate(envelope, signer) {
        Ok(manifest) => manifest,
        Err(finding) => return Ok(Verification { findings: vec![finding.in_file(&envelope.name)], ..verification }),
    };
    for file in &manifest.files {
        let entry = folder.entries.get(&beside_manifest(&envelope.name, &file.name));
        let opened = entry.filter(|entry| entry.is_regular).map(|entry| folder.open(entry)).transpose()?.flatten();
        let hash = |(mut file, stamp): (_, crate::folder::Stamp)| {
            Digest::copying(&mut file, &mut io::sink(), &monitor.task("verifying", stamp.bytes))
        };
        let found = opened.map(hash).transpose()?;
        if found.is_none_or(|(digest, _)| digest != file.digest) {
            verification.findings.push(mismatch(file, found, entry.is_some_and(|entry| !entry.is_regular)));
        }
        verification.files.push(file.name.clone());
    }
    Ok(Verification { headers: manifest.headers, ..verification })
}

fn authenticate(envelope: &Envelope, signer: &PublicKey) -> Result<Manifest, Box<Finding>> {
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
    Manifest::parse(&signed)
}
