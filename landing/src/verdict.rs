//! Putting the outcome of the checks on the ledger.

use icelock_lakehouse::Difference;
use icelock_ledger::{
    Dossier, Entry, Event, ImportDossier, Inspected, Request, RequestId, Staging, Subject, Transaction,
};
use icelock_trust::{Check, Report, Result};
use icelock_validators::Landmarks;

use crate::publish::StagedFiles;
use crate::{Landing, Profile};

const IMPORT_CHECKS: [Check; 7] =
    [Check::Signature, Check::Sequence, Check::Label, Check::Checksum, Check::Scan, Check::Format, Check::Contract];

/// What is known about a delivery so far.
#[derive(Default, Clone)]
pub struct Case {
    pub report: Report,
    pub inspected: Option<Inspected>,
    pub import: ImportDossier,
    pub rows_described: Option<(Profile, Landmarks)>,
    pub difference: Option<Difference>,
}

pub enum Verdict {
    Staged(Box<Staging>),
    Quarantined,
    Duplicate(RequestId),
}

impl Landing<'_> {
    pub(crate) fn record(
        &self,
        transaction: &mut Transaction<'_>,
        request: &Request,
        case: Case,
        verdict: Verdict,
    ) -> Result<()> {
        if matches!(verdict, Verdict::Staged(_)) {
            // The files now belong to a pending request, so they are no longer to be removed.
            transaction.fulfil::<StagedFiles>(request.id)?;
        }
        let entry = self.file_case(transaction, request, case, verdict)?;
        transaction.append(entry)
    }

    /// Stores the dossier, and gives the entry that names it.
    pub(crate) fn file_case(
        &self,
        transaction: &mut Transaction<'_>,
        request: &Request,
        case: Case,
        verdict: Verdict,
    ) -> Result<Entry> {
        let Case { mut report, inspected, mut import, rows_described, difference } = case;
        if let Some(difference) = difference {
            import.difference = Some(transaction.attach(Some(request.id), &difference)?);
        }
        if let Some((profile, landmarks)) = rows_described {
            import.profile = Some(transaction.attach(Some(request.id), &profile)?);
            import.landmarks = Some(transaction.attach(Some(request.id), &landmarks)?);
        }
        report.close(&IMPORT_CHECKS);
        import.manifest = request.manifest.as_ref().map(|manifest| manifest.digest);
        import.staging = if let Verdict::Staged(staging) = &verdict { Some(Staging::clone(staging)) } else { None };
        let (files, failed) = (import.files.clone(), report.failed());
        let classified = request.table.iter().filter_map(|table| self.feeds.classified.get(table)).flatten();
        let dossier = Dossier {
            request: request.id,
            configuration: self.site.digest,
            inspected,
            findings: transaction.attach(Some(request.id), &report.findings)?,
            checks: report.checks,
            classified: classified.map(|(column, label)| (column.clone(), label.to_string())).collect(),
            subject: Subject::Import(import.into()),
        };
        let digest = transaction.attach(Some(request.id), &dossier)?;
        Ok(match verdict {
            Verdict::Staged(staging) => {
                let snapshot = staging.snapshot;
                Entry::about(request, Event::Staged { digest, files, staging: *staging }).at_snapshot(snapshot)
            }
            Verdict::Quarantined => Entry::about(request, Event::Quarantined { digest, failed, files }),
            Verdict::Duplicate(of) => Entry::about(request, Event::Duplicate { digest, of, files }),
        })
    }
}
