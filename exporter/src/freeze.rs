//! Putting an export's exact bytes on the ledger, for review.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD as BASE64;
use icelock_base::{Check, Digest, Report, Result};
use icelock_ledger::{Dossier, Entry, Event, ExportDossier, Kind, RequestId, Subject};

use crate::protect::{Protected, Withheld};
use crate::scan::Scanned;
use crate::{Exporter, Format, Question, encode};

/// An export that has not been scanned yet. Nothing of it is on the ledger.
pub(crate) struct Draft<'a> {
    /// The entry that will open the request.
    pub opening: Entry,
    /// The dossier, which does not name its annexes yet.
    pub export: ExportDossier,
    pub question: Question,
    pub content: Content<'a>,
    /// The label of each classified column of its table.
    pub classified: BTreeMap<String, String>,
    pub report: Report,
}

/// What would leave the site. Figures from a table's rows can get here only as [`Protected`].
pub(crate) enum Content<'a> {
    Aggregates(&'a Protected, Format),
    /// These are a report's tables, and the CSV file of each with its name.
    Report {
        tables: &'a [Protected],
        files: Vec<(String, String)>,
    },
    /// The query failed, as the report says, so the request will be quarantined.
    Nothing,
    /// These are CSV files with their names. The first is the release's own.
    Document(Vec<(String, String)>),
    /// This is a CSV file that lists the snapshots. The data files are in the vault.
    Table(String),
}

impl Content<'_> {
    /// Returns the main file as CSV. For a Parquet release, it has the same rows, for the
    /// reviewers.
    pub fn csv(&self) -> String {
        match self {
            Self::Aggregates(protected, Format::Csv) => {
                protected.sheet().clone().with_formulas_escaped().to_csv()
            }
            Self::Aggregates(protected, Format::Parquet) => protected.sheet().to_csv(),
            Self::Nothing => String::new(),
            Self::Document(files) | Self::Report { files, .. } => files
                .first()
                .map(|(_, csv)| csv.clone())
                .unwrap_or_default(),
            Self::Table(snapshots) => snapshots.clone(),
        }
    }

    /// Returns the CSV files that follow the main one, with their names.
    pub fn further_files(&self) -> &[(String, String)] {
        match self {
            Self::Document(files) | Self::Report { files, .. } => {
                files.get(1..).unwrap_or_default()
            }
            Self::Aggregates(..) | Self::Nothing | Self::Table(_) => &[],
        }
    }

    fn protected(&self) -> &[Protected] {
        match self {
            Self::Aggregates(protected, _) => std::slice::from_ref(protected),
            Self::Report { tables, .. } => tables,
            Self::Nothing | Self::Document(_) | Self::Table(_) => &[],
        }
    }

    fn withheld(&self) -> Option<Withheld> {
        match self {
            Self::Aggregates(protected, _) => Some(protected.withheld().clone()),
            Self::Report { tables, files } => {
                let names = files.iter().map(|(name, _)| name.as_str());
                Some(Withheld::of_tables(
                    names.zip(tables.iter().map(Protected::withheld)),
                ))
            }
            Self::Nothing | Self::Document(_) | Self::Table(_) => None,
        }
    }
}

/// Opens the request in one transaction. It is pending, or quarantined if a check failed.
pub(crate) fn freeze(exporter: &Exporter<'_>, scanned: Scanned<'_>) -> Result<RequestId> {
    let (draft, inspected) = scanned.into_parts();
    let Draft {
        opening,
        mut export,
        question,
        content,
        classified,
        report,
    } = draft;

    let csv = content.csv();
    let mut parquet = None;
    if let Content::Aggregates(protected, Format::Parquet) = &content {
        parquet = Some(BASE64.encode(encode::parquet(
            protected.sheet(),
            protected.column_types(),
        )?));
    }

    exporter.ledger.write(|transaction| {
        let request = transaction.open(Kind::Export, opening)?;
        let owner = Some(request.id);

        export.query = transaction.attach(owner, &question)?;
        export.content = transaction.attach(owner, &csv)?;
        if !content.further_files().is_empty() {
            export.more = Some(transaction.attach(owner, &content.further_files())?);
        }
        if let Some(parquet) = &parquet {
            export.parquet = Some(transaction.attach(owner, parquet)?);
        }
        for protected in content.protected() {
            let annex = transaction.attach(owner, protected.released_cells())?;
            match export.told {
                None => export.told = Some(annex),
                Some(_) => export.further_told.push(annex),
            }
        }
        if let Some(withheld) = content.withheld().filter(|withheld| !withheld.is_empty()) {
            export.withheld = Some(transaction.attach(owner, &withheld)?);
        }

        let failed = report.failed();
        let dossier = Dossier {
            request: request.id,
            configuration: exporter.site.digest,
            inspected,
            findings: transaction.attach(owner, &report.findings)?,
            checks: report.checks,
            classified,
            subject: Subject::Export(export.into()),
        };
        let digest = transaction.attach(owner, &dossier)?;

        transaction.append(Entry::about(&request, outcome(digest, failed)))?;
        Ok(request.id)
    })
}

/// Returns the event that ends the checks of an export, whose dossier has this digest.
pub(crate) fn outcome(digest: Digest, failed: BTreeSet<Check>) -> Event {
    if failed.is_empty() {
        Event::Frozen { digest }
    } else {
        Event::Quarantined {
            digest,
            failed,
            files: Vec::new(),
        }
    }
}
