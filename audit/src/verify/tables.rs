//! Verifying that each table is what the ledger says. It must hold nothing that was not reviewed,
//! and nothing that was reviewed may be missing or altered.

use std::collections::BTreeSet;

use icelock_base::{Error, Result};
use icelock_lakehouse::{Table, TableRecord, TableRecords};
use icelock_ledger::Ledger;
use icelock_review::Gate;
use icelock_site::{Feed, TableName};
use icelock_store::{Damage, FileChecker};

use super::Audit;

/// The number of times that a table with problems is verified again, if the ledger has grown
/// meanwhile.
const MAX_RETRIES: usize = 3;

/// Compares one table with what the ledger claims about it. `table` is the result of looking it up
/// in the catalog.
pub fn verify_table(
    table: Result<Option<Table>>,
    claim: &TableRecord,
    ledger: &Ledger,
    files: &mut FileChecker<'_>,
) -> Result<Audit> {
    let mut audit = Audit::default();
    let outcome = match table {
        Ok(Some(table)) => compare_with_claim(&table, claim, ledger, files, &mut audit),
        Ok(None) if claim.has_entered_the_catalog() => {
            Err(Error::refused("it is missing from the catalog"))
        }
        Ok(None) => Ok(()),
        Err(error) => Err(error),
    };
    files.monitor.check_cancelled()?;

    // A table that cannot be read does not count as verified.
    if let Err(cause) = outcome {
        audit
            .problems
            .push(format!("the table cannot be read: {cause}"));
    }
    Ok(audit)
}

impl Audit {
    /// Adds the result of verifying one table.
    pub fn add(&mut self, table: &TableName, table_audit: Self) {
        self.snapshots += table_audit.snapshots;
        self.data_files += table_audit.data_files;
        self.problems.extend(
            table_audit
                .problems
                .into_iter()
                .map(|problem| format!("{table}: {problem}")),
        );
        self.missing.extend(
            table_audit
                .missing
                .into_iter()
                .map(|file| format!("{table}: {file}")),
        );
    }
}

/// Verifies every table that the ledger or a feed names.
pub(super) fn verify_tables(
    gate: &Gate,
    mut claims: TableRecords,
    files: &mut FileChecker<'_>,
    audit: &mut Audit,
) -> Result<()> {
    for table in gate.site().feeds.values().flat_map(Feed::table_names) {
        claims.tables.entry(table.clone()).or_default();
    }

    for (name, claim) in &claims.tables {
        let mut table_audit =
            verify_table(gate.lakehouse().find(name), claim, gate.ledger(), files)?;
        let mut ledger_size = claims.size;

        // A site that is in use changes while it is audited, which can look like a problem. A real
        // problem persists.
        for _ in 0..MAX_RETRIES {
            if table_audit.problems.is_empty() || gate.ledger().read()?.size()? == ledger_size {
                break;
            }

            // The lock keeps main still, so that a long audit of a busy table can catch up.
            let _table_lock = gate.lakehouse().lock(name)?;
            let mut newer_claims = TableRecords::default();
            gate.ledger()
                .verify(None, |recorded| newer_claims.add_entry(recorded))?;
            ledger_size = newer_claims.size;
            let newer_claim = newer_claims.tables.remove(name).unwrap_or_default();
            table_audit = verify_table(
                gate.lakehouse().find(name),
                &newer_claim,
                gate.ledger(),
                files,
            )?;
        }
        audit.add(name, table_audit);
    }
    Ok(())
}

fn compare_with_claim(
    table: &Table,
    claim: &TableRecord,
    ledger: &Ledger,
    files: &mut FileChecker<'_>,
    audit: &mut Audit,
) -> Result<()> {
    // A commit lands before its entries are recorded, so the table may be one commit ahead of the
    // ledger.
    let mut claim = claim.clone();
    let unrecorded = table.unrecorded_entries(ledger, claim.token())?;
    for entry in &unrecorded {
        claim.add_entry(entry);
    }

    audit.problems = claim.differences(table);
    let names = files_in_use(table, &claim, ledger, audit)?;
    verify_files(table, &claim, &names, files, audit)
}

/// Returns the names of the files that the table's snapshots and staged deliveries read. Damage to
/// a staging branch, and any metadata that cannot be read, are added to the audit's problems.
fn files_in_use(
    table: &Table,
    claim: &TableRecord,
    ledger: &Ledger,
    audit: &mut Audit,
) -> Result<BTreeSet<String>> {
    let mut snapshots = Vec::from_iter(table.history().iter().map(|snapshot| snapshot.id));
    audit.snapshots = snapshots.len();

    let mut names = BTreeSet::new();
    for (id, staging) in &claim.waiting {
        let damage = table.check_staged_branch(staging, &mut ledger.read()?)?;
        if damage.is_empty() && staging.branch.is_some() {
            snapshots.push(staging.snapshot);
        }
        audit.problems.extend(
            damage
                .into_iter()
                .map(|finding| format!("{id}: {}", finding.problem)),
        );
        names.extend(staging.data_files.iter().map(|file| file.name.clone()));
        names.insert(staging.manifest.name.clone());
    }

    let reachable = table.reachable_files(snapshots, |cause| {
        if !audit.problems.contains(&cause.message) {
            audit.problems.push(cause.message);
        }
        Ok(())
    })?;
    names.extend(reachable);
    Ok(names)
}

/// Compares each file with its digest on the ledger. A manifest's digest fixes the files that it
/// lists, so this shows that each snapshot reads exactly what was recorded for it.
fn verify_files(
    table: &Table,
    claim: &TableRecord,
    names: &BTreeSet<String>,
    files: &mut FileChecker<'_>,
    audit: &mut Audit,
) -> Result<()> {
    let bytes = names
        .iter()
        .filter_map(|name| claim.files.get(name))
        .map(|(file, _)| file.bytes)
        .sum();
    let task = files.monitor.task("verifying data files", bytes);

    for name in names {
        if name.starts_with("data/") {
            audit.data_files += 1;
        }
        let Some((file, written_by)) = claim.files.get(name) else {
            audit.problems.push(format!(
                "a snapshot reads {name}, and the ledger does not account for it"
            ));
            continue;
        };

        let Some(damage) = files.damage(&table.files, name, &file.digest, &task)? else {
            continue;
        };
        audit
            .problems
            .push(format!("{name} (from {written_by}) {damage}"));
        if matches!(damage, Damage::Missing) {
            audit.missing.push(name.clone());
        }
    }
    Ok(())
}
