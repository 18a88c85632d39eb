//! Reading the ledger, and holding it against everything that it describes.

mod describe;
mod rescan;
mod search;
mod tables;

use std::collections::{BTreeMap, HashSet};

use icelock_ledger::{Checkpoint, Event, Recorded};
use icelock_trust::{FileDigest, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::describe::describe;
pub use self::rescan::{Rescan, Rescanned};
pub(crate) use self::search::period;
pub use self::search::{AuditEntry, AuditQuery, entries_as_csv, entries_as_lines};
use self::tables::Claims;
use crate::{Gate, Viewer};

/// What was verified, and what is wrong.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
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
    pub fn checkpoint(&self, viewer: Viewer<'_>) -> Result<Checkpoint> {
        self.require_auditor(viewer, "audit checkpoint")?;
        self.ledger.checkpoint()
    }

    /// `checkpoint` is one that was kept elsewhere. Only that can show that the whole site was put back in time.
    pub fn verify(&self, viewer: Viewer<'_>, checkpoint: Option<&str>) -> Result<Audit> {
        self.require_auditor(viewer, "audit verify")?;
        let outside = checkpoint.map(|note| self.ledger.read()?.verify_checkpoint(note)).transpose()?;
        let (mut claims, mut originals, mut named) = (Claims::default(), BTreeMap::new(), HashSet::new());
        let ledger = self.ledger.verify(outside.as_ref(), |recorded| {
            claims.note(recorded);
            // A delivery that is staged again names its files again, though they may have been erased meanwhile.
            let brought =
                in_vault(recorded).into_iter().filter(|file| named.insert((recorded.entry.request, file.digest)));
            originals.extend(brought.map(|file| (file.digest, (file, recorded.position))));
            if let Event::Erased(erasure) = &recorded.entry.event {
                erasure.vault.iter().for_each(|file| _ = originals.remove(file));
            }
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
            let damage =
                self.vault.damage(digest, &task).unwrap_or_else(|cause| Some(format!("cannot be read: {cause}")));
            let Some(damage) = damage else { continue };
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
