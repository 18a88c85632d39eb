//! The way in, from top to bottom.
//!
//! ```text
//! authenticate  -> admit    -> seal   -> repeats -> check    -> stage   -> review   -> publish
//! Authenticated    Admitted    Sealed    Fresh      Accepted    Checked    Approved
//! ```
//!
//! The [inbox](crate::inbox) finds a manifest, authenticates it, opens a request, and waits until
//! the files are in the vault. It then calls [`check_and_stage`]. The `review` crate collects the
//! decisions, and calls [`publish`].
//!
//! Each step needs the token of the step before, which only that step can make. What is
//! wrong with a delivery is a finding in its [`Case`], and ends in quarantine. An `Err` means that
//! icelock could not do its job, and the delivery is tried again later.

use std::collections::BTreeMap;

use icelock_base::Result;
use icelock_lakehouse::{Checked, Edit, TableTransaction};
use icelock_ledger::{Approved, Entry, Event, Request, Staging, State};
use icelock_validators::RuleSet;

use crate::admission::Admission;
use crate::authentication::Authenticated;
use crate::case::{Case, Disposition};
use crate::check::{self, Accepted};
use crate::content::Passed;
use crate::inbox::gather::Gathered;
use crate::lapse::lapse;
use crate::repeats::{self, Novelty};
use crate::revalidate::{self, Revalidation};
use crate::{Landing, decrypt, join, seal};

/// Takes a delivery whose files have all arrived through its checks, and onto a branch. The caller
/// holds the locks of the feed and of the request, and records `case` on the ledger afterwards.
pub(crate) fn check_and_stage(
    landing: &Landing<'_>,
    request: &Request,
    delivery: &Authenticated<'_>,
    files: Gathered,
    rules: &RuleSet,
    case: &mut Case,
) -> Result<Disposition> {
    // Admit: the feed must accept the signer, the sequence number and the label.
    tracing::debug!("checking its signer, sequence number and label");
    let admission = delivery.admit(&mut landing.ledger.read()?, &mut case.report)?;
    let admitted = match admission {
        Admission::Admitted(admitted) => admitted,
        Admission::Duplicate(original) => return Ok(Disposition::Duplicate(original)),
        Admission::Refused => return Ok(Disposition::Quarantined),
    };

    // Seal: the vault's copies must have the checksums that were signed. Only those copies are read
    // from here on.
    tracing::debug!("verifying its checksums");
    let Some(sealed) = seal::seal(landing, request, admitted, files, case)? else {
        return Ok(Disposition::Quarantined);
    };

    // Join: a file that came in parts is replaced by the whole, which the vault keeps too.
    let joined = &delivery.manifest().headers.joined;
    let Some(sealed) = join::join(landing, request, joined, sealed, case)? else {
        return Ok(Disposition::Quarantined);
    };

    // Decrypt: an encrypted file is replaced by its content, which the vault keeps too.
    let Some(sealed) = decrypt::decrypt(landing, request, sealed, case)? else {
        return Ok(Disposition::Quarantined);
    };

    // The same files must not be loaded twice under different manifests.
    let fresh = match repeats::check(landing, request, sealed, case)? {
        Novelty::Fresh(fresh) => fresh,
        Novelty::Duplicate(original) => return Ok(Disposition::Duplicate(original)),
    };

    // Check: the sandbox scans and parses the files, and the rows must keep to the contract. The
    // data files are written meanwhile, but no snapshot lists them yet.
    tracing::debug!("scanning and checking its content");
    let Some(accepted) = check::check(landing, request, fresh, rules, case)? else {
        return Ok(Disposition::Quarantined);
    };

    // Stage: the rows go onto a branch of their own, where they wait for the reviewers.
    tracing::debug!("staging its rows");
    Ok(Disposition::Staged(stage(
        landing, request, accepted, case,
    )?))
}

fn stage(
    landing: &Landing<'_>,
    request: &Request,
    accepted: Accepted,
    case: &mut Case,
) -> Result<Vec<Staging>> {
    let parts = accepted.into_parts();
    let corrections = Vec::from_iter(parts.iter().map(|(_, passed)| match passed {
        Passed::Rows(_, correction) => correction.as_deref(),
        Passed::Table(_) => None,
    }));
    landing.record_effects(request, &corrections, case)?;

    let mut stagings = Vec::new();
    for (table, passed) in parts {
        match passed {
            Passed::Rows(written, correction) => {
                let checked = Checked::new(written, correction.map(|boxed| *boxed), &case.report)?;
                stagings.push(landing.lakehouse.stage(&table, request.id, checked)?);
            }
            // A whole table from another site has no branch. It enters the catalog only when it is
            // published.
            Passed::Table(staging) => stagings.push(*staging),
        }
    }
    Ok(stagings)
}

/// Puts an approved delivery on main exactly once, however often this is interrupted. If the
/// delivery would no longer do what its reviewers saw, it goes back to them, or into quarantine.
/// The caller holds the request's lock.
pub fn publish(landing: &Landing<'_>, request: &Request) -> Result<()> {
    let dossier = landing.ledger.read()?.dossier(request)?;
    let (mut transactions, stagings) = revalidate::lock_tables(landing, request, &dossier)?;

    // Locking a table records any commit that landed just before a crash, which may have been this
    // very one.
    let request = &landing.ledger.read()?.request(request.id)?;
    if request.state != State::Approved {
        return Ok(());
    }

    // Review: a quorum of signatures must still be valid under today's configuration.
    let Some(approved) = Approved::confirm(landing.site, landing.ledger, request)? else {
        return Ok(());
    };
    landing.ledger.read()?.require_tables_at_rest(request)?;
    if !request.is_partly_published() {
        for table in request.tables() {
            landing.ledger.read()?.require_not_dropped(table)?;
        }
    }

    // A whole table has no main to be checked against, so only its files are verified again.
    if let ([transaction], [Staging { branch: None, .. }]) = (&mut transactions[..], &stagings[..])
    {
        let findings = transaction.publish_whole(&approved, landing.monitor)?;
        if findings.is_empty() {
            return Ok(());
        }
        let failed = Revalidation::with_findings(revalidate::case_of(landing, &dossier)?, findings);
        return lapse(landing, transactions, request, &stagings, failed);
    }
    if request.is_partly_published() {
        return finish_publishing(landing, &approved, transactions, &stagings);
    }

    // Revalidate: the staged files must be unaltered, and the checks that depend on main run again
    // if main has moved.
    let mut damage = Vec::new();
    for (transaction, staging) in transactions.iter().zip(&stagings) {
        transaction.require_as_recorded()?;
        damage.extend(
            transaction
                .table
                .check_staged_branch(staging, &mut landing.ledger.read()?)?,
        );
    }
    let revalidation =
        revalidate::revalidate(landing, &transactions, request, &dossier, &stagings, damage)?;
    let Some(edits) = revalidation.edits_if_unchanged() else {
        return lapse(landing, transactions, request, &stagings, revalidation);
    };

    // Publish: one commit replays the edits onto today's main and drops the branches.
    commit(
        landing,
        &approved,
        transactions
            .into_iter()
            .zip(stagings)
            .zip(edits.iter().copied()),
    )?;

    for (table, edit) in request.tables().zip(edits) {
        if edit.adds_file_to_index() {
            landing.index_keys(table);
        }
    }
    Ok(())
}

/// Publishes a delivery to those of its tables that do not have it yet. Readers may have seen the
/// others, so it can no longer go back to its reviewers. No other request changes the tables' rows
/// meanwhile.
fn finish_publishing(
    landing: &Landing<'_>,
    approved: &Approved,
    transactions: Vec<TableTransaction<'_>>,
    stagings: &[&Staging],
) -> Result<()> {
    let mut remaining = Vec::new();
    let mut edits = Vec::new();
    for ((transaction, staging), part) in transactions
        .into_iter()
        .zip(stagings)
        .zip(approved.request().parts())
    {
        if part.snapshot.is_none() {
            edits.push(revalidate::replay_unchecked(
                landing,
                &transaction.table,
                &part,
                staging,
            )?);
            remaining.push((transaction, *staging));
        }
    }
    commit(landing, approved, remaining.into_iter().zip(&edits))
}

fn commit<'t, 's>(
    landing: &Landing<'_>,
    approved: &Approved,
    parts: impl Iterator<Item = ((TableTransaction<'t>, &'s Staging), &'s Edit)>,
) -> Result<()> {
    let request = approved.request();
    let mut transactions = Vec::new();
    let mut changes = BTreeMap::new();
    for ((transaction, staging), edit) in parts {
        changes.insert(transaction.table.name.clone(), (staging, edit));
        transactions.push(transaction);
    }
    let order = landing.feeds.referenced_first(request);
    transactions.sort_by_key(|transaction| {
        order
            .iter()
            .position(|name| **name == transaction.table.name)
    });

    landing
        .lakehouse
        .commit_together(&mut transactions, |table| {
            let (staging, edit) = changes[&table.name];
            let change = table.publish(approved, staging, edit)?;
            Ok(change.recorded_as([Entry::about_table(request, &table.name, Event::Published)]))
        })
}
