//! Putting the outcome of the checks on the ledger.

use icelock_base::{Report, Result};
use icelock_lakehouse::{DELIVERY_CHECKS, Difference};
use icelock_ledger::{
    Dossier, Entry, Event, ImportDossier, Inspected, Request, RequestId, Staging, Subject, Transaction,
};
use icelock_site::Site;
use icelock_validators::Landmarks;

use crate::admission::Authenticated;
use crate::inbox::gather::Gathered;
use crate::staged_files::StagedFiles;
use crate::{Landing, Profile};

/// What is known about a delivery so far.
#[derive(Default, Clone)]
pub struct Case {
    pub report: Report,
    pub inspected: Option<Inspected>,
    pub import: ImportDossier,
    pub rows_described: Option<(Profile, Landmarks)>,
    pub difference: Option<Difference>,
}

/// Where the checks leave a delivery.
pub enum Disposition {
    Staged(Box<Staging>),
    Quarantined,
    Duplicate(RequestId),
}

impl Case {
    /// Begins the case of a delivery whose files have all arrived.
    pub fn open(site: &Site, delivery: &Authenticated<'_>, files: &Gathered) -> Self {
        let label = delivery.label().and_then(|label| site.labels.parse(&label).ok());
        let import = ImportDossier {
            label: label.map(|label| label.to_string()),
            files: files.files(),
            attachments: files.attachments(),
            is_escaped: delivery.manifest().headers.is_escaped,
            ..ImportDossier::default()
        };
        Self { import, ..Self::default() }
    }
}

impl Landing<'_> {
    pub(crate) fn record(
        &self,
        transaction: &mut Transaction<'_>,
        request: &Request,
        case: Case,
        disposition: Disposition,
    ) -> Result<()> {
        if matches!(disposition, Disposition::Staged(_)) {
            // The files now belong to a pending request, so they are no longer to be removed.
            transaction.fulfil::<StagedFiles>(request.id)?;
        }
        let entry = self.file_case(transaction, request, case, disposition)?;
        transaction.append(entry)
    }

    /// Stores the dossier, and gives the entry that names it.
    pub(crate) fn file_case(
        &self,
        transaction: &mut Transaction<'_>,
        request: &Request,
        case: Case,
        disposition: Disposition,
    ) -> Result<Entry> {
        let Case { mut report, inspected, mut import, rows_described, difference } = case;
        if let Some(difference) = difference {
            import.difference = Some(transaction.attach(Some(request.id), &difference)?);
        }
        if let Some((profile, landmarks)) = rows_described {
            import.profile = Some(transaction.attach(Some(request.id), &profile)?);
            import.landmarks = Some(transaction.attach(Some(request.id), &landmarks)?);
        }
        report.close(&DELIVERY_CHECKS);
        import.manifest = request.manifest().map(|manifest| manifest.digest);
        import.staging =
            if let Disposition::Staged(staging) = &disposition { Some(Staging::clone(staging)) } else { None };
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
        Ok(match disposition {
            Disposition::Staged(staging) => {
                let snapshot = staging.snapshot;
                Entry::about(request, Event::Staged { digest, files, staging: *staging }).at_snapshot(snapshot)
            }
            Disposition::Quarantined => Entry::about(request, Event::Quarantined { digest, failed, files }),
            Disposition::Duplicate(of) => Entry::about(request, Event::Duplicate { digest, of, files }),
        })
    }
}
