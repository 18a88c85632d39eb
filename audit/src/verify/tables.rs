//! Whether each table is what the ledger says: nothing in it without review, nothing reviewed missing or altered.

use std::collections::BTreeSet;

use icelock_base::{Error, Result};
use icelock_lakehouse::{Claim, Claims, Table};
use icelock_ledger::Ledger;
use icelock_review::Gate;
use icelock_site::TableName;
use icelock_store::{Damage, FileChecker};

use super::Audit;

pub(crate) fn verify_tables(
    gate: &Gate,
    mut claims: Claims,
    files: &mut FileChecker<'_>,
    audit: &mut Audit,
) -> Result<()> {
    gate.site().feeds.values().for_each(|feed| _ = claims.tables.entry(feed.table.clone()).or_default());
    for name in Vec::from_iter(claims.tables.keys().cloned()) {
        let mut found = verify_table(gate.lakehouse().find(&name), &claims.tables[&name], gate.ledger(), files)?;
        let mut size = claims.size;
        // A site in use moves on while it is audited, which can look like a problem. One that is real stays.
        for _ in 0..3 {
            if found.problems.is_empty() || gate.ledger().read()?.size()? == size {
                break;
            }
            // With main standing still, a long audit of a busy table can catch up.
            let _turn = gate.lakehouse().lock(&name)?;
            let mut newer = Claims::default();
            gate.ledger().verify(None, |recorded| newer.note(recorded))?;
            size = newer.size;
            let claim = newer.tables.remove(&name).unwrap_or_default();
            found = verify_table(gate.lakehouse().find(&name), &claim, gate.ledger(), files)?;
        }
        audit.add(&name, found);
    }
    Ok(())
}

impl Audit {
    pub fn add(&mut self, table: &TableName, found: Self) {
        self.snapshots += found.snapshots;
        self.data_files += found.data_files;
        self.problems.extend(found.problems.into_iter().map(|problem| format!("{table}: {problem}")));
        self.missing.extend(found.missing.into_iter().map(|file| format!("{table}: {file}")));
    }
}

pub fn verify_table(
    table: Result<Option<Table>>,
    claim: &Claim,
    ledger: &Ledger,
    files: &mut FileChecker<'_>,
) -> Result<Audit> {
    let mut found = Audit::default();
    let checked = table.and_then(|table| match table {
        Some(table) => {
            let mut claim = claim.clone();
            // A commit precedes its entries.
            table.unrecorded(ledger, claim.token())?.iter().for_each(|entry| claim.note(entry));
            found.problems = claim.differences(&table);
            verify_files(&table, &claim, ledger, files, &mut found)
        }
        None if claim.has_entered_the_catalog() => Err(Error::refused("it is missing from the catalog")),
        None => Ok(()),
    });
    files.monitor.check_cancelled()?;
    // A table that cannot be read is not verified.
    found.problems.extend(checked.err().map(|cause| format!("the table cannot be read: {cause}")));
    Ok(found)
}

/// A manifest's digest fixes the files that it lists, so each snapshot reads exactly what was recorded for it.
fn verify_files(
    table: &Table,
    claim: &Claim,
    ledger: &Ledger,
    files: &mut FileChecker<'_>,
    found: &mut Audit,
) -> Result<()> {
    let mut snapshots = Vec::from_iter(table.history().iter().map(|snapshot| snapshot.id));
    let mut names = BTreeSet::new();
    found.snapshots = snapshots.len();
    for (id, staging) in &claim.waiting {
        let damage = table.branch_damage(staging, &mut ledger.read()?)?;
        snapshots.extend((damage.is_empty() && staging.branch.is_some()).then_some(staging.snapshot));
        found.problems.extend(damage.into_iter().map(|finding| format!("{id}: {}", finding.problem)));
        names.extend(staging.data_files.iter().chain([&staging.manifest]).map(|file| file.name.clone()));
    }
    names.extend(table.reachable(snapshots, |cause| {
        if !found.problems.contains(&cause.message) {
            found.problems.push(cause.message);
        }
        Ok(())
    })?);
    let bytes = names.iter().filter_map(|name| claim.files.get(name)).map(|(file, _)| file.bytes).sum();
    let task = files.monitor.task("verifying data files", bytes);
    for name in &names {
        found.data_files += usize::from(name.starts_with("data/"));
        let Some((file, from)) = claim.files.get(name) else {
            found.problems.push(format!("a snapshot reads {name}, and the ledger does not account for it"));
            continue;
        };
        let Some(damage) = files.damage(&table.files, name, &file.digest, &task)? else { continue };
        found.problems.push(format!("{name} (from {from}) {damage}"));
        if matches!(damage, Damage::Missing) {
            found.missing.push(name.clone());
        }
    }
    Ok(())
}
