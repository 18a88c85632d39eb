//! Collecting the results of a delivery's checks, and putting them on the ledger as its dossier.

use std::collections::BTreeMap;

use icelock_base::{Report, Result};
use icelock_lakehouse::{DELIVERY_CHECKS, Difference};
use icelock_ledger::{
    Dossier, Entry, Event, ImportDossier, Inspected, Request, RequestId, Staging, Subject,
    Transaction,
};
use icelock_site::Site;
use icelock_validators::Landmarks;

use crate::admission::Authenticated;
use crate::inbox::gather::Gathered;
use crate::staged_files::StagedFiles;
use crate::{Landing, Profile};

/// What the checks have found out about a delivery so far. It becomes the delivery's dossier.
#[derive(Default, Clone)]
pub struct Case {
    pub report: Report,
    /// The scanners and rules that were used. This is `None` until the files have been inspected.
    pub inspected: Option<Inspected>,
    pub import: ImportDossier,
    /// The profile of the rows, and their places in the files. This is set once the content has
    /// passed its checks.
    pub profile_and_landmarks: Option<(Profile, Landmarks)>,
    /// The rows that the delivery changes, if it is a correction.
    pub difference: Option<Difference>,
}

/// Where the checks leave a delivery.
pub enum Disposition {
    /// The delivery has passed, and waits for its reviewers.
    Staged(Box<Staging>),
    Quarantined,
    /// The delivery repeats this earlier one.
    Duplicate(RequestId),
}

impl Case {
    /// Begins the case of a delivery whose files have all arrived.
    pub fn open(site: &Site, delivery: &Authenticated<'_>, files: &Gathered) -> Self {
        let label = delivery
            .label()
            .and_then(|label| site.labels.parse(&label).ok());
        let import = ImportDossier {
            label: label.map(|label| label.to_string()),
            files: files.all_files(),
            attachments: files.attachments(),
            is_escaped: delivery.manifest().headers.is_escaped,
            ..ImportDossier::default()
        };
        Self {
            import,
            ..Self::default()
        }
    }
}

impl Landing<'_> {
    /// Stores a delivery's dossier, and appends the entry that gives its request the new state.
    pub(crate) fn record(
        &self,
        transaction: &mut Transaction<'_>,
        request: &Request,
        case: Case,
        disposition: Disposition,
    ) -> Result<()> {
        if matches!(disposition, Disposition::Staged(_)) {
            // The files now belong to a pending request, so they are no longer to be removed.
            transaction.clear_intent::<StagedFiles>(request.id)?;
        }
        let entry = self.store_dossier(transaction, request, case, disposition)?;
        transaction.append(entry)
    }

    /// Stores the dossier, and returns the entry that names it. The caller appends that entry.
    pub(crate) fn store_dossier(
        &self,
        transaction: &mut Transaction<'_>,
        request: &Request,
        case: Case,
        disposition: Disposition,
    ) -> Result<Entry> {
        let Case {
            mut report,
            inspected,
            mut import,
            profile_and_landmarks,
            difference,
        } = case;

        // Whatever can quote data goes into annexes of its own.
        if let Some(difference) = difference {
            import.difference = Some(transaction.attach(Some(request.id), &difference)?);
        }
        if let Some((profile, landmarks)) = profile_and_landmarks {
            import.profile = Some(transaction.attach(Some(request.id), &profile)?);
            import.landmarks = Some(transaction.attach(Some(request.id), &landmarks)?);
        }

        report.close(&DELIVERY_CHECKS);
        import.manifest = request.manifest().map(|manifest| manifest.digest);
        import.staging = match &disposition {
            Disposition::Staged(staging) => Some(Staging::clone(staging)),
            Disposition::Quarantined | Disposition::Duplicate(_) => None,
        };
        let files = import.files.clone();
        let failed = report.failed();

        let classified = match request
            .table
            .as_ref()
            .and_then(|table| self.feeds.classified.get(table))
        {
            Some(columns) => columns
                .iter()
                .map(|(column, label)| (column.clone(), label.to_string()))
                .collect(),
            None => BTreeMap::new(),
        };
        let dossier = Dossier {
            request: request.id,
            configuration: self.site.digest,
            inspected,
            findings: transaction.attach(Some(request.id), &report.findings)?,
            checks: report.checks,
            classified,
            subject: Subject::Import(import.into()),
        };
        let digest = transaction.attach(Some(request.id), &dossier)?;

        let entry = match disposition {
            Disposition::Staged(staging) => {
                let snapshot = staging.snapshot;
                Entry::about(
                    request,
                    Event::Staged {
                        digest,
                        files,
                        staging: *staging,
                    },
                )
                .at_snapshot(snapshot)
            }
            Disposition::Quarantined => Entry::about(
                request,
                Event::Quarantined {
                    digest,
                    failed,
                    files,
                },
            ),
            Disposition::Duplicate(of) => {
                Entry::about(request, Event::Duplicate { digest, of, files })
            }
        };
        Ok(entry)
    }
}
