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

use icelock_base::Result;
use icelock_lakehouse::Checked;
use icelock_ledger::{Approved, Entry, Event, Request, Staging, State};
use icelock_validators::RuleSet;

use crate::admission::{Admission, Authenticated};
use crate::case::{Case, Disposition};
use crate::check::{self, Accepted};
use crate::content::Passed;
use crate::inbox::gather::Gathered;
use crate::repeats::{self, Novelty};
use crate::revalidate::{self, Revalidation};
use crate::{Landing, seal};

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
    let Some(sealed) = seal::seal(landing, admitted, files, &mut case.report)? else {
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
    let staging = stage(landing, request, accepted, case)?;
    Ok(Disposition::Staged(Box::new(staging)))
}

fn stage(
    landing: &Landing<'_>,
    request: &Request,
    accepted: Accepted,
    case: &mut Case,
) -> Result<Staging> {
    let (table, passed) = accepted.into_parts();
    match passed {
        Passed::Rows(written, correction) => {
            if let Some(correction) = &correction {
                landing.record_effect(request, correction, case)?;
            }
            let checked = Checked::new(written, correction.map(|boxed| *boxed), &case.report)?;
            landing.lakehouse.stage(&table, request.id, checked)
        }
        // A whole table from another site has no branch. It enters the catalog only when it is
        // published.
        Passed::Table { site, staging } => {
            case.import.transferred_from = Some(site);
            Ok(*staging)
        }
    }
}

/// Puts an approved delivery on main exactly once, however often this is interrupted. If the
/// delivery would no longer do what its reviewers saw, it goes back to them, or into quarantine.
/// The caller holds the request's lock.
pub fn publish(landing: &Landing<'_>, request: &Request) -> Result<()> {
    let dossier = landing.ledger.read()?.dossier(request)?;
    let (mut transaction, staging) = revalidate::lock_table(landing, request, &dossier)?;

    // Locking the table records any commit that landed just before a crash, which may have been
    // this very one.
    let request = &landing.ledger.read()?.request(request.id)?;
    if request.state != State::Approved {
        return Ok(());
    }

    // Review: a quorum of signatures must still be valid under today's configuration.
    let Some(approved) = Approved::confirm(landing.site, landing.ledger, request)? else {
        return Ok(());
    };
    landing
        .ledger
        .read()?
        .require_no_purge_or_repair(&transaction.table.name)?;

    // A whole table has no main to be checked against, so only its files are verified again.
    if staging.branch.is_none() {
        let findings = transaction.publish_whole(&approved, landing.monitor)?;
        if findings.is_empty() {
            return Ok(());
        }
        let failed = Revalidation::with_findings(revalidate::case_of(landing, &dossier)?, findings);
        return revalidate::lapse(landing, transaction, request, staging, failed);
    }

    // Revalidate: the staged files must be unaltered, and the checks that depend on main run again
    // if main has moved.
    transaction.require_as_recorded()?;
    let damage = transaction
        .table
        .check_staged_branch(staging, &mut landing.ledger.read()?)?;
    let revalidation = revalidate::revalidate(
        landing,
        &transaction.table,
        request,
        &dossier,
        staging,
        damage,
    )?;
    let Some(edit) = revalidation.edit_if_unchanged() else {
        return revalidate::lapse(landing, transaction, request, staging, revalidation);
    };

    // Publish: one commit replays the edit onto today's main and drops the branch.
    transaction.commit(|table| {
        let change = table.publish(&approved, staging, edit)?;
        Ok(change.recorded_as([Entry::about(request, Event::Published)]))
    })
}
