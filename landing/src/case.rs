//! Collecting the results of a delivery's checks, and putting them on the ledger as its dossier.

use std::collections::BTreeMap;

use icelock_base::{RejectedRow, Report, Result};
use icelock_lakehouse::{DELIVERY_CHECKS, Difference};
use icelock_ledger::{
    Dossier, Entry, Event, FurtherImport, FurtherTable, ImportDossier, Inspected, Rejections,
    Request, RequestId, Staging, Subject, Transaction,
};
use icelock_site::{Site, TableName};
use icelock_validators::{Landmarks, RuleFile};

use crate::authentication::Authenticated;
use crate::content::add_table_report;
use crate::inbox::gather::Gathered;
use crate::staged_files::StagedFiles;
use crate::{FileSummary, Landing, Profile};

/// What the checks have found out about a delivery so far. It becomes the delivery's dossier.
#[derive(Default, Clone)]
pub struct Case {
    pub report: Report,
    /// The scanners and rules that were used. This is `None` until the files have been inspected.
    pub inspected: Option<Inspected>,
    pub import: ImportDossier,
    /// The new annexes for each of the delivery's tables, by the table's position.
    pub annexes: BTreeMap<usize, Annexes>,
}

/// What can quote the data for one table, and so goes into annexes of its own.
#[derive(Default, Clone)]
pub struct Annexes {
    /// The profile of the rows, and their places in the files. These are set once the content has
    /// passed its checks.
    pub profile: Option<Profile>,
    pub landmarks: Option<Landmarks>,
    /// What a delivery of files holds, and the scan rules among that.
    pub file_summary: Option<FileSummary>,
    pub rule_files: Vec<RuleFile>,
    /// The rows that the delivery changes, if it is a correction.
    pub difference: Option<Difference>,
    pub rejected: Vec<RejectedRow>,
}

/// Where the checks leave a delivery.
pub enum Disposition {
    /// The delivery has passed, and waits for its reviewers. Each of its tables has a staging.
    Staged(Vec<Staging>),
    Quarantined,
    /// The delivery repeats this earlier one.
    Duplicate(RequestId),
}

impl Case {
    /// Begins the case of a delivery whose files have all arrived.
    pub fn open(
        site: &Site,
        request: &Request,
        delivery: &Authenticated<'_>,
        files: &Gathered,
    ) -> Self {
        let label = delivery
            .label()
            .and_then(|label| site.labels.parse(&label).ok());
        let import = ImportDossier {
            label: label.map(|label| label.to_string()),
            files: files.all_files(),
            attachments: files.attachments(),
            wrappers: delivery
                .without_manifest()
                .map(|sent| sent.wrappers.clone())
                .unwrap_or_default(),
            is_escaped: delivery.manifest().headers.is_escaped,
            more_tables: further_imports(request),
            ..ImportDossier::default()
        };
        Self {
            import,
            ..Self::default()
        }
    }

    /// Adds a report on one of the request's tables.
    pub fn add_report(&mut self, request: &Request, table: &TableName, report: Report) {
        if request.more_tables.is_empty() {
            self.report.extend(report);
        } else {
            add_table_report(&mut self.report, table, report);
        }
    }

    /// Returns what the case has on the delivery's table at this position.
    pub fn part(&mut self, position: usize) -> (&mut ImportDossier, &mut Annexes) {
        let import = match position.checked_sub(1) {
            None => &mut self.import,
            Some(further) => &mut self.import.more_tables[further].import,
        };
        (import, self.annexes.entry(position).or_default())
    }
}

impl Annexes {
    /// Stores the annexes, and names them in `import`.
    fn attach(
        &self,
        transaction: &mut Transaction<'_>,
        id: RequestId,
        import: &mut ImportDossier,
    ) -> Result<()> {
        if let Some(difference) = &self.difference {
            import.difference = Some(transaction.attach(Some(id), difference)?);
        }
        if let Some(profile) = &self.profile {
            import.profile = Some(transaction.attach(Some(id), profile)?);
        }
        if let Some(landmarks) = &self.landmarks {
            import.landmarks = Some(transaction.attach(Some(id), landmarks)?);
        }
        if let (Some(set), Some(summary)) = (&mut import.file_set, &self.file_summary) {
            set.summary = Some(transaction.attach(Some(id), summary)?);
            if !self.rule_files.is_empty() {
                set.rules = Some(transaction.attach(Some(id), &self.rule_files)?);
            }
        }
        if !self.rejected.is_empty() {
            let list = transaction.attach(Some(id), &self.rejected)?;
            import.rejections = Some(Rejections {
                rows: self.rejected.len() as u64,
                list,
            });
        }
        Ok(())
    }
}

fn further_imports(request: &Request) -> Vec<FurtherImport> {
    let blank = |more: &FurtherTable| FurtherImport {
        table: more.table.clone(),
        classified: BTreeMap::new(),
        import: ImportDossier::default(),
    };
    request.more_tables.iter().map(blank).collect()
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
        for entry in self.store_dossier(transaction, request, case, disposition)? {
            transaction.append(entry)?;
        }
        Ok(())
    }

    /// Stores the dossier, and returns the entries that name it. The caller appends those.
    pub(crate) fn store_dossier(
        &self,
        transaction: &mut Transaction<'_>,
        request: &Request,
        mut case: Case,
        disposition: Disposition,
    ) -> Result<Vec<Entry>> {
        if case.import.more_tables.is_empty() {
            case.import.more_tables = further_imports(request);
        }
        for position in 0..=request.more_tables.len() {
            let (import, annexes) = case.part(position);
            annexes.attach(transaction, request.id, import)?;
            import.staging = match &disposition {
                Disposition::Staged(stagings) => stagings.get(position).cloned(),
                Disposition::Quarantined | Disposition::Duplicate(_) => None,
            };
        }

        let Case {
            mut report,
            inspected,
            mut import,
            ..
        } = case;
        report.close(&DELIVERY_CHECKS);
        import.manifest = request.manifest().map(|manifest| manifest.digest);
        for further in &mut import.more_tables {
            further.classified = self.classified_columns(Some(&further.table));
        }
        let mut files = import.files.clone();
        let lists_files = import.file_set.is_some();
        let is_update = import.is_update();
        let failed = report.failed();
        let classified = self.classified_columns(request.table.as_ref());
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
            Disposition::Staged(stagings) => {
                // The files are listed once, in the entry for the first table.
                let staged = |(table, staging): (&TableName, Staging)| {
                    let snapshot = staging.snapshot;
                    let event = Event::Staged {
                        digest,
                        files: std::mem::take(&mut files),
                        staging,
                        lists_files,
                        is_update,
                    };
                    Entry::about_table(request, table, event).at_snapshot(snapshot)
                };
                return Ok(request.tables().zip(stagings).map(staged).collect());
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
        Ok(vec![entry])
    }

    fn classified_columns(&self, table: Option<&TableName>) -> BTreeMap<String, String> {
        let columns = table
            .and_then(|table| self.feeds.classified.get(table))
            .into_iter()
            .flatten();
        columns
            .map(|(column, label)| (column.clone(), label.to_string()))
            .collect()
    }
}
