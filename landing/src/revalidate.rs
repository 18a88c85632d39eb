//! Checking a staged delivery again, against its table as it is now.
//!
//! Time passes between staging and publishing, and main may move meanwhile. [`revalidate`] has
//! three possible results:
//!
//! - Nothing that matters has changed, so the delivery can be published.
//! - The delivery has a new warning or a different effect, so [`lapse`] stages it again for its
//!   reviewers.
//! - The delivery now fails a check, so [`lapse`] quarantines it.
//!
//! Every function here expects its caller to hold the request's lock.

use icelock_base::{Check, Error, ErrorKind, Finding, Report, Result};
use icelock_contracts::Contract;
use icelock_lakehouse::{Correction, Edit, Table, TableTransaction, Written};
use icelock_ledger::{Dossier, Entry, Event, ImportDossier, Request, Staging};
use icelock_site::Source;

use crate::Landing;
use crate::case::{Case, Disposition};
use crate::content::{recheck_against_main, recheck_relationships};
use crate::feeds::FeedPlan;

// These are the causes that the ledger gives when approvals lapse.
const NEW_FINDING: &str = "a check just before publishing found something new";
const EFFECT_CHANGED: &str = "main has changed, and with it what this delivery would do";

/// The result of checking a staged delivery against its table as it is now.
pub struct Revalidation {
    case: Case,
    /// What the delivery would do to today's main, or `None` if it has failed a check.
    replay: Option<Replay>,
    /// Why the delivery is no longer what its reviewers saw, or `None` if it still is.
    lapse_cause: Option<&'static str>,
}

/// A delivery's staged data files, and the edit that puts them on today's main.
struct Replay {
    written: Written,
    edit: Edit,
}

impl Revalidation {
    /// Returns the result for a delivery that has failed with these findings, and so has nothing to
    /// replay.
    pub fn with_findings(mut case: Case, findings: Vec<Finding>) -> Self {
        record_findings(&mut case.report, &findings);
        Self {
            case,
            replay: None,
            lapse_cause: Some(NEW_FINDING),
        }
    }

    /// Returns the edit to publish, if the delivery still passes and still does what its reviewers
    /// saw.
    pub fn edit_if_unchanged(&self) -> Option<&Edit> {
        if self.lapse_cause.is_some() {
            return None;
        }
        self.replay.as_ref().map(|replay| &replay.edit)
    }
}

/// Begins a table transaction on the table of a staged delivery, and returns it with the delivery's
/// staging.
pub fn lock_table<'a, 'd>(
    landing: &Landing<'a>,
    request: &Request,
    dossier: &'d Dossier,
) -> Result<(TableTransaction<'a>, &'d Staging)> {
    let (Some(name), Some(staging)) = (&request.table, dossier.staging()) else {
        return Err(Error::fault(format!("{} has nothing staged", request.id)));
    };

    // A whole table from another site has no branch, and is not in the catalog yet.
    let transaction = if staging.branch.is_some() {
        landing
            .lakehouse
            .begin_existing(name, landing.ledger, landing.monitor)?
    } else {
        let design = landing.feeds.design(name)?;
        landing
            .lakehouse
            .begin_or_draft(name, design, landing.ledger, landing.monitor)?
    };
    Ok((transaction, staging))
}

/// Verifies the staged files, and repeats the checks that depend on main. `branch_damage` is
/// whatever the caller has found wrong with the delivery's branch.
pub fn revalidate(
    landing: &Landing<'_>,
    table: &Table,
    request: &Request,
    dossier: &Dossier,
    staging: &Staging,
    branch_damage: Vec<Finding>,
) -> Result<Revalidation> {
    let mut case = case_of(landing, dossier)?;

    // The branch and its files must be as they were staged.
    if !branch_damage.is_empty() {
        return Ok(Revalidation::with_findings(case, branch_damage));
    }
    let file_damage = verify_staged_files(landing, table, staging)?;
    if !file_damage.is_empty() {
        return Ok(Revalidation::with_findings(case, file_damage));
    }

    // A plain append needs no more checks if main is where it was, and the rows that it refers to
    // are still there.
    let written = table.staged_files(staging)?;
    let has_main_moved = table.main() != staging.base || table.shape() != staging.shape;
    let dangling = find_dangling_references(landing, table, request, &written)?;
    let is_append = case.import.effect.is_none();
    if is_append && !has_main_moved && dangling.is_empty() {
        let edit = Edit::append(&written);
        return Ok(Revalidation {
            case,
            replay: Some(Replay { written, edit }),
            lapse_cause: None,
        });
    }

    // What a correction removes is worked out anew, so that a compaction of main does the
    // correction no harm.
    let contract = contract_for_current_columns(landing, table, request, dossier)?;
    let mut correction = None;
    if let Some(effect) = &case.import.effect {
        let key = contract.names(&contract.primary_key);
        let scratch = landing.site.layout.scratch();
        correction = Some(table.correct(&written, effect.mode, &key, &scratch, landing.monitor)?);
    }

    let mut findings = Vec::new();
    if has_main_moved {
        findings = recheck_against_main(
            &contract,
            table,
            &written,
            correction.as_ref(),
            &|purpose| landing.sql(purpose),
        )?;
    }
    findings.extend(dangling);

    // Bring the case up to date, and compare it with what the reviewers saw.
    let reviewed_findings = case.report.findings.clone();
    let mut has_effect_changed = false;
    if let Some(correction) = &correction {
        has_effect_changed = differs_from_review(landing, &case.import, correction)?;
        landing.record_effect(request, correction, &mut case)?;
    }
    findings.retain(|finding| is_new(finding, &reviewed_findings));
    record_findings(&mut case.report, &findings);

    let lapse_cause = if has_effect_changed {
        Some(EFFECT_CHANGED)
    } else if case
        .report
        .findings
        .iter()
        .any(|finding| is_new(finding, &reviewed_findings))
    {
        Some(NEW_FINDING)
    } else {
        None
    };
    if case.report.has_errors() {
        return Ok(Revalidation {
            case,
            replay: None,
            lapse_cause,
        });
    }

    let edit = match correction {
        Some(correction) => correction.edit,
        None => Edit::append(&written),
    };
    Ok(Revalidation {
        case,
        replay: Some(Replay { written, edit }),
        lapse_cause,
    })
}

/// Makes a delivery's approvals lapse. If the delivery has failed a check, it is quarantined.
/// Otherwise it is staged again with a new digest, so that the reviewers decide again.
pub fn lapse(
    landing: &Landing<'_>,
    mut table_transaction: TableTransaction<'_>,
    request: &Request,
    old_staging: &Staging,
    revalidation: Revalidation,
) -> Result<()> {
    let Revalidation {
        case,
        replay,
        lapse_cause,
    } = revalidation;
    let lapsed = Entry::about(
        request,
        Event::Lapsed {
            cause: lapse_cause.unwrap_or_default().to_owned(),
        },
    );

    let Some(Replay { written, edit }) = replay else {
        landing.ledger.write(|transaction| {
            landing.give_up_staged(transaction, request)?;
            transaction.append(lapsed)?;
            landing.record(transaction, request, case, Disposition::Quarantined)
        })?;
        // The table's lock is released before the branch and its files are removed.
        drop(table_transaction);
        return landing.discard_staged(request.id);
    };

    // The closure runs again if the commit loses a race, so it clones what it records.
    table_transaction.commit(|table| {
        let (change, staging) = table.stage_again(request.id, old_staging, &written, &edit)?;
        let disposition = Disposition::Staged(Box::new(staging));
        let staged = landing.ledger.write(|transaction| {
            landing.store_dossier(transaction, request, case.clone(), disposition)
        })?;
        Ok(change.recorded_as([lapsed.clone(), staged]))
    })
}

/// Rebuilds a delivery's case from its dossier.
pub fn case_of(landing: &Landing<'_>, dossier: &Dossier) -> Result<Case> {
    let findings = landing.ledger.read()?.findings(dossier)?;
    Ok(Case {
        report: Report {
            checks: dossier.checks.clone(),
            findings,
        },
        inspected: dossier.inspected.clone(),
        import: dossier.import().cloned().unwrap_or_default(),
        ..Case::default()
    })
}

impl Landing<'_> {
    /// Moves a waiting delivery onto today's main, so that its branch keeps nothing of an older
    /// main. Its approvals lapse, for the given `cause`. The caller holds the request's lock.
    pub fn stage_again(&self, request: &Request, cause: &'static str) -> Result<()> {
        let dossier = self.ledger.read()?.dossier(request)?;
        let (transaction, staging) = lock_table(self, request, &dossier)?;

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
            &transaction.table,
            request,
            &dossier,
            staging,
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
        lapse(self, transaction, request, staging, revalidation)
    }

    /// Quarantines a waiting delivery whose staged files are lost. If the delivery can be restored
    /// from the vault, this also reopens it, so that the next pass checks it afresh. The caller
    /// holds the intake lock and the request's lock.
    pub fn check_again(&self, request: &Request) -> Result<()> {
        let cause = "its staged files were lost";
        let dossier = self.ledger.read()?.dossier(request)?;
        let mut case = case_of(self, &dossier)?;
        let finding = Finding::error(Check::Checksum, cause).hint("have the delivery sent again");
        case.report.fail("checked again in a repair", finding);

        let arrival = self.arrival_from_vault(request)?;
        self.ledger.write(|transaction| {
            self.give_up_staged(transaction, request)?;
            transaction.append(Entry::about(
                request,
                Event::Lapsed {
                    cause: cause.to_owned(),
                },
            ))?;
            self.record(transaction, request, case, Disposition::Quarantined)?;

            if let Some(arrival) = &arrival {
                transaction.append(Entry::about(request, Event::Rechecked))?;
                transaction.record_intent(request.id, arrival)?;
            }
            Ok(())
        })?;
        self.discard_staged(request.id)
    }

    /// Returns the version of the contract that the reviewers saw, which may not be today's.
    pub(crate) fn approved_contract(&self, dossier: &Dossier) -> Result<Contract> {
        let Some(contract) = dossier.import().and_then(|import| import.contract.as_ref()) else {
            return Err(Error::fault(format!(
                "{} names no contract",
                dossier.request
            )));
        };
        let source = Source::new(&contract.file, self.vault.read(&contract.digest)?);
        Contract::parse(&source, Some(&contract.object))
    }
}

/// Hashes the staged files again, and returns findings on those that were altered or lost.
fn verify_staged_files(
    landing: &Landing<'_>,
    table: &Table,
    staging: &Staging,
) -> Result<Vec<Finding>> {
    let bytes = staging.files().map(|file| file.bytes).sum();
    let task = landing.monitor.task("verifying staged files", bytes);
    table.check_staged_files(staging, &task)
}

/// Returns findings on delivered rows that refer to rows which have left their table since the
/// delivery was staged.
fn find_dangling_references(
    landing: &Landing<'_>,
    table: &Table,
    request: &Request,
    written: &Written,
) -> Result<Vec<Finding>> {
    // A feed that has been removed, or that now fills another table, declares no relationships for
    // this one.
    let Ok(plan) = plan_of(landing, request) else {
        return Ok(Vec::new());
    };
    if plan.table != table.name || !has_referenced_table_changed(landing, request, plan)? {
        return Ok(Vec::new());
    }

    require_table_matches_feed(landing, table)?;
    let referenced = landing.referenced_tables(plan)?;
    recheck_relationships(&plan.contract, table, written, &referenced, &|purpose| {
        landing.sql(purpose)
    })
}

/// Returns whether any table that the contract refers to has had a commit since the delivery was
/// last staged.
fn has_referenced_table_changed(
    landing: &Landing<'_>,
    request: &Request,
    plan: &FeedPlan,
) -> Result<bool> {
    let mut session = landing.ledger.read()?;
    let history = session.history(request.id)?;
    let staged = history
        .iter()
        .rfind(|recorded| matches!(recorded.entry.event, Event::Staged { .. }));
    let staged_position = staged.map(|recorded| recorded.position);

    let mut has_changed = false;
    for (target, _) in &plan.targets {
        let last_commit = session.commits(target, None, Some(1))?.pop();
        if last_commit.map(|commit| commit.position) > staged_position {
            has_changed = true;
        }
    }
    Ok(has_changed)
}

/// Returns the contract that the reviewers saw if the table still has all its columns, and
/// otherwise today's contract.
///
/// Staged files are read by field id, so they outlast a change to the columns. The names in a
/// contract do not.
fn contract_for_current_columns(
    landing: &Landing<'_>,
    table: &Table,
    request: &Request,
    dossier: &Dossier,
) -> Result<Contract> {
    let approved = landing.approved_contract(dossier)?;
    let columns = table.columns();
    if approved
        .columns
        .iter()
        .all(|column| columns.contains(&column.name))
    {
        return Ok(approved);
    }

    require_table_matches_feed(landing, table)?;
    Ok(plan_of(landing, request)?.contract.clone())
}

/// Fails if today's contract cannot be used yet, because the table must first be changed to match
/// it.
fn require_table_matches_feed(landing: &Landing<'_>, table: &Table) -> Result<()> {
    match landing.why_table_must_change(&table.name)? {
        Some(reason) => Err(Error::refused(format!("it is {reason}"))),
        None => Ok(()),
    }
}

/// Returns today's plan for a request's feed. Fails if that feed is no longer declared.
fn plan_of<'a>(landing: &Landing<'a>, request: &Request) -> Result<&'a FeedPlan> {
    let feed = request.feed().map(String::as_str).unwrap_or_default();
    landing.feeds.plan(feed)
}

/// Returns whether a correction would now have other counts, or touch other rows, than its
/// reviewers were shown.
fn differs_from_review(
    landing: &Landing<'_>,
    reviewed: &ImportDossier,
    correction: &Correction,
) -> Result<bool> {
    let difference = landing.stored_difference(reviewed)?;
    let has_same_rows =
        difference.is_some_and(|seen| seen.fingerprint == correction.difference.fingerprint);
    let has_same_counts = reviewed.effect.as_ref() == Some(&correction.effect);
    Ok(!has_same_rows || !has_same_counts)
}

/// Returns whether a finding needs attention: it is an error, or a warning that the reviewers have
/// not yet accepted.
fn is_new(finding: &Finding, reviewed: &[Finding]) -> bool {
    finding.is_error()
        || !reviewed
            .iter()
            .any(|accepted| accepted.problem == finding.problem)
}

/// Adds findings to a report, with one record for each run of findings from the same check.
fn record_findings(report: &mut Report, findings: &[Finding]) {
    for run in findings.chunk_by(|a, b| a.check == b.check) {
        report.record_check(
            run[0].check,
            "checked again before publishing",
            run.to_vec(),
        );
    }
}
