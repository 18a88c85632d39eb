//! Reading the ledger, and holding it against everything that it describes.

mod tables;

use std::collections::{BTreeMap, HashMap};

use icelock_ledger::{Checkpoint, Event, Recorded, Search};
use icelock_trust::{Digest, FileDigest, Result};
use serde::Serialize;

use self::tables::Claims;
use crate::{Gate, Viewer};

#[derive(Debug, Clone, Serialize)]
pub struct AuditEntry {
    #[serde(flatten)]
    pub recorded: Recorded,
    /// For a denial, the reason that was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub explanation: Option<String>,
}

/// What was verified, and what is wrong.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Audit {
    pub verified: bool,
    pub entries: u64,
    pub checkpoints: usize,
    pub decisions: usize,
    pub snapshots: usize,
    pub data_files: usize,
    pub vault_files: usize,
    pub problems: Vec<String>,
}

impl Gate {
    /// Oldest first, without the entries of requests that are above the viewer's clearance.
    pub fn search(&self, viewer: Viewer<'_>, search: &Search) -> Result<Vec<AuditEntry>> {
        self.require_auditor(viewer, "audit search")?;
        let mut session = self.ledger.read()?;
        let (mut entries, mut visible) = (Vec::new(), HashMap::new());
        for recorded in session.search(search)? {
            if let (Viewer::Person(_), Some(id)) = (viewer, recorded.entry.request) {
                let is_visible = match visible.get(&id) {
                    Some(known) => *known,
                    None => viewer.sees_request(self.site(), &session.request(id)?),
                };
                visible.insert(id, is_visible);
                if !is_visible {
                    continue;
                }
            }
            // A refusal is worded for the person who was refused, and may name what only they are cleared to know of.
            let refused = recorded.entry.actor.as_ref().and_then(|actor| self.site().people.get(actor));
            let explanation = match &recorded.entry.event {
                Event::Denied { reason, .. }
                    if refused.is_none_or(|person| viewer.covers(self.site(), &person.clearance.to_string())) =>
                {
                    Some(session.annex(reason)?)
                }
                _ => None,
            };
            entries.push(AuditEntry { recorded, explanation });
        }
        Ok(entries)
    }

    pub fn checkpoint(&self, viewer: Viewer<'_>) -> Result<Checkpoint> {
        self.require_auditor(viewer, "audit checkpoint")?;
        self.ledger.checkpoint()
    }

    /// `checkpoint` is one that was kept elsewhere. Only that can show that the whole site was put back in time.
    pub fn verify(&self, viewer: Viewer<'_>, checkpoint: Option<&str>) -> Result<Audit> {
        self.require_auditor(viewer, "audit verify")?;
        let outside =
            checkpoint.map(|note| Checkpoint::verify(note, &self.site().layout.site_public_key()?)).transpose()?;
        let (mut claims, mut originals) = (Claims::default(), BTreeMap::new());
        let ledger = self.ledger.verify(outside.as_ref(), |recorded| {
            claims.note(recorded);
            originals.extend(in_vault(recorded).into_iter().map(|file| (file.digest, (file, recorded.position))));
        })?;
        let mut audit = Audit {
            entries: ledger.entries,
            checkpoints: ledger.checkpoints,
            decisions: ledger.decisions,
            problems: ledger.problems,
            ..Audit::default()
        };
        self.verify_tables(claims, &mut audit)?;

        let task = self.monitor.task("verifying the vault", originals.values().map(|(file, _)| file.bytes).sum());
        for (digest, (file, position)) in &originals {
            let damage = match Digest::of_file(&self.vault.path(digest), &task) {
                Ok(found) if found == *digest => continue,
                Ok(_) => format!("was altered: {}", self.vault.path(digest).display()),
                Err(cause) => format!("cannot be read: {cause}"),
            };
            self.monitor.go_on()?;
            audit.problems.push(format!("the vault's copy of {} (entry {position}) {damage}", file.name));
        }
        audit.vault_files = originals.len();
        audit.verified = audit.problems.is_empty();
        Ok(audit)
    }
}

fn in_vault(recorded: &Recorded) -> Vec<FileDigest> {
    match &recorded.entry.event {
        Event::Received { manifest, signature, .. } => {
            let signature =
                signature.map(|digest| FileDigest { name: format!("{}.sig", manifest.name), digest, bytes: 0 });
            signature.into_iter().chain([manifest.clone()]).collect()
        }
        Event::Configured { files, .. }
        | Event::Staged { files, .. }
        | Event::Quarantined { files, .. }
        | Event::Duplicate { files, .. }
        | Event::Released { files } => files.clone(),
        _ => Vec::new(),
    }
}
