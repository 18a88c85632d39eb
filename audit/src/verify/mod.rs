//! Verifying the ledger, and comparing the tables and the vault with it.

mod tables;

use icelock_base::Result;
use icelock_lakehouse::Claims;
use icelock_ledger::{Checkpoint, Ledger, Original, Originals};
use icelock_review::sight::{Marking, Sight};
use icelock_review::{Gate, Viewer};
use icelock_site::Vault;
use icelock_store::{Damage, FileChecker, Store};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::tables::verify_table;
use crate::verify::tables::verify_tables;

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
    /// The tables' files among those problems that are not there at all.
    #[serde(skip)]
    pub missing: Vec<String>,
}

pub fn checkpoint(gate: &Gate) -> Result<Checkpoint> {
    gate.ledger().checkpoint()
}

/// `checkpoint` is one that was kept elsewhere. Only that can show that the whole site was put back in time.
pub fn verify(gate: &Gate, viewer: Viewer<'_>, checkpoint: Option<&str>) -> Result<Audit> {
    let outside = checkpoint.map(|note| gate.ledger().read()?.verify_checkpoint(note)).transpose()?;
    let mut audit = audit_site(gate, outside.as_ref(), &mut FileChecker::new(gate.monitor()))?;
    // A problem may name any feed's files.
    let sight = Sight::new(gate.site(), viewer);
    let reveal = |problem| sight.reveal(Marking::of(gate.site().highest_feed_label()).on(problem));
    let unspecified =
        || "a problem that may be above your clearance: the administrator's `audit verify` names it".to_owned();
    audit.problems = audit.problems.into_iter().map(|problem| reveal(problem).unwrap_or_else(unspecified)).collect();
    Ok(audit)
}

pub fn audit_site(gate: &Gate, outside: Option<&Checkpoint>, files: &mut FileChecker<'_>) -> Result<Audit> {
    let (mut audit, claims, originals) = Audit::of_ledger(gate.ledger(), outside)?;
    verify_tables(gate, claims, files, &mut audit)?;
    audit.finish_with_vault(gate.vault().store(), &originals, files)
}

impl Audit {
    /// Also gives what the ledger says of the tables and of the vault.
    pub fn of_ledger(ledger: &Ledger, outside: Option<&Checkpoint>) -> Result<(Self, Claims, Originals)> {
        let mut claims = Claims::default();
        let mut originals = Originals::default();
        let verified = ledger.verify(outside, |recorded| {
            claims.note(recorded);
            originals.note(recorded);
        })?;
        let audit = Self {
            entries: verified.entries,
            checkpoints: verified.checkpoints,
            decisions: verified.decisions,
            problems: verified.problems,
            ..Self::default()
        };
        Ok((audit, claims, originals))
    }

    pub fn finish_with_vault(
        mut self,
        vault: &Store,
        originals: &Originals,
        files: &mut FileChecker<'_>,
    ) -> Result<Self> {
        let bytes = originals.needed().map(|original| original.file.bytes).sum();
        let task = files.monitor.task("verifying the vault", bytes);
        for Original { file, position, .. } in originals.needed() {
            self.vault_files += 1;
            let name = Vault::name(&file.digest);
            let damage = match files.damage(vault, &name, &file.digest, &task)? {
                None => continue,
                Some(Damage::Missing) => format!("cannot be read: {}", vault.missing_error(&name)),
                Some(Damage::Altered { .. }) => format!("was altered: {vault}/{name}"),
                Some(unreadable) => unreadable.to_string(),
            };
            self.problems.push(format!("the vault's copy of {} (entry {position}) {damage}", file.name));
        }
        self.verified = self.problems.is_empty();
        Ok(self)
    }
}
