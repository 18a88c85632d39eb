//! Verifying the ledger, and comparing the tables and the vault with it.

mod tables;

use icelock_base::Result;
use icelock_lakehouse::TableRecords;
use icelock_ledger::{Checkpoint, Ledger, Original, Originals};
use icelock_review::sight::{Marking, Sight};
use icelock_review::{Gate, Viewer};
use icelock_site::Vault;
use icelock_store::{Damage, FileChecker, Store};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::tables::verify_table;
use self::tables::verify_tables;

const HIDDEN_PROBLEM: &str =
    "a problem that may be above your clearance: the administrator's `audit verify` names it";

/// The result of verifying a site, with how much was checked and what is wrong.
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
    /// The table files among those problems that are missing altogether.
    #[serde(skip)]
    pub missing: Vec<String>,
}

/// Returns the ledger's signed head, to be kept outside the site.
pub fn checkpoint(gate: &Gate) -> Result<Checkpoint> {
    gate.ledger().checkpoint()
}

/// Verifies the site on behalf of a viewer, and hides the problems that they may not be cleared
/// for.
///
/// `checkpoint` is one that was kept outside the site. Nothing else can show that the whole site
/// was put back in time.
pub fn verify(gate: &Gate, viewer: Viewer<'_>, checkpoint: Option<&str>) -> Result<Audit> {
    let mut outside = None;
    if let Some(note) = checkpoint {
        outside = Some(gate.ledger().read()?.verify_checkpoint(note)?);
    }
    let mut audit = audit_site(
        gate,
        outside.as_ref(),
        &mut FileChecker::new(gate.monitor()),
    )?;

    // A problem may name any feed's files, so it has the highest label of any feed.
    let sight = Sight::new(gate.site(), viewer);
    for problem in std::mem::take(&mut audit.problems) {
        let marking = Marking::of(gate.site().highest_feed_label());
        let shown = sight
            .reveal(marking.attach_to(problem))
            .unwrap_or_else(|| HIDDEN_PROBLEM.to_owned());
        audit.problems.push(shown);
    }
    Ok(audit)
}

/// Verifies the ledger, then the tables, then the vault. It hides nothing.
pub fn audit_site(
    gate: &Gate,
    outside: Option<&Checkpoint>,
    files: &mut FileChecker<'_>,
) -> Result<Audit> {
    let (mut audit, claims, originals) = Audit::of_ledger(gate.ledger(), outside)?;
    verify_tables(gate, claims, files, &mut audit)?;
    audit.finish_with_vault(gate.vault().store(), &originals, files)
}

impl Audit {
    /// Begins an audit by verifying the ledger. Also returns what the ledger says the tables and
    /// the vault must hold.
    pub fn of_ledger(
        ledger: &Ledger,
        outside: Option<&Checkpoint>,
    ) -> Result<(Self, TableRecords, Originals)> {
        let mut claims = TableRecords::default();
        let mut originals = Originals::default();
        let verified = ledger.verify(outside, |recorded| {
            claims.add_entry(recorded);
            originals.apply(recorded);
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

    /// Verifies each file that the vault must have, and completes the audit.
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
            self.problems.push(format!(
                "the vault's copy of {} (entry {position}) {damage}",
                file.name
            ));
        }

        self.verified = self.problems.is_empty();
        Ok(self)
    }
}
