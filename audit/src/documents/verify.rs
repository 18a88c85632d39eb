//! Checking evidence with nothing but the site's public key.

use icelock_base::{Digest, Error, Result, Salt, refuse_newer};
use icelock_landing::offline::Verification;
use icelock_ledger::{
    Checkpoint, Dossier, Event, ProvedEntry, Recorded, Replay, Request, RequestId, SignatureRecord,
    State, Subject,
};
use icelock_trust::{Proof, PublicKey, VerifyingKey};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::evidence::{
    CHECKPOINT, DECISIONS, DOSSIER, ENTRIES, FORMAT_WITH_FILES, FORMAT_WITHOUT_TERMS, INDEX, Index,
    MANIFEST, SIGNATURE, SIGNER_KEY, TERMS, decision_entries, signing_of, vault_files, waivers_of,
};
use super::{FORMAT, pretty_json};

/// What a folder of evidence was found to prove.
#[derive(Debug, Serialize)]
pub struct EvidenceSummary {
    pub request: RequestId,
    pub state: State,
    pub entries: usize,
    pub decisions: usize,
    pub approvers: Vec<String>,
    /// The sender of a delivery and their key, if their own signature has been verified.
    pub signed_by: Option<String>,
    pub unsigned: bool,
    /// The number of entries that the ledger had when the evidence was written.
    pub ledger_size: u64,
}

/// Verifies the evidence in a folder whose own manifest has been verified. Returns `None` if the
/// folder is not evidence.
pub fn verify_evidence(
    folder: &Verification,
    site_key: &PublicKey,
) -> Result<Option<EvidenceSummary>> {
    let has_file = |name: &str| folder.files.iter().any(|file| file == name);
    if !has_file(INDEX) || !has_file(ENTRIES) {
        return Ok(None);
    }

    let index = read_index(folder)?;
    let checkpoint = Checkpoint::verify(
        &String::from_utf8_lossy(&folder.read(CHECKPOINT)?),
        site_key,
    )?;
    let entries = read_entries(folder, &checkpoint)?;

    // An entry about another request can only be a waiver that was signed on an earlier delivery.
    let (history, earlier_waivers): (Vec<_>, Vec<_>) = entries
        .iter()
        .cloned()
        .partition(|recorded| recorded.entry.request.is_none_or(|id| id == index.request));

    let mut replay = Replay::new(*site_key, &checkpoint.origin);
    for recorded in &history {
        replay
            .apply(recorded)
            .map_err(|error| error.at(format_args!("entry {}", recorded.position)))?;
    }
    let Some(request) = replay.requests.get(&index.request).cloned() else {
        return Err(Error::refused(format!(
            "it has no entry about {}",
            index.request
        )));
    };
    for recorded in &earlier_waivers {
        replay.verify_waiver(recorded, &request)?;
    }

    let dossier = read_dossier(folder, &Salt(index.salt.clone()), &request)?;
    require_waivers(&dossier, &entries)?;
    verify_decisions_file(folder, &history)?;
    let signed_by = verify_vault_files(folder, &index, &request, &dossier, &history, site_key)?;

    Ok(Some(EvidenceSummary {
        request: request.id,
        state: request.state,
        entries: entries.len(),
        decisions: replay.decisions,
        approvers: Event::last_approvers(&history).to_vec(),
        signed_by,
        unsigned: request.is_unsigned(),
        ledger_size: checkpoint.size,
    }))
}

fn read_index(folder: &Verification) -> Result<Index> {
    // The version is read first, because a later format may not have the fields that we expect.
    let untyped: serde_json::Value = read_json(folder, INDEX)?;
    let format = untyped["format"].as_i64().unwrap_or(FORMAT);
    refuse_newer("the evidence", format, FORMAT_WITH_FILES)?;
    read_json(folder, INDEX)
}

/// Reads the entries, and verifies that they are on the ledger that the checkpoint signs, and are
/// in order.
fn read_entries(folder: &Verification, checkpoint: &Checkpoint) -> Result<Vec<Recorded>> {
    let mut entries: Vec<Recorded> = Vec::new();
    for proved in read_json::<Vec<ProvedEntry>>(folder, ENTRIES)? {
        entries.push(proved.verify(checkpoint)?);
    }

    if !entries.is_sorted_by(|earlier, later| earlier.position < later.position) {
        return Err(Error::refused("its entries are out of order"));
    }
    Ok(entries)
}

/// Reads the dossier, and verifies that it has the request's digest.
fn read_dossier(folder: &Verification, salt: &Salt, request: &Request) -> Result<Dossier> {
    let digest = salt.digest(&String::from_utf8_lossy(&folder.read(DOSSIER)?));
    if Some(digest) != request.digest {
        return Err(Error::refused(format!(
            "{DOSSIER} is not what was decided on"
        )));
    }
    read_json(folder, DOSSIER)
}

/// Fails unless every waiver that the dossier relies on is among the entries.
fn require_waivers(dossier: &Dossier, entries: &[Recorded]) -> Result<()> {
    for position in waivers_of(dossier)
        .iter()
        .flat_map(|waived| &waived.entries)
    {
        let is_proved = entries.iter().any(|recorded| {
            recorded.position == *position && matches!(recorded.entry.event, Event::Waived(_))
        });
        if !is_proved {
            return Err(Error::refused(
                "it lacks a waiver that the delivery relied on",
            ));
        }
    }
    Ok(())
}

fn verify_decisions_file(folder: &Verification, history: &[Recorded]) -> Result<()> {
    let listed: Vec<Recorded> = read_json(folder, DECISIONS)?;
    if pretty_json(&listed)? != pretty_json(&decision_entries(history))? {
        return Err(Error::refused(format!(
            "{DECISIONS} is not what the ledger's entries say"
        )));
    }
    Ok(())
}

/// Verifies the files that were copied from the vault against their digests, and the signature of
/// the manifest among them. Returns a delivery's sender, if their signature was verified.
fn verify_vault_files(
    folder: &Verification,
    index: &Index,
    request: &Request,
    dossier: &Dossier,
    history: &[Recorded],
    site_key: &PublicKey,
) -> Result<Option<String>> {
    let mut files = vault_files(request, dossier, history);
    if index.format == FORMAT_WITHOUT_TERMS || index.lacks_terms {
        files.retain(|(name, _)| *name != TERMS);
    }
    for (name, digest) in &files {
        if Digest::of(folder.read(name)?) != *digest {
            return Err(Error::refused(format!(
                "{name} is not the file that the ledger names"
            )));
        }
    }

    if !files.iter().any(|(name, _)| *name == MANIFEST) || request.is_unsigned() {
        return Ok(None);
    }
    let (signer, sender) = match &dossier.subject {
        Subject::Import(_) => (request.by_key, request.by.as_ref()),
        Subject::Export(_) | Subject::Change(_) => {
            (Some(site_key_at_release(history, site_key)), None)
        }
    };
    let not_signed = || {
        Error::refused(format!(
            "{SIGNATURE} was not made by the key that the ledger names"
        ))
    };
    let signer = signer.ok_or_else(not_signed)?;
    let signing = signing_of(history);
    let key = match signing {
        Some(SignatureRecord {
            key_file: Some(_),
            subject,
            ..
        }) => VerifyingKey::parse(&folder.read(SIGNER_KEY)?, subject.as_deref())?,
        _ => signer.into(),
    };

    // The evidence has no data, so the signature of a data file is verified against its hash. A
    // bare Ed25519 signature has no hash, and can be verified only with the file itself.
    let manifest = folder.read(MANIFEST)?;
    let hash = signing.and_then(|signing| hex::decode(signing.hash.as_ref()?).ok());
    let content = match &hash {
        Some(hash) => icelock_trust::Content::of_signed_hash(hash),
        None if request.import().is_some() && !request.has_manifest() => return Ok(None),
        None => icelock_trust::Content::of_bytes(&manifest),
    };
    let proof = Proof::verify(
        &content,
        &folder.read(SIGNATURE)?,
        &[&key],
        request.created_at,
    )?;
    if !proof.is_ok_and(|proof| proof.key == signer) {
        return Err(not_signed());
    }
    Ok(sender.map(|name| format!("{name}, {}", signer.fingerprint())))
}

/// Returns the key that the site had when the release left. That is today's key, unless a later
/// rotation replaced it.
fn site_key_at_release(history: &[Recorded], todays_key: &PublicKey) -> PublicKey {
    let release = history
        .iter()
        .position(|recorded| matches!(recorded.entry.event, Event::Released { .. }));
    for recorded in &history[release.unwrap_or(0)..] {
        if let Event::KeyRotated { previous, .. } = recorded.entry.event {
            return previous;
        }
    }
    *todays_key
}

fn read_json<T: DeserializeOwned>(folder: &Verification, name: &str) -> Result<T> {
    serde_json::from_slice(&folder.read(name)?)
        .map_err(|cause| Error::refused(format!("{name} cannot be read: {cause}")).caused_by(cause))
}
