//! What follows a decision on an import: its rows reach main, or its staged files go.

use icelock_contracts::Contract;
use icelock_lakehouse::{Difference, Edit, Spared, Table, Turn, Written};
use icelock_ledger::{Approved, Dossier, Entry, Event, Intent, Kind, Request, RequestId, Staging, State, Transaction};
use icelock_site::{Source, TableName};
use icelock_trust::{Check, Error, ErrorKind, Finding, Report, Result};
use serde::{Deserialize, Serialize};

use crate::Landing;
use crate::content::{recheck_against_main, recheck_relationships};
use crate::verdict::{Case, Verdict};

/// A staged delivery, held against the table as it is now.
struct Again {
    case: Case,
    /// `None` if it has failed a check.
    replay: Option<(Written, Edit)>,
    /// Why it is no longer what its reviewers saw.
    news: Option<&'static str>,
}

/// Files in the warehouse that must go, unless their request becomes pending.
#[derive(Serialize, Deserialize)]
pub struct StagedFiles {
    pub table: TableName,
    pub folder: String,
}

impl Intent for StagedFiles {
    const KIND: &'static str = "staged_files";
}

/// Callers hold the request's lock.
impl Landing<'_> {
    /// Publishes an approved import exactly once, however often it is interrupted.
    pub fn publish(&self, request: &Request) -> Result<()> {
        let dossier = self.ledger.read()?.dossier(request)?;
        let (mut turn, staging) = self.turn_for(request, &dossier)?;
        // What had reached main is now recorded, whatever has become of its approvers since.
        let request = &self.ledger.read()?.request(request.id)?;
        if request.state != State::Approved {
            return Ok(());
        }
        let Some(approved) = Approved::confirm(self.site, self.ledger, request)? else { return Ok(()) };
        self.ledger.read()?.require_no_purge_or_repair(&turn.table.name)?;
        let published = Entry::about(request, Event::Published);
        let again = match staging.branch {
            Some(_) => {
                turn.require_accounted()?;
                let damage = turn.table.branch_damage(staging, &mut self.ledger.read()?)?;
                self.again(&turn.table, request, &dossier, staging, damage)?
            }
            None => match turn.publish_whole(staging, published.clone(), self.monitor)? {
                findings if findings.is_empty() => return Ok(()),
                findings => Again::of(self.case_of(&dossier)?, findings),
            },
        };
        match again {
            Again { replay: Some((_, edit)), news: None, .. } => {
                turn.commit(|table| Ok(table.publish(&approved, staging, &edit)?.recorded_as([published.clone()])))
            }
            again => self.lapse(turn, request, staging, again),
        }
    }

    /// Moves a waiting delivery onto today's main, so that its branch keeps nothing of an older one. Approvals lapse.
    pub fn stage_again(&self, request: &Request, cause: &'static str) -> Result<()> {
        let dossier = self.ledger.read()?.dossier(request)?;
        let (turn, staging) = self.turn_for(request, &dossier)?;
        if self.ledger.read()?.request(request.id)? != *request {
            return Ok(());
        }
        // The new branch is made from the staged files alone, so what became of the old one does not matter.
        let again = match self.again(&turn.table, request, &dossier, staging, Vec::new()) {
            // Its branch must go, whatever keeps it from getting a new one.
            Err(hindrance) if hindrance.kind != ErrorKind::Fault => {
                let finding = Finding::error(Check::Change, format!("it could not be staged again: {hindrance}"));
                Again::of(self.case_of(&dossier)?, vec![finding.hint("once that is mended, run `icelock recheck`")])
            }
            other => other?,
        };
        self.lapse(turn, request, staging, Again { news: Some(cause), ..again })
    }

    /// For a waiting delivery whose staged files are lost. The next pass judges it afresh, from the vault.
    /// The caller holds the intake lock too.
    pub fn check_again(&self, request: &Request) -> Result<()> {
        let cause = "its staged files were lost";
        let dossier = self.ledger.read()?.dossier(request)?;
        let mut case = self.case_of(&dossier)?;
        let finding = Finding::error(Check::Checksum, cause).hint("have the delivery sent again");
        case.report.fail("checked again in a repair", finding);
        let arrival = self.arrival_from_vault(request)?;
        self.ledger.write(|transaction| {
            self.give_up_staged(transaction, request)?;
            transaction.append(Entry::about(request, Event::Lapsed { cause: cause.to_owned() }))?;
            self.record(transaction, request, case, Verdict::Quarantined)?;
            let Some(arrival) = &arrival else { return Ok(()) };
            transaction.append(Entry::about(request, Event::Rechecked))?;
            transaction.intend(request.id, arrival)
        })?;
        self.discard_staged(request.id)
    }

    /// Notes, in the transaction that ends a request, that its staged files are to be removed.
    pub fn give_up_staged(&self, transaction: &mut Transaction<'_>, request: &Request) -> Result<()> {
        match (&request.table, transaction.dossier(request)?.staging()) {
            (Some(table), Some(staging)) => {
                transaction.intend(request.id, &StagedFiles { table: table.clone(), folder: staging.folder.clone() })
            }
            _ => Ok(()),
        }
    }

    /// Removes a request's branch and files, if they were given up or never became pending.
    pub fn discard_staged(&self, id: RequestId) -> Result<()> {
        let Some(StagedFiles { table, folder }) = self.ledger.read()?.intent(id)? else { return Ok(()) };
        self.lakehouse.discard(&table, id, &folder)?;
        self.ledger.write(|transaction| transaction.fulfil::<StagedFiles>(id))
    }

    /// What must outlast a table's maintenance, though no snapshot reads it.
    pub fn spared(&self, name: &TableName) -> Result<Spared> {
        let (mut session, mut spared) = (self.ledger.read()?, Spared { has_versions: true, ..Spared::default() });
        spared.folders.extend(
            session
                .intents::<StagedFiles>()?
                .into_iter()
                .filter(|(_, staged)| staged.table == *name)
                .map(|(_, staged)| staged.folder),
        );
        for request in session.awaiting(Kind::Import)?.iter().filter(|request| request.table.as_ref() == Some(name)) {
            if let Some(staging) = session.dossier(request)?.staging() {
                let needed = if staging.branch.is_some() { staging.data_files.len() + 1 } else { usize::MAX };
                spared.files.extend(staging.files().take(needed).map(|file| file.name.clone()));
            }
        }
        Ok(spared)
    }

    /// The requests for which [`Landing::discard_staged`] may have work.
    pub fn with_loose_files(&self) -> Result<Vec<RequestId>> {
        Ok(self.ledger.read()?.intents::<StagedFiles>()?.into_iter().map(|(id, _)| id).collect())
    }

    fn turn_for<'d>(&self, request: &Request, dossier: &'d Dossier) -> Result<(Turn<'_>, &'d Staging)> {
        let (Some(name), Some(staging)) = (&request.table, dossier.staging()) else {
            return Err(Error::fault(format!("{} has nothing staged", request.id)));
        };
        let turn = match staging.branch {
            Some(_) => self.lakehouse.turn_for(name, self.ledger, self.monitor)?,
            None => self.lakehouse.turn_or_draft(name, self.feeds.design(name)?, self.ledger, self.monitor)?,
        };
        Ok((turn, staging))
    }

    /// Repeats whatever depends on main. What a correction removes is worked out anew, so compaction does it no harm.
    fn again(
        &self,
        table: &Table,
        request: &Request,
        dossier: &Dossier,
        staging: &Staging,
        mut damage: Vec<Finding>,
    ) -> Result<Again> {
        let mut case = self.case_of(dossier)?;
        if damage.is_empty() {
            damage = table.file_damage(
                staging,
                &self.monitor.task("verifying staged files", staging.files().map(|file| file.bytes).sum()),
            )?;
        }
        if !damage.is_empty() {
            return Ok(Again::of(case, damage));
        }
        let (written, known, effect) =
            (table.staged_files(staging)?, case.report.findings.clone(), case.import.effect.clone());
        let has_moved = table.main() != staging.base || table.shape() != staging.shape;
        let dangling = self.dangling_rows(table, request, &written)?;
        if !has_moved && effect.is_none() && dangling.is_empty() {
            return Ok(Again { replay: Some((written.clone(), Edit::append(&written))), news: None, case });
        }
        let (contract, scratch) = (self.contract_for(table, request, dossier)?, self.site.layout.scratch());
        let key = contract.names(&contract.primary_key);
        let correction = effect
            .as_ref()
            .map(|effect| table.correct(&written, effect.mode, &key, &scratch, self.monitor))
            .transpose()?;
        let mut findings = if has_moved {
            recheck_against_main(&contract, table, &written, correction.as_ref(), &|purpose| self.sql(purpose))?
        } else {
            Vec::new()
        };
        findings.extend(dangling);
        // The reviewers have already accepted these warnings.
        let is_new =
            |finding: &Finding| finding.is_error() || !known.iter().any(|known| known.problem == finding.problem);
        findings.retain(is_new);
        let mut has_another_effect = false;
        if let Some(correction) = &correction {
            let seen = case
                .import
                .difference
                .map(|annex| self.ledger.read()?.kept::<Difference>(&annex))
                .transpose()?
                .flatten();
            has_another_effect = Some(&correction.effect) != effect.as_ref()
                || seen.is_none_or(|seen| seen.fingerprint != correction.difference.fingerprint);
            self.weigh(request, correction, &mut case)?;
        }
        let mut again = Again::of(case, findings);
        again.news = again.news.filter(|_| again.case.report.findings.iter().any(is_new));
        again.news =
            has_another_effect.then_some("main has changed, and with it what this delivery would do").or(again.news);
        let edit = correction.map_or_else(|| Edit::append(&written), |correction| correction.edit);
        Ok(Again { replay: (!again.case.report.has_errors()).then_some((written, edit)), ..again })
    }

    /// Findings on rows that refer to rows which have left their table since this delivery was staged.
    fn dangling_rows(&self, table: &Table, request: &Request, written: &Written) -> Result<Vec<Finding>> {
        let plan = self.feeds.plan(request.feed.as_deref().unwrap_or_default());
        let Some(plan) = plan.ok().filter(|plan| plan.table == table.name) else { return Ok(Vec::new()) };
        let mut session = self.ledger.read()?;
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
        if let Some(reason) = self.awaited(&table.name)? {
            return Err(Error::refused(format!("it is {reason}")));
        }
        recheck_relationships(&plan.contract, table, written, &self.referenced(plan)?, &|purpose| self.sql(purpose))
    }

    /// An error quarantines the delivery. Anything else that is new gives it a new digest, so the reviewers decide again.
    fn lapse(&self, mut turn: Turn<'_>, request: &Request, before: &Staging, again: Again) -> Result<()> {
        let Again { case, replay, news } = again;
        let lapsed = Entry::about(request, Event::Lapsed { cause: news.unwrap_or_default().to_owned() });
        let Some((written, edit)) = replay else {
            self.ledger.write(|transaction| {
                self.give_up_staged(transaction, request)?;
                transaction.append(lapsed)?;
                self.record(transaction, request, case, Verdict::Quarantined)
            })?;
            drop(turn);
            return self.discard_staged(request.id);
        };
        turn.commit(|table| {
            let (step, staging) = table.stage_again(request.id, before, &written, &edit)?;
            let staged = self.ledger.write(|transaction| {
                self.file_case(transaction, request, case.clone(), Verdict::Staged(staging.into()))
            })?;
            Ok(step.recorded_as([lapsed.clone(), staged]))
        })
    }

    fn case_of(&self, dossier: &Dossier) -> Result<Case> {
        Ok(Case {
            report: Report { checks: dossier.checks.clone(), findings: self.ledger.read()?.annex(&dossier.findings)? },
            inspected: dossier.inspected.clone(),
            import: dossier.import().cloned().unwrap_or_default(),
            ..Case::default()
        })
    }

    /// Staged files are read by field id, so they outlast a change to the columns. The contract's names do not.
    fn contract_for(&self, table: &Table, request: &Request, dossier: &Dossier) -> Result<Contract> {
        let (approved, columns) = (self.approved_contract(dossier)?, table.columns());
        if approved.columns.iter().all(|column| columns.contains(&column.name)) {
            return Ok(approved);
        }
        match self.awaited(&table.name)? {
            Some(reason) => Err(Error::refused(format!("it is {reason}"))),
            None => Ok(self.feeds.plan(request.feed.as_deref().unwrap_or_default())?.contract.clone()),
        }
    }

    /// The version that the reviewers saw, which may not be today's.
    pub(crate) fn approved_contract(&self, dossier: &Dossier) -> Result<Contract> {
        let contract = dossier.import().and_then(|import| import.contract.as_ref());
        let contract = contract.ok_or_else(|| Error::fault(format!("{} names no contract", dossier.request)))?;
        Contract::parse(&Source::new(&contract.file, self.vault.read(&contract.digest)?), Some(&contract.object))
    }
}

impl Again {
    /// With these findings added, and nothing to replay yet.
    fn of(mut case: Case, findings: Vec<Finding>) -> Self {
        for run in findings.chunk_by(|a, b| a.check == b.check) {
            case.report.ran(run[0].check, "checked again before publishing", run.to_vec());
        }
        Self { case, replay: None, news: Some("a check just before publishing found something new") }
    }
}
