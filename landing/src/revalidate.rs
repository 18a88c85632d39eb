//! Checking a staged delivery again, against its table as it is now, and what follows if something has changed.

use icelock_base::{Check, Error, ErrorKind, Finding, Report, Result};
use icelock_contracts::Contract;
use icelock_lakehouse::{Difference, Edit, Table, TableTransaction, Written};
use icelock_ledger::{Dossier, Entry, Event, Request, Staging};
use icelock_site::Source;

use crate::Landing;
use crate::case::{Case, Disposition};
use crate::content::{recheck_against_main, recheck_relationships};

/// A staged delivery, held against the table as it is now.
pub struct Revalidation {
    case: Case,
    /// `None` if it has failed a check.
    replay: Option<(Written, Edit)>,
    /// Why it is no longer what its reviewers saw.
    news: Option<&'static str>,
}

/// Callers hold the request's lock.
impl Landing<'_> {
    /// Moves a waiting delivery onto today's main, so that its branch keeps nothing of an older one. Approvals lapse.
    pub fn stage_again(&self, request: &Request, cause: &'static str) -> Result<()> {
        let dossier = self.ledger.read()?.dossier(request)?;
        let (turn, staging) = lock_table(self, request, &dossier)?;
        if self.ledger.read()?.request(request.id)? != *request {
            return Ok(());
        }
        // The new branch is made from the staged files alone, so what became of the old one does not matter.
        let again = match revalidate(self, &turn.table, request, &dossier, staging, Vec::new()) {
            // Its branch must go, whatever keeps it from getting a new one.
            Err(hindrance) if hindrance.kind != ErrorKind::Fault => {
                let finding = Finding::error(Check::Change, format!("it could not be staged again: {hindrance}"));
                Revalidation::with_findings(
                    case_of(self, &dossier)?,
                    vec![finding.hint("once that is mended, run `icelock recheck`")],
                )
            }
            other => other?,
        };
        lapse(self, turn, request, staging, Revalidation { news: Some(cause), ..again })
    }

    /// For a waiting delivery whose staged files are lost. The next pass judges it afresh, from the vault.
    /// The caller holds the intake lock too.
    pub fn check_again(&self, request: &Request) -> Result<()> {
        let cause = "its staged files were lost";
        let dossier = self.ledger.read()?.dossier(request)?;
        let mut case = case_of(self, &dossier)?;
        let finding = Finding::error(Check::Checksum, cause).hint("have the delivery sent again");
        case.report.fail("checked again in a repair", finding);
        let arrival = self.arrival_from_vault(request)?;
        self.ledger.write(|transaction| {
            self.give_up_staged(transaction, request)?;
            transaction.append(Entry::about(request, Event::Lapsed { cause: cause.to_owned() }))?;
            self.record(transaction, request, case, Disposition::Quarantined)?;
            let Some(arrival) = &arrival else { return Ok(()) };
            transaction.append(Entry::about(request, Event::Rechecked))?;
            transaction.intend(request.id, arrival)
        })?;
        self.discard_staged(request.id)
    }

    /// The version that the reviewers saw, which may not be today's.
    pub(crate) fn approved_contract(&self, dossier: &Dossier) -> Result<Contract> {
        let contract = dossier.import().and_then(|import| import.contract.as_ref());
        let contract = contract.ok_or_else(|| Error::fault(format!("{} names no contract", dossier.request)))?;
        Contract::parse(&Source::new(&contract.file, self.vault.read(&contract.digest)?), Some(&contract.object))
    }
}

pub fn lock_table<'a, 'd>(
    landing: &Landing<'a>,
    request: &Request,
    dossier: &'d Dossier,
) -> Result<(TableTransaction<'a>, &'d Staging)> {
    let (Some(name), Some(staging)) = (&request.table, dossier.staging()) else {
        return Err(Error::fault(format!("{} has nothing staged", request.id)));
    };
    let turn = match staging.branch {
        Some(_) => landing.lakehouse.begin_existing(name, landing.ledger, landing.monitor)?,
        None => landing.lakehouse.begin_or_draft(name, landing.feeds.design(name)?, landing.ledger, landing.monitor)?,
    };
    Ok((turn, staging))
}

/// Repeats whatever depends on main. What a correction removes is worked out anew, so compaction does it no harm.
pub fn revalidate(
    landing: &Landing<'_>,
    table: &Table,
    request: &Request,
    dossier: &Dossier,
    staging: &Staging,
    mut damage: Vec<Finding>,
) -> Result<Revalidation> {
    let mut case = case_of(landing, dossier)?;
    if damage.is_empty() {
        damage = table.file_damage(
            staging,
            &landing.monitor.task("verifying staged files", staging.files().map(|file| file.bytes).sum()),
        )?;
    }
    if !damage.is_empty() {
        return Ok(Revalidation::with_findings(case, damage));
    }
    let (written, known, effect) =
        (table.staged_files(staging)?, case.report.findings.clone(), case.import.effect.clone());
    let has_moved = table.main() != staging.base || table.shape() != staging.shape;
    let dangling = dangling_rows(landing, table, request, &written)?;
    if !has_moved && effect.is_none() && dangling.is_empty() {
        return Ok(Revalidation { replay: Some((written.clone(), Edit::append(&written))), news: None, case });
    }
    let (contract, scratch) = (contract_for(landing, table, request, dossier)?, landing.site.layout.scratch());
    let key = contract.names(&contract.primary_key);
    let correction = effect
        .as_ref()
        .map(|effect| table.correct(&written, effect.mode, &key, &scratch, landing.monitor))
        .transpose()?;
    let mut findings = if has_moved {
        recheck_against_main(&contract, table, &written, correction.as_ref(), &|purpose| landing.sql(purpose))?
    } else {
        Vec::new()
    };
    findings.extend(dangling);
    // The reviewers have already accepted these warnings.
    let is_new = |finding: &Finding| finding.is_error() || !known.iter().any(|known| known.problem == finding.problem);
    findings.retain(is_new);
    let mut has_another_effect = false;
    if let Some(correction) = &correction {
        let seen = case
            .import
            .difference
            .map(|annex| landing.ledger.read()?.kept::<Difference>(&annex))
            .transpose()?
            .flatten();
        has_another_effect = Some(&correction.effect) != effect.as_ref()
            || seen.is_none_or(|seen| seen.fingerprint != correction.difference.fingerprint);
        landing.record_effect(request, correction, &mut case)?;
    }
    let mut again = Revalidation::with_findings(case, findings);
    again.news = again.news.filter(|_| again.case.report.findings.iter().any(is_new));
    again.news =
        has_another_effect.then_some("main has changed, and with it what this delivery would do").or(again.news);
    let edit = correction.map_or_else(|| Edit::append(&written), |correction| correction.edit);
    Ok(Revalidation { replay: (!again.case.report.has_errors()).then_some((written, edit)), ..again })
}

/// An error quarantines the delivery. Anything else that is new gives it a new digest, so the reviewers decide again.
pub fn lapse(
    landing: &Landing<'_>,
    mut turn: TableTransaction<'_>,
    request: &Request,
    before: &Staging,
    again: Revalidation,
) -> Result<()> {
    let Revalidation { case, replay, news } = again;
    let lapsed = Entry::about(request, Event::Lapsed { cause: news.unwrap_or_default().to_owned() });
    let Some((written, edit)) = replay else {
        landing.ledger.write(|transaction| {
            landing.give_up_staged(transaction, request)?;
            transaction.append(lapsed)?;
            landing.record(transaction, request, case, Disposition::Quarantined)
        })?;
        drop(turn);
        return landing.discard_staged(request.id);
    };
    turn.commit(|table| {
        let (step, staging) = table.stage_again(request.id, before, &written, &edit)?;
        let staged = landing.ledger.write(|transaction| {
            landing.file_case(transaction, request, case.clone(), Disposition::Staged(staging.into()))
        })?;
        Ok(step.recorded_as([lapsed.clone(), staged]))
    })
}

pub fn case_of(landing: &Landing<'_>, dossier: &Dossier) -> Result<Case> {
    Ok(Case {
        report: Report { checks: dossier.checks.clone(), findings: landing.ledger.read()?.annex(&dossier.findings)? },
        inspected: dossier.inspected.clone(),
        import: dossier.import().cloned().unwrap_or_default(),
        ..Case::default()
    })
}

/// Findings on rows that refer to rows which have left their table since this delivery was staged.
fn dangling_rows(landing: &Landing<'_>, table: &Table, request: &Request, written: &Written) -> Result<Vec<Finding>> {
    let plan = landing.feeds.plan(request.feed().map(String::as_str).unwrap_or_default());
    let Some(plan) = plan.ok().filter(|plan| plan.table == table.name) else { return Ok(Vec::new()) };
    let mut session = landing.ledger.read()?;
    let history = session.history(request.id)?;
    let staged = history.iter().rfind(|recorded| matches!(recorded.entry.event, Event::Staged { .. }));
    let mut has_changed = false;
    for (target, _) in &plan.targets {
        let last = session.commits(target, None, Some(1))?.pop();
        has_changed |= last.map(|last| last.position) > staged.map(|staged| staged.position);
    }
    drop(session);
    if !has_changed {
        return Ok(Vec::new());
    }
    if let Some(reason) = landing.awaited(&table.name)? {
        return Err(Error::refused(format!("it is {reason}")));
    }
    recheck_relationships(&plan.contract, table, written, &landing.referenced(plan)?, &|purpose| landing.sql(purpose))
}

/// Staged files are read by field id, so they outlast a change to the columns. The contract's names do not.
fn contract_for(landing: &Landing<'_>, table: &Table, request: &Request, dossier: &Dossier) -> Result<Contract> {
    let (approved, columns) = (landing.approved_contract(dossier)?, table.columns());
    if approved.columns.iter().all(|column| columns.contains(&column.name)) {
        return Ok(approved);
    }
    match landing.awaited(&table.name)? {
        Some(reason) => Err(Error::refused(format!("it is {reason}"))),
        None => Ok(landing.feeds.plan(request.feed().map(String::as_str).unwrap_or_default())?.contract.clone()),
    }
}

impl Revalidation {
    /// Returns the edit to publish, if the delivery still passes and still does what its reviewers saw.
    pub fn edit_if_unchanged(&self) -> Option<&Edit> {
        match (&self.replay, self.news) {
            (Some((_, edit)), None) => Some(edit),
            _ => None,
        }
    }

    /// Adds these findings to the case. There is nothing to replay yet.
    pub fn with_findings(mut case: Case, findings: Vec<Finding>) -> Self {
        for run in findings.chunk_by(|a, b| a.check == b.check) {
            case.report.record_check(run[0].check, "checked again before publishing", run.to_vec());
        }
        Self { case, replay: None, news: Some("a check just before publishing found something new") }
    }
}
