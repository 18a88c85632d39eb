//! Taking a staged delivery back from its approvals: to its reviewers, to its checks, or into
//! quarantine. Every function here expects its caller to hold the request's lock.

use icelock_base::{Check, ErrorKind, Finding, Result};
use icelock_lakehouse::TableTransaction;
use icelock_ledger::{Entry, Event, Request, RequestId, Staging};

use crate::Landing;
use crate::case::Disposition;
use crate::recheck::check_afresh;
use crate::revalidate::{Revalidation, case_of, lock_tables, revalidate};

/// Makes a delivery's approvals lapse. If the delivery has failed a check, it is quarantined.
/// Otherwise it is staged again with a new digest, so that the reviewers decide again.
pub fn lapse(
    landing: &Landing<'_>,
    mut transactions: Vec<TableTransaction<'_>>,
    request: &Request,
    stagings: &[&Staging],
    revalidation: Revalidation,
) -> Result<()> {
    let Revalidation {
        mut case,
        replays,
        lapse_cause,
    } = revalidation;
    let cause = lapse_cause.unwrap_or_default();
    if let ([transaction], [replay]) = (&mut transactions[..], &replays[..]) {
        // The closure runs again if the commit loses a race, so it clones what it records.
        return transaction.commit(|table| {
            let (change, staging) =
                table.stage_again(request.id, stagings[0], &replay.written, &replay.edit)?;
            let disposition = Disposition::Staged(vec![staging]);
            let staged = landing.ledger.write(|transaction| {
                landing.store_dossier(transaction, request, case.clone(), disposition)
            })?;
            Ok(change.recorded_as(std::iter::once(lapsed(request, cause)).chain(staged)))
        });
    }

    // A delivery of several tables is staged anew from the vault, so that its branches and its
    // dossier never disagree.
    let mut arrival = None;
    if !replays.is_empty() {
        arrival = landing.arrival_from_vault(request)?;
        if arrival.is_none() {
            let finding = Finding::error(
                Check::Change,
                "it must be checked again, and its feed or its signer has changed",
            );
            case.report.fail(
                "staging it again",
                finding.hint("have the delivery sent again"),
            );
        }
    }
    landing.ledger.write(|transaction| {
        landing.give_up_staged(transaction, request)?;
        transaction.append(lapsed(request, cause))?;
        match &arrival {
            Some(arrival) => check_afresh(transaction, request, arrival),
            None => landing.record(transaction, request, case, Disposition::Quarantined),
        }
    })?;

    // The tables' locks are released before the branches and their files are removed.
    drop(transactions);
    landing.discard_staged(request.id)
}

impl Landing<'_> {
    /// Moves a waiting delivery onto today's main, so that its branch keeps nothing of an older
    /// main. Its approvals lapse, for the given `cause`. The caller holds the request's lock.
    pub fn stage_again(&self, request: &Request, cause: &'static str) -> Result<()> {
        let dossier = self.ledger.read()?.dossier(request)?;
        let (transactions, stagings) = lock_tables(self, request, &dossier)?;

        // Locking the table records any commit that landed just before a crash, which may have
        // changed the request.
        let current = self.ledger.read()?.request(request.id)?;
        if current != *request {
            return Ok(());
        }

        // The new branch is made from the staged files alone, so damage to the old branch does not
        // matter.
        let mut revalidation = match revalidate(
            self,
            &transactions,
            request,
            &dossier,
            &stagings,
            Vec::new(),
        ) {
            Ok(revalidation) => revalidation,
            Err(fault) if fault.kind == ErrorKind::Fault => return Err(fault),
            // The old branch must go even if the delivery cannot get a new one, so the delivery is
            // quarantined.
            Err(obstacle) => {
                let finding = Finding::error(
                    Check::Change,
                    format!("it could not be staged again: {obstacle}"),
                )
                .hint("once that is mended, run `icelock recheck`");
                Revalidation::with_findings(case_of(self, &dossier)?, vec![finding])
            }
        };
        revalidation.lapse_cause = Some(cause);
        lapse(self, transactions, request, &stagings, revalidation)
    }

    /// Quarantines a waiting delivery that has rows which a change is erasing. The caller holds the
    /// request's lock.
    pub fn quarantine_for_erasure(&self, request: &Request, erasure: RequestId) -> Result<()> {
        let cause = format!("it has rows that {erasure} erased");
        let dossier = self.ledger.read()?.dossier(request)?;
        let mut case = case_of(self, &dossier)?;
        let finding =
            Finding::error(Check::Change, &cause).hint("have it sent again without those rows");
        case.report.fail("an erasure", finding);

        self.ledger.write(|transaction| {
            self.give_up_staged(transaction, request)?;
            transaction.append(lapsed(request, &cause))?;
            self.record(transaction, request, case, Disposition::Quarantined)
        })
    }

    /// Quarantines a waiting delivery whose staged files are lost. If the delivery can be restored
    /// from the vault, this also reopens it, so that the next pass checks it afresh.
    pub fn check_again(&self, request: &Request) -> Result<()> {
        let cause = "its staged files were lost";
        let dossier = self.ledger.read()?.dossier(request)?;
        let mut case = case_of(self, &dossier)?;
        let finding = Finding::error(Check::Checksum, cause).hint("have the delivery sent again");
        case.report.fail("checked again in a repair", finding);

        let arrival = self.arrival_from_vault(request)?;
        self.ledger.write(|transaction| {
            self.give_up_staged(transaction, request)?;
            transaction.append(lapsed(request, cause))?;
            self.record(transaction, request, case, Disposition::Quarantined)?;
            match &arrival {
                Some(arrival) => check_afresh(transaction, request, arrival),
                None => Ok(()),
            }
        })?;
        self.discard_staged(request.id)
    }
}

fn lapsed(request: &Request, cause: &str) -> Entry {
    Entry::about(
        request,
        Event::Lapsed {
            cause: cause.to_owned(),
        },
    )
}
