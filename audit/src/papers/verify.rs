//! Checking evidence with nothing but the site's public key.

use icelock_base::{Digest, Error, Result, Salt, refuse_newer};
use icelock_landing::offline::Verification;
use icelock_ledger::{Checkpoint, Dossier, Event, Proved, Recorded, Replay, Request, RequestId, State};
use icelock_trust::{PublicKey, Signed};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::evidence::{
    CHECKPOINT, DECISIONS, DOSSIER, ENTRIES, FORMAT_WITHOUT_TERMS, INDEX, Index, MANIFEST, SIGNATURE, TERMS, decisions,
    originals,
};
use super::{FORMAT, pretty};

#[derive(Debug, Serialize)]
pub struct EvidenceSummary {
    pub request: RequestId,
    pub state: State,
    pub entries: usize,
    pub decisions: usize,
    pub approvers: Vec<String>,
    /// Of the ledger, when the evidence was written.
    pub ledger_size: u64,
}

/// For a folder whose own manifest is verified. `None` if it is no evidence.
pub fn verify_evidence(folder: &Verification, site_key: &PublicKey) -> Result<Option<EvidenceSummary>> {
    if ![INDEX, ENTRIES].iter().all(|name| folder.files.iter().any(|file| file == name)) {
        return Ok(None);
    }
    refuse_newer(
        "the evidence",
        json::<serde_json::Value>(folder, INDEX)?["format"].as_i64().unwrap_or(FORMAT),
        FORMAT_WITHOUT_TERMS,
    )?;
    let index: Index = json(folder, INDEX)?;
    let checkpoint = Checkpoint::verify(&String::from_utf8_lossy(&folder.read(CHECKPOINT)?), site_key)?;
    let entries = json::<Vec<Proved>>(folder, ENTRIES)?
        .iter()
        .map(|proved| proved.verify(&checkpoint))
        .collect::<Result<Vec<_>>>()?;
    if !entries.is_sorted_by(|earlier, later| earlier.position < later.position) {
        return Err(Error::refused("its entries are out of order"));
    }
    let (own, others): (Vec<_>, Vec<_>) =
        entries.iter().cloned().partition(|recorded| recorded.entry.request.is_none_or(|id| id == index.request));
    let mut replay = Replay::new(*site_key, &checkpoint.origin);
    own.iter().try_for_each(|recorded| {
        replay.step(recorded).map(drop).map_err(|error| error.at(format_args!("entry {}", recorded.position)))
    })?;
    let request = replay
        .requests
        .get(&index.request)
        .cloned()
        .ok_or_else(|| Error::refused(format!("it has no entry about {}", index.request)))?;
    others.iter().try_for_each(|recorded| replay.waiver(recorded, &request))?;

    if Some(Salt(index.salt).digest(&String::from_utf8_lossy(&folder.read(DOSSIER)?))) != request.digest {
        return Err(Error::refused(format!("{DOSSIER} is not what was decided on")));
    }
    let dossier: Dossier = json(folder, DOSSIER)?;
    let is_proved = |position: &u64| {
        entries
            .iter()
            .any(|recorded| recorded.position == *position && matches!(recorded.entry.event, Event::Waived(_)))
    };
    if !dossier
        .import()
        .into_iter()
        .flat_map(|import| &import.waivers)
        .flat_map(|waived| &waived.entries)
        .all(is_proved)
    {
        return Err(Error::refused("it lacks a waiver that the delivery relied on"));
    }
    if pretty(&json::<Vec<Recorded>>(folder, DECISIONS)?)? != pretty(&decisions(&own))? {
        return Err(Error::refused(format!("{DECISIONS} is not what the ledger's entries say")));
    }
    verify_originals(folder, index.format, &request, &dossier, &own, site_key)?;
    let (approvers, decisions) = (Event::last_approvers(&own).to_vec(), replay.decisions);
    Ok(Some(EvidenceSummary {
        request: request.id,
        state: request.state,
        entries: entries.len(),
        decisions,
        approvers,
        ledger_size: checkpoint.size,
    }))
}

fn verify_originals(
    folder: &Verification,
    format: i64,
    request: &Request,
    dossier: &Dossier,
    history: &[Recorded],
    site_key: &PublicKey,
) -> Result<()> {
    let mut originals = originals(request, dossier, history);
    originals.retain(|(name, _)| *name != TERMS || format != FORMAT_WITHOUT_TERMS);
    for (name, digest) in &originals {
        if Digest::of(folder.read(name)?) != *digest {
            return Err(Error::refused(format!("{name} is not the file that the ledger names")));
        }
    }
    let released =
        history.iter().position(|recorded| matches!(recorded.entry.event, Event::Released { .. })).unwrap_or(0);
    let replaced = history[released..].iter().find_map(|recorded| match recorded.entry.event {
        Event::KeyRotated { previous, .. } => Some(previous),
        _ => None,
    });
    let signer = if dossier.import().is_some() { request.by_key } else { replaced.or(Some(*site_key)) };
    if originals.iter().any(|(name, _)| *name == MANIFEST) {
        let signed = Signed::verify_manifest(folder.read(MANIFEST)?, &folder.read(SIGNATURE)?, signer);
        if !signed.is_ok_and(|signed| Some(*signed.key()) == signer) {
            return Err(Error::refused(format!("{MANIFEST} is not signed by the key that the ledger names")));
        }
    }
    Ok(())
}

fn json<T: DeserializeOwned>(folder: &Verification, name: &str) -> Result<T> {
    serde_json::from_slice(&folder.read(name)?)
        .map_err(|cause| Error::refused(format!("{name} cannot be read: {cause}")))
}
