//! What follows a decision on an import: its rows reach main, or its staged files go.

use icelock_contracts::Contract;
use icelock_lakehouse::{OnMain, Publication};
use icelock_ledger::{Approved, Dossier, Entry, Event, Intent, Request, RequestId, Transaction};
use icelock_site::{Source, TableName};
use icelock_trust::{Error, Finding, Report, Result};
use serde::{Deserialize, Serialize};

use crate::Landing;
use crate::content::recheck_against_main;
use crate::verdict::{Case, Verdict};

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
        let (Some(name), Some(digest)) = (&request.table, &request.digest) else {
            return Err(Error::fault(format!("{} has nothing staged", request.id)));
        };
        // What has reached main is recorded, whatever has become of its approvers since.
        if let Some(on_main) = self.lakehouse.load(name)?.published(request.id, digest)? {
            return self.record_publication(request, on_main);
        }
        let Some(approved) = Approved::confirm(self.site, self.ledger, request)? else { return Ok(()) };
        let known: Vec<Finding> = self.ledger.read()?.annex(&approved.dossier().findings)?;
        let recheck = |table: &_, written: &_| {
            let mut findings =
                recheck_against_main(&self.approved_contract(approved.dossier())?, table, written, &|| self.sql())?;
            // The reviewers have already accepted these warnings.
            findings
                .retain(|finding| finding.is_error() || !known.iter().any(|known| known.problem == finding.problem));
            Ok(findings)
        };
        match self.lakehouse.publish(&approved, self.monitor, recheck)? {
            Publication::Published(on_main) => self.record_publication(request, on_main),
            Publication::Refused(findings) => self.lapse(&approved, findings),
        }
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

    /// The requests for which [`Landing::discard_staged`] may have work.
    pub fn with_loose_files(&self) -> Result<Vec<RequestId>> {
        Ok(self.ledger.read()?.intents::<StagedFiles>()?.into_iter().map(|(id, _)| id).collect())
    }

    fn record_publication(&self, request: &Request, on_main: OnMain) -> Result<()> {
        let entry = Entry::about(
            request,
            Event::Published { parent: on_main.parent, record: on_main.record, files: on_main.files },
        );
        self.ledger.write(|transaction| transaction.append(entry.at_snapshot(on_main.snapshot)))
    }

    /// An error quarantines the delivery. A new warning gives it a new digest, so the reviewers decide again.
    fn lapse(&self, approved: &Approved, findings: Vec<Finding>) -> Result<()> {
        let (request, dossier) = (approved.request(), approved.dossier());
        self.ledger.write(|transaction| {
            let mut report = Report { checks: dossier.checks.clone(), findings: transaction.annex(&dossier.findings)? };
            for (check, findings) in
                findings.chunk_by(|a, b| a.check == b.check).map(|run| (run[0].check, run.to_vec()))
            {
                report.ran(check, "checked again before publishing", findings);
            }
            let verdict = match dossier.staging() {
                Some(staging) if !report.has_errors() => Verdict::Staged(staging.clone().into()),
                _ => self.give_up_staged(transaction, request).map(|()| Verdict::Quarantined)?,
            };
            let case = Case {
                report,
                inspected: dossier.inspected.clone(),
                import: dossier.import().cloned().unwrap_or_default(),
                rows_described: None,
            };
            let cause = "a check just before publishing found something new".to_owned();
            transaction.append(Entry::about(request, Event::Lapsed { cause }))?;
            self.record(transaction, request, case, verdict)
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
